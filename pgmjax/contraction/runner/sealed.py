"""A function sealed in a JAX primitive, so that it can be run in a way of its own after all transformations.

Each transformation of such a primitive is the same primitive, on the transformed function. The function's first
argument is its `order`: how many times it has been differentiated in the end. The others are arrays.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pgmjax.contraction.runner.devices import in_precision
from pgmjax.core.arrays import Array, is_traced
from pgmjax.core.meshes import varying_alike

Sealed: TypeAlias = Callable[..., Sequence[Array]]


def sealing(name: str) -> Primitive:
    """A primitive with the parameters `function`, `types` and `order`. Its owner says how it is run and lowered."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, function, types, order: types)
    ad.primitive_jvps[primitive] = partial(_jvp, primitive)
    ad.primitive_transposes[primitive] = partial(_transpose, primitive)
    batching.primitive_batchers[primitive] = partial(_batched, primitive)
    return primitive


def bound(
    primitive: Primitive, function: Sealed, arrays: Sequence[Array], types: Any = None, order: int = 0
) -> Any:
    """The primitive on a function. If the `types` of its results are known, it is not traced until it is lowered."""
    arrays = varying_alike(arrays)
    if types is None:
        with in_precision(np.float64):
            types = jax.make_jaxpr(partial(function, 0))(*arrays).out_avals
    return primitive.bind(*arrays, function=function, types=tuple(types), order=order)


def replaced(items: Sequence[Any], chosen: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    """The items, with `others` in place of those that are chosen."""
    following = iter(others)
    return [next(following) if is_chosen else item for item, is_chosen in zip(items, chosen)]


def of_traced(function: Callable[..., Any], arguments: Any) -> tuple[Callable[..., Any], list[Array]]:
    """A function of just the traced leaves of its arguments, and those leaves. The others keep all their digits."""
    leaves, tree = jax.tree.flatten(arguments)
    traced = list(map(is_traced, leaves))
    return (
        lambda *own: function(*jax.tree.unflatten(tree, replaced(leaves, traced, own))),
        list(compress(leaves, traced)),
    )


def _of_some(function: Sealed, order: int, arrays: Sequence[Array], chosen: Sequence[bool]) -> Sealed:
    """The function of the chosen arguments alone."""
    return lambda *own: list(function(order, *replaced(arrays, chosen, own)))


def _jvp(
    primitive: Primitive, primals: Any, tangents: Any, *, function: Sealed, types: Any, order: int
) -> Any:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]

    def tangent(order: int, *arrays: Array) -> Any:
        point, moves = arrays[: len(moving)], arrays[len(moving) :]
        return jax.jvp(_of_some(function, order, point, moving), tuple(compress(point, moving)), moves)[1]

    found = bound(primitive, function, primals, types, order)
    return found, bound(primitive, tangent, [*primals, *compress(tangents, moving)], types, order + 1)


def _transpose(
    primitive: Primitive, cotangents: Any, *operands: Any, function: Sealed, types: Any, order: int
) -> list[Any]:
    linear, count = list(map(ad.is_undefined_primal, operands)), len(operands)

    def transposed(order: int, *arrays: Array) -> Any:
        point = arrays[:count]
        pull = jax.vjp(_of_some(function, order, point, linear), *compress(point, linear))[1]
        return pull(list(arrays[count:]))

    own = [each.aval for each in compress(operands, linear)]
    point = replaced(operands, linear, list(map(ad.Zero, own)))
    found = bound(primitive, transposed, list(map(ad.instantiate_zeros, [*point, *cotangents])), own, order)
    return replaced([None] * count, linear, found)


def _batched(
    primitive: Primitive, operands: Any, axes: Any, *, function: Sealed, types: Any, order: int
) -> Any:
    def mapped(order: int, *arrays: Array) -> Any:
        return jax.vmap(partial(function, order), tuple(axes))(*arrays)

    found = bound(primitive, mapped, operands, order=order)
    return found, [0] * len(found)


# --- The gradient of a scan drops the `custom_jvp` rules inside it, which a second derivative needs. A primitive stays.


def keeping_rules(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for a derivative rule to call its own `custom_jvp`. It must close over no tracer."""
    function, traced = of_traced(function, arguments)
    if not traced:
        return function()
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*(traced := varying_alike(traced)))
    found = bound(
        _KEPT,
        lambda _, *own: jax.core.eval_jaxpr(program.jaxpr, program.consts, *own),
        traced,
        program.out_avals,
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def _opened(*arrays: Array, function: Sealed, types: Any, order: int) -> Any:
    return function(order, *arrays)


def _opened_jvp(primals: Any, tangents: Any, *, function: Sealed, types: Any, order: int) -> Any:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]
    own = _of_some(function, order, primals, moving)
    return jax.jvp(own, tuple(compress(primals, moving)), tuple(compress(tangents, moving)))


_KEPT = sealing("keeping_rules")
_KEPT.def_impl(_opened)
ad.primitive_jvps[_KEPT] = _opened_jvp
mlir.register_lowering(_KEPT, mlir.lower_fun(_opened, multiple_results=True))
