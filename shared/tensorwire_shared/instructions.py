"""What a batch and its reply are made of. docs/protocol.md says what each does.

On the wire an instruction is its name and then its fields. A release is a bare id, and an op starts with its call.
`decode` checks only an instruction's outline, so the server still checks each field that it uses.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorwire_shared.errors import ProtocolError, brief
from tensorwire_shared.specs import Literal, WireSpec

Encoded: TypeAlias = int | Sequence[Any]


class Op(NamedTuple):
    call: bytes
    outputs: tuple[int, ...]
    operands: tuple[int | Literal, ...]
    replaces: tuple[int, ...] = ()  # of a write: the old values of the last outputs, which they get if it fails


class Put(NamedTuple):
    id: int
    spec: WireSpec
    data: bytes


class Define(NamedTuple):
    id: int
    block: bytes


class Load(NamedTuple):
    id: int
    opened: int
    name: str
    place: str
    ranges: tuple[tuple[int, int, int], ...]


class Told(NamedTuple):
    id: int  # the user knows of the failures that began before it


class Get(NamedTuple):
    ticket: int
    id: int


class Describe(NamedTuple):
    ticket: int
    id: int


class Sync(NamedTuple):
    ticket: int


class Stats(NamedTuple):
    ticket: int


class Usage(NamedTuple):
    ticket: int
    place: str
    resets_peak: bool


class Profile(NamedTuple):
    ticket: int
    on: bool | None  # start, stop and report, or just stop


class Publish(NamedTuple):
    ticket: int
    name: str
    tree: bytes
    ids: tuple[int, ...]


class Lookup(NamedTuple):
    ticket: int
    name: str


class Unpack(NamedTuple):
    ticket: int
    held: int
    ids: tuple[int, ...]


class Unpublish(NamedTuple):
    ticket: int
    name: str


class Published(NamedTuple):
    ticket: int


class Open(NamedTuple):
    ticket: int
    path: str


class Save(NamedTuple):
    ticket: int
    path: str
    ids: dict[str, int]
    aliases: dict[str, str]
    description: str
    is_flat: bool


class Serve(NamedTuple):
    ticket: int
    name: str
    head: bytes  # a saved program's fields, without the weights
    weights: tuple[tuple[int, int], ...]  # each one's variable, and its id
    shared: bool
    batch: str | None


class Cached(NamedTuple):
    ticket: int


class Ping(NamedTuple):
    ticket: int
    padding: bytes


class Failure(NamedTuple):
    """Why a value does not exist. `origin` is the id of the op's result where it began."""

    origin: int | None
    code: str
    message: str


SKIPPED = "skipped"  # the code of a write that left its old value, for a failure that the user was told of


class Reply(NamedTuple):
    number: int
    following: int  # bytes of tensor data
    failed: tuple[Failure, Sequence[int | None]] | None  # the first new failure, and the origins of some more
    results: Sequence[tuple[Failure | None, Any]]  # one for each query


_AboutTheSession: TypeAlias = Get | Describe | Sync | Stats | Usage | Profile | Ping
Query: TypeAlias = _AboutTheSession | Publish | Lookup | Unpack | Unpublish | Published | Open | Save | Cached | Serve
Control: TypeAlias = Put | Define | Load | Told | Query

_NAMES: dict[type[Control], str] = {
    Put: "put",
    Define: "define",
    Get: "get",
    Describe: "describe",
    Sync: "sync",
    Stats: "stats",
    Usage: "usage",
    Profile: "profile",
    Publish: "publish",
    Lookup: "lookup",
    Unpack: "unpack",
    Unpublish: "unpublish",
    Published: "published",
    Load: "load",
    Told: "told",
    Open: "open",
    Save: "save",
    Serve: "serve",
    Cached: "cached",
    Ping: "ping",
}
_KINDS = {name: kind for kind, name in _NAMES.items()}


def encode(instruction: Control) -> Encoded:
    return _NAMES[type(instruction)], *instruction


def encode_op(
    call: bytes, outputs: tuple[int, ...], operands: Sequence[int | Literal], replaces: tuple[int, ...] = ()
) -> Encoded:
    """An `Op` from its fields, since making one first would slow every op."""
    named = outputs[0] if len(outputs) == 1 else outputs
    return ("write", replaces, call, named, *operands) if replaces else (call, named, *operands)


def kind_of(encoded: Any) -> type[Control] | None:
    """What an instruction that is not an op is, if it starts with a known name and an id."""
    if type(encoded) is tuple and len(encoded) >= 2 and type(encoded[0]) is str and type(encoded[1]) is int:
        return _KINDS.get(encoded[0])
    return None


def decode(encoded: Any) -> Control:
    kind = kind_of(encoded)
    if kind is None:
        raise ProtocolError(f"{brief(encoded)} is not an instruction")
    if len(encoded) - 1 != len(kind._fields):
        raise ProtocolError(f"{encoded[0]} takes {len(kind._fields)} fields, not {len(encoded) - 1}")
    return kind._make(encoded[1:])


def decode_op(encoded: Any) -> Op | None:
    """None if it is an instruction of another kind."""
    replaces: tuple[Any, ...] = ()
    if type(encoded) is not tuple or len(encoded) < 2:
        return None
    if encoded[0] == "write" and len(encoded) > 3:
        replaces, encoded = _as_tuple(encoded[1]), encoded[2:]
    if type(encoded[0]) is not bytes:
        return None
    outputs = _as_tuple(encoded[1])
    if len(replaces) > len(outputs) or not outputs or not all(type(n) is int for n in outputs + replaces):
        return None
    return Op(encoded[0], outputs, encoded[2:], replaces)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)
