"""Nested containers: lists, tuples, dicts and structured values, taken apart into leaves and put together again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from tensorwire.structured import SelectedRows, TensorArray
from tensorwire.tensor import ties
from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, LimitError, brief
from tensorwire_shared.limits import MAX_TREE_DEPTH

# None for a leaf, or (type, what else it takes to rebuild one, the children's structures). It is hashable.
Structure: TypeAlias = tuple[type, Any, tuple[Any, ...]] | None


def contents(node: Any) -> tuple[Any, Iterable[Any]] | None:
    """A container's keys or height, and its children. None for a leaf."""
    if isinstance(node, list | tuple | TensorArray):
        return None, node
    if isinstance(node, dict):
        return tuple(node), node.values()
    if isinstance(node, SelectedRows):
        return node.height, (node.rows, node.value)
    return None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _walk(tree, leaves, 0)


def _walk(node: Any, leaves: list[Any], depth: int) -> Structure:
    found = None if type(node) is Tensor else contents(node)
    if found is None:
        leaves.append(node)
        return None
    if depth >= MAX_TREE_DEPTH:
        raise LimitError(f"containers may be nested {MAX_TREE_DEPTH} deep")
    return type(node), found[0], tuple([_walk(child, leaves, depth + 1) for child in found[1]])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, extra, children = structure
    items = [_build(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(extra, items))
    if issubclass(kind, dict):
        rebuilt: Any = kind.__new__(kind)  # a subclass's constructor may take anything, and its update may refuse
        (OrderedDict if issubclass(kind, OrderedDict) else dict).update(rebuilt, zip(extra, items))
        return rebuilt
    if kind is SelectedRows:
        return SelectedRows.of_parts(items[0], items[1], extra)
    if kind is TensorArray:
        return TensorArray.of_parts(items)
    return kind(*items) if hasattr(kind, "_fields") else tuple(items) if issubclass(kind, tuple) else items


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, list(map(fn, leaves)))


def paths(structure: Structure, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys that lead to each leaf, in the order of the leaves."""
    if structure is None:
        yield prefix
        return
    kind, extra, children = structure
    for key, child in zip(extra if issubclass(kind, dict) else range(len(children)), children):
        yield from paths(child, (*prefix, key))


def aligned(tree: Any, structure: Structure, what: str) -> list[Any]:
    """What `tree` holds at each of a structure's leaves. Dicts may differ in order, and lists stand for tuples."""
    if structure is None:
        if isinstance(tree, list | tuple | dict):
            raise InvalidArgumentError(
                f"{what} must keep one structure, and a {type(tree).__name__} is in a tensor's place"
            )
        return [tree]
    kind, extra, children = structure
    found = contents(tree)
    if issubclass(kind, dict):
        items = [tree[key] for key in extra] if isinstance(tree, dict) and tree.keys() == set(extra) else None
    else:
        items = list(found[1]) if found is not None and found[0] == extra else None
    if items is None or len(items) != len(children):
        raise InvalidArgumentError(
            f"{what} must keep one structure, and it differs at a {kind.__name__} of {len(children)}"
        )
    return [leaf for item, child in zip(items, children) for leaf in aligned(item, child, what)]


_KINDS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, dict, TensorArray, SelectedRows)}


def to_plain(tree: Any) -> tuple[list[Any], Any]:
    """A tree's tensors and host arrays, and the rest as lists of plain values for JSON or msgpack.

    A number there counts a tensor. A tied one is listed once, and its number repeats.
    """
    leaves, structure = flatten(tree)
    tensors, positions = ties.distinct([leaf for leaf in leaves if ties.is_array(leaf)])
    return tensors, _encode(structure, iter(leaves), iter(positions))


def _plain(value: Any) -> Any:
    if not isinstance(value, str | int | float | None):
        raise InvalidTypeError(f"only tensors, numbers, strings and None can be stored, not {brief(value)}")
    return value


# Not a closure: one that calls itself is a cycle, which would keep its tensors on the server until a collection.
def _encode(node: Structure, leaves: Iterator[Any], positions: Iterator[int]) -> Any:
    if node is not None:
        name = next(name for name, kind in _KINDS.items() if issubclass(node[0], kind))
        extra = list(map(_plain, node[1])) if name == "dict" else node[1]
        return [name, extra, [_encode(child, leaves, positions) for child in node[2]]]
    leaf = next(leaves)
    return next(positions) if ties.is_array(leaf) else ["value", _plain(leaf)]


def from_plain(plain: Any, tensors: list[Any]) -> Any:
    leaves: list[Any] = []
    return unflatten(_decode(plain, tensors, leaves, 0), leaves)


def _decode(node: Any, tensors: list[Any], leaves: list[Any], depth: int) -> Structure:
    match node:
        case int() if 0 <= node < len(tensors):
            leaves.append(tensors[node])
        case ["value", value]:
            leaves.append(value)
        case [str(name), extra, [*children]] if name in _KINDS and depth <= MAX_TREE_DEPTH:
            return _KINDS[name], extra, tuple(_decode(child, tensors, leaves, depth + 1) for child in children)
        case _:
            raise InvalidArgumentError(f"{brief(node)} does not describe a container of tensors")
    return None
