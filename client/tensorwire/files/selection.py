"""The part of a file that `load` is asked for."""

import operator
from collections.abc import Iterable
from typing import Any

from tensorwire_shared.errors import InvalidArgumentError, InvalidIndexError, NotFoundError, brief
from tensorwire_shared.formats.archive import Archive, Stored
from tensorwire_shared.formats.parts import Part


def chosen(archive: Archive, aliases: dict[str, str], name: str | Iterable[str] | None) -> list[str]:
    known = list(dict.fromkeys([*archive.stored, *aliases]))
    if name is None:
        return known
    if archive.kind == "array":
        raise InvalidArgumentError("a .npy file holds one tensor, which has no name")
    names = [name] if isinstance(name, str) else list(name)
    for missing in set(names).difference(known):
        raise NotFoundError(f"it has no tensor named {brief(missing)}; it has {brief(known, 200)}")
    return names


def sliced(stored: Stored, index: Any) -> tuple[Part, tuple[Any, ...]]:
    """What to read for a basic index, and the index that turns that into the result."""
    items = list(index) if isinstance(index, tuple) else [index]
    spare = len(stored.shape) - sum(item is not None and item is not ... for item in items)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if spare < 0 or len(ellipses) > 1:
        raise InvalidIndexError(f"{brief(index)} does not index a tensor of shape {stored.shape}")
    start = ellipses[0] if ellipses else len(items)
    items[start : start + 1] = [slice(None)] * spare
    ranges: list[range] = []
    after: list[Any] = []
    for item in items:
        if item is None:
            after.append(None)
            continue
        wanted = _positions(item, stored.shape[len(ranges)])
        rising = wanted[::-1] if wanted.step < 0 else wanted
        ranges.append(range(rising[0], rising[-1] + 1, min(rising.step, rising[-1] + 1)) if rising else range(0))
        after.append(slice(None, None, -1 if wanted.step < 0 else None) if isinstance(item, slice) else 0)
    return Part(stored, tuple(ranges)), tuple(after)


def _positions(item: Any, size: int) -> range:
    try:
        if isinstance(item, slice):
            return range(size)[item]
        if not isinstance(item, bool):
            position = range(size)[operator.index(item)]
            return range(position, position + 1)
    except IndexError:
        raise InvalidIndexError(f"the index {item} is out of range for an axis of size {size}") from None
    except TypeError:
        pass
    raise InvalidIndexError(f"a file is indexed by integers, slices, None and ..., not {brief(item)}")
