"""The protocol of every CPD, and the expected statistics from which one is updated."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias, final

import jax
import numpy as np

from pgmjax.contraction.semiring import Values
from pgmjax.core.aliases import TableLike
from pgmjax.core.arrays import Array, common_dtype, is_traced, log_sum_exp, namespace, padded_rows
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import Domain, Label, States
from pgmjax.core.module import Module
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import Axis, Tagged, labelled_rows, point, scalar

if TYPE_CHECKING:
    import pandas as pd

    from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
    from pgmjax.factors.tables.factor import Factor
    from pgmjax.factors.tables.table_cpd import TableCPD


# Any finite numbers; those not negative; probabilities, each on its own; or distributions along the last axis.
Kind: TypeAlias = Literal["real", "weights", "chances", "rows"]

# A density is evaluated here in place of a gap. At a whole number, that of a count can have an infinite slope.
STAND_IN = 0.5


class Collapsed(ModelError):
    """A spread has shrunk to nothing, where the likelihood has no maximum. Another start may do better."""


class Sample(NamedTuple):
    """Weighted cases. A row whose discrete variables are uncertain is one case for each of their states."""

    # The number of each case's joint state of the CPD's discrete variables.
    states: Array
    weights: Array
    # (cases, continuous variables): their values, or their means where they were not observed.
    values: Array
    # For each joint state, the weighted sum of the cases' covariances, if any value was not observed.
    scatter: Array | None = None

    def totals(self, count: int, numbers: Array = 1.0) -> Array:
        """For each of `count` joint states, the weighted sum of a number for each case."""
        return np.bincount(self.states, self.weights * numbers, count)

    def to_sample(self) -> "Sample":
        """Itself, so that a CPD can ask either kind of `Measurements` for a `Sample`."""
        return self

    def to_weighted(self, count: int) -> "Weighted":
        """Observed cases as one row for each distinct value."""
        values = np.ascontiguousarray(self.values, float)
        keys = values if values.shape[1] == 1 else values.view(f"V{values.itemsize * values.shape[1]}")
        _, firsts, rows = np.unique(keys.ravel(), return_index=True, return_inverse=True)
        weights = np.bincount(rows * count + self.states, self.weights, len(firsts) * count)
        return Weighted(values[firsts], weights.reshape(len(firsts), count))


class Weighted(NamedTuple):
    """(rows, continuous variables) values with NaN for a gap, and each row's weight in each joint state."""

    values: Array
    weights: Array

    def totals(self, count: int) -> Array:
        """The weight of each of the `count` joint states."""
        return self.weights.reshape(len(self.values), count).sum(0)

    def to_sample(self) -> Sample:
        """One case for each row and state that has any weight."""
        states, rows = self.weights.T.nonzero()
        return Sample(states, self.weights[rows, states], self.values[rows])

    def to_weighted(self, count: int) -> "Weighted":
        """Itself, so that a CPD can ask either kind of `Measurements` for this form."""
        return self

    def to_moments(self) -> Sample:
        """One case for each state: its mean, with the scatter about that. It is all that a Gaussian needs."""
        values, weights = np.ascontiguousarray(self.values.T), np.ascontiguousarray(self.weights.T)
        totals = weights.sum(1)
        means = weights @ values.T / (totals + (totals == 0))[:, None]
        # About each state's own mean, since the mean of the squares would lose the digits of the variance.
        centred = (values - mean[:, None] for mean in means)
        scatter = np.array([x * w @ x.T for x, w in zip(centred, weights)])
        return Sample(np.arange(len(totals)), totals, means, scatter)


# What an E-step gives a CPD with continuous variables. A discrete one is given the expected counts of its table.
Measurements: TypeAlias = Sample | Weighted


class Guide(NamedTuple):
    """The settings of one CPD's M-step."""

    # The model's labels for the CPD's discrete variables.
    states: Domain
    # A mask for each parameter, by name.
    frozen: dict[str, Array]
    pseudo_counts: float
    # The CPD as it was before fitting.
    start: Any

    def place(self, state: int) -> str:
        """One joint state, for a message."""
        at = np.unravel_index(state, self.states.sizes)
        named = [f"{name}={labels[i]}" for (name, labels), i in zip(self.states.items(), at)]
        return f" given {listing(named)}" if named else ""


class CPD(Module):
    """The base of every conditional probability distribution, P(child | parents).

    A CPD is an immutable pytree whose leaves are its parameters. To write your own, subclass `DiscreteCPD` and give
    it `log_table`, or `DensityCPD` and give it `log_density`.
    """

    # Those of its variables that are continuous. The child is last among those of its own kind.
    continuous: Names = Names()
    # Whether one update reaches the maximum, so that complete data need no second one.
    update_is_exact = True

    def __init__(self, *arguments: object, **named: object) -> None:
        raise ModelError(f"{type(self).__name__} must be a subclass of pj.DiscreteCPD or of pj.DensityCPD")

    def title(self: Any) -> str:
        """How messages refer to this CPD."""
        return f"the CPD of {self.child}"

    def with_names(self, names: Mapping[Name, Name]) -> Self:
        """The same numbers for other variables. Those that are not in `names` stay."""
        raise NotImplementedError

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        """The name of each leaf of this pytree, in order, and the values that it may take."""
        return [(name, "real") for name in self._leaves]

    def settled(self) -> Self:
        """The CPD with parameters that an optimiser has moved, as its constructor would have kept them."""
        return self

    def as_table(self) -> "TableCPD | None":
        """Its table, if that is what defines it. Engines then sum it out, stack it and count it as a table."""
        return None

    def as_linear(self) -> "LinearGaussian | None":
        """The `LinearGaussian` that it equals, if there is one. Engines can then integrate over its variables."""
        return None

    def has_update(self, guide: Guide) -> bool:
        """Whether `updated` can fit it. If not, a fit climbs the gradient of `expected_log_prob`."""
        return False

    def updated(self, statistics: Any, guide: Guide) -> Self:
        """The M-step: a CPD that fits some expected statistics better."""
        raise NotImplementedError

    def summary(self, statistics: Any) -> Any:
        """The arrays that `expected_log_prob` needs of some expected statistics."""
        return statistics

    def expected_log_prob(self, summary: Any) -> Array:
        """The objective of the M-step, as JAX can differentiate it."""
        raise NotImplementedError

    def fit_arrays(self) -> tuple[list[Array], list[Kind]]:
        """The leaves as a fit sees them, in the shapes of their masks in `frozen=`, and the kind of each."""
        return jax.tree.leaves(self), kinds_of(self)

    def with_fit_arrays(self, arrays: list[Array]) -> Self:
        """The CPD that has these `fit_arrays`."""
        return jax.tree.unflatten(jax.tree.structure(self), arrays)  # type: ignore[no-any-return]

    def frozen_in_full(self, held: Any) -> Any:
        """What `frozen=` says of this CPD, with any shorthand of its own written out."""
        return held

    def relabelled(self, old: Domain, new: Domain) -> Self:
        """The CPD once its model's states have other labels, state for state."""
        return self


class LabelledRows(NamedTuple):
    """A CPD's parameters as rows of P(child | context)."""

    # The name of the parameter that holds them, or None for a table.
    key: str | None
    # (contexts, states): where each probability stands in that flat array, and what it is.
    places: Array
    values: Array
    states: States
    contexts: list[dict[Name, Label]]


class Conditional(CPD):
    """A CPD of discrete variables, whose `scope` is its parents, and then its child."""

    @property
    def child(self: Any) -> Name:
        """The variable that this is a distribution of."""
        return self.scope[-1]  # type: ignore[no-any-return]

    @property
    def parents(self: Any) -> Names:
        """The variables that it is conditioned on."""
        return Names(self.scope[:-1])

    @property
    def discrete(self: Any) -> Names:
        """The discrete variables, which here are all of the scope."""
        return self.scope  # type: ignore[no-any-return]

    @property
    def columns(self) -> Names:
        """The columns of data that hold the child."""
        return Names([self.child])

    def relabelled(self: Any, old: Domain, new: Domain) -> Any:
        return self.renamed(new.subset(new.numbered(self.scope)))

    def _check_concrete(self: Any) -> None:
        if is_traced(self.parameters):
            raise ModelError(f"{self.title()} is traced, so no structure can be read from its numbers")

    def as_labelled_rows(self) -> LabelledRows | None:
        """Its parameters as rows of the child's probabilities, if that is what they are."""
        return None


class ContinuousCPD(CPD, Tagged):
    """A CPD that, once its continuous variables have values, is a log-table over its discrete ones.

    That table is all that exact inference needs of it. Only one that has `as_linear` can be integrated.
    Any other continuous child must be a leaf, which a gap makes barren; and a discrete child needs its
    continuous parents observed. A child that is a vector is not among `continuous`, which are its components.
    """

    child: Name
    discrete: Names
    # How many states each of the `discrete` variables has.
    _sizes: tuple[int, ...]
    # Whether a constructor has seen these very numbers.
    checked = False
    # Whether the child is Gaussian in each state, so that `conditioned` gives its posterior.
    is_gaussian = False
    # Whether `likelihoods` may keep zeros apart from the logarithms.
    keeps_zeros = False

    def log_table(self, values: Array, states: tuple[States, ...]) -> Array:
        """The log-density or log-probability, (rows, *sizes), at `values` of shape (rows, continuous).

        `states` holds the model's labels for the `discrete` variables. The table follows their order.
        A subclass gives either this method or `likelihoods`.
        """
        return log_likelihoods(self, values).reshape(len(values), *self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many states each of the `discrete` variables has."""
        return self._sizes

    @property
    def parents(self) -> Names:
        """The variables that it is conditioned on, discrete ones first."""
        own = self.continuous if self.is_vector else (self.child,)
        return Names([name for name in self.discrete + self.continuous if name not in own])

    @property
    def is_vector(self) -> bool:
        """Whether the child has several components."""
        return self.child not in self.continuous and self.child not in self.discrete

    @property
    def columns(self) -> Any:
        """The columns of data that hold the child."""
        return self.continuous if self.is_vector else Names([self.child])

    @property
    def scope(self) -> Names:
        """The parents, and then the child."""
        return Names([*self.parents, *self.columns])

    @property
    def parameter_count(self) -> int:
        """How many of the parameters are free."""
        return free_count(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.child!r} given {self.parents}>"

    def validated(self) -> Self:
        """The same CPD with its numbers checked again, as those that come back from JAX need."""
        return self

    def settled(self) -> Self:
        return self if self.checked else self.validated()

    def with_names(self, names: Mapping[Name, Name]) -> Self:
        def new(scope: Names) -> Names:
            return Names([names.get(name, name) for name in scope])

        continuous = self.continuous if self.is_vector else new(self.continuous)
        own = {"child": names.get(self.child, self.child), "discrete": new(self.discrete)}
        return self._of(**self.__dict__ | own | {"continuous": continuous})

    def named_parameters(self) -> dict[str, Array]:
        """The parameters by the names that the constructor has for them."""
        return {name: getattr(self, name) for name in self._leaves}

    def log_table_and_zeros(self, values: Array, states: tuple[States, ...]) -> tuple[Array, Array | None]:
        """`log_table` as (logs, factors). The factors hold the zeros that have a derivative by a parameter."""
        return self.log_table(values, states), None

    def likelihoods(self, values: Array, states: tuple[States, ...]) -> tuple[Array, Array | None]:
        """`log_table_and_zeros` as (rows, joint states), for `values` with gaps. Only a traced CPD has factors."""
        xp, gaps, cpd = namespace(values), values != values, self.settled()
        at = xp.where(gaps, STAND_IN, values), states

        def by_row(table: Array, gap: int) -> Array:
            table = table.reshape(len(values), prod(self.sizes))
            if not (is_traced(gaps) or gaps.any()):
                return table
            return namespace(gaps, table).where(gaps.any(1, keepdims=True), gap, table)

        logs, zeros = cpd.log_table_and_zeros(*at) if is_traced(cpd) else (cpd.log_table(*at), None)
        return by_row(logs, 0), None if zeros is None else by_row(zeros, 1)

    def edges(self, parent: int) -> Array:
        """For a discrete child: values of one of the `continuous` parents at which the table changes quickly."""
        return np.zeros(0)

    def draw(self, codes: Array, states: tuple[States, ...], seed: Any) -> Array:
        """For a continuous leaf: a value for each row of its parents' `codes`, which is (rows, discrete)."""
        raise EvidenceError(f"{self.title()} cannot be sampled")

    def filled(self, codes: Array, values: Array, states: tuple[States, ...], seed: Any) -> Array:
        """The child's columns of (rows, continuous) `values`, with draws in their gaps."""
        drawn = self.draw(codes, states, seed).reshape(len(values), len(self.columns))
        return namespace(drawn, values).where(values != values, drawn, values)

    def mode(self) -> tuple[Array, Array]:
        """For a continuous leaf: its most probable value in each state of its parents, and ln of its density there."""
        raise EvidenceError(f"{self.title()} has no mode to give. Leave it out with variables=.")

    def conditioned(self, values: Array) -> tuple[Array, Array]:
        """For a Gaussian child: its mean and covariance for each row of `values` and each joint state."""
        raise NotImplementedError

    def state_moments(self, values: Array) -> tuple[Array, Array] | None:
        """The (rows or 1, joint states, columns) mean and variance of the child's gaps, if they are known."""
        if not self.is_gaussian:
            return None
        mean, cov = self.conditioned(values)
        return mean, cov.diagonal(0, -2, -1)

    def posterior(self, weights: "Factor", values: Array) -> Any:
        """For a continuous leaf: its distribution, from its parents' posterior and its `values`, NaN in a gap."""
        return LeafPosterior(weights, self, values if self.is_vector else values[..., None])

    def parts(self) -> Sequence["ContinuousCPD"]:
        """CPDs of one variable each, whose product this is."""
        if self.is_vector:
            raise ModelError(f"{self.title()} is for a vector, which only an HMM can emit: it has no network")
        return [self]

    def by_state(self) -> dict[str, Array] | None:
        """The parameters, each with an axis for every discrete parent in front, if the CPD has such a form."""
        return None

    def rebuilt(self, discrete: Sequence[Name], parameters: dict[str, Array]) -> Self:
        """The CPD with other discrete parents, and parameters like those of `by_state`."""
        raise NotImplementedError

    def parameter_axes(self, name: str, states: Domain) -> list[Axis]:
        """What a parameter's axes are for, where they have labels."""
        shared = np.ndim(self.named_parameters().get(name, 0)) == 0 if self.by_state() else True
        return [] if shared else [Axis(each, states[each]) for each in self.discrete]

    def informative(self, data: Measurements) -> Measurements:
        """The cases that bear on the CPD. A row in which its child is a gap tells nothing of it."""
        if isinstance(data, Sample):
            return data
        values, weights = data.values, data.weights.reshape(len(data.values), prod(self.sizes))
        if (gaps := np.isnan(values)).any():
            kept = ~(gaps.all(1) if self.is_vector else gaps.any(1))
            values, weights = values[kept], weights[kept]
        return Weighted(values, weights)

    def summary(self, statistics: Measurements) -> Any:
        # Rows of no weight are added, so that few sizes are compiled.
        values, weights = statistics.to_weighted(prod(self.sizes))
        extra = [(0, padded_rows(len(values)) - len(values)), (0, 0)]
        return np.pad(values, extra, "edge"), np.pad(weights, extra)

    def expected_log_prob(self, summary: Any) -> Array:
        values, weights = summary
        return (weights * jax.numpy.where(weights > 0, log_likelihoods(self, values), 0)).sum()

    def log_prior(self, guide: Guide) -> float:
        """What pseudo-counts add to the objective of a fit."""
        raise ModelError(f"{self.title()} takes no pseudo-counts")

    def _name(self, child: Name, discrete: Names, continuous: Names) -> None:
        if isinstance(child, list | set):
            raise ModelError(f"a CPD has one child, not {child!r}")
        self.__dict__.update(child=child, discrete=discrete, continuous=continuous, checked=True)
        if len({*discrete, *continuous}) < len(discrete) + len(continuous):
            raise ModelError(f"{self.title()} names a variable twice")


def kinds_of(cpd: Any) -> list[Kind]:
    """The kind of each leaf of a CPD."""
    return [kind for _, kind in cpd.leaf_kinds()]


def free_count(cpd: CPD) -> int:
    """The entries of a CPD's leaves, less one for each row that sums to 1."""
    arrays, kinds = cpd.fit_arrays()
    return sum(np.size(a) - prod(np.shape(a)[:-1]) * (kind == "rows") for a, kind in zip(arrays, kinds))


def standard_form(cpd: CPD) -> Any:
    """What an engine takes in a CPD's place: its table or its linear Gaussian, or else the CPD itself."""
    return cpd.as_table() or cpd.as_linear() or cpd


def on_measurements(cpd: Any, states: Domain) -> Any:
    """A CPD that has continuous variables as a `ContinuousCPD`, in a model whose discrete ones are `states`.

    A CPD that leaves the kinds of its parents to its model has a method `with_continuous_parents` for this.
    """
    return cpd if cpd.continuous else cpd.with_continuous_parents(states)


def log_likelihoods(cpd: ContinuousCPD, values: Array) -> Array:
    """A continuous child's `likelihoods` as logarithms alone."""
    logs, zeros = cpd.likelihoods(values, ())
    return logs if zeros is None else namespace(logs, zeros).where(zeros == 0, -np.inf, logs)


def mixed_moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of mixtures, from (..., components) weights and (..., components, columns) moments."""
    weights, means, variances = common_dtype(weights[..., None], means, variances)
    mean = (weights * means).sum(-2)
    return mean, (weights * (variances + (means - mean[..., None, :]) ** 2)).sum(-2)


class HasMoments(Module):
    """A distribution with a `mean` and a `std` for each variable in `scope`, on their last axis."""

    scope: Any
    mean: Any
    std: Any
    # The labels of the leading axes, where they have some.
    index: Any = None

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The mean and standard deviation of each variable, with their labels.

        Returns:
            A Series by (variable, `"mean"` or `"std"`); or with leading axes, a DataFrame with those as columns.
        """
        import pandas as pd

        pairs = [(name, moment) for name in self.scope for moment in ("mean", "std")]
        labels = pd.MultiIndex.from_tuples(pairs, names=["variable", "state"])
        mean, var = shown_moments(self)
        table = np.stack(np.broadcast_arrays(mean, var**0.5), -1)
        if table.ndim == 2:
            return pd.Series(table.ravel(), labels)
        index, rows = labelled_rows(table.reshape(*table.shape[:-2], len(pairs)), self.index)
        return pd.DataFrame(rows, index, labels)


class MixedOverParents(HasMoments):
    """A `cpd` mixed by `weights`, the posterior of its parents. What is not NaN in `observed` is certain."""

    _leaves, _static = ("weights", "cpd", "observed"), ()
    weights: "Factor"
    cpd: ContinuousCPD
    observed: Array

    def __init__(self, weights: "Factor", cpd: ContinuousCPD, observed: Array) -> None:
        self.__dict__.update(weights=weights, cpd=cpd, observed=observed)

    @property
    def scope(self) -> Names:
        """The child, or its components."""
        return self.cpd.continuous

    @property
    def mean(self) -> Array:
        """The exact mean, with a last axis that follows `scope`."""
        return self.moments(required=True)[0]

    @property
    def var(self) -> Array:
        """The exact variance, which includes the spread of the members' means."""
        return self.moments(required=True)[1]

    @property
    def std(self) -> Array:
        """The standard deviation."""
        return self.var**0.5

    def moments(self, required: bool = False) -> tuple[Array, Array]:
        """The mean and variance. Unless they are `required`, they are NaN where the CPD cannot give them."""
        raise NotImplementedError


def shown_moments(posterior: Any) -> tuple[Array, Array]:
    """Its mean and variance for a table or a picture. A CPD that cannot give them leaves NaN, and no error."""
    return posterior.moments() if isinstance(posterior, MixedOverParents) else (posterior.mean, posterior.var)


@final
class LeafPosterior(MixedOverParents):
    """The posterior of any continuous leaf. `observed` has a last axis that follows `scope`."""

    def __repr__(self) -> str:
        return f"<Posterior of {self.cpd!r}, mixed over {self.weights.scope}>"

    def moments(self, required: bool = False) -> tuple[Array, Array]:
        """The mean and variance. Unless they are `required`, they are NaN where the CPD cannot give them."""
        shape, weights, seen = self._flat()
        if (found := self.cpd.settled().state_moments(seen)) is None:
            if required and (is_traced(seen) or np.isnan(seen).any()):
                raise ModelError(f"{self.cpd.title()} needs a method moments() to give a mean or variance")
            found = (np.full((1, 1, 1), np.nan),) * 2
        mean, var, seen, blank = common_dtype(*mixed_moments(weights, *found), seen, 0 * weights[:, :1])
        xp, gaps = namespace(mean, seen), seen != seen
        mean, var = xp.where(gaps, mean, seen) + blank, xp.where(gaps, var, 0) + blank
        return mean.reshape(*shape, seen.shape[1]), var.reshape(*shape, seen.shape[1])

    def log_density(self, x: TableLike) -> Array:
        """The log-density of the posterior.

        Args:
            x: One value of the child, or one for each row.

        Returns:
            ln p(x). It is 0 or `-inf` where all of the child was observed.
        """
        (shape, weights, seen), x = self._flat(), point(self.scope, x)
        x = namespace(x).broadcast_to(x, (*shape, len(self.scope))).reshape(seen.shape)
        logs, given, weights, x, seen = common_dtype(
            log_likelihoods(self.cpd, x), log_likelihoods(self.cpd, seen), weights, x, seen
        )
        xp = namespace(logs, weights, seen)
        mixed = log_sum_exp(Values.log(weights) + logs - xp.where(weights == 0, 0, given), -1)
        return scalar(xp.where(((x == seen) | (seen != seen)).all(1), mixed, -np.inf).reshape(shape))

    def _flat(self) -> tuple[tuple[int, ...], Array, Array]:
        """The shape of the rows, and the weights and observations with one axis for those."""
        weights, size = self.weights.values, len(self.scope)
        shape = weights.shape[: weights.ndim - len(self.weights.scope)]
        seen = namespace(self.observed).broadcast_to(self.observed, (*shape, size))
        return shape, weights.reshape(prod(shape), prod(self.cpd.sizes)), seen.reshape(prod(shape), size)
