"""A chain of variables with the same states, or a padded batch of them, answered by scans."""

from typing import Any, final

import numpy as np

from pgmjax.analysis import chain_information
from pgmjax.analysis.information import Signed
from pgmjax.core.aliases import (
    ArrayLike,
    Labels,
    TableLike,
)
from pgmjax.core.arrays import Array, are_plain, check_entries, checked_lengths, is_traced
from pgmjax.core.boundary import guarded
from pgmjax.core.errors import EvidenceError, ModelError, counted
from pgmjax.core.labels import States, checked_states, preferred, settled
from pgmjax.core.names import Names
from pgmjax.core.parameters import Axis, Found, read, real_array
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.inference.chain_verbs import ChainScan, Scores
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.product import Product
from pgmjax.models.networks import MarkovNetwork
from pgmjax.models.undirected import Lowered, numbered_variables, shared_labels


@guarded
def chain(
    log_unary: TableLike,
    log_pairwise: TableLike,
    *,
    lengths: ArrayLike | None = None,
    states: Labels | None = None,
) -> "Chain":
    """A chain of variables 0..T-1 with the same k states, or a padded batch of such chains.

    A joint state y has the log-weight `Σ log_unary[t, y[t]] + Σ log_pairwise[y[t], y[t + 1]]`. The verbs run as
    scans, so compiled code does not grow with T: `marginals` is forward-backward, and `most_probable` is Viterbi.

    Args:
        log_unary: The score of each state at each position: (T, k), or (chains, T, k) for a batch.
        log_pairwise: The score of each pair of consecutive states: (k, k), (T - 1, k, k) or
            (chains, T - 1 or 1, k, k). Any score may be `-inf`.
        lengths: How many positions each chain has. Whatever lies past them is ignored.
        states: The k labels. By default, 0 to k - 1.

    Returns:
        A model with every verb. For a batch, each result has a leading axis of chains.

    Example:
        >>> pj.chain([[0, 1], [0, 0], [3, 0]], [[2, 0], [0, 2]]).most_probable().assignment
        {0: 0, 1: 0, 2: 0}
    """
    log_unary, (log_pairwise,), states = scores_by_label(log_unary, [log_pairwise], states)
    scores = _checked(log_unary, log_pairwise, lengths)
    length, size = scores.unary.shape[-2:]
    variables = numbered_variables(length, shared_labels(states, size))
    return Chain._of()._hold(scores, variables, scores.pairwise.ndim == 2)


@final
class Chain(Lowered):
    """The model that `chain` returns. Its attributes are the leaves of this pytree.

    Attributes:
        log_unary: The score of each state at each position.
        log_pairwise: The score of each pair of consecutive states.
        lengths: How many positions each chain has, or None if there is no padding.
    """

    # Its `_layout` says whether one pairwise matrix serves all steps.
    _LEAVES_SHARDING_TO_XLA = True
    _leaves = "log_unary", "log_pairwise", "lengths"
    log_unary: Array
    log_pairwise: Array
    # How many positions each chain has, if they are padded.
    lengths: Array | None

    def __repr__(self) -> str:
        batch = "".join(f"{size:,} x " for size in np.shape(self.log_unary)[:-2])
        return f"<Chain: {batch}{counted(len(self.states), 'position')}, {counted(self.states.sizes[0], 'state')}>"

    def row(self, at: int) -> "Chain":
        """One chain of a batch.

        Args:
            at: Its place in the batch.

        Returns:
            That chain, without its padding unless `lengths` is traced.
        """
        unary, pairwise, lengths = self._scores()
        if unary.ndim == 2 or not -len(unary) <= at < len(unary):
            raise ModelError(f"{self!r} has no row {at}")
        unary, pairwise = unary[at], pairwise[at] if pairwise.ndim == 4 else pairwise
        if lengths is None or is_traced(lengths) or not (length := lengths[at]):
            return chain(
                unary, pairwise, lengths=None if lengths is None else lengths[at], states=self.states[0]
            )
        pairwise = pairwise if pairwise.ndim == 2 else pairwise[: length - 1]
        return chain(unary[:length], pairwise, states=self.states[0])

    @property
    def _engine(self) -> ChainScan:
        unary, pairwise, lengths = self._scores()
        if pairwise.ndim == 2 or not pairwise.shape[-3]:
            pairwise = pairwise[None] if pairwise.ndim == 2 else np.zeros((1, *pairwise.shape[-2:]))
        return ChainScan(self._variables, Scores(unary, pairwise, lengths), lambda: self.to_markov()._engine)

    def _evidence(self, given: Any, likelihood: Any = None, log_likelihood: Any = None) -> Evidence:
        evidence, batch = super()._evidence(given, likelihood, log_likelihood), np.shape(self.log_unary)[:-2]
        if batch and evidence.shape not in ((), batch):
            raise EvidenceError(f"there are {batch[0]:,} chains, but the cases have rows {evidence.shape}")
        return evidence._replace(shape=batch) if batch else evidence

    @property
    def _is_batch(self) -> bool:
        return np.ndim(self.log_unary) > 2

    @property
    def _tables(self) -> Product | None:
        # Only the scan knows to ignore the evidence past a chain's length.
        return None if self._is_batch or self.lengths is not None else self._product

    def _entropies(self, signed: Signed, *given: Any) -> Array:
        source = self._source(
            lambda own, *given: (own._engine.question(own._evidence(*given).levelled()),), given
        )
        return chain_information.entropies(source, signed)

    def _kl(self, other: Any, names: Names, cross: bool, *given: Any) -> Array:
        if not isinstance(other, Chain) or other.states != self.states:
            return super()._kl(other, names, cross, *given)

        def questions(own: Chain, *given: Any) -> tuple[Any, ...]:
            traced = is_traced(own, other)
            return tuple(
                [each._engine.question(each._evidence(*given).levelled(), traced) for each in (own, other)]
            )

        return chain_information.kl(self._source(questions, given), names, cross)

    def _scores(self) -> Scores:
        unary, pairwise, lengths = self._children()
        # A stack of chains, as `vmap` returns, has a matrix for each chain, and not one for each step.
        stacked = self._layout and np.ndim(pairwise) == 3
        return _checked(unary, pairwise[:, None] if stacked else pairwise, lengths)

    def _lower(self) -> MarkovNetwork:
        if self._is_batch:
            raise ModelError(f"{self!r} is several models, and only one is a network: take it with .row(i)")
        question, steps = self._engine.question(self._evidence(None)), np.arange(len(self.states))
        unary, pairwise, linked = question.links
        if question.padded:
            pairwise = question.xp.where(linked[:, None, None], pairwise, 0)
        blocks = [
            FactorBlock(steps[:, None], log_values=question.marked(unary.reshape(-1)).reshape(len(steps), -1))
        ]
        if len(steps) > 1:
            tables = pairwise[0, ..., 0] if len(pairwise) == 1 else pairwise[..., 0]
            blocks.append(FactorBlock(np.stack([steps[:-1], steps[1:]], 1), log_values=tables))
        return MarkovNetwork(blocks, self.states)


def scores_by_label(log_unary: Any, pairwise: list[Any], states: Any) -> tuple[Any, list[Any], States | None]:
    """Scores of single and of paired states in the order of `states`, which their own labels may give."""
    labels = None if states is None else checked_states("each variable", states)
    if are_plain(log_unary, *pairwise):
        return log_unary, pairwise, labels

    def scores(labels: States | None) -> list[tuple[Array, Found]]:
        # The rows of `log_unary` are the positions, in the order in which they stand.
        axis = Axis("the states", labels)
        unary = read(log_unary, "log_unary", [axis], cases=True)
        return [unary, *[read(each, "log_pairwise", [axis, axis]) for each in pairwise]]

    found = scores(labels)
    if labels is None and (best := preferred([own for _, each in found for own in each])):
        found = scores(labels := settled(best) or tuple(best))
    return found[0][0], [array for array, _ in found[1:]], labels


def _checked(log_unary: Any, log_pairwise: Any, lengths: Any) -> Scores:
    """The scores as floats. What a trace hides is left for the question to mark."""
    unary, pairwise = real_array(log_unary, "log_unary"), real_array(log_pairwise, "log_pairwise")
    if unary.ndim not in (2, 3) or 0 in unary.shape[-2:]:
        raise ModelError(
            f"log_unary must be (positions, states) or (chains, positions, states), not {unary.shape}"
        )
    batch, (length, size) = unary.shape[:-2], unary.shape[-2:]
    shapes = [(*rows, steps, size, size) for rows in ((), batch) for steps in (length - 1, 1)]
    if pairwise.shape not in [(size, size), *shapes]:
        raise ModelError(
            f"log_pairwise has shape {pairwise.shape}, but log_unary of shape {unary.shape} calls for "
            + " or ".join(map(str, dict.fromkeys([(size, size), *shapes[::2]])))
        )
    if lengths is not None:
        lengths = _lengths(lengths, batch, length)
    if not is_traced(lengths):
        past = np.arange(length) >= np.broadcast_to(length if lengths is None else lengths, batch)[..., None]
        unused = past[..., 1:] if pairwise.ndim == 4 else past[..., 1:].all(tuple(range(len(batch))))
        if pairwise.shape[-3:-2] != (length - 1,):
            unused = unused.all(-1, keepdims=pairwise.ndim > 2)
        for scores, ignored, what in (unary, past, "log_unary"), (pairwise, unused, "log_pairwise"):
            ignored = np.reshape(ignored, np.shape(ignored) + (1,) * (scores.ndim - np.ndim(ignored)))
            check_entries(scores, (scores < np.inf) | ignored, what, "finite or -inf")
    return Scores(unary, pairwise, lengths)


def _lengths(given: Any, batch: tuple[int, ...], most: int) -> Array:
    lengths = checked_lengths(given, batch, "chain", ModelError)
    check_entries(lengths, (lengths >= 0) & (lengths <= most), "lengths", f"from 0 to {most}")
    return lengths.astype(np.int32)
