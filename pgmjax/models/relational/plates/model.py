"""Plate models, and their engine."""

from collections.abc import Iterable
from typing import Any, final

import jax
import networkx as nx
import numpy as np

from pgmjax.contraction.exact import doubted
from pgmjax.contraction.semiring import Logs, Values
from pgmjax.core.aliases import NameOrNames
from pgmjax.core.arrays import Array, finite, is_traced, marked_unless, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.factors.compact.base import TableOrCompact
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.relational.arguments import RELATIONAL_TEXTS, SkeletonLike, WorldEvidence
from pgmjax.models.relational.engine import AttributeArrays, GroundEngine
from pgmjax.models.relational.families import Related
from pgmjax.models.relational.given import GivenWorlds, Observations, gathered
from pgmjax.models.relational.plates import elimination
from pgmjax.models.relational.plates.question import PlateQuestion, TemplateTable
from pgmjax.models.relational.prm import PRM
from pgmjax.models.relational.skeleton import Attribute


@final
class PlateModel(PRM):
    """A `PRM` in which every parent is an atom over arguments that its child has too, with no cycle of attributes.

    The verbs eliminate one whole attribute at a time, with its copies as an array axis. Where the plates do not allow
    that, they go through the ground network, and `must_unroll` says why.

    Args:
        attributes: The declaration of each `Attribute`.
        cpds: A table or compact CPD for each attribute, whose variables are atoms such as `"Grade(s, c)"`.

    Example:
        >>> attributes = [pj.Attribute("Bent", "coin"), pj.Attribute("Heads", ["coin", "toss"])]
        >>> bent = pj.TableCPD("Bent(c)", [], [0.5, 0.5])
        >>> heads = pj.TableCPD("Heads(c, t)", ["Bent(c)"], [[0.5, 0.5], [0, 1]])
        >>> coins = pj.PlateModel(attributes, [bent, heads])
        >>> coins.marginals({"coin": 2, "toss": 2}, {"Heads": [[1, 1], [1, 0]]})["Bent"][1].round(2)
        array([0.8, 0. ])
    """

    _LEAVES_SHARDING_TO_XLA = True

    def __init__(self, attributes: Iterable[Attribute], cpds: Iterable[TableOrCompact]) -> None:
        super().__init__(attributes, cpds)
        for child, parents, *_ in self._dependencies:
            for parent in parents:
                if isinstance(parent, Related):
                    raise ModelError(f"the CPD of {child} has a related parent ({parent}), which needs a PRM")
        if self._recursive:
            cycle = [parent for parent, _ in nx.find_cycle(self.graph)]
            raise ModelError(f"the attributes form a cycle: {' -> '.join([*cycle, cycle[0]])}")

    @documented(RELATIONAL_TEXTS)
    def must_unroll(
        self, skeleton: SkeletonLike, given: WorldEvidence | None = None, *, attributes: NameOrNames = ()
    ) -> list[str]:
        """What keeps a question from being answered plate by plate, and sends it through the ground network.

        Args:
            attributes: With these, the question is their `marginals`. By default it is `log_prob` or `sample`.

        Returns:
            The hidden attributes that cannot be eliminated whole. The list is empty if nothing has to be grounded.
        """
        known = gathered(self._variables(skeleton), given, None)
        return list(PlateQuestion(self._families(), known, self._asked(attributes)).schedule.stuck)

    def _families(self) -> dict[str, TemplateTable]:
        """The CPDs as tables, parents first. One whose traced parameters are not valid is NaN."""
        found = {}
        for (child, parents, *_), cpd in zip(self._dependencies, self._checked()):
            table = cpd.to_table()
            entries = table.to_factor().parameters
            if is_traced(entries):
                valid = table.is_valid() & cpd.is_valid()
                entries = marked_unless(valid, entries)
            found[child.name] = TemplateTable((*parents, child), entries, table.is_log)  # type: ignore[arg-type]
        return {name: found[name] for name in nx.topological_sort(self.graph)}

    @property
    def _engine(self) -> "PlateEngine":
        return PlateEngine(self)

    def _expected(self, given: GivenWorlds, weights: Array) -> tuple[Array, dict[str, Array]]:
        if (question := self._engine.question(given)) is None:
            return super()._expected(given, weights)
        return question.exactly(elimination.expected_counts, more=(weights,))  # type: ignore[no-any-return]


@final
class PlateEngine(GroundEngine):
    """It eliminates whole attributes. The k best tie a plate's objects together, and so need the ground network."""

    template: PlateModel

    @lazy
    def families(self) -> dict[str, TemplateTable]:
        """The model's tables."""
        return self.template._families()

    def question(self, given: GivenWorlds, asked: Iterable[str] = (), **more: Any) -> PlateQuestion | None:
        """The question, or None if it has to be unrolled and that is within the limit."""
        question = PlateQuestion(self.families, given, asked, **more)
        if not (stuck := question.schedule.stuck):
            return question
        cause = f"{listing(stuck)} cannot be eliminated plate by plate, and "
        self.template._check_plannable(given.variables, cause)
        return None

    def log_prob(self, given: GivenWorlds) -> Array:
        question = self.question(given)
        return super().log_prob(given) if question is None else question.exactly(elimination.log_total)

    log_partition = log_prob

    def marginals(self, given: GivenWorlds, asked: list[str]) -> AttributeArrays:
        if (question := self.question(given, asked)) is None:
            return super().marginals(given, asked)
        total, values = question.exactly(elimination.marginals, tuple(asked), Values)

        def in_logs(name: str) -> Array:
            return question.exactly(elimination.marginals, (name,), Logs, in_logs=True)[1][name]

        return AttributeArrays(total, values, in_logs)

    def best(self, given: GivenWorlds, asked: list[str]) -> StateArrays:
        question, plain = self.question(given, asked, best=True), self.question(given)
        if question is None or plain is None:
            return super().best(given, asked)
        total, codes, log_prob = question.exactly(_best, tuple(asked))
        return StateArrays(
            total, codes, log_prob=log_prob if is_traced(log_prob) else np.minimum(log_prob, 0)
        )

    def draw(self, given: GivenWorlds, draws: int, seed: Any) -> StateArrays:
        if (question := self.question(given, seed=seed)) is None:
            return super().draw(given, draws, seed)
        total, codes = elimination.draws(question, draws, seed)
        return StateArrays(total, _end_to_end(codes.values(), (question.worlds, draws)))

    def plan(self, given: GivenWorlds, asked: list[str]) -> PlanSummary:
        if asked or (question := PlateQuestion(self.families, given, ())).schedule.stuck:
            return super().plan(given, asked)
        return elimination.plan(question)


def _best(question: PlateQuestion, asked: tuple[str, ...]) -> tuple[Array, Array, Array]:
    """The greatest log-weights, the codes that have them, and ln of their posteriors."""

    def log_total(given: GivenWorlds) -> Array:
        return elimination.log_total(PlateQuestion(question.families, given, ()))

    xp, given, counts = question.xp, question.given, question.variables.counts
    (best, found), total = elimination.best(question), log_total(given)
    codes = {name: xp.broadcast_to(found.get(name, 0), (question.worlds, counts[name])) for name in asked}
    # The choice has no derivative. Under a trace the probability of what was chosen is found again to get it.
    weight = question.result(best) if question.dtype is None else log_total(_also(given, codes))
    if question.may_be_masked:
        best = doubted(best, (total == np.inf) | (weight == np.inf))
    with np.errstate(invalid="ignore"):
        return best, _end_to_end(codes.values(), (question.worlds,)), weight - finite(total)


def _end_to_end(codes: Iterable[Array], shape: tuple[int, ...]) -> Array:
    """Each attribute's (*shape, variables) codes as an engine gives them, with the variables first."""
    parts = [np.zeros((*shape, 0), np.int32), *codes]
    return namespace(*parts).concatenate(parts, -1, dtype=np.int32).T


def _also(given: GivenWorlds, codes: dict[str, Array]) -> GivenWorlds:
    """What is given, and (worlds, variables) codes that agree with it for the whole of some attributes."""
    variables, hard = given.variables, given.hard
    shaped = {
        name: jax.numpy.broadcast_to(a, given.worlds + variables.axes(name)) for name, a in hard.codes.items()
    }
    shaped |= {name: array.reshape(given.worlds + variables.axes(name)) for name, array in codes.items()}
    return given._replace(hard=Observations(variables, shaped, hard.complete.union(codes)))
