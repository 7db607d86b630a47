"""A model, evidence and some variables of interest, as one tensor network."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.contract import contract
from pgmjax.contraction.network import Indices, Network, Task
from pgmjax.contraction.plan import PLANS
from pgmjax.contraction.results import Result
from pgmjax.contraction.tables import Stack, Tables
from pgmjax.core.arrays import Array, namespace
from pgmjax.core.domain import Domain
from pgmjax.core.errors import ImpossibleEvidence, ImpossibleRowsWarning, listing
from pgmjax.core.labels import GAP
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.product import Product
from pgmjax.inference.structure import Structure


class Shape(NamedTuple):
    """The part of a question that holds no numbers."""

    network: Network
    # The model's tensors that are in the network.
    tensors: list[int]
    # The variables of interest that are still to be found.
    unknown: Indices


@final
class Question:
    """Evidence becomes fixed indices and small tables, so that rows differ only in their codes.

    A column with gaps is a fixed index of its own, which picks a row of an identity matrix or, for
    a gap, a row of ones. The number of the row picks its soft evidence in the same way.
    """

    def __init__(
        self, product: Product, evidence: Evidence, variables: Indices, traced: bool = False
    ) -> None:
        self.product, self.evidence = product, evidence
        domain, codes, soft = product.domain, evidence.codes, evidence.soft
        self.rows = rows = codes.shape[1]
        floats = [
            *product.tracers,
            *[weights for weights in soft.values() if type(weights) is not np.ndarray],
        ]
        self.traced = traced or bool(floats) or type(codes) is not np.ndarray
        self.xp = jax.numpy if self.traced else np
        self.dtype = _dtype_of(floats) if self.traced else None
        # Padded, so that batches of about one size share a plan.
        padded = 2 ** (rows - 1).bit_length()
        key = (
            product.structure,
            evidence.hard,
            evidence.gappy,
            tuple([(variable, padded * (weights.ndim - 1)) for variable, weights in soft.items()]),
            variables,
        )
        self.shape = PLANS.get(key, lambda: _shape(*key), len(domain) + 100)
        self.tables = product.traced(self.dtype) if self.traced else product.concrete
        if evidence.gappy:
            sizes = np.array(
                [domain.sizes[variable] for variable in evidence.hard + evidence.gappy], np.int32
            )
            codes = namespace(codes).where(codes == GAP, sizes[:, None], codes)
            self.tables = self._with_indicators(self.tables, _indicator_sizes(domain.sizes, evidence.gappy))
        if soft:
            self.tables += Tables.of(
                [Stack(_padded(weights, padded)) for weights in soft.values()], self.dtype
            )
            if len(self.shape.network.fixed) > len(codes):
                codes = namespace(codes).concatenate([codes, np.arange(rows, dtype=np.int32)[None]])
        self.codes = self.xp.asarray(codes)

    def _with_indicators(self, tables: Tables, sizes: tuple[int, ...]) -> Tables:
        def extended() -> Tables:
            return tables + Tables.of(
                [Stack(np.vstack([np.eye(size), np.ones(size)])) for size in sizes], self.dtype
            )

        return extended() if self.traced else tables.memo.get(sizes, extended)

    def ask(self, task: Task, noise: Array | None = None) -> Result:
        """Contract the network."""
        log_total, values = contract(self.shape.network, self.tables, task, self.codes, noise)
        # A factor of NaN marks the derivative as well as the value.
        for invalid in (
            self.evidence.invalid,
            self.xp.isnan(self.tables.entries[:1]) if self.product.tracers else None,
        ):
            if invalid is not None:
                log_total = log_total * self.xp.where(invalid, np.nan, 1).astype(log_total.dtype)
        return Result(log_total, values)

    def known(self, variables: Iterable[int]) -> dict[int, Array]:
        """The codes, row by row, of those of the variables that need no finding."""
        unknown, codes = set(self.shape.unknown), dict(zip(self.evidence.hard, self.evidence.codes))
        return {
            v: codes[v] if v in codes else np.zeros(self.rows, np.int32)
            for v in variables
            if v not in unknown
        }

    def impossible(self, log_total: Array, *, raises: bool = True) -> Array | None:
        """The rows that have no answer, or None if there are none. One such case raises, and many warn."""
        possible = log_total > -np.inf
        if self.traced:
            return ~possible
        if possible.all():
            return None
        report_impossible(possible, self.evidence, self.product.domain, raises)
        return ~possible

    def per_row(self, numbers: Array) -> Array:
        """A number for each row, in the shape of the evidence: a float for one concrete case."""
        if self.traced or self.evidence.shape:
            return numbers.reshape(self.evidence.shape)
        return float(numbers[0])


def report_impossible(possible: Array, evidence: Evidence, domain: Domain, raises: bool) -> None:
    """Warn of the rows that are not `possible`, or raise for a single case."""
    if evidence.shape:
        rows = np.flatnonzero(~possible.reshape(evidence.shape[0], -1).all(1))
        names = listing(rows if evidence.index is None else evidence.index[rows])
        message = f"the evidence has probability zero in {len(rows):,} of {evidence.shape[0]:,} rows: {names}"
        warnings.warn(message, ImpossibleRowsWarning, stacklevel=5)
    elif raises:
        given = evidence.describe(domain)
        raise ImpossibleEvidence(
            f"the evidence has probability zero: {given}"
            if given
            else "every joint state has weight zero, so Z = 0"
        )


def _dtype_of(floats: list[Array]) -> Any:
    dtypes = {array.dtype for array in floats if array.dtype.kind not in "iub"}
    if not dtypes:
        return jax.dtypes.canonicalize_dtype(np.float64)
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def _padded(weights: Array, rows: int) -> Array:
    if weights.ndim == 1:
        return weights
    return namespace(weights).pad(weights, [(0, rows - len(weights)), (0, 0)])


def _indicator_sizes(sizes: tuple[int, ...], gappy: Indices) -> tuple[int, ...]:
    return tuple(sorted({sizes[variable] for variable in gappy}))


def _shape(
    structure: Structure, hard: Indices, gappy: Indices, soft: tuple[tuple[int, int], ...], variables: Indices
) -> Shape:
    tensors = structure.needed([*hard, *gappy, *[variable for variable, _ in soft], *variables])
    scopes = [structure.scopes[tensor] for tensor in tensors]
    tables = [structure.tables[tensor] for tensor in tensors]
    sizes, fixed, first = list(structure.domain.sizes), list(hard), structure.tables[-1]
    indicators = _indicator_sizes(structure.domain.sizes, gappy)
    for variable in gappy:
        scopes.append((len(sizes), variable))
        tables.append(first + indicators.index(sizes[variable]))
        fixed.append(len(sizes))
        sizes.append(sizes[variable] + 1)
    for table, (variable, rows) in enumerate(soft, first + len(indicators)):
        scopes.append((len(sizes), variable) if rows else (variable,))
        tables.append(table)
    if rows := max([rows for _, rows in soft], default=0):
        fixed.append(len(sizes))
        sizes.append(rows)
    observed = set(hard)
    unknown = tuple([variable for variable in variables if variable not in observed and sizes[variable] > 1])
    return Shape(Network(tuple(sizes), tuple(scopes), tuple(tables), tuple(fixed)), tensors, unknown)
