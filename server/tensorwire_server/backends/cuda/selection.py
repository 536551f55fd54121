"""`top_k` on a GPU, by radix selection. Only the k winners are sorted."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.cuda import compiler
from tensorwire_server.backends.reference.searching import top_k_by
from tensorwire_server.backends.reference.table import Context, Definition, kernel
from tensorwire_shared import dtypes

SELECTION_KERNELS: dict[str, Definition] = {}
SEGMENT = 8192  # the least that a block takes of a row that is shared among several
_MAX_BLOCKS = 1 << 16
_C_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}

# An element's rank and then its column make a key that no other has, and the smallest keys win. A block finds the
# k-th key a byte at a time, from the top: it counts the values of that byte among the keys that agree so far.
_SELECT = """
typedef unsigned long long Word;

Word rank_of(Bits bits, int largest) {
  const Bits sign = Bits(1) << (8 * sizeof(Bits) - 1), magnitude = bits & Bits(~sign);
  if (KIND == 'i') bits ^= sign;
  if (KIND == 'f') bits = magnitude > INFINITE ? Bits(~Bits(0)) : magnitude && bits & sign ? Bits(~bits) : bits | sign;
  return largest ? Bits(~bits) : bits;
}

extern "C" __global__ void select_k(const Bits* x, const long long* candidates, long long* chosen, long long rows,
                                    long long columns, long long count, long long segments, long long k, int largest) {
  __shared__ unsigned counts[256], taken, wanted, digit;
  for (long long task = blockIdx.x; task < rows * segments; task += gridDim.x) {
    const long long row = task / segments, segment = task % segments;
    const long long first = count * segment / segments + threadIdx.x, last = count * (segment + 1) / segments;
    Word key[2] = {0, 0}, known[2] = {0, 0};
    if (threadIdx.x == 0) taken = 0, wanted = k;
    for (int pass = 0; pass < sizeof(Bits) + 4; pass++) {
      const int part = pass >= sizeof(Bits), shift = 8 * (sizeof(Bits) + 4 * part - 1 - pass);
      for (int n = threadIdx.x; n < 256; n += blockDim.x) counts[n] = 0;
      __syncthreads();
      for (long long n = first; n < last; n += blockDim.x) {
        const Word column = candidates ? candidates[row * count + n] : n;
        const Word rank = rank_of(x[row * columns + column], largest);
        if ((rank & known[0]) == key[0] && (column & known[1]) == key[1])
          atomicAdd(counts + ((part ? column : rank) >> shift & 255), 1u);
      }
      __syncthreads();
      if (threadIdx.x == 0) {
        unsigned n = 0, left = wanted;
        while (counts[n] < left) left -= counts[n++];
        digit = n, wanted = counts[n] == left ? 0 : left;
      }
      __syncthreads();
      if (part) key[1] |= Word(digit) << shift, known[1] |= Word(255) << shift;
      else key[0] |= Word(digit) << shift, known[0] |= Word(255) << shift;
      if (!wanted) break;  // every key that agrees so far is a winner
    }
    for (long long n = first; n < last; n += blockDim.x) {
      const Word column = candidates ? candidates[row * count + n] : n;
      const Word rank = rank_of(x[row * columns + column], largest) & known[0];
      if (rank < key[0] || (rank == key[0] && (column & known[1]) <= key[1]))
        chosen[task * k + atomicAdd(&taken, 1u)] = column;
    }
    __syncthreads();
  }
}
"""


@functools.cache
def source(dtype: dtypes.DType) -> str:
    kind = dtypes.KIND[dtype]
    infinite = ((1 << ml_dtypes.finfo(dtype).nexp) - 1) << ml_dtypes.finfo(dtype).nmant if kind == "f" else 0
    return (
        f"typedef unsigned {_C_TYPES[dtype.itemsize]} Bits;\n"
        f"#define KIND '{kind}'\n#define INFINITE {infinite}ull\n{_SELECT}"
    )


def choose(xp: Any, rows: Array, k: int, largest: bool) -> Array:
    """The columns of each row's k winners, in no order. A long row is cut up, and the parts' winners compete again."""
    select, (height, columns) = compiler.kernel(source(rows.dtype), "select_k"), rows.shape
    candidates, count = None, columns
    while candidates is None or count > k:
        segments = max(1, count // max(SEGMENT, 8 * k))
        chosen = xp.empty((height, segments * k), dtype=np.int64)
        sizes = map(np.int64, (height, columns, count, segments, k))
        threads = 32 if count <= 256 else 256
        select(
            (min(height * segments, _MAX_BLOCKS),), (threads,), (rows, candidates, chosen, *sizes, np.int32(largest))
        )
        candidates, count = chosen, segments * k
    return candidates


@kernel("top_k", table=SELECTION_KERNELS, workspace=1, extra=lambda k, attrs: 16 * k.inputs[0].size)
def _top_k(context: Context, x: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    def in_order(rows: Array) -> Array:
        return context.xp.sort(choose(context.xp, rows, k, largest), axis=1)

    return top_k_by(context, x, k, axis, largest, in_order if 2 * k <= x.shape[axis] < 1 << 32 else None)
