"""Bayesian networks, Markov networks and Gaussian fields, each of which converts to the others."""

from abc import ABCMeta
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from inspect import Signature, signature
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self, Unpack

import networkx as nx
import numpy as np

from pgmjax.analysis.canonical import Factorization, canonical_terms, factorize
from pgmjax.analysis.clique_trees import conditionals, triangulated
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import (
    Assignment,
    Frame,
    Frozen,
    NameOrNames,
    PseudoCounts,
    RowWeights,
    SparseMatrix,
    StateLabels,
    TableLike,
)
from pgmjax.core.arrays import Array, is_pandas, is_traced, namespace, unshared
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, counted, listing
from pgmjax.core.labels import Domain, distinct, stateless
from pgmjax.core.matrices import SINGULAR, set_at
from pgmjax.core.names import Name, Names, as_names
from pgmjax.core.parameters import Axis, read
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.cpd import CPD, ContinuousCPD, standard_form
from pgmjax.factors.gaussian.canonical import CanonicalFactor
from pgmjax.factors.gaussian.forms import finite, listed_entries, upper_triangle, variable_axis, vector
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.factors.tables.factor import Factor, Table
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.graph import is_separated
from pgmjax.graph.graphs import new_graph
from pgmjax.inference.continuous.joint import GaussianField, Triangle
from pgmjax.inference.evidence import Variables
from pgmjax.learning.fields import of_factors, of_matrix
from pgmjax.learning.gradient import Leaves
from pgmjax.learning.objectives import Approximation
from pgmjax.learning.rows import Rows
from pgmjax.learning.settings import Fit, FitSettings, mask_of
from pgmjax.models import editing
from pgmjax.models.annotations import NO_ANNOTATIONS, Annotation, Annotations
from pgmjax.models.blank import blank_cpds, blank_factors, states_in
from pgmjax.models.contents import (
    CanonicalContents,
    DiscreteContents,
    FactorModel,
    MatrixContents,
    product_from,
)
from pgmjax.models.directed import DirectedModel
from pgmjax.models.hybrid import HybridContents
from pgmjax.models.model import listed
from pgmjax.models.undirected import UndirectedModel

if TYPE_CHECKING:
    pass

_ROUNDING = SINGULAR * np.finfo(float).eps


class _LearnOptions(FitSettings, total=False):
    """The keywords that every `learn` hands on to `fit`."""

    hidden: NameOrNames
    weights: RowWeights | None
    frozen: Frozen


class _DirectedOptions(_LearnOptions, total=False):
    pseudo_counts: PseudoCounts


class _UndirectedOptions(_LearnOptions, total=False):
    method: str | Approximation


@documented
class BayesianNetwork(DirectedModel):
    """A Bayesian network: P(x) is the product of one CPD for each variable, whose parents form no cycle.

    Some of the variables, or all, may be continuous. They are in the order of `states` if that names them all, and
    otherwise in the order of the CPDs. `pj.load` reads a network from a file, and `learn` fits one to a table.

    Args:
        cpds: A CPD for each variable: a `TableCPD`, a compact one such as `NoisyOr`, or a continuous one such as
            `LinearGaussian`.

    Raises:
        ModelError: A variable has no CPD or two, the parents form a cycle, or the CPDs disagree about its states.

    Example:
        >>> rain = pj.TableCPD("rain", [], [0.8, 0.2])
        >>> wet = pj.TableCPD("wet", ["rain"], [[0.9, 0.1], [0.4, 0.6]])
        >>> bn = pj.BayesianNetwork([rain, wet], states={"rain": ["no", "yes"], "wet": ["no", "yes"]})
        >>> bn.query("rain", {"wet": "yes"}).values
        array([0.4, 0.6])
    """

    _KINDS = *DirectedModel._KINDS, ContinuousCPD
    _static = ("_annotations",)
    _annotations = NO_ANNOTATIONS

    def __init__(self, cpds: Iterable[CPD], states: StateLabels | None = None) -> None:
        self._connect(cpds, Names(), states or {})

    @staticmethod
    def learn(
        graph: "nx.DiGraph",
        frame: Frame,
        *,
        states: StateLabels | None = None,
        continuous: NameOrNames = (),
        **options: Unpack[_DirectedOptions],
    ) -> "Fit[BayesianNetwork]":
        """Fit a network with a known graph to a table of data. `pj.learn_graph` finds the graph too.

        A discrete variable gets a `TableCPD`, or a softmax `LogisticCPD` if it has continuous parents. A continuous
        variable gets a `LinearGaussian`.

        Args:
            graph: The DAG, with an edge from each parent to its child.
            frame: The data, with a column for each variable that is not hidden. A gap is summed out.
            states: A dict from variables to their labels. Any other has the categories of its column, or the sorted
                labels seen. A hidden variable must be here or in `continuous`, and so must a column of many
                different whole numbers.
            continuous: The continuous variables. A column of floats that are not all whole is continuous anyway.
            **options: Any keyword of `fit`, such as `hidden`, `weights` and `pseudo_counts`.

        Returns:
            A `Fit`, whose `.model` is the network.

        Example:
            >>> days = pd.DataFrame({"rain": ["no", "no", "no", "yes"], "grass": ["dry", "dry", "wet", "wet"]})
            >>> bn = pj.BayesianNetwork.learn(nx.DiGraph([("rain", "grass")]), days).model
            >>> bn.query("rain", {"grass": "wet"}).values.round(2)
            array([0.5, 0.5])
        """
        labels = states_in(graph, frame, states, continuous, "name it in continuous=")
        return BayesianNetwork(blank_cpds(graph, frame, labels), labels).fit(frame, **options)

    def _with_cpds(self, cpds: Iterable[Any]) -> "BayesianNetwork":
        return BayesianNetwork(cpds, self.states)._annotated(self._annotations)

    @property
    def annotations(self) -> Annotations:
        """The titles, descriptions and node positions that were read from a file or set by `annotate`.

        It maps each variable that has any to its `.title`, `.description`, `.position` and `.size`.
        Its own `.title` and `.description` are those of the network. They bear on no answer.
        """
        return self._annotations

    def annotate(
        self,
        variables: Mapping[Any, Annotation | Mapping[str, object]] | None = None,
        *,
        title: str | None = None,
        description: str | None = None,
    ) -> Self:
        """The same network with titles, descriptions or node positions, for `pj.save` to write.

        Args:
            variables: For some variables, a dict with any of `title`, `description`, `position` and
                `size`. What it leaves out stays as it is. Another network's `.annotations` will do too.
            title: The title of the whole network.
            description: The description of the whole network.

        Returns:
            A new network.

        Example:
            >>> bn = pj.BayesianNetwork([pj.TableCPD("rain", [], [0.8, 0.2])])
            >>> bn.annotate({"rain": {"title": "Rain overnight"}}).annotations["rain"].title
            'Rain overnight'
        """
        changes = {} if variables is None else variables
        if not isinstance(changes, Mapping):
            raise ModelError(f"annotate takes a dict by variable, not a {type(changes).__name__}")
        stateless(self.variables).numbered(list(changes))
        if isinstance(changes, Annotations):
            title = (changes.title or None) if title is None else title
            description = (changes.description or None) if description is None else description
        return copy(self)._annotated(self._annotations.updated(changes, title, description))

    def _annotated(self, annotations: Annotations, renamed: Mapping[Name, Name] | None = None) -> Self:
        """This network, which was just made, with those of some annotations that are about its variables."""
        self.__dict__["_annotations"] = annotations.carried(self.variables, renamed)
        return self

    def to_markov(self) -> "MarkovNetwork":
        """The same distribution with each CPD as a factor, so that Z = 1 and the graph is the moral graph.

        Returns:
            A `MarkovNetwork`; or if all the CPDs are linear Gaussian, a `GMRF` of canonical factors.

        Raises:
            ModelError: The network has continuous variables, and is not all linear Gaussian.
        """
        if not isinstance(self._contents, HybridContents):
            return MarkovNetwork(self.factors, self.states)
        if self.states or self._contents.joint.leaves:
            raise ModelError("only a network of tables, or one of linear Gaussian CPDs, is a Markov network")
        factors = [standard_form(cpd).to_factor() for cpd in self.factors]
        field: Any = MarkovNetwork(factors)
        if field._contents.joint.has_large_scale():
            # Far from 0 each constant holds the square of a mean, so one more makes up for their rounding.
            factors.append(CanonicalFactor(factors[0].scope[-1:], [[0]], None, -field.log_partition()))
            return MarkovNetwork(factors)
        return field  # type: ignore[no-any-return]

    def do(self, interventions: Mapping[Any, Any]) -> Self:
        """Intervene: set some variables from outside, so that their usual causes no longer bear on them.

        A constant has no density, so a continuous variable that is set to one leaves the network, and its value
        becomes part of its children's CPDs.

        Args:
            interventions: A dict from each variable to what it is set to. That is a label, or a number for a
                continuous variable; or a distribution, which is a dict from labels to probabilities, a list of
                them, or a `Gaussian`; or a CPD of the variable, which may have parents of its own.

        Returns:
            A new network of the same class.

        Raises:
            EvidenceError: A variable or a label is unknown.
            ModelError: A distribution does not sum to 1, or a CPD makes a cycle.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> round(bn.do({"grass": "wet"}).query("rain")["yes"], 3)  # Watering the grass says nothing about rain.
            0.2
            >>> round(bn.do({"rain": {"no": 0.5, "yes": 0.5}}).query("grass")["wet"], 3)
            0.45
        """
        cpds, values = editing.interventions(self, interventions)
        network = self.replace(*cpds)
        if not (values and isinstance(network._contents, HybridContents)):
            return network
        kept = network._contents.with_values(network.cpds, values)
        return self._edited(editing.Parts(kept, network.states, Names([cpd.child for cpd in kept])))

    def _edited(self, parts: editing.Parts) -> Self:
        return super()._edited(parts)._annotated(self._annotations, parts.names)


@dataclass(frozen=True)
class FactorNode:
    """A factor's node in a factor graph. It equals no variable's name, not even a number or a tuple."""

    number: int


class _DispatchToGMRF(ABCMeta):
    """Makes `MarkovNetwork(...)` itself, but no subclass, give a `GMRF` for canonical factors."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        network = super().__call__(*arguments, **keywords)
        if cls is MarkovNetwork and isinstance(network._contents, CanonicalContents):
            return GMRF._of()._hold(network._contents)
        return network

    @property
    def __signature__(cls) -> Signature:
        return signature(partial(cls.__init__, None))  # type: ignore[misc]


@documented
class MarkovNetwork(FactorModel, UndirectedModel, metaclass=_DispatchToGMRF):
    """A Markov network (Markov random field): P(x) is in proportion to a product of factors.

    Every factor counts, even one that is listed twice. The variables are those in `states`, in that order, and then
    the others as they first appear. One that is in no factor is uniform.

    Args:
        factors: Each a `Factor`, a `FactorBlock` or a discrete CPD. Or else all are `CanonicalFactor`, and the
            result is then a `GMRF`.

    Example:
        >>> pj.MarkovNetwork([pj.Factor(["A", "B"], [[3, 1], [1, 3]])]).query("A", {"B": 1}).values
        array([0.25, 0.75])
    """

    _FROZEN = "the place of a factor in the list that the network was built from"

    def __init__(
        self,
        factors: Iterable[Table | FactorBlock | CPD | CanonicalFactor],
        states: StateLabels | None = None,
    ) -> None:
        tables = listed(
            factors, (Factor, TableCPD, FactorBlock, CompactCPD, CanonicalFactor), "MarkovNetwork"
        )
        if CanonicalFactor not in set(map(type, tables)):
            tables = [t.to_factor() if isinstance(t, TableCPD) else t for t in tables]
            self._hold(DiscreteContents.of(product_from(tables, states or {}, [], directed=False)))
        elif states or not all(isinstance(factor, CanonicalFactor) for factor in tables):
            raise ModelError(
                "a MarkovNetwork is of tables or of canonical factors, which have no states, but not of both. "
                "A BayesianNetwork can mix discrete and continuous variables."
            )
        else:
            self._hold(CanonicalContents(Names(dict.fromkeys(n for f in tables for n in f.scope)), tables))

    @property
    def graph(self) -> nx.Graph:
        """The graph that joins every two variables that share a factor."""
        edges = (edge for scope in self._contents.scopes for edge in combinations(scope, 2))
        return new_graph(self.variables, edges)

    @property
    def factor_graph(self) -> nx.Graph:
        """A new bipartite networkx graph that joins each factor to its variables.

        A variable's node has `bipartite=0` and its `states`. A factor's has `bipartite=1` and the `factor`.
        """
        names, graph = self.variables, nx.Graph()
        graph.add_nodes_from(
            ((name, {"states": labels}) for name, labels in self.states.items()), bipartite=0
        )
        for number, scope in enumerate(self._product.structure.factor_scopes):
            graph.add_node(node := FactorNode(number), bipartite=1, factor=self.factors[number])
            graph.add_edges_from((node, names[variable]) for variable in scope)
        return graph

    def separated(self, x: NameOrNames, y: NameOrNames, given: NameOrNames = ()) -> bool:
        """Whether every path between two sets of variables passes through an observed one.

        Args:
            x: One name or a list of them.
            y: Another name or list.
            given: The variables that are observed.

        Returns:
            True if they are separated, which proves independence. False does not prove dependence.
        """
        return is_separated(self.graph, x, y, () if given is None else given)

    def to_bayesian(self, order: NameOrNames | None = None) -> "BayesianNetwork":
        """The same distribution as a Bayesian network, whose arrows have no causal meaning.

        The DAG is a triangulation of the graph, with no immorality. For a Gaussian field it is the minimal network,
        found by way of the dense covariance.

        Args:
            order: All the variables, in an order in which parents come before their children. By default, weighted
                min-fill picks one for a discrete network.

        Returns:
            A `BayesianNetwork`. Parents' states of probability zero get a uniform row.
        """
        if self.continuous:
            return BayesianNetwork(self.to_gaussian().to_cpds(order))
        backwards = None if order is None else as_names(order)[::-1]
        dag = triangulated(self.graph, self.states, backwards).to_dag()
        return BayesianNetwork(conditionals(self._product, dag), self.states)

    def canonical(self, reference: Assignment | None = None, *, normalize: bool = True) -> "MarkovNetwork":
        """The canonical parameterisation of a positive distribution.

        Each log-potential is 0 wherever one of its variables has its reference label.

        Args:
            reference: A dict of reference labels. A variable that is left out takes its first label.
            normalize: Whether the constant is ln P(reference). If not, it is the logarithm of that state's weight,
                which spares finding Z.

        Returns:
            A network with a factor for each subset of a factor's variables, smallest first. The first is the constant.

        Raises:
            ModelError: A factor has a zero.
        """
        self._check_discrete()
        return MarkovNetwork(canonical_terms(self, reference, normalize), self.states)

    def hammersley_clifford(self, graph: nx.Graph, *, tolerance: float = 1e-9) -> Factorization:
        """Test whether the distribution factorises over the cliques of an undirected graph.

        Args:
            graph: An undirected networkx graph on the variables.
            tolerance: How near to 0 a canonical log-potential must be to count as absent.

        Returns:
            A result that is true and has the `.factors`, or is false and has a `.violation`.

        Raises:
            ModelError: The test cannot decide, as may happen with zeros on a graph that is not chordal.
        """
        return factorize(self, self._product, graph, tolerance)

    def _fitted_leaves(self, frozen: Any, rows: Rows) -> Leaves:
        leaves = super()._fitted_leaves(frozen, rows)
        is_canonical = isinstance(self._contents, CanonicalContents)
        return of_factors(leaves, self.factors, self.variables, rows) if is_canonical else leaves

    @staticmethod
    def learn(
        graph: nx.Graph,
        frame: Frame,
        *,
        states: StateLabels | None = None,
        pairwise: bool = False,
        **options: Unpack[_UndirectedOptions],
    ) -> "Fit[MarkovNetwork]":
        """Fit a discrete network with a known graph to a table of data.

        Args:
            graph: The undirected graph.
            frame: The data, with a column for each variable that is not hidden. A gap is summed out.
            states: A dict from variables to their labels. Any other has the categories of its column, or the sorted
                labels seen.
            pairwise: Whether there is a table on each edge. By default there is one on each maximal clique.
            **options: Any keyword of `fit`, such as `hidden`, `weights`, `method` and `l2`.

        Returns:
            A `Fit`, whose `.model` is the network.
        """
        labels = states_in(graph, frame, states, (), "bin it with pandas.cut, or fit a pj.GMRF")
        return MarkovNetwork(blank_factors(graph, labels, pairwise), labels).fit(frame, **options)

    @classmethod
    def from_factor_graph(cls, graph: nx.Graph, states: StateLabels | None = None) -> "MarkovNetwork":
        """Build a network from a networkx graph of the form that `factor_graph` has.

        Args:
            graph: A graph in which each factor's node has a `factor`, and is joined to exactly its scope.
            states: A dict from variables to their labels, which overrides any `states` that their nodes have.

        Returns:
            The network.
        """
        factors = {node: factor for node, factor in graph.nodes(data="factor") if factor is not None}
        for node, factor in factors.items():
            if set(graph[node]) != set(factor.scope):
                raise ModelError(
                    f"node {node} holds {factor.title()}, but is joined to ({listing(graph[node])})"
                )
        declared = {node: labels for node, labels in graph.nodes(data="states") if labels is not None}
        network = cls(list(factors.values()), {**declared, **(states or {})})
        if unknown := [node for node in graph if node not in factors and node not in network.states]:
            raise ModelError(
                f"{listing(unknown)}: a node needs a factor, or states= if it is a variable in none"
            )
        return network


class GMRF(MarkovNetwork):
    """A Gaussian Markov random field: p(x) is in proportion to exp(h·x - x'Jx/2).

    The matrix need not be positive definite until a verb has to integrate over it. Its `factors` are canonical
    ones, for each node and then for each edge. A `MarkovNetwork` of canonical factors is a `GMRF` too.

    Args:
        information: The symmetric information (precision) matrix J. It is dense, from `scipy.sparse`, or
            `(entries, (rows, columns))` with both triangles, whose entries may be traced.
        potential: The potential vector h, which is J times the mean. By default, zeros.
        variables: The names of the variables. By default, the labels of a DataFrame, or else 0, 1, 2 and so on.

    Example:
        >>> pj.GMRF([[4, -2], [-2, 3]], [1, -1]).marginals().mean.round(3)
        array([ 0.125, -0.25 ])
    """

    _contents: MatrixContents | CanonicalContents
    _FROZEN = "a parameter, or the place of a factor"

    def __init__(
        self,
        information: TableLike | SparseMatrix,
        potential: TableLike | None = None,
        *,
        variables: NameOrNames | None = None,
    ) -> None:
        if variables is None and is_pandas(information, "DataFrame"):
            # A default RangeIndex on one side leaves the names to the other.
            variables = information.axes[not is_pandas(information.columns, "RangeIndex")]
            variables = None if is_pandas(variables, "RangeIndex") else variables
        if variables is not None and is_pandas(information, "DataFrame"):
            variables = distinct(variables, "a GMRF")
            information = finite(information, "the information matrix", *[variable_axis(variables)] * 2)
        known = None if potential is None else read(potential, "the potential", [Axis(None)])[0].size
        size, entries, rows, columns, sparse = listed_entries(information, known)
        names = distinct(range(size) if variables is None else variables, "a GMRF")
        if len(names) != size:
            raise ModelError(f"the information matrix has {size} rows, but variables= names {len(names)}")
        potential = vector(np.zeros(size) if potential is None else potential, names, "the potential")
        if potential.ndim > 1:
            raise ModelError(f"the potential must be one vector, but has shape {potential.shape}")
        entries, rows, columns = upper_triangle(names, entries, rows, columns)
        triangle = Triangle(Variables(Domain((), ()), names), rows, columns)
        self._hold(MatrixContents((triangle, sparse), [entries, potential]))

    @property
    def information(self) -> Any:
        """The whole matrix: a `scipy.sparse` array if it was given as sparse and is not traced."""
        field = self._contents.joint
        pattern, entries = field.triangle.pattern, field.triangle.mirrored(field.entries)
        if self._contents.sparse and not is_traced(entries):
            from scipy.sparse import csr_array

            return csr_array((entries, (pattern.rows, pattern.columns)), (pattern.size,) * 2)
        check_result_fits(pattern.size**2)
        empty = namespace(entries).zeros((pattern.size,) * 2, entries.dtype)
        return set_at(empty, (unshared(pattern.rows), unshared(pattern.columns)), entries)

    @property
    def potential(self) -> Array:
        """The potential vector, which is the information matrix times the mean."""
        contents = self._contents
        return contents.parameters[1] if isinstance(contents, MatrixContents) else contents.joint.potential

    def __repr__(self) -> str:
        return f"<GMRF: {counted(len(self.variables), 'variable')}>"

    def is_valid(self) -> bool:
        """Whether the matrix is positive definite, so that there is a density."""
        return self._concrete()[0].is_definite()

    def is_attractive(self) -> bool:
        """Whether the diagonal is positive and no other entry is. That does not make the field valid."""
        _, diagonal, others = self._concrete()
        return bool((diagonal > 0).all() and (others <= 0).all())

    def is_diagonally_dominant(self) -> bool:
        """Whether each diagonal entry is more than the rest of its row in size, which makes the field valid."""
        field, diagonal, _ = self._concrete()
        pattern, sizes = field.triangle.pattern, abs(field.triangle.mirrored(field.entries))
        rest = np.bincount(pattern.rows[pattern.size :], sizes[pattern.size :], pattern.size)
        return bool((diagonal > rest * (1 + _ROUNDING)).all())

    def is_pairwise_normalizable(self) -> bool:
        """Whether the matrix can be split into normalisable potentials, which makes the field valid."""
        # That is so exactly if the matrix stays positive definite with every edge made attractive.
        field, diagonal, others = self._concrete()
        return GaussianField(
            field.triangle, np.append(diagonal, -abs(others)), field.potential, field.log_scale
        ).is_definite()

    def has_normalizable_potentials(self) -> bool:
        """Whether in `factors` each node's own curvature is positive, and the rest are semidefinite pairs."""
        self._concrete()
        own = dict.fromkeys(self.variables, 0.0)
        for factor in self.factors:
            matrix = np.asarray(factor.information)
            if len(matrix) == 1:
                own[factor.scope[0]] += matrix.item()
            elif len(matrix) > 2 or (len(matrix) == 2 and not _is_semidefinite(matrix)):
                return False
        return all(curvature > 0 for curvature in own.values())

    def _fitted_leaves(self, frozen: Any, rows: Rows) -> Leaves:
        if not isinstance(self._contents, MatrixContents):
            return super()._fitted_leaves(frozen, rows)
        triangle = self._contents.triangle
        if isinstance(frozen, Mapping) and np.ndim(given := frozen.get("information", False)):
            mask = mask_of(given, (triangle.size,) * 2, "'information'", [variable_axis(self.variables)] * 2)
            frozen = {**frozen, "information": (mask | mask.T)[triangle.rows, triangle.columns]}
        if isinstance(frozen, Mapping) and "potential" in frozen:
            mask = mask_of(
                frozen["potential"], (triangle.size,), "'potential'", [variable_axis(self.variables)]
            )
            frozen = {**frozen, "potential": mask}
        return of_matrix(super()._fitted_leaves(frozen, rows), triangle, rows)

    def _concrete(self) -> tuple[GaussianField, Array, Array]:
        """The field, its diagonal, and its other entries."""
        field = self._contents.joint
        if is_traced(field.entries, field.potential, field.log_scale):
            raise ModelError("the field is traced, so no structure can be read from its numbers")
        return field, field.entries[: field.triangle.size], field.entries[field.triangle.size :]


def _is_semidefinite(pair: Array) -> bool:
    (a, b), (_, d) = pair
    return bool(min(a, d) >= 0 and b * b <= a * d * (1 + _ROUNDING))
