"""A signal handler meets a container as it was before a call, or as it is after."""

import contextlib
import copy
import itertools
import pickle
import signal
import sys
import time

import numpy as np
import pytest

import keysift as ks
from keysift.backends import trees
from tests import processes
from tests.integration.calls import CONTAINERS, batch, new_container

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer"),
    pytest.mark.timeout(600, method="thread"),  # The other method takes SIGALRM.
]


def with_timer(handler, call, *arguments):
    """Makes a call while a timer keeps running `handler`, and waits until it has run once more.

    The pauses start at 30 µs and grow, so that a slow machine gets through too. A handler that raises stops the timer.
    """
    pauses, running = [30e-6], True

    def tick(*_):
        if running:
            handler()
            pauses.append(1.2 * pauses[-1])
            signal.setitimer(signal.ITIMER_REAL, pauses[-1])

    previous = signal.signal(signal.SIGALRM, tick)
    try:
        signal.setitimer(signal.ITIMER_REAL, pauses[0])
        call(*arguments)
        ticks = len(pauses)
        while len(pauses) == ticks:
            time.sleep(1e-4)
    finally:
        running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def contents(backend, container):
    """Returns bytes that are equal for equal contents."""
    if isinstance(container, ks.PriorityQueue):
        parts = container.peek(len(container))
    else:
        parts = container.items() if isinstance(container, ks.HashMap) else container.keys()
    return b"".join(backend.numpy(leaf).tobytes() for leaf in trees.flatten(parts)[0])


def history(name, backend, rng):
    """Returns writes that grow, update, shrink, move and clear a container."""
    (a, x, _), (b, y, mask) = ([backend.array(array) for array in batch(rng, n)] for n in (40, 40_000))
    if name == "HashMap":
        writes = [
            lambda m: m.insert(a, x),
            lambda m: m.insert(b, y, reduce="sum"),
            lambda m: m.erase(b, mask=mask),
            lambda m: m.insert(b, y, reduce="sum"),
        ]
    elif name == "Indexer":
        writes = [lambda ix: ix.insert(a), lambda ix: ix.insert(b, mask=mask), lambda ix: ix.insert(b)]
    else:
        writes = [lambda q: q.push(x, {"id": a}), lambda q: q.push(y, {"id": b}), lambda q: q.pop(20_000)]
    return [*writes, lambda c: c.reserve(100_000), lambda c: c.clear()]


class Stop(Exception):
    pass


def stop_after(ticks):
    turns = itertools.count()

    def handler():
        if next(turns) == ticks:
            raise Stop

    return handler


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_handler_that_reads_saves_or_raises_meets_whole_writes(backend, rng, name):
    twin, read, saved = (new_container(name, backend, 10, grow=True) for _ in range(3))
    seen = []
    for write in history(name, backend, rng):
        copies, before = [copy.copy(twin) for _ in range(4)], contents(backend, twin)
        write(twin)
        after = contents(backend, twin)
        for container, look in (read, lambda c: c), (saved, lambda c: pickle.loads(pickle.dumps(c))):
            seen.clear()
            with_timer(lambda c=container, look=look: seen.append(contents(backend, look(c))), write, container)
            assert seen[-1] == after and set(seen) <= {before, after}
        for turn, stopped in enumerate(copies):
            with contextlib.suppress(Stop):
                with_timer(stop_after(2 * turn), write, stopped)
            assert contents(backend, stopped) in (before, after)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_handler_may_write_during_writes_and_reads(backend, name):
    container, numbers, added = new_container(name, backend, 10, grow=True), itertools.count(), []

    def add():
        keys = np.arange(500, dtype=np.int32) + 500 * next(numbers)
        added.append(keys)
        keys, values = backend.array(keys), backend.array(keys.astype(np.float32))
        if name == "PriorityQueue":
            return container.push(values, {"id": keys})
        return container.insert(keys, values) if name == "HashMap" else container.insert(keys)

    def stored():
        if name == "Indexer":
            return np.sort(backend.numpy(container.keys()))
        keys, values = container.items() if name == "HashMap" else container.peek(12_000)[1::-1]
        keys, values = backend.numpy(keys["id"] if isinstance(keys, dict) else keys), backend.numpy(values)
        np.testing.assert_array_equal(keys[np.isfinite(values)], values[np.isfinite(values)])
        return keys[np.isfinite(values)]

    def read():
        assert set(np.bincount(stored() // 500)) <= {0, 500}

    for call in add, read, add, read:
        turns = iter(range(4))
        with_timer(lambda turns=turns: next(turns, None) is None or add(), call)
    assert len(added) > 4
    np.testing.assert_array_equal(stored(), np.sort(np.concatenate(added)))


def test_a_handler_meets_a_whole_load_of_an_id_lookup(torch_backend):
    lookup, other = (ks.nn.IdLookup(50_000).to(torch_backend.device) for _ in range(2))
    lookup(torch_backend.array(np.arange(7))), other(torch_backend.array(np.arange(50_000)))
    state, counts = other.state_dict(), []
    with_timer(lambda: counts.append(int(lookup.state_dict()["count"])), lookup.load_state_dict, state)
    assert counts[-1] == 50_000 and set(counts) <= {7, 50_000}


def test_a_held_signal_is_handled_before_the_call_returns():
    events = []

    class Keys:
        def __array__(self, *_, **__):
            signal.raise_signal(signal.SIGUSR1)
            events.append("raised")
            return np.arange(3)

    ix = ks.Indexer()
    previous = signal.signal(signal.SIGUSR1, lambda *_: events.append(len(ix)))
    try:
        ix.insert(Keys())
        assert events[0] == "raised" and events[-1] == 3
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_handler_installed_from_c_survives_a_write():
    code = """
        import faulthandler, signal, sys, keysift as ks
        faulthandler.register(signal.SIGINT, sys.stdout)
        ks.Indexer().insert([1])
        signal.raise_signal(signal.SIGINT)
        """
    assert "most recent call first" in processes.run(code)
