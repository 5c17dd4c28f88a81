"""Containers outlive threads, workers, interrupts and a lack of memory."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keysift as ks
from keysift import backends
from tests.integration.calls import CONTAINERS, assert_same_trees, batch, new_container


def test_eight_threads_share_containers(backend):
    if backend.library == "jax":
        pytest.skip("the fixture's settings hold for one thread")
    counts, ix, q = ks.HashMap(), ks.Indexer(), ks.PriorityQueue()

    def work(thread):
        seen = []
        for turn in range(10):
            keys = backend.array(np.arange(100) + 50 * (turn + thread))
            counts.insert(keys, 1, reduce="sum")
            seen.append((keys, ix.insert(keys)))
            q.push(keys)
            q.pop(30)
        return seen

    with ThreadPoolExecutor(8) as threads:
        seen = [pair for pairs in threads.map(work, range(8)) for pair in pairs]
    everything = np.concatenate([backend.numpy(keys) for keys, _ in seen])
    for result, expected in zip(counts.items(), np.unique(everything, return_counts=True), strict=True):
        backend.assert_same(result, expected)
    assert all(bool((ix.decode(ids) == keys).all()) for keys, ids in seen)
    assert len(q) == 80 * 70


class Encoder:
    def __init__(self, indexer):
        self.indexer = indexer

    def __len__(self):
        return 4

    def __getitem__(self, item):
        return int(self.indexer.lookup(np.arange(400_000) * 3 + item).max())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method):
    torch = pytest.importorskip("torch")
    encoder = Encoder(ks.Indexer())
    encoder.indexer.insert(torch.arange(1000) * 3)
    assert encoder[0] == 999
    loader = torch.utils.data.DataLoader(encoder, 4, num_workers=2, multiprocessing_context=method)
    assert [items.tolist() for items in loader] == [[999, -1, -1, 999]]


def write(container, keys, values):
    if isinstance(container, ks.PriorityQueue):
        return container.push(values, {"id": keys})
    return container.insert(keys, values) if isinstance(container, ks.HashMap) else container.insert(keys)


@contextlib.contextmanager
def failing_at(place, turn, fault):
    """Calls `fault` just before a place's `turn`-th allocation or operation. Yields the turns taken."""
    taken, armed = [], True

    def counted(original):
        def call(*arguments, **keywords):
            taken.append(None)
            if armed and len(taken) == turn:
                fault()
            return original(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("empty", "full", "run"):
            patch.setattr(type(place), name, counted(getattr(type(place), name)))
        try:
            yield taken
        finally:
            armed = False  # A cached plan can keep a patched method.


def out_of_memory():
    raise MemoryError


@pytest.mark.parametrize("fault", ["memory", "interrupt"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_fault_at_any_step_of_growth_loses_nothing(backend, rng, request, name, fault):
    if backend.library == "jax":
        pytest.skip("JAX allocates inside XLA")
    small, large = ([backend.array(array) for array in batch(rng, n)] for n in (30, 6000))
    place, step = backends.backend_of(small[0], "keys"), CONTAINERS[name][0]
    cause = out_of_memory if fault == "memory" else lambda: os.kill(os.getpid(), signal.SIGINT)
    error = MemoryError if fault == "memory" else KeyboardInterrupt
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    for turn in range(1, 30):
        ours, twin = (new_container(name, backend, 10, grow=True) for _ in range(2))
        write(ours, *small[:2]), write(twin, *small[:2])
        with failing_at(place, turn, cause) as taken:
            try:
                write(ours, *large[:2])
            except error:
                pass
            else:
                assert 2 <= len(taken) < turn
                return
        if fault == "interrupt":
            write(twin, *large[:2])
        assert_same_trees(backend, step(ours, *large), step(twin, *large))
    pytest.fail("the write never went through")
