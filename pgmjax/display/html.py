"""The HTML form of every factor, model and result, which needs no optional dependency.

Only the first few rows and columns of anything are read, so neither size nor time grows with it.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from pgmjax.analysis.sensitivity import SensitivityFunction
from pgmjax.contraction.runner.memory import in_bytes
from pgmjax.core.arrays import Array, is_traced
from pgmjax.core.cases import Cases
from pgmjax.core.errors import Error, counted
from pgmjax.core.labels import GAP
from pgmjax.core.names import Names
from pgmjax.display.markup import (
    COLUMNS,
    PARTS,
    ROWS,
    Axis,
    Html,
    bar,
    body,
    first_rows,
    folded,
    grid,
    hidden,
    html_of,
    is_concrete,
    labelled,
    more,
    note,
    part,
    row_axes,
    several,
    table,
    tag,
    title,
)
from pgmjax.display.picture import amount, corner, number, row_shape, some, text
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.clause import Clause
from pgmjax.factors.compact.contexts import ContextCPD
from pgmjax.factors.cpd import ContinuousCPD, MixedOverParents, shown_moments
from pgmjax.factors.gaussian.canonical import CanonicalFactor
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.factors.tables.factor import Factor, Table
from pgmjax.factors.tables.features import Feature
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.inference.results import Marginals, MostProbable
from pgmjax.learning.settings import Fit
from pgmjax.models.chain_graph import ChainGraph
from pgmjax.models.conditional import EncapsulatedCPD
from pgmjax.models.crf import CRF
from pgmjax.models.directed import DirectedModel
from pgmjax.models.grammar.pcfg import PCFG
from pgmjax.models.grammar.sentences import Parse, SpanMarginals
from pgmjax.models.linear_chain_crf import LinearChainCRF
from pgmjax.models.log_linear import LogLinearModel
from pgmjax.models.model import Model
from pgmjax.models.networks import GMRF
from pgmjax.models.relational import given
from pgmjax.models.relational.logic.model import MarkovLogic
from pgmjax.models.relational.logic.world import Database
from pgmjax.models.relational.markov import RelationalMarkovNetwork, TemplateFactor
from pgmjax.models.relational.prm import PRM
from pgmjax.models.relational.skeleton import Skeleton
from pgmjax.models.relational.template import Posteriors, RelationalModel, WorldMarginals
from pgmjax.models.structure import LearnedGraph
from pgmjax.models.temporal.dbn import DBN
from pgmjax.models.temporal.hmm import HMM, OBSERVATION, STATE
from pgmjax.models.temporal.rates import ConditionalRates
from pgmjax.models.temporal.sequences import Beliefs, Sequences
from pgmjax.models.undirected import Lowered

# Reading a tree as rules takes a Python object for each.
_MOST_RULES = 2000
_MOST_ENTRIES = 256


@title.register
def _scoped(factor: Factor | SpanMarginals | Clause | Gaussian | CanonicalFactor) -> str:
    return f"{type(factor).__name__} on {some(factor.scope) or 'no variables'}"


@body.register
def _table(factor: Table) -> Html:
    entries = factor.parameters
    if not is_concrete(entries) or np.ndim(entries) < len(factor.scope):
        return tag("div", _declared_states(factor), grid(entries))
    axes = [(name, own or range(n)) for name, own, n in zip(factor.scope, factor.declared, factor.sizes)]
    if factor.is_log:
        return tag("div", grid(entries, axes, index=factor.index), note("natural logarithms"))
    if entries.ndim == len(axes) == 1 and len(entries) <= ROWS and abs(entries.sum() - 1) < 1e-6:
        rows = [(text(label), bar(share)) for label, share in zip(axes[0][1], np.asarray(entries))]
        return table((text(factor.scope[0]), "probability"), rows, len(rows))
    return grid(entries, axes, index=factor.index, shaded=isinstance(factor, TableCPD))


def _declared_states(factor: Table | CompactCPD) -> Html:
    rows = ((text(name), some(own)) for name, own in zip(factor.scope, factor.declared) if own)
    total = sum(map(bool, factor.declared))
    return table(("variable", "states"), rows, total, "variable") if total else Html()


@body.register
def _block(block: FactorBlock) -> Html:
    scopes = ((at, some([block.scope[i] for i in members])) for at, members in enumerate(block.members))
    entries = {"log_values" if block.is_log else "values": block.parameters}
    return tag("div", table(("factor", "scope"), scopes, len(block), "factor"), labelled(entries))


@body.register
def _compact(cpd: CompactCPD) -> Html:
    # A vector of these has an entry for each parent, unless a parent is several inputs.
    across: list[Axis] = [(None, cpd.parents)]
    parts = {
        name: grid(value, across) if name in ("probs", "weights") else value
        for name, value in cpd.parameters.items()
    }
    if (
        not is_traced(cpd)
        and len(cpd.scope) <= 8
        and prod([size or 2 for size in cpd.sizes]) <= _MOST_ENTRIES
    ):
        # Its labels may still be left to a model.
        with suppress(Error):
            return labelled({**parts, "as a table": _table(cpd.to_table())})
    unbound = Html() if all(cpd.declared) else note("The states that it does not name are left to its model.")
    return tag("div", labelled(parts), _declared_states(cpd), unbound)


@body.register
def _rules(cpd: ContextCPD) -> Html:
    arrays = list(cpd.parameters.values())
    if not (cpd.checked and all(cpd.declared) and all(map(is_concrete, arrays))):
        return _compact(cpd)
    if sum(map(np.size, arrays)) > _MOST_RULES:
        return _compact(cpd)
    rules = cpd.rules
    rows = (
        (some([f"{name} = {label}" for name, label in rule.assignment.items()]), bar(rule.probability))
        for rule in rules
    )
    return table(("where", "probability"), rows, len(rules), "rule")


@body.register
def _clause(clause: Clause) -> Html:
    rows = ((text(name), text(truth)) for name, truth in clause.literals.items())
    return table(("variable", "satisfies it if"), rows, len(clause.scope), "literal")


@body.register
def _encapsulated(cpd: EncapsulatedCPD) -> Html:
    return html_of(cpd.network)


@body.register
def _continuous(cpd: ContinuousCPD) -> Html:
    return labelled(cpd.named_parameters())


@body.register
def _linear(cpd: LinearGaussian) -> Html:
    modes = [(name, range(size)) for name, size in zip(cpd.discrete, cpd.sizes)]

    def by_mode(array: Any, *last: Axis) -> Html:
        return grid(array, [*modes * (np.ndim(array) > len(last)), *last])

    parents = cpd.continuous[:-1]
    weights = {"weights": by_mode(cpd.weights, (None, parents))} if parents else {}
    spread = {"std" if cpd.is_std else "var": by_mode(cpd.spread)}
    return labelled({"intercept": by_mode(cpd.intercept), **weights, **spread})


@body.register
def _rates(rates: ConditionalRates) -> Html:
    names = [*rates.parents, "from", "to"]
    return grid(rates.rates, [(name, range(size)) for name, size in zip(names, np.shape(rates.rates))])


@body.register
def _feature(feature: Feature) -> Html:
    rows = ((some(term.scope), f"{len(term.members):,}") for term in feature.terms)
    return table(("variables", "copies"), rows, len(feature.terms), "term")


@body.register
def _canonical(factor: CanonicalFactor) -> Html:
    axis = None, factor.scope
    information, potential = grid(factor.information, [axis, axis]), grid(factor.potential, [axis])
    return labelled({"information": information, "potential": potential, "log_scale": factor.log_scale})


@body.register
def _moments(spread: Gaussian | Mixture | MixedOverParents) -> Html:
    if is_traced(spread):
        return note("traced")
    rows = row_shape(spread)
    first = corner(spread, ROWS, COLUMNS)
    seen = None, first.scope
    mean, var = shown_moments(first)
    parts: dict[str, Any] = {"mean": grid(mean, [seen]), "std": grid(var**0.5, [seen])}
    if isinstance(first, Gaussian) and not rows and len(spread.scope) > 1:
        parts["cov"] = grid(first.cov, [seen, seen])
    if not isinstance(spread, Gaussian):
        parts["weights"] = spread.weights
    whole = " x ".join([f"{size:,}" for size in (*rows, len(spread.scope))])
    cut = np.shape(mean) != (*rows, len(spread.scope))
    return tag("div", labelled(parts), note(f"the first of {whole} means") if cut else Html())


# --- Models: their variables, and then their first parameters.


def _variables(names: Names, states: Mapping[Any, Any]) -> Html:
    rows = ((text(name), _states(states, name)) for name in names)
    return table(("variable", "states"), rows, len(names), "variable")


def _states(states: Mapping[Any, Any], name: Any) -> str:
    return some(states[name]) if name in states else "continuous"


def _cpds(cpds: Any, states: Mapping[Any, Any]) -> Html:
    rows = (
        (text(cpd.child), _states(states, cpd.child), some(cpd.parents) or Html(), type(cpd).__name__)
        for cpd in cpds
    )
    summary = table(("variable", "states", "parents", "CPD"), rows, len(cpds), "variable")
    return tag("div", summary, folded("CPDs", several(cpds, "CPD")))


def _weighted(what: str, names: Any, weights: Any, total: int) -> Html:
    numbers = np.asarray(weights[:ROWS]) if is_concrete(weights) else ["traced"] * ROWS
    return table((what, "weight"), zip(names, numbers), total, what)


@body.register
def _factored(model: Model | ChainGraph) -> Html:
    factors = folded("factors", several(model.factors, "factor"))
    return tag("div", _variables(model.variables, model.states), factors)


@body.register
def _directed(model: DirectedModel) -> Html:
    inputs = getattr(model, "inputs", ())
    return tag(
        "div", labelled({"inputs": some(inputs)}) if inputs else Html(), _cpds(model.factors, model.states)
    )


@body.register
def _lowered(model: Lowered) -> Html:
    # Its factors are made only when a verb needs them, so what is shown is what it was built from.
    parameters = labelled({name: getattr(model, name) for name in model._leaves})
    return tag("div", labelled({"states": some(model.states.labels[0])}), parameters)


@body.register
def _log_linear(model: LogLinearModel) -> Html:
    features = model.features
    rows = [f"{at}: on {some(each.scope)}" for at, each in enumerate(features[:ROWS])]
    weights = _weighted("feature", rows, model.weights, len(features))
    return tag("div", _variables(model.variables, model.states), weights)


@body.register
def _field(model: GMRF) -> Html:
    if len(model.variables) > COLUMNS:
        return _variables(model.variables, model.states)
    axis, matrix = (None, model.variables), model.information
    dense = matrix.toarray() if hasattr(matrix, "toarray") else matrix
    return labelled({"information": grid(dense, [axis, axis]), "potential": grid(model.potential, [axis])})


@body.register
def _crf(model: CRF) -> Html:
    return part(model.parameters)


@body.register
def _tagger(model: LinearChainCRF) -> Html:
    labels = model.states
    transitions = grid(model.transitions, [("label", labels), ("next label", labels)])
    weights = grid(model.weights, [("feature", model.features), ("label", labels)])
    return labelled({"transitions": transitions, "weights": weights})


@body.register
def _hmm(model: HMM) -> Html:
    states, symbols = model.states[STATE], model.states.get(OBSERVATION, ())
    axes: dict[str, list[Axis]] = {
        "initial": [(STATE, states)],
        "transition": [("from", states), ("to", states)],
        "emission": [(STATE, states), (OBSERVATION, symbols)],
    }
    parts = {name: getattr(model, name) for name in axes}
    return labelled(
        {
            name: grid(it, axes[name], shaded=True) if hasattr(it, "shape") else it
            for name, it in parts.items()
        }
    )


@body.register
def _dbn(model: DBN) -> Html:
    initial = folded("CPDs of the first slice", several(model.initial, "CPD")) if model.initial else Html()
    return tag("div", _cpds(model.step, model.states), initial)


@body.register
def _grammar(grammar: PCFG) -> Html:
    if not all(map(is_concrete, grammar._children())):
        return labelled(dict(zip(grammar._leaves, grammar._children())))
    symbols = grammar.symbols
    axes: dict[str, list[Axis]] = {
        "start": [("symbol", symbols[: len(grammar.start)])],
        "rules": [("parent", symbols[: len(grammar.rules)]), ("left", symbols), ("right", symbols)],
        "words": [("symbol", symbols[-len(grammar.words) :]), ("word", grammar.vocabulary)],
    }
    parts = {name: grid(getattr(grammar, name), own, shaded=not grammar.logits) for name, own in axes.items()}
    return tag("div", labelled(parts), note("logits") if grammar.logits else Html())


def _attributes(model: RelationalModel) -> Html:
    rows = ((text(each.name), some(each.classes) or Html(), some(each.states)) for each in model.attributes)
    return table(("attribute", "classes", "states"), rows, len(model.attributes), "attribute")


@body.register
def _prm(model: PRM) -> Html:
    return tag("div", _attributes(model), folded("CPDs", several(list(model.cpds.values()), "CPD")))


@body.register
def _relational(model: RelationalMarkovNetwork) -> Html:
    return tag("div", _attributes(model), folded("factors", several(model.factors, "factor")))


@body.register
def _template_factor(factor: TemplateFactor) -> Html:
    name = "weight" if factor.feature is not None else "log_values" if factor.is_log else "values"
    axes = [(atom, range(size)) for atom, size in zip(factor.scope, np.shape(factor.parameters))]
    return labelled({name: grid(factor.parameters, axes)})


@body.register
def _logic(model: MarkovLogic) -> Html:
    hard = table(("hard formula",), zip(model.hard), len(model.hard), "formula") if model.hard else Html()
    predicates = labelled({"predicates": some(model.predicates, ROWS)})
    return tag(
        "div", predicates, _weighted("formula", model.formulas, model.weights, len(model.formulas)), hard
    )


# --- Cases, and what the verbs return.


@body.register
def _cases(cases: Cases) -> Html:
    labels = None if cases.states is None else cases.states.labels
    return _columns(cases.variables, labels, cases.codes, cases.continuous, cases.values, cases.index)


@body.register
def _sequences(given: Sequences) -> Html:
    return _columns(given.states.names, given.states.labels, given.codes, given.continuous, given.values)


def _columns(
    discrete: Names, labels: Any, codes: Array, continuous: Names, values: Array, index: Any = None
) -> Html:
    """Cases with their labels: one down the page, or many with a row each."""
    for array in (codes, values) if continuous else (codes,):
        if not is_concrete(array):
            return hidden(array)
    codes, values, count = np.asarray(codes), np.asarray(values), len(discrete) + len(continuous)
    names = [text(name) for name in (*discrete[:ROWS], *continuous[:ROWS])]

    def cells(place: tuple[int, ...]) -> Iterator[object]:
        for at, code in enumerate(codes[place][:ROWS]):
            yield Html() if code == GAP else code if labels is None else text(labels[at][code])
        for value in values[place][:ROWS] if continuous else ():
            yield Html() if np.isnan(value) else value

    if not (shape := codes.shape[:-1]):
        return table(("variable", "value"), zip(names, cells(())), count, "variable")
    axes = row_axes(shape, index)
    rows = (
        (some([own[at] for (_, own), at in zip(axes, place)]), *islice(cells(place), COLUMNS))
        for place in first_rows(shape)
    )
    return tag("div", table((Html(), *names[:COLUMNS]), rows, prod(shape)), more(count, COLUMNS, "column"))


@title.register
def _of_variables(posteriors: Marginals) -> str:
    return f"{type(posteriors).__name__} of {counted(len(posteriors), 'variable')}"


@title.register
def _about(beliefs: Beliefs) -> str:
    return beliefs._heading


@title.register
def _kind(result: MostProbable | WorldMarginals | Posteriors | given.Observations) -> str:
    return type(result).__name__


@body.register
def _best(best: MostProbable) -> Html:
    parts = [best._shown_log_prob() if name == "log_prob" else getattr(best, name) for name in best._leaves]
    return labelled(dict(zip(best._child_names(), parts)))


@body.register
def _parse(parse: Parse) -> Html:
    if not is_concrete(parse.cases.codes) or parse.cases.codes.ndim != 2:
        return _best(parse)
    return labelled({"tree": parse._bracketed(), "log_prob": parse.log_prob, "nodes": parse.cases})


@body.register
def _attribute_marginals(posteriors: WorldMarginals) -> Html:
    return several(posteriors.posteriors, "attribute")


@body.register
def _marginals(posteriors: Marginals) -> Html:
    return _each(posteriors)


@body.register
def _beliefs(beliefs: Beliefs) -> Html:
    return tag("div", labelled({"log_prob": beliefs.log_prob, "lengths": beliefs.lengths}), _each(beliefs))


def _each(posteriors: Mapping[Any, Any]) -> Html:
    """For one case, a line for each variable. For many, the table of each."""
    first = {name: posteriors[name] for name in islice(posteriors, PARTS)}
    if is_traced(list(first.values())) or any(map(row_shape, first.values())):
        return tag("div", *map(html_of, first.values()), more(len(posteriors), len(first), "variable"))
    rows = ((text(name), _summary(posteriors[name])) for name in posteriors)
    return table(("variable", "posterior"), rows, len(posteriors), "variable")


def _summary(posterior: Any) -> Html:
    if not isinstance(posterior, Factor):
        moments = islice(zip(*shown_moments(posterior)), COLUMNS)
        return tag("span", ", ".join([f"{number(mean)} ± {number(var**0.5)}" for mean, var in moments]))
    labels, shares = posterior.states.labels[0], np.asarray(posterior.values[:PARTS])
    style = "display:inline-block;min-width:6em"
    lines = [tag("div", tag("span", text(own), style=style), bar(p)) for own, p in zip(labels, shares)]
    return tag("div", *lines, more(len(labels), PARTS, "state"))


@title.register
def _plan_title(_: PlanSummary) -> str:
    return "Plan"


@body.register
def _plan(plan: PlanSummary) -> Html:
    figures = {"multiply-adds": amount(plan.flops), "peak memory": in_bytes(plan.peak_bytes)}
    counts = {name: getattr(plan, name) for name in ("width", "slices", "components", "feasible")}
    return labelled(figures | counts)


@body.register
def _fit(fit: Fit) -> Html:  # type: ignore[type-arg]
    ends = {"log-likelihood": f"{fit.log_likelihood:,.2f}"} if not np.isnan(fit.log_likelihood) else {}
    ends |= {"BIC": f"{fit.bic:,.2f}"} if fit._size else {}
    rows = ((text(child), text(parents, 200)) for child, parents in fit.unseen)
    unseen = {"unseen rows": table(("variable", "parents"), rows, len(fit.unseen))} if fit.unseen else {}
    return tag("div", labelled(ends | unseen), html_of(fit.model))


@body.register
def _learned(found: LearnedGraph) -> Html:
    shares = [] if found.strengths is None else ["strength", "direction"]
    arcs = found.graph.edges(data=True)
    rows = ((text(a), text(b), *[f"{data[name]:.2f}" for name in shares]) for a, b, data in arcs)
    return table(("parent", "child", *shares), rows, len(arcs), "arc")


@body.register
def _function(function: SensitivityFunction) -> Html:
    if is_traced(function):
        return note("traced")
    return labelled({"value": function.value, **dict(zip("abcd", function.coefficients))})


@body.register
def _ground_posteriors(posteriors: Posteriors) -> Html:
    axes = _objects(posteriors._variables, posteriors.name)
    return grid(posteriors.values, [*axes, (posteriors.name, posteriors.states)], shaded=True)


def _objects(variables: Any, name: str) -> list[tuple[object, Sequence[Any]]]:
    """An attribute's axes: one for each of its classes, unless the skeleton lists its tuples."""
    if name in variables.skeleton.legal:
        return [("tuple", range(variables.counts[name]))]
    return [(kind, variables.skeleton.index(kind)) for kind in variables.signatures[name]]


@body.register
def _observations(world: given.Observations) -> Html:
    def labels(name: str) -> Html:
        states = world._variables.attributes[name].states
        return grid(world.codes[name], _objects(world._variables, name), states=states)

    first = {name: labels(name) for name in islice(world, PARTS)}
    return tag("div", labelled(first), more(len(world), len(first), "attribute"))


@body.register
def _skeleton(skeleton: Skeleton) -> Html:
    rows = ((text(kind), some(skeleton.index(kind))) for kind in skeleton._indexes)
    return table(("class", "objects"), rows, len(skeleton._indexes))


@body.register
def _database(database: Database) -> Html:
    rows = ((f"{name}({some(objects)})", truth) for (name, *objects), truth in database.items())
    return table(("atom", "truth"), rows, len(database), "atom")
