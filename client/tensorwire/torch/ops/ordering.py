"""Sorting, searching, counting and sets."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit, emit_all, reshape
from tensorwire.torch.ops.reductions import lifted
from tensorwire.torch.promotion import as_value, result_type
from tensorwire.torch.storage import cast, read, wrap
from tensorwire.torch.table import translates


@translates("sort.stable", hot=True)
def _sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    value = lifted(x)
    order = emit("argsort", value, axis=dim, descending=descending)
    return reshape(emit("take_along_axis", value, order, axis=dim), x.shape), reshape(order, x.shape)


@translates("topk", hot=True)
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    found = emit_all("top_k", lifted(x), k=k, axis=dim, largest=largest)
    return found if x.ndim else [reshape(each, ()) for each in found]


def _picked(x: Tensor, dim: int, keepdim: bool, order: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    indices = order.gather(dim, rank)
    values = x.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim).clone(), indices.squeeze(dim).clone())


@translates("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not 1 <= k <= (x.size(dim) if x.ndim else 1):
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    order = x.argsort(dim=dim, stable=True)
    return _picked(x, dim, keepdim, order, torch.full_like(order.sum(dim, keepdim=True), k - 1))


def _median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two in the middle. NaNs sort last."""
    numbers, length = (x == x).sum(dim, keepdim=True), x.size(dim) if x.ndim else 1
    middle = (numbers - 1).clamp(min=0) // 2
    rank = middle if skips_nan else torch.where(numbers < length, numbers, middle)
    return _picked(x, dim, keepdim, x.argsort(dim=dim, stable=True), rank)


def _whole_median(skips_nan: bool, x: Tensor) -> Tensor:
    return _median(skips_nan, x.flatten(), 0)[0] if x.numel() else x.new_full((), torch.nan)


for _name in "median", "nanmedian":
    translates(f"{_name}.dim")(functools.partial(_median, _name == "nanmedian"))
    translates(_name)(functools.partial(_whole_median, _name == "nanmedian"))


@translates("mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, where it last stands."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values, order = x.sort(dim=dim, stable=True)
    rank = torch.ones_like(order).cumsum(dim)
    run_start = torch.where(values != values.roll(1, dim), rank, 1).cummax(dim).values
    return _picked(x, dim, keepdim, order, (rank - run_start).argmax(dim, keepdim=True))


@translates("nonzero")
def _nonzero(x: Tensor) -> Value:
    found = emit("stack", *emit_all("nonzero", lifted(x)), axis=1)
    return found if x.ndim else emit("getitem", found, index=((None, None, None), (0, 0, None)))


@translates("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    is_set = (x != 0).flatten()
    found = x.new_full((size + 1, x.ndim), fill_value, dtype=torch.int64)
    if x.ndim and x.numel():
        where = torch.stack(torch.unravel_index(torch.arange(x.numel(), device=x.device), x.shape), 1)
        found[torch.where(is_set, is_set.cumsum(0) - 1, size).clamp(max=size)] = where
    return found[:size].clone()


@translates("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    edges: Tensor, x: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Value:
    dtype, right = result_type(edges, x), right or side == "right"
    edges, value = edges if sorter is None else edges.gather(-1, sorter), as_value(x, dtype, edges)
    if edges.ndim == 1:
        found = emit("searchsorted", cast(read(edges), dtype), value, side="right" if right else "left")
    else:
        first, second = edges.unsqueeze(-2), wrap(value).unsqueeze(-1)
        found = read((~(first > second) if right else ~(first >= second)).sum(-1))
    return cast(found, torch.int32 if out_int32 else torch.int64)


@translates("bucketize.Tensor bucketize.Scalar")
def _bucketize(x: Any, edges: Tensor, **options: Any) -> Value:
    if edges.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({edges.ndim})")
    return _searchsorted(edges, x, **options)


@translates("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def _isin(x: Any, among: Any, *, assume_unique: bool = False, invert: bool = False) -> Value:
    dtype, near = result_type(x, among), x if isinstance(x, Tensor) else among
    return emit("isin", as_value(x, dtype, near), as_value(among, dtype, near), invert=invert)


@translates("_unique2")
def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    values, _, inverse, counts = emit_all("unique_all", read(x))
    nothing = x.new_empty(0, dtype=torch.int64)
    return values, inverse if return_inverse else nothing, counts if return_counts else nothing.clone()


translates("_unique")(lambda x, sorted=True, return_inverse=False: _unique(x, sorted, return_inverse)[:2])


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, each row's run, and the runs' lengths."""
    differs = (rows[1:] != rows[:-1]).unsqueeze(-1).flatten(1).any(1)
    is_first = torch.cat([differs.new_ones(min(1, len(rows))), differs])
    starts = is_first.nonzero()[:, 0]
    return rows[starts], is_first.cumsum(0) - 1, torch.cat([starts, starts.new_full((1,), len(rows))]).diff()


@translates("unique_consecutive")
def _consecutive(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None) -> Any:
    values, inverse, counts = _runs(x.flatten() if dim is None else x.movedim(dim, 0))
    return (values, inverse.reshape(x.shape), counts) if dim is None else (values.movedim(0, dim), inverse, counts)


@translates("unique_dim")
def _unique_slices(x: Tensor, dim: int, *options: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows, order = x.movedim(dim, 0), torch.arange(x.size(dim), device=x.device)
    for column in reversed(rows.unsqueeze(-1).flatten(1).unbind(1)):
        order = order[column[order].argsort(stable=True)]
    values, inverse, counts = _runs(rows[order])
    return values.movedim(0, dim), inverse.scatter(0, order, inverse), counts


@translates("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.ndim != 1 or x.is_floating_point():
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(minlength, int(x.max()) + 1 if len(x) else 0)).scatter_add(0, x.long(), weights)


@translates("histc")
def _histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    low, high = x.aminmax() if min == max and x.numel() else (x.new_full((), min), x.new_full((), max))
    low, high, x = low - (low == high).int(), high + (low == high).int(), x.flatten()
    is_inside = (x >= low) & (x <= high)
    found = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins, dtype=torch.int64).scatter_add(0, found, is_inside.long()).to(x.dtype)
