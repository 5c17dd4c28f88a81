import numpy as np
import pytest

import keysift as ks
from keysift.core import dtypes
from keysift.core.operation import Spec
from keysift.cpu import pool
from keysift.cuda.plan import Plan
from keysift.merging import ops
from tests.backends import NUMBERS, assert_same_bits, bfloat16, random_values
from tests.merging.oracle import gathered, merged_index, sorted_pair

NAN, INF = np.nan, np.inf
LENGTHS = [(0, 0), (0, 5), (5, 0), (1, 1), (960, 960), (3841, 3839), (3, 20000), (20000, 3), (31000, 29001)]
BATCHES = [((0,), 3, 2), ((3,), 0, 0), ((9000,), 1, 0), ((5000,), 0, 2), ((30, 70), 3, 4), ((400,), 61, 40)]
BATCHES += [((5,), 3000, 840), ((4,), 5000, 7), ((3,), 7, 5000), ((3,), 9000, 8000), ((1, 1), 50, 60)]


def check_merge(backend, a, b, descending=False):
    index = merged_index(a, b, descending)
    merged = ks.merge(backend.array(a), backend.array(b), descending=descending, check=True)
    assert isinstance(merged, ks.Merged)
    backend.assert_same(merged.keys, gathered(a, b, index))
    np.testing.assert_array_equal(backend.numpy(merged.index), index)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_dtype_merges_as_a_stable_sort(backend, rng, dtype, descending):
    check_merge(backend, *sorted_pair(rng, (), 5000, 4001, dtype, 300, descending), descending)


@pytest.mark.parametrize("distinct", [None, 1, 7])
@pytest.mark.parametrize(("lead", "n", "m"), [((), *lengths) for lengths in LENGTHS] + BATCHES, ids=str)
def test_every_shape(backend, rng, lead, n, m, distinct):
    check_merge(backend, *sorted_pair(rng, lead, n, m, "f4", distinct))


@pytest.mark.parametrize(
    ("lead", "dtype"), [((), "f4"), ((), "i1"), ((), "i8"), ((3,), "f4"), ((1003,), "f4")], ids=str
)
def test_inputs_larger_than_the_cache(gpu_backend, rng, lead, dtype):
    """These take larger tiles, and a list of splits. The offsets leave no input aligned."""
    n = (600_000 if gpu_backend.emulated else 40_000_000) // np.dtype(dtype).itemsize // np.prod(lead, dtype=int)
    a, b = (
        np.sort(rng.integers(-128, 128, (*lead, length), "i1"), kind="stable").astype(dtype) for length in (n, n + 1)
    )
    inputs = [gpu_backend.array(np.append(x.flat[:3], x))[3:].reshape(x.shape) for x in (a, b)]
    index = np.argsort(np.concatenate([a, b], -1), axis=-1, kind="stable")
    keys, found = map(gpu_backend.numpy, ks.merge(*inputs))
    assert np.array_equal(found, index) and np.array_equal(keys, gathered(a, b, index))
    assert np.array_equal(gpu_backend.numpy(ks.merge(*inputs, return_index=False)), keys)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_thread_count_changes_nothing(rng, monkeypatch, threads):
    monkeypatch.setattr(pool, "parts_for", lambda work, grain: threads)
    for lead, n, m in ((), 2, 1), ((), 500, 700), ((7,), 30, 11):
        a, b = sorted_pair(rng, lead, n, m, "f4", 20)
        a_values, b_values, index = rng.random((*a.shape, 2)), rng.random((*b.shape, 2)), merged_index(a, b)
        assert_same_bits(ks.merge(a, b).index, index)
        assert_same_bits(ks.merge_by_key(a, a_values, b, b_values)[1], gathered(a_values, b_values, index))


@pytest.mark.parametrize("lead", [(), (3,)], ids=str)
@pytest.mark.smoke
def test_keys_alone_and_a_narrow_index(backend, rng, lead):
    a, b = sorted_pair(rng, lead, 9001, 9000, "f4", 1000)
    index, inputs = merged_index(a, b), (backend.array(a), backend.array(b))
    backend.assert_same(ks.merge(*inputs, return_index=False), gathered(a, b, index))
    backend.assert_same(ks.merge(*inputs, index_dtype="int32").index, index.astype(np.int32))


def test_nan_is_last_and_zeros_are_equal(backend):
    keys = ks.merge(backend.array([0.5, 2, NAN], "f4"), backend.array([1, 7, INF], "f4")).keys
    backend.assert_same(keys, [0.5, 1, 2, 7, INF, NAN])
    keys, index = ks.merge(backend.array([0.0, -0.0, -NAN], "f4"), backend.array([-0.0, 0.0, NAN], "f4"))
    backend.assert_same(keys, [0.0, -0.0, -0.0, 0.0, -NAN, NAN])
    backend.assert_same(index, [0, 1, 3, 4, 2, 5])


def test_ties_do_not_depend_on_the_lengths(backend):
    index = ks.merge(backend.array(np.ones(5000, "f4")), backend.array(np.ones(3000, "f4"))).index
    backend.assert_same(index, list(range(8000)))


@pytest.mark.parametrize("dtype", ["i1", "f4", "i8"])
def test_offset_and_strided_inputs(backend, rng, dtype):
    a, b = sorted_pair(rng, (), 4100, 4100, dtype)
    for x, y in (np.s_[1:], np.s_[3:-1]), (np.s_[2:4], np.s_[15:16]), (np.s_[::2], np.s_[5::3]):
        keys = ks.merge(backend.array(a)[x], backend.array(b)[y]).keys
        backend.assert_same(keys, gathered(a[x], b[y], merged_index(a[x], b[y])))


def test_other_arguments_are_moved_to_the_first(backend):
    b = np.array([2, 3], ">f4")
    b.flags.writeable = False
    backend.assert_same(ks.merge(backend.array([1, 4], "f4"), b).keys, np.array([1, 2, 3, 4], "f4"))


def test_a_result_is_new_memory():
    a = np.arange(4, dtype="f4")
    assert not np.shares_memory(ks.merge(a, a[:0]).keys, a)


@pytest.mark.parametrize(
    ("a", "b", "promoted"),
    [("i1", "u1", "i2"), ("u4", "i4", "i8"), ("f2", bfloat16, "f4"), ("i4", "f4", "f8"), ("u1", "f2", "f2")],
    ids=str,
)
def test_mixed_dtypes_promote(backend, a, b, promoted):
    keys = ks.merge(backend.array([1, 100], a), backend.array([2, 101], b)).keys
    backend.assert_same(keys, np.array([1, 2, 100, 101], promoted))


def test_lists_are_taken_by_value(backend):
    backend.assert_same(ks.merge(backend.array([1, 4], "i1"), [2]).keys, np.array([1, 2, 4], "i1"))
    backend.assert_same(ks.merge(backend.array([1], "f4"), [0.1]).keys, np.array([0.1, 1], "f4"))
    backend.assert_same(ks.merge(backend.array([1], "i1"), []).keys, np.array([1], "i1"))
    with pytest.raises(ValueError, match="b holds 300"):
        ks.merge(backend.array([1], "i1"), [300])


def test_two_lists():
    assert_same_bits(ks.merge([1, 2], [1.5]).keys, np.array([1, 1.5, 2]))
    assert_same_bits(ks.merge([], [2**62 + 1]).keys, np.array([2**62 + 1]))
    assert_same_bits(ks.merge([1], [2**63]).keys, np.array([1, 2**63], "u8"))
    assert_same_bits(ks.merge([1], np.array([0], "u1")).keys, np.array([0, 1], "u1"))


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (np.zeros(2, "i8"), np.zeros(2, "f4"), {}, TypeError, "a is int64 and b is float32"),
        (np.zeros(2, "i8"), np.zeros(2, "u8"), {}, TypeError, "no dtype holds both"),
        (np.zeros(2, bool), np.zeros(2, bool), {}, TypeError, "a must hold integers"),
        (np.zeros(2, "f4"), np.zeros(2, bool), {}, TypeError, "b must hold integers"),
        (np.zeros(2, "c8"), np.zeros(2, "c8"), {}, TypeError, "complex64"),
        (np.zeros(2, "f4"), np.zeros((), "f4"), {}, ValueError, "b must have an axis"),
        (np.zeros((2, 3), "f4"), np.zeros((3, 3), "f4"), {}, ValueError, r"\(2, 3\) and \(3, 3\)"),
        (np.zeros((1, 3), "f4"), np.zeros(3, "f4"), {}, ValueError, "same shape"),
        (np.zeros(2, "f4"), np.zeros(2, "f4"), {"index_dtype": "f4"}, TypeError, "index_dtype must be int32 or int64"),
        (np.zeros(2, "f4"), np.zeros(2, "f4"), {"descending": "yes"}, TypeError, "descending"),
        (np.zeros(2, "f4"), np.zeros(2, "f4"), {"check": "no"}, TypeError, "check"),
    ],
)
def test_bad_arguments(backend, a, b, options, error, message):
    with pytest.raises(error, match=message):
        ks.merge(backend.array(a), backend.array(b), **options)


@pytest.mark.smoke
def test_unsorted_input_is_named(backend):
    def merge(a, b, **options):
        return ks.merge(backend.array(a, "f4"), backend.array(b, "f4"), **options)

    with pytest.raises(ValueError, match=r"a\[1\] is 2.0 and follows 4.0"):
        merge([4, 2], [3], check=True)
    with pytest.raises(ValueError, match=r"b\[1, 2\] is 1.0 and follows nan"):
        merge([[1], [0]], [[5, 6, 7], [0, NAN, 1]], check=True)
    with pytest.raises(ValueError, match="descending"):
        merge([1, 2], [3], descending=True, check=True)
    for fall in 1, 1024, 1025, 4999:
        with pytest.raises(ValueError, match=rf"a\[{fall}\]"):
            merge(np.arange(5000) - 2 * (np.arange(5000) >= fall), [], check=True)
    assert merge([4, 2], [3], check=False).keys.shape == (3,)


def test_by_default_only_host_memory_is_checked(backend):
    a, b = backend.array([4, 2], "f4"), backend.array([3], "f4")
    if backend.on_gpu:
        assert ks.merge(a, b).keys.shape == (3,)
    else:
        with pytest.raises(ValueError, match="a must be sorted"):
            ks.merge(a, b)


@pytest.mark.parametrize(("lead", "n", "m"), [((), 30000, 31000), ((), 30, 20000), ((5,), 6000, 5000), ((900,), 9, 5)])
def test_unchecked_disorder_stays_in_bounds(backend, rng, lead, n, m):
    a, b = (random_values(rng, (*lead, length), "f4") for length in (n, m))
    keys, index = map(backend.numpy, ks.merge(backend.array(a), backend.array(b), check=False))
    assert index.min() >= 0 and index.max() < n + m
    assert_same_bits(keys, gathered(a, b, index))
    keys, values = ks.merge_by_key(*map(backend.array, (a, a, b, b)), check=False)
    backend.assert_same(values, backend.numpy(keys))


def test_kernels_compile_and_the_workspace_is_small(offline_gpu):
    for shape, dtype in ((2**24,), dtypes.FLOAT16), ((2**20, 16), dtypes.INT8), ((2**24,), dtypes.FLOAT64):
        keys = Spec(shape, dtype)
        plans = [
            Plan(offline_gpu, ops.MERGE, ops.MergeOptions(False, index), keys, keys) for index in (None, dtypes.INT64)
        ]
        plans.append(Plan(offline_gpu, ops.MERGE_BY_KEY, ops.ByKeyOptions(True, ("",)), keys, keys, keys, keys))
        assert all(plan.workspace < 0.01 * 2 * keys.nbytes for plan in plans)
    Plan(offline_gpu, ops.FIND_DISORDER, False, keys)
    offline_gpu.assert_compiled_all("merging")
