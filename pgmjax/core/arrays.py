"""Arrays in NumPy or JAX: which of the two a computation needs, positions, users' data, and random noise."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from math import prod
from numbers import Integral
from types import ModuleType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import TypeAliasType

from pgmjax.core.errors import Error, EvidenceError, ModelError, is_whole, kind_of

# A NumPy array, a JAX array or a tracer: the code that takes one runs on all three.
Array = TypeAliasType("Array", Any)

_PLAIN = frozenset([np.ndarray, float, int, bool, np.float64, np.float32, np.int64])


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


def precision_of(*trees: object) -> Any:
    """The precision of a traced call on these arguments: that of their traced floats, or else JAX's default."""
    tracers = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.core.Tracer)]
    floats = {tracer.dtype for tracer in tracers if jnp.issubdtype(tracer.dtype, jnp.floating)}
    if not floats:
        return jax.dtypes.canonicalize_dtype(np.float64)
    return np.dtype(np.float64 if np.dtype(np.float64) in floats else np.float32)


def traced_dtype(*trees: object) -> Any:
    """`precision_of` the arguments, or None if none of them is traced."""
    return precision_of(*trees) if is_traced(*trees) else None


def common_dtype(*arrays: Array) -> Sequence[Array]:
    """The arrays unchanged; or if any is traced, all as JAX arrays with the dtype of the traced ones."""
    if not (traced := [array for array in arrays if is_traced(array)]):
        return arrays
    return [jnp.asarray(unshared(array), jnp.result_type(*traced)) for array in arrays]


def constant(array: Array) -> Array:
    """The array, held fixed under differentiation."""
    return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array


def nan_unless(valid: Array, array: Array) -> Array:
    """The array, with NaN wherever it is not `valid`. That is how a trace reports what a concrete call would refuse."""
    if namespace(valid) is np:
        return namespace(array).where(valid, array, np.nan)
    # jaxlib 0.10 compiles the float32 `exp` of a constant NaN to any number, so this NaN is the root of -1.
    # 0 / 0 would not do: XLA rewrites a broadcast quotient of flags as a choice, and gives 0.
    return jnp.where(valid, array, jnp.sqrt(valid - 1.0))


def nan_where(wrong: Array, array: Array) -> Array:
    """The array, with NaN wherever it is `wrong`."""
    return nan_unless(namespace(wrong).logical_not(wrong), array)


def marked_unless(valid: Array, array: Array) -> Array:
    """The array times NaN wherever it is not `valid`. A factor marks the derivative as well as the value."""
    return array * nan_unless(valid, 1).astype(array.dtype)


def marked_where(wrong: Array, array: Array) -> Array:
    """The array times NaN wherever it is `wrong`."""
    return array * nan_where(wrong, 1).astype(array.dtype)


def unshared(array: Array) -> Array:
    """A new view of a NumPy array. JAX caches conversions by identity, and could reuse a float32 one."""
    return array.view() if isinstance(array, np.ndarray) else array


def is_spread(array: object) -> bool:
    """Whether this is a concrete JAX array that is sharded across several processes."""
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return concrete and not (array.is_fully_addressable or array.is_fully_replicated)  # type: ignore[attr-defined]


def in_numpy(array: Any) -> Array:
    """`np.asarray`, which also gathers an array sharded across processes. Each must then make the call."""
    if type(array) is not np.ndarray and is_spread(array):
        from jax.experimental.multihost_utils import process_allgather

        array = process_allgather(array, tiled=True)
    return np.asarray(array)


def log(array: Array) -> Array:
    """The logarithm, with -inf for zero and no warning."""
    if isinstance(array, jax.core.Tracer):
        return _traced_log(array)
    with np.errstate(divide="ignore", invalid="ignore"):
        return namespace(array).log(array)


_traced_log = jax.custom_jvp(lambda array: jnp.log(array))


@_traced_log.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # In units of the number itself, higher derivatives have no powers of its inverse, which would overflow.
    # XLA would merge two divisions into one by such a power, so the scale is a factor.
    (array,), (moved,) = primals, tangents
    least = jnp.finfo(array.dtype).tiny  # type: ignore[no-untyped-call]
    scale = 1 / jnp.where((array >= least) & (array < 1), constant(array), 1)
    return _traced_log(array), moved * scale / (array * scale)


def finite(logs: Array) -> Array:
    """Logarithms that are safe to subtract: 0 in place of -inf."""
    return namespace(logs).where(logs == -np.inf, 0, logs)


def log_sum_exp(array: Array, axis: int | tuple[int, ...]) -> Array:
    """ln Σ exp along axes. A sum of nothing but -inf is -inf, and has no derivative but zero."""
    xp = namespace(array)
    top = constant(xp.max(array, axis=axis, keepdims=True))
    top = xp.where(top == -xp.inf, 0, top)
    total = xp.sum(xp.exp(array - top), axis=axis)
    empty = total == 0
    return xp.where(empty, -xp.inf, xp.log(xp.where(empty, 1, total)) + xp.squeeze(top, axis))


def log_softmax(logits: Array) -> Array:
    """ln of each entry's share along the last axis."""
    # The greatest goes first, since a total as large as the logits would round away the rest.
    shifted = logits - constant(logits.max(-1, keepdims=True))
    return shifted - log_sum_exp(shifted, -1)[..., None]


def stack_vectors(vectors: Sequence[Array]) -> Array:
    """Arrays of one shape, stacked before their last axis.

    If they were cut from one array, XLA sees that this gives it back, and compiles nothing for each. It does
    not see that of `jnp.stack` under `vmap`.
    """
    pieces = [each[..., None, :] for each in vectors]
    return (
        np.concatenate(pieces, -2)
        if namespace(*pieces) is np
        else jax.lax.concatenate(pieces, pieces[0].ndim - 2)
    )


def zeros_mapped_as(like: Array, *arrays: Any) -> Array:
    """Zeros shaped as `like`, which `vmap` maps if it maps any of the arrays.

    A value with a custom derivative must be mapped wherever its tangent is, or `grad` of that `vmap` fails.
    """
    nothing = sum(jnp.ravel(each)[:0].sum().astype(like.dtype) for each in jax.tree.leaves(arrays))
    return jnp.zeros(like.shape, like.dtype) + nothing


def while_loop(going: Callable[[Any], Array], advance: Callable[[Any], Any], state: Any) -> Any:
    """A loop that JAX can trace, or if its state is NumPy's, one that compiles nothing."""
    if namespace(*state) is not np:
        return jax.lax.while_loop(going, advance, state)
    while going(state):
        state = advance(state)
    return state


# --- Positions in tables and in runs, in NumPy.


def joint_states(sizes: Sequence[int], dtype: Any = int) -> Array:
    """(axes, joint states): each axis's position in each joint state, where the last axis changes fastest."""
    return np.indices(sizes, dtype).reshape(len(sizes), prod(sizes))


def strides_of(shapes: Array) -> Array:
    """For the rows of (tables, axes) sizes, how far apart each axis's states lie if the last changes fastest."""
    return shapes[:, ::-1].cumprod(1)[:, ::-1] // shapes


def within_runs(lengths: Array) -> Array:
    """For runs of these lengths end to end, each place's number within its run."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def padded_rows(rows: int) -> int:
    """The rows rounded up, so that batches of about one size share a plan or compiled code."""
    return 1 << (rows - 1).bit_length()


# --- Users' data as floats.


# The `_runs` of each tracer, by its id and while it lives.
_RUNS: dict[int, list[tuple[object, int]]] = {}


class Labelled(TypeError):
    """Numbers came with labels, which only `core.parameters.read` can follow."""


def as_floats(data: Any, *, labels: bool = True) -> Array:
    """Traced data as floats of the caller's precision; anything else as a read-only float64 copy.

    What is masked or missing is NaN. Data with labels raise `Labelled`, unless `labels` is false
    because the caller has read them.
    """
    if type(data) not in _PLAIN:
        given = data = data if type(data) is list and _is_plain(data, labels) else _unlabelled(data, labels)
        if isinstance(data, list | tuple):
            try:
                return _read_only(data)
            except jax.errors.TracerArrayConversionError:
                data = jnp.asarray(data)
        if isinstance(data, jax.core.Tracer):
            if (floats := data.astype(jnp.result_type(data, float))) is not given:
                _runs(floats, [run for leaf in jax.tree.leaves(given) for run in _runs(leaf)])
            return floats
    return _read_only(data)


def _runs(array: Array, made_of: list[tuple[object, int]] | None = None) -> list[tuple[object, int]]:
    """A tag and a size for each of the user's arrays that this one holds, in order. Only a tracer's is not None."""
    if not isinstance(array, jax.core.Tracer):
        return [(None, np.size(array))]
    if id(array) not in _RUNS:
        _RUNS[id(array)] = made_of or [(object(), array.size)]
        weakref.finalize(array, _RUNS.pop, id(array))
    return _RUNS[id(array)]


def origins(array: Array) -> list[tuple[object, int] | None]:
    """A name for each traced entry, which is the same wherever `as_floats` has put that number."""
    return [None if tag is None else (tag, at) for tag, size in _runs(array) for at in range(size)]


def are_plain(*each: Any) -> bool:
    """Whether all of these are None, numbers, arrays or lists of them, with no label or mask to read."""
    for data in each:
        if type(data) in _PLAIN or data is None:
            continue
        if not (_is_plain(data, True) if type(data) in (list, tuple) else isinstance(data, jax.Array)):
            return False
    return True


def is_pandas(given: object, *kinds: str) -> TypeGuard[Any]:
    """Whether this is a pandas object of one of some classes, found out without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(given, tuple([getattr(pandas, kind) for kind in kinds]))


def is_dict_like(given: object) -> TypeGuard[Any]:
    """Whether this is a mapping or a Series, either of which has `items`."""
    return isinstance(given, Mapping) or is_pandas(given, "Series")


def check_not_shuffled(given: Any, what: str, unit: str, error: type[Error]) -> None:
    """Refuse a Series, for rows that have no index, if its own may number them in another order."""
    is_unsorted = is_pandas(given, "Series") and not given.index.is_monotonic_increasing
    if is_unsorted and set(given.index) == set(range(len(given))):
        raise error(
            f"the index of the {what} is shuffled, and the {unit}s have none. Give .sort_index() if it "
            f"numbers them, or .to_numpy() if the {what} are already in their order."
        )


def checked_lengths(given: Any, shape: tuple[int, ...], unit: str, error: type[Error]) -> Array:
    """`lengths=` as whole numbers of this shape, one for each `unit` of a batch. A masked one is -1."""
    check_not_shuffled(given, "lengths", unit, error)
    lengths = jnp.asarray(given) if is_traced(given) else np.ma.filled(given, -1)
    if lengths.shape != shape or (lengths.size and lengths.dtype.kind not in "iu"):
        raise error(
            f"lengths must be whole numbers of shape {shape}, one for each {unit}, "
            f"not {lengths.dtype} of shape {lengths.shape}"
        )
    return lengths


def check_entries(array: Array, valid: Array, what: str, rule: str) -> None:
    """Refuse the first entry of a concrete array that is not `valid`."""
    if not isinstance(valid, jax.Array) and not valid.all():
        at = tuple(int(axis[0]) for axis in (~valid).nonzero()) if array.ndim else ()
        raise ModelError(f"{what}{list(at) if at else ''} is {array[at]}, but must be {rule}")


def _unlabelled(data: Any, labels: bool) -> Any:
    """The data with masks turned into NaN and labels refused or removed, since NumPy drops both silently."""
    if isinstance(data, list | tuple):
        return data if _is_plain(data, labels) else [_unlabelled(item, labels) for item in data]
    if type(data) in _PLAIN or isinstance(data, jax.Array):
        return data
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.nan, _read_only(data.filled(0)))
    pandas = is_pandas(data, "Series", "DataFrame")
    if labels and (pandas or isinstance(data, Mapping) or hasattr(data, "declared")):
        raise Labelled(f"the labels of a {type(data).__name__} mean nothing here")
    if pandas:
        _check_real(*(data.dtypes if data.ndim == 2 else [data.dtype]))
        return data.to_numpy(np.float64, na_value=np.nan)
    if hasattr(data, "columns"):
        raise TypeError(f"it is {kind_of(data)}")
    return np.nan if type(data).__name__ == "NAType" else data


def _is_plain(items: Any, complete: bool) -> bool:
    """Whether nested lists hold only numbers and arrays. If `complete`, only the first number is inspected."""
    while items and not (complete and type(items[0]) in (float, int)):
        if not (kinds := set(map(type, items))) <= {list, tuple}:
            return kinds <= _PLAIN
        if complete and items[0] and type(items[0][0]) in (float, int):
            break
        items = [each for item in items for each in item]
    return True


def _check_real(*dtypes: Any) -> None:
    for dtype in dtypes:
        if dtype.kind in "cmM":
            raise TypeError("complex numbers have no order" if dtype.kind == "c" else "dates are not numbers")


def _read_only(data: Any) -> Array:
    """A read-only, contiguous float64 copy."""
    array = in_numpy(data)
    if array.dtype.kind != "f":
        _check_real(array.dtype)
    # What was made from a list or a number is a copy already.
    array = np.array(array, np.float64, order="C", copy=None if type(data) in (list, float, int) else True)
    array.setflags(write=False)
    return array


# --- Random noise from a seed, which is an int or a JAX key.


def check_draws(draws: Any) -> int:
    """The number of draws as an int, refusing anything but a whole number from 0."""
    if not is_whole(draws):
        raise EvidenceError(f"n must be a whole number of draws, not {draws!r}")
    return int(draws)


def stream(seed: Any, number: int) -> Any:
    """An independent seed for each `number`: a key if `seed` is traced, and otherwise an int."""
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
