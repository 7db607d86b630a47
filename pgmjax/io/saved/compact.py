"""Compact CPDs: their fields, and how they are built from those.

A CPD is saved in the labels that it was written in, so that its parameters keep their order. Its model
may since have given it those in another order, or others in their place: `relabelled` says so.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from pgmjax.core.arrays import Array, joint_states
from pgmjax.core.caching import lazy
from pgmjax.core.errors import ModelError, listing, suggestion
from pgmjax.core.labels import Domain, Label, checked_states, plain
from pgmjax.core.names import Name
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.contexts import RuleCPD, TreeCPD
from pgmjax.factors.compact.deterministic import DeterministicCPD, _Lookup
from pgmjax.factors.compact.noisy import NoisyMax
from pgmjax.factors.compact.symmetric import NAMED, SymmetricCPD
from pgmjax.factors.custom.base import REGISTERED, CustomCPD
from pgmjax.factors.tables.checks import bad_row, spend
from pgmjax.io import limits
from pgmjax.io.saved.fields import LABEL, LABELS, STATES, declared, mapping, optional
from pgmjax.io.saved.schema import Field, Kind

Parts = dict[str, Any]
_Context = dict[Name, Label]

_Outputs = dict[tuple[Label, ...], Label]


def compact(
    name: str, cls: type, fields: Mapping[str, Field], own: Callable[[Any, Any], Parts], build: Any = None
) -> Kind:
    """The kind of a compact CPD. `own` takes one and its `spec`, and gives the fields that are not parameters."""

    def parts(cpd: Any) -> Parts:
        cpd = _settled(cpd)
        written, relabelled = _written(cpd), {}
        if cpd.signature.axes is not None:
            for name, old, new, order in zip(cpd.scope, written, cpd._own_states.labels, cpd.states.labels):
                if repr(old) != repr(order) or old != new:
                    was = dict(zip(new, old))
                    relabelled[name] = {was[label]: label for label in order}
        common = {"states": declared(cpd.scope, written), "relabelled": relabelled or None}
        return {**dict.fromkeys(fields), **cpd.parameters, **common, **own(cpd, cpd.signature.spec)}

    def built(relabelled: Any = None, **given: Any) -> Any:
        cpd = (build or cls)(**given)
        return _relabelled(cpd.ready, relabelled) if relabelled else cpd

    labels = {"states": STATES, "relabelled": optional(mapping(LABEL, mapping(LABEL, LABEL)))}
    return Kind(name, cls, {"child": LABEL, "parents": LABELS, **fields, **labels}, parts, built)


def _written(cpd: CompactCPD) -> Any:
    """Each variable's labels in the order that the parameters follow."""
    return cpd.declared if cpd.signature.axes is None else cpd.signature.axes.labels


def _settled(cpd: Any) -> Any:
    """The CPD as its constructor would take it, though an optimiser may have moved its parameters."""
    if holds_function(cpd):
        try:
            cpd = cpd.ready
        except ModelError as error:
            raise ModelError(
                f"{cpd.title()} holds a Python function, which cannot be written out: {error}"
            ) from None
    if not isinstance(cpd, RuleCPD):
        return cpd.settled()
    probs, layout = np.asarray(cpd.parameters["probs"]), cpd.signature.layout
    if layout is None or (probs.max() <= 1 and bad_row(probs[layout.entries]) is None):
        return cpd
    return RuleCPD(cpd.child, cpd.parents, cpd.rules, states=cpd._own_states).bound(cpd.states.labels)


def _relabelled(cpd: CompactCPD, changes: Mapping[Name, Mapping[Label, Label]]) -> CompactCPD:
    own, ordered = dict(cpd.states), dict(cpd.states)
    for name, new in changes.items():
        if set(new) != set(own.get(name, [None])) or name not in own:
            raise ModelError(f"{cpd.title()}: relabelled must list each state of {name!r} once")
        own[name], ordered[name] = tuple([new[old] for old in own[name]]), checked_states(name, new.values())
    return cpd.renamed(Domain(own, own.values())).bound(list(ordered.values()))


def custom_parts(cpd: CustomCPD, _: Any = None) -> Parts:
    """The name under which a user's class is registered, and its fields."""
    kind = type(cpd).__name__
    if cpd._saved_as is None:
        raise ModelError(
            f"{cpd.title()} cannot be saved, since a file holds no code. Register its class by name: "
            f'class {kind}(..., saved_as="{kind.lower()}")'
        )
    cpd, (child, parents, _) = cpd.settled(), cpd._arguments()
    for name in [name for name in cpd._leaves if not hasattr(getattr(cpd, name), "dtype")]:
        raise ModelError(f"{cpd.title()} cannot be saved: its field {name} is not one array")
    fields = {"parameters": cpd._leaves, "settings": cpd._settings}
    found = {key: {name: getattr(cpd, name) for name in names} for key, names in fields.items()}
    names = {"child": None, "names": child} if isinstance(child, list) else {"child": child, "names": None}
    return {"name": cpd._saved_as, "parents": parents, **names, **found}


def custom(base: type) -> Callable[..., Any]:
    """What builds a registered subclass of `base`. Nothing is imported, and the class's own constructor is not run."""

    def build(name: str, parents: Any, parameters: Parts, settings: Parts, **rest: Any) -> Any:
        known = [each for each, cls in REGISTERED.items() if issubclass(cls, base)]
        if name not in known:
            raise ModelError(
                f"no {base.__name__} is registered as {name!r:.60} ({listing(known)}).{suggestion(name, known)} "
                "A file holds no code: before loading it, define or import the class that has that saved_as=."
            )
        if ("child" in rest) == ("names" in rest):
            raise ModelError("a custom CPD needs exactly one of child and names")
        child = rest.get("names", rest.get("child"))
        return REGISTERED[name]._from_fields(child, parents, rest.get("states"), parameters | settings)

    return build


def active(on: tuple[Label, ...]) -> Parts:
    """The active label of each parent, and then of the child."""
    return {"on": None if all(label is None for label in on) else list(on)}


def logistic_parts(cpd: Any, spec: Any) -> Parts:
    """The active labels, and the number that each state of a coded parent stands for."""
    return {**active(spec[0]), "coding": {cpd.scope[axis]: dict(pairs) for axis, pairs in spec[1]} or None}


def _split(rows: Array, counts: Any) -> list[Array]:
    return np.split(rows, np.cumsum(counts, dtype=int))[:-1]


def noisy_max_parts(cpd: NoisyMax, spec: Any) -> Parts:
    """A parent's effect is one row if it acts only when it is on."""
    flags, on = spec
    tables = _split(cpd.parameters["effects"], [1 if flag else size for flag, size in zip(flags, cpd.sizes)])
    return {**active(on), "effects": [table[0] if flag else table for flag, table in zip(flags, tables)]}


def noisy_max(effects: list[Array], **rest: Any) -> NoisyMax:
    """Build a noisy-MAX, once its tables over pairs of levels are counted against the limit."""
    levels = max([0, *[n for each in [*effects, rest.get("leak", ())] for n in np.shape(each)[-1:]]])
    spend("a noisy-MAX", 2 * levels**2)
    return NoisyMax(effects=effects, **rest)


def symmetric_parts(cpd: SymmetricCPD, spec: Any) -> Parts:
    """A function is saved as the values that it gives while the CPD is built again."""
    effects, outputs = cpd.parameters.get("effects"), cpd.parameters.get("output")
    parts = {
        **active(spec.on),
        "operation": _name_of(spec.operation),
        "shared_effect": effects if spec.shared else None,
        "effects": _split(effects, cpd.sizes[:-1]) if spec.noisy and not spec.shared else None,
        "values": spec.values,
        "leak": cpd.parameters.get("leak"),
        "output_rows": None if outputs is None else dict(zip(spec.output, outputs)),
    }
    if not holds_function(cpd):
        return parts
    pairs: _Outputs = {}
    results: _Outputs = {}
    SymmetricCPD(
        cpd.child,
        cpd.parents,
        parts["operation"] or _recording(spec.operation, pairs),
        effects if spec.shared else parts["effects"],
        values=spec.values,
        leak=parts["leak"],
        output=_recording(spec.output, results) if callable(spec.output) else parts["output_rows"],
        on=parts["on"],
        states=declared(cpd.scope, _written(cpd)),
    )
    labels = {result: label for (result,), label in results.items()}
    return parts | {"operation_cases": None if parts["operation"] else pairs, "output_labels": labels or None}


def symmetric(child: Name, parents: list[Name], **given: Any) -> SymmetricCPD:
    """Build a symmetric CPD. The operation, the effects and the output each come in one of two forms."""

    def either(key: str, other: str, convert: Callable[[Any], Any]) -> Any:
        if key in given and other in given:
            raise ModelError(f"the CPD of {child} takes {key} or {other}, but not both")
        return convert(given.pop(other)) if other in given else given.pop(key, None)

    operation = either("operation", "operation_cases", lambda cases: _TabulatedFunction(tuple(cases.items())))
    effects = either("effects", "shared_effect", np.asarray)
    output = either(
        "output_rows", "output_labels", lambda o: _TabulatedFunction(tuple([((k,), v) for k, v in o.items()]))
    )
    return SymmetricCPD(child, parents, operation, effects, output=output, **given)


def deterministic(child: Name, parents: list[Name], outputs: _Outputs, **rest: Any) -> DeterministicCPD:
    """Build a deterministic CPD. The saved keys are tuples, even for one parent."""
    if not all(isinstance(key, tuple) and len(key) == len(parents) for key in outputs):
        raise ModelError(f"the CPD of {child}: each case needs a list with a label for each parent")
    cases = {key[0]: value for key, value in outputs.items()} if len(parents) == 1 else outputs
    return DeterministicCPD(child, parents, cases, **rest)


def deterministic_parts(cpd: DeterministicCPD, _: Any) -> Parts:
    """The child's label for each joint state of the parents."""
    return {
        "outputs": {key: value for key, value in _outputs_of(cpd).items() if len(key) == len(cpd.parents)}
    }


def contexts(key: str, parameter: str) -> Callable[[Any, Any], Parts]:
    """The rules of a rule set, or the leaves of a tree: each is a context and its numbers."""

    def parts(cpd: Any, written: Any) -> Parts:
        named = [{cpd.scope[axis]: label for axis, label in context} for context in written]
        return {key: list(zip(named, cpd.parameters[parameter]))}

    return parts


def tree(leaves: list[tuple[_Context, Array]], **rest: Any) -> TreeCPD:
    """The tree that has these leaves, in this order."""
    root: dict[Any, Any] = {}
    waiting: list[tuple[dict[Any, Any], Label, Any]] = [(root, None, leaves)]
    while waiting:
        branches, label, below = waiting.pop()
        if len(below) == 1 and not below[0][0]:
            branches[label] = below[0][1]
            continue
        name, groups = _first_test(below)
        branches[label] = name, dict.fromkeys(groups)
        for context, _ in below:
            del context[name]
        waiting += [(branches[label][1], state, group) for state, group in groups.items()]
    return TreeCPD(tree=root[None], **rest)


def _first_test(leaves: list[tuple[_Context, Array]]) -> tuple[Name, dict[Label, Any]]:
    """The parent that all these leaves test, with those of each of its states side by side."""
    for name in leaves[0][0] if leaves else ():
        if all(name in context for context, _ in leaves):
            runs = [(label, list(run)) for label, run in groupby(leaves, lambda leaf: leaf[0][name])]  # noqa: B023
            if len(groups := dict(runs)) == len(runs):
                return name, groups
    raise ModelError("the leaves must be those of a tree, branch after branch")


# --- Python functions, saved as a table of every value that their CPD can ask of them.


def holds_function(cpd: Any) -> bool:
    """Whether a CPD has a function that must be written out."""
    if isinstance(cpd, SymmetricCPD):
        spec: Any = cpd.signature.spec
        return _name_of(spec.operation) is None or callable(spec.output)
    return isinstance(cpd, DeterministicCPD) and not isinstance(cpd.signature.spec, _Lookup)


@dataclass(frozen=True, repr=False)
class _TabulatedFunction:
    """A function as its value for each tuple of arguments. It hashes and compares by value, as jit needs."""

    cases: tuple[tuple[tuple[Label, ...], Label], ...]

    @lazy
    def _values(self) -> _Outputs:
        return dict(self.cases)

    def __call__(self, *arguments: Label) -> Label:
        return self._values[arguments]


def _recording(function: Any, cases: _Outputs) -> Any:
    """Wrap a function so that each call is recorded in `cases`."""
    return lambda *arguments: cases.setdefault(arguments, plain(function(*arguments)))


def _name_of(operation: Any) -> str | None:
    """The name of an operation that has one, even if it was given as the function itself."""
    if isinstance(operation, str):
        return operation
    return next((name for name, function in NAMED.items() if function is operation), None)


def _outputs_of(cpd: DeterministicCPD) -> _Outputs:
    """The child's label for each joint state of the parents."""
    if isinstance(spec := cpd.signature.spec, _Lookup):
        return {key: value for key, value in spec.cases if isinstance(key, tuple)}
    axes: Domain = cpd.signature.axes  # type: ignore[assignment]
    if (count := prod(axes.sizes[:-1])) * len(axes) > limits.MAX_TABULATED:
        raise ModelError(
            f"{cpd.title()} holds a Python function with {count:,} cases, too many to write out. "
            "A sum, count or parity of many parents can be a SymmetricCPD."
        )
    places = cpd._evaluated(axes, joint_states(axes.sizes[:-1]))
    return dict(zip(itertools.product(*axes.labels[:-1]), [axes.labels[-1][at] for at in places]))
