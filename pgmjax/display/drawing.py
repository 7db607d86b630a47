"""`pj.draw`: which picture goes with which thing."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from numbers import Real
from typing import Any, Literal

import networkx as nx
import numpy as np

from pgmjax.analysis.clique_trees import CliqueTree
from pgmjax.analysis.sensitivity import SensitivityFunction
from pgmjax.approximate.compression.compress import Compressed
from pgmjax.approximate.integration import Estimate
from pgmjax.approximate.propagation import Propagation
from pgmjax.core.aliases import ArrayLike, Given, Likelihood, NameOrNames
from pgmjax.core.arrays import is_pandas
from pgmjax.core.boundary import guarded
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, EvidenceError, listing
from pgmjax.display.charts import of_fit, of_function, of_sensitivity, of_series
from pgmjax.display.graphs import of_cliques, of_graph
from pgmjax.display.networks import of_model, of_plan, of_posteriors
from pgmjax.display.picture import Picture, extra, row_shape
from pgmjax.display.templates import of_formulas, of_plates, of_slices, of_template_factors
from pgmjax.factors.cpd import MixedOverParents
from pgmjax.factors.gaussian.forms import Spread
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.learning.settings import Fit
from pgmjax.models.grammar.pcfg import PCFG
from pgmjax.models.model import Model
from pgmjax.models.relational.logic.model import MarkovLogic
from pgmjax.models.relational.markov import RelationalMarkovNetwork
from pgmjax.models.relational.mixture import SkeletonMixture
from pgmjax.models.relational.prm import PRM
from pgmjax.models.structure import LearnedGraph
from pgmjax.models.temporal.base import TemporalModel
from pgmjax.models.temporal.ctbn import CTBN
from pgmjax.models.temporal.sequences import Belief, Beliefs


@documented
@guarded
def draw(
    thing: object,
    given: Given | NameOrNames | ArrayLike | None = None,
    *,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
    posteriors: bool | Mapping[Any, Any] | None = None,
    variables: NameOrNames | None = None,
    trail: Sequence[NameOrNames] | None = None,
    factors: bool = False,
    direction: Literal["down", "right", "up", "left"] | None = None,
    size: float | Sequence[float] | None = None,
) -> Picture:
    """Draw a model, a networkx graph or a result. It needs the `draw` extra.

    Args:
        thing: A model, a graph, posteriors, a plan, a fit, a clique tree or a sensitivity.
        given: One case, which is marked and puts each other variable's posterior on its node; or names
            alone, which are only marked. For a temporal model, one sequence to smooth.
        posteriors: True for the bars even with nothing given, False for none, or marginals to show instead
            of the exact ones.
        variables: Draw only these. The posteriors are still those of the whole model.
        trail: Two ends, between which a shortest active trail is marked.
        factors: Draw the factor graph.
        direction: Where the arrows point. By default they point down, or to the right if the text then stays
            larger in a notebook.
        size: A width in inches, or (width, height). A graph is arranged for that room and scaled to fill it.

    Returns:
        A picture, which shows in a notebook and has `.save(path)`.

    Raises:
        TooLarge: The graph has more than 500 nodes or 1,000 edges. Choose a part with `variables`.

    Example:
        >>> draw(nx.DiGraph(["AC", "BC"]), "C", trail=("A", "B"), direction="right")
        <Diagram: 3 nodes, 2 edges>
    """
    extra("pygraphviz")
    options: dict[str, Any] = {"given": given, "likelihood": likelihood, "log_likelihood": log_likelihood}
    options |= {"posteriors": posteriors, "variables": variables, "trail": trail, "factors": factors or None}
    options = {name: value for name, value in options.items() if value is not None}
    painter = _painter(thing)
    if unused := [name for name in options if name not in signature(painter).parameters]:
        raise Error(f"the picture of a {type(thing).__name__} takes no {listing([f'{n}=' for n in unused])}")
    picture = painter(thing, **options)
    if direction is not None:
        picture._turn(direction)
    if size is not None:
        picture._resize(*_inches(size))
    return picture


def _inches(size: Any) -> tuple[float, float | None]:
    sides = list(size) if np.iterable(size) else [size]
    if len(sides) not in (1, 2) or not all(
        isinstance(side, Real) and 0.5 <= float(side) <= 100 for side in sides
    ):
        raise Error(f"size must be a width or (width, height) in inches, each from 0.5 to 100, not {size!r}")
    return float(sides[0]), float(sides[1]) if sides[1:] else None


def _of_temporal(model: TemporalModel, given: Any = None, variables: Any = None) -> Picture:
    if given is not None:
        return of_series(model.smooth(given), variables)
    if variables is not None:
        raise EvidenceError("variables= chooses among series, so it needs the observations too")
    return of_slices(model)


def _of_learned(found: LearnedGraph, given: Any = None, variables: Any = None, trail: Any = None) -> Picture:
    return of_graph(found.graph, given, variables, trail)


def _of_ctbn(model: CTBN, variables: Any = None) -> Picture:
    # Two variables may each bear on the other's rates, which is no undirected edge.
    return of_graph(nx.MultiDiGraph(model.graph), variables=variables)


def _of_grammar(grammar: PCFG, variables: Any = None) -> Picture:
    """An arrow from each symbol to those that its rules can give."""
    symbols, possible = grammar.symbols, np.asarray(grammar.rules) > (-np.inf if grammar.logits else 0)
    graph = nx.MultiDiGraph()
    graph.add_nodes_from(symbols)
    graph.add_edges_from((symbols[a], symbols[b]) for a, b in np.argwhere(possible.any(1) | possible.any(2)))
    return of_graph(graph, variables=variables)


def _of_distribution(posterior: Any) -> Picture:
    if isinstance(posterior, Factor) and len(posterior.scope) != 1:
        raise EvidenceError(
            "a factor is drawn if it has one variable. In a notebook, any factor shows as a table."
        )
    if row_shape(posterior):
        return of_series({posterior.scope[0]: posterior})
    if isinstance(posterior, Factor):
        return of_posteriors({posterior.scope[0]: posterior.normalize()})
    whole = len(posterior.scope) == 1
    return of_posteriors(
        {name: posterior if whole else posterior.marginal([name]) for name in posterior.scope}
    )


def _of_estimate(result: Propagation | Compressed | Estimate, variables: Any = None) -> Picture:
    return of_posteriors(result.marginals, variables)


# The first entry whose type matches is used.
_PAINTERS: list[tuple[Any, Callable[..., Picture]]] = [
    (Model, of_model),
    (nx.Graph, of_graph),
    (LearnedGraph, _of_learned),
    (CliqueTree, lambda tree: of_cliques(tree.graph)),
    (CTBN, _of_ctbn),
    (PCFG, _of_grammar),
    (TemporalModel, _of_temporal),
    (PRM, of_plates),
    (RelationalMarkovNetwork, of_template_factors),
    (MarkovLogic, of_formulas),
    (SkeletonMixture, lambda mixture: draw(mixture.template)),
    (PlanSummary, of_plan),
    (SensitivityFunction, of_function),
    (Fit, of_fit),
    (Belief, of_posteriors),
    (Beliefs, of_series),
    (Mapping, of_posteriors),
    (Propagation | Compressed | Estimate, _of_estimate),
    (Factor | Spread | MixedOverParents, _of_distribution),
]
_ADVICE = {
    "CRF": "Draw its model for one input: crf.given(x).",
    "LinearChainCRF": "Draw its model for some sentences, from crf.given.",
}


def _painter(thing: Any) -> Callable[..., Picture]:
    if is_pandas(thing, "DataFrame"):
        return of_sensitivity
    for kind, painter in _PAINTERS:
        if isinstance(thing, kind):
            return painter
    name = type(thing).__name__
    advice = _ADVICE.get(name, "Draw a model, a networkx graph, posteriors, a plan, a fit or a sensitivity.")
    raise Error(f"a {name} has no picture. {advice}")
