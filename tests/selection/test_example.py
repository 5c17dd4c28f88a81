"""The two graph examples and their reader of edge lists."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

EDGES = [[35, 35, -4], [1033, 2**62, 35]]
WEIGHTS = [0.5, -2, 1250]


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


@pytest.fixture
def read(tmp_path):
    def call(content):
        path = tmp_path / "edges"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        columns = importlib.import_module("edge_list").read_edges(path)
        return [column.tolist() for column in columns if column is not None]

    return call


def table(separator, columns=EDGES):
    return "".join(separator.join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


@pytest.mark.parametrize("separator", [" ", "   ", "\t", "\t\t", ",", ", ", ";", " ; ", "|"], ids=repr)
def test_separators(read, separator):
    assert read(table(separator)) == EDGES
    assert read(f"from{separator}to{separator}Weight\n" + table(separator, [*EDGES, WEIGHTS])) == [*EDGES, WEIGHTS]


@pytest.mark.parametrize(
    "content",
    [
        "# Nodes: 4 Edges: 3\n% 1 2\n\n" + table(" ").replace("\n", " # 1 2\n\n"),
        "sep=;\nCitations;;\n;;\nciting paper;cited paper;\n" + table(";").replace("\n", ";\r\n") + ";;\n",
        "Größe\n".encode("cp1252") + table(",").encode(),
        table("\t").encode("utf-16"),
        table(",").encode("utf-8-sig"),
        table(",", [[f'"{node}.0"' for node in column] for column in EDGES]),
        "Target,Type,Source\n" + table(",", [EDGES[1], ["Directed"] * 3, EDGES[0]]),
        ",a,b\n" + table(",", [range(3), *EDGES]),
    ],
    ids=["comments", "spreadsheet", "cp1252", "utf-16", "mark", "quoted floats", "named columns", "pandas index"],
)
def test_forms(read, content):
    assert read(content) == EDGES


@pytest.mark.parametrize("separator", [";", "\t", " "], ids=repr)
def test_decimal_commas(read, separator):
    assert read(table(separator, [*EDGES, ["0,5", "-2", "1,25e3"]])) == [*EDGES, WEIGHTS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("source,target\n", "no edges"),
        ("ann bob\n", "no edges"),
        (b"\x1f\x8b\x08\x00", "not a text file"),
        ("%%MatrixMarket matrix\n9 9 1\n1 2 3\n", "Matrix Market"),
        ("1" * 200_000, "not an edge list"),
        ("1 2\n3\n", "line 2 has 1 columns"),
        ("1 2\n3 x\n", "line 2: an id"),
        ("1 2\n1.000 3\n", "line 2: an id"),
        (f"1 {2**63}\n", "line 1: an id"),
        ("#N/A,2\n3,4\n", "line 1: .* neither"),
        ("\t2\n3\t4\n", "line 1: .* neither"),
        ("1 2 3 4\n", "add a header"),
        ("\tsource\ttarget\n0\t5\t6\n", "the header names 2"),
        ("1;2;n/a\n", "line 1: a weight"),
        ("1;2;7\n1;3;1,250\n", "line 2: the comma"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("weighted", [False, True])
def test_keeps_what_pandas_keeps(rng, tmp_path, monkeypatch, capsys, weighted):
    edges = pd.DataFrame(rng.choice(rng.integers(10**12, size=40), (300, 2)), columns=["source", "target"])
    if weighted:
        edges["weight"] = rng.integers(9, size=300) / 4
    edges.to_csv(tmp_path / "in.csv", index=False)
    arguments = ["", str(tmp_path / "in.csv"), "-k", "3", "--output", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", arguments)
    main = importlib.import_module("sparsify_graph").main
    main()

    scores = edges.weight if weighted else edges.target.map(pd.concat([edges.source, edges.target]).value_counts())
    expected = edges[scores.groupby(edges.source).rank(method="first", ascending=False) <= 3]
    assert f"300 edges; kept {len(expected)}," in capsys.readouterr().out
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "out"), expected.to_numpy())
    with pytest.raises(SystemExit, match="File exists"):
        main()


def test_minibatches_are_subgraphs(torch_backend, rng):
    example, (sources, targets) = importlib.import_module("neighbour_sampling"), 7 * rng.integers(300, size=(2, 700))
    graph = example.build_graph(sources, targets, None, torch_backend.device)
    sampler, seen = example.Sampler(graph, 8, [3, 2], seed=0), []
    for _ in range(2):
        sampler.sample(torch_backend.array(np.arange(5)))
        nodes, *hops = map(torch_backend.numpy, (sampler.nodes, *sampler.hops))
        names, found = torch_backend.numpy(graph.names)[nodes[nodes >= 0]], 5
        assert nodes[:5].tolist() == [0, 1, 2, 3, 4]
        for fanout, hop in zip([3, 2], hops, strict=True):
            for name, ids in zip(names[:found], hop, strict=False):
                neighbours, drawn = {*targets[sources == name], *sources[targets == name]}, set(names[ids[ids >= 0]])
                assert drawn <= neighbours
                assert len(drawn) == min(fanout, len(neighbours))
            assert (hop[found:] == -1).all()
            found = max(found, hop.max() + 1)
        assert len(set(names)) == len(names) == found
        seen.append(names.tolist())
    assert seen[0] != seen[1]


def test_neighbour_sampling_reads_weights(torch_backend, tmp_path, monkeypatch, capsys):
    (tmp_path / "in.csv").write_text("from;to;weight\n5;6;1\n6;5;1\n6;7;0\n")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "in.csv"), "--device", torch_backend.device])
    importlib.import_module("neighbour_sampling").main()
    output = capsys.readouterr().out
    assert "3 nodes, 4 directed edges" in output
    assert "3 nodes and 2 + 2 edges" in output
