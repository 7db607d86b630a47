"""Symmetric independence of causal influence, with any commutative and associative operation."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from sys import getsizeof
from typing import Any, ClassVar, NamedTuple, final

import numpy as np

from pgmjax.core.aliases import ActiveLabels, Frame, Labels, NameOrNames, StateLabels, TableLike
from pgmjax.core.arrays import Array, is_pandas
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, ModelError, TooLarge, listing, suggestion
from pgmjax.core.labels import Domain, Label, States, checked_states, default_states, plain, settled
from pgmjax.core.names import Name, as_scope
from pgmjax.core.parameters import Axis, Tag, rank_of, read_tagged, tagged_labels
from pgmjax.factors.compact.labelled import (
    Kind,
    active_labels,
    active_places,
    child_labels,
    family,
    in_order,
    is_keyed,
    joined,
    normalised,
    place_of,
)
from pgmjax.factors.compact.noisy import Fold, FoldedCPD, FoldSteps, fold_of, per_parent
from pgmjax.factors.tables.checks import spend

NAMED: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "count": operator.add,
    "product": operator.mul,
    "max": max,
    "min": min,
    "or": operator.or_,
    "and": operator.and_,
    "xor": operator.xor,
}

# How many different pairs an operation is applied to, and how many entries its steps have, at most.
_PAIRS, _ENTRIES = 2**19, 2**25

# Stands for a variable's number on the last axis of the effects and the leak.
_VALUES = -1


class _Spec(NamedTuple):
    operation: Any
    values: States | None
    # One table for all parents, one for each, or none.
    shared: bool
    noisy: bool
    leaks: bool
    # None, a function, or the results that have a row in the parameters.
    output: Any
    on: tuple[Label, ...]


@final
@documented
class SymmetricCPD(FoldedCPD):
    """A child that depends only on a sum, count or other symmetric combination of its parents' effects.

    Each parent has an effect, `operation` combines those and any leak into one result, and the child depends on that
    result alone. No table over the parents is made.

    Args:
        operation: `"sum"`, `"count"`, `"product"`, `"max"`, `"min"`, `"or"`, `"and"`, `"xor"`, or a commutative and
            associative function of two values.
        effects: A table P(value | state) that all the parents share, or a list with one for each. By default a
            parent's effect is its own label; or for `"count"`, 1 if it is on and otherwise 0.
        values: What the columns of `effects` and `leak` stand for. By default, 0, 1, 2 and so on.
        leak: The distribution of one more effect, which has no parent.
        output: A function from the result to the child's label, or a dict from each result to the child's
            distribution. By default the child is the result.
        states: A dict from variables to their labels. By default they are the model's, or for the child those that
            can result.

    Example:
        >>> pj.SymmetricCPD("y", ["a", "b"], "xor", [[1, 0], [0.2, 0.8]]).values[1, 1]
        array([0.68, 0.32])
    """

    KINDS: ClassVar[Mapping[str, Kind]] = {"effects": "rows", "leak": "rows", "output": "rows"}
    SUGGESTS_LABELS = True

    def __init__(
        self,
        child: Name,
        parents: NameOrNames,
        operation: str | Callable[[Any, Any], object],
        effects: TableLike | None = None,
        *,
        values: Labels | None = None,
        leak: TableLike | None = None,
        output: Callable[[Any], object] | Mapping[Any, Any] | Frame | None = None,
        on: ActiveLabels | None = None,
        states: StateLabels | None = None,
    ) -> None:
        domain, title = family(child, parents, states, by_name=True), f"the CPD of {child}"
        if not (operation in NAMED if isinstance(operation, str) else callable(operation)):
            raise ModelError(
                f"{title}: {operation!r} is neither a function nor one of {listing(NAMED)}."
                f"{suggestion(operation, NAMED)}"
            )
        if len(domain) == 1 and leak is None:
            raise ModelError(f"{title} has no parents, and so needs a leak")
        values = None if values is None else checked_states(f"the values of {title}", values)
        tables, shared, tags = _effect_tables(effects, domain, Axis("the values", _VALUES))
        if tables and not shared and not is_keyed(effects):
            as_scope(parents)
        arrays = {}
        if leak is not None:
            arrays["leak"], own = read_tagged(leak, f"{title}: leak", "leak", Axis("the values", _VALUES))
            tags += own
        values = values or settled(tagged_labels(tags, _VALUES))
        widths = {each.shape[1:] for each in tables} | {each.shape for each in arrays.values()}
        widths |= set() if values is None else {(len(values),)}
        if len(widths) > 1 or any(len(width) != 1 for width in widths):
            raise ModelError(
                f"{title}: the leak, and each row of an effect's table, needs a probability for each value"
            )
        if widths:
            values = values or default_states(*widths.pop())
        sizes = [0] * len(domain)
        if tables:
            arrays["effects"] = joined(tables)
            sizes[:-1] = [len(table) for table in tables] * (len(domain) - 1 if shared else 1)
        elif operation == "count":
            sizes[:-1] = [2] * (len(domain) - 1)
        output = dict(output.iterrows()) if is_pandas(output, "DataFrame") else output
        results = None
        if isinstance(output, Mapping):
            rows, columns = list(output.values()), Axis(child, len(domain) - 1)
            arrays["output"], own = read_tagged(rows, f"{title}: output", "output", columns)
            tags += own
            if arrays["output"].ndim != 2:
                raise ModelError(
                    f"{title}: a dict for output= needs a distribution of {child} for each result"
                )
            results = checked_states(f"the output of {title}", list(output))
            sizes[-1] = arrays["output"].shape[1]
        elif not (output is None or callable(output)):
            raise ModelError(f"{title}: output= must be a function or a dict, not a {type(output).__name__}")
        spec = _Spec(
            operation,
            values,
            shared,
            bool(tables),
            leak is not None,
            results or output,
            active_labels(on, domain),
        )
        self._build(domain, sizes, spec, tags, **arrays)

    def _axis(self, variable: int, axes: Domain) -> Axis:
        spec: Any = self.signature.spec
        if variable == _VALUES:
            return Axis("the values", spec.values)
        if spec.shared and variable == 0 and len(set(axes.labels[:-1])) > 1:
            raise ModelError(
                f"{self.title()}: parents that share a labelled table need the same states in the same order"
            )
        return super()._axis(variable, axes)

    def _folded(self, axes: Domain) -> tuple[FoldSteps, list[Sequence[int]], States, States]:
        """The steps; the effects' rows for each parent; the results of the last step; and those that can occur."""
        spec: Any = self.signature.spec
        sizes, values = axes.sizes[:-1], spec.values
        if spec.noisy:
            firsts = np.cumsum([0, *sizes]) * (not spec.shared)
            lines: list[Sequence[int]] = [range(first, first + size) for first, size in zip(firsts, sizes)]
        else:
            own = axes.labels[:-1]
            if spec.operation == "count":
                own = tuple([((1, 0), (0, 1))[at] for at in active_places(spec.on, axes, range(len(sizes)))])
            values = values or in_order(label for labels in own for label in labels)
            numbers = {value: at for at, value in enumerate(values)}
            for name, labels in zip(axes.names, own):
                if not numbers.keys() >= set(labels):
                    raise ModelError(
                        f"{self.title()}: the effects of {name} ({listing(labels)}) "
                        f"are not all in values= ({listing(values)})"
                    )
            lines = [[numbers[label] for label in labels] for labels in own]
        operation = EffectOperation(spec.operation, values, self.title())
        steps, results = operation.steps(len(sizes), spec.leaks)
        if spec.noisy or all(len(own) == len(values) for own in lines):
            return steps, lines, results, results
        return steps, lines, results, operation.reachable([range(len(values))] * spec.leaks + lines)

    def _label_of(self, result: Label) -> Label:
        spec: Any = self.signature.spec
        try:
            return result if spec.output is None else spec.output(result)
        except Exception as error:
            raise ModelError(f"{self.title()}: output= fails on {result!r}: {error!r}") from error

    def suggested(self, labels: Sequence[States]) -> Mapping[int, States]:
        if self.declared[-1] or self.sizes[-1] or not all(labels[:-1]):
            return {}
        *_, possible = self._folded(Domain(self.scope, labels))
        return {len(labels) - 1: child_labels(map(self._label_of, possible), labels[-1])}

    def _layout(self, axes: Domain) -> Fold:
        spec: Any = self.signature.spec
        steps, lines, results, possible = self._folded(axes)
        if isinstance(spec.output, tuple):
            rows = {result: at for at, result in enumerate(spec.output)}
            if missing := [repr(result) for result in possible if result not in rows]:
                raise ModelError(
                    f"{self.title()}: output= has no distribution for the results {listing(missing)}"
                )
            return fold_of(steps, lines, np.array([rows.get(result, 0) for result in results]))
        places = {}
        for result in possible:
            label = self._label_of(result)
            try:
                places[result] = place_of(label, axes, len(axes) - 1)
            except Error as error:
                raise ModelError(
                    f"{error} The effects can combine to {result!r}: add that state, or an output=."
                ) from None
        spend(self.title(), len(results) * axes.sizes[-1])
        states = np.array([places.get(result, 0) for result in results])
        return fold_of(steps, lines, 1.0 * (states[:, None] == np.arange(axes.sizes[-1])))

    def _effects(self) -> Array:
        if "effects" in self.parameters:
            return normalised(self.parameters["effects"])
        tables = self.signature.layout.steps.tables
        return np.eye(tables[0].shape[1] if tables else 1)

    def _leak(self) -> Array:
        return normalised(self.parameters.get("leak", np.ones(1)))

    def _output(self) -> Array:
        output = self.signature.layout.output
        return normalised(self.parameters["output"])[output] if "output" in self.parameters else output

    def with_repeated_parents(self, origins: Sequence[int], family: Domain) -> "SymmetricCPD":
        spec: Any = self.signature.spec
        *parents, child = family.names
        tables, states = self._repeated_effects(origins, family)
        is_table = isinstance(spec.output, tuple)
        return SymmetricCPD(
            child,
            parents,
            spec.operation,
            tables or None,
            values=self._effect_values,
            leak=self._leak() if spec.leaks else None if parents else self._no_effect(),
            output=dict(zip(spec.output, self.parameters["output"])) if is_table else spec.output,
            states={**states, child: self._own_states[self.child]},
        ).bound(family.labels)

    @property
    def _effect_values(self) -> States:
        spec: Any = self.signature.spec
        labels = sum(self._own_states.labels[:-1], ())
        return spec.values or ((0, 1) if spec.operation == "count" else in_order(labels))

    def _no_effect(self) -> Array:
        spec: Any = self.signature.spec
        values = self._effect_values
        operation = EffectOperation(spec.operation, values, self.title())
        for at, value in enumerate(values):
            if tuple(operation.after(value)) == values:
                return np.eye(len(values), dtype=self._effects().dtype)[at]
        raise ModelError(
            f"{self.title()} may lack a parent, so one of its values ({listing(values)}) must be an effect "
            "that changes nothing"
        )

    def _free_parameters(self) -> int:
        return sum(array.size - array.size // array.shape[-1] for array in self.parameters.values())


def _effect_tables(effects: Any, domain: Domain, columns: Axis) -> tuple[list[Array], bool, list[Tag]]:
    """The tables given, whether they are one that all parents share, and their tags."""
    if effects is None:
        return [], False, []
    by_parent = isinstance(effects, Mapping) and effects.keys() == set(domain.names[:-1])
    if by_parent or rank_of(effects) != 2:
        tables, tags = per_parent(effects, domain, columns)
        return tables, False, tags
    what = f"the CPD of {domain.names[-1]}: effects"
    table, own = read_tagged(effects, what, "effects", Axis(domain.names[0], 0), columns)
    return [table], True, list(own)


@final
class EffectOperation:
    """An operation on partial results and the `values` that an effect can have."""

    def __init__(self, operation: Any, values: States, title: str) -> None:
        self.function = NAMED[operation] if isinstance(operation, str) else operation
        self.trusted, self.values, self.title = isinstance(operation, str), values, title
        self._next: dict[Label, list[Label]] = {}
        if self.function is operator.mul and any(isinstance(value, Sequence) for value in values):
            raise ModelError(f"{title}: a product needs numbers, and not ({listing(values)})")

    def apply(self, a: Label, b: Label) -> Label:
        """The result, with a float rounded so that sums in different orders agree."""
        try:
            result = plain(self.function(a, b))
            hash(result)
        except Exception as error:
            raise ModelError(f"{self.title}: the operation fails on {a!r} and {b!r}: {error!r}") from error
        if not isinstance(result, float):
            return result  # type: ignore[no-any-return]
        cancelled = self.function is operator.add and abs(result) < 1e-12 * abs(a)  # type: ignore[arg-type]
        return 0.0 if cancelled else float(f"{result:.12g}")

    def after(self, partial: Label) -> list[Label]:
        """What a partial result becomes with each value."""
        if partial not in self._next:
            if len(self._next) * len(self.values) > _PAIRS:
                raise self._too_many()
            spend(self.title, len(self.values) * (8 + getsizeof(partial) // 4))
            self._next[partial] = [self.apply(partial, value) for value in self.values]
        return self._next[partial]

    def steps(self, count: int, leaks: bool) -> tuple[FoldSteps, States]:
        """The steps for so many parents, and the results of the last. Without a leak, the first starts from nothing."""
        known: dict[States, tuple[Array, States]] = {}
        results, entries = self.values, 0
        tables, counts = (
            ([], [len(results)]) if leaks else ([np.arange(len(results))[None]], [1, len(results)])
        )
        while len(tables) < count:
            if results not in known:
                if (entries := entries + len(results) * len(self.values)) > _ENTRIES:
                    raise self._too_many()
                spend(self.title, len(results) * len(self.values))
                outcomes = [result for partial in results for result in self.after(partial)]
                # A range that has stopped growing keeps its order, and so its table.
                distinct = results if set(results) == set(outcomes) else dict.fromkeys(outcomes)
                numbers = {result: at for at, result in enumerate(distinct)}
                table = np.array([numbers[result] for result in outcomes]).reshape(len(results), -1)
                known[results] = table, tuple(numbers)
            table, results = known[results]
            tables.append(table)
            counts.append(len(results))
        if not self.trusted:
            self._check_laws()
        return FoldSteps(tables, counts), results

    def reachable(self, supports: Iterable[Sequence[int]]) -> States:
        """The results if each effect in turn has only some of the values, by position."""
        first, *others = supports
        results = tuple([self.values[at] for at in first])
        for support in others:
            results = tuple(dict.fromkeys([self.after(partial)[at] for partial in results for at in support]))
        return results

    def _check_laws(self) -> None:
        for a, b in product(self.values, repeat=2):
            if (ab := self.apply(a, b)) != (ba := self.apply(b, a)):
                raise ModelError(
                    f"{self.title}: the operation is not commutative: "
                    f"{a!r} and {b!r} give {ab!r}, but the other way {ba!r}"
                )
        for a, b, c in product(dict.fromkeys([*self.values, *self._next]), self.values, self.values):
            if (left := self.apply(self.apply(a, b), c)) != (right := self.apply(a, self.apply(b, c))):
                raise ModelError(
                    f"{self.title}: the operation is not associative: "
                    f"({a!r}, {b!r}), {c!r} gives {left!r}, but {a!r}, ({b!r}, {c!r}) gives {right!r}"
                )

    def _too_many(self) -> TooLarge:
        return TooLarge(
            f"{self.title}: the operation has too many different partial results ({len(self._next):,} so far). "
            "Round the values, or make the operation saturate."
        )
