"""Distributions of real numbers. Most transform a uniform or a normal draw, so gradients reach their parameters."""

import math
from typing import Any

from tensorwire.functions import logic
from tensorwire.functions.transcendental import exp, expm1, log, log1p, sqrt, tan
from tensorwire.nn.activations import sigmoid, softmax
from tensorwire.numpy import linalg
from tensorwire.numpy.conventions import ArrayLike, as_array, as_arrays, inexact, into, unless, warn_if
from tensorwire.numpy.random.source import Draw, Source, constants, number_or_array, required, shape_for
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.specs import Shape


def _propose_gamma(draw: Draw, shape: Tensor) -> tuple[Tensor, Tensor]:
    """Marsaglia and Tsang (2000), for a shape of at least 1."""
    d, z = shape - 1 / 3, draw("normal")
    v = (1 + z / sqrt(9 * d)) ** 3
    return d * v, (log(draw("uniform")) < z * z / 2 + d * (1 - v + log(v))) | ~logic.isfinite(shape)


class Continuous(Source):
    def _log_gamma(self, shape: Shape, k: Any) -> Tensor:
        """The logarithm of a standard gamma draw, which itself may underflow where `k` is small."""
        (k,) = constants([k])
        boosted = self._until_accepted(_propose_gamma, shape, [k + (k < 1)])
        return log(boosted) - logic.where(k < 1, self._exponential(shape, k) / k, 0)

    @number_or_array
    def _filled(self, name: str, size: Any, dtype: Any, out: Any) -> Tensor:
        (shape,) = shape_for(out.shape if size is None and out is not None else size)
        return into(
            out,
            self._exponential(shape, out, dtype) if name == "exponential" else self._draw(name, shape, out, dtype),
            "no",
        )

    def random(self, size: Any = None, dtype: Any = dtypes.float64, out: Any = None) -> Any:
        """Spread evenly from 0 up to but without 1."""
        return self._filled("uniform", size, dtype, out)

    def standard_normal(self, size: Any = None, dtype: Any = dtypes.float64, out: Any = None) -> Any:
        """Normal, with mean 0 and deviation 1."""
        return self._filled("normal", size, dtype, out)

    def standard_exponential(
        self, size: Any = None, dtype: Any = dtypes.float64, method: str = "zig", out: Any = None
    ) -> Any:
        """Exponential, with mean 1. Each of NumPy's methods names this same distribution."""
        return self._filled("exponential", size, dtype, out)

    @number_or_array
    def standard_gamma(
        self, shape: ArrayLike, size: Any = None, dtype: Any = dtypes.float64, out: Any = None
    ) -> Tensor:
        """Gamma, with scale 1."""
        drawn = self.gamma(shape, 1.0, out.shape if size is None and out is not None else size)
        return into(out, as_array(drawn, dtype), "no")

    @number_or_array
    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1.0, size: Any = None) -> Any:
        """Gamma, with mean `shape * scale`."""
        lengths, k, scale = shape_for(size, shape, scale)
        k, scale = (
            required(k, k >= 0, "shape must be non-negative"),
            required(scale, scale >= 0, "scale must be non-negative"),
        )
        return exp(self._log_gamma(lengths, k)) * scale

    @number_or_array
    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Any = None) -> Any:
        """Spread evenly from `low` up to `high`."""
        shape, low, high = shape_for(size, low, high)
        return low + (high - low) * self._draw("uniform", shape, low)

    @number_or_array
    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None) -> Any:
        """Normal, with mean `loc` and deviation `scale`."""
        shape, loc, scale = shape_for(size, loc, scale)
        scale = required(scale, scale >= 0, "scale must be non-negative")
        return loc + scale * self._draw("normal", shape, loc)

    @number_or_array
    def lognormal(self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: Any = None) -> Tensor:
        """The exponential of a normal draw."""
        return exp(self.normal(mean, sigma, size))

    @number_or_array
    def exponential(self, scale: ArrayLike = 1.0, size: Any = None) -> Any:
        """Exponential, with mean `scale`."""
        shape, scale = shape_for(size, scale)
        scale = required(scale, scale >= 0, "scale must be non-negative")
        return scale * self._exponential(shape, scale)

    @number_or_array
    def laplace(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None) -> Any:
        """The difference of two exponential draws, about `loc`."""
        shape, loc, scale = shape_for(size, loc, scale)
        scale = required(scale, scale >= 0, "scale must be non-negative")
        return loc + scale * (self._exponential(shape, loc) - self._exponential(shape, loc))

    @number_or_array
    def logistic(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None) -> Any:
        """Logistic."""
        shape, loc, scale = shape_for(size, loc, scale)
        scale = required(scale, scale >= 0, "scale must be non-negative")
        u = self._draw("uniform", shape, loc, low=2.0**-54)
        return loc + scale * (log(u) - log1p(-u))

    @number_or_array
    def gumbel(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None) -> Any:
        """The distribution of a maximum."""
        shape, loc, scale = shape_for(size, loc, scale)
        scale = required(scale, scale >= 0, "scale must be non-negative")
        return loc - scale * log(-log(self._draw("uniform", shape, loc, low=2.0**-54)))

    @number_or_array
    def rayleigh(self, scale: ArrayLike = 1.0, size: Any = None) -> Any:
        """The length of a normal vector in a plane."""
        shape, scale = shape_for(size, scale)
        scale = required(scale, scale >= 0, "scale must be non-negative")
        return scale * sqrt(2 * self._exponential(shape, scale))

    @number_or_array
    def weibull(self, a: ArrayLike, size: Any = None) -> Any:
        """Weibull, with shape `a`."""
        shape, a = shape_for(size, a)
        a = required(a, a > 0, "a must be positive")
        return self._exponential(shape, a) ** (1 / a)

    @number_or_array
    def pareto(self, a: ArrayLike, size: Any = None) -> Any:
        """Lomax: Pareto with shape `a`, less 1."""
        shape, a = shape_for(size, a)
        a = required(a, a > 0, "a must be positive")
        return expm1(self._exponential(shape, a) / a)

    @number_or_array
    def power(self, a: ArrayLike, size: Any = None) -> Any:
        """From 0 to 1, with a density that goes as `x ** (a - 1)`."""
        shape, a = shape_for(size, a)
        a = required(a, a > 0, "a must be positive")
        return self._draw("uniform", shape, a) ** (1 / a)

    @number_or_array
    def triangular(self, left: ArrayLike, mode: ArrayLike, right: ArrayLike, size: Any = None) -> Any:
        """With a density that peaks at `mode`."""
        shape, left, mode, right = shape_for(size, left, mode, right)
        span = required(
            right - left, (left <= mode) & (mode <= right) & (left < right), "left, mode and right must ascend"
        )
        u = self._draw("uniform", shape, mode)
        rising, falling = left + sqrt(u * span * (mode - left)), right - sqrt((1 - u) * span * (right - mode))
        return logic.where(u * span < mode - left, rising, falling)

    @number_or_array
    def standard_cauchy(self, size: Any = None) -> Any:
        """Cauchy, about 0."""
        (shape,) = shape_for(size)
        return tan(math.pi * (self._draw("uniform", shape) - 0.5))

    @number_or_array
    def chisquare(self, df: ArrayLike, size: Any = None) -> Any:
        """The sum of `df` squared normal draws."""
        shape, df = shape_for(size, df)
        df = required(df, df > 0, "df must be positive")
        return 2 * exp(self._log_gamma(shape, df / 2))

    @number_or_array
    def standard_t(self, df: ArrayLike, size: Any = None) -> Any:
        """Student's t."""
        shape, df = shape_for(size, df)
        return self._draw("normal", shape, df) / sqrt(self.chisquare(df, shape) / df)

    @number_or_array
    def f(self, dfnum: ArrayLike, dfden: ArrayLike, size: Any = None) -> Any:
        """Fisher's F."""
        shape, dfnum, dfden = shape_for(size, dfnum, dfden)
        return self.chisquare(dfnum, shape) * dfden / (self.chisquare(dfden, shape) * dfnum)

    @number_or_array
    def beta(self, a: ArrayLike, b: ArrayLike, size: Any = None) -> Any:
        """Beta, with mean `a / (a + b)`."""
        shape, a, b = shape_for(size, a, b)
        a = required(a, a > 0, "a must be positive")
        b = required(b, b > 0, "b must be positive")
        return sigmoid(self._log_gamma(shape, a) - self._log_gamma(shape, b))

    @number_or_array
    def dirichlet(self, alpha: ArrayLike, size: Any = None) -> Tensor:
        """Shares that add up to 1, along a last axis."""
        (weights,) = as_arrays(alpha)
        if weights.ndim != 1:
            raise InvalidArgumentError(f"alpha must be a vector, and its shape is {weights.shape}")
        weights = required(weights, weights >= 0, "alpha must be non-negative")
        return softmax(self._log_gamma((*shape_for(size)[0], len(weights)), weights))

    @number_or_array
    def multivariate_normal(
        self,
        mean: ArrayLike,
        cov: ArrayLike,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Tensor:
        """Normal vectors with this mean and covariance, along a last axis."""
        centre, spread = map(inexact, as_arrays(mean, cov))
        if centre.ndim != 1 or spread.shape != centre.shape * 2:
            raise InvalidArgumentError(
                f"mean must be a vector and cov a square of its length, not {centre.shape} and {spread.shape}"
            )
        if check_valid not in ("warn", "raise", "ignore") or method not in ("svd", "eigh", "cholesky"):
            raise InvalidArgumentError(f"there is no check_valid={brief(check_valid)} with method={brief(method)}")
        if method == "cholesky":
            factor = linalg.cholesky(spread)
        else:
            values, vectors = linalg.eigh(spread)
            factor, message = vectors * sqrt(abs(values)), "covariance is not symmetric positive-semidefinite."
            is_wrong = abs(factor @ factor.T - spread) > tol * (1 + abs(spread).max())
            factor = unless(is_wrong, factor, message) if check_valid == "raise" else factor
            if check_valid == "warn":
                warn_if(is_wrong, message)
        return centre + self._draw("normal", (*shape_for(size)[0], len(centre)), centre) @ factor.T
