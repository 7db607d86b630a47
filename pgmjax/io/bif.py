"""BIF, the Interchange Format for Bayesian Networks."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from math import prod
from operator import contains
from typing import Any, NamedTuple

import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.errors import FormatError, ModelError, listing, suggestion
from pgmjax.core.names import Name
from pgmjax.factors.tables.checks import bad_row
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.io import editors
from pgmjax.io.draft import Draft, DraftFamily
from pgmjax.io.source import (
    FilePath,
    Source,
    excerpt,
    parse_numbers,
    parse_rows,
    read_source,
)
from pgmjax.io.writing import bayesian_network, format_rows, format_states, tables
from pgmjax.models.annotations import Annotation, Annotations
from pgmjax.models.networks import BayesianNetwork

_QUOTED = r'"[^"\n]*+"'
# A name may hold brackets, as `[0, 5)` does, so the one that closes a list is the last in its statement.
_IN_BRACKETS = rf'(?:[^)";]++|{_QUOTED}|\)(?=[^;\n{{}})]*+\)))*+'
_BARE = r'[^\s"]{1,1000}+'
_KEYWORD = r"\b(?:variable|probability|network)\b"

_COMMENT = re.compile(rf"{_QUOTED}|//[^\n]*+|/\*.*?(?:\*/|(?P<unclosed>\Z))", re.DOTALL)
_WORD = re.compile(r'"([^"\n]*+)"|([^\s,|]++)')
# Lists whose names hold spaces and have no quotes: cut at every comma outside brackets, or at those before a space.
_BRACKETED = r"[(\[][^()\[\]]*+[)\]]"
_PHRASES = [re.compile(rf"(?:{_QUOTED}|{_BRACKETED}|[^,|]{more})++") for more in ("", r"|,(?!\s)")]
_OF_THE_MODEL = re.compile(r"\btype\s+discrete\b|\b(?:table|default)[\s,]+[\d.]|\)[\s,]*[\d.]")
_UP_TO_BRACE = re.compile(rf'(?:[^{{}}"]++|{_QUOTED}|")*+')
_HEADING = re.compile(
    rf"\b(?:variable\b\s*+(?P<variable>{_QUOTED}|{_BARE}(?:[ \t]++(?!{_KEYWORD}){_BARE}){{0,30}}+)"
    rf"|probability\s*+\((?P<probability>{_IN_BRACKETS})\)"
    r"|network\b\s*+(?P<network>[^\n]{0,500}+))\s*+\Z"
)
# A run of rows is one statement, so that Python does next to nothing for each row.
_STATEMENT = re.compile(
    rf"""[\s,|;]*+(?:
        (?P<end>\}})
      | (?P<rows>(?:\({_IN_BRACKETS}\)[^;]*+(?:;[\s,|;]*+|\Z))++)
      | table\b(?P<table>[^;]*+)
      | default\b(?P<default>[^;]*+)
      | type\s++discrete\s*+(?P<type>\[\s*+[0-9]{{1,12}}\s*+\]\s*+\{{(?:[^{{}}";]++|{_QUOTED})*+)\}}
      # Some writers leave out a property's semicolon. It must not then swallow the next statement.
      | property\b(?P<property>
            (?:{_QUOTED}|[^;\n]|\n\s*+(?![(}}]|(?:table|default|type|property)\b|variable[^\n;]*\{{|probability\s*\())*+)
      | (?P<unknown>)
    )""",
    re.VERBOSE,
)
_ROW = re.compile(rf"\(({_IN_BRACKETS})\)([^;]*+);")

_ALLOWED = {
    "network": ("property",),
    "variable": ("type", "property"),
    "probability": ("rows", "table", "default", "property"),
}
_EXAMPLES = {
    "network": "'property ...;'",
    "variable": "'type discrete [ 2 ] { yes, no };', 'property ...;'",
    "probability": "'(yes, no) 0.2, 0.8;', 'table 0.2, 0.8;', 'default 0.2, 0.8;'",
}

_FUNCTION = re.compile(r'[\s"]*+function[\s=]++"?(?:noisy\W?)?(max|min|or|and|plus|sum)\b', re.IGNORECASE)

_WRITTEN_BARE = re.compile(r"[\w.-]{1,1000}", re.ASCII)
_KEYWORDS = {"network", "variable", "probability", "property", "type", "discrete", "default", "table"}


class _BifStatement(NamedTuple):
    """What follows a keyword, or a run of rows, and its offset in the file."""

    kind: str
    text: str
    at: int


class _BifBlock(NamedTuple):
    """A `network`, `variable` or `probability`, with the text of the names in its heading."""

    kind: str
    names: str
    at: int
    statements: list[_BifStatement]


def read_bif(path: FilePath) -> BayesianNetwork:
    """The network, with variables and CPDs in the file's order. Names and states stay strings."""
    source = read_source(path)
    source = source.without_comments(_COMMENT) if "/" in source.text else source
    variables, definitions = _sorted_blocks(source)
    draft = Draft(source, "variable block", "'probability ( {} ... ) {{ ... }}' block")
    for name, block in variables.items():
        states, listed_at = _states(source, name, block)
        draft.declare(name, states, block.at, listed_at)
    positions = {name: dict(zip(states, range(len(states)))) for name, states in draft.states.items()}
    readers = []
    for child, block in definitions.items():
        family = draft.family(child, _scope(block, variables)[1:], block.at)
        # A `default` can ask for a huge table, so all are counted before any is built.
        family.reserve(family.sizes())
        readers.append(_TableReader(family, block, positions))
    draft.check_complete()
    # A row of huge numbers is refused for its sum, which must not first warn of overflow.
    with np.errstate(over="ignore"):
        draft.cpds += [reader.cpd() for reader in readers]
    notes: dict[Name, Annotation] = {
        name: editors.from_properties(own.text for own in block.statements if own.kind == "property")
        for name, block in variables.items()
    }
    return draft.network()._annotated(Annotations(notes))


def write_bif(model: Any) -> Iterator[str]:
    """A Bayesian network as BIF, a piece at a time. Rows are labelled, since readers differ on a `table`."""
    network = bayesian_network(model, "BIF")
    spelt = {
        name: (_word(text), [_word(state) for state in states])
        for name, (text, states) in format_states(network).items()
    }
    cpds = tables(network)
    yield "network unnamed {\n}\n"
    for name, (word, states) in spelt.items():
        yield f"variable {word} {{\n  type discrete [ {len(states)} ] {{ {', '.join(states)} }};\n"
        yield from (f"  property {own};\n" for own in editors.properties(network.annotations.get(name)))
        yield "}\n"
    for (*parents, child), table in cpds:
        given = f" | {', '.join(spelt[parent][0] for parent in parents)}" if parents else ""
        yield f"probability ( {spelt[child][0]}{given} ) {{\n"
        for labels, row in zip(product(*[spelt[parent][1] for parent in parents]), format_rows(table, ", ")):
            yield f"  ({', '.join(labels)}) {row};\n" if parents else f"  table {row};\n"
        yield "}\n"


def _word(text: str) -> str:
    if re.search(r'["\r\n]', text):
        raise FormatError(f"BIF has no way to write the double quote or line break in {text!r}; XMLBIF has")
    return text if _WRITTEN_BARE.fullmatch(text) and text not in _KEYWORDS else f'"{text}"'


def _sorted_blocks(source: Source) -> tuple[dict[str, _BifBlock], dict[str, _BifBlock]]:
    """The `variable` blocks and the `probability` blocks, each by the variable that it is for."""
    found: dict[str, dict[str, _BifBlock]] = {"network": {}, "variable": {}, "probability": {}}
    for block in sorted(_blocks(source), key=lambda block: block.kind == "probability"):
        if block.kind == "variable":
            names = _names_in(block.names, lambda names: len(names) == 1)
        else:
            names = ["the file"] if block.kind == "network" else _scope(block, found["variable"])
        if not (names and (name := names[0])):
            raise source.error(block.at, f"this {block.kind} block must name its variable")
        if block.kind == "variable" and len(names) > 1:
            raise source.error(
                block.at, "a variable has one name; put it in quotes if it holds a comma or bar"
            )
        if (first := found[block.kind].setdefault(name, block)) is not block:
            raise source.error(
                block.at,
                f"{name} already has a {block.kind} block, on line {source.line(first.at)}; keep one",
            )
    if not found["variable"]:
        raise source.error(0, "there is no 'variable NAME { ... }' block, so this is not a BIF network")
    return found["variable"], found["probability"]


def _scope(block: _BifBlock, variables: dict[str, _BifBlock]) -> list[str]:
    """The child and then the parents in the heading of a `probability` block."""
    return _names_in(block.names, lambda names: all(name in variables for name in names))


def _states(source: Source, name: str, block: _BifBlock) -> tuple[list[str], int]:
    """A variable's states, and where they are listed."""
    types = [statement for statement in block.statements if statement.kind == "type"]
    if len(types) != 1:
        raise source.error(
            block.at, f"{name} needs exactly one line like 'type discrete [ 2 ] {{ yes, no }};'"
        )
    size, _, listed = types[0].text.partition("{")
    count = int(size.strip()[1:-1].strip())
    states = _names_in(listed, lambda names: len(names) == count)
    if len(states) != count:
        hint = " Put commas between states that hold spaces." if len(states) > count else ""
        raise source.error(
            types[0].at,
            f"{name} declares {count:,} states, but lists {len(states):,} ({listing(states)}).{hint}",
        )
    return states, types[0].at


class _TableReader:
    """Reads the statements of one `probability` block as a CPD."""

    def __init__(
        self, family: DraftFamily, block: _BifBlock, positions: Mapping[Name, Mapping[str, int]]
    ) -> None:
        self.family, self.block = family, block
        self.child, self.parents = family.child, family.parents
        self.positions = [positions[parent] for parent in self.parents]
        *self.shape, self.width = family.sizes()
        self.runs: list[_BifStatement] = []
        self.whole: dict[str, _BifStatement] = {}
        for statement in block.statements:
            if statement.kind == "rows":
                self.runs.append(statement)
            elif statement.kind != "property":
                if self.whole.setdefault(statement.kind, statement) is not statement:
                    raise self._error(statement.at, f"there is a second '{statement.kind}'; keep one")
            elif function := _FUNCTION.match(statement.text):
                raise self._error(
                    statement.at,
                    f"'property {statement.text.strip()[:40]}' makes it a noisy-{function[1].upper()}, "
                    "which pgmjax does not read from BIF. Save the network with full tables.",
                )

    def cpd(self) -> TableCPD:
        """The CPD, with rounded rows normalised."""
        rows = self._from_table(self.whole["table"]) if "table" in self.whole else self._from_rows()
        try:
            return TableCPD(self.child, self.parents, rows.reshape(*self.shape, self.width))
        except ModelError as error:
            at = bad_row(rows)
            raise self._unnormalised(rows, at[0]) if at else self._error(self.block.at, str(error)) from None

    def _from_table(self, table: _BifStatement) -> Array:
        if self.runs:
            raise self._error(self.runs[0].at, "there are both rows and a 'table'; keep one or the other")
        # In a table the child varies slowest.
        return self._numbers(table, prod(self.shape) * self.width).reshape(self.width, -1).T

    def _from_rows(self) -> Array:
        rows = np.full((prod(self.shape), self.width), np.nan)
        if "default" in self.whole:
            rows[:] = self._numbers(self.whole["default"], self.width)
        if self.runs:
            labels, texts = zip(*[row for run in self.runs for row in _ROW.findall(run.text)])
            places = self._places([*map(_words, labels)]) or self._places([*map(self._labels, labels)])
            numbers = parse_rows(_spaced(";".join(texts), "\n").split(";"))
            if places is None or numbers is None or numbers.shape[1] != self.width:
                raise self._first_wrong_row()
            rows[places] = numbers
        elif not self.whole:
            raise self._error(self.block.at, "there are no probabilities; it needs rows or a 'table'")
        if (missing := np.isnan(rows[:, 0])).any():
            raise self._error(
                self.block.at,
                f"there is no row for ({self.family.configuration(int(missing.argmax()))}). "
                f"It needs all {len(rows):,} rows, or a 'default'.",
            )
        return rows

    def _labels(self, text: str) -> list[str]:
        """The parents' states that a row names."""
        known = self.positions
        return _names_in(text, lambda names: len(names) == len(known) and all(map(contains, known, names)))

    def _places(self, labels: list[list[str]]) -> list[int] | None:
        """Each row's place in the table, or None if any label is wrong or repeated."""
        places = [0] * len(labels)
        try:
            for states, column in zip(self.positions, zip(*labels, strict=True), strict=True):
                size = len(states)
                places = [place * size + states[label] for place, label in zip(places, column)]
        except (KeyError, ValueError):
            return None
        return places if len(set(places)) == len(places) else None

    def _numbers(self, statement: _BifStatement, count: int) -> Array:
        text = _spaced(statement.text)
        if "(" in text and parse_numbers(text.partition("(")[0]) is not None:
            raise self._error(statement.at, "a ';' is missing after these numbers")
        return self.family.numbers(text, count, f"this {statement.kind}", statement.at)

    def _each_row(self) -> Iterator[tuple[list[str], _BifStatement]]:
        """The rows one at a time with their offsets, which only errors need."""
        for run in self.runs:
            for row in _ROW.finditer(run.text):
                yield self._labels(row[1]), _BifStatement("row", row[2], run.at + row.start(2))

    def _first_wrong_row(self) -> FormatError:
        seen: dict[tuple[str, ...], int] = {}
        for labels, row in self._each_row():
            if len(labels) != len(self.parents):
                return self._error(
                    row.at,
                    f"the row ({listing(labels)}) needs a state for each parent ({listing(self.parents)})",
                )
            for parent, states, label in zip(self.parents, self.positions, labels):
                if label not in states:
                    why = f"{excerpt(label)} is not a state of {parent} ({listing(states)})."
                    return self._error(row.at, why + suggestion(label, states))
            if (first := seen.setdefault(tuple(labels), row.at)) != row.at:
                return self._error(
                    row.at,
                    f"the row ({listing(labels)}) is on line {self.family.draft.places.line(first)} too",
                )
            self._numbers(row, self.width)
        return self._error(self.block.at, f"every row needs {self.width} numbers")

    def _unnormalised(self, rows: Array, place: int) -> FormatError:
        wanted, table = self.family.labels(place), self.whole.get("table")
        row = (
            next((row for labels, row in self._each_row() if labels == wanted), table)
            or self.whole["default"]
        )
        message = self.family.wrong_sum(rows, place)
        if table and bad_row(rows.T.reshape(-1, self.width)) is None:
            message += " They would if the child varied fastest, but in a BIF 'table' it varies slowest."
        return self._error(row.at, message)

    def _error(self, at: int, message: str) -> FormatError:
        return self.family.error(message, at)


def _spaced(text: str, others: str = "") -> str:
    """The text with a space for each separator."""
    for separator in ",|" + others:
        text = text.replace(separator, " ")
    return text


# --- Splitting the text into blocks and statements.


def _words(text: str) -> list[str]:
    """The names in a list. Commas and bars count as spaces, except between quotes."""
    if '"' in text:
        return [quoted or bare for quoted, bare in _WORD.findall(text)]
    return text.replace(",", " ").replace("|", " ").split()


def _names_in(text: str, fits: Callable[[list[str]], bool]) -> list[str]:
    """A list split at spaces; or if that fails the test `fits`, at commas alone, for names that hold spaces."""
    if fits(plain := _words(text)):
        return plain
    for pattern in _PHRASES:
        if fits(found := [name.strip().strip('"') for name in pattern.findall(text) if name.strip()]):
            return found
    return plain


def _blocks(source: Source) -> Iterator[_BifBlock]:
    """The blocks of a file that has no comments. Any text, and other programs' blocks, may stand between them."""
    text, at = source.text, 0
    # A network block that is still open, as it holds the others.
    around: _BifBlock | None = None
    while (brace := _match(_UP_TO_BRACE, text, at).end()) < len(text):
        if text[brace] == "}":
            if around is None:
                raise source.error(brace, "this '}' closes nothing")
            around, at = None, brace + 1
        elif heading := _HEADING.search(text, at, brace):
            kind = str(heading.lastgroup)
            block = _BifBlock(kind, heading[kind], heading.start(), [])
            at, closed = _read_statements(source, block, brace + 1)
            around = around if closed else block
            yield block
        else:
            at = _after_foreign_block(source, at, brace)
    if around is not None:
        raise source.error(around.at, "the '}' that ends this network block is missing")


def _after_foreign_block(source: Source, at: int, brace: int) -> int:
    """Skip an unknown block. One that holds states or probabilities has a misspelt heading, and is refused."""
    text, end, depth = source.text, brace, 1
    while depth and (end := _match(_UP_TO_BRACE, text, end + 1).end()) < len(text):
        depth += 1 if text[end] == "{" else -1
    if depth or _OF_THE_MODEL.search(text, brace, end):
        found = excerpt(text[at:brace].strip().rpartition("\n")[2] + " {")
        raise source.error(
            brace,
            f"expected 'variable NAME {{', 'probability ( CHILD | PARENTS ) {{' or 'network NAME {{', "
            f"but found {found}",
        )
    return end + 1


def _read_statements(source: Source, block: _BifBlock, at: int) -> tuple[int, bool]:
    """Fill a block with its statements. Say where they end, and whether the block does so too."""
    while True:
        match = _match(_STATEMENT, source.text, at)
        kind, at = str(match.lastgroup), match.end()
        if kind == "end":
            return at, True
        if kind == "unknown" and block.kind == "network" and re.match(_KEYWORD, source.text[at : at + 12]):
            return at, False
        if kind not in _ALLOWED[block.kind]:
            start = at - len(re.sub(r"^[\s,|;]+", "", match[0]))
            rest = source.text[start : start + 100]
            raise source.error(
                start,
                f"expected {_EXAMPLES[block.kind]} or the '}}' that ends the {block.kind} block of line "
                f"{source.line(block.at)}, but found {excerpt(rest) if rest else 'the end of the file'}",
            )
        # Numbers with no semicolon after them have run on past the end of the block.
        if kind not in ("type", "property") and "}" in match[kind]:
            numbers = _match(_UP_TO_BRACE, match[kind], 0)[0]
            if numbers != match[kind]:
                raise source.error(
                    match.start(kind) + len(numbers.rstrip()), "a ';' is missing after these numbers"
                )
        block.statements.append(_BifStatement(kind, match[kind], match.start(kind)))


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    match = pattern.match(text, at)
    assert match, "these patterns match the empty string too"
    return match
