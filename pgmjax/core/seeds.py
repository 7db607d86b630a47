"""Gaussian noise from a seed, which is an int or a JAX key."""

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
    if not _is_integer(seed):
        with jax.ensure_compile_time_eval():
            words = np.asarray(jax.random.key_data(_key(seed))).tolist()
    elif seed < 0:
        raise EvidenceError(f"seed must not be negative, but is {seed}")
    else:
        words = [int(seed)]
    return int(np.random.SeedSequence(words, spawn_key=[number]).generate_state(1, np.uint64)[0] >> 1)


def normal(seed: Any, shape: tuple[int, ...], *others: Array) -> Array:
    """Unit Gaussians, in the precision of any `others` that are traced."""
    seed, dtype = stream(seed, 0), traced_dtype(seed, *others)
    if dtype is None:
        return np.random.default_rng(seed).standard_normal(shape)
    return jax.random.normal(_key(seed), shape, dtype)


def _is_integer(seed: Any) -> bool:
    return isinstance(seed, Integral) or (
        getattr(seed, "shape", None) == () and jax.numpy.issubdtype(seed.dtype, np.integer)
    )


def _key(seed: Any) -> Any:
    try:
        key = jax.random.key(seed) if _is_integer(seed) else seed
        if jax.random.key_data(key).ndim == 1:
            return key
    except (TypeError, ValueError):
        pass
    raise EvidenceError(f"seed must be an int or one JAX key, not {seed!r}")
