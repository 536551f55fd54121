"""The Tensor: a rebindable reference to a value on the server, or in a program.

Its methods call functions that need this class, so they are attached through seam.py.
"""

from typing import Any

from tensorwire.connection.sites import is_called_from_inside
from tensorwire.core.sink import Value
from tensorwire.tensor import seam
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidTypeError
from tensorwire_shared.ops.shapes import product
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.specs import Shape

# What a 0-d tensor is to `+=`, `hash` and `str`. What is computed from NUMPY or NUMPY_ARRAY is NUMPY.
STANDARD = 0  # an array, as the array API asks
NUMPY = 1  # a scalar, which no write changes, as in NumPy
NUMPY_ARRAY = 2  # an array, since it was asked for as one, as by tensorwire.numpy.zeros(())
NUMBER = 3  # a Python number that a scan carries: a scalar too, and it takes the dtype of a tensor that it meets


class Tensor(seam.TensorMethods):
    """An array that lives on the server. Make one with `asarray`, `zeros` and the like.

    Its shape, dtype, place and layout are known without waiting. Only reading its elements waits.
    """

    __slots__ = ("_value", "_edge", "_alias", "_manner", "__weakref__")

    def __init__(self, value: Value, edge: seam.Edge | None = None) -> None:
        if not isinstance(value, Value):
            raise InvalidTypeError("make a tensor with tw.asarray(data)")
        self._value = value
        self._edge = edge  # where its gradient goes, if it needs one
        self._alias: seam.Alias | None = None  # a View if it is one, or its Views
        self._manner = STANDARD

    @property
    def shape(self) -> Shape:
        spec = self._value.spec
        return spec.shape if spec.known or is_called_from_inside() else self._value.owner.shown(spec.shape)

    @property
    def dtype(self) -> DType:
        return self._value.spec.dtype

    @property
    def ndim(self) -> int:
        return self._value.spec.ndim

    @property
    def size(self) -> Any:
        """The number of elements. In a program it is a named size, or None, if one of its sizes is."""
        spec = self._value.spec
        if spec.known or is_called_from_inside():
            return spec.size if spec.known else None
        return self._value.owner.shown((product(spec.shape),))[0]

    @property
    def nbytes(self) -> Any:
        return self._value.spec.nbytes if self._value.spec.known else None

    @property
    def place(self) -> Place | None:
        """Where it lives. In a program, None stands for the executor's place."""
        return self._value.spec.place

    device = place

    @property
    def layout(self) -> Layout:
        return self._value.spec.layout

    @property
    def is_cpu(self) -> bool:
        return self.place is not None and self.place.kind == "cpu"

    @property
    def is_gpu(self) -> bool:
        return self.place is not None and self.place.kind == "gpu"


def in_manner_of(source: Tensor, x: Tensor) -> Tensor:
    """`x`, which stands for `source`."""
    x._manner = source._manner
    return x


def is_scalar(x: Tensor) -> bool:
    """Whether it is what NumPy would have given as a scalar."""
    return x._manner in (NUMPY, NUMBER) and not x._value.spec.ndim
