"""A batch of very unequal sequences, as groups of like length.

Each group is padded only to its own longest, so that time and memory follow the number of steps. Answers
are put back in the caller's order, and are padded to the longest of all only if they have an axis of steps.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, is_pandas, is_traced, namespace, nan_where
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError
from pgmjax.core.labels import Domain
from pgmjax.core.matrices import with_rank
from pgmjax.core.names import Names
from pgmjax.models.temporal.sequences import Inferred, Sequences, Shaper
from pgmjax.models.temporal.timelines import Panel

# A group may take this many times its own steps, and so many more: each further group is a further scan.
_WASTE, _SLACK = 3, 2**16


class RaggedBatch(NamedTuple):
    """Sequences in `groups`, whose places in the batch are `numbers`.

    outline: the lengths and labels of them all. If there are several groups, it has no columns.
    whole: reads them all as one group.
    offsets: once it is `levelled`, what that took from each group's totals, if anything.
    """

    outline: Sequences
    groups: list[Sequences]
    numbers: list[Array]
    whole: Callable[[], Sequences]
    offsets: list[Array] | None = None

    @classmethod
    def of(cls, sequences: Sequences) -> "RaggedBatch":
        """One group."""
        return cls(sequences, [sequences], [np.arange(sequences.count)], lambda: sequences)

    # What the shared verbs need to know of any evidence.

    @property
    def noun(self) -> str:
        return "sequences"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.outline.count,) * self.outline.batched

    @property
    def row_labels(self) -> Any:
        return self.outline.units

    def complaint(self, domain: Domain) -> str:
        return "the observations have probability zero"

    def levelled(self) -> "RaggedBatch":
        if self.offsets or not any(self.groups[0].in_logs):
            return self
        groups, offsets = map(list, zip(*[group._levelled() for group in self.groups]))
        return self._replace(groups=groups, whole=lambda: self.whole()._levelled()[0], offsets=offsets)

    def with_offsets(self, log_prob: Array) -> Array:
        """Each sequence's log-probability, from what was found of this `levelled` batch."""
        return log_prob + self.per_sequence(self.offsets).astype(log_prob.dtype) if self.offsets else log_prob

    def extended(self, steps: int) -> "RaggedBatch":
        """Each sequence followed by some steps at which nothing is observed."""
        groups = [group.extended(steps) for group in self.groups]
        outline = groups[0] if len(groups) == 1 else Sequences.outline(self.outline.ends + steps)
        return RaggedBatch(outline, groups, self.numbers, lambda: self.whole().extended(steps))

    def per_sequence(self, numbers: list[Array]) -> Array:
        """Each group's numbers, with its sequences on their last axis, in the order of the batch."""
        if len(numbers) > 1:
            return namespace(*numbers).concatenate(numbers, -1)[..., np.argsort(np.concatenate(self.numbers))]
        (found,), lengths = numbers, self.outline.lengths
        if not is_traced(lengths):
            return found
        # Lengths that a concrete call would have refused make the answer NaN, and its derivative too.
        marks = nan_where((self.outline.ends < 0) | (self.outline.ends > self.outline.steps), 1)
        return found * with_rank(marks.astype(found.dtype), found.ndim)

    def per_step(self, arrays: list[Array], axis: int = 1) -> Array:
        """Each group's array, with sequences first and steps on `axis`, as one. The padding is left to mark."""
        xp, steps = namespace(*arrays), max(array.shape[axis] for array in arrays)
        shape = (self.outline.count, *arrays[0].shape[1:axis], steps, *arrays[0].shape[axis + 1 :])
        check_result_fits(
            2 * prod(shape),
            f"the answer, with {shape[0]:,} sequences each padded to {steps:,} steps,",
            "Ask about the longest sequences apart from the rest.",
        )
        joined = xp.zeros(shape, arrays[0].dtype)
        for numbers, array in zip(self.numbers, arrays):
            at = (numbers, *[slice(None)] * (axis - 1), slice(array.shape[axis]))
            if xp is np:
                joined[at] = array
            else:
                joined = joined.at[at].set(array)
        return joined

    def inferred(self, find: Callable[[Sequences], Inferred]) -> Inferred:
        """What is found of each group, as if it had been found of the batch."""
        found = list(map(find, self.groups))
        log_prob = self.per_sequence([each.log_prob for each in found])
        if len(found) == 1:
            return found[0]._replace(log_prob=log_prob)
        together = cache(lambda: find(self.whole()))

        def posterior(maker: str, names: Names, shaped: Shaper) -> Any:
            arrays = [_arrays_of(getattr(each, maker), names) for each in found]
            if len({tuple([array.shape[2:] for array in own]) for own in arrays}) > 1:
                # The components of a mixture over paths of modes depend on the number of steps.
                return getattr(together(), maker)(names, shaped)
            # Any group can label the joined arrays, which take the places of its own.
            joined = (self.per_step([*each]) for each in zip(*arrays))
            return getattr(found[-1], maker)(names, lambda _: shaped(next(joined)))

        in_logs = partial(posterior, "in_logs") if all(each.in_logs for each in found) else None
        return Inferred(log_prob, partial(posterior, "posterior"), None, found[0].approximate, in_logs)


def _arrays_of(make: Callable[[Names, Shaper], Any], names: Names) -> list[Array]:
    """Those that make up a posterior, and have axes of sequences and steps."""
    arrays: list[Array] = []

    def kept(array: Array) -> Array:
        arrays.append(array)
        return array

    make(names, kept)
    return arrays


def read_batch(read: Callable[..., Sequences], observations: Any, extras: Mapping[str, Any]) -> RaggedBatch:
    """What `read(observations, **extras)` gives, read a group at a time if the lengths call for that."""

    def whole() -> Sequences:
        return read(observations, **extras)

    stepwise = {key: given for key, given in extras.items() if key != "gaps" and given is not None}
    lengths = _lengths(observations)
    if lengths is None or len(numbers := _like_lengths(lengths)) == 1 or not _go_with(stepwise, lengths):
        return RaggedBatch.of(whole())
    # Reading them all says which sequence is at fault.
    with suppress(EvidenceError):
        groups = [read(_some(observations, own), **{**extras, **_some(stepwise, own)}) for own in numbers]
        first = groups[0]
        if all(
            group.batched
            and (group.states, group.continuous) == (first.states, first.continuous)
            and np.array_equal(group.ends, lengths[own])
            for group, own in zip(groups, numbers)
        ):
            return RaggedBatch(Sequences.outline(lengths), _with_same_gaps(groups), numbers, whole)
    return RaggedBatch.of(whole())


def _with_same_gaps(groups: list[Sequences]) -> list[Sequences]:
    """Which columns have gaps may decide the kind of answer, which must be one for all groups."""
    if any(group.gaps is None for group in groups):
        return [group.replace(gaps=None) for group in groups]
    gaps = Names(dict.fromkeys(name for group in groups for name in group.gaps or ()))
    return [group.replace(gaps=gaps) for group in groups]


def _like_lengths(lengths: Array) -> list[Array]:
    """The numbers of the sequences in each group, from the longest down."""
    order, groups = np.argsort(-lengths, kind="stable"), []
    while len(order):
        padded = lengths[order[0]] * np.arange(1, len(order) + 1)
        count = np.flatnonzero(padded <= _WASTE * lengths[order].cumsum() + _SLACK)[-1] + 1
        groups.append(np.sort(order[:count]))
        order = order[count:]
    return groups


def _lengths(given: Any) -> Array | None:
    """Each sequence's number of steps, if what is given keeps them apart."""
    if isinstance(given, Panel):
        return None if isinstance(given.steps, Cases) else np.asarray(given.lengths, np.int64)
    if isinstance(given, Mapping):
        each = list(map(_lengths, given.values()))
        return each[0] if each and all(np.array_equal(each[0], own) for own in each) else None  # type: ignore[arg-type]
    if not isinstance(given, list | tuple) or not given:
        return None
    lengths = []
    for item in given:
        steps = next(iter(item.values()), None) if isinstance(item, Mapping) else item
        if not (isinstance(steps, list | range | Cases) or getattr(steps, "shape", ()) != ()):
            return None
        lengths.append(len(steps))  # type: ignore[arg-type]
    return np.array(lengths)


def _go_with(stepwise: Mapping[str, Any], lengths: Array) -> bool:
    """Whether each sequence has its own of whatever comes with each step. That may go on, for a forecast."""
    others = map(_lengths, stepwise.values())
    return all(own is not None and len(own) == len(lengths) and not np.ptp(own - lengths) for own in others)


def _some(given: Any, numbers: Array) -> Any:
    """Some of the sequences, in the form in which they were given."""
    if isinstance(given, Mapping):
        return {name: _some(column, numbers) for name, column in given.items()}
    if not isinstance(given, Panel):
        return [given[at] for at in numbers]
    chosen = np.zeros(len(given.lengths), bool)
    chosen[numbers] = True
    rows, steps = np.flatnonzero(chosen.repeat(given.lengths)), given.steps
    if isinstance(steps, list | tuple):
        return Panel([steps[at] for at in rows], given.lengths[numbers])
    return Panel(
        (steps.iloc if is_pandas(steps, "Series", "DataFrame") else steps)[rows], given.lengths[numbers]
    )
