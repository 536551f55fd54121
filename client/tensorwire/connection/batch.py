"""A batch that has been sealed, and what of it still has to cross the link."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorwire.connection.links import Link
from tensorwire.connection.sites import Site
from tensorwire_shared import wire
from tensorwire_shared.specs import Spec


class Upload(NamedTuple):
    id: int
    spec: Spec
    pieces: Callable[[], Iterable[memoryview]]  # called afresh after each reconnection
    is_own: bool = False  # the pieces are a copy, which the channel holds until the server has it
    digest: bytes | None = None  # under which the server is to cache it
    is_offered: bool = False  # the server is thought to have it already

    @property
    def declared(self) -> tuple[Any, ...]:
        return (self.id, self.spec.wire, *((self.digest, self.is_offered) if self.digest else ()))


class Landing(NamedTuple):
    """Where the data that follows a reply goes."""

    results: Sequence[Any]  # as they will be once it has
    targets: deque[memoryview]
    advance: Callable[[int], None]


Download = Callable[[Sequence[Any]], Landing]  # given a reply's results


class Batch:
    __slots__ = ("frame", "nbytes", "sites", "waits", "uploads", "download", "results", "landing", "skipped", "read_to")
    frame: bytes  # with no uploads declared
    read_to: int  # the last reply that its frame acknowledges
    nbytes: int  # that it holds
    sites: list[Site]
    waits: bool
    uploads: Sequence[Upload]
    download: Download | None
    results: Sequence[Any]
    landing: Landing | None
    skipped: int  # bytes of data that have crossed already: of its uploads or, once it has run, of its reply

    def send(self, link: Link, resumes: bool) -> None:
        """One that has uploads, or whose reply was cut."""
        if not resumes:
            self.skipped, self.landing = 0, None
        number, acknowledged, instructions, _ = wire.unpack(self.frame[wire.PREFIX.size :])
        header = number, acknowledged, instructions, [upload.declared for upload in self.uploads]
        link.send(wire.frame(wire.pack((*header, self.skipped) if resumes else header)))
        skipped = self.skipped
        for upload in self.uploads:
            if upload.is_offered:
                continue
            for piece in wire.after(upload.pieces(), skipped) if skipped < upload.spec.nbytes else ():
                link.send(wire.PREFIX.pack(wire.BIN32, len(piece)))
                link.send(piece)
            skipped = max(0, skipped - upload.spec.nbytes)

    def read(self, reader: wire.FrameReader, results: Sequence[Any], following: int) -> Sequence[Any]:
        """The data that follows its reply, from where the last link left off."""
        if self.uploads:  # it has run
            self.uploads, self.skipped = (), 0
        if self.download is not None:
            landing = self.landing = self.landing or self.download(results)
            results, targets = landing.results, landing.targets
            while targets:
                count = reader.fill_some(targets[0])
                self.skipped += count
                targets[0] = targets[0][count:]
                if not targets[0]:
                    targets.popleft()
                landing.advance(count)
        reader.skip_to(following)
        return results

    def acknowledge(self, answered: int) -> None:
        number, _, instructions, _ = wire.unpack(self.frame[wire.PREFIX.size :])
        self.frame, self.read_to = wire.frame(wire.pack((number, answered, instructions, ()))), answered

    def has_run(self) -> None:
        """Only its reply is still wanted."""
        number, acknowledged, _, _ = wire.unpack(self.frame[wire.PREFIX.size :])
        self.frame = wire.frame(wire.pack((number, acknowledged, (), ())))
        if self.uploads:
            self.uploads, self.skipped = (), 0

    def offer_only(self, cached: set[bytes]) -> None:
        self.uploads = [
            upload._replace(is_offered=False) if (upload.digest or b"")[: wire.KEY_BYTES] not in cached else upload
            for upload in self.uploads
        ]

    def abandon(self) -> None:
        """Nobody waits for it. It still has to run, but without the caller's arrays and files."""
        self.download = self.landing = None
        if not all(upload.is_own for upload in self.uploads):
            self.uploads, self.skipped = (), 0
