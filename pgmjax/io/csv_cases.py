"""A CSV file of cases, a chunk at a time.

Rows are split by `csv` and not by pandas, which knows no line numbers and pads short rows in silence.
"""

import csv
import io
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pgmjax.core.boundary import warn
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, FormatError, listing, suggestion
from pgmjax.core.names import Name
from pgmjax.io import limits
from pgmjax.io.columns import (
    Chunk,
    ColumnChoice,
    VariableNames,
    chunk_rows,
    columns_of,
    folded,
    is_among,
    with_gaps,
)
from pgmjax.io.source import ENCODING, FilePath, error_at, excerpt, opened, undecodable
from pgmjax.models.model import Model

if TYPE_CHECKING:
    from _csv import Reader

    import pandas as pd


# How many lines from the top the header may be.
_SEARCHED_LINES = 50
_DELIMITERS = ",;\t|"
_BLANK = " \r\n" + _DELIMITERS


class _Header(NamedTuple):
    """The line that names the columns."""

    line: int
    delimiter: str
    cells: list[str]
    # The fields of `ColumnUses`.
    variables: dict[int, Name]
    unnamed: set[int]
    kept: list[int]


def read_cases(
    path: FilePath, model: Model, choice: ColumnChoice, answer_width: int = 1
) -> Generator[Chunk, None, None]:
    """The cases in chunks, each indexed by its lines in the file. An empty cell is a gap, and so are `choice.gaps`.

    `answer_width` is how many numbers the caller will hold for each case.
    """
    with opened(path) as stream, io.TextIOWrapper(stream, ENCODING, newline="") as text:
        lines = _lines(path, text)
        top = list(islice(lines, _SEARCHED_LINES))
        header = _find_header(path, top, model, choice)
        if "".join(top[: header.line - 1]).strip():
            warn(f"{path}: skipped the text above the header on line {header.line}")
        rows = _rows(path, chain(top[header.line :], lines), header)
        size = chunk_rows(max(len(header.cells), answer_width))
        for first in rows:
            frame, kept = _as_text(chain([first], islice(rows, size - 1)), header)
            yield Chunk(_encoded(path, with_gaps(frame, choice.gaps), model), kept)


def read_table(path: FilePath, choice: ColumnChoice, labels: Collection[str] = ()) -> "pd.DataFrame":
    """A whole file that no model describes, indexed by its lines. The header is the first line with any text.

    A column is numbers if all its cells are, unless it is among the `labels`. Empty cells and `choice.gaps` are gaps.
    """
    import pandas as pd

    with opened(path) as stream, io.TextIOWrapper(stream, ENCODING, newline="") as text:
        lines = _lines(path, text)
        number, first = next(((at, line) for at, line in enumerate(lines, 1) if line.strip(_BLANK)), (1, ""))
        if not first:
            raise error_at(path, 1, "the file is empty, but needs a header that names its columns")
        delimiter, cells = _split(path, number, first, VariableNames([]))
        names = VariableNames([cell.strip() for cell in cells])
        header = _parse_header(path, number, delimiter, cells, names, choice)
        rows, size = _rows(path, lines, header), chunk_rows(len(cells))
        # As categories, each distinct text of a chunk is held once.
        chunks = [
            _as_text(chain([row], islice(rows, size - 1)), header)[0].astype("category") for row in rows
        ]
    if not chunks:
        raise error_at(path, number, "there are no rows under this header")
    columns = {name: pd.concat([chunk[name] for chunk in chunks]) for name in header.variables.values()}
    return pd.DataFrame(
        {name: _typed(path, column, choice.gaps, name in labels) for name, column in columns.items()}
    )


def _typed(path: FilePath, column: "pd.Series", gaps: Collection[str], as_labels: bool) -> "pd.Series":
    import pandas as pd

    codes, texts = pd.factorize(column)
    words = pd.Series(
        [None if gaps and is_among(text, gaps) else text.strip() or None for text in texts], dtype=object
    )
    numbers = pd.to_numeric(words, errors="coerce").replace([np.inf, -np.inf], np.nan)
    strays = words.notna() & numbers.isna()
    if not as_labels and strays.any() and (numbers % 1 > 0).any() and 2 * strays.sum() < numbers.count():
        word, line = words[at := strays.idxmax()], column.index[np.argmax(codes == at)]
        raise error_at(
            path,
            line,
            f"column {column.name} holds numbers, but also {excerpt(word)}. If that is a gap, add --na {word!r}. "
            f"If the numbers are labels, add --discrete {column.name!r}.",
        )
    return pd.Series((words if as_labels or strays.any() else numbers).to_numpy()[codes], column.index)


def _lines(path: FilePath, text: io.TextIOWrapper) -> Iterator[str]:
    count = 0
    try:
        while line := text.readline(limits.MAX_LINE + 1):
            count += 1
            if len(line) > limits.MAX_LINE:
                raise error_at(path, count, f"the line is over the limit of {limits.MAX_LINE:,} characters")
            yield line
    except UnicodeDecodeError as error:
        raise undecodable(path, error, count) from None


def _rows(path: FilePath, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each case's first line and its cells, as many as the header has."""
    reader, width = _split_rows(lines, header.delimiter), len(header.cells)
    line = unread = header.line + 1
    empty = LineTally()
    try:
        for cells in reader:
            start, line = line, header.line + reader.line_num + 1
            if not cells or (len(cells) == 1 < width and not cells[0].strip()):
                continue
            if width == 1:
                # A spreadsheet saves a gap in a lone column as a blank line.
                for blank in range(unread, start):
                    empty.add([blank])
                    yield blank, [""]
                unread = line
            if len(cells) != width or header.unnamed:
                cells = _to_header_width(path, start, cells, header)
            if not any(cells):
                empty.add([start])
            yield start, cells
    except csv.Error as error:
        raise error_at(path, line, f"this is not CSV ({error}). Is a quote left open?") from None
    if empty.count:
        warn(f"{path}, {empty}: an empty row counts as a case with nothing observed")


def _to_header_width(path: FilePath, line: int, cells: list[str], header: _Header) -> list[str]:
    """A row as wide as the header, provided that only empty cells with no heading are added or dropped."""
    width = len(header.cells)
    if "".join(cells[width:]).strip() or any(at not in header.unnamed for at in range(len(cells), width)):
        raise error_at(
            path,
            line,
            f"the header on line {header.line} has {width} cells between {header.delimiter!r}, but this "
            f"row has {len(cells)}: {excerpt(header.delimiter.join(cells))}. A gap is an empty cell.",
        )
    cells = cells[:width] + [""] * (width - len(cells))
    for at in header.unnamed:
        if cells[at].strip():
            raise error_at(
                path,
                line,
                f"column {at + 1} holds {excerpt(cells[at])}, but has no name. "
                "To leave it out, add --ignore ''.",
            )
    return cells


def _as_text(
    rows: Iterable[tuple[int, list[str]]], header: _Header
) -> tuple["pd.DataFrame", list[list[str]]]:
    """The variables' columns, and those to keep."""
    import pandas as pd

    # One flat list, since a list kept for each row would keep the garbage collector busy.
    lines, cells = [], []
    for line, row in rows:
        lines.append(line)
        cells += row
    table = np.array(cells, object).reshape(len(lines), -1)
    names = list(header.variables.values())
    frame = pd.DataFrame(table[:, list(header.variables)], index=np.array(lines), columns=names, dtype=object)
    return frame, table[:, header.kept].T.tolist()


def _encoded(path: FilePath, frame: "pd.DataFrame", model: Model) -> Cases:
    try:
        # No state was lost in reading, so every gap is real.
        return model.encode(frame, gaps=list(frame.columns))
    except EvidenceError as error:
        # The frame's rows are labelled by their lines.
        cause = str(error).removeprefix("row ")
        if cause.endswith("is continuous"):
            cause += ". Write it with a decimal point, and no unit or thousands separator."
        raise EvidenceError(f"{path}, line {cause} A gap is an empty cell, or a word after --na.") from None


class LineTally:
    """A count of lines or rows that keeps only the first few, for one warning about them all."""

    def __init__(self, noun: str = "line") -> None:
        self.noun = noun
        self.first: list[int] = []
        self.count = 0

    def add(self, lines: list[int]) -> None:
        """Count some more lines."""
        self.first = (self.first + lines)[:5]
        self.count += len(lines)

    def __str__(self) -> str:
        more = self.count - len(self.first)
        return f"{self.noun}{'s' * (self.count > 1)} {listing(self.first)}" + (
            f" and {more:,} more" if more else ""
        )


# --- Finding the header, and the variable that each name means.


def _find_header(path: FilePath, lines: list[str], model: Model, choice: ColumnChoice) -> _Header:
    """The first of a file's lines that names a variable. Those above it are a title."""
    names, states = VariableNames(model.variables), model.states
    filled = [(at, *_split(path, at, line, names)) for at, line in enumerate(lines, 1) if line.strip(_BLANK)]
    if not filled:
        raise error_at(
            path, 1, f"the file is empty, but needs a header of variables ({listing(names.exact)})"
        )
    for index, (line, delimiter, cells) in enumerate(filled):
        if named := [cell for cell in cells if cell in names]:
            # In a UAI model a case looks like a header, and must not pass for one under a misspelt header.
            labels = (
                {folded(str(label)) for labels in states.values() for label in labels} if index else set()
            )
            if all(folded(cell) in labels for cell in named) and _width(filled[index - 1][2]) >= _width(
                cells
            ):
                line, delimiter, cells = filled[0]
            return _parse_header(path, line, delimiter, cells, names, choice)
    line, _, cells = filled[0]
    raise error_at(
        path,
        line,
        f"expected a header of variables ({listing(names.exact)}) between commas, semicolons or tabs, "
        f"but found {excerpt(lines[line - 1])}.{suggestion(cells[0], names.exact)}",
    )


def _split_rows(lines: Iterable[str], delimiter: str, strict: bool = True) -> "Reader":
    """The rows of cells in some lines."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split(path: FilePath, number: int, line: str, names: VariableNames) -> tuple[str, list[str]]:
    """The delimiter under which a line names most variables, and its cells."""
    splits = []
    for mark in _DELIMITERS:
        # Under the wrong delimiter, the header of a very wide table is one overlong cell.
        with suppress(csv.Error):
            splits.append((mark, next(_split_rows([line.rstrip("\r\n")], mark, strict=False))))
    if not splits:
        raise error_at(path, number, f"a cell is over the limit of {csv.field_size_limit():,} characters")
    return max(splits, key=lambda split: (sum(cell in names for cell in split[1]), len(split[1])))


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _parse_header(
    path: FilePath, line: int, delimiter: str, cells: list[str], names: VariableNames, choice: ColumnChoice
) -> _Header:
    try:
        return _Header(line, delimiter, cells, *columns_of(cells, names, choice))
    except FormatError as error:
        raise error_at(path, line, str(error)) from None
