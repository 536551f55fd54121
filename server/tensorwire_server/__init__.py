"""The Tensorwire server: a front process for HTTP, and a worker process for each user."""

import os

# OpenBLAS and ATen each keep threads that spin after their work, by default for milliseconds, on the cores that the
# other then needs. These are 0.1 to 1 ms, which still bridges the gap between kernels. Each reads it as it loads.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
os.environ.setdefault("GOMP_SPINCOUNT", "20000")
# ATen's large results are not from our buffers. On huge pages, as NumPy's are, they take far fewer faults to fill.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
