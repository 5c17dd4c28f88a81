"""A hash map over several ranks."""

from __future__ import annotations

from typing import Any, overload

from torch import Tensor
from typing_extensions import Unpack

from keysift.backends import Array, Backend, as_flag, as_mask, is_empty_list, untraced
from keysift.core.dtypes import BOOL, FLOAT32
from keysift.core.interrupts import atomic
from keysift.core.typing import No, Reduce, Yes
from keysift.distributed.sharded import Sharded
from keysift.hashing import Found, HashMap, arguments
from keysift.hashing.hash_map import InsertKeywords
from keysift.hashing.ops import batch_shape


class ShardedHashMap(Sharded):
    """A `HashMap` of PyTorch tensors that keeps each key on one rank of `group`, and always grows.

    Its methods are collective, and wait for the GPU. They act as one map would on the ranks' batches in rank order.
    Bad input on one rank raises on all.

    >>> m = ks.distributed.ShardedHashMap()  # doctest: +SKIP
    >>> m.insert(keys, 1, reduce="sum")  # doctest: +SKIP
    """

    def __init__(
        self,
        group: Any = None,
        *,
        capacity: int | None = None,
        key_dtype: Any = None,
        value_dtype: Any = None,
        key_shape: tuple[int, ...] = (),
        value_shape: tuple[int, ...] | None = None,
        device: Any = None,
        grow: bool = True,
    ) -> None:
        layout = {
            "key_dtype": key_dtype,
            "value_dtype": value_dtype,
            "key_shape": key_shape,
            "value_shape": value_shape,
        }
        super().__init__(group, capacity, grow, device, **layout)

    @overload
    def insert(self, keys: Any, values: Any, *, return_won: No = False, **kw: Unpack[InsertKeywords]) -> None: ...
    @overload
    def insert(self, keys: Any, values: Any, *, return_won: Yes, **kw: Unpack[InsertKeywords]) -> Tensor: ...
    @overload
    def insert(self, keys: Any, values: Any, *, return_won: bool, **kw: Unpack[InsertKeywords]) -> Any: ...
    @untraced
    @atomic
    def insert(
        self, keys: Any, values: Any, *, reduce: Reduce = "last", mask: Any = None, return_won: bool = False
    ) -> Tensor | None:
        """Do what `HashMap.insert` does. Each rank reduces its own batch first, so a key is sent once."""
        layout, backend = self._agree_on_layout(keys, values), self._backend_for(keys)
        with self._comm.step(f"insert(reduce={reduce!r}, return_won={return_won!r})") as step:
            self._local._begin_write()
            batch = HashMap(**layout or self._layout(), device=backend.device)
            # Rounding each rank's sum to 16 bits would lose what one map keeps.
            wide = batch._value and batch._value.is_float and batch._value.size == 2 and reduce == "sum"
            if layout and wide:
                values = values if is_empty_list(values) else backend.asarray(values, "values", batch._value)
                batch = HashMap(**{**layout, "value_dtype": FLOAT32}, device=backend.device)
            won = batch.insert(keys, values, reduce=reduce, mask=mask, return_won=as_flag(return_won, "return_won"))
            if layout is None:
                return won
            distinct, reduced = batch.items()
            route = self._route(step, backend, distinct)

        self._settle(layout, backend)
        mine, theirs = route.send_keys(), route.send(reduced)
        if wide:
            self._add_in_float32(backend, mine, theirs)
            return None
        kept = self._local.insert(mine, theirs, reduce=reduce, return_won=return_won)
        if won is None:
            return None
        winners = HashMap(key_shape=layout["key_shape"])
        winners.insert(distinct, route.answer(kept))
        return won & winners.get(keys)

    def _add_in_float32(self, backend: Backend, keys: Array, partial_sums: Array) -> None:
        sums = HashMap(**{**self._layout(), "value_dtype": FLOAT32}, device=backend.device)
        old, found = self._local.find(keys)
        sums.insert(keys, old, mask=found)
        sums.insert(keys, partial_sums, reduce="sum")
        self._local.insert(keys, sums.get(keys).to(old.dtype))

    def get(self, keys: Any, default: Any = None) -> Tensor:
        """Do what `HashMap.get` does."""
        return self._find("get", keys, default)[0]

    def find(self, keys: Any) -> Found[Tensor]:
        """Do what `HashMap.find` does."""
        return Found(*self._find("find", keys, need_found=True))

    def contains(self, keys: Any) -> Tensor:
        """Do what `HashMap.contains` does."""
        return self._find("contains", keys, need_found=True)[1]

    @untraced
    @atomic
    def erase(self, keys: Any, *, mask: Any = None) -> None:
        """Do what `HashMap.erase` does."""
        local, backend = self._local, self._backend_for(keys)
        with self._comm.step("erase") as step:
            if not self._settled or local._key is None:
                return local.erase(keys, mask=mask)
            local._begin_write()
            keys, fits = arguments.take_queries(backend, keys, local._key, local._key_shape)
            mask = as_mask(backend, mask, batch_shape(keys.shape, local._key_shape))
            if fits is not None:
                mask = fits if mask is None else backend.asarray(fits & mask, "mask", BOOL)
            route = self._route(step, backend, keys, mask)
        return local.erase(route.send_keys())

    @untraced
    def items(self) -> tuple[Tensor, Tensor]:
        """Return all ranks' keys and values, by ascending key, on every rank."""
        whole = HashMap(key_shape=self._local._key_shape)
        whole.insert(*self._gather_items("items"))
        keys, values = whole.items()
        return keys, values

    def _restore_entries(self, keys: Array, values: Array) -> None:
        self.insert(keys, values)
