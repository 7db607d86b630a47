"""Entropies of discrete models, and how far apart two of them are.

The logarithm of a posterior is a sum of small tables, whose expectation or maximum is one contraction.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from pgmjax.analysis.steepness import Margin, Posteriors, Source
from pgmjax.contraction.contract import contract
from pgmjax.contraction.counts import log_gradient, log_joint
from pgmjax.contraction.network import Indices, Network, Task, volume
from pgmjax.contraction.semiring import REDOING, nan_marker_of, with_nan_marker
from pgmjax.contraction.tables import Segments, Stack, Tables
from pgmjax.core.arrays import Array, constant, finite, is_traced, log, namespace, nan_where, padded_rows
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import GAP, Domain, picked
from pgmjax.core.matrices import add_at
from pgmjax.core.names import Name, Names
from pgmjax.core.options import options
from pgmjax.core.parameters import scalar
from pgmjax.factors.tables.factor import Factor
from pgmjax.graph.elimination import adjacency_of, eliminate
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.masks import crosses_masks, exact_shares
from pgmjax.inference.planned import posterior
from pgmjax.inference.product import Product
from pgmjax.inference.question import TOTAL, Question, numbered

# Sets of variables whose entropies are added or subtracted. The first holds all the others.
Signed: TypeAlias = Sequence[tuple[int, Names]]

# With up to this many joint states, one query is the quickest way to all of those entropies.
_FEW = 64


class _LogTerms(NamedTuple):
    """Tables over some indices, of which those that are `fixed` have `codes`. Their sum is ln of a weight."""

    sizes: tuple[int, ...]
    fixed: Indices
    codes: Array
    # Each table's indices, and the places of its entries, with an axis for each index.
    tables: list[tuple[Indices, Array]]
    # Where the weight is `zero`, its logarithm stands at 0.
    logs: Array
    zero: Array


def components(scopes: Sequence[Indices]) -> Array:
    """A number for each scope, which is the same for those that shared indices connect."""
    from scipy.sparse import coo_array, csgraph

    owners = np.arange(len(scopes)).repeat(list(map(len, scopes)))
    indices = np.array([index for scope in scopes for index in scope], int) + len(scopes)
    count = max(len(scopes), indices.max(initial=0) + 1)
    links = coo_array((np.ones(len(owners), bool), (owners, indices)), (count, count))
    return csgraph.connected_components(links, directed=False)[1][: len(scopes)]


def _parts(network: Network, kept: set[int]) -> Iterator[tuple[list[int], Indices, set[int]]]:
    """The tensors that other indices than the `kept` connect, the kept ones that they touch, and those others."""
    parts = defaultdict(list)
    for tensor, part in enumerate(components([tuple(set(own) - kept) for own in network.free]).tolist()):
        parts[part].append(tensor)
    for tensors in parts.values():
        indices = {index for tensor in tensors for index in network.free[tensor]}
        yield tensors, tuple(sorted(indices & kept)), indices - kept


def _terms_of(
    question: Question,
    kept: set[int],
    measured: Collection[int] = (),
    sets: Sequence[tuple[int, set[int]]] = (),
) -> _LogTerms:
    """ln of the question's product once all but the `kept` indices are summed out.

    A tensor on kept indices stays as it is. Each connected part of the rest becomes one table on
    the kept indices that it touches. A term in which nothing `measured` is summed is the same in the
    entropy of each set that holds it. If the signs of those `sets` cancel, it is left out.
    """

    def cancels(scope: Indices) -> bool:
        return bool(sets) and not sum(sign for sign, own in sets if own.issuperset(scope))

    (network, tables, _), codes, xp = question.job, question.job_codes, question.xp
    # A term of 0 comes first, so that there is always one.
    found = [_table((), (), len(tables.entries))]
    by_edge: dict[tuple[Indices, bool], list[int]] = defaultdict(list)
    for tensors, edge, summed in _parts(network, kept):
        is_common = not edge or summed.isdisjoint(measured)
        if is_common and cancels(edge):
            continue
        if summed:
            by_edge[edge, is_common] += tensors
        else:
            start = tables.bounds[network.tables[tensors[0]]]
            found.append(_table(network.scopes[tensors[0]], network.sizes, start))
    values = tables.nonzero & ~tables.log_mask
    own = xp.where(
        tables.nonzero & tables.log_mask, tables.entries, xp.log(xp.where(values, tables.entries, 1))
    )
    logs, zero = [own, np.zeros(1, own.dtype)], [~tables.nonzero, np.zeros(1, bool)]
    # One more fixed index, the number of the row, serves the parts that evidence bears on.
    row, rows, start = len(network.sizes), padded_rows(question.rows), len(own) + 1
    sizes = (*network.sizes, rows)
    for (edge, _), tensors in by_edge.items():
        by_row, joint = _summed(network, tables, codes, tensors, edge)
        for whole, each in zip((logs, zero), joint):
            whole.append((xp.pad(each.T, [(0, rows - question.rows), (0, 0)]) if by_row else each).ravel())
        found.append(_table((row,) * by_row + edge, sizes, start))
        start += len(logs[-1])
    codes = numbered(codes)
    return _LogTerms(sizes, (*network.fixed, row), codes, found, xp.concatenate(logs), xp.concatenate(zero))


def _table(scope: Indices, sizes: Sequence[int], start: int) -> tuple[Indices, Array]:
    scope = tuple([index for index in scope if sizes[index] > 1])
    shape = [sizes[index] for index in scope]
    return scope, np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape)


def _summed(
    network: Network, tables: Tables, codes: Array, tensors: list[int], edge: Indices
) -> tuple[bool, tuple[Array, Array]]:
    """Whether some tensors differ by row, and their `log_joint`. Numbered afresh, parts alike share a plan."""
    number = {i: at for at, i in enumerate(dict.fromkeys(i for t in tensors for i in network.scopes[t]))}
    used, own = np.unique([network.tables[tensor] for tensor in tensors], return_inverse=True)
    lines = np.array([line for line, index in enumerate(network.fixed) if index in number], int)
    part = Network(
        tuple([network.sizes[index] for index in number]),
        tuple([tuple([number[index] for index in network.scopes[tensor]]) for tensor in tensors]),
        tuple(own.tolist()),
        tuple([number[network.fixed[line]] for line in lines]),
        tuple([number[index] for index in network.hint if index in number]),
    )
    entries = tables.entries[np.concatenate([np.arange(*tables.bounds[at : at + 2]) for at in used])]
    tables = Tables(
        entries, Segments(tables.segments.lengths[used]), tables.is_log[used], tables.is_traced[used]
    )
    codes = codes[lines] if len(lines) else namespace(codes).zeros((0, 1), np.int32)
    return bool(len(lines)), log_joint(part, tables, tuple([number[index] for index in edge]), codes)


class _AlignedTerms:
    """Some sums of terms on one set of tables, so that what they have in common cancels entry by entry.

    The last sum knows the indices of all. `logs` and `zeros` have the flat tables of each sum, the
    latter counting its terms that are zero.
    """

    def __init__(self, *sums: _LogTerms) -> None:
        starts: dict[Indices, int] = {}
        lengths, end, moves = [], 0, []
        for terms in sums:
            sources, targets = [], []
            for scope, places in terms.tables:
                if (key := tuple(sorted(scope))) not in starts:
                    starts[key], end = end, end + places.size
                    lengths.append(places.size)
                sources.append(places.transpose(sorted(range(len(scope)), key=scope.__getitem__)).ravel())
                targets.append(np.arange(starts[key], starts[key] + places.size))
            moves.append((np.concatenate(targets), np.concatenate(sources)))
        self.segments, self.codes = Segments(lengths), terms.codes
        self.network = Network(terms.sizes, tuple(starts), tuple(range(len(starts))), terms.fixed)
        self.dtype = np.result_type(*[terms.logs.dtype for terms in sums])
        self.logs, self.zeros = (
            [
                add_at(np.zeros(end, self.dtype), targets, array[sources].astype(self.dtype))
                for array, (targets, sources) in zip(arrays, moves)
            ]
            for arrays in zip(*[(terms.logs, terms.zero) for terms in sums])
        )

    def _holding(self, logs: Array) -> Tables:
        flags = np.ones(len(self.segments.lengths), bool)
        return Tables(logs, self.segments, flags, flags & (namespace(logs) is not np))

    def expectation(self, question: Question, scores: Array, marked: Array) -> tuple[Array, Array, Array]:
        """Each row's ln Z, its posterior mean of the sum of `scores`, and whether any `marked` entry can occur.

        Tables of ones join the question. The derivative of ln Z by each is its posterior.
        """
        (own, tables, _), mine = question.job, self.network
        numbers = tuple([len(tables.is_log) + table for table in mine.tables])
        network = Network(
            mine.sizes, own.scopes + mine.scopes, own.tables + numbers, mine.fixed, own.hint, own.numbering
        )
        if question.traced:

            def total(logs: Array) -> Array:
                return contract(network, tables + self._holding(logs), Task("total"), self.codes).log_total

            log_total, along = jax.linearize(total, jax.numpy.zeros_like(scores))
            return question.marked(log_total), along(scores), along(marked) > 0
        mean, occurs = np.zeros(question.rows), np.zeros(question.rows, bool)
        log_total = question.ask(Task("total")).log_total
        first, divisor = len(tables.entries), np.where(log_total > -np.inf, log_total, 0)
        for rows, places, logs in log_gradient(network, tables + self._holding(0 * scores), self.codes):
            added = places[:, 0] >= first
            places, logs = places[added] - first, logs[added]
            np.add.at(mean, rows, (np.exp(logs - divisor[rows]) * scores[places]).sum(0))
            np.logical_or.at(occurs, rows, ((marked[places] > 0) & (logs > -np.inf)).any(0))
        return log_total, mean, occurs

    def mass(self, question: Question, marked: Array) -> Array:
        """The posterior of the `marked` entries of a traced question, summed over its rows."""
        return self.expectation(question, constant(marked), marked)[1].sum()

    def greatest(self, scores: Array, barred: Array, differentiable: bool = True) -> Array:
        """Each row's greatest sum of `scores` among the states that have no `barred` entry."""
        xp, network = namespace(scores, barred, self.codes), self.network
        tables, codes = self._holding(xp.where(barred > 0, -np.inf, scores)), self.codes
        if free := tuple(sorted(set().union(*network.free))):
            best, states = contract(network, tables, Task("max", free), codes)
            if xp is np or not differentiable:
                return best
            # A maximum has the derivative of the state that attains it.
            network, codes = network.fixing(free), xp.concatenate([codes, xp.maximum(states, 0)])
        return contract(network, tables, Task("total"), codes).log_total


def _table_of(names: Names, product: Product, evidence: Evidence) -> Factor:
    return posterior(product, evidence, product.domain.numbered(names))


def _is_few(names: Names, product: Product) -> bool:
    return volume(product.domain.numbered(names), product.domain.sizes) <= _FEW


def _is_one_term(names: Names, product: Product, evidence: Evidence) -> bool:
    """Whether one term of a posterior has all its variables, so that their joint table is no larger."""
    question = Question(product, evidence, variables := product.domain.numbered(names), True)
    parts = _parts(question.job.network, _with_decided(question, names))
    return any(set(edge).issuperset(variables) for _, edge, _ in parts)


def _impossible_mass(signed: Signed, product: Product, evidence: Evidence) -> Array:
    """A zero that grows with the posterior of the impossible states of some sets, unless that cancels in their sum."""
    if _is_few(signed[0][1], product):
        values, impossible = Posteriors.of(_table_of(signed[0][1], product, evidence))
        return jax.numpy.where(impossible[0], values, 0).sum()
    # A state that is impossible in the last of several sets is so in the others.
    masses = []
    for _, names in signed[: max(1, len(signed) - 1)]:
        question = Question(product, evidence, product.domain.numbered(names), True)
        sets = [(sign, _with_decided(question, own)) for sign, own in signed]
        sums = _AlignedTerms(_terms_of(question, _with_decided(question, names), sets[0][1], sets))
        masses.append(sums.mass(question, sums.zeros[0]))
    return sum(masses)


def _with_decided(question: Question, names: Names) -> set[int]:
    """Some variables, and the auxiliary indices that they decide, which add no entropy."""
    variables = question.product.domain.numbered(names)
    return {*variables, *question.job.decided_by(variables)}


def table_entropy(table: Array, axes: int) -> Array:
    """-Σ p ln p over the last axes, in which 0 ln 0 is 0."""
    xp = namespace(table)
    return 0 - (table * log(xp.where(table == 0, 1, table))).sum(tuple(range(-axes, 0)))


def margins_of(joint: Factor, signed: Signed) -> list[Margin]:
    """The entropies of some sets of variables, as far as those are in a table."""
    axes = dict(zip(joint.scope, range(-len(joint.scope), 0)))
    margins = [Margin(sign, 0, tuple([axes[n] for n in axes if n not in own])) for sign, own in signed]
    return [each for each in margins if len(each.summed) < len(axes)]


def steep_entropies(
    source: Source, measure: Array, joint: Factor, again: Callable[..., Factor], signed: Signed
) -> Array:
    """A measure that holds these entropies of a table, with its derivatives by zeros. `again(*inputs)` is the table."""
    if not (source.may_be_zero and joint.scope):
        return measure
    tables, margins = [Posteriors.of(joint)], margins_of(joint, signed)
    return source.of_tables(measure, tables, lambda *inputs: [[again(*inputs).values]], margins)


def table_kl(p: Factor, q: Factor, cross: bool, within: Array = 0) -> Array:
    """The KL of two tables, or their `cross`-entropy, and the mean of whatever is added `within` each state."""
    mine, theirs, axes = p.log_values, q.log_values, tuple(range(-len(p.scope), 0))
    found = (p.values * ((0 if cross else finite(mine)) - finite(theirs) + within)).sum(axes)
    return scalar(namespace(found).where(((mine > -np.inf) & (theirs == -np.inf)).any(axes), np.inf, found))


def kl_margins(cross: bool, evidence: Evidence) -> list[Margin]:
    """The terms of a KL that may be steep. Only a weight is a zero of both models, so that they can cancel."""
    weighed = is_traced([each.entries for each in evidence.soft.values() if not each.is_log])
    return [Margin(1, 1)] if cross else [Margin(-1), Margin(1, 1)] if weighed else [Margin(-1)]


def entropies(source: Source, signed: Signed) -> Array:
    """The signed sum of some posterior entropies. The source has a product and evidence."""
    (product, evidence), every = source.inputs(), signed[0][1]
    with options(dtype="float64"), np.errstate(invalid="ignore"):
        # Only in one table can every infinity that cancels be seen to do so.
        may_cancel = source.may_be_zero and len(signed) > 1
        if _is_few(every, product) or (may_cancel and _is_one_term(every, product, evidence)):
            joint = _table_of(every, product, evidence)
            if not every:
                # With nothing asked, only the table itself says which rows are impossible.
                return scalar(0 * joint.values)
            found = sum(
                sign * table_entropy(joint.values.sum(out), len(every) - len(out))
                for sign, _, out in margins_of(joint, signed)
            )
            return steep_entropies(source, scalar(found), joint, partial(_table_of, every), signed)
        levelled = product.levelled()
        questions = {
            own: Question(levelled, evidence, product.domain.numbered(own)) for _, own in signed if own
        }
        each = {own: _entropy(question, own, every) for own, question in questions.items()}
        found, first = sum(sign * each[own][1] for sign, own in signed if own), questions[every]
        found = _past_masks(found, each[every][0], tuple(signed), True, product, evidence)
        found = _answer(first, found, first.impossible(each[every][0]))
    return source.steep(found, partial(_impossible_mass, signed))


def _entropy(question: Question, names: Names, every: Names) -> tuple[Array, Array]:
    """ln Z, and that less the mean log-weight."""
    sums = _AlignedTerms(_terms_of(question, _with_decided(question, names), _with_decided(question, every)))
    log_total, mean, lost = sums.expectation(question, sums.logs[0], sums.zeros[0])
    # A state of weight zero can occur only if a trace's dtype let that weight underflow.
    return log_total, nan_where(lost | _cancels(log_total - mean, log_total, mean), log_total - mean)


def _cancels(found: Array, log_total: Array, mean: Array) -> Array:
    """Whether a difference of totals and a mean has lost its digits, as when every way crosses a mask of -1e9."""
    # A concrete posterior is a weight less the total, and so has the total's rounding.
    with np.errstate(over="ignore", invalid="ignore"):
        error = abs(log_total) * np.finfo(log_total.dtype).eps * (1 if is_traced(mean) else 1 + abs(mean))
    return (error > (1 + abs(found)) / 100) & (log_total > -np.inf)


def _past_masks(
    found: Array,
    log_total: Array,
    signed: Signed,
    cross: bool,
    product: Product,
    evidence: Evidence,
    *other: Product,
) -> Array:
    """A measure that was `found` from totals or, where those cross masks, the same `_by_chain_rule`."""
    xp = namespace(found)
    deep = xp.where(xp.isnan(found) & (log_total > -np.inf), np.finfo(log_total.dtype).min, log_total)
    masked = reduce(or_, [crosses_masks(deep, each, evidence, deep.dtype) for each in (product, *other)])
    if masked is np.False_:
        return found
    how = signed, cross, found.dtype
    (exact,) = exact_shares((masked, found), _by_chain_rule, product, evidence, how, *other)
    return xp.where(xp.isnan(exact), found, exact)


def _by_chain_rule(product: Product, evidence: Evidence, how: Any, *other: Product) -> tuple[Array, Array]:
    """A signed sum of cross-entropies or KLs, with the `other` or else with itself. It subtracts no totals.

    Its terms are those of each variable given its neighbours when it is eliminated, whose posteriors keep their digits.
    """
    (signed, cross, dtype), found, domain = how, jax.numpy.zeros(evidence.codes.shape[1]), product.domain
    if REDOING.get() != "exactly":
        # Without the host, this would be compiled and allocated for every call.
        return np.False_, (found + np.nan).astype(dtype)
    for sign, names in [each for each in signed if each[1]]:
        mine = Question(product, evidence, domain.numbered(names), True)
        kept = set(mine.variables) if other else _with_decided(mine, names)
        edges = [edge for _, edge, _ in _parts(mine.job.network, kept)]
        for each in other:
            theirs = Question(
                each, _restated(evidence, domain, each.domain), each.domain.numbered(names), True
            )
            parts = _parts(theirs.job.network, set(theirs.variables))
            edges += [domain.numbered(picked(each.domain.names, edge)) for _, edge, _ in parts]
        sizes = mine.job.network.sizes
        order = eliminate(adjacency_of(edges, len(sizes)), sizes, stages=[sorted(set().union(*edges))])
        cliques = [(*sorted(around), index) for index, around in zip(order.order, order.neighbours)]
        ours = others = _posteriors(mine, cliques)
        for each in other:
            named = [picked(domain.names, clique) for clique in cliques]
            others = [
                table[(..., *np.ix_(*[order_in(each.domain, domain, name) for name in own]))]
                for own, table in zip(named, _posteriors(theirs, list(map(each.domain.numbered, named))))
            ]
        for p, q in zip(ours, others):
            terms = p * ((0 if cross else _log_conditional(p)) - _log_conditional(q))
            # The other's posterior may have underflowed.
            found += sign * nan_where((p > 0) & (q == 0), terms).reshape(len(found), -1).sum(1)
        tables = mine.job.tables
        found = with_nan_marker(found, nan_marker_of([jax.numpy.where(tables.log_mask, 1, tables.entries)]))
    return np.False_, found.astype(dtype)


def _log_conditional(table: Array) -> Array:
    """Of the last axis given the others. It stands at 0 where the table is zero."""
    own, whole = (log(jax.numpy.where(table > 0, each, 1)) for each in (table, table.sum(-1, keepdims=True)))
    return own - whole


def _posteriors(question: Question, scopes: list[Indices]) -> list[Array]:
    """Those of several sets of indices, with rows first, as the gradient of ln Z by a table on each."""
    own, tables, _ = question.job
    row, sizes, first = len(own.sizes), (*own.sizes, question.rows), len(tables.is_log)
    scopes, numbers = [(row, *scope) for scope in scopes], range(first, first + len(scopes))
    network = Network(sizes, (*own.scopes, *scopes), (*own.tables, *numbers), (*own.fixed, row), own.hint)

    def total(logs: list[Array]) -> Array:
        added = Tables.of([Stack(each, 1, True) for each in logs], np.float64)
        return contract(network, tables + added, TOTAL, numbered(question.job_codes)).log_total.sum()

    return jax.grad(total)([jax.numpy.zeros([sizes[index] for index in scope]) for scope in scopes])  # type: ignore[no-any-return]


def kl(source: Source, names: Names, cross: bool) -> Array:
    """The mean under the first posterior of the log-ratio of the two on some variables, or their `cross`-entropy.

    The source has two products and evidence.
    """
    product, other, evidence = source.inputs()
    margins = kl_margins(cross, evidence)
    if names and len(margins) > 1 and (_is_few(names, product) or _is_one_term(names, product, evidence)):

        def again(*inputs: Any) -> list[list[Array]]:
            return [[each.values for each in _both_tables(names, *inputs)]]

        p, q = _both_tables(names, product, other, evidence)
        return source.of_tables(table_kl(p, q, cross), [Posteriors.of(p, q)], again, margins)
    with options(dtype="float64"):
        mine, theirs, sums = _compared(product, other, evidence, names)
        scores = -sums.logs[1] if cross else sums.logs[0] - sums.logs[1]
        log_total, mean, excluded = sums.expectation(mine, scores, sums.zeros[1])
        if mine.traced:
            # The probability of the excluded states may underflow, but their number cannot.
            excluded = sums.greatest(sums.zeros[1], sums.zeros[0], differentiable=False) > 0.5
        their_total = theirs.ask(TOTAL).log_total
        impossible = mine.impossible(mine.xp.minimum(log_total, their_total))
    with np.errstate(invalid="ignore"):
        found = mean + (their_total if cross else their_total - log_total)
        found = nan_where(_cancels(found, mine.xp.minimum(log_total, their_total), mean), found)
        least = mine.xp.where(excluded, 0, mine.xp.minimum(log_total, their_total))
        found = _past_masks(found, least, ((1, names),), cross, product, evidence, other)
        found = _answer(mine, mine.xp.where(excluded, np.inf, found), impossible)
    return source.steep(found, partial(_excluded_mass, names, cross))


def _both_tables(names: Names, product: Product, other: Product, evidence: Evidence) -> tuple[Factor, Factor]:
    """The traced posteriors of two models, in the first's order of states."""
    orders = np.ix_(*[order_in(other.domain, product.domain, name) for name in names])
    mine = _table_of(names, product, evidence)
    theirs = _table_of(names, other, _restated(evidence, product.domain, other.domain))
    ordered = Factor.of(names, theirs.values[(..., *orders)], mine.declared)
    return mine, ordered.with_logs(lambda: theirs.log_values[(..., *orders)])


def _excluded_mass(names: Names, cross: bool, product: Product, other: Product, evidence: Evidence) -> Array:
    """The first model's posterior of the states that make `kl` steep: for a cross-entropy, only the other's zeros."""
    variables = product.domain.numbered(names)
    # A weight on a measured variable is a factor of both posteriors, and so is not in their ratio.
    shared = {
        variable: each.holding(jax.numpy.where(each.entries == 0, 1, each.entries))
        for variable, each in evidence.soft.items()
        if variable in variables and is_traced(each.entries) and not (cross or each.is_log)
    }
    if not (cross or shared):
        return _impossible_mass([(1, names)], product, evidence)
    sums = _compared(product, other, evidence._replace(soft={**evidence.soft, **shared}), names)[2]
    return sums.mass(Question(product, evidence, variables, True), sum(sums.zeros[cross:]))


def distance(source: Source, names: Names) -> Array:
    """The greatest log-ratio of two posteriors less the least, in which 0/0 counts as 1."""
    product, other, evidence = source.inputs()
    with options(dtype="float64"), np.errstate(invalid="ignore"):
        mine, _, sums = _compared(product, other, evidence, names)
        ratio, (my_zeros, their_zeros) = sums.logs[0] - sums.logs[1], sums.zeros
        # The most zeros that one model has in any state that the other allows.
        unshared = sums.greatest(their_zeros, my_zeros), sums.greatest(my_zeros, their_zeros)
        wrong = [0 * terms.sum() for terms in sums.logs] + [
            0 if evidence.invalid is None else nan_where(evidence.invalid, 0)
        ]
        impossible = mine.impossible(sum(wrong, unshared[0] + unshared[1]))
        spread = sums.greatest(ratio, my_zeros + their_zeros) + sums.greatest(-ratio, my_zeros + their_zeros)
        found = _answer(mine, mine.xp.where(unshared[0] + unshared[1] > 0.5, np.inf, spread), impossible)

    def mass(product: Product, other: Product, evidence: Evidence) -> Array:
        theirs = _restated(evidence, product.domain, other.domain)
        return sum(_impossible_mass([(1, names)], *each) for each in ((product, evidence), (other, theirs)))

    return source.steep(found, mass)


def _answer(question: Question, found: Array, impossible: Array | None) -> Array:
    return question.per_row(found if impossible is None else nan_where(impossible, found))


def _compared(
    product: Product, other: Product, evidence: Evidence, names: Names
) -> tuple[Question, Question, _AlignedTerms]:
    """The same question of two models, and the terms of both on the indices of the first."""
    product, other = product.levelled(), other.levelled()
    domain, traced = product.domain, bool(product.tracers or other.tracers)
    shared = dict.fromkeys([*names, *[domain.names[variable] for variable in evidence.variables]])
    orders = {name: order_in(other.domain, domain, name) for name in shared}
    mine = Question(product, evidence, domain.numbered(names), traced)
    theirs = Question(other, _restated(evidence, domain, other.domain), other.domain.numbered(names), traced)
    first, second = (_terms_of(question, set(question.variables)) for question in (mine, theirs))
    matches = {other.domain.numbers[name]: (domain.numbers[name], order) for name, order in orders.items()}
    return mine, theirs, _AlignedTerms(first, _reindexed(second, first, matches))


def order_in(theirs: Domain, mine: Domain, name: Name) -> Array:
    """Where each of my states of a variable stands among theirs."""
    if name not in theirs:
        raise ModelError(
            f"the other model has no discrete variable {name!r}. Name the shared ones in variables=."
        )
    places = {label: at for at, label in enumerate(theirs[name])}
    if places.keys() != set(mine[name]):
        raise ModelError(
            f"{name} has the states ({listing(mine[name])}), but ({listing(theirs[name])}) in the other model"
        )
    return np.array([places[label] for label in mine[name]], np.int32)


def _restated(evidence: Evidence, mine: Domain, theirs: Domain) -> Evidence:
    """Evidence in another model's numbers for variables and states."""
    orders = {variable: order_in(theirs, mine, mine.names[variable]) for variable in evidence.variables}

    def numbers(variables: Indices) -> Indices:
        return tuple([theirs.numbers[mine.names[variable]] for variable in variables])

    tables = [np.append(orders[variable], np.int32(GAP)) for variable in evidence.lines]
    # A gap's code reaches back to the end of the table before, and every table ends in a gap.
    starts = np.cumsum([0, *map(len, tables)], dtype=np.int32)[:-1, None]
    lookup = namespace(evidence.codes).asarray(np.concatenate([*tables, [GAP]]), np.int32)
    soft = [
        each.holding(each.entries[..., np.argsort(orders[variable])])
        for variable, each in evidence.soft.items()
    ]
    return evidence._replace(
        hard=numbers(evidence.hard),
        gappy=numbers(evidence.gappy),
        codes=lookup[evidence.codes + starts],
        soft=dict(zip(numbers(tuple(evidence.soft)), soft)),
        decoupled=(),
    )


def _reindexed(terms: _LogTerms, first: _LogTerms, matches: dict[int, tuple[int, Array]]) -> _LogTerms:
    """Terms on the indices of `first`, in its order of states. Fixed indices that have no match are added."""
    lines = np.array([line for line, index in enumerate(terms.fixed) if index not in matches], int)
    added = {terms.fixed[line]: at for at, line in enumerate(lines, len(first.sizes))}
    numbers, tables = added | {index: match for index, (match, _) in matches.items()}, []
    for scope, places in terms.tables:
        for axis, index in enumerate(scope):
            places = places.take(matches[index][1], axis) if index in matches else places
        tables.append((tuple([numbers[index] for index in scope]), places))
    return terms._replace(
        sizes=first.sizes + tuple([terms.sizes[index] for index in added]),
        fixed=first.fixed + tuple(added.values()),
        codes=namespace(first.codes).concatenate([first.codes, terms.codes[lines]]),
        tables=tables,
    )
