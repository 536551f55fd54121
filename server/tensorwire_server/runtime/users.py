"""A user, as the runtime sees one: memory accounts, a folder, and counts of their work."""

from collections import Counter
from collections.abc import Mapping

from tensorwire_server.runtime.accounts import Account, Pool
from tensorwire_server.store.cache import UploadCache
from tensorwire_server.store.home import Home
from tensorwire_shared.places import Place


class User:
    def __init__(self, name: str, pools: Mapping[Place, Pool]) -> None:
        self.name = name
        self.accounts = {place: Account(pool) for place, pool in pools.items()}
        self.ops = self.bytes_in = self.bytes_out = 0
        self.errors: Counter[str] = Counter()
        self.home: Home | None = None
        self.cache: UploadCache | None = None

    def set_home(self, home: Home) -> None:
        self.home, self.cache = home, self.cache or UploadCache(home)
        self.cache.limit = home.cache_limit
