"""Python numbers in a program."""

from collections.abc import Callable
from typing import Any

from tensorwire.core.sink import Value
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import dispatch
from tensorwire.tensor.scope import Tracer
from tensorwire.tensor.tape import Edge
from tensorwire_shared.specs import WEAK


def _is_weak_bool(x: Any) -> bool:
    return x._value.spec is WEAK[bool] if isinstance(x, Tensor) else type(x) is bool


def _weak_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if isinstance(operands[-1], Tensor | int | float | complex) or hasattr(operands[-1], "__array__"):
            if all(map(_is_weak_bool, operands)):  # Python counts them as integers
                operands = (dispatch("multiply", (operands[0], 1), {}, keep_weak=True)[0], *operands[1:])
            return dispatch(name, operands[::-1] if reflected else operands, {}, keep_weak=True)[0]
        return NotImplemented

    return method


class Number(Tensor):
    """A Python number that is known only when the program runs. Like one, it takes the dtype of a tensor it meets."""

    __slots__ = ()

    __add__ = __iadd__ = _weak_operator("add")
    __sub__ = __isub__ = _weak_operator("subtract")
    __mul__ = __imul__ = _weak_operator("multiply")
    __truediv__ = __itruediv__ = _weak_operator("divide")
    __floordiv__ = __ifloordiv__ = _weak_operator("floor_divide")
    __mod__ = __imod__ = _weak_operator("remainder")
    __pow__ = __ipow__ = _weak_operator("pow")
    __radd__, __rsub__ = _weak_operator("add", True), _weak_operator("subtract", True)
    __rmul__, __rtruediv__ = _weak_operator("multiply", True), _weak_operator("divide", True)
    __rfloordiv__, __rmod__ = _weak_operator("floor_divide", True), _weak_operator("remainder", True)
    __rpow__ = _weak_operator("pow", True)
    __neg__, __pos__, __abs__ = _weak_operator("negative"), _weak_operator("positive"), _weak_operator("abs")
    __lt__, __le__ = _weak_operator("less"), _weak_operator("less_equal")
    __gt__, __ge__ = _weak_operator("greater"), _weak_operator("greater_equal")
    __eq__, __ne__ = _weak_operator("equal"), _weak_operator("not_equal")

    def __hash__(self) -> int:
        """Looking it up in a dict or a set reads its value."""
        return hash(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def is_integer(self) -> bool:
        return float(self).is_integer()

    def numpy(self) -> Any:
        """It has no value, but jit can trace again with the arguments that it comes from made static."""
        if isinstance(self._value.owner, Tracer):
            self._value.owner.note_read([self._value])
        return super().numpy()


class FixedFloat(float):
    """A float argument that is static after all, because the function branches on it or makes an attribute of it."""

    __slots__ = ()


def symbol(value: Value, edge: Edge | None = None) -> Tensor:
    return Number(value) if value.spec.weak else Tensor(value, edge)
