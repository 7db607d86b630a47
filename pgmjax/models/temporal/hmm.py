"""Hidden Markov models."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack, final

from pgmjax.core.aliases import ArrayLike, Frozen, PseudoCounts, StateLabels, TableLike
from pgmjax.core.arrays import Array, is_traced
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, counted, listing, suggestion
from pgmjax.core.labels import Domain, States, checked_states, default_states, order_of, preferred, settled
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import Axis, read, relabelled, tagged_labels
from pgmjax.factors.cpd import CPD
from pgmjax.factors.custom.discrete import DiscreteCPD
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.vector import VectorGaussian, unrepeated
from pgmjax.factors.tables.factor import Factor
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.learning.settings import EM_SETTINGS, Fit, Settings, check_concrete, with_settings
from pgmjax.models.networks import BayesianNetwork
from pgmjax.models.temporal.arguments import TEMPORAL_FIT_TEXTS, Emission, Observed, SequenceFitKeywords
from pgmjax.models.temporal.base import TemporalModel, check_steps
from pgmjax.models.temporal.batches import RaggedBatch
from pgmjax.models.temporal.columns import schedule_of
from pgmjax.models.temporal.discrete import SliceEngine
from pgmjax.models.temporal.fitting import TemplateProblem
from pgmjax.models.temporal.rates import stationary, transition_graph
from pgmjax.models.temporal.reading import read_columns, read_labels, read_numbers
from pgmjax.models.temporal.sequences import Belief, Sequences
from pgmjax.models.temporal.template import Previous, Schedule, TwoSlices, plain
from pgmjax.models.temporal.timelines import in_step_with
from pgmjax.models.temporal.training import Aliases, Training, filled, slots_of, with_labels

if TYPE_CHECKING:
    import networkx as nx

STATE: Name = "state"
OBSERVATION: Name = "observation"
# The scheduled variables that pick from a stack of transitions, and from one of emissions.
_MOVING, _EMITTING = "the transition", "the emission"
_SLOTS: Aliases = {"initial": [(STATE, 0)], "transition": [(STATE, 1)], "emission": [(OBSERVATION, 1)]}


@final
class HMM(TemporalModel):
    """A hidden Markov model: a Markov chain `"state"`, of which each step has an `"observation"`.

    Any table may be a `TableCPD`, which can hold logarithms, or a `DiscreteCPD` of your own. A transition or
    emission with one more leading axis changes with time: entry t serves for the move out of step t and for the
    emission at it. The first three arguments are also attributes, and the leaves of the pytree.

    Args:
        initial: (k,), the distribution of the first state.
        transition: (k, k), where `transition[i, j]` is the probability of going from state i to state j.
        emission: A (k, symbols) table; or any continuous CPD whose one parent is the state; or, for vectors, a
            `Gaussian` whose mean is (k, d).
        states: The labels of `"state"`, and of a discrete `"observation"`, as a dict. By default they are the
            labels that came with the numbers, or else 0, 1, 2 and so on.
        schedule: For parameters that change with time, which entry each step takes. By default it takes its own.
        cyclic: Whether those entries repeat for ever. Otherwise going past their end is an error.

    Example:
        >>> hmm = pj.HMM(
        ...     initial=[0.6, 0.4],
        ...     transition=[[0.7, 0.3], [0.4, 0.6]],
        ...     emission=[[0.9, 0.1], [0.2, 0.8]],
        ...     states={"state": ["dry", "wet"], "observation": ["none", "umbrella"]},
        ... )
        >>> hmm.smooth(["none", "umbrella", "none"])["state"]["wet"].round(3)
        array([0.189, 0.74 , 0.208])
    """

    _leaves, _static = ("initial", "transition", "emission"), ("_domain", "_schedules", "_fits", "cyclic")
    initial: Any
    transition: Any
    emission: Any
    cyclic: bool
    _domain: Domain
    _schedules: tuple[Schedule, ...]
    # For each table, whether float32 can hold it.
    _fits: tuple[bool, ...]
    # Whether a constructor has seen these very numbers.
    _checked = False

    def __init__(
        self,
        initial: TableLike | CPD,
        transition: TableLike | CPD,
        emission: Emission | Gaussian,
        *,
        states: StateLabels | None = None,
        schedule: ArrayLike | None = None,
        cyclic: bool = False,
    ) -> None:
        given = dict(zip(self._leaves, (initial, transition, emission)))
        parts = {name: _checked(name, part) for name, part in given.items()}
        shapes = {name: _shape(part) for name, part in parts.items()}
        size, symbols = shapes["initial"][0], not _is_continuous(parts["emission"])
        moving, emitting = shapes["transition"][:-2], shapes["emission"][: -1 - symbols]
        if shapes["transition"][-2:] != (size, size) or shapes["emission"][len(emitting) :][:1] != (size,):
            raise ModelError(
                f"initial is for {size} states, but transition is for {shapes['transition']} and emission for "
                f"{shapes['emission']}. They must be for ({size}, {size}) and ({size}{', symbols' * symbols})."
            )
        sizes = {STATE: size} | ({OBSERVATION: shapes["emission"][-1]} if symbols else {})
        labels = _labels(sizes, {} if states is None else states, parts)
        parts = {name: _in_order(name, part, labels) for name, part in parts.items()}
        stacks = {name: shape[0] for name, shape in ((_MOVING, moving), (_EMITTING, emitting)) if shape}
        if not stacks and (schedule is not None or cyclic):
            raise ModelError("a schedule needs a transition or an emission with a leading axis to pick from")
        labels |= {name: default_states(count) for name, count in stacks.items()}
        self.__dict__.update(
            {name: part.parameters if _is_array(given[name]) else part for name, part in parts.items()},
            _domain=Domain(labels, labels.values()),
            _schedules=tuple(
                schedule_of(name, labels[name] if schedule is None else schedule, labels[name], cyclic)
                for name in stacks
            ),
            _fits=tuple(getattr(part, "fits_float32", True) for part in parts.values()),
            _checked=True,
            cyclic=bool(cyclic),
        )

    @property
    def variables(self) -> Names:
        """The names `"state"` and `"observation"`."""
        return Names([STATE, OBSERVATION])

    @property
    def states(self) -> Domain:
        """The labels of the state, and of the observation if that is discrete."""
        return self._domain.subset(range(1 + (OBSERVATION in self._domain)))

    @property
    def schedule(self) -> Array | None:
        """Which entry of a stack each step takes, or None if that is simply the step's own."""
        own = all(tuple(each.codes) == self._domain[each.name] for each in self._schedules)
        return None if own else self._schedules[0].codes

    def __repr__(self) -> str:
        symbols = self._domain.get(OBSERVATION)
        emits = counted(len(symbols), "symbol") if symbols else f"{type(self.emission).__name__} emissions"
        size = counted(len(self._domain[STATE]), "state")
        return f"<HMM: {size}, {emits}{', changing with time' * bool(self._schedules)}>"

    def transition_graph(self) -> "nx.DiGraph":
        """The moves that the chain can make, as a graph. The transition must be concrete, and not change with time.

        Returns:
            An `nx.DiGraph` with a node for each state, and an edge with its `"probability"` wherever that is not 0.
        """
        return transition_graph(self._matrix("a transition graph"), self._domain[STATE])

    def stationary_distribution(self) -> Factor:
        """The distribution of the state that a step leaves unchanged.

        Returns:
            A `Factor` on `"state"`.

        Raises:
            ModelError: If there are several, or the transition changes with time.

        Example:
            >>> pj.HMM([1, 0], [[0.9, 0.1], [0.3, 0.7]], np.eye(2)).stationary_distribution().values.round(2)
            array([0.75, 0.25])
        """
        labels = self._domain[STATE]
        return Factor.of(
            Names([STATE]), stationary(self._matrix("a stationary distribution"), labels), (labels,)
        )

    def unroll(self, n: int) -> BayesianNetwork:
        """The Bayesian network of the first `n` steps.

        Args:
            n: The number of steps.

        Returns:
            A `BayesianNetwork` on `("state", t)` and `("observation", t)`. A vector's components are variables of
            their own, named as in its `Gaussian`.
        """
        return self._slices().unroll(check_steps(n, "n", 1))

    @documented(TEMPORAL_FIT_TEXTS)
    @with_settings(EM_SETTINGS)
    def fit(
        self,
        observations: Observed,
        *,
        state: Observed | None = None,
        weights: TableLike | None = None,
        frozen: Frozen = (),
        pseudo_counts: PseudoCounts = 0.0,
        **extras: Unpack[SequenceFitKeywords],
    ) -> "Fit[HMM]":
        """Fit by Baum-Welch from the model's own parameters, or by counting if `state` has every step's label.

        A probability of zero stays zero.

        Args:
            state: The states that are known, laid out as the observations are, with gaps. By default none is.
            frozen: Any of `"initial"`, `"transition"` and `"emission"` to leave alone, or a dict of masks for them.
            pseudo_counts: What is added to each count of a table: one number, or a dict by those three names. For
                a Gaussian emission, `{"emission": n}` adds n cases with the starting covariance.

        Returns:
            A `Fit`, whose `model` is a new HMM.

        Example:
            >>> hmm = pj.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]])
            >>> hmm.fit([0, 1, 1, 0], state=[0, 1, 1, 0], pseudo_counts=1).model.transition.round(2)
            array([[0.33, 0.67],
                   [0.5 , 0.5 ]])
        """
        keywords: dict[str, Any] = dict(extras)
        settings = Settings.taken_from(keywords, EM_SETTINGS)
        check_concrete(self, state)

        def read(observations: Any, single: bool, state: Any, **extras: Any) -> Sequences:
            encoded = isinstance(observations, Sequences)
            sequences = observations if encoded else self._checked_read(observations, single, **extras)
            check_concrete(sequences)
            labels = read_labels(state, STATE, self._domain[STATE], gaps=extras.get("gaps", ()))
            return with_labels(sequences, labels)

        if state is None:
            batch = self._batch(observations, keywords)
        elif isinstance(observations, Sequences):
            state = in_step_with(state, observations.timeline, "state=")
            batch = RaggedBatch.of(read(self._batch(observations, keywords).outline, False, state))
        else:
            batch = self._batch(observations, keywords | {"state": state}, read)
        template = self._slices()
        if isinstance(self.emission, Gaussian):
            emission = template.step[OBSERVATION].sharing(self.emission._spread.shape[:-2])
            template = filled(template, slots_of(template) | {(OBSERVATION, 1): emission})
        data = Training(template, batch, Names([STATE] * (state is None)), weights)
        fit = TemplateProblem(data, _SLOTS, frozen, pseudo_counts, settings).fit()
        before, after = slots_of(template), slots_of(fit.model)
        parts = [
            getattr(self, name) if after[slot] is before[slot] else _like(getattr(self, name), after[slot])
            for name, (slot,) in zip(self._leaves, _SLOTS.values())
        ]
        return fit.holding(HMM(*parts, states=dict(self.states), schedule=self.schedule, cyclic=self.cyclic))

    def _matrix(self, purpose: str) -> Array:
        if _MOVING in self._domain:
            raise ModelError(f"the transition changes with time, so there is no one matrix to give {purpose}")
        return self._template.step[STATE].values

    @property
    def _template(self) -> TwoSlices:
        return self._slices().in_standard_form()

    def _slices(self) -> TwoSlices:
        domain, emission = self._domain, self.emission

        def table(part: Any, scope: list[Name], fits: bool) -> Any:
            labels = tuple([domain[plain(name)] for name in scope])
            if _is_array(part):
                return TableCPD.of(Names(scope), part, labels, False, fits, checked=self._checked)
            return part.renamed(Domain(scope, labels))

        parents: list[Name] = [*[_EMITTING] * (_EMITTING in domain), STATE]
        if OBSERVATION in domain:
            emission = table(emission, [*parents, OBSERVATION], self._fits[2])
        elif isinstance(emission, Gaussian):
            if not self._checked and not is_traced(emission):
                emission = Gaussian(emission.scope, emission.mean, cov=emission.cov)
            emission = VectorGaussian(
                OBSERVATION, Names(parents), emission.scope, emission.mean, emission.cov
            )
        else:
            emission = emission.settled().with_names(dict(zip(_own_names(emission), [*parents, OBSERVATION])))
        moved: list[Name] = [*[Previous(_MOVING)] * (_MOVING in domain), Previous(STATE), STATE]
        first = {STATE: table(self.initial, [STATE], self._fits[0]), OBSERVATION: emission}
        step = {STATE: table(self.transition, moved, self._fits[1]), OBSERVATION: emission}
        return TwoSlices(self.variables, domain, first, step, self._schedules)

    @property
    def _interface(self) -> Names:
        return Names([STATE])

    @property
    def _columns(self) -> Names:
        return self._components or self.variables

    @property
    def _components(self) -> Names | None:
        """Those of the observation, if it is a vector."""
        if isinstance(emission := self.emission, Gaussian):
            return emission.scope
        return emission.continuous if OBSERVATION not in self._domain and emission.is_vector else None

    def _read(self, observations: Any, single: bool, gaps: Any = ()) -> Sequences:
        if observations is None:
            # With no column, the emission takes no part.
            return read_columns(None, self.states, Names(), single=single)
        if OBSERVATION in self._domain:
            return read_labels(observations, OBSERVATION, self._domain[OBSERVATION], single=single, gaps=gaps)
        names = self._components
        return read_numbers(observations, names or Names([OBSERVATION]), vector=bool(names), single=single)

    @property
    def _on_path(self) -> Names:
        return Names([STATE])

    def _engine(self, sequences: Sequences, belief: Belief | None = None) -> SliceEngine:
        return SliceEngine(self._template)


_AXES = {"initial": [STATE], "transition": [STATE, STATE], "emission": [STATE, OBSERVATION]}
_RANKS = {"initial": (1,), "transition": (2, 3), "emission": (2, 3)}


def _like(part: Any, cpd: Any) -> Any:
    """A CPD of the template in the form in which its part was given."""
    if isinstance(part, Gaussian):
        return Gaussian(part.scope, cpd.mean, cov=unrepeated(cpd.cov))
    if _is_array(part):
        return cpd.parameters
    if cpd.continuous:
        return cpd.with_names(dict(zip(_own_names(cpd), _own_names(part))))
    return cpd.renamed(Domain(part.scope, [labels or () for labels in part.declared]))


def _own_names(cpd: Any) -> list[Name]:
    return [*cpd.parents, cpd.child]


def _is_array(part: Any) -> bool:
    """Whether a part was given as bare numbers, and so is held as those."""
    return not isinstance(part, CPD | Gaussian)


def _is_continuous(part: Any) -> bool:
    return isinstance(part, Gaussian) or bool(part.continuous)


def _checked(name: str, part: Any) -> Any:
    """A part as a CPD, or as a `Gaussian`."""
    if name == "emission" and not _is_array(part) and _is_continuous(part):
        if len(_shape(part)) not in (1, 2) or not (
            isinstance(part, Gaussian) or part.parents == part.discrete
        ):
            raise ModelError(
                "a continuous emission needs parameters with a leading axis of states, and no continuous "
                "parents. Those go in a DBN."
            )
        return part
    if isinstance(part, TableCPD | DiscreteCPD):
        _check_rank(name, part.sizes)
        return part.settled()
    table, found = read(part, name, [Axis(each) for each in _AXES[name]])
    _check_rank(name, table.shape)
    cpd = TableCPD(name, ["entry", "state"][3 - table.ndim :], table)
    return cpd.renamed(Domain(cpd.scope, [labels or () for labels in (None, *found)[-table.ndim :]]))


def _check_rank(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in _RANKS[name]:
        expected = {"initial": "(states,)", "transition": "(states, states)", "emission": "(states, symbols)"}
        raise ModelError(f"{name} has shape {shape}, but must have shape {expected[name]}")


def _labels_in(name: str, part: Any) -> list[tuple[Name, States | None]]:
    """The variable of each of a part's last axes, and the labels that it came with."""
    if isinstance(part, Gaussian):
        return [(STATE, part.labels[0] if part.labels else None)]
    if part.continuous:
        return [(STATE, tagged_labels(part.tags, len(part.sizes) - 1))]
    return list(zip(_AXES[name], part.declared[-len(_AXES[name]) :]))


def _in_order(name: str, part: Any, labels: dict[Name, Any]) -> Any:
    """A part with its axes in the order of the model's labels."""
    variables, found = zip(*_labels_in(name, part))
    wanted = [labels[variable] for variable in variables]
    if isinstance(part, Gaussian):
        if not any(found):
            return part
        mean, spread = relabelled(part.mean, [*found, None], [*wanted, None]), part._spread
        if spread.shape[-3] > 1:
            spread = relabelled(spread, [*found, None, None], [*wanted, None, None])
        return Gaussian.of(part.scope, mean, spread)
    if part.continuous:
        return part.arranged([*map(default_states, part.sizes[:-1]), *wanted])
    entries = zip(part.declared, part.sizes[: -len(wanted)])
    return part.bound([*[own or default_states(size) for own, size in entries], *wanted])


def _shape(part: Any) -> tuple[int, ...]:
    return tuple(part.mean.shape[:-1] if isinstance(part, Gaussian) else part.sizes)


def _labels(sizes: dict[Name, int], states: Any, parts: dict[str, Any]) -> dict[Name, Any]:
    """The labels in `states=`, or else those of any tables that have some."""
    if not isinstance(states, Mapping):
        raise ModelError(f'states= must be a dict such as {{"state": [...]}}, not a {type(states).__name__}')
    for name in states:
        if name not in sizes:
            raise ModelError(
                f"states= names {name!r}, which is not among {listing(sizes)}.{suggestion(name, sizes)}"
            )
    found: dict[Name, Any] = {name: checked_states(name, labels) for name, labels in states.items()}
    came = [(part, n, own) for part, given in parts.items() for n, own in _labels_in(part, given) if own]
    for part, name, labels in came:
        best = settled(preferred([own for _, other, own in came if other == name]))
        if order_of(labels, found.setdefault(name, best or default_states(sizes[name]))) is None:
            raise ModelError(f"{name} has the states {found[name]}, but {tuple(labels)} in {part}")
    for name, size in sizes.items():
        if len(found.setdefault(name, default_states(size))) != size:
            raise ModelError(f"states= gives {name} {len(found[name])} labels, but it has {size} states")
    return {name: found[name] for name in sizes}
