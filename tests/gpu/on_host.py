"""A substitute for `compiler.kernel` that builds a hand-written kernel with g++. It checks the logic, not the GPU path.

A launch gets a few blocks of a few threads, whatever it asks for, since these kernels stride over their work.
"""

import ctypes
import functools
import subprocess
import tempfile

import numpy as np

from outside import program

PRELUDE = """
#include <atomic>
#include <barrier>
#include <thread>
#include <utility>
#include <vector>
#define __global__
#define __shared__ static
#define __ffs __builtin_ffs
static thread_local struct { unsigned x; } threadIdx;
static struct { unsigned x; } blockIdx, blockDim = {3}, gridDim = {2};
static std::barrier<> meeting(3);
static void __syncthreads() { meeting.arrive_and_wait(); }
template <class T> T atomicAdd(T* at, T value) { return std::atomic_ref(*at).fetch_add(value); }
template <class T> void atomicMin(T* at, T value) {
  for (T old = *at; value < old && !std::atomic_ref(*at).compare_exchange_weak(old, value);) {}
}
template <class T> void atomicMax(T* at, T value) {
  for (T old = *at; value > old && !std::atomic_ref(*at).compare_exchange_weak(old, value);) {}
}
template <class... A> bool launch(void (*kernel)(A...), std::vector<size_t> sizes, void** values) {
  if (sizes != std::vector<size_t>{sizeof(A)...}) return false;
  auto call = [&]<size_t... N>(std::index_sequence<N...>) { kernel(*(A*)values[N]...); };
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    std::vector<std::jthread> threads;
    for (unsigned n = 0; n < blockDim.x; n++)
      threads.emplace_back([&, n] { threadIdx.x = n, call(std::index_sequence_for<A...>()); });
  }
  return true;
}
"""


@functools.cache
def kernel(source, name):
    entry = f'extern "C" bool run(int n, size_t* sizes, void** p) {{ return launch({name}, {{sizes, sizes + n}}, p); }}'
    with tempfile.TemporaryDirectory() as folder:
        command = [program("g++"), "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=PRELUDE + source + entry, text=True, check=True)
        run = ctypes.CDLL(f"{folder}/kernel.so").run
    run.restype = ctypes.c_bool

    def launch(grid, block, arguments):
        values = [np.asarray(_value(argument)) for argument in arguments]
        sizes = (ctypes.c_size_t * len(values))(*(value.nbytes for value in values))
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        assert run(len(values), sizes, addresses), "the arguments are not of the parameters' sizes"

    return launch


def _value(argument):
    if isinstance(argument, np.generic) or (isinstance(argument, np.ndarray) and argument.dtype.names):
        return argument
    if argument is None:
        return np.uint64(0)
    return np.uint64(argument.ctypes.data if isinstance(argument, np.ndarray) else argument.data.ptr)
