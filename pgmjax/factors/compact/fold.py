"""Independence of causal influence: each parent has a noisy effect, and the effects are folded into one.

The network is a chain with an auxiliary index for each partial result.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import jax
import numpy as np

from pgmjax.core.arrays import Array, is_traced, log, namespace
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.lowering import Lowering
from pgmjax.factors.compact.tabulation import Rows
from pgmjax.factors.limits import check_tables_fit


class Steps(NamedTuple):
    """An operation, applied once for each parent. Which parent comes when does not matter."""

    # For each step, (partial results, effects): the number of the next partial result. Repeats are one object.
    tables: Sequence[Array]
    # How many partial results there are before each step, and after the last.
    counts: Sequence[int]

    def sole_effect(self, result: int) -> tuple[int, int] | None:
        """The start and the one effect, if every step must have it for the fold to end in `result`."""
        effects = set()
        for table in reversed(self.tables):
            if len(ways := np.argwhere(table == result)) != 1:
                return None
            result, effect = ways[0].tolist()
            effects.add(effect)
        return (result, effects.pop()) if len(effects) == 1 else None

    def absorbs(self, effects: Array) -> bool:
        """Whether each of these effects, given as a mask, decides the result whatever the other parents do."""
        # The order does not matter, so that parent may as well come last.
        return len(np.unique(self.tables[-1][:, effects], axis=0)) == 1


class Fold(NamedTuple):
    """The layout of a `FoldedCPD`."""

    steps: Steps
    # The row of the effects for each state of each parent, end to end, and where each parent's begin.
    lines: Array
    starts: Array
    # (results, child's states); or if that is a parameter, its row for each result.
    output: Array
    # The child's states that one start, effect and result alone can give, each with those three.
    sole: Mapping[int, tuple[int, int, int]]


def fold_of(steps: Steps, lines: Sequence[Sequence[int]], output: Array) -> Fold:
    """The layout for the rows of effects that each parent's states pick."""
    sole = {}
    for state, column in enumerate(output.T if output.ndim == 2 else ()):
        if len(results := np.flatnonzero(column)) == 1 and (way := steps.sole_effect(results[0])):
            sole[state] = (*way, int(results[0]))
    flat = np.array([line for own in lines for line in own], int)
    return Fold(steps, flat, np.cumsum([0, *map(len, lines)])[:-1], output, sole)


class FoldedCPD(CompactCPD):
    """Y depends on Z alone, which is a leak and each parent's effect combined by a symmetric operation."""

    @abstractmethod
    def _effects(self) -> Array:
        """Distributions over the effects, as rows for the layout's `lines` to pick."""

    @abstractmethod
    def _leak(self) -> Array:
        """The distribution of the partial result that the fold starts from."""

    def _output(self) -> Array:
        return self.signature.layout.output

    def _rows(self, codes: Array) -> Rows:
        fold, effects, leak, output = self.signature.layout, self._effects(), self._leak(), self._output()
        xp = namespace(codes, effects, leak, output)
        lines = xp.asarray(fold.lines)[codes + fold.starts[:, None]]
        if xp is np:
            state, effects = np.broadcast_to(log(leak)[:, None], (len(leak), codes.shape[1])), log(effects).T
            for table, picked in zip(fold.steps.tables, lines):
                state = _step_in_logs(state, effects[:, picked], table)
            results, states = np.nonzero(output.T)[::-1]
            rows = np.full((output.shape[1], codes.shape[1]), -np.inf)
            np.logaddexp.at(rows, states, state[results] + np.log(output[results, states])[:, None])
            return Rows(rows.T, True)
        dtype = xp.result_type(effects, leak, float)
        state, done = xp.broadcast_to(xp.asarray(leak, dtype)[:, None], (len(leak), codes.shape[1])), 0
        for _, (table, *repeats) in groupby(fold.steps.tables, id):
            picked = xp.asarray(effects, dtype)[lines[done : (done := done + 1 + len(repeats))]]
            state = _steps_in_values(state, picked.transpose(0, 2, 1), table)
        return Rows(xp.matmul(state.T, output, precision="highest"), False)

    def _network(self, lowering: Lowering, indices: Sequence[int]) -> None:
        fold, effects, leak, output = self.signature.layout, self._effects(), self._leak(), self._output()
        *parents, child = indices
        sizes, groups = self.sizes, defaultdict(list)
        if (state := lowering.constants.get(child, -1)) in fold.sole:
            start, effect, result = fold.sole[state]
            lowering.add((), leak[start : start + 1])
            lowering.add((child,), output[result] * (np.arange(sizes[-1]) == state))
            for size in sorted(set(sizes[:-1])):
                axes = [axis for axis in range(len(parents)) if sizes[axis] == size]
                lowering.add_stack([(parents[i],) for i in axes], effects[self._lines(axes), effect])
            return
        check_tables_fit(f"the chain of {self.title()}", int(self._network_entries()), self.scope, "")
        sure = not is_traced(effects, leak) and _is_sure(effects) and _is_sure(leak)
        partial = lowering.fresh(fold.steps.counts, parents if sure else None)
        lowering.chains.append((sorted(parents), partial))
        # All chains take their causes in the model's order, so that one sweep can carry them side by side.
        for at, axis in enumerate(sorted(range(len(parents)), key=parents.__getitem__)):
            groups[id(fold.steps.tables[at]), sizes[axis]].append((at, axis))
        for members in groups.values():
            first = members[0][0]
            moves = fold.steps.tables[first].T[:, :, None] == np.arange(fold.steps.counts[first + 1])
            picked = effects[self._lines([axis for _, axis in members])]
            tables = sum(
                picked[:, :, effect, None, None] * move[None, None] for effect, move in enumerate(moves)
            )
            lowering.add_stack(
                [(parents[axis], partial[at], partial[at + 1]) for at, axis in members], tables
            )
        lowering.add(partial[:1], leak)
        lowering.add((partial[-1], child), output)

    def _lines(self, axes: list[int]) -> Array:
        """(parents, states): the rows of the effects for some parents of one size."""
        fold = self.signature.layout
        return fold.lines[fold.starts[axes][:, None] + np.arange(self.sizes[axes[0]])]

    def _network_entries(self) -> float:
        counts = np.array(self.signature.layout.steps.counts, float)
        return float(counts[:-1] @ counts[1:] * max(self.sizes[:-1], default=1) + counts[-1] * self.sizes[-1])

    def _decoupling(self) -> Sequence[int]:
        return list(self.signature.layout.sole)

    def _depends_on(self, context: Mapping[int, int]) -> Sequence[int]:
        fold, effects = self.signature.layout, self._effects()
        own = [effects[lines] for lines in np.split(fold.lines, fold.starts[1:])]
        if any(
            fold.steps.absorbs(own[axis][state] > 0) for axis, state in context.items() if axis < len(own)
        ):
            return ()
        return [axis for axis, rows in enumerate(own) if (rows != rows[0]).any()]

    def _is_function(self) -> bool:
        return all(map(_is_sure, (self._effects(), self._leak(), self._output())))


def _is_sure(rows: Array) -> bool:
    return bool(((rows > 0).sum(-1) == 1).all())


def _step_in_logs(state: Array, effect: Array, table: Array) -> Array:
    """(results, rows) after one more parent, whose effect is (effects, rows)."""
    order = np.argsort(table, axis=None, kind="stable")
    before, own = np.divmod(order, table.shape[1])
    starts = np.searchsorted(table.ravel()[order], np.arange(table.max() + 1))
    return np.logaddexp.reduceat(state[before] + effect[own], starts, axis=0)


def _steps_in_values(state: Array, effects: Array, table: Array) -> Array:
    """The same under a trace, for several parents that share a table."""

    def step(state: Array, effect: Array) -> tuple[Array, None]:
        empty = jax.numpy.zeros((table.max() + 1, state.shape[1]), state.dtype)
        return empty.at[table].add(state[:, None] * effect[None]), None

    return step(state, effects[0])[0] if len(effects) == 1 else jax.lax.scan(step, state, effects)[0]
