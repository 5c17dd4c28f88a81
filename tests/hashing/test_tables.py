"""Memory bounds, and the corners of the layout that public calls reach only by chance."""

import numpy as np
import pytest

import keysift as ks
from keysift.core.dtypes import BFLOAT16, FLOAT32, INT32, INT64
from keysift.core.operation import Spec
from keysift.cuda.plan import Plan
from keysift.hashing import ops
from keysift.hashing.geometry import HEADER_BYTES, Schema, for_reading, for_writing
from tests.conftest import IdleKernel, OfflineGpu

SEED = 0x0123456789ABCDEF
VALUES = {"packed": np.zeros((), "f4"), "word": np.zeros((), "i8"), "rows": np.zeros((2, 3), "f4")}


@pytest.fixture
def known_seed(monkeypatch):
    monkeypatch.setattr("keysift.hashing.table.draw_seed", lambda: SEED)
    monkeypatch.setattr("keysift.hashing.table._SEED_OF_PROCESS", SEED)


def mix(word, multiplier=0xD6E8FEB86659FD93):
    for _ in range(2):
        word = (word ^ word >> 32) * multiplier % 2**64
    return word ^ word >> 32


def key_with_tag(tag):
    return mix(tag, pow(0xD6E8FEB86659FD93, -1, 2**64)) ^ SEED


def values_for(layout, numbers):
    return np.add.outer(np.asarray(numbers).astype(VALUES[layout].dtype), VALUES[layout])


def longest_cluster(backend, container):
    slots = container._table.geometry.slots
    tags = backend.numpy(container._table.state[0]).view("u8")[HEADER_BYTES // 8 :][: 2 * slots : 2]
    return np.diff(np.flatnonzero(np.tile(tags, 2) == 0)).max() - 1


@pytest.mark.parametrize("layout", VALUES)
@pytest.mark.parametrize("capacity", [2000, 8192, 8704, 30_000])
def test_extreme_tags_and_a_cluster_that_wraps(backend, known_seed, layout, capacity):
    tags = [((top << 60) + low) % 2**64 for top in range(16) for low in (-1, 0, 1)]
    tags += [number << 10 | 1022 for number in range(1, 40)]
    keys, values = np.array([key_with_tag(tag) for tag in tags], "u8"), values_for(layout, range(len(tags)))
    m = ks.HashMap()
    m.insert(backend.array(keys), backend.array(values))
    m.reserve(capacity)
    backend.assert_same(m.items()[0], np.sort(keys))
    m.erase(backend.array(keys[::2]))
    m.insert(backend.array(keys), backend.array(values), reduce="first")
    m.freeze()
    backend.assert_same(m.get(backend.array(keys)), values)
    backend.assert_same(m.items()[0], np.sort(keys))
    m.unfreeze()
    m.erase(backend.array(keys[::3]))
    kept = np.arange(len(keys)) % 3 != 0
    backend.assert_same(m.contains(backend.array(keys)), kept)
    backend.assert_same(m.get(backend.array(keys[kept])), values[kept])


@pytest.mark.smoke
def test_tags_with_spare_buckets_in_a_long_batch(gpu_backend, known_seed, rng):
    keys = rng.integers(0, 2**63, 40_000 if gpu_backend.emulated else 3_000_000).astype("u8")
    keys[:32] = [key_with_tag(top << 60) for top in range(16)] * 2
    values, m = np.arange(len(keys), dtype="i4"), ks.HashMap(len(keys))
    m.insert(gpu_backend.array(keys), gpu_backend.array(values))
    assert len(m) == len(keys) - 16
    gpu_backend.assert_same(m.get(gpu_backend.array(keys[16:])), values[16:])


def test_wide_keys_with_one_tag_stay_apart(backend, known_seed):
    keys = np.array([[first, mix(first ^ SEED) ^ 99] for first in range(50)] * 2, "u8")
    ix = ks.Indexer(key_shape=(2,))
    backend.assert_same(ix.insert(backend.array(keys[:40])), range(40))
    assert longest_cluster(backend, ix) >= 14
    backend.assert_same(ix.lookup(backend.array(keys[38:42])), [38, 39, -1, -1])
    backend.assert_same(ix.insert(backend.array(keys)), [*range(50)] * 2)


@pytest.mark.parametrize("layout", VALUES)
def test_marks_start_over_when_the_clock_wraps(gpu_backend, layout):
    m = ks.HashMap()
    m.insert(gpu_backend.array([0]), gpu_backend.array(values_for(layout, [0])))
    state = m._table.state
    state[0] = m._backend.put_rows(state[0], gpu_backend.array([6]), gpu_backend.array([-12], "i4"), False)
    for step in range(5):
        m.insert([1, 2, 1, 2], gpu_backend.array(values_for(layout, [9, 9, step, -step])))
        m.erase([0])
        gpu_backend.assert_same(m.items()[1], values_for(layout, [step, -step]))


@pytest.mark.parametrize("stride", [1, 1 << 10, 1 << 32, (1 << 32) + 1, 1 << 48])
def test_regular_keys_spread_out(backend, stride):
    ix = ks.Indexer(20_000)
    ix.insert(backend.array(np.arange(20_000) * stride))
    assert longest_cluster(backend, ix) < 150


def test_churn_leaves_nothing_behind(backend, rng):
    m, live = ks.HashMap(1000, grow=False), rng.integers(0, 2**62, 500)
    m.insert(backend.array(live), backend.array(live))
    for _ in range(20 if backend.emulated else 2000):
        passing = backend.array(rng.integers(0, 2**62, 500))
        m.insert(passing, 1)
        m.erase(passing)
    assert len(m) == 500 and not m.overflowed and longest_cluster(backend, m) < 50
    backend.assert_same(m.get(backend.array(live)), live)


def test_memory_follows_the_entries(backend, rng):
    batch = 4000 if backend.emulated else 20_000
    m, ix = ks.HashMap(), ks.Indexer()
    for step in range(1, 13):
        keys = backend.array(rng.integers(0, 2**62, batch))
        m.insert(keys, keys)
        ix.insert(keys)
        assert step < 4 or max(m.nbytes, ix.nbytes) <= 80 * step * batch
    m.erase(keys)
    m.freeze()
    assert m.nbytes <= 32 * len(m)


def test_a_long_batch_of_few_keys_leaves_a_small_table(backend, rng):
    ix = ks.Indexer()
    keys = backend.array(rng.integers(0, 1000, 50_000 if backend.emulated else 1_000_000))
    ix.insert(keys)
    ix.insert(keys)
    assert len(ix) == 1000 and ix.nbytes < 100_000


def test_updates_do_not_grow_a_presized_map(backend):
    m, keys = ks.HashMap(10_000), backend.array(np.arange(10_000))
    m.insert(keys, 1)
    before = m.nbytes
    m.insert(keys, 2)
    assert m.nbytes == before


def plan_everything(gpu, n):
    """Yields plans that reach every kernel, and every branch of the templates."""
    packed, vectors = Schema(INT64, (), FLOAT32, ()), Schema(FLOAT32, (3,), BFLOAT16, (4,))
    state = Spec((1,), INT32)
    for schema, reductions in [(packed, ["last", "sum", "min"]), (vectors, ["first", "sum", "max"])]:
        geometry, keys = for_writing(schema, n, fixed=True), Spec((n, *schema.key_shape), schema.key)
        frozen = for_reading(schema, n)
        for reduce in reductions:
            yield Plan(gpu, ops.INSERT, ops.InsertOptions(geometry, reduce, False, False), state, keys, None, None)
        yield Plan(gpu, ops.INSERT, ops.InsertOptions(geometry, "sum", False, True), state, keys, None, None)
        yield Plan(gpu, ops.LOOKUP, ops.LookupOptions(frozen, True, True), state, keys, None, None)
        yield Plan(gpu, ops.ERASE, geometry, state, keys, None)
    roomy = ops.InsertOptions(for_writing(packed, n * 3 // 2, True), "last", False, False)
    yield Plan(gpu, ops.INSERT, roomy, state, Spec((n,), INT64), None, None)
    for capacity in n, n * 3 // 2:
        longest = ops.InsertOptions(for_writing(Schema(INT64, (), INT64, ()), capacity, True), "first", False, False)
        yield Plan(gpu, ops.INSERT, longest, state, Spec((n,), INT64), None, None)
    compact = for_writing(Schema(INT32, (), BFLOAT16, (), True), n, fixed=False)
    for reduce in "sum", "max":
        yield Plan(
            gpu, ops.INSERT, ops.InsertOptions(compact, reduce, False, False), state, Spec((n,), INT32), None, None
        )
    of_ids = ops.AssignIdsOptions(for_writing(Schema(INT64, (), INT32, None), n, fixed=True), False)
    yield Plan(gpu, ops.ASSIGN_IDS, of_ids, state, Spec((n,), INT64), None)
    for asked in False, True:
        options = ops.UniqueOptions(Schema(INT64, (), INT64, None), asked, True, asked)
        yield Plan(gpu, ops.UNIQUE, options, Spec((n,), INT64))
    yield Plan(gpu, ops.REHASH, ops.RehashOptions(geometry, frozen), state)
    yield Plan(gpu, ops.ESTIMATE_SIZE, ops.EstimateOptions(geometry, INT64), state, keys, None)
    yield Plan(gpu, ops.CLEAR, geometry, state)
    yield Plan(gpu, ops.LIST_KEYS, ops.ListOptions(for_writing(packed, n, fixed=True), n), state)
    indexer = for_writing(Schema(FLOAT32, (3,), INT32, None), n, fixed=True)
    yield Plan(gpu, ops.ASSIGN_IDS, ops.AssignIdsOptions(indexer, True), state, keys, None)
    yield Plan(gpu, ops.DECODE, indexer, state, Spec((n,), INT32))


def test_kernels_compile(offline_gpu):
    list(plan_everything(offline_gpu, 10**7))
    offline_gpu.assert_compiled_all("hashing/cuda")


@pytest.mark.parametrize("n", [10**5, 10**8, 2**31 + 5])
def test_workspace_is_at_most_48_bytes_a_key(monkeypatch, n):
    monkeypatch.setattr(OfflineGpu, "load", lambda gpu, path, *kernels: [IdleKernel() for _ in kernels])
    assert max(plan.workspace for plan in plan_everything(OfflineGpu(90), n)) <= 48 * n
