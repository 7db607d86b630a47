"""Evaluating a compact CPD at every state of some of its parents."""

from collections.abc import Sequence
from math import log2, prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pgmjax.core.arrays import Array, is_traced, namespace
from pgmjax.core.errors import TooLarge, listing
from pgmjax.core.options import current_options
from pgmjax.factors.limits import check_tables_fit

if TYPE_CHECKING:
    from pgmjax.factors.compact.base import CompactCPD

# How many rows, and how many codes, are evaluated at once.
_ROWS, _CODES = 2**13, 2**21


class Rows(NamedTuple):
    """A matrix of probabilities, or of their logarithms."""

    entries: Array
    is_log: bool


def tabulate(cpd: "CompactCPD", known: Sequence[int], codes: Array) -> Rows:
    """For each column of the `known` parents' `codes`, the flat table over the other parents and the child."""
    sizes, rows = cpd.sizes, codes.shape[1]
    free = sorted(set(range(len(sizes) - 1)).difference(known))
    volume, traced = prod([sizes[axis] for axis in free]), is_traced(cpd.parameters, codes)
    _check(cpd, free, volume, rows, traced)
    order = np.argsort([*known, *free]).astype(int)
    lengths = np.array([sizes[axis] for axis in free], int)[:, None]
    steps = volume // lengths.cumprod(0)
    step = rows * volume + 1 if traced else max(1, min(_ROWS, _CODES // len(sizes)))
    parts = []
    for start in range(0, rows * volume or 1, step):
        row, state = np.divmod(np.arange(start, min(start + step, rows * volume)), volume)
        lines = [codes if volume == 1 and step >= rows else codes[:, row], state[None] // steps % lengths]
        parts.append(cpd.rows(namespace(codes).concatenate(lines, dtype=np.int32)[order]))
    table = namespace(parts[0].entries).concatenate([part.entries for part in parts])
    return Rows(table.reshape(rows, volume * sizes[-1]), parts[0].is_log)


def whole_table(cpd: "CompactCPD") -> Rows:
    """The flat table over all the CPD's variables."""
    return tabulate(cpd, (), np.zeros((0, 1), np.int32))


def _check(cpd: "CompactCPD", free: list[int], volume: int, rows: int, traced: bool) -> None:
    names, count = [cpd.scope[axis] for axis in free], len(cpd.scope)
    advice = "Questions that observe more of its parents need less of it."
    work, limit = volume * count * cpd.EFFORT, current_options().work_limit
    if work > limit:
        raise TooLarge(
            f"{cpd.title()} as a table over {len(free):,} parents ({listing(names)}) would take about "
            f"2^{log2(work):.0f} multiply-adds, over the work limit of 2^{log2(limit):.0f}. {advice}"
        )
    entries = rows * volume * (2 * cpd.sizes[-1] + count * traced)
    check_tables_fit(f"{cpd.title()} as a table", entries, [*names, cpd.child], advice)
