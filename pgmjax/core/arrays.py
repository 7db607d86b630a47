"""The two array namespaces, and how to tell which one a computation needs."""

from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# A NumPy array, a JAX array or a tracer: the code that takes one runs on all three.
Array: TypeAlias = Any


def is_traced(*trees: object) -> bool:
    """Whether any leaf is being traced by a JAX transformation."""
    for tree in trees:
        if not isinstance(tree, np.ndarray):
            for leaf in jax.tree.leaves(tree):
                if isinstance(leaf, jax.core.Tracer):
                    return True
    return False


def namespace(*arrays: Array) -> ModuleType:
    """`jax.numpy` if any array is JAX's, traced or not, otherwise NumPy."""
    for array in arrays:
        if array is not None and type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def as_floats(data: Any) -> Array:
    """Traced data as floats of the caller's precision; anything else as a read-only float64 copy."""
    if isinstance(data, list | tuple):
        try:
            return _frozen(data)
        except jax.errors.TracerArrayConversionError:
            data = jnp.asarray(data)
    if isinstance(data, jax.core.Tracer):
        return data.astype(jnp.result_type(data, float))
    return _frozen(data)


def _frozen(data: Any) -> Array:
    array = np.asarray(data)
    if array.dtype.kind == "c":
        raise TypeError("complex numbers have no order")
    array = np.array(array, np.float64, order="C")
    array.flags.writeable = False
    return array


def unshared(array: Array) -> Array:
    """A stored array, fit to hand to JAX, which would reuse an earlier float32 conversion of it."""
    return array.view() if isinstance(array, np.ndarray) else array


def log(array: Array) -> Array:
    """The logarithm, with -inf for zero and no warning."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return namespace(array).log(array)


def log_sum_exp(array: Array, axis: int | tuple[int, ...]) -> Array:
    """ln Σ exp along axes. A sum of nothing but -inf is -inf, and has no derivative but zero."""
    xp = namespace(array)
    top = constant(xp.max(array, axis=axis, keepdims=True))
    top = xp.where(top == -xp.inf, 0, top)
    total = xp.sum(xp.exp(array - top), axis=axis)
    empty = total == 0
    return xp.where(empty, -xp.inf, xp.log(xp.where(empty, 1, total)) + xp.squeeze(top, axis))


def constant(array: Array) -> Array:
    """The array, held fixed under differentiation."""
    return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array


def precision_of(*trees: object) -> Any:
    """The precision of a traced call on these arguments: that of their traced floats, or else JAX's default."""
    tracers = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.core.Tracer)]
    floats = {tracer.dtype for tracer in tracers if jnp.issubdtype(tracer.dtype, jnp.floating)}
    if not floats:
        return jax.dtypes.canonicalize_dtype(np.float64)
    return np.dtype(np.float64 if np.dtype(np.float64) in floats else np.float32)


def traced_dtype(*trees: object) -> Any:
    """The same, but None if nothing is traced."""
    return precision_of(*trees) if is_traced(*trees) else None
