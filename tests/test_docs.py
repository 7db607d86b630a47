"""Every example in the manual and in the docstrings runs, and its links hold."""

import doctest
import importlib
import json
import pkgutil
import re
from functools import partial
from pathlib import Path

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import pgmjax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# The pages whose examples compile longest.
SLOW = {"approximate", "crfs", "extending", "grammars"}
LOOSE = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PAGES],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "example"}
    runner, report = doctest.DocTestRunner(optionflags=LOOSE), []
    with jax.numpy_rank_promotion("allow"):
        for block in re.finditer(r"^```(python|pycon)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if block[1] == "python":
                exec(compile(block[2], page.name, "exec"), names)
                continue
            line = text.count("\n", 0, block.start(2))
            session = doctest.DocTestParser().get_doctest(block[2], {}, page.name, page.name, line)
            session.globs = names
            runner.run(session, out=report.append, clear_globs=False)
    assert not runner.failures, "".join(report)


def prose_of(path):
    """The Markdown of a page or a notebook, without its code blocks."""
    text = path.read_text()
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors_of(path):
    """What GitHub makes of each heading."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *NOTEBOOKS], ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_a_notebook_is_saved_with_the_outputs_of_one_clean_run(notebook):
    text = notebook.read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert outputs and not any(
        each["output_type"] == "error" or each.get("name") == "stderr" for each in outputs
    )
    assert len(text) < 300_000


def test_the_docstrings_examples_hold():
    names = [
        each.name for each in pkgutil.walk_packages(pgmjax.__path__, "pgmjax.") if "__main__" not in each.name
    ]
    public = {name: getattr(pgmjax, name) for name in pgmjax.__all__}
    extra = {**vars(pgmjax.graph), **public, "pj": pgmjax, "nx": nx, "partial": partial}
    extra |= {"np": np, "pd": pd, "jax": jax, "jnp": jax.numpy}
    results = [
        doctest.testmod(module, globs=extra | vars(module), optionflags=LOOSE)
        for module in map(importlib.import_module, names)
    ]
    assert sum(result.attempted for result in results) and not sum(result.failed for result in results)
