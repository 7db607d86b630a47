"""Blocks: many factors of one shape, with no Python object for each."""

from collections.abc import Iterable, Mapping, Sequence
from struct import iter_unpack
from typing import TYPE_CHECKING, Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.core.aliases import ArrayLike, Frame, TableLike
from pgmjax.core.arrays import Array, as_floats, is_pandas, unshared
from pgmjax.core.boundary import Guarded, shown
from pgmjax.core.errors import ModelError, counted, listing
from pgmjax.core.labels import Domain, States, default_states, plain
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import Axis, Found, matched, rank_of, relabelled
from pgmjax.factors.tables.checks import checked_entries, fill_in_states, merged_states
from pgmjax.factors.tables.factor import Factor, Table
from pgmjax.factors.tables.table_cpd import TableCPD

if TYPE_CHECKING:
    from pgmjax.factors.compact.base import CompactCPD


@shown
@final
class FactorBlock(Guarded):
    """Many factors of one shape for a `MarkovNetwork`, with no Python object for each.

    A block is one leaf of its model, so a table that its factors share is a tied parameter.

    Args:
        scopes: An (n, arity) array of variables' names, with a row for each factor.
        values: One table that all the factors share, with an axis for each column of `scopes`; or n of them, stacked.
        log_values: Their natural logarithms, in place of `values`. `-inf` is a zero.

    Example:
        >>> ring = pj.MarkovNetwork([pj.FactorBlock([[0, 1], [1, 2], [2, 0]], [[2, 1], [1, 2]])])
        >>> print(f"{np.exp(ring.log_partition()):.0f}")
        28
    """

    checked = True

    def __init__(
        self,
        scopes: ArrayLike | Frame,
        values: TableLike | None = None,
        *,
        log_values: TableLike | None = None,
    ) -> None:
        names, self.members = _numbered(scopes.to_numpy() if is_pandas(scopes, "DataFrame") else scopes)
        count, arity = self.members.shape

        def axes(given: Any) -> list[Axis]:
            # Stacked tables are labelled as the rows of the scopes are, or by their one variable.
            if is_pandas(scopes, "DataFrame"):
                rows = tuple(scopes.index)
            else:
                rows = tuple([names[i] for i in self.members[:, 0]]) if arity == 1 else default_states(count)
            stacked = (rank_of(given) or 0) > arity
            return [*[Axis("its rows", rows)] * stacked, *[Axis(None)] * arity]

        self.parameters, self.is_log, self.fits_float32, found = checked_entries(
            values, log_values, self.title, axes
        )
        # The labels that came with each axis of a table.
        self.labels = found[len(found) - arity :] if found else ()
        shape = self.parameters.shape
        self.stacked = len(shape) == arity + 1
        if (
            len(shape) != arity + self.stacked
            or shape[: self.stacked] not in ((), (count,))
            or 0 in shape[self.stacked :]
        ):
            raise ModelError(
                f"a block of {count} factors on {arity} variables each needs one table with {arity} axes, "
                f"or {count} of them stacked, but has shape {shape}"
            )
        ordered = np.sort(self.members, axis=1)
        for row in np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).any(axis=1))[:1]:
            raise ModelError(
                f"row {row} of a block names a variable twice: {[names[i] for i in self.members[row]]}"
            )
        declared: list[States | None] = [None] * len(names)
        for column, labels in enumerate(self.labels):
            for member in self.members[:, column] if labels else ():
                declared[member] = labels
        self.scope, self.declared = Names(names), tuple(declared)
        widths = np.broadcast_to(np.array(shape[self.stacked :], int), self.members.shape)
        sizes = np.zeros(len(names), int)
        sizes[self.members] = widths
        for row, column in np.argwhere(sizes[self.members] != widths)[:1]:
            member = self.members[row, column]
            raise ModelError(
                f"{names[member]} has both {sizes[member]} and {widths[row, column]} states in a block"
            )
        self.sizes = tuple(sizes.tolist())

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"<FactorBlock: {counted(len(self), 'factor')} on {self.members.shape[1]} variables each>"

    def title(self) -> str:
        """How messages refer to this block."""
        return "a block of factors"


def in_model_order(table: Array, labels: Found, numbers: Array, domain: Domain, title: str) -> Array:
    """A table that the (n, arity) variables with these numbers share, with each labelled axis in their order."""
    for column, own in enumerate(labels):
        if own:
            wanted = {domain.labels[number]: domain.names[number] for number in numbers[:, column]}
            try:
                orders = {tuple(matched(own, states, name)) for states, name in wanted.items()}
            except ModelError as cause:
                raise ModelError(f"{title} {cause}") from None
            if len(orders) > 1:
                raise ModelError(
                    f"{title} has one labelled axis for {listing(wanted.values())}, whose states "
                    "are in different orders. Give them one order in states=."
                )
            for order in orders:
                table = as_floats(table.take(np.array(order), axis=column - len(labels)))
    return table


def _numbered(scopes: Any) -> tuple[list[Name], Array]:
    """The distinct names in an array of them, and the array with their numbers in their place."""
    if isinstance(scopes, np.ndarray | jax.Array) and scopes.ndim == 2 and scopes.dtype != object:
        names, members = np.unique(np.asarray(scopes), return_inverse=True)
        return names.tolist(), members.reshape(scopes.shape)
    numbers: dict[Name, int] = {}
    try:
        members = np.array(
            [[numbers.setdefault(plain(name), len(numbers)) for name in row] for row in scopes], int
        )
    except (TypeError, ValueError):
        members = np.empty(0, int)
    if members.ndim != 2 or any(isinstance(row, str | set) for row in scopes):
        raise ModelError("a block's scopes must be an (n, arity) array of variable names")
    return list(numbers), members


class Form(NamedTuple):
    """All that is static about a block."""

    # The (n, arity) variable numbers, as bytes so that they hash and compare by value.
    packed: bytes
    length: int
    shape: tuple[int, ...]
    stacked: bool
    is_log: bool
    # Whether each factor is normalised over its last variable, and so may be pruned when that is barren.
    conditional: bool
    # Whether the block's parameters are one `CompactCPD`, and not a table.
    compact: bool = False

    @property
    def indices(self) -> Array:
        """The (n, arity) variable numbers."""
        return np.frombuffer(self.packed, np.int32).reshape(self.length, len(self.shape))

    @property
    def scopes(self) -> Iterable[tuple[int, ...]]:
        """The same numbers, as a tuple for each factor."""
        return iter_unpack(f"{len(self.shape)}i", self.packed) if self.shape else [()] * self.length


class Block(NamedTuple):
    """A block inside a model. A single factor is a block of one."""

    form: Form
    parameters: Array
    fits_float32: bool

    def factor(self, row: int, domain: Domain, checked: bool = False) -> "Table | CompactCPD":
        """One of the factors, with the model's labels. It is `checked` if the model has seen these very numbers."""
        if self.form.compact:
            return self.parameters  # type: ignore[no-any-return]
        numbers = self.form.indices[row].tolist()
        return (TableCPD if self.form.conditional else Factor).of(
            Names([domain.names[i] for i in numbers]),
            self.parameters[row] if self.form.stacked else unshared(self.parameters),
            tuple([domain.labels[i] for i in numbers]),
            self.form.is_log,
            self.fits_float32,
            checked=checked,
        )


def assemble(
    factors: Sequence["Table | FactorBlock | CompactCPD"],
    states: Mapping[Name, Any],
    first: list[Name],
    pruned: bool = False,
) -> tuple[Domain, list[Block]]:
    """A model's variables, starting with `first`, and its factors as blocks over their numbers.

    Compact CPDs are `pruned` when barren only if each variable is the child of at most one, with no cycle.
    """
    known = merged_states(factors, states)
    fill_in_states(known, [factor for factor in factors if not isinstance(factor, Table | FactorBlock)])
    names = dict.fromkeys([*first, *known])
    domain = Domain(names, [tuple(known[name][0] or default_states(known[name][1])) for name in names])
    blocks = []
    for factor in factors:
        numbers = np.array([domain.numbers[name] for name in factor.scope], np.int32)
        if not isinstance(factor, Table | FactorBlock):
            cpd = factor.bound([domain[name] for name in factor.scope])
            blocks.append(Block(Form(numbers.tobytes(), 1, cpd.sizes, False, False, pruned, True), cpd, True))
            continue
        if isinstance(factor, FactorBlock):
            numbers, length, stacked = numbers[factor.members], len(factor), factor.stacked
            table = in_model_order(factor.parameters, factor.labels, numbers, domain, factor.title())
        else:
            if factor.parameters.ndim != len(factor.scope):
                raise ModelError(f"{factor.title()} has an axis of rows, so it is many factors and not one")
            table = relabelled(factor.parameters, factor.declared, [domain[name] for name in factor.scope])
            length, stacked = 1, False
        form = Form(
            numbers.tobytes(),
            length,
            table.shape[stacked:],
            stacked,
            factor.is_log,
            isinstance(factor, TableCPD),
        )
        blocks.append(Block(form, table, factor.fits_float32))
    return domain, blocks
