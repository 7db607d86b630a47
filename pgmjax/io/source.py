"""Reading and writing files safely: their text, errors that point into it, and the numbers of tables."""

import gzip
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast

import numpy as np

from pgmjax.core.aliases import FilePath as FilePath
from pgmjax.core.arrays import Array
from pgmjax.core.errors import Error, FormatError
from pgmjax.io import limits

# UTF-8, with or without a byte-order mark.
ENCODING = "utf-8-sig"

# What stands between the quotes of a string that has backslash escapes.
INSIDE_STRING = r'(?:[^"\\]++|\\.)*+'

_NUMBER = re.compile(r"[+-]?(?P<digits>\d++\.?\d*+|\.\d++)([eE][+-]?\d++)?", re.ASCII)
_LONG_EXPONENT = re.compile(r"-\d\d\d")
_SPACE = re.compile(r"\s")
# NumPy's parser takes many times a line's length in memory.
_PIECE = 2**18


class Source(NamedTuple):
    """The whole text of a file, with every line ending in a line feed."""

    path: FilePath
    text: str

    def line(self, offset: int) -> int:
        """The line that a character is on. The end of the file counts as its last line of text."""
        return self.text.count("\n", 0, min(offset, len(self.text.rstrip()))) + 1

    def after(self, offset: int, text: str) -> int:
        """Where some text ends that starts at this offset."""
        return offset + len(text)

    def without_comments(self, pattern: re.Pattern[str]) -> "Source":
        """The same lines with their comments blanked. The pattern matches quoted strings too, so as to skip them."""

        def blank(match: re.Match[str]) -> str:
            if match.lastgroup == "unclosed":
                raise self.error(match.start(), "this comment is never closed with */")
            return match[0] if match[0][0] == '"' else " " + "\n" * match[0].count("\n")

        return self._replace(text=pattern.sub(blank, self.text))

    def error(self, offset: int, message: str) -> FormatError:
        """An error about the text at this offset."""
        return error_at(self.path, self.line(offset), message)


def error_at(path: FilePath, line: int, message: str) -> FormatError:
    """An error about one line of a file."""
    return FormatError(f"{path}, line {line}: {message}")


def excerpt(text: str) -> str:
    """The start of some text from a file, fit to quote in a message of one line."""
    line = text.strip().partition("\n")[0]
    return repr(line if len(line) <= 40 else f"{line[:40]}...")


def unexpected(source: Source, at: int, wanted: str) -> FormatError:
    """The error for whatever comes next after an offset, where something else was wanted."""
    rest = source.text[at:].lstrip()
    found = excerpt(rest[:100]) if rest else "the end of the file"
    return source.error(len(source.text) - len(rest), f"expected {wanted}, but found {found}")


def is_gzipped(path: FilePath) -> bool:
    """Whether a file's name says that it is gzipped."""
    return Path(path).suffix.lower() == ".gz"


@contextmanager
def opened(path: FilePath) -> Iterator[IO[bytes]]:
    """A file's bytes, unzipped. Any failure to read them is a `FormatError`."""
    try:
        with gzip.open(path) if is_gzipped(path) else open(path, "rb") as stream:
            yield cast(IO[bytes], stream)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{path} is named .gz, but is not a complete gzip file: {error}") from None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None


def undecodable(path: FilePath, error: UnicodeDecodeError, lines_before: int = 0) -> FormatError:
    """The error for bytes that are not text, when some lines came before those being decoded."""
    line = lines_before + error.object.count(b"\n", 0, error.start) + 1
    byte = error.object[error.start]
    return error_at(path, line, f"the byte {byte:#04x} is not UTF-8. Save the file as UTF-8 text.")


def read_bytes(path: FilePath) -> bytes:
    """All of a file, provided that it is within the limit."""
    with opened(path) as stream:
        data = stream.read(limits.MAX_BYTES + 1)
    if len(data) > limits.MAX_BYTES:
        raise FormatError(f"{path} holds more than the limit of {limits.MAX_BYTES:,} bytes of text")
    return data


def read_source(path: FilePath, errors: str = "strict") -> Source:
    """All of a file as text. `errors` is as for `bytes.decode`."""
    try:
        text = read_bytes(path).decode(ENCODING, errors)
    except UnicodeDecodeError as error:
        raise undecodable(path, error) from None
    return Source(path, text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text)


@contextmanager
def replacing(path: FilePath) -> Iterator[TextIO]:
    """A stream that replaces the file atomically, once the block ends without an error."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A device or a pipe has no contents to lose, and must stay what it is.
            with open(path, "w", encoding="utf-8", newline="") as stream:
                yield stream
        else:
            with _temporary_beside(Path(os.path.realpath(path))) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _temporary_beside(target: Path) -> Iterator[TextIO]:
    # A rename is atomic only within one file system.
    draft = target.with_name(f".pgmjax-{secrets.token_hex(6)}.part")
    try:
        with open(draft, "x", encoding="utf-8", newline="") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


# --- The numbers of a table are read in bulk, and one by one only to say which is wrong.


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
        and any(number_error(word) for word in text.split() if "-" in word)
    ):
        return None
    return table


def parse_numbers(text: str) -> Array | None:
    """The numbers between white space, or None if any word has a `number_error`."""
    arrays = [np.empty(0)]
    for _, piece in _pieces(text):
        table = parse_rows([piece.replace("\n", " ")])
        if table is None:
            return None
        arrays.append(table[0])
    return np.concatenate(arrays)


def first_number_error(text: str) -> tuple[int, str]:
    """Where the word is that `parse_numbers` could not take, and what is wrong with it."""
    start, piece = next((start, piece) for start, piece in _pieces(text) if parse_numbers(piece) is None)
    faults = ((start + word.start(), number_error(word[0])) for word in re.finditer(r"\S+", piece))
    return next(((at, why) for at, why in faults if why), (start, "expected numbers between spaces"))


def word_offset(text: str, index: int) -> int:
    """Where the word with this index starts, or the end of a text that has fewer."""
    for start, piece in _pieces(text):
        words = piece.split(maxsplit=index)
        if len(words) > index:
            return start + len(piece) - len(words[index])
        index -= len(words)
    return len(text)


def number_error(word: str) -> str | None:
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
