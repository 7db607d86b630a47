"""Sparse quadratic forms: where their numbers stand, the numbers, and exact residuals."""

from math import prod
from typing import Any, NamedTuple, final

import numpy as np

from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, constant, namespace, traced_dtype, unshared
from pgmjax.core.caching import lazy
from pgmjax.core.matrices import add_at

# --- Sparse products in twice the precision, for residuals: the small differences of numbers such as Unix times.


def less_products(start: Array, rows: Array, left: Array, right: Array) -> Array:
    """`start` less each `left * right` at its place in `rows`, as if rounded once. Derivatives are the plain ones."""
    xp, info = namespace(start, left, right), np.finfo(traced_dtype(start, left, right) or left.dtype)
    start, left, right = (xp.asarray(unshared(each), info.dtype) for each in (start, left, right))

    def by_row(terms: Array) -> Array:
        return add_at(xp.zeros((len(start), *terms.shape[1:]), terms.dtype), rows, terms)

    plain, a, b, own = start - by_row(left * right), constant(left), constant(right), constant(start)
    # Halves of the digits multiply exactly, and multiples of one `unit` add exactly (Rump's extraction).
    unit = xp.maximum(_leading(abs(own) + by_row(abs(a * b)), 1) * (2 * info.eps), info.tiny)
    a_high, b_high = (_leading(each, (info.nmant + 1) // 2) for each in (a, b))
    terms = [one * other for one in (a_high, a - a_high) for other in (b_high, b - b_high)]
    coarse = [xp.round(term / unit[rows]) * unit[rows] for term in terms]
    own_coarse = xp.round(own / unit) * unit
    fine = sum(term - part for term, part in zip(terms, coarse))
    return (
        (own_coarse - by_row(sum(coarse))) + ((own - own_coarse) - by_row(fine)) + (plain - constant(plain))
    )


def _leading(numbers: Array, bits: int) -> Array:
    """The numbers with all but their first bits cleared."""
    whole = np.dtype(f"i{numbers.dtype.itemsize}")
    mask = whole.type(-1 << (np.finfo(numbers.dtype).nmant + 1 - bits))
    return (numbers.view(whole) & mask).view(numbers.dtype)


# --- Sparse quadratic forms: where their numbers stand, and the numbers.


@final
class Pattern:
    """The places of a sparse matrix's entries, in order of row, over `size` variables.

    With a `height` it is the A of exp(-|Ax - b|²/2), a square-root form, which has that many rows.
    Without, it is the J of exp(h'x - x'Jx/2), with both triangles listed. Repeated places add.
    If some entries are one traced number, `ties` has for each entry the first of its copies.
    """

    def __init__(
        self, size: int, rows: Any, columns: Any, height: int | None = None, ties: Array = None
    ) -> None:
        self.size, self.height, self.ties = size, height, ties
        self.rows, self.columns = np.asarray(rows, np.intp), np.asarray(columns, np.intp)
        self._key = size, height, self.rows.tobytes(), self.columns.tobytes(), ties is None or ties.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @lazy
    def pairs(self) -> tuple[Array, Array]:
        """Every two entries in one row of A, each pair of which makes an entry of J = A'A."""
        counts = np.bincount(self.rows)
        partners = counts[self.rows]
        check_result_fits(
            8 * int(partners.sum()), "the pairs of variables that share a factor", "Use smaller factors."
        )
        left = np.arange(len(self.rows)).repeat(partners)
        first = (counts.cumsum() - counts)[self.rows] - (partners.cumsum() - partners)
        return left, first[left] + np.arange(len(left))

    @lazy
    def edges(self) -> tuple[Array, Array]:
        """The row and column of each entry of J."""
        if self.height is None:
            return self.rows, self.columns
        return self.columns[self.pairs[0]], self.columns[self.pairs[1]]

    def adjacency(self, free: Array) -> list[set[int]]:
        """The graph of J on the variables that a mask marks as free."""
        adjacency: list[set[int]] = [set() for _ in range(self.size)]
        i, j = self.edges
        kept = free[i] & free[j] & (i != j)
        for a, b in zip(i[kept].tolist(), j[kept].tolist()):
            adjacency[a].add(b)
        return adjacency


class Lines(NamedTuple):
    """A square-root form's entries and vector, before each row is divided by its standard deviation."""

    entries: Array
    vector: Array
    stds: Array

    def form(self, pattern: Pattern) -> "Quadratic":
        """The form, which keeps these numbers, since the division rounds them."""
        # Derivatives by the copies of a number can be huge and cancel, so they are summed in these digits.
        entries = self.entries if pattern.ties is None else self.entries[unshared(pattern.ties)]
        scaled = entries / self.stds[unshared(pattern.rows)], self.vector / self.stds
        return Quadratic(pattern, *scaled, self)


class Quadratic(NamedTuple):
    """A pattern with its `entries` and its `vector`, b or h. Further axes run over several such forms."""

    pattern: Pattern
    entries: Array
    vector: Array
    lines: Lines | None = None

    def information(self) -> Array:
        """The entries of J, at the pattern's `edges`."""
        if self.pattern.height is None:
            return self.entries
        left, right = self.pattern.pairs
        return self.entries[left] * self.entries[right]

    def diagonal(self) -> Array:
        """The diagonal of J."""
        pattern, entries = self.pattern, self.entries
        zeros = namespace(entries).zeros((pattern.size, *entries.shape[1:]), entries.dtype)
        if pattern.height is not None:
            return add_at(zeros, pattern.columns, entries * entries)
        on = np.flatnonzero(pattern.rows == pattern.columns)
        return add_at(zeros, pattern.rows[on], entries[on])

    def exponent(self, x: Array) -> Array:
        """The logarithm of the form at x, which is (variables, forms, columns)."""
        residual = self.residual(x)
        if self.pattern.height is None:
            return (x * (residual + self.vector[..., None])).sum(0) / 2
        return (residual * residual).sum(0) / -2

    def slope(self, x: Array) -> Array:
        """The gradient of the exponent."""
        residual = self.residual(x)
        return residual if self.pattern.height is None else self.transposed_times(residual)

    def times(self, x: Array) -> Array:
        """Ax, or Jx."""
        return _times(self.pattern.rows, self.pattern.columns, self.entries, x, len(self.vector))

    def transposed_times(self, residual: Array) -> Array:
        """A' times some residuals."""
        return _times(self.pattern.columns, self.pattern.rows, self.entries, residual, self.pattern.size)

    def residual(self, x: Array) -> Array:
        """b - Ax, or h - Jx."""
        residual = self._replace(entries=-self.entries).times(x)
        residual += self.vector[..., None]
        return residual

    def exact_residual(self, x: Array, needed: Array) -> Array:
        """b - Ax from the `lines`: in twice the precision, if a traced flag says that it is `needed`."""
        assert self.lines is not None
        (entries, vector, stds), pattern = self.lines, self.pattern
        plain = Quadratic(pattern, entries, vector).residual(x)

        def exactly() -> Array:
            own, left, right = map(constant, (vector[..., None], entries[..., None], x))
            return less_products(own, pattern.rows, left, right[pattern.columns])

        return (unless_any(needed, constant(plain), exactly) + (plain - constant(plain))) / stds[..., None]


def _times(rows: Array, columns: Array, entries: Array, x: Array, height: int) -> Array:
    """A sparse matrix, or one for each form, times x."""
    xp = namespace(entries, x)
    if xp is np and x.dtype != object and entries.shape[1] == 1 and (width := prod(x.shape[1:])) >= 64:
        from scipy.sparse import csr_array

        order, ends = np.argsort(rows, kind="stable"), np.bincount(rows + 1, minlength=height + 1).cumsum()
        matrix = csr_array((entries[order, 0], columns[order], ends), (height, len(x)))
        return (matrix @ x.reshape(len(x), width)).reshape(height, *x.shape[1:])
    terms = entries[..., None] * x[columns]
    return add_at(xp.zeros((height, *terms.shape[1:]), terms.dtype), rows, terms)
