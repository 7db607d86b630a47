"""The numbers of a table: read in bulk, and looked at one by one only to say which is wrong."""

import re
from collections.abc import Iterator
from math import inf

import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.io.source import excerpt

_NUMBER = re.compile(r"[+-]?(?P<digits>\d++\.?\d*+|\.\d++)([eE][+-]?\d++)?", re.ASCII)
_LONG_EXPONENT = re.compile(r"-\d\d\d")
_SPACE = re.compile(r"\s")
# NumPy's parser takes many times a line's length in memory.
_PIECE = 2**18


def parse_rows(rows: list[str]) -> Array | None:
    """A 2-D array from lines of equally many numbers, or None if they are anything else."""
    text = " ".join(rows)
    if not text.strip():
        return None
    try:
        table = np.loadtxt(rows, comments=None, ndmin=2)
    except ValueError:
        return None
    least = table.min()
    if len(table) != len(rows) or not (least >= 0 and table.max() < inf):
        return None
    # The parser turns 1e-400 into 0, which would make possible evidence impossible.
    if (
        least == 0
        and _LONG_EXPONENT.search(text)
        and any(fault(word) for word in text.split() if "-" in word)
    ):
        return None
    return table


def parse_numbers(text: str) -> Array | None:
    """The numbers between white space, or None if any word has a `fault`."""
    arrays = [np.empty(0)]
    for _, piece in _pieces(text):
        table = parse_rows([piece.replace("\n", " ")])
        if table is None:
            return None
        arrays.append(table[0])
    return np.concatenate(arrays)


def first_fault(text: str) -> tuple[int, str]:
    """Where the word is that `parse_numbers` could not take, and what is wrong with it."""
    start, piece = next((start, piece) for start, piece in _pieces(text) if parse_numbers(piece) is None)
    faults = ((start + word.start(), fault(word[0])) for word in re.finditer(r"\S+", piece))
    return next(((at, why) for at, why in faults if why), (start, "expected numbers between spaces"))


def word_offset(text: str, index: int) -> int:
    """Where the word with this index starts, or the end of a text that has fewer."""
    for start, piece in _pieces(text):
        words = piece.split(maxsplit=index)
        if len(words) > index:
            return start + len(piece) - len(words[index])
        index -= len(words)
    return len(text)


def fault(word: str) -> str | None:
    """Why a word cannot be an entry of a table, if it cannot."""
    number = _NUMBER.fullmatch(word)
    if number is None:
        hint = " Write decimals with a point, and spaces between numbers." if "," in word else ""
        return f"expected a number, but found {excerpt(word)}.{hint}"
    value = float(word)
    if value < 0:
        return f"{excerpt(word)} is negative, but every number must be 0 or more"
    if value == inf or (value == 0 and number["digits"].strip("0.")):
        return f"{excerpt(word)} is beyond the range of float64, about 1e-323 to 1e308"
    return None


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    """The text cut between words, with each piece's offset. Blank pieces are left out."""
    start = 0
    while start < len(text):
        space = _SPACE.search(text, start + _PIECE)
        end = space.start() if space else len(text)
        if not (piece := text[start:end]).isspace():
            yield start, piece
        start = end
