"""Inclusion and exclusion, for quantifiers whose atoms both objects of a pair depend on.

The worlds in which an object has a witness are all worlds, less those in which it is barred from having one. So some
cells are negative, and each vector of counts has a sign. The terms of each sign are summed apart, and subtracted once.
If those sums P and N have a relative error of e, that of P - N is at most e (P + N) / (P - N). We bound this factor.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.runner.sealed import of_traced
from pgmjax.contraction.runner.tracing import concretely, for_host
from pgmjax.core.arrays import Array, constant, is_traced, namespace, nan_unless, zeros_mapped_as
from pgmjax.core.errors import TooLarge

# The most that a subtraction may multiply the rounding error by.
_MAX_CONDITION = 10_000


class NotCounted(TooLarge):
    """The reason, found only once counting has begun, why it cannot answer a question."""

    @classmethod
    def for_rounding(cls) -> "NotCounted":
        """Where the evidence or other formulas go against a huge weight."""
        return cls(
            "every world would pay a weight so large that it rounds away the differences between them. "
            "Use smaller weights, and -inf for a log_likelihood that rules a state out"
        )


class SignedTerms(NotCounted):
    """One that comes of terms of both signs."""

    @classmethod
    def because(cls, reason: str) -> "SignedTerms":
        """With why there are such terms."""
        return cls(
            "both objects of a pair depend on one quantified atom, which takes inclusion and exclusion, "
            f"and {reason}"
        )


def difference(positive: Array, negative: Array) -> Array:
    """ln(P - N) from ln P and ln N. Past the bound it is NaN, and so are its derivatives."""
    xp, alone = namespace(positive, negative), negative == -np.inf
    gap = xp.where(alone, -1, negative) - xp.where(alone, 0, positive)
    is_sound = gap <= np.log((_MAX_CONDITION - 1) / (_MAX_CONDITION + 1))
    kept = xp.log(-xp.expm1(xp.where(is_sound, gap, -1)))
    return (positive + xp.where(alone, 0, kept)) * nan_unless(is_sound, xp.ones_like(gap))


def has_nan(answer: Any) -> bool:
    """Whether a NaN can be seen. `jit` and `vmap` hide the values, but differentiation alone does not."""
    values = list(map(constant, jax.tree.leaves(answer)))
    return not is_traced(values) and any(np.isnan(each).any() for each in values)


def check_digits(answer: Any) -> None:
    """Refuse an answer in which a `difference` passed the bound. Under `jit` or `vmap` that is left to `redone`."""
    if has_nan(answer):
        raise SignedTerms.because(
            f"its terms cancel to less than 1 part in {_MAX_CONDITION:,} here, "
            "as they do if witnesses are rare or impossible"
        )


def redone(
    function: Callable[..., list[Array]], arguments: Any, found: list[Array], valid: Array
) -> list[Array]:
    """What a function `found` under a trace; or, if `valid` arguments gave a NaN, what it gives on the host."""
    function, arrays = of_traced(function, arguments)
    found, settings = list(map(constant, found)), for_host()
    failed = valid & jnp.stack([jnp.isnan(each).any() for each in found]).any()

    shapes = [each.shape for each in found]

    # The derivatives are found again, from arrays that are held if it failed. Else 0 times NaN would reach them.
    @jax.custom_jvp
    def moving(found: list[Array], *arrays: Array) -> list[Array]:
        return [each + zeros_mapped_as(each, arrays) for each in found]

    moving.defjvp(
        lambda primals, tangents: (moving(*primals), jax.jvp(function, primals[1:], tangents[1:])[1])
    )
    found = moving(found, *[jnp.where(failed, constant(each), each) for each in arrays])

    def on_host(failed: Array, *arrays: Array) -> list[Array]:
        # In a `vmap`, the rows that did not fail come here too.
        own = function(*arrays) if failed else map(np.zeros, shapes)
        return [each.reshape(shape) for each, shape in zip(own, shapes)]

    def redo() -> list[Array]:
        exact = concretely(on_host, found, settings, failed, *arrays)
        return [jnp.where(failed, new, old) for new, old in zip(exact, found)]

    return unless_any(failed, found, redo)  # type: ignore[no-any-return]
