"""What an engine for worlds finds, and the one that answers through a template's ground network."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pgmjax.core.arrays import Array, namespace
from pgmjax.core.errors import TooLarge
from pgmjax.inference.engine import BaseEngine, Engine, JointArrays, StateArrays, as_factors
from pgmjax.inference.evidence import Asked, Evidence
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.model import Model
from pgmjax.models.relational.given import GivenWorlds, for_network

if TYPE_CHECKING:
    from pgmjax.models.relational.template import RelationalModel


class AttributeArrays(NamedTuple):
    """The (states, variables, worlds) posteriors of each attribute, and a way to their true logarithms."""

    log_total: Array
    values: dict[str, Array]
    in_logs: Callable[[str], Array]


class WorldEngine(BaseEngine[GivenWorlds, list[str]]):
    """It is asked about whole attributes, whose variables lie end to end. `joint` and `plan` take ground variables."""

    @abstractmethod
    def joint(self, given: GivenWorlds, asked: list[str]) -> JointArrays:
        """The joint posterior of some ground variables."""

    @abstractmethod
    def marginals(self, given: GivenWorlds, asked: list[str]) -> AttributeArrays:
        """The posterior of every ground variable of some attributes."""


class GroundEngine(WorldEngine):
    """Any template's. A subclass answers what it can without grounding, and leaves the rest to this."""

    def __init__(self, template: "RelationalModel") -> None:
        self.template = template

    def log_partition(self, given: GivenWorlds) -> Array:
        engine, evidence = on_network(self.template._posed(given), given)
        return engine.log_partition(evidence)

    def log_prob(self, given: GivenWorlds) -> Array:
        engine, evidence = on_network(self.template._unrolled(given.variables), given)
        return engine.log_prob(evidence)

    def joint(self, given: GivenWorlds, asked: list[str]) -> JointArrays:
        engine, evidence = on_network(self.template._posed(given), given)
        return engine.joint(evidence, engine.variables.asked(asked))

    def marginals(self, given: GivenWorlds, asked: list[str]) -> AttributeArrays:
        engine, evidence = on_network(self.template._posed(given), given)
        names = {name: given.variables.names(name) for name in asked}
        ground = engine.variables.asked([each for own in names.values() for each in own])
        found, flat = engine.marginals(evidence, ground), evidence._replace(shape=(evidence.rows,))
        factors = as_factors(found, ground.discrete, engine.variables, flat, None)

        def stacked(name: str, in_logs: bool = False) -> Array:
            own = [factors[each].log_values if in_logs else factors[each].values for each in names[name]]
            size = len(given.variables.attributes[name].states)
            return namespace(*own).stack(own, 1).T if own else np.empty((size, 0, evidence.rows))

        values = {name: stacked(name) for name in asked}
        return AttributeArrays(found.log_total, values, lambda name: stacked(name, in_logs=True))

    def best(self, given: GivenWorlds, asked: list[str]) -> StateArrays:
        engine, evidence = on_network(self.template._posed(given), given)
        return engine.best(evidence, _ground(engine, given, asked))

    def k_best(self, given: GivenWorlds, asked: list[str], k: int) -> StateArrays:
        engine, evidence = on_network(self.template._posed(given), given)
        ground = _ground(engine, given, asked)
        return engine.k_best(evidence, ground, engine.ranks(evidence, ground, k))

    def draw(self, given: GivenWorlds, draws: int, seed: Any) -> StateArrays:
        engine, evidence = on_network(self.template._posed(given), given)
        return engine.draw(evidence, draws, seed)

    def plan(self, given: GivenWorlds, asked: list[str]) -> PlanSummary:
        try:
            network = self.template._posed(given)
        except TooLarge:
            size = self.template.size(given.variables.skeleton)
            return PlanSummary(size.factors, size.bytes, 0, False)
        return network.plan(variables=asked, **for_network(given))


def on_network(network: Model, given: GivenWorlds) -> tuple[Engine, Evidence]:
    """A ground network's engine, and what is given as its evidence."""
    return network._engine, network._evidence(**for_network(given))


def _ground(engine: Engine, given: GivenWorlds, asked: list[str]) -> Asked:
    """The variables of some attributes. With all of them come the network's helpers, which they decide."""
    variables = given.variables
    if asked == list(variables.attributes):
        return engine.variables.asked(None)
    return engine.variables.asked([each for name in asked for each in variables.names(name)])
