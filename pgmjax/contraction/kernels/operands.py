"""Where in the flat tables each row finds its tensors, and the slices of a plan as more rows."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, final

import numpy as np

from pgmjax.contraction.kernels.decoding import draw, picked, top
from pgmjax.contraction.network import Network, Ranked, Result, logs_of, packed, positions, strides
from pgmjax.contraction.planning.plan import Plan
from pgmjax.contraction.tables import Tables
from pgmjax.core.arrays import Array, constant, finite, joint_states, log, log_sum_exp, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.matrices import look_up

# --- Where in the flat tables each row finds its tensors.


@final
class Operands:
    """Some tensors of a network. Fixing an index only moves the place at which a tensor starts."""

    def __init__(self, network: Network, tensors: Sequence[int]) -> None:
        self.network, self.tensors = network, tensors
        self.tables = np.array([network.tables[tensor] for tensor in tensors], np.intp)

    @lazy
    def _strides(self) -> list[dict[int, int]]:
        return [strides(self.network.scopes[tensor], self.network.sizes) for tensor in self.tensors]

    @lazy
    def _terms(self) -> tuple[Array, Array]:
        """The columns of codes that move each tensor, and by how much, padded with zeros."""
        column = {index: at for at, index in enumerate(self.network.fixed)}
        terms = [[(column[i], step) for i, step in steps.items() if i in column] for steps in self._strides]
        width = max(map(len, terms), default=0)
        padded = np.array([each + [(0, 0)] * (width - len(each)) for each in terms], np.int32)
        columns, steps = padded.reshape(len(terms), width, 2).T
        return columns, steps

    def starts(self, tables: Tables, codes: Array) -> Array:
        """(tensors, rows) places of first entries, from (fixed indices, rows) codes."""
        starts = tables.segments.starts[self.tables][:, None]
        for columns, steps in zip(*self._terms):
            starts = starts + codes[columns] * steps[:, None]
        # Any term has given it its rows already, and one small question would notice `broadcast_to`.
        if len(self._terms[0]):
            return starts
        return namespace(codes).broadcast_to(starts, (len(self.tensors), codes.shape[1]))

    @lazy
    def entries(self) -> list[Array]:
        """Each tensor's entries, as distances from its first."""
        network = self.network
        return [
            positions(network.free[t], steps, network.sizes) for t, steps in zip(self.tensors, self._strides)
        ]

    def log_product(self, tables: Tables, codes: Array) -> Array:
        """For tensors with no free index, the logarithm of their product in each row."""
        return self.logs(tables, codes).sum(0) if self.tensors else 0.0

    def logs(self, tables: Tables, codes: Array) -> Array:
        """The (tensors, rows) terms of that."""
        entries = look_up(tables.entries, self.starts(tables, codes))
        if not tables.any_log:
            return log(entries)
        xp, is_log = namespace(entries), tables.is_log[self.tables][:, None]
        return xp.where(is_log, entries, log(xp.where(is_log, 1, entries)))


# --- Running a sliced plan: each slice is one more row, and the rows of a case are merged afterwards.

Runner: TypeAlias = Callable[[Array, Array | None], Result]


def slice_states(plan: Plan) -> Array:
    """(sliced indices, slices): every joint state of the sliced indices."""
    return joint_states([plan.network.sizes[index] for index in plan.sliced], np.int32)


def with_slices(plan: Plan, codes: Array) -> Array:
    """Each row's codes once for every slice, with the slice's states below them."""
    return namespace(codes).concatenate(
        [codes.repeat(plan.slices, axis=1), np.tile(slice_states(plan), codes.shape[1])]
    )


def run_sliced(plan: Plan, run: Runner, codes: Array, noise: Array | None) -> Result:
    """The result of the whole plan, from a function that runs its program. Posteriors must be concrete."""
    if not plan.sliced:
        return run(codes, noise)
    task, rows, slices = plan.task, codes.shape[1], plan.slices
    logs, values = run(with_slices(plan, codes), None if noise is None else noise.repeat(slices, axis=-1))
    xp, logs = namespace(logs), logs.reshape(rows, slices)
    states = dict(zip(plan.sliced, slice_states(plan)))
    if isinstance(values, Ranked):
        return _best_of_slices(plan, logs, values)
    if values is not None:
        values = values.reshape(*values.shape[:-1], rows, slices)
    with np.errstate(all="ignore"):
        log_total = logs.max(1) if task.kind == "max" else log_sum_exp(logs, 1)
        if task.kind == "total":
            return Result(log_total)
        if task.kind in ("max", "sample"):
            # A sliced index is never drawn within a slice, so its noise is free to choose the slice.
            chosen = (
                logs.argmax(1) if noise is None else draw(constant(logs).T[:, None], noise[plan.sliced[0]])
            )
            within = iter(xp.take_along_axis(values, chosen[None, ..., None], axis=-1)[..., 0])
            columns = [xp.asarray(states[i])[chosen] if i in states else next(within) for i in task.indices]
            return Result(log_total, xp.stack(columns))
        # Posteriors are merged in logarithms, so that a small one is not lost.
        shares = logs - finite(log_total)[:, None]
        merged = np.zeros((0, rows)) if values is None else log_sum_exp(logs_of(values) + shares[None], 2)
        parts, start = [merged] * (task.kind == "joint"), 0
        for index in task.indices if task.kind == "marginals" else ():
            size = plan.network.sizes[index]
            if index in states:
                own = (states[index] == np.arange(size)[:, None])[:, None]
                parts.append(log_sum_exp(np.where(own, shares[None], -np.inf), 2))
            else:
                parts.append(merged[start : start + size])
                start += size
        if not parts:
            return Result(log_total)
        merged = np.concatenate(parts)
        return Result(log_total, packed(np.exp(merged), merged))


def _best_of_slices(plan: Plan, logs: Array, found: Ranked) -> Result:
    """The k best of all, from the (rows, slices) log-weight of each slice's best, and the k best of each."""
    xp, (rows, slices), k = namespace(logs), logs.shape, len(found.log_ratios)

    def by_candidate(array: Array) -> Array:
        lead = array.shape[:-2]
        return array.reshape(*lead, k, rows, slices).swapaxes(-1, -2).reshape(*lead, k * slices, rows)

    best = logs.max(1)
    behind = (logs - finite(best)[:, None]).reshape(1, -1)
    log_ratios, places = top(by_candidate(found.log_ratios + behind), k)
    within = iter(picked(by_candidate(found.states), places))
    states = dict(zip(plan.sliced, xp.asarray(slice_states(plan))[:, places % slices]))
    columns = [states[index] if index in states else next(within) for index in plan.task.indices]
    return Result(best, Ranked(xp.stack(columns), log_ratios))
