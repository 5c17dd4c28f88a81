"""What sharding costs before any link is involved: one NCCL rank against the plain map."""

import functools
from unittest import mock

import torch
import torch.distributed as dist

import keysift as ks
from benchmarks.harness import LIMIT, OURS, Case, Result, wall_time


def get_on_one_rank(n, distinct):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        keys = torch.randint(2**62, (2 * n,), device="cuda")
        plain, sharded = ks.HashMap(n), ks.distributed.ShardedHashMap(capacity=n)
        for m in (plain, sharded):
            m.insert(keys[:n], keys[:n].int())
        queries = keys[torch.randperm(2 * n, device="cuda")[:distinct]].repeat(n // distinct)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
            assert torch.equal(sharded.get(queries), plain.get(queries))
        sent = sum(call.args[1].nbytes for call in collective.call_args_list)
        times = {OURS: wall_time(lambda: sharded.get(queries)), LIMIT: wall_time(lambda: plain.get(queries))}
        return Result(times, "wall", {"limit": "the plain map", "collectives": collective.call_count, "bytes": sent})
    finally:
        dist.destroy_process_group()


def cases():
    yield Case("sharded get of 1e7 distinct keys, one rank", functools.partial(get_on_one_rank, 10**7, 10**7))
    yield Case("sharded get of 1e7 keys, 1e4 distinct, one rank", functools.partial(get_on_one_rank, 10**7, 10**4))
