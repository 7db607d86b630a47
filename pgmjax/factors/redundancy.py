"""Which features are a constant plus a combination of earlier ones, found without listing joint states.

A function of discrete variables is, in one way only, a constant plus multiples of products of
indicators of states other than the first. So features are redundant exactly when their
coefficients there, less the constant, are linearly dependent.
"""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pgmjax.factors.feature_matrix import FeatureMatrix, Sparse

# The (variable, state) pairs of a product of indicators.
Monomial: TypeAlias = tuple[tuple[int, int], ...]

# A coefficient this much smaller than the numbers that were added to make it is only their rounding.
_ROUNDING = 1e-12


class _Vector(NamedTuple):
    """Coefficients that are 1 at `pivot` and 0 at earlier pivots, and how the kept features make them."""

    pivot: Monomial
    coefficients: dict[Monomial, float]
    recipe: dict[int, float]
    # How large the numbers were that went into it.
    magnitude: float


def independent_features(features: FeatureMatrix) -> tuple[list[int], Sparse]:
    """The earliest features that span them all, and the map from all weights to theirs."""
    kept: list[int] = []
    basis: list[_Vector] = []
    pivots: dict[Monomial, int] = {}
    moves: list[tuple[int, int, float]] = []
    for feature, (rest, magnitude) in enumerate(_coefficients(features)):
        recipe: dict[int, float] = defaultdict(float)
        waiting = sorted(pivots[term] for term in rest if term in pivots)
        while waiting:
            vector = basis[heappop(waiting)]
            amount = rest[vector.pivot]
            if abs(amount) <= _ROUNDING * magnitude:
                continue
            for term in vector.coefficients:
                if term not in rest and term in pivots:
                    heappush(waiting, pivots[term])
            _add(rest, vector.coefficients, -amount)
            _add(recipe, vector.recipe, amount)
            magnitude = max(magnitude, abs(amount) * vector.magnitude)
        rest = {term: value for term, value in rest.items() if abs(value) > _ROUNDING * magnitude}
        if not rest:
            moves += [(row, feature, amount) for row, amount in recipe.items()]
            continue
        # Of equal pivots, the one on most variables is in fewest other features.
        pivot = max(rest, key=lambda term: (abs(rest[term]), len(term)))
        scale = rest[pivot]
        made = {row: -amount / scale for row, amount in recipe.items() if amount} | {len(kept): 1 / scale}
        pivots[pivot] = len(basis)
        basis.append(_Vector(pivot, {t: v / scale for t, v in rest.items()}, made, magnitude / abs(scale)))
        moves.append((len(kept), feature, 1.0))
        kept.append(feature)
    rows, columns, values = np.array(moves).reshape(-1, 3).T
    return kept, Sparse(rows.astype(int), columns.astype(int), values, len(kept))


def _add(total: dict[Any, float], more: dict[Any, float], times: float) -> None:
    for key, value in more.items():
        total[key] = total.get(key, 0.0) + times * value


def _coefficients(features: FeatureMatrix) -> Iterator[tuple[dict[Monomial, float], float]]:
    """Each feature's coefficients, and the size of its greatest value."""
    found: list[dict[Monomial, float]] = [defaultdict(float) for _ in features.features]
    rows, columns, values, _ = features.matrix
    magnitudes, start = np.zeros(len(found)), 0
    np.maximum.at(magnitudes, columns, abs(values))
    for shape, scopes in features.scopes.items():
        inside = (rows >= start) & (rows < start + len(scopes) * prod(shape))
        entries = np.stack(np.unravel_index(rows[inside] - start, (len(scopes), *shape)), 1).tolist()
        for (table, *states), column, value in zip(entries, columns[inside], values[inside].tolist()):
            for parts in product(*map(_indicator, scopes[table].tolist(), states, shape)):
                if term := tuple(sorted(pair for pair, _ in parts if pair)):
                    found[column][term] += value * prod(sign for _, sign in parts)
        start += len(scopes) * prod(shape)
    return zip(found, magnitudes.tolist())


def _indicator(variable: int, state: int, size: int) -> list[tuple[tuple[int, int] | None, int]]:
    """A state's indicator as a signed sum. That of the first state is 1 less all the others."""
    if state:
        return [((variable, state), 1)]
    return [(None, 1), *[((variable, other), -1) for other in range(1, size)]]
