"""A directed template on a skeleton: all that does not depend on its parameters, and the networks made from that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import final

import numpy as np

from pgmjax.core.arrays import Array, joint_states
from pgmjax.core.caching import lazy
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import Domain, States
from pgmjax.core.names import Names
from pgmjax.factors.compact.base import SMALL, TableOrCompact
from pgmjax.factors.compact.noisy import LEFT_OUT
from pgmjax.factors.compact.symmetric import SymmetricCPD
from pgmjax.factors.tables.block import Block, Form
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.models.conditional import ConditionalBayesianNetwork, EncapsulatedCPD
from pgmjax.models.networks import BayesianNetwork
from pgmjax.models.relational.families import (
    Aggregator,
    Candidate,
    Dependency,
    Families,
    Related,
    families,
    ground_cycle,
)
from pgmjax.models.relational.grounding import GroundSize, GroundVariables, ground_network

# --- A ground CPD as a small network: deterministic helpers work out what the template CPD reads.
#
# A gate passes on a candidate's state, or says that its guard failed. An aggregate is a `SymmetricCPD`.

# Up to this many entries a table is no worse than a chain, and all its children can share it.
FEW = 64


@final
class Recipe:
    """Its variables are numbered: the slots, then the helpers' children in order, and last the child."""

    def __init__(
        self, dependency: Dependency, candidates: Sequence[Sequence[Candidate]], slots: Sequence[States]
    ) -> None:
        self.labels, self.slots = list(slots), len(slots)
        self.helpers: list[TableOrCompact] = []
        # The variables that the template CPD reads, and which of its own parents each one stands for.
        self.parents: list[int] = []
        self.origins: list[int] = []
        for origin, (parent, own) in enumerate(zip(dependency.parents, candidates)):
            if isinstance(parent, Related) and (parent.aggregate or not dependency.repeats):
                self.parents.append(self._aggregate(parent, own, dependency.labels[origin]))
            else:
                self.parents += self._gated(own, self.parents)
            self.origins += [origin] * (len(self.parents) - len(self.origins))
        self.labels.append(dependency.labels[-1])
        self.domain = Domain(range(len(self.labels)), self.labels)
        self.family = self.domain.subset([*self.parents, len(self.labels) - 1])
        # Whether the template must be rebuilt for more or fewer parents, or for some that may be left out.
        as_written = list(range(len(dependency.parents))), dependency.labels
        self.is_repeated = (self.origins, self.family.labels) != as_written

    def last(self, template: TableOrCompact) -> TableOrCompact:
        """The template CPD, on the variables that it reads."""
        if self.is_repeated:
            return template.with_repeated_parents(self.origins, self.family)  # type: ignore[union-attr, no-any-return]
        return template.renamed(self.family)

    def whole(self, template: TableOrCompact) -> TableOrCompact:
        """One CPD of the child given the slots: a table if that is small, and otherwise the network."""
        last, ends = self.last(template), self.domain.subset([*range(self.slots), len(self.labels) - 1])
        own = prod(template.sizes)
        small = max(FEW, own if template.as_table() else min(own, SMALL))
        if prod(ends.sizes) <= small and prod(last.sizes) <= max(small, SMALL):
            table = last.to_table()
            entries = table.parameters[self._read].reshape(ends.sizes)
            return TableCPD.of(ends.names, entries, ends.labels, table.is_log, table.fits_float32)
        if not self.helpers and last.scope == ends.names:
            return last
        network = ConditionalBayesianNetwork([*self.helpers, last], ends.names[:-1], self.domain)
        return EncapsulatedCPD(ends.names[-1], ends.names[:-1], network, output=ends.names[-1]).bound(
            ends.labels
        )

    @lazy
    def _read(self) -> tuple[Array, ...]:
        """The state of each of `parents`, for each joint state of the slots."""
        sizes = self.domain.sizes[: self.slots]
        states = list(joint_states(sizes))
        for helper in self.helpers:
            codes = [states[parent] for parent in helper.parents]
            table = helper.as_table()
            rows = table.values[tuple(codes)] if table else helper.rows(np.stack(codes))[0]  # type: ignore[union-attr]
            states.append(np.broadcast_to(rows.argmax(-1), prod(sizes)))
        return tuple([states[parent] for parent in self.parents])

    def _gated(self, candidates: Sequence[Candidate], taken: Sequence[int]) -> list[int]:
        """A different variable for each candidate: its own slot, where nothing has taken or may withhold that."""
        variables, used = [], set(taken)
        for candidate in candidates:
            slot, (slots, holds) = candidate.slot, self._holds(candidate)
            if slot in used or not holds.all():
                labels = self.labels[slot] + (() if holds.all() else (LEFT_OUT,))
                slot = self._function(
                    slots, np.where(holds, np.indices(holds.shape)[0], len(labels) - 1), labels
                )
            used.add(slot)
            variables.append(slot)
        return variables

    def _holds(self, candidate: Candidate) -> tuple[list[int], Array]:
        """The candidate's slot and those that its guard tests, and the guard's truth as a table over them."""
        slots = list(dict.fromkeys([candidate.slot, *[slot for slot, _ in candidate.tests]]))
        states = np.indices([len(self.labels[slot]) for slot in slots])
        outcome = np.zeros(states.shape[1:], int)
        for bit, (slot, wanted) in enumerate(candidate.tests):
            outcome += (states[slots.index(slot)] == wanted) << bit
        return slots, candidate.truth >> outcome & 1 == 1

    def _function(self, parents: list[int], states: Array, labels: States) -> int:
        table = (states[..., None] == np.arange(len(labels))).astype(float)
        scope = Names([*parents, len(self.labels)])
        return self._add(TableCPD.of(scope, table, (*[self.labels[i] for i in parents], labels)), labels)

    def _add(self, helper: TableOrCompact, labels: States) -> int:
        self.helpers.append(helper)
        self.labels.append(labels)
        return len(self.labels) - 1

    def _aggregate(self, related: Related, candidates: Sequence[Candidate], labels: States) -> int:
        fewest, most = self._selected(candidates)
        if most > 1 and not related.aggregate:
            raise ModelError(f"{related} may be {most} objects at once, so it needs an aggregate=")
        states = self.labels[candidates[0].slot] if candidates else (0, 1)
        aggregator = Aggregator(related, states, labels, len(candidates), not fewest)
        if not candidates:
            return self._function([], np.array(labels.index(aggregator(0))), labels)
        parents, effects = self._gated(candidates, ()), np.array([*aggregator.effects, 0], object)
        sizes = [len(self.labels[parent]) for parent in parents]
        values = sorted(set(effects[: max(sizes)]))
        table = (effects[:, None] == np.array(values, object)).astype(float)
        child = len(self.labels)
        try:
            helper = SymmetricCPD(
                child,
                parents,
                aggregator.operation,
                table[: sizes[0]] if len(set(sizes)) == 1 else [table[:size] for size in sizes],
                values=values,
                output=aggregator,
                states={**{parent: self.labels[parent] for parent in parents}, child: labels},
            )
        except ModelError as error:
            # The aggregator's own complaint is in the user's terms.
            raise error.__cause__ or error from None
        return self._add(helper, labels)

    def _selected(self, candidates: Sequence[Candidate]) -> tuple[int, int]:
        """Bounds on how many guards hold at once. They are exact for a selector, which all the guards test."""
        tables = [self._holds(candidate) for candidate in candidates]
        shared = set.intersection(*[set(slots) for slots, _ in tables]) if tables else set()
        fewest, most = sum(bool(holds.all()) for _, holds in tables), len(tables)
        for slot in shared:
            rows = [
                np.moveaxis(t, slots.index(slot), 0).reshape(len(self.labels[slot]), -1)
                for slots, t in tables
            ]
            fewest = max(fewest, np.sum([each.all(1) for each in rows], 0).min())
            most = min(most, np.sum([each.any(1) for each in rows], 0).max())
        return fewest, most


# --- A directed template on a skeleton: all that does not depend on its parameters, and the networks made from that.

# How many variables of a cycle are named.
_SHOWN = 40


@final
class Layout:
    """Groups of children that share a recipe: of every ground variable, or of the ancestors of some."""

    def __init__(
        self,
        variables: GroundVariables,
        dependencies: Sequence[Dependency],
        recursive: bool,
        last: Array | None,
    ) -> None:
        if last is None:
            found = [
                (at, group) for at, each in enumerate(dependencies) for group in families(variables, each)
            ]
        else:
            found = list(_ancestral(variables, dependencies, last))
        if recursive and (cycle := ground_cycle(variables, [group for _, group in found])):
            shown = cycle if len(cycle) <= _SHOWN else [*cycle[: _SHOWN - 1], "...", cycle[0]]
            raise ModelError(f"the ground network has a cycle: {' -> '.join(map(str, shown))}")
        self.origins, self.scopes = [at for at, _ in found], [group.scopes for _, group in found]
        if last is None:
            self.domain = variables.domain
        else:
            kept = np.sort(np.concatenate([last[:0], *[scopes[:, -1] for scopes in self.scopes]]))
            self.domain, self.scopes = variables.subset(kept), [np.searchsorted(kept, s) for s in self.scopes]
        self.recipes = []
        for (at, group), scopes in zip(found, self.scopes):
            with self._grounding(scopes):
                slots = [self.domain.labels[number] for number in scopes[0, :-1]]
                self.recipes.append(Recipe(dependencies[at], group.candidates, slots))

    @contextmanager
    def _grounding(self, scopes: Array) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise ModelError(f"grounding {self.domain.names[scopes[0, -1]]}: {error}") from None

    def closed(self, templates: Sequence[TableOrCompact]) -> BayesianNetwork:
        """The network with one CPD for each ground variable."""
        blocks = []
        for at, scopes, recipe in zip(self.origins, self.scopes, self.recipes):
            with self._grounding(scopes):
                blocks += _placed(recipe.whole(templates[at]), scopes, self.domain, 0)
        return ground_network(self.domain, blocks, BayesianNetwork)

    def opened(self, templates: Sequence[TableOrCompact]) -> BayesianNetwork:
        """The same with the helpers as further variables, so that even a child of many parents is in a block.

        The templates' blocks come first, in the order of `origins`.
        """
        domain, families, helpers = self._helpers
        blocks = []
        for at, scopes, recipe in zip(self.origins, families, self.recipes):
            with self._grounding(scopes):
                limit = FEW if recipe.is_repeated else SMALL
                blocks += _placed(recipe.last(templates[at]), scopes, domain, limit)
        return ground_network(domain, blocks + helpers, BayesianNetwork)

    @lazy
    def _helpers(self) -> tuple[Domain, list[Array], list[Block]]:
        """The variables, with those of the helpers; what each template reads; and the helpers' blocks."""
        count = sum(len(scopes) * len(recipe.helpers) for scopes, recipe in zip(self.scopes, self.recipes))
        GroundSize(count, count, count).check()
        labels, widened = list(self.domain.labels), []
        for scopes, recipe in zip(self.scopes, self.recipes):
            fresh = len(labels) + np.arange(len(scopes) * len(recipe.helpers)).reshape(len(scopes), -1)
            labels += recipe.labels[recipe.slots : -1] * len(scopes)
            widened.append(np.hstack([scopes[:, :-1], fresh, scopes[:, -1:]]))
        domain = (
            Domain([*self.domain.names, *[f"aggregate {at}" for at in range(count)]], labels)
            if count
            else self.domain
        )
        blocks = [
            block
            for scopes, recipe in zip(widened, self.recipes)
            for helper in recipe.helpers
            for block in _placed(helper, scopes[:, np.array(helper.scope)], domain, FEW)
        ]
        return (
            domain,
            [s[:, np.array(recipe.family.names)] for s, recipe in zip(widened, self.recipes)],
            blocks,
        )


def _placed(cpd: TableOrCompact, scopes: Array, domain: Domain, small: int) -> list[Block]:
    """A CPD on each row of numbers: one block for a table or what is `small` as one, and otherwise one a row."""
    scopes = scopes.astype(np.int32)
    if table := cpd.to_table() if prod(cpd.sizes) <= small else cpd.as_table():
        form = Form(scopes.tobytes(), len(scopes), table.sizes, False, table.is_log, True)
        return [Block(form, table.parameters, table.fits_float32)]
    return [
        Block(
            Form(row.tobytes(), 1, cpd.sizes, False, False, True, True),
            cpd.renamed(domain.subset(row)),
            True,
        )
        for row in scopes
    ]


def _ancestral(
    variables: GroundVariables, dependencies: Sequence[Dependency], last: Array
) -> Iterator[tuple[int, Families]]:
    """The families of some ground variables, then of their parents, and so on."""
    waiting, done = np.unique(last), set[int]()
    while len(waiting):
        done.update(waiting.tolist())
        GroundSize(len(done), len(done), len(done)).check()
        parents = set[int]()
        for at, dependency in enumerate(dependencies):
            which = waiting - variables.starts[dependency.child.name]
            which = which[(which >= 0) & (which < variables.counts[dependency.child.name])]
            for group in families(variables, dependency, which) if len(which) else ():
                parents.update(group.scopes.ravel().tolist())
                yield at, group
        waiting = np.array(sorted(parents - done), np.int64)
