"""The model, evidence and query files of the UAI inference competitions."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.boundary import warn
from pgmjax.core.errors import FormatError, ModelError, listing
from pgmjax.core.labels import Domain, default_states
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.factors.tables.checks import EXACT, bad_row
from pgmjax.factors.tables.factor import Factor
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.io import limits
from pgmjax.io.source import (
    FilePath,
    Source,
    excerpt,
    first_number_error,
    parse_numbers,
    read_source,
    word_offset,
)
from pgmjax.io.writing import discrete_network, format_rows, tables
from pgmjax.models.networks import BayesianNetwork, MarkovNetwork

# Far above any real count or index, and low enough to be exact as a float.
_LARGEST = 10**15


class _Tokens:
    """A file's numbers, among which line breaks mean nothing, and errors that give the line of one."""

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
            raise self.source.error(*first_number_error(text))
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


class _FactorRun(NamedTuple):
    """Consecutive factors of one shape: their (n, arity) variables and their stacked tables."""

    scopes: Array
    tables: Array


def read_uai(path: FilePath) -> BayesianNetwork | MarkovNetwork:
    """The model, with its numbers as written. Variables and states are the file's integers."""
    source = read_source(path)
    tokens = _Tokens(source, ("MARKOV", "BAYES"))
    sizes = _sizes(tokens)
    runs, from_peer = _fix_table_order(source, tokens.heading, _runs(tokens, sizes), sizes)
    states = Domain(range(len(sizes)), list(map(default_states, sizes.tolist())))
    if tokens.heading == "BAYES" and _are_cpds(runs, len(sizes), rounded=from_peer):
        cpds = [
            TableCPD(s[-1], s[:-1], table)
            for run in runs
            for s, table in zip(run.scopes.tolist(), run.tables)
        ]
        # With a cycle they are still a product of factors.
        with suppress(ModelError):
            return BayesianNetwork(cpds, states=states)
    factors = [FactorBlock(s, t) if len(s) > 1 else Factor(s[0].tolist(), t[0]) for s, t in runs]
    return MarkovNetwork(factors, states=states)


def write_uai(model: Any) -> Iterator[str]:
    """A discrete model as UAI, a piece at a time. Positions stand for its variables and states."""
    network = discrete_network(model, "UAI")
    domain, factors = network.states, tables(network)
    if sum(domain.sizes) > limits.MAX_STATES:
        raise FormatError(f"the model is past the limit of {limits.MAX_STATES:,} states")
    yield "BAYES\n" if isinstance(network, BayesianNetwork) else "MARKOV\n"
    yield f"{len(domain)}\n{' '.join(map(str, domain.sizes))}\n{len(factors)}\n"
    for scope, _ in factors:
        yield " ".join(map(str, [len(scope), *domain.numbered(scope)])) + "\n"
    for _, table in factors:
        yield f"\n{table.size}\n"
        yield from (f"{row}\n" for row in format_rows(table))


def read_uai_evidence(path: FilePath) -> dict[int, int]:
    """Read an evidence file of the UAI competition.

    Args:
        path: A file that holds `k v1 x1 … vk xk`, with or without a sample count of 1 first. It may be gzipped.

    Returns:
        Each observed variable's state, to pass as `given`.

    Raises:
        FormatError: The file is malformed, or holds several samples.
    """
    tokens = _Tokens(read_source(path))
    first = tokens.integer(0, "the number of observed variables, 0 for none")
    numbers: list[int] = tokens.integers(0, len(tokens), "a variable or a state").tolist()
    if first == 0 and len(numbers) > 1:
        # Solvers stop at the count, and published files rely on that to switch their evidence off.
        message = "the file declares no evidence, so the numbers after its 0 are not used"
        warn(str(tokens.error(1, message)))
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
    """Read a query file of the UAI competition.

    Args:
        path: A file that holds `q v1 … vq`. It may be gzipped.

    Returns:
        The variables of a marginal MAP question in the file's order, to pass as `variables`.

    Raises:
        FormatError: The file is malformed, or names a variable twice.
    """
    tokens = _Tokens(read_source(path))
    count = tokens.integer(0, "the number of query variables")
    _check_length(tokens, 0, count, f"{count:,} query variables")
    places: dict[int, int] = {}
    for index, variable in enumerate(tokens.integers(1, count, "a variable").tolist(), 1):
        if places.setdefault(variable, index) != index:
            raise tokens.error(index, f"variable {variable} is named twice")
    return list(places)


def _sizes(tokens: _Tokens) -> Array:
    """How many states each variable has."""
    count = tokens.integer(0, "the number of variables")
    if count == 0:
        raise tokens.error(0, "a model needs at least one variable")
    sizes = tokens.integers(1, count, f"the number of states of each of {count:,} variables")
    for at in np.flatnonzero(sizes == 0)[:1]:
        raise tokens.error(1 + at, f"variable {at} has 0 states, but needs at least one")
    for at in np.flatnonzero(sizes.cumsum(dtype=float) > limits.MAX_STATES)[:1]:
        raise tokens.error(
            1 + at, f"variable {at} takes the model past the limit of {limits.MAX_STATES:,} states"
        )
    return sizes


def _scope_bounds(tokens: _Tokens, at: int) -> Array:
    """Where each scope starts and the last one ends, from the index of the number of factors."""
    count = tokens.integer(at, "the number of factors")
    numbers, at = memoryview(tokens.numbers), at + 1
    bounds, end = [at], len(tokens)
    for factor in range(count):
        if at >= end or numbers[at] > limits.MAX_SCOPE:
            arity = tokens.integer(at, f"scopes for {count:,} factors")
            raise tokens.error(
                at, f"factor {factor} has {arity:,} variables, over the limit of {limits.MAX_SCOPE}"
            )
        at += int(numbers[at]) + 1
        bounds.append(at)
    return np.array(bounds)


def _runs(tokens: _Tokens, sizes: Array) -> list[_FactorRun]:
    """The factors, checked and grouped into runs of one shape, with no Python loop over factors."""
    bounds = _scope_bounds(tokens, 1 + len(sizes))
    first, end = bounds[0], bounds[-1]
    scopes = tokens.integers(first, end - first, f"scopes for {len(bounds) - 1:,} factors")
    starts, lengths = bounds[:-1] - first, np.diff(bounds)
    # A scope starts with its arity, which stands here as a made-up variable with one state.
    variables = np.ones(len(scopes), bool)
    variables[starts] = False
    owners = np.repeat(np.arange(len(starts)), lengths)
    for at in np.flatnonzero(variables & (scopes >= len(sizes)))[:1]:
        raise tokens.error(
            first + at,
            f"factor {owners[at]} names variable {scopes[at]}, but they run from 0 to {len(sizes) - 1}",
        )
    pairs = np.sort((owners * len(sizes) + scopes)[variables])
    for pair in pairs[1:][pairs[1:] == pairs[:-1]][:1]:
        factor, variable = divmod(pair, len(sizes))
        raise tokens.error(bounds[factor], f"factor {factor} names variable {variable} twice")
    axes = np.where(variables, sizes[scopes * variables], 1)
    table_bounds = _table_bounds(tokens, end, axes, starts)

    same = np.logical_and.reduceat(axes == axes[np.arange(len(axes)) - lengths[owners]], starts)
    same &= np.diff(lengths, prepend=0) == 0
    runs = []
    for a, b in pairwise([*np.flatnonzero(~same).tolist(), len(starts)]):
        members = scopes[starts[a] : bounds[b] - first].reshape(b - a, -1)[:, 1:]
        entries = tokens.numbers[table_bounds[a] : table_bounds[b]].reshape(b - a, -1)[:, 1:]
        runs.append(_FactorRun(members, entries.reshape(b - a, *sizes[members[0]])))
    return runs


def _table_bounds(tokens: _Tokens, first: int, axes: Array, starts: Array) -> Array:
    """Where each table starts and the last one ends, checked against the sizes that the file declares."""
    with np.errstate(over="ignore"):
        counts = np.multiply.reduceat(axes.astype(float), starts)
        too_many = counts.cumsum() > limits.MAX_ENTRIES
    for factor in np.flatnonzero(too_many)[:1]:
        raise tokens.error(
            first - len(axes) + starts[factor],
            f"factor {factor} takes the tables past the limit of {limits.MAX_ENTRIES:,} entries",
        )
    bounds = np.cumsum(np.append(first, counts + 1)).astype(np.int64)
    declared = tokens.numbers[bounds[:-1][bounds[:-1] < len(tokens)]]
    for factor in np.flatnonzero(declared != counts[: len(declared)])[:1]:
        shape = axes[starts[factor] + 1 : np.append(starts, len(axes))[factor + 1]]
        hint = " The table before it may have too few or too many numbers." if factor else ""
        raise tokens.error(
            bounds[factor],
            f"the table of factor {factor} must start with its size, {counts[factor]:.0f} for variables with "
            f"({listing(shape)}) states, but starts with {declared[factor]:.15g}.{hint}",
        )
    if bounds[-1] > len(tokens):
        factor = np.searchsorted(bounds, len(tokens), side="right") - 1
        raise tokens.error(
            len(tokens),
            f"the file ends too soon: the table of factor {factor} needs {counts[factor]:.0f} numbers",
        )
    if bounds[-1] < len(tokens):
        raise tokens.error(
            bounds[-1], f"the file should end with the last of its {len(starts):,} tables, but goes on"
        )
    return bounds


def _are_cpds(runs: list[_FactorRun], count: int, rounded: bool) -> bool:
    """Whether each variable is the last of exactly one scope, whose rows sum to 1 unless `rounded`."""
    if sorted(child for run in runs for child in run.scopes[:, -1:].ravel().tolist()) != list(range(count)):
        return False
    with np.errstate(over="ignore"):
        return all(
            scopes.size and (bad_row(table) is None if rounded else np.abs(table.sum(-1) - 1).max() <= EXACT)
            for scopes, table in runs
        )


def _check_length(tokens: _Tokens, at: int, needed: int, what: str) -> None:
    if (found := len(tokens) - at - 1) != needed:
        raise tokens.error(at, f"the file declares {what}, so {needed:,} numbers must follow, not {found:,}")


def _count_samples(numbers: list[int]) -> int | None:
    """How many samples follow the first number, if they fill the file exactly."""
    at, count = 1, 0
    while at < len(numbers):
        at, count = at + 1 + 2 * numbers[at], count + 1
    return count if at == len(numbers) else None


# --- Which variable of a table varies fastest. The format says the last, but two common writers differ, and neither
# signs its files. pgmpy writes a CPD with its first variable fastest. pyAgrum writes a CPD with the child fastest
# and then the first parent, and a factor in the order of a comment above it.


_DECLARED = re.compile(r"#[ \t]*order:[ \t]*(uai|pgmpy|pyagrum)\b", re.IGNORECASE)
_COMMENTED = re.compile(r"^[ \t]*\d[\d \t]*+#", re.MULTILINE)
_PYAGRUM_SCOPE = re.compile(r"^\d+(?: \d+)+   #", re.MULTILINE)
_PYAGRUM_ROWS = re.compile(r"\n\n\d+\n  \S[^\n]* (?=\n)")
_PYAGRUM_FACTOR = re.compile(r"^\d+ # \{([\d, ]*)\}", re.MULTILINE)
_PGMPY_LAYOUT = re.compile(r"BAYES(?:\n[\d ]++)++\n(?:\n\d++\n[^\n#]++)++\n?")
# pgmpy can round what it writes, to as few as two places.
_ROUNDING = 0.05


def _fix_table_order(
    source: Source, heading: str, runs: list[_FactorRun], sizes: Array
) -> tuple[list[_FactorRun], bool]:
    """The runs with their tables reordered if pgmpy or pyAgrum wrote the file, and whether they were."""
    declared = _DECLARED.search(source.text) if "#" in source.text else None
    writer = declared[1].lower() if declared else None
    if heading == "MARKOV":
        if writer == "pyagrum" or (writer is None and "# nbr Factors" in source.text):
            return _pyagrum_factors(source, runs, sizes), True
        return runs, False
    writer = writer or _detect_writer(source, runs, sizes)
    return (runs, False) if writer == "uai" else (list(map(_REORDERINGS[writer], runs)), True)


def _pgmpy_cpds(run: _FactorRun) -> _FactorRun:
    count, *shape = run.tables.shape
    return _FactorRun(
        run.scopes, run.tables.reshape(count, *shape[::-1]).transpose(0, *range(len(shape), 0, -1))
    )


def _pyagrum_cpds(run: _FactorRun) -> _FactorRun:
    order = np.roll(np.arange(run.scopes.shape[1])[::-1], -1)
    return _FactorRun(
        run.scopes[:, order], run.tables.reshape(-1, *[run.tables.shape[1 + at] for at in order])
    )


_REORDERINGS = {"pgmpy": _pgmpy_cpds, "pyagrum": _pyagrum_cpds}


def _detect_writer(source: Source, runs: list[_FactorRun], sizes: Array) -> str:
    """Whose order of entries a BAYES file has: "uai", "pgmpy" or "pyagrum"."""
    text, count = source.text, sum(len(run.scopes) for run in runs)
    if "#" in text and len(_COMMENTED.findall(text)) == count:
        if len(_PYAGRUM_SCOPE.findall(text)) == count or len(_PYAGRUM_ROWS.findall(text)) == count:
            return "pyagrum"
        if any(run.scopes.shape[1] > 2 for run in runs):
            raise _ambiguous_order(source, "pyAgrum", "has a comment after each scope")
    theirs = list(map(_pgmpy_cpds, runs))
    if (error := _furthest_from_one(theirs)) > _ROUNDING:
        return "uai"
    if (as_written := _furthest_from_one(runs)) > max(2 * error, EXACT):
        return "pgmpy"
    # pgmpy numbers the variables by their sizes as text.
    if (
        error <= max(2 * as_written, EXACT)
        and _PGMPY_LAYOUT.fullmatch(text)
        and (spelt := list(map(str, sizes))) == sorted(spelt)
        and not all(np.array_equal(one.tables, other.tables) for one, other in zip(runs, theirs))
    ):
        raise _ambiguous_order(source, "pgmpy", "has rows that sum to 1 either way, and is laid out")
    return "uai"


def _furthest_from_one(runs: list[_FactorRun]) -> float:
    with np.errstate(over="ignore"):
        return max((float(np.abs(run.tables.sum(-1) - 1).max()) for run in runs), default=0)


def _ambiguous_order(source: Source, writer: str, sign: str) -> FormatError:
    return source.error(
        0,
        f"the file {sign} like those of {writer}, whose tables are not in the format's order. "
        f"Say which it is in, with a first line '# order: {writer}' or '# order: UAI'.",
    )


def _pyagrum_factors(source: Source, runs: list[_FactorRun], sizes: Array) -> list[_FactorRun]:
    """Its scopes are in no particular order. A comment lists each table's variables, the fastest first."""
    comments, found = _PYAGRUM_FACTOR.finditer(source.text), []
    for number, (scope, table) in enumerate(factor for run in runs for factor in zip(*run)):
        comment = next(comments, None)
        meant = [int(word) for word in re.findall(r"\d{1,18}", comment[1])][::-1] if comment else None
        if meant is None or sorted(meant) != sorted(scope):
            raise source.error(
                comment.start() if comment else len(source.text),
                f"pyAgrum wrote this file, but the table of factor {number} lacks the comment that orders its "
                "variables. If the tables are in the format's order, add a first line '# order: UAI'.",
            )
        found.append(_FactorRun(np.array([meant], int), table.reshape(1, *sizes[meant])))
    return found
