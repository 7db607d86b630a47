"""A compact CPD as a pytree: its variables and their labels, and its parameters and their checks."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar, Self, final

import jax
import numpy as np

from pgmjax.core.arrays import Array, as_floats, is_pandas, is_traced, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import (
    GAP,
    Domain,
    Label,
    States,
    checked_states,
    default_states,
    is_null,
    plain,
    position,
)
from pgmjax.core.names import Name, Names, as_names, as_scope
from pgmjax.core.parameters import Axis, Tag, in_state_order, real_array
from pgmjax.factors.cpd import CPD, Conditional, kinds_of
from pgmjax.factors.cpd import Kind as Kind
from pgmjax.factors.tables.checks import EXACT, bad_row, fill_in_states, fits_float32

_RULES = {
    "real": "finite",
    "weights": "finite and not negative",
    "chances": "between 0 and 1",
    "rows": "finite and not negative",
}


@final
@dataclass(frozen=True)
class Signature:
    """A CPD is written in labels, which may be left to its model. It is bound to positions once, in `axes`."""

    # Each variable's labels, empty where they are left to the model, and size, 0 where that is too.
    domain: Domain
    sizes: tuple[int, ...]
    # What the constructor was told, other than numbers and names.
    spec: Hashable
    fits_float32: bool = True
    # The labels that came with the parameters, until those are put in the order of `axes`.
    tags: tuple[Tag, ...] = ()
    # The labels in the order that the parameters and the layout follow.
    axes: Domain | None = None
    # For each variable whose labels have another order by now: its axis, and each label's place in `axes`.
    places: tuple[tuple[int, tuple[int, ...]], ...] = ()
    # Whatever the CPD worked out from `spec` and `axes`.
    layout: Any = field(default=None, compare=False, repr=False)

    def reordered(self, labels: Sequence[States]) -> "Signature":
        """The signature with the same labels in the model's order."""
        places = dict(self.places)
        for axis, (mine, theirs) in enumerate(zip(self.domain.labels, labels)):
            if mine and mine != theirs:
                before = places.get(axis, range(len(mine)))
                where = dict(zip(mine, before))
                places[axis] = tuple([where[label] for label in theirs])
        return replace(self, domain=Domain(self.domain.names, labels), places=tuple(places.items()))


class LabelledCPD(Conditional, ABC):
    """A CPD that may leave its labels to its model. It is fully checked only once `bound` to those."""

    _leaves, _static = ("parameters",), ("signature",)
    parameters: dict[str, Any]
    signature: Signature
    # Whether a constructor has seen these very numbers.
    checked = False

    KINDS: ClassVar[Mapping[str, Kind]] = {}
    SUGGESTS_LABELS: ClassVar[bool] = False

    @abstractmethod
    def _layout(self, axes: Domain) -> Any:
        """Check the CPD against its variables' labels, and work out all that needs no numbers."""

    def suggested(self, labels: Sequence[States]) -> Mapping[int, States]:
        """Labels for some variables, by axis, in case nothing declares them. Those known so far are given."""
        return {}

    def _build(
        self, domain: Domain, sizes: Sequence[int], spec: Hashable, tags: Sequence[Tag] = (), **arrays: Any
    ) -> None:
        title = f"the CPD of {domain.names[-1]}"
        arrays = {name: checked(a, self.KINDS[name], f"{title}: {name}") for name, a in arrays.items()}
        for name, mine, size in zip(domain.names, domain.sizes, sizes):
            if mine and size and mine != size:
                raise ModelError(f"{name} has {mine} states, but {title} is for {size}")
        fits = all(_survives_float32(array, self.KINDS[name]) for name, array in arrays.items())
        sizes = tuple([mine or size for mine, size in zip(domain.sizes, sizes)])
        self.__dict__.update(
            signature=Signature(domain, sizes, spec, fits, tuple(tags)), parameters=arrays, checked=True
        )
        if all(domain.labels):
            self.__dict__.update(self.bound(domain.labels).__dict__)

    @classmethod
    def of(cls, signature: Signature, parameters: dict[str, Any], checked: bool = False) -> Self:
        """A CPD from parts."""
        return cls._of(signature=signature, parameters=parameters, checked=checked)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.child} | {listing(self.parents)}>"

    @property
    def scope(self) -> Names:
        """The parents, and then the child."""
        return self.signature.domain.names

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many states each variable has, or 0 where that is left to the model."""
        return self.signature.sizes

    @property
    def declared(self) -> tuple[States | None, ...]:
        """Each variable's labels, or None where they are left to the model."""
        return tuple([labels or None for labels in self.signature.domain.labels])

    @property
    def states(self) -> Domain:
        """A mapping from each variable to its labels, in table order."""
        cpd: LabelledCPD = self._labelled
        return cpd.signature.domain

    def _positions(self, labels: Mapping[Name, Any]) -> dict[int, int]:
        states = self.states
        found = {
            (axis := states.number(name)): states.position(axis, label) for name, label in labels.items()
        }
        return {axis: at for axis, at in found.items() if at != GAP}

    def _own_positions(self, labels: Mapping[Name, Any]) -> dict[int, int]:
        places = dict(self.signature.places)
        return {
            axis: places[axis][at] if axis in places else at for axis, at in self._positions(labels).items()
        }

    @property
    def _own_states(self) -> Domain:
        """The labels of `states`, in the order of `axes`."""
        labels = list(self.states.labels)
        for axis, order in self.signature.places:
            labels[axis] = tuple([labels[axis][at] for at in np.argsort(order)])
        return Domain(self.scope, labels)

    @property
    def tags(self) -> tuple[Tag, ...]:
        """The labels that came with the parameters, and that no model has yet put in order."""
        return self.signature.tags

    def _axis(self, variable: int, axes: Domain) -> Axis:
        """What a tagged axis is for. A subclass may give negative numbers a meaning."""
        return Axis(axes.names[variable], axes.labels[variable])

    def parameter_axes(self, name: str, states: Domain) -> list[Axis]:
        """What the axes of a parameter are for, where they have labels."""
        return []

    def _axes_under(self, labels: Sequence[States]) -> Domain:
        return Domain(self.scope, [mine or theirs for mine, theirs in zip(self.declared, labels)])

    def arranged(self, labels: Sequence[States]) -> Self:
        """The CPD with its labelled parameters in the order that it has under a model's labels."""
        if not self.tags:
            return self
        axes = self._axes_under(labels)
        moved = in_state_order(self.parameters, self.tags, lambda at: self._axis(at, axes), self.title())
        return self.of(replace(self.signature, tags=()), self.parameters | moved, self.checked)

    def bound(self, labels: Sequence[States]) -> Self:
        """The CPD with a model's labels for its variables."""
        if self.tags:
            return self.arranged(labels).bound(labels)
        signature = self.signature
        if signature.axes is None:
            axes = self._axes_under(labels)
            signature = replace(signature, sizes=axes.sizes, axes=axes, layout=self._layout(axes))
        return self.of(signature.reordered(labels), self.parameters, self.checked)

    @lazy
    def _labelled(self) -> Self:
        """The CPD on its own, where no model gives it labels."""
        if self.signature.axes is not None:
            return self
        known = dict(zip(self.scope, zip(self.declared, self.sizes)))
        fill_in_states(known, [self])
        return self.bound([labels or default_states(size) for labels, size in known.values()])

    @property
    def ready(self) -> Self:
        """The CPD with labels, and with its parameters checked as far as they can be."""
        return self if self.checked and self.signature.axes is not None else self._validated

    @lazy
    def _validated(self) -> Self:
        arrays = dict(self._labelled.parameters)
        for name in arrays.keys() & self.KINDS.keys():
            place = f"{self.title()}: {name}"
            if not self.signature.fits_float32 and getattr(arrays[name], "dtype", None) == np.float32:
                raise ModelError(
                    f"{self.title()} has parameters too extreme for float32, to which JAX has cast them. "
                    "Enable x64 with jax.enable_x64()."
                )
            arrays[name] = checked(arrays[name], self.KINDS[name], place, as_given=False)
        return self.of(self._labelled.signature, arrays, True)

    def is_valid(self) -> Array:
        """Whether a concrete call would have accepted the parameters that are traced."""
        return has_valid_leaves(self)

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        """The name and kind of each leaf of this pytree, in order."""
        return [(name, self.KINDS[name]) for name in sorted(self.parameters)]

    def distributions(self) -> list[Array]:
        """The probabilities among the parameters, each with those that it competes with."""
        chances = [self.parameters[name] for name, kind in self.KINDS.items() if kind == "chances"]
        rows = [array for name, array in self.parameters.items() if self.KINDS[name] == "rows"]
        return [*chances, *[1 - each for each in chances], *rows]

    def settled(self) -> Self:
        """The CPD with parameters that an optimiser has moved, as its constructor would have kept them."""
        arrays, fits = dict(self.parameters), True
        for name in arrays.keys() & self.KINDS.keys():
            arrays[name] = checked(arrays[name], self.KINDS[name], f"{self.title()}: {name}", as_given=False)
            fits &= _survives_float32(arrays[name], self.KINDS[name])
        return self.of(replace(self.signature, fits_float32=fits), arrays, bool(self.KINDS))

    def with_names(self, names: Mapping[Name, Name]) -> Self:
        signature, scope = self.signature, [names.get(name, name) for name in self.scope]
        # Its labelled parameters and its messages go by the names in `axes`.
        axes = signature.axes and Domain(scope, signature.axes.labels)
        signature = replace(signature, domain=Domain(scope, signature.domain.labels), axes=axes)
        return self.of(signature, self.parameters, self.checked)

    def renamed(self, domain: Domain) -> Self:
        """The same numbers for other variables, state for state."""
        return self.of(
            replace(self._labelled.signature, domain=domain), self._labelled.parameters, self.checked
        )


# --- Variables and their labels.


def family(child: Name, parents: Any, states: Mapping[Name, Any] | None, by_name: bool = False) -> Domain:
    """The parents and then the child, each with its labels if `states` has them.

    The parents may be a set only if all that is said of them is said `by_name`.
    """
    if isinstance(child, list | set):
        raise ModelError(f"a CPD has one child, not {child!r}")
    scope = Names((*(as_names if by_name else as_scope)(parents), child))
    domain = Domain(scope, [checked_states(n, states[n]) if states and n in states else () for n in scope])
    if len(domain.numbers) < len(scope):
        twice = next(name for at, name in enumerate(scope) if domain.numbers[name] != at)
        raise ModelError(f"the CPD of {child} names {twice} twice")
    return domain


def place_of(label: Label, axes: Domain, axis: int) -> int:
    """Where a label that a CPD mentions stands among a variable's states."""
    try:
        if (at := position(axes.labels[axis], label)) == GAP:
            raise EvidenceError(f"{label!r} is not a state ({listing(axes.labels[axis])}).")
        return at
    except EvidenceError as error:
        raise ModelError(
            f"the CPD of {axes.names[-1]}, {axes.names[axis]}: {error} "
            "Labels come from states=, of the CPD or of its model."
        ) from None


def in_order(labels: Iterable[Label]) -> States:
    """Distinct labels: ascending if they are numbers, and otherwise as they first appear."""
    distinct: list[Any] = list(dict.fromkeys(map(plain, labels)))
    return tuple(sorted(distinct) if all_numbers(distinct) else distinct)


def child_labels(values: Iterable[Label], so_far: States) -> States:
    """A child's labels from the values that it takes. It gives none if text would replace the states `so_far`."""
    try:
        labels = in_order(values)
    except TypeError:
        return ()
    return labels if not any(map(is_null, labels)) and (not so_far or all_numbers(labels)) else ()


def all_numbers(labels: Iterable[Label]) -> bool:
    """Whether these labels have an order of their own."""
    return all(isinstance(label, Real) for label in labels)


def is_keyed(given: Any) -> bool:
    """Whether this is a dict, or a Series or DataFrame with an index of its own."""
    return isinstance(given, Mapping) or (
        is_pandas(given, "Series", "DataFrame") and not is_pandas(given.index, "RangeIndex")
    )


def active_labels(on: Any, domain: Domain) -> tuple[Label, ...]:
    """`on=` as a label, or None, for each variable: from one label, or a dict or list of them."""
    title = f"the CPD of {domain.names[-1]}"
    if is_keyed(on):
        return tuple([plain(on.get(name)) for name in domain.names])
    if isinstance(on, list):
        if len(on) != len(domain):
            raise ModelError(f"{title}: a list for on= needs a label for each of {listing(domain.names)}")
        return tuple(map(plain, on))
    return (plain(on),) * len(domain)


def active_places(on: Sequence[Label], axes: Domain, which: Iterable[int]) -> list[int]:
    """The position of the active state of each of some variables, which must have two."""
    found: dict[tuple[Label, States], int] = {}
    places = []
    for axis in which:
        if (key := (on[axis], axes.labels[axis])) not in found:
            found[key] = _active_place(on[axis], axes, axis)
        places.append(found[key])
    return places


def _active_place(on: Label, axes: Domain, axis: int) -> int:
    name, labels, title = axes.names[axis], axes.labels[axis], f"the CPD of {axes.names[-1]}"
    if len(labels) != 2:
        raise ModelError(f"{title}: {name} must have two states, but has {len(labels)} ({listing(labels)})")
    if on is not None:
        return place_of(on, axes, axis)
    spelt = [str(label).casefold() for label in labels]
    for flags in ["0", "1"], ["0.0", "1.0"], ["false", "true"]:
        if sorted(spelt) == flags:
            return spelt.index(flags[1])
    raise ModelError(f"{title}: say with on= which state of {name} ({listing(labels)}) is the active one")


# --- The kinds of parameter, and what each must satisfy.


def checked(data: Any, kind: Kind, place: str, *, as_given: bool = True) -> Array:
    """A parameter as a valid array of its kind. Rows `as_given` by a user must sum to 1 to within rounding."""
    array = real_array(data, place)
    if is_traced(array):
        return array
    if not (allowed := _in_range(array, kind)).all():
        at = np.argwhere(~allowed)[0]
        entry = f", entry {at.tolist()}," if array.ndim else ""
        raise ModelError(f"{place}{entry} is {array[tuple(at)]}, but must be {_RULES[kind]}")
    if kind != "rows":
        return array
    if not array.ndim or not array.shape[-1]:
        raise ModelError(f"{place} needs a probability for each state, but has shape {array.shape}")
    rows = array.reshape(-1, array.shape[-1])
    wrong = bad_row(rows) if as_given else next(iter(np.argwhere(rows.sum(1) == 0).tolist()), None)
    if wrong is not None:
        row = rows[wrong[0]]
        raise ModelError(f"{place}: row {wrong[0]} ({listing(row.tolist())}) sums to {row.sum():.6g}, not 1")
    return as_floats(normalised(array))


def _in_range(array: Array, kind: Kind) -> Array:
    """Which entries are allowed."""
    if kind == "real":
        return abs(array) < np.inf
    return (array >= 0) & (array <= 1 if kind == "chances" else array < np.inf)


def normalised(rows: Array) -> Array:
    """Rows over their sums, so that an optimiser's step cannot unnormalise them."""
    totals = rows.sum(-1, keepdims=True)
    return rows if not is_traced(rows) and np.abs(totals - 1).max(initial=0) <= EXACT else rows / totals


def is_valid(array: Array, kind: Kind) -> Array:
    """Whether `checked` would accept a traced array."""
    valid = _in_range(array, kind).all()
    return valid & (array.sum(-1) > 0).all() if kind == "rows" else valid


def has_valid_leaves(cpd: CPD) -> Array:
    """Whether `checked` would accept each traced leaf of a CPD."""
    leaves = zip(jax.tree.leaves(cpd), kinds_of(cpd))
    traced = [is_valid(leaf, kind) for leaf, kind in leaves if is_traced(leaf)]
    return jax.numpy.stack(traced).all() if traced else True


def _survives_float32(array: Array, kind: Kind) -> bool:
    """Whether casting makes nothing certain, impossible or infinite that was not."""
    if is_traced(array):
        return True
    if kind == "chances" and ((array.astype(np.float32) == 1) & (array != 1)).any():
        return False
    return fits_float32(array, kind == "real")


def joined(rows: list[Array]) -> Array:
    """Arrays one after another along their first axis."""
    return namespace(*rows).concatenate(rows)
