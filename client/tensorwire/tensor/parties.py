"""Tensors that may share their elements, depending on a branch that the server took.

Run op by op, `cond` gives whatever its branch returned: perhaps an input itself, or a view of one. Traced, it gives
new tensors, and links say what each would have been. Nobody can tell the difference before a write, so
undecided.py reads the links' flags only then.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from tensorwire.core.sink import Value
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.steps import Steps
from tensorwire_shared.specs import Spec


class Link(NamedTuple):
    flag: Value  # if it is true, the party is this view of the base
    base: "Party"
    steps: Steps
    tracked: bool


class Party:
    """A root that has links, to it or from it. It outlives the root, whose results may still share with each other."""

    def __init__(self, spec: Spec, root: Tensor | None = None) -> None:
        self.spec = spec
        self.links: list[Link] = []
        self.guessed = False  # a reshape of it was traced as a view, which it is in only some of the cases
        self._root = None if root is None else weakref.ref(root)
        self._linked: weakref.WeakSet[Party] = weakref.WeakSet()

    @property
    def root(self) -> Tensor | None:
        return None if self._root is None else self._root()

    def link(self, link: Link) -> None:
        link.base._linked.add(self)
        self.links.append(link)

    def group(self) -> list["Party"]:
        """Every party that links connect with this one, in either direction."""
        found, seen = [self], {self}
        for party in found:
            neighbours = {*party._linked, *(link.base for link in party.links)} - seen
            seen |= neighbours
            found += neighbours
        return found


def with_bases(parties: Iterable[Party]) -> list[Party]:
    """These parties, and all that they may be views of."""
    found = list(dict.fromkeys(parties))
    seen = set(found)
    for party in found:
        for link in party.links:
            if link.base not in seen:
                seen.add(link.base)
                found.append(link.base)
    return found
