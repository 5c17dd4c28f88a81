"""The code in the README, the manual and the docstrings runs, and every public name is documented."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import keysift as ks
from tests.manual import PAGES, assert_examples_hold, run_page
from tests.processes import ROOT

WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    run_page(page)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_the_oldest_versions_that_are_tested_are_those_declared():
    declared = re.search(r"^dependencies = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    for name, version in re.findall(r'"([\w-]+)>=([\d.]+)"', declared):
        assert f"\n{name}=={version}.0" in (ROOT / "tests" / "oldest.txt").read_text()


@pytest.mark.parametrize("module", [*WITH_EXAMPLES, "keysift.nn"])
def test_docstring_examples(module):
    for test in doctest.DocTestFinder().find(importlib.import_module(module), extraglobs={"ks": ks, "np": np}):
        assert_examples_hold(test)


@pytest.mark.parametrize("module", ["keysift", "keysift.nn", "keysift.jax", "keysift.distributed"])
def test_public_names_have_an_example_and_say_whether_they_wait(module):
    module = importlib.import_module(module)
    for name in module.__all__:
        public = getattr(module, name)
        if inspect.isclass(public) and issubclass(public, Exception | tuple):
            assert public.__doc__, name
        else:
            assert ">>>" in public.__doc__ and "wait" in public.__doc__.lower(), name
