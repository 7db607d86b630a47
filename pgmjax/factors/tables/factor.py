"""Tables over named variables, and their algebra."""

from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from math import prod
from typing import TYPE_CHECKING, Any, Self, final

import numpy as np
from jax.extend.core import get_opaque_trace_state

from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.semiring import marked_log
from pgmjax.core.aliases import NameOrNames, StateLabels, TableLike
from pgmjax.core.arrays import Array, is_traced, log, log_sum_exp, namespace, nan_where, unshared
from pgmjax.core.caching import lazy
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import GAP, Domain, Label, States, checked_states, default_states, same_labels
from pgmjax.core.module import Module
from pgmjax.core.names import Name, Names, as_names, as_scope
from pgmjax.core.parameters import Axis, labelled_rows, rank_of
from pgmjax.factors.tables.checks import (
    CheckedEntries,
    aligned,
    check_precision,
    checked_entries,
    fits_float32,
    merged_states,
)

if TYPE_CHECKING:
    import pandas as pd


@final
class LazyLogs:
    """The logarithms of some posteriors. If any may have underflowed, `in_logs` finds them again."""

    def __init__(self, values: Array, in_logs: Callable[[], Array]) -> None:
        self._values, self._in_logs = values, in_logs
        self._trace: Any = None
        self._found: Array = None

    def __call__(self) -> Array:
        # What one trace found is of no use in another.
        if self._trace is None or self._trace != get_opaque_trace_state():
            values, xp = self._values, namespace(self._values)
            small = values < np.finfo(values.dtype).tiny ** (1 / 3)
            logs = unless_any(small, xp.zeros_like(values), lambda: self._in_logs().astype(values.dtype))
            logs = xp.where(logs == -np.inf, -np.inf, logs)
            self._found = xp.where(small, logs, xp.log(xp.where(small, 1, values)))
            self._trace = get_opaque_trace_state()
        return self._found

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has only the values, as a posterior has once it leaves a `jit`.
        return type(None), ()


class Table(Module):
    """What `Factor` and `TableCPD` share: one array whose last axes follow the scope.

    `f * g` and `f / g` align two tables by variable and by label, and `f[labels]` is one entry. The answer to many
    cases has further axes of rows in front, which these operations carry along.

    Attributes:
        scope: The names of the variables, in the order of the axes.
        parameters: The array as it was given, values or logarithms. It is the leaf of this pytree.
    """

    _leaves, _static = ("parameters",), ("_labels", "is_log", "fits_float32")
    scope: Names
    parameters: Array
    is_log: bool
    fits_float32: bool
    # Each variable's labels, or None where they are left to the model.
    declared: tuple[States | None, ...]
    index: "pd.Index | None" = None
    # Whether a constructor has seen these very numbers.
    checked = False
    # For a posterior as it was found: logarithms that hold even where its values underflow.
    _logs: Callable[[], Array] | None = None

    # Makes `numpy_scalar * factor` come to `__rmul__`.
    __array_ufunc__ = None

    @classmethod
    def of(
        cls,
        scope: Names,
        parameters: Array,
        declared: tuple[States | None, ...],
        is_log: bool = False,
        fits_float32: bool = True,
        index: "pd.Index | None" = None,
        checked: bool = False,
    ) -> Self:
        """A table from parts that are known to be valid."""
        table = object.__new__(cls)
        fields = table.__dict__
        fields["scope"], fields["parameters"], fields["declared"] = scope, parameters, declared
        fields["is_log"], fields["fits_float32"], fields["index"] = is_log, fits_float32, index
        fields["checked"] = checked
        return table

    def with_logs(self, logs: Callable[[], Array]) -> Self:
        """This new posterior, given a way to its true logarithms. A concrete one holds them if it must."""
        if is_traced(self.parameters):
            self.__dict__["_logs"] = logs
        elif ((self.parameters < np.finfo(self.parameters.dtype).tiny) & (logs() > -np.inf)).any():
            self.__dict__.update(parameters=logs(), is_log=True)
        return self

    def with_lazy_logs(self, in_logs: Callable[[], Array]) -> Self:
        """The same where the logarithms cost another pass, which is made only if they are read."""
        self.__dict__["_logs"] = LazyLogs(self.parameters, in_logs)
        return self

    def _build(self, scope: Names, entries: CheckedEntries, states: Mapping[Any, Any] | None) -> None:
        table, is_log, fits, found = entries
        declared = tuple([checked_states(n, states[n]) if states and n in states else None for n in scope])
        if found:
            declared = tuple([own or labels for own, labels in zip(declared, found)])
        self.__dict__.update(
            scope=scope, parameters=table, declared=declared, is_log=is_log, fits_float32=fits, checked=True
        )
        if len(set(scope)) < len(scope):
            raise ModelError(f"{self.title()} names a variable twice")
        if table.ndim != len(scope) or 0 in table.shape:
            raise ModelError(
                f"{self.title()} needs a table with one axis for each of its {len(scope)} variables, "
                f"in that order, but has shape {table.shape}"
            )
        for name, labels, size in zip(scope, declared, table.shape):
            if labels is not None and len(labels) != size:
                raise ModelError(
                    f"{name} has {len(labels)} states, but its axis in {self.title()} has {size}"
                )

    def title(self) -> str:
        """How messages refer to this table."""
        return f"the factor on ({listing(self.scope)})"

    def _entries(self) -> Array:
        """The numbers that the parameters stand for, as logarithms if they were given so."""
        if not self.fits_float32:
            check_precision(self.parameters, self.fits_float32, self.title)
        return self.parameters

    @property
    def values(self) -> Array:
        """The entries, as an array with an axis for each variable, after any axes of rows."""
        entries = self._entries()
        return namespace(entries).exp(entries) if self.is_log else entries

    @property
    def log_values(self) -> Array:
        """The natural logarithms of the entries. A posterior's are right even where its `values` underflow."""
        entries = self._entries()
        if self.is_log:
            return entries
        if self._logs is not None:
            return self._logs()
        return marked_log(entries) if is_traced(entries) else log(entries)

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many states each variable has."""
        shape: tuple[int, ...] = self.parameters.shape
        return shape[len(shape) - len(self.scope) :]

    @property
    def states(self) -> Domain:
        """A mapping from each variable to its labels, in table order."""
        return Domain(
            self.scope, [tuple(labels or default_states(n)) for labels, n in zip(self.declared, self.sizes)]
        )

    def __getitem__(self, labels: Label | Mapping[Any, Any]) -> Array:
        """One entry: `f["yes"]`, `f["no", "yes"]` or `f[{"A": "no", "B": "yes"}]`.

        Args:
            labels: A label for each variable, in the order of the scope or as a dict.

        Returns:
            A float, or an array with one for each of many cases.
        """
        if not isinstance(labels, Mapping):
            if not isinstance(labels, tuple) or (len(self.scope) == 1 and labels in self.states.labels[0]):
                labels = (labels,)
            labels = dict(zip(self.scope, labels)) if len(labels) == len(self.scope) else None
        if labels is None or (entry := self.reduce(labels)).scope:
            raise EvidenceError(f"{self.title()} is indexed by one label for each of its variables")
        values = entry.values
        return values if values.ndim or is_traced(values) else float(values)

    # Without this, Python would iterate by trying the labels 0, 1, 2...
    __iter__ = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        entries = self.parameters
        # NumPy shortens only long axes, and would print the whole of a table with many short ones.
        if prod([min(size, 6) for size in getattr(entries, "shape", ())]) > 256:
            entries = f"<{' x '.join([f'{size:,}' for size in entries.shape])} entries>"
        elif isinstance(entries, np.ndarray):
            entries = np.array2string(entries, precision=6, threshold=64, separator=", ")
        labelled = [
            f"{name!r}: [{listing(list(map(repr, own[:8])))}{', ...' * (len(own) > 8)}]"
            for name, own in zip(self.scope, self.declared)
            if own and not same_labels(tuple(own[:8]), default_states(min(len(own), 8)))
        ]
        states = f", states={{{listing(labelled, 8)}}}" if labelled else ""
        return f"{type(self).__name__}({self.scope}, {'log_values=' * self.is_log}{entries}{states})"

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The entries with their labels.

        Returns:
            A Series indexed by labels; or for many cases, a DataFrame with those as columns and a row for each.
        """
        import pandas as pd

        levels = [pd.Index(labels, name=name, tupleize_cols=False) for name, labels in self.states.items()]
        labels = (
            pd.MultiIndex.from_product(levels)
            if len(levels) > 1
            else levels[0]
            if levels
            else pd.RangeIndex(1)
        )
        values = np.asarray(self.values)
        if rows := values.shape[: values.ndim - len(self.scope)]:
            index, table = labelled_rows(values.reshape(*rows, len(labels)), self.index)
            return pd.DataFrame(table, index=index, columns=labels)
        return pd.Series(values.ravel(), index=labels)

    def __mul__(self, other: "Table | float") -> "Factor":
        """The product, aligned by variable and by label."""
        scope, declared, a, b, is_log = self._paired(other)
        with np.errstate(over="raise", under="raise"):
            try:
                return self._result(scope, a + b if is_log else a * b, declared, is_log)
            except FloatingPointError:
                return self._result(scope, log(a) + log(b), declared, True)

    __rmul__ = __mul__

    def __truediv__(self, other: "Table | float") -> "Factor":
        """The quotient, in which 0/0 is 0. Any other division by zero is an error."""
        scope, declared, a, b, is_log = self._paired(other)
        xp, zero = namespace(a, b), -np.inf if is_log else 0.0
        undefined = (b == zero) & (a != zero)
        if xp is np and undefined.any():
            at = np.argwhere(undefined)[0][undefined.ndim - len(scope) :]
            where = [f"{name}={labels[i] if labels else i}" for name, labels, i in zip(scope, declared, at)]
            raise ModelError(
                f"cannot divide {self.title()} by zero at ({listing(where)}): only 0/0 is defined"
            )
        a, b = nan_where(undefined, a), xp.where(b == zero, 1, b)
        with np.errstate(over="raise", under="raise"):
            try:
                return self._result(scope, a - b if is_log else a / b, declared, is_log)
            except FloatingPointError:
                return self._result(scope, log(a) - log(b), declared, True)

    def sum_out(self, variables: NameOrNames) -> "Factor":
        """Sum over some variables, which marginalises them out.

        Args:
            variables: One name or a list of them.

        Returns:
            A `Factor` on the other variables.
        """
        axes, scope, declared = self._without(self.states.numbered(variables))
        entries = self._entries()
        if self.is_log or (not is_traced(entries) and entries.max(initial=0) > 1e300 / max(entries.size, 1)):
            return self._result(scope, log_sum_exp(self.log_values, axes), declared, True)
        return self._result(scope, entries.sum(axes), declared, False)

    def max_out(self, variables: NameOrNames) -> "Factor":
        """Take the maximum over some variables.

        Args:
            variables: One name or a list of them.

        Returns:
            A `Factor` on the other variables.
        """
        axes, scope, declared = self._without(self.states.numbered(variables))
        return self._result(scope, self._entries().max(axes), declared, self.is_log)

    def reduce(self, given: Mapping[Any, Any]) -> "Factor":
        """The part of the table that agrees with some labels. It is not normalised again.

        Args:
            given: A dict from variables of the scope to their labels. A gap leaves its variable in place.

        Returns:
            A `Factor` on the other variables.
        """
        states = self.states
        fixed = {
            states.number(name): states.position(states.number(name), label) for name, label in given.items()
        }
        fixed = {axis: at for axis, at in fixed.items() if at != GAP}
        _, scope, declared = self._without(tuple(fixed))
        key = (..., *[fixed.get(axis, slice(None)) for axis in range(len(self.scope))])
        return self._result(scope, self._entries()[key], declared, self.is_log)

    def normalize(self) -> "Factor":
        """Divide the table by its total.

        Returns:
            A `Factor` whose entries sum to 1.

        Raises:
            ModelError: Every entry is zero.
        """
        total = self.sum_out(self.scope)
        empty = total.log_values == -np.inf
        if is_traced(empty):
            return self * self._result(Names(), nan_where(empty, 1), (), False) / total
        if empty.any():
            raise ModelError(f"{self.title()} is zero everywhere, so it cannot be normalised")
        return self / total

    def transpose(self, scope: NameOrNames) -> "Factor":
        """Put the axes in another order.

        Args:
            scope: All the variables, in the new order.

        Returns:
            The same function, as a `Factor`.
        """
        numbers = self.states.numbered(scope)
        if len(numbers) != len(self.scope):
            raise EvidenceError(f"transpose needs every variable of {self.title()}")
        scope, declared = Names(self.scope[i] for i in numbers), tuple(self.declared[i] for i in numbers)
        return self._result(
            scope, aligned(self._entries(), self.scope, self.declared, scope, declared), declared, self.is_log
        )

    def _paired(self, other: "Table | float") -> tuple[Names, tuple[States | None, ...], Array, Array, bool]:
        """The joint scope, its labels, and both tables laid out to broadcast over it."""
        if not isinstance(other, Table):
            other = Factor([], other)
        scope = Names(dict.fromkeys(self.scope + other.scope))
        known = merged_states([self, other], {})
        declared = tuple(known[name][0] for name in scope)
        traced = is_traced(self.parameters, other.parameters)
        is_log = self.is_log or other.is_log or (traced and not (self.fits_float32 and other.fits_float32))
        a, b = (
            aligned(unshared(t.log_values if is_log else t.values), t.scope, t.declared, scope, declared)
            for t in (self, other)
        )
        lengths = zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)
        what = f"a table on {len(scope):,} variables ({listing(scope)})"
        check_result_fits(
            3 * prod(map(max, lengths)), what, "A MarkovNetwork of the factors need not build it."
        )
        return scope, declared, a, b, is_log

    def _without(self, numbers: tuple[int, ...]) -> tuple[tuple[int, ...], Names, tuple[States | None, ...]]:
        kept = [axis for axis in range(len(self.scope)) if axis not in numbers]
        axes = tuple(axis - len(self.scope) for axis in numbers)
        return axes, Names(self.scope[i] for i in kept), tuple(self.declared[i] for i in kept)

    def _result(
        self, scope: Names, entries: Array, declared: tuple[States | None, ...], is_log: bool
    ) -> "Factor":
        fits = True
        if not is_traced(entries):
            entries = np.asarray(entries)
            fits = fits_float32(entries, is_log)
        return Factor.of(scope, entries, declared, is_log, fits, self.index)

    @lazy
    def _labels(self) -> Domain:
        # A Domain, unlike a tuple, tells the labels (False, True) from (0, 1).
        return Domain(self.scope, [labels or () for labels in self.declared])

    def _restored(self) -> Self:
        self.__dict__.update(
            scope=self._labels.names, declared=tuple([own or None for own in self._labels.labels])
        )
        return self


@final
@documented
class Factor(Table):
    """A non-negative function of some discrete variables, as a table. `query` returns one too.

    Args:
        scope: One name or a list of them, in the order of the table's axes.
        values: Finite, non-negative numbers with an axis for each variable. A dict, Series or DataFrame is read by
            its labels.
        log_values: Their natural logarithms, in place of `values`. `-inf` is a zero.

    Example:
        >>> f = pj.Factor(["A", "B"], [[30, 5], [1, 10]], states={"A": ["no", "yes"]})
        >>> f["yes", 1]
        10.0
        >>> (f * pj.Factor("B", [1, 2])).sum_out("B").values
        array([40., 21.])
    """

    def __init__(
        self,
        scope: NameOrNames,
        values: TableLike | None = None,
        *,
        log_values: TableLike | None = None,
        states: StateLabels | None = None,
    ) -> None:
        entries = checked_entries(
            values,
            log_values,
            lambda: f"the factor on ({listing(as_names(scope))})",
            lambda given: axes_of(as_names(scope, rank_of(given)), states),
        )
        self._build(as_scope(scope, entries.table.ndim), entries, states)


def axes_of(scope: Iterable[Name], states: Mapping[Any, Any] | None) -> list[Axis]:
    """An axis for each variable, with its labels if `states` has them."""
    return [Axis(n, checked_states(n, states[n]) if states and n in states else None) for n in scope]
