"""Hugin's NET language."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from statistics import median_high
from typing import NamedTuple

import numpy as np

from pgmjax.core.errors import FormatError
from pgmjax.core.names import Name
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.io import editors, limits
from pgmjax.io.draft import Draft, DraftFamily, EquationParser, default_labels
from pgmjax.io.source import INSIDE_STRING, FilePath, Source, excerpt, read_source, unexpected
from pgmjax.io.writing import bayesian_network, cpd_tables, format_rows, format_states
from pgmjax.models.annotations import Annotation, Annotations
from pgmjax.models.networks import BayesianNetwork

_STRING = rf'"{INSIDE_STRING}"'

# A string that is never closed matches too, or each quote in it would start a search to the end.
_STRING_OR_COMMENT = re.compile(rf'"{INSIDE_STRING}"?|%[^\n]*+', re.DOTALL)
# pyAgrum writes the states of a discretised variable bare, as in [0;1.5[.
_INTERVAL = r"\[[\w.+-]{1,40}+;[\w.+-]{1,40}+[\[\]]"
_HEADING = re.compile(r'\s*+(?P<words>[^{}";=]*+)\{')
_ATTRIBUTE = re.compile(
    rf'\s*+(?:\}}|(?P<name>[^\s={{}}";]++)\s*+=\s*+(?P<value>(?:[<>!=]=|{_INTERVAL}|[^;"={{}}]|{_STRING})*+);)',
    re.DOTALL,
)
_PLAIN_ATTRIBUTE = re.compile(r'\s*+(?P<name>\w++)\s*+=\s*+(?P<value>[^;"={}\[]*+);')
_ITEM = re.compile(rf'"({INSIDE_STRING})"|([^\s(),"]++)', re.DOTALL)
_BRACKET = re.compile(r"[()]")

_NAME = r"[^\s()|,]++"
_NODE = re.compile(rf"(?:(?P<kind>discrete|continuous)\s++)?node\s++(?P<name>{_NAME})")
_OTHER_NODE = re.compile(rf"(?:discrete\s++)?(decision|utility|function|temporal|instance)\s++({_NAME})")
_POTENTIAL = re.compile(rf"potential\s*+\(\s*+(?P<child>{_NAME})\s*+(?:\|(?P<parents>[^()|]*+))?\)")
# The words of the language, which some readers do not take as a node's name.
_KEYWORDS = (
    "net",
    "node",
    "potential",
    "data",
    "normal",
    "class",
    "discrete",
    "continuous",
    "decision",
    "utility",
)


class _NetValue(NamedTuple):
    """What an attribute is set to, and its offset in the file."""

    text: str
    at: int

    def items(self) -> list[str]:
        """The strings or bare words of a list."""
        return [bare or editors.unescaped(quoted) for quoted, bare in _ITEM.findall(self.text)]


class _NetBlock(NamedTuple):
    """A heading such as `continuous node X`, and the attributes between the braces after it."""

    heading: str
    at: int
    attributes: dict[str, _NetValue]

    def items(self, key: str) -> list[str]:
        """The strings or bare words that an attribute is set to, if it is set."""
        return self.attributes[key].items() if key in self.attributes else []

    def text(self, key: str) -> str:
        """The prose that an attribute is set to."""
        return editors.prose("".join(self.items(key)))


def read_net(path: FilePath) -> BayesianNetwork:
    """The network, with variables in the file's order. Names and states stay strings."""
    # NET declares no encoding, and comments and labels are often in an old one.
    source = read_source(path, errors="surrogateescape").without_comments(_STRING_OR_COMMENT)
    draft, potentials = Draft(source, "node block", "'potential ( {} ... )' block"), []
    header, nodes, names = _NetBlock("net", 0, {}), {}, dict[str, str]()
    for block in _blocks(source):
        if node := _NODE.fullmatch(block.heading):
            states = None if node["kind"] == "continuous" else _states(source, node["name"], block)
            if editors.is_undecoded([node["name"], *(states or ())]):
                raise source.error(
                    block.at, "this node's name or states are not UTF-8. Save the file as UTF-8."
                )
            # A name that is no identifier was saved beside the one made for it. An editor may since have changed that.
            name = block.text("pgmjax_name") if block.text("pgmjax_id") == node["name"] else ""
            name = names.setdefault(node["name"], name or node["name"])
            draft.declare(name, states, block.at)
            nodes[name] = block
        elif potential := _POTENTIAL.fullmatch(block.heading):
            potentials.append(
                (potential["child"], (potential["parents"] or "").replace(",", " ").split(), block)
            )
        elif (other := _OTHER_NODE.match(block.heading)) and other[1] == "utility":
            draft.utilities[other[2]] = block.at
        elif other:
            raise source.error(
                block.at, f"{other[2]} is a {other[1]} node, but pgmjax reads chance nodes only"
            )
        elif block.heading == "net":
            header = block
        else:
            raise source.error(
                block.at,
                f"expected 'net', 'node NAME' or 'potential ( CHILD | PARENTS )', but found {excerpt(block.heading)}",
            )
    for child, parents, block in potentials:
        if child not in draft.utilities:
            family = draft.family(names.get(child, child), [names.get(p, p) for p in parents], block.at)
            draft.cpds.append(_cpd(source, family, parents, block))
    return draft.network()._annotated(_annotations(header, nodes))


def _annotations(header: _NetBlock, nodes: Mapping[str, _NetBlock]) -> Annotations:
    """Hugin gives a corner of each node, with y growing upwards, and one size for them all."""
    size = editors.coordinates(header.items("node_size"), 2)
    width, height = size or (0, 0)
    found = {name: editors.coordinates(block.items("position"), 2) for name, block in nodes.items()}
    corners = {name: corner for name, corner in found.items() if corner}
    tops = editors.mirrored({name: y for name, (_, y) in corners.items()})
    centres = {name: (x + width / 2, tops[name] + height / 2) for name, (x, _) in corners.items()}
    variables: dict[Name, Annotation] = {
        name: editors.annotation(name, block.text("label"), block.text("HR_Desc"), centres.get(name), size)
        for name, block in nodes.items()
    }
    return Annotations(variables, header.text("name"), header.text("HR_Desc"))


def _states(source: Source, name: str, block: _NetBlock) -> list[str]:
    if "states" not in block.attributes:
        raise source.error(block.at, f'{name} needs a line like \'states = ("yes" "no");\'')
    states, subtype, values = map(block.items, ("states", "subtype", "state_values"))
    if not any(states):
        # Hugin leaves the labels of these nodes empty.
        is_flag = subtype == ["boolean"] and len(states) == 2
        return ["false", "true"] if is_flag else default_labels(values, len(states))
    if not all(states):
        raise source.error(block.attributes["states"].at, f"a state of {name} has no label")
    return states


def _cpd(
    source: Source, family: DraftFamily, parent_ids: list[str], block: _NetBlock
) -> TableCPD | LinearGaussian:
    # Beside a table's expressions, Hugin saves the numbers that it made from them.
    if (data := block.attributes.get("data")) is None:
        if (model := block.attributes.get("model_data")) and model.items():
            raise family.error(
                "'model_data' makes the table from expressions, which pgmjax does not read. "
                "Save the network with its tables generated, so that there is a 'data' too.",
                model.at,
            )
        raise family.error("there is no 'data = ...;'")
    _check_brackets(source, data)
    if family.child in family.draft.states:
        return family.table(data.text.replace("(", " ").replace(")", " "), "'data'", data.at)
    return _gaussian(family, parent_ids, data)


def _gaussian(family: DraftFamily, parent_ids: list[str], data: _NetValue) -> LinearGaussian:
    """One normal for each joint state of the discrete parents. Its second argument is the variance."""
    states = family.draft.states
    discrete = [name for name in family.parents if name in states]
    continuous = {own: name for own, name in zip(parent_ids, family.parents) if name not in states}
    shape = [len(states[name]) for name in discrete]
    family.reserve([*shape, len(continuous) + 2])
    try:
        normals = EquationParser(data.text, continuous).normals()
    except FormatError as error:
        raise family.error(str(error), data.at) from None
    if len(normals) != prod(shape):
        raise family.error(f"'data' needs {prod(shape):,} of 'normal ( ... )', not {len(normals):,}", data.at)
    if not all(normal.spread for normal in normals):
        raise family.error("a variance is 0, but pgmjax needs every one to be positive", data.at)
    weights = [[normal.weights.get(name, 0.0) for name in continuous] for normal in normals]
    return LinearGaussian(
        family.child,
        list(continuous.values()),
        discrete=discrete,
        intercept=np.reshape([normal.intercept for normal in normals], shape),
        weights=np.reshape(weights, [*shape, len(continuous)]),
        var=np.reshape([normal.spread for normal in normals], shape),
    )


# --- Writing.


def write_net(model: object) -> Iterator[str]:
    """A Bayesian network as NET, a piece at a time."""
    network = bayesian_network(model, "NET", continuous=True)
    gaussians, spelt = editors.linear_gaussians(network, "NET"), format_states(network)
    tables = cpd_tables(network, network.states)
    texts = [text for text, _ in spelt.values()]
    ids = dict(zip(spelt, editors.identifiers(texts, "x", _KEYWORDS, only_ascii=True)))
    boxes, notes = editors.boxes(network), network.annotations
    width, height = (round(median_high(box[side] for box in boxes.values())) for side in (2, 3))
    corners = editors.corners({name: box._replace(width=width, height=height) for name, box in boxes.items()})
    bottoms = editors.mirrored({name: y for name, (_, y) in corners.items()})

    yield f"net\n{{\n  node_size = ({width} {height});\n"
    yield _strings(name=notes.title, HR_Desc=notes.description) + "}\n"
    for name, (text, states) in spelt.items():
        own, renamed = notes.get(name, Annotation()), ids[name] != text
        yield f"\n{'continuous ' * (name in gaussians)}node {ids[name]}\n{{\n"
        yield _strings(label=own.title or text)
        yield f"  position = ({corners[name][0]} {bottoms[name]});\n"
        if name not in gaussians:
            yield f"  states = ({' '.join(map(_quoted, states))});\n"
        yield (
            _strings(HR_Desc=own.description, pgmjax_id=ids[name] * renamed, pgmjax_name=text * renamed)
            + "}\n"
        )
    for (*parents, child), table in tables:
        rows = (f"({row})" for row in format_rows(table))
        yield from _potential(ids[child], [ids[name] for name in parents], table.shape[:-1], rows)
    for child, cpd in gaussians.items():
        given = [ids[name] for name in cpd.continuous[:-1]]
        discrete = [ids[name] for name in cpd.discrete]
        yield from _potential(ids[child], discrete + given, cpd.sizes, _normals(cpd, given))


def _quoted(text: str) -> str:
    return f'"{editors.escaped(text)}"'


def _strings(**attributes: str) -> str:
    return "".join(f"  {key} = {_quoted(text)};\n" for key, text in attributes.items() if text)


def _normals(cpd: LinearGaussian, parents: Sequence[str]) -> Iterator[str]:
    numbers, variances = cpd.by_state(), np.broadcast_to(cpd.var, cpd.sizes)
    if not (np.isfinite(variances) & (variances > 0)).all():
        raise FormatError(f"NET holds variances, and float64 cannot hold that of {cpd.child}")
    for at in np.ndindex(cpd.sizes):
        mean = editors.linear_sum(
            float(numbers["intercept"][at]), numbers["weights"][at].tolist(), parents, " "
        )
        yield f"normal ({mean}, {float(variances[at])!r})"


def _potential(
    child: str, parents: Sequence[str], shape: Sequence[int], rows: Iterable[str]
) -> Iterator[str]:
    """A line for each joint state of the discrete parents, inside a level of brackets for each of those."""
    given = f" | {' '.join(parents)}" if parents else ""
    yield f"\npotential ({child}{given})\n{{\n  data ="
    last = [size - 1 for size in shape]
    for at, row in zip(product(*map(range, shape)), rows):
        opened = next((depth for depth, state in enumerate(reversed(at)) if state), len(at))
        closed = next((depth for depth in range(len(at)) if at[~depth] != last[~depth]), len(at))
        yield f"\n    {'(' * opened:>{len(at)}}{row}{')' * closed}"
    yield ";\n}\n"


# --- Splitting the text into blocks of attributes.


def _blocks(source: Source) -> Iterator[_NetBlock]:
    """The blocks of a file that has no comments."""
    text, at = source.text.rstrip(), 0
    while at < len(text):
        heading = _HEADING.match(text, at)
        if heading is None:
            raise unexpected(source, at, "'net {', 'node NAME {' or 'potential ( CHILD | PARENTS ) {'")
        block, at = _NetBlock(heading["words"].strip(), heading.start("words"), {}), heading.end()
        if re.match(r"class\b", block.heading):
            raise source.error(
                block.at, f"pgmjax does not read {excerpt(block.heading)}, an object-oriented network"
            )
        # The plain pattern takes a long table in one step.
        while (match := _PLAIN_ATTRIBUTE.match(text, at) or _ATTRIBUTE.match(text, at)) and match["name"]:
            value, at = _NetValue(match["value"], match.start("value")), match.end()
            first = block.attributes.setdefault(match["name"], value)
            if first is not value and match["name"] in ("data", "states"):
                raise source.error(value.at, f"this block has a second '{match['name']}'; keep one")
        if match is None:
            raise unexpected(source, at, f"'NAME = VALUE;' or the '}}' for line {source.line(block.at)}")
        at = match.end()
        yield block


def _check_brackets(source: Source, value: _NetValue) -> None:
    """Refuse brackets that do not pair up, or are nested past the limit."""
    depth = 0
    for bracket in _BRACKET.finditer(value.text):
        depth += 1 if bracket[0] == "(" else -1
        if depth < 0:
            raise source.error(value.at + bracket.start(), "this ')' closes nothing")
        if depth > limits.MAX_DEPTH:
            raise source.error(
                value.at + bracket.start(), f"brackets are nested past the limit of {limits.MAX_DEPTH}"
            )
    if depth:
        raise source.error(value.at + len(value.text), "a ')' is missing before this ';'")
