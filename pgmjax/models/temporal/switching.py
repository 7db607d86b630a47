"""The exact engine of a linear model in which discrete variables pick each step: one filter for each of their paths.

The joint state of the discrete variables is the mode.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from pgmjax.contraction.kalman.smoother import GaussianState, StateMoments, in_one_precision, solve
from pgmjax.contraction.kernels.decoding import pick, running_sums
from pgmjax.contraction.path_weights import PathWeights
from pgmjax.contraction.recurrence import execute, scan
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import (
    Array,
    constant,
    finite,
    is_traced,
    joint_states,
    namespace,
    nan_where,
    stream,
    traced_dtype,
    uniform,
)
from pgmjax.core.errors import EvidenceError, ModelError, TooLarge
from pgmjax.core.labels import GAP, Domain
from pgmjax.core.matrices import with_rank
from pgmjax.core.names import Name, Names
from pgmjax.core.options import current_options
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.temporal.columns import agreeing, weighing
from pgmjax.models.temporal.engine import after_choices, path_arrays
from pgmjax.models.temporal.information import UNROLL
from pgmjax.models.temporal.kalman import KalmanEngine, SmoothedPairs, last_state
from pgmjax.models.temporal.linear_parameters import FilterRows, StepMatrices, check_densities, take
from pgmjax.models.temporal.sequences import Belief, Inferred, Sequences, Shaper
from pgmjax.models.temporal.template import Previous, plain

# --- The sequences of modes that a switching model can take, listed in full, and their weights.


class Paths(NamedTuple):
    """Sequences of modes, in order, so that those which begin alike are neighbours.

    modes: (..., paths, steps).
    first: the same shape; whether the path is the first with its modes so far, and so stands for them all.
    origins: (..., paths), which of the earlier paths each continues.
    """

    modes: Array
    first: Array
    origins: Array


def paths_of(moves: Array, stages: Array, allowed: Array, last: Array, alive: Array, most: int) -> Paths:
    """Every way to go on from some paths' `last` modes, by possible `moves` and through `allowed` modes.

    A path that can go no further is kept, with any modes, since it bears on what was believed before then.
    """
    links = []
    for t, (stage, modes) in enumerate(zip(stages.tolist(), allowed)):
        children = moves[stage, last] & modes & alive[:, None]
        alive = children.any(1)
        children[:, 0] |= ~alive
        parents, last = children.nonzero()
        if len(last) > most:
            raise TooLarge(
                f"the exact posterior has a Gaussian for each sequence of modes: {len(last):,} after {t + 1} of "
                f"{len(stages):,} steps, and at this length {most:,} is the limit. "
                "pj.approximate.MomentMatching(model) filters and forecasts approximately, at any length."
            )
        alive = alive[parents]
        links.append((parents, last))
    at = np.arange(len(last))
    modes, ancestors = np.empty((2, len(last), len(links)), np.int32)
    for t in reversed(range(len(links))):
        modes[:, t], ancestors[:, t], at = links[t][1][at], at, links[t][0][at]
    return Paths(modes, np.diff(ancestors, axis=0, prepend=-1) > 0, at)


def stacked(each: list[Paths], steps: int) -> Paths:
    """Several sequences' paths on a leading axis, padded with paths and steps that stand for nothing new."""
    count = max(len(paths.modes) for paths in each)
    modes, first = np.zeros((len(each), count, steps), np.int32), np.zeros((len(each), count, steps), bool)
    origins = np.zeros((len(each), count), np.int32)
    for at, paths in enumerate(each):
        own, length = paths.modes.shape
        modes[at, :own, :length], origins[at, :own] = paths.modes, paths.origins
        first[at, :own, :length], first[at, :own, length:] = paths.first, True
    return Paths(modes, first, origins)


def drawn(shares: Array, noise: Array) -> Array:
    """(sequences, draws): positions in proportion to (sequences, paths) shares, from noise on (0, 1]."""
    sums = running_sums(shares.T).T
    if namespace(sums, noise) is np:
        return np.stack([own.searchsorted(shares * own[-1]) for own, shares in zip(sums, noise)])
    return jax.vmap(jax.numpy.searchsorted)(sums, noise * sums[:, -1:])


def walked(modes: Array, probabilities: Array, stages: Array, noise: Array) -> Array:
    """(sequences, draws, steps) modes, followed by a random move at each of some stages."""
    if not len(stages):
        return modes
    xp = namespace(modes, probabilities, noise)
    sums = running_sums(xp.moveaxis(probabilities, -1, 0))
    last = modes[..., -1].astype(np.int32)
    later = execute(_walk, last, sums, stages, noise, steps=len(stages), terms=last.size * len(sums))
    return xp.concatenate([modes, xp.moveaxis(later[1:], 0, -1)], -1)


def _walk(last: Array, sums: Array, stages: Array, noise: Array) -> Array:
    return scan(lambda modes, stage, share: pick(sums[:, stage][:, modes], share), last, stages, noise)


# --- The exact engine of a linear model in which discrete variables pick each step: one filter for each of their paths.

# One sequence's paths may have this many coefficients in all. A few paths are allowed at any length.
_COEFFICIENTS, _FEW = 2**25, 16
PATH = "sequence of modes"


class ModeTransitions(NamedTuple):
    """By (stage, previous mode, mode): the probability of the move, and the step's entry in the tables."""

    probabilities: Array
    kinds: Array


class Components(NamedTuple):
    """The paths so far, with axes (sequences, paths): each one's weight, last mode and Gaussian."""

    weights: PathWeights
    modes: Array
    state: GaussianState


class SolvedPaths(NamedTuple):
    """Each path's filter, on rows that run over (sequences, paths), and the paths' weights at each step."""

    rows: FilterRows
    found: StateMoments
    modes: Array
    weights: PathWeights

    def counting(self, shares: Array, live: Array, log_prob: Array) -> SmoothedPairs:
        """For EM, from each path's share and the (sequences, steps) that count."""
        modes, shares = (
            a.reshape(-1, live.shape[1]) for a in (self.modes, shares[..., None] * live[:, None])
        )
        return SmoothedPairs(self.rows, self.found, modes, shares, log_prob)


class SwitchingEngine(KalmanEngine):
    """The discrete variables have these `states`, and make these `moves`."""

    def __init__(self, tables: StepMatrices, states: Domain, moves: ModeTransitions) -> None:
        self.tables, self.horizon, self.states, self.moves = tables, None, states, moves

    def codes(self, modes: Array) -> Array:
        """The discrete variables' positions in some modes, on a last axis."""
        return take(joint_states(self.states.sizes, np.int32).T, modes)

    def allowed(self, sequences: Sequences) -> Array:
        """(sequences, steps, modes): those that neither a discrete observation nor a concrete likelihood rules out."""
        allowed = agreeing(sequences, self.states)
        return (
            allowed
            if is_traced(sequences.likelihood)
            else weighing(allowed, sequences.soft, self.states)[0] != 0
        )

    def _most_paths(self, sequences: Sequences) -> int:
        limit = min(_COEFFICIENTS, (current_options().memory_limit or np.inf) / 8 / sequences.count)
        size = sum(self.tables.system.emission.shape[1:])
        return max(_FEW, int(limit // (4 * size * (size + 1) * sequences.steps)))

    def _paths(
        self, sequences: Sequences, stages: Array, allowed: Array, past: Components | None, anywhere: bool
    ) -> Paths:
        """All that is not known to be impossible. Of traced numbers, nothing is known. Paths may start `anywhere`."""

        def known(array: Array) -> Array:
            return np.ones(array.shape, bool) if is_traced(array) else np.asarray(array) != 0

        count, steps, moves = sequences.count, sequences.steps, known(self.moves.probabilities)
        moves[0] |= anywhere
        last, alive = np.zeros((count, 1), int), np.ones((count, 1), bool)
        if past is not None:
            last, alive = np.zeros(past.modes.shape, int), known(past.weights.zeros)
            if is_traced(past.modes, stages):
                moves, stages = np.ones_like(moves), np.zeros(steps, int)
            else:
                last = np.asarray(past.modes)
        size, most = sum(self.tables.system.emission.shape[1:]), self._most_paths(sequences)
        ends = np.full(count, steps) if is_traced(sequences.ends) else np.asarray(sequences.ends)
        listed: dict[bytes, Paths] = {}
        each = []
        for end, *own in zip(ends, known(allowed), last, alive):
            own[0] = own[0][:end]
            if (key := b"".join(part.tobytes() for part in own)) not in listed:
                listed[key] = paths_of(moves, stages[:end], own[0], own[1], own[2], most)
            each.append(listed[key])
        check_result_fits(
            4 * size * (size + 1) * steps * count * max(len(p.modes) for p in each), "the paths of modes"
        )
        return stacked(each, steps)

    def along(self, sequences: Sequences, kinds: Array, start: GaussianState | None = None) -> FilterRows:
        """The rows for `kinds` of shape (sequences, paths, steps)."""
        (values, inputs), count = self.observed(sequences), kinds.shape[1]
        if inputs is not None and len(inputs) > 1:
            inputs = inputs.repeat(count, 0)
        lengths = None if sequences.lengths is None else sequences.lengths.repeat(count)
        kinds = kinds.reshape(-1, sequences.steps)
        return FilterRows.of(self.tables, kinds, values.repeat(count, 0), inputs, lengths, start)

    def solved(
        self, sequences: Sequences, belief: Belief | None, task: str, repeats: Array = None
    ) -> SolvedPaths:
        """The first step of a sequence that `repeats` it from another has weight 1 in every mode."""
        past = None if belief is None else in_one_precision(belief.state)
        if past is not None and not isinstance(past, Components):
            raise EvidenceError(
                "this belief is approximate, so only the filter that made it can go on from it"
            )
        (stages, spoilt), allowed = self.times(sequences, belief), self.allowed(sequences)
        paths, each = (
            self._paths(sequences, stages, allowed, past, repeats is not None),
            np.arange(sequences.count)[:, None],
        )
        before, start = np.roll(paths.modes, 1, -1), None
        if past is not None:
            past = jax.tree.map(lambda array: take(array, each, paths.origins), past)
            before = namespace(past.modes).concatenate([past.modes[..., None], paths.modes[..., :-1]], -1)
            start = GaussianState(*[array.reshape(-1, *array.shape[2:]) for array in past.state])
        moves = stages[None, None], before, paths.modes
        rows = self.along(sequences, take(self.moves.kinds, *moves), start)
        found = solve(rows.problem, task)
        places = each[..., None], np.arange(sequences.steps)[None, None], paths.modes
        chances, (weights, scores), log_probs = in_one_precision(
            (
                take(self.moves.probabilities, *moves),
                weighing(allowed, sequences.soft, self.states),
                found.log_probs,
            )
        )
        chances = take(weights, *places) * chances
        xp, log_probs = namespace(chances, log_probs), log_probs.reshape(chances.shape)
        log_probs = log_probs if scores is None else log_probs + take(scores, *places)
        if repeats is not None:
            repeated = repeats[:, None, None] & (np.arange(sequences.steps) == 0)
            chances = xp.where(repeated, take(allowed, *places), chances)
            log_probs = xp.where(repeated, 0, log_probs)
        # Traced lengths were not known to the listing, so padding takes only mode 0 of all that were listed.
        logs, zeros = PathWeights.of(xp.where(sequences.live[:, None], chances, paths.modes == 0))
        if past is not None:
            logs, zeros = logs + past.weights.logs[..., None], zeros * past.weights.zeros[..., None]
        zeros = zeros * paths.first
        log_probs = xp.where(xp.isnan(log_probs) & (PathWeights.of(chances).zeros == 0), 0, log_probs)
        check_densities(log_probs, 0 if belief is None else belief.lengths)
        return SolvedPaths(rows, found, paths.modes, PathWeights(logs + log_probs.cumsum(-1) + spoilt, zeros))

    def _inferred(self, sequences: Sequences, belief: Belief | None, task: str) -> Inferred:
        rows, found, modes, weights = self.solved(sequences, belief, task)
        shares, totals = weights.normalised()
        if task == "smooth":
            shares = namespace(shares).broadcast_to(shares[..., -1:], shares.shape)
        total = totals[:, -1]
        state = GaussianState(
            *[array.reshape(*modes.shape[:2], *array.shape[1:]) for array in last_state(found)]
        )
        logs = weights.logs[..., -1] - finite(total)[:, None]
        going_on = Components(PathWeights(logs, weights.zeros[..., -1]), modes[..., -1], state)
        posterior = self.posterior(rows, found.mean, found.cov, modes, shares, task)
        counted = PathWeights(*[part[..., -1:] for part in weights]) if task == "smooth" else weights
        return Inferred(total, posterior, going_on, in_logs=partial(self.log_posterior, modes, counted))

    def _matching(self, modes: Array, names: Sequence[Name]) -> tuple[Domain, Array]:
        """Some discrete variables, and which of their joint states some modes have, on an axis for each."""
        asked = Domain(names, [self.states[plain(name)] for name in names])
        matches: Array = np.ones((1,) * modes.ndim, bool)
        for axis, name in enumerate(asked):
            own = np.roll(modes, 1, -1) if isinstance(name, Previous) else modes
            codes = self.codes(own)[..., self.states.number(plain(name))]
            matches = matches[..., None] & (
                codes[(..., *[None] * (axis + 1))]
                == with_rank(np.arange(asked.sizes[axis]), matches.ndim + 1)
            )
        return asked, matches

    def log_posterior(self, modes: Array, weights: PathWeights, names: Names, shaped: Shaper) -> Factor:
        """That of some discrete variables in logarithms, from (sequences, components, steps) modes and weights."""
        asked, matches = self._matching(modes, names)
        logs, zeros = (part[(..., *[None] * len(asked))] for part in weights)
        own, totals = (
            PathWeights(logs, zeros * matches).summed().log(),
            PathWeights(logs, zeros).summed().log(),
        )
        own = own - finite(totals)
        return Factor.of(asked.names, shaped(own), asked.labels, True)

    def posterior(
        self,
        rows: FilterRows,
        mean: Array,
        cov: Array,
        modes: Array,
        shares: Array,
        task: str,
        of: str = PATH,
    ) -> Any:
        """The maker of posteriors, from components that have `modes` and `shares`: (sequences, components, steps)."""
        count, weights = modes.shape[1], shares.swapaxes(1, 2)

        def posterior(names: Names, shaped: Shaper) -> Any:
            asked, matches = self._matching(modes, [name for name in names if plain(name) in self.states])
            table = weights[(slice(None), slice(None), *[None] * len(asked))] * np.moveaxis(matches, 1, -1)
            if len(asked) == len(names):
                return Factor.of(asked.names, shaped(table.sum(-1)), asked.labels)
            scope, moments = self._moments(Names([n for n in names if n not in asked]), rows, mean, cov, task)
            parts = [part.reshape(-1, count, *part.shape[1:]).swapaxes(1, 2) for part in moments]
            if count == 1 and not asked:
                return Gaussian.of(scope, *[shaped(part[:, :, 0]) for part in parts])
            parts = [part[(slice(None), slice(None), *[None] * len(asked))] for part in parts]
            parts[0] = namespace(parts[0]).broadcast_to(parts[0], (*table.shape, len(scope)))
            picks = Factor.of(Names([*asked, of]), shaped(table), (*asked.labels, None))
            return Mixture(picks, Gaussian.of(scope, *map(shaped, parts)))

        return posterior

    def chain_rule(self, sequences: Sequences, asked: Names) -> NoReturn:
        raise EvidenceError(
            f"a switching model's posterior at each step is a mixture, whose entropy has no closed form. {UNROLL}"
        )

    def pairs(self, sequences: Sequences, weights: Array) -> SmoothedPairs:
        """Each path counts in proportion to its posterior."""
        solved = self.solved(sequences, None, "pairs")
        posterior, log_prob = (part[..., -1] for part in solved.weights.normalised())
        return solved.counting(posterior * weights[:, None], sequences.live, log_prob)

    def log_prob(self, sequences: Sequences) -> Array:
        return self.solved(sequences, None, "likelihood").weights.normalised()[1][:, -1]

    def plan(self, sequences: Sequences, names: Names, anywhere: bool = False) -> PlanSummary:
        stages, allowed, steps = self.times(sequences, None)[0], self.allowed(sequences), sequences.steps
        try:
            paths, listed = self._paths(sequences, stages, allowed, None, anywhere).modes.shape[1], True
        except TooLarge:
            paths, listed = self._most_paths(sequences) + 1, False
        rows = sequences.count * paths
        found = PlanSummary.of_counts(*self.cost(rows, rows, steps, steps, names), paths)
        return found if listed else replace(found, feasible=False)

    def best(self, sequences: Sequences, asked: Names) -> StateArrays:
        rows, found, modes, weights = self.solved(sequences, None, "means")
        total, live = weights.normalised()[1][:, -1], weights.zeros[..., -1] != 0
        xp, peaks = namespace(total), rows.log_peak(found, self.noisy).reshape(live.shape)
        # Infinite densities cannot be compared.
        tied = (live & (peaks == np.inf)).sum(1) > 1
        if not is_traced(tied) and tied.any():
            raise ModelError(
                "with a singular covariance, several sequences of modes have an infinite density, "
                "so none is the most probable. smooth gives the probability of each."
            )
        scores = xp.where(live, weights.logs[..., -1] + peaks, -np.inf)
        best = np.arange(len(live)), scores.argmax(1)
        mean = take(found.mean.reshape(*modes.shape, -1), *best)
        states = self._modal(asked, rows.values[:: live.shape[1]], mean)
        log_prob = nan_where(tied, scores[best] - finite(total))
        return path_arrays(total, log_prob, discrete=self._labelled(take(modes, *best)), continuous=states)

    def draw(self, sequences: Sequences, draws: int, seed: Any) -> StateArrays:
        modes, total = self._drawn_modes(sequences, self.times(sequences, None)[0], draws, stream(seed, 0))
        scope, places = self._entries(self.vectors)
        values = np.zeros((*modes.shape, len(places)))
        if draws:
            values = (
                self._following(sequences, modes).draws(1, stream(seed, 1))[..., places].reshape(values.shape)
            )
        values = after_choices(values, sequences, self.moves.probabilities, (self.tables, sequences.extras))
        return path_arrays(total, discrete=self._labelled(modes), continuous=(scope, values))

    def _following(self, sequences: Sequences, modes: Array) -> FilterRows:
        """The rows for some (sequences, paths, steps) modes."""
        stages, before = self.times(sequences, None)[0][None, None], namespace(modes).roll(modes, 1, -1)
        return self.along(sequences, take(self.moves.kinds, stages, before, modes))

    def _drawn_modes(self, sequences: Sequences, stages: Array, n: int, seed: Any) -> tuple[Array, Array]:
        """(sequences, draws, steps), and ln P(observations). Paths are listed only as far as anything is seen."""
        seen = (sequences.values == sequences.values).any(-1) | (sequences.codes != GAP).any(-1)
        for weights in sequences.soft.values():
            seen = seen | (weights.entries != weights.neutral).any(-1)
        steps = sequences.steps if is_traced(seen) else int(np.asarray(seen).nonzero()[1].max(initial=0)) + 1
        check_result_fits(4 * sequences.steps * sequences.count * n, "the draws", "Ask for fewer at a time.")
        chosen, total = self._drawn_paths(_beginning(sequences, steps), n, seed)
        noise = uniform(seed, (sequences.steps - steps, sequences.count, n), traced_dtype(seed, total))
        return walked(chosen, constant(self.moves.probabilities), stages[steps:], noise), total

    def _drawn_paths(self, sequences: Sequences, n: int, seed: Any) -> tuple[Array, Array]:
        """The same, with every path listed."""
        _, _, paths, weights = self.solved(sequences, None, "filter")
        shares, totals = weights.normalised()
        noise = uniform(seed, (sequences.count, n), traced_dtype(seed, shares), 1)
        return take(
            paths, np.arange(sequences.count)[:, None], drawn(constant(shares[..., -1]), noise)
        ), totals[:, -1]

    def _labelled(self, modes: Array) -> tuple[Domain, Array]:
        return self.states, self.codes(modes)


def _beginning(sequences: Sequences, steps: int) -> Sequences:
    ends, extras = namespace(sequences.ends).minimum(sequences.ends, steps), {}
    if "inputs" in sequences.extras:
        extras = {"inputs": sequences.extras["inputs"][:, :steps], "input_lengths": ends}
    lengths = None if sequences.lengths is None else ends
    return sequences.stepwise(lambda array, _: array[:, :steps], lengths=lengths, extras=extras)
