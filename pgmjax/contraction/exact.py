"""Exact sums of logarithms, for a question in which every way crosses a mask such as -1e9.

A float has no digits left for what is added to such a mask. So a function that meets one gives a total of +inf, and is
then run again with each logarithm as *limbs*: whole numbers that each hold 30 of its bits, which add without rounding.
Masks that two ways share then cancel exactly.

That program is slow to compile and to run, so a compiled function calls the host for it, and only when it is needed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import ad, batching, mlir

from pgmjax.contraction.interpreter import COMPARISONS, MOVES, Interpreter, is_float
from pgmjax.contraction.recurrence import any_in_batch, any_of, unless_any
from pgmjax.contraction.runner.devices import in_precision, on_device, spare_host
from pgmjax.contraction.runner.sealed import Sealed, bound, replaced, sealing
from pgmjax.contraction.runner.tracing import for_host, has_host, on_host, spares_callbacks
from pgmjax.contraction.semiring import REDOING
from pgmjax.core.arrays import Array, constant, is_traced, marked_where, namespace, nan_where, unshared
from pgmjax.core.caching import Cache
from pgmjax.core.meshes import per_device
from pgmjax.core.options import Options, using

T = TypeVar("T")

# --- When floats are not enough.

# How far below 0 the entries of a table may be, and not count as a mask.
ORDINARY_DEPTH = 32


def depth_limit(dtype: Any, tables: int = 0) -> float:
    """How far below 0 a logarithm may be, before it rounds others by 2e-4 in float32, or 1e-6 in float64.

    A total of many `tables` is lower than that without any mask.
    """
    return (2.0**12 if np.dtype(dtype).itemsize == 4 else 2.0**33) + ORDINARY_DEPTH * tables


def may_be_masked(logs: Iterable[Array], limit: float) -> bool:
    """Whether any of these tables is traced, or has a finite entry below `-limit`."""
    return any(is_traced(each) or np.min(each, where=each > -np.inf, initial=0) < -limit for each in logs)


def is_deep(logs: Array, limit: float, tables: Iterable[Array], axes: tuple[int, ...] = ()) -> Array:
    """Which sums of entries of some tables are below `-limit`, anywhere along some axes.

    A sum of -inf counts if it may have overflowed.
    """
    huge = [(table < np.finfo(table.dtype).min / 2**10) & (table > -np.inf) for table in tables]
    overflows = reduce(or_, [any_of(each) for each in huge], np.False_)
    return any_of((logs < -limit) & ((logs > -np.inf) | overflows) & (REDOING.get() != "exactly"), axes)


def doubted(log_total: Array, flags: Array) -> Array:
    """The totals, with +inf for those that need exact sums."""
    return namespace(log_total, flags).where(flags, np.inf, log_total)


def sum_in_range(log_total: Array, logs: Array, axis: int | None = None) -> Array:
    """A total plus logarithms, summed along any `axis`. It stops at the dtype's least number, as -inf is impossible."""
    unit = 2.0**20
    total = log_total / unit + (logs / unit if axis is None else (logs / unit).sum(axis))
    xp, least = namespace(total), float(np.finfo(total.dtype).min) / unit
    with np.errstate(invalid="ignore"):
        return xp.where((total < least) & (total > -np.inf), least + (total - constant(total)), total) * unit


# --- A JAX program whose sums and maxima are exact. All else is done on the nearest floats.

# The least whole limb counts in units of 2^10. With 30 bits in each, 2^23 numbers can be added.
_LOWEST, _BITS = 10, 30

# What to interpret in place of a primitive of ours, from its operands and parameters.
EXPANSIONS: dict[str, Callable[..., Sequence[Array]]] = {}


class _Limbs(NamedTuple):
    """(limbs, ...) float64. The first limb has what is too small for the others, and any infinity or NaN."""

    limbs: Array


@final
class _ExactSums(Interpreter):
    """Each limb counts in its own one of the `units`, which rise from 1."""

    def __init__(self, units: Sequence[float]) -> None:
        self.units = np.array(units)
        self.ratios = np.append(self.units[1:] / self.units[:-1], 1)

    def packed(self, number: Any) -> Array:
        if isinstance(number, _Limbs):
            return number.limbs
        floats, shape = jnp.asarray(number, np.float64)[None], (-1, *[1] * np.ndim(number))
        wholes = jnp.trunc(jnp.where(jnp.isfinite(floats), floats, 0) / self.units[1:].reshape(shape))
        above = jnp.concatenate([wholes, jnp.zeros_like(floats)]) * self.ratios.reshape(shape)
        return jnp.concatenate([floats, wholes]) - above

    def unpacked(self, array: Array) -> _Limbs:
        return _Limbs(array)

    def nearest(self, number: Any, dtype: Any) -> Array:
        """The nearest float. It is infinite only if the number is, since -inf says that something is impossible."""
        if not isinstance(number, _Limbs):
            return number
        limbs, most = number.limbs, float(np.finfo(dtype).max)
        found = reduce(lambda above, at: above * self.ratios[at] + limbs[at], range(len(limbs))[::-1], 0.0)
        return jnp.where(jnp.isfinite(limbs[0]), jnp.clip(found, -most, most), limbs[0]).astype(dtype)

    def operation(self, step: Any, inputs: list[Any], bind: Callable[..., list[Array]]) -> list[Any]:
        name, settings, types = step.primitive.name, step.params, [each.aval for each in step.invars]
        if name in EXPANSIONS:
            return self.run(jax.make_jaxpr(partial(EXPANSIONS[name], **settings))(*types), inputs)
        if name == "optimization_barrier":
            return inputs
        floats = list(map(is_float, types))
        is_sum = name in ("add", "add_any", "sub", "reduce_sum", "scatter-add") and floats[0]
        if not (is_sum or any(isinstance(each, _Limbs) for each in inputs)):
            return bind(*inputs)
        numbers = [self.packed(each) for each, flag in zip(inputs, floats) if flag]
        if name == "convert_element_type" and is_float(step.outvars[0].aval):
            return inputs
        if name == "scatter-add":
            bind = partial(_scatter_add, settings)
        if is_sum or name == "neg" or (name in MOVES and is_float(step.outvars[0].aval)):
            return list(map(_Limbs, jax.vmap(lambda *own: bind(*replaced(inputs, floats, own)))(*numbers)))
        if name == "reduce_max":
            return [_Limbs(self._greatest(numbers[0], tuple(settings["axes"]))[1])]
        if name == "argmax":
            return bind(self._greatest(numbers[0], tuple(settings["axes"]))[0])
        if name in COMPARISONS:
            return bind(*self._comparable(*numbers))
        if name in ("max", "min"):
            a, b = self._comparable(*numbers)
            first = ((a >= b) if name == "max" else (a <= b)) | jnp.isnan(a)
            return [_Limbs(jax.vmap(partial(jnp.where, first))(*numbers))]
        found = bind(*[self.nearest(each, like.dtype) for each, like in zip(inputs, types)])
        if name == "mul" and not isinstance(inputs[1], _Limbs):
            # A total is marked as valid by a factor of 1.
            return [_Limbs(jax.vmap(partial(jnp.where, inputs[1] == 1))(numbers[0], self.packed(found[0])))]
        return found

    def _comparable(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Floats that are in the same order."""
        gap, finite = self.nearest(_Limbs(jax.vmap(jnp.subtract)(a, b)), float), jnp.isfinite(a[0] - b[0])
        return jnp.where(finite, gap, a[0]), jnp.where(finite, 0, b[0])

    def _greatest(self, limbs: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """Each number less the greatest, and that. From the top limb down, those near the lead have small gaps."""

        def lower(gaps: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            gaps = jnp.maximum(gaps * now[1], jnp.where(gaps > -np.inf, -(2.0**1000), gaps)) + now[0]
            top = gaps.max(axes, keepdims=True)
            return jnp.where(gaps == top, 0, gaps - top), top.squeeze(axes)

        start = jnp.where(limbs[0] == -np.inf, limbs[0], 0)
        gaps, tops = jax.lax.scan(lower, start, (limbs, self.ratios), reverse=True)
        return gaps, tops.at[1:].set(jnp.where(jnp.isfinite(tops[1:]), tops[1:], 0))


def _scatter_add(settings: Any, *arrays: Array) -> list[Array]:
    """The equation's own body would add floats of the width that it was traced for."""
    buffer, places, values = arrays
    return [jax.lax.scatter_add(buffer, places, values, settings["dimension_numbers"], mode=settings["mode"])]


def _units(arrays: Sequence[Array]) -> tuple[float, ...]:
    """Those of the limbs in which some of these numbers have bits, and enough for any sum of small ones."""
    # Float32 has so few that one program may serve all its numbers.
    levels = {0} if any(each.dtype == np.float64 for each in arrays) else {0, 1, 2, 3}
    for array in filter(is_float, arrays):
        tops = np.unique(np.frexp(array[np.isfinite(array)])[1])
        for below in 1, _BITS, np.finfo(array.dtype).nmant + 1:
            levels.update(((tops - below - _LOWEST) // _BITS).tolist())
    return (1.0, *[2.0 ** (_LOWEST + _BITS * level) for level in sorted(levels) if level >= 0])


@contextmanager
def _redoing(how: str) -> Iterator[None]:
    token = REDOING.set(how)
    try:
        # Metadata is in the keys of JAX's caches, so this keeps these traces apart from all others.
        with set_xla_metadata(redoing=how):
            yield
    finally:
        REDOING.reset(token)


def _exact_program(function: Callable[..., T], units: Any, *arrays: Array) -> T:
    with _redoing("exactly"):
        sums, (program, like) = _ExactSums(units), jax.make_jaxpr(function, return_shape=True)(*arrays)
        found = [sums.nearest(x, each.dtype) for x, each in zip(sums.run(program, arrays), program.out_avals)]
    return jax.tree.unflatten(jax.tree.structure(like), found)  # type: ignore[no-any-return]


def _in_numpy(function: Callable[..., T]) -> Callable[..., T]:
    """A function of arrays with exact sums, which takes and gives concrete ones."""
    # JAX's own cache would compile again for each thread that calls back.
    compiled = Cache(16)

    def run(*arrays: Array) -> Any:
        with on_device(device := spare_host(), np.float64):
            units, own = _units(arrays), jax.device_put(arrays, device)
            program = compiled.get(
                (units, *map(jax.typeof, own)),
                lambda: jax.jit(partial(_exact_program, function, units)).lower(*own).compile(),
            )
            return jax.tree.map(np.array, program(*own))

    return run


class _Function(NamedTuple):
    """A function of pytrees and of a last argument that is `static`, as one of their leaves."""

    function: Callable[..., Any]
    static: Any
    tree: Any
    options: Options

    def __call__(self, *arrays: Array) -> Any:
        with using(self.options):
            return self.function(*self.tree.unflatten(arrays), self.static)


_kept = lru_cache(maxsize=32)(_in_numpy)


def exactly(function: Callable[..., T], *arguments: Any, static: Any) -> T:
    """`function(*arguments, static)` with exact sums, for concrete arguments and in float64."""
    leaves, tree = jax.tree.flatten(arguments)
    wide = [each.astype(np.float64) if is_float(each) else each for each in map(np.asarray, leaves)]
    return _kept(_Function(function, static, tree, for_host()))(*wide)  # type: ignore[no-any-return]


# --- The same from a caller's compiled program, where it costs nothing until it is needed.


def if_needed(
    needed: Array, function: Callable[..., Sequence[Array]], arrays: Sequence[Array], otherwise: list[Array]
) -> list[Array]:
    """In a lowering rule that `can_redo`: the function's results with exact sums, or else the `otherwise`."""
    run, dtype = _in_numpy(function), otherwise[0].dtype

    def redone() -> list[Array]:
        found = on_host(run, [each.shape for each in otherwise], *arrays, dtype=dtype)
        return [each.astype(like.dtype) for each, like in zip(found, otherwise)]

    return jax.lax.cond(needed, redone, lambda: otherwise)  # type: ignore[no-any-return]


def can_redo(context: Any) -> bool:
    """Whether a program that is being lowered may call the host for its rare rows."""
    return has_host(context) and spares_callbacks()


# Its first two operands say whether it is needed at all, and whether its derivatives are. If not, it gives zeros.
_REDO = sealing("with_exact_sums")


def _lowered(context: Any, *operands: Any, function: Sealed, types: Any, order: int) -> Any:
    dtype, own = types[0].dtype, partial(function, order)
    # An export for several platforms, or of symbolic shapes, passes integers whose width x64 must not change.
    widens = dtype == np.float32 and not (context.dim_var_values or "tpu" in context.module_context.platforms)

    def without_host(*arrays: Array) -> list[Array]:
        if not widens:
            return [nan_where(arrays[0].any() | True, jnp.zeros(each.shape, each.dtype)) for each in types]
        with _redoing("in float64"):
            found = own(*[each.astype(np.float64) if is_float(each) else each for each in arrays])
        return [each.astype(dtype) for each in found]

    def redo(*arrays: Array) -> list[Array]:
        needed = arrays[0].any() | (order > 0 and arrays[1].any())
        zeros = [jnp.zeros(each.shape, each.dtype) for each in types]
        if can_redo(context):
            return if_needed(needed, own, arrays, zeros)
        return jax.lax.cond(needed, lambda: without_host(*arrays), lambda: zeros)  # type: ignore[no-any-return]

    with in_precision(np.float64) if widens and not can_redo(context) else nullcontext():
        return mlir.lower_fun(redo, multiple_results=True)(context, *operands)


def _transposed(
    rule: Any, cotangents: Any, whole: Array, part: Array, *operands: Any, **settings: Any
) -> Any:
    """A logarithm that the loss does not depend on needs no derivative."""
    moved = [any_of(each != 0) for each in cotangents if type(each) is not ad.Zero]
    return rule(cotangents, whole, part & reduce(or_, moved, False), *operands, **settings)


def _batched(operands: Any, axes: Any, *, function: Sealed, types: Any, order: int) -> Any:
    """As for any sealed function, but that this one is not traced to find its types."""
    size = next(each.shape[axis] for each, axis in zip(operands, axes) if axis is not None)

    def mapped(order: int, *arrays: Array) -> Any:
        return jax.vmap(partial(function, order), tuple(axes))(*arrays)

    def stacked(each: Any) -> Any:
        sharding = each.sharding.update(spec=jax.P(None, *each.sharding.spec))
        return each.update(shape=(size, *each.shape), sharding=sharding)

    return bound(_REDO, mapped, operands, map(stacked, types), order), [0] * len(types)


@partial(jax.jit, static_argnames=("function", "types", "order"))
def _at_once(*arrays: Array, function: Sealed, types: Any, order: int) -> Any:
    return _REDO.bind(*arrays, function=function, types=types, order=order)


_REDO.def_impl(_at_once)
ad.primitive_transposes[_REDO] = partial(_transposed, ad.primitive_transposes[_REDO])
batching.primitive_batchers[_REDO] = _batched
mlir.register_lowering(_REDO, _lowered)


@dataclass(frozen=True)
class _Sealed:
    """Such a function as the primitive takes it: after its two flags, and with floats for all its results."""

    function: _Function
    in_logs: bool

    def __call__(self, order: int, *arrays: Array) -> list[Array]:
        total, *rest = jax.tree.leaves(self.function(*arrays[2:]))
        found = [jnp.asarray(each, total.dtype) for each in (total, *rest)]
        if REDOING.get() == "exactly":
            return found
        # What float64 cannot hold either is NaN.
        failed = total == np.inf
        wrong = [failed.any() | (self.in_logs and _deep_logs(each)) for each in found]
        return list(map(marked_where, wrong, found)) if order else [nan_where(failed, total), *found[1:]]


def _deep_logs(logs: Array) -> Array:
    return (logs < -depth_limit(logs.dtype)) & (logs > -np.inf)


def mended(found: T, function: Callable[..., T], *arguments: Any, static: Any, in_logs: bool = False) -> T:
    """What `function(*arguments, static)` has found or, if its first result is `doubted`, the exact results.

    If the others are posteriors `in_logs`, the derivatives of those that are behind a mask are exact too.
    """
    results, structure = jax.tree.flatten(found)
    if REDOING.get() or not (is_traced(results) or (results[0] == np.inf).any()):
        return found
    if is_traced(results):
        leaves, tree = jax.tree.flatten(arguments)
        sealed = _Sealed(_Function(function, static, tree, for_host()), in_logs)
        exact = per_device(_mended)(sealed, results, list(map(unshared, leaves)))
    else:
        exact = jax.tree.leaves(exactly(function, *arguments, static=static))
        with np.errstate(over="ignore"):
            exact = [new.astype(old.dtype) for new, old in zip(exact, results)]
    return jax.tree.unflatten(structure, exact)  # type: ignore[no-any-return]


@partial(jax.jit, static_argnums=0)
def _mended(function: _Sealed, found: list[Array], arrays: list[Array]) -> list[Array]:
    failed, dtype = found[0] == np.inf, found[0].dtype
    types = [jax.typeof(each).update(dtype=dtype, weak_type=False) for each in found]

    def redone(*flags: Array) -> list[Array]:
        results = bound(_REDO, function, [*flags, *arrays], types)
        return [new.astype(old.dtype) for new, old in zip(results, found)]

    if not function.in_logs:
        return unless_any(failed, found, lambda: redone(np.True_, np.False_))  # type: ignore[no-any-return]
    failed, deep = any_in_batch(failed), [np.False_, *map(_deep_logs, found[1:])]
    exact = redone(failed, reduce(or_, [any_of(each) for each in deep]))
    return [
        jnp.where(failed | flags, jnp.where(failed, 0, constant(old)) + new, old)
        for old, new, flags in zip(found, exact, deep)
    ]
