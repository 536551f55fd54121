"""The one bounded cache, for where `functools.lru_cache` does not fit."""

from collections import OrderedDict
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class Cache(OrderedDict[_K, _V]):
    """Its oldest entry makes room for a new one. `get` costs what a dict's does, and threads need no lock."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def put(self, key: _K, value: _V) -> _V:
        self[key] = value
        while len(self) > self.limit:
            self.popitem(last=False)
        return value

    def recall(self, key: _K) -> _V | None:
        """Like `get`, but the entry becomes the newest."""
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return None
