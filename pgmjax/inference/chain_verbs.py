"""The engine of a chain of variables with the same states, which answers by scans."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.chain import linear_chain
from pgmjax.contraction.chain.linear_chain import Links, runs_in_parallel
from pgmjax.contraction.chain.slice import greatest
from pgmjax.contraction.exact import depth_limit, doubted, is_deep, mended
from pgmjax.contraction.kernels.decoding import SORTING
from pgmjax.contraction.network import Indices
from pgmjax.contraction.recurrence import TURNS, any_of, execute, unless_any
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.run import Axes
from pgmjax.contraction.runner.tiles import in_tiles_of_draws
from pgmjax.contraction.semiring import Values
from pgmjax.core.arrays import (
    Array,
    constant,
    finite,
    is_traced,
    marked_where,
    namespace,
    nan_where,
    precision_of,
    stack_vectors,
)
from pgmjax.core.labels import GAP, Domain
from pgmjax.core.matrices import with_rank
from pgmjax.inference.assignments import noise_for
from pgmjax.inference.engine import Engine, JointArrays, MarginalArrays, StateArrays
from pgmjax.inference.evidence import Asked, Evidence, Variables
from pgmjax.inference.plan_summary import PlanSummary

# A pass keeps about this many arrays with a number for each state, position and row.
_COPIES = 8


class Scores(NamedTuple):
    """(*batch, T, k) and (*batch or nothing, T - 1 or 1, k, k) log-scores, and (*batch) lengths or None."""

    unary: Array
    pairwise: Array
    lengths: Array | None


@final
class ChainQuestion:
    """Rows are the last axis. Past a row's length, each position has its first state and no link.

    `links` leaves the evidence out. `codes` is (positions, rows), with gaps where nothing is observed.
    """

    def __init__(self, domain: Domain, scores: Scores, evidence: Evidence, traced: bool = False) -> None:
        length, size = scores.unary.shape[-2:]
        self.domain, self.evidence, self.shape, self.rows = domain, evidence, evidence.shape, evidence.rows
        check_result_fits(_COPIES * length * size * self.rows)
        inputs = jax.tree.leaves((scores, evidence.codes, list(evidence.soft.values())))
        self.traced = traced or is_traced(inputs)
        self.xp = xp = jnp if self.traced else np
        self.dtype = precision_of(inputs) if self.traced else np.dtype(np.float64)

        lengths = xp.reshape(length if scores.lengths is None else scores.lengths, (1, -1))
        self.padded = scores.lengths is not None
        self.live = live = np.arange(length)[:, None] < lengths
        unary = xp.moveaxis(self._cast(scores.unary).reshape(-1, length, size), 0, -1)
        pairwise = self._cast(scores.pairwise)
        pairwise = xp.moveaxis(pairwise, 0, -1) if pairwise.ndim == 4 else pairwise[..., None]
        self.invalid = (
            any_of(~(unary < np.inf).all(1) & live, (0,))
            | any_of(any_of(~(pairwise < np.inf), (1, 2)) & live[1:], (0,))
            | ((lengths[0] < 0) | (lengths[0] > length))
            | (False if evidence.invalid is None else evidence.invalid)
        )
        nothing = np.where(np.arange(size) == 0, 0, -np.inf).astype(self.dtype)[None, :, None]
        self.links = Links(
            xp.where(live[:, None] & (unary < np.inf), unary, nothing),
            xp.where(pairwise < np.inf, pairwise, 0),
            xp.broadcast_to(live[1:], (length - 1, unary.shape[2])),
        )
        self.codes = xp.where(live, _spread(evidence.codes, evidence.hard + evidence.gappy, length, GAP), GAP)
        # The logarithms of soft evidence. If some came as traced weights: those, and the logarithms of the rest.
        self.soft, self.weights = None, None
        if evidence.soft:
            weights = self._by_position([each.logs for each in evidence.soft.values()], 0)
            self.invalid = self.invalid | xp.isnan(weights).any((0, 1))
            self.soft = xp.where(xp.isnan(weights), 0, weights)
            given = [(each, is_traced(each.entries) and not each.is_log) for each in evidence.soft.values()]
            if any(apart for _, apart in given):
                own = [each.entries if apart else np.ones(size) for each, apart in given]
                rest = [np.zeros(size) if apart else each.logs for each, apart in given]
                self.weights = (
                    xp.where(xp.isnan(weights), 1, self._by_position(own, 1)),
                    xp.where(xp.isnan(weights), 0, self._by_position(rest, 0)),
                )

    def _cast(self, array: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.xp.asarray(array.astype(self.dtype))

    def _by_position(self, arrays: list[Array], other: int) -> Array:
        """An array for each position that has soft evidence, as (positions, states, rows)."""
        xp, (length, size, _) = self.xp, self.links.unary.shape
        lines = [xp.broadcast_to(self._cast(each).reshape(-1, size), (self.rows, size)) for each in arrays]
        spread = _spread(xp.moveaxis(stack_vectors(lines), 0, -1), tuple(self.evidence.soft), length, other)
        return xp.where(self.live[:, None], spread, other)

    def run(
        self, function: Callable[..., Any], *arrays: Any, static: Any = None, power: int = 2, ranks: int = 0
    ) -> Any:
        """Call a scan whose steps each take states ** power terms a row, and perhaps keep a beam of some `ranks`."""
        length, size, _ = self.links.unary.shape
        terms, axes = (size**power + SORTING * ranks * size) * self.rows, Axes(self.rows, -1, -1)
        turns = TURNS if power == 2 and not ranks and runs_in_parallel(length, size, self.rows) else length
        return execute(function, *arrays, static=static, steps=length, terms=terms, parallel=turns, axes=axes)

    def answer(
        self, function: Callable[..., Any], *arrays: Any, in_logs: bool = False, **settings: Any
    ) -> Any:
        """`run` a function whose first result is a total, and again with exact sums if every path crosses a mask.

        Its arguments are the links, the codes, any soft evidence as `weighed` takes it, and these `arrays`.
        """
        arrays = *self.given, *arrays
        how = function, settings.pop("static", None)
        found = self.run(_checked, *arrays, static=how, **settings)
        return mended(found, _checked, *arrays, static=how, in_logs=in_logs)

    @property
    def given(self) -> tuple[Links, Array, Any]:
        """The arguments of `weighed`."""
        return self.links, self.codes, self.weights or self.soft

    def marked(self, log_total: Array) -> Array:
        """NaN, in the derivative too, for the rows that a concrete call would have refused."""
        return marked_where(self.invalid, log_total)

    def total(self, log_total: Array) -> Array:
        """The same, as an `Engine` gives it."""
        return self.xp.asarray(self.marked(log_total))


def conditioned(links: Links, codes: Array, soft: Array | None) -> Links:
    """The links with hard and soft evidence in their unary scores, which are then for every row."""
    xp, states = namespace(*links, codes, soft), np.arange(links.unary.shape[1])[None, :, None]
    unary = xp.where((codes[:, None] == states) | (codes[:, None] == GAP), links.unary, -np.inf)
    unary = unary if soft is None else unary + soft
    return Links(unary, links.pairwise, xp.broadcast_to(links.linked, (len(unary) - 1, unary.shape[2])))


def _spread(known: Array, positions: tuple[int, ...], length: int, other: int) -> Array:
    """An array with a line for some positions, as one with a line for each."""
    if positions == tuple(range(length)):
        return known
    xp, lines = namespace(known), np.full(length, len(positions))
    lines[list(positions)] = np.arange(len(positions))
    return xp.concatenate([known, xp.full((1, *known.shape[1:]), other, known.dtype)])[lines]


@final
class ChainScan(Engine):
    """The engine of one chain or a batch. Past a row's length, posteriors are all zeros and codes are gaps.

    What no scan answers goes to the engine of its `network`.
    """

    def __init__(self, variables: Variables, scores: Scores, network: Callable[[], Engine]) -> None:
        self.variables, self.scores, self.network = variables, scores, network

    def question(self, evidence: Evidence, traced: bool = False) -> ChainQuestion:
        """The scores and the evidence as links."""
        return ChainQuestion(self.variables.discrete, self.scores, evidence, traced)

    def _is_whole(self, asked: Asked) -> bool:
        return self.variables.domain_of(asked.discrete) is self.variables.discrete

    def log_partition(self, evidence: Evidence) -> Array:
        question = self.question(evidence)
        return question.total(question.answer(_total))

    def log_prob(self, evidence: Evidence) -> Array:
        question = self.question(evidence)
        labelled = len(evidence.hard + evidence.gappy) == len(question.domain) and not evidence.soft
        found = (
            question.answer(_of_labels, question.live if evidence.gappy else None)
            if labelled
            else question.answer(_of_evidence)
        )
        return question.total(nan_where(question.xp.isnan(found[0]), found[1]))

    def marginals(self, evidence: Evidence, asked: Asked) -> MarginalArrays:
        question = self.question(evidence)

        def found(in_logs: bool) -> tuple[Array, Array]:
            log_total, tables = question.answer(_marginals, static=in_logs, in_logs=in_logs)
            tables = question.xp.where(question.live[:, None], tables, -np.inf if in_logs else 0)
            tables = tables if self._is_whole(asked) else tables[np.array(asked.discrete, int)]
            return log_total, tables.reshape(len(tables) * tables.shape[1], question.rows)

        log_total, flat = found(False)
        return MarginalArrays(question.total(log_total), flat, packed=True, in_logs=lambda: found(True)[1])

    def joint(self, evidence: Evidence, asked: Asked) -> JointArrays:
        question, variables = self.question(evidence), asked.discrete
        check_result_fits(question.domain.sizes[0] ** len(variables) * question.rows)
        xp = question.xp
        if not variables:
            log_total = question.answer(_total)
            values, logs = xp.ones_like(log_total), xp.zeros_like(log_total)
        else:
            kept = kept_positions(question, variables)
            log_total, values, logs = question.answer(_joint, static=kept, power=3, in_logs=True)
            live = question.live[max(variables)][(None,) * len(variables)]
            order = [len(variables), *np.argsort(np.argsort(variables))]
            values = xp.where(live, values, 0).transpose(order)
            logs = xp.where(live & (logs != -np.inf), logs, -np.inf).transpose(order)
        return JointArrays(question.total(log_total), variables, values, lambda: logs)

    def best(self, evidence: Evidence, asked: Asked) -> StateArrays:
        found = self.k_best(evidence, asked, 1)
        return found._replace(codes=found.codes[:, 0], log_prob=found.log_prob[0])

    def k_best(self, evidence: Evidence, asked: Asked, k: int) -> StateArrays:
        question, variables = self.question(evidence), asked.discrete
        live, xp, ranks = question.live, question.xp, k * (k > 1)
        if self._is_whole(asked):
            log_total, states, found = question.answer(_best, static=(k, None), ranks=ranks)
        elif variables:
            how = k, kept_positions(question, variables)
            log_total, states, found = question.answer(_best, static=how, ranks=ranks, power=3)
            states, live = states[np.argsort(np.argsort(variables))], live[np.array(variables)]
            if question.weights is not None:
                codes = _spread(states, variables, len(question.domain), GAP)
                _, again = jax.vmap(partial(question.answer, _of_states), 1)(codes)
                found = xp.where(found == -np.inf, -np.inf, again)
        else:
            log_total = question.answer(_total)
            states, live, found = question.codes[:0, None], live[:0], xp.zeros_like(log_total)[None]
        log_total = question.total(log_total)
        found = xp.where(log_total[None] > -np.inf, found, -np.inf)
        found = found * question.marked(xp.ones_like(log_total))[None]
        codes = xp.where(live[:, None], states, GAP).astype(np.int32)
        return StateArrays(log_total, codes, None, found, question.padded)

    def draw(self, evidence: Evidence, draws: int, seed: Any) -> StateArrays:
        question = self.question(evidence, is_traced(seed))
        traced_dtype = question.dtype if question.traced else None
        noise = noise_for(seed, len(question.domain), draws, question.rows, traced_dtype)
        run = partial(question.answer, _drawn)
        log_total, states = in_tiles_of_draws(run, noise, question.domain.sizes[0])
        codes = question.xp.where(question.live[:, None], states, GAP).astype(np.int32)
        return StateArrays(question.total(log_total), codes, padded=question.padded)

    def plan(self, evidence: Evidence, asked: Asked) -> PlanSummary:
        return self.network().plan(evidence, asked)

    def independent(self, context: Evidence, x: Asked, y: Asked, z: Asked) -> Array:
        return self.network().independent(context, x, y, z)


def weighed(links: Links, codes: Array, soft: Any) -> tuple[Links, Array | None]:
    """The links with all the evidence in them but any traced weights, and those."""
    weights, logs = soft if isinstance(soft, tuple) else (None, soft)
    return conditioned(links, codes, logs), weights


def whole(links: Links, weights: Array | None) -> Links:
    """The links with those weights too, by whose zeros they have no derivative."""
    return links if weights is None else links._replace(unary=links.unary + Values.log(weights))


def _checked(links: Links, codes: Array, soft: Any, *more: Any) -> Any:
    """A function's results, whose total is also doubted where soft evidence was added to nothing but masks."""
    *arrays, (function, static) = more
    found = function(links, codes, soft, *arrays, *[static] * (static is not None))
    if soft is None:
        return found
    tops = greatest(whole(*weighed(links, codes, soft)).unary, 1)
    masked = is_deep(tops, depth_limit(tops.dtype), (), (0, 1))
    return (doubted(found[0], masked), *found[1:]) if isinstance(found, tuple) else doubted(found, masked)


def _total(links: Links, codes: Array, soft: Any) -> Array:
    return linear_chain.log_total(*weighed(links, codes, soft))


def _marginals(links: Links, codes: Array, soft: Any, in_logs: bool) -> tuple[Array, Array]:
    return linear_chain.marginals(*weighed(links, codes, soft), in_logs)


def _joint(links: Links, codes: Array, soft: Any, kept: Indices) -> tuple[Array, Array, Array]:
    """ln of the total, and the posterior of some positions as values and as logarithms."""
    links, weights = weighed(links, codes, soft)
    log_total = linear_chain.log_total(links, weights)
    logs = linear_chain.log_joint(linear_chain.summed_to(whole(links, weights), kept))
    if weights is None:
        return log_total, namespace(logs).exp(logs), logs
    return log_total, *linear_chain.joint_with_zeros(logs, links, weights, kept)


def _drawn(links: Links, codes: Array, soft: Any, noise: Array) -> tuple[Array, Array]:
    return linear_chain.drawn_states(whole(*weighed(links, codes, soft)), noise)


def _of_evidence(links: Links, codes: Array, soft: Any) -> tuple[Array, Array]:
    links, _ = links.centred()
    return _share(_total(links, codes, soft), links)


def _of_states(links: Links, codes: Array, soft: Any, states: Array) -> tuple[Array, Array]:
    """ln of the posterior of some states, with its derivatives by weights of zero."""
    links, weights = weighed(links, codes, soft)
    links, _ = links.centred()
    return _share(linear_chain.log_total(conditioned(links, states, None), weights), links, weights)


def _of_labels(links: Links, codes: Array, _: None, live: Array | None) -> tuple[Array, Array]:
    """As `_of_evidence`. A path with no gaps is looked up, which spares one of the two scans.

    There may be gaps among the positions that are `live`, if those are given.
    """
    links, xp = links.centred()[0], namespace(*links, codes)
    score = linear_chain.path_score(links, xp.maximum(codes, 0))
    gaps = np.False_ if live is None else (codes == GAP) & live
    return _share(
        unless_any(gaps, score, lambda: linear_chain.log_total(conditioned(links, codes, None))), links
    )


def _best(
    links: Links, codes: Array, soft: Any, how: tuple[int, Indices | None]
) -> tuple[Array, Array, Array]:
    """ln of the total, the k best paths through all positions or those that are kept, and ln of their shares."""
    (k, kept), (links, weights) = how, weighed(links, codes, soft)
    if kept is not None:
        summed = linear_chain.summed_to(whole(links, weights), kept)
        return linear_chain.log_total(links, weights), *_best(summed, np.full((1, 1), GAP), None, (k, None))[
            1:
        ]
    links, offset = links.centred()
    if k == 1:
        path = linear_chain.best_states(whole(links, weights))
        scores, states = linear_chain.path_score(whole(links, weights), path)[None], path[:, None]
    else:
        scores, states = linear_chain.k_best_states(whole(links, weights), k)
    log_total = linear_chain.log_total(links, weights)
    found = _over(scores, log_total)
    # Rounding must not give a probability above 1.
    return offset + log_total, states, found - constant(namespace(found).maximum(found, 0))


def _share(log_weight: Array, links: Links, weights: Array | None = None) -> tuple[Array, Array]:
    """ln of the total, which is doubted if the part is, and of the part's share."""
    log_total = linear_chain.log_total(links, weights)
    return doubted(log_total, log_weight == np.inf), _over(log_weight, log_total)


def _over(log_weight: Array, log_total: Array) -> Array:
    """Where the total is 0 the part has no weight either, and that stays -inf."""
    return log_weight - finite(with_rank(log_total, log_weight.ndim))


def kept_positions(question: ChainQuestion, variables: Indices) -> Indices:
    """Some positions in order, once it is known that the others can be summed out."""
    kept, size = tuple(sorted(variables)), question.links.unary.shape[1]
    check_result_fits((kept[-1] - kept[0] + size) * size**2 * question.rows)
    return kept
