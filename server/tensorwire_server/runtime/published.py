"""Published values: a user's named tensors, which outlive the sessions that made them."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, Stored
from tensorwire_server.runtime.users import User
from tensorwire_shared.errors import LimitError, NotFoundError, ProtocolError, brief
from tensorwire_shared.instructions import Lookup, Publish, Published, Unpack, Unpublish
from tensorwire_shared.limits import MAX_NAMES, check_name
from tensorwire_shared.places import CPU

if TYPE_CHECKING:
    from tensorwire_server.runtime.interpreter import Interpreter

_BYTES_PER_CELL = 128


class Bundle(NamedTuple):
    """It never changes, so replacing one is atomic for whoever looks it up."""

    tree: bytes  # how the client nests the tensors; the server does not read it
    cells: list[Cell]
    time: float


def find(user: User, name: Any) -> Cell:
    cell = user.published.get(check_name(name, "a published name"))
    if cell is None:
        raise NotFoundError(f"nothing is published as {brief(name)}")
    return cell


def remove(user: User, name: Any) -> None:
    find(user, name)
    user.published.pop(name, None)


def publish(interpreter: "Interpreter", query: Publish) -> None:
    executor, name, tree, ids = interpreter.executor, query.name, query.tree, query.ids
    if type(tree) is not bytes or type(ids) is not tuple:
        raise ProtocolError("publish takes a name, a bin and a list of ids")
    if (
        check_name(name, "a published name") not in executor.user.published
        and len(executor.user.published) >= MAX_NAMES
    ):
        raise LimitError(f"a user may publish {MAX_NAMES:,} names")
    executor.give_up_turn()
    nbytes = len(tree) + _BYTES_PER_CELL * len(ids)
    executor.reserve(executor.accounts[CPU], nbytes, "a published name")
    holder = Stored(None, NOT_A_TENSOR, executor.accounts[CPU], nbytes)
    holder.data = Bundle(tree, [interpreter.tensor(id).share() for id in ids], time.time())
    executor.user.published[name] = holder


def lookup(interpreter: "Interpreter", query: Lookup) -> Any:
    """Holds the bundle under the ticket, so that `unpack` gets this one even if the name is replaced meanwhile."""
    interpreter.check_room()
    holder = interpreter.cells[query.ticket] = find(interpreter.executor.user, query.name).share()
    return holder.data.tree, [cell.spec.wire for cell in holder.data.cells]


def unpack(interpreter: "Interpreter", query: Unpack) -> None:
    bundle, ids = interpreter.cell(query.held).data, query.ids
    valid = isinstance(bundle, Bundle) and type(ids) is tuple and all(type(id) is int for id in ids)
    if not valid or len(ids) != len(bundle.cells):
        raise ProtocolError("unpack takes a lookup's ticket, and an id for each of its tensors")
    interpreter.check_room(len(ids))
    interpreter.cells.update(zip(ids, bundle.cells))


def unpublish(interpreter: "Interpreter", query: Unpublish) -> None:
    remove(interpreter.executor.user, query.name)


def published(interpreter: "Interpreter", query: Published) -> list[str]:
    return sorted(interpreter.executor.user.published)
