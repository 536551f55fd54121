"""The functions of neural networks as plain NumPy, one window or row at a time."""

import numpy as np
from scipy import special


def gelu(x, approximate=False):
    if approximate:
        return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return x * special.ndtr(x)


def layer_norm(x, weight=1, bias=0, eps=1e-5):
    axes = tuple(range(-max(1, np.ndim(weight), np.ndim(bias)), 0))
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps) * weight + bias


def cross_entropy(logits, labels, ignore_index=-100, reduction="mean"):
    losses = np.zeros(labels.shape, logits.dtype)
    for at in np.ndindex(labels.shape):
        if labels[at] != ignore_index:
            losses[at] = -special.log_softmax(logits[at])[labels[at]]
    counted = losses[labels != ignore_index]
    return losses if reduction == "none" else getattr(counted, reduction)()


def attention_weights(query, key, mask=None, *, scale, is_causal=False):
    scores = query @ key.mT * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return np.nan_to_num(special.softmax(scores, -1)) if scores.size else scores


def windows(x, kernel_size, stride, padding, dilation=(1, 1), fill=0.0):
    """(N, C, rows of windows, columns of windows, window height, window width)."""
    padded = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)], constant_values=fill)
    spans = [(n - 1) * gap + 1 for n, gap in zip(kernel_size, dilation)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def unfold(x, **geometry):
    found = windows(x, **geometry)
    return np.moveaxis(found.reshape(*found.shape[:4], found.shape[4] * found.shape[5]), 4, 2)


def fold(taps, size, **geometry):
    shape = (*taps.shape[:2], *size)
    sources = unfold(np.arange(np.prod(shape)).reshape(shape), fill=-1, **geometry)
    out = np.zeros(np.prod(shape) + 1, taps.dtype)
    np.add.at(out, sources, taps)
    return out[:-1].reshape(shape)


def in_layout(fn):
    def laid_out(x, *more, layout="NCHW", **options):
        if layout == "NCHW":
            return fn(x, *more, **options)
        return fn(x.transpose(0, 3, 1, 2), *more, **options).transpose(0, 2, 3, 1)

    return laid_out


@in_layout
def conv2d(x, weight, bias=None, *, groups=1, **geometry):
    parts = zip(np.split(windows(x, weight.shape[2:], **geometry), groups, 1), np.split(weight, groups))
    out = np.concatenate([np.einsum("ncyxij,ocij->noyx", *part) for part in parts], 1)
    return out if bias is None else out + bias[:, None, None]


@in_layout
def max_pool2d(x, **geometry):
    return windows(x, fill=-np.inf, **geometry).max((4, 5))


@in_layout
def avg_pool2d(x, **geometry):
    return windows(x, **geometry).mean((4, 5))


def max_pool2d_backward(g, x, indices, *, layout, **geometry):
    out = np.zeros_like(x)
    planes, g, indices = (a if layout == "NCHW" else a.transpose(0, 3, 1, 2) for a in (out, g, indices))
    for at in np.ndindex(g.shape):
        planes[*at[:2], *divmod(indices[at], planes.shape[3])] += g[at]
    return out


def embedding_backward(ids, g, rows):
    table = np.zeros((rows, *g.shape[ids.ndim :]), g.dtype)
    for at in np.ndindex(ids.shape):
        table[ids[at]] += g[at]
    return table
