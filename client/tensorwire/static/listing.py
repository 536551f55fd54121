"""A program as text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorwire_shared.attributes import Var
from tensorwire_shared.blocks import Block, Instruction
from tensorwire_shared.errors import TensorwireError
from tensorwire_shared.program_file import Slot
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Spec, from_literal, literal_spec

_INDENT = "    "


def listing(block: Block, feeds: Mapping[str, Slot], outputs: Mapping[str, Slot], writes: Mapping[int, int]) -> str:
    fed = {var: name for name, slot in feeds.items() for var in slot.variables}
    lines = [
        f"%{var}: {spec} = " + (f"data({fed[var]!r})" if var in fed else "random key" if spec.weak else "captured")
        for var, spec in block.params.items()
    ]
    lines += _body(block)
    lines += [f"write %{result} to %{var}" for var, result in writes.items()]
    lines += [f"output {name!r} = {_names(slot.variables)}" for name, slot in outputs.items()]
    return "\n".join(["program:", *(_INDENT + line for line in lines)])


def _names(operands: Iterable[Any]) -> str:
    return ", ".join(f"%{operand}" if isinstance(operand, int) else _number(operand) for operand in operands)


def _number(literal: Any) -> str:
    return repr(literal[0] if len(literal) == 1 else from_literal(literal))


def _result_specs(op: Instruction, specs: Mapping[int, Spec]) -> tuple[Spec, ...]:
    try:
        given = [specs[x] if isinstance(x, int) else literal_spec(x) for x in op.inputs]
        return op.call.infer(given if op.call.op.any_place else [spec.at(op.place) for spec in given])
    except (KeyError, TensorwireError):  # a damaged program can still be listed
        return ()


def _body(block: Block) -> Iterator[str]:
    specs = dict(block.params)
    for op in block.ops:
        specs.update(zip(op.outputs, _result_specs(op, specs)))
        named = [var for key in op.call.variables for var in _listed(op.call.attrs[key])]
        arguments = [_names([x]) for x in op.inputs[: len(op.inputs) - len(named)]]
        blocks: list[tuple[str, Block]] = []
        for key in op.attrs:
            items = _listed(value := op.call.attrs[key])
            if items and isinstance(items[0], Block):
                blocks += zip(("then", "else") if key == "branches" else [key], items)
            elif items and isinstance(items[0], Var):
                arguments.append(f"{key}=({_names(op.inputs[var.position] for var in items)})")
            else:
                arguments.append(f"{key}={value.item() if isinstance(value, Scalar) else value}")
        yield f"{_declared(op.outputs, specs)} = {op.name}({', '.join(arguments)})"
        for label, inner in blocks:
            yield f"{_INDENT}{label}({_declared(inner.params, inner.params)}):"
            yield from (2 * _INDENT + line for line in (*_body(inner), f"return {_names(inner.results)}"))


def _listed(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _declared(variables: Iterable[int], specs: Mapping[int, Spec]) -> str:
    return ", ".join(f"%{var}: {specs.get(var, '?')}" for var in variables)
