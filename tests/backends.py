"""The array libraries and devices that one suite runs on. Tests make their data in NumPy and convert it here."""

import ml_dtypes
import numpy as np
import pytest

bfloat16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("f2"), bfloat16, np.dtype("f4"), np.dtype("f8")]
NUMBERS = INTEGERS + FLOATS


class NumpyBackend:
    library = "numpy"
    device = "cpu"

    def __init__(self, name):
        self.name = name
        self.emulated = name == "emulated"
        self.on_gpu = name in ("emulated", "cuda")

    def array(self, value, dtype=None):
        return np.array(value, dtype)

    def owns(self, array):
        return isinstance(array, np.ndarray)

    def numpy(self, array):
        """A result as a NumPy array, once it is seen to be in this library and on this device."""
        assert self.owns(array), f"expected a {self.name} array, got {type(array)}"
        return self._to_numpy(array)

    def _to_numpy(self, array):
        return array

    def assert_same(self, result, expected):
        assert_same_bits(self.numpy(result), expected)


class TorchBackend(NumpyBackend):
    library = "torch"

    def __init__(self, name):
        import torch

        super().__init__(name)
        self.torch = torch
        self.device = "cuda" if name == "cuda" else "cpu"

    def array(self, value, dtype=None):
        host = np.array(value, dtype, order="C")
        if host.dtype == bfloat16:
            return self.torch.from_numpy(host.view(np.int16)).view(self.torch.bfloat16).to(self.device)
        return self.torch.from_numpy(host).to(self.device)

    def owns(self, array):
        return isinstance(array, self.torch.Tensor) and array.device.type == self.device

    def _to_numpy(self, array):
        host = array.detach().cpu()
        return host.view(self.torch.int16).numpy().view(bfloat16) if host.dtype == self.torch.bfloat16 else host.numpy()


class JaxBackend(NumpyBackend):
    """With x64, on JAX's CPU or GPU."""

    library = "jax"

    def __init__(self, name):
        import jax

        super().__init__(name)
        self.jax = jax
        self.on_gpu = name == "jax_gpu"

    @property
    def device(self):
        return self.jax.devices("gpu" if self.on_gpu else "cpu")[0]

    def array(self, value, dtype=None):
        return self.jax.device_put(np.array(value, dtype), self.device)

    def owns(self, array):
        return isinstance(array, self.jax.Array) and array.devices() == {self.device}

    def _to_numpy(self, array):
        return np.array(array)


class CupyBackend(NumpyBackend):
    library = "cupy"

    def __init__(self, name):
        super().__init__(name)
        self.cupy, self.on_gpu = pytest.importorskip("cupy"), True
        if not self.cupy.is_available():
            pytest.skip("no GPU")
        self.device = self.cupy.cuda.Device()

    def array(self, value, dtype=None):
        return self.cupy.asarray(np.array(value, dtype, order="C"))

    def owns(self, array):
        return isinstance(array, self.cupy.ndarray)

    def _to_numpy(self, array):
        return array.get()


def assert_same_bits(actual, expected):
    """A list or number is compared in the dtype of `actual`; an array must have that dtype."""
    if not isinstance(expected, np.ndarray):
        expected = np.array(expected, actual.dtype)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype in FLOATS:
        actual, expected = (array.view(f"u{array.itemsize}") for array in (actual, expected))
    np.testing.assert_array_equal(actual, expected)


def awkward_values(dtype):
    """The ends of a dtype's range; for floats also both zeros, both infinities, a subnormal and several NaNs."""
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, high - 1, high, 0, 1, -1 if low else 2], dtype)
    info = ml_dtypes.finfo(dtype)
    plain = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.min, info.smallest_subnormal], dtype)
    ones = np.iinfo(f"u{dtype.itemsize}").max
    return np.concatenate([plain, np.array([ones, ones >> 1], f"u{dtype.itemsize}").view(dtype)])


def random_values(rng, shape, dtype, distinct=None):
    """Random bit patterns with awkward values among them; drawn from `distinct` of them, if ties are wanted."""
    dtype, size = np.dtype(dtype), int(np.prod(shape))
    values = np.frombuffer(rng.bytes((distinct or size) * dtype.itemsize), dtype).copy()
    chosen = rng.random(values.size) < 0.1
    values[chosen] = rng.choice(awkward_values(dtype), chosen.sum())
    return (rng.choice(values, size) if distinct else values).reshape(shape)


def ranks(values):
    """Integers that compare as the values do in keysift's order, found by NumPy's sort alone."""
    with np.errstate(invalid="ignore"):
        comparable = values.astype(np.float64) if values.dtype in FLOATS else values
    return np.unique(comparable, return_inverse=True, equal_nan=True)[1].reshape(values.shape)
