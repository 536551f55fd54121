"""The stated limits, and sizes as people write them."""

import re
from fractions import Fraction

from tensorwire_shared.errors import InvalidArgumentError, brief

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

MAX_RANK = 64
MAX_HEADER_BYTES = 16 * MIB  # a batch's instructions; tensor data travels after them and has no limit
MAX_PROGRAM_BYTES = 12 * MIB  # a program's instructions, without its weights
MAX_CONTAINERS = 2_000_000  # lists and maps in one message
MAX_BLOCK_DEPTH = 32  # branches and loops inside each other
MAX_TREE_DEPTH = 32  # containers inside each other
MAX_FORMULA_PARTS = 500  # names and operations in one size
MAX_NAME_LENGTH = 256
MAX_PATH_BYTES, MAX_PATH_DEPTH = 1024, 32  # of a file on the server
MAX_CACHE_ENTRIES = 8192  # uploads that the server keeps for one user
MAX_TENSORS = 1_000_000  # per session
MAX_SESSIONS = 256  # per user
MAX_NAMES = 10_000  # published names, and stored programs, per user
MAX_WAITING = 128  # one user's requests for programs that batch them
MAX_BATCH_ROWS = 64  # of requests that run as one
MAX_UNACKNOWLEDGED = 64  # batches in flight; their replies must fit a socket's buffer
MAX_JSON_BYTES = 32 * MIB
MAX_JSON_ELEMENTS = 4_000_000  # in a reply
MAX_BODY_BYTES = GIB  # a REST body in msgpack or .npy
MAX_PROFILE_EVENTS = 100_000  # timed ops; more would not fit one reply
MAX_CONNECTIONS = 2048
IDLE_CONNECTION_SECONDS = 75

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str | int) -> int:
    """Bytes in `8GiB`, `1.5 GB` or `512m`. `GB` counts in thousands; `GiB` and a bare `G` in 1024s."""
    found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib?|b)?|b)?\s*", str(text).lower())
    if not found or (not found[2] and Fraction(found[1]) % 1):  # a fraction of a byte has lost its unit
        raise InvalidArgumentError(f"{brief(text)} is not a size; write it like 8GiB, 500MB or 1073741824")
    base = 1000 if found[3] == "b" else 1024
    return int(Fraction(found[1]) * base ** _UNITS[found[2] or ""])


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(nbytes) < 1024 or unit == "PiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def check_program_name(name: object) -> str:
    """It is one segment of a URL's path."""
    if "/" in (checked := check_name(name, "a program's name")) or checked in (".", ".."):
        raise InvalidArgumentError(f"a program's name cannot be . or .., or have a / in it: {brief(name)}")
    return checked


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidArgumentError(f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters, not {brief(name)}")
    return name
