"""Continuous-time Bayesian networks, and the fitting of their rates."""

from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any, Unpack, final

import networkx as nx
import numpy as np

from pgmjax.core.aliases import Frozen, NameOrNames, Seed, StateLabels, TableLike
from pgmjax.core.arrays import Array, check_draws, is_traced, namespace, stream
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ImpossibleEvidence, ModelError, listing, suggestion
from pgmjax.core.labels import Domain
from pgmjax.core.names import Names, as_names
from pgmjax.core.parameters import scalar
from pgmjax.factors.cpd import CPD
from pgmjax.factors.tables.checks import check_tables_fit, declared_by
from pgmjax.factors.tables.factor import Factor, axes_of
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.graph.graphs import new_graph
from pgmjax.learning.em import rows_in
from pgmjax.learning.gradient import Leaves, Objective, climb, differentiable, summed
from pgmjax.learning.settings import (
    EM_SETTINGS,
    Fit,
    Settings,
    check_concrete,
    leaf_masks,
    row_weights,
    with_settings,
)
from pgmjax.learning.undirected import weighed
from pgmjax.models.model import listed
from pgmjax.models.networks import BayesianNetwork
from pgmjax.models.temporal.arguments import (
    TEMPORAL_FIT_TEXTS,
    TEMPORAL_TEXTS,
    Observed,
    SequenceFitKeywords,
    SequenceKeywords,
)
from pgmjax.models.temporal.base import TemporalModel, check_steps
from pgmjax.models.temporal.batches import RaggedBatch
from pgmjax.models.temporal.rates import (
    ConditionalRates,
    Trajectories,
    balanced,
    counted,
    joint_rates,
    joint_states,
    log_density,
    simulated,
    stationary,
    stays_of,
)
from pgmjax.models.temporal.reading import check_times, durations_of, read_columns, with_times
from pgmjax.models.temporal.sequences import Belief, Beliefs, Sequences
from pgmjax.models.temporal.timed_chain import TimedChain

_SETTINGS = (*EM_SETTINGS, "optimizer")

# --- Fitting the rates of a continuous-time network. A rate of zero is structural, and stays.

# Past this many jumps between observations, or below this many in all, the likelihood hardly depends on a rate.
_MANY, _FEW = 3.0, 1e-2


def by_counting(model: "CTBN", batch: RaggedBatch, weights: Any, frozen: Any) -> "Fit[CTBN]":
    """The exact maximum. A row in whose state no time was spent is left as it was."""
    check_concrete(model, batch.groups)
    sequences = batch.outline
    states, weights = model.states, row_weights(weights, sequences.count, "sequence", sequences.units)
    before = _possible(model.trajectory_log_prob(batch), weights)
    stays = [(stays_of(group, states)[1], weights[own]) for group, own in zip(batch.groups, batch.numbers)]
    held, fitted, unseen = _masks(model, frozen), [], []
    for each, mask in zip(model.rates, held):
        moves, times = (np.sum(parts, 0) for parts in zip(*[counted(each, states, *own) for own in stays]))
        empty = times[..., None] == 0
        fitted.append(np.where(empty | mask, each.jumps, moves / (times[..., None] + empty)))
        for row in np.argwhere((times == 0) & ~mask.all(-1)):
            unseen.append((each.child, tuple(states[name][code] for name, code in zip(each.scope, row))))
    history, model = np.array([before]), _with_jumps(model, fitted, held)
    after = _possible(model.trajectory_log_prob(batch), weights)
    return Fit(model, history, True, sequences.count, history, tuple(unseen), after)


def by_gradient(
    model: "CTBN", batch: RaggedBatch, hidden: Any, weights: Any, frozen: Any, settings: Settings
) -> "Fit[CTBN]":
    """A local maximum of the likelihood of observations at some times."""
    check_concrete(model, batch.groups)
    sequences = batch.outline
    states, weights = model.states, row_weights(weights, sequences.count, "sequence", sequences.units)
    held, hidden = _masks(model, frozen), states.subset(states.numbered(as_names(hidden)))
    if missing := [name for name in states if name not in batch.groups[0].states and name not in hidden]:
        raise EvidenceError(
            f"the data have no column for {listing(missing)}. If that is meant, list it in hidden=."
        )
    seen = [name for name in states if name not in hidden]
    batch = batch._replace(groups=[group.only(seen) for group in batch.groups])
    _possible(model.log_prob(batch), weights)

    def log_likelihood(jumps: list[Array], data: tuple[Sequences, Array]) -> Array:
        jumps = [namespace(new).where(old > 0, new, 0) for old, new in zip(start, jumps)]
        return weighed(_with_jumps(model, jumps, held)._engine().log_prob(data[0], by_zeros=False), data[1])

    def of_group(data: tuple[Sequences, Array]) -> Objective:
        # Times that are constants of the compiled code let equal intervals share one exponential.
        whole, count = differentiable(lambda jumps, _: log_likelihood(jumps, data))(None), len(data[1])

        def objective(jumps: list[Array], rows: Array | None) -> tuple[Any, Any]:
            return (whole if rows is None else of_some(rows_in(data, rows, count)))(jumps, None)

        return objective

    start, of_some = [each.jumps for each in model.rates], differentiable(log_likelihood)
    parts = [(own, of_group((group, weights[own]))) for group, own in zip(batch.groups, batch.numbers)]
    spans = [durations_of(group, None) for group in batch.groups]
    durations = np.concatenate(spans, axis=None)

    def second_start(fitted: list[Array]) -> list[Array] | None:
        rates = np.concatenate([each[(each > 0) & ~mask] for each, mask in zip(fitted, held)])
        if not durations.any():
            return None
        usual = np.median(durations[durations > 0])
        whole = sum(own.sum() * group.count / len(own) for own, group in zip(spans, batch.groups))
        if ((rates * usual < _MANY) & (rates * whole > _FEW)).all():
            return None
        return [np.where(mask, each, _in_unit(each, usual)) for each, mask in zip(start, held)]

    leaves = Leaves(start, ["weights"] * len(start), held, partial(_with_jumps, model, held=held))
    return climb(
        summed(parts), leaves, settings, weights * sequences.ends, sequences.count, False, second_start
    )


def _masks(model: "CTBN", frozen: Any) -> list[Array]:
    """Which of each variable's rates stay."""
    axes = {each.child: axes_of([*each.scope, each.child], model.states) for each in model.rates}
    return leaf_masks(frozen, list(axes), [each.jumps for each in model.rates], "a variable", axes)


def _in_unit(jumps: Array, interval: float) -> Array:
    """Rates in the same order, at which a jump comes every few intervals."""
    if not (free := jumps > 0).any():
        return jumps
    logs = np.log(np.where(free, jumps, 1))
    return free * np.exp(np.tanh(logs - logs[free].mean())) / (2 * jumps.shape[-1] * interval)


def _possible(log_probs: Array, weights: Array) -> float:
    """The weighted log-likelihood, which must be finite."""
    log_probs = np.where(weights > 0, log_probs, 0)
    if len(impossible := np.flatnonzero(log_probs == -np.inf)):
        raise ImpossibleEvidence(
            f"sequence {listing(impossible)} cannot happen under any values of the rates that are not zero"
        )
    return float(log_probs @ weights)


def _with_jumps(model: "CTBN", jumps: list[Array], held: list[Array]) -> "CTBN":
    rates = [
        each if mask.all() else ConditionalRates(each.child, each.parents, balanced(new))
        for each, new, mask in zip(model.rates, jumps, held)
    ]
    return type(model)(model.initial, rates)


# --- Continuous-time Bayesian networks.


@final
@documented(TEMPORAL_TEXTS)
class CTBN(TemporalModel):
    """A continuous-time Bayesian network: discrete variables that jump at any time, at rates set by their parents.

    Every verb takes `times=`, with a number for each row of the observations, unless those are indexed by time.
    Observations say nothing of the jumps between them. Inference on them is exact, and its time is cubic in the
    number of joint states.

    Args:
        initial: The distribution at the first time, as a `BayesianNetwork` or a list of its CPDs.
        rates: One `ConditionalRates` for each variable. Their parents may form cycles.

    Example:
        >>> ctbn = pj.CTBN([pj.TableCPD("X", [], [1, 0])], [pj.ConditionalRates("X", [], [[-2, 2], [1, -1]])])
        >>> ctbn.forecast(times=[0, 0.5])["X"][1].round(4)
        array([0.    , 0.5179])
    """

    _leaves, _static = ("initial", "rates"), ("states",)
    _CONTINUOUS_TIME = True
    initial: BayesianNetwork
    states: Domain
    # In the order of the variables.
    rates: tuple[ConditionalRates, ...]

    def __init__(
        self,
        initial: Iterable[CPD] | BayesianNetwork,
        rates: Iterable[ConditionalRates],
        states: StateLabels | None = None,
    ) -> None:
        given = listed(rates, (ConditionalRates,), "CTBN's rates")
        if not isinstance(initial, BayesianNetwork):
            initial = listed(initial, BayesianNetwork._KINDS, "BayesianNetwork")
            if any(each.tags for each in given):
                named = declared_by([*initial, *given])
                states = {c.child: named[c.child] for c in initial if c.child in named} | dict(states or {})
            initial = BayesianNetwork(initial, states)
        elif states is not None:
            initial = BayesianNetwork(initial.cpds.values(), states)
        domain = initial.states
        for each in given:
            for name, size in zip(each.scope, each.sizes):
                if name not in domain:
                    raise ModelError(
                        f"the rates of {each.child} name {name!r}, which is no discrete variable of initial "
                        f"({listing(domain)}).{suggestion(name, domain)}"
                    )
                if size != len(domain[name]):
                    raise ModelError(
                        f"{name} has {len(domain[name])} states, but its axis in the rates of {each.child} has {size}"
                    )
        given = [each.arranged([domain[name] for name in each.scope]) for each in given]
        own = {name: [each for each in given if each.child == name] for name in initial.variables}
        for name, found in own.items():
            if len(found) != 1:
                raise ModelError(f"each variable needs one ConditionalRates, but {name} has {len(found)}")
        self.__dict__.update(initial=initial, rates=tuple([own[name][0] for name in domain]), states=domain)

    @property
    def variables(self) -> Names:
        """The names of the variables."""
        return self.states.names

    @property
    def graph(self) -> nx.DiGraph:
        """An edge to each variable from those on which its rates depend."""
        arcs = ((parent, each.child) for each in self.rates for parent in each.parents)
        return new_graph(self.variables, arcs, directed=True)

    def __repr__(self) -> str:
        return f"<CTBN of {listing(self.variables)}>"

    def rate_matrix(self) -> Array:
        """The rate matrix of all the variables together.

        Returns:
            A square array over the joint states. They are in the order of `itertools.product` over `states`, so
            the last variable changes fastest.
        """
        return joint_rates(self.rates, self.states)

    def stationary_distribution(self) -> Factor:
        """The joint distribution that time leaves unchanged.

        Returns:
            A `Factor` on all the variables.

        Raises:
            ModelError: If there are several.
        """
        rates = self.rate_matrix()
        labels = [tuple(s[at] for s, at in zip(self.states.labels, row)) for row in joint_states(self.states)]
        return Factor.of(
            self.variables, stationary(rates, tuple(labels)).reshape(self.states.sizes), self.states.labels
        )

    @documented(TEMPORAL_TEXTS)
    def forecast(
        self,
        observations: Observed | Belief | None = None,
        steps: int | None = None,
        **extras: Unpack[SequenceKeywords],
    ) -> Beliefs:
        """The distributions at the `times=` that follow those of the observations.

        Args:
            observations: The past, in any form that `filter` takes. Or the `Belief` that `update` gave, or None,
                and then all the `times=` are ahead.
            steps: The number of times that are ahead. It follows from `times=`, so it can be left out.

        Returns:
            `Beliefs` about those times alone.
        """
        return super().forecast(
            observations, self._beyond(observations, extras) if steps is None else steps, **extras
        )

    @documented(TEMPORAL_TEXTS)
    def sample(
        self,
        n: int,
        observations: Observed | None = None,
        *,
        steps: int | None = None,
        seed: Seed,
        **extras: Unpack[SequenceKeywords],
    ) -> Cases:
        """Draw the states at the `times=` exactly. Those may go on past the times of the observations.

        Args:
            n: The number of paths to draw for each sequence.
            steps: The number of times past the observations. It follows from `times=`, so it can be left out.

        Returns:
            `Cases` with the axes (draws, times), after any axis of sequences.
        """
        steps = self._beyond(observations, extras) if steps is None else steps
        return super().sample(n, observations, steps=steps, seed=seed, **extras)

    def unroll(self, n: int, *, times: Observed | None = None) -> BayesianNetwork:
        """The Bayesian network of the states at some times. Over any interval, each variable may bear on every other.

        Args:
            n: The number of times.
            times: The times of one sequence, in order.

        Returns:
            A `BayesianNetwork` with the variables `(name, 0)` to `(name, n - 1)`.
        """
        sequences = self.encode(None, times=times).extended(check_steps(n, "n", 1))
        if sequences.batched:
            raise EvidenceError("unroll takes the times of one sequence")
        first = self._engine().initial_logs(joint_states(self.states))
        check_tables_fit(
            "the unrolled network", 4 * n * len(first) ** 2, self.states, "Use the model's own verbs."
        )
        cpds = []
        moves = self._engine().transitions(durations_of(sequences, None)[0, 1:])
        for t, table in enumerate([namespace(first).exp(first), *moves.matrices]):
            scope = [(name, step) for step in range(max(t - 1, 0), t + 1) for name in self.variables]
            xp, table = namespace(table), table.reshape(self.states.sizes * min(t + 1, 2))
            for _ in self.variables:
                rest = table.sum(-1, keepdims=True)
                rows = xp.where(rest == 0, 1 / table.shape[-1], table / xp.where(rest == 0, 1, rest))
                cpds.append(TableCPD(scope[-1], scope[:-1], rows))
                table, scope = rest[..., 0], scope[:-1]
        return BayesianNetwork(
            cpds, {(name, t): self.states[name] for t in range(n) for name in self.variables}
        )

    @documented(TEMPORAL_TEXTS)
    def sample_trajectories(self, n: int, duration: float, *, seed: Seed) -> Trajectories:
        """Draw whole trajectories from the prior exactly, with every jump. This cannot be traced.

        Args:
            n: The number of trajectories.
            duration: The time at which they end. They start at 0.

        Returns:
            `Trajectories`, with `cases`, `times` and `lengths`. `to_pandas(i)` gives one of them as a table.

        Example:
            >>> ctbn = pj.CTBN([pj.TableCPD("X", [], [1, 0])], [pj.ConditionalRates("X", [], [[-2, 2], [1, -1]])])
            >>> ctbn.sample_trajectories(20, duration=5, seed=0)
            <Trajectories: 20 of X>
        """
        if is_traced(self, duration, seed):
            raise EvidenceError(
                "the number of jumps is not known beforehand, so this cannot be traced: use sample"
            )
        if not (isinstance(duration, Real) and 0 <= float(duration) < np.inf):
            raise EvidenceError(f"duration must be a finite number of 0 or more, not {duration!r}")
        first = self.initial.sample(check_draws(n), seed=stream(seed, 0))
        return simulated(self.rates, first, duration, np.random.default_rng(stream(seed, 1)))

    @documented(TEMPORAL_FIT_TEXTS)
    def trajectory_log_prob(
        self,
        trajectory: Observed | Trajectories,
        *,
        given_start: bool = False,
        **extras: Unpack[SequenceKeywords],
    ) -> Array:
        """The log-density of a whole trajectory, in which every jump was seen.

        Args:
            trajectory: Every variable's label at the start, after each jump and at the end, as a DataFrame or a dict
                of columns, with `times=`. Many are a list of those, or `Trajectories`.
            given_start: Whether to leave out the probability of the first state.

        Returns:
            A number for each trajectory. It is -inf if two variables jump at once.

        Example:
            >>> ctbn = pj.CTBN([pj.TableCPD("X", [], [1, 0])], [pj.ConditionalRates("X", [], [[-2, 2], [1, -1]])])
            >>> round(ctbn.trajectory_log_prob({"X": [0, 1, 1]}, times=[0, 0.3, 1]), 3)  # ln 2 - 2 * 0.3 - 1 * 0.7
            -0.607
        """
        batch, parts = self._batch(trajectory, extras), []
        for sequences in batch.groups:
            check_times(sequences)
            first, stays = stays_of(sequences, self.states)
            found = log_density(self.rates, self.states, stays)
            parts.append(found if given_start else found + self._engine().initial_logs(first))
        return batch.per_sequence(parts) if batch.outline.batched else scalar(parts[0][0])

    @documented(TEMPORAL_FIT_TEXTS)
    @with_settings(_SETTINGS)
    def fit(
        self,
        observations: Observed,
        *,
        hidden: NameOrNames = (),
        weights: TableLike | None = None,
        frozen: Frozen = (),
        **extras: Unpack[SequenceFitKeywords],
    ) -> "Fit[CTBN]":
        """Fit the rates to observations at some `times=`, by L-BFGS from their own values.

        A rate of zero stays zero, and `initial` is kept.

        Args:
            frozen: The variables whose rates stay, or a dict with a mask of each one's rates.
            restarts: How many seeded starts follow the model's own. The best run wins.

        Returns:
            A `Fit`, whose `model` is a new CTBN.
        """
        keywords: dict[str, Any] = dict(extras)
        settings = Settings.taken_from(keywords, _SETTINGS)
        return by_gradient(self, self._batch(observations, keywords), hidden, weights, frozen, settings)

    @documented(TEMPORAL_FIT_TEXTS)
    def fit_trajectories(
        self,
        data: Observed | Trajectories,
        *,
        weights: TableLike | None = None,
        frozen: Frozen = (),
        **extras: Unpack[SequenceKeywords],
    ) -> "Fit[CTBN]":
        """Fit the rates to whole trajectories: each is its number of jumps over the time spent waiting for it.

        A rate of zero stays zero, and `initial` is kept.

        Args:
            data: One trajectory or many, in any form that `trajectory_log_prob` takes.
            weights: How many times each trajectory counts.
            frozen: The variables whose rates stay, or a dict with a mask of each one's rates.

        Returns:
            A `Fit`, whose `model` is a new CTBN. Its `unseen` lists the states in which no time was spent.

        Example:
            >>> ctbn = pj.CTBN([pj.TableCPD("X", [], [1, 0])], [pj.ConditionalRates("X", [], [[-1, 1], [1, -1]])])
            >>> ctbn.fit_trajectories({"X": [0, 1, 0, 0]}, times=[0, 1, 1.5, 4.5]).model.rate_matrix()
            array([[-0.25,  0.25],
                   [ 2.  , -2.  ]])
        """
        return by_counting(self, self._batch(data, extras), weights, frozen)

    def _engine(self, sequences: Sequences | None = None, belief: Belief | None = None) -> TimedChain:
        return TimedChain(self.initial, self.rates, self.states)

    def _read(self, observations: Any, single: bool, times: Any = None, gaps: Any = ()) -> Sequences:
        if isinstance(observations, Trajectories):
            cases, times, lengths = observations
            times = namespace(times).where(times == times, times, namespace(times).nanmax(times, initial=0))
            return with_times(
                read_columns(cases, self.states, Names()).replace(lengths=lengths), times, False
            )
        sequences = read_columns(observations, self.states, Names(), single=single, gaps=gaps)
        return with_times(sequences, times, single)

    def _beyond(self, observations: Any, extras: Mapping[str, Any]) -> int:
        """How many more times there are than observations."""
        sequences = self._evidence(
            None if isinstance(observations, Beliefs) else observations, extras
        ).groups[0]
        return max(0, int(sequences.extras["times"].shape[1]) - sequences.steps)
