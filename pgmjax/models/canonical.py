"""The canonical parameterisation of a positive distribution, factor by factor.

A term is linear in ln P, so it is the sum of the factors' own terms, and zero on a set that no factor holds.
"""

from collections.abc import Iterator
from itertools import combinations
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmjax.contraction.network import Indices
from pgmjax.core.arrays import Array, is_traced, namespace
from pgmjax.core.errors import ModelError, listing
from pgmjax.factors.factor import Factor, Table
from pgmjax.factors.limits import check_tables_fit
from pgmjax.models.context import positions_in

if TYPE_CHECKING:
    from pgmjax.models.model import Model

# A factor's Python objects take about as much memory as this many entries.
_OBJECTS = 256


def canonical_terms(model: "Model", reference: Any, normalize: bool) -> list[Factor]:
    """A log-potential for each subset of a factor's scope, smallest first, starting with the constant."""
    domain, factors = model.states, tables_of(model)
    chosen = positions_in(domain, {} if reference is None else reference, "reference")
    for factor in factors:
        if not is_traced(factor) and (zero := first_zero(factor)):
            raise ModelError(f"{zero}, but only a positive distribution has a canonical parameterisation")
    shapes = [[size for size in factor.sizes if size > 1] for factor in factors]
    check_tables_fit(
        "the canonical terms, one for each subset of a factor's variables,",
        sum(prod([size + 1 for size in shape]) + _OBJECTS * 2 ** len(shape) for shape in shapes),
        max([factor.scope for factor in factors], key=len, default=()),
        "Split that factor into smaller ones.",
    )
    terms: dict[Indices, Array] = {(): -model.log_partition() if normalize else 0.0}
    for factor in factors:
        numbers = domain.numbered(factor.scope)
        ordered = sorted(numbers)
        table = factor.log_values.transpose([numbers.index(v) for v in ordered])
        for subset, term in _own_terms(table, [chosen.get(v, 0) for v in ordered]):
            key = tuple([ordered[axis] for axis in subset])
            terms[key] = terms.get(key, 0) + term
    return [
        Factor(domain.subset(key).names, log_values=terms[key], states=domain)
        for key in sorted(terms, key=lambda key: (len(key), key))
    ]


def tables_of(model: "Model") -> list[Table]:
    """A model's factors, with the compact ones expanded."""
    return [factor if isinstance(factor, Table) else factor.to_factor() for factor in model.factors]


def first_zero(factor: Table) -> str | None:
    """Where a concrete factor is zero, for a message, or None if it is positive."""
    for at in np.argwhere(factor.log_values == -np.inf)[:1]:
        state = [f"{name}={labels[i]}" for (name, labels), i in zip(factor.states.items(), at)]
        return f"{factor.title()} is zero at ({listing(state)})"
    return None


def _own_terms(table: Array, reference: list[int]) -> Iterator[tuple[Indices, Array]]:
    """The term of one table of logarithms for each subset of the axes that have a choice of state."""
    xp = namespace(table)
    # A traced zero cannot be refused.
    table = table * xp.where((table > -np.inf).all(), 1, np.nan)
    away = [index != at for index, at in zip(np.indices(table.shape, sparse=True), reference)]
    # Differences along each axis in turn make the alternating sums for all subsets at once.
    for axis, at in enumerate(reference):
        table = table - away[axis] * table.take(np.array([at]), axis)
    axes = [axis for axis, size in enumerate(table.shape) if size > 1]
    for count in range(len(axes) + 1):
        for subset in combinations(axes, count):
            part = table[tuple([slice(None) if axis in subset else at for axis, at in enumerate(reference)])]
            for axis in subset:
                part = xp.where(away[axis].reshape([-1 if each == axis else 1 for each in subset]), part, 0)
            yield subset, part
