"""Storing a program on the server, for HTTP clients to run by name."""

import contextlib
from urllib.parse import quote

from tensorwire.connection.endpoint import LinkDown
from tensorwire.connection.links import separate
from tensorwire.core import transfer
from tensorwire.core.current import current_session
from tensorwire.static.program import Program
from tensorwire.static.sizes import Size
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import entering
from tensorwire_shared import wire
from tensorwire_shared.errors import (
    InvalidTypeError,
    LimitError,
    ProgramError,
    UnavailableError,
    UnsupportedError,
    brief,
)
from tensorwire_shared.instructions import Serve, Sync
from tensorwire_shared.limits import MAX_PROGRAM_BYTES, check_program_name, format_size

_REMOVAL_SECONDS = 60  # the owner's worker may have to start first


def serve(name: str, program: Program, shared: bool = False, batch: str | None = None) -> None:
    """Store a program under a name, replacing any earlier one. Weights that are on the server do not leave it.

    It keeps the values that its captured tensors have now. With `shared`, every user can run it. `batch` is the named
    size along which waiting requests may be joined.
    """
    check_program_name(name)
    if not isinstance(program, Program):
        raise InvalidTypeError(f"serve takes a Program, not {brief(program)}; Program.load reads a saved one")
    batch = str(batch) if isinstance(batch, Size) else batch
    if not isinstance(batch, str | None):
        raise InvalidTypeError(f'batch is the name of a size, such as "batch", not {brief(batch)}')
    if not program.outputs:
        raise ProgramError("the program has no output to serve; name one with program.output(name, value)")
    saved = program.saved()
    if len(saved.block.packed) > MAX_PROGRAM_BYTES:
        raise LimitError(f"a program's instructions may take {format_size(MAX_PROGRAM_BYTES)}; use a while_loop")
    with entering(None):
        values = {var: x._value for var, x in saved.weights.items() if isinstance(x, Tensor)}
        session = transfer.session_holding(list(values.values())) if values else current_session()
        if "serve" not in session.features:
            raise UnsupportedError("this server is too old for static.serve; upgrade it, or PUT the saved program")
        for var in saved.weights.keys() - values.keys():
            values[var] = transfer.upload(session, saved.weights[var], saved.block.params[var].at(session.place(None)))
    weights = tuple((var, value.id) for var, value in values.items())
    session.ask([Sync(next(session.ids))], counts=False)  # an earlier op's failure comes first, and changes nothing
    session.ask([Serve(next(session.ids), name, wire.pack(saved.head()), weights, bool(shared), batch)], raises=False)


def unserve(name: str) -> None:
    """Remove a stored program, and free its weights."""
    path = f"/v1/programs/{quote(check_program_name(name), safe='')}"
    with contextlib.closing(separate(current_session().endpoint)) as endpoint:
        try:
            endpoint.request("DELETE", path, timeout=_REMOVAL_SECONDS)
        except LinkDown as error:
            raise UnavailableError(f"cannot reach {endpoint.name}: {endpoint.explained(error)}") from None
