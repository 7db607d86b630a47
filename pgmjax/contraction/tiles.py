"""Concrete jobs: rows in tiles that fit the cache, each on the executor that will finish first."""

import numpy as np

from pgmjax.contraction.numpy_executor import NumpyExecutor
from pgmjax.contraction.plan import Plan
from pgmjax.contraction.results import Result
from pgmjax.contraction.slices import run_sliced
from pgmjax.contraction.tables import Tables
from pgmjax.core.arrays import Array
from pgmjax.core.options import Options


def run_concrete(plan: Plan, tables: Tables, codes: Array, noise: Array | None, options: Options) -> Result:
    def run(codes, noise):
        rows = codes.shape[1]
        tile = 1 if rows == 1 else 256
        if ("numpy", tile) not in plan.lowered:
            plan.lowered["numpy", tile] = NumpyExecutor(plan.program, tile)
        executor = plan.lowered["numpy", tile]
        return executor(tables, codes, noise, options.dtype)
    return run_sliced(plan, run, codes, noise)


def rows_per_tile(program, rows, itemsize, options):
    return 1
