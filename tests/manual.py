"""Runs the code in the README and the manual. As a program, it runs the pages that need neither PyTorch nor JAX."""

import doctest
import os
import re
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def assert_examples_hold(test):
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test, clear_globs=False).failed == 0


def blocks_of(page):
    return re.findall(r"^```(python|pycon)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_page(page):
    names = {"__name__": "__main__"}
    for language, block in blocks_of(page):
        if language == "pycon" or block.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, names, page.name, str(page), 0)
            assert_examples_hold(test)
            names = test.globs
        else:
            exec(compile(block, page.name, "exec"), names)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for page in PAGES:
            if (blocks := blocks_of(page)) and not re.search(r"(import|from) (torch|jax)", str(blocks)):
                run_page(page)
                print(f"{page.name} runs")
        os.chdir(ROOT)
