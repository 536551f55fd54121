"""`torch.autocast("tensorwire")`, which casts as CUDA's does but widens FFTs, and the ops of a `GradScaler`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tensorwire.torch import backend
from tensorwire.torch.table import ATEN, overload, translates

_KEY = "AutocastPrivateUse1"
_WITHOUT = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
_LOWERED = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear
    lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention _thnn_fused_gru_cell
    _thnn_fused_lstm_cell
"""
_IN_FLOAT32 = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cross_entropy_loss cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log log10 log1p log2 log_softmax.int
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d norm.Scalar
    norm.ScalarOpt_dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int
    reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax.int softplus sum sum.dim_IntList tan
    triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d fft_fft fft_fft2 fft_fftn fft_rfft fft_rfft2 fft_rfftn
"""
_IN_THE_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def _is_eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not torch.float64 and not x.is_cpu


def _widest(args: Any) -> torch.dtype:
    found = {x.dtype for x in pytree.tree_leaves(args) if _is_eligible(x)}
    return found.pop() if len(found) == 1 else torch.float32


def _casting(op: Any, choose: Callable[[Any], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)

    def cast(x: Any) -> Any:
        return list(map(cast, x)) if isinstance(x, list) else x.to(dtype) if _is_eligible(x) else x

    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT):
        return op(*map(cast, args), **kwargs)


_ANY = torch.library.Library("_", "IMPL")
_ANY.fallback(torch.library.fallthrough_kernel, _KEY)
for _names, _choose in (
    (_LOWERED, lambda args: torch.get_autocast_dtype(backend.NAME)),
    (_IN_FLOAT32, lambda args: torch.float32),
    (_IN_THE_WIDEST, _widest),
):
    for _op in filter(None, map(overload, _names.split())):
        ATEN.impl(_op, functools.partial(_casting, _op, _choose), _KEY)


@translates("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(gradients: list[Tensor], found: Tensor, factor: Tensor) -> None:
    for gradient in gradients:
        found.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(factor.reshape(()))


@translates("_amp_update_scale_")
def _update_scale(scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, period: int) -> Tensor:
    failed = found.reshape(()) != 0
    is_due, grown = ~failed & (streak + 1 == period), scale * growth
    scale.copy_(torch.where(failed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    streak.copy_(torch.where(failed | is_due, 0, streak + 1))
    return scale
