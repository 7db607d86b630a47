"""The bnlearn networks, cases with every leaf observed, and the same models in pyAgrum."""

import importlib.util
from functools import cache
from pathlib import Path

import pyagrum as gum

import pgmjax as pj
from bench.timing import SHARED

NAMES = "asia child insurance alarm win95pts hepar2 water pathfinder andes pigs barley munin link".split()  # noqa: SIM905


def path_of(name):
    """In the shared data beside the checkout, or else the same file in pgmpy's wheel."""
    if (path := SHARED / "networks" / f"{name}.bif.gz").exists():
        return path
    return (
        Path(importlib.util.find_spec("pgmpy").origin).parent / "utils" / "example_models" / f"{name}.bif.gz"
    )


@cache
def _loaded(name):
    return pj.load(path_of(name))


def fresh(name):
    """A model that has answered nothing yet."""
    model = _loaded(name)
    return pj.BayesianNetwork(
        [pj.TableCPD(f.child, f.parents, f.values) for f in model.factors], model.states
    )


def leaf_cases(name, rows):
    """Draws from the network itself, as a DataFrame of plain strings."""
    model = _loaded(name)
    leaves = [variable for variable, children in model.graph.out_degree if not children]
    return model.sample(rows, seed=0).to_pandas()[leaves].astype(str)


def in_pyagrum(name):
    """Built from our tables, since pyAgrum reads BIF in single precision and refuses some labels."""
    model, network = _loaded(name), gum.BayesNet()
    for variable, labels in model.states.items():
        network.add(gum.LabelizedVariable(variable, "", list(labels)))
    for cpd in model.factors:
        for parent in reversed(cpd.parents):
            network.addArc(parent, cpd.child)
        network.cpt(cpd.child).fillWith(cpd.values.ravel().tolist())
    return network
