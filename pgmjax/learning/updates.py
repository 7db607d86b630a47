"""Each CPD's part in a fit: which of its parameters are free, its prior, and its M-step.

`updates_for` gives each CPD an update. Whatever its kind, `update(cpd, statistics)` gives a better CPD, and which
of its rows had no cases. The statistics are those that an E-step finds for `standard_form(cpd)`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any, TypeAlias, final

import jax
import numpy as np

from pgmjax.core.arrays import Array, as_floats, log, namespace
from pgmjax.core.cases import Cases
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import Domain
from pgmjax.core.names import Name
from pgmjax.factors.cpd import CPD, Guide, kinds_of, on_measurements
from pgmjax.factors.tables.checks import fits_float32
from pgmjax.factors.tables.factor import axes_of
from pgmjax.factors.tables.table_cpd import (
    TableCPD,
    checked_pseudo_counts,
    from_counts,
    scattered_rows,
    table_entries,
)
from pgmjax.learning.em import Parameters
from pgmjax.learning.gradient import Coordinates, ascend, differentiable
from pgmjax.learning.rows import Rows
from pgmjax.learning.settings import BDeu, Fit, Settings, as_dict, by_name, check_keys, leaf_masks, mask_of

# How many steps up its gradient a CPD takes between two E-steps.
_STEPS = 25
# The gain for each case at which the gradient update of a continuous CPD stops early.
_TOLERANCE = 1e-14


@final
class GradientUpdate:
    """For any CPD with no closed form. Pseudo-counts smooth a discrete one's probabilities, and L2 shrinks its weights.

    A compact CPD may be too large for a table of counts. It is then not fitted `from_statistics`, and its
    `Ascent` is up a likelihood of the data.
    """

    is_exact = False

    def __init__(
        self,
        cpd: Any,
        frozen: list[Array],
        guide: Guide,
        settings: Settings,
        states: Domain,
        rows: Rows | None,
    ) -> None:
        self.frozen, self.guide = frozen, guide
        self.l2 = l2 = 0.0 if cpd.continuous else settings.l2
        self.from_statistics = bool(cpd.continuous or cpd.as_table())
        self._names, self.kinds = map(list, zip(*cpd.leaf_kinds()))
        tolerance = _TOLERANCE if cpd.continuous else settings.tolerance
        self._brief = Settings(_STEPS, tolerance)
        self._ascent = Ascent(
            {0: cpd}, {0: self}, lambda cpds, summary: cpds[0].expected_log_prob(summary)[None]
        )
        self._tree = jax.tree.structure(cpd)
        # A logistic's weights move as if each continuous input were centred and scaled.
        self._units: Array | None = None
        if rows is not None and has_measured_inputs(cpd, states):
            inputs, count = on_measurements(cpd, states), cpd.parameters["weights"].shape[-1]
            self._units = np.array([np.zeros(count), np.ones(count)])
            least = (l2 / rows.weights.sum()) ** 0.5
            self._units[:, inputs.input_columns] = rows.units(inputs.continuous, not frozen[0].any(), least)

    def __call__(self, cpd: Any, statistics: Any) -> tuple[Any, Array]:
        """Some steps up the CPD's expected log-probability."""
        statistics, totals = _informative(cpd, statistics)
        if totals.any() or self.guide.pseudo_counts:
            summary, weight = cpd.summary(statistics), totals.sum() or 1
            cpd = self._ascent({0: cpd}, summary, np.ones(1), self._brief, weight).model[0].settled()
        return cpd, totals == 0

    def leaves(self, cpd: CPD) -> list[Array]:
        """The arrays that a gradient moves."""
        if self._units is None:
            return jax.tree.leaves(cpd)
        (intercept, weights), (centres, scales) = jax.tree.leaves(cpd), self._units
        return [np.asarray(intercept + weights @ centres), weights * scales]

    def cpd(self, leaves: list[Array]) -> Any:
        """The CPD that those stand for."""
        if self._units is not None:
            centres, scales = self._units
            weights = leaves[1] / scales.reshape(*[1] * leaves[0].ndim, -1)
            leaves = [namespace(weights).asarray(leaves[0] - weights @ centres), weights]
        return jax.tree.unflatten(self._tree, leaves)

    def log_prior(self, cpd: Any) -> Array:
        """What the CPD adds to the objective. It may be traced."""
        leaves, total = jax.tree.leaves(cpd), _smoothing(cpd, self.guide)
        xp = namespace(*leaves)
        for leaf, name, kind, held in zip(leaves, self._names, self.kinds, self.frozen) if self.l2 else ():
            if kind == "real" and name != "intercept":
                total -= self.l2 / 2 * (xp.where(xp.isfinite(leaf) & ~held, leaf, 0) ** 2).sum()
        return total

    def scattered(self, cpd: CPD, generator: np.random.Generator) -> Any:
        """The CPD with its free parameters moved at random."""
        return self.cpd(Coordinates(self.leaves(cpd), self.kinds, self.frozen).scattered(generator))


@final
class Ascent:
    """Moves the CPDs that have `updates` up their prior and a weighted sum of `log_probs(cpds, cases)`.

    The first CPDs' static parts serve throughout, so that this is compiled once for each shape of the cases.
    """

    def __init__(
        self, cpds: Parameters, updates: Mapping[Any, GradientUpdate], log_probs: Callable[[Any, Any], Array]
    ) -> None:
        trees = {key: jax.tree.structure(cpd) for key, cpd in cpds.items()}

        def assembled(leaves: list[list[Array]]) -> Parameters:
            return {
                key: updates[key].cpd(own) if key in updates else jax.tree.unflatten(tree, own)
                for (key, tree), own in zip(trees.items(), leaves)
            }

        def total(leaves: list[list[Array]], data: tuple[Any, Array, Array]) -> Array:
            moved, (cases, weights, shares) = assembled(leaves), data
            prior = sum(update.log_prior(moved[key]) for key, update in updates.items())
            return weights @ log_probs(moved, cases) + prior * shares.sum()

        self._updates, self._cpds, self._objective = updates, assembled, differentiable(total)

    def __call__(
        self,
        cpds: Parameters,
        cases: Any,
        weights: Array,
        settings: Settings,
        weight: float | None = None,
        **how: Any,
    ) -> Fit[Parameters]:
        """The fit of the CPDs that move. The tolerance is for each unit of `weight`, by default that of the cases."""
        updates = self._updates
        fit = ascend(
            self._objective((cases, weights, weights / weights.sum())),
            [
                updates[key].leaves(cpd) if key in updates else jax.tree.leaves(cpd)
                for key, cpd in cpds.items()
            ],
            replace(settings, l2=0.0),
            len(weights),
            weight or weights.sum(),
            kinds=[updates[key].kinds if key in updates else "real" for key in cpds],
            frozen=[updates[key].frozen if key in updates else True for key in cpds],
            **how,
        )
        return fit.holding({key: cpd for key, cpd in self._cpds(fit.model).items() if key in updates})

    def briefly(self, cpds: Parameters, cases: Any, weights: Array, settings: Settings) -> Parameters:
        """All the CPDs after the few steps between two E-steps. Cases in several groups take no minibatches."""
        is_one_array = all(np.shape(leaf)[:1] == weights.shape for leaf in jax.tree.leaves(cases))
        size, steps = settings.batch_size if is_one_array else None, min(settings.max_iterations, _STEPS)
        # Adam would start afresh each time, and its noise could pass for a stall of EM.
        brief = replace(settings, max_iterations=steps, batch_size=size)
        return cpds | self(cpds, cases, weights, brief, accumulated=True).model


def has_measured_inputs(cpd: Any, states: Domain) -> bool:
    """Whether a CPD leaves the kinds of its parents to its model, in which some are continuous."""
    return not cpd.continuous and any(name not in states for name in cpd.parents)


def family_log_probs(states: Domain, cpds: Parameters, cases: Cases) -> Array:
    """ln P(child | parents) in each row, for one CPD. The cases' columns of each kind are in its order."""
    (cpd,) = cpds.values()
    xp, numbers = jax.numpy, np.arange(len(cases))
    if cases.continuous:
        labels = tuple(states[name] for name in cases.variables)
        return on_measurements(cpd, states).log_table(cases.values, labels)[numbers, *cases.codes.T]
    entries, is_log = cpd.ready.rows(cases.codes.T[:-1])
    seen = xp.asarray(entries)[numbers, cases.codes[:, -1]]
    return seen if is_log else xp.log(seen)


def _informative(cpd: Any, statistics: Any) -> tuple[Any, Array]:
    """The statistics that bear on a CPD, and their weight in each state of its discrete parents."""
    if not cpd.continuous:
        return statistics, statistics.sum(-1)
    statistics = cpd.informative(statistics)
    parents = cpd.sizes[: len(cpd.sizes) - (cpd.child in cpd.discrete)]
    return statistics, statistics.totals(prod(cpd.sizes)).reshape(*parents, -1).sum(-1)


def _smoothing(cpd: Any, guide: Guide) -> Array:
    """What pseudo-counts add to the objective."""
    if not guide.pseudo_counts:
        return 0.0
    if cpd.continuous:
        return cpd.log_prior(guide)
    logs = [
        namespace(rows).log(namespace(rows).where(rows > 0, rows, 1)).sum() for rows in cpd.distributions()
    ]
    return guide.pseudo_counts * sum(logs)


@final
class TableUpdate:
    """Counts, normalised."""

    is_exact = from_statistics = True

    def __init__(self, frozen: Array, pseudo_counts: Array) -> None:
        self.frozen, self.pseudo_counts, self._smooths = frozen, pseudo_counts, pseudo_counts.any()

    def log_prior(self, cpd: TableCPD) -> float:
        """What the CPD adds to the objective."""
        if not self._smooths:
            return 0.0
        logs = cpd.log_values
        return float((self.pseudo_counts * np.where(logs > -np.inf, logs, 0)).sum())

    def __call__(self, cpd: TableCPD, counts: Array) -> tuple[TableCPD, Array]:
        """The better CPD, and which of its rows had no cases."""
        table = table_entries(cpd)
        rows, unseen = from_counts(table, counts, self.pseudo_counts, self.frozen)
        if self._smooths:
            unseen = from_counts(table, counts, 0.0, self.frozen)[1]
        return _holding(cpd, table, rows), unseen

    def scattered(self, cpd: TableCPD, generator: np.random.Generator) -> TableCPD:
        """The CPD with its free entries drawn at random."""
        table = table_entries(cpd)
        return _holding(cpd, table, scattered_rows(table, generator, self.frozen))


def _holding(cpd: TableCPD, before: Array, rows: Array) -> TableCPD:
    """The CPD with other rows, which are normalised and so need none of the constructor's checks."""
    table = as_floats(np.where(rows == before, cpd.log_values, log(rows)) if cpd.is_log else rows)
    fits = fits_float32(table, cpd.is_log)
    return TableCPD.of(cpd.scope, table, cpd.declared, cpd.is_log, fits, checked=True)


@final
class OwnUpdate:
    """For a CPD that updates itself. It `is_exact` if one update reaches the maximum."""

    from_statistics = True

    def __init__(self, frozen: list[Array], guide: Guide) -> None:
        self.frozen, self.guide, self.is_exact = frozen, guide, guide.start.update_is_exact

    def log_prior(self, cpd: CPD) -> float:
        """What the CPD adds to the objective."""
        return float(_smoothing(cpd, self.guide))

    def __call__(self, cpd: Any, statistics: Any) -> tuple[Any, Array]:
        """The better CPD, and the states of its discrete parents that had no cases."""
        statistics, totals = _informative(cpd, statistics)
        is_empty = cpd.continuous and not len(statistics.weights)
        return cpd if is_empty else cpd.updated(statistics, self.guide), totals == 0

    def scattered(self, cpd: CPD, generator: np.random.Generator) -> Any:
        """The CPD with its free parameters moved at random."""
        leaves, tree = jax.tree.flatten(cpd)
        moved = Coordinates(leaves, kinds_of(cpd), self.frozen).scattered(generator)
        return jax.tree.unflatten(tree, moved).settled()


CPDUpdate: TypeAlias = TableUpdate | OwnUpdate | GradientUpdate


def updates_for(
    cpds: Mapping[Name, Any],
    states: Domain,
    frozen: Any,
    pseudo_counts: Any,
    settings: Settings,
    rows: Rows | None = None,
) -> dict[Name, CPDUpdate]:
    """The update of each CPD that has a parameter left free, by child. The `rows` give continuous inputs units."""
    frozen, found = by_name(frozen, cpds, "the child of a CPD"), dict[Name, CPDUpdate]()
    if keyed := isinstance(pseudo_counts := as_dict(pseudo_counts, cpds), Mapping):
        check_keys("pseudo_counts", pseudo_counts, cpds, "the child of a CPD")
    for child, cpd in cpds.items():
        held, title = frozen.get(child, False), cpd.title()
        extra = pseudo_counts.get(child, 0.0) if keyed else pseudo_counts if child in states else 0.0
        if isinstance(extra, BDeu):
            extra = extra.rows / prod([size or 1 for size in cpd.sizes])
        if cpd.as_table() is cpd:
            axes = axes_of(cpd.scope, cpd.states)
            mask = mask_of(held, cpd.sizes, title, axes)
            extra = checked_pseudo_counts(extra, cpd.sizes, title, axes)
            if not mask.all():
                found[child] = TableUpdate(mask, extra)
            continue
        names = [name for name, _ in cpd.leaf_kinds()]
        labels = {name: cpd.parameter_axes(name, states) for name in names}
        masks = _masks(cpd.frozen_in_full(held), names, cpd.fit_arrays()[0], title, labels)
        extra = _one_number(extra, title) if masks else 0.0
        if not all(mask.all() for mask in masks):
            own = states.subset(states.numbered([name for name in cpd.discrete if name in states]))
            guide = Guide(own, _by_name(names, masks), extra, cpd)
            if cpd.has_update(guide) and (cpd.continuous or not settings.l2):
                found[child] = OwnUpdate(masks, guide)
            else:
                found[child] = GradientUpdate(cpd, masks, guide, settings, states, rows)
    return found


def _by_name(names: list[Any], masks: list[Array]) -> dict[Any, Array]:
    """The masks of leaves that have one name go end to end."""
    groups = {name: [mask for own, mask in zip(names, masks) if own == name] for name in names}
    return {name: own[0] if len(own) == 1 else np.concatenate(own, axis=None) for name, own in groups.items()}


def _masks(held: Any, names: list[Any], leaves: list[Array], title: str, axes: Any) -> list[Array]:
    whole = isinstance(held, bool | np.bool_)
    return leaf_masks(
        dict.fromkeys(names, held) if whole else held, names, leaves, f"a parameter of {title}", axes
    )


def _one_number(given: Any, title: str) -> float:
    if np.ndim(given):
        raise ModelError(
            f"{title} is no table, so its pseudo-counts are one number. Give them in a dict by child."
        )
    return float(checked_pseudo_counts(given, (), title))
