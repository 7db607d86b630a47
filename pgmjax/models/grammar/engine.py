"""The engine of a grammar: inside-outside for totals, spans and draws, and CKY for the best trees."""

from collections.abc import Callable
from typing import Any, final

import numpy as np

from pgmjax.contraction.grammar import answers
from pgmjax.contraction.grammar.answers import Rules
from pgmjax.contraction.kernels.decoding import pick, running_sums
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.semiring import Values
from pgmjax.core.arrays import (
    Array,
    constant,
    finite,
    is_traced,
    marked_unless,
    marked_where,
    namespace,
    nan_where,
    traced_dtype,
    uniform,
)
from pgmjax.core.caching import lazy
from pgmjax.core.errors import EvidenceError, TooLarge
from pgmjax.core.labels import GAP
from pgmjax.core.options import current_options
from pgmjax.inference.engine import BaseEngine, StateArrays
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.grammar.sentences import GivenSentences


@final
class GrammarEngine(BaseEngine[GivenSentences, None]):
    """Its states are trees: the symbol, first place, last place and word of each node, in preorder."""

    def __init__(self, grammar: Rules, is_log: bool) -> None:
        self.grammar, self.is_log = grammar, is_log

    @lazy
    def logs(self) -> Rules:
        """The logarithms of the grammar's probabilities."""
        return self.grammar if self.is_log else Rules(*map(Values.log, self.grammar))

    def log_prob(self, given: GivenSentences) -> Array:
        return _marked(given, answers.log_totals(self.grammar, given.batch, self.is_log))

    def spans(self, given: GivenSentences) -> tuple[Array, Array, Callable[[], Array]]:
        """The log-totals, the (rows, first word, last word, symbols) posteriors, and a way to their logarithms."""
        totals, spans = answers.span_marginals(self.grammar, given.batch, self.is_log)

        def in_logs() -> Array:
            logs = answers.log_span_marginals(self.logs, given.batch)
            # Short sentences run apart, and are then padded with zeros, which are not the logarithms of zeros.
            within = np.arange(logs.shape[1])[None] < given.batch.lengths[:, None]
            return namespace(logs).where(within[:, :, None, None] & within[:, None, :, None], logs, -np.inf)

        return _with_digits(_marked(given, totals)), spans, in_logs

    def best(self, given: GivenSentences, asked: None) -> StateArrays:
        found = self.k_best(given, asked, 1)
        return found._replace(codes=found.codes[:, :, 0], log_prob=found.log_prob[0])

    def k_best(self, given: GivenSentences, asked: None, k: int) -> StateArrays:
        batch = given.batch
        advice = "Ask for a smaller k, or about fewer sentences at a time."
        check_result_fits(16 * batch.codes.size * k, advice=advice)
        totals, nodes = _with_digits(self.log_prob(given)), answers.trees(self.logs, batch, None, k=k)
        nodes = _with_words(nodes, batch.codes)
        return StateArrays(totals, nodes.T, log_prob=self.scored(nodes, batch.scores, totals).T)

    def draw(self, given: GivenSentences, draws: int, seed: Any) -> StateArrays:
        batch, dtype = given.batch, traced_dtype(self.grammar, given.batch, seed)
        check_result_fits(16 * batch.codes.size * draws, advice="Ask for fewer draws at a time.")
        # A new sentence is scored under the whole grammar, whose total is 1.
        over = totals = np.zeros(1) if given.up_to else _with_digits(self.log_prob(given))
        noise = uniform(seed, (*batch.codes.shape, max(draws, 1), 2), dtype)
        nodes = answers.trees(self.logs, batch, noise, given.up_to)
        if given.up_to:
            totals = namespace(nodes).where(nodes[:, 0, 0, 0] < 0, -np.inf, 0)
        nodes = _with_words(nodes[:, :draws], batch.codes)
        nodes = _filled(self.logs, nodes, uniform(seed, nodes.shape[:-1], dtype, 1))
        return StateArrays(totals, nodes.T, log_prob=self.scored(nodes, batch.scores, over).T)

    def plan(self, given: GivenSentences, asked: None) -> PlanSummary:
        (rows, length), lengths = given.batch.codes.shape, given.batch.lengths
        # A trace runs every sentence to the end of its padding.
        lengths = np.full(rows, length) if is_traced(self.grammar, given.batch) else lengths
        entries, terms = (
            answers.work(self.grammar, length)[0],
            answers.work(self.grammar, lengths.astype(float))[1],
        )
        try:
            at_once, feasible = min(rows, answers.cost(self.grammar, rows, length).tile), True
        except TooLarge:
            at_once, feasible = 1, False
        return PlanSummary(
            int(terms.sum()), at_once * entries * current_options().dtype.itemsize, 2, feasible
        )

    def scored(self, nodes: Array, scores: Array | None, totals: Array) -> Array:
        """ln of each tree's weight over its row's total, or -inf where there is no tree."""
        xp = namespace(nodes, totals, *self.logs)
        start, rules, words = (xp.asarray(each) for each in self.logs)
        symbol, first, last, word = xp.moveaxis(nodes, -1, 0)
        slots, tags, branches = np.arange(nodes.shape[2])[None, None], _tags(self.logs, nodes), last > first
        left = xp.roll(nodes, -1, 2)
        right = xp.take_along_axis(symbol, xp.where(branches, slots + 2 * (left[..., 2] - first + 1), 0), 2)
        leaves = words[word, tags]
        if scores is not None:
            leaves += xp.asarray(scores)[np.arange(len(nodes))[:, None, None], first, tags]
        used = rules[xp.where(branches, symbol, 0), left[..., 0], right]
        weights = start[symbol[..., 0]] + xp.where(branches, used, xp.where(_is_leaf(nodes), leaves, 0)).sum(
            -1
        )
        totals = totals[:, None]
        possible = (totals > -np.inf) & (symbol[..., 0] >= 0)
        blank = nan_where(totals != totals, -np.inf).astype(weights.dtype)
        return xp.where(possible, weights - xp.where(possible, totals, 0), blank)


def _marked(given: GivenSentences, totals: Array) -> Array:
    return marked_unless(given.valid, totals) if is_traced(totals) else totals


def _with_digits(totals: Array) -> Array:
    """Refuse the sentences whose every parse has a masked rule, since that rounds away the other rules."""
    lost = answers.is_too_deep(totals)
    if is_traced(totals):
        return marked_where(lost, totals)
    for row in np.flatnonzero(lost)[:1]:
        raise EvidenceError(
            f"every parse of sentence {row} scores about {totals[row]:.3g}, which rounds away the differences "
            "between them. If that is a mask, give it as -inf."
        )
    return totals


# --- Trees, as (rows, draws, nodes, 4) codes.


def _with_words(nodes: Array, codes: Array) -> Array:
    xp, first = namespace(nodes, codes), nodes[..., 1]
    words = xp.asarray(codes)[np.arange(len(codes))[:, None, None], first]
    return xp.concatenate([nodes, xp.where(_is_leaf(nodes), words, GAP)[..., None]], -1)


def _is_leaf(nodes: Array) -> Array:
    return (nodes[..., 0] >= 0) & (nodes[..., 1] == nodes[..., 2])


def _tags(logs: Rules, nodes: Array) -> Array:
    """Each leaf's symbol, counted among those that have words."""
    return namespace(nodes).maximum(nodes[..., 0] - len(logs.start) + logs.words.shape[1], 0)


def _filled(logs: Rules, nodes: Array, noise: Array) -> Array:
    """The trees with a drawn word in each gap."""
    xp, words = namespace(nodes, noise), constant(logs.words)
    sums = running_sums(namespace(words).exp(words[:-1] - finite(words[-1])[None]))
    found = pick(sums, noise, _tags(logs, nodes))
    found = xp.where(_is_leaf(nodes) & (nodes[..., 3] == GAP), found, nodes[..., 3])
    return xp.concatenate([nodes[..., :3], found[..., None]], -1)
