"""A model's conditional distributions along a DAG, from the marginals of its families."""

import networkx as nx
import numpy as np

from pgmjax.contraction.network import Indices, volume
from pgmjax.core.arrays import Array, is_traced, log, namespace
from pgmjax.core.errors import TooLarge
from pgmjax.core.labels import GAP
from pgmjax.core.options import current_options, options
from pgmjax.factors.limits import check_tables_fit
from pgmjax.factors.table_cpd import TableCPD
from pgmjax.inference.evidence import NOTHING, Evidence
from pgmjax.inference.probabilities import log_prob
from pgmjax.inference.product import Product
from pgmjax.models.joints import joints
from pgmjax.models.support import possible_states

# A smaller marginal may have lost digits to underflow, or all of them.
_RARE = 1e-150
# How many codes of evidence are held at once.
_CELLS = 2**24


def conditionals(product: Product, dag: nx.DiGraph) -> list[TableCPD]:
    """P(variable | parents) for each variable. Parents' states of probability zero get a uniform row."""
    domain = product.domain
    families = [(*sorted(domain.numbered(list(dag.pred[name]))), v) for v, name in enumerate(domain)]
    check_tables_fit(
        "the CPDs",
        sum(volume(family, domain.sizes) for family in families),
        [domain.names[v] for v in max(families, key=len, default=())],
        "Another order may give fewer parents.",
    )
    with options(dtype="float64"):
        tables = [joint.values for joint in joints(product, NOTHING, families)]
        logs = {} if is_traced(tables) else _logs_where_rare(product, families, tables)
    cpds = []
    for child, (family, table) in enumerate(zip(families, tables)):
        name, parents = domain.names[child], domain.subset(family[:-1]).names
        if child in logs:
            cpds.append(TableCPD(name, parents, log_values=_log_rows(logs[child])))
        else:
            cpds.append(TableCPD(name, parents, _rows(table)))
    return cpds


def _rows(joint: Array) -> Array:
    joint = namespace(joint).where(joint.sum(-1, keepdims=True) == 0, 1, joint)
    return joint / joint.sum(-1, keepdims=True)


def _log_rows(joint: Array) -> Array:
    joint = np.where(joint.max(-1, keepdims=True) == -np.inf, 0, joint)
    joint = joint - joint.max(-1, keepdims=True)
    return joint - np.logaddexp.reduce(joint, -1, keepdims=True)


def _logs_where_rare(product: Product, families: list[Indices], tables: list[Array]) -> dict[int, Array]:
    """The logarithm of each table that has a rare but possible entry, with those entries found again.

    Evidence can make a rare state likely, so it must keep its true weight and not become a zero.
    """
    rare = {child: mask for child, table in enumerate(tables) if (mask := table < _RARE).any()}
    if rare and (product.compact or not product.concrete.nonzero.all()):
        # Otherwise each true zero would take a row of its own.
        for child, possible in zip(rare, possible_states(product, [families[child] for child in rare])):
            rare[child] &= possible
    rare = {child: mask for child, mask in rare.items() if mask.any()}
    count, each = sum(int(mask.sum()) for mask in rare.values()), sum(table.size for table in tables)
    if count * each > (limit := current_options().work_limit):
        raise TooLarge(
            f"{count:,} states of the families have probability below {_RARE:g}, and finding them exactly "
            f"would take about {count * each:.3g} multiply-adds, over work_limit={limit:.3g}. Raise it."
        )
    states = [(families[child], state) for child, mask in rare.items() for state in np.argwhere(mask)]
    found, start, logs = _log_probs(product, states), 0, {}
    for child, mask in rare.items():
        logs[child] = log(tables[child])
        logs[child][mask] = found[start : (start := start + mask.sum())]
    return logs


def _log_probs(product: Product, states: list[tuple[Indices, Array]]) -> Array:
    """ln P of each state of some variables, as rows of evidence in which the other variables are gaps."""
    variables = tuple(sorted({v for family, _ in states for v in family}))
    line = {variable: at for at, variable in enumerate(variables)}
    found, step = np.empty(len(states)), max(_CELLS // max(len(variables), 1), 1)
    for start in range(0, len(states), step):
        rows = states[start : start + step]
        codes = np.full((len(variables), len(rows)), GAP, np.int32)
        for row, (family, state) in enumerate(rows):
            codes[[line[v] for v in family], row] = state
        found[start : start + step] = log_prob(product, Evidence((), variables, codes, {}, (len(rows),)))
    return found
