"""A user, as the engine sees one: memory accounts, counts of their work, and what outlives their sessions."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tensorwire_server.runtime.memory import Account, Cell, Pool
from tensorwire_shared.places import Place


class User:
    def __init__(self, name: str, pools: Mapping[Place, Pool], admin: bool = False) -> None:
        self.name, self.admin = name, admin
        self.accounts = {place: Account(pool) for place, pool in pools.items()}
        self.published: dict[str, Cell] = {}
        self.programs: dict[str, Any] = {}
        self.ops = self.bytes_in = self.bytes_out = 0
        self.errors: Counter[str] = Counter()
