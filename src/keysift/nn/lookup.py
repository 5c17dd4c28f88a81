"""Raw ids to the rows of an embedding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, overload

import torch
from torch import Tensor

from keysift.backends import as_count, as_dtype, as_flag, as_integer, as_mask, backend_of, backend_on, untraced
from keysift.core.interrupts import atomic
from keysift.core.typing import Evict, No, Yes
from keysift.distributed.communicator import Communicator
from keysift.errors import refuse_torchscript
from keysift.hashing import Indexer
from keysift.hashing.arguments import take_keys
from keysift.hashing.eviction.container import take_now
from keysift.hashing.eviction.layout import MAX_USES
from keysift.nn.stateful import IndexerModule, saved_tensor


class Admitted(NamedTuple):
    """A training call inserted `keys`, which under a process group are those of all ranks. Where `new` is true, the
    key has just got the row in `rows`. The caller's own ids have `own_rows`, with -1 for none.
    """

    keys: Any
    rows: Tensor
    new: Tensor
    own_rows: Tensor


class IdLookup(IndexerModule):
    """Maps raw ids to rows of an `nn.Embedding(capacity + 1, d, padding_idx=capacity)`. It does not wait for the GPU.

    Known ids always resolve. In training, unseen ids get the next free rows, where `admit` allows and once they have
    come `min_count` times; in `eval()` none do. All others map to row `capacity`. With `evict`, they take the rows of
    old ids when none is free, as in an `Indexer`. `state_dict()` holds attributes such as `keys` and `count`. They are
    copies, and assigning all of them loads them.

    With a `process_group`, training calls are collective, and wait: all ranks start from rank 0's table, and number
    the ids of all ranks alike.

    >>> import torch
    >>> lookup = ks.nn.IdLookup(100)
    >>> lookup(torch.tensor([70, 10, 70])).tolist()
    [0, 1, 0]
    >>> lookup.eval()(torch.tensor([10, 55])).tolist()
    [1, 100]
    """

    __prepare_scriptable__ = staticmethod(refuse_torchscript)

    # These attributes have class defaults because older pickles lack them.
    evict: Evict | None = None
    min_idle = min_count = 1
    _comm: Communicator | None = None

    keys = saved_tensor("keys", "The id of each row, `[capacity]`; zeros from `count` on.")
    count = saved_tensor("count", "How many rows are in use, as a 0-d tensor.")
    last_used = saved_tensor("last_used", "With `evict`, the clock at which each row was last used.")
    uses = saved_tensor("uses", "With `evict`, how often each row's id has come.")
    clock = saved_tensor("clock", "With `evict`, the indexer's clock.")
    candidate_keys = saved_tensor("candidate_keys", "With `min_count`, the `keys` of the indexer that counts.")
    candidate_count = saved_tensor("candidate_count", "With `min_count`, that indexer's `count`.")
    candidate_last_used = saved_tensor("candidate_last_used", "With `min_count`, that indexer's `last_used`.")
    candidate_uses = saved_tensor("candidate_uses", "With `min_count`, that indexer's `uses`.")
    candidate_clock = saved_tensor("candidate_clock", "With `min_count`, that indexer's `clock`.")

    def __init__(
        self,
        capacity: int,
        *,
        key_dtype: Any = torch.int64,
        process_group: Any = None,
        evict: Evict | None = None,
        min_idle: int = 1,
        min_count: int = 1,
    ) -> None:
        super().__init__()
        self.capacity = as_count(capacity, "capacity")
        self.key_dtype = getattr(torch, as_dtype(key_dtype, "key_dtype").name)
        self.min_count = as_integer(min_count, "min_count")
        if not 1 <= self.min_count <= MAX_USES:
            raise ValueError(f"min_count must be from 1 to {MAX_USES:,}, got {self.min_count}")
        self._comm = None if process_group is None else Communicator(process_group)
        default = torch.get_default_device()
        self._on_meta = default.type == "meta"
        options: Any = {"key_dtype": self.key_dtype, "device": "cpu" if self._on_meta else default, "grow": False}
        self._indexer = Indexer(self.capacity, evict=evict, min_idle=min_idle, **options)
        self._candidates = Indexer(self.capacity, evict="lru", **options) if self.min_count > 1 else None
        self.evict, self.min_idle = evict, self._indexer._min_idle

    @property
    def indexer(self) -> Indexer:
        """The indexer whose ids are the rows. Moving the module replaces it."""
        return self._indexer

    @overload
    def forward(
        self, ids: Tensor, admit: Tensor | None = None, *, now: Any = None, return_new: No = False
    ) -> Tensor: ...
    @overload
    def forward(
        self, ids: Tensor, admit: Tensor | None = None, *, now: Any = None, return_new: Yes
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(self, ids: Tensor, admit: Tensor | None = None, *, now: Any = None, return_new: bool) -> Any: ...
    def forward(self, ids: Tensor, admit: Tensor | None = None, *, now: Any = None, return_new: bool = False) -> Any:
        """Return the rows of `ids`; with `return_new`, also where an id got its row in this call."""
        self._require_whole()
        if isinstance(return_new, torch.fx.Proxy):
            backend_of(ids, "ids")  # It explains why `symbolic_trace` cannot work.
        if (return_new := as_flag(return_new, "return_new")) and self._comm is not None:
            raise ValueError("return_new would miss the rows of other ranks' ids; use IdEmbedding, which resets them")
        if self.training:
            _, _, new, rows = self._admit(ids, admit, now, return_new)
        else:
            rows = self._indexer.lookup(ids)
            new = torch.zeros_like(rows, dtype=torch.bool) if return_new else rows
        return (self._padded(rows), new) if return_new else self._padded(rows)

    if TYPE_CHECKING:
        __call__ = forward

    def _padded(self, rows: Tensor) -> Tensor:
        return torch.where(rows < 0, self.capacity, rows)

    def _admit(self, ids: Any, admit: Any, now: Any, return_new: bool) -> Admitted:
        if self._comm is not None:
            return self._admit_together(self._comm, ids, admit, now)
        rows, new = self._insert(ids, admit, now, return_new)
        return Admitted(ids, rows, new, rows if admit is None else self._indexer.lookup(ids))

    def _insert(self, ids: Any, admit: Any, now: Any, return_new: bool) -> tuple[Tensor, Any]:
        indexer, candidates, mask = self._indexer, self._candidates, admit
        if candidates is not None or (self.evict and admit is not None):
            known = indexer.lookup(ids) >= 0
            backend = backend_of(known, "ids")
            mask = ~known if admit is None else ~known & as_mask(backend, admit, tuple(known.shape))
            if candidates is not None:
                self._check_now(backend, now)
                mask = candidates.usage(candidates.insert(ids, mask=mask)).uses >= self.min_count
            mask = known | mask
        result = indexer.insert(ids, mask=mask, now=now, return_new=return_new)
        return result if return_new else (result, None)

    def _check_now(self, backend: Any, now: Any) -> None:
        """Raises now what the last step of a call would raise."""
        if now is not None:
            self._indexer._require_eviction("now")
            take_now(backend, now)

    @untraced
    @atomic
    def _admit_together(self, comm: Communicator, ids: Any, admit: Any, now: Any) -> Admitted:
        """Every rank makes the call of one process on all ranks' ids, at the latest of their times."""
        counts_uses = self.evict or self._candidates is not None
        with comm.step(f"IdLookup({self._options()}){'' if now is None else ' with now'}") as step:
            backend, known = backend_on("torch", self._indexer.device), self._indexer.lookup(ids) >= 0
            self._check_now(backend, now)
            admitted = as_mask(backend, admit, tuple(known.shape))
            wanted = torch.ones_like(known) if admitted is None else admitted
            if counts_uses:
                keys = take_keys(backend, ids, self._indexer._key, ()).reshape(-1)
                keys = backend.select(keys, backend.nonzero((known | wanted).reshape(-1)))
            else:
                unseen = Indexer(key_dtype=self.key_dtype, device=backend.device)
                unseen.insert(ids, mask=wanted & ~known)
                keys = unseen.keys()
            step.outgoing, step.flag, step.on_gpu = [len(keys)] * comm.size, not self._in_step, backend.on_gpu
        if step.flag:
            self._take_first_table(comm)
            return self._admit_together(comm, ids, admit, now)
        if any(step.incoming):
            keys = comm.gather(keys, step.incoming)
        latest = None if now is None else max(comm.counts("IdLookup's now", int(now)))
        return Admitted(keys, *self._insert(keys, None, latest, True), self._indexer.lookup(ids))

    def _take_first_table(self, comm: Communicator) -> None:
        first = {}
        for name, mine in self._tensors().items():
            rows = mine.reshape(-1)
            first[name] = comm.broadcast(rows, comm.counts("IdLookup's table", len(rows))[0])
        with comm.step("IdLookup's capacity"):
            contents = self._checked(first) if comm.rank else None
        if contents:
            self._replace(contents)
        self._in_step = True

    def _options(self) -> str:
        options = {"evict": self.evict, "min_idle": self.min_idle, "min_count": self.min_count}
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value not in (None, 1))
        return f"key_dtype={self.key_dtype}{given}"

    def extra_repr(self) -> str:
        return f"capacity={self.capacity}, {self._options()}"
