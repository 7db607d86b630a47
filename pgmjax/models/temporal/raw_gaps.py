"""A DBN with discrete variables and continuous parents, on traced observations that may have gaps anywhere.

A gap in such a parent costs a Gaussian for each path of modes through its run of gaps. A compiled program cannot be
ready for every run. So it takes the parents as seen, and hands any sequence in which one is not to the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.recurrence import any_in_batch
from pgmjax.contraction.runner.tracing import concretely, for_host
from pgmjax.core.arrays import Array, constant, marked_where, namespace, uniform
from pgmjax.core.labels import GAP
from pgmjax.core.matrices import with_rank
from pgmjax.core.names import Names
from pgmjax.core.options import Options
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.temporal.discrete import SliceEngine
from pgmjax.models.temporal.engine import SequenceEngine, after_choices
from pgmjax.models.temporal.gaussian_dbn import lowered, nonlinear
from pgmjax.models.temporal.information import ChainRule
from pgmjax.models.temporal.sequences import Belief, Beliefs, Inferred, Sequences, Shaper
from pgmjax.models.temporal.template import plain


class _Ask(NamedTuple):
    """An engine's method, and for `filter` or `smooth` the variables whose posterior is wanted."""

    method: str
    names: Names = Names()
    in_logs: bool = False
    # How many draws to make, or how many steps to forecast.
    number: int = 0

    def of(self, engine: SequenceEngine, sequences: Sequences, noise: Array) -> list[Array]:
        """The answer, as arrays whose first axis is the sequences. The `noise` seeds any draws."""
        if self.method == "log_prob":
            return [engine.log_prob(sequences)]
        if self.method == "best":
            best = engine.best(sequences, self.names)
            return [best.log_total, best.log_prob, best.codes.T]
        if self.method == "draw":
            drawn: Any = engine.draw(sequences, self.number, int.from_bytes(noise.tobytes()))
            return [drawn.log_total, drawn.codes.T, drawn.values.T]
        longer, start = sequences.extended(self.number), sequences.steps if self.method == "forecast" else 0
        found: Any = engine.smooth(longer) if self.method == "smooth" else engine.filter(longer, None)
        made = (found.in_logs if self.in_logs else found.posterior)(self.names, lambda own: own[:, start:])
        return [made.mean, made.cov] if isinstance(made, Gaussian | Mixture) else [made.parameters]


@final
class RawGaps(SequenceEngine):
    """What has a shape that depends on the gaps, as a mixture's components do, is NaN if there are any."""

    def __init__(self, model: Any, belief: Belief | None) -> None:
        self.model, self.template = model, model._template
        self.fast = SliceEngine(self.template)
        # A callback keeps a program out of JAX's persistent cache, so there is none where it could not answer.
        is_plain = all(isinstance(leaf, jax.Array | np.ndarray | float) for leaf in jax.tree.leaves(model))
        self.has_host = belief is None and is_plain and nonlinear(self.template) is None

    def _filled(self, sequences: Sequences) -> tuple[Sequences, Array]:
        """The sequences with zeros in their continuous parents' gaps, and which of them have such a gap."""
        parents = np.array([name in map(plain, self.template.parents) for name in sequences.continuous])
        gaps = jnp.isnan(sequences.values) & parents[None, None] & sequences.live[..., None]
        return sequences.replace(values=jnp.where(gaps, 0, sequences.values)), gaps.any((1, 2))

    def _mender(self, sequences: Sequences, gappy: Array) -> Callable[..., list[Array]]:
        """From a question and what was found of it, the same with the `gappy` sequences put right."""
        if not self.has_host:
            return lambda _, *found, noise=None: [_marked(gappy, each) for each in found]
        settings = for_host()
        return lambda ask, *found, noise=None: _mended(
            ask, settings, found, self.model, sequences, gappy, noise
        )

    def log_prob(self, sequences: Sequences) -> Array:
        filled, gappy = self._filled(sequences)
        found = self.fast.log_prob(filled)
        return self._mender(sequences, gappy)(_Ask("log_prob"), found)[0]

    def best(self, sequences: Sequences, asked: Names) -> StateArrays:
        filled, gappy = self._filled(sequences)
        found = self.fast.best(filled, asked)
        arrays = found.log_total, found.log_prob, found.codes.T.astype(found.log_total.dtype)
        total, log_prob, codes = self._mender(sequences, gappy)(_Ask("best", asked), *arrays)
        return found._replace(log_total=total, log_prob=log_prob, codes=_as_codes(codes))

    def draw(self, sequences: Sequences, draws: int, seed: Any) -> StateArrays:
        filled, gappy = self._filled(sequences)
        found: Any = self.fast.draw(filled, draws, seed)
        arrays = found.log_total, found.codes.T.astype(found.log_total.dtype), found.values.T
        mend, noise = self._mender(sequences, gappy), uniform(seed, (4,), np.float32)
        total, codes, values = map(constant, mend(_Ask("draw", number=draws), *arrays, noise=noise))
        values = after_choices(values.T, sequences, self.model, self.model)
        return found._replace(log_total=total, codes=_as_codes(codes), values=values)  # type: ignore[no-any-return]

    def filter(self, sequences: Sequences, belief: Belief | None) -> Inferred:
        filled, gappy = self._filled(sequences)
        found = self._inferred(_Ask("filter"), sequences, gappy, self.fast.filter(filled, belief))
        hidden, last = found.state
        return found._replace(state=(hidden._replace(logs=_marked(gappy, hidden.logs)), last))

    def smooth(self, sequences: Sequences) -> Inferred:
        filled, gappy = self._filled(sequences)
        return self._inferred(_Ask("smooth"), sequences, gappy, self.fast.smooth(filled))

    def forecast(self, sequences: Sequences, steps: int) -> Beliefs:
        """The steps after sequences of one length."""
        filled, gappy = self._filled(sequences)
        parents = self.model._continuous_parents
        others = Names(
            [name for name in sequences.states.names + sequences.continuous if name not in parents]
        )
        mend = partial(self._inferred, _Ask("forecast", number=steps), sequences, gappy)
        belief = self.model._advanced(None, filled.replace(gaps=others))
        return self.model._forecast(belief, steps, {}, mend)  # type: ignore[no-any-return]

    def _inferred(self, ask: _Ask, sequences: Sequences, gappy: Array, found: Inferred) -> Inferred:
        mend = self._mender(sequences, gappy)

        def posterior(make: Any, in_logs: bool, names: Names, shaped: Shaper) -> Any:
            own = ask._replace(names=names, in_logs=in_logs)
            if all(plain(name) in self.template.states for name in names):
                return make(names, lambda array: shaped(mend(own, array)[0]))
            made = make(names, lambda array: shaped(_marked(gappy, array)))
            if not (self.has_host and isinstance(made, Mixture)):
                return made
            whole = make(names, lambda array: array)
            mean, cov = map(shaped, mend(own, whole.mean, whole.cov))
            return made._with(_matched=Gaussian.of(made.scope, mean, cov))

        return found._replace(
            log_prob=mend(_Ask("log_prob"), found.log_prob)[0],
            posterior=partial(posterior, found.posterior, False),
            in_logs=partial(posterior, found.in_logs, True),
        )

    def k_best(self, sequences: Sequences, asked: Names, k: int) -> StateArrays:
        return self.fast.k_best(sequences, asked, k)

    def chain_rule(self, sequences: Sequences, asked: Names) -> ChainRule:
        return self.fast.chain_rule(sequences, asked)

    def plan(self, sequences: Sequences, asked: Names) -> PlanSummary:
        return self.fast.plan(sequences, asked)


def _as_codes(numbers: Array) -> Array:
    return jnp.where(numbers == numbers, numbers, GAP).astype(np.int32).T


def _by_sequence(flags: Array, like: Array) -> Array:
    return with_rank(flags, like.ndim).T


def _marked(gappy: Array, array: Array) -> Array:
    """NaN in those sequences. As a factor, it marks the derivative as well as the value."""
    return marked_where(_by_sequence(gappy, array), array)


@partial(jax.jit, static_argnums=(0, 1))
def _mended(
    ask: _Ask, settings: Options, found: Any, model: Any, sequences: Sequences, gappy: Array, noise: Array
) -> Any:
    def redo() -> list[Array]:
        answer = partial(_answer, ask, [each.shape for each in found])
        exact = concretely(
            answer, found, settings, model, sequences, ~jnp.isnan(sequences.values), gappy, noise
        )
        return [jnp.where(_by_sequence(gappy, old), new, old) for new, old in zip(exact, found)]

    exact = jax.lax.cond(any_in_batch(gappy), redo, lambda: list(found))
    # An invalid sequence stays NaN. Added, that spares a gradient from finding the value too.
    return [new + constant(jnp.where(old == old, 0, old)) for new, old in zip(exact, found)]


def _answer(
    ask: _Ask, shapes: Any, model: Any, sequences: Sequences, seen: Array, gappy: Array, noise: Array
) -> list[Array]:
    """On the host, where only what is being differentiated is traced. The other sequences get any numbers."""
    if not gappy.any():
        return [np.zeros(shape) for shape in shapes]
    lengths = None if sequences.lengths is None else sequences.lengths[gappy].clip(0, sequences.steps)
    own = sequences.stepwise(lambda array, _: array[gappy], lengths=lengths, extras={"seen": seen[gappy]})
    own = own.replace(codes=np.maximum(own.codes, GAP))
    own = own.replace(gaps=own.replace(values=np.where(seen[gappy], 0, np.nan)).gaps)
    found, places = ask.of(lowered(model._template), own, noise), np.maximum(gappy.cumsum() - 1, 0)
    return [namespace(each).asarray(each, float)[places].reshape(shape) for each, shape in zip(found, shapes)]
