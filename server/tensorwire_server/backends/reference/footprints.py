"""What NumPy's solvers, transforms and contractions hold besides their results. benchmarks/reservations.py checks it.

Its solvers compute in 64 bits: they convert a whole batch and its results, and copy one matrix at a time for LAPACK.
"""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.reference.table import Context, cast_bytes
from tensorwire_shared import dtypes
from tensorwire_shared.ops.fft import transform_sizes
from tensorwire_shared.ops.linalg import parse_einsum
from tensorwire_shared.specs import Shape

_LAPACK_BLOCK = 64  # rows or columns of a blocked routine's panel
_MOST_TRIED = 1 << 12  # a length's factors are sought up to here
# NumPy's matrix functions keep the interpreter lock, however long they take, if the result is this small.
FEW = 500


def is_long_and_thin(shape: Shape) -> bool:
    return len(shape) == 2 and min(shape) <= FEW and math.prod(shape) > 1 << 20


def decomposition(k: Context, attrs: dict[str, Any]) -> int:
    x = k.inputs[0]
    if not x.size:
        return k.out.nbytes
    *batch, rows, columns = x.shape
    size, rank, working = rows * columns, min(rows, columns), dtypes.working(dtypes.inexact(x.dtype))
    is_full = attrs.get("full_matrices") or attrs.get("mode") == "complete"
    left, right = (rows * rows, columns * columns) if is_full else (rows * rank, rank * columns)
    if k.name in ("qr", "svdvals") and is_long_and_thin(x.shape):  # SciPy keeps the precision
        return int(working.itemsize * (size * (2 + (x.kind not in "fc")) + _LAPACK_BLOCK * rank + 8 * rank * rank))
    svd = size + left + right + 4 * rank * rank
    # In elements: what is held for each matrix, what its results add if they are converted, and LAPACK's own.
    each, converted, once = {
        "inv": (size + 2 * rows, size, 2 * size),
        "det": (size + 3 * rows, 2, size),
        "slogdet": (size + 3 * rows, 2, size),
        "cholesky": ((2 * size if attrs.get("upper") else 0) + (0 if x.kind in "fc" else size), 2 * size, size),
        "eigvalsh": (2 * size, rows, size),
        "eigh": (2 * size, size + rows, 3 * size),
        "eigvals": (size + 3 * rows, 0, size),
        "eig": (3 * size + 3 * rows, size, 4 * size),
        "qr": (size + size // 4 + rank, left + rank * columns, size + left),
        "svdvals": (size, rank, size),
        "svd": (size, left + right + rank, svd),
        "pinv": (2 * size + left + right, 0, svd),
        "cofactor": (5 * size, 0, svd),
    }[k.name]
    wide = np.promote_types(working, dtypes.float64)
    panel = _LAPACK_BLOCK * min(rank * rank, rows + columns)
    return int(wide.itemsize * (math.prod(batch) * (each + (converted if working != wide else 0)) + once + panel))


def system(k: Context, attrs: dict[str, Any]) -> int:
    (x1, x2), out = k.inputs, k.out
    if not out.size:
        return 0
    rows, sides = x1.shape[-1], x2.shape[-1] if x2.ndim > 1 else 1
    wide = np.promote_types(k.dtype, dtypes.float64)
    elements = x1.size + out.size + rows * (rows + sides + _LAPACK_BLOCK)
    if x1.dtype != wide:  # it is converted as it is broadcast
        batch = out.size // sides * rows
        elements += (batch if batch > x1.size else 0) + (batch if x1.dtype != k.dtype else 0)
    return int(wide.itemsize * (elements + (out.size if k.dtype != wide else 0)) + cast_bytes(k, attrs))


def _has_large_factor(length: int) -> bool:
    """Then the transform is a convolution of over twice the length, by Bluestein's algorithm."""
    rest = length
    for factor in range(2, min(math.isqrt(length), _MOST_TRIED) + 1):
        while rest % factor == 0:
            rest //= factor
    return rest > 1


def transform(k: Context, attrs: dict[str, Any]) -> int:
    (x,), out = k.inputs, k.out
    lengths, axes = transform_sizes(k.name, x.shape, attrs["s"], attrs["axes"])
    if not x.size or not axes:
        return 0
    spectral, is_real = dtypes.complex_of(k.dtype), "r" in k.name
    taken = dtypes.real_of(spectral) if k.name == "rfftn" else spectral
    shape = list(map(max, x.shape, out.shape))  # one axis may be padded before another is cropped
    if is_real:
        bins = lengths[-1] // 2 + 1
        shape[axes[-1]] = max(bins, x.shape[axes[-1]] if k.name == "irfftn" else -(-x.shape[axes[-1]] // 2))
    step = math.prod(shape) * spectral.itemsize
    total = x.size * taken.itemsize if dtypes.working(x.dtype) != taken else 0
    if len(axes) > 1:
        total += 2 * step - min(step, out.nbytes)
    is_single = spectral == dtypes.complex64
    if is_single and attrs["norm"] == ("forward" if k.name[0] == "i" else "backward"):
        total, is_single = total + 4 * step, False  # with no scaling to do, NumPy converts both ends to 64 bits
    lanes = []
    for length, axis in zip(lengths, axes):
        is_alone = math.prod(shape) == shape[axis]  # otherwise several lanes go through at once
        length_bytes = length * (4 if is_single and is_alone else 8)
        if _has_large_factor(length):
            lanes.append(length_bytes * (19 if is_alone else 30))
        else:
            lanes.append(length_bytes * (4 if is_alone else 10) // (2 if is_real and axis == axes[-1] else 1))
    return int(total + max(lanes))


def contraction(k: Context, attrs: dict[str, Any]) -> int:
    """Along NumPy's path. A pair is a matrix product, whose operands may each be laid out again."""
    terms, result = parse_einsum(attrs["equation"], [spec.ndim for spec in k.inputs])
    if len(terms) == 1 or not all(spec.size for spec in k.inputs):
        return cast_bytes(k, attrs)
    sizes: dict[str, int] = {}
    for term, spec in zip(terms, k.inputs):
        sizes |= {label: max(size, sizes.get(label, 1)) for label, size in zip(term, spec.shape)}
    blanks = [np.broadcast_to(False, spec.shape) for spec in k.inputs]
    path = np.einsum_path(f"{','.join(terms)}->{result}", *blanks, optimize=True)[0][1:]
    left = [(set(term), spec.size, 0) for term, spec in zip(terms, k.inputs)]  # labels, elements, and those held
    peak = 0
    for positions in path:
        held = sum(count for _, _, count in left)
        taken = [left.pop(position) for position in sorted(positions, reverse=True)]
        wanted = set(result).union(*(labels for labels, _, _ in left))
        labels = wanted & set().union(*(labels for labels, _, _ in taken))
        made = math.prod(sizes[label] for label in labels)
        copies = sum(count for _, count, _ in taken) if len(taken) == 2 else 0
        peak = max(peak, held + copies + (made if left else 0))
        left.append((labels, made, made))
    return int(peak * k.dtype.itemsize + cast_bytes(k, attrs))
