"""The engine of Markov logic: it counts objects where that is possible and cheaper, and otherwise grounds."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from math import log2, prod
from typing import TYPE_CHECKING, Any, TypeVar, cast, final

import jax
import numpy as np
from jax.tree_util import Partial

from pgmjax.contraction.exact import depth_limit
from pgmjax.contraction.runner.memory import check_result_fits, in_bytes, memory_limit
from pgmjax.contraction.semiring import Values
from pgmjax.core.arrays import Array, constant, finite, is_traced, marked_where, namespace, traced_dtype
from pgmjax.core.errors import TooLarge, listing
from pgmjax.core.labels import GAP
from pgmjax.core.options import current_options
from pgmjax.inference.engine import JointArrays, StateArrays
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.relational.engine import AttributeArrays, GroundEngine, on_network
from pgmjax.models.relational.given import GivenWorlds, gathered
from pgmjax.models.relational.logic import limits
from pgmjax.models.relational.logic.lifted import answers
from pgmjax.models.relational.logic.lifted.census import LiftedQuestion
from pgmjax.models.relational.logic.lifted.counts import left_out, over
from pgmjax.models.relational.logic.lifted.signs import NotCounted, redone
from pgmjax.models.relational.template import PLANNED_SLOTS

if TYPE_CHECKING:
    from pgmjax.models.relational.logic.model import MarkovLogic

_T = TypeVar("_T")
_Verb = TypeVar("_Verb", bound=Callable[..., Any])

# The multiply-adds that take as long as one term of a sum in logarithms, and as planning a ground factor's slot.
_TERM, _SLOT = 8, 2**14
# Less work than this is not worth weighing against the ground network's, nor less memory against what is free.
_QUICK, _FEW_BYTES = 2**24, 2**24
# Quantifiers on both sides of a relation make a grid, which cannot be contracted if it is wider than this.
_WIDEST_GRID = 64
# Terms may be this many times as large as their sum.
_CANCELLED = 64


def _or_on_the_host(verb: _Verb) -> _Verb:
    """A trace hides whether signed terms cancel. If they do, the host asks again, and so grounds the question."""

    @wraps(verb)
    def answer(engine: "LiftedEngine", given: GivenWorlds, *asked: list[str]) -> Any:
        def again(weights: Array, hard: Any, entries: dict[str, Array]) -> list[Array]:
            soft = {name: each.holding(entries[name]) for name, each in given.soft.items()}
            own = LiftedEngine(engine.template._with(weights=weights))
            return jax.tree.leaves(_as_pytree(verb(own, given._replace(hard=hard, soft=soft), *asked)))

        found = verb(engine, given, *asked)
        arguments = engine._weights, given.hard, {name: each.entries for name, each in given.soft.items()}
        if not engine.was_signed or not is_traced(jax.tree.map(constant, arguments)):
            return found
        # A callback keeps a program out of JAX's persistent cache, so there is none where it could not answer.
        if not given.hard and engine.template.size(given.variables.skeleton).slots > PLANNED_SLOTS:
            return found
        valid = [((codes >= GAP) & (codes < 2)).all() for codes in given.hard.codes.values()]
        valid += [(each.logs < np.inf).all() for each in given.soft.values()]
        arrays, tree = jax.tree.flatten(_as_pytree(found))
        exact = jax.tree.unflatten(tree, redone(again, arguments, arrays, jax.numpy.array(valid).all()))
        return exact._replace(scope=found.scope) if isinstance(found, JointArrays) else exact

    return cast(_Verb, answer)


def _as_pytree(found: Any) -> Any:
    """An answer whose leaves are all its arrays, with the logarithms that it would only find when asked."""
    if isinstance(found, AttributeArrays):
        return found._replace(in_logs=Partial(dict.get, {name: found.in_logs(name) for name in found.values}))
    if isinstance(found, JointArrays):
        logs = Values.log(found.table) if found.logs is None else found.logs()
        return found._replace(scope=(), logs=Partial(jax.numpy.asarray, logs))
    return found


@final
class LiftedEngine(GroundEngine):
    """The k best, and the best states of only some predicates, need the ground network."""

    template: "MarkovLogic"
    # Whether it has counted with terms of both signs. An engine serves one call.
    was_signed = False

    @_or_on_the_host
    def log_partition(self, given: GivenWorlds) -> Array:
        def counted(question: LiftedQuestion) -> Array:
            return self._result(answers.log_total(self._weights, question), given)

        return self._either(given, counted, partial(super().log_partition, given))

    @_or_on_the_host
    def log_prob(self, given: GivenWorlds) -> Array:
        def over_counted(whole: LiftedQuestion) -> Array:
            # Evidence on many pairs cannot be counted, but leaves little to ground.
            found = self._either(
                given,
                lambda part: answers.log_total(self._weights, part, whole.census),
                partial(self._ground_share, given, whole),
            )
            return self._result(found if given.soft or is_traced(found) else np.minimum(found, 0), given)

        grounded = partial(super().log_prob, given)
        if _has_traced_zeros(given) and self._ground_cost(given) < np.inf:
            return grounded()
        return self._either(gathered(given.variables, None), over_counted, grounded)

    def _ground_share(self, given: GivenWorlds, whole: LiftedQuestion) -> Array:
        """ln of a ground total over a counted one. The groundings that both satisfy cancel before they are weighed."""
        weights, features = self._weights, self.template._posed_features(given)
        engine, evidence = on_network(features.network(weights, whole=False), given)
        part, total = engine.log_partition(evidence), answers.log_total(weights, whole, levelled=True)
        signs = np.ones(len(weights))
        if_positive, if_not = [features.left_out(s) - left_out(s, whole.census) for s in (signs, -signs)]
        found = (
            over(part, total) + (namespace(weights).where(weights > 0, if_positive, if_not) * weights).sum()
        )
        # Heavy formulas that contradict each other leave terms that are far larger than their sum.
        size = abs(finite(part)) + abs(finite(total))
        lost = size > depth_limit(part.dtype, given.variables.count) + _CANCELLED * abs(found)
        if not is_traced(constant(lost)) and lost.any():
            raise NotCounted.for_rounding()
        return marked_where(lost, found)

    @_or_on_the_host
    def joint(self, given: GivenWorlds, asked: list[str]) -> JointArrays:
        def counted(question: LiftedQuestion) -> JointArrays:
            total, both = [self._result(each, given) for each in answers.joint(self._weights, question)]
            both = both.reshape(len(both), *[2] * len(asked), 2)
            return JointArrays(total, tuple(range(len(asked))), both[..., 1], lambda: both[..., 0])

        return self._either(given, counted, partial(super().joint, given, asked), atoms=asked)

    @_or_on_the_host
    def marginals(self, given: GivenWorlds, asked: list[str]) -> AttributeArrays:
        def counted(question: LiftedQuestion) -> AttributeArrays:
            check_result_fits(8 * prod(given.worlds) * sum(given.variables.counts[name] for name in asked))
            total, both, places = answers.marginals(self._weights, question, asked)
            logs, table = self._result(both, given).T
            values = {name: table[:, places[name]] for name in asked}
            return AttributeArrays(self._result(total, given), values, lambda name: logs[:, places[name]])

        return self._either(given, counted, partial(super().marginals, given, asked), predicates=asked)

    def best(self, given: GivenWorlds, asked: list[str]) -> StateArrays:
        def counted(question: LiftedQuestion) -> StateArrays:
            check_result_fits(8 * prod(given.worlds) * given.variables.count)
            total, codes, log_prob = answers.best(self._weights, question)
            log_prob = self._result(log_prob if is_traced(log_prob) else np.minimum(log_prob, 0), given)
            return StateArrays(self._result(total, given), _for_each(codes[:, 0], given).T, log_prob=log_prob)

        grounded = partial(super().best, given, asked)
        if asked == list(given.variables.attributes):
            return self._either(given, counted, grounded)
        return self._grounded(given, grounded, "counting finds the best state of all predicates, not of some")

    def k_best(self, given: GivenWorlds, asked: list[str], k: int) -> StateArrays:
        return self._grounded(given, partial(super().k_best, given, asked, k), "counting does not take k=")

    def draw(self, given: GivenWorlds, draws: int, seed: Any) -> StateArrays:
        def counted(question: LiftedQuestion) -> StateArrays:
            entries = 8 * prod(given.worlds) * draws * given.variables.count
            check_result_fits(entries, "the draws", "Ask for fewer.")
            total, codes = answers.draws(self._weights, question, draws, seed)
            return StateArrays(namespace(codes).asarray(self._result(total, given)), codes.T)

        return self._either(given, counted, partial(super().draw, given, draws, seed))

    def plan(self, given: GivenWorlds, asked: list[str]) -> PlanSummary:
        try:
            question = self._lifted(given, asked)
        except TooLarge:
            question = None
        if question is None:
            return super().plan(given, asked)
        summary, refusal = self._cost(question, False)
        limit = np.inf if refusal or _is_safer_on_the_ground(question) else summary.flops
        return super().plan(given, asked) if self._prefers_ground(given, limit) else summary

    # --- The choice.

    def question(
        self, given: GivenWorlds, atoms: Sequence[str] = (), predicates: Sequence[str] = ()
    ) -> LiftedQuestion | None:
        """The question of some `atoms` jointly or of each atom of some `predicates`, or None if grounding is cheaper.

        `TooLarge` says why it cannot be counted.
        """
        if (question := self._lifted(given, atoms)) is None:
            return None
        summary, refusal = self._cost(question, answers.has_pairs(question, predicates))
        if refusal:
            raise TooLarge(refusal)
        limit = np.inf if _is_safer_on_the_ground(question) else summary.flops
        return None if self._prefers_ground(given, limit) else question

    def _lifted(self, given: GivenWorlds, atoms: Sequence[str]) -> LiftedQuestion | None:
        if given.variables.count < limits.MIN_LIFTED_ATOMS or not prod(given.worlds):
            return None
        predicates, formulas, hard, _ = self.template._theory
        return LiftedQuestion(predicates, formulas, hard, given, atoms)

    def _cost(self, question: LiftedQuestion, pairs: bool) -> tuple[PlanSummary, str]:
        """With why that is too much, if it is."""
        options, blocks = current_options(), question.census.blocks
        terms, entries = answers.work(question.census, pairs)
        worlds = question.worlds
        # The runner takes as few concrete worlds at a time as fit.
        peak = 8 * entries * (worlds if is_traced(self._weights, question.evidence) else 1)
        refusal = ""
        if _TERM * terms > options.work_limit:
            powers = [f"2^{log2(each):.1f}" for each in (_TERM * terms, options.work_limit)]
            refusal = f"would take about {powers[0]} multiply-adds, and the work limit is {powers[1]}"
        elif (peak > _FEW_BYTES or options.memory_limit is not None) and peak > (
            free := memory_limit(options)
        ):
            refusal = f"would take {in_bytes(peak)}, and {in_bytes(free)} can be spared"
        if refusal:
            sharing = [f"{sum(b.sizes):,} of {b.kind} among {len(b.cells):,} cells" for b in blocks]
            refusal = f"sharing out {listing(sharing)} {refusal}"
            refusal += ". Ask with attributes= for only the predicates of one object, which cost less" * pairs
        width = sum(len(block.cells) - 1 for block in blocks)
        return PlanSummary(_TERM * terms * worlds, peak, width, not refusal), refusal

    def _prefers_ground(self, given: GivenWorlds, flops: float) -> bool:
        """Whether the ground network is feasible, and either cheaper than this or better for a derivative."""
        flops = np.inf if _has_traced_zeros(given) else flops
        return flops > _QUICK and self._ground_cost(given, flops) < flops

    def _ground_cost(self, given: GivenWorlds, limit: float = np.inf) -> float:
        """Its multiply-adds, or infinity if it is not feasible or planning alone would pass a limit."""
        variables = given.variables
        slots = (
            variables.count
            if variables.count > PLANNED_SLOTS
            else self.template.size(variables.skeleton).slots
        )
        if slots > PLANNED_SLOTS or _SLOT * slots > limit:
            return np.inf
        summary = super().plan(given, [])
        return _SLOT * slots + summary.flops if summary.feasible else np.inf

    def _either(
        self,
        given: GivenWorlds,
        counted: Callable[[LiftedQuestion], _T],
        grounded: Callable[[], _T],
        **asked: Sequence[str],
    ) -> _T:
        try:
            question = self.question(given, **asked)
        except TooLarge as error:
            reason = str(error)
        else:
            if question is None:
                return grounded()
            try:
                found = counted(question)
            except NotCounted as error:
                reason = str(error)
            else:
                self.was_signed |= question.census.graph.signed
                return found
        return self._grounded(given, grounded, reason)

    def _grounded(self, given: GivenWorlds, grounded: Callable[[], _T], reason: str) -> _T:
        try:
            if not given.hard:
                # With no evidence to thin the network, its size is known at once.
                self.template._check_plannable(given.variables, "")
            return grounded()
        except TooLarge as error:
            raise TooLarge(f"{error} {not_counted(reason)}") from None

    @property
    def _weights(self) -> Array:
        return self.template._checked_weights

    def _result(self, array: Array, given: GivenWorlds) -> Array:
        """Floats for each world, in the precision of the call."""
        dtype = traced_dtype(self._weights, given.hard, given.soft)
        array = _for_each(array, given)
        if dtype is None:
            return array.astype(current_options().dtype)
        return jax.numpy.asarray(array, dtype)


def not_counted(reason: object) -> str:
    """The sentence that follows a refusal of the ground network."""
    return f"Nor can the objects be counted instead: {reason}."


def _is_safer_on_the_ground(question: LiftedQuestion) -> bool:
    """Whether its terms are signed, and so may cancel at some weights, while the ground network may be feasible."""
    if not question.census.graph.signed:
        return False
    return bool(question.given.hard) or min(map(len, question.objects.values())) <= _WIDEST_GRID


def _has_traced_zeros(given: GivenWorlds) -> bool:
    """Whether there may be derivatives by likelihoods of zero, which cost counting more, and have a lesser range."""
    return any(is_traced(each.entries) and not each.is_log for each in given.soft.values())


def _for_each(array: Array, given: GivenWorlds) -> Array:
    return namespace(array).broadcast_to(array, (prod(given.worlds), *array.shape[1:]))
