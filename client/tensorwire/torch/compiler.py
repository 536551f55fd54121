"""`torch.compile(backend="tensorwire")`. Each graph runs once into a recording, and is a program from then on."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import register_backend
from torch._dynamo.backends.common import aot_autograd

from tensorwire.connection.sites import warn
from tensorwire.core.context import setting
from tensorwire.core.session import session_of
from tensorwire.core.sink import Value
from tensorwire.static.runner import Runner
from tensorwire.tensor.base import Tensor as Ours
from tensorwire.torch import backend
from tensorwire.torch.emitting import Graph, current_sink, recording, torch_errors
from tensorwire.torch.keys import KEYS
from tensorwire.torch.storage import read, wrap
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import ProgramError

aten = torch.ops.aten
_MAX_PROGRAMS = 64  # of one graph with sizes that vary


def _is_remote(x: Any) -> bool:
    return isinstance(x, Tensor) and x.device.type == backend.NAME


class _Interpreter(torch.fx.Interpreter):
    """Our results may have other strides than the graph expects. It has no writes, so a copy is as good as a view."""

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            return torch.reshape(*self.fetch_args_kwargs_from_env(node)[0])
        if "as_strided" in str(node.target):
            source = node.all_input_nodes[0]
            found, expected = self.env[source], source.meta["val"].stride()
            if all(type(stride) is int for stride in expected) and found.stride() != expected:
                self.env[source] = found.new_empty_strided(found.shape, expected).copy_(found)
        return super().run_node(node)


class _Program:
    def __init__(self, module: torch.fx.GraphModule, args: Sequence[Any]) -> None:
        """`args` has a value for each of the graph's tensors."""
        first = next((x for x in args if isinstance(x, Value)), None)
        graph = Graph(session_of(first) if first else current_sink())  # type: ignore[arg-type]
        inputs = [graph.new_parameter(x.spec) if isinstance(x, Value) else x for x in args]
        with setting(recording, graph):
            outputs = _Interpreter(module).run(*[wrap(x) if isinstance(x, Value) else x for x in inputs])
            if not all(_is_remote(x) for x in outputs if isinstance(x, Tensor)):
                raise ProgramError("it gives a tensor on the CPU")
            results = [graph.local(read(x)) for x in outputs if isinstance(x, Tensor)]
        self._outputs = [Tensor if isinstance(x, Tensor) else x for x in outputs]
        params = [*(x for x in inputs if isinstance(x, Value)), *graph.captured.values(), *graph.key]
        self._params, self._results = tuple(x.id for x in params), tuple(x.id for x in results)
        self._runner, self._captured = Runner(graph.block(params, results)), list(map(Ours, graph.captured))
        self._session, self._draws = graph.session, graph.draws

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if not self._results:
            return self._outputs
        operands: list[Any] = [Ours(x) for x in args if isinstance(x, Value)]
        operands += [*self._captured, *KEYS.take(self._draws)]
        session = self._session
        with torch_errors():
            draft = self._runner.draft(session, session.places[0], self._params, operands, self._results)
            session.commit(draft)
        results = iter(draft.results)
        return [wrap(next(results)) if x is Tensor else x for x in self._outputs]


def _compile(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
    programs: Cache[Hashable, _Program | str] = Cache(_MAX_PROGRAMS)  # or why there is none
    notice = functools.cache(lambda why: warn(f"a compiled graph runs op by op, because {why}"))

    def program_for(args: list[Any]) -> _Program | str:
        if any(isinstance(x, Tensor) for x in args):
            return "it takes a tensor on the CPU"
        key: Any = tuple([(x.owner, x.spec) if isinstance(x, Value) else (type(x), x) for x in args])
        if (found := programs.get(key)) is None:
            try:
                found = programs.put(key, _Program(module, args))
            except ProgramError as error:
                found = programs.put(key, str(error).splitlines()[0])
        return found

    def call(given: list[Any]) -> Any:
        args = [read(x) if _is_remote(x) else x for x in given]
        program = program_for(args)
        if isinstance(program, str):
            notice(program)
            return _Interpreter(module).run(*given)
        given.clear()  # so that the server may reuse what nothing else holds
        return program(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _backend(module: torch.fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
    return aot_autograd(fw_compiler=_compile, bw_compiler=_compile)(module, examples)


register_backend(_backend, backend.NAME)
