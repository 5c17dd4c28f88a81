import numpy as np
import pytest

import keysift as ks
from tests.backends import INTEGERS, bfloat16


def filled(backend, keys, values, key_dtype="i8", value_dtype="i8", **options):
    m = ks.HashMap(**options)
    m.insert(backend.array(keys, key_dtype), backend.array(values, value_dtype))
    return m


def as_dict(backend, m):
    keys, values = (backend.numpy(part).tolist() for part in m.items())
    assert len(keys) == len(set(keys)) == len(m)
    return dict(zip(keys, values, strict=True))


@pytest.mark.smoke
def test_an_erased_key_hides_no_other(backend):
    m = filled(backend, range(48), range(48), capacity=48, grow=False)
    m.erase(list(range(0, 48, 2)))
    m.insert(list(range(1, 48, 2)), 2)
    assert as_dict(backend, m) == dict.fromkeys(range(1, 48, 2), 2)
    m.erase(list(range(1, 48, 2)))
    assert len(m) == 0 and not m.overflowed


@pytest.mark.parametrize("capacity", [0, 1, 2, 8, 32])
def test_a_full_map_answers_and_updates(backend, capacity):
    m = filled(backend, range(capacity), range(capacity), capacity=capacity, grow=False)
    before = m.overflowed
    backend.assert_same(m.get([99]), [-1])
    m.insert([99, *range(capacity)], 5, reduce="sum")
    backend.assert_same(m.overflowed, np.array(True))
    backend.assert_same(before, np.array(False))
    assert as_dict(backend, m) == {key: key + 5 for key in range(capacity)}
    m.clear()
    assert (len(m), bool(m.overflowed), m.capacity) == (0, False, capacity)


def test_no_key_is_reserved(backend):
    keys = [-1, -2, 0, 2**63 - 1, -(2**63)]
    m = filled(backend, [], [])
    backend.assert_same(m.contains(keys), [False] * 5)
    m.insert(keys, [1, 2, 3, 4, 5])
    backend.assert_same(m.get(keys), [1, 2, 3, 4, 5])
    m.erase(-1)
    backend.assert_same(m.contains(keys), [False, True, True, True, True])


def test_find_tells_a_stored_default_from_a_miss(backend):
    result = filled(backend, [4, 6], [40, -1]).find([6, 5])
    backend.assert_same(result.values, [-1, -1])
    backend.assert_same(result.found, [True, False])


@pytest.mark.parametrize(("reduce", "value"), [("last", 3), ("first", 1), ("sum", 6), ("min", 1), ("max", 3)])
def test_duplicates(backend, reduce, value):
    m = ks.HashMap()
    assert m.insert(backend.array([7, 7, 7]), backend.array([1, 2, 3]), reduce=reduce) is None
    assert as_dict(backend, m) == {7: value}


def test_won_marks_the_edge_that_relaxed_a_node(backend):
    m = filled(backend, [1, 2], [5, 5])
    won = m.insert([[1, 2, 2], [2, 3, 3]], [[5, 4, 3], [3, 9, 9]], reduce="min", return_won=True)
    backend.assert_same(won, [[False, False, True], [False, True, False]])


@pytest.mark.parametrize("dtype", [pytest.param(np.dtype("f2"), marks=pytest.mark.smoke), bfloat16], ids=str)
def test_short_floats_add_up_in_float32(backend, dtype):
    m = ks.HashMap()
    m.insert(backend.array([0] * 4096), backend.array([1] * 4096, dtype), reduce="sum")
    backend.assert_same(m.get([0]), [4096])


def test_sums_of_short_floats_round_as_numpy_does(backend, rng):
    a, b = np.arange(1 << 16, dtype="u2").view("f2")[::13], rng.integers(0, 1 << 16, 5042, "u2").view("f2")
    m = filled(backend, range(len(a)), a, value_dtype="f2")
    m.insert(backend.array(range(len(a))), backend.array(b), reduce="sum")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(backend.numpy(m.items()[1]), (a.astype("f4") + b.astype("f4")).astype("f2"))


def test_sums_keep_subnormals(backend):
    tiny = np.finfo("f4").smallest_subnormal
    m = filled(backend, [1], [tiny], value_dtype="f4")
    m.insert([1, 1, 2], backend.array([tiny] * 3, "f4"), reduce="sum")
    m.insert([1, 2], 0.0, reduce="sum")
    backend.assert_same(m.get([1, 2]), [3 * tiny, tiny])


def test_results_have_the_batch_shape(backend):
    keys, values = np.arange(36).reshape(2, 6, 3), np.arange(72).reshape(2, 6, 2, 3)
    m = filled(backend, keys, values, "i4", "f4", key_shape=(3,))
    backend.assert_same(m.get(backend.array(keys, "i4")), values.astype("f4"))
    backend.assert_same(m.get([3, 4, 5]), values[0, 1].astype("f4"))
    backend.assert_same(m.contains([[3, 4, 5], [3, 4, 6]]), [True, False])
    assert tuple(m.get([]).shape) == (0, 2, 3)


def test_one_number_serves_every_key_and_element(backend):
    m = filled(backend, [1], np.zeros((1, 2, 3)), value_dtype="f4")
    m.insert([2, 3], 7)
    m.insert([3], backend.array(8, "f4"))
    backend.assert_same(m.get([2, 3]), np.broadcast_to(np.float32([7, 8])[:, None, None], (2, 2, 3)))


def test_defaults(backend):
    m, row = filled(backend, [1], np.ones((1, 2, 3)), value_dtype="f4"), np.arange(6, dtype="f4").reshape(2, 3)
    for default in (5, backend.array(5, "f4")):
        backend.assert_same(m.get([0], default), np.full((1, 2, 3), 5, "f4"))
    backend.assert_same(m.get([0, 1, 2], backend.array(row)), np.stack([row, row * 0 + 1, row]))
    backend.assert_same(m.get([1, 2], backend.array([row, row + 1])), np.stack([row * 0 + 1, row + 1]))
    with pytest.raises(ValueError, match="default must be a scalar"):
        m.get([0], [1, 2])


@pytest.mark.parametrize("stored", ["i1", "u4", "i8", "u8"])
def test_reads_take_integers_of_any_width(backend, stored):
    ends = sorted({end + step for d in INTEGERS for end in (np.iinfo(d).min, np.iinfo(d).max) for step in (-1, 0, 1)})
    held = [key for key in ends if np.iinfo(stored).min <= key <= np.iinfo(stored).max]
    m = filled(backend, held, range(len(held)), stored, "f4")
    backend.assert_same(m.contains(ends), [key in held for key in ends])
    for dtype in INTEGERS:
        queries = [key for key in ends if np.iinfo(dtype).min <= key <= np.iinfo(dtype).max]
        backend.assert_same(m.contains(backend.array(queries, dtype)), [key in held for key in queries])


def test_a_key_that_does_not_fit_erases_nothing(backend):
    m = filled(backend, [[1, 2, 3], [4, 5, 6]], [1, 2], "i4", "i2", key_shape=(3,))
    m.erase(backend.array([[1, 2, 3 + 2**32], [4, 5, 6]]), mask=[True, True])
    backend.assert_same(m.items()[0], [[1, 2, 3]])


def test_the_first_write_settles_what_is_open(backend):
    m = ks.HashMap()
    m.insert([], [])
    assert (m.device, len(m), m.nbytes) == (None, 0, 0)
    backend.assert_same(m.contains(backend.array([1])), [False])
    backend.assert_same(m.get(backend.array([1]), default=0.5), np.array([0.5]))
    with pytest.raises(TypeError, match="value dtype"):
        m.get([1])
    m.insert(backend.array([1]), 2.5)
    backend.assert_same(m.get(np.array([1], "i2")), np.array([2.5]))
    assert m.device is not None
    assert "size=1" in repr(m) and "value_dtype=float64" in repr(m)


def test_declared_dtypes_convert_and_leave_the_value_shape_open(torch_backend):
    torch = torch_backend.torch
    m = ks.HashMap(4, key_dtype=torch.int64, value_dtype=torch.float32, device=torch_backend.device, grow=False)
    torch_backend.assert_same(m.get([1]), [np.nan])
    m.insert(np.array([1], "i4"), torch.ones(1, 2, 3, dtype=torch.float16, requires_grad=True))
    torch_backend.assert_same(m.get([1]), np.ones((1, 2, 3), "f4"))
    assert not m.get([1]).requires_grad


BAD_WRITES = {
    "lossy keys": (TypeError, "keys is float64", lambda m: m.insert(np.array([1.5]), 1)),
    "lossy values": (TypeError, "values is int64", lambda m: m.insert([1], np.array([1]))),
    "a key out of range": (ValueError, "keys holds", lambda m: m.insert([2**63], 1)),
    "a fraction": (ValueError, "keys holds", lambda m: m.erase([1.5])),
    "text": (TypeError, "keys must hold", lambda m: m.insert(["a"], 1)),
    "no values": (TypeError, "values", lambda m: m.insert([1], None)),
    "too few values": (ValueError, "values must be a scalar or", lambda m: m.insert([1, 2], [1.0])),
    "an empty list of values": (ValueError, "values must be a scalar or", lambda m: m.insert([1, 2], [])),
    "vectors": (ValueError, "values must be a scalar or", lambda m: m.insert([1], [[1.0, 2.0]])),
    "a short mask": (ValueError, "mask must have", lambda m: m.insert([1, 2], 1, mask=[True])),
    "a mask of numbers": (TypeError, "mask must be bool", lambda m: m.erase([4], mask=np.array([1]))),
    "reduce": (ValueError, "reduce must be one of", lambda m: m.insert([1], 1, reduce="mean")),
    "won of a sum": (ValueError, "return_won", lambda m: m.insert([1], 1, reduce="sum", return_won=True)),
    "reserve": (ValueError, "n must be 0 or more", lambda m: m.reserve(-1)),
}


@pytest.mark.parametrize("case", BAD_WRITES)
def test_a_bad_write_changes_nothing(backend, case):
    kind, message, write = BAD_WRITES[case]
    m = filled(backend, [4], [40], value_dtype="f4")
    with pytest.raises(kind, match=message):
        write(m)
    assert as_dict(backend, m) == {4: 40}


def test_a_bad_first_write_settles_nothing(backend):
    m = ks.HashMap(key_shape=(3,))
    with pytest.raises(ValueError, match=r"key shape \(3,\), got shape \(1, 2\)"):
        m.insert(backend.array([[1, 2]]), 1)
    with pytest.raises(TypeError, match="bool"):
        m.insert(backend.array([[1, 2, 3]]), True, reduce="sum")
    with pytest.raises(ValueError, match="return_won"):
        m.insert(backend.array([[1, 2, 3]]), [[1, 2]], reduce="min", return_won=True)
    assert m.device is None and "key_dtype=None" in repr(m)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ValueError, {"grow": False}),
        (ValueError, {"capacity": -1}),
        (TypeError, {"capacity": 1.5}),
        (TypeError, {"key_dtype": complex}),
        (TypeError, {"value_dtype": "complex64"}),
        (ValueError, {"key_shape": (0,)}),
    ],
)
def test_bad_constructor_arguments(kind, options):
    with pytest.raises(kind, match=next(iter(options))):
        ks.HashMap(**options)


def test_a_frozen_map_refuses_every_write(backend):
    m = filled(backend, [4], [40], capacity=2, grow=False)
    m.freeze()
    for write in (lambda: m.insert([1], 1), lambda: m.erase([4]), m.clear, lambda: m.reserve(9)):
        with pytest.raises(ks.FrozenError, match="unfreeze"):
            write()
    assert m.frozen and m.capacity == 2 and as_dict(backend, m) == {4: 40}
    m.unfreeze()
    m.insert([5, 6], 1)
    assert not m.frozen and as_dict(backend, m) == {4: 40, 5: 1}


def test_results_are_copies(backend):
    m = filled(backend, [[1, 2, 3]], [7], "i4", "i2", key_shape=(3,))
    keys, values, size = *m.items(), m.size
    m.clear()
    m.insert([[4, 5, 6], [7, 8, 9]], 0)
    assert (keys.tolist(), values.tolist(), size.tolist()) == ([[1, 2, 3]], [7], 1)


def test_reads_before_the_first_write_need_no_64_bits_in_jax():
    jax = pytest.importorskip("jax")
    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"):
        keys = jax.numpy.array([1])
        assert ks.HashMap().find(keys).found.tolist() == [False]
        assert ks.Indexer().decode(keys).tolist() == [0]
