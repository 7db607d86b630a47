import tracemalloc
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.approximate import belief_propagation, bounds
from tests import compact
from tests.approximate.trees import spin_glass
from tests.enumeration import log_mass, random_frame, random_likelihood, random_model, random_table, rows_of
from tests.sweeps import sweep


@pytest.mark.parametrize("seed", sweep(range(60), 20))
def test_the_truth_lies_between(seed):
    rng, model = random_model(seed, count=8, zeros=0.15 * (seed % 3))
    frame, soft = random_frame(rng, model, 2), random_likelihood(rng, model, (2,)) if seed % 3 else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pj.ImpossibleRowsWarning)
        lower, upper = bounds(model, frame, likelihood=soft, memory_limit=1)
        exact = bounds(model, frame, likelihood=soft)
    truth = [log_mass(model, g, {v: w[row] for v, w in soft.items()}) for row, g in enumerate(rows_of(frame))]
    assert (lower - 1e-9 <= truth).all() and (truth <= upper + 1e-9).all() and (upper < np.inf).all()
    assert seed % 3 or np.isfinite(lower).all()
    assert_allclose(exact, [truth, truth], atol=1e-9)


@pytest.mark.parametrize("zeros", [0, 0.03])
def test_more_memory_is_never_worse_and_at_last_exact(zeros):
    rng = np.random.default_rng(1)
    scopes = [rng.permutation(32)[:3].tolist() for _ in range(60)]
    model = pj.MarkovNetwork([pj.Factor(scope, random_table(rng, (2, 2, 2), zeros)) for scope in scopes])
    truth = model.log_partition()
    lower, upper = np.transpose(
        [bounds(model, memory_limit=2**bits) for bits in (0, 12, 14, 15, 16, 17, 19, 26)]
    )
    assert (lower[1:] >= lower[:-1] - 1e-9).all() and (upper[1:] <= upper[:-1] + 1e-9).all()
    assert len(set(upper)) > 2 and np.isfinite(truth)
    assert_allclose([lower[-1], upper[-1]], truth)


@pytest.mark.parametrize("kind", compact.KINDS)
def test_compact_cpds(kind):
    rng = np.random.default_rng(5)
    model, twin = compact.twins(rng, kind, 8)
    soft = {name: rng.random(len(model.states[name])) for name in ("v7", "v8")}
    lower, upper = bounds(model, likelihood=soft, memory_limit=1)
    assert lower - 1e-9 <= log_mass(twin, None, soft) <= upper + 1e-9


def test_barren_variables_cost_nothing():
    rng = np.random.default_rng(0)
    cpds = [pj.TableCPD(v, list(range(v)), compact.rows(rng, *[2] * (v + 1), zeros=0)) for v in range(3)]
    cpds += [
        pj.TableCPD(3, [0, 2], compact.rows(rng, 2, 2, 2)),
        pj.TableCPD(4, [1, 3], compact.rows(rng, 2, 2, 3)),
    ]
    model = pj.BayesianNetwork(cpds)
    assert_allclose(bounds(model, {2: 1}, memory_limit=1), log_mass(model, {2: 1}))


@pytest.mark.slow
def test_a_model_that_is_refused_is_bounded_within_the_budget():
    model = spin_glass(np.random.default_rng(0), 20, 0.3)
    with pj.options(memory_limit=2**22, work_limit=2**20):
        with pytest.raises(pj.TooLarge, match=r"approximate.compress suits.*approximate.belief_propagation"):
            model.log_partition()
        estimate = belief_propagation(model).log_partition
        tracemalloc.start()
        lower, upper = bounds(model)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    # The model's own tables, in a few orders, come on top.
    assert lower < estimate < upper < lower + 15 and peak < 2**23


@pytest.mark.slow
def test_traced():
    model = spin_glass(np.random.default_rng(0), 3)
    cases = pj.Cases([0], [[0], [1]])
    rough = jax.jit(lambda m, x: bounds(m, x, memory_limit=1))(model, cases)
    assert_allclose(rough, bounds(model, cases, memory_limit=1), rtol=1e-4)
    assert_allclose(
        jax.grad(lambda m: bounds(m).upper)(model).field.ravel(),
        [f[1] - f[-1] for f in model.marginals().values()],
        atol=1e-5,
    )
    with pytest.raises(pj.ModelError, match="no derivative"):
        jax.grad(lambda m: bounds(m, memory_limit=1).upper)(model)


def test_impossible_evidence_and_a_bad_budget():
    model = pj.MarkovNetwork([pj.Factor(pair, np.eye(2)) for pair in ([0, 1], [1, 2], [2, 3], [3, 0])])
    assert bounds(model, {0: 0, 2: 1}, memory_limit=1) == (-np.inf, -np.inf)
    with pytest.raises(pj.Error, match="memory_limit must be a positive number"):
        bounds(model, memory_limit=0)


@pytest.mark.parametrize("name", ["Promedus_12", "Grids_14"])
def test_published_answers(shared_data, name):
    path = shared_data / "uai" / "2014-pr-mar" / f"{name}.uai"
    found = bounds(pj.load(path), pj.io.read_uai_evidence(f"{path}.evid"), memory_limit=2**20)
    published = float(path.with_suffix(".uai.PR").read_text().split()[1]) * np.log(10)
    assert -np.inf < found.lower <= published + 1e-3 and published - 1e-3 <= found.upper < np.inf


@pytest.mark.slow
def test_a_pedigree_whose_first_order_is_too_costly_is_exact(shared_data):
    lower, upper = bounds(pj.load(shared_data / "uai/2014-pr-mar/linkage_12.uai"))
    assert lower == upper == pytest.approx(-160.49410266)
