"""The pytree base: leaves have names, and the tools of JAX's ecosystem reach them."""

import inspect
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.engines import HMM, LDS


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def test_leaves_have_names():
    assert paths(HMM) == [".initial", ".transition", ".emission"]
    assert ".transition_cov" in paths(LDS)
    assert paths(pj.NoisyOr("y", ["a"], [0.5])) == [".parameters['leak']", ".parameters['probs']"]
    assert paths(pj.Cases(["a"], [[0]])) == [".codes"]


@pytest.mark.parametrize("x64", [False, True])
def test_equinox_replaces_a_leaf(x64):
    equinox = pytest.importorskip("equinox")
    moves = np.full_like(HMM.transition, 1 / len(HMM.transition))
    with jax.enable_x64(x64):
        changed = equinox.tree_at(lambda model: model.transition, HMM, moves)
    assert_allclose(changed.log_prob([0, 1]), pj.HMM(HMM.initial, moves, HMM.emission).log_prob([0, 1]))


def test_a_leaf_that_jax_has_rounded_keeps_its_digits_under_x64():
    factor, total = jax.tree.map(lambda leaf: leaf, pj.Factor("a", [0.1, 0.2])), lambda f: f.values.sum()
    # JAX remembers its conversion of an array for as long as a trace holds it.
    held = jax.make_jaxpr(lambda x: x * jax.tree.leaves(factor)[0])(1.0)
    with jax.enable_x64():
        assert float(jax.jit(total)(factor)) == 0.1 + 0.2 and held.consts


def test_a_module_is_immutable_and_pickles():
    cases = pj.Cases(["a"], [[0], [1]])
    with pytest.raises(AttributeError, match="immutable"):
        cases.codes = None
    assert (pickle.loads(pickle.dumps(cases)).codes == cases.codes).all()


RAIN, WET = pj.TableCPD("rain", [], [0.8, 0.2]), pj.TableCPD("wet", ["rain"], [[0.9, 0.1], [0.4, 0.6]])
X = pj.LinearGaussian("x", ["rain"], intercept=[0.0, 1.0], std=1.0, discrete=["rain"])
PAIRS = pj.FactorBlock([[0, 1], [1, 2]], [[[2, 1], [1, 2]], [[1, 3], [2, 2]]])
MODELS = {
    ".factors[1].parameters": pj.BayesianNetwork([RAIN, WET]),
    ".factors[1].parameters['probs']": pj.BayesianNetwork([RAIN, pj.NoisyOr("y", ["rain"], [0.5])]),
    ".factors[1].intercept": pj.BayesianNetwork([RAIN, X]),
    ".factors[2].parameters": pj.MarkovNetwork([PAIRS, pj.Factor(0, [1, 2])]),
    ".parameters[0]": pj.MarkovNetwork([PAIRS]),
    ".potential": pj.GMRF([[4, -2], [-2, 3]], [1, -1]),
    ".log_unary": pj.chain([[0, 1], [2, 0]], np.eye(2)),
    ".field": pj.IsingGrid([[1.0, -0.2]], 0.5),
    ".weights": pj.LogLinearModel([pj.Feature("a", [0, 1])], [0.3]),
}


@pytest.mark.parametrize("path", MODELS)
def test_a_models_leaves_are_named_as_they_are_read(path):
    equinox, model = pytest.importorskip("equinox"), MODELS[path]
    for each in paths(model):
        changed = equinox.tree_at(eval(f"lambda model: model{each}"), model, replace_fn=lambda leaf: leaf / 2)
        for name, old, new in zip(paths(model), jax.tree.leaves(model), jax.tree.leaves(changed)):
            assert_allclose(new, old / 2 if name == each else old)
    assert path in paths(model)
    assert_allclose(pickle.loads(pickle.dumps(model)).log_partition(), model.log_partition(), atol=1e-12)


class Titled(pj.BayesianNetwork):
    _static = ("title",)

    def __init__(self, title, cpds):
        super().__init__(cpds)
        self.title = title


class Field(pj.MarkovNetwork):
    pass


@pytest.mark.parametrize("last", [WET, X])
@pytest.mark.slow
def test_a_subclass_keeps_its_class_on_either_engine(last):
    model, given = Titled("weather", [RAIN, last]), {last.child: 1}
    assert type(model) is Titled and type(pj.BayesianNetwork([RAIN, last])) is pj.BayesianNetwork
    slopes = jax.grad(lambda model: model.log_prob(given))(model)
    assert type(slopes) is Titled and slopes.title == "weather"
    expected = pj.BayesianNetwork([RAIN, last]).log_prob(given)
    assert_allclose(jax.jit(lambda model: model.log_prob(given))(model), expected, rtol=1e-5)
    with pytest.raises(AttributeError, match="immutable"):
        model.title = "other"


def test_canonical_factors_make_a_gmrf_unless_the_class_is_the_users():
    factors = pj.GMRF([[4, -2], [-2, 3]], [1, -1]).factors
    assert type(pj.MarkovNetwork(iter(factors))) is pj.GMRF and type(Field(factors)) is Field
    assert_allclose(jax.jit(lambda model: model.marginals().mean)(Field(factors)), [1 / 8, -1 / 4], rtol=1e-5)
    assert list(inspect.signature(pj.MarkovNetwork).parameters) == ["factors", "states"]
