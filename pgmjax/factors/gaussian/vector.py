"""A vector that is Gaussian in each state of its discrete parents, and its update."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, final

import numpy as np

from pgmjax.contraction.recurrence import unless_any
from pgmjax.core.arrays import Array, is_traced, namespace, normal
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import States
from pgmjax.core.matrices import (
    LOG_2PI,
    apply,
    cholesky,
    diagonal,
    identity_like,
    inverse_triangle,
    product,
    set_at,
)
from pgmjax.core.names import Name, Names
from pgmjax.factors.cpd import Collapsed, ContinuousCPD, Guide, Kind, Measurements, Sample, Weighted
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian

# Relative to the mean, a smaller spread is rounding.
_ROUNDING = 1e-13


@final
class VectorGaussian(ContinuousCPD):
    """`child` names the vector, and `continuous` its components. `mean` and `cov` have an axis for each parent."""

    _leaves, _static = ("mean", "cov"), ("child", "discrete", "continuous")
    is_gaussian = True
    mean: Array
    cov: Array

    def __init__(self, child: Name, discrete: Names, continuous: Names, mean: Array, cov: Array) -> None:
        self.__dict__.update(
            child=child, discrete=discrete, continuous=continuous, mean=mean, cov=cov, checked=True
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many states each has."""
        return tuple(self.mean.shape[:-1])

    @property
    def is_vector(self) -> bool:
        return True

    def validated(self) -> "VectorGaussian":
        if is_traced(self):
            return self
        form = Gaussian(self.continuous, self.mean, cov=self.cov)
        return self.rebuilt(self.discrete, {"mean": form.mean, "cov": form.cov})

    def by_state(self) -> dict[str, Array]:
        return {"mean": self.mean, "cov": self.cov}

    def rebuilt(self, discrete: Sequence[Name], parameters: dict[str, Array]) -> "VectorGaussian":
        return VectorGaussian(self.child, Names(discrete), self.continuous, **parameters)

    def likelihoods(self, values: Array, states: tuple[States, ...]) -> tuple[Array, None]:
        """The (rows, joint states) log-density of whichever of the (rows, components) `values` are not NaN."""
        xp, (mean, cov) = namespace(values, self.mean, self.cov), self._flat()
        seen = ~xp.isnan(values)
        values, upper = xp.where(seen, values, 0), cholesky(cov)
        # With the states first, whitening is one matrix product for each. With the rows last, the sums are quick.
        whitened = product(inverse_triangle(upper).mT, values.T[None] - mean[..., None])
        whole = _log_density(whitened, upper[:, None], len(self.continuous), 1).T
        whole, partial = xp.where(seen.any(1)[:, None], whole, 0), seen.any(1) & ~seen.all(1)

        def in_part(values: Array, seen: Array) -> Array:
            upper = cholesky(_seen_part(cov[None], seen[:, None]))
            whitened = apply(inverse_triangle(upper).mT, (values[:, None] - mean[None]) * seen[:, None])
            return _log_density(whitened, upper, seen.sum(1, keepdims=True).astype(upper.dtype))

        if is_traced(whole):
            whole = unless_any(xp.asarray(partial), whole, lambda: in_part(values, seen))
        elif partial.any():
            whole = set_at(whole, partial, in_part(values[partial], seen[partial]))
        return whole, None

    def conditioned(self, values: Array) -> tuple[Array, Array]:
        """The vector's mean and covariance for each row of `values` and each joint state."""
        mean, cov = (each[None] for each in self._flat())
        xp, gain = namespace(values, mean, cov), _gain(cov, values[:, None])
        gaps = xp.isnan(values)[:, None]
        spread = (cov - product(gain, cov)) * (gaps[..., None] & gaps[..., None, :])
        return _moved(mean, gain, values[:, None]), spread

    def filled(self, codes: Array, values: Array, states: tuple[States, ...], seed: Any) -> Array:
        xp = namespace(codes, values, self.mean, self.cov)
        mean, cov = (xp.asarray(each)[tuple(codes.T)] for each in (self.mean, self.cov))
        free = mean + apply(cholesky(cov).mT, normal(seed, mean.shape, mean, cov, values))
        return _moved(free, _gain(cov, values), values)

    def sharing(self, sizes: tuple[int, ...]) -> "VectorGaussian":
        """The same, with one covariance in memory along each axis that has size 1 here, which a fit keeps so."""
        cov = np.broadcast_to(np.array(self.cov[tuple(map(slice, sizes))], float), self.cov.shape)
        return VectorGaussian(self.child, self.discrete, self.continuous, np.array(self.mean, float), cov)

    def has_update(self, guide: Guide) -> bool:
        check_frozen(guide.frozen["cov"], unrepeated(self.cov))
        return True

    def updated(self, statistics: Measurements, guide: Guide) -> "VectorGaussian":
        return _best_gaussians(
            self, _expected_moments(self, *statistics.to_weighted(prod(self.sizes))), guide
        )

    def log_prior(self, guide: Guide) -> float:
        """Pseudo-counts are cases with the starting covariance."""
        cov, start = unrepeated(self.cov), unrepeated(guide.start.cov)
        spread = np.linalg.slogdet(cov)[1].sum() + diagonal(np.linalg.solve(cov, start)).sum()
        return float(-guide.pseudo_counts / 2 * spread)

    def fit_arrays(self) -> tuple[list[Array], list[Kind]]:
        return [self.mean, unrepeated(self.cov)], ["real", "real"]

    def frozen_in_full(self, held: Any) -> Any:
        """One mask of a covariance serves for every state's."""
        if isinstance(held, Mapping) and np.shape(held.get("cov", ())) == self.cov.shape[-2:]:
            return {**held, "cov": np.broadcast_to(held["cov"], unrepeated(self.cov).shape)}
        return held

    def parts(self) -> list[LinearGaussian]:
        """Each component given those before it."""
        inverse, cpds = inverse_triangle(cholesky(self.cov)), []
        for i, name in enumerate(self.continuous):
            std = 1 / inverse[..., i, i]
            weights = -inverse[..., :i, i] * std[..., None]
            intercept = self.mean[..., i] - (weights * self.mean[..., :i]).sum(-1)
            parents = self.continuous[:i]
            cpds.append(
                LinearGaussian(
                    name, parents, intercept=intercept, weights=weights, std=std, discrete=self.discrete
                )
            )
        return cpds

    def _flat(self) -> tuple[Array, Array]:
        size = len(self.continuous)
        return self.mean.reshape(-1, size), self.cov.reshape(-1, size, size)


def _log_density(whitened: Array, upper: Array, count: Any, axis: int = -1) -> Array:
    xp = namespace(whitened, upper)
    return (whitened * whitened).sum(axis) / -2 - (xp.log(diagonal(upper)).sum(-1) + count * (LOG_2PI / 2))


def _seen_part(cov: Array, seen: Array) -> Array:
    """The covariance of what is seen, with an independent unit variance in place of each gap."""
    return namespace(cov, seen).where(seen[..., None] & seen[..., None, :], cov, identity_like(cov))


def _gain(cov: Array, values: Array) -> Array:
    """The regression of the whole vector on what is seen of it."""
    seen = values == values
    inverse = inverse_triangle(cholesky(_seen_part(cov, seen)))
    return product(cov * seen[..., None, :], product(inverse, inverse.mT))


def _moved(prior: Array, gain: Array, values: Array) -> Array:
    xp, seen = namespace(prior, gain, values), values == values
    return xp.where(seen, values, prior + apply(gain, xp.where(seen, values - prior, 0)))


# --- The M-step.


def _expected_moments(cpd: "VectorGaussian", values: Array, weights: Array) -> Sample:
    """The moments of weighted vectors. Components that are gaps are filled in, for each state."""
    partial = np.isnan(values).any(1)
    if not partial.any():
        return Weighted(values, weights).to_moments()
    whole = Weighted(values[~partial], weights[~partial]).to_moments()
    means, covs = cpd.conditioned(values[partial])
    weights = weights[partial]
    return Sample(
        np.append(whole.states, np.tile(whole.states, len(weights))),
        np.append(whole.weights, weights),
        np.concatenate([whole.values, means.reshape(-1, values.shape[1])]),
        whole.scatter + np.einsum("rs,rsij->sij", weights, covs),
    )


def _best_gaussians(cpd: "VectorGaussian", sample: Sample, guide: Guide) -> "VectorGaussian":
    """The best means for the present covariances, and then the best covariances."""
    count, size = prod(cpd.sizes), len(cpd.continuous)
    totals, (before, cov) = sample.totals(count)[:, None], cpd._flat()
    centres = np.stack([sample.totals(count, column) for column in sample.values.T], -1)
    centres = np.where(totals > 0, centres / (totals + (totals == 0)), before)
    mean, held = centres, guide.frozen["mean"].reshape(count, size)
    if held.any():
        # A free component makes up for the errors of the frozen ones that it is correlated with.
        around = type(cpd)(cpd.child, cpd.discrete, cpd.continuous, centres, cov)
        mean = around.conditioned(np.where(held, before, np.nan))[0][np.arange(count), np.arange(count)]
    residuals = (sample.values - mean[sample.states]).T
    squares = np.array([[sample.totals(count, a * b) for a in residuals] for b in residuals]).T
    squares = squares if sample.scatter is None else squares + sample.scatter
    return _with_covariances(cpd, mean.reshape(cpd.mean.shape), squares, totals, guide)


def _with_covariances(
    cpd: "VectorGaussian", mean: Array, squares: Array, totals: Array, guide: Guide
) -> "VectorGaussian":
    frozen, extra = guide.frozen["cov"], guide.pseudo_counts
    shared = tuple([axis for axis, size in enumerate(frozen.shape[:-2]) if size == 1])
    squares = squares.reshape(cpd.cov.shape).sum(shared, keepdims=True) + extra * unrepeated(guide.start.cov)
    totals = totals.reshape(*cpd.sizes, 1, 1).sum(shared, keepdims=True) + extra
    moving = ~frozen & (totals > 0)
    cov = np.where(moving, (squares + squares.mT) / (2 * totals + (totals == 0)), unrepeated(cpd.cov))
    try:
        Gaussian(cpd.continuous, mean, cov=cov)
        sound = ((diagonal(cov) > (_ROUNDING * mean) ** 2) | ~diagonal(moving)).all()
    except ModelError:
        sound = False
    if not sound:
        raise Collapsed(
            "a state's covariance would be singular, so the likelihood has no maximum. Give it "
            "pseudo_counts={'emission': 1}, try restarts=, or freeze it by frozen={'emission': 'cov'}."
        )
    return type(cpd)(cpd.child, cpd.discrete, cpd.continuous, mean, np.broadcast_to(cov, cpd.cov.shape))


def unrepeated(cov: Array) -> Array:
    """Covariances as they were given. One that states share was broadcast to them, and is there once."""
    return cov[tuple([slice(None if stride else 1) for stride in cov.strides[:-2]])]


def check_frozen(frozen: Array, cov: Array) -> None:
    """Refuse a mask of covariances for which the best have no closed form."""
    free = ~frozen
    beside = diagonal(free)[..., None] & frozen
    if (free != free.mT).any() or ((free @ free) != free).any() or (beside & (cov != 0)).any():
        raise ModelError(
            "frozen: the free entries of a covariance must be whole blocks of components, with frozen zeros "
            "between those and the rest. ~np.eye(d, dtype=bool) keeps a diagonal one diagonal."
        )
