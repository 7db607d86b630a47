"""The verbs that pick states: the most probable ones, and random ones."""

from collections.abc import Iterator
from graphlib import TopologicalSorter
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np

from pgmjax.contraction.decoding import pick, running_sums
from pgmjax.contraction.memory import check_result_fits
from pgmjax.contraction.network import Indices, Task, strides
from pgmjax.core.arrays import Array, constant, is_traced
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError
from pgmjax.core.labels import GAP
from pgmjax.core.names import Name
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.probabilities import TOTAL
from pgmjax.inference.product import Product
from pgmjax.inference.question import Question


class MostProbable(NamedTuple):
    """The best joint state as `cases`, and ln P(that state | given)."""

    cases: Cases
    log_prob: Array

    @property
    def assignment(self) -> dict[Name, Any]:
        """Each variable's label; for many cases, an array of them, with None in an impossible row."""
        if is_traced(self.cases):
            raise EvidenceError(
                "labels cannot be traced: use .cases.codes here, or .assignment on the result"
            )
        assert self.cases.states is not None
        codes = np.moveaxis(np.asarray(self.cases.codes), -1, 0)
        return {
            name: np.fromiter((*labels, None), object)[column]
            for (name, labels), column in zip(self.cases.states.items(), codes)
        }


def most_probable(product: Product, evidence: Evidence, variables: Indices) -> MostProbable:
    """The best joint state of some variables, once the others are summed out."""
    question = Question(product, evidence, variables)
    unknown, xp = question.shape.unknown, question.xp
    best, states = question.ask(Task("max", unknown))
    impossible = question.impossible(best)
    whole = Question(product, evidence, (), question.traced).ask(TOTAL).log_total
    if question.traced:
        # The choice has no derivative. The probability of what was chosen has, and is found again to get it.
        codes = xp.concatenate([states, evidence.codes])
        chosen = evidence._replace(hard=unknown + evidence.hard, codes=codes)
        best = Question(product, chosen, ()).ask(TOTAL).log_total
    log_prob = best - xp.where(whole == -np.inf, 0, whole)
    if not question.traced:
        log_prob = np.minimum(log_prob, 0)
    columns = question.known(variables) | dict(zip(unknown, states))
    return MostProbable(_cases(question, variables, columns, (), impossible), question.per_row(log_prob))


def sample(product: Product, evidence: Evidence, draws: int, seed: Any) -> Cases:
    """Exact draws: what bears on the evidence from its contraction, then the barren rest from parents to children."""
    structure, variables = product.structure, tuple(range(len(product.domain)))
    needed = structure.needed(evidence.variables)
    relevant = tuple(sorted(set().union(*[structure.scopes[tensor] for tensor in needed])))
    question = Question(product, evidence, relevant, is_traced(seed))
    noise = noise_for(seed, len(variables), draws, question.rows, question.dtype)
    log_total, states = question.ask(Task("sample", question.shape.unknown), noise)
    impossible = question.impossible(log_total)
    columns = question.known(relevant) | dict(zip(question.shape.unknown, states))
    for variable, sums in _barren(question, set(relevant)):
        parents = structure.scopes[structure.owners[variable]][:-1]
        row = np.zeros((1, 1), np.int32)
        for parent, step in strides(parents, product.domain.sizes).items():
            row = row + question.xp.atleast_2d(columns[parent]) * step
        columns[variable] = pick(sums.take(row, axis=1), noise[variable])
    return _cases(question, variables, columns, (int(draws),), impossible)


def _barren(question: Question, relevant: set[int]) -> Iterator[tuple[int, Array]]:
    """The other variables, parents first, each with its CPD's running sums as (states, parents' states)."""
    structure, tables, xp = question.product.structure, question.tables, question.xp
    parents = {
        v: structure.scopes[tensor][:-1] for v, tensor in structure.owners.items() if v not in relevant
    }
    for variable in TopologicalSorter(parents).static_order():
        if variable in parents:
            table = structure.tables[structure.owners[variable]]
            entries = constant(xp.asarray(tables.entries[tables.bounds[table] : tables.bounds[table + 1]]))
            weights = xp.exp(entries) if tables.is_log[table] else entries
            yield variable, running_sums(weights.reshape(-1, structure.domain.sizes[variable]).T)


def noise_for(seed: Any, variables: int, draws: int, rows: int, traced_dtype: Any) -> Array:
    """Uniform on (0, 1], all drawn first, so that neither tiles nor the executor change what a seed gives."""
    if isinstance(draws, bool) or not isinstance(draws, Integral) or draws < 0:
        raise EvidenceError(f"n must be a whole number of draws, not {draws!r}")
    check_result_fits(2 * variables * draws * rows)
    shape = (variables, int(draws), rows)
    is_integer = isinstance(seed, Integral) or (
        np.shape(seed) == () and jax.numpy.issubdtype(_dtype(seed), np.integer)
    )
    if is_integer and not is_traced(seed) and seed < 0:
        raise EvidenceError(f"seed must not be negative, but is {seed}")
    if is_integer and traced_dtype is None:
        noise = np.random.default_rng(int(seed)).random(shape)
        return np.subtract(1, noise, out=noise)
    try:
        if traced_dtype is not None:
            bits = jax.random.bits(jax.random.key(seed) if is_integer else seed, shape, np.uint32)
            return (bits.astype(traced_dtype) + 1) / 2.0**32
        with jax.ensure_compile_time_eval():
            return (np.asarray(jax.random.bits(seed, shape, np.uint32)) + 1.0) / 2**32
    except (TypeError, ValueError) as error:
        raise EvidenceError(f"seed must be an int or one JAX key, not {seed!r}") from error


def _dtype(seed: Any) -> Any:
    return getattr(seed, "dtype", np.dtype(float))


def _cases(
    question: Question,
    variables: Indices,
    columns: dict[int, Array],
    draws: tuple[int, ...],
    impossible: Array | None,
) -> Cases:
    """Columns that are (rows,) or (draws, rows) as cases, with nothing but gaps in an impossible row."""
    xp, evidence, shape = question.xp, question.evidence, (*draws, question.rows)
    stacked = [xp.broadcast_to(columns[variable], shape) for variable in variables]
    codes = xp.stack(stacked, dtype=np.int32) if variables else xp.zeros((0, *shape), np.int32)
    if impossible is not None:
        codes = xp.where(xp.broadcast_to(impossible, codes.shape), GAP, codes)
    codes = codes.T.reshape(*evidence.shape, *draws, len(variables))
    # Under a trace, a gap in a complete column makes whatever is asked of these cases NaN.
    complete = (question.traced or impossible is None,) * len(variables)
    return Cases.of(question.product.domain.subset(variables), codes, complete, evidence.index)
