"""CPDs that a user writes, mixtures and vectors, in every kind of model."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose as close
from scipy import stats

import pgmjax as pj
from pgmjax.families import Bernoulli, FamilyCPD, Poisson


class Binomial(pj.DiscreteCPD, saved_as="test-binomial"):
    p: jax.Array
    trials: int = 3
    constraints = {"p": "probability"}  # noqa: RUF012

    def log_table(self):
        return jax.scipy.stats.binom.logpmf(jnp.arange(self.trials + 1)[None], self.trials, self.p[:, None])


class CountedBinomial(Binomial):
    def update(self, counts):
        return self.replace(p=counts @ np.arange(self.trials + 1) / counts.sum(1) / self.trials)


class Normal(pj.DensityCPD, saved_as="test-normal"):
    loc: jax.Array
    scale: jax.Array
    constraints = {"scale": "positive"}  # noqa: RUF012

    def log_density(self, x):
        return jax.scipy.stats.norm.logpdf(x, self.loc, self.scale)

    def sample(self, key, state):
        return self.loc[state] + self.scale * jax.random.normal(key)

    def moments(self):
        return self.loc, self.scale**2

    def modes(self):
        return self.loc


class CountedNormal(Normal):
    def update(self, values, weights):
        loc = values @ weights / weights.sum(0)
        return self.replace(
            loc=loc, scale=((weights * (values[:, None] - loc) ** 2).sum() / weights.sum()) ** 0.5
        )


class Pair(pj.DensityCPD, saved_as="test-pair"):
    loc: jax.Array

    def log_density(self, x):
        return jax.scipy.stats.norm.logpdf(x[None], self.loc).sum(1)

    def sample(self, key, state):
        return self.loc[state] + jax.random.normal(key, (2,))


P, LOC = np.array([0.2, 0.7]), [-1.0, 2.0]
START, MOVES = [0.6, 0.4], [[0.8, 0.2], [0.3, 0.7]]
Z = pj.TableCPD("z", [], START)
STAYS = pj.TableCPD("z", [pj.previous("z")], MOVES)


def binomial(child="y", parent="z", p=P, kind=Binomial):
    """A user's CPD, and ours for the same distribution."""
    return kind(child, [parent], p=p), pj.TableCPD(child, [parent], stats.binom.pmf(range(4), 3, np.c_[p]))


def normal(child="y", parent="z", loc=LOC, kind=Normal):
    ours = pj.LinearGaussian(child, intercept=loc, std=0.8, discrete=[parent])
    return kind(child, [parent], loc=loc, scale=0.8), ours


def mean_of(posterior):
    return posterior.values if isinstance(posterior, pj.Factor) else posterior.mean


both = pytest.mark.parametrize(
    ("make", "seen"), [(binomial, [0, 3, None, 2]), (normal, [0.1, 2.5, None, -1])]
)


@both
def test_in_a_network(make, seen):
    mine, ours = (pj.BayesianNetwork([Z, cpd]) for cpd in make())
    frame = pd.DataFrame({"y": seen})
    assert isinstance(mine.cpd("y"), type(make()[0])) and all(isinstance(cpd, pj.CPD) for cpd in make())
    close(mine.log_prob(frame), ours.log_prob(frame), atol=1e-12)
    for name in "zy":
        close(mean_of(mine.marginals(frame)[name]), mean_of(ours.marginals(frame)[name]))
    close(mine.most_probable(frame).log_prob, ours.most_probable(frame).log_prob)
    close(
        *[model.sample(4000, seed=0).to_pandas()["y"].astype(float).mean() for model in (mine, ours)],
        atol=0.12,
    )
    cases = mine.encode(frame)
    close(jax.jit(lambda m, c: m.log_prob(c))(mine, cases), ours.log_prob(frame), atol=1e-5)
    close(jax.jit(mine.log_prob)(cases), ours.log_prob(frame), atol=1e-5)


@pytest.mark.parametrize(("make", "at", "seen"), [(binomial, P, 2), (normal, np.array(LOC), 0.3)])
def test_gradients_reach_named_leaves(make, at, seen):
    def log_prob(cpd):
        return pj.BayesianNetwork([Z, cpd]).log_prob({"y": seen})

    slope = jax.grad(log_prob)(make("y", "z", at)[0])
    ends = [log_prob(make("y", "z", at + np.array([step, 0]))[1]) for step in (1e-6, -1e-6)]
    close((slope.p if make is binomial else slope.loc)[0], (ends[0] - ends[1]) / 2e-6, rtol=1e-4)
    assert jax.tree_util.keystr(jax.tree.leaves_with_path(slope)[0][0]) in (".p", ".loc")


@both
@pytest.mark.slow
def test_in_an_hmm_and_a_dbn(make, seen):
    for build, data, child in [
        (lambda cpd: pj.HMM(START, MOVES, cpd), seen, "observation"),
        (lambda cpd: pj.DBN([Z], [STAYS, cpd]), {"y": seen}, "y"),
    ]:
        mine, ours = map(build, make())
        close(mine.log_prob(data), ours.log_prob(data))
        given = {(child, t): each for t, each in enumerate(seen) if each is not None}
        close(mine.unroll(4).log_prob(given), ours.log_prob(data))
        close(mean_of(mine.smooth(data)[child]), mean_of(ours.smooth(data)[child]))
        close(mean_of(mine.forecast(data, 2)[child]), mean_of(ours.forecast(data, 2)[child]))
        close(mine.most_probable(data).log_prob, ours.most_probable(data).log_prob)
        assert mine.sample(3, data, seed=0).codes.shape[:2] == (3, 4)
        value, slope = jax.jit(jax.value_and_grad(lambda m, x: m.log_prob(x)))(mine, mine.encode(data))
        close(value, ours.log_prob(data), rtol=1e-5)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slope))


def test_a_density_may_differ_at_the_first_step_and_by_regime():
    data, found = {"y": [0.1, None, 1.0, 2.0]}, []
    for first, a, b in zip(normal(loc=[5, 6]), normal(), normal(loc=[0, 1])):
        dbn = pj.DBN([Z, first], {"a": [STAYS, a], "b": [STAYS, b]}, schedule=["a", "b", "a"])
        close(dbn.unroll(4).log_prob({("y", t): y for t, y in enumerate(data["y"])}), dbn.log_prob(data))
        drawn = dbn.sample(2000, data, seed=0).values[:, 1, 0].mean()
        close(drawn, dbn.smooth(data)["y"].mean[1, 0], atol=0.15)
        flat = pj.DBN([Z], [STAYS, a]).to_hmm("y").log_prob(data["y"])
        found.append([dbn.log_prob(data), dbn.smooth(data)["y"].var[1, 0], flat])
    close(*found)


@pytest.mark.slow
def test_sensitivity_is_to_the_parameters():
    model = pj.BayesianNetwork([Z, binomial()[0]])
    slope = jax.grad(lambda m: m.query("z", {"y": 1})[1])(model).cpd("y").p
    found = model.sensitivity({"z": 1}, {"y": 1}).set_index("parameter")["derivative"]
    close([found["p[0]"], found["p[1]"]], slope, rtol=1e-4)


def test_labels_in_another_order():
    cpd = CountedBinomial("y", ["z"], p=P, states={"z": ["lo", "hi"]})
    model = pj.BayesianNetwork([pj.TableCPD("z", [], START), cpd], {"z": ["hi", "lo"]})
    close(model.query("y", {"z": "hi"}).values, stats.binom.pmf(range(4), 3, 0.7))
    fitted = model.fit({"z": ["lo", "lo", "hi"], "y": [0, 1, 2]}).model
    close(fitted.cpd("y").p, [1 / 6, 2 / 3])


def test_a_plate_model():
    attributes = [pj.Attribute("Z", "coin"), pj.Attribute("Y", ["coin", "round"], states=range(4))]
    prior, skeleton = pj.TableCPD("Z(c)", [], START), {"coin": 3, "round": 2}
    mine, ours = (pj.PlateModel(attributes, [prior, cpd]) for cpd in binomial("Y(c, r)", "Z(c)"))
    given = {"Y": [[0, 1], [3, 2], [1, 0]]}
    close(mine.log_prob(skeleton, given), ours.log_prob(skeleton, given))
    close(mine.marginals(skeleton, given)["Z"].values, ours.marginals(skeleton, given)["Z"].values)
    close(jax.jit(lambda m: m.log_prob(skeleton, given))(mine), ours.log_prob(skeleton, given), rtol=1e-5)
    assert mine.sample(skeleton, 2, seed=0)["Y"] is not None
    for kind in Binomial, CountedBinomial:
        model = pj.PlateModel(attributes, [prior, binomial("Y(c, r)", "Z(c)", kind=kind)[0]])
        close(model.fit(skeleton, given | {"Z": [0, 1, 0]}).model.cpd("Y").p, [1 / 6, 5 / 6], atol=1e-4)


@pytest.mark.parametrize("place", ["network", "hmm", "dbn"])
@pytest.mark.parametrize(
    ("make", "kinds"), [(binomial, (Binomial, CountedBinomial)), (normal, (Normal, CountedNormal))]
)
def test_the_gradient_and_an_update_reach_the_same_fit(place, make, kinds):
    drawn = pj.DBN([Z], [STAYS, make()[1]]).sample(1, steps=200, seed=1)
    y = drawn.codes[0, :, 1] if make is binomial else drawn.values[0, :, 0]
    how, found = {"max_iterations": 4, "restarts": 0, "tolerance": 1e-13}, []
    for cpd in [make(kind=kind)[0] for kind in kinds] + [make()[1]] * (make is normal):
        if place == "hmm":
            fit = pj.HMM(START, MOVES, cpd).fit(y, **how)
        else:
            model = pj.BayesianNetwork([Z, cpd]) if place == "network" else pj.DBN([Z], [STAYS, cpd])
            fit = model.fit({"y": y}, hidden="z", **how)
        assert (np.diff(fit.history) > 0).all()
        assert any(
            type(each) is type(cpd) for each in jax.tree.leaves(fit.model, lambda n: isinstance(n, pj.CPD))
        )
        found.append(fit.history)
    for other in found[1:]:
        close(other, found[0], rtol=1e-6)


def test_frozen_parameters_and_restarts():
    y = np.random.default_rng(0).normal([-2, 3] * 40, 0.8)
    model = pj.BayesianNetwork([pj.TableCPD("z", [], [0.5, 0.5]), normal(loc=[0, 0], kind=CountedNormal)[0]])
    cpd = model.fit({"y": y}, hidden="z", frozen={"y": "scale"}, max_iterations=8).model.cpd("y")
    close(sorted(cpd.loc), [-2, 3], atol=0.3)
    assert cpd.scale == 0.8


def test_a_constructor_of_its_own_and_a_layer_as_a_field():
    class Layer(pj.DiscreteCPD):
        linear: eqx.nn.Linear
        gain: float = eqx.field(static=True, default=2.0)

        def __init__(self, child, parent, key):
            super().__init__(child, [parent])
            self.linear = eqx.nn.Linear(2, 3, key=key)

        def log_table(self):
            return self.gain * jax.vmap(self.linear)(jnp.eye(2))

    cpd = Layer("y", "z", jax.random.key(0))
    with pytest.raises(AttributeError, match="immutable"):
        cpd.gain = 1
    fit = pj.BayesianNetwork([Z, cpd]).fit({"z": [0] * 4 + [1] * 3, "y": [0, 0, 1, 2, 0, 1, 2]})
    close(fit.model.cpd("y").values, [[0.5, 0.25, 0.25], [1 / 3] * 3], atol=1e-3)


RATES = np.array([[1.0, 4, 2], [3, 0.5, 6]])
SHARES = np.array([[0.3, 0.7], [0.6, 0.4]])
CENTRES = np.array([[[0.0, 0], [3, 1]], [[-3, 2], [1, -4]]])
EMISSIONS = {
    "poissons": (
        pj.IndependentCPD(["a", "b", "c"], ["s"], Poisson(), rate=RATES),
        lambda x: np.nanprod(stats.poisson.pmf(x, RATES), 1),
    ),
    "flags": (
        pj.IndependentCPD(range(3), ["s"], Bernoulli(), p=RATES / 7),
        lambda x: np.nanprod(stats.bernoulli.pmf(x, RATES / 7), 1),
    ),
    "vector mixture": (
        pj.MixtureCPD(SHARES, pj.Gaussian(["u", "v"], CENTRES, std=[1, 1])),
        lambda x: (SHARES * np.nanprod(stats.norm.pdf(x, CENTRES), 2)).sum(1),
    ),
    "mixture": (
        pj.MixtureCPD(SHARES, pj.LinearGaussian("x", intercept=CENTRES[..., 0], std=1, discrete=["s", "m"])),
        lambda x: (SHARES * stats.norm.pdf(x, CENTRES[..., 0])).sum(1),
    ),
    "mixture of counts": (
        pj.MixtureCPD(SHARES, FamilyCPD("x", ["s", "m"], Poisson(), rate=RATES[:, :2])),
        lambda x: (SHARES * stats.poisson.pmf(x, RATES[:, :2])).sum(1),
    ),
    "mixture of a user's": (
        pj.MixtureCPD(SHARES, Normal("x", ["s", "m"], loc=CENTRES[..., 0], scale=1)),
        lambda x: (SHARES * stats.norm.pdf(x, CENTRES[..., 0])).sum(1),
    ),
    "a user's vector": (
        Pair(["u", "v"], ["s"], loc=CENTRES[0]),
        lambda x: stats.norm.pdf(x, CENTRES[0]).prod(1),
    ),
}


@pytest.mark.parametrize("name", EMISSIONS)
@pytest.mark.slow
def test_an_emission_against_enumeration(name, tmp_path):
    emission, density = EMISSIONS[name]
    hmm = pj.HMM(START, MOVES, emission)
    data = np.array(hmm.sample(1, steps=300, seed=0).values[0])
    data[1] = np.nan
    if emission.is_vector and not isinstance(emission, Pair):
        data[2, 0] = np.nan
    data = data if emission.is_vector else data[:, 0]
    seen = [np.ones(2) if t == 1 else density(x) for t, x in enumerate(data[:4])]
    total = sum(
        START[path[0]]
        * np.prod([MOVES[a][b] for a, b in itertools.pairwise(path)])
        * np.prod([each[state] for each, state in zip(seen, path)])
        for path in itertools.product(range(2), repeat=4)
    )
    close(hmm.log_prob(data[:4]), np.log(total))
    value, slope = jax.jit(jax.value_and_grad(lambda m, x: m.log_prob(x)))(hmm, hmm.encode(data[:4]))
    close(value, np.log(total), rtol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slope))
    if not isinstance(emission, Pair):
        draws, posterior = hmm.sample(4000, data[:4], seed=1).values, hmm.smooth(data[:4])["observation"]
        close(draws.mean(0), posterior.mean, atol=0.2)
        close(draws.std(0), posterior.std, atol=0.2)
        traced = jax.jit(lambda m, key: m.sample(4000, data[:4], seed=key).values)(hmm, jax.random.key(0))
        close(traced.mean(0), posterior.mean, atol=0.2)
    fit = hmm.fit(data, max_iterations=4, restarts=1)
    assert (np.diff(fit.history) > 0).all() and fit.model.log_prob(data) > fit.history[-1]
    pj.save(fit.model, tmp_path / "hmm.json")
    close(pj.load(tmp_path / "hmm.json").log_prob(data), fit.model.log_prob(data))


def test_independent_components_are_counted_and_unrolled():
    hmm, counts = (
        pj.HMM(START, MOVES, EMISSIONS["poissons"][0]),
        np.array([[1, 2, 3], [3, np.nan, 1], [5, 1, 2]]),
    )
    close(
        hmm.fit(counts, state=[0, 0, 1]).model.emission.components.parameters["rate"], [[2, 2, 2], [5, 1, 2]]
    )
    given = {(name, t): counts[t, at] for t in range(3) for at, name in enumerate("abc")}
    close(hmm.unroll(3).log_prob(given), hmm.log_prob(counts))


def test_a_mixture_in_a_network_is_a_hidden_parent():
    parts = pj.LinearGaussian("x", intercept=CENTRES[..., 0], std=np.ones((2, 2)), discrete=["z", "m"])
    mixed = pj.BayesianNetwork([Z, pj.MixtureCPD(SHARES, parts)])
    whole = pj.BayesianNetwork([Z, pj.TableCPD("m", ["z"], SHARES), parts])
    close(mixed.query("x").log_density(0.3), whole.log_prob({"x": 0.3}))
    close(mixed.sample(4000, seed=0).values.mean(), whole.query("x").mean, atol=0.15)
    data, how = {"x": whole.sample(200, seed=0).values[:, 0]}, {"max_iterations": 4, "restarts": 0}
    close(mixed.fit(data, hidden="z", **how).history, whole.fit(data, hidden=["z", "m"], **how).history)


def test_saving_needs_a_registered_name(tmp_path):
    path, given = tmp_path / "model.json", {"y": 4, "x": 0.2}
    model = pj.BayesianNetwork([Z, Binomial("y", ["z"], p=P, trials=5), normal("x")[0]], {"z": ["a", "b"]})
    pj.save(model, path)
    assert pj.load(path).log_prob(given) == model.log_prob(given)
    path.write_text(path.read_text().replace("test-normal", "unknown"))
    with pytest.raises(pj.FormatError, match="no DensityCPD is registered as 'unknown'"):
        pj.load(path)
    with pytest.raises(pj.FormatError, match=r"Register its class.*saved_as="):
        pj.save(pj.BayesianNetwork([Z, binomial(kind=CountedBinomial)[0]]), path)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Normal("y", ["z"], loc=LOC), "Normal needs scale="),
        (lambda: Normal("y", ["z"], loc=LOC, scal=1), "no field 'scal'"),
        (lambda: Normal("y", ["z"], loc=LOC, scale=-1), "scale is -1.0"),
        (lambda: Normal("y", [], loc=LOC, scale=1), r"each of its 0 parents.*shape \(2,\)"),
        (lambda: Binomial("y", [], p=P), "an axis for each of y"),
        (lambda: type("Empty", (pj.DiscreteCPD,), {})("y"), "Empty needs a method log_table"),
        (lambda: type("Bare", (pj.CPD,), {})("y"), "subclass of pj.DiscreteCPD"),
        (lambda: type("Odd", (pj.DiscreteCPD,), {"__annotations__": {"sizes": float}}), "field 'sizes'"),
        (lambda: pj.BayesianNetwork([Z, Pair(["u", "v"], ["z"], loc=CENTRES[0])]), "only an HMM"),
        (
            lambda: pj.HMM(START, MOVES, EMISSIONS["a user's vector"][0]).log_prob([[0, np.nan]]),
            "part of a vector",
        ),
        (lambda: pj.MixtureCPD([0.5, 0.5], EMISSIONS["mixture"][0].components), r"needs \(2, 2\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(pj.Error, match=message):
        mistake()
