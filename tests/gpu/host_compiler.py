"""Runs our CUDA source on the CPU, through g++. It checks the source's logic, not the GPU path."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from outside import program

SHIM = """
#include <barrier>
#include <bit>
#include <cmath>
#include <thread>
#include <vector>
using namespace std;
#define __device__
#define __global__
#define __shared__ static
#define __int_as_float bit_cast<float, int>
#define __float_as_int bit_cast<int, float>
#define __longlong_as_double bit_cast<double, long long>
#define __double_as_longlong bit_cast<long long, double>
typedef _Float16 float16;
typedef float float32;
typedef double float64;
typedef int int32;
struct bfloat16 {
  unsigned short bits;
  bfloat16(float x) {
    unsigned u = bit_cast<unsigned>(x);
    bits = isnan(x) ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  operator float() const { return bit_cast<float>((unsigned)bits << 16); }
};
struct Index { unsigned x; };
static thread_local Index threadIdx;
static Index blockIdx, blockDim, gridDim;
static barrier<>* meeting;
static void __syncthreads() { meeting->arrive_and_wait(); }
template <typename Body> void launch(unsigned blocks, unsigned threads, Body body) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    barrier<> block(threads);
    meeting = &block;
    vector<jthread> running;
    for (unsigned n = 0; n < threads; n++) running.emplace_back([&, n] { threadIdx.x = n; body(); });
  }
}
"""


def build(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        command = [program("g++"), "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=SHIM + source, text=True, check=True)
        return ctypes.CDLL(str(library))


def _pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))


class ElementwiseKernel:
    def __init__(self, in_params, out_params, operation, name, preamble):
        params = [param.split() for param in f"{in_params}, {out_params}".split(", ")]
        self.dtypes, self.inputs = [np.dtype(kind) for kind, _ in params], in_params.count(",") + 1
        names = "".join(f"{kind}& {name} = (({kind}*)p[{n}])[i];" for n, (kind, name) in enumerate(params))
        loop = f"for (long i = 0; i < size; i++) {{ {names} {operation} }}"
        self.library = build(f'{preamble} extern "C" void run(void** p, long size) {{ {loop} }}')

    def __call__(self, *arguments):
        assert [x.dtype for x in arguments] == self.dtypes
        out = arguments[-1]
        arrays = [np.ascontiguousarray(np.broadcast_to(x, out.shape)) for x in arguments[: self.inputs]]
        self.library.run(_pointers([*arrays, *arguments[self.inputs :]]), ctypes.c_long(out.size))


class RawKernel:
    """Each argument is passed as the C type of its dtype, and the compiler must find that to be the declared one."""

    def __init__(self, code, name):
        self.code, self.name, self.library = code, name, None

    def __call__(self, grid, block, arguments):
        c_types = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
        kinds = [c_types[x.dtype.name] + "*" * isinstance(x, np.ndarray) for x in arguments]
        if self.library is None:
            values = [f"({kind})p[{n}]" if "*" in kind else f"*({kind}*)p[{n}]" for n, kind in enumerate(kinds)]
            declared = [f"const {kind}" if "*" in kind and n != 1 else kind for n, kind in enumerate(kinds)]
            self.library = build(
                f'{self.code} extern "C" void run(void** p, int blocks, int threads) {{'
                f"void (*kernel)({', '.join(declared)}) = {self.name};"
                f"launch(blocks, threads, [&] {{ kernel({', '.join(values)}); }}); }}"
            )
        held = [np.asarray(x) for x in arguments]
        self.library.run(_pointers(held), *grid, *block)
