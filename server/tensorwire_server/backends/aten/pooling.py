"""Pooling."""

from typing import Any

from tensorwire_server.backends.aten.images import as_nchw, in_layout, is_modest
from tensorwire_server.backends.aten.table import Case, Context, Tensor, copies, kernel
from tensorwire_shared.ops.images import Sizes, per_axis
from tensorwire_shared.ops.indexing import out_of_range


def _window(case: Case) -> tuple[Sizes, Sizes, Sizes]:
    size, stride, padding = (case.attrs[name] for name in ("kernel_size", "stride", "padding"))
    return per_axis(size, 2), per_axis(stride or size, 2), per_axis(padding, 2)


def _accepts(case: Case) -> bool:
    size, _, padding = _window(case)
    return is_modest(case.attrs) and all(2 * margin <= taps for margin, taps in zip(padding, size))


@kernel("avg_pool2d", accepts=_accepts, workspace=copies)
def _avg_pool(k: Context, x: Tensor, **attrs: Any) -> Tensor:
    layout = k.out.layout.value
    return in_layout(k.torch.nn.functional.avg_pool2d(as_nchw(k.cast(x), layout), *_window(k)), layout)


@kernel("avg_pool2d_backward", accepts=_accepts, workspace=copies)
def _avg_pool_backward(k: Context, g: Tensor, x: Tensor, *, layout: str, **attrs: Any) -> Tensor:
    g, x = as_nchw(k.cast(g), layout), as_nchw(k.cast(x), layout)
    return in_layout(k.torch.ops.aten.avg_pool2d_backward.default(g, x, *_window(k), False, True, None), layout)


def _first_in_each_window(k: Context, indices: Tensor, width: int) -> Tensor:
    _, stride, padding = _window(k)
    rows, columns = (
        k.torch.arange(-margin, count * step - margin, step, device=indices.device).clamp_(min=0)
        for count, step, margin in zip(indices.shape[2:], stride, padding)
    )
    return columns.add(rows[:, None], alpha=width)


@kernel("max_pool2d", accepts=_accepts, workspace=lambda case: copies(case) + 8 * case.out.size)
def _max_pool(k: Context, x: Tensor, *, return_indices: bool, **attrs: Any) -> Any:
    layout = k.out.layout.value
    x = as_nchw(k.cast(x), layout)
    out, indices = k.torch.ops.aten.max_pool2d_with_indices.default(x, *_window(k))
    if not return_indices:
        return in_layout(out, layout)
    if k.on_gpu and not x.is_contiguous():  # the channels-last kernel may leave 0 for a window that is all -inf
        indices.clamp_(min=_first_in_each_window(k, indices, x.shape[3]))
    return in_layout(out, layout), in_layout(indices, layout)


@kernel("max_pool2d_backward", accepts=_accepts, workspace=copies)
def _max_pool_backward(k: Context, g: Tensor, x: Tensor, indices: Tensor, *, layout: str, **attrs: Any) -> Tensor:
    g, x, indices = as_nchw(k.cast(g), layout), as_nchw(k.cast(x), layout), indices.to(k.torch.int64)
    if not k.on_gpu:  # the CPU's kernel writes wherever an index points; the GPU's only compares it
        for index in map(int, indices.aminmax()):
            if not 0 <= index < x.shape[2] * x.shape[3]:
                raise out_of_range(index, 2, x.shape[2] * x.shape[3])
    backward = k.torch.ops.aten.max_pool2d_with_indices_backward.default
    return in_layout(backward(g, x, *_window(k), (1, 1), False, as_nchw(indices, layout)), layout)
