"""A plate model and what is given of it: which attributes take part, and which of those are hidden."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from math import prod
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.exact import ORDINARY_DEPTH, may_be_masked, mended
from pgmjax.contraction.recurrence import any_of
from pgmjax.contraction.semiring import REDOING
from pgmjax.core.arrays import Array, is_traced, marked_where, namespace, traced_dtype, unshared
from pgmjax.core.caching import lazy
from pgmjax.core.labels import GAP
from pgmjax.core.matrices import add_at, look_up
from pgmjax.core.options import current_options
from pgmjax.inference.evidence import Weights
from pgmjax.models.relational.families import parent_numbers
from pgmjax.models.relational.given import GivenWorlds, Observations
from pgmjax.models.relational.plates.schedule import Arithmetic, BucketSchedule, Link, PlateTerm
from pgmjax.models.relational.skeleton import Atom


class TemplateTable(NamedTuple):
    """A template CPD as a table, whose axes are its `atoms`: the parents and then the child."""

    atoms: tuple[Atom, ...]
    table: Array
    is_log: bool


@final
class PlateQuestion:
    """`families` has parents first. Only the ancestors of what is `asked` or given take part.

    An attribute that is complete is looked up in the tables. So is one with gaps that nothing else
    needs, whose table gains a column of ones for those. Any other is hidden.
    """

    def __init__(
        self,
        families: Mapping[str, TemplateTable],
        given: GivenWorlds,
        asked: Iterable[str],
        best: bool = False,
        seed: Any = None,
    ) -> None:
        self.families, self.given, self.variables = families, given, given.variables
        self.worlds, counts, asked = prod(given.worlds), given.variables.counts, set(asked)
        floats = self.floats
        self.dtype = traced_dtype([array for array, _ in floats], given.hard, seed)
        self.arithmetic = Arithmetic(
            self.dtype, any(is_traced(array) and not is_log for array, is_log in floats)
        )
        self.xp = self.arithmetic.xp
        self.asked = frozenset(asked)
        self.may_be_masked = may_be_masked([array for array, is_log in floats if is_log], ORDINARY_DEPTH)
        self.codes: dict[str, Array] = {
            name: codes.reshape(prod(given.hard.worlds), counts[name])
            for name, codes in given.hard.codes.items()
            if is_traced(codes) or (codes != GAP).any()
        }
        needed, read = {*self.codes, *given.soft, *asked}, {*given.soft, *asked}
        for name in reversed(list(families)):
            if name in needed and counts[name]:
                read.update(parents := [atom.name for atom in families[name].atoms[:-1]])
                needed.update(parents)
        self.needed = [name for name in families if name in needed and counts[name]]
        self.known = {name for name in self.codes if name in given.hard.complete or name not in read}
        self.hidden = [name for name in self.needed if name not in self.known]
        self.last = frozenset(asked if best else ())
        for *others, child in [families[name].atoms for name in self.needed]:
            for parent in others:
                # This refuses a child whose parent does not exist.
                if parent.name in self.variables.legal or not counts[parent.name]:
                    self._link(child, parent)

    @property
    def floats(self) -> list[tuple[Array, bool]]:
        """Each table and each piece of soft evidence, and whether it is in logarithms."""
        return [(each.table, each.is_log) for each in self.families.values()] + [*self.given.soft.values()]

    @lazy
    def schedule(self) -> BucketSchedule:
        """Term i is that of `needed[i]`."""
        terms = tuple(
            PlateTerm(
                atoms[-1], tuple(dict.fromkeys(atom for atom in atoms[::-1] if atom.name not in self.known))
            )
            for atoms in [self.families[name].atoms for name in self.needed]
        )
        key = self.variables, terms, self.last
        return self.variables.skeleton.memo.get(key, lambda: BucketSchedule(*key))

    @property
    def key(self) -> Hashable:
        """All that does not depend on the numbers."""
        atoms = tuple([family.atoms for family in self.families.values()])
        given = tuple(self.codes), tuple(self.given.soft), self.given.hard.complete
        return self.schedule, atoms, given, self.may_be_masked

    def outline(self) -> "PlateQuestion":
        """The question without its numbers."""
        return self.holding(dict.fromkeys(self.families), {}, {}, 0)

    def holding(
        self, logs: dict[str, Array], codes: dict[str, Array], soft: dict[str, Array], worlds: int
    ) -> "PlateQuestion":
        """The same question of other log-tables, codes and logarithms of soft evidence, which may be traced."""
        other, hard = copy(self), Observations(self.variables, {}, self.given.hard.complete)
        other.families = {
            name: TemplateTable(each.atoms, logs[name], True) for name, each in self.families.items()
        }
        weights = {name: Weights(each, True) for name, each in soft.items()}
        other.given = GivenWorlds(self.variables, hard, weights, (worlds,))
        other.codes, other.worlds, other.dtype = codes, worlds, traced_dtype(logs)
        other.arithmetic = Arithmetic(other.dtype, False)
        other.xp = other.arithmetic.xp
        return other

    def exactly(
        self, function: Callable[..., Any], *static: Hashable, more: Any = (), in_logs: bool = False
    ) -> Any:
        """`function(self, *more, *static)`, and again with exact sums if the totals that it gives first are doubted."""
        found, given = function(self, *more, *static), self.given
        if not self.may_be_masked:
            return found
        seen = {name: given.hard.codes[name] for name in self.codes}
        hard = Observations(self.variables, seen, given.hard.complete)
        arrays = (
            [each.table for each in self.families.values()],
            [each.entries for each in given.soft.values()],
        )
        families = tuple([(name, each._replace(table=None)) for name, each in self.families.items()])
        soft = tuple([(name, each.is_log) for name, each in given.soft.items()])
        how = function, static, families, soft, given.worlds, self.asked, bool(self.last)
        return mended(found, _again, *arrays, hard, more, static=how, in_logs=in_logs)

    def size(self, name: str) -> int:
        """How many states an attribute has."""
        return len(self.variables.attributes[name].states)

    def of_parent(self, codes: Array, child: Atom, parent: Atom) -> Array:
        """From codes whose last axis is a parent's variables, those for each of the child's."""
        return codes if parent == child else self._link(child, parent).inward(codes)

    def _link(self, child: Atom, parent: Atom) -> Link:
        variables = self.variables

        def made() -> Link:
            numbers = parent_numbers(variables, child, parent, variables.bindings(child))
            return Link(numbers - variables.starts[parent.name], variables.counts[parent.name])

        return variables.skeleton.memo.get((variables, child, parent), made)

    def marked(self, total: Array) -> Array:
        """NaN for each world that a concrete call would have refused. A factor marks the derivative too."""
        if self.dtype is None:
            return total
        xp = self.xp
        wrong = xp.zeros(1, bool)
        for array, _ in self.floats:
            wrong |= xp.isnan(array).any() if is_traced(array) else False
        for name, codes in self.codes.items():
            least = 0 if name in self.given.hard.complete else GAP
            wrong = wrong | any_of((codes < least) | (codes >= self.size(name)), (1,))
        return marked_where(wrong, total)

    def result(self, array: Array) -> Array:
        """Floats in the precision of the question. Concrete ones were worked out in float64."""
        return array.astype(current_options().dtype, copy=False) if self.dtype is None else array


def _again(tables: list[Array], weights: list[Array], hard: Observations, more: Any, how: Any) -> Any:
    function, static, families, soft, worlds, asked, best = how
    families = {name: each._replace(table=table) for (name, each), table in zip(families, tables)}
    soft = {name: Weights(entries, is_log) for (name, is_log), entries in zip(soft, weights)}
    given = GivenWorlds(hard._variables, hard, soft, worlds)
    return function(PlateQuestion(families, given, asked, best), *more, *static)


# --- All copies of one template CPD, once what is known has been looked up in it.


@final
class Copies:
    """The term numbered `number`, whose rows `link` takes to those of a bucket.

    If the known atoms have few joint states, it is enough to tally how often each occurs in each outer
    row. Then only integers are handled for each copy, however many hidden states there are.
    """

    def __init__(self, question: PlateQuestion, number: int, link: Link) -> None:
        self.question, self.link, self.name = question, link, question.needed[number]
        self.atoms, self.table, self.is_log = question.families[self.name]
        self.slots = question.schedule.terms[number].slots
        self.known = [atom for atom in dict.fromkeys(self.atoms) if atom not in self.slots]
        self.has_gaps = self.name in question.known and self.name not in question.given.hard.complete
        self.rows, self.hidden = len(link.outer), tuple([question.size(slot.name) for slot in self.slots])
        self.shape = (*self.table.shape[:-1], self.table.shape[-1] + self.has_gaps)
        self.states = prod([self.shape[self.atoms.index(atom)] for atom in self.known])
        weighed = self.name in question.given.soft or (
            self.name in question.codes and self.name in question.hidden
        )
        # Only sums can be made exact, and not their products with a tally.
        self.is_tallied = not weighed and REDOING.get() != "exactly" and self.states * link.count <= self.rows

    @property
    def entries(self) -> int:
        """About how many numbers it takes for each world."""
        return self.rows + prod(self.hidden) * (self.link.count if self.is_tallied else self.rows)

    def total(self) -> Array:
        """The product over the copies in each outer row, times what is given of their child."""
        arithmetic, table = self.question.arithmetic, unshared(self.table)
        if self.has_gaps:
            widths = [(0, 0)] * (table.ndim - 1) + [(0, 1)]
            table = namespace(table).pad(table, widths, constant_values=1 - self.is_log)
        table = arithmetic.lift(self._arranged(table), self.is_log)
        if self.is_tallied:
            return arithmetic.powers(table, self._tally)
        numbers = look_up(table, self._places)
        for own in self._weights():
            numbers = numbers + own.reshape(
                *own.shape[:-2], *[1] * (numbers.ndim - own.ndim), *own.shape[-2:]
            )
        return self.link.total(arithmetic.xp.broadcast_to(numbers, (*numbers.shape[:-1], self.rows)))

    def counts(self, shares: Array) -> Array:
        """How often each entry is read, if the slots' states have these (*states, worlds, outer rows) shares."""
        xp, entries = self.question.xp, self._arranged(np.arange(prod(self.shape)).reshape(self.shape))
        if self.is_tallied:
            tally = xp.broadcast_to(self._tally, (*shares.shape[-2:], self.states)).astype(shares.dtype)
            shares = xp.tensordot(shares, tally, 2, **({} if xp is np else {"precision": "highest"}))
        else:
            entries, shares = xp.broadcast_arrays(
                xp.take(entries, self._places, -1), self.link.inward(shares)
            )
        counts = add_at(xp.zeros(prod(self.shape), shares.dtype), entries, shares.ravel())
        return counts.reshape(self.shape)[..., : self.table.shape[-1]]

    def _arranged(self, table: Array) -> Array:
        """The table as (*the states of the slots, the joint states of the known atoms)."""
        order = [*self.slots, *self.known]
        grid = np.indices([self.shape[self.atoms.index(atom)] for atom in order], sparse=True)
        return table[tuple([grid[order.index(atom)] for atom in self.atoms])].reshape(*self.hidden, -1)

    @lazy
    def _places(self) -> Array:
        """(worlds or 1, rows or 1): the joint state of the known atoms. A gap is one state more."""
        question, places = self.question, np.zeros((1, 1), np.int32)
        for atom in self.known:
            codes, size = question.codes[atom.name], self.shape[self.atoms.index(atom)]
            if self.has_gaps and atom.name == self.name:
                codes = namespace(codes).where(codes == GAP, size - 1, codes)
            # A traced code that is out of range makes its own world NaN, and must not stray into another.
            codes = codes.clip(0, size - 1) if is_traced(codes) else codes
            places = places * size + question.of_parent(codes, self.atoms[-1], atom)
        return places

    @lazy
    def _tally(self) -> Array:
        """(worlds or 1, outer rows, joint states)"""
        worlds, count = len(self._places), self.link.count
        firsts = (np.arange(worlds)[:, None] * count + self.link.outer) * self.states
        cells, length = (firsts + self._places).ravel(), worlds * count * self.states
        tally = (
            jax.numpy.zeros(length, np.int32).at[cells].add(1)
            if is_traced(cells)
            else np.bincount(cells, None, length)
        )
        return tally.reshape(worlds, count, self.states)

    def _weights(self) -> list[Array]:
        """What is given of the child, as numbers with an axis for its states if it is hidden."""
        question, size = self.question, self.question.size(self.name)
        lift, codes, found = question.arithmetic.lift, question.codes.get(self.name), []
        if (weights := question.given.soft.get(self.name)) is not None:
            soft = weights.entries.reshape(-1, self.rows, size).transpose(2, 0, 1)
            if self.name in question.known:
                soft = namespace(soft, codes).take_along_axis(soft, question.codes[self.name][None], 0)[0]
            found.append(lift(soft, weights.is_log))
        if codes is not None and self.name not in question.known:
            allowed = (codes[None] == np.arange(size)[:, None, None]) | (codes[None] == GAP)
            found.append(lift(namespace(allowed).where(allowed, 0.0, -np.inf), True))
        return found
