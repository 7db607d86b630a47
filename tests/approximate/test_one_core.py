import os
import subprocess
import sys

import pytest

ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, pgmjax as pj
def bounds(logs):
    triangle = pj.MarkovNetwork([pj.FactorBlock([[0, 1], [1, 2], [0, 2]], log_values=2 * logs)])
    return pj.approximate.bounds(triangle, memory_limit=2**16)
logs = np.random.default_rng(0).random((3, 300, 300), np.float32)
assert np.allclose(jax.jit(bounds)(logs), bounds(logs))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_large_tables_reach_the_host():
    subprocess.run([sys.executable, "-c", ON_ONE_CORE], check=True, timeout=100)
