"""A CPD of a continuous child that a user writes as a density."""

from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import (
    Array,
    is_traced,
    namespace,
    nan_where,
    stream,
)
from pgmjax.core.caching import lazy
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import States
from pgmjax.core.names import Name, Names, as_scope
from pgmjax.factors.cpd import STAND_IN, ContinuousCPD, Guide, Measurements
from pgmjax.factors.custom.base import CustomCPD
from pgmjax.factors.families.functions import key_bits, randomness
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian

# The child of a CPD that was given a list of components.
VECTOR = "vector"


@documented
class DensityCPD(CustomCPD, ContinuousCPD):
    """The base of a CPD of your own for a numeric child of discrete parents.

    A subclass has annotated fields, as for `DiscreteCPD`, and a method `log_density(self, x)` in `jax.numpy`, which
    takes one value and whose result has an axis for each parent. These methods are optional:

    - `sample(self, key, state)` makes one draw, where `state` is a tuple of the parents' positions;
    - `moments(self)` gives the mean and the variance in each state;
    - `modes(self)` gives the most probable value in each state;
    - `update(self, values, weights)` is the M-step, which makes `fit` quicker.

    A method `linear_gaussian(self)`, which gives (intercept, weights, std), may take the place of all of those. The
    last parents, one for each weight, are then continuous, and the child may have children.

    Args:
        child: The name of the numeric variable. A list of names makes `x` a vector, which only an HMM can emit.
        **fields: The value of each field, by name.

    Example:
        >>> class Laplace(pj.DensityCPD):
        ...     centre: jax.Array
        ...     def log_density(self, x):
        ...         return -abs(x - self.centre) - jnp.log(2)
        >>> Laplace("error", ["sensor"], centre=[0, 3]).sizes
        (2,)
    """

    _leaves, _static = (), ("child", "discrete", "continuous", "_sizes")
    _DEFINITIONS = "log_density", "linear_gaussian"

    def _place(self, child: Any, parents: Any, states: Any) -> None:
        self._name(*named_child(child, parents))
        if states is not None:
            raise ModelError(f"{self.title()} takes no states=: give those to its model")
        if self._is_structured:
            return self._place_line()
        sizes = self._outline(_log_density, np.zeros(len(self.continuous) if self.is_vector else ())).shape
        if len(sizes) != len(self.discrete) or 0 in sizes:
            raise ModelError(
                f"{self.title()}: log_density of one value must have an axis for each of its "
                f"{len(self.discrete)} parents ({listing(self.discrete)}), but has shape {sizes}"
            )
        self.__dict__["_sizes"] = sizes

    def _place_line(self) -> None:
        parents, shape = self.discrete, self._outline(_line)[1].shape
        if self.is_vector or not shape or shape[-1] > len(parents):
            raise ModelError(
                f"{self.title()}: linear_gaussian is for one number, and its weights need a last axis with one for "
                f"each continuous parent, but have shape {shape} for the parents ({listing(parents)})"
            )
        first = len(parents) - shape[-1]
        self._name(self.child, Names(parents[:first]), Names([*parents[first:], self.child]))
        self.__dict__["_sizes"] = self._as_line().sizes

    def _arguments(self) -> tuple[Any, Any, Any]:
        return list(self.continuous) if self.is_vector else self.child, self.parents, None

    @property
    def is_gaussian(self) -> bool:  # type: ignore[override]
        return self._is_structured

    def as_linear(self) -> LinearGaussian | None:
        return self._as_line() if self._is_structured else None

    def _as_line(self) -> LinearGaussian:
        intercept, weights, std = (
            self._run(_line) if is_traced(self.named_parameters()) else self._concrete_line
        )
        parents = self.continuous[:-1]
        return LinearGaussian(
            self.child, parents, intercept=intercept, weights=weights, std=std, discrete=self.discrete
        )

    @lazy
    def _concrete_line(self) -> Any:
        return self.settled()._run(_line)

    def conditioned(self, values: Array) -> tuple[Array, Array]:
        return self._as_line().conditioned(values)

    def filled(self, codes: Array, values: Array, states: tuple[States, ...], seed: Any) -> Array:
        line = self.as_linear()
        return (line.filled if line else super().filled)(codes, values, states, seed)

    def summary(self, statistics: Measurements) -> Any:
        line = self.as_linear()
        return line.summary(statistics) if line else super().summary(statistics)

    def expected_log_prob(self, summary: Any) -> Array:
        line = self.as_linear()
        return line.expected_log_prob(summary) if line else super().expected_log_prob(summary)

    def validated(self) -> Self:
        return self._with(**self._checked_fields(self.title()), checked=True)

    def log_table(self, values: Array, states: tuple[States, ...]) -> Array:
        check_result_fits(4 * len(values) * prod(self.sizes))
        if line := self.as_linear():
            return line.log_table(values, states)
        logs = self.settled()._run(_log_density, values if self.is_vector else values[:, 0])
        if not is_traced(logs):
            wrong = ~(logs < np.inf).reshape(len(values), prod(self.sizes)).all(1)
            for row in np.flatnonzero(wrong & (values != STAND_IN).any(1))[:1]:
                raise ModelError(
                    f"{self.title()}: log_density is NaN or inf at {listing(values[row].tolist())}. "
                    "Outside the support it must be -inf."
                )
        return logs

    def likelihoods(self, values: Array, states: tuple[States, ...]) -> tuple[Array, Array | None]:
        logs, gaps = super().likelihoods(values, states)[0], values != values
        partial = gaps.any(1) & ~gaps.all(1) & self.is_vector
        if is_traced(partial):
            return nan_where(partial[:, None], logs), None
        if partial.any():
            raise EvidenceError(f"{self.title()} cannot sum out part of a vector: give all of it, or none")
        return logs, None

    def draw(self, codes: Array, states: tuple[States, ...], seed: Any) -> Array:
        if not hasattr(self, "sample"):
            raise EvidenceError(f"{self.title()} needs a method sample(self, key, state) to be sampled")
        random = randomness(stream(seed, 0), is_traced(self, codes, seed))
        bits = key_bits(random, (len(codes),))
        return self._shaped("sample", self.settled()._run(_sample, bits, codes), (len(codes),), False)

    def mode(self) -> tuple[Array, Array]:
        if not hasattr(self, "modes"):
            raise EvidenceError(
                f"{self.title()} needs a method modes(self). Or leave it out with variables=."
            )
        modes, count = self._shaped("modes", self._run(_modes), self.sizes), prod(self.sizes)
        heights = self.log_table(modes.reshape(count, -1), ()).reshape(count, count).diagonal()
        return modes, heights.reshape(self.sizes)

    def state_moments(self, values: Array) -> tuple[Array, Array] | None:
        if not hasattr(self, "moments"):
            return super().state_moments(values)
        shape = 1, prod(self.sizes), len(self.continuous)
        mean, var = (self._shaped("moments", each, self.sizes).reshape(shape) for each in self._run(_moments))
        return mean, var

    def updated(self, statistics: Measurements, guide: Guide) -> Self:
        values, weights = statistics.to_weighted(prod(self.sizes))
        values = values if self.is_vector else values[:, 0]
        return self._with(**self._own_update(values, weights.reshape(-1, *self.sizes)), checked=True)

    def _shaped(self, method: str, found: Array, rows: tuple[int, ...], shared: bool = True) -> Array:
        """What a method gave, with a value for each of some `rows`. If it may be `shared`, one will do."""
        shape = (*rows, len(self.continuous)) if self.is_vector else rows
        if found.shape != shape and not (shared and found.shape in ((), shape[len(rows) :])):
            own = slice(0 if shared else 1, None)
            raise ModelError(
                f"{self.title()}: {method} must give the shape {shape[own]}, not {found.shape[own]}"
            )
        return namespace(found).broadcast_to(found, shape)


def named_child(child: Any, parents: Any) -> tuple[Name, Names, Names]:
    """The child, the discrete variables and the continuous ones. A list or range names the components of a vector."""
    if not isinstance(child, list | range | Names):
        return child, as_scope(parents), Names([child])
    if not len(child) or VECTOR in child:
        raise ModelError(f"a vector needs a name for each component, other than {VECTOR!r}")
    return VECTOR, as_scope(parents), Names(child)


def _log_density(cpd: Any, x: Array) -> Array:
    return jnp.asarray(cpd.log_density(x))


def _line(cpd: Any) -> tuple[Array, ...]:
    intercept, weights, std = map(jnp.asarray, cpd.linear_gaussian())
    return intercept, weights, std


def _sample(cpd: Any, bits: Array, codes: Array) -> Array:
    return jnp.asarray(cpd.sample(jax.random.wrap_key_data(bits, impl="threefry2x32"), tuple(codes)))


def _modes(cpd: Any) -> Array:
    return jnp.asarray(cpd.modes())


def _moments(cpd: Any) -> tuple[Array, ...]:
    return tuple(map(jnp.asarray, cpd.moments()))
