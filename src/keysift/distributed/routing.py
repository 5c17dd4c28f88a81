"""Sends each distinct key to the rank that owns it, and brings the answers back."""

from __future__ import annotations

from keysift.backends import Array, Backend
from keysift.core.dtypes import SIGNED
from keysift.distributed.communicator import Communicator, Step
from keysift.distributed.ops import PARTITION
from keysift.hashing.arguments import length_of_write
from keysift.hashing.ops import batch_shape
from keysift.hashing.table import draw_seed


class Route:
    """Make it inside a step; use it once the ranks have agreed. Rows are by position in the flattened batch."""

    def __init__(
        self,
        comm: Communicator,
        step: Step,
        backend: Backend,
        keys: Array,
        key_shape: tuple[int, ...],
        mask: Array | None = None,
    ) -> None:
        self._comm, self._step, self._backend = comm, step, backend
        step.on_gpu = backend.on_gpu
        flat = _canonical(backend, keys).reshape(length_of_write(batch_shape(keys.shape, key_shape)), *key_shape)
        self._grouped, self._positions, step.outgoing = backend.run(PARTITION, (flat, mask), comm.size, (draw_seed(),))

    def send_keys(self) -> Array:
        """Returns the keys that this rank owns, by sender."""
        step = self._step
        return self._comm.exchange(self._grouped[: sum(step.outgoing)], step.outgoing, step.incoming)

    def send(self, rows: Array) -> Array:
        """A row for each key goes where its key went. The keys must be distinct, and none masked."""
        grouped = self._backend.put_rows(rows.new_empty(rows.shape), self._positions, rows, False)
        return self._comm.exchange(grouped, self._step.outgoing, self._step.incoming)

    def answer(self, rows: Array, for_masked: Array | None = None) -> Array:
        """A row for each key received goes back to its sender. Returns a row for each key of the batch.

        If there was a mask, `for_masked` holds one row for the keys that it left out.
        """
        answers, positions = self._comm.exchange(rows, self._step.incoming, self._step.outgoing), self._positions
        if for_masked is not None:
            answers, positions = self._backend.concatenate([for_masked, answers]), positions + 1
        return self._backend.select(answers, positions)


def _canonical(backend: Backend, keys: Array) -> Array:
    """Returns the keys with one bit pattern for all zeros, and one for all NaNs."""
    dtype = backend.dtype(keys)
    if not dtype.is_float:
        return keys
    bits = backend.view(backend.detach(keys), SIGNED[dtype.size])
    magnitude, nan = bits & (dtype.sign_bit - 1), dtype.infinity_bits | dtype.infinity_bits >> 1
    return backend.view(bits.masked_fill(magnitude == 0, 0).masked_fill_(magnitude > dtype.infinity_bits, nan), dtype)
