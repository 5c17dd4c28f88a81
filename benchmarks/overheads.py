"""What a user waits for besides kernels: small eager calls, imports, first calls, and saving."""

import functools
import gc
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import keysift as ks
from benchmarks import harness
from benchmarks.harness import LIMIT, OURS, Case, Result
from benchmarks.selection import topk_in_numpy

FIRST_CALLS = {
    "HashMap.insert": "ks.HashMap().insert(keys, scores)",
    "Indexer.insert": "ks.Indexer().insert(keys)",
    "merge": "ks.merge(scores, scores)",
    "merge_by_key": "ks.merge_by_key(scores, keys, scores, keys)",
    "PriorityQueue.push": "ks.PriorityQueue().push(scores, keys)",
    "segment_topk": "ks.segment_topk(row_ptr, scores, 4)",
    "group_topk": "ks.group_topk(keys, scores, 4, len(keys))",
    "sample": "ks.sample(scores, 50, 0.9, seed=0)",
}
FIRST_CALL = """
import time
{setup}
keys = arange(100_000)
scores, row_ptr = as_floats(keys), arange(1001) * 100
wait()
start = time.perf_counter()
import keysift as ks
{call}
wait()
print(time.perf_counter() - start)
"""
SETUPS = {
    "cpu": "from numpy import arange, float32 as as_floats; wait = lambda: None",
    "cuda": "import torch; arange = lambda n: torch.arange(n, device='cuda')\n"
    "as_floats, wait = torch.Tensor.float, torch.cuda.synchronize",
}


def seconds_in_new_process(code, **environment):
    """What the code prints."""
    path = os.pathsep.join([str(Path(ks.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def import_time():
    code = "import time, numpy; start = time.perf_counter(); import keysift; print(time.perf_counter() - start)"
    return Result({OURS: 1e6 * statistics.median(seconds_in_new_process(code) for _ in range(3))}, "wall")


@functools.cache
def first_call_times(device):
    """Seconds from `import keysift` to a result, with an empty cache and then a warm one. Each has its own process."""

    def twice(call):
        code = FIRST_CALL.format(setup=SETUPS[device], call=call)
        with tempfile.TemporaryDirectory() as folder:
            return [seconds_in_new_process(code, KEYSIFT_CACHE_DIR=folder) for _ in range(2)]

    names = ["merge"] if harness.run.check_only else FIRST_CALLS
    with ThreadPoolExecutor(max(1, harness.threads() // 2)) as executor:
        return dict(zip(names, executor.map(twice, map(FIRST_CALLS.get, names)), strict=True))


def first_call(device, warm):
    times = {name: round(pair[warm], 2) for name, pair in first_call_times(device).items()}
    return Result({OURS: 1e6 * max(times.values())}, "wall", {"seconds for each": times})


def eager(device, name, library="torch"):
    keys, tensor = torch.arange(1000, device=device), torch.rand(1000, device=device)
    halves, row_ptr = tensor.view(2, -1).sort().values, torch.arange(0, 1001, 10, device=device)
    keys, scores, a, b, row_ptr = map(harness.need(library).asarray, (keys, tensor, *halves, row_ptr))
    table, indexer = ks.HashMap(), ks.Indexer()
    table.insert(keys, scores)
    indexer.insert(keys)
    call, expected = {
        "get": (lambda: table.get(keys), scores),
        "lookup": (lambda: indexer.lookup(keys), keys),
        "merge": (lambda: ks.merge(a, b)[0], tensor.sort().values),
        "segment_topk": (lambda: ks.segment_topk(row_ptr, scores, 4)[0], tensor.view(-1, 10).topk(4).values),
    }[name]
    assert call().tolist() == expected.tolist()
    timed = functools.partial(harness.wall_time, repeats=200, budget=0.05)
    return Result({OURS: timed(call), LIMIT: timed(lambda: scores + scores)}, "wall", {LIMIT: "x + x"})


def small_numpy_call(name):
    """Both contestants give the same first array."""
    rng = np.random.default_rng(0)
    keys, scores = rng.integers(2**62, size=1000), rng.random(1000, np.float32)
    table, indexer, (a, b) = ks.HashMap(), ks.Indexer(), np.sort(scores.reshape(2, -1))
    table.insert(keys, scores)
    indexer.insert(keys)
    index = functools.cache(lambda: harness.need("pandas").Index(keys))
    factorize = functools.cache(lambda: harness.need("pandas").factorize)

    def sort_and_take():
        order = (both := np.concatenate([a, b])).argsort(kind="stable")
        return both.take(order), order

    ours, peer, theirs = {
        "get": (lambda: table.get(keys), "pandas", lambda: scores.take(index().get_indexer(keys))),
        "lookup": (lambda: indexer.lookup(keys), "pandas", lambda: index().get_indexer(keys)),
        "unique": (lambda: ks.unique(keys, return_inverse=True)[1], "pandas", lambda: factorize()(keys)[0]),
        "merge": (lambda: ks.merge(a, b)[0], "NumPy", lambda: sort_and_take()[0]),
        "topk": (lambda: ks.topk(scores, 10)[0], "NumPy", lambda: topk_in_numpy(scores, 10)[0]),
    }[name]
    timed = functools.partial(harness.wall_time, repeats=200, budget=0.05)

    def their_time():
        assert np.array_equal(ours(), theirs())
        return timed(theirs)

    return Result({OURS: timed(ours)}, "wall").beside(peer, their_time)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def time_and_memory(call, device):
    """A call's result, its wall time, and the most bytes it held at once, on host and GPU, beyond those it left."""
    on_gpu = device == "cuda"

    def timed():
        start = time.perf_counter()
        result = call()
        if on_gpu:
            torch.cuda.synchronize()
        return result, 1e6 * (time.perf_counter() - start)

    def held():
        """On the host now, and the most on the GPU since the last sample."""
        on_device = torch.cuda.max_memory_allocated() if on_gpu else 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        return resident_bytes(), on_device

    gc.collect()
    held()
    with ThreadPoolExecutor(1) as executor:
        samples, running = [], executor.submit(timed)
        while not running.done():
            time.sleep(0.001)
            samples.append(held())
    samples.append(held())
    left = held()
    return *running.result(), max(max(0, host - left[0]) + max(0, gpu - left[1]) for host, gpu in samples)


def filled(name, keys, values):
    container = getattr(ks, name)()
    if name == "PriorityQueue":
        container.push(values, keys)
    else:
        container.insert(*((keys, values) if name == "HashMap" else (keys,)))
    return container


def contents_of(container):
    if isinstance(container, ks.PriorityQueue):
        return container.peek(len(container))[:2]
    return container.items() if isinstance(container, ks.HashMap) else (container.keys(),)


def save_and_load(device, name, n=10**7):
    """Extra memory is sampled each millisecond, from a file that only Linux has."""
    keys, values = torch.randint(2**62, (n,), device=device), torch.rand(n, device=device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "saved.safetensors")
        ks.save(filled(name, keys[:100_000], values[:100_000]), path)  # To compile the kernels.
        ks.load(path, device=device)
        container = filled(name, keys, values)
        _, saving, saving_bytes = time_and_memory(lambda: ks.save(container, path), device)
        loaded, loading, loading_bytes = time_and_memory(lambda: ks.load(path, device=device), device)
        size = path.stat().st_size
    assert len(loaded) == n and all(map(torch.equal, contents_of(loaded), contents_of(container)))
    notes = {
        "seconds to save, to load": [round(saving / 1e6, 2), round(loading / 1e6, 2)],
        "extra memory over the file's size": [round(saving_bytes / size, 2), round(loading_bytes / size, 2)],
    }
    return Result({OURS: max(saving, loading)}, "wall", notes)


def cases():
    bind = functools.partial
    yield Case("import keysift, after numpy", import_time, "cpu")
    for name in "get", "lookup", "unique", "merge", "topk":
        yield Case(f"NumPy {name} of 1,000, one thread", bind(small_numpy_call, name), "cpu", one_thread=True)
    for name in ("get", "lookup", "merge", "segment_topk") if importlib.util.find_spec("cupy") else ():
        yield Case(f"eager CuPy {name} of 1,000", bind(eager, "cuda", name, "cupy"))
    for device in "cuda", "cpu":
        for name in "get", "lookup", "merge", "segment_topk":
            yield Case(f"eager {name} of 1,000", bind(eager, device, name), device)
        yield Case("first call, empty cache: the slowest", bind(first_call, device, False), device)
        yield Case("first call, warm cache: the slowest", bind(first_call, device, True), device)
        for name in "HashMap", "Indexer", "PriorityQueue":
            yield Case(f"save or load 1e7 entries: {name}", bind(save_and_load, device, name), device)
