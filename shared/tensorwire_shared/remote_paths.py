"""The names of files on a server, as people type them."""

import os
import unicodedata
from pathlib import PurePosixPath, PureWindowsPath

from tensorwire_shared.errors import ForbiddenError, InvalidArgumentError, brief
from tensorwire_shared.limits import MAX_PATH_BYTES, MAX_PATH_DEPTH

COMMON = "common"
_MAX_NAME_BYTES = 255


def is_plain_text(text: str) -> bool:
    """Spaces of every width pass: macOS has a narrow one in each screenshot's name."""
    return text.isprintable() or not any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in text)


def remote_path(given: str | os.PathLike[str]) -> PurePosixPath:
    """A path inside the user's folder, or inside common/. Both / and \\ separate its parts."""
    text = os.fspath(given)
    if not isinstance(text, str) or not is_plain_text(text):
        raise InvalidArgumentError(f"a path on the server must be text with no control character, not {brief(text)}")
    path = PurePosixPath(text.replace("\\", "/"))
    if PureWindowsPath(text).root or path.parts[:1] == ("~",) or ".." in path.parts:
        raise ForbiddenError(
            f"{brief(text, 200)} is outside your folder on the server; write a path inside it, such as runs/last.npy, "
            f"or inside {COMMON}/"
        )
    too_long = len(text.encode()) > MAX_PATH_BYTES or any(len(part.encode()) > _MAX_NAME_BYTES for part in path.parts)
    if too_long or len(path.parts) > MAX_PATH_DEPTH:
        raise InvalidArgumentError(
            f"{brief(text)} is too long: a path on the server may have {MAX_PATH_BYTES} bytes, in {MAX_PATH_DEPTH} "
            f"parts of {_MAX_NAME_BYTES} bytes"
        )
    return path
