"""Probabilistic relational models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import networkx as nx
import numpy as np

from pgmjax.core.aliases import Frozen, NameOrNames, PseudoCounts, TableLike
from pgmjax.core.arrays import Array
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import Indexed, States, order_of, settled
from pgmjax.core.names import as_names
from pgmjax.factors.compact.base import CompactCPD, TableOrCompact
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.evidence import gather
from pgmjax.learning.objectives import counts_of
from pgmjax.learning.settings import Fit, FitSettings, Settings, with_settings
from pgmjax.models.conditional import ConditionalBayesianNetwork
from pgmjax.models.editing import CPDs
from pgmjax.models.model import listed
from pgmjax.models.networks import BayesianNetwork
from pgmjax.models.relational.arguments import (
    RELATIONAL_FIT_TEXTS,
    RELATIONAL_TEXTS,
    SkeletonLike,
    WorldEvidence,
)
from pgmjax.models.relational.families import Dependency, Related, patterns
from pgmjax.models.relational.fitting import RelationalProblem, worlds_of
from pgmjax.models.relational.given import GivenWorlds
from pgmjax.models.relational.grounding import GroundSize, GroundVariables
from pgmjax.models.relational.guards import as_guard
from pgmjax.models.relational.layout import Layout
from pgmjax.models.relational.skeleton import Atom, Attribute, as_atom, typed
from pgmjax.models.relational.template import RelationalModel


class PRM(RelationalModel):
    """A probabilistic relational model: one template CPD for each attribute, which all its ground variables share.

    Args:
        attributes: The declaration of each `Attribute`.
        cpds: A table or compact CPD for each attribute. Its child is an atom such as `"Grade(s, c)"`, in which a
            bare name is a logical variable. A parent is an atom over the child's variables, or is `Related`.

    Example:
        >>> attributes = [pj.Attribute("Spark", "wire"), pj.Attribute("Fire")]
        >>> spark = pj.TableCPD("Spark(w)", [], [0.7, 0.3])
        >>> fire = pj.TableCPD("Fire", [pj.Related("Spark(w)", aggregate="exists")], [[0.8, 0.2], [0.1, 0.9]])
        >>> pj.PRM(attributes, [spark, fire]).query({"wire": ["a", "b"]}, "Fire").values.round(3)
        array([0.443, 0.557])
    """

    _static = "attributes", "_dependencies"
    # Each CPD alone in a network, which gives it its labels and checks whatever comes back from JAX.
    _parts: tuple[ConditionalBayesianNetwork, ...]
    _dependencies: tuple[Dependency, ...]

    def __init__(self, attributes: Iterable[Attribute], cpds: Iterable[TableOrCompact]) -> None:
        declared = self._declare(attributes)
        pairs = [_read(cpd, declared) for cpd in listed(cpds, (TableCPD, CompactCPD), type(self).__name__)]
        children = [dependency.child.name for dependency, _ in pairs]
        for name in declared:
            if (count := children.count(name)) != 1:
                raise ModelError(f"the attribute {name} needs one CPD, but has {count}")
        self.__dict__.update(
            _dependencies=tuple(d for d, _ in pairs), _parts=tuple(part for _, part in pairs)
        )

    def _children(self) -> list[Any]:
        return [part._children()[0] for part in self._parts]

    def _child_names(self) -> list[str]:
        own = [part._child_names()[0].removeprefix("factors[0]") for part in self._parts]
        return [f"cpds[{each.child.name!r}]{rest}" for each, rest in zip(self._dependencies, own)]

    def _taken_apart(self) -> tuple[Sequence[Any], tuple[Any, ...]]:
        children, own = super()._taken_apart()
        return children, (own, *[part._taken_apart()[1] for part in self._parts])

    @classmethod
    def _rebuilt(cls, static: tuple[Any, ...], children: Any) -> Self:
        model, parts = super()._rebuilt(static[0], ()), zip(static[1:], children)
        model.__dict__["_parts"] = tuple(
            [ConditionalBayesianNetwork._rebuilt(s, [leaf]) for s, leaf in parts]
        )
        return model

    @property
    def cpds(self) -> Mapping[str, TableOrCompact]:
        """Each template CPD by its attribute, in the order given."""
        return CPDs({each.child.name: part.factors[0] for each, part in zip(self._dependencies, self._parts)})

    def cpd(self, attribute: str) -> TableOrCompact:
        """The template CPD of one attribute.

        Args:
            attribute: The attribute's name, without arguments.

        Returns:
            The CPD that all its ground variables share.
        """
        if not isinstance(attribute, str):
            raise EvidenceError(f"cpd takes the name of one attribute, not {attribute!r}")
        return self.cpds[self._asked(attribute)[0]]

    @property
    def graph(self) -> nx.DiGraph:
        """The template dependency graph: an edge to each attribute from those among its parents and guards."""
        graph = nx.DiGraph()
        graph.add_nodes_from(attribute.name for attribute in self.attributes)
        for child, parents, *_ in self._dependencies:
            atoms = [atom for parent in parents for atom in _atoms(parent)]
            graph.add_edges_from([(atom.name, child.name) for atom in atoms if atom.name in graph])
        return graph

    @documented(RELATIONAL_TEXTS)
    def size(self, skeleton: SkeletonLike) -> GroundSize:
        """How large the ground network would be, without grounding it.

        Returns:
            Its `variables`, its `factors`, the `slots` in all their scopes, and about how many `bytes` it takes. The
            slots count every binding that a guard's relations allow, so its other tests may leave fewer.
        """
        variables = self._variables(skeleton)
        slots = variables.count
        for child, parents, *_ in self._dependencies:
            for parent in parents:
                if isinstance(parent, Related):
                    random = sum(atom.name in variables.attributes for atom in _atoms(parent))
                    slots += random * sum(pattern.count for pattern in patterns(variables, child, parent))
                else:
                    slots += variables.counts[child.name]
        return GroundSize(variables.count, variables.count, slots)

    @documented(RELATIONAL_TEXTS)
    def ground(self, skeleton: SkeletonLike, *, ancestors_of: NameOrNames | None = None) -> BayesianNetwork:
        """The Bayesian network that the template stands for on a skeleton.

        Args:
            ancestors_of: Some ground variables. Only they and their ancestors are then grounded.

        Returns:
            A `BayesianNetwork` with a variable for each legal tuple of each attribute.

        Raises:
            TooLarge: If it would not fit in memory.
            ModelError: If the ground network has a cycle. The message lists it.

        Example:
            >>> coins = pj.PlateModel([pj.Attribute("Heads", "coin")], [pj.TableCPD("Heads(c)", [], [0.2, 0.8])])
            >>> coins.ground({"coin": ["penny", "dime"]}).variables
            ['Heads(penny)', 'Heads(dime)']
        """
        variables = self._variables(skeleton)
        if ancestors_of is None:
            return self._layout(variables).closed(self._checked())
        last = [variables.starts[name] + at for name, at in map(variables.find, as_names(ancestors_of))]
        layout = Layout(variables, self._dependencies, self._recursive, np.array(last, np.int64))
        return layout.closed(self._checked())

    @documented(RELATIONAL_FIT_TEXTS)
    @with_settings()
    def fit(
        self,
        skeleton: SkeletonLike | Sequence[SkeletonLike],
        given: WorldEvidence | Sequence[WorldEvidence],
        *,
        hidden: NameOrNames = (),
        weights: TableLike | None = None,
        frozen: Frozen = (),
        pseudo_counts: PseudoCounts = 0.0,
        **settings: Unpack[FitSettings],
    ) -> Fit[Self]:
        """Fit each template CPD to all its copies at once: by counting, or by EM from its own parameters.

        A probability of zero stays zero.

        Args:
            frozen: The attributes whose CPDs stay, or a dict from attributes to masks.
            pseudo_counts: What is added to each count: one number, or a dict by attribute.

        Returns:
            A `Fit`, whose `model` is a new template.

        Example:
            >>> coins = pj.PlateModel([pj.Attribute("Heads", "coin")], [pj.TableCPD("Heads(c)", [], [0.5, 0.5])])
            >>> coins.fit({"coin": 4}, {"Heads": [1, 1, 0, 1]}).model.cpd("Heads").values
            array([0.25, 0.75])
        """
        checked = Settings(**settings)
        worlds = worlds_of(self, skeleton, given, hidden, weights)
        return RelationalProblem(self, worlds, frozen, pseudo_counts, checked).fit()

    def _expected(self, given: GivenWorlds, weights: Array) -> tuple[Array, dict[str, Array]]:
        """Each world's log-probability, and the expected counts of every template that is a table."""
        product, layout = self._unrolled(given.variables)._product, self._layout(given.variables)
        log_totals, of_blocks = counts_of(
            product, gather(product.domain, given.hard.to_cases(), None), weights
        )
        counts = {name: np.zeros(cpd.sizes) for name, cpd in self.cpds.items() if cpd.as_table()}
        block = 0
        for origin, scopes in zip(layout.origins, layout.scopes):
            if (name := self._dependencies[origin].child.name) in counts:
                counts[name] += of_blocks[block]
            block += len(scopes) if product.blocks[block].form.compact else 1
        return log_totals, counts

    def _network(self, variables: GroundVariables) -> BayesianNetwork:
        return self._layout(variables).opened(self._checked())

    def _layout(self, variables: GroundVariables) -> Layout:
        def made() -> Layout:
            self.size(variables.skeleton).check()
            return Layout(variables, self._dependencies, self._recursive, None)

        return variables.skeleton.memo.get((self.attributes, self._dependencies), made)

    @property
    def _recursive(self) -> bool:
        return not nx.is_directed_acyclic_graph(self.graph)

    def _checked(self) -> list[TableOrCompact]:
        """The template CPDs, checked as far as they can be, and normalised if they are concrete."""
        products = [part._product.validated() for part in self._parts]
        return [product.blocks[0].factor(0, product.domain) for product in products]  # type: ignore[misc]


def _atoms(parent: Atom | Related) -> list[Atom]:
    """A parent's own atom, and those in its guard."""
    if isinstance(parent, Atom):
        return [parent]
    return [as_atom(parent.atom), *[test.atom for test in as_guard(parent.where).tests]]


def _read(
    cpd: TableOrCompact, attributes: Mapping[str, Attribute]
) -> tuple[Dependency, ConditionalBayesianNetwork]:
    child, place, repeats = as_atom(cpd.child), cpd.title(), hasattr(cpd, "with_repeated_parents")
    signatures = {name: attribute.classes for name, attribute in attributes.items()}
    typed([child], signatures, place)
    if child.variables != child.arguments:
        raise ModelError(f"{place}: the child needs a different logical variable for each argument")
    parents = tuple([name if isinstance(name, Related) else as_atom(name) for name in cpd.parents])
    states: dict[Any, States | None] = {cpd.child: attributes[child.name].states}
    for name, parent, declared in zip(cpd.parents, parents, cpd.declared):
        atom, *guards = _atoms(parent)
        typed([child, atom, *[each for each in guards if each.name in attributes]], signatures, place)
        states[name] = own = attributes[atom.name].states
        if isinstance(parent, Related):
            if parent.aggregate or not repeats:
                default = parent.default_states(own)
                known = default and isinstance(declared, Indexed) and order_of(declared, default) is not None
                states[name] = default if known else settled(declared) or default
        elif extra := [variable for variable in atom.variables if variable not in child.variables]:
            raise ModelError(
                f"{place}: its parent {atom} has arguments that the child lacks ({listing(extra)}), and so "
                "stands for many variables. In a PRM, pj.Related says which and how they combine."
            )
    part = ConditionalBayesianNetwork([cpd], cpd.parents, {name: own for name, own in states.items() if own})
    labels = tuple([part.states[name] for name in cpd.scope])
    for parent, own in zip(parents, labels):
        if isinstance(parent, Related) and parent.bins and len(own) <= len(parent.bins):
            raise ModelError(f"{place}: {parent} has {len(parent.bins) + 1} bins, but only {len(own)} states")
    return Dependency(child, parents, labels, repeats), part
