"""Markov logic networks."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, Literal, NamedTuple, final

import numpy as np

from pgmjax.core.aliases import ArrayLike, NameOrNames, Optimizer, Seed, TableLike
from pgmjax.core.arrays import Array, check_entries, is_traced
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, TooLarge, counted, listing
from pgmjax.core.labels import GAP
from pgmjax.core.names import as_names
from pgmjax.core.parameters import Axis, real_array
from pgmjax.learning.settings import MAX_ITERATIONS, TOLERANCE, Fit, Settings
from pgmjax.models.networks import MarkovNetwork
from pgmjax.models.relational.arguments import Facts, SkeletonLike, WorldEvidence
from pgmjax.models.relational.given import GivenWorlds, Observations, gathered
from pgmjax.models.relational.grounding import GroundSize, GroundVariables
from pgmjax.models.relational.logic import limits
from pgmjax.models.relational.logic.features import GroundFeatures
from pgmjax.models.relational.logic.fitting import fit
from pgmjax.models.relational.logic.grammar import Formula, Predicate, atoms_of, declaration
from pgmjax.models.relational.logic.lifted.engine import LiftedEngine
from pgmjax.models.relational.logic.world import (
    Database,
    Objects,
    World,
    all_objects,
    as_database,
    as_objects,
    attributes_of,
    name_of,
    named_predicates,
)
from pgmjax.models.relational.skeleton import Skeleton, as_skeleton
from pgmjax.models.relational.template import RelationalModel

_TEXTS = {
    "objects": """A dict from each class to a list or a count of its objects, or a `Skeleton`. The objects that the
        model and the evidence mention need not be listed.""",
    "evidence": """A `Database`, or a dict from ground atoms to True or False. An atom that it lacks, or gives as None,
        is unknown.""",
}


class _Theory(NamedTuple):
    """All that is static."""

    predicates: tuple[Predicate, ...]
    formulas: tuple[Formula, ...]
    hard: tuple[Formula, ...]
    objects: tuple[tuple[str, tuple[str, ...]], ...]


@final
class MarkovLogic(RelationalModel):
    """A Markov logic network: weighted first-order formulas, as a template of Markov networks.

    A world's probability is in proportion to `exp(Σ weights[i] * the true groundings of formulas[i])`, or is zero
    if it breaks a hard formula. In the verbs the predicates are the attributes, with the states False and True.
    `given` may also be a `Database`, and the skeleton None if that names all the objects. Where no formula has more
    than two variables, the verbs can count the objects that are alike and ground nothing, which is lifted inference.

    Args:
        predicates: Declarations, such as `"Friends(person, person)"`. A `!` after a class says that exactly one of
            its objects makes the atom true, and a leading `*` that atoms are false unless the evidence has them.
        formulas: Formulas in Alchemy's syntax, with `!`, `^`, `v`, `=>`, `<=>`, `EXIST` and `FORALL`. Variables
            start in lower case. A formula with `*` before an atom stands for two, each with a weight of its own.
        weights: A number for each formula, by default 0. They are the one leaf of the pytree.
        hard: Formulas that every world must satisfy.
        objects: A dict of the objects of each class that are in every world.

    Example:
        >>> mln = pj.MarkovLogic(["Smokes(person)", "Cancer(person)"], ["Smokes(x) => Cancer(x)"], [1.5])
        >>> mln.ground({"person": ["A"]}).query("Cancer(A)", {"Smokes(A)": True}).values.round(3)
        array([0.182, 0.818])
    """

    _leaves, _static = ("weights",), ("attributes", "_theory")
    weights: Array
    _theory: _Theory

    def __init__(
        self,
        predicates: Iterable[str],
        formulas: Iterable[str] = (),
        weights: TableLike | None = None,
        *,
        hard: Iterable[str] = (),
        objects: SkeletonLike | None = None,
    ) -> None:
        declared: dict[str, Predicate] = {}
        for text in _texts(predicates, "predicates"):
            if (predicate := declaration(text)) is None:
                raise ModelError(f"{text!r} is not a declaration, such as 'Friends(person, person)'")
            if declared.setdefault(predicate.name, predicate) != predicate:
                raise ModelError(f"both {declared[predicate.name]} and {predicate} are declared")
        formulas = _texts(formulas, "formulas")
        soft, rules = (
            [_signed(text, declared) for text in given] for given in (formulas, _texts(hard, "hard"))
        )
        weights = np.zeros(len(soft)) if weights is None else weights
        weights = _checked(real_array(weights, "weights", Axis("the formulas", tuple(formulas))), len(soft))
        check_count(sum(map(len, soft + rules)))
        theory = _Theory(
            tuple(declared.values()),
            tuple([formula for each in soft for formula in each]),
            tuple([formula for each in rules for formula in each]),
            tuple(as_objects(objects).items()),
        )
        for formula in theory.formulas + theory.hard:
            formula.check_variables(dict(theory.objects))
        self.__dict__.update(
            attributes=attributes_of(declared), _theory=theory, weights=_repeated(weights, soft)
        )

    @property
    def predicates(self) -> tuple[str, ...]:
        """The declarations."""
        return tuple(map(str, self._theory.predicates))

    @property
    def formulas(self) -> tuple[str, ...]:
        """The weighted formulas, in the order of their weights."""
        return tuple([formula.text for formula in self._theory.formulas])

    @property
    def hard(self) -> tuple[str, ...]:
        """The formulas that every world satisfies."""
        return tuple([formula.text for formula in self._theory.hard])

    @property
    def objects(self) -> dict[str, tuple[str, ...]]:
        """The objects that were declared, by class."""
        return dict(self._theory.objects)

    def __repr__(self) -> str:
        predicates, formulas, hard, _ = map(len, self._theory)
        size = f"{counted(predicates, 'predicate')}, {counted(formulas, 'weighted formula')}"
        return f"<MarkovLogic: {size}, {hard:,} hard>"

    def with_weights(self, weights: ArrayLike) -> "MarkovLogic":
        """The same formulas with other weights.

        Args:
            weights: A finite number for each of `formulas`, in order. They may be traced.

        Returns:
            A new model.
        """
        return self._with(weights=_checked(weights, len(self._theory.formulas)))

    @documented(_TEXTS)
    def ground(
        self, objects: SkeletonLike | None = None, evidence: Facts | None = None, *, closed: NameOrNames = ()
    ) -> MarkovNetwork:
        """The Markov network over the atoms that the evidence leaves unknown.

        Args:
            closed: The predicates whose atoms are false unless the evidence has them. Those declared with `*`
                always are.

        Returns:
            A `MarkovNetwork` with variables such as `"Friends(A,B)"`, followed by any helpers that break up large
            formulas. Its Z also counts the groundings that the evidence decides.

        Raises:
            ImpossibleEvidence: If the evidence by itself breaks a hard formula.
            TooLarge: If the network would not fit in memory.

        Example:
            >>> mln = pj.MarkovLogic(["Smokes(person)", "Cancer(person)"], ["Smokes(x) => Cancer(x)"], [1.5])
            >>> mln.ground({"person": ["A", "B"]}, {"Smokes(A)": True}, closed="Smokes").variables
            ['Cancer(A)', 'Cancer(B)']
        """
        starred = [predicate.name for predicate in self._theory.predicates if predicate.closed]
        return self._weighted(self._world(objects, evidence, [*as_names(closed), *starred]))

    @documented(_TEXTS)
    def size(self, objects: SkeletonLike | None = None, evidence: Facts | None = None) -> GroundSize:
        """How many atoms and ground formulas there are before evidence decides any. Nothing is grounded.

        Returns:
            The atoms as `variables`, the ground formulas as `factors`, the `slots` in all their scopes, and about how
            many `bytes` they take.
        """
        world, factors, slots = self._world(objects, evidence, ()), 0, 0
        for formula in self._theory.formulas + self._theory.hard:
            sizes = {name: world.skeleton.size(kind) for name, kind in formula.classes.items()}
            factors += prod(sizes[name] for name in formula.free)
            for atom in atoms_of(formula.tree):
                names = {*formula.free, *[term.name for term in atom.terms if term.is_variable]}
                slots += prod(sizes[name] for name in names) * (atom.predicate != "=")
        return GroundSize(world.variables.count, factors, slots)

    def objects_in(self, *databases: Facts) -> dict[str, tuple[str, ...]]:
        """The objects that the model and some databases mention.

        Args:
            *databases: Each is a `Database`, or a dict of atoms.

        Returns:
            A dict from each class to its objects, as text.
        """
        return dict(self._all_objects({}, map(as_database, databases)))

    @documented(_TEXTS)
    def expand(self, objects: SkeletonLike | None = None, evidence: Facts | None = None) -> "MarkovLogic":
        """Give each formula with a `+` variable a copy, with its own weight, for each object that it can be.

        Returns:
            A new model, in which each copy starts with its formula's weight.

        Example:
            >>> pj.MarkovLogic(["Likes(person, food)"], ["Likes(x, +f)"]).expand({"person": 1, "food": ["Egg", "Ham"]})
            <MarkovLogic: 1 predicate, 2 weighted formulas, 0 hard>
        """
        return self._expanded(self._world(objects, evidence, ()).skeleton.objects)[0]  # type: ignore[arg-type]

    @documented(_TEXTS)
    def fit(
        self,
        databases: WorldEvidence | Sequence[WorldEvidence],
        *,
        method: Literal["likelihood", "pseudo-likelihood"] = "likelihood",
        given: NameOrNames = (),
        hidden: NameOrNames = (),
        l2: float = 0.0,
        frozen: bool | NameOrNames = False,
        weights: TableLike | None = None,
        max_iterations: int = MAX_ITERATIONS,
        tolerance: float = TOLERANCE,
        restarts: int | None = None,
        seed: Seed = 0,
        batch_size: int | None = None,
        optimizer: Optimizer | None = None,
    ) -> "Fit[MarkovLogic]":
        """Fit the weights to some databases, by L-BFGS from the model's own. Formulas with `+` are expanded first.

        Here the world is closed: an atom that a database does not list is false, unless its predicate is `hidden`.

        Args:
            databases: A `Database` or a dict of atoms, or a list of independent ones. What `encode` or `sample` gives
                stands for a database of each of its worlds.
            method: `"likelihood"` is exact. `"pseudo-likelihood"` needs no Z, but needs every atom to be known.
            given: The predicates to condition on and not to explain. Functions and the predicates declared with `*`
                are among them, unless they are `hidden`.
            hidden: The predicates whose missing atoms are unknown, and summed out. One that no database has
                must be named here.
            l2: `l2 / 2` times the sum of the squared free weights is taken off the objective. Without it, the weight of
                a formula that is never false grows without bound.
            frozen: The formulas whose weights stay, as a list of their texts or as a flag for each.
            weights: How many times each database counts.
            tolerance: Fitting stops once the objective gains less than this for each database.
            restarts: How many seeded starts follow the model's own. By default there are some only if a predicate is
                never seen and the free weights start at 0.
            batch_size: How many databases make a minibatch. By default every update uses them all.

        Returns:
            A `Fit`, whose `model` is a new one with the fitted `weights`.

        Example:
            >>> database = pj.Database({"Smokes(A)": True}, objects={"person": ["A", "B", "C", "D"]})
            >>> pj.MarkovLogic(["Smokes(person)"], ["Smokes(x)"]).fit(database).model.weights.round(2)  # ln(1 / 3)
            array([-1.1])
        """
        settings = Settings(max_iterations, tolerance, restarts, seed, l2, batch_size, optimizer)
        return fit(self, databases, method, given, hidden, frozen, weights, settings)

    @property
    def _declared(self) -> dict[str, Predicate]:
        return {predicate.name: predicate for predicate in self._theory.predicates}

    @property
    def _checked_weights(self) -> Array:
        """As a pytree the model may have been given any."""
        return _checked(self.weights, len(self._theory.formulas))

    @property
    def _engine(self) -> LiftedEngine:
        return LiftedEngine(self)

    def _all_objects(self, given: Objects, databases: Iterable[Database]) -> Objects:
        own = {kind: list(members) for kind, members in self._theory.objects}
        for formula in self._theory.formulas + self._theory.hard:
            for kind, constant in formula.constants:
                own.setdefault(kind, []).append(constant)
        return all_objects(self._declared, {k: tuple(v) for k, v in own.items()}, given, databases)

    def _world(self, objects: Any, evidence: Any, closed: Any) -> World:
        if isinstance(objects, Database) and evidence is None:
            objects, evidence = None, objects
        declared, database = self._declared, as_database(evidence)
        found = self._all_objects(as_objects(objects), [database])
        classes = dict.fromkeys(kind for predicate in declared.values() for kind in predicate.classes)
        if missing := [kind for kind in classes if kind not in found]:
            raise EvidenceError(
                f"nothing says what the objects of {listing(missing)} are. "
                f"List them, as in objects={{{missing[0]!r}: ['A', 'B']}}, even if there are none."
            )
        for formula in self._theory.formulas + self._theory.hard:
            # Objects that come from elsewhere may well be called x or p1.
            formula.check_variables(found, shortest=3)
        return World(declared, found, database, named_predicates(closed, declared, "closed"))

    def _features(self, world: World, again: bool = False) -> GroundFeatures:
        return GroundFeatures(world, self._theory.formulas, self._theory.hard, again)

    def _weighted(self, world: World) -> MarkovNetwork:
        return self._features(world).network(self._checked_weights)

    def _expanded(self, objects: Objects) -> tuple["MarkovLogic", list[int]]:
        """Also how many formulas each has become."""
        formulas, declared = self._theory.formulas, self._declared
        check_count(sum(prod(len(objects[f.classes[name]]) for name in f.plus) for f in formulas))
        each = [formula.per_constant(objects, declared) for formula in formulas]
        theory = self._theory._replace(formulas=tuple([formula for some in each for formula in some]))
        weights = _repeated(self._checked_weights, each)
        return self._with(_theory=theory, weights=weights), list(map(len, each))

    def _variables(self, skeleton: Any) -> GroundVariables:
        listed = as_skeleton({} if skeleton is None else skeleton)
        return listed.memo.get(self._theory, lambda: self._completed(listed, None))

    def _completed(self, listed: Skeleton, database: Database | None) -> GroundVariables:
        """The atoms of the objects as they were listed, and of those that the model and a database add."""
        members = {}
        for kind, texts in self._world(listed, database, ()).skeleton.objects.items():
            members[kind] = (own := listed.objects.get(kind, ())) + texts[len(own) :]
        return GroundVariables(self.attributes, listed if members == listed.objects else Skeleton(members))

    def _network(self, variables: GroundVariables) -> MarkovNetwork:
        return self._weighted(self._world(variables.skeleton, None, ()))

    def _given(self, skeleton: Any, given: Any, likelihood: Any, log_likelihood: Any) -> GivenWorlds:
        if isinstance(skeleton, Database) and given is None:
            skeleton, given = None, skeleton
        found = self._listed(skeleton, given, likelihood, log_likelihood)
        # Encoded observations were closed when they were made, and their gaps are meant.
        left_open = {*found.soft, *(given if isinstance(given, Observations) else ())}
        closed = [p.name for p in self._theory.predicates if p.closed and p.name not in left_open]
        return found._replace(hard=_closed(found.hard, closed, given)) if closed else found

    def _listed(self, skeleton: Any, given: Any, likelihood: Any, log_likelihood: Any) -> GivenWorlds:
        declared = self._declared
        if not isinstance(given, Mapping) or (
            not isinstance(given, Database) and declared.keys() >= {*given}
        ):
            return super()._given(skeleton, given, likelihood, log_likelihood)
        whole = {key: given[key] for key in given if key in declared}
        atoms = as_database({key: given[key] for key in given if key not in whole} if whole else given)
        variables = self._completed(as_skeleton({} if skeleton is None else skeleton), atoms)
        return gathered(
            variables,
            {name_of(fact): truth for fact, truth in atoms.items()} | whole,
            likelihood,
            log_likelihood,
        )

    def _posed(self, given: GivenWorlds) -> MarkovNetwork:
        return self._posed_features(given).network(self._checked_weights)

    def _posed_features(self, given: GivenWorlds) -> GroundFeatures:
        world = self._world(given.variables.skeleton, None, ())
        for name, codes in given.hard.codes.items():
            if not is_traced(codes):
                world.observe(name, codes.reshape(prod(given.hard.worlds), given.variables.counts[name]))
        return self._features(world, again=True)


def _closed(seen: Observations, predicates: list[str], given: Any) -> Observations:
    """The same, with the atoms of some predicates false unless they are `given`, be it as unknown."""
    variables, codes = seen._variables, dict(seen.codes)
    for name in predicates:
        GroundSize(0, variables.counts[name] * prod(seen.worlds), 0).check()
        own = np.broadcast_to(codes.get(name, GAP), seen.worlds + variables.axes(name))
        codes[name] = np.where(own == GAP, 0, own).astype(np.int32)
    complete = {*seen.complete, *predicates}
    atoms = {} if isinstance(given, Observations | None) else {k: v for k, v in given.items() if v is None}
    for fact in as_database(atoms):
        if fact[0] in predicates:
            name, at = variables.find(name_of(fact))
            codes[name].reshape(*seen.worlds, -1)[..., at] = GAP
            complete.discard(name)
    return Observations(variables, codes, frozenset(complete))


def check_count(formulas: int) -> None:
    """Refuse a model of too many formulas."""
    if formulas > limits.MAX_FORMULAS:
        raise TooLarge(
            f"with * and + expanded there are {formulas:,} formulas, and the limit is {limits.MAX_FORMULAS:,}"
        )


def _texts(given: Any, what: str) -> list[Any]:
    listed = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set | frozenset)
    items = list(given) if listed else []
    if not listed or not all(isinstance(item, str | Formula) for item in items):
        raise ModelError(f"{what} must be a list of strings, not {given!r:.80}")
    return items


def _signed(text: str | Formula, predicates: Mapping[str, Predicate]) -> list[Formula]:
    """A reader hands over formulas that it has checked already."""
    try:
        return (text if isinstance(text, Formula) else Formula(text, predicates)).signed(predicates)
    except ModelError as error:
        raise ModelError(f"the formula {text!r:.80}: {error}") from None


def _repeated(weights: Array, groups: list[list[Formula]]) -> Array:
    return real_array(weights[np.arange(len(groups)).repeat([len(group) for group in groups])], "weights")


def _checked(given: Any, count: int) -> Array:
    weights = real_array(given, "weights")
    if weights.shape != (count,):
        raise ModelError(f"{count:,} formulas need {count:,} weights, but those have shape {weights.shape}")
    if not is_traced(weights):
        check_entries(
            weights, abs(weights) < np.inf, "weights", "finite; a formula that must hold goes in hard="
        )
    return weights
