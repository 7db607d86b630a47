"""Variables in order, each with its states."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, final

from pgmjax.core.errors import EvidenceError, listing, suggestion
from pgmjax.core.labels import GAP, States, is_null, position, same_labels, state_lost_by_pandas
from pgmjax.core.lazy import lazy
from pgmjax.core.names import Name, Names, as_names


@final
class Domain(Mapping[Name, States]):
    """An immutable mapping of each variable to its states. It also numbers the variables."""

    def __init__(self, names: Iterable[Name], states: Iterable[States]) -> None:
        self.names = Names(names)
        self.labels = tuple(states)
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self.sizes = tuple(map(len, self.labels))

    def __getitem__(self, name: Name) -> States:
        return self.labels[self.numbers[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.numbers

    def __iter__(self) -> Iterator[Name]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __eq__(self, other: object) -> bool:
        # jit compares domains to find its compiled function, so labels that merely compare equal differ.
        if isinstance(other, Domain):
            return self is other or (
                same_labels(self.names, other.names) and all(map(same_labels, self.labels, other.labels))
            )
        return isinstance(other, Mapping) and dict(self) == {k: tuple(v) for k, v in other.items()}

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash((self.names, self.labels))

    def __reduce__(self) -> tuple[Any, ...]:
        return Domain, (self.names, self.labels)

    def number(self, name: Name) -> int:
        """A variable's number, or an error that says it is none of ours."""
        try:
            return self.numbers[name]
        except (KeyError, TypeError):
            hint = " Several variables go in a list." if isinstance(name, tuple) else suggestion(name, self)
            raise EvidenceError(f"{name!r} is not a variable ({listing(self.names)}).{hint}") from None

    def numbered(self, names: Any) -> tuple[int, ...]:
        """The numbers of one variable or of several different ones."""
        numbers = tuple([self.number(name) for name in as_names(names)])
        if len(set(numbers)) < len(numbers):
            repeated = next(number for at, number in enumerate(numbers) if number in numbers[:at])
            raise EvidenceError(f"{self.names[repeated]!r} is named twice")
        return numbers

    def position(self, number: int, label: Any) -> int:
        """Where a label stands among the states of the variable with this number."""
        try:
            at = position(self.labels[number], label)
            if at == GAP and is_null(label) and (lost := state_lost_by_pandas(self.labels[number])):
                raise EvidenceError(
                    f"{label!r} may be a gap or the state {lost!r}, which pandas.read_csv turns into one "
                    "unless keep_default_na=False. Give that label, or leave the variable out."
                )
            return at
        except EvidenceError as error:
            raise EvidenceError(f"{self.names[number]}: {error}") from None

    def subset(self, numbers: Iterable[int]) -> "Domain":
        """These variables, in this order."""
        numbers = list(numbers)
        return Domain([self.names[i] for i in numbers], [self.labels[i] for i in numbers])
