"""What every relational template has: attributes, grounding, and the verbs on whole attributes with their results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, final

import numpy as np

from pgmjax.contraction.semiring import marked_log
from pgmjax.core.aliases import Likelihood, NameOrNames, Seed
from pgmjax.core.arrays import Array, is_traced, log, namespace
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, TooLarge, listing, suggestion
from pgmjax.core.labels import GAP, Domain, Label, States, position
from pgmjax.core.module import Module
from pgmjax.core.names import Names, as_names
from pgmjax.factors.tables.factor import Factor, LazyLogs
from pgmjax.inference import engine
from pgmjax.inference.impossible import impossible_rows
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.inference.results import Marginals, MostProbable, has_numbers
from pgmjax.models.model import Model, listed
from pgmjax.models.relational.arguments import RELATIONAL_TEXTS, SkeletonLike, WorldEvidence
from pgmjax.models.relational.engine import AttributeArrays, GroundEngine, WorldEngine
from pgmjax.models.relational.given import GivenWorlds, Observations, chosen, encoded, gathered, index_of
from pgmjax.models.relational.grounding import GroundSize, GroundVariables
from pgmjax.models.relational.skeleton import Attribute, as_skeleton

if TYPE_CHECKING:
    import pandas as pd

# An exact answer plans each ground factor in Python, which beyond this many would take minutes.
PLANNED_SLOTS = 10**6


@final
class MostProbableWorld(MostProbable):
    """What a template's `most_probable` gives. It unpacks into `assignment` and `log_prob`.

    Attributes:
        log_prob: ln P(those states | given), for each world.
    """

    _leaves = "_world", "log_prob"
    _world: Observations

    def __init__(self, assignment: Observations, log_prob: Array) -> None:
        self.__dict__.update(_world=assignment, log_prob=log_prob)

    def _child_names(self) -> tuple[str, ...]:
        return "assignment", "log_prob"

    @property
    def assignment(self) -> Observations:
        """Each attribute's best labels, with an axis for each argument."""
        return self._world

    @property
    def cases(self) -> Cases:  # type: ignore[override]
        """The same states as `Cases`, with a column for each ground variable."""
        return self._world.to_cases()

    def __repr__(self) -> str:
        return repr(self._world).replace("Observations", "MostProbableWorld", 1)


@final
class Posteriors(Module):
    """The posterior of each ground variable of one attribute. `posteriors[label]` gives that of one state.

    Attributes:
        name: The attribute.
        values: The probabilities, with any axes of worlds, then the attribute's own axes, and last the states.
    """

    _leaves, _static = ("values",), ("_variables", "name")
    values: Array
    name: str
    _variables: GroundVariables
    # Gives the true logarithms. It does not pass through JAX.
    _logs: LazyLogs | None = None

    def __init__(self, variables: GroundVariables, name: str, values: Array) -> None:
        self.__dict__.update(_variables=variables, name=name, values=values)

    @classmethod
    def of(cls, given: GivenWorlds, name: str, found: AttributeArrays, impossible: Array | None) -> Self:
        """From what an engine found."""

        def shaped(array: Array) -> Array:
            shape = (*given.worlds, *given.variables.axes(name), len(array))
            return engine.rows_first(array, given, impossible).reshape(shape)

        values = shaped(found.values[name])
        logs = LazyLogs(values, lambda: shaped(found.in_logs(name)))
        return cls._of(_variables=given.variables, name=name, values=values, _logs=logs)

    @property
    def log_values(self) -> Array:
        """The logarithms of the `values`, which keep what is too small for those."""
        if self._logs is not None:
            return self._logs()
        return marked_log(self.values) if is_traced(self.values) else log(self.values)

    @property
    def states(self) -> States:
        """The labels of the last axis."""
        return self._variables.attributes[self.name].states

    def __getitem__(self, label: Label) -> Array:
        """The probability of one state, for every ground variable."""
        if (at := position(self.states, label)) == GAP:
            raise EvidenceError(f"{self.name} is indexed by one of its states ({listing(self.states)})")
        return namespace(self.values).take(self.values, at, axis=-1)

    __iter__ = None

    @property
    def _worlds(self) -> tuple[int, ...]:
        return tuple(self.values.shape[: -1 - len(self._variables.axes(self.name))])

    def __repr__(self) -> str:
        shape = getattr(self.values, "shape", ())
        lines = _first_lines([self]) if shape else ""
        return f"<Posteriors of {self.name}: {' x '.join(f'{size:,}' for size in shape)}{lines}>"

    def to_pandas(self) -> "pd.DataFrame":
        """The posteriors as a table.

        Returns:
            A DataFrame with a row for each ground variable, indexed by its objects, and a column for each state.
        """
        import pandas as pd

        labels = pd.Index(self.states, name=self.name, tupleize_cols=False)
        values = np.asarray(self.values).reshape(-1, len(labels))
        return pd.DataFrame(values, index_of(self._variables, self.name, self._worlds), labels)


@final
class WorldMarginals(Marginals):
    """The `Posteriors` of each attribute. `flat`, `stacked` and `to_pandas()` are by ground variable."""

    def __init__(self, posteriors: Mapping[str, Posteriors]) -> None:
        names = Names(posteriors)
        self.__dict__.update(_names=names, _ready=names, _posteriors=tuple(posteriors.values()))

    @property
    def flat(self) -> Array:
        """All probabilities end to end, after any axes of worlds."""
        return _by_ground_variable(self._posteriors).flat

    @property
    def stacked(self) -> Array:
        """(ground variables, states), after any axes of worlds, if all attributes have equally many states."""
        return _by_ground_variable(self._posteriors).stacked

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """All the posteriors as one table.

        Returns:
            A Series by (ground variable, state). For many worlds, a DataFrame with a row for each.
        """
        return _by_ground_variable(self._posteriors).to_pandas()

    def __repr__(self) -> str:
        return f"<WorldMarginals of {listing(self._names)}{_first_lines(self._posteriors)}>"


def _by_ground_variable(attributes: Sequence[Posteriors], most: int | None = None) -> Marginals:
    """Those of all the ground variables, or of the first few of each attribute."""
    names, labels, tables = list[str](), list[States](), []
    for each in attributes:
        count, size = each._variables.counts[each.name], len(each.states)
        names += (own := each._variables.names(each.name, np.arange(min(count, most or count))))
        labels += [each.states] * len(own)
        tables.append(each.values.reshape(*each._worlds, count * size)[..., : len(own) * size])
    return Marginals.of_flat(Domain(names, labels), namespace(*tables).concatenate(tables or [[]], -1), None)


def _first_lines(attributes: Sequence[Posteriors]) -> str:
    if not has_numbers(attributes) or any(np.ndim(each.values) == 0 or each._worlds for each in attributes):
        return ""
    total = sum(each._variables.counts[each.name] for each in attributes)
    return _by_ground_variable(attributes, 10)._lines(total)


class RelationalModel(Module, ABC):
    """The base of `PlateModel`, `PRM`, `RelationalMarkovNetwork` and `MarkovLogic`: a template for every skeleton.

    A skeleton lists the objects of a world. Grounding the template on it gives an ordinary network, with a *ground
    variable* such as `Grade(Ann,Logic)` for each attribute and each tuple of objects. The verbs take the skeleton
    first, and ask about whole attributes. A template is immutable, and a pytree whose leaves are the parameters
    that all its copies share.

    Attributes:
        attributes: The declaration of each `Attribute`, in order.
    """

    attributes: tuple[Attribute, ...]

    def _declare(self, attributes: Iterable[Attribute]) -> dict[str, Attribute]:
        declared = listed(attributes, (Attribute,), type(self).__name__)
        by_name = {attribute.name: attribute for attribute in declared}
        for attribute in declared:
            if by_name[attribute.name] is not attribute or declared.count(attribute) > 1:
                raise ModelError(f"the attribute {attribute.name} is declared twice")
        self.__dict__["attributes"] = tuple(declared)
        return by_name

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {listing([attribute.name for attribute in self.attributes])}>"

    @abstractmethod
    @documented(RELATIONAL_TEXTS)
    def size(self, skeleton: SkeletonLike) -> GroundSize:
        """How large the ground network would be, without grounding it.

        Returns:
            Its `variables`, its `factors`, the `slots` in all their scopes, and about how many `bytes` it takes.
        """

    @abstractmethod
    @documented(RELATIONAL_TEXTS)
    def ground(self, skeleton: SkeletonLike) -> Model:
        """The ordinary network that the template stands for on a skeleton.

        Returns:
            A network with a variable for each legal tuple of each attribute.

        Raises:
            TooLarge: If it would not fit in memory. That is known before any of it is built.
        """

    @property
    def _engine(self) -> WorldEngine:
        return GroundEngine(self)

    def _network(self, variables: GroundVariables) -> Model:
        """A network that starts with the ground variables. Any others are functions of those."""
        return self.ground(variables.skeleton)

    def _variables(self, skeleton: Any) -> GroundVariables:
        skeleton = as_skeleton(skeleton)
        return skeleton.memo.get(self.attributes, lambda: GroundVariables(self.attributes, skeleton))  # type: ignore[no-any-return]

    def _given(self, skeleton: Any, given: Any, likelihood: Any, log_likelihood: Any) -> GivenWorlds:
        return gathered(self._variables(skeleton), given, likelihood, log_likelihood)

    def _posed(self, given: GivenWorlds) -> Model:
        """`_network`, or one that agrees with it on the worlds in which `given` holds."""
        return self._unrolled(given.variables)

    def _unrolled(self, variables: GroundVariables) -> Model:
        self._check_plannable(variables, "")
        return self._network(variables)

    def _check_plannable(self, variables: GroundVariables, cause: str) -> None:
        if (size := self.size(variables.skeleton)).slots > PLANNED_SLOTS:
            raise TooLarge(
                f"{cause}an exact answer would have to plan {size.factors:,} ground factors with {size.slots:,} "
                f"variables in their scopes, over the limit of {PLANNED_SLOTS:,}. Use fewer objects, or "
                "pj.approximate.belief_propagation on model.ground(skeleton)."
            )

    def _asked(self, attributes: Any) -> list[str]:
        known = [attribute.name for attribute in self.attributes]
        asked: list[Any] = known if attributes is None else list(as_names(attributes))
        for name in asked:
            if name not in known:
                raise EvidenceError(
                    f"{name!r} is not an attribute ({listing(known)}).{suggestion(name, known)}"
                )
        return list(dict.fromkeys(asked))

    @documented(RELATIONAL_TEXTS)
    def encode(self, skeleton: SkeletonLike, given: WorldEvidence, *, gaps: NameOrNames = ()) -> Observations:
        """Read evidence once, into arrays that can be passed through `jit` and are quicker to use again.

        Args:
            gaps: The attributes whose gaps are real, and not a state such as "None" that `pandas.read_csv`
                took for one.

        Returns:
            `Observations`, which every verb takes as `given`.
        """
        if confirmed := self._asked(gaps):
            given = encoded(self._variables(skeleton), given, confirmed)
        return self._given(skeleton, given, None, None).hard

    @documented(RELATIONAL_TEXTS)
    def log_partition(
        self,
        skeleton: SkeletonLike,
        given: WorldEvidence | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """The log-partition function of the ground network, with the evidence fixed.

        Returns:
            ln of the summed weight of all the states that agree with `given`, as a number for each world. Without
            evidence it is ln Z.

        Example:
            >>> agree = pj.TemplateFactor(["X(u)", "X(v)"], [[2, 1], [1, 2]], where="u < v")
            >>> peers = pj.RelationalMarkovNetwork([pj.Attribute("X", "item")], [agree])
            >>> round(float(np.exp(peers.log_partition({"item": 4}))))
            216
        """
        return engine.total(self._engine, self._given(skeleton, given, likelihood, log_likelihood), False)

    @documented(RELATIONAL_TEXTS)
    def log_prob(
        self,
        skeleton: SkeletonLike,
        given: WorldEvidence | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """The log-probability of the evidence, with all that is not observed summed out.

        Returns:
            ln P(given), as a number for each world. It is -inf if the evidence is impossible.

        Example:
            >>> coins = pj.PlateModel([pj.Attribute("Heads", "coin")], [pj.TableCPD("Heads(c)", [], [0.2, 0.8])])
            >>> round(float(np.exp(coins.log_prob({"coin": 3}, {"Heads": [1, None, 0]}))), 2)
            0.16
        """
        return engine.total(self._engine, self._given(skeleton, given, likelihood, log_likelihood), True)

    @documented(RELATIONAL_TEXTS)
    def query(
        self,
        skeleton: SkeletonLike,
        variables: NameOrNames,
        given: WorldEvidence | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Factor:
        """The joint posterior of some ground variables.

        Args:
            variables: The name of one ground variable, such as `"Grade(Ann,Logic)"`, or a list of them.

        Returns:
            A `Factor` with their axes in that order, after any axes of worlds.

        Example:
            >>> mln = pj.MarkovLogic(["Smokes(person)", "Cancer(person)"], ["Smokes(x) => Cancer(x)"], [1.5])
            >>> mln.query({"person": ["A", "B"]}, "Cancer(A)", {"Smokes(A)": True}).values.round(3)
            array([0.182, 0.818])
        """
        known = self._given(skeleton, given, likelihood, log_likelihood)
        asked = _ground_variables(known.variables, variables)
        found = self._engine.joint(known.levelled(), list(map(str, asked)))
        return engine.as_factor(found, asked, known, impossible_rows(found.log_total, known))

    @documented(RELATIONAL_TEXTS)
    def marginals(
        self,
        skeleton: SkeletonLike,
        given: WorldEvidence | None = None,
        *,
        attributes: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> WorldMarginals:
        """The posterior of every ground variable, by attribute.

        Args:
            attributes: The attributes to ask about. By default they all are.

        Returns:
            `WorldMarginals`, which maps each attribute to its `Posteriors`.

        Example:
            >>> mln = pj.MarkovLogic(["Smokes(person)", "Cancer(person)"], ["Smokes(x) => Cancer(x)"], [1.5])
            >>> mln.marginals({"person": 2}, {"Smokes": [True, False]})["Cancer"][True].round(3)
            array([0.818, 0.5  ])
        """
        known = self._given(skeleton, given, likelihood, log_likelihood)
        found = self._engine.marginals(known.levelled(), asked := self._asked(attributes))
        impossible = impossible_rows(found.log_total, known)
        return WorldMarginals({name: Posteriors.of(known, name, found, impossible) for name in asked})

    @documented(RELATIONAL_TEXTS)
    def most_probable(
        self,
        skeleton: SkeletonLike,
        given: WorldEvidence | None = None,
        *,
        attributes: NameOrNames | None = None,
        k: int | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> MostProbableWorld:
        """The most probable joint state of the ground variables.

        Args:
            attributes: The attributes to maximise over, once the rest are summed out. By default they all are.
            k: How many of the best states to give, best first, on one more axis of worlds. Past the last possible
                one, there are gaps and a `log_prob` of -inf.

        Returns:
            A `MostProbableWorld`, with each attribute's labels as `assignment`, and ln P(those | given) as `log_prob`.

        Example:
            >>> coins = pj.PlateModel([pj.Attribute("Heads", "coin")], [pj.TableCPD("Heads(c)", [], [0.2, 0.8])])
            >>> coins.most_probable({"coin": 3}, {"Heads": [0, None, None]}).assignment["Heads"]
            array([0, 1, 1])
        """
        known = self._given(skeleton, given, likelihood, log_likelihood)
        if len(asked := self._asked(attributes)) == len(self.attributes):
            asked = self._asked(None)
        best = engine.best_states(self._engine, known, asked, k)
        return MostProbableWorld(chosen(known.variables, asked, best.codes), best.log_prob)

    @documented(RELATIONAL_TEXTS)
    def sample(
        self,
        skeleton: SkeletonLike,
        n: int | None = None,
        given: WorldEvidence | None = None,
        *,
        seed: Seed,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Observations:
        """Draw whole worlds exactly, given the evidence.

        Args:
            n: The number of draws. By default there is one, and the result has no axis for it.

        Returns:
            `Observations` of all the attributes, with an axis of draws after any axes of worlds.

        Example:
            >>> coins = pj.PlateModel([pj.Attribute("Heads", "coin")], [pj.TableCPD("Heads(c)", [], [0.2, 0.8])])
            >>> coins.sample({"coin": 3}, 100, seed=0)["Heads"].shape
            (100, 3)
        """
        known = self._given(skeleton, given, likelihood, log_likelihood)
        codes = engine.drawn_states(self._engine, known, 1 if n is None else n, seed).codes
        return chosen(known.variables, self._asked(None), codes[..., 0, :] if n is None else codes)

    @documented(RELATIONAL_TEXTS)
    def plan(
        self,
        skeleton: SkeletonLike,
        given: WorldEvidence | None = None,
        *,
        variables: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> PlanSummary:
        """What a question would cost, without answering it.

        Args:
            variables: With these ground variables, the question is their `query`. By default it is `log_partition`.

        Returns:
            A `PlanSummary`, with `flops`, `peak_bytes`, `width` and `feasible`.
        """
        known = self._given(skeleton, given, likelihood, log_likelihood)
        asked = _ground_variables(known.variables, () if variables is None else variables)
        return self._engine.plan(known, list(map(str, asked)))


def _ground_variables(variables: GroundVariables, asked: Any) -> Domain:
    """Some ground variables with their states, under the names that the ground network has for them."""
    found = list(map(variables.find, as_names(asked)))
    names = [variables.names(name, np.array([at]))[0] for name, at in found]
    states = {ground: variables.attributes[name].states for ground, (name, _) in zip(names, found)}
    every = Domain(states, states.values())
    return every.subset(every.numbered(names))
