"""What an op is."""

import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import NotFoundError, brief
from tensorwire_shared.specs import Shape

Result: TypeAlias = tuple[Shape, DType]  # the place and layout follow from the inputs
REQUIRED: Any = object()
MANY = 100_000


@dataclass(frozen=True, slots=True)
class Param:
    kind: AttrKind
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()
    variable: bool = False  # a VAR attribute may stand in for the value


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    doc: str
    infer: Callable[..., Any]  # (*input specs, **attributes) -> a Result or a Spec, or a list of them
    params: dict[str, Param]
    min_inputs: int
    max_inputs: int
    tensors: int = MANY  # how many leading inputs must be tensors; the rest may be Python numbers
    elementwise: bool = False
    keeps_layout: bool = False
    moves_data: bool = False  # does no arithmetic, so 16-bit floats are not widened for it
    dynamic: bool = False  # the results' sizes depend on the data
    any_place: bool = False  # inputs may be on any places
    keyed: bool = False  # the inputs after its tensors are a random key

    @property
    def arity(self) -> str:
        if self.max_inputs == MANY:
            return f"{self.min_inputs} to {MANY:,}"
        return " to ".join(map(str, sorted({self.min_inputs, self.max_inputs})))


OPS: dict[str, Op] = {}
_F = TypeVar("_F", bound=Callable[..., Any])

AXIS = Param(AttrKind.INT32, -1)
AXES = Param(AttrKind.INT32S, None)
SHAPE = Param(AttrKind.INT64S)
PLACE = Param(AttrKind.PLACE, None)
FLAG = Param(AttrKind.BOOL, False)
GRADIENTS = Param(AttrKind.BOOLS)  # of a gradient op: for each input of the forward op, whether to give its gradient
OPTIONAL_DTYPE = Param(AttrKind.DTYPE, None)


def op(name: str, doc: str, params: dict[str, Param] | None = None, **flags: Any) -> Callable[[_F], _F]:
    """Register an inference function. Its positional parameters give the number of inputs."""

    def register(infer: _F) -> _F:
        code = infer.__code__
        most = MANY if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        counts = {"min_inputs": code.co_argcount - len(infer.__defaults__ or ()), "max_inputs": most}
        OPS[name] = Op(name, doc, infer, params or {}, **{**counts, **flags})
        return infer

    return register


def find(name: str) -> Op:
    if name not in OPS:
        close = difflib.get_close_matches(name[:40], OPS, 1)
        raise NotFoundError(f"there is no op {brief(name)}" + (f"; did you mean {close[0]}?" if close else ""))
    return OPS[name]
