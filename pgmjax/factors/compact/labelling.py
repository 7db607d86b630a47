"""The states that a model does not declare, from the labels that its compact CPDs mention or produce."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import States, default_states
from pgmjax.core.names import Name

if TYPE_CHECKING:
    from pgmjax.factors.compact.base import CompactCPD


def fill_in_states(known: dict[Name, tuple[States | None, int]], cpds: Sequence["CompactCPD"]) -> None:
    """Add to each variable's labels and size, of which a size of 0 is unknown, or refuse if one stays so."""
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
