"""The terms of one slice. An index that is known at every step only picks a row of a table."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

from pgmjax.contraction.chain.slice import Slice, Terms, planned
from pgmjax.contraction.network import Indices, arranger, strides
from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.semiring import Logs, Semiring, Values
from pgmjax.core.arrays import Array, constant, finite, is_traced, log, namespace
from pgmjax.core.matrices import take
from pgmjax.core.names import Names
from pgmjax.factors.compact.base import SMALL, CompactCPD, Lowering, tabulate, whole_table
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.models.temporal.sequences import Sequences
from pgmjax.models.temporal.template import entries_of

# --- Many observed leaves with tables of one shape, as one term, so that no program grows with their number.

# So many tables are stacked, if their joint term is small or has at most so many entries for each observation.
_MANY, _SMALL, _PER_OBSERVATION = 4, 2**23, 4


def features_of(cpds: Iterable[TableCPD], sequences: Sequences) -> list["Features"]:
    """The groups that are worth stacking, among the CPDs of some observed leaves."""
    groups: dict[Any, list[TableCPD]] = {}
    for cpd in cpds:
        groups.setdefault((cpd.parents, cpd.sizes, cpd.is_log), []).append(cpd)
    room = _SMALL // (sequences.count * sequences.steps or 1)
    return [
        Features(group, sequences)
        for (_, sizes, _), group in groups.items()
        if len(group) >= _MANY and prod(sizes[:-1]) <= max(room, _PER_OBSERVATION * len(group))
    ]


@final
class Features:
    """Leaves whose parents are `discrete`. `codes` is (steps, sequences, leaves). `stacked` has their tables."""

    def __init__(self, cpds: list[TableCPD], sequences: Sequences) -> None:
        first, tables = cpds[0], [cpd.parameters for cpd in cpds]
        self.children = Names([cpd.child for cpd in cpds])
        self.discrete = first.parents
        self.sizes = first.sizes
        self.codes = sequences.codes[..., np.array(sequences.states.numbered(self.children))].swapaxes(0, 1)
        xp, scope = jnp if is_traced(tables) else np, Names([self.children, *first.scope])
        if xp is np:
            # An error then names the CPD.
            tables = [entries_of(cpd)[0] for cpd in cpds]
        declared = None, *first.declared
        self.stacked = TableCPD.of(scope, xp.stack(tables), declared, first.is_log, checked=xp is np)

    def likelihoods(self, dtype: Any) -> tuple[Array, Array | None]:
        """ln of the product of each step's entries, as (steps and sequences, joint states of the parents).

        Logarithms would lose the derivatives by traced zeros. So those count as 1, and their product comes second.
        """
        table, is_log = entries_of(self.stacked)
        table, places = table.reshape(len(table), -1, self.sizes[-1]).mT, self._places()
        if is_log or not is_traced(table):
            return self._product(table if is_log else log(table), places, Logs, dtype), None
        logs = self._product(jnp.log(jnp.where(table == 0, 1, table)), places, Logs, dtype)
        zeros = jnp.where(table == 0, table, 1)
        return logs, unless_any(
            table == 0, jnp.ones_like(logs), lambda: self._product(zeros, places, Values, dtype)
        )

    def counts(self, posterior: Array) -> Array:
        """Each leaf's expected counts, from the parents' (steps, sequences, joint states) weights."""
        counts = self._chosen(self._places()).T @ posterior.reshape(-1, posterior.shape[-1])
        return counts.reshape(len(self.children), -1, counts.shape[1])[:, :-1].mT.reshape(-1, *self.sizes)

    def _places(self) -> Array:
        """Each code's row in all the tables end to end, where each has one more row for a gap."""
        codes, size = self.codes.reshape(-1, len(self.children)), self.sizes[-1]
        starts = np.arange(len(self.children), dtype=np.int32)[None] * (size + 1)
        return namespace(codes).where(codes < 0, size, codes) + starts

    def _chosen(self, places: Array) -> Any:
        """The sparse matrix that has ones at those places."""
        rows, count = places.shape
        entries = np.ones(places.size), places.ravel(), np.arange(rows + 1) * count
        return csr_array(entries, (rows, count * (self.sizes[-1] + 1)))

    def _product(self, table: Array, places: Array, semiring: Semiring, dtype: Any) -> Array:
        table = namespace(table).pad(table, [(0, 0), (0, 1), (0, 0)], constant_values=semiring.one)
        table = table.reshape(-1, table.shape[-1])
        if not is_traced(table, places):
            return self._chosen(np.asarray(places)) @ table

        def times(so_far: Array, rows: Array) -> tuple[Array, None]:
            return semiring.times(so_far, take(table.astype(dtype), rows)), None

        return jax.lax.scan(times, jnp.full((len(places), table.shape[1]), semiring.one, dtype), places.T)[0]


# --- Collecting the terms of one slice. An index that is known at every step only picks a row of a table.


@final
class Collector:
    """Terms for some (steps, sequences), in which the indices in `known` have codes of that shape or (steps, 1)."""

    def __init__(
        self, sizes: Sequence[int], known: dict[int, Array], shape: tuple[int, int], dtype: Any
    ) -> None:
        self.sizes, self.known, self.shape, self.dtype = list(sizes), dict(known), shape, dtype
        self.scopes: list[Indices] = []
        self.tables: list[Array] = []
        self.picks: list[Array | None] = []
        self.is_log: list[bool] = []
        # For each term that is a CPD's table, that CPD and the term's indices, known ones included.
        self.sources: list[Any] = []
        # For each term that is a CPD's or a belief's logarithms, what they are the rounded sums of.
        self.addends: dict[int, tuple[Array, ...]] = {}

    def free(self, indices: Sequence[int]) -> Indices:
        """Those indices that are contracted."""
        return tuple([index for index in indices if index not in self.known and self.sizes[index] > 1])

    def fresh(self, size: int, codes: Array) -> int:
        """A new index that is known."""
        self.sizes.append(size)
        self.known[len(self.sizes) - 1] = codes
        return len(self.sizes) - 1

    def row_number(self) -> int:
        """A new index whose state is the number of the step and sequence."""
        rows = prod(self.shape)
        return self.fresh(rows, np.arange(rows, dtype=np.int32).reshape(self.shape))

    def laid_out(self, scope: Sequence[int], table: Array) -> tuple[Array, Array | None]:
        """A table as (states of its known indices, states of its free ones), and the row that each step reads."""
        fixed, free = tuple([index for index in scope if index in self.known]), self.free(scope)
        table = arranger(tuple([i for i in scope if i in fixed + free]), [fixed, free], self.sizes)(table)
        parts = [
            self.known[i] if n == 1 else self.known[i] * n for i, n in strides(fixed, self.sizes).items()
        ]
        return table, sum(parts[1:], parts[0]) if parts else None

    def cast(self, table: Array, is_log: bool) -> tuple[Array, bool]:
        """A table in the dtype of the question. If that cannot hold concrete values, they become logarithms."""
        # Compiled code reads a subnormal number as zero.
        if not is_log and not is_traced(table) and ((table > 0) & (table < np.finfo(self.dtype).tiny)).any():
            table, is_log = log(table), True
        if not isinstance(table, np.ndarray):
            return table.astype(self.dtype), is_log
        # To take a row of a transposed table, NumPy would copy the whole of it at every step.
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(table, self.dtype), is_log

    def add(self, scope: Sequence[int], table: Array, is_log: bool = False, source: Any = None) -> None:
        """One term."""
        table, picks = self.laid_out(scope, table)
        table, is_log = self.cast(table, is_log)
        self.scopes.append(self.free(scope))
        self.tables.append(table)
        self.picks.append(picks)
        self.is_log.append(is_log)
        self.sources.append(None if source is None else (source, tuple(scope)))

    def add_table(self, cpd: TableCPD, scope: Sequence[int]) -> None:
        """A CPD's table. A mask such as -1e9 has no digits for its row's normaliser, so that is kept beside it."""
        table, is_log = entries_of(cpd)
        self.add(scope, table, is_log, cpd)
        if not is_log:
            return
        given, rounded = constant(cpd.settled().parameters), constant(self.cast(table, True)[0])
        shift = rounded.max(-1, keepdims=True) - given.max(-1, keepdims=True)
        lost = namespace(given).where(rounded == -np.inf, 0, finite(given) - finite(rounded) + shift)
        self.note_addends(scope, table, lost)

    def note_addends(self, scope: Sequence[int], *addends: Any) -> None:
        """Say what the logarithms of the latest term are the rounded sums of."""
        self.addends[len(self.tables) - 1] = jax.tree.map(
            lambda each: self.cast(self.laid_out(scope, each)[0], True)[0], addends
        )

    def add_compact(self, cpd: CompactCPD, scope: Sequence[int], as_table: bool) -> None:
        """A compact CPD in its cheapest form or, for a maximum, which must not see auxiliary indices, as a table."""
        lines = {index: line for line, index in enumerate([i for i in scope[:-1] if i in self.known])}
        columns = [namespace(self.known[i]).broadcast_to(self.known[i], self.shape).ravel() for i in lines]
        codes = namespace(*columns).stack(columns) if lines else np.zeros((0, prod(self.shape)), np.int32)
        if as_table:
            others = [index for index in scope if index not in lines]
            if prod(cpd.sizes) <= max(SMALL, prod(self.shape) * prod([self.sizes[i] for i in others])):
                return self.add(scope, *whole_table(cpd))
            rows = tabulate(cpd, [scope.index(index) for index in lines], codes)
            return self.add([self.row_number(), *others], *rows)
        lowering = Lowering(self.sizes, codes, lines, {})
        cpd.lower(lowering, scope)
        lowering.cover(self.free(scope))
        self.sizes = lowering.sizes
        if lowering.row_index is not None:
            self.known[lowering.row_index] = self.known[self.row_number()]
        scopes = iter(lowering.scopes)
        for tables, length, is_log in lowering.stacks:
            for table in tables.reshape(length, -1) if length else ():
                self.add(next(scopes), table, is_log)

    def finished(
        self, before: Sequence[int], after: Sequence[int], probes: Sequence[Indices] = ()
    ) -> tuple[Slice, Terms]:
        """The slice, with a table of ones on each of the `probes` that no term has all the indices of."""
        extra = [p for p in dict.fromkeys(probes) if not any({*p} <= {*scope} for scope in self.scopes)]
        ones = [np.ones((1, prod([self.sizes[index] for index in probe])), self.dtype) for probe in extra]
        # A known index is in no scope, and its size, which may be the number of steps, must not enter the plan's key.
        sizes = tuple([1 if index in self.known else size for index, size in enumerate(self.sizes)])
        is_log = (*self.is_log, *[False] * len(extra))
        network = planned(Slice(sizes, self.free(before), self.free(after), (*self.scopes, *extra), is_log))
        return network, Terms((*self.tables, *ones), (*self.picks, *[None] * len(extra)))
