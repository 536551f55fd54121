"""Tied tensors: one tensor that a container holds in several places."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tensorwire.tensor.base import Tensor
from tensorwire.tensor.foreign import is_torch


def is_array(leaf: Any) -> bool:
    """Whether it is a tensor, or another library's data that becomes one."""
    return hasattr(leaf, "__array__") and not isinstance(leaf, type)


def identity(leaf: Any) -> Hashable:
    """Equal for leaves that are tied, for as long as they are alive.

    Host arrays are tied when they are the same elements of the same memory, since a `state_dict` makes a new object
    for each name. Numbers are never tied: Python shares those as it likes.
    """
    if isinstance(leaf, Tensor):
        return id(leaf)
    if type(leaf) is np.ndarray and leaf.size:
        return leaf.ctypes.data, leaf.dtype, leaf.shape, leaf.strides
    if is_torch(leaf):
        return _torch_identity(leaf)
    if is_array(leaf) and not isinstance(leaf, np.generic):
        return id(leaf)
    return object()


def _torch_identity(tensor: Any) -> Hashable:
    try:
        address = tensor.data_ptr()
        elements = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()
    except (RuntimeError, ValueError):  # it has no memory of its own, as a sparse one has not
        return id(tensor)
    return (tensor.device, address, elements) if address else id(tensor)


def distinct(leaves: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The first of each set of tied leaves, and for every leaf the position of its set among those."""
    firsts: list[Any] = []
    positions: list[int] = []
    seen: dict[Hashable, int] = {}
    for leaf in leaves:
        position = seen.setdefault(identity(leaf), len(firsts))
        if position == len(firsts):
            firsts.append(leaf)
        positions.append(position)
    return firsts, positions


def map_once(fn: Callable[[Any], Any], leaves: Sequence[Any]) -> list[Any]:
    """`fn` of each leaf. Tied leaves share one result."""
    firsts, positions = distinct(leaves)
    results = [fn(leaf) for leaf in firsts]
    return [results[position] for position in positions]
