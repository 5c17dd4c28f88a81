"""The meaning of the top-k calls: order, padding, argument forms, gradients and bad input."""

import numpy as np
import pytest

import keysift as ks
from keysift.selection import tuning
from tests.backends import INTEGERS, NUMBERS, assert_same_bits
from tests.selection import oracle

inf, nan = np.inf, np.nan
SCORES = np.array([2, 9, 4, 7, 1], np.float32)


@pytest.mark.parametrize(
    ("row", "k", "largest", "indices"),
    [
        ([-inf, 4, -inf, -inf], 3, True, [1, 0, 2]),
        ([6, nan, 8, 7], 2, True, [1, 2]),
        ([6, nan, inf, -nan], 4, False, [0, 2, 1, 3]),
        ([nan], 2, False, [0, -1]),
        ([-0.0, 0.0, -0.0], 2, True, [0, 1]),
        ([0.0, -0.0, 0.0], 2, False, [0, 1]),
        ([3.0] * 10_000, 4, True, [0, 1, 2, 3]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_order(backend, row, k, largest, indices):
    scores = backend.array(row, np.float32)
    backend.assert_same(ks.topk(scores, k, largest=largest).indices, indices)
    backend.assert_same(ks.segment_topk([0, len(row)], scores, k, largest=largest).indices, [indices])
    backend.assert_same(ks.group_topk([0] * len(row), scores, k, 1, largest=largest).indices, [indices])


def test_valid_tells_padding_from_the_worst_score(backend):
    result = ks.segment_topk([0, 2, 2], backend.array([-inf, 4], np.float32), 3)
    assert isinstance(result, ks.TopK)
    backend.assert_same(result.values, [[4, -inf, -inf], [-inf] * 3])
    backend.assert_same(result.valid, [[True, True, False], [False] * 3])


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_any_dtype_of_row_ptr(backend, dtype):
    result = ks.segment_topk(backend.array([0, 3, 5], dtype), backend.array(SCORES), 1, check=True)
    backend.assert_same(result.indices, np.array([[1], [3]]))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_any_dtype_of_k(backend, dtype):
    k = backend.array([np.iinfo(dtype).max, np.iinfo(dtype).min, 1], dtype)
    mask = ks.segment_topk_mask([0, 2, 3, 5], backend.array(SCORES), k)
    backend.assert_same(mask, [True, True, False, True, False])


def test_forms_of_k(backend):
    for k in (1, np.int8(1), [1, 1], backend.array(1)):
        backend.assert_same(ks.segment_topk_mask([0, 3, 5], backend.array(SCORES), k), [0, 1, 0, 1, 0])


def test_every_row_and_column(backend, rng):
    row_ptr = oracle.row_ptr_of(rng.poisson(12, 385))
    oracle.check_segments(backend, row_ptr, rng.standard_normal(row_ptr[-1], np.float32), 5)


def test_lists_and_views(backend, rng):
    assert_same_bits(ks.segment_topk((1, 3), [1.0, 2.0, 3.0, 9.0], 1).values, np.array([[3.0]]))
    scores, row_ptr = rng.standard_normal(3000, np.float32), np.array([0, 40, 1400])
    given = backend.array(scores)
    for view in (*[slice(start, None) for start in range(1, 9)], slice(None, None, 2)):
        result = ks.segment_topk(backend.array(row_ptr.repeat(2))[::2], given[view], 4)
        oracle.assert_topk(backend, result, oracle.expected_topk(oracle.segments(row_ptr), scores[view], 4))
    backend.assert_same(given, scores)


@pytest.mark.parametrize(
    ("row_ptr", "shape", "k"), [([0], (5,), 2), ([0, 0, 0], (0,), 2), ([0, 5], (5,), 0), ([0, 0], (0, 3), 3)], ids=str
)
def test_empty_graphs(backend, row_ptr, shape, k):
    scores, rows = np.ones(shape, np.float32), len(row_ptr) - 1
    oracle.check_segments(backend, np.array(row_ptr), scores, k)
    oracle.check_segment_mask(backend, np.array(row_ptr), scores, k)
    result = ks.group_topk([-1] * len(scores), backend.array(scores), k, rows)
    backend.assert_same(result.indices, np.full((rows, k, *shape[1:]), -1))
    backend.assert_same(ks.group_topk_mask([-1] * len(scores), backend.array(scores), k, rows), np.zeros(shape, bool))


def test_empty_axes(backend):
    for shape, k in [((0, 4), 2), ((3, 0), 2), ((3, 4), 0)]:
        oracle.check_dense(backend, np.ones(shape, np.float32), k)
    assert ks.segment_topk([0, 5], backend.array(np.ones((5, 0), np.float32)), 2).values.shape == (1, 2, 0)


def test_row_longer_than_2_to_the_31(backend):
    if backend.name not in ("numpy", "cuda"):
        pytest.skip("the same kernels as NumPy's, or too slow")
    size = 2**31 + 10
    scores = np.zeros(size, np.float16) if backend.name == "numpy" else backend.array([0], np.float16).repeat(size)
    scores[2**31 + 5] = 1
    backend.assert_same(ks.segment_topk([0, size], scores, 2).indices, [[2**31 + 5, 0]])


@pytest.mark.parametrize("edges", [9000, tuning.FEW_EDGES + 1])
def test_unchecked_rows_are_cut_to_the_scores(backend, rng, edges):
    """Overlapping rows hold many times the scores, and so need more scratch than any sound graph."""
    scores = rng.standard_normal(edges, np.float32)
    row_ptr = np.array([*[0, edges] * 5, -7, 20, 5, 2**62, -(2**63), 600, 600, *rng.integers(-9, 99, 30)])
    members = oracle.segments(row_ptr.clip(0, edges))
    arguments = backend.array(row_ptr), backend.array(scores), 4
    oracle.assert_topk(backend, ks.segment_topk(*arguments, check=False), oracle.expected_topk(members, scores, 4))
    backend.assert_same(ks.segment_topk_mask(*arguments, check=False), oracle.expected_mask(members, scores, 4))


def test_unchecked_floats_and_groups(backend):
    scores = backend.array(SCORES)
    result = ks.segment_topk(backend.array([nan, 2.5, inf, -inf]), scores, 1, check=False)
    backend.assert_same(result.indices, [[1], [3], [-1]])
    result = ks.group_topk(backend.array([1, 2, -(2**63), 2**32, 0]), scores, 1, 2, check=False)
    backend.assert_same(result.indices, [[4], [0]])


def checked_forms(backend, data):
    """Data with the `check` under which it is read. To the emulator, no data is in host memory."""
    return [(backend.array(data), True)] + [(data, None)] * (not backend.emulated)


@pytest.mark.parametrize(
    ("row_ptr", "message"),
    [
        ([0, 3, 2], r"never decrease.*row_ptr\[1\] = 3"),
        ([-1, 3], "between 0 and"),
        ([0, 6], r"len\(scores\) = 5"),
        ([0, 2.5], r"whole numbers.*row_ptr\[1\] = 2.5"),
        ([0, nan], "whole numbers"),
        ([0, inf], "between 0 and"),
        (np.array([3, 2], np.uint8), "never decrease"),
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [ks.segment_topk, ks.segment_topk_mask])
def test_unsound_row_ptr(backend, function, row_ptr, message):
    for given, check in checked_forms(backend, row_ptr):
        with pytest.raises(ValueError, match=message):
            function(given, backend.array(SCORES), 1, check=check)


@pytest.mark.parametrize("function", [ks.group_topk, ks.group_topk_mask])
@pytest.mark.parametrize("group", [-2, 2])
def test_unsound_groups(backend, function, group):
    for given, check in checked_forms(backend, [0, 1, -1, group, 0]):
        with pytest.raises(ValueError, match=rf"num_groups = 2.*groups\[3\] = {group}"):
            function(given, backend.array(SCORES), 1, 2, check=check)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "k must be 0 or more", lambda scores: ks.topk(scores, -1)),
        (ValueError, "k must be 0 or more", lambda scores: ks.segment_topk_mask([0, 5], scores, -1)),
        (TypeError, "k must be an integer", lambda scores: ks.segment_topk([0, 5], scores, 2.0)),
        (TypeError, "k must be an integer", lambda scores: ks.segment_topk([0, 5], scores, [2])),
        (TypeError, "k must be an integer", lambda scores: ks.segment_topk_mask([0, 5], scores, None)),
        (TypeError, "k must hold integers", lambda scores: ks.segment_topk_mask([0, 5], scores, np.ones(1))),
        (ValueError, r"k must.*\[1\]", lambda scores: ks.segment_topk_mask([0, 5], scores, [1, 1])),
        (TypeError, "largest must be", lambda scores: ks.topk(scores, 1, largest="no")),
        (TypeError, "check must be", lambda scores: ks.segment_topk([0, 5], scores, 1, check="yes")),
        (TypeError, "scores must hold", lambda scores: ks.topk(scores > 2, 1)),
        (ValueError, "at least one axis", lambda scores: ks.topk(scores[0], 1)),
        (ValueError, r"\[edges, heads\]", lambda scores: ks.segment_topk([0, 5], scores.reshape(5, 1, 1), 1)),
        (ValueError, r"\[edges, heads\]", lambda scores: ks.segment_topk([0, 1], scores[0], 1)),
        (ValueError, r"\[rows \+ 1\]", lambda scores: ks.segment_topk([], scores, 1)),
        (ValueError, r"\[rows \+ 1\]", lambda scores: ks.segment_topk_mask([[0, 5]], scores, 1)),
        (TypeError, "row_ptr must hold", lambda scores: ks.segment_topk([False, True], scores, 1)),
        (TypeError, "groups must hold integers", lambda scores: ks.group_topk(scores, scores, 1, 10)),
        (ValueError, r"groups must have the shape \[5\]", lambda scores: ks.group_topk([0], scores, 1, 1)),
        (ValueError, "num_groups must be", lambda scores: ks.group_topk([0] * 5, scores, 1, -1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(backend, error, message, call):
    with pytest.raises(error, match=message):
        call(backend.array(SCORES))


@pytest.mark.parametrize("only_valid", [True, False])
def test_padding_gets_no_gradient(torch_backend, only_valid):
    scores = torch_backend.array(SCORES).requires_grad_()
    result = ks.segment_topk([1, 4, 5, 5], scores, 2)
    torch_backend.assert_same(result.values, [[9, 7], [1, -inf], [-inf, -inf]])
    (result.values[result.valid] if only_valid else result.values).sum().backward()
    torch_backend.assert_same(scores.grad, [0, 1, 0, 1, 1])


@pytest.mark.parametrize("shape", [(9,), (9, 2)], ids=str)
@pytest.mark.parametrize(
    "select",
    [
        lambda scores: ks.segment_topk([0, 1, 6, 9], scores, 3),
        lambda scores: ks.group_topk([2, 0, 2, -1, 2, 2, 0, 2, 3], scores, 3, 4, largest=False),
        lambda scores: ks.topk(scores, 3),
    ],
    ids=["segment", "group", "dense"],
)
def test_gradients(torch_backend, rng, select, shape):
    def real_values(scores):
        result = select(scores)
        return result.values[result.valid]

    scores = torch_backend.array(rng.standard_normal(shape)).requires_grad_()
    assert torch_backend.torch.autograd.gradcheck(real_values, scores)
