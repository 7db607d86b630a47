"""What an exact engine finds, as arrays, and the verbs that turn those into labelled results.

An engine reads no label and reports no impossible row. With each answer it gives `log_total`, a number for each
row that is -inf where the evidence is impossible, and NaN where a trace let in what a concrete call would refuse.
That is a NumPy array exactly if the call is concrete. What else it holds for such a row does not matter.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from operator import getitem
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from pgmjax.contraction.network import Indices, volume
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, check_draws, constant, is_traced, namespace, nan_where
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, is_whole
from pgmjax.core.labels import GAP, Domain, picked
from pgmjax.core.matrices import triangle, with_rank
from pgmjax.core.names import Name, Names
from pgmjax.core.options import options
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.factor import Factor, LazyLogs
from pgmjax.inference.evidence import NO_STATES, AnyEvidence, Asked, Evidence, Variables
from pgmjax.inference.impossible import blanked, impossible_rows, per_row
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.inference.results import Deferred, Marginals, MostProbable


class GaussianArrays(NamedTuple):
    """A Gaussian over some continuous variables for each joint state of the discrete ones in `scope`."""

    variables: Array
    scope: Indices
    # (variables, states, rows), and (any, variables, states, rows or 1) roots of the covariances.
    # A float32 trace may list the variables twice, the second time with what rounding took off their numbers.
    means: Array
    roots: Array


class JointArrays(NamedTuple):
    """One joint posterior. `table` is (rows, an axis for each variable of `scope`)."""

    log_total: Array
    scope: Indices
    table: Array
    # Gives the table's logarithms, if those hold where its values underflow.
    logs: Callable[[], Array] | None = None
    gaussians: GaussianArrays | None = None


class MarginalArrays(NamedTuple):
    """Each variable's posterior. `values` and `logs` are (states, rows): the tables of all that are not `known`."""

    log_total: Array
    values: Array = None
    logs: Array = None
    # The code in each row of the variables that needed no finding.
    known: Mapping[int, Array] = {}
    # Whether `values` has them all, and they are too many to make an object for each.
    packed: bool = False
    # Finds the `logs` of such tables, by another pass.
    in_logs: Callable[[], Array] | None = None
    # The (continuous variables, rows) means and variances.
    moments: tuple[Array, Array] | None = None
    # Posteriors that no array describes, such as mixtures, and the factors that weigh them.
    ready: Mapping[Name, Any] = {}


class StateArrays(NamedTuple):
    """Best or drawn states: `codes` and `values` are (variables, rows), or (variables, draws, rows)."""

    log_total: Array
    codes: Array
    values: Array = None
    # For best states, their log-probability given the evidence: (rows,), or (k, rows) for the k best.
    log_prob: Array = None
    # Whether possible rows may have gaps too.
    padded: bool = False
    # The discrete and the continuous variables, where the engine chooses them.
    columns: tuple[Domain, Names] = NO_STATES, Names()
    # Finds a term for each row that `log_prob` still lacks.
    pending: Callable[[], Array] | None = None

    def normalised(self) -> "StateArrays":
        """The same with nothing pending."""
        if self.pending is None:
            return self
        return self._replace(log_prob=self.log_prob + self.pending(), pending=None)


# The types of an engine's evidence, and of the variables that it is asked about.
Given = TypeVar("Given")
Asking = TypeVar("Asking")
Rows = TypeVar("Rows", bound=AnyEvidence)


class BaseEngine(ABC, Generic[Given, Asking]):
    """One way to sum a model exactly, whether its rows are cases, sequences, worlds or sentences."""

    @property
    def domain(self) -> Domain:
        """The labels of the evidence's codes, unless it has its own."""
        return NO_STATES

    def log_partition(self, evidence: Given, /) -> Array:
        """ln of the total with the evidence fixed, for each row."""
        return self.log_prob(evidence)

    @abstractmethod
    def log_prob(self, evidence: Given, /) -> Array:
        """The same over the total with nothing fixed."""

    @abstractmethod
    def best(self, evidence: Given, asked: Asking, /) -> StateArrays:
        """The most probable joint state of some variables, once the others are summed out."""

    def k_best(self, evidence: Given, asked: Asking, k: int, /) -> StateArrays:
        """Their k most probable joint states, in the place of draws. Past the last, `log_prob` is -inf."""
        raise EvidenceError(
            "k= ranks discrete states, and a continuous variable has no second best value. "
            "Leave k out, or draw alternatives with sample."
        )

    def ranks(self, evidence: Given, asked: Asking, k: int, /) -> int:
        """How many of the k best to look for: fewer, if the variables are known to have fewer joint states."""
        return k

    @abstractmethod
    def draw(self, evidence: Given, draws: int, seed: Any, /) -> StateArrays:
        """Exact draws of all variables."""

    @abstractmethod
    def plan(self, evidence: Given, asked: Asking, /) -> PlanSummary:
        """What the joint posterior of some variables would cost, or for none the total."""


class Engine(BaseEngine[Evidence, Asked]):
    """That of a model whose variables are fixed."""

    variables: Variables

    @property
    def domain(self) -> Domain:
        return self.variables.discrete

    @abstractmethod
    def joint(self, evidence: Evidence, asked: Asked) -> JointArrays:
        """The joint posterior of some variables."""

    @abstractmethod
    def marginals(self, evidence: Evidence, asked: Asked) -> MarginalArrays:
        """The posterior of each."""

    def ranks(self, evidence: Evidence, asked: Asked, k: int) -> int:
        check_result_fits(2 * k * (len(asked.names) + 1) * evidence.rows, advice="Ask for a smaller k.")
        sizes = self.variables.discrete.sizes
        # No variable of two states or more is needed beyond these to have k joint states.
        several = [variable for variable in asked.discrete if sizes[variable] > 1][: k.bit_length()]
        return min(k, volume(several, sizes))

    def independent(self, context: Evidence, x: Asked, y: Asked, z: Asked) -> Array:
        """Whether the numbers make `x` and `y` independent given `z`, some of which the context may fix.

        That is, whether P(x, y, z) P(z) = P(x, z) P(y, z) in every state, to within rounding.
        """
        domain = self.variables.discrete
        groups = [tuple([v for v in each.discrete if v not in context.hard]) for each in (x, y, z)]
        with options(dtype="float64"):
            found = self.joint(context, Asked(discrete=sum(groups, ())))
        impossible_rows(found.log_total, context, domain)
        xp = namespace(found.table)
        joint = found.table.reshape(-1, *[volume(g, domain.sizes) for g in groups])
        tolerance = 1e-10 if joint.dtype == np.float64 else 1e-4
        # Over a sum that is never zero, and one side at a time, so that no product of small numbers underflows.
        of_z, of_yz = joint.sum((1, 2), keepdims=True), joint.sum(1, keepdims=True)
        given_z, given_yz = joint.sum(2, keepdims=True) / (of_z + (of_z == 0)), joint / (of_yz + (of_yz == 0))
        same = (of_yz == 0) | (abs(given_yz - given_z) <= tolerance * xp.maximum(given_yz, given_z))
        answer = same.all((1, 2, 3)) & (found.log_total > -np.inf)
        return answer.reshape(context.shape) if xp is not np or context.shape else bool(answer[0])

    def has_only_marginal(self, asked: Asked) -> bool:
        """Whether this is one variable whose posterior `joint` cannot describe."""
        return False


# --- The verbs of every model. Their results have the rows first, and gaps in those that are impossible.


def total(engine: BaseEngine[Rows, Any], evidence: Rows, normalised: bool) -> Array:
    """ln P(evidence), or unless `normalised` ln of its weight. One impossible case gives -inf."""
    found = engine.log_prob(evidence) if normalised else engine.log_partition(evidence)
    if evidence.shape:
        impossible_rows(found, evidence, engine.domain)
    return per_row(found, evidence)


def best_states(
    engine: BaseEngine[Rows, Asking], evidence: Rows, asked: Asking, k: Any = None
) -> StateArrays:
    """The best joint state of some variables once the others are summed out, or the k best."""
    evidence = evidence.levelled()
    if k is None:
        return _reported(engine.best(evidence, asked), evidence, engine.domain)
    if not is_whole(k, 1):
        raise EvidenceError(f"k must be a whole number from 1, and static under jit, not {k!r}")
    found = engine.k_best(evidence, asked, engine.ranks(evidence, asked, int(k)))
    return _reported(in_ranks(found, int(k)), evidence, engine.domain)


def drawn_states(engine: BaseEngine[Rows, Any], evidence: Rows, draws: int, seed: Any) -> StateArrays:
    """Exact draws of all variables."""
    return _reported(engine.draw(evidence.levelled(), check_draws(draws), seed), evidence, engine.domain)


def _never_rising(log_prob: Array) -> Array:
    """(k, rows) scores in order. Found again for their derivative, they may differ in rounding from those ranked."""
    if (xp := namespace(log_prob)) is np:
        return np.minimum.accumulate(log_prob)
    scores = constant(xp.where(absent := log_prob == -np.inf, 0, log_prob))
    return log_prob - xp.where(absent, 0, scores - jax.lax.cummin(scores, 0))


def in_ranks(found: StateArrays, k: int) -> StateArrays:
    """An engine's k best or fewer as exactly k, with gaps and -inf past the last possible state."""
    xp, more = namespace(found.log_prob, found.log_total), k - len(found.log_prob)
    log_prob = xp.where(found.log_total[None] == -np.inf, -np.inf, found.log_prob)
    log_prob = xp.pad(log_prob, [(0, more), (0, 0)], constant_values=-np.inf)
    log_prob, absent = _never_rising(log_prob), log_prob == -np.inf

    def with_gaps(array: Array, gap: Any) -> Array:
        return xp.where(
            with_rank(absent, array.ndim),
            gap,
            xp.pad(array, [*[(0, 0)] * (array.ndim - 2), (0, more), (0, 0)]),
        )

    return found._replace(
        codes=with_gaps(found.codes, GAP),
        values=None if found.values is None else with_gaps(found.values, np.nan),
        log_prob=log_prob,
        padded=found.padded or (xp is np and bool(absent.any())),
    )


def _reported(found: StateArrays, evidence: AnyEvidence, domain: Domain) -> StateArrays:
    def by_row() -> Array:
        own = found.normalised().log_prob
        return per_row(own, evidence) if own.ndim == 1 else rows_first(own, evidence, None)

    impossible = impossible_rows(found.log_total, evidence, domain)
    log_prob = None if found.log_prob is None else by_row() if found.pending is None else Deferred(by_row)
    return found._replace(
        codes=rows_first(found.codes, evidence, impossible, GAP),
        values=None if found.values is None else rows_first(found.values, evidence, impossible),
        log_prob=log_prob,
        pending=None,
        # Under a trace, a gap in a complete column makes whatever is asked of these states NaN.
        padded=found.padded or (impossible is not None and namespace(impossible) is np),
    )


def as_cases(found: StateArrays, index: Any) -> Cases:
    """Best or drawn states under the labels of their `columns`."""
    (domain, names), complete = found.columns, (not found.padded,)
    cases = Cases.of(domain, found.codes, complete * len(domain), index)
    return cases if found.values is None else cases.with_values(names, found.values, complete * len(names))


def rows_first(array: Array, evidence: AnyEvidence, impossible: Array | None, gap: Any = np.nan) -> Array:
    """An array with its axes reversed, so that the rows come first, in the shape of the evidence."""
    array = blanked(array, impossible, gap).T
    return array.reshape(evidence.shape + array.shape[1:])


# --- The verbs of a model whose variables are fixed, with their labels.


def query(engine: Engine, evidence: Evidence, asked: Asked) -> Any:
    """The joint posterior: a table, a Gaussian, or a Gaussian for each state of some discrete variables."""
    if engine.has_only_marginal(asked):
        return marginals(engine, evidence, asked)[asked.names[0]]
    found, variables = engine.joint(evidence.levelled(), asked), engine.variables
    impossible = impossible_rows(found.log_total, evidence, variables.discrete)
    discrete = variables.discrete.subset(found.scope)
    if found.gaussians is None:
        return as_factor(found, discrete, evidence, impossible)
    numbers, own, *arrays = found.gaussians
    sizes, names = variables.discrete.sizes, picked(variables.continuous.names, numbers)
    means, roots = (by_state(blanked(each, impossible), evidence, sizes, own, found.scope) for each in arrays)
    if not is_traced(roots) and roots.shape[-2] > 2 * roots.shape[-1]:
        roots = triangle(roots)
    if found.scope:
        weights = as_factor(found, discrete, evidence, impossible)
        means = namespace(means).broadcast_to(means, (*weights.values.shape, means.shape[-1]))
    count = len(names)
    remainders = (means[..., count:], roots[..., count:]) if means.shape[-1] > count else ()
    gaussians = Gaussian.of(names, means[..., :count], roots[..., :count], True, remainders)
    return Mixture(weights, gaussians) if found.scope else gaussians


def marginals(engine: Engine, evidence: Evidence, asked: Asked) -> Marginals:
    """The posterior of each variable."""
    found, variables = engine.marginals(evidence.levelled(), asked), engine.variables
    impossible = impossible_rows(found.log_total, evidence, variables.discrete)
    if found.packed:
        flat = rows_first(found.values, evidence, impossible)
        in_logs = found.in_logs
        logs = (
            None if in_logs is None else LazyLogs(flat, lambda: rows_first(in_logs(), evidence, impossible))
        )
        return Marginals.of_flat(variables.domain_of(asked.discrete), flat, evidence.index, logs)
    ready = dict(found.ready)
    if found.values is not None:
        ready.update(as_factors(found, asked.discrete, variables, evidence, impossible))
    if found.moments is None:
        return Marginals.of(asked.names, ready, evidence.index)
    mean, var = (rows_first(each, evidence, impossible) for each in found.moments)
    continuous = _continuous(variables, asked)
    return Marginals.of(asked.names, ready, evidence.index, continuous=continuous, mean=mean, var=var)


def most_probable(engine: Engine, evidence: Evidence, asked: Asked, k: int | None = None) -> MostProbable:
    """`best_states` with their labels."""
    found = best_states(engine, evidence, asked, k)
    return MostProbable(_cases(found, engine.variables, evidence, asked), found.log_prob)


def sample(engine: Engine, evidence: Evidence, draws: int, seed: Any) -> Cases:
    """`drawn_states` with their labels."""
    found = drawn_states(engine, evidence, draws, seed)
    return _cases(found, engine.variables, evidence, engine.variables.asked(None))


def as_factor(found: JointArrays, asked: Domain, evidence: AnyEvidence, impossible: Array | None) -> Factor:
    """A joint table with the labels of its axes, and NaN in an impossible row."""
    logs = found.logs

    def shaped(table: Array) -> Array:
        if impossible is not None:
            table = nan_where(impossible.reshape(-1, *[1] * len(asked)), table)
        return table.reshape(evidence.shape + asked.sizes)

    factor = Factor.of(asked.names, shaped(found.table), asked.labels, index=evidence.row_labels)
    return factor if logs is None else factor.with_logs(lambda: shaped(logs()))


def as_factors(
    found: MarginalArrays,
    numbers: Indices,
    variables: Variables,
    evidence: Evidence,
    impossible: Array | None,
) -> dict[Name, Factor]:
    """The same for the table of each variable."""
    names, labels, known = tuple(variables.discrete.names), variables.discrete.labels, found.known
    values = rows_first(found.values, evidence, impossible)
    logs = None if found.logs is None else rows_first(found.logs, evidence, impossible)
    factors, start = {}, 0
    for variable in numbers:
        name, size = names[variable], len(labels[variable])
        if variable in known:
            table = _certain(known[variable], size, found.log_total, evidence, impossible)
        else:
            table = values[..., start : start + size]
            start += size
        factors[name] = Factor.of(Names((name,)), table, (labels[variable],), False, True, evidence.index)
        if logs is not None and variable not in known:
            factors[name].with_logs(partial(getitem, logs, (..., slice(start - size, start))))
    return factors


def by_state(array: Array, evidence: Evidence, sizes: Indices, own: Indices, scope: Indices) -> Array:
    """From (..., joint states of `own`, rows) to (*rows, an axis for each variable of `scope`, ...)."""
    lead = array.ndim - 2
    rows = evidence.shape if array.shape[-1] == evidence.rows else (1,) * len(evidence.shape)
    array = array.reshape(*array.shape[:lead], *[sizes[v] for v in own], array.shape[-1])
    array = array.transpose(array.ndim - 1, *[lead + own.index(v) for v in scope if v in own], *range(lead))
    return array.reshape(
        *rows, *[sizes[v] if v in own else 1 for v in scope], *array.shape[array.ndim - lead :]
    )


def _certain(
    codes: Array, size: int, log_total: Array, evidence: Evidence, impossible: Array | None
) -> Array:
    """(*rows, states): the posterior of a variable that is observed."""
    if not evidence.shape and impossible is None:
        table = np.zeros(size, log_total.dtype)
        table[codes[0]] = 1
        return table
    table = np.arange(size, dtype=np.int32)[:, None] == namespace(log_total).asarray(codes)[None]
    return rows_first(table.astype(log_total.dtype), evidence, impossible)


def _cases(found: StateArrays, variables: Variables, evidence: Evidence, asked: Asked) -> Cases:
    columns = (
        variables.domain_of(asked.discrete),
        Names() if found.values is None else _continuous(variables, asked),
    )
    return as_cases(found._replace(columns=columns), evidence.index)


def _continuous(variables: Variables, asked: Asked) -> Names:
    return Names([n for n in asked.names if n not in variables.discrete]) if asked.discrete else asked.names
