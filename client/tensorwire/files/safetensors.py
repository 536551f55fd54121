"""The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

It is read and written here, since the library holds each tensor whole in memory.
"""

import json
from pathlib import Path
from typing import IO, Any

from tensorwire.files.streams import Stored, contents
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, brief

METADATA = "__metadata__"
_STRUCTURE = "tensorwire"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CODES = {
    dtype: {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16"}.get(dtype, f"{kind.upper()}{8 * dtype.itemsize}")
    for dtype, kind in dtypes.KIND.items()
    if dtype != dtypes.complex128
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def write(file: IO[bytes], named: dict[str, Any], structure: str | None) -> None:
    header: dict[str, Any] = {METADATA: {_STRUCTURE: structure}}
    ordered, offset = sorted(named.items(), key=lambda pair: -pair[1].dtype.itemsize), 0  # so that each is aligned
    for name, x in ordered:
        if (code := _CODES.get(dtypes.as_dtype(x.dtype))) is None:
            raise InvalidTypeError(f"safetensors cannot hold {x.dtype}; save it as .npz")
        header[name] = {"dtype": code, "shape": x.shape, "data_offsets": [offset, offset + x.nbytes]}
        offset += x.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(piece for _, piece in contents(x for _, x in ordered))


def read(path: Path) -> tuple[dict[str, Stored], str | None]:
    size = path.stat().st_size
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError("the file is truncated, or is not a safetensors file")
        header = json.loads(file.read(length))
    structure, stored = (header.pop(METADATA, None) or {}).get(_STRUCTURE), {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InvalidTypeError(f"{brief(name)} has the dtype {brief(entry['dtype'])}, which is not supported")
        start, end = entry["data_offsets"]
        stored[name] = Stored(
            tuple(entry["shape"]), _DTYPES[entry["dtype"]], lambda: path.open("rb"), 8 + length + start
        )
        if not all(type(n) is int and n >= 0 for n in (start, *entry["shape"])) or end - start != stored[name].nbytes:
            raise ValueError(f"the entry for {brief(name)} is damaged")
        if 8 + length + end > size:
            raise ValueError("the file is truncated")
    return stored, structure
