"""An uncertain number of objects, or uncertain relations: a mixture of one template over several skeletons."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, final

import jax
import numpy as np

from pgmjax.contraction.exact import depth_limit, doubted, is_deep, mended
from pgmjax.contraction.kernels.decoding import draw, picked, top
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.semiring import Values
from pgmjax.core.aliases import TableLike
from pgmjax.core.arrays import (
    Array,
    constant,
    finite,
    is_traced,
    log,
    log_sum_exp,
    namespace,
    nan_unless,
    nan_where,
    stream,
    traced_dtype,
    uniform,
)
from pgmjax.core.caching import lazy
from pgmjax.core.cases import Cases
from pgmjax.core.errors import ModelError, counted
from pgmjax.core.labels import GAP, Domain, default_states
from pgmjax.core.names import Name
from pgmjax.factors.compact.labelled import checked, is_valid, normalised
from pgmjax.factors.tables.factor import Factor, LazyLogs
from pgmjax.inference.engine import Engine, JointArrays, MarginalArrays, StateArrays
from pgmjax.inference.evidence import NO_STATES, Asked, Evidence, Variables, Weights, likelihood_arguments
from pgmjax.inference.impossible import without_row_warnings
from pgmjax.inference.masks import crosses_masks
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.inference.question import Question
from pgmjax.inference.vanishing import vanishing_weights
from pgmjax.models.model import Model, Queryable
from pgmjax.models.relational.arguments import SkeletonLike
from pgmjax.models.relational.skeleton import Skeleton, as_skeleton
from pgmjax.models.relational.template import RelationalModel

# --- A mixture's evidence, shared out among its skeletons.

SKELETON, ABSENT = "skeleton", "absent"


@final
class SkeletonComponent:
    """One skeleton's network, with the evidence that bears on it.

    For each row, `log_prob` is that of this evidence, and `weight` is the probability of the skeleton
    times what the rest of the evidence makes of it.
    """

    def __init__(self, network: Model, number: int, prob: Array, states: Domain, evidence: Evidence) -> None:
        self.network, self.number, self.states = network, number, states
        names, own, xp = states.names, network.states, namespace(evidence.codes)
        seen = [names[variable] for variable in evidence.hard + evidence.gappy]
        agrees = np.ones(evidence.codes.shape[1], bool)
        for name, codes in zip(seen, evidence.codes):
            agrees = agrees & (
                codes < len(own[name]) if name in own else (codes == self.certain(name)) | (codes == GAP)
            )
        self.weight, self._likelihood = prob * agrees, {}
        if evidence.invalid is not None:
            self.weight = self.weight * nan_where(evidence.invalid, 1)
        # The log-likelihood of the variables that the network does not have.
        self._absent: Array = 0
        for variable, (weights, is_log) in evidence.soft.items():
            if (name := names[variable]) in own:
                self._likelihood[name] = Weights(weights[..., : len(own[name])], is_log)
            elif is_log:
                self._absent = self._absent + weights[..., self.certain(name)]
            else:
                self.weight = self.weight * weights[..., self.certain(name)]
        kept = [line for line, name in enumerate(seen) if name in own]
        domain = own.subset(own.numbered([seen[line] for line in kept]))
        codes = xp.minimum(evidence.codes[np.array(kept, int)].T, np.array(domain.sizes, np.int32)[None] - 1)
        self._cases = Cases.of(domain, codes, tuple([line < len(evidence.hard) for line in kept]))
        self._agrees, self._given = agrees, (self._cases, *likelihood_arguments(self._likelihood).values())

    @lazy
    def log_prob(self) -> Array:
        traced = is_traced(self.network, self._likelihood)
        return self._absent + (self._without_impossible_rows() if traced else self.ask(self.network.log_prob))

    @property
    def ruled_out(self) -> Array:
        """The rows that only a zero among the network's numbers rules out."""
        return self._agrees & (self.log_prob == -np.inf)

    def certain(self, name: Name) -> int:
        """The state of a variable that the network does not have."""
        return self.number if name == SKELETON else len(self.states[name]) - 1

    def places(self, asked: Domain) -> list[slice]:
        """For each variable, the states that it can have here."""
        own = self.network.states
        return [slice(0, len(own[n])) if n in own else slice(at := self.certain(n), at + 1) for n in asked]

    def present(self, asked: Domain) -> list[Name]:
        """Those of some variables that the network has."""
        return [name for name in asked if name in self.network.states]

    def ask(self, verb: Callable[..., Any], *first: Any, **more: Any) -> Any:
        """A row that is impossible here may well be possible under another skeleton."""
        with without_row_warnings():
            return verb(*first, given=self._cases, **likelihood_arguments(self._likelihood), **more)

    @property
    def log_weight(self) -> Array:
        """ln P(this skeleton, all the evidence)."""
        xp, zero = namespace(self.weight), self.weight == 0
        return xp.where(zero, -np.inf, log(xp.where(zero, 1, self.weight))) + self.log_prob

    def share(self, log_total: Array) -> Array:
        """That probability over a total. It has a derivative by a weight of zero too."""
        xp = namespace(self.weight, self.log_prob, log_total)
        grown = _times_exp(self.weight, self.log_prob - log_total)
        return xp.where(self.weight == 0, grown, xp.exp(self.log_weight - log_total))

    def vanishing(
        self, log_total: Array, asked: Sequence[Domain], by_state: Sequence[Array] = ()
    ) -> list[Array]:
        """What `share` lacks in the rows that are `ruled_out`: zeros that would grow if a zero of the network did.

        For each set of variables, they are shared out among its (rows, *states), and scaled by exp(`by_state`).
        """
        if not is_traced(self.network, self._likelihood) or not asked:
            return [np.zeros((), log_total.dtype)] * len(asked)
        network, jnp = self.network, jax.numpy
        scopes = [network.states.numbered(self.present(each)) for each in asked]
        variables = tuple(dict.fromkeys([variable for scope in scopes for variable in scope]))
        question = Question(network._product, network._evidence(*self._given), variables)
        scale = self._absent - log_total - network.log_partition()
        counts = self.ruled_out & jnp.isfinite(scale)
        by_state = [logs[(slice(None), *self.places(own))] for own, logs in zip(asked, by_state)]
        found = vanishing_weights(question, scopes, jnp.where(counts, scale, -np.inf), by_state)
        return [_placed(own, self, self.weight[:, None] * each, 0) for own, each in zip(asked, found)]

    def _without_impossible_rows(self) -> Array:
        """The log-probabilities. Since ln 0 would spoil every derivative, such a row is swapped for a draw."""
        xp, fixed = jax.numpy, jax.tree.map(constant, self.network)
        impossible = (constant(self.ask(fixed.log_prob)) == -np.inf)[:, None]
        if self._cases.variables:
            world = fixed.sample(1, seed=0).codes[:, np.array(fixed.states.numbered(self._cases.variables))]
            self._cases = jax.tree.map(lambda codes: xp.where(impossible, world, codes), self._cases)
        self._likelihood = {
            name: each.holding(xp.where(impossible, each.neutral, xp.atleast_2d(each.entries)))
            for name, each in self._likelihood.items()
        }
        return xp.where(impossible[:, 0], -np.inf, self.ask(self.network.log_prob))


def level(components: Sequence[SkeletonComponent], evidence: Evidence) -> Array:
    """Where every skeleton may cross a mask, take the greatest off their `log_prob`s, and give it.

    Their differences are found with exact sums if they must be.
    """
    logs, weights = (
        stacked([each.log_prob for each in components]),
        stacked([each.weight for each in components]),
    )
    top, gaps = _greatest_and_gaps(logs, weights)
    largest = max([each.network for each in components], key=lambda network: len(network.states))
    if (masked := crosses_masks(top, largest._product, evidence, top.dtype)) is np.False_:
        return 0
    questions = [
        (each.network, each._cases, [own.entries for own in each._likelihood.values()], each._absent)
        for each in components
    ]
    forms = tuple(
        [tuple([(name, own.is_log) for name, own in each._likelihood.items()]) for each in components]
    )
    top, gaps = mended(
        (doubted(top, masked), gaps), _exact_gaps, questions, logs != -np.inf, weights, static=forms
    )
    for each, own in zip(components, gaps):
        each.log_prob, each._absent = own, each._absent - top
    return top


def _greatest_and_gaps(logs: Array, weights: Array) -> tuple[Array, Array]:
    top = finite(constant(namespace(logs, weights).where(weights == 0, -np.inf, logs).max(0)))
    return top, logs - top[None]


def _exact_gaps(questions: Any, possible: Array, weights: Array, forms: Any) -> tuple[Array, Array]:
    logs = []
    for (network, cases, entries, absent), own in zip(questions, forms):
        likelihood = {name: Weights(each, is_log) for (name, is_log), each in zip(own, entries)}
        logs.append(absent + network.log_prob(cases, **likelihood_arguments(likelihood)))
    top, gaps = _greatest_and_gaps(jax.numpy.where(possible, stacked(logs), -np.inf), weights)
    return doubted(top, is_deep(top, depth_limit(top.dtype), ())), gaps


def log_total(components: Sequence[SkeletonComponent]) -> Array:
    """Each row's log-probability under the mixture."""
    rough = constant(log_sum_exp(stacked([each.log_weight for each in components]), 0))
    if namespace(rough) is np:
        return rough
    rough = jax.numpy.where(rough == -np.inf, 0, rough)
    return rough + log(sum(each.share(rough) + each.vanishing(rough, [NO_STATES])[0] for each in components))


def vanishing(
    asked: Sequence[Domain],
    components: Sequence[SkeletonComponent],
    total: Array,
    by_state: Sequence[Array] = (),
) -> list[Array]:
    """For each set of variables, what the skeletons that are ruled out add to the derivatives of its posterior."""
    return [sum(parts) for parts in zip(*[each.vanishing(total, asked, by_state) for each in components])]


def stacked(arrays: Sequence[Array]) -> Array:
    """Arrays of either namespace along a new first axis."""
    return namespace(*arrays).stack(arrays)


def mixed(
    asked: Domain,
    components: Sequence[SkeletonComponent],
    tables: Sequence[Factor | None],
    total: Array,
    zeros: Array,
) -> Array:
    """(rows, *states) from each skeleton's posterior over those of the variables that it has, or None for none.

    The `zeros` are from `vanishing`.
    """
    found = zeros
    for each, table in zip(components, tables):
        values = _posterior(asked, each, np.ones(len(total)) if table is None else table.values, 0)
        share = each.share(nan_where(total == -np.inf, total))
        found = found + share.reshape(-1, *[1] * len(asked)) * values
    return found


def mixed_logs(
    asked: Sequence[Domain],
    components: Sequence[SkeletonComponent],
    tables: Sequence[Sequence[Factor | None]],
    total: Array,
) -> list[Array]:
    """For each set of variables, the logarithms of `mixed`, which hold where it underflows."""
    found = [_logs(own, components, each, total) for own, each in zip(asked, tables)]
    if not is_traced(found):
        return found
    # Below the range of floats, what the zeros add to a derivative would be 0 / 0. So those are scaled up first.
    jnp, least = jax.numpy, np.log(np.finfo(found[0].dtype).tiny) / 2
    scales = [jnp.where(logs < least, -finite(constant(logs)), 0) for logs in found]
    return [
        logs + jnp.log1p(zeros * jnp.exp(-jnp.where(logs == -np.inf, np.inf, logs + scale)))
        for logs, scale, zeros in zip(found, scales, vanishing(asked, components, total, scales))
    ]


def _logs(
    asked: Domain, components: Sequence[SkeletonComponent], tables: Sequence[Factor | None], total: Array
) -> Array:
    """Those of one set, but for what the skeletons that are ruled out add to the derivatives."""
    xp, whole, shape = namespace(total), nan_where(total == -np.inf, total), (-1, *[1] * len(asked))
    own = [
        _posterior(asked, each, np.zeros(len(total)) if table is None else table.log_values, -np.inf)
        for each, table in zip(components, tables)
    ]
    terms = [(each.log_weight - whole).reshape(shape) + table for each, table in zip(components, own)]
    logs = log_sum_exp(stacked(terms), 0)
    if not is_traced(logs):
        return logs
    growth, inverse = 0, xp.where(logs > -np.inf, -logs, -np.inf)
    for each, table in zip(components, own):
        weight = xp.where(each.weight == 0, each.weight, 0).reshape(shape)
        growth += _times_exp(weight, (each.log_prob - whole).reshape(shape) + table + inverse)
    return logs + xp.log1p(growth)


def _times_exp(zeros: Array, logs: Array) -> Array:
    """Past the range of floats the factor is a large finite number, so that the zeros do not become NaN."""
    xp, limits = namespace(zeros, logs), np.finfo(logs.dtype)
    most = float(np.log(limits.max))
    return zeros * xp.exp(xp.where(logs >= most, most + float(np.log(limits.eps)), logs))


def _posterior(asked: Domain, each: SkeletonComponent, table: Array, zero: float) -> Array:
    """One skeleton's posterior, `_placed`, with `zero` in impossible rows."""
    table = _placed(asked, each, table, zero)
    return namespace(table).where(each.log_prob.reshape(-1, *[1] * len(asked)) > -np.inf, table, zero)


def _placed(asked: Domain, each: SkeletonComponent, table: Array, zero: float) -> Array:
    """One skeleton's table among all the states, with `zero` for those that it lacks."""
    places, xp = each.places(asked), namespace(each.log_prob, table)
    table = table.reshape(len(each.log_prob), *[own.stop - own.start for own in places])
    padding = [(own.start, size - own.stop) for own, size in zip(places, asked.sizes)]
    return xp.pad(table, [(0, 0), *padding], constant_values=zero)


def chosen(
    asked: Domain, components: Sequence[SkeletonComponent], found: Sequence[Cases], skeletons: Array
) -> Array:
    """The codes of the variables asked for, from the cases of whichever skeleton each row or draw has."""
    codes: Array = 0
    for each, cases in zip(components, found):
        xp, columns = namespace(cases.codes, skeletons), {name: at for at, name in enumerate(cases.variables)}
        sure = np.array([each.certain(name) for name in asked], np.int32)
        both = xp.concatenate([cases.codes, xp.broadcast_to(sure, (*skeletons.shape, len(sure)))], -1)
        places = np.array([columns.get(name, len(columns) + at) for at, name in enumerate(asked)])
        codes = xp.where(skeletons[..., None] == each.number, both[..., places], codes)
    return codes


# --- An uncertain number of objects, or uncertain relations: a mixture of one template over several skeletons.


@final
class SkeletonMixture(Queryable):
    """A template on an uncertain skeleton: first one of the skeletons is drawn, and then the variables on it.

    It has the verbs of a network, on ground variables, and each costs as much as it does on all the skeletons. The
    variable `"skeleton"` is the number of the one drawn. A ground variable that some skeleton lacks has the further
    state `"absent"`.

    Args:
        template: Any relational model, such as a `PRM`.
        skeletons: A list with a `Skeleton`, or a dict of objects, for each possibility.
        probs: The prior probability of each.

    Example:
        >>> attributes = [pj.Attribute("Spark", "wire"), pj.Attribute("Fire")]
        >>> cpds = [pj.TableCPD("Spark(w)", [], [0.5, 0.5]), pj.NoisyOr("Fire", [pj.Related("Spark(w)")], [1.0])]
        >>> house = pj.SkeletonMixture(pj.PRM(attributes, cpds), [{"wire": 1}, {"wire": 2}], [0.5, 0.5])
        >>> house.query("skeleton", {"Fire": 1}).values.round(2)
        array([0.4, 0.6])
    """

    _leaves, _static = ("template", "probs"), ("skeletons", "_variables")
    template: RelationalModel
    probs: Array
    skeletons: tuple[Skeleton, ...]

    def __init__(
        self, template: RelationalModel, skeletons: Sequence[SkeletonLike], probs: TableLike
    ) -> None:
        if not isinstance(template, RelationalModel) or not isinstance(skeletons, list | tuple):
            raise ModelError("a SkeletonMixture needs a template, such as a PRM, and a list of skeletons")
        skeletons, probs = tuple(map(as_skeleton, skeletons)), checked(probs, "rows", "probs")
        if probs.shape != (len(skeletons),):
            raise ModelError(
                f"{len(skeletons)} skeletons need a probability each, but probs has shape {probs.shape}"
            )
        domains = [template.ground(skeleton).states for skeleton in skeletons]
        states = {name: labels for domain in domains for name, labels in domain.items()}
        for name, labels in states.items():
            lacking = not all(name in domain for domain in domains)
            if name == SKELETON or (lacking and ABSENT in labels):
                raise ModelError(
                    f"a mixture needs the name {SKELETON!r} and the label {ABSENT!r}, but {name} uses one"
                )
            states[name] = labels + (ABSENT,) * lacking
        domain = Domain([SKELETON, *states], [default_states(len(skeletons)), *states.values()])
        self.__dict__.update(
            template=template, probs=probs, skeletons=skeletons, _variables=Variables(domain)
        )

    def __repr__(self) -> str:
        return f"<SkeletonMixture: {self.template!r} on {counted(len(self.skeletons), 'skeleton')}>"

    @property
    def _engine(self) -> Engine:
        return _EachSkeleton(self)


@final
class _EachSkeleton(Engine):
    """Asks each skeleton's network, and mixes the answers."""

    def __init__(self, mixture: SkeletonMixture) -> None:
        self.mixture, self.variables, self.states = mixture, mixture._variables, mixture.states

    def log_prob(self, evidence: Evidence) -> Array:
        components = self._shares(evidence)
        return level(components, evidence) + log_total(components)

    def joint(self, evidence: Evidence, asked: Asked) -> JointArrays:
        (components, total), own = self._split(evidence), self.states.subset(asked.discrete)
        check_result_fits(len(total) * prod(own.sizes))
        tables = [c.ask(c.network.query, c.present(own)) for c in components]
        (zeros,) = vanishing([own], components, total)
        values = mixed(own, components, tables, total, zeros)
        logs = LazyLogs(values, lambda: mixed_logs([own], components, [tables], total)[0])
        return JointArrays(total, asked.discrete, values, logs)

    def marginals(self, evidence: Evidence, asked: Asked) -> MarginalArrays:
        (components, total), own = self._split(evidence), self.states.subset(asked.discrete)
        found = [c.ask(c.network.marginals, variables=c.present(own)) for c in components]
        singles = [own.subset([at]) for at in range(len(own))]
        zeros = vanishing(singles, components, total)
        tables = [[each.get(name) for each in found] for name in own]

        def flat(tables: list[Array]) -> Array:
            return namespace(*tables).concatenate(tables or [np.zeros((len(total), 0))], 1).T

        def in_logs() -> Array:
            return flat(mixed_logs(singles, components, tables, total))

        values = [mixed(single, components, t, total, z) for single, t, z in zip(singles, tables, zeros)]
        return MarginalArrays(total, flat(values), packed=True, in_logs=in_logs)

    def best(self, evidence: Evidence, asked: Asked) -> StateArrays:
        found = self.k_best(evidence, asked, 1)
        return found._replace(codes=found.codes[:, 0], log_prob=found.log_prob[0])

    def k_best(self, evidence: Evidence, asked: Asked, k: int) -> StateArrays:
        """The best among each skeleton's k best. If the skeleton is not asked about, the joint table is made."""
        if SKELETON in (own := self.states.subset(asked.discrete)):
            components, total = self._split(evidence)
            found = [c.ask(c.network.most_probable, variables=c.present(own), k=k) for c in components]
            scores = stacked([c.log_weight[None] + each.log_prob.T for c, each in zip(components, found)])
            scores, places = top(scores.reshape(len(components) * k, len(total)), k)
            cases = [jax.tree.map(lambda a: picked(a.T, places % k).T, each.cases) for each in found]
            codes = chosen(own, components, cases, places.T // k).T
            log_prob = scores - finite(total)[None]
        else:
            total, _, joint = self.joint(evidence, asked)[:3]
            xp, (shares, places) = namespace(joint), top(joint.reshape(len(total), -1).T, k)
            codes = stacked(xp.unravel_index(places, own.sizes or (1,)))[: len(own)]
            log_prob = xp.where(total[None] == -np.inf, -np.inf, Values.log(shares))
        return StateArrays(total, codes.astype(np.int32), log_prob=log_prob)

    def draw(self, evidence: Evidence, draws: int, seed: Any) -> StateArrays:
        components, total = self._split(evidence)
        found = [c.ask(c.network.sample, draws, seed=stream(seed, at + 1)) for at, c in enumerate(components)]
        weights = constant(stacked([c.log_weight for c in components]))
        weights = namespace(weights).where(total[None] > -np.inf, weights, 0)
        noise = uniform(stream(seed, 0), (len(total), draws), traced_dtype(seed, total))
        codes = chosen(self.states, components, found, draw(weights[..., None], noise))
        return StateArrays(total, codes.T.astype(np.int32))

    def plan(self, evidence: Evidence, asked: Asked) -> PlanSummary:
        own = self.states.subset(asked.discrete)
        return PlanSummary.of(
            [c.ask(c.network.plan, variables=c.present(own)) for c in self._shares(evidence)]
        )

    def _shares(self, evidence: Evidence) -> list[SkeletonComponent]:
        mixture = self.mixture
        probs = checked(mixture.probs, "rows", "probs", as_given=False)
        if namespace(probs) is not np:
            probs = normalised(probs) * nan_unless(is_valid(probs, "rows"), 1)
        return [
            SkeletonComponent(mixture.template.ground(skeleton), number, probs[number], self.states, evidence)
            for number, skeleton in enumerate(mixture.skeletons)
        ]

    def _split(self, evidence: Evidence) -> tuple[list[SkeletonComponent], Array]:
        """Each skeleton's share of the evidence, and (rows,) its log-probability after they were levelled."""
        level(components := self._shares(evidence), evidence)
        return components, log_total(components)
