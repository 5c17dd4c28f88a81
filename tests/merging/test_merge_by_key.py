import collections
import dataclasses

import numpy as np
import pytest

import keysift as ks
from tests.backends import assert_same_bits, bfloat16, random_values
from tests.merging.oracle import gathered, merged_index, sorted_pair

Point = collections.namedtuple("Point", "x y")
LEAVES = [("u1", (16,)), ("f4", ()), ("i2", (3,)), ("u1", ()), ("f8", (3,)), (bfloat16, (2, 5)), ("i4", (0,))]
LEAVES += [("i1", (7,)), ("u4", (4, 3)), ("u8", ()), ("f2", ())]


@dataclasses.dataclass(frozen=True)
class Node:
    cost: object
    where: object


def check_leaves(backend, rng, a, b, leaves, descending=False):
    a_values, b_values = ([random_values(rng, (*x.shape, *inner), dtype) for dtype, inner in leaves] for x in (a, b))
    arguments = [backend.array(a), tuple(map(backend.array, a_values))]
    arguments += [backend.array(b), tuple(map(backend.array, b_values))]
    keys, values = ks.merge_by_key(*arguments, descending=descending)
    index = merged_index(a, b, descending)
    backend.assert_same(keys, gathered(a, b, index))
    for leaf, a_leaf, b_leaf in zip(values, a_values, b_values, strict=True):
        backend.assert_same(leaf, gathered(a_leaf, b_leaf, index))


@pytest.mark.parametrize(
    ("lead", "n", "m"),
    [((), 0, 0), ((), 0, 9), ((), 9, 0), ((), 9000, 8001), ((0,), 2, 2), ((20, 30), 3, 4), ((3,), 2000, 900)],
    ids=str,
)
def test_leaves_follow_their_keys(backend, rng, lead, n, m):
    check_leaves(backend, rng, *sorted_pair(rng, lead, n, m, "f4", 50), LEAVES)


def test_descending_wide_keys(backend, rng):
    check_leaves(backend, rng, *sorted_pair(rng, (), 3000, 2000, "i8", 50, descending=True), LEAVES[:3], True)


@pytest.mark.parametrize(("n", "inner"), [(2, 100_003), (40, 4096), (1000, 257)])
def test_wide_entries(backend, rng, n, inner):
    check_leaves(backend, rng, *sorted_pair(rng, (), n, n + 1, "f4"), [("u2", (inner,)), ("u1", ())])


@pytest.mark.smoke
def test_leaves_at_any_alignment(backend, rng):
    a, b = sorted_pair(rng, (), 100, 100, "f4")
    values = random_values(rng, 1616, "u1")
    for offset in 1, 2, 4, 8:
        views = [
            [x[start : start + 1600].reshape(100, 16) for start in (0, offset)] for x in (values, backend.array(values))
        ]
        merged = ks.merge_by_key(backend.array(a), views[1][0], backend.array(b), views[1][1])[1]
        backend.assert_same(merged, gathered(*views[0], merged_index(a, b)))


def test_trees_keep_their_structure(backend):
    def tree(*numbers):
        leaf = backend.array(numbers, "i4")
        return {"node": Node(leaf, Point(leaf, [leaf, None])), "done": backend.array(np.array(numbers) > 15)}

    a, b = backend.array([1, 3], "f4"), backend.array([2], "f4")
    _, values = ks.merge_by_key(a, tree(10, 30), b, dict(reversed(tree(20).items())))
    node = values["node"]
    assert list(values) == ["node", "done"] and type(node) is Node and type(node.where) is Point
    assert node.where.y[1] is None
    for leaf in node.cost, node.where.x, node.where.y[0]:
        backend.assert_same(leaf, [10, 20, 30])
    backend.assert_same(values["done"], [False, True, True])
    keys, nothing = ks.merge_by_key(a, {}, b, {})
    backend.assert_same(keys, [1, 2, 3])
    assert nothing == {}


def test_leaves_promote_and_lists_are_leaves(backend):
    a, b = backend.array([1, 3], "f4"), backend.array([2], "f4")
    values = ks.merge_by_key(a, backend.array([-1, -3], "i1"), b, backend.array([200], "u1"))[1]
    backend.assert_same(values, np.array([-1, 200, -3], "i2"))
    backend.assert_same(ks.merge_by_key(a, backend.array([1, 3], "i1"), b, [2])[1], np.array([1, 2, 3], "i1"))
    values = ks.merge_by_key(a, backend.array([1j, 3j], "c8"), b, backend.array([2j], "c8"))[1]
    backend.assert_same(values, np.array([1j, 2j, 3j], "c8"))


@pytest.mark.parametrize("dtype", ["U3", "S5", "M8[s]", [("x", "u1"), ("y", "f4")]], ids=str)
def test_numpy_leaves_of_any_dtype(dtype):
    values = np.arange(3).astype(dtype)
    assert_same_bits(ks.merge_by_key([1, 3], values[::2], [2], values[1:2])[1], values)


@pytest.mark.parametrize(
    ("a_values", "b_values", "error", "message"),
    [
        ({"x": np.zeros(3)}, {"x": np.zeros(1)}, ValueError, r"a_values\['x'\] must begin with that of a, \(2,\)"),
        (np.zeros(2), np.zeros(()), ValueError, "b_values must begin"),
        (np.zeros((2, 3)), np.zeros((1, 4)), ValueError, r"entries of one shape, got \(3,\) and \(4,\)"),
        ({"x": np.zeros(2)}, {"y": np.zeros(1)}, ValueError, "b_values must be a dict of"),
        ((np.zeros(2),), np.zeros(1), ValueError, "b_values must be a tuple"),
        ([np.zeros(2, "i8")], [np.zeros(1, "f4")], TypeError, r"a_values\[0\] is int64 and b_values\[0\] is float32"),
        (np.array([None, 1]), np.array([2], object), TypeError, "a_values must hold numbers"),
    ],
)
def test_bad_values(backend, a_values, b_values, error, message):
    with pytest.raises(error, match=message):
        ks.merge_by_key(backend.array([1, 3], "f4"), a_values, backend.array([2], "f4"), b_values)


def test_unsorted_keys_are_named(backend):
    with pytest.raises(ValueError, match="b must be sorted"):
        ks.merge_by_key(backend.array([3], "f4"), [0], backend.array([4, 2], "f4"), [1, 2], check=True)


@pytest.mark.parametrize("lead", [(), (2,)], ids=str)
def test_gradients_go_back_to_where_entries_came_from(torch_backend, rng, lead):
    a, b = (np.sort(rng.random((*lead, n)), -1) for n in (4, 3))
    arrays = a, rng.random((*a.shape, 2)), b, rng.random((*b.shape, 2))
    inputs = [torch_backend.array(array).requires_grad_() for array in arrays]
    gradcheck = torch_backend.torch.autograd.gradcheck
    assert gradcheck(ks.merge_by_key, inputs)
    assert gradcheck(lambda a, b: ks.merge(a, b).keys, inputs[::2])
    assert gradcheck(lambda b: ks.merge(inputs[0].detach().float(), b, return_index=False), inputs[2:3])
    torch_backend.assert_same(ks.merge_by_key(*inputs)[1], gathered(*arrays[1::2], merged_index(a, b)))
