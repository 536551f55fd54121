"""Attention as one op each way. A device written in Python has no say in PyTorch's own choice of a fused kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch import backend
from tensorwire.torch.emitting import emit_all
from tensorwire.torch.keys import next_key, packed, unpacked
from tensorwire.torch.layouts import like_first, order_in_memory
from tensorwire.torch.ops.linalg import check_dtypes
from tensorwire.torch.promotion import working
from tensorwire.torch.storage import cast, laid_out, read, wrap
from tensorwire.torch.table import ATEN, OWN, is_transformed

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? mask"
_OPTIONS = "float dropout_p, bool is_causal, float scale, bool enable_gqa"
_NAMES = "dropout_p", "is_causal", "scale", "enable_gqa"
OWN.define(f"attention({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)")
OWN.define(
    f"attention_with_dropout({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",  # the last is its random key
    tags=[torch.Tag.nondeterministic_seeded],
)
OWN.define(
    f"attention_backward(bool[] wanted, Tensor g, Tensor out, Tensor lse, {_INPUTS}, Tensor? seed, {_OPTIONS})"
    " -> Tensor[]"
)


def _issue(name: str, tensors: Any, seed: Any, options: Any, **attrs: Any) -> list[Value]:
    return emit_all(name, *[read(x) for x in tensors if x is not None], *seed, **dict(zip(_NAMES, options)), **attrs)


def _sets_layout(query: Tensor) -> bool:
    """Whether PyTorch's fused kernels would take it, whose result lies as the query does."""
    return query.ndim == 4 and query.stride(-1) == 1


def _attention(*args: Any, seed: Any = (), for_gradients: bool = True) -> tuple[Tensor, ...]:
    out, *logsumexp = _issue("attention", args[:4], seed, args[4:], return_logsumexp=for_gradients)
    order = like_first(out.spec.shape, args) if _sets_layout(args[0]) else None
    return laid_out(out, order), *map(wrap, logsumexp)


def _is_unobserved(*tensors: Any) -> bool:
    """Whether neither autograd, a tracer nor a subclass needs to see the op."""
    if torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack():
        return False
    return all(x is None or type(x) is Tensor for x in tensors)


def _with_dropout(*args: Any) -> tuple[Tensor, ...]:
    seed = next_key()
    return *_attention(*args, seed=seed), packed(seed)


def _attention_backward(wanted: list[bool], *args: Any) -> list[Tensor]:
    seed = () if args[7] is None else unpacked(args[7])
    found = _issue("attention_backward", args[:7], seed, args[8:], gradients=tuple(wanted))
    return [wrap(cast(g, x.dtype)) for g, x in zip(found, _chosen(args[3:7], wanted))]


def _chosen(tensors: Any, wanted: Any) -> list[Tensor]:
    return [x for x, is_wanted in zip(tensors, wanted) if is_wanted]


def _shapes(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    others = [(*x.shape[:-3], 1) if rest[-1] else x.shape[:-2] for x in (key, value)]
    rows = *torch.broadcast_shapes(query.shape[:-2], *others), query.shape[-2]
    out = query.new_empty((*rows, value.shape[-1]))
    if out.ndim == 4 and _sets_layout(query):
        order = order_in_memory(torch.empty_like(query).stride())
        out = torch.empty_permuted(out.shape, order, dtype=out.dtype, device=out.device)
    return out, query.new_empty(rows, dtype=working(query.dtype))


def _shapes_with_dropout(*args: Any) -> tuple[Tensor, ...]:
    return *_shapes(*args), torch.empty(2, dtype=torch.int64, device="cpu")


def _gradient_shapes(wanted: list[bool], *args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _chosen(args[3:7], wanted)]


def _in_parts(query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, is_causal: bool, **options: Any) -> Any:
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    return torch._scaled_dot_product_attention_math(query, key, value, mask, p, is_causal, **options)[0]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output[:2], *inputs[:4], *output[2:] or [None])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, g: Tensor | None, *unused: None) -> Any:
    (out, logsumexp, *inputs, seed), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
    dropout_p, is_causal, scale, enable_gqa = ctx.options
    if g is None:
        return (None,) * len(ctx.needs_input_grad)
    is_recorded = torch.is_grad_enabled()
    if not (is_recorded or is_transformed() or torch._C._functorch.is_legacy_batchedtensor(g)):
        found = torch.ops.tensorwire.attention_backward(wanted, g, out, logsumexp, *inputs, seed, *ctx.options)
    elif dropout_p:
        raise NotImplementedError(
            "attention with dropout has no second derivative, and no batched one, on the tensorwire device"
        )
    else:
        with torch.enable_grad():
            inputs = [x if x is None else x.view_as(x) for x in inputs]  # or one would count the paths through another
            again = _in_parts(*inputs, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)  # type: ignore[call-arg]
        found = torch.autograd.grad(again, _chosen(inputs, wanted), g, create_graph=is_recorded)
    each = iter(found)
    return *[next(each) if is_wanted else None for is_wanted in wanted], *[None] * len(ctx.options)


OWN.impl("attention", _attention, backend.KEY)
OWN.impl("attention", _shapes, "Meta")
OWN.impl("attention_with_dropout", _with_dropout, backend.KEY)
OWN.impl("attention_backward", _attention_backward, backend.KEY)
torch.library.register_fake("tensorwire::attention_with_dropout", _shapes_with_dropout, lib=OWN)
torch.library.register_fake("tensorwire::attention_backward", _gradient_shapes, lib=OWN)
for _name in "attention", "attention_with_dropout":
    torch.library.register_autograd(f"tensorwire::{_name}", _gradients, setup_context=_keep, lib=OWN)


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    check_dtypes(query, key, value)
    is_empty = 0 in (query.numel(), key.numel(), value.numel())
    if is_empty or is_transformed():
        return _in_parts(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    args = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if not dropout_p and _is_unobserved(*args[:4]):
        return _attention(*args, for_gradients=False)[0]
    whole = torch.ops.tensorwire.attention_with_dropout if dropout_p else torch.ops.tensorwire.attention
    return whole(*args)[0]


for _key in backend.KEY, f"Autograd{backend.KEY}":
    ATEN.impl("scaled_dot_product_attention", _scaled_dot_product_attention, _key)
