"""What a search for a graph asks of the data: scores of families, and tests of independence."""

from collections.abc import Container, Sequence
from math import inf, log, prod
from typing import NamedTuple, final

import numpy as np
from scipy.special import chdtrc, erfc, gammaln

from pgmjax.contraction.crosstabs import Crosstabs
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array
from pgmjax.core.caching import Cache, lazy
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, listing
from pgmjax.core.names import Name, Names
from pgmjax.factors.cpd import Sample
from pgmjax.factors.gaussian.regression import least_squares, roots_by_state
from pgmjax.graph.search.constraints import NodeSet, Parents, nodes_in

# --- Complete rows, and the sufficient statistics of any set of their columns.

# How many numbers the statistics that are kept may hold.
_KEPT = 2**22


@final
class CompleteRows:
    """Weighted cases with no gaps. As nodes, the discrete columns come first, and then the continuous ones.

    Rows are `imputed` if each is one of several guesses at a row with gaps, and has a share of its weight.
    """

    def __init__(self, cases: Cases, weights: Array, imputed: bool = False) -> None:
        assert cases.states is not None
        self.sizes, self.weights, self.imputed = cases.states.sizes, weights, imputed
        self.codes = np.ascontiguousarray(cases.codes.T, np.min_scalar_type(max(self.sizes, default=1)))
        self.discrete, self.count = len(self.sizes), len(self.sizes) + len(cases.continuous)
        self.total = float(weights.sum())
        values = np.zeros((len(weights), 0)) if cases.values is None else np.asarray(cases.values, float)
        self.values, self.means = values, weights @ values / self.total
        values = values - self.means
        stds = np.sqrt(weights @ values**2 / self.total)
        self.stds = stds + (stds == 0)
        # (rows, 1 + continuous): a column of ones, and then the others with mean 0 and variance 1.
        self.design = np.column_stack([np.ones(len(weights)), values / self.stds])
        self._kept = Cache(_KEPT)

    @lazy
    def crosstabs(self) -> Crosstabs:
        """What counts the discrete columns."""
        return Crosstabs(self.codes, self.sizes, self.weights)

    def split(self, nodes: NodeSet) -> tuple[NodeSet, list[int]]:
        """The discrete ones of some nodes, and the place of each continuous one in `design`."""
        return nodes & (1 << self.discrete) - 1, [1 + at for at in nodes_in(nodes >> self.discrete)]

    def shape(self, nodes: NodeSet) -> list[int]:
        """How many states each of some discrete nodes has."""
        return [self.sizes[node] for node in nodes_in(nodes)]

    def cells(self, nodes: NodeSet, sparse: bool = False) -> tuple[Array, int]:
        """Each row's joint state of some discrete nodes, and how many there are. If `sparse`, some may be left out."""
        is_small = prod(self.shape(nodes)) < 2**31
        cells: Array = np.zeros(len(self.weights), np.int32 if is_small else np.int64)
        count = 1
        for node in nodes_in(nodes):
            cells *= self.sizes[node]
            cells += self.codes[node]
            count *= self.sizes[node]
            if sparse and count > len(cells):
                seen, cells = np.unique(cells, return_inverse=True)
                count = len(seen)
        return cells, count

    def counts(self, nodes: NodeSet, beside: int | None = None) -> Array:
        """An axis for each of some discrete nodes, and a last one for the states of `crosstabs`.

        They are summed from the counts with one more node `beside` them, if that is given.
        """
        if beside is not None:
            return self.counts(nodes | 1 << beside).sum((nodes & (1 << beside) - 1).bit_count())
        shape = *self.shape(nodes), len(self.crosstabs.owners)
        return self._kept.get(nodes, lambda: self.crosstabs(*self.cells(nodes)).reshape(shape), prod(shape))

    def moments(self, nodes: NodeSet) -> Array:
        """(cells, columns, columns): the weighted products of `design` in each cell that has rows."""

        def products() -> Array:
            cells, _ = self.cells(nodes, sparse=True)
            order = np.argsort(cells, kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(cells[order])) + 1)
            check_result_fits(len(groups) * self.design.shape[1] ** 2)
            roots = (self.design[rows] * np.sqrt(self.weights[rows, None]) for rows in groups)
            return np.stack([root.T @ root for root in roots])

        cells = min(prod(self.shape(nodes)), len(self.weights))
        return self._kept.get(("moments", nodes), products, cells * self.design.shape[1] ** 2)

    def members(self, nodes: NodeSet, by_state: bool) -> Array:
        """How many rows, of any weight, are in each cell of `moments`, or of `moments_by_state`."""

        def counted() -> Array:
            cells, count = self.cells(nodes, sparse=True)
            if by_state:
                return self.crosstabs(cells, count, np.ones((len(cells), 1)))[:, 0]
            return (members := np.bincount(cells))[members > 0, None]

        cells = min(prod(self.shape(nodes)), len(self.weights))
        return self._kept.get(("members", nodes, by_state), counted, cells * (1 + by_state * sum(self.sizes)))

    def moments_by_state(self, nodes: NodeSet, columns: Sequence[int]) -> Array:
        """(cells, states, columns, columns): the same for some columns, and by each state of `crosstabs` too."""
        first, second = np.triu_indices(len(columns))
        own = self.design[:, columns]
        sums = self.crosstabs(
            *self.cells(nodes, sparse=True), own[:, first] * own[:, second] * self.weights[:, None]
        )
        found = np.empty((len(sums), sums.shape[2], len(columns), len(columns)))
        found[..., first, second] = found[..., second, first] = sums.swapaxes(1, 2)
        # A first state's sums are differences, which leave rounding where it has no rows.
        return found * (found[..., :1, :1] > 1e-12 * sums[:, 0].max(1)[:, None, None, None])


# --- Decomposable scores: BIC, AIC, BDeu and BGe, of one family and of all those that differ from it by one parent.
#
# A discrete child has a table on discrete parents. A continuous one has a regression on its continuous parents for
# each joint state of its discrete ones.

# A search makes no table that has more entries than this, and than there are rows.
_LARGEST_TABLE = 4096
# A residual variance below this share of the mean square has lost digits, and is found again by QR.
_DOUBTED = 1e-9
# BGe's prior in standard units: the rows that its mean is worth, its degrees of freedom beyond the number of
# variables, and the diagonal of its scale matrix, which then expects a variance of 1.
_MEAN_ROWS, _FREEDOM, _SCALE = 1.0, 2.0, 0.5


class Criterion(NamedTuple):
    """The greatest log-likelihood less a `penalty` for each parameter; or, given `prior_rows`, the marginal one."""

    penalty: float = 0.0
    prior_rows: float | None = None


@final
class FamilyScores:
    """The scores of families on some rows. Calling it gives what a search asks for."""

    def __init__(self, rows: CompleteRows, criterion: Criterion) -> None:
        self.rows, (self.penalty, self.prior_rows) = rows, criterion
        self.largest = max(_LARGEST_TABLE, rows.total)
        self._sizes = np.array(rows.sizes, float)
        self._toggled: dict[NodeSet, tuple[float, Array]] = {}
        self._redone: dict[tuple[int, NodeSet], float] = {}

    def of_graph(self, dag: Parents) -> float:
        """The sum over all families."""
        return float(sum(self.of_family(child, parents) for child, parents in enumerate(dag)))

    def of_family(self, child: int, parents: NodeSet) -> float:
        """The score of one family, which is -inf if a regression in it leaves no variance."""
        if child < self.rows.discrete:
            return self._of_set(parents | 1 << child) - self._of_set(parents)
        discrete, inputs = self.rows.split(parents)
        columns = [0, *inputs, *self.rows.split(1 << child)[1]]
        moments = self.rows.moments(discrete)[:, None, columns][..., columns]
        (fit,) = self._regressions(moments, child, discrete)
        fit = self._careful(child, parents) if np.isnan(fit) else fit
        return float(fit - self.penalty * prod(self.rows.shape(discrete)) * len(columns))

    def __call__(self, child: int, parents: NodeSet) -> tuple[float, list[float]]:
        score, gains = self.gains(child, parents)
        # Rounded, so that equivalent graphs tie exactly, in whatever order the sums were taken.
        return score, gains.round(6).tolist()

    def gains(self, child: int, parents: NodeSet) -> tuple[float, Array]:
        """A family's score, and what that gains as each node joins the parents or leaves them."""
        gains = np.full(self.rows.count, -inf)
        if child >= self.rows.discrete:
            if (score := self.of_family(child, parents)) > -inf:
                gains = self._continuous_neighbours(child, parents) - score
        else:
            (joint, joints), (margin, margins) = (
                self._around(parents | 1 << child),
                self._around(parents, child),
            )
            score = joint - margin
            gains[: self.rows.discrete] = joints - margins - score
        size = prod(self.rows.shape(discrete := self.rows.split(parents | 1 << child)[0]))
        if size * max(self.rows.sizes, default=0) > self.largest:
            gains[
                [
                    at
                    for at in np.flatnonzero(size * self._sizes > self.largest).tolist()
                    if not discrete >> at & 1
                ]
            ] = -inf
        gains[child] = -inf
        return score, gains

    # --- Tables. A family's score is that of its set of variables less that of its parents' set.

    def _terms(self, counts: Array, size: Array) -> Array:
        """What each cell of a table with `size` entries adds."""
        if self.prior_rows is None:
            return counts * np.log(counts + (counts == 0))
        return gammaln(counts + self.prior_rows / size) - gammaln(self.prior_rows / size)

    def _of_set(self, nodes: NodeSet) -> float:
        size = prod(map(float, self.rows.shape(nodes)))
        counts = np.bincount(self.rows.cells(nodes, sparse=True)[0], self.rows.weights)
        return float(self._terms(counts, size).sum() - self.penalty * size)

    def _around(self, nodes: NodeSet, child: int | None = None) -> tuple[float, Array]:
        """The score of a set, and of that set with each node put in or taken out."""
        if nodes not in self._toggled:
            counts, owners = self.rows.counts(nodes, child), self.rows.crosstabs.owners
            size = counts.size // len(owners)
            sizes = size * self._sizes
            terms = self._terms(counts.reshape(size, -1), None if self.prior_rows is None else sizes[owners])
            found = np.bincount(owners, terms.sum(0)) - self.penalty * sizes
            own = counts[..., owners == 0].sum(-1)
            for axis, node in enumerate(nodes_in(nodes)):
                fewer = size // own.shape[axis]
                found[node] = self._terms(own.sum(axis), fewer).sum() - self.penalty * fewer
            self._toggled[nodes] = float(self._terms(own, size).sum() - self.penalty * size), found
        return self._toggled[nodes]

    # --- Regressions.

    def _continuous_neighbours(self, child: int, parents: NodeSet) -> Array:
        rows, found = self.rows, np.empty(self.rows.count)
        (discrete, inputs), (_, [output]) = rows.split(parents), rows.split(1 << child)
        count, width = prod(rows.shape(discrete)), len(inputs) + 2
        picks = np.array([[0, *inputs, other, output] for other in range(1, rows.design.shape[1])])
        moments = rows.moments(discrete)[:, picks[:, :, None], picks[:, None]]
        found[rows.discrete :] = self._regressions(moments, child, discrete)
        if rows.discrete:
            moments, owners = rows.moments_by_state(discrete, [0, *inputs, output]), rows.crosstabs.owners
            fits = self._regressions(moments, child, discrete, by_state=True)
            found[: rows.discrete] = np.bincount(owners, fits)
            found[owners[fits == -inf]] = -inf
        found[[child, *nodes_in(parents)]] = -inf
        for other in np.flatnonzero(np.isnan(found)).tolist():
            found[other] = self._careful(child, parents | 1 << other)
        found[rows.discrete :] -= self.penalty * count * (width + 1)
        found[: rows.discrete] -= self.penalty * count * self._sizes * width
        for parent in nodes_in(parents):
            found[parent] = self.of_family(child, parents ^ 1 << parent)
        return found

    def _regressions(self, moments: Array, child: int, discrete: NodeSet, by_state: bool = False) -> Array:
        """Log-likelihoods summed over cells, from (cells, any) moments of (1, inputs, child) in standard units.

        One is NaN where those have too few digits, unless some cell surely has no variance.
        """
        rows, inputs, squares = moments[..., 0, 0], moments.shape[-1] - 2, _pivots(moments)
        scales = np.einsum("...ii->...i", moments)
        if by_state:
            # A first state's sums are differences, so they have the rounding of their whole cell's.
            scales = scales[:, self.rows.crosstabs.owners == 0].sum(1, keepdims=True)
        shares = squares / np.where(scales > 0, scales, inf)
        # Inputs that nearly explain each other have large slopes, which magnify the rounding.
        doubted = (rows > 0) & (shares[..., -1] * shares[..., 1:-1].min(-1, initial=1) < _DOUBTED)
        collapsed = self._too_few(rows, inputs)
        if doubted.any():
            # With no more rows than coefficients the fit is exact. That is common, so it is not redone by QR.
            collapsed |= (
                doubted & (squares[..., -1] == 0) & (self.rows.members(discrete, by_state) < inputs + 2)
            )
        if self.prior_rows is not None:
            squares = _pivots(moments + np.diag(_prior(inputs)))
        found = np.where(doubted, np.nan, self._fits(rows, squares, child)).sum(0)
        return np.where(collapsed.any(0), -inf, found)

    def _careful(self, child: int, parents: NodeSet) -> float:
        """The sum of a family's regressions from the rows themselves, centred in each cell and factorised by QR."""
        if (child, parents) not in self._redone:
            rows, (discrete, inputs) = self.rows, self.rows.split(parents)
            columns = np.array([*inputs, *rows.split(1 << child)[1]]) - 1
            cells, _ = rows.cells(discrete, sparse=True)
            numbers = (np.bincount(cells) > 0).cumsum() - 1
            sample = Sample(numbers[cells], rows.weights, rows.values[:, columns])
            check_result_fits(8 * int(numbers[-1] + 1) * (len(columns) + 1) ** 2)
            roots = roots_by_state(sample, numbers[-1] + 1)
            totals, squares = roots[:, 0, 0] ** 2, least_squares(roots)
            collapsed = (squares == 0) | self._too_few(sample.totals(len(roots)), len(inputs))
            if self.prior_rows is None:
                pivots = np.repeat(squares[:, None] / rows.stds[columns[-1]] ** 2, len(columns) + 1, 1)
            else:
                roots[..., 1:] = (roots[..., 1:] - roots[..., :1] * rows.means[columns]) / rows.stds[columns]
                prior = np.tile(np.diag(_prior(len(inputs)) ** 0.5), (len(roots), 1, 1))
                pivots = np.einsum("cii->ci", np.linalg.qr(np.hstack([roots, prior]), "r")) ** 2
            self._redone[child, parents] = np.where(collapsed, -inf, self._fits(totals, pivots, child)).sum()
        return self._redone[child, parents]

    def _too_few(self, rows: Array, inputs: int) -> Array:
        """Guesses at a few rows' gaps would show a spread that the rows themselves cannot."""
        return self.rows.imputed & (rows > 0) & (rows < inputs + 2)

    def _fits(self, rows: Array, pivots: Array, child: int) -> Array:
        """The log-likelihoods from the `_pivots` of the moments, which include the prior's if there is one."""
        inputs, pivots = pivots.shape[-1] - 2, np.where(pivots > 0, pivots, 1)
        if self.prior_rows is None:
            found = -rows / 2 * (np.log(2 * np.pi * pivots[..., -1] / np.where(rows > 0, rows, 1)) + 1)
        else:
            # Geiger and Heckerman's score, as corrected by Kuipers, Moffa and Heckerman (2014).
            logs, freedom = np.log(pivots), _FREEDOM + inputs + 1
            found = gammaln((rows + freedom) / 2) - gammaln(freedom / 2) - rows / 2 * log(np.pi)
            found += (log(_MEAN_ROWS) + (freedom + inputs) * log(_SCALE) - logs[..., :-1].sum(-1)) / 2
            found -= (rows + freedom) / 2 * logs[..., -1]
        return found - rows * log(self.rows.stds[child - self.rows.discrete])


def _prior(inputs: int) -> Array:
    """What BGe's prior adds to the diagonal of the moments."""
    return np.array([_MEAN_ROWS] + [_SCALE] * (inputs + 1))


def _pivots(moments: Array) -> Array:
    """Each column's sum of squares once it is regressed on those before it, or 0 if that is lost in rounding."""
    floors, found = 1e-11 * np.einsum("...ii->...i", moments), np.empty(moments.shape[:-1])
    for at in range(found.shape[-1]):
        pivot = found[..., at] = np.where(moments[..., 0, 0] > abs(floors[..., at]), moments[..., 0, 0], 0)
        slopes = moments[..., 1:, :1] / np.where(pivot > 0, pivot, inf)[..., None, None]
        moments = moments[..., 1:, 1:] - slopes * moments[..., :1, 1:]
    return found


# --- Tests of conditional independence: G-squared, Fisher's z, and for mixed columns their likelihood ratio.


@final
class IndependenceTests:
    """Calling it gives the p-values of one node against some others. With too few rows for a test, that is NaN.

    Each statistic comes from what the log-likelihood of the node gains when another joins those that are given.
    """

    def __init__(self, rows: CompleteRows) -> None:
        self.rows, self._scores = rows, FamilyScores(rows, Criterion())

    def __call__(self, node: int, others: list[int], given: NodeSet) -> list[float]:
        rows = self.rows
        if prod(rows.shape(rows.split(given | 1 << node)[0])) > self._scores.largest:
            return [np.nan] * len(others)
        with np.errstate(invalid="ignore", divide="ignore"):
            if node >= rows.discrete:
                found = self._of_continuous(node, given)
            else:
                found = np.append(self._of_discrete(node, given), np.zeros(rows.count - rows.discrete))
                for other in [other for other in others if other >= rows.discrete]:
                    found[other] = self._of_continuous(other, given)[node]
        return found[others].tolist()  # type: ignore[no-any-return]

    def _gains(self, child: int, parents: NodeSet) -> Array:
        gains = self._scores.gains(child, parents)[1]
        return np.where(gains > -np.inf, gains.clip(0), np.nan)

    def _of_continuous(self, node: int, given: NodeSet) -> Array:
        rows, gains = self.rows, self._gains(node, given)
        discrete, inputs = rows.split(given)
        cells, width = len(rows.moments(discrete)), len(inputs) + 2
        # How many regressions there are once each node has joined. A state that never occurs in a cell adds none.
        groups, added = np.full(rows.count, cells), np.full(rows.count, cells)
        if rows.discrete:
            occurs = rows.moments_by_state(discrete, [0])[..., 0, 0] > 0
            groups[: rows.discrete] = np.bincount(rows.crosstabs.owners, occurs.sum(0))
            added[: rows.discrete] = (groups[: rows.discrete] - cells) * width
        # Bartlett's correction, without which the ratio rejects too often in small groups.
        spare = 1 - groups * (width + 1) / 2 / rows.total
        found = np.where(added > 0, chdtrc(added, 2 * gains * spare.clip(0)), 1)
        if not discrete:
            z = np.arctanh(np.sqrt(-np.expm1(-2 * gains / rows.total))) * np.sqrt(
                rows.total - len(inputs) - 3
            )
            found[rows.discrete :] = erfc(z / 2**0.5)[rows.discrete :]
        return found

    def _of_discrete(self, node: int, given: NodeSet) -> Array:
        rows, owners = self.rows, self.rows.crosstabs.owners
        discrete, inputs = rows.split(given)
        gains = self._gains(node, discrete)
        # The continuous variables that are given count as children, of both nodes together against each alone.
        before = discrete
        for child in nodes_in(given ^ discrete):
            gains += self._gains(child, before | 1 << node) - self._gains(child, before)
            before |= 1 << child
        # A state that never occurs in a stratum adds no degree of freedom there.
        counts = rows.counts(discrete | 1 << node)
        axis = (discrete & (1 << node) - 1).bit_count()
        own = ((counts[..., owners == 0].sum(-1) > 0).sum(axis) - 1).clip(0).ravel()
        freedom = np.bincount(owners, own @ (counts.sum(axis) > 0).reshape(len(own), -1)) - own.sum()
        freedom *= (len(inputs) + 1) * (len(inputs) + 2) // 2
        return np.where(freedom > 0, chdtrc(freedom, 2 * gains[: rows.discrete].clip(0)), 1)


# --- Refusing columns that no graph can be learnt for.

# Up to so many labels may all differ by chance.
_FEW = 10


def check_columns(cases: Cases, weights: Array, declared: Container[Name]) -> None:
    """Refuse a constant, a linear function of other columns, or an id, unless its states were `declared`."""
    assert cases.states is not None
    for name, codes in zip(cases.variables, cases.codes.T):
        counts = np.bincount(codes + 1, np.maximum(weights, 1))[1:]
        if len(seen := np.flatnonzero(counts)) < 2:
            raise _constant(name, cases.states[name][seen[0]] if len(seen) else None)
        if len(seen) > max(_FEW, counts.sum() / 2) and name not in declared:
            raise EvidenceError(
                f"column {name} has {len(seen):,} different labels in {counts.sum():,.0f} cells, so it looks like an "
                "id, which says nothing about other rows. Leave it out. If those are states, list them in states=."
            )
    if cases.continuous:
        _check_measurements(cases.continuous, np.asarray(cases.values))


def _check_measurements(names: Names, values: Array) -> None:
    for name, least, most in zip(names, np.fmin.reduce(values), np.fmax.reduce(values)):
        if not most > least:
            raise _constant(name, float(most) if most == least else None)
    if len(tied := tied_columns(values)):
        raise EvidenceError(
            f"the columns {listing([names[at] for at in tied])} are exact linear functions of each other, so a "
            "Gaussian's variance would be 0. Leave one of them out."
        )


def tied_columns(values: Array) -> Array:
    """The positions of some columns that are exact linear functions of each other, or of none if there are no such."""
    values = values[~np.isnan(values).any(1)]
    # With few distinct rows for its columns, any table has such functions.
    if len(np.unique(values.sum(1))) <= values.shape[1] + _FEW:
        return np.empty(0, int)
    varying = np.flatnonzero(np.ptp(values, axis=0))
    values = values[:, varying]
    if not len(varying) or np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(values.T)))[0] > _DOUBTED:
        return np.empty(0, int)
    # In units of each column's rounding, a tie is a direction with a spread below 1.
    with np.errstate(over="ignore"):
        is_single = (values.astype(np.float32) == values).all(0) & (values % 1).any(0)
    roots = roots_by_state(Sample(np.zeros(len(values), int), np.ones(len(values)), values), 1)[0, :, 1:]
    units = np.where(is_single, 2.0**-23, 1e-13) * np.linalg.norm(roots, axis=0)
    _, spreads, axes = np.linalg.svd(roots[1:] / units)
    parts = abs(axes[-1]) * np.linalg.norm(roots[1:] / units, axis=0)
    return varying[(parts > 1e-4 * parts.max()) & (spreads[-1] < 1) & (np.sort(parts)[-2] > 1)]


def _constant(name: Name, value: object) -> EvidenceError:
    fault = "has only gaps" if value is None else f"is constant, always {value!r}"
    return EvidenceError(f"column {name} {fault}, so it says nothing about the graph. Leave it out.")
