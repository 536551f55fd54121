"""Running programs."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorwire import tree
from tensorwire.core import transfer
from tensorwire.core.current import current_session
from tensorwire.core.session import Remote, Session
from tensorwire.functions.creation import asarray
from tensorwire.functions.placement import to_numpy
from tensorwire.static.program import Program, default_main_program
from tensorwire.structured import SelectedRows, TensorArray
from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import host_array
from tensorwire.tensor.ops import moved
from tensorwire.tensor.scope import entering, no_grad, scope
from tensorwire.tensor.views import sever, sever_views
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, ProgramError, TensorwireError, brief
from tensorwire_shared.feeds import Fed, check_feed, check_host_feed, sizes_of
from tensorwire_shared.places import Place
from tensorwire_shared.program_file import Slot
from tensorwire_shared.specs import Spec
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY


class Executor:
    """Runs programs on a place: by default the server's first. Only ops under a `device_guard` run elsewhere."""

    def __init__(self, place: object = None) -> None:
        self.place = None if place is None else Place(place)

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Any = None,
        return_numpy: bool = True,
    ) -> list[Any]:
        """Run the ops that the fetches and the program's writes need, and give the fetched values in order.

        Fetches are tensors, structured values or names, in lists that may be nested. A run costs one round trip,
        and none if it fetches nothing or if `return_numpy` is false, which leaves the results on the server.
        """
        if (region := scope.get().region) is not None and not region.floating:
            raise ProgramError("an executor cannot run inside a jit function: it would run only while that is traced")
        program = default_main_program() if program is None else program
        if not isinstance(program, Program):
            raise InvalidTypeError(f"an executor runs a Program, not {brief(program)}; Program.load reads a saved one")
        if not isinstance(feed, Mapping | None):
            raise InvalidTypeError(f"the feed is a dict from names to values, not a {type(feed).__name__}")
        feed = dict(feed or {})
        if unknown := feed.keys() - program.feeds.keys():
            names = ", ".join(program.feeds) or "none"
            raise ProgramError(f"the program has no input {brief(unknown.pop())}; it has {names}")
        slots = [
            None if fetch is None else program.slot(fetch)
            for fetch in _flattened([] if fetch_list is None else fetch_list)
        ]
        fetched = tuple(var for slot in slots if slot is not None for var in slot.variables)
        with entering(None), no_grad():
            tensors = iter(self._launch(program, feed, fetched))
            results = [slot and _assembled(slot, [next(tensors) for _ in slot.variables]) for slot in slots]
            return to_numpy(results) if return_numpy else results

    def _launch(self, program: Program, feed: dict[str, Any], fetched: tuple[int, ...]) -> list[Tensor]:
        region, written = program.region, program.writes()
        results = (*fetched, *written.values())
        if not results:
            return []
        needed = program.needs(results) | written.keys()
        tensors = [capture.source for capture in region.captures.values()] + tree.flatten(feed)[0]
        eager = (x._value.owner for x in tensors if isinstance(x, Tensor) and isinstance(x._value, Remote))
        session = next(eager, None) or current_session()
        place = session.place(self.place)
        weights = program.weights(session, place, needed)
        operands: dict[int, Any] = {var: x for var, x in weights.items() if var in needed}
        for var, x in operands.items():
            if (x.shape, x.dtype) != (region.params[var].shape, region.params[var].dtype):
                raise ProgramError(f"a tensor that was captured as {region.params[var]} has become {x._value.spec}")
        fed = []
        for name, slot in program.feeds.items():
            if name in feed:
                for var, part in zip(slot.variables, _parts(name, slot, feed[name])):
                    operands[var] = _fed(name, region.params[var], part, session, place)
                    if not region.params[var].known:
                        fed.append(Fed(f"the feed {name!r}", region.params[var].shape, operands[var].shape))
            elif not needed.isdisjoint(slot.variables):
                raise ProgramError(f"the feed {name!r} is missing")
        sizes_of(fed, program.conditions)
        if region.key:
            operands.update(zip((x._value.id for x in region.key), session.take_keys(region.draws)))
        positions = {var: position for position, var in enumerate(operands)}
        replaced = tuple(positions[var] for var in written)
        targets = [weights[var] for var in written]
        for target in targets:
            writes.settle(target)
        with session.write_lock:
            draft = program.runner().draft(session, place, tuple(operands), list(operands.values()), results, replaced)
            outputs = list(map(Tensor, draft.results))
            for target, new in zip(targets, outputs[len(fetched) :]):
                if (new.shape, new.dtype) != (target.shape, target.dtype):
                    sever(target)
                    sever_views(target)  # they keep the old value, as after an eager assign
            writes.commit(draft, targets, outputs[len(fetched) :], [False] * len(targets))
        return outputs[: len(fetched)]


def _flattened(fetches: Any) -> Iterator[Any]:
    if isinstance(fetches, list | tuple):
        for fetch in fetches:
            yield from _flattened(fetch)
    else:
        yield fetches


def _assembled(slot: Slot, parts: list[Tensor]) -> Any:
    if slot.kind == SELECTED_ROWS:
        return SelectedRows.of_parts(parts[0], parts[1], slot.height)
    return parts[0] if slot.kind == DENSE else TensorArray.of_parts(parts)


def _parts(name: str, slot: Slot, value: Any) -> list[Any]:
    if slot.kind == SELECTED_ROWS and isinstance(value, SelectedRows) and value.height == slot.height:
        return [value.rows.astype(dtypes.int64, copy=False), value.value]
    if (
        slot.kind == TENSOR_ARRAY
        and isinstance(value, TensorArray | list | tuple)
        and len(value) == len(slot.variables)
    ):
        return list(value)
    if slot.kind == DENSE and not isinstance(value, TensorArray | SelectedRows):
        return [value]
    size = {SELECTED_ROWS: f" of height {slot.height}", TENSOR_ARRAY: f" of {len(slot.variables)} items", DENSE: ""}
    raise ProgramError(f"the feed {name!r} must be a {slot.kind}{size[slot.kind]}, not {brief(value)}")


def _fed(name: str, declared: Spec, value: Any, session: Session, place: Place) -> Tensor:
    """Host data is cast. A tensor must have the declared dtype."""
    if isinstance(value, Tensor):
        check_feed(name, declared, value.shape, value.dtype)
        return asarray(moved(value, place), layout=declared.layout)
    try:
        array = host_array(value)
    except TensorwireError as error:
        raise type(error)(f"the feed {name!r}: {error}") from None
    check_host_feed(name, declared, array)
    return Tensor(transfer.upload(session, array, declared.shaped(array.shape).at(place)))
