"""Who holds a worker's memory. Every charged byte is a session's, a name's, or listed as nobody's."""

from collections import Counter
from collections.abc import Iterable, Mapping

from tensorwire_server.runtime.accounts import Tab
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, bytes_by_place, storages
from tensorwire_server.runtime.shelves import Shelf
from tensorwire_server.runtime.users import User
from tensorwire_server.worker.messages import Counts, NameReport, Report, SessionReport
from tensorwire_server.worker.session import Session
from tensorwire_shared.limits import format_size
from tensorwire_shared.places import Place


def survey(
    users: Mapping[str, User], sessions: Mapping[str, Session], published: Shelf, programs: Shelf, memory: bool
) -> Report:
    cells = {id: session.cells() if memory else [] for id, session in sessions.items()}
    names = {name: _cells(holder) for name, holder in list(published.holders.items())} if memory else {}
    copies: dict[str, list[Cell]] = {}
    for holder in list(programs.holders.values()) if memory else ():
        copies.setdefault(holder.data.tree.decode(), []).extend(_cells(holder))

    found: Counter[Tab] = Counter()  # of what each session has charged, the part that somebody is seen to hold
    for storage in storages(cell for group in (cells, names, copies) for held in group.values() for cell in held):
        found[storage.tab] += storage.nbytes
    used = {name: {place: account.used for place, account in user.accounts.items()} for name, user in users.items()}
    other = sum(map(Counter, used.values()), Counter[Place]())
    for tab, nbytes in found.items():
        other[tab.place] -= nbytes
    other.update(bytes_by_place(held[0] for held in names.values()))  # a name's own few bytes

    rows = {}
    for id, session in sessions.items():
        running = +Counter({place: tab.held - found[tab] for place, tab in session.executor.tabs.items()})
        other.subtract(running)
        rows[id] = SessionReport(
            busy=session.busy or session.is_streaming,
            working=session.busy or session.transferring,
            connected=session.is_connected,
            queued=session.queued,
            ops=session.executor.ops,
            tensors=_count(cells[id]),
            bytes=dict(running + Counter(bytes_by_place(cells[id]))),
        )
    return Report(
        rows, counts(users, sessions), used, _rows(names, first=1), _rows(copies, first=0), dict(+other), memory
    )


def _cells(holder: Cell) -> list[Cell]:
    return [holder, *holder.data.cells]


def _count(cells: Iterable[Cell]) -> int:
    return sum(cell.spec is not NOT_A_TENSOR for cell in cells)


def _rows(groups: Mapping[str, list[Cell]], first: int) -> list[NameReport]:
    """Each group starts with the holder of a bundle. Its bytes are those of the cells from `first` on."""
    return [
        NameReport(name, cells[0].data.time, _count(cells[0].data.cells), bytes_by_place(cells[first:]))
        for name, cells in sorted(groups.items())
    ]


def counts(users: Mapping[str, User], sessions: Mapping[str, Session]) -> dict[str, Counts]:
    ops = Counter({name: user.ops for name, user in users.items()})
    for session in sessions.values():
        ops[session.user.name] += session.executor.ops
    return {name: Counts(ops[name], user.bytes_in, user.bytes_out, dict(user.errors)) for name, user in users.items()}


def program_names(programs: Shelf) -> set[bytes]:
    """A program has a bundle for each place that it has run on, and each has its name as the tree."""
    return {holder.data.tree for holder in list(programs.holders.values())}


def advice(sessions: Iterable[Session], published: Shelf, place: Place) -> str:
    """What a user holds on a place outside their connected sessions, to end an out-of-memory message."""
    held = {
        session.id: nbytes
        for session in sessions
        if not (session.is_connected or session.closed) and (nbytes := bytes_by_place(session.cells()).get(place))
    }
    text = ""
    cells = [cell for holder in list(published.holders.values()) for cell in holder.data.cells]
    if nbytes := bytes_by_place(cells).get(place):
        text += f". Your published tensors hold {format_size(nbytes)}; see tw.published() and tw.unpublish(name)"
    if held:
        largest = sorted(held, key=held.__getitem__, reverse=True)[:4]
        text += (
            f". Your disconnected sessions hold {format_size(sum(held.values()))}; "
            f"free it with `tensorwire sessions close {' '.join(largest)}`"
        )
    return text
