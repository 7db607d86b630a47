"""Logistic, softmax and threshold CPDs, whose parents may be continuous."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, ClassVar, NamedTuple, final

import numpy as np

from pgmjax.core.aliases import ActiveLabels, ArrayLike, Assignment, NameOrNames, StateLabels, TableLike
from pgmjax.core.arrays import (
    Array,
    constant,
    is_dict_like,
    is_pandas,
    is_traced,
    joint_states,
    log,
    log_softmax,
    namespace,
    unshared,
)
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import Domain, Label, States, plain, position
from pgmjax.core.matrices import product
from pgmjax.core.names import Name, Names, as_names
from pgmjax.core.parameters import Axis, read_tagged
from pgmjax.factors.compact.base import CompactCPD, ProbabilityRows
from pgmjax.factors.compact.labelled import (
    Kind,
    active_labels,
    active_places,
    checked,
    family,
    in_order,
    is_keyed,
    place_of,
)
from pgmjax.factors.cpd import ContinuousCPD, Guide, Measurements
from pgmjax.factors.gaussian.forms import finite
from pgmjax.factors.tables.checks import check_tables_fit
from pgmjax.factors.tables.table_cpd import from_counts, log_prior

# Stands for a variable's number on the last axis of the weights.
_INPUTS = -1

# The scores at which quadrature splits its range, on either side of the middle of a sigmoid.
_SCORES = np.array([-24, -12, -6, -3, -1, 1, 3, 6, 12, 24])


class _InputLayout(NamedTuple):
    """The layout: for each state of each parent, end to end, the weight that it takes and how many times."""

    columns: Array
    amounts: Array
    starts: Array
    # The child's active state, or None for a softmax.
    active: int | None
    # How many inputs can be varied on their own.
    free: int


@final
@documented
class LogisticCPD(CompactCPD):
    """A logistic regression of the child on its parents: P(child is on) = sigmoid(intercept + weights · inputs).

    With a row of weights for each state of the child, it is a softmax. A parent with two states is one input, which
    is 1 if the parent is on and otherwise 0. Any other discrete parent has an indicator input for each of its states.
    A continuous parent is one input.

    Args:
        weights: Of shape (inputs,), or (states, inputs) for a softmax. Labelled weights name each input by its parent,
            or by (parent, state).
        intercept: One number, or one for each state of a softmax. By default, zero.
        coding: `{parent: {label: number}}`, to make a parent one input with those values, such as -1 and +1.

    Example:
        >>> pj.LogisticCPD("y", ["a", "b"], np.log([2, 6]), -np.log(4)).values[..., 1].round(2)
        array([[0.2 , 0.6 ],
               [0.33, 0.75]])
    """

    KINDS: ClassVar[Mapping[str, Kind]] = {"weights": "real", "intercept": "real"}
    SUGGESTS_LABELS = True

    def __init__(
        self,
        child: Name,
        parents: NameOrNames,
        weights: TableLike,
        intercept: TableLike | None = None,
        *,
        on: ActiveLabels | None = None,
        coding: Mapping[Any, Assignment] | None = None,
        states: StateLabels | None = None,
    ) -> None:
        domain, title = family(child, parents, states, is_keyed(weights)), f"the CPD of {child}"
        rows = Axis(child, len(domain) - 1)
        weights, tags = read_tagged(
            weights, f"{title}: weights", "weights", *[rows] * _has_rows(weights), Axis("the inputs", _INPUTS)
        )
        intercept = np.zeros(weights.shape[:-1]) if intercept is None else intercept
        intercept, more = read_tagged(intercept, f"{title}: intercept", "intercept", rows)
        if weights.ndim not in (1, 2) or intercept.shape != weights.shape[:-1] or not intercept.size:
            raise ModelError(
                f"{title} needs weights (inputs,) and one intercept or, for a softmax, weights (states, inputs) "
                f"and intercepts (states,), not {weights.shape} and {intercept.shape}"
            )
        coded = {}
        for name, numbers in (coding or {}).items():
            if name not in domain.names[:-1] or not is_dict_like(numbers):
                raise ModelError(
                    f"{title}: coding= must map parents to dicts of label: number, but has {name!r}"
                )
            numbers = dict(numbers.items())
            amounts = checked(list(numbers.values()), "real", f"{title}: the coding of {name}")
            coded[domain.numbers[name]] = tuple(zip(numbers, amounts.tolist()))
        sizes = [*[0] * (len(domain) - 1), len(weights) if weights.ndim == 2 else 2]
        spec = active_labels(on, domain), tuple(coded.items()), weights.shape
        self._build(domain, sizes, spec, tags + more, weights=weights, intercept=intercept)

    def parameter_axes(self, name: str, states: Domain) -> list[Axis]:
        axes = self.signature.axes or self._axes_under([(0, 1)] * len(self.scope))
        variables = [len(axes) - 1] * (self.parameters["weights"].ndim - 1) + [_INPUTS] * (name == "weights")
        return [self._axis(variable, axes) for variable in variables]

    def _axis(self, variable: int, axes: Domain) -> Axis:
        if variable != _INPUTS:
            return super()._axis(variable, axes)
        spec: Any = self.signature.spec
        coded, inputs = dict(spec[1]), list[Name]()
        for axis, (name, labels) in enumerate(zip(axes.names[:-1], axes.labels)):
            inputs += [name] if len(labels) == 2 or axis in coded else [(name, label) for label in labels]
        return Axis("the inputs", tuple(inputs))

    def suggested(self, labels: Sequence[States]) -> Mapping[int, States]:
        spec: Any = self.signature.spec
        _, coded, shape = spec
        # With an input for each parent, any that is not coded has two states.
        flags = dict.fromkeys(range(len(labels) - 1), (0, 1)) if shape[-1] == len(labels) - 1 else {}
        return flags | {axis: in_order(dict(numbers)) for axis, numbers in coded}

    def _layout(self, axes: Domain) -> _InputLayout:
        spec: Any = self.signature.spec
        on, coded, shape = spec[0], dict(spec[1]), spec[2]
        flags = [axis for axis, size in enumerate(axes.sizes[:-1]) if size == 2 and axis not in coded]
        active = dict(zip(flags, active_places(on, axes, flags)))
        columns, amounts, count, free = list[int](), list[float](), 0, 0
        for axis, size in enumerate(axes.sizes[:-1]):
            if axis in coded:
                numbers = {place_of(label, axes, axis): number for label, number in coded[axis]}
                if not len(numbers) == len(coded[axis]) == size:
                    raise ModelError(
                        f"{self.title()}: the coding of {axes.names[axis]} must name each of its states once "
                        f"({listing(axes.labels[axis])})"
                    )
                amounts += [numbers[state] for state in range(size)]
            else:
                amounts += [float(state == active.get(axis, state)) for state in range(size)]
            indicated = axis not in coded and axis not in active
            columns += range(count, count + size) if indicated else [count] * size
            count, free = count + (size if indicated else 1), free + (size - 1 if indicated else 1)
        if count != shape[-1]:
            raise ModelError(
                f"{self.title()} has weights for {shape[-1]} inputs, but its parents make {count}: "
                "one for a parent with two states or a coding, and one for each state of any other"
            )
        child = active_places(on, axes, [len(axes) - 1])[0] if len(shape) == 1 else None
        return _InputLayout(
            np.array(columns, np.int32), np.array(amounts), np.cumsum([0, *axes.sizes])[:-2], child, free
        )

    def _terms(self) -> Array:
        """(states of all parents, scores): what each adds to the scores."""
        inputs, weights = self.signature.layout, self.parameters["weights"]
        return namespace(weights).atleast_2d(weights).T[inputs.columns] * inputs.amounts[:, None].astype(
            weights.dtype
        )

    def _rows(self, codes: Array) -> ProbabilityRows:
        inputs, terms, intercept = self.signature.layout, self._terms(), self.parameters["intercept"]
        xp = namespace(codes, terms, intercept)
        scores = xp.asarray(terms)[codes + inputs.starts[:, None]].sum(0) + intercept.reshape(1, -1)
        if inputs.active is not None:
            signs = np.where(np.arange(2) == inputs.active, -1, 1).astype(scores.dtype)
            return ProbabilityRows(-xp.logaddexp(0, scores * signs[None]), True)
        scores = scores - constant(scores.max(1, keepdims=True))
        return ProbabilityRows(scores - xp.log(xp.exp(scores).sum(1, keepdims=True)), True)

    def relabelled(self, old: Domain, new: Domain) -> "LogisticCPD":
        if all(name in old for name in self.scope):
            return super().relabelled(old, new)  # type: ignore[no-any-return]
        # With a continuous parent it is never bound to its model's labels, so those that it mentions must change.
        spec: Any = self.signature.spec
        on, coded, shape, declared = list(spec[0]), dict(spec[1]), spec[2], list(self.signature.domain.labels)
        for axis, name in enumerate(self.scope):
            if name not in old:
                continue
            declared[axis] = tuple([new[name][position(old[name], label)] for label in declared[axis]])
            is_softmax_child = name == self.child and len(shape) == 2
            if axis in coded:
                coded[axis] = tuple([(new[name][position(old[name], label)], x) for label, x in coded[axis]])
            elif len(old[name]) == 2 and not is_softmax_child:
                on[axis] = _active(on[axis], name, old, new)
        spec = tuple(on), tuple(coded.items()), shape
        signature = replace(self.signature, domain=Domain(self.scope, declared), spec=spec)
        return self.of(signature, self.parameters, self.checked)

    def with_continuous_parents(self, states: Domain) -> "ContinuousLogistic":
        """Its form in a model whose only discrete variables are those of `states`."""
        return ContinuousLogistic(self, states)

    def _free_parameters(self) -> int:
        return int((self.sizes[-1] - 1) * (self.signature.layout.free + 1))

    def _depends_on(self, context: Mapping[int, int]) -> Sequence[int]:
        inputs, terms = self.signature.layout, self._terms()
        # Adding one number to every score of a softmax changes nothing.
        terms = terms - terms[:, :1] if inputs.active is None else terms
        return [axis for axis, own in enumerate(np.split(terms, inputs.starts[1:])) if (own != own[0]).any()]


def _has_rows(weights: Any) -> bool:
    """Whether weights may be a softmax's. The pairs that label a Series are (parent, state), and not two axes."""
    if isinstance(weights, Mapping):
        return any(np.iterable(each) and getattr(each, "ndim", 1) for each in weights.values())
    return not is_pandas(weights, "Series")


@final
class ContinuousLogistic(ContinuousCPD):
    """Each continuous parent is one input. To the `LogisticCPD` it is a flag, whose weight its value multiplies."""

    _cpd: LogisticCPD
    _axes: dict[Name, int]

    def __init__(self, cpd: LogisticCPD, states: Domain) -> None:
        kinds = [Names([name for name in cpd.scope if (name in states) == kind]) for kind in (True, False)]
        self._name(cpd.child, *kinds)
        spec: Any = cpd.signature.spec
        labels, axes = [], {name: axis for axis, name in enumerate(cpd.scope)}
        for name, declared, on in zip(cpd.scope, cpd.declared, spec[0]):
            if name not in states and (declared or axes[name] in dict(spec[1])):
                raise ModelError(f"{self.title()} gives {name} states, but {name} is continuous")
            labels.append(states.get(name, (0, 1) if on is None else (f"not {on}", on)))
        self.__dict__.update(
            _cpd=cpd.bound(labels).ready, _axes=axes, _sizes=tuple(len(states[n]) for n in kinds[0])
        )

    @property
    def parameter_count(self) -> int:
        return self._cpd.parameter_count

    @property
    def input_columns(self) -> Array:
        """Where each continuous parent stands on the last axis of the weights."""
        inputs = self._cpd.signature.layout
        return inputs.columns[inputs.starts[[self._axes[name] for name in self.continuous]]]

    def log_table(self, values: Array, states: tuple[States, ...]) -> Array:
        advice = "Give it fewer discrete parents."
        check_tables_fit(self.title(), 4 * len(values) * prod(self.sizes), self.discrete, advice)
        scores = self._scores()[None] + product(values, self._slopes())[:, None]
        return log_softmax(scores).reshape(len(values), *self.sizes)

    def edges(self, parent: int) -> Array:
        if len(self.continuous) > 1 or prod(self.sizes[:-1]) * self.sizes[-1] ** 2 > 16:
            return np.zeros(0)
        # Each two states meet where their scores are equal.
        a, b = np.triu_indices(self.sizes[-1], 1)
        scores, slopes = (constant(each[:, a] - each[:, b]) for each in (self._scores(), self._slopes()))
        slopes = namespace(slopes).where(slopes == 0, 1, slopes)
        return ((_SCORES[:, None, None].astype(scores.dtype) - scores[None]) / slopes[None]).ravel()

    def _scores(self) -> Array:
        """(joint states of the discrete parents, states), with every continuous input at 0."""
        count = prod(self.sizes[:-1])
        codes = np.zeros((len(self._axes) - 1, count), np.int32)
        codes[[self._axes[name] for name in self.discrete[:-1]]] = joint_states(self.sizes[:-1])
        return self._cpd.rows(codes)[0]

    def _slopes(self) -> Array:
        """(continuous parents, states)"""
        signature, weights = self._cpd.signature, self._cpd.parameters["weights"]
        inputs = signature.layout
        slopes = weights[..., self.input_columns].T
        if inputs.active is not None:
            slopes = slopes[:, None] * (np.arange(2)[None] == inputs.active)
        return slopes[:, np.array(dict(signature.places).get(len(self._axes) - 1, range(self.sizes[-1])))]


@final
@documented
class ThresholdCPD(ContinuousCPD):
    """A child with two states, whose probability steps at a threshold of one continuous parent.

    Args:
        parent: The name of the continuous parent.
        threshold: The value at which the probability changes.
        below: P(child is on) up to and including the threshold.
        above: P(child is on) past it.
        on: The child's active label. States that are 0 and 1, or False and True, need none.

    Example:
        >>> temperature = pj.LinearGaussian("temperature", intercept=20, std=3)
        >>> heater = pj.ThresholdCPD("heater", "temperature", threshold=18, below=0.9, above=0.05)
        >>> pj.BayesianNetwork([temperature, heater]).query("heater", {"temperature": 15}).values.round(2)
        array([0.1, 0.9])
    """

    _leaves, _static = ("threshold", "below", "above"), ("child", "discrete", "continuous", "on")
    _sizes, keeps_zeros = (2,), True
    threshold: Array
    below: Array
    above: Array
    on: Label

    def __init__(
        self,
        child: Name,
        parent: NameOrNames,
        *,
        threshold: ArrayLike,
        below: ArrayLike,
        above: ArrayLike,
        on: Label = None,
    ) -> None:
        self._name(child, Names([child]), as_names(parent))
        if len(self.continuous) != 1:
            raise ModelError(f"{self.title()} needs exactly one continuous parent, not {self.continuous}")
        for name, given in ("threshold", threshold), ("below", below), ("above", above):
            number = finite(given, f"{self.title()}: {name}")
            if number.ndim or not (name == "threshold" or is_traced(number) or 0 <= number <= 1):
                kind = "number" if name == "threshold" else "probability"
                raise ModelError(f"{self.title()}: {name} must be one {kind}, not {given!r}")
            self.__dict__[name] = number
        self.__dict__["on"] = plain(on)

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [("threshold", "real"), ("below", "chances"), ("above", "chances")]

    def has_update(self, guide: Guide) -> bool:
        return True

    def validated(self) -> "ThresholdCPD":
        return ThresholdCPD(self.child, self.continuous, on=self.on, **self.named_parameters())

    def log_table(self, values: Array, states: tuple[States, ...]) -> Array:
        logs, zeros = self.log_table_and_zeros(values, states)
        return namespace(logs).where(zeros == 0, -np.inf, logs)

    def log_table_and_zeros(self, values: Array, states: tuple[States, ...]) -> tuple[Array, Array]:
        xp = namespace(values, self.threshold, self.below, self.above)
        (active,) = active_places([self.on], Domain(self.discrete, states), [0])
        on = xp.where(values <= unshared(self.threshold), unshared(self.below), unshared(self.above))
        table = xp.where(np.arange(2)[None] == active, on, 1 - on)
        return log(xp.where(table == 0, 1, table)), xp.where(table == 0, table, 1)

    def edges(self, parent: int) -> Array:
        return self.threshold[None]

    def relabelled(self, old: Domain, new: Domain) -> "ThresholdCPD":
        return self._with(on=_active(self.on, self.child, old, new))

    def updated(self, statistics: Measurements, guide: Guide) -> "ThresholdCPD":
        """The likelihood changes only as the threshold passes a case, so one between each two is tried."""
        sample, (active,) = statistics.to_sample(), active_places([self.on], guide.states, [0])
        points, places = np.unique(sample.values[:, 0], return_inverse=True)
        cells = 2 * places + 2 + (sample.states == active)
        # Counts of off and on among the first 0, 1, 2... points.
        lower = np.bincount(cells, sample.weights, 2 * len(points) + 2).reshape(-1, 2)
        sides = {"below": lower.cumsum(0), "above": np.vstack([lower[:0:-1].cumsum(0)[::-1], [0, 0]])}
        scores, chances = 0.0, {}
        for name, counts in sides.items():
            rows = np.broadcast_to([1 - getattr(self, name), getattr(self, name)], counts.shape)
            rows = from_counts(rows, counts, guide.pseudo_counts, guide.frozen[name])[0]
            counts = counts + guide.pseudo_counts * (rows > 0)
            scores, chances[name] = scores + log(rows ** (counts > 0)) * counts, rows[:, 1]
        totals, threshold = np.sum(scores, 1), self.threshold
        best = int(points.searchsorted(threshold, "right"))
        if not guide.frozen["threshold"] and totals[1:-1].max(initial=-np.inf) > totals[best]:
            best = 1 + int(totals[1:-1].argmax())
            middle = (points[best - 1] + points[best]) / 2
            threshold = middle if middle < points[best] else points[best - 1]
        below, above = chances["below"][best], chances["above"][best]
        return ThresholdCPD(
            self.child, self.continuous, threshold=threshold, below=below, above=above, on=self.on
        )

    def log_prior(self, guide: Guide) -> float:
        chances = np.array([self.below, self.above])
        return log_prior(np.append(chances, 1 - chances), guide.pseudo_counts)


def _active(on: Label, name: Name, old: Domain, new: Domain) -> Label:
    """The new label of a variable's active state. `on` may be None, where the old labels were flags."""
    return new[name][active_places([on], Domain([name], [old[name]]), [0])[0]]
