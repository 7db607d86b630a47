"""A traced call: what is fixed about it, its arrays, and where its tables lie once they are joined."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.exact import is_deep
from pgmjax.contraction.kernels.operands import Operands
from pgmjax.contraction.network import Network, Task, joined
from pgmjax.contraction.planning.plan import Plan, plan_for
from pgmjax.contraction.semiring import Pairs
from pgmjax.contraction.tables import Segments, Tables
from pgmjax.core.arrays import Array, constant
from pgmjax.core.caching import lazy
from pgmjax.core.matrices import take
from pgmjax.core.options import Options

# --- A traced call: what is fixed about it, and its arrays.
#
# Every sum that is asked under a trace is a derivative of ln Z. A posterior is the gradient by a *probe*, a table of
# ones that joins the network. A call differentiates along some directions, and then by every entry that is wanted.

# Compiled code is taken to run on this many rows in all, which repays a thorough plan.
RUNS = 8192
# With fewer rows than this, a search that long would take more time than it saved.
_FEW = 8


@final
@dataclass(eq=False, repr=False)
class TracedJob:
    """A network whose tables come in parts, each a range of them. If it is `probed`, the last part is the probes.

    `task` is a total, or else picks states. `tables` has no entries.
    """

    network: Network
    task: Task
    tables: Tables
    parts: list[range]
    probed: bool
    dtype: np.dtype[Any]
    options: Options
    may_be_masked: bool

    def __repr__(self) -> str:
        return f"<{self.task.kind} of {len(self.network.scopes)} tensors>"

    @property
    def picks(self) -> bool:
        """Whether the answer is states, which have no derivative."""
        return self.task.kind != "total"

    @property
    def probes(self) -> int:
        """The number of their part, which is past the last if there are none."""
        return len(self.parts) - self.probed

    @lazy
    def part_of(self) -> Array:
        """Each table's part."""
        return Segments(list(map(len, self.parts))).owners

    def plan(self, gradient: bool, floats: int, rows: int) -> Plan:
        """The plan that fits the memory limit, when an entry takes so many floats."""
        plan = plan_for(
            self.network,
            Task("gradient") if gradient else self.task,
            RUNS if rows >= _FEW else RUNS // 16,
            self.options.optimizer,
        )
        return plan.fitted(floats * self.dtype.itemsize, self.options)


class Arrays(NamedTuple):
    """Rows are the first axis of all but the parts and their directions, which are (copies, entries).

    codes: the states of the fixed indices, and then any columns that say which copy of a part a row reads.
    directions: each moves some of the parts.
    weights: what each row's gradient counts for, when rows share a copy.
    scales: the logarithm of a factor for each entry of the probes' gradient, or of their direction.
    """

    codes: Array
    parts: tuple[Array, ...]
    directions: tuple[dict[int, Array], ...] = ()
    weights: Array | None = None
    scales: Array | None = None
    noise: Array | None = None

    @property
    def pairs(self) -> Pairs:
        """The arithmetic that carries the directions."""
        return Pairs(len(self.directions))


class Call(NamedTuple):
    """`owners` has each part's column of the codes, or None if it has one copy, or one for each row.

    The results are each row's derivative of ln Z along all the directions, and the gradient of that by each
    `wanted` part. A call that picks has the states in the gradient's place.
    """

    job: TracedJob
    owners: tuple[int | None, ...]
    wanted: tuple[int, ...] = ()

    def crosses_masks(self, log_total: Array, limit: float, parts: Iterable[Array]) -> Array:
        """The rows whose total, without the scales of the tables, is further below 0 than a `limit`."""
        return is_deep(log_total, limit, parts) if self.job.may_be_masked else np.False_

    def gives_posterior(self, arrays: Arrays) -> bool:
        """Whether the gradient is the probes' own, which has its logarithm as one more result."""
        plain = not arrays.directions and arrays.weights is None and arrays.scales is None
        return plain and self.wanted == (self.job.probes,)

    def may_cancel(self, arrays: Arrays) -> bool:
        """Whether this is a posterior's derivative by plain values. By a tiny one p, it has terms near 1 / p."""
        tables, moving = self.job.tables, set(self.wanted).union(*arrays.directions)
        plain = self.job.part_of[tables.is_traced & ~tables.is_log]
        return bool(self.wanted and arrays.directions) and not moving.isdisjoint(plain.tolist())

    def is_own(self, part: int, arrays: Arrays) -> bool:
        """Whether each row has a copy of a part to itself."""
        return self.owners[part] is None and len(arrays.parts[part]) == len(arrays.codes)


class Found(NamedTuple):
    """Each row's derivative of ln Z along the directions, and the gradient of that by each wanted part."""

    by_row: Array
    gradients: dict[int, Array]


# --- Where a call's tables lie once its parts are joined, and those tables scaled.

# How a group reaches the program: see `Inputs`.
Kind: TypeAlias = Literal["flat", "stacked", "direct"]

_FEW_PIECES = 3
# Any scale near a table's greatest entry will do. For a large table that is the greatest of about so many.
_SAMPLE = 13


@final
class PartGroup:
    """Parts with equally many copies, as one array. Methods on entries take them as its first axis.

    `reads` counts the inputs of each table."""

    def __init__(self, job: TracedJob, parts: Iterable[int], reads: Array, kind: Kind = "flat") -> None:
        lengths = job.tables.segments.lengths
        # Tables of one size lie together, where one reduction serves them all.
        self.parts = sorted(parts, key=lambda part: lengths[job.parts[part][0]])
        self.tables = joined([np.array(job.parts[part]) for part in self.parts])
        self.segments, self.reads = Segments(lengths[self.tables]), reads[self.tables].astype(job.dtype)
        self.sizes = [int(lengths[job.parts[part]].sum()) for part in self.parts]
        self.size, self.is_log = sum(self.sizes), job.tables.is_log[self.tables]
        self.is_probes, self.dtype, self.kind = self.parts == [job.probes], job.dtype, kind
        self._key = (
            self.segments.lengths.tobytes(),
            self.is_log.tobytes(),
            self.reads.tobytes(),
            self.is_probes,
            kind,
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        """Groups whose entries are scaled alike are equal, so that `jit` traces that once."""
        return isinstance(other, PartGroup) and self._key == other._key

    def join(self, arrays: Mapping[int, Array]) -> Array:
        """(copies, entries) from some of the parts, with zeros for the others. None if there are none."""
        if not (present := [arrays[part] for part in self.parts if part in arrays]):
            return None
        shapes = [(len(present[0]), size) for size in self.sizes]
        return jnp.concatenate(
            [
                arrays[p] if p in arrays else jnp.zeros(shape, self.dtype)
                for p, shape in zip(self.parts, shapes)
            ],
            1,
        )

    def split(self, array: Array) -> dict[int, Array]:
        """The reverse."""
        return dict(zip(self.parts, pieces(array, self.sizes)))

    def pick(self, of_logs: Any, of_values: Any, like: Array, by_table: bool = False) -> Array:
        """For each entry or table, the first function's result if it holds logarithms, and else the second's."""
        if self.is_log.all() or not self.is_log.any():
            return of_logs() if self.is_log[0] else of_values()
        flags = self.is_log if by_table else self.segments.spread(self.is_log)
        return jnp.where(flags.reshape(-1, *[1] * (like.ndim - 1)), of_logs(), of_values())

    def tops(self, entries: Array, of_values: bool = True) -> tuple[Array, Array]:
        """Each entry's scale, the greatest of its table, and the logarithm of the inputs' scales together."""
        if self.is_probes or not (of_values or self.is_log.any()):
            return jnp.ones_like(entries), jnp.zeros(entries.shape[1:], entries.dtype)
        entries = constant(entries)
        if self.kind == "direct":
            tables = entries.reshape(len(self.tables), -1)
            tops = tables[:, :: tables.shape[1] // _SAMPLE | 1].max(1)
        else:
            # An entry that is not valid is NaN, and must spoil only the rows that read it.
            tops = self.segments.max(
                jnp.where(jnp.isnan(entries), -np.inf, entries) if self.kind == "flat" else entries
            )
        tops = self.pick(
            lambda: jnp.where(tops > -np.inf, tops, 0),
            lambda: jnp.where((tops > 0) & of_values, tops, 1),
            tops,
            True,
        )
        logs = self.pick(lambda: tops, lambda: jnp.log(tops), tops, True)
        return self.segments.spread(tops), (logs * self.reads.reshape(-1, *[1] * (logs.ndim - 1))).sum(0)

    def scaled(self, entries: Array, tops: Array, in_logs: bool = False) -> Array:
        """The entries' values over their scales, or the logarithms of those."""
        logs = self.pick(lambda: entries - tops, lambda: jnp.zeros_like(entries), entries)
        if in_logs:
            return self.pick(lambda: logs, lambda: jnp.log(entries) - jnp.log(tops), entries)
        return self.pick(lambda: jnp.exp(logs), lambda: entries / self._divisors(tops), entries)

    def slopes(self, scaled: Array, tops: Array) -> Array:
        """The derivative of each scaled value by its entry."""
        return self.pick(lambda: scaled, lambda: 1 / self._divisors(tops), scaled)

    def _divisors(self, tops: Array) -> Array:
        return self.pick(lambda: jnp.ones_like(tops), lambda: tops, tops)

    def positive(self, entries: Array, least: Array) -> Array:
        """Which entries stand for a positive number, if no logarithm below the `least` does."""
        return self.pick(
            lambda: entries >= jnp.maximum(least, np.finfo(entries.dtype).min), lambda: entries > 0, entries
        )


@final
class Flat:
    """Groups end to end in one flat array, each a copy after another. A group is wanted whole, or not at all."""

    def __init__(self, call: Call, counts: Sequence[int], parts: Iterable[int], reads: Array) -> None:
        kinds: dict[tuple[int, int, bool], list[int]] = {}
        for part in parts:
            # The last column of a tile's codes is the number of the row.
            owner, copies = call.owners[part], counts[part]
            kinds.setdefault((-1 if owner is None else owner, copies, part in call.wanted), []).append(part)
        self.kinds, self.job = [kind[:2] for kind in kinds], call.job
        self.groups = [PartGroup(call.job, each, reads) for each in kinds.values()]
        self.ends = np.cumsum(
            [0, *[group.size * copies for group, (_, copies) in zip(self.groups, self.kinds)]]
        )
        self.size = int(self.ends[-1])
        self.index = np.int32 if self.size < 2**31 else np.int64
        tables = len(reads)
        self._starts, self._group_of = np.zeros(tables, np.intp), np.full(tables, len(kinds))
        for number, group in enumerate(self.groups):
            self._starts[group.tables] = self.ends[number] + group.segments.starts
            self._group_of[group.tables] = number

    def ravel(self, arrays: Iterable[Array | None]) -> Array:
        """From each group's (copies, entries), or None for zeros."""
        flat = [
            jnp.zeros(length, self.job.dtype) if array is None else array.ravel()
            for array, length in zip(arrays, np.diff(self.ends))
        ]
        return jnp.concatenate([jnp.zeros(0, self.job.dtype), *flat])

    def unravel(self, flat: Array) -> list[Array]:
        """The reverse."""
        cut = jnp.split(flat, self.ends[1:-1])
        return [piece.reshape(-1, group.size) for piece, group in zip(cut, self.groups)]

    def starts(self, inputs: Operands, codes: Array, fixed: Array | None = None) -> Array:
        """(inputs, rows) places of first entries, from a tile's (columns, rows) codes. A slice has more `fixed`."""
        first = self._starts[inputs.tables] - self.job.tables.segments.starts[inputs.tables]
        starts = inputs.starts(self.job.tables, codes if fixed is None else fixed).astype(self.index)
        starts += first[:, None].astype(self.index)
        for number, (group, (column, copies)) in enumerate(zip(self.groups, self.kinds)):
            if copies > 1:
                steps = np.where(self._group_of[inputs.tables] == number, group.size, 0).astype(self.index)
                starts += steps[:, None] * codes[column][None]
        return starts

    def by_row(self, numbers: Iterable[Array], codes: Array) -> Array:
        """The sum of a number for each copy of each group, over the copies that each row reads."""
        picked = [
            each if copies == 1 else take(jnp.asarray(each), codes[column])
            for each, (column, copies) in zip(numbers, self.kinds)
        ]
        return sum(picked, jnp.zeros(codes.shape[1], self.job.dtype))


def pieces(array: Array, sizes: Sequence[int]) -> list[Array]:
    """A matrix cut between its columns. Hiding the offsets lets XLA compile one kernel for all of one size."""
    starts = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
    if len(sizes) <= _FEW_PIECES:
        return jnp.split(array, starts[1:], 1)
    hidden = jax.lax.optimization_barrier(list(starts))
    return [
        jax.lax.dynamic_slice_in_dim(array, start, size, 1, allow_negative_indices=False)
        for start, size in zip(hidden, sizes)
    ]


def places_of(inputs: Operands, tensors: list[int], starts: Array) -> Array:
    """(entries, rows) places of all the entries of some inputs, which are numbered from 1."""
    entries = [inputs.entries[tensor - 1] for tensor in tensors]
    owners = joined([np.full(len(each), tensor - 1) for tensor, each in zip(tensors, entries)])
    return take(starts, owners) + joined(entries)[:, None]
