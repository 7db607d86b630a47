"""Entropy and KL of the posterior over whole paths.

That posterior is a Markov chain. So each measure is a sum, over the steps, of the same measure of some
variables given others of their step or of the one before. No large totals are subtracted.
"""

from collections.abc import Callable, Sequence
from math import e, pi
from typing import NamedTuple, Protocol, Self, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.analysis.chain_information import Conditionals, entropy_of, kl_of, over_total
from pgmjax.contraction.semiring import is_faint, with_nan_marker
from pgmjax.core.arrays import Array, finite, is_traced, log_sum_exp, namespace
from pgmjax.core.errors import EvidenceError, listing
from pgmjax.core.names import Name, Names
from pgmjax.factors.gaussian.gaussian import Gaussian

UNROLL = "The network that unroll(n) gives has entropy and kl for any variables and structures."


class StepPosterior(Protocol):
    """The posterior of some variables given others, at some steps of each sequence."""

    @property
    def scope(self) -> Names:
        """Those that are given, and then its own."""

    def entropy(self) -> Array:
        """For each sequence, summed over those steps."""

    def kl(self, other: Self) -> Array:
        """The same, from another posterior on the same scope."""

    def cross_entropy(self, other: Self) -> Array:
        """The sum of those two."""

    def mass(self, other: Self) -> Array:
        """The posterior of the states that another rules out, summed over the sequences too."""

    def opened(self, other: Self) -> Array:
        """Zero for each sequence, with the derivative that a cross-entropy lacks by the other's zeros."""


@final
class TableStep(NamedTuple):
    """Of discrete variables. `values` gives their joint, with the derivatives by zeros that its logarithms lack."""

    scope: Names
    conditionals: Conditionals
    values: Callable[[], Array]

    @classmethod
    def of(cls, scope: Names, logs: Array, values: Callable[[], Array], counted: Array) -> "TableStep":
        """From the (sequences, steps, given states, own states) joint, at the steps that are `counted`."""

        def arranged(joint: Array, zero: float) -> Array:
            joint = namespace(joint, counted).where(counted[..., None, None], joint.reshape(logs.shape), zero)
            return joint.transpose(1, 2, 3, 0)

        pairs = arranged(logs, -np.inf)
        return cls(scope, Conditionals(pairs, over_total(pairs, 2)), lambda: arranged(values(), 0))

    def entropy(self) -> Array:
        return entropy_of(self.conditionals)

    def kl(self, other: "TableStep") -> Array:
        return kl_of(self.conditionals, other.conditionals)

    def cross_entropy(self, other: "TableStep") -> Array:
        pairs, logs = self.conditionals.pairs, other.conditionals.logs
        xp, values = namespace(pairs, logs), self.values() if is_traced(pairs) else np.exp(pairs)
        excluded = ((pairs > -np.inf) & (logs == -np.inf)).any((0, 1, 2))
        return xp.where(excluded, np.inf, 0 - (values * finite(logs)).sum((0, 1, 2)))

    def mass(self, other: "TableStep") -> Array:
        return (self.values() * (other.conditionals.pairs == -np.inf)).sum()

    def opened(self, other: "TableStep") -> Array:
        """A state that the other comes to allow takes a share from the states beside it."""
        theirs = other.conditionals.pairs
        given, own = log_sum_exp(theirs, 2), jnp.exp(self.conditionals.pairs).sum(2)
        closed = jnp.where((theirs == -np.inf) & (own > 0)[:, :, None], other.values(), 0).sum(2)
        # Beside so improbable a state, the derivatives of the values may have underflowed.
        faint = is_faint(given)
        shares = with_nan_marker(closed * jnp.exp(-jnp.where(faint, 0, given)), closed, faint)
        return _derivatives_of((own * jnp.log1p(shares)).sum((0, 1)))


@jax.custom_jvp
def _derivatives_of(zeros: Array) -> Array:
    """Those zeros, which need not be computed unless they are differentiated."""
    return jnp.zeros_like(zeros)


_derivatives_of.defjvp(lambda primals, tangents: (*primals, *tangents))


@final
class GaussianStep(NamedTuple):
    """Of continuous variables. The entries that are `given` come first in their `joint`."""

    scope: Names
    joint: Gaussian
    given: Names

    @classmethod
    def of(cls, scope: Names, given: int, moments: tuple[Array, Array], free: Array) -> "GaussianStep":
        """From (sequences, steps) moments. An entry that is not `free` becomes noise of no entropy."""
        (mean, cov), xp = moments, namespace(*moments, free)
        noise = np.eye(len(scope), dtype=cov.dtype)[None, None] / (2 * pi * e)
        cov = xp.where(free[..., None] & free[..., None, :], cov, noise)
        return cls(scope, Gaussian.of(scope, xp.where(free, mean, 0), cov), scope[:given])

    def entropy(self) -> Array:
        earlier = self.joint.marginal(self.given).entropy() if self.given else 0
        return (self.joint.entropy() - earlier).sum(1)

    def kl(self, other: "GaussianStep") -> Array:
        earlier = self.joint.marginal(self.given).kl(other.joint.marginal(self.given)) if self.given else 0
        return (self.joint.kl(other.joint) - earlier).sum(1)

    def cross_entropy(self, other: "GaussianStep") -> Array:
        return self.entropy() + self.kl(other)

    def mass(self, other: "GaussianStep") -> Array:
        return 0.0

    def opened(self, other: "GaussianStep") -> Array:
        return 0.0


class ChainRule(NamedTuple):
    """A posterior over paths as a product of `steps`, and ln P(observations) for each sequence.

    margins: arrays that are 0 where a traced probability is. The measures may be infinitely steep there.
    """

    log_prob: Array
    steps: Sequence[StepPosterior]
    margins: Sequence[Array] = ()


def check_carried(interface: Sequence[Name], asked: Names) -> None:
    """Refuse variables whose posterior is no Markov chain, for want of some that are hidden and carried on."""
    if missing := [name for name in interface if name not in asked]:
        raise EvidenceError(
            f"variables= must include {listing(missing)}, through which one step bears on the next. {UNROLL}"
        )
