"""PyTorch traces as if no size were 0 or 1, and misses a branch or a `squeeze` that would go another way there.

So the module and its graph are both run at those sizes, and the program refuses each at which they differ.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorwire.connection.sites import warn
from tensorwire.torch.exporting.symbols import Symbols, all_hold
from tensorwire_shared import formulas
from tensorwire_shared.feeds import Condition
from tensorwire_shared.ops.shapes import is_fixed


def refusals(module: torch.nn.Module, exported: ExportedProgram, examples: Any, symbols: Symbols) -> list[Condition]:
    conditions = [Condition(abs(size - 1) - 1, f"{size} != 1") for size in dict.fromkeys(_squeezed(exported, symbols))]
    for _, text in conditions:
        warn(f"the module squeezes an axis whose size varies, so the program needs {text}")
    for small in _cases(list(symbols.examples)):
        sizes = symbols.examples | small
        is_allowed = all_hold([*symbols.conditions, *conditions], sizes)
        if is_allowed and _differs(module, exported, _cut(exported, examples, symbols, sizes)):
            text = " or ".join(f"{name} != {size}" for name, size in small.items())
            distance: Any = sum(abs(formulas.named(name) - size) for name, size in small.items())
            conditions.append(Condition(distance - 1, text))
            if 0 not in small.values():
                warn(f"the module takes another path at a size of 1, so the program needs {text}")
    return conditions


def _squeezed(exported: ExportedProgram, symbols: Symbols) -> Iterator[formulas.Formula]:
    """PyTorch's graph would drop such an axis where it is 1, and a program's shapes have one rank."""
    for node in exported.graph.nodes:
        if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
            shape = symbols.shape(node.args[0].meta["val"])
            axes = pytree.tree_leaves(node.args[1:]) if node.args[1:] and shape else range(len(shape))
            yield from (shape[axis] for axis in axes if not is_fixed(shape[axis]))


def _cases(names: Sequence[str]) -> Iterator[dict[str, int]]:
    yield from ({name: size} for size in (1, 0) for name in names)
    if len(names) > 1:
        yield dict.fromkeys(names, 1)


def _placeholders(exported: ExportedProgram) -> Iterator[tuple[Any, Any]]:
    return zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)


def _cut(exported: ExportedProgram, examples: Any, symbols: Symbols, sizes: Mapping[str, int]) -> Any:
    """The examples at those sizes. Floats are made uneven, since zeros or ones would hide most differences."""
    leaves, structure = pytree.tree_flatten(examples)
    traced = [node.meta.get("val") for node, spec in _placeholders(exported) if spec.kind is InputKind.USER_INPUT]
    for n, (x, like) in enumerate(zip(leaves, traced)):
        if isinstance(x, torch.Tensor):
            x = x.detach()[tuple(slice(formulas.at(size, sizes)) for size in symbols.shape(like))]
            ripple = torch.arange(1, x.numel() + 1).sin().abs().reshape(x.shape)
            leaves[n] = x + ripple.to(x) if x.is_floating_point() else x.clone(memory_format=torch.contiguous_format)
    return pytree.tree_unflatten(leaves, structure)


def _differs(module: torch.nn.Module, exported: ExportedProgram, examples: Any) -> bool:
    def direct() -> list[Any]:
        state = {name: x.clone() for name, x in module.named_buffers()}
        given = pytree.tree_map_only(torch.Tensor, torch.clone, examples)
        return pytree.tree_leaves(torch.func.functional_call(module, state, *given))

    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        try:
            expected, again = direct(), direct()
        except Exception:  # then there is no result to be true to
            return False
        fed, state = iter(pytree.tree_leaves(examples)), {**exported.state_dict, **exported.constants}
        inputs = [next(fed) if s.kind is InputKind.USER_INPUT else state[s.target] for _, s in _placeholders(exported)]
        with contextlib.suppress(RuntimeError, AssertionError, IndexError):
            results = zip(exported.graph_module(*inputs), exported.graph_signature.output_specs)
            found = [x for x, spec in results if spec.kind is OutputKind.USER_OUTPUT]
            return len(found) != len(expected) or not all(map(_agree, found, expected, again))
    return True


def _agree(found: Any, expected: Any, again: Any) -> bool:
    """Of a random result, only the shape counts."""
    if not isinstance(expected, torch.Tensor):
        return bool(found == expected)
    if found.shape != expected.shape:
        return False
    found, expected, again = (x.cpu().to(torch.complex128).nan_to_num() for x in (found, expected, again))
    return not expected.equal(again) or bool((found - expected).norm() <= 0.02 * expected.norm() + 1e-5)
