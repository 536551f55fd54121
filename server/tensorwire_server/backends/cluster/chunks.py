"""How tensors are cut into chunks, and arrays made from a task for each chunk.

A new tensor is cut into slabs, which follow each other in C order: whole rows where a row fits a chunk. That lets
transfers stream and random numbers match the other places', and it is the cut that tall-skinny algorithms need.
"""

import bisect
import itertools
import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from tensorwire_server.backends.base import Array
from tensorwire_shared.dtypes import DType

Key = tuple[Any, ...]  # an array's name, and a chunk's index
Chunks = tuple[tuple[int, ...], ...]  # for each axis, the lengths that it is cut into


def cut(size: int, step: int) -> tuple[int, ...]:
    """Lengths of at most `step`, as even as can be."""
    count = max(1, -(-size // step))
    return tuple(size // count + (n < size % count) for n in range(count))


def slabs(shape: Sequence[int], elements: int) -> Chunks:
    if not math.prod(shape):
        return tuple((size,) for size in shape)
    return tuple(cut(size, max(1, elements // math.prod(shape[n + 1 :]))) for n, size in enumerate(shape))


def shapes(chunks: Chunks) -> Iterator[tuple[int, ...]]:
    return itertools.product(*chunks)


def largest(chunks: Chunks) -> int:
    return math.prod(map(max, chunks))


def references(x: Array) -> list[Any]:
    return [TaskRef((x.name, *index)) for index in np.ndindex(x.numblocks)]


def new_keys(chunks: Chunks) -> list[Key]:
    """For the chunks of a new array, in C order."""
    name = f"tensorwire-{uuid.uuid4().hex}"
    return [(name, *index) for index in np.ndindex(*map(len, chunks))]


def assemble(chunks: Chunks, dtype: DType, tasks: Iterable[tuple[Any, ...]], sources: Sequence[Array] = ()) -> Array:
    """An array whose chunks, in C order, are the results of `tasks`: each a function and its arguments."""
    keys = new_keys(chunks)
    layer = {key: Task(key, *task) for key, task in zip(keys, tasks, strict=True)}
    graph = HighLevelGraph.from_collections(keys[0][0], layer, dependencies=sources)
    return da.Array(graph, keys[0][0], chunks, meta=np.empty((0,) * len(chunks), dtype))


def from_futures(chunks: Chunks, dtype: DType, futures: Sequence[Any]) -> Array:
    """The futures have `new_keys`. A second key for a chunk would make its worker count it twice, and spill it."""
    layer = {future.key: future for future in futures}
    return da.Array(layer, futures[0].key[0], chunks, meta=np.empty((0,) * len(chunks), dtype))


def reshape(x: Array, shape: tuple[int, ...], elements: int) -> Array:
    """Through a flat array, since Dask's own reshape only merges or splits whole axes."""
    if [size for size in x.shape if size != 1] == [size for size in shape if size != 1]:
        kept = iter([lengths for lengths in x.chunks if lengths != (1,)])
        chunks = tuple((1,) if size == 1 else next(kept) for size in shape)
    else:
        x, chunks = x.rechunk(slabs(x.shape, elements)), slabs(shape, elements)
        lengths = tuple(map(math.prod, shapes(x.chunks)))
        x = assemble((lengths,), x.dtype, ((np.ravel, chunk) for chunk in references(x)), [x])
        x = x.rechunk((tuple(map(math.prod, shapes(chunks))),))
    return assemble(chunks, x.dtype, zip(itertools.repeat(np.reshape), references(x), shapes(chunks)), [x])


def written(x: Array, spans: Sequence[range], value: Array) -> Array:
    """`x` with `value`, which has an axis for each of `spans`, at those positions.

    Dask's own assignment reverses the wrong axis after an integer, and hides the value's history in one layer.
    """
    if any(span.step < 0 for span in spans):
        value = value[tuple(slice(None, None, 1 if span.step > 0 else -1) for span in spans)]
    parts = [list(_within(span if span.step > 0 else span[::-1], lengths)) for span, lengths in zip(spans, x.chunks)]
    value = value.rechunk(tuple(tuple(len(part) for part in axis if part) for axis in parts))
    values = iter(references(value))
    tasks = (
        (_overwritten, chunk, where, next(values)) if all(where) else (np.asarray, chunk)
        for chunk, where in zip(references(x), itertools.product(*parts))
    )
    return assemble(x.chunks, x.dtype, tasks, [x, value])


def _within(span: range, lengths: Sequence[int]) -> Iterator[range]:
    """For each chunk of an axis, the positions in it that a forward span covers."""
    for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
        part = span[bisect.bisect_left(span, start) : bisect.bisect_left(span, stop)]
        yield range(part.start - start, part.stop - start, part.step)


def _overwritten(chunk: Array, where: Sequence[range], value: Array) -> Array:
    chunk = np.array(chunk)
    chunk[tuple(slice(span.start, span.stop, span.step) for span in where)] = value
    return chunk


def tidy(x: Array, elements: int) -> Array:
    """`x`, cut afresh if its chunks are too large for a worker or too many for the scheduler, or any is empty."""
    few = math.prod(x.numblocks) <= (1 if x.size <= elements else 16 * x.size // elements)
    even = few and largest(x.chunks) <= 2 * elements and all(map(all, x.chunks))
    return x if even else x.rechunk(slabs(x.shape, elements))


def aligned(x: Array, chunks: Chunks) -> Array:
    """`x` cut to match an array with `chunks` that it broadcasts to."""
    own = chunks[len(chunks) - x.ndim :]
    return x.rechunk(tuple((1,) if size == 1 else lengths for size, lengths in zip(x.shape, own))) if x.ndim else x
