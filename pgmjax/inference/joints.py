"""The joint posteriors of many groups of variables in few contractions, and the states that are possible."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod

import numpy as np

from pgmjax.contraction.network import Indices, volume
from pgmjax.core.arrays import Array
from pgmjax.core.labels import Domain, default_states
from pgmjax.factors.tables.block import Block, Form
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.assignments import most_probable
from pgmjax.inference.engine import marginals
from pgmjax.inference.evidence import NOTHING, Asked, Evidence
from pgmjax.inference.impossible import without_row_warnings
from pgmjax.inference.planned import Contraction, posterior
from pgmjax.inference.product import Product, Structure

# --- The joint posteriors of many groups of variables, in far fewer contractions than there are groups.
#
# A group gets one more variable, whose state is the number of the group's joint state. One pass of
# `marginals` then gives them all. Where each group is a clique of one triangulation, that adds no width.

# A code of K states has a table of K * K entries. These bound one such table, and all those of a pass.
_ONE_CODE, _ONE_PASS = 2**20, 2**25
# Planning and starting a step take about as long as this many multiply-adds.
_STEP = 20_000


@dataclass(frozen=True)
class _Code:
    """The name of an added variable, which equals none of the model's."""

    group: Indices


def joints(product: Product, evidence: Evidence, groups: Sequence[Indices]) -> list[Factor]:
    """The posterior of each group, with its axes in the group's order."""
    covers, found = _covers(groups), {}
    outermost = [group for group, cover in covers.items() if cover is None]
    with ExitStack() as stack:
        for at, batch in enumerate(_batches(product, outermost, evidence.codes.shape[1])):
            if at == 1:
                # The first contraction has named the impossible rows already.
                stack.enter_context(without_row_warnings())
            if len(batch) == 1:
                found[batch[0]] = posterior(product, evidence, batch[0])
            else:
                found.update(zip(batch, _coded(product, evidence, batch)))
    names = product.domain.names
    for group, cover in covers.items():
        if cover is not None:
            summed = found[cover].sum_out([names[v] for v in cover if v not in group])
            found[group] = summed.transpose([names[v] for v in group])
    return [found[group] for group in groups]


def shared_block(scopes: list[Indices], table: Array) -> Block:
    """One table of moderate values, on each of some lists of variable numbers."""
    form = Form(np.array(scopes, np.int32).tobytes(), len(scopes), table.shape, False, False, False)
    return Block(form, table, True)


def product_of(domain: Domain, blocks: list[Block], checked: bool = False) -> Product:
    """The product of some blocks."""
    return Product(Structure(domain, tuple([block.form for block in blocks])), blocks, checked)


def _covers(groups: Sequence[Indices]) -> dict[Indices, Indices | None]:
    """Each group, largest first, with the last earlier one that contains it, if any does."""
    covers: dict[Indices, Indices | None] = {}
    holders: dict[int, list[Indices]] = defaultdict(list)
    for group in sorted(dict.fromkeys(groups), key=len, reverse=True):
        candidates = min([holders[v] for v in group], key=len) if group else list(covers)
        covers[group] = next(filter(set(group).issubset, reversed(candidates)), None)
        for variable in group:
            holders[variable].append(group)
    return covers


def _batches(product: Product, groups: list[Indices], rows: int) -> Iterator[list[Indices]]:
    """The groups of each contraction. A group goes alone if its code would cost more than a contraction."""
    volumes = [volume(group, product.domain.sizes) for group in groups]
    contraction = sum(volumes) + _STEP * len(product.structure.scopes) // max(rows, 1)
    batch: list[Indices] = []
    entries = 0
    for group, size in zip(groups, volumes):
        if size**2 > min(contraction, _ONE_CODE):
            yield [group]
            continue
        if entries + size**2 > _ONE_PASS:
            yield batch
            batch, entries = [], 0
        batch.append(group)
        entries += size**2
    if batch:
        yield batch


def _coded(product: Product, evidence: Evidence, groups: list[Indices]) -> Iterator[Factor]:
    """The groups' posteriors, as the marginals of their codes."""
    domain = product.domain
    parts = [domain.subset(group) for group in groups]
    codes = tuple(range(len(domain), len(domain) + len(groups)))
    scopes = defaultdict(list)
    for group, part, code in zip(groups, parts, codes):
        scopes[(*part.sizes, prod(part.sizes))].append((*group, code))
    blocks = [shared_block(rows, np.eye(shape[-1]).reshape(shape)) for shape, rows in scopes.items()]
    larger = Domain(
        [*domain.names, *map(_Code, groups)],
        [*domain.labels, *[default_states(prod(part.sizes)) for part in parts]],
    )
    extended = product_of(larger, product.blocks + blocks, product.checked)
    found = marginals(Contraction(extended), evidence, Asked(larger.names[len(domain) :], codes))
    for part, flat in zip(parts, found.values()):
        yield _unflattened(flat, part, evidence)


def _unflattened(flat: Factor, part: Domain, evidence: Evidence) -> Factor:
    shape = evidence.shape + part.sizes
    factor = Factor.of(part.names, flat.values.reshape(shape), part.labels, index=evidence.index)
    return factor.with_lazy_logs(lambda: flat.log_values.reshape(shape))


# --- Telling the states that a model rules out from those that are merely too rare for a float.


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
        best = most_probable(product_of(domain, support + rewards), NOTHING, everything).codes.ravel()
        states = [(seen, tuple(best[list(group)])) for group, seen in unseen]
        if all(seen[state] for seen, state in states):
            break
        for seen, state in states:
            seen[state] = True
    return possible
