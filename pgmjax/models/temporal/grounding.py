"""A template and some observations, as the chain that a sweep contracts.

A discrete variable that is observed at every step only picks rows of tables, and so leaves the interface.
A leaf is summed out at once wherever it is a gap. Every other variable is an index of the slice.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import product
from math import prod
from typing import Any, final

import numpy as np

from pgmjax.contraction.chain.forward_backward import ChainShape, ChainTables, Times
from pgmjax.contraction.chain.slice import centred, greatest
from pgmjax.contraction.chain.viterbi import States
from pgmjax.contraction.network import Indices, positions_in
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.semiring import nan_marker_of
from pgmjax.core.arrays import Array, is_traced, namespace, nan_unless, traced_dtype
from pgmjax.core.names import Name, Names
from pgmjax.core.options import current_options
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.indicators import digits_of
from pgmjax.models.temporal.columns import belief_terms, columns_of
from pgmjax.models.temporal.sequences import Belief, Sequences
from pgmjax.models.temporal.template import Previous, TwoSlices, entries_of, margins_of, plain
from pgmjax.models.temporal.terms import Collector, Features, features_of

# Densities of parts of the interface are spread over the whole of it only up to this many entries.
_SPREAD = 2**23


@final
class Grounding:
    """Arrays here are (steps, sequences). A column under a `Previous` name is that column one step late.

    The variables in `opened` are indices even if they are leaves, and so are those with a likelihood.
    `maximising` keeps the latter out, and auxiliary indices too.
    `others` are any further arguments of the question, which may be traced.
    """

    def __init__(
        self,
        template: TwoSlices,
        sequences: Sequences,
        belief: Belief | None = None,
        opened: Collection[Name] = (),
        maximising: bool = False,
        others: Any = None,
    ) -> None:
        self.template, self.sequences, self.belief, self.maximising = template, sequences, belief, maximising
        inputs = [*template.first.values(), *template.step.values()], sequences.codes, sequences.values
        state = None if belief is None else (belief.state, belief.lengths)
        self.dtype = traced_dtype(inputs, state, others, sequences.likelihood) or current_options().dtype
        self.shape, self.live = (sequences.steps, sequences.count), sequences.live.T
        self.first = template.first if belief is None else template.step
        self.offset: Array = np.zeros(sequences.count, self.dtype)
        soft, log_scale = sequences.scaled_likelihood()
        self.soft = {name: weights.holding(weights.entries.swapaxes(0, 1)) for name, weights in soft.items()}
        if soft:
            self.offset, opened = log_scale.astype(self.dtype), opened if maximising else {*opened, *soft}
        states, parents = template.states, {plain(name) for name in template.parents}
        untabled = {
            name for cpds in (self.first, template.step) for name in cpds if not cpds[name].as_table()
        }
        self.leaves = {*template.variables} - parents - {*opened} - untabled.intersection(states)
        self.codes, self.values, self.known, self.kept, valid = columns_of(
            template, sequences, belief, self.leaves
        )
        self._require(valid)
        interface = [name for name in template.interface if name in states]
        self.hidden = Names([name for name in interface if name not in self.known and len(states[name]) > 1])
        check_result_fits(prod([len(states[name]) for name in self.hidden]))
        self._collect()

    def index(self, name: Name) -> int:
        """A discrete variable's index, in the slice or in the one before."""
        states = self.template.states
        return states.numbers[plain(name)] + len(states) * isinstance(name, Previous)

    def indices(self, names: Sequence[Name]) -> Indices:
        """Those of several."""
        return tuple(map(self.index, names))

    def measured(self, names: Sequence[Name]) -> Array:
        """The (steps, sequences, names) values of continuous variables, which are NaN if there is no column."""
        columns = [self.values.get(name, np.full((1, 1), np.nan, self.dtype)) for name in names]
        xp = namespace(*columns)
        return xp.stack([xp.broadcast_to(column, self.shape) for column in columns], -1)

    def chain(
        self, first: Sequence[Indices] = (), step: Sequence[Indices] = ()
    ) -> tuple[ChainShape, ChainTables]:
        """The chain, in whose slices some term has all the indices of each of these sets."""
        after, before = self.indices(self.hidden), self.indices([Previous(name) for name in self.hidden])
        opening, opening_terms = self.opening.finished((), after, first)
        later, terms = self.later.finished(before, after, step)
        xp = namespace(self.live)
        linked = xp.concatenate([self.live[1:], xp.zeros_like(self.live[:1])])
        weights, is_log = self.later.cast(*self._weights)
        is_padded = self.sequences.lengths is not None
        seen = _where(self.live, self._seen, len(weights) - 1) if is_padded else self._seen
        when = Times(namespace(seen).broadcast_to(seen, self.shape), linked, terms.picks)
        count = len(opening_terms.tables)
        addends = self.opening.addends | {count + at: each for at, each in self.later.addends.items()}
        if self._addends:
            padded = [namespace(each).pad(each, [(0, 1), (0, 0)]) for each in self._addends]
            addends[count + len(terms.tables)] = tuple([self.later.cast(each, True)[0] for each in padded])
        return ChainShape(opening, later, is_log), ChainTables(
            opening_terms, terms.tables, weights, when, self.nan_marker, addends or None
        )

    def path_columns(self, states: States, draws: int) -> dict[Name, Array]:
        """The (steps, draws, sequences) states of each variable but the leaves, in its slice and the one before."""
        (first, later), (steps, rows), template = states, self.shape, self.template
        columns = {name: codes[:, None] for name, codes in self.known.items()}
        nothing = np.zeros((steps, draws, rows), np.int32)
        for name in {*template.parents, *template.variables}.difference(columns):
            if plain(name) in template.states:
                parts = [first.get(self.index(name), nothing[:1]), later.get(self.index(name), nothing)[:-1]]
                columns[name] = namespace(*parts).concatenate(parts)
        return columns

    def _require(self, valid: Array) -> None:
        """What a concrete call would have refused makes a traced one NaN."""
        if is_traced(valid):
            self.offset = self.offset + nan_unless(valid, 0).astype(self.dtype)

    def _collect(self) -> None:
        template, rows = self.template, self.shape[1]
        sizes = template.states.sizes * 2
        known = {self.index(name): codes for name, codes in self.known.items()}
        scheduled = {self.index(Previous(each.name)) for each in template.schedules}
        at_first = {i: codes[:1] for i, codes in known.items() if i < len(sizes) // 2 or i in scheduled}
        at_first |= {self.index(Previous(n)): codes for n, codes in self.kept.items() if n in template.states}
        self.opening = Collector(sizes, at_first, (1, rows), self.dtype)
        self.later = Collector(
            sizes, {i: _following(codes) for i, codes in known.items()}, self.shape, self.dtype
        )
        self.whole = Collector(sizes, known, self.shape, self.dtype)
        tables = [table for name in self._steady_leaves() if (table := template.step[name].as_table())]
        self.features = features_of(tables, self.sequences)
        stacked = {name for each in self.features for name in each.children}
        self._likelihoods = {each: each.likelihoods(self.dtype) for each in self.features}
        weighed = self._weigh(self.whole, stacked)
        carried = 0 if self.belief is None else self.belief.state[0].nan_marker
        if self.belief is not None:
            names = [Previous(n) for n in template.interface if n in template.states and n not in self.kept]
            scope, (logs, zeros, _, split) = (
                [self.opening.row_number(), *self.indices(names)],
                self.belief.state[0],
            )
            if is_traced(zeros):
                self.opening.add(scope, zeros)
            logs, parts = belief_terms(logs, zeros if is_traced(zeros) else 1, split)
            self.opening.add(scope, logs, True)
            self.opening.note_addends(scope, parts)
        windows = (
            (self.opening, _first, self.live[:1]),
            (self.later, _following, _following(self.live, False)),
        )
        for name in template.variables:
            if name not in stacked and id(template.step[name]) not in weighed:
                self._add(self.first[name], *windows[0])
                self._add(template.step[name], *windows[1])
            for cpd, (terms, window, _) in zip((self.first[name], template.step[name]), windows):
                self._add_zeros(cpd, terms, window)
                if name in self.soft and id(self.soft[name]) not in weighed:
                    self._add_likelihood(cpd, terms, window)
        for each, window in product(self.features, windows):
            self._add_features(each, id(each) in weighed, *window)
        cpds = [
            cpd for own in (self.first, template.step) for name, cpd in own.items() if name not in stacked
        ]
        # The belief's zeros are marked through the parameters that they came from.
        margins = margins_of([*cpds, *[each.stacked for each in self.features]])
        self.nan_marker = nan_marker_of([*margins, *self.sequences.plain_weights], carried)

    def _steady_leaves(self) -> list[Name]:
        """The observed leaves that have one CPD for all steps, and no parent in the slice before."""
        step = self.template.step
        return [
            name
            for name in self.template.variables
            if name in self.leaves
            and name not in self.soft
            and self.first[name] is step[name]
            and self._is_observed(step[name])
            and not any(isinstance(parent, Previous) for parent in step[name].parents)
        ]

    def _weigh(self, whole: Collector, stacked: Collection[Name]) -> set[int]:
        """Take the evidence that bears on the interface alone out of the slices, as far as it makes one table.

        The result has the `id` of each leaf's CPD, stack or likelihood that was taken.
        """
        hidden, step = self.indices(self.hidden), self.template.step
        states = prod([whole.sizes[index] for index in hidden])
        cpds: list[Any] = [
            *[step[name] for name in self._steady_leaves() if name not in stacked],
            *self.features,
        ]
        scopes = [{*whole.free(self.indices(discrete_parents(cpd)))} for cpd in cpds]
        apart = [(cpd, len(scope) == len(hidden)) for cpd, scope in zip(cpds, scopes) if scope <= {*hidden}]
        self._weights: tuple[Array, bool] = np.ones((1, states)), False
        self._seen: Array = np.zeros((1, 1), np.int32)
        self._addends: list[Array] = []
        self.weight_source: tuple[TableCPD, Indices] | None = None
        dense = [(cpd, spans) for cpd, spans in apart if isinstance(cpd, Features) or cpd.continuous]
        # A traced weight stays a value, since its logarithm would lose the derivative at a zero.
        scores = {n: w for n, w in self.soft.items() if n in self.hidden and (w.is_log or not is_traced(w))}
        spanned = any(spans for _, spans in dense) or len(scores) == len(hidden)
        if (dense or scores) and (spanned or states * prod(self.shape) <= _SPREAD):
            check_result_fits(2 * states * prod(self.shape))
            terms = [self._densities(whole, cpd, _same) for cpd, _ in dense]
            terms += [((self.index(n),), w.logs.reshape(prod(self.shape), -1)) for n, w in scores.items()]
            parts = [_spread(whole, *term, hidden) for term in terms]
            with np.errstate(over="ignore"):
                logs, self._addends = sum(parts[1:], parts[0]), parts if len(parts) > 1 else []
            self._weights = namespace(logs).concatenate([logs, np.zeros((1, states), logs.dtype)]), True
            self._seen = whole.known[whole.row_number()]
            return {id(each) for each in (*[cpd for cpd, _ in dense], *scores.values())}
        for cpd, spans in apart:
            if spans:
                scope, table, is_log = self._with_gap(whole, cpd, _same)
                table, self._seen = whole.laid_out(scope, table)
                self._weights = _spread(whole, whole.free(scope), table, hidden), is_log
                self.weight_source = cpd, scope
                return {id(cpd)}
        return set()

    def _is_observed(self, cpd: Any) -> bool:
        return cpd.child in self.codes or cpd.columns[0] in self.values

    def _add_features(
        self, features: Features, weighed: bool, terms: Collector, window: Any, live: Array
    ) -> None:
        if not weighed:
            free, logs = self._densities(terms, features, window)
            terms.add([terms.row_number(), *free], self._centred(logs, live), True)
        if (zeros := self._likelihoods[features][1]) is not None:
            free, zeros = self._picked(terms, features, self._in_window(zeros, window))
            terms.add([terms.row_number(), *free], zeros)

    def _add_zeros(self, cpd: Any, terms: Collector, window: Any) -> None:
        """Those that a traced CPD leaves out of its logarithms, such as the density of a count of 1 at rate 0."""
        if not (cpd.continuous and is_traced(cpd)):
            return
        counts = self._is_observed(cpd) or cpd.child not in self.leaves
        # Only a CPD that can keep zeros apart is evaluated again.
        if counts and cpd.keeps_zeros and (zeros := self._tables(cpd, window)[1]) is not None:
            free, zeros = self._picked(terms, cpd, zeros)
            terms.add([terms.row_number(), *free], zeros)

    def _in_window(self, rows: Array, window: Any) -> Array:
        return window(rows.reshape(*self.shape, -1)).reshape(-1, rows.shape[1])

    def _add(self, cpd: Any, terms: Collector, window: Callable[[Array], Array], live: Array) -> None:
        name, states = cpd.child, self.template.states
        if name in self.leaves and (name in self.soft or not self._is_observed(cpd)):
            return
        if name not in states or any(plain(parent) not in states for parent in cpd.parents):
            free, logs = self._densities(terms, cpd, window)
            logs = logs if name in states else self._centred(logs, live)
            terms.add([terms.row_number(), *free], logs, True)
        elif name in self.leaves:
            terms.add(*self._with_gap(terms, cpd, window), source=cpd)
        elif cpd.as_table():
            terms.add_table(cpd, self.indices(cpd.scope))
        else:
            self._require(cpd.ready.is_valid())
            terms.add_compact(cpd.ready, self.indices(cpd.scope), self.maximising)
        if name in self.codes and name not in self.leaves and name not in self.known:
            for digit in digits_of(len(states[name])):
                seen = terms.fresh(digit.base + 1, digit.rows(window(self.codes[name])))
                terms.add([seen, self.index(name)], digit.table())

    def _add_likelihood(self, cpd: Any, terms: Collector, window: Any) -> None:
        """A variable's soft evidence. That of a leaf is summed over its states, with all else that is known of it."""
        name, size = cpd.child, len(self.template.states[cpd.child])
        weights, in_logs = window(self.soft[name].entries).reshape(-1, size), self.soft[name].is_log
        if name not in self.leaves:
            return terms.add([terms.row_number(), self.index(name)], weights, in_logs)
        table, is_log = entries_of(cpd)
        check_result_fits(4 * len(weights) * table.size)
        factors = [(weights[:, None], in_logs), (table.reshape(1, -1, size), is_log)]
        if name in self.codes:
            codes = window(self.codes[name]).reshape(-1, 1, 1)
            factors.append(((codes < 0) | (codes == np.arange(size)[None, None]), False))
        scope = [terms.row_number(), *self.indices(cpd.parents)]
        for each, is_log in zip(_summed(factors, self.dtype), (False, True)):
            terms.add(scope, each, is_log)

    def _with_gap(self, terms: Collector, cpd: TableCPD, window: Any) -> tuple[Indices, Array, bool]:
        """A leaf's table, with one more state that has weight 1 and that a gap picks."""
        (table, is_log), size = entries_of(cpd), cpd.sizes[-1]
        rows = table.reshape(-1, size)
        table = namespace(rows).concatenate([rows, np.full((len(rows), 1), not is_log, rows.dtype)], 1)
        seen = terms.fresh(size + 1, _gap_last(window(self.codes[cpd.child]), size))
        return (*self.indices(cpd.parents), seen), table, is_log

    def _densities(self, terms: Collector, cpd: Any, window: Any) -> tuple[Indices, Array]:
        """The free indices of a CPD that has continuous variables, and its (rows, their states) logarithms."""
        if isinstance(cpd, Features):
            return self._picked(terms, cpd, self._in_window(self._likelihoods[cpd][0], window))
        if not cpd.continuous:
            cpd = cpd.with_continuous_parents(self.template.both_slices)
        return self._picked(terms, cpd, self._tables(cpd, window)[0])

    def _tables(self, cpd: Any, window: Any) -> tuple[Array, Array | None]:
        """A CPD's logarithms for each row and joint state, and if it is traced, any zeros that they leave out."""
        values = window(self.measured(cpd.continuous)).reshape(-1, len(cpd.continuous))
        check_result_fits(4 * len(values) * prod(cpd.sizes))
        labels = tuple([self.template.states[plain(name)] for name in cpd.discrete])
        return cpd.likelihoods(values, labels)  # type: ignore[no-any-return]

    def _picked(self, terms: Collector, cpd: Any, logs: Array) -> tuple[Indices, Array]:
        """Rows over a CPD's discrete variables, as rows over those that are not known."""
        scope = self.indices(cpd.discrete)
        if any(index in terms.known for index in scope):
            table, picks = terms.laid_out([terms.row_number(), *scope], logs)
            logs = namespace(table, picks).asarray(table)[picks.ravel()]  # type: ignore[union-attr]
        return terms.free(scope), logs

    def _centred(self, logs: Array, live: Array) -> Array:
        """Densities scaled to a greatest of 1 at each step, with the scales put aside."""
        logs, tops = centred(logs)
        self.offset = self.offset + _where(live, tops.reshape(live.shape), 0).sum(0).astype(self.dtype)
        return logs


def discrete_parents(cpd: Any) -> Names:
    """Those of a leaf's CPD, or of a stack of those."""
    return cpd.discrete if isinstance(cpd, Features) or cpd.continuous else cpd.parents  # type: ignore[no-any-return]


def _spread(terms: Collector, free: Indices, table: Array, onto: Indices) -> Array:
    """Rows over some indices, as rows over more of them."""
    if free == onto:
        return table
    return table[:, positions_in(free, onto, terms.sizes)]


def _summed(factors: list[tuple[Array, bool]], dtype: Any) -> tuple[Array, Array]:
    """The sum along a last axis of a product of values and of logarithms, as values and ln of their scale.

    Neither kind is turned into the other, which would lose the range of one or the zeros' derivatives of the other.
    """
    values = prod([array for array, is_log in factors if not is_log], start=np.ones((1, 1, 1), dtype))
    logs = sum([array for array, is_log in factors if is_log], np.zeros((1, 1, 1), dtype))
    xp, top = namespace(values, logs), greatest(_where(values > 0, logs, -np.inf), -1)
    # Only a zero can lie above the top, and it must not become infinity times zero.
    ceiling = float(np.log(np.finfo(dtype).max)) / 2
    return (xp.exp(xp.minimum(logs - top, ceiling)) * values).sum(-1), top[..., 0]


def _following(array: Array, last: Any = None) -> Array:
    """For the slice that follows each step. Nothing follows the last, so what it reads does not matter."""
    end = array[-1:] if last is None else np.full((1, *array.shape[1:]), last)
    return namespace(array).concatenate([array[1:], end])


def _first(array: Array) -> Array:
    return array[:1]


def _same(array: Array) -> Array:
    return array


def _gap_last(codes: Array, size: int) -> Array:
    return _where(codes < 0, size, codes)


def _where(condition: Array, a: Any, b: Any) -> Array:
    return namespace(condition, a, b).where(condition, a, b)
