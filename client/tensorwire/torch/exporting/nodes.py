"""Recording an exported graph, node by node."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from tensorwire.core.sink import Operand, Value
from tensorwire.static.control_flow import cond
from tensorwire.static.region import Region, current_region
from tensorwire.static.sizes import shown
from tensorwire.tensor.base import Tensor
from tensorwire.torch.exporting.sketches import Sketch, sketch
from tensorwire.torch.exporting.symbols import Symbols
from tensorwire.torch.exporting.views import RULES
from tensorwire.torch.storage import ours
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import Var
from tensorwire_shared.errors import ProgramError
from tensorwire_shared.formulas import Formula
from tensorwire_shared.specs import Spec, from_literal, spec_of

aten = torch.ops.aten
_REAL = {"Add": "add", "Mul": "multiply", "FloatTrueDiv": "divide", "IntTrueDiv": "divide", "FloatPow": "pow"}
_REAL |= {"Pow": "pow", "Max": "maximum", "Min": "minimum"}


class Recorder:
    """It records into the current region."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols, self._samples = symbols, symbols.samples()
        self._sketches: dict[Hashable, Sketch] = {}

    @property
    def _region(self) -> Region:
        region = current_region()
        assert region is not None
        return region

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                try:
                    values[node] = self._call(node, values)
                except (NotImplementedError, ProgramError) as error:
                    lines = (node.meta.get("stack_trace") or "").strip().splitlines()[-2:]
                    raise type(error)("\n".join([f"cannot export {node.target}: {error}", *lines])) from None
        return list(torch.fx.node.map_arg(module.graph.output_node().args[0], values.get))  # type: ignore[arg-type]

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        op: Any = node.target
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return self._symbols.size(example)
        if op is aten._assert_scalar.default and isinstance(test := values.get(node.args[0]), torch.SymBool):  # type: ignore[arg-type]
            self._symbols.require([test.node.expr])
        if example is None and not node.users:
            return None
        arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
        args, kwargs = arguments
        if op is operator.getitem:
            return args[0][args[1]]
        specs = [
            x if x is None else spec_of(self._symbols.shape(x), ours(x.dtype)) for x in pytree.tree_leaves(example)
        ]
        if op is torch.ops.higher_order.cond:
            results = self._cond(*args)
        elif op in RULES:
            results = pytree.tree_leaves(RULES[op](self._region, specs[0], *args, **kwargs))
        elif op is aten.as_strided.default and self._keeps_elements(node):
            results = [args[0]]
        else:
            results = self._translated(op, args, kwargs, specs)
        used = {user.args[1] for user in node.users if user.target is operator.getitem}
        if isinstance(example, torch.Tensor):
            return self._conformed(results[0], specs[0])
        return {n: self._conformed(results[n], specs[n]) for n in used}  # type: ignore[index]

    def _keeps_elements(self, node: Node) -> bool:
        """Other strides can be followed only from a tensor that lies in memory as our stand-in for it does."""
        source, result = node.args[0].meta["val"], node.meta["val"]  # type: ignore[union-attr]

        def layout(x: torch.Tensor) -> Any:
            strides = [self._symbols.size(step) for size, step in zip(self._symbols.shape(x), x.stride()) if size != 1]
            return self._symbols.shape(x), strides, self._symbols.size(x.storage_offset())

        if layout(source) != layout(result) and (source._is_view() or not source.is_contiguous()):
            raise NotImplementedError("its input must be contiguous, and no view")
        return bool(layout(source) == layout(result))

    def _conformed(self, x: Value, spec: Any) -> Value:
        """PyTorch's formulas are simpler than inference would find, since it knows each size's range."""
        if x.spec.shape != spec.shape:
            (x,) = self._region.emit("reshape", [x], {"shape": spec.shape})
        return x if x.spec.dtype == spec.dtype else self._region.emit("astype", [x], {"dtype": spec.dtype})[0]

    def _cond(self, test: Any, first: GraphModule, second: GraphModule, operands: Sequence[Any]) -> list[Value]:
        def branch(module: GraphModule) -> Any:
            inputs = [self._region.local(Tensor(x))._value if isinstance(x, Value) else x for x in operands]
            return list(map(Tensor, self.run(module, inputs)))

        if isinstance(test, torch.SymBool):
            test = shown(self._symbols.margin(test.node.expr), self._region.lineage[0]) >= 0
        chosen = cond(Tensor(test) if isinstance(test, Value) else test, lambda: branch(first), lambda: branch(second))
        return [x._value for x in chosen]

    def _translated(self, op: Any, args: Any, kwargs: Any, specs: Sequence[Spec | None]) -> list[Any]:
        if not isinstance(op, torch._ops.OpOverload):
            raise NotImplementedError("Tensorwire has no such op")
        if any(argument.name == "device" for argument in op._schema.arguments):
            kwargs = {**kwargs, "device": torch.device("cpu")}  # a sketch puts each device on ours
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if torch.SymFloat in map(type, leaves):  # it becomes a tensor, which another form of the op may take
            leaves, op = [self._real_tensor(x) if type(x) is torch.SymFloat else x for x in leaves], op.overloadpacket
        described = [x.spec.at(None) if isinstance(x, Value) else x for x in leaves]
        key = op, str(structure), *[x if isinstance(x, Spec) else repr(x) for x in described]
        if key not in self._sketches:
            shapes = [spec.shape for spec in specs if spec is not None]
            self._sketches[key] = sketch(op, described, structure, self._samples, shapes)
        return self._replayed(self._sketches[key], [x for x in leaves if isinstance(x, Value)])

    def _replayed(self, found: Sketch, tensors: list[Value]) -> list[Any]:
        region = self._region
        values: dict[Any, Value] = dict(enumerate(tensors, 2))
        if found.draws:
            values.update(enumerate(region.local(x)._value for x in region.next_key()))
            region.lineage[0].draws += found.draws - 1
        for var, array in found.constants.items():
            values[var] = region.constant(array, spec_of(array.shape, dtypes.as_dtype(array.dtype)), array)._value
        for op in found.ops:
            operands = [values[x] if isinstance(x, int) else self._operand(x) for x in op.inputs]
            values.update(
                zip(op.outputs, region.emit(op.name, operands, {key: op.call.attrs[key] for key in op.attrs}))
            )
        return list(map(values.get, found.results))

    def _operand(self, literal: tuple[Any, ...]) -> Operand:
        if isinstance(literal[0], Formula):
            return self._region.local(shown(literal[0], self._region.lineage[0]))._value
        return from_literal(literal)

    def _real_tensor(self, number: torch.SymFloat) -> Value:
        attrs: dict[str, Any] = {"shape": (), "fill_value": Var(0), "dtype": dtypes.float64}
        return self._region.emit("full", [self._real(number.node.expr)], attrs)[0]

    def _real(self, expression: Any) -> Operand:
        """A float that follows from sizes, such as 1 / sqrt(length)."""
        kind = type(expression).__name__
        if expression.is_Number:
            return float(expression)
        if expression.is_integer:
            size = self._operand((self._symbols.formula(expression),))
            return self._region.emit("multiply", [size, 1.0], {})[0]
        result, *others = map(self._real, expression.args)
        if kind.startswith("OpaqueUnaryFn_"):
            return self._region.emit(kind.removeprefix("OpaqueUnaryFn_"), [result], {})[0]
        if kind not in (*_REAL, "ToFloat"):
            raise NotImplementedError(f"Tensorwire cannot compute {expression}")
        for other in others:
            (result,) = self._region.emit(_REAL[kind], [result, other], {})
        return result
