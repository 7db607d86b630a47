"""Holding BLAS to one thread for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any

_LOCK, _LIMIT = Lock(), ExitStack()
_holders = 0


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    """The limit is the whole process's, so the first caller in sets it and the last one out lifts it."""
    global _holders
    with _LOCK:
        if not _holders:
            _LIMIT.enter_context(_controller().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _LOCK:
            _holders -= 1
            if not _holders:
                _LIMIT.close()
