"""Planned contraction: the engine of any product of discrete factors."""

from functools import partial
from typing import Any, final

import jax
import numpy as np

from pgmjax.contraction.network import Indices, Result, Task, unpacked, volume
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import Array, finite
from pgmjax.core.errors import APPROXIMATIONS, TooLarge, listing
from pgmjax.core.options import current_options, with_progress
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference import assignments
from pgmjax.inference.engine import Engine, JointArrays, MarginalArrays, StateArrays, query
from pgmjax.inference.evidence import NOTHING, Asked, Evidence
from pgmjax.inference.masks import crosses_masks, exact_shares
from pgmjax.inference.plan_summary import PlanSummary, summary_of
from pgmjax.inference.product import Product
from pgmjax.inference.question import TOTAL, Question, cost_of, overhead_of


@final
class Contraction(Engine):
    """Each question becomes a tensor network, for which an order of contraction is planned once."""

    def __init__(self, product: Product) -> None:
        self.product, self.variables = product, product.structure.variables

    def log_partition(self, evidence: Evidence) -> Array:
        question = Question(self.product, evidence, ())
        return question.xp.asarray(question.ask(TOTAL).log_total)

    def log_prob(self, evidence: Evidence) -> Array:
        if self.product.structure.normalised:
            return self.log_partition(evidence)
        return exact_shares(_share(self.product, evidence, None), _share, self.product, evidence)[0]

    def _log_z(self) -> Array:
        whole = partial(self.log_partition, NOTHING)
        if self.product.tracers:
            return whole()
        return self.product.concrete.memo.get(("ln Z", current_options().dtype), whole)

    def joint(self, evidence: Evidence, asked: Asked) -> JointArrays:
        question, variables = Question(self.product, evidence, asked.discrete), asked.discrete
        unknown = question.shape.unknown
        sizes = self.product.domain.sizes
        rows = question.rows
        xp = question.xp
        check_result_fits(volume(variables, sizes) * rows)
        log_total, found = question.ask(Task("joint", unknown) if unknown else TOTAL)
        known = question.known(variables)

        def table(values: Array, zero: float) -> Array:
            values = values.T.reshape(rows, *[sizes[v] if v in unknown else 1 for v in variables])
            for variable, codes in known.items():
                seen = xp.asarray(codes)[:, None] == np.arange(sizes[variable], dtype=np.int32)[None]
                shape = [sizes[v] if v == variable else 1 for v in variables]
                values = xp.where(seen.reshape(rows, *shape), values, zero)
            return values

        values, logs = (xp.ones((1, rows), log_total.dtype), None) if found is None else unpacked(found)
        in_logs = None if logs is None else partial(table, logs, -np.inf)
        return JointArrays(xp.asarray(log_total), variables, table(values, 0), in_logs)

    def marginals(self, evidence: Evidence, asked: Asked) -> MarginalArrays:
        question = Question(self.product, evidence, asked.discrete)
        log_total, found = ask_marginals(question)
        values, logs = unpacked(np.zeros((0, question.rows)) if found is None else found)
        return MarginalArrays(question.xp.asarray(log_total), values, logs, question.known(asked.discrete))

    def best(self, evidence: Evidence, asked: Asked) -> StateArrays:
        return assignments.most_probable(self.product, evidence, asked.discrete)

    def k_best(self, evidence: Evidence, asked: Asked, k: int) -> StateArrays:
        return assignments.most_probable(self.product, evidence, asked.discrete, k)

    def draw(self, evidence: Evidence, draws: int, seed: Any) -> StateArrays:
        return assignments.sample(self.product, evidence, draws, seed)

    def plan(self, evidence: Evidence, asked: Asked) -> PlanSummary:
        return summary_of(Question(self.product, evidence, asked.discrete))


def _share(product: Product, evidence: Evidence, _: None) -> tuple[Array, Array]:
    """Whether Z crosses a mask, and ln of the evidence's share of it."""
    own = Contraction(product.levelled())
    log_total, log_z = own.log_partition(evidence), own._log_z()
    # Where Z is 0 the evidence has no weight either, and that stays -inf.
    share = log_total - finite(log_z).astype(log_total.dtype)
    return crosses_masks(log_z, product, NOTHING, share.dtype), share


def posterior(product: Product, evidence: Evidence, variables: Indices) -> Factor:
    """The joint posterior of the variables with these numbers."""
    return query(Contraction(product), evidence, Asked(discrete=variables))  # type: ignore[no-any-return]


# --- Marginals when many of the variables are unobserved leaves with compact CPDs.
#
# Each such leaf couples its parents, but only for its own marginal. One pass for them all may be far
# wider than a pass for each.

# Planning makes up most of the work of many passes, so they may take this many times the work limit.
_PATIENCE = 8
# No network this wide can be contracted.
_HOPELESS_WIDTH = 40


def ask_marginals(question: Question) -> Result:
    """The marginals of the question's unknown variables, in one pass unless several are cheaper."""
    product, evidence, unknown = question.product, question.evidence, question.shape.unknown
    task = Task("marginals", unknown)
    if len(question.shape.compact) < 2 or len(leaves := _leaves(question)) < 2:
        return question.ask(task)

    def of(variables: Indices) -> tuple[Question, Task]:
        return Question(product, evidence, variables, question.traced), Task("marginals", variables)

    together = np.inf if _entangled(question, leaves) else cost_of(question, task)
    if together < overhead_of(question):
        return question.ask(task)
    rest, alone = tuple(sorted(set(unknown).difference(leaves))), of(leaves[:1])
    apart = len(leaves) * (cost_of(*alone) + overhead_of(alone[0]))
    too_slow = apart > _PATIENCE * current_options().work_limit * question.rows
    if too_slow and together == np.inf:
        raise TooLarge(
            f"{len(leaves):,} unobserved leaves ({listing(product.domain.subset(leaves), 4)}) each couple their "
            f"parents, and their marginals would take about {apart:.3g} multiply-adds. "
            f"Name those that you need in variables=, or raise pj.options(work_limit=...). {APPROXIMATIONS}"
        )
    if too_slow or apart >= together:
        return question.ask(task)
    log_total, values = Question.ask(*of(rest))
    tables = [] if values is None else [values]
    tables += [Question.ask(*of((leaf,))).values for leaf in with_progress(leaves, len(leaves), "leaves")]
    sizes, found = product.domain.sizes, rest + leaves
    starts = dict(zip(found, np.cumsum([0, *[sizes[variable] for variable in found]])))
    order = np.concatenate([starts[variable] + np.arange(sizes[variable]) for variable in unknown])

    def joined(*arrays: Array) -> Array:
        return question.xp.concatenate(
            [question.xp.broadcast_to(t, (len(t), question.rows)) for t in arrays]
        )[order]

    return Result(log_total, jax.tree.map(joined, *tables))


def _entangled(question: Question, leaves: Indices) -> bool:
    """Whether the leaves' CPDs alone make one pass hopeless, which planning would take far longer to find.

    A graph is at least as wide as the least degree in any part of it, here that of those CPDs and their parents.
    """
    if len(leaves) < _HOPELESS_WIDTH:
        return False
    product, structure = question.product, question.product.structure
    cpds = [structure.owners[v] for v in leaves]
    free = np.array(product.domain.sizes) > 1
    free[question.evidence.variables] = False
    causes = np.array([cause for cpd in cpds for cause in structure.scopes[cpd][:-1]], int)
    owners = np.repeat(np.arange(len(cpds)), [len(structure.scopes[cpd]) - 1 for cpd in cpds])
    kept = free[causes]
    while len(causes := causes[kept]):
        owners = owners[kept]
        kept = np.minimum(np.bincount(causes)[causes], np.bincount(owners)[owners]) >= _HOPELESS_WIDTH
        if kept.all():
            return True
    return False


def _leaves(question: Question) -> Indices:
    structure, shape = question.product.structure, question.shape
    inner = set(question.evidence.variables)
    for tensor in shape.tensors + shape.compact:
        scope = structure.scopes[tensor]
        inner.update(scope[:-1] if scope and structure.owners.get(scope[-1]) == tensor else scope)
    return tuple(
        [v for v in shape.unknown if v not in inner and structure.owners.get(v) in structure.compact]
    )
