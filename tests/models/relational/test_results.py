"""Plans, printed labels and the names of leaves, against the ground network."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.io.zoo import PEOPLE, ZOO

ILL = {"Ill": [True, False, True]}


@pytest.mark.slow
def test_a_plan_is_that_of_the_ground_network_or_of_the_plates():
    model = ZOO["plate-model"]()
    flu = next(name for name in model.ground(PEOPLE).variables if name.startswith("Flu"))
    ground = model.ground(PEOPLE).plan(model.encode(PEOPLE, ILL).to_cases(), variables=flu)
    assert model.plan(PEOPLE, ILL, variables=flu).flops == ground.flops
    many = {"person": 2 * 10**6}
    assert model.plan(many, {"Ill(0)": True}).feasible and not model.plan(many, variables="Ill(0)").feasible
    assert pj.SkeletonMixture(model, [PEOPLE, {"person": 1}], [0.5, 0.5]).plan().feasible


def test_results_are_labelled_as_the_ground_networks_are():
    model = ZOO["plate-model"]()
    found, ground = (
        model.marginals(PEOPLE, ILL),
        model.ground(PEOPLE).marginals(model.encode(PEOPLE, ILL).to_cases()),
    )
    assert_allclose(found.to_pandas()[ground.to_pandas().index], ground.to_pandas())
    assert repr(ground).splitlines()[1].strip(">") in repr(found)
    assert "=True" in repr(model.most_probable(PEOPLE, ILL))
    assert "states={'a': ['no', 'yes']}" in repr(pj.Factor("a", [1, 2], states={"a": ["no", "yes"]}))


@pytest.mark.parametrize("name", ["prm", "markov-logic"])
def test_leaves_are_named_as_they_are_read(name):
    model = ZOO[name]()
    for path, leaf in jax.tree.leaves_with_path(model):
        path = jax.tree_util.keystr(path)
        assert "._" not in path
        assert_allclose(eval(f"model{path}", {"model": model}), leaf)


@pytest.mark.parametrize("name", ["plate-model", "prm"])
def test_posteriors_have_true_logarithms(name):
    model, scores = ZOO[name](), {"Ill": np.array([[[0, -800], [-900, 0], [-np.inf, 0]], np.zeros((3, 2))])}
    found, network = model.marginals(PEOPLE, log_likelihood=scores), model.ground(PEOPLE)
    ill = [each for each in network.variables if each.startswith("Ill")]
    ground = network.marginals(log_likelihood=dict(zip(ill, scores["Ill"].swapaxes(0, 1))))
    for attribute, posteriors in found.items():
        own = [ground[each].log_values for each in network.variables if each.startswith(attribute)]
        assert_allclose(posteriors.log_values.reshape(2, len(own), -1), np.stack(own, 1), atol=1e-9)
    assert found["Ill"].log_values[0, 0, 1] < -700


@pytest.mark.parametrize("name", ["plate-model", "prm"])
def test_impossible_worlds_are_reported_alike_by_plates_and_by_grounding(name):
    model, never = ZOO[name](), {"Ill": [[1, 0], [1, 1], [1, 1]]}
    no, yes = next(each.states for each in model.attributes if each.name == "Ill")
    with pytest.raises(pj.ImpossibleEvidence, match=rf"zero: Ill\(\w+\)={yes}, .*the likelihood of Ill"):
        model.marginals(PEOPLE, {"Ill": [yes, no, yes]}, likelihood=never)
    worlds = {"Ill": [[no] * 3, [yes, no, yes]]}
    with pytest.warns(pj.ImpossibleRowsWarning, match="1 of 2 worlds: 1"):
        best = model.most_probable(PEOPLE, worlds, likelihood=never)
    assert best.log_prob[1] == -np.inf and best.assignment.codes["Ill"].tolist() == [[0] * 3, [-1] * 3]
