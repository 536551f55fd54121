"""Building, saving and loading programs."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorwire import tree
from tensorwire.autograd.functional import as_list, gradients_of
from tensorwire.core import transfer
from tensorwire.core.context import Setting
from tensorwire.core.session import Remote, Session
from tensorwire.core.sink import Value
from tensorwire.files.atomic import replacing
from tensorwire.functions.arguments import integer
from tensorwire.static.listing import listing
from tensorwire.static.region import Region, current_region
from tensorwire.static.runner import Runner
from tensorwire.static.sizes import Size
from tensorwire.structured import SelectedRows, TensorArray
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import Scope, entering, scope
from tensorwire.tensor.views import root_of
from tensorwire_shared import dtypes, formulas, program_file
from tensorwire_shared.blocks import Block, Instruction, prune
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, ProgramError, brief
from tensorwire_shared.feeds import Condition
from tensorwire_shared.host_arrays import castable
from tensorwire_shared.limits import check_name
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.program_file import SavedProgram, Slot
from tensorwire_shared.specs import spec_of
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY


class Program:
    """Recorded ops. Build one under `program_guard`, and run it with an `Executor`.

    An eager tensor that it uses is captured: each run reads its value then, and writes to it happen at each run.
    """

    def __init__(self) -> None:
        self.region = Region()
        self.feeds: dict[str, Slot] = {}
        self.outputs: dict[str, Slot] = {}
        self.conditions: tuple[Condition, ...] = ()
        self.own_writes: dict[int, int] = {}  # to weights, from a file or an export
        self._resident: dict[Session, dict[int, Tensor]] = {}  # the constants and loaded weights, once uploaded
        self._runner: Runner | None = None
        self._needs: Cache[tuple[int, ...], set[int]] = Cache(64)
        _programs[self.region] = self

    @property
    def ops(self) -> list[Instruction]:
        return list(self.region.ops)

    def output(self, name: str, value: Any) -> None:
        """Name a tensor or structured value, so that it can be fetched by name and from a saved program."""
        self.outputs[check_name(name, "an output's name")] = self.slot(value)

    def slot(self, value: Any) -> Slot:
        """Where a name, a tensor or a structured value is held."""
        if isinstance(value, str):
            if value not in self.outputs and value not in self.feeds:
                named = ", ".join(self.outputs) or "none; name one with program.output()"
                raise ProgramError(f"the program has no output {brief(value)}; it has {named}")
            return self.outputs.get(value) or self.feeds[value]
        if not isinstance(value, Tensor | TensorArray | SelectedRows):
            raise InvalidTypeError(f"a program's result is a tensor or a structured value, not {brief(value)}")
        parts = tree.flatten(value)[0]
        for x in parts:
            eager = isinstance(root_of(x)._value, Remote)
            if not (id(root_of(x)) in self.region.captures if eager else x._value.owner is self.region):
                raise ProgramError(f"this tensor is {'eager, and unused by this' if eager else 'from another'} program")
        variables = tuple(self.region.local(x)._value.id for x in parts)
        if isinstance(value, SelectedRows):
            return Slot(SELECTED_ROWS, variables, value.height)
        return Slot(DENSE if isinstance(value, Tensor) else TENSOR_ARRAY, variables)

    def writes(self) -> dict[int, int]:
        """Each captured tensor's variable that a run overwrites, and the variable that it gets."""
        written = {c.initial._value.id: c.proxy._value.id for c in self.region.captures.values() if c.written}
        return self.own_writes | written

    def runner(self) -> Runner:
        region, known = self.region, self._runner
        if known is None or (len(known.block.ops), len(known.block.params)) != (len(region.ops), len(region.params)):
            known = self._runner = Runner(Block(dict(region.params), region.ops))
        return known

    def needs(self, results: tuple[int, ...]) -> set[int]:
        return self._needs.get(results) or self._needs.put(results, prune(self.region.ops, results)[1])

    def weights(self, session: Session, place: Place, needed: set[int]) -> dict[int, Tensor]:
        """The tensors behind the parameters that are not fed. The program's own are brought to `place`."""
        if session not in self._resident:
            self._resident = {s: tensors for s, tensors in self._resident.items() if not s.closed} | {session: {}}
        resident = self._resident[session]
        for var in needed & self.region.constants.keys():
            if var not in resident:
                array, declared = self.region.constants[var], self.region.params[var]
                resident[var] = Tensor(transfer.upload(session, array, declared.at(place)))
            elif resident[var].place != place:
                resident[var] = resident[var].copy_to(place, blocking=False).detach()
        return resident | {c.initial._value.id: c.source for c in self.region.captures.values()}

    def saved(self) -> SavedProgram:
        """Each weight is a tensor with its present value, or a host array if no session has changed it."""
        region, writes = self.region, self.writes()
        weights: dict[int, Any] = dict(region.constants)
        for session, held in self._resident.items():
            weights |= {var: x for var, x in held.items() if var in writes and not session.closed}
        weights |= {c.initial._value.id: c.source for c in region.captures.values()}
        for var, weight in weights.items():
            if (weight.shape, weight.dtype) != (region.params[var].shape, region.params[var].dtype):
                raise ProgramError(f"a captured tensor is no longer {region.params[var]}, as the program needs")
        block = Block({var: spec.at(None) for var, spec in region.params.items()}, region.ops)
        key = tuple(x._value.id for x in region.key)
        return SavedProgram(block, self.feeds, self.outputs, weights, writes, key, region.draws, self.conditions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program and the present values of its captured tensors, replacing any such file atomically."""
        saved = self.saved()
        remote = {var: x._value for var, x in saved.weights.items() if isinstance(x, Tensor)}
        with entering(None):
            saved.weights.update(zip(remote, transfer.download(list(remote.values())) if remote else []))
        with replacing(path) as file:
            file.writelines(saved.pieces())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Program":
        """Read a saved program. Its weights go to the executor's place when it first runs."""
        with Path(path).expanduser().open("rb") as file:
            saved, program = program_file.read(file, str(path)), cls()
        region, block = program.region, saved.block
        region.params, region.ops = dict(block.params), list(block.ops)
        for var, array in saved.weights.items():
            region.constants[var] = castable(array, array.dtype).astype(array.dtype, copy=False)
        region.variables = 1 + max([-1, *block.params, *(var for op in block.ops for var in op.outputs)])
        region.key = tuple(Tensor(Value(var, block.params[var], region)) for var in saved.key)
        region.draws, program.conditions = saved.draws, saved.conditions
        program.feeds, program.outputs, program.own_writes = saved.feeds, saved.outputs, saved.writes
        return program

    def __str__(self) -> str:
        return listing(Block(self.region.params, self.region.ops), self.feeds, self.outputs, self.writes())

    def __repr__(self) -> str:
        return f"<Program of {len(self.region.ops)} ops, feeds {list(self.feeds)}, outputs {list(self.outputs)}>"


_programs: weakref.WeakValueDictionary[Region, Program] = weakref.WeakValueDictionary()
_default = Program()


def default_main_program() -> Program:
    """The program of the enclosing `program_guard`, or else the default one."""
    region = current_region()
    return _default if region is None else _programs.get(region.lineage[0], _default)


def program_guard(program: Program | None = None) -> Setting[Scope]:
    """Record the ops inside into `program`, by default the default one, instead of running them."""

    def inside(outer: Scope) -> Scope:
        if not isinstance(program, Program | None):
            raise InvalidTypeError(f"program_guard takes a Program, not {brief(program)}")
        return Scope((program or default_main_program()).region, outer.place)

    return Setting(scope, inside, gives=default_main_program)


def data(
    name: str,
    shape: Sequence[Any],
    dtype: Any = None,
    *,
    layout: Layout | str = Layout.NCHW,
    kind: type = Tensor,
) -> Any:
    """Declare an input, to be fed by name. A size that is a name, None or -1 may differ from run to run.

    Only a named one can be computed with, and the inputs that share a name must agree about it.

    With `kind=tw.SelectedRows`, `shape` is the dense one. With `kind=tw.TensorArray`, it lists the items' shapes.
    """
    program, dtype = default_main_program(), dtypes.as_dtype("float64" if dtype is None else dtype)
    if scope.get().region not in (None, program.region):
        raise ProgramError("data() belongs at the top level of a program, not in a branch, a loop or a jit function")
    if check_name(name, "an input's name") in program.feeds:
        raise ProgramError(f"the program already has an input named {name!r}")

    def declared(size: Any) -> Any:
        if isinstance(size, str | Size):
            return formulas.named(size) if isinstance(size, str) else program.region.formula_of(size)
        return None if size is None or size == -1 else integer(size)

    def declare(sizes: Any, dtype: dtypes.DType = dtype) -> Tensor:
        is_one = isinstance(sizes, str | Size) or not hasattr(sizes, "__iter__")
        listed = tuple(map(declared, [sizes] if is_one else sizes))
        return program.region.parameter(spec_of(listed, dtype, None, Layout(layout)))

    value: Any
    if kind is Tensor:
        value = declare(shape)
    elif kind is TensorArray:
        value = TensorArray(map(declare, shape))
    elif kind is SelectedRows and len(shape) and type(declared(shape[0])) is int:
        height = integer(shape[0])
        value = SelectedRows(declare([None], dtypes.int64), declare([None, *shape[1:]]), height)
    else:
        raise InvalidArgumentError("data: the kind is Tensor, TensorArray, or SelectedRows with a fixed height")
    program.feeds[name] = program.slot(value)
    return value


def gradients(targets: Any, inputs: Any, target_gradients: Any = None) -> list[Any]:
    """Add ops for the gradient of the sum of `targets` with respect to each of `inputs`, or None where it has none."""
    first = targets[0] if isinstance(targets, list | tuple) and targets else targets
    if not isinstance(first, Tensor) or not isinstance(first._value.owner, Region):
        raise ProgramError("static.gradients takes a program's tensors; for eager ones use tw.grad")
    with entering(first._value.owner):
        return gradients_of(as_list(targets, "targets"), as_list(inputs, "inputs"), target_gradients, True, True)
