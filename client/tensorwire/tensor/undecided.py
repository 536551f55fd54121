"""Carrying the links of parties.py out of a branch or a trace, and turning them into views before a write."""

from collections.abc import Iterable, Mapping

from tensorwire.core import transfer
from tensorwire.core.session import Remote, session_of
from tensorwire.core.sink import Value
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.parties import Link, Party, with_bases
from tensorwire.tensor.steps import values_in, with_values
from tensorwire.tensor.views import View, Views, as_view, attach, live_views, views_of
from tensorwire_shared.errors import TensorwireError


def party_of(root: Tensor) -> Party | None:
    return root._alias.party if isinstance(root._alias, Views) else None


def as_party(root: Tensor) -> Party:
    views = views_of(root)
    if views.party is None:
        views.party = Party(root._value.spec, root)
    return views.party


class Links:
    """The links of some parties inside a block, to be made again among the tensors outside it."""

    def __init__(self, parties: Iterable[Party]) -> None:
        self.parties = with_bases(parties)
        links = [link for party in self.parties for link in party.links]
        values = [value for link in links for value in (link.flag, *values_in(link.steps))]
        self.values = [value for value in dict.fromkeys(values) if not isinstance(value, Remote)]  # to hand out

    def remake(self, outside: Mapping[Party, Tensor], values: Mapping[Value, Value]) -> None:
        """`outside` has the tensor for each party that is an input or a result of the block."""
        views = {party: as_view(x) for party, x in outside.items()}
        new = {party: as_party(views[party].root) if party in views else Party(party.spec) for party in self.parties}
        for party in self.parties:
            new[party].guessed |= party.guessed
            for link in party.links:
                steps, tracked = with_values(link.steps, values), link.tracked
                if link.base in views:
                    _, steps, tracked, _ = views[link.base].then(steps, tracked)
                new[party].link(Link(values[link.flag], new[link.base], steps, tracked))


def decided(party: Party) -> dict[Party, list[tuple[Tensor, Link]]]:
    """For each origin in the party's group, the living tensors that are views of it. Waits, if there may be any."""
    group = party.group()
    living = {member: root for member in group if (root := member.root) is not None}
    flags = list({link.flag for member in group for link in member.links}) if len(living) > 1 else []
    true = _true_among(flags) if flags else set()
    found: dict[Party, list[tuple[Tensor, Link]]] = {}
    for member, root in living.items():
        whole = None
        while link := next((link for link in member.links if link.flag in true), None):
            member = link.base
            if whole is not None:
                link = link._replace(steps=link.steps + whole.steps, tracked=link.tracked and whole.tracked)
            whole = link
        if whole is not None:
            found.setdefault(member, []).append((root, whole))
    return found


def _true_among(flags: list[Value]) -> set[Value]:
    try:
        return {flag for flag, truth in zip(flags, transfer.download(flags, raises=False)) if truth}
    except TensorwireError:  # a call failed, and its results hold that failure
        session_of(flags[0]).channel.check()
        return {flag for one in flags for flag in _true_among([one])} if len(flags) > 1 else set()


def join(x: Tensor, view: View) -> None:
    """Make a root, and so all of its views, a view of another."""
    for inner in live_views(x):
        attach(inner, view.then(as_view(inner).steps, as_view(inner).tracked))
    attach(x, view)


def dissolve(party: Party) -> None:
    for member in party.group():
        if (root := member.root) is not None and isinstance(root._alias, Views):
            root._alias.party = None
