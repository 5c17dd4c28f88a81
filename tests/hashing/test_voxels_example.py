import collections
import sys

import numpy as np
import pytest

example = pytest.importorskip("examples.voxels", reason="needs PyTorch")


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["voxels.py", *map(str, arguments)])
    example.main()


def test_it_agrees_with_a_dict(torch_backend):
    points = example.rough_sphere(3000)
    members = collections.defaultdict(list)
    for point in points:
        members[tuple(np.floor(point / 0.25).astype(int))].append(point)
    rows = {cell: row for row, cell in enumerate(members)}

    voxels, means, neighbours = map(torch_backend.numpy, example.voxelize(torch_backend.array(points), 0.25))
    np.testing.assert_array_equal(voxels, list(members))
    np.testing.assert_allclose(means, [np.mean(group, axis=0) for group in members.values()], rtol=1e-12)
    expected = [[rows.get(tuple(np.add(cell, offset)), -1) for offset in example.OFFSETS] for cell in members]
    np.testing.assert_array_equal(neighbours, expected)


@pytest.mark.parametrize("dtype", ["f4", ">f8", "i2"])
def test_it_reads_a_file(tmp_path, monkeypatch, capsys, dtype):
    np.save(tmp_path / "cloud.npy", np.array([[0, 0, 0], [1, 1, 1], [2, 0, 0], [-9, 0, 0]], dtype, order="F"))
    run_main(monkeypatch, tmp_path / "cloud.npy", "--size", 2)
    output = capsys.readouterr().out
    assert "4 points in 3 voxels" in output and "mean at [0.5, 0.5, 0.5]" in output and "1.7 of" in output


@pytest.mark.parametrize(
    ("content", "size", "message"),
    [
        (b"x,y,z\n1,2,3\n", 1, "numpy.save"),
        (np.zeros((3, 2)), 1, "rows of x, y and z"),
        (np.array([[0, 0, 0], [0, np.nan, 0]]), 1, "row 1 of"),
        (np.ones((1, 3)), 0, "--size must be more"),
        (np.full((1, 3), 1e12), 1, "--size must be more"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, content, size, message):
    path = tmp_path / "cloud.npy"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)
    with pytest.raises(SystemExit):
        run_main(monkeypatch, path, "--size", size)
    assert message in capsys.readouterr().err
