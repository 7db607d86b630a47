"""Graphs far deeper than the recursion limit, and hubs on which quadratic work would not finish."""

import subprocess
import sys

import networkx as nx
import pytest

import pgmjax as pj
from pgmjax import graph as pg

N = 20_000


def test_a_long_chain():
    dag = nx.path_graph(N, nx.DiGraph)
    assert pg.active_trail(dag, 0, N - 1) == list(range(N))
    assert pg.is_d_separated(dag, 0, N - 1, N // 2) and pg.is_c_separated(dag, 0, N - 1, N // 2)
    assert len(pg.minimal_separator(dag, 0, N - 1)) == 1
    assert len(pg.determined(dag, deterministic=range(N))) == N
    assert pg.reversal_sequence(dag, dag.reverse(copy=False)) == list(dag.edges)
    completed, moral = pg.cpdag(dag), pg.moralize(dag)
    assert len(completed.edges) == 2 * (N - 1) and len(pg.chain_components(completed)) == 1
    assert pg.is_equivalent(next(pg.members(completed)), dag)
    assert not pg.is_separated(moral, 0, N - 1)
    assert pg.triangulate(moral).width == 1 and len(pg.clique_tree(moral)) == N - 1


def test_a_hub_with_many_children():
    dag = nx.DiGraph((0, leaf) for leaf in range(1, N))
    assert pg.is_d_separated(dag, range(1, N // 2), range(N // 2, N), 0)
    assert len(pg.cpdag(dag).edges) == 2 * (N - 1) and len(pg.covered_edges(dag)) == N - 1
    moral = pg.moralize(dag)
    assert pg.triangulate(moral).fill == [] and len(pg.clique_tree(moral)) == N - 1


def test_a_hub_with_many_parents():
    dag = nx.DiGraph((leaf, 0) for leaf in range(1, N))
    assert pg.is_c_separated(dag, 1, 2) and not pg.is_c_separated(dag, 1, 2, 0)
    assert len(pg.reachable(dag, 1, 0)) == N - 2 and len(pg.markov_blanket(dag, 1)) == N - 1
    assert len(pg.cpdag(dag).edges) == N - 1 and pg.is_equivalent(dag, dag)
    assert next(pg.immoralities(dag)) == (1, 0, 2)
    with pytest.raises(pj.TooLarge, match=r"199,970,001 edges.*19,999 parents of 0"):
        pg.moralize(dag)


def test_importing_loads_no_large_library():
    code = "import sys, pgmjax.graph; print(*{'jax', 'numpy', 'networkx'} & set(sys.modules), end='none')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "none"
