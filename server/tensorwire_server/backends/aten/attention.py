"""Attention, by ATen's fused kernels alone: its general function may fall back to laying the weights out.

They take (batch, heads, length, depth) with one depth, so operands are broadcast, flattened and padded to that, all in
linear memory. Dropout, whose numbers are ours, and a mask's gradient are left to the reference kernels.
"""

import math
from typing import Any, NamedTuple

from tensorwire_server.backends.aten import fused_attention
from tensorwire_server.backends.aten.fused_attention import Operands
from tensorwire_server.backends.aten.table import Case, Context, Tensor, itemsize, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.ops.attention import mask_among
from tensorwire_shared.specs import Shape, Spec

_ALIGNMENT = 8  # in elements, of a row on a GPU
_LARGE_CACHE = 1 << 22  # up to this many elements of keys, NumPy is as fast for one query
_MOST_MATRICES = (1 << 16) - 1  # a CUDA grid's second and third sizes
_AT_ONCE = 1 << 18  # scores
_LOWEST = -(2.0**127)  # a GPU's kernel multiplies a score by log2(e), which would take a lower one to -inf


class _Form(NamedTuple):
    batch: Shape  # the result's axes before the heads
    heads: int
    key_heads: int
    rows: int
    columns: int
    depth: int
    mask: Spec | None

    def lifted(self, shape: Shape) -> Shape:
        return (1,) * (len(self.batch) + 3 - len(shape)) + tuple(shape)


def _form(case: Case) -> _Form:
    backward = case.name == "attention_backward"
    query, key, value, *rest = case.inputs[3 if backward else 0 :]
    *batch, heads = (case.inputs[0] if backward else case.out).shape[:-2] or (1,)
    key_heads = max(spec.shape[-3] if spec.ndim > 2 else 1 for spec in (key, value))
    depth = max(key.shape[-1], value.shape[-1])
    depth += -depth % _ALIGNMENT if case.on_gpu else 0
    return _Form(tuple(batch), heads, key_heads, query.shape[-2], key.shape[-2], depth, mask_among(rest))


def _accepts(case: Case) -> bool:
    form, attrs = _form(case), case.attrs
    # The kernels scale a score after they have hidden it, and -inf must stay what it is.
    if attrs["dropout_p"] or any(attrs.get("gradients", ())[3:]) or not 1e-30 < attrs["scale"] < 1e30:
        return False
    if not case.on_gpu:
        return form.rows > 1 or math.prod(form.batch) * form.heads * form.columns * form.depth > _LARGE_CACHE
    if form.mask and (form.mask.shape[-1:] != (form.columns,) or form.mask.dtype not in (dtypes.bool_, case.out.dtype)):
        return False
    if form.mask and form.mask.kind == "f" and case.name == "attention_backward":
        return False  # finding the rows that need `_renormalised` would be a wait
    return case.out.dtype != dtypes.float64 and max(math.prod(form.batch), form.heads) <= _MOST_MATRICES


def _workspace(case: Case) -> int:
    form, backward = _form(case), case.name == "attention_backward"
    batch, size = math.prod(form.batch), itemsize(case)
    queries = batch * form.heads * form.rows * (form.depth + 1)
    keys = batch * (form.heads if case.on_gpu else form.key_heads) * form.columns * form.depth
    total = (6 * queries + 4 * keys if backward else 2 * queries + 2 * keys) * size
    if form.mask:
        *outer, heads, rows, columns = form.lifted(form.mask.shape)
        total += (batch if math.prod(outer) > 1 else 1) * heads * rows * (columns + _ALIGNMENT) * (2 * size + 1)
    if form.mask and form.mask.kind == "f" and backward:
        total += 3 * size * max(_AT_ONCE, form.columns)
    return int(total + (4 * queries if case.on_gpu else fused_attention.cpu_scratch(form.rows, form.columns) * size))


def _flat(k: Context, form: _Form, x: Tensor, heads: int) -> Tensor:
    """(batch, heads, length, depth), with rows that are dense and, on a GPU, aligned."""
    x = k.cast(x)
    if x.shape[-1] != form.depth:
        x = k.torch.nn.functional.pad(x, (0, form.depth - x.shape[-1]))
    if x.ndim != 4 or x.shape[:2] != (*form.batch, heads):
        x = x.expand(*form.batch, heads, -1, -1).reshape(-1, heads, *x.shape[-2:])
    strides = x.stride()
    is_usable = strides[3] == 1 and strides[2] >= form.depth and all(strides)
    if k.on_gpu:
        is_usable = is_usable and not x.data_ptr() % 16 and not any(step % _ALIGNMENT for step in strides[:3])
    return x if is_usable else x.new_empty(x.shape).copy_(x)


def _bias(k: Context, form: _Form, mask: Tensor) -> Tensor:
    """The mask as what is added to the scores, with four axes, of which those that it lacks stay at size 1."""
    mask = mask.reshape(form.lifted(mask.shape))
    if mask.shape[:-3].numel() > 1:
        mask = mask.expand(*form.batch, -1, -1, -1)
    mask, columns = mask.reshape(-1, *mask.shape[-3:]), mask.shape[-1]
    spare = -columns % _ALIGNMENT if k.on_gpu else 0
    if mask.dtype is k.dtype and mask.is_contiguous() and not k.on_gpu:
        return mask
    bias = mask.new_empty((*mask.shape[:3], columns + spare), dtype=k.dtype)[..., :columns]
    if mask.dtype is k.torch.bool:
        return bias.fill_(-math.inf).masked_fill_(mask, 0)
    if k.on_gpu and k.torch.finfo(k.dtype).min < _LOWEST:
        return bias.copy_(mask).clamp_(min=_LOWEST).masked_fill_(mask.isneginf(), -math.inf)
    return bias.copy_(mask)


def _operands(k: Context, form: _Form, query: Tensor, key: Tensor, value: Tensor, mask: Tensor = None) -> Operands:
    return Operands(
        _flat(k, form, query, form.heads),
        _flat(k, form, key, form.key_heads),
        _flat(k, form, value, form.key_heads),
        None if mask is None else _bias(k, form, mask),
        k.attrs["is_causal"],
        k.attrs["scale"],
    )


@kernel("attention", accepts=_accepts, workspace=_workspace)
def _attention(k: Context, *inputs: Tensor, return_logsumexp: bool, **attrs: Any) -> Any:
    form = _form(k)
    out, logsumexp = fused_attention.forward(k, _operands(k, form, *inputs), return_logsumexp)
    out = out[..., : k.out.shape[-1]].reshape(k.out.shape)
    return (out, logsumexp.reshape(k.out.shape[:-1])) if return_logsumexp else out


def _renormalised(k: Context, g: Tensor, logsumexp: Tensor, operands: Operands) -> Tensor:
    """`g`, with each row divided by what the weights that its logsumexp gives add up to.

    Where a mask adds something like -1e9 to a whole row, the logarithm of the sum is lost in rounding. The backward
    kernel then takes each weight to be 1, and every term that it computes for the row is too large by one factor.
    """
    query, key, _, bias, is_causal, scale = operands
    assert bias is not None
    coarse = logsumexp.abs() > 2**-9 / k.torch.finfo(k.dtype).eps
    if not coarse.any():
        return g
    g, bias = g.clone(), bias.expand(*query.shape[:3], key.shape[2])
    columns, sharing = k.torch.arange(key.shape[2]), query.shape[1] // key.shape[1]
    for n, head in coarse.any(2).nonzero().tolist():
        for rows in coarse[n, head].nonzero()[:, 0].split(max(1, _AT_ONCE // len(columns))):
            scores = (query[n, head, rows] @ key[n, head // sharing].T).mul_(scale).add_(bias[n, head, rows])
            if is_causal:
                scores.masked_fill_(columns > rows[:, None], -math.inf)
            g[n, head, rows] /= scores.sub_(logsumexp[n, head, rows, None]).exp_().sum(1, keepdim=True)
    return g


@kernel("attention_backward", accepts=_accepts, workspace=_workspace)
def _attention_backward(
    k: Context, g: Tensor, out: Tensor, logsumexp: Tensor, *inputs: Tensor, gradients: tuple[bool, ...], **attrs: Any
) -> Any:
    form = _form(k)
    operands, g, out = _operands(k, form, *inputs), _flat(k, form, g, form.heads), _flat(k, form, out, form.heads)
    logsumexp = logsumexp.reshape(g.shape[:3]).to(k.torch.float32 if k.on_gpu else k.dtype)
    if form.mask and form.mask.kind == "f":
        g = _renormalised(k, g, logsumexp, operands)
    results = []
    for found, x, is_wanted in zip(fused_attention.backward(k, operands, g, out, logsumexp), inputs, gradients):
        if is_wanted:
            found = found[..., : x.shape[-1]].reshape(*form.batch, *found.shape[1:3], x.shape[-1])
            results.append(found.sum_to_size(form.lifted(x.shape)).reshape(x.shape))
    return results if len(results) > 1 else results[0]
