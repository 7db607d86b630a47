"""A model, evidence and some variables of interest, as one tensor network."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.contract import contract
from pgmjax.contraction.network import Indices, Network, Result, Task, map_states, volume
from pgmjax.contraction.planning.plan import plan_for
from pgmjax.contraction.pruning.best import maximise
from pgmjax.contraction.tables import Stack, Tables
from pgmjax.core.arrays import Array, is_traced, marked_where, namespace, padded_rows, precision_of
from pgmjax.core.caching import PLANS, lazy
from pgmjax.core.errors import TooLarge
from pgmjax.core.labels import GAP
from pgmjax.core.options import with_progress
from pgmjax.factors.compact.base import CompactCPD, Lowering
from pgmjax.inference.evidence import Evidence, Weights, part_of
from pgmjax.inference.impossible import impossible_rows, per_row
from pgmjax.inference.indicators import Digit, digits_of, indicator_rows
from pgmjax.inference.product import Product, Structure

# --- A question's network, once the compact CPDs that it needs have joined the tables.


class Job(NamedTuple):
    """All that is contracted, but for the codes."""

    network: Network
    tables: Tables
    # Auxiliary indices that are functions of some other indices.
    functions: Sequence[tuple[Indices, Indices]] = ()

    def decided_by(self, indices: Iterable[int]) -> Indices:
        """The auxiliary indices that these leave only one state, so that a maximum over them is their sum."""
        known, sizes, found = {*indices, *self.network.fixed}, self.network.sizes, []
        for auxiliaries, arguments in self.functions:
            if all(index in known or sizes[index] == 1 for index in arguments):
                known.update(auxiliaries)
                found += [index for index in auxiliaries if sizes[index] > 1]
        return tuple(found)


def with_compact(rest: Job, product: Product, evidence: Evidence, factors: list[int], dtype: Any) -> Job:
    """The job with the tensors of some compact factors. They may add one fixed index: the number of the row."""
    network, scopes = rest.network, product.structure.scopes
    lines, constants = complete_lines(evidence), decoupled(product, evidence, factors)
    # The tensors can serve again unless they hold evidence, or belong to a trace.
    key = network, tuple(factors), tuple(lines), tuple(constants.items())
    kept: list[Job] = rest.tables.memo.get(key, list) if dtype is None else []
    if kept:
        return kept[0]
    lowering = Lowering(network.sizes, evidence.codes, lines, constants)
    for factor in factors:
        product.compact[factor].ready.lower(lowering, scopes[factor])
    lowering.cover({variable for factor in factors for variable in scopes[factor]}.difference(lines))
    first = len(rest.tables.is_log)
    network = Network(
        tuple(lowering.sizes),
        (*network.scopes, *lowering.scopes),
        (*network.tables, *range(first, first + len(lowering.scopes))),
        network.fixed + (() if lowering.row_index is None else (lowering.row_index,)),
        lowering.sweep(),
        network.numbering,
    )
    job = Job(network, rest.tables + Tables.of(lowering.stacks, dtype), lowering.functions)
    if not lowering.reads_codes:
        kept.append(job)
    return job


def decoupled(product: Product, evidence: Evidence, factors: list[int]) -> dict[int, int]:
    """The factors' children that are known to have one state in all rows, at which their parents come apart."""
    found = dict(evidence.decoupled)
    if type(evidence.codes) is np.ndarray and evidence.codes.size:
        lines = evidence.lines
        for factor in factors:
            child, states = product.structure.scopes[factor][-1], product.compact[factor].ready.decoupling
            if states and child in lines:
                codes = evidence.codes[lines[child]]
                if codes[0] in states and (codes == codes[0]).all():
                    found[child] = int(codes[0])
    return found


def complete_lines(evidence: Evidence) -> dict[int, int]:
    """The line of the codes for each variable that is known to be observed in every row."""
    concrete, hard = type(evidence.codes) is np.ndarray, len(evidence.hard)
    return {
        variable: line
        for variable, line in evidence.lines.items()
        if line < hard or (concrete and (evidence.codes[line] != GAP).all())
    }


# --- Splitting a batch whose rows would simplify the network in different ways.
#
# Patients each have a few positive findings, but together they have them all: one network for the
# batch would be far wider than any row's own. Likewise, one gap in a column of words would make
# every row sum over the whole vocabulary.

# Planning a part takes about as long as this many multiply-adds for each tensor.
_PLANNING = 100_000
# Past this, even finding that the whole batch is out of reach is slow.
_SLOW_PLANNING = 2000 * _PLANNING
# A gap among no more states than this costs the other rows too little to look into.
_FEW_STATES = 32


def split(question: "Question", task: Task) -> list[Array]:
    """The rows of each part, or no parts if the batch is better taken whole."""
    if question.rows < 2 or type(question.evidence.codes) is not np.ndarray:
        return []
    sizes = question.product.domain.sizes
    wide = [variable for variable in question.evidence.gappy if sizes[variable] > _FEW_STATES]
    if not wide and not question.shape.compact:
        return []
    gaps, coupling = _marks(question, wide)
    if not len(marks := np.concatenate([gaps, coupling])):
        return []
    overhead = overhead_of(question)
    rarely_shared = len(coupling) and coupling.sum() <= 2 * len(coupling)
    cost = np.inf if overhead > _SLOW_PLANNING and rarely_shared else _cost(question, task)
    if cost < 2 * overhead:
        return []
    packed = np.ascontiguousarray(np.packbits(marks, axis=0).T)
    _, patterns, counts = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], False, True, True)
    if cost < len(counts) * overhead:
        return []
    return np.split(np.argsort(patterns, kind="stable"), counts.cumsum()[:-1])


def overhead_of(question: "Question") -> int:
    """The time that it takes to plan a question, in multiply-adds."""
    return _PLANNING * (len(question.shape.tensors) + sum(len(cpd.scope) for cpd in question.compact) + 20)


def cost_of(question: "Question", task: Task) -> float:
    """About how many multiply-adds a task takes, split as it would be."""
    parts = [question.part(rows, task.indices) for rows in split(question, task)]
    return sum(_cost(part, task) for part in parts or [question])


def _marks(question: "Question", wide: list[int]) -> tuple[Array, Array]:
    """Where rows differ: in gaps, of compact CPDs or `wide` variables, and in which children couple their parents."""
    evidence, scopes = question.evidence, question.product.structure.scopes
    lines, factors = evidence.lines, question.shape.compact
    gappy = sorted(set(evidence.gappy) & {*wide, *[v for factor in factors for v in scopes[factor]]})
    gaps = evidence.codes[[lines[variable] for variable in gappy]] == GAP
    coupling = np.array(
        [
            ~np.isin(evidence.codes[lines[scopes[factor][-1]]], [GAP, *states])
            for factor, cpd in zip(factors, question.compact)
            if scopes[factor][-1] in lines and (states := cpd.decoupling)
        ],
        bool,
    ).reshape(-1, question.rows)
    return gaps[gaps.any(1) & ~gaps.all(1)], coupling[coupling.any(1) & ~coupling.all(1)]


def _cost(question: "Question", task: Task) -> float:
    """Multiply-adds for the batch as a whole."""
    scopes, sizes = question.product.structure.scopes, question.product.domain.sizes
    hard, tables = set(question.evidence.hard), 0
    for factor, cpd in zip(question.shape.compact, question.compact):
        if not cpd.has_network:
            by_row = question.rows * volume(set(scopes[factor]) - hard, sizes)
            tables += min(volume(scopes[factor], sizes), by_row) * len(cpd.scope) * cpd.EFFORT
    if tables > question.rows * overhead_of(question):
        # Lowering them to see the rest would be the very cost in doubt.
        return tables
    try:
        network = question.job.network
    except TooLarge:
        return np.inf
    order = plan_for(network, question.widened(task), 0, None).order
    return np.inf if order.path is None else tables + question.rows * order.cost


def by_parts(parts: list[Array], answer: Callable[[int, Array], Result]) -> Result:
    """The answers to each part, given its number and its rows, with the rows back in their order."""
    results = [answer(*part) for part in with_progress(enumerate(parts), len(parts), "patterns")]
    order = np.argsort(np.concatenate(parts))

    def joined(*arrays: Array) -> Array:
        xp = namespace(*arrays)
        whole = [xp.broadcast_to(array, (*array.shape[:-1], len(rows))) for array, rows in zip(arrays, parts)]
        return xp.concatenate(whole, axis=-1)[..., order]

    return jax.tree.map(joined, *results)  # type: ignore[no-any-return]


# --- The question itself.

TOTAL = Task("total")


class Shape(NamedTuple):
    """The part of a question that holds no numbers."""

    network: Network
    # The model's tensors that are in the network, and the compact factors that are still to join them.
    tensors: list[int]
    compact: list[int]
    # The variables of interest that are still to be found.
    unknown: Indices


@final
class Question:
    """Evidence becomes fixed indices and small tables, so that rows differ only in their codes.

    A column with gaps is a fixed index of its own, which picks a row of an indicator table.
    The number of the row picks its soft evidence in the same way.
    """

    def __init__(
        self, product: Product, evidence: Evidence, variables: Indices, traced: bool = False
    ) -> None:
        self.product, self.evidence, self.variables = product, evidence, variables
        domain, codes, soft = product.domain, evidence.codes, evidence.soft
        self.rows = rows = codes.shape[1]
        floats = [
            *product.tracers,
            *[weights for weights, _ in soft.values() if type(weights) is not np.ndarray],
        ]
        self.traced = traced or bool(floats) or type(codes) is not np.ndarray
        self.xp = jax.numpy if self.traced else np
        self.dtype = precision_of(floats) if self.traced else None
        padded = max(rows, 1) if self.traced else padded_rows(rows)
        key = (
            product.structure,
            evidence.hard,
            evidence.gappy,
            tuple([(variable, padded * (weights.ndim - 1)) for variable, (weights, _) in soft.items()]),
            variables,
        )
        self.shape = PLANS.get(key, lambda: _shape(*key), len(domain) + 100)
        all_read = not evidence.hard and 1 not in domain.sizes if self.traced else False
        self.tables, self._valid = (
            product.in_parts(self.dtype, all_read) if self.traced else (product.concrete, None)
        )
        if evidence.gappy:
            codes = indicator_rows(codes, len(evidence.hard), [domain.sizes[v] for v in evidence.gappy])
            self.tables = self._with_indicators(self.tables, _digits(domain.sizes, evidence.gappy))
        if soft:
            self.tables += Tables.of(list(_stacks(soft.values(), padded)), self.dtype)
            if len(self.shape.network.fixed) > len(codes):
                codes = numbered(codes)
        self.codes = self.xp.asarray(codes)

    def _with_indicators(self, tables: Tables, digits: tuple[Digit, ...]) -> Tables:
        def extended() -> Tables:
            return tables + Tables.of([Stack(digit.table()) for digit in digits], self.dtype)

        return extended() if self.traced else tables.memo.get(digits, extended)

    @lazy
    def compact(self) -> list[CompactCPD]:
        """The compact CPDs that the question needs."""
        return [self.product.compact[factor].ready for factor in self.shape.compact]

    @lazy
    def job(self) -> Job:
        """The network and its tables, with those CPDs lowered."""
        job, compact = Job(self.shape.network, self.tables), self.shape.compact
        return with_compact(job, self.product, self.evidence, compact, self.dtype) if compact else job

    @lazy
    def job_codes(self) -> Array:
        """The states of the job's fixed indices."""
        if len(self.job.network.fixed) == len(self.codes):
            return self.codes
        return numbered(self.codes)

    def widened(self, task: Task) -> Task:
        """Auxiliary indices are summed. But where that is their maximum too, they need not all go first."""
        if task.kind != "max":
            return task
        return task._replace(indices=task.indices + self.job.decided_by(task.indices))

    def part(self, rows: Array, kept: Indices) -> "Question":
        """The same question of some rows, in which the `kept` variables stay free."""
        return Question(self.product, part_of(self.evidence, rows, set(kept)), self.variables, self.traced)

    def ask(self, task: Task, noise: Array | None = None) -> Result:
        """Contract the network. To sample, `noise` has a line for each index of `job`."""
        if noise is None and (parts := split(self, task)):
            return by_parts(parts, lambda _, rows: self.part(rows, task.indices).ask(task))
        if not self.shape.compact:
            log_total, values = self._contracted(self.shape.network, self.tables, task, self.codes, noise)
            return Result(self.marked(log_total), values)
        network, tables, _ = self.job
        log_total, values = self._contracted(network, tables, self.widened(task), self.job_codes, noise)
        if task.kind == "max":
            values = map_states(lambda states: states[: len(task.indices)], values)
        return Result(self.marked(log_total), values)

    def _contracted(
        self, network: Network, tables: Tables, task: Task, codes: Array, noise: Array | None
    ) -> Result:
        try:
            if task.kind == "max":
                return maximise(network, tables, task, codes)
            return contract(network, tables, task, codes, noise)
        except TooLarge as error:
            if not (self.evidence.gappy and is_traced(self.evidence.codes)):
                raise
            raise TooLarge(
                f"{error} {len(self.evidence.gappy):,} traced columns count as having gaps, and so are summed "
                "over. If they have none, say so with pj.Cases(..., complete=True)."
            ) from None

    def marked(self, log_total: Array) -> Array:
        """The totals, with NaN for each row that a concrete call would have refused."""
        # A factor of NaN marks the derivative as well as the value.
        for invalid in (
            self.evidence.invalid,
            None if self._valid is None else self.xp.logical_not(self._valid),
        ):
            if invalid is not None:
                log_total = marked_where(invalid, log_total)
        return log_total

    def known(self, variables: Indices) -> dict[int, Array]:
        """The codes, row by row, of those of the variables that need no finding."""
        if variables == self.shape.unknown:
            return {}
        unknown, codes = set(self.shape.unknown), dict(zip(self.evidence.hard, self.evidence.codes))
        return {
            v: codes[v] if v in codes else np.zeros(self.rows, np.int32)
            for v in variables
            if v not in unknown
        }

    def impossible(self, log_total: Array) -> Array | None:
        """The rows that have no answer, or None if there are none. One such case raises, and many warn."""
        return impossible_rows(self.xp.asarray(log_total), self.evidence, self.product.domain)

    def per_row(self, numbers: Array) -> Array:
        """A number for each row, in the shape of the evidence: a float for one concrete case."""
        return per_row(self.xp.asarray(numbers), self.evidence)


def numbered(codes: Array) -> Array:
    """Codes with one more line, the number of each row. Adding to a line of theirs keeps their sharding."""
    numbers = np.arange(codes.shape[1], dtype=np.int32)[None]
    return namespace(codes).concatenate([codes, 0 * codes[:1] + numbers if len(codes) else numbers])


def _stacks(soft: Iterable[Weights], rows: int) -> Iterator[Stack]:
    """Soft evidence as tables. A run of like traced ones with no rows is one array, which compiles sooner."""
    for (traced, shape, is_log), run in groupby(
        soft, lambda w: (is_traced(w.entries), w.entries.shape, w.is_log)
    ):
        tables = [_padded(weights, rows) for weights in run]
        if traced and len(shape) == 1:
            yield Stack(jax.numpy.stack(tables), len(tables), is_log)
        else:
            yield from [Stack(table, 1, is_log) for table in tables]


def _padded(weights: Weights, rows: int) -> Array:
    """With further rows that rule everything out, and so change no table's scale."""
    entries, zero = weights.entries, -np.inf if weights.is_log else 0
    if entries.ndim == 1 or len(entries) == rows:
        return entries
    return namespace(entries).pad(entries, [(0, rows - len(entries)), (0, 0)], constant_values=zero)


def _digits(sizes: tuple[int, ...], gappy: Indices) -> tuple[Digit, ...]:
    return tuple([digit for size in sorted({sizes[v] for v in gappy}) for digit in digits_of(size)])


def _shape(
    structure: Structure, hard: Indices, gappy: Indices, soft: tuple[tuple[int, int], ...], variables: Indices
) -> Shape:
    tensors = structure.needed([*hard, *gappy, *[variable for variable, _ in soft], *variables])
    compact = [tensor for tensor in tensors if tensor in structure.compact] if structure.compact else []
    if compact:
        tensors = [tensor for tensor in tensors if tensor not in structure.compact]
    scopes = [structure.scopes[tensor] for tensor in tensors]
    tables = [structure.tables[tensor] for tensor in tensors]
    sizes, fixed, first = list(structure.domain.sizes), list(hard), structure.tables[-1]
    indicators = _digits(structure.domain.sizes, gappy)
    for variable in gappy:
        for digit in digits_of(sizes[variable]):
            scopes.append((len(sizes), variable))
            tables.append(first + indicators.index(digit))
            fixed.append(len(sizes))
            sizes.append(digit.base + 1)
    for table, (variable, rows) in enumerate(soft, first + len(indicators)):
        scopes.append((len(sizes), variable) if rows else (variable,))
        tables.append(table)
    if rows := max([rows for _, rows in soft], default=0):
        fixed.append(len(sizes))
        sizes.append(rows)
    observed = set(hard)
    unknown = tuple([variable for variable in variables if variable not in observed and sizes[variable] > 1])
    network = Network(
        tuple(sizes), tuple(scopes), tuple(tables), tuple(fixed), (), (len(sizes) - 1,) * (rows > 0)
    )
    return Shape(network, tensors, compact, unknown)
