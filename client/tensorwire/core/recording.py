"""The sink that keeps its ops, to make a block of them."""

from collections.abc import Sequence
from typing import NoReturn

from tensorwire.core.session import Session
from tensorwire.core.sink import Assignment, Draft, Sink, Value
from tensorwire_shared.blocks import Block, Instruction, prune
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import ProgramError
from tensorwire_shared.specs import Spec


class Recording(Sink):
    def __init__(self, session: Session | None = None) -> None:
        """Without a session, its places float until it is run."""
        super().__init__()
        self.session, self.floating = session, session is None
        self.params: dict[int, Spec] = {}
        self.ops: list[Instruction] = []
        self.variables = 0

    def new_value(self, spec: Spec) -> Value:
        self.variables += 1
        return Value(self.variables - 1, spec, self)

    def new_parameter(self, spec: Spec) -> Value:
        value = self.new_value(spec)
        self.params[value.id] = spec
        return value

    def commit(self, draft: Draft) -> None:
        if draft.call.op.dynamic:
            raise ProgramError(
                f"{draft.call.name}: the result's shape depends on the data, as with a boolean mask, "
                "which a program cannot allow; use tw.where, or do this step outside the program"
            )
        place = draft.place if self.floating else draft.results[0].spec.place
        self.ops.append(Instruction(draft.call, tuple(draft.operands), tuple(x.id for x in draft.results), place))

    def overwrite(self, draft: Draft, olds: list[Value], assignments: Sequence[Assignment]) -> None:
        self.commit(draft)
        for holder, name, value in assignments:
            setattr(holder, name, value)

    def refuse(self, value: Value) -> NoReturn:
        raise ProgramError("this tensor belongs to another program, or to a branch, loop or trace that has ended")

    def needed(self, results: Sequence[Value]) -> set[int]:
        """The parameters that these results depend on."""
        return prune(self.ops, [value.id for value in results])[1]

    def block(self, params: Sequence[Value], results: Sequence[Value]) -> Block:
        """The ops that lead from these parameters to these results."""
        ids = [value.id for value in results]
        return Block({value.id: value.spec for value in params}, prune(self.ops, ids)[0], ids)

    def _observe(self, call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        if self.session is not None and self.session.profile:
            self.session.profile.record_op(call, inputs, outputs)
