"""The source keeps to its layers."""

import ast
import graphlib
import re

import pytest

from keysift.cpu import jit
from keysift.cuda import headers

PACKAGE = headers.PACKAGE
LAYERS = [
    {"core", "errors"},
    {"cpu"},
    {"cuda"},
    {"backends"},
    {"storage"},
    {"container"},
    {"hashing", "merging", "packing", "queueing", "selection", "sampling"},
    {"distributed", "jax"},
    {"nn"},
    {"__init__"},
    {"diagnosis"},
    {"__main__"},
]


def imports_of(path):
    """Returns the files of keysift that a file imports, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {f"{alias.name}.*" for alias in node.names}
    found = set()
    for top, *parts in (name.split(".") for name in names):
        if top == "keysift":
            bases = PACKAGE.joinpath(*parts), PACKAGE.joinpath(*parts[:-1])
            files = [file for base in bases for file in (base.with_suffix(".py"), base / "__init__.py")]
            found.add(next(file for file in files if file.exists()))
    return found - {path}


@pytest.fixture(scope="module")
def graph():
    return {path: imports_of(path) for path in PACKAGE.rglob("*.py")}


def test_imports_form_no_circle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_imports_run_down(graph):
    def part(path):
        return path.relative_to(PACKAGE).parts[0].removesuffix(".py")

    layer = {name: height for height, names in enumerate(LAYERS) for name in names}
    edges = {(part(path), part(imported)) for path in graph for imported in graph[path]}
    assert not [(user, used) for user, used in edges if user != used and layer[used] >= layer[user]]


def test_all_headers_compile_as_one_unit(offline_gpu, tmp_path):
    files = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.cuh"))
    (unit := tmp_path / "all.cuh").write_text("".join(f'#include "{file}"\n' for file in files))
    offline_gpu.load(str(unit), "ks::merging::find_disorder<f32, true>")
    for file in files:
        family = file.split("/")[0]
        namespace = "ks" if family == "cuda" else f"ks::{family}"
        assert re.findall(r"^namespace (\S+) \{", (PACKAGE / file).read_text(), re.MULTILINE) == [namespace], file


def test_a_cpu_kernel_is_recompiled_when_what_it_inlines_changes(graph):
    kernels = [path for path in graph if re.search(r"@jit\.|jit\.(kernel|parallel)\(", path.read_text())]
    assert len(kernels) > 10
    for path in kernels:
        used = {file for file in graph[path] if file.name != "__init__.py" and "backends" not in file.parts}
        assert used <= set(jit.dependencies(path)), path
