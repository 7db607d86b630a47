"""A chain with a table of log-scores for each position and each link, as a CRF has. Rows are the last axis.

It is an HMM whose tables need not sum to 1, so forward-backward and Viterbi are the HMM's. These functions compute in
the namespace of their arguments. They leave the runner to their caller, and any total that is `doubted` too.
"""

import itertools
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.chain.answers import Ask
from pgmjax.contraction.chain.forward_backward import ChainShape, ChainTables, Times
from pgmjax.contraction.chain.slice import Slice, Terms, greatest, planned
from pgmjax.contraction.chain.sweep import LAUNCH, k_best_in_place, sweep, sweep_in_place, walk_in_place
from pgmjax.contraction.chain.viterbi import States
from pgmjax.contraction.exact import doubted
from pgmjax.contraction.network import Indices
from pgmjax.contraction.recurrence import LONG, execute, scan
from pgmjax.contraction.semiring import REDOING, Values, nan_marker_of, with_nan_marker
from pgmjax.contraction.wide import with_wide_derivatives
from pgmjax.core.arrays import Array, constant, finite, log_sum_exp, namespace
from pgmjax.core.matrices import product, with_rank


class Links(NamedTuple):
    """The log-scores of some chains.

    unary: (positions, states, rows). In padding, the first state has 0 and the others -inf.
    pairwise: (positions - 1, states, next states, rows), where steps or rows may be 1 for all.
    linked: (positions - 1, rows). It is false for each link that leads into padding, whose scores count as 0.
    """

    unary: Array
    pairwise: Array
    linked: Array

    @property
    def live(self) -> Array:
        """(positions, rows): what is not padding."""
        xp, (length, _, rows) = namespace(*self), self.unary.shape
        return xp.concatenate([np.ones((1, rows), bool), xp.broadcast_to(self.linked, (length - 1, rows))])

    def centred(self) -> tuple["Links", Array]:
        """The chains with a greatest score of 0 in each table, and what that takes from each row's total."""
        unary, pairwise = greatest(self.unary, 1), greatest(self.pairwise, (1, 2))
        offset = unary.sum((0, 1)) + (pairwise[:, 0, 0] * self.linked).sum(0)
        centred = Links(self.unary - unary, self.pairwise - pairwise, self.linked)
        return centred, doubted(offset, offset == -np.inf)


def _as_hmm(links: Links, weights: Array | None = None) -> tuple[ChainShape, ChainTables, Array]:
    """The chains for a sweep, and what that leaves out of each row's total.

    Traced `weights` are shaped as the unary scores. Their zeros are a term of their own, in values.
    """
    xp, (length, size, rows), live = namespace(*links, weights), links.unary.shape, links.live
    unary, pairwise = links.unary, links.pairwise if rows else np.zeros((1, size, size, 1), links.unary.dtype)
    tops = greatest(pairwise, (1, 2))
    before, after = ((0,), (1,)) if size > 1 else ((), ())
    places = np.arange(length * rows, dtype=np.int32).reshape(length, rows)

    def by_place(array: Array) -> Array:
        return xp.moveaxis(array, -1, 1).reshape(len(array) * array.shape[-1], prod(array.shape[1:-1]))

    steps, _, _, own_rows = tops.shape
    moves = np.minimum(np.arange(length), steps - 1)[:, None] * own_rows + np.arange(own_rows)[None]
    picks = None if tops.size == 1 else moves.astype(np.int32)
    # Each term is a scope, whether it is in logarithms, a table and its picks.
    first: list[Any] = [(after, True, np.zeros((1, size), unary.dtype), None)]
    later = [(before + after, True, by_place(pairwise - tops), picks)]
    if weights is not None:
        unary, zeros = unary + xp.log(xp.where(weights == 0, 1, weights)), xp.where(weights == 0, weights, 1)
        first.append((after, False, by_place(zeros[:1]), places[:1]))
        later.append((after, False, by_place(zeros), np.roll(places, -1, 0)))

    def as_slice(terms: Any, before: Indices) -> tuple[Slice, Terms]:
        scopes, is_log, tables, picks = zip(*terms)
        return planned(Slice((size, size), before, after, scopes, is_log)), Terms(tables, picks)

    (opening, opening_terms), (step, terms) = as_slice(first, ()), as_slice(later, before)
    linked = xp.concatenate([live[1:], np.zeros((1, rows), bool)])
    chain = ChainTables(
        opening_terms,
        terms.tables,
        xp.concatenate([by_place(unary), np.zeros((1, size), unary.dtype)]),
        Times(xp.where(live, places, places.size), linked, terms.picks),
    )
    shape = ChainShape(
        opening, step, True, may_be_left_to_right=False, may_be_masked=True, weights_in_order=True
    )
    offset = (tops[:, 0, 0] * live[1:]).sum(0)
    return shape, chain, doubted(offset, offset == -np.inf)


def log_total(links: Links, weights: Array | None = None) -> Array:
    """ln of each row's summed product. Its derivative by any traced `weights` of the states is right at a zero too."""
    shape, chain, offset = _as_hmm(links, weights)
    return offset + sweep_in_place(shape, chain, Ask("total"))[0]


def marginals(links: Links, weights: Array | None = None, in_logs: bool = False) -> tuple[Array, Array]:
    """The same, and the (positions, states, rows) posteriors, which mean nothing in padding."""
    shape, chain, offset = _as_hmm(links, weights)
    total, (beliefs, _) = sweep_in_place(shape, chain, Ask("beliefs", in_logs=in_logs))
    return offset + total, beliefs.mT


def messages(links: Links) -> tuple[Array, Array]:
    """ln of what reaches each position from before and from after, as (positions, states, rows), up to a scale."""
    found = sweep_in_place(*_as_hmm(links)[:2], Ask("messages", in_logs=True))[1]
    forward, backward = (namespace(each).where(links.live[:, None], each.mT, 0) for each in found)
    return forward, backward


def best_states(links: Links) -> Array:
    """The (positions, rows) states of each row's Viterbi path."""
    return drawn_states(links, None)[1][:, 0]


def k_best_states(links: Links, k: int) -> tuple[Array, Array]:
    """The (k, rows) log-weights of each row's k best paths, and their (positions, k, rows) states."""
    shape, chain, offset = _as_hmm(links)
    scores, states = k_best_in_place(shape, chain, k)
    return offset[None] + scores, _by_position(links, states, k)


def drawn_states(links: Links, noise: Array | None) -> tuple[Array, Array]:
    """ln of each row's total, and paths drawn with (positions, draws, rows) noise on (0, 1]."""
    shape, chain, offset = _as_hmm(links)
    xp = namespace(*links, noise)
    # One number decides each position, and the first slice has nothing more to decide.
    total, states = walk_in_place(
        shape, chain, None if noise is None else xp.concatenate([noise[:1], noise])[:, None]
    )
    return offset + total, _by_position(links, states, 1 if noise is None else noise.shape[1])


def _by_position(links: Links, states: States, paths: int) -> Array:
    (first, later), (length, _, rows) = states, links.unary.shape
    nothing = np.zeros((length, paths, rows), np.int32)
    parts = first.get(1, nothing[:1]), later.get(1, nothing)[:-1]
    xp = namespace(*links, *parts)
    return xp.where(links.live[:, None], xp.concatenate(parts), 0)


def path_score(links: Links, states: Array) -> Array:
    """The log-weight of one path a row, from its (positions, rows) states."""
    xp, (steps, size, _, rows) = namespace(*links, states), links.pairwise.shape
    chosen = states[:, None] == np.arange(size)[None, :, None]
    pairs = xp.asarray(links.pairwise)[
        np.arange(steps)[:, None], states[:-1], states[1:], np.arange(rows)[None]
    ]
    return xp.where(chosen, links.unary, 0).sum((0, 1)) + xp.where(links.linked, pairs, 0).sum(0)


def summed_to(links: Links, positions: tuple[int, ...]) -> Links:
    """The chains on some positions, which ascend, with the others summed out. Totals change."""
    (links, _), kept = links.centred(), np.array(positions)
    xp, first, last = namespace(*links), positions[0], positions[-1]
    forward, backward = messages(links)
    place = np.arange(len(kept))[:, None, None]
    unary = links.unary[kept] + xp.where(place == 0, forward[first][None], 0)
    unary += xp.where(place == len(kept) - 1, backward[last][None], 0)
    if len(kept) == 1:
        return Links(unary, links.pairwise[:1], links.linked[:0])
    pairwise = links.pairwise if len(links.pairwise) == 1 else links.pairwise[first:last]
    pairwise = xp.where(links.linked[first:last, None, None], pairwise, 0)

    def step(span: Array, scores: Array, pair: Array, is_kept: Array) -> Array:
        # From the last position that was kept, to the next position.
        span = span + scores[None]
        return xp.where(
            is_kept, pair, log_sum_exp((span - greatest(span, (0, 1)))[:, :, None] + pair[None], 1)
        )

    inner = np.arange(first + 1, last)
    spans = scan(step, pairwise[0], links.unary[first + 1 : last], pairwise[1:], np.isin(inner, kept))
    return Links(unary, spans[kept[1:] - first - 1], np.ones((len(kept) - 1, unary.shape[2]), bool))


def log_joint(links: Links) -> Array:
    """ln of the posterior of every path through some short chains, as (states, ..., states, rows)."""
    links, _ = links.centred()
    xp, scores = namespace(*links), links.unary[0]
    for t, unary in enumerate(links.unary[1:]):
        pair = xp.where(links.linked[t][None, None], links.pairwise[t % len(links.pairwise)], 0)
        scores = scores[..., None, :] + (pair + unary[None])[(None,) * t]
    axes = tuple(range(scores.ndim - 1))
    scores = scores - greatest(scores, axes)
    totals = log_sum_exp(scores, axes)
    return scores - finite(totals)[(None,) * len(axes)]


def joint_with_zeros(logs: Array, links: Links, weights: Array, positions: Indices) -> tuple[Array, Array]:
    """A `log_joint` as values and as logarithms, whose derivatives are right by `weights` of zero too."""
    if REDOING.get() == "exactly":
        # Scaled numbers would round the masks.
        logs = with_nan_marker(logs, nan_marker_of([weights]))
        return jnp.exp(logs), logs
    (unary, pairwise, linked), logs = links.centred()[0], constant(logs)
    in_values = partial(_joint_in_values, positions)
    return with_wide_derivatives((jnp.exp(logs), logs), in_values, (unary, pairwise, weights), linked)


def _joint_in_values(positions: Indices, numbers: Any, linked: Array, _: None) -> tuple[Array, Array]:
    unary, pairwise, weights = numbers
    own, (length, size, rows) = jnp.exp(unary) * weights, unary.shape

    def across(start: Array, first: int, last: int, backward: bool = False) -> Array:
        """(any, states, rows) messages, taken over the links from one position to a later one, or back."""

        def step(messages: Array, t: Array) -> tuple[Array, None]:
            moves = (
                jnp.exp(jnp.where(linked[t][None, None], pairwise[t % len(pairwise)], 0)) * own[t + 1][None]
            )
            return (messages[:, :, None] * (moves.swapaxes(0, 1) if backward else moves)[None]).sum(1), None

        start = jnp.broadcast_to(start, (len(start), size, rows))
        return (
            jax.lax.scan(step, start, np.arange(first, last), reverse=backward)[0] if first < last else start
        )

    joint, identity = across(own[:1], 0, positions[0])[0], jnp.eye(size, dtype=own.dtype)[..., None]
    for done, span in enumerate(itertools.pairwise(positions)):
        joint = joint[..., None, :] * across(identity, *span)[(None,) * done]
    joint = joint * with_rank(across(jnp.ones_like(own[:1]), positions[-1], length - 1, True)[0], joint.ndim)
    joint = joint / joint.sum(tuple(range(len(positions))), keepdims=True)
    return joint, Values.log(joint)


def runs_in_parallel(steps: int, size: int, rows: int) -> bool:
    """Whether an accelerator is likely to take such chains in chunks side by side."""
    return steps >= LONG and rows * size**3 <= LAUNCH


# --- The gradient of ln Z for chains that share one table of pairwise scores: expected counts of states and pairs.
#
# Training asks for them on thousands of small batches in NumPy, where a kernel of its own is three times as quick.

# If the pairwise scores span less than this, every state follows any belief with a weight far above underflow.
_NARROW = 200


class ChainCounts(NamedTuple):
    """Each chain's ln Z, each position's posterior, and the weighted sum of all pairs' posteriors."""

    log_totals: Array
    singles: Array
    pairs: Array


def chain_counts(unary: Array, pairwise: Array, filled: Array, weights: Array) -> ChainCounts:
    """For concrete (positions, chains, states) scores, which are 0 past the positions that are `filled`."""
    if pairwise.min() > pairwise.max() - _NARROW:
        terms = 4 * unary[0].size
        return ChainCounts(
            *execute(_in_values, unary, pairwise, filled, weights, steps=len(unary), terms=terms)
        )
    shape, chain, offset = _as_hmm(Links(unary.mT, pairwise[None, :, :, None], filled[1:]))
    totals, (_, (pairs,), _, singles) = sweep(shape, chain, Ask("counts"), weights / weights.max())
    return ChainCounts(offset + totals, singles, pairs.reshape(pairwise.shape) * weights.max())


def _in_values(unary: Array, pairwise: Array, filled: Array, weights: Array) -> ChainCounts:
    """Forward and backward in one scan, with no logarithm inside it."""
    xp, tops, top = namespace(unary), unary.max(2, keepdims=True), pairwise.max()
    own, moves = xp.exp(unary - tops), xp.exp(pairwise - top)
    ones = xp.ones((len(moves), 1), own.dtype)

    def step(beliefs: Array, own: Array, linked: Array, moves: Array) -> Array:
        beliefs = xp.where(linked, product(beliefs, moves), 1) * own
        return beliefs / product(beliefs, ones)

    both, linked = xp.stack([own, own[::-1]], 1), xp.stack([filled[1:], filled[:0:-1]], 1)[..., None]
    first = both[0] / both[0].sum(2, keepdims=True)
    beliefs = scan(step, first, both[1:], linked, xp.stack([moves, moves.T])[None])
    before, after = beliefs[:-1, 0], beliefs[::-1, 1]
    predicted = product(before, moves)
    scales = xp.concatenate([own[:1], predicted * own[1:]]).sum(2)
    totals = xp.where(filled, xp.log(scales) + tops[..., 0], 0).sum(0) + top * filled[1:].sum(0)
    joint = predicted * after[1:]
    sums = joint.sum(2, keepdims=True)
    singles = xp.concatenate([after[:1], joint / sums])
    before = (before / sums * (filled[1:] * weights[None])[..., None]).reshape(-1, len(moves))
    return ChainCounts(totals, singles, moves * product(before.T, after[1:].reshape(-1, len(moves))))
