"""Linear algebra, as the array API's `linalg` extension. Every function takes stacks of matrices."""

from tensorwire.functions.linear_algebra import matmul, matrix_transpose, tensordot, vecdot
from tensorwire.linalg.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from tensorwire.linalg.determinants import det, slogdet
from tensorwire.linalg.products import cross, diagonal, matrix_norm, matrix_rank, norm, outer, trace, vector_norm
from tensorwire.linalg.pseudoinverse import pinv
from tensorwire.linalg.solvers import inv, matrix_power, solve
from tensorwire_shared.errors import LinAlgError

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet",
    "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
