"""How a kernel is declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorwire_server.backends.base import Array, Backend
from tensorwire_shared.dtypes import DType
from tensorwire_shared.specs import Spec

OLD_MAX_AXES = 32  # an array may have 64, but parts of NumPy still refuse more than these, and `add.at` crashes


@dataclass(frozen=True, slots=True)
class Context:
    """A kernel's first argument. The operands follow it, and the attributes are keywords."""

    backend: Backend
    name: str
    inputs: tuple[Spec, ...]
    out: Spec  # of the first result
    dtype: DType  # to compute in: the result's, or float32 for a 16-bit float

    @property
    def xp(self) -> Any:
        return self.backend.xp

    def cast(self, operand: Any, dtype: DType | None = None) -> Array:
        """An array or a Python number as an array of `dtype`, by default the one to compute in."""
        dtype = self.dtype if dtype is None else dtype
        if hasattr(operand, "shape") and hasattr(operand, "astype"):
            return operand if operand.dtype == dtype else operand.astype(dtype)
        return self.xp.asarray(operand, dtype=dtype)


@dataclass(frozen=True, slots=True)
class Definition:
    fn: Callable[..., Any]
    workspace: float = 0  # in multiples of the largest operand or result
    extra: Callable[[Context, dict[str, Any]], int] = lambda k, attrs: 0  # further workspace, in bytes
    on_host: Callable[[Context, dict[str, Any]], int] | None = None  # in bytes, in place of both if NumPy runs it
    view: Callable[[Array], bool] | None = None
    mutates: bool = False  # overwrites its first operand, and only after every check has passed
    kinds: str = "biufc"  # the result kinds that it is for


KERNELS: dict[str, Definition] = {}
_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(*names: str, table: dict[str, Definition] = KERNELS, **options: Any) -> Callable[[_F], _F]:
    def register(fn: _F) -> _F:
        table.update(dict.fromkeys(names, Definition(fn, **options)))
        return fn

    return register


def always(array: Array) -> bool:
    return True


def cast_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """Workspace for a kernel that casts its operands whole."""
    return sum(spec.size * k.dtype.itemsize for spec in k.inputs if spec.dtype != k.out.dtype)
