"""Routes for the files in a user's folder. They only move bytes, so they need no worker; threads wait for the disk."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Path, Query, Request, Response
from starlette.responses import FileResponse

from tensorwire_server.http import codec
from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.store import drafts
from tensorwire_server.store.home import Home, explained, required
from tensorwire_server.worker.rest import models
from tensorwire_shared.errors import AuthenticationError, CancelledError, InvalidArgumentError, ProtocolError
from tensorwire_shared.limits import MIB
from tensorwire_shared.remote_paths import remote_path

router = APIRouter(prefix="/v1", tags=["files"])
FilePath = Annotated[str, Path(description="Inside the user's folder, or inside common/.", examples=["runs/last.npy"])]
_UPLOAD_NAME = "^[0-9a-z]{8,64}$"
_PAGE = 2000
_OCTETS = "application/octet-stream"
_T = TypeVar("_T")


def _home(request: Request) -> Home:
    return required(user_of(request).home)


async def _on_disk(work: Callable[..., _T], *arguments: Any) -> _T:
    """A request that is cancelled still waits for the thread, which may be using its file."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])


@contextlib.contextmanager
def _transferring(request: Request, key: object) -> Iterator[None]:
    transfers, task = service_of(request).transfers, asyncio.current_task()
    assert task is not None
    transfers[key] = task
    try:
        yield
    finally:
        transfers.pop(key, None)


@router.get("/files", response_model=models.FileList)
async def list_files(
    request: Request,
    folder: Annotated[str, Query(description="By default, the top of the user's folder.")] = "",
    after: Annotated[str, Query(description="List only the names that sort after this.")] = "",
) -> Response:
    """What a folder holds, by name, and how much of the user's limit is used."""
    home = _home(request)
    entries, unreadable = await _on_disk(home.entries, remote_path(folder), after, _PAGE + 1)
    listed = {"entries": [entry._asdict() for entry in entries[:_PAGE]], "more": len(entries) > _PAGE}
    return codec.respond(
        request.headers, {**listed, "unreadable": unreadable, "used": await _on_disk(home.used), "limit": home.limit}
    )


@router.head("/files/{path:path}", include_in_schema=False)
@router.get("/files/{path:path}", response_class=Response, responses={200: {"content": {_OCTETS: models.BINARY}}})
async def get_file(request: Request, path: FilePath) -> Response:
    """A file's bytes. With Range, and its ETag as If-Range, a download that was cut goes on."""
    home, name = _home(request), remote_path(path)
    with explained("read", name):
        file = request.state.cleanup.enter_context(await _on_disk(lambda: home.open(home.readable(name))))
    request.state.cleanup.enter_context(_transferring(request, file))
    about = os.fstat(file.fileno())
    headers = {"etag": f'"{about.st_ino}-{about.st_size}-{about.st_mtime_ns}"', "x-content-type-options": "nosniff"}
    # By its descriptor, so that it is all of one version even if the file is replaced meanwhile.
    response = FileResponse(f"/dev/fd/{file.fileno()}", 200, headers, _OCTETS, filename=name.name, stat_result=about)
    response.chunk_size = MIB
    return response


@router.put("/files/{path:path}", status_code=204, openapi_extra=models.takes(also=_OCTETS))
async def put_file(
    request: Request,
    path: FilePath,
    upload: Annotated[
        str | None, Query(pattern=_UPLOAD_NAME, description="A name of your choice, under which it can be resumed.")
    ] = None,
    offset: Annotated[int, Query(ge=0, description="Where in the file the body starts.")] = 0,
    size: Annotated[int | None, Query(ge=0, description="The whole file's, if more is to follow this body.")] = None,
) -> None:
    """Store a file, replacing any of that name. It appears only once it is whole and on disk."""
    home, name = _home(request), remote_path(path)
    if path.endswith("/"):
        raise InvalidArgumentError(f"{name}/ is a folder's name; add the file's")
    if "transfer-encoding" in request.headers:
        raise ProtocolError("a file needs a Content-Length, so that its room can be checked first")
    if "content-range" in request.headers:
        raise InvalidArgumentError("a part of a file goes with upload, offset and size, not with Content-Range")
    end = offset + int(request.headers.get("content-length", 0))
    size = end if size is None else size
    if end > size or (upload is None and (offset or end < size)):
        raise InvalidArgumentError("a part of a file needs the name of an upload, and must end within its size")
    key = (home.user, upload) if upload else object()
    while (earlier := service_of(request).transfers.get(key)) is not None:  # its connection may have gone silent
        earlier.cancel()
        await asyncio.wait([earlier])
    receiving = asyncio.ensure_future(_receive(request, key, home, name, upload, offset, size))
    await asyncio.wait([receiving])
    if receiving.cancelled():
        raise CancelledError("a later request has taken this upload over")
    receiving.result()


async def _receive(
    request: Request, key: object, home: Home, name: PurePosixPath, upload: str | None, offset: int, size: int
) -> None:
    finished = service_of(request).finished_uploads
    finished.pop(key, None)
    with explained("write", name), _transferring(request, key), contextlib.ExitStack() as cleanup:
        draft = await _on_disk(
            lambda: cleanup.enter_context(drafts.Draft(home, home.writable(name), name, size, upload, offset))
        )
        try:
            async for chunk in codec.chunks(request, size - offset):
                await _on_disk(draft.file.write, chunk)
        except BaseException as error:
            if upload and not isinstance(error, OSError):
                draft.pause()
            raise
        if service_of(request).users.get(home.user) is not user_of(request):
            raise AuthenticationError("the token has been revoked")
        is_whole = draft.file.tell() == size
        await _on_disk(draft.commit if is_whole else draft.pause)
        if is_whole and upload:
            finished.put(key, None)


@router.get("/uploads/{upload}", response_model=models.UploadReply)
async def upload_offset(request: Request, upload: Annotated[str, Path(pattern=_UPLOAD_NAME)]) -> Response:
    """How much of an upload that was cut has arrived. It is kept for a day, unless its room is needed."""
    with explained("find", "the upload"):
        received = await _on_disk(drafts.received, _home(request), upload)
    is_done = (_home(request).user, upload) in service_of(request).finished_uploads
    return codec.respond(request.headers, {"received": received, "done": is_done})


@router.delete("/files/{path:path}", status_code=204)
async def remove_file(
    request: Request,
    path: FilePath,
    recursive: Annotated[bool, Query(description="Remove a folder, with all that it holds.")] = False,
) -> None:
    """Remove a file."""
    await _on_disk(_home(request).remove, remote_path(path), recursive)
