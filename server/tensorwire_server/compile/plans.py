"""A plan: everything about running a call that depends only on its operands' specs. Plans are cached."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorwire_server.backends.base import Array, Backend, Fused, Kernel
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_shared.blocks import is_sized
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import ProgramError, UnsupportedError
from tensorwire_shared.places import CPU, Place, missing_place
from tensorwire_shared.specs import Spec

_HOST = CpuBackend(CPU)  # for arithmetic on bare numbers
# Fused, a result needs no memory, so nothing else would refuse a broadcast that takes days to go through.
_MAX_FUSED_ELEMENTS = 1 << 36
LABEL_BYTES = 64
MAX_QUICK_RUN = 256  # small ops that run with no bookkeeping between them


@dataclass(eq=False, slots=True)
class Plan:
    name: str
    outputs: tuple[Spec, ...]
    backend: Backend = _HOST
    kernel: Kernel | None = None
    fn: Callable[..., Any] = None  # type: ignore[assignment]
    into: Fused | None = None  # `fn`, given arrays to overwrite
    donors: Sequence[Sequence[int]] = ()  # for each output, the operands whose storage it could take
    workspace: int = 0
    view: Callable[[Array], bool] | None = None
    brief: bool = False  # over in microseconds
    plain: bool = False  # `fn` gives one new array, of a known size
    quick: bool = False  # brief and plain
    ops: int = 1  # how many it stands for
    fusable: bool = False
    interim: "Plan | None" = None  # a group's ops one by one, which give the same bits with nothing new to compile
    interim_runs: int = 0  # how many more times an eager batch should use that
    control: Callable[..., Any] | None = None  # runs instead of `fn`, on the executor and cells
    label: bytes = field(init=False)  # its name at a fixed length, to leave where another process can read it

    def __post_init__(self) -> None:
        self.label = self.name.encode()[:LABEL_BYTES].ljust(LABEL_BYTES, b"\0")

    @property
    def only_follows(self) -> bool:
        """Alone it is over before it could be put off, so it joins a group but starts none."""
        return self.quick or self.view is not None


# Makes the `control` of a branch or a loop, from its call and the specs of its inputs and outputs.
ControlFlow: TypeAlias = Callable[["Planner", Call, Sequence[Spec], Sequence[Spec]], Callable[..., Any]]


class Planner:
    def __init__(
        self, backends: Mapping[Place, Backend], gpu_problem: str | None, optimise: bool, control_flow: ControlFlow
    ) -> None:
        self.backends, self.gpu_problem, self.optimise = backends, gpu_problem, optimise
        self.default_place = next(iter(backends))
        self._control_flow = control_flow

    def backend(self, place: Place | None) -> Backend:
        place = place or self.default_place
        if place not in self.backends:
            raise missing_place(place, self.backends, self.gpu_problem)
        return self.backends[place]

    def plan(self, call: Call, inputs: tuple[Spec, ...]) -> Plan:
        if b"size" in call.packed and not is_sized(call):
            raise ProgramError(f"{call.name}: only a program can have a named size")
        call = call.at(self.default_place)
        outputs = call.infer(inputs)
        if call.name in ("cond", "while_loop"):
            return Plan(call.name, outputs, brief=True, control=self._control_flow(self, call, inputs, outputs))
        out = outputs[0]
        backend = _HOST if out.weak else self.backend(out.place)
        if call.name == "copy_to" and inputs[0].place != out.place:
            return self._transfer(self.backend(inputs[0].place), backend, out, call.attrs["blocking"])
        if not backend.supports(call.name):
            raise UnsupportedError(f'{call.name} does not run on {out.place}; move its inputs with copy_to("cpu")')
        kernel = backend.lower(call, inputs, outputs)
        plan = Plan(
            call.name, outputs, backend, kernel, backend.launch(kernel.fn), workspace=kernel.workspace, view=kernel.view
        )
        touched = max(kernel.workspace, *(spec.nbytes for spec in inputs + outputs))
        plan.brief = backend.quick_bytes >= (0 if kernel.view and call.name != "reshape" else touched)
        plan.plain = len(outputs) == 1 and not (kernel.view or call.op.dynamic or out.weak)
        plan.quick = plan.brief and plan.plain
        if self.optimise and kernel.mutate and backend.has_views:
            mutate = backend.launch(kernel.mutate)
            plan.donors = [[0]]
            plan.into = lambda arrays, outs: [plan.fn(*arrays) if outs[0] is None else mutate(*arrays)]
        elif self.optimise and not (out.weak or call.op.dynamic) and backend.can_fuse(kernel):
            plan.fusable = max(spec.size for spec in outputs) <= _MAX_FUSED_ELEMENTS
        return plan

    def _transfer(self, source: Backend, target: Backend, spec: Spec, blocking: bool) -> Plan:
        driver = target if target.drives_copies else source
        return Plan("copy_to", (spec,), target, fn=lambda data: driver.copy(source, target, data, spec, blocking))
