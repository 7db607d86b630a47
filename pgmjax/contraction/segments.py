"""Reductions over consecutive runs of an array's first axis, in either namespace."""

from collections.abc import Sequence
from typing import final

import jax
import numpy as np

from pgmjax.core.arrays import Array, constant, namespace
from pgmjax.core.lazy import lazy


@final
class Segments:
    """Consecutive runs of given positive lengths."""

    def __init__(self, lengths: Sequence[int] | Array) -> None:
        self.lengths = np.asarray(lengths, np.intp)
        self.starts = self.lengths.cumsum() - self.lengths

    @lazy
    def owners(self) -> Array:
        """The run that each place belongs to."""
        return np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)

    def sum(self, array: Array) -> Array:
        """Each run's sum."""
        if isinstance(array, np.ndarray):
            return np.add.reduceat(array, self.starts)
        return jax.ops.segment_sum(array, self.owners, len(self.lengths), indices_are_sorted=True)

    def max(self, array: Array) -> Array:
        """Each run's greatest entry."""
        if isinstance(array, np.ndarray):
            return np.maximum.reduceat(array, self.starts)
        return jax.ops.segment_max(array, self.owners, len(self.lengths), indices_are_sorted=True)

    def log_sum_exp(self, array: Array) -> Array:
        """The logarithm of each run's sum, from logarithms."""
        xp, tops = namespace(array), self.max(constant(array))
        tops = xp.where(tops == -np.inf, 0, tops)
        sums = self.sum(xp.exp(array - self.spread(tops)))
        return xp.where(sums == 0, -np.inf, tops + xp.log(sums + (sums == 0)))

    def spread(self, array: Array) -> Array:
        """One entry for each run, repeated along it."""
        return array.repeat(self.lengths, axis=0) if isinstance(array, np.ndarray) else array[self.owners]
