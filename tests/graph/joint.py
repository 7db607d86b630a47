"""A brute-force independence oracle on a joint table, and the textbook distributions."""

from functools import cache
from itertools import product

import networkx as nx
import numpy as np


class Joint:
    """A table with one axis a variable, in which independence is checked entry by entry."""

    def __init__(self, variables, table):
        self.variables = list(variables)
        self.table = np.asarray(table, float)
        self.marginal = cache(self._marginal)

    def _marginal(self, kept):
        summed = tuple(axis for axis, name in enumerate(self.variables) if name not in kept)
        return self.table.sum(summed, keepdims=True)

    def independent(self, x, y, given):
        # The contract that every caller of an oracle must keep.
        assert type(x) is type(y) is type(given) is list
        assert x and y and len({*x, *y, *given}) == len(x + y + given)
        xyz, z, xz, yz = (self.marginal(frozenset(part + given)) for part in (x + y, [], x, y))
        left, right = xyz * z, xz * yz
        return bool((abs(left - right) <= 1e-11 * np.maximum(left, right)).all())

    def restricted(self, context):
        """The joint of the other variables in a context, unnormalised."""
        index = tuple(context.get(name, slice(None)) for name in self.variables)
        return Joint([name for name in self.variables if name not in context], self.table[index])


def multiply(variables, factors):
    """The product of `(scope, values)` factors on binary variables."""
    variables = list(variables)
    operands = [np.ones([2] * len(variables)), range(len(variables))]
    for scope, values in factors:
        operands += [np.reshape(values, [2] * len(scope)), [variables.index(name) for name in scope]]
    return Joint(variables, np.einsum(*operands, range(len(variables))))


def cpd(ones):
    """The table of a binary child, from its probabilities of being 1."""
    ones = np.asarray(ones, float)
    return np.stack([1 - ones, ones], axis=-1)


def uniform(variables, rows):
    table = np.zeros([2] * len(variables))
    for row in rows:
        table[tuple(map(int, row))] = 1
    return Joint(variables, table)


def random_joint(graph, rng):
    """Random positive parameters for a DAG, an undirected graph or a chain graph, by definition."""
    graph = graph.to_directed()
    factors = []
    for group in nx.strongly_connected_components(graph):
        nodes = sorted(group)
        parents = sorted({parent for node in nodes for parent in graph.pred[node]} - group)
        own = nx.Graph(graph.subgraph(nodes + parents))
        own.add_edges_from((a, b) for a, b in product(parents, parents) if a < b)
        cliques = sorted(map(sorted, nx.find_cliques(own)))
        table = multiply(parents + nodes, [(c, rng.uniform(0.1, 1, 2 ** len(c))) for c in cliques]).table
        factors.append((parents + nodes, table / table.sum(tuple(range(-len(nodes), 0)), keepdims=True)))
    return multiply(graph, factors)


def sparse_joint(variables, rng):
    """A few equally likely rows: so many zeros that the shortcuts for positive distributions fail."""
    return uniform(variables, rng.integers(2, size=(rng.integers(2, 7), len(variables))))


FIVE_CPDS = [
    ("A", cpd(0.3)),
    ("B", cpd(0.6)),
    ("ABC", cpd([[0.4, 0.4], [0.8, 0.65]])),
    ("BD", cpd([0.1, 0.7])),
    ("CE", cpd([0.2, 0.9])),
]
FIVE = multiply("ABCDE", FIVE_CPDS)
MISCONCEPTION = multiply(
    "ABCD",
    [("AB", [30, 5, 1, 10]), ("BC", [100, 1, 1, 100]), ("CD", [1, 100, 100, 1]), ("DA", [100, 1, 1, 100])],
)
COPY = uniform("ABC", ["000", "111"])
XOR = uniform("ABC", ["000", "011", "101", "110"])
