"""Ops on tensors: choose the sink, bring the operands to it, wrap the results, and note the op on the tape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorwire.core import transfer
from tensorwire.core.current import current_session
from tensorwire.core.session import Session, session_of
from tensorwire.core.sink import Draft, Sink, Value
from tensorwire.tensor import rules
from tensorwire.tensor.base import NUMBER, NUMPY, Tensor
from tensorwire.tensor.scope import entering, scope
from tensorwire_shared.attributes import Var
from tensorwire_shared.dtypes import KIND, Number, promote
from tensorwire_shared.ops.elementwise import COMPARISONS
from tensorwire_shared.places import Place
from tensorwire_shared.registry import Op, find
from tensorwire_shared.specs import WEAK, WEAK_BY_KIND


@dataclass(slots=True)
class Prepared:
    draft: Draft
    operands: list[Tensor | Number]
    outputs: list[Tensor]

    def record(self) -> None:
        for x in self.operands:
            if isinstance(x, Tensor) and x._edge is not None:
                rules.record(self.draft.call, self.operands, self.outputs)
                return

    def commit(self) -> list[Tensor]:
        self.draft.sink.commit(self.draft)
        self.record()
        return self.outputs


def prepare(
    name: str,
    inputs: Sequence[Tensor | Number],
    attrs: dict[str, Any],
    *,
    session: Session | None = None,
    keep_weak: bool = False,
) -> Prepared:
    """`session` is for an op without tensor inputs. With `keep_weak`, arithmetic on traced numbers gives a number."""
    region, guard = scope.get()
    operands, is_number = list(inputs), False
    sink: Sink
    if region is not None:
        sink, tensors = region, 0 if keep_weak else leading_tensors(find(name), inputs)
        for position, x in enumerate(inputs):
            if isinstance(x, Tensor):
                operands[position] = strong(region.local(x)) if position < tensors else region.local(x)
        is_number = _meet_numbers(name, operands)
    else:
        sink = _session_among(inputs) or session or current_session()
    if guard is not None and not find(name).any_place:
        operands = [moved(x, guard) if isinstance(x, Tensor) else x for x in operands]
    draft = sink.draft(name, [x._value if isinstance(x, Tensor) else x for x in operands], attrs, guard)
    outputs = list(map(Tensor if region is None else region.wrap, draft.results))
    for x in inputs:
        if isinstance(x, Tensor) and x._manner and (is_number or x._manner != NUMBER):
            for out in outputs:
                out._manner = NUMBER if is_number else NUMPY
            break
    return Prepared(draft, operands, outputs)


def _meet_numbers(name: str, operands: list[Tensor | Number]) -> bool:
    """Cast the numbers that a scan carries as Python's would be. Gives whether the result is such a number too."""
    carried = {n: x for n, x in enumerate(operands) if isinstance(x, Tensor) and x._manner == NUMBER}
    if not carried or not find(name).elementwise or name == "astype":
        return False
    met = [x.dtype for n, x in enumerate(operands) if isinstance(x, Tensor) and n not in carried and not is_weak(x)]
    for n, x in carried.items() if met else ():
        dtype = promote(*met, WEAK_BY_KIND[x._value.spec.kind].promotes_as)
        if dtype != x.dtype and (KIND[dtype] in "fc" or name not in {*COMPARISONS, "divide", "clip"}):
            (operands[n],) = issue("astype", [x], {"dtype": dtype})
    return not met


def _session_among(inputs: Sequence[Tensor | Number]) -> Session | None:
    for x in inputs:
        if isinstance(x, Tensor):
            return session_of(x._value)
    return None


def issue(
    name: str,
    inputs: Sequence[Tensor | Number],
    attrs: dict[str, Any],
    *,
    session: Session | None = None,
    keep_weak: bool = False,
) -> list[Tensor]:
    return prepare(name, inputs, attrs, session=session, keep_weak=keep_weak).commit()


def leading_tensors(op: Op, inputs: Sequence[Any]) -> int:
    """How many of the first inputs cannot stay numbers. Elementwise ops need one tensor among them."""
    if op.elementwise and not op.tensors and all(map(is_weak, inputs)):
        return 1
    return op.tensors


def is_weak(x: Any) -> bool:
    return x._value.spec.weak if isinstance(x, Tensor) else type(x) in WEAK


def create(name: str, device: object, *inputs: Any, near: Tensor | None = None, **attrs: Any) -> Tensor:
    """Issue an op that has a `place` attribute. The result joins the session of `near`, and by default its place."""
    session, attrs["place"] = destination(device, near)
    region, guard = scope.get()
    if guard is not None and attrs["place"] != guard:
        with entering(region, attrs["place"]):
            return issue(name, inputs, attrs, session=session)[0]
    return issue(name, inputs, attrs, session=session)[0]


def destination(device: object, near: Tensor | None = None) -> tuple[Session | None, Place | None]:
    """The session and place for a new tensor. A static program has no session, and may leave the place open."""
    region, guard = scope.get()
    device = guard if device is None else device
    if region is None:
        session = current_session() if near is None else session_of(near._value)
    elif region.session is not None:
        session = region.session
    else:
        return None, None if device is None else Place(device)
    return session, session.place(near.place if device is None and near is not None else device)


def local(x: Tensor) -> Tensor:
    """`x` as the program being built, if there is one, sees it."""
    region = scope.get().region
    return x if region is None else region.local(x)


def moved(x: Tensor, place: Place | None) -> Tensor:
    """`x` on a place, copied without waiting if it is elsewhere."""
    if x._value.spec.weak or x._value.spec.place == place:
        return x
    if place is not None:
        destination(place, x)
    with entering(scope.get().region):
        return issue("copy_to", [x], {"place": place, "blocking": False})[0]


def strong(x: Tensor) -> Tensor:
    """`x`, or a 0-d tensor of its value if it is a traced function's number."""
    return create("full", None, x, shape=(), fill_value=Var(0)) if x._value.spec.weak else x


def zeros_as(x: Tensor) -> Tensor:
    """Zeros of the spec of `x`, in its session."""
    zeros = create("zeros", None, near=x, shape=() if x.size is None else x.shape, dtype=x.dtype)
    if x.size is None:
        (zeros,) = issue("broadcast_like", [zeros, x], {})
    return zeros if zeros.layout is x.layout else issue("set_layout", [zeros], {"layout": x.layout.value})[0]


def read(values: Sequence[Value]) -> list[Any]:
    """Download. A function that is being traced cannot, even from outside, since it would do so only once."""
    region = scope.get().region
    if region is not None and not region.floating:
        raise transfer.unreadable(values[0])
    return transfer.download(values)
