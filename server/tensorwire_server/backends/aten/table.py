"""How an ATen kernel is declared. No module imports PyTorch: a kernel reaches it through its context."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tensorwire_shared import dtypes
from tensorwire_shared.specs import Spec

Tensor: TypeAlias = Any  # a torch.Tensor


@dataclass(frozen=True, slots=True)
class Case:
    """A call and its specs, which is all that the choice of a kernel may depend on."""

    name: str
    attrs: Mapping[str, Any]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    on_gpu: bool

    @property
    def out(self) -> Spec:
        return self.outputs[0]


@dataclass(frozen=True, slots=True)
class Context(Case):
    """A kernel's first argument. The operands follow it as tensors or numbers, and the attributes are keywords."""

    torch: Any
    dtype: Any  # PyTorch's name for the dtype to compute in

    def cast(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype is self.dtype else tensor.to(self.dtype)


@dataclass(frozen=True, slots=True)
class Definition:
    """The function must leave its operands as they are. Its results are rounded to their specs' dtypes afterwards."""

    fn: Callable[..., Any]
    accepts: Callable[[Case], bool] = lambda case: True  # asked only for real floats, and when nothing is empty
    workspace: Callable[[Case], int] = lambda case: 0  # in bytes, besides the results and the casts
    is_fresh: bool = False  # its one result is sure to be new storage of exactly the right shape


KERNELS: dict[str, Definition] = {}
_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(*names: str, **options: Any) -> Callable[[_F], _F]:
    def register(fn: _F) -> _F:
        KERNELS.update(dict.fromkeys(names, Definition(fn, **options)))
        return fn

    return register


def itemsize(case: Case) -> int:
    """Of the dtype to compute in."""
    return (case.out.dtype if case.on_gpu else dtypes.working(case.out.dtype)).itemsize


def copies(case: Case) -> int:
    """Workspace for a kernel that may lay each operand out again, and make its result in another order."""
    return sum(spec.size * max(itemsize(case), spec.dtype.itemsize) for spec in (*case.inputs, case.out))
