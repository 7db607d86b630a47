"""A row is impossible if its total is not above -inf. One such case raises, many warn, and a trace only marks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pgmjax.core.arrays import (
    Array,
    namespace,
    nan_where,
)
from pgmjax.core.boundary import warn
from pgmjax.core.errors import ImpossibleEvidence, ImpossibleRowsWarning, listing
from pgmjax.core.labels import Domain
from pgmjax.inference.evidence import NO_STATES, AnyEvidence


def unanswered(log_total: Array) -> Array | None:
    """The rows that have no answer, or None if it is known that there are none."""
    possible = log_total > -np.inf
    # Counting takes a fraction of the time of `all`, which one small question notices.
    return None if namespace(possible) is np and np.count_nonzero(possible) == possible.size else ~possible


def impossible_rows(
    log_total: Array, evidence: AnyEvidence, domain: Domain = NO_STATES, raises: bool = True
) -> Array | None:
    """The same, once they have been reported."""
    impossible = unanswered(log_total)
    if impossible is not None and namespace(impossible) is np:
        report_impossible(~impossible, evidence, domain, raises)
    return impossible


def report_impossible(possible: Array, evidence: AnyEvidence, domain: Domain, raises: bool) -> None:
    """Warn once of all the rows that are not `possible`, or raise for a single case."""
    if shape := evidence.shape:
        which, labels = np.flatnonzero(~possible.reshape(shape[0], -1).all(1)), evidence.row_labels
        names = listing(which if labels is None else labels[which])
        message = (
            f"the evidence has probability zero in {len(which):,} of {shape[0]:,} {evidence.noun}: {names}"
        )
        warn(message, ImpossibleRowsWarning)
    elif raises:
        raise ImpossibleEvidence(evidence.complaint(domain))


@contextmanager
def without_row_warnings() -> Iterator[None]:
    """For a step whose impossible rows have been reported already, or are not the caller's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ImpossibleRowsWarning)
        yield


def blanked(array: Array, impossible: Array | None, gap: Any = np.nan) -> Array:
    """An array whose last axis is the rows, with gaps in those that are impossible."""
    if impossible is None:
        return array
    rows = impossible[(None,) * (array.ndim - 1)]
    return nan_where(rows, array) if gap is np.nan else namespace(array, rows).where(rows, gap, array)


def per_row(numbers: Array, evidence: AnyEvidence) -> Array:
    """A number for each row, in the shape of the evidence: a float for one concrete case."""
    if evidence.shape or namespace(numbers) is not np:
        return numbers.reshape(evidence.shape)
    return float(numbers[0])
