"""Writing XDSL, the format of GeNIe and SMILE. `xdsl.py` reads it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.errors import FormatError, listing
from pgmjax.core.labels import States
from pgmjax.core.names import Name
from pgmjax.factors.compact.deterministic import DeterministicCPD
from pgmjax.factors.compact.noisy import NoisyAnd, NoisyMax, NoisyOr
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.io import editors, limits
from pgmjax.io.writing import bayesian_network, cpd_tables, format_rows, format_states
from pgmjax.io.xdsl import NAME_PROPERTY, STATES_PROPERTY, UNTITLED
from pgmjax.io.xmlbif import xml_text
from pgmjax.models.annotations import Annotation
from pgmjax.models.networks import BayesianNetwork

# GeNIe's own defaults. It needs all three for every node.
_LOOKS = (
    '<interior color="e5f6f7" />',
    '<outline color="000080" />',
    '<font color="000000" name="Arial" size="8" />',
)
# At most so many elements are written for a node, beside its states.
_ELEMENTS_OF_A_NODE = 13


class _NoisyLevels(NamedTuple):
    """A noisy-MAX, with the child's levels from the highest down, as GeNIe has them."""

    # The position of each level among the child's states.
    levels: list[int]
    # For each parent, a distribution over the levels for each of its states.
    effects: list[Array]
    leak: Array


def write_xdsl(model: object) -> Iterator[str]:
    """A Bayesian network as XDSL, a piece at a time."""
    network = bayesian_network(model, "XDSL", continuous=True)
    gaussians, spelt = editors.linear_gaussians(network, "XDSL"), format_states(network)
    _check(network, gaussians)
    ids = dict(zip(spelt, editors.identifiers([text for text, _ in spelt.values()], "x", ["normal"])))
    noisy = {
        name: gate for name in network.states if (gate := _as_noisy_max(network.cpd(name), network.states))
    }
    tables = {
        scope[-1]: table
        for scope, table in cpd_tables(network, [n for n in network.states if n not in noisy])
    }
    # Which of the model's states comes at each place in the file.
    orders = {
        name: noisy[name].levels if name in noisy else range(len(own)) for name, own in network.states.items()
    }

    title = network.annotations.title or UNTITLED
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield f'<smile version="1.0" id="{editors.identifiers([title], "x")[0]}" numsamples="10000">\n\t<nodes>\n'
    # SMILE needs every parent before its child.
    places = {name: at for at, name in enumerate(network.variables)}
    for name in nx.lexicographical_topological_sort(network.graph, places.get):
        cpd, (text, labels) = network.cpd(name), spelt[name]
        labels = [labels[at] for at in orders.get(name, ())]
        states, parents = editors.identifiers(labels, "s"), cpd.scope[:-1]
        if name in gaussians:
            kind, parts = "equation", {"definition": _equation(gaussians[name], ids)}
        elif name in noisy:
            kind, parts = "noisymax", _noisy_parts(noisy[name], [orders[parent] for parent in parents])
        else:
            table = tables.pop(name)[np.ix_(*[orders[each] for each in cpd.scope])]
            kind, parts = "cpt", {"probabilities": " ".join(format_rows(table))}
            if isinstance(cpd, DeterministicCPD):
                results = [states[at] for at in table.argmax(-1).ravel()]
                kind, parts = "deterministic", {"resultingstates": " ".join(results)}
        lines = [f'<state id="{state}" />' for state in states]
        lines += [f"<parents>{' '.join(ids[parent] for parent in parents)}</parents>"] * bool(parents)
        lines += [f"<{tag}>{contents}</{tag}>" for tag, contents in parts.items()]
        lines += _property(NAME_PROPERTY, [ids[name]], [text]) + _property(STATES_PROPERTY, states, labels)
        yield from _element(2, kind, ids[name], lines)
    yield "\t</nodes>\n\t<extensions>\n"
    yield f'\t\t<genie version="1.0" app="pgmjax" name="{xml_text(title, attribute=True)}">\n'
    yield from (f"\t\t\t{line}\n" for line in _comment(network.annotations.description))
    corners = editors.corners(boxes := editors.boxes(network))
    for name, (left, top) in corners.items():
        own, box = network.annotations.get(name, Annotation()), boxes[name]
        position = f"<position>{left} {top} {left + round(box.width)} {top + round(box.height)}</position>"
        shown = f"<name>{xml_text(own.title or spelt[name][0])}</name>"
        yield from _element(3, "node", ids[name], [shown, *_LOOKS, position, *_comment(own.description)])
    yield "\t\t</genie>\n\t</extensions>\n</smile>\n"


def _check(network: BayesianNetwork, gaussians: Mapping[Name, LinearGaussian]) -> None:
    for cpd in gaussians.values():
        if cpd.discrete:
            raise FormatError(
                f"{cpd.title()} has discrete parents ({listing(cpd.discrete)}), which pgmjax does not write "
                "in an equation of XDSL. Save the network as .net or .json."
            )
    if lone := [name for name, labels in network.states.items() if len(labels) < 2]:
        raise FormatError(f"GeNIe needs two states or more, but {lone[0]} has one")
    if 5 + sum(network.states.sizes) + _ELEMENTS_OF_A_NODE * len(network.variables) > limits.MAX_ELEMENTS:
        raise FormatError(f"the file would go past the limit of {limits.MAX_ELEMENTS:,} elements")


def _element(depth: int, tag: str, identifier: str, lines: Iterable[str]) -> Iterator[str]:
    indent = "\t" * depth
    yield f'{indent}<{tag} id="{identifier}">\n'
    yield from (f"{indent}\t{line}\n" for line in lines)
    yield f"{indent}</{tag}>\n"


def _property(key: str, ids: list[str], texts: list[str]) -> list[str]:
    """The line, if one is needed, from which `load` restores texts that are no identifiers."""
    changed = {own: text for own, text in zip(ids, texts) if own != text}
    return [f'<property id="{key}">{xml_text(json.dumps(changed, ensure_ascii=False))}</property>'] * bool(
        changed
    )


def _comment(text: str) -> list[str]:
    return [f"<comment>{xml_text(editors.escaped(text, quotes=False))}</comment>"] * bool(text)


def _equation(cpd: LinearGaussian, ids: Mapping[Name, str]) -> str:
    parents = [ids[name] for name in cpd.continuous[:-1]]
    mean = editors.linear_sum(float(cpd.intercept), np.asarray(cpd.weights).tolist(), parents)
    return f"{ids[cpd.child]}={mean}+Normal(0,{float(cpd.std)!r})"


def _as_noisy_max(cpd: object, states: Mapping[Name, States]) -> _NoisyLevels | None:
    """The CPD in GeNIe's form, if it has one: each parent needs a state that has no effect."""
    if not isinstance(cpd, NoisyOr | NoisyAnd | NoisyMax) or not cpd.parents:
        return None
    gate = cpd.settled().ready
    fold, rows = gate.signature.layout, np.asarray(gate._effects(), float)[:, ::-1]
    # The parameters follow the CPD's own order of the states, which need not be the model's.
    *parents, child = [[states[name].index(label) for label in own] for name, own in gate._own_states.items()]
    lines = np.split(fold.lines, fold.starts[1:])
    effects = [rows[own[np.argsort(places)]] for own, places in zip(lines, parents)]
    if any(effect[:, :-1].any(1).all() for effect in effects):
        return None
    levels = [child[at] for at in fold.output.argmax(1)[::-1]]
    return _NoisyLevels(levels, effects, np.asarray(gate._leak(), float)[::-1])


def _noisy_parts(gate: _NoisyLevels, orders: list[Iterable[int]]) -> dict[str, str]:
    """A column for each state of each parent, with one that has no effect last, and then the leak."""
    strengths, columns = [], []
    for effect, order in zip(gate.effects, orders):
        effect = effect[list(order)]
        owners, off = np.arange(len(effect)), np.flatnonzero(~effect[:, :-1].any(1))[-1]
        owners[[off, -1]] = owners[[-1, off]]
        strengths += owners.tolist()
        columns.append(effect[owners])
    return {
        "strengths": " ".join(map(str, strengths)),
        "parameters": " ".join(format_rows(np.vstack([*columns, gate.leak]))),
    }
