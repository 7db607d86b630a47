"""The semirings that every contraction runs in. `Values`, `Logs` and `MaxPlus` take NumPy or JAX arrays.

`Scaled` numbers have the digits of floats and the range of logarithms. `Pairs` puts a tangent beside
each value of a semiring, so that the program which gives a result also gives its derivatives.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.core.arrays import (
    Array,
    constant,
    finite,
    is_traced,
    log,
    log_sum_exp,
    namespace,
    zeros_mapped_as,
)

Axes: TypeAlias = int | tuple[int, ...]


@final
class Values:
    """Sums of products of numbers."""

    in_logs, zero, one = False, 0.0, 1.0

    @staticmethod
    def times(a: Array, b: Array) -> Array:
        return a * b

    @staticmethod
    def add(terms: Sequence[Array]) -> Array:
        return reduce(add, terms)

    @staticmethod
    def total(array: Array, axes: Axes) -> Array:
        return array.sum(axes)

    @staticmethod
    def log(array: Array) -> Array:
        """The logarithm, which at zero is -inf and has no derivative but zero."""
        xp = namespace(array)
        return xp.where(array == 0, -np.inf, log(xp.where(array == 0, 1, array)))


class _OnLogarithms:
    in_logs, zero, one = True, -np.inf, 0.0

    @staticmethod
    def times(a: Array, b: Array) -> Array:
        return a + b

    @staticmethod
    def log(array: Array) -> Array:
        return array


@final
class Logs(_OnLogarithms):
    """The same on logarithms, where nothing underflows."""

    @staticmethod
    def add(terms: Sequence[Array]) -> Array:
        if len(terms) == 1:
            return terms[0]
        xp, top = namespace(*terms), constant(MaxPlus.add(terms))
        top = xp.where(top == -np.inf, 0, top)
        return top + Values.log(Values.add([xp.exp(term - top) for term in terms]))

    @staticmethod
    def total(array: Array, axes: Axes) -> Array:
        return log_sum_exp(array, axes)


@final
class MaxPlus(_OnLogarithms):
    """Maxima of sums of logarithms, for the best states."""

    @staticmethod
    def add(terms: Sequence[Array]) -> Array:
        return reduce(namespace(*terms).maximum, terms)

    @staticmethod
    def total(array: Array, axes: Axes) -> Array:
        return array.max(axes)


Semiring: TypeAlias = type[Values] | type[Logs] | type[MaxPlus]

# "exactly" or "in float64" while `exact.py` traces a function again.
REDOING = ContextVar("redoing", default="")

# ln 2 in two parts. The first has so few digits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


@final
class Scaled(NamedTuple):
    """JAX numbers `mantissa * 2**exponent`, of either sign. An exponent is a whole float, and that of zero is -inf.

    Where sums are exact, the base is e and an exponent is any logarithm, so that no mask is ever multiplied.
    """

    mantissa: Array
    exponent: Array

    @staticmethod
    def of(mantissa: Array, exponent: Array = 0.0) -> "Scaled":
        """That number, with a mantissa between 1 and 2."""
        if REDOING.get() == "exactly":
            size = jnp.where(jnp.isfinite(mantissa) & (mantissa != 0), abs(mantissa), 1)
            return Scaled(mantissa / size, jnp.where(mantissa == 0, -np.inf, exponent + jnp.log(size)))
        limits = np.finfo(mantissa.dtype)
        bits, bias = _bits(mantissa), limits.maxexp - 1
        power = ((bits >> limits.nmant) & (2 * bias + 1)) - bias
        # Infinity and NaN stay as they are.
        power = jnp.where((power > bias) | (mantissa == 0), 0, power)
        normal = jax.lax.bitcast_convert_type(bits - (power << limits.nmant), mantissa.dtype)
        return Scaled(normal, jnp.where(mantissa == 0, -np.inf, exponent + power.astype(mantissa.dtype)))

    @staticmethod
    def exp(logs: Array) -> "Scaled":
        """The number that has this logarithm."""
        if REDOING.get() == "exactly":
            return Scaled((logs != -np.inf).astype(logs.dtype), logs)
        exponent = jnp.floor(jnp.maximum(logs, np.finfo(logs.dtype).min / 4) / math.log(2))
        # A huge logarithm has no digits left for the mantissa.
        rest = jnp.clip(logs - exponent * _LN2_HIGH - exponent * _LN2_LOW, -1, 1)
        zero = logs == -np.inf
        return Scaled(jnp.where(zero, 0, jnp.exp(rest)), jnp.where(zero, -np.inf, exponent))

    def log(self) -> Array:
        """The logarithm, as a float."""
        return jnp.log(self.mantissa) + (
            self.exponent if REDOING.get() == "exactly" else self.exponent * math.log(2)
        )

    def value(self) -> Array:
        """The nearest float, which may be zero or infinite."""
        half = jnp.floor(jnp.clip(self.exponent, -(2**12), 2**12) / 2)
        return self.mantissa * _power_of_two(half) * _power_of_two(self.exponent - half)

    def times(self, other: "Scaled") -> "Scaled":
        """The product."""
        return Scaled(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def over(self, other: "Scaled") -> "Scaled":
        """The quotient."""
        return Scaled(self.mantissa / other.mantissa, self.exponent - other.exponent)

    def total(self, axes: Axes) -> "Scaled":
        """The sum along some axes."""
        top = finite(self.exponent.max(axes, keepdims=True, initial=-np.inf))
        return Scaled.of((self.mantissa * _power_of_two(self.exponent - top)).sum(axes), top.squeeze(axes))

    def plus(self, other: "Scaled") -> "Scaled":
        """The sum of two."""
        top = finite(jnp.maximum(self.exponent, other.exponent))
        return Scaled.of(Values.add([m * _power_of_two(e - top) for m, e in (self, other)]), top)

    def map(self, function: Callable[..., Array], *others: "Scaled") -> "Scaled":
        """The numbers after a function that only moves or picks entries."""
        return Scaled(*map(function, self, *others))


def _bits(array: Array) -> Array:
    return jax.lax.bitcast_convert_type(array, np.dtype(f"int{8 * array.dtype.itemsize}"))


def _power_of_two(exponent: Array) -> Array:
    """Exactly, from a whole float. It is zero below the dtype's range, and infinite above."""
    if REDOING.get() == "exactly":
        return jnp.exp(exponent)
    limits = np.finfo(exponent.dtype)
    biased = jnp.clip(exponent + (limits.maxexp - 1), 0, 2 * limits.maxexp - 1)
    return jax.lax.bitcast_convert_type(biased.astype(f"int{limits.bits}") << limits.nmant, exponent.dtype)


def inverse_scale(array: Array, semiring: Semiring) -> Array:
    """What brings positive JAX numbers to about one. For values it is a power of two, which rounds nothing."""
    array = constant(array)
    if semiring.in_logs:
        return jnp.where(array == -np.inf, 0, -array)
    limits = np.finfo(array.dtype)
    flipped = jnp.clip(2 * (limits.maxexp - 1) - (_bits(array) >> limits.nmant), 1, 2 * (limits.maxexp - 1))
    power = jax.lax.bitcast_convert_type(flipped << limits.nmant, array.dtype)
    return jnp.where(array == 0, 1, jnp.where(array < np.inf, power, np.nan))


@final
@dataclass(frozen=True)
class Pairs:
    """Pairs (value, tangent), nested `order` times, with the product (a b, a b' + a' b).

    That makes 2**order components. Component c is the derivative along each direction whose bit is set
    in c. A tangent is a number of its own, so it is right beside a value of zero.
    """

    order: int

    @property
    def size(self) -> int:
        """The number of components."""
        return 1 << self.order

    @property
    def factors(self) -> tuple[Array, Array, Array]:
        """For a product's (terms, components): the component of each factor, and whether that term exists."""
        left, whole = np.indices((self.size, self.size), np.int32)
        return left, left ^ whole, left & whole == left

    def apply(self, function: Callable[[dict[int, Array]], Any], inputs: list[dict[int, Array]]) -> Any:
        """A function of numbered floats, on pairs: a list of its results' components, from one of its inputs'.

        For floats, pairs are JAX's forward mode. An input that a component lacks is zero there.
        """
        if not self.order:
            return [function(inputs[0])]
        values, tangents, inner = inputs[: self.size // 2], inputs[self.size // 2 :], Pairs(self.order - 1)
        moving = [
            {name: own.get(name, jnp.zeros_like(tangent)) for name, tangent in moves.items()}
            for own, moves in zip(values, tangents)
        ]
        found, derivatives = jax.jvp(
            lambda moved: inner.apply(function, [own | new for own, new in zip(values, moved)]),
            (moving,),
            (tangents,),
        )
        return found + derivatives


# --- Derivatives by a zero may be past the range of the dtype. Infinity times a mask's zero would be NaN.
#
# So they are summed in a larger unit, in which nothing that fits overflows, and only the sum is `saturated`.


def saturated(array: Array) -> Array:
    """JAX numbers with a large finite one in place of infinity. It does that to tangents and cotangents too."""
    limits = np.finfo(array.dtype)
    # This leaves room for later sums.
    held = limits.max * limits.eps
    return _to_derivatives(lambda x: jnp.where(jnp.isinf(x), jnp.sign(x) * held, x), array)


def is_faint(logs: Array) -> Array:
    """Which probabilities are so small that a float cannot hold what a zero adds to their logarithm's derivative."""
    return logs < float(np.log(np.finfo(logs.dtype).tiny)) * 2 / 3


def gain_of(logs: Array) -> Array:
    """The exponential of what a zero is multiplied by, in such a unit. Many thousands can be added."""
    xp = namespace(logs)
    return xp.exp(xp.minimum(logs, math.log(np.finfo(logs.dtype).max / 2**16)))


def _to_derivatives(function: Callable[[Array], Array], array: Array) -> Array:
    """A function of an array, which JAX takes for the identity. A solver may be any function, and still transposes."""
    return jax.lax.custom_linear_solve(lambda x: x, array, lambda _, x: function(x), symmetric=True)


# --- Derivatives by a number that is exactly zero, which its logarithm loses, as NaN and not as a plausible number.
#
# A marker is a zero that depends on such numbers. Adding it to a result changes no value and no other derivative:
# forwards it gives NaN only along a tangent that moves one of them, and backwards only in their own cotangents.


def nan_marker_of(arrays: Iterable[Array], earlier: Array = None) -> Array | None:
    """The marker for the zeros in those arrays that are traced, and any `earlier` markers. None is none."""
    parts = [_spoilt(jnp.where(array == 0, array, 0)).sum() for array in arrays if is_traced(array)]
    parts += [earlier.sum()] if is_traced(earlier) else []
    return sum(parts[1:], parts[0]) if parts else None


def with_nan_marker(array: Array, marker: Array | None, where: Array = True) -> Array:
    """The array, with that marker wherever a flag is set."""
    if marker is None:
        return array
    return array + _spoilt(jnp.broadcast_to(jnp.where(where, marker, 0).astype(array.dtype), array.shape))


def marked_log(array: Array) -> Array:
    """The logarithm of traced numbers. The derivative at a zero is NaN only for a result that depends on it."""
    return Values.log(array) + _spoilt(jnp.where(array == 0, array, 0))


@jax.custom_jvp
def _spoilt(zeros: Array) -> Array:
    return zeros_mapped_as(zeros, zeros)


@_spoilt.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _spoilt(*primals), nan_if_moved(*tangents)


def nan_if_moved(tangent: Array) -> Array:
    """A tangent times NaN, but for its zeros. It transposes to the same."""
    return _to_derivatives(lambda x: jnp.where(x == 0, x, jnp.nan), tangent)
