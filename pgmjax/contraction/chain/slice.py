"""One slice of time as a planned network, which takes a belief over one interface to a belief over the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.network import (
    ROWS,
    Indices,
    Network,
    Task,
    arranger,
    broadcast_order,
    pairing,
    runs_of,
    volume,
)
from pgmjax.contraction.planning.plan import plan_for
from pgmjax.contraction.planning.program import ONE
from pgmjax.contraction.recurrence import prefix_scan
from pgmjax.contraction.semiring import Semiring
from pgmjax.core.arrays import Array, constant, is_traced, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.matrices import take
from pgmjax.core.options import current_options

# --- Tensors that know their indices, and the one step on two of them, in any semiring and either namespace.

# A matrix product pays once this many terms are summed, for at least as many results.
_WIDE = 12
# Fewer will do if an operand has many entries, as it has where all steps are rows.
_WIDE_IF_LARGE, _LARGE = 4, 2**13
# NumPy is slow over short axes, so there it pays from this many terms in all.
_NUMPY_TERMS = 128
_MOST_AXES = 6


class Tensor(NamedTuple):
    """An array of any shape whose entries are in the order of `layout`, which may have `ROWS` anywhere."""

    array: Array
    layout: Indices

    def arranged(self, groups: tuple[Indices, ...], sizes: Indices) -> Array:
        """The entries with one axis for each group of indices."""
        return _arranger(self.layout, groups, sizes)(self.array)


def greatest(logs: Array, axes: int | tuple[int, ...]) -> Array:
    """The greatest entry along some axes, which stay, or 0 if all are -inf. It is a mere scale, so it is held fixed."""
    top = constant(logs).max(axes, keepdims=True)
    return namespace(top).where(top == -np.inf, 0, top)


def centred(logs: Array) -> tuple[Array, Array]:
    """Rows of logarithms less their greatest, and that."""
    top = greatest(logs, -1)
    return logs - top, top[..., 0]


def prefix_products(first: Array, matrices: Array, semiring: Semiring) -> Array:
    """A (states, rows) message, and the same after each of (steps, states, states, rows) matrices.

    They are found in parallel, and each only up to a scale. Values are not rescaled, so they need a wide range.
    """

    def times(a: Array, b: Array) -> Array:
        both = semiring.total(semiring.times(a[:, :, :, None], b[:, None]), 2)
        return both - greatest(both, (1, 2)) if semiring.in_logs else both

    return prefix_scan(
        first,
        (matrices,),
        lambda earlier, later: (times(*earlier, *later),),
        lambda messages, step: times(messages[:, None], *step)[:, 0],
    )


def combine(a: Tensor, b: Tensor, kept: Indices, sizes: Indices, semiring: Semiring) -> Tensor:
    """The product of two tensors, less the indices that are not `kept`, in whichever layout comes cheapest."""
    if ROWS in b.layout and ROWS not in a.layout:
        a, b = b, a
    in_numpy = namespace(a.array, b.array) is np
    wide = _WIDE_IF_LARGE if not in_numpy and a.array.size >= _LARGE else _WIDE
    recipe = recipe_for(a.layout, b.layout, kept, sizes, not semiring.in_logs, 0 if in_numpy else wide)
    first, second, axes, layout = recipe
    x, y = first(a.array), second(b.array)
    if isinstance(axes, int):
        return Tensor(_matrix_product(x, y, axes), layout)
    both = semiring.times(x, y)
    return Tensor(semiring.total(both, axes) if axes else both, layout)


def _matrix_product(x: Array, y: Array, summed: int) -> Array:
    """Over the last axis of `x`, and the last of `y` or the one before."""
    if namespace(x, y) is np:
        return x @ (y.mT if summed == -1 else y)
    # XLA may carry out a transposition that is written as one, and at every step.
    return jnp.einsum(
        "...mk,...nk->...mn" if summed == -1 else "...mk,...kn->...mn", x, y, precision="highest"
    )


_arranger = lru_cache(maxsize=4096)(arranger)


@lru_cache(maxsize=4096)
def recipe_for(
    a: Indices, b: Indices, kept: Indices, sizes: Indices, multiplies: bool, wide: int
) -> tuple[Callable[[Array], Array], Callable[[Array], Array], Indices | int, Indices]:
    """How to arrange each operand, the axes to sum or the one that a matrix product sums, and the result's layout.

    `wide` is 0 for NumPy.
    """
    roles, sizes = pairing(a, b, kept), (*sizes, _WIDE)
    sides = [volume(side, sizes) for side in (roles.summed, roles.left, roles.right)]
    pays = bool(roles.summed) and prod(sides) >= _NUMPY_TERMS if not wide else min(sides) >= wide
    if multiplies and pays and not (roles.summed_left or roles.summed_right):
        batch, flipped = [roles.batch] if roles.batch else [], b[-1] in roles.summed
        return (
            arranger(a, [*batch, roles.left, roles.summed], sizes),
            arranger(b, [*batch, *(roles.summed, roles.right)[:: -1 if flipped else 1]], sizes),
            -1 if flipped else -2,
            roles.batch + roles.left + roles.right,
        )
    large, small = sorted([a, b], key=lambda layout: (ROWS not in layout, -volume(layout, sizes)))
    order = broadcast_order(large, small, kept, rows_stay_first=len(large) > 1)

    groups = runs_of(order, a, b, kept)
    if len(groups) > _MOST_AXES:
        groups = [group for group in reversed(roles) if group]
    return (
        arranger(a, [group if group[0] in a else () for group in groups], sizes),
        arranger(b, [group if group[0] in b else () for group in groups], sizes),
        tuple([axis for axis, group in enumerate(groups) if group[0] not in kept]),
        tuple([index for group in groups for index in group if index in kept]),
    )


# --- The slice and its plan.

# The tensors known so far, by number: ONE, the incoming belief, the terms, and then the result of each step.
Known: TypeAlias = dict[int, Tensor]
BELIEF, FIRST_TERM = 1, 2

# A slice runs many times, so its plan is worth a long search.
_RUNS = 8192
# With no index this large, the rows go last, so that the innermost loop is long.
_LONG = 8


class Terms(NamedTuple):
    """A slice's numbers. Each table is (choices, entries), and its picks say which choice each step reads.

    Picks are (steps, sequences), or (steps, 1) for all sequences, or None where there is only one choice.
    """

    tables: tuple[Array, ...]
    picks: tuple[Array | None, ...]


class Step(NamedTuple):
    """Tensor `out` is the product of `a` and `b` on the indices `kept`."""

    out: int
    a: int
    b: int
    kept: Indices


@dataclass(frozen=True)
class Slice:
    """Terms over `scopes`, which give a weight of at most 1 to each move from `before` to `after`.

    Beliefs are (rows, states).
    """

    sizes: Indices
    before: Indices
    after: Indices
    scopes: tuple[Indices, ...]
    is_log: tuple[bool, ...]

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash((self.sizes, self.before, self.after, self.scopes, self.is_log))

    @lazy
    def steps(self) -> list[Step]:
        """The plan. The last step gives the outgoing belief."""
        scopes = (self.before, *self.scopes)
        network = Network(self.sizes, scopes, tuple(range(len(scopes))))
        program = plan_for(network, Task("joint", self.after), _RUNS, current_options().optimizer).program
        numbers = dict(enumerate([ONE, *[BELIEF + tensor for tensor in program.inputs]]))
        steps: list[Step] = []

        def add(a: int, b: int, kept: Indices) -> int:
            steps.append(Step(BELIEF + len(scopes) + len(steps), a, b, (*kept, ROWS)))
            return steps[-1].out

        for out, a, b in program.steps[:-1]:
            numbers[out] = add(numbers[a], numbers[b], program.indices[out])
        # The program leaves out terms that have no index, and parts that share none with the rest.
        whole, scalar = numbers[program.outputs[0]], ONE
        used = {whole, *[tensor for step in steps for tensor in (step.a, step.b)]}
        for tensor in sorted(set(range(BELIEF, BELIEF + len(scopes) + len(steps))) - used):
            scalar = tensor if scalar == ONE else add(scalar, tensor, ())
        if scalar != ONE or not steps:
            add(whole, scalar, self.after)
        return steps

    @lazy
    def indices(self) -> dict[int, Indices]:
        """Each tensor's indices, without the rows."""
        inputs = dict(enumerate([(), self.before, *self.scopes]))
        return inputs | {step.out: step.kept[:-1] for step in self.steps}

    @lazy
    def work(self) -> int:
        """How many products one row takes."""
        return sum(volume({*self.indices[a], *self.indices[b]}, self.sizes) for _, a, b, _ in self.steps)

    @lazy
    def entries(self) -> int:
        """How many entries all of one row's tensors have."""
        return sum(volume(indices, self.sizes) for indices in self.indices.values())

    @lazy
    def rows_last(self) -> bool:
        """Whether its tensors have their rows innermost."""
        used = {index for indices in self.indices.values() for index in indices}
        return all(self.sizes[index] < _LONG for index in used) or len(self.after) != 1

    def row_entries(self, picks: Sequence[Array | None]) -> int:
        """How many of the `entries` are not the same for all rows."""
        own = {BELIEF, *[FIRST_TERM + at for at, each in enumerate(picks) if each is not None]}
        for out, a, b, _ in self.steps:
            own |= {out} if {a, b} & own else set()
        return sum(volume(self.indices[tensor], self.sizes) for tensor in own)

    @lazy
    def _consumers(self) -> dict[int, tuple[int, int]]:
        return {mine: (out, other) for out, a, b, _ in self.steps for mine, other in ((a, b), (b, a))}

    def constants(self, terms: Terms, dtype: Array, semiring: Semiring) -> Known:
        """The tensors that are the same at every step."""
        known = {ONE: Tensor(np.full((), semiring.one, dtype), ())}
        for at, (table, picks, scope) in enumerate(zip(*terms, self.scopes)):
            if picks is None:
                known[FIRST_TERM + at] = Tensor(table, scope)
        return self._filled(known, semiring)

    def oriented(self, constants: Known, backward: bool, rows: int) -> Known:
        """The constants, each stored as its step reads it fastest. XLA does not move that out of a loop."""
        known = dict(constants)
        for out, a, b, _ in self.steps:
            for mine, other in (a, b), (b, a):
                if mine != ONE and mine in constants and other not in constants:
                    staying = self.indices[other if backward else out]
                    kept = tuple([index for index in self.indices[mine] if index in staying])
                    summed = tuple([index for index in self.indices[mine] if index not in staying])
                    if min(volume(kept, self.sizes), volume(summed, self.sizes)) >= _LONG:
                        groups = (kept, summed) if rows == 1 else (summed, kept)
                        known[mine] = Tensor(known[mine].arranged(groups, self.sizes), groups[0] + groups[1])
        return known

    def tensors(
        self, constants: Known, now: Terms, belief: Array | None, semiring: Semiring, outgoing: bool = True
    ) -> Known:
        """All that follows from one step's picks, which are (rows,), and from the belief if there is one.

        The `outgoing` belief, which is often most of the work, may be left out.
        """
        known = dict(constants)
        for at, (table, picks, scope) in enumerate(zip(*now, self.scopes)):
            if picks is not None:
                rows = take(table, picks)
                known[FIRST_TERM + at] = (
                    self._entered(rows, scope, semiring) if len(rows) > 1 else Tensor(rows, scope)
                )
        if belief is not None:
            known[BELIEF] = self._entered(belief, self.before, semiring)
        return self._filled(known, semiring, None if outgoing else -1)

    def outgoing(self, known: Known) -> Array:
        """The belief that leaves."""
        return known[self.steps[-1].out].arranged(((ROWS,), self.after), self.sizes)

    def adjoints(
        self, known: Known, beta: Array, wanted: Sequence[int], semiring: Semiring, by_row: bool = True
    ) -> list[Array]:
        """For some tensors, all the others contracted with the backward message `beta`, as (rows, entries).

        Unless `by_row`, the adjoint of a tensor that has no rows is summed over them.
        """
        found, arrays = {self.steps[-1].out: self._entered(beta, self.after, semiring)}, []
        for target in wanted:
            trail = [target]
            while trail[-1] not in found:
                trail.append(self._consumers[trail[-1]][0])
            for tensor in reversed(trail[:-1]):
                out, other = self._consumers[tensor]
                kept = (*self.indices[tensor], ROWS) if by_row else known[tensor].layout
                found[tensor] = combine(found[out], known[other], kept, self.sizes, semiring)
            # An adjoint lacks any index along which it is constant.
            adjoint, indices = found[target], self.indices[target]
            if lacking := tuple([index for index in indices if index not in adjoint.layout]):
                ones = Tensor(np.full(volume(lacking, self.sizes), semiring.one, beta.dtype), lacking)
                adjoint = combine(adjoint, ones, (*indices, ROWS), self.sizes, semiring)
            arrays.append(self.by_rows(adjoint, indices))
        return arrays

    def by_rows(self, tensor: Tensor, indices: Indices) -> Array:
        """A tensor as (rows or 1, entries), with its indices in this order."""
        return tensor.arranged(((ROWS,) if ROWS in tensor.layout else (), indices), self.sizes)

    def _entered(self, rows: Array, scope: Indices, semiring: Semiring) -> Tensor:
        if semiring.in_logs and type(rows) is np.ndarray and len(rows) > 2 * rows.shape[1]:
            # With no matrix product, NumPy wants the longest axis innermost.
            return Tensor(np.ascontiguousarray(rows.T), (*scope, ROWS))
        if not self.rows_last:
            return Tensor(rows, (ROWS, *scope))
        return Tensor(rows.T, (*scope, ROWS))

    def _filled(self, known: Known, semiring: Semiring, stop: int | None = None) -> Known:
        for out, a, b, kept in self.steps[:stop]:
            if out not in known and a in known and b in known:
                known[out] = combine(known[a], known[b], kept, self.sizes, semiring)
        return known


@lru_cache(maxsize=256)
def planned(network: Slice) -> Slice:
    """The one object for equal slices, which keeps their plan."""
    return network


# --- A slice that is one matrix with few entries in each row and column, such as a left-to-right model's.
#
# Those are the models that most often need logarithms, where there is no matrix product and each term costs an
# exponential. So only the entries that are not zero are visited.

# Gathering pays if no more than one entry in this many is visited. Matrix products of values are harder to beat.
_SPARSE, _SPARSE_IN_VALUES = 4, 16


def pattern_of(network: Slice, terms: Terms) -> Array | None:
    """Which moves are possible, if the slice is one matrix whose zeros are known and it has any."""
    is_matrix = network.scopes == (network.before + network.after,) and len(network.before) == 1
    if not is_matrix or terms.picks[0] is not None or is_traced(terms.tables):
        return None
    size = network.sizes[network.before[0]]
    present = terms.tables[0].reshape(size, size) > (-np.inf if network.is_log[0] else 0)
    return None if present.all() else present


def degree_of(pattern: Array | None, sparse: int = _SPARSE) -> int:
    """The most entries in any row or column, if they are few enough to gather. Otherwise 0."""
    if pattern is None:
        return 0
    degree = int(max(pattern.sum(0).max(), pattern.sum(1).max()))
    return degree if sparse * degree <= len(pattern) else 0


def degree_in_values(pattern: Array | None) -> int:
    """The same, where the other choice is a matrix product."""
    return degree_of(pattern, _SPARSE_IN_VALUES)


def is_left_to_right(pattern: Array | None) -> bool:
    """Whether some state can be stayed in but never entered, so that its probability will dwindle without end."""
    return pattern is not None and bool((pattern.diagonal() & (pattern.sum(0) == 1)).any())


def sparse_transition(matrix: Array, degree: int, semiring: Semiring) -> Callable[[Array], Array]:
    """What takes a (rows, states) message through a matrix, from its rows to its columns."""
    xp = namespace(matrix)
    sources = xp.argsort(matrix == semiring.zero, axis=0)[:degree]
    entries = xp.take_along_axis(matrix, sources, 0)[..., None]
    return lambda message: semiring.total(semiring.times(take(message.T, sources), entries), 0).T
