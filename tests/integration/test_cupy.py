"""What is particular to CuPy. The families' own tests run on it too, through the `backend` fixture."""

import pickle
import re
import sys

import numpy as np
import pytest

import keysift as ks
from keysift.storage import snapshot
from tests import processes
from tests.backends import NUMBERS, assert_same_bits
from tests.integration.calls import CONTAINERS, FUNCTIONS, assert_same_trees, batch, new_container


@pytest.fixture
def cupy(cupy_backend):
    return cupy_backend.cupy


def test_cupy_needs_no_pytorch(cupy):
    code = """
        import sys
        sys.modules["torch"] = None
        import cupy, keysift as ks
        ix = ks.Indexer()
        print(ks.topk(cupy.arange(4.0), 1).indices, ix.insert(cupy.array([7, 3, 7])), ix.to("cpu").keys())
        """
    assert processes.run(code) == "[3] [0 1 0] [7 3]"


def test_the_manuals_example(cupy):
    exec(re.search(r"```python notest\n(import cupy.*?)```", (processes.ROOT / "docs/basics.md").read_text(), re.S)[1])


def test_a_device_or_a_first_write_chooses_cupy(cupy, tmp_path):
    given, settled, device = ks.HashMap(device=cupy.cuda.Device()), ks.HashMap(), cupy.cuda.Device()
    given.insert([1, 2], [5, 6])
    settled.insert(cupy.array([1, 2]), np.array([5, 6]))
    ks.save(given, tmp_path / "map")
    on_host = [given.to("cpu"), ks.load(tmp_path / "map", device="cpu")]
    moved = [on_host[0].to(device), given.to("cuda"), ks.load(tmp_path / "map"), pickle.loads(pickle.dumps(given))]
    for m in given, settled, *moved:
        assert m.device == device and isinstance(m.get([2]), cupy.ndarray) and m.get([2, 3]).tolist() == [6, -1]
    for m in on_host:
        assert_same_bits(m.get(cupy.array([2, 3])), np.array([6, -1]))
    assert snapshot.take(given).header["version"] == 2
    with pytest.raises(ValueError, match="there are"):
        given.to("cuda:99")


def test_a_file_of_cupy_loads_without_it(tmp_path, monkeypatch):
    ix = ks.Indexer()
    ix.insert([7, 3])
    monkeypatch.setattr(ix, "_snapshot", lambda real=ix._snapshot: (real()[0], "cupy", *real()[2:]))
    ks.save(ix, tmp_path / "ids")
    assert_same_bits(ks.load(tmp_path / "ids", device="cpu").keys(), np.array([7, 3]))
    monkeypatch.setitem(sys.modules, "keysift.backends.cupy.backend", None)
    with pytest.raises(RuntimeError, match=r"keysift\[cupy\]"):
        ks.load(tmp_path / "ids")


def test_conversions_keep_subnormals(cupy_backend):
    a, b = np.array([-1e-39, -0.0, 1e-39, 2], np.float32), np.zeros(1)
    cupy_backend.assert_same(ks.merge(cupy_backend.array(a), b).keys, ks.merge(a, b).keys)
    logits = np.array([1e-40, 0, -1])
    cupy_backend.assert_same(ks.filter_logits(cupy_backend.array(logits)), ks.filter_logits(logits))


@pytest.mark.parametrize("dtype", [*NUMBERS, np.dtype(bool), np.dtype(np.complex64)], ids=str)
def test_index_put_adds_every_dtype(cupy_backend, dtype):
    table, values = np.array([1, 0, 2]).astype(dtype), np.array([3, 1, -4]).astype(dtype)
    expected = ks.Indexer().index_put(table, [9, 8, 9], values, accumulate=True)
    arrays = map(cupy_backend.array, (table, [9, 8, 9], values))
    cupy_backend.assert_same(ks.Indexer().index_put(*arrays, accumulate=True), expected)


def test_draws_follow_cupys_generators(cupy):
    def draws(generator=None):
        return [ks.sample(cupy.ones((4, 1000), np.float32), generator=generator).tolist() for _ in range(2)]

    def seeded(seed):
        cupy.random.seed(seed)
        return draws()

    for make in seeded, lambda seed: draws(cupy.random.default_rng(seed)), lambda s: draws(cupy.random.RandomState(s)):
        first, second = make(1)
        assert make(1) == [first, second] and first != second and not {*map(tuple, make(2))} & {(*first,), (*second,)}


def test_a_container_follows_the_current_stream(cupy):
    streams, ix = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], ks.Indexer()
    ids, busy = [], cupy.ones(1 << 26)
    cupy.cuda.Device().synchronize()
    for step in range(12):
        with streams[step % 3]:
            delayed = sum(busy.sum() for _ in range(step % 2 * 3 + 1)).astype(np.int64) * 0
            ids.append(ix.insert(cupy.arange(step * 50_000, (step + 2) * 50_000) + delayed))
    cupy.cuda.Device().synchronize()
    assert all(np.array_equal(each.get(), np.arange(100_000) + step * 50_000) for step, each in enumerate(ids))


def captured(cupy, function):
    """Returns a graph of `function`, its result, and the pool that keeps its temporary arrays."""
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        try:
            result = function()
        finally:
            graph = stream.end_capture()
    return graph, result, pool


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_in_a_graph(cupy_backend, cupy, rng, name):
    function, make = FUNCTIONS[name]
    inputs = [cupy_backend.array(array) for array in make(rng, 5000)]
    function(*inputs)
    graph, result, _pool = captured(cupy, lambda: function(*inputs))
    for array, fresh in zip(inputs, make(rng, 5000), strict=True):
        array.set(np.asarray(fresh))
    graph.launch()
    assert_same_trees(cupy_backend, result, function(*inputs))


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_in_a_graph(cupy_backend, cupy, rng, name):
    step, inputs = CONTAINERS[name][0], batch(rng, 100)
    arrays, (container, twin) = [*map(cupy_backend.array, inputs)], [new_container(name, cupy_backend) for _ in "ab"]
    step(container, *arrays), step(twin, *arrays)
    graph, result, _pool = captured(cupy, lambda: step(container, *arrays))
    for _ in range(2):
        graph.launch()
        assert_same_trees(cupy_backend, result, step(twin, *arrays))
    growing = new_container(name, cupy_backend, grow=True)
    with pytest.raises(RuntimeError, match="grow=False"):
        captured(cupy, lambda: step(growing, *arrays))


def test_each_replay_draws_anew(cupy):
    probs, seen = cupy.ones((4, 1000), np.float32), set()
    generator = cupy.random.default_rng(0)
    ks.sample(probs, generator=generator), ks.sample(probs), cupy.cuda.Device().synchronize()
    with pytest.raises(RuntimeError, match="default_rng"):
        captured(cupy, lambda: ks.sample(probs))
    graph, tokens, _pool = captured(cupy, lambda: ks.sample(probs, generator=generator))
    for _ in range(3):
        graph.launch()
        seen.add(tuple(tokens.tolist()))
    assert len(seen) == 3
