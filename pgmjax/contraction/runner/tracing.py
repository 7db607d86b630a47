"""The runner under a caller's trace: tiles as a loop, the careful path for the rows that need it, devices, and float64.

Rows are the first axis of every array in a tile.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from pgmjax.contraction.runner.devices import VISIBLE_CORES, in_precision, is_enclosed
from pgmjax.contraction.runner.memory import room_for
from pgmjax.contraction.runner.sealed import Sealed, bound, of_traced, replaced, sealing
from pgmjax.contraction.runner.tiles import even_tile, has_rows, map_axes, padded
from pgmjax.core.arrays import Array, traced_dtype
from pgmjax.core.errors import Error
from pgmjax.core.meshes import per_device
from pgmjax.core.options import Options, current_options, using

# Takes a tile's arrays, which of its rows count, and the sums so far. Gives results by row, and the new sums.
TileFunction: TypeAlias = Callable[[Any, Array, Any], tuple[Any, Any]]


def in_traced_tiles(run: TileFunction, arrays: Any, sums: Any, rows: int, most: int) -> tuple[Any, Any]:
    """The results of all rows, at most so many at a time. The last tile overlaps the one before, to need no padding."""
    if rows <= most:
        return run(arrays, np.ones(rows, bool), sums)
    # Whole vectors of rows, where that adds no tile.
    tile, run = min(most, -(-even_tile(rows, most) // 16) * 16), jax.jit(run)

    def turn(state: tuple[Any, Any], first: Array) -> tuple[tuple[Any, Any], None]:
        start = jnp.minimum(first, rows - tile)
        # Tiles go last to first, so that what a row gives when it does not count is written over.
        fresh = start + np.arange(tile, dtype=np.int32) >= first
        found, sums = run(_window(arrays, start, tile), fresh, state[1])
        return (jax.tree.map(lambda whole, part: _written(whole, part, start), state[0], found), sums), None

    like = jax.eval_shape(lambda: _window(arrays, 0, tile))
    shapes, _ = jax.eval_shape(run, like, np.ones(tile, bool), sums)
    empty = jax.tree.map(lambda each: jnp.zeros((rows, *each.shape[1:]), each.dtype), shapes)
    return jax.lax.scan(turn, (empty, sums), np.arange(0, rows, tile, dtype=np.int32)[::-1])[0]


def with_rows_redone(
    run: TileFunction, arrays: Any, found: tuple[Any, Any], doubted: Array, most: int
) -> tuple[Any, Any]:
    """What was found, with the doubted rows done by `run`, in tiles that begin where they do."""
    rows, tile = len(doubted), min(len(doubted), most)

    def mend(first: Array, counted: Array, found: tuple[Any, Any]) -> tuple[Any, Any]:
        by_row, sums = run(_window(arrays, first, tile), counted, found[1])
        by_row = jax.tree.map(
            lambda new, old: jnp.where(counted.reshape(-1, *[1] * (new.ndim - 1)), new, old),
            by_row,
            _window(found[0], first, tile),
        )
        return jax.tree.map(lambda whole, part: _written(whole, part, first), found[0], by_row), sums

    def turn(state: tuple[Array, tuple[Any, Any]]) -> tuple[Array, tuple[Any, Any]]:
        pending, found = state
        first = jnp.minimum(pending.argmax(), rows - tile)
        return _written(pending, jnp.zeros(tile, bool), first), mend(
            first, _window(pending, first, tile), found
        )

    def mend_all(found: tuple[Any, Any]) -> tuple[Any, Any]:
        if rows == tile:
            return mend(0, doubted, found)
        return jax.lax.while_loop(lambda state: state[0].any(), turn, (doubted, found))[1]

    return jax.lax.cond(doubted.any(), mend_all, lambda found: found, found)  # type: ignore[no-any-return]


def _window(arrays: Any, start: Array, rows: int) -> Any:
    def taken(array: Array) -> Array:
        whole = len(array) == rows
        return (
            array if whole else jax.lax.dynamic_slice_in_dim(array, start, rows, allow_negative_indices=False)
        )

    return jax.tree.map(taken, arrays)


def _written(whole: Array, part: Array, start: Array) -> Array:
    if len(whole) == len(part):
        return part
    return jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0, allow_negative_indices=False)


def on_devices(run: Callable[[Any, Any], Any], by_row: Any, shared: Any, options: Options) -> Any:
    """`run(by_row, shared)`, whose results are by row, with each device doing its own rows.

    Those are the devices that the rows are sharded over already, or else those of the options.
    """
    leaves = jax.tree.leaves(by_row)
    rows, devices, padding = len(leaves[0]), options.devices or (), 0
    shardings = [jax.typeof(leaf).sharding for leaf in leaves]
    # Tables that are sharded are gathered.
    shared = jax.tree.map(_whole, shared)
    if sharded := [each for each in shardings if any(each.spec)]:
        first = next((each for each in sharded if each.spec[0]), sharded[0])
        mesh, axis = first.mesh, first.spec[0]
        by_row, shared = (
            jax.tree.map(partial(jax.sharding.reshard, out_shardings=jax.NamedSharding(mesh, spec)), arrays)
            for arrays, spec in ((by_row, jax.P(axis)), (shared, jax.P()))
        )
    elif len(devices) > 1 and rows > 1 and all(each.mesh.empty for each in shardings):
        mesh, axis, padding = jax.sharding.Mesh(np.array(devices), "rows"), "rows", -rows % len(devices)
        by_row = jax.tree.map(lambda array: padded(array, 0, rows + padding, jnp), by_row)
    else:
        return run(by_row, shared)
    found = jax.shard_map(
        run, mesh=mesh, in_specs=(jax.P(axis), jax.P()), out_specs=jax.P(axis), check_vma=False
    )(by_row, shared)
    return jax.tree.map(lambda array: array[:rows], found) if padding else found


def _whole(array: Array) -> Array:
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


# --- The rows of a function of arrays under a caller's trace: shared among the devices of the options, and tiled.


def shared_out(arrays: Any, axes: Any, rows: int) -> Any:
    """The arrays with their rows sharded, from which XLA shards the work. A mesh of the caller's comes first."""
    devices = current_options().devices or ()
    # Only inside `jit` need the rows not divide evenly.
    if len(devices) < 2 or rows < 2 or not jax.sharding.get_abstract_mesh().empty or not is_enclosed():
        return arrays
    mesh = jax.sharding.Mesh(np.array(devices), "rows")

    def sharded(axis: Any, array: Array) -> Array:
        if not has_rows(axis, array):
            return array
        spec = jax.sharding.PartitionSpec(*[None] * (axis % array.ndim), "rows")
        return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, spec))

    return map_axes(sharded, axes, arrays)


@per_device
def by_rows(function: Callable[[Any], Any], arrays: Any, axes: Any, rows: int, row_bytes: int) -> Any:
    """`function(arrays)`, whose results all end in an axis of rows, with no more rows under way than fit."""
    options = current_options()
    # A loop over tiles costs compiling, and is no use until memory is short.
    most = max(1, int(room_for(rows * row_bytes, options) // row_bytes))
    if rows <= most:
        return function(shared_out(arrays, axes, rows))
    first = map_axes(lambda axis, a: jnp.moveaxis(a, axis, 0) if has_rows(axis, a) else None, axes, arrays)

    def run(tile: Any, _: Array, nothing: None) -> tuple[Any, None]:
        own = map_axes(
            lambda axis, a, part: a if part is None else jnp.moveaxis(part, 0, axis), axes, arrays, tile
        )
        count = len(jax.tree.leaves(tile)[0])
        found = function(shared_out(own, axes, count))
        return jax.tree.map(
            lambda a: jnp.moveaxis(jnp.broadcast_to(a, (*a.shape[:-1], count)), -1, 0), found
        ), None

    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), in_traced_tiles(run, first, None, rows, most)[0])


# --- Float64 inside a float32 trace.
#
# JAX transforms a traced function later, when x64 is off again. So the function is sealed in a primitive whose
# operands and results are float32.

_IN_FLOAT64 = sealing("in_float64")


def in_float64(function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
    """`function(*arguments)`. In a float32 trace it and its derivatives are computed in float64, and then rounded.

    The function must close over no tracer, and must give floats. A TPU has no float64, so there it runs in float32.
    Given arrays `like` its results, it is traced once and not twice.
    """
    dtype = traced_dtype(arguments)
    if dtype is None or dtype == np.float64:
        return function(*arguments)
    (function, traced), options, results = of_traced(function, arguments), current_options(), []

    def widened(_: int, *arrays: Array) -> list[Array]:
        wide = [
            a.astype(jnp.result_type(float)) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in arrays
        ]
        with using(options):
            found, structure = jax.tree.flatten(function(*wide))
        results.append(structure)
        return [jnp.asarray(each).astype(np.float32) for each in found]

    types = None if like is None else map(jax.typeof, jax.tree.leaves(like))
    found = bound(_IN_FLOAT64, widened, traced, types)
    return jax.tree.unflatten(results[0] if like is None else jax.tree.structure(like), found)


def with_remainders(array: Array) -> tuple[Array, Array, Array]:
    """Inside `in_float64`: an array as the sum of three that float32 can hold, which keep all its digits."""
    # XLA may drop a cast to float32 and back, but not this.
    rounded = jax.lax.reduce_precision(array, 8, 23)
    remainder = jax.lax.reduce_precision(array - rounded, 8, 23)
    return rounded, remainder, array - rounded - remainder


def _at_once(*arrays: Array, function: Sealed, types: Any, order: int) -> Sequence[Array]:
    with in_precision(np.float64):
        return function(order, *map(jnp.asarray, arrays))


def _lowered(dtype: Any, context: Any, *operands: Any, function: Sealed, types: Any, order: int) -> Any:
    # An export for several platforms, or of symbolic shapes, passes integers whose width x64 must not change.
    with nullcontext() if context.dim_var_values else in_precision(dtype):
        return mlir.lower_fun(partial(function, order), multiple_results=True)(context, *operands)


_IN_FLOAT64.def_impl(_at_once)
mlir.register_lowering(_IN_FLOAT64, partial(_lowered, np.float64))
mlir.register_lowering(_IN_FLOAT64, partial(_lowered, np.float32), platform="tpu")


# --- NumPy work under a caller's trace.

# JAX copies a callback's argument of over 100 kB on a thread of its pool. On one core, the callback holds the only one.
_PIECE = 2**16


def _in_pieces(array: Array) -> list[Array]:
    if VISIBLE_CORES > 1 or (most := _PIECE // array.dtype.itemsize) >= array.size:
        return [array]
    return jnp.split(array.ravel(), list(range(most, array.size, most)))


def on_host(
    function: Callable[..., Sequence[Array]],
    shapes: Sequence[tuple[int, ...]],
    *arrays: Array,
    dtype: Any = None,
) -> list[Array]:
    """`function(*arrays)` in NumPy, with floats of one `dtype`, by default the first's. It gives these `shapes`.

    Float64 travels as bytes. XLA may call back on a thread of its own, to which the caller's
    choice of 64-bit floats does not reach, and there JAX would round them to float32.
    """
    dtype = np.dtype(dtype or arrays[0].dtype)
    arrays = tuple([each.astype(dtype) if each.dtype.kind == "f" else each for each in arrays])
    is_wide = dtype == np.float64
    packed = [is_wide and each.dtype.kind == "f" for each in arrays]

    def callback(*pieces: list[Array]) -> list[Array]:
        whole = [np.concatenate(each, None).reshape(shape) for each, shape in zip(pieces, sent)]
        own = [a.view(dtype)[..., 0] if p else a for a, p in zip(whole, packed)]
        found = [np.array(each, dtype, order="C") for each in function(*own)]
        return [each[..., None].view(np.uint8) for each in found] if is_wide else found

    tail, kind = ((8,), np.dtype(np.uint8)) if is_wide else ((), dtype)
    types = [jax.ShapeDtypeStruct((*shape, *tail), kind) for shape in shapes]
    raw = [jax.lax.bitcast_convert_type(a, np.uint8) if p else a for a, p in zip(arrays, packed)]
    sent = [each.shape for each in raw]
    found = jax.pure_callback(callback, types, *map(_in_pieces, raw), vmap_method="sequential")
    return [jax.lax.bitcast_convert_type(each, dtype) for each in found]


# --- A concrete call from inside a trace, with its derivatives.

_CONCRETELY = sealing("concretely")


def for_host() -> Options:
    """The options in force, as `concretely` takes them. They can be a static argument of `jit`."""
    own = current_options()
    return Options(own.memory_limit, own.work_limit, executor="numpy", progress=False)


def concretely(
    function: Callable[..., Any], like: Sequence[Array], settings: Options, *arguments: Any
) -> Any:
    """`function(*arguments)` on the host in float64, once their numbers are known. It gives floats `like` these.

    It may therefore choose its work by those numbers. For a derivative it is called again, with only the arrays that
    move being traced. If it raises an `Error`, or the program is exported or sharded, the results are NaN.
    """
    leaves, tree = jax.tree.flatten(arguments)

    def called(_: int, *arrays: Array) -> list[Array]:
        with using(settings):
            return list(function(*jax.tree.unflatten(tree, arrays)))

    return bound(_CONCRETELY, called, leaves, [jax.typeof(each) for each in like])


def _called_back(*arrays: Array, function: Sealed, types: Any, order: int) -> list[Array]:
    shapes = [each.shape for each in types]

    def run(*given: Array) -> list[Array]:
        own = [each.astype(float) if each.dtype.kind == "f" else each for each in given]
        try:
            with in_precision(np.float64), jax.default_device("cpu"), np.errstate(all="ignore"):
                return [np.asarray(each) for each in function(order, *own)]
        except Error:
            return [np.full(shape, np.nan) for shape in shapes]

    found = on_host(run, shapes, *arrays, dtype=np.result_type(*[each.dtype for each in types]))
    return [each.astype(like.dtype) for each, like in zip(found, types)]


def spares_callbacks() -> bool:
    """Whether a callback that is seldom needed does no harm. It would keep its program out of a persistent cache.

    On one core, a JAX program that it runs might wait for the one thread, which the callback holds.
    """
    return VISIBLE_CORES > 1 and not _has_cache()


def _has_cache() -> bool:
    config: Any = jax.config
    return bool(config.jax_compilation_cache_dir and config.jax_enable_compilation_cache)


def has_host(context: Any) -> bool:
    """Whether a program that is being lowered can call back."""
    module = context.module_context
    # XLA would gather a sharded program's arrays on one device, and warn of that whether or not they are needed.
    return not module.lowering_parameters.for_export and getattr(module.axis_context, "num_devices", 1) == 1


def _lowered_for_the_host(context: Any, *operands: Any, **parameters: Any) -> Any:
    def missing(*_: Array) -> list[Array]:
        return [jnp.full(each.shape, np.nan, each.dtype) for each in parameters["types"]]

    function = partial(_called_back, **parameters) if has_host(context) else missing
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _one_by_one(operands: Any, axes: Any, **parameters: Any) -> Any:
    """Mapped arrays would be traced, so each row has a call of its own."""
    mapped = [axis is not None for axis in axes]
    rows = [jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes) if axis is not None]
    found = jax.lax.map(lambda own: _CONCRETELY.bind(*replaced(operands, mapped, own), **parameters), rows)
    return found, [0] * len(found)


_CONCRETELY.def_impl(_called_back)
batching.primitive_batchers[_CONCRETELY] = _one_by_one
mlir.register_lowering(_CONCRETELY, _lowered_for_the_host)
