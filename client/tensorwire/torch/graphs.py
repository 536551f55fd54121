"""Running one of PyTorch's graphs on the device, whose results may have other strides than the graph expects."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from tensorwire.torch import backend, device
from tensorwire.torch.layouts import order_in_memory

aten = torch.ops.aten


def _memory_of(node: Any) -> int | None:
    """What tells apart the storages that the graph was traced with. None unless the node gives a tensor."""
    example = node.meta.get("val") if isinstance(node, Node) else None
    return example.untyped_storage()._cdata if isinstance(example, Tensor) else None


def draws_on_cpu(module: GraphModule) -> bool:
    """A program would keep those numbers as constants."""
    draws = [
        node for node in module.graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    ]
    firsts = [pytree.tree_leaves(node.meta.get("val"))[0] for node in draws]  # a later result may be a key
    return any(isinstance(x, Tensor) and x.device.type == "cpu" for x in firsts)


def keys_taken(module: GraphModule) -> list[int]:
    """The positions of the inputs that are random keys, which a forward graph has drawn."""
    uses = module.graph.find_nodes(op="call_function", target=torch.ops.tensorwire.attention_backward.default)
    keys = {_memory_of(node.args[8]) for node in uses} - {None}
    return [n for n, node in enumerate(module.graph.find_nodes(op="placeholder")) if _memory_of(node) in keys]


def without_saved_inputs(module: GraphModule, visible: int, updated: Collection[int]) -> dict[int, int]:
    """Make a forward graph give None for each input that it keeps for the backward pass, which may write to that.

    Gives the position of each such result, with that of its input. An input in `updated` is kept by its old value.
    """
    inputs = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if at not in updated}
    output = module.graph.output_node()
    results = pytree.tree_leaves(output.args[0])
    saved = {n: inputs[node] for n, node in enumerate(results) if n >= visible and node in inputs}
    output.args = (tuple(None if n in saved else node for n, node in enumerate(results)),)
    return saved


def writes_as_results(module: GraphModule) -> dict[int, int]:
    """Make the graph give what it would copy into its inputs, as a hook in the backward pass may have it do.

    Gives the position of each such result, after all the others, with that of its input.
    """
    graph = module.graph
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results, writes = pytree.tree_leaves(output.args[0]), {}
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        writes[len(results)] = inputs.index(node.args[0])
        results.append(node.args[1])
        output.args = (tuple(results),)
        node.replace_all_uses_with(node.args[1])
        graph.erase_node(node)
        results = list(output.args[0])
    return writes


def _state_holder(args: Any, kwargs: Any) -> Any:
    """The module with the random state of the device that an op runs on."""
    devices = [x.device if isinstance(x, Tensor) else x for x in pytree.tree_leaves((args, kwargs))]
    return device if any(isinstance(x, torch.device) and x.type == backend.NAME for x in devices) else torch


def _saving_state(op: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return _state_holder(args, kwargs).get_rng_state(), op(*args, **kwargs)


def _with_state(state: Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    holder = _state_holder(args, kwargs)
    current = holder.get_rng_state()
    holder.set_rng_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        holder.set_rng_state(current)


_STAND_INS: dict[Any, Any] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    # A checkpoint draws its numbers again through these, which know only PyTorch's own devices.
    run_and_save_rng_state: _saving_state,
    run_with_rng_state: _with_state,
}


def _sees_layout(node: Node) -> bool:
    names = "as_strided", "sym_stride", "sym_storage_offset"
    return node.op == "call_function" and any(name in str(node.target) for name in names)


class Aliases:
    """Where a graph's layout in memory can be seen: by an op on strides, or in results that share a storage."""

    def __init__(self, module: GraphModule, visible: int, sees_all_inputs: bool) -> None:
        """So many of its first results reach the user. The rest are kept for the backward pass."""
        inputs = module.graph.find_nodes(op="placeholder")
        outputs: Any = module.graph.output_node().args[0]
        results = [None if node in inputs else _memory_of(node) for node in outputs[:visible]]
        self.orders = {
            n: order_in_memory(node.meta["val"].stride())
            for n, node in enumerate(outputs[:visible])
            if _memory_of(node) is not None
        }
        uses = Counter([*map(_memory_of, inputs), *results])
        self.results = [n for n, memory in enumerate(results) if memory is not None and uses[memory] > 1]
        self.storages = {results[n] for n in self.results}
        self.storages |= {_memory_of(node.args[0]) for node in module.graph.nodes if _sees_layout(node)}
        seen = {*map(_memory_of, inputs)} - {None} if sees_all_inputs else self.storages
        self.inputs = [n for n, node in enumerate(inputs) if _memory_of(node) in seen]


class Interpreter(torch.fx.Interpreter):
    """The graph has no writes, so a copy is as good as a view wherever its layout cannot be seen."""

    def __init__(self, module: GraphModule, aliases: Aliases) -> None:
        super().__init__(module)
        self._unmade = set(aliases.storages)

    def run_node(self, node: Node) -> Any:
        if node.target in _STAND_INS:
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            result = _STAND_INS[node.target](*args, **kwargs)
        else:
            result = super().run_node(node)
        if self._unmade and (memory := _memory_of(node)) in self._unmade:
            self._unmade.remove(memory)
            order = order_in_memory(node.meta["val"].stride())
            is_given = node.op == "placeholder" and order == order_in_memory(result.stride())
            if not is_given and not result.permute(order).is_contiguous():
                return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)
        return result
