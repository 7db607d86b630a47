"""Conditional distributions as tables, and their update from counts."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, final

import numpy as np

from pgmjax.core.aliases import NameOrNames, StateLabels, TableLike
from pgmjax.core.arrays import Array, as_floats, is_traced, log, log_softmax, log_sum_exp
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import Domain, States
from pgmjax.core.names import Name, Names, as_names, as_scope
from pgmjax.core.parameters import Axis, rank_of, real_array, relabelled
from pgmjax.factors.cpd import Conditional, Kind, LabelledRows
from pgmjax.factors.tables.checks import (
    EXACT,
    bad_row,
    check_range,
    checked_entries,
    fits_float32,
    unnormalised,
)
from pgmjax.factors.tables.factor import Factor, Table, axes_of


@final
@documented
class TableCPD(Conditional, Table):
    """P(child | parents) as a table, with an axis for each parent, in order, and the child last.

    Give exactly one of `values`, `log_values` and `logits`. A dict, Series or DataFrame is read by its labels, which
    leaves no order to get wrong.

    Args:
        values: The probabilities. Rows that were rounded, such as 0.333 three times, are normalised.
        log_values: Their natural logarithms.
        logits: Any real scores, of which each row is a softmax. `-inf` rules a state out.

    Raises:
        ModelError: A row does not sum to 1, or the table's shape does not fit the variables.

    Example:
        >>> pj.TableCPD("wet", ["rain"], {"no": [0.9, 0.1], "yes": [0.2, 0.8]})["yes", 1]
        0.8
        >>> pj.TableCPD("z", [], logits=[5.0, 5.0, -np.inf]).values
        array([0.5, 0.5, 0. ])
    """

    def __init__(
        self,
        child: Name,
        parents: NameOrNames,
        values: TableLike | None = None,
        *,
        log_values: TableLike | None = None,
        logits: TableLike | None = None,
        states: StateLabels | None = None,
    ) -> None:
        if isinstance(child, list | set):
            raise ModelError(f"a CPD has one child, not {child!r}")
        if (values is None) + (log_values is None) + (logits is None) != 2:
            raise ModelError(f"the CPD of {child} needs exactly one of values, log_values= and logits=")
        entries = checked_entries(
            values,
            log_values if logits is None else logits,
            lambda: f"the CPD of {child}",
            lambda given: axes_of([*as_names(parents, (rank_of(given) or 1) - 1), child], states),
            "log_values" if logits is None else "logits",
        )
        self._build(Names((*as_scope(parents, entries.table.ndim - 1), child)), entries, states)
        if is_traced(self.parameters):
            return
        if logits is not None:
            for at in np.argwhere((self.parameters == -np.inf).all(-1))[:1]:
                raise ModelError(f"{self.title()}: {self._row(at)} has no logit above -inf")
            table = as_floats(log_softmax(self.parameters))
            self.__dict__.update(parameters=table, fits_float32=fits_float32(table, True))
            return
        with np.errstate(over="ignore"):
            table = np.exp(self.parameters) if self.is_log else self.parameters
        if np.abs(table.sum(-1) - 1).max() > EXACT:
            if (at := bad_row(table)) is not None:
                raise ModelError(f"{self.title()}: {unnormalised(table, self._row(at), at)}")
            self.__dict__["parameters"] = as_floats(self._entries())

    def _row(self, at: Sequence[int]) -> str:
        row = [f"{name}={labels[i]}" for name, labels, i in zip(self.scope, self.states.labels, at)]
        return f"the row for {listing(row)}" if row else "its row"

    @property
    def parameter_count(self) -> int:
        """How many of the entries are free."""
        return prod(self.sizes[:-1]) * (self.sizes[-1] - 1)

    def with_names(self, names: Mapping[Name, Name]) -> "TableCPD":
        scope = Names([names.get(name, name) for name in self.scope])
        return self.of(
            scope, self.parameters, self.declared, self.is_log, self.fits_float32, None, self.checked
        )

    def renamed(self, domain: Domain) -> "TableCPD":
        """The same numbers for other variables, state for state. Empty labels are left to the model."""
        declared = tuple([labels or None for labels in domain.labels])
        return self.of(
            domain.names, self.parameters, declared, self.is_log, self.fits_float32, None, self.checked
        )

    def bound(self, labels: Sequence[States]) -> "TableCPD":
        """The CPD with its axes in the order of a model's labels."""
        if not any(self.declared):
            return self
        table = relabelled(self.parameters, self.declared, labels)
        return self.of(self.scope, table, tuple(labels), self.is_log, self.fits_float32, None, self.checked)

    def settled(self) -> "TableCPD":
        if self.checked or is_traced(self.parameters):
            return self
        # It came back from JAX, and may be anything.
        check_range(as_floats(self.parameters), self.is_log, self.title)
        table = as_floats(self._entries())
        check_range(table, self.is_log, self.title)
        cpd = self.of(self.scope, table, self.declared, self.is_log, self.fits_float32)
        # Rows that were normalised in float32 are normalised again.
        return self.of(self.scope, cpd._entries(), self.declared, self.is_log, self.fits_float32, None, True)

    def lower(self, lowering: Any, indices: Sequence[int]) -> None:
        """Add the table, on some indices, to the tensors of a compact CPD that holds it."""
        lowering.add(indices, self._entries(), self.is_log)

    @property
    def decoupling(self) -> list[int]:
        """The states of the child at which the parents are known not to be coupled."""
        return []

    def distributions(self) -> list[Array]:
        """The probabilities among the parameters."""
        return [self.values]

    def is_valid(self) -> Array:
        """Whether traced rows can be normalised."""
        return (self.parameters >= (-np.inf if self.is_log else 0)).all()

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [("values", "real" if self.is_log else "rows")]

    def is_deterministic(self) -> bool:
        """Whether every row rules out all states but one."""
        return bool(((self._concrete_logs(self) > -np.inf).sum(-1) == 1).all())

    def relevant_parents(self, context: Mapping[Any, Any]) -> Names:
        """The parents that still matter once some of them are fixed.

        Args:
            context: A dict from some parents to their labels.

        Returns:
            The names of the other parents that the rows still vary with.
        """
        rest = self.reduce(context)
        logs = self._concrete_logs(rest)
        return Names(
            name
            for axis, name in enumerate(rest.scope)
            if name != self.child and not np.allclose(logs, logs.take([0], axis), rtol=0, atol=1e-12)
        )

    def _concrete_logs(self, table: Table) -> Array:
        # Logarithms, so that no entry is too small to count.
        self._check_concrete()
        return table.log_values

    def to_table(self) -> "TableCPD":
        """This CPD, which already is a table."""
        return self

    def to_factor(self) -> Factor:
        """The same numbers as a `Factor`, no longer bound to sum to 1."""
        return Factor.of(self.scope, self._entries(), self.declared, self.is_log, self.fits_float32)

    def as_table(self) -> "TableCPD":
        return self

    def fit_arrays(self) -> tuple[list[Array], list[Kind]]:
        return [table_entries(self)], ["rows"]

    def with_fit_arrays(self, arrays: list[Array]) -> "TableCPD":
        return super().with_fit_arrays([log(arrays[0])] if self.is_log else arrays)

    def as_labelled_rows(self) -> LabelledRows:
        *labels, states = self.states.labels
        values = self.values.reshape(-1, len(states))
        contexts = [dict(zip(self.scope, each)) for each in product(*labels)]
        return LabelledRows(None, np.arange(values.size).reshape(values.shape), values, states, contexts)

    def _entries(self) -> Array:
        # Parameters that were traced, or moved by an optimiser, stand for their normalised rows.
        table = super()._entries()
        totals = log_sum_exp(table, -1)[..., None] if self.is_log else table.sum(-1, keepdims=True)
        if not is_traced(totals) and np.abs(totals - (not self.is_log)).max() <= EXACT:
            return table
        return log_softmax(table) if self.is_log else table / totals


def table_entries(cpd: TableCPD) -> Array:
    """The values, with the least positive float where a finite logarithm underflows, so that no zero is made."""
    if not cpd.is_log:
        return cpd.values
    return cpd.values + np.finfo(float).smallest_subnormal * ((cpd.values == 0) & (cpd.log_values > -np.inf))


# --- The update from counts. A table's zeros are structural, and stay.


def from_counts(
    table: Array, counts: Array, pseudo_counts: Array = 0.0, frozen: Array = False
) -> tuple[Array, Array]:
    """The most probable rows along the last axis, and which of them had no counts and stay as they were.

    The entries of a row that are not `frozen` share what the others leave.
    """
    free = (table > 0) & ~np.asarray(frozen)
    counts = np.where(free, counts + pseudo_counts, 0)
    totals = counts.sum(-1, keepdims=True)
    rows = counts / np.where(totals > 0, totals, 1)
    if np.any(frozen):
        rows *= np.where(free, table, 0).sum(-1, keepdims=True)
    return np.where(free & (totals > 0), rows, table), (totals[..., 0] == 0) & free.any(-1)


def log_prior(table: Array, pseudo_counts: Array) -> float:
    """What pseudo-counts add to the objective: the log-likelihood that as many real ones would have."""
    return (
        float((pseudo_counts * np.log(np.where(table > 0, table, 1))).sum()) if np.any(pseudo_counts) else 0.0
    )


def scattered_rows(table: Array, generator: np.random.Generator, frozen: Array = False) -> Array:
    """Random rows with the same zeros, for a restart."""
    return from_counts(table, generator.gamma(2.0, size=np.shape(table)), 0.0, frozen)[0]


def checked_pseudo_counts(given: Any, shape: tuple[int, ...], owner: str, axes: Sequence[Axis] = ()) -> Array:
    """One number, one for each state of the child, or one for each entry of a table of this shape."""
    counts = real_array(given, f"the table of pseudo-counts of {owner}", *axes)
    if counts.shape not in ((), shape[-1:], shape):
        raise ModelError(
            f"the pseudo-counts of {owner} have shape {counts.shape}, but must be one number, "
            f"one for each of its {shape[-1]} states, or a table of shape {shape}"
        )
    if not ((counts >= 0) & (counts < np.inf)).all():
        raise ModelError(f"the pseudo-counts of {owner} must be finite and not negative, not {given!r}")
    return counts
