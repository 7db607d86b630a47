"""A model of discrete time as two slices of CPDs, with its schedules and its tied rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.core.arrays import Array, is_pandas, is_traced, marked_unless, namespace
from pgmjax.core.errors import EvidenceError, ModelError, is_whole
from pgmjax.core.labels import Domain
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import real_array
from pgmjax.factors.composite import selected
from pgmjax.factors.cpd import Sample, Weighted, standard_form
from pgmjax.factors.tables.checks import check_unrollable
from pgmjax.factors.tables.factor import axes_of
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.learning.settings import check_keys
from pgmjax.models.networks import BayesianNetwork


def margins_of(cpds: Iterable[Any]) -> list[Array]:
    """How far each traced probability of some discrete CPDs is from ruling something out."""
    found: list[Array] = []
    for cpd in filter(is_traced, cpds):
        leaves = () if cpd.continuous else zip(jax.tree.leaves(cpd), cpd.leaf_kinds(), strict=True)
        found += [p * (1 - p) if kind == "chances" else p for p, (_, kind) in leaves if kind != "real"]
    return found


def entries_of(cpd: Any) -> tuple[Array, bool]:
    """The normalised rows of `as_table`, and whether they are logarithms. Traced ones that are not valid are NaN."""
    cpd = cpd.as_table().settled()
    if not is_traced(table := cpd.parameters):
        return table, cpd.is_log
    return marked_unless(cpd.is_valid() & (table < np.inf).all(), cpd.to_factor().parameters), cpd.is_log


def given_states(cpd: Any, codes: Mapping[Name, Any]) -> Any:
    """The CPD once those of its parents that are in `codes` have these states."""
    if codes.keys().isdisjoint(cpd.parents):
        return cpd
    if cpd.continuous:
        key = tuple([codes.get(name, slice(None)) for name in cpd.discrete])
        kept = [name for name in cpd.discrete if name not in codes]
        picks = np.arange(prod(cpd.sizes)).reshape(cpd.sizes)[key]
        return selected([cpd], kept, picks, "to change from step to step")
    table = cpd.to_table()
    axes = {name: codes.get(name, slice(None)) for name in table.scope}
    if not is_traced(table):
        # A parent that matters only at other steps is no parent at this one.
        entries = table.parameters[
            tuple([a if isinstance(a, slice) else slice(a, a + 1) for a in axes.values()])
        ]
        for axis, name in enumerate(table.parents):
            if name not in codes and (entries == entries.take([0], axis)).all():
                axes[name] = 0
    kept = [axis for axis, key in enumerate(axes.values()) if isinstance(key, slice)]
    scope, declared = Names([table.scope[a] for a in kept]), tuple([table.declared[a] for a in kept])
    return TableCPD.of(
        scope, table.parameters[tuple(axes.values())], declared, table.is_log, table.fits_float32
    )


# --- A model of discrete time as two slices of CPDs, and the variables whose states follow a schedule.


@final
@dataclass(frozen=True)
class Previous:
    """A variable one step earlier."""

    name: Name

    def __repr__(self) -> str:
        name, lag = origin(self)
        return f"previous({name!r}{f', {lag}' * (lag > 1)})"


def carrier(name: Name, lag: int) -> Name:
    """The variable that holds what another was so many steps before."""
    return ("past", name, lag) if lag else name


def origin(node: Name) -> tuple[Name, int]:
    """The variable of which a node is an earlier value, and by how many steps."""
    match node:
        case Previous(("past", name, int(lag))):
            return name, lag + 1
        case Previous(name):
            return name, 1
    return node, 0


def previous(name: Name, lag: int = 1) -> Previous:
    """A variable of the step before, as a parent in a `DBN`'s step or in a joint posterior of neighbouring steps.

    Args:
        name: The variable.
        lag: How many steps back. A lag above 1 is for the graph of `DBN.learn`, which adds the variables that
            carry the value that far.

    Returns:
        A name that stands for the variable at that earlier step.

    Example:
        >>> pj.TableCPD("rain", [pj.previous("rain")], [[0.7, 0.3], [0.4, 0.6]]).parents
        [previous('rain')]
    """
    if isinstance(name, Previous):
        raise ModelError(
            f"previous({name}) reaches two steps back. For DBN.learn, write previous({name.name!r}, 2). "
            "Otherwise carry the older value in a variable of its own, whose "
            f"parent is {name}: a TableCPD of numpy.eye(states) or, if it is continuous, a LinearGaussian with "
            "weights=[1] and a tiny std, such as 1e-6 of its scale. An LDS can copy it exactly, with no noise."
        )
    if isinstance(name, list | set | dict):
        raise ModelError(f"previous takes one name, not {name!r}")
    if not is_whole(lag, 1):
        raise ModelError(f"a lag is a whole number of steps, from 1, not {lag!r}")
    return Previous(carrier(name, int(lag) - 1))


def plain(name: Name) -> Name:
    """A variable's name, whichever step it is of."""
    return name.name if isinstance(name, Previous) else name


def earlier(names: Iterable[Name]) -> list[Previous]:
    """Those of some names that are of the step before."""
    return [name for name in names if isinstance(name, Previous)]


class Schedule(NamedTuple):
    """A variable's state at each step, as bytes so that they hash and compare by value."""

    name: Name
    packed: bytes
    cyclic: bool

    @property
    def codes(self) -> Array:
        """The positions of those states."""
        return np.frombuffer(self.packed, np.int32)


class TwoSlices(NamedTuple):
    """Each variable's CPD in the `first` slice and in every later `step`. `states` has the scheduled ones too."""

    variables: Names
    states: Domain
    first: dict[Name, Any]
    step: dict[Name, Any]
    schedules: tuple[Schedule, ...] = ()
    # For some of the step's CPDs, the row that each row follows in a fit.
    ties: tuple[tuple[Name, bytes], ...] = ()

    @property
    def parents(self) -> set[Name]:
        """Whatever is a parent in either slice."""
        return {name for cpds in (self.first, self.step) for cpd in cpds.values() for name in cpd.parents}

    @property
    def interface(self) -> Names:
        """The variables that have a child in the next slice."""
        parents = self.parents
        return Names([name for name in self.variables if Previous(name) in parents])

    @property
    def both_slices(self) -> Domain:
        """The labels in a slice, and in the one before."""
        return Domain([*self.states, *map(Previous, self.states)], self.states.labels * 2)

    def in_standard_form(self) -> "TwoSlices":
        """The template that an engine takes. A CPD that serves in every slice is still one object."""
        step = {name: standard_form(cpd) for name, cpd in self.step.items()}
        first = {n: step[n] if cpd is self.step[n] else standard_form(cpd) for n, cpd in self.first.items()}
        return TwoSlices(self.variables, self.states, first, step, self.schedules, self.ties)

    def scheduled(self, start: Any, steps: int) -> tuple[dict[Name, Array], Array]:
        """Each scheduled variable's codes at some steps, now and one step earlier, and whether they all exist."""
        found, valid, parents, times = {}, True, self.parents, start + np.arange(steps, dtype=np.int32)
        for schedule in self.schedules:
            name, codes = schedule.name, namespace(times).asarray(schedule.codes)
            if not schedule.cyclic:
                # The last step's state is not needed if it only has a bearing on the next.
                reach = len(codes) + (name not in parents)
                valid = valid & (start + steps <= reach)
                if not is_traced(valid) and not valid:
                    raise EvidenceError(
                        f"the schedule of {name} reaches {reach:,} steps, but {start + steps:,} are needed. "
                        "Give a longer one, or cyclic=True to repeat it."
                    )
            found[name], found[Previous(name)] = codes[times % len(codes)], codes[(times - 1) % len(codes)]
        return found, valid

    def unroll(self, n: int) -> BayesianNetwork:
        """The network of `n` slices. Scheduled variables are not in it: each CPD is the one for its step."""
        check_unrollable(n, len(self.step))
        scheduled, cpds = self.scheduled(0, n)[0], []
        for t in range(n):
            for cpd in (self.step if t else self.first).values():
                cpd = given_states(cpd, {name: codes[t] for name, codes in scheduled.items()})
                for part in cpd.parts() if cpd.continuous else [cpd]:
                    cpds.append(
                        part.with_names({x: (plain(x), t - isinstance(x, Previous)) for x in part.scope})
                    )
        own = [name for name in self.variables if name in self.states]
        return BayesianNetwork(cpds, {(name, t): self.states[name] for t in range(n) for name in own})


# --- Rows of a step's CPD that are one parameter, and so stay equal in a fit.
#
# Ties are held as the number of the row that each row follows, its leader, which is the first of its group.


def rows_shape(cpd: Any) -> tuple[int, ...]:
    """The sizes of the discrete parents of a table or of a continuous child."""
    return tuple(cpd.sizes if cpd.continuous else cpd.sizes[:-1])


def packed_ties(tied: Any, template: TwoSlices) -> tuple[tuple[Name, bytes], ...]:
    """Each child's leaders, as bytes so that they hash and compare by value."""
    step = template.step
    if not isinstance(tied, Mapping):
        raise ModelError(f"tied= must be a dict of arrays by child, not a {type(tied).__name__}")
    check_keys("tied", tied, step, "a variable")
    found = {
        name: _leaders(tied[name], cpd, template.both_slices) for name, cpd in step.items() if name in tied
    }
    return tuple([(n, own.tobytes()) for n, own in found.items() if (own != np.arange(len(own))).any()])


def row_parameters(cpd: Any) -> dict[str, Array] | None:
    """A CPD's numbers with its rows on their first axes, if it has such a form."""
    if cpd.continuous:
        return cpd.by_state()  # type: ignore[no-any-return]
    return {"values": cpd.parameters} if cpd.as_table() is cpd else None


def _leaders(groups: Any, cpd: Any, states: Domain) -> Array:
    if row_parameters(cpd) is None:
        raise ModelError(f"tied: {cpd.title()} is a {type(cpd).__name__}, which has no rows to tie")
    if is_pandas(groups, "Series", "DataFrame") and groups.to_numpy().dtype.kind in "iu":
        axes = axes_of(cpd.parents[: len(rows_shape(cpd))], states)
        groups = real_array(groups, f"tied: the groups of {cpd.title()}", *axes).astype(int)
    try:
        groups = np.asarray(groups)
    except (TypeError, ValueError):
        groups = np.asarray(None)
    if groups.dtype.kind not in "iu" or groups.shape != rows_shape(cpd):
        raise ModelError(
            f"tied: {cpd.title()} needs a whole number for each row, in an array of shape {rows_shape(cpd)}"
        )
    _, firsts, places = np.unique(groups.ravel(), return_index=True, return_inverse=True)
    leaders = firsts[places].astype(np.int32)
    if not is_traced(cpd):
        for array in cpd.by_state().values() if cpd.continuous else [cpd.values]:
            if not np.allclose(_gathered(array, cpd, leaders), array, rtol=1e-6, atol=0):
                raise ModelError(f"tied: {cpd.title()} has rows that are tied, but differ")
    return leaders


def of_regimes(merged: Any, own: Sequence[Any]) -> Array:
    """The groups of a CPD that is each of `own` in one regime: there, the others' parents make no difference."""
    shape = rows_shape(merged)
    codes = np.indices(shape)
    for axis, name in enumerate(merged.parents[1 : len(shape)], 1):
        codes[axis, [name not in cpd.parents for cpd in own]] = 0
    # A CPD that several regimes have is still one.
    codes[0] = np.array([[each is cpd for each in own].index(True) for cpd in own])[codes[0]]
    return np.ravel_multi_index(tuple(codes), shape)


def pooled(statistics: Any, leaders: Array) -> Any:
    """Expected statistics, with those of each row given to its leader."""

    def summed(array: Array) -> Array:
        np.add.at(totals := np.zeros_like(array), leaders, array)
        return totals

    if isinstance(statistics, Weighted):
        return statistics._replace(weights=summed(statistics.weights.reshape(-1, len(leaders)).T).T)
    if not isinstance(statistics, Sample):
        return summed(statistics.reshape(len(leaders), -1)).reshape(statistics.shape)
    scatter = None if statistics.scatter is None else summed(statistics.scatter)
    return statistics._replace(states=leaders[statistics.states], scatter=scatter)


def following(cpd: Any, leaders: Array) -> Any:
    """The CPD with its leader's numbers in each row. A parameter that all rows share stays so."""
    if not cpd.continuous:
        table = _gathered(cpd.parameters, cpd, leaders)
        return TableCPD.of(cpd.scope, table, cpd.declared, cpd.is_log, cpd.fits_float32)
    ranks = {name: array.ndim for name, array in cpd.by_state().items()}
    named = {
        name: _gathered(array, cpd, leaders) if np.ndim(array) >= ranks.get(name, 1) else array
        for name, array in cpd.named_parameters().items()
    }
    return cpd.rebuilt(cpd.discrete, named)


def _gathered(array: Array, cpd: Any, leaders: Array) -> Array:
    return array.reshape(len(leaders), *array.shape[len(rows_shape(cpd)) :])[leaders].reshape(array.shape)
