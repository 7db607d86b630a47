"""What a grammar says of a batch of sentences: totals, marginals, expected counts and trees.

Sums run on scaled values, and a row that the outside pass does not vouch for is done again in logarithms. Under JAX
the outside pass is also the derivative, so that is right beside a weight of zero.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.grammar.charts import SHORTEST, Inside, Outside, RuleBlocks, TreeWeights, padded_with
from pgmjax.contraction.grammar.trees import TERMS, read_trees
from pgmjax.contraction.recurrence import any_in_batch, unless_any
from pgmjax.contraction.runner.memory import check_result_fits, in_bytes, room_for
from pgmjax.contraction.runner.run import Axes, Cost, call
from pgmjax.contraction.runner.tracing import by_rows, in_float64, with_rows_redone
from pgmjax.contraction.semiring import Logs, MaxPlus, Semiring, Values
from pgmjax.core.arrays import Array, constant, finite, marked_where, namespace, traced_dtype, unshared
from pgmjax.core.errors import TooLarge
from pgmjax.core.options import current_options

# Concrete sentences run together if the longest is at most this many times as long as the shortest.
_ALIKE = 1.2
# A CPU takes as many rows at a time as have about this many entries.
_TILE = 2**22
# The most that the score of a tree may be rounded by.
_ROUNDING = 0.005


class Rules(NamedTuple):
    """A grammar's probabilities, or their logarithms.

    `start` is (n,). `rules` is (m, n, n), for the first m symbols. `words` is (V + 1, p), for the last p symbols,
    and its last row is the sum of the others, which the code -1 picks.
    """

    start: Array
    rules: Array
    words: Array


class Batch(NamedTuple):
    """(rows, T) codes, a length for each row, and any (rows, T, p) log-scores, with no NaN past the end."""

    codes: Array
    lengths: Array
    scores: Array | None


def log_totals(grammar: Rules, batch: Batch, is_log: bool) -> Array:
    """ln of the summed weight of each sentence's trees."""
    return _run(_log_totals, grammar, batch, None, is_log)[0][0]


def span_marginals(grammar: Rules, batch: Batch, is_log: bool) -> tuple[Array, Array]:
    """The log-totals, and (rows, first word, last word, n) probabilities that a symbol heads that span."""
    check_result_fits(batch.codes.size * batch.codes.shape[1] * len(grammar.start))
    totals, spans = _run(_span_marginals, grammar, batch, None, is_log)[0]
    return totals, spans[:, : batch.codes.shape[1], : batch.codes.shape[1]]


def log_span_marginals(logs: Rules, batch: Batch) -> Array:
    """The logarithms of those probabilities, by passes in logarithms, where nothing underflows."""
    (spans,), _ = _run(_log_span_marginals, logs, batch, None, True)
    return spans[:, : batch.codes.shape[1], : batch.codes.shape[1]]


def expected_counts(logs: Rules, batch: Batch, weights: Array) -> tuple[Array, Rules]:
    """The log-totals, and how often each rule is used in all the weighted sentences. It is never traced."""
    (totals,), (blocks, words) = _run(_expected_counts, logs, batch, weights, True)
    start, rules = np.zeros(logs.start.shape), np.zeros(logs.rules.shape)
    for view, counts in zip(_blocks(Rules(start, rules, words)), blocks):
        view += counts
    return totals, Rules(start, rules, words)


def trees(logs: Rules, batch: Batch, noise: Array | None, up_to: bool = False, k: int = 1) -> Array:
    """The nodes of `read_trees`. With `up_to`, a tree may cover only the start of its sentence."""
    logs, batch = jax.tree.map(constant, (logs, batch))
    (nodes,), _ = _run(_trees, logs, batch, noise, (up_to, k), trees=k)
    return nodes[:, :, : 2 * batch.codes.shape[1] - 1]


def is_too_deep(totals: Array) -> Array:
    """Which totals of levelled scores are so low that their dtype cannot tell the trees apart."""
    return (totals < -_ROUNDING / np.finfo(totals.dtype).eps) & (totals > -np.inf)


# --- The kernels. Each gives a tuple of results by row, and any sums over the rows.


def _log_totals(grammar: Rules, batch: Batch, _: None, is_log: bool) -> Any:
    weights = _weights(grammar, batch)
    if namespace(weights.words) is np:
        return (_passes(weights, batch.lengths, is_log, False)[0],), None
    return (_traced_total(weights, batch.lengths, is_log),), None


def _span_marginals(grammar: Rules, batch: Batch, _: None, is_log: bool) -> Any:
    totals, found = _passes(_weights(grammar, batch), batch.lengths, is_log, False)
    return (totals, _by_span(found, len(grammar.start), 0)), None


def _log_span_marginals(logs: Rules, batch: Batch, _: None, is_log: bool) -> Any:
    found = Inside(_weights(logs, batch), batch.lengths, is_log, Logs).outside(False, plain=False)
    return (_by_span(found, len(logs.start), -np.inf),), None


def _by_span(found: Outside, count: int, zero: float) -> Array:
    """The marginals of the words and the phrases, as one (rows, first word, last word, `count` symbols) array."""
    words, none = found.gradient.scores, (0, 0)
    first, last = np.indices((words.shape[1],) * 2)
    phrases = found.phrases[:, np.minimum(first, len(first) - 2), np.maximum(last - first - 1, 0)]
    phrases = padded_with(phrases, zero, none, none, none, (0, count - phrases.shape[-1]))
    words = padded_with(words, zero, none, none, (count - words.shape[-1], 0))[:, :, None]
    xp, widths = namespace(words), (last - first)[None, :, :, None]
    return xp.where(widths > 0, phrases, xp.where(widths == 0, words, zero))


def _expected_counts(logs: Rules, batch: Batch, weights: Array, is_log: bool) -> Any:
    totals, found = _passes(_weights(logs, batch), batch.lengths, is_log, True)
    xp = namespace(totals)
    used = found.gradient.words * weights[:, None, None]
    if xp is np:
        np.add.at(words := np.zeros_like(logs.words), batch.codes, used)
    else:
        words = jnp.zeros_like(logs.words).at[batch.codes].add(used)
    product = np.tensordot if xp is np else partial(jnp.tensordot, precision="highest")
    return (totals,), (RuleBlocks(*[product(weights, each, 1) for each in found.gradient.blocks]), words)


def _trees(logs: Rules, batch: Batch, noise: Array | None, how: tuple[bool, int]) -> Any:
    up_to, k = how
    inside = Inside(_weights(logs, batch), batch.lengths, True, MaxPlus if noise is None else Logs)
    chart = inside.logs(len(logs.start))
    roots = chart[:, 0] + logs.start[None, None]
    if up_to:
        roots += inside.shifts.cumsum(1)
    else:
        whole = np.arange(1, roots.shape[1] + 1)[None] == batch.lengths[:, None]
        roots = inside.xp.where(whole[..., None], roots, -np.inf)
    return (read_trees(chart, logs.rules, roots, noise, k),), None


def _blocks(grammar: Rules) -> RuleBlocks:
    start, rules, words = grammar
    phrase, word = slice(len(rules)), slice(len(start) - words.shape[1], None)
    children = (phrase, phrase), (word, phrase), (phrase, word), (word, word)
    return RuleBlocks(start[phrase], start[word], *[rules[:, left, right] for left, right in children])


def _weights(grammar: Rules, batch: Batch) -> TreeWeights:
    """No symbol heads a word that is past the end."""
    words = grammar.words[batch.codes]
    xp, within = namespace(words), np.arange(words.shape[1])[None] < batch.lengths[:, None]
    scores = xp.zeros_like(words) if batch.scores is None else batch.scores
    return TreeWeights(_blocks(grammar), words, xp.where(within[..., None], scores, -np.inf))


# --- The fast path, the careful one, and their derivatives.


def _passes(weights: TreeWeights, lengths: Array, is_log: bool, with_rules: bool) -> tuple[Array, Outside]:
    """The log-totals and what the outside pass finds, each row by the quickest way that is right."""
    if namespace(weights.words) is not np:
        return _traced_passes(weights, lengths, is_log, with_rules)  # type: ignore[no-any-return]
    found = _both(weights, lengths, is_log, with_rules, Values)
    if len(again := np.flatnonzero(found[1].doubted)):
        own = TreeWeights(weights.blocks, weights.words[again], weights.scores[again])
        exact = _both(own, lengths[again], is_log, with_rules, Logs)
        for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(exact)):
            whole[again] = part
    return found


def _both(
    weights: TreeWeights, lengths: Array, is_log: bool, with_rules: bool, semiring: Semiring
) -> tuple[Array, Outside]:
    inside = Inside(weights, lengths, is_log, semiring)
    return inside.log_total, inside.outside(with_rules)


def _carefully(blocks: RuleBlocks, rows: Any, is_log: bool, with_rules: bool) -> tuple[Array, Outside]:
    """In logarithms, and in float64, which keeps some digits where every tree has a rule masked by -1e9."""

    def in_logs(blocks: RuleBlocks, rows: Any) -> tuple[Array, Outside]:
        totals, found = _both(TreeWeights(blocks, *rows[:2]), rows[2], is_log, with_rules, Logs)
        lost = is_too_deep(totals - finite(constant(rows[1]).max(-1)).sum(1))
        return totals, jax.tree.map(
            lambda each: jax.vmap(marked_where)(lost, each), found._replace(doubted=None)
        )

    totals, found = in_float64(in_logs, blocks, rows)
    return totals, found._replace(doubted=jnp.ones_like(totals, bool))


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _traced_passes(weights: TreeWeights, lengths: Array, is_log: bool, with_rules: bool) -> Any:
    found = _both(weights, lengths, is_log, with_rules, Values)

    def redo(rows: Any, _: Array, nothing: None) -> tuple[Any, None]:
        return _carefully(weights.blocks, rows, is_log, with_rules), None

    rows, doubted = (weights.words, weights.scores, lengths), found[1].doubted
    return unless_any(doubted, found, lambda: with_rows_redone(redo, rows, (found, None), doubted, 1)[0])


@_traced_passes.defjvp
def _(is_log: bool, with_rules: bool, primals: Any, tangents: Any) -> Any:
    # The path is chosen first, since a NaN in a path that is not taken would still reach the derivative.
    weights, lengths = primals
    doubted = _both(jax.tree.map(constant, weights), lengths, is_log, False, Values)[1].doubted

    def fast(weights: TreeWeights) -> Any:
        return _both(weights, lengths, is_log, with_rules, Values)

    def careful(weights: TreeWeights) -> Any:
        rows = weights.words[:, None], weights.scores[:, None], lengths[:, None]
        one = jax.checkpoint(lambda row: _carefully(weights.blocks, row, is_log, with_rules))
        return jax.tree.map(lambda each: each[:, 0], jax.lax.map(one, rows))

    def either(weights: TreeWeights) -> Any:
        return jax.lax.cond(any_in_batch(doubted), careful, fast, weights)

    return jax.jvp(either, (weights,), (tangents[0],))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _traced_total(weights: TreeWeights, lengths: Array, is_log: bool) -> Array:
    return _traced_passes(weights, lengths, is_log, False)[0]


@_traced_total.defjvp
def _(is_log: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    totals, found = _traced_passes(*primals, is_log, True)
    shared = [tangent[None] for tangent in tangents[0].blocks]
    pairs = zip(jax.tree.leaves(found.gradient), [*shared, *tangents[0][1:]])
    return totals, sum((slope * tangent).reshape(len(totals), -1).sum(1) for slope, tangent in pairs)


# --- Running a kernel: under the caller's trace, or by the runner, in groups of like length.


def _run(
    kernel: Callable[..., Any],
    grammar: Rules,
    batch: Batch,
    extra: Any,
    static: Hashable,
    trees: int = 0,
) -> Any:
    """`extra` is one more array by row, or None. `trees` is how many the kernel must read down side by side.

    Results have room for at least `SHORTEST` words.
    """
    (rows, length), dtype = batch.codes.shape, traced_dtype(grammar, batch, extra)
    length = max(length, SHORTEST)
    if dtype is not None:
        arrays = jax.tree.map(partial(_in_jax, dtype), (grammar, *_resized((batch, extra), length)))
        row_bytes = cost(grammar, rows, length, extra, trees).row_entries * dtype.itemsize

        def rows_last(arrays: Any) -> Any:
            return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), _compiled(kernel)(*arrays, static))

        found = by_rows(rows_last, arrays, (None, 0, 0), rows, row_bytes)
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)

    # Outside `jit`, stopping a gradient leaves concrete JAX arrays.
    grammar, batch, extra = jax.tree.map(np.asarray, (grammar, batch, extra))
    wholes: list[Array] = []
    sums, order = None, np.argsort(-batch.lengths, kind="stable")
    while len(order):
        longest = max(int(batch.lengths[order[0]]), SHORTEST)
        count = np.count_nonzero(np.maximum(batch.lengths[order], SHORTEST) * _ALIKE >= longest)
        own, order = order[:count], order[count:]
        # The first group has the full width, so that its results have the shapes of the whole.
        width = longest if wholes else length
        arrays = _resized(jax.tree.map(lambda a, own=own: a[own], (batch, extra)), width)
        axes = Axes(len(own), (None, 0, 0), (0, np.add))
        parts, more = call(
            kernel, (grammar, *arrays), (static,), cost(grammar, len(own), width, extra, trees), axes
        )
        wholes = wholes or [np.full((rows, *a.shape[1:]), -(a.dtype.kind == "i"), a.dtype) for a in parts]
        for whole, part in zip(wholes, parts):
            whole[(own, *map(slice, part.shape[1:]))] = part
        sums = more if sums is None else jax.tree.map(np.add, sums, more)
    return wholes, sums


@cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(kernel, static_argnums=3)


def _in_jax(dtype: Any, array: Array) -> Array:
    return jnp.asarray(unshared(array), np.int32 if array.dtype.kind in "iu" else dtype)


def _resized(by_row: Any, length: int) -> Any:
    """Arrays by row, cut or padded to so many words."""

    def resized(array: Array) -> Array:
        if array.ndim == 1 or array.shape[1] == length:
            return array
        return padded_with(array[:, :length], 0, (0, 0), (0, max(0, length - array.shape[1])))

    return jax.tree.map(resized, by_row)


def work(grammar: Rules, length: Array) -> tuple[Array, Array]:
    """The entries that a sentence of some length holds at once, and the multiply-adds of its inside pass."""
    (m, n, _), p = grammar.rules.shape, grammar.words.shape[1]
    entries = length**2 * (16 * m + 4 * n) + 10 * length * m * (m + p) + 3 * m * (m + p) ** 2
    return entries, length**3 * m**2 / 6 + length**2 * m**3 / 2 + length * m * p * (2 * m + p)


def cost(grammar: Rules, rows: int, length: int, extra: Any = None, trees: int = 0) -> Cost:
    """What some sentences take, provided that one of them fits."""
    (m, n, _), options = grammar.rules.shape, current_options()
    entries, terms = work(grammar, length)
    if options.limits_all_work and terms > options.work_limit:
        raise TooLarge(
            f"a sentence of {length:,} words under {n:,} symbols takes about {terms:.3g} multiply-adds, over "
            f"work_limit={options.work_limit:.3g}. Raise it, or use shorter sentences."
        )
    gains = True
    if trees:
        draws = trees if extra is None else extra.shape[2]
        entries += 3 * min(max(TERMS, trees * length * n * n), draws * length * n * n) + 8 * length * draws
        reading = draws * (length * n) ** 2 / 4
        # Compiled code weighs a span anew for each draw, and NumPy once for all of them.
        gains = extra is None or reading < terms
        terms += reading
    else:
        # There are four such products in all, and each is a matrix product, at a tenth of the cost a term.
        terms = 0.4 * terms + 10 * length**2 * m * (m + length)
    needed = entries * options.dtype.itemsize
    if needed > (room := room_for(needed, options)):
        fewer = "a smaller k" if trees > 1 else "fewer symbols"
        raise TooLarge(
            f"the charts of a sentence of {length:,} words under {n:,} symbols would take {in_bytes(needed)}, "
            f"and {in_bytes(room)} can be spared. Use shorter sentences, or {fewer}."
        )
    tile = max(1, _TILE // entries)
    return Cost(60 * length, rows * terms, 1.5 if trees else 4.0, entries, tile, gains_on_cpu=gains)
