"""The numbers of a network: all its tables, end to end in one flat array."""

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.core.arrays import Array, constant, finite, is_traced, log, namespace, unshared
from pgmjax.core.caching import Cache, lazy

# --- Reductions over consecutive runs of an array's first axis, in either namespace.

# Up to this many reductions along an axis are quicker than one scatter.
_FEW = 4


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

    @lazy
    def _even(self) -> list[tuple[int, int, int]] | None:
        """The start, number and length of each stretch of equally long runs, if there are only a few."""
        firsts = np.flatnonzero(np.diff(self.lengths, prepend=0))
        counts = np.diff(firsts, append=len(self.lengths))
        few = 0 < len(firsts) <= _FEW
        return (
            list(zip(self.starts[firsts].tolist(), counts.tolist(), self.lengths[firsts].tolist()))
            if few
            else None
        )

    def sum(self, array: Array) -> Array:
        """Each run's sum."""
        return self._reduced(array, np.add, jnp.sum, jax.ops.segment_sum)

    def max(self, array: Array) -> Array:
        """Each run's greatest entry."""
        return self._reduced(array, np.maximum, jnp.max, jax.ops.segment_max)

    def _reduced(self, array: Array, in_numpy: np.ufunc, along: Any, scattered: Any) -> Array:
        if isinstance(array, np.ndarray):
            return in_numpy.reduceat(array, self.starts)
        if self._even is None:
            return scattered(array, self.owners, len(self.lengths), indices_are_sorted=True)
        rest = array.shape[1:]
        return jnp.concatenate(
            [
                along(array[start : start + n * length].reshape(n, length, *rest), 1)
                for start, n, length in self._even
            ]
        )

    def log_sum_exp(self, array: Array) -> Array:
        """The logarithm of each run's sum, from logarithms."""
        xp, tops = namespace(array), finite(self.max(constant(array)))
        sums = self.sum(xp.exp(array - self.spread(tops)))
        return xp.where(sums == 0, -np.inf, tops + xp.log(sums + (sums == 0)))

    def spread(self, array: Array) -> Array:
        """One entry for each run, repeated along it."""
        if isinstance(array, np.ndarray):
            return array.repeat(self.lengths, axis=0)
        if self._even is None:
            return array[self.owners]
        pieces = jnp.split(array, np.cumsum([count for _, count, _ in self._even])[:-1])
        return jnp.concatenate([piece.repeat(length, 0) for piece, (_, _, length) in zip(pieces, self._even)])


def without_cancelling(derivatives: Array, values: Array, shares: Array, tables: Segments) -> Array:
    """A posterior's derivatives by the `values` of some tables, given each entry's share of the total.

    By an entry that has nearly all of it, the derivative is a difference of nearly equal terms. But scaling a
    table moves no posterior, so the derivatives times the values sum to 0, and the others give that one.
    """
    xp, leads = namespace(derivatives), shares > 0.99
    others = tables.spread(tables.sum(xp.where(leads | (values == 0), 0, derivatives) * values))
    return xp.where(leads, -others / xp.where(leads, values, 1), derivatives)


# --- The numbers of a network: all its tables, end to end in one flat array.


class Stack(NamedTuple):
    """`length` tables of one size in one array, as values or as their logarithms."""

    entries: Array
    length: int = 1
    is_log: bool = False


@final
class Tables:
    """Flat `entries`, with a run for each table, and the forms of them that contraction needs.

    `is_log` and `is_traced` have a flag for each table. Under a trace the entries come as a list of `parts`,
    which are joined only on demand, so that `vmap` maps no more of them than it must.
    """

    def __init__(
        self, entries: Array | list[Array], segments: Segments, is_log: Array, is_traced: Array
    ) -> None:
        self.parts = entries if type(entries) is list else [entries]
        if len(self.parts) == 1:
            self.entries = self.parts[0]
        self.segments, self.is_log, self.is_traced = segments, is_log, is_traced
        self.xp = namespace(*self.parts)
        self.any_log = bool(is_log.any())

    @lazy
    def entries(self) -> Array:
        """All of them, end to end."""
        return self.xp.concatenate(self.parts)

    @classmethod
    def of(cls, stacks: Sequence[Stack], dtype: Any = None) -> "Tables":
        """Concrete tables in float64 or, given the `dtype` of a trace, tables for that trace."""
        lengths = [stack.length for stack in stacks]
        entries: Array
        if dtype is None:
            entries = np.concatenate([stack.entries for stack in stacks] or [np.empty(0)], axis=None)
        else:
            stacks = [_castable(stack, dtype) for stack in stacks]
            entries = _parts([stack.entries for stack in stacks], dtype)
        facts = [
            (s.entries.size // (s.length or 1), s.is_log, not isinstance(s.entries, np.ndarray))
            for s in stacks
        ]
        sizes, is_log, is_traced = np.array(facts, np.intp).reshape(-1, 3).repeat(lengths, axis=0).T
        return cls(entries, Segments(sizes), is_log > 0, is_traced > 0)

    def holding(self, entries: Array) -> "Tables":
        """Tables of the same sizes with other entries."""
        return Tables(entries, self.segments, self.is_log, self.is_traced)

    @classmethod
    def joined(cls, many: Sequence["Tables"]) -> "Tables":
        """Several, one after another."""
        parts = [unshared(part) for each in many for part in each.parts]
        return cls(
            np.concatenate(parts) if namespace(*parts) is np else parts,
            Segments(np.concatenate([each.segments.lengths for each in many])),
            np.concatenate([each.is_log for each in many]),
            np.concatenate([each.is_traced for each in many]),
        )

    def __add__(self, more: "Tables") -> "Tables":
        return Tables.joined([self, more])

    @lazy
    def bounds(self) -> list[int]:
        """Where each table starts, and where the last one ends."""
        return [*self.segments.starts.tolist(), int(self.segments.lengths.sum())]

    @lazy
    def log_mask(self) -> Array:
        """Which entries are logarithms."""
        return self.segments.spread(self.is_log)

    @lazy
    def logs(self) -> Array:
        """The logarithm of every entry."""
        xp, entries = self.xp, self.entries
        if xp is np:
            return np.where(self.log_mask, entries, log(entries)) if self.any_log else log(entries)
        # The logarithm has no derivative at zero. That NaN is kept from entries that nobody differentiates.
        moving = self.segments.spread(self.is_traced & ~self.is_log)
        still = xp.where(self.log_mask, entries, xp.log(constant(entries)))
        return xp.where(moving, log(xp.where(moving, entries, 1)), still)

    @lazy
    def _tops(self) -> Array:
        xp, entries = self.xp, constant(self.entries)
        # A traced entry that is not valid is NaN, and must spoil only the rows that read it.
        tops = self.segments.max(entries if xp is np else xp.where(xp.isnan(entries), -np.inf, entries))
        return xp.where(tops > np.where(self.is_log, -np.inf, 0), tops, ~self.is_log)

    @lazy
    def log_scales(self) -> Array:
        """The logarithm of each table's greatest entry, or 0 if all are zero."""
        return (
            self.xp.where(self.is_log, self._tops, log(self._tops))
            if self.any_log
            else self.xp.log(self._tops)
        )

    @lazy
    def scaled(self) -> Array:
        """Every entry over its table's greatest."""
        xp, entries, tops = self.xp, self.entries, self.segments.spread(self._tops)
        if self.any_log:
            mask = self.log_mask
            scaled = xp.where(
                mask, xp.exp(xp.where(mask, entries - tops, 0)), entries / xp.where(mask, 1, tops)
            )
        else:
            scaled = entries / tops
        return scaled

    @lazy
    def scaled_logs(self) -> Array:
        """The logarithms of `scaled`, none of which underflows."""
        return self.logs - self.segments.spread(self.log_scales)

    @lazy
    def nonzero(self) -> Array:
        """Which entries stand for a positive number."""
        return self.entries != (np.where(self.log_mask, -np.inf, 0) if self.any_log else 0)

    @lazy
    def floors(self) -> Array:
        """Each scaled table's least positive entry; zero if that underflowed."""
        return -self.segments.max(-self.xp.where(self.nonzero, constant(self.scaled), 1))

    @lazy
    def depths(self) -> list[float]:
        """For concrete tables, how many bits each floor lies below 1."""
        depths: list[float] = (log(self.floors) * -1.4427).tolist()
        return depths

    @lazy
    def log_reach(self) -> float:
        """How far from 0 a finite entry of a table of logarithms may be. It is infinite if one is traced."""
        if not self.any_log:
            return 0.0
        ends = np.cumsum([0, *map(len, self.parts)])
        parts = [(part, self.log_mask[a:b]) for part, a, b in zip(self.parts, ends, ends[1:])]
        if any(is_traced(part) and logs.any() for part, logs in parts):
            return np.inf
        known = [np.asarray(part)[logs] for part, logs in parts if logs.any()]
        return max([float(abs(finite(logs)).max()) for logs in known], default=0.0)

    @lazy
    def signature(self) -> tuple[bytes, bytes]:
        """What compiled code depends on."""
        return self.segments.lengths.tobytes(), self.is_log.tobytes()

    def cast(self, dtype: Any, in_logs: bool) -> Array:
        """Concrete tables, scaled in float64 and then cast."""
        if in_logs:
            return self.memo.get((dtype, True), lambda: self.scaled_logs.astype(dtype, copy=False))
        return self.memo.get((dtype, False), lambda: self.scaled.astype(dtype, copy=False))

    @lazy
    def memo(self) -> Cache:
        """Whatever was worked out from these very numbers."""
        return Cache(16)


def _castable(stack: Stack, dtype: Any) -> Stack:
    """A concrete table whose values a trace's dtype cannot hold goes in as logarithms."""
    entries, limits = stack.entries, np.finfo(dtype)
    if isinstance(entries, np.ndarray) and not stack.is_log:
        positive = entries[entries > 0]
        if (positive < float(limits.tiny)).any() or (positive > float(limits.max)).any():
            return Stack(log(entries), stack.length, True)
    return stack


def _parts(arrays: list[Array], dtype: Any) -> list[Array]:
    """Arrays made flat, with each run of concrete ones as one constant."""
    runs: list[list[Array]] = [[np.empty(0)]]
    for array in arrays:
        if isinstance(array, np.ndarray) and isinstance(runs[-1][0], np.ndarray):
            runs[-1].append(array)
        else:
            runs.append([array])
    with np.errstate(over="ignore"):
        return [namespace(run[0]).concatenate(run, axis=None).astype(dtype) for run in runs]
