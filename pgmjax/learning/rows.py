"""The data of a fit, checked and merged, and what its rows are expected to hold of each CPD's variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isqrt, prod
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from pgmjax.contraction.network import Indices, strides
from pgmjax.contraction.runner.hosts import in_step, own_part, summed
from pgmjax.core.arrays import Array, in_numpy, is_pandas, is_spread
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, kind_of
from pgmjax.core.labels import GAP, stateless
from pgmjax.core.names import Name, Names, as_names
from pgmjax.core.parameters import joined_columns
from pgmjax.factors.cpd import ContinuousCPD, Sample
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.inference.continuous.elimination import GaussianElimination
from pgmjax.inference.continuous.joint import Integrals, Joint
from pgmjax.inference.engine import query
from pgmjax.inference.evidence import Asked, Evidence
from pgmjax.inference.product import Product
from pgmjax.learning.objectives import counts_of
from pgmjax.learning.settings import check_concrete, check_not_missing, row_weights, ruled_out

# --- The data of a fit: checked against the model, weighted, and with equal rows merged.

T = TypeVar("T")


class Rows(NamedTuple):
    """Cases that each stand for one or more of the rows given. Their index names the first of those."""

    cases: Cases
    weights: Array
    # How many rows of positive weight were given.
    used: int
    # The variables that no row observes.
    hidden: Names
    # Whether the cases are only this process's share. All that is not by case is then that of all processes.
    spread: bool = False

    def summed(self, find: Callable[[], T]) -> T:
        """The sum over all processes of what each finds in its cases."""
        return summed(find) if self.spread else find()

    @property
    def complete(self) -> set[Name]:
        """The variables that every row observes."""
        cases = self.cases
        return {
            n for n, full in zip(cases.variables + cases.continuous, cases.complete + cases.filled) if full
        }

    def only(self, names: Sequence[Name]) -> tuple[Cases, Array]:
        """The distinct cases of some variables, and their weights."""
        return _merged(_columns(self.cases, names), self.weights)

    def units(self, names: Names, centred: bool, least: float = 0.0) -> tuple[Array, Array]:
        """Each variable's mean, if it is to be `centred`, and about how far it lies from that, or at `least`.

        The scales are powers of two, so that a parameter which is scaled and scaled back keeps every bit.
        """
        centres, spreads = np.zeros((2, len(names)))
        columns = stateless(self.cases.continuous).numbers
        if places := [at for at, name in enumerate(names) if name in columns]:
            values = np.ma.masked_invalid(
                np.asarray(self.cases.values)[:, [columns[names[at]] for at in places]]
            )
            centres[places] = values.mean(0).filled(0) * centred
            spreads[places] = np.sqrt(((values - centres[places]) ** 2).mean(0).filled(0))
        # The mean of a constant column may differ from it by rounding.
        spreads[spreads < 1e-13 * abs(centres)] = 0
        return centres, np.exp2(np.log2(np.maximum(spreads + (spreads == 0), least)).round())

    def check_possible(self, log_totals: Array) -> None:
        """Refuse rows that the model rules out. No fit could change that, since zeros stay."""
        if len(wrong := np.flatnonzero(~(log_totals > -np.inf) & (self.weights > 0))):
            assert self.cases.index is not None
            raise ruled_out("row", self.cases.index[wrong])


def rows_of(model: Any, data: Any, hidden: Any = (), weights: Any = None, merged: bool = True) -> Rows:
    """From a DataFrame, a dict of columns or `Cases`. `weights` is a number for each row, or a column's name.

    A column of a `hidden` variable is not read. Unless they are to be `merged`, the rows stay as they are.
    """
    import pandas as pd

    check_concrete(model, data)
    hidden = as_names(hidden)
    stateless(model.variables).numbered(hidden)
    cases, weights = _encoded(model, _framed(data), hidden, weights)
    cases = _observed(cases, hidden, model.variables)
    weights = row_weights(weights, len(cases), index=cases.index)
    cases = cases._with(index=pd.RangeIndex(len(cases))) if cases.index is None else cases
    used = int(np.count_nonzero(weights))
    if merged:
        cases, weights = (
            _merged(cases, weights)
            if used == len(weights)
            else _merged(cases[weights > 0], weights[weights > 0])
        )
    cases, unseen = _with_flags(cases)
    return Rows(cases, weights, used, hidden + unseen)


def own_rows_of(model: Any, data: Cases, hidden: Any, weights: Any) -> Rows:
    """`rows_of` for cases that are spread over several processes, each of which keeps its own."""
    import pandas as pd

    def read() -> Rows:
        numbers, codes = own_part(data.codes)
        own = Cases(data.variables, codes, states=data.states)._with(index=pd.Index(numbers))
        if is_spread(weights):
            theirs, given = own_part(weights)
            if not np.array_equal(theirs, numbers):
                raise EvidenceError("weights must be sharded as the rows of the cases are")
        else:
            given = None if weights is None else row_weights(weights, len(data))[numbers]
        return rows_of(model, own, hidden, given)

    rows = in_step(read)
    seen = np.array([name not in rows.hidden for name in model.variables])
    gappy, seen, used = summed(lambda: (~np.array(rows.cases.complete, bool), seen, rows.used))
    cases = rows.cases._with(complete=tuple((gappy == 0).tolist()), index=rows.cases.index)
    unseen = Names([name for name, count in zip(model.variables, seen) if not count])
    return Rows(cases, rows.weights, int(used), unseen, spread=True)


def _framed(data: Any) -> Any:
    if isinstance(data, Mapping):
        return joined_columns(data, "a dict to fit to")
    if not (isinstance(data, Cases) or is_pandas(data, "DataFrame")):
        raise EvidenceError(
            f"fit takes a pandas DataFrame, a dict of columns or pj.Cases, not {kind_of(data)}"
        )
    return data


def _encoded(model: Any, data: Any, hidden: Names, weights: Any) -> tuple[Cases, Any]:
    """Cases with one axis of rows, and their weights as given."""
    if isinstance(data, Cases):
        rows = int(np.prod(data.codes.shape[:-1]))
        cases: Cases = jax.tree.map(lambda leaf: in_numpy(leaf).reshape(rows, leaf.shape[-1]), data)
        return cases._with(index=data.index if data.codes.ndim == 2 else None), weights
    ignored = hidden
    if isinstance(weights, str):
        if weights not in data.columns or weights in model.variables:
            raise EvidenceError(f"weights={weights!r} must name a column that is no variable")
        ignored, weights = hidden + Names([weights]), data[weights]
    return model.encode(data, ignore=ignored), weights


def _observed(cases: Cases, hidden: Names, variables: Names) -> Cases:
    """The cases without the hidden variables. All others must be there."""
    given = {*cases.variables, *cases.continuous, *hidden}
    check_not_missing([name for name in variables if name not in given], hidden)
    unread, names = set(hidden), cases.variables + cases.continuous
    return (
        cases if unread.isdisjoint(names) else _columns(cases, [name for name in names if name not in unread])
    )


def _columns(cases: Cases, names: Sequence[Name]) -> Cases:
    """Some columns, with those of each kind in this order."""
    labelled, measured = (
        [places[name] for name in names if name in places]
        for places in (stateless(cases.variables).numbers, stateless(cases.continuous).numbers)
    )
    kept = Cases(
        [cases.variables[at] for at in labelled],
        cases.codes[:, labelled],
        states=cases.states,
        continuous=[cases.continuous[at] for at in measured],
        values=cases.values[:, measured] if measured and cases.values is not None else None,
    )
    return kept._with(index=cases.index)


def _merged(cases: Cases, weights: Array) -> tuple[Cases, Array]:
    """Each distinct row once. Measurements seldom repeat, and nor do wide rows, so those are left."""
    import pandas as pd

    if cases.continuous or len(cases.variables) > 4 * len(cases):
        return cases, weights
    keys, span = np.zeros(len(cases), np.int64), 1
    for column, size in zip(cases.codes.T, (cases.codes.max(0) + 2).tolist()):
        if span * size >= 2**62:
            keys, span = pd.factorize(keys)[0], len(cases)
        keys, span = keys * size + (column + 1), span * size
    groups, distinct = pd.factorize(keys)
    firsts = np.empty(len(distinct), np.intp)
    firsts[groups[::-1]] = np.arange(len(cases))[::-1]
    return cases[firsts], np.bincount(groups, weights)


def _with_flags(cases: Cases) -> tuple[Cases, list[Name]]:
    """The cases with their complete columns marked afresh, and the columns that hold nothing but gaps."""
    gaps: Array = cases.codes == GAP
    lost: Array = np.isnan(np.zeros((len(cases), 0)) if cases.values is None else cases.values)
    cases = cases.with_values(cases.continuous, cases.values, tuple((~lost.any(0)).tolist()))
    cases = cases._with(complete=tuple((~gaps.any(0)).tolist()), index=cases.index)
    empty = np.append(gaps.all(0), lost.all(0))
    return cases, [name for name, flag in zip(cases.variables + cases.continuous, empty) if flag]


# --- The E-step of a directed model: what some rows are expected to hold of each CPD's variables.

# The rows' covariances of the variables that are asked about together have about this many entries at most.
_TOGETHER = 2**23


class Expected(NamedTuple):
    """The rows' log-likelihood and, by child, a table's counts or a continuous CPD's `Sample`."""

    log_likelihood: float
    statistics: dict[Name, Any]


def of_tables(product: Product, evidence: Evidence, rows: Rows, log_scales: Array = 0.0) -> Expected:
    """For discrete CPDs, each of which is a block of its own."""
    log_totals, counts = counts_of(product, evidence, rows.weights)
    rows.check_possible(log_totals := log_totals + log_scales)
    names = tuple(product.domain.names)
    by_child = {names[variable]: counts[block] for variable, block in product.structure.owners.items()}
    return Expected(float(rows.weights @ log_totals), by_child)


def of_mixed(joint: Joint, given: Evidence, rows: Rows, cpds: Sequence[ContinuousCPD]) -> Expected:
    """For the tables of a network with continuous variables, and for these of its other CPDs."""
    discrete = Integrals(joint, given, Asked(), "total").discrete
    if discrete.product is None:
        rows.check_possible(discrete.constant)
        expected = Expected(float(rows.weights @ discrete.constant), {})
    else:
        expected = of_tables(discrete.product, discrete.evidence, rows, discrete.constant)
    variables, (values, fixed, _) = joint.variables, given.observed
    measured, integrated = list[ContinuousCPD](), list[ContinuousCPD]()
    for cpd in cpds:
        is_open = cpd.as_linear() and not fixed[_expected_columns(joint, cpd)].all()
        (integrated if is_open else measured).append(cpd)
    uncertain = {cpd.child: _uncertain(joint, given, cpd) for cpd in cpds}
    posteriors = discrete.posteriors(scopes) if any(scopes := [uncertain[c.child] for c in measured]) else {}
    for cpd, scope in zip(measured, scopes):
        own = values[_expected_columns(joint, cpd)].T
        shares = posteriors[scope].values.reshape(given.rows, -1) if scope else np.ones((given.rows, 1))
        # In a row with a gap, such a CPD is barren.
        weights = shares * np.where(np.isnan(own).any(1), 0, rows.weights)[:, None]
        expected.statistics[cpd.child] = _sample(_states(joint, given, cpd), weights, own[:, None])
    all_known = len(given.hard) == len(variables.discrete)
    for group, names in _groups(integrated, isqrt(_TOGETHER // given.rows) * all_known):
        asked = variables.discrete.subset(uncertain[group[0].child]).names + names
        found = query(GaussianElimination(joint), given, variables.asked(asked))
        for cpd in group:
            expected.statistics[cpd.child] = _from_posterior(
                found, cpd, _states(joint, given, cpd), rows.weights
            )
    return expected


def _expected_columns(joint: Joint, cpd: ContinuousCPD) -> list[int]:
    return list(joint.variables.continuous.numbered(cpd.continuous))


def _uncertain(joint: Joint, given: Evidence, cpd: ContinuousCPD) -> Indices:
    return tuple(v for v in joint.variables.discrete.numbered(cpd.discrete) if v not in given.hard)


def _states(joint: Joint, given: Evidence, cpd: ContinuousCPD) -> Array:
    """(rows, joint states of its uncertain variables): the number of the CPD's joint state."""
    domain = joint.variables.discrete
    scope, states = domain.numbered(cpd.discrete), np.zeros((given.rows, 1), np.intp)
    steps = strides(scope, domain.sizes)
    for variable in scope:
        if variable in given.hard:
            states = states + steps[variable] * given.codes[given.hard.index(variable), :, None]
        else:
            states = (states[..., None] + steps[variable] * np.arange(domain.sizes[variable])).reshape(
                given.rows, -1
            )
    return states


def _sample(states: Array, weights: Array, values: Array) -> Sample:
    """From (rows, components) arrays. A component's cases stay together, which makes sorting them quick."""
    kept = weights.T > 0
    values = np.broadcast_to(values, (*weights.shape, values.shape[-1])).swapaxes(0, 1)
    return Sample(states.T[kept], weights.T[kept], values[kept])


def _groups(cpds: list[ContinuousCPD], most: int) -> Iterator[tuple[list[ContinuousCPD], Names]]:
    """CPDs that one question serves, and their continuous variables."""
    group, names = list[ContinuousCPD](), dict[Name, None]()
    for cpd in cpds:
        if group and len(names.keys() | set(cpd.continuous)) > min(most, 64):
            yield group, Names(names)
            group, names = [], {}
        group.append(cpd)
        names.update(dict.fromkeys(cpd.continuous))
    if group:
        yield group, Names(names)


def _from_posterior(found: Any, cpd: ContinuousCPD, states: Array, weights: Array) -> Sample:
    """From a Gaussian for each row, or from a mixture whose first variables are the CPD's uncertain ones."""
    shares, gaussians = (
        (found.weights.values, found.components) if isinstance(found, Mixture) else (None, found)
    )
    shape = weights.shape if shares is None else shares.shape
    weights = weights[:, None] * (1 if shares is None else shares.reshape(len(weights), -1))
    states = states.repeat(weights.shape[1] // states.shape[1], axis=1)
    own, size = gaussians.marginal(cpd.continuous), len(cpd.continuous)
    means = np.broadcast_to(own.mean, (*shape, size)).reshape(*weights.shape, size)
    covs = np.broadcast_to(own.cov, (*shape, size, size)).reshape(weights.size, size * size)
    cases, count = Sample(states.ravel(), weights.ravel(), None), prod(cpd.sizes)
    scatter = np.stack([cases.totals(count, np.where(cases.weights > 0, column, 0)) for column in covs.T], -1)
    return _sample(states, weights, means)._replace(scatter=scatter.reshape(count, size, size))
