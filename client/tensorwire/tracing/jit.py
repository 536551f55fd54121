"""`jit`: trace a function into a program once for each signature, and make each call one instruction."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tensorwire import tree
from tensorwire.autograd.functional import differentiating
from tensorwire.core.context import setting
from tensorwire.core.current import current_session, home
from tensorwire.core.session import Session, session_of
from tensorwire.static.numbers import FixedFloat
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.foreign import is_pandas
from tensorwire.tensor.scope import grad_enabled, scope
from tensorwire.tracing.call import obstacle_to, run, sources_for
from tensorwire.tracing.notices import Notices
from tensorwire.tracing.signature import is_array_type, kind_of, odd_keys, unhashable
from tensorwire.tracing.trace import FloatsRead, Trace
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import InvalidTypeError, ProgramError

MAX_TRACES = 64  # signatures for each function; the one that was used longest ago makes room
_MAX_VARIANTS = 4  # of one signature, which differ in what the function captured
_GIVEN_PANDAS = "it is given pandas data, whose indexing and methods are not a tensor's. Pass tw.asarray(data)"
_P = ParamSpec("_P")
_R = TypeVar("_R")


def jit(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function that gives the same results as `fn` with one instruction a call, and without waiting.

    Tensors, arrays and Python floats among the arguments, however nested, are inputs. Everything else is static:
    a new value, like a new shape or dtype, traces `fn` again. Tensors that it captures are read afresh at each call,
    and writes to them and to arguments take effect. Its Python side effects happen only while it is traced.
    """
    if not callable(fn):
        raise InvalidTypeError(f"jit takes a function, not a {type(fn).__name__}")
    traces = _Traces(fn)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if scope.get().region is not None:  # it becomes part of the program that is being built
            return fn(*args, **kwargs)
        arguments = args, kwargs
        leaves, structure = tree.flatten(arguments)
        first, uploaded = None, []
        for n, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                first = leaf if first is None else first
            elif is_array_type(leaf.__class__):
                if is_pandas(leaf):
                    traces.notices.op_by_op(_GIVEN_PANDAS)
                    return fn(*args, **kwargs)
                uploaded.append(n)
        session = current_session() if first is None else session_of(first._value)
        for n in uploaded:
            leaves[n] = to_tensor(leaves[n], near=first)
        trace, sources = traces.find(session, leaves, structure)
        if not trace.written_arguments.isdisjoint(uploaded):
            raise ProgramError("a jit function cannot write to a NumPy or other array that it is given; pass a tensor")
        obstacle = "what it captures has changed" if sources is None else obstacle_to(trace, arguments, sources)
        if sources is None or obstacle is not None:
            traces.notices.op_by_op(str(obstacle))
            return fn(*args, **kwargs)
        if first is None and home.get() is None:  # what it captures decides the session, as it does eagerly
            for source in sources:
                if source._value.owner is not session:
                    with setting(home, session_of(source._value)):
                        return call(*args, **kwargs)
        return run(trace, arguments, leaves, sources)

    return call


class _Nesting(NamedTuple):
    """What is known of the calls whose arguments are nested in one way."""

    fixed: set[int]  # the floats whose values the function needs while it is traced
    has_odd_keys: bool


class _Traces:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self.notices = fn, Notices(fn)
        self._variants: Cache[Hashable, list[Trace]] = Cache(MAX_TRACES)
        self._nestings: Cache[tree.Structure, _Nesting] = Cache(MAX_TRACES)

    def find(
        self, session: Session, leaves: Sequence[Any], structure: tree.Structure
    ) -> tuple[Trace, list[Tensor] | None]:
        """A trace for the call, and its sources. There are none if tracing changed what the function captures."""
        nesting = self._nestings.get(structure)
        if nesting is None:
            nesting = self._nestings.put(structure, _Nesting(set(), bool(odd_keys(structure))))
        fixed = nesting.fixed
        while True:
            given = (
                [FixedFloat(x) if n in fixed and type(x) is float else x for n, x in enumerate(leaves)]
                if fixed
                else leaves
            )
            key = self._key(session, given, structure, nesting)
            variants = self._variants.recall(key) or []
            for trace in variants:
                if (sources := sources_for(trace, leaves)) is not None:
                    return trace, sources
            try:
                trace = Trace(self._fn, session, given, structure)
                break
            except FloatsRead as read:
                fixed = fixed | read.positions
            except (TypeError, ValueError) as error:
                # It may have refused a traced float where it takes a real one. If not, it fails again.
                floats = {n for n, x in enumerate(given) if type(x) is float}
                if not floats or isinstance(error, ProgramError):
                    raise
                fixed = fixed | floats
        nesting.fixed.update(fixed)
        self._keep(key, [trace, *(old for old in variants if old.outer.is_current())])
        self._warn(trace, given, structure)
        return trace, sources_for(trace, leaves)

    def _key(self, session: Session, leaves: Sequence[Any], structure: tree.Structure, nesting: _Nesting) -> Hashable:
        try:
            kinds = tuple(map(kind_of, leaves))
        except TypeError:
            raise unhashable(self._fn, structure, leaves) from None
        keys = tuple(odd_keys(structure)) if nesting.has_odd_keys else ()
        return structure, keys, kinds, session, scope.get().place, grad_enabled.get(), differentiating.get()

    def _keep(self, key: Hashable, variants: list[Trace]) -> None:
        for other, traces in list(self._variants.items()):
            if traces[0].session.closed:
                self._variants.pop(other, None)
        self._variants.put(key, variants[:_MAX_VARIANTS])

    def _warn(self, trace: Trace, leaves: Sequence[Any], structure: tree.Structure) -> None:
        self.notices.traced(trace.session, structure, leaves)
        if trace.unseen:
            self.notices.once(
                f"captures a tensor ({trace.unseen[0]}) and cannot see how it is reached, so it would not notice "
                "if another took its place. Pass it as an argument"
            )
        if trace.outer.frozen:
            self.notices.once(
                f"holds a copy of the array {trace.outer.frozen[0]}, and will not notice writes to it. "
                "Pass it as an argument, or make a tensor of it"
            )
