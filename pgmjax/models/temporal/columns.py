"""All that is known of a template's variables, by name: from observations, likelihoods, a belief and schedules."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmjax.contraction.chain.split_logs import SplitLogs
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, finite, is_traced, namespace
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import GAP, Domain, States, stateless
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import Axis, read
from pgmjax.factors.composite import selected
from pgmjax.factors.tables.checks import aligned
from pgmjax.factors.tables.factor import Table
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.evidence import Weights, checked_weights, likelihood_title, soft_evidence, with_rows
from pgmjax.models.temporal.rates import joint_states
from pgmjax.models.temporal.reading import read_beside, read_labels, with_lengths
from pgmjax.models.temporal.sequences import Belief, Sequences
from pgmjax.models.temporal.template import Previous, Schedule, TwoSlices, plain
from pgmjax.models.temporal.timelines import in_time_order

# --- Soft evidence. Each variable's likelihood is a keyword of its own, lined up with the steps as inputs are.


def _keyword(name: Name, is_log: bool) -> str:
    return f"{'log_' * is_log}likelihood[{name!r}]"


def is_likelihood(keyword: str) -> bool:
    """Whether it is one that `as_keywords` made."""
    return keyword.removeprefix("log_").startswith("likelihood[")


def as_keywords(extras: Mapping[str, Any], variables: Names, states: Domain) -> dict[str, Any]:
    """A verb's keywords, with one for each variable in the place of `likelihood=` and `log_likelihood=`."""
    found = dict(extras)
    soft = soft_evidence(found.pop("likelihood", None), found.pop("log_likelihood", None))
    if soft:
        stateless(variables).numbered(list(soft))
    for name, (given, is_log) in soft.items():
        if name not in states:
            raise EvidenceError(f"{name} is continuous, so it has no states to weigh")
        if is_log and isinstance(given, Table):
            raise EvidenceError(f"{likelihood_title(name, True)} is a table, which stands for weights")
        if isinstance(given := with_rows(given, name), Mapping):
            axes = [Axis(name, states[name])]
            given = read(given, likelihood_title(name, is_log), axes, cases=True, error=EvidenceError)[0]
        found[_keyword(name, is_log)] = given
    return found


def with_likelihood(
    sequences: Sequences, given: Mapping[str, Any], states: Domain, single: bool, lengths: Any = None
) -> Sequences:
    """The sequences with the weights of `as_keywords`, from which they take their steps if they have none.

    Past any `lengths`, neither they nor the weights say anything.
    """
    parts = {
        (name, is_log): _read_weights(each, likelihood_title(name, is_log), labels, single)
        for name, labels in (states.items() if given else ())
        for is_log in (False, True)
        if (each := given.get(_keyword(name, is_log))) is not None
    }
    if not parts:
        return with_lengths(sequences, lengths)
    if sequences.weighed:
        raise EvidenceError(f"{sequences!r} was encoded with a likelihood, and takes no other")
    lead, blank = max(parts.values(), key=lambda part: part.batched), not sequences.steps
    sequences = sequences.extended(lead.steps * blank)
    if lead.batched and not sequences.batched:
        sequences = sequences.repeated(lead.count)
    if blank and lead.count == sequences.count:
        sequences = sequences.replace(lengths=lead.lengths)
    sequences, (names, in_logs) = with_lengths(sequences, lengths), zip(*parts)
    likelihood = tuple([_for_each_step(part, *key, sequences) for key, part in parts.items()])
    weighed = states.subset(states.numbered(list(names)))
    return sequences.replace(likelihood=likelihood, weighed=weighed, in_logs=in_logs)


def _read_weights(given: Any, title: str, labels: States, single: bool) -> Sequences:
    return read_beside(title, "weight", given, Names(labels), vector=True, single=single, finite=False)


def _for_each_step(part: Sequences, name: Name, is_log: bool, sequences: Sequences) -> Array:
    """Weights that are for each sequence or for all, and as long as their own or as the longest."""
    ends = np.array([sequences.steps]) if is_traced(sequences.ends) else sequences.ends
    if (
        part.steps != sequences.steps
        or (part.batched and part.count != sequences.count)
        or not (part.lengths is None or is_traced(sequences.ends) or np.array_equal(part.lengths, ends))
    ):
        raise EvidenceError(
            f"{likelihood_title(name, is_log)} needs a row for each observed step, so {listing(ends)}, "
            f"but has {listing(part.ends)}"
        )
    weights, live = part.values, sequences.live[..., None]
    if not is_traced(weights):
        # A row of gaps says nothing.
        live = live & ~np.isnan(weights).all(-1, keepdims=True)
    weights = namespace(weights, live).where(live, weights, int(not is_log))
    if sequences.batched:
        return checked_weights(weights, name, ["sequence", "step"], is_log)
    return checked_weights(weights[0], name, ["step"], is_log)[None]


# --- Evidence on the joint state of all the discrete variables, as (sequences, steps, joint states) arrays.


def agreeing(sequences: Sequences, states: Domain) -> Array:
    """Which joint states agree with the observations."""
    columns = states.numbered(sequences.states.names)
    if sequences.states != states.subset(columns):
        raise EvidenceError(f"{sequences!r} was encoded by a model with other states ({listing(states)})")
    own, codes = joint_states(states)[:, list(columns)], sequences.codes[:, :, None]
    check_result_fits(sequences.count * sequences.steps * len(own) * 8)
    return ((codes == own[None, None]) | (codes == GAP)).all(-1)


def weighing(
    allowed: Array, likelihood: Mapping[Name, Weights], states: Domain
) -> tuple[Array, Array | None]:
    """Those flags times each variable's likelihood, as weights and any logarithms. Every zero is in the weights."""
    logs = None
    for name, (entries, is_log) in likelihood.items():
        entries = entries[..., joint_states(states)[:, states.number(name)]]
        if is_log:
            own, entries = finite(entries), entries != -np.inf
            logs = own if logs is None else logs + own
        allowed = entries * allowed
    return allowed, logs


# --- Non-stationary models: a variable whose states are known in advance picks each step's parameters.


def schedule_of(name: Name, labels: Any, states: States, cyclic: bool) -> Schedule:
    """A variable's schedule, from its label at each step."""
    if is_traced(labels):
        raise ModelError(f"the schedule of {name} is part of the model's structure, and cannot be traced")
    try:
        found = read_labels(in_time_order(labels).observations, name, states)
    except EvidenceError as error:
        raise ModelError(f"in the schedule, {error}") from None
    if found.batched or not found.steps or found.gaps:
        raise ModelError(f"the schedule of {name} must be a list with one label for each step, and no gaps")
    return Schedule(name, found.codes.astype(np.int32).tobytes(), bool(cyclic))


def switched(cpds: Sequence[Any], switch: Name) -> Any:
    """One CPD that is each of these in one state of `switch`. They have a model's labels, and any parents."""
    if not any(cpd.continuous for cpd in cpds):
        tables = [cpd.to_table() for cpd in cpds]
        parents = Names(dict.fromkeys(name for table in tables for name in table.parents))
        is_log = any(table.is_log for table in tables)
        arrays = [table.log_values if is_log else table.values for table in tables]
        stacked = _stacked(arrays, [table.scope for table in tables], Names([*parents, cpds[0].child]))
        return TableCPD(cpds[0].child, [switch, *parents], **{"log_values" if is_log else "values": stacked})
    distinct = list({id(cpd): cpd for cpd in cpds}.values())
    starts = dict(zip(map(id, distinct), np.cumsum([0, *[prod(cpd.sizes) for cpd in distinct]])))
    numbers = [starts[id(cpd)] + np.arange(prod(cpd.sizes)).reshape(cpd.sizes) for cpd in cpds]
    parents = Names(dict.fromkeys(name for cpd in cpds for name in cpd.discrete))
    picks = _stacked(list(map(np.asarray, numbers)), [cpd.discrete for cpd in cpds], parents)
    return selected(distinct, [switch, *parents], picks, "to follow a schedule")


def _stacked(arrays: list[Any], scopes: list[Names], onto: Names) -> Any:
    """Arrays over some variables each, as one with a leading axis and then an axis for each of `onto`."""
    arrays = [aligned(a, s, (None,) * len(s), onto, (None,) * len(onto)) for a, s in zip(arrays, scopes)]
    xp = namespace(*arrays)
    return xp.stack(xp.broadcast_arrays(*arrays))


# --- All that is known of a template's variables, by name: from observations, from a belief, and from schedules.


class Hidden(NamedTuple):
    """A belief about the hidden interface, which with the observed interface is what a filter needs to go on.

    logs: (sequences, states). They keep the smallest entries.
    zeros: the same shape; ones, and the entries that are zero, whose derivatives the logarithms lose.
    nan_marker: (sequences,), for the zeros of the parameters so far.
    split: (sequences, 3, states), the logarithms as `SplitLogs`, in which a mask rounds nothing.
    """

    logs: Array
    zeros: Array
    nan_marker: Array
    split: Array | None = None


def kept_of(last: SplitLogs, values: Array) -> tuple[Array, Array, Array]:
    """The `logs`, `zeros` and `split` of a belief that is known in both forms. It may go on to be cast to float32."""
    xp = namespace(*last, values)
    return last.rounded(np.float32), xp.where(last.rest == -np.inf, values, 1), xp.stack(last, 1)


def belief_terms(logs: Array, zeros: Array, split: Array | None) -> tuple[Array, SplitLogs]:
    """What multiplies those `zeros`: the logarithms with 0 in their places, rounded and not."""
    xp = namespace(logs, zeros)
    high, low, rest = SplitLogs.of(logs) if split is None else split.swapaxes(0, 1)
    return xp.where(zeros == 0, 0, logs), SplitLogs(high, low, xp.where(zeros == 0, 0, rest))


class Columns(NamedTuple):
    """Arrays of (steps, sequences). One under a `Previous` name is that column one step late.

    codes, values: the observations, with their gaps.
    known: the codes of the discrete variables that have no gaps and are no leaves, and of scheduled ones.
    kept: what a belief knows of the interface at the step before the first.
    valid: for each sequence, whether a concrete call would have accepted it.
    """

    codes: dict[Name, Array]
    values: dict[Name, Array]
    known: dict[Name, Array]
    kept: dict[Name, Array]
    valid: Array


def columns_of(
    template: TwoSlices, sequences: Sequences, belief: Belief | None, leaves: Collection[Name]
) -> Columns:
    """The columns of some sequences, which follow on from a belief if there is one."""
    _check_belong(template, sequences, belief)
    codes, values = _by_name(sequences)
    gappy = {*leaves, *(codes if sequences.gaps is None else sequences.gaps)}
    known = {
        name: namespace(column).maximum(column, 0) for name, column in codes.items() if name not in gappy
    }
    kept = {} if belief is None else {n: c for part in _by_name(belief.state[1]) for n, c in part.items()}
    for name in template.interface:
        for columns in known, values:
            if name in columns:
                parts = [kept.get(name, columns[name][:1]), columns[name][:-1]]
                columns[Previous(name)] = namespace(*parts).concatenate(parts)
    scheduled, valid = template.scheduled(0 if belief is None else belief.lengths, sequences.steps)
    known |= {name: column[:, None] for name, column in scheduled.items()}
    if is_traced(sequences.codes):
        valid = valid & (sequences.codes >= GAP).all((1, 2))
    if sequences.gaps is None:
        for name in {*map(plain, template.parents)}.intersection(sequences.continuous):
            valid = valid & ((values[name] == values[name]) | ~sequences.live.T).all(0)
    return Columns(codes, values, known, kept, valid)


def _by_name(sequences: Sequences) -> tuple[dict[Name, Array], dict[Name, Array]]:
    return (
        {name: sequences.codes[..., at].T for at, name in enumerate(sequences.states)},
        {name: sequences.values[..., at].T for at, name in enumerate(sequences.continuous)},
    )


def _check_belong(template: TwoSlices, sequences: Sequences, belief: Belief | None) -> None:
    states = template.states
    measured = {name for cpd in template.step.values() for name in cpd.continuous}
    labelled = all(states.get(name) == own for name, own in sequences.states.items())
    if not labelled or not measured.issuperset(sequences.continuous):
        raise EvidenceError(f"{sequences!r} was encoded by another model")
    if belief is not None:
        hidden, last = belief.state if type(belief.state) is tuple else (None, None)
        sizes = [len(states[n]) for n in template.interface if n in states and last and n not in last.states]
        if hidden is None or np.shape(hidden.logs)[1:] != (prod(sizes),):
            raise EvidenceError(f"{belief!r} comes from another model")
