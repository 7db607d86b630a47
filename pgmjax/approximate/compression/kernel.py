"""A factor graph's rows as a job for the runner: what is left of it after the evidence, and each row's sweeps."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, final

import numpy as np

from pgmjax.approximate.compression.boundary import Vanished
from pgmjax.approximate.compression.gauge import shifts
from pgmjax.approximate.compression.layout import Graph, layout_of
from pgmjax.approximate.compression.sweeps import Numbers, Swept, swept
from pgmjax.approximate.compression.witness import checked
from pgmjax.approximate.factor_graph import FactorGraph
from pgmjax.approximate.messages import Settled, SweepSettings, normalised, settle
from pgmjax.contraction.runner.kernel import Kernel, Place, Route
from pgmjax.contraction.runner.memory import for_concrete, in_bytes, room_for
from pgmjax.contraction.tables import Segments
from pgmjax.core.arrays import Array, namespace
from pgmjax.core.errors import TooLarge
from pgmjax.core.options import current_options, one_thread, options

# A few sweeps of propagation find most of the states that zeros rule out.
_ROUGHLY = SweepSettings(0.5, 30, 1e-2)
# The greatest marginal that the sweeps cannot tell from 0.
_UNRESOLVED = 1e-16
# So many arrays as long as all tables are held for a row.
_COPIES = 8


def flat_parts(graph: FactorGraph) -> list[Array]:
    """The field and then each group's tables, as (entries, rows), where one row may serve all."""
    xp = namespace(graph.field)
    tables = [xp.broadcast_to(g.logs, (len(g.logs), len(g.scopes), g.logs.shape[2])) for g in graph.groups]
    return [graph.field, *[table.reshape(-1, table.shape[2]) for table in tables]]


@final
class Reduced:
    """A graph without its `observed` variables and its impossible states. It holds none of the numbers.

    Its factors are one for each variable, with its field, and then those of the groups.
    """

    def __init__(self, graph: FactorGraph, observed: Sequence[int]) -> None:
        groups = [group._replace(logs=None) for group in graph.groups]
        self.outline = FactorGraph(graph.states, None, None, groups, graph.zeros_move)
        self.parts = Segments([graph.states.lengths.sum(), *[len(g.scopes) * prod(g.shape) for g in groups]])
        self.observed, self.possible = np.zeros(len(graph.states.lengths), bool), _possible(graph)
        self.observed[list(observed)] = True
        sizes = np.append(np.where(self.observed, 1, graph.states.sum(self.possible.astype(int))), 1)
        stacks = [np.arange(len(sizes) - 1)[:, None], *[group.scopes for group in groups]]
        axes = max(stack.shape[1] for stack in stacks)
        padded = [np.pad(each, [(0, 0), (0, axes - each.shape[1])], constant_values=-1) for each in stacks]
        self.graph = Graph(sizes, np.concatenate(padded) % len(sizes))

    def split(self, flat: Array) -> tuple[Array, list[Array]]:
        """(entries, rows) as a field, and (entries, factors, rows) for each group."""
        field, *tables = np.split(flat, self.parts.starts[1:])
        return field, [
            t.reshape(-1, len(g.scopes), flat.shape[1]) for g, t in zip(self.outline.groups, tables)
        ]

    def holding(self, logs: Array) -> FactorGraph:
        """The whole graph with one row's numbers."""
        field, tables = self.split(logs[:, None])
        groups = [group._replace(logs=table) for group, table in zip(self.outline.groups, tables)]
        return FactorGraph(self.outline.states, field, np.zeros(1), groups)

    def kept(self, field: Array) -> Array:
        """Where a row's remaining entries lie among all, factor by factor."""
        states = self.outline.states
        live = np.where(states.spread(self.observed), field > -np.inf, self.possible)
        found = [np.flatnonzero(live)]
        for group, start, size in zip(self.outline.groups, self.parts.starts[1:], self.parts.lengths[1:]):
            mask = np.ones((1, len(group.scopes)), bool)
            for places in self.outline.places(group):
                mask = (mask[:, None] & live[places]).reshape(-1, len(group.scopes))
            found.append((start + np.arange(size).reshape(mask.shape)).T[mask.T])
        return np.concatenate(found)


def _possible(graph: FactorGraph) -> Array:
    """The states that propagation does not rule out in all rows. Under a trace, where zeros may move, all."""
    every = np.ones(len(graph.field), bool)
    if not isinstance(graph.field, np.ndarray):
        return every
    groups = [group._replace(logs=group.logs.max(2, keepdims=True)) for group in graph.groups]
    merged = FactorGraph(graph.states, graph.field.max(1, keepdims=True), np.zeros(1), groups)
    found = _not_ruled_out(merged)
    # Then every row is impossible, as each will find for itself.
    return found if graph.states.max(found).all() else every


def _not_ruled_out(graph: FactorGraph) -> Array:
    """For one row, a flag for each state. Whatever propagation rules out is truly impossible."""
    has_zeros = any(group.logs.min() == -np.inf for group in graph.groups)
    return (_propagated(graph).beliefs if has_zeros else graph.field)[:, 0] > -np.inf


def _propagated(graph: FactorGraph, factors: bool = False) -> Settled:
    with options(executor="numpy", dtype="float64", memory_limit=None, progress=False, devices=None):
        return settle(graph, _ROUGHLY, False, factors=factors)


class Estimates(NamedTuple):
    """Each row's ln Z and its error, and the gradient by its field and by its tables. Rows come last."""

    log_totals: Array
    errors: Array
    by_field: Array
    by_tables: Array


@final
class Compressing(Kernel):
    """Takes the `flat_parts` of a graph, `order` directions like them end to end, and a weight for each row or None.

    With weights, the gradient by the tables is summed over the rows. Without `check`, the errors are not to be read.
    """

    def __init__(
        self, reduced: Reduced, bond: int, order: int = 0, summed: bool = False, check: bool = True
    ) -> None:
        self.reduced, self.asked, self.order, self.check = reduced, bond, order, check and not order
        self.layout = layout_of(reduced.graph, bond)
        self.out_axes = Estimates(-1, -1, -1, np.add if summed else -1)
        # A state's tangent is a sum of local changes, and so needs as large a bond again.
        self.bond = bond << order
        entries, self.work = self.layout.cost(self.bond, 2**order)
        self.row_bytes = int(8 * (entries + _COPIES * 2**order * reduced.parts.lengths.sum()))
        self._check()

    def _check(self) -> None:
        settings = current_options()
        what = f"compress with bond={self.asked}"
        what += f", for a derivative of order {self.order + 1}," if self.order else ""
        if self.row_bytes > (limit := room_for(self.row_bytes, for_concrete(settings))):
            raise TooLarge(
                f"{what} needs {in_bytes(self.row_bytes)}, and the memory limit is {in_bytes(limit)}. Lower the "
                "bond, raise pj.options(memory_limit=...), or use pj.approximate.belief_propagation."
            )
        if settings.limits_all_work and self.work > settings.work_limit:
            raise TooLarge(
                f"{what} needs about 2^{np.log2(self.work):.0f} multiply-adds, and the work limit is "
                f"2^{np.log2(settings.work_limit):.0f}. Lower the bond, or raise pj.options(work_limit=...)."
            )

    def fast(self, place: Place) -> Route:
        return Route(self._one_row, 1)

    def _one_row(self, arrays: tuple[list[Array], list[Array], Array | None]) -> Estimates:
        parts, directions, weight = arrays
        logs = np.concatenate(parts, None, dtype=np.float64)
        # The matrices are small, and BLAS's threads would only wait for each other.
        with one_thread(), np.errstate(all="ignore"):
            log_total, error, gradient = self._answer(
                logs, [each.ravel().astype(float) for each in directions]
            )
        by_field, by_tables = np.split(gradient[:, None], self.reduced.parts.lengths[:1])
        if weight is not None:
            by_tables = by_tables * weight
        return Estimates(np.array([log_total]), np.array([error]), by_field, by_tables)

    def _answer(self, logs: Array, directions: list[Array]) -> Swept:
        if np.isnan(logs).any() or not np.isfinite(directions).all():
            return Swept(np.nan, np.nan, np.full_like(logs, np.nan))
        graph = self.reduced.holding(logs)
        if not graph.states.max(possible := _not_ruled_out(graph)).all():
            return Swept(-np.inf, 0.0, np.zeros_like(logs))
        found = self._estimate(graph, possible, logs, directions)
        return checked(graph, found) if self.check else found

    def _estimate(self, graph: FactorGraph, possible: Array, logs: Array, directions: list[Array]) -> Swept:
        kept, gradient = self.reduced.kept(graph.field[:, 0]), np.zeros_like(logs)
        try:
            found = self._swept(logs[kept], [each[kept] for each in directions])
        except Vanished:
            return _by_propagation(graph, bool(directions))
        gradient[kept] = found.gradient
        if not directions:
            # A state that truncation cut off altogether is not thereby impossible.
            gradient[np.flatnonzero(possible & (gradient[: len(possible)] == 0))] = _UNRESOLVED
        return found._replace(gradient=gradient)

    def _swept(self, logs: Array, directions: list[Array]) -> Swept:
        """From the entries that are left."""
        graph, lengths = self.reduced.graph, [abs(each).max() for each in directions]
        if not all(lengths):
            return Swept(np.nan, np.nan, np.zeros_like(logs))
        # A tangent shares each basis with its value, so it must be of like size.
        units = [each / length for each, length in zip(directions, lengths)]
        numbers = Numbers.of(logs, units, self.reduced.outline.zeros_move)
        moved = shifts(graph, logs, len(self.layout.layers))
        log_total, error, gradient = swept(
            self.layout, numbers._replace(logs=numbers.logs + moved), self.bond
        )
        constants = graph.tables.starts[graph.tables.lengths == 1]
        gradient[constants] = not directions
        return Swept(log_total + logs[constants].sum(), error, gradient * prod(lengths))


def _by_propagation(graph: FactorGraph, differentiated: bool) -> Swept:
    """The Bethe estimate, which is positive for whatever is possible, but has no estimate of its error."""
    settled = _propagated(graph, factors=True)
    beliefs, totals = normalised(graph.states, settled.beliefs)
    gradient = np.concatenate([beliefs, *map(np.exp, settled.factors)], None)
    return Swept(settled.rest[0] + totals[0], np.inf, gradient * (np.nan if differentiated else 1))
