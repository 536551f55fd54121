"""Running a block on the server: it is sent once to each session, and run by id from then on."""

from collections.abc import Hashable, Sequence

from tensorwire.core.session import Handle, Session
from tensorwire.core.sink import Draft, Value
from tensorwire.tensor.base import Tensor
from tensorwire_shared.binding import bind_run
from tensorwire_shared.blocks import Block, Operand
from tensorwire_shared.caches import Cache
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import Number
from tensorwire_shared.errors import LimitError
from tensorwire_shared.instructions import Define
from tensorwire_shared.limits import MAX_PROGRAM_BYTES, format_size
from tensorwire_shared.places import Place
from tensorwire_shared.specs import WEAK, Spec, to_literal

_MAX_BINDINGS = 256


class Runner:
    def __init__(self, block: Block) -> None:
        if len(block.packed) > MAX_PROGRAM_BYTES:
            raise LimitError(f"a program's instructions may take {format_size(MAX_PROGRAM_BYTES)}; use a while_loop")
        self.block = block
        self._defined: dict[Session, Handle] = {}
        self._bindings: Cache[tuple[Hashable, ...], tuple[Call, list[Spec]]] = Cache(_MAX_BINDINGS)

    def draft(
        self,
        session: Session,
        place: Place,
        params: tuple[int, ...],
        operands: Sequence[Tensor | Value | Number],
        results: tuple[int, ...],
        writes: tuple[int, ...] = (),
    ) -> Draft:
        """The last results replace the operands at the positions `writes`."""
        specs: list[Spec] = []
        ids: list[Operand] = []
        reads: list[Value] = []
        for operand in operands:
            value = operand._value if isinstance(operand, Tensor) else operand
            if isinstance(value, Value):
                if value.owner is not session:
                    session.refuse(value)
                reads.append(value)
                specs.append(value.spec)
                ids.append(value.id)
            else:
                specs.append(WEAK[type(value)])
                ids.append(to_literal(value))
        key = (place, params, results, writes, *specs)
        binding = self._bindings.get(key)
        if binding is None:
            call = Call("run", {"inputs": params, "outputs": results, "writes": writes, "place": place})
            bound = bind_run(self.block, call, specs)
            for op in bound.ops:
                session.place(op.place)
            binding = self._bindings.put(key, (call, bound.result_specs))
        call, outputs = binding
        replaces: tuple[int, ...] = ()
        if writes and all(specs[n] is spec for n, spec in zip(writes, outputs[-len(writes) :])):
            replaces = tuple([ids[n] for n in writes])  # type: ignore[misc]
        program = self._program(session)
        return Draft(session, call, [program.id, *ids], list(map(session.new_value, outputs)), reads, None, replaces)

    def _program(self, session: Session) -> Handle:
        program = self._defined.get(session)
        if program is None or program.id in session.channel.failed_at:
            program = Handle(session)
            session.submit(Define(program.id, self.block.packed), len(self.block.packed))
            self._defined = {s: p for s, p in self._defined.items() if not s.closed} | {session: program}
        return program
