"""The operations of an evicting indexer. Those that need the table take it first, and then the array of layout.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from keysift.core.dtypes import BOOL
from keysift.core.operation import Folded, Operation, Spec
from keysift.hashing.eviction.layout import Policy
from keysift.hashing.geometry import Geometry
from keysift.hashing.ops import Results, batch_shape


class EvictOptions(NamedTuple):
    geometry: Geometry
    policy: Policy
    ticks: bool  # The clock then advances by one, and `now` is ignored.
    return_new: bool
    return_evicted: bool


def _insert_results(
    options: EvictOptions, table: Spec, state: Spec, keys: Spec, mask: Spec | None, now: Spec | None
) -> Results:
    schema = options.geometry.schema
    flags = Spec(batch_shape(keys.shape, schema.key_shape), BOOL)
    evicted: Results = [keys, flags] if options.return_evicted else [None, None]
    return [Spec(flags.shape, schema.value), flags if options.return_new else None, *evicted]


def _usage_results(policy: Policy, table: Spec, state: Spec, ids: Spec) -> Results:
    return [ids, ids]


def _fold_usage(policy: Policy, table: Spec, state: Spec, ids: Spec) -> Folded:
    return Folded(policy, [None, None, ids.shape])


def _no_results(*arguments: Any) -> Results:
    return []


def _operation(name: str, results: Callable[..., Results], scalars: int = 0, fold: Any = None) -> Operation:
    family = "keysift.hashing.eviction"
    cpu, cuda = f"{family}.cpu.launchers:{name}", f"{family}.cuda.planners:plan_{name}"
    return Operation(f"evicting_{name}", results, cpu=cpu, cuda=cuda, scalars=scalars, fold=fold)


INSERT = _operation("insert", _insert_results, scalars=1)
"""Gives the ids, `new`, and the evicted keys with their `valid`. The scalar is `now`, if that is no array."""
READ_USAGE = _operation("read_usage", _usage_results, fold=_fold_usage)
WRITE_USAGE = _operation("write_usage", _no_results, scalars=1)
"""Sets the usage of the first rows, if it is given, and forgets the queue. The scalar is the new clock."""
HALVE_USES = _operation("halve_uses", _no_results)
RESET_ROWS = _operation("reset_rows", _no_results, scalars=2)
"""Takes a matrix of floats, int64 rows, `new`, and int64 keys or `None`; and then a number and a seed. Where `new` is
true, it fills that row with the number; or, given keys, with draws within it that depend on the seed and the key.
"""
