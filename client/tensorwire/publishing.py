"""Named tensors that outlive their session. They are the user's own, and count against that user's memory."""

from typing import Any

from tensorwire import tree
from tensorwire.core import transfer
from tensorwire.core.current import current_session
from tensorwire.core.session import Handle, Session
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.scope import scope
from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError, ProgramError
from tensorwire_shared.instructions import Lookup, Publish, Published, Sync, Unpack, Unpublish
from tensorwire_shared.limits import check_name
from tensorwire_shared.specs import spec_from_wire


def publish(name: str, value: Any) -> None:
    """Keep the present value of a tensor, or of nested containers of them, under a name, replacing any earlier one.

    Nothing is copied, and later writes to the tensors do not change it. It lasts until it is unpublished or the server
    stops. If any of the tensors, or an earlier op, has failed, this raises and the earlier value stays.
    """
    check_name(name, "a published name")
    if scope.get().region is not None:
        raise ProgramError("publish cannot be part of a program; call it outside")
    leaves, plain = tree.to_plain(value)
    try:
        packed = wire.pack(plain)
    except (OverflowError, UnicodeError) as error:
        raise InvalidArgumentError(f"only 64-bit integers and valid text can be stored: {error}") from None
    values = [to_tensor(leaf)._value for leaf in leaves]
    session = transfer.session_holding(values) if values else current_session()
    _change(session, Publish(next(session.ids), name, packed, tuple(value.id for value in values)))


def lookup(name: str) -> Any:
    """What is published under a name, as tensors of the current session. Nothing is copied or downloaded."""
    session = current_session()
    held = Handle(session)
    ((plain, specs),) = session.ask([Lookup(held.id, check_name(name, "a published name"))])
    values = [session.new_value(spec_from_wire(spec)) for spec in specs]
    session.ask([Unpack(next(session.ids), held.id, tuple(value.id for value in values))])
    return tree.from_plain(wire.unpack(plain), list(map(Tensor, values)))


def unpublish(name: str) -> None:
    """Remove a name. Tensors that were looked up from it stay usable."""
    session = current_session()
    _change(session, Unpublish(next(session.ids), check_name(name, "a published name")))


def _change(session: Session, query: Publish | Unpublish) -> None:
    """An earlier op's failure is raised first, so that a call that raises has changed nothing."""
    session.ask([Sync(next(session.ids))], counts=False)
    session.ask([query], raises=False)


def published() -> list[str]:
    """This user's published names, sorted."""
    session = current_session()
    return list(session.ask([Published(next(session.ids))])[0])
