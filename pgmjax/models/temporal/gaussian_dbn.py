"""A DBN with hidden linear Gaussian variables, as a linear model that its discrete variables may switch.

The state holds all the continuous variables of a slice, and any of them may be seen, without noise.
"""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.kalman.covariances import System
from pgmjax.contraction.kalman.smoother import GaussianState, in_one_precision, solve
from pgmjax.contraction.kernels.decoding import draw
from pgmjax.contraction.path_weights import PathWeights
from pgmjax.contraction.recurrence import loop
from pgmjax.core.arrays import (
    Array,
    as_floats,
    constant,
    finite,
    is_traced,
    joint_states,
    log,
    namespace,
    nan_unless,
    traced_dtype,
    uniform,
)
from pgmjax.core.caching import lazy
from pgmjax.core.errors import UnobservedParent
from pgmjax.core.labels import GAP
from pgmjax.core.matrices import apply, product
from pgmjax.core.names import Name, Names
from pgmjax.factors.tables.checks import check_tables_fit
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.temporal.engine import path_arrays
from pgmjax.models.temporal.kalman import KalmanEngine, SmoothedPairs
from pgmjax.models.temporal.linear_parameters import StepMatrices, take
from pgmjax.models.temporal.sequences import Belief, Inferred, Sequences
from pgmjax.models.temporal.switching import Components, ModeTransitions, SwitchingEngine
from pgmjax.models.temporal.template import Previous, TwoSlices, plain

# --- A switching model whose continuous interface is seen at most steps, such as an autoregressive HMM with gaps.
#
# Where all of that interface is seen, the past bears on the future only through the mode. So a sequence is cut
# there into segments, paths of modes are listed within each, and a chain over the modes at the cuts joins
# them. The cost is exponential only in the longest run of gaps.
#
# Each segment but the first starts by repeating the last step of the one before, which then counts for nothing.

# So many paths are sooner listed whole.
_FEW_PATHS = 2**10


class Cuts(NamedTuple):
    """(sequences, segments): each one's first step and length. Those left over have a blank step and no more."""

    starts: Array
    lengths: Array
    # (sequences, steps): the segment in which each step counts.
    owners: Array


def cuts_of(engine: SwitchingEngine, sequences: Sequences, interface: list[Any]) -> Cuts | None:
    """The fewest segments that are no longer than the longest must be, or None if cutting is of no use."""
    # Values that are being differentiated may come with a concrete mask.
    mask = sequences.extras.get("seen", sequences.values)
    if is_traced(mask, sequences.codes, sequences.lengths):
        return None
    if prod(engine.states.sizes) ** min(sequences.steps, 64) <= _FEW_PATHS:
        return None
    if set(engine.states) <= set(sequences.states).difference(sequences.gaps or ()):
        return None
    if not set(interface) <= set(sequences.continuous):
        return None
    columns = np.asarray(mask)[..., [name in interface for name in sequences.continuous]]
    seen: Array = (columns if columns.dtype == bool else ~np.isnan(columns)).all(-1)
    lasts = np.maximum(np.asarray(sequences.ends), 1) - 1
    places = [np.union1d(np.flatnonzero(own[:last]), [0, last]) for own, last in zip(seen, lasts)]
    reach = max(int(np.diff(own).max(initial=1)) for own in places)
    if reach + 1 >= sequences.steps:
        return None
    chosen = []
    for own in places:
        furthest, at, cuts = own.searchsorted(own + reach, "right") - 1, 0, [0]
        while len(cuts) == 1 or at + 1 < len(own):
            cuts.append(own[at := furthest[at]])
        chosen.append(np.array(cuts))
    starts, lengths = np.zeros((2, len(chosen), max(map(len, chosen)) - 1), np.int32)
    for at, ends in enumerate(chosen):
        starts[at, : len(ends) - 1], lengths[at, : len(ends) - 1] = ends[:-1], np.diff(ends) + 1
    owners = np.stack([ends[1:-1].searchsorted(np.arange(sequences.steps)) for ends in chosen])
    return Cuts(starts, lengths, owners)


def pieces_of(sequences: Sequences, cuts: Cuts) -> Sequences:
    """The segments as sequences of their own."""
    each, offsets = np.arange(sequences.count)[:, None, None], np.arange(cuts.lengths.max())
    times = np.minimum(cuts.starts[..., None] + offsets, sequences.steps - 1)
    inside = offsets < cuts.lengths[..., None]

    def cut(array: Array, gap: float) -> Array:
        own = array if is_traced(array) else np.asarray(array)
        taken = namespace(own).where(inside[..., None], own[each, times], gap)
        return taken.reshape(cuts.starts.size, *taken.shape[2:])

    return sequences.stepwise(cut, lengths=np.maximum(cuts.lengths, 1).ravel(), extras={})


@final
class SegmentPaths:
    """The paths of every segment, solved for a task. Arrays here start with (sequences * segments, paths)."""

    def __init__(self, engine: SwitchingEngine, sequences: Sequences, cuts: Cuts, task: str) -> None:
        self.engine, self.shape, self.size = engine, cuts.starts.shape, prod(engine.states.sizes)
        each, offsets = np.arange(sequences.count)[:, None], np.arange(cuts.lengths.max())
        pieces = pieces_of(sequences, cuts)
        lengths = pieces.ends
        self.repeats = np.arange(len(lengths)) % self.shape[1] > 0
        self.counted = pieces.live & ~(self.repeats[:, None] & (offsets == 0))
        self.solved = engine.solved(pieces, None, task, self.repeats)
        # Where each step of each sequence stands among the segments and their steps.
        within = np.arange(sequences.steps) - cuts.starts[each, cuts.owners]
        self.places = each * self.shape[1] + cuts.owners, np.minimum(within, offsets[-1])
        modes = self.solved.modes
        self.first, self.last = modes[..., 0], modes[np.arange(len(modes)), :, lengths - 1]
        self.whole = PathWeights(*[part[..., -1] for part in self.solved.weights])
        self.before, self.log_prob = self._messages(self.whole)

    def _messages(
        self, paths: PathWeights, backward: bool = False, best: bool = False
    ) -> tuple[PathWeights, Array]:
        """For each path, the weight of all that is before its segment, or after; and ln of each sequence's total."""
        near, far = (self.last, self.first) if backward else (self.first, self.last)
        modes, xp = np.arange(self.size), namespace(*paths)
        joins = (near[..., None, None] == modes[:, None]) & (far[..., None, None] == modes)
        logs, zeros = (part[..., None, None] for part in paths)
        links = PathWeights(xp.where(joins, logs, -np.inf), zeros * joins).summed(best)
        links = PathWeights(
            *[part.reshape(*self.shape, self.size, self.size).swapaxes(0, 1) for part in links]
        )
        ones = xp.ones((self.shape[0], self.size), links.logs.dtype)
        end, (messages, scales) = loop(
            partial(_passed, best=best), PathWeights(0 * ones, ones), links, backward
        )
        rows = np.arange(len(near))[:, None]
        own = PathWeights(*[part.swapaxes(0, 1).reshape(-1, self.size)[rows, near] for part in messages])
        logs, zeros = end.summed(best)
        return own, scales.sum(0) + logs + log(zeros)

    def smoothed(self) -> PathWeights:
        """Each path's posterior, up to a scale."""
        after, _ = self._messages(self.whole, backward=True)
        return self.whole.times(self.before).times(after)

    def inferred(self, smooth: bool) -> Inferred:
        """The posteriors, each of which mixes the paths of its own segment."""
        rows, found, modes, weights = self.solved
        around = PathWeights(*[part[..., None] for part in (self.smoothed() if smooth else self.before)])
        weights = around if smooth else weights.times(around)
        shares = namespace(*weights).broadcast_to(weights.normalised()[0], modes.shape)
        posterior = self.engine.posterior(
            rows, found.mean, found.cov, modes, shares, "smooth" if smooth else "filter"
        )

        def in_order(array: Array) -> Array:
            return namespace(array).broadcast_to(array, (len(modes), *array.shape[1:]))[self.places]

        def ordered(make: Any) -> Any:
            return lambda names, shaped: make(names, lambda array: shaped(in_order(array)))

        in_logs = partial(self.engine.log_posterior, modes, weights)
        return Inferred(self.log_prob, ordered(posterior), in_logs=ordered(in_logs))

    def best_modes(self) -> tuple[Array, Array]:
        """The (sequences, steps) modes whose best continuous values have the greatest density, and ln of that."""
        rows, found, modes, _ = self.solved
        repeated = rows.problem._replace(lengths=self.repeats.repeat(modes.shape[1]).astype(np.int32))
        peaks = rows.log_peak(found, False) - rows._replace(problem=repeated).log_peak(found, False)
        paths = self.whole._replace(logs=self.whole.logs + peaks.reshape(modes.shape[:2]))
        before, best = self._messages(paths, best=True)
        return self._backtracked(paths.times(before), np.zeros((*self.shape[::-1], 1)), True)[:, 0], best

    def drawn_modes(self, noise: Array) -> Array:
        """(sequences, draws, steps), from (segments, sequences, draws) noise on (0, 1]."""
        return self._backtracked(self.whole.times(self.before), noise, False)

    def _backtracked(self, paths: PathWeights, noise: Array, best: bool) -> Array:
        """From the last segment back, a path that ends in the mode in which the next one starts."""
        xp, each = namespace(*paths, noise), np.arange(self.shape[0])[:, None]

        def step(following: Array, now: Any) -> tuple[Array, Array]:
            (scores, first, last), luck = now
            fits = (last.T[..., None] == following[None]) | (following == GAP)[None]
            scores = xp.where(fits, scores.T[..., None], np.finfo(scores.dtype).min)
            chosen = scores.argmax(0) if best else draw(scores, luck)
            return first[each, chosen], chosen

        scores = constant(xp.where(paths.zeros == 0, -np.inf, paths.logs))
        by_segment = [a.reshape(*self.shape, -1).swapaxes(0, 1) for a in (scores, self.first, self.last)]
        _, chosen = loop(step, xp.full(noise.shape[1:], GAP, np.int32), (by_segment, noise), reverse=True)
        segment, offset = (place[:, None] for place in self.places)
        chosen = chosen.swapaxes(0, 1).reshape(prod(self.shape), noise.shape[2])
        return take(self.solved.modes, segment, chosen[segment, np.arange(noise.shape[2])[:, None]], offset)


def _passed(
    message: PathWeights, link: PathWeights, best: bool
) -> tuple[PathWeights, tuple[PathWeights, Array]]:
    """The message after one more segment, with its scale put aside."""
    logs, zeros = link.times(jax.tree.map(lambda part: part[..., None], message)).summed(best)
    xp = namespace(logs, zeros)
    scale = constant(xp.where(zeros == 0, -np.inf, logs).max(1))
    scale = finite(scale)
    return PathWeights(logs - scale[:, None], zeros), (message, scale)


# --- A DBN with hidden linear Gaussian variables, as a linear model that its discrete variables may switch.

_ADVICE = "Hidden continuous variables need the joint state of the discrete ones, so those must be few."


def lowered(template: TwoSlices) -> KalmanEngine:
    """The engine that answers for a template."""
    return (
        _SwitchingSlices if any(name in template.states for name in template.variables) else _LinearSlices
    )(template)


def is_linear(template: TwoSlices) -> bool:
    """Whether it has continuous parents and no modes, so that one Kalman filter serves wherever the gaps are."""
    cpds = [*template.first.values(), *template.step.values()]
    has_parents = any(plain(name) not in template.states for name in template.parents)
    return has_parents and all(cpd.as_linear() for cpd in cpds)


def nonlinear(template: TwoSlices) -> Any:
    """A CPD that has a continuous variable and is no `LinearGaussian`, or None."""
    cpds = [*template.first.values(), *template.step.values()]
    return next((cpd for cpd in cpds if cpd.continuous and not cpd.as_linear()), None)


def made(belief: Belief | None) -> bool:
    """Whether a belief is one of such an engine, which alone can go on from it."""
    return belief is not None and isinstance(belief.state, GaussianState | Components)


class _LinearSlices(KalmanEngine):
    """A stage is the first slice or a later one, and then the joint state of the scheduled parents."""

    noisy = False

    def __init__(self, template: TwoSlices) -> None:
        domain, cpds = template.states, [*template.first.values(), *template.step.values()]
        continuous = Names([name for name in template.variables if name not in domain])
        if (cpd := nonlinear(template)) is not None:
            raise UnobservedParent(
                f"{cpd.title()} is not linear Gaussian, so every continuous parent must be observed at every step.",
                "Otherwise give unroll(n) to pj.approximate.likelihood_weighting, which estimates marginals.",
            )
        parents = dict.fromkeys(name for cpd in cpds for name in cpd.parents if plain(name) in domain)
        scheduled = [name for name in parents if plain(name) not in template.variables]
        # Scheduled parents come first, so that without discrete variables a step's kind is its stage.
        picking = dict.fromkeys([*scheduled, *[n for c in cpds if c.child in continuous for n in c.discrete]])
        self.template, self.continuous, self.horizon = template, continuous, None
        self.states = domain.subset([at for at, name in enumerate(domain) if name in template.variables])
        # The sizes of the scheduled parents, and of all the discrete ones that pick the continuous CPDs.
        self.scheduled = {name: len(domain[plain(name)]) for name in scheduled}
        self.picking = {name: len(domain[plain(name)]) for name in picking}
        entries = 16 * prod(self.picking.values()) * len(continuous) ** 2
        check_tables_fit("the matrices of each joint state", entries, self.picking, _ADVICE)
        self.tables = self._tabulated()

    @lazy
    def vectors(self) -> Mapping[Name, tuple[Names, Array]]:
        size = len(self.continuous)
        return {name: (Names([name]), np.array([size + at])) for at, name in enumerate(self.continuous)}

    def _tabulated(self) -> StepMatrices:
        slices = in_one_precision([self._equations(c) for c in (self.template.first, self.template.step)])
        xp, size = namespace(*slices[0], *slices[1]), len(self.continuous)
        weights, intercepts, stds = (xp.concatenate(parts) for parts in zip(*slices))
        eye = xp.broadcast_to(np.eye(size, dtype=weights.dtype), (len(weights), size, size))
        # How each variable moves with the noise of each, through the arrows within the slice.
        effects = xp.linalg.inv(eye - weights[..., size:])
        root, none = (effects * stds[:, None]).mT, xp.zeros_like(eye)
        system = System(
            product(effects, weights[..., :size]), product(root.mT, root), eye, none, root, none, root
        )
        return StepMatrices(system, apply(effects, intercepts), none[..., 0], none[..., :0], none[..., :0])

    def _equations(self, cpds: Mapping[Name, Any]) -> list[Array]:
        """For each joint state of the picking parents: weights on (previous, current), intercepts and spreads."""
        codes, count = _joint_states(self.picking), prod(self.picking.values())
        columns, rows = [*map(Previous, self.continuous), *self.continuous], []
        for cpd in (cpds[name] for name in self.continuous):
            parents, found = cpd.continuous[:-1], []
            for numbers, tail in (cpd.weights, (len(parents),)), (cpd.intercept, ()), (cpd.std, ()):
                xp = namespace(numbers := as_floats(numbers))
                numbers = xp.broadcast_to(numbers, (*cpd.sizes, *tail))[tuple(codes[n] for n in cpd.discrete)]
                found.append(xp.broadcast_to(numbers, (count, *tail)))
            places = np.eye(len(columns), dtype=found[0].dtype)[[columns.index(name) for name in parents]]
            rows.append([product(found[0], places), *found[1:]])
        return [namespace(*parts).stack(parts, 1) for parts in zip(*in_one_precision(rows))]

    def _carried(self, sequences: Sequences) -> list[Name]:
        known = sequences.known()
        return [name for name in self.template.interface if name not in known]

    def observed(self, sequences: Sequences) -> tuple[Array, None]:
        given, values = sequences.continuous, sequences.values
        wider = namespace(values).pad(values, [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
        return wider[..., np.array([given.index(n) if n in given else -1 for n in self.continuous])], None

    def times(self, sequences: Sequences, belief: Belief | None, xp: Any = np) -> tuple[Array, Array]:
        stages = super().times(sequences, belief, xp)[0]
        codes, valid = self.template.scheduled(0 if belief is None else belief.lengths, sequences.steps)
        stages = _numbered(stages, self.scheduled, codes)
        return stages, nan_unless(valid, 0.0) if is_traced(valid) else 0.0

    def filter(self, sequences: Sequences, belief: Belief | None) -> Inferred:
        if belief is not None and belief.approximate is None and not made(belief):
            so_far = {"log_prob": belief.log_prob, "lengths": belief.lengths}
            belief = Belief(
                belief.variables, None, None, state=self._resumed(belief, sequences.count), **so_far
            )
        return super().filter(sequences, belief)

    def _resumed(self, belief: Belief, count: int) -> Any:
        """The state of a belief that was made while every continuous parent was seen."""
        interface, size = self.template.interface, len(self.continuous)
        columns = [
            belief[n].mean.reshape(count) if n in interface else np.zeros(count) for n in self.continuous
        ]
        certain = np.zeros((count, size, size))
        return GaussianState(namespace(*columns).stack(columns, -1), certain, certain)


@final
class _SwitchingSlices(_LinearSlices, SwitchingEngine):
    """A mode is the joint state of the discrete variables."""

    def __init__(self, template: TwoSlices) -> None:
        super().__init__(template)
        sizes = dict(zip(self.states, self.states.sizes))
        shape = prod(self.scheduled.values()), *[prod(sizes.values())] * 2
        check_tables_fit("the moves between joint states", 4 * prod(shape), self.states, _ADVICE)
        codes = {name: each[:, None, None] for name, each in _joint_states(self.scheduled).items()}
        for name, each in _joint_states(sizes).items():
            codes[Previous(name)], codes[name] = each[None, :, None], each[None, None]
        chances: list[Any] = []
        for cpds in template.first, template.step:
            tables = [cpds[name].to_table() for name in sizes]
            chances.append([take(as_floats(t.values), *[codes[name] for name in t.scope]) for t in tables])
        chances = [prod(factors) for factors in in_one_precision(chances)]
        xp = namespace(*chances)
        kinds = [np.broadcast_to(_numbered(later, self.picking, codes), shape) for later in (0, 1)]
        self.moves = ModeTransitions(
            xp.concatenate([xp.broadcast_to(each, shape) for each in chances]), np.concatenate(kinds)
        )

    def _cuts(self, sequences: Sequences) -> Cuts | None:
        interface = [name for name in self.template.interface if name in self.continuous]
        return None if self.scheduled else cuts_of(self, sequences, interface)

    def segments(self, sequences: Sequences, task: str) -> SegmentPaths | None:
        """The sequences cut where the continuous interface is seen, if that is of use."""
        cuts = self._cuts(sequences)
        return None if cuts is None else SegmentPaths(self, sequences, cuts, task)

    def plan(self, sequences: Sequences, names: Names, anywhere: bool = False) -> PlanSummary:
        cuts = self._cuts(sequences)
        return super().plan(
            sequences if cuts is None else pieces_of(sequences, cuts), names, cuts is not None
        )

    def log_prob(self, sequences: Sequences) -> Array:
        cut = self.segments(sequences, "likelihood")
        return cut.log_prob if cut else super().log_prob(sequences)

    def _inferred(self, sequences: Sequences, belief: Belief | None, task: str) -> Inferred:
        cut = self.segments(sequences, task) if belief is None else None
        return cut.inferred(task == "smooth") if cut else super()._inferred(sequences, belief, task)

    def pairs(self, sequences: Sequences, weights: Array) -> SmoothedPairs:
        if (cut := self.segments(sequences, "pairs")) is None:
            return super().pairs(sequences, weights)
        shares = cut.smoothed().normalised()[0] * weights.repeat(cut.shape[1])[:, None]
        return cut.solved.counting(shares, cut.counted, cut.log_prob)

    def best(self, sequences: Sequences, asked: Names) -> StateArrays:
        if (cut := self.segments(sequences, "means")) is None:
            return super().best(sequences, asked)
        (modes, best), total = cut.best_modes(), cut.log_prob
        rows = self._following(sequences, modes[:, None])
        states = self._modal(asked, rows.values, solve(rows.problem, "means").mean)
        log_prob = best - finite(total)
        return path_arrays(total, log_prob, discrete=self._labelled(modes), continuous=states)

    def _drawn_paths(self, sequences: Sequences, n: int, seed: Any) -> tuple[Array, Array]:
        if (cut := self.segments(sequences, "likelihood")) is None:
            return super()._drawn_paths(sequences, n, seed)
        noise = uniform(seed, (*cut.shape[::-1], n), traced_dtype(seed, cut.log_prob), 1)
        return cut.drawn_modes(noise), cut.log_prob

    def _resumed(self, belief: Belief, count: int) -> Components:
        sizes = dict(zip(self.states, self.states.sizes))
        carried = {name: size for name, size in sizes.items() if name in self.template.interface}
        shares = belief[list(carried)].values.reshape(count, -1) if carried else np.ones((count, 1))
        # The other discrete variables have no bearing on the next slice.
        modes = _numbered(0, sizes, dict.fromkeys(sizes, 0) | _joint_states(carried))
        state = [part[:, None].repeat(shares.shape[1], 1) for part in super()._resumed(belief, count)]
        weights = PathWeights.each(shares).in_unit()
        return Components(weights, np.broadcast_to(modes, shares.shape), GaussianState(*state))


def _joint_states(sizes: Mapping[Name, int]) -> dict[Name, Array]:
    """Each variable's position in each of their joint states."""
    return dict(zip(sizes, joint_states(list(sizes.values()))))


def _numbered(number: Array, sizes: Mapping[Name, int], codes: Mapping[Name, Array]) -> Array:
    """A number, followed by some variables' positions as further digits."""
    for name, size in sizes.items():
        number = number * size + codes[name]
    return number
