"""What a jit function warns about, each thing once."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire import tree
from tensorwire.connection.sites import warn
from tensorwire.core.session import Session
from tensorwire.tracing.signature import Shown, argument_names, name_of, shown

log = logging.getLogger("tensorwire")
_WARN_AT_TRACE = 6
_ABSENT = Shown(None, "nothing")


class Notices:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._session, self._traces = fn, "", 0
        self._last: dict[str, Shown] = {}
        self._given: set[str] = set()

    def once(self, text: str) -> None:
        if text not in self._given:
            self._given.add(text)
            warn(f"{name_of(self._fn)} {text}")

    def op_by_op(self, reason: str) -> None:
        log.info("%s runs op by op, because %s", name_of(self._fn), reason)
        self.once(f"runs op by op, because {reason}")

    def traced(self, session: Session, structure: tree.Structure, leaves: Sequence[Any]) -> None:
        """Warns about a function that keeps being traced in one session."""
        self._traces = self._traces + 1 if session.id == self._session else 1
        self._session = session.id
        if self._traces > _WARN_AT_TRACE:
            return
        old, new = self._last, dict(zip(argument_names(self._fn, structure), map(shown, leaves)))
        self._last = new if self._traces < _WARN_AT_TRACE else {}
        if self._traces == _WARN_AT_TRACE:
            warn(f"{name_of(self._fn)} has been traced {_WARN_AT_TRACE} times, the last because {_change(old, new)}")


def _change(old: dict[str, Shown], new: dict[str, Shown]) -> str:
    for name in (*new, *old):
        before, after = old.get(name, _ABSENT), new.get(name, _ABSENT)
        if before.kind != after.kind:
            advice = "Pass what varies as a float or a tensor of one shape"
            if after.is_read:
                advice = "The function reads its value"
            return f"the argument {name} went from {before.text} to {after.text}. {advice}"
    return "a tensor or array that it captures was replaced, or has changed. Pass it as an argument"
