"""The Tensor: a rebindable reference to a value on the server, or in a program."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorwire.methods.numpy_like import NumpyMethods
from tensorwire.core.values import Remote, Value
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.ops.shapes import known
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.specs import Shape

if TYPE_CHECKING:
    from tensorwire.tensor.tape import Edge, Hook, Node
    from tensorwire.structured import SelectedRows

_Binary = Callable[["Tensor", Any], "Tensor"]


def _operator(name: str) -> _Binary:
    def method(self: "Tensor", other: Any) -> "Tensor":
        if type(other) is Tensor or type(other) is float or isinstance(other, OPERAND_TYPES):
            return apply(name, self, other)
        return NotImplemented  # type: ignore[no-any-return]

    return method


def _operators(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """An operator, its reflection, and its in-place form."""

    def reflected(self: "Tensor", other: Any) -> "Tensor":
        return apply(name, other, self) if isinstance(other, OPERAND_TYPES) else NotImplemented

    def in_place(self: "Tensor", other: Any) -> "Tensor":
        if isinstance(other, structured.SelectedRows) and name in ("add", "subtract"):
            return (other if name == "add" else -other).add_into(self)
        return writes.update(self, name, other) if isinstance(other, OPERAND_TYPES) else NotImplemented

    return _operator(name), reflected, in_place


class Tensor(NumpyMethods):
    """An array that lives on the server. Make one with `asarray`, `zeros` and the like.

    Its shape, dtype, place and layout are known without waiting. Only reading its elements waits.
    """

    __slots__ = ("_value", "_edge", "_alias", "__weakref__")

    def __init__(self, value: Value, edge: "Edge | None" = None) -> None:
        if not isinstance(value, Value):
            raise InvalidTypeError("make a tensor with tw.asarray(data)")
        self._value = value
        self._edge = edge  # where its gradient goes, if it needs one
        self._alias: Any = None  # a View if it is one, or its Views

    @property
    def shape(self) -> Shape:
        return self._value.spec.shape

    @property
    def dtype(self) -> DType:
        return self._value.spec.dtype

    @property
    def ndim(self) -> int:
        return self._value.spec.ndim

    @property
    def size(self) -> Any:
        """The number of elements, or None in a program that leaves a size open."""
        return self._value.spec.size if self._value.spec.known else None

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

    @property
    def initialized(self) -> bool:
        """Whether it has a value, now or queued: false in a program, and once its session has ended."""
        value = views.root_of(self)._value
        return isinstance(value, Remote) and not value.owner.closed

    def numpy(self) -> Any:
        """Wait for the value, and download it into a new array."""
        return transfer.download((self._value,))[0]

    def item(self, *index: int) -> Any:
        if index:
            return (self.reshape(-1) if len(index) == 1 else self)[index].item()
        if self.size not in (1, None):
            raise InvalidArgumentError(f"only a tensor of one element is a number, and the shape is {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def copy(self) -> "Tensor":
        return apply("assign", self)

    def copy_to(self, place: object, blocking: bool = True) -> "Tensor":
        return placement.copy_to(self, place, blocking)

    def to_device(self, device: object, /, *, stream: None = None) -> "Tensor":
        """This tensor if it is on `device` already, or else a copy there, without waiting."""
        if stream is not None:
            raise InvalidArgumentError("to_device: the server chooses the stream")
        return creation.asarray(self, device=device)

    def to_layout(self, layout: Layout | str) -> "Tensor":
        return placement.to_layout(self, layout)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        return data_types.astype(self, dtype, copy=copy)

    @property
    def stop_gradient(self) -> bool:
        """True unless gradients are wanted for this tensor, or for one that it was computed from."""
        return local(self)._edge is None

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        engine.set_stop_gradient(local(self), bool(stop))

    @property
    def is_leaf(self) -> bool:
        return self.grad_node is None

    @property
    def grad_node(self) -> "Node | None":
        """The node that takes this tensor's gradient back to its inputs. None for a leaf."""
        edge = local(self)._edge
        return None if edge is None or isinstance(edge[0], tape.Leaf) else edge[0]

    @property
    def grad(self) -> "Tensor | SelectedRows | None":
        """The gradients of a leaf, summed over every backward pass since `clear_grad`."""
        edge = local(self)._edge
        return edge[0].grad if edge is not None and isinstance(edge[0], tape.Leaf) else None

    @grad.setter
    def grad(self, grad: "Tensor | SelectedRows | None") -> None:
        engine.set_grad(local(self), grad)

    def clear_grad(self) -> None:
        """Set `grad` back to None."""
        self.grad = None

    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient, weighted by `grad` (ones by default), to each leaf's. It never waits."""
        engine.backward(self, grad, retain_graph)

    def detach(self) -> "Tensor":
        """The same value with no history. Later writes to either tensor do not reach the other."""
        return Tensor(local(self)._value)

    def register_hook(self, hook: Callable[[Any], Any]) -> "Hook":
        """Call `hook` with this tensor's gradient. What it returns, unless None, is used instead."""
        return tape.Hook(local(self)._edge, hook)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return apply("negative", self)

    def __pos__(self) -> "Tensor":
        return apply("positive", self)

    def __abs__(self) -> "Tensor":
        return apply("abs", self)

    def __invert__(self) -> "Tensor":
        return apply("bitwise_invert", self)

    def __divmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return other // self, other % self

    def __getitem__(self, key: Any, /) -> "Tensor":
        return indexing.getitem(self, key)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        indexing.setitem(self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise InvalidTypeError("a 0-d tensor has no length, and cannot be iterated over")
        return known(self.shape[:1], "len")[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(apply("any", apply("equal", self, value)))

    def __bool__(self) -> bool:
        if self.size not in (1, None):
            raise InvalidArgumentError(f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()")
        return bool(self.item())

    def _number(self) -> Any:
        if self.size not in (1, None):
            raise InvalidTypeError(f"only a tensor of one element is a number, and the shape is {self.shape}")
        return self.item()

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        if self.ndim or self._value.spec.kind not in "iu":
            raise InvalidTypeError(f"only a 0-d integer tensor is an index, not {self._value.spec}")
        return int(self.item())

    def __format__(self, format_spec: str) -> str:
        if not format_spec and (self.ndim or not self.initialized):
            return repr(self)
        return format(self._number(), format_spec)

    def __repr__(self) -> str:
        return printing.describe(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise InvalidArgumentError("a tensor is on the server, so an array of it is always a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return interop.array_ufunc(ufunc, method, inputs, options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return interop.namespace(api_version)

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return interop.to_dlpack(self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self, /) -> tuple[Any, int]:
        return interop.HOST_DEVICE

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        copy = self.detach().copy()
        copy.stop_gradient = self.stop_gradient
        return copy

    def __reduce__(self) -> Any:
        return interop.unpickle, (self.numpy(), str(self.place), self.layout.value, self.stop_gradient)


# These need the class above, and it needs them only when its methods run.
from tensorwire.tensor.dispatch import apply, local  # noqa: E402  # isort: skip
from tensorwire import interop
from tensorwire.methods import printing
from tensorwire import structured
from tensorwire.core import transfer
from tensorwire.tensor import views
from tensorwire.tensor import writes
from tensorwire.autograd import engine
from tensorwire.tensor import tape
from tensorwire.functions import creation, data_types, indexing, placement  # noqa: E402
from tensorwire_shared.scalar import Scalar  # noqa: E402

OPERAND_TYPES = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple, range, Scalar)
