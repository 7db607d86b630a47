"""Fitting the weights of formulas to databases."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, TypeAlias, final

import numpy as np
from scipy import sparse

from pgmjax.core.arrays import Array
from pgmjax.core.caching import lazy
from pgmjax.core.errors import (
    Error,
    EvidenceError,
    ImpossibleEvidence,
    ModelError,
    TooLarge,
    listing,
    suggestion,
)
from pgmjax.inference.evidence import NOTHING
from pgmjax.inference.joints import joints
from pgmjax.learning.gradient import Leaves, climb
from pgmjax.learning.settings import Fit, Settings, check_concrete, row_weights
from pgmjax.models.relational.given import GivenWorlds, Observations
from pgmjax.models.relational.logic import limits
from pgmjax.models.relational.logic.features import GroundFeatures, blocks_of
from pgmjax.models.relational.logic.lifted.answers import expected_counts, log_total
from pgmjax.models.relational.logic.lifted.engine import not_counted
from pgmjax.models.relational.logic.world import TRUE, Database, World, as_database, named_predicates

if TYPE_CHECKING:
    from pgmjax.models.relational.logic.model import MarkovLogic

# --- Pseudo-likelihood: how the counts of true groundings change when one atom of a database does.
#
# A *site* is an atom, or a row of atoms of which exactly one is true, and a *move* gives it another value.
# Moves are carried through the helpers, which follow from the atoms and so cannot be held fixed.


@final
class Flips:
    """The (moves, formulas) `changes` of the moves that break no rule, and each one's site in `sites`."""

    def __init__(self, features: GroundFeatures, seen: World) -> None:
        if len(unknown := seen.unknown()):
            raise EvidenceError(
                f"pseudo-likelihood needs every atom, but {listing(seen.variables.subset(unknown), 3)} "
                'are unknown. The default, method="likelihood", sums them out.'
            )
        self._state = np.zeros(len(features.domain), np.int64)
        self._state[: len(features.atoms)] = _values(features.atoms, seen)
        sites, self._moved = self._moves(features)
        for outputs, inputs, truth in features.gates:
            self._state[outputs] = truth.ravel()[self._codes(inputs)]
            moves, rows, _ = self._effects(inputs, truth)
            self._moved = self._moved + _matrix(1, moves, outputs[rows], self._moved.shape)
        allowed = np.ones(len(sites), bool)
        changes = sparse.csr_array((len(sites), len(features.satisfied)))
        for weight, scopes, truth, counts in features.groups:
            moves, rows, gains = self._effects(scopes, truth)
            if weight is None:
                allowed[moves] = False
            else:
                changes = changes + _matrix(gains * counts[rows], moves, weight, changes.shape)
        self.sites, self.changes = sites[allowed], changes[allowed]

    @staticmethod
    def pooled(databases: list[tuple["Flips", float]]) -> Callable[[Array], tuple[float, Array]]:
        """From the weights, Σ ln P(site | all the others) over some weighted databases, and its gradient."""
        changes = sparse.vstack([flips.changes for flips, _ in databases], "csr")
        firsts = np.concatenate([np.diff(flips.sites, prepend=-1) > 0 for flips, _ in databases])
        starts, sites = np.flatnonzero(firsts), firsts.cumsum() - 1
        counts = np.concatenate([np.full(len(flips.sites), count) for flips, count in databases])[starts]

        def objective(weights: Array) -> tuple[float, Array]:
            scores = changes @ weights
            # Staying as it is scores 0.
            totals = np.logaddexp(0, np.logaddexp.reduceat(scores, starts))
            return -float(counts @ totals), -(counts[sites] * np.exp(scores - totals[sites])) @ changes

        return objective

    def _moves(self, features: GroundFeatures) -> tuple[Array, Any]:
        """Each move's site, ascending, and a (moves, variables) matrix of the atoms that it flips."""
        world, atoms = features.world, features.atoms
        # The true atom of its row, for an atom that has a row; otherwise itself.
        site, exclusive = np.arange(len(atoms)), np.zeros(len(atoms), bool)
        for predicate in world.predicates.values():
            if predicate.exclusive and predicate.name not in world.informed:
                rows = atoms.searchsorted(blocks_of(predicate, world))
                site[rows], exclusive[rows] = rows[self._state[rows] == TRUE][:, None], True
        flipped = np.flatnonzero(~exclusive | (site != np.arange(len(atoms))))
        flipped = flipped[np.argsort(site[flipped], kind="stable")]
        moves, paired = np.arange(len(flipped)), exclusive[flipped]
        shape = len(moves), len(self._state)
        return site[flipped], _matrix(1, moves, flipped, shape) + _matrix(
            1, moves[paired], site[flipped[paired]], shape
        )

    def _codes(self, scopes: Array) -> Array:
        return self._state[scopes] @ _bits(scopes)

    def _effects(self, scopes: Array, truth: Array) -> tuple[Array, Array, Array]:
        """The moves that change a table's value on some row, those rows, and the changes, which are ±1."""
        rows = np.arange(len(scopes))[:, None]
        masks = (self._moved @ _matrix(_bits(scopes), scopes, rows, (len(self._state), len(scopes)))).tocoo()
        codes, values = self._codes(scopes)[masks.col], truth.ravel().astype(int)
        gains = values[codes ^ masks.data] - values[codes]
        return masks.row[gains != 0], masks.col[gains != 0], gains[gains != 0]


def _values(atoms: Array, seen: World) -> Array:
    values = np.empty(len(atoms), np.int64)
    for name, start in seen.variables.starts.items():
        span = slice(*atoms.searchsorted([start, start + seen.variables.counts[name]]))
        values[span] = seen.wires_at(name, atoms[span])
    return values


def _bits(scopes: Array) -> Array:
    """What each slot adds to the position of an entry in a flat table."""
    return 1 << np.arange(scopes.shape[1])[::-1]


def _matrix(values: Any, rows: Any, columns: Any, shape: tuple[int, int]) -> Any:
    values, rows, columns = map(np.ravel, np.broadcast_arrays(values, rows, columns))
    return sparse.csr_array((values, (rows, columns)), shape)


# --- Fitting the weights of formulas to databases.

# From the weights: a part of the objective, and its gradient.
_Term: TypeAlias = Callable[[Array], tuple[float, Array]]

_METHODS = ("likelihood", "pseudo-likelihood")


def fit(
    model: "MarkovLogic",
    databases: Any,
    method: str,
    given: Any,
    hidden: Any,
    frozen: Any,
    weights: Any,
    settings: Settings,
) -> "Fit[MarkovLogic]":
    """What `MarkovLogic.fit` says."""
    check_concrete(model)
    if method not in _METHODS:
        raise Error(
            f"method must be one of {listing(_METHODS)}, not {method!r}.{suggestion(method, _METHODS)}"
        )
    listed = databases if isinstance(databases, list | tuple) else [databases]
    cases = [case for each in listed for case in _databases(each)]
    counts, declared = row_weights(weights, len(cases), "database"), model._declared
    given, hidden = named_predicates(given, declared, "given"), named_predicates(hidden, declared, "hidden")
    # Functions and closed predicates describe the objects, and are not for the weights to explain.
    given |= {name for name, each in declared.items() if each.is_function or each.closed} - hidden
    present = {name for case in cases for name in case.predicates}
    absent = {name for name, each in declared.items() if name not in present and not each.closed}
    # A class that no database has objects of is empty, as it is in one that happens to have none.
    objects = {kind: () for p in declared.values() for kind in p.classes} | model.objects_in(*cases)
    if unexplained := sorted(absent - hidden):
        raise EvidenceError(
            f"no database has an atom of {listing(unexplained)}. If it was not observed, name it in hidden=; "
            "if it is always false, list one false atom."
        )
    expanded, copies = model._expanded(objects)
    held, start = _mask(frozen, model.formulas).repeat(copies), expanded.weights
    terms_of = _terms(expanded, cases, counts, declared.keys() - hidden, given, exact=method == "likelihood")
    whole = terms_of(range(len(cases)))

    def objective(arrays: list[Array], batch: Array | None) -> tuple[float, list[Array]]:
        terms = whole if batch is None else terms_of(batch)
        values, slopes = zip(*[term(arrays[0]) for term, _ in terms])
        factors = np.array([factor for _, factor in terms])
        return factors @ np.array(values), [factors @ np.array(slopes)]

    leaves = Leaves(
        [start], ["real"], [held], lambda arrays: expanded.with_weights(arrays[0]), any_units=True
    )
    # A predicate that is never seen could as well be its own negation.
    symmetric = bool(absent) and not start[~held].any()
    return climb(objective, leaves, settings, counts, len(cases), symmetric, exact=method == "likelihood")


def _databases(given: Any) -> list[Database]:
    """One database, or one for each world of some observations, whose gaps are unknown."""
    if not isinstance(given, Observations):
        return [as_database(given)]
    objects, signatures = given.skeleton.objects, given._variables.signatures
    atoms = [(name, *each) for name in given for each in product(*[objects[c] for c in signatures[name]])]
    labels = [np.asarray(each) for each in given.values()]
    return [
        Database(dict(zip(atoms, [x for each in labels for x in np.ravel(each[at]).tolist()])), objects)
        for at in np.ndindex(given.worlds)
    ]


def _terms(
    model: "MarkovLogic",
    cases: list[Database],
    counts: Array,
    closed: set[str],
    given: Collection[str],
    exact: bool,
) -> Callable[[Any], list[tuple[_Term, float]]]:
    """From the numbers of some databases, the parts of their objective, each with its factor.

    Databases share whatever they have in common.
    """
    declared = model._declared
    empty = {kind: () for predicate in declared.values() for kind in predicate.classes}
    totals: dict[Any, _Total] = {}
    pairs, flips = list[tuple[_Total, _Total]](), list[Flips]()

    def total(objects: dict[str, Any], case: Database, known: Collection[str]) -> _Total:
        facts = {fact: truth for fact, truth in case.items() if fact[0] in known}
        key = tuple(sorted(objects.items())), frozenset(facts.items()), frozenset(known)
        if key not in totals:
            world = World(declared, objects, Database(facts), closed.intersection(known))
            totals[key] = _Total(model, world, may_count=exact)
        return totals[key]

    for number, case in enumerate(cases):
        objects = {kind: tuple(sorted(members)) for kind, members in (empty | model.objects_in(case)).items()}
        try:
            seen, whole = total(objects, case, declared), total(objects, case, given)
            if exact:
                pairs.append((seen, whole))
            else:
                flips.append(Flips(whole.features, seen.world))
        except Error as error:
            raise type(error)(f"database {number}: {error}") from None

    def terms_of(numbers: Any) -> list[tuple[_Term, float]]:
        if not exact:
            return [(Flips.pooled([(flips[at], counts[at]) for at in numbers]), 1.0)]
        factors: Counter[Any] = Counter()
        for at in numbers:
            factors.update({pairs[at][0]: counts[at]})
            factors.subtract({pairs[at][1]: counts[at]})
        decided = sum((n * each.satisfied for each, n in factors.items()), np.zeros(len(model.weights)))
        undecided = [(each.term, n) for each, n in factors.items() if n and each.term]
        return [(lambda weights: (weights @ decided, decided), 1.0), *undecided]

    return terms_of


@final
class _Total:
    """The total of a world: the groundings that its evidence has `satisfied`, and a `term` for the rest, if any."""

    def __init__(self, model: "MarkovLogic", world: World, may_count: bool) -> None:
        self.world, self._question, self._advice = world, None, ""
        if may_count and not world.is_complete:
            try:
                given = GivenWorlds(world.variables, world.observations(), {}, ())
                self._question = model._engine.question(given)
            except TooLarge as reason:
                self._advice = f" {not_counted(reason)}"
        if self._question is None:
            try:
                self.features = model._features(world)
            except TooLarge as error:
                raise TooLarge(f"{error}{self._advice}") from None
        elif log_total(model.weights, self._question)[0] == -np.inf:
            raise ImpossibleEvidence("no world that agrees with it satisfies the hard formulas")
        self.satisfied = self.features.satisfied if self._question is None else 0.0

    @lazy
    def term(self) -> _Term | None:
        """ln of the total, and its gradient."""
        if self._question is not None:
            return partial(expected_counts, question=self._question)
        return _log_partition(self.features, self._advice) if len(self.features.domain) else None


def _log_partition(features: GroundFeatures, advice: str) -> _Term:
    """ln Z and the expected number of true groundings, both without those that evidence has decided."""
    if (count := sum(len(group.scopes) for group in features.groups)) > limits.MAX_FIT_FACTORS:
        raise _out_of_reach(f"Z has {count:,} factors, and the limit is {limits.MAX_FIT_FACTORS:,}.{advice}")
    groups = [group for group in features.groups if group.weight is not None]
    scopes = [tuple(scope) for group in groups for scope in group.scopes.tolist()]

    def term(weights: Array) -> tuple[float, Array]:
        network, expected = features.network(weights, whole=False), np.zeros(len(weights))
        try:
            if (log_z := network.log_partition()) == -np.inf:
                return np.nan, expected
            posteriors = iter(joints(network._product, NOTHING, scopes))
        except TooLarge as error:
            raise _out_of_reach(f"{error}{advice}") from None
        for weight, _, truth, counts in groups:
            expected[weight] += counts @ np.array([next(posteriors).values for _ in counts])[:, truth].sum(1)
        return log_z + weights @ (features.left_out(weights) - features.satisfied), expected

    return term


def _out_of_reach(cause: str) -> TooLarge:
    return TooLarge(
        "the exact likelihood is out of reach. Name evidence predicates in given=, or use "
        f'method="pseudo-likelihood". The cause: {cause}'
    )


def _mask(frozen: Any, formulas: tuple[str, ...]) -> Array:
    """A flag for each formula."""
    listed = [frozen] if isinstance(frozen, str) else frozen
    if isinstance(listed, Collection) and not isinstance(listed, Mapping | np.ndarray):
        listed = list(listed)
    if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
        for text in set(listed).difference(formulas):
            raise ModelError(
                f"frozen has {text!r}, which is not a weighted formula.{suggestion(text, formulas)}"
            )
        return np.array([text in listed for text in formulas], bool)
    mask = np.array(listed, object)
    if mask.shape not in ((), (len(formulas),)) or not all(isinstance(f, bool | np.bool_) for f in mask.flat):
        raise ModelError(f"frozen must be a list of formulas, or a flag for each of the {len(formulas):,}")
    return np.broadcast_to(mask.astype(bool), len(formulas))
