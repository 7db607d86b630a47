"""Bringing tables to agree on their variables' states: by name and label, never by position."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.domain import Domain
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import States, checked_states
from pgmjax.core.names import Name, Names


class Scoped(Protocol):
    """Anything with axes that stand for named variables."""

    @property
    def scope(self) -> Names: ...
    @property
    def sizes(self) -> tuple[int, ...]: ...
    @property
    def declared(self) -> tuple[States | None, ...]: ...
    def title(self) -> str: ...


def merged_states(
    tables: Iterable[Scoped], states: Mapping[Name, Any]
) -> dict[Name, tuple[States | None, int]]:
    """Each variable's labels, if anything declares them, and size. The order in `states` comes first."""
    known: dict[Name, tuple[States | None, int]] = {}
    source: dict[Name, Scoped] = {}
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
            if their_size != size or (mine and theirs and mine != theirs and set(mine) != set(theirs)):
                other = source[name].title() if name in source else "states="
                raise ModelError(
                    f"{name} has {_count(theirs, their_size)} in {other}, but {_count(mine, size)} in {table.title()}"
                )
            if name not in known or (mine and not theirs):
                known[name], source[name] = (mine, size), table
    return known


def _count(labels: States | None, size: int) -> str:
    return f"{size} states" + (f" ({listing(labels)})" if labels else "")


def relabelled(entries: Array, declared: Iterable[States | None], wanted: Iterable[States | None]) -> Array:
    """A table with each of its last axes put in the wanted order of labels."""
    pairs = list(zip(declared, wanted))
    for axis, (mine, theirs) in enumerate(pairs, -len(pairs)):
        if mine and theirs and mine != theirs:
            entries = entries.take(np.array([mine.index(label) for label in theirs]), axis=axis)
    return entries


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
