"""The best state that a search of limited length finds, and how far from the best it may be."""

from contextlib import suppress
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pgmjax.approximate.factor_graph import FactorGraph, factor_graph, posed
from pgmjax.contraction.exact import depth_limit
from pgmjax.contraction.pruning.best import Pruning, fits
from pgmjax.contraction.pruning.scores import Group, Scores
from pgmjax.core.aliases import Given, Likelihood
from pgmjax.core.arrays import Array, is_traced, within_runs
from pgmjax.core.boundary import guarded, shown
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, ModelError, TooLarge
from pgmjax.core.labels import GAP, Domain
from pgmjax.core.names import Name
from pgmjax.core.options import options, with_progress
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.impossible import report_impossible
from pgmjax.inference.results import MostProbable
from pgmjax.models.model import Model

if TYPE_CHECKING:
    import pandas as pd


@shown
class BestState(NamedTuple):
    """What `best_state` gives: a joint state, and how far from the best it may be.

    For many cases, each field has a leading axis of rows.

    Attributes:
        cases: The state, as `Cases`. `assignment` has its labels.
        energy: Minus ln of its weight.
        bound: The proven gap: no state's energy is lower by more. A bound of 0 proves the state best.
    """

    cases: Cases
    energy: Array
    bound: Array

    @classmethod
    def of(cls, codes: Array, energies: Array, bounds: Array, domain: Domain, evidence: Evidence) -> Self:
        """From (rows, variables) codes and two numbers a row. An energy that is proven infinite is reported."""
        if not (possible := (energies < inf) | (bounds > 0)).all():
            report_impossible(possible, evidence, domain, raises=True)
        shape, complete = evidence.shape, (bool((energies < inf).all()),) * len(domain)
        cases = Cases.of(domain, codes.reshape(*shape, len(domain)), complete, evidence.index)
        return cls(cases, *[each.reshape(shape) if shape else float(each[0]) for each in (energies, bounds)])

    @property
    def assignment(self) -> dict[Name, Any]:
        """Each variable's label; for many cases, an array of them, with None in an impossible row."""
        return dict(MostProbable(self.cases, None).assignment)

    def to_pandas(self) -> "pd.DataFrame":
        """The result as a table.

        Returns:
            A DataFrame with a row for each case: its labels, and last its `energy` and `bound`.
        """
        frame = self.cases.to_pandas()
        for name in "energy", "bound":
            frame.insert(frame.shape[1], name, np.ravel(getattr(self, name)), allow_duplicates=True)
        return frame


@documented
@guarded
def best_state(
    model: Model,
    given: Given | None = None,
    *,
    work: float = 2**30,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
) -> BestState:
    """The best joint state that branch and bound finds, for a model too wide for `most_probable`.

    It runs in NumPy, case by case, and cannot be traced.

    Args:
        model: Any discrete network.
        work: About how many multiply-adds each case may take. The default lasts a second or two.

    Returns:
        A `BestState`, with the `assignment`, its `energy`, and a `bound` on how much lower the best energy is. If no
        possible state turns up and not all are ruled out, the codes are -1 and both numbers are inf.

    Example:
        >>> found = pj.approximate.best_state(pj.IsingGrid([[1.0, -0.2]], -0.5))
        >>> found.assignment, found.bound
        ({0: 1, 1: -1}, 0.0)
    """
    if isinstance(work, bool) or not isinstance(work, Real) or not float(work) > 0:
        raise Error(f"work must be a positive number of multiply-adds, not {work!r}")
    product, evidence = posed("best_state", model, given, likelihood, log_likelihood)
    if product.tracers or is_traced(evidence.codes, list(evidence.soft.values())):
        raise ModelError(
            "best_state searches in NumPy, and so cannot be traced: call it outside jit, grad and vmap"
        )
    graph, rows, count = factor_graph(product, evidence, maximised=True), evidence.rows, len(product.domain)
    codes, energies, bounds = np.full((rows, count), GAP, np.int32), np.empty(rows), np.empty(rows)
    for row in with_progress(range(rows), rows, "row"):
        with np.errstate(invalid="ignore", over="ignore"):
            score, state, bounds[row] = searched(graph.part([row]), work)
        energies[row], codes[row] = -score, state[:count] if score > -inf else GAP
    # A mask that had to be crossed has rounded away the differences between the states.
    bounds += np.where((energies > depth_limit(float)) & (energies < inf), energies * 2.0**-48, 0)
    return BestState.of(codes, energies, bounds, product.domain, evidence)


def scores_of(graph: FactorGraph) -> tuple[Scores, Array]:
    """A graph of one row as scores, and what to add to a joint state of those to make it one of the graph."""
    states, field = graph.states, graph.field[:, 0]
    sizes, possible = np.append(states.lengths, 1), field > -inf
    groups = [
        Group(scopes.T, np.broadcast_to(logs[..., 0], (len(logs), len(scopes))).reshape(*shape, -1))
        for scopes, shape, logs, *_ in graph.groups
    ]
    for size in np.unique(states.lengths).tolist():
        own = np.flatnonzero(states.lengths == size)
        groups.append(Group(own[None], field[states.starts[own] + np.arange(size)[:, None]]))
    # What is observed has one possible state, and is held there.
    certain = np.append(states.sum(possible.astype(np.intp)) == 1, False)
    known = np.append(states.sum(possible * within_runs(states.lengths)), 0) * certain
    return Scores.of_groups(sizes, groups, graph.constant[0]).fixing(certain, known), known


def searched(graph: FactorGraph, work: float) -> tuple[float, Array, float]:
    """For a graph of one row: the best score that is found, its joint state, and how much more another may score."""
    scores, known = scores_of(graph)
    if not fits(scores):
        raise TooLarge(
            "best_state holds several copies of the model's tables, and they pass the memory limit"
        )
    pruning = Pruning(scores, None, work)
    cost, found = pruning.searched(work), None
    if not pruning.is_complete and cost <= work:
        with suppress(TooLarge), options(work_limit=4 * work):
            found = pruning.contracted(of_core=True)
    if found is None:
        pruning.search_on()
    (score,), state = found or pruning.found()
    return score, state[:, 0] + known, 0.0 if found or pruning.is_complete else pruning.bound - score
