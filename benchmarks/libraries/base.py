"""What a workload may ask of a library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

Arrays = dict[str, Any]
Loss = Callable[..., Any]  # of the parameters, the running statistics and then the batch
RATE, DECAY, MOMENTUM = 1e-3, 1e-2, 0.1


class Library:
    """By itself this is NumPy, which runs only plain arithmetic.

    Workloads state their inputs in PyTorch's layouts. `layouts` reorders the axes of those kinds of array that a
    library is at home with in another order.
    """

    xp: Any = np
    nn: Any = None  # functions as in torch.nn.functional
    layouts: ClassVar[Mapping[str, Sequence[int]]] = {}

    def __init__(self, place: str) -> None:
        self.on_gpu = place.startswith("gpu")

    def array(self, values: np.ndarray, kind: str = "") -> Any:
        """On the place: floats as float32 on a CPU and as bfloat16 on a GPU, and integers as they are."""
        if kind in self.layouts:
            values = np.ascontiguousarray(values.transpose(self.layouts[kind]))
        array = self.upload(values)
        return self.bfloat16(array) if self.on_gpu and values.dtype.kind == "f" else array

    def host(self, array: Any, kind: str = "") -> np.ndarray:
        values = self.download(array)
        return values.transpose(np.argsort(self.layouts[kind])) if kind in self.layouts else values

    def upload(self, values: np.ndarray) -> Any:
        return values

    def download(self, array: Any) -> np.ndarray:
        """As float32."""
        return np.asarray(array, np.float32)

    def wait(self, results: Sequence[Any]) -> None:
        """Return once these have been computed."""

    def prepare(self, fn: Callable[..., Any], jit: bool = False, donate: Sequence[int] = ()) -> Callable[..., Any]:
        """`fn` as the library's users run it. Only Tensorwire has a choice of `jit`, and only JAX takes donations."""
        return fn

    def bfloat16(self, array: Any) -> Any:
        raise TypeError("NumPy has no bfloat16")

    def heads(self, x: Any) -> Any:
        """Between (batch, length, heads, width) and the order that this library's attention takes."""
        return x.swapaxes(1, 2)

    def batch_norm(self, x: Any, params: Arrays, stats: Arrays, name: str) -> Any:
        """In training, so it updates `stats`."""
        scale, shift = params[f"{name}.scale"], params[f"{name}.shift"]
        return self.nn.batch_norm(x, stats[f"{name}.mean"], stats[f"{name}.var"], scale, shift, True, MOMENTUM)

    def spatial_mean(self, images: Any) -> Any:
        return images.mean((2, 3))
