"""Files in the server's data folder. The server reads and writes them, so no tensor data crosses the link."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from tensorwire.core import transfer
from tensorwire.core.current import current_session
from tensorwire.core.session import Handle, Remote, Session
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError, UnsupportedError
from tensorwire_shared.formats.archive import Archive, Contents
from tensorwire_shared.formats.parts import Part
from tensorwire_shared.instructions import Load, Open, Save, Sync
from tensorwire_shared.places import Place


def _check_keeps_files(session: Session) -> None:
    if "files" not in session.features:
        advice = "start it" if session.features else "upgrade it, and start it"
        raise UnsupportedError(f"{session.url} keeps no files; {advice} with `tensorwire serve --data-dir DIR`")


class RemoteFile:
    def __init__(self, session: Session, path: PurePosixPath) -> None:
        _check_keeps_files(session)
        self._opened = Handle(session)
        (listing,) = session.ask([Open(self._opened.id, str(path))], raises=False)
        self.archive = Archive.from_wire(wire.unpack(listing))

    def load(self, session: Session, place: Place, parts: dict[str, Part]) -> Sequence[Remote]:
        values = [session.new_value(part.spec(place)) for part in parts.values()]
        for value, (name, part) in zip(values, parts.items()):
            ranges = tuple((r.start, r.stop, r.step) for r in part.ranges)
            session.submit(Load(value.id, self._opened.id, name, str(place), ranges))
        session.synchronize()
        return values


def save(path: PurePosixPath, contents: Contents) -> None:
    """An earlier op's failure is raised first, so that a save that raises has changed nothing."""
    tensors = [x for x in contents.distinct.values() if isinstance(x, Tensor)]
    session = transfer.session_holding([x._value for x in tensors]) if tensors else current_session()
    _check_keeps_files(session)
    try:
        wire.pack(list(contents.arrays))
    except UnicodeError as error:
        raise InvalidArgumentError(f"only valid text can name a tensor: {error}") from None
    near = tensors[0] if tensors else None
    held = {name: to_tensor(x, near=near) for name, x in contents.distinct.items()}
    ids = {name: held[contents.aliases.get(name, name)]._value.id for name in contents.arrays}
    session.ask([Sync(next(session.ids))], counts=False)
    query = Save(next(session.ids), str(path), ids, contents.aliases, contents.description, contents.is_flat)
    session.ask([query], raises=False)
