"""A call: an op with its attributes checked. With the specs of its operands, it determines the results' specs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tensorwire_shared import wire
from tensorwire_shared.attributes import ELEMENT_KIND, Attribute, AttrKind, Var
from tensorwire_shared.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    ProtocolError,
    TensorwireError,
    brief,
)
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.registry import REQUIRED, Op, Param, find
from tensorwire_shared.specs import WEAK_BY_KIND, Spec, spec_of


class Call:
    def __init__(self, name: str, given: Mapping[str, Any]) -> None:
        """`given` holds plain values or Attributes. None stands for the default."""
        self.op: Op = find(name)
        self.name = name
        self.attributes: dict[str, Attribute] = {}
        self.attrs: dict[str, Any] = {}  # plain and hashable values, defaults included
        if unknown := given.keys() - self.op.params.keys():
            takes = ", ".join(self.op.params) or "none"
            raise InvalidArgumentError(f"{name}: there is no attribute {brief(unknown.pop())}; it takes {takes}")
        for key, param in self.op.params.items():
            value = given.get(key)
            if value is None:
                if param.default is REQUIRED:
                    raise InvalidArgumentError(f"{name}: the attribute {key} is required")
                self.attrs[key] = param.default
                continue
            try:
                attribute = self.attributes[key] = _typed(value, param)
            except TensorwireError as error:
                raise type(error)(f"{name}: {key}: {error}") from None
            self.attrs[key] = tuple(attribute.value) if attribute.kind in ELEMENT_KIND else attribute.value
        self.variables = [key for key, a in self.attributes.items() if a.kind in (AttrKind.VAR, AttrKind.VARS)]

    @cached_property
    def packed(self) -> bytes:
        """The call as it stands in a batch. Equal bytes mean equal calls, so both ends cache by them."""
        return wire.pack(self.to_wire())

    def to_wire(self) -> tuple[str, dict[str, Any]]:
        return self.name, {key: attribute.to_wire() for key, attribute in self.attributes.items()}

    @classmethod
    def from_wire(cls, pair: Any, depth: int = 0) -> "Call":
        match pair:
            case [str(name), dict(attributes)]:
                return cls(name, {key: Attribute.from_wire(value, depth) for key, value in attributes.items()})
        raise ProtocolError(f"a call is [op name, attributes], not {brief(pair)}")

    def at(self, place: Place | None) -> "Call":
        """This call with its place bound, if it has the attribute and left it open."""
        if place is None or self.attrs.get("place", place) is not None:
            return self
        return Call(self.name, {**self.attributes, "place": place})

    def arguments(self, operands: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Split operands (specs or arrays) into the inputs, and the attributes with their variables filled in."""
        if not self.variables:
            return operands, self.attrs
        attrs, named = dict(self.attrs), []
        for key in self.variables:
            one = isinstance(attrs[key], Var)
            positions = [var.position for var in ([attrs[key]] if one else attrs[key])]
            if not all(0 <= position < len(operands) for position in positions):
                raise InvalidArgumentError(f"{key} names an operand that the instruction does not have")
            attrs[key] = operands[positions[0]] if one else [operands[position] for position in positions]
            named += positions
        count = len(operands) - len(named)
        if named != list(range(count, len(operands))):
            raise InvalidArgumentError("variable attributes must name the last operands, in order")
        return operands[:count], attrs

    def infer(self, specs: Sequence[Spec]) -> tuple[Spec, ...]:
        """The specs of the results. This is also all the validation that an instruction gets, at either end."""
        try:
            return self._infer(specs)
        except TensorwireError as error:
            raise type(error)(f"{self.name}: {error}") from None

    def _infer(self, specs: Sequence[Spec]) -> tuple[Spec, ...]:
        op = self.op
        inputs, attrs = self.arguments(specs)
        if not op.min_inputs <= len(inputs) <= op.max_inputs:
            raise InvalidArgumentError(f"takes {op.arity} inputs, not {len(inputs)}")
        if any(spec.weak for spec in inputs[: op.tensors]):
            raise InvalidTypeError("needs a tensor where a bare number was given")
        place = None if op.any_place else common_place(specs)
        results = op.infer(*inputs, **attrs)
        place = attrs.get("place", place)
        weak = op.elementwise and all(spec.weak for spec in specs)
        outputs = []
        for result in results if isinstance(results, list) else [results]:
            if isinstance(result, Spec):
                outputs.append(result)
                continue
            shape, dtype = tuple(result[0]), result[1]
            keeps = op.keeps_layout and any(s.layout is Layout.NHWC and s.ndim == len(shape) for s in inputs)
            spec = spec_of(shape, dtype, place, Layout.NHWC if keeps else Layout.NCHW)
            outputs.append(WEAK_BY_KIND.get(spec.kind, spec) if weak else spec)
        return tuple(outputs)


def common_place(specs: Sequence[Spec]) -> Place | None:
    places = list(dict.fromkeys(spec.place for spec in specs if spec.place is not None))
    if len(places) > 1:
        raise InvalidArgumentError(
            f"the inputs are on different places, {places[0]} and {places[1]}; use copy_to or device_guard"
        )
    return places[0] if places else None


def _typed(value: Any, param: Param) -> Attribute:
    if isinstance(value, Var):
        value = Attribute(value)
    if isinstance(value, Attribute):
        if value.kind is AttrKind.VAR and param.variable:
            return value
        value = value.value
    if param.kind in ELEMENT_KIND and not hasattr(value, "__len__"):
        value = [value]
    attribute = Attribute(value, param.kind)
    if param.choices and attribute.value not in param.choices:
        raise InvalidArgumentError(f"expected one of {', '.join(param.choices)}, got {brief(value)}")
    return attribute
