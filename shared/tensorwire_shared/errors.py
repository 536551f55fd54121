"""The error tree. Each error is also the built-in that a NumPy user would catch, and has a code on the wire."""

import reprlib
from typing import ClassVar

from numpy.exceptions import AxisError as NumpyAxisError
from numpy.linalg import LinAlgError as NumpyLinAlgError

_BY_CODE: dict[str, type["TensorwireError"]] = {}


class TensorwireError(Exception):
    """The base of every error that Tensorwire raises."""

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 400

    def __init_subclass__(cls, code: str, status: int = 400) -> None:
        cls.code, cls.status = code, status
        _BY_CODE.setdefault(code, cls)


class InvalidArgumentError(TensorwireError, ValueError, code="invalid_argument"):
    """A shape, place or value that the call cannot take."""


class InvalidTypeError(TensorwireError, TypeError, code="invalid_type"):
    """A dtype or Python type that the call cannot take."""


class InvalidIndexError(TensorwireError, IndexError, code="invalid_index"):
    """An index that is malformed or out of range."""


class AxisError(InvalidArgumentError, NumpyAxisError, code="invalid_axis"):
    """An axis that the tensor does not have."""


class OutOfRangeError(InvalidArgumentError, OverflowError, code="out_of_range"):
    """An integer that does not fit its dtype."""


class LimitError(InvalidArgumentError, code="limit_exceeded", status=413):
    """Input past one of the stated limits."""


class NotFoundError(InvalidArgumentError, KeyError, code="not_found", status=404):
    """An op, id or name that the server does not know."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class MissingFileError(NotFoundError, FileNotFoundError, code="no_such_file", status=404):
    """A file that the server does not have."""


class DiskError(TensorwireError, OSError, code="disk", status=507):
    """The server's disk is full or has failed, or a file does not fit the user's share of it."""


class UnsupportedError(TensorwireError, NotImplementedError, code="unsupported"):
    """Something that this place, or Tensorwire, does not do."""


class LinAlgError(TensorwireError, NumpyLinAlgError, code="linalg", status=422):
    """A matrix that is singular, not square or not positive definite."""


class OutOfMemoryError(TensorwireError, MemoryError, code="out_of_memory", status=413):
    """A result that does not fit the place's memory, or the user's share of it."""


class KernelError(TensorwireError, RuntimeError, code="kernel_failed", status=422):
    """A kernel failed for a reason that has no class of its own."""


class CancelledError(TensorwireError, RuntimeError, code="cancelled", status=409):
    """The op was cancelled before it ran."""


class GradientError(TensorwireError, RuntimeError, ValueError, code="gradient"):
    """A gradient that cannot be computed as asked."""


class ProgramError(InvalidArgumentError, RuntimeError, code="program"):
    """A program that is built, fed or stored wrongly."""


class ProtocolError(TensorwireError, ValueError, code="protocol"):
    """Bytes that do not follow the wire protocol."""


class AuthenticationError(TensorwireError, PermissionError, code="unauthenticated", status=401):
    """A token that is missing, wrong or revoked."""


class ForbiddenError(TensorwireError, PermissionError, code="forbidden", status=403):
    """A request from a foreign origin or host, one that only an admin may make, or a path that is not the user's."""


class SessionLostError(TensorwireError, RuntimeError, code="session_lost", status=404):
    """The session is closed, its lease ran out, or the server restarted. Its tensors are gone."""


class UnavailableError(TensorwireError, ConnectionError, code="unavailable", status=503):
    """The server cannot be reached, or is shutting down."""


class BusyError(UnavailableError, code="busy", status=503):
    """Too many requests are waiting already. Try again shortly."""


def from_code(code: str, message: str) -> TensorwireError:
    return _BY_CODE.get(code, TensorwireError)(message)


class _Clipped(reprlib.Repr):
    """A repr whose depth and length do not grow with the value, which may come from the wire."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxtuple, self.maxlist = 4, 20, 20
        self.maxstring = self.maxother = self.maxlong = 1000

    def repr_bytes(self, value: bytes | bytearray, level: int) -> str:
        return repr(value[: self.maxstring])

    def repr_int(self, value: int, level: int) -> str:
        return repr(value) if value.bit_length() < 2000 else f"<an integer of {value.bit_length()} bits>"

    def repr_ExtType(self, value: object, level: int) -> str:
        return "<a msgpack extension>"

    repr_bytearray = repr_bytes


_clipped = _Clipped().repr


def brief(value: object, width: int = 60) -> str:
    """A user's value for a message: quoted, so that it stays on one line, and short."""
    text = _clipped(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def one_line(text: str) -> str:
    """The text with line breaks, terminal controls and whatever else is unprintable written as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
