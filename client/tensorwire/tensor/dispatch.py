"""How the public functions issue an op, on whatever the user passed."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import numpy as np

from tensorwire.connection.sites import site_of
from tensorwire.core.session import Remote, Session
from tensorwire.core.sink import WIRE_INTEGERS
from tensorwire.tensor import rules
from tensorwire.tensor.base import NUMPY, STANDARD, Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import is_weak, issue, leading_tensors
from tensorwire.tensor.scope import EAGER, scope
from tensorwire_shared.dtypes import Number
from tensorwire_shared.formulas import Formula
from tensorwire_shared.registry import find
from tensorwire_shared.specs import WEAK

_FLOAT, _INT = WEAK[float], WEAK[int]
_new = object.__new__


def dispatch(name: str, inputs: Sequence[Any], attrs: dict[str, Any], *, keep_weak: bool = False) -> list[Tensor]:
    """Issue any op."""
    return issue(name, as_operands(name, inputs, keep_weak), attrs, keep_weak=keep_weak)


def as_operands(name: str, inputs: Sequence[Any], keep_weak: bool = False) -> list[Tensor | Number]:
    """Each input as a tensor or, where the op takes one, a Python number. Host data joins the first tensor."""
    operands = list(inputs)
    tensors = 0 if keep_weak else leading_tensors(find(name), inputs)
    for position, x in enumerate(inputs):
        if isinstance(x, Tensor):
            continue
        if type(x) is Formula and (region := scope.get().region) is not None:
            operands[position] = region.shown((x,))[0]
            continue
        if isinstance(x, int | float) and not isinstance(x, np.generic) and type(x) not in WEAK:
            x = int(x) if isinstance(x, int) else float(x)
        if type(x) not in WEAK or position < tensors:
            x = to_tensor(x, near=next((y for y in operands if isinstance(y, Tensor) and not is_weak(y)), None))
        operands[position] = x
    return operands


def apply(name: str, *inputs: Any, **attrs: Any) -> Tensor:
    """`dispatch` for one result, with a fast path for an eager op that has been seen before. The time goes here."""
    if scope.get() is not EAGER:
        return dispatch(name, inputs, attrs)[0]
    key: list[Any] = [name]
    instruction: list[Any] = [b"", 0]
    values, session, tracked, large, manner = [], None, False, False, STANDARD
    for x in inputs:
        if type(x) is Tensor:
            value = x._value
            if value.owner is not session:
                if session is not None:
                    return dispatch(name, inputs, attrs)[0]
                session = value.owner
            key.append(value.spec)
            instruction.append(value.id)
            values.append(value)  # another thread may rebind x, and its release must come after this op
            if x._edge is not None:
                tracked = True
            if x._manner:
                manner = NUMPY
        elif type(x) is float:
            key.append(_FLOAT)
            instruction.append((x,))
        elif type(x) is int and x in WIRE_INTEGERS:
            key.append(_INT)
            instruction.append((x,))
            large = large or not 0 <= x < 128
        else:
            return dispatch(name, inputs, attrs)[0]
    if attrs:
        key += attrs.items()
    if type(session) is not Session or (found := session.inferences.get(tuple(key))) is None:
        return dispatch(name, inputs, attrs)[0]
    spec = found.simple
    if spec is None or (large and found.integers):
        return dispatch(name, inputs, attrs)[0]
    if len(session.queue) >= session.threshold:
        session.attend()
    out, result = _new(Tensor), _new(Remote)
    instruction[0], result.spec, result.owner = found.packed, spec, session
    instruction[1] = result.id = id = next(session.ids)
    result.release = MethodType(session.enqueue, id)
    out._value, out._edge, out._alias, out._manner = result, None, None, manner
    session.sites.append(site_of(id, 3))
    session.queue.append(instruction)
    if tracked:
        rules.record(found.call, inputs, (out,))
    return out
