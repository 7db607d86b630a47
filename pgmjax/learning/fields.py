"""Fitting a Gaussian field: a first guess by regressions, and parameters in the data's own units."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pgmjax.core.arrays import Array, namespace
from pgmjax.core.errors import listing
from pgmjax.core.labels import stateless
from pgmjax.core.matrices import add_at
from pgmjax.core.names import Names
from pgmjax.factors.gaussian.canonical import CanonicalFactor
from pgmjax.graph.chordal import earlier_neighbours
from pgmjax.inference.continuous.joint import Triangle
from pgmjax.learning.gradient import Leaves
from pgmjax.learning.rows import Rows

# --- A Gaussian field from regressions of each variable on earlier neighbours that are all joined.
#
# It is positive definite and has no other edges than the field's. For complete rows and a chordal graph it
# is the best fit, however nearly collinear the data are; for other graphs it is a close start.

# Relative to the numbers that it was found from, a smaller residual is rounding.
_ROUNDING = 1e-13


class Guess(NamedTuple):
    """A `scipy.sparse` information matrix and a potential, or None; and why there is no best fit, if so."""

    information: Array = None
    potential: Array = None
    unbounded: str = ""


def regressed(names: Names, values: Array, sizes: Array, weights: Array, free: Array, centred: bool) -> Guess:
    """From (rows, variables) values with NaN for a gap, which were of these `sizes` before they were centred.

    `free` has the (row, column) of each entry of the matrix that may move. The potential stays unless `centred`.
    """
    from scipy.sparse import csr_array

    around: dict[Any, set[Any]] = {a: set() for a, b in free.tolist() if a == b}
    for a, b in free.tolist():
        if a != b and a in around and b in around:
            around[a].add(b)
            around[b].add(a)
    columns, shares = np.ascontiguousarray(values.T), np.sqrt(weights)
    lines, constants = list[tuple[Any, Any, float]](), np.zeros(len(names))

    def relation(family: list[Any]) -> tuple[Array, float, float] | None:
        """The first variable less its regression on the others: coefficients, constant, and spread."""
        own = columns[family]
        seen = ~np.isnan(own).any(0)
        if not seen.all() and seen.sum() <= len(family) + 1:
            return None
        own = np.vstack([own[:, seen], np.full(seen.sum(), float(centred))]) * shares[seen]
        line = np.append(1, -np.linalg.lstsq(own[1:].T, own[0])[0])
        spread = np.linalg.norm(line @ own) / np.linalg.norm(shares[seen])
        return line[:-1], line[-1], float(spread * (spread > _ROUNDING * (abs(line[:-1]) @ sizes[family])))

    def joined(nodes: list[Any]) -> list[Any]:
        kept: list[Any] = []
        for node in nodes:
            kept += [node] * around[node].issuperset(kept)
        return kept

    for node, earlier in earlier_neighbours(around).items():
        family: list[Any] = [node, *earlier]
        if found := relation(family):
            strengths = dict(zip(family, abs(found[0])))
            tied = [n for n in family if strengths[n] > 1e-7]
            if not found[2] and joined(tied) == tied:
                return Guess(unbounded=_why(Names([names[n] for n in tied])))
            # Where the neighbours are not all joined, the closest are kept.
            earlier.sort(key=strengths.__getitem__, reverse=True)
        if len(clique := joined([node, *earlier])) < len(family):
            family, found = clique, relation(clique)
            if found and not found[2]:
                return Guess(unbounded=_why(Names([names[n] for n in clique])))
        if found and found[2]:
            lines += [(node, n, weight / found[2]) for n, weight in zip(family, found[0])]
            constants[family[0]] = found[1] / found[2]
    if len({line[0] for line in lines}) < len(names):
        return Guess()
    rows, places, entries = zip(*lines)
    root = csr_array((entries, (rows, places)), (len(names),) * 2)
    return Guess((root.T @ root).tocsr(), -(root.T @ constants))


def _why(tied: Names) -> str:
    what = f"an exact linear function of {listing(tied[1:])}" if tied[1:] else "constant"
    return (
        f"in these rows, variable {tied[0]!r} is {what}, so its variance would be 0 and the likelihood has "
        "no maximum. Leave that variable out, give more rows, or set l2=."
    )


# --- A Gaussian field's parameters for variables in the data's own units, in which a gradient is well scaled.
#
# With x = centre + scale * z, the information is J[i, j] scale[i] scale[j], and the potential is
# scale * (h - J centre). Centring moves every potential, so there is none if any is frozen.
# The first guess comes from regressions. Where entries are frozen or too few rows are complete, it keeps
# the field's partial correlations, and takes only its means and scales from the data.


def of_matrix(leaves: Leaves, triangle: Triangle, rows: Rows) -> Leaves:
    """For the leaves of a field that is one matrix: the entries of its triangle, and its potential."""
    centres, scales = rows.units(triangle.variables.names, centred := not leaves.frozen[1].any())
    pattern, units = triangle.pattern, scales[triangle.rows] * scales[triangle.columns]

    def pull(entries: Array) -> Array:
        terms = triangle.mirrored(entries) * centres[pattern.columns]
        return add_at(namespace(entries).zeros(len(centres)), pattern.rows, terms)

    def make(arrays: list[Array]) -> object:
        entries = arrays[0] / units
        return leaves.make([entries, arrays[1] / scales + pull(entries)])

    entries, potential = leaves.arrays
    arrays, roots = [entries * units, scales * (potential - pull(entries))], _roots(entries[: triangle.size])
    guess = [entries / (roots[triangle.rows] * roots[triangle.columns]), np.zeros(triangle.size)]
    free = np.stack([triangle.rows, triangle.columns], 1)[~np.broadcast_to(leaves.frozen[0], entries.shape)]
    found = _regressed(triangle.variables.names, rows, centres, scales, free, centred)
    if found.information is not None and len(free) == len(entries):
        guess = [found.information[triangle.rows, triangle.columns], found.potential]
    return leaves._replace(arrays=arrays, make=make, guess=guess, any_units=True, unbounded=found.unbounded)


def of_factors(leaves: Leaves, factors: Sequence[CanonicalFactor], names: Names, rows: Rows) -> Leaves:
    """For three leaves a factor. Its constant cancels, and a zero between two variables is structural."""
    centres, scales = rows.units(names, centred := not any(mask.any() for mask in leaves.frozen[1::3]))
    domain, diagonal = stateless(names), np.zeros(len(names))
    places = [list(domain.numbered(factor.scope)) for factor in factors]
    for factor, at in zip(factors, places):
        diagonal[at] += np.diagonal(factor.information)
    units, roots = [(centres[at], scales[at]) for at in places], _roots(diagonal)
    arrays, frozen, guess = [], [], []
    for factor, at, held, still in zip(factors, places, leaves.frozen[::3], leaves.frozen[1::3]):
        matrix, centre, scale = np.asarray(factor.information), centres[at], scales[at]
        arrays += [
            matrix * np.outer(scale, scale),
            scale * (factor.potential - matrix @ centre),
            factor.log_scale,
        ]
        frozen += [held | held.T | ((matrix == 0) & ~np.eye(len(at), dtype=bool)), still, np.True_]
        guess += [matrix / np.outer(roots[at], roots[at]), np.zeros(len(at)), factor.log_scale]

    free = [np.array(at, int)[np.argwhere(~held)] for at, held in zip(places, frozen[::3])]
    regression = _regressed(names, rows, centres, scales, pairs := np.concatenate(free), centred)
    if regression.information is not None and not any(held.any() for held in leaves.frozen[::3]):
        # The factors that hold an entry share it equally.
        holders = Counter(map(tuple, pairs.tolist()))
        for number, at in enumerate(places):
            shares = np.array([[1 / holders.get((a, b), np.inf) for b in at] for a in at])
            guess[3 * number] = (
                regression.information[np.ix_(at, at)].toarray() * shares * ~frozen[3 * number]
            )
            guess[3 * number + 1] = regression.potential[at] * shares.diagonal()

    def make(arrays: list[Array]) -> object:
        found = []
        for (centre, scale), matrix, vector, constant in zip(units, arrays[::3], arrays[1::3], arrays[2::3]):
            matrix = (matrix + matrix.T) / (2 * np.outer(scale, scale))
            found += [matrix, vector / scale + matrix @ centre, constant]
        return leaves.make(found)

    return Leaves(arrays, leaves.kinds, frozen, make, guess, any_units=True, unbounded=regression.unbounded)


def _regressed(names: Names, rows: Rows, centres: Array, scales: Array, free: Array, centred: bool) -> Guess:
    values = np.full((len(rows.weights), len(names)), np.nan)
    values[:, list(stateless(names).numbered(rows.cases.continuous))] = rows.cases.values
    return regressed(
        names, (values - centres) / scales, 1 + abs(centres) / scales, rows.weights, free, centred
    )


def _roots(diagonal: Array) -> Array:
    # A diagonal that is not positive is no valid start, and is refused once the fit begins.
    return np.sqrt(np.where(diagonal > 0, diagonal, 1))
