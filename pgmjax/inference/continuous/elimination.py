"""The engine of hybrid networks and Gaussian fields."""

from collections.abc import Collection, Mapping
from typing import Any, final

import numpy as np

from pgmjax.contraction.gaussian.integrate import cost_of, plan_job
from pgmjax.contraction.network import Indices, strides
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.tiles import in_tiles
from pgmjax.core.arrays import Array, check_draws, is_pandas, is_traced, namespace, normal, stream
from pgmjax.core.errors import EvidenceError, listing
from pgmjax.core.labels import picked
from pgmjax.core.names import Name, Names
from pgmjax.core.options import current_options
from pgmjax.core.parameters import scalar
from pgmjax.factors.families.functions import not_reparameterised
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.continuous.joint import (
    Discrete,
    Integrals,
    Joint,
    LogTable,
    Solved,
    free_among,
    refuse_leaves,
)
from pgmjax.inference.engine import (
    Engine,
    GaussianArrays,
    JointArrays,
    MarginalArrays,
    StateArrays,
    by_state,
    query,
)
from pgmjax.inference.evidence import Asked, Evidence, part_of
from pgmjax.inference.impossible import blanked, unanswered
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.inference.planned import Contraction

# Up to this many times more components cost less than asking twice.
_FEW = 256


@final
class GaussianElimination(Engine):
    """Integrates each Gaussian part for every state of its discrete parents, and contracts the tables that remain."""

    def __init__(self, density: Joint) -> None:
        self.density, self.variables = density, density.variables

    def log_partition(self, evidence: Evidence) -> Array:
        return _in_chosen_dtype(_log_total(self.density, evidence), evidence)

    def log_prob(self, evidence: Evidence) -> Array:
        if self.density.normalised:
            return self.log_partition(evidence)
        joint, evidence = self.density.centred(evidence)
        log_total, whole = _log_total(joint, evidence), _log_total(joint, self.variables.given(None))
        return _in_chosen_dtype(log_total - scalar(whole[0]), evidence)

    def has_only_marginal(self, asked: Asked) -> bool:
        return len(asked.names) == 1 and bool(self.density.leaves.keys() & asked.continuous)

    def joint(self, evidence: Evidence, asked: Asked) -> JointArrays:
        if not asked.continuous and asked.discrete:
            return Integrals(self.density, evidence, asked, "total").discrete.joint(asked.discrete)
        refuse_leaves(self.density, evidence, asked, "joint posterior with other variables")
        integrals = Integrals(self.density, evidence, asked, "joint")
        part, variables, (_, _, means, roots, _) = integrals.solved[0]
        if means is None:
            means, roots = np.zeros((0, 1, evidence.rows)), np.zeros((0, 0, 1, 1))
        weights = integrals.discrete.joint(tuple(dict.fromkeys(asked.discrete + part.scope)))
        return weights._replace(gaussians=GaussianArrays(variables, part.scope, means, roots))

    def marginals(self, evidence: Evidence, asked: Asked) -> MarginalArrays:
        joint = self.density
        # Barren variables bring their discrete parents into one part, though each may have few components.
        many = joint.components(evidence, asked) if len(asked.continuous) > 1 else 1
        if many > _FEW and many > _FEW * joint.components(evidence, Asked()):
            return self._in_halves(evidence, asked)
        integrals = Integrals(joint, evidence, asked, "variances")
        discrete, continuous = joint.variables.discrete, joint.variables.continuous.names
        solved = [each for each in integrals.solved if len(each.variables)]
        leaves = {v: joint.leaves[v] for v in asked.continuous if v in joint.leaves} if joint.leaves else {}
        parents = {v: discrete.numbered(cpd.discrete) for v, cpd in leaves.items()}
        singles = [(variable,) for variable in asked.discrete]
        weights = integrals.discrete.posteriors(
            [*singles, *[each.part.scope for each in solved], *parents.values()]
        )
        others: dict[Name, Any] = {discrete.names[scope[0]]: weights[scope] for scope in singles}
        means, variances = [], []
        for part, variables, (_, _, mean, var, _) in solved:
            assert mean is not None and var is not None
            if part.scope:
                centres, spreads = (
                    by_state(each, evidence, discrete.sizes, part.scope, part.scope) for each in (mean, var)
                )
                for at, name in enumerate(picked(continuous, variables)):
                    components = Gaussian.of(
                        Names([name]), centres[..., at, None], spreads[..., at, None, None]
                    )
                    others[name] = Mixture(weights[part.scope], components)
                shares = weights[part.scope].values.reshape(evidence.rows, mean.shape[1]).T[None]
                # The shares sum to 1 only to rounding, which a second pass keeps out of the variance.
                centre = (shares * mean).sum(1, keepdims=True)
                centre = centre + (shares * (mean - centre)).sum(1, keepdims=True)
                mean, var = centre, (shares * (var + (mean - centre) ** 2)).sum(1, keepdims=True)
            means.append((variables, mean[:, 0]))
            variances.append((variables, var[:, 0]))
        values, shape = evidence.observed.values, evidence.shape
        for leaf, cpd in leaves.items():
            sure = Factor.of(Names(), np.ones(shape), ())
            others[cpd.child] = found = cpd.posterior(
                weights.get(parents[leaf], sure), values[leaf].reshape(shape)
            )
            for column, moment in zip((means, variances), found.moments()):
                column.append((np.array([leaf]), moment.reshape(1, evidence.rows)))
        exact = np.broadcast_to(0.0, values.shape)
        moments = integrals.columns(values, means), integrals.columns(exact, variances)
        return MarginalArrays(integrals.discrete.log_total(), moments=moments, ready=others)

    def _in_halves(self, evidence: Evidence, asked: Asked) -> MarginalArrays:
        middle = len(asked.names) // 2
        halves = asked.names[:middle], asked.names[middle:]
        a, b = (self.marginals(evidence, self.variables.asked(names)) for names in halves)
        assert a.moments is not None and b.moments is not None
        mean, var = (namespace(*both).concatenate(both) for both in zip(a.moments, b.moments))
        return a._replace(moments=(mean, var), ready={**a.ready, **b.ready})

    def best(self, evidence: Evidence, asked: Asked) -> StateArrays:
        """Each Gaussian peaks at its mean, so those go first."""
        joint, free = self.density, free_among(evidence, asked)
        leaves = [LeafMode(joint, evidence, asked, leaf) for leaf in joint.leaves if free[leaf]]
        integrals = Integrals(joint, evidence, asked, "means")
        heights = [_height(integrals, each) for each in integrals.solved]
        tops = [each.moments.log_total + h for each, h in zip(integrals.solved, heights)]
        peaks = integrals.with_totals(tops, *[leaf.table for leaf in leaves])
        best = peaks.best(asked.discrete)
        impossible, lines, means = unanswered(best.log_total), dict(zip(asked.discrete, best.codes)), []
        if leaves or any(each.part.scope and len(each.variables) for each in integrals.solved):
            totals = [blanked(each.log_total(), impossible, 0) for each in (peaks, integrals.discrete)]
            log_prob = best.log_prob + totals[0] - totals[1]
        else:
            log_prob = best.log_prob + sum(height[0] for height in heights)
        for part, variables, moments in integrals.solved:
            if moments.means is not None:
                steps = strides(part.scope, self.variables.discrete.sizes).items()
                chosen = sum([lines[v] * step for v, step in steps], np.zeros(evidence.rows, np.int32))
                centres = namespace(moments.means, chosen).asarray(moments.means)
                means.append((variables, centres[:, chosen, np.arange(evidence.rows)]))
        means += [(np.array([leaf.leaf]), leaf.values(lines)[None]) for leaf in leaves]
        log_prob = blanked(log_prob, impossible, np.nan if is_traced(log_prob) else -np.inf)
        values = integrals.columns(evidence.observed.values, means)
        return best._replace(values=values, log_prob=_in_chosen_dtype(log_prob, evidence))

    def k_best(self, evidence: Evidence, asked: Asked, k: int) -> StateArrays:
        """Continuous variables must be observed or integrated out."""
        if (free := free_among(evidence, asked)).any():
            names = picked(self.variables.continuous.names, np.flatnonzero(free))
            raise EvidenceError(
                f"k= ranks discrete states, and these are continuous, so they have no second best value: "
                f"{listing(names)}. Observe them, or leave them out of variables=."
            )
        integrals = Integrals(self.density, evidence, asked, "total")
        found = integrals.discrete.k_best(asked.discrete, k)
        values = integrals.columns(evidence.observed.values, [])[:, None].repeat(k, 1)
        return found._replace(values=values, log_prob=_in_chosen_dtype(found.log_prob, evidence))

    def draw(self, evidence: Evidence, draws: int, seed: Any) -> StateArrays:
        """The discrete variables with the continuous ones integrated out, and then those given them."""
        joint, draws, everything = self.density, check_draws(draws), self.variables.asked(None)
        check_result_fits(4 * len(everything.names) * draws * evidence.rows)
        drawn = evidence.repeated(draws)
        # Whatever weighs the draws of the discrete variables.
        deciding = [evidence.soft, [] if joint.product is None else joint.product.tracers]
        for at, stage in enumerate(joint.stages(evidence)):
            if at:
                tables = joint.tables(drawn, stage)
                found = Discrete(joint.product, drawn, tables).draw(1, stream(seed, 2 * at))
            else:
                # With no discrete variables, there is nothing that the integrals would weigh.
                parts = [] if joint.product is None else joint.parts(evidence, Asked())
                totals = [
                    LogTable(p.scope, joint.solve(p, evidence, p.want("total", ())).log_total)
                    for p in parts
                    if p.scope
                ]
                tables = totals + joint.tables(evidence, stage)
                found = Discrete(joint.product, evidence, tables).draw(draws, stream(seed, 0))
                log_total = found.log_total
            deciding.append([table for table in tables if set(table.scope).difference(drawn.hard)])
            if at and (lost := unanswered(found.log_total)) is not None:
                log_total = blanked(log_total, lost.reshape(evidence.rows, draws).any(1), -np.inf)
            codes = found.codes[np.array(stage.discrete, np.intp)].swapaxes(1, 2)
            drawn = drawn.with_codes(stage.discrete, codes.reshape(len(codes), drawn.rows))
            drawn = _continuous(joint, drawn, stage, stream(seed, 2 * at + 1))
        both = drawn.codes[np.array(everything.discrete, np.intp)], drawn.observed.values
        codes, values = (each.reshape(len(each), evidence.rows, draws).swapaxes(1, 2) for each in both)
        if is_traced(deciding) and (mixed := joint.mixed_variables(evidence)).any():
            seen = evidence.observed.values[:, None]
            values = not_reparameterised(values, deciding, mixed[:, None, None] & (seen != seen))
        return StateArrays(log_total, codes, values)

    def plan(self, evidence: Evidence, asked: Asked) -> PlanSummary:
        joint, steps, components, scope = self.density, [], 1, asked.discrete
        tables = joint.tables(evidence, asked)
        for at, part in enumerate(joint.parts(evidence, asked, bool(asked.continuous))):
            forms, own_rows = part.form.entries.shape[1:]
            want = part.want("joint", np.array(() if at else asked.continuous, np.intp))
            traced = is_traced(part.form.entries, evidence.observed.values)
            job = plan_job(
                part.form.pattern, part.observed(evidence), want, forms, own_rows, part.stiff, traced
            )
            cost = cost_of(job, forms, evidence.rows)
            steps.append(PlanSummary(cost.flops, cost.peak_bytes, cost.width, cost.feasible))
            tables.append(LogTable(part.scope, np.zeros((forms, 1))))
            components = max(components, forms)
            scope = tuple(dict.fromkeys(scope + part.scope)) if want.variables else scope
        discrete = Discrete(joint.product, evidence, tables)
        if discrete.product is not None:
            steps.append(discrete.engine.plan(discrete.evidence, Asked(discrete=scope)))
        return PlanSummary.of(steps, components)

    def independent(self, context: Evidence, x: Asked, y: Asked, z: Asked) -> Array:
        """Continuous `x` and `y` must be uncorrelated given `z`, in every state that is possible."""
        joint = self.density
        is_discrete = not (x.continuous or y.continuous or z.continuous)
        if (
            is_discrete
            and joint.product
            and not joint.tables(context, joint.variables.asked(x.names + y.names + z.names))
        ):
            return Contraction(joint.product).independent(context, x, y, z)
        # A Gaussian's conditional covariance is the same at all values.
        evidence = context.with_values(z.continuous, np.zeros((len(z.continuous), context.rows)))
        found = (
            None
            if x.discrete or y.discrete
            else query(self, evidence, joint.variables.asked(x.names + y.names))
        )
        if isinstance(found, Gaussian):
            return found.independent(x.names, y.names)
        if found is None or not set(found.weights.scope) <= set(z.names):
            raise EvidenceError(
                f"the graph does not separate {listing(x.names)} from {listing(y.names)}, and numbers cannot show "
                "that mixtures are independent. Ask about continuous variables, given their discrete parents."
            )
        possible = query(self, context, joint.variables.asked(found.weights.scope)).values > 0
        return scalar((found.components.independent(x.names, y.names) | ~possible).all())


def _log_total(joint: Joint, evidence: Evidence) -> Array:
    if (tile := joint.rows_at_once(evidence)) < evidence.rows:
        return in_tiles(lambda rows: _log_total(joint, _tile(evidence, rows)), evidence.rows, tile)
    if joint.has_large_scale():
        joint, evidence = joint.centred(evidence, keep_scale=True)
    return Integrals(joint, evidence, Asked(), "total").discrete.log_total()


def _tile(evidence: Evidence, rows: slice) -> Evidence:
    """Some concrete rows. A discrete column that is complete in them is fixed."""
    numbers, index = np.arange(*rows.indices(evidence.rows)), evidence.index
    labels = index[rows] if is_pandas(index, "Index") and len(index) == evidence.rows else numbers
    observed = evidence.observed._replace(values=evidence.observed.values[:, rows])
    return part_of(evidence, numbers)._replace(index=labels, observed=observed)


def _in_chosen_dtype(numbers: Array, evidence: Evidence) -> Array:
    """Concrete integrals are always found in float64, which a single case keeps."""
    return (
        numbers
        if is_traced(numbers)
        else np.asarray(numbers, current_options().dtype if evidence.shape else float)
    )


@final
class LeafMode:
    """In a row that leaves it free, a leaf sits at its mode, and its `table` is its density there."""

    def __init__(self, joint: Joint, evidence: Evidence, asked: Asked, leaf: int) -> None:
        cpd, domain = joint.leaves[leaf], joint.variables.discrete
        scope = domain.numbered(cpd.discrete)
        refuse_mixture(joint, tuple(v for v in scope if v not in evidence.hard), asked, [cpd.child])
        self.leaf = leaf
        self._steps = strides(scope, domain.sizes)
        self._values = evidence.observed.values[leaf]
        self._fixed = {v: evidence.codes[evidence.lines[v]] for v in scope if v in evidence.hard}
        self._modes, heights = cpd.mode()
        xp = namespace(heights, self._values)
        self.table = LogTable(scope, xp.where(xp.isnan(self._values)[None], heights.reshape(-1, 1), 0))

    def values(self, codes: Mapping[int, Array]) -> Array:
        """Its value in each row, from the codes of the discrete variables asked about. A gap counts as 0."""
        codes = {**codes, **self._fixed}
        xp = namespace(self._modes, self._values, *codes.values())
        chosen = sum(
            [xp.maximum(codes[v], 0) * step for v, step in self._steps.items()], np.zeros(1, np.int32)
        )
        return xp.where(xp.isnan(self._values), xp.asarray(self._modes).ravel()[chosen], self._values)


def refuse_mixture(joint: Joint, scope: Indices, asked: Asked, names: Collection[Name]) -> None:
    """Refuse the mode of continuous variables that depend on a discrete `scope`, some of which is summed out."""
    if summed := [v for v in scope if v not in asked.discrete]:
        raise EvidenceError(
            f"with {listing(joint.variables.discrete.subset(summed))} summed out, {listing(names)} follow a "
            "mixture, whose mode has no closed form. Observe those discrete variables, or ask about them too."
        )


def _height(integrals: Integrals, solved: Solved) -> Array:
    """ln of the density that a part's variables of interest have at their mean, in each component."""
    (part, variables, moments), joint, evidence = solved, integrals.joint, integrals.given
    if not len(variables):
        return np.zeros((1, 1), moments.log_total.dtype)
    refuse_mixture(joint, part.scope, integrals.asked, picked(joint.variables.continuous.names, variables))
    if len(variables) == (~part.observed(evidence).fixed).sum():
        return -moments.log_volume
    rest = evidence.with_values(variables, np.zeros((len(variables), evidence.rows)))
    return joint.solve(part, rest, part.want("total", ())).log_volume - moments.log_volume


def _continuous(joint: Joint, evidence: Evidence, stage: Asked, seed: Any) -> Evidence:
    """The evidence with a stage's continuous variables drawn, all of whose discrete parents it fixes."""
    wanted, domain = free_among(evidence, stage), joint.variables.discrete
    for part in joint.parts(evidence, stage):
        if len(variables := part.variables[wanted[part.variables]]):
            noise = normal(
                seed, (len(part.variables), 1, evidence.rows), part.form.entries, evidence.observed.values
            )
            found = joint.solve(part, evidence, part.want("sample", variables), noise).spread
            assert found is not None
            evidence = evidence.with_values(variables, found[:, 0])
    for leaf, cpd in joint.leaves.items():
        if wanted[leaf]:
            parents, values = domain.numbered(cpd.discrete), evidence.observed.values[leaf]
            codes = evidence.codes[np.array([evidence.lines[v] for v in parents], np.intp)]
            found = cpd.draw(codes.T, tuple(domain.labels[v] for v in parents), stream(seed, leaf + 1))
            xp = namespace(found, values)
            evidence = evidence.with_values((leaf,), xp.where(xp.isnan(values), found, values)[None])
    return evidence
