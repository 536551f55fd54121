"""Running a block on the server: it is sent once to each session, and run by id from then on."""

from collections.abc import Sequence
from typing import Any

from tensorwire.connection.sites import site_of
from tensorwire.core.session import Session
from tensorwire.core.values import Remote, Value
from tensorwire.tensor.dispatch import emit
from tensorwire_shared import dtypes
from tensorwire_shared.binding import bind_run
from tensorwire_shared.blocks import Block
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import InvalidArgumentError, LimitError
from tensorwire_shared.limits import MAX_PROGRAM_BYTES, format_size
from tensorwire_shared.places import Place
from tensorwire_shared.specs import WEAK, Spec, spec_of, to_literal

_MAX_BINDINGS = 256


class Runner:
    def __init__(self, block: Block) -> None:
        if len(block.packed) > MAX_PROGRAM_BYTES:
            raise LimitError(f"a program's instructions may take {format_size(MAX_PROGRAM_BYTES)}; use a while_loop")
        self.block = block
        self._defined: dict[Session, Remote] = {}
        self._bindings: dict[tuple[Any, ...], tuple[bytes, list[Spec]]] = {}

    def run(
        self,
        session: Session,
        place: Place,
        params: tuple[int, ...],
        operands: Sequence[Any],
        results: tuple[int, ...],
        writes: tuple[int, ...] = (),
    ) -> list[Remote]:
        """Operands are values or Python numbers. The last results replace the operands at the positions `writes`."""
        specs, ids = [], []
        for operand in operands:
            if not isinstance(operand, Value):
                specs.append(WEAK[type(operand)])
                ids.append(to_literal(operand))
            elif operand.owner is session:
                specs.append(operand.spec)
                ids.append(operand.id)  # type: ignore[arg-type]
            else:
                if isinstance(operand, Remote):
                    operand.owner.channel.check()
                raise InvalidArgumentError("the program's tensors belong to different sessions")
        key = (place, params, results, writes, *specs)
        binding = self._bindings.get(key)
        if binding is None:
            call = Call("run", {"inputs": params, "outputs": results, "writes": writes, "place": place})
            bound = bind_run(self.block, call, specs)
            for op in bound.ops:
                session.place(op.place)
            if len(self._bindings) >= _MAX_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[key] = call.packed, bound.result_specs
        packed, outputs = binding
        replaces = []
        if writes and all(specs[n] is spec for n, spec in zip(writes, outputs[-len(writes) :])):
            replaces = [ids[n] for n in writes]
        return emit(session, packed, [self._program(session).id, *ids], outputs, replaces)  # type: ignore[arg-type]

    def _program(self, session: Session) -> Remote:
        program = self._defined.get(session)
        if program is None or program.id in session.channel.failed_at:
            program = Remote(next(session.ids), spec_of((), dtypes.bool_), session)
            session.submit(("define", program.id, self.block.packed), len(self.block.packed))
            session.sites.append(site_of(program.id))
            self._defined = {s: p for s, p in self._defined.items() if not s.closed} | {session: program}
        return program
