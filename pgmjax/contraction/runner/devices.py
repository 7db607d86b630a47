"""The cores and devices of this process, their limits, and the one place where JAX is set up for concrete work."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from pgmjax.core.arrays import is_traced
from pgmjax.core.errors import Error
from pgmjax.core.options import Options, current_options

# --- The limits that a container, Slurm or systemd puts on this process through Linux's control groups.

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all those above it, each of which may set a limit."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # Version 2 has one tree, which names no controller. Version 1 has a tree for each.
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (_ROOT / controllers / each for each in (own, *own.parents))


@cache
def memory_allowed() -> float:
    """The least limit in bytes, or infinity."""
    limits = [math.inf]
    for group in _groups("memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
    return min(limits)


def cores_allowed() -> float:
    """How many cores' time the least quota amounts to, or infinity."""
    limits = [math.inf]
    for group in _groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):
                quota, period = [int(word) for name in names for word in (group / name).read_text().split()]
                limits.append(quota / period if quota > 0 else math.inf)
    return min(limits)


# --- The cores and devices of this process, and the one place where JAX is set up for concrete work.

# One of `jax.devices()`.
Device: TypeAlias = Any

_HOST = "cpu"
VISIBLE_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CORES = math.ceil(min(VISIBLE_CORES, cores_allowed()))

# A fork copies none of JAX's threads, so a child that uses its parent's JAX waits for them for ever.
_IMPORTED_IN = os.getpid()
_jax_started_in: int | None = None


def is_forked() -> bool:
    """Whether this process is a fork of one that may have started JAX."""
    return os.getpid() != (_jax_started_in or _IMPORTED_IN)


def local_devices(options: Options) -> list[Device]:
    """The devices that this process is to use."""
    global _jax_started_in
    _jax_started_in = _jax_started_in or os.getpid()
    if is_forked():
        raise Error(
            "this needs JAX, which cannot run in a fork of a process that has started it. "
            "Start the workers with multiprocessing.get_context('spawn')."
        )
    if options.devices:
        return [device for device in options.devices if device.process_index == jax.process_index()]
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [default] if hasattr(default, "platform") else jax.local_devices(backend=default)[:1]


def host_devices() -> list[Device]:
    """JAX's device for this process's CPU, unless `JAX_PLATFORMS` leaves that out."""
    try:
        return list(jax.local_devices(backend=_HOST)[:1])
    except RuntimeError:
        return []


def is_accelerator(device: Device | None) -> bool:
    """Whether a device has a memory of its own, and pays for every kernel that it launches."""
    return device is not None and device.platform != _HOST


# Gives a tracer while a caller's program is being staged.
_probe = jax.jit(lambda: 0)


def spare_host() -> Device:
    """A CPU device with threads of its own. A callback that ran on JAX's would wait for the thread that it holds."""
    if is_forked():
        return local_devices(current_options())[0]
    return _new_host()


@cache
def _new_host() -> Device:
    # JAX has no public way to make a second client.
    from jaxlib.xla_client import make_cpu_client

    return make_cpu_client(asynchronous=False, num_devices=1).devices()[0]  # type: ignore[attr-defined]


def is_enclosed() -> bool:
    """Whether this thread is in a caller's `jit` or `jax.set_mesh`, which would take over our own JAX calls."""
    return not jax.sharding.get_abstract_mesh().empty or is_traced(_probe())


def in_precision(dtype: Any) -> AbstractContextManager[Any]:
    """JAX's floats are of this dtype, in this thread."""
    return jax.enable_x64(np.dtype(dtype).itemsize == 8)  # type: ignore[no-any-return]


@contextmanager
def on_device(device: Device | None = None, dtype: Any = None) -> Iterator[None]:
    """JAX computes at once, on this device and in this precision. By default they are those of the options."""
    options = current_options()
    device = device or local_devices(options)[0]
    with ExitStack() as stack:
        # Under a caller's trace JAX refuses to leave their mesh.
        with suppress(ValueError):
            stack.enter_context(jax.set_mesh(None))
        stack.enter_context(in_precision(dtype or options.dtype))
        stack.enter_context(jax.default_device(device))
        # Stepping out of a caller's `jit` also turns every `zeros` and `arange` into a constant as long as the data.
        if is_traced(_probe()):
            stack.enter_context(jax.ensure_compile_time_eval())
        yield
