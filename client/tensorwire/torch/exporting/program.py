"""`tensorwire.torch.export`: a module's inputs, weights and outputs as a program's."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorwire.core.sink import Value
from tensorwire.static.program import Program, data, program_guard
from tensorwire.static.sizes import shown
from tensorwire.tensor import foreign
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import strong
from tensorwire.tensor.scope import entering
from tensorwire.torch.exporting.nodes import Recorder
from tensorwire.torch.exporting.small_sizes import refusals
from tensorwire.torch.exporting.symbols import Symbols
from tensorwire.torch.exporting.views import RULES
from tensorwire.torch.storage import ours
from tensorwire.torch.table import is_translated
from tensorwire_shared.errors import InvalidTypeError, ProgramError, brief

aten = torch.ops.aten
_Path = tuple[Any, ...]


def export(
    module: torch.nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Program:
    """A module as a program, through `torch.export.export`, whose arguments these are.

    Its inputs are named as in `forward`, and its outputs by their keys. Each dynamic dimension is a named size, and
    may be given as just a name: `{"x": {0: "batch"}}`. Weights on the tensorwire device stay there.
    """
    if not isinstance(module, torch.nn.Module):
        raise InvalidTypeError(f"export takes a torch.nn.Module, not {brief(module)}")
    args, kwargs = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    unnamed = pytree.tree_map_only(str, lambda _: Dim.DYNAMIC, dynamic_shapes)
    exported = torch.export.export(module, *_untied((args, kwargs)), dynamic_shapes=unnamed)
    paths = _input_paths(module, args, kwargs)
    symbols = _symbols(exported, paths, _by_name(dynamic_shapes, paths))
    exported = exported.run_decompositions(_decompositions())
    program = Program()
    with entering(None), program_guard(program):
        inputs = _inputs(exported, program, paths, symbols)
        _outputs(exported, program, inputs, Recorder(symbols).run(exported.graph_module, list(inputs.values())))
    program.conditions = (*symbols.conditions, *refusals(module, exported, (args, kwargs), symbols))
    return program


def _untied(examples: Any) -> Any:
    """One tensor that is the example for two inputs would make them one."""
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), examples)


def _keys(path: Any) -> _Path:
    return tuple(next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name)) for key in path)


def _input_paths(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Path]:
    """For each leaf of the arguments: the name of its parameter, and its keys within that."""
    signature, names = inspect.signature(module.forward), list[_Path]()
    for name, value in signature.bind_partial(*args).arguments.items():
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [(name, n) for n in range(len(value))] if is_rest else [(name,)]
    paths = [_keys(path) for path, _ in pytree.tree_flatten_with_path((args, kwargs))[0]]
    return [(*names[first], *rest) if side == 0 else (first, *rest) for side, first, *rest in paths]


def _by_name(dynamic_shapes: Any, paths: list[_Path]) -> Any:
    if isinstance(dynamic_shapes, list | tuple):
        return dict(zip(dict.fromkeys(path[0] for path in paths), dynamic_shapes))
    return dynamic_shapes


def _declared(dynamic_shapes: Any, path: _Path) -> Any:
    try:
        for key in path:
            dynamic_shapes = dynamic_shapes[key]
    except (LookupError, TypeError):
        return None
    return dynamic_shapes


def _user_inputs(exported: ExportedProgram, paths: list[_Path]) -> Iterator[tuple[_Path, Any]]:
    nodes = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)
    return zip(paths, [node for node, spec in nodes if spec.kind is InputKind.USER_INPUT], strict=True)


def _symbols(exported: ExportedProgram, paths: list[_Path], dynamic_shapes: Any) -> Symbols:
    """A dimension with no name of its own, such as `Dim.AUTO`, is called after its input and axis."""
    sizes = [
        (_declared(dynamic_shapes, (*path, axis)), "_".join(map(str, (*path, axis))), size)
        for path, node in _user_inputs(exported, paths)
        for axis, size in enumerate(getattr(node.meta["val"], "shape", ()))
        if isinstance(size, torch.SymInt)
    ]
    symbols = Symbols()
    for dim, default, size in sorted(sizes, key=lambda each: not isinstance(each[0], str | Dim)):
        if isinstance(dim := getattr(dim, "root", dim), Dim):
            symbols.name(size, dim.__name__, dim.min, exported.range_constraints)
        else:
            symbols.name(size, dim if isinstance(dim, str) else default, 0, exported.range_constraints)
    if sizes:
        environment = sizes[0][2].node.shape_env
        symbols.require([environment.replace(guard.expr) for guard in environment.guards])
    return symbols


def _decompositions() -> Any:
    """PyTorch takes apart all but the ops that the device runs whole."""
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    kept = {op for op in table if op in RULES or (is_translated(op) and not (op._schema.is_mutable or op.is_view))}
    kept -= {aten.native_batch_norm.default}  # it writes, although its schema does not say so
    return {
        op: rule for op, rule in table.items() if op not in kept and op is not aten.scaled_dot_product_attention.default
    }


def _inputs(exported: ExportedProgram, program: Program, paths: list[_Path], symbols: Symbols) -> dict[Any, Any]:
    """For each of the graph's inputs, by its name in the module or else by its node."""
    fed = {node: ".".join(map(str, path)) for path, node in _user_inputs(exported, paths)}
    state, tied = {**exported.state_dict, **exported.constants}, dict[Any, Value]()
    inputs: dict[Any, Any] = {}
    for node, spec in zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs):
        example = node.meta.get("val")
        if node in fed and isinstance(example, torch.Tensor):
            shape = [shown(size, program.region) for size in symbols.shape(example)]
            inputs[node] = data(fed[node], shape, ours(example.dtype))._value
        elif node in fed or not node.users:
            inputs[spec.target or node] = example
        else:
            x = state[str(spec.target)]
            key = x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj()
            inputs[spec.target] = tied[key] = tied.get(key) or _weight(program, x)
    return inputs


def _weight(program: Program, x: torch.Tensor) -> Value:
    with entering(None):
        remote = foreign.remote_value(x)
    return program.region.local(to_tensor(x.detach()) if remote is None else Tensor(remote))._value


def _outputs(exported: ExportedProgram, program: Program, inputs: dict[Any, Any], results: list[Any]) -> None:
    given = []
    for spec, result in zip(exported.graph_signature.output_specs, results):
        if spec.kind is OutputKind.USER_OUTPUT:
            given.append(result)
        elif isinstance(target := inputs.get(spec.target), Value):
            program.own_writes[target.id] = result.id
    numbered = pytree.tree_unflatten(range(len(given)), exported.call_spec.out_spec)
    for path, position in pytree.tree_flatten_with_path(numbered)[0]:
        keys, result = _keys(path), given[position]
        name = ".".join(map(str, keys if keys and isinstance(keys[0], str) else ("output", *keys)))
        if isinstance(result, Value):
            program.output(name, Tensor(result))
        elif result is not None and not isinstance(result, str):
            program.output(name, strong(to_tensor(shown(result, program.region))))
    if not program.outputs:
        raise ProgramError("the module gives no tensor")
