"""A user, as the engine sees one: memory accounts, and what outlives their sessions."""

from collections.abc import Mapping
from typing import Any

from tensorwire_server.engine.memory import Account, Pool
from tensorwire_shared.places import Place


class User:
    def __init__(self, name: str, pools: Mapping[Place, Pool], admin: bool = False) -> None:
        self.name, self.admin = name, admin
        self.accounts = {place: Account(pool) for place, pool in pools.items()}
        self.published: dict[str, Any] = {}
        self.programs: dict[str, Any] = {}
