import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pgmjax as pj
from pgmjax.cli import demo
from pgmjax.cli.entry import parse
from tests.io.samples import write

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("words", [["--help"], ["score", "--help"]])
def test_help_imports_no_array_library(words):
    command = [sys.executable, "-X", "importtime", "-m", "pgmjax", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage: pgmjax")
    imported = set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE))
    assert "pgmjax.cli" in imported
    assert not imported & {"jax", "numpy", "pandas"}


@pytest.mark.slow
def test_a_closed_pipe_is_quiet(pgmjax, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "pgmjax", "query", tmp_path / "garden.bif"]
    done = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("infer", "invalid choice"),
        ("query", "required: MODEL. See 'pgmjax query --help'"),
        ("query missing.bif", "cannot read missing.bif"),
        ("plan garden.bif --memory-limit lots", "not a size like 512M"),
        ("plan garden.bif --memory-limit 0", "not a size"),
        ("plan garden.bif --work-limit nan", "not a positive number"),
    ],
)
def test_bad_arguments_get_one_line(pgmjax, line, cause):
    assert cause in pgmjax(line).complaint()


@pytest.mark.parametrize(
    ("text", "size"), [("1000", 1000), ("1e9", 1e9), ("512M", 2**29), ("1.5 GiB", 3 * 2**29)]
)
def test_memory_limits_take_units(text, size):
    assert parse(["plan", "a.bif", "--memory-limit", text]).memory_limit == size


def test_a_model_over_the_limits_gets_one_line(pgmjax, tmp_path):
    pairs = [(a, b) for a in range(16) for b in range(a)]
    scopes = " ".join(f"2 {a} {b}" for a, b in pairs)
    write(tmp_path, "dense.uai", f"MARKOV 16 {'2 ' * 16} {len(pairs)} {scopes} {'4 2 1 1 2 ' * len(pairs)}")
    assert pgmjax("solve dense.uai --task PR").status == 0
    complaint = pgmjax("solve dense.uai --task PR --memory-limit 20K --work-limit 100").complaint()
    assert "raise --memory-limit or --work-limit" in complaint


def test_plan_prints_the_cost(pgmjax):
    text = f"MarkovNetwork: 4 variables, 4 factors\n{pj.load('field.uai').plan()}\n"
    assert pgmjax("plan field.uai") == (0, text, "")


def test_plan_does_not_prune_a_bayesian_network_away(pgmjax):
    assert int(re.search(r"(\d+) multiply-adds", pgmjax("plan garden.bif").out)[1]) >= 12


def test_the_demo_shows_posteriors_a_batch_a_right_gradient_and_training(pgmjax, monkeypatch):
    monkeypatch.setattr(demo, "ROWS", 5000)
    status, out, err = pgmjax("demo")
    assert (status, err) == (0, "")

    def number(before):
        return float(re.search(rf"{before} +(-?[\d.]+)", out)[1])

    assert number("furred") == pytest.approx(demo.espresso().query("scale", demo.GIVEN)["furred"], rel=1e-5)
    assert "5,000 cases" in out
    assert 80 < number("sampled state in") < 95
    assert number("jax.grad") == pytest.approx(number("finite differences"), abs=2e-4)
    assert number("jax.grad") > 1
    assert number("weight of a pixel") == pytest.approx(demo.NOISE**-2, abs=0.07)
    assert number("coupling") == pytest.approx(demo.COUPLING, abs=0.07)
