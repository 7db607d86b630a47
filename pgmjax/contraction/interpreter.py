"""Run a JAX program on numbers other than floats. Calls, branches and loops are the same for all such numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal
from jax.interpreters import partial_eval

from pgmjax.core.arrays import Array

# The parameter that holds the body of each kind of call.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
# These only move or pick entries.
MOVES = {
    "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice", "dynamic_update_slice",
    "gather", "pad", "pvary", "reshape", "rev", "scatter", "select_n", "slice", "split", "squeeze", "stack",
    "stop_gradient", "tile", "transpose", "unstack",
}  # fmt: skip
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def is_float(array: Any) -> bool:
    """Whether an array, or the type of one, is of floats."""
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


class Interpreter(ABC):
    """A number is an array, or a tuple that stands for an array of floats."""

    @abstractmethod
    def packed(self, number: Any) -> Array:
        """A number as one array with a new first axis, which a loop or a branch takes in place of the floats."""

    @abstractmethod
    def unpacked(self, array: Array) -> Any:
        """The reverse."""

    @abstractmethod
    def operation(self, step: Any, inputs: list[Any], bind: Callable[..., list[Array]]) -> list[Any]:
        """The results of an equation that has no body. `bind` does it on arrays."""

    def call(self, function: Callable[..., Sequence[Array]], arrays: Sequence[Any]) -> list[Any]:
        """The results of a function of arrays."""
        program = jax.make_jaxpr(function)(*arrays)
        # Differentiation leaves much that no result needs, inside loops too.
        wanted = [True] * len(program.out_avals)
        needed, _ = partial_eval.dce_jaxpr(_equations(program), wanted, instantiate=True)
        return self._interpret(needed, [*program.consts, *arrays])

    def run(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        """The results of a function that has been traced."""
        return self._interpret(_equations(program), [*getattr(program, "consts", ()), *inputs])

    def _interpret(self, jaxpr: Jaxpr, values: Sequence[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(variable: Any) -> Any:
            is_literal = isinstance(variable, Literal)
            return jnp.asarray(variable.val, variable.aval.dtype) if is_literal else known[variable]

        for step in jaxpr.eqns:
            known.update(zip(step.outvars, self._step(step, list(map(read, step.invars)))))
        return list(map(read, jaxpr.outvars))

    def _step(self, step: Any, inputs: list[Any]) -> list[Any]:
        name, settings = step.primitive.name, step.params

        def bind(*arrays: Array, **changed: Any) -> list[Array]:
            found = step.primitive.bind(*arrays, **settings | changed)
            return list(found) if step.primitive.multiple_results else [found]

        if name in _CALLS:
            return self.run(settings[_CALLS[name]], inputs)
        if name == "cond":
            branches = tuple(map(self._on_packed, settings["branches"]))
            return list(map(self._left, bind(*map(self._entered, inputs), branches=branches)))
        if name == "while":
            bodies = {key: self._on_packed(settings[key]) for key in ("cond_jaxpr", "body_jaxpr")}
            return list(map(self._left, bind(*map(self._entered, inputs), **bodies)))
        if name == "scan":
            # What has an axis for the turns keeps that first.
            body = settings["jaxpr"]
            inputs = [
                self._entered(x, outer.aval.ndim - own.ndim)
                for x, outer, own in zip(inputs, step.invars, body.in_avals)
            ]
            found = bind(*inputs, jaxpr=self._on_packed(body))
            return [self._left(x, x.ndim - 1 - own.ndim) for x, own in zip(found, body.out_avals)]
        return self.operation(step, inputs, bind)

    def _entered(self, number: Any, axis: int = 0) -> Array:
        is_packed = isinstance(number, tuple) or is_float(number)
        return jnp.moveaxis(self.packed(number), 0, axis) if is_packed else number

    def _left(self, array: Array, axis: int = 0) -> Any:
        return self.unpacked(jnp.moveaxis(array, axis, 0)) if is_float(array) else array

    def _on_packed(self, body: Any) -> Any:
        def packed(*arrays: Array) -> list[Array]:
            return list(map(self._entered, self.run(body, list(map(self._left, arrays)))))

        def wider(each: Any) -> Any:
            like = jax.eval_shape(self.packed, jax.ShapeDtypeStruct((), each.dtype))
            sharding = each.sharding.update(spec=jax.P(None, *each.sharding.spec))
            shape = (*like.shape, *each.shape)
            return each.update(shape=shape, dtype=like.dtype, sharding=sharding, weak_type=False)

        return jax.make_jaxpr(packed)(*[wider(each) if is_float(each) else each for each in body.in_avals])


def _equations(program: Any) -> Jaxpr:
    """The `Jaxpr` of a program. In JAX 0.10, one with constants is a wrapper around that."""
    jaxpr: Jaxpr = program if isinstance(program, Jaxpr) else program.jaxpr
    return jaxpr
