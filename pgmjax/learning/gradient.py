"""Gradient ascent for every model: L-BFGS, or an optax optimiser on minibatches, from one start or several."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, TypeVar, final

import jax
import numpy as np
from scipy.special import expit, logit

from pgmjax.contraction.runner.devices import on_device
from pgmjax.core.arrays import Array, as_floats
from pgmjax.core.errors import Error, ImpossibleEvidence, ModelError
from pgmjax.core.options import with_progress
from pgmjax.factors.compact.labelled import Kind
from pgmjax.factors.cpd import Collapsed
from pgmjax.factors.tables.table_cpd import from_counts
from pgmjax.learning.em import best_of
from pgmjax.learning.search import (
    Point,
    across_plateaus,
    in_any_units,
    in_parts,
    is_maximum,
    passes,
    through_noise,
    until_stalled,
)
from pgmjax.learning.settings import Fit, Settings, check_concrete

# --- A pytree's free parameters as one vector, every value of which stands for valid parameters.

# Further out, float64 would round a positive number to 0 or a probability to 1, which would be structural.
_REACH = {"real": np.inf, "weights": 700.0, "rows": 350.0, "chances": 36.0}
# A start is extreme if some probability or weight is below this share of its peers.
EXTREME = 1e-4


@final
class Coordinates:
    """Weights and rows move as logarithms, and chances as log-odds.

    `kinds` and `frozen` are pytrees like the parameters, or prefixes of them; a leaf of `frozen` is
    a flag or a mask. Whatever lies on the edge of its range stays there: an infinite score, a
    weight of 0, a chance of 0 or 1. So does any leaf that does not hold floats.
    """

    def __init__(self, parameters: Any, kinds: Any = "real", frozen: Any = False) -> None:
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(parameters)
        self._leaves = [np.array(leaf, np.float64) if is_float(leaf) else leaf for leaf in leaves]
        self._moving: list[tuple[int, Kind, Array, slice]] = []
        parts, size = [np.empty(0)], 0
        for at, (leaf, kind, held) in enumerate(
            zip(self._leaves, _for_each_leaf(kinds, parameters), _for_each_leaf(frozen, parameters))
        ):
            if not is_float(leaf):
                continue
            if np.shape(held) not in ((), leaf.shape):
                raise ModelError(
                    f"frozen has a mask of shape {np.shape(held)} for parameters of {leaf.shape}"
                )
            with np.errstate(divide="ignore", invalid="ignore"):
                point = leaf if kind == "real" else logit(leaf) if kind == "chances" else np.log(leaf)
            free = np.isfinite(point) & ~np.asarray(held, bool)
            if free.any():
                parts.append(np.clip(point[free], -_REACH[kind], _REACH[kind]))
                self._moving.append((at, kind, free, slice(size, size := size + len(parts[-1]))))
        self.start = np.concatenate(parts)
        # How far each coordinate may be from 0. That is finite for those that are logarithms.
        self.reach = np.empty(size)
        for _, kind, _, span in self._moving:
            self.reach[span] = _REACH[kind]

    def allows(self, vector: Array) -> bool:
        """Whether float64 can hold the parameters that a vector stands for."""
        return bool((abs(vector) <= self.reach).all())

    def parameters(self, vector: Array) -> Any:
        """The pytree that a vector stands for, with NumPy leaves."""
        leaves = list(self._leaves)
        for at, kind, free, span in self._moving:
            part, leaf = vector[span], leaves[at].copy()
            leaf[free] = part if kind == "real" else expit(part) if kind == "chances" else np.exp(part)
            leaves[at] = from_counts(leaves[at], leaf, 0.0, ~free)[0] if kind == "rows" else leaf
        return jax.tree.unflatten(self._tree, leaves)

    def slope(self, parameters: Any, gradient: Any) -> Array:
        """The gradient by the vector, from that by the parameters. Entries that stay are not read."""
        leaves, gradients = self._tree.flatten_up_to(parameters), self._tree.flatten_up_to(gradient)
        slope = np.empty(len(self.start))
        for at, kind, free, span in self._moving:
            by_entry = np.asarray(gradients[at])
            if kind == "rows":
                shares = np.where(free, leaves[at], 0)
                mass = shares.sum(-1, keepdims=True)
                mean = (shares * np.where(free, by_entry, 0)).sum(-1, keepdims=True) / (mass + (mass == 0))
                by_entry = by_entry - mean
            slope[span] = by_entry[free]
            if kind != "real":
                entries = leaves[at][free]
                slope[span] *= entries * (1 - entries) if kind == "chances" else entries
        return slope

    def moderated(self) -> Any:
        """The parameters with their extremes drawn in, or None if they have none. Real numbers count as scores."""
        vector = self.start.copy()
        for _, kind, free, span in self._moving:
            part = vector[span]
            # A row's peer is its mean entry, and an array of weights is as good at any scale.
            centre = -np.log(free.shape[-1]) if kind == "rows" else part.max() if kind == "weights" else 0.0
            extreme = (distances := abs(part - centre)) > -np.log(EXTREME)
            if kind == "rows":
                vector[span] = np.where(extreme & (part < centre), centre, part)
            elif kind == "chances":
                vector[span] = np.where(extreme, np.sign(part), part)
            elif extreme.any():
                vector[span] = (part - centre) / distances.max()
        return None if np.array_equal(vector, self.start) else self.parameters(vector)

    def scattered(self, generator: np.random.Generator, scale: float = 1.0) -> Any:
        """The parameters, moved at random."""
        vector = self.start + scale * generator.standard_normal(len(self.start))
        return self.parameters(np.where(self.allows(vector), vector, self.start))


def is_float(leaf: Any) -> bool:
    """Whether a leaf holds numbers that a gradient can move."""
    return isinstance(leaf, float) or (
        hasattr(leaf, "dtype") and jax.numpy.issubdtype(leaf.dtype, np.floating)
    )


def _for_each_leaf(prefix: Any, tree: Any) -> list[Any]:
    shape: Any
    settings, shape = jax.tree.flatten(prefix)
    try:
        parts = shape.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ModelError(f"frozen must be a pytree of flags or masks like the parameters ({error})") from None
    return [setting for setting, part in zip(settings, parts) for _ in jax.tree.leaves(part)]


P = TypeVar("P")

# From the parameters and the numbers of some rows, or None for all: those rows' log-likelihood and its
# gradient, a pytree like the parameters. The log-likelihood of invalid parameters is NaN or -inf.
Objective: TypeAlias = Callable[[Any, Array | None], tuple[Any, Any]]


def differentiable(log_likelihood: Callable[[Any, Any], Array]) -> Callable[[Any], Objective]:
    """A function from data to the objective of a traceable `log_likelihood(parameters, data)`, a sum over rows.

    Data of one shape share one compilation. For minibatches, the first axis of each of their leaves is rows.
    """
    compiled = jax.jit(jax.value_and_grad(log_likelihood, allow_int=True))

    def on(data: Any) -> Objective:
        placed = cache(lambda: jax.device_put(data))

        def objective(parameters: Any, rows: Array | None) -> tuple[Any, Any]:
            with on_device():
                part = placed() if rows is None else jax.tree.map(lambda leaf: leaf[rows], data)
                value, gradient = compiled(parameters, part)
                return float(value), jax.tree.map(lambda g: np.asarray(g) if is_float(g) else g, gradient)

        return objective

    return on


def ascend(
    objective: Objective,
    start: P,
    settings: Settings,
    rows: int,
    weight: float | None = None,
    *,
    kinds: Any = "real",
    frozen: Any = False,
    guess: P | None = None,
    any_units: bool = False,
    accumulated: bool = False,
) -> Fit[P]:
    """Maximise the log-likelihood less `l2 / 2` times the squares of the free `Coordinates`.

    `weight` is what the rows weigh in all, if not 1 each. The first update goes to a `guess`, if that is better.
    If the parameters multiply inputs in `any_units`, L-BFGS takes turns with Newton's method.
    If minibatches are `accumulated`, L-BFGS takes the sum of their gradients, where Adam would step after each.
    """
    check_concrete(start)
    coordinates, total = Coordinates(start, kinds, frozen), rows if weight is None else weight

    def evaluate(vector: Array, batch: Array | None) -> Point:
        if coordinates.allows(vector):
            parameters, scale = coordinates.parameters(vector), 1 if batch is None else rows / len(batch)
            value, gradient = objective(parameters, batch)
            if np.isfinite(value) and np.isfinite(slope := coordinates.slope(parameters, gradient)).all():
                loss = settings.l2 / 2 * (vector @ vector) - scale * value
                return Point(vector, value, loss / total, (settings.l2 * vector - scale * slope) / total)
        return Point(vector, np.nan, np.inf, vector)

    def whole(vector: Array, _: Array | None = None) -> Point:
        return in_parts(evaluate, vector, settings.batch_size, rows)

    point = best = whole(coordinates.start)
    if point.loss == np.inf:
        raise ImpossibleEvidence(
            "the log-likelihood or its gradient is not finite at the start: the parameters are not valid, "
            "or give some row probability zero"
        )
    history, losses, converged = list[float](), list[float](), not len(point.vector)

    def updates(first: Point) -> Iterator[Point]:
        nonlocal converged
        if guess is not None:
            other = whole(Coordinates(guess, kinds, frozen).start)
            if other.loss < first.loss:
                yield (first := other)
        if (settings.batch_size is not None and not accumulated) or settings.optimizer is not None:
            path = passes(evaluate, first, settings, rows)
            stalled = yield from until_stalled(path, first, settings.tolerance)
            converged = stalled and is_maximum(whole, best, coordinates.reach, settings.tolerance)
        elif any_units:
            converged = yield from in_any_units(whole, first, settings.tolerance)
        else:
            converged = yield from across_plateaus(whole, first, coordinates.reach, settings.tolerance)

    if settings.chains_mix is not None and not converged:
        vector, updated, steady = through_noise(evaluate, point, settings, rows)
        # Draws give the gradient of the log-likelihood, and not its value.
        unknown = np.full(updated, np.nan)
        return Fit(coordinates.parameters(vector), unknown, steady and settings.chains_mix(), rows, unknown)
    steps = islice(updates(point), 0 if converged else settings.max_iterations)
    for further in with_progress(steps, settings.max_iterations, "iteration"):
        history.append(point.log_likelihood)
        losses.append(point.loss)
        # A pass over minibatches may lose ground.
        point, best = further, further if further.loss <= best.loss else best
    if settings.max_iterations and not history:
        history, losses = [point.log_likelihood], [point.loss]
    fitted = coordinates.parameters(best.vector)
    return Fit(
        fitted, np.array(history), converged, rows, -total * np.array(losses), (), float(best.log_likelihood)
    )


class Leaves(NamedTuple):
    """Parameters as a list of arrays: the kind of each, a mask of what is frozen in it, and what they `make`."""

    arrays: list[Array]
    kinds: list[Kind]
    frozen: list[Array]
    make: Callable[[list[Array]], Any]
    # Other arrays, which may be far nearer the maximum. What is frozen in them is not read.
    guess: list[Array] | None = None
    # Whether they multiply the user's own numbers, whose units may be anything.
    any_units: bool = False
    # Why the likelihood has no maximum, if that is known.
    unbounded: str = ""


def climb(
    objective: Objective,
    leaves: Leaves,
    settings: Settings,
    weights: Array,
    used: int,
    symmetric: bool = False,
    second_start: Callable[[list[Array]], list[Array] | None] | None = None,
    exact: bool = True,
) -> Fit[Any]:
    """The best of the ascents from the leaves and from any restarts, as what its leaves make.

    The objective has a row for each of the `weights`. By default, the `second_start` has the extremes drawn in.
    Unless the objective is the `exact` log-likelihood, the fit has none.
    """
    if leaves.unbounded and not settings.l2:
        raise Collapsed(leaves.unbounded)

    def run(start: list[Array]) -> Fit[list[Array]]:
        return ascend(
            objective,
            start,
            settings,
            len(weights),
            weights.sum(),
            kinds=leaves.kinds,
            frozen=leaves.frozen,
            guess=leaves.guess if start is leaves.arrays else None,
            any_units=leaves.any_units,
        )

    def scattered(start: list[Array], generator: np.random.Generator) -> list[Array]:
        # Kinds do not say all that is valid: a matrix may have to be positive definite.
        start = list(map(np.where, leaves.frozen, start, leaves.guess)) if leaves.guess else start
        coordinates = Coordinates(start, leaves.kinds, leaves.frozen)
        trials = (coordinates.scattered(generator, 0.5**halvings) for halvings in range(1, 20))
        return next((trial for trial in trials if np.isfinite(objective(trial, None)[0])), start)

    def moderated(_: list[Array]) -> list[Array] | None:
        # A field's matrix is no array of scores, and its guess has already replaced a start in the wrong units.
        return None if leaves.guess else Coordinates(leaves.arrays, leaves.kinds, leaves.frozen).moderated()

    if settings.chains_mix is None:
        fit = best_of(run, leaves.arrays, scattered, settings, symmetric, second_start or moderated)
    elif settings.restarts:
        raise Error(
            "restarts are compared by their likelihoods, which draws do not give: leave restarts= out"
        )
    else:
        fit = run(leaves.arrays)
    model = leaves.make([as_floats(leaf) if is_float(leaf) else leaf for leaf in fit.model])
    return fit.holding(model, rows_used=used, log_likelihood=fit.log_likelihood if exact else np.nan)


def summed(parts: Sequence[tuple[Array, Objective]]) -> Objective:
    """The sum of objectives, each with the numbers that its rows have among all."""

    def objective(parameters: Any, batch: Array | None) -> tuple[float, Any]:
        total, slope = 0.0, [np.zeros(np.shape(leaf)) for leaf in parameters]
        for numbers, part in parts:
            own = None if batch is None else np.flatnonzero(np.isin(numbers, batch))
            if own is not None and not len(own):
                continue
            value, gradient = part(parameters, None if own is None or len(own) == len(numbers) else own)
            if not np.isfinite(total := total + value):
                break
            slope = [a + b if is_float(b) else a for a, b in zip(slope, gradient)]
        return total, slope

    return objective
