"""The arguments of a queue whose keys are pairs. Their order is tested with the histories."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import keysift as ks

PAIRS = [[2, 1], [1, 9], [2, 0], [1, 9]]


@pytest.mark.parametrize(("keys", "dtype"), [(PAIRS, np.int32), ([[2, 0.5]], np.float32)])
def test_python_numbers_settle_four_bytes(keys, dtype):
    queue = ks.PriorityQueue(key_shape=(2,))
    assert queue.pop(3).keys.tolist() == [[np.inf] * 2] * 3
    queue.push([])
    queue.push(keys)
    assert queue.peek(1).keys.dtype == dtype and "key_shape=(2,)" in repr(queue)


def test_limit_is_compared_with_the_first_alone(backend):
    queue = ks.PriorityQueue(key_shape=2)
    queue.push(backend.array([0, *np.ravel(PAIRS)], "f4")[1:].reshape(4, 2), backend.array(np.arange(4)))
    keys, values, _ = queue.pop(3, limit=1)
    backend.assert_same(keys, [[1, 9], [1, 9], [np.inf, np.inf]])
    backend.assert_same(values, [1, 3, 0])


def test_bad_pairs_are_refused():
    with pytest.raises(ValueError, match=r"key_shape must be \(\) or, for pairs, \(2,\); got \(3,\)"):
        ks.PriorityQueue(key_shape=(3,))
    with pytest.raises(TypeError, match=r"key_dtype is float64, .* use float32"):
        ks.PriorityQueue(key_shape=(2,), key_dtype="float64")
    with pytest.raises(ValueError, match=r"make the queue with key_shape=\(2,\)"):
        ks.PriorityQueue().push(PAIRS)
    queue = ks.PriorityQueue(key_shape=(2,))
    with pytest.raises(TypeError, match=r"keys is int64, .* use int32"):
        queue.push(np.array(PAIRS))
    with pytest.raises(ValueError, match="int32 holds only"):
        queue.push([[2**31, 0]])
    for keys in [1, 2], [[1, 2, 3]], 1:
        with pytest.raises(ValueError, match=r"keys must have shape \[n, 2\]"):
            queue.push(keys)
    assert len(queue) == 0


def test_copies_keep_pairs(backend, tmp_path):
    queue = ks.PriorityQueue(key_shape=(2,), largest=True)
    assert "key_shape" in repr(copy.deepcopy(queue))
    queue.push(backend.array(PAIRS, "i2"))
    ks.save(queue, tmp_path / "queue")
    assert b'version\\": 2' in (tmp_path / "queue").read_bytes()
    for other in ks.load(tmp_path / "queue", device=backend.device), pickle.loads(pickle.dumps(queue)):
        backend.assert_same(other.pop(4).keys, sorted(PAIRS, reverse=True))


def test_file_of_format_2_stays_readable():
    """The file is never written anew."""
    queue = ks.load(Path(__file__).parents[1] / "storage" / "format_2" / "pair_queue.safetensors")
    keys, values, _ = queue.pop(3)
    assert (keys.dtype, keys.tolist(), values["node"].tolist()) == (np.float32, [[1, 9], [2, 0], [2, 1]], [20, 30, 10])
    assert queue.overflowed and queue.capacity == 3


def test_pairs_need_no_x64(jax_backend):
    jax = jax_backend.jax
    with jax.enable_x64(False):
        queue = ks.jax.PriorityQueue(3, key_dtype="int32", key_shape=(2,))
        queue, popped = jax.jit(lambda q, keys: q.push(keys).pop(4, limit=keys[0, 0]))(queue, jax.numpy.array(PAIRS))
        assert popped.keys.tolist() == [[1, 9], [1, 9], [2, 0], [2**31 - 1] * 2] and queue.overflowed


def test_pairs_compile(torch_backend):
    queue = ks.PriorityQueue(8, key_dtype="int32", value_like=(), key_shape=(2,), device=torch_backend.device)
    queue.push(torch_backend.array(PAIRS, "i4"))
    pop = torch_backend.torch.compile(lambda: queue.pop(3).keys[:, 1] + 1, fullgraph=True, backend="aot_eager")
    torch_backend.assert_same(pop(), [10, 10, 1])
