"""Error bars on a posterior, from the counts behind each table: the delta method of Van Allen, Greiner and Hooper.

The free entries of a row are Dirichlet, and the posterior is taken to be linear in them. All arrays here have an
entry for each of those, row after row.
"""

from collections import deque
from numbers import Real
from typing import TYPE_CHECKING, Any, final

import numpy as np
from scipy.sparse import csr_array, diags_array

from pgmjax.analysis.sensitivity import derivatives_of
from pgmjax.contraction.counts import log_gradient
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, log_sum_exp
from pgmjax.core.errors import EvidenceError
from pgmjax.core.names import Name
from pgmjax.core.options import options, with_progress
from pgmjax.core.parameters import row_index
from pgmjax.factors.cpd import standard_form
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.evidence import Evidence, part_of
from pgmjax.inference.impossible import without_row_warnings
from pgmjax.inference.planned import posterior
from pgmjax.inference.question import TOTAL, Question
from pgmjax.learning.directed import Counted

if TYPE_CHECKING:
    import pandas as pd

# What an entry with no pseudo-count gets here, as in Jeffreys' interval, so that 0 cases in 3 is no certainty.
_JEFFREYS = 0.5
# The residual at which conjugate gradients stop.
_RESIDUAL = 1e-3
# Central differences, as (greatest change of a logarithm, weight). Past so many cases they need the sixth order.
_STENCILS, _HEAVY = ([(1e-5, 5e4)], [(0.01, 75), (0.02, -15), (0.03, 5 / 3)]), 1e7
# Polishing ends when an update would move no count by so many cases, or after so many steps that gained nothing.
_SETTLED, _PATIENCE, _REMEMBERED = 1e-3, 50, 20
# Past so many states, a pass over all parameters for each is slow.
_MANY = 256


def error_bars(
    network: Any, counted: Counted, variable: Name, evidence: Evidence, level: float
) -> "pd.DataFrame":
    """Each state's probability, standard error and interval. The interval is of the beta with those moments."""
    import pandas as pd
    from scipy.special import betaincinv

    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise EvidenceError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
    labels, beliefs = network.states.labels[network.states.number(variable)], _Dirichlets(network, counted)
    check_result_fits(24 * evidence.rows * len(labels))
    found = np.full((3, evidence.rows, len(labels)), np.nan)
    if len(labels) > _MANY and counted.rows is None and len(beliefs.shares):
        for case in with_progress(range(evidence.rows), evidence.rows, "case"):
            found[:, case] = beliefs.of_all_states(part_of(evidence, np.array([case])), variable)
    # What is found for all states at once cancels for a likely one.
    left = np.flatnonzero(np.isnan(found).all((0, 1)) | (found[0] > 0.1).any(0))
    for at in with_progress(left, len(left), "state"):
        found[..., at] = beliefs.moments(evidence, {variable: labels[at]})
    if beliefs.network is not network:
        # The spread is that at the polished optimum, but the probability stays the fitted model's.
        with without_row_warnings():
            found[0] = posterior(network._product, evidence, (network.states.number(variable),)).values
    probability, mean, variance = found.reshape(3, -1)
    mean = mean.clip(0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = np.maximum(mean * (1 - mean) / variance - 1, 1e-3)
        low, high = betaincinv(mean * rows, (1 - mean) * rows, [[(1 - level) / 2], [(1 + level) / 2]])
    # No beta has a mean of 0 or 1, or no variance.
    reach, is_beta = (variance / (1 - level)) ** 0.5, np.isfinite(low + high) & (mean > 0) & (mean < 1)
    low, high = np.where(is_beta, low, probability - reach), np.where(is_beta, high, probability + reach)
    index = pd.Index(labels, name=variable, tupleize_cols=False)
    if evidence.shape:
        cases = row_index(evidence.shape, evidence.index)
        levels = [cases.repeat(len(labels)).get_level_values(at) for at in range(cases.nlevels)]
        index = pd.MultiIndex.from_arrays([*levels, index[np.tile(np.arange(len(labels)), len(cases))]])
    ends = {"low": np.minimum(low, probability).clip(0), "high": np.maximum(high, probability).clip(None, 1)}
    return pd.DataFrame({"probability": probability, "std": variance**0.5, **ends}, index)


@final
class _Dirichlets:
    """What is believed of each row. Its free entries have the `mass` that the others leave, and `shares` of that."""

    def __init__(self, network: Any, counted: Counted) -> None:
        self.network, self.counted = network, counted
        self.tables = {child: network.cpd(child).values for child in counted.free}
        # The number of each entry's row.
        starts = {child: own & (own.cumsum(-1) == 1) for child, own in counted.free.items()}
        self.owners = self.flat(starts).cumsum().astype(int) - 1
        values, counts, prior = map(self.flat, (self.tables, counted.counts, counted.pseudo_counts))
        self.mass = self.row_sums(values)
        self.shares = values / self.mass
        prior = np.where(prior > 0, prior, _JEFFREYS)
        if counted.rows is not None and len(prior):
            self.shares, counts = self._polished(counts, prior)
            self.network = self._network_at(self.shares)
        weights = counts + prior
        self.means, self.precisions = weights / self.row_sums(weights), self.row_sums(weights) + 1

    def flat(self, tables: dict[Name, Array]) -> Array:
        """The free entries of some tables."""
        parts = [np.broadcast_to(tables[child], own.shape)[own] for child, own in self.counted.free.items()]
        return np.concatenate([np.empty(0), *parts])

    def row_sums(self, entries: Array) -> Array:
        """The sum of each entry's row."""
        return np.bincount(self.owners, entries)[self.owners]

    def moments(self, evidence: Evidence, target: dict[Name, Any]) -> Array:
        """(3, cases): the target's probability in the network, and its mean and variance."""
        product = self.network._product
        groups, derivatives, probabilities = derivatives_of(product, evidence, target)
        children = [product.domain.names[product.blocks[group.block].form.indices[0, -1]] for group in groups]
        ends = np.cumsum([group.values.size for group in groups])
        found = np.full((3, len(derivatives)), np.nan)
        for case in with_progress(np.flatnonzero(~np.isnan(probabilities)), len(derivatives), "case"):
            own = dict(zip(children, np.split(derivatives[case], ends)))
            rescaled = self.flat(
                {child: own[child].reshape(table.shape) for child, table in self.tables.items()}
            )
            # Those are slopes as the rest of the row makes room. These are by each share, less a constant in each row.
            slopes = self.mass * (1 - self.mass * self.shares) * np.nan_to_num(rescaled)
            mean = probabilities[case] + (self.means - self.shares) @ slopes
            found[:, case] = probabilities[case], mean, self._variance(slopes)
        return found

    def of_all_states(self, evidence: Evidence, variable: Name) -> Array:
        """(3, states): the same for one case and complete data, in time that is linear in the states.

        A state's slopes are those of its joint probability, which reads few entries, less its share of their sum.
        """
        product, structure = self.network._product, self.network._product.structure
        size = product.domain.sizes[number := product.domain.number(variable)]
        states, line = np.arange(size, dtype=np.int32), evidence.lines.get(number)
        soft = {v: each.holding(each.entries.ravel()) for v, each in evidence.soft.items()}
        question = Question(
            product, evidence._replace(soft=soft).repeated(size).with_codes((number,), states[None]), ()
        )
        with options(dtype="float64"):
            joint = question.ask(TOTAL).log_total
        allowed = np.ones(size, bool) if line is None else states == evidence.codes[line, 0]
        if (total := log_sum_exp(joint := np.where(allowed, joint, -np.inf), 0)) == -np.inf:
            return np.full((3, size), np.nan)
        network, tables, _ = question.job
        starts = {
            c: tables.bounds[structure.factor_at(structure.owners[product.domain.number(c)])[0]]
            for c in self.tables
        }
        places = self.flat(
            {c: starts[c] + np.arange(t.size).reshape(t.shape) for c, t in self.tables.items()}
        )
        by_entry = csr_array((size, len(tables.entries)))
        for rows, read, logs in log_gradient(network, tables, question.job_codes):
            check_result_fits(8 * (by_entry.nnz + logs.size))
            terms, rows, read = np.broadcast_arrays(
                np.exp(np.where(allowed[rows], logs - total, -np.inf)), rows, read
            )
            by_entry += csr_array((terms.ravel(), (rows.ravel(), read.ravel())), by_entry.shape)
        slopes, probability = by_entry[:, places.astype(int)] @ diags_array(self.mass), np.exp(joint - total)
        summed, weights = slopes.sum(0), self.means / self.precisions
        summed -= self.row_sums(self.means * summed)
        by_row = csr_array((self.means / self.precisions**0.5, (np.arange(len(places)), self.owners)))
        variance = slopes.power(2) @ weights - (slopes @ by_row).power(2).sum(1)
        variance += probability * (probability * (weights @ summed**2) - 2 * (slopes @ (weights * summed)))
        shift = self.means - self.shares
        return np.stack([probability, probability * (1 - shift @ summed) + slopes @ shift, variance.clip(0)])

    def _variance(self, slopes: Array) -> float:
        from scipy.sparse.linalg import LinearOperator, cg

        centred = slopes - self.row_sums(self.means * slopes)
        by_logits = self.means * centred
        if self.counted.rows is None or not by_logits.any():
            return float(by_logits @ (centred / self.precisions))
        shape, scales = (len(slopes),) * 2, self.precisions * self.means
        solved, failed = cg(
            LinearOperator(shape, self._information, dtype=float),
            by_logits,
            rtol=_RESIDUAL,
            M=LinearOperator(shape, lambda residual: residual / scales, dtype=float),
        )
        variance = float(by_logits @ solved)
        return np.nan if failed or variance < 0 else variance

    def _information(self, change: Array) -> Array:
        """The observed information times a change of the logits: that of complete rows, less what the gaps lose.

        By Louis's identity, what they lose is how far the expected counts follow the parameters.
        """
        complete = self.precisions * self.means * (change - self.row_sums(self.means * change))
        if not (size := abs(change).max()):
            return complete
        stencil = _STENCILS[int(self.precisions.max() > _HEAVY)]
        following = size * sum(
            sign * weight * self._expected(self.shares * np.exp(sign * step / size * change))[1]
            for step, weight in stencil
            for sign in (1, -1)
        )
        return complete - (following - self.shares * self.row_sums(following))

    def _polished(self, counts: Array, prior: Array) -> tuple[Array, Array]:
        """The shares and counts at the optimum under this prior, by EM with Anderson acceleration.

        A fit stops within a tolerance for each row, which in heavy data is many cases. They would pass for
        cases of an entry that tends to 0, or for curvature where the likelihood is flat.
        """
        shares, height, least, waited = self.shares, -np.inf, np.inf, 0
        best = shares, counts
        recent: deque[tuple[Array, Array]] = deque(maxlen=_REMEMBERED)
        while True:
            totals = self.row_sums(counts + prior)
            updated, residual = (counts + prior) / totals, counts + prior - totals * shares
            if (size := (abs(residual) - 4 * np.spacing(counts)).max()) < least:
                best, least, waited = (shares, counts), size, waited * (size > least / 2)
            if size < _SETTLED or (waited := waited + 1) > _PATIENCE:
                return best
            recent.append((updated, residual))
            moves, changes = np.diff(recent, axis=0).transpose(1, 2, 0)
            leap = moves @ np.linalg.lstsq(changes, residual)[0]
            before = height - 1e-14 * abs(height)
            # A leap that loses is turned back, since it leads to a saddle, and then left out.
            for length in 1, 0.25, -1, 0:
                shares = np.maximum(updated - length * leap, updated / 100)
                log_likelihood, counts = self._expected(shares := shares / self.row_sums(shares))
                if (height := log_likelihood + prior @ np.log(shares)) >= before:
                    break

    def _network_at(self, shares: Array) -> Any:
        """The network whose free entries are in these proportions."""
        cpds, ends = dict(self.network.cpds), np.cumsum([own.sum() for own in self.counted.free.values()])
        moved = np.split(self.mass * shares / self.row_sums(shares), ends)
        for (child, free), entries in zip(self.counted.free.items(), moved):
            table = self.tables[child].astype(float)
            table[free] = entries
            cpds[child] = TableCPD(child, cpds[child].parents, table)
        return self.network._with_cpds(cpds.values())

    def _expected(self, shares: Array) -> tuple[float, Array]:
        """The log-likelihood and the expected counts there."""
        rows = self.counted.rows
        assert rows is not None
        with options(dtype="float64", progress=False):
            network = self._network_at(shares)
            network = network._with_cpds([standard_form(cpd) for cpd in network.cpds.values()])
            log_likelihood, counts = rows.summed(lambda: tuple(network._expected(rows, self.tables)))
        return log_likelihood, self.flat(counts)
