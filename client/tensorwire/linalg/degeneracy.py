"""What the gradient of a decomposition may divide by, and where it must be NaN.

The gradient of a vector divides by the gaps between values. Where two values are equal within rounding, that is 0 / 0
for any smooth loss, and a rule sees too little of the loss to take the limit. The limit is 0 if the loss uses no value
and does not change as the two vectors turn into each other, or if it uses values but does not couple those two vectors.
Anywhere else the gradient is NaN. Every decision is a mask, so nothing waits.
"""

import math
from typing import NamedTuple

from tensorwire.functions import statistical
from tensorwire.functions.arithmetic import maximum
from tensorwire.functions.data_types import finfo
from tensorwire.functions.logic import where
from tensorwire.functions.transcendental import sqrt
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.tape import is_recorded
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType


class Precision(NamedTuple):
    """Both are relative sizes."""

    rounding: float  # a divisor below this leaves too few digits in a quotient
    slack: float  # a sum that should cancel has done so if it is below this

    @classmethod
    def of(cls, dtype: DType) -> "Precision":
        """A narrow float has few digits to spare: with a wide margin, an ordinary matrix would seem to have ties."""
        info = finfo(dtype)
        units = {16: 2, 32: 16, 64: 1 << 17}[info.bits]
        return cls(units * info.eps, math.sqrt(info.eps))


def largest(x: Tensor, axis: int | tuple[int, ...] = (-2, -1)) -> Tensor:
    """The largest magnitude, or 0 of none, with the axes kept and no history."""
    axes = axis if isinstance(axis, tuple) else (axis,)
    return apply("vector_norm", x.detach(), axis=axes, keepdims=True, ord=math.inf)


def anywhere(mask: Tensor) -> Tensor:
    """For each matrix, with the axes kept."""
    return statistical.any(mask, (-2, -1), keepdims=True)


def nan_where(mask: Tensor, x: Tensor) -> Tensor:
    """A product, so that the derivatives of `x` are NaN there too."""
    return x * where(mask, math.nan, 1.0).astype(dtypes.real_of(x.dtype), copy=False)


def zeros_with_nan_slope(mask: Tensor, x: Tensor) -> Tensor:
    """Zeros whose gradient for `x` is NaN where `mask` holds: a term that vanishes, but whose derivative is unknown."""
    return 0 * sqrt(where(mask, x - x.detach(), 1))


class Spectrum:
    """The values of a decomposition, and the gradients that reach it. Each vector is a column.

    `sizes` is a row with the largest element of each vector's gradient.
    """

    def __init__(self, values: Tensor, g_values: Tensor | None, sizes: Tensor, precision: Precision) -> None:
        self._values, self._sizes, self._precision = values[..., None, :], sizes, precision
        self._g = None if g_values is None else g_values.detach()[..., None, :]

    def over_gaps(self, numerator: Tensor, coupling: Tensor, distinct: Tensor) -> Tensor:
        """Element (i, j) over values[j] - values[i] where `distinct` holds, and 0 elsewhere.

        `coupling` is zero where the loss does not join vector i to vector j.
        """
        gaps, spread = self._values - self._values.mT, None if self._g is None else self._g - self._g.mT
        return self._quotient(numerator, gaps, coupling, spread, self._sizes + self._sizes.mT, distinct)

    def over_sums(self, numerator: Tensor, coupling: Tensor, distinct: Tensor | bool) -> Tensor:
        """Element (i, j) over values[j] + values[i]: the gap between a singular value and another's negative."""
        gaps, spread = self._values + self._values.mT, None if self._g is None else self._g + self._g.mT
        return self._quotient(numerator, gaps, coupling, spread, self._sizes + self._sizes.mT, distinct)

    def over_values(self, numerator: Tensor) -> Tensor:
        """Column j over values[j]: the gap between a singular value and the zeros of a matrix that is not square."""
        return self._quotient(numerator, self._values, numerator, self._g, self._sizes, True)

    def is_significant(self, x: Tensor, sizes: Tensor) -> Tensor:
        """Whether `x`, which comes from gradients of those sizes, is more than their rounding."""
        rounding, slack = self._precision
        return abs(x.detach()) > slack * sizes + rounding * largest(self._sizes)

    def _quotient(
        self,
        numerator: Tensor,
        gaps: Tensor,
        coupling: Tensor,
        spread: Tensor | None,
        sizes: Tensor,
        distinct: Tensor | bool,
    ) -> Tensor:
        (rounding, slack), widths = self._precision, abs(gaps.detach())
        tied = widths <= rounding * largest(self._values)
        if self._g is None or spread is None:
            unknown = self.is_significant(numerator, sizes)
        else:
            # Small values may be close beside the largest, and still far enough apart for the quotient to be accurate.
            steepest, own = largest(self._g), abs(self._values.detach())
            tied = tied & ((widths <= rounding * own) | (widths * steepest <= rounding * sizes))
            unknown = (abs(coupling.detach()) > slack * sizes) | (abs(spread) > slack * steepest)
        resolved, tied = ~tied & distinct, tied & distinct
        quotient = where(resolved, numerator / where(resolved, gaps, 1), 0)
        if self._g is not None and is_recorded(gaps):
            is_used = maximum(largest(self._g), largest(self._sizes)) > 0
            quotient = quotient + zeros_with_nan_slope(tied & is_used, gaps)
        return nan_where(tied & unknown, quotient)
