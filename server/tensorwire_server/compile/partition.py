"""Which ops run as one, in a program and in an eager batch alike.

An op that can be fused is not run when its turn comes. It joins the open groups that make its operands, where their
loops fit together, and a group is closed when something outside it needs one of its results. So ops are grouped by
what they depend on, whatever lies between them. Nothing outside an open group has read its results, so open groups
never depend on each other, and joining them cannot make a cycle.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensorwire_server.backends.base import Axes, Backend, Space
from tensorwire_server.compile.plans import Plan
from tensorwire_shared.limits import MIB

SLACK_BYTES = 4 * MIB  # how much open groups may keep alive that would otherwise have been freed
_MAX_OPS = 48  # these bound the time to compile
_MAX_COSTLY = 12
_MAX_READS = 16
_MAX_REDUCTIONS = 3  # each is a further pass, which computes what came before it again
_MAX_OPEN = 64
_SHORT_ROW = 64  # a row's own ops take a whole vector each, which only a longer row makes up for

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Node(Generic[Name]):
    """A plan, and the names of its operands and results."""

    plan: Plan
    inputs: tuple[Name, ...]
    outputs: tuple[Name, ...]
    weight: int = 1  # how many ops it stands for


@dataclass(eq=False, slots=True)
class _Open(Generic[Name]):
    backend: Backend
    space: Space | None  # None on a place that can run any ops as one
    members: list[Node[Name]]
    made: dict[Name, Axes]
    reads: dict[Name, int]  # the tensors from outside, and their sizes in bytes
    reductions: int = 0
    costly: int = 0  # ops that are more than an instruction or two


class Partition(Generic[Name]):
    def __init__(self, close: Callable[[Sequence[Node[Name]]], None], is_dead: Callable[[Name], bool]) -> None:
        """`close` runs or schedules a group. `is_dead` tells whether no later op can read a value."""
        self._close, self._is_dead = close, is_dead
        self.slack = SLACK_BYTES
        self.open: dict[_Open[Name], None] = {}
        self._makers: dict[Name, _Open[Name]] = {}

    def add(self, node: Node[Name]) -> bool:
        """True if a group has taken the op. If not, all that must come before it has been closed."""
        plan = node.plan
        makers = list(dict.fromkeys(self._makers[name] for name in node.inputs if name in self._makers))
        group = self._joined(node, makers) if plan.fusable else None
        if group is None and plan.donors:  # it may overwrite what an open group has yet to read
            self.finish()
        for maker in makers:
            if maker in self.open and maker is not group:
                self._run(maker)
        if group is None and plan.view is None:
            self.make_room(sum(spec.nbytes for spec in plan.outputs))
        elif len(self.open) > _MAX_OPEN:
            self._run(next(iter(self.open)))
        return group is not None

    def make_room(self, nbytes: int) -> None:
        """Call before allocating, so that waiting ops do not raise the peak."""
        if not self.open or nbytes <= self.slack // 16:
            return
        held = {group: sum(n for name, n in group.reads.items() if self._is_dead(name)) for group in self.open}
        total = sum(held.values())
        for group, freed in held.items():
            if freed and total > self.slack:
                total -= freed
                self._end(group)

    def finish(self) -> None:
        while self.open:
            self._end(next(iter(self.open)))

    def _run(self, group: _Open[Name]) -> None:
        self.make_room(max(spec.nbytes for member in group.members for spec in member.plan.outputs))
        if group in self.open:
            self._end(group)

    def _end(self, group: _Open[Name]) -> None:
        del self.open[group]
        for name in group.made:
            del self._makers[name]
        self._close(group.members)

    def _joined(self, node: Node[Name], makers: Sequence[_Open[Name]]) -> _Open[Name] | None:
        """The op's group, which has taken in those of the `makers` that fit. The others have been closed."""
        plan, kernel = node.plan, node.plan.kernel
        assert kernel is not None
        own = kernel.space
        group: _Open[Name] = _Open(plan.backend, own, [], {}, {})
        group.reductions = int(own is not None and bool(own.reduced))
        group.costly = int(not kernel.cheap)
        left_out = [maker for maker in makers if not self._absorb(group, maker, node)]
        if plan.only_follows and not group.members:
            return None
        for maker in left_out:
            if maker in self.open:
                self._run(maker)
        group.members.append(node)
        for name, spec in zip(node.inputs, kernel.inputs):
            if not spec.weak and name not in group.made:
                group.reads[name] = spec.nbytes
        for number, name in enumerate(node.outputs):
            group.made[name] = _within(group.space, own, own.results[number]) if own else ()
            self._makers[name] = group
        self.open[group] = None
        return group

    def _absorb(self, group: _Open[Name], maker: _Open[Name], node: Node[Name]) -> bool:
        if maker.backend is not group.backend or len(group.members) + len(maker.members) >= _MAX_OPS:
            return False
        if group.space is not None and maker.space is not None:
            whole = maker.space if maker.space.reduced and not group.space.reduced else group.space
            reductions, reads = group.reductions + maker.reductions, len(group.reads.keys() | maker.reads.keys())
            costly = group.costly + maker.costly
            is_too_long = reductions > _MAX_REDUCTIONS or reads >= _MAX_READS or costly > _MAX_COSTLY
            if is_too_long or not _fits(whole, group, maker, node):
                return False
            group.space, group.reductions, group.costly = whole, reductions, costly
        del self.open[maker]
        group.members += maker.members
        group.made |= maker.made
        group.reads |= maker.reads
        self._makers.update(dict.fromkeys(maker.made, group))
        return True


def _within(whole: Space | None, own: Space, axes: Axes) -> Axes:
    places = whole.place(own) if whole else None
    assert places is not None
    return tuple([places[axis] for axis in axes])


def _fits(whole: Space, group: _Open[Name], maker: _Open[Name], node: Node[Name]) -> bool:
    """Whether one loop can compute both, with each element that the op reads made where it is read."""
    kernel = node.plan.kernel
    assert kernel is not None and kernel.space is not None and maker.space is not None and group.space is not None
    own = kernel.space
    if maker.space.sizes != whole.sizes or whole.place(maker.space) is None or whole.place(own) is None:
        return False
    if group.members and group.space.sizes != whole.sizes:
        return False
    if own.sizes == whole.sizes and kernel.view is not None:  # stored, it would be a copy of the whole
        return False
    if own.sizes != whole.sizes and not kernel.cheap and math.prod(whole.sizes) < _SHORT_ROW * math.prod(own.sizes):
        return False
    return all(
        maker.made[name] == _within(whole, own, axes or ())
        for name, axes in zip(node.inputs, own.operands)
        if name in maker.made
    )
