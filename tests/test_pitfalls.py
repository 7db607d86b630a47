"""One small case for each kind of fault that users of other libraries have met, with values from enumeration."""

import json
from itertools import combinations
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj

CASES = {
    case["id"]: case for case in json.loads((Path(__file__).parent / "data" / "pitfalls.json").read_text())
}


def build(name):
    model = CASES[name]["model"]
    if model["type"] == "mn":
        return pj.MarkovNetwork(
            [pj.Factor(t["scope"], t["values"]) for t in model["tables"]], model["variables"]
        )
    cpds = [pj.TableCPD(t["scope"][-1], t["scope"][:-1], t["values"]) for t in model["tables"]]
    return pj.BayesianNetwork(cpds, model["variables"])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("executor", "dtype", "tolerance"),
    [("numpy", "float64", 1e-10), ("numpy", "float32", 1e-3), ("jax", "float64", 1e-10)],
)
def test_the_right_value(name, executor, dtype, tolerance):
    model = build(name)
    for check in CASES[name]["checks"]:
        given, expected = check["evidence"], check["expected"]
        with pj.options(executor=executor, dtype=dtype):
            if check["op"] == "posterior":
                assert_allclose(model.query(check["query"], given).values, expected, rtol=tolerance)
            elif check["op"] == "log_mass":
                assert_allclose(model.log_partition(given), float(expected), rtol=tolerance, atol=1e-14)
            else:
                best = model.most_probable(given, variables=check["query"])
                assert best.assignment == expected
                assert_allclose(np.exp(best.log_prob), check["probability"], rtol=tolerance)


@pytest.mark.parametrize("name", ["many-findings", "partition-overflow"])
def test_the_range_cases_in_a_float32_trace(name):
    checks = {check["op"]: check for check in CASES[name]["checks"]}
    asked, given = checks["posterior"]["query"], checks["posterior"]["evidence"]
    posterior, mass = jax.jit(lambda m: (m.query(asked, given), m.log_partition(given)))(build(name))
    assert_allclose(posterior.values, checks["posterior"]["expected"], rtol=1e-3)
    assert_allclose(mass, checks["log_mass"]["expected"], rtol=1e-6)


def test_a_transposed_table_is_refused():
    with pytest.raises(pj.ModelError, match=r"hum.*gear=0.*1\.5.*transpose"):
        pj.TableCPD("hum", ["gear"], [[0.9, 0.4, 0.2], [0.05, 0.5, 0.2], [0.05, 0.1, 0.6]])


def test_a_label_is_never_a_position():
    model = build("label-vs-index")
    with pytest.raises(pj.EvidenceError, match=r"stars: 0 is not a state \(1, 2, 3\)"):
        model.query("back", {"stars": 0})
    assert_allclose(model.query("back", pd.DataFrame({"stars": [2.0, np.nan]}))["TRUE"], [0.45, 0.58])


@pytest.mark.parametrize("asked", ["moth", "cat"])
def test_impossible_evidence_raises_even_away_from_the_query(asked):
    with pytest.raises(pj.ImpossibleEvidence, match="power=no, lamp=yes"):
        build("impossible-evidence").query(asked, {"power": "no", "lamp": "yes"})


def test_among_many_cases_only_the_impossible_row_is_marked():
    frame = pd.DataFrame({"power": ["yes", "no"], "lamp": ["yes", "yes"]}, index=["first", "second"])
    with pytest.warns(pj.ImpossibleRowsWarning, match="1 of 2 rows: second") as caught:
        posterior = build("impossible-evidence").query("cat", frame)
    assert [each.filename for each in caught] == [__file__]
    assert_allclose(posterior.values, [[0.7, 0.3], [np.nan, np.nan]])


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, ""])
def test_gaps_are_summed_out_row_by_row(gap):
    model, checks = build("rows-with-gaps"), CASES["rows-with-gaps"]["checks"]
    frame = pd.DataFrame(
        [{name: check["evidence"].get(name, gap) for name in model.variables} for check in checks]
    )
    for each in frame, frame.astype(object), frame.astype("category"), frame.astype("string"):
        assert_allclose(model.log_prob(each), [check["expected"] for check in checks], atol=1e-14)


def test_memory_is_estimated_before_allocating_and_after_the_evidence():
    model = pj.MarkovNetwork([pj.Factor(pair, [[1.1, 1], [1, 1.08]]) for pair in combinations(range(40), 2)])
    with pj.options(memory_limit=64 * 2**20):
        with pytest.raises(
            pj.TooLarge, match=r"[GT]iB and about 2\^4\d multiply-adds, and the memory limit is 64 MiB"
        ):
            model.query(0)
        posterior = model.query(0, {i: i % 2 for i in range(12, 40)})
    assert_allclose(posterior.values, [0.6523456397354299, 0.3476543602645689])
