"""Entropy and KL with continuous variables, wherever they have a closed form."""

from functools import partial
from math import e, pi
from typing import Any

import numpy as np

from pgmjax.analysis.information import Signed, kl_margins, order_in, steep_entropies, table_entropy, table_kl
from pgmjax.analysis.steepness import Posteriors, Source
from pgmjax.contraction.runner.tracing import in_float64
from pgmjax.core.arrays import Array, namespace, nan_unless
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.matrices import joined, with_rank
from pgmjax.core.names import Names
from pgmjax.core.parameters import scalar
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.continuous.elimination import GaussianElimination
from pgmjax.inference.continuous.joint import Joint, refuse_leaves
from pgmjax.inference.engine import most_probable, query
from pgmjax.inference.evidence import Asked, Evidence

# A Gaussian with this standard deviation has entropy 0.
_NEUTRAL = (2 * pi * e) ** -0.5


def entropies(source: Source, signed: Signed) -> Array:
    """The signed sum of some posterior entropies, which are differential in the continuous variables.

    The source has a `Joint` and evidence.
    """
    (joint, given), every = source.inputs(), signed[0][1]
    each = [
        (sign, *_entropy(joint, given, names)) for at, (sign, names) in enumerate(signed) if names or not at
    ]
    found = scalar(sum(sign * entropy for sign, entropy, _ in each))
    return steep_entropies(source, found, each[0][2], partial(_table_of, every), signed)


def _entropy(joint: Joint, given: Evidence, names: Names) -> tuple[Array, Factor]:
    """With the table of the discrete variables."""
    asked = _unobserved(joint, given, names)
    if asked.continuous and not asked.discrete and joint.components(given, asked) == 1:
        # The density at the mode says all, and takes no dense covariance.
        peak, gaps = most_probable(GaussianElimination(joint), given, asked).log_prob, _gaps(given, asked)
        return nan_unless(peak > -np.inf, gaps.sum(-1, dtype=np.result_type(peak)) / 2 - peak), _certain(
            given
        )
    (table, gaussians), axes = _posterior(joint, given, asked), len(asked.discrete)
    within = 0 if gaussians is None else (table.values * gaussians.entropy()).sum(tuple(range(-axes, 0)))
    return table_entropy(table.values, axes) + within, table


def kl(source: Source, names: Names, cross: bool) -> Array:
    """The KL of the discrete variables' posteriors, and the mean of that of the Gaussians in each of their states.

    Or the same for the `cross`-entropy. The source has each model and its evidence.
    """
    sides = source.inputs()
    (mine, theirs), given = [model._variables for model, _ in sides], sides[0][1]
    for name in names:
        if name in mine.continuous and name not in theirs.continuous:
            raise ModelError(f"the other model has no continuous variable {name!r}")
    for name in [*names, *mine.discrete.subset(given.variables)]:
        if name in mine.discrete and (np.diff(order_in(theirs.discrete, mine.discrete, name)) < 0).any():
            raise ModelError(f"models with continuous variables must list the states of {name} in one order")

    def measured(*sides: tuple[Any, Evidence]) -> tuple[Array, Posteriors]:
        joints = [(model._contents.joint, own) for model, own in sides]
        (p, gaussians), (q, others) = (_posterior(*each, _unobserved(*each, names)) for each in joints)
        within = 0 if gaussians is None else gaussians.kl(others) + (gaussians.entropy() if cross else 0)
        return table_kl(p, q, cross, within), Posteriors.of(p, q)

    def again(*sides: tuple[Any, Evidence]) -> list[list[Array]]:
        return [[_table_of(names, model._contents.joint, own).values for model, own in sides[: len(margins)]]]

    # The narrow directions of a dense covariance need more digits than float32 has.
    found, (values, impossible) = in_float64(measured, *sides)
    if np.ndim(values) == np.ndim(found):
        return found
    margins = kl_margins(cross, given)
    return source.of_tables(found, [Posteriors(values, impossible != 0)], again, margins)


def _table_of(names: Names, joint: Joint, given: Evidence) -> Factor:
    """The posterior of those variables that are discrete."""
    asked = _unobserved(joint, given, Names([name for name in names if name in joint.variables.discrete]))
    return query(GaussianElimination(joint), given, asked)  # type: ignore[no-any-return]


def _certain(given: Evidence) -> Factor:
    """The table of no variable."""
    return Factor.of(Names(), np.ones(given.shape, np.float32), ())


def _unobserved(joint: Joint, given: Evidence, names: Names) -> Asked:
    """The variables that some row leaves free."""
    variables = joint.variables
    known = set(variables.fixed_in(given))
    asked = variables.asked([name for name in names if name not in known])
    refuse_leaves(joint, given, asked, "entropy or divergence in closed form")
    return asked


def _gaps(given: Evidence, asked: Asked) -> Array:
    """(*rows, continuous variables): which are unobserved."""
    values = given.observed.values[np.array(asked.continuous)]
    return namespace(values).isnan(values).T.reshape(*given.shape, len(values))


def _posterior(joint: Joint, given: Evidence, asked: Asked) -> tuple[Factor, Any]:
    """The table of the discrete variables, and a Gaussian for each entry if any variable is continuous."""
    found = query(GaussianElimination(joint), given, asked)
    if isinstance(found, Factor):
        return found, None
    weights, gaussians = _certain(given), found
    if not isinstance(found, Gaussian):
        weights, gaussians = found.weights, found.components
        if hidden := [name for name in found.weights.scope if name not in asked.names]:
            raise EvidenceError(
                f"{listing(found.scope) or 'the posterior'} is a mixture over {listing(hidden)}, whose entropy and "
                "divergence have no closed form. Observe those variables, or ask about them too."
            )
    if not asked.continuous:
        return weights, None
    if given.observed.gappy[np.array(asked.continuous)].any():
        # In a row that observes it, a variable is a constant. Noise of no entropy makes it count for nothing.
        gaps, root = _gaps(given, asked), gaussians._spread
        seen = ~gaps.reshape(*gaps.shape[:-1], *[1] * len(asked.discrete), 1, -1)
        noise = seen * with_rank(_NEUTRAL * np.eye(gaps.shape[-1], dtype=root.dtype), seen.ndim)
        gaussians = Gaussian.of(gaussians.scope, gaussians.mean, joined([[root], [noise]]), True)
    return weights, gaussians
