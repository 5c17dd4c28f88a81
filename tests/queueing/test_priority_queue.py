"""The meaning of each call, on small cases with known answers."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pytest

import keysift as ks
from keysift.core import dtypes
from keysift.core.operation import Spec
from keysift.cuda.plan import Plan
from keysift.queueing import arguments, ops, store
from keysift.queueing.geometry import MAX_CAPACITY, MAX_LEVELS, Form, Geometry
from tests.backends import bfloat16, random_values

INT64_MAX = 2**63 - 1


def filled(backend, keys, dtype=np.float32, **options):
    """A queue whose values are the positions of its keys."""
    queue = ks.PriorityQueue(**options)
    queue.push(backend.array(keys, dtype), np.arange(len(keys), dtype=np.int32))
    return queue


def test_the_largest_key_is_a_key(backend):
    popped = filled(backend, [INT64_MAX, 6, INT64_MAX, -3], np.int64).pop(8)
    assert isinstance(popped, ks.Popped)
    backend.assert_same(popped.keys, [-3, 6] + [INT64_MAX] * 6)
    backend.assert_same(popped.values, [3, 1, 0, 2, 0, 0, 0, 0])
    backend.assert_same(popped.valid, [True] * 4 + [False] * 4)


def test_old_entries_do_not_starve(backend):
    queue = filled(backend, [4, 4, 4])
    backend.assert_same(queue.pop(1).values, [0])
    queue.push([4, 4], [3, 4])
    backend.assert_same(queue.pop(3).values, [1, 2, 3])


def test_nan_is_the_largest_and_zeros_tie(backend):
    keys = [np.nan, 0.0, np.inf, -0.0, -np.inf]
    backend.assert_same(filled(backend, keys).pop(6).keys, [-np.inf, 0.0, -0.0, np.inf, np.nan, np.inf])
    backend.assert_same(filled(backend, keys, largest=True).pop(6).keys, [np.nan, np.inf, 0.0, -0.0, -np.inf, -np.inf])


def test_a_dropped_entry_does_not_return(backend):
    queue = filled(backend, [1, 2, 3], capacity=2, grow=False)
    queue.pop(1)
    queue.push([9], [3])
    backend.assert_same(queue.pop(3).keys, [2, 9, np.inf])
    backend.assert_same(queue.overflowed, True)
    queue.clear()
    queue.push([5, 4], [0, 1])
    backend.assert_same(queue.overflowed, False)
    backend.assert_same(queue.pop(2).values, [1, 0])


def test_limit_as_a_number(backend):
    queue = filled(backend, [0.1, 0.0, np.inf, np.nan, 7])
    for limit, taken in (-1, 0), (-0.0, 1), (0.1, 1), (np.inf, 2), (np.nan, 1):
        backend.assert_same(queue.pop(3, limit=limit).valid, np.arange(3) < taken)
    queue = filled(backend, [-5, -7, 3], np.int64, largest=True)
    backend.assert_same(queue.pop(3, limit=-5).keys, [3, -5, -INT64_MAX - 1])


class Node(NamedTuple):
    board: Any
    done: Any


@dataclasses.dataclass
class Path:
    node: Node
    rest: Any


def test_values_of_any_structure_size_and_alignment(backend, rng):
    n = 300
    shapes = [((16,), "u1"), ((3,), "i2"), ((), "f8"), ((5, 7), bfloat16), ((0,), "f4"), ((40,), "f4"), ((67,), "i1")]
    leaves = [random_values(rng, (n, *shape), dtype) for shape, dtype in shapes] + [rng.random(n) < 0.5]

    def misaligned(leaf):
        return backend.array(np.concatenate([np.zeros(1, leaf.dtype), leaf.ravel()]))[1:].reshape(leaf.shape)

    keys, queue = rng.permutation(2 * n).astype(np.float32), ks.PriorityQueue()
    for part, convert in zip(np.split(keys, 2), (backend.array, misaligned), strict=True):
        board, *middle, done = map(convert, leaves)
        queue.push(backend.array(part), {"path": Path(Node(board, done), middle), "nothing": None})
    values = queue.pop(2 * n + 40).values
    assert values["nothing"] is None
    path = values["path"]
    for result, leaf in zip([path.node.board, *path.rest, path.node.done], leaves, strict=True):
        padding = np.zeros((40, *leaf.shape[1:]), leaf.dtype)
        backend.assert_same(result, np.concatenate([leaf[np.argsort(keys) % n], padding]))


def test_keys_alone(backend):
    queue = ks.PriorityQueue()
    queue.push(backend.array([3, 1, 2], np.float32))
    popped = queue.pop(2)
    backend.assert_same(popped.keys, [1, 2])
    assert popped.values is None
    with pytest.raises(ValueError, match="values must be None"):
        queue.push([1], [1])


def test_inputs_are_converted_and_not_kept(backend):
    keys, values = backend.array([5, 0, 3, 0], np.int32), backend.array([1, 2], np.int16)
    queue = ks.PriorityQueue(key_dtype="int64", value_like=np.int32(0))
    queue.push(keys[::2], values)
    queue.push(np.array([4], ">i8"), [7])
    backend.assert_same(keys, [5, 0, 3, 0])
    values += 10
    peeked = queue.peek(3).values
    peeked += 10
    popped = queue.pop(3)
    backend.assert_same(popped.keys, np.array([3, 4, 5]))
    backend.assert_same(popped.values, np.array([2, 7, 1], np.int32))


def test_before_the_first_write():
    queue = ks.PriorityQueue(5)
    queue.push([], [])
    queue.clear()
    keys, values, valid = queue.pop(2)
    assert (keys.tolist(), values, valid.tolist()) == ([np.inf] * 2, None, [False] * 2)
    assert (len(queue), queue.device, queue.capacity, queue.nbytes, bool(queue.overflowed)) == (0, None, 5, 0, False)
    queue.push([2], [0.5])
    assert (queue.peek(1).keys.dtype, queue.peek(1).values.dtype, queue.device) == (np.int64, np.float64, "cpu")

    declared = ks.PriorityQueue(key_dtype=np.int64, value_like={"at": [0.0, 0.0]}).peek(1)
    assert (declared.keys.tolist(), declared.values["at"].tolist()) == ([INT64_MAX], [[0, 0]])


def test_the_constructor_settles_pytorch(torch_backend):
    torch = torch_backend.torch
    queue = ks.PriorityQueue(4, key_dtype=torch.float32, value_like=(), device=torch_backend.device, grow=False)
    assert queue.nbytes > 0
    torch_backend.assert_same(queue.pop(1).valid, [False])
    queue.push(torch.tensor([2.0, 1.0], requires_grad=True))
    assert not queue.peek(1).keys.requires_grad
    torch_backend.assert_same(queue.pop(2).keys, [1, 2])


def test_python_numbers_take_32_bits_in_jax_without_x64(jax_backend):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(False):
        device = jax_backend.array(0, np.int32).device
        for queue in ks.PriorityQueue(device=device), ks.PriorityQueue(device=device, value_like=0):
            jax_backend.assert_same(queue.pop(1).valid, [False])
            queue.push([1.5], [2])
            jax_backend.assert_same(queue.peek(1).keys, np.array([1.5], np.float32))
            jax_backend.assert_same(queue.peek(1).values, np.array([2], np.int32))


def test_empty_batches(backend):
    queue = filled(backend, [])
    backend.assert_same(queue.pop(1).values, np.zeros(1, np.int32))
    queue.push([1], [5])
    queue.push([2], [6], mask=[False])
    queue.push([], [], mask=[])
    backend.assert_same(queue.pop(0).keys, np.empty(0, np.float32))
    assert len(queue) == 1


def test_size_is_a_snapshot(backend):
    queue = filled(backend, [1, 2], capacity=2, grow=False)
    size, overflowed = queue.size, queue.overflowed
    queue.push([0], [0])
    queue.pop(1)
    backend.assert_same(size, np.array(2))
    backend.assert_same(overflowed, np.array(False))
    assert repr(queue).startswith("PriorityQueue(size=1, capacity=2, key_dtype=float32, values=(int32), device=")


@pytest.mark.parametrize("grow", [True, False])
def test_reserve_and_copy_keep_everything(backend, grow):
    queue = filled(backend, [2, 1, 2, 1], capacity=3, grow=grow)
    queue.pop(1)
    queue.reserve(2**19)
    queue.reserve(1)
    copy = queue.to(queue.device)
    for each in queue, copy:
        each.push([1, 2], [4, 5])
        assert (each.capacity, bool(each.overflowed)) == (2**19, not grow)
        backend.assert_same(each.pop(5).values, [3, 4, 0, 2, 5] if grow else [3, 4, 0, 5, 0])


def test_memory_follows_the_entries_and_not_the_batches(backend):
    queue = ks.PriorityQueue()
    keys, mask = backend.array(np.arange(20_000), np.float32), backend.array(np.arange(20_000) < 100)
    for _ in range(4):
        queue.push(keys, mask=mask)
        queue.pop(100, limit=np.inf)
    assert queue.nbytes < 200 * 100


@pytest.mark.parametrize("key_dtype", [dtypes.INT8, dtypes.FLOAT32, dtypes.INT64])
@pytest.mark.parametrize("value_bytes", [0, 1, 16, 17, 1000])
@pytest.mark.parametrize("entries", [10**6, 10**8, 2**31 + 5])
def test_memory_bound_just_after_growth(key_dtype, value_bytes, entries):
    geometry = Geometry(Form(entries * 3 // 2, False, False, key_dtype, (((value_bytes,), dtypes.UINT8),)))
    assert 4 * geometry.words <= entries * (3 * (key_dtype.size + value_bytes) + 48)


def test_the_largest_queue_leaves_one_level_unused():
    assert len(Geometry(Form(MAX_CAPACITY, True, False, dtypes.INT8, ())).rooms) < MAX_LEVELS


BAD_CALLS = [
    (lambda q: q.push(np.zeros(1, np.float64), [0]), TypeError, "keys is float64"),
    (lambda q: q.push([[1]], [0]), ValueError, "keys must have one axis"),
    (lambda q: q.push(1, 0), ValueError, "keys must have one axis"),
    (lambda q: q.push(["a"], [0]), TypeError, "keys must hold"),
    (lambda q: q.push([1] * 99), ValueError, "values must be given"),
    (lambda q: q.push([1] * 99, [0]), ValueError, r"values must have shape \(99,\)"),
    (lambda q: q.push([], [0]), ValueError, r"values must have shape \(0,\)"),
    (lambda q: q.push([1], {"a": [0]}), ValueError, "values must be an array"),
    (lambda q: q.push([1], np.zeros(1, np.int64)), TypeError, "values is int64"),
    (lambda q: q.push([1], [2**40]), ValueError, "values holds"),
    (lambda q: q.push([[]], []), ValueError, "keys must have one axis"),
    (lambda q: q.push([], [[], []]), ValueError, "values must have shape"),
    (lambda q: q.push([1], [0], mask=np.array([1])), TypeError, "mask must be bool"),
    (lambda q: q.push([1], [0], mask=[True, True]), ValueError, "mask must have the batch's shape"),
    (lambda q: q.pop(-1), ValueError, "n must be 0 or more"),
    (lambda q: q.peek(1.0), TypeError, "n must be an integer"),
    (lambda q: q.pop(1, limit=np.zeros(2, np.float32)), ValueError, "limit must be a number or a 0-d array"),
    (lambda q: q.pop(1, limit=np.zeros((), np.float64)), TypeError, "limit is float64"),
    (lambda q: q.pop(1, limit="low"), TypeError, "limit must be"),
    (lambda q: q.reserve(2**32), ValueError, "holds at most"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input_changes_nothing(backend, call, error, message):
    queue = filled(backend, [2, 1])
    capacity = queue.capacity
    with pytest.raises(error, match=message):
        call(queue)
    assert queue.capacity == capacity
    backend.assert_same(queue.pop(3).keys, [1, 2, np.inf])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"grow": False}, ValueError, "needs a capacity"),
        ({"capacity": 2**32}, ValueError, "holds at most"),
        ({"key_dtype": bool}, TypeError, "key_dtype must hold"),
        ({"largest": "yes"}, TypeError, "largest must be"),
        ({"value_like": {"name": "text"}}, TypeError, r"value_like\['name'\]"),
        ({"value_like": (0,) * 128}, ValueError, "at most 127 arrays"),
    ],
)
def test_bad_constructor_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ks.PriorityQueue(**options)


def test_a_failed_first_write_settles_nothing(backend):
    queue = ks.PriorityQueue()
    with pytest.raises(ValueError, match="values must have shape"):
        queue.push(backend.array([1, 2], np.int8), [0])
    with pytest.raises(TypeError, match="keys must hold"):
        queue.push(backend.array([True]))
    queue.push([0.5])
    assert queue.pop(1).keys.tolist() == [0.5]


def test_running_out_of_memory_loses_nothing(backend, monkeypatch):
    queue = filled(backend, [2, 1])

    def fail(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(store.Store, "create", fail)
        with pytest.raises(MemoryError):
            queue.push([0] * 99, [0] * 99)
    backend.assert_same(queue.pop(3).keys, [1, 2, np.inf])


@pytest.mark.parametrize(
    ("settings", "contents", "message"),
    [
        ({"capacity": 1}, {}, "2 entries, but a capacity of 1"),
        ({}, {"values.0": np.zeros(3, np.int64)}, "should be"),
        ({}, {"keys": np.zeros(2, np.float32)}, "should be"),
        ({}, {"values.1": np.zeros(2, np.int64)}, "should be"),
        ({"key_dtype": None}, {}, "dtypes"),
        ({"leaves": ()}, {}, "disagree"),
    ],
)
def test_inconsistent_contents_are_refused(settings, contents, message):
    queue = ks.PriorityQueue()
    queue.push([1, 2], [3, 4])
    saved = queue._export()
    with pytest.raises(ValueError, match=message):
        ks.PriorityQueue._restore(saved[0] | settings, saved[1] | contents, queue._backend)


def test_kernels_compile(offline_gpu):
    state = Spec((64,), dtypes.INT32)
    for key_dtype, leaves in (dtypes.BFLOAT16, ()), (dtypes.INT64, (((3,), dtypes.INT16),) * arguments.MAX_LEAVES):
        form = Form(1000, True, False, key_dtype, leaves)
        Plan(offline_gpu, ops.PUSH, form, state, state, state, None, *[state] * len(leaves))
        Plan(offline_gpu, ops.POP, ops.PopOptions(form, 10, True), state, state, None)
    form, pairs = Form(10**6, True, False, dtypes.FLOAT32, (), (2,)), Spec((10**6, 2), dtypes.FLOAT32)
    Plan(offline_gpu, ops.PUSH, form, state, state, pairs, None)
    Plan(offline_gpu, ops.POP, ops.PopOptions(form, 10**6, True), state, state, None)
    offline_gpu.assert_compiled_all("queueing")
