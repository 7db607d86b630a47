"""Compact CPDs: their base class, the tensors that they lower to, and evaluating them as tables.

Lowering waits for the question, so a barren CPD costs nothing, and evidence can simplify the rest.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import log2, prod
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, final

import numpy as np

from pgmjax.contraction.network import Indices
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.tables import Stack
from pgmjax.core.arrays import Array, is_traced, namespace, padded_rows
from pgmjax.core.caching import lazy
from pgmjax.core.errors import EvidenceError, TooLarge, listing
from pgmjax.core.labels import Label, default_states, same_labels
from pgmjax.core.names import Names
from pgmjax.core.options import current_options
from pgmjax.factors.compact.labelled import LabelledCPD
from pgmjax.factors.tables.checks import check_tables_fit, fits_float32
from pgmjax.factors.tables.factor import Factor
from pgmjax.factors.tables.table_cpd import TableCPD

# How many rows, and how many codes, are evaluated at once.
_ROWS, _CODES = 2**13, 2**21

# Up to this many entries a CPD's structure is read from its table.
SMALL = 2**12


class ProbabilityRows(NamedTuple):
    """A matrix of probabilities, or of their logarithms."""

    entries: Array
    is_log: bool


@final
class Lowering:
    """Collects non-negative tensors over a network's indices and over auxiliary ones, which are summed.

    `lines` says which line of `codes`, (variables, rows), holds each variable that every row
    observes. `constants` has the state of each that is known to be the same in all rows.
    """

    def __init__(
        self, sizes: Iterable[int], codes: Array, lines: Mapping[int, int], constants: Mapping[int, int]
    ) -> None:
        self.sizes, self.codes, self.lines, self.constants = list(sizes), codes, lines, dict(constants)
        self.scopes: list[Indices] = []
        # A table for each tensor, in the same order.
        self.stacks: list[Stack] = []
        # Auxiliary indices that are functions of some other indices, in an order that has those first.
        self.functions: list[tuple[Indices, Indices]] = []
        # The index whose state is the number of the row, once a tensor needs it.
        self.row_index: int | None = None
        self.reads_codes = False
        # For each chain, its causes in order, and the auxiliary index before each and after the last.
        self.chains: list[tuple[Sequence[int], Indices]] = []

    def fresh(self, sizes: Iterable[int], function_of: Sequence[int] | None = None) -> Indices:
        """New auxiliary indices, perhaps with the indices that leave each only one state of any weight."""
        first = len(self.sizes)
        self.sizes += sizes
        indices = tuple(range(first, len(self.sizes)))
        if function_of is not None:
            self.functions.append((indices, tuple(function_of)))
        return indices

    def chain(self, causes: Sequence[int], sizes: Iterable[int], certain: bool) -> Indices:
        """A new index before each cause, and one after the last. If `certain`, the causes decide their states."""
        indices = self.fresh(sizes, causes if certain else None)
        self.chains.append((causes, indices))
        return indices

    def add(self, scope: Sequence[int], table: Array, is_log: bool = False) -> None:
        """One tensor."""
        self.add_stack([scope], table, is_log)

    def add_stack(self, scopes: Sequence[Sequence[int]], tables: Array, is_log: bool = False) -> None:
        """Tensors of one size, with their tables one after another."""
        self.scopes += map(tuple, scopes)
        self.stacks.append(Stack(tables, len(scopes), is_log))

    def add_by_row(self, scope: Sequence[int], tables: Array, is_log: bool) -> None:
        """A tensor that was worked out from the codes, as (rows, entries)."""
        self.reads_codes, rows = True, len(tables)
        if rows == 1:
            return self.add(scope, tables, is_log)
        padded = padded_rows(rows)
        if self.row_index is None:
            (self.row_index,) = self.fresh([padded])
        self.add(
            (self.row_index, *scope), namespace(tables).pad(tables, [(0, padded - rows), (0, 0)]), is_log
        )

    def sweep(self) -> Indices:
        """An elimination order that advances all the chains together, cause by cause. Greedy orders miss it."""
        if len(self.chains) < 2:
            return ()
        before: dict[int, list[int]] = defaultdict(list)
        for causes, partial in self.chains:
            for cause, index in zip(causes, partial):
                before[cause].append(index)
        # A cause of one chain alone is folded into that chain first, while its tensors are still small.
        order = [index for cause, own in before.items() if len(own) == 1 for index in (cause, *own)]
        order += [partial[-1] for _, partial in self.chains]
        order += [index for cause, own in sorted(before.items()) if len(own) > 1 for index in (*own, cause)]
        return tuple(order)

    def cover(self, indices: Iterable[int]) -> None:
        """Give each index that is in no tensor a table of ones, so that its states still count."""
        for index in sorted(set(indices).difference(*self.scopes)):
            self.add((index,), np.ones(self.sizes[index]))


class CompactCPD(LabelledCPD):
    """P(child | parents) from a few parameters, where a table would be too large. It goes wherever a table does.

    `cpd[labels]` is one probability, and makes no table.

    Attributes:
        parameters: A dict of arrays, which are the leaves of this pytree.
    """

    # About how many multiply-adds it takes to evaluate one row, for each parent.
    EFFORT: ClassVar[int] = 16

    @abstractmethod
    def _rows(self, codes: Array) -> ProbabilityRows:
        """The child's distribution for each column of `codes`, which is (parents, rows) in `axes`."""

    @abstractmethod
    def _free_parameters(self) -> int: ...

    def _network(self, lowering: Lowering, indices: Sequence[int]) -> None:
        """Add tensors whose product, summed over its auxiliary indices, is the table."""
        raise NotImplementedError

    def _network_entries(self) -> float:
        """How large those tensors are in all."""
        return np.inf

    @property
    def has_network(self) -> bool:
        """Whether it can be lowered without a table over its unobserved parents."""
        return self._network_entries() < np.inf

    def _decoupling(self) -> Sequence[int]:
        """The states of the child at which the CPD is a product of one factor for each parent."""
        return ()

    def _depends_on(self, context: Mapping[int, int]) -> Sequence[int]:
        """The parents that may matter once some have these states, judged without a table."""
        return range(len(self.parents))

    def _is_function(self) -> bool:
        """Whether the parents surely decide the child, judged without a table."""
        return False

    @property
    def parameter_count(self) -> int:
        """How many of the parameters are free."""
        return self.ready._free_parameters()

    @property
    def values(self) -> Array:
        """The entries of `to_table()`."""
        return self.to_table().values

    @property
    def log_values(self) -> Array:
        """The natural logarithms of the entries of `to_table()`."""
        return self.to_table().log_values

    def to_table(self) -> TableCPD:
        """The same distribution as a table.

        Returns:
            A `TableCPD`.

        Raises:
            TooLarge: The table would not fit in memory.
        """
        return self._as_rows()

    def _as_rows(self) -> TableCPD:
        cpd = self.ready
        table, is_log = whole_table(cpd)
        if is_log and not is_traced(table) and not (np.isfinite(table) & (table < -80)).any():
            table, is_log = np.exp(table), False
        fits = is_traced(table) or fits_float32(table, is_log)
        declared = [
            None if mine is None and same_labels(labels, default_states(len(labels))) else labels
            for mine, labels in zip(self.declared, cpd.states.labels)
        ]
        return TableCPD.of(self.scope, table.reshape(cpd.sizes), tuple(declared), is_log, fits)

    def expected_log_prob(self, summary: Array) -> Array:
        table, is_log = whole_table(self.ready)
        xp = namespace(table, summary)
        table = xp.where(summary > 0, table.reshape(summary.shape), 1)
        return (summary * (table if is_log else xp.log(table))).sum()

    def to_factor(self) -> Factor:
        """The table as a `Factor`, no longer bound to sum to 1."""
        return self.to_table().to_factor()

    def __getitem__(self, labels: Label | Mapping[Any, Any]) -> Array:
        """One probability. No table is made.

        Args:
            labels: A label for each parent and then the child, or a dict of them.

        Returns:
            P(child | parents) at those labels.
        """
        if not isinstance(labels, Mapping):
            labels = labels if isinstance(labels, tuple) and self.parents else (labels,)
            labels = dict(zip(self.scope, labels)) if len(labels) == len(self.scope) else {}
        if len(states := self._positions(labels)) != len(self.scope):
            raise EvidenceError(f"{self.title()} is indexed by one label for each of its variables")
        *parents, child = [states[axis] for axis in range(len(states))]
        rows, is_log = self.ready.rows(np.array(parents, np.int32)[:, None])
        value = namespace(rows).exp(rows[0, child]) if is_log else rows[0, child]
        return value if is_traced(value) else float(value)

    __iter__ = None

    def is_deterministic(self) -> bool:
        """Whether every row rules out all states but one.

        Returns:
            True or False. A CPD of more than 4,096 entries is judged by its structure, so there True is sure and
            False is not.
        """
        cpd = self._concrete()
        return cpd._as_rows().is_deterministic() if prod(cpd.sizes) <= SMALL else cpd._is_function()

    def relevant_parents(self, context: Mapping[Any, Any]) -> Names:
        """The parents that still matter once some of them are fixed.

        Args:
            context: A dict from some parents to their labels.

        Returns:
            The names of the other parents that the rows still vary with. A CPD of more than 4,096 entries is judged by
            its structure, and may name more.
        """
        cpd = self._concrete()
        if prod(cpd.sizes) <= SMALL:
            return cpd._as_rows().relevant_parents(context)
        own = cpd._own_positions(context)
        return Names(self.scope[axis] for axis in cpd._depends_on(own) if axis not in own)

    def _concrete(self) -> Self:
        self._check_concrete()
        return self.ready

    def rows(self, codes: Array) -> ProbabilityRows:
        """The child's distribution for each column of `codes`, (parents, rows), in the order of `states`."""
        places, xp = dict(self.signature.places), namespace(codes)
        child = places.pop(len(codes), None)
        if places:
            codes = xp.stack(
                [xp.asarray(places[i])[line] if i in places else line for i, line in enumerate(codes)]
            )
        rows, is_log = self._rows(codes)
        return ProbabilityRows(rows if child is None else rows[:, np.array(child)], is_log)

    @property
    def decoupling(self) -> list[int]:
        """The states of the child, by position in `states`, at which the parents are not coupled."""
        order = dict(self.signature.places).get(len(self.scope) - 1)
        return [order.index(state) if order else state for state in self._decoupling()]

    def lower(self, lowering: Lowering, indices: Sequence[int]) -> None:
        """Add this CPD on some indices in its cheapest form: its network, its table, or a table for each row."""
        known = [axis for axis, index in enumerate(indices[:-1]) if index in lowering.lines]
        free = [index for index in indices[:-1] if index not in lowering.lines] + [indices[-1]]
        whole, each = prod(self.sizes), prod([lowering.sizes[index] for index in free])
        entries = self._network_entries()
        by_row = whole > max(SMALL // 16, each * lowering.codes.shape[1]) and known
        if entries < np.inf:
            # A traced table would be either values, which underflow, or logarithms, with no derivative at zero.
            traced = is_traced(self.parameters) or (by_row and is_traced(lowering.codes))
            decoupled = len(free) > 2 and lowering.constants.get(indices[-1]) in self.decoupling
            if traced or decoupled or not entries or (whole > entries and each > 16 * self.sizes[-1]):
                return self._network(lowering, self._own_indices(lowering, indices))
        if by_row:
            codes = lowering.codes[np.array([lowering.lines[indices[axis]] for axis in known])]
            lowering.add_by_row(free, *tabulate(self, known, codes))
        else:
            lowering.add(indices, *(whole_table(self) if is_traced(self.parameters) else self._table))

    @lazy
    def _table(self) -> ProbabilityRows:
        return whole_table(self)

    def _own_indices(self, lowering: Lowering, indices: Sequence[int]) -> list[int]:
        """The indices, with a permuted copy for each variable whose states are not in the order of `axes`."""
        own = list(indices)
        for axis, order in self.signature.places:
            (own[axis],) = lowering.fresh([len(order)], [indices[axis]])
            check_result_fits(
                4 * len(order) ** 2, f"reordering {self.title()}", "List its states as the model does."
            )
            lowering.add((indices[axis], own[axis]), np.eye(len(order))[list(order)])
            if indices[axis] in lowering.constants:
                lowering.constants[own[axis]] = order[lowering.constants[indices[axis]]]
        return own


TableOrCompact: TypeAlias = TableCPD | CompactCPD


def are_certain(*distributions: Array) -> bool:
    """Whether each row of these concrete arrays rules out all states but one."""
    return all(((rows > 0).sum(-1) == 1).all() for rows in distributions)


def tabulate(cpd: "CompactCPD", known: Sequence[int], codes: Array) -> ProbabilityRows:
    """For each column of the `known` parents' `codes`, the flat table over the other parents and the child."""
    sizes, rows = cpd.sizes, codes.shape[1]
    free = sorted(set(range(len(sizes) - 1)).difference(known))
    volume, traced = prod([sizes[axis] for axis in free]), is_traced(cpd.parameters, codes)
    _check_table_size(cpd, free, volume, rows, traced)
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
    return ProbabilityRows(table.reshape(rows, volume * sizes[-1]), parts[0].is_log)


def whole_table(cpd: "CompactCPD") -> ProbabilityRows:
    """The flat table over all the CPD's variables."""
    return tabulate(cpd, (), np.zeros((0, 1), np.int32))


def _check_table_size(cpd: "CompactCPD", free: list[int], volume: int, rows: int, traced: bool) -> None:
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
