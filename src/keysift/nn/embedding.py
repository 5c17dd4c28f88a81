"""An embedding for raw ids, whose rows are recycled."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from keysift.backends import (
    Backend,
    as_count,
    as_flag,
    as_integer,
    backend_on,
    is_compiling,
    is_number,
    trace_method,
    untraced,
)
from keysift.backends.literals import shape_of
from keysift.backends.torch.eager import new_handle
from keysift.core.dtypes import INT64, to_signed
from keysift.core.interrupts import atomic
from keysift.core.operation import Spec
from keysift.core.typing import Evict
from keysift.errors import refuse_torchscript
from keysift.hashing.eviction.ops import RESET_ROWS
from keysift.nn.lookup import IdLookup
from keysift.nn.optimizers import compact, require_trackable, row_states, zero_sparse_rows

_OF_THIS_OBJECT = "_handle", "_optimizer", "_hook"


class IdEmbedding(torch.nn.Module):
    """`nn.Embedding` for raw ids, or with `mode` `nn.EmbeddingBag`. With dense gradients it does not wait for the GPU.

    `lookup` gives each id a row of `weight`, whose last row is padding. A row that goes to a new id starts uniform
    within `init_range`, as a function of `seed` and the id. With `evict`, call `track` or pass `now` in training.

    >>> import torch
    >>> embedding = ks.nn.IdEmbedding(100, 8)
    >>> embedding.track(torch.optim.Adam(embedding.parameters()))
    >>> tuple(embedding(torch.tensor([2**60, 5, 2**60])).shape)
    (3, 8)
    """

    __prepare_scriptable__ = staticmethod(refuse_torchscript)

    _optimizer: torch.optim.Optimizer | None = None
    _hook: Any = None

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        mode: Literal["sum", "mean"] | None = None,
        sparse: bool = False,
        init_range: float = 0.05,
        seed: int = 0,
        evict: Evict | None = "lru",
        key_dtype: Any = torch.int64,
        process_group: Any = None,
        min_idle: int = 1,
        min_count: int = 1,
    ) -> None:
        super().__init__()
        if mode not in (None, "sum", "mean"):
            raise (ValueError if isinstance(mode, str) else TypeError)(
                f'mode must be "sum", "mean" or None, got {mode!r}'
            )
        if not is_number(init_range):
            raise TypeError(f"init_range must be a number, got {type(init_range).__name__}")
        if not 0 <= float(init_range) < math.inf:
            raise ValueError(f"init_range must be finite and 0 or more, got {init_range}")
        self.mode, self.sparse, self.init_range = mode, as_flag(sparse, "sparse"), float(init_range)
        self.seed, self.dim = as_integer(seed, "seed"), as_count(dim, "dim")
        self.lookup = IdLookup(
            capacity, key_dtype=key_dtype, process_group=process_group, evict=evict, min_idle=min_idle,
            min_count=min_count,
        )  # fmt: skip
        self.capacity = self.lookup.capacity
        self.weight = torch.nn.Parameter(torch.zeros(self.capacity + 1, self.dim))
        self._handle = new_handle(self)

    def reset_parameters(self) -> None:
        """Forget all ids, and zero the weight; for example after `to_empty`."""
        torch.nn.init.zeros_(self.weight)
        for indexer in self.lookup._indexers().values():
            indexer.clear()

    def track(self, optimizer: torch.optim.Optimizer) -> None:
        """Follow the optimizer of `weight`, in place of any earlier one. Copies and pickles follow none.

        A recycled row's state in the optimizer starts afresh. Each step advances the clock by one, and calls without
        `now` leave it alone, so no row changes hands between a forward pass and its step.
        """
        require_trackable(optimizer, self.weight)
        if self._hook is not None:
            self._hook.remove()
        self._optimizer, self._hook = optimizer, optimizer.register_step_post_hook(self._after_step)

    @untraced
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        compact(optimizer, self.weight)
        if self.lookup.evict:
            indexer = self.lookup.indexer
            indexer.insert(torch.empty(0, dtype=self.lookup.key_dtype, device=indexer.device))

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        admit: Tensor | None = None,
        now: Any = None,
    ) -> Tensor:
        """Return a vector for each id, or with `mode` for each bag. Ids without a row give zeros, and join no bag."""
        self._check_bags(ids, offsets, per_sample_weights)
        if not self.training:
            rows = self.lookup._padded(self.lookup.indexer.lookup(ids))
        elif is_compiling() and self.lookup._comm is None:
            # A compiled graph finds the module by its handle, as it finds a container, and gets only the rows.
            results = IdEmbedding._rows_spec
            rows = trace_method(self, "_train_rows", IdEmbedding._train_rows, results, None, (ids, admit, now), {})
        else:
            rows = self._train_rows(ids, admit, now)
        if self.mode is None:
            return functional.embedding(rows, self.weight, self.capacity, sparse=self.sparse)
        return functional.embedding_bag(
            rows, self.weight, offsets, mode=self.mode, sparse=self.sparse, per_sample_weights=per_sample_weights,
            padding_idx=self.capacity,
        )  # fmt: skip

    if TYPE_CHECKING:
        __call__ = forward

    def _check_bags(self, ids: Any, offsets: Any, weights: Any) -> None:
        """Raises what PyTorch would raise only after the ids had got their rows."""
        self.lookup._require_whole()
        if self.mode is None:
            if offsets is not None or weights is not None:
                raise ValueError('offsets and per_sample_weights need bags; make the IdEmbedding with mode="sum"')
            return
        shape = shape_of(ids)
        if len(shape) != (2 if offsets is None else 1):
            raise ValueError(f"ids must be [bags, length] without offsets, or flat with them; got shape {shape}")
        if offsets is not None:
            if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
                raise TypeError(
                    f"offsets must be an int32 or int64 tensor, got {getattr(offsets, 'dtype', type(offsets))}"
                )
            if offsets.ndim != 1 or offsets.device != self.weight.device:
                raise ValueError(
                    f"offsets must be flat and on {self.weight.device}, got {offsets.shape} on {offsets.device}"
                )
        if weights is not None and (self.mode != "sum" or shape_of(weights) != shape):
            raise ValueError(
                f'per_sample_weights need mode="sum" and the shape {shape}, got {self.mode!r} and {shape_of(weights)}'
            )

    @property
    def _backend(self) -> Backend | None:
        return self.lookup.indexer._backend

    def _has_dtypes(self) -> bool:
        return True

    def _rows_spec(self, ids: Any, *_: Any) -> list[Spec]:
        return [Spec(shape_of(ids), INT64)]

    @untraced
    @atomic
    def _train_rows(self, ids: Any, admit: Any, now: Any) -> Tensor:
        """Gives the ids their rows, and resets those that are new. The writes bypass autograd: no row that a pending
        backward pass needs can be among them.
        """
        lookup, optimizer = self.lookup, self._optimizer
        if lookup.evict and now is None:
            if optimizer is None:
                raise ValueError(
                    "an IdEmbedding that evicts must know when a step ends; call track(optimizer), or pass now"
                )
            now = 0
        backend = backend_on("torch", lookup.indexer.device)
        states = [] if optimizer is None else row_states(optimizer, self.weight)
        tables = [_in_place(backend, state) for state in (self.weight, *(state for state, _ in states))]
        keys, rows, new, own_rows = lookup._admit(ids, admit, now, True)
        keys = backend.asarray(keys, "ids", lookup.indexer._key)
        if keys.is_floating_point():
            keys = lookup.indexer.decode(rows).double().view(torch.int64)  # These have one zero and one NaN.
        limit = _rounded_down(self.init_range, self.weight.dtype)
        seed = to_signed(self.seed % 2**64)
        backend.update(RESET_ROWS, tables[:1], (rows, new, backend.cast(keys, INT64)), (), (limit, seed))
        for table, (_, start) in zip(tables[1:], states, strict=True):
            if table.is_sparse:
                zero_sparse_rows(table, rows, new)
            else:
                backend.update(RESET_ROWS, [table], (rows, new, None), (), (start, 0))
        return lookup._padded(own_rows)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _OF_THIS_OBJECT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = new_handle(self)

    def extra_repr(self) -> str:
        options = {"mode": self.mode, "sparse": self.sparse}
        return f"{self.capacity}, {self.dim}" + "".join(
            f", {name}={value!r}" for name, value in options.items() if value
        )


def _in_place(backend: Backend, state: Tensor) -> Tensor:
    """Returns the weight, or a state of its optimizer, as the memory that a kernel can write to."""
    table = state.detach()
    if not table.is_sparse and (backend.asarray(table, "weight") is not table or not backend.dtype(table).is_float):
        raise TypeError(
            f"an IdEmbedding's weight and optimizer state must be whole, contiguous float tensors on {backend.device}; "
            f"got a {type(table).__name__} of {table.dtype} on {table.device}"
        )
    return table


@functools.lru_cache
def _rounded_down(number: float, dtype: torch.dtype) -> float:
    """Returns the largest number up to this one that both float32 and `dtype` hold."""
    near = torch.tensor(number, dtype=torch.float32 if dtype is torch.float64 else dtype, device="cpu")
    return float(near if float(near) <= number else near.nextafter(torch.zeros_like(near)))
