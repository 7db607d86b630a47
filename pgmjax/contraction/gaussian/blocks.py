"""A factorisation in dense blocks, and the sweeps over it. Vectors are (variables, forms, columns)."""

from copy import copy
from typing import final

import jax
import numpy as np

from pgmjax.contraction.gaussian.factorise import by_information, by_rows, forms_first, forms_last
from pgmjax.contraction.gaussian.pattern import Quadratic
from pgmjax.contraction.gaussian.schedule import Schedule
from pgmjax.core.arrays import Array, constant, namespace
from pgmjax.core.matrices import add_at, diagonal, identity_like, joined, product, set_at, triangle


@final
class Blocks:
    """The covariance of a form's `free` variables as C C', for a sparse C that is never written out."""

    def __init__(self, schedule: Schedule, form: Quadratic, free: Array, roots: bool, traced: bool) -> None:
        self.schedule, self.roots, self.dtype = schedule, roots, form.entries.dtype
        self.traced = traced
        self.xp, self.free = namespace(form.entries, free), _padded(free)
        found = (
            by_rows(schedule, form, self.free, traced) if roots else by_information(schedule, form, self.free)
        )
        self.steps = list(zip(schedule.batches, found))

    def held(self) -> "Blocks":
        """The same factorisation, with no derivatives."""
        other = copy(self)
        other.steps = [(batch, jax.tree.map(constant, found)) for batch, found in self.steps]
        return other

    def log_scales(self) -> Array:
        """Each free variable's log standard deviation given those after it. They sum to ln det C."""
        scales = self.xp.ones(self.free.shape, self.dtype)
        for batch, (root, _, _) in self.steps:
            scales = set_at(scales, batch.pivots, abs(diagonal(root)).mT)
        return self.xp.log(self.xp.where(self.free, scales, 1))[:-1]

    def up(self, vectors: Array) -> Array:
        """C' times some vectors."""
        free = self.free[..., None]
        vectors = _padded(vectors) * free
        for batch, (root, gain, _) in self.steps:
            own = (vectors[batch.pivots] * free[batch.pivots]).swapaxes(1, 2)
            vectors = set_at(vectors, batch.pivots, product(root.mT, own).swapaxes(1, 2))
            vectors = add_at(vectors, batch.rest, -product(gain.mT, own).swapaxes(1, 2))
        return (vectors * free)[:-1]

    def project(self, residuals: Array) -> tuple[Array, Array]:
        """For a square-root form: C'A' times its residuals, and the sum of the squares that no step removes."""
        layout, xp = self.schedule.targets, self.xp
        buffer = set_at(xp.zeros((layout.size, *residuals.shape[1:]), self.dtype), layout.inputs, residuals)
        vectors = xp.zeros((len(self.free), *residuals.shape[1:]), self.dtype)
        squares = (residuals[layout.inputs == layout.size - 1] ** 2).sum(0)
        for (batch, (_, _, basis)), part, upward in zip(self.steps, layout.parts, layout.upward):
            count, p = batch.pivots.shape
            own = buffer[part].reshape(count, -1, *residuals.shape[1:]).swapaxes(1, 2)
            own = xp.pad(own, [(0, 0), (0, 0), (0, p), (0, 0)])
            inside = product(basis.mT, own)
            left = own - product(basis, inside)
            # Twice, since the first leaves the rounding of large residuals behind.
            left = left - product(basis, product(basis.mT, left))
            # A message's padding goes nowhere, and so is left over too.
            padding = inside[:, :, p:] * (upward == layout.size - 1)[:, None, :, None]
            squares = squares + (left**2).sum((0, 2)) + (padding**2).sum((0, 2))
            vectors = set_at(vectors, batch.pivots, inside[:, :, :p].swapaxes(1, 2))
            buffer = set_at(buffer, upward, inside[:, :, p:].swapaxes(1, 2))
        return vectors[:-1], squares

    def down(self, vectors: Array) -> Array:
        """C times some vectors."""
        free = self.free[..., None]
        vectors = _padded(vectors) * free
        for batch, (root, gain, _) in reversed(self.steps):
            own, rest = vectors[batch.pivots].swapaxes(1, 2), vectors[batch.rest].swapaxes(1, 2)
            own = (product(root, own) - product(gain, rest)).swapaxes(1, 2)
            vectors = set_at(vectors, batch.pivots, own * free[batch.pivots])
        return vectors[:-1]

    def step(self, x: Array, slope: Array) -> Array:
        """A step of Newton's method, which reaches the mean."""
        return x + self.down(self.up(slope))

    def variances(self) -> Array:
        """The diagonal of C C', from the covariance of each front in turn, or from a square root of it."""
        schedule, xp = self.schedule, self.xp
        layout, variances = schedule.squares, xp.zeros(self.free.shape, self.dtype)
        buffer = xp.zeros((layout.size, self.free.shape[1]), self.dtype)
        for at, (batch, (root, gain, _)) in reversed(list(enumerate(self.steps))):
            if self.roots:
                rest = self._root_of(forms_first(buffer[schedule.parent_rows[at]]), batch.rest)
                top = joined([[root, -product(gain, rest)]])
                own, front = (top * top).sum(-1), joined([[top], [xp.zeros_like(gain).mT, rest]])
            else:
                rest = forms_first(buffer[layout.upward[at]])
                root, across = root * self.free[batch.pivots].mT[..., None], -product(gain, rest)
                top = product(root, root.mT) - product(across, gain.mT)
                own, front = diagonal(top), joined([[top, across], [across.mT, rest]])
            variances = set_at(variances, batch.pivots, own.mT)
            buffer = set_at(buffer, layout.parts[at], forms_last(front).reshape(-1, buffer.shape[1]))
        return (variances * self.free)[:-1]

    def _root_of(self, rows: Array, variables: Array) -> Array:
        """A square matrix with the same product by its transpose. Padding gets unit variance, for full rank."""
        if not variables.size:
            return rows[..., :0]
        padding = (variables == self.schedule.pattern.size)[:, None, :, None]
        eye = identity_like(np.empty((1, 1, 0, variables.shape[1]), self.dtype))
        return triangle(joined([[rows, padding * eye]]).mT).mT


def _padded(array: Array) -> Array:
    xp = namespace(array)
    return xp.concatenate([array, xp.zeros((1, *array.shape[1:]), array.dtype)])
