"""A script for a process of its own: traced calls of the engines besides contraction, on two CPU devices."""

import sys
from functools import partial

import jax
import numpy as np
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.engines import CASES, COINS, GAUSSIANS, HMM, LDS, MEASURED, RING, SYMBOLS, TOSSES, TRACKS
from tests.models.temporal.test_gaussian_dbn import switching

SKELETON, HEADS = TOSSES[0], TOSSES[1]["Heads"]


def log_prob(model, rows):
    return model.log_prob(rows)


JOBS = {
    "gaussians": lambda: (log_prob, GAUSSIANS, GAUSSIANS.encode(MEASURED[:40])),
    "propagation": lambda: (
        lambda m, x: pj.approximate.belief_propagation(m, x).log_partition,
        RING,
        CASES[:40],
    ),
    "chain": lambda: (log_prob, HMM, HMM.encode(SYMBOLS[:40])),
    "kalman": lambda: (log_prob, LDS, TRACKS[:40]),
    "linear chain": lambda: (log_prob, pj.chain([[0.0, 1.0]] * 4, [[0.5, 0.0], [0.0, 1.0]]), CASES[:40]),
    "entropy": lambda: (lambda m, x: pj.chain(x, m).entropy(), np.eye(2), np.tile(TRACKS[:40], 2)),
    "plates": lambda: (
        lambda m, x: m.log_prob(SKELETON, x),
        COINS,
        COINS.encode(SKELETON, {"Heads": HEADS[:40]}),
    ),
}


# Only the second device has rows that need a slower path, and a gradient is summed over both.
SCORES = np.sin(np.arange(48.0)).reshape(4, 6, 2) * np.array([1, 1, 200, 200])[:, None, None]
UNEVEN = {
    "chain": lambda: (lambda m, x: pj.chain(x, m).marginals()[1].log_values, np.eye(2), SCORES),
    "ring": lambda: (lambda m, x: m.marginals(log_likelihood={0: x})[0].log_values, RING, SCORES[:, 1]),
    "gap": lambda: (
        lambda m, x: m.log_prob({"x": x[..., 0], "y": x[..., 1]}),
        switching(),
        np.where(np.arange(24).reshape(4, 3, 2) == 20, np.nan, np.cos(SCORES[:, :3])),
    ),
}


def by_hand(scores, mesh):
    return jax.shard_map(scores, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))


def step(scores, model, rows):
    found, pull = jax.vjp(lambda model: scores(model, rows), model)
    return found, jax.tree.leaves(pull(jax.numpy.ones_like(found)))


def check(name):
    scores, model, rows = JOBS[name]()
    mesh = jax.make_mesh((2,), ("rows",))
    sharded = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("rows")))
    expected = jax.jit(partial(step, scores))(model, rows)
    assert_allclose(expected[0], scores(model, rows), rtol=1e-4, atol=1e-5)
    found = [jax.jit(partial(step, scores))(model, sharded)]
    with jax.set_mesh(mesh):
        found.append(jax.jit(partial(step, scores))(model, sharded))
        found.append(jax.jit(partial(step, by_hand(scores, mesh)))(model, sharded))
    if name == "chain":
        beliefs = jax.jit(lambda rows: model.filter(rows)["state"].values)(sharded)
        assert_allclose(beliefs, model.filter(rows)["state"].values, rtol=1e-4, atol=1e-5)
    if name != "plates":
        with pj.options(devices=jax.devices()):
            found.append(jax.jit(partial(step, scores))(model, rows))
    for each in found:
        assert each[0].addressable_shards[0].data.shape == (20,), name
        jax.tree.map(partial(assert_allclose, rtol=1e-3, atol=1e-4, err_msg=name), each, expected)


def check_uneven(name):
    (scores, model, rows), mesh = UNEVEN[name](), jax.sharding.Mesh(jax.devices(), "rows")
    found, expected = (jax.jit(partial(step, each))(model, rows) for each in (by_hand(scores, mesh), scores))
    jax.tree.map(partial(assert_allclose, rtol=1e-3, atol=1e-4, equal_nan=False), found, expected)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    {"sharded": check, "uneven": check_uneven}[sys.argv[1]](sys.argv[2])
