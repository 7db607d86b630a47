"""The evidence and query files that go with a UAI model."""

import warnings

from pgmjax.io.source import FilePath, read_source
from pgmjax.io.uai_tokens import Tokens


def read_uai_evidence(path: FilePath) -> dict[int, int]:
    """Each observed variable's state, from `k v1 x1 ... vk xk` with or without a sample count of 1 first."""
    tokens = Tokens(read_source(path))
    first = tokens.integer(0, "the number of observed variables, 0 for none")
    numbers: list[int] = tokens.integers(0, len(tokens), "a variable or a state").tolist()
    if first == 0 and len(numbers) > 1:
        # Solvers stop at the count, and published files rely on that to switch their evidence off.
        message = "the file declares no evidence, so the numbers after its 0 are not used"
        warnings.warn(str(tokens.error(1, message)), stacklevel=2)
        return {}
    if first > 1 and len(numbers) != 1 + 2 * first and _count_samples(numbers) == first:
        raise tokens.error(0, f"the file holds {first:,} samples of evidence; give each a file of its own")
    # Line breaks mean nothing, but only the layout with a sample count has an even length.
    at = int(first == 1 and len(numbers) % 2 == 0)
    _check_length(tokens, at, 2 * numbers[at], f"{numbers[at]:,} observed variables, each with its state")
    evidence: dict[int, int] = {}
    for index in range(at + 1, len(numbers), 2):
        variable, state = numbers[index : index + 2]
        if evidence.setdefault(variable, state) != state:
            raise tokens.error(
                index, f"variable {variable} is observed as both {evidence[variable]} and {state}"
            )
    return evidence


def read_uai_query(path: FilePath) -> list[int]:
    """The variables of a marginal MAP question, from `q v1 ... vq`, in the file's order."""
    tokens = Tokens(read_source(path))
    count = tokens.integer(0, "the number of query variables")
    _check_length(tokens, 0, count, f"{count:,} query variables")
    places: dict[int, int] = {}
    for index, variable in enumerate(tokens.integers(1, count, "a variable").tolist(), 1):
        if places.setdefault(variable, index) != index:
            raise tokens.error(index, f"variable {variable} is named twice")
    return list(places)


def _check_length(tokens: Tokens, at: int, needed: int, what: str) -> None:
    if (found := len(tokens) - at - 1) != needed:
        raise tokens.error(at, f"the file declares {what}, so {needed:,} numbers must follow, not {found:,}")


def _count_samples(numbers: list[int]) -> int | None:
    """How many samples follow the first number, if they fill the file exactly."""
    at, count = 1, 0
    while at < len(numbers):
        at, count = at + 1 + 2 * numbers[at], count + 1
    return count if at == len(numbers) else None
