"""Telling a pickled checkpoint, so as to say why it is not loaded."""

import re
import zipfile
from typing import IO

from tensorwire_shared.formats import safetensors

SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")


def refuse(file: IO[bytes], name: str) -> None:
    """Raise if it is what `torch.save` writes: a zip archive around a pickle or, from old versions, a bare pickle."""
    start = file.read(9)
    if start.startswith(b"PK\3\4"):
        with zipfile.ZipFile(file) as archive:
            pickled = any(member.rpartition("/")[2] == "data.pkl" for member in archive.namelist())
    else:
        pickled = re.match(rb"\x80[\x02-\x05]", start) is not None and not safetensors.starts(start)
    file.seek(0)
    if pickled:
        raise ValueError(
            f"{name} is a pickle, as PyTorch's torch.save writes, and loading one can run any code. "
            "Convert it with tw.save('model.safetensors', torch.load(path, weights_only=True))"
        )
