"""How many rows make a tile, and how long each executor will take. The constants were fitted on a CPU."""

from typing import Any

from pgmjax.contraction.jax_program import SMALL, SMALL_IN_LOGS
from pgmjax.contraction.memory import memory_limit
from pgmjax.contraction.program import Program
from pgmjax.core.options import Options

_NANO, _MICRO = 1e-9, 1e-6


def in_logs(program: Program) -> bool:
    """Whether the task is done in logarithms from the start."""
    return program.task.kind in ("max", "sample")


def rows_that_fit(program: Program, itemsize: int, options: Options, draws: int = 1) -> int:
    """How many rows may be under way at once."""
    row = row_entries(program, draws) * itemsize
    limit = 2**28 if options.memory_limit is None and row < 2**24 else memory_limit(options)
    return max(1, int(limit // row))


def row_entries(program: Program, draws: int = 1) -> int:
    """The entries that one row needs: its tensors, its fully observed factors, and the states that it draws."""
    return program.peak + 3 * len(program.scalars) + (draws > 1) * draws * (len(program.task.indices) + 64)


def _power_of_two(count: float) -> int:
    return 1 << max(0, int(count).bit_length() - 1)


def numpy_tile(program: Program, rows: int, most: int) -> int:
    """Enough rows to spread the cost of starting each step, and few enough to stay in the cache."""
    tile = min(_power_of_two(2**20 / row_entries(program)), 2**13, _power_of_two(most))
    # Rows are the innermost loop, so a few of them are slower together than one after another.
    together = _numpy_seconds(program, min(tile, rows))
    return tile if min(tile, rows) > 1 and together < min(tile, rows) * _numpy_seconds(program, 1) else 1


def _numpy_seconds(program: Program, rows: int) -> float:
    """For one tile."""
    flops, entries, steps = sum(program.flops), sum(program.volumes), len(program.steps)
    if in_logs(program):
        return 60 * _MICRO + steps * 12 * _MICRO + rows * (flops * 1.5 + entries * 2) * _NANO
    if rows == 1:
        return 30 * _MICRO + steps * 2.5 * _MICRO + (flops * 0.06 + entries * 1.8) * _NANO
    return (
        60 * _MICRO
        + steps * 4 * _MICRO
        + (rows + 8) * (flops * 0.3 + entries * (0.4 if entries < 5000 else 1.5)) * _NANO
    )


def numpy_seconds(program: Program, rows: int, tile: int) -> float:
    """The time for all rows."""
    return _numpy_seconds(program, min(tile, rows)) * max(1, rows / tile)


def jax_tile(program: Program, rows: int, most: int, device: Any) -> int:
    """A tile that stays in a CPU's cache, or fills an accelerator. Few rows are padded to few sizes."""
    entries = row_entries(program)
    tile = (
        min(2**21 / entries, 128 if program.steps else 4096) if device.platform == "cpu" else 2**26 / entries
    )
    return min(_power_of_two(min(tile, most)), 16 ** -(-(rows - 1).bit_length() // 4))


def jax_seconds(program: Program, rows: int, device: Any, workers: int) -> float:
    """The time for all rows, once compiled."""
    small = SMALL_IN_LOGS if in_logs(program) else SMALL
    looped = sum(flops for flops in program.flops if flops <= small)
    dense = sum(program.flops) - looped
    row = (looped * 1.0 + dense * (2 if in_logs(program) else 0.12) + sum(program.volumes) * 0.9) * _NANO
    speed = min(workers, max(1, rows * row / 0.005)) if device.platform == "cpu" else 50 * workers
    return 400 * _MICRO + rows * row / speed


def compile_seconds(program: Program, device: Any) -> float:
    """The time to lower and compile."""
    small = SMALL_IN_LOGS if in_logs(program) else SMALL
    kernels = 1.3 * sum(flops > small for flops in program.flops) + 1.5 * len(program.choices)
    return (0.25 + 0.025 * kernels + len(program.steps) * 100 * _MICRO) * (
        1 if device.platform == "cpu" else 3
    )
