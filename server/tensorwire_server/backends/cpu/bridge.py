"""NumPy's arrays as ATen's tensors, and back."""

from typing import Any

from tensorwire_server.backends import machine
from tensorwire_server.backends.base import Array
from tensorwire_server.backends.cpu.threads import TEAM
from tensorwire_shared import dtypes


class HostBridge:
    on_gpu = False

    def start(self, torch: Any) -> None:
        self._torch = torch
        if torch.get_num_threads() > machine.cpu_count():  # any call also makes MKL use every thread on small products
            torch.set_num_threads(machine.cpu_count())
        TEAM.join_openmp(torch._C.__file__)

    def borrow(self, array: Array) -> Any:
        if array.ndim and min(array.strides) < 0:  # ATen has no negative strides
            array = array.copy()
        if array.dtype == dtypes.bfloat16:
            return self._torch.from_numpy(array.view(dtypes.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)

    def take(self, tensor: Any) -> Array:
        if tensor.dtype is self._torch.bfloat16:
            return tensor.view(self._torch.int16).numpy().view(dtypes.bfloat16)
        return tensor.numpy()
