"""What an engine for sequences finds, and the engine that answers for a batch a group at a time."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, final

import numpy as np

from pgmjax.contraction.kernels.decoding import only_best
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, is_traced, namespace, stream
from pgmjax.core.labels import GAP, Domain
from pgmjax.core.matrices import with_rank
from pgmjax.core.names import Names
from pgmjax.factors.families.functions import not_reparameterised
from pgmjax.inference.engine import BaseEngine, StateArrays
from pgmjax.inference.evidence import NO_STATES
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.temporal.batches import RaggedBatch
from pgmjax.models.temporal.information import ChainRule
from pgmjax.models.temporal.sequences import Belief, Inferred, Sequences


class SequenceEngine(BaseEngine[Sequences, Names]):
    """It always sees a batch, of at least one step, whose log-likelihoods are levelled.

    What it gives for padding does not matter. Paths have an axis of steps after that of their variables.
    """

    @abstractmethod
    def filter(self, sequences: Sequences, belief: Belief | None) -> Inferred:
        """Filter from the start, or go on from a belief's `state`. The `log_prob` is of these steps alone."""

    @abstractmethod
    def smooth(self, sequences: Sequences) -> Inferred:
        """The posteriors given all the observations."""

    @abstractmethod
    def chain_rule(self, sequences: Sequences, asked: Names) -> ChainRule:
        """The joint posterior of some variables at all steps, as conditionals whose entropies add up."""


def path_arrays(
    log_total: Array,
    log_prob: Array = None,
    *,
    discrete: tuple[Domain, Array] | None = None,
    continuous: tuple[Names, Array] = (Names(), None),
) -> StateArrays:
    """Paths, from variables of either kind and their (sequences, any draws, steps, variables) states."""
    names, values = continuous
    states, codes = discrete or (NO_STATES, np.zeros((*values.shape[:-1], 0), np.int32))
    values = None if values is None else values.T
    return StateArrays(log_total, codes.T, values, log_prob, padded=True, columns=(states, names))


def after_choices(values: Array, sequences: Sequences, discrete: Any, continuous: Any) -> Array:
    """Continuous draws that follow discrete ones, and so have no derivative by whatever decides those.

    That is the `discrete` parameters and any likelihood. Once a value is observed, it is the `continuous` ones too.
    """
    seen = sequences.values
    measured = seen.size and (is_traced(seen) or (seen == seen).any())
    return not_reparameterised(
        values, (discrete, sequences.likelihood, (continuous, seen) if measured else None)
    )


@final
class InGroups(BaseEngine[RaggedBatch, Names]):
    """Asks the engine of each group of a batch, joins the answers, and puts gaps in their padding."""

    def __init__(self, engine_for: Callable[[Sequences], SequenceEngine]) -> None:
        self.engine_for = engine_for

    def _each(self, batch: RaggedBatch) -> list[tuple[SequenceEngine, Sequences]]:
        return [(self.engine_for(group), group) for group in map(not_empty, batch.groups)]

    def log_prob(self, batch: RaggedBatch) -> Array:
        batch = batch.levelled()
        return batch.with_offsets(
            batch.per_sequence([engine.log_prob(own) for engine, own in self._each(batch)])
        )

    def best(self, batch: RaggedBatch, asked: Names) -> StateArrays:
        return _best(batch, [engine.best(group, asked) for engine, group in self._each(batch)], 0)

    def k_best(self, batch: RaggedBatch, asked: Names, k: int) -> StateArrays:
        entries = 4 * k * batch.outline.count * (batch.outline.steps * len(asked) + 1)
        check_result_fits(entries, advice="Ask for a smaller k.")
        parts = [engine.k_best(group, asked, k) for engine, group in self._each(batch)]
        return _best(batch, parts, only_best(k, 1, parts[0].log_prob.dtype))

    def draw(self, batch: RaggedBatch, draws: int, seed: Any) -> StateArrays:
        each = self._each(batch)
        seeds = [seed] if len(each) == 1 else [stream(seed, at) for at in range(len(each))]
        return _joined(batch, [engine.draw(group, draws, own) for (engine, group), own in zip(each, seeds)])

    def plan(self, batch: RaggedBatch, asked: Names) -> PlanSummary:
        plans = [engine.plan(group, asked) for engine, group in self._each(batch)]
        return PlanSummary.of(plans, max(plan.components or 0 for plan in plans) or None)


def not_empty(sequences: Sequences) -> Sequences:
    """The sequences, with one step of padding if they have no other."""
    return sequences if sequences.steps else sequences.extended(1).replace(lengths=sequences.ends)


def _best(batch: RaggedBatch, parts: list[StateArrays], of_no_steps: Array) -> StateArrays:
    """The groups' best paths. A sequence of no steps has one path, and this `log_prob`."""
    found = _joined(batch, parts)
    if (outline := batch.outline).lengths is None and outline.steps:
        return found
    xp, has_steps = namespace(found.log_prob, outline.ends), with_rank(outline.ends > 0, found.log_prob.ndim)
    return found._replace(log_prob=xp.where(has_steps, found.log_prob, of_no_steps))


def _joined(batch: RaggedBatch, parts: list[StateArrays]) -> StateArrays:
    outline = batch.outline

    def paths(arrays: tuple[Array, ...], gap: float) -> Array:
        if arrays[0] is None:
            return None
        whole = arrays[0] if len(arrays) == 1 else batch.per_step([a.T for a in arrays], arrays[0].ndim - 2).T
        whole = whole[:, : outline.steps]
        if outline.lengths is None:
            return whole
        live = outline.live.T[(None, slice(None), *[None] * (whole.ndim - 3))]
        return namespace(live, whole).where(live, whole, gap)

    totals, codes, values, log_probs, *_ = zip(*parts)
    return parts[0]._replace(
        log_total=batch.per_sequence(list(totals)),
        codes=paths(codes, GAP),
        values=paths(values, np.nan),
        log_prob=None if log_probs[0] is None else batch.per_sequence(list(log_probs)),
    )
