"""From the counts to totals, posteriors of atoms and whole worlds; and what each of those costs."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from itertools import combinations_with_replacement, count
from math import prod
from operator import sub
from typing import Any, NamedTuple, TypeAlias, final

import jax
import numpy as np

from pgmjax.contraction.kernels.decoding import pick, running_sums
from pgmjax.contraction.recurrence import loop
from pgmjax.contraction.runner.run import Axes, Cost, call
from pgmjax.contraction.runner.tiles import map_axes
from pgmjax.contraction.runner.tracing import in_float64
from pgmjax.contraction.semiring import Logs, MaxPlus, with_nan_marker
from pgmjax.core.arrays import (
    Array,
    as_floats,
    constant,
    is_traced,
    log,
    namespace,
    traced_dtype,
    uniform,
    unshared,
)
from pgmjax.core.matrices import add_at, product
from pgmjax.core.options import options
from pgmjax.models.relational.logic.lifted.cells import LiftedAtom, Piece, Scope, Search
from pgmjax.models.relational.logic.lifted.census import Census, LiftedQuestion, ObjectBlock
from pgmjax.models.relational.logic.lifted.counts import (
    CountVectors,
    EvidenceLogs,
    Shares,
    by_sign,
    class_counts,
    count_vectors,
    crowd_counts,
    entries_at,
    is_too_deep,
    left_out,
    net,
    objects_in,
    outside,
    over,
    posteriors,
    search_posterior,
    search_rests,
    summed,
)
from pgmjax.models.relational.logic.lifted.signs import NotCounted, SignedTerms, check_digits, has_nan
from pgmjax.models.relational.logic.lifted.witnesses import by_mask, either, nothing_found
from pgmjax.models.relational.logic.lifted.zeros import by_order, in_both_forms

# An array for each atom of a scope: of its pieces, or with True of its searches.
_ByAtom: TypeAlias = dict[tuple[Scope, bool], list[Array]]

# --- The cost, and the way to the runner.

# How many arrays of the largest sizes are alive at once.
_TEMPORARIES = 4
# For a piece or a step: the operations on arrays, and the seconds to compile them.
_OPERATIONS, _COMPILING = 20, 0.1
# A part of a search takes as many as this number of pieces.
_PART = 5


class Work(NamedTuple):
    """For one world: the terms of all sums, and the numbers that are held at once."""

    terms: int
    entries: int


def work(census: Census, pairs: bool = False) -> Work:
    """That of a total, or with `pairs` of the posteriors of atoms on two objects."""
    graph, blocks = census
    contexts, groups = len(graph.states(())), {kind: len(census.sizes(kind)) for kind in graph.cells}
    counts = contexts * prod(block.vectors for block in blocks)
    held = counts * (1 + sum(map(graph.count, graph.cells)))
    for scope, pieces in graph.pieces.items():
        copies = prod(groups[kind] for kind in scope) if pairs or len(scope) < 2 else 1
        held += copies * sum(piece.allowed.size + piece.truths.size for piece in pieces)
    for kind, cells in graph.cells.items():
        held += groups[kind] * contexts * len(cells) * graph.count(kind)
    passing, objects = 0, sum(sum(block.sizes) for block in blocks)
    for search in graph.searches:
        cells = sum(graph.count(part.scope[-1]) for part in search.witnesses)
        each = search.owner.masks.shape[1] * cells * search.size**3
        held, passing = held + each * (counts + contexts * objects), passing + each * counts * cells
        for scope, piece, masks in search.parts:
            copies = prod(groups[kind] for kind in scope) if pairs or len(scope) < 2 else 1
            held += copies * (piece.truths.size + masks.size * search.size * prod(masks.shape[1:3]))
    # The posteriors of a search's part take the passes below once for each of its cells and masks.
    contexts *= max(
        [
            prod(part.masks.shape[1:3]) * search.size
            for search in graph.searches
            for part in search.parts
            if pairs or len(part.scope) < 2
        ],
        default=1,
    )
    for block in blocks:
        others, step = sum(block.sizes[1:]), contexts * len(block.cells) * block.vectors
        held += others * step
        if pairs:
            carried = len(block.sizes) * len(block.cells)
            held += carried * (step + others * contexts * len(block.cells))
            passing += others * carried * step
    for a, b in combinations_with_replacement(blocks, 2) if pairs else ():
        if a is not b:
            held += (
                contexts * len(a.sizes) * len(a.cells) * b.vectors * (a.vectors + len(b.sizes) * len(b.cells))
            )
    return Work((held + passing) * (1 + graph.signed), _TEMPORARIES * held)


def _answer(
    function: Callable[..., Any], axes: Any, weights: Array, question: LiftedQuestion, *static: Hashable
) -> Any:
    """`function(weights, evidence, census, *static)`, whose results have the worlds on these `axes`.

    It always runs in float64: posteriors are differences of logarithms that grow with the square of the objects.
    """
    census, evidence = question.census, question.evidence
    if is_traced(weights, evidence):
        return _traced(function, weights, question, static)[0]
    worlds, (terms, entries) = question.worlds, work(census, function is _pair_marginals)
    pieces = (
        sum(map(len, census.graph.pieces.values())) + len(census.blocks) + _PART * len(census.graph.parts)
    )
    steps = sum(sum(block.sizes[1:]) for block in census.blocks)
    cost = Cost(_OPERATIONS * (pieces + steps), worlds * terms, _COMPILING * pieces, entries)
    with options(dtype="float64"):
        rows = Axes(worlds, (None, 0), axes)
        found = call(function, (weights, evidence), (census, *static), cost, rows, census.graph.kept)
    return _checked(found, weights, question, static)


def _checked(found: Any, weights: Array, question: LiftedQuestion, static: tuple[Hashable, ...]) -> Any:
    if any(isinstance(each, Census) and each.graph.signed for each in (question.census, *static)):
        check_digits(found)
    elif has_nan(found) and not has_nan((weights, question.evidence)):
        raise NotCounted.for_rounding()
    return found


def _traced(
    function: Callable[..., Any], weights: Array, question: LiftedQuestion, static: tuple[Hashable, ...]
) -> tuple[Any, Any]:
    """An answer in logarithms and in values. Outside `jit` too it is one program, and not one for each operation."""
    census = question.census
    total = partial(_levelled_total, census=census) if function in (_best, _shares) else None
    whole = census.graph.kept.get(
        ("traced", function, census, static),
        lambda: jax.jit(
            partial(in_both_forms, lambda *arrays: function(*arrays, census, *static), total),
            static_argnums=0,
        ),
        200,
    )
    arrays = jax.tree.map(unshared, (weights, question.evidence, question.zeros))
    found = by_order(whole, *arrays) if question.zeros else in_float64(partial(whole, 0), *arrays)
    return _checked(found, weights, question, static)  # type: ignore[no-any-return]


def _posterior(
    function: Callable[..., Any], weights: Array, question: LiftedQuestion, *static: Hashable
) -> tuple[Array, Any]:
    """The totals and the posteriors of an `_answer`, with a last axis for a logarithm and its value."""
    if is_traced(weights, question.evidence):
        (total, logs), (_, values) = _traced(function, weights, question, static)
    else:
        total, logs = _answer(function, 0, weights, question, *static)
        values = jax.tree.map(lambda each: namespace(each).exp(each), logs)
    return total, jax.tree.map(lambda *both: namespace(*both).stack(both, -1), logs, values)


# --- Totals and posteriors. Their first axis is the worlds, or has length 1 if those do not differ.


def log_total(
    weights: Array, question: LiftedQuestion, whole: Census | None = None, levelled: bool = False
) -> Array:
    """ln of each world's total; or of its share of a `whole` on which nothing is given.

    That is divided here, since in float32 the two would have few digits left to differ in.
    A `levelled` total lacks the groundings that are `left_out`.
    """
    if not is_traced(weights) or is_traced(question.evidence):
        return _answer(_total, 0, weights, question, whole, levelled)

    # The gradient is the expected counts. Outside `jit` the rule gets the weights' values, and so runs in NumPy.
    def found(function: Callable[..., Any], weights: Array) -> Any:
        arrays = _answer(function, 0, as_floats(weights), question, whole, levelled)
        return jax.tree.map(lambda array: array.astype(weights.dtype), arrays)

    def jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        total, expected = found(_expected, *primals)
        return total, jax.numpy.matmul(expected, *tangents, precision="highest")

    total = jax.custom_jvp(lambda weights: found(_total, weights))
    total.defjvp(jvp)
    return total(weights)


def _total(
    weights: Array, evidence: EvidenceLogs, census: Census, whole: Census | None, levelled: bool
) -> Array:
    total = summed(weights, evidence, census, checked=False).log_total
    if is_traced(total):
        # Its derivatives are posteriors.
        total = with_nan_marker(total, total, is_too_deep(total, weights, evidence, census))
    if whole is not None:
        total = over(total, _levelled_total(weights, {}, whole))
    return total if levelled else total + _offset(weights, census, whole)


def _levelled_total(weights: Array, evidence: EvidenceLogs, census: Census) -> Array:
    return summed(weights, evidence, census).log_total


def _offset(weights: Array, census: Census, whole: Census | None) -> Array:
    """What a levelled total lacks, or its share of a `whole`. The counts cancel exactly before they are weighed."""
    return ((left_out(weights, census) - (0 if whole is None else left_out(weights, whole))) * weights).sum()


def joint(weights: Array, question: LiftedQuestion) -> tuple[Array, Array]:
    """The totals, and the (worlds, joint states, 2) log-posterior and posterior of the atoms that were asked about."""
    return _posterior(_joint, weights, question, question.asked)


def _joint(
    weights: Array, evidence: EvidenceLogs, census: Census, asked: tuple[LiftedAtom, ...]
) -> tuple[Array, Array]:
    shares, atoms = summed(weights, evidence, census), census.graph.shared[()]
    truths = census.graph.states(())[:, [atoms.index(atom) for atom in asked]]
    # The contexts of each joint state in a row, filled up with one that is impossible.
    codes = truths @ (1 << np.arange(len(asked))[::-1])
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes, minlength=2 ** len(asked))
    rows = np.full((len(sizes), sizes.max()), len(codes))
    rows[np.arange(sizes.max()) < sizes[:, None]] = order
    logs = net([Logs.total(entries_at(Logs.total(s.counts, 2), rows), -1) for s in by_sign(shares, census)])
    return shares.log_total, over(logs, Logs.total(logs, 1)[:, None])


def has_pairs(question: LiftedQuestion, names: Sequence[str]) -> bool:
    """Whether some predicates have atoms on two counted objects."""
    graph = question.census.graph
    atoms = [atom for scope in graph.pairs for atom in graph.atoms(scope)]
    atoms += [atom for part in graph.parts if len(part.scope) == 2 for atom in part.piece.atoms]
    return any(atom.predicate in names for atom in atoms)


def marginals(
    weights: Array, question: LiftedQuestion, names: Sequence[str]
) -> tuple[Array, Array, dict[str, Array]]:
    """The totals, a (worlds, entries, states, 2) table as from `joint`, and the entry of some predicates' atoms."""
    census, pairs = question.census, has_pairs(question, names)
    total, found = _posterior(_pair_marginals if pairs else _marginals, weights, question)
    groups = {kind: census.groups(kind) for kind in census.graph.cells}
    table, places = _by_predicate(question, found, groups, np.array([[0, 1], [-np.inf, 0]]), names)
    return total, table, places


def _marginals(
    weights: Array, evidence: EvidenceLogs, census: Census, pairs: bool = False
) -> tuple[Array, _ByAtom]:
    """For each atom of each scope, (worlds, first group, second group, 2)."""
    shares = summed(weights, evidence, census)
    sums = [_atom_totals(weights, each, census, pairs) for each in by_sign(shares, census)]
    found = jax.tree.map(lambda *each: over(own := net(each), Logs.total(own, 3)[..., None]), *sums)
    return shares.log_total, found


def _atom_totals(weights: Array, shares: Shares, census: Census, pairs: bool) -> _ByAtom:
    above, xp, found = outside(shares, census, pairs), namespace(shares.counts), _ByAtom()

    def add(key: tuple[Scope, bool], piece: Piece, logs: Array) -> None:
        for atom, truth in zip(piece.atoms, np.moveaxis(piece.truths, -1, 0)):
            # Nobody asks for a helper, whose own total may be negative.
            masks = np.stack([~truth, truth])[None, None, None] | atom.is_helper
            own = Logs.total(xp.where(masks, logs[:, :, :, None], -np.inf), (4, 5, 6, 7))
            found.setdefault(key, []).append(own)

    for scope in above:
        for piece, logs in zip(census.graph.pieces[scope], posteriors(shares, above, scope)):
            add((scope, False), piece, logs)
    for part, table, rest in search_rests(weights, census, pairs):
        if part.piece.atoms:
            add((part.scope, True), part.piece, search_posterior(shares, census, part, table, rest))
    return found


def _pair_marginals(weights: Array, evidence: EvidenceLogs, census: Census) -> Any:
    return _marginals(weights, evidence, census, pairs=True)


def expected_counts(weights: Array, question: LiftedQuestion) -> tuple[float, Array]:
    """For one world: ln of its total, and the gradient of that, which is each formula's expected true groundings."""
    total, expected = _answer(_expected, 0, weights, question)
    return float(total[0]), expected[0]


def _expected(
    weights: Array,
    evidence: EvidenceLogs,
    census: Census,
    whole: Census | None = None,
    levelled: bool = False,
) -> tuple[Array, Array]:
    def of(evidence: EvidenceLogs, census: Census) -> tuple[Array, Array]:
        shares = summed(weights, evidence, census)
        return shares.log_total, reduce(
            sub, [_true_groundings(weights, each, census) for each in by_sign(shares, census)]
        )

    total, expected = of(evidence, census)
    if levelled:
        return total, expected - left_out(weights, census)[None]
    if whole is not None:
        everything, usual = of({}, whole)
        total, expected = over(total, everything), expected - usual
    return total + _offset(weights, census, whole), expected


def _true_groundings(weights: Array, shares: Shares, census: Census) -> Array:
    graph = census.graph
    above, xp = outside(shares, census, pairs=False), namespace(shares.counts)
    # How often each scope's pieces meet each state of their axes: (worlds, groups, contexts, first, second).
    often = {
        scope: xp.exp(logs[:, :, 0]) * (census.sizes(*scope) if scope else np.ones(1)).reshape(1, -1, 1, 1, 1)
        for scope, logs in above.items()
    }
    counts = class_counts(census, list(map(count_vectors, census.blocks)))
    for scope in graph.pairs:
        first = xp.exp(shares.counts)[:, :, None] * counts[scope[0]].T[None, None]
        pairs = product(first, counts[scope[1]])
        if len(set(scope)) == 1:
            pairs = (pairs - first.sum(-1, keepdims=True) * np.eye(pairs.shape[-1])[None, None]) / 2
        often[scope] = pairs[:, None]
    expected = xp.zeros((len(weights), len(shares.counts)))
    met = [
        (piece, (times[..., None] * xp.exp(logs)).sum(1))
        for scope, times in often.items()
        for piece, logs in zip(graph.pieces[scope], shares.pieces[scope])
    ]
    for (scope, piece, masks), table, rest in search_rests(weights, census, pairs=True):
        rest = rest + log(objects_in(scope, counts))[None, ..., None]
        rest = Logs.total(shares.counts[..., None, None, None] + rest[None], 2)
        met.append((piece, xp.exp(xp.take_along_axis(rest, masks[None], -1) + table[None])))
    for piece, states in met:
        features = piece.features.reshape(piece.allowed.size, len(piece.formulas))
        expected = add_at(expected, piece.formulas, product(states.reshape(len(states), -1), features).T)
    return expected.T


def _by_predicate(
    question: LiftedQuestion,
    found: _ByAtom,
    labels: dict[str, Array],
    false: Array,
    names: Sequence[str],
) -> tuple[Array, dict[str, Array]]:
    """Lay (rows, first label, second label, ...) arrays for the atoms of each scope end to end, on their second axis.

    Also gives where each ground atom of some predicates is, from the `labels` of the counted objects.
    The first entry serves those that are known to be `false`.
    """
    rows = max([len(array) for arrays in found.values() for array in arrays], default=1)
    parts, start = [false[None, None]], 1
    places = {name: np.zeros(question.variables.counts[name], np.int64) for name in names}
    graph = question.census.graph
    for (scope, searched), arrays in found.items():
        first, second = [*[labels[kind] for kind in scope], np.zeros(1, int), np.zeros(1, int)][:2]
        for atom, array in zip(graph.searched(scope) if searched else graph.atoms(scope), arrays):
            if atom.predicate not in places:
                continue
            at, entries = question.places(atom, scope), start + first[:, None] * array.shape[2] + second
            if len(scope) > len(set(scope)):
                # Two objects of a class are one pair, whichever is called the first, except in a search.
                once = ~(np.eye if searched else np.tri)(len(first), dtype=bool)
                at, entries = at[once], entries[once]
            places[atom.predicate][at] = entries
            parts.append(array.reshape(len(array), prod(array.shape[1:3]), *false.shape))
            start += parts[-1].shape[1]
    xp = namespace(*parts)
    return xp.concatenate([xp.broadcast_to(part, (rows, *part.shape[1:])) for part in parts], 1), places


# --- Whole worlds, the best or drawn: the counts, then each object's cell and profile, and then the pieces.

_BY_WORLD = Shares(0, 0, 1, 0, 0, 0)  # type: ignore[arg-type]


def best(weights: Array, question: LiftedQuestion) -> tuple[Array, Array, Array]:
    """The totals, the (worlds, 1, atoms) codes of a best world, and its log-probability."""
    shares, log_prob = _answer(_best, (_BY_WORLD, 0), weights, question)
    return shares.log_total, _Decoder(question, shares, len(log_prob), 1, None).codes(), log_prob


def _best(weights: Array, evidence: EvidenceLogs, census: Census) -> tuple[Shares, Array]:
    shares = _shares(weights, evidence, census, MaxPlus)
    return shares, over(shares.log_total, _levelled_total(weights, evidence, census))


def draws(weights: Array, question: LiftedQuestion, number: int, seed: Any) -> tuple[Array, Array]:
    """The totals, and (worlds, draws, atoms) codes."""
    shares = _answer(_shares, _BY_WORLD, weights, question, Logs)
    return shares.log_total, _Decoder(question, shares, prod(question.given.worlds), number, (seed,)).codes()


def _shares(weights: Array, evidence: EvidenceLogs, census: Census, semiring: Any) -> Shares:
    if census.graph.signed:
        raise SignedTerms.because("that gives totals and posteriors, but no drawn or best world")
    shares = summed(weights, evidence, census, semiring)
    xp, worlds = namespace(shares.counts), len(shares.counts)

    def for_each(axis: int, array: Array) -> Array:
        return xp.broadcast_to(array, (*array.shape[:axis], worlds, *array.shape[axis + 1 :]))

    return map_axes(for_each, _BY_WORLD, shares)  # type: ignore[no-any-return]


@final
class _Decoder:
    """Choices are (worlds times draws, first object or 1, second object or 1). Without `seeds` they are the best."""

    def __init__(
        self, question: LiftedQuestion, shares: Shares, worlds: int, number: int, seeds: tuple[Any] | None
    ) -> None:
        self.question, self.census, self.shape, self.seeds = (
            question,
            question.census,
            (worlds, number),
            seeds,
        )
        self.dtype = traced_dtype(shares, seeds)
        self.xp = np if self.dtype is None else jax.numpy
        self.shares: Shares = jax.tree.map(lambda array: self.xp.asarray(constant(array)), shares)
        self.world = np.arange(worlds).repeat(number)[:, None, None]
        self._streams = count()

    def codes(self) -> Array:
        """(worlds, draws, atoms)"""
        (graph, blocks), shares, xp, world = self.census, self.shares, self.xp, self.world
        both = self._choice(shares.counts.reshape(len(shares.counts), -1), world)
        context, *vectors = xp.unravel_index(both, (len(graph.states(())), *[b.vectors for b in blocks]))
        placed = [self._cells(*each, context) for each in zip(blocks, shares.steps, vectors)]
        cells, profiles, groups = {}, {}, {}
        for kind in graph.cells:
            cells[kind] = xp.concatenate([own for own, b in zip(placed, blocks) if b.kind == kind], 1)
            groups[kind] = self.census.groups(kind)[None, :, None]
            members = graph.members(kind)[None, None, None]
            logs = xp.where(members, shares.profiles[kind][..., None, :], -np.inf)
            profiles[kind] = self._choice(logs, world, groups[kind], context, cells[kind])
        found, none = _ByAtom(), np.zeros((1, 1, 1), int)
        for scope, pieces in graph.pieces.items():
            group, axes = none, (context, none, none)
            if len(scope) == 1:
                group, axes = groups[scope[0]], (context, profiles[scope[0]], none)
            elif scope:
                axes = context, cells[scope[0]], cells[scope[1]].mT
            found[scope, False] = []
            for piece, logs in zip(pieces, shares.pieces[scope]):
                state = self._choice(logs, world, group, *axes) if piece.atoms else none
                truths = xp.asarray(piece.truths)[(*axes, state)]
                found[scope, False] += [truths[..., at] for at in range(len(piece.atoms))]
        vector = both % shares.counts.shape[2]
        for search, tables in zip(graph.searches, shares.searches):
            for (scope, piece, _), state in zip(
                search.parts, self._searched(search, tables, context, vector, cells)
            ):
                # Own atoms do not depend on the other axes.
                truths = xp.asarray(piece.truths[0, 0, 0])[state if search.owner.scope else state.mT]
                found.setdefault((scope, True), []).extend(xp.moveaxis(truths, -1, 0))
        names = list(self.question.variables.attributes)
        objects = {kind: np.arange(len(own)) for kind, own in self.question.objects.items()}
        table, places = _by_predicate(self.question, found, objects, np.array(False), names)
        codes = table[:, np.concatenate([places[name] for name in names])].astype(np.int32)
        return xp.broadcast_to(codes, (len(world), codes.shape[1])).reshape(*self.shape, codes.shape[1])

    def _cells(self, block: ObjectBlock, steps: Array, vector: Array, context: Array) -> Array:
        """The cell of each object of a block, from its vector of counts."""
        xp, (counts, before, _), rows = self.xp, CountVectors.of(block), len(self.world)

        def back(vector: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            cell = self._picked(inputs[0].mT, (self.world, context, vector), inputs[1])
            # Only an impossible world runs past the end.
            return xp.asarray(before.clip(0, len(counts) - 1), vector.dtype)[cell, vector], cell

        others = np.zeros((0, rows, 1, 1), np.int32)
        if len(steps):
            vector, others = loop(back, vector, (steps, self._noise((len(steps), rows, 1, 1))), reverse=True)
        ends = xp.asarray(crowd_counts(block, counts).cumsum(1)[:, :-1])[vector[:, 0]]
        ranks = np.arange(block.sizes[0])[None]
        if self.seeds and len(block.cells) > 1:
            # Every order of the crowd is as likely. A second key breaks the ties that 24 random bits would leave.
            ranks = xp.lexsort([self._noise((rows, block.sizes[0])) for _ in range(2)])
        cells = xp.concatenate([(ranks[..., None] >= ends).sum(2), others[:, :, 0, 0].T], 1)
        return xp.asarray(block.cells)[cells][..., None]

    def _searched(
        self, search: Search, tables: list[Array], context: Array, vector: Array, cells: dict[str, Array]
    ) -> list[Array]:
        """The (rows, owners, witnesses or 1) states of each part: the owner's, then witnesses that agree with it."""
        xp, semiring, masks = self.xp, Logs if self.seeds else MaxPlus, np.arange(search.size)
        owners = cells[search.owner.scope[0]] if search.owner.scope else xp.zeros_like(context)
        states = [self._choice(tables[0], self.world, vector, owners, context)]
        wanted = xp.asarray(search.owner.masks)[context, owners, 0, states[0]]
        shape, rows = search.owner.masks.shape[:2], np.indices(owners.shape, sparse=True)[:2]

        def met(array: Array, cell: Array) -> Array:
            """(rows, owners, own states): a part's entries for one witness."""
            return xp.asarray(array).reshape(*shape, -1, array.shape[-1])[context, owners, cell][:, :, 0]

        def back(weights: Array, later: Array, witness: tuple[Array, Array]) -> tuple[Array, Array]:
            """What this witness and those after it find."""
            cell, is_owner = witness
            return xp.where(is_owner, later, either(later, met(weights, cell), semiring)), later

        def forth(table: Array, bits: Array, so_far: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
            (cell, is_owner), later, noise = inputs
            reached = so_far | met(bits, cell)
            agrees = (reached[..., None] | masks[None, None, None]) == wanted[..., None]
            logs = met(table, cell) + semiring.total(xp.where(agrees, later[:, :, None], -np.inf), -1)
            state = self._picked(over(logs, semiring.total(logs, -1)[..., None]), rows, noise)
            return xp.where(is_owner, so_far, xp.take_along_axis(reached, state, -1)), state[..., 0]

        later, passes = nothing_found(xp.zeros((*owners.shape[:2], search.size), tables[0].dtype)), []
        for (scope, _, bits), table in zip(search.witnesses[::-1], tables[:0:-1]):
            own = xp.moveaxis(cells[scope[-1]], 1, 0)[..., None]
            is_owner = np.eye(len(own), owners.shape[1], dtype=bool) & (search.owner.scope == scope[-1:])
            witnesses, weights = (
                (own, is_owner[:, None, :, None]),
                by_mask(table[0], bits, search.size, semiring),
            )
            later, laters = loop(partial(back, weights), later, witnesses, reverse=True)
            inputs = witnesses, laters, self._noise((len(own), *owners.shape))
            passes.append((partial(forth, table[0], bits), inputs))
        so_far = xp.zeros_like(wanted)
        for step, inputs in reversed(passes):
            so_far, chosen = loop(step, so_far, inputs)
            states.append(xp.moveaxis(chosen, 0, -1))
        return states

    def _noise(self, shape: tuple[int, ...]) -> Array:
        return uniform(self.seeds[0], shape, self.dtype, next(self._streams)) if self.seeds else None

    def _choice(self, logs: Array, *index: Array) -> Array:
        return self._picked(logs, index, self._noise(np.broadcast_shapes(*[each.shape for each in index])))

    def _picked(self, logs: Array, index: Sequence[Array], noise: Array | None) -> Array:
        """A place on the last axis for each index into the others, of which one of length 1 serves all."""
        xp, row = self.xp, np.zeros((1, 1, 1), int)
        for each, size in zip(index, logs.shape):
            row = row * size + each * (size > 1)
        logs = logs.reshape(-1, logs.shape[-1]).T
        return logs.argmax(0)[row] if noise is None else pick(running_sums(xp.exp(logs)), noise, row)
