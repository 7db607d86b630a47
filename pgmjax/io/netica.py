"""DNET, the text format of Netica, for networks of discrete tables."""

import re
from itertools import pairwise
from math import inf, isnan, nan, prod
from typing import NamedTuple

import numpy as np

from pgmjax.core.boundary import warn
from pgmjax.core.errors import listing, suggestion
from pgmjax.core.names import Name
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.io import editors, limits
from pgmjax.io.draft import Draft, DraftFamily, default_labels
from pgmjax.io.source import INSIDE_STRING, FilePath, Source, excerpt, read_source, unexpected
from pgmjax.models.annotations import Annotation, Annotations
from pgmjax.models.networks import BayesianNetwork

# An unclosed string or comment matches too. Otherwise each opening mark would scan to the end of the file.
_STRING_OR_COMMENT = re.compile(rf'"{INSIDE_STRING}"?|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_STATEMENT = re.compile(
    rf"""[\s;]*+(?:
        (?P<close>\}})
      | (?P<key>\w++)\s*+=\s*+(?P<value>(?:[^;"={{}}]++|"{INSIDE_STRING}")*+)(?P<end>[;{{])
      | (?P<heading>[^;"={{}}]++)\{{
      | (?P<done>\Z)
    )""",
    re.DOTALL | re.VERBOSE,
)
# An entry of a list may be empty, and then keeps its place.
_ENTRY = re.compile(rf'\s*+(?:"(?P<quoted>{INSIDE_STRING})"\s*+|(?P<bare>[^,"]*+))(?:,|\Z)', re.DOTALL)
_CONTINUATION = re.compile(r"\\(?:\n[ \t]*+|(.))")
_PUNCTUATION = str.maketrans("(),", "   ")


class _DnetValue(NamedTuple):
    """What a field is set to, and its offset in the file."""

    text: str
    at: int

    def entries(self) -> list[str]:
        """The strings or words between the commas of a list, or the one that stands alone."""
        inside = self.text.strip().removeprefix("(").removesuffix(")").strip()
        found, at = list[str](), 0
        while at < len(inside):
            if (entry := _ENTRY.match(inside, at)) is None:
                return [*found, inside[at:]]
            joined = _CONTINUATION.sub(lambda escape: escape[0] if escape[1] else "", entry["quoted"] or "")
            found.append(editors.unescaped(joined) or (entry["bare"] or "").strip())
            at = entry.end()
        return found


class _DnetBlock(NamedTuple):
    """A heading such as `node X`, with the fields and the blocks between the braces after it."""

    words: list[str]
    at: int
    fields: dict[str, _DnetValue]
    blocks: list["_DnetBlock"]

    def entries(self, key: str) -> list[str]:
        return self.fields[key].entries() if key in self.fields else []

    def text(self, key: str) -> str:
        return editors.prose("".join(self.entries(key)))

    def all(self, kind: str) -> list["_DnetBlock"]:
        return [block for block in self.blocks if block.words[:1] == [kind]]


def read_dnet(path: FilePath) -> BayesianNetwork:
    """The network, with variables in the file's order. Names and states stay strings, and findings are skipped."""
    # DNET declares no encoding, and titles and comments are often in that of Windows.
    source = read_source(path, errors="surrogateescape").without_comments(_STRING_OR_COMMENT)
    network, draft = _network_block(source), Draft(source, "node block", "table")
    nodes = {}
    for node in network.all("node"):
        if len(node.words) != 2 or not node.words[1].isidentifier():
            raise source.error(
                node.at,
                f"expected 'node NAME {{', but found {excerpt(' '.join(node.words))}. "
                "pgmjax does not read a node that inherits from a class.",
            )
        name, kind = node.words[1], node.text("kind").upper() or "NATURE"
        if kind == "UTILITY":
            draft.utilities[name] = node.at
        elif kind == "NATURE":
            draft.declare(name, _states(source, name, node), node.at)
            nodes[name] = node
        # Constants are the titles on a page, and numbers for equations.
        elif kind != "CONSTANT":
            raise source.error(node.at, f"{name} is of the kind {kind}, but pgmjax reads nature nodes only")
    for name, node in nodes.items():
        draft.cpds.append(_cpd(draft.family(name, node.entries("parents"), node.at), node))
    variables: dict[Name, Annotation] = {name: _annotation(name, node) for name, node in nodes.items()}
    return draft.network()._annotated(Annotations(variables, network.text("title"), network.text("comment")))


def _annotation(name: str, node: _DnetBlock) -> Annotation:
    centre = next((editors.coordinates(own.entries("center"), 2) for own in node.all("visual")), None)
    return editors.annotation(name, node.text("title"), node.text("comment"), centre)


def _states(source: Source, name: str, node: _DnetBlock) -> list[str]:
    """A state goes by its name, or else by its title, its interval or its value."""
    if names := node.entries("states"):
        if not all(names):
            raise source.error(node.fields["states"].at, f"a state of {name} has no name")
    else:
        titles, count = node.entries("statetitles"), node.text("numstates")
        if not (names := _from_levels(source, name, node)):
            if not (titles or (count.isdecimal() and len(count) < 8 and int(count) <= len(source.text))):
                cause = (
                    "is continuous. pgmjax reads discrete tables, so discretise it in Netica"
                    if _is_binned(node)
                    else "needs a line like 'states = (yes, no);'"
                )
                raise source.error(node.at, f"{name} {cause}")
            names = default_labels([], int(count) if count.isdecimal() and not titles else len(titles))
        names = [title or own for title, own in zip([*titles, *[""] * len(names)], names)]
    if editors.is_undecoded(names):
        raise source.error(node.at, f"the states of {name} are not UTF-8. Save the file as UTF-8.")
    return names


def _is_binned(node: _DnetBlock) -> bool:
    """Whether its `levels` are the ends of intervals, and not a value for each state."""
    return node.text("discrete").upper() == "FALSE"


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return nan


def _from_levels(source: Source, name: str, node: _DnetBlock) -> list[str]:
    words = [word.lower().replace("infinity", "inf") for word in node.entries("levels")]
    for word in words:
        if isnan(_number(word)):
            raise source.error(node.fields["levels"].at, f"the level {excerpt(word)} of {name} is no number")
    if not _is_binned(node):
        return words
    # An interval holds its lower end, unless a state is that one value. The highest holds its upper end too.
    ends, labels = [sorted(pair, key=float) for pair in pairwise(words)], []
    points = {float(low) for low, high in ends if float(low) == float(high)}
    top = max(map(float, words), default=inf)
    for low, high in ends:
        is_point = float(low) == float(high)
        has_low = is_point or float(low) not in points
        has_high = is_point or (float(high) == top < inf and top not in points)
        labels.append(f"{'[' if has_low else '('}{low}, {high}{']' if has_high else ')'}")
    return labels


def _cpd(family: DraftFamily, node: _DnetBlock) -> TableCPD:
    if "delays" in node.fields and any(
        map(_number, node.fields["delays"].text.translate(_PUNCTUATION).split())
    ):
        raise family.error("a link has a time delay. Expand the network in time in Netica, and save that.")
    if "probs" in node.fields:
        return _from_probabilities(family, node.fields["probs"])
    if "functable" in node.fields:
        return _from_function(family, node)
    advice = " pgmjax does not read equations: use Netica's 'Equation to Table'." * (
        "equation" in node.fields
    )
    raise family.error(f"there is no 'probs' or 'functable'.{advice}")


def _from_probabilities(family: DraftFamily, probs: _DnetValue) -> TableCPD:
    """The child varies fastest. `#2` is a whole row, which is certain of that state."""
    family.reserve(sizes := family.sizes())
    *_, count = sizes
    text = probs.text.translate(_PUNCTUATION)
    if text.count("#") > prod(sizes[:-1]):
        raise family.error(f"'probs' needs {prod(sizes[:-1]):,} rows, but has more", probs.at)
    text = re.sub(r"#(\d{1,9})\b", lambda k: " ".join("01"[at == int(k[1])] for at in range(count)), text)
    if "@imposs" in text:
        uniform = f"{1 / count!r} " * count
        text, rows = re.subn(
            rf"(?:@imposs\b\s*+){{{count}}}", lambda m: uniform + "\n" * m[0].count("\n"), text
        )
        if rows:
            warn(str(family.error(f"rows that are marked impossible are read as uniform ({rows:,} of them)")))
    # `table` counts it again.
    family.draft.entries -= prod(sizes)
    return family.table(text, "'probs'", probs.at)


def _from_function(family: DraftFamily, node: _DnetBlock) -> TableCPD:
    """The child's state for each joint state of its parents: by name, by number as in `#2`, or by value."""
    family.reserve(sizes := family.sizes())
    table, states = node.fields["functable"], family.draft.states[family.child]
    words = table.text.translate(_PUNCTUATION).split()
    if len(words) != prod(sizes[:-1]):
        raise family.error(f"'functable' needs {prod(sizes[:-1]):,} states, not {len(words):,}", table.at)
    places = {f"#{at}": at for at in range(len(states))} | {state: at for at, state in enumerate(states)}
    levels = np.array([_number(word) for word in node.entries("levels")])
    for word in dict.fromkeys(words):
        if word not in places:
            found = (
                _holding(levels, _number(word))
                if _is_binned(node)
                else np.flatnonzero(levels == _number(word))
            )
            if not len(found) or found[0] >= len(states):
                why = f"{excerpt(word)} is not a state ({listing(states)}).{suggestion(word, states)}"
                raise family.error(why, table.at)
            places[word] = found[0]
    rows = np.array([places[word] for word in words])[:, None] == np.arange(len(states))
    return TableCPD(family.child, family.parents, rows.reshape(sizes))


def _holding(levels: np.ndarray, value: float) -> np.ndarray:
    """The intervals that reach a value, with the one that it belongs to first."""
    lows, highs = np.minimum(levels[:-1], levels[1:]), np.maximum(levels[:-1], levels[1:])
    found = np.flatnonzero((lows <= value) & (value <= highs))
    return found[np.lexsort((highs[found], -lows[found]))]


def _network_block(source: Source) -> _DnetBlock:
    """The one `bnet` block of a file that has no comments."""
    stack, at = [_DnetBlock([], 0, {}, [])], 0
    while (match := _STATEMENT.match(source.text, at)) and match["done"] is None:
        start, at = match.start(str(match.lastgroup)), match.end()
        if match["close"]:
            if len(stack) == 1:
                raise source.error(start, "this '}' closes nothing")
            stack.pop()
        elif match["end"] == ";":
            value, key = _DnetValue(match["value"], match.start("value")), match["key"].lower()
            if stack[-1].fields.setdefault(key, value) is not value and key in ("probs", "states", "parents"):
                raise source.error(value.at, f"this block has a second '{key}'; keep one")
        elif len(stack) > limits.MAX_DEPTH:
            raise source.error(start, f"blocks are nested past the limit of {limits.MAX_DEPTH}")
        else:
            block = _DnetBlock((match["heading"] or "").split(), start, {}, [])
            stack[-1].blocks.append(block)
            stack.append(block)
    if len(stack) > 1:
        raise unexpected(source, at, f"'NAME = VALUE;' or the '}}' for line {source.line(stack[-1].at)}")
    if match is None or not (networks := stack[0].all("bnet")):
        raise unexpected(source, at if match is None else 0, "'bnet NAME {'")
    if len(networks) > 1:
        raise source.error(networks[1].at, "the file holds a second network; keep one")
    # A misspelt heading must not leave a variable out in silence.
    for block in networks[0].blocks:
        if block.words[:1] != ["node"] and block.fields.keys() & {"probs", "functable"}:
            raise unexpected(source, block.at, "'node NAME {'")
    return networks[0]
