"""The one way in: simplify and plan a job, then run it on the executor that suits it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.exact import depth_limit, exactly
from pgmjax.contraction.kernels import costs
from pgmjax.contraction.kernels.costs import (
    FULL_TILE,
    Gathering,
    for_accelerator,
    positive_entries,
    quickest,
    small_steps,
)
from pgmjax.contraction.kernels.jax_program import JaxExecutor
from pgmjax.contraction.kernels.numpy_program import NestedExecutor, NumpyExecutor
from pgmjax.contraction.kernels.operands import Operands, run_sliced
from pgmjax.contraction.kernels.underflow import to_rescale
from pgmjax.contraction.network import Network, Posterior, Result, Task, logs_of, packed, unpacked, volume
from pgmjax.contraction.planning.plan import Plan, plan_for
from pgmjax.contraction.planning.simplify import Simplified, simplify
from pgmjax.contraction.runner.devices import Device, is_accelerator, is_forked, local_devices
from pgmjax.contraction.runner.hosts import agreed
from pgmjax.contraction.runner.kernel import Kernel, Place, Route, once
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.run import run
from pgmjax.contraction.runner.tiles import even_tile, in_tiles, taken
from pgmjax.contraction.tables import Segments, Tables
from pgmjax.contraction.traced.call import RUNS
from pgmjax.contraction.traced.primitive import run_traced
from pgmjax.core.arrays import Array, namespace
from pgmjax.core.options import Options, current_options

# --- A plan's program as a kernel for the runner.

# A compiled call lasts about this long: enough to spread its cost, and short enough to share out and interrupt.
_CALL_SECONDS = 0.004
# One row with fewer entries and fewer random numbers than these is answered before any other place could be weighed.
_SLIGHT, _FEW_DRAWN = 2**24, 2**16


def fitted_for_concrete(plan: Plan, options: Options) -> Plan:
    """The plan that fits the memory limit. On one CPU, NumPy may nest the loops over a sum's slices."""

    def may_nest() -> bool:
        if (
            plan.task.kind not in ("total", "joint")
            or options.executor == "jax"
            or len(options.devices or ()) > 1
        ):
            return False
        return options.executor == "numpy" or is_forked() or not is_accelerator(local_devices(options)[0])

    return plan.fitted(options.dtype.itemsize, options, may_nest, concrete=True)


def run_concrete(plan: Plan, tables: Tables, codes: Array, noise: Array | None, options: Options) -> Result:
    """The result of a plan that fits the memory limit."""
    rows = codes.shape[1]
    if plan.nest is not None:
        check_result_fits(rows * volume(plan.task.indices, plan.network.sizes))
        executor = plan.lowered.get("nested", partial(NestedExecutor, plan.program, plan.nest))
        return in_tiles(lambda row: executor(tables, codes[:, row], None, options.dtype), rows, 1)  # type: ignore[no-any-return]
    if not plan.sliced:
        return _run_program(plan, tables, options, codes, noise)
    # Every slice's result is kept until its row is merged.
    picked = (plan.task.k or 0) * (len(plan.task.indices) + 1) if noise is None else noise[..., 0].size
    entries = plan.slices * (len(codes) + sum(plan.network.sizes) + 2 * picked)
    check_result_fits(entries)
    merged = partial(run_sliced, plan, partial(_run_program, plan, tables, options))
    return in_tiles(lambda part: merged(*taken((codes, noise), -1, part)), rows, max(1, 2**20 // entries))  # type: ignore[no-any-return]


def _run_program(plan: Plan, tables: Tables, options: Options, codes: Array, noise: Array | None) -> Result:
    rows, drawn = codes.shape[1], 0 if noise is None else noise.size
    if rows == 1 and options.executor != "jax" and plan.entries < _SLIGHT and drawn < _FEW_DRAWN:
        return _numpy(plan, 1)(tables, codes, noise, options.dtype)
    kernel = _Contraction(plan, tables, options, plan.task.k or 1 if noise is None else noise.shape[1])
    if rows > 1:
        check_result_fits(rows * kernel.answers)
    found = run(kernel, (codes, noise), rows, options)
    return jax.tree.map(partial(np.require, requirements="W"), found)  # type: ignore[no-any-return]


def _numpy(plan: Plan, tile: int) -> NumpyExecutor:
    return plan.lowered.get(tile, lambda: NumpyExecutor(plan.program, tile))


@final
class _Contraction(Kernel):
    """NumPy vouches for every row. Compiled code gives NaN for one that may have left the range of the dtype."""

    def __init__(self, plan: Plan, tables: Tables, options: Options, draws: int) -> None:
        self.plan, self.tables, self.options, self.draws = plan, tables, options, draws
        program, itemsize = plan.program, options.dtype.itemsize
        self.in_logs, self.history = costs.in_logs(program), plan.history
        self.answers = sum([program.volumes[tensor] for tensor in program.outputs])
        self.row_bytes = costs.row_entries(program, draws) * itemsize
        drawn = 2 * draws * len(program.choices)
        self.copied_bytes = 4 * len(program.network.fixed) + (1 + self.answers + drawn) * itemsize

    def fast(self, place: Place) -> Route:
        return self._in_numpy(place) if place.device is None else self._in_jax(place)

    def may_gain(self, place: Place) -> bool:
        # On one CPU, compiled code gains only by running rows side by side.
        few = min(place.rows, 2 * place.workers * place.most) < 4
        return bool(self.plan.program.steps) and not (few and place.is_one_cpu)

    def doubted(self, result: Result, place: Place) -> Array | None:
        return None if place.device is None or self.in_logs else np.isnan(result.log_total)

    def careful(self, place: Place) -> Kernel:
        """In logarithms if JAX was asked for. Otherwise in NumPy, which has nothing to compile."""
        other = _Contraction(self.plan, self.tables, self.options, self.draws)
        other.in_logs, other.history = True, self.history if self.options.executor == "jax" else None
        return other

    def _in_numpy(self, place: Place) -> Route:
        program, tile = self.plan.program, costs.numpy_tile(self.plan.program, place.rows, place.most)

        def run_tile(arrays: tuple[Array, Array | None]) -> Result:
            log_total, values = _numpy(self.plan, tile)(self.tables, *arrays, place.dtype)
            shared = isinstance(values, np.ndarray) and values.shape[-1] < len(log_total)
            return Result(log_total, values.repeat(len(log_total), -1) if shared else values)

        seconds = costs.numpy_seconds(program, place.rows, tile, self.draws)
        threaded = costs.has_large_steps(program, tile)
        # Equal tiles keep all the cores busy to the end, so long as each is still wide.
        parts = max(1, min(place.workers * threaded, 2 * place.rows // tile))
        return Route(run_tile, even_tile(place.rows, tile, parts), seconds, threaded)

    def _in_jax(self, place: Place) -> Route:
        plan, tables, in_logs, dtype = self.plan, self.tables, self.in_logs, place.dtype
        program, rows, gathering = plan.program, place.rows, gathering_for(plan, tables, in_logs, place)
        if is_accelerator(place.device):
            # Few rows are padded to few sizes.
            tile, tiles = min(costs.power_of_two(place.most), 4 ** -(-(rows - 1).bit_length() // 2)), 1
        else:
            tile = costs.jax_tile(program, rows, place.most, place.device, gathering)
            # Noise is padded to a whole call, which only a draw or so for each row can afford.
            in_a_call = _CALL_SECONDS / (tile * gathering.seconds)
            tiles = 1 if rows == 1 or self.draws > 4 else int(np.clip(in_a_call, 4, 256))

        def prepare() -> Callable[[tuple[Array, Array | None], int, Device], Result]:
            rescaled = tables.memo.get(
                (plan, dtype, in_logs), lambda: to_rescale(program, tables, dtype, in_logs)
            )
            executor = plan.lowered.get(
                (tables.signature, rescaled, dtype, in_logs, tile, tiles, gathering),
                lambda: JaxExecutor(program, tables, rescaled, in_logs, tile, tiles, gathering),
            )
            return lambda arrays, rows, device: executor(tables, *arrays, rows, device)

        return Route(
            once(prepare),
            # Whole tiles, shared evenly when there are too few to fill every worker's call.
            tile * min(tiles, -(-rows // (tile * place.workers))),
            costs.jax_seconds(program, gathering, rows, self.draws),
            threaded=True,
            padded=tile * tiles,
            compiling=costs.compile_seconds(program, gathering),
            launches=len(program.steps) + len(program.choices),
        )


def gathering_for(plan: Plan, tables: Tables, in_logs: bool, place: Place) -> Gathering:
    """What JAX's loop is to take. A choice made for other tables stands while these have all their zeros."""
    program = plan.program
    if is_accelerator(place.device):
        return plan.lowered.get(("accelerator", in_logs), lambda: for_accelerator(program, in_logs))
    if min(place.rows, place.most) < FULL_TILE:
        return plan.lowered.get(("small steps", in_logs), lambda: small_steps(program, in_logs))
    positive = tables.memo.get(("positive", plan), lambda: positive_entries(program, tables))
    kept: list[tuple[Array, Gathering]] = plan.lowered.get(("quickest", in_logs), list)
    for known, gathering in kept[:]:
        if gathering.live is None or not (positive & ~known).any():
            return gathering
        # Take the union of the sparsity patterns, to bound recompilation.
        positive = positive | known
    gathering = quickest(program, in_logs, positive)
    kept[:] = [(positive, gathering)]
    return gathering


# --- The one way in: simplify and plan a job, then run it on the executor that suits it.

# A few levels of effort, so that jobs of about one size share their plan and its compilation.
_ONE, _SOME, _MANY = 1, 32, 8192
# What going backward, or working in logarithms, costs beside a total.
_BACKWARD = 4
# Simplifying takes about as long as this many multiply-adds a tensor, and planning again several times more.
_SIMPLIFYING = 40_000


class Prepared(NamedTuple):
    """A job's plan, the tables that it reads, and the simplification between them and the job's own."""

    plan: Plan
    tables: Tables
    simplified: Simplified | None


def contract(
    network: Network, tables: Tables, task: Task, codes: Array, noise: Array | None = None
) -> Result:
    """Do a task for each column of `codes`, which is (fixed indices, rows).

    The task's indices are free. To sample, `noise` is (indices, draws, rows), uniform on (0, 1].
    """
    if not codes.shape[1]:
        noise = None if noise is None else np.ones((*noise.shape[:-1], 1))
        found = contract(network, tables, task, np.zeros((len(codes), 1), np.int32), noise)
        return jax.tree.map(lambda array: array[..., :0], found)  # type: ignore[no-any-return]
    if namespace(*tables.parts, codes, noise) is not np:
        return run_traced(network, tables, task, codes, noise)
    options = agreed(current_options())
    plan, own, simplified = prepare(network, tables, task, codes, options)
    result = run_concrete(fitted_for_concrete(plan, options), own, codes, noise, options)
    log_total, values = result if simplified is None else simplified.restore(result, network.sizes, task)
    log_total, values = beside_masks(Result(log_total, values), network, tables, task, codes, noise)
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.dtype != options.dtype:
        values = packed(unpacked(values)[0].astype(options.dtype), logs_of(values).astype(options.dtype))
    return Result(log_total.astype(options.dtype, copy=False), values)


def beside_masks(
    found: Result, network: Network, tables: Tables, task: Task, codes: Array, noise: Array | None = None
) -> Result:
    """A concrete result or, if in some row every way crosses a mask that floats cannot add to, the exact one."""
    limit = depth_limit(current_options().dtype)
    if tables.log_reach <= limit / 4:
        return found
    with np.errstate(all="ignore"):
        # A tensor with no free index, as one that is fully observed, rounds nothing but the total.
        scalars = Operands(network, [at for at, free in enumerate(network.free) if not free])
        scales = tables.log_scales[[table for table, free in zip(network.tables, network.free) if free]].sum()
        own = found.log_total - (0 if task.kind == "total" else scales + scalars.log_product(tables, codes))
        huge = tables.log_reach > np.finfo(found.log_total.dtype).max / 2**10
        deep = (own < -limit) & (own > -np.inf) & (task.kind != "total") | (
            huge & (found.log_total == -np.inf)
        )
    if not deep.any():
        return found
    how = network, task, tables.signature
    exact = exactly(_contract_again, tables.entries, codes, noise, static=how)
    values = packed(*exact.values) if isinstance(exact.values, Posterior) else exact.values
    return Result(exact.log_total, values)


def _contract_again(entries: Array, codes: Array, noise: Array | None, how: Any) -> Result:
    network, task, (lengths, is_log) = how
    flags = np.frombuffer(is_log, bool)
    tables = Tables(entries, Segments(np.frombuffer(lengths, np.intp)), flags, flags & False)
    return run_traced(network, tables, task, codes, noise)


def prepare(network: Network, tables: Tables, task: Task, codes: Array, options: Options) -> Prepared:
    """Plan a job, after simplifying it if the numbers are concrete and the time would be well spent."""
    rows = codes.shape[1]
    runs = _ONE if rows < 8 else _SOME if rows < 512 else _MANY
    runs *= 1 if task.kind in ("total", "joint") else _BACKWARD
    if namespace(*tables.parts, codes) is not np:
        return Prepared(plan_for(network, task, RUNS, options.optimizer), tables, None)
    if options.optimizer is not None:
        return Prepared(plan_for(network, task, runs, options.optimizer), tables, None)
    rough = plan_for(network, task, 0, None)
    worth = rough.order.cost * runs / (_SIMPLIFYING * (len(network.scopes) + 5))
    simplified = None
    if worth > 1 and not tables.nonzero.all():
        # Only for a costly question does the evidence repay a plan that serves no other.
        row = codes[:, 0] if rows == 1 and worth > 100 else None
        key = network, task, None if row is None else row.tobytes()
        simplified = tables.memo.get(key, lambda: simplify(network, tables, task, row))
    if simplified is not None:
        return Prepared(
            plan_for(simplified.network, simplified.task, runs, None), simplified.tables, simplified
        )
    return Prepared(
        plan_for(network, task, runs, None) if rough.order.improvable(runs) else rough, tables, None
    )
