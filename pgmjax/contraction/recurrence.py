"""Recurrences through time: a Python loop in NumPy, one `lax.scan` in JAX, or a prefix scan in few turns."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.runner.run import Axes, Cost, call
from pgmjax.contraction.runner.tracing import shared_out
from pgmjax.core.arrays import Array, is_traced, namespace, unshared
from pgmjax.core.matrices import with_rank
from pgmjax.core.meshes import on_any_device, per_device
from pgmjax.core.options import with_progress

# A plain step is about this many operations on arrays, and a plain scan takes this many seconds to compile.
_OPERATIONS, _COMPILING = 5, 0.4


def scan(step: Callable[..., Array], first: Array, *inputs: Array) -> Array:
    """`first` and each `step(previous, *inputs at that time)`, stacked.

    Time is the first axis of each input. The first input has every step; another may have one for all.
    """
    xp, steps = namespace(first, *inputs), len(inputs[0])
    if not steps:
        return first[None]
    if xp is np:
        found = np.empty((steps + 1, *first.shape), first.dtype)
        found[0] = first
        each = zip(*[np.broadcast_to(x, (steps, *x.shape[1:])) for x in inputs])
        for t, now in enumerate(with_progress(each, steps, "step")):
            found[t + 1] = step(found[t], *now)
        return found

    def advance(previous: Array, varying: list[Array | None]) -> tuple[Array, Array]:
        return step(previous, *[x[0] if now is None else now for x, now in zip(inputs, varying)]), previous

    last, others = jax.lax.scan(advance, first, [x if len(x) == steps else None for x in inputs])
    return jnp.concatenate([others, last[None]])


def loop(step: Callable[[Any, Any], Any], carry: Any, inputs: Any, reverse: bool = False) -> Any:
    """`lax.scan` over pytrees, of at least one step. If no array is JAX's, it is a Python loop."""
    arrays, tree = jax.tree.flatten(inputs)
    if namespace(*arrays, *jax.tree.leaves(carry)) is not np:
        return jax.lax.scan(step, carry, inputs, reverse=reverse)
    steps, stacked = len(arrays[0]), None
    for t in with_progress(reversed(range(steps)) if reverse else range(steps), steps, "step"):
        carry, found = step(carry, jax.tree.unflatten(tree, [array[t] for array in arrays]))
        parts, structure = jax.tree.flatten(found)
        stacked = stacked or [np.empty((steps, *part.shape), part.dtype) for part in parts]
        for whole, part in zip(stacked, parts):
            whole[t] = part
    return carry, jax.tree.unflatten(structure, stacked or [])


def unless_any(failed: Array, attempt: Array, redo: Callable[[], Array]) -> Array:
    """The attempt or, if any flag is set, the result of `redo`, which otherwise costs nothing."""
    if namespace(failed) is np:
        return redo() if failed.any() else attempt
    return jax.lax.cond(any_in_batch(failed), jax.checkpoint(redo), lambda: attempt)


def any_of(flags: Array, axes: tuple[int, ...] | None = None) -> Array:
    """`flags.any(axes)`. XLA for a CPU compiles that as three or four kernels, and this as one."""
    axes = tuple(range(flags.ndim)) if axes is None else axes
    if namespace(flags) is np or not axes:
        return flags.any(axes)
    # It splits only a reduction that has one result.
    some, none = jax.lax.reduce((flags, ~flags), (False, True), lambda a, b: (a[0] | b[0], a[1] & b[1]), axes)
    return some & ~none


def any_in_batch(flags: Array) -> Array:
    """Whether any flag is set, in any row of a `vmap` or on any device of a `shard_map` too."""
    return on_any_device(_any_in_vmap(flags))


@jax.custom_batching.custom_vmap
def _any_in_vmap(flags: Array) -> Array:
    # Across the devices of a mesh, XLA reduces this in place, but would gather the flags for `any_of`.
    return flags.any()


@_any_in_vmap.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    # One flag for the whole batch keeps `cond` a branch. With one each, both sides would run.
    return _any_in_vmap(flags), False


def execute(
    function: Callable[..., Any],
    *arrays: Any,
    static: Any = None,
    steps: int,
    terms: int,
    compiling: float = _COMPILING,
    parallel: int | None = None,
    row_entries: int = 1,
    axes: Axes = Axes(),  # noqa: B008
) -> Any:
    """Call a function that scans `steps` times over `terms` terms each: under the caller's trace, or by the runner.

    Concrete floats are cast to the dtype of the options, and give NumPy results. `static`, if there is
    one, is hashable and is passed last. `compiling` is in seconds, and `parallel` is the steps that it
    takes on an accelerator, if those are fewer. With `axes`, the sequences are
    shared among devices and hosts, and tiled if each holds so many `row_entries` that all would not fit.
    """
    fixed = () if static is None else (static,)
    if is_traced(arrays):
        compiled = _compiled(function, static_argnums=(len(arrays),) * len(fixed))
        return per_device(compiled)(
            *shared_out(jax.tree.map(unshared, arrays), axes.inputs, axes.rows), *fixed
        )
    cost = Cost(
        _OPERATIONS * steps,
        steps * terms,
        compiling,
        row_entries,
        threaded=False,
        launches=_OPERATIONS * (parallel or steps),
    )
    return call(function, arrays, fixed, cost, axes)


_compiled = cache(jax.jit)


# --- Parallel prefix scans, for where a turn costs far more than its arithmetic: in NumPy, and on an accelerator.

T = TypeVar("T")
# Arrays that have time on their first axis.
Steps: TypeAlias = tuple[Array, ...]
Join: TypeAlias = Callable[[Steps, Steps], Steps]
Apply: TypeAlias = Callable[[Array, Steps], Array]

# With fewer steps than this, an accelerator takes them one by one.
LONG = 256
# About how many turns it takes for any more.
TURNS = 32
_CHUNK = 8


def by_platform(on_cpu: Callable[[], T], on_accelerator: Callable[[], T]) -> T:
    """One of two ways to the same result. Both are traced, and the platform's own is compiled."""
    return jax.lax.platform_dependent(cpu=on_cpu, default=on_accelerator)  # type: ignore[no-any-return]


def prefix_scan(first: Array, steps: Steps, join: Join, apply: Apply) -> Array:
    """`first` and each `apply(previous, step)`, stacked, in a number of turns that grows as a logarithm.

    `join(earlier, later)` is the one step that does both. It and `apply` take many at once, on the first axis.
    """
    if namespace(first, *steps) is np:
        return _by_pairs(first, steps, join, apply)
    count = len(steps[0])
    chunks = -(-count // _CHUNK)

    def folded(array: Array) -> Array:
        array = jnp.pad(array, [(0, -count % _CHUNK)] + [(0, 0)] * (array.ndim - 1), mode="edge")
        return array.reshape(chunks, _CHUNK, *array.shape[1:]).swapaxes(0, 1)

    def doubled(spans: Steps, reach: Array) -> tuple[Steps, None]:
        longer = join(tuple([jnp.roll(each, reach, 0) for each in spans]), spans)
        reached = jnp.arange(chunks) >= reach
        return tuple([jnp.where(with_rank(reached, a.ndim).T, a, b) for a, b in zip(longer, spans)]), None

    # Each chunk's steps as one; all the steps up to each chunk's end as one; and the states within each chunk.
    steps = tuple(map(folded, steps))
    spans, later = tuple([each[0] for each in steps]), tuple([each[1:] for each in steps])
    spans = jax.lax.scan(jax.checkpoint(lambda so_far, step: (join(so_far, step), None)), spans, later)[0]
    spans = jax.lax.scan(jax.checkpoint(doubled), spans, 2 ** np.arange(chunks.bit_length(), dtype=np.int32))[
        0
    ]
    starts = jnp.concatenate([first[None], apply(first[None], spans)[:-1]])
    states = jax.lax.scan(lambda state, step: (apply(state, step),) * 2, starts, steps)[1]
    return jnp.concatenate([first[None], states.swapaxes(0, 1).reshape(-1, *first.shape)[:count]])


def followed(first: Array, maps: Array) -> Array:
    """`first` and each `map[previous]`, entry by entry, where `maps` is (steps, choices, *first.shape)."""

    def looked_up(places: Array, table: Array) -> Array:
        return jnp.take_along_axis(table, jnp.broadcast_to(places, (len(table), *places.shape[1:])), 1)

    return prefix_scan(
        first,
        (maps,),
        lambda earlier, later: (looked_up(*earlier, *later),),
        lambda states, step: looked_up(states[:, None], *step)[:, 0],
    )


def _by_pairs(first: Array, steps: Steps, join: Join, apply: Apply) -> Array:
    def every_other(start: int, stop: int | None = None) -> Steps:
        return tuple([array[start:stop:2] for array in steps])

    found = np.empty((len(steps[0]) + 1, *first.shape), first.dtype)
    found[::2] = (
        _by_pairs(first, join(every_other(0, -1), every_other(1)), join, apply) if len(found) > 2 else first
    )
    found[1::2] = apply(found[:-1:2], every_other(0))
    return found
