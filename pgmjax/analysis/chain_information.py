"""Entropy and KL on chains, by scans. A chain's posterior is a first state and then one conditional a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.analysis.information import Signed
from pgmjax.analysis.steepness import Source
from pgmjax.contraction.chain import linear_chain
from pgmjax.contraction.chain.linear_chain import Links
from pgmjax.contraction.chain.slice import greatest
from pgmjax.contraction.exact import doubted
from pgmjax.contraction.network import Indices
from pgmjax.contraction.path_weights import PathWeights
from pgmjax.contraction.recurrence import scan
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.semiring import Values
from pgmjax.core.arrays import Array, constant, finite, is_traced, log_sum_exp, namespace, nan_where
from pgmjax.core.errors import ModelError
from pgmjax.core.names import Names
from pgmjax.inference.chain_verbs import ChainQuestion, weighed, whole
from pgmjax.inference.impossible import blanked, impossible_rows, per_row

# About this many arrays have a number for each pair of states, position and row.
_COPIES = 6


class Conditionals(NamedTuple):
    """ln P(earlier states, states) and ln P(states | earlier states), as (steps, earlier states, states, rows)."""

    pairs: Array
    logs: Array


def entropies(source: Source, signed: Signed) -> Array:
    """The signed sum of the entropies of some sets of positions. The source has a `ChainQuestion`."""
    (question,), sets = source.inputs(), [(sign, names) for sign, names in signed if names]
    if question.weights is None or not sets:
        kept = tuple([(sign, _positions(question, names)) for sign, names in sets])
        power = 2 + any(len(names) < len(question.domain) for _, names in sets)
        return _answer(question, *question.answer(_entropies, static=kept, power=power))

    def mass(question: ChainQuestion) -> Array:
        # A state that is impossible in the last of several sets is so in the others.
        own, masses = [names for _, names in signed[: max(1, len(signed) - 1)] if names], []
        for names, steps in zip(own, _weighed(question, *own)):
            # A position's weight is a factor of the posterior of each set that holds it, and may cancel.
            signs: Array = sum(
                sign * np.isin(_positions(question, names), _positions(question, n)) for sign, n in sets
            )
            masses.append(steps.mean(steps.barred | (steps.weightless & (signs != 0)[:, None, None, None])))
        return jnp.stack(masses).sum()

    each = _weighed(question, *[names for _, names in sets])
    found = sum(-sign * steps.mean(steps.logs) for (sign, _), steps in zip(sets, each))
    return source.steep(_answer(question, each[0].log_mass, found), mass)


def kl(source: Source, names: Names, cross: bool) -> Array:
    """The KL between the posteriors of some positions, chain by chain, or their `cross`-entropy."""
    mine, theirs = questions = source.inputs()
    differ = mine.shape != theirs.shape or (mine.live != theirs.live).any(0)
    if not is_traced(differ) and np.any(differ):
        raise ModelError("chains are compared one by one, so there must be as many, of the same lengths")

    def answer(found: Array, own: Array, other: Array) -> Array:
        return _answer(mine, nan_where(differ, mine.xp.minimum(own, theirs.marked(other))), found)

    if mine.weights is None or not names:
        power = 2 + (0 < len(names) < len(mine.domain))
        own, other, found = mine.answer(
            _kl, theirs.given, static=(_positions(mine, names), cross), power=power
        )
        return answer(found, own, other)

    def mass(*questions: ChainQuestion) -> Array:
        (p,), (q,) = (_weighed(each, names) for each in questions)
        # The weights are factors of both posteriors, and so are not in their ratio.
        return p.mean(q.barred | (q.weightless if cross else p.barred)).sum()

    (p,), (q,) = (_weighed(each, names) for each in questions)
    excluded = (p.possible & ~q.possible).any((0, 1, 2))
    found = jnp.where(excluded, np.inf, p.mean(-q.logs if cross else p.logs - q.logs))
    return source.steep(answer(found, p.log_mass, q.log_mass), mass)


def _answer(question: ChainQuestion, log_total: Array, found: Array) -> Array:
    impossible = impossible_rows(question.total(log_total), question.evidence, question.domain)
    return per_row(blanked(found, impossible), question.evidence)


def _positions(question: ChainQuestion, names: Names) -> Indices:
    check_result_fits(_COPIES * len(names) * question.links.unary.shape[1] ** 2 * question.rows)
    return tuple(sorted(question.domain.numbered(names)))


def _on(links: Links, positions: Indices) -> Links:
    return links if len(positions) == len(links.unary) else linear_chain.summed_to(links, positions)


def _steps(links: Links) -> Conditionals:
    """Those of each position. The first follows a state 0 that is certain."""
    links, _ = links.centred()
    xp, (forward, backward) = namespace(*links), linear_chain.messages(links)
    singles = over_total(forward + links.unary + backward, 1)
    pairwise = xp.where(links.linked[:, None, None], links.pairwise, 0)
    onward = pairwise + (links.unary + backward)[1:, None]
    first = xp.broadcast_to(singles[:1, None], (1, *onward.shape[1:]))
    conditionals = xp.concatenate([first, over_total(onward, 2)])
    certain = xp.where(np.arange(singles.shape[1])[None, :, None] == 0, xp.zeros_like(singles[:1]), -np.inf)
    return Conditionals(xp.concatenate([certain, singles[:-1]])[:, :, None] + conditionals, conditionals)


def over_total(logs: Array, axis: int) -> Array:
    """Logarithms of weights as those of their shares along an axis."""
    xp, totals = namespace(logs), log_sum_exp(logs, axis)
    return logs - xp.expand_dims(finite(totals), axis)


def _mean(pairs: Array, logs: Array) -> Array:
    xp = namespace(pairs, logs)
    return (xp.exp(pairs) * xp.where(logs > -np.inf, logs, 0)).sum((0, 1, 2))


def _entropies(
    links: Links, codes: Array, soft: Any, sets: tuple[tuple[int, Indices], ...]
) -> tuple[Array, Array]:
    links = whole(*weighed(links, codes, soft))
    log_total = linear_chain.log_total(links)
    parts = [sign * entropy_of(_steps(_on(links, positions))) for sign, positions in sets]
    return log_total, sum(parts, namespace(log_total).zeros_like(log_total))


def _kl(links: Links, codes: Array, soft: Any, others: Any, how: tuple[Indices, bool]) -> tuple[Array, ...]:
    """ln of both totals, and the divergence."""
    (positions, cross), both = how, (whole(*weighed(links, codes, soft)), whole(*weighed(*others)))
    own, other = map(linear_chain.log_total, both)
    found = namespace(own).zeros_like(own)
    if positions:
        mine, theirs = (_steps(_on(each, positions)) for each in both)
        found = kl_of(mine, theirs) + (entropy_of(mine) if cross else 0)
    return doubted(own, other == np.inf), other, found


def entropy_of(steps: Conditionals) -> Array:
    """Each row's conditional entropies, summed over the steps."""
    return 0 - _mean(*steps)


def kl_of(mine: Conditionals, theirs: Conditionals) -> Array:
    """The same for the divergences. It is infinite if the second rules out what the first allows."""
    (pairs, own), others = mine, theirs.logs
    xp, allowed = namespace(pairs, others), others > -np.inf
    excluded = ((pairs > -np.inf) & ~allowed).any((0, 1, 2))
    return xp.where(excluded, np.inf, _mean(pairs, own - xp.where(allowed, others, 0)))


# --- The same with traced `likelihood=` weights, whose logarithms would lose the derivatives by their zeros.


class _Weighed(NamedTuple):
    """Each measured position with the one before, as (steps, earlier states, states, rows).

    logs: their sum along a path is ln of its posterior, in which a constant stands for each factor of zero.
    barred, weightless: ruled out by anything but the weights of those positions; and by the later one's weight.
    """

    pairs: Array
    logs: Array
    possible: Array
    barred: Array
    weightless: Array

    @property
    def log_mass(self) -> Array:
        """0, or -inf for a row that is impossible."""
        return jnp.where(self.possible.any((0, 1, 2)), 0, -np.inf).astype(self.pairs.dtype)

    def mean(self, scores: Array) -> Array:
        """Each row's expected sum of some scores."""
        return (self.pairs * scores).sum((0, 1, 2))


def _weighed(question: ChainQuestion, *sets: Names) -> list[_Weighed]:
    kept = tuple([_positions(question, names) for names in sets])
    log_total, found = question.answer(_weighed_sets, static=kept, power=3)
    return [
        each._replace(pairs=nan_where(jnp.isnan(log_total)[None, None, None], each.pairs)) for each in found
    ]


def _weighed_sets(
    links: Links, codes: Array, soft: Any, sets: tuple[Indices, ...]
) -> tuple[Array, list[_Weighed]]:
    """After ln of the total. Inside, `PathWeights` are stacked on the second axis, after the steps."""
    links, weights = weighed(links, codes, soft)
    log_total = linear_chain.log_total(jax.tree.map(constant, whole(links, weights)))
    (unary, pairwise, linked), _ = links.centred()
    logs, zeros = PathWeights.each(weights).in_unit()
    own = jnp.stack([logs + unary, zeros], 1)
    # The backward messages are the forward ones of the reversed chain, so one scan finds both.
    both = (own[:-1], own[:0:-1]), (pairwise, pairwise[::-1].swapaxes(1, 2)), (linked, linked[::-1])
    forward, backward = jax.vmap(_spans)(*map(jnp.stack, both))[:, :, :, 0]
    found = []
    for kept in map(np.array, sets):
        inner = slice(kept[0], kept[-1])
        pairs = pairwise if len(pairwise) == 1 else pairwise[inner]
        if kept[-1] - kept[0] >= len(kept):
            restarts = np.isin(np.arange(len(own)), kept)[inner]
            spans = _spans(own[inner], pairs, linked[inner], restarts)[kept[1:] - kept[0]]
        else:
            pairs = jnp.where(linked[inner, None, None], pairs, 0)
            pairs = jnp.broadcast_to(pairs, (len(pairs), unary.shape[1], *unary.shape[1:]))
            spans = jnp.stack([pairs, jnp.ones_like(pairs)], 1)
        found.append(_weighed_steps(forward[kept], own[kept], backward[::-1][kept], spans))
    return log_total, found


def _spans(own: Array, pairwise: Array, linked: Array, restarts: Array | None = None) -> Array:
    """(steps, 2, 1, states, rows) forward messages. With `restarts`, there is one from each state of the latest."""
    size = own.shape[2]

    def step(before: Array, own: Array, pair: Array, linked: Array, restart: Array) -> Array:
        logs, zeros = PathWeights(*before).times(PathWeights(*own[:, None]))
        if restarts is not None:
            logs = jnp.where(restart, Values.log(np.eye(size, dtype=logs.dtype))[..., None], logs)
            zeros = jnp.where(restart, 1, zeros)
        logs = (logs - greatest(logs, (0, 1)))[:, :, None] + jnp.where(linked[None, None], pair, 0)[None]
        return jnp.stack(PathWeights(logs, zeros[:, :, None]).summed())

    ones = jnp.ones((1 if restarts is None else size, *own.shape[2:]), own.dtype)
    return scan(
        step, jnp.stack([0 * ones, ones]), own, pairwise, linked, linked if restarts is None else restarts
    )


def _weighed_steps(forward: Array, own: Array, backward: Array, spans: Array) -> _Weighed:
    """From each position's own weights and its messages, and the spans between them."""
    steps, _, size, rows = own.shape

    def earlier(array: Array) -> PathWeights:
        # The first position follows a state on which nothing depends.
        ones = jnp.ones_like(array[:1, 0])
        return _apart(jnp.concatenate([jnp.stack([0 * ones, ones], 1), array[:-1]]))

    before, after = earlier(forward).times(earlier(own)), earlier(backward)
    span = _apart(jnp.concatenate([forward[:1, :, None].repeat(size, 2), spans]))
    weight, rest = _apart(own[:, :, None]), _apart(backward[:, :, None])
    onward = span.times(weight).times(rest)
    joint = onward.times(PathWeights(*[part[:, :, None] for part in before]))
    shares, totals = PathWeights(*[part.reshape(steps, size**2, rows) for part in joint]).normalised()
    divisors = finite(after.logs) + (finite(totals) - finite(before.times(after).normalised()[1]))[:, None]
    is_last = (np.arange(steps) == steps - 1)[:, None, None, None]
    return _Weighed(
        shares.reshape(joint.logs.shape),
        finite(onward.logs) - divisors[:, :, None],
        joint.log() > -np.inf,
        (span.log() == -np.inf) | (weight.logs == -np.inf) | (is_last & (rest.log() == -np.inf)),
        weight.zeros == 0,
    )


def _apart(stacked: Array) -> PathWeights:
    return PathWeights(stacked[:, 0], stacked[:, 1])
