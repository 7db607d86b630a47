"""The linear Gaussian CPD, which may have discrete parents too."""

from collections.abc import Sequence
from math import prod
from typing import Any, final

import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import Assignment, NameOrNames, TableLike
from pgmjax.core.arrays import (
    Array,
    are_plain,
    constant,
    namespace,
    normal,
)
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import Domain, States, picked
from pgmjax.core.matrices import (
    LOG_2PI,
    apply,
    plus,
)
from pgmjax.core.names import Name, Names, as_names, as_scope
from pgmjax.core.parameters import (
    Axis,
    Tag,
    fixed,
    point,
    read_tagged,
    scalar,
    state_axes,
)
from pgmjax.factors.cpd import ContinuousCPD, Guide, Kind, Measurements, Weighted
from pgmjax.factors.gaussian.canonical import CanonicalFactor
from pgmjax.factors.gaussian.forms import (
    finite,
    spread_of,
)
from pgmjax.factors.gaussian.regression import regress, roots_by_state


@final
@documented
class LinearGaussian(ContinuousCPD):
    """A continuous CPD: child = intercept + weights · parents + Gaussian noise.

    Give exactly one of `std` and `var`. With discrete parents too, it is a conditional linear Gaussian. Each
    parameter then either has a leading axis for each of those parents, or is shared by all their states.

    Args:
        parents: The names of the continuous parents.
        intercept: The child's mean where those are all 0.
        weights: A coefficient for each continuous parent, on the last axis. A dict is read by their names.
        std: The standard deviation of the noise.
        var: Its variance.
        discrete: The names of the discrete parents.

    Example:
        >>> x = pj.LinearGaussian("x", std=2)
        >>> y = pj.LinearGaussian("y", ["x"], intercept=1, weights=[0.5], std=1)
        >>> pj.BayesianNetwork([x, y]).query("x", {"y": 3}).mean.round(3)
        array([2.])
        >>> pj.LinearGaussian("y", ["x"], intercept=[0, 5], weights=[[1], [-2]], var=[1, 4], discrete=["u"]).std
        array([1., 2.])
    """

    _leaves = ("intercept", "weights", "spread")
    _static = ("child", "discrete", "continuous", "is_std", "_sizes", "tags")
    intercept: Array
    weights: Array
    # The standard deviation or the variance, as it was given.
    spread: Array
    is_std: bool
    is_gaussian = True

    def __init__(
        self,
        child: Name,
        parents: NameOrNames = (),
        *,
        intercept: TableLike = 0.0,
        weights: TableLike = (),
        std: TableLike | None = None,
        var: TableLike | None = None,
        discrete: NameOrNames = (),
    ) -> None:
        plain, discrete = are_plain(intercept, weights, std, var), as_scope(discrete)
        tags: list[Tag] = []
        parents = as_scope(parents) if plain or are_plain(weights) else as_names(parents)
        parents = Names([name for name in parents if name not in discrete])
        self._name(child, discrete, Names([*parents, child]))
        title = self.title()

        def by_label(given: Any, name: str, *own: Axis) -> Any:
            if given is None:
                return None
            array, found = read_tagged(given, f"{title}: {name}", name, *state_axes(discrete), *own)
            tags.extend(found)
            return array

        if not plain:
            weights = by_label(weights, "weights", Axis("the continuous parents", tuple(parents)))
            intercept = by_label(intercept, "intercept")
            std = by_label(std, "spread")
            var = by_label(var, "spread")
        intercept, weights = finite(intercept, f"{title}: intercept"), finite(weights, f"{title}: weights")
        spread, is_std = spread_of(std, var, title)
        if weights.shape[-1:] != (len(parents),):
            raise ModelError(
                f"{title}: weights has shape {weights.shape}, but needs a last axis with one for each continuous "
                f"parent ({listing(parents)}). Discrete parents go in discrete=."
            )
        shapes = {intercept.shape, weights.shape[:-1], spread.shape} - {()} or {()}
        sizes = shapes.pop()
        if shapes or len(sizes) != len(discrete) or 0 in sizes:
            raise ModelError(
                f"{title}: intercept, weights and the spread have shapes {intercept.shape}, {weights.shape} and "
                f"{spread.shape}. Each is shared, or has the same leading axes: one for each of discrete="
                f"{discrete}. They cannot all be shared by discrete parents."
            )
        self.__dict__.update(intercept=intercept, weights=weights, spread=spread, is_std=is_std, _sizes=sizes)
        self._tag(tags)

    @property
    def std(self) -> Array:
        """The noise's standard deviation."""
        return self.spread if self.is_std else self.spread**0.5

    @property
    def var(self) -> Array:
        """The noise's variance."""
        return self.spread**2 if self.is_std else self.spread

    def log_density(self, x: TableLike) -> Array:
        """ln p(child | parents).

        Args:
            x: A dict with a value for the child and for each continuous parent, or with an array of them for each.

        Returns:
            The log-density, with a last axis for each discrete parent.
        """
        x = point(self.continuous, x)
        return scalar(self.log_table(x.reshape(-1, x.shape[-1]), ()).reshape(x.shape[:-1] + self.sizes))

    def log_table(self, values: Array, states: tuple[States, ...]) -> Array:
        values = values.reshape(len(values), *[1] * len(self.sizes), len(self.continuous))
        pull = apply(self.weights[..., None, :], values[..., :-1])[..., 0]
        residual = values[..., -1] - (mean := plus(self.intercept, pull))
        if len(self.continuous) > 1 and mean.dtype == np.float32:
            # Beside a Unix time the sum loses its smaller term, which Knuth's two-sum recovers.
            kept = plus(mean, -self.intercept)
            residual = residual - constant(plus(self.intercept, kept - mean) + (pull - kept))
        std = namespace(self.spread).broadcast_to(self.std, self.sizes)[None]
        return -((residual / std) ** 2 + LOG_2PI) / 2 - namespace(std).log(std)

    def reduce(self, given: Assignment) -> "LinearGaussian":
        """Fix some continuous parents, whose terms then join the intercept.

        Args:
            given: A dict from those parents to numbers.

        Returns:
            The CPD over the other parents.
        """
        if self.tags:
            raise ModelError(
                f"{self.title()} has labelled parameters: reduce the model's cpd({self.child!r})"
            )
        parents = self.continuous[:-1]
        gone, kept, values = fixed(parents, given)
        intercept = plus(self.intercept, apply(self.weights[..., None, gone], values)[..., 0])
        return self._over(picked(parents, kept), intercept, self.weights[..., kept])

    def as_linear(self) -> "LinearGaussian":
        return self

    def validated(self) -> "LinearGaussian":
        return self._over(self.continuous[:-1], self.intercept, self.weights)

    def named_parameters(self) -> dict[str, Array]:
        return {
            "intercept": self.intercept,
            "weights": self.weights,
            "std" if self.is_std else "var": self.spread,
        }

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [("intercept", "real"), ("weights", "real"), ("std" if self.is_std else "var", "weights")]

    def parameter_axes(self, name: str, states: Domain) -> list[Axis]:
        own = [Axis("the continuous parents", tuple(self.continuous[:-1]))] * (name == "weights")
        by_state = np.ndim(self.named_parameters()[name]) > len(own)
        return [Axis(each, states[each]) for each in self.discrete] * by_state + own

    def by_state(self) -> dict[str, Array]:
        shaped = {"intercept": (self.intercept, 0), "weights": (self.weights, 1), "std": (self.std, 0)}
        return {
            name: namespace(array).broadcast_to(array, self.sizes + array.shape[array.ndim - axes :])
            for name, (array, axes) in shaped.items()
        }

    def rebuilt(self, discrete: Sequence[Name], parameters: dict[str, Array]) -> "LinearGaussian":
        return LinearGaussian(self.child, self.continuous[:-1], discrete=list(discrete), **parameters)

    def conditioned(self, values: Array) -> tuple[Array, Array]:
        xp = namespace(values, self.intercept, self.weights, self.spread)
        gaps = values != values
        count = prod(self.sizes)
        intercept, weights, std = self.by_state().values()
        mean = apply(weights.reshape(1, count, -1), xp.where(gaps, 0, values)[:, :-1])
        mean = xp.where(gaps[:, -1:], mean + intercept.reshape(1, count), values[:, -1:])
        return mean[..., None], (gaps[:, -1:] * std.reshape(1, count) ** 2)[..., None, None]

    def filled(self, codes: Array, values: Array, states: tuple[States, ...], seed: Any) -> Array:
        xp, at = namespace(codes, values, self.intercept, self.weights, self.spread), tuple(codes.T) or None
        intercept, weights, std = (xp.asarray(array)[at] for array in self.by_state().values())
        mean = intercept + apply(weights[:, None], values[:, :-1])[:, 0]
        drawn, seen = mean + std * normal(seed, (len(values),), std), values[:, -1]
        return namespace(drawn, seen).where(seen != seen, drawn, seen)[:, None]

    def has_update(self, guide: Guide) -> bool:
        return True

    def updated(self, statistics: Measurements, guide: Guide) -> "LinearGaussian":
        alone = isinstance(statistics, Weighted) and len(self.continuous) == 1
        sample = statistics.to_moments() if alone else statistics.to_sample()  # type: ignore[union-attr]
        start, frozen = [self.intercept, self.weights, np.asarray(self.var)], list(guide.frozen.values())
        intercept, weights, var = regress(sample, start, frozen, guide, guide.start.var, self.title())
        found = dict(zip(guide.frozen, (intercept, weights, np.sqrt(var) if self.is_std else var)))
        return LinearGaussian(self.child, self.continuous[:-1], discrete=self.discrete, **found)

    def summary(self, statistics: Measurements) -> Any:
        sample, count = statistics.to_sample(), prod(self.sizes)
        return roots_by_state(sample, count), sample.totals(count)

    def expected_log_prob(self, summary: Any) -> Array:
        (roots, totals), count = summary, prod(self.sizes)
        intercept, weights, std = (
            each.reshape(count, each.size // count) for each in self.by_state().values()
        )
        xp = namespace(intercept, weights, std)
        residuals = apply(roots, xp.concatenate([intercept, weights, -xp.ones_like(std)], 1)) / std
        return -(residuals**2).sum() / 2 - (totals * (xp.log(std[:, 0]) + LOG_2PI / 2)).sum()

    def log_prior(self, guide: Guide) -> float:
        return float(-guide.pseudo_counts / 2 * np.sum(np.log(self.var) + guide.start.var / self.var))

    def to_factor(self) -> CanonicalFactor:
        """The density as a `CanonicalFactor`, whose matrix is singular. There must be no discrete parent."""
        if self.discrete:
            raise ModelError(f"{self.title()} has discrete parents, so it is not one canonical factor")
        xp = namespace(self.weights, self.intercept, self.spread)
        check_result_fits(2 * len(self.scope) ** 2, f"{self.title()} as a matrix", "Leave it as a CPD.")
        row, target = xp.append(-self.weights, 1) / self.std, self.intercept / self.std
        log_scale = -(target**2 + LOG_2PI) / 2 - xp.log(self.std)
        return CanonicalFactor.of(self.continuous, xp.outer(row, row), row * target, xp.asarray(log_scale))

    def _over(self, parents: Names, intercept: Array, weights: Array) -> "LinearGaussian":
        spread = {"std" if self.is_std else "var": self.spread}
        return LinearGaussian(
            self.child, parents, intercept=intercept, weights=weights, discrete=self.discrete, **spread
        )
