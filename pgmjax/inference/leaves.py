"""Marginals when many of the variables are unobserved leaves with compact CPDs.

Each such leaf couples its parents, but only for its own marginal. One pass for them all may be far
wider than a pass for each.
"""

import numpy as np

from pgmjax.contraction.network import Indices, Task
from pgmjax.contraction.results import Result
from pgmjax.core.options import current_options
from pgmjax.core.progress import with_progress
from pgmjax.inference.patterns import cost_of, overhead_of
from pgmjax.inference.question import Question

# Planning makes up most of the work of many passes, so they may take this many times the work limit.
_PATIENCE = 8


def ask_marginals(question: Question) -> Result:
    """The marginals of the question's unknown variables, in one pass unless several are cheaper."""
    product, evidence, unknown = question.product, question.evidence, question.shape.unknown
    task = Task("marginals", unknown)
    if len(question.shape.compact) < 2 or len(leaves := _leaves(question)) < 2:
        return question.ask(task)

    def of(variables: Indices) -> tuple[Question, Task]:
        return Question(product, evidence, variables, question.traced), Task("marginals", variables)

    if (together := cost_of(question, task)) < overhead_of(question):
        return question.ask(task)
    rest, alone = tuple(sorted(set(unknown).difference(leaves))), of(leaves[:1])
    apart = len(leaves) * (cost_of(*alone) + overhead_of(alone[0]))
    if apart >= together or apart > _PATIENCE * current_options().work_limit * question.rows:
        return question.ask(task)
    log_total, values = Question.ask(*of(rest))
    tables = [] if values is None else [values]
    tables += [Question.ask(*of((leaf,))).values for leaf in with_progress(leaves, len(leaves), "leaves")]
    sizes, found = product.domain.sizes, rest + leaves
    starts = dict(zip(found, np.cumsum([0, *[sizes[variable] for variable in found]])))
    order = np.concatenate([starts[variable] + np.arange(sizes[variable]) for variable in unknown])
    xp = question.xp
    return Result(
        log_total, xp.concatenate([xp.broadcast_to(t, (len(t), question.rows)) for t in tables])[order]
    )


def _leaves(question: Question) -> Indices:
    structure, shape = question.product.structure, question.shape
    inner = set(question.evidence.variables)
    for tensor in shape.tensors + shape.compact:
        scope = structure.scopes[tensor]
        inner.update(scope[:-1] if scope and structure.owners.get(scope[-1]) == tensor else scope)
    return tuple(
        [v for v in shape.unknown if v not in inner and structure.owners.get(v) in structure.compact]
    )
