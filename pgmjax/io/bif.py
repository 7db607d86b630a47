"""BIF, the Interchange Format for Bayesian Networks."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter
from math import prod

import numpy as np

from pgmjax.core.errors import ModelError, listing, suggestion
from pgmjax.io import limits
from pgmjax.io.bif_syntax import Block, blocks, without_comments, words
from pgmjax.io.bif_tables import TableReader
from pgmjax.io.source import Source, excerpt
from pgmjax.models.bayesian import BayesianNetwork


def read_bif(source: Source) -> BayesianNetwork:
    """The network, with variables and CPDs in the file's order. Names and states stay strings."""
    source = without_comments(source)
    variables, families = _sorted_blocks(source)
    positions = {name: _positions(source, block) for name, block in variables.items()}
    _check_families(source, families, positions)
    readers = [TableReader(source, block, positions) for block in families.values()]
    for name, block in variables.items():
        if name not in families:
            raise source.error(block.at, f"{name} has no 'probability ( {name} ... ) {{ ... }}' block")
    # A row of huge numbers is refused for its sum, which must not first warn of overflow.
    with np.errstate(over="ignore"):
        cpds = [reader.cpd() for reader in readers]
    try:
        return BayesianNetwork(cpds, states={name: list(states) for name, states in positions.items()})
    except ModelError as error:
        raise source.error(_start_of_cycle(families), str(error)) from None


def _sorted_blocks(source: Source) -> tuple[dict[str, Block], dict[str, Block]]:
    """The `variable` blocks and the `probability` blocks, each by the variable that it is for."""
    found: dict[str, dict[str, Block]] = {"network": {}, "variable": {}, "probability": {}}
    for block in blocks(source):
        if block.kind != "network" and not (block.names and block.names[0]):
            raise source.error(block.at, f"this {block.kind} block must name its variable")
        if block.kind == "variable" and len(block.names) > 1:
            raise source.error(
                block.at, "a variable has one name; put it in quotes if it holds a comma or bar"
            )
        name = "the file" if block.kind == "network" else block.names[0]
        if (first := found[block.kind].setdefault(name, block)) is not block:
            raise source.error(
                block.at,
                f"{name} already has a {block.kind} block, on line {source.line(first.at)}; keep one",
            )
    if not found["variable"]:
        raise source.error(0, "there is no 'variable NAME { ... }' block, so this is not a BIF network")
    return found["variable"], found["probability"]


def _positions(source: Source, block: Block) -> dict[str, int]:
    """The position of each of a variable's states."""
    name = block.names[0]
    types = [statement for statement in block.statements if statement.kind == "type"]
    if len(types) != 1:
        raise source.error(
            block.at, f"{name} needs exactly one line like 'type discrete [ 2 ] {{ yes, no }};'"
        )
    size, _, listed = types[0].text.partition("{")
    count, states = int(size.strip()[1:-1].strip()), words(listed)
    positions = {state: at for at, state in enumerate(states)}
    if len(states) != count:
        hint = " Put a state in quotes if it holds a space." if len(states) > count else ""
        raise source.error(
            types[0].at,
            f"{name} declares {count:,} states, but lists {len(states):,} ({listing(states)}).{hint}",
        )
    if not states:
        raise source.error(types[0].at, f"{name} needs at least one state")
    if len(positions) < count:
        raise source.error(types[0].at, f"{name} has the state {excerpt(_repeated(states))} twice")
    return positions


def _check_families(source: Source, families: dict[str, Block], positions: dict[str, dict[str, int]]) -> None:
    """Refuse unknown variables, and tables past the limits before any is built."""
    entries = 0
    for child, block in families.items():
        for name in block.names:
            if name not in positions:
                raise source.error(
                    block.at, f"{excerpt(name)} has no variable block.{suggestion(name, positions)}"
                )
        if len(set(block.names)) < len(block.names):
            raise source.error(block.at, f"the CPD of {child} names {_repeated(block.names)} twice")
        if len(block.names) > limits.MAX_SCOPE:
            raise source.error(
                block.at, f"the CPD of {child} is over the limit of {limits.MAX_SCOPE} variables"
            )
        entries += prod([len(positions[name]) for name in block.names])
        if entries > limits.MAX_ENTRIES:
            raise source.error(
                block.at,
                f"the CPD of {child} takes the tables past the limit of {limits.MAX_ENTRIES:,} entries",
            )


def _repeated(names: list[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def _start_of_cycle(families: dict[str, Block]) -> int:
    """The offset of a block on a cycle, which is all that can be wrong with CPDs that each are right."""
    try:
        TopologicalSorter({child: block.names[1:] for child, block in families.items()}).prepare()
    except CycleError as error:
        return families[error.args[1][0]].at
    return 0
