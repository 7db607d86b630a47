"""Expectation-maximisation for every model: iterations, minibatches, acceleration and restarts.

A model gives an `EMProblem`, which has its E-step and its M-step. All the rest is `fit_by_em`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.errors import Error, ImpossibleEvidence, ModelError
from pgmjax.core.names import Name
from pgmjax.core.options import with_progress
from pgmjax.factors.cpd import Collapsed
from pgmjax.factors.tables.factor import Factor
from pgmjax.learning.settings import RESTARTS, Fit, Settings

P = TypeVar("P")
Parameters: TypeAlias = dict[Any, Any]
# Some values of one parameter in coordinates that have no units, and the way back from any point of those.
Chart: TypeAlias = tuple[Array, Callable[[Array], Array]]

# A probability is still growing if the last update multiplied it by more than this.
GROWING = 1.001
# Before stopping, EM tries each tiny, growing probability at these fractions of 1 / (number of states).
SHARES = 1e-2, 1e-4, 1e-6

# A run from a symmetric start must beat the restarts by this share of its objective.
_MARGIN = 1e-4
# A change below this share of a number may be rounding.
_ROUNDING = 1e-13
# A pass over minibatches updates the parameters at most so many times.
_BLOCKS = 32
# An extrapolation moves no coordinate by more than this, and is tried at so many lengths, each this share of the last.
_FARTHEST, _TRIES, _SHORTER = 2.0, 4, 0.25


class EMProblem(ABC):
    """A model and its data. The data are `count` rows, sequences or worlds, of which a minibatch numbers some."""

    start: Parameters
    count: int
    # For `Fit.rows_used`; and what the data weigh in all, in the unit that `tolerance` is for.
    used: int
    weight: float
    # Whether one update reaches the maximum, as counting complete rows does.
    is_final = False
    # If it is given, iterations are accelerated. It makes the `Chart` of a parameter's stacked values, or None.
    chart: Callable[[Any, Array], Chart | None] | None = None

    @abstractmethod
    def expected(self, parameters: Parameters, batch: Array | None) -> tuple[float, Any]:
        """The E-step: the log-likelihood and expected statistics of a minibatch, or of all the data."""

    @abstractmethod
    def pooled(self, parts: list[Any]) -> Any:
        """The statistics of several minibatches together, which may have been found under different parameters."""

    @abstractmethod
    def updated(self, parameters: Parameters, statistics: Any) -> tuple[Parameters, tuple[Any, ...]]:
        """The M-step: better parameters, and what no case bore on."""

    @abstractmethod
    def scattered(self, parameters: Parameters, generator: np.random.Generator) -> Parameters:
        """A seeded start."""

    @abstractmethod
    def is_symmetric(self) -> bool:
        """Whether the start cannot tell some hidden states apart."""

    @abstractmethod
    def second_start(self, fitted: Parameters) -> Parameters | None:
        """Another start, if the run from the model's own may have ended on a plateau."""

    def log_prior(self, parameters: Parameters) -> float:
        """What the objective adds to the log-likelihood."""
        return 0.0

    def refined(self, parameters: Parameters) -> Parameters:
        """The last part of an iteration, for parameters that have no statistics and climb the likelihood itself."""
        return parameters

    def leaps(self, before: Parameters, after: Parameters) -> Iterable[Parameters]:
        """Parameters to try before stopping, from those before and after the last update."""
        return ()

    def recorded(self, fit: Fit[Parameters], statistics: Any) -> Fit[Parameters]:
        """The finished fit, with whatever more is known of it, given the statistics under its parameters."""
        return fit


class _Iteration(NamedTuple):
    """The log-likelihood and objective of the parameters that an iteration was given, and better ones."""

    log_likelihood: float
    objective: float
    parameters: Parameters
    unseen: tuple[Any, ...] = ()


_Iterate: TypeAlias = Callable[[Parameters], _Iteration]


def fit_by_em(problem: EMProblem, settings: Settings) -> Fit[Parameters]:
    """The best run of EM, from the problem's own start and from any restarts."""
    blocks = _blocks(problem.count, settings)
    run = partial(_run, problem, settings, partial(_iterated, problem, blocks))
    symmetric = bool(settings.max_iterations and settings.restarts != 0 and problem.is_symmetric())
    fit = best_of(run, problem.start, problem.scattered, settings, symmetric, problem.second_start)
    try:
        logs, parts = zip(*[_expected(problem, fit.model, block) for block in blocks])
    except ImpossibleEvidence:
        # Only a fit with no iterations gets here.
        return fit.holding(fit.model, log_likelihood=-np.inf)
    return problem.recorded(fit.holding(fit.model, log_likelihood=float(sum(logs))), _pooled(problem, parts))


def _run(problem: EMProblem, settings: Settings, iterate: _Iterate, start: Parameters) -> Fit[Parameters]:
    """Iterate until the objective stops rising, and none of the problem's leaps raises it."""
    history, objective, least = list[float](), list[float](), settings.tolerance * problem.weight
    step, converged = _Iteration(np.nan, np.nan, start), False
    for number in with_progress(range(settings.max_iterations), settings.max_iterations, "iteration"):
        step = iterate(before := step.parameters)
        history.append(step.log_likelihood)
        objective.append(step.objective)
        # The first update is from an arbitrary start, so it is not extrapolated.
        if problem.chart and number:
            step = _accelerated(iterate, problem.chart, before, step, least)
        converged = problem.is_final or _has_stalled(objective, least)
        leaps = problem.leaps(before, step.parameters) if converged and not problem.is_final else ()
        for leap in map(iterate, leaps):
            if leap.objective > objective[-1] + least:
                step, converged = leap, False
                break
        if converged:
            break
    return Fit(step.parameters, np.array(history), converged, problem.used, np.array(objective), step.unseen)


def _has_stalled(objective: list[float], least: float) -> bool:
    """Gains that are small but growing are those of a fit that is leaving a saddle."""
    gains = [abs(after - before) for before, after in pairwise(objective[-3:])]
    return bool(gains and gains[-1] < least and gains[-1] <= gains[0] + _ROUNDING * abs(objective[-1]))


def _iterated(problem: EMProblem, blocks: list[list[Any]], parameters: Parameters) -> _Iteration:
    """An update from all the data and, with minibatches, a pass of incremental EM (Neal and Hinton).

    That pass renews one block's statistics at a time, and updates from those of all blocks. So it has no step
    size, never lowers the objective, and has the fixed points of plain EM.
    """
    expected, pooled = partial(_expected, problem), partial(_pooled, problem)
    logs, statistics = map(list, zip(*[expected(parameters, block) for block in blocks]))
    moved, unseen = problem.updated(parameters, pooled(statistics))
    for at, block in enumerate(blocks if len(blocks) > 1 and not problem.is_final else []):
        statistics[at] = expected(moved, block)[1]
        moved, unseen = problem.updated(moved, pooled(statistics))
    return _Iteration(sum(logs), sum(logs) + problem.log_prior(parameters), problem.refined(moved), unseen)


def _expected(problem: EMProblem, parameters: Parameters, block: list[Any]) -> tuple[float, Any]:
    logs, parts = zip(*[problem.expected(parameters, batch) for batch in block])
    return sum(logs), _pooled(problem, parts)


def _pooled(problem: EMProblem, parts: Sequence[Any]) -> Any:
    return problem.pooled(list(parts)) if len(parts) > 1 else parts[0]


def _blocks(count: int, settings: Settings) -> list[list[Any]]:
    """The minibatches of a whole fit, in blocks that each keep one set of statistics. None is all the data."""
    if (size := settings.batch_size or count) >= count:
        return [[None]]
    order = settings.generator(0).permutation(count)
    batches = [np.sort(order[at : at + size]) for at in range(0, count, size)]
    return [batches[at::_BLOCKS] for at in range(min(len(batches), _BLOCKS))]


def minibatch(groups: Sequence[Any], batch: Array | None) -> list[Any]:
    """The part of each group that is in a minibatch. A group is a pytree of rows, with their `weights`."""
    if batch is None:
        return list(groups)
    found, first = [], 0
    for group in groups:
        size = len(group.weights)
        if len(own := batch[(batch >= first) & (batch < first + size)] - first):
            found.append(rows_in(group, own, size))
        first += size
    return found


def rows_in(tree: P, rows: Array, count: int) -> P:
    """Some of the `count` rows of a pytree. An array that all rows share stays as it is."""
    some: P = jax.tree.map(lambda leaf: leaf[rows] if np.shape(leaf)[:1] == (count,) else leaf, tree)
    return some


def _accelerated(
    iterate: _Iterate,
    chart: Callable[[Any, Array], Chart | None],
    start: Parameters,
    first: _Iteration,
    least: float,
) -> _Iteration:
    """SQUAREM (Varadhan and Roland), which gains at least as much as two plain iterations.

    Two of those give a velocity and an acceleration, and from them comes the point at which the path would end if
    it went on slowing at that rate. An extrapolation that loses is shortened.
    """
    best = iterate(first.parameters)
    last, moves = best.parameters, dict[Any, Any]()
    for name, value in last.items():
        moved = not np.array_equal(first.parameters[name], value)
        if moved and (found := chart(name, np.stack([start[name], first.parameters[name], value]))):
            steps = np.diff(found[0], axis=0)
            steps = np.where(abs(steps).max(0) > _ROUNDING, steps, 0)
            moves[name] = found[0][0], steps[0], steps[1] - steps[0], found[1]
    # One that converges quickly limits the step for all, so each parameter is also extrapolated alone.
    for some in [moves, *[{name: move} for name, move in moves.items()]]:
        for candidate in _extrapolations(some):
            with suppress(Error):
                if (further := iterate(last | candidate)).objective >= best.objective:
                    best = further
                    break
        if best.objective - first.objective >= least:
            break
    return best


def _extrapolations(moves: Mapping[Any, Any]) -> Iterator[Parameters]:
    """Those worth trying, the farthest first. A length of 1 would lead to the last parameters."""
    speed, turn = (np.concatenate([[0], *[move[at].ravel() for move in moves.values()]]) for at in (1, 2))
    with np.errstate(all="ignore"):
        longest = min(np.linalg.norm(speed) / np.linalg.norm(turn), _FARTHEST / 2 / abs(speed).max())
    for length in [longest * _SHORTER**at for at in range(_TRIES)]:
        if 1 < length < np.inf:
            yield {name: back(x + 2 * length * v + length**2 * a) for name, (x, v, a, back) in moves.items()}


def best_of(
    run: Callable[[P], Fit[P]],
    start: P,
    scattered: Callable[[P, np.random.Generator], P],
    settings: Settings,
    symmetric: bool = False,
    second_start: Callable[[P], P | None] = lambda fitted: None,
) -> Fit[P]:
    """The best run, from the model's own parameters or from a seeded scattering of them.

    Unless `settings` says how many, there are restarts only if the own start is `symmetric`. If the own run
    converges, `second_start` is given its end. Where that may be a plateau, it gives a start from which to check.
    """
    restarts = RESTARTS * symmetric if settings.restarts is None else settings.restarts
    fits, failures = list[tuple[float, Fit[P]]](), list[Collapsed]()
    for number in range(1 + restarts * (settings.max_iterations > 0)):
        try:
            fit = run(scattered(start, settings.generator(number)) if number else start)
        except Collapsed as error:
            failures.append(error)
            continue
        if not number and fit.converged and len(fit.objective):
            fit = _unless_beaten(fit, run, second_start)
        merit = fit.objective[-1] if len(fit.objective) else 0.0
        if symmetric and not number:
            # That run may never have left its saddle, so it wins only by a clear margin.
            merit = merit - _MARGIN * abs(merit) if len(fit.objective) > 2 else -np.inf
        fits = [max([*fits, (merit, fit)], key=lambda pair: pair[0])]
    if not fits:
        raise failures[0]
    return fits[0][1]


def _unless_beaten(fit: Fit[P], run: Callable[[P], Fit[P]], second_start: Callable[[P], P | None]) -> Fit[P]:
    """A fit, or the run from another start if that is clearly better."""
    try:
        if (start := second_start(fit.model)) is None:
            return fit
        other = run(start)
    except (ModelError, ImpossibleEvidence):
        # The caller did not ask for this start, so its failure is not reported.
        return fit
    return other if other.objective[-1] > fit.objective[-1] + _MARGIN / 100 * abs(fit.objective[-1]) else fit


# --- Whether a model's own parameters can tell the states of its hidden variables apart.

# If a posterior varies less than this over the rows, the fit would stop before it left the saddle.
_FLAT, _SAME_WITHIN = 1e-3, 1e-10


def is_symmetric(posteriors: Iterable[Mapping[Name, Any]]) -> bool:
    """Whether two hidden states, or two hidden variables, move in step from row to row, or one never moves.

    Each item holds the posteriors of the same hidden variables, for one row or for many.
    """
    found = [np.column_stack([_columns(each) for each in one.values()]) for one in posteriors]
    columns = np.concatenate(found)
    # A state that zeros rule out everywhere is no other's twin, and its column is left out.
    columns = columns[:, columns.any(0)]
    columns = columns / abs(columns).max(0)
    if (np.ptp(columns, axis=0) < _FLAT).any():
        return True
    marks = np.sort(abs(np.cos(np.arange(len(columns)) ** 2) @ columns))
    return bool((np.diff(marks) < _SAME_WITHIN).any())


def _columns(posterior: Any) -> Array:
    """(rows, states) probabilities, or (rows, 1) means, in standard deviations about 1."""
    if isinstance(posterior, Factor):
        return posterior.values.reshape(-1, posterior.sizes[0])
    means, stds = np.broadcast_arrays(posterior.mean, posterior.std)
    return (1 + (means - means.mean() * (means.size > 1)) / (stds + (stds == 0))).reshape(-1, 1)
