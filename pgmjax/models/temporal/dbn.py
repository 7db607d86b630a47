"""Dynamic Bayesian networks."""

from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, Unpack, final

import networkx as nx
import numpy as np
from typing_extensions import TypeAliasType

from pgmjax.contraction.network import positions_in
from pgmjax.core.aliases import Frozen, NameOrNames, PseudoCounts, StateLabels, TableLike
from pgmjax.core.arrays import Array, namespace
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, UnobservedParent, counted, listing, suggestion
from pgmjax.core.labels import Domain, default_states, stateless
from pgmjax.core.names import Name, Names, as_names
from pgmjax.factors.composite import selected
from pgmjax.factors.cpd import CPD
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.checks import check_tables_fit, declared_by
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.graph.graphs import new_graph
from pgmjax.learning.settings import ALL_SETTINGS, Fit, Settings, check_concrete, with_settings
from pgmjax.models.conditional import ConditionalBayesianNetwork
from pgmjax.models.directed import DirectedModel
from pgmjax.models.model import listed
from pgmjax.models.networks import BayesianNetwork
from pgmjax.models.temporal import gaussian_dbn
from pgmjax.models.temporal.arguments import (
    TEMPORAL_FIT_TEXTS,
    DBNSchedule,
    LearnKeywords,
    Observed,
    SequenceFitKeywords,
    SequenceKeywords,
    Ties,
)
from pgmjax.models.temporal.base import TemporalModel, check_steps
from pgmjax.models.temporal.batches import RaggedBatch
from pgmjax.models.temporal.columns import schedule_of, switched
from pgmjax.models.temporal.discrete import SliceEngine
from pgmjax.models.temporal.engine import SequenceEngine
from pgmjax.models.temporal.fitting import TemplateProblem
from pgmjax.models.temporal.hmm import HMM, OBSERVATION, STATE
from pgmjax.models.temporal.lags import blank_slices
from pgmjax.models.temporal.raw_gaps import RawGaps
from pgmjax.models.temporal.reading import read_columns
from pgmjax.models.temporal.sequences import Belief, Beliefs, Sequences
from pgmjax.models.temporal.template import (
    Previous,
    Schedule,
    TwoSlices,
    of_regimes,
    packed_ties,
    plain,
    row_parameters,
    rows_shape,
)
from pgmjax.models.temporal.timelines import without
from pgmjax.models.temporal.training import Training, by_variable

if TYPE_CHECKING:
    import pandas as pd

#: The CPDs of one slice, as a list or as the network that has them.
Slice = TypeAliasType("Slice", Iterable[CPD] | DirectedModel)
#: Several of those, by the names that a schedule uses.
Slices = TypeAliasType("Slices", Mapping[Any, Slice])

# --- Checking a DBN's CPDs against each other, and giving them the model's labels.

# The scheduled variable that picks one of several 2-TBNs.
REGIME = "regime"


def assembled(initial: Any, step: Any, states: Any, schedule: Any, cyclic: bool) -> TwoSlices:
    """The template of what a `DBN` was given."""
    if not isinstance(states, Mapping):
        raise ModelError(f"states= must be a dict of lists of labels, not a {type(states).__name__}")
    if isinstance(step, Mapping):
        return _of_regimes(initial, step, states, schedule, cyclic)
    if not isinstance(schedule := {} if schedule is None else schedule, Mapping):
        raise ModelError(
            "schedule= is a dict that gives some parents their label at each step. It is a list only if step= "
            "is a dict of 2-TBNs for it to name."
        )
    given, later = _by_child(initial, "initial"), _by_child(step, "step")
    _check_names(given, later, schedule)
    first = later | given
    labels = _declared([*given.values(), *later.values()], states, schedule)
    inputs = [_uniform(name, labels[name]) for name in schedule]
    opening = _network([*inputs, *first.values()], labels, "in the first slice")
    domain = opening.states
    earlier = dict.fromkeys(
        name for cpd in later.values() for name in cpd.parents if isinstance(name, Previous)
    )
    inputs += [_stand_in(name, domain, first, later) for name in earlier]
    labels = dict(domain) | {name: domain[name.name] for name in earlier if name.name in domain}
    following = _network([*inputs, *later.values()], labels, "in the step")
    bound = {name: _bound(following, name) for name in later}
    own = {name: _bound(opening, name) for name in given if given[name] is not later[name]}
    variables = Names(states if {*states} == {*later} else later)
    order = [name for name in (*variables, *schedule) if name in domain]
    schedules = tuple([schedule_of(name, each, domain[name], cyclic) for name, each in schedule.items()])
    return TwoSlices(variables, domain.subset(domain.numbered(order)), bound | own, bound, schedules)


def _of_regimes(
    initial: Any, steps: Mapping[Name, Any], states: Any, schedule: Any, cyclic: bool
) -> TwoSlices:
    if not steps or schedule is None or isinstance(schedule, Mapping):
        raise ModelError("a dict of 2-TBNs needs schedule=, a list that names one of them for each move")
    initial = list(_by_child(initial, "initial").values())
    given, bound = [_by_child(step, "step") for step in steps.values()], []
    for regime, cpds in zip(steps, given):
        try:
            bound.append(assembled(initial, list(cpds.values()), states, None, False))
        except ModelError as error:
            raise ModelError(f"under {regime!r}: {error}") from None
        if {*cpds} != {*given[0]} or REGIME in cpds:
            raise ModelError(
                f"each 2-TBN must be for the same variables, none called {REGIME!r}, but {regime!r} is not"
            )
        states = bound[0].states
    merged = [
        cpd
        if all(other[name] is cpd for other in given)
        else switched([each.step[name] for each in bound], Previous(REGIME))
        for name, cpd in given[0].items()
    ]
    template = assembled(initial, merged, {**states, REGIME: list(steps)}, {REGIME: schedule}, cyclic)
    groups = {
        name: of_regimes(cpd, [each[name] for each in given])
        for name, cpd in template.step.items()
        if Previous(REGIME) in cpd.parents and row_parameters(cpd)
    }
    return template._replace(ties=packed_ties(groups, template))


def _by_child(cpds: Any, role: str) -> dict[Name, Any]:
    cpds = cpds.cpds.values() if isinstance(cpds, DirectedModel) else cpds
    found: dict[Name, Any] = {}
    for cpd in listed(cpds, BayesianNetwork._KINDS, f"DBN's {role}"):
        if isinstance(cpd.child, Previous):
            raise ModelError(f"{cpd.child} cannot be a child, since no arrow points back in time")
        if cpd.child in found:
            raise ModelError(f"{cpd.child} has two CPDs in {role}")
        found[cpd.child] = cpd
    return found


def _check_names(initial: dict[Name, Any], step: dict[Name, Any], schedule: Mapping[Name, Any]) -> None:
    if not step:
        raise ModelError("a DBN's step needs a CPD for each variable, but is empty")
    for name in initial:
        if name not in step:
            raise ModelError(
                f"{name!r} has a CPD in initial but none in step.{suggestion(name, step)} "
                "A CPD that serves in every slice goes in step."
            )
    if both := [name for name in schedule if name in step]:
        raise ModelError(f"{both[0]} follows a schedule, and so has no CPD")
    for name, cpd in [*step.items(), *initial.items()]:
        for parent in map(plain, cpd.parents):
            if parent not in step and parent not in schedule:
                raise ModelError(
                    f"{parent!r} is a parent of {name}, but has no CPD.{suggestion(parent, step)}"
                )
    for name, cpd in (step | initial).items():
        if earlier := [parent for parent in cpd.parents if isinstance(parent, Previous)]:
            raise ModelError(
                f"the first slice has no {listing(earlier)}, so {name} needs a CPD in initial without such parents"
            )


def _declared(cpds: list[Any], states: Mapping[Name, Any], schedule: Mapping[Name, Any]) -> dict[Name, Any]:
    """The labels that `states` or any CPD gives a variable, in whichever slice, and those of scheduled variables."""
    labels, sizes = dict(states), dict[Name, int]()
    labels |= {name: own for name, own in declared_by(cpds, plain).items() if name not in states}
    for cpd in cpds:
        sizes |= {plain(n): size for n, size in zip(cpd.discrete, cpd.sizes) if size}
    for name in schedule:
        if name not in labels and name not in sizes:
            raise ModelError(
                f"nothing says what the states of {name}, in schedule=, are: give them in states="
            )
        labels.setdefault(name, default_states(sizes.get(name, 0)))
    return labels


def _network(cpds: list[Any], states: dict[Name, Any], place: str) -> BayesianNetwork:
    try:
        return BayesianNetwork(cpds, states)
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None


def _uniform(name: Name, labels: Any) -> TableCPD:
    return TableCPD(name, [], np.full(len(labels), 1 / len(labels)))


def _stand_in(name: Previous, domain: Domain, *slices: dict[Name, Any]) -> Any:
    """A CPD of the right kind for a variable of the slice before, so that the step is a network of its own."""
    if name.name in domain:
        return _uniform(name, domain[name.name])
    if not all(cpds[name.name].as_linear() for cpds in slices):
        raise ModelError(f"{name.name} is not linear Gaussian, so {name} cannot be a parent")
    return LinearGaussian(name, std=1)


def _bound(network: BayesianNetwork, name: Name) -> Any:
    """A CPD with the network's labels, checked now so that no verb need do it."""
    cpd = network.cpd(name)
    return cpd if cpd.checked else cpd.settled()


# --- A DBN as the ordinary HMM over the joint states of its variables.


def flattened(template: TwoSlices, observed: Any) -> HMM:
    """The HMM of some leaves. Its state is the interface and their parents, with the last changing fastest."""
    observed, states = as_names(observed), template.states
    _check(template, observed)
    needed = {*template.interface, *[parent for name in observed for parent in template.step[name].parents]}
    hidden = Names([name for name in template.variables if name in needed])
    earlier, size = Names(map(Previous, hidden)), prod([len(states[name]) for name in hidden])
    check_tables_fit("the flat transition matrix", size**2, hidden, "The DBN's own verbs never form it.")
    labels = {name: states[plain(name)] for name in (*states, *earlier)}
    first, step = ([cpds[name] for name in states] for cpds in (template.first, template.step))
    initial = BayesianNetwork(first, states).query(hidden).values.reshape(size)
    transition = (
        ConditionalBayesianNetwork(step, earlier, labels).to_factor(hidden).values.reshape(size, size)
    )

    def spread(table: Array, parents: Names) -> Array:
        rows = table.reshape(prod(table.shape[: len(parents)]), *table.shape[len(parents) :])
        return rows[positions_in(states.numbered(parents), states.numbered(hidden), states.sizes)]

    flat, cpds = {STATE: _joint_labels(template, hidden)}, [template.step[name] for name in observed]
    if observed[0] not in states:
        cpd = cpds[0]
        picks = spread(np.arange(prod(cpd.sizes)).reshape(cpd.sizes), cpd.discrete)
        return HMM(initial, transition, selected([cpd], [STATE], picks, "to be an emission"), states=flat)
    symbols = prod([len(states[name]) for name in observed])
    check_tables_fit(
        "the flat emission", size * symbols, hidden + observed, "The DBN's own verbs never form it."
    )
    emission = np.ones((size, 1))
    for cpd in cpds:
        table = spread(cpd.values, cpd.parents)
        emission = (namespace(table).asarray(emission)[:, :, None] * table[:, None]).reshape(size, -1)
    return HMM(initial, transition, emission, states=flat | {OBSERVATION: _joint_labels(template, observed)})


def _check(template: TwoSlices, observed: Names) -> None:
    stateless(template.variables).numbered(observed)
    parents = {plain(name) for name in template.parents}
    if template.schedules or not parents.issubset(template.states):
        raise ModelError("only a DBN with no schedule and no continuous parents has a flat HMM")
    if not observed or (len(observed) > 1 and not {*observed}.issubset(template.states)):
        raise ModelError(
            f"an HMM emits some discrete variables or one continuous one, not ({listing(observed)})"
        )
    for name in observed:
        if name in parents or template.first[name] is not template.step[name]:
            raise ModelError(
                f"{name} cannot be an emission, which has no children and one CPD for every slice"
            )


def _joint_labels(template: TwoSlices, names: list[Name] | Names) -> Any:
    labels = [template.states[name] for name in names]
    return labels[0] if len(labels) == 1 else list(product(*labels))


# --- Dynamic Bayesian networks.


@final
class DBN(TemporalModel):
    """A dynamic Bayesian network: the CPDs of one step, which repeat in time, and those of the first slice.

    Args:
        initial: The CPDs that differ in the first slice. A variable that they leave out has its CPD of `step`
            there too.
        step: A CPD of any kind for each variable, whose parents may be `previous(name)`. Together they are a
            two-slice temporal Bayesian network, or 2-TBN. Or a dict of 2-TBNs, for `schedule` to pick from.
        states: A dict from discrete variables to their labels. By default they are the labels that came with
            the numbers, or else 0, 1, 2 and so on.
        schedule: What makes parameters change with time. It is a dict from each parent that has no CPD to its
            label at each step. If `step` is a dict, it is a list that names the 2-TBN for the move out of each step.
        cyclic: Whether the schedule repeats for ever. Otherwise going past its end is an error.
        tied: A dict from the child of a step's CPD to a whole number for each of its rows. Rows with equal
            numbers are fitted as one.

    Attributes:
        initial: The CPDs of the first slice alone, as a tuple.
        step: The CPDs of the step, in the order of `variables`.

    Example:
        >>> stays = pj.TableCPD("rain", [pj.previous("rain")], [[0.7, 0.3], [0.4, 0.6]])
        >>> dbn = pj.DBN([pj.TableCPD("rain", [], [0.6, 0.4])], [stays])
        >>> dbn.forecast({"rain": [1]})["rain"].values.round(2)
        array([[0.4, 0.6]])
    """

    _leaves, _static = ("initial", "step"), ("_variables", "_domain", "_schedules", "_ties")
    # The CPDs, with the model's labels. One that serves in every slice is in `step` alone.
    initial: tuple[Any, ...]
    step: tuple[Any, ...]
    _variables: Names
    _domain: Domain
    _schedules: tuple[Schedule, ...]
    _ties: tuple[tuple[Name, bytes], ...]

    def __init__(
        self,
        initial: Slice,
        step: Slice | Slices,
        states: StateLabels | None = None,
        *,
        schedule: DBNSchedule | None = None,
        cyclic: bool = False,
        tied: Ties | None = None,
    ) -> None:
        template = assembled(initial, step, states or {}, schedule, cyclic)
        ties = dict(template.ties + packed_ties({} if tied is None else tied, template))
        self._hold(template._replace(ties=tuple([(n, ties[n]) for n in template.variables if n in ties])))

    def _hold(self, template: TwoSlices) -> "DBN":
        variables, domain, first, later, schedules, ties = template
        self.__dict__.update(
            initial=tuple([first[name] for name in variables if first[name] is not later[name]]),
            step=tuple([later[name] for name in variables]),
            _variables=variables,
            _domain=domain,
            _schedules=schedules,
            _ties=ties,
        )
        return self

    @property
    def variables(self) -> Names:
        return self._variables

    @property
    def states(self) -> Domain:
        """The labels of each discrete variable, and then of each scheduled one."""
        return self._domain

    @property
    def schedule(self) -> dict[Name, list[Any]]:
        """Each scheduled variable's label at each step."""
        return {s.name: [self._domain[s.name][code] for code in s.codes] for s in self._schedules}

    @property
    def cyclic(self) -> bool:
        """Whether the schedule repeats."""
        return any(schedule.cyclic for schedule in self._schedules)

    @property
    def tied(self) -> dict[Name, Array]:
        """For each of the step's CPDs that has rows which are fitted as one, the number of each row's group."""
        step = self._slices.step
        return {n: np.frombuffer(packed, np.int32).reshape(rows_shape(step[n])) for n, packed in self._ties}

    @property
    def interface(self) -> Names:
        """The variables that have a child in the next slice."""
        return self._slices.interface

    _interface = interface

    @property
    def graph(self) -> nx.DiGraph:
        """The 2-TBN, in which a variable of the slice before is the node `previous(name)`."""
        arcs = ((parent, cpd.child) for cpd in self.step for parent in cpd.parents)
        return new_graph(self.variables, arcs, directed=True)

    def __repr__(self) -> str:
        size = counted(len(self.variables), "variable")
        return f"<DBN: {size} a step, with the interface ({listing(self.interface)})>"

    def unroll(self, n: int) -> BayesianNetwork:
        return self._slices.unroll(check_steps(n, "n", 1))

    def forecast(
        self,
        observations: Observed | Belief | None = None,
        steps: int = 1,
        **extras: Unpack[SequenceKeywords],
    ) -> Beliefs:
        if not isinstance(observations, Belief):
            batch, extras = self._evidence(observations, extras), {}
            past = batch.outline
            # A continuous parent is hidden in the future, but need not be taken for hidden in the past.
            apart = past.steps and past.lengths is None and self._has_hidden(past.extended(1))
            apart = apart and not self._needs_filters(past)
            if apart and isinstance(engine := self._engine(past), RawGaps):
                return engine.forecast(past, check_steps(steps))
            observations = self._advanced(None, past) if apart else batch
        return super().forecast(observations, steps, **extras)

    @documented(TEMPORAL_FIT_TEXTS)
    @with_settings()
    def fit(
        self,
        observations: Observed,
        *,
        hidden: NameOrNames = (),
        weights: TableLike | None = None,
        frozen: Frozen = (),
        pseudo_counts: PseudoCounts = 0.0,
        **extras: Unpack[SequenceFitKeywords],
    ) -> "Fit[DBN]":
        """Fit the CPDs by counting, or with gaps and hidden variables by EM from their own parameters.

        A probability of zero stays zero. The first slice's own CPDs have one case for each sequence, so with a
        single sequence, freeze them or give them pseudo-counts.

        Args:
            frozen: The CPDs to leave alone: a name, a list of names, or a dict from names to masks. A variable's
                name stands for all its CPDs, `(name, 0)` for the initial one, and `(name, 1)` for that of the step.
            pseudo_counts: What is added to each count of a discrete CPD: one number, or a dict by the same names.

        Returns:
            A `Fit`, whose `model` is a new DBN.

        Example:
            >>> stays = pj.TableCPD("rain", [pj.previous("rain")], [[0.5, 0.5], [0.5, 0.5]])
            >>> dbn = pj.DBN([pj.TableCPD("rain", [], [0.5, 0.5])], [stays])
            >>> dbn.fit({"rain": [0, 0, 0, 0, 1, 1, 0]}, frozen=("rain", 0)).model.step[0].values
            array([[0.75, 0.25],
                   [0.5 , 0.5 ]])
        """
        keywords: dict[str, Any] = dict(extras)
        settings = Settings.taken_from(keywords, ALL_SETTINGS)
        check_concrete(self)
        template, hidden = self._slices, as_names(hidden)
        stateless(self.variables).numbered(hidden)
        batch = self._batch(without(observations, hidden), keywords)
        # A compact CPD's minibatches are drawn from one array of sequences.
        data = Training(
            template, batch if settings.batch_size is None else RaggedBatch.of(batch.whole()), hidden, weights
        )
        linear = any(map(self._has_hidden, data.groups))
        try:
            fit = TemplateProblem(data, by_variable(template), frozen, pseudo_counts, settings, linear).fit()
        except UnobservedParent as error:
            raise error.in_a_fit() from None
        return fit.holding(object.__new__(DBN)._hold(fit.model))

    @staticmethod
    def learn(
        graph: nx.DiGraph,
        panel: "pd.DataFrame",
        *,
        states: StateLabels | None = None,
        continuous: NameOrNames = (),
        **options: Unpack[LearnKeywords],
    ) -> "Fit[DBN]":
        """Build a blank DBN on a graph, and fit it to a table.

        For a lag above 1, the model has further variables: `("past", name, k)` is `name`, k steps before.

        Args:
            graph: An acyclic `nx.DiGraph`, in which a parent may be `previous(name)` or `previous(name, lag)`.
            panel: A DataFrame of one sequence or many, with a column for each variable.
            states: A dict of some variables' labels. By default they are the categories of the column, or else the
                sorted labels in it. A hidden variable needs this or `continuous`.
            continuous: The variables that are continuous. So is any column of floats that are not all whole.
            **options: The keywords of `fit`, such as `hidden`, `pseudo_counts`, `unit` and `time`.

        Returns:
            A `Fit`, whose `model` is the DBN.

        Example:
            >>> panel = pd.DataFrame({"rain": [0, 0, 0, 0, 1, 1, 0]})
            >>> fit = pj.DBN.learn(nx.DiGraph([(pj.previous("rain"), "rain")]), panel)
            >>> fit.model.step[0].values
            array([[0.75, 0.25],
                   [0.5 , 0.5 ]])
        """
        initial, step, labels, arguments = blank_slices(graph, panel, states, continuous, dict(options))
        return DBN(initial, step, labels).fit(**arguments)

    def to_hmm(self, observed: NameOrNames) -> HMM:
        """The flat HMM that gives some of the variables the same likelihood.

        The DBN must have no schedule and no continuous parents.

        Args:
            observed: The variables to emit: some discrete ones or one continuous one, none of which has a child.
                The HMM's symbols are tuples of labels if there are several.

        Returns:
            An `HMM` whose state is the joint state of the interface and of those variables' parents. It may have
            exponentially many.
        """
        return flattened(self._slices, observed)

    @property
    def _template(self) -> TwoSlices:
        return self._slices.in_standard_form()

    @property
    def _slices(self) -> TwoSlices:
        step = {cpd.child: cpd for cpd in self.step}
        first = step | {cpd.child: cpd for cpd in self.initial}
        return TwoSlices(self._variables, self._domain, first, step, self._schedules, self._ties)

    def _read(self, observations: Any, single: bool, gaps: Any = ()) -> Sequences:
        continuous = Names([name for name in self.variables if name not in self._domain])
        return read_columns(observations, self._discrete, continuous, single=single, gaps=gaps)

    @property
    def _continuous_parents(self) -> set[Name]:
        return {plain(name) for name in self._slices.parents}.difference(self._domain)

    def _has_hidden(self, sequences: Sequences) -> bool:
        """Whether a continuous parent is not observed at some step. Of traced columns, that is not known."""
        parents = self._continuous_parents
        return bool(parents.difference(sequences.continuous) or parents.intersection(sequences.gaps or ()))

    def _needs_filters(self, sequences: Sequences) -> bool:
        """Whether a continuous parent is hidden, or may be and one Kalman filter serves."""
        # One step may be an update, whose belief must have the same form whether or not it was traced.
        may_have_gaps = sequences.gaps is None or sequences.steps == 1
        return self._has_hidden(sequences) or (may_have_gaps and gaussian_dbn.is_linear(self._template))

    def _engine(self, sequences: Sequences, belief: Belief | None = None) -> SequenceEngine:
        if self._needs_filters(sequences) or gaussian_dbn.made(belief):
            return gaussian_dbn.lowered(self._template)
        is_raw = sequences.gaps is None and self._continuous_parents
        return RawGaps(self, belief) if is_raw else SliceEngine(self._template)
