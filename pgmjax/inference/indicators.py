"""The tables through which a column with gaps observes its variable.

A code picks a row of an identity matrix, and a gap the row of ones after it. Many states would make
that matrix huge, so their code is cut into digits: each digit picks a row of a table of its own, and
only the observed state agrees with them all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import (
    Array,
    namespace,
)
from pgmjax.core.labels import GAP

_MOST_IN_ONE_DIGIT = 512
_BASE = 8


class Digit(NamedTuple):
    """`code // step % base`, of a variable with `size` states."""

    size: int
    step: int
    base: int

    def table(self) -> Array:
        """(base + 1, size): the states that each value of the digit allows, and then those that a gap does."""
        check_result_fits(_BASE * self.base * self.size)
        values = np.arange(self.size) // self.step % self.base
        return np.vstack([np.arange(self.base)[:, None] == values, np.ones(self.size)])

    def rows(self, codes: Array) -> Array:
        """The row of the table that each code picks."""
        values = codes if self.base == self.size else codes // self.step % self.base
        return namespace(codes).where(codes < 0, self.base, values)


def digits_of(size: int) -> list[Digit]:
    """Those that together tell so many states apart."""
    if size <= _MOST_IN_ONE_DIGIT:
        return [Digit(size, 1, size)]
    return [Digit(size, _BASE**at, _BASE) for at in range(size.bit_length()) if _BASE**at < size]


def indicator_rows(codes: Array, complete: int, sizes: Sequence[int]) -> Array:
    """Lines of codes, where each after the `complete` ones becomes a line for each digit of its size."""
    xp = namespace(codes)
    if max(sizes) <= _MOST_IN_ONE_DIGIT:
        return xp.where(codes == GAP, np.array([0] * complete + [*sizes], np.int32)[:, None], codes)
    lines = [
        digit.rows(line)[None] for line, size in zip(codes[complete:], sizes) for digit in digits_of(size)
    ]
    return xp.concatenate([codes[:complete], *lines])
