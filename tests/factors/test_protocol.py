"""A user's CPD gets the fast paths of ours, since engines ask a CPD what it can do and not which class it is."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose as close

import pgmjax as pj
from tests.factors.test_custom import STAYS, CountedBinomial, Z, binomial


class Gate(pj.DiscreteCPD, saved_as="test-gate"):
    """A noisy-OR whose parents share one probability."""

    p: jax.Array
    count: int
    constraints = {"p": "probability"}  # noqa: RUF012

    def chain(self):
        step = jnp.array([[[1, 0], [0, 1]], [[1 - self.p, self.p], [0, 1]]])
        return jnp.array([0.99, 0.01]), jnp.broadcast_to(step, (self.count, 2, 2, 2)), jnp.eye(2)


class Uneven(pj.DiscreteCPD):
    """Its parents, and its hidden states, differ in size."""

    tables: list

    def chain(self):
        return self.tables[0], self.tables[1:-1], self.tables[-1]


class Pull(pj.DensityCPD, saved_as="test-pull"):
    """It goes a share of the way from its last parent to a target."""

    share: jax.Array
    target: jax.Array
    noise: jax.Array
    constraints = {"noise": "positive"}  # noqa: RUF012

    def linear_gaussian(self):
        return self.share * self.target, (1 - self.share)[None], self.noise


def gates(parents, p=0.1):
    return Gate("y", parents, p=p, count=len(parents)), pj.NoisyOr(
        "y", parents, p * np.ones(len(parents)), 0.01
    )


def pulls(parent, share=0.25, target=(2.0, -4.0), discrete=("z",)):
    ours = pj.LinearGaussian(
        "x",
        [parent],
        intercept=share * np.array(target),
        weights=(1 - share) * np.ones(1),
        std=0.5,
        discrete=list(discrete),
    )
    return Pull("x", [*discrete, parent], share=share, target=target, noise=0.5), ours


def test_a_table_is_summed_out_and_stacked_as_ours_are():
    names = [f"y{at}" for at in range(5)]
    mine, ours = (pj.DBN([Z], [STAYS, *cpds]) for cpds in zip(*map(binomial, names)))
    data = {name: [at % 4, None, 3, 1] for at, name in enumerate(names)}
    assert repr(mine.plan(data)) == repr(ours.plan(data))
    close(mine.smooth(data)["y0"].values, ours.smooth(data)["y0"].values)
    close(mine.most_probable(data).log_prob, ours.most_probable(data).log_prob)
    np.testing.assert_array_equal(*[model.sample(2, data, seed=0).codes for model in (mine, ours)])


def test_an_exact_update_takes_one_pass():
    class Exact(CountedBinomial):
        update_is_exact = True

    fit = pj.BayesianNetwork([Z, binomial(kind=Exact)[0]]).fit({"z": [0, 0, 1], "y": [0, 1, 2]})
    assert fit.converged and len(fit.history) == 1
    close(fit.model.cpd("y").p, [1 / 6, 2 / 3])


def test_a_chain_of_many_parents_makes_no_table(tmp_path):
    causes = [pj.TableCPD(at, [], [0.9, 0.1]) for at in range(80)]
    mine, ours = (pj.BayesianNetwork([*causes, cpd]) for cpd in gates(range(80)))
    calm = 0.99 * (1 - 0.1 * 0.1) ** 80
    close(mine.query("y").values, [calm, 1 - calm])
    close(mine.query(3, {"y": 1, 0: 1}).values, ours.query(3, {"y": 1, 0: 1}).values)
    close(mine.sample(2000, seed=0).to_pandas()["y"].astype(int).mean(), 1 - calm, atol=0.04)
    pj.save(mine, tmp_path / "gate.json")
    assert pj.load(tmp_path / "gate.json").log_prob({"y": 1}) == mine.log_prob({"y": 1})


def test_a_chain_against_its_table():
    rng = np.random.default_rng(0)
    tables = [rng.dirichlet(np.ones(shape[-1]), shape[:-1]) for shape in [(2,), (3, 2, 4), (2, 4, 3), (3, 2)]]
    cpd = Uneven("y", ["a", "z"], tables=[2 * each for each in tables], states={"z": ["lo", "hi"]})
    table = np.einsum("i,aij,zjk,ky->azy", *tables)
    close(cpd.values, table)
    model = pj.BayesianNetwork([pj.TableCPD("a", [], [0.2, 0.3, 0.5]), Z, cpd], {"z": ["hi", "lo"]})
    expected = np.einsum("a,z,azy->y", [0.2, 0.3, 0.5], [0.4, 0.6], table)
    close(jax.jit(lambda m: m.query("y").values)(model), expected, rtol=1e-5)
    close(jax.jit(lambda each: each.values)(cpd), table, rtol=1e-5)


@pytest.mark.slow
def test_a_chain_has_a_gradient_and_is_fitted():
    causes = [pj.TableCPD(at, [], [0.9, 0.1]) for at in range(40)]
    mine, ours = (pj.BayesianNetwork([*causes, cpd]) for cpd in gates(range(40), 0.0))
    close(jax.grad(lambda m: m.log_prob({"y": 0}))(mine).cpd("y").p, -40 * 0.1, rtol=1e-5)
    truth, start = (mine.replace(gates(range(40), p)[0]) for p in (0.3, 0.6))
    data = truth.sample(2000, seed=0)
    fit = start.fit(data, frozen=list(range(40)))
    assert fit.converged and fit.log_likelihood >= truth.log_prob(data).sum()
    close(fit.model.cpd("y").p, 0.3, atol=0.03)
    parents = ["z", pj.previous("z"), pj.previous("y")]
    mine, ours = (pj.DBN([Z, pj.TableCPD("y", [], [0.5, 0.5])], [STAYS, cpd]) for cpd in gates(parents))
    seen = {"y": [0, 1, None, 1]}
    close(mine.smooth(seen)["z"].values, ours.smooth(seen)["z"].values)
    close(mine.most_probable(seen).log_prob, ours.most_probable(seen).log_prob)
    close(jax.jit(lambda m: m.log_prob(seen))(mine), ours.log_prob(seen), rtol=1e-5)


W, Y = pj.LinearGaussian("w", intercept=1, std=2), pj.LinearGaussian("y", ["x"], weights=[1], std=0.3)


def test_a_linear_gaussian_is_integrated(tmp_path):
    mine, ours = (pj.BayesianNetwork([Z, W, cpd, Y]) for cpd in pulls("w"))
    frame = pd.DataFrame({"y": [0.5, -1, None], "w": [None, 2, 0]})
    close(mine.log_prob(frame), ours.log_prob(frame))
    close(mine.query("x", frame).var, ours.query("x", frame).var)
    close(mine.do({"w": 3}).query("y").mean, ours.do({"w": 3}).query("y").mean)
    close(mine.sample(3, seed=0).values, ours.sample(3, seed=0).values)
    pj.save(mine, tmp_path / "pull.json")
    close(pj.load(tmp_path / "pull.json").log_prob(frame), ours.log_prob(frame))
    mine, ours = (pj.BayesianNetwork([W, cpd]).to_markov() for cpd in pulls("w", 0.25, 2.0, ()))
    close(mine.query("x").mean, ours.query("x").mean)
    first = pj.LinearGaussian("x", std=1)
    mine, ours = (pj.DBN([Z, first], [STAYS, cpd, Y]) for cpd in pulls(pj.previous("x")))
    for seen in {"y": [0.5, None, -1]}, {"x": [0.5, 0, -1]}:
        close(mine.smooth(seen)["y"].mean, ours.smooth(seen)["y"].mean)
    close(mine.unroll(2).log_prob({("y", 1): 1}), ours.log_prob({"y": [None, 1]}))


@pytest.mark.slow
def test_a_linear_gaussian_has_a_gradient_and_is_fitted_with_a_hidden_parent():
    def log_prob(cpd):
        return pj.BayesianNetwork([Z, W, cpd, Y]).log_prob({"y": 0.5})

    ends = [log_prob(pulls("w", 0.25 + step)[1]) for step in (1e-6, -1e-6)]
    close(jax.grad(log_prob)(pulls("w")[0]).share, (ends[0] - ends[1]) / 2e-6, rtol=1e-3)
    # With one target, its parameters and ours are one to one, so each iteration of EM finds the same.
    how, first = {"hidden": "x", "max_iterations": 3, "restarts": 0}, pj.LinearGaussian("x", std=1)
    y = (
        pj.DBN([first], [pulls(pj.previous("x"), 0.5, 1.0, ())[1], Y])
        .sample(1, steps=60, seed=0)
        .values[0, :, 1]
    )
    for build, parent, frozen in [
        (lambda cpd: pj.BayesianNetwork([W, cpd, Y]), "w", ["w", "y"]),
        (lambda cpd: pj.DBN([first], [cpd, Y]), pj.previous("x"), [("x", 0), "y"]),
    ]:
        data = {"y": y, "w": np.roll(y, 1)} if parent == "w" else {"y": y}
        mine, ours = (build(cpd).fit(data, frozen=frozen, **how) for cpd in pulls(parent, 0.25, 2.0, ()))
        close(mine.history, ours.history, rtol=1e-6)
        close(mine.log_likelihood, ours.log_likelihood, rtol=1e-6)
        assert any(
            isinstance(each, Pull) for each in jax.tree.leaves(mine.model, lambda n: isinstance(n, pj.CPD))
        )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Gate("y", ["a"], p=0.5, count=2), "for each of its 1 parents"),
        (lambda: Uneven("y", [], tables=[np.ones(2), np.ones((3, 2))]), "chain must give"),
        (lambda: Uneven("y", [], tables=[np.array([2.0, -1]), np.eye(2)]), "negative"),
        (lambda: Pull("x", [], share=0.5, target=0, noise=1), "one for each continuous parent"),
        (lambda: Pull("x", ["w"], share=0.5, target=0, noise=0), "std"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(pj.ModelError, match=message):
        mistake()


def test_an_hmm_normalises_a_table_that_an_optimiser_has_moved():
    moved = jax.tree.map(lambda table: 3 * table, STAYS)
    close(pj.HMM([0.5, 0.5], moved, np.eye(2)).log_prob([0, 1]), np.log(0.5 * 0.2))


# How often each file may ask which class a CPD is.
ARGUMENT_CHECKS = {
    "factors/compact/contexts.py": 1,
    "factors/composite.py": 1,
    "factors/tables/block.py": 1,
    "models/directed.py": 1,
    "models/model.py": 1,
    "models/networks.py": 1,
    "models/temporal/hmm.py": 1,
}


def test_only_arguments_and_file_formats_are_asked_for_their_class():
    root = Path(pj.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}
    classes, kinds = re.findall(r"\nclass (\w+)\((.*)\):", "".join(sources.values())), {"CPD"}
    while more := {name for name, bases in classes if kinds & {*bases.split(", ")}} - kinds:
        kinds |= more
    kind = re.compile(rf"\b({'|'.join(kinds - {'CPD'})}|TableOrCompact)\b")
    asking = re.compile(
        r"is(?:instance|subclass)\((?:[^()]|\([^()]*\))*|type\(\S*\) (?:is|in|not|==|!=).*|case .*:"
    )
    found = {
        name: sum(bool(kind.search(test)) for test in asking.findall(source))
        for name, source in sources.items()
        if not name.startswith(("io/", "display/"))
    }
    extra = [name for name, count in found.items() if count > ARGUMENT_CHECKS.get(name, 0)]
    assert found["models/model.py"] and not extra, (
        "Ask the CPD what it can do, as a user's CPD can answer too."
    )
