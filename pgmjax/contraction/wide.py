"""Derivatives on numbers of a wide range, in place of those of logarithms, which have none by an exact zero.

Plain sums and products have them, but underflow. So JAX differentiates the plain computation, and the result is run
on `Scaled` numbers. That is right at any magnitude and to any order, forward and in reverse.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from operator import add, sub
from typing import Any, TypeAlias, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from pgmjax.contraction.interpreter import COMPARISONS, MOVES, Interpreter, is_float
from pgmjax.contraction.runner.sealed import Sealed, bound, replaced, sealing
from pgmjax.contraction.semiring import Scaled, saturated
from pgmjax.core.arrays import Array, constant, finite
from pgmjax.core.options import current_options, using

T = TypeVar("T")


def with_wide_derivatives(
    found: T, function: Callable[..., T], numbers: Any, others: Any, tangents: Any = None
) -> T:
    """Results that were `found` with some `numbers` held fixed, with the derivatives by those numbers.

    `function(numbers, others, tangents)` gives the same results from values, and may ignore underflow. It must close
    over no tracer, and is traced only for a derivative. What was found keeps its own derivatives by any `tangents`.
    """
    # Each number moves in units of its own size, so that only the derivative by a zero can be too large for a float.
    units = jax.tree.map(lambda each: constant(jnp.where((each > 0) & (each < np.inf), each, 1)), numbers)
    nothing, multiples = jax.tree.map(jnp.zeros_like, found), jax.tree.map(jnp.divide, numbers, units)
    (leaves, tree), options = (
        jax.tree.flatten((nothing, multiples, units, others, tangents)),
        current_options(),
    )

    def change(order: int, *arrays: Array) -> list[Array]:
        nothing, multiples, units, others, tangents = jax.tree.unflatten(tree, arrays)
        if not order:
            return jax.tree.leaves(nothing)
        numbers = jax.tree.map(jnp.multiply, multiples, units)
        with using(options):
            moved = function(numbers, others, tangents)
            if tangents is not None:
                moved = jax.tree.map(sub, moved, function(jax.tree.map(constant, numbers), others, tangents))
        return jax.tree.leaves(moved)

    changes = bound(_WIDE, change, list(map(jnp.asarray, leaves)))
    return jax.tree.map(add, found, jax.tree.unflatten(jax.tree.structure(found), changes))  # type: ignore[no-any-return]


def _widely(*arrays: Array, function: Sealed, types: Any, order: int) -> list[Array]:
    found = _OnScaled().call(partial(function, order), arrays)
    return [saturated(Scaled.of(*each).value()) if isinstance(each, Scaled) else each for each in found]


_WIDE = sealing("in_wide_range")
_WIDE.def_impl(_widely)
mlir.register_lowering(_WIDE, mlir.lower_fun(_widely, multiple_results=True))


# --- A JAX program on scaled numbers. An array stays as it is until it enters a product.

Number: TypeAlias = Scaled | jax.Array
# A matrix product of more terms than this is a loop, so that they are never all stored.
_TERMS = 2**22


@final
class _OnScaled(Interpreter):
    def packed(self, number: Number) -> Array:
        return jnp.stack(_scaled(number))

    def unpacked(self, array: Array) -> Scaled:
        return Scaled(*jnp.unstack(array))

    def operation(self, step: Any, inputs: list[Any], bind: Callable[..., list[Array]]) -> list[Number]:
        name, settings, floats = step.primitive.name, step.params, [is_float(x.aval) for x in step.invars]
        if any(floats) and name in _PRODUCTS:
            return [_PRODUCTS[name](*map(_scaled, inputs), **settings)]
        if not any(isinstance(each, Scaled) for each in inputs):
            return bind(*inputs)
        numbers = [_scaled(each) for each, flag in zip(inputs, floats) if flag]
        if name in _SUMS:
            return [_SUMS[name](*numbers, **settings)]
        if name in COMPARISONS:
            return bind(*_comparable(*numbers))
        if name in MOVES and is_float(step.outvars[0].aval):
            return list(map(Scaled, *[bind(*replaced(inputs, floats, parts)) for parts in zip(*numbers)]))
        if name == "scatter-add":
            return [_added_at(numbers[0], inputs[1], numbers[1], bind, settings)]
        if name == "log":
            return [numbers[0].log()]
        return bind(*replaced(inputs, floats, [each.value() for each in numbers]))


def _scaled(number: Number) -> Scaled:
    return number if isinstance(number, Scaled) else _normalised(jnp.asarray(number))


_normalised = jax.jit(Scaled.of)


def _comparable(a: Scaled, b: Scaled) -> list[Array]:
    """Floats that are in the same order."""
    top = jnp.maximum(jnp.maximum(a.exponent, b.exponent), np.finfo(a.exponent.dtype).min)
    return [Scaled(each.mantissa, jnp.maximum(each.exponent - top, -64)).value() for each in (a, b)]


def _negated(number: Scaled) -> Scaled:
    return Scaled(-number.mantissa, number.exponent)


def _added_at(
    buffer: Scaled, places: Array, terms: Scaled, bind: Callable[..., list[Array]], settings: Any
) -> Scaled:
    least = jnp.maximum(buffer.exponent, np.finfo(buffer.exponent.dtype).min)
    top = jax.lax.scatter_max(
        least, places, terms.exponent, settings["dimension_numbers"], mode=settings["mode"]
    )
    # The transpose of adding at some places reads them.
    (own,) = jax.vjp(lambda each: bind(top, places, each)[0], terms.mantissa)[1](top)
    shifted = [
        Scaled(each.mantissa, each.exponent - by).value() for each, by in ((buffer, top), (terms, own))
    ]
    return Scaled.of(bind(shifted[0], places, shifted[1])[0], top)


def _matrix_product(a: Scaled, b: Scaled, *, dimension_numbers: Any, **_: Any) -> Scaled:
    def arranged(array: Array, summed: Sequence[int], batch: Sequence[int]) -> Array:
        """As (summed, *batch, *others)."""
        array = jnp.moveaxis(array, (*summed, *batch), range(len(summed) + len(batch)))
        return array.reshape(prod(array.shape[: len(summed)]), *array.shape[len(summed) :])

    a, b = (
        each.map(partial(arranged, summed=summed, batch=batch))
        for each, summed, batch in zip((a, b), *dimension_numbers)
    )
    shared, ranks = 1 + len(dimension_numbers[1][0]), (a.mantissa.ndim, b.mantissa.ndim)
    a = a.map(lambda array: array.reshape(*array.shape, *[1] * (ranks[1] - shared)))
    b = b.map(lambda array: jnp.expand_dims(array, range(shared, ranks[0])))
    shape = np.broadcast_shapes(a.mantissa.shape, b.mantissa.shape)
    if prod(shape) <= _TERMS:
        return _total(a.times(b), (0,))  # type: ignore[no-any-return]
    nothing = Scaled.of(jnp.zeros(shape[1:], a.mantissa.dtype))
    return jax.lax.scan(lambda so_far, now: (so_far.plus(now[0].times(now[1])), None), nothing, (a, b))[0]


def _running_products(number: Scaled, **settings: Any) -> Scaled:
    powers = jax.lax.cumsum(jnp.log2(abs(number.mantissa)), **settings)
    whole = jnp.floor(finite(powers))
    mantissa = jnp.exp2(powers - whole) * jax.lax.cumprod(jnp.sign(number.mantissa), **settings)
    return Scaled(mantissa, jax.lax.cumsum(number.exponent, **settings) + whole)


def _power(number: Scaled, y: int) -> Scaled:
    one = Scaled.of(jnp.ones_like(number.mantissa))
    found = reduce(Scaled.times, [number] * abs(y), one)
    return Scaled.of(*(found if y > 0 else one.over(found)))


_plus, _total = jax.jit(Scaled.plus), jax.jit(Scaled.total, static_argnums=1)


# What can leave the range of floats, and what need only be done on scaled numbers if it is given some.
_PRODUCTS: dict[str, Callable[..., Scaled]] = {
    "mul": lambda a, b, **_: a.times(b),
    "div": Scaled.over,
    "integer_pow": _power,
    "exp": lambda logs, **_: Scaled.exp(logs.value()),
    "dot_general": _matrix_product,
    "cumprod": _running_products,
}
_SUMS: dict[str, Callable[..., Scaled]] = {
    "add": _plus,
    "add_any": _plus,
    "sub": lambda a, b: _plus(a, _negated(b)),
    "neg": _negated,
    "reduce_sum": lambda number, axes, **_: _total(number, tuple(axes)),
}
