"""The engine of a model whose hidden state is one Gaussian vector."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pgmjax.contraction.kalman.smoother import (
    GaussianState,
    StateMoments,
    StateSpace,
    cost,
    solve,
    solve_alike,
    transient_steps,
)
from pgmjax.core.arrays import Array, is_traced, namespace, nan_where
from pgmjax.core.caching import lazy
from pgmjax.core.errors import EvidenceError, ModelError
from pgmjax.core.matrices import apply, cholesky, diagonal, inverse_triangle, product
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import scalar
from pgmjax.factors.gaussian.forms import definite_root
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.checks import check_unrollable
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.temporal.engine import SequenceEngine, path_arrays
from pgmjax.models.temporal.information import ChainRule, GaussianStep, check_carried
from pgmjax.models.temporal.linear_parameters import (
    FilterRows,
    StepMatrices,
    check_densities,
    components,
    shared_gaps,
)
from pgmjax.models.temporal.reading import check_lengths
from pgmjax.models.temporal.sequences import Belief, Inferred, Sequences, Shaper
from pgmjax.models.temporal.template import Previous, earlier, plain

# The likelihood of a long sequence is found in blocks of steps, whose matrices have about this many entries.
_BLOCK = 2**24


class SmoothedPairs(NamedTuple):
    """What EM needs: smoothing with pairs, on a row for each sequence, or for each of its paths of modes.

    modes: (rows or 1, steps).
    shares: (rows, steps), how much each step counts. That is 0 in padding.
    log_prob: (sequences,)
    """

    rows: FilterRows
    found: StateMoments
    modes: Array
    shares: Array
    log_prob: Array


class KalmanEngine(SequenceEngine):
    """Each step takes an entry of the `tables`. They cover so many steps as the `horizon`, or any for None."""

    # Whether the outputs have noise of their own. If not, they are the state's entries, and stand for them.
    noisy = True

    def __init__(self, tables: StepMatrices, horizon: int | None = None) -> None:
        self.tables, self.horizon = tables, horizon

    @lazy
    def vectors(self) -> Mapping[Name, tuple[Names, Array]]:
        """For each continuous variable, the names of its entries and their places in [state, observation]."""
        d, n = self.tables.system.emission.shape[1:]
        return {
            "state": (components("state", n), np.arange(n)),
            "observation": (components("observation", d), n + np.arange(d)),
        }

    def _entries(self, names: Any) -> tuple[Names, Array]:
        vectors = self.vectors
        chosen = [vectors[name] for name in names]
        return Names([n for scope, _ in chosen for n in scope]), np.concatenate([at for _, at in chosen])

    def _moments(
        self, names: Names, rows: FilterRows, mean: Array, cov: Array, task: str
    ) -> tuple[Names, tuple[Array, Array]]:
        """The entries of some continuous variables and their moments, from those of the state that a task found."""
        if not earlier(names):
            scope, places = self._entries(names)
            return scope, rows.joint(mean, cov, places)
        n, entries, parts = mean.shape[-1], list[Name](), []
        # The places are now in [state, previous state, observation].
        for name in names:
            own, at = self.vectors[plain(name)]
            entries += map(Previous, own) if isinstance(name, Previous) else own
            parts.append(n + at % n if isinstance(name, Previous) else at + n * (at >= n))
        found = solve((rows := rows.with_previous()).problem, task)
        return Names(entries), rows.joint(found.mean, found.cov, np.concatenate(parts))

    def observed(self, sequences: Sequences) -> tuple[Array, Array | None]:
        """The values of all outputs, and the inputs."""
        outputs, size = self.vectors["observation"][0], self.tables.transition_input.shape[-1]
        inputs = sequences.extras.get("inputs")
        if sequences.continuous != outputs or size != (0 if inputs is None else inputs.shape[-1]):
            raise EvidenceError(f"{sequences!r} was encoded by a model with other outputs or inputs")
        if inputs is None:
            return sequences.values, None
        check_lengths("inputs must have a row", inputs, sequences.extras["input_lengths"], sequences)
        # Empty sequences are filtered as one step of padding.
        return sequences.values, inputs if inputs.shape[1] else np.zeros((1, 1, size))

    def times(self, sequences: Sequences, belief: Belief | None, xp: Any = np) -> tuple[Array, Array]:
        """Each step's stage; and 0, or NaN if a traced belief has gone past the horizon."""
        done = 0 if belief is None else scalar(belief.lengths)
        times, end = done + xp.arange(sequences.steps), done + sequences.steps
        stages = namespace(times).minimum(times, (self.horizon or 2) - 1)
        if self.horizon is None:
            return stages, 0.0
        if is_traced(end):
            return stages, nan_where(end > self.horizon, 0.0)
        if end > self.horizon:
            raise EvidenceError(
                f"the parameters vary with time and cover {self.horizon} steps, not {int(end)}"
            )
        return stages, 0.0

    def rows(self, sequences: Sequences, belief: Belief | None = None) -> FilterRows:
        values, inputs = self.observed(sequences)
        shared = sequences.extras.get("seen")
        if shared is None or shared.shape[1:] != values.shape[1:]:
            shared = shared_gaps(values, sequences.live)
        # Under JAX the times are counted in the program, so that they are not a constant as long as the data.
        kinds = self.times(sequences, belief, namespace(values))[0][None]
        start = None if belief is None else belief.state
        if start is not None and np.shape(start.mean)[-1] != self.tables.system.transition.shape[-1]:
            raise EvidenceError(
                f"the belief is about a state of {start.mean.shape[-1]}, and not this model's"
            )
        return FilterRows.of(self.tables, kinds, values, inputs, sequences.lengths, start, shared)

    def _inferred(self, sequences: Sequences, belief: Belief | None, task: str) -> Inferred:
        rows = self.rows(sequences, belief)
        found = solve_alike(rows.problem, task)
        check_densities(found.log_probs, 0 if belief is None else belief.lengths)

        def posterior(names: Names, shaped: Shaper) -> Gaussian:
            scope, moments = self._moments(names, rows, found.mean, found.cov, task)
            return Gaussian.of(scope, *map(shaped, moments))

        return Inferred(
            found.log_probs.sum(1) + self.times(sequences, belief)[1], posterior, last_state(found)
        )

    def filter(self, sequences: Sequences, belief: Belief | None) -> Inferred:
        return self._inferred(sequences, belief, "filter")

    def smooth(self, sequences: Sequences) -> Inferred:
        return self._inferred(sequences, None, "smooth")

    def chain_rule(self, sequences: Sequences, asked: Names) -> ChainRule:
        """An entry that is observed is a constant, and counts for nothing."""
        check_carried(carried := self._carried(sequences), asked)
        found, live, values = self.smooth(sequences), sequences.live[..., None], self.observed(sequences)[0]
        xp, size = namespace(values, live), self.tables.system.transition.shape[-1]
        free = xp.pad(values != values, [(0, 0), (0, 0), (size, 0)], constant_values=True)
        now = free[..., self._entries(asked)[1]]
        before = free[..., np.array([at for name in carried for at in self.vectors[name][1]], int)]
        both = xp.concatenate([before[:, :-1], now[:, 1:]], -1)

        def step(names: Names, times: slice, free: Array, given: int) -> GaussianStep:
            joint = found.posterior(names, lambda array: array[:, times])
            return GaussianStep.of(joint.scope, given, (joint.mean, joint.cov), free & live[:, times])

        later = step(Names([*map(Previous, carried), *asked]), slice(1, None), both, before.shape[-1])
        return ChainRule(found.log_prob, [step(asked, slice(1), now[:, :1], 0), later])

    def _carried(self, sequences: Sequences) -> list[Name]:
        """The variables that bear on the next step, unless they are always observed."""
        return ["state"]

    def pairs(self, sequences: Sequences, weights: Array) -> SmoothedPairs:
        """For sequences that each count so many times."""
        found = solve((rows := self.rows(sequences)).problem, "pairs")
        check_densities(found.log_probs)
        modes = np.zeros((1, sequences.steps), np.int32)
        return SmoothedPairs(rows, found, modes, weights[:, None] * sequences.live, found.log_probs.sum(1))

    def log_prob(self, sequences: Sequences) -> Array:
        problem, total = self.rows(sequences).problem, 0.0
        if is_traced(problem):
            return solve_alike(problem, "likelihood").log_probs.sum(1)
        block, start = _block_of(problem), problem.start
        for first in range(0, sequences.steps, block):
            part = {name: getattr(problem, name)[:, first : first + block] for name in _TIMED}
            lengths = None if problem.lengths is None else problem.lengths - first
            found = solve(problem._replace(lengths=lengths, start=start, **part), "filter")
            check_densities(found.log_probs, first)
            total, start = total + found.log_probs.sum(1), last_state(found)
        return total

    def plan(self, sequences: Sequences, names: Names) -> PlanSummary:
        problem, steps = self.rows(sequences).problem, sequences.steps
        flops, entries, width = self.cost(
            sequences.count, len(problem.seen), steps, transient_steps(problem), names
        )
        if not names and not is_traced(problem):
            entries = entries * min(_block_of(problem), steps) // steps
        return PlanSummary.of_counts(flops, entries, width, 1)

    def cost(self, rows: int, groups: int, steps: int, transient: int, names: Names) -> tuple[int, int, int]:
        """The multiply-adds, numbers and width of a filter or, for some variables, of a smoother."""
        d, n = self.tables.system.emission.shape[1:]
        n *= 1 + any(name.name in self.vectors for name in earlier(names))
        flops, entries = cost(rows, groups, steps, transient, n + d)
        return flops * (2 if names else 1), entries, 2 * n + d - 1

    def best(self, sequences: Sequences, asked: Names) -> StateArrays:
        rows = self.rows(sequences)
        found = solve_alike(rows.problem, "means")
        check_densities(found.log_probs)
        peak, states = rows.log_peak(found, self.noisy), self._modal(asked, rows.values, found.mean)
        return path_arrays(found.log_probs.sum(1), peak, continuous=states)

    def _modal(self, asked: Names, values: Array, mean: Array) -> tuple[Names, Array]:
        """The continuous variables of the best path, and their states."""
        scope = self._entries([name for name in asked if name in self.vectors])[0]
        return scope, mean if self.noisy else namespace(mean, values).where(values == values, values, mean)

    def draw(self, sequences: Sequences, draws: int, seed: Any) -> StateArrays:
        scope, places = self._entries(self.vectors)
        values = self.rows(sequences).draws(draws, seed)[..., places]
        return path_arrays(np.zeros(sequences.count), continuous=(scope, values))


_TIMED = "kinds", "seen", "drift", "values"


def _block_of(problem: StateSpace) -> int:
    groups, _, outputs = problem.seen.shape
    return max(1, int(_BLOCK // (4 * groups * (outputs + problem.drift.shape[-1]) ** 2)))


def last_state(found: StateMoments) -> GaussianState:
    """What a filter needs to go on. It is copied, so as not to hold all the earlier steps in memory."""
    return GaussianState(found.mean[:, -1].copy(), found.cov[:, -1].copy(), found.root)


# --- The steps of a linear model as `LinearGaussian` CPDs, one for each entry of each vector.


def linear_cpds(
    engine: KalmanEngine, sequences: Sequences, kinds: Callable[[int], Any], mode: Name | None = None
) -> list[LinearGaussian]:
    """The CPDs of one sequence's steps. `kinds` gives a stage's entry in the tables, or one for each `mode`."""
    if sequences.batched:
        raise ModelError("unroll takes the inputs of one sequence")
    check_unrollable(sequences.steps, sum(engine.tables.system.emission.shape[1:]))
    tables, inputs, cpds = engine.tables, engine.observed(sequences)[1], []
    system, states, outputs = tables.system, engine.vectors["state"][0], engine.vectors["observation"][0]
    moves = system.transition, system.transition_cov, tables.transition_offset, tables.transition_input
    looks = system.emission, system.emission_cov, tables.emission_offset, tables.emission_input
    for t, stage in enumerate(engine.times(sequences, None)[0].tolist()):
        for names, lag, parts in (states, 1, moves), (outputs, 0, looks):
            matrix, cov, offset, weights = (table[kinds(stage)] for table in parts)
            offset = offset if inputs is None else offset + apply(weights, inputs[0, t])
            parents = [(name, t - lag) for name in states if t >= lag]
            discrete = [] if mode is None else [(mode, t)]
            children = [(name, t) for name in names]
            cpds += _entry_by_entry(children, parents, discrete, matrix[..., : len(parents)], offset, cov)
    return cpds


def _entry_by_entry(
    children: list[Any], parents: list[Any], discrete: list[Any], matrix: Array, offset: Array, cov: Array
) -> list[LinearGaussian]:
    """N(matrix parents + offset; cov), as each entry given those before it. A weight of zero makes no edge."""
    complaint = (
        "unroll needs positive definite covariances, since a CPD has a density, but that of {} is singular"
    )
    upper = cholesky(cov) if is_traced(cov) else definite_root(cov, children, complaint)  # type: ignore[arg-type]
    xp, std = namespace(matrix, offset, cov), diagonal(upper)
    # This takes from each entry its regression on the earlier ones.
    residual = inverse_triangle(upper).mT * std[..., None]
    weights, intercepts = xp.concatenate([product(residual, matrix), -residual], -1), apply(residual, offset)
    cpds = []
    for at, child in enumerate(children):
        row = weights[..., at, : len(parents) + at]
        used: Array = np.ones(row.shape[-1], bool) if is_traced(row) else np.atleast_2d(row).any(0)
        names = [name for name, kept in zip(parents + children, used) if kept]
        cpds.append(
            LinearGaussian(
                child,
                names,
                intercept=intercepts[..., at],
                weights=row[..., used],
                std=std[..., at],
                discrete=discrete,
            )
        )
    return cpds
