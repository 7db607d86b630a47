"""The contents of a Bayesian network in which some variables, or all, are continuous."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

import numpy as np

from pgmjax.core.arrays import is_traced
from pgmjax.core.encoding import measurement
from pgmjax.core.errors import EvidenceError, ModelError, UnobservedParent
from pgmjax.core.labels import Domain
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import point
from pgmjax.factors.compact.labelled import Kind
from pgmjax.factors.cpd import ContinuousCPD, kinds_of, on_measurements
from pgmjax.factors.tables.checks import declared_by
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.continuous.conditionals import HybridProduct, Wiring
from pgmjax.inference.evidence import Variables
from pgmjax.inference.product import Product
from pgmjax.learning.rows import Expected, Rows, of_mixed
from pgmjax.models.contents import ContinuousContents, product_from


@final
class HybridContents(ContinuousContents):
    """The CPDs as they were given, or as they came back from JAX."""

    def __init__(self, static: Wiring, parameters: Sequence[Any]) -> None:
        self.static, self.parameters, self.variables = static, parameters, static.variables
        self._joint: HybridProduct | None = None

    @classmethod
    def of(cls, factors: Sequence[Any], states: Mapping[Name, Any], order: list[Name]) -> "HybridContents":
        """From CPDs whose parents form no cycle."""
        cpds = list(factors)
        continuous = {c.child: c for c in cpds if c.child in c.continuous}
        if labelled := [name for name in states if name in continuous]:
            raise ModelError(f"{labelled[0]} is continuous, but states= gives it states")
        for cpd in cpds:
            _check_kinds(cpd, continuous)
        if tagged := any(getattr(cpd, "tags", ()) for cpd in cpds):
            states = {n: own for n, own in declared_by(cpds).items() if n not in continuous} | dict(states)
        discrete = _discrete_part(cpds, states, continuous)
        domain = Domain((), ()) if discrete is None else discrete.domain
        if tagged:
            # To a logistic CPD, a continuous parent is a flag.
            cpds = [
                cpd.arranged([domain.get(name, (0, 1)) for name in cpd.scope])
                if hasattr(cpd, "tags")
                else cpd
                for cpd in cpds
            ]
        for cpd in cpds:
            for name, size in zip(cpd.discrete, cpd.sizes) if cpd.continuous else ():
                if size != len(domain[name]):
                    raise ModelError(
                        f"{name} has {len(domain[name])} states, but its axis in {cpd.title()} has {size}"
                    )
        linear = [(cpd.discrete, cpd.continuous) for cpd in cpds if cpd.as_linear()]
        wiring = Wiring(Variables(domain, Names(order)), {cpd.child: cpd.parents for cpd in cpds}, linear)
        contents = cls(wiring, cpds)
        # Trying each table once finds any label that is wrong now, and not at the first question.
        for cpd in contents.joint.switches.values():
            cpd.log_table(np.zeros((1, len(cpd.continuous))), tuple(domain[name] for name in cpd.discrete))
        return contents

    @property
    def joint(self) -> HybridProduct:
        # What is made of traced numbers belongs to the trace in which it was made, and so is not kept.
        if self._joint is not None:
            return self._joint
        states, continuous = self.variables.discrete, self.variables.continuous
        cpds = [c.settled() if c.continuous else c for c in self.parameters]
        discrete = _discrete_part(cpds, states, continuous)
        mixed = [
            on_measurements(cpd, states) for cpd in cpds if any(name in continuous for name in cpd.scope)
        ]
        joint = HybridProduct(self.static, discrete, mixed)
        self._joint = None if is_traced(self.parameters) else joint
        return joint

    @property
    def scopes(self) -> Iterable[Sequence[Name]]:
        return [(*parents, child) for child, parents in self.static.parents.items()]

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [(cpd.child, kind) for cpd in self.parameters for kind in kinds_of(cpd)]

    def cpd(self, variable: Name) -> Any:
        """The CPD of a variable."""
        (name,), states = self.variables.asked([variable]).names, self.variables.discrete
        cpd = self.parameters[self.static.places[name]]
        if any(each not in states for each in cpd.scope):
            return cpd
        # The discrete network's copy has the model's labels.
        product = self.joint.product
        assert product is not None
        block, row = product.structure.factor_at(product.structure.owners[states.number(name)])
        return product.blocks[block].factor(row, states, product.checked)

    def parameter_count(self, children: Iterable[Name]) -> int:
        """How many parameters are free in the CPDs of these children."""
        mixed = {cpd.child: cpd for cpd in self.joint.cpds}
        return sum((mixed.get(name) or self.cpd(name)).parameter_count for name in children)

    def expected(self, rows: Rows, children: Iterable[Name]) -> Expected:
        """The E-step, for the tables and for the other CPDs of these children."""
        wanted = set(children)
        cpds = [cpd for cpd in self.parameters if cpd.continuous and cpd.child in wanted]
        try:
            return of_mixed(self.joint, self.variables.given(rows.cases), rows, cpds)
        except UnobservedParent as error:
            raise error.in_a_fit() from None

    def with_values(self, cpds: Mapping[Name, Any], interventions: Mapping[Name, Any]) -> list[Any]:
        """The CPDs without the continuous variables that are set, whose values join their children's CPDs."""
        states = self.variables.discrete
        values = {n: measurement(n, value) for n, value in interventions.items() if n not in states}
        if gaps := [name for name, value in values.items() if not is_traced(value) and np.isnan(value)]:
            raise EvidenceError(f"{gaps[0]} must be set to a number")
        mixed, kept = {cpd.child: cpd for cpd in self.joint.cpds}, []
        for child, cpd in cpds.items():
            if child not in values:
                set_here = {name: values[name] for name in cpd.parents if name in values}
                kept.append(_reduced(mixed[child], set_here, states) if set_here else cpd)
        return kept


def _check_kinds(cpd: Any, continuous: Mapping[Name, ContinuousCPD]) -> None:
    """Refuse a CPD that takes a variable for one of the other kind."""
    if cpd.child not in cpd.scope:
        raise ModelError(
            f"{cpd!r} is for a vector, which only an HMM can emit. Give each component a CPD of its own."
        )
    expected = set(cpd.continuous)
    for name in cpd.parents:
        if name not in continuous:
            if name in expected:
                hint = " List it in discrete=." * (cpd.as_linear() is cpd)
                raise ModelError(f"{cpd.title()} takes {name} to be continuous, but it is discrete.{hint}")
        elif name not in expected and not hasattr(cpd, "with_continuous_parents"):
            raise ModelError(
                f"{cpd.title()} takes {name} to be discrete, but it is continuous. A discrete child of "
                "a continuous parent is a ThresholdCPD or a LogisticCPD."
            )
        elif not continuous[name].as_linear():
            raise ModelError(f"{name} is not linear Gaussian, so it cannot be a parent of {cpd.child}")


def _discrete_part(cpds: list[Any], states: Any, continuous: Any) -> Product | None:
    """The product of the discrete variables, in which a child of continuous parents is uniform."""
    own = [cpd for cpd in cpds if cpd.child not in continuous]
    own = [_uniform(c, c.sizes[-1]) if any(name in continuous for name in c.parents) else c for c in own]
    order = list(states) if len(states) == len(own) else [cpd.child for cpd in own]
    return product_from(own, states, order, directed=True) if own else None


def _uniform(cpd: Any, size: int) -> TableCPD:
    labels = getattr(cpd, "declared", [None])[-1]
    return TableCPD(cpd.child, [], np.full(size, 1 / size), states=labels and {cpd.child: labels})


def _reduced(cpd: Any, values: dict[Name, Any], states: Domain) -> Any:
    """A CPD with some of its continuous parents set."""
    if line := cpd.as_linear():
        return line.reduce(values)
    if len(values) < len(cpd.continuous):
        raise EvidenceError(
            f"do must set all of the continuous parents of {cpd.child}, or none: {cpd.continuous}"
        )
    table = cpd.log_table(point(cpd.continuous, values)[None], tuple(states[name] for name in cpd.discrete))
    return TableCPD(cpd.child, cpd.discrete[:-1], log_values=table[0])
