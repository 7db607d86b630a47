"""What tables must satisfy: valid numbers, a size that fits, and states that agree by name and label."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits, in_bytes, memory_limit
from pgmjax.core.arrays import Array, as_floats, is_traced
from pgmjax.core.errors import ModelError, TooLarge, listing
from pgmjax.core.labels import (
    Domain,
    Indexed,
    Positions,
    States,
    checked_states,
    default_states,
    order_of,
    preferred,
    settled,
)
from pgmjax.core.names import Name, Names
from pgmjax.core.options import current_options
from pgmjax.core.parameters import Axis, Found, read, relabelled

if TYPE_CHECKING:
    from pgmjax.factors.compact.labelled import LabelledCPD


_FLOAT32 = np.finfo(np.float32)
_LEAST32, _MOST32 = float(_FLOAT32.tiny), float(_FLOAT32.max)

# A row this near 1 is a distribution as far as float64 can tell, and is left bit for bit as it is.
EXACT = 1e-13
_ALWAYS_ROUNDING = 1e-4
_NEVER_ROUNDING = 0.02

# Up to this many entries are not checked, since measuring the free memory takes longer than making them.
_FEW = 2**20
# While a file is read: how many entries may be made in all, and how many have been.
_ALLOWANCE: ContextVar[list[int] | None] = ContextVar("pgmjax.allowance", default=None)


class CheckedEntries(NamedTuple):
    """A table, whether it holds logarithms, whether float32 can hold it, and the labels that came with it."""

    table: Array
    is_log: bool
    fits_float32: bool
    labels: Found


def checked_entries(
    values: Any,
    log_values: Any,
    owner: Callable[[], str],
    axes: Callable[[Any], Sequence[Axis]],
    logs: str = "log_values",
) -> CheckedEntries:
    """The one table given. `axes` says what those of labelled data are for, and `logs` is the argument's name."""
    is_log = values is None
    if is_log == (log_values is None):
        raise ModelError(f"{owner()} needs exactly one of values and log_values=")
    given, labels = log_values if is_log else values, Found()
    try:
        table = as_floats(given)
    except (TypeError, ValueError):
        table, labels = read(given, f"{owner()}: the table", axes(given))
    if is_traced(table):
        return CheckedEntries(table, is_log, True, labels)
    # A small table with no zero is shown to be valid and in range by its two extremes.
    if 0 < table.size <= 4096 and not is_log and table.min() >= _LEAST32 and table.max() <= _MOST32:
        return CheckedEntries(table, False, True, labels)
    check_range(table, is_log, owner, logs)
    return CheckedEntries(table, is_log, fits_float32(table, is_log), labels)


def check_range(table: Array, is_log: bool, owner: Callable[[], str], logs: str = "log_values") -> None:
    """Refuse NaN, infinity and negative values."""
    valid = table < np.inf if is_log else (table < np.inf) & (table >= 0)
    if not valid.all():
        at = np.argwhere(~valid)[0]
        rule = f"{logs} must be finite or -inf" if is_log else "values must be finite and not negative"
        raise ModelError(f"{owner()}: entry {at.tolist()} is {table[tuple(at)]}, but {rule}")


def fits_float32(table: Array, is_log: bool) -> bool:
    """Whether casting to float32 turns no entry into zero or infinity."""
    floor, zero = (-_MOST32, -np.inf) if is_log else (_LEAST32, 0.0)
    return not (((table < floor) & (table != zero)) | (table > _MOST32)).any()


def check_precision(table: Array, fits_float32: bool, owner: Callable[[], str]) -> None:
    """Refuse a table that a JAX transformation has cast to float32 at the loss of some entries."""
    if not fits_float32 and getattr(table, "dtype", None) == np.float32:
        raise ModelError(
            f"{owner()} has entries beyond the range of float32, to which JAX has cast it. "
            "Build it with log_values=, or enable x64 with jax.enable_x64()."
        )


def bad_row(table: Array) -> tuple[int, ...] | None:
    """The first row whose sum is further from 1 than rounding its entries could explain."""
    errors = np.abs(table.sum(-1) - 1)
    for at in map(tuple, np.argwhere(errors > _ALWAYS_ROUNDING).tolist()):
        row = table[at]
        places = next((d for d in (2, 3, 4, 5) if np.allclose(row, row.round(d), rtol=2e-7, atol=0)), 6)
        if errors[at] > min(len(row) * 0.5 * 10.0**-places, _NEVER_ROUNDING) * (1 - 1e-4):
            return at
    return None


def unnormalised(table: Array, row: str, at: tuple[int, ...]) -> str:
    """Why a row of a CPD was refused, and the likely cause."""
    message = f"{row} ({listing([f'{p:g}' for p in table[at]])}) sums to {table[at].sum():.6g}, not 1."
    for axis in range(table.ndim - 1):
        if bad_row(np.moveaxis(table, axis, -1)) is None:
            return f"{message} Axis {axis} does sum to 1: transpose the table so that the child is last."
    return message


# --- Refusing tables that would not fit in memory.


@contextmanager
def allowance(entries: int) -> Iterator[None]:
    """Within a `with` block, limit the total number of entries that `spend` counts."""
    token = _ALLOWANCE.set([entries, 0])
    try:
        yield
    finally:
        _ALLOWANCE.reset(token)


def spend(what: str, entries: int) -> None:
    """Count entries that are about to be made against the allowance, if there is one."""
    if (counts := _ALLOWANCE.get()) is not None:
        counts[1] += entries
        if counts[1] > counts[0]:
            raise TooLarge(
                f"{what} would take building the model past the limit of {in_bytes(8 * counts[0])}"
            )


def check_unrollable(slices: int, cpds: int) -> None:
    """Refuse to make more CPDs than memory can hold. The objects of each take about as much as 256 entries."""
    check_result_fits(256 * slices * cpds, f"a network of {slices:,} slices", "Use the model's own verbs.")


def check_tables_fit(what: str, entries: int, widest: Collection[Name], advice: str) -> None:
    """Refuse `what` if its tables have more entries in all than memory can hold."""
    spend(what, entries)
    options = current_options()
    if entries <= _FEW and options.memory_limit is None:
        return
    if 8 * entries > (limit := memory_limit(options._replace(executor="numpy"))):
        raise TooLarge(
            f"{what} would take {in_bytes(8 * entries)}, and {in_bytes(limit)} can be spared: "
            f"the largest table is on {len(widest):,} variables ({listing(widest)}). {advice}"
        )


# --- Making tables agree on their variables' states: by name and label, never by position.


class _Scoped(Protocol):
    """Anything with axes that stand for named variables."""

    @property
    def scope(self) -> Names: ...
    @property
    def sizes(self) -> tuple[int, ...]: ...
    @property
    def declared(self) -> tuple[States | None, ...]: ...
    def title(self) -> str: ...


def merged_states(
    tables: Iterable[_Scoped], states: Mapping[Name, Any]
) -> dict[Name, tuple[States | None, int]]:
    """Each variable's labels, if anything declares them, and size. The order in `states` comes first."""
    known: dict[Name, tuple[States | None, int]] = {}
    source: dict[Name, _Scoped] = {}
    checked = isinstance(states, Domain)
    for name, given in states.items():
        # A domain has been checked, and a grid's is large.
        labels = given if checked else checked_states(name, given)
        known[name] = labels, len(labels)
    for table in tables:
        for name, mine, size in zip(table.scope, table.declared, table.sizes):
            theirs, their_size = known.get(name, (None, size))
            if not size or not their_size:
                # A compact CPD may leave even the number of states to the model.
                if not their_size:
                    known[name], source[name] = (mine, size), table
                continue
            best = theirs if not mine or type(theirs) is tuple else preferred([theirs, mine])
            if their_size != size or not (_agrees(mine, best) and _agrees(theirs, best)):
                other = source[name].title() if name in source else "states="
                raise ModelError(
                    f"{name} has {_count(theirs, their_size)} in {other}, but {_count(mine, size)} in {table.title()}"
                )
            if name not in known or best is not theirs:
                known[name], source[name] = (_in_own_order(best), size), table
    return known


def fill_in_states(known: dict[Name, tuple[States | None, int]], cpds: Sequence["LabelledCPD"]) -> None:
    """Add to each variable's labels and size, of which a size of 0 is unknown, or refuse if one stays so."""
    for name in [name for cpd in cpds for name in cpd.scope if type(known[name][0]) is Positions]:
        known[name] = None, known[name][1]
    for name, states in declared_by([cpd for cpd in cpds if cpd.tags]).items():
        if not known[name][0] and known[name][1] in (0, len(states)):
            known[name] = states, len(states)
    waiting = [cpd for cpd in cpds if cpd.signature.axes is None and cpd.SUGGESTS_LABELS]
    while waiting:
        # A CPD that computes its child's labels must wait for those of its parents.
        unsettled = {cpd.child for cpd in waiting if not known[cpd.child][0]}
        first = [cpd for cpd in waiting if unsettled.isdisjoint(cpd.parents)] or waiting
        for cpd in first:
            labels, sizes = zip(*[known[name] for name in cpd.scope])
            if all(labels):
                continue
            so_far = [states or default_states(size) for states, size in zip(labels, sizes)]
            for axis, states in cpd.suggested(so_far).items():
                if states and not labels[axis] and sizes[axis] in (0, len(states)):
                    known[cpd.scope[axis]] = states, len(states)
        done = set(first)
        waiting = [cpd for cpd in waiting if cpd not in done]
    if cpds and (unknown := [name for name, (_, size) in known.items() if not size]):
        raise ModelError(f"nothing says what the states of {listing(unknown)} are: give them in states=")


def _agrees(labels: States | None, best: States | None) -> bool:
    return not labels or not best or labels == best or order_of(labels, best) is not None


def _in_own_order(labels: States | None) -> States | None:
    return Indexed(settled(labels) or ()) if type(labels) is Indexed else labels


def declared_by(cpds: Iterable[Any], key: Callable[[Name], Name] = lambda name: name) -> dict[Name, States]:
    """The states that some CPDs of any kind give their variables, each under its `key`."""
    found: dict[Name, States | None] = {}
    for cpd in cpds:
        tags, declared = getattr(cpd, "tags", ()), getattr(cpd, "declared", ())
        for at, labels in [*enumerate(declared), *[(t.variable, t.labels) for t in tags if t.variable >= 0]]:
            if labels:
                found[key(cpd.scope[at])] = preferred([found.get(key(cpd.scope[at])), labels])
    return {name: states for name, labels in found.items() if (states := settled(labels))}


def _count(labels: States | None, size: int) -> str:
    return f"{size} states" + (f" ({listing(labels)})" if labels else "")


def aligned(
    entries: Array,
    scope: Names,
    declared: tuple[States | None, ...],
    onto: Names,
    wanted: tuple[States | None, ...],
) -> Array:
    """A table laid out to broadcast over a scope that contains its own."""
    places = [onto.index(name) for name in scope]
    entries = relabelled(entries, declared, [wanted[place] for place in places])
    rows = entries.ndim - len(scope)
    sizes = dict(zip(places, entries.shape[rows:]))
    order = sorted(range(len(scope)), key=places.__getitem__)
    entries = entries.transpose([*range(rows), *[rows + axis for axis in order]])
    return entries.reshape(entries.shape[:rows] + tuple(sizes.get(place, 1) for place in range(len(onto))))
