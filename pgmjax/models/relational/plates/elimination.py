"""Bucket elimination on plates: the pass up, and the pass down to posteriors, counts and states."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from pgmjax.contraction.exact import depth_limit, doubted, is_deep
from pgmjax.contraction.kernels.decoding import pick, running_sums
from pgmjax.contraction.runner.run import Axes, Cost, call
from pgmjax.contraction.semiring import Semiring, Values, nan_marker_of, with_nan_marker
from pgmjax.core.arrays import Array, constant, finite, log, log_sum_exp, namespace, uniform
from pgmjax.core.caching import Cache
from pgmjax.core.labels import GAP
from pgmjax.core.matrices import with_rank
from pgmjax.factors.tables.checks import check_tables_fit
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.relational.plates.question import Copies, PlateQuestion
from pgmjax.models.relational.plates.schedule import Bucket, Entry
from pgmjax.models.relational.skeleton import Atom

# --- The pass up the buckets.
#
# A term's numbers are (parts, *the states of its slots, worlds or 1, rows).

# How many arrays of a term's size are alive at once.
_TEMPORARIES = 3


class Eliminated(NamedTuple):
    """Each world's log-total, the logarithms of every bucket if they were to be kept, and the CPDs' terms."""

    total: Array
    buckets: list[Array]
    copies: dict[int, Copies]


def eliminate(
    question: PlateQuestion, tilts: Mapping[str, Array] | None = None, keep: bool = False
) -> Eliminated:
    """`tilts` are (states, worlds, rows) logarithms to add for some hidden attributes."""
    schedule, arithmetic = question.schedule, question.arithmetic
    copies = copies_of(question)
    if question.dtype is not None:
        check_fits(question, copies)
    results, kept, tops = dict[int, Array](), [], []

    def numbers_of(entry: Entry) -> Array:
        return (
            copies[entry.term].total() if entry.term in copies else entry.link.total(results.pop(entry.term))
        )

    for bucket in schedule.buckets:
        parts = [(numbers_of(entry), entry.axes) for entry in bucket.entries]
        if tilts and bucket.attribute in tilts:
            parts.append((arithmetic.lift(tilts[bucket.attribute], True), (0,)))
        product: Array = sum(_spread(numbers, axes, bucket) for numbers, axes in parts)
        if keep:
            kept.append(arithmetic.logs(product))
        maximised = bucket.attribute in question.last
        result = arithmetic.max_out(product) if maximised else arithmetic.sum_out(product)
        results[bucket.result], top = arithmetic.centred(result)
        tops.append(top)
    nothing = question.xp.zeros((arithmetic.parts, question.worlds, 1), arithmetic.dtype)
    root = arithmetic.logs(sum(map(numbers_of, schedule.roots), nothing))
    total = root[:, 0] + sum(finite(top).sum(-1) for top in tops)
    if question.may_be_masked:
        total = doubted(total, _crosses_masks(question, [*tops, root]))
    return Eliminated(question.marked(total), kept, copies)


def _crosses_masks(question: PlateQuestion, tops: list[Array]) -> Array:
    """The worlds in which some row of a bucket, or else of the roots, has nothing that is not behind a mask."""
    schedule, xp, dtype = question.schedule, question.xp, question.arithmetic.dtype
    copies = [schedule.copies[bucket.result] for bucket in schedule.buckets]
    copies.append(sum(schedule.copies[term] * link.most for term, link, _ in schedule.roots))
    tables = [xp.asarray(entries, dtype) for entries, is_log in question.floats if is_log]
    # In units of their limits and side by side, they take one kernel.
    depths = [
        xp.broadcast_to(top / depth_limit(dtype, n), (question.worlds, top.shape[1]))
        for top, n in zip(tops, copies)
    ]
    return is_deep(xp.concatenate(depths, 1), 1, tables, (1,))


def copies_of(question: PlateQuestion) -> dict[int, Copies]:
    """The CPDs' terms, by their numbers."""
    schedule = question.schedule
    entries = [*schedule.roots, *[entry for bucket in schedule.buckets for entry in bucket.entries]]
    return {term: Copies(question, term, link) for term, link, _ in entries if term < len(question.needed)}


def _tables(question: PlateQuestion, copies: Mapping[int, Copies]) -> list[tuple[int, Sequence[Atom]]]:
    counts, buckets = question.variables.counts, question.schedule.buckets
    return [
        *[(each.entries, each.slots) for each in copies.values()],
        *[(counts[each.attribute] * prod(each.sizes), each.slots) for each in buckets],
    ]


def world_entries(question: PlateQuestion, copies: Mapping[int, Copies]) -> int:
    """About how many numbers each world holds at once."""
    return _TEMPORARIES * question.arithmetic.parts * sum(size for size, _ in _tables(question, copies))


def plan(question: PlateQuestion) -> PlanSummary:
    """What the pass up would cost."""
    tables = _tables(question, copies := copies_of(question))
    width = max([len(slots) - 1 for _, slots in tables] + [0])
    flops, entries = sum(size for size, _ in tables), world_entries(question, copies)
    return PlanSummary.of_counts(question.worlds * flops, question.worlds * entries, width)


def check_fits(question: PlateQuestion, copies: Mapping[int, Copies]) -> None:
    """Refuse a question that memory cannot hold."""
    check_tables_fit(
        "eliminating the plates",
        question.worlds * world_entries(question, copies),
        [
            slot.name
            for slot in max(_tables(question, copies), key=lambda table: table[0], default=(0, ()))[1]
        ],
        "Ask about fewer worlds or objects at a time.",
    )


def _spread(numbers: Array, axes: Sequence[int], bucket: Bucket) -> Array:
    """A term's numbers, laid out to broadcast over a bucket."""
    order = [0, *(1 + np.argsort(axes)).tolist(), len(axes) + 1, len(axes) + 2]
    sizes = [size if axis in axes else 1 for axis, size in enumerate(bucket.sizes)]
    return numbers.transpose(order).reshape(len(numbers), *sizes, *numbers.shape[-2:])


# --- Concrete questions as kernels for the runner. The worlds are the rows.

# For each term: the operations on arrays, and the seconds to compile them.
_OPERATIONS, _COMPILING = 30, 0.2


def answer(
    question: PlateQuestion, function: Callable[..., Any], axes: Any, *static: Any, weights: Array = None
) -> Any:
    """`function(question, weights, *static)`, whose results have the worlds on these `axes`."""
    if question.dtype is not None:
        return function(question, weights, *static)
    counts, copies = question.variables.counts, copies_of(question)
    check_fits(question, copies)
    # Logarithms keep their range in any dtype.
    tables = {name: table if is_log else log(table) for name, (_, table, is_log) in question.families.items()}
    soft = {
        name: given.logs.reshape(-1, counts[name], question.size(name))
        for name, given in question.given.soft.items()
        if counts[name]
    }
    arrays = tables, question.codes, soft, np.ones(question.worlds) if weights is None else weights
    # What is compiled holds the skeleton's indices, and so must not outlive it.
    outline, kept = question.variables.skeleton.memo.get(
        question.key, lambda: (question.outline(), Cache(2000))
    )
    entries, terms = world_entries(question, copies), len(copies) + len(question.schedule.buckets)
    cost = Cost(
        _OPERATIONS * terms, entries * question.worlds, _COMPILING * terms, entries, gains_on_cpu=False
    )
    rows = Axes(question.worlds, (None, 0, 0, 0), axes)
    return call(_of_arrays, arrays, (outline, function, *static), cost, rows, kept)


def _of_arrays(
    tables: dict[str, Array],
    codes: dict[str, Array],
    soft: dict[str, Array],
    weights: Array,
    outline: PlateQuestion,
    function: Callable[..., Any],
    *static: Hashable,
) -> Any:
    return function(outline.holding(tables, codes, soft, len(weights)), weights, *static)


# --- The pass back down the buckets: posteriors, expected counts, and states that are the best or drawn.


def log_total(question: PlateQuestion) -> Array:
    """ln of each world's total."""
    return question.result(answer(question, _total, 0))


def _total(question: PlateQuestion, _: Array) -> Array:
    return eliminate(question).total


def marginals(
    question: PlateQuestion, asked: Sequence[str], semiring: Semiring
) -> tuple[Array, dict[str, Array]]:
    """The same, and the (states, variables, worlds) posteriors of each attribute as values or as logarithms."""
    xp, counts, dtype = question.xp, question.variables.counts, question.arithmetic.dtype
    shapes = {name: (question.size(name), question.worlds, counts[name]) for name in asked}
    hidden = [name for name in asked if name in question.hidden]
    if question.dtype is None or semiring.in_logs:
        total, found = answer(question, _hidden_marginals, (0, 1), tuple(hidden), semiring)
    else:
        # As a gradient, so that its own derivatives are right at zeros too.
        tilts = {name: xp.zeros(shapes[name], dtype) for name in hidden}
        total, pull = jax.vjp(lambda tilts: eliminate(question, tilts).total, tilts)
        (found,) = pull(xp.ones_like(total))
    if semiring.in_logs and question.dtype is not None and _nan_marker(question) is not None:
        # Wherever values are in range, they give the logarithms their derivatives by zeros.
        least = np.finfo(dtype).tiny / np.finfo(dtype).eps
        for name, values in marginals(question, hidden, Values)[1].items():
            values, logs = values.mT, found[name]
            marked = with_nan_marker(logs, _nan_marker(question), logs > -np.inf)
            found[name] = xp.where(values > least, xp.log(xp.where(values > least, values, 1)), marked)
    for name in shapes.keys() - hidden:
        seen = (
            question.codes.get(name, np.zeros((1, 0), int))[None] == np.arange(shapes[name][0])[:, None, None]
        )
        found[name] = (xp.where(seen, 0, -np.inf) if semiring.in_logs else seen).astype(dtype)
    return total, {name: question.result(xp.broadcast_to(found[name], shapes[name]).mT) for name in asked}


def _hidden_marginals(
    question: PlateQuestion, _: Array, names: Sequence[str], semiring: Semiring
) -> tuple[Array, dict[str, Array]]:
    total, buckets, _ = eliminate(question, keep=True)
    found, _ = _posteriors(question, buckets, semiring)
    return total, {name: found[name] for name in names}


def _nan_marker(question: PlateQuestion) -> Array | None:
    return nan_marker_of([entries for entries, is_log in question.floats if not is_log])


def expected_counts(question: PlateQuestion, weights: Array) -> tuple[Array, dict[str, Array]]:
    """Each world's log-total, and how often each entry of each table is expected to be read in them all."""
    return answer(question, _counts, (0, np.add), weights=weights)  # type: ignore[no-any-return]


def _counts(question: PlateQuestion, weights: Array) -> tuple[Array, dict[str, Array]]:
    total, buckets, copies = eliminate(question, keep=True)
    _, shares = _posteriors(question, buckets, Values)
    counts = {name: np.zeros(family.table.shape) for name, family in question.families.items()}
    for term, each in copies.items():
        own = shares.get(term, np.ones((1, 1), weights.dtype))
        counts[each.name] = each.counts(own * with_rank(weights[:, None], own.ndim))
    return total, counts


def _posteriors(
    question: PlateQuestion, buckets: list[Array], semiring: Semiring
) -> tuple[dict[str, Array], dict[int, Array]]:
    """(states, worlds, rows) for each hidden attribute; and for each CPD's slots, the same over its bucket's rows."""
    xp, own, shares = question.xp, {}, dict[int, Array]()
    for bucket in reversed(question.schedule.buckets):
        logs = buckets.pop()
        sums = log_sum_exp(logs, 0)
        logs = logs - finite(sums)[None]
        outer = with_rank(xp.asarray(shares.pop(bucket.result, semiring.one)), logs.ndim)
        joint = semiring.times(logs if semiring.in_logs else xp.exp(logs), outer)
        own[bucket.attribute] = _summed_to(joint, (0,), semiring)
        for term, link, slots in bucket.entries:
            share = _summed_to(joint, slots, semiring)
            shares[term] = share if term < len(question.needed) else link.inward(share)
    return own, shares


def _summed_to(joint: Array, slots: Sequence[int], semiring: Semiring) -> Array:
    """A bucket's (*states, worlds, rows) posterior on some of its slots, in their order."""
    joint = namespace(joint).moveaxis(joint, slots, tuple(range(len(slots))))
    others = tuple(range(len(slots), joint.ndim - 2))
    return semiring.total(joint, others) if others else joint


def _buckets(question: PlateQuestion, _: Array) -> tuple[Array, list[Array]]:
    """The totals, and each bucket's logarithms less the greatest for each state of its neighbours."""
    total, buckets, _ = eliminate(question, keep=True)
    return total, [logs - finite(logs.max(0, keepdims=True)) for logs in map(constant, buckets)]


def best(question: PlateQuestion) -> tuple[Array, dict[str, Array]]:
    """Each world's greatest log-weight, and the (worlds, variables) codes of `last` that have it."""
    total, kept = answer(question, _buckets, (0, -2))
    states = {name: codes[:, None] for name, codes in question.codes.items() if name in question.known}
    for bucket in reversed(question.schedule.buckets):
        logs = kept.pop()
        if bucket.attribute in question.last:
            choices = logs.argmax(0).astype(np.int32)
            states[bucket.attribute] = choices.reshape(-1)[_column(bucket, logs.shape, states)]
    return total, {name: codes[:, 0] for name, codes in states.items() if name in question.last}


def draws(question: PlateQuestion, count: int, seed: Any) -> tuple[Array, dict[str, Array]]:
    """The log-totals, and (worlds, draws, variables) codes: from the buckets, and then from parents to children."""
    variables, xp, numbers = (
        question.variables,
        question.xp,
        {name: at for at, name in enumerate(question.families)},
    )
    check_tables_fit(
        "the draws", 4 * question.worlds * count * variables.count, list(numbers), "Ask for fewer."
    )

    def draw(name: str, weights: Array, column: Array) -> Array:
        shape = (question.worlds, count, variables.counts[name])
        sums = running_sums(constant(xp.asarray(weights)).reshape(len(weights), -1))
        return pick(sums, uniform(seed, shape, question.dtype, numbers[name]), column)

    total, kept = question.exactly(answer, _buckets, (0, -2))
    states: dict[str, Array] = {}
    for bucket in reversed(question.schedule.buckets):
        logs = kept.pop()
        states[bucket.attribute] = draw(bucket.attribute, xp.exp(logs), _column(bucket, logs.shape, states))
    for name, (atoms, table, is_log) in question.families.items():
        if name in states:
            continue
        seen = (
            question.codes[name][:, None]
            if name in question.codes
            else np.full((1, 1, variables.counts[name]), GAP)
        )
        if variables.counts[name] and name not in question.given.hard.complete:
            row = np.zeros((1, 1, 1), np.int32)
            for parent, size in zip(atoms[:-1], table.shape):
                row = row * size + question.of_parent(states[parent.name], atoms[-1], parent)
            weights = (namespace(table).exp(table) if is_log else table).reshape(-1, table.shape[-1]).T
            seen = xp.where(seen == GAP, draw(name, weights, row), seen)
        states[name] = seen
    shaped = {name: (question.worlds, count, size) for name, size in variables.counts.items()}
    return total, {name: xp.broadcast_to(states[name], shape) for name, shape in shaped.items()}


def _column(bucket: Bucket, shape: tuple[int, ...], states: dict[str, Array]) -> Array:
    """(worlds, draws, rows): where the neighbours' states lead in a bucket that is flat but for its first axis."""
    column, (worlds, rows) = np.zeros((1, 1, 1), np.int32), shape[-2:]
    for slot, size, places in zip(bucket.slots[1:], bucket.sizes[1:], bucket.neighbours):
        column = column * size + states[slot.name][..., places]
    return (column * worlds + np.arange(worlds)[:, None, None]) * rows + np.arange(rows)[None, None]
