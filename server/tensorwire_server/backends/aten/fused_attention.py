"""Calling ATen's fused attention kernels, of which a CPU has one and a GPU has three."""

import math
from typing import Any, NamedTuple

from tensorwire_server.backends import machine
from tensorwire_server.backends.aten.table import Context, Tensor

_FLASH, _EFFICIENT, _CUDNN = 1, 2, 3  # as torch.nn.attention.SDPBackend numbers them
_VECTOR = 16  # the most scores that the CPU's kernel takes at a time


class Operands(NamedTuple):
    """Each tensor is (batch, heads, length, depth). The key and value may have fewer heads than the query."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float


def cpu_scratch(rows: int, columns: int) -> int:
    """In elements: each thread keeps two tiles of scores."""
    return 2 * min(rows, 256) * min(columns, 512) * machine.cpu_count()


def _choice(k: Context, operands: Operands, for_gradients: bool) -> int:
    """What PyTorch itself would run on this card. The efficient kernel takes whatever the other two do not."""
    query, key, value, bias, is_causal, scale = operands
    if bias is not None:  # only it gives zeros for a row with nothing to see
        return _EFFICIENT
    tensors = [x.detach().requires_grad_() if for_gradients else x for x in (query, key, value)]
    shared = key.shape[1] != query.shape[1]
    found = k.torch._fused_sdp_choice(*tensors, None, 0.0, is_causal, scale=scale, enable_gqa=shared)
    return found if found in (_FLASH, _CUDNN) else _EFFICIENT


def _for_efficient(k: Context, operands: Operands) -> list[Any]:
    """It shares no heads and broadcasts no bias, and before Ampere it has no bfloat16."""
    query, key, value, bias, _, _ = operands
    if query.dtype is k.torch.bfloat16 and k.torch.cuda.get_device_capability(query.device) < (8, 0):
        query, key, value = query.float(), key.float(), value.float()
        if bias is not None:
            bias = query.new_empty((*bias.shape[:3], bias.stride(2)))[..., : bias.shape[3]].copy_(bias)
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.unsqueeze(2).expand(-1, -1, sharing, -1, -1).flatten(1, 2).contiguous() for x in (key, value))
    return [query, key, value, None if bias is None else bias.expand(*query.shape[:3], key.shape[2])]


def _heads_inside(x: Tensor) -> Tensor:
    """Stored as (batch, length, heads, depth), which is how the kernels make their results."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _restore_nans(out: Tensor, operands: Operands) -> None:
    """With no mask and less than a vector of keys, the CPU's kernel takes a row of NaNs for one with nothing to see."""
    query, key, _, bias, is_causal, _ = operands
    seen = min(query.shape[2], key.shape[2]) if is_causal else key.shape[2]
    if bias is not None or seen >= _VECTOR or math.isfinite(query.sum() + key[:, :, :seen].sum()):
        return
    scores = query @ key[:, :, :seen].repeat_interleave(query.shape[1] // key.shape[1], 1).mT
    out.masked_fill_((scores.tril() if is_causal else scores).isnan().any(3, keepdim=True), math.nan)


def forward(k: Context, operands: Operands, with_logsumexp: bool) -> tuple[Tensor, Tensor]:
    aten, (query, key, value, bias, is_causal, scale) = k.torch.ops.aten, operands
    if not k.on_gpu:
        on_cpu = aten._scaled_dot_product_flash_attention_for_cpu.default
        out, logsumexp = on_cpu(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
        _restore_nans(out, operands)
        return out, logsumexp
    choice = _choice(k, operands, for_gradients=False)
    if choice == _FLASH:
        found = aten._scaled_dot_product_flash_attention.default(query, key, value, 0.0, is_causal, scale=scale)
    elif choice == _CUDNN:
        cudnn = aten._scaled_dot_product_cudnn_attention.default
        found = cudnn(query, key, value, None, with_logsumexp, 0.0, is_causal, scale=scale)
    else:
        efficient = aten._scaled_dot_product_efficient_attention.default
        found = efficient(*_for_efficient(k, operands), with_logsumexp, 0.0, is_causal, scale=scale)
    return found[0], found[1][:, :, : query.shape[2]] if with_logsumexp else None


def backward(k: Context, operands: Operands, g: Tensor, out: Tensor, logsumexp: Tensor) -> Any:
    """The gradients of the query, key and value."""
    torch, aten, (query, key, value, bias, is_causal, scale) = k.torch, k.torch.ops.aten, operands
    if not k.on_gpu:
        on_cpu = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return on_cpu(g, query, key, value, out, logsumexp, 0.0, is_causal, attn_mask=bias, scale=scale)
    choice, rows, columns = _choice(k, operands, for_gradients=True), query.shape[2], key.shape[2]
    seed = query.new_empty(2, dtype=torch.uint64 if choice == _FLASH else torch.int64)  # read only for dropout
    if choice == _FLASH:
        flash, saved = aten._scaled_dot_product_flash_attention_backward.default, (out, logsumexp.contiguous())
        return flash(
            g, query, key, value, *saved, None, None, rows, columns, 0.0, is_causal, seed, seed[0], scale=scale
        )
    if choice == _CUDNN:
        cudnn = aten._scaled_dot_product_cudnn_attention_backward.default
        kept = out, logsumexp.contiguous().unsqueeze(3), seed[0], seed[1]
        return cudnn(g, query, key, value, *kept, None, None, None, rows, columns, 0.0, is_causal, scale=scale)
    tensors = _for_efficient(k, operands)
    g, out = g.to(tensors[0].dtype), _heads_inside(out.to(tensors[0].dtype))
    padded = logsumexp.new_full((*g.shape[:2], rows + -rows % 32), math.inf)  # as its forward kernel leaves it
    padded[..., :rows] = logsumexp
    efficient, wanted = aten._scaled_dot_product_efficient_attention_backward.default, (True, True, True, False)
    g_query, *others, _ = efficient(g, *tensors, out, padded, seed[0], seed[1], 0.0, wanted, is_causal, scale=scale)
    if key.shape[1] != query.shape[1]:
        others = [x.unflatten(1, (key.shape[1], -1)).sum(2) for x in others]
    return g_query, *others
