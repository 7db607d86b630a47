"""Concrete jobs: the rows in tiles, on whichever executor will finish first."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from pgmjax.contraction import costs
from pgmjax.contraction.jax_executor import JaxExecutor
from pgmjax.contraction.memory import check_result_fits
from pgmjax.contraction.numpy_executor import NumpyExecutor
from pgmjax.contraction.plan import Plan
from pgmjax.contraction.rescaling import to_rescale
from pgmjax.contraction.results import Result
from pgmjax.contraction.slices import Runner, run_sliced
from pgmjax.contraction.tables import Tables
from pgmjax.core.arrays import Array
from pgmjax.core.options import Options
from pgmjax.core.progress import with_progress

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# A compiled call lasts about this long: enough to spread its cost, and short enough to share out and interrupt.
_CALL_SECONDS = 0.004


def run_concrete(plan: Plan, tables: Tables, codes: Array, noise: Array | None, options: Options) -> Result:
    """The result of a plan that fits the memory limit."""
    run = partial(_run_program, plan, tables, options)
    if not plan.sliced:
        return run(codes, noise)
    # Every slice's result is kept until its row is merged.
    entries = plan.slices * (
        len(codes) + sum(plan.network.sizes) + (0 if noise is None else 2 * noise[..., 0].size)
    )
    check_result_fits(entries)
    return _in_parts(partial(run_sliced, plan, run), codes, noise, max(1, 2**20 // entries))


def _run_program(plan: Plan, tables: Tables, options: Options, codes: Array, noise: Array | None) -> Result:
    program, rows, dtype = plan.program, codes.shape[1], options.dtype
    if rows == 1 and options.executor != "jax" and plan.entries < 2**24:
        return _numpy(plan, 1)(tables, codes, noise, dtype)
    if rows > 1:
        check_result_fits(rows * sum(program.volumes[tensor] for tensor in program.outputs))
    most = costs.rows_that_fit(program, dtype.itemsize, options, 1 if noise is None else noise.shape[1])
    tile = costs.numpy_tile(program, rows, most)

    def in_numpy(codes: Array, noise: Array | None) -> Result:
        return _in_parts(lambda c, n: _numpy(plan, tile)(tables, c, n, dtype), codes, noise, tile)

    if options.executor == "numpy":
        return in_numpy(codes, noise)
    if options.executor == "jax":
        return _in_jax(plan, tables, options, most, None, codes, noise)
    seconds = costs.numpy_seconds(program, rows, tile)
    devices = _devices(options) if seconds > 1e-3 and program.steps else []
    # On a CPU, compiled code gains only by running rows side by side.
    if devices and (min(rows, most) >= 4 or devices[0].platform != "cpu"):
        saving = seconds - costs.jax_seconds(program, rows, devices[0], len(_workers(devices, most)))
        # Compiling also pays once the time that it would have saved on earlier calls adds up to its cost.
        if saving > 0 and plan.time_lost + saving > costs.compile_seconds(program, devices[0]):
            plan.time_lost = np.inf
            return _in_jax(plan, tables, options, most, in_numpy, codes, noise)
        plan.time_lost += max(saving, 0)
    return in_numpy(codes, noise)


def _numpy(plan: Plan, tile: int) -> NumpyExecutor:
    return plan.lowered.get(tile, lambda: NumpyExecutor(plan.program, tile))


def _in_jax(
    plan: Plan,
    tables: Tables,
    options: Options,
    most: int,
    careful: Runner | None,
    codes: Array,
    noise: Array | None,
) -> Result:
    """Rows that left the range of the dtype are done again by `careful`, or else here in logarithms."""
    program, dtype, devices = plan.program, options.dtype, _devices(options)
    workers = _workers(devices, most)

    def run(in_logs: bool, codes: Array, noise: Array | None) -> Result:
        rows = codes.shape[1]
        tile = costs.jax_tile(program, rows, most // (2 * len(workers)), devices[0])
        tile_seconds = costs.jax_seconds(program, tile, devices[0], 1) - costs.jax_seconds(
            program, 0, devices[0], 1
        )
        tiles = 1 if rows == 1 or noise is not None else int(np.clip(_CALL_SECONDS / tile_seconds, 4, 64))
        rescaled = tables.memo.get(
            (plan, dtype, in_logs), lambda: to_rescale(program, tables, dtype, in_logs)
        )
        key = tables.signature, rescaled, dtype, in_logs, tile, tiles
        executor = plan.lowered.get(key, lambda: JaxExecutor(program, tables, rescaled, in_logs, tile, tiles))
        # Whole tiles, shared evenly when there are too few to fill every worker's call.
        size = tile * min(tiles, -(-rows // (tile * len(workers))))
        return _in_parts(
            lambda c, n, device: executor(tables, c, n, dtype, device), codes, noise, size, workers
        )

    log_total, values = run(costs.in_logs(program), codes, noise)
    if len(again := np.flatnonzero(np.isnan(log_total))):
        exact = (careful or partial(run, True))(codes[:, again], None)
        log_total[again] = exact.log_total
        if values is not None:
            values[..., again] = exact.values
    return Result(log_total, values)


def _devices(options: Options) -> list[Any]:
    default = jax.config.values["jax_default_device"]
    return list(
        options.devices
        or ([default] if hasattr(default, "platform") else jax.local_devices(backend=default)[:1])
    )


def _workers(devices: list[Any], most: int) -> list[Any]:
    """The device of each thread. XLA runs a tile on about one core, so a CPU takes a thread for each."""
    threads = max(1, _CORES // len(devices)) if devices[0].platform == "cpu" else 1
    return (devices * threads)[:most]


def _in_parts(
    run: Any, codes: Array, noise: Array | None, size: int, workers: list[Any] | None = None
) -> Result:
    """Run `size` rows at a time, here or on a thread for each of `workers`, and put the results together."""
    rows = codes.shape[1]
    parts = [slice(start, start + size) for start in range(0, rows, size)]

    def run_part(at: int) -> Result:
        device = () if workers is None else (workers[at % len(workers)],)
        return run(codes[:, parts[at]], None if noise is None else noise[..., parts[at]], *device)  # type: ignore[no-any-return]

    def results() -> Iterator[Result]:
        if workers is None:
            yield from map(run_part, range(len(parts)))
            return
        pool = ThreadPoolExecutor(len(workers))
        try:
            yield from pool.map(run_part, range(len(parts)))
        finally:
            pool.shutdown(cancel_futures=True)

    log_total, values = np.empty(rows), None
    for at, result in enumerate(with_progress(results(), len(parts), "tile")):
        log_total[parts[at]] = result.log_total
        if result.values is not None:
            if values is None:
                values = np.empty((*result.values.shape[:-1], rows), result.values.dtype)
            values[..., parts[at]] = result.values
    return Result(log_total, values)
