"""Kernels from ATen, PyTorch's library, on arrays that it borrows. The same lines run on a CPU and on a GPU."""

from tensorwire_server.backends.aten.library import Aten, Bridge, installed_version

__all__ = ["Aten", "Bridge", "installed_version"]
