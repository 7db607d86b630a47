"""Tables, features, continuous CPDs and the static models: their fields, and how they are built from those."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from pgmjax.core.arrays import Array, as_floats
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import Domain, distinct
from pgmjax.core.names import Name, Names
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.composite import IndependentCPD, MixtureCPD
from pgmjax.factors.gaussian.forms import finite, vector
from pgmjax.factors.gaussian.gaussian import Gaussian, _matched
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.gaussian.vector import VectorGaussian, unrepeated
from pgmjax.factors.tables.block import Block, FactorBlock, assemble
from pgmjax.factors.tables.checks import spend
from pgmjax.factors.tables.factor import Table
from pgmjax.factors.tables.features import Feature, Term
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.families import Categorical, FamilyCPD
from pgmjax.io.saved.compact import holds_function
from pgmjax.io.saved.fields import declared
from pgmjax.models.chain_graph import ChainGraph
from pgmjax.models.contents import MatrixContents
from pgmjax.models.log_linear import LogLinearModel
from pgmjax.models.model import Model
from pgmjax.models.networks import GMRF, BayesianNetwork, MarkovNetwork
from pgmjax.models.relational.grounding import ground_network

# What any of the named families calls its parameters.
FAMILY_PARAMETERS = "natural", "p", "rate", "shape", "mean", "std", "var"


class SavedBlock(NamedTuple):
    """A block inside a network. Its `scopes` are positions among the network's variables."""

    scopes: Array
    values: Array = None
    log_values: Array = None


def entries(table: Array, is_log: bool) -> dict[str, Array]:
    """A table under the one of its two keys that says how it is held."""
    return {"values": None if is_log else table, "log_values": table if is_log else None}


def table_parts(table: Table) -> dict[str, Any]:
    """A table's fields. Rows that an optimiser has moved are saved normalised."""
    numbers = table.of(table.scope, as_floats(table.parameters), table.declared, table.is_log)._entries()
    return {**entries(numbers, table.is_log), "states": declared(table.scope, table.declared)}


def rows(table: Array) -> Array:
    """A bare array of distributions, normalised as `table_parts` does."""
    scope = Names(range(np.ndim(table)))
    return TableCPD.of(scope, as_floats(table), (None,) * len(scope)).values


def bare(factor: Any) -> Any:
    """A table without the labels that its model has given it. Any other factor stays as it is."""
    if not isinstance(factor, Table):
        return factor
    return factor.of(factor.scope, factor.parameters, (None,) * len(factor.scope), factor.is_log)


def factors_of(model: Model) -> list[Any]:
    """A discrete network's factors, with each block whole."""

    def saved(block: Block) -> Any:
        if block.form.length == 1 and not block.form.stacked:
            return bare(block.factor(0, product.domain))
        return SavedBlock(block.form.indices, **entries(block.parameters, block.form.is_log))

    product = model._product.validated()
    return list(map(saved, product.blocks))


def hybrid_cpds(model: BayesianNetwork) -> list[Any]:
    """The CPDs as given. A function can be written out only once it has the model's labels."""
    return [model.cpd(cpd.scope[-1]) if holds_function(cpd) else cpd for cpd in model.factors]


def factor_block(variables: list[Name], scopes: Array, **table: Array) -> FactorBlock:
    """A block whose `scopes` are positions among its own variables."""
    return _block(list(distinct(variables, "a block")), SavedBlock(scopes, **table))


def _block(names: list[Name], copies: SavedBlock) -> FactorBlock:
    scopes, values, log_values = copies
    if scopes.ndim != 2 or not ((scopes >= 0) & (scopes < len(names))).all():
        raise ModelError(f"scopes must be rows of positions among the {len(names):,} variables")
    block = FactorBlock(scopes, values, log_values=log_values)
    block.scope = Names([names[at] for at in block.scope])
    return block


def _placed(factors: list[Any], states: Domain | None) -> list[Any]:
    names = list(states or ())
    return [_block(names, each) if isinstance(each, SavedBlock) else each for each in factors]


def markov_network(factors: list[Any], states: Domain | None = None) -> MarkovNetwork:
    """A network whose factors may be in blocks."""
    return MarkovNetwork(_placed(factors, states), states)


def bayesian_network(cpds: list[Any], states: Domain | None = None) -> BayesianNetwork:
    """A network whose CPDs may be in blocks, as those of a ground template are."""
    if not any(isinstance(cpd, SavedBlock) for cpd in cpds):
        return BayesianNetwork(cpds, states)
    if not all(isinstance(cpd, SavedBlock | TableCPD | CompactCPD) for cpd in cpds):
        raise ModelError("only a discrete network can have copies of a table")
    domain, blocks = assemble(_placed(list(map(_as_rows, cpds)), states), states or {}, [], pruned=True)
    blocks = [block._replace(form=block.form._replace(conditional=True)) for block in blocks]
    _check_directed(domain, [block.form.indices for block in blocks])
    return ground_network(domain, blocks, BayesianNetwork)


def annotation_parts(model: BayesianNetwork) -> dict[str, Any]:
    """A network's titles, descriptions and layout. A network with none has none of these keys."""
    own = model.annotations
    return {"title": own.title or None, "description": own.description or None, "annotations": own or None}


def annotated(build: Callable[..., BayesianNetwork]) -> Callable[..., BayesianNetwork]:
    """What builds a network from its other fields, and then annotates it."""

    def built(annotations: Any = None, title: Any = None, description: Any = None, **rest: Any) -> Any:
        network = build(**rest)
        if annotations or title or description:
            return network.annotate(annotations, title=title, description=description)
        return network

    return built


def _as_rows(cpd: Any) -> Any:
    if not isinstance(cpd, SavedBlock):
        return cpd
    scopes, values, log_values = cpd
    parents = [f"parent {at}" for at in range(scopes.shape[-1] - 1 if scopes.ndim == 2 else 0)]
    table = TableCPD("each copy's child", parents, values, log_values=log_values)
    return SavedBlock(scopes, **entries(table.parameters, table.is_log))


def _check_directed(domain: Domain, families: list[Array]) -> None:
    """What `BayesianNetwork` checks, with no Python object for each CPD."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    counts = np.bincount(np.concatenate([each[:, -1] for each in families]), minlength=len(domain))
    for at in np.flatnonzero(counts != 1)[:1]:
        raise ModelError(f"{domain.names[at]} needs one CPD, but has {counts[at]}")
    parents = np.concatenate([each[:, :-1].ravel() for each in families])
    children = np.concatenate([each[:, -1].repeat(each.shape[1] - 1) for each in families])
    arcs = coo_array((np.ones(len(parents)), (parents, children)), (len(domain),) * 2)
    _, components = connected_components(arcs, connection="strong")
    for at in np.flatnonzero(np.bincount(components)[components] > 1)[:1]:
        raise ModelError(f"the parents form a cycle through {domain.names[at]}")


def chain_graph_parts(model: ChainGraph) -> dict[str, Any]:
    """The nodes go component by component, which keeps the order in which those are normalised."""
    names = model.variables
    return {
        "nodes": [names[at] for nodes, _ in model._layout.components for at in nodes],
        "arcs": list(model.graph.edges),
        "factors": factors_of(model.potentials),
    }


def chain_graph(nodes: list[Name], arcs: Any, factors: list[Any], states: Domain | None = None) -> ChainGraph:
    """A chain graph, in which an undirected edge is both arcs."""
    graph = nx.DiGraph()
    graph.add_nodes_from((node, {}) for node in nodes)
    graph.add_edges_from(arcs)
    return ChainGraph(graph, _placed(factors, states), states)


def is_indicator(term: Term) -> bool:
    """Whether a term is the labels at which it is 1."""
    return isinstance(term.function, tuple)


def is_table(term: Term) -> bool:
    """Whether a term is one table on its whole scope, and not a sum over rows."""
    return is_summed(term) and term.function.shape == term.sizes and _is_one_row(term)  # type: ignore[union-attr]


def _is_one_row(term: Term) -> bool:
    return np.array_equal(term.members, np.arange(len(term.scope))[None])


def is_summed(term: Term) -> bool:
    """Whether a term is data, and no indicator."""
    return isinstance(term.function, np.ndarray)


def summed_term(variables: list[Name], scopes: Array, values: Array) -> Term:
    """The sum of a table over some rows of positions among the variables."""
    block = factor_block(variables, scopes, log_values=values)
    if not len(block):
        raise ModelError("a summed term needs at least one row of scopes")
    spend("a summed feature", 3 * len(block) * prod(values.shape[block.stacked :]))
    return Feature.summed(scopes, values).terms[0]._replace(scope=block.scope)


def features_of(model: LogLinearModel) -> list[Feature]:
    """The features, with each function written out over the model's states."""
    return [Feature._of(*[_tabulated(term, model.states) for term in each.terms]) for each in model.features]


def _tabulated(term: Term, states: Mapping[Name, Any]) -> Term:
    if not callable(function := term.function):
        return term
    labels = [states[name] for name in term.scope]
    shape = tuple(map(len, labels))
    found = [function(*[own[i] for own, i in zip(labels, at)]) for at in np.ndindex(shape)]
    return term._replace(function=as_floats(found).reshape(shape), sizes=shape)


# --- Gaussians and exponential families.


def linear_parts(cpd: LinearGaussian) -> dict[str, Any]:
    """A linear Gaussian's fields. The spread stays a std or a variance, as it was given."""
    return {"parents": cpd.continuous[:-1], "std": None, "var": None, **cpd.named_parameters()}


def gaussian_parts(form: Gaussian) -> dict[str, Any]:
    """A Gaussian's fields. A posterior keeps the root of its covariance, which is more accurate."""
    return {"cov": None, "root": None, "root" if form._is_root else "cov": form._spread}


def gaussian(scope: list[Name], mean: Array, cov: Array = None, root: Array = None) -> Gaussian:
    """A Gaussian from its covariance, or from any R for which that is R'R."""
    if (cov is None) == (root is None):
        raise ModelError("a Gaussian needs exactly one of cov and root")
    if root is None:
        return Gaussian(scope, mean, cov=cov)
    names = distinct(scope, "a Gaussian")
    if root.ndim < 2 or root.shape[-1] != len(names):
        raise ModelError(f"root has shape {root.shape}, but needs a column for each variable")
    mean = _matched(vector(mean, names, "the mean"), root.mT)
    return Gaussian.of(names, mean, finite(root, "root"), True)


def is_matrix(field: GMRF) -> bool:
    """Whether a field was given as a matrix, and not as factors."""
    return isinstance(field._contents, MatrixContents)


def field_parts(field: GMRF) -> dict[str, Any]:
    """A GMRF's fields. Edges are kept even where an entry is zero, since fitting may move it."""
    triangle, entries = (joint := field._contents.joint).triangle, joint.entries
    return {
        "diagonal": entries[: triangle.size],
        "edges": np.stack([triangle.rows, triangle.columns], 1)[triangle.size :],
        "off_diagonal": entries[triangle.size :],
        "sparse": field._contents.sparse,
    }


def field(
    variables: list[Name], diagonal: Array, edges: Array, off_diagonal: Array, potential: Array, sparse: bool
) -> GMRF:
    """A field from its upper triangle. No dense matrix is made, even for one that was given so."""
    if not diagonal.shape == potential.shape == (len(variables),):
        raise ModelError("diagonal and potential each need a number for every variable")
    if off_diagonal.ndim != 1 or edges.shape != (len(off_diagonal), 2) or (edges[:, 0] >= edges[:, 1]).any():
        raise ModelError("edges needs a pair of positions, the lower first, for each number in off_diagonal")
    places = np.concatenate([np.arange(len(variables))[:, None].repeat(2, 1), edges, edges[:, ::-1]])
    entries = np.concatenate([diagonal, off_diagonal, off_diagonal])
    contents = GMRF((entries, places.T), potential, variables=variables)._contents
    if len(finite(contents.parameters[0], "the sum of the two triangles")) < len(diagonal) + len(edges):
        raise ModelError("edges lists a pair twice")
    return GMRF._of()._hold(MatrixContents((contents.static[0], sparse), contents.parameters))


def family_parts(cpd: FamilyCPD) -> dict[str, Any]:
    """A family CPD's parameters, by name."""
    return dict.fromkeys(FAMILY_PARAMETERS) | cpd.validated().parameters


def independent_parts(cpd: IndependentCPD) -> dict[str, Any]:
    """The fields of the `FamilyCPD` inside, and the components' names."""
    return family_parts(cpd.components) | {"names": cpd.continuous, "family": cpd.components.family}


def mixture_parts(cpd: MixtureCPD) -> dict[str, Any]:
    """A mixture's fields. Vector components are saved as the `Gaussian` that they were given as."""
    inner = (cpd := cpd.settled()).components
    if isinstance(inner, VectorGaussian):
        inner = Gaussian(inner.continuous, inner.mean, cov=unrepeated(inner.cov))
    return {"probs": cpd.probs, "components": inner}


def categorical(states: int) -> Categorical:
    """Build a categorical family, once its arrays are counted against the limit."""
    spend("a categorical family", 2 * max(states, 0))
    return Categorical(states)
