"""The dense gradient of an embedding, on a CPU. Each thread owns rows of the table, so the sums have one order."""

from tensorwire_server.backends.aten.table import Case, Context, Tensor, copies, kernel
from tensorwire_shared.ops.indexing import out_of_range

_LARGE = 1 << 18  # with fewer elements, or narrower rows than these, NumPy is as fast
_WIDE = 64


def _accepts(case: Case) -> bool:
    """On a GPU the check of the ids would be a wait. NumPy clears a mostly untouched table faster."""
    ids, g = case.inputs
    return not case.on_gpu and g.size >= max(_LARGE, _WIDE * ids.size, case.out.size // 4)


@kernel("embedding_backward", accepts=_accepts, workspace=lambda case: copies(case) + 8 * case.inputs[0].size)
def _embedding_backward(k: Context, ids: Tensor, g: Tensor, *, rows: int) -> Tensor:
    ids = ids.to(k.torch.int64).reshape(-1)
    for position in map(int, ids.aminmax()):
        if not 0 <= position < rows:
            raise out_of_range(position, 0, rows)
    backward = k.torch.ops.aten.embedding_dense_backward.default
    return backward(k.cast(g).reshape(len(ids), -1), ids, rows, -1, False).view(k.out.shape)
