"""The saved form of a program: one msgpack map. docs/programs.md describes its fields."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorwire_shared import dtypes, wire
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import InvalidTypeError, LimitError, OutOfRangeError, ProgramError, TensorwireError, brief
from tensorwire_shared.limits import MAX_PROGRAM_BYTES, check_name, format_size
from tensorwire_shared.specs import WEAK, Spec
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY

FORMAT = "tensorwire-program"
VERSION = 1
_SIGNATURE = wire.pack("format") + wire.pack(FORMAT)  # the first field, by which even a damaged file is known


class Slot(NamedTuple):
    """A named input or output: the variables that hold its tensors."""

    kind: str
    variables: tuple[int, ...]
    height: int = 0


@dataclass(frozen=True, slots=True)
class SavedProgram:
    block: Block
    feeds: dict[str, Slot]
    outputs: dict[str, Slot]
    weights: dict[int, Any]  # a host array for each parameter that is neither fed nor part of the key
    writes: dict[int, int]  # a weight, and the variable that is its value after a run
    key: tuple[int, ...]  # the parameters for the seed and the counter, if it draws random numbers
    draws: int

    def fields(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "block": self.block.packed,
            "feeds": self.feeds,
            "outputs": self.outputs,
            "writes": list(self.writes.items()),
            "key": self.key,
            "draws": self.draws,
            "weights": [(var, list(wire.pieces_of(array, array.dtype))) for var, array in self.weights.items()],
        }


def decode(data: bytes | bytearray, source: str) -> SavedProgram:
    """`source` names the file in errors."""
    try:
        fields = wire.unpack(data)
    except TensorwireError:
        if data[1 : 1 + len(_SIGNATURE)] == _SIGNATURE:
            raise ProgramError(f"{source} is truncated or damaged") from None
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ProgramError(f"{source} is not a Tensorwire program, or is truncated")
    version = fields.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ProgramError(
            f"{source} has format version {brief(version)}, and this Tensorwire reads up to {VERSION}; "
            "a newer file needs a newer Tensorwire"
        )
    try:
        return _checked(fields)
    except LimitError:
        raise
    except (TensorwireError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise ProgramError(f"{source} is damaged: {'no field ' * (type(error) is KeyError)}{error}") from None


def _checked(fields: dict[str, Any]) -> SavedProgram:
    if len(fields["block"]) > MAX_PROGRAM_BYTES:
        raise LimitError(f"a program's instructions may take {format_size(MAX_PROGRAM_BYTES)}")
    block = Block.from_wire(wire.unpack(fields["block"]))
    variables = {*block.params, *(var for op in block.ops for var in op.outputs)}
    feeds, outputs = (_slots(fields[name], variables) for name in ("feeds", "outputs"))
    weights = {var: _array(block.params.get(var), pieces) for var, pieces in fields["weights"]}
    writes, key, draws = dict(fields["writes"]), tuple(fields["key"]), fields["draws"]
    given = [*(var for slot in feeds.values() for var in slot.variables), *weights, *key]
    if not all(type(n) is int for n in (*given, *writes, *writes.values(), draws)) or not 0 <= draws <= 1 << 32:
        raise ValueError("a variable or count is not an integer")
    if sorted(given) != sorted(block.params) or any(block.params[var].weak != (var in key) for var in given):
        raise ValueError("its parameters are not its feeds, weights and key")
    if [block.params[var] for var in key] not in ([], [WEAK[int]] * 2):
        raise ValueError("its key is not two integers")
    if not (writes.keys() <= weights.keys() and variables.issuperset(writes.values())):
        raise ValueError("a write names an unknown variable")
    return SavedProgram(block, feeds, outputs, weights, writes, key, draws)


def _slots(fields: dict[str, Any], variables: set[int]) -> dict[str, Slot]:
    slots = {check_name(name, "a name"): Slot(*slot) for name, slot in fields.items()}
    for name, (kind, listed, height) in slots.items():
        count = {DENSE: 1, SELECTED_ROWS: 2, TENSOR_ARRAY: len(listed)}.get(kind)
        known = type(listed) is tuple and all(type(var) is int and var in variables for var in listed)
        if len(listed) != count or not known or type(height) is not int or height < 0:
            raise ValueError(f"{name!r} is malformed")
    return slots


def _array(spec: Spec | None, pieces: Any) -> Any:
    if (
        spec is None
        or not spec.known
        or not all(type(p) is bytes for p in pieces)
        or sum(map(len, pieces)) != spec.nbytes
    ):
        raise ValueError("a weight does not match its parameter")
    array = np.empty(spec.shape, spec.dtype)
    wire.filler(memoryview(piece) for piece in pieces if piece)(wire.bytes_of(array))
    return array


def check_host_feed(name: str, declared: Spec, array: Any) -> None:
    """Host data may be cast to the declared dtype if nothing but a float's precision is lost."""
    dtype, values = dtypes.as_dtype(array.dtype), dtypes.INTEGER_RANGE.get(declared.dtype)
    if values and dtypes.KIND[dtype] in "iu" and dtype != declared.dtype and array.size:
        if int(array.min()) not in values or int(array.max()) not in values:
            raise OutOfRangeError(f"the feed {name!r} has values that do not fit {declared.dtype}")
    elif array.size and not dtypes.casts_within_kind(dtype, declared.dtype):
        raise InvalidTypeError(f"the feed {name!r} must be {declared.dtype}, not {dtype}")
    check_feed(name, declared, array.shape, declared.dtype)


def check_feed(name: str, declared: Spec, shape: tuple[int, ...], dtype: dtypes.DType) -> None:
    if not declared.admits(shape):
        raise ProgramError(f"the feed {name!r} must have the shape {declared.shape}, not {shape}")
    if dtype != declared.dtype:
        raise InvalidTypeError(f"the feed {name!r} must be {declared.dtype}, not {dtype}")
