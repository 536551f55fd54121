"""The saved form of a program: one msgpack map, read and written a piece at a time. docs/programs.md describes it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgpack
import numpy as np

from tensorwire_shared import formulas, wire
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    LimitError,
    ProgramError,
    ProtocolError,
    brief,
)
from tensorwire_shared.feeds import Condition
from tensorwire_shared.limits import KIB, MAX_HEADER_BYTES, MAX_PROGRAM_BYTES, check_name, format_size
from tensorwire_shared.specs import WEAK, Spec
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY

FORMAT = "tensorwire-program"
VERSION = 2  # a program with no named size is written as version 1
_MAX_FIELDS = 64
_FAULTS = (InvalidArgumentError, InvalidTypeError, ProtocolError, KeyError, TypeError, ValueError, AttributeError)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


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
    weights: dict[int, Any]  # whatever holds the value of each parameter that is neither fed nor part of the key
    writes: dict[int, int]  # a weight, and the variable that is its value after a run
    key: tuple[int, ...]  # the parameters for the seed and the counter, if it draws random numbers
    draws: int
    conditions: tuple[Condition, ...] = ()

    def head(self) -> dict[str, Any]:
        """Every field but the weights."""
        is_named = bool(self.block.names or self.conditions)
        return {
            "format": FORMAT,
            "version": 2 if is_named else 1,
            "block": self.block.packed,
            "feeds": self.feeds,
            "outputs": self.outputs,
            "writes": list(self.writes.items()),
            "key": self.key,
            "draws": self.draws,
            **({"conditions": [formulas.to_wire(tuple(each)) for each in self.conditions]} if is_named else {}),
        }

    def pieces(self, source: Callable[[Any], Iterable[memoryview]] | None = None) -> Iterator[bytes | memoryview]:
        """The file. `source` gives the bytes of a weight, if those are not host arrays."""
        head, packer = self.head(), msgpack.Packer()
        yield packer.pack_map_header(len(head) + 1) + b"".join(map(wire.pack, sum(head.items(), ())))
        yield wire.pack("weights") + packer.pack_array_header(len(self.weights))
        for var, weight in self.weights.items():
            nbytes = self.block.params[var].nbytes
            fill = wire.filler(source(weight) if source else wire.pieces_of(weight, weight.dtype))
            starts = range(0, nbytes, wire.PIECE_BYTES)
            yield packer.pack_array_header(2) + wire.pack(var) + packer.pack_array_header(len(starts))
            for start in starts:
                piece = memoryview(bytearray(min(wire.PIECE_BYTES, nbytes - start)))
                fill(piece)
                yield wire.PREFIX.pack(wire.BIN32, len(piece))
                yield piece

    def size_bound(self) -> int:
        """The file takes no more bytes than this."""
        sizes = [self.block.params[var].nbytes for var in self.weights]
        return len(wire.pack(self.head())) + sum(n + 5 * (n // wire.PIECE_BYTES) + 24 for n in sizes) + 24


def host_array(spec: Spec, fill: wire.Fill) -> Any:
    array = np.empty(spec.shape, spec.dtype)
    fill(wire.bytes_of(array))
    return array


def read(file: Readable, source: str, keep: Callable[[Spec, wire.Fill], Any] = host_array) -> SavedProgram:
    """`source` names the file in errors. `keep` is given each weight in turn, and makes what holds it."""
    limit = 2 * MAX_HEADER_BYTES
    unpacker = msgpack.Unpacker(file, read_size=64 * KIB, use_list=False, max_buffer_size=limit, max_array_len=1 << 20)
    fields: dict[str, Any] = {}
    with _explained(source, fields):
        weights = None
        for _ in range(min(unpacker.read_map_header(), _MAX_FIELDS)):
            key = unpacker.unpack()
            if key == "weights" and fields.keys() >= {"format", "version", "block"}:
                _check_version(fields, source)
                weights = _weights(_block(fields), _streamed(unpacker), keep)
            else:
                fields[key] = unpacker.unpack()
        if unpacker.read_bytes(1):
            raise ValueError("something follows its last field")
        _check_version(fields, source)
        return _checked(fields, _weights(_block(fields), fields["weights"], keep) if weights is None else weights)


def from_head(packed: bytes, weights: dict[int, Any]) -> SavedProgram:
    fields: dict[str, Any] = {"format": FORMAT}
    with _explained("the program", fields):
        fields.update(wire.unpack(packed))
        _check_version(fields, "the program")
        return _checked(fields, weights)


class _Refusal(Exception):
    """Of a file that is not damaged."""


@contextlib.contextmanager
def _explained(source: str, fields: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except LimitError:
        raise
    except _Refusal as refusal:
        raise ProgramError(*refusal.args) from None
    except (*_FAULTS, msgpack.UnpackException) as error:
        if fields.get("format") != FORMAT:
            raise ProgramError(f"{source} is not a Tensorwire program, or is truncated") from None
        if isinstance(error, msgpack.UnpackException):
            raise ProgramError(f"{source} is truncated or damaged") from None
        raise ProgramError(f"{source} is damaged: {'no field ' * (type(error) is KeyError)}{error}") from None


def _check_version(fields: dict[str, Any], source: str) -> None:
    if fields["format"] != FORMAT:
        raise ValueError
    version = fields.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise _Refusal(
            f"{source} has format version {brief(version)}, and this Tensorwire reads up to {VERSION}; "
            "a newer file needs a newer Tensorwire"
        )


def _block(fields: dict[str, Any]) -> Block:
    if not isinstance(fields["block"], Block):
        if len(fields["block"]) > MAX_PROGRAM_BYTES:
            raise LimitError(f"a program's instructions may take {format_size(MAX_PROGRAM_BYTES)}")
        fields["block"] = Block.from_wire(wire.unpack(fields["block"]))
    return fields["block"]  # type: ignore[no-any-return]


def _streamed(unpacker: Any) -> Iterator[tuple[Any, Iterator[Any]]]:
    for _ in range(unpacker.read_array_header()):
        if unpacker.read_array_header() != 2:
            raise ValueError("a weight is a variable and its pieces")
        yield unpacker.unpack(), (unpacker.unpack() for _ in range(unpacker.read_array_header()))


def _weights(block: Block, listed: Iterable[Any], keep: Callable[[Spec, wire.Fill], Any]) -> dict[int, Any]:
    weights = {}
    for var, pieces in listed:
        spec = block.params.get(var)
        if spec is None or not spec.known or var in weights:
            raise ValueError("a weight does not match its parameter")
        counted = _counted(pieces, spec.nbytes)
        weights[var] = keep(spec, wire.filler(counted))
        next(counted, None)
    return weights


def _counted(pieces: Iterable[Any], nbytes: int) -> Iterator[memoryview]:
    for piece in pieces:
        nbytes -= len(piece)
        if type(piece) is not bytes or nbytes < 0:
            break
        if piece:
            yield memoryview(piece)
    else:
        if not nbytes:
            return
    raise ValueError("a weight does not match its parameter")


def _checked(fields: dict[str, Any], weights: dict[int, Any]) -> SavedProgram:
    block = _block(fields)
    variables = {*block.params, *(var for op in block.ops for var in op.outputs)}
    feeds, outputs = (_slots(fields[name], variables) for name in ("feeds", "outputs"))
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
    conditions = tuple(Condition(formulas.from_wire(margin), text) for margin, text in fields.get("conditions", ()))
    if not all(type(margin) is formulas.Formula and type(text) is str for margin, text in conditions):
        raise ValueError("a condition is a formula and its text")
    return SavedProgram(block, feeds, outputs, weights, writes, key, draws, conditions)


def _slots(fields: dict[str, Any], variables: set[int]) -> dict[str, Slot]:
    slots = {check_name(name, "a name"): Slot(*slot) for name, slot in fields.items()}
    for name, (kind, listed, height) in slots.items():
        count = {DENSE: 1, SELECTED_ROWS: 2, TENSOR_ARRAY: len(listed)}.get(kind)
        known = type(listed) is tuple and all(type(var) is int and var in variables for var in listed)
        if len(listed) != count or not known or type(height) is not int or height < 0:
            raise ValueError(f"{name!r} is malformed")
    return slots
