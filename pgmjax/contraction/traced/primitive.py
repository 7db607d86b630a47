"""A call as one JAX primitive, whose derivatives, transposes and batches are calls too.

So JAX never differentiates or batches a step. Derivatives are symmetric in their directions, which makes the
transpose of one call the same program with a direction and the gradient exchanged. A mapped axis becomes more
rows. No step is traced until the call is lowered, when its rows and its platform are known.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pgmjax.contraction.exact import EXPANSIONS, can_redo, depth_limit, if_needed, sum_in_range
from pgmjax.contraction.kernels.operands import Operands
from pgmjax.contraction.network import Indices, Network, Posterior, Ranked, Result, Task, volume
from pgmjax.contraction.recurrence import any_of
from pgmjax.contraction.runner.hosts import agreed
from pgmjax.contraction.runner.tracing import on_devices
from pgmjax.contraction.semiring import REDOING, Values
from pgmjax.contraction.tables import Segments, Tables
from pgmjax.contraction.traced.call import Arrays, Call, Found, TracedJob
from pgmjax.contraction.traced.careful_path import LOGS, CarefulPath
from pgmjax.contraction.traced.fast_path import FastPath
from pgmjax.core.arrays import Array, constant, nan_where, stack_vectors, unshared
from pgmjax.core.caching import PLANS
from pgmjax.core.meshes import varying_alike
from pgmjax.core.options import current_options, using

# --- A call as JAX operations: the fast path for all rows, and the careful one for those that it does not vouch for.


def evaluate(call: Call, arrays: Arrays, accelerated: bool) -> list[Array]:
    """The call's results, for a CPU or an accelerator."""
    job, rows, posterior = call.job, len(arrays.codes), call.gives_posterior(arrays)
    if not rows:
        nothing = [jnp.zeros_like(arrays.parts[part]) for part in call.wanted * (1 + posterior)]
        return [
            jnp.zeros(0, job.dtype),
            *nothing,
            *[jnp.zeros(*each) for each in _picked_shapes(job, arrays)],
        ]
    arrays = arrays._replace(codes=jnp.column_stack([arrays.codes, jnp.arange(rows, dtype=np.int32)]))
    plan = job.plan(bool(call.wanted), arrays.pairs.size, rows)
    differentiated = call.wanted or arrays.directions
    if job.picks:
        log_total, states = FastPath(call, arrays, plan, accelerated).undifferentiated()
        return [log_total, *[jnp.moveaxis(each, -1, 0) for each in jax.tree.leaves(states)]]
    careful = CarefulPath(call, arrays, accelerated)
    # A slice may weigh nothing and still have a derivative, which only the careful path keeps.
    if REDOING.get() or (differentiated and (plan.sliced or job.options.careful)):
        by_row, gradients = careful.for_all()
    else:
        fast = FastPath(call, arrays, plan, accelerated)
        if differentiated:
            (by_row, gradients), vouched = fast.derivatives()
        else:
            by_row, gradients = fast.undifferentiated().log_total, {}
            vouched = ~jnp.isnan(by_row)
        if posterior:
            # Rounding may leave a certain state just above 1.
            values = jnp.minimum(gradients[call.wanted[0]], 1)
            gradients = {call.wanted[0]: values, LOGS: Values.log(values)}
        by_row, gradients = careful.mending(Found(by_row, gradients), ~vouched)
    return [by_row, *[gradients[part] for part in (*call.wanted, *[LOGS] * posterior)]]


def _picked_shapes(job: TracedJob, arrays: Arrays) -> list[tuple[Indices, Any]]:
    """The shape and dtype of any states that a call picks, and of the ratios of the k best."""
    rows, indices, k = arrays.codes.shape[0], len(job.task.indices), job.task.k
    if k is not None:
        return [((rows, indices, k), np.dtype(np.int32)), ((rows, k), job.dtype)]
    draws = () if arrays.noise is None else arrays.noise.shape[2:]
    return [((rows, indices, *draws), np.dtype(np.int32))] * job.picks


# --- A call as one JAX primitive, whose derivatives, transposes and batches are calls too.

_CONTRACT = Primitive("pgmjax_contract")
_CONTRACT.multiple_results = True


def bind(call: Call, arrays: Arrays) -> list[Array]:
    """The call's results."""
    leaves, tree = jax.tree.flatten(arrays)
    return list(_CONTRACT.bind(*varying_alike(leaves), call=call, tree=tree))


@partial(jax.jit, static_argnames=("call", "tree"))
def _run(*leaves: Array, call: Call, tree: Any) -> Any:
    return _CONTRACT.bind(*leaves, call=call, tree=tree)


def _shapes(*leaves: Any, call: Call, tree: Any) -> list[Any]:
    arrays, job = tree.unflatten(leaves), call.job
    rows = arrays.codes.shape[0]
    shapes = [((rows,), job.dtype), *[(arrays.parts[part].shape, job.dtype) for part in call.wanted]]
    shapes += _picked_shapes(job, arrays)
    shapes += shapes[-1:] * call.gives_posterior(arrays)
    like = next((leaf for leaf in leaves if not leaf.sharding.mesh.empty), arrays.codes)
    whole = like.sharding.update(spec=jax.P())
    return [like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole) for shape, dtype in shapes]


def _expanded(*leaves: Array, call: Call, tree: Any, accelerated: bool = False) -> list[Array]:
    with using(call.job.options):
        return evaluate(call, tree.unflatten(leaves), accelerated)


def _lower(accelerated: bool, context: Any, *leaves: Any, call: Call, tree: Any) -> Any:
    def function(*leaves: Array) -> list[Array]:
        found = _expanded(*leaves, call=call, tree=tree, accelerated=accelerated)
        if not (call.job.may_be_masked and found[0].size):
            return found
        failed = found[0] == np.inf
        if can_redo(context):
            return if_needed(any_of(failed), partial(_expanded, call=call, tree=tree), leaves, found)
        # The careful path has made the derivatives NaN already.
        return [nan_where(failed, found[0]), *found[1:]]

    # The steps see one device's arrays, and nothing of a mesh.
    plain = [jax.core.ShapedArray(each.shape, each.dtype) for each in context.avals_in]
    return mlir.lower_fun(function, multiple_results=True)(context.replace(avals_in=plain), *leaves)


EXPANSIONS[_CONTRACT.name] = _expanded
mlir.register_lowering(_CONTRACT, partial(_lower, True))
mlir.register_lowering(_CONTRACT, partial(_lower, False), platform="cpu")


def _is_zero(tangent: Any) -> bool:
    return tangent is None or type(tangent) is ad.Zero


def _moving(tangents: Any) -> dict[int, Array]:
    return {part: tangent for part, tangent in tangents if not _is_zero(tangent)}


def _replaced(arrays: Arrays, at: int, *direction: dict[int, Array]) -> Arrays:
    return arrays._replace(directions=(*arrays.directions[:at], *direction, *arrays.directions[at + 1 :]))


def _jvp(primals: Any, tangents: Any, *, call: Call, tree: Any) -> tuple[list[Array], list[Any]]:
    arrays, dots = tree.unflatten(primals), tree.unflatten(tangents)
    moved, probes = _moving(enumerate(dots.parts)), call.job.probes
    along = arrays._replace(directions=(*arrays.directions, moved))
    # If no row shares its gradient, one pass finds it beside the total, and reverse mode needs no second.
    plain = not arrays.directions and arrays.weights is None
    at_once = plain and all(call.is_own(part, arrays) for part in moved)
    gradients = {}
    if at_once and not (call.wanted and call.job.probed):
        wanted = tuple(sorted({*call.wanted, *moved}))
        total, *found = bind(call._replace(wanted=wanted), arrays)
        gradients = dict(zip(wanted, found))
        results = [total, *[gradients[part] for part in call.wanted]]
    else:
        results = bind(call, arrays)
    terms: list[list[Array]] = [[] for _ in results]

    def add(found: list[Array | None]) -> None:
        for sums, term in zip(terms, found):
            sums += [] if term is None else [term]

    if moved:
        found = bind(call, along) if call.wanted or not gradients else []
        found[:1] = [_dot(gradients, moved)] if gradients else found[:1]
        if call.gives_posterior(arrays):
            # The derivative of a posterior over that posterior, though both may be too small for floats.
            logs = results[-1]
            found.append(bind(call, along._replace(scales=jnp.where(logs == -np.inf, logs, -logs)))[1])
        add(found)
    for at, direction in enumerate(arrays.directions):
        if moving := _moving(dots.directions[at].items()):
            add(bind(call, _replaced(arrays, at, moving)))
        if probes in direction and not _is_zero(dots.scales):
            add(bind(call, _replaced(arrays, at, {probes: direction[probes] * dots.scales})))
    if probes in call.wanted and not _is_zero(dots.scales):
        terms[-1].append(results[-1] * dots.scales)
    if not _is_zero(dots.weights):
        add([None, *bind(call, arrays._replace(weights=dots.weights))[1:]])
    return results, [
        Values.add(sums) if sums else ad.Zero(jax.typeof(result).to_tangent_aval())
        for sums, result in zip(terms, results)
    ]


def _dot(gradients: dict[int, Array], tangents: dict[int, Array]) -> Array:
    """Each row's derivative along a direction."""
    return Values.add(
        [jax.lax.reduce_sum(jax.lax.mul(gradients[p], tangent), (1,)) for p, tangent in tangents.items()]
    )


def _transpose(cotangents: list[Any], *leaves: Any, call: Call, tree: Any) -> list[Array | None]:
    """A call is linear in its weights, and in each one of its directions."""
    arrays, (by_row, *by_entry) = tree.unflatten(leaves), cotangents
    pulled, found = _moving(zip(call.wanted, by_entry)), tree.unflatten([None] * len(leaves))
    if ad.is_undefined_primal(arrays.weights):
        along = arrays._replace(directions=(*arrays.directions, pulled), weights=None)
        found = found._replace(weights=bind(call._replace(wanted=()), along)[0] if pulled else None)
    for at, direction in enumerate(arrays.directions):
        if linear := tuple([part for part in sorted(direction) if ad.is_undefined_primal(direction[part])]):
            others = [] if _is_zero(by_row) else [_replaced(arrays, at)._replace(weights=by_row)]
            others += [_replaced(arrays, at, pulled)] if pulled else []
            gradients = [bind(call._replace(wanted=linear), each)[1:] for each in others]
            found.directions[at].update(zip(linear, map(Values.add, zip(*gradients))))
    return tree.flatten_up_to(found)  # type: ignore[no-any-return]


def _batch(leaves: Any, axes: Any, *, call: Call, tree: Any) -> tuple[list[Array], list[int]]:
    mapped = {at: jnp.moveaxis(leaf, axes[at], 0) for at, leaf in enumerate(leaves) if axes[at] is not None}
    others = {at: leaf for at, leaf in enumerate(leaves) if at not in mapped}

    def run(mapped: dict[int, Array], others: dict[int, Array]) -> list[Array]:
        arrays = tree.unflatten([(mapped | others)[at] for at in range(len(leaves))])
        return _as_rows(call, arrays, len(next(iter(mapped.values()))))

    results = on_devices(run, mapped, others, call.job.options)
    return results, [0] * len(results)


def _as_rows(call: Call, arrays: Arrays, size: int) -> list[Array]:
    """The results when some of the arrays have a further first axis, which is merged with the rows."""

    def merged(array: Array | None, rank: int) -> Array:
        if array is None:
            return None
        shape = array.shape[-rank:]
        return jnp.broadcast_to(array, (size, *shape)).reshape(size * shape[0], *shape[1:])

    rows, codes = arrays.codes.shape[-2], merged(arrays.codes, 2)
    copied = {*call.wanted, *[call.job.probes] * call.job.probed}
    for each in dict(enumerate(arrays.parts)), *arrays.directions:
        copied.update(part for part, array in each.items() if array.ndim == 3)
    outer, inner = jnp.indices((size, rows), np.int32).reshape(2, -1)
    columns: list[Array] = []
    numbers: dict[tuple[int | None, int, bool], int | None] = {}

    def owner_of(owner: int | None, copies: int, is_copied: bool) -> int | None:
        """Where a row finds its copy of a part, which it had found by `owner` among so many."""
        if (owner is None and copies == (rows if is_copied else 1)) or (owner is not None and not is_copied):
            return owner
        within = codes[:, owner] if owner is not None else inner * (copies > 1)
        columns.append(within + outer * copies * is_copied)
        return codes.shape[1] + len(columns) - 1  # type: ignore[no-any-return]

    kinds = [(call.owners[part], array.shape[-2], part in copied) for part, array in enumerate(arrays.parts)]
    numbers = {kind: owner_of(*kind) for kind in dict.fromkeys(kinds)}

    def parts(each: Any) -> dict[int, Array]:
        return {part: merged(array, 2) if part in copied else array for part, array in each}

    flat = Arrays(
        jnp.concatenate([codes, *[column[:, None] for column in columns]], axis=1),
        tuple(parts(enumerate(arrays.parts)).values()),
        tuple([parts(direction.items()) for direction in arrays.directions]),
        merged(arrays.weights, 1),
        merged(arrays.scales, 2),
        merged(arrays.noise, 3),
    )
    results = bind(call._replace(owners=tuple(map(numbers.__getitem__, kinds))), flat)
    counts = [rows, *[arrays.parts[part].shape[-2] for part in call.wanted], rows, rows]
    return [result.reshape(size, count, *result.shape[1:]) for result, count in zip(results, counts)]


_CONTRACT.def_impl(_run)
_CONTRACT.def_abstract_eval(_shapes)
ad.primitive_jvps[_CONTRACT] = _jvp
ad.primitive_transposes[_CONTRACT] = _transpose
batching.primitive_batchers[_CONTRACT] = _batch


# --- From a task on traced tables to calls of the primitive.


def run_traced(network: Network, tables: Tables, task: Task, codes: Array, noise: Array | None) -> Result:
    """As `contract`. One `jit` serves every call like this one, so that a bare `grad` compiles once too."""
    dtype = jnp.result_type(*tables.parts)
    options = agreed(current_options())._replace(dtype=dtype, executor="auto", progress=False)
    parts = [jnp.asarray(unshared(part), dtype) for part in tables.parts if len(part)]
    lengths, optimizer = tuple(map(len, parts)), options.optimizer
    specs = tuple([jax.typeof(part).sharding.spec for part in parts])
    settings = options._replace(
        optimizer=tuple(map(tuple, optimizer)) if type(optimizer) is list else optimizer
    )
    layout = tables.signature, tables.is_traced.tobytes(), lengths, specs
    masked = tables.log_reach > depth_limit(dtype) / 4
    key = network, task, layout, masked, codes.shape[1], settings

    def make() -> Callable[..., Result]:
        ends = np.searchsorted(tables.bounds, np.cumsum([0, *lengths])).tolist()
        job = TracedJob(
            network,
            task,
            tables.holding(None),
            [range(*pair) for pair in pairwise(ends)],
            False,
            dtype,
            options,
            masked,
        )
        job, own = _by_row(job, codes.shape[1])
        job, members = _merged(job, own, specs)
        return jax.jit(partial(_run_job, _with_probes(job), members, set(own)))

    return PLANS.get(key, make, len(network.scopes) + 100)(parts, codes, noise)


def _by_row(job: TracedJob, rows: int) -> tuple[TracedJob, list[int]]:
    """The job in which a part that is one table for each row, as a likelihood is, has a copy for each. And those."""
    network, lengths = job.network, job.tables.segments.lengths.copy()
    readers = Counter(network.tables)
    scopes, own = list(network.scopes), []
    for tensor, (scope, table) in enumerate(zip(network.scopes, network.tables) if network.numbering else ()):
        alone = readers[table] == len(job.parts[job.part_of[table]]) == 1
        if (
            alone
            and network.free[tensor]
            and scope[0] in network.numbering
            and network.sizes[scope[0]] == rows
        ):
            scopes[tensor], lengths[table] = scope[1:], lengths[table] // rows
            own.append(int(job.part_of[table]))
    if not own:
        return job, own
    tables = Tables(None, Segments(lengths), job.tables.is_log, job.tables.is_traced)
    return replace(job, network=replace(network, scopes=tuple(scopes)), tables=tables), own


def _merged(job: TracedJob, own: list[int], specs: tuple[Hashable, ...]) -> tuple[TracedJob, list[list[int]]]:
    """The job with each run of like parts among the rows' `own` as one part, and the members of every part.

    Parts are alike only if their `specs` are, since JAX joins no arrays that are sharded differently.
    """
    tables, chosen = job.tables, set(own)

    def kind(part: int) -> Hashable:
        if part not in chosen:
            return part
        (table,) = job.parts[part]
        return tables.segments.lengths[table], tables.is_log[table], tables.is_traced[table], specs[part]

    members = [list(run) for _, run in groupby(range(len(job.parts)), kind)]
    parts = [range(job.parts[run[0]].start, job.parts[run[-1]].stop) for run in members]
    return replace(job, parts=parts), members


def _with_probes(job: TracedJob) -> TracedJob:
    """The job in which any posteriors are a gradient of the total."""
    network, tables, (kind, indices, _) = job.network, job.tables, job.task
    if kind in ("max", "sample"):
        return job
    probes: list[Indices] = [indices] if kind == "joint" else [(index,) for index in indices]
    if not probes:
        return replace(job, task=Task("total"))
    numbers, flags = range(len(tables.is_log), len(tables.is_log) + len(probes)), np.zeros(len(probes), bool)
    lengths = [*tables.segments.lengths, *[volume(scope, network.sizes) for scope in probes]]
    return replace(
        job,
        network=replace(network, scopes=(*network.scopes, *probes), tables=(*network.tables, *numbers)),
        task=Task("total"),
        tables=Tables(
            None, Segments(lengths), np.append(tables.is_log, flags), np.append(tables.is_traced, flags)
        ),
        parts=[*job.parts, numbers],
        probed=True,
    )


def _run_job(
    job: TracedJob,
    members: list[list[int]],
    own: set[int],
    parts: list[Array],
    codes: Array,
    noise: Array | None,
) -> Result:
    parts = [constant(part) for part in parts] if job.picks else parts
    rows = codes.shape[1]
    copies = {
        at: stack_vectors([parts[part].reshape(rows, -1) for part in run]).reshape(rows, -1)
        for at, run in enumerate(members)
        if run[0] in own
    }
    by_row = codes.T, copies, None if noise is None else jnp.moveaxis(noise, -1, 0)
    shared = {at: parts[run[0]][None] for at, run in enumerate(members) if at not in copies}
    log_total, *more = on_devices(partial(_rows, job), by_row, shared, job.options)
    more = [jnp.moveaxis(each, 0, -1) for each in more]
    if job.task.k is not None:
        return Result(log_total, Ranked(*more))
    return Result(log_total, Posterior(*more)) if job.probed else Result(log_total, *more)


def _rows(
    job: TracedJob, by_row: tuple[Array, dict[int, Array], Array | None], shared: dict[int, Array]
) -> list[Array]:
    """The results of one device's rows."""
    (codes, own, noise), free = by_row, job.network.free
    parts = [part for _, part in sorted((own | shared).items())]
    if job.probed:
        parts.append(jnp.ones((len(codes), job.tables.segments.lengths[job.parts[-1]].sum()), job.dtype))
    call = Call(job, (None,) * len(parts), (job.probes,) * job.probed)
    if any(free) or job.picks:
        # Lowering would refuse too, but by then the caller's `try` has ended.
        job.plan(job.probed, 1, len(codes))
        log_total, *more = bind(call, Arrays(codes, tuple(parts), noise=noise))
    else:
        log_total, more = jnp.zeros(len(codes), job.dtype), []
    # A tensor with no free index only adds its logarithm. None of them reads a part that is by row.
    scalars = Operands(job.network, [tensor for tensor, indices in enumerate(free) if not indices])
    if scalars.tensors:
        read = set(job.part_of[scalars.tables].tolist())
        entries = [
            part[0] if at in read else np.zeros(part.shape[1], job.dtype) for at, part in enumerate(parts)
        ]
        logs = scalars.logs(job.tables.holding(jnp.concatenate(entries)), codes.T)
        may_overflow = job.may_be_masked and not REDOING.get()
        log_total = sum_in_range(log_total, logs, 0) if may_overflow else log_total + logs.sum(0)
    return [log_total, *more]
