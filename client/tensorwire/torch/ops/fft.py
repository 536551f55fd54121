"""Fourier transforms. ATen numbers the scaling: none, by the root of the size, or by the size."""

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit
from tensorwire.torch.storage import read
from tensorwire.torch.table import translates

_FORWARD, _INVERSE = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")


@translates("_fft_c2c")
def _complex(x: Tensor, dim: list[int], scaling: int, forward: bool) -> Value:
    name, norms = ("fftn", _FORWARD) if forward else ("ifftn", _INVERSE)
    return emit(name, read(x), axes=tuple(dim), norm=norms[scaling]) if dim else read(x)


@translates("_fft_r2c")
def _from_real(x: Tensor, dim: list[int], scaling: int, onesided: bool) -> Value:
    if not onesided:
        return _complex(x.to(torch.promote_types(x.dtype, torch.complex64)), dim, scaling, True)
    return emit("rfftn", read(x), axes=tuple(dim), norm=_FORWARD[scaling])


@translates("_fft_c2r")
def _to_real(x: Tensor, dim: list[int], scaling: int, last_size: int) -> Value:
    sizes = (*[x.shape[n] for n in dim[:-1]], last_size)
    return emit("irfftn", read(x), s=sizes, axes=tuple(dim), norm=_INVERSE[scaling])
