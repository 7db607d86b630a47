"""Which variable a name means when it is typed or stands in a header."""

from collections import defaultdict
from collections.abc import Sequence
from unicodedata import normalize

from pgmjax.core.errors import EvidenceError, listing, suggestion
from pgmjax.core.names import Name


def folded(text: str) -> str:
    """The text without regard to letter case, surrounding spaces or how its accents are composed."""
    return normalize("NFKC", text).strip().casefold()


class VariableNames:
    """A model's variables by their spelling, which for a UAI model is an integer's.

    As with states, a name may differ in case or surrounding spaces when only one variable matches.
    """

    def __init__(self, variables: Sequence[Name]) -> None:
        self.exact = {str(name): name for name in variables}
        self.loose: dict[str, list[str]] = defaultdict(list)
        for text in self.exact:
            self.loose[folded(text)].append(text)

    def __contains__(self, text: str) -> bool:
        return folded(text) in self.loose

    def __getitem__(self, text: str) -> Name:
        if text not in self:
            raise EvidenceError(
                f"{text!r} is not a variable ({listing(self.exact)}).{suggestion(text, self.exact)}"
            )
        matches = self.loose[folded(text)]
        for spelling in (text, text.strip(), *matches[: len(matches) == 1]):
            if spelling in self.exact:
                return self.exact[spelling]
        raise EvidenceError(f"{text!r} could be any of the variables {listing(matches)}.")

    def distinct(self, texts: Sequence[str]) -> list[Name]:
        """The variables that some names mean, each once, in order."""
        return list(dict.fromkeys(self[text] for text in texts))
