"""The calls of an indexer that evicts: its options, its copies and files, and graphs and compilers."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

import keysift as ks
from keysift.core.dtypes import BFLOAT16, BOOL, FLOAT32, INT32, INT64
from keysift.core.operation import Spec
from keysift.cuda.plan import Plan
from keysift.hashing.eviction import ops
from keysift.hashing.eviction.layout import MAX_USES, Policy
from keysift.hashing.geometry import Schema, for_writing
from keysift.storage import snapshot
from tests.eviction.test_histories import POLICIES, Pair
from tests.integration.calls import assert_same_trees, batch, evicting_step


def test_calls_with_one_now_cannot_evict_each_other(backend):
    ix = ks.Indexer(3, evict="lru")
    assert ix.insert(backend.array([7, 8, 9, 7])).tolist() == [0, 1, 2, 0]
    assert ix.insert([8, 4], now=backend.array(5, "i2")).tolist() == [1, 0]
    ids, (keys, valid) = ix.insert([[3, 2], [3, 4]], now=5, return_evicted=True)
    assert (ids.tolist(), keys.tolist(), valid.sum()) == ([[2, -1], [2, 0]], [[9, 0], [0, 0]], 1)
    assert "evict='lru'" in repr(ix) and ix.overflowed and ix.clock == 5
    ix.clear()
    assert (ix.clock, len(ix), bool(ix.overflowed), ix.usage([0]).uses.tolist()) == (0, 0, False, [0])


def test_the_clock_runs_before_anything_is_settled():
    ix = ks.Indexer(3, evict="lfu")
    assert [part.shape for part in ix.insert([], now=7, return_evicted=True)[1]] == [(0,), (0,)]
    ix.insert([]), ix.halve_uses()
    ix = pickle.loads(pickle.dumps(ix))
    assert (ix.clock, ix.usage([0]).uses.tolist(), ix.device) == (8, [0], None)
    assert ix.usage(ix.insert([0.5])).last_used.tolist() == [9] and ks.Indexer().clock is None
    ix.insert([], now=2**63 - 1), ix.insert([])
    assert ix.clock == 2**63 - 1 and ix.insert([1.0, 2.0, 3.0]).tolist() == [1, 2, 0]


@POLICIES
def test_reserve_and_freeze_keep_the_usage(backend, rng, evict):
    pair = Pair(backend, 100, evict)
    for step in range(12):
        pair.insert(rng.integers(0, 400, 60))
        if step == 4:
            pair.indexer.reserve(130)
            pair.model.capacity = 130
        if step in (0, 8):
            pair.indexer.freeze()
            pair.check(np.arange(400))
            with pytest.raises(ks.FrozenError):
                pair.indexer.halve_uses()
            pair.indexer = pickle.loads(pickle.dumps(pair.indexer))
            pair.indexer.unfreeze()
    pair.check(np.arange(400))


def test_uses_stop_at_their_limit(backend, rng):
    pair = Pair(backend, 80, "lfu")
    pair.insert(np.arange(80))
    pair.model.uses = (MAX_USES - rng.integers(0, 3, 80)).tolist()
    saved = snapshot.take(pair.indexer)
    saved.contents["uses"] = backend.array(pair.model.uses, "i4")
    pair.indexer = snapshot.restore(saved, pair.indexer._backend)
    for step in range(8):
        pair.insert(rng.integers(0, 84, 60))
        pair.check(np.arange(84))
        if step == 5:
            pair.indexer.halve_uses(), pair.model.halve_uses()


def test_memory_is_at_most_72_bytes_a_row():
    (ix := ks.Indexer(10_000, evict="lfu")).insert([1])
    assert ix.nbytes <= 720_000


def test_bad_calls_change_nothing():
    ix, plain = ks.Indexer(2, evict="lru"), ks.Indexer()
    ix.insert([4])
    for error, message, call in [
        (ValueError, "evict must", lambda: ks.Indexer(2, evict="fifo")),
        (TypeError, "evict must", lambda: ks.Indexer(2, evict=True)),
        (ValueError, "needs a capacity", lambda: ks.Indexer(evict="lru")),
        (ValueError, "needs a capacity", lambda: ks.Indexer(2**32, evict="lru")),
        (ValueError, "min_idle", lambda: ks.Indexer(2, evict="lru", min_idle=0)),
        (ValueError, "without eviction", lambda: ks.Indexer(2, min_idle=2)),
        (ValueError, "now", lambda: ix.insert([5], now=1.5)),
        (ValueError, "now", lambda: ix.insert([5], now=2**63)),
        (ValueError, "0-d", lambda: ix.insert([5], now=[3])),
        (TypeError, "now", lambda: ix.insert([5], now=np.array(3.0))),
        (TypeError, "now", lambda: ix.insert([5], now="today")),
        (ValueError, "mask", lambda: ix.insert([5], mask=[True, False])),
        (ValueError, "at most", lambda: ix.reserve(2**32)),
        (ValueError, "evicts", lambda: ix.index_put(np.zeros(2), [5], 1.0)),
        (ValueError, "evicts", lambda: ix.index_put_(np.zeros(2), [5], 1.0)),
        (ValueError, "now needs", lambda: plain.insert([5], now=1)),
        (ValueError, "return_evicted needs", lambda: plain.insert([5], return_evicted=True)),
        (ValueError, "usage needs", lambda: plain.usage([0])),
        (ValueError, "halve_uses needs", plain.halve_uses),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (ix.clock, ix.keys().tolist(), len(plain)) == (1, [4], 0)


@pytest.mark.parametrize(
    ("settings", "contents", "message"),
    [
        ({"clock": 1}, {}, "last_used must lie from 0 to 1"),
        ({"clock": -1}, {}, "clock"),
        ({"clock": 2.5}, {}, "clock"),
        ({"evict": "fifo"}, {}, "evict"),
        ({"evict": None}, {}, "should hold"),
        ({"min_idle": 0}, {}, "min_idle"),
        ({"capacity": 1}, {}, "capacity"),
        ({}, {"keys": np.array([4, 4])}, "distinct"),
        ({}, {"last_used": np.array([-1, 2], "i4")}, "last_used must lie"),
        ({}, {"uses": np.array([-1, 2], "i4")}, "uses must lie"),
        ({}, {"uses": np.array([1], "i4")}, "1 entries of uses"),
        ({}, {"uses": np.array([1.0, 2.0])}, "int32"),
    ],
)
def test_inconsistent_usage_is_a_format_error(tmp_path, settings, contents, message):
    (ix := ks.Indexer(2, evict="lru")).insert([4, 6], now=2)
    sound = snapshot.take(ix)
    header = {**sound.header, "settings": sound.header["settings"] | settings}
    tensors, metadata = snapshot.to_tensors(snapshot.Snapshot(header, sound.contents | contents))
    safetensors.numpy.save_file(tensors, tmp_path / "saved", metadata)
    with pytest.raises(ks.FormatError, match=message):
        ks.load(tmp_path / "saved")


def test_only_an_indexer_that_evicts_is_saved_as_version_2(tmp_path):
    for version, evict in (1, None), (2, "lru"):
        ks.save(ks.Indexer(2, evict=evict), tmp_path / "saved")
        with safetensors.safe_open(tmp_path / "saved", "numpy") as file:
            header = json.loads(file.metadata()["keysift"])
        assert (header["version"], "evict" in header["settings"]) == (version, bool(evict))


def twins(backend, capacity=200):
    return [ks.Indexer(capacity, key_dtype=backend.torch.int32, device=backend.device, evict="lfu") for _ in range(2)]


def test_under_torch_compile(torch_backend, rng):
    torch_backend.torch.compiler.reset()
    ours, twin = twins(torch_backend)
    step = torch_backend.torch.compile(evicting_step, fullgraph=True, backend="aot_eager", dynamic=True)
    for n in 150, 90, 400:
        inputs = [torch_backend.array(array) for array in batch(rng, n)]
        assert_same_trees(torch_backend, step(ours, *inputs), evicting_step(twin, *inputs))


def test_in_a_cuda_graph(torch_backend, rng):
    if not torch_backend.on_gpu:
        pytest.skip("needs a GPU")
    torch, (ours, twin) = torch_backend.torch, twins(torch_backend, 9000)
    inputs = [torch_backend.array(array) for array in batch(rng, 5000)]
    evicting_step(ours, *inputs), evicting_step(twin, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = evicting_step(ours, *inputs)
    for turn in range(8):
        for tensor, array in zip(inputs, batch(rng, 5000), strict=True):
            tensor.copy_(torch_backend.array(array))
        graph.replay()
        assert_same_trees(torch_backend, results, evicting_step(twin, *inputs))
        if turn == 4:
            ours.clear(), twin.clear()


def test_a_batch_of_indexers_in_a_jax_scan(jax_backend, rng):
    from tests.integration.test_jax import Threaded, stacked

    def step(indexer, inputs):
        result = evicting_step(threaded := Threaded(indexer), *inputs)
        return threaded.container, result

    jax, histories, expected = jax_backend.jax, [[batch(rng, 150) for _ in range(5)] for _ in range(3)], []
    for steps in histories:
        twin = ks.Indexer(200, evict="lfu")
        expected.append(stacked([evicting_step(twin, *inputs) for inputs in steps]))
    with jax.enable_x64(False):
        empty = ks.jax.Indexer(200, key_dtype="int32", evict="lfu")
        indexers, results = jax.jit(jax.vmap(lambda steps: jax.lax.scan(step, empty, steps)))(
            stacked(map(stacked, histories))
        )
        jax.tree.map(np.testing.assert_array_equal, results, stacked(expected))
        loaded = pickle.loads(pickle.dumps(jax.tree.map(lambda leaf: leaf[-1], indexers)))
        assert (int(loaded.clock), int(empty.clock), int(loaded.clear().clock)) == (twin.clock, 0, 0)
        assert twin.insert(keys := histories[0][0][0] * 5).tolist() == loaded.insert(keys)[1].tolist()
        assert jax.vmap(loaded.usage)(np.int32([[3], [250]])).uses.tolist() == [loaded.usage([3]).uses.tolist(), [0]]
        other = ks.jax.Indexer(200, key_dtype="int32", evict="lfu", min_idle=2)
        assert jax.tree.structure(empty) != jax.tree.structure(other)


def test_kernels_compile(offline_gpu):
    state, ids, policy = Spec((1,), INT32), Spec((99,), INT64), Policy(True, 1, 1000)
    options = ops.EvictOptions(for_writing(Schema(FLOAT32, (3,), INT32, None), 1000, True), policy, True, True, True)
    Plan(offline_gpu, ops.INSERT, options, state, state, Spec((99, 3), FLOAT32), None, None)
    Plan(offline_gpu, ops.READ_USAGE, policy, state, state, ids)
    Plan(offline_gpu, ops.WRITE_USAGE, policy, state, ids, ids)
    Plan(offline_gpu, ops.HALVE_USES, policy, state)
    Plan(offline_gpu, ops.RESET_ROWS, (), Spec((9, 4), BFLOAT16), ids, Spec((99,), BOOL), ids)
    offline_gpu.assert_compiled_all("hashing/eviction")
