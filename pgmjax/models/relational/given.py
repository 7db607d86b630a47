"""Whatever is given of a template's attributes, hard or soft, in one world or many, in one form."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Self, final

import jax
import numpy as np

from pgmjax.core.arrays import Array, is_pandas, is_traced, joint_states, namespace
from pgmjax.core.cases import Cases
from pgmjax.core.encoding import encode
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import GAP, Domain
from pgmjax.core.module import Module
from pgmjax.core.parameters import is_default
from pgmjax.inference.evidence import (
    Weights,
    gather,
    impossibility,
    likelihood_arguments,
    likelihood_title,
    soft_evidence,
)
from pgmjax.inference.results import has_numbers
from pgmjax.models.relational.grounding import Bindings, GroundSize, GroundVariables
from pgmjax.models.relational.skeleton import Atom, Skeleton, as_frame

if TYPE_CHECKING:
    import pandas as pd

# How many attributes, and how many variables of each, are printed.
_SHOWN = 6

# --- The states of whole attributes, as arrays with an axis for each argument.


@final
class Observations(Module, Mapping[str, Array]):
    """A world's labels by attribute, as a template's `encode`, `sample` and `most_probable` give them.

    It is a mapping from attributes to arrays of labels, with None for a gap, and a pytree. An array has an axis for
    each argument, or one for the legal tuples if the skeleton lists those. Many worlds have further axes in front.

    Attributes:
        codes: Each attribute's array as positions among its states, with -1 for a gap. These are the leaves.
        complete: The attributes that have no gaps. This is static under `jit`.
    """

    _leaves, _static = ("codes",), ("_variables", "_order", "complete")
    codes: dict[str, Array]
    complete: frozenset[str]
    _variables: GroundVariables
    _order: tuple[str, ...]

    def __init__(
        self, variables: GroundVariables, codes: Mapping[str, Array], complete: frozenset[str]
    ) -> None:
        self.__dict__.update(_variables=variables, codes=dict(codes), _order=tuple(codes), complete=complete)

    def _restored(self) -> Self:
        # JAX sorts a dict's keys.
        if isinstance(self.codes, dict):
            self.__dict__["codes"] = {name: self.codes[name] for name in self._order}
        return self

    @property
    def skeleton(self) -> Skeleton:
        """The objects that the axes stand for."""
        return self._variables.skeleton

    @property
    def worlds(self) -> tuple[int, ...]:
        """The leading axes; none for one world."""
        for name, codes in self.codes.items():
            return tuple(codes.shape[: codes.ndim - len(self._variables.axes(name))])
        return ()

    def __getitem__(self, name: str) -> Array:
        if is_traced(codes := self.codes[name]):
            raise EvidenceError("labels cannot be traced: use .codes here")
        states, codes = self._variables.attributes[name].states, np.asarray(codes)
        simple = len(set(map(type, states))) == 1 and type(states[0]) in (bool, int, float, str)
        return (
            np.array(states) if simple and (codes != GAP).all() else np.fromiter((*states, None), object)
        )[codes]

    def __contains__(self, name: object) -> bool:
        return name in self.codes

    def __iter__(self) -> Iterator[str]:
        return iter(self.codes)

    def __len__(self) -> int:
        return len(self.codes)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        if not has_numbers(self):
            return f"<Observations of {listing(self._order)}>"
        if self.worlds:
            return (
                f"<Observations: {' x '.join(f'{size:,}' for size in self.worlds)} of {listing(self.codes)}>"
            )
        lines = ""
        for name in islice(self, _SHOWN):
            labels = (*self._variables.attributes[name].states, None)
            codes = np.asarray(self.codes[name]).ravel()
            names = self._variables.names(name, np.arange(min(len(codes), _SHOWN)))
            lines += "\n  " + listing([f"{ground}={labels[code]}" for ground, code in zip(names, codes)])
            lines += f" and {len(codes) - _SHOWN:,} more" * (len(codes) > _SHOWN)
        return f"<Observations of {listing(self.codes)}{lines}>"

    def to_pandas(self, name: str | None = None) -> "pd.Series | pd.DataFrame":
        """The labels as a table.

        Args:
            name: One attribute. By default they all are in it.

        Returns:
            For one attribute, a Series indexed by its objects. For all, a DataFrame with a row for each world and a
            column for each ground variable.
        """
        import pandas as pd

        if name is None:
            return self.to_cases().to_pandas()
        labels = pd.Index(self._variables.attributes[name].states, tupleize_cols=False)
        cells = pd.Categorical.from_codes(np.asarray(self.codes[name]).ravel(), labels)
        return pd.Series(cells, index_of(self._variables, name, self.worlds), name=name)

    def to_cases(self) -> Cases:
        """The same observations as evidence for the ground network.

        Returns:
            `Cases` with a column for each ground variable that is ever seen.
        """
        variables, worlds = self._variables, self.worlds
        names = [name for name in variables.attributes if name in self.codes]
        counts = [variables.counts[name] for name in names]
        numbers = np.concatenate(
            [np.arange(0), *[variables.starts[n] + np.arange(c) for n, c in zip(names, counts)]]
        )
        parts = [self.codes[name].reshape(*worlds, count) for name, count in zip(names, counts)]
        codes = (jax.numpy if is_traced(self) else np).concatenate(
            [np.empty((*worlds, 0), np.int32), *parts], -1
        )
        complete = np.repeat(np.array([name in self.complete for name in names], bool), counts)
        if not is_traced(codes):
            seen = (codes != GAP).reshape(prod(worlds), len(numbers))
            kept = seen.any(0)
            numbers, codes, complete = numbers[kept], codes[..., kept], seen.all(0)[kept]
        return Cases.of(variables.subset(numbers), codes, tuple(complete.tolist()))


def chosen(variables: GroundVariables, names: Iterable[str], codes: Array) -> Observations:
    """The states that a verb found, from the codes of some attributes' variables, end to end on a last axis.

    Under a trace, a gap makes what is asked of them NaN.
    """
    shaped, start = {}, 0
    for name in names:
        own, start = codes[..., start : start + variables.counts[name]], start + variables.counts[name]
        shaped[name] = own.reshape(codes.shape[:-1] + variables.axes(name))
    return Observations(
        variables, shaped, frozenset(n for n, a in shaped.items() if is_traced(a) or (a != GAP).all())
    )


def index_of(variables: GroundVariables, name: str, worlds: tuple[int, ...]) -> "pd.Index":
    import pandas as pd

    classes, tuples = variables.signatures[name], variables.tuples(name)
    levels = [*map(pd.RangeIndex, worlds), *map(variables.skeleton.index, classes)]
    if not levels:
        return pd.RangeIndex(1)
    *rows, which = joint_states((*worlds, len(tuples)))
    index = pd.MultiIndex(levels, [*rows, *tuples[which].T], names=[*[None] * len(worlds), *classes])
    return index if len(levels) > 1 else index.get_level_values(0)


# --- Whatever is given of a template's attributes, hard or soft, in one world or many, in one form.


class GivenWorlds(NamedTuple):
    """Observations, and for some attributes (*worlds or none, variables, states) weights."""

    variables: GroundVariables
    hard: Observations
    soft: dict[str, Weights]
    worlds: tuple[int, ...]

    # What the shared verbs need to know of any evidence.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.worlds

    @property
    def noun(self) -> str:
        return "worlds"

    @property
    def row_labels(self) -> None:
        return None

    def complaint(self, domain: Domain) -> str:
        terms = []
        for name, codes in self.hard.codes.items():
            seen, states = np.flatnonzero(codes != GAP), self.variables.attributes[name].states
            first = zip(self.variables.names(name, seen[:_SHOWN]), codes.ravel()[seen])
            terms += [f"{ground}={states[code]}" for ground, code in first]
            terms += [f"{len(seen) - _SHOWN:,} more of {name}"] * (len(seen) > _SHOWN)
        return impossibility(
            terms + [likelihood_title(name, each.is_log) for name, each in self.soft.items()]
        )

    def levelled(self) -> "GivenWorlds":
        return self._replace(soft={name: each.levelled() for name, each in self.soft.items()})


def gathered(
    variables: GroundVariables, given: Any, likelihood: Any = None, log_likelihood: Any = None
) -> GivenWorlds:
    """Check what is given against a template's ground variables."""
    hard, soft = encoded(variables, given), {}
    for name, (unread, is_log) in soft_evidence(likelihood, log_likelihood).items():
        if name not in variables.attributes:
            raise EvidenceError(
                f"{'log_' * is_log}likelihood= takes whole attributes ({listing(variables.attributes)}), not {name!r}"
            )
        evidence = gather(
            _domain(variables, name), None, **likelihood_arguments({name: Weights(unread, is_log)})
        )
        weights = evidence.soft[0]
        if is_pandas(unread, "DataFrame") and variables.signatures[name]:
            soft[name] = _keyed_weights(variables, name, unread, weights)
            continue
        worlds = _leading(variables, name, evidence.shape, "but for its states, the likelihood of ")
        shape = (*worlds, variables.counts[name], weights.entries.shape[-1])
        soft[name] = weights.holding(weights.entries.reshape(shape))
    shapes = {name: weights.entries.shape[:-2] for name, weights in soft.items()}
    return GivenWorlds(variables, hard, soft, _common({"given": hard.worlds, **shapes}))


def encoded(variables: GroundVariables, given: Any, gaps: Collection[str] = ()) -> Observations:
    """Labels as positions. A key is an attribute, or the name of one ground variable."""
    if isinstance(given, Observations):
        return _checked(variables, given)
    if not isinstance(given, Mapping | None):
        raise EvidenceError(
            f"given must be a dict by attribute or ground variable, not a {type(given).__name__}"
        )
    whole = {name: cells for name, cells in (given or {}).items() if name in variables.attributes}
    codes = {name: _attribute(variables, name, cells, name in gaps) for name, cells in whole.items()}
    for key, label in (given or {}).items():
        if key not in whole:
            name, at = variables.find(key)
            if name not in codes:
                codes[name] = _gaps(variables, name)
            code = Domain([key], [variables.attributes[name].states]).position(0, label)
            if not np.isin(codes[name][..., at], (GAP, code)).all():
                raise EvidenceError(f"{key} is given twice, with different labels")
            codes[name][..., at] = code
    worlds = _common({name: array.shape[:-1] for name, array in codes.items()})
    shaped = {
        name: np.broadcast_to(array, (*worlds, array.shape[-1])).reshape(worlds + variables.axes(name))
        for name, array in codes.items()
    }
    return Observations(variables, shaped, frozenset(name for name in codes if (codes[name] != GAP).all()))


def _attribute(variables: GroundVariables, name: str, cells: Any, real_gaps: bool) -> Array:
    """(*worlds, variables) codes, from an array of labels or from labels keyed by objects."""
    import pandas as pd

    classes = variables.signatures[name]
    if isinstance(cells, jax.core.Tracer):
        raise EvidenceError(f"the labels of {name} cannot be traced: pass in model.encode(skeleton, given)")
    if isinstance(cells, Mapping):
        cells = pd.Series(list(cells.values()), pd.Index(list(cells), tupleize_cols=len(classes) > 1), object)
    if is_pandas(cells, "Series") and classes:
        if (
            is_default(cells.index)
            and len(classes) == 1
            and not cells.index.isin(variables.skeleton.index(classes[0])).any()
        ):
            return _attribute(variables, name, cells.to_numpy(object), real_gaps)
        return _keyed(variables, name, as_frame(name, cells.index), cells, real_gaps)
    if is_pandas(cells, "DataFrame"):
        if cells.shape[1] != len(classes) + 1:
            raise EvidenceError(
                f"a DataFrame of {name} needs a column for each of ({listing(classes)}) and then one of labels. "
                "For one with a row for each object and a column for each other, give its .stack()."
            )
        at = list(cells.columns).index(name) if name in cells.columns else len(classes)
        return _keyed(
            variables, name, cells.iloc[:, np.arange(cells.shape[1]) != at], cells.iloc[:, at], real_gaps
        )
    # A list goes in as objects, so that NumPy makes no text of a NaN beside it.
    array = np.asarray(cells := _unmasked(cells), None if hasattr(cells, "__array__") else object)
    worlds = _leading(variables, name, array.shape, "")
    return _positions(variables, name, pd.Series(array.ravel()), real_gaps).reshape(
        *worlds, variables.counts[name]
    )


def _unmasked(cells: Any) -> Any:
    """Labels with None wherever they are masked, at any depth."""
    if isinstance(cells, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(cells), np.array(None), cells.data.astype(object))
    return [_unmasked(each) for each in cells] if isinstance(cells, list) else cells


def _places(variables: GroundVariables, name: str, objects: Any) -> Array:
    """Where each tuple of objects stands among an attribute's variables. It is negative if it is not legal."""
    classes = variables.signatures[name]
    try:
        tuples = variables.skeleton.positions(name, classes, objects)
    except ModelError as error:
        raise EvidenceError(str(error)) from None
    atom = Atom(name, tuple(map(str, range(len(classes)))))
    numbers = variables.numbers(atom, Bindings(len(tuples), dict(zip(atom.variables, tuples.T))))
    return np.where(numbers < 0, -1, numbers - variables.starts[name])


def _keyed_weights(variables: GroundVariables, name: str, frame: Any, read: Weights) -> Weights:
    """(variables, states) weights, from a row for some objects. Of the others it says nothing."""
    rows, classes = read.entries, variables.signatures[name]
    objects = variables.skeleton.index(classes[0])
    if is_default(frame.index) and (len(classes) > 1 or not frame.index.isin(objects).all()):
        if len(rows) != variables.counts[name]:
            raise EvidenceError(
                f"the likelihood of {name} needs objects as its index, or a row for each variable"
            )
        return read
    places = _places(variables, name, as_frame(name, frame.index))
    if (places < 0).any() or not frame.index.is_unique:
        raise EvidenceError(f"the likelihood of {name} has a tuple that is not legal, or has one twice")
    weights = np.full((variables.counts[name], rows.shape[-1]), read.neutral)
    weights[places] = rows
    return read.holding(weights)


def _keyed(variables: GroundVariables, name: str, objects: Any, labels: Any, real_gaps: bool) -> Array:
    codes, places = _gaps(variables, name), _places(variables, name, objects)
    found = _positions(variables, name, labels, real_gaps)
    seen = found != GAP
    for row in np.flatnonzero(seen & (places < 0))[:1]:
        raise EvidenceError(
            f"row {labels.index[row]} of {name}: ({listing(objects.iloc[row])}) is not a legal tuple"
        )
    codes[places[seen]] = found[seen]
    for row in np.flatnonzero(seen)[codes[places[seen]] != found[seen]][:1]:
        raise EvidenceError(
            f"{variables.names(name, places[[row]])[0]} is given twice, with different labels"
        )
    return codes


def _positions(variables: GroundVariables, name: str, labels: Any, real_gaps: bool) -> Array:
    return encode(_domain(variables, name), labels.to_frame(name), gaps=[name] * real_gaps).codes[:, 0].copy()


def _domain(variables: GroundVariables, name: str) -> Domain:
    return Domain([name], [variables.attributes[name].states])


def _gaps(variables: GroundVariables, name: str) -> Array:
    GroundSize(0, variables.counts[name], 0).check()
    return np.full(variables.counts[name], GAP, np.int32)


def _leading(variables: GroundVariables, name: str, shape: tuple[int, ...], what: str) -> tuple[int, ...]:
    """The axes of worlds in an array of an attribute."""
    axes = variables.axes(name)
    if len(shape) < len(axes) or shape[len(shape) - len(axes) :] != axes:
        meaning = "its legal tuples" if name in variables.legal else listing(variables.signatures[name])
        raise EvidenceError(f"{what}{name} has shape {shape}, but must end in {axes}, for {meaning}")
    return tuple(shape[: len(shape) - len(axes)])


def _common(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The axes of worlds, which whatever has any must share."""
    if len(set(shapes.values()) - {()}) > 1:
        raise EvidenceError(
            f"the axes of worlds differ: {listing([f'{s} in {n}' for n, s in shapes.items() if s])}"
        )
    return max(shapes.values(), key=len, default=())


def _checked(variables: GroundVariables, given: Observations) -> Observations:
    """Observations that may have been made for another skeleton or template, or changed as a pytree."""
    theirs, codes, complete, shapes = given._variables, {}, set(given.complete), {}
    for name, array in given.codes.items():
        if theirs is not variables and not _same(variables, theirs, name):
            raise EvidenceError(
                f"these observations of {name} are for other objects or states: give their labels"
            )
        array = array if is_traced(array) else np.asarray(array)
        codes[name], shapes[name] = array, _leading(variables, name, array.shape, "")
        if array.dtype.kind != "i":
            raise EvidenceError(f"the codes of {name} must be integers, not {array.dtype}")
        if namespace(array) is np and array.size:
            size, least = len(variables.attributes[name].states), array.min()
            if least < GAP or array.max() >= size:
                raise EvidenceError(
                    f"a code of {name} is neither a position (0 to {size - 1}) nor -1 for a gap"
                )
            (complete.discard if least == GAP else complete.add)(name)
    if len(set(shapes.values())) > 1:
        raise EvidenceError(
            f"the axes of worlds differ: {listing([f'{s} in {n}' for n, s in shapes.items()])}"
        )
    return Observations(variables, codes, frozenset(complete))


def _same(mine: GroundVariables, theirs: GroundVariables, name: str) -> bool:
    return (
        mine.attributes.get(name) == theirs.attributes[name]
        and all(
            mine.skeleton.index(kind).equals(theirs.skeleton.index(kind)) for kind in mine.signatures[name]
        )
        and np.array_equal(mine.legal.get(name, ()), theirs.legal.get(name, ()))
    )


def for_network(given: GivenWorlds) -> dict[str, Any]:
    """The same as the arguments `given`, `likelihood` and `log_likelihood` of a ground network's verb."""
    cases = given.hard.to_cases()
    if given.hard.worlds != given.worlds:
        shape = (*given.worlds, cases.codes.shape[-1])
        cases = jax.tree.map(lambda codes: namespace(codes).broadcast_to(codes, shape), cases)
    soft = {
        ground: weights.holding(weights.entries[..., at, :])
        for name, weights in given.soft.items()
        for at, ground in enumerate(given.variables.names(name))
    }
    return {"given": cases, **likelihood_arguments(soft)}
