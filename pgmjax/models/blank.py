"""Models that know nothing yet, from a graph and the columns of a DataFrame."""

from collections.abc import Mapping
from decimal import Decimal
from math import prod
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from pgmjax.core.arrays import is_pandas
from pgmjax.core.encoding import encode_mixed
from pgmjax.core.errors import EvidenceError, ModelError, kind_of, listing, suggestion
from pgmjax.core.labels import Domain, States, checked_states, is_null, plain, stateless
from pgmjax.core.names import Name, Names, as_names
from pgmjax.factors.compact.logistic import LogisticCPD
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.checks import check_tables_fit
from pgmjax.factors.tables.factor import Factor
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.graph.graphs import positions

if TYPE_CHECKING:
    import pandas as pd


def states_in(
    graph: Any, frame: Any, states: Mapping[Name, Any] | None, continuous: Any, advice: str
) -> dict[Name, States]:
    """The labels of each discrete node: as declared, or a categorical column's, or those seen, in order.

    A column of floats that are not all whole is continuous. One of many different whole numbers may be either,
    and the `advice` says how to make it continuous.
    """
    if not isinstance(graph, nx.Graph):
        raise ModelError(f"learn takes a networkx graph, not a {type(graph).__name__}")
    if not is_pandas(frame, "DataFrame"):
        raise EvidenceError(f"learn takes a pandas DataFrame, not {kind_of(frame)}")
    declared, measured, columns = dict(states or {}), set(as_names(continuous)), dict(frame.items())
    for name in [name for name in (*declared, *measured) if name not in graph][:1]:
        raise ModelError(f"{name!r} is not a node of the graph.{suggestion(name, graph)}")
    if both := measured.intersection(declared):
        raise ModelError(f"{listing(both)}: a variable has states= or is continuous=, but not both")
    found = {}
    for name in graph:
        if name in declared:
            found[name] = checked_states(name, declared[name])
        elif name not in measured:
            labels = _labels(columns[name]) if name in columns else []
            if labels == []:
                raise EvidenceError(
                    f"the data hold no values of {name}.{suggestion(name, set(columns).difference(graph))} "
                    f"If it is hidden, say so in hidden=, and give it states=. If it is continuous, {advice}."
                )
            if labels is not None and _may_be_measured(labels, columns[name]):
                raise EvidenceError(
                    f"column {name} has {len(labels):,} different whole numbers, which look like measurements. If "
                    f"they are, {advice}. If they are states, list them in states=, or make it .astype('category'). "
                    "If it is an id, leave it out."
                )
            if labels is not None:
                found[name] = checked_states(name, labels)
    return found


def _may_be_measured(labels: list[Any], column: "pd.Series") -> bool:
    """Whether whole numbers are too many to take for states unasked: more than a month's days, or seldom repeated."""
    many = len(labels) > 32 or (len(labels) > 10 and 2 * len(labels) > column.count())
    return many and column.dtype != "category" and all(type(label) is int for label in labels)


def distinct_cells(column: "pd.Series") -> "pd.Series":
    """A column's values, each once. Decimals, as databases give them, are floats unless all are whole."""
    seen = column.drop_duplicates().dropna().infer_objects()
    if seen.dtype.kind != "O" or seen.dtype == "category" or not all(isinstance(x, Decimal) for x in seen):
        return seen
    return seen.astype(object).map(int if all(x == x.to_integral_value() for x in seen) else float)


def _labels(column: "pd.Series") -> list[Any] | None:
    if column.dtype == "category":
        return column.cat.categories.tolist()  # type: ignore[no-any-return]
    seen = distinct_cells(column)
    if seen.dtype.kind == "f" and not all(float(each).is_integer() for each in seen):
        return None
    labels = [plain(label) for label in seen.tolist() if not is_null(label) and str(label).strip()]
    # A gap turns a column of integers into one of floats.
    return list(
        as_names({int(each) if isinstance(each, float) and each % 1 == 0 else each for each in labels})
    )


def blank_cpds(graph: nx.DiGraph, frame: "pd.DataFrame", states: dict[Name, States]) -> list[Any]:
    """Uniform tables, Gaussians at their columns' mean and spread, and a softmax under continuous parents."""
    if not graph.is_directed():
        raise ModelError("a Bayesian network needs a directed graph, such as a networkx.DiGraph")
    measured = Names([name for name in graph if name not in states])
    cases = encode_mixed(
        Domain((), ()), stateless(measured), frame, [n for n in frame.columns if n not in measured]
    )
    values = np.ma.masked_invalid(np.asarray(cases.values))
    means, stds = (dict(zip(cases.continuous, each.filled(0))) for each in (values.mean(0), values.std(0)))
    cpds: list[Any] = []
    for child in graph:
        parents = list(graph.pred[child])
        discrete = [name for name in parents if name in states]
        if child not in states:
            shape = _shape(discrete, states, f"the CPD of {child}")
            mean, std = np.full(shape, means.get(child, 0.0)), np.full(shape, stds.get(child) or 1.0)
            slopes = np.zeros((*shape, len(parents) - len(discrete)))
            cpds.append(
                LinearGaussian(child, parents, intercept=mean, weights=slopes, std=std, discrete=discrete)
            )
        elif discrete == parents:
            shape = _shape([*parents, child], states, f"the CPD of {child}")
            cpds.append(TableCPD(child, parents, np.full(shape, 1 / shape[-1])))
        else:
            flags = {name: states[name][1] for name in discrete if len(states[name]) == 2}
            inputs = sum(len(states[name]) if name in states and name not in flags else 1 for name in parents)
            cpds.append(LogisticCPD(child, parents, np.zeros((len(states[child]), inputs)), on=flags or None))
    return cpds


def blank_factors(graph: nx.Graph, states: dict[Name, States], pairwise: bool) -> list[Factor]:
    """A table of ones on each maximal clique, or on each edge and each node that has none."""
    if graph.is_directed() or nx.number_of_selfloops(graph):
        raise ModelError("a Markov network needs an undirected graph, with no edge from a node to itself")
    if measured := [name for name in graph if name not in states]:
        raise ModelError(f"{listing(measured)}: these are continuous. Fit a pj.GMRF, or give them states=.")
    places = positions(graph)
    groups = (
        [*graph.edges(), *[[name] for name in nx.isolates(graph)]] if pairwise else nx.find_cliques(graph)
    )
    # Sorted, since the order in which cliques are found depends on hashing.
    names, numbered = list(graph), sorted(sorted(places[name] for name in group) for group in groups)
    scopes = [[names[at] for at in group] for group in numbered]
    return [Factor(scope, log_values=np.zeros(_shape(scope, states, "a clique's table"))) for scope in scopes]


def _shape(scope: list[Name], states: dict[Name, States], what: str) -> tuple[int, ...]:
    shape = tuple(len(states[name]) for name in scope)
    advice = "Give it fewer variables, or fewer states."
    check_tables_fit(what, 8 * prod(shape), scope, advice)
    return shape
