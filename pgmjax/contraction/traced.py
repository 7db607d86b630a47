"""Contraction inside a caller's `jit`, `grad` or `vmap`, in the caller's dtype.

The derivative of a total is the program's own backward steps, which is exact at zeros and costs
about two more passes. Posteriors, and that gradient in turn, are differentiated by JAX.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction import costs
from pgmjax.contraction.arithmetic import Values
from pgmjax.contraction.jax_program import Inputs, JaxProgram, joined
from pgmjax.contraction.network import Task
from pgmjax.contraction.operands import Operands
from pgmjax.contraction.plan import Plan
from pgmjax.contraction.program import Program
from pgmjax.contraction.rescaling import to_rescale
from pgmjax.contraction.results import Result
from pgmjax.contraction.segments import Segments
from pgmjax.contraction.slices import run_sliced, with_slices
from pgmjax.contraction.tables import Tables
from pgmjax.core.arrays import Array, constant
from pgmjax.core.lazy import lazy
from pgmjax.core.options import Options, current_options

Planning: TypeAlias = Callable[[Task], Plan]

# Beyond this many entries, the rows' gradients are worked out again in the reverse pass instead of being kept.
_KEPT_GRADIENTS = 2**24


def run_traced(plan_for: Planning, tables: Tables, task: Task, codes: Array, noise: Array | None) -> Result:
    """As `contract`. One `jit` serves every call with this plan, so that a bare `grad` compiles once too."""
    options, entries = current_options(), jnp.asarray(tables.entries)
    plan = plan_for(task).fitted(entries.dtype.itemsize, options)
    key = (
        tables.signature,
        tables.is_traced.tobytes(),
        entries.dtype,
        options.memory_limit,
        options.work_limit,
    )
    sizes = tables.holding(None)
    return plan.lowered.get(key, lambda: jax.jit(partial(_run, plan, plan_for, sizes, options)))(
        entries, codes, noise
    )  # type: ignore[no-any-return]


def _run(
    plan: Plan,
    plan_for: Planning,
    sizes: Tables,
    options: Options,
    entries: Array,
    codes: Array,
    noise: Array | None,
) -> Result:
    tables, kernel = sizes.holding(entries), _Kernel(plan.program, sizes, entries.dtype, options)
    if plan.task.kind == "total":
        result = Result(_total(plan, kernel, plan_for)(entries, codes))
    else:
        result = run_sliced(plan, partial(kernel.all_rows, entries), codes, noise)
    outside = Operands(plan.network, plan.program.scalars).log_product(tables, codes)
    return Result(result.log_total + outside + tables.log_scales[kernel.inputs.tables].sum(), result.values)


def _total(plan: Plan, kernel: "_Kernel", plan_for: Planning) -> Any:
    """The logarithm of the total, as a function of the entries and the codes that JAX can differentiate."""

    @jax.custom_jvp
    def total(entries: Array, codes: Array) -> Array:
        return run_sliced(plan, partial(kernel.all_rows, entries), codes, None).log_total

    @total.defjvp
    def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        (entries, codes), tangent = primals, tangents[0]
        if not plan.inputs:
            return (jnp.zeros(codes.shape[1], entries.dtype),) * 2
        backward = plan_for(Task("gradient")).fitted(entries.dtype.itemsize, kernel.options)
        inner = _Kernel(backward.program, kernel.sizes, entries.dtype, kernel.options)
        # A slice may weigh nothing and still have a derivative, so each is divided by the whole row's total.
        whole = total(entries, codes) if backward.sliced else None

        def along(entries: Array, tangent: Array, codes: Array, whole: Array | None) -> tuple[Array, Array]:
            log_total, gradient = (
                inner.guarded(entries, codes) if whole is None else inner.in_logs(entries, codes, whole)
            )
            return log_total, inner.dot(gradient, tangent, codes)

        if codes.shape[1] * backward.slices * len(inner.entries) > _KEPT_GRADIENTS:
            along = jax.checkpoint(along)  # type: ignore[attr-defined]
        if whole is None:
            return inner.tiled(partial(along, entries, tangent), codes, None)  # type: ignore[no-any-return]
        parts = inner.tiled(
            partial(along, entries, tangent), with_slices(backward, codes), whole.repeat(backward.slices)
        )
        return whole, parts[1].reshape(-1, backward.slices).sum(1)

    return total


@final
class _Kernel:
    """A program as functions of the entries and a tile's codes, which leave out scalars and the tables' scales."""

    def __init__(self, program: Program, sizes: Tables, dtype: np.dtype[Any], options: Options) -> None:
        self.program, self.sizes, self.dtype, self.options = program, sizes, dtype, options
        self.inputs = Operands(program.network, program.inputs)
        self.segments = Segments(program.volumes[1 : len(program.inputs) + 1])

    @lazy
    def entries(self) -> Array:
        """Every input's entries, end to end, as distances from its first."""
        return joined(self.inputs.entries)

    def all_rows(self, entries: Array, codes: Array, noise: Array | None) -> Result:
        """The result for any number of rows."""
        if costs.in_logs(self.program):
            return self.tiled(partial(self.in_logs, constant(entries)), codes, noise)  # type: ignore[no-any-return]
        return self.tiled(lambda codes, _: self.guarded(entries, codes), codes, None)  # type: ignore[no-any-return]

    def tiled(self, run: Callable[[Array, Array | None], Any], codes: Array, extra: Array | None) -> Any:
        """A function of arrays whose last axis is rows, a tile at a time."""
        rows, draws = codes.shape[1], extra.shape[1] if extra is not None and extra.ndim == 3 else 1
        most = costs.rows_that_fit(self.program, self.dtype.itemsize, self.options, draws)
        tile = costs.jax_tile(self.program, 2**30, most, jax.local_devices()[0])
        if rows <= tile:
            return run(codes, extra)
        tiles = -(-rows // tile)

        def cut(array: Array) -> Array:
            # Padded with a real row, so that no NaN from a made-up one reaches a gradient.
            padded = jnp.concatenate([array, array[..., -1:].repeat(tiles * tile - rows, axis=-1)], axis=-1)
            return jnp.moveaxis(padded.reshape(*array.shape[:-1], tiles, tile), -2, 0)

        def join(array: Array) -> Array:
            return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], tiles * tile)[..., :rows]

        return jax.tree.map(join, jax.lax.map(lambda part: run(*part), jax.tree.map(cut, (codes, extra))))

    def guarded(self, entries: Array, codes: Array) -> Result:
        """In values, or in logarithms if any row leaves the range of the dtype."""

        @jax.custom_jvp
        def run(entries: Array, codes: Array) -> Result:
            result = self.in_values(entries, codes)
            return jax.lax.cond(
                _any_nan(result.log_total), lambda: self.in_logs(entries, codes), lambda: result
            )  # type: ignore[no-any-return]

        @run.defjvp
        def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
            # Choosing before differentiating keeps the NaNs of a failed attempt out of the derivative.
            entries, codes = primals
            failed = _any_nan(self.in_values(constant(entries), codes).log_total)

            def chosen(entries: Array) -> Any:
                return jax.lax.cond(
                    failed, self.in_logs, partial(self.in_values, looped=False), entries, codes
                )

            return jax.jvp(chosen, (entries,), (tangents[0],))

        return run(entries, codes)

    def in_values(self, entries: Array, codes: Array, looped: bool = True) -> Result:
        """The fast path. Its total is NaN in a row that it cannot vouch for."""
        tables = self.sizes.holding(entries)
        lowered = JaxProgram(
            self.program, to_rescale(self.program, None, self.dtype, False), False, codes.shape[1], looped
        )
        starts, floors = (
            self.inputs.starts(tables, codes),
            tables.floors[self.inputs.tables] if looped else None,
        )
        log_total, values = lowered(
            jax.tree.map(jnp.asarray, lowered.places), Inputs(tables.scaled, starts, floors)
        )
        if self.program.task.kind != "gradient":
            return Result(log_total, values)
        places, is_log, log_scales = self._read(tables, starts)
        shares = Values.times(tables.scaled[places], values)
        totals = self.segments.sum(shares)
        gradient = jnp.where(is_log, shares, values) / self.segments.spread(totals) * jnp.exp(-log_scales)
        return Result(jnp.where(jnp.isnan(totals.sum(0)), np.nan, log_total), gradient)

    def in_logs(self, entries: Array, codes: Array, extra: Array | None = None) -> Result:
        """The path that cannot underflow. `extra` is a sample's noise, or the total to divide a gradient by."""
        tables, gradient = self.sizes.holding(entries), self.program.task.kind == "gradient"
        rescaled = to_rescale(self.program, None, self.dtype, True)
        lowered = JaxProgram(
            self.program, frozenset() if gradient and extra is not None else rescaled, True, codes.shape[1]
        )
        starts, places = self.inputs.starts(tables, codes), jax.tree.map(jnp.asarray, lowered.places)
        log_total, values = lowered(places, Inputs(tables.scaled_logs, starts, None), extra)
        if not gradient:
            return Result(log_total, values)
        places, is_log, log_scales = self._read(tables, starts)
        shares = tables.scaled_logs[places] + values
        totals = self.segments.spread(self.segments.log_sum_exp(shares)) if extra is None else extra[None]
        return Result(log_total, jnp.exp(jnp.where(is_log, shares, values) - totals - log_scales))

    def _read(self, tables: Tables, starts: Array) -> tuple[Array, Array, Array]:
        """Where the inputs' entries are, which are logarithms, and the scales that divide the others."""
        table = self.inputs.tables[self.segments.owners]
        is_log = tables.is_log[table][:, None]
        places = self.segments.spread(starts) + self.entries[:, None]
        return places, is_log, jnp.where(is_log, 0, tables.log_scales[table][:, None])

    def dot(self, gradient: Array, tangent: Array, codes: Array) -> Array:
        """Each row's derivative along a tangent. Entries that all rows share are summed by one product."""
        places = self._read(self.sizes.holding(tangent), self.inputs.starts(self.sizes, codes))[0]
        batched = self.segments.spread(np.array(self.program.batched[1 : len(self.program.inputs) + 1]))
        shared = jnp.matmul(
            tangent[places[~batched, 0]], gradient[~batched], precision=jax.lax.Precision.HIGHEST
        )
        return shared + (tangent[places[batched]] * gradient[batched]).sum(0)


def _any_nan(log_totals: Array) -> Array:
    return _any(jnp.isnan(constant(log_totals)))


@jax.custom_batching.custom_vmap
def _any(flags: Array) -> Array:
    return flags.any()


@_any.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    # One flag for the whole batch keeps `cond` a branch. With one each, both sides would run.
    return _any(flags), False
