"""Explaining one case: which finding moved a posterior, which findings conflict, and what to observe next.

Each writes out variations on the case as the rows of one batch, and asks the model once.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, final

import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, is_traced, log
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, ImpossibleEvidence, ModelError, UnobservedParent, listing
from pgmjax.core.labels import GAP
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import keyed
from pgmjax.inference.evidence import Evidence, likelihood_arguments
from pgmjax.inference.impossible import without_row_warnings

if TYPE_CHECKING:
    import pandas as pd

    from pgmjax.models.model import Model


class _Finding(NamedTuple):
    """What is known of one variable."""

    variable: Name
    # A label, a set of labels, a number, or "likelihood".
    shown: Any


@final
class _Case:
    """One concrete case, as the findings that it is made of. A conditional model's inputs are not among those."""

    def __init__(self, model: "Model", evidence: Evidence, verb: str) -> None:
        if is_traced(model, evidence.codes, evidence.soft, evidence.observed.values):
            raise ModelError(
                f"{verb} gives a DataFrame, which cannot be traced. Call it outside jit and grad."
            )
        if evidence.rows != 1 or model._is_batch:
            raise EvidenceError(
                f"{verb} explains one case: give a dict of labels, or one row such as frame[:1]"
            )
        self.model, self.evidence, states = model, evidence, model.states
        self.codes = {states.names[v]: int(evidence.codes[line, 0]) for v, line in evidence.lines.items()}
        self.codes = {name: code for name, code in self.codes.items() if code != GAP}
        self.soft = {states.names[v]: weights.by_row(np.ravel) for v, weights in evidence.soft.items()}
        values = evidence.observed.values[:, 0].tolist()
        self.values = {name: value for name, value in zip(model.continuous, values) if not np.isnan(value)}
        shown: dict[Name, Any] = dict.fromkeys(self.soft, "likelihood")
        for name in states.subset(evidence.sets):
            shown[name] = {label for label, weight in zip(states[name], self.soft[name].entries) if weight}
        shown |= {name: states[name][code] for name, code in self.codes.items()} | self.values
        inputs = set(model._inputs)
        self.findings = [_Finding(n, shown[n]) for n in model.variables if n in shown and n not in inputs]

    def check_rows(self, rows: int) -> None:
        """Refuse a batch of variations that memory could not hold."""
        check_result_fits(
            4 * rows * len(self.findings), f"{rows:,} variations on the case", "Give fewer findings."
        )

    def variations(self, kept: Array, more: Mapping[Name, Array] | None = None) -> dict[str, Any]:
        """A verb's arguments for rows that each have the findings that are `kept`, a (findings, rows) mask.

        `more` has a column of codes, or of values, for variables that the case does not fix.
        """
        everywhere = np.ones(kept.shape[1], bool)
        rows = dict.fromkeys(self.model._inputs, everywhere) | dict(zip([n for n, _ in self.findings], kept))
        codes = {name: np.where(rows[name], code, GAP) for name, code in self.codes.items()}
        values = {name: np.where(rows[name], value, np.nan) for name, value in self.values.items()}
        for name, column in (more or {}).items():
            (codes if name in self.model.states else values)[name] = column
        soft = {
            name: weights.holding(np.where(rows[name][:, None], weights.entries[None], weights.neutral))
            for name, weights in self.soft.items()
        }
        cases = Cases(
            Names(codes),
            np.array(list(codes.values()), np.int32).reshape(len(codes), len(everywhere)).T,
            continuous=Names(values),
            values=np.array(list(values.values())).T if values else None,
        )
        return {"given": cases, **likelihood_arguments(soft)}

    def one_at_a_time(self) -> dict[str, Any]:
        """The arguments for the whole case, then for it without each finding, and then for each finding alone.

        The last row has none.
        """
        self.check_rows(2 * len(self.findings) + 2)
        alone, none = np.eye(len(self.findings), dtype=bool), np.zeros((len(self.findings), 1), bool)
        return self.variations(np.hstack([~none, ~alone, alone, none]))

    def check_possible(self, answer: Array) -> None:
        """Refuse the case, if an answer for the whole of it is marked as impossible."""
        if np.isnan(answer).any():
            complaint = self.evidence.complaint(self.model.states)
            raise ImpossibleEvidence(f"{complaint}. conflicts() shows which findings are to blame.")

    def columns(self, chosen: Any = None, prefix: str = "") -> dict[str, Array]:
        """The columns that name some findings, or all."""
        names, shown = (_objects([each[at] for each in self.findings]) for at in (0, 1))
        chosen = slice(None) if chosen is None else chosen
        return {f"{prefix}variable": names[chosen], f"{prefix}finding": shown[chosen]}


@contextmanager
def _leaving_out(verb: str) -> Iterator[None]:
    """For asking about variations on a case. They are not the caller's rows, so no message may name one."""
    try:
        with without_row_warnings():
            yield
    except UnobservedParent as error:
        cause = re.sub(r"^row \d+: ", "", error.args[0])
        raise EvidenceError(f"{verb} leaves out each finding in turn, but {cause}") from None


def influence(model: "Model", evidence: Evidence, target: Any) -> "pd.DataFrame":
    """How far the target's posterior moves when each finding is left out."""
    if isinstance(target := keyed(target, "the target", EvidenceError), Mapping) and len(target) != 1:
        raise EvidenceError(f"the target is one variable, or a dict of one with its label, not {target!r}")
    name = _one_variable(model, next(iter(target)) if isinstance(target, Mapping) else target)
    if isinstance(target, Mapping) and name not in model.states:
        raise EvidenceError(
            f"{name} is continuous, so it has no states. Give its name alone to follow its mean."
        )
    wanted = (
        model.states.allowed(model.states.number(name), target[name]) if isinstance(target, Mapping) else None
    )
    case = _Case(model, evidence, "influence")
    count, left_out = len(case.findings), 1 + np.arange(len(case.findings))
    with _leaving_out("influence"):
        found = model.marginals(variables=[name], **case.one_at_a_time())
    # (rows, columns): the numbers that a finding may move, with the log-odds and the name of each column.
    if name in model.states:
        logs, labels = found[name].log_values, list[Any](model.states[name])
        case.check_possible(logs[0])
        odds = _log_odds(logs)
        if wanted is not None:
            logs, rest = (
                np.logaddexp.reduce(part, 1, keepdims=True)
                for part in (logs[:, wanted], np.delete(logs, wanted, 1))
            )
            odds, labels = (
                logs - rest,
                [labels[wanted[0]] if len(wanted) == 1 else {labels[at] for at in wanted}],
            )
        numbers = np.exp(logs)
    else:
        case.check_possible(found.mean[0])
        numbers, odds, labels = found.mean, np.full(found.mean.shape, np.nan), ["mean"]
    changes = numbers[0] - numbers[left_out]
    # Two states move equally far in opposite directions, and then the one that rose is named.
    moved = (abs(changes) + 1e-12 * (changes > 0)).argmax(1)
    now, before = odds[0, moved], odds[left_out, moved]
    columns = {
        **case.columns(),
        "state": _objects(labels)[moved],
        "posterior": numbers[0, moved],
        "without": numbers[left_out, moved],
        "alone": numbers[left_out + count, moved],
        "prior": numbers[-1, moved],
        "change": (change := changes[np.arange(count), moved]),
        # A state that is certain, or impossible, both with the finding and without it has not moved.
        "weight": np.subtract(now, before, out=np.zeros(count), where=now != before),
    }
    return _sorted(columns, abs(change))


def _log_odds(logs: Array) -> Array:
    """ln(p / (1 - p)) for each state. The other states are summed, since 1 - p would round to 0 near certainty."""
    padded = np.pad(logs, [(0, 0), (1, 1)], constant_values=-np.inf)
    before, after = np.logaddexp.accumulate(padded, 1), np.logaddexp.accumulate(padded[:, ::-1], 1)[:, ::-1]
    return logs - np.logaddexp(before[:, :-2], after[:, 2:])


def conflicts(model: "Model", evidence: Evidence, pairs: bool) -> "pd.DataFrame":
    """ln P(a) P(b) / P(a, b), for each finding and all the others, or for each pair of findings."""
    case = _Case(model, evidence, "conflicts")
    count = len(case.findings)
    if pairs:
        case.check_rows(count * (count + 1) // 2 + 1)
        (first, second), each = np.triu_indices(count, 1), np.eye(count, dtype=bool)
        asked = case.variations(
            np.hstack([each[:, first] | each[:, second], each, np.zeros((count, 1), bool)])
        )
    else:
        asked = case.one_at_a_time()
    with _leaving_out("conflicts"):
        totals = model.log_partition(**asked)
    if totals[-1] == -np.inf:
        raise ImpossibleEvidence("every joint state has weight zero, so Z = 0")
    logs = totals[:-1] - totals[-1]
    alone = logs[len(logs) - count :]
    if pairs:
        own, others, both = alone[first], alone[second], logs[: len(first)]
        columns = case.columns(first) | case.columns(second, "other_")
    else:
        own, others, both, columns = alone, logs[1 : 1 + count], logs[0], case.columns()
    # Where the others are impossible even without this finding, nothing can be said of it: NaN.
    with np.errstate(invalid="ignore"):
        expected = both - others
        conflict = np.where(own == -np.inf, np.inf, own - expected)
    given = "given_other" if pairs else "given_rest"
    return _sorted(columns | {"prior": np.exp(own), given: np.exp(expected), "conflict": conflict}, conflict)


def next_tests(model: "Model", evidence: Evidence, target: Any, among: Any) -> "pd.DataFrame":
    """The mutual information of the target with each variable that could be observed next."""
    name, case = _one_variable(model, target), _Case(model, evidence, "next_tests")
    known = case.codes.keys() | case.values.keys()
    if name in known:
        raise EvidenceError(f"the target, {name}, is observed already, so no test can say more of it")
    tests = [each for each in model._variables.asked(among).names if each != name and each not in known]
    if name in model.states:
        information, share = _discrete_information(case, name, tests)
    else:
        information, share = _gaussian_information(case, name, tests)
    return _sorted({"variable": _objects(tests), "information": information, "share": share}, information)


def _discrete_information(case: _Case, target: Name, tests: list[Name]) -> tuple[Array, Array]:
    """Mutual information is symmetric, so a row for each state of the target serves every test."""
    model = case.model
    if measured := [name for name in tests if name not in model.states]:
        raise EvidenceError(
            f"what a continuous variable ({listing(measured)}) says of {target} has no closed form. "
            "List discrete variables in among=, or bin the continuous ones with pandas.cut."
        )
    codes = np.arange(GAP, len(model.states[target]))
    asked = case.variations(np.ones((len(case.findings), len(codes)), bool), {target: codes})
    with without_row_warnings():
        found = model.marginals(variables=[target, *tests], **asked)
    case.check_possible(chances := found[target].values[0])
    possible, information = chances > 0, np.zeros(len(tests))
    for at, name in enumerate(tests):
        joint = chances[possible, None] * (given := found[name].values[1:][possible])
        ratios = np.divide(given, joint.sum(0), out=np.ones(joint.shape), where=joint > 0)
        information[at] = max((joint * np.log(ratios)).sum(), 0)
    entropy = -(chances[possible] * log(chances[possible])).sum()
    return information, np.minimum(information / entropy, 1) if entropy > 0 else np.zeros(len(tests))


def _gaussian_information(case: _Case, target: Name, tests: list[Name]) -> tuple[Array, Array]:
    """A test removes as great a share of the target's variance as the target, at any value, removes of the test's."""
    model = case.model
    others = [name for name in model.states if name not in case.codes]
    asked = {target, *tests}
    cpds = getattr(model, "cpds", {})
    others += [name for name, cpd in cpds.items() if name in asked and cpd.continuous and not cpd.as_linear()]
    if others:
        raise EvidenceError(
            f"what a test says of {target} has a closed form only where all that is unobserved is Gaussian, and "
            f"these are not: {listing(others)}. Give them, or bin {target} with pandas.cut."
        )
    rows = case.variations(np.ones((len(case.findings), 2), bool), {target: np.array([np.nan, 0.0])})
    with without_row_warnings():
        variances = model.marginals(variables=[target, *tests], **rows).var
    case.check_possible(variances[0])
    left = np.minimum(variances[1, 1:] / variances[0, 1:], 1)
    return -log(left) / 2 + 0.0, 1 - left


def _one_variable(model: "Model", target: Any) -> Name:
    if target is None or len(names := model._variables.asked(target).names) != 1:
        raise EvidenceError(f"the target must be one variable, not {target!r}")
    name: Name = names[0]
    return name


def _objects(items: list[Any]) -> Array:
    """A column in which a tuple is one cell."""
    return np.fromiter(items, object, len(items))


def _sorted(columns: dict[str, Array], keys: Array) -> "pd.DataFrame":
    """The rows with the greatest key first, and NaN last."""
    import pandas as pd

    order = np.argsort(-keys, kind="stable")
    return pd.DataFrame({name: column[order] for name, column in columns.items()})
