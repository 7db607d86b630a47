"""Likelihood and pseudo-likelihood, as objectives for parameters that decide a product of tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import coo_array

from pgmjax.contraction.counts import expected_counts
from pgmjax.contraction.network import Indices, Task
from pgmjax.contraction.runner.devices import on_device
from pgmjax.contraction.semiring import Values
from pgmjax.core.arrays import Array, log
from pgmjax.core.errors import Error, EvidenceError, TooLarge, listing, suggestion
from pgmjax.core.labels import GAP
from pgmjax.factors.tables.block import Block
from pgmjax.inference.evidence import NOTHING, Evidence
from pgmjax.inference.product import Product, Structure
from pgmjax.inference.question import Question, split
from pgmjax.learning.gradient import is_float
from pgmjax.learning.settings import Settings

# --- The log-likelihood of weighted rows under a product of tables, and its gradient by their logarithms.


class Score(Protocol):
    """The objective of some rows under a product, and its gradient by each block's log-entries."""

    def __call__(self, product: Product) -> tuple[float, Sequence[Array]]: ...


# From evidence, a weight for each of its rows, and the variables that are conditioned on and not predicted.
Method: TypeAlias = Callable[[Evidence, Array, Indices], Score]
# `counts_of`, or an estimate of what it gives.
Counter: TypeAlias = Callable[[Product, Evidence, Array], tuple[Array, list[Array]]]


def counts_of(product: Product, evidence: Evidence, weights: Array) -> tuple[Array, list[Array]]:
    """Each row's log-total, and each block's expected counts in the shape of its table.

    A CPD has none from rows in which it is barren, and a compact one has only a stand-in.
    """
    whole, tables = Question(product, evidence, ()), product.concrete
    log_totals, flat = np.empty(whole.rows), np.zeros(len(tables.entries))
    parts = split(whole, Task("total"))
    for rows in parts or [slice(None)]:
        question = whole.part(rows, ()) if parts else whole
        network, own, _ = question.job
        log_totals[rows], entries = expected_counts(
            network, own, question.job_codes, weights[rows], len(tables.is_log)
        )
        flat += entries[: len(flat)]
    counts, start = [], 0
    for form, table, _ in product.blocks:
        shape = () if form.compact else table.shape
        counts.append(flat[start : (start := start + (1 if form.compact else table.size))].reshape(shape))
    return log_totals, counts


@final
class Likelihood:
    """The gradient is the counts with the evidence, less those with only the `inputs`, which have no gaps.

    Complete rows are counted exactly, and whatever needs inference is left to the `counter`.
    """

    def __init__(
        self, evidence: Evidence, weights: Array, inputs: Indices = (), counter: Counter = counts_of
    ) -> None:
        self.evidence, self.weights, self._counter = evidence, weights, counter
        self._free, self._free_weights = NOTHING, weights.sum()[None]
        if inputs:
            codes = evidence.codes[[evidence.hard.index(variable) for variable in inputs]]
            self._free, self._free_weights = Evidence(inputs, (), codes, {}, codes.shape[1:]), weights
        # Complete rows have the same counts whatever the tables hold.
        self._counted: list[Array] | None = None

    def __call__(self, product: Product) -> tuple[float, list[Array]]:
        if (counts := self._counted) is None:
            complete = len(self.evidence.hard) == len(product.domain)
            counter = counts_of if complete else self._counter
            log_totals, counts = counter(product, self.evidence, self.weights)
            total = _weighed(self.weights, log_totals)
            if complete:
                self._counted = counts
        else:
            total = _weighed(np.concatenate(counts, axis=None), product.concrete.logs)
        try:
            log_z, expected = self._counter(product, self._free, self._free_weights)
        except TooLarge as error:
            if self._counter is not counts_of:
                raise
            advice = (
                f"To fit without Z, use method='pseudo-likelihood', or one of {listing(_approximations())}."
            )
            raise TooLarge(f"{error} {advice}") from None
        return total - _weighed(self._free_weights, log_z), [a - b for a, b in zip(counts, expected)]


def _weighed(weights: Array, logs: Array) -> float:
    return float(weights @ np.where(weights > 0, logs[: len(weights)], 0))


# --- Pseudo-likelihood: Σ ln P(each variable | all the others), which needs no partition function.
#
# The score of each state of each variable, with the others as a row has them, is a sum of log-entries.
# So all scores are one sparse matrix times the tables, and factors that share a table merge within it.

# How many terms go into the matrix of some rows, and how many are kept from one call to the next.
_AT_ONCE, _KEPT = 2**21, 2**26


class _Part(NamedTuple):
    """Some rows. Scores stand end to end, as (states, variables, rows) for the variables of each size."""

    matrix: Any
    # For each size: those variables' (variables, rows) codes.
    groups: list[tuple[int, Array]]
    weights: Array


@final
class PseudoLikelihood:
    """Every row must give every variable. The `inputs` are conditioned on, and not predicted."""

    def __init__(self, evidence: Evidence, weights: Array, inputs: Indices = ()) -> None:
        self.evidence, self.weights, self.inputs = evidence, weights, inputs
        self._kept: dict[int, _Part] = {}

    def __call__(self, product: Product) -> tuple[float, list[Array]]:
        logs, total = product.concrete.logs, 0.0
        gradient = np.zeros(len(logs))
        for part in self._parts(product.structure, len(logs)):
            scores, start = part.matrix @ logs, 0
            for size, codes in part.groups:
                own = scores[start : (start := start + size * codes.size)].reshape(size, *codes.shape)
                total += _to_residuals(own, codes, part.weights)
            gradient += part.matrix.T @ scores
        ends = np.cumsum([block.parameters.size for block in product.blocks], dtype=int)
        return total, [
            flat.reshape(b.parameters.shape) for flat, b in zip(np.split(gradient, ends), product.blocks)
        ]

    def _parts(self, structure: Structure, entries: int) -> Iterator[_Part]:
        terms = sum(form.length * sum(form.shape) for form in structure.forms) + sum(structure.domain.sizes)
        step, room = max(1, _AT_ONCE // terms), _KEPT
        for start in range(0, len(self.weights), step):
            part = self._kept.get(start) or self._part(structure, entries, slice(start, start + step))
            if (room := room - part.matrix.nnz - part.matrix.shape[0]) > 0:
                self._kept[start] = part
            yield part

    def _part(self, structure: Structure, entries: int, rows: slice) -> _Part:
        codes, sizes = self._complete(structure, rows), np.array(structure.domain.sizes)
        count, sizes[list(self.inputs)] = codes.shape[1], 0
        # Where each variable's first score stands, and how far on those of its next state do.
        firsts, strides = np.zeros((2, len(sizes)), np.intp)
        groups, height = [], 0
        for size in np.unique(sizes[sizes > 1]).tolist():
            members = np.flatnonzero(sizes == size)
            firsts[members], strides[members] = height + count * np.arange(len(members)), count * len(members)
            groups.append((size, codes[members]))
            height += size * count * len(members)
        scores, places, start = [np.empty(0, np.intp)], [np.empty(0, np.intp)], 0
        for form in structure.forms:
            members, volume = form.indices, prod(form.shape)
            steps = [prod(form.shape[axis + 1 :]) for axis in range(len(form.shape))]
            seen = start + np.arange(form.length)[:, None] * (volume * form.stacked)
            for axis, step in enumerate(steps):
                seen = seen + step * codes[members[:, axis]]
            for axis, step in enumerate(steps):
                predicted = sizes[members[:, axis]] > 1
                own, states = members[predicted, axis], np.arange(form.shape[axis])[:, None, None]
                scores.append((firsts[own, None] + np.arange(count) + states * strides[own, None]).ravel())
                places.append((seen[predicted] + (states - codes[own]) * step).ravel())
            start += volume * (form.length if form.stacked else 1)
        where = np.concatenate(scores), np.concatenate(places)
        matrix = coo_array((np.ones(len(where[0])), where), (height, entries)).tocsr()
        return _Part(matrix, groups, self.weights[rows])

    def _complete(self, structure: Structure, rows: slice) -> Array:
        """(variables, rows) codes, in the model's order."""
        evidence, domain = self.evidence, structure.domain
        codes = np.full((len(domain), len(self.weights[rows])), GAP, np.intp)
        codes[list(evidence.hard + evidence.gappy)] = evidence.codes[:, rows]
        if len(lacking := np.flatnonzero((codes == GAP).any(1))):
            raise EvidenceError(
                f"pseudo-likelihood needs every variable in every row, but some rows lack "
                f"{listing(domain.subset(lacking.tolist()))}. Fit by the likelihood, which sums gaps out."
            )
        return codes


def _to_residuals(scores: Array, codes: Array, weights: Array) -> float:
    """The weighted log-probability of the codes. The scores are overwritten by its gradient."""
    with np.errstate(invalid="ignore"):
        scores -= scores.max(0)
        seen = np.arange(len(scores))[:, None, None] == codes
        own = scores.sum((0, 1), where=seen)
        np.exp(scores, out=scores)
        totals = scores.sum(0)
        scores /= totals
        np.subtract(seen, scores, out=scores)
        scores *= weights
        return float((own - np.log(totals).sum(0)) @ weights)


# --- Objectives for parameters that decide a product of tables.
#
# Only the way from the parameters to the tables is compiled. The rows' score of those tables, and its
# gradient, come from counts: so the work of compiling does not grow with the model's graph.

METHODS: dict[str, Method] = {"likelihood": Likelihood, "pseudo-likelihood": PseudoLikelihood}


class Approximation(ABC):
    """A `method=` of `fit` that maximises the likelihood with approximate inference.

    A subclass gives its name, as in `class Sampling(Approximation, name="gibbs")`. That name stands for
    an instance with the default settings.
    """

    def __init_subclass__(cls, name: str) -> None:
        super().__init_subclass__()
        _APPROXIMATIONS[name] = cls

    @abstractmethod
    def _begin(self, settings: Settings) -> tuple[Counter, Settings]:
        """The counter for one fit, and the settings of its ascent."""


_APPROXIMATIONS: dict[str, type[Approximation]] = {}


def _approximations() -> dict[str, type[Approximation]]:
    # By name and on first use: they are defined in a layer above this one.
    import_module("pgmjax.approximate")
    return _APPROXIMATIONS


def fitting_by(method: str | Approximation, settings: Settings) -> tuple[Method, Settings]:
    """What a gradient fit maximises, and the settings of its ascent."""
    if isinstance(method, str) and method in METHODS:
        return METHODS[method], settings
    if not isinstance(method, Approximation):
        names = [*METHODS, *_approximations()]
        if not isinstance(method, str) or method not in names:
            raise Error(f"method must be one of {listing(names)}, not {method!r}.{suggestion(method, names)}")
        method = _APPROXIMATIONS[method]()
    counter, settings = method._begin(settings)
    return partial(Likelihood, counter=counter), settings


@final
class TableMap:
    """A traceable `tables_of(parameters, inputs)`, which gives a product's `log_tables`, and the way back."""

    def __init__(self, structure: Structure, tables_of: Callable[[Any, Any], list[Array]]) -> None:
        self._structure = Structure(structure.domain, tuple(f._replace(is_log=True) for f in structure.forms))
        self._forward = jax.jit(tables_of)
        self._backward = jax.jit(
            lambda parameters, inputs, counts: jax.vjp(lambda p: tables_of(p, inputs), parameters)[1](counts)[
                0
            ]
        )

    def __call__(self, score: Score, parameters: Any, inputs: Any = None) -> tuple[float, Any]:
        """A score, and its gradient by the parameters."""
        with on_device():
            tables = [np.asarray(table) for table in self._forward(parameters, inputs)]
            if not all((table < np.inf).all() for table in tables):
                return np.nan, None
            value, counts = score(holding(self._structure, tables))
            gradient = self._backward(parameters, inputs, list(counts))
            return value, jax.tree.map(lambda leaf: np.asarray(leaf) if is_float(leaf) else leaf, gradient)


def log_tables(product: Product) -> list[Array]:
    """Each block's logarithms, with no derivative at a zero."""
    return [
        jnp.asarray(table if form.is_log else _safe_log(table), float) for form, table, _ in product.blocks
    ]


def by_own_tables(score: Score, structure: Structure, tables: Sequence[Array]) -> tuple[float, list[Array]]:
    """A score and its gradient, where the parameters are the tables themselves and nothing need be compiled."""
    value, counts = score(holding(structure, tables))
    return value, [
        each if form.is_log else each / np.where(table > 0, table, 1)
        for form, table, each in zip(structure.forms, tables, counts)
    ]


def holding(structure: Structure, tables: Sequence[Array]) -> Product:
    """The product of tables that are known to be valid."""
    return Product(
        structure, [Block(form, table, True) for form, table in zip(structure.forms, tables)], True
    )


def _safe_log(table: Array) -> Array:
    return log(table) if isinstance(table, np.ndarray) else Values.log(table)
