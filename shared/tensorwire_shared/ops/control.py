"""Ops that run blocks, or end a run."""

from collections.abc import Sequence
from typing import Any

from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.binding import Bound, bind
from tensorwire_shared.errors import ProgramError
from tensorwire_shared.ops.shapes import check_kind, shapes_agree
from tensorwire_shared.places import Place
from tensorwire_shared.registry import PLACE, Param, op
from tensorwire_shared.specs import WEAK, Spec

_CAPTURES = Param(AttrKind.VARS, ())
_FLAGS: dict[str, Any] = {"any_place": True, "tensors": 0}


def check_predicate(spec: Spec) -> None:
    if spec.size != 1:
        raise ProgramError(f"a condition must be one element, but its shape is {spec.shape}")


def check_one_spec(first: Sequence[Spec], second: Sequence[Spec], what: str) -> None:
    if len(first) != len(second):
        raise ProgramError(f"{what} must keep their number, but there are {len(first)} and {len(second)}")
    for one, other in zip(first, second):
        if one.dtype != other.dtype or one.weak or other.weak or not shapes_agree(one.shape, other.shape):
            raise ProgramError(f"{what} must keep one shape and dtype, not {one.at(None)} and {other.at(None)}")


def bind_cond(
    predicate: Spec, *, branches: Sequence[Any], captures: Sequence[Spec], place: Place | None
) -> list[Bound]:
    check_predicate(predicate)
    if len(branches) != 2:
        raise ProgramError(f"takes 2 branches, not {len(branches)}")
    first = bind(branches[0], captures, place)
    second = bind(branches[1], captures, place, result_places=[spec.place for spec in first.result_specs])
    check_one_spec(first.result_specs, second.result_specs, "the results of both branches")
    return [first, second]


def bind_while(*carried: Spec, cond: Any, body: Any, captures: Sequence[Spec], place: Place | None) -> list[Bound]:
    inputs = [WEAK[int], *carried, *captures]
    test, step = bind(cond, inputs, place), bind(body, inputs, place, result_places=[spec.place for spec in carried])
    if len(test.results) != 1:
        raise ProgramError("a loop's condition must have one result")
    check_predicate(test.result_specs[0])
    check_one_spec(carried, step.result_specs, "loop variables")
    return [test, step]


@op(
    "cond",
    "Run the first branch if the input is true, else the second. Both take the captures.",
    {"branches": Param(AttrKind.BLOCKS), "captures": _CAPTURES, "place": PLACE},
    **_FLAGS,
)
def _cond(predicate: Spec, **attrs: Any) -> list[Spec]:
    return bind_cond(predicate, **attrs)[0].result_specs


@op(
    "while_loop",
    "Replace the inputs by the body's results while cond holds. Both take the iteration, the inputs and the captures.",
    {"cond": Param(AttrKind.BLOCK), "body": Param(AttrKind.BLOCK), "captures": _CAPTURES, "place": PLACE},
    min_inputs=1,
    **_FLAGS,
)
def _while_loop(*carried: Spec, **attrs: Any) -> list[Spec]:
    bind_while(*carried, **attrs)
    return list(carried)


@op(
    "refuse_if",
    "The first input, unless an element of the second is true. Then it fails with the message.",
    {"message": Param(AttrKind.STRING)},
    moves_data=True,
)
def _refuse_if(x: Spec, wrong: Spec, *, message: str) -> Spec:
    check_kind(wrong, "b", "the second input")
    return x


@op(
    "run",
    "Run a defined program: its id, then a value for each variable in `inputs`. Gives the variables in `outputs`.",
    {
        "inputs": Param(AttrKind.INT64S),
        "outputs": Param(AttrKind.INT64S),
        "writes": Param(AttrKind.INT64S, ()),
        "place": Param(AttrKind.PLACE),
    },
    **_FLAGS,
)
def _run(*operands: Spec, **attrs: Any) -> list[Spec]:
    raise ProgramError("needs a defined program, which only the run instruction of a batch can name")
