"""Telling the states that a model rules out from those that are merely too rare for a float."""

import numpy as np

from pgmjax.contraction.network import Indices
from pgmjax.core.arrays import Array
from pgmjax.factors.block import Block
from pgmjax.inference.assignments import most_probable
from pgmjax.inference.evidence import NOTHING
from pgmjax.inference.product import Product
from pgmjax.models.joints import joints, product_of, shared_block


def possible_states(product: Product, groups: list[Indices]) -> list[Array]:
    """For each group of variables, which of its states have a probability above zero. Z must not be 0."""
    domain, support = product.domain, []
    for form, table, _ in product.validated().blocks:
        if form.compact:
            form, table = form._replace(is_log=True, compact=False), table.log_values
        allowed = 1.0 * (table > (-np.inf if form.is_log else 0))
        support.append(Block(form._replace(is_log=False, conditional=False), allowed, True))
    shares = joints(product_of(domain, support), NOTHING, groups)
    possible = [np.array(share.values > 0) for share in shares]
    # Even a state's share of the possible assignments can underflow. So reward the states not yet
    # seen, until the best assignment has none of them.
    while unseen := [(group, seen) for group, seen in zip(groups, possible) if not seen.all()]:
        rewards = [shared_block([group], 2.0 - seen) for group, seen in unseen]
        everything = tuple(range(len(domain)))
        best = most_probable(product_of(domain, support + rewards), NOTHING, everything).cases.codes.ravel()
        states = [(seen, tuple(best[list(group)])) for group, seen in unseen]
        if all(seen[state] for seen, state in states):
            break
        for seen, state in states:
            seen[state] = True
    return possible
