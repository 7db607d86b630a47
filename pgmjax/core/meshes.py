"""Calls under a caller's mesh of devices: on arrays that are sharded explicitly, or inside `jax.shard_map`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")

_UNTRACED = get_opaque_trace_state()
_spec: Any = jax.sharding.PartitionSpec


def on_any_mesh(verb: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a verb whose arguments may be traced and sharded on an explicit mesh, as `jax.make_mesh` makes.

    On such a mesh JAX refuses any gather, scatter or scan that does not state the sharding of its result. So the
    verb runs with the mesh's axes made automatic, which leaves that to XLA, and its results are then sharded by
    rows.
    """
    if get_opaque_trace_state() == _UNTRACED:
        return verb(*arguments, **keywords)
    sharded = [each for each in map(jax.typeof, _tracers((arguments, keywords))) if any(each.sharding.spec)]
    if not sharded:
        return verb(*arguments, **keywords)
    mesh, rows, axis = sharded[0].sharding.mesh, sharded[0].shape[0], sharded[0].sharding.spec[0]
    kinds = tuple([AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types])
    automatic = AbstractMesh(mesh.axis_sizes, mesh.axis_names, kinds)

    def by_rows(array: Any) -> Any:
        spec = _spec(axis) if array.shape[:1] == (rows,) else _spec()
        return jax.sharding.reshard(array, NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(automatic):
        arguments, keywords = _mapped(lambda a: jax.sharding.reshard(a, _spec()), (arguments, keywords))
        # A result that makes its arrays when they are first read must make them on this mesh.
        _tracers(found := verb(*arguments, **keywords))
    with jax.sharding.use_abstract_mesh(mesh):
        return _mapped(by_rows, found)


def for_any_mesh(verb: Callable[_Arguments, _Answer]) -> Callable[_Arguments, _Answer]:
    """`on_any_mesh` as a decorator."""

    @wraps(verb)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Answer:
        return on_any_mesh(verb, *arguments, **keywords)  # type: ignore[no-any-return]

    return call


# --- Inside `jax.shard_map`, an array's type has the axes of the mesh over which it varies from device to device.
#
# A loop must keep the type of its carry, so one that starts from constants is refused. And the gradient of a shared
# table is summed over the devices where it is first used, which may be in a branch that only some of them take.


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """The arrays, each varying over all the axes that any of them does."""
    every = frozenset().union(*map(_varying, arrays))
    return [
        jax.lax.pcast(a, tuple(more), to="varying") if (more := every - _varying(a)) else a for a in arrays
    ]


def on_any_device(flag: Any) -> Any:
    """Whether any device has set its flag. Then they all take one branch, and none waits for a sum in the other."""
    axes = _varying(flag)
    return jax.lax.psum(flag.astype("int32"), tuple(sorted(axes, key=str))) > 0 if axes else flag


def per_device(function: Callable[_Arguments, _Answer]) -> Callable[_Arguments, _Answer]:
    """A function of arrays in which devices never communicate, made to work inside `jax.shard_map`.

    It is traced as if on one device. All that it reads varies alike, so gradients are summed once, outside it.
    """

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Answer:
        given = _tracers((arguments, keywords)) if jax.sharding.get_abstract_mesh().manual_axes else []
        if not any(map(_varying, given)):
            return function(*arguments, **keywords)
        found: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            own, named = _refilled((arguments, keywords), arrays)
            found.append(function(*own, **named))
            return _tracers(found)

        traced = jax.make_jaxpr(flat)(*map(_retyped, given))
        closed_over = _tracers(traced.consts)
        if any(map(_varying, closed_over)):
            # The trace already treats those as varying, so it cannot be used.
            return function(*arguments, **keywords)
        alike = varying_alike([*given, *closed_over])
        local = list(map(_retyped, alike))
        constants = _refilled(traced.consts, local[len(given) :])
        results = jax.core.eval_jaxpr(traced.jaxpr, constants, *local[: len(given)])
        results = [_retyped(each, _varying(alike[0])) for each in results]
        return _refilled(found[0], results)  # type: ignore[no-any-return]

    return call


def _varying(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying  # type: ignore[no-any-return]


def _retyped(array: Any, axes: frozenset[Any] = frozenset()) -> Any:
    """Each device's own numbers, said to vary over these axes. Unlike `pcast`, its transpose sums nothing."""
    return _RETYPED.bind(array, axes=axes)


def _new_type(old: Any, axes: frozenset[Any]) -> Any:
    # A constant's type has no mesh.
    sharding = old.sharding.update(mesh=jax.sharding.get_abstract_mesh()) if axes else old.sharding
    return old.update(sharding=sharding, manual_axis_type=old.manual_axis_type.update(varying=axes))


_RETYPED = Primitive("retyped")
_RETYPED.def_impl(lambda array, axes: array)
_RETYPED.def_abstract_eval(_new_type)
mlir.register_lowering(_RETYPED, lambda _, array, axes: [array])
ad.deflinear2(_RETYPED, lambda cotangent, a, axes: [_retyped(cotangent, a.aval.manual_axis_type.varying)])
batching.defvectorized(_RETYPED)


def _is_dict(node: Any) -> bool:
    """JAX would sort a dict's keys, and variables' names need have no order."""
    return type(node) is dict


def _tracers(tree: Any) -> list[Any]:
    found = []
    for leaf in jax.tree.leaves(tree, is_leaf=_is_dict):
        if _is_dict(leaf):
            found += _tracers(list(leaf.values()))
        elif isinstance(leaf, jax.core.Tracer):
            found.append(leaf)
    return found


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with the function applied to its tracers."""

    def one(leaf: Any) -> Any:
        if _is_dict(leaf):
            return {key: _mapped(function, value) for key, value in leaf.items()}
        return function(leaf) if isinstance(leaf, jax.core.Tracer) else leaf

    return jax.tree.map(one, tree, is_leaf=_is_dict)


def _refilled(tree: Any, arrays: Sequence[Any]) -> Any:
    """The tree with these arrays in place of its `_tracers`."""
    following = iter(arrays)
    return _mapped(lambda _: next(following), tree)
