"""The one way in: plan the elimination of a quadratic form, and give it to the runner."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.gaussian.factorise import Blocks, Scalars, ScalarSteps, narrow_steps
from pgmjax.contraction.gaussian.moments import GaussianMoments, Want, marked, moments
from pgmjax.contraction.gaussian.pattern import Lines, Pattern, Quadratic
from pgmjax.contraction.gaussian.rounding import checked, in_decimals, may_cancel, rescued
from pgmjax.contraction.gaussian.schedule import FrontSchedule
from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.runner.devices import is_accelerator
from pgmjax.contraction.runner.kernel import History, Kernel, Place, Route
from pgmjax.contraction.runner.memory import check_result_fits, for_concrete, in_bytes, memory_limit
from pgmjax.contraction.runner.run import Compiled, run
from pgmjax.contraction.runner.tiles import cast, even_tile
from pgmjax.contraction.runner.tracing import by_rows, concretely, for_host, shared_out, spares_callbacks
from pgmjax.core.arrays import Array, namespace, traced_dtype
from pgmjax.core.caching import PLANS
from pgmjax.core.errors import TooLarge
from pgmjax.core.matrices import with_rank
from pgmjax.core.meshes import per_device
from pgmjax.core.options import Options, current_options, one_thread

# (largest merged front, most variables that make one front), for a few matrices and for many.
# Compiling takes long for each batch of fronts, so it is worth having fewer.
_FEW, _MANY, _MANY_COMPILED = (16, 128), (8, 12), (16, 24)
# From this many rows on, a Python operation for each number is worth its overhead.
_VECTORS = 128
# A tile has up to this many rows, and up to these bytes, so that it stays near the cache.
_TILE, _TILE_BYTES = 4096, 2**25
# Decimals take cliques of up to about this many variables, and up to this many times the memory of floats.
_DECIMAL_WIDTH, _DECIMAL_SIZE = 200, 16
# Seconds for a multiply-add, and for each byte that a row holds.
_FLOP, _BYTE = 0.2e-9, 0.5e-9
# For a batch of fronts: the kernels that it launches, and the seconds to compile them.
_LAUNCHES, _COMPILING = 40, 0.4


class Observed(NamedTuple):
    """A value for each variable and row, NaN where there is none; and two masks over the variables."""

    values: Array
    # Those that every row observes, and those that only some do.
    fixed: Array
    gappy: Array


class EliminationJob(NamedTuple):
    """All that is static about a run."""

    pattern: Pattern
    plan: FrontSchedule | ScalarSteps
    want: Want
    # Whether all rows share their matrices, and so their factorisation.
    shared: bool
    # Whether J loses digits in floats. Then a `FrontSchedule` runs by QR, and `ScalarSteps` run in decimals.
    roots: bool
    traced: bool
    # Whether QR takes the further steps that give it derivatives.
    differentiable: bool = False
    # The options for decimals on the host, if a trace may need those.
    host: Options | None = None


class EliminationCost(NamedTuple):
    """What a job takes, and the rows to run at a time."""

    flops: int
    peak_bytes: int
    width: int
    tile: int
    feasible: bool
    # The memory that all rows share, and that each takes besides.
    call_bytes: int
    row_bytes: int


def integrate(
    form: Quadratic, observed: Observed, want: Want, stiff: bool, noise: Array = None
) -> GaussianMoments:
    """Integrate over what is not observed. The form's numbers end in two axes: of forms, and of 1 or all rows.

    A `stiff` square-root form is one whose J cannot be formed without losing digits. To sample,
    `noise` is (variables, forms, rows) of unit Gaussians.
    """
    values, (forms, own_rows) = observed.values, form.entries.shape[1:]
    dtype, rows = traced_dtype(form.entries, form.vector, values, noise), values.shape[1]
    job = plan_job(form.pattern, observed, want, forms, own_rows, stiff, dtype is not None)
    cost = cost_of(job, forms, rows)
    if not cost.feasible:
        raise TooLarge(
            f"eliminating these continuous variables takes {in_bytes(cost.peak_bytes)} for one case, with "
            f"{cost.width + 1:,} of them in one step, which is over the memory limit"
        )
    if not rows:
        # One made-up row gives the shapes.
        arrays = jax.tree.map(_with_one_row, [*form[1:], values, noise])
        found = integrate(
            Quadratic(form.pattern, *arrays[:3]), observed._replace(values=arrays[3]), want, stiff, arrays[4]
        )
        return jax.tree.map(lambda each: each[..., :0], found)  # type: ignore[no-any-return]
    arrays = [form.entries, form.vector, values, observed.fixed, observed.gappy, noise]
    arrays.append(form.lines if job.roots else None)
    if job.traced:
        arrays = jax.tree.map(lambda a: a if a.dtype == bool else a.astype(dtype), arrays)
        key: Any = job
        compiled = PLANS.get(key, lambda: jax.jit(partial(_traced, job)), weight_of(job.pattern.size))
        axes = _Elimination.in_axes
        if job.shared:
            return per_device(compiled)(*shared_out(arrays, axes, rows))  # type: ignore[no-any-return]
        return by_rows(lambda own: compiled(*own), arrays, axes, rows, cost.row_bytes)  # type: ignore[no-any-return]
    check_result_fits(
        forms * rows * len(want.variables) * (len(values) if want.kind == "joint" and not job.shared else 2)
    )
    found = run(_Elimination(job, cost, forms, rows, ~observed.fixed), arrays, rows)
    dtype = current_options().dtype
    return found if dtype == np.float64 else cast(found, dtype)  # type: ignore[no-any-return]


def plan_job(
    pattern: Pattern, observed: Observed, want: Want, forms: int, own_rows: int, stiff: bool, traced: bool
) -> EliminationJob:
    """Choose how to eliminate. Plans are cached by the pattern and by which variables are fixed."""
    shared, rows, free = own_rows == 1 and not observed.gappy.any(), observed.values.shape[1], ~observed.fixed
    roots = pattern.height is not None and (stiff or traced)
    plan: FrontSchedule | ScalarSteps | None = None
    # Scalars do not look for the pivot that failed, so they take only what cannot fail.
    if not traced and pattern.height is not None and not roots and forms * rows >= _VECTORS:
        plan = PLANS.get(
            (pattern, free.tobytes()), lambda: narrow_steps(pattern, free), weight_of(pattern.size)
        )
    if plan is None:
        plan = _schedule(pattern, free, forms * (1 if shared else rows), traced)
    # Only free variables that share a row can lose all their digits.
    is_loose = traced and stiff and np.bincount(pattern.rows[free[pattern.columns]]).max(initial=0) > 1
    host = for_host() if is_loose and spares_callbacks() else None
    return EliminationJob(pattern, plan, want, shared, roots, traced, host=host)


def _schedule(pattern: Pattern, free: Array, matrices: int, compiled: bool) -> FrontSchedule:
    sizes = _FEW if matrices < 16 else _MANY_COMPILED if compiled else _MANY
    key = pattern, free.tobytes(), sizes
    return PLANS.get(key, lambda: FrontSchedule(pattern, free, *sizes), weight_of(pattern.size))


def weight_of(variables: int) -> int:
    """What a plan counts for in the cache, which must be able to hold the three that one question needs."""
    return min(variables + 100, PLANS.capacity // 4)


def cost_of(job: EliminationJob, forms: int, rows: int) -> EliminationCost:
    """The work and memory of a job, known before anything is allocated."""
    plan, pattern = job.plan, job.pattern
    if isinstance(plan, FrontSchedule):
        flops, width, matrix = plan.flops, plan.width, 6 * plan.entries
    else:
        sizes = [len(around) + 1 for _, around in plan.steps]
        flops, width, matrix = sum(size**2 for size in sizes), max(sizes, default=0), 2 * plan.entries
    matrix += 3 * pattern.size * len(job.want.variables) * (job.want.kind == "joint")
    vector = 2 * len(pattern.rows) + 6 * pattern.size
    once, each = 8 * forms * matrix * job.shared, 8 * forms * (vector + matrix * (not job.shared)) + 1
    options = current_options()
    small = options.memory_limit is None and once + each * min(rows, 4 * _VECTORS) <= _TILE_BYTES
    limit = once + _TILE_BYTES if small else memory_limit(options if job.traced else for_concrete(options))
    wanted = max(once, _TILE_BYTES, each * 4 * _VECTORS // forms if isinstance(plan, ScalarSteps) else 0)
    tile = max(1, min(rows, _TILE, int(min(limit - once, wanted) // each)))
    flops = forms * (flops * (1 if job.shared else rows) + 2 * plan.entries * rows)
    held = tile if not job.traced else rows if job.shared else min(rows, max(tile, int(limit // each)))
    peak = once + each * held
    return EliminationCost(flops, peak, max(width - 1, 0), tile, once + each <= limit, once, each)


@final
class _Elimination(Kernel):
    """JAX gives up a whole block, where NumPy says which pivot failed, and has decimals to fall back on.

    NumPy works in float64 whatever the dtype, since its choice between J and its root counts on those digits.
    """

    in_axes: Any = [-1, -1, -1, None, None, -1, -1]  # noqa: RUF012

    def __init__(
        self,
        job: EliminationJob,
        cost: EliminationCost,
        forms: int,
        rows: int,
        free: Array,
        compiles: bool = True,
    ) -> None:
        self.job, self.cost, self.forms, self.rows, self.free = job, cost, forms, rows, free
        self.call_bytes, self.row_bytes = cost.call_bytes, cost.row_bytes
        self.copied_bytes = 8 * (job.pattern.size + 2 * forms * len(job.want.variables))
        key: Any = job.pattern, free.tobytes(), job.want, job.shared
        self.history = PLANS.get(key, History) if compiles else None
        if job.shared:
            self.out_axes = GaussianMoments(
                -1, None, -1, -1 if job.want.kind == "sample" else None, np.logical_or
            )

    def fast(self, place: Place) -> Route:
        job, cost, share = self.job, self.cost, place.rows / self.rows
        seconds = share * cost.flops * _FLOP + (cost.call_bytes + place.rows * cost.row_bytes) * _BYTE
        if place.device is None:
            tile = max(2, cost.tile // _DECIMAL_SIZE) if self._in_decimals else cost.tile
            return Route(partial(_in_numpy, job), even_tile(place.rows, tile), seconds)
        plan = _schedule(job.pattern, self.free, self.forms * (1 if job.shared else self.rows), True)
        # In float32 any J may lose its digits.
        job = job._replace(
            plan=plan, roots=job.roots or (job.pattern.height is not None and place.dtype.itemsize < 8)
        )
        cost = cost_of(job, self.forms, self.rows)
        most = (
            max(1, place.most * self.row_bytes // cost.row_bytes)
            if is_accelerator(place.device)
            else cost.tile
        )
        tile = even_tile(place.rows, most, place.devices)
        key: Any = job
        compiled = PLANS.get(key, lambda: Compiled(partial(_on_a_copy, job)), weight_of(job.pattern.size))
        batches = len(plan.batches)
        return Route(
            lambda arrays, _, device: _in_one_form(job, compiled(device, *arrays[:-1])),
            tile,
            seconds,
            padded=tile,
            compiling=_COMPILING * (1 + batches),
            launches=_LAUNCHES * batches,
        )

    def may_gain(self, place: Place) -> bool:
        # On one CPU both call the same LAPACK.
        return not place.is_one_cpu

    @property
    def _in_decimals(self) -> bool:
        return self.job.roots and isinstance(self.job.plan, ScalarSteps)

    def doubted(self, result: GaussianMoments, place: Place) -> Array | None:
        if result.failed is None or not result.failed.any():
            return None
        if place.device is None and not (self.job.roots and _decimal_steps(self.job.pattern, self.free)):
            return None
        # Only QR looks for lost digits, so if NumPy would not use it, its results have another form.
        by_row = self.job.roots or self.job.pattern.height is None
        return result.failed.any((0, 1) if by_row else None)

    def careful(self, place: Place) -> Kernel:
        job = self.job
        if place.device is None:
            job = job._replace(plan=_decimal_steps(job.pattern, self.free))  # type: ignore[arg-type]
        return _Elimination(job, self.cost, self.forms, self.rows, self.free, compiles=False)


def _decimal_steps(pattern: Pattern, free: Array) -> ScalarSteps | None:
    """None if the graph is too wide for decimals. Then the failures of floats stand."""
    key: Any = pattern, free.tobytes(), _DECIMAL_WIDTH
    return PLANS.get(key, lambda: narrow_steps(pattern, free, _DECIMAL_WIDTH), weight_of(pattern.size))


def _run(
    job: EliminationJob,
    entries: Array,
    vector: Array,
    values: Array,
    fixed: Array,
    gappy: Array,
    noise: Array,
    lines: Lines | None = None,
) -> GaussianMoments:
    """Rows that share their matrices become columns. Otherwise each row of each form is a form."""
    xp, (size, rows), forms = namespace(entries, values), values.shape, entries.shape[1]
    free = ~fixed[:, None]
    if not job.shared:
        free = free & (xp.isnan(values) | ~gappy[:, None])
    shape = (forms, rows) if job.shared else (forms * rows, 1)

    def for_all(array: Array) -> Array:
        return xp.broadcast_to(array, (len(array), forms, 1 if job.shared else rows)).reshape(
            len(array), shape[0]
        )

    x = xp.broadcast_to(_gaps_as_zeros(values, free)[:, None], (size, forms, rows)).reshape(size, *shape)
    free = for_all(free[:, None])
    numbers = jax.tree.map(
        lambda each: each[..., 0] if each.shape[1:] == (1, 1) else for_all(each), (entries, vector, lines)
    )
    form = Quadratic(job.pattern, *numbers)
    found = _eliminate(job, form, free, x, None if noise is None else noise.reshape(size, *shape))
    if job.shared:
        return found
    return GaussianMoments._make(None if a is None else a.reshape(*a.shape[:-2], forms, rows) for a in found)


def _eliminate(job: EliminationJob, form: Quadratic, free: Array, x: Array, noise: Array) -> GaussianMoments:
    plan = job.plan
    if isinstance(plan, FrontSchedule):
        factor = Blocks(plan, form, free, job.roots, job.traced, job.differentiable)
        return (checked if job.roots else moments)(factor, form, free, x, noise, job.want)
    if job.roots:
        return in_decimals(plan, form, free, x, noise, job.want)
    return moments(Scalars(plan, form, free), form, free, x, noise, job.want)


def _gaps_as_zeros(values: Array, free: Array) -> Array:
    if namespace(values, free) is not np:
        return jax.numpy.where(free, 0, values)
    # Clearing their bits has no branch to mispredict, as `where` has.
    return (values.view(np.int64) * ~free).view(np.float64)


def _in_numpy(job: EliminationJob, arrays: list[Array]) -> GaussianMoments:
    # Many blocks of middling size are where the threads of BLAS cost more than they earn.
    middling = isinstance(job.plan, FrontSchedule) and 32 < job.plan.width < 1500
    with np.errstate(all="ignore"), one_thread() if middling else nullcontext():
        return _in_one_form(job, _run(job, *arrays))


def _in_one_form(job: EliminationJob, found: GaussianMoments) -> GaussianMoments:
    """Moments in one form on every path: decimals never fail, and rows that share matrices share a volume."""
    volume = found.log_volume[..., :1] if job.shared else found.log_volume
    if found.failed is None and job.roots:
        found = found._replace(failed=np.zeros((job.pattern.size, *volume.shape), bool))
    return found._replace(log_volume=volume)


def _traced(job: EliminationJob, *arrays: Any) -> GaussianMoments:
    _, _, *given, lines = arrays
    if not job.roots:
        return _on_a_copy(job, *arrays)
    if lines.stds.dtype == np.float64:
        return _mended(job, _by_roots(job, *arrays), lines, *given)
    narrow = job._replace(want=job.want._replace(for_float32=True))

    @jax.jit
    def eliminate(lines: Lines, *given: Array) -> GaussianMoments:
        # On a TPU this is float32 again, and is checked as float64 would be.
        own = narrow._replace(traced=False) if lines.stds.dtype == np.float64 else job
        return _by_roots(own, *lines.form(deepcopy(job.pattern))[1:3], *given, lines)

    strict = job.host is not None and may_cancel(job.pattern, job.want)
    return rescued(
        _by_roots(narrow, *arrays), job.want, eliminate, partial(_mended, job), strict, lines, *given
    )


def _mended(job: EliminationJob, found: GaussianMoments, lines: Lines, *given: Array) -> GaussianMoments:
    """What a trace has found, with the (forms, rows) that `failed` done again in decimals, on the host."""
    assert found.failed is not None
    wrong, found = found.failed.any(0), found._replace(failed=None)
    if (settings := job.host) is None:
        return marked(found, wrong)
    wrong &= jax.numpy.isfinite(lines.stds).all(0)
    arrays, tree = jax.tree.flatten(found)

    def redo() -> list[Array]:
        on_host = partial(_decimal_rows, job, [each.shape for each in arrays])
        exact = concretely(on_host, arrays, settings, wrong, lines, *given)
        return [jax.numpy.where(with_rank(wrong, old.ndim), new, old) for new, old in zip(exact, arrays)]

    return jax.tree.unflatten(tree, unless_any(wrong, arrays, redo))  # type: ignore[no-any-return]


def _decimal_rows(job: EliminationJob, shapes: Any, wrong: Array, lines: Lines, *given: Array) -> list[Array]:
    """The moments of the rows in which a form is `wrong`, each on its own. The other rows get any numbers."""
    values, fixed, gappy, noise = given
    chosen = np.broadcast_to(wrong.any(0), values.shape[1:])
    if not chosen.any():
        return list(map(np.zeros, shapes))
    if (plan := _decimal_steps(job.pattern, ~fixed)) is None:
        raise TooLarge("the graph is too dense to eliminate in decimals")
    lines, values, noise = jax.tree.map(
        lambda each: each[..., chosen] if each.shape[-1] > 1 else each, (lines, values, noise)
    )
    own, places = job._replace(plan=plan, shared=False), np.maximum(chosen.cumsum() - 1, 0)
    found = _run(own, lines.entries, lines.vector, values, fixed, gappy, noise, lines)
    return [each[..., places[: shape[-1]]] for each, shape in zip(jax.tree.leaves(found), shapes)]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_roots(job: EliminationJob, *arrays: Any) -> GaussianMoments:
    """Values alone take half the program that their derivatives do."""
    return _on_a_copy(job, *arrays)


@_by_roots.defjvp
def _(job: EliminationJob, primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_on_a_copy, job._replace(traced=True, differentiable=True)), primals, tangents)


def _on_a_copy(job: EliminationJob, *arrays: Array) -> GaussianMoments:
    # A copy of the plan for each trace, since JAX would reuse an array's 32-bit conversion under x64.
    return _run(deepcopy(job), *arrays)


def _with_one_row(array: Array) -> Array:
    return array if array.shape[-1] else np.ones((*array.shape[:-1], 1), array.dtype)
