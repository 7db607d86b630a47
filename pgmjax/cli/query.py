"""`pgmjax query`: posteriors for one case."""

import json
from argparse import Namespace
from collections.abc import Mapping

from pgmjax.core.errors import EvidenceError
from pgmjax.core.labels import GAP, Label, States, position
from pgmjax.core.names import Name
from pgmjax.factors.factor import Factor
from pgmjax.io import load
from pgmjax.io.variable_names import VariableNames


def run(arguments: Namespace) -> None:
    """Print the posterior of each variable asked for."""
    model = load(arguments.model)
    names = VariableNames(model.variables)
    given = _evidence(arguments.given, names, model.states)
    posteriors = model.marginals(given, variables=names.distinct(arguments.variables) or None)
    if arguments.json:
        print(json.dumps({str(name): _by_state(factor) for name, factor in posteriors.items()}, indent=2))
    else:
        print(as_text(posteriors))


def as_text(posteriors: Mapping[Name, Factor]) -> str:
    """Each variable's name, and under it a line for each state."""
    lines = []
    for name, factor in posteriors.items():
        probabilities = _by_state(factor)
        width = max(map(len, probabilities))
        lines += [str(name), *(f"  {state:<{width}}  {p:.6g}" for state, p in probabilities.items())]
    return "\n".join(lines)


def _by_state(posterior: Factor) -> dict[str, float]:
    return dict(zip(map(str, posterior.states.labels[0]), posterior.values.tolist()))


def _evidence(pairs: list[str], names: VariableNames, states: Mapping[Name, States]) -> dict[Name, Label]:
    given: dict[Name, Label] = {}
    for pair in pairs:
        # A name or a state may itself hold "=", as in CO2=>=7.5.
        cuts = [at for at, character in enumerate(pair) if character == "="]
        cut = next((at for at in cuts if pair[:at] in names), cuts[0] if cuts else len(pair))
        try:
            name = names[pair[:cut]] if cuts else None
            if name is None or (at := position(states[name], pair[cut + 1 :])) == GAP:
                raise EvidenceError("expected NAME=STATE. Variables to ask about go before --given.")
            if given.setdefault(name, states[name][at]) != states[name][at]:
                raise EvidenceError(f"{name} is already given as {given[name]}")
        except EvidenceError as error:
            raise EvidenceError(f"--given {pair}: {error}") from None
    return given
