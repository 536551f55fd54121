"""What the results of a `cond` in a jit function would share, with each other and with its inputs, if run op by op."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensorwire.core.sink import Value
from tensorwire.static.region import Region
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import create, strong
from tensorwire.tensor.parties import Link, Party
from tensorwire.tensor.scope import entering
from tensorwire.tensor.undecided import Links, as_party, party_of
from tensorwire.tensor.views import as_view
from tensorwire_shared import dtypes


class _Branch:
    def __init__(self, region: Region, returned: Sequence[Any]) -> None:
        self.region = region
        self.results: dict[int, Party] = {}  # by position
        tensors = {n: x for n, x in enumerate(returned) if isinstance(x, Tensor) and not x._value.spec.weak}
        # A static program has no eager run to agree with, so its results are always tensors of their own.
        self.views = {} if region.floating else {n: as_view(region.local(x)) for n, x in tensors.items()}
        uses, taken = Counter(id(view.root) for view in self.views.values()), None
        for n, (root, steps, tracked, _) in self.views.items():
            if region.is_proxy(root) or uses[id(root)] > 1 or party_of(root) is not None:
                if taken is None:
                    with entering(region):
                        taken = create("ones", None, shape=(), dtype=dtypes.bool_)
                self.results[n] = Party(tensors[n]._value.spec)
                self.results[n].link(Link(taken._value, as_party(root), steps, tracked))
        self.links = Links(self.results.values())

    def link(self, outputs: Sequence[Tensor], values: dict[Value, Value]) -> None:
        outside = {party: outputs[n] for n, party in self.results.items()}
        for party in self.links.parties:
            if party.root is not None and (outer := self.region.outer_of(party.root)) is not None:
                outside[party] = outer
        self.links.remake(outside, values)


class BranchSharing:
    """The flags and positions that the links need leave the `cond` as further results, zero from the other branch."""

    def __init__(self, regions: Sequence[Region], returned: Sequence[Sequence[Any]]) -> None:
        self._branches = [_Branch(region, row) for region, row in zip(regions, returned)]
        self._values = [value for branch in self._branches for value in branch.links.values]

    def with_scalars(self, results: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        rows = []
        for branch, row in zip(self._branches, results):
            with entering(branch.region):
                rows.append([*row, *(_scalar(branch.region, value) for value in self._values)])
        return rows

    def linked(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        count = len(outputs) - len(self._values)
        values = {value: x._value for value, x in zip(self._values, outputs[count:])}
        for branch in self._branches:
            branch.link(outputs, values)
        return outputs[:count]


def _scalar(region: Region, value: Value) -> Tensor:
    if value.owner is region:
        return strong(region.wrap(value))
    return create("zeros", value.spec.place, shape=(), dtype=value.spec.dtype)
