"""Continuous CPDs that are made of others: mixtures, vectors of independent values, and selections of states."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, Self, final

import numpy as np
from scipy.sparse import csr_array

from pgmjax.contraction.semiring import Values
from pgmjax.core.aliases import NameOrNames, TableLike
from pgmjax.core.arrays import (
    Array,
    common_dtype,
    finite,
    is_traced,
    joint_states,
    log_sum_exp,
    marked_unless,
    namespace,
    stream,
)
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import Domain, States, default_states
from pgmjax.core.names import Name, Names
from pgmjax.factors.compact.labelled import checked, is_valid, normalised
from pgmjax.factors.cpd import (
    CPD,
    STAND_IN,
    ContinuousCPD,
    Guide,
    Kind,
    Measurements,
    Sample,
    Weighted,
    kinds_of,
    log_likelihoods,
    mixed_moments,
)
from pgmjax.factors.custom.density import VECTOR, named_child
from pgmjax.factors.families.cpd import FamilyCPD
from pgmjax.factors.families.family import Family
from pgmjax.factors.families.functions import categorical, not_reparameterised, randomness
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.vector import VectorGaussian
from pgmjax.factors.tables.table_cpd import from_counts

_NAMES = "child", "discrete", "continuous", "_sizes"
_COMPONENT = "component"
# Concrete densities of a vector's components are found so many at a time.
_TILE = 2**16


class Composite(ContinuousCPD):
    """A CPD around another, `components`, which has one more discrete parent: its last."""

    components: Any

    def with_names(self, names: Mapping[Name, Name]) -> Self:
        own = {name: new for name, new in names.items() if name == self.child or name in self.discrete}
        return (
            super().with_names(names)._with(components=self.components.with_names(own), checked=self.checked)
        )

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return self.components.leaf_kinds()  # type: ignore[no-any-return]

    def has_update(self, guide: Guide) -> bool:
        return self.components.has_update(self._guide(guide))  # type: ignore[no-any-return]

    def log_prior(self, guide: Guide) -> float:
        return self.components.log_prior(self._guide(guide))  # type: ignore[no-any-return]

    def _hold(self, components: ContinuousCPD) -> None:
        if components.tags:
            raise ModelError(f"{self.title()} takes parameters by position: give arrays, with no labels")
        self.__dict__.update(components=components, _sizes=components.sizes[:-1])

    def _guide(self, guide: Guide) -> Guide:
        inner = self.components
        states = Domain(inner.discrete, [*guide.states.labels, default_states(inner.sizes[-1])])
        frozen = {name: guide.frozen[name] for name, _ in inner.leaf_kinds()}
        return Guide(states, frozen, guide.pseudo_counts, guide.start.components)


@final
class MixtureCPD(Composite):
    """A continuous CPD that is a mixture in each state of its parents, such as a Gaussian-mixture emission.

    Args:
        probs: The weights of the components, with an axis for each parent and then one for the components.
        components: A continuous CPD of discrete parents, the last of which picks the component. For an HMM it may be
            a `Gaussian` whose mean is (states, components, d).

    Example:
        >>> parts = pj.LinearGaussian("x", intercept=[[-1, 1], [4, 6]], std=1, discrete=["state", "part"])
        >>> pj.MixtureCPD([[0.5, 0.5], [0.9, 0.1]], parts).parents
        ['state']
    """

    _leaves, _static = ("probs", "components"), _NAMES
    update_is_exact = False
    probs: Array

    def __init__(self, probs: TableLike, components: CPD | Gaussian) -> None:
        if isinstance(components, Gaussian) and components.mean.ndim in (3, 4):
            parents = Names(["entry", "state", _COMPONENT][4 - components.mean.ndim :])
            components = VectorGaussian(VECTOR, parents, components.scope, components.mean, components.cov)
        if (
            not isinstance(components, ContinuousCPD)
            or not components.discrete
            or components.parents != components.discrete
        ):
            raise ModelError(
                "a mixture's components are a continuous CPD whose parents are discrete, the last picking the "
                f"component, or a Gaussian whose mean is (states, components, d), not {components!r:.80}"
            )
        self._name(components.child, Names(components.discrete[:-1]), components.continuous)
        self._hold(components.settled())
        probs = checked(probs, "rows", f"{self.title()}: probs")
        if probs.shape != components.sizes or "probs" in dict(components.leaf_kinds()):
            raise ModelError(
                f"{self.title()}: probs has shape {probs.shape}, but needs {components.sizes}, for "
                f"{listing(components.discrete)}; and the components may have no parameter of that name"
            )
        self.__dict__["probs"] = probs

    def validated(self) -> Self:
        probs = checked(self.probs, "rows", f"{self.title()}: probs", as_given=False)
        return self._with(probs=probs, components=self.components.settled(), checked=True)

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [("probs", "rows"), *super().leaf_kinds()]

    def likelihoods(self, values: Array, states: tuple[States, ...]) -> tuple[Array, None]:
        return log_sum_exp(self.settled()._joint(values), -1), None

    def draw(self, codes: Array, states: tuple[States, ...], seed: Any) -> Array:
        return self.filled(codes, np.full((len(codes), 1), np.nan), states, seed)[:, 0]

    def filled(self, codes: Array, values: Array, states: tuple[States, ...], seed: Any) -> Array:
        shares = self.settled()._responsibilities(values).reshape(len(values), *self.probs.shape)
        traced = is_traced(shares, codes, seed)
        xp = namespace(shares, codes, *[seed] * traced)
        own = xp.asarray(shares)[np.arange(len(values)), *codes.T]
        picks = categorical(randomness(stream(seed, 1), traced), own, (len(values),))
        codes = xp.concatenate([codes, picks[:, None].astype(codes.dtype)], 1)
        return not_reparameterised(
            self.components.filled(codes, values, (), stream(seed, 2)), own, values != values
        )

    def state_moments(self, values: Array) -> tuple[Array, Array] | None:
        if (found := self.components.state_moments(values)) is None:
            return None
        shape = prod(self.sizes), self.probs.shape[-1], len(self.continuous)
        return mixed_moments(self._responsibilities(values), *[each.reshape(-1, *shape) for each in found])

    def updated(self, statistics: Measurements, guide: Guide) -> Self:
        """One step of EM over the components."""
        values, weights = statistics.to_weighted(prod(self.sizes))
        shares = weights[..., None] * self._responsibilities(values)
        probs = from_counts(self.probs, shares.sum(0).reshape(self.probs.shape), 0.0, guide.frozen["probs"])[
            0
        ]
        inner = self.components.updated(Weighted(values, shares.reshape(len(values), -1)), self._guide(guide))
        return self._with(probs=probs, components=inner, checked=True)

    def fit_arrays(self) -> tuple[list[Array], list[Kind]]:
        return [self.probs, *self.components.fit_arrays()[0]], kinds_of(self)

    def frozen_in_full(self, held: Any) -> Any:
        return self.components.frozen_in_full(held)

    def _joint(self, values: Array) -> Array:
        """ln P(component, values), as (rows, joint states, components)."""
        probs = normalised(self.probs)
        if is_traced(probs):
            probs = marked_unless(is_valid(self.probs, "rows"), probs)
        logs, probs = common_dtype(
            log_likelihoods(self.components, values), probs.reshape(1, -1, probs.shape[-1])
        )
        return logs.reshape(len(values), *probs.shape[1:]) + Values.log(probs)

    def _responsibilities(self, values: Array) -> Array:
        joint = self._joint(values)
        return namespace(joint).exp(joint - finite(log_sum_exp(joint, -1)[..., None]))


@final
@documented
class IndependentCPD(Composite):
    """A vector for an HMM to emit, whose components are independent members of one exponential family.

    Args:
        names: The names of the vector's components.
        family: One of `pj.families`, such as `Poisson()`.
        **parameters: The parameters, as a `FamilyCPD` takes them, with one more axis after the parents' that
            follows `names`.

    Example:
        >>> pj.IndependentCPD(range(144), ["state"], pj.families.Poisson(), rate=np.ones((3, 144))).sizes
        (3,)
    """

    _leaves, _static = ("components",), _NAMES
    keeps_zeros = True

    def __init__(
        self, names: Iterable[Name], parents: NameOrNames, family: Family, **parameters: TableLike
    ) -> None:
        self._name(*named_child(list(names), parents))
        self._hold(FamilyCPD(self.child, [*self.discrete, _COMPONENT], family, **parameters))
        if (size := self.components.sizes[-1]) != len(self.continuous):
            raise ModelError(
                f"{self.title()} names {len(self.continuous)} components, but has parameters for {size}"
            )

    def validated(self) -> Self:
        return self._with(components=self.components.settled(), checked=True)

    def likelihoods(self, values: Array, states: tuple[States, ...]) -> tuple[Array, Array | None]:
        inner, count = self.components.settled(), prod(self.sizes)

        def of_rows(values: Array) -> tuple[Array, Array | None]:
            values = values.reshape(len(values), *[1] * len(self.sizes), len(self.continuous))
            gaps = values != values
            logs, zeros = inner.at_each(namespace(values).where(gaps, STAND_IN, values), is_traced(inner))
            xp = namespace(logs, gaps)
            logs = xp.where(gaps, 0, logs).sum(-1).reshape(len(values), count)
            return logs, None if zeros is None else xp.where(gaps, 1, zeros).prod(-1).reshape(logs.shape)

        if is_traced(inner, values):
            return of_rows(values)
        step = _TILE // prod(inner.sizes) + 1
        return np.concatenate(
            [of_rows(values[at : at + step])[0] for at in range(0, len(values) or 1, step)]
        ), None

    def draw(self, codes: Array, states: tuple[States, ...], seed: Any) -> Array:
        xp, size = namespace(codes), len(self.continuous)
        each = np.tile(np.arange(size, dtype=np.int32), len(codes))[:, None]
        return self.components.draw(xp.concatenate([xp.repeat(codes, size, 0), each], 1), (), seed)

    def state_moments(self, values: Array) -> tuple[Array, Array] | None:
        if (found := self.components.state_moments(values)) is None:
            return None
        mean, var = (each.reshape(1, -1, len(self.continuous)) for each in found)
        return mean, var

    def parts(self) -> list[FamilyCPD]:
        inner, axes = self.components, (slice(None),) * len(self.discrete)
        return [
            FamilyCPD(
                name, self.discrete, inner.family, **{n: a[*axes, at] for n, a in inner.by_state().items()}
            )
            for at, name in enumerate(self.continuous)
        ]

    def by_state(self) -> dict[str, Array]:
        return self.components.by_state()  # type: ignore[no-any-return]

    def rebuilt(self, discrete: Sequence[Name], parameters: dict[str, Array]) -> "IndependentCPD":
        cpd = IndependentCPD(self.continuous, list(discrete), self.components.family, **parameters)
        return cpd.with_names({VECTOR: self.child})

    def updated(self, statistics: Measurements, guide: Guide) -> Self:
        return self._with(
            components=self.components.updated(self._cases(statistics), self._guide(guide)), checked=True
        )

    def summary(self, statistics: Measurements) -> Any:
        return self.components.summary(self._cases(statistics))

    def expected_log_prob(self, summary: Any) -> Array:
        return self.components.expected_log_prob(summary)

    def _cases(self, statistics: Measurements) -> Sample:
        """One case for each state, component and distinct value of that. Counts and flags have few."""
        (values, weights), found = statistics.to_weighted(prod(self.sizes)), []
        for at, column in enumerate(values.T):
            rows = np.flatnonzero(column == column)
            distinct, places = np.unique(column[rows], return_inverse=True)
            merge = csr_array((np.ones(len(rows)), (places, rows)), (len(distinct), len(values)))
            cases = Weighted(distinct[:, None], merge @ weights).to_sample()
            found.append((cases.states * len(self.continuous) + at, cases.weights, cases.values))
        return Sample(*map(np.concatenate, zip(*found)))


def selected(cpds: Sequence[ContinuousCPD], discrete: Sequence[Name], picks: Array, purpose: str) -> Any:
    """One CPD with these parents. `picks` has an axis for each, and numbers the states of `cpds`, end to end."""
    cpds = [cpd.as_linear() or cpd for cpd in cpds]
    forms: list[Any] = [cpd.by_state() for cpd in cpds]
    if None in forms and all(cpd.parents == cpd.discrete for cpd in cpds):
        return Selection(cpds, Names(discrete), picks)
    kinds = [(type(c), getattr(c, "family", None), c.continuous, {*(f or ())}) for c, f in zip(cpds, forms)]
    if None in forms or any(kind != kinds[0] for kind in kinds):
        raise ModelError(
            f"{purpose}, the CPDs of {cpds[0].child} must be of one family, with the same continuous parents "
            "and their parameters in the same form"
        )

    def picked(name: str) -> Array:
        flat = [f[name].reshape(prod(c.sizes), *f[name].shape[len(c.sizes) :]) for c, f in zip(cpds, forms)]
        return namespace(*flat, picks).concatenate(flat)[picks]

    return cpds[0].rebuilt(discrete, {name: picked(name) for name in forms[0]})


@final
class Selection(ContinuousCPD):
    """Each state is one state of one of some CPDs, whose parameters have no axes of states to index."""

    _leaves, _static = ("cpds",), (*_NAMES, "picks")
    cpds: tuple[ContinuousCPD, ...]
    picks: tuple[int, ...]

    def __init__(self, cpds: Sequence[ContinuousCPD], discrete: Names, picks: Array) -> None:
        self._name(cpds[0].child, discrete, cpds[0].continuous)
        picks = np.asarray(picks)
        self.__dict__.update(cpds=tuple(cpds), _sizes=picks.shape, picks=tuple(picks.ravel().tolist()))

    def validated(self) -> Self:
        return self._with(cpds=tuple([cpd.settled() for cpd in self.cpds]), checked=True)

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [each for cpd in self.cpds for each in cpd.leaf_kinds()]

    def likelihoods(self, values: Array, states: tuple[States, ...]) -> tuple[Array, None]:
        return self._picked([log_likelihoods(cpd, values) for cpd in self.cpds]), None

    def draw(self, codes: Array, states: tuple[States, ...], seed: Any) -> Array:
        return self.filled(codes, np.full((len(codes), 1), np.nan), states, seed)[:, 0]

    def filled(self, codes: Array, values: Array, states: tuple[States, ...], seed: Any) -> Array:
        xp, drawn = namespace(codes), values
        picks = xp.broadcast_to(xp.asarray(self.picks).reshape(self.sizes)[tuple(codes.T)], (len(codes),))
        for at, cpd in enumerate(self.cpds):
            count = prod(cpd.sizes)
            own = xp.asarray(joint_states(cpd.sizes).T)[picks.clip(0, count - 1)]
            found = cpd.filled(own, values, (), stream(seed, at))
            drawn = namespace(picks, found, drawn).where(picks[:, None] >= 0, found, drawn)
            picks = picks - count
        return drawn

    def mode(self) -> tuple[Array, Array]:
        each = zip(*[cpd.mode() for cpd in self.cpds])
        modes, heights = (self._picked([a.reshape(1, -1) for a in own]).reshape(self.sizes) for own in each)
        return modes, heights

    def state_moments(self, values: Array) -> tuple[Array, Array] | None:
        found: list[Any] = [cpd.state_moments(values) for cpd in self.cpds]
        if any(each is None for each in found):
            return None
        mean, var = (
            self._picked([namespace(a).broadcast_to(a, (len(values), *a.shape[1:])) for a in own])
            for own in zip(*found)
        )
        return mean, var

    def _picked(self, arrays: list[Array]) -> Array:
        return namespace(*arrays).concatenate(common_dtype(*arrays), 1)[:, np.array(self.picks)]
