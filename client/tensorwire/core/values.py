"""Values: what a Tensor refers to. They never change."""

from typing import Any

from tensorwire_shared.specs import Spec


class Value:
    """A variable of the program being built, whose owner is a Region."""

    __slots__ = ("id", "spec", "owner")

    def __init__(self, id: int, spec: Spec, owner: Any) -> None:
        self.id, self.spec, self.owner = id, spec, owner


class Remote(Value):
    """Something that the server holds for as long as this object lives. Its owner is a Session."""

    __slots__ = ()

    def __del__(self) -> None:
        # This can run anywhere, on any thread, so it takes no lock and does no I/O.
        try:  # noqa: SIM105
            self.owner.queue.append(self.id)
        except AttributeError:  # interrupted while it was being made
            pass
