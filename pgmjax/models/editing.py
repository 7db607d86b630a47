"""Edits to a directed model. Each works out the new CPDs and states, which are then checked as any model's are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, final

import numpy as np

from pgmjax.core.arrays import Array, is_dict_like, namespace
from pgmjax.core.errors import EvidenceError, ModelError, listing, suggestion
from pgmjax.core.labels import GAP, Domain, States, checked_states, is_null, same_labels, stateless
from pgmjax.core.matrices import with_rank
from pgmjax.core.names import Name, Names
from pgmjax.core.parameters import Axis, keyed, real_array
from pgmjax.factors.cpd import CPD
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.tables.factor import Table
from pgmjax.factors.tables.table_cpd import TableCPD

if TYPE_CHECKING:
    from pgmjax.models.directed import DirectedModel

_CPD = TypeVar("_CPD", covariant=True)


class _ReadOnly(ModelError, TypeError):
    """Assignment into a model. It is also the `TypeError` that Python's own read-only mappings raise."""


@final
class CPDs(Mapping[Any, _CPD]):
    """A model's CPDs by their children. It is read-only, and `dict(cpds)` is a copy that can be changed."""

    def __init__(self, cpds: dict[Any, _CPD]) -> None:
        self._cpds = cpds

    def __getitem__(self, name: Name) -> _CPD:
        return self._cpds[name]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._cpds)

    def __len__(self) -> int:
        return len(self._cpds)

    def __repr__(self) -> str:
        return repr(self._cpds)

    def __or__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**self._cpds, **other}

    def __setitem__(self, name: Name, cpd: object = None) -> NoReturn:
        raise _ReadOnly(
            f"a model is immutable, so the CPD of {name} cannot be changed in place. For a network, "
            f"bn.replace(cpd) and bn.without({name!r}) each give a new one."
        )

    __delitem__ = __setitem__


class Parts(NamedTuple):
    """What a directed model is built from."""

    cpds: list[Any]
    states: Mapping[Name, States]
    # The variables, in order. Those without a CPD are the inputs.
    variables: Names
    # The new name of each variable that has one.
    names: Mapping[Name, Name] = {}


def replace(model: "DirectedModel", cpds: Sequence[Any], states: Mapping[Name, Any]) -> Parts:
    """The model with these CPDs in the place of their children's, or at the end."""
    new: dict[Name, Any] = {}
    for cpd in cpds:
        if not isinstance(cpd, CPD):
            raise ModelError(f"replace takes CPDs, and not a {type(cpd).__name__}")
        if (child := cpd.child) in new:  # type: ignore[attr-defined]
            raise ModelError(f"replace was given two CPDs of {child}")
        new[child] = cpd
    if not isinstance(states, Mapping):
        raise ModelError(f"states= must be a dict from variables to their labels, not {states!r}")
    every = {**model.cpds, **new}
    labels = {
        name: own for name, own in model.states.items() if name not in new or name in new[name].discrete
    }
    for name, given in states.items():
        before, labels[name] = labels.get(name), checked_states(name, given)
        if before is None or same_labels(before, labels[name]):
            continue
        # Their numbers are for the old states, and some CPDs know those only by position.
        if stale := [child for child, cpd in every.items() if child not in new and name in cpd.scope]:
            raise ModelError(
                f"states= changes the states of {name}, so the CPDs of {listing(stale)} must be replaced too. "
                "To change only the labels, use rename."
            )
    for cpd in new.values():
        for name, size in zip(cpd.discrete, cpd.sizes):
            if size and name in labels and name not in states and size != len(labels[name]):
                raise ModelError(
                    f"{name} has {len(labels[name])} states ({listing(labels[name])}), but {size} in "
                    f"{cpd.title()}. To change its states, list the new ones in states=."
                )
    return Parts(list(every.values()), labels, Names(dict.fromkeys([*model.variables, *new])))


def without(model: "DirectedModel", variables: Any) -> Parts:
    """The model less some variables, which must have no children outside themselves."""
    gone = set(model._variables.asked(() if variables is None else variables).names)
    kept = [cpd for child, cpd in model.cpds.items() if child not in gone]
    for name in [name for cpd in kept for name in cpd.parents if name in gone][:1]:
        orphans = listing([cpd.child for cpd in kept if name in cpd.parents])
        raise ModelError(
            f"{name} cannot be removed, since it is a parent of {orphans}. Remove each such child too, "
            f"or first replace its CPD with one that does not depend on {name}."
        )
    states = {name: own for name, own in model.states.items() if name not in gone}
    return Parts(kept, states, Names([name for name in model.variables if name not in gone]))


def rename(model: "DirectedModel", names: Any, states: Any) -> Parts:
    """The model with new names, and with new labels for variables that go by those new names."""
    names, states, old = keyed(names, "the renaming"), keyed(states, "states="), model.states
    if not all(isinstance(each, Mapping) for each in (names, states)):
        raise ModelError("rename takes a dict from old names to new ones, and in states= a dict by variable")
    stateless(model.variables).numbered(list(names))
    was: dict[Name, Name] = {}
    for name in model.variables:
        if type(new := names.get(name, name)).__hash__ is None or (name in names and is_null(new)):
            raise ModelError(f"{new!r} cannot be the name of {name}: a name is hashable, and not None or NaN")
        if was.setdefault(new, name) != name:
            raise ModelError(f"{was[new]} and {name} would both be called {new!r}")
    labels = dict(old)
    for name, given in states.items():
        if name not in was:
            hint = f" Its new name is {names[name]!r}." if name in names else suggestion(name, was)
            raise ModelError(f"{name!r} is in states=, but is no variable of the renamed network.{hint}")
        if was[name] not in old:
            raise ModelError(f"{name} is continuous, so it has no states to rename")
        labels[was[name]] = _new_labels(old, was[name], name, given)
    domain = Domain(labels, labels.values())
    changed = {name for name in old if old[name] is not domain[name]}
    cpds = [model.cpd(child) for child in model.cpds]
    cpds = [cpd if changed.isdisjoint(cpd.scope) else cpd.relabelled(old, domain) for cpd in cpds]
    cpds = [cpd if names.keys().isdisjoint(cpd.scope) else cpd.with_names(names) for cpd in cpds]
    return Parts(cpds, {names.get(name, name): own for name, own in labels.items()}, Names(was), names)


def _new_labels(domain: Domain, name: Name, new_name: Name, given: Any) -> States:
    """A variable's labels, from a dict of those that change or a list of them all."""
    if is_dict_like(given):
        changes = {at: new for old, new in given.items() for at in domain.allowed(domain.number(name), old)}
        if len(changes) < len(given):
            raise ModelError(f"states= names a state of {new_name} twice: {listing(list(given.keys()))}")
        given = [changes.get(at, label) for at, label in enumerate(domain[name])]
    if len(labels := checked_states(new_name, given)) != len(domain[name]):
        raise ModelError(
            f"{new_name} has {len(domain[name])} states ({listing(domain[name])}), but states= lists {len(labels)}"
        )
    return labels


def interventions(model: "DirectedModel", given: Any) -> tuple[list[Any], dict[Name, Any]]:
    """The argument of `do`: as the CPDs to put in, and the value of each continuous variable that is set to one."""
    if not isinstance(given := keyed(given, "the intervention", EvidenceError), Mapping):
        what = "labels and values" if model.continuous else "labels"
        raise EvidenceError(f"do takes a dict of {what}, not a {type(given).__name__}")
    model._variables.asked(list(given))
    cpds, values = list[Any](), {}
    for name, value in given.items():
        if isinstance(value, CPD):
            if (child := value.child) != name:  # type: ignore[attr-defined]
                raise EvidenceError(f"{name} must be set by a CPD of its own, and not by that of {child}")
            cpds.append(value)
        elif name in model.states:
            cpds.append(_set_to(model.states, name, value))
        elif isinstance(value, Gaussian):
            if len(value.scope) != 1 or value.mean.ndim != 1:
                raise EvidenceError(f"{name} must be set to one Gaussian of one variable, not {value!r:.80}")
            cpds.append(value.to_cpds()[0].with_names({value.scope[0]: name}))
        else:
            values[name] = value
    return cpds, values


def _set_to(states: Domain, name: Name, value: Any) -> TableCPD:
    if isinstance(value, Mapping | Table | list) or getattr(value, "shape", ()) != ():
        return _distribution(name, states[name], value)
    if isinstance(value, set) or (at := states.position(states.number(name), value)) == GAP:
        raise EvidenceError(
            f"{name} must be set to one of its states ({listing(states[name])}), or to a dict of their probabilities"
        )
    return TableCPD(name, [], np.arange(len(states[name])) == at)


# --- Changes to one CPD of a model: other numbers in a row.


def _distribution(name: Name, states: States, given: Any) -> TableCPD:
    """A probability for each state, in order or by label. A state that a dict leaves out has none."""
    if isinstance(given, Mapping):
        domain = Domain([name], [states])
        named = {states[at]: p for label, p in given.items() for at in domain.allowed(0, label)}
        if len(named) < len(given):
            raise ModelError(
                f"the probabilities of {name} name a state twice: {listing(list(map(repr, given)))}"
            )
        given = dict.fromkeys(states, 0.0) | named
    return TableCPD(name, [], given, states={name: states})


def with_row(cpd: Any, states: Domain, parents: Any, row: Any) -> Any:
    """A model's CPD with other numbers for some states of its discrete parents."""
    if all(name in states for name in cpd.scope):
        table, new = cpd.to_table(), _distribution(cpd.child, states[cpd.child], row)
        form = "log_values" if table.is_log else "values"
        entries = _put(getattr(table, form), _chosen(cpd, states, parents), getattr(new, form))
        return TableCPD(cpd.child, cpd.parents, **{form: entries}, states=table.states)
    if not cpd.continuous or (parameters := cpd.by_state()) is None:
        raise ModelError(
            f"{cpd.title()} is a {type(cpd).__name__}, which has no row for each state of its parents. "
            "Build another, and put it in with replace."
        )
    if not isinstance(row := keyed(row, "the row"), Mapping):
        raise ModelError(f"a row of {cpd.title()} is a dict of some of {listing(parameters)}, not {row!r}")
    chosen = _chosen(cpd, states, parents)
    for key, given in row.items():
        if key not in parameters:
            raise ModelError(
                f"{key!r} is no parameter of {cpd.title()} ({listing(parameters)}).{suggestion(key, parameters)}"
            )
        shape = parameters[key].shape[chosen.ndim :]
        axes = [Axis("the continuous parents", tuple(cpd.continuous[:-1]))] if key == "weights" else []
        if (numbers := real_array(given, f"{cpd.title()}: {key}", *axes)).shape != shape:
            raise ModelError(f"{cpd.title()}: in one row, {key} has shape {shape}, not {numbers.shape}")
        parameters[key] = _put(parameters[key], chosen, numbers)
    return cpd.rebuilt(cpd.discrete, parameters)


def _chosen(cpd: Any, states: Domain, parents: Any) -> Array:
    """A mask, with an axis for each discrete parent, of the rows that a dict of labels or sets names."""
    own = states.subset(states.numbered([name for name in cpd.parents if name in states]))
    if not isinstance(labels := keyed(parents, "the Series of parents", EvidenceError), Mapping):
        raise EvidenceError(
            f"a row of {cpd.title()} is named by a dict of its parents' labels, not {parents!r}"
        )
    for name in [name for name in labels if name not in own][:1]:
        raise EvidenceError(
            f"{name!r} is not a discrete parent of {cpd.child} ({listing(own) or 'it has none'})."
            f"{suggestion(name, own)}"
        )
    if missing := [name for name in own if name not in labels]:
        raise EvidenceError(f"a row of {cpd.title()} needs a label, or a set of them, for {listing(missing)}")
    mask = np.zeros(own.sizes, bool)
    mask[np.ix_(*[own.allowed(at, labels[name]) for at, name in enumerate(own)])] = True
    return mask


def _put(array: Array, chosen: Array, row: Array) -> Array:
    """An array whose leading axes are those of `chosen`, with one row in all the places that are."""
    mask = chosen.reshape(chosen.shape + (1,) * row.ndim)
    return namespace(array, row).where(mask, with_rank(row, array.ndim), array)
