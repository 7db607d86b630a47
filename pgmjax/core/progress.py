"""A progress bar that appears only once work has lasted a while."""

import sys
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

from pgmjax.core.options import current_options

T = TypeVar("T")

PATIENCE = 2.0


def with_progress(items: Iterable[T], total: int | None, unit: str) -> Iterator[T]:
    """The items, with a bar on standard error if they take more than two seconds."""
    wanted = current_options().progress
    start = monotonic()
    remaining = iter(items)
    for done, item in enumerate(remaining, 1):
        yield item
        if wanted is not False and done != total and monotonic() - start > PATIENCE:
            if wanted or "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
                from tqdm import tqdm

                yield from tqdm(remaining, total=total, initial=done, unit=unit, leave=False)
                return
            wanted = False
