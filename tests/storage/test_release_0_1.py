"""What version 0.1.0 saved, in format version 1 and in pickles, loads in every release. Never write these anew."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import keysift as ks

FOLDER = Path(__file__).with_name("release_0_1")


def unpickle(name):
    return pickle.loads((FOLDER / name).read_bytes())


def test_containers():
    saved = unpickle("numpy.pickle")
    assert saved["map"].get([3, 7]).tolist() == [2.5, 1.5]
    assert (saved["indexer"].insert([[3, 2], [0, 0]]).tolist(), saved["indexer"].capacity) == ([1, 2], 4)
    assert saved["queue"].pop(3).values["node"].tolist() == [90, 40, 20]


def test_results_errors_and_public_names():
    saved = unpickle("numpy.pickle")
    results = top_k, found, popped, merged = [saved[name] for name in ("top_k", "found", "popped", "merged")]
    assert list(map(type, results)) == [ks.TopK, ks.Found, ks.Popped, ks.Merged]
    assert (top_k.indices.tolist(), found.found.tolist()) == ([1, 2], [True, False])
    assert (popped.keys.tolist(), merged.index.tolist()) == ([9, 4], [0, 2, 3, 1])
    assert list(map(type, saved["errors"])) == [ks.FormatError, ks.FrozenError]
    assert len(saved["names"]) == 23 and all(member is getattr(ks, member.__name__) for member in saved["names"])


@pytest.mark.parametrize("name", ["model.pt", "model.pickle", "state_dict.pt"])
def test_models(name):
    torch = pytest.importorskip("torch")
    if name == "state_dict.pt":
        model = torch.nn.ModuleDict({"lookup": ks.nn.IdLookup(4), "top": ks.nn.SegmentTopK(2)})
        model.load_state_dict(torch.load(FOLDER / name))
    else:
        model = torch.load(FOLDER / name, weights_only=False) if name.endswith(".pt") else unpickle(name)
    assert model["lookup"](torch.tensor([10, 5, 70])).tolist() == [1, 2, 0]
    assert model.state_dict()["lookup.keys"].tolist() == [70, 10, 5, 0]
    assert model["top"](torch.tensor([0, 3]), torch.tensor([2.0, 9.0, 4.0])).indices.tolist() == [[1, 2]]


def test_jax_containers():
    jnp = pytest.importorskip("jax.numpy")
    saved = unpickle("jax.pickle")
    assert saved["map"].get(jnp.array([3, 7])).tolist() == [2.5, 1.5]
    assert saved["indexer"].insert(jnp.array([3, 5]))[1].tolist() == [1, 2]
    assert saved["queue"].pop(2)[1].values.tolist() == [20, 40]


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


def test_sharded_indexer():
    pytest.importorskip("torch")
    assert ks.load(FOLDER / "sharded_indexer").keys().tolist() == [70, 10, 40]
