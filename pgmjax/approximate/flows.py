"""Minimum cuts with real capacities, from scipy's maximum flow, which takes int32 and wraps silently.

Each round sends a flow through capacities that were scaled and rounded down, and takes it from the
real ones. What is then left across the cut bounds how far it is from the least. No more than that
can still flow, so the next round can use a far finer scale.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from pgmjax.core.arrays import Array

# An arc's capacity and the flow against it are added in int32.
_BITS = 29
_MOST_ROUNDS = 200
# Rounds end once the gap is this share of the cut, and so no more than the rounding of their sums.
_CLOSE = 1e-15


class Cut(NamedTuple):
    """Which nodes lie on the sink's side, and the most by which another cut could be less."""

    sink_side: Array
    gap: float


def minimum_cut(tails: Array, heads: Array, capacities: Array, source: int, sink: int) -> Cut | None:
    """The least cut, or None if each is infinite. The source and sink are the last two nodes.

    No arc is listed twice, and each arc's reverse is listed too.
    """
    count, order = max(source, sink) + 1, np.lexsort((heads, tails))
    tails, heads, capacities = tails[order].astype(np.int32), heads[order].astype(np.int32), capacities[order]

    def beyond(open_arcs: Array) -> Array:
        arcs = csr_array((np.ones(open_arcs.sum()), (tails[open_arcs], heads[open_arcs])), (count, count))
        unreached = np.ones(count, bool)
        unreached[breadth_first_order(arcs, source, return_predecessors=False)] = False
        return unreached

    if not (side := beyond(capacities == np.inf))[sink]:
        return None
    left, starts = capacities.copy(), np.searchsorted(tails, np.arange(count + 1)).astype(np.int32)
    for _ in range(_MOST_ROUNDS):
        crossing = ~side[tails] & side[heads]
        gap = float(left[crossing].sum())
        if gap <= _CLOSE * capacities[crossing].sum():
            break
        # An arc that is cut down to twice the gap is still never full.
        limited = np.minimum(left, 2 * gap)
        shift = _BITS - np.frexp(limited.max())[1]
        whole = np.floor(np.ldexp(limited, shift)).astype(np.int32)
        flow = maximum_flow(csr_array((whole, heads, starts), (count, count)), source, sink).flow[
            tails, heads
        ]
        left -= np.ldexp(flow.astype(float), -shift)
        side = beyond(whole > flow)
    return Cut(side, float(left[~side[tails] & side[heads]].sum()))
