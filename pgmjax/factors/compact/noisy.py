"""Independence of causal influence: noisy-OR, noisy-AND and noisy-MAX.

Each parent has a noisy effect, and the effects are folded into one. The tensor network is a chain, with an
auxiliary index for each partial result.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import ActiveLabels, ArrayLike, NameOrNames, StateLabels, TableLike
from pgmjax.core.arrays import Array, is_pandas, is_traced, log, namespace
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import Domain, States
from pgmjax.core.names import Name
from pgmjax.core.parameters import Axis, Tag, read_tagged, real_array
from pgmjax.factors.compact.base import CompactCPD, Lowering, ProbabilityRows, are_certain
from pgmjax.factors.compact.labelled import (
    Kind,
    active_labels,
    active_places,
    family,
    is_keyed,
    joined,
    normalised,
)
from pgmjax.factors.tables.checks import check_tables_fit

# The extra state of a parent that a relational model may leave out, and that then has no effect.
LEFT_OUT = ("left out",)


class FoldSteps(NamedTuple):
    """An operation, applied once for each parent. Which parent comes when does not matter."""

    # For each step, (partial results, effects): the number of the next partial result. Repeats are one object.
    tables: Sequence[Array]
    # How many partial results there are before each step, and after the last.
    counts: Sequence[int]

    def sole_effect(self, result: int) -> tuple[int, int] | None:
        """The start and the one effect, if every step must have it for the fold to end in `result`."""
        effects = set()
        for table in reversed(self.tables):
            if len(ways := np.argwhere(table == result)) != 1:
                return None
            result, effect = ways[0].tolist()
            effects.add(effect)
        return (result, effects.pop()) if len(effects) == 1 else None

    def absorbs(self, effects: Array) -> bool:
        """Whether each of these effects, given as a mask, decides the result whatever the other parents do."""
        # The order does not matter, so that parent may as well come last.
        return len(np.unique(self.tables[-1][:, effects], axis=0)) == 1


class Fold(NamedTuple):
    """The layout of a `FoldedCPD`."""

    steps: FoldSteps
    # The row of the effects for each state of each parent, end to end, and where each parent's begin.
    lines: Array
    starts: Array
    # (results, child's states); or if that is a parameter, its row for each result.
    output: Array
    # The child's states that one start, effect and result alone can give, each with those three.
    sole: Mapping[int, tuple[int, int, int]]


def fold_of(steps: FoldSteps, lines: Sequence[Sequence[int]], output: Array) -> Fold:
    """The layout for the rows of effects that each parent's states pick."""
    sole = {}
    for state, column in enumerate(output.T if output.ndim == 2 else ()):
        if len(results := np.flatnonzero(column)) == 1 and (way := steps.sole_effect(results[0])):
            sole[state] = (*way, int(results[0]))
    flat = np.array([line for own in lines for line in own], int)
    return Fold(steps, flat, np.cumsum([0, *map(len, lines)])[:-1], output, sole)


class FoldedCPD(CompactCPD):
    """Y depends on Z alone, which is a leak and each parent's effect combined by a symmetric operation."""

    @abstractmethod
    def _effects(self) -> Array:
        """Distributions over the effects, as rows for the layout's `lines` to pick."""

    @abstractmethod
    def _leak(self) -> Array:
        """The distribution of the partial result that the fold starts from."""

    def _output(self) -> Array:
        return self.signature.layout.output

    def with_repeated_parents(self, origins: Sequence[int], family: Domain) -> CompactCPD:
        """The CPD of a family in which parent i has the effects of this one's parent `origins[i]`."""
        *parents, child = family.names
        tables, states = self._repeated_effects(origins, family)
        # A noisy-OR or noisy-AND is a noisy-MAX whose levels are its calm state and the other.
        states[child] = tuple([self._own_states[self.child][at] for at in self._output().argmax(1)])
        return NoisyMax(child, parents, tables, self._leak(), states=states).bound(family.labels)

    def _repeated_effects(
        self, origins: Sequence[int], family: Domain
    ) -> tuple[list[Array], dict[Name, States]]:
        """Each parent's table of effects, and the labels of its rows."""
        fold, own, effects = self.signature.layout, self._own_states.labels, self._effects()
        tables, states = [], {}
        for parent, labels, origin in zip(family.names, family.labels, origins):
            table, states[parent] = (
                effects[fold.lines[fold.starts[origin] :][: len(own[origin])]],
                own[origin],
            )
            if labels[-1] == LEFT_OUT:
                table, states[parent] = joined([table, self._no_effect()[None]]), (*own[origin], LEFT_OUT)
            tables.append(table)
        return tables, states

    def _no_effect(self) -> Array:
        """The distribution of an effect that changes nothing."""
        return np.eye(self.sizes[-1], dtype=self._effects().dtype)[0]

    def _rows(self, codes: Array) -> ProbabilityRows:
        fold, effects, leak, output = self.signature.layout, self._effects(), self._leak(), self._output()
        xp = namespace(codes, effects, leak, output)
        lines = xp.asarray(fold.lines)[codes + fold.starts[:, None]]
        if xp is np:
            state, effects = np.broadcast_to(log(leak)[:, None], (len(leak), codes.shape[1])), log(effects).T
            for table, picked in zip(fold.steps.tables, lines):
                state = _step_in_logs(state, effects[:, picked], table)
            results, states = np.nonzero(output.T)[::-1]
            rows = np.full((output.shape[1], codes.shape[1]), -np.inf)
            np.logaddexp.at(rows, states, state[results] + np.log(output[results, states])[:, None])
            return ProbabilityRows(rows.T, True)
        dtype = xp.result_type(effects, leak, float)
        state, done = xp.broadcast_to(xp.asarray(leak, dtype)[:, None], (len(leak), codes.shape[1])), 0
        for _, (table, *repeats) in groupby(fold.steps.tables, id):
            picked = xp.asarray(effects, dtype)[lines[done : (done := done + 1 + len(repeats))]]
            state = _steps_in_values(state, picked.transpose(0, 2, 1), table)
        return ProbabilityRows(xp.matmul(state.T, output, precision="highest"), False)

    def _network(self, lowering: Lowering, indices: Sequence[int]) -> None:
        fold, effects, leak, output = self.signature.layout, self._effects(), self._leak(), self._output()
        *parents, child = indices
        sizes, groups = self.sizes, defaultdict(list)
        if (state := lowering.constants.get(child, -1)) in fold.sole:
            start, effect, result = fold.sole[state]
            lowering.add((), leak[start : start + 1])
            lowering.add((child,), output[result] * (np.arange(sizes[-1]) == state))
            for size in sorted(set(sizes[:-1])):
                axes = [axis for axis in range(len(parents)) if sizes[axis] == size]
                lowering.add_stack([(parents[i],) for i in axes], effects[self._lines(axes), effect])
            return
        check_tables_fit(f"the chain of {self.title()}", int(self._network_entries()), self.scope, "")
        certain = not is_traced(effects, leak) and are_certain(effects, leak)
        partial = lowering.chain(sorted(parents), fold.steps.counts, certain)
        # All chains take their causes in the model's order, so that one sweep can carry them side by side.
        for at, axis in enumerate(sorted(range(len(parents)), key=parents.__getitem__)):
            groups[id(fold.steps.tables[at]), sizes[axis]].append((at, axis))
        for members in groups.values():
            first = members[0][0]
            moves = fold.steps.tables[first].T[:, :, None] == np.arange(fold.steps.counts[first + 1])
            picked = effects[self._lines([axis for _, axis in members])]
            tables = sum(
                picked[:, :, effect, None, None] * move[None, None] for effect, move in enumerate(moves)
            )
            lowering.add_stack(
                [(parents[axis], partial[at], partial[at + 1]) for at, axis in members], tables
            )
        lowering.add(partial[:1], leak)
        lowering.add((partial[-1], child), output)

    def _lines(self, axes: list[int]) -> Array:
        """(parents, states): the rows of the effects for some parents of one size."""
        fold = self.signature.layout
        return fold.lines[fold.starts[axes][:, None] + np.arange(self.sizes[axes[0]])]

    def _network_entries(self) -> float:
        counts = np.array(self.signature.layout.steps.counts, float)
        return float(counts[:-1] @ counts[1:] * max(self.sizes[:-1], default=1) + counts[-1] * self.sizes[-1])

    def _decoupling(self) -> Sequence[int]:
        return list(self.signature.layout.sole)

    def _depends_on(self, context: Mapping[int, int]) -> Sequence[int]:
        fold, effects = self.signature.layout, self._effects()
        own = [effects[lines] for lines in np.split(fold.lines, fold.starts[1:])]
        if any(
            fold.steps.absorbs(own[axis][state] > 0) for axis, state in context.items() if axis < len(own)
        ):
            return ()
        return [axis for axis, rows in enumerate(own) if (rows != rows[0]).any()]

    def _is_function(self) -> bool:
        return are_certain(self._effects(), self._leak(), self._output())


def _step_in_logs(state: Array, effect: Array, table: Array) -> Array:
    """(results, rows) after one more parent, whose effect is (effects, rows)."""
    order = np.argsort(table, axis=None, kind="stable")
    before, own = np.divmod(order, table.shape[1])
    starts = np.searchsorted(table.ravel()[order], np.arange(table.max() + 1))
    return np.logaddexp.reduceat(state[before] + effect[own], starts, axis=0)


def _steps_in_values(state: Array, effects: Array, table: Array) -> Array:
    """`_step_in_logs` for traced probabilities, over several parents that share a table."""

    def step(state: Array, effect: Array) -> tuple[Array, None]:
        empty = jax.numpy.zeros((table.max() + 1, state.shape[1]), state.dtype)
        return empty.at[table].add(state[:, None] * effect[None]), None

    return step(state, effects[0])[0] if len(effects) == 1 else jax.lax.scan(step, state, effects)[0]


@lru_cache(maxsize=64)
def _maxima(parents: int, levels: int) -> FoldSteps:
    check_result_fits(4 * levels**2, "a noisy-MAX's pairs of levels", "Use fewer levels, or a TableCPD.")
    table = np.maximum.outer(np.arange(levels), np.arange(levels))
    return FoldSteps((table,) * parents, (levels,) * (parents + 1))


class _NoisyGate(FoldedCPD):
    """A parent in its triggering state may force the child into its own, and so may a leak."""

    KINDS: ClassVar[Mapping[str, Kind]] = {"probs": "chances", "leak": "chances"}
    TRIGGERED_BY_ON: ClassVar[bool]

    def __init__(
        self,
        child: Name,
        parents: NameOrNames,
        probs: TableLike,
        leak: ArrayLike = 0.0,
        *,
        on: ActiveLabels | None = None,
        states: StateLabels | None = None,
    ) -> None:
        domain, title = family(child, parents, states, is_keyed(probs)), f"the CPD of {child}"
        probs = real_array(probs, f"{title}: probs", Axis("the parents", tuple(domain.names[:-1])))
        leak = real_array(leak, f"{title}: leak")
        if probs.shape != (len(domain) - 1,) or leak.shape:
            raise ModelError(
                f"{title} needs a number in probs for each of its {len(domain) - 1} parents and one leak, "
                f"but they have shapes {probs.shape} and {leak.shape}"
            )
        self._build(domain, (2,) * len(domain), active_labels(on, domain), probs=probs, leak=leak)

    def parameter_axes(self, name: str, states: Domain) -> list[Axis]:
        return [Axis("the parents", tuple(self.parents))]

    def _layout(self, axes: Domain) -> Fold:
        on: Any = self.signature.spec
        count = len(axes) - 1
        triggers = np.array(active_places(on, axes, range(count + 1))) ^ (not self.TRIGGERED_BY_ON)
        lines = np.where(triggers[:-1, None] == np.arange(2), np.arange(count)[:, None], count)
        calm = 1 - int(triggers[-1])
        output = np.eye(2)[[calm, 1 - calm]]
        return Fold(_maxima(count, 2), lines.ravel(), 2 * np.arange(count), output, {calm: (0, 0, 0)})

    def _effects(self) -> Array:
        probs = self.parameters["probs"]
        probs = joined([probs, np.zeros(1, probs.dtype)])
        return namespace(probs).stack([1 - probs, probs], 1)

    def _leak(self) -> Array:
        leak = self.parameters["leak"]
        return namespace(leak).stack([1 - leak, leak])

    def _rows(self, codes: Array) -> ProbabilityRows:
        probs, leak, fold = self.parameters["probs"], self.parameters["leak"], self.signature.layout
        if namespace(codes, probs, leak) is not np:
            return super()._rows(codes)
        with np.errstate(divide="ignore"):
            spared = np.log1p(-np.append(probs, 0))[fold.lines]
            calm = spared[codes + fold.starts[:, None]].sum(0) + np.log1p(-leak)
        return ProbabilityRows(np.stack([calm, log(-np.expm1(calm))], 1)[:, fold.output.argmax(0)], True)

    def _free_parameters(self) -> int:
        return len(self.scope)


@final
@documented
class NoisyOr(_NoisyGate):
    """A binary child that each parent may turn on, independently of the others.

    P(child is off) = (1 - leak) times the product of (1 - prob) over the parents that are on.

    Args:
        probs: For each parent, the chance that it alone turns the child on. A dict is read by the parents' names.
        leak: The chance that the child is on with no parent on.

    Example:
        >>> pj.NoisyOr("y", ["a", "b"], probs=[0.8, 0.5], leak=0.1).values[..., 1]
        array([[0.1 , 0.55],
               [0.82, 0.91]])
    """

    TRIGGERED_BY_ON = True


@final
@documented
class NoisyAnd(_NoisyGate):
    """A binary child that each parent may block by being off, independently of the others.

    P(child is on) = (1 - leak) times the product of (1 - prob) over the parents that are off.

    Args:
        probs: For each parent, the chance that it blocks the child when it is off. A dict is read by the parents'
            names.
        leak: The chance that the child fails with every parent on.

    Example:
        >>> pj.NoisyAnd("y", ["a", "b"], probs=[0.8, 0.5], leak=0.1).values[..., 1]
        array([[0.09, 0.18],
               [0.45, 0.9 ]])
    """

    TRIGGERED_BY_ON = False


@final
@documented
class NoisyMax(FoldedCPD):
    """A graded child that takes the highest level that any parent, or the leak, draws.

    The child's states are the levels, from the lowest up.

    Args:
        effects: An item for each parent. It is a table with a distribution over the levels for each of the parent's
            states; or one distribution for when the parent is on, in which case it draws the lowest level when off.
        leak: A distribution over the levels, for the causes that the model leaves out. By default there are none.

    Example:
        >>> pj.NoisyMax("y", ["a"], [[0.2, 0.5, 0.3]], leak=[0.9, 0.1, 0]).values[1]
        array([0.18, 0.52, 0.3 ])
    """

    KINDS: ClassVar[Mapping[str, Kind]] = {"effects": "rows", "leak": "rows"}

    def __init__(
        self,
        child: Name,
        parents: NameOrNames,
        effects: TableLike,
        leak: TableLike | None = None,
        *,
        on: ActiveLabels | None = None,
        states: StateLabels | None = None,
    ) -> None:
        domain, title = family(child, parents, states, is_keyed(effects)), f"the CPD of {child}"
        levels, arrays = Axis(child, len(domain) - 1), {}
        tables, tags = per_parent(effects, domain, levels)
        if leak is not None:
            arrays["leak"], own = read_tagged(leak, f"{title}: leak", "leak", levels)
            tags += own
        rows = [table[None] if table.ndim == 1 else table for table in tables]
        shapes = {each.shape[1:] for each in rows} | {each.shape for each in arrays.values()}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
            raise ModelError(f"{title}: each effect, and the leak, needs one probability for each level")
        flags = tuple([table.ndim == 1 for table in tables])
        sizes = [2 if flag else len(table) for flag, table in zip(flags, tables)]
        arrays["effects"] = joined(rows) if rows else np.zeros((0, *shape))
        self._build(domain, [*sizes, *shape], (flags, active_labels(on, domain)), tags, **arrays)

    def _layout(self, axes: Domain) -> Fold:
        spec: Any = self.signature.spec
        flags, on = spec
        active = iter(active_places(on, axes, np.flatnonzero(flags).tolist()))
        lines: list[list[int]] = []
        first = 0
        for flag, size in zip(flags, axes.sizes):
            # The last row of the effects is the lowest level for sure.
            lines.append(([first, -1], [-1, first])[next(active)] if flag else [*range(first, first + size)])
            first += 1 if flag else size
        return fold_of(_maxima(len(flags), axes.sizes[-1]), lines, np.eye(axes.sizes[-1]))

    def _effects(self) -> Array:
        effects = normalised(self.parameters["effects"])
        return joined([effects, np.eye(1, self.sizes[-1], dtype=effects.dtype)])

    def _leak(self) -> Array:
        return normalised(self.parameters.get("leak", np.eye(1, self.sizes[-1])[0]))

    def _free_parameters(self) -> int:
        return (len(self.parameters["effects"]) + ("leak" in self.parameters)) * (self.sizes[-1] - 1)


def per_parent(effects: Any, domain: Domain, columns: Axis) -> tuple[list[Array], list[Tag]]:
    """An array for each parent, from a list of them or by name, and the tags that they have once joined."""
    *parents, child = domain.names
    if is_pandas(effects, "DataFrame"):
        # A row for each parent, or for each parent and state.
        rows = {key: effects.loc[key] for key in effects.index.unique(0)}
        effects = rows if is_keyed(effects) or rows.keys() == set(parents) else list(rows.values())
    if is_keyed(effects):
        effects = [effects[name] for name in parents] if set(effects.keys()) == set(parents) else None
    if not np.iterable(effects) or len(effects := list(effects)) != len(parents):
        raise ModelError(
            f"the CPD of {child} needs effects for each of its {len(parents)} parents ({listing(parents)})"
        )
    tables, tags, start = [], list[Tag](), 0
    for at, (name, each) in enumerate(zip(parents, effects)):
        table, own = read_tagged(
            each, f"the CPD of {child}: the effect of {name}", "effects", Axis(name, at), columns
        )
        end = start + (len(table) if table.ndim > 1 else 1)
        tables.append(table)
        tags += [tag._replace(rows=(start, end)) for tag in own]
        start = end
    return tables, tags
