"""Every verb of every kind of model, for one case, a batch, under `jit` and under `grad`, against enumeration.

A template is judged by its unrolled or ground network. Only the tables and parameters of that network are read.
"""

from functools import cache, partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.enumeration import log_weights
from tests.inference.continuous.reference import conditioned, random_network
from tests.io.zoo import LINEAR, MOVE, PEOPLE, ZOO

DRAWS = 2000


class Truth:
    """A network's posterior: a weight, and a Gaussian on any continuous variables, for each discrete state."""

    def __init__(self, network, given):
        self.network, self.continuous = network, list(getattr(network, "continuous", ()))
        known = {name: label for name, label in given.items() if name not in self.continuous}
        if not self.continuous:
            self.log_z, logs = np.logaddexp.reduce(log_weights(network), None), log_weights(network, known)
        else:
            tables = [cpd for cpd in network.factors if cpd.child not in self.continuous]
            discrete = pj.BayesianNetwork(tables, network.states)
            values = {self.continuous.index(name): x for name, x in given.items() if name in self.continuous}
            states = [dict(zip(network.states, each)) for each in product(*map(range, network.states.sizes))]
            densities, self.means, covs = map(
                np.array, zip(*[conditioned(*self._joint(s), values) for s in states])
            )
            self.log_z, self.variances = 0.0, covs.diagonal(0, 1, 2)
            logs = log_weights(discrete, known) + densities.reshape(network.states.sizes)
        self.log_mass = np.logaddexp.reduce(logs, None)
        self.weights = np.exp(logs - self.log_mass)

    def _joint(self, state):
        size = len(self.continuous)
        weights, intercepts, variances = np.zeros((size, size)), np.zeros(size), np.zeros(size)
        for child, cpd in enumerate(map(self.network.cpd, self.continuous)):
            at = tuple(state[name] for name in cpd.discrete)
            parents = [self.continuous.index(name) for name in cpd.continuous[:-1]]
            weights[child, parents] = np.broadcast_to(cpd.weights, (*cpd.sizes, len(parents)))[at]
            intercepts[child], variances[child] = (
                np.broadcast_to(a, cpd.sizes)[at] for a in (cpd.intercept, cpd.var)
            )
        spread = np.linalg.inv(np.eye(size) - weights)
        return spread @ intercepts, spread * variances @ spread.T

    def marginal(self, name):
        """Its probabilities, or its mean and variance."""
        if name not in self.continuous:
            return np.einsum(self.weights, range(self.weights.ndim), [list(self.network.states).index(name)])
        at, weights = self.continuous.index(name), self.weights.ravel()
        mean = weights @ self.means[:, at]
        return np.array([mean, weights @ (self.variances[:, at] + (self.means[:, at] - mean) ** 2)])

    def mean(self, name):
        """Its mean and variance, or those of its position."""
        if name in self.continuous:
            return self.marginal(name)
        p, positions = self.marginal(name), np.arange(len(self.network.states[name]))
        return np.array([p @ positions, p @ (positions - p @ positions) ** 2])


def numbers(posterior):
    """A table, or the mean and variance of a Gaussian's first variable."""
    if hasattr(posterior, "var"):
        return jnp.stack([posterior.mean[..., 0], posterior.var[..., 0]], -1)
    return posterior.values


def column(cases, name):
    if name in cases.continuous:
        return cases.values[..., cases.continuous.index(name)]
    return cases.codes[..., cases.variables.index(name)]


class Static:
    """A model of fixed variables, two cases of some of them, and a variable to ask about."""

    def __init__(self, model, asked, seen, network=None):
        self.model, self.asked, self.frame = model, asked, pd.DataFrame(seen)
        self.network = model if network is None else network

    def given(self, row):
        return self.model.encode(self.frame) if row is None else self.frame.to_dict("records")[row]

    def answers(self, model, given):
        return {
            "log_partition": model.log_partition(given),
            "log_prob": model.log_prob(given),
            "query": numbers(model.query(self.asked, given)),
            "marginals": numbers(model.marginals(given)[self.asked]),
        }

    def picks(self, model, given):
        draws = column(model.sample(DRAWS, given, seed=0), self.asked)
        return None if self.is_continuous else model.most_probable(given).log_prob, draws.mean(-1)

    @property
    def is_continuous(self):
        return bool(getattr(self.network, "continuous", ()))

    def truth(self, row):
        return Truth(self.network, self.given(row))

    def expected(self, row):
        truth = self.truth(row)
        posterior, log_prob = truth.marginal(self.asked), truth.log_mass - truth.log_z
        return {
            "log_partition": truth.log_mass,
            "log_prob": log_prob,
            "query": posterior,
            "marginals": posterior,
        }


class Relational(Static):
    """A template on some objects, the two cases of one attribute, and the last ground variable of another."""

    def __init__(self, model, objects, asked, name, seen):
        self.model, self.objects, self.network = model, objects, model.ground(objects)
        self.attribute, self.name, self.seen = asked, name, seen
        self.asked = self._ground(asked)[-1]

    def _ground(self, attribute):
        return [name for name in self.network.variables if name.partition("(")[0] == attribute]

    def given(self, row):
        return self.model.encode(self.objects, {self.name: self.seen if row is None else self.seen[row]})

    def _last(self, array, trailing):
        rank = self.asked.count(",") + ("(" in self.asked)
        return array[(..., *[-1] * rank, *[slice(None)] * trailing)]

    def answers(self, model, given):
        return {
            "log_partition": model.log_partition(self.objects, given),
            "log_prob": model.log_prob(self.objects, given),
            "query": model.query(self.objects, self.asked, given).values,
            "marginals": self._last(model.marginals(self.objects, given)[self.attribute].values, 1),
        }

    def picks(self, model, given):
        draws = model.sample(self.objects, DRAWS, given, seed=0).codes[self.attribute]
        return model.most_probable(self.objects, given).log_prob, draws.reshape(*given.worlds, DRAWS, -1)[
            ..., -1
        ].mean(-1)

    def truth(self, row):
        return Truth(
            self.network, dict(zip(self._ground(self.name), np.array(self.seen[row], object).ravel()))
        )


class Temporal(Static):
    """A temporal model, two sequences of one variable, and another variable to ask about at the middle step."""

    def __init__(self, model, hidden, name, seen, **times):
        self.model, self.hidden, self.name, self.seen, self.times = model, hidden, name, np.array(seen), times
        self.steps = self.seen.shape[1]
        self.ahead = {"times": [*times["times"], 5.0]} if times else {"steps": 1}
        self.network = model.unroll(self.steps, **times)
        # A vector is a variable for each of its entries there.
        self.flat = {
            name: f"{name}[0]" if (f"{name}[0]", 0) in self.network.variables else name
            for name in (hidden, name)
        }
        self.asked = self.flat[hidden], 1

    def given(self, row):
        seen = self.seen if row is None else self.seen[row]
        return seen if self.name == "observation" else {self.name: seen}

    def answers(self, model, given):
        return {
            "log_prob": model.log_prob(given, **self.times),
            "filter": numbers(model.filter(given, **self.times)[self.hidden])[..., 1, :],
            "smooth": numbers(model.smooth(given, **self.times)[self.hidden])[..., 1, :],
            "forecast": numbers(model.forecast(given, **self.ahead)[self.hidden])[..., 0, :],
        }

    def picks(self, model, given):
        draws = column(model.sample(DRAWS, given, seed=0, **self.times), self.asked[0])[..., 1]
        return None if self.is_continuous else model.most_probable(given, **self.times).log_prob, draws.mean(
            -1
        )

    def truth(self, row, steps=None, network=None):
        seen = {(self.flat[self.name], t): x for t, x in enumerate(self.seen[row].ravel().tolist()[:steps])}
        return Truth(self.network if network is None else network, seen)

    def expected(self, row):
        longer = self.model.unroll(self.steps + 1, **self.ahead if self.times else {})
        return {
            "log_prob": self.truth(row).log_mass,
            "filter": self.truth(row, 2).marginal(self.asked),
            "smooth": self.truth(row).marginal(self.asked),
            "forecast": self.truth(row, network=longer).marginal((self.asked[0], self.steps)),
        }


def linear(**more):
    return {**LINEAR, "transition_cov": [[0.5, 0.1], [0.1, 0.2]], **more}


def field():
    network = random_network(2, 4)
    joint = network.to_gaussian()
    model = pj.GMRF(joint.information, joint.potential, variables=joint.scope)
    kind = Static(model, 0, {1: [0.5, -1.0]}, network)
    # The field is the network's density, less its constant.
    log_z = (joint.potential @ joint.mean + np.linalg.slogdet(2 * np.pi * joint.cov)[1]) / 2
    kind.expected = lambda row: (
        (own := Static.expected(kind, row)) | {"log_partition": own["log_prob"] + log_z}
    )
    return kind


def chain():
    unary, pairwise = np.cos(np.arange(8)).reshape(4, 2), np.log(MOVE)
    factors = [pj.Factor(t, log_values=scores) for t, scores in enumerate(unary)]
    factors += [pj.Factor([t, t + 1], log_values=pairwise) for t in range(3)]
    return Static(pj.chain(unary, pairwise), 1, {3: [0, 1]}, pj.MarkovNetwork(factors))


def from_zoo(name, asked, seen):
    return lambda: Static(ZOO[name](), asked, seen)


SYMBOLS, NUMBERS = [[0, 1, 1], [1, 0, 1]], [[[0.5], [1.0], [-1.0]], [[2.0], [0.1], [0.3]]]
ILL = [[True, False, True], [False, False, True]]
KINDS = {
    "tables": from_zoo("bayesian-network", "rain", {"grass": [1, 2.5]}),
    "compact CPDs": from_zoo("compact-cpds", "max", {"soft": [0, 1], "tree": [1, 1]}),
    "log-linear": from_zoo("log-linear-model", "c", {"a": ["no", "yes"]}),
    "chain graph": lambda: Static(
        model := ZOO["chain-graph"](), "b", {"c": ["no", "yes"]}, model.to_markov()
    ),
    "Ising grid": from_zoo("ising-grid", 0, {3: [-1, 1]}),
    "chain": chain,
    "Gaussian network": lambda: Static(random_network(2, 4), 0, {1: [0.5, -1.0]}),
    "hybrid network": lambda: Static(random_network(1, 3, 2), "d0", {0: [0.5, -1.0], 2: [1.0, 2.0]}),
    "Gaussian field": field,
    "HMM": lambda: Temporal(pj.HMM([0.6, 0.4], MOVE, MOVE[::-1]), "state", "observation", SYMBOLS),
    "DBN": lambda: Temporal(ZOO["tied-dbn"](), "load", "seen", SYMBOLS),
    "CTBN": lambda: Temporal(ZOO["ctbn"](), "x", "y", SYMBOLS, times=[0, 0.5, 2.0]),
    "LDS": lambda: Temporal(pj.LDS(**linear(transition=MOVE)), "state", "observation", NUMBERS),
    "switching LDS": lambda: Temporal(
        pj.SwitchingLDS(
            mode_initial=[0.4, 0.6], mode_transition=MOVE, **linear(transition=[MOVE, np.eye(2)])
        ),
        "mode",
        "observation",
        NUMBERS,
    ),
    "plates": lambda: Relational(ZOO["plate-model"](), PEOPLE, "Flu", "Ill", ILL),
    "PRM": lambda: Relational(ZOO["prm"](), PEOPLE, "Ill", "Alarm", [0, 1]),
    "Markov logic": lambda: Relational(
        ZOO["markov-logic"](), {"person": ["A", "B"]}, "Mood", "Smokes", [each[:2] for each in ILL]
    ),
}
QUICK = {"tables"}
every_kind = pytest.mark.parametrize("name", KINDS)
compiled_kinds = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in KINDS]
)


@cache
def kind_of(name):
    return KINDS[name]()


def check(kind, answers, picks, rows, tolerance):
    """`rows` is one case's number, or a list of them for a batch."""

    def each(function):
        return np.array([function(row) for row in rows] if isinstance(rows, list) else function(rows))

    expected = {row: kind.expected(row) for row in np.ravel(rows).tolist()}
    for verb, found in answers.items():
        assert_allclose(
            found, truth := each(lambda row, v=verb: expected[row][v]), tolerance, tolerance, err_msg=verb
        )
        assert np.shape(found) == truth.shape, verb
    best, mean = picks
    if best is not None:
        assert_allclose(best, each(lambda row: np.log(kind.truth(row).weights.max())), tolerance, tolerance)
    true_mean, var = each(lambda row: kind.truth(row).mean(kind.asked)).T
    assert (abs(mean - true_mean) <= 5 * np.sqrt(var / DRAWS) + tolerance).all()


@every_kind
@pytest.mark.parametrize("rows", [0, [0, 1]], ids=["one case", "a batch"])
def test_concrete(name, rows):
    kind = kind_of(name)
    given = kind.given(None if rows else 0)
    with jax.enable_x64():
        check(kind, kind.answers(kind.model, given), kind.picks(kind.model, given), rows, 1e-9)


@every_kind
def test_a_plan_is_feasible_and_results_are_of_one_family(name):
    kind = kind_of(name)
    first, more = [kind.objects] if isinstance(kind, Relational) else [], getattr(kind, "times", {})
    model, given = kind.model, kind.given(0)
    assert model.plan(*first, given, **more).feasible
    posteriors = (model.smooth if isinstance(model, pj.TemporalModel) else model.marginals)(
        *first, given, **more
    )
    results = [(posteriors, pj.Marginals)]
    if not kind.is_continuous:
        results.append((model.most_probable(*first, given, **more), pj.MostProbable))
    for result, family in results:
        assert isinstance(result, family) and result.to_pandas().size
        assert repr(jax.tree.map(lambda leaf: leaf, result)) == repr(result)


@compiled_kinds
def test_under_jit(name):
    kind = kind_of(name)
    found = jax.jit(lambda *both: (kind.answers(*both), kind.picks(*both)))(kind.model, kind.given(None))
    assert {each.dtype for each in found[0].values()} == {np.dtype(np.float32)}
    check(kind, *found, [0, 1], 1e-4)


def nudge(rng, leaf):
    """A direction that keeps a parameter valid: zeros stay, a symmetric matrix stays so, and so do a rate's sums."""
    factors, leaf = rng.normal(size=np.shape(leaf)), np.asarray(leaf)
    if leaf.ndim > 1 and leaf.shape[-1] == leaf.shape[-2]:
        factors = factors + factors.mT if np.allclose(leaf, leaf.mT) else factors
        factors = factors[..., :1] if np.allclose(leaf.sum(-1), 0, atol=1e-4) else factors
    return np.where(np.isfinite(leaf), leaf, 0) * factors


@compiled_kinds
def test_under_grad(name):
    """Against differences of the values, which the tests above hold to the truth."""
    kind, rng = kind_of(name), np.random.default_rng(0)
    given = kind.given(None)

    loss = partial(in_all, kind, given=given)
    with jax.enable_x64():
        run, direction = jax.jit(jax.value_and_grad(loss)), jax.tree.map(lambda a: nudge(rng, a), kind.model)
        value, gradient = run(kind.model)
        ahead, behind = (
            run(jax.tree.map(lambda a, d, s=s: a + s * d, kind.model, direction))[0] for s in (1e-6, -1e-6)
        )
        slope = sum(jnp.vdot(g, d) for g, d in zip(jax.tree.leaves(gradient), jax.tree.leaves(direction)))
        assert_allclose(value, loss(kind.model), rtol=1e-9)
        assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5)
        assert abs(slope) > 1e-4


def in_all(kind, model, given):
    return sum(jnp.sin(each).sum() for each in kind.answers(model, given).values())


@pytest.mark.slow
@every_kind
def test_the_gradient_of_a_vmap_over_models_can_be_traced(name):
    kind = kind_of(name)
    models = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), kind.model)
    each = jax.vmap(jax.jit(partial(in_all, kind, given=kind.given(0))))
    gradient = jax.eval_shape(jax.grad(lambda models: each(models).sum()), models)
    assert jax.tree.map(jnp.shape, jax.tree.leaves(gradient)) == jax.tree.map(
        jnp.shape, jax.tree.leaves(models)
    )


@pytest.mark.slow
@every_kind
def test_devices_of_a_shard_map_never_wait_for_a_branch_that_others_skip(name):
    """JAX checks the types on one device as it does on many. `test_meshes.py` checks the numbers, on two."""
    kind, mesh = kind_of(name), jax.sharding.Mesh(jax.devices()[:1], "rows")

    def asking(model, given):
        return in_all(kind, model, given)[None], kind.picks(model, given)

    def sums(jaxpr, apart):
        """For each sum over the devices, whether they may have gone different ways to it."""
        for step in jaxpr.eqns:
            if step.primitive.name.startswith("psum"):
                yield apart
            deciding = {"cond": step.invars[:1], "while": step.invars}.get(step.primitive.name, [])
            for inner in jaxprs_in_params(step.params):
                yield from sums(inner, apart or any(each.aval.manual_axis_type.varying for each in deciding))

    mapped = jax.shard_map(asking, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    program = jax.make_jaxpr(jax.grad(lambda *both: mapped(*both)[0].sum()))(kind.model, kind.given(None))
    assert set(sums(program.jaxpr, False)) == {False}


@pytest.mark.slow
def test_the_gradient_of_a_vmap_is_the_vmap_of_the_gradients():
    kind = kind_of("HMM")
    models = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf**2]), kind.model)
    loss = partial(in_all, kind, given=kind.given(0))
    found = jax.jit(jax.grad(lambda models: jax.vmap(loss)(models).sum()))(models)
    jax.tree.map(partial(assert_allclose, atol=1e-5), found, jax.jit(jax.vmap(jax.grad(loss)))(models))
