"""Relational Markov networks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, Self, Unpack, final

import numpy as np

from pgmjax.core.aliases import ArrayLike, Frozen, NameOrNames, TableLike
from pgmjax.core.arrays import Array, as_floats, check_entries, is_traced, namespace
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import States
from pgmjax.core.names import as_scope
from pgmjax.core.parameters import Found, Tag, Tagged, read, real_array, state_axes
from pgmjax.factors.tables.checks import check_precision, check_range, checked_entries
from pgmjax.learning.objectives import Approximation, fitting_by
from pgmjax.learning.settings import Fit, FitSettings, Settings, with_settings
from pgmjax.models.model import listed
from pgmjax.models.networks import MarkovNetwork
from pgmjax.models.relational.arguments import (
    RELATIONAL_FIT_TEXTS,
    RELATIONAL_TEXTS,
    SkeletonLike,
    WorldEvidence,
)
from pgmjax.models.relational.fitting import fit_undirected, worlds_of
from pgmjax.models.relational.grounding import (
    BindingPattern,
    GroundSize,
    GroundVariables,
    copies,
    ground_network,
)
from pgmjax.models.relational.guards import as_guard
from pgmjax.models.relational.skeleton import Atom, Attribute, as_atom, typed
from pgmjax.models.relational.template import RelationalModel


@final
class TemplateFactor(Tagged):
    """A factor of a `RelationalMarkovNetwork`, which is copied for every binding of its atoms' logical variables.

    It is a table of `values` or of `log_values`, or else `exp(weight * feature)`.

    Args:
        scope: Its atoms, such as `["Label(u)", "Label(v)"]`.
        values: A table of weights that are not negative, with an axis for each atom.
        log_values: The same in natural logarithms.
        feature: A fixed table, or a function that takes a label for each atom and gives a number.
        weight: The one number that multiplies the feature.
        where: A guard that a binding must meet, on the skeleton's relations or on the objects. Without one, both
            (u, v) and (v, u) count, and so does u = v. `"u != v"` leaves that out, and `"u < v"` takes each pair once.

    Attributes:
        parameters: The table or the weight, which is the one leaf of the pytree.

    Example:
        >>> pj.TemplateFactor(["X(u)", "X(v)"], feature=lambda a, b: a == b, weight=0.7, where="u < v")
        <TemplateFactor on (X(u), X(v)) where u < v>
    """

    _leaves, _static = ("parameters",), ("scope", "where", "is_log", "feature", "fits_float32", "tags")
    parameters: Array
    scope: tuple[Atom, ...]
    where: str | None
    is_log: bool
    # None, a function, or a table as nested tuples.
    feature: Any
    fits_float32: bool

    def __init__(
        self,
        scope: str | Sequence[str | Atom],
        values: TableLike | None = None,
        *,
        log_values: TableLike | None = None,
        feature: TableLike | Callable[..., float] | None = None,
        weight: ArrayLike | None = None,
        where: str | None = None,
    ) -> None:
        atoms = scope if isinstance(scope, tuple) and not isinstance(scope, Atom) else as_scope(scope)
        self.__dict__.update(scope=tuple(map(as_atom, atoms)), where=where)
        as_guard(where)
        axes, found = state_axes(map(str, self.scope)), Found()
        if feature is None and weight is None:
            parameters, is_log, fits, found = checked_entries(values, log_values, self.title, lambda _: axes)
        elif feature is None or weight is None or values is not None or log_values is not None:
            raise ModelError(f"{self.title()} needs either a table, or both feature= and weight=")
        else:
            parameters, is_log, fits = self._weight(weight), True, True
            if not callable(feature):
                feature, found = read(feature, f"the feature of {self.title()}", axes)
                feature = _nested(self._finite(feature).tolist())
        self.__dict__.update(parameters=parameters, is_log=is_log, feature=feature, fits_float32=fits)
        name = "parameters" if feature is None else "feature"
        self.__dict__["tags"] = tuple(
            [Tag(name, at - len(axes), at, own) for at, own in enumerate(found) if own]
        )

    def _move(self, tags: Sequence[Tag], labels: Sequence[States]) -> None:
        if self.feature is None:
            return super()._move(tags, labels)
        self.__dict__["feature"] = np.array(self.feature)
        super()._move(tags, labels)
        self.__dict__["feature"] = _nested(self.feature.tolist())

    def __repr__(self) -> str:
        return f"<TemplateFactor on ({listing(self.scope)}){f' where {self.where}' * bool(self.where)}>"

    def title(self) -> str:
        """How messages refer to this factor."""
        return f"the template factor on ({listing(self.scope)})"

    def table(self, labels: Sequence[States]) -> Array:
        """The checked entries for atoms with these states, as logarithms if `is_log`."""
        sizes = tuple(map(len, labels))
        if self.feature is None:
            check_precision(self.parameters, self.fits_float32, self.title)
            table = as_floats(self.parameters)
            if not is_traced(table):
                check_range(table, self.is_log, self.title)
        else:
            weight, feature = self._weight(self.parameters), self.feature
            if callable(feature):
                found = self._finite([feature(*state) for state in product(*labels)])
                feature = found.reshape(sizes + found.shape[1:])
            table = as_floats(weight * namespace(weight).asarray(feature, weight.dtype))
        if table.shape != sizes:
            raise ModelError(
                f"{self.title()} has shape {table.shape}, but its attributes have {sizes} states"
            )
        return table

    def _weight(self, given: Any) -> Array:
        weight = real_array(given, what := f"the weight of {self.title()}")
        if weight.shape:
            raise ModelError(f"{what} must be one number, but has shape {weight.shape}")
        check_entries(weight, abs(weight) < np.inf, what, "finite")
        return weight

    def _finite(self, given: Any) -> Array:
        feature = real_array(given, what := f"the feature of {self.title()}")
        if is_traced(feature):
            raise ModelError(
                f"{what} is traced, but only its weight can be. Use log_values= for a traced table."
            )
        check_entries(feature, abs(feature) < np.inf, what, "finite")
        return feature


def _nested(items: Any) -> Any:
    return tuple(map(_nested, items)) if isinstance(items, list) else items


@final
class RelationalMarkovNetwork(RelationalModel):
    """A template of Markov networks: a world's probability is in proportion to the product of its factors' copies.

    Args:
        attributes: The declaration of each `Attribute`.
        factors: Each `TemplateFactor`. A guard may not test an attribute: put that in the scope.

    Example:
        >>> agree = pj.TemplateFactor(["X(u)", "X(v)"], [[2, 1], [1, 2]], where="u < v")
        >>> pj.RelationalMarkovNetwork([pj.Attribute("X", "item")], [agree]).ground({"item": 3})
        <MarkovNetwork: 3 variables, 3 factors>
    """

    _leaves, _static = ("factors",), ("attributes",)
    factors: tuple[TemplateFactor, ...]

    def __init__(self, attributes: Iterable[Attribute], factors: Iterable[TemplateFactor]) -> None:
        declared = self._declare(attributes)
        arranged = []
        for factor in listed(factors, (TemplateFactor,), "RelationalMarkovNetwork"):
            typed(factor.scope, {name: each.classes for name, each in declared.items()}, factor.title())
            arranged.append(factor.arranged([declared[atom.name].states for atom in factor.scope]))
            _table(arranged[-1], declared)
            if random := [test.atom for test in as_guard(factor.where).tests if test.atom.name in declared]:
                raise ModelError(
                    f"{factor.title()}: {random[0]} is random, so it goes in the scope and not the guard"
                )
        self.__dict__["factors"] = tuple(arranged)

    @documented(RELATIONAL_TEXTS)
    def size(self, skeleton: SkeletonLike) -> GroundSize:
        """How large the ground network would be, without grounding it.

        Returns:
            Its `variables`, its `factors`, the `slots` in all their scopes, and about how many `bytes` it takes. They
            count every binding that a guard's relations allow, so its other tests may leave fewer.
        """
        variables = self._variables(skeleton)
        counts = [sum(pattern.count for pattern in _patterns(factor, variables)) for factor in self.factors]
        return GroundSize(
            variables.count, sum(counts), sum(n * len(f.scope) for n, f in zip(counts, self.factors))
        )

    @documented(RELATIONAL_TEXTS)
    def ground(self, skeleton: SkeletonLike) -> MarkovNetwork:
        """The Markov network that the template stands for on a skeleton.

        Returns:
            A `MarkovNetwork` with a variable for each legal tuple of each attribute.

        Raises:
            TooLarge: If it would not fit in memory. That is known before any of it is built.
        """
        variables = self._variables(skeleton)
        self.size(variables.skeleton).check()
        blocks = []
        for factor in self.factors:
            bindings = as_guard(factor.where).applied(variables, _patterns(factor, variables)).bindings
            scopes = variables.scopes(factor.scope, bindings)
            blocks += copies(scopes, _table(factor, variables.attributes), is_log=factor.is_log)
        return ground_network(variables.domain, blocks)

    @documented(RELATIONAL_FIT_TEXTS)
    @with_settings()
    def fit(
        self,
        skeleton: SkeletonLike | Sequence[SkeletonLike],
        given: WorldEvidence | Sequence[WorldEvidence],
        *,
        hidden: NameOrNames = (),
        inputs: NameOrNames = (),
        weights: TableLike | None = None,
        frozen: Frozen = (),
        method: str | Approximation = "likelihood",
        **settings: Unpack[FitSettings],
    ) -> Fit[Self]:
        """Fit the parameters that each template factor's copies share, by L-BFGS from their own values.

        Args:
            inputs: The attributes to condition on and not predict. They can have no gaps.
            frozen: The template factors to leave alone, by their places in `factors`, or a dict from those to masks.
            method: `"likelihood"` is exact. `"pseudo-likelihood"` needs no Z, but needs complete worlds. `"compress"`
                and `"gibbs"` approximate the likelihood, and `pj.approximate.Compression` and `Sampling` have their
                settings.

        Returns:
            A `Fit`, whose `model` is a new template.
        """
        checked = Settings(**settings)
        worlds = worlds_of(self, skeleton, given, hidden, weights)
        return fit_undirected(self, worlds, self._asked(inputs), frozen, *fitting_by(method, checked))


def _patterns(factor: TemplateFactor, variables: GroundVariables) -> list[BindingPattern]:
    return as_guard(factor.where).patterns(variables, factor.scope)


def _table(factor: TemplateFactor, attributes: Mapping[str, Attribute]) -> Array:
    return factor.table([attributes[atom.name].states for atom in factor.scope])
