"""What concrete zeros rule out: states that no assignment can use, and axes that then do not matter."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pgmjax.contraction.network import Indices, Network, Task
from pgmjax.contraction.results import Result
from pgmjax.contraction.tables import Stack, Tables
from pgmjax.core.arrays import Array


class Simplified(NamedTuple):
    """A smaller network with the same answers, and the original states that each index still has."""

    network: Network
    tables: Tables
    task: Task
    states: dict[int, Array]

    def restore(self, result: Result, sizes: tuple[int, ...], task: Task) -> Result:
        """The result as the original network would have given it."""
        log_total, values = result
        if task.kind in ("total", "joint"):
            return result
        rows, remaining = len(log_total), set(self.task.indices)
        if task.kind == "marginals":
            starts = np.cumsum([0, *[sizes[index] for index in task.indices]])
            full = np.zeros((starts[-1], rows), log_total.dtype)
            places = [
                (start + self.states[index], index in remaining) for start, index in zip(starts, task.indices)
            ]
            full[[place[0] for place, computed in places if not computed]] = 1
            if values is not None:
                full[np.concatenate([place for place, computed in places if computed])] = values
            return Result(log_total, full)
        assert values is not None
        found = iter(values)
        full = np.empty((len(task.indices), *values.shape[1:]), np.int32)
        for row, index in zip(full, task.indices):
            row[...] = self.states[index][next(found) if index in remaining else 0]
        return Result(log_total, full)


def simplify(network: Network, tables: Tables, task: Task, codes: Array | None) -> Simplified | None:
    """The network without what its zeros rule out, or None if they rule out nothing.

    The `codes` of a single row are built into the result. Without them it holds for any rows.
    """
    sizes = network.sizes
    known = {} if codes is None else dict(zip(network.fixed, codes.tolist()))
    protected = {*network.fixed, *(task.indices if task.kind == "joint" else ())}
    scopes, arrays, zeros = [], [], []
    for scope, table in zip(network.scopes, network.tables):
        scope = tuple([index for index in scope if sizes[index] > 1])
        array = tables.entries[tables.bounds[table] : tables.bounds[table + 1]].reshape(
            [sizes[i] for i in scope]
        )
        arrays.append(array[(*[known.get(index, slice(None)) for index in scope], ...)])
        scopes.append(tuple([index for index in scope if index not in known]))
        zeros.append(-np.inf if tables.is_log[table] else 0.0)
    present = set().union(*scopes)
    states = {index: np.arange(sizes[index]) for index in present}
    changed = _drop_states(scopes, arrays, zeros, states, protected)
    for at, (scope, array) in enumerate(zip(scopes, arrays)):
        flat = [axis for axis, i in enumerate(scope) if (array == array.take([0], axis)).all()]
        arrays[at] = array[(*[0 if axis in flat else slice(None) for axis in range(len(scope))], ...)]
        scopes[at] = tuple([index for axis, index in enumerate(scope) if axis not in flat])
        changed |= bool(flat)
    if not changed:
        return None
    stacks = [Stack(array, 1, zero < 0) for array, zero in zip(arrays, zeros)]
    # An index that no tensor depends on any more still counts its states.
    for index in sorted(present.difference(network.fixed, *scopes)):
        scopes.append((index,))
        stacks.append(Stack(np.ones(len(states[index]))))
    smaller = tuple([len(states[index]) if index in states else size for index, size in enumerate(sizes)])
    return Simplified(
        Network(smaller, tuple(scopes), tuple(range(len(scopes))), network.fixed, network.hint),
        Tables.of(stacks),
        Task(task.kind, tuple([index for index in task.indices if smaller[index] > 1])),
        states,
    )


def _drop_states(
    scopes: list[Indices],
    arrays: list[Array],
    zeros: list[float],
    states: dict[int, Array],
    protected: set[int],
) -> bool:
    """Drop every state at which some tensor is all zero, until none is left. Says whether any was."""
    holders = defaultdict(list)
    for at, scope in enumerate(scopes):
        for index in scope:
            holders[index].append(at)
    waiting, changed = dict.fromkeys(range(len(scopes))), False
    while waiting:
        at, _ = waiting.popitem()
        positive, scope = arrays[at] != zeros[at], scopes[at]
        # A tensor of nothing but zeros stays as it is, and makes the total zero.
        if not 0 < np.count_nonzero(positive) < positive.size:
            continue
        for axis, index in enumerate(scope):
            possible = positive.any(tuple([other for other in range(len(scope)) if other != axis]))
            if index not in protected and not possible.all():
                changed, states[index] = True, states[index][possible]
                for holder in holders[index]:
                    arrays[holder] = arrays[holder].compress(possible, scopes[holder].index(index))
                    waiting[holder] = None
    return changed
