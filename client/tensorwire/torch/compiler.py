"""`torch.compile(backend="tensorwire")`. Each graph runs once into a recording, and is a program from then on."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import register_backend, trace_rules
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext

from tensorwire.connection.sites import warn
from tensorwire.core.context import setting
from tensorwire.core.current import current_session
from tensorwire.core.session import session_of
from tensorwire.core.sink import Value
from tensorwire.static.runner import Runner
from tensorwire.torch import backend
from tensorwire.torch.emitting import Graph, recording, torch_errors
from tensorwire.torch.graphs import (
    Aliases,
    Interpreter,
    draws_on_cpu,
    keys_taken,
    without_saved_inputs,
    writes_as_results,
)
from tensorwire.torch.keys import KEYS, packed, unpacked
from tensorwire.torch.layouts import Order
from tensorwire.torch.storage import laid_out, read, whole_storage, wrap, write
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import ProgramError

_MAX_PROGRAMS = 64  # of one graph with sizes that vary


def _is_remote(x: Any) -> bool:
    return isinstance(x, Tensor) and x.device.type == backend.NAME


def _is_alike(new: Any, old: Any) -> bool:
    return _is_remote(new) and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


class _Result(NamedTuple):
    """A tensor that a program gives."""

    position: int  # of its storage's value among the program's results, or from -1 down of the input that it views
    view: tuple[torch.dtype, int, torch.Size, tuple[int, ...]] | None  # None if it is just that value

    def among(self, tensors: list[Tensor]) -> Tensor:
        whole = tensors[self.position]
        if self.view is None:
            return whole
        return whole.new_empty(0, dtype=self.view[0]).set_(whole.untyped_storage(), *self.view[1:])


class _Drawn(NamedTuple):
    """A random key that a program gives, for the backward pass."""

    number: int  # among its draws


class _Key(NamedTuple):
    """One that a program takes."""

    seed: int
    counter: int


def _results_of(
    graph: Graph, outputs: Sequence[Any], inputs: Sequence[Any], aliases: Aliases, updates: dict[int, int]
) -> tuple[list[Value], list[Any], list[int]]:
    """The values to compute, the outputs with a `_Result` or a `_Drawn` for each tensor, and the inputs that the last
    values replace.
    """
    updates = {n: at for n, at in updates.items() if _is_alike(outputs[n], inputs[at])}
    values: list[Value] = []
    described = list(outputs)
    positions = {id(inputs[n].untyped_storage()): ~at for at, n in enumerate(aliases.inputs)}  # by storage
    for n, x in enumerate(outputs):
        if not isinstance(x, Tensor) or n in updates:
            continue
        if key := graph.packed_keys.get(x.untyped_storage()):
            described[n] = _Drawn(graph.drawn.index(key))
        elif not _is_remote(x):
            raise ProgramError("it gives a tensor on the CPU")
        elif n in aliases.results and not (x.is_conj() or x.is_neg()):
            position = positions.setdefault(id(x.untyped_storage()), len(values))
            if position == len(values):
                values.append(whole_storage(x))
            described[n] = _Result(position, (x.dtype, int(x.storage_offset()), x.shape, x.stride()))
        else:
            described[n] = _Result(len(values), None)
            values.append(read(x))
    for n in updates:
        described[n] = _Result(len(values), None)
        values.append(read(outputs[n]))
    return values, described, list(updates.values())


class _Program:
    def __init__(
        self, module: torch.fx.GraphModule, aliases: Aliases, args: Sequence[Any], updates: dict[int, int]
    ) -> None:
        """`args` has a value or a `_Key` for each of the graph's tensors."""
        if draws_on_cpu(module):
            raise ProgramError("it draws random numbers on the CPU")
        first = next((x for x in args if isinstance(x, Value)), None)
        self._session = session_of(first) if first else current_session()
        graph = Graph(self._session)
        inputs = [graph.new_parameter(x.spec) if isinstance(x, Value) else x for x in args]
        keys = {n: graph.new_key() for n, x in enumerate(args) if type(x) is _Key}
        with setting(recording, graph):
            given = [
                packed(keys[n]) if n in keys else wrap(x) if isinstance(x, Value) else x for n, x in enumerate(inputs)
            ]
            outputs = Interpreter(module, aliases).run(*given)
            values, self._outputs, written = _results_of(graph, outputs, given, aliases, updates)
            results = list(map(graph.local, values))
        params = [*(x for x in inputs if isinstance(x, Value)), *graph.captured.values(), *graph.key]
        params += itertools.chain(*keys.values())
        self._keys, self._writes = list(keys), tuple(params.index(inputs[n]) for n in written)
        self._params, self._results = tuple(x.id for x in params), tuple(x.id for x in results)
        self._runner, self._captured = Runner(graph.block(params, results)), list(graph.captured)
        self._draws = len(graph.drawn)
        self._orders: list[Order] = [None] * len(results)
        for n, x in enumerate(self._outputs):
            if type(x) is _Result and x.view is None:
                self._orders[x.position] = aliases.orders.get(n)

    def __call__(self, args: Sequence[Any], viewed: list[Tensor]) -> list[Any]:
        seed, counter = KEYS.take(self._draws)
        tensors = (self._run(args, seed, counter) if self._results else []) + viewed[::-1]
        return [
            x.among(tensors) if type(x) is _Result else packed((seed, counter + x.number)) if type(x) is _Drawn else x
            for x in self._outputs
        ]

    def _run(self, args: Sequence[Any], seed: int, counter: int) -> list[Tensor]:
        operands: list[Any] = [x for x in args if isinstance(x, Value)]
        operands += [*self._captured, seed, counter, *(number for n in self._keys for number in args[n])]
        session = self._session
        with torch_errors():
            session.hand_over()
            draft = self._runner.draft(session, session.places[0], self._params, operands, self._results, self._writes)
            session.commit(draft)
        return list(map(laid_out, draft.results, self._orders))


def _is_whole(x: Tensor) -> bool:
    return x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()


def _views_a_write(signature: Any) -> bool:
    """Whether a result may be a view of an input that is written. PyTorch takes that view again, at our offset."""
    is_view = any(x.output_type is OutputType.alias_of_input for x in signature.output_info)
    return is_view and any(x.mutates_data for x in signature.input_info)


def _updates(signature: Any) -> dict[int, int]:
    """Each output that PyTorch will copy into an input, with that input. If it fails, it must be the old value."""
    found = enumerate(signature.mutated_inp_runtime_indices if signature and not signature.tokens else ())
    return {n: at for n, at in found if not signature.input_info[at].mutates_metadata}


def _op_by_op(module: torch.fx.GraphModule, aliases: Aliases, given: list[Any], updates: dict[int, int]) -> list[Any]:
    updated = {id(given[at]) for at in updates.values()}
    outputs = [x.clone() if id(x) in updated else x for x in Interpreter(module, aliases).run(*given)]
    for n, at in updates.items():
        if _is_alike(new := outputs[n], given[at]):
            outputs[n] = given[at].clone()
            write(outputs[n], read(new), guarded=True)
    return outputs


def _compile(module: torch.fx.GraphModule, examples: Sequence[Any], is_forward: bool) -> Callable[[list[Any]], Any]:
    signature: Any = TracingContext.get().fw_metadata if is_forward else None
    updated = [len(signature.tokens) + at for at in signature.mutated_inp_runtime_indices] if is_forward else []
    saved = without_saved_inputs(module, signature.num_forward, updated) if is_forward else {}
    writes = writes_as_results(module)
    aliases = Aliases(module, signature.num_forward if is_forward else 0, is_forward and _views_a_write(signature))
    keys, updates = keys_taken(module), _updates(signature) | writes
    programs: Cache[Hashable, _Program | str] = Cache(_MAX_PROGRAMS)  # or why there is none
    notice = functools.cache(lambda why: warn(f"a compiled graph runs op by op, because {why}"))

    def program_for(given: list[Any], args: list[Any]) -> _Program | str:
        if any(isinstance(x, Tensor) for x in args):
            return "it takes a tensor on the CPU"
        if not all(_is_whole(given[n]) for n in aliases.inputs):
            return "it depends on the strides of a view that it takes"
        key: Any = tuple([(x.owner, x.spec) if isinstance(x, Value) else (type(x), type(x) is _Key or x) for x in args])
        if (found := programs.get(key)) is None:
            try:
                found = programs.put(key, _Program(module, aliases, args, updates))
            except ProgramError as error:
                found = programs.put(key, str(error).splitlines()[0])
        return found

    def run(given: list[Any]) -> list[Any]:
        args = [read(x) if _is_remote(x) else x for x in given]
        for n in keys:
            args[n] = _Key(*unpacked(given[n]))
        program = program_for(given, args)
        if isinstance(program, str):
            notice(program)
            return _op_by_op(module, aliases, given, updates)
        viewed = [given[n] for n in aliases.inputs]
        given.clear()  # so that the server may reuse what nothing else holds
        return program(args, viewed)

    def call(given: list[Any]) -> list[Any]:
        kept = {n: given[at] for n, at in (saved | writes).items()}
        results = run(given)
        for n in saved:
            results[n] = kept[n]
        for n in writes:
            kept[n].detach().copy_(results[n])
        return results[: len(results) - len(writes)]

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _backend(module: torch.fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
    forward, backward = functools.partial(_compile, is_forward=True), functools.partial(_compile, is_forward=False)
    return aot_autograd(fw_compiler=forward, bw_compiler=backward)(module, examples)


register_backend(_backend, backend.NAME)
for _package in "tensorwire", "tensorwire_shared":  # or Dynamo would trace the kernels of ops that run between graphs
    trace_rules.add(_package)
