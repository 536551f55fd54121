"""Runs generated CUDA source on the CPU, through g++. It checks the source's logic, not the GPU path."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from tensorwire_server.backends.cuda.printer import HALF_CONVERSIONS

# A block's threads are coroutines, each of which runs up to its next barrier in turn. They go from the last to the
# first and back again, so that a missing barrier gives a wrong value.
BEFORE = """
#include <math.h>
#include <ucontext.h>
#define __global__
#define __launch_bounds__(n)
#define __shared__ static
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
inline float from_float16(unsigned short h) { return __builtin_bit_cast(_Float16, h); }
inline unsigned short to_float16(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, contexts[1024];
static void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }
"""
AFTER = """
static const Words* given;
static bool ended[1024];
static char stacks[1024][1 << 16];
static void body() { NAME(*given); ended[threadIdx.x] = true; }
extern "C" void launch(const Words* words, unsigned blocks, unsigned threads, bool has_barriers) {
  given = words;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (unsigned n = 0; n < threads; n++) {
      threadIdx.x = n, ended[n] = false;
      if (!has_barriers) { body(); continue; }
      getcontext(&contexts[n]);
      contexts[n].uc_stack = {stacks[n], 0, sizeof stacks[n]}, contexts[n].uc_link = &scheduler;
      makecontext(&contexts[n], body, 0);
    }
    for (unsigned round = 0; !ended[0]; round++)
      for (unsigned n = 0; n < threads; n++) {
        threadIdx.x = round % 2 ? n : threads - 1 - n;
        if (!ended[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
      }
  }
}
"""
SOURCES = []  # every one that was built


@functools.cache
def kernel(source, name):
    """Stands in for `cuda.compiler.kernel`."""
    SOURCES.append(source)
    text = BEFORE + source.replace(HALF_CONVERSIONS, "") + AFTER.replace("NAME", name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.so"
        flags = ["-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", "-w", "-x", "c++"]
        subprocess.run(["g++", *flags, "-", "-o", path], input=text, text=True, check=True)
        library = ctypes.CDLL(str(path))

    def launch(grid, block, arguments):
        (words,) = arguments
        library.launch(ctypes.c_void_p(words.ctypes.data), *grid, *block, "__syncthreads" in source)

    return launch
