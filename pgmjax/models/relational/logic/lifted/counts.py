"""The sum over how many objects are in each cell, and the posteriors of those counts. NumPy and JAX run the same code.

Given the context and the counts, the weight of all pairs of objects is a product of powers. The weight of the counts
themselves is a multinomial for a block's crowd, to which its other objects are added one at a time.

All numbers are logarithms. An array's first axis is the worlds, or has length 1 if they do not differ.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations_with_replacement
from math import comb, perm, prod
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import gammaln

from pgmjax.contraction.exact import ORDINARY_DEPTH, is_deep
from pgmjax.contraction.recurrence import loop
from pgmjax.contraction.semiring import Logs, Semiring
from pgmjax.core.arrays import Array, finite, log, marked_where, namespace, within_runs
from pgmjax.core.matrices import add_at, product, with_rank
from pgmjax.models.relational.logic import limits
from pgmjax.models.relational.logic.lifted import signs, witnesses
from pgmjax.models.relational.logic.lifted.cells import Piece, Scope, Search, SearchPart
from pgmjax.models.relational.logic.lifted.census import Census, ObjectBlock

# For no object and for each class, if anything is given of them: (worlds, groups, atoms, 2).
EvidenceLogs: TypeAlias = Mapping[Scope, Array]


class CountVectors(NamedTuple):
    """The (vectors, cells) ways to share a block's objects among its cells, in lexicographic order.

    Objects that have not been placed yet are counted in the last cell. `before` and `after` are (cells, vectors):
    the vector before an object was placed in a cell, and after. Where there is none they point past the end.
    """

    counts: Array
    before: Array
    after: Array

    @classmethod
    def of(cls, block: ObjectBlock) -> "CountVectors":
        """Those of a block."""
        counts = count_vectors(block)
        before, after = np.full((2, *counts.T.shape), len(counts))
        room = np.flatnonzero(counts[:, -1])
        # Moving an object from the last cell to another keeps the order of the vectors.
        for cell, column in enumerate(counts.T):
            before[cell, column > 0], after[cell, room] = room, np.flatnonzero(column)
        return cls(counts, before, after)


def count_vectors(block: ObjectBlock) -> Array:
    """The `counts` alone."""
    counts, left = np.zeros((1, 0), int), np.array([sum(block.sizes)])
    for _ in block.cells[1:]:
        rows = np.arange(len(left)).repeat(left + 1)
        taken = within_runs(left + 1)
        counts, left = np.column_stack([counts[rows], taken]), left[rows] - taken
    return np.column_stack([counts, left])


def crowd_counts(block: ObjectBlock, counts: Array) -> Array:
    """What some vectors stand for when only the crowd has been placed. The last count is negative if nothing."""
    return counts - (np.arange(len(block.cells)) == len(block.cells) - 1) * sum(block.sizes[1:])


# --- The pass up: the total, and each choice's share of the weight given the choices above it.


class Shares(NamedTuple):
    """Log-probabilities that multiply to a world's. For `MaxPlus` they are 0 at the best choice.

    log_total: less the weight of the groundings that are `left_out`.
    counts: (worlds, contexts, the joint count vectors of all blocks).
    steps: for each block, (objects after the crowd, worlds, contexts, cells, vectors): an object's cell,
        given the counts with it and those before it.
    profiles: for each class, (worlds, groups, contexts, profiles), given the cell.
    pieces: for each scope and piece, (worlds, groups, contexts, first, second, own states).
    searches: for each, the owner's (1, joint vectors, cells, contexts, own states); and for each class of witnesses,
        (1, contexts, first, second, own states) before it is known what they find.
    """

    log_total: Array
    counts: Array
    steps: list[Array]
    profiles: dict[str, Array]
    pieces: dict[Scope, list[Array]]
    searches: list[list[Array]]


def is_too_deep(log_total: Array, weights: Array, evidence: EvidenceLogs, census: Census) -> Array:
    """Whether every world must pay so much weight that float64 rounds away the differences between them."""
    pairs = float(sum(sum(block.sizes) for block in census.blocks)) ** 2
    limit = limits.MAX_FORCED_WEIGHT + ORDINARY_DEPTH * pairs
    return is_deep(log_total, limit, [-abs(weights), *evidence.values()])


def summed(
    weights: Array, evidence: EvidenceLogs, census: Census, semiring: Semiring = Logs, checked: bool = True
) -> Shares:
    """Sum or maximise over everything. If `checked`, the total and the counts are NaN where it `is_too_deep`."""
    graph, xp = census.graph, namespace(weights, *evidence.values())
    pieces, totals, profiles, cells = dict[Scope, list[Array]](), {}, {}, {}
    for scope, own in graph.pieces.items():
        starts = np.cumsum([len(piece.atoms) for piece in own])[:-1].tolist()
        given = xp.split(evidence[scope], starts, 2) if scope in evidence else [None] * len(own)
        tables = [_table(_levelled(piece, weights), weights, logs) for piece, logs in zip(own, given)]
        sums = [semiring.total(table, -1) for table in tables]
        pieces[scope] = [over(table, total[..., None]) for table, total in zip(tables, sums)]
        totals[scope] = sum(sums[1:], sums[0])
    for kind, cell_of in graph.cells.items():
        logs, members = totals[kind,][..., 0], graph.members(kind)
        cells[kind] = semiring.total(xp.where(members[None, None, None], logs[..., None, :], -np.inf), -1)
        profiles[kind] = over(logs, cells[kind][..., cell_of])
    vectors = [count_vectors(block) for block in census.blocks]
    scores, steps = totals[()][:, 0, :, 0], []
    for block, counts in zip(census.blocks, vectors):
        own = cells[block.kind][:, block.start : block.start + len(block.sizes)][..., np.array(block.cells)]
        placed, step = _placed(block, counts, own, semiring)
        scores = scores[..., None] + placed[:, :, None]
        scores = scores.reshape(*scores.shape[:2], -1)
        steps.append(step)
    counts = class_counts(census, vectors) if graph.pairs or graph.searches else {}
    for scope in graph.pairs:
        scores = scores + _pairs(
            totals[scope][0, 0], counts[scope[0]], counts[scope[1]], scope[0] == scope[1]
        )
    searches = []
    for search in graph.searches:
        owner, *tables = _tables(search, weights)
        found = witnesses.found_by(search, tables, witnesses.others(search, counts), semiring)
        states, owners = witnesses.owner_states(search, owner, found), objects_in(search.owner.scope, counts)
        each = xp.where(owners > 0, semiring.total(states, -1), 0) * owners
        scores = scores + each.sum(1).T[None]
        searches.append([over(t, semiring.total(t, -1)[..., None])[None] for t in (states, *tables)])
    log_total = net([semiring.total(each, (1, 2)) for each in _by_sign(scores, census)])
    if checked:
        log_total = marked_where(is_too_deep(log_total, weights, evidence, census), log_total)
    return Shares(log_total, over(scores, log_total[:, None, None]), steps, profiles, pieces, searches)


def _by_sign(logs: Array, census: Census) -> list[Array]:
    """From terms for each joint vector, the positive ones; and the negative ones too if the tables are signed."""
    if not census.graph.signed:
        return [logs]
    counts = class_counts(census, list(map(count_vectors, census.blocks)))
    odd = np.sum([counts[kind][:, cells].sum(1) for kind, cells in census.graph.negative.items()], 0) % 2
    return [namespace(logs).where(odd[None, None] == each, logs, -np.inf) for each in (0, 1)]


def by_sign(shares: Shares, census: Census) -> list[Shares]:
    """The shares of the positive terms, and of any negative ones. Posteriors are linear in these."""
    return [shares._replace(counts=each) for each in _by_sign(shares.counts, census)]


def net(sums: Sequence[Array]) -> Array:
    """What is left of something that was summed `by_sign`."""
    return signs.difference(*sums) if len(sums) > 1 else sums[0]


def _tables(search: Search, weights: Array) -> list[Array]:
    pieces = [_levelled(part.piece, weights) for part in search.parts]
    return [namespace(weights).asarray(_table(piece, weights, None)[0, 0]) for piece in pieces]


def objects_in(scope: Scope, counts: Mapping[str, Array]) -> Array:
    """(joint vectors or 1, first, second): how many tuples of different objects have those cells."""
    if len(scope) < 2:
        return counts[scope[0]][..., None] if scope else np.ones((1, 1, 1))
    first, second = (counts[kind] for kind in scope)
    return first[..., None] * (
        second[:, None] - np.eye(first.shape[1], second.shape[1]) * (scope[0] == scope[1])
    )


def _best_counts(piece: Piece, weights: Array) -> Array:
    """For each of a piece's formulas, the number of true groundings that its weight favours."""
    features = piece.features.reshape(piece.allowed.size, len(piece.formulas))
    features = features[piece.allowed.ravel()] if piece.allowed.any() else features
    return namespace(weights).where(weights[piece.formulas] > 0, features.max(0), features.min(0))


def _levelled(piece: Piece, weights: Array) -> Piece:
    """With only the groundings that cost weight counted. A weight of 1e9 on the others would round away the rest."""
    return piece._replace(
        features=piece.features - with_rank(_best_counts(piece, weights), piece.features.ndim)
    )


def left_out(weights: Array, census: Census) -> Array:
    """How many true groundings of each formula `summed` does not weigh. They are the same in every world."""
    counts, graph = namespace(weights).zeros(len(weights)), census.graph
    # A piece is on two objects in either order, and a part of a search on an owner and a witness.
    pieces = [(scope, piece, comb) for scope, own in graph.pieces.items() for piece in own]
    for scope, piece, pairs in pieces + [(part.scope, part.piece, perm) for part in graph.parts]:
        sizes = [int(census.sizes(kind).sum()) for kind in scope]
        tuples = pairs(sizes[0], 2) if len(set(scope)) < len(scope) else prod(sizes)
        counts = add_at(counts, piece.formulas, float(tuples) * _best_counts(piece, weights))
    return counts


def _table(piece: Piece, weights: Array, evidence: Array | None) -> Array:
    table = np.where(piece.allowed, 0.0, -np.inf)[None, None]
    if len(piece.formulas):
        scores = product(piece.features.reshape(piece.allowed.size, -1), weights[piece.formulas][:, None])
        table = table + scores.reshape(table.shape)
    if evidence is None:
        return table
    false, true = (evidence[:, :, None, None, None, None, :, state] for state in (0, 1))
    return table + namespace(evidence).where(piece.truths[None, None], true, false).sum(-1)


def over(logs: Array, total: Array) -> Array:
    """A share of a total, which is zero if both are."""
    return logs - finite(total)


def _linear(logs: Array, function: Callable[[Array], Array]) -> Array:
    """A sum of logarithms times counts, in which zero to the power of 0 is 1."""
    xp, zero = namespace(logs), logs == -np.inf
    if xp is np and not zero.any():
        return function(logs)
    return xp.where(function(zero.astype(logs.dtype)) > 0, -np.inf, function(xp.where(zero, 0, logs)))


def _placed(block: ObjectBlock, counts: Array, cells: Array, semiring: Semiring) -> tuple[Array, Array]:
    """From the (worlds, groups, contexts, cells) weights of an object: each vector's weight, and the `steps`."""
    xp, crowd = namespace(cells), crowd_counts(block, counts)
    factorials = gammaln(np.arange(block.sizes[0] + 1) + 1.0)
    ways = factorials[-1] - factorials.take(crowd, mode="clip").sum(1) if semiring is Logs else 0.0
    placed = _linear(cells[:, 0], lambda logs: product(logs, crowd.clip(0).T.astype(float)))
    placed = placed + np.where(crowd[:, -1] < 0, -np.inf, ways)[None, None]
    if len(block.sizes) == 1:
        return placed, xp.zeros((0, *placed.shape[:2], *counts.T.shape))
    before = CountVectors.of(block).before

    def step(placed: Array, own: Array) -> tuple[Array, Array]:
        terms = entries_at(placed, before) + own[..., None]
        placed = semiring.total(terms, -2)
        return placed, over(terms, placed[..., None, :])

    return loop(step, placed, xp.moveaxis(cells, 1, 0)[block.others])  # type: ignore[no-any-return]


def entries_at(logs: Array, places: Array) -> Array:
    """Entries of the last axis, past whose end is a zero."""
    xp = namespace(logs)
    return xp.concatenate([logs, xp.full((*logs.shape[:-1], 1), -np.inf)], -1)[..., places]


def class_counts(census: Census, vectors: list[Array]) -> dict[str, Array]:
    """(joint vectors, cells): how many objects of a class each cell has."""
    lengths = [len(each) for each in vectors]
    found = {kind: np.zeros((prod(lengths), census.graph.count(kind))) for kind in census.graph.cells}
    for at, (block, counts) in enumerate(zip(census.blocks, vectors)):
        spread = found[block.kind].reshape(prod(lengths[:at]), lengths[at], prod(lengths[at + 1 :]), -1)
        for cell, column in zip(block.cells, counts.T):
            spread[..., cell] += column[:, None]
    return found


def _pairs(table: Array, first: Array, second: Array, same_class: bool) -> Array:
    """(1, contexts, joint vectors): the weight of all pairs, from the (contexts, cells, cells) weight of one."""

    def total(logs: Array) -> Array:
        ordered = (product(first, logs) * second[None]).sum(-1)
        # No object pairs with itself, and each pair was met twice.
        return (ordered - product(logs.diagonal(0, 1, 2), first.T)) / 2 if same_class else ordered

    return _linear(table, total)[None]


# --- The pass down: the cells of one object of each group, and of two.


class _BlockPosteriors(NamedTuple):
    """A block's posteriors. All but `own` are only found for pairs.

    own: (worlds, contexts, groups, cells), for one member of each group.
    within: (worlds, contexts, groups, cells, groups, cells), for two different objects.
    given: (worlds, contexts, groups, cells, vectors), for one member given the block's counts.
    """

    own: Array
    within: Array = None
    given: Array = None


def outside(shares: Shares, census: Census, pairs: bool) -> dict[Scope, Array]:
    """For each scope, the (worlds, first group, second group, contexts, first, second) posterior."""
    found = _cells(shares.counts, shares.steps, census, census.graph.pairs if pairs else [])
    for kind, cells in census.graph.cells.items():
        found[kind,] = found[kind,][..., cells, :] + shares.profiles[kind][:, :, None, :, :, None]
    return found


def _cells(counts: Array, steps: list[Array], census: Census, pairs: Sequence[Scope]) -> dict[Scope, Array]:
    """The same by cells, for no object, one, and some `pairs`. It is linear in the posterior of the `counts`."""
    graph, blocks, xp = census.graph, census.blocks, namespace(counts)
    lengths, lead = [block.vectors for block in blocks], counts.shape[:2]

    def counts_of(first: int, second: int) -> Array:
        """(worlds, contexts, vectors, vectors or 1) for two blocks in order, or for one."""
        middle = [prod(lengths[first + 1 : second]), lengths[second] if second > first else 1]
        shape = (*lead, prod(lengths[:first]), lengths[first], *middle, -1)
        return Logs.total(counts.reshape(shape), (2, 4, 6))

    paired = {kind for scope in pairs for kind in scope}
    taken = [
        _taken_back(block, counts_of(at, at)[..., 0], own, block.kind in paired)
        for at, (block, own) in enumerate(zip(blocks, steps))
    ]
    members = {kind: [at for at, block in enumerate(blocks) if block.kind == kind] for kind in graph.cells}

    def spread(logs: Array, at: int, axis: int) -> Array:
        """From a block's cells to its class's."""
        own, count = list(blocks[at].cells), graph.count(blocks[at].kind)
        places = np.full(count, len(own))
        places[own] = np.arange(len(own))
        return xp.moveaxis(entries_at(xp.moveaxis(logs, axis, -1), places), -1, axis)

    found: dict[Scope, Array] = {(): Logs.total(counts, 2)[:, None, None, :, None, None]}
    for kind, own in members.items():
        cells = xp.concatenate([spread(taken[at].own, at, 3) for at in own], 2).swapaxes(1, 2)
        found[kind,] = cells[:, :, None, :, :, None]
    joints = {}
    for a, b in combinations_with_replacement(range(len(blocks)), 2) if pairs else ():
        if {blocks[a].kind, blocks[b].kind} in map(set, pairs):
            joint = taken[a].within if a == b else _across(counts_of(a, b), taken[a].given, taken[b].given)
            joints[a, b] = spread(spread(joint, a, 3), b, 5)
            joints[b, a] = _mirrored(joints[a, b])
    for scope in pairs:
        rows = [xp.concatenate([joints[a, b] for b in members[scope[1]]], 4) for a in members[scope[0]]]
        found[scope] = xp.concatenate(rows, 2).transpose(0, 2, 4, 1, 3, 5)
    return found


def _mirrored(joint: Array) -> Array:
    return joint.transpose(0, 1, 4, 5, 2, 3)


def _across(counts: Array, first: Array, second: Array) -> Array:
    """Objects of different blocks are independent given the counts."""
    half = Logs.total(first[..., None] + counts[:, :, None, None], -2)
    return Logs.total(half[:, :, :, :, None, None] + second[:, :, None, None], -1)


def _taken_back(block: ObjectBlock, posterior: Array, steps: Array, pairs: bool) -> _BlockPosteriors:
    """From the (worlds, contexts, vectors) posterior of a block's counts, take its objects away again, last first."""
    xp, size, groups, cells = namespace(posterior), block.sizes[0], len(block.sizes), len(block.cells)
    counts, before, after = CountVectors.of(block)
    lasts, lead = np.cumsum(block.sizes[1:], dtype=int) - 1, posterior.shape[:2]

    flat = np.where(after < len(counts), after + len(counts) * np.arange(cells)[:, None], after.size)

    def back(posterior: Array, step: Array) -> tuple[Array, Array]:
        joint = posterior[:, :, None] + step
        return Logs.total(entries_at(joint.reshape(*lead, -1), flat), -2), joint

    posterior, joints = loop(back, posterior, steps, reverse=True) if groups > 1 else (posterior, steps)
    crowd = crowd_counts(block, counts).clip(0).T
    one = log(crowd / size)[None, None]
    own = Logs.total(posterior[:, :, None] + one, -1)[:, :, None]
    if groups > 1:
        own = xp.concatenate([own, xp.moveaxis(Logs.total(joints[lasts], -1), 0, 2)], 2)
    if not pairs:
        return _BlockPosteriors(own)
    another = log((crowd[None] - np.eye(cells)[..., None]).clip(0) / max(size - 1, 1))[None, None]
    within = Logs.total((posterior[:, :, None] + one)[:, :, :, None] + another, -1)[:, :, None, :, None]
    given = xp.broadcast_to(one[:, :, None], (*lead, groups, *crowd.shape))
    if groups == 1:
        return _BlockPosteriors(own, within, given)

    def forth(given: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        """Carry the cell of the latest member of each group past one more object."""
        step, joint, is_own = inputs
        moved = entries_at(given, before)
        given = Logs.total(moved + step[:, :, None, None], -2)
        given = xp.where(is_own[None, None, :, None, None], step[:, :, None], given)
        return given, Logs.total(moved + joint[:, :, None, None], -1)

    given, met = loop(forth, given, (steps, joints, block.others[:, None] == np.arange(groups)))
    # A group's last member has met one of each group before, and another of its own.
    first = xp.broadcast_to(within, (*lead, groups, cells, 1, cells))
    met = xp.concatenate([first, xp.moveaxis(met[lasts], 0, 4)], 4)
    earlier = (np.arange(groups)[:, None] <= np.arange(groups))[None, None, :, None, :, None]
    return _BlockPosteriors(own, xp.where(earlier, met, _mirrored(met)), given)


def posteriors(shares: Shares, above: Mapping[Scope, Array], scope: Scope) -> list[Array]:
    """The (worlds, first group, second group, contexts, first, second, own states) posterior of each piece."""
    return [above[scope][..., None] + piece[:, :, None] for piece in shares.pieces[scope]]


def search_rests(weights: Array, census: Census, pairs: bool) -> list[tuple[SearchPart, Array, Array]]:
    """The parts of all searches, each with its table and its `witnesses.rests`."""
    found, searches = list[tuple[SearchPart, Array, Array]](), census.graph.searches
    counts = class_counts(census, list(map(count_vectors, census.blocks))) if searches else {}
    for search in searches:
        tables = _tables(search, weights)
        found += zip(search.parts, tables, witnesses.rests(search, tables, counts, pairs))
    return found


def search_posterior(shares: Shares, census: Census, part: SearchPart, table: Array, rest: Array) -> Array:
    """As `posteriors`, for a part of a search."""
    xp, (contexts, vectors, first, second, _) = namespace(shares.counts), rest.shape
    # The rest depends on the counts. So they are weighted by it for each (first, second, mask), as further contexts.
    counts = shares.counts[:, :, None] + rest.reshape(contexts, vectors, -1).mT[None]
    steps = [xp.repeat(each, counts.shape[2], 2) for each in shares.steps]
    pairs = [part.scope] if len(part.scope) == 2 else []
    above = _cells(counts.reshape(len(counts), -1, vectors), steps, census, pairs)[part.scope]
    above = above.reshape(*above.shape[:3], contexts, *rest.shape[2:], first, second)
    context, a, b, _ = np.indices(table.shape, sparse=True)
    return above[:, :, :, context, a, b, part.masks, a, b] + table[None, None, None]
