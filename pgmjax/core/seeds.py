"""Noise from a seed, which is an int or a JAX key."""

from numbers import Integral
from typing import Any

import jax
import numpy as np

from pgmjax.core.arrays import Array, is_traced, traced_dtype
from pgmjax.core.errors import EvidenceError


def check_draws(draws: Any) -> int:
    """A number of draws."""
    if isinstance(draws, bool) or not isinstance(draws, Integral) or draws < 0:
        raise EvidenceError(f"n must be a whole number of draws, not {draws!r}")
    return int(draws)


def stream(seed: Any, number: int) -> Any:
    """A seed of its own for each number: a key if `seed` is traced, and otherwise an int."""
    if is_traced(seed):
        return jax.random.fold_in(_key(seed), number)
    if _is_integer(seed):
        words = [int(seed)]
    else:
        with jax.ensure_compile_time_eval():
            words = np.asarray(jax.random.key_data(_key(seed))).tolist()
    return int(np.random.SeedSequence(words, spawn_key=[number]).generate_state(1, np.uint64)[0] >> 1)


def normal(seed: Any, shape: tuple[int, ...], *others: Array) -> Array:
    """Unit Gaussians, in the precision of any `others` that are traced."""
    seed, dtype = stream(seed, 0), traced_dtype(seed, *others)
    if dtype is None:
        return np.random.default_rng(seed).standard_normal(shape)
    return jax.random.normal(_key(seed), shape, dtype)


def uniform(seed: Any, shape: tuple[int, ...], dtype: Any, number: int = 0) -> Array:
    """Uniform on (0, 1], from a seed's stream of that `number`: traced in a `dtype`, or in NumPy for None."""
    if dtype is None and _is_integer(seed):
        noise = np.random.default_rng([int(seed), number] if number else int(seed)).random(shape)
        return np.subtract(1, noise, out=noise)

    def bits() -> Array:
        return jax.random.bits(
            jax.random.fold_in(_key(seed), number) if number else _key(seed), shape, np.uint32
        )

    if dtype is not None:
        return (bits().astype(dtype) + 1) / 2.0**32
    with jax.ensure_compile_time_eval():
        return (np.asarray(bits()) + 1.0) / 2**32


def _is_integer(seed: Any) -> bool:
    """Whether a seed is an int and not a key. A negative one is refused."""
    found = isinstance(seed, Integral) or (
        getattr(seed, "shape", None) == () and jax.numpy.issubdtype(seed.dtype, np.integer)
    )
    if found and not is_traced(seed) and seed < 0:
        raise EvidenceError(f"seed must not be negative, but is {seed}")
    return found


def _key(seed: Any) -> Any:
    is_integer = _is_integer(seed)
    try:
        key = jax.random.key(seed) if is_integer else seed
        if jax.random.key_data(key).ndim == 1:
            return key
    except (TypeError, ValueError):
        pass
    raise EvidenceError(f"seed must be an int or one JAX key, not {seed!r}")
