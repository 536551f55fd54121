"""The user's folder on a server, over its HTTP routes: whole files, copied in a way that outlasts cuts."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote, urlencode

import httpx

from tensorwire.connection.endpoint import Endpoint
from tensorwire.connection.outage import LinkDown, Outage, patiently
from tensorwire.core import progress
from tensorwire.files.atomic import replacing
from tensorwire_shared.errors import (
    InvalidArgumentError,
    LimitError,
    SessionLostError,
    UnavailableError,
    UnsupportedError,
)
from tensorwire_shared.limits import KIB, MIB

_PATIENCE_SECONDS = 600  # without a byte getting through
_SILENCE = {"GET": httpx.Timeout(15), "PUT": httpx.Timeout(30, read=120)}  # a reply comes once the file is on disk
_PART_BYTES = 64 * MIB  # in one request, since a proxy may hold a body until it is whole
_PIECE_BYTES = 256 * KIB


def _route(path: PurePosixPath) -> str:
    return f"/v1/files/{quote(str(path))}"


class Folder:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        features = self._request("GET", "/v1/info").get("features")
        if "files" not in (features or ()):
            advice = "start it" if features else "upgrade it, and start it"
            raise UnsupportedError(f"{endpoint.name} keeps no files; {advice} with `tensorwire serve --data-dir DIR`")

    def listing(self, folder: PurePosixPath) -> dict[str, Any]:
        entries: list[Any] = []
        unreadable: set[str] = set()
        while True:
            query = urlencode({"folder": folder, "after": entries[-1]["name"] if entries else ""})
            page = self._request("GET", f"/v1/files?{query}")
            entries += page["entries"]
            unreadable.update(page["unreadable"])
            if not page["more"]:
                return {
                    "entries": entries,
                    "unreadable": sorted(unreadable),
                    "used": page["used"],
                    "limit": page["limit"],
                }

    def remove(self, path: PurePosixPath, recursive: bool) -> None:
        self._request("DELETE", _route(path) + "?recursive=true" * recursive)

    def put(self, source: Path, path: PurePosixPath) -> None:
        """The upload is named after the file as it is now, so a later command takes it up too."""
        with source.open("rb") as file, progress.bar(source.name, (about := os.fstat(file.fileno())).st_size) as bar:
            size, stamp = about.st_size, (about.st_size, about.st_mtime_ns)
            identity = source.resolve(), about.st_dev, about.st_ino, about.st_ctime_ns, stamp, path
            upload, offset, step = hashlib.sha256(ascii(identity).encode()).hexdigest(), 0, _PART_BYTES

            has_sent_all = False

            def pieces(end: int) -> Iterator[bytes]:
                nonlocal has_sent_all
                file.seek(offset)
                while (position := file.tell()) < end:
                    piece, now = file.read(min(_PIECE_BYTES, end - position)), os.fstat(file.fileno())
                    if (now.st_size, now.st_mtime_ns) != stamp or not piece:
                        raise InvalidArgumentError(f"{source} changed while it was being sent")
                    has_sent_all |= position + len(piece) == size
                    yield piece
                    bar.move_to(position + len(piece))

            def attempt() -> None:
                nonlocal offset, step
                state = self._endpoint.request("GET", f"/v1/uploads/{upload}")
                if has_sent_all and state["done"]:
                    return
                offset = state["received"]
                is_accepted = size - offset <= MIB  # or else an empty part finds out whether there is room
                while True:
                    end = min(size, offset + step * is_accepted)
                    route = f"{_route(path)}?upload={upload}&offset={offset}&size={size}"
                    try:
                        with self._streaming("PUT", route, {"Content-Length": str(end - offset)}, pieces(end)):
                            offset, is_accepted = end, True
                    except LimitError:
                        if step == MIB:
                            raise
                        step = MIB  # which is what nginx allows by default
                        continue
                    if end == size:
                        return

            self._persist(attempt, lambda: offset)

    def get(self, path: PurePosixPath, target: Path) -> None:
        with replacing(target) as file, contextlib.ExitStack() as cleanup:
            bar: progress.Bar | None = None
            version = ""

            def attempt() -> None:
                nonlocal bar, version
                # From the last byte that it has, since a range must not be empty.
                start = max(0, file.tell() - 1)
                headers = {"Range": f"bytes={start}-", "If-Range": version} if start else {}
                with self._streaming("GET", _route(path), headers | {"Accept-Encoding": "identity"}) as response:
                    file.truncate(file.seek(start if response.status_code == 206 else 0))
                    version, size = response.headers.get("etag", ""), int(response.headers.get("content-length", 0))
                    bar = bar or cleanup.enter_context(progress.bar(path.name, size))
                    _copy(response, file, bar)

            self._persist(attempt, file.tell)

    def _request(self, method: str, path: str) -> Any:
        try:
            return patiently(lambda: self._endpoint.request(method, path, timeout=60), lambda: 10.0)
        except LinkDown as error:
            reason = self._endpoint.explained(error)
            raise UnavailableError(f"cannot reach a Tensorwire server at {self._endpoint.name}: {reason}") from None

    @contextlib.contextmanager
    def _streaming(self, method: str, path: str, headers: dict[str, str], body: Any = None) -> Iterator[httpx.Response]:
        endpoint = self._endpoint
        try:
            with endpoint.http.stream(
                method, endpoint.url + path, headers=headers, content=body, timeout=_SILENCE[method]
            ) as response:
                if response.status_code == 413:
                    raise LimitError(f"a proxy in front of {endpoint.name} refuses bodies of 1 MiB")
                if not response.is_success:
                    raise endpoint.refusal(response.status_code, response.headers, response.read())
                yield response
        except httpx.HTTPError as error:
            raise LinkDown(str(error) or type(error).__name__) from None

    def _persist(self, attempt: Callable[[], None], done: Callable[[], int]) -> None:
        outage = Outage(self._endpoint.name)
        while True:
            try:
                return patiently(attempt, lambda: _PATIENCE_SECONDS)
            except LinkDown as error:
                try:
                    outage.bear(self._endpoint.explained(error), None, (done(),), _PATIENCE_SECONDS)
                except SessionLostError as lost:
                    raise UnavailableError(str(lost)) from None


def _copy(response: httpx.Response, file: IO[bytes], bar: progress.Bar) -> None:
    for piece in response.iter_bytes():
        file.write(piece)
        bar.move_to(file.tell())
