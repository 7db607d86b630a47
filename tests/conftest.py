import gc
import os
from pathlib import Path

import jax
import pytest

import pgmjax as pj
from pgmjax.contraction.runner import tracing

# The library must never rely on silent broadcasting between ranks.
jax.config.update("jax_numpy_rank_promotion", "raise")
# Most of the suite's time is compiling. Workers share what they compile, and so do later runs.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Programs are those that a user without that cache gets.
tracing._has_cache = lambda: False


def pytest_addoption(parser):
    parser.addoption(
        "--unoptimised", action="store_true", help="compile twice as quickly, to slower machine code"
    )


def pytest_configure(config):
    if config.getoption("--unoptimised"):
        flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
        # Later versions have no older emitters to fall back on.
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


def pytest_collection_finish():
    # JAX's caches hold millions of objects, and going over them again and again took a tenth of the suite's time.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real models and reference answers beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs ../shared/data")
    return folder


@pytest.fixture(params=["numpy", "jax"])
def executor(request):
    with pj.options(executor=request.param):
        yield request.param
