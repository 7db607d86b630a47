"""What UAI's model, evidence and query files share: numbers, among which line breaks mean nothing."""

import re

import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.errors import FormatError
from pgmjax.io.numbers import first_fault, parse_numbers, word_offset
from pgmjax.io.source import Source, excerpt

# Far above any real count or index, and low enough to be exact as a float.
_LARGEST = 10**15


class Tokens:
    """A file's numbers, and errors that give the line of one of them."""

    def __init__(self, source: Source, headings: tuple[str, ...] = ()) -> None:
        """With `headings`, one of those words must come first, in any letter case."""
        text = re.sub(r"#[^\n]*", "", source.text)
        self.heading = ""
        if headings:
            word = re.search(r"\S+", text)
            if word is None or word[0].upper() not in headings:
                found = f"starts with {excerpt(word[0])}" if word else "is empty"
                raise source._replace(text=text).error(
                    word.start() if word else 0,
                    f"the file {found}, but must start with {' or '.join(headings)}",
                )
            self.heading, text = word[0].upper(), text[: word.start()] + text[word.end() :]
        self.source = source._replace(text=text)
        numbers = parse_numbers(text)
        if numbers is None:
            raise self.source.error(*first_fault(text))
        self.numbers: Array = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def error(self, index: int, message: str) -> FormatError:
        """An error about the number with this index."""
        return self.source.error(word_offset(self.source.text, int(index)), message)

    def integer(self, index: int, what: str) -> int:
        """One whole number, which messages call `what`."""
        return int(self.integers(index, 1, what)[0])

    def integers(self, start: int, count: int, what: str) -> Array:
        """Several whole numbers, which messages call `what`."""
        if start + count > len(self):
            raise self.error(len(self), f"the file ends too soon: it needs {what}")
        numbers = self.numbers[start : start + count]
        for at in np.flatnonzero((numbers != np.floor(numbers)) | (numbers > _LARGEST))[:1]:
            kind = "too large" if numbers[at] > _LARGEST else "not a whole number"
            raise self.error(start + at, f"expected {what}, but {numbers[at]:g} is {kind}")
        return numbers.astype(np.int64)
