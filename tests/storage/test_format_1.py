"""Files of format version 1 load in every release. Never write them anew: add a folder for a new version."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import keysift as ks

FOLDER = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("name", ["hash_map.safetensors", "hash_map.pt"])
def test_hash_map(name):
    torch = pytest.importorskip("torch")
    m = (torch.load if name.endswith(".pt") else ks.load)(FOLDER / name)
    keys, values = m.items()
    assert (keys.dtype, keys.tolist()) == (torch.int32, [[0, 5], [1, -3], [1, -2]])
    assert (values.dtype, values.tolist()) == (torch.bfloat16, [[3, 4], [5, 6], [1.5, 2]])
    assert m.frozen and m.overflowed and m.capacity == 3


def test_indexer():
    for ix in (ks.load(FOLDER / "indexer.safetensors"), pickle.loads((FOLDER / "indexer.pickle").read_bytes())):
        assert (ix.keys().dtype, ix.keys().tolist()) == (np.uint64, [2**64 - 1, 0, 70])
        assert ix.insert([5, 0]).tolist() == [3, 1]


def test_queue():
    keys, values, valid = ks.load(FOLDER / "queue.safetensors").pop(3)
    assert (keys.tolist(), valid.all()) == ([4, 4, 1], True)
    assert (values["step"].node.tolist(), values["step"].cost.tolist()) == ([20, 30, 10], [1.5, 2.5, 0.5])
    assert values["done"][0].tolist() == [False, True, True]


def test_unsettled():
    m = ks.load(FOLDER / "unsettled.safetensors")
    m.insert([1], [0.5])
    assert [array.dtype for array in m.items()] == [np.int16, np.float64]


def test_jax_queue():
    pytest.importorskip("jax")
    q, popped = ks.load(FOLDER / "jax_queue.safetensors").pop(1)
    assert (popped.keys.tolist(), popped.values.tolist(), len(q), q.capacity) == ([3], [0.75], 1, 4)


def test_a_whole_model_with_an_id_lookup():
    torch = pytest.importorskip("torch")
    model = torch.load(FOLDER / "id_lookup.pt", weights_only=False)
    assert model(torch.tensor([10, 5, 70])).tolist() == [1, 2, 0] and model[0].keys.tolist() == [70, 10, 5, 0]


def test_sharded_indexer():
    pytest.importorskip("torch")
    assert ks.load(FOLDER / "sharded_indexer").keys().tolist() == [70, 10, 40]
