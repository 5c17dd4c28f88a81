"""How arguments of every library and layout reach a place."""

import numpy as np
import pandas as pd
import pytest

from keysift import backends
from keysift.core import dtypes
from tests.backends import NUMBERS, assert_same_bits, awkward_values, random_values


@pytest.fixture
def place(backend):
    return backends.backend_of(backend.array([0]), "x")


def as_python(values):
    with np.errstate(invalid="ignore"):
        return [
            repr(x) if x != x else x for x in (values if values.dtype.kind in "iu" else values.astype("f8")).tolist()
        ]


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_holds_means_that_no_value_changes(rng, source):
    values = np.concatenate([awkward_values(source), random_values(rng, 300, source)])
    for target in NUMBERS:
        with np.errstate(all="ignore"):
            lossless = as_python(values.astype(target)) == as_python(values)
        assert dtypes.named(target.name).holds(dtypes.named(source.name)) == lossless, target


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_awkward_numpy_layouts(backend, place, rng, dtype):
    values = random_values(rng, (4, 6), dtype)
    frozen = values.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + values.tobytes(), dtype, offset=1).reshape(4, 6)
    for given in (values[::-1, 1::2], values.T, frozen, unaligned, values[:0], values[1, 1, ...]):
        backend.assert_same(place.asarray(given, "x"), given)
    if dtype.kind != "V":
        backend.assert_same(place.asarray(values.byteswap().view(dtype.newbyteorder()), "x"), values)
    assert_same_bits(backends.backend_on("numpy", "cpu").asarray(backend.array(values), "x"), values)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([1, 2], None, np.array([1, 2])),
        ([1, 2.5], None, np.array([1, 2.5])),
        ([2**64 - 1, 1], None, np.array([2**64 - 1, 1], np.uint64)),
        ([2**62 + 1, 2.0], "int64", np.array([2**62 + 1, 2])),
        (2**64 - 1, "uint64", np.array(2**64 - 1, np.uint64)),
        ([[0.1]], "float16", np.array([[0.1]], np.float16)),
        ([1 + 2**-11 + 2**-30], "float16", np.array([1 + 2**-10], np.float16)),
        (1e300, "float32", np.array(np.inf, np.float32)),
        ([10**30], "float64", np.array([1e30])),
        ([], "int8", np.array([], np.int8)),
        (range(2), "uint8", np.array([0, 1], np.uint8)),
        (pd.Series([4, 5], index=[9, 8]), None, np.array([4, 5])),
        (np.array([-3], np.int32), "float64", np.array([-3.0])),
    ],
    ids=repr,
)
def test_taken_by_value(backend, place, value, dtype, expected):
    backend.assert_same(place.asarray(value, "x", dtype and dtypes.named(dtype)), expected)


@pytest.mark.parametrize(
    ("value", "dtype", "error", "message"),
    [
        ([300], "int8", ValueError, "x holds 300"),
        (-1, "uint64", ValueError, "x holds -1"),
        ([2.5], "int32", ValueError, "x holds 2.5"),
        ([float("nan")], "int32", ValueError, "x holds nan"),
        ([-1, 2**63], None, ValueError, "x holds 9223372036854775808"),
        ([[1], [2, 3]], None, ValueError, "rectangular"),
        (["a"], "int32", TypeError, "x must hold"),
        ([1, None], None, TypeError, "NoneType"),
        (None, None, TypeError, "x must be an array"),
        ("12", None, TypeError, "x must be an array"),
        (np.array([1]), "int32", TypeError, "x is int64"),
        (np.array([1]), "float64", TypeError, "x is int64"),
        (np.ma.array([1, 2], mask=[0, 1]), None, TypeError, "masked"),
        (pd.Series([2**60 + 1, None], dtype="Int64"), None, ValueError, "missing"),
    ],
    ids=repr,
)
def test_nothing_is_converted_with_loss(place, value, dtype, error, message):
    with pytest.raises(error, match=message):
        place.asarray(value, "x", dtype and dtypes.named(dtype))


def test_unsupported_tensors_are_named():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="x is on meta"):
        backends.backend_of(torch.empty(2, device="meta"), "x")
    with pytest.raises(TypeError, match="x must be a plain dense tensor"):
        backends.backend_on("torch", "cpu").asarray(torch.eye(2).to_sparse(), "x")
    with pytest.raises(ValueError, match="device must be"):
        backends.backend_on("torch", "gpu")
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="Install an NVIDIA driver"):
            backends.backend_on("numpy", "cuda")
