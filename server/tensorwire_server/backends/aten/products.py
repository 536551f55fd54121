"""Matrix products."""

from tensorwire_server.backends.aten.table import Case, Context, Tensor, kernel
from tensorwire_shared import dtypes

# On a CPU, NumPy's BLAS is as fast. What ATen saves is a change of threads between a network's kernels, so it gets the
# products with about as many multiplications as those have.
_BETWEEN_LAYERS = range(1 << 18, 1 << 32)


def _is_worth_it(case: Case) -> bool:
    if case.on_gpu:
        return True
    rows = case.out.size // case.out.shape[-1] if case.out.ndim else 1
    is_matrix = min(spec.ndim for spec in case.inputs[:2]) > 1 and rows > 1 and case.out.shape[-1] > 1
    work = case.out.size * case.inputs[0].shape[-1]
    return is_matrix and case.out.dtype != dtypes.float64 and work in _BETWEEN_LAYERS


def _copied_operands(case: Case) -> int:
    """ATen lays out an operand whose strides BLAS cannot take, and one that is broadcast, in full."""
    itemsize = dtypes.working(case.out.dtype).itemsize
    first, second = case.inputs[:2]
    if second.ndim <= 2 and first.ndim <= 2:
        return 0
    if second.ndim <= 2:
        return first.size * itemsize
    rows, columns = first.shape[-2] if first.ndim > 1 else 1, second.shape[-1]
    return int(case.out.size // (rows * columns) * first.shape[-1] * (rows + columns) * itemsize)


@kernel("matmul", accepts=_is_worth_it, workspace=_copied_operands, is_fresh=True)
def _matmul(k: Context, x1: Tensor, x2: Tensor) -> Tensor:
    return k.cast(x1) @ k.cast(x2)


@kernel("linear", accepts=_is_worth_it, workspace=_copied_operands, is_fresh=True)
def _linear(k: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    linear = k.torch.nn.functional.linear
    if bias is None:
        return linear(k.cast(x), k.cast(weight))
    if bias.shape == weight.shape[:1]:
        return linear(k.cast(x), k.cast(weight), k.cast(bias))
    return linear(k.cast(x), k.cast(weight)).add_(k.cast(bias))
