"""What the front process and a worker say to each other. A worker handles the front's messages in order."""

from typing import Any, NamedTuple

from tensorwire_server.store.home import Home
from tensorwire_server.store.programs import Options
from tensorwire_shared.errors import TensorwireError
from tensorwire_shared.places import Place

Sizes = dict[Place, int]


class Question(NamedTuple):
    """A message that is owed an answer."""

    serial: int
    message: Any


class Answer(NamedTuple):
    serial: int
    value: Any = None
    error: TensorwireError | None = None


# From the front process.


class Start(NamedTuple):
    places: list[str]
    dask: str | None
    dask_chunk: int
    aten: bool
    optimise: bool
    log_format: str
    quiet: bool
    heartbeat: float
    is_first: bool = True
    gpu_problem: str | None = None  # as the first found it


class Adopt(NamedTuple):
    """Whose worker it is from now on. `loss` is why their last one ended, if that cost them anything."""

    user: str
    loss: str | None


class Limits(NamedTuple):
    user: str
    quotas: dict[Place, int | None]
    places: Sizes
    home: Home | None


class Open(NamedTuple):
    session: str
    user: str
    mode: str
    slot: int  # on the board


class Close(NamedTuple):
    """`Freed` follows, once no kernel of the session's is running."""

    session: str


class Attach(NamedTuple):
    """It carries the socket of a new connection."""

    session: str
    number: int


class Cancel(NamedTuple):
    session: str
    through: int


class Rest(NamedTuple):
    """A REST request. It carries a socket, on which the body comes and the reply goes."""

    session: str
    action: str
    arguments: dict[str, Any]
    sends_msgpack: bool
    wants_msgpack: bool


class Load(NamedTuple):
    """A question. It carries the file of a program for the worker's own user."""

    name: str
    path: str


class Withdraw(NamedTuple):
    """Remove a shared program, whose name an admin has taken over."""

    name: str


class Probe(NamedTuple):
    """A question, answered by a `Pulse`."""

    session: str
    is_heartbeat: bool


class Survey(NamedTuple):
    """A question, answered by a `Report`. Without `memory` it leaves out what takes time to add up."""

    memory: bool


class Unpublish(NamedTuple):
    """A question."""

    name: str


class Reclaim(NamedTuple):
    """A question, answered once the worker has repaid what it can."""

    place: Place


# From a worker.


class PlaceFacts(NamedTuple):
    description: str
    capacity: int
    own_bytes: int  # what a worker takes there by itself
    kernels: list[str]
    aten_problem: str | None
    unsupported: list[str]


class Facts(NamedTuple):
    """Sent when it is ready, and whenever they change. The host is among them even if it is not served."""

    places: dict[Place, PlaceFacts]
    served: list[Place]
    gpu_problem: str | None


class Dying(NamedTuple):
    """`device` is the place that could not be opened, if that is the cause."""

    cause: str
    device: Place | None = None


class Borrow(NamedTuple):
    """A question, answered by a `Loan`."""

    place: Place
    needed: int
    wanted: int


class Repay(NamedTuple):
    place: Place
    nbytes: int


class Claim(NamedTuple):
    """A question before a program is stored, answered by the error that refuses it, or None. `Listed` follows."""

    name: str
    shared: bool


class Listed(NamedTuple):
    """A question. It says how the user's program of that name is served now, if there is one."""

    name: str
    options: Options | None


class Holding(NamedTuple):
    """Counts of what outlives sessions."""

    published: int
    programs: int


class Counts(NamedTuple):
    ops: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    errors: dict[str, int] = {}  # noqa: RUF012  # never changed


class Freed(NamedTuple):
    session: str
    counts: dict[str, Counts]  # by user, so that none are lost if the worker is ended next


class Broken(NamedTuple):
    """A batch broke off in a way that no op can be blamed for, so the session cannot go on."""

    session: str
    cause: str


class Pulse(NamedTuple):
    busy: bool
    connected: bool
    quiet: float  # seconds since its last batch ended


class SessionReport(NamedTuple):
    busy: bool  # now, or on and off for a while
    working: bool  # running or transferring a batch now
    connected: bool
    queued: int
    ops: int
    tensors: int
    bytes: Sizes


class NameReport(NamedTuple):
    name: str
    time: float
    tensors: int
    bytes: Sizes


class Report(NamedTuple):
    sessions: dict[str, SessionReport]
    counts: dict[str, Counts]  # by user
    used: dict[str, Sizes]  # by user
    published: list[NameReport]
    programs: list[NameReport]
    other: Sizes  # what none of those holds
    has_memory: bool = True


class ReplyHead(NamedTuple):
    """What precedes the bytes of a REST reply, unless an error takes its place."""

    media_type: str | None  # None if there is no body
    length: int
    batch: int = 0  # the size of the run that this request led, if it did
    headers: tuple[tuple[str, str], ...] = ()
