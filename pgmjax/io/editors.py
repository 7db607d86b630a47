"""What the formats of graphical editors share: identifiers, escaped text, and a place for every node."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple
from unicodedata import normalize

import networkx as nx

from pgmjax.core.errors import FormatError
from pgmjax.core.names import Name
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.models.annotations import Annotation, is_coordinate
from pgmjax.models.networks import BayesianNetwork

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", '"': '"'}
# So that "<5" and ">5", or "-1" and "1", stay apart once their punctuation has gone.
_SIGNS = {"<=": "le_", ">=": "ge_", "<": "lt_", ">": "gt_", "-": "minus_", "+": "plus_"}
_SIGN = re.compile(r"[<>]=?|(?<!\w)[+-](?=\d|inf)")
_POSITION = re.compile(r'[\s"]*+position\s*+=\s*+\(([^,()]*+),([^,()]*+)\)')
# The stand-ins that `errors="surrogateescape"` makes for bytes, and those bytes in Latin-1.
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}

# In pixels, for the nodes that we place.
_HEIGHT, _ROW, _SPACE = 40, 100, 30


class Box(NamedTuple):
    """A node's centre and size in pixels, with y growing downwards."""

    x: float
    y: float
    width: float
    height: float


# --- Reading.


def unescaped(text: str) -> str:
    """Text whose line breaks, tabs, quotes and backslashes were written with a backslash."""
    return re.sub(r'\\([ntr\\"])', lambda found: _ESCAPES[found[1]], text)


def prose(text: str) -> str:
    """A title or a description from a file that declares no encoding. Bytes that were not UTF-8 are Latin-1."""
    return text.translate(_LATIN_1)


def is_undecoded(texts: Iterable[str]) -> bool:
    """Whether any of these held bytes that were not UTF-8."""
    return any(prose(text) != text for text in texts)


def coordinates(words: Sequence[str | float], count: int) -> tuple[float, ...] | None:
    """So many numbers of pixels, or None. A layout that cannot be read is no reason to refuse a model."""
    try:
        numbers = tuple(map(float, words))
    except ValueError:
        return None
    return numbers if len(numbers) == count and all(is_coordinate(4 * each) for each in numbers) else None


def annotation(
    name: str,
    title: str,
    description: str,
    position: Sequence[float] | None,
    size: Sequence[float] | None = None,
) -> Annotation:
    """What a file says of a variable, less a title that only repeats its name and a size that is none."""
    return Annotation(
        "" if title == name else title,
        description,
        (position[0], position[1]) if position else None,
        (size[0], size[1]) if position and size and min(size) > 0 else None,
    )


def from_properties(properties: Iterable[str]) -> Annotation:
    """The position among a variable's properties in BIF or XMLBIF."""
    found = next(filter(None, map(_POSITION.match, properties)), None)
    return annotation("", "", "", coordinates(found.groups(), 2) if found else None)


def mirrored(heights: Mapping[Any, float]) -> dict[Any, float]:
    """The same range of heights upside down, since Hugin's y grows upwards. Doing it twice changes nothing."""
    ends = min(heights.values(), default=0) + max(heights.values(), default=0)
    return {key: ends - height for key, height in heights.items()}


# --- Writing.


def properties(own: Annotation | None) -> list[str]:
    """A variable's properties in BIF or XMLBIF, which have a place for its position alone."""
    return (
        [f"position = ({round(own.position[0])}, {round(own.position[1])})"] if own and own.position else []
    )


def escaped(text: str, quotes: bool = True) -> str:
    """The inverse of `unescaped`."""
    return text.translate({ord(own): f"\\{code}" for code, own in _ESCAPES.items() if quotes or code != '"'})


def identifiers(
    texts: Sequence[str], prefix: str, reserved: Collection[str] = (), only_ascii: bool = False
) -> list[str]:
    """A different identifier for each text: a letter, then letters, digits and underscores.

    A text that is one already stays as it is. `prefix` goes before any other that starts with no letter.
    """

    def is_valid(text: str) -> bool:
        spelt = text.isidentifier() and text[0].isalpha() and re.fullmatch(r"\w+", text)
        return bool(spelt) and text.lower() not in reserved and (text.isascii() or not only_ascii)

    taken, found, counts = set(filter(is_valid, texts)), [], defaultdict[str, int](lambda: 1)
    for text in texts:
        word = text
        if not is_valid(text):
            plain = normalize("NFKD", text).encode("ascii", "ignore").decode() if only_ascii else text
            plain = _SIGN.sub(lambda sign: _SIGNS[sign[0]], plain)
            letters = [each if each.isalnum() and f"x{each}".isidentifier() else " " for each in plain]
            stem = "_".join("".join(letters).split())
            word = stem = stem if is_valid(stem) else prefix + stem
            while word in taken:
                counts[stem] += 1
                word = f"{stem}_{counts[stem]}"
            taken.add(word)
        found.append(word)
    return found


def linear_gaussians(network: BayesianNetwork, form: str) -> dict[Name, LinearGaussian]:
    """The CPDs of the continuous variables, provided that no other CPD has such a variable in it."""
    found = {}
    for cpd in network.cpds.values() if network.continuous else ():
        if line := cpd.as_linear():
            found[cpd.child] = line.validated()
        elif any(name not in network.states for name in cpd.scope):
            raise FormatError(
                f"{cpd.title()} is a {type(cpd).__name__} with a continuous variable, and of those {form} "
                "holds only a LinearGaussian. Save the network as .json."
            )
    return found


def linear_sum(intercept: float, weights: Sequence[float], names: Sequence[str], space: str = "") -> str:
    """The mean of a linear Gaussian, as in `1.5-2.0*x`."""
    terms = [
        space.join(["", "-" if weight < 0 else "+", repr(abs(weight)), "*", name])
        for weight, name in zip(weights, names)
    ]
    return repr(intercept) + "".join(terms)


def boxes(network: BayesianNetwork) -> dict[Name, Box]:
    """Each variable's node. Those with no position go in rows below the rest, with children under their parents."""
    graph, placed, sizes = network.graph, {}, {}
    for name in network.variables:
        own = network.annotations.get(name, Annotation())
        sizes[name] = own.size or (min(max(8 * len(own.title or str(name)) + 24, 72), 240), _HEIGHT)
        if own.position:
            placed[name] = Box(*own.position, *sizes[name])
    top = max((box.y + box.height / 2 + _ROW for box in placed.values()), default=_ROW / 2)
    rows = _rows(graph.subgraph([name for name in graph if name not in placed]))
    widths = [sum(sizes[name][0] + _SPACE for name in row) for row in rows]
    widest = max(widths, default=0)

    def under_parents(name: Name) -> float:
        return fmean([placed[parent].x for parent in graph.pred[name] if parent in placed] or [widest / 2])

    for at, (row, width) in enumerate(zip(rows, widths)):
        left = _SPACE + (widest - width) // 2
        for name in sorted(row, key=lambda name: (under_parents(name), str(name))):
            placed[name] = Box(left + sizes[name][0] / 2, top + at * _ROW, *sizes[name])
            left += sizes[name][0] + _SPACE
    return {name: placed[name] for name in network.variables}


def _rows(graph: nx.DiGraph) -> list[list[Name]]:
    """The generations of a DAG, with each root moved down to just above its first child."""
    levels = {name: at for at, names in enumerate(nx.topological_generations(graph)) for name in names}
    rows: list[list[Name]] = [[] for _ in set(levels.values())]
    for name, level in levels.items():
        rows[level or min((levels[child] - 1 for child in graph[name]), default=0)].append(name)
    return rows


def corners(nodes: Mapping[Name, Box]) -> dict[Name, tuple[int, int]]:
    """Each node's top left corner in whole pixels. If any is off the page, all are moved together."""
    found = {
        name: (round(x - width / 2), round(y - height / 2)) for name, (x, y, width, height) in nodes.items()
    }
    left, top = (min(0, *own) for own in zip(*found.values()))
    return {name: (x - left, y - top) for name, (x, y) in found.items()}
