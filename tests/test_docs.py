"""Every example in the manual and in the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from functools import partial
from pathlib import Path

import jax
import networkx as nx
import pytest

import pgmjax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "example"}
    with jax.numpy_rank_promotion("allow"):
        for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(compile(block, page.name, "exec"), names)
    for link in re.findall(r"\]\(([\w./-]+\.md)[#)]", text):
        assert (page.parent / link).exists(), link


def test_the_docstrings_examples_hold():
    names = [
        each.name for each in pkgutil.walk_packages(pgmjax.__path__, "pgmjax.") if "__main__" not in each.name
    ]
    public = {name: getattr(pgmjax, name) for name in pgmjax.__all__}
    extra = {**vars(pgmjax.graph), **public, "pj": pgmjax, "nx": nx, "partial": partial}
    results = [
        doctest.testmod(module, globs=extra | vars(module)) for module in map(importlib.import_module, names)
    ]
    assert sum(result.attempted for result in results) and not sum(result.failed for result in results)
