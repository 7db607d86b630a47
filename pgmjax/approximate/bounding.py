"""Bounds on ln Z that hold whatever the model, within a budget of memory."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, final

import jax
import numpy as np
from scipy.special import entr

from pgmjax.approximate.factor_graph import FactorGraph, added, factor_graph, posed
from pgmjax.approximate.masks import with_exact_field
from pgmjax.approximate.messages import SweepSettings, all_but_one, normalised, settle
from pgmjax.approximate.mini_buckets import PENALTY, BucketTable, MiniBuckets
from pgmjax.contraction.network import Indices, volume
from pgmjax.contraction.runner.tracing import on_host
from pgmjax.contraction.semiring import Values
from pgmjax.core.aliases import Given, Likelihood
from pgmjax.core.arrays import Array
from pgmjax.core.boundary import guarded, shown
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, TooLarge
from pgmjax.core.options import current_options, options, with_progress
from pgmjax.graph.elimination import Heuristic, adjacency_of, eliminate
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.impossible import report_impossible
from pgmjax.inference.product import Product, Structure
from pgmjax.models.model import Model

if TYPE_CHECKING:
    import pandas as pd

# --- A lower bound on ln Z, by Jensen's inequality.
#
# Take any independent distributions q for the variables of a cutset, average each log-table over
# them, and sum the other variables out exactly. That and the entropy of q is at most ln Z.

_SWEEPS = 20


def mean_field(graph: FactorGraph, start: Array) -> Array:
    """(states, 1): independent distributions that climb from `start` towards a good bound."""
    tables = [np.maximum(group.logs, PENALTY) for group in graph.groups]
    places = [graph.places(group) for group in graph.groups]
    rng, shares = np.random.default_rng(0), start
    for _ in range(_SWEEPS):
        total = graph.field.copy()
        for table, own in zip(tables, places):
            for at, mean in zip(own, all_but_one(Values, table, [shares[at] for at in own])):
                total = added(total, at, mean)
        total -= graph.states.spread(graph.states.max(total))
        # Neighbours that all move at once can swap their states for ever.
        moves = graph.states.spread(rng.random((len(graph.states.lengths), 1)) < 0.4)
        shares = np.where(moves, normalised(graph.states, total)[0], shares)
    return shares


def mean_field_bound(graph: FactorGraph, shares: Array) -> float:
    """The bound from such distributions for all variables. It is -inf unless they keep clear of all zeros."""

    def mean(logs: Array, weights: Array) -> float:
        return float((np.where(weights > 0, logs, 0) * weights).sum())

    total = graph.constant[0] + entr(shares).sum() + mean(graph.field, shares)
    for group in graph.groups:
        joint = np.ones((1, len(group.scopes), 1))
        for at in graph.places(group):
            joint = (joint[:, None] * shares[at]).reshape(-1, len(group.scopes), 1)
        total += mean(group.logs, joint)
    return float(total)


def cutset(tables: Sequence[BucketTable], sizes: Sequence[int], cap: float) -> set[int]:
    """Variables without which no bucket has more than `cap` entries."""
    adjacency = adjacency_of([table.scope for table in tables], len(sizes))
    cut: set[int] = set()
    for variable, around in enumerate(adjacency):
        if variable in cut:
            continue
        around -= cut
        # Those with the most neighbours would widen the most buckets to come.
        ranked = sorted(around, key=lambda other: (len(adjacency[other]), other))
        entries = volume([variable, *around], sizes)
        while ranked and entries > cap:
            cut.add(other := ranked.pop())
            entries //= sizes[other]
        for other in ranked:
            adjacency[other].update(ranked)
            adjacency[other] -= {other, variable}
    return cut


def lower_bound(tables: Sequence[BucketTable], sizes: Sequence[int], shares: Mapping[int, Array]) -> float:
    """The bound from a distribution on each variable of a cutset."""
    left = [BucketTable((), np.array(sum(entr(own).sum() for own in shares.values())))]
    for scope, logs in tables:
        for axis in reversed(range(len(scope))):
            if (own := shares.get(scope[axis])) is not None:
                logs = (
                    logs.compress(own > 0, axis) * own[own > 0].reshape(-1, *[1] * (logs.ndim - axis - 1))
                ).sum(axis)
        left.append(BucketTable(tuple([variable for variable in scope if variable not in shares]), logs))
    return MiniBuckets(left, sizes, np.inf).bound()


# --- One case's bounds, over ever larger tables.

_PASSES = 3
_DRAWS = 64
_CAREFUL: tuple[Heuristic, ...] = ("weighted-min-fill", "sweep")
# An order that costs this much is not worth finishing with care.
_HOPELESS = 2**100


def climb(graph: FactorGraph, budget: float) -> tuple[float, float]:
    """The best lower and upper bound of the rungs that fit in `budget` bytes, for a graph of one row.

    The rungs do not depend on the budget, so more memory never gives worse bounds. The first has
    no table larger than the model's own, and is always taken.
    """
    if not graph.constant[0] > -np.inf:
        return graph.constant[0], graph.constant[0]
    # Whatever belief propagation rules out is truly impossible, whether or not it converges.
    beliefs, rest, *_ = settle(graph, SweepSettings(0.5, 20, 1e-3), False)
    if rest[0] == -np.inf:
        return -np.inf, -np.inf
    graph = graph._replace(field=np.where(beliefs == -np.inf, -np.inf, graph.field))
    smooth = mean_field(graph, normalised(graph.states, beliefs)[0])
    orderings, lower, upper, last = _orderings(graph), -np.inf, np.inf, None
    for cap in chain([1, 2**4, 2**8, 2**12], (2**bits for bits in count(14, 2))):
        # The order that is cheapest for the exact answer is often not the one that splits least.
        options = [(MiniBuckets(each.tables, each.sizes, cap), each) for each in orderings]
        buckets, ordered = min(options, key=lambda option: (option[0].splits, option[0].peak_bytes))
        if buckets.peak_bytes > budget and cap > 1:
            break
        if buckets.scopes == last:
            continue
        last, upper = buckets.scopes, min(upper, buckets.bound(_PASSES))
        if not buckets.splits or upper == -np.inf:
            return upper, upper
        point = ordered.one_hot(buckets.good_state(_DRAWS), graph.field)
        del options, buckets
        cut = cutset(ordered.tables, ordered.sizes, cap)
        found = max(ordered.lower(cut, smooth), ordered.lower(cut, mean_field(graph, point)))
        # Only a single state may be able to keep clear of all zeros.
        lower = max(lower, found if found > -np.inf else ordered.lower(cut, point))
    return min(lower, upper), upper


@final
class _Ordering:
    """Tables over the variables with several possible states, which are numbered in some order."""

    def __init__(self, tables: list[BucketTable], places: list[Array], order: list[int]) -> None:
        order = [variable for variable in order if len(places[variable]) > 1]
        number = {variable: at for at, variable in enumerate(order)}
        # Where the possible states lie in the graph's field.
        self.places = [places[variable] for variable in order]
        self.sizes = list(map(len, self.places))
        self.tables = []
        for scope, logs in tables:
            numbers = [number[variable] for variable in scope]
            axes = sorted(range(len(scope)), key=numbers.__getitem__)
            self.tables.append(BucketTable(tuple(sorted(numbers)), logs.transpose(axes)))

    def lower(self, cut: set[int], shares: Array) -> float:
        """The bound from distributions for a cutset, which are laid out like the graph's field."""
        return lower_bound(self.tables, self.sizes, {v: shares[self.places[v], 0] for v in cut})

    def one_hot(self, state: Array, field: Array) -> Array:
        """A joint state as such distributions."""
        shares = (field > -np.inf).astype(float)
        for places, own in zip(self.places, state):
            shares[places, 0] = places == places[own]
        return shares


def _orderings(graph: FactorGraph) -> list[_Ordering]:
    """The graph's tables without the states that are ruled out, in a few orders."""
    field, starts = graph.field[:, 0], graph.states.starts
    states = [
        np.flatnonzero(field[start : start + size] > -np.inf)
        for start, size in zip(starts, graph.states.lengths)
    ]
    places, sizes = [start + own for start, own in zip(starts, states)], list(map(len, states))

    def reduced(scope: list[int], logs: Array) -> BucketTable:
        for axis, variable in enumerate(scope):
            if sizes[variable] < logs.shape[axis]:
                logs = logs.take(states[variable], axis)
        return BucketTable(tuple([variable for variable in scope if sizes[variable] > 1]), logs.squeeze())

    tables = [reduced([], graph.constant), *[reduced([v], field[own]) for v, own in enumerate(places)]]
    for group in graph.groups:
        stack = np.broadcast_to(group.logs[..., 0].T, (len(group.scopes), len(group.logs)))
        tables += [
            reduced(scope, flat.reshape(group.shape)) for scope, flat in zip(group.scopes.tolist(), stack)
        ]
    return [_Ordering(tables, places, order) for order in _orders([table.scope for table in tables], sizes)]


def _orders(scopes: list[Indices], sizes: list[int]) -> list[list[int]]:
    """Some greedy orders. For a hopeless graph, the start of one and then the rest by degree."""
    adjacency = adjacency_of(scopes, len(sizes))
    first = eliminate(adjacency, sizes, "min-size", limit=_HOPELESS)
    rest = set(range(len(sizes))).difference(first.order)
    orders = [first.order + sorted(rest, key=lambda variable: (len(adjacency[variable]), variable))]
    for heuristic in _CAREFUL if first.finished else ():
        if (attempt := eliminate(adjacency, sizes, heuristic, limit=first.cost << 8)).finished:
            orders.append(attempt.order)
    return orders


# --- Bounds on ln Z that hold whatever the model, within a budget of memory.

_BUDGET = 64 * 2**20
# The exact answer may be sliced to fit for about as many multiply-adds a byte as the bounds would take.
_WORK = 16
_LEAST = -1e290


@shown
class Bounds(NamedTuple):
    """What `bounds` gives: `lower <= log_partition <= upper`, to within rounding. They are equal if that is exact.

    Attributes:
        lower: The lower bound for each case. It is -inf if no state of positive weight was found.
        upper: The upper bound for each case. It is -inf only if the evidence is impossible.
    """

    lower: Array
    upper: Array

    def to_pandas(self) -> "pd.DataFrame":
        """The bounds as a table.

        Returns:
            A DataFrame with the columns `lower` and `upper`, and a row for each case in order.
        """
        import pandas as pd

        return pd.DataFrame({"lower": np.ravel(self.lower), "upper": np.ravel(self.upper)})


@documented
@guarded
def bounds(
    model: Model,
    given: Given | None = None,
    *,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
    memory_limit: float | None = None,
) -> Bounds:
    """A lower and an upper bound on `model.log_partition(given)`.

    The upper bound is from weighted mini-bucket elimination. The lower one averages over a mean-field distribution of
    a cutset, and sums the rest exactly. Unless they are exact, they have no derivative.

    Args:
        model: Any discrete network.
        memory_limit: The bytes of tables that each case may use. By default it is the limit in `pj.options`, or else
            64 MiB. More never gives worse bounds, and enough gives the exact answer.

    Returns:
        `Bounds`, which unpacks into `lower` and `upper`.

    Example:
        >>> pj.approximate.bounds(pj.MarkovNetwork([pj.Factor(["A"], [0.5, 0.5])]))
        Bounds(lower=0.0, upper=0.0)
    """
    product, evidence = posed("bounds", model, given, likelihood, log_likelihood)
    with options(memory_limit=current_options().memory_limit if memory_limit is None else memory_limit):
        budget = current_options().memory_limit or _BUDGET
    work_limit = min(_WORK * budget, current_options().work_limit)
    with suppress(TooLarge), options(memory_limit=budget, work_limit=work_limit, dtype="float64"):
        exact = model.log_partition(given, likelihood=likelihood, log_likelihood=log_likelihood)
        return Bounds(exact, exact)
    product, surplus = _without_barren(product, evidence)
    with options(memory_limit=None):
        graph = with_exact_field(factor_graph(product, evidence), evidence)
    arrays = graph.field, graph.constant - surplus, *[group.logs for group in graph.groups]
    # Only the structure is kept, since a callback must hold no tracer.
    groups = [group._replace(logs=None) for group in graph.groups]
    run, shape = partial(_climbed, FactorGraph(graph.states, None, None, groups), budget), evidence.shape
    if not isinstance(graph.field, np.ndarray):
        return Bounds(*_on_host(run, arrays).reshape(2, *shape))
    lower, upper = run(*arrays)
    if not (possible := upper > -np.inf).all():
        report_impossible(possible, evidence, product.domain, raises=False)
    return Bounds(*[each.reshape(shape) if shape else each.item() for each in (lower, upper)])


def _without_barren(product: Product, evidence: Evidence) -> tuple[Product, float]:
    """The product without the CPDs that sum to 1, and what their children, now uniform, add to ln Z."""
    structure = product.structure
    if not structure.owners:
        return product, 0.0
    # A block of several CPDs stays whole.
    whole = [v for form in structure.forms if form.length > 1 for v in form.indices.ravel().tolist()]
    needed = set(structure.needed(evidence.variables + whole))
    barren = {structure.factor_at(at)[0]: child for child, at in structure.owners.items() if at not in needed}
    blocks = [block for at, block in enumerate(product.blocks) if at not in barren]
    smaller = Structure(product.domain, tuple([block.form for block in blocks]))
    surplus = np.log([product.domain.sizes[child] for child in barren.values()]).sum()
    return Product(smaller, blocks, product.checked), float(surplus)


def _climbed(outline: FactorGraph, budget: float, field: Array, constant: Array, *logs: Array) -> Array:
    """(2, rows), in the precision of the arguments."""

    def widened(logs: Array) -> Array:
        """A sum of masks must not overflow into a zero. Raising them keeps every bound that is far above them."""
        return np.where(logs == -np.inf, logs, np.maximum(logs, _LEAST, dtype=np.float64))

    groups = [group._replace(logs=widened(own)) for group, own in zip(outline.groups, logs)]
    graph, rows = FactorGraph(outline.states, widened(field), constant.astype(float), groups), len(constant)
    with options(executor="numpy"), np.errstate(over="ignore", invalid="ignore"):
        found = [climb(graph.part([row]), budget) for row in with_progress(range(rows), rows, "rows")]
    (lower, upper), least = np.reshape(found, (rows, 2)).T, float(np.finfo(field.dtype).min)
    lower = np.where((lower < least) | (lower < constant.astype(float) + _LEAST / 2), -np.inf, lower)
    return np.array([lower, np.where(upper == -np.inf, upper, np.maximum(upper, least))], field.dtype)


def _on_host(run: Any, arrays: tuple[Array, ...]) -> Array:
    """The tables' shapes depend on where the zeros are, so a trace calls back to NumPy."""
    shapes = [arrays[1].shape] * 2
    call = jax.custom_jvp(lambda *arrays: jax.numpy.stack(on_host(run, shapes, *arrays)))

    @call.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise ModelError(
            "bounds that are not exact have no derivative: they come from a search, whose choices jump. "
            "Raise memory_limit, or differentiate belief_propagation(...).log_partition."
        )

    return call(*arrays)
