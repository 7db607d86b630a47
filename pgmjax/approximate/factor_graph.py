"""A discrete model and its evidence as arrays of log-tables, one array for each shape of factor."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.exact import depth_limit, may_be_masked
from pgmjax.contraction.recurrence import any_of
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.sealed import keeping_rules
from pgmjax.contraction.semiring import REDOING
from pgmjax.contraction.tables import Segments, Tables
from pgmjax.core import arrays
from pgmjax.core.arrays import Array, finite, is_traced, namespace, nan_where, traced_dtype, within_runs
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import GAP
from pgmjax.factors.compact.base import CompactCPD, Lowering, tabulate, whole_table
from pgmjax.inference.evidence import Evidence, Weights
from pgmjax.inference.product import Product
from pgmjax.inference.question import complete_lines, decoupled
from pgmjax.models.model import Model

# --- Arithmetic on logarithms in which zeros are exact, and so are derivatives of any order at zeros.
#
# A logarithm has no derivative at zero. So here the derivatives of -inf are those of the value itself.
# A zero that moves must go through these functions for as long as it is differentiated. One that is
# `held` may go through plain arithmetic.


class Tally(NamedTuple):
    """Numbers `mantissa * exp(logs)`, where the logarithms are finite and each mantissa is 0 or 1."""

    logs: Array
    mantissa: Array


def held(logs: Array) -> Array:
    """Logarithms whose zeros do not move."""
    return logs if isinstance(logs, np.ndarray) else jnp.where(logs == -np.inf, -np.inf, logs)


def log(values: Array) -> Array:
    """The logarithm."""
    return arrays.log(values) if isinstance(values, np.ndarray) else _log(values)


def exp(logs: Array) -> Array:
    """The inverse of `log`."""
    return np.exp(logs) if isinstance(logs, np.ndarray) else _exp(logs)


def times(a: Array, b: Array) -> Array:
    """The logarithm of a product."""
    return a + b if namespace(a, b) is np else _times(a, b)


def tally(logs: Array) -> Tally:
    """The numbers that have these logarithms."""
    return Tally(finite(logs), logs != -np.inf if isinstance(logs, np.ndarray) else _mantissa(logs))


def joined(numbers: Tally) -> Array:
    """The inverse of `tally`."""
    if isinstance(numbers.logs, np.ndarray):
        return np.where(numbers.mantissa, numbers.logs, -np.inf)
    return _joined(*numbers)


def levelled(states: Segments, numbers: Tally) -> tuple[Array, Array]:
    """The logarithms of (states, rows), each variable's with a greatest of 0, and what was taken from each."""
    logs, mantissa = numbers
    own = namespace(logs).where(mantissa == 0, -np.inf, logs)
    if REDOING.get():
        # A maximum is exact along an axis, but not in a scatter.
        tops = own[states.starts + np.arange(states.lengths.max(initial=1))[:, None] % states.lengths].max(0)
    else:
        tops = states.max(own)
    return joined(Tally(logs - states.spread(finite(tops)), mantissa)), tops


def added(total: Array, places: Array, terms: Array) -> Array:
    """`total`, which is (states, rows), with terms added at some places. A NumPy array may be overwritten."""
    if not isinstance(total, np.ndarray):
        terms = jnp.broadcast_to(terms, (*places.shape, total.shape[1])).reshape(places.size, total.shape[1])
        return total.at[places.ravel()].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
    total, rows = np.ascontiguousarray(total), total.shape[1]
    # NumPy is several times faster with one flat index.
    flat = places if rows == 1 else places.astype(np.intp)[..., None] * rows + np.arange(rows)
    np.add.at(total.reshape(-1), flat.ravel(), np.broadcast_to(terms, (*places.shape, rows)).ravel())
    return total


def taken(total: Array, places: Array) -> Array:
    """What `total` has at some places."""
    return total.take(places.ravel(), axis=0, mode="clip").reshape(*places.shape, total.shape[1])


def sum_at(total: Array, places: list[Array], terms: list[Array]) -> Array:
    """A copy of `total` with each array of terms added at its places."""
    total = total.copy()
    for own, term in zip(places, terms):
        total = added(total, own, term)
    return total


class Repeats(NamedTuple):
    """Terms sorted by their places, and the way back. `alike[k]` flags those that share a place 2**k further on."""

    order: Array
    back: Array
    alike: list[Array]


def repeats_of(size: int, places: list[Array]) -> Repeats:
    """For a first term at each of `size` places, and then one at each of these."""
    flat = np.concatenate([np.arange(size), *places], axis=None)
    order = np.argsort(flat, kind="stable").astype(np.int32)
    flat, most = flat[order, None], int(np.bincount(flat).max(initial=2))
    alike = [flat[: -(2**k)] == flat[2**k :] for k in range((most - 1).bit_length())]
    return Repeats(order, np.argsort(order).astype(np.int32), alike)


def product_at(
    first: Array, places: list[Array], terms: list[Array], repeats: Repeats
) -> tuple[Tally, list[Array]]:
    """`sum_at` for logarithms whose zeros move; and for each term, the mantissa of the product without it."""
    rows, own = first.shape[1], _mantissa(first)
    terms = [jnp.broadcast_to(term, (*at.shape, rows)) for at, term in zip(places, terms)]
    mantissas = jnp.concatenate([own, *[_mantissa(term).reshape(-1, rows) for term in terms]])[repeats.order]
    # A zero cannot be divided out again, so the terms before each are multiplied by those after it.
    before = _of_earlier(mantissas, repeats.alike)
    after = _of_earlier(mantissas[::-1], [flags[::-1] for flags in repeats.alike])[::-1]
    ends = np.cumsum([len(first), *[at.size for at in places]])
    rest, *others = jnp.split((before * after)[repeats.back], ends[:-1])
    whole = Tally(sum_at(finite(first), places, list(map(finite, terms))), own * rest)
    return whole, [each.reshape(term.shape) for each, term in zip(others, terms)]


def _of_earlier(terms: Array, alike: list[Array]) -> Array:
    """For each sorted term, the product of those before it at its place, by a prefix scan."""

    def shifted(array: Array, k: int) -> Array:
        return jnp.concatenate([jnp.ones_like(array[: 2**k]), jnp.where(alike[k], array[: -(2**k)], 1)])

    products = shifted(terms, 0)
    for k in range(len(alike)):
        products = products * shifted(products, k)
    return products


def _with_tangent(function: Callable[..., Array], tangent: Callable[..., Array]) -> Callable[..., Array]:
    """A function whose tangent is given, in terms of its arguments and then theirs."""
    wrapped = partial(keeping_rules, ruled := jax.custom_jvp(function))
    ruled.defjvp(lambda primals, tangents: (wrapped(*primals), tangent(*primals, *tangents)))
    return wrapped


def _joined_tangent(logs: Array, mantissa: Array, of_logs: Array, of_mantissa: Array) -> Array:
    # A zero that does not move must not meet an infinity.
    scale = jnp.exp(jnp.minimum(logs, float(np.log(np.finfo(logs.dtype).max)) - 1))
    return jnp.where(mantissa == 0, of_mantissa * scale + of_logs * (mantissa * scale), of_logs)


def _times_tangent(a: Array, b: Array, of_a: Array, of_b: Array) -> Array:
    def product(a: Array, b: Array) -> Array:
        return _joined(finite(a) + finite(b), _mantissa(a) * _mantissa(b))

    return jax.jvp(product, (a, b), (of_a, of_b))[1]


_log = _with_tangent(lambda x: jnp.log(x), lambda x, moved: moved / jnp.where(x == 0, 1, x))
_exp = _with_tangent(lambda x: jnp.exp(x), lambda x, moved: moved * jnp.exp(finite(x)))
_times = _with_tangent(lambda a, b: a + b, _times_tangent)
_mantissa = _with_tangent(
    lambda x: (x != -np.inf).astype(x.dtype), lambda x, moved: jnp.where(x == -np.inf, moved, 0)
)
_joined = _with_tangent(lambda logs, mantissa: jnp.where(mantissa == 0, -np.inf, logs), _joined_tangent)


# --- A discrete model and its evidence as arrays of log-tables, one array for each shape of factor.

# A shared table is copied for each of its factors, to join others of its shape, up to this many entries.
_COPIES = 2**16
# A table is shifted if its greatest logarithm is farther from 0 than this.
_OFFSET = 128


class FactorGroup(NamedTuple):
    """Factors of one shape. `logs` is (entries, factors, rows), with length 1 where those share a table.

    `numbers` has each factor's number in the model, where those of lowered CPDs come last. `axes` is like
    `scopes`, and has the axis that each variable has in the factor's own table. Under a trace, the `logs` of
    concrete tables stay in NumPy.
    """

    scopes: Array
    shape: tuple[int, ...]
    logs: Array
    numbers: Array = None
    axes: Array = None


class FactorGraph(NamedTuple):
    """The model's variables, then those of lowered CPDs, with their `states` end to end.

    `field` is (states, rows): the log-weights of the evidence and of all factors on one variable, less
    each variable's greatest. `constant` is (rows,): those and the factors on no variable, or NaN
    where a concrete call would have refused. `zeros_move` if a derivative by a zero may be asked for.
    `depths` has those greatest. If there may be masks, it keeps the `terms` that it was `summed` from.
    """

    states: Segments
    field: Array
    constant: Array
    groups: list[FactorGroup]
    zeros_move: bool = False
    terms: Any = None
    depths: Array = None

    def places(self, group: FactorGroup) -> list[Array]:
        """For each axis, as (states, factors), where the states of its variables lie in the field."""
        starts = self.states.starts.astype(np.int32)
        return [
            starts[variables][None] + np.arange(size, dtype=np.int32)[:, None]
            for variables, size in zip(group.scopes.T, group.shape)
        ]

    def part(self, rows: Any) -> "FactorGraph":
        """The same for some of the rows."""
        groups = [g._replace(logs=g.logs[..., rows]) if g.logs.shape[-1] > 1 else g for g in self.groups]
        return self._replace(field=self.field[:, rows], constant=self.constant[rows], groups=groups)


class _SameShape(NamedTuple):
    """Factors of one shape, and where the table of each, or the one that they share, starts.

    Under a trace a block may bring its own `logs`, (tables, entries). Joined to all others they would be traced
    if any of those is, and mapped if any is.
    """

    scopes: Array
    shape: tuple[int, ...]
    starts: Array
    first_number: int
    by_row: bool = False
    logs: Array = None


def posed(
    method: str, model: Model, given: Any, likelihood: Any, log_likelihood: Any
) -> tuple[Product, Evidence]:
    """A discrete model's product, and the evidence checked against it."""
    if not isinstance(model, Model):
        advice = ": ground it first" if hasattr(model, "ground") else ""
        raise ModelError(f"{method} takes a model, not a {type(model).__name__}{advice}")
    return model._product, model._evidence(given, likelihood, log_likelihood)


def factor_graph(
    product: Product, evidence: Evidence, maximised: bool = False, tabulated: int = 0
) -> FactorGraph:
    """The graph. If it is to be `maximised`, no variable is added that would have to be summed.

    A compact CPD becomes one table if that has at most `tabulated` entries.
    """
    dtype = traced_dtype(product.tracers, evidence.codes, list(evidence.soft.values()))
    rows, tables = evidence.codes.shape[1], product.concrete if dtype is None else product.traced(dtype)
    runs, sizes = list(_block_runs(product, tables.segments.starts, dtype, maximised)), product.domain.sizes
    if product.compact:
        lowering, first = _lowered(product, evidence, maximised, tabulated), len(tables.is_log)
        tables, sizes = tables + Tables.of(lowering.stacks, dtype), tuple(lowering.sizes)
        runs += _lowered_runs(lowering, tables.segments.starts[first:], product.structure.factor_count)
        sizes = tuple([1 if index == lowering.row_index else size for index, size in enumerate(sizes)])
    check_result_fits(4 * sum(sizes) * rows)
    xp, states = np if dtype is None else jnp, Segments(sizes)
    logs = tables.logs if xp is np else _traced_logs(tables, maximised)
    weights = [entries for entries, is_log in evidence.soft.values() if not is_log]
    zeros_move = not maximised and (is_traced(weights) or bool((tables.is_traced & ~tables.is_log).any()))
    field, rest = xp.zeros((sum(sizes), rows), logs.dtype), xp.zeros(rows, logs.dtype)
    unary, offsets = _evidence_terms(FactorGraph(states, field, rest, []), evidence, maximised)
    if xp is not np:
        invalid = any_of(xp.isnan(tables.entries))
        field = field + nan_where(invalid, 0).astype(dtype)
        rest = nan_where(invalid if evidence.invalid is None else invalid | evidence.invalid, rest)
    terms = [*offsets, *_groups(runs, logs, rows)], unary, field, rest, states.lengths, zeros_move
    soft = [entries for entries, is_log in evidence.soft.values() if is_log]
    with np.errstate(over="ignore"):
        graph = summed(*terms)
    has_masks = tables.log_reach > (limit := depth_limit(np.float32)) or may_be_masked(soft, limit)
    return graph._replace(terms=terms if has_masks else None)


def summed(groups: Any, unary: Any, field: Array, rest: Array, sizes: Array, zeros_move: bool) -> FactorGraph:
    """The graph in which all that is on one variable has been added to the `field`, and on none to the `rest`."""
    xp, states, unary, rows = namespace(field), Segments(sizes), list(unary), len(rest)
    graph = FactorGraph(states, field, rest, [], bool(zeros_move))
    for group in groups:
        if group.shape:
            tops = _offsets(arrays.constant(group.logs).max(0))
            # A zero that moves has the derivative of its value, which must be scaled too.
            group = group._replace(
                logs=times(group.logs, -tops[None]) if zeros_move else group.logs - tops[None]
            )
            rest = rest + tops.sum(0) * (len(group.scopes) // len(tops))
        if len(group.shape) > 1:
            graph.groups.append(group)
        elif group.shape:
            unary.append((graph.places(group)[0], group.logs))
        else:
            rest = rest + xp.broadcast_to(group.logs[0], (len(group.scopes), rows)).sum(0)
    places, own = [at for at, _ in unary], [term for _, term in unary]
    if zeros_move:
        total, _ = product_at(field, places, own, repeats_of(len(field), places))
    else:
        total = tally(sum_at(field, places, own))
        total = total._replace(mantissa=arrays.constant(total.mantissa))
    if xp is not np:
        rest = nan_where(any_of(xp.isnan(total.logs), (0,)), rest)
    logs, tops = levelled(states, total)
    return graph._replace(field=logs, constant=rest + tops.sum(0), depths=tops)


def _offsets(tops: Array) -> Array:
    """Those of the tables' greatest logarithms that would round away what is added to them, as a mask of -1e9 does."""
    return namespace(tops).where((abs(tops) > _OFFSET) & (abs(tops) < np.inf), tops, 0)


def _traced_logs(tables: Tables, maximised: bool) -> Array:
    mask, entries = tables.log_mask, jnp.asarray(tables.entries)
    return jnp.where(mask, held(entries), _logs_of(jnp.where(mask, 1, entries), False, maximised))


def _logs_of(entries: Array, is_log: bool, maximised: bool) -> Array:
    """A zero moves only if it was given as a value. Even then it is far from any maximum."""
    logs = entries if is_log else log(entries)
    return held(logs) if is_log or maximised else logs


def _evidence_terms(
    graph: FactorGraph, evidence: Evidence, maximised: bool
) -> tuple[list[tuple[Array, Array]], list[FactorGroup]]:
    """Places in the field with their (places, rows) logarithms, and what was taken out, as factors on no variable."""
    terms, offsets = [], []
    xp, dtype, rows = namespace(graph.field), graph.field.dtype, evidence.codes.shape[1]
    if observed := list(evidence.hard + evidence.gappy):
        places, own = _places_of(graph.states, observed)
        codes, state = own.spread(evidence.codes), within_runs(own.lengths)
        agrees = (codes == GAP) | (codes == state.astype(np.int32)[:, None])
        terms.append((places, xp.where(agrees, 0, -np.inf).astype(dtype)))
    # Concrete weights may be too small for the dtype of a trace, so their logarithms are taken first.
    soft = {v: each if is_traced(each) else Weights(each.logs, True) for v, each in evidence.soft.items()}
    for is_log in False, True:
        if chosen := {variable: each.entries for variable, each in soft.items() if each.is_log == is_log}:
            lines = [each.reshape(-1, each.shape[-1]).T for each in chosen.values()]
            entries = xp.concatenate(
                [xp.broadcast_to(each, (len(each), rows)) for each in lines], dtype=dtype
            )
            places, own = _places_of(graph.states, list(chosen))
            if is_log:
                tops = _offsets(own.max(arrays.constant(entries)))
                entries = entries - own.spread(tops)
                offsets.append(FactorGroup(np.empty((len(tops), 0), int), (), tops[None]))
            terms.append((places, _logs_of(entries, is_log, maximised)))
    return terms, offsets


def _places_of(states: Segments, variables: list[int]) -> tuple[Array, Segments]:
    """Where the states of some variables lie, end to end, and which of them belong together."""
    own = Segments(states.lengths[variables])
    return np.arange(own.lengths.sum()) + own.spread(states.starts[variables] - own.starts), own


def _block_runs(product: Product, starts: Array, dtype: Any, maximised: bool) -> Iterator[_SameShape]:
    table = number = 0
    for form, entries, _ in (product if dtype is None else product.validated()).blocks:
        count = form.length if form.stacked else 1
        if form.length and not form.compact:
            logs = None
            # Traced factors that come one by one are gathered at once, so that they add nothing to compile.
            if dtype is not None and ((form.length > 1 and not form.conditional) or not is_traced(entries)):
                logs = _logs_of(entries.reshape(count, -1), form.is_log, maximised).astype(dtype)
            yield _SameShape(form.indices, form.shape, starts[table : table + count], number, logs=logs)
        table, number = table + count, number + form.length


def _lowered(product: Product, evidence: Evidence, maximised: bool, tabulated: int) -> Lowering:
    constants = decoupled(product, evidence, list(product.compact))
    lowering = Lowering(product.domain.sizes, evidence.codes, complete_lines(evidence), constants)
    for factor, block in product.structure.compact.items():
        cpd, scope = product.compact[factor].ready, product.structure.forms[block].indices[0].tolist()
        if prod(cpd.sizes) <= tabulated:
            lowering.add(scope, *whole_table(cpd))
        elif maximised and _needs_sums(cpd, scope, lowering):
            known = [axis for axis, index in enumerate(scope[:-1]) if index in lowering.lines]
            codes = evidence.codes[np.array([lowering.lines[scope[axis]] for axis in known], int)]
            free = [index for axis, index in enumerate(scope) if axis not in known]
            lowering.add_by_row(free, *tabulate(cpd, known, codes if known else codes[:, :1]))
        else:
            cpd.lower(lowering, scope)
    return lowering


def _needs_sums(cpd: CompactCPD, scope: list[int], lowering: Lowering) -> bool:
    """Whether a CPD lowers to auxiliary variables that its own variables do not decide."""
    places = {index: axis for axis, index in enumerate(scope)}
    lines, constants = (
        {axis: each[index] for index, axis in places.items() if index in each}
        for each in (lowering.lines, lowering.constants)
    )
    trial = Lowering(cpd.sizes, lowering.codes, lines, constants)
    cpd.lower(trial, range(len(scope)))
    decided = {trial.row_index, *range(len(scope))}.union(*[own for own, _ in trial.functions])
    return any(size > 1 and index not in decided for index, size in enumerate(trial.sizes))


def _lowered_runs(lowering: Lowering, starts: Array, first_number: int) -> Iterator[_SameShape]:
    for at, scope in enumerate(lowering.scopes):
        by_row = scope[:1] == (lowering.row_index,)
        shape = tuple([lowering.sizes[index] for index in scope[by_row:]])
        yield _SameShape(
            np.array([scope[by_row:]], np.int32), shape, starts[at : at + 1], first_number + at, by_row
        )


def _groups(runs: list[_SameShape], logs: Array, rows: int) -> Iterator[FactorGroup]:
    """Axes are put in order of size, and those of one state dropped, so that few shapes are left."""
    by_shape: dict[Any, list[_SameShape]] = defaultdict(list)
    for at, run in enumerate(runs):
        alone = len(run.starts) < len(run.scopes) and len(run.scopes) * prod(run.shape) > _COPIES
        source = None if run.logs is None else namespace(run.logs)
        by_shape[run.shape, run.by_row, source, at if alone else None].append(run)
    merged: dict[Any, list[FactorGroup]] = defaultdict(list)
    for members in by_shape.values():
        group = _sorted_group(members, logs, rows)
        apart = len(merged) if group.logs.shape[1] < len(group.scopes) else None
        merged[group.shape, members[0].by_row, namespace(group.logs), apart].append(group)
    for (shape, _, xp, _), parts in merged.items():
        scopes, _, tables, numbers, axes = zip(*parts)
        whole = xp.concatenate(tables, 1) if len(tables) > 1 else tables[0]
        yield FactorGroup(np.concatenate(scopes), shape, whole, np.concatenate(numbers), np.concatenate(axes))


def _sorted_group(members: list[_SameShape], logs: Array, rows: int) -> FactorGroup:
    """Factors whose tables have one shape and one source, as a group."""
    first, shape = members[0], members[0].shape
    axes, volume = sorted(range(len(shape)), key=shape.__getitem__), prod(shape)
    counts = [len(run.scopes if len(members) > 1 else run.starts) for run in members]
    if first.logs is None:
        starts = np.concatenate([np.broadcast_to(run.starts, count) for run, count in zip(members, counts)])
        offsets = np.arange(volume).reshape(shape).transpose(axes).reshape(-1, 1, 1)
        tables = logs[offsets + starts[:, None] + volume * np.arange(rows if first.by_row else 1)]
    else:
        xp = namespace(first.logs)
        stack = xp.concatenate(
            [xp.broadcast_to(run.logs, (count, volume)) for run, count in zip(members, counts)]
        )
        tables = stack.T.reshape(*shape, -1).transpose(*axes, len(shape)).reshape(volume, -1, 1)
    axes = axes[shape.count(1) :]
    scopes = np.concatenate([run.scopes for run in members])[:, axes]
    numbers = np.concatenate([run.first_number + np.arange(len(run.scopes)) for run in members])
    own_axes = np.broadcast_to(np.array(axes, np.int16), scopes.shape)
    return FactorGroup(scopes, tuple([shape[axis] for axis in axes]), tables, numbers, own_axes)
