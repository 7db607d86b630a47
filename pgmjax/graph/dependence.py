"""Which parents a CPD still depends on in a context, read from plain tables or rules."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from math import isclose
from typing import Any, TypeAlias

from pgmjax.core.errors import EvidenceError, ModelError, listing, suggestion
from pgmjax.core.names import Name

Context: TypeAlias = Mapping[Name, Any]
# From the labels of some of a node's parents, to the other parents that its CPD still varies with.
Dependence: TypeAlias = Callable[[Context], Collection[Name]]


def table_dependence(
    states: Mapping[Name, Sequence[Any]], table: Any, *, tolerance: float = 1e-12
) -> Dependence:
    """The numeric test: a parent matters if changing it alone changes a row.

    `states` maps each parent to its labels, in the order of the axes of `table`, which is nested
    lists or an array with the child last. `tolerance` is relative.

    >>> table = [[[0.6, 0.4], [0.6, 0.4]], [[0.2, 0.8], [0.35, 0.65]]]
    >>> matters = table_dependence({"A": [0, 1], "B": [0, 1]}, table)
    >>> matters({"A": 0}), matters({"A": 1})
    ([], ['B'])
    """
    labels = {parent: list(own) for parent, own in states.items()}
    rows = _rows(labels, table.tolist() if hasattr(table, "tolist") else table)

    def matters(context: Context) -> list[Name]:
        _check_labels(context, labels)
        kept = [
            [own.index(context[parent])] if parent in context else range(len(own))
            for parent, own in labels.items()
        ]
        return [
            parent
            for axis, parent in enumerate(labels)
            if parent not in context
            and not all(
                isclose(a, b, rel_tol=tolerance)
                for index in product(*kept)
                for a, b in zip(rows[index], rows[(*index[:axis], 0, *index[axis + 1 :])])
            )
        ]

    return matters


def rule_dependence(rules: Iterable[Context]) -> Dependence:
    """The structural test: a parent matters if a rule that agrees with the context mentions it.

    `rules` holds the assignment of each rule, or the tests on the way to each leaf of a tree. No
    table is built, and so equal numbers in different rules go unnoticed.

    >>> matters = rule_dependence([{"A": 0}, {"A": 1, "B": 0}, {"A": 1, "B": 1}])
    >>> matters({"A": 0}), matters({"A": 1})
    ([], ['B'])
    """
    assignments = list(rules)
    # Rules cover every case exactly once, so they mention all of a variable's states or none.
    labels: dict[Name, dict[Any, None]] = {}
    for number, rule in enumerate(assignments):
        if not isinstance(rule, Mapping):
            raise ModelError(f"rule {number}: expected a mapping of variables to labels, not {rule!r}.")
        for variable, label in rule.items():
            labels.setdefault(variable, {})[label] = None

    def matters(context: Context) -> list[Name]:
        _check_labels(context, labels)
        mentioned = {
            variable
            for rule in assignments
            if all(context.get(variable, label) == label for variable, label in rule.items())
            for variable in rule
        }
        return [variable for variable in labels if variable in mentioned and variable not in context]

    return matters


def _rows(labels: Mapping[Name, Sequence[Any]], table: Any) -> dict[tuple[int, ...], Sequence[float]]:
    """The row for each tuple of parent positions."""
    rows: dict[tuple[int, ...], Any] = {(): table}
    for parent, own in labels.items():
        if not all(isinstance(part, Sequence) and len(part) == len(own) for part in rows.values()):
            raise ModelError(f"The table's axis for {parent!r} must have its {len(own)} states.")
        rows = {(*index, i): row for index, part in rows.items() for i, row in enumerate(part)}
    flat = all(
        isinstance(row, Sequence) and not any(isinstance(entry, Sequence) for entry in row)
        for row in rows.values()
    )
    if not flat or len({len(row) for row in rows.values()}) != 1:
        raise ModelError(
            f"The table needs an axis for each parent ({listing(labels)}) and one for the child."
        )
    return rows


def _check_labels(context: Context, labels: Mapping[Name, Collection[Any]]) -> None:
    for variable, label in context.items():
        if variable in labels and label not in list(own := labels[variable]):
            raise EvidenceError(
                f"context, {variable!r}: {label!r} is not a state ({listing(own)}).{suggestion(label, own)}"
            )
