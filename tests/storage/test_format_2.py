"""These files and pickles of format version 2 load in every release. Never write them anew."""

import pickle
from pathlib import Path

import pytest

import keysift as ks

FOLDER = Path(__file__).with_name("format_2")


def usage_of(ix):
    return int(ix.clock), *(column.tolist() for column in ix.usage(range(len(ix))))


def test_lru():
    for ix in ks.load(FOLDER / "lru.safetensors"), pickle.loads((FOLDER / "lru.pickle").read_bytes()):
        assert ix.keys().tolist() == [[1, 2], [3, 4], [5, 6]] and ix.overflowed
        assert usage_of(ix) == (2, [2, 1, 2], [3, 1, 1])
        assert ix.insert([[0, 0], [9, 9]]).tolist() == [1, -1]


@pytest.mark.parametrize("name", ["lfu.safetensors", "lfu.pt"])
def test_lfu(name):
    torch = pytest.importorskip("torch")
    ix = (torch.load if name.endswith(".pt") else ks.load)(FOLDER / name)
    assert (ix.keys().dtype, ix.keys().tolist(), ix.frozen) == (torch.uint64, [70, 10, 40], True)
    assert usage_of(ix) == (2**40 + 1, [2**40, 2**40 + 1, 2**40], [2, 2, 3])
    ix.unfreeze()
    assert ix.insert([1, 2]).tolist() == [0, 1]


def test_unsettled():
    ix = ks.load(FOLDER / "unsettled.safetensors")
    assert ix.insert([0.5]).tolist() == [0] and usage_of(ix) == (10, [10], [1])


def test_jax_indexer():
    pytest.importorskip("jax")
    ix, ids = ks.load(FOLDER / "jax_lru.safetensors").insert([5])
    assert (ids.tolist(), ix.keys().tolist(), usage_of(ix)) == ([1], [7, 5], (3, [2, 3], [2, 1]))


def test_bool_keys():
    assert [part.tolist() for part in ks.load(FOLDER / "bool_map.safetensors").items()] == [[False, True], [2.5, 1.5]]
    keys = ks.load(FOLDER / "bool_indexer.safetensors").keys()
    assert (keys.dtype, keys.tolist()) == (bool, [[True, False], [False, False]])


def test_sharded_bool_keys():
    pytest.importorskip("torch")
    assert ks.load(FOLDER / "bool_sharded").keys().tolist() == [True, False]


def test_pair_priorities():
    queue = pickle.loads((FOLDER / "pair_queue.pickle").read_bytes())
    queue.push([[2, 0]], [40])
    keys, values, _ = queue.pop(4)
    assert (keys.dtype, keys.tolist(), values.tolist()) == ("i2", [[2, 1], [2, 0], [2, 0], [-1, 9]], [10, 30, 40, 20])


def test_embedding():
    torch = pytest.importorskip("torch")
    loaded = ks.nn.IdEmbedding(2, 2, mode="sum", min_count=2)
    loaded.load_state_dict(torch.load(FOLDER / "embedding_state.pt"))
    for embedding in loaded, torch.load(FOLDER / "embedding.pt", weights_only=False):
        vectors = embedding(torch.tensor([[70], [5], [6], [5]]), now=3).tolist()
        assert vectors[:3] == [[1, 2], [0.04503261297941208, 0.0027749447617679834], [0, 0]]
        assert embedding.lookup.keys.tolist() == [70, 5]
