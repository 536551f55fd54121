"""What the runtime needs from a place."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from tensorwire_server.backends.checks import Checks
from tensorwire_shared import wire
from tensorwire_shared.calls import Call
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec

Array: TypeAlias = Any  # a NumPy, CuPy or Dask array

# A back end that waits for other processes calls this now and then. It raises once the running op is cancelled.
check_cancelled: ContextVar[Callable[[], None]] = ContextVar("check_cancelled", default=lambda: None)


Axes: TypeAlias = tuple[int, ...]


class Space(NamedTuple):
    """The axes that a generated loop walks. Those of size 1 are left out, of the loop and of its arrays alike."""

    sizes: tuple[int, ...]
    reduced: Axes
    operands: tuple[Axes | None, ...]  # the axes that each has; None for a number
    results: tuple[Axes, ...]

    def place(self, other: "Space") -> Axes | None:
        """Which of these axes the other's are, if its work fits this loop: for each element, or for each row."""
        if other.sizes == self.sizes and other.reduced in ((), self.reduced):
            return tuple(range(len(self.sizes)))
        kept = tuple(axis for axis in range(len(self.sizes)) if axis not in self.reduced)
        return kept if not other.reduced and other.sizes == tuple(self.sizes[axis] for axis in kept) else None


@dataclass(eq=False, slots=True)
class Kernel:
    """A call, made runnable for operands of given specs."""

    call: Call
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    fn: Callable[..., Any]  # gives an array of exactly the output's spec, or a tuple of them
    workspace: int = 0  # bytes that it may hold while it runs, besides the outputs
    view: Callable[[Array], bool] | None = None  # set if the result may be a view of the first operand; true: it will
    mutate: Callable[..., Any] | None = None  # `fn`, but overwriting its first operand
    space: Space | None = None  # set if a generated loop gives the bits that `fn` does
    recipe: object = None  # for that loop
    cheap: bool = False  # an instruction or two for each element


@dataclass(frozen=True, slots=True)
class Group:
    """Kernels to run as one. Slots number the inputs first, then each step's results in turn."""

    inputs: tuple[Spec, ...]
    steps: tuple[tuple[Kernel, tuple[int, ...]], ...]  # a kernel, and the slots of its operands
    outputs: tuple[int, ...]

    @property
    def specs(self) -> list[Spec]:
        return [*self.inputs, *(spec for kernel, _ in self.steps for spec in kernel.outputs)]

    def last_uses(self) -> dict[int, int]:
        """For each slot that is read, the last step that does."""
        return {slot: number for number, (_, operands) in enumerate(self.steps) for slot in operands}


# Takes a group's input arrays, and for each output an array to overwrite or None. Gives the outputs.
Fused: TypeAlias = Callable[[Sequence[Array], Sequence[Array | None]], Sequence[Array]]


class Backend:
    """The defaults suit a library whose arrays are mutable, strided and NumPy-like."""

    xp: Any  # the array namespace
    special: Any  # its counterpart of scipy.special
    overrides: ClassVar[Mapping[str, Any]] = {}  # kernels that replace the shared ones
    checks = Checks()
    can_grow = False
    has_views = True  # results can share storage, and storage can be overwritten
    quick_bytes = -1  # a kernel whose operands and results are this small is over in microseconds
    drives_copies = False  # whether `copy` is called on this back end when it is the target
    batch_elements = 1 << 24  # how many elements a kernel that works in batches should take at a time

    def __init__(self, place: Place) -> None:
        self.place = place

    def describe(self) -> str:
        raise NotImplementedError

    def capacity(self) -> int:
        """The default memory limit. It is asked for now and then, and the limit follows if `can_grow`."""
        raise NotImplementedError

    def own_bytes(self) -> int:
        """What a process takes of a device by opening it."""
        return 0

    def confine(self, nbytes: int) -> None:
        """Have the allocator refuse to grow far past this, whatever kernels have estimated."""

    def supports(self, name: str) -> bool:
        return True

    def sources(self) -> tuple[list[str], str | None]:
        """Where its kernels come from, in the order of choice, and why ATen is not among them if it is not."""
        raise NotImplementedError

    def lower(self, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel:
        """Choose the kernel, from the call and the specs alone. This may also refuse a form of a supported op."""
        raise NotImplementedError

    def launch(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of arrays so that any thread can call it, and its results can be stored."""
        return fn

    def can_fuse(self, kernel: Kernel) -> bool:
        """Whether `fuse` takes it: among kernels whose spaces fit, or among any if the place's have none."""
        return kernel.space is not None

    def fuse(self, group: Group) -> Fused:
        raise NotImplementedError

    def runs_before_compiling(self, group: Group) -> int:
        """How often an eager group should run op by op first. Many are seen once, where a batch happened to end."""
        return 0

    def receive(self, spec: Spec, fill: wire.Fill) -> Array:
        """A new array whose bytes come from `fill`, a piece at a time."""
        raise NotImplementedError

    def pieces(self, data: Array, spec: Spec) -> Iterator[memoryview]:
        """An array's bytes on the host, in C order. Each piece is valid until the next is asked for."""
        raise NotImplementedError

    def from_bytes(self, spec: Spec, data: bytes) -> Array:
        return self.receive(spec, wire.filler([memoryview(data)]))

    def to_bytes(self, data: Array, spec: Spec) -> bytes:
        return b"".join(map(bytes, self.pieces(data, spec)))

    def copy(self, source: "Backend", target: "Backend", data: Array, spec: Spec, blocking: bool) -> Any:
        """`data` on the target's place, or a Future of it."""
        return target.receive(spec, wire.filler(source.pieces(data, spec)))

    def shares(self, first: Array, second: Array) -> bool:
        raise NotImplementedError

    def owned(self, result: Array, operands: Sequence[Any]) -> Array:
        """`result` in storage that is its own and no larger than itself, as accounting and reuse assume."""
        base = result.base
        if base is not None and not result.size:  # an empty broadcast shares nothing, but is read-only
            return result.copy()
        for operand in operands:
            if result is operand or (base is not None and hasattr(operand, "base") and self.shares(result, operand)):
                return result.copy()
        return result.copy() if getattr(base, "nbytes", 0) > result.nbytes else result

    def add_at(self, target: Array, key: tuple[Any, ...], value: Any) -> None:
        self.xp.add.at(target, key, value)

    def generate(self, shape: tuple[int, ...], dtype: np.dtype[Any], values: Callable[[Any, int, int], Array]) -> Array:
        """An array whose elements from `start` to `stop`, in C order, are `values(xp, start, stop)`."""
        size = math.prod(shape)
        out = self.xp.empty(size, dtype=dtype)
        for start in range(0, size, self.batch_elements):
            stop = min(size, start + self.batch_elements)
            out[start:stop] = values(self.xp, start, stop)
        return out.reshape(shape)

    def solver_statuses(self) -> contextlib.AbstractContextManager[list[Array]]:
        """A context in which a solver that fails raises LinAlgError, or lists an array that is not all zeros."""
        return contextlib.nullcontext([])

    def synchronize(self) -> None:
        """Wait for every kernel that has been launched."""

    def mark(self) -> Any:
        """A point in the device's time."""
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        return float(end - start)

    def idle_bytes(self) -> int:
        """Freed storage that it keeps for reuse, and that only `shrink` or `trim` gives back."""
        return 0

    def shrink(self, nbytes: int) -> None:
        """Keep no more than this much idle."""

    def trim(self) -> None:
        """Give cached memory back."""

    def is_fatal(self, error: BaseException) -> bool:
        """Whether the error leaves the device unusable until the process restarts."""
        return False
