"""Loopy belief propagation: its settings, and its answer with labels."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, final, overload

import jax
import numpy as np
from scipy.sparse import coo_array, csgraph

from pgmjax.approximate.factor_graph import FactorGraph, exp, factor_graph, posed
from pgmjax.approximate.masks import past_masks
from pgmjax.approximate.messages import Messages, Settled, SweepSettings, normalised, precision, settle
from pgmjax.contraction.semiring import Values
from pgmjax.contraction.tables import Segments
from pgmjax.core.aliases import ArrayLike, Given, Likelihood
from pgmjax.core.arrays import (
    Array,
    as_floats,
    constant,
    finite,
    is_traced,
    joint_states,
    namespace,
    nan_unless,
    precision_of,
    strides_of,
    within_runs,
)
from pgmjax.core.boundary import guarded, shown
from pgmjax.core.caching import lazy
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, ModelError, counted, kind_of
from pgmjax.core.labels import GAP
from pgmjax.core.meshes import for_any_mesh
from pgmjax.core.module import Module
from pgmjax.core.names import Name
from pgmjax.factors.tables.factor import Factor, LazyLogs
from pgmjax.inference.impossible import report_impossible
from pgmjax.inference.product import Structure
from pgmjax.inference.results import Marginals, MostProbable
from pgmjax.models.model import Model

if TYPE_CHECKING:
    import pandas as pd

# Uniform messages are a fixed point of a symmetric model, and may be a saddle of the Bethe estimate. So they start
# this many tolerances away: then they settle only if the point attracts them.
_NUDGE, _MOST_NUDGE = 1e3, 0.5
# A damped message stops short by the tolerance times its size. Past this, that shows where two of them cancel.
_DAMPED_DEPTH = 2.0**16


@final
class FactorBeliefs(Module, Sequence[Factor]):
    """The joint belief of each factor's variables: a sequence of `Factor`, in the order of `model.factors`.

    Attributes:
        flat: All their tables end to end, after any axis of rows.
        index: The labels of the rows, if the cases had some.
    """

    _leaves, _static = ("flat",), ("_structure",)
    flat: Array
    index: Any = None
    _structure: Structure
    # Gives the true logarithms of `flat`.
    _logs: LazyLogs | None = None

    def __len__(self) -> int:
        return self._structure.factor_count

    @overload
    def __getitem__(self, number: int) -> Factor: ...
    @overload
    def __getitem__(self, number: slice) -> list[Factor]: ...
    def __getitem__(self, number: int | slice) -> Factor | list[Factor]:
        if isinstance(number, slice):
            return [self[at] for at in range(len(self))[number]]
        block, row = self._structure.factor_at(range(len(self))[number])
        form = self._structure.forms[block]
        scope = self._structure.domain.subset(form.indices[row].tolist())
        if form.compact:
            raise ModelError(
                f"the compact CPD of {scope.names[-1]} has no table of beliefs: put its .to_table() in the model"
            )
        start, volume, logs = self._starts[block] + row * prod(form.shape), prod(form.shape), self._logs

        def own(flat: Array) -> Array:
            return flat[..., start : start + volume].reshape((*flat.shape[:-1], *form.shape))

        factor = Factor.of(scope.names, own(self.flat), scope.labels, index=self.index)
        return factor if logs is None else factor.with_lazy_logs(lambda: own(logs()))

    @lazy
    def _starts(self) -> list[int]:
        return _table_starts(self._structure)

    @property
    def blocks(self) -> list[Array | None]:
        """An array for each item that the model was built from: (factors, states...) after any axis of rows.

        A single factor is a block of one, and a compact CPD has None.
        """
        rows, starts = self.flat.shape[:-1], self._starts
        return [
            None if form.compact else self.flat[..., start:end].reshape(*rows, form.length, *form.shape)
            for form, start, end in zip(self._structure.forms, starts, starts[1:])
        ]

    def __repr__(self) -> str:
        return f"<FactorBeliefs of {counted(len(self), 'factor')}>"


@shown
class Propagation(NamedTuple):
    """What `belief_propagation` gives. For many cases, each field has a leading axis of rows.

    Attributes:
        marginals: Each variable's belief. With `mode="max"`, its max-marginal, scaled to sum to 1.
        log_partition: The Bethe estimate of ln Z. With `mode="max"`, that of ln of the greatest weight.
        converged: Whether the messages settled. If not, raise `damping` or `max_sweeps`.
        sweeps: How many sweeps were run.
        cases: Each variable's likeliest state. With `mode="max"`, ties are broken consistently.
        messages: The last log-messages end to end, by factor, variable and state. A factor on one variable sends none.
        factor_beliefs: The joint belief of each factor's variables, or None unless they were asked for.
    """

    marginals: Marginals
    log_partition: Array
    converged: Array
    sweeps: Array
    cases: Cases
    messages: Array
    factor_beliefs: FactorBeliefs | None

    @property
    def assignment(self) -> dict[Name, Any]:
        """Each variable's label; for many cases, an array of them, with None in an impossible row."""
        return dict(MostProbable(self.cases, None).assignment)

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The marginals as a table.

        Returns:
            A Series by (variable, state). For many cases, a DataFrame with a row for each.
        """
        return self.marginals.to_pandas()


@documented
@guarded
@for_any_mesh
def belief_propagation(
    model: Model,
    given: Given | None = None,
    *,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
    mode: Literal["sum", "max"] = "sum",
    damping: float | None = None,
    max_sweeps: int | None = None,
    tolerance: float | None = None,
    sweeps: int | None = None,
    start: ArrayLike | None = None,
    factor_beliefs: bool = False,
) -> Propagation:
    """Approximate marginals and ln Z, by loopy belief propagation between factors and variables.

    Where the unobserved variables form a forest, the defaults give exact answers. On loops the beliefs can be far off
    even when they have converged. It works under `jit`, `vmap` and `grad`.

    Args:
        model: Any discrete network.
        mode: `"sum"` for sum-product, or `"max"` for max-product, which looks for the most probable state.
        damping: The share of each old log-message that is kept. By default it is 0.5 on loops, and 0 on a forest.
        max_sweeps: The most times that all messages are updated. By default it is 200 on loops, and enough to cross
            a forest. Derivatives are those of the fixed point, and NaN if none was reached.
        tolerance: The change in a log-message m, over `1 + abs(m)`, that counts as settled. On loops it is by default
            1e-8, or in float32 1e-5.
        sweeps: Run exactly so many, in place of `max_sweeps`. Derivatives are then those of these very sweeps,
            converged or not, which suits training.
        start: The first log-messages, laid out like a result's `messages`.
        factor_beliefs: Whether to give the joint belief of each factor's variables too.

    Returns:
        A `Propagation`, with the `marginals`, the `log_partition`, an `assignment`, and whether it `converged`.

    Example:
        >>> model = pj.MarkovNetwork([pj.Factor(["A", "B"], [[3, 1], [1, 3]])])
        >>> pj.approximate.belief_propagation(model, {"B": 1}).marginals["A"].values
        array([0.25, 0.75])
    """
    _check(mode, damping, max_sweeps, tolerance, sweeps)
    product, evidence = posed("belief_propagation", model, given, likelihood, log_likelihood)
    domain, maximised, shape = product.domain, mode == "max", evidence.shape
    graph = factor_graph(product, evidence, maximised)
    if is_traced(start):
        graph = _traced(graph, precision_of(graph.field, start))
    xp, dtype, depth = namespace(graph.field), precision(graph), _forest_depth(graph, evidence.hard)
    schedule = _schedule(depth, dtype, damping, sweeps or max_sweeps, tolerance)
    may_be_saddle = depth is None and not maximised
    if may_be_saddle and sweeps is None:
        nudge = _NUDGE * schedule.tolerance + 64 * float(np.finfo(dtype).eps)
        schedule = schedule._replace(nudge=min(nudge, _MOST_NUDGE))
    places = _message_places(graph)
    first = None if start is None else _first_messages(start, places, graph, shape)
    how = schedule, maximised, sweeps and int(sweeps), bool(factor_beliefs)
    limit = _DAMPED_DEPTH if schedule.damping else np.inf
    lost, (found, codes) = past_masks(_propagated, graph, first, how=how, limit=limit)
    flat, own = normalised(graph.states, found.beliefs)
    log_partition = (found.rest if maximised else found.rest + own) + lost
    possible = found.possible & (lost == 0)
    if xp is np and not possible.all():
        report_impossible(possible, evidence, domain, raises=True)
    codes = xp.where(possible[None], codes[: len(domain)], GAP).T.reshape(*shape, len(domain))
    cases = Cases.of(domain, codes, (xp is not np or bool(possible.all()),) * len(domain), evidence.index)
    messages = _end_to_end(jax.tree.leaves(found.messages), jax.tree.leaves(places), flat)
    converged = found.converged & ~xp.isnan(log_partition)
    if may_be_saddle and sweeps is not None:
        # Messages that never left the uniform ones may stand on a saddle.
        converged &= (abs(messages) > schedule.tolerance).any(0)

    def by_case(beliefs: Array) -> Array:
        return (beliefs * nan_unless(possible, 1).astype(dtype)[None]).T.reshape(*shape, len(beliefs))

    def in_logs() -> Array:
        return found.beliefs - graph.states.spread(finite(Values.log(graph.states.sum(exp(found.beliefs)))))

    factors = None
    if factor_beliefs:
        gathered = partial(_factor_tables, product.structure, graph)
        tables = by_case(gathered(list(map(exp, found.factors)), flat))
        # Only small entries are read from these, and so not the 1 of a factor on no variable.
        logs = LazyLogs(tables, lambda: by_case(gathered(found.factors, in_logs())))
        factors = FactorBeliefs._of(
            flat=tables, _structure=product.structure, index=evidence.index, _logs=logs
        )
    log_partition, converged, done = [
        x.reshape(shape) if shape or xp is not np else x.item()
        for x in (log_partition, converged, found.sweeps)
    ]
    values = by_case(flat[: sum(domain.sizes)])
    logs = LazyLogs(values, lambda: by_case(in_logs()[: values.shape[-1]]))
    marginals = Marginals.of_flat(domain, values, evidence.index, logs)
    messages = messages.T.reshape(*shape, len(messages))
    return Propagation(marginals, log_partition, converged, done, cases, messages, factors)


def _propagated(graph: FactorGraph, start: Messages | None, how: Any) -> tuple[Array, tuple[Settled, Array]]:
    """The depths, how the messages settled, and each variable's best state."""
    schedule, maximised, sweeps, factors = how
    run = partial(settle, maximised=maximised, start=start, sweeps=sweeps)
    found = run(graph, schedule, factors=factors)
    best = _untied(graph, schedule, found.beliefs, run) if maximised else found.beliefs
    return found.depths, (found._replace(depths=None), _best_states(graph.states, best))


def _check(mode: Any, damping: Any, max_sweeps: Any, tolerance: Any, sweeps: Any) -> None:
    if mode not in ("sum", "max"):
        raise Error(f"mode must be 'sum' or 'max', not {mode!r}")
    if damping is not None and not (isinstance(damping, Real) and 0 <= float(damping) < 1):
        raise Error(f"damping is the share of each old message kept, from 0 to below 1, not {damping!r}")
    for name, count in ("max_sweeps", max_sweeps), ("sweeps", sweeps):
        if count is not None and not (isinstance(count, Integral) and 0 < int(count) < 2**31):
            raise Error(f"{name} must be a positive whole number, not {count!r}")
    if sweeps is not None and max_sweeps is not None:
        raise Error("give sweeps= to run exactly so many, or max_sweeps= to stop early, but not both")
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise Error(f"tolerance must be a number of 0 or more, not {tolerance!r}")


def _schedule(
    depth: int | None,
    dtype: np.dtype[Any],
    damping: float | None,
    max_sweeps: int | None,
    tolerance: float | None,
) -> SweepSettings:
    """The settings that were given, and for the others those that suit loops, or a forest of this depth."""
    usual = SweepSettings(0.5, 200, 1e-8 if dtype == np.float64 else 1e-5)
    usual = usual if depth is None else SweepSettings(0.0, depth + 1, 4 * float(np.finfo(dtype).eps))
    schedule = SweepSettings(
        float(usual.damping if damping is None else damping),
        int(usual.max_sweeps if max_sweeps is None else max_sweeps),
        float(usual.tolerance if tolerance is None else tolerance),
    )
    return schedule if depth is None or schedule.damping else schedule._replace(enough=depth)


def _traced(graph: FactorGraph, dtype: np.dtype[Any]) -> FactorGraph:
    """A graph that may be concrete, for a trace."""
    groups = [group._replace(logs=group.logs.astype(dtype)) for group in graph.groups]
    field, rest = (jax.numpy.asarray(each, dtype) for each in (graph.field, graph.constant))
    return graph._replace(field=field, constant=rest, groups=groups)


def _forest_depth(graph: FactorGraph, observed: tuple[int, ...]) -> int | None:
    """How many sweeps carry news across the unobserved variables, or None if they lie on a loop."""
    free = np.ones(len(graph.states.lengths), bool)
    free[list(observed)] = False
    nodes, tails, heads = len(free), [np.empty(0, int)], [np.empty(0, int)]
    for group in graph.groups:
        factors, axes = np.nonzero(free[group.scopes])
        tails.append(group.scopes[factors, axes])
        heads.append(nodes + factors)
        nodes += len(group.scopes)
    if (edges := sum(map(len, tails))) >= max(nodes, 1):
        return None
    ends = np.concatenate(tails, dtype=np.int32), np.concatenate(heads, dtype=np.int32)
    links = coo_array((np.ones(edges), ends), shape=(nodes, nodes)).tocsr()
    count, labels = csgraph.connected_components(links, directed=False)
    if edges != nodes - count:
        return None
    roots = np.unique(labels, return_index=True)[1]
    # No path is longer than twice the way from a root, and a sweep takes two steps.
    return int(csgraph.dijkstra(links, False, roots, unweighted=True, min_only=True).max(initial=0)) + 1


def _best_states(states: Segments, total: Array) -> Array:
    """(variables, rows): the first state of greatest belief, which is levelled to 0."""
    xp, total = namespace(total), constant(total)
    state = within_runs(states.lengths).astype(np.int32)[:, None]
    return -states.max(xp.where(total == 0, -state, -len(total)))


def _untied(graph: FactorGraph, schedule: SweepSettings, total: Array, run: Callable[..., Settled]) -> Array:
    """Max-marginals in which ties are broken alike everywhere. States picked one by one might clash."""
    xp, states, total = namespace(total), graph.states, constant(total)
    nudge = float(np.finfo(total.dtype).eps) ** 0.4
    best = total > -nudge / 100
    tied = states.spread(states.sum(best.astype(np.int32)) > 1)
    if xp is np and not tied.any():
        return total
    nudges = nudge * np.random.default_rng(0).random((len(total), 1))
    groups = [group._replace(logs=constant(group.logs)) for group in graph.groups]
    field = constant(graph.field) + xp.where(tied, nudges.astype(total.dtype), 0)
    # A trace cannot skip this second run, but it can leave out its sweeps.
    schedule = schedule._replace(max_sweeps=schedule.max_sweeps * tied.any())
    nudged = constant(
        run(FactorGraph(states, field, constant(graph.constant), groups), schedule, sweeps=None).beliefs
    )
    return xp.where(tied.any(0, keepdims=True), nudged, total)


# --- Between the kernels' arrays and the model's order, which is the same in a concrete call and a traced one.


def _shapes(graph: FactorGraph) -> Array:
    """(factors, axes): the shapes of the kernels' factors by their numbers, with 0 for any other axis."""
    count = max([group.numbers.max() + 1 for group in graph.groups], default=0)
    shapes = np.zeros((count, max([group.axes.max() + 1 for group in graph.groups], default=0)), np.int32)
    for group in graph.groups:
        shapes[group.numbers[:, None], group.axes] = group.shape
    return shapes


def _message_places(graph: FactorGraph) -> Messages:
    """For each kernel and axis, (states, factors): where its messages lie when all are end to end."""
    shapes = _shapes(graph)
    starts = shapes.cumsum().reshape(shapes.shape) - shapes
    return [
        [
            starts[group.numbers, axes] + np.arange(size)[:, None]
            for axes, size in zip(group.axes.T, group.shape)
        ]
        for group in graph.groups
    ]


def _end_to_end(arrays: list[Array], places: list[Array], like: Array) -> Array:
    """(places, rows), from arrays that end in an axis of rows and fill the places between them."""
    xp, rows, count = namespace(like), like.shape[1], sum(at.size for at in places)
    if xp is np:
        flat = np.empty((count, rows), like.dtype)
        for array, at in zip(arrays, places):
            flat[at] = array
        return flat
    order = np.empty(count, np.int32)
    order[np.concatenate([order[:0], *places], axis=None)] = np.arange(count)
    return xp.concatenate([like[:0], *[a.reshape(at.size, rows) for a, at in zip(arrays, places)]])[order]


def _first_messages(start: Any, places: Messages, graph: FactorGraph, shape: tuple[int, ...]) -> Messages:
    """The kernels' messages, from a user's."""
    count, dtype = sum(at.size for at in jax.tree.leaves(places)), precision(graph)
    try:
        start = as_floats(start)
    except (TypeError, ValueError):
        raise Error(f"start must be an array, such as a result's .messages, not {kind_of(start)}") from None
    if start.shape not in ((count,), (*shape, count)):
        raise Error(f"start has shape {start.shape}, but this question's messages have {(*shape, count)}")
    if not is_traced(start) and not (start < np.inf).all():
        raise Error("start must hold logarithms, which are finite or -inf")
    # A zero is never taken back, and other evidence may not bear it out. So it starts just below all floats.
    start = namespace(start).where(start == -np.inf, 2 * float(np.log(np.finfo(dtype).tiny)), start)
    flat = start.reshape(prod(start.shape[:-1]), count).T.astype(dtype)
    return jax.tree.map(lambda at: flat[at], places)  # type: ignore[no-any-return]


def _table_starts(structure: Structure) -> list[int]:
    """Where each block's beliefs start, and where the last one's end."""
    sizes = [0 if form.compact else form.length * prod(form.shape) for form in structure.forms]
    return [0, *accumulate(sizes)]


def _factor_tables(structure: Structure, graph: FactorGraph, kernels: list[Array], marginals: Array) -> Array:
    """(entries, rows): all factors' beliefs in the model's order, from those of the kernels and the variables."""
    starts, xp = _table_starts(structure), namespace(marginals)
    # Each entry is picked from a 1, which is the belief of a factor on no variable, the marginals or the kernels.
    sources = [xp.ones((1, marginals.shape[1]), marginals.dtype), marginals]
    picks, firsts = np.zeros(starts[-1], np.intp), [np.empty(0, int)]
    for form, start in zip(structure.forms, starts):
        volume, wide = prod(form.shape), [axis for axis, size in enumerate(form.shape) if size > 1]
        firsts.append(start + volume * np.arange(form.length) if not form.compact else np.zeros(1, int))
        if len(wide) == 1 and not form.compact:
            own = graph.states.starts[form.indices[:, wide]] + np.arange(volume)
            picks[start : start + own.size] = 1 + own.ravel()
    strides, first = strides_of(np.maximum(_shapes(graph), 1)), np.concatenate(firsts)
    for group, beliefs in zip(graph.groups, kernels):
        ours = group.numbers < structure.factor_count
        numbers, states = group.numbers[ours], joint_states(group.shape).T
        at = first[numbers] + states @ strides[numbers[:, None], group.axes[ours]].T
        size = len(states) * len(ours)
        picks[at] = sum(map(len, sources)) + np.arange(size).reshape(len(states), -1)[:, ours]
        sources.append(beliefs.reshape(size, marginals.shape[1]))
    return xp.concatenate(sources)[picks]


def block_counts(
    structure: Structure, graph: FactorGraph, kernels: list[Array], marginals: Array, total: float
) -> list[Array]:
    """For a fit: each block's expected counts in the shape of its table, from one row of beliefs and their `total`."""
    flat, counts = total * _factor_tables(structure, graph, kernels, marginals)[:, 0], []
    for form, own in zip(structure.forms, np.split(flat, _table_starts(structure)[1:])):
        own = np.zeros(1) if form.compact else own.reshape(form.length, *form.shape)
        counts.append(own if form.stacked else own.sum(0))
    return counts
