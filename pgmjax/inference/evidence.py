"""Whatever is given, hard or soft, discrete or continuous, in one form."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress
from math import prod
from typing import Any, NamedTuple, Protocol, Self, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.exact import depth_limit
from pgmjax.contraction.gaussian.integrate import Observed
from pgmjax.contraction.network import Indices
from pgmjax.contraction.recurrence import any_of
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import (
    Array,
    are_plain,
    constant,
    finite,
    in_numpy,
    is_pandas,
    is_traced,
    log,
    namespace,
    nan_unless,
    padded_rows,
    stack_vectors,
    traced_dtype,
)
from pgmjax.core.caching import lazy
from pgmjax.core.cases import Cases, check_codes, check_values
from pgmjax.core.encoding import Allowed, SetsOfStates, encode, encode_mixed, measurement
from pgmjax.core.errors import EvidenceError, kind_of, listing
from pgmjax.core.labels import GAP, Domain, same_labels, stateless
from pgmjax.core.matrices import set_at, with_rank
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import Axis, Timeline, in_row_order, joined_columns, read
from pgmjax.factors.tables.factor import Table

NO_STATES = Domain((), ())


class Weights(NamedTuple):
    """Soft evidence, with the states on its last axis: a `likelihood`, or if it `is_log` a `log_likelihood`.

    Each stays as it came. Logarithms would underflow as weights, and a weight of zero has a derivative
    that its logarithm lacks.
    """

    entries: Array
    is_log: bool = False

    @property
    def logs(self) -> Array:
        """The logarithms of the weights."""
        return self.entries if self.is_log else log(self.entries)

    @property
    def neutral(self) -> float:
        """The entry that says nothing."""
        return 0.0 if self.is_log else 1.0

    def holding(self, entries: Array) -> "Weights":
        """Other entries in the same form."""
        return Weights(entries, self.is_log)

    @property
    def offsets(self) -> Array:
        """The greatest of each row of logarithms, or 0 if it rules out every state.

        A small one stays in a row that has a mask such as -1e9, which has no digits to take it off.
        """
        logs, limit = constant(self.entries), depth_limit(np.float32)
        top, masked = finite(logs.max(-1)), any_of((logs < -limit) & (logs > -np.inf), (logs.ndim - 1,))
        return namespace(logs).where(masked & (abs(top) < limit / 16), 0, top)

    def levelled(self) -> "Weights":
        """With logarithms less their `offsets`."""
        return self.holding(self.entries - self.offsets[..., None]) if self.is_log else self

    def by_row(self, change: Callable[[Array], Array]) -> "Weights":
        """With a change made to the rows, unless one line of weights serves them all."""
        return self.holding(change(self.entries)) if self.entries.ndim > 1 else self


class AnyEvidence(Protocol):
    """What the verbs need to know of cases, of sequences and of worlds alike."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of every result. There are none for a single one."""

    @property
    def noun(self) -> str:
        """What a warning calls many of them."""

    @property
    def row_labels(self) -> Any:
        """The labels of the first axis, or None if it has only numbers."""

    def complaint(self, domain: Domain) -> str:
        """The message for a single one that is impossible. `domain` has the labels of any codes."""

    def levelled(self) -> Self:
        """With a greatest log-likelihood of 0 for each variable in each row.

        That changes no posterior. An offset such as -1e9 would leave no digits for what is added to it.
        """


class Evidence(NamedTuple):
    """Codes for the variables that every row observes, and then for those that some rows leave out."""

    hard: Indices
    gappy: Indices
    # (hard + gappy, rows)
    codes: Array
    # Weights for a variable's states: (states,) or (rows, states).
    soft: dict[int, Weights]
    # The leading axes of every result; none for a single case.
    shape: tuple[int, ...] = ()
    index: Any = None
    # Under a trace, the rows that a concrete call would have refused.
    invalid: Array | None = None
    # Children of compact CPDs, each with a state that decouples its parents, from before the codes were traced.
    decoupled: tuple[tuple[int, int], ...] = ()
    # The values of the continuous variables, which are numbered apart from the discrete ones.
    observed: Observed = Observed(np.zeros((0, 1)), np.zeros(0, bool), np.zeros(0, bool))
    # The variables whose weights in `soft` are only the ones and zeros of a set of labels.
    sets: Indices = ()

    @property
    def rows(self) -> int:
        return prod(self.shape)

    @property
    def lines(self) -> dict[int, int]:
        """The line of `codes` for each variable that has one."""
        return {variable: line for line, variable in enumerate(self.hard + self.gappy)}

    @property
    def variables(self) -> list[int]:
        """Every discrete variable that something is known of."""
        return [*self.hard, *self.gappy, *self.soft]

    @property
    def noun(self) -> str:
        return "rows"

    @property
    def row_labels(self) -> Any:
        return self.index

    def complaint(self, domain: Domain) -> str:
        known = zip(self.hard + self.gappy, self.codes[:, 0])
        terms = [f"{domain.names[v]}={domain.labels[v][code]}" for v, code in known if code != GAP]
        for variable, (entries, is_log) in self.soft.items():
            name, states = domain.names[variable], domain.labels[variable]
            if variable in self.sets:
                terms.append(f"{name} in {{{listing(list(compress(states, entries.ravel())))}}}")
            else:
                terms.append(likelihood_title(name, is_log))
        if not self.observed.fixed.any():
            return impossibility(terms)
        return "the continuous evidence has density zero" + f" together with {listing(terms, 40)}" * bool(
            terms
        )

    def levelled(self) -> "Evidence":
        if not (logs := {v: each for v, each in self.soft.items() if each.is_log}):
            return self
        own = {v: each.levelled() for v, each in logs.items() if type(each.entries) is np.ndarray}
        return self._replace(soft=self.soft | _in_stacks(logs, Weights.levelled) | own)

    def repeated(self, times: int) -> "Evidence":
        """Each row several times in turn, on a further axis."""
        return self._replace(
            codes=self.codes.repeat(times, 1),
            soft={v: each.by_row(lambda rows: rows.repeat(times, 0)) for v, each in self.soft.items()},
            shape=(*self.shape, times),
            invalid=None if self.invalid is None else self.invalid.repeat(times),
            observed=self.observed._replace(values=self.observed.values.repeat(times, 1)),
        )

    def with_codes(self, variables: Indices, codes: Array) -> "Evidence":
        """The evidence with some discrete variables fixed in every row. `codes` is (variables, rows)."""
        lines, chosen = self.lines, set(variables)
        lines.update(zip(variables, range(len(self.codes), len(self.codes) + len(variables))))
        hard = tuple(sorted(chosen.union(self.hard)))
        gappy = tuple(variable for variable in self.gappy if variable not in chosen)
        order = np.array([lines[variable] for variable in hard + gappy], np.intp)
        codes = namespace(codes, self.codes).concatenate([self.codes, codes], dtype=np.int32)[order]
        return self._replace(hard=hard, gappy=gappy, codes=codes)

    def with_values(self, variables: Indices, values: Array) -> "Evidence":
        """The evidence with some continuous variables fixed in every row. `values` is (variables, rows)."""
        old, at = self.observed, np.array(variables, np.intp)
        fixed = set_at(old.fixed.copy(), at, True)
        values = set_at(old.values.astype(traced_dtype(old.values, values) or float), at, values)
        return self._replace(observed=Observed(values, fixed, old.gappy & ~fixed))


NOTHING = Evidence((), (), np.zeros((0, 1), np.int32), {})


def part_of(evidence: Evidence, rows: Array, kept: Collection[int] = ()) -> Evidence:
    """The evidence of some rows. A column that is complete in them is fixed, unless it is to be `kept` free."""
    codes, lines = evidence.codes[:, rows], evidence.lines
    gaps = codes == GAP
    some, every = gaps.any(1).tolist(), gaps.all(1).tolist()
    hard = [variable for variable, line in lines.items() if not some[line] and variable not in kept]
    fixed = set(hard)
    gappy = [variable for variable, line in lines.items() if not every[line] and variable not in fixed]
    soft = {v: weights.by_row(lambda every: every[rows]) for v, weights in evidence.soft.items()}
    return Evidence(tuple(hard), tuple(gappy), codes[[lines[v] for v in hard + gappy]], soft, (len(rows),))


class Asked(NamedTuple):
    """Some variables: their names in order, and their numbers among the discrete and the continuous ones."""

    names: Names = Names()
    discrete: Indices = ()
    continuous: Indices = ()


@final
class Variables:
    """A model's variables, against which evidence is read. If some are continuous, `names` lists them all."""

    def __init__(self, discrete: Domain, names: Names | None = None) -> None:
        self.discrete, self._mixed = discrete, names is not None
        self.names = discrete.names if names is None else names
        self.continuous = stateless(Names([name for name in names or () if name not in discrete]))
        self._all = stateless(names) if names and discrete else self.continuous if names else discrete

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Variables) and self.discrete == other.discrete and self._all == other._all
        )

    def __hash__(self) -> int:
        return hash(self._all)

    @lazy
    def _listed(self) -> tuple[Name, ...]:
        return tuple(self.names)

    @lazy
    def _everything(self) -> Asked:
        return self.asked(self.names) if self._mixed else Asked(self.names, tuple(range(len(self.names))))

    def asked(self, variables: Any) -> Asked:
        """One variable or a list of them, or all for None."""
        if variables is None:
            return self._everything
        numbers = self._all.numbered(variables)
        names = Names(map(self._listed.__getitem__, numbers))
        if not self._mixed:
            return Asked(names, numbers)
        kinds = self.discrete.numbers, self.continuous.numbers
        return Asked(names, *[tuple([own[name] for name in names if name in own]) for own in kinds])

    def domain_of(self, numbers: Indices) -> Domain:
        """Some discrete variables with their states. If they are all, in order, that is `discrete` itself."""
        if len(numbers) == len(self.discrete) and not self._mixed:
            every = self._everything.discrete
            return self.discrete if numbers is every or numbers == every else self.discrete.subset(numbers)
        return self.discrete.subset(numbers)

    def fixed_in(self, evidence: Evidence) -> list[Name]:
        """The variables that every row observes."""
        measured = np.flatnonzero(evidence.observed.fixed).tolist()
        return [*self.discrete.subset(evidence.hard), *self.continuous.subset(measured)]

    def given(self, given: Any, likelihood: Any = None, log_likelihood: Any = None) -> Evidence:
        """Check what is given against the variables."""
        if not self._mixed:
            return gather(self.discrete, given, likelihood, log_likelihood)
        if wrong := [name for name in soft_evidence(likelihood, log_likelihood) if name in self.continuous]:
            raise EvidenceError(
                f"{wrong[0]} is continuous, so it has no states to weigh. Give it a child that is observed."
            )
        sets: Allowed = {}
        if encoded := is_pandas(given, "DataFrame"):
            given = encode_mixed(self.discrete, self.continuous, given, sets=sets)
        columns: Indices = ()
        values, filled = np.zeros((1, 0)), np.zeros(0, bool)
        if isinstance(given, Mapping) or is_pandas(given, "Series"):
            numbers = {
                name: measurement(name, value) for name, value in given.items() if name in self.continuous
            }
            given = {name: label for name, label in given.items() if name not in numbers}
            self._all.numbered(list(given))
            columns, filled = self.continuous.numbered(list(numbers)), np.ones(len(numbers), bool)
            values = namespace(*numbers.values()).asarray([list(numbers.values())])
        elif isinstance(given, Cases):
            columns, values, filled = self._columns(given, encoded)
            given = given.with_values(Names(), None, ())
        evidence = _within(self.discrete, gather(self.discrete, given, likelihood, log_likelihood), sets)
        observed = self._observed(np.array(columns, np.intp), values, filled, evidence.rows)
        return evidence._replace(observed=observed)

    def _columns(self, cases: Cases, checked: bool) -> tuple[Indices, Array, Array]:
        self._all.numbered(cases.variables + cases.continuous)
        for names, domain, place in (
            (cases.variables, self.continuous, "continuous in the model, but among these cases' codes"),
            (cases.continuous, self.discrete, "discrete in the model, but among these cases' values"),
        ):
            if wrong := [name for name in names if name in domain]:
                raise EvidenceError(f"{listing(wrong)}: {place}")
        shape = (*cases.codes.shape[:-1], len(cases.continuous))
        values = np.zeros(shape) if cases.values is None else cases.values
        if values.shape != shape:
            raise EvidenceError(f"values must have shape {shape}, not {values.shape}")
        if not checked and not is_traced(values):
            check_values(cases.continuous, values := np.asarray(values, np.float64))
        values = values.reshape(prod(shape[:-1]), shape[-1])
        return self.continuous.numbered(cases.continuous), values, np.array(cases.filled, bool)

    def _observed(self, columns: Array, values: Array, filled: Array, rows: int) -> Observed:
        """From (1 or all rows, columns) values, of which some columns are meant to have no gaps."""
        size, some = len(self.continuous), np.ones(len(columns), bool)
        if not is_traced(values) and len(values):
            gaps = np.isnan(values)
            filled, some = filled & ~gaps.any(0), ~gaps.all(0)
        fixed, gappy = np.zeros((2, size), bool)
        fixed[columns], gappy[columns] = filled, some & ~filled
        if len(values) == rows and np.array_equal(columns, np.arange(size)):
            return Observed(values.T, fixed, gappy)
        check_result_fits(
            2 * size * rows, "a value of each variable in each row", "Give fewer rows at a time."
        )
        empty = namespace(values).full((size, rows), np.nan, traced_dtype(values) or float)
        return Observed(set_at(empty, columns, values.T), fixed, gappy)


def gather(domain: Domain, given: Any, likelihood: Any = None, log_likelihood: Any = None) -> Evidence:
    """Check what is given against a model's variables."""
    sets: Allowed = {}
    if given is None:
        evidence = NOTHING
    elif isinstance(given, dict | Mapping) or is_pandas(given, "Series"):
        evidence = _one_case(domain, given, sets)
    elif isinstance(given, Cases):
        evidence = _cases(domain, given)
    elif is_pandas(given, "DataFrame"):
        evidence = _cases(domain, encode(domain, given, sets=sets))
    else:
        raise EvidenceError(
            f"given must be a dict of labels, a pandas DataFrame or pj.Cases, not {kind_of(given)}"
        )
    if likelihood is not None or log_likelihood is not None:
        evidence = _with_likelihood(domain, evidence, soft_evidence(likelihood, log_likelihood))
    return _within(domain, evidence, sets)


def _within(domain: Domain, evidence: Evidence, sets: Allowed) -> Evidence:
    """The evidence with a weight of zero for each state that a set of labels leaves out."""
    if not sets:
        return evidence
    # Contraction holds several copies of the weights, with their rows padded.
    held = 5 * sum([padded_rows(each.cells.size) * each.size for each in sets.values()])
    check_result_fits(
        held, f"the sets of {listing(sets)}, as weights in each row,", "Give fewer rows at a time."
    )
    soft, alone = dict(evidence.soft), []
    for number, allowed in zip(map(domain.number, sets), map(SetsOfStates.mask, sets.values())):
        if number in soft:
            entries, is_log = soft[number]
            rank, ruled_out = max(entries.ndim, allowed.ndim), -np.inf if is_log else 0
            kept = namespace(entries).where(with_rank(allowed, rank), with_rank(entries, rank), ruled_out)
            soft[number] = Weights(kept, is_log)
        else:
            soft[number] = Weights(allowed.astype(float))
            alone.append(number)
    return evidence._replace(soft=dict(sorted(soft.items())), sets=tuple(alone))


def _one_case(domain: Domain, given: Mapping[Any, Any], sets: Allowed) -> Evidence:
    """The labels of one case. Any set of several is added to `sets`."""
    codes = {}
    if not isinstance(given, dict):
        # A Series may name a variable twice.
        domain.numbered(list(given.keys()))
    for name, label in given.items():
        number = domain.number(name)
        if isinstance(label, (set, frozenset)):
            if len(allowed := domain.allowed(number, label)) == 1:
                codes[number] = allowed[0]
            else:
                sets[name] = SetsOfStates(domain.sizes[number], np.array(0), {0: allowed})
        elif (code := domain.position(number, label)) != GAP:
            codes[number] = code
    hard = tuple(sorted(codes))
    return Evidence(hard, (), np.array([codes[number] for number in hard], np.int32)[:, None], {})


def _cases(domain: Domain, cases: Cases) -> Evidence:
    if cases.continuous:
        raise EvidenceError(
            f"{listing(cases.continuous)}: the cases are continuous, but the model is discrete"
        )
    numbers = domain.numbered(cases.variables)
    for name, labels in (cases.states or {}).items():
        if not same_labels(labels, domain[name]):
            raise EvidenceError(
                f"{name} has the states {list(labels)} in these cases, but {list(domain[name])} in the model. "
                "Use model.encode(cases.to_pandas())."
            )
    traced = is_traced(cases.codes)
    codes = cases.codes if traced else in_numpy(cases.codes)
    if codes.dtype.kind != "i" or codes.shape[-1:] != (len(numbers),):
        raise EvidenceError(
            f"codes must be integers with a last axis of {len(numbers)}, not {codes.dtype}{list(codes.shape)}"
        )
    shape, sizes = codes.shape[:-1], np.array([domain.sizes[number] for number in numbers], np.int32)
    codes = codes.reshape(prod(shape), len(numbers))
    complete, invalid = np.array(cases.complete, bool), None
    if traced:
        wrong = (codes < np.where(complete, 0, GAP).astype(np.int32)[None]) | (codes >= sizes[None])
        codes, invalid = jnp.where(wrong, 0, codes), wrong.any(1)
    else:
        complete &= np.array(check_codes(cases.variables, codes, sizes), bool)
    order = np.lexsort((np.array(numbers, int), ~complete))
    ordered, hard = tuple([numbers[at] for at in order]), int(complete.sum())
    codes = codes.T if ordered == numbers else codes.T[order]
    index = None if isinstance(cases.index, Timeline) else cases.index
    return Evidence(ordered[:hard], ordered[hard:], codes.astype(np.int32), {}, shape, index, invalid)


def soft_evidence(likelihood: Any, log_likelihood: Any) -> dict[Name, tuple[Any, bool]]:
    """The two arguments as one: what is given of each variable, still unread, and whether it is logarithms."""
    found: dict[Name, tuple[Any, bool]] = {}
    for given, is_log in (likelihood, False), (log_likelihood, True):
        if not isinstance(given, Mapping | None):
            raise EvidenceError(
                f"{'log_' * is_log}likelihood must map variables to a {'log-' * is_log}weight for each state, "
                f"not be a {type(given).__name__}"
            )
        for name, each in (given or {}).items():
            if name in found:
                raise EvidenceError(
                    f"{name} is in both likelihood= and log_likelihood=. Give the sum of the logarithms."
                )
            found[name] = each, is_log
    return found


def likelihood_arguments(soft: Mapping[Any, Weights]) -> dict[str, Any]:
    """Weights by name, as the arguments `likelihood` and `log_likelihood` of a verb."""
    return {
        keyword: {name: each.entries for name, each in soft.items() if each.is_log == is_log} or None
        for keyword, is_log in (("likelihood", False), ("log_likelihood", True))
    }


def likelihood_title(name: Name, is_log: bool) -> str:
    """How messages refer to a variable's soft evidence."""
    return f"the {'log-' * is_log}likelihood of {name}"


def _with_likelihood(domain: Domain, evidence: Evidence, unread: dict[Name, tuple[Any, bool]]) -> Evidence:
    soft, shape = {}, evidence.shape
    for number, name in sorted(zip(map(domain.number, unread), unread)):
        given, is_log = unread[name]
        title = likelihood_title(name, is_log)
        if is_log and isinstance(given, Table):
            raise EvidenceError(f"{title} is a table, which stands for weights: give it in likelihood=")
        if not are_plain(given) and is_pandas(given := with_rows(given, name), "DataFrame"):
            given = in_row_order(given, evidence.index, title)
            evidence = evidence._replace(index=given.index)
        weights = _weights(domain, number, given, is_log)
        if weights.ndim > 1:
            if shape and weights.shape[:-1] != shape:
                raise EvidenceError(f"{title} has rows {weights.shape[:-1]}, but there are {shape} cases")
            shape = weights.shape[:-1]
            weights = weights.reshape(-1, weights.shape[-1])
        soft[number] = Weights(weights, is_log)
    codes = namespace(evidence.codes).broadcast_to(evidence.codes, (len(evidence.codes), prod(shape)))
    return evidence._replace(codes=codes, soft=_in_stacks(soft, _marked), shape=shape)


def _marked(weights: Weights) -> Weights:
    return weights.holding(checked_weights(weights.entries, None, (), weights.is_log))


def _in_stacks(soft: dict[int, Weights], change: Callable[[Weights], Weights]) -> dict[int, Weights]:
    """Change the traced weights. Those of one shape go together, so that the code does not grow with their number."""
    alike: dict[tuple[Any, ...], list[int]] = {}
    for variable, (entries, is_log) in soft.items():
        if type(entries) is not np.ndarray:
            alike.setdefault((jax.typeof(entries), is_log), []).append(variable)
    for (_, is_log), variables in alike.items():
        stack = change(Weights(stack_vectors([soft[v].entries for v in variables]), is_log)).entries
        soft = soft | {v: Weights(each, is_log) for v, each in zip(variables, jnp.unstack(stack, axis=-2))}
    return soft


def with_rows(given: Any, name: Name) -> Any:
    """A likelihood as a DataFrame, if its rows have labels."""
    if isinstance(given, Mapping) and any(is_pandas(each, "Series") for each in given.values()):
        return joined_columns(given, f"the likelihood of {name}")
    if isinstance(given, Table) and given.parameters.ndim == 2 and given.index is not None:
        return given.to_pandas()
    return given


def _weights(domain: Domain, number: int, given: Any, is_log: bool) -> Array:
    """One variable's likelihood with its states last, from an array or from anything keyed by labels."""
    name, states = domain.names[number], domain.labels[number]
    title = likelihood_title(name, is_log)
    weights, _ = read(given, title, [Axis(name, states)], cases=True, error=EvidenceError)
    if isinstance(given, np.ma.MaskedArray) and given.ndim:
        # A row that is masked whole says nothing.
        weights = np.where(np.ma.getmaskarray(given).all(-1, keepdims=True), float(not is_log), weights)
    if weights.shape[-1:] != (len(states),):
        raise EvidenceError(
            f"{title} has shape {weights.shape}, but needs a last axis "
            f"with a weight for each of its {len(states)} states ({listing(states)})"
        )
    return weights if is_traced(weights) else checked_weights(weights, name, ["row"], is_log)


def checked_weights(weights: Array, name: Name, axes: Sequence[str], is_log: bool = False) -> Array:
    """Refuse a likelihood that is negative or not finite, or under a trace make it NaN. `axes` name the first."""
    xp, valid = namespace(weights), weights < np.inf if is_log else (weights >= 0) & (weights < np.inf)
    if xp is not np:
        return weights * nan_unless(valid.all(-1, keepdims=True), 1)
    if not valid.all():
        at = np.argwhere(~valid)[0]
        place = "".join([f"{axis} {number}, " for axis, number in zip(axes, at[:-1])])
        rule = "neither finite nor -inf" if is_log else "not a finite weight of 0 or more"
        raise EvidenceError(f"{place}{likelihood_title(name, is_log)}: {weights[tuple(at)]} is {rule}")
    return weights


def impossibility(terms: list[str]) -> str:
    """The message for one case, of which these things are given, if it has probability zero."""
    if terms:
        return f"the evidence has probability zero: {listing(terms, 40)}"
    return "every joint state has weight zero, so Z = 0"
