"""A template's fit: its data as one row for each step, and its CPDs as parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.caching import lazy
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import GAP, Domain
from pgmjax.core.names import Name, Names
from pgmjax.learning.rows import Rows
from pgmjax.learning.settings import (
    Settings,
    as_dict,
    by_name,
    check_concrete,
    check_keys,
    check_not_missing,
    row_weights,
    ruled_out,
)
from pgmjax.learning.updates import CPDUpdate, has_measured_inputs, updates_for
from pgmjax.models.temporal.batches import RaggedBatch
from pgmjax.models.temporal.sequences import Sequences
from pgmjax.models.temporal.template import Previous, TwoSlices, plain


class SequenceGroup(NamedTuple):
    """Sequences of like length, their weights, and their numbers among all that were given."""

    sequences: Sequences
    weights: Array
    numbers: Array


def log_likelihood(groups: list[SequenceGroup], log_probs: list[Array]) -> float:
    """The weighted sum. Sequences that the model rules out are refused, since zeros stay."""
    pairs = list(zip(groups, log_probs))
    if wrong := [n for each, logs in pairs for n in each.numbers[~(logs > -np.inf) & (each.weights > 0)]]:
        raise ruled_out("sequence", np.array(wrong))
    return sum(float(each.weights @ np.where(each.weights > 0, logs, 0)) for each, logs in pairs)


@final
class Training:
    """The sequences that have a weight and a step. `hidden` are the variables that none of them observes.

    They are in `groups` of like length, the one with most steps first. `weights` follows that order.
    """

    def __init__(self, template: TwoSlices, batch: RaggedBatch, hidden: Names, weights: Any) -> None:
        check_concrete(batch.groups)
        outline, names = batch.outline, batch.groups[0].states.names + batch.groups[0].continuous
        given = set(names)
        unseen = [name for name, cpd in template.step.items() if given.isdisjoint(cpd.columns)]
        check_not_missing([name for name in unseen if name not in hidden], hidden)
        weights = row_weights(weights, outline.count, "sequence", outline.units)
        self.template, self.used = template, int(np.count_nonzero(weights))
        counted = weights * outline.ends > 0
        if not counted.any():
            raise EvidenceError("there are no steps to fit to")
        parts = [
            (numbers[kept], _taken(group, kept))
            for numbers, group in zip(batch.numbers, batch.groups)
            if (kept := counted[numbers]).any()
        ]
        numbers, groups = zip(*sorted(parts, key=lambda part: -part[1].ends.sum()))
        self.weights = weights[np.concatenate(numbers)]
        filled = np.any([_filled(group) for group in groups], 0)
        seen = {name for name, flag in zip(names, filled) if flag}
        columns = {name: cpd.columns for name, cpd in template.step.items()}
        self.hidden = Names([name for name, own in columns.items() if name in hidden or seen.isdisjoint(own)])
        seen = {column for name, own in columns.items() if name not in self.hidden for column in own}
        self.groups: list[Sequences] = [group.only(seen) for group in groups]
        self.weighted = [SequenceGroup(group, weights[own], own) for group, own in zip(self.groups, numbers)]
        gaps = [group.gaps or () for group in self.groups]
        self._complete = seen.difference(*gaps) | {s.name for s in template.schedules}

    @property
    def weight(self) -> float:
        """What the steps weigh in all."""
        return float(self.weights @ np.concatenate([group.ends for group in self.groups]))

    @lazy
    def states(self) -> Domain:
        """The labels in a slice, and in the one before."""
        return self.template.both_slices

    def is_complete(self, cpd: Any) -> bool:
        """Whether every step gives all of a CPD's variables."""
        return self._complete.issuperset(map(plain, cpd.scope))

    def rows(self, times: slice = slice(None)) -> Rows:
        """Some steps of each sequence. Each has the step before as well, which for the first is gaps."""
        each = [self._steps_of(group, times) for group in self.groups]
        (labelled, measured), lengths = each[0][0], np.concatenate([part[1] for part in each])
        codes, values = (np.concatenate([part[at] for part in each]) for at in (2, 3))
        cases = Cases(
            labelled, codes, states=self.states, continuous=measured, values=values if measured else None
        )
        names = [name for cpd in self.template.step.values() for name in cpd.columns]
        names += [Previous(name) for name in self.template.interface]
        hidden = Names([name for name in names if name not in labelled + measured])
        return Rows(cases, self.weights.repeat(lengths), len(cases), hidden)

    def _steps_of(self, sequences: Sequences, times: slice) -> tuple[list[list[Name]], Array, Array, Array]:
        """The names of both kinds of column, how many rows each sequence gives, and their codes and values."""
        parents, live = self.template.parents, sequences.live[:, times]

        def by_step(columns: dict[Name, Array], gap: float) -> tuple[list[Name], Array]:
            for name in [name for name in columns if Previous(name) in parents]:
                columns.setdefault(Previous(name), np.insert(columns[name][:, :-1], 0, gap, 1))
            flat = [np.broadcast_to(each, sequences.live.shape)[:, times][live] for each in columns.values()]
            return list(columns), np.array(flat, type(gap)).reshape(len(flat), live.sum()).T

        scheduled = {n: c[None] for n, c in self.template.scheduled(0, sequences.steps)[0].items()}
        labelled, codes = by_step(_by_name(sequences.states.names, sequences.codes) | scheduled, GAP)
        measured, values = by_step(_by_name(sequences.continuous, sequences.values), np.nan)
        return [labelled, measured], live.sum(1), codes, values


def _taken(sequences: Sequences, kept: Array) -> Sequences:
    ends = np.asarray(sequences.ends)[kept]
    codes, values = (np.asarray(array)[kept, : ends.max()] for array in (sequences.codes, sequences.values))
    return sequences.replace(codes=codes, values=values, lengths=ends if np.ptp(ends) else None, batched=True)


def _filled(sequences: Sequences) -> Array:
    """Which columns hold anything but gaps."""
    return np.append((sequences.codes != GAP).any((0, 1)), ~np.isnan(sequences.values).all((0, 1)))


def with_labels(sequences: Sequences, labels: Sequences) -> Sequences:
    """The sequences with further discrete columns in front."""
    if not np.array_equal(labels.ends, sequences.ends):
        raise EvidenceError(
            f"{listing(labels.states)} is given for {listing(labels.ends)} steps, but there are observations "
            f"for {listing(sequences.ends)}. None or NaN is a gap."
        )
    states = Domain([*labels.states, *sequences.states], labels.states.labels + sequences.states.labels)
    return sequences.replace(states=states, codes=np.concatenate([labels.codes, sequences.codes], -1))


def _by_name(names: Names, array: Array) -> dict[Name, Array]:
    return dict(zip(names, np.moveaxis(array, -1, 0)))


# --- A template's CPDs as the parameters of a fit: what each is called, and how each is updated.
#
# A slot is (child, 0) for a CPD of the first slice alone, and (child, 1) for one of the step.

Slot: TypeAlias = tuple[Name, int]
# The slots that each name in `frozen=` and `pseudo_counts=` stands for. Of two names for one, the later wins.
Aliases: TypeAlias = Mapping[Name, list[Slot]]


def slots_of(template: TwoSlices) -> dict[Slot, Any]:
    """Each CPD, once."""
    own = {(name, 0): cpd for name, cpd in template.first.items() if cpd is not template.step[name]}
    return own | {(name, 1): cpd for name, cpd in template.step.items()}


def filled(template: TwoSlices, cpds: Mapping[Slot, Any]) -> TwoSlices:
    """The template with other CPDs in all its slots."""
    step = {name: cpds[name, 1] for name in template.step}
    return template._replace(first={name: cpds.get((name, 0), cpd) for name, cpd in step.items()}, step=step)


def by_variable(template: TwoSlices) -> Aliases:
    """A variable's name stands for all its CPDs, and a slot for itself."""
    slots = slots_of(template)
    named = {name: [slot for slot in ((name, 0), (name, 1)) if slot in slots] for name in template.variables}
    return {**named, **{slot: [slot] for slot in slots if slot not in named}}


def times_of(slot: Slot, cpds: Mapping[Slot, Any]) -> slice:
    """The steps at which a slot's CPD serves."""
    return slice(int((slot[0], 0) in cpds), None) if slot[1] else slice(1)


@contextmanager
def naming(slot: Slot, aliases: Aliases) -> Iterator[None]:
    """Say which CPD an error is about, where its child does not tell."""
    try:
        yield
    except ModelError as error:
        name = next((name for name, slots in aliases.items() if slots == [slot]), slot[0])
        if name == slot[0]:
            raise
        raise type(error)(f"in {name!r}, as frozen= and pseudo_counts= call it: {error}") from None


def updates_of(
    data: Training, aliases: Aliases, frozen: Any, pseudo_counts: Any, settings: Settings
) -> dict[Slot, CPDUpdate]:
    """The update of each CPD that has a parameter left free."""
    cpds, found = slots_of(data.template), dict[Slot, CPDUpdate]()
    held = _by_slot(by_name(frozen, aliases, "the name of a CPD"), aliases)
    if keyed := isinstance(pseudo_counts := as_dict(pseudo_counts, aliases), Mapping):
        check_keys("pseudo_counts", pseudo_counts, aliases, "the name of a CPD")
        pseudo_counts = _by_slot(pseudo_counts, aliases)
    rows = data.rows() if any(has_measured_inputs(cpd, data.states) for cpd in cpds.values()) else None
    for slot, cpd in cpds.items():
        child, own = slot[0], held.get(slot, False)
        extra = pseudo_counts.get(slot, 0.0) if keyed else pseudo_counts if child in data.states else 0.0
        with naming(slot, aliases):
            update = updates_for({child: cpd}, data.states, {child: own}, {child: extra}, settings, rows)
        if update:
            found[slot] = update[child]
    return found


def _by_slot(given: Mapping[Name, Any], aliases: Aliases) -> dict[Slot, Any]:
    return {slot: given[name] for name, slots in aliases.items() if name in given for slot in slots}
