"""`pgmjax demo`: the main job, on a small model of a home espresso machine."""

from argparse import Namespace
from time import perf_counter

import jax
import numpy as np

from pgmjax.cli.query import as_text
from pgmjax.core.arrays import Array
from pgmjax.core.cases import Cases
from pgmjax.core.names import Name
from pgmjax.factors.table_cpd import TableCPD
from pgmjax.models.bayesian import BayesianNetwork

ROWS = 1_000_000
GIVEN = {"flow": "slow", "taste": "sour"}
_SYMPTOMS = ["noise", "flow", "crema", "taste"]
_STATES: dict[Name, list[str]] = {
    "water": ["soft", "hard"],
    "scale": ["clean", "furred"],
    "grind": ["fine", "right", "coarse"],
    "beans": ["fresh", "stale"],
    "heat": ["low", "right"],
    "noise": ["quiet", "loud"],
    "flow": ["slow", "steady", "fast"],
    "crema": ["thin", "thick"],
    "taste": ["sour", "sweet", "bitter"],
}


def espresso(scale: Array = ((0.95, 0.05), (0.6, 0.4))) -> BayesianNetwork:
    """Why a shot goes wrong. The numbers are made up; `scale` is P(scale | water)."""
    flow = [
        [[0.7, 0.28, 0.02], [0.05, 0.9, 0.05], [0.01, 0.19, 0.8]],
        [[0.95, 0.04, 0.01], [0.55, 0.43, 0.02], [0.1, 0.5, 0.4]],
    ]
    crema = [[[0.3, 0.7], [0.1, 0.9], [0.6, 0.4]], [[0.8, 0.2], [0.7, 0.3], [0.95, 0.05]]]
    taste = [
        [[0.5, 0.2, 0.3], [0.7, 0.25, 0.05], [0.93, 0.05, 0.02]],
        [[0.03, 0.22, 0.75], [0.07, 0.85, 0.08], [0.7, 0.27, 0.03]],
    ]
    cpds = [
        TableCPD("water", [], [0.55, 0.45]),
        TableCPD("scale", ["water"], scale),
        TableCPD("grind", [], [0.2, 0.6, 0.2]),
        TableCPD("beans", [], [0.7, 0.3]),
        TableCPD("heat", ["scale"], [[0.05, 0.95], [0.6, 0.4]]),
        TableCPD("noise", ["scale"], [[0.9, 0.1], [0.35, 0.65]]),
        TableCPD("flow", ["scale", "grind"], flow),
        TableCPD("crema", ["beans", "flow"], crema),
        TableCPD("taste", ["heat", "flow"], taste),
    ]
    return BayesianNetwork(cpds, states=_STATES)


def run(arguments: Namespace) -> None:
    """Print the three parts, each as soon as it is ready."""
    model = espresso()
    print(f"A Bayesian network of an espresso machine, with {len(model.variables)} variables.")
    for part in (_posteriors, _batch, _gradient):
        print(f"\n{part(model)}", flush=True)


def _posteriors(model: BayesianNetwork) -> str:
    evidence = " and ".join(f"{name}={state}" for name, state in GIVEN.items())
    return f"1. Posteriors given {evidence}\n{as_text(model.marginals(GIVEN, variables=['scale', 'grind']))}"


def _batch(model: BayesianNetwork) -> str:
    start = perf_counter()
    drawn = model.sample(ROWS, seed=0)
    sampled = perf_counter()
    column = dict(zip(drawn.variables, drawn.codes.T))
    cases = Cases(_SYMPTOMS, np.column_stack([column[name] for name in _SYMPTOMS]), states=model.states)
    log_probs = model.log_prob(cases)
    guesses = model.query("scale", cases).values.argmax(axis=1)
    scored = perf_counter()
    right = np.mean(guesses == column["scale"])
    return (
        f"2. A batch of {ROWS:,} cases\n"
        f"  sampled in {sampled - start:.2f} s\n"
        f"  scored from {', '.join(_SYMPTOMS)} in {scored - sampled:.2f} s, planning and compiling included\n"
        f"  mean ln P(case) = {log_probs.mean():.4f}\n"
        f"  the posterior of scale picks the sampled state in {right:.1%} of cases"
    )


def _gradient(model: BayesianNetwork) -> str:
    def log_z(furring: Array) -> Array:
        return espresso([[0.95, 0.05], [1 - furring, furring]]).log_partition(GIVEN)

    at, step = 0.4, 1e-6
    difference = (log_z(at + step) - log_z(at - step)) / (2 * step)
    return (
        f"3. The gradient of ln Z = ln P(evidence) = {model.log_partition(GIVEN):.4f} "
        "with respect to P(scale=furred | water=hard)\n"
        f"  jax.grad            {jax.grad(log_z)(at):.4f}\n"
        f"  finite differences  {difference:.4f}"
    )
