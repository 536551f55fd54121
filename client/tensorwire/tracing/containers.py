"""A traced function gets copies of the lists and dicts among its arguments. A call changes the real ones alike.

Containers are told apart by identity, since the function may move, drop or replace one that is inside another.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorwire import tree
from tensorwire.structured import SelectedRows, TensorArray

_MUTABLE = (list, dict, TensorArray, SelectedRows)


class Containers:
    def __init__(self, arguments: Any) -> None:
        self._given = [(node, _keys(node), _items(node)) for node in _mutable(arguments)]
        self._changed: list[int] = []
        self._origins: list[int | None] = []  # for each container that a call builds, the argument that it stands for

    def with_changes(self, result: Any) -> tuple[Any, tuple[Any, ...]]:
        """Once the function has run: its result, and the containers that it changed."""
        given, self._given = self._given, []
        for n, (node, keys, items) in enumerate(given):
            if _keys(node) != keys or list(map(id, _items(node))) != list(map(id, items)):
                self._changed.append(n)
        outcome = result, tuple(given[n][0] for n in self._changed)
        positions = {id(node): n for n, (node, _, _) in enumerate(given)}
        self._origins = [positions.get(id(node)) for node in _mutable(outcome)]
        return outcome

    def is_safe(self, arguments: Any) -> bool:
        """The copies were independent, which matters once one is changed."""
        if not self._changed:
            return True
        ids = list(map(id, _mutable(arguments)))
        return all(ids.count(ids[n]) == 1 for n in self._changed)

    def refill(self, arguments: Any, leaves: Sequence[Any], result: Any, changed: Sequence[Any]) -> Any:
        """Make the caller's containers hold what `changed` does. Gives `result`, with them in place of their copies."""
        given = list(_mutable(arguments))
        copies = zip(_mutable((result, changed)), self._origins, strict=True)
        real = {id(copy): given[n] for copy, n in copies if n is not None}
        result = _replaced(result, real)
        real |= {id(leaf): was for leaf, was in zip(leaves, tree.flatten(arguments)[0])}  # a NumPy array stays one
        for n, copy in zip(self._changed, changed):
            _fill(given[n], copy, [_replaced(item, real) for item in _items(copy)])
        return result


def _keys(node: Any) -> Any:
    found = tree.contents(node)
    return found[0] if found else None


def _items(node: Any) -> list[Any]:
    found = tree.contents(node)
    return list(found[1]) if found else []


def _mutable(node: Any) -> Iterator[Any]:
    if isinstance(node, _MUTABLE):
        yield node
    for item in _items(node):
        yield from _mutable(item)


def _replaced(node: Any, real: dict[int, Any]) -> Any:
    if id(node) in real:
        return real[id(node)]
    items = _items(node)
    new = [_replaced(item, real) for item in items]
    if all(x is y for x, y in zip(items, new)):
        return node
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(new)
    _fill(node, node, new)
    return node


def _fill(target: Any, copy: Any, items: list[Any]) -> None:
    if isinstance(target, dict):
        entries = dict(zip(copy, items))
        target.clear()
        target.update(entries)
    elif isinstance(target, SelectedRows):
        vars(target).update(vars(copy))
    else:
        target[:] = items
