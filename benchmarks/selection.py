"""Top-k against a thread per row, CUB's segmented sort, PyG and `torch.topk`. Scores are float32."""

import ctypes
import math
from functools import partial

import torch

import keysift as ks
from benchmarks import harness
from benchmarks.harness import LIMIT, OURS, Case, Result

PEERS = "selection_peers.cu"


def poisson(rows, device="cuda"):
    return _row_ptr(torch.poisson(torch.full((rows,), 12.0, device=device)))


def pareto(rows):
    """Pareto(1.1) lengths from 8 up, the longest as many as there are rows."""
    lengths = (8 * (1 - torch.rand(rows, device="cuda", dtype=torch.float64)) ** (-1 / 1.1)).clamp(max=rows)
    lengths[lengths.argmax()] = rows
    return _row_ptr(lengths)


def _row_ptr(lengths):
    return torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))


def _scores(row_ptr):
    return torch.randn(int(row_ptr[-1]), device=row_ptr.device)


def _groups(row_ptr):
    return torch.repeat_interleave(row_ptr.diff())


def _pointer(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def _nbytes(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


def check(result, groups, scores):
    """Against two stable sorts."""
    rows, k = result.indices.shape
    order = scores.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    bounds = _row_ptr(groups.bincount(minlength=rows))
    places = bounds[:-1, None] + torch.arange(k, device=scores.device)
    expected = torch.where(places < bounds[1:, None], order[places.clamp(max=len(order) - 1)], -1)
    assert torch.equal(result.indices, expected)
    assert torch.equal(result.values, torch.where(expected >= 0, scores[expected], -math.inf))


def thread_per_row(row_ptr, scores, expected):
    if not (peers := harness.driver(PEERS)):
        return None
    outputs = [torch.empty_like(tensor) for tensor in expected]
    arguments = *map(_pointer, (row_ptr, scores, *outputs)), ctypes.c_int64(len(row_ptr) - 1)

    def call(threads):
        peers.thread_per_row(*arguments, threads, harness.current_stream())

    call(128)
    assert all(map(torch.equal, outputs, expected))
    if harness.event_time(partial(call, 128), budget=0) > 10_000:  # It waits for its longest row, whatever the block.
        return harness.event_time(partial(call, 128), budget=0)
    return min(harness.gpu_time(partial(call, threads)) for threads in (64, 128, 256))


def cub_sort(row_ptr, scores, expected):
    """The sort alone, without taking each row's first k. It waits for the GPU, so it cannot be captured."""
    if not (peers := harness.driver(PEERS)):
        return None
    peers.segmented_sort.restype = ctypes.c_size_t
    edges, offsets = torch.arange(len(scores), dtype=torch.int32, device="cuda"), row_ptr.int()
    ordered, order = torch.empty_like(scores), torch.empty_like(edges)
    arguments = *map(_pointer, (scores, ordered, edges, order)), len(scores), len(row_ptr) - 1, _pointer(offsets)

    def call(workspace, nbytes):
        return peers.segmented_sort(workspace, ctypes.c_size_t(nbytes), *arguments, harness.current_stream())

    workspace = torch.empty(call(None, 0), dtype=torch.uint8, device="cuda")
    time = harness.event_time(partial(call, _pointer(workspace), workspace.nbytes))
    filled = row_ptr.diff() > 0
    assert torch.equal(order[row_ptr[:-1][filled]].long(), expected.indices[filled, 0])
    return time


def pyg_topk(groups, scores, expected):
    if not (pyg := harness.peer("torch_geometric.nn.pool.select.topk")):
        return None
    call = partial(pyg.topk, scores, expected.indices.shape[1], groups)
    assert torch.equal(scores[call()], expected.values[expected.valid])
    return harness.event_time(call)


def graph(make_row_ptr, k):
    row_ptr = make_row_ptr()
    scores, groups = _scores(row_ptr), _groups(row_ptr)
    call = partial(ks.segment_topk, row_ptr, scores, k)
    check(result := call(), groups, scores)
    times = {OURS: harness.gpu_time(call)}
    if k == 4:
        times["thread per row"] = thread_per_row(row_ptr, scores, result)
    times["CUB sort"] = cub_sort(row_ptr, scores, result)
    times["PyG"] = pyg_topk(groups, scores, result)
    times[LIMIT] = harness.copy_time(_nbytes(row_ptr, scores, *result))
    return Result(times, notes={"edges": len(scores), "workspace bytes per edge": _workspace(call, len(scores))})


def _workspace(call, edges):
    torch.cuda.reset_peak_memory_stats()
    result = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return round(extra / edges, 2)


def eager():
    row_ptr = poisson(320)
    scores = _scores(row_ptr)
    check(ks.segment_topk(row_ptr, scores, 4), _groups(row_ptr), scores)
    calls = {OURS: lambda: ks.segment_topk(row_ptr, scores, 4), "x + x": lambda: scores + scores}
    return Result({name: harness.wall_time(call, repeats=200, budget=0.1) for name, call in calls.items()}, "wall")


def check_dense(result, scores):
    expected = scores.sort(descending=True, stable=True)
    assert all(torch.equal(ours, theirs[:, : ours.shape[1]]) for ours, theirs in zip(result, expected, strict=True))


def dense(rows, length, k):
    inputs = [torch.randn(rows, length, device="cuda") for _ in range(harness.copies_past_l2(4 * rows * length))]
    check_dense(result := ks.topk(inputs[0], k), inputs[0])
    functions = {OURS: ks.topk, "torch.topk": torch.topk}
    times = {
        name: harness.gpu_time([partial(call, scores, k) for scores in inputs]) for name, call in functions.items()
    }
    return Result({**times, LIMIT: harness.copy_time(_nbytes(inputs[0], *result), len(inputs))})


def shuffled(edges, rows, k):
    groups, scores = torch.randint(rows, (edges,), device="cuda"), torch.randn(edges, device="cuda")
    call = partial(ks.group_topk, groups, scores, k, rows)
    check(result := call(), groups, scores)
    times = {OURS: harness.gpu_time(call), "PyG": pyg_topk(groups, scores, result)}
    times[LIMIT] = harness.copy_time(_nbytes(groups, scores, *result))
    return Result(times, notes={"workspace bytes per edge": _workspace(call, edges)})


def orders(select, verify, shape):
    """The slowest of equal, ascending and descending scores, against random ones."""
    random = torch.randn(shape, device="cuda")
    ascending = random.flatten().sort().values.view(shape)
    inputs = {"equal": torch.ones_like(random), "ascending": ascending, "descending": -ascending, "random": random}
    times = {}
    for name, scores in inputs.items():
        verify(select(scores), scores)
        times[name] = harness.gpu_time(partial(select, scores), budget=0.02)
    usual = times.pop("random")
    return Result({OURS: max(times.values()), LIMIT: usual}, notes={name: round(t, 1) for name, t in times.items()})


def graph_orders(make_row_ptr, k):
    row_ptr = make_row_ptr()
    groups = _groups(row_ptr)
    select = partial(ks.segment_topk, row_ptr, k=k)
    return orders(select, lambda result, scores: check(result, groups, scores), groups.shape)


def dense_orders(rows, length, k):
    return orders(partial(ks.topk, k=k), check_dense, (rows, length))


def on_cpu(rows, k):
    row_ptr = poisson(rows, "cpu")
    scores = _scores(row_ptr)

    def padded():
        lengths = row_ptr.diff()
        table = torch.full((rows, int(lengths.max())), -math.inf)
        table.masked_scatter_(torch.arange(table.shape[1]) < lengths[:, None], scores)
        values, columns = table.topk(k)
        return values, torch.where(columns < lengths[:, None], columns + row_ptr[:-1, None], -1)

    call = partial(ks.segment_topk, row_ptr, scores, k)
    check(result := call(), _groups(row_ptr), scores)
    assert torch.equal(padded()[0], result.values)
    return Result({OURS: harness.wall_time(call), "pad + torch.topk": harness.wall_time(padded)}, "wall")


def cases():
    short, skewed = partial(poisson, 4_000_000), partial(pareto, 2_000_000)
    graphs = {"4M Poisson(12) rows, k=4": (short, 4), **{f"2M Pareto(1.1) rows, k={k}": (skewed, k) for k in (4, 32)}}
    shapes = [(16_384, 4096, 4), (16_384, 4096, 64), (64, 131_072, 2048), (1, 10**8, 100)]
    tables = {f"{rows:,} × {length:,}, k={k:,}": (rows, length, k) for rows, length, k in shapes}

    yield Case("segment_topk, 320 Poisson(12) rows, k=4", partial(graph, partial(poisson, 320), 4))
    yield Case("segment_topk, 320 Poisson(12) rows, k=4, eager", eager)
    for name, arguments in graphs.items():
        yield Case(f"segment_topk, {name}", partial(graph, *arguments))
    for name, arguments in tables.items():
        yield Case(f"topk, {name}", partial(dense, *arguments))
    yield Case("group_topk, 50M shuffled edges in 4M groups, k=4", partial(shuffled, 50_000_000, 4_000_000, 4))
    for measure, jobs in ((graph_orders, graphs), (dense_orders, tables)):
        for name, arguments in jobs.items():
            yield Case(f"slowest order of scores (limit: random order), {name}", partial(measure, *arguments))
    yield Case("segment_topk, 200,000 Poisson(12) rows, k=4", partial(on_cpu, 200_000, 4), "cpu")
