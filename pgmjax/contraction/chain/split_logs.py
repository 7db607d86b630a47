"""A belief's logarithms with their masks kept apart, so that a state at -1e9 + 0.3 keeps the 0.3 for a later step.

Exact sums on the host would do that, but at every step that has a mask. Here the masks are summed in place, as a
double-word number: two floats, of which the second is what rounding took from the first.
"""

from functools import reduce
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.chain.forward_backward import ChainShape, ChainTables
from pgmjax.contraction.chain.slice import BELIEF, FIRST_TERM, Tensor, greatest, recipe_for
from pgmjax.contraction.exact import depth_limit
from pgmjax.contraction.network import ROWS, Indices
from pgmjax.contraction.planning.program import ONE
from pgmjax.contraction.semiring import Values
from pgmjax.core.arrays import Array, constant, finite, log_sum_exp, namespace
from pgmjax.core.matrices import take

# A concrete belief may go on to be traced, so float32 decides what is a mask.
_LIMIT = depth_limit(np.float32)
# Masks are counted in units of 2 to this power, so that many of the dtype's least number can be added.
_POWER = 20
_UNIT = 2.0**_POWER


@final
class SplitLogs(NamedTuple):
    """The logarithms (high + low) * _UNIT + rest. Only the `rest` has a derivative, or is -inf."""

    high: Array
    low: Array
    rest: Array

    @classmethod
    def of(cls, logs: "Array | SplitLogs") -> "SplitLogs":
        """Logarithms in this form."""
        if isinstance(logs, SplitLogs):
            return logs
        xp = namespace(logs)
        masks = xp.where(abs(logs) > _LIMIT, finite(constant(logs)), 0)
        return cls(masks / _UNIT, xp.zeros_like(masks), logs - masks)

    @classmethod
    def plain(cls, logs: Array) -> "SplitLogs":
        """The same for those that are known to have no masks."""
        return cls(nothing := namespace(logs).zeros_like(logs), nothing, logs)

    def settled(self) -> "SplitLogs":
        """With a `rest` that has drifted as low as a mask counted as one."""
        return self._replace(rest=0).plus(SplitLogs.of(self.rest))

    def where_deep(self, logs: Array) -> "SplitLogs":
        """These numbers where their rounded `logs` are behind a mask, and elsewhere those, in which nothing cancels."""
        xp = namespace(*self, logs)
        return SplitLogs(*[xp.where(logs < -_LIMIT, *each) for each in zip(self, (0, 0, logs))])

    def map(self, change: Any) -> "SplitLogs":
        """With the same change to each part."""
        return SplitLogs(*map(change, self))

    def plus(self, other: "SplitLogs") -> "SplitLogs":
        """The sum."""
        high, lost = _two_sum(self.high, other.high)
        return SplitLogs(*_two_sum(high, lost + (self.low + other.low)), self.rest + other.rest)

    def total(self, axes: Indices | int) -> "SplitLogs":
        """ln Σ exp along axes, which stay."""
        xp, possible = namespace(*self), self.rest > -np.inf
        high = greatest(xp.where(possible, self.high, -np.inf), axes)
        low = greatest(xp.where(possible & (self.high == high), self.low, -np.inf), axes)
        gaps = xp.where(possible, (self.high - high) + (self.low - low), 0) * _UNIT
        return SplitLogs(high, low, log_sum_exp(self.rest + gaps, axes).reshape(high.shape))

    def rounded(self, dtype: Any = None) -> Array:
        """As floats. Those that are out of a dtype's range stop at its end, since -inf would rule a state out."""
        most = float(np.finfo(dtype or self.rest.dtype).max) / _UNIT
        return namespace(*self).clip(self.high, -most, most) * _UNIT + self.rest

    def summed(self) -> Array:
        """The same for where sums are exact, and so have no end to their range, though products do."""
        xp, words = namespace(*self), []
        for word in self[:2]:
            huge = xp.where(abs(word) > np.finfo(word.dtype).max / _UNIT, word, 0)
            words += [xp.where(huge == 0, word, 0) * _UNIT, reduce(lambda x, _: x + x, range(_POWER), huge)]
        return Values.add([*words, self.rest])


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lacks."""
    xp, total, first = namespace(a, b), a + b, abs(a) > abs(b)
    return total, xp.where(first, b, a) - (total - xp.where(first, a, b))


def weights_of(shape: ChainShape, chain: ChainTables) -> tuple[SplitLogs, Array]:
    """The last step's (sequences, states) weights less their greatest, and that as a column."""
    seen = chain.times.seen[-1]
    if not shape.weights_are_logs:
        return SplitLogs.plain(Values.log(take(chain.weights, seen))), np.zeros((1, 1), chain.weights.dtype)
    logs = take(chain.weights, seen)
    logs = logs - (top := greatest(logs, -1))
    if namespace(logs) is np and logs.min(initial=0) >= -_LIMIT:
        return SplitLogs.plain(logs), top
    exact = _term(chain, len(chain.first.tables) + len(chain.tables), True, seen)
    return exact.plus(SplitLogs.of(-top)).where_deep(logs), top


def prediction_of(shape: ChainShape, chain: ChainTables) -> SplitLogs:
    """The (sequences or 1, states) belief that leaves the first slice."""
    network, nothing = shape.first, SplitLogs.plain(np.zeros(1, chain.weights.dtype))
    known: dict[int, tuple[SplitLogs, Indices]] = dict.fromkeys([ONE, BELIEF], (nothing, (ROWS,)))
    for at, (picks, scope, is_log) in enumerate(zip(chain.first.picks, network.scopes, network.is_log)):
        known[FIRST_TERM + at] = _term(chain, at, is_log, None if picks is None else picks[0]), (ROWS, *scope)
    for out, a, b, kept in network.steps:
        first, second, axes, layout = recipe_for(known[a][1], known[b][1], kept, network.sizes, False, 0)
        both = known[a][0].map(first).plus(known[b][0].map(second))
        known[out] = both.total(axes) if axes else both, layout
    belief, layout = known[out]
    return belief.map(lambda part: Tensor(part, layout).arranged(((ROWS,), network.after), network.sizes))


def _term(chain: ChainTables, at: int, is_log: bool, rows: Array | None) -> SplitLogs:
    """Some rows of one of the chain's `numbers`, from its addends if it has those."""
    table = jax.tree.leaves(chain.numbers)[at]
    addends = (chain.addends or {}).get(at, (table,))
    addends = addends if rows is None else jax.tree.map(lambda each: take(each, rows), addends)
    return (
        reduce(SplitLogs.plus, map(SplitLogs.of, addends))
        if is_log
        else SplitLogs.plain(Values.log(*addends))
    )
