"""Refusing a result whose tables would not fit."""

from collections.abc import Collection

from pgmjax.contraction.memory import in_bytes, memory_limit
from pgmjax.core.errors import TooLarge, listing
from pgmjax.core.names import Name
from pgmjax.core.options import current_options

# Finding the free memory takes longer than making this many entries.
_FEW = 2**20


def check_tables_fit(what: str, entries: int, widest: Collection[Name], advice: str) -> None:
    """Refuse `what` if its tables have more entries in all than memory can hold."""
    options = current_options()
    if entries <= _FEW and options.memory_limit is None:
        return
    if 8 * entries > (limit := memory_limit(options._replace(executor="numpy"))):
        raise TooLarge(
            f"{what} would take {in_bytes(8 * entries)}, and {in_bytes(limit)} can be spared: "
            f"the largest table is on {len(widest):,} variables ({listing(widest)}). {advice}"
        )
