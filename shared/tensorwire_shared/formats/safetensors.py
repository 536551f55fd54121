"""The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

It is read and written here, since the library holds each tensor whole in memory.
"""

import contextlib
import json
from collections.abc import Container
from typing import IO, Any

from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, brief
from tensorwire_shared.formats.archive import Archive, Contents, PiecesOf, Stored, size_of
from tensorwire_shared.host_arrays import FLOAT8

METADATA = "__metadata__"
_FORMAT = "format"
_STRUCTURE = "tensorwire"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CODES = {
    dtype: {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16"}.get(dtype, f"{kind.upper()}{8 * dtype.itemsize}")
    for dtype, kind in dtypes.KIND.items()
    if dtype != dtypes.complex128
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {
    "F8_E4M3": FLOAT8["float8_e4m3fn"],
    "F8_E4M3FNUZ": FLOAT8["float8_e4m3fnuz"],
    "F8_E5M2": FLOAT8["float8_e5m2"],
    "F8_E5M2FNUZ": FLOAT8["float8_e5m2fnuz"],
    "F8_E8M0": FLOAT8["float8_e8m0fnu"],
}


def starts(start: bytes) -> bool:
    """Whether a file's first 9 bytes are those of this format."""
    return start[4:] == b"\0\0\0\0{"


def write(file: IO[bytes], contents: Contents, pieces_of: PiecesOf) -> None:
    """The metadata is as Hugging Face's libraries write it. Their loaders refuse any that lacks a format they know."""
    header: dict[str, Any] = {METADATA: contents.aliases | {_FORMAT: "pt", _STRUCTURE: contents.description}}
    ordered = sorted(contents.distinct.items(), key=lambda pair: -pair[1].dtype.itemsize)  # so that each is aligned
    offset = 0
    for name, x in ordered:
        if (code := _CODES.get(dtypes.as_dtype(x.dtype))) is None:
            raise InvalidTypeError(f"safetensors cannot hold {x.dtype}; save it as .npz")
        header[name] = {"dtype": code, "shape": x.shape, "data_offsets": [offset, offset + x.nbytes]}
        offset += x.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(piece for _, piece in pieces_of(x for _, x in ordered))


def read(file: IO[bytes]) -> Archive:
    size = size_of(file)
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise ValueError("the file is truncated, or is not a safetensors file")
    header = json.loads(file.read(length))
    metadata = header.pop(METADATA, None) or {}
    stored = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InvalidTypeError(f"{brief(name)} has the dtype {brief(entry['dtype'])}, which is not supported")
        start, end = entry["data_offsets"]
        stored[name] = Stored(
            tuple(entry["shape"]), _DTYPES[entry["dtype"]], lambda: contextlib.nullcontext(file), 8 + length + start
        )
        if not all(type(n) is int and n >= 0 for n in (start, *entry["shape"])) or end - start != stored[name].nbytes:
            raise ValueError(f"the entry for {brief(name)} is damaged")
        if 8 + length + end > size:
            raise ValueError("the file is truncated")
    descriptions = [metadata[_STRUCTURE]] if _STRUCTURE in metadata else []
    return Archive(stored, aliases_in(metadata, stored), descriptions)


def aliases_in(metadata: dict[str, Any], stored: Container[str]) -> dict[str, str]:
    """A tied tensor is stored once, and each of its other names is an entry whose value is the stored name."""
    aliases = {}
    for alias, name in metadata.items():
        if isinstance(name, str) and name in stored and alias not in stored and alias not in (_FORMAT, _STRUCTURE):
            aliases[alias] = name
    return aliases
