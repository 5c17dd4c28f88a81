"""Every way to copy a container gives one that behaves the same from then on."""

import collections
import copy
import io
import pickle

import numpy as np
import pytest

import keysift as ks
from tests import processes
from tests.backends import bfloat16, random_values
from tests.integration.calls import CONTAINERS, Pair, assert_same_trees, batch, new_container

Point = collections.namedtuple("Point", "x y")


def through_file(container, backend, folder):
    ks.save(container, folder / "saved")
    device = ks.load(folder / "saved").device
    assert device == backend.device if backend.library == "cupy" else "cpu" in str(device).lower()
    return ks.load(folder / "saved", device=backend.device)


def through_torch(container, backend, folder):
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    torch.save({"inside": [container]}, file)
    return torch.load(io.BytesIO(file.getvalue()))["inside"][0]


WAYS = {
    "file": through_file,
    "torch.load": through_torch,
    "pickle": lambda container, *_: pickle.loads(pickle.dumps(container)),
    "deepcopy": lambda container, *_: copy.deepcopy(container),
    "to": lambda container, backend, _: container.to("cpu").to(backend.device),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("grow", [False, True])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_copy_goes_on_as_the_original_does(backend, rng, tmp_path, name, grow, way):
    step, original = CONTAINERS[name][0], new_container(name, backend, 100, grow)
    first, second = ([backend.array(array) for array in batch(rng, 200)] for _ in range(2))
    step(original, *first)
    copied = WAYS[way](original, backend, tmp_path)
    assert type(copied) is type(original) and copied.device == original.device
    assert_same_trees(backend, step(copied, *second), step(original, *second))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CONTAINERS)
def test_an_unsettled_container_stays_open(backend, rng, tmp_path, name, way):
    if way in ("file", "to") and backend.device != "cpu":
        pytest.skip("a device settles the library")
    original = getattr(ks, name)()
    copied = pickle.loads(pickle.dumps(original)) if way == "file" else WAYS[way](original, backend, tmp_path)
    keys = backend.array([3, 1], np.int16)
    copied.push(keys) if name == "PriorityQueue" else copied.insert(keys, *[1] * (name == "HashMap"))
    assert backend.numpy(copied.size) == 2 and len(original) == 0


@pytest.mark.parametrize("dtype", [np.dtype("u8"), bfloat16, np.dtype("f2"), np.dtype("i1")], ids=str)
def test_bits_shapes_and_freezing_survive(backend, rng, tmp_path, dtype):
    m = ks.HashMap(key_shape=(2,))
    m.insert(backend.array(random_values(rng, (50, 2), dtype)), backend.array(random_values(rng, (50, 3), dtype)))
    m.freeze()
    for way in ("file", "pickle"):
        loaded = WAYS[way](m, backend, tmp_path)
        assert loaded.frozen
        assert_same_trees(backend, loaded.items(), m.items())


def test_the_classes_of_values_come_back_or_are_imitated(tmp_path):
    Local = collections.namedtuple("Local", "z")
    q = ks.PriorityQueue()
    q.push([1.0], {"a": Pair(Point([1], [2.0]), None), 7: [Local([True]), np.ones((1, 2))]})
    ks.save(q, tmp_path / "saved")
    values = ks.load(tmp_path / "saved").pop(1).values
    assert (type(values["a"]), type(values["a"].near), values["a"].far) == (Pair, Point, None)
    assert (values["a"].near.y.tolist(), values[7][0].z.tolist(), values[7][1].tolist()) == ([2.0], [True], [[1, 1]])


@pytest.mark.parametrize("imports", ["keysift, torch", "torch, keysift"])
def test_default_torch_load_in_a_new_process(torch_backend, tmp_path, imports):
    ix = ks.Indexer()
    ix.insert(torch_backend.array([70, 10]))
    torch_backend.torch.save(ix, tmp_path / "saved")
    code = f"import {imports}; print(torch.load({str(tmp_path / 'saved')!r}, map_location='cpu').keys())"
    assert processes.run(code) == "tensor([70, 10])"
