"""Models with fixed variables, with their posteriors on the nodes, and a plan as its contraction tree."""

from collections import Counter
from collections.abc import Mapping, Set
from heapq import nlargest
from itertools import pairwise
from math import ceil, isnan, sqrt
from typing import Any

import networkx as nx

from pgmjax.approximate.integration import Moments
from pgmjax.contraction.planning.program import ONE, Program
from pgmjax.core.arrays import is_dict_like, is_pandas, is_traced
from pgmjax.core.cases import Cases
from pgmjax.core.encoding import measurement
from pgmjax.core.errors import Error, EvidenceError, TooLarge, counted
from pgmjax.core.labels import GAP, stateless
from pgmjax.core.names import Name, Names, as_names
from pgmjax.display import graphs
from pgmjax.display.diagram import Diagram, check_size, escaped
from pgmjax.display.graphs import check_graph, diagram_of, find_trail, given_names, part_of
from pgmjax.display.markup import Html
from pgmjax.display.picture import AMBER, GREY, amount, percent, row_shape
from pgmjax.factors.cpd import MixedOverParents
from pgmjax.factors.gaussian.forms import Spread
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.evidence import soft_evidence
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.chain import Chain
from pgmjax.models.directed import DirectedModel
from pgmjax.models.log_linear import Grid
from pgmjax.models.model import Model
from pgmjax.models.networks import FactorNode

_MOST_STEPS = 12

# From the cheapest step to the costliest.
_HEAT = "#fff7e6", "#fee8bd", "#fdd08a", "#fbb05b", "#f78c45"
_RESULT = -1


def of_model(
    model: Model,
    given: Any = None,
    likelihood: Any = None,
    log_likelihood: Any = None,
    posteriors: Any = None,
    variables: Any = None,
    trail: Any = None,
    factors: bool = False,
) -> Diagram:
    """A model's graph or factor graph."""
    names = model.variables if variables is None else as_names(variables)
    check_size(len(names) + (len(model.factors) if factors and variables is None else 0))
    if isinstance(given, Cases) or is_pandas(given, "DataFrame"):
        raise EvidenceError(
            "a picture shows one case: give a dict of labels, or one row such as frame.iloc[0]"
        )
    is_case = is_dict_like(given)
    marked = list(given.keys()) if is_case else given_names(given)
    stateless(model.variables).numbered(marked)
    if posteriors is None:
        posteriors = is_case or likelihood is not None or log_likelihood is not None
    if marked and not is_case and posteriors is True:
        raise EvidenceError("posteriors need the label of each variable that is given, in a dict")
    seen = _seen(model, given) if is_case else {}
    hard, soft = list(seen) if is_case else marked, list(soft_evidence(likelihood, log_likelihood))
    # A set of several labels leaves its variable uncertain, as a likelihood does.
    soft += [name for name in marked if is_case and name not in seen and isinstance(given[name], Set)]

    whole = _factor_graph(model) if factors else model.graph
    check_graph(graph := part_of(whole, variables))
    path, caption = find_trail(model.graph if factors and trail else whole, trail, hard, soft)
    if posteriors is True:
        hidden = [name for name in names if name not in seen]
        posteriors = model.marginals(
            given if is_case else None, variables=hidden, likelihood=likelihood, log_likelihood=log_likelihood
        )
    looks = dict.fromkeys([*soft, *hard], graphs.OBSERVED) | _cards(posteriors or {}, names, soft)
    looks |= {name: graphs.observed(name, value) for name, value in seen.items()}
    layout, cards = None, bool(posteriors or seen)
    if isinstance(model, Chain):
        layout = {"rankdir": "LR"}
    elif isinstance(model, Grid) and not factors:
        layout = {"layout": "nop2"}
        across, down = (170, 50 + 16 * len(model.states[0])) if cards else (64, 56)
        for name in graph:
            row, column = divmod(name, model.shape[1])
            looks[name] = looks.get(name, {}) | {"pos": f"{column * across},{-row * down}"}
    return diagram_of(
        graph, looks, _through_factors(whole, path) if factors else path, caption, cards, layout
    )


def of_posteriors(posteriors: Mapping[Name, Any], variables: Any = None) -> Diagram:
    """The cards alone, in rows."""
    check_size(len(posteriors if variables is None else as_names(variables)))
    names = chosen(posteriors, variables)
    diagram = Diagram(layout="osage", packmode=f"array_tu{ceil(sqrt(len(names))) or 1}", pack=8)
    for at, (name, look) in enumerate(_cards(posteriors, names, ()).items()):
        diagram.add_node(name, **look, sortv=at)
    return diagram


def chosen(posteriors: Mapping[Name, Any], variables: Any) -> list[Name]:
    """The variables asked for, or all."""
    if variables is None:
        return list(posteriors)
    stateless(as_names(list(posteriors))).numbered(variables)
    return list(as_names(variables))


def _seen(model: Model, given: Any) -> dict[Name, object]:
    """What is observed, in the model's own spelling and without the gaps."""
    if is_traced(list(dict(given).values())):
        raise EvidenceError("the evidence is traced, so it has no labels to draw")
    seen: dict[Name, object] = {}
    for name, value in given.items():
        if name not in model.states:
            if not isnan(number := measurement(name, value)):
                seen[name] = f"{number:.6g}"
        elif isinstance(value, Set):
            if len(allowed := model.states.allowed(model.states.number(name), value)) == 1:
                seen[name] = model.states[name][allowed[0]]
        elif (at := model.states.position(model.states.number(name), value)) != GAP:
            seen[name] = model.states[name][at]
    return seen


def _cards(posteriors: Any, names: Any, soft: Any) -> dict[Name, dict[str, Any]]:
    if not isinstance(posteriors, Mapping):
        raise EvidenceError(f"posteriors is True, False or some marginals, not a {type(posteriors).__name__}")
    found = {name: posteriors[name] for name in names if name in posteriors}
    for name, each in found.items():
        if is_traced(each):
            raise EvidenceError("the posteriors are traced, so they have no numbers to draw")
        if not isinstance(each, Factor | Spread | MixedOverParents | Moments):
            raise EvidenceError(
                f"the posterior of {name} must be a distribution, not a {type(each).__name__}"
            )
        if row_shape(each):
            raise EvidenceError(f"a picture shows one case, but {name} has a posterior for each of many")
    return {name: graphs.posterior(name, each, name in soft) for name, each in found.items()}


def _factor_graph(model: Model) -> nx.Graph:
    """A CPD keeps its direction: from its parents to its child."""
    directed = isinstance(model, DirectedModel)
    graph = nx.DiGraph() if directed else nx.Graph()
    graph.add_nodes_from(model.variables)
    for number, factor in enumerate(model.factors):
        graph.add_node(node := FactorNode(number))
        graph.add_edges_from(
            [(name, node) for name in factor.scope[:-1]] + [(node, c) for c in factor.scope[-1:]]
        )
    return graph


def _through_factors(graph: nx.Graph, path: list[Name]) -> list[Name]:
    """A trail of variables, with a factor between each two: in a DAG, the CPD of whichever is the child."""
    walk = path[:1]
    for a, b in pairwise(path):
        between = [f for x, y in ((a, b), (b, a)) for f in graph[x] if y in graph[f]]
        walk += [between[0], b]
    return walk


# --- A plan as its contraction tree, in which only the costliest steps are drawn one by one.


def of_plan(plan: PlanSummary) -> Diagram:
    """Tables flow down through steps, which are coloured by their share of the work."""
    if plan.components is not None:
        raise Error("this plan has no picture. Only the plan of a discrete model is a contraction tree.")
    if plan._contraction is None:
        raise EvidenceError("these rows need different networks, so their plans are drawn one row at a time")
    question, prepared = plan._contraction
    if prepared.plan.order.path is None:
        raise TooLarge(f"there is no tree to draw, since the search for an order was given up: {plan}")
    program, names = prepared.plan.program, question.product.domain.names
    cost = {out: flops for (out, _, _), flops in zip(program.steps, program.flops)}
    costliest, total = set(nlargest(_MOST_STEPS, cost, key=cost.__getitem__)), sum(cost.values()) or 1
    owner, below = _owners(program, costliest)
    work: Counter[int] = Counter()
    for tensor, node in owner.items():
        work[node] += cost.get(tensor, 0)
    steps = Counter(node for tensor, node in owner.items() if tensor in cost)
    tables = Counter(node for tensor, node in owner.items() if tensor not in cost)

    diagram = Diagram(repr(plan)[1:-1], ranksep=0.25)
    for node in below:
        share = percent(work[node] / total)
        if node in costliest:
            heat = _HEAT[(len(_HEAT) - 1) * work[node] // (max(map(cost.__getitem__, costliest)) or 1)]
            look = _step(program, names, node, f"{amount(work[node])} · {share}") | {"fillcolor": heat}
        elif not steps[node] and tables[node] == 1:
            look = {"label": _scope(program.indices[node], names), "fontsize": 10, "height": 0.3}
        else:
            rest = graphs.named(
                counted(steps[node], "cheaper step"), f"{counted(tables[node], 'table')} · {share}"
            )
            look = rest | {"style": "rounded,dashed", "color": GREY, "fontsize": 10}
        diagram.add_node(node, **look)
    diagram.add_node(_RESULT, label="result", shape="plain", style="")
    for node, target in below.items():
        diagram.add_edge(node, target)
    return diagram


def _owners(program: Program, costliest: set[int]) -> tuple[dict[int, int], dict[int, int]]:
    """The node in which each tensor is drawn, and the node that each node leads to."""
    user = {operand: out for out, *operands in program.steps for operand in operands if operand != ONE}
    owner: dict[int, int] = {}
    below: dict[int, int] = {}
    # There may be very many separate parts, so the cheap ones share a node.
    cheap = None
    for tensor in range(len(program.indices) - 1, ONE, -1):
        target = user.get(tensor)
        if tensor in costliest or target in costliest:
            owner[tensor], below[tensor] = tensor, _RESULT if target is None else owner[target]
        elif target is None:
            owner[tensor] = cheap = cheap or tensor
            below[cheap] = _RESULT
        else:
            owner[tensor] = owner[target]
    return owner, below


def _step(program: Program, names: Names, out: int, cost: str) -> dict[str, Any]:
    """A step's cost, the variables that it sums out, and those of its result."""
    _, a, b = program.steps[out - len(program.inputs) - 1]
    kept = program.indices[out]
    gone = [index for index in dict.fromkeys(program.indices[a] + program.indices[b]) if index not in kept]
    lines = [f"Σ {_scope(gone, names)}" if gone else "product", *[f"→ {_scope(kept, names)}"] * bool(kept)]
    small = f'<font point-size="10">{"<br/>".join(lines)}</font>'
    return {"label": Html(f"<b>{escaped(cost)}</b><br/>{small}"), "color": AMBER}


def _scope(indices: Any, names: Names) -> Html:
    """Indices past the variables are those of a compact CPD's own small network."""
    return graphs.wrapped(
        [names[at] if at < len(names) else "(auxiliary)" for at in indices] or ["a number"], 8
    )
