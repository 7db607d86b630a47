"""All the ground formulas of a model, with no weights yet; and the Markov network that weights make of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple, final

import numpy as np

from pgmjax.core.arrays import Array, namespace
from pgmjax.core.errors import ImpossibleEvidence, TooLarge, listing
from pgmjax.core.labels import Domain
from pgmjax.factors.tables.block import Block
from pgmjax.models.networks import MarkovNetwork
from pgmjax.models.relational.grounding import Bindings, GroundSize, copies, ground_network
from pgmjax.models.relational.logic.circuit import Circuit, Gate, TruthTable, pruned, row_keys
from pgmjax.models.relational.logic.grammar import Formula, Predicate, as_written
from pgmjax.models.relational.logic.world import FALSE, STATES, TRUE, World


class FormulaGroup(NamedTuple):
    """Groundings that are one truth table on rows of variables. Each row stands for `counts` of them."""

    # The number of their formula's weight, or None if they must hold.
    weight: int | None
    scopes: Array
    truth: Array
    counts: Array


@final
class GroundFeatures:
    """The variables are the `atoms` that evidence leaves unknown, and then the helpers that `gates` define.

    Weighted formula i has `satisfied[i]` groundings that are true whatever those are, and the rest in `groups`.
    For evidence that a verb will be given `again`, the known atoms stay, in no factor, and a broken rule is a zero.
    """

    def __init__(
        self, world: World, formulas: Sequence[Formula], hard: Sequence[Formula], again: bool = False
    ) -> None:
        self.world, self.atoms, self._again = world, world.unknown(), again
        if again:
            self.atoms = np.arange(world.variables.count)
        self.groups: list[FormulaGroup] = []
        self.satisfied = np.zeros(len(formulas))
        self._circuit, self._slots = Circuit(world), 0
        for weight, formula in [*enumerate(formulas), *[(None, each) for each in hard]]:
            try:
                self._add_formula(formula, weight)
            except TooLarge as error:
                raise TooLarge(f"{formula.text}: {error}") from None
        for predicate in world.predicates.values():
            if predicate.exclusive:
                self._add_exclusion(predicate)
        self.gates = self._renumber()
        self.domain = world.variables.subset(self.atoms)
        if helpers := [f"#{at}" for at in range(sum(len(gate.outputs) for gate in self.gates))]:
            self.domain = Domain(self.domain.names + helpers, self.domain.labels + (STATES,) * len(helpers))

    def left_out(self, weights: Array) -> Array:
        """How many true groundings of each formula a network that is not `whole` does not weigh."""
        undecided = np.zeros(len(weights))
        for weight, _, _, counts in self.groups:
            if weight is not None:
                undecided[weight] += counts.sum()
        return self.satisfied + undecided * (weights > 0)

    def network(self, weights: Array, *, whole: bool = True) -> MarkovNetwork:
        """The product of `exp(weight)` for each true grounding, and of zero for each broken rule.

        Unless it is to be `whole`, it lacks the constant for those that are `left_out`, so that no factor is above 1.
        """
        blocks: list[Block] = []
        for weight, scopes, truth, counts in self.groups:
            if weight is None:
                blocks += copies(scopes, truth.astype(float), is_log=False)
                continue
            table = weights[weight] * truth.astype(weights.dtype)
            table = (
                table if whole else table - namespace(table).where(weights[weight] > 0, weights[weight], 0)
            )
            (block,) = copies(scopes, table, is_log=True)
            if counts.max() > 1:
                stack = counts.astype(weights.dtype).reshape(-1, *[1] * table.ndim) * table[None]
                block = block._replace(form=block.form._replace(stacked=True), parameters=stack)
            blocks.append(block)
        for outputs, inputs, truth in self.gates:
            table = np.stack([~truth, truth], -1).astype(float)
            blocks += copies(np.column_stack([inputs, outputs]), table, is_log=False)
        if (whole and self.satisfied.any()) or not len(self.domain):
            total = (weights * self.satisfied.astype(weights.dtype)).sum() * whole
            blocks += copies(np.empty((1, 0), int), namespace(total).asarray(total), is_log=True)
        return ground_network(self.domain, blocks)

    def _add_formula(self, formula: Formula, weight: int | None) -> None:
        node, free = formula.opened(must_hold=weight is None)
        if not all(self.world.skeleton.size(formula.classes[name]) for name in free):
            return
        bindings, satisfied, violated = pruned(node, formula.classes, free, self.world)
        always, never = self._add(self._circuit.piece(node, formula.classes, bindings), weight)
        if weight is not None:
            self.satisfied[weight] = satisfied + always
        elif violated is not None or len(never):
            self._broken(f"{formula.text}{self._where(formula, violated or bindings.take(never))}")

    def _add_exclusion(self, predicate: Predicate) -> None:
        numbers = blocks_of(predicate, self.world)
        wires = self.world.wires_at(predicate.name, numbers)
        for row in np.flatnonzero(((wires == TRUE).sum(1) > 1) | (wires == FALSE).all(1))[:1]:
            names = self.world.variables.subset(np.sort(numbers[row])).names
            return self._broken(f"{predicate}: exactly one of ({listing(names)}) must be true")
        for piece in self._circuit.exactly_one(wires) if wires.size else ():
            self._add(piece, None)

    def _add(self, piece: TruthTable, weight: int | None) -> tuple[int, Array]:
        """Keep the rows that are undecided. Of the others, count the true ones and list the false."""
        always, never, tables = 0, [np.empty(0, int)], defaultdict(list)
        for rows, scopes, truth in piece.residuals(keep_whole=True):
            if truth.ndim:
                tables[truth.tobytes()].append(scopes)
            elif truth:
                always += len(rows)
            else:
                never.append(rows)
        for table, parts in tables.items():
            scopes = np.vstack(parts)
            _, firsts, counts = np.unique(row_keys(scopes), return_index=True, return_counts=True)
            truth = np.frombuffer(table, bool).reshape((2,) * scopes.shape[1])
            self.groups.append(FormulaGroup(weight, scopes[firsts], truth, counts))
            self._slots += self.groups[-1].scopes.size
        GroundSize(len(self.atoms), 0, self._slots).check()
        return always, np.concatenate(never)

    def _broken(self, rule: str) -> None:
        if self.world.informed and not self._again:
            raise ImpossibleEvidence(f"the evidence breaks the rule {rule}")
        self.groups.append(FormulaGroup(None, np.empty((1, 0), int), np.array(False), np.ones(1, int)))

    def _where(self, formula: Formula, bindings: Bindings) -> str:
        objects = self.world.skeleton.objects
        chosen = [
            f"{as_written(name)} = {objects[formula.classes[name]][column[0]]}"
            for name, column in bindings.columns.items()
        ]
        return f", where {listing(chosen)}" if chosen else ""

    def _renumber(self) -> list[Gate]:
        """Number the variables from 0, leaving out the helpers that evidence has made idle."""
        first, gates = self.world.variables.count, list[Gate]()
        needed = np.zeros(sum(len(gate.outputs) for gate in self._circuit.gates), bool)

        def need(scopes: Iterable[Array]) -> None:
            for each in scopes:
                needed[each[each >= first] - first] = True

        need(group.scopes for group in self.groups)
        for outputs, inputs, truth in reversed(self._circuit.gates):
            if (rows := needed[outputs - first]).any():
                gates.append(Gate(outputs[rows], inputs[rows], truth))
                need([gates[-1].inputs])
        number = np.concatenate([self.atoms, first + np.flatnonzero(needed)]).searchsorted
        self.groups = [group._replace(scopes=number(group.scopes)) for group in self.groups]
        del self._circuit
        return [Gate(number(outputs), number(inputs), truth) for outputs, inputs, truth in reversed(gates)]


def blocks_of(predicate: Predicate, world: World) -> Array:
    """The numbers of a predicate's atoms, in rows of which exactly one is true."""
    shape, count = world.variables.shape(predicate.name), world.variables.counts[predicate.name]
    GroundSize(0, 0, count).check()
    others = [axis for axis in range(len(shape)) if axis not in predicate.exclusive]
    numbers = np.arange(count).reshape(shape).transpose(*others, *predicate.exclusive)
    rows, length = (prod(shape[axis] for axis in axes) for axes in (others, predicate.exclusive))
    return world.variables.starts[predicate.name] + numbers.reshape(rows, length)
