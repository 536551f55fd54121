"""Distributions of counts. Small means go by inversion, and large ones by Hörmann's transformed rejection (1993)."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorwire.functions import creation, logic, manipulation
from tensorwire.functions.arithmetic import ceil, clip, floor, maximum, minimum
from tensorwire.functions.transcendental import exp, log, log1p, sqrt
from tensorwire.numpy.conventions import ArrayLike, as_array
from tensorwire.numpy.random.continuous import Continuous
from tensorwire.numpy.random.source import Draw, constants, number_or_array, required, shape_for
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tracing.looping import loop_while
from tensorwire_shared import dtypes
from tensorwire_shared.specs import Shape

_LARGE = 10  # the least mean that rejection is good for
_MOST_STEPS = 200  # of inversion. Only rounding could leave a draw beyond them


def _log_factorial(k: Tensor) -> Tensor:
    return apply("special", k + 1, function="gammaln")


def _transformed(draw: Draw, a: Tensor, b: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """A count, and the logarithm of a height that is uniform under the hat there."""
    u = draw("uniform") - 0.5
    margin = 0.5 - abs(u)
    return floor((2 * a / margin + b) * u + centre), log(draw("uniform") / (a / (margin * margin) + b))


def _propose_poisson(draw: Draw, mean: Tensor) -> tuple[Tensor, Tensor]:
    b = 0.931 + 2.53 * sqrt(mean)
    k, height = _transformed(draw, 0.02483 * b - 0.059, b, mean + 0.43)
    return k, (k >= 0) & (height + log(1.1239 + 1.1328 / (b - 3.4)) <= k * log(mean) - mean - _log_factorial(k))


def _propose_binomial(draw: Draw, n: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    spread, mode = sqrt(n * p * (1 - p)), floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    k, height = _transformed(draw, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
    ways = _log_factorial(mode) + _log_factorial(n - mode) - _log_factorial(k) - _log_factorial(n - k)
    return k, (k >= 0) & (k <= n) & (height + log((2.83 + 5.1 / b) * spread) <= ways + (k - mode) * log(p / (1 - p)))


def _inverted(u: Tensor, at_zero: Tensor, ratio: Callable[..., Tensor], parameters: Sequence[Tensor]) -> Tensor:
    """`ratio(k, *parameters)` takes the probability of k to that of k + 1."""

    def goes_on(k: Tensor, count: Tensor, rest: Tensor, mass: Tensor, *given: Tensor) -> Tensor:
        return (rest >= mass).any() & (k < _MOST_STEPS)

    def step(k: Tensor, count: Tensor, rest: Tensor, mass: Tensor, *given: Tensor) -> list[Tensor]:
        return [count + (rest >= mass), rest - mass, mass * ratio(k, *given)]

    return loop_while(goes_on, step, [creation.zeros_like(u), u, at_zero], parameters)[0]


def _either(mean: Any, small: Callable[[], Tensor], large: Callable[[], Tensor]) -> Tensor:
    found = (
        logic.where(mean < _LARGE, small(), large())
        if isinstance(mean, Tensor)
        else small()
        if mean < _LARGE
        else large()
    )
    return found.astype(dtypes.int64)


class Discrete(Continuous):
    @number_or_array
    def poisson(self, lam: ArrayLike = 1.0, size: Any = None) -> Tensor:
        """How many events there are, if `lam` are expected."""
        shape, lam = shape_for(size, lam)
        (mean,) = constants([required(lam, (lam >= 0) & (lam <= 1e13), "lam must be from 0 to 1e13")])
        small = logic.where(mean < _LARGE, mean, 0)
        return _either(
            lam,
            lambda: _inverted(self._draw("uniform", shape, mean), exp(-small), lambda k, m: m / (k + 1), [small]),
            lambda: self._until_accepted(_propose_poisson, shape, [maximum(mean, _LARGE)]),
        )

    @number_or_array
    def binomial(self, n: ArrayLike, p: ArrayLike, size: Any = None) -> Tensor:
        """How many of `n` trials succeed, each with probability `p`."""
        shape, n, p = shape_for(size, n, p)
        p = required(p, (p >= 0) & (p <= 1), "p must be from 0 to 1")
        trials, chance = constants(
            [required(n, (n >= 0) & (n <= 1e13) & (n % 1 == 0), "n must be an integer from 0 to 1e13"), p]
        )
        rare = minimum(chance, 1 - chance)
        mean = trials * rare if isinstance(n, Tensor) or isinstance(p, Tensor) else n * min(p, 1 - p)
        count = _either(mean, lambda: self._few(shape, trials, rare), lambda: self._many(shape, trials, rare))
        return logic.where(chance > 0.5, trials.astype(dtypes.int64) - count, count)

    def _few(self, shape: Shape, n: Tensor, p: Tensor) -> Tensor:
        n = logic.where(n * p < _LARGE + 1, n, 0)
        u = self._draw("uniform", shape, p)
        return minimum(_inverted(u, exp(n * log1p(-p)), lambda k, n, p: (n - k) / (k + 1) * p / (1 - p), [n, p]), n)

    def _many(self, shape: Shape, n: Tensor, p: Tensor) -> Tensor:
        is_large = n * p > _LARGE - 1
        return self._until_accepted(
            _propose_binomial, shape, [logic.where(is_large, n, 100), logic.where(is_large, p, 0.5)]
        )

    @number_or_array
    def geometric(self, p: ArrayLike, size: Any = None) -> Tensor:
        """How many trials it takes to succeed once."""
        shape, p = shape_for(size, p)
        (chance,) = constants([required(p, (p > 0) & (p <= 1), "p must be above 0, and at most 1")])
        return clip(ceil(self._exponential(shape, chance) / -log1p(-chance)), 1, 2.0**62).astype(dtypes.int64)

    def negative_binomial(self, n: ArrayLike, p: ArrayLike, size: Any = None) -> Any:
        """How many trials fail before `n` have succeeded."""
        shape, n, p = shape_for(size, n, p)
        p = required(p, (p > 0) & (p <= 1), "p must be above 0, and at most 1")
        return self.poisson(self.gamma(required(n, n > 0, "n must be positive"), (1 - p) / p, shape))

    @number_or_array
    def multinomial(self, n: ArrayLike, pvals: ArrayLike, size: Any = None) -> Tensor:
        """How `n` trials fall among outcomes, along a last axis. The last outcome has the probability that is left."""
        chances = as_array(pvals, dtypes.float64)
        holds = (chances >= 0).all() & (chances[..., :-1].sum(-1) <= 1 + 1e-7).all()
        chances = required(chances, holds, "pvals must be non-negative, and add up to at most 1")
        shape, n, _ = shape_for(size, n, chances[..., 0])
        counts = manipulation.broadcast_to(as_array(n, dtypes.int64, chances), shape)[..., None]
        outcomes = chances.shape[-1]
        width = 1 << (outcomes - 1).bit_length()
        rest = maximum(1 - chances[..., :-1].sum(-1, keepdims=True), 0)
        chances = manipulation.concat(
            [chances[..., :-1], rest, creation.zeros_like(rest, shape=(*rest.shape[:-1], width - outcomes))], -1
        )
        while (groups := counts.shape[-1]) < width:  # each group's trials are split between its halves
            halves = chances.reshape(*chances.shape[:-1], groups, 2, -1).sum(-1)
            whole = halves.sum(-1)
            first = self.binomial(counts, halves[..., 0] / logic.where(whole == 0, 1, whole))
            counts = manipulation.stack([first, counts - first], -1).reshape((*shape, 2 * groups))
        return counts[..., :outcomes].copy()
