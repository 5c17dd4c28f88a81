"""What each rank runs: `python -m tests.distributed.ranks BACKEND DEVICE RANK SIZE FOLDER CHECK...`.

Every rank can make all ranks' batches, so it keeps a plain container beside the sharded one as its oracle.
"""

import copy
import datetime
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import keysift as ks
from keysift.storage import folders
from tests.backends import TorchBackend, bfloat16, random_values
from tests.integration.calls import assert_same_trees


class Job:
    def __init__(self, device, folder):
        self.backend = TorchBackend("cuda" if device == "cuda" else "torch")
        self.device, self.folder = device, Path(folder)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.rng = np.random.default_rng(0)

    def split(self, n):
        """This rank's part of a joined batch. The parts are unequal, and some are empty."""
        cuts = [0, *np.sort(self.rng.choice([0, n // 3, n // 3 + 1, n - 5, n], self.size - 1)), n]
        return slice(cuts[self.rank], cuts[self.rank + 1])

    def both(self, sharded, plain, method, *arrays, mask=None, **options):
        part, arrays = self.split(len(arrays[0])), [self.backend.array(array) for array in arrays]
        masks = [{}, {}] if mask is None else [{"mask": self.backend.array(m)} for m in (mask[part], mask)]
        result = getattr(sharded, method)(*[array[part] for array in arrays], **masks[0], **options)
        whole = getattr(plain, method)(*arrays, **masks[1], **options)
        expected = [leaf[part] for leaf in whole] if isinstance(whole, tuple) else whole is not None and whole[part]
        if whole is not None:
            assert_same_trees(self.backend, list(result) if isinstance(result, tuple) else result, expected)


LAYOUTS = [("i8", (), "f4", ()), ("f4", (), bfloat16, ()), ("u2", (2,), "u8", (3,))]


def histories(job):
    rng = job.rng
    for key_dtype, key_shape, value_dtype, value_shape in LAYOUTS:
        m, ix = ks.distributed.ShardedHashMap(key_shape=key_shape), ks.distributed.ShardedIndexer(key_shape=key_shape)
        plain_m, plain_ix = ks.HashMap(key_shape=key_shape), ks.Indexer(key_shape=key_shape)
        universe = random_values(rng, (150, *key_shape), key_dtype)
        job.both(m, plain_m, "contains", universe)
        job.both(ix, plain_ix, "lookup", universe)
        for reduce in ["sum", "last", "first", "min", "max", "sum"]:
            keys, mask = universe[rng.integers(0, 150, 120)], rng.random(120) < 0.8
            values = rng.integers(0, 200, (120, *value_shape)).astype(value_dtype)
            won = reduce in ("last", "first") or (reduce != "sum" and not value_shape)
            job.both(m, plain_m, "insert", keys, values, mask=mask, reduce=reduce, return_won=won)
            job.both(m, plain_m, "erase", keys[:30], mask=mask[-30:])
            job.both(ix, plain_ix, "insert", keys, mask=mask, return_new=True)
            job.both(ix, plain_ix, "decode", np.arange(-3, 160, dtype=np.int16))
            queries = universe.astype(np.int64) * rng.choice([1, -1], universe.shape) if key_shape else universe
            job.both(ix, plain_ix, "lookup", queries)
            for method, options in [("get", {}), ("get", {"default": 7}), ("find", {})]:
                job.both(m, plain_m, method, queries, **options)
        assert_same_trees(job.backend, (m.items(), ix.keys()), (plain_m.items(), plain_ix.keys()))
        twin = copy.deepcopy(ix)
        ix.clear()
        assert (len(m), len(ix), len(twin)) == (len(plain_m), 0, len(plain_ix))
        assert ix.insert(job.backend.array(universe[-1:])).tolist() == [0]


def bad_input(job):
    last, m = job.rank == job.size - 1, ks.distributed.ShardedHashMap(device=job.device)
    with pytest.raises(ValueError, match="values must be"):
        m.insert([1, 2], [1.0] * (3 if last else 2))
    m.insert(np.array([5], np.int32) if last else [], np.array([50], np.int8) if last else [])
    with pytest.raises(TypeError, match="keys is int64"):
        m.insert(np.array([6], np.int64 if last else np.int32), 1)
    with pytest.raises(TypeError, match="keys is float64"):
        m.get(np.array([0.5]) if last else [5])
    if job.size > 1:
        with pytest.raises(ValueError, match="same call"):
            m.insert([5], 1, reduce="sum" if last else "max")
    assert m.get([5, 9], default=3 if last else None).tolist() == [50, 3 if last else -1]
    m.freeze()
    with pytest.raises(ks.FrozenError):
        m.erase([5])
    assert [array.tolist() for array in m.items()] == [[5], [50]]
    with pytest.raises(ValueError, match="always grows"):
        ks.distributed.ShardedIndexer(grow=False, capacity=4)


def cost(job):
    for keys in (torch.arange(1_000_000), torch.as_tensor(job.rng.integers(0, 2**62, 1_000_000))):
        m = ks.distributed.ShardedHashMap(device=job.device)
        m.insert(keys[job.rank :: job.size], 1)
        assert len(m._local) == pytest.approx(1_000_000 / job.size, rel=0.1)
    sent, original = [], dist.all_to_all_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", lambda *x: sent.append(x[1].nbytes) or original(*x))
        assert m.get(keys[:10].repeat(10_000)).sum() == 100_000
    assert len(sent) == 3 and sent[1] == 80


def saved_keys():
    return torch.as_tensor(np.random.default_rng(1).permutation(5000) * 2**40)


def save(job):
    folders.PIECE_BYTES = 4000
    m, ix = ks.distributed.ShardedHashMap(device=job.device), ks.distributed.ShardedIndexer(device=job.device)
    ks.save(ix, job.folder / "empty")
    for half in saved_keys().chunk(2):
        keys = half.tensor_split(job.size)[job.rank]
        m.insert(keys, ix.insert(keys).float())
        ks.save(ix, job.folder / "ix")
    m.freeze()
    ks.save(m, job.folder / "m")
    ix.insert([-1])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="disk"):
        if job.rank == job.size - 1:
            patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError("the disk is full")))
        ks.save(ix, job.folder / "ix")


def load(job):
    m, ix, empty = (ks.distributed.load(job.folder / name, device=job.device) for name in ("m", "ix", "empty"))
    assert_loaded(m, ix, empty)
    assert len(ix._local) <= 1.2 * 5000 / job.size


def assert_loaded(m, ix, empty):
    keys = saved_keys().to(m.device)
    assert m.frozen and m.get(keys).tolist() == ix.lookup(keys).tolist() == list(range(5000))
    assert torch.equal(ix.keys(), keys) and torch.equal(ix.decode(torch.arange(5000)), keys)
    assert ix.insert([7]).tolist() == [5000] and empty.insert([0.5]).tolist() == [0]


def training(job):
    def trained(group, parts):
        torch.manual_seed(0)
        lookup, embedding = ks.nn.IdLookup(40, process_group=group), torch.nn.Embedding(41, 3, padding_idx=40)
        model = torch.nn.Sequential(lookup, embedding).to(job.device).double()
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if group else model
        optimizer, rng = torch.optim.SGD(model.parameters(), 0.5), np.random.default_rng(0)
        for _ in range(5):
            optimizer.zero_grad()
            wrapped(job.backend.array(rng.integers(0, 60, (job.size, 8))[parts] * 2**50)).sin().mean().backward()
            optimizer.step()
        return model

    together, alone = trained(dist.group.WORLD, job.rank), trained(None, slice(None))
    torch.testing.assert_close(copy.deepcopy(together).state_dict(), alone.state_dict())
    lookup = ks.nn.IdLookup(9, process_group=dist.group.WORLD).to(job.device)
    assert lookup([4, 10 + job.rank], admit=[job.rank == 0, False]).tolist() == [0, 9]
    if job.rank == 0:
        assert lookup.eval()([4, 5]).tolist() == [0, 9]


def eviction(job):
    def trained(group, parts, **options):
        embedding = ks.nn.IdEmbedding(20, 3, process_group=group, **options).to(job.device).double()
        if group is None or job.rank == 0:
            start = ks.nn.IdEmbedding(20, 3, **options)
            start(torch.tensor([1, 2, 2, 3, 3]), now=4 if options["evict"] else None)
            embedding.load_state_dict(start.state_dict())
        wrapped = torch.nn.parallel.DistributedDataParallel(embedding) if group else embedding
        embedding.track(optimizer := torch.optim.Adam(embedding.parameters(), 0.1))
        rng, times = np.random.default_rng(0), np.arange(job.size)[parts]
        for step in range(8):
            ids, admit = rng.integers(0, 15, (job.size, 8)) + 4 * step, rng.random((job.size, 8)) < 0.8
            now = 20 + int(times.max()) if step == 5 and options["evict"] else None
            optimizer.zero_grad()
            wrapped(job.backend.array(ids[parts]), admit=admit[parts], now=now).sin().mean().backward()
            optimizer.step()
        return embedding.state_dict()

    for options in {"evict": "lfu", "min_count": 2}, {"evict": None}:
        torch.testing.assert_close(
            trained(dist.group.WORLD, job.rank, **options), trained(None, slice(None), **options)
        )
    with pytest.raises(ValueError, match="return_new"):
        ks.nn.IdLookup(9, process_group=dist.group.WORLD)([1], return_new=True)


def different_tables(job):
    lookup = ks.nn.IdLookup(8, process_group=dist.group.WORLD).to(job.device)
    for loader, expected in [(0, [0, 1, 2, 3]), (job.size - 1, [0, 1, 2, 3] if job.size > 1 else [2, 3, 1, 0])]:
        if job.rank == loader:
            keys = [40, 30] if lookup.count else [10, 20, 30]
            lookup.load_state_dict({"keys": torch.tensor(keys), "count": torch.tensor(len(keys))})
        assert lookup([10, 20, 30, 40]).tolist() == expected
    if job.size > 1:
        small = ks.nn.IdLookup(2 if job.rank else 8, process_group=dist.group.WORLD)
        if job.rank == 0:
            small.load_state_dict(lookup.state_dict())
        with pytest.raises(ValueError, match="capacity of 2"):
            small([1])


def two_backends(job):
    """Only rank 0 is on the GPU, since NCCL takes one rank a card. So with several ranks, all goes by gloo."""
    device, sent, original = "cpu" if job.rank else "cuda", [], dist.all_to_all_single
    m = ks.distributed.ShardedHashMap(device=device)
    lookup = ks.nn.IdLookup(9, process_group=dist.group.WORLD).to(device)
    m.insert([job.rank], [job.rank + 5])
    assert lookup([job.rank + 7]).tolist() == [job.rank]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", lambda *x: sent.append(x[1].device.type) or original(*x))
        for call, bad in itertools.product((m.get, m.erase, lookup), range(job.size)):
            with pytest.raises(TypeError, match="float"):
                call(torch.tensor([0.5 if job.rank == bad else 0], device=device))
        assert set(sent) == {"cpu"}
        assert m.get([0]).tolist() == [5]
    assert sent[-3:] == ["cpu", *["cpu" if job.size > 1 else "cuda"] * 2]
    assert m.items()[0].tolist() == list(range(job.size))


def death(job):
    m = ks.distributed.ShardedHashMap()
    m.insert([job.rank], 1)
    dist.barrier()
    if job.rank == 0:
        os._exit(0)
    with pytest.raises(RuntimeError):
        m.get([0])
    os._exit(0)


if __name__ == "__main__":
    backend, device, rank, size, folder, *checks = sys.argv[1:]
    store = dist.FileStore(os.environ["STORE"], int(size))
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=int(rank), world_size=int(size), timeout=timeout)
    for check in checks:
        globals()[check](Job(device, folder))
    dist.destroy_process_group()
