"""The verbs that every temporal model answers, written once over its engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any, Self, Unpack

import jax
import numpy as np

from pgmjax.analysis.steepness import Source
from pgmjax.contraction.exact import sum_in_range
from pgmjax.core.aliases import NameOrNames, Seed
from pgmjax.core.arrays import Array, is_pandas, is_traced, namespace, nan_unless
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, is_whole, listing
from pgmjax.core.labels import Domain, Label, stateless
from pgmjax.core.matrices import with_rank
from pgmjax.core.module import Module
from pgmjax.core.names import Names, as_names
from pgmjax.core.parameters import Timeline, row_index, scalar
from pgmjax.inference import engine
from pgmjax.inference.evidence import NO_STATES
from pgmjax.inference.impossible import blanked, impossible_rows, per_row
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.networks import BayesianNetwork
from pgmjax.models.temporal.arguments import TEMPORAL_TEXTS, Observed, SequenceKeywords
from pgmjax.models.temporal.batches import RaggedBatch, read_batch
from pgmjax.models.temporal.columns import as_keywords, is_likelihood, with_likelihood
from pgmjax.models.temporal.engine import InGroups, SequenceEngine, not_empty
from pgmjax.models.temporal.information import UNROLL
from pgmjax.models.temporal.reading import without_padding
from pgmjax.models.temporal.sequences import Belief, Beliefs, Inferred, Path, Sequences, check_names
from pgmjax.models.temporal.template import earlier
from pgmjax.models.temporal.timelines import (
    Arranged,
    TimeColumns,
    after_the_first,
    arranged,
    continued,
    in_step_with,
    without,
)


class TemporalModel(Module, ABC):
    """The base of `HMM`, `DBN`, `LDS`, `SwitchingLDS` and `CTBN`: an immutable model of sequences, and a pytree.

    The first observation belongs to the initial state. Every verb takes one sequence or a batch, and with a batch
    every result gains a leading axis. A Series or DataFrame is read by its index, which makes a batch if it is
    (unit, time). None or NaN is a gap, and so is -1 in a JAX array of labels.

    An impossible sequence has a `log_prob` of -inf. The other verbs raise `ImpossibleEvidence` for it; in a batch
    they warn, and mark that sequence alone.
    """

    _LEAVES_SHARDING_TO_XLA = True

    # Whether steps come at any `times=`, which may be their index.
    _CONTINUOUS_TIME = False

    @property
    @abstractmethod
    def variables(self) -> Names:
        """The names of the variables of one step."""

    @abstractmethod
    def unroll(self, n: int) -> BayesianNetwork:
        """The Bayesian network of the first `n` steps, for questions that the temporal verbs do not answer.

        Args:
            n: The number of steps.

        Returns:
            A `BayesianNetwork` with the variables `(name, 0)` to `(name, n - 1)`.
        """

    @abstractmethod
    def _read(self, observations: Any, single: bool) -> Sequences:
        """The observations, through one of the readers. With `single`, they are those of one step."""

    @abstractmethod
    def _engine(self, sequences: Sequences, belief: Belief | None = None) -> SequenceEngine:
        """What answers for these observations, which may follow on from a belief."""

    @property
    def _on_path(self) -> Names:
        """The variables of a most probable path. Gaps in any other are summed out."""
        return self.variables

    @property
    def _discrete(self) -> Domain:
        """The variables that have states."""
        states: Domain = getattr(self, "states", NO_STATES)
        return states.subset([at for at, name in enumerate(states) if name in self.variables])

    @property
    def _interface(self) -> Names:
        """The variables of the step before that a posterior may include."""
        return self.variables

    @property
    def _columns(self) -> Names:
        """The names that a column of observations may have."""
        return self.variables

    def _filtered(self, sequences: Sequences, belief: Belief | None = None) -> Inferred:
        sequences = not_empty(sequences)
        found = self._engine(sequences, belief).filter(sequences, belief)
        return (
            found
            if belief is None
            else found._replace(log_prob=sum_in_range(found.log_prob, belief.log_prob))
        )

    def _smoothed(self, sequences: Sequences) -> Inferred:
        sequences = not_empty(sequences)
        return self._engine(sequences).smooth(sequences)

    @documented(TEMPORAL_TEXTS)
    def encode(self, observations: Observed | None = None, **extras: Unpack[SequenceKeywords]) -> Sequences:
        """Read observations once, into arrays that every verb takes and that can be passed through `jit`.

        Returns:
            `Sequences`, a pytree in which all sequences are padded to the longest.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> hmm.encode([[0, None, 1], [1]])
            <Sequences: 2 x 3 steps of observation>
        """
        return self._encoded(observations, False, extras)

    @documented(TEMPORAL_TEXTS)
    def log_prob(self, observations: Observed | None = None, **extras: Unpack[SequenceKeywords]) -> Array:
        """The log-likelihood of a sequence, with all that is not observed summed out.

        Returns:
            ln P(observations), or ln of their density if some are continuous. It is a number for one sequence and
            an array for a batch, with -inf for an impossible sequence.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> np.exp(hmm.log_prob([[0, 1, 0], [0]])).round(4)
            array([0.1089, 0.62  ])
        """
        return engine.total(InGroups(self._engine), self._evidence(observations, extras), normalised=True)

    @documented(TEMPORAL_TEXTS)
    def filter(self, observations: Observed | None = None, **extras: Unpack[SequenceKeywords]) -> Beliefs:
        """The posteriors at each step, given the observations up to and including it.

        This is the forward algorithm, or for a linear Gaussian model the Kalman filter.

        Returns:
            `Beliefs`, in which each variable's posterior has an axis of steps. It also has the `log_prob`.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> hmm.filter([0, 1, 0])["state"][1].round(3)
            array([0.129, 0.804, 0.208])
        """
        batch = self._evidence(observations, extras).levelled()
        return self._beliefs(batch.inferred(self._filtered), batch)

    @documented(TEMPORAL_TEXTS)
    def smooth(self, observations: Observed | None = None, **extras: Unpack[SequenceKeywords]) -> Beliefs:
        """The posteriors at each step, given all the observations.

        This is the forward-backward algorithm, or for a linear Gaussian model the Kalman smoother.

        Returns:
            `Beliefs`, in which each variable's posterior has an axis of steps. It also has the `log_prob`.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> hmm.smooth([0, 1, 0])["state"][1].round(3)
            array([0.189, 0.74 , 0.208])
        """
        batch = self._evidence(observations, extras).levelled()
        return self._beliefs(batch.inferred(self._smoothed), batch)

    @documented(TEMPORAL_TEXTS)
    def forecast(
        self,
        observations: Observed | Belief | None = None,
        steps: int = 1,
        **extras: Unpack[SequenceKeywords],
    ) -> Beliefs:
        """The distributions at the steps that follow the observations.

        Args:
            observations: The past, as one sequence or a batch in any form that `filter` takes, or as the `Belief`
                that `update` gave. With None, the forecast starts at the first step.
            steps: How many steps to look ahead. Any `inputs=` need a row for each of those too.

        Returns:
            `Beliefs` about those steps alone.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> hmm.forecast([0, 1], steps=2)["state"][1].round(3)
            array([0.541, 0.462])
        """
        return self._forecast(observations, check_steps(steps), extras)

    def _forecast(
        self,
        observations: Any,
        steps: int,
        extras: Any,
        mend: Callable[[Inferred], Inferred] = lambda own: own,
    ) -> Beliefs:
        belief = observations if isinstance(observations, Belief) else None
        if belief is None:
            batch = self._evidence(observations, extras)
        else:
            batch = RaggedBatch.of(_matched(self.encode(None, **extras), belief))

        def ahead(past: Sequences) -> Inferred:
            found = self._filtered(past.extended(steps), belief)
            times = past.ends[:, None] + np.arange(steps)[None]

            def window(array: Array) -> Array:
                if past.lengths is None:
                    return array[:, past.steps : past.steps + steps]
                return namespace(array, times).asarray(array)[np.arange(len(array))[:, None], times]

            return found.through(window)

        batch = batch.levelled()
        found, past = batch.inferred(ahead), batch.outline
        timeline = self._beyond_the_end(past, steps, False)
        shape = Sequences.outline(np.full(past.count, steps)).replace(batched=past.batched, timeline=timeline)
        return self._beliefs(mend(found), batch._replace(outline=shape))

    @documented(TEMPORAL_TEXTS)
    def update(
        self,
        belief: Belief | None,
        observation: Observed | Label | None = None,
        **extras: Unpack[SequenceKeywords],
    ) -> Belief:
        """Filter online: take in one step's observation.

        Args:
            belief: What the last call gave, or None before the first step.
            observation: What was seen at this step: a label, a number or a vector, or for a `DBN` or `CTBN` a dict
                by variable. None is a gap. Soft evidence and the other keywords are for this one step too.

        Returns:
            The `Belief` about this step, whose `log_prob` is that of all the observations so far.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> belief = hmm.update(None, 0)
            >>> hmm.update(belief, 1)["state"].values.round(3)
            array([0.196, 0.804])
        """
        if belief is not None and (not isinstance(belief, Belief) or belief.variables != self.variables):
            raise EvidenceError(f"update takes None or this model's last update, and not {belief!r}")
        return self._advanced(belief, _matched(self._encoded(observation, True, extras), belief))

    def _advanced(self, belief: Belief | None, sequences: Sequences) -> Belief:
        batch = RaggedBatch.of(sequences).levelled()
        found = self._filtered(batch.groups[0], belief)
        impossible, log_prob = impossible_rows(found.log_prob, batch), found.log_prob
        if batch.offsets:
            log_prob = sum_in_range(log_prob, batch.offsets[0].astype(log_prob.dtype))

        def latest(array: Array) -> Array:
            array = _shaped(sequences, impossible, array)
            return array[:, -1] if sequences.batched else array[-1]

        def posterior(names: Names) -> Any:
            if earlier(names):
                raise EvidenceError("a belief is about one step: filter and smooth give neighbouring ones")
            return found.made(names, latest)

        return Belief(
            self.variables,
            posterior,
            found.approximate,
            log_prob=per_row(log_prob, batch),
            lengths=sequences.steps + (0 if belief is None else belief.lengths),
            state=found.state,
        )

    @documented(TEMPORAL_TEXTS)
    def most_probable(
        self,
        observations: Observed | None = None,
        *,
        k: int | None = None,
        **extras: Unpack[SequenceKeywords],
    ) -> Path:
        """The most probable joint states of all steps, which for a discrete model is the Viterbi path.

        Args:
            k: How many of the best paths to give, best first. It is for discrete models only.

        Returns:
            A `Path`, with each variable's labels over time as `assignment`, and ln P(path | observations) as
            `log_prob`. With `k`, `log_prob` is (..., k) and `cases.codes` is (..., k, steps, variables). Past the
            last possible path they are -inf and -1.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> hmm.most_probable([0, 1, 1]).assignment["state"].tolist()
            [0, 1, 1]
        """
        batch = self._evidence(observations, extras)
        best = engine.best_states(InGroups(self._engine), batch, self._on_path, k)
        timeline = batch.outline.timeline
        cases = engine.as_cases(best, _row_labels(timeline) if k is None else timeline)
        return Path(cases, best.log_prob, _lengths(batch.outline))

    @documented(TEMPORAL_TEXTS)
    def sample(
        self,
        n: int,
        observations: Observed | None = None,
        *,
        steps: int = 0,
        seed: Seed,
        **extras: Unpack[SequenceKeywords],
    ) -> Cases:
        """Draw whole paths exactly, from the posterior or, without observations, from the prior.

        Args:
            n: The number of paths to draw for each sequence.
            steps: How many steps to go on past the observations. Without those, it is the length of a path.

        Returns:
            `Cases` with the axes (draws, steps), after any axis of sequences.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> hmm.sample(100, [0, 1], steps=3, seed=0).codes.shape  # draws, steps, variables
            (100, 5, 2)
        """
        weighed = any(extras.get(key) is not None for key in ("likelihood", "log_likelihood"))
        if observations is None and not weighed and not check_steps(steps):
            raise EvidenceError("sample needs observations, or steps= to say how long the draws are")
        batch, steps = self._evidence(observations, extras), check_steps(steps)
        drawn = engine.drawn_states(InGroups(self._engine), batch.extended(steps), n, seed)
        past = batch.outline
        return engine.as_cases(drawn, self._beyond_the_end(past, steps, True) if steps else past.timeline)

    @documented(TEMPORAL_TEXTS)
    def plan(
        self,
        observations: Observed | None = None,
        *,
        variables: NameOrNames | None = None,
        **extras: Unpack[SequenceKeywords],
    ) -> PlanSummary:
        """What a question would cost, without answering it.

        Args:
            variables: With these, the question is `smooth(observations)[variables]`. By default it is `log_prob`.

        Returns:
            A `PlanSummary`, with `flops`, `peak_bytes`, `width` and `feasible`.
        """
        check_names(names := as_names(() if variables is None else variables), self.variables)
        self._check_interface(names)
        return InGroups(self._engine).plan(self._evidence(observations, extras), names)

    @documented(TEMPORAL_TEXTS)
    def entropy(
        self,
        observations: Observed | None = None,
        *,
        variables: NameOrNames | None = None,
        **extras: Unpack[SequenceKeywords],
    ) -> Array:
        """The entropy of the joint posterior of all steps.

        For a linear Gaussian model it is the differential entropy.

        Returns:
            The entropy in nats, as a number for each sequence.

        Example:
            >>> pj.HMM([0.5, 0.5], [[1, 0], [0, 1]], [[1], [1]]).entropy([0, 0, 0])  # ln 2: one toss decides all
            0.6931471805599453
        """
        return self._measure([self], observations, variables, extras, "entropy")

    @documented(TEMPORAL_TEXTS)
    def kl(
        self,
        other: Self,
        observations: Observed | None = None,
        *,
        variables: NameOrNames | None = None,
        **extras: Unpack[SequenceKeywords],
    ) -> Array:
        """The Kullback-Leibler divergence between two models' posteriors of all steps, given the same evidence.

        Returns:
            KL(self ‖ other) in nats, as a number for each sequence.
        """
        return self._measure([self, other], observations, variables, extras, "kl")

    @documented(TEMPORAL_TEXTS)
    def cross_entropy(
        self,
        other: Self,
        observations: Observed | None = None,
        *,
        variables: NameOrNames | None = None,
        **extras: Unpack[SequenceKeywords],
    ) -> Array:
        """The mean of -ln Q under this model's posterior of all steps, where Q is that of the `other` model.

        Returns:
            `entropy` plus `kl`, in nats, as a number for each sequence.
        """
        return self._measure([self, other], observations, variables, extras, "cross_entropy")

    def _measure(
        self,
        models: list[Self],
        observations: Any,
        variables: Any,
        extras: Mapping[str, Any],
        measure: str,
    ) -> Array:
        """The sum of a `measure` over the matching steps of some models' posteriors."""
        names = self._on_path if variables is None else as_names(variables)
        stateless(self.variables).numbered(names)
        for other in models[1:]:
            alike = isinstance(other, TemporalModel) and {*other.variables} == {*self.variables}
            if not alike or dict(other._discrete) != dict(self._discrete):
                raise ModelError(
                    f"{self!r} is compared with a model of the same variables and states, not {other!r}"
                )
        batch, totals, sums = self._evidence(observations, extras).levelled(), [], []

        def mass(models: list[Self], group: Sequences) -> Array:
            steps = zip(*[model._engine(group).chain_rule(group, names).steps for model in models])
            # A cross-entropy is linear in the first posterior, so only the second's impossible states are steep.
            return sum(each[0].mass(each[-1] if measure == "cross_entropy" else each[0]) for each in steps)

        for group in map(not_empty, batch.groups):
            rules = [model._engine(group).chain_rule(group, names) for model in models]
            if len({tuple([step.scope for step in rule.steps]) for rule in rules}) > 1:
                raise ModelError(f"the two models differ in their arrows or their sizes. {UNROLL}")
            totals.append(total := sum(rule.log_prob for rule in rules))
            parts = [getattr(own, measure)(*others) for own, *others in zip(*[rule.steps for rule in rules])]
            if len(rules) > 1 and is_traced(rules[1].margins):
                parts += [own.opened(other) for own, other in zip(rules[0].steps, rules[1].steps)]
            found = sum(parts, namespace(total).zeros_like(total))
            steep = is_traced(group.plain_weights, [rule.margins for rule in rules])
            sums.append(Source(lambda *inputs: inputs, models, group, may_be_zero=steep).steep(found, mass))
        impossible = impossible_rows(batch.per_sequence(totals), batch)
        return per_row(blanked(batch.per_sequence(sums), impossible), batch)

    def _check_interface(self, names: Names) -> None:
        for name in earlier(names):
            if name.name not in (interface := self._interface):
                raise EvidenceError(
                    f"{self!r} has no posterior of {name}: of the step before, it keeps "
                    f"{listing(interface) or 'nothing'}"
                )

    def _beyond_the_end(self, past: Sequences, steps: int, whole: bool) -> Timeline | None:
        """The labels of some further steps, after those of the past if it is to be `whole`."""
        if (timeline := past.timeline) is None:
            return None
        if timeline.units is not None:
            if whole:
                return None
            # The sequences may end at different times, so their further steps are only numbered.
            numbers = row_index((steps,), None)[np.tile(np.arange(steps), past.count)]
            return Timeline(numbers, np.full(past.count, steps), timeline.units)
        if self._CONTINUOUS_TIME or (times := continued(timeline, steps)) is None:
            return None
        times = timeline.times.append(times) if whole else times
        return Timeline(times, np.array([len(times)]))

    def _batch(self, observations: Any, extras: Mapping[str, Any], read: Any = None) -> RaggedBatch:
        """The same as `_evidence`, for a fit or whatever else takes no likelihood."""
        batch = self._evidence(observations, extras, read)
        if batch.groups[0].weighed:
            raise EvidenceError(
                "a likelihood is for the verbs that infer, and here only observations will do"
            )
        return batch

    def _evidence(self, observations: Any, extras: Mapping[str, Any], read: Any = None) -> RaggedBatch:
        """The observations in groups of like length. A fit may `read` more than the verbs do."""
        if isinstance(observations, RaggedBatch):
            return observations
        if isinstance(observations, Sequences):
            return RaggedBatch.of(self.encode(observations, **extras))
        found = self._arranged(observations, False, extras)
        read = partial(read or self._checked_read, single=False)
        batch = read_batch(read, found.observations, found.extras)
        outline = _dated(batch.outline, found.timeline)
        return RaggedBatch.of(outline) if len(batch.groups) == 1 else batch._replace(outline=outline)

    def _checked_read(self, observations: Any, single: bool, **extras: Any) -> Sequences:
        if not extras:
            return self._read(observations, single)
        soft = {key: extras.pop(key) for key in list(extras) if is_likelihood(key)}
        if (lengths := None if single else extras.pop("lengths", None)) is not None:
            observations = without_padding(observations, lengths)
        try:
            signature(self._read).bind(observations, single, **extras)
        except TypeError:
            raise EvidenceError(f"{self!r} takes no {listing(extras)}=") from None
        sequences = self._read(observations, single, **extras)
        return with_likelihood(sequences, soft, self._discrete, single, lengths)

    def _encoded(self, observations: Any, single: bool, extras: Mapping[str, Any]) -> Sequences:
        if not extras and (type(observations) is np.ndarray or isinstance(observations, jax.Array)):
            return self._read(observations, single)
        if not isinstance(observations, Sequences):
            found = self._arranged(observations, single, extras)
            return _dated(self._checked_read(found.observations, single, **found.extras), found.timeline)
        soft = as_keywords(extras, self.variables, self._discrete)
        if others := [key for key in soft if not is_likelihood(key)]:
            raise EvidenceError(
                f"these observations are already encoded, so give {listing(others)}= to encode"
            )
        if single and observations.steps != 1:
            raise EvidenceError(f"update takes one step, not {observations.steps}")
        if any(self._discrete.get(name) != labels for name, labels in observations.weighed.items()):
            raise EvidenceError(f"{observations!r} was encoded by another model")
        if not soft:
            return observations
        if not single:
            soft = {key: in_step_with(given, observations.timeline, key) for key, given in soft.items()}
        return with_likelihood(observations, soft, self._discrete, single)

    def _arranged(self, observations: Any, single: bool, extras: Mapping[str, Any]) -> Arranged:
        extras = as_keywords(extras, self.variables, self._discrete) if extras else dict[str, Any]()
        unit, time, ignored = extras.pop("unit", None), extras.pop("time", None), extras.pop("ignore", ())
        if ignored := as_names(ignored):
            row = single and is_pandas(observations, "Series")
            observations = (
                observations.drop(list(ignored), errors="ignore") if row else without(observations, ignored)
            )
        if single:
            return Arranged(observations, extras)
        return arranged(observations, extras, TimeColumns(unit, time, self._columns, self._CONTINUOUS_TIME))

    def _beliefs(self, found: Inferred, batch: RaggedBatch) -> Beliefs:
        sequences, impossible = batch.outline, impossible_rows(found.log_prob, batch)

        def posterior(names: Names) -> Any:
            self._check_interface(names)
            # The first step has none before it.
            skipped, timeline = int(bool(earlier(names))), sequences.timeline
            steps = (*[slice(None)] * sequences.batched, slice(skipped, None))
            made = found.made(names, lambda array: _shaped(sequences, impossible, array)[steps])
            if timeline:
                index = _row_labels(after_the_first(timeline) if skipped else timeline)
                # It has only just been made, so nothing else has seen it without its index.
                for part in made, getattr(made, "weights", made):
                    part.__dict__["index"] = index
            return made

        return Beliefs(
            self.variables,
            posterior,
            found.approximate,
            log_prob=per_row(batch.with_offsets(found.log_prob), batch),
            lengths=_lengths(sequences),
        )


def check_steps(steps: Any, name: str = "steps", least: int = 0) -> int:
    """A number of steps."""
    if not is_whole(steps, least):
        raise EvidenceError(f"{name} must be a whole number, at least {least}, not {steps!r}")
    return int(steps)


def _dated(sequences: Sequences, timeline: Timeline | None) -> Sequences:
    """The sequences with the labels of their steps, unless what had an index was not their steps."""
    if timeline is None or (timeline.units is not None) != sequences.batched:
        return sequences
    return (
        sequences.replace(timeline=timeline)
        if np.array_equal(timeline.lengths, sequences.ends)
        else sequences
    )


def _row_labels(timeline: Timeline | None) -> Any:
    """The index of a result that has a row for each step."""
    return timeline.times if timeline and timeline.units is None else timeline


def _matched(sequences: Sequences, belief: Belief | None) -> Sequences:
    """One sequence repeated for each of a batch of beliefs."""
    if belief is None or (shape := np.shape(belief.log_prob)) == (sequences.count,) * sequences.batched:
        return sequences
    if sequences.batched:
        held = f"{shape[0]} sequences" if shape else "one sequence"
        raise EvidenceError(
            f"the belief is about {held}, but the observations are a batch of {sequences.count}"
        )
    return sequences.repeated(shape[0])


def _lengths(sequences: Sequences) -> Array:
    return sequences.ends if sequences.batched else scalar(sequences.ends[0])


def _shaped(sequences: Sequences, impossible: Array | None, array: Array) -> Array:
    """A (sequences, steps, ...) array, with NaN in its padding and in impossible sequences."""
    array = array[:, : sequences.steps]
    if sequences.lengths is not None or impossible is not None:
        valid = sequences.live if impossible is None else sequences.live & ~impossible[:, None]
        array = nan_unless(with_rank(valid.T, array.ndim).T, array)
    return array if sequences.batched else array[0]
