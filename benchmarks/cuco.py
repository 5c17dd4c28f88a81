"""cuCollections' `static_map` for PyTorch tensors, with keys and values of 4 or 8 bytes."""

import functools
import itertools
from collections.abc import Callable

import torch

from benchmarks.drivers import Driver

NAME = "cuCollections"
SETTINGS = (
    "default",
    "linear, 1 thread, 1 slot",
    "linear, 1 thread, 2 slots",
    "linear, 2 threads, 1 slot",
    "linear, 4 threads, 1 slot",
    "double hashing, 1 thread, 2 slots",
)
DRIVERS = {
    (key, value): Driver(
        "cuco.cu",
        f"-DKS_KEY=int{8 * key}_t -DKS_VALUE=int{8 * value}_t",
        ("CUCO_INCLUDE", "cuco/static_map.cuh"),
        standard=17,
    )
    for key, value in itertools.product((8, 4), (4, 8))
}


class Map:
    """A table that `capacity` entries fill by half. Use it in a `with` block, which frees it.

    Tensors are contiguous, and are taken as bits. As integers, no key may be -1 or -2, and a missing key reads as -1.
    """

    def __init__(self, capacity: int, key_dtype: torch.dtype, value_dtype: torch.dtype, setting: str = "default"):
        self._call, self._value_dtype = DRIVERS[key_dtype.itemsize, value_dtype.itemsize].call, value_dtype
        slots = max(2 * capacity, 64)
        self.nbytes = slots * 2 * max(key_dtype.itemsize, value_dtype.itemsize)
        self._map = self._call("map_create", SETTINGS.index(setting), slots)
        if not self._map:
            raise MemoryError(f"{NAME} is out of memory for {self.nbytes:,} bytes")

    def __enter__(self) -> "Map":
        return self

    def __exit__(self, *_) -> None:
        self._call("map_destroy", self._map)

    def clear(self) -> None:
        self._call("map_clear", self._map)

    def insert(self, keys: torch.Tensor, values: torch.Tensor, reduce: str = "last") -> None:
        """`"last"` overwrites a stored value and `"first"` keeps it. Among a batch's duplicates, any may win."""
        self._call("map_insert", self._map, keys, values, keys.numel(), ("first", "last").index(reduce))

    def get(self, keys: torch.Tensor) -> torch.Tensor:
        values = torch.empty_like(keys, dtype=self._value_dtype)
        self._call("map_find", self._map, keys, values, keys.numel())
        return values

    def erase(self, keys: torch.Tensor) -> None:
        self._call("map_erase", self._map, keys, keys.numel())

    def number(self, keys: torch.Tensor) -> torch.Tensor:
        """Returns dense ids, in no set order, from an empty map with 4-byte values."""
        dtypes = torch.int32, torch.bool, torch.int32, torch.int64
        *scratch, ids = (torch.empty_like(keys, dtype=dtype) for dtype in dtypes)
        workspace = keys.new_empty(keys.numel() // 16 + 2**16, dtype=torch.uint8)
        self._call("map_number", self._map, keys, *scratch, ids, keys.numel(), workspace, len(workspace))
        return ids


def settings(measure: Callable[[Map], float], capacity: int, key_dtype: torch.dtype, value_dtype: torch.dtype) -> dict:
    """For `Result.beside_best`: `measure` gets an empty map in each setting."""

    def with_map(setting: str) -> float:
        with Map(capacity, key_dtype, value_dtype, setting) as table:
            return measure(table)

    return {setting: functools.partial(with_map, setting) for setting in SETTINGS}
