"""A mixture of Gaussians, as a posterior."""

from math import prod
from typing import final

from pgmjax.contraction.semiring import Values
from pgmjax.core.aliases import NameOrNames, TableLike
from pgmjax.core.arrays import (
    Array,
    log_sum_exp,
    namespace,
)
from pgmjax.core.labels import picked
from pgmjax.core.matrices import (
    plus,
)
from pgmjax.core.names import Names
from pgmjax.core.parameters import (
    fixed,
    point,
    scalar,
)
from pgmjax.factors.gaussian.forms import (
    Spread,
)
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.tables.factor import Factor


@final
class Mixture(Spread):
    """A mixture of Gaussians, with one for each joint state of some discrete variables.

    `query` returns one where discrete variables are left in the posterior of continuous ones. The arguments are kept
    as attributes of the same names.

    Args:
        weights: The distribution of the discrete variables.
        components: The Gaussians, whose leading axes are those of `weights.values`.
    """

    _leaves, _static = ("weights", "components", "_matched"), ()
    weights: Factor
    components: Gaussian
    # Its mean and covariance, if a trace has room for those but not for the components of every row.
    _matched: Gaussian | None = None

    def __init__(self, weights: Factor, components: Gaussian) -> None:
        self.__dict__.update(weights=weights, components=components)

    @property
    def scope(self) -> Names:
        """The continuous variables."""
        return self.components.scope

    @property
    def mean(self) -> Array:
        """The exact mean."""
        if self._matched is not None:
            return self._matched.mean
        return self._centre().reshape(*self._rows, len(self.scope))

    @property
    def cov(self) -> Array:
        """The exact covariance, which includes the spread of the components' means."""
        if self._matched is not None:
            return self._matched.cov
        apart = self.components.mean - self._centre()
        cov = self._average(self.components.cov + apart[..., None] * apart[..., None, :], 2)
        return cov.reshape(*self._rows, *cov.shape[-2:])

    def __repr__(self) -> str:
        return f"<Mixture on {self.scope}: a Gaussian for each state of {self.weights.scope}>"

    def marginal(self, variables: NameOrNames) -> "Mixture":
        """Integrate out all but some of the continuous variables.

        Args:
            variables: One name or a list of them.

        Returns:
            Their `Mixture`, with the same weights.
        """
        matched = None if self._matched is None else self._matched.marginal(variables)
        return self._with(components=self.components.marginal(variables), _matched=matched)

    def log_density(self, x: TableLike) -> Array:
        """The logarithm of the density of the continuous variables.

        Args:
            x: Values whose last axis follows `scope`; or a dict of some variables' values, in which case the rest are
                integrated out.

        Returns:
            ln p(x): a float, or an array for many points.
        """
        scope = picked(self.scope, fixed(self.scope, x)[0]) if hasattr(x, "keys") else self.scope
        x, count = point(scope, x), len(self.weights.scope)
        densities = self.components.marginal(scope).log_density(x[(..., *[None] * count, slice(None))])
        logs = Values.log(self.weights.values)
        return scalar(log_sum_exp(plus(logs, densities), tuple(range(-count, 0))))

    def moment_matched(self) -> Gaussian:
        """An approximation: the one Gaussian that has the same mean and covariance."""
        return Gaussian.of(self.scope, self.mean, self.cov)

    @property
    def _rows(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.weights.values.shape
        return shape[: len(shape) - len(self.weights.scope)]

    def _components(self) -> tuple[Array, Array, Array]:
        weights, shape = self.weights.values, (*self._rows, prod(self.weights.sizes))
        means, variances = (
            namespace(each).broadcast_to(each[..., 0], weights.shape).reshape(shape)
            for each in (self.components.mean, self.components.var)
        )
        return weights.reshape(shape), means, variances

    def _centre(self) -> Array:
        # The weights sum to 1 only to rounding. A second pass leaves an observed value exact, and its variance 0.
        rough = self._average(self.components.mean, 1)
        return rough + self._average(self.components.mean - rough, 1)

    def _average(self, numbers: Array, axes: int) -> Array:
        weights = self.weights.values
        states = tuple(range(len(self._rows), weights.ndim))
        return (weights[(..., *[None] * axes)] * numbers).sum(states, keepdims=True)
