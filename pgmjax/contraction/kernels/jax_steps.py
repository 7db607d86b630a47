"""One dense step in JAX, on a few merged axes: as a matrix product, or as a broadcast product and a sum."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp

from pgmjax.contraction.kernels.underflow import UnderflowGuard
from pgmjax.contraction.network import ROWS, Indices, arranger, broadcast_order, pairing, runs_of, volume
from pgmjax.contraction.semiring import REDOING, Semiring, inverse_scale
from pgmjax.core.arrays import Array

# In logarithms there is no matmul, and a step's terms are stored. No more than this many at once.
_MOST_TERMS = 2**21
# Beside a few axes that XLA adds of its own, it can take this many.
_MOST_AXES = 6
# With rows last, a matrix product pays once each of its sides is this long.
_SIDE = 16


def fence(array: Array) -> Array:
    """The array, which XLA for a CPU then stores, where it would have worked it out again for each reader.

    It ignores a barrier when it fuses, but never repeats a division. This one is by 1, as it cannot tell.
    """
    if REDOING.get():
        # A division would round an exact sum.
        return array
    one = jax.lax.optimization_barrier(array.dtype.type(1))
    return array / jnp.where(array < 0, one, 1)


class How(NamedTuple):
    """What a step does besides. It may give the `inverse_scale` of its result, and `fence` it from its readers."""

    semiring: Semiring
    guard: UnderflowGuard
    inverts: bool
    fence: Callable[[Array], Array] | None
    checked: bool

    def finished(self, sums: Array) -> Array:
        """A step's flat result."""
        if self.semiring.in_logs:
            found = inverse_scale(sums, self.semiring) if self.inverts else sums
        elif not self.checked:
            found = sums * (1 / self.guard.one)
        else:
            found = self.guard.inverted(self.guard.stored(sums)) if self.inverts else self.guard.stored(sums)
        return found.ravel() if self.fence is None else self.fence(found.ravel())


@final
class DenseStep(NamedTuple):
    """A step on tensors laid out as `a` and `b`, whose result is laid out as `out`.

    A broadcast product has the indices of both in some `order`. With none, the step is a matrix product.
    """

    a: Indices
    b: Indices
    out: Indices
    order: Indices | None

    def __call__(self, x: Array, y: Array, sizes: Sequence[int], how: How) -> Array:
        return _forward(*self._renumbered(sizes), how, x.ravel(), y.ravel())

    def reversed(
        self, adjoint: Array, x: Array, y: Array, of_x: bool, sizes: Sequence[int], how: How
    ) -> Array:
        """The adjoint of one operand, laid out as that is. The other serves again as this step arranged it."""
        return _backward(*self._renumbered(sizes), how, of_x, adjoint.ravel(), x.ravel(), y.ravel())

    def _renumbered(self, sizes: Sequence[int]) -> tuple["DenseStep", Indices]:
        """The step with indices of its own, and their sizes, so that steps alike are traced once."""
        indices = [index for index in dict.fromkeys(self.a + self.b) if index != ROWS]
        number = {index: at for at, index in enumerate(indices)} | {ROWS: ROWS}
        layouts: Any = [each and tuple([number[index] for index in each]) for each in self]
        return DenseStep(*layouts), tuple([sizes[index] for index in (*indices, ROWS)])

    def product(self, x: Array, y: Array, sizes: Sequence[int], semiring: Semiring) -> Array:
        """The result, as the semiring alone has it."""
        if self.order is None:
            return _matrix_product(x, y, self, sizes, semiring)
        groups = runs_of(self.order, self.a, self.b, self.out)
        x, y = [
            arranger(layout, [group if group[0] in layout else () for group in groups], sizes)(array)
            for array, layout in ((x, self.a), (y, self.b))
        ]
        summed = tuple([axis for axis, group in enumerate(groups) if group[0] not in self.out])
        return semiring.total(semiring.times(x, y), summed) if summed else semiring.times(x, y)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(step: DenseStep, sizes: Indices, how: How, x: Array, y: Array) -> Array:
    return how.finished(step.product(x, y, sizes, how.semiring))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _backward(
    step: DenseStep, sizes: Indices, how: How, of_x: bool, adjoint: Array, x: Array, y: Array
) -> Array:
    def forward(own: Array) -> Array:
        return step.product(*((own, y) if of_x else (x, own)), sizes, how.semiring).ravel()

    return how.finished(jax.linear_transpose(forward, x if of_x else y)(adjoint)[0])


def dense_step(
    a: Indices, b: Indices, kept: Indices, sizes: Sequence[int], in_logs: bool, rows_last: bool, like: Indices
) -> DenseStep:
    """The step that suits two layouts. If only one has rows, it is `a`. The last of `sizes` is that of the rows.

    A result that is no sum takes the order of `like`, as far as that has its indices.
    """
    roles = pairing(a, b, (*kept, ROWS))
    sides = [volume(side, sizes) for side in (roles.summed, roles.left, roles.right)]
    both = tuple(dict.fromkeys(a + b))
    if in_logs:
        broadcast = rows_last and volume(both, sizes) <= _MOST_TERMS * 2**6
    elif rows_last:
        broadcast = min(sides) < _SIDE
    else:
        broadcast = min(sides) == 1
    if not broadcast:
        own = roles.left + roles.right
        if not _left_first(a, b, in_logs, roles.summed_left + roles.summed_right):
            own = roles.right + roles.left
        return DenseStep(a, b, roles.batch + own, None)
    large, small = sorted([a, b], key=lambda layout: -volume(layout, sizes))
    order = broadcast_order(large, small, (*kept, ROWS))
    if set(like) == set(order):
        order = like
    if ROWS in order and rows_last:
        order = (*[index for index in order if index != ROWS], ROWS)

    def in_order(order: Indices) -> DenseStep:
        return DenseStep(a, b, tuple([index for index in order if index == ROWS or index in kept]), order)

    if len(runs_of(order, a, b, (*kept, ROWS))) <= _MOST_AXES:
        return in_order(order)
    innermost = next(group for group in roles if order[-1] in group)
    return in_order(sum([group for group in reversed(roles) if group != innermost], ()) + innermost)


def _left_first(a: Indices, b: Indices, in_logs: bool, lone: Indices) -> bool:
    """Rows stay at the end where they are. With none, the larger operand's own indices go last."""
    rows_last = a[-1:] == (ROWS,) and len(a) > 1 and ROWS not in b
    return ROWS in a and not (rows_last and not in_logs and not lone)


def _matrix_product(x: Array, y: Array, step: DenseStep, sizes: Sequence[int], semiring: Semiring) -> Array:
    a, b, roles = step.a, step.b, pairing(step.a, step.b, step.out)
    lone = roles.summed_left + roles.summed_right
    left_first = _left_first(a, b, semiring.in_logs, lone)

    def grouped(array: Array, layout: Indices, own: Indices, lone: Indices) -> Array:
        groups = [roles.batch, own, roles.summed]
        if lone:
            return semiring.total(arranger(layout, [*groups, lone], sizes)(array), -1)
        return arranger(layout, groups, sizes)(array)

    y = grouped(y, b, roles.right, roles.summed_right)
    if not (left_first or semiring.in_logs or lone):
        # Reversing the step then moves nothing.
        x = arranger(a, [roles.batch, roles.summed, roles.left], sizes)(x)
        return jnp.einsum("bnk,bkm->bnm", y, x, precision="highest")
    x = grouped(x, a, roles.left, roles.summed_left)
    x, y = (x, y) if left_first else (y, x)
    if not semiring.in_logs:
        return jnp.einsum("bmk,bnk->bmn", x, y, precision="highest")
    if x.size * y.shape[1] <= _MOST_TERMS or x.shape[2] == 1:
        return semiring.total(x[:, :, None] + y[:, None], -1)
    parts = min(x.shape[2], -(-x.size * y.shape[1] // _MOST_TERMS))

    def add(sums: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
        return semiring.add([sums, semiring.total(part[0][:, :, None] + part[1][:, None], -1)]), None

    nothing = jnp.full((*x.shape[:2], y.shape[1]), semiring.zero, x.dtype)
    return jax.lax.scan(add, nothing, (_in_parts(x, parts), _in_parts(y, parts)))[0]


def _in_parts(logs: Array, parts: int) -> Array:
    """The last axis cut in equal parts, which become the first."""
    padded = jnp.pad(logs, [(0, 0), (0, 0), (0, -logs.shape[2] % parts)], constant_values=-jnp.inf)
    return jnp.moveaxis(padded.reshape(*logs.shape[:2], parts, -1), 2, 0)
