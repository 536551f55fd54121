"""The whole ops of neural networks and their gradient ops, on NumPy arrays, by local PyTorch and its autograd."""

import functools

import numpy as np


def by_torch(fn):
    """`fn` gets the module first. It is imported on first use, since most users of the cases never call them."""

    @functools.wraps(fn)
    def on_arrays(*arrays, **attrs):
        import torch

        found = fn(torch, *(torch.from_numpy(np.array(x)) for x in arrays), **attrs)
        results = tuple(x.detach().resolve_conj().numpy() for x in (found if isinstance(found, tuple) else [found]))
        return results if len(results) > 1 else results[0]

    return on_arrays


def pulled_back(torch, fn, g, inputs, gradients=(True,)):
    wanted = [x.requires_grad_() for x, is_wanted in zip(inputs, gradients) if is_wanted]
    return torch.autograd.grad(fn(*inputs), wanted, g, materialize_grads=True)


def in_layout(fn, x, layout):
    return fn(x) if layout == "NCHW" else fn(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _convolution(torch, x, weight, bias=None, *, transposed, output_padding, layout, **attrs):
    fn = getattr(torch.nn.functional, f"conv{'_transpose' if transposed else ''}{x.ndim - 2}d")
    attrs |= {"output_padding": output_padding} if transposed else {}
    return in_layout(lambda x: fn(x, weight, bias, **attrs), x, layout)


@by_torch
def convolution_backward(torch, g, x, weight, *, gradients, **attrs):
    bias = g.new_zeros(g.shape[1 if attrs["layout"] == "NCHW" else 3])
    inputs = [x.conj().resolve_conj(), weight.conj().resolve_conj(), bias]  # the op conjugates nothing
    return pulled_back(torch, functools.partial(_convolution, torch, **attrs), g, inputs, gradients)


def _pool(torch, name, x, *, kernel_size, stride, padding, layout):
    """Padded first, since PyTorch's own padding may be only half a window."""
    functional, (top, left) = torch.nn.functional, padding

    def pool(x):
        padded = functional.pad(x, (left, left, top, top), value=-np.inf if name == "max_pool2d" else 0)
        return getattr(functional, name)(padded, kernel_size, stride)

    return in_layout(pool, x, layout)


@by_torch
def avg_pool2d_backward(torch, g, x, **attrs):
    if not x.numel():  # PyTorch pools no images without channels
        return x
    return pulled_back(torch, functools.partial(_pool, torch, "avg_pool2d", **attrs), g, [x])


def _interpolate(torch, x, *, mode, layout, align_corners=None, **attrs):
    if not x.is_floating_point():
        if not mode.startswith("nearest"):
            raise TypeError
        return _interpolate(torch, x.double(), mode=mode, layout=layout, **attrs).to(x.dtype)
    mode = ("", "bi", "tri")[x.ndim - 3] + mode if mode in ("linear", "cubic") else mode
    resize = functools.partial(torch.nn.functional.interpolate, mode=mode, align_corners=align_corners, **attrs)
    return in_layout(resize, x, layout)


@by_torch
def interpolate_backward(torch, g, x, **attrs):
    return pulled_back(torch, functools.partial(_interpolate, torch, **attrs), g, [x])


def attend(torch, query, key, value, mask=None, *, scale, is_causal=False, enable_gqa=False):
    """The result and the logsumexp, in plain arithmetic, since PyTorch's function refuses much that ours takes."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -np.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -np.inf)
    sees = (scores != -np.inf).any(-1, keepdim=True)
    scores = scores.where(sees, 0)
    out = (scores.softmax(-1) * sees) @ value
    return out, scores.logsumexp(-1).where(sees[..., 0], 0).expand(out.shape[:-1])


@by_torch
def attention(torch, *inputs, **attrs):
    return attend(torch, *inputs, **attrs)[0]


@by_torch
def attention_backward(torch, g, out, logsumexp, *inputs, gradients, **attrs):
    return pulled_back(torch, lambda *xs: attend(torch, *xs, **attrs)[0], g, inputs, gradients)


convolution, interpolate, attention_with_logsumexp = by_torch(_convolution), by_torch(_interpolate), by_torch(attend)
