"""A factorisation one variable at a time, in which each number is a NumPy vector over many rows.

For a narrow graph that is several times quicker than small dense blocks: nothing is padded or
gathered, and only one triangle is worked out. The order is the planner's own min-fill.
"""

from decimal import Decimal
from typing import Any, NamedTuple, final

import numpy as np

from pgmjax.contraction.gaussian.pattern import Pattern, Quadratic
from pgmjax.core.arrays import Array
from pgmjax.core.lazy import lazy
from pgmjax.graph.elimination import eliminate

# A graph is narrow if its cliques have up to about this many variables.
_NARROW = 14


class Steps(NamedTuple):
    """Each variable in order with its neighbours at that time, in order too; and the entries of J to use."""

    steps: list[tuple[int, list[int]]]
    inputs: list[tuple[int, int, int]]
    entries: int


def narrow_steps(pattern: Pattern, free: Array, width: int = _NARROW) -> Steps | None:
    """The steps for a pattern's `free` variables, unless its graph is too wide for them."""
    nodes = np.flatnonzero(free).tolist()
    found = eliminate(pattern.adjacency(free), [2] * pattern.size, stages=[nodes], limit=len(nodes) << width)
    if not found.finished:
        return None
    rank = {node: at for at, node in enumerate(found.order)}
    steps = [(v, sorted(around, key=rank.__getitem__)) for v, around in zip(found.order, found.neighbours)]
    edges = enumerate(zip(*[ends.tolist() for ends in pattern.edges]))
    inputs = [(at, i, j) for at, (i, j) in edges if i in rank and j in rank and rank[i] <= rank[j]]
    return Steps(steps, inputs, sum(len(around) + 1 for _, around in steps))


@final
class Scalars:
    """The same as `Blocks`, for an information form or one that may safely be made so. Also for Decimals."""

    def __init__(self, plan: Steps, form: Quadratic, free: Array) -> None:
        self.free, self.steps = free, []
        # Plain floats where all forms share them, which NumPy takes up sooner than arrays that broadcast.
        entries = form.information()
        entries = entries[:, 0].tolist() if entries.shape[1] == 1 else entries[..., None]
        matrix: dict[tuple[int, int], Any] = {}
        for at, i, j in plan.inputs:
            matrix[i, j] = matrix.get((i, j), 0) + entries[at]
        # Each variable's variance given those after it, which is 0 where it is observed.
        self.spreads = free[..., None].astype(form.entries.dtype)
        if self.spreads.dtype == object:
            self.spreads *= Decimal(1)
        for v, around in plan.steps:
            spread = self.spreads[v]
            np.divide(spread, matrix.pop((v, v)), out=spread)
            row = [matrix.pop((v, other)) for other in around]
            gains = [entry * spread for entry in row]
            for at, (a, gain) in enumerate(zip(around, gains)):
                for b, entry in zip(around[at:], row[at:]):
                    update = gain * entry
                    matrix[a, b] = np.subtract(matrix.get((a, b), 0), update, out=update)
            self.steps.append((v, around, gains))

    @lazy
    def scales(self) -> Array:
        return np.sqrt(self.spreads)

    def log_scales(self) -> Array:
        squares = self.spreads[..., 0] + ~self.free
        return np.log(squares, out=squares) / 2

    def up(self, vectors: Array) -> Array:
        shape = np.broadcast_shapes(vectors.shape, self.spreads.shape)
        return self._forward(np.array(np.broadcast_to(vectors, shape)), self.scales)

    def down(self, vectors: Array) -> Array:
        return self._backward(vectors * self.scales)

    def step(self, x: Array, slope: Array) -> Array:
        # In the slope's own memory, since fresh pages cost as much as the arithmetic does.
        return np.add(x, self._backward(self._forward(slope, self.spreads)), out=slope)

    def _forward(self, vectors: Array, factors: Array) -> Array:
        for v, around, gains in self.steps:
            for other, gain in zip(around, gains):
                target = vectors[other]
                target -= gain * vectors[v]
        return np.multiply(vectors, factors, out=vectors)

    def _backward(self, vectors: Array) -> Array:
        for v, around, gains in reversed(self.steps):
            target = vectors[v]
            for other, gain in zip(around, gains):
                target -= gain * vectors[other]
        return vectors

    def variances(self) -> Array:
        variances = self.spreads.copy()
        # Negated, which spares an operation for each entry.
        negated: dict[tuple[int, int], Array] = {}
        for v, around, gains in reversed(self.steps):
            variance = variances[v]
            for a, gain in zip(around, gains):
                entry = gain * variances[a]
                for b, other in zip(around, gains):
                    if b != a:
                        entry -= other * negated[a, b]
                negated[v, a] = negated[a, v] = entry
                variance += gain * entry
        return variances[..., 0]
