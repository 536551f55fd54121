"""Kernels for tensors of several chunks, where the shared ones would not do. They only build graphs."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.cluster import chunks
from tensorwire_server.backends.reference.indexing import key_of
from tensorwire_server.backends.reference.table import Context, Definition, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.binding import bind
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import UnsupportedError
from tensorwire_shared.ops.indexing import Index
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import from_literal

CLUSTER_KERNELS: dict[str, Definition] = {}
REMEDY = 'move its inputs with copy_to("cpu")'


def _slabs(k: Context, shape: Sequence[int]) -> chunks.Chunks:
    return chunks.slabs(shape, k.backend.batch_elements)


def _reshaped(k: Context, x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else chunks.reshape(x, shape, k.backend.batch_elements)


def _broadcast_to(k: Context, x: Array, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    cuts = _slabs(k, shape)
    return da.broadcast_to(chunks.aligned(x, cuts), shape, chunks=cuts)


def _constant(k: Context, shape: tuple[int, ...], value: Any) -> Array:
    cuts = _slabs(k, shape)
    return chunks.assemble(cuts, value.dtype, ((np.full, part, value) for part in chunks.shapes(cuts)))


@kernel("zeros", "ones", "full", table=CLUSTER_KERNELS)
def _full(k: Context, *, shape: tuple[int, ...], dtype: Any, fill_value: Any = None) -> Array:
    if hasattr(fill_value, "shape"):
        return _broadcast_to(k, _reshaped(k, k.cast(fill_value), ()), shape)
    return _constant(k, shape, Scalar(fill_value if k.name == "full" else k.name == "ones", k.dtype).numpy())


@kernel("linspace", table=CLUSTER_KERNELS)
def _linspace(k: Context, *, start: Scalar, stop: Scalar, num: int, endpoint: bool, dtype: Any) -> Array:
    first: Any = start.item() * 1.0
    last, whole = stop.item() * 1.0, k.out.kind in "iu"
    step = (last - first) / (num - endpoint)

    def values(xp: Any, i: int, j: int) -> Array:
        points = xp.arange(i, j) * step + first
        if endpoint and j == num:
            points[-1] = last
        return xp.floor(points) if whole else points

    return k.backend.generate(k.out.shape, k.dtype, values)


def _offsets(k: Context, shape: tuple[int, ...], test: Any, offset: int) -> Array:
    """For each element of a matrix, `test(its column - its row, offset)`."""
    columns, offset = shape[1], max(-shape[0], min(offset, shape[1]))
    return k.backend.generate(
        shape, dtypes.bool_, lambda xp, i, j: test(xp.arange(i, j) % columns - xp.arange(i, j) // columns, offset)
    )


@kernel("eye", table=CLUSTER_KERNELS)
def _eye(context: Context, *, k: int, **attrs: Any) -> Array:
    return context.cast(_offsets(context, context.out.shape, np.equal, k))


@kernel("tril", "triu", table=CLUSTER_KERNELS)
def _triangle(context: Context, x: Array, *, k: int) -> Array:
    keep = _offsets(context, x.shape[-2:], np.less_equal if context.name == "tril" else np.greater_equal, k)
    return da.map_blocks(np.where, chunks.aligned(keep, x.chunks), x, x.dtype.type(0), meta=x._meta)


@kernel("pad", table=CLUSTER_KERNELS)
def _pad(k: Context, x: Array, *, before: tuple[int, ...], value: Scalar, **attrs: Any) -> Array:
    out = _constant(k, k.out.shape, Scalar(value, k.dtype).numpy())
    spans = [range(start, start + size) for start, size in zip(before, x.shape)]
    return chunks.written(out, spans, x) if x.size else out


@kernel("diagonal", table=CLUSTER_KERNELS)
def _diagonal(k: Context, x: Array, *, offset: int) -> Array:
    return da.diagonal(x, offset, -2, -1)


@kernel("reshape", "reshape_like", table=CLUSTER_KERNELS)
def _reshape(k: Context, x: Array, *like: Array, **attrs: Any) -> Array:
    return _reshaped(k, x, k.out.shape)


@kernel("broadcast_to", "broadcast_like", table=CLUSTER_KERNELS)
def _broadcast(k: Context, x: Array, *like: Array, **attrs: Any) -> Array:
    return _broadcast_to(k, x, k.out.shape)


@kernel("sum_like", table=CLUSTER_KERNELS)
def _sum_like(k: Context, x: Array, like: Array) -> Array:
    padded = (1,) * (x.ndim - like.ndim) + like.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return _reshaped(k, x.sum(axis=axes, dtype=k.dtype) if axes else x, like.shape)


@kernel("argmin", "argmax", table=CLUSTER_KERNELS)
def _first_extreme(k: Context, x: Array, *, axis: int | None, keepdims: bool) -> Array:
    """Dask's own breaks a tie by the order of the chunks, where NumPy gives the first position."""
    x, axis = (_reshaped(k, x, (x.size,)), 0) if axis is None else (x, axis % x.ndim)
    extreme = (x.min if k.name == "argmin" else x.max)(axis=axis, keepdims=True)
    positions = da.arange(x.shape[axis], chunks=(x.chunks[axis],))[(...,) + (None,) * (x.ndim - axis - 1)]
    return _reshaped(k, da.where((x == extreme) | (x != x), positions, x.shape[axis]).min(axis=axis), k.out.shape)


def _basic_key(k: Context, x: Array, index: Index, operands: Sequence[Any]) -> tuple[Any, ...]:
    """One integer or slice for each axis, within bounds: Dask misreads a backward slice that starts outside them."""
    key = [entry for entry in key_of(k, x.shape, index, operands) if entry is not None]
    at = key.index(...)
    key[at : at + 1] = [slice(None)] * (x.ndim - len(key) + 1)
    spans = [range(size)[entry] for size, entry in zip(x.shape, key)]
    return tuple(slice(s.start, s.stop if s.stop >= 0 else None, s.step) if isinstance(s, range) else s for s in spans)


@kernel("getitem", table=CLUSTER_KERNELS)
def _getitem(k: Context, x: Array, *operands: Any, index: Index) -> Array:
    return _reshaped(k, x[_basic_key(k, x, index, operands)], k.out.shape)


def _written(k: Context, x: Array, value: Array, index: Index, operands: Sequence[Any], add: bool = False) -> Array:
    shape = np.broadcast_to(False, x.shape)[key_of(k, x.shape, index, operands)].shape
    if not math.prod(shape):
        return x
    key, value = _basic_key(k, x, index, operands), _reshaped(k, value, value.shape[max(0, value.ndim - len(shape)) :])
    key = tuple(entry if isinstance(entry, slice) else slice(entry, entry + 1) for entry in key)
    spans = [range(size)[entry] for size, entry in zip(x.shape, key)]
    value = _reshaped(k, _broadcast_to(k, value, shape), tuple(map(len, spans)))
    return chunks.written(x, spans, x[key] + value if add else value)


def _write_through(k: Context, x: Array, view: Block, write: Any) -> Array:
    """Take the view, write to it, and put each of its steps back in reverse."""
    bound, taken = bind(view, k.inputs[:1], k.out.place), [x]
    steps = [(op, [from_literal(literal) for literal in op.inputs[1:]]) for op in bound.ops]
    for op, operands in steps:
        if op.name not in ("getitem", "reshape", "permute_dims", "set_layout"):
            raise UnsupportedError(f"a write through {op.name} does not run on cluster; {REMEDY}")
        base = taken[-1]
        if op.name == "getitem":
            base = base[_basic_key(k, base, op.call.attrs["index"], operands)]
        elif op.name == "permute_dims":
            base = base.transpose(op.call.attrs["axes"])
        taken.append(_reshaped(k, base, bound.specs[op.outputs[0]].shape))
    value = write(taken.pop())
    for (op, operands), base in zip(steps[::-1], taken[::-1]):
        if op.name == "getitem":
            value = _written(k, base, value, op.call.attrs["index"], operands)
        elif op.name == "permute_dims":
            value = value.transpose(np.argsort(op.call.attrs["axes"]).tolist())
        value = _reshaped(k, value, base.shape)
    return value


@kernel("setitem", "scatter_add", table=CLUSTER_KERNELS)
def _setitem(k: Context, x: Array, value: Any, *operands: Any, index: Index, view: Block | None = None) -> Array:
    if not hasattr(value, "shape"):
        value = _constant(k, (), Scalar(value, x.dtype).numpy())
    value = k.cast(value.real if k.out.kind not in "bc" and value.dtype.kind == "c" else value, x.dtype)

    def write(target: Array) -> Array:
        return _written(k, target, value, index, operands, add=k.name == "scatter_add")

    return write(x) if view is None else _write_through(k, x, view, write) if value.size else x


@kernel("matmul", table=CLUSTER_KERNELS)
def _matmul(k: Context, x1: Array, x2: Array) -> Array:
    if not x1.size:
        return _constant(k, k.out.shape, k.dtype.type(0))
    x1, x2 = k.cast(x1[None] if x1.ndim == 1 else x1), k.cast(x2[:, None] if x2.ndim == 1 else x2)
    batch = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    widest = [max(map(max, pair)) for pair in zip(*(((1,),) * (len(batch) + 2 - x.ndim) + x.chunks for x in (x1, x2)))]
    if math.prod(widest[:-2]) * max(x1.chunks[-2]) * max(x2.chunks[-1]) > 2 * k.backend.batch_elements:
        # Thin operands can have a product that is far larger than they are.
        side = math.isqrt(k.backend.batch_elements)
        rows = chunks.cut(x1.shape[-2], min(side, max(x1.chunks[-2])))
        columns = chunks.cut(x2.shape[-1], min(side, max(x2.chunks[-1])))
        stack = chunks.slabs(batch, k.backend.batch_elements // (rows[0] * columns[0]))
        x1, x2 = chunks.aligned(x1, (*stack, rows, x1.chunks[-1])), chunks.aligned(x2, (*stack, x2.chunks[-2], columns))
    return _reshaped(k, da.matmul(x1, x2), k.out.shape)


@kernel("linear", table=CLUSTER_KERNELS)
def _linear(k: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = _matmul(k, x, weight.T)
    return product if bias is None else product + k.cast(bias)


def _tall(k: Context, x: Array) -> Array:
    """Cut into chunks of whole rows, each at least twice as tall as wide: else Dask stacks every R in one task."""
    rows, columns = x.shape
    count = max(1, min(-(-x.size // k.backend.batch_elements), rows // (2 * columns)))
    return k.cast(x, dtypes.inexact(x.dtype)).rechunk((chunks.cut(rows, -(-rows // count)), (columns,)))


@kernel("qr", table=CLUSTER_KERNELS)
def _qr(k: Context, x: Array, *, mode: str) -> Any:
    return da.linalg.tsqr(_tall(k, x))


@kernel("svd", "svdvals", table=CLUSTER_KERNELS)
def _svd(k: Context, x: Array, **attrs: Any) -> Any:
    wide = x.shape[0] < x.shape[1]
    u, s, vh = da.linalg.tsqr(_tall(k, x.T if wide else x), compute_svd=True)
    return s if k.name == "svdvals" else (vh.T, s, u.T) if wide else (u, s, vh)


@kernel("solve", table=CLUSTER_KERNELS)
def _solve(k: Context, x1: Array, x2: Array) -> Array:
    """A small system with many right-hand sides, as in the gradient of qr."""
    x2 = k.cast(x2).rechunk((-1, chunks.cut(x2.shape[1], k.backend.batch_elements // len(x2))))
    return da.blockwise(np.linalg.solve, "ij", k.cast(x1).rechunk(-1), "ik", x2, "ij", concatenate=True, meta=x2._meta)
