"""What a contraction gives."""

from typing import NamedTuple

import numpy as np

from pgmjax.contraction.segments import Segments
from pgmjax.core.arrays import Array, namespace


class Result(NamedTuple):
    """Rows are the last axis of both arrays.

    `values` is (entries, rows) for tables, which stand end to end; (indices, rows) for the best
    states; and (indices, draws, rows) for samples. It means nothing in a row whose total is zero.
    """

    log_total: Array
    values: Array = None


def normalised(stacked: Array, segments: Segments, in_logs: bool) -> Array:
    """Tables that stand end to end, each divided by its sum."""
    # No 0/0, whose NaN would reach the derivatives of the other rows.
    if in_logs:
        xp, totals = namespace(stacked), segments.log_sum_exp(stacked)
        return xp.exp(stacked - segments.spread(xp.where(totals == -np.inf, 0, totals)))
    totals = segments.sum(stacked)
    return stacked / segments.spread(totals + (totals == 0))
