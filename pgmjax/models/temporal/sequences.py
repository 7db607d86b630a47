"""Observations as padded arrays with axes (sequences, steps, columns), and the results that the verbs give for them."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, final

import jax
import numpy as np
from numpy.typing import NDArray

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import NameOrNames
from pgmjax.core.arrays import Array, constant, is_traced, log, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, counted, listing
from pgmjax.core.labels import GAP, Domain, stateless
from pgmjax.core.module import Module
from pgmjax.core.names import Name, Names, as_names
from pgmjax.core.parameters import Timeline, is_default
from pgmjax.factors.cpd import shown_moments
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.evidence import NO_STATES, Weights
from pgmjax.inference.results import Marginals, MostProbable, has_numbers
from pgmjax.models.temporal.template import Previous, earlier

if TYPE_CHECKING:
    import pandas as pd


@final
class Sequences(Module):
    """Encoded observations, which can be passed through `jit`. A model's `encode` makes them.

    A short sequence is padded with gaps, and gaps at the end change neither its likelihood nor its posteriors.

    Attributes:
        states: The labels of each discrete column.
        continuous: The names of the continuous columns.
        codes: (sequences, steps, discrete columns) positions among `states`, with -1 for a gap.
        values: (sequences, steps, continuous columns), with NaN for a gap.
        lengths: Each sequence's own number of steps, or None if none is padded.
        extras: Whatever else comes with each step, such as inputs, as (sequences or 1, steps, ...) arrays by name.
        weighed: The labels of each variable that has soft evidence.
        likelihood: (sequences, steps, states) weights for each of those, which say nothing in padding.
        in_logs: For each of those, whether they are logarithms.
        gaps: The columns that have a gap other than padding, or None if they are traced and that is not known.
        batched: Whether the caller gave many sequences, and so expects a leading axis.
        timeline: The labels of the sequences and their steps, if they came with an index. It does not pass
            through `jit`.
    """

    _leaves = "codes", "values", "lengths", "extras", "likelihood"
    _static = "states", "continuous", "batched", "gaps", "weighed", "in_logs"
    codes: Array
    values: Array
    lengths: Array | None
    extras: dict[str, Array]
    likelihood: tuple[Array, ...] = ()
    weighed: Domain = NO_STATES
    in_logs: tuple[bool, ...] = ()
    states: Domain
    continuous: Names
    batched: bool
    gaps: Names | None
    timeline: Timeline | None = None

    @classmethod
    def of(
        cls, states: Domain, codes: Array, continuous: Names, values: Array, lengths: Any, batched: bool
    ) -> "Sequences":
        """Sequences from parts that are known to be valid."""
        plain = cls._of(extras={}, lengths=lengths, batched=batched)
        return plain.replace(states=states, codes=codes, continuous=continuous, values=values)

    @classmethod
    def outline(cls, lengths: NDArray[np.integer[Any]]) -> "Sequences":
        """A batch that has no columns, and so takes no room.

        Args:
            lengths: Each sequence's number of steps.

        Returns:
            `Sequences` of those lengths.
        """
        nothing = np.zeros((len(lengths), lengths.max(), 0))
        own = lengths.astype(np.int32) if np.ptp(lengths) else None
        columns = {"states": NO_STATES, "codes": nothing, "continuous": Names(), "values": nothing}
        return cls._of(extras={}, lengths=own, batched=True, gaps=Names(), **columns)

    def replace(self, **changes: object) -> "Sequences":
        """A copy with other fields, which nothing checks.

        Args:
            **changes: The new value of each attribute that is to change.

        Returns:
            The copy. Its `gaps` follow from any new `codes` or `values`.
        """
        # The new fields need not have come from JAX.
        copy = self._of(**self.__dict__ | changes | {"_x64": None})
        if "codes" in changes or "values" in changes:
            copy.__dict__["gaps"] = copy._gaps()
        return copy

    def _gaps(self) -> Names | None:
        if is_traced(self.codes, self.values, self.lengths):
            return None
        gaps = np.concatenate([np.asarray(self.codes) < 0, np.isnan(self.values)], -1)
        if self.lengths is not None:
            # Every sequence has a first slice, even if it has no steps.
            gaps[:, 1:] &= np.asarray(self.live)[:, 1:, None]
        return Names(
            [name for at, name in enumerate(self.states.names + self.continuous) if gaps[..., at].any()]
        )

    def only(self, names: Collection[Name]) -> "Sequences":
        """Keep some of the columns.

        Args:
            names: The variables to keep.

        Returns:
            A copy without the other columns.
        """
        labelled = [at for at, name in enumerate(self.states) if name in names]
        measured = [at for at, name in enumerate(self.continuous) if name in names]
        return self.replace(
            states=self.states.subset(labelled),
            codes=self.codes[..., np.array(labelled, np.intp)],
            continuous=Names([self.continuous[at] for at in measured]),
            values=self.values[..., np.array(measured, np.intp)],
        )

    @property
    def count(self) -> int:
        """How many sequences there are."""
        return len(self.codes)

    @property
    def steps(self) -> int:
        """How long the longest is."""
        return int(self.codes.shape[1])

    @property
    def ends(self) -> Array:
        """Each sequence's length, padded or not."""
        return np.full(self.count, self.steps) if self.lengths is None else self.lengths

    @property
    def units(self) -> "pd.Index | None":
        """The label of each sequence, if they came with a (unit, time) index."""
        units = None if self.timeline is None else self.timeline.units
        return None if units is None or is_default(units) else units

    @property
    def live(self) -> Array:
        """(sequences, steps): what is not padding."""
        return np.arange(self.steps)[None] < self.ends[:, None]

    def __repr__(self) -> str:
        columns = listing([*self.states, *self.continuous, *[f"the likelihood of {n}" for n in self.weighed]])
        return f"<Sequences: {len(self.codes):,} x {counted(self.steps, 'step')} of {columns}>"

    def extended(self, steps: int) -> "Sequences":
        """Follow each sequence with some steps at which nothing is observed.

        Args:
            steps: How many to add.

        Returns:
            The longer sequences. Their `extras` stay as they are.
        """
        if not steps:
            return self
        width = 4 + self.codes.shape[-1] + self.values.shape[-1] + sum(self.weighed.sizes)
        check_result_fits(
            self.count * (self.steps + steps) * width, f"{steps:,} more steps", "Ask for fewer."
        )

        def padded(array: Array, gap: float) -> Array:
            return namespace(array).pad(array, [(0, 0), (0, steps), (0, 0)], constant_values=gap)

        lengths = None if self.lengths is None else self.lengths + steps
        longer = self.stepwise(padded, lengths=lengths, timeline=None)
        # Traced or not, every column now has gaps.
        return longer if longer.gaps is not None else longer.replace(gaps=self.states.names + self.continuous)

    def stepwise(self, change: Callable[[Array, float], Array], **others: object) -> "Sequences":
        """Change the codes, the values and each likelihood in the same way.

        Args:
            change: A function from one of those arrays, and the entry that says nothing in it, to a new array.
            **others: Further changes, as `replace` takes them.

        Returns:
            The changed copy.
        """
        likelihood = tuple([change(each.entries, each.neutral) for each in self.soft.values()])
        codes, values = change(self.codes, GAP), change(self.values, np.nan)
        return self.replace(codes=codes, values=values, likelihood=likelihood, **others)

    def repeated(self, count: int) -> "Sequences":
        """Repeat one sequence.

        Args:
            count: How many times.

        Returns:
            A batch of so many.
        """
        lengths = None if self.lengths is None else self.lengths.repeat(count)
        return self.stepwise(lambda array, _: array.repeat(count, 0), lengths=lengths, batched=True)

    @property
    def soft(self) -> dict[Name, Weights]:
        """The likelihood of each variable that has one."""
        return dict(zip(self.weighed, map(Weights, self.likelihood, self.in_logs)))

    @property
    def plain_weights(self) -> list[Array]:
        """The likelihoods that are not logarithms, and so have derivatives at their zeros."""
        return [weights for weights, is_log in zip(self.likelihood, self.in_logs) if not is_log]

    def known(self) -> set[Name]:
        """The columns that are known to have no gaps.

        Returns:
            Their names. There are none if the gaps are traced.
        """
        return set() if self.gaps is None else {*self.states, *self.continuous}.difference(self.gaps)

    def _levelled(self) -> tuple["Sequences", Array]:
        """With a greatest log-likelihood of 0 at each step, which changes no posterior; and each total's offset."""
        likelihood, total = list(self.likelihood), 0
        for at, each in enumerate(self.soft.values()):
            if each.is_log:
                likelihood[at], total = each.entries - (own := each.offsets)[..., None], total + own.sum(1)
        return self.replace(likelihood=tuple(likelihood)), total

    def scaled_likelihood(self) -> tuple[dict[Name, Weights], Array]:
        """The soft evidence, with each step's plain weights divided by their greatest. Logarithms stay as they are.

        Returns:
            Those weights by variable, and ln of all that each sequence was divided by.
        """
        scaled, log_scale = self.soft, np.zeros(self.count, np.float32)
        for name, (entries, is_log) in self.soft.items():
            if not is_log:
                top = constant(entries).max(-1)
                top = top + (top == 0)
                scaled[name], log_scale = Weights(entries / top[..., None]), log_scale + log(top).sum(1)
        return scaled, log_scale


# --- What the verbs of a temporal model return.

# Gives a (sequences or 1, steps, ...) array the leading axes that the caller expects, and marks its padding.
Shaper: TypeAlias = Callable[[Array], Array]


class Inferred(NamedTuple):
    """What a model found, before it is shaped for the caller.

    log_prob: (sequences,)
    posterior: makes the `Factor`, `Gaussian` or mixture of some variables, passing each array that has
        axes of sequences and steps through the shaper. It is called only for what the caller reads.
    state: after filtering, a pytree from which the filter can go on from the last step.
    approximate: the name of the approximation, if the answer is not exact.
    in_logs: if posteriors may underflow, the same as `posterior` for discrete variables, by a pass in logarithms.
    """

    log_prob: Array
    posterior: Callable[[Names, Shaper], Any]
    state: Any = None
    approximate: str | None = None
    in_logs: Callable[[Names, Shaper], Factor] | None = None

    def made(self, names: Names, shaped: Shaper) -> Any:
        """A posterior. If it is a table, its `log_values` are true logarithms."""
        made, in_logs = self.posterior(names, shaped), self.in_logs
        if in_logs is None or not isinstance(made, Factor):
            return made
        return made.with_lazy_logs(lambda: in_logs(names, shaped).parameters)

    def through(self, change: Shaper) -> "Inferred":
        """The same with each array of a posterior changed before it is shaped."""

        def changed(make: Any) -> Any:
            return make and (lambda names, shaped: make(names, lambda array: shaped(change(array))))

        return self._replace(posterior=changed(self.posterior), in_logs=changed(self.in_logs))


def check_names(names: Names, variables: Names) -> None:
    """Refuse a name that is not a variable, of the step or of the one before, or that stands twice."""
    every = stateless(variables)
    every.numbered([name for name in names if not isinstance(name, Previous)])
    every.numbered([name.name for name in earlier(names)])


class Beliefs(Marginals):
    """Each variable's posterior at each step, as `filter`, `smooth` and `forecast` give them.

    `beliefs[name]` is a `Factor` with a leading axis of steps, or for a continuous variable a `Gaussian` or a mixture
    with a `mean` and a `var`. A list of names gives their joint posterior within a step. With `previous(name)` among
    them it is of neighbouring steps, and has one row fewer.

    Attributes:
        log_prob: ln P(observations), for each sequence.
        lengths: Each sequence's number of steps. Past it, the posteriors are NaN.
        approximate: None, or the name of the approximation.

    Example:
        >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
        >>> beliefs = hmm.smooth([0, 1, 0])
        >>> beliefs["state"].values.shape, beliefs[[pj.previous("state"), "state"]].values.shape
        ((3, 2), (2, 2, 2))
    """

    _leaves: ClassVar[tuple[str, ...]] = "_posteriors", "log_prob", "lengths"
    _static = "_names", "approximate"
    log_prob: Array
    lengths: Array
    approximate: str | None
    # Makes a posterior when it is first read. It does not pass through JAX.
    _make: Callable[[Names], Any] | None = None

    def __init__(
        self, variables: Names, make: Callable[[Names], Any] | None, approximate: str | None, **fields: Any
    ) -> None:
        self.__dict__.update(fields, _names=variables, approximate=approximate, _make=make)

    @lazy
    def _made(self) -> dict[Name, Any]:
        return {Names([name]): posterior for name, posterior in zip(self._names, self._posteriors)}

    @lazy
    def _whole(self) -> Marginals:
        return Marginals(self)

    @property
    def variables(self) -> Names:
        """The names of the variables of one step."""
        return self._names

    @property
    def posteriors(self) -> tuple[Any, ...]:
        """Each variable's posterior, in order."""
        return tuple([self[[name]] for name in self])

    continuous = property(
        lambda self: self._whole.continuous, doc="The continuous variables, entry by entry."
    )
    mean = property(lambda self: self._whole.mean, doc="The mean of each of `continuous`, on the last axis.")
    var = property(
        lambda self: self._whole.var, doc="The variance of each of `continuous`, on the last axis."
    )

    def _children(self) -> list[Any]:
        return [self.posteriors, *[getattr(self, name) for name in self._leaves[1:]]]

    def _child_names(self) -> tuple[str, ...]:
        return "posteriors", *self._leaves[1:]

    def __getitem__(self, variables: NameOrNames) -> Any:
        names = as_names(variables)
        if names not in self._made:
            check_names(names, self.variables)
            if self._make is None:
                raise EvidenceError(
                    f"the joint of {listing(names)} must be read before the result leaves jit"
                )
            self._made[names] = self._make(names)
        return self._made[names]

    def __contains__(self, name: object) -> bool:
        return name in self.variables

    def _entries(self, name: Name) -> tuple[tuple[Any, ...], Array]:
        if isinstance(own := self[[name]], Factor):
            return own.states[name], np.asarray(own.values)
        entries = [f"{entry} " for entry in own.scope] if len(own.scope) > 1 else [""]
        labels = tuple([entry + moment for moment in ("mean", "std") for entry in entries])
        mean, var = shown_moments(own)
        return labels, np.concatenate(np.broadcast_arrays(mean, var**0.5), -1)

    @property
    def _heading(self) -> str:
        how = f", by {self.approximate}" if self.approximate else ""
        return f"{type(self).__name__} about {listing(self.variables)}{how}"

    def __repr__(self) -> str:
        one = (
            has_numbers(self.log_prob)
            and not np.ndim(self.log_prob)
            and has_numbers(first := self[self._names[:1]])
        )
        return (
            f"<{self._heading}{self._lines() if one and all(map(np.ndim, jax.tree.leaves(first))) else ''}>"
        )

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """All the posteriors as one table.

        Returns:
            A DataFrame with a row for each step, under the observations' index, and a column for each
            (variable, state). A continuous variable has the "states" mean and std. One `Belief` gives a Series.
        """
        import pandas as pd

        parts = [self[[name]] for name in self]
        tables = [
            (Marginals({n: p}) if isinstance(p, Factor) else p).to_pandas() for n, p in zip(self, parts)
        ]
        return pd.concat(tables, axis=tables[0].ndim - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._rebuilt, self._taken_apart()[::-1]


@final
class Belief(Beliefs):
    """The posteriors at the latest step alone, from which `update` and `forecast` go on.

    `log_prob` is that of all the observations so far, and `lengths` counts them.

    Attributes:
        log_prob: ln P of all the observations so far.
        lengths: How many steps there have been.
        state: What the filter carries to the next step, as a pytree.
    """

    _leaves = "_posteriors", "log_prob", "lengths", "state"
    state: Any


@final
class Path(MostProbable):
    """The best states at every step, as a temporal model's `most_probable` gives them.

    `assignment` has each variable's labels over time, with None in padding and in an impossible sequence.

    Attributes:
        cases: The states as `Cases`, with an axis of steps.
        log_prob: ln P(those states | observations), for each sequence.
        lengths: Each sequence's number of steps.
    """

    _leaves = "cases", "log_prob", "lengths"
    lengths: Array

    def __init__(self, cases: Cases, log_prob: Array, lengths: Array) -> None:
        self.__dict__.update(cases=cases, log_prob=log_prob, lengths=lengths)

    def to_pandas(self) -> "pd.DataFrame":
        """The path as a table.

        Returns:
            A DataFrame with a row for each step, under the observations' index, and a column for each variable.
        """
        return self.cases.to_pandas()

    def __repr__(self) -> str:
        if not has_numbers(self) or self.cases.codes.ndim != 2:
            return super().__repr__()
        first = MostProbable(self.cases[:8], None).assignment
        lines = [f"\n  {name}: {listing(first[name])}" for name in islice(first, 10)]
        steps = f"{counted(len(self.cases), 'step')}{', which begin' * (len(self.cases) > 8)}"
        return f"<Path with log_prob {self.log_prob:.6g}, of {steps}{''.join(lines)}>"
