"""Named tensors that outlive their session. They are the user's own, and count against that user's memory."""

from typing import Any

from tensorwire import transfer, tree
from tensorwire.functions.creation import to_tensor
from tensorwire.scope import scope
from tensorwire.session import current_session
from tensorwire.tensor import Tensor
from tensorwire.values import Remote
from tensorwire_shared import dtypes, wire
from tensorwire_shared.errors import ProgramError
from tensorwire_shared.limits import check_name
from tensorwire_shared.specs import spec_from_wire, spec_of


def publish(name: str, value: Any) -> None:
    """Keep the present value of a tensor, or of nested containers of them, under a name, replacing any earlier one.

    Nothing is copied, and later writes to the tensors do not change it. It lasts until it is unpublished or the server
    stops. If any of the tensors has failed, the earlier value stays.
    """
    check_name(name, "a published name")
    if scope.get().region is not None:
        raise ProgramError("publish cannot be part of a program; call it outside")
    leaves, plain = tree.to_plain(value, lambda leaf: hasattr(leaf, "__array__"))
    values = [to_tensor(leaf)._value for leaf in leaves]
    session = transfer.session_holding(values) if values else current_session()
    session.ask([("publish", next(session.ids), name, wire.pack(plain), [value.id for value in values])])


def lookup(name: str) -> Any:
    """What is published under a name, as tensors of the current session. Nothing is copied or downloaded."""
    session = current_session()
    held = Remote(next(session.ids), spec_of((), dtypes.bool_), session)
    ((plain, specs),) = session.ask([("lookup", held.id, check_name(name, "a published name"))])
    values = [Remote(next(session.ids), spec_from_wire(spec), session) for spec in specs]
    session.ask([("unpack", next(session.ids), held.id, [value.id for value in values])])
    return tree.from_plain(wire.unpack(plain), list(map(Tensor, values)))


def unpublish(name: str) -> None:
    """Remove a name. Tensors that were looked up from it stay usable."""
    session = current_session()
    session.ask([("unpublish", next(session.ids), check_name(name, "a published name"))])


def published() -> list[str]:
    """This user's published names, sorted."""
    session = current_session()
    return list(session.ask([("published", next(session.ids))])[0])
