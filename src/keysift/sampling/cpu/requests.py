"""Works out in NumPy where each draw finds its row, its parameters and its edits, as `cuda/parameters.cuh` does."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from keysift.backends import Array
from keysift.core.dtypes import BFLOAT16, FLOAT32
from keysift.core.operation import Buffer
from keysift.sampling.options import PARAMETERS, PENALTIES, Call

_REQUEST = np.dtype(
    {
        "names": [*PARAMETERS, "start", "stream", "top", "token", "threshold", "mass"],
        "formats": ["i4", "f4", "f4", "f4", "i8", "i8", "i8", "i8", "f4", "i4", "i8", "i8"],
    },
    align=True,
)
"""The draw fills in the last four. A row with no weight keeps a token of -1."""


def _filters(vocab: int, top_k: Any, *floats: Any) -> tuple[Array, ...]:
    """Returns top-k, top-p, the temperature and min-p in the form that `Filters` gives on the GPU."""
    with np.errstate(all="ignore"):
        top_p, temperature, min_p = map(np.float32, floats)
    is_greedy = (top_p <= 0) | (temperature <= 0) | (min_p > 1)
    return (
        np.where(is_greedy, 1, np.where((top_k < 0) | (top_k >= vocab), 0, top_k)),
        np.where(~is_greedy & (top_p < 1), top_p, 1),
        np.where(temperature > 0, temperature, 1),
        np.where(~is_greedy & (min_p > 0), min_p, 0),
    )


_filters_of_numbers = functools.lru_cache(maxsize=256)(_filters)


class Draws:
    """Has arrays with an entry for each draw. Only a request with drafts has more than one."""

    def __init__(self, call: Call) -> None:
        self.call, inputs = call, call.inputs
        self.vocab, self.rows = inputs.values.shape[-1], math.prod(inputs.values.shape[:-1])
        self.count = self.rows if inputs.drafts is None else inputs.drafts.shape[0] * call.positions
        self.row = self.request = self.slot = np.arange(self.count)
        self.position: Any = 0
        self.exists = np.ones(self.count, bool)
        if inputs.drafts is not None:
            self._locate_chains()
        if inputs.slots is not None:
            self.slot = self.entries(inputs.slots, self.request).astype(np.int64)
            self.exists &= (self.slot >= 0) & (self.slot < call.slot_count)
        self.requests = self._requests()

    def _locate_chains(self) -> None:
        """Sets `drafts` to each draw's draft, or to -1 if it has none."""
        inputs, positions = self.call.inputs, self.call.positions
        self.request, self.position = np.divmod(self.row, positions)
        self.slot, owned = self.request, np.full(self.count, positions)
        if inputs.row_ptr is not None:
            bounds = inputs.row_ptr.numbers.astype(np.int64)
            start, end = bounds[self.request], np.minimum(bounds[self.request + 1], self.rows)
            self.row, owned = start + self.position, np.where((start >= 0) & (start < end), end - start, 0)
        drafts = np.full((inputs.drafts.shape[0], positions), -1)
        drafts[:, :-1] = inputs.drafts.numbers.reshape(inputs.drafts.shape)
        goes_on = np.logical_and.accumulate((drafts >= 0) & (drafts < self.vocab), 1).ravel()
        goes_on &= self.position + 1 < owned
        self.drafts = np.where(goes_on, drafts.ravel(), -1)
        self.exists = np.where(self.position > 0, np.roll(goes_on, 1), owned > 0)

    def entries(self, array: Buffer, index: Array) -> Array:
        """Returns each draw's entry of an array that has one for each request or slot, or one for all."""
        if array.size == self.count and index is self.row and self.call.inputs.row_ptr is None:
            return array.numbers
        return array.numbers.take(index, mode="clip") if array.size else np.zeros(self.count, array.numbers.dtype)

    def parameter(self, name: str) -> Any:
        array = getattr(self.call.inputs, name)
        if array is None:
            return getattr(self.call.scalars, name)
        return self.entries(array, self.request if name == "offset" else self.slot)

    def _requests(self) -> Array:
        requests, scalars = np.zeros(self.count, _REQUEST), self.call.scalars
        if any(self.call.inputs[1:5]):
            filters = _filters(self.vocab, *map(self.parameter, PARAMETERS[:4]))
        else:
            filters = _filters_of_numbers(self.vocab, scalars.top_k, scalars.top_p, scalars.temperature, scalars.min_p)
        requests["top_k"], requests["top_p"], requests["temperature"], requests["min_p"] = filters
        requests["seed"], requests["offset"], requests["token"] = self.parameter("seed"), self.parameter("offset"), -1
        if self.call.positions > 1:
            requests["offset"] += self.position
        requests["stream"] = self.request % self.call.period if self.call.period else self.request
        requests["start"] = self.start_of(self.row, scalars.stride, scalars.inner, scalars.outer_stride)
        return requests

    @staticmethod
    def start_of(row: Any, stride: int, inner: int = 0, outer_stride: int = 0) -> Any:
        return row // inner * outer_stride + row % inner * stride if inner else row * stride

    def source(self, values: Buffer, *strides: int, editor: Array = None) -> tuple[Any, ...]:
        """Returns the fields of a `Source`."""
        last = math.prod(values.shape[:-1]) - 1
        extent, is_wide = self.start_of(last, *strides) + self.vocab if values.size else 0, values.dtype is FLOAT32
        memory = values.view(np.float32, extent * is_wide), values.view(np.uint16, extent * (not is_wide))
        if editor is None:
            return *memory, values.dtype is BFLOAT16, self.vocab, np.empty(0, np.int64), self.vocab * (not is_wide)
        biases = self.call.inputs.bias_ids.shape[-1] if self.call.inputs.bias_ids else 0
        return *memory, values.dtype is BFLOAT16, self.vocab, editor, self.vocab + biases

    def editor(self, mask_only: bool = False) -> Array:
        """Returns the words that `cpu/edits.py` reads, followed by the records, or `None` if nothing is edited."""
        inputs, scalars = self.call.inputs, self.call.scalars
        changes_values = not mask_only and (inputs.bias_ids or inputs.counts or inputs.prompt)
        if not (inputs.allowed or changes_values):
            return None
        from keysift.sampling.cpu import edits

        words = [edits.address_of_editor(), 0]
        for name in ("allowed", "bias_ids", "bias_values", "counts", "prompt", "drafts"):
            if (array := getattr(inputs, name)) is None:
                words += 0, 0, 0, 1, 0
                continue
            width, size = array.shape[-1], array.dtype.size
            stride = getattr(scalars, f"{name}_stride", width) if array.size > width else 0
            words += array.address, stride * size, width, size, array.dtype.kind == "i"
        editor = np.zeros(len(words) + self.count * len(edits.RECORD), np.int64)
        editor[: len(words)], editor[1] = words, editor[len(words) :].ctypes.data
        records = dict(zip(edits.RECORD, editor[len(words) :].reshape(self.count, len(edits.RECORD)).T, strict=True))
        records["slot"][:], records["request"][:], records["position"][:] = self.slot, self.request, self.position
        records["set"][:] = self.row if inputs.allowed else edits.EVERYTHING
        if inputs.allowed_rows:
            sets = self.entries(inputs.allowed_rows, self.row).astype(np.int64)
            records["set"][:] = np.where((sets >= -1) & (sets < inputs.allowed.shape[0]), sets, edits.NOTHING)
        if inputs.bias_ids and changes_values:
            width = inputs.bias_ids.shape[-1]
            lengths = self.entries(inputs.bias_lengths, self.slot).astype(np.int64) if inputs.bias_lengths else width
            records["biases"][:] = np.clip(lengths, 0, width)
        for name, off in zip(PENALTIES, np.array([1, 0, 0], np.float32), strict=True):
            with np.errstate(all="ignore"):
                value = np.float32(self.parameter(name) if changes_values else off)
            records[name][:] = np.where(value > 0 if off else value == value, value, off).view(np.uint32)
        return editor
