"""A user's own exponential family."""

import operator
from collections.abc import Callable
from typing import Any, final

import jax
import numpy as np

from pgmjax.core.arrays import Array, is_traced, log_sum_exp, namespace
from pgmjax.core.errors import ModelError
from pgmjax.families.evaluation import alike, mapped
from pgmjax.families.family import Family
from pgmjax.families.products import FactorFamily
from pgmjax.families.written import Written, written_number


@final
class ExponentialFamily(Family):
    """A family from its statistic and its log-partition function, both written with `jax.numpy` for one point.

    `statistic`, `log_base`, `support` and `shape` are as for a `FactorFamily`. If the support is an
    array, `log_partition` can be left out. The rest is needed only where it applies:

    - `inside`: a point of the natural space, if zero is not one.
    - `natural_space(eta)`: whether `eta` is in it, if `log_partition` is finite outside it too.
    - `mean_log_base(eta)`: the expectation of `log_base`, for the entropy.
    - `sample(key, eta)`: one draw.
    - `moments(eta)`, the mean and variance of x, and `mode(eta)`: for a network's unobserved child.

    >>> import jax.numpy as jnp
    >>> laplace = ExponentialFamily(jnp.abs, lambda eta: jnp.log(-2 / eta[0]), inside=[-1])
    >>> laplace.to_mean([-0.5])
    array([2.])
    """

    _factor: FactorFamily
    _functions: dict[str, Any]
    _sampler: Any

    def __init__(
        self,
        statistic: Callable[[Array], Any] | FactorFamily,
        log_partition: Callable[[Array], Array] | None = None,
        *,
        log_base: Callable[[Array], Array] | None = None,
        support: Any = None,
        shape: tuple[int, ...] = (),
        inside: Any = None,
        natural_space: Callable[[Array], Array] | None = None,
        mean_log_base: Callable[[Array], Array] | None = None,
        sample: Callable[[Array, Array], Array] | None = None,
        moments: Callable[[Array], Any] | None = None,
        mode: Callable[[Array], Array] | None = None,
    ) -> None:
        if not isinstance(statistic, FactorFamily):
            statistic = FactorFamily(statistic, log_base=log_base, support=support, shape=shape)
        elif log_base is not None or support is not None or shape:
            raise ModelError(
                "a FactorFamily has its log_base, support and shape: multiply by one to add others"
            )
        shared = {name: getattr(statistic, name) for name in ("size", "shape", "_has_base", "_points")}
        written = {
            name: written_number(function, name, (statistic.size,))
            for name, function in {
                "log_partition": log_partition,
                "natural_space": natural_space,
                "mean_log_base": mean_log_base,
                "mode": mode,
            }.items()
        }
        written["moments"] = pair = moments and Written(moments, "moments", (statistic.size,))
        if pair and pair.shape != (2,):
            raise ModelError(f"moments must give a mean and a variance, but gives the shape {pair.shape}")
        self.__dict__.update(
            shared, _factor=statistic, _functions=written, _sampler=_sampler(sample, statistic)
        )
        if log_partition is None and self._points is None:
            raise ModelError(
                "a family needs its log_partition, unless its support is a finite array of values"
            )
        inside = self._vectors(np.zeros(self.size) if inside is None else inside, "inside")
        if is_traced(inside) or inside.ndim > 1 or not self.contains(inside):
            raise ModelError(
                f"{self}: eta = {inside} is not one point at which the log-partition function is finite. "
                "Name such a point with inside=."
            )
        self.__dict__["_inside"] = inside

    def _terms(self, x: Array) -> tuple[Array, Array]:
        return self._factor._terms(x)

    def _log_z(self, eta: Array) -> Array:
        if self._functions["log_partition"]:
            return self._functions["log_partition"](eta)
        eta, statistics, logs = alike(eta, *self._terms(self._points))
        return log_sum_exp((eta[None] * statistics).sum(-1) + logs, 0)

    def _contains(self, eta: Array) -> Array:
        finite = super()._contains(eta)
        return (
            finite & (self._given("natural_space", eta) != 0) if self._functions["natural_space"] else finite
        )

    def _mean_log_base(self, eta: Array) -> Array:
        if self._functions["mean_log_base"]:
            return self._given("mean_log_base", eta)
        return super()._mean_log_base(eta)

    def _moments(self, eta: Array) -> tuple[Array, Array] | None:
        if not self._functions["moments"]:
            return super()._moments(eta)
        both = self._given("moments", eta)
        return both[..., 0], both[..., 1]

    def _mode(self, eta: Array) -> Array:
        return self._given("mode", eta) if self._functions["mode"] else super()._mode(eta)

    def _given(self, name: str, eta: Array) -> Array:
        return mapped(operator.call, self._functions[name], eta)

    def _sample(self, eta: Array, shape: tuple[int, ...], random: Any) -> Array:
        if not self._sampler:
            return super()._sample(eta, shape, random)
        if isinstance(random, np.random.Generator):
            keys: Array = random.integers(2**32, size=(*shape, 2), dtype=np.uint32)
        else:
            keys = jax.random.bits(random, (*shape, 2), np.uint32)
        return mapped(_draw, self, namespace(eta).broadcast_to(eta, (*shape, self.size)), keys)


def _sampler(sample: Any, factor: FactorFamily) -> Written | None:
    if sample is None:
        return None

    def draw(eta: Array, bits: Array) -> Array:
        return sample(jax.random.wrap_key_data(bits, impl="threefry2x32"), eta)

    written = Written(draw, "sample", (factor.size,), np.zeros(2, np.uint32))
    if written.shape != factor.shape:
        raise ModelError(f"sample must give one value, of shape {factor.shape}, but gives {written.shape}")
    return written


def _draw(family: ExponentialFamily, eta: Array, bits: Array) -> Array:
    return family._sampler(eta, bits) + 0 * eta.sum()
