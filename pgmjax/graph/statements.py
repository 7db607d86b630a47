"""Independence statements, and the oracles that judge them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from pgmjax.core.errors import listing
from pgmjax.core.names import Name

# `independent(x, y, given)` on disjoint lists, of which only `given` is ever empty.
Oracle: TypeAlias = Callable[[list[Name], list[Name], list[Name]], bool]


class Statement(NamedTuple):
    """`x` is independent of `y` given `given`. An oracle judges it as `independent(*statement)`.

    >>> print(Statement(["C"], ["D"], ["A", "B"]))
    C _|_ D | A, B
    """

    x: list[Name]
    y: list[Name]
    given: list[Name]

    def __str__(self) -> str:
        claim = f"{listing(self.x)} _|_ {listing(self.y)}"
        return f"{claim} | {listing(self.given)}" if self.given else claim


def first_false(statements: Iterable[Statement], independent: Oracle) -> Statement | None:
    """The first statement that the oracle denies, if any."""
    return next((statement for statement in statements if not independent(*statement)), None)
