"""Linear exponential families, in which all follows from the log-partition function."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod
from typing import Any, final

import jax
import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import ArrayLike, Seed, TableLike
from pgmjax.core.arrays import (
    Array,
    as_floats,
    check_draws,
    common_dtype,
    constant,
    finite,
    is_traced,
    namespace,
    nan_where,
    unshared,
)
from pgmjax.core.boundary import Guarded
from pgmjax.core.caching import lazy
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError
from pgmjax.core.matrices import with_rank
from pgmjax.core.parameters import real_array, scalar
from pgmjax.factors.families.functions import (
    categorical,
    hessian,
    mapped,
    not_reparameterised,
    paired,
    randomness,
    require_valid,
)
from pgmjax.factors.families.inversion import embedding, independent_statistics, match_mean, matvec
from pgmjax.factors.tables.features import Sparse

# --- The descriptions of the parameters that the methods of exponential families share, for `@documented`.

FAMILY_TEXTS = {
    "eta": "Natural parameters, on a last axis of `size`. Any axes before that broadcast.",
    "theta": "The family's own parameters, on a last axis of `size`. Any axes before that broadcast.",
    "x": "One value or an array of them. A value that is itself an array has its `shape` last.",
    "n": "The number of draws.",
    "statistic": "A `jax.numpy` function from one value to its sufficient statistic, a number or a vector.",
    "log_base": "A function from one value to ln of the base measure. By default the base measure is 1.",
    "support": """A function that says whether a value is possible, or an array of all those that are. By default
        every real value is.""",
    "shape": "The shape of one value, if that is an array.",
}

# The methods of a network's family that make one model, and put cases to it.
NETWORK_TEXTS = {
    "eta": "One vector of natural parameters, of length `size`.",
    "theta": "One vector of log-odds, of length `size`.",
    "x": "One case as a dict of labels, or many as a DataFrame or `Cases`.",
    "n": FAMILY_TEXTS["n"],
}


# --- Linear exponential families, in which all follows from the log-partition function.

ONLY_NETWORKS = "the values of a network's family are cases, so it multiplies only with another such"


class Statistic(Guarded, ABC):
    """The functions `base(x) exp(eta·statistic(x))`, one for each vector `eta`.

    Parameters have a last axis of `size`, values end in `shape`, and all other axes broadcast.
    """

    size: int
    shape: tuple[int, ...] = ()
    # Whether its values are arrays, and not a network's cases.
    _is_numeric: bool = True
    # Whether the base measure is other than 1 somewhere in the support.
    _has_base: bool = False
    # Finitely many values among which the whole support lies, where they are known.
    _points: Array | None = None
    # Whether the support is all the whole numbers from 0.
    _is_count: bool = False
    # What makes a `FactorFamily` of several. That class builds on this one, so each kind of family brings it.
    _product: Callable[..., Any]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of size {self.size}>"

    @abstractmethod
    def _terms(self, x: Array) -> tuple[Array, Array]:
        """The statistic and ln base. Outside the support, the first is finite and the second is -inf."""

    @documented(FAMILY_TEXTS)
    def statistic(self, x: ArrayLike) -> Array:
        """The sufficient statistic of some values.

        Returns:
            An array with a last axis of `size`.

        Raises:
            EvidenceError: If a concrete value is outside the support. A traced one gives NaN.
        """
        x = self._values(x)
        check_result_fits(2 * x.size // max(1, prod(self.shape)) * self.size)
        statistic, log_base = self._terms(x)
        outside = ~(log_base > -np.inf)
        if not is_traced(outside) and outside.any():
            raise EvidenceError(f"{x[outside][0]} is outside the support of {self}, so it has no statistic")
        return nan_where(outside[..., None], statistic)

    @documented(FAMILY_TEXTS)
    def log_base(self, x: ArrayLike) -> Array:
        """The logarithm of the base measure.

        Returns:
            A number for each value, which is -inf outside the support.
        """
        x = self._values(x)
        return self._unless_missing(self._terms(x)[1], x)

    @documented(FAMILY_TEXTS)
    def log_value(self, eta: TableLike, x: ArrayLike) -> Array:
        """The logarithm of the density before it is normalised. `eta` need not be in the natural space.

        Returns:
            `log_base(x) + eta·statistic(x)`, for each value.
        """
        eta, x = paired((self._finite(eta, "eta"), 1), (self._values(x), len(self.shape)))
        return self._unless_missing(self._log_value(eta, x), x)

    def __mul__(self, other: "Statistic") -> Any:
        """The product in the same x: statistics and parameters are concatenated, and base measures multiply."""
        return self._product(self, other) if isinstance(other, Statistic) else NotImplemented

    def _log_value(self, eta: Array, x: Array) -> Array:
        statistic, log_base = self._terms(x)
        return (eta * statistic).sum(-1) + log_base

    def _values(self, x: Any) -> Array:
        try:
            x = as_floats(x, labels=False)
        except (TypeError, ValueError) as error:
            raise EvidenceError(f"the values of {self} must be real numbers ({error})") from None
        if x.shape[max(x.ndim - len(self.shape), 0) :] != self.shape:
            raise EvidenceError(
                f"the values of {self} must end in the shape {self.shape}, but have {x.shape}"
            )
        return x

    def _unless_missing(self, logs: Array, x: Array) -> Array:
        xp = namespace(logs, x)
        return scalar(nan_where(xp.isnan(x).any(tuple(range(-len(self.shape), 0))), logs))

    def _vectors(self, given: Any, what: str) -> Array:
        return vectors(given, self.size, f"{self}: {what}")

    def _finite(self, given: Any, what: str) -> Array:
        array = self._vectors(given, what)
        finite = namespace(array).isfinite(array).all(-1)
        return require_valid(array, finite, lambda entry: f"{self}: {what} = {entry} is not finite")


def vectors(given: Any, size: int, what: str) -> Array:
    """Real numbers with a last axis of `size`. One number will do for a vector of one."""
    array = real_array(given, what)
    if size == 1 and not array.ndim:
        return array[None]
    if array.shape[-1:] != (size,):
        raise ModelError(f"{what} needs a last axis of {size}, but has shape {array.shape}")
    return array


class Family(Statistic):
    """An exponential family: the distributions `base(x) exp(eta·statistic(x) - A(eta))`.

    There is one for each `eta` in the *natural space*, where the log-partition function A is finite. A family holds no
    parameters: each method takes natural ones. Outside the natural space a concrete call raises `ModelError`, and a
    traced one gives NaN. `*` multiplies two families in the same x.

    Attributes:
        size: The length of the statistic, and so of `eta`.
        shape: The shape of one value, which is `()` for a number.
    """

    # A point of the natural space.
    _inside: Array
    # The natural space in words.
    _space = "where its log-partition function is finite"

    @abstractmethod
    def _log_z(self, eta: Array) -> Array:
        """A at one point, as JAX can differentiate it."""

    @documented(FAMILY_TEXTS)
    def contains(self, eta: TableLike) -> Array:
        """Whether some parameters are in the natural space.

        Returns:
            A flag for each `eta`.
        """
        return scalar(self._is_member(self._vectors(eta, "eta")))

    @documented(FAMILY_TEXTS)
    def log_partition(self, eta: TableLike) -> Array:
        """The log-partition function, which normalises the density.

        Returns:
            A(eta), as a number for each `eta`.
        """
        return scalar(self._log_partition(self._natural(eta)))

    @documented(FAMILY_TEXTS)
    def log_density(self, eta: TableLike, x: ArrayLike) -> Array:
        """The log-density of some values, or for a discrete family their log-probability.

        Returns:
            ln p(x), with the broadcast leading axes of `eta` and `x`. It is -inf outside the support.

        Example:
            >>> gamma = pj.families.Gamma()
            >>> gamma.log_density(gamma.natural(shape=3, rate=2), [1, -1]).round(4)
            array([-0.6137,    -inf])
        """
        eta, x = paired((self._natural(eta), 1), (self._values(x), len(self.shape)))
        return self._unless_missing(self._log_density(eta, x), x)

    @documented(FAMILY_TEXTS)
    def to_mean(self, eta: TableLike) -> Array:
        """The mean parameters: the statistic's expectation, which is the gradient of A.

        Returns:
            An array of the shape of `eta`.
        """
        return self._to_mean(self._natural(eta))

    def from_mean(self, mean: TableLike) -> Array:
        """The natural parameters under which the statistic has a given expectation.

        Given the average statistic of some data, they are the maximum-likelihood estimate.

        Args:
            mean: Mean parameters, on a last axis of `size`. They must lie strictly inside the convex hull of the
                statistic's values.

        Returns:
            `eta`, of the same shape.

        Example:
            >>> normal = pj.families.Gaussian()
            >>> normal.parameters(normal.from_mean(normal.statistic([1, 5]).mean(0)))
            {'mean': 3.0, 'var': 4.0}
        """
        mean = self._finite(mean, "mean")
        with np.errstate(all="ignore"):
            eta = self._from_mean(mean)
        found = self._is_member(eta)
        mean = require_valid(
            mean,
            found,
            lambda entry: (
                f"{self}: no finite natural parameters give the mean {entry}. "
                "It must lie strictly inside the convex hull of the statistic's values."
            ),
        )
        return eta + 0 * mean

    @documented(FAMILY_TEXTS)
    def fisher(self, eta: TableLike) -> Array:
        """The Fisher information: the statistic's covariance, which is the Hessian of A.

        Returns:
            A (size, size) matrix for each `eta`.
        """
        eta = self._natural(eta)
        check_result_fits(eta.size * self.size)
        return self._fisher(eta)

    @documented(FAMILY_TEXTS)
    def entropy(self, eta: TableLike) -> Array:
        """The entropy, which for a continuous family is the differential entropy.

        Returns:
            -E[ln p(x)] in nats, as a number for each `eta`.
        """
        return scalar(self._entropy(self._natural(eta)))

    def kl(self, eta: TableLike, other: TableLike) -> Array:
        """The Kullback-Leibler divergence between two members of the family.

        Args:
            eta: The natural parameters of p, under which the mean is taken.
            other: Those of q. The leading axes of both broadcast.

        Returns:
            KL(p ‖ q), in nats.

        Example:
            >>> normal = pj.families.Gaussian()
            >>> normal.kl(normal.natural(mean=0, std=1), normal.natural(mean=2, std=1))
            2.0
        """
        return scalar(self._kl(*paired((self._natural(eta), 1), (self._natural(other), 1))))

    @documented(FAMILY_TEXTS)
    def sample(self, eta: TableLike, n: int, *, seed: Seed) -> Array:
        """Draw values from some members of the family.

        Returns:
            Floats, with an axis of `n` draws after the leading axes of `eta`.
        """
        eta = self._natural(eta)
        shape = (*eta.shape[:-1], check_draws(n))
        check_result_fits(4 * prod(shape) * prod(self.shape), "the draws", "Ask for fewer at a time.")
        if traced := is_traced(eta, seed):
            eta = jax.numpy.asarray(unshared(eta))
        return self._marked(self._sample(eta[..., None, :], shape, randomness(seed, traced)), eta)

    def _marked(self, draws: Array, parameters: Any) -> Array:
        """The draws of a discrete family have no derivative by its parameters."""
        return not_reparameterised(draws, parameters) if self._is_count or self._points is not None else draws

    @property
    def rank(self) -> int:
        """The family's dimension: how many statistics are linearly independent of each other and of 1."""
        return len(self._independent[0])

    @property
    def is_redundant(self) -> bool:
        """Whether different natural parameters can give the same distribution."""
        return self.rank < self.size

    @documented(FAMILY_TEXTS)
    def without_redundancy(self, eta: TableLike) -> tuple["Family", Array]:
        """Drop the statistics that are linear functions of earlier ones.

        Returns:
            The same family on the statistics that are left, and the parameters of the same distribution in it.
            A may change.
        """
        kept, moves = self._independent
        eta = matvec(moves, self._natural(eta))
        if not self.is_redundant:
            return self, eta
        return Restated(self, embedding(kept, self.size), matvec(moves, self._inside)), eta

    # The methods below take parameters that have been checked, and arrays whose ranks agree.

    def _natural(self, eta: Any, owner: object = None) -> Array:
        eta = vectors(eta, self.size, f"{owner or self}: eta")
        return require_valid(
            eta,
            self._is_member(eta),
            lambda entry: f"{owner or self}: eta = {entry} is outside the natural space ({self._space})",
        )

    def _is_member(self, eta: Array) -> Array:
        return namespace(eta).isfinite(eta).all(-1) & self._contains(constant(eta))

    def _contains(self, eta: Array) -> Array:
        return namespace(eta).isfinite(self._log_partition(eta))

    def _log_partition(self, eta: Array) -> Array:
        return mapped(_value, self, eta)

    def _log_density(self, eta: Array, x: Array) -> Array:
        return self._log_value(eta, x) - self._log_partition(eta)

    def _to_mean(self, eta: Array) -> Array:
        return mapped(_gradient, self, eta)

    def _fisher(self, eta: Array) -> Array:
        return mapped(_hessian, self, eta)

    def _from_mean(self, mean: Array) -> Array:
        """Not finite where there are none."""
        check_result_fits(mean.size * self.size)
        return match_mean(self, mean)

    def _entropy(self, eta: Array) -> Array:
        return self._log_partition(eta) - (eta * self._to_mean(eta)).sum(-1) - self._mean_log_base(eta)

    def _kl(self, eta: Array, other: Array) -> Array:
        gap = self._log_partition(other) - self._log_partition(eta)
        return gap - ((other - eta) * self._to_mean(eta)).sum(-1)

    def _mean_log_base(self, eta: Array) -> Array:
        if not self._has_base:
            return 0.0
        weights, points = self._weights(eta, "an entropy: it has a base measure, so it needs mean_log_base=")
        logs = self._terms(points)[1]
        return (weights * finite(logs)).sum(-1)

    def _moments(self, eta: Array) -> tuple[Array, Array] | None:
        """The mean and variance of x itself, if they are known."""
        if self._points is not None:
            weights, points = self._weights(eta, "moments")
            mean = (weights * points).sum(-1)
            return mean, (weights * (points - mean[..., None]) ** 2).sum(-1)
        if self._linear_entry is None:
            return None
        at, slope, intercept = self._linear_entry
        return (self._to_mean(eta)[..., at] - intercept) / slope, self._fisher(eta)[..., at, at] / slope**2

    @lazy
    def _linear_entry(self) -> tuple[int, float, float] | None:
        """Which entry of the statistic is `slope * x + intercept`, if one is at points of every sign and size."""
        sizes = np.geomspace(1e-15, 1e15, 2000)
        x = np.unique(np.outer([-1, 1], [*sizes, *sizes.round()]))
        statistics, logs = self._terms(x)
        x, statistics = x[logs > -np.inf], statistics[logs > -np.inf]
        # Any statistic is linear at a few points, which may be all that a narrow support has of these.
        for at, entry in enumerate(statistics.T if len(x) >= 8 else ()):
            with np.errstate(all="ignore"):
                slope, near = (entry[-1] - entry[0]) / (x[-1] - x[0]), abs(x).argmin()
                intercept = entry[near] - slope * x[near]
                errors = abs(slope * x + intercept - entry) / (abs(slope * x) + abs(intercept) + (x == 0))
            if slope and (errors < 1e-12).all():
                return at, float(slope), float(intercept)
        return None

    def _mode(self, eta: Array) -> Array:
        """The most probable x. It is NaN where the density has no maximum."""
        weights, points = self._weights(
            eta, "a mode: it needs mode=. Or leave its variable out with variables="
        )
        return points.ravel()[weights.argmax(-1)] + 0 * eta.sum(-1)

    def _sample(self, eta: Array, shape: tuple[int, ...], random: Any) -> Array:
        """Draws of some shape, to which the leading axes of `eta` broadcast."""
        weights, points = self._weights(eta, "draws: it needs sample=")
        points = points.reshape(points.shape[eta.ndim - 1 :])
        at = categorical(random, weights, shape)
        return namespace(at).asarray(points)[at] + 0 * eta.sum(-1)[(..., *[None] * len(self.shape))]

    def _weights(self, eta: Array, wanted: str) -> tuple[Array, Array]:
        """The probability of each point of a finite support on a last axis, and the points to match."""
        if self._points is None:
            raise ModelError(f"{self} has no finite support= to sum over, and cannot give {wanted}")
        eta, points = common_dtype(eta, with_rank(self._points, eta.ndim + len(self.shape)))
        return namespace(eta).exp(self._log_density(eta[..., None, :], points)), points

    @lazy
    def _independent(self) -> tuple[list[int], Sparse]:
        """The earliest statistics that span them all, and the map from all parameters to theirs."""
        return independent_statistics(self.to_mean(self._inside), self.fisher(self._inside))


def _value(family: Family, eta: Array) -> Array:
    return family._log_z(eta)


def _gradient(family: Family, eta: Array) -> Array:
    # A derivative need not depend on the parameters, and must be NaN where they are.
    return jax.grad(family._log_z)(eta) + 0 * eta


def _hessian(family: Family, eta: Array) -> Array:
    return hessian(family._log_z, eta) + 0 * eta[None]


@final
class Restated(Family):
    """A family whose parameters `matrix` takes to those of another, and whose statistic comes back by its transpose.

    It is what remains when redundancy is removed, and what a product of one family with itself is.
    """

    _family: Family
    _matrix: Sparse
    _transpose: Sparse

    def __init__(self, family: Family, matrix: Sparse, inside: Array) -> None:
        self.__dict__.update(
            size=len(inside),
            shape=family.shape,
            _has_base=family._has_base,
            _points=family._points,
            _is_count=family._is_count,
            _inside=inside,
            _family=family,
            _product=family._product,
            _matrix=matrix,
            _transpose=Sparse(matrix.columns, matrix.rows, matrix.values, len(inside)),
        )

    def _there(self, eta: Array) -> Array:
        return matvec(self._matrix, eta)

    def _terms(self, x: Array) -> tuple[Array, Array]:
        statistic, log_base = self._family._terms(x)
        return matvec(self._transpose, statistic), log_base

    def _log_z(self, eta: Array) -> Array:
        return self._family._log_z(self._there(eta))

    def _contains(self, eta: Array) -> Array:
        return self._family._contains(self._there(eta))

    def _log_partition(self, eta: Array) -> Array:
        return self._family._log_partition(self._there(eta))

    def _to_mean(self, eta: Array) -> Array:
        return matvec(self._transpose, self._family._to_mean(self._there(eta)))

    def _fisher(self, eta: Array) -> Array:
        return matvec(self._transpose, matvec(self._transpose, self._family._fisher(self._there(eta))).mT)

    def _log_density(self, eta: Array, x: Array) -> Array:
        return self._family._log_density(self._there(eta), x)

    def _entropy(self, eta: Array) -> Array:
        return self._family._entropy(self._there(eta))

    def _kl(self, eta: Array, other: Array) -> Array:
        return self._family._kl(self._there(eta), self._there(other))

    def _moments(self, eta: Array) -> tuple[Array, Array] | None:
        return self._family._moments(self._there(eta))

    def _mode(self, eta: Array) -> Array:
        return self._family._mode(self._there(eta))

    def _sample(self, eta: Array, shape: tuple[int, ...], random: Any) -> Array:
        return self._family._sample(self._there(eta), shape, random)
