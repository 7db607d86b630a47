"""XDSL, the format of GeNIe and SMILE."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmjax.core.errors import FormatError, listing, suggestion
from pgmjax.core.names import Name
from pgmjax.factors.compact.deterministic import DeterministicCPD
from pgmjax.factors.compact.noisy import NoisyMax
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.checks import bad_row
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.io import editors, limits
from pgmjax.io.draft import Draft, DraftFamily, EquationParser, default_labels
from pgmjax.io.source import FilePath, excerpt
from pgmjax.io.xmlbif import Document, Element
from pgmjax.models.annotations import Annotation, Annotations
from pgmjax.models.networks import BayesianNetwork

# What a node may hold that has no bearing on its distribution.
_NOTES = ("property", "obscost", "intervals", "pointvalues")
_UTILITIES = ("utility", "mau")

# A name or a label that is no identifier is saved in one of these properties, as JSON that maps its id to it.
NAME_PROPERTY, STATES_PROPERTY = "pgmjax_name", "pgmjax_states"
UNTITLED = "unnamed"


def read_xdsl(path: FilePath) -> BayesianNetwork:
    """The network, with variables named by their ids. A temporal one is unrolled, with variables (id, slice)."""
    document = Document(path)
    root = document.root
    if root.tag != "smile":
        raise document.error(root.line, f"XDSL starts with <smile>, not {root}")
    document.check_children(
        root, ("nodes", "dynamic", "properties", "observationcost", "cases", "extensions")
    )
    listed, draft = document.one(root, "nodes"), Draft(document, "node", "CPD")
    draft.utilities = {_id(document, node): node.line for node in listed.all(*_UTILITIES)}
    nodes = [node for node in listed.children if node.tag not in _UTILITIES]
    for node in nodes:
        _check_node(document, node)
    _check_writer(document, nodes)
    repeated = [node for node in nodes if "dynamic" in node.attributes]
    plate = {_id(document, node) for node in repeated}
    section = document.one(root, "dynamic") if plate else document.optional(root, "dynamic")
    slices, steps = (
        (_slices(document, section, repeated), _steps(document, section, plate)) if section else (0, {})
    )
    copies: list[tuple[Element, int | None]] = [
        (node, None) for node in nodes if "dynamic" not in node.attributes
    ]
    copies += [(node, time) for time in range(slices if plate else 0) for node in repeated]

    ids = [_id(document, node) for node in nodes]
    spelt = {own: _originals(document, node, NAME_PROPERTY).get(own, own) for own, node in zip(ids, nodes)}

    def named(own: str, time: int | None) -> Name:
        return (spelt[own], time) if own in plate else spelt.get(own, own)

    for node, time in copies:
        states = None if node.tag == "equation" else _states(document, node)
        draft.declare(named(_id(document, node), time), states, node.line)
    for node, time in copies:
        child, parents = _id(document, node), _parent_ids(document, node)
        if time is None and (late := plate.intersection(parents)):
            raise document.error(
                node.line, f"{child} is outside the temporal plate, but its parent {min(late)} is in"
            )
        names = [named(parent, time) for parent in parents]
        if time and child in steps:
            # The table is over the parents in this slice, and then those in the one before.
            node = steps[child]
            names += [named(parent, time - 1) for parent in _parent_ids(document, node)]
        draft.cpds.append(
            _KINDS[node.tag].read(document, node, draft.family(named(child, time), names, node.line))
        )
    editor = next((part for each in root.all("extensions") for part in each.all("genie")), None)
    if editor is None:
        return draft.network()
    notes, variables = dict(_node_notes(editor, spelt)), {}
    for node, time in copies:
        if own := notes.get(_id(document, node)):
            # The slices would all lie on one spot.
            variables[named(_id(document, node), time)] = own if time is None else Annotation(*own[:2])
    title = editor.attributes.get("name", "")
    return draft.network()._annotated(Annotations(variables, title * (title != UNTITLED), _comment(editor)))


def _originals(document: Document, node: Element, key: str) -> dict[str, str]:
    """What some ids stand for. Those that an editor has since changed are not among them, and stay as they are."""
    for part in node.all("property"):
        if part.attributes.get("id") == key:
            try:
                found = json.loads(document.text(part))
            except (ValueError, RecursionError):
                found = None
            if type(found) is not dict or not all(type(text) is str and text for text in found.values()):
                raise document.error(part.line, f"the property {key} must be JSON that maps ids to text")
            return found
    return {}


def _node_notes(editor: Element, spelt: Mapping[str, str]) -> Iterator[tuple[str, Annotation]]:
    """Each node's annotation by its id. A submodel has a sheet of its own, which goes below the ones before it."""
    sheets, bottom = [editor], None
    for sheet in sheets:
        sheets += sheet.all("submodel")
        nodes = [
            (node, editors.coordinates(_inside(node, "position").split(), 4)) for node in sheet.all("node")
        ]
        heights = [height for _, box in nodes if box for height in box[1::2]]
        shift = 0 if bottom is None else bottom + 80 - min(heights, default=0)
        bottom = max(heights) + shift if heights else bottom
        for node, box in nodes:
            own, centre, size = node.attributes.get("id", ""), None, None
            if box:
                left, top, right, foot = box
                centre = editors.coordinates([(left + right) / 2, (top + foot) / 2 + shift], 2)
                size = right - left, foot - top
            yield (
                own,
                editors.annotation(spelt.get(own, own), _inside(node, "name"), _comment(node), centre, size),
            )


def _inside(element: Element, tag: str) -> str:
    return next(("".join(child.pieces) for child in element.all(tag)), "")


def _comment(element: Element) -> str:
    return editors.unescaped(_inside(element, "comment"))


def _id(document: Document, element: Element) -> str:
    if not element.attributes.get("id"):
        raise document.error(element.line, f"this {element} has no id")
    return element.attributes["id"]


def _states(document: Document, node: Element) -> list[str]:
    """A state with no id is called after its interval or value, or else as GeNIe calls a new one."""
    ids = [state.attributes.get("id", "") for state in node.all("state")]
    numbers = [word for part in node.all("intervals", "pointvalues") for word in document.text(part).split()]
    spelt = _originals(document, node, STATES_PROPERTY)
    return [spelt.get(own, own) or label for own, label in zip(ids, default_labels(numbers, len(ids)))]


def _check_node(document: Document, node: Element) -> None:
    name = _id(document, node)
    if node.tag not in _KINDS:
        raise document.error(node.line, f"{name} is a {node} node, but pgmjax reads only {listing(_KINDS)}")
    document.check_children(node, ("parents", *_KINDS[node.tag].parts, *_NOTES))
    if (role := node.attributes.get("dynamic", "plate")) != "plate":
        raise document.error(node.line, f"{name} has dynamic={excerpt(role)}, but pgmjax reads only 'plate'")


def _check_writer(document: Document, nodes: list[Element]) -> None:
    """Refuse pyAgrum's files where it matters that its first parent varies fastest, and GeNIe's slowest."""
    genie = [part for extensions in document.root.all("extensions") for part in extensions.all("genie")]
    if not any(part.attributes.get("app", "").startswith("aGrUM") for part in genie):
        return
    for node in nodes:
        if len(_parent_ids(document, node)) > 1:
            raise document.error(
                node.line,
                f"pyAgrum wrote this file, and version 3.3 orders a table such as that of {_id(document, node)} "
                "with its parents reversed. Save the network from pyAgrum as .bifxml instead.",
            )


def _slices(document: Document, section: Element, repeated: list[Element]) -> int:
    """How many copies of the plate there are, provided that a file could have spelt them all out."""
    text = section.attributes.get("numslices", "")
    slices = int(text) if text.isdecimal() and len(text) < 20 else 0
    if not slices:
        raise document.error(section.line, f"numslices must be 1 or more, not {excerpt(text)}")
    size = section.size() + sum(node.size() for node in repeated)
    if slices * len(repeated) > limits.MAX_UNROLLED or slices * size > limits.MAX_BYTES:
        raise document.error(
            section.line,
            f"{slices:,} slices go past the limit of {limits.MAX_UNROLLED:,} unrolled variables, "
            f"or that of {limits.MAX_BYTES:,} bytes of text",
        )
    return slices


def _steps(document: Document, section: Element, plate: Collection[str]) -> dict[str, Element]:
    """The tables that replace the nodes' own after the first slice."""
    document.check_children(section, ("cpt",))
    steps: dict[str, Element] = {}
    for step in section.children:
        name, order = _id(document, step), step.attributes.get("order", "")
        document.check_children(step, ("parents", "probabilities"))
        if order != "1":
            raise document.error(
                step.line, f"{name} has a temporal arc of order {excerpt(order)}; pgmjax reads only 1"
            )
        if outside := [each for each in (name, *_parent_ids(document, step)) if each not in plate]:
            raise document.error(step.line, f"{excerpt(outside[0])} is not a node in the temporal plate")
        if steps.setdefault(name, step) is not step:
            raise document.error(
                step.line, f"{name} already has a table of order 1, on line {steps[name].line}"
            )
    return steps


# --- Each kind of node as a CPD.


def _parent_ids(document: Document, node: Element) -> list[str]:
    """A node's parents as the file names them."""
    parents = document.optional(node, "parents")
    return document.text(parents).split() if parents else []


def _part(document: Document, node: Element, tag: str) -> tuple[str, int]:
    element = document.one(node, tag)
    return document.text(element), element.line


def _table(document: Document, node: Element, family: DraftFamily) -> TableCPD:
    text, at = _part(document, node, "probabilities")
    return family.table(text, "<probabilities>", at)


def _deterministic(document: Document, node: Element, family: DraftFamily) -> DeterministicCPD:
    family.reserve(sizes := family.sizes())
    text, at = _part(document, node, "resultingstates")
    spelt, states = _originals(document, node, STATES_PROPERTY), family.draft.states
    results = [spelt.get(result, result) for result in text.split()]
    if len(results) != prod(sizes[:-1]):
        raise family.error(f"<resultingstates> needs {prod(sizes[:-1]):,} states, not {len(results):,}", at)
    own = dict.fromkeys(states[family.child])
    for result in results:
        if result not in own:
            raise family.error(
                f"{excerpt(result)} is not a state ({listing(own)}).{suggestion(result, own)}", at
            )
    labels = [states[parent] for parent in family.parents]
    keys = labels[0] if len(labels) == 1 else product(*labels)
    return DeterministicCPD(family.child, family.parents, dict(zip(keys, results)))


def _noisy_max(document: Document, node: Element, family: DraftFamily) -> NoisyMax:
    """The file has a column for each state of each parent, strongest first, and then one for the leak."""
    *sizes, levels = family.sizes()
    # A NoisyMax also keeps a table of the greater of each two levels.
    family.reserve([sum(sizes) + 1 + levels, levels])
    text, at = _part(document, node, "parameters")
    columns = family.numbers(text, (sum(sizes) + 1) * levels, "<parameters>", at).reshape(-1, levels)
    with np.errstate(over="ignore"):
        if wrong := bad_row(columns):
            raise family.error(f"column {wrong[0] + 1} sums to {columns[wrong].sum():.6g}, not 1", at)
    text, line = _part(document, node, "strengths") if sizes else ("", at)
    strengths = family.numbers(text, sum(sizes), "<strengths>", line)
    # GeNIe lists the child's levels from the highest down.
    columns, effects, start = columns[:, ::-1], [], 0
    for parent, size in zip(family.parents, sizes):
        owners, own = strengths[start : start + size], columns[start : start + size]
        if sorted(owners) != list(range(size)):
            raise family.error(f"the <strengths> of {parent} must be 0 to {size - 1} in some order", line)
        if own[-1, 1:].any():
            raise family.error(
                f"the last column of {parent} must be 0 ... 0 1, as that state has no effect", at
            )
        effects.append(own[np.argsort(owners)])
        start += size
    lowest_first = {family.child: family.draft.states[family.child][::-1]}
    return NoisyMax(family.child, family.parents, effects, columns[-1], states=lowest_first)


def _equation(document: Document, node: Element, family: DraftFamily) -> LinearGaussian:
    text, at = _part(document, node, "definition")
    if discrete := [name for name in family.parents if name in family.draft.states]:
        raise family.error(
            f"pgmjax does not read an equation with a discrete parent ({listing(discrete)})", at
        )
    own, parents = node.attributes["id"], _parent_ids(document, node)
    family.reserve([len(parents) + 2])
    left, _, right = text.partition("=")
    if left.strip() != own:
        raise family.error(f"the equation must start with '{own}=', but is {excerpt(text)}", at)
    try:
        line = EquationParser(right, parents).whole()
    except FormatError as error:
        raise family.error(f"{excerpt(text)}: {error}", at) from None
    if not line.spread:
        raise family.error(f"the equation {excerpt(text)} has no Normal noise, which pgmjax needs", at)
    if document.root.attributes.get("rejectoutliers") == "true" and _is_bounded(
        document.one(node, "definition")
    ):
        raise family.error(
            "'rejectoutliers' cuts the Gaussian off at its bounds, which pgmjax does not model", at
        )
    weights = [line.weights.get(name, 0.0) for name in parents]
    return LinearGaussian(
        family.child, family.parents, intercept=line.intercept, weights=weights, std=line.spread
    )


def _is_bounded(definition: Element) -> bool:
    return any(definition.attributes.get(side, "inf").lstrip("+-") != "inf" for side in ("lower", "upper"))


class _NodeKind(NamedTuple):
    """How to read a kind of node, and the elements that it may hold beside its parents and properties."""

    read: Callable[[Document, Element, DraftFamily], Any]
    parts: tuple[str, ...]


_KINDS = {
    "cpt": _NodeKind(_table, ("state", "probabilities")),
    "deterministic": _NodeKind(_deterministic, ("state", "resultingstates")),
    "noisymax": _NodeKind(_noisy_max, ("state", "strengths", "parameters")),
    "equation": _NodeKind(_equation, ("definition", "discretization")),
}
