"""The code in the README, the manual and the docstrings runs, and every public name is documented."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import keysift as ks
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


def assert_examples_hold(test):
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test, clear_globs=False).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for language, block in re.findall(r"^```(python|pycon)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "pycon" or block.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, names, page.name, str(page), 0)
            assert_examples_hold(test)
            names = test.globs
        else:
            exec(compile(block, page.name, "exec"), names)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("module", WITH_EXAMPLES)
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
