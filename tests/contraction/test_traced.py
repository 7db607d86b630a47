"""Derivatives and batches of traced calls on every kernel, against JAX's own of the whole joint table."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pgmjax as pj
from pgmjax.contraction.kernels import careful, costs
from pgmjax.contraction.planning.plan import Plan
from pgmjax.contraction.traced import careful_path, fast_path, primitive
from pgmjax.core.caching import PLANS
from tests.sweeps import slow

SIZES = 2, 3, 2, 4, 3, 2
SCOPES = [[0], [0, 1], [1, 2], [2, 3], [3, 0], [3, 4], [4, 5], [5, 1], [2, 4, 5], [4]]
CODES = np.array([[0, 1], [1, -1], [-1, 2], [1, 0], [0, 0]])


def potentials(*batch, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    return [scale * rng.normal(size=(*batch, *[SIZES[i] for i in scope])) for scope in SCOPES]


def with_zeros(logs):
    """Values, of which some are zero, and so is the whole of one state."""
    values = [np.where(table < -0.9, 0, np.exp(table)) for table in logs]
    values[-1][..., 0] = 0
    return values


def model(tables, field="log_values"):
    return pj.MarkovNetwork([pj.Factor(scope, **{field: table}) for scope, table in zip(SCOPES, tables)])


def joint(tables, field="log_values"):
    values = [jnp.exp(table) if field == "log_values" else table for table in tables]
    return jnp.einsum(*[each for pair in zip(values, SCOPES) for each in pair], list(range(len(SIZES))))


def marginal(whole, *variables):
    return jnp.einsum(whole, list(range(len(SIZES))), list(variables)) / whole.sum()


def seen(whole, codes):
    """The joint table, with zeros where it differs from one row of codes for variables 0 and 4."""
    first, second = [(code < 0) | (jnp.arange(SIZES[v]) == code) for v, code in zip((0, 4), codes)]
    return whole * first.reshape(-1, 1, 1, 1, 1, 1) * second.reshape(1, 1, 1, 1, -1, 1)


def assert_same(ours, theirs, *arguments, rtol=1e-9, atol=1e-11):
    found, expected = jax.jit(ours)(*arguments), jax.jit(theirs)(*arguments)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(b).all()
        assert_allclose(a, b, rtol=rtol, atol=atol)


@pytest.fixture(
    params=["loop", "accelerator", "sliced", *slow("dense", "rows last", "mixed", "careful", "levels")]
)
def kernel(request, monkeypatch):
    """Each way that a call may be lowered, in float64 and in tiles of two rows."""
    kind, choose, evaluate = request.param, fast_path.for_trace, primitive.evaluate
    small = {"dense": 0, "rows last": 0, "mixed": 30}.get(kind, np.inf)

    def forced(*arguments, **named):
        return replace(choose(*arguments, **named), small=small, rows_last=kind == "rows last", tile=2)

    monkeypatch.setattr(fast_path, "for_trace", forced)
    monkeypatch.setattr(fast_path, "_LARGE", 6)
    monkeypatch.setattr(careful_path, "_ROWS", (2, 2))
    if kind in ("accelerator", "levels"):
        monkeypatch.setattr(primitive, "evaluate", lambda call, arrays, _: evaluate(call, arrays, True))
        monkeypatch.setattr(careful_path, "_TURN", (1000, 1000))
        monkeypatch.setattr(costs, "_MOST_DENSE_STEPS", 1000 * (kind == "accelerator"))
    if kind == "careful":
        monkeypatch.setattr(fast_path, "UnderflowGuard", AlwaysInDoubt)
        monkeypatch.setattr(careful, "_MOST_LISTED", 0)
        monkeypatch.setattr(careful, "_SHORT", 2)
    if kind == "sliced":
        fitted = Plan.fitted
        monkeypatch.setattr(Plan, "fitted", lambda plan, *a: replace(fitted(plan, *a), sliced=(1, 3)))
    PLANS.clear()
    with jax.enable_x64():
        yield kind
    PLANS.clear()


class AlwaysInDoubt(fast_path.UnderflowGuard):
    floor = 1e300


@pytest.mark.slow
def test_per_example_potentials(kernel):
    weights = np.arange(5) - 1.0

    def loss(log_z):
        return jax.value_and_grad(lambda w: jax.vmap(log_z)(w) @ weights)

    assert_same(
        loss(lambda w: model(w).log_partition()), loss(lambda w: jnp.log(joint(w).sum())), potentials(5)
    )


@pytest.mark.slow
def test_shared_values_with_zeros_over_cases(kernel):
    weights = np.arange(5) - 1.0

    def ours(w):
        return (
            model(w, "values").log_partition(pj.Cases([0, 4], CODES + np.array([0, 1]) * (CODES == 0)))
            @ weights
        )

    def theirs(w):
        rows = CODES + np.array([0, 1]) * (CODES == 0)
        return jnp.stack([jnp.log(seen(joint(w, "values"), codes).sum()) for codes in rows]) @ weights

    assert_same(jax.value_and_grad(ours), jax.value_and_grad(theirs), with_zeros(potentials()))


@pytest.mark.slow
def test_posteriors_at_zeros_forward_and_in_reverse(kernel):
    def both(posteriors):
        def run(w, direction):
            values, tangents = jax.jvp(posteriors, [w], [direction])
            return values, tangents, jax.vjp(posteriors, w)[1](jax.tree.map(jnp.cos, values))

        return run

    def ours(w):
        return [each.values for each in model(w, "values").marginals(variables=[1, 2, 4]).values()]

    def theirs(w):
        return [marginal(joint(w, "values"), variable) for variable in (1, 2, 4)]

    assert_same(both(ours), both(theirs), with_zeros(potentials()), potentials(seed=1))


@pytest.mark.slow
def test_a_loss_through_the_logarithms_of_a_joint_with_some_tables_shared(kernel):
    def loss(logs):
        def of_all(own, shared):
            return jax.vmap(lambda own: logs([*own, *shared]))(own)[:, 1, ::2].sum()

        return jax.value_and_grad(of_all, (0, 1))

    ours, theirs = lambda w: model(w).query([5, 3]).log_values, lambda w: jnp.log(marginal(joint(w), 5, 3))
    assert_same(loss(ours), loss(theirs), potentials(3)[:4], potentials()[4:])


@pytest.mark.slow
def test_nested_maps_over_models_and_cases(kernel):
    def nested(score):
        over_cases = jax.vmap(score, (None, 0))
        total = jax.value_and_grad(lambda w: (jax.vmap(over_cases, (0, None))(w, CODES) ** 2).sum())
        each = jax.vmap(jax.vmap(jax.grad(score), (0, None)), (None, 0))
        return lambda w: (total(w), each(w, CODES))

    def ours(w, codes):
        return model(w).log_partition(pj.Cases([0, 4], codes[None]))[0]

    assert_same(nested(ours), nested(lambda w, codes: jnp.log(seen(joint(w), codes).sum())), potentials(3))


@pytest.mark.slow
def test_higher_derivatives_in_any_order(kernel):
    def along(found):
        def run(w, u, v):
            def moved(t):
                return found([a + t[0] * b + t[1] ** 2 * c for a, b, c in zip(w, u, v)])

            at = jnp.array([0.1, 0.2])
            return jax.hessian(moved)(at), jax.jacrev(jax.jacrev(moved))(at)

        return run

    def ours(w):
        return model(w).log_partition() * model(w).query(3).log_values[1]

    def theirs(w):
        return jnp.log(joint(w).sum()) * jnp.log(marginal(joint(w), 3)[1])

    assert_same(along(ours), along(theirs), *[potentials(seed=seed) for seed in range(3)], rtol=1e-7)


def test_best_states_under_vmap(kernel):
    tables = potentials(5)
    best = jax.jit(jax.vmap(lambda w: model(w).most_probable().cases.codes))(tables)
    assert_array_equal(best.T, np.unravel_index(jax.vmap(joint)(tables).reshape(5, -1).argmax(1), SIZES))


@pytest.mark.slow
def test_float32_at_any_scale_with_masks_and_offsets():
    scales = np.array([1, 1, 5, 20, 100, 1000, 1, 1, 1])
    tables = [table * scales.reshape(-1, *[1] * (table.ndim - 1)) for table in potentials(len(scales))]
    tables[1][-3, 0], tables[2][-2, 1], tables[3][-1] = -1e9, -np.inf, -1e9
    tables = [table.astype(np.float32) for table in tables]

    def answers(w):
        logs = model(w).marginals()[3].log_values
        return model(w).log_partition(), logs, jax.grad(lambda w: model(w).log_partition())(w)

    log_z, logs, gradients = jax.jit(jax.vmap(answers))(tables)
    for row in range(len(scales)):
        exact = model([table[row] for table in tables])
        assert_allclose(log_z[row], exact.log_partition(), rtol=1e-6)
        assert_allclose(logs[row], exact.marginals()[3].log_values, rtol=1e-5, atol=1e-5)
        for scope, gradient in zip(SCOPES, gradients):
            expected = exact.query(scope).values
            assert_allclose(gradient[row], expected, atol=2e-6 * scales[row])
            assert not gradient[row][exact.query(scope).log_values == -np.inf].any()


@pytest.mark.parametrize("small", [0, np.inf])
def test_a_state_that_sinks_out_of_range_and_comes_back(small, monkeypatch):
    choose = fast_path.for_trace
    monkeypatch.setattr(fast_path, "for_trace", lambda *a, **k: replace(choose(*a, **k), small=small))
    PLANS.clear()

    def log_z(fields):
        same = pj.FactorBlock([[at, at + 1] for at in range(11)], np.eye(2))
        return pj.MarkovNetwork(
            [pj.FactorBlock(np.arange(12)[:, None], log_values=fields), same]
        ).log_partition()

    depths = np.array([0, 5, 10, 14, 17, 20, 25, 40, 300.0])
    signs = np.array([[1, 0]] * 3 + [[0, 1]] * 6 + [[1, 0]] * 3)
    totals, gradients = jax.jit(jax.vmap(jax.value_and_grad(log_z)))(-depths[:, None, None] * signs)
    assert_allclose(totals, np.log(2) - 6 * depths, rtol=1e-6)
    assert_allclose(gradients, 0.5, rtol=1e-4)
    PLANS.clear()


def pair(scores):
    return pj.MarkovNetwork([pj.Factor("a", log_values=scores), pj.Factor(["a", "b"], log_values=np.eye(3))])


@pytest.mark.slow
def test_cross_entropy_beside_a_masked_state_and_of_one():
    masks = np.array([-90.0, -800, -1e9, -np.inf])
    scores = np.column_stack([0 * np.ones(4), 0.5 * np.ones(4), masks])
    loss = jax.jit(jax.vmap(jax.value_and_grad(lambda s, at: -pair(s).marginals()["a"].log_values[at])))
    assert_allclose(loss(scores, np.zeros(4, int))[1], [[-0.622459, 0.622459, 0]] * 4, atol=1e-5)
    losses, gradients = loss(scores, np.full(4, 2))
    assert_allclose(losses, np.log(1 + np.exp(0.5)) - masks, rtol=1e-6)
    assert_allclose(gradients[:2], [[0.377541, 0.622459, -1]] * 2, atol=1e-4)
    outside = jax.grad(lambda s: -jax.vmap(lambda s: pair(s).query("a"))(s).log_values[:, 0].sum())
    assert_allclose(jax.jit(outside)(scores), [[-0.622459, 0.622459, 0]] * 4, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"executor": "jax"}, {"dtype": "float32"}, {"memory_limit": 1500}])
def test_concrete_posteriors_have_true_logarithms(settings):
    tables = potentials()
    tables[0] = np.array([0, -800.0])
    whole = sum(t.reshape([SIZES[i] if i in s else 1 for i in range(6)]) for s, t in in_order(tables))
    expected = np.logaddexp.reduce(whole.reshape(2, -1), 1) - np.logaddexp.reduce(whole, None)
    with pj.options(**settings):
        for posterior in (
            model(tables).query(0),
            model(tables).marginals()[0],
            model(tables).query([0, 4]).sum_out(4),
        ):
            assert_allclose(posterior.log_values, expected, rtol=1e-6, atol=1e-6)
            assert_allclose(posterior.values, [1, 0], atol=1e-6)


def in_order(tables):
    return [(scope, table.transpose(np.argsort(scope))) for scope, table in zip(SCOPES, tables)]


def test_a_mapped_axis_stays_within_the_memory_limit():
    cells = np.arange(64).reshape(8, 8)
    edges = np.concatenate([np.stack([c[:-1].ravel(), c[1:].ravel()], 1) for c in (cells, cells.T)])

    def log_z(coupling):
        with pj.options(memory_limit=2**19):
            return pj.MarkovNetwork([pj.FactorBlock(edges, log_values=coupling * np.eye(2))]).log_partition()

    compiled = jax.jit(jax.vmap(jax.grad(log_z))).lower(np.zeros(4096, np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**19 + 4096 * 64


@pytest.mark.parametrize("gap", [80.0, 1e4])
def test_a_shared_table_with_an_entry_too_small_for_the_fast_path(gap):
    cases, logs = pj.Cases(["a", "b"], [[0, 1], [1, 0], [-1, 0], [1, -1]]), np.array([[0.3, 0], [-gap, 0]])

    def loss(logs):
        model = pj.MarkovNetwork([pj.Factor(["a", "b"], log_values=logs), pj.Factor("a", [1, 2])])
        return model.log_partition(cases) @ np.arange(1.0, 5)

    gradient, moved = jax.jit(lambda logs: jax.jvp(jax.grad(loss), [logs], [jnp.ones_like(logs)]))(logs)
    # Each row has one state that is all but certain, and a shift of the whole table moves no posterior.
    assert_allclose(gradient, [[3, 1], [2, 4]], rtol=1e-5)
    assert_allclose(moved, 0, atol=1e-5)


def test_forward_mode_doubts_the_rows_whose_totals_are_doubted():
    cases, logs = pj.Cases(["a"], [[0], [1]]), np.array([[0.0, -200], [-300, -301]])

    def log_z(logs):
        return pj.MarkovNetwork([pj.FactorBlock([["a", "b"], ["b", "c"]], log_values=logs)]).log_partition(
            cases
        )

    # A shift of the table that both factors share moves each total twice as far.
    assert_allclose(jax.jit(lambda logs: jax.jvp(log_z, [logs], [jnp.ones_like(logs)])[1])(logs), 2, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["complete case", "plate", "best path"])
def test_second_derivatives_through_a_probability_whose_square_underflows(kind):
    def log_prob(score):
        row = jax.nn.softmax(score * np.array([0.0, 1]))
        if kind == "complete case":
            return pj.BayesianNetwork([pj.TableCPD("a", [], row)]).log_prob({"a": 1})
        if kind == "plate":
            plate = pj.PlateModel([pj.Attribute("A", "x", [0, 1])], [pj.TableCPD("A(i)", [], row)])
            return plate.log_prob({"x": 1}, {"A": [1]})
        return score + pj.HMM(row, np.eye(2), np.eye(2)).most_probable([1]).log_prob

    # Each is the score itself, to within e**-60.
    assert_allclose(jax.jit(jax.value_and_grad(jax.grad(log_prob)))(-60.0), [1, 0], atol=1e-5)
    assert_allclose(jax.jit(jax.hessian(log_prob))(-60.0), 0, atol=1e-5)


def test_the_gradient_by_tables_that_no_step_reads():
    # The weights are of observed variables, so they are scalars beside the contraction that the gate needs.
    causes = [pj.TableCPD(name, [], [0.5, 0.5]) for name in "abh"]
    bn = pj.BayesianNetwork([*causes, pj.NoisyOr("y", list("abh"), [0.3, 0.6, 0.2])])

    def log_prob(scores):
        return bn.log_prob({"a": 1, "b": 0, "y": 1}, log_likelihood=dict(zip("ab", scores)))

    assert_allclose(jax.jit(jax.grad(log_prob))(np.eye(2)), [[0, 1], [1, 0]])
