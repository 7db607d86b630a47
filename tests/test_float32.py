"""Values and gradients keep their digits in float32, JAX's default, over the scales that data come in."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import pgmjax as pj
from pgmjax.core.names import Names
from pgmjax.families import (
    Bernoulli,
    Categorical,
    Exponential,
    FamilyCPD,
    Gamma,
    Gaussian,
    Geometric,
    Poisson,
)
from tests.float32 import assert_keeps_digits

slow = pytest.mark.slow
COUNTS = [1e-6, 0.3, 5, 14, 16, 1e3, 1e6, 1e9]
CHANCES = [1e-30, 1e-9, 1e-4, 0.3, 0.999]


def density(family, *names):
    return lambda x, *own: FamilyCPD("x", [], family, **dict(zip(names, own))).log_density(x)


def test_poisson_densities():
    cases = [(max(round(r + z * r**0.5), 0), r) for r, z in product(COUNTS, [-3, 0, 1, 40])]
    cases += list(product([0, 1, 1e9], COUNTS))
    assert_keeps_digits(density(Poisson(), "rate"), cases, [(0, min(r, r**0.5)) for _, r in cases])


def test_gamma_densities():
    # Powers of two, so that rate * x is not rounded.
    cases = [
        ((a + z * a**0.5) / b, a, b) for a, b, z in product(COUNTS, 2.0 ** np.array([-20, 0, 30]), [0, 1, 40])
    ]
    units = [np.array(case) / (1 + case[1] ** 0.5) for case in cases]
    assert_keeps_digits(density(Gamma(), "shape", "rate"), cases, units)


@slow
def test_other_densities():
    assert_keeps_digits(
        density(Bernoulli(), "p"), cases := list(product([0, 1], CHANCES)), np.multiply(cases, [0, 1])
    )
    cases = [(round(z / p), p) for p, z in product(CHANCES[1:], [0, 1, 30])]
    assert_keeps_digits(density(Geometric(), "p"), cases, np.multiply(cases, [0, 1]))
    assert_keeps_digits(density(Exponential(), "rate"), [(z / r, r) for r, z in product(COUNTS, [0, 1, 1e4])])
    cases = [(m + z * s, m, s) for m, s, z in product([0, 1e3, 1.7e9], [1e-6, 1, 1e8], [0, 1, 1e6])]
    assert_keeps_digits(density(Gaussian(), "mean", "std"), cases, [(s, s, s) for *_, s in cases])


NATURAL = {
    "poisson": (Poisson(), [([np.log(r)], [np.log(r + r**0.5)], [min(1, r**-0.5)]) for r in COUNTS]),
    "gamma": (
        Gamma(),
        [([a - 1, -1], [a + a**0.5 - 1, -1], [a**0.5, min(1, a**-0.5)]) for a in COUNTS[1:]],
    ),
    "bernoulli": (Bernoulli(), [([e], [e + 1], [1]) for e in (-1e4, -80, -20, 0, 20, 80, 1e4)]),
    "categorical": (Categorical(3), [([e, e + 1], [e + 1, e], [1, 1]) for e in (-1e6, -20, 0, 20, 1e6)]),
    "exponential": (Exponential(), [([-r], [-2 * r], [r]) for r in COUNTS]),
    "geometric": (Geometric(), [([-r], [-2 * r], [r]) for r in (1e-9, 1e-4, 1, 20, 80)]),
    "gaussian": (
        Gaussian(),
        [
            ([m / s, -0.5 / s**2], [(m + 1) / s, -0.5 / s**2], [1 / s, 1 / s**2 / (1 + m)])
            for m, s in product([0, 1e3], [2.0**-20, 1, 2.0**22])
        ],
    ),
}


@slow
@pytest.mark.parametrize("name", NATURAL)
def test_measures_in_natural_parameters(name):
    family, cases = NATURAL[name]

    def measures(*both):
        eta, other = jnp.array(both).reshape(2, -1)
        return family.entropy(eta), family.kl(eta, other), family.log_partition(eta), family.to_mean(eta)

    assert_keeps_digits(measures, [[*a, *b] for a, b, _ in cases], [units * 2 for *_, units in cases])


def first_of_two_rates(x, low, high):
    child = FamilyCPD("n", ["s"], Poisson(), rate=jnp.stack([low, high]))
    return pj.BayesianNetwork([pj.TableCPD("s", [], [0.5, 0.5]), child]).query("s", {"n": x}).values[0]


def test_large_counts_in_a_network():
    assert jax.jit(first_of_two_rates)(1e6, 1e6, 1.001e6) == pytest.approx(0.6224, abs=1e-4)


@slow
def test_derivatives_of_a_posterior_by_large_rates():
    cases = [(r, r, r + r**0.5) for r in (1e2, 1e6, 1e9)]
    assert_keeps_digits(first_of_two_rates, cases, [(0, r**0.5, r**0.5) for r, *_ in cases])


@slow
def test_an_outlier_that_two_states_explain_alike():
    def posterior(x, prior, std):
        child = pj.LinearGaussian("x", intercept=[0, 0, 0], std=jnp.stack([std, std, std / 2]), discrete="s")
        network = pj.BayesianNetwork([pj.TableCPD("s", [], jnp.stack([prior, 0.9 - prior, 0.1])), child])
        return network.query("s", {"x": x}).values, network.log_prob({"x": x})

    assert_keeps_digits(posterior, [(x, 0.3, 1) for x in (1, 1e2, 1e4, 1e6)], [(0, 0.3, 0)] * 4)


@slow
def test_a_gaussian_network():
    def answers(mean, prior, noise, weight, first, second):
        network = pj.BayesianNetwork(
            [
                pj.LinearGaussian("x", intercept=mean, std=prior),
                pj.LinearGaussian("y", ["x"], weights=[weight], std=noise),
                pj.LinearGaussian("z", ["x"], weights=[1], std=noise),
            ]
        )
        found = network.marginals(given := {"y": first, "z": second}, variables=["x"])
        return found.mean / stop_gradient(found.var) ** 0.5, jnp.log(found.var), network.log_prob(given)

    cases = [
        (m, p, s, 1, m + s, m + z * s)
        for m, p, s, z in product([0, 1e3], [1e-3, 1, 1e4, 1e8], [1 / 64, 1, 1024], [2, 1e3])
    ]
    assert_keeps_digits(answers, cases, [(min(p, s), p, s, 0, s, s) for _, p, s, *_ in cases], atol=1e-3)


@slow
def test_times_in_a_gaussian_network():
    def answers(mean, noise, first, second):
        network = pj.BayesianNetwork(
            [pj.LinearGaussian("x", intercept=mean, std=3 * noise)]
            + [pj.LinearGaussian(name, ["x"], weights=[1], std=noise) for name in "yz"]
        )
        return network.log_prob({"y": first, "z": second})

    cases = [(m, s, m + s, m - 2 * s) for m, s in [(0, 1), (1e3, 0.01), (1e6, 0.7), (1.7e9, 300)]]
    assert_keeps_digits(answers, cases, [[s] * 4 for _, s, *_ in cases])


@slow
def test_gaussian_factors():
    def answers(mean, prior, noise, x):
        cov = jnp.array([[prior**2, prior * noise / 2], [prior * noise / 2, noise**2]])
        one, other = (
            pj.Gaussian(["a", "b"], jnp.stack([mean, mean]), cov=cov),
            pj.Gaussian(["a", "b"], [x, x], cov=2 * cov),
        )
        given = one.condition({"b": x})
        return one.log_density(jnp.stack([x, x])), one.entropy(), one.kl(other), jnp.log(given.cov)

    cases = [(m, p, s, m + min(p, s)) for m, p, s in product([0, 1e3, 1e6], [1e-4, 1, 1e8], [0.5, 1e3])]
    assert_keeps_digits(answers, cases, [(min(p, s), p, s, min(p, s)) for _, p, s, _ in cases])


@slow
def test_a_field():
    def answers(mean, scale, coupling, x):
        information = scale * jnp.array([[1 + coupling, -coupling], [-coupling, 1 + coupling]])
        field = pj.GMRF(information, jnp.full(2, scale * mean), variables=["a", "b"])
        found = field.marginals({"a": x}, variables=["b"])
        return (
            field.log_prob({"a": x}),
            field.log_partition(),
            found.mean / stop_gradient(found.var) ** 0.5,
            jnp.log(found.var),
        )

    cases = [
        (m / s**0.5, s, c, (m + 1) / s**0.5)
        for m, s, c in product([0, 1e2, 1e4, 1e6], [2.0**-26, 1, 2.0**26], [1, 100])
    ]
    assert_keeps_digits(
        answers, cases, [(s**-0.5, s / (1 + m * s**0.5), 0, s**-0.5) for m, s, *_ in cases], atol=1e-3
    )


@slow
def test_a_hybrid_network():
    def answers(mean, prior, noise, y):
        network = pj.BayesianNetwork(
            [
                pj.TableCPD("s", [], [0.3, 0.7]),
                pj.LinearGaussian("x", intercept=jnp.stack([mean, mean + prior]), std=prior, discrete="s"),
                pj.LinearGaussian("y", ["x"], weights=[1], std=noise),
            ]
        )
        found = network.marginals({"y": y})
        return found["s"].values, jnp.log(found.var[0]), network.log_prob({"y": y})

    cases = [(m, p, s, m + z * p) for m, p, s, z in product([0, 1e5], [1, 1e4, 1e8], [1e-2, 1], [0.3, 30])]
    assert_keeps_digits(answers, cases, [(p, p, s, p) for _, p, s, _ in cases], atol=1e-3)


@slow
def test_logistic_and_noisy_children():
    def logistic(x, weight, intercept):
        cpds = [pj.LinearGaussian("x", std=1e9), pj.TableCPD("a", [], [0.5, 0.5])]
        cpds += [
            pj.LogisticCPD("y", ["x"], [weight], intercept),
            pj.LogisticCPD("z", ["a"], [weight * x], intercept),
        ]
        network = pj.BayesianNetwork(cpds)
        return [network.log_prob({"x": x, "y": y, "z": z}) for y, z in [(0, 1), (1, 0)]]

    cases = [(x, w / x, b) for x, w, b in product([1, 1.7e9], [1e-6, 1, 100, 1e4], [0.1, -30, 120])]
    assert_keeps_digits(logistic, cases)

    def noisy(first, second, leak):
        cpds = [pj.TableCPD(name, [], [0.5, 0.5]) for name in "ab"]
        gates = [
            kind(name, ["a", "b"], [first, second], leak)
            for name, kind in [("y", pj.NoisyOr), ("z", pj.NoisyAnd)]
        ]
        network = pj.BayesianNetwork(cpds + gates)
        return [
            network.log_prob(given)
            for given in ({"y": 1, "z": 0}, {"y": 0}, {"a": 1, "b": 0, "y": 1, "z": 0})
        ]

    assert_keeps_digits(noisy, list(product(CHANCES, [1e-9, 0.5], [1e-30, 1e-9, 0.1])))


def flipping(up, down):
    rates = pj.ConditionalRates("x", [], [[-up, up], [down, -down]])
    return pj.CTBN([pj.TableCPD("x", [], [1, 0])], [rates])


@slow
def test_rates_of_any_size():
    def log_prob(up, down):
        return flipping(up, down).log_prob({"x": [0, 1, 1, 0, 0]}, times=[0, 0.5, 1.5, 2, 4])

    assert_keeps_digits(log_prob, list(product([1e-12, 1e-6, 1, 1e6, 1e12], repeat=2)))


def test_unix_times():
    model, seen, since = flipping(0.002, 0.003), {"x": [0, 1, 0, 1]}, np.array([0, 70, 200, 330])
    expected = model.log_prob(seen, times=since)
    encoded = model.encode(seen, times=1.7e9 + 0.25 + since)
    assert jax.jit(lambda m, y: m.log_prob(y))(model, encoded) == pytest.approx(expected, abs=1e-5)
    density = jax.jit(lambda m, t: m.trajectory_log_prob(seen, times=t))(model, 1_700_000_000 + since)
    assert density == pytest.approx(model.trajectory_log_prob(seen, times=since), abs=1e-5)


@slow
def test_a_belief_keeps_a_unix_time():
    model = flipping(0.002, 0.003)
    belief = jax.jit(lambda m: m.update(None, {"x": 0}, times=1.7e9 + 50))(model)
    later = jax.jit(lambda m, b: m.forecast(b, times=[1.7e9 + 80])["x"].values)(model, belief)
    np.testing.assert_allclose(later[0], model.forecast(times=[0, 30])["x"].values[1], 1e-5)


def test_a_small_parent_beside_a_unix_time():
    def log_density(intercept, std, x, y):
        return pj.LinearGaussian("y", ["x"], intercept=intercept, weights=[1], std=std).log_density(
            {"x": x, "y": y}
        )

    cases = [(1.7e9, 300, 50, 1.7e9 + 512), (50, 300, 1.7e9, 1.7e9 + 512), (1e6, 0.1, 0.03, 1e6 + 0.125)]
    assert_keeps_digits(log_density, cases, [[std] * 4 for _, std, *_ in cases])


@slow
def test_information_where_one_value_is_nearly_certain():
    def information(eta):
        matrices = (
            Categorical(3).fisher(jnp.stack([eta, 0 * eta])),
            Bernoulli().fisher(eta),
            Poisson().fisher(eta),
        )
        return [jnp.log(abs(each)) for each in matrices]

    assert_keeps_digits(information, [(-20,), (1,), (20,)])


@slow
def test_a_wait_whose_probability_underflows():
    def log_prob(first, second, wait):
        rates = pj.ConditionalRates("x", [], [[-first, first, 0], [0, -second, second], [0, 0, 0]])
        model = pj.CTBN([pj.TableCPD("x", [], [1, 0, 0])], [rates])
        return model.log_prob({"x": [0, 1, 2]}, times=jnp.stack([0, wait, wait + 1]))

    waits = np.array([1, 80, 200, 1e4], np.float32)
    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_prob), (None, None, 0)))(1.0, 2.0, waits)
    # The first move has probability a (exp(-a t) - exp(-b t)) / (b - a).
    np.testing.assert_allclose(found, np.log(-np.expm1(-waits)) - waits + np.log(-np.expm1(-2)), 1e-5)
    np.testing.assert_allclose(slopes, 2 + waits / np.expm1(-waits), 1e-3)


def loosely_tied(prior, weight, mean=0.0):
    x = pj.LinearGaussian("x", intercept=mean, std=prior)
    y = pj.LinearGaussian("y", ["x"], weights=[weight], std=0.7)
    return pj.BayesianNetwork([x, y, pj.LinearGaussian("z", ["x", "y"], weights=[-weight, 1], std=0.3)])


@slow
def test_a_difference_of_wide_variables_has_derivatives():
    def answers(prior, weight, z):
        return loosely_tied(prior, weight).log_prob({"z": z})

    assert_keeps_digits(answers, [(1, 1.3, 0.5), (1e5, 1.3, 0.5), (1e8, 1.3, 0.5)])


@slow
def test_the_kl_of_wide_gaussian_networks():
    def kl(prior, mean):
        return loosely_tied(prior, 1.3, mean).kl(loosely_tied(2 * prior, 1.3, mean + prior))

    cases = np.array([(1, 0), (1e4, 0), (1e7, 0), (1e8, 1e8)], np.float32)
    found, (by_prior, _) = jax.jit(jax.vmap(jax.value_and_grad(kl, (0, 1))))(*cases.T)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, np.log(2) - 0.25, rtol=1e-5)
    np.testing.assert_allclose(by_prior * cases[:, 0], 0, atol=1e-4)


def drifting(prior, noise, mean):
    """y = 0.7 x + 0.25 + noise, and a bystander."""
    x, w = pj.LinearGaussian("x", intercept=mean, std=prior), pj.LinearGaussian("w", std=1.0)
    y = pj.LinearGaussian("y", ["x"], intercept=0.25, weights=[0.7], std=noise)
    return pj.BayesianNetwork([x, y, w]).query(["y", "w", "x"])


# By the chain rule, for a prior that is 3 times as wide with a mean 1 of its spreads away, and 1.5 times the noise.
DRIFT = np.log(3 * 1.5) + (1 + 1) / 18 + 1 / 4.5 - 1


@slow
def test_the_kl_of_wide_posteriors():
    def kl(prior, noise):
        p, q = drifting(prior, noise, prior), drifting(3 * prior, 1.5, 0.0)
        return p.kl(q), p.condition({"w": 1.0}).kl(q.marginal(["x", "y"]))

    priors = np.array([1, 1e2, 1e4, 1e6, 1e8], np.float32)
    slopes = jax.vmap(jax.value_and_grad(kl, (0, 1), has_aux=True), (0, None))
    found, (by_prior, by_noise) = jax.jit(slopes)(priors, np.float32(1))
    assert found[0].dtype == found[1].dtype == np.float32
    np.testing.assert_allclose(found, DRIFT, rtol=1e-5)
    np.testing.assert_allclose(by_prior * priors, 0, atol=1e-4)
    np.testing.assert_allclose(by_noise, 1 / 2.25 - 1, rtol=1e-4)


@slow
def test_wide_posteriors_keep_their_digits_once_they_leave_the_trace():
    p, q = (jax.jit(drifting)(*np.float32(each)) for each in ([1e8, 1, 1e8], [3e8, 1.5, 0]))
    assert p.mean.dtype == p.cov.dtype == np.float32
    assert p.kl(q) == pytest.approx(DRIFT, rel=1e-5)
    assert jax.jit(lambda q: p.kl(q))(q) == pytest.approx(DRIFT, rel=1e-5)
    assert p.entropy() == pytest.approx(np.log(1e8) + 1.5 * np.log(2 * np.pi * np.e), rel=1e-6)


@pytest.mark.slow
def test_the_kl_of_rounded_roots_is_right_or_nan():
    def kl(prior):
        def wide(scale):
            root = jnp.array([[scale, 1.3 * scale], [0, 0.7]])
            return pj.Gaussian.of(Names("xy"), np.zeros(2), root, True)

        return wide(prior).kl(wide(3 * prior))

    found = jax.jit(jax.vmap(kl))(np.array([1, 1e2, 1e8], np.float32))
    np.testing.assert_allclose(found, [np.log(3) - 4 / 9] * 2 + [np.nan], rtol=1e-4)
    assert jax.grad(jax.grad(lambda v: pj.Gaussian("x", 0, var=v).kl(pj.Gaussian("x", 0, var=1))))(
        2.0
    ) == pytest.approx(1 / 8)


def test_a_users_own_family():
    counts = pj.families.ExponentialFamily(
        lambda x: x, lambda eta: jnp.exp(eta[0]), log_base=lambda x: -jax.scipy.special.gammaln(x + 1)
    )
    rates = np.array([5, 1e4, 1e8])
    cases = np.stack([np.log(rates), np.log(rates + rates**0.5), rates], 1)
    assert_keeps_digits(
        lambda eta, other, x: (
            counts.log_density(eta[None], stop_gradient(x)),
            counts.kl(eta[None], other[None]),
        ),
        cases,
    )


PAIRS = np.float32([[0.3, -1.2, 0.5], [0.9, 0.1, -0.4], [-0.7, 0.6, 1.1]])
SCORES = np.float32([[0.25, -0.5, 1], [0.75, 0, -1], [-0.25, 1.5, 0.5]])


def scored(form, scores, pairs=PAIRS):
    """Three variables in a line, and the keywords with which to ask about them."""
    if form == "chain":
        return pj.chain(scores, pairs), {}
    factors = [pj.Factor([at, at + 1], log_values=pairs) for at in range(2)]
    if form == "evidence":
        return pj.MarkovNetwork(factors), {"log_likelihood": dict(enumerate(scores))}
    return pj.MarkovNetwork(factors + [pj.Factor([at], log_values=scores[at]) for at in range(3)]), {}


def enumerated(scores, pairs=PAIRS):
    joint = scores[0][:, None, None] + scores[1][None, :, None] + scores[2][None, None]
    joint = joint + pairs[:, :, None] + pairs[None]
    joint -= stop_gradient(joint.max())
    return joint - jax.nn.logsumexp(joint)


FORMS = ["field", pytest.param("evidence", marks=slow), pytest.param("chain", marks=slow)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("slopes", [jax.jacrev, pytest.param(jax.jacfwd, marks=slow)])
@pytest.mark.slow
def test_the_log_posterior_of_a_masked_state_has_its_derivative(form, slopes):
    def logs(scores):
        model, keywords = scored(form, scores)
        return model.query(1, **keywords).log_values

    found = jax.jit(slopes(logs))
    for mask in -1e4, -1e6, -1e9:
        scores = SCORES.copy()
        scores[1, 2] = mask
        with jax.enable_x64():
            by_state = jax.jacrev(lambda s: jax.nn.logsumexp(enumerated(s, PAIRS.astype(float)), (0, 2)))
            right = by_state(scores.astype(float))
        np.testing.assert_allclose(found(scores), right, atol=1e-5)


@slow
def test_a_posterior_in_which_every_state_meets_a_mask():
    pairs = PAIRS.copy()
    pairs[2] = -1e9
    found = jax.jit(lambda scores: scored("field", scores, pairs)[0].query(1, {0: 2}).values)(SCORES)
    right = scored("field", SCORES.astype(float), pairs.astype(float))[0].query(1, {0: 2}).values
    np.testing.assert_allclose(found, right, atol=1e-6)
    slopes = jax.jit(jax.grad(lambda scores: scored("field", scores, pairs)[0].log_partition({0: 2})))(SCORES)
    np.testing.assert_allclose(slopes[1], right, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_an_offset_in_the_scores_leaves_the_best_states_their_probabilities(form):
    def best(scores):
        model, keywords = scored(form, scores)
        return model.most_probable(k=3, **keywords).log_prob

    right = np.sort(enumerated(SCORES), None)[:-4:-1]
    np.testing.assert_allclose(jax.jit(best)(SCORES + 1e6), right, atol=1e-5)


@pytest.mark.parametrize("moving", ["scores", "codes"])
def test_an_offset_in_the_scores_leaves_a_case_its_probability(moving):
    def log_prob(scores, codes):
        return scored("field", scores)[0].log_prob(pj.Cases(range(3), codes, complete=True))

    scores, codes = SCORES + 1e6, np.array([2, 0, 1])
    found = jax.jit(lambda s, c: log_prob(s, codes) if moving == "scores" else log_prob(scores, c))(
        scores, codes
    )
    np.testing.assert_allclose(found, enumerated(SCORES)[2, 0, 1], atol=1e-5)


@slow
def test_an_offset_in_the_scores_leaves_the_best_paths_their_probabilities():
    hmm = pj.HMM([0.2, 0.3, 0.5], np.exp(PAIRS) / np.exp(PAIRS).sum(1, keepdims=True), np.full((3, 2), 0.5))

    def best(scores):
        return hmm.most_probable([0, 1, 0], k=3, log_likelihood={"state": scores}).log_prob

    np.testing.assert_allclose(jax.jit(best)(SCORES + 1e6), best(SCORES), atol=1e-5)
