"""What a reduction has come to so far. It takes in parts of a few terms each, so that a long sum keeps its digits."""

from tensorwire_server.backends.cpu.vectors import Vectors, scalar_type
from tensorwire_server.backends.loops.graph import Node, identity, is_float_sum
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType

LANES = 4  # one register of float64


def wide_dtype(node: Node) -> DType:
    return dtypes.float64 if is_float_sum(node) else node.dtype


class RowTotal:
    """Float64 has nothing wider to add up in, so it uses Kahan's compensation."""

    def __init__(self, v: Vectors, node: Node) -> None:
        self._v, self._narrow, self._node, self._wide = v, Vectors(v.function, LANES), node, wide_dtype(node)
        start = self._narrow.type(self._wide), self._narrow.constant(identity(node), self._wide)
        self._total = v.function.variable(*start)
        self._excess = v.function.variable(*start) if is_float_sum(node) and node.dtype == self._wide else None

    def add(self, part: str) -> None:
        v, f, node, wide = self._narrow, self._v.function, self._node, self._wide
        before, part = f.get(self._total), v.cast(self._v.across(node.data, part, node.dtype, LANES), node.dtype, wide)
        if self._excess is not None:
            part = v.binary("sub", part, f.get(self._excess), wide)
        after = v.combine(node.data, before, part, wide)
        f.set(self._total, after)
        if self._excess is not None:
            excess, zero = v.binary("sub", v.binary("sub", after, before, wide), part, wide), v.constant(0, wide)
            is_finite = v.binary("eq", v.binary("sub", excess, excess, wide), zero, wide)
            f.set(self._excess, v.select(is_finite, excess, zero, wide))

    def result(self) -> str:
        """In every lane."""
        v, node, one = self._v, self._node, Vectors(self._v.function, 1)
        wide = self._narrow.across(node.data, v.function.get(self._total), self._wide)
        total = one.cast(wide, self._wide, node.dtype)
        return v.splat(one.lane(total, scalar_type(node.dtype)), scalar_type(node.dtype))
