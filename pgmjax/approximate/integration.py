"""Discrete children of hidden continuous parents, by quadrature or by likelihood weighting."""

from math import log, prod
from typing import TYPE_CHECKING, Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.core.aliases import Given, Likelihood, NameOrNames, Seed
from pgmjax.core.arrays import (
    Array,
    check_draws,
    constant,
    finite,
    is_traced,
    log_sum_exp,
    namespace,
    nan_where,
)
from pgmjax.core.boundary import guarded, shown
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ImpossibleEvidence, ModelError, TooLarge, counted, listing
from pgmjax.core.labels import picked
from pgmjax.core.matrices import set_at
from pgmjax.core.names import Name
from pgmjax.core.parameters import scalar
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.continuous.conditionals import HybridProduct
from pgmjax.inference.continuous.elimination import GaussianElimination
from pgmjax.inference.engine import marginals, query, sample, total
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.impossible import report_impossible, without_row_warnings
from pgmjax.inference.results import Marginals
from pgmjax.models.hybrid import HybridContents
from pgmjax.models.networks import BayesianNetwork

if TYPE_CHECKING:
    import pandas as pd

# --- Discrete children of continuous parents that are not observed.
#
# With those parents fixed the rest is exact. So a method chooses weighted points for them alone, the
# exact question is asked with a row for each point, and the answers are averaged.


@shown
class Moments(NamedTuple):
    """The mean and variance of a continuous variable whose posterior is not Gaussian."""

    mean: Array
    var: Array


@shown
class Estimate(NamedTuple):
    """What `quadrature` and `likelihood_weighting` give: approximate answers, each with an estimate of its error.

    Attributes:
        log_prob: ln P(given), for each case.
        log_prob_error: The error of that.
        marginals: For each variable asked about, a `Factor` if it is discrete, and otherwise its `mean` and `var`.
        errors: For each of those, the error of each of the factor's values, or of the mean.
        effective_samples: For likelihood weighting, how many exact draws would be about as good. Otherwise None.
    """

    log_prob: Array
    log_prob_error: Array
    marginals: Marginals
    errors: dict[Name, Array]
    # For likelihood weighting: how many exact draws would be about as good.
    effective_samples: Array | None = None

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The marginals as a table.

        Returns:
            A Series by (variable, state). For many cases, a DataFrame with a row for each.
        """
        return self.marginals.to_pandas()

    def __repr__(self) -> str:
        size = counted(len(self.marginals), "marginal")
        return f"<Estimate of {size}, log_prob {self.log_prob} ± {self.log_prob_error}>"


class Average(NamedTuple):
    """Each point's share, (*rows, points); and for each variable its answer at each point, and their average."""

    log_prob: Array
    shares: Array
    at_points: dict[Name, Array]
    means: dict[Name, Array]
    marginals: dict[Name, Factor | Moments]


@final
class IntegrationProblem:
    """A question, and the `hidden` continuous parents that keep it from being exact."""

    def __init__(self, model: Any, given: Any, variables: Any, likelihood: Any, log_likelihood: Any) -> None:
        if not isinstance(contents := getattr(model, "_contents", None), HybridContents):
            raise ModelError("this method is for a BayesianNetwork with continuous variables")
        self.joint: HybridProduct = contents.joint
        joint, own = self.joint, self.joint.variables
        self.given, self.asked = own.given(given, likelihood, log_likelihood), own.asked(variables)
        # A log-likelihood that is masked whole would round away the points' weights.
        self.offset: Array = sum(each.offsets for each in self.given.soft.values() if each.is_log)
        self.given = self.given.levelled()
        self.cpds = [cpd for cpd, _ in joint.needed_switches(self.given, self.asked)]
        parents = {own.continuous.numbers[name] for cpd in self.cpds for name in cpd.continuous}
        self.hidden = tuple(sorted(v for v in parents if not self.given.observed.fixed[v]))
        # The same network, in which those children say nothing of their parents.
        self.relaxed = GaussianElimination(
            HybridProduct(joint.wiring, joint.product, joint.cpds, relaxed=True)
        )

    def at(self, points: Array) -> Evidence:
        """The evidence with a further axis of points, from their (hidden, rows, points) values."""
        given: Evidence = self.given.repeated(points.shape[-1])
        return given.with_values(self.hidden, points.reshape(len(points), given.rows))

    def average(self, given: Evidence, log_weights: Array) -> Average:
        """The weighted sum of the exact answers, for (*rows, points) weights."""
        with without_row_warnings():
            # A point that the evidence rules out only has no weight.
            engine = GaussianElimination(self.joint)
            logs = total(engine, given, False) + log_weights
            found = marginals(engine, given, self.asked)
        xp, log_prob = namespace(logs), log_sum_exp(logs, -1)
        if not is_traced(log_prob) and not (log_prob > -np.inf).all():
            possible = np.ravel(log_prob > -np.inf)
            report_impossible(possible, self.given, self.joint.variables.discrete, raises=True)
        with np.errstate(invalid="ignore"):
            shares = xp.exp(logs - log_prob[..., None])
            # Behind a mask that every point crosses, rounding leaves no digit of their weights.
            is_lost = abs(log_prob) * np.finfo(logs.dtype).eps > 0.1
            shares = nan_where(is_lost[..., None], shares / shares.sum(-1, keepdims=True))
        offset = self.offset.reshape(log_prob.shape) if np.ndim(self.offset) else self.offset
        average = Average(log_prob + offset, shares, {}, {}, {})
        for name in self.asked.names:
            self._add(average, name, found)
        return average

    def _add(self, average: Average, name: Name, found: Marginals) -> None:
        shares, index = average.shares[..., None], self.given.index
        xp = namespace(shares, found._mean)
        if name in self.joint.variables.discrete:
            factor = found[name]
            numbers = xp.where(shares == 0, 0, factor.values)
            mean = (shares * numbers).sum(-2)
            average.marginals[name] = Factor.of(factor.scope, mean, factor.declared, index=index)
        else:
            at = found.continuous.index(name)
            numbers, var = (
                xp.where(shares == 0, 0, each[..., at, None]) for each in (found._mean, found._var)
            )
            mean = (shares * numbers).sum(-2)
            var = (shares * (var + (numbers - mean[..., None, :]) ** 2)).sum(-2)
            average.marginals[name] = Moments(mean, var)
        average.at_points[name], average.means[name] = numbers, mean


def estimate(
    average: Average, log_prob_error: Array, errors: dict[Name, Array], effective: Array = None
) -> Estimate:
    """An average with its errors."""
    effective = None if effective is None else scalar(effective)
    return Estimate(
        scalar(average.log_prob), scalar(log_prob_error), Marginals(average.marginals), errors, effective
    )


# --- Quadrature over the hidden continuous parents of discrete children.

# Panels end at these many standard deviations from each component's mean, and from each lone edge.
# The shift keeps them off a threshold at a round number, whose derivative an empty panel would lose.
_AROUND_MEAN = np.array([-9, -6, -4, -2, 0, 2, 4, 6, 9]) + np.pi / 100
_AROUND_EDGE = np.array([-3, -0.7, -0.15, 0.15, 0.7, 3])
_MOST_POINTS = 2**23


@documented
@guarded
def quadrature(
    model: BayesianNetwork,
    given: Given | None = None,
    *,
    order: int = 8,
    variables: NameOrNames | None = None,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
) -> Estimate:
    """ln P(given) and marginals where discrete children have hidden continuous parents, by numerical integration.

    Only those parents are integrated, by Gauss-Legendre rules on panels that end at each threshold, and the rest is
    exact. The number of points is exponential in that of the parents, so this suits up to two or three.

    Args:
        model: A `BayesianNetwork` with continuous variables.
        order: The number of points in each panel, at least 3.
        variables: The variables whose marginals are wanted. By default they all are.

    Returns:
        An `Estimate`, whose errors are the differences from a rule of two points fewer a panel.

    Example:
        >>> temperature = pj.LinearGaussian("temperature", intercept=70, std=10)
        >>> heater = pj.ThresholdCPD("heater", "temperature", threshold=80, below=0.8, above=0.05)
        >>> found = pj.approximate.quadrature(pj.BayesianNetwork([temperature, heater]), {"heater": 1})
        >>> round(float(np.exp(found.log_prob)), 4), found.marginals["temperature"].mean.round(1)
        (0.681, array([67.3]))
    """
    if isinstance(order, bool) or not isinstance(order, int) or order < 3:
        raise EvidenceError(f"order must be a whole number from 3 up, not {order!r}")
    problem = IntegrationProblem(model, given, variables, likelihood, log_likelihood)
    ends = [_panel_ends(problem, variable) for variable in problem.hidden]
    if (points := prod((each.shape[1] - 1) * order for each in ends)) * problem.given.rows > _MOST_POINTS:
        names = picked(problem.joint.variables.continuous.names, problem.hidden)
        raise TooLarge(
            f"quadrature over {listing(names)} takes {points:,} points for each case. "
            "Use pj.approximate.likelihood_weighting, a lower order, or fewer cases at a time."
        )
    fine = _average(problem, ends, order)
    with without_row_warnings(), np.errstate(invalid="ignore"):
        rough = _average(problem, ends, order - 2)
        errors = {name: abs(mean - rough.means[name]) for name, mean in fine.means.items()}
        return estimate(fine, abs(fine.log_prob - rough.log_prob), errors)


def _panel_ends(problem: IntegrationProblem, variable: int) -> Array:
    """(rows, ends) in order: around where the other evidence puts a variable, and around its children's edges."""
    own, given = problem.joint.variables, problem.given
    name = own.continuous.names[variable]
    with without_row_warnings():
        found = query(problem.relaxed, given, own.asked([name]))
    gaussians = found.components if isinstance(found, Mixture) else found
    count = prod(found.weights.sizes) if isinstance(found, Mixture) else 1
    xp = namespace(gaussians.mean, gaussians.cov)
    # Where the ends are changes no integral, so they need no derivative; but a threshold's place does.
    means, variances = (
        xp.nan_to_num(constant(each)).reshape(given.rows, count) for each in (gaussians.mean, gaussians.var)
    )
    stds = variances**0.5
    ends = [
        (means[..., None] + stds[..., None] * _AROUND_MEAN[None, None]).reshape(
            given.rows, count * len(_AROUND_MEAN)
        )
    ]
    for cpd in problem.cpds:
        if name in cpd.continuous and len(edges := cpd.edges(cpd.continuous.index(name))):
            ends.append(edges[None].repeat(given.rows, 0))
            if len(edges) == 1:
                ends.append(constant(edges)[None] + stds.max(1, keepdims=True) * _AROUND_EDGE[None])
    xp = namespace(*ends)
    return xp.sort(xp.concatenate(ends, 1), 1)


def _average(problem: IntegrationProblem, ends: list[Array], order: int) -> Average:
    nodes, weights = np.polynomial.legendre.leggauss(order)
    given, xp = problem.given, namespace(problem.given.observed.values, *ends)
    counts = [(each.shape[1] - 1) * order for each in ends]
    points, logs = xp.zeros((len(ends), given.rows, prod(counts))), xp.zeros((given.rows, prod(counts)))
    for at, (variable, each, chosen) in enumerate(zip(problem.hidden, ends, np.indices(counts))):
        panel, node = np.divmod(chosen.ravel(), order)
        half = (each[:, panel + 1] - each[:, panel]) / 2
        places, amounts = each[:, panel] + half * (1 + nodes[node])[None], half * weights[node][None]
        # In a row that observes the variable, all points share its value.
        value = given.observed.values[variable, :, None]
        points = set_at(points, at, xp.where(xp.isnan(value), places, value))
        amounts = xp.where(xp.isnan(value), amounts, 1 / counts[at])
        logs = logs + xp.where(amounts > 0, xp.log(xp.where(amounts > 0, amounts, 1)), -np.inf)
    return problem.average(problem.at(points), logs.reshape(*given.shape, prod(counts)))


# --- Likelihood weighting, for discrete children of continuous parents.


@documented
@guarded
def likelihood_weighting(
    model: BayesianNetwork,
    given: Given | None = None,
    *,
    n: int = 10_000,
    seed: Seed,
    variables: NameOrNames | None = None,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
) -> Estimate:
    """ln P(given) and marginals where discrete children have hidden continuous parents, from weighted draws.

    Only those parents are drawn, from their exact posterior given all other evidence. It suits any number of them, if
    the children's evidence is not rare. Derivatives hold the draws fixed, and so miss the place of a threshold.

    Args:
        model: A `BayesianNetwork` with continuous variables.
        n: The number of draws for each case, at least 2.
        variables: The variables whose marginals are wanted. By default they all are.

    Returns:
        An `Estimate`, with standard errors and the number of `effective_samples`.

    Example:
        >>> temperature = pj.LinearGaussian("temperature", intercept=70, std=10)
        >>> heater = pj.ThresholdCPD("heater", "temperature", threshold=80, below=0.8, above=0.05)
        >>> room = pj.BayesianNetwork([temperature, heater])
        >>> round(float(np.exp(pj.approximate.likelihood_weighting(room, {"heater": 1}, seed=0).log_prob)), 1)
        0.7
    """
    if check_draws(n) < 2:
        raise EvidenceError(f"n must be at least 2 for the error to be estimated, not {n}")
    problem = IntegrationProblem(model, given, variables, likelihood, log_likelihood)
    evidence, relaxed = problem.given, problem.relaxed
    with without_row_warnings():
        draws = constant(sample(relaxed, evidence, n, seed).values)
        points = draws.reshape(evidence.rows, n, draws.shape[-1]).transpose(2, 0, 1)[
            np.array(problem.hidden, np.intp)
        ]
        xp = namespace(points)
        at = problem.at(xp.where(xp.isnan(points), 0, points))
        whole, each = (jax.tree.map(constant, total(relaxed, known, False)) for known in (evidence, at))
    xp = namespace(whole, each)
    whole, each = xp.asarray(whole)[..., None], finite(each)
    try:
        average = problem.average(at, whole - each - log(n))
    except ImpossibleEvidence:
        raise EvidenceError(
            f"none of the {n:,} draws agrees with the evidence, which is impossible or too rare for them. "
            "Take more, or use pj.approximate.quadrature."
        ) from None
    shares = average.shares
    squares = (shares * shares).sum(-1)
    errors = {
        name: ((shares[..., None] * (numbers - average.means[name][..., None, :])) ** 2).sum(-2) ** 0.5
        for name, numbers in average.at_points.items()
    }
    return estimate(average, ((shares - 1 / n) ** 2).sum(-1) ** 0.5, errors, 1 / squares)
