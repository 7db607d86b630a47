"""Context-specific CPDs, as decision trees and as sets of rules.

A context is a row of positions, one for each variable, with _ANY where it says nothing. The network has one
auxiliary index, a selector, whose state is the context that the parents are in.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product as cartesian
from math import prod
from typing import Any, ClassVar, NamedTuple, Self, final

import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.tiles import in_tiles
from pgmjax.core.aliases import NameOrNames, StateLabels, TableLike
from pgmjax.core.arrays import Array, is_traced, namespace
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, listing, suggestion
from pgmjax.core.labels import Domain, Label, States, default_states, plain, settled
from pgmjax.core.matrices import product
from pgmjax.core.names import Name
from pgmjax.core.parameters import Axis, Tag, read_tagged, tagged_labels
from pgmjax.factors.compact.base import CompactCPD, Lowering, ProbabilityRows, TableOrCompact, are_certain
from pgmjax.factors.compact.labelled import Kind, Signature, checked, family, in_order, normalised, place_of
from pgmjax.factors.cpd import LabelledRows
from pgmjax.factors.tables.checks import bad_row, check_tables_fit, spend

_ANY = -1
# How many pairs of a row and a context are compared at once.
_COMPARED = 2**22

# A rule's Python objects take about as much memory as this many entries.
_RULE = 128

_Path = tuple[tuple[int, Label], ...]


class Rule(NamedTuple):
    """A probability, for every joint state that agrees with an assignment of labels."""

    assignment: dict[Name, Label]
    probability: Any


class Partition(NamedTuple):
    """The layout of a `ContextCPD`."""

    # (contexts, variables): as written, and as a partition of the parents' states.
    written: Array
    contexts: Array
    # For rules, (contexts, child's states): the number of the rule that gives each probability.
    entries: Array = None


class ContextCPD(CompactCPD):
    """What trees and rule sets share. The `spec` has the contexts as written, each a tuple of (axis, label)."""

    SUGGESTS_LABELS = True

    @abstractmethod
    def _leaf_rows(self) -> Array:
        """(contexts, child's states)"""

    @property
    def rules(self) -> list[Rule]:
        """The CPD as rules, of which every joint state of its variables agrees with exactly one."""
        cpd = self.ready
        states = cpd._own_states
        return [
            Rule({**assignment_of(context, states), self.child: label}, probability)
            for context, leaf in zip(cpd.signature.layout.contexts, cpd._leaf_rows())
            for label, probability in zip(states.labels[-1], leaf)
        ]

    def as_labelled_rows(self) -> LabelledRows:
        (key,), states, (_, contexts, places) = self.parameters, self._own_states, self.signature.layout
        values = self._leaf_rows()
        if places is None:
            places = np.arange(values.size).reshape(values.shape)
        elif len(np.unique(places)) < places.size:
            raise ModelError(
                f"{self.title()} has a rule that several rows share, so no one row can be rescaled to make room "
                "for it. Put its to_table() in the network."
            )
        labelled = [assignment_of(context, states) for context in contexts]
        return LabelledRows(key, places, values, states.labels[-1], labelled)

    def suggested(self, labels: Sequence[States]) -> Mapping[int, States]:
        mentioned = defaultdict(list)
        written: Any = self.signature.spec
        for context in written:
            for axis, label in context:
                mentioned[axis].append(label)
        return {axis: in_order(each) for axis, each in mentioned.items()}

    def _check_early(self) -> None:
        """Refuse now whatever is wrong with the labels mentioned so far; the model may bring more."""
        if self.signature.axes is None:
            mentioned = self.suggested(())
            labels = [
                own or settled(tagged_labels(self.tags, axis)) or mentioned.get(axis) or default_states(size)
                for axis, (own, size) in enumerate(zip(self.declared, self.sizes))
            ]
            if labels[-1]:
                # A parent that is never mentioned bears on no check.
                self._layout(Domain(self.scope, [states or (0,) for states in labels]))

    def _positions_of(self, axes: Domain) -> Array:
        written: Any = self.signature.spec
        spend(self.title(), len(written) * len(axes))
        contexts = np.full((len(written), len(axes)), _ANY, np.int32)
        for row, context in zip(contexts, written):
            for axis, label in context:
                row[axis] = place_of(label, axes, axis)
        return contexts

    def reduce(self, context: Mapping[Any, Any]) -> Self:
        """Fix some parents, and drop whatever contradicts them.

        Args:
            context: A dict from some parents to their labels.

        Returns:
            A CPD of the same kind, over the other parents.
        """
        cpd = self.ready
        fixed, written = cpd._own_positions(context), cpd.signature.layout.written
        if len(self.scope) - 1 in fixed:
            raise EvidenceError(
                f"{self.title()} is no CPD once {self.child} is fixed: use the model's rules(context) for that"
            )
        kept, rest = _agreeing(written, fixed), [axis for axis in range(len(self.scope)) if axis not in fixed]
        domain = cpd._own_states.subset(rest)
        spec = tuple(
            tuple([(domain.numbers[name], label) for name, label in assignment_of(row, domain).items()])
            for row in written[kept][:, rest]
        )
        signature = Signature(domain, domain.sizes, spec, self.signature.fits_float32)
        return self.of(signature, {name: array[kept] for name, array in cpd.parameters.items()}).ready

    def _rows(self, codes: Array) -> ProbabilityRows:
        leaves = self._leaf_rows()
        chosen = _context_of(codes, self.signature.layout.contexts, self.sizes[:-1])
        return ProbabilityRows(namespace(leaves, chosen).asarray(leaves)[chosen], False)

    def _network(self, lowering: Lowering, indices: Sequence[int]) -> None:
        contexts = self.signature.layout.contexts
        tested = np.flatnonzero((contexts != _ANY).any(0)).tolist()
        (selector,) = lowering.fresh([len(contexts)], [indices[axis] for axis in tested])
        for axis in tested:
            tests = contexts[:, axis]
            allowed = (tests == _ANY) | (tests == np.arange(self.sizes[axis])[:, None])
            lowering.add((indices[axis], selector), allowed.astype(float))
        lowering.add((selector, indices[-1]), self._leaf_rows())

    def _network_entries(self) -> float:
        contexts = self.signature.layout.contexts
        return float(len(contexts) * ((contexts != _ANY).any(0) @ np.array(self.sizes[:-1]) + self.sizes[-1]))

    def _depends_on(self, context: Mapping[int, int]) -> Sequence[int]:
        contexts = self.signature.layout.contexts
        left = _agreeing(contexts, {axis: at for axis, at in context.items() if axis < contexts.shape[1]})
        contexts, leaves = contexts[left], self._leaf_rows()[left]
        # A parent matters just if two contexts that clash on it alone have different distributions.
        found = np.zeros(contexts.shape[1], bool)
        for at, (mine, leaf) in enumerate(zip(contexts, leaves)):
            clashes = _clashing(contexts[:at], mine)
            differ = ~np.isclose(leaves[:at], leaf, rtol=1e-12, atol=0).all(1)
            found |= clashes[differ & (clashes.sum(1) == 1)].any(0)
        return np.flatnonzero(found).tolist()

    def _is_function(self) -> bool:
        return are_certain(self._leaf_rows())


@final
@documented
class TreeCPD(ContextCPD):
    """A CPD as a decision tree over the parents, which shows context-specific independence.

    Its parameters are the `"leaves"`, in the order written.

    Args:
        tree: The root. A node is `(parent, {label: node, ...})`, with a branch for every state of that parent.
            A leaf is a distribution of the child.
        states: A dict from variables to their labels. By default they are the model's, or those that the tree names.

    Example:
        >>> tree = ("A", {0: [0.6, 0.4], 1: ("B", {0: [0.2, 0.8], 1: [0.35, 0.65]})})
        >>> pj.TreeCPD("C", ["A", "B"], tree)[1, 0, 1]
        0.8
    """

    KINDS: ClassVar[Mapping[str, Kind]] = {"leaves": "rows"}

    def __init__(
        self, child: Name, parents: NameOrNames, tree: TableLike, *, states: StateLabels | None = None
    ) -> None:
        domain = family(child, parents, states, by_name=True)
        paths, leaves, tagged = zip(*_walk(tree, domain))
        tags = [tag._replace(rows=(at, at + 1)) for at, own in enumerate(tagged) for tag in own]
        for path, leaf in zip(paths, leaves):
            if leaf.ndim != 1 or leaf.shape != leaves[0].shape:
                raise ModelError(
                    f"{_place(path, domain)} has shape {leaf.shape}, but every leaf needs one probability "
                    f"for each state of {child}"
                )
        sizes = [*[0] * (len(domain) - 1), len(leaves[0])]
        self._build(domain, sizes, paths, tags, leaves=namespace(*leaves).stack(leaves))
        self._check_early()

    def _layout(self, axes: Domain) -> Partition:
        written = self._positions_of(axes)
        # Two keys of one node may be spellings of one state.
        if pair := _first_overlap(written):
            raise ModelError(
                f"{self.title()}: two branches lead to {_describe(written[list(pair)].max(0), axes)}"
            )
        if (gap := _first_gap(written[:, :-1], axes.sizes[:-1])) is not None:
            raise ModelError(f"{self.title()}: the tree has no branch for {_describe(gap, axes)}")
        return Partition(written, written[:, :-1])

    def _leaf_rows(self) -> Array:
        return normalised(self.parameters["leaves"])

    def _free_parameters(self) -> int:
        return len(self.parameters["leaves"]) * (self.sizes[-1] - 1)

    def to_rules(self) -> "RuleCPD":
        """The same distribution as a `RuleCPD`."""
        return RuleCPD(self.child, self.parents, self.rules, states=self.states)


def _walk(tree: Any, domain: Domain) -> Iterator[tuple[_Path, Array, tuple[Tag, ...]]]:
    """Each leaf, with the tests that lead to it."""
    waiting: list[tuple[_Path, Any]] = [((), tree)]
    while waiting:
        path, node = waiting.pop()
        if isinstance(node, Mapping):
            raise ModelError(
                f"{_place(path, domain)} is a dict: write (parent, {{label: node}}), or a list for a leaf"
            )
        if not (isinstance(node, tuple | list) and len(node) == 2 and isinstance(node[1], Mapping)):
            place = _place(path, domain)
            leaf, tags = read_tagged(node, place, "leaves", Axis(domain.names[-1], len(domain) - 1))
            yield path, checked(leaf, "rows", place), tags
            continue
        name, branches = node
        if name not in (parents := domain.names[:-1]):
            raise ModelError(
                f"{_place(path, domain)} tests {name!r}, which is not a parent ({listing(parents)})."
                f"{suggestion(name, parents)}"
            )
        if (axis := domain.numbers[name]) in dict(path) or not branches:
            fault = "a second time" if branches else "but has no branches"
            raise ModelError(f"{_place(path, domain)} tests {name} {fault}")
        waiting += [((*path, (axis, plain(label))), branch) for label, branch in branches.items()][::-1]


def _place(path: _Path, domain: Domain) -> str:
    tests = listing([f"{domain.names[axis]}={label}" for axis, label in path])
    return f"the CPD of {domain.names[-1]}: " + (f"the node at ({tests})" if path else "the root")


@final
@documented
class RuleCPD(ContextCPD):
    """A CPD as rules, each of which gives the probability wherever a partial assignment holds.

    Its parameters are the `"probs"`, in the order written.

    Args:
        rules: Pairs `(assignment, probability)`, each with a dict of labels for some of the child and its parents.
            Every joint state must agree with exactly one rule, and the rows that result must sum to 1.
        states: A dict from variables to their labels. By default they are the model's, or those that the rules name.

    Example:
        >>> rules = [({"A": 0}, 0.5), ({"A": 1, "C": 0}, 0.2), ({"A": 1, "C": 1}, 0.8)]
        >>> pj.RuleCPD("C", ["A"], rules).values
        array([[0.5, 0.5],
               [0.2, 0.8]])
    """

    KINDS: ClassVar[Mapping[str, Kind]] = {"probs": "weights"}

    def __init__(
        self,
        child: Name,
        parents: NameOrNames,
        rules: Iterable[Sequence[Any]],
        *,
        states: StateLabels | None = None,
    ) -> None:
        domain, title = family(child, parents, states, by_name=True), f"the CPD of {child}"
        written, probs = [], []
        for at, rule in enumerate(rules if np.iterable(rules) else [rules]):
            if not (isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], Mapping)):
                raise ModelError(
                    f"{title}: rule {at} must be (a dict of labels, a probability), not {rule!r}"
                )
            for name in rule[0].keys() - domain.keys():
                raise ModelError(
                    f"{title}: rule {at} mentions {name!r}, which is not among {listing(domain.names)}."
                    f"{suggestion(name, domain)}"
                )
            written.append(tuple([(domain.numbers[name], plain(label)) for name, label in rule[0].items()]))
            probs.append(rule[1])
        array = checked(probs, "chances", f"{title}: the rules' probability")
        if array.ndim != 1 or not written:
            raise ModelError(f"{title} needs some rules, each with one probability")
        self._build(domain, [0] * len(domain), tuple(written), probs=array)
        self._check_early()

    def _layout(self, axes: Domain) -> Partition:
        written = self._positions_of(axes)
        if pair := _first_overlap(written):
            shared = _describe(written[list(pair)].max(0), axes)
            raise ModelError(
                f"{self.title()}: rules {pair[0]} and {pair[1]} overlap, since both cover {shared}"
            )
        if (gap := _first_gap(written, axes.sizes)) is not None:
            raise ModelError(
                f"{self.title()}: the rules leave a gap, since none covers {_describe(gap, axes)}"
            )
        contexts, entries = _common_refinement(written, axes.sizes[-1])
        if (
            self.checked
            and not is_traced(probs := self.parameters["probs"])
            and (at := bad_row(probs[entries]))
        ):
            raise ModelError(
                f"{self.title()}: rules {listing(entries[at].tolist())} give the row for "
                f"{_describe(contexts[at], axes)}, which sums to {probs[entries[at]].sum():.6g}, not 1"
            )
        return Partition(written, contexts, entries)

    def _leaf_rows(self) -> Array:
        rows = self.parameters["probs"][self.signature.layout.entries]
        if not is_traced(rows) and not rows.any(1).all():
            raise ModelError(f"{self.title()} has a row of nothing but zeros")
        return normalised(rows)

    def is_valid(self) -> Array:
        return super().is_valid() & (self.parameters["probs"][self.signature.layout.entries].sum(1) > 0).all()

    def distributions(self) -> list[Array]:
        return [self.ready._leaf_rows()]

    def settled(self) -> "RuleCPD":
        cpd = super().settled()
        if len(rules := cpd.rules) != len(self.parameters["probs"]):
            return cpd
        probs = np.array([rule.probability for rule in rules])
        return super(RuleCPD, self.of(self.signature, {"probs": probs})).settled()

    def _free_parameters(self) -> int:
        # Each row must sum to 1, but rows that share rules may repeat a constraint.
        entries, count = self.signature.layout.entries, len(self.parameters["probs"])
        if len(np.unique(entries)) == entries.size:
            return int(count - len(entries))
        gram = np.zeros((count, count))
        np.add.at(gram, (entries[:, :, None], entries[:, None, :]), 1)
        return count - int(np.linalg.matrix_rank(gram, hermitian=True))

    @property
    def rules(self) -> list[Rule]:
        """The rules as given, unless rows that share a rule have to be normalised differently."""
        cpd = self.ready
        (written, _, entries), states, leaves = cpd.signature.layout, cpd._own_states, cpd._leaf_rows()
        _, first = np.unique(entries, return_index=True)
        probs = leaves.reshape(-1)[first]
        if len(first) == entries.size or (
            not is_traced(probs) and np.allclose(probs[entries], leaves, 1e-12, 0)
        ):
            return [Rule(assignment_of(context, states), p) for context, p in zip(written, probs)]
        return super().rules


def pooled_rules(cpds: Iterable[TableOrCompact], context: Mapping[Name, Label]) -> list[Rule]:
    """The rules of some CPDs, reduced by a context of their own labels. A table has a rule for each entry."""
    return [
        Rule({name: label for name, label in assignment.items() if name not in context}, probability)
        for cpd in cpds
        for assignment, probability in (cpd.rules if isinstance(cpd, ContextCPD) else _entry_rules(cpd))
        if all(context.get(name, label) == label for name, label in assignment.items())
    ]


def _entry_rules(cpd: TableOrCompact) -> Iterator[Rule]:
    check_tables_fit(
        f"{cpd.title()} as rules", _RULE * prod(cpd.sizes), cpd.scope, "Give it as a tree or rules."
    )
    for labels, probability in zip(cartesian(*cpd.states.labels), cpd.values.reshape(-1)):
        yield Rule(dict(zip(cpd.scope, labels)), probability)


# --- Operations on contexts.


def _context_of(codes: Array, contexts: Array, sizes: Sequence[int]) -> Array:
    """The number of the context that each column of the parents' codes is in."""
    xp, rows, tested = namespace(codes), codes.shape[1], np.flatnonzero((contexts != _ANY).any(0))
    shape = [sizes[axis] for axis in tested.tolist()]
    if prod(shape) <= _COMPARED < (rows + sum(shape)) * len(contexts):
        # Many contexts on few parents are better looked up than compared with every row.
        numbers = np.empty(shape, np.int32)
        for number, context in enumerate(contexts[:, tested].tolist()):
            numbers[tuple([slice(None) if state == _ANY else state for state in context])] = number
        return xp.asarray(numbers)[tuple(codes[tested])] + xp.zeros(rows, np.int32)
    check_result_fits(len(contexts) * (sum(shape) + rows * (xp is not np)), "matching rows with contexts")
    axes = np.repeat(tested, shape)
    states = np.arange(len(axes)) - np.repeat(np.cumsum([0, *shape])[:-1], shape)
    clashes = xp.asarray(((contexts[:, axes] != _ANY) & (contexts[:, axes] != states)).T, np.float32)

    def compared(some: slice) -> Array:
        # One product counts, for every context and row, the parents on which the two disagree.
        return product((codes[axes, some] == states[:, None]).T.astype(np.float32), clashes).argmin(1)

    tile = max(1, _COMPARED // (len(contexts) + len(axes)))
    return in_tiles(compared, rows, tile) if xp is np and rows > tile else compared(slice(None))


def _clashing(contexts: Array, other: Array) -> Array:
    """Where each of some contexts contradicts another."""
    return (contexts != other) & (contexts != _ANY) & (other != _ANY)


def _agreeing(contexts: Array, fixed: Mapping[int, int]) -> Array:
    """Which contexts allow some positions."""
    return ~_clashing(contexts[:, list(fixed)], np.array(list(fixed.values()), int)).any(1)


def _first_overlap(contexts: Array) -> tuple[int, int] | None:
    """The numbers of two contexts that some state agrees with, if there are such."""
    waiting = [np.arange(len(contexts))]
    while waiting:
        group = waiting.pop()
        rows = contexts[group]
        # A variable that all of them test, as a tree's root is, splits them into groups that cannot overlap.
        if len(axes := np.flatnonzero((rows != _ANY).all(0) & (rows != rows[0]).any(0))):
            waiting += [group[rows[:, axes[0]] == state] for state in np.unique(rows[:, axes[0]])]
            continue
        for at in range(1, len(group)):
            if len(earlier := np.flatnonzero(~_clashing(rows[:at], rows[at]).any(1))):
                return int(group[earlier[0]]), int(group[at])
    return None


def _first_gap(contexts: Array, sizes: Sequence[int]) -> Array | None:
    """A context that none of some disjoint ones touches, or None if they cover every state."""

    def covers(rest: Array, gap: Array) -> bool:
        # Counting is enough, since they are disjoint. Python's integers are exact.
        total = prod([sizes[axis] for axis in np.flatnonzero(gap == _ANY).tolist()])
        tested = (rest != _ANY) & (gap == _ANY)
        return sum(total // prod([sizes[i] for i in np.flatnonzero(row).tolist()]) for row in tested) == total

    gap = np.full(len(sizes), _ANY)
    if covers(contexts, gap):
        return None
    while len(contexts):
        axis = int(((contexts != _ANY) & (gap == _ANY)).sum(0).argmax())
        for state in range(sizes[axis]):
            gap[axis] = state
            if not covers(rest := contexts[_agreeing(contexts, {axis: state})], gap):
                break
        contexts = rest
    return gap


def assignment_of(context: Array, domain: Domain) -> dict[Name, Label]:
    """A context as a dict of labels."""
    return {
        domain.names[axis]: domain.labels[axis][context[axis]] for axis in np.flatnonzero(context != _ANY)
    }


def _describe(context: Array, domain: Domain) -> str:
    """A context, for a message."""
    return f"({listing([f'{name}={label}' for name, label in assignment_of(context, domain).items()], 40)})"


def _intersections(mine: Array, theirs: Array, width: int) -> Array:
    """(2, pairs): which contexts of two partitions meet, in order. Each pair will take `width` entries."""
    same = {context.tobytes(): at for at, context in enumerate(theirs)}
    twins = np.array([same.get(context.tobytes(), -1) for context in mine])
    rest, found = np.flatnonzero(twins < 0), np.flatnonzero(twins >= 0)
    pairs, count = [np.stack([found, twins[found]])], len(found)
    for some in np.array_split(rest, 1 + len(rest) * theirs.size // 2**22):
        old, new = np.nonzero(~_clashing(mine[some, None], theirs[None]).any(2))
        pairs.append(np.stack([some[old], new]))
        spend("the rules", len(old) * width)
        count += len(old)
        check_result_fits(
            count * width,
            "the contexts in which the rules meet",
            "Let the child's states share their contexts.",
        )
    joined = np.concatenate(pairs, 1)
    return joined[:, np.argsort(joined[0], kind="stable")]


def _common_refinement(written: Array, states: int) -> tuple[Array, Array]:
    """The parents' contexts within which no state of the child changes its rule, and those rules' numbers."""
    own = [np.flatnonzero(_agreeing(written[:, -1:], {0: state})) for state in range(states)]
    contexts, entries = written[own[0], :-1], own[0][:, None]
    for numbers in own[1:]:
        theirs = written[numbers, :-1]
        old, new = _intersections(contexts, theirs, 4 * (states + contexts.shape[1]))
        contexts = np.maximum(contexts[old], theirs[new])
        entries = np.column_stack([entries[old], numbers[new]])
    return contexts, entries
