"""The messages of belief propagation: one sweep, many sweeps, and their derivatives."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import compress
from typing import Any, Literal, NamedTuple, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from pgmjax.approximate.factor_graph import (
    FactorGraph,
    FactorGroup,
    Repeats,
    Tally,
    exp,
    held,
    joined,
    levelled,
    log,
    product_at,
    repeats_of,
    sum_at,
    taken,
    tally,
    times,
)
from pgmjax.approximate.parity import is_check, odds_from_checks, sent_by_checks
from pgmjax.contraction.exact import ORDINARY_DEPTH, depth_limit
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.run import Axes, Cost, call
from pgmjax.contraction.runner.sealed import keeping_rules
from pgmjax.contraction.runner.tiles import map_axes
from pgmjax.contraction.runner.tracing import by_rows
from pgmjax.contraction.semiring import REDOING, Logs, MaxPlus, Semiring, Values
from pgmjax.contraction.tables import Segments
from pgmjax.core.arrays import Array, constant, finite, namespace
from pgmjax.core.options import current_options, options, with_progress
from pgmjax.factors.tables.checks import check_tables_fit

# --- One sweep of belief propagation, and the Bethe estimate. The same code runs in NumPy and in JAX.
#
# A message goes from a factor to a variable, as logarithms of shape (states, factors, rows). What
# comes back, the cavity, is the variable's belief without that message.

# For each kernel, an array for each axis of its factors.
Messages: TypeAlias = list[list[Array]]

# XLA fuses a few terms that are written out, and not a reduction over them.
_FEW_TERMS = 8
# But that takes longer to compile, which only this many factors and rows repay.
_MANY = 512


class Algebra(NamedTuple):
    """How a kernel works: by sums of positive values, sums in logarithms or maxima; on tables or parity checks."""

    numbers: Literal["values", "logs", "max"]
    checks: bool = False


class SweepInputs(NamedTuple):
    """All that the sweeps read: the field, and for each kernel its tables and its axes' places in the field.

    `start` has the first messages, unless they are uniform. With `repeats`, derivatives by zeros are right.
    """

    field: Array
    tables: list[Array]
    places: list[list[Array]]
    start: Messages | None = None
    repeats: Repeats | None = None


@final
class _HeldLogs:
    """The semiring of logarithms, where zeros are `held`."""

    times, total = staticmethod(Logs.times), staticmethod(Logs.total)

    @staticmethod
    def add(terms: list[Array]) -> Array:
        # `Logs.add` reads its sum twice, and then XLA keeps each exponential in memory.
        top = finite(constant(MaxPlus.add(terms)))
        return top + log(Values.add([namespace(term).exp(term - top) for term in terms]))


@final
class _MovingLogs:
    """The semiring of logarithms, where zeros have derivatives."""

    times = staticmethod(times)

    @staticmethod
    def add(terms: list[Array]) -> Array:
        top = finite(constant(MaxPlus.add(terms)))
        return top + log(Values.add([exp(times(term, -top)) for term in terms]))

    @staticmethod
    def total(array: Array, axis: int) -> Array:
        top = finite(constant(array.max(axis, keepdims=True)))
        return top.squeeze(axis) + log(exp(times(array, -top)).sum(axis))


def algebra_for(group: FactorGroup, maximised: bool, dtype: np.dtype[Any]) -> Algebra:
    """Values are faster, and safe if a table's least entry is far above whatever may underflow."""
    concrete = isinstance(group.logs, np.ndarray)
    checks = concrete and _on_many_bits(group) and bool(is_check(group.logs))
    if maximised:
        return Algebra("max", checks)
    mild = concrete and not checks and (abs(group.logs) < 0.35 * np.log(np.finfo(dtype).max)).all()
    return Algebra("values" if mild else "logs", checks)


def _on_many_bits(group: FactorGroup) -> bool:
    return len(group.shape) > 2 and max(group.shape) == 2


def wiring_of(graph: FactorGraph, algebras: tuple[Algebra, ...]) -> SweepInputs:
    """The arrays of a graph."""
    tables = [np.exp(g.logs) if how.numbers == "values" else g.logs for g, how in zip(graph.groups, algebras)]
    places = [graph.places(group) for group in graph.groups]
    every = [at for own in places for at in own]
    repeats = repeats_of(len(graph.field), every) if graph.zeros_move else None
    return SweepInputs(graph.field, tables, places, None, repeats)


def first_messages(wiring: SweepInputs, nudge: Array) -> Messages:
    """Messages that say nothing, but for a `nudge` that no symmetry of the model shares.

    Most of it favours earlier states everywhere, so that an attractive model does not split into domains.
    """
    field, xp = wiring.field, namespace(wiring.field)

    def message(places: Array) -> Array:
        mixed = xp.asarray(places).astype(np.uint32)
        for _ in range(2):
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(2654435761)
        leaning = np.arange(len(places), dtype=field.dtype)[:, None] + mixed.astype(field.dtype) / 2.0**32
        logs = (leaning[:1] - leaning) * nudge / len(places)
        return xp.broadcast_to(logs.astype(field.dtype)[..., None], (*places.shape, field.shape[1]))

    nudged = [[message(at) for at in own] for own in wiring.places]
    if wiring.start is None:
        return nudged
    uniform = ~_rows_with(jax.tree.map(lambda each: each != 0, wiring.start), xp.zeros(field.shape[1], bool))
    return jax.tree.map(partial(xp.where, uniform[None, None]), nudged, wiring.start)  # type: ignore[no-any-return]


def _rows_with(flags: Messages, none: Array) -> Array:
    return reduce(lambda rows, flag: rows | flag.any((0, 1)), jax.tree.leaves(flags), none)


def sweep(algebras: tuple[Algebra, ...], wiring: SweepInputs, messages: Messages) -> Messages:
    """Every factor's next messages, each with a greatest entry of 0."""
    _, cavities = _cavities(wiring, messages)
    return [
        [_scaled(how, wiring, sent) for sent in _sent(how, wiring, table, own)]
        for how, table, own in zip(algebras, wiring.tables, cavities)
    ]


def bethe(algebras: tuple[Algebra, ...], wiring: SweepInputs, messages: Messages) -> tuple[Tally, Array]:
    """The beliefs, and the part of the Bethe ln Z that is not their own totals."""
    beliefs, all_cavities = _cavities(wiring, messages)
    rest = namespace(wiring.field).zeros(wiring.field.shape[1], wiring.field.dtype)
    for how, table, cavities, own in zip(algebras, wiring.tables, all_cavities, messages):
        logs = _on_logs(how, wiring)
        edges = sum(
            finite(_over(logs, logs.times(cavity, message))) for cavity, message in zip(cavities, own)
        )
        last = _sent(how, wiring, table, cavities)[-1]
        last = _logarithm(wiring, last) if how.numbers == "values" else last
        rest = rest + (_over(logs, logs.times(last, cavities[-1])) - edges).sum(0)
    return beliefs, rest


def _factor_beliefs(algebras: tuple[Algebra, ...], wiring: SweepInputs, messages: Messages) -> list[Array]:
    """For each kernel, (entries, factors, rows): ln of its tables times their cavities, scaled to sum to 1."""
    xp, found = namespace(wiring.field), []
    for how, table, cavities in zip(algebras, wiring.tables, _cavities(wiring, messages)[1]):
        logs = _on_logs(how, wiring)
        table = xp.log(table) if how.numbers == "values" else table
        joint = logs.times(table, reduce(partial(_outer, logs), cavities))
        joint = logs.times(joint, -finite(constant(joint.max(0)))[None])
        joint = logs.times(joint, -finite(log(_exponential(wiring, joint).sum(0)))[None])
        found.append(held(joint) if wiring.repeats is None else joint)
    return found


def normalised(states: Segments, logs: Array) -> tuple[Array, Array]:
    """Levelled beliefs as distributions, and the summed logarithms of their totals."""
    xp, weights = namespace(logs), exp(logs)
    sums = states.sum(weights)
    sums = xp.where(sums == 0, 1, sums)
    return weights / states.spread(sums), xp.log(sums).sum(0)


def all_but_one(semiring: Semiring, table: Array, cavities: list[Array]) -> list[Array]:
    """For each axis, the table contracted with the cavities of the others: in linear time, at any arity."""
    # The cavities before each axis, as one flat table.
    before = cavities[:1]
    for cavity in cavities[1:-1]:
        before.append(_outer(semiring, before[-1], cavity))
    sent = []
    for earlier, cavity in zip(before[::-1], cavities[::-1]):
        table = table.reshape(len(earlier), len(cavity), *table.shape[-2:])
        sent.append(_contracted(semiring, table, earlier, 0))
        table = _contracted(semiring, table, cavity, 1)
    return [table, *sent[::-1]]


def _outer(semiring: Semiring, a: Array, b: Array) -> Array:
    return semiring.times(a[:, None], b[None]).reshape(len(a) * len(b), *b.shape[1:])


def _contracted(semiring: Semiring, table: Array, cavity: Array, axis: int) -> Array:
    """The table times a cavity on one of its first two axes, and over that axis."""
    if not _written_out(cavity):
        return _over(semiring, semiring.times(table.swapaxes(0, axis), cavity[:, None]))
    parts = [table[:, at] if axis else table[at] for at in range(len(cavity))]
    return semiring.add([semiring.times(part, cavity[at][None]) for at, part in enumerate(parts)])


def _written_out(terms: Array) -> bool:
    return not isinstance(terms, np.ndarray) and len(terms) <= _FEW_TERMS and terms.size >= _MANY * len(terms)


def _over(semiring: Semiring, terms: Array) -> Array:
    """The total along the first axis."""
    if _written_out(terms):
        return semiring.add([terms[at] for at in range(len(terms))])
    return semiring.total(terms, 0)


def _on_logs(how: Algebra, wiring: SweepInputs) -> Any:
    """The semiring for a kernel's logarithms."""
    return MaxPlus if how.numbers == "max" else _HeldLogs if wiring.repeats is None else _MovingLogs


def _exponential(wiring: SweepInputs, logs: Array) -> Array:
    return namespace(logs).exp(logs) if wiring.repeats is None else exp(logs)


def _logarithm(wiring: SweepInputs, values: Array) -> Array:
    return Values.log(values) if wiring.repeats is None else log(values)


def _cavities(wiring: SweepInputs, messages: Messages) -> tuple[Tally, Messages]:
    """The beliefs, and what they send back along each edge, with a greatest entry of 0."""
    places, terms = jax.tree.leaves(wiring.places), jax.tree.leaves(messages)
    if wiring.repeats is None:
        # A zero is sent back even to the factor that it came from. That changes no belief, since the factor's
        # own terms for that state are all zero. It would change a derivative by the zero.
        total = sum_at(wiring.field, places, terms)
        beliefs, cavities = tally(held(total)), [taken(total, at) - finite(m) for at, m in zip(places, terms)]
        cavities = [cavity - _top(cavity) for cavity in cavities]
    else:
        (beliefs, others), cavities = product_at(wiring.field, places, terms, wiring.repeats), []
        for at, message, mantissa in zip(places, terms, others):
            logs = taken(beliefs.logs, at) - finite(message)
            cavities.append(joined(Tally(logs - _top(jnp.where(mantissa == 0, -np.inf, logs)), mantissa)))
    return beliefs, jax.tree.unflatten(jax.tree.structure(messages), cavities)


def _top(cavity: Array) -> Array:
    """A cavity's scale, on which no result depends."""
    return finite(_over(MaxPlus, constant(cavity)))[None]


def _sent(how: Algebra, wiring: SweepInputs, table: Array, cavities: list[Array]) -> list[Array]:
    if how.numbers == "values":
        return all_but_one(Values, table, [_exponential(wiring, cavity) for cavity in cavities])
    return (sent_by_checks if how.checks else all_but_one)(_on_logs(how, wiring), table, cavities)


def _scaled(how: Algebra, wiring: SweepInputs, sent: Array) -> Array:
    """What a kernel has worked out, as a message."""
    xp, top = namespace(sent), _over(MaxPlus, sent)[None]
    # From a positive table there comes a zero only if the evidence is impossible, as the beliefs then say.
    if how.numbers == "values":
        return xp.log(xp.where(top == 0, 1, sent / (top + (top == 0))))
    message = _on_logs(how, wiring).times(sent, -finite(top))
    if REDOING.get() == "exactly":
        return message if wiring.repeats else held(message)
    zero = -np.inf if wiring.repeats is None else message
    return xp.where(message == -np.inf, zero, xp.maximum(message, -_strongest(message)))


def _strongest(message: Array) -> float:
    """Around loops of hard constraints a logarithm can double each sweep. It must not overflow into a zero."""
    return float(np.finfo(message.dtype).max) ** 0.75  # type: ignore[no-any-return]


# --- The same sweep for a code, all of whose variables are bits: on log-odds, and so on half as many numbers.
#
# An infinity is a certain bit, and NaN is a contradiction.


def _as_odds(logs: list[Array]) -> Array:
    return namespace(*logs).stack([each[1] - each[0] for each in logs])


def _from_odds(odds: Array) -> list[Array]:
    xp = namespace(odds)
    logs = xp.minimum(odds[:, None] * np.array([-1, 1], odds.dtype).reshape(1, 2, 1, 1), 0)
    return list(xp.where(xp.isnan(logs), -np.inf, logs))


def _sweep_of_odds(
    algebras: tuple[Algebra, ...], wiring: SweepInputs, places: list[Array], messages: list[Array]
) -> list[Array]:
    """Each kernel has one array of (bits, factors, rows)."""
    xp, found, most = namespace(wiring.field), [], _strongest(wiring.field)
    beliefs = sum_at(wiring.field, places, messages)
    for how, table, at, own in zip(algebras, wiring.tables, places, messages):
        cavities = taken(beliefs, at) - xp.where(xp.isinf(own), 0, own)
        if how.checks:
            sent = odds_from_checks(table, cavities, how.numbers == "max")
        else:
            both = _sent(how, wiring, table, _from_odds(cavities))
            sent = _as_odds([xp.log(each) for each in both] if how.numbers == "values" else both)
        found.append(xp.where(xp.isinf(sent), sent, xp.clip(sent, -most, most)))
    return found


# --- Sweeps, in NumPy or compiled, until the messages settle or so many times; and their derivatives.

# The axis of rows in each array of the wiring.
_ROWS = SweepInputs._make([-1, -1, None, -1, None])
# Rows go through together until their tables have this many entries.
_TILE = 2**19
# For one axis of a kernel: the operations of a sweep, and the seconds to compile them.
_OPERATIONS, _COMPILING = 12, 0.1
# Each entry of a table or a message takes part in about this many terms of a sweep.
_TERMS = 4
# Few runs that are allowed more take more than this many sweeps.
_USUAL_SWEEPS = 100
# A derivative may settle more slowly than its messages did, and so gets this many times their sweeps.
_PATIENCE = 4
# One that then still moves by this share of its size is not just short of its last digits.
_FAR = 1e-4


class SweepSettings(NamedTuple):
    """How much of each old message is kept, and when to stop."""

    damping: float
    max_sweeps: int
    tolerance: float
    # After this many sweeps the messages are known to be final, though rounding may still move them.
    enough: int = 2**31 - 1
    # How far the first messages are from uniform.
    nudge: float = 0.0


class Settled(NamedTuple):
    """Levelled beliefs, the Bethe ln Z but for their totals, and how each row ended. Rows come last."""

    beliefs: Array
    rest: Array
    # Whether `rest` is above -inf, which may be known for less work than `rest` itself.
    possible: Array
    converged: Array
    sweeps: Array
    messages: Messages
    # Each kernel's log-beliefs, if they were asked for.
    factors: list[Array]
    # Each variable's greatest belief before it was levelled, and the total. A mask that had to be crossed shows there.
    depths: Array


class _Rules(NamedTuple):
    """What compiled code depends on. `sweeps` is their number, if that is fixed."""

    algebras: tuple[Algebra, ...]
    # The algebras to use if some traced tables turn out to be parity checks.
    hoped: tuple[Algebra, ...]
    all_bits: bool
    sweeps: int | None
    factors: bool


class _State(NamedTuple):
    messages: Messages
    moving: Array
    sweeps: Array


def precision(graph: FactorGraph) -> np.dtype[Any]:
    """The dtype of the messages: that of the options, or under a trace the caller's."""
    return current_options().dtype if isinstance(graph.field, np.ndarray) else np.dtype(graph.field.dtype)


def settle(
    graph: FactorGraph,
    schedule: SweepSettings,
    maximised: bool,
    *,
    start: Messages | None = None,
    sweeps: int | None = None,
    factors: bool = False,
) -> Settled:
    """Propagate for so many `sweeps`; or else each row until it has converged, whatever the other rows do."""
    dtype = precision(graph)
    algebras = tuple([algebra_for(group, maximised, dtype) for group in graph.groups])
    hoped = tuple(
        [how._replace(checks=how.checks or _may_check(g)) for how, g in zip(algebras, graph.groups)]
    )
    rules = _Rules(algebras, hoped, bool((graph.states.lengths == 2).all()), sweeps, factors)
    rows, wiring = graph.field.shape[1], wiring_of(graph, algebras)._replace(start=start)
    if isinstance(graph.field, np.ndarray):
        found = call(
            _values,
            (wiring, schedule),
            (rules,),
            _cost(graph, schedule, rules),
            Axes(rows, (_ROWS, None), -1),
        )
    else:
        row_bytes = max(1, _sizes(graph)[0]) * dtype.itemsize
        found = by_rows(lambda own: _compiled(own, schedule, rules), wiring, _ROWS, rows, row_bytes)
    logs, tops = levelled(graph.states, found.beliefs)
    taken_out = graph.constant + tops.sum(0)
    rest, possible = (taken_out + found.rest).astype(dtype), found.possible & (taken_out > -np.inf)
    slack = ORDINARY_DEPTH * sum(len(group.scopes) for group in graph.groups)
    depths = namespace(tops).concatenate([tops, found.depths + (tops.sum(0) + slack)[None]], dtype=dtype)
    return found._replace(beliefs=logs, rest=rest, possible=possible, depths=depths)  # type: ignore[no-any-return]


def _may_check(group: FactorGroup) -> bool:
    """Whether many factors share one traced table on bits, as in a code that is an argument of `jit`."""
    shared = group.logs.shape[1] == 1 < len(group.scopes)
    return shared and _on_many_bits(group) and not (isinstance(group.logs, np.ndarray) or REDOING.get())


def _sizes(graph: FactorGraph) -> tuple[int, int, int]:
    """For one row: the numbers that it holds at once, and those of its messages and of its tables."""
    messages = sum(len(group.scopes) * sum(group.shape) for group in graph.groups)
    entries = len(graph.field) + sum(len(group.scopes) * len(group.logs) for group in graph.groups)
    return 4 * messages + entries, messages, entries


def _cost(graph: FactorGraph, schedule: SweepSettings, rules: _Rules) -> Cost:
    (at_once, messages, entries), rows = _sizes(graph), graph.field.shape[1]
    # The limit that was set is for contractions, and may be the very reason for coming here.
    with options(memory_limit=None):
        check_tables_fit("belief propagation", at_once, (), "")
    check_result_fits((messages + entries * rules.factors) * rows)
    # A check reads only two of its entries.
    entries -= sum(
        len(g.scopes) * (len(g.logs) - 2) for g, how in zip(graph.groups, rules.algebras) if how.checks
    )
    sweeps = rules.sweeps or min(schedule.max_sweeps, schedule.enough, _USUAL_SWEEPS)
    axes = sum(len(group.shape) for group in graph.groups)
    terms = _TERMS * (entries + messages) * rows * sweeps
    tile = max(1, _TILE // (entries + 1))
    return Cost(_OPERATIONS * axes * sweeps, terms, _COMPILING * (axes + 2), at_once, tile)


def _values(wiring: SweepInputs, schedule: SweepSettings, rules: _Rules) -> Settled:
    """By the quickest kernels, which need not have the right derivatives."""
    wiring = wiring._replace(repeats=None)

    def by(algebras: tuple[Algebra, ...]) -> Settled:
        own = rules._replace(algebras=algebras)
        if rules.all_bits and any(how.checks for how in algebras):
            return _decoded(own, wiring, schedule)
        return _outcome(own, wiring, _iterated(own, wiring, schedule))

    if rules.hoped == rules.algebras:
        return by(rules.algebras)
    are_checks = [is_check(table) for table, how in zip(wiring.tables, rules.hoped) if how.checks]
    return jax.lax.cond(jnp.stack(are_checks).all(), lambda: by(rules.hoped), lambda: by(rules.algebras))  # type: ignore[no-any-return]


def _traced_values(wiring: SweepInputs, schedule: SweepSettings, rules: _Rules) -> Settled:
    """`_values`, where an axis that `vmap` maps becomes more rows. Then a gather moves whole rows."""
    values = custom_vmap(partial(_values, rules=rules))

    @values.def_vmap
    def mapped(count: int, flags: Any, wiring: SweepInputs, schedule: SweepSettings) -> tuple[Settled, Any]:
        rows = wiring.field.shape[-1]

        def as_rows(axis: int | None, array: Array, is_mapped: bool) -> Array:
            if axis is None or not (is_mapped or array.shape[-1] > 1):
                return array
            array = jnp.moveaxis(array if is_mapped else array[None], 0, -2)
            shape = array.shape[:-2]
            return jnp.broadcast_to(array, (*shape, count, rows)).reshape(*shape, count * rows)

        wiring = map_axes(as_rows, _ROWS, wiring, flags[0])
        wiring = wiring._replace(field=jnp.broadcast_to(wiring.field, (len(wiring.field), count * rows)))
        # A limit on the sweeps is mapped only where it is 0 for the cases that need none.
        found = _traced_values(wiring, jax.tree.map(jnp.max, schedule), rules)
        found = jax.tree.map(lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], count, rows), -2, 0), found)
        return found, jax.tree.map(lambda _: True, found)

    return values(wiring, schedule)  # type: ignore[no-any-return]


def _outcome(rules: _Rules, wiring: SweepInputs, state: _State) -> Settled:
    """With the beliefs as they were tallied."""
    messages, moving, sweeps = state
    factors = _factor_beliefs(rules.algebras, wiring, messages) if rules.factors else []
    beliefs, rest = bethe(rules.algebras, wiring, messages)
    return Settled(beliefs, rest, rest > -np.inf, ~moving, sweeps, messages, factors, rest[None])


def _with_tangents(rules: _Rules, primals: Any, tangents: Any) -> tuple[Settled, Settled]:
    """`_values` by kernels that can be differentiated: along the sweeps if they are fixed, or else at their end."""
    (leaves, tree), moves = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moving = [type(move) is not SymbolicZero for move in moves]

    def run(*moved: Array) -> Settled:
        own = iter(moved)
        wiring, schedule = jax.tree.unflatten(
            tree, [next(own) if flag else leaf for leaf, flag in zip(leaves, moving)]
        )
        return _outcome(
            rules, wiring, (_iterated if rules.sweeps else _at_fixed_point)(rules, wiring, schedule)
        )

    return jax.jvp(run, tuple(compress(leaves, moving)), tuple(compress(moves, moving)))


_differentiable = jax.custom_jvp(_traced_values, nondiff_argnums=(2,))
_differentiable.defjvp(_with_tangents, symbolic_zeros=True)
_compiled = jax.jit(_differentiable, static_argnums=2)


def _iterated(rules: _Rules, wiring: SweepInputs, schedule: SweepSettings) -> _State:
    first = first_messages(wiring, schedule.nudge)
    return _repeated(partial(sweep, rules.algebras, wiring), first, wiring.field, schedule, rules.sweeps)


def _decoded(rules: _Rules, wiring: SweepInputs, schedule: SweepSettings) -> Settled:
    """The outcome of sweeps on log-odds."""
    xp, field = namespace(wiring.field), wiring.field[1::2] - wiring.field[::2]
    first = list(map(_as_odds, first_messages(wiring, schedule.nudge)))
    places = [namespace(*own).stack([at[0] // 2 for at in own]) for own in wiring.places]
    advance = partial(_sweep_of_odds, rules.algebras, wiring._replace(field=field), places)
    state = _repeated(advance, first, field, schedule, rules.sweeps)
    found = _outcome(rules, wiring, state._replace(messages=list(map(_from_odds, state.messages))))
    # One more sweep shows any contradiction, so XLA can drop the Bethe estimate if nothing reads it.
    possible = ~xp.isnan(sum_at(field, places, advance(state.messages))).any(0)
    rest, depths = (xp.where(possible, each, -np.inf) for each in (found.rest, xp.zeros_like(found.rest)))
    return found._replace(rest=rest, possible=possible, depths=depths[None])


def _repeated(
    advance: Callable[[Messages], Messages],
    first: Messages,
    field: Array,
    schedule: SweepSettings,
    fixed: int | None,
) -> _State:
    """Sweep a `fixed` number of times, or else until each row has settled."""
    xp, rows = namespace(field), field.shape[1]

    def damped(messages: Messages, share: Array, turn: Array = None) -> Messages:
        return jax.tree.map(partial(_blend, share, turn), messages, advance(messages))  # type: ignore[no-any-return]

    def moved(before: Messages, after: Messages) -> Array:
        least = usual * xp.asarray(schedule.tolerance, field.dtype)
        # Where masks cancel, what is left of a huge message counts in full.
        scale = (lambda _: 1) if REDOING.get() else (lambda old: 1 + abs(old))
        flags = jax.tree.map(lambda old, new: abs(new - old) > least * scale(old), before, after)
        return _rows_with(flags, xp.zeros(rows, bool))

    def unfinished(state: _State) -> Array:
        return (state.moving & (state.sweeps < schedule.max_sweeps)).any()

    def step(state: _State) -> _State:
        messages = damped(state.messages, xp.where(state.moving, usual, 0)[None, None], state.sweeps)
        return _State(messages, moved(state.messages, messages) & state.moving, state.sweeps + state.moving)

    usual = xp.asarray(1 - schedule.damping, field.dtype)
    state = _State(first, xp.ones(rows, bool), xp.zeros(rows, np.int32))
    if fixed:
        before, last = _last_two(partial(damped, share=usual), first, fixed, xp)
        state = _State(last, moved(before, last), state.sweeps + fixed)
    elif xp is np:
        for _ in with_progress(range(schedule.max_sweeps), None, "sweep"):
            if not unfinished(state):
                break
            state = step(state)
    else:
        state = jax.lax.while_loop(unfinished, step, state)
    return state._replace(moving=state.moving & (state.sweeps < schedule.enough))


def _last_two(
    advance: Callable[[Messages], Messages], first: Messages, count: int, xp: Any
) -> tuple[Messages, Messages]:
    """The messages before and after the last of `count` sweeps."""
    pair = first, first
    if xp is np:
        for _ in with_progress(range(count), count, "sweep"):
            pair = pair[1], advance(pair[1])
        return pair
    # A gradient keeps each sweep's messages, and works the rest out again.
    again = jax.checkpoint(advance, prevent_cse=False)
    return jax.lax.scan(lambda pair, _: ((pair[1], again(pair[1])), None), pair, length=count)[0]


def _blend(share: Array, turn: Array | None, old: Array, new: Array) -> Array:
    """A weighted mean of logarithms. A zero is never taken back, so it is taken at once."""
    xp, is_zero = namespace(new), abs(new) == np.inf
    if not REDOING.get():
        return xp.where(is_zero, new, share * new + (1 - share) * old)
    # A mask of -1e300 would take a thousand sweeps to arrive, so it leaps. If all leapt together, they could swing
    # for ever. So on each turn half of the factors wait, and take a token step to show that they have not settled.
    is_far, mixed = abs(new - old) > depth_limit(np.float64), np.arange(1, 1 + new.shape[1]) * 2654435761
    is_due = turn is None or (mixed.astype(np.int32)[None, :, None] * (turn[None, None] + 1) ** 2 > 0)
    leaps = (share == 1) | ((share > 0) & is_far & is_due)
    return xp.where(is_zero | leaps, new, old + share * xp.where(is_far, 1, new - old))


_at_fixed_point = jax.custom_jvp(_iterated, nondiff_argnums=(0,))


@_at_fixed_point.defjvp
def _derivative(rules: _Rules, primals: Any, tangents: Any) -> tuple[_State, _State]:
    """Differentiate `m = sweep(m)`, and not the sweeps that were run.

    That keeps no history. And messages that start near their fixed point, as a symmetric model's do,
    stop soon, while their derivatives still have far to travel.
    """
    (wiring, schedule), algebras = primals, rules.algebras
    state: _State = keeping_rules(partial(_at_fixed_point, rules), wiring, schedule)
    _, direct = jax.jvp(lambda moved: sweep(algebras, moved, state.messages), (wiring,), tangents[:1])
    _, passed_on = jax.linearize(partial(sweep, algebras, wiring), state.messages)
    solve = partial(_solved, schedule, state)
    change = jax.lax.custom_linear_solve(
        lambda change: jax.tree.map(jnp.subtract, change, passed_on(change)), direct, solve, solve
    )
    unmoved = np.zeros(state.moving.shape, jax.dtypes.float0)
    return state, _State(change, unmoved, unmoved)


def _solved(
    schedule: SweepSettings, state: _State, linear: Callable[[Messages], Messages], target: Messages
) -> Messages:
    """The x with `linear(x) = target`, by the same damped iteration as the messages themselves.

    It is NaN in a row where it does not settle, or where the messages did not and so have no fixed point.
    """
    # What stands beside a zero is on another scale.
    sizes = jax.tree.map(lambda m, t: jnp.where(m == -np.inf, 0, abs(t)).max((0, 1)), state.messages, target)
    scale = reduce(jnp.maximum, jax.tree.leaves(sizes), jnp.zeros(1, np.float32))[None, None]

    rows_with = partial(_rows_with, none=jnp.zeros_like(state.moving))

    def step(loop: tuple[Messages, Array, Array, Array]) -> tuple[Messages, Array, Array, Array]:
        found, _, _, sweeps = loop
        residual = jax.tree.map(jnp.subtract, target, linear(found))
        moving, far = (
            rows_with(jax.tree.map(lambda x, r, by=by: abs(r) > by * (scale + abs(x)), found, residual))
            for by in (schedule.tolerance, jnp.maximum(schedule.tolerance, _FAR))
        )
        found = jax.tree.map(lambda x, r: (x + (1 - schedule.damping) * r).astype(x.dtype), found, residual)
        return found, moving, far, sweeps + 1

    def unfinished(loop: tuple[Messages, Array, Array, Array]) -> Array:
        _, moving, _, sweeps = loop
        allowed = (sweeps // _PATIENCE < schedule.max_sweeps) & (sweeps <= schedule.enough)
        return (moving & ~state.moving).any() & allowed

    every = jnp.ones_like(state.moving)
    found, _, far, sweeps = jax.lax.while_loop(unfinished, step, (target, every, every, jnp.int32(0)))
    # No tangent is always a solution, which keeps one row's NaN out of the others' gradients.
    moved = rows_with(jax.tree.map(lambda t: t != 0, target))
    wrong = moved & (state.moving | (far & (sweeps <= schedule.enough)))
    return jax.tree.map(lambda x: jnp.where(wrong[None, None], np.nan, x), found)  # type: ignore[no-any-return]
