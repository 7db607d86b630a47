"""The pass up the tree, which leaves each front's pivots as a Gaussian given the rest of the front.

Matrices are (fronts, forms, rows, columns). A variable that is observed in some of the forms stays
in its front, and there stands for a unit Gaussian that is joined to nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pgmjax.contraction.gaussian.householder import pivoted_qr
from pgmjax.contraction.gaussian.pattern import Quadratic
from pgmjax.contraction.gaussian.schedule import Batch, Schedule
from pgmjax.core.arrays import Array, constant, namespace
from pgmjax.core.matrices import (
    add_at,
    cholesky,
    identity_like,
    inverse_triangle,
    joined,
    product,
)


class Conditional(NamedTuple):
    """pivots = root @ (unit noise) - gain @ rest, about their means. The root is an upper triangle."""

    root: Array
    gain: Array
    # For a square-root form, the Q of the front's QR.
    basis: Array = None


def by_information(schedule: Schedule, form: Quadratic, free: Array) -> Iterator[Conditional]:
    """Cholesky and Schur complements. `free` is (variables + 1, forms)."""
    layout, xp = schedule.squares, namespace(form.entries, free)
    buffer = xp.zeros((layout.size, free.shape[1]), form.entries.dtype)
    buffer = add_at(buffer, layout.inputs, form.information())
    for batch, part, upward in zip(schedule.batches, layout.parts, layout.upward):
        front, p = _matrices(buffer[part], batch), batch.pivots.shape[1]
        mask = free[batch.pivots].mT[..., None]
        own = front[..., :p, :p]
        root = inverse_triangle(cholesky(xp.where(mask & mask.mT, own, identity_like(own))))
        whitened = product(root.mT, front[..., :p, p:] * mask)
        buffer = add_at(buffer, upward, forms_last(front[..., p:, p:] - product(whitened.mT, whitened)))
        yield Conditional(root, product(root, whitened))


def by_rows(schedule: Schedule, form: Quadratic, free: Array, traced: bool) -> Iterator[Conditional]:
    """QR on the rows of a square-root form, which keeps the digits that forming J would lose."""
    layout, xp, dtype = schedule.stacks, namespace(form.entries, free), form.entries.dtype
    buffer = xp.zeros((layout.size, free.shape[1]), dtype)
    buffer = add_at(buffer, layout.inputs, form.entries * free[form.pattern.columns])
    extras = xp.zeros((schedule.squares.size, free.shape[1]), dtype) if traced else None
    for at, batch in enumerate(schedule.batches):
        p = batch.pivots.shape[1]
        units = ~free[batch.pivots].mT[..., None] * np.eye(p, batch.width, dtype=dtype)[None, None]
        rows = joined([[_matrices(buffer[layout.parts[at]], batch)], [units]])
        basis, upper = pivoted_qr(constant(rows))
        root = inverse_triangle(upper[..., :p, :p])
        conditional, message = Conditional(root, product(root, upper[..., :p, p:]), basis), upper[..., p:, p:]
        if extras is not None:
            squares = schedule.squares
            extra = _matrices(extras[squares.parts[at]], batch)
            conditional, message, extra = _with_derivatives(conditional, message, rows, extra)
            extras = add_at(extras, squares.upward[at], forms_last(extra))
        buffer = add_at(buffer, layout.upward[at], forms_last(message))
        yield conditional


def _with_derivatives(
    conditional: Conditional, message: Array, rows: Array, extra: Array
) -> tuple[Conditional, Array, Array]:
    """The same values, with the derivatives of every order that the information rows'rows + extra gives them.

    QR has none where a message is singular, as most are. So it was held constant, and only chooses
    coordinates in which the pivots' information is the identity, and a basis for the rows. The
    elimination in those coordinates is exact whatever they are. What the basis misses goes up as
    `extra`, which is zero but for its second and higher derivatives.
    """
    (root, gain, basis), p = conditional, conditional.root.shape[-1]
    eye = identity_like(basis)
    change = joined([[root, -gain], [eye[..., p:, :p], eye[..., p:, p:]]])
    moved = product(rows - constant(rows), change)
    inside = product(basis.mT, moved)
    missed = moved - product(basis, inside)
    rows = inside + joined([[eye[..., :p, :]], [eye[..., p:, :p], message]])
    extra = product(change.mT, product(extra, change)) + product(missed.mT, missed)
    top = product(rows[..., :p].mT, rows) + extra[..., :p, :]
    correction = inverse_triangle(cholesky(top[..., :p]))
    whitened, across = product(correction.mT, top[..., p:]), rows[..., :p, p:]
    extra = extra[..., p:, p:] + product(across.mT, across) - product(whitened.mT, whitened)
    root = product(root, correction)
    return Conditional(root, gain + product(root, whitened), basis), rows[..., p:, p:], extra


def _matrices(part: Array, batch: Batch) -> Array:
    count = len(batch.numbers)
    return forms_first(part.reshape(count, len(part) // (count * batch.width), batch.width, part.shape[1]))


def forms_first(matrices: Array) -> Array:
    """From a buffer's order of axes, in which the forms are last."""
    return matrices.transpose(0, 3, 1, 2)


def forms_last(matrices: Array) -> Array:
    """To a buffer's order of axes."""
    return matrices.transpose(0, 2, 3, 1)
