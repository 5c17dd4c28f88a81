"""Top-k against the vendors' kernels, PyTorch, PyG and a thread per row. Scores are Gaussian."""

import math
from functools import partial

import numpy as np
import torch

import keysift as ks
from benchmarks import harness, neighbours, topk_peers
from benchmarks.drivers import PLAIN
from benchmarks.harness import LIMIT, OURS, Case, Result
from benchmarks.topk_peers import Shape

BF16 = torch.bfloat16
SPARSE_ATTENTION = [
    Shape(4096, 65_536, 512, BF16),
    Shape(4096, 65_536, 2048, BF16),
    Shape(256, 129_280, 512),
    Shape(4096, 65_536, 2048),
    Shape(1024, 10**6, 100),
    Shape(64, 131_072, 2048),
]
SMALL_K = [Shape(16_384, 4096, 4), Shape(16_384, 4096, 64), Shape(1, 10**8, 100)]
SHORT_ROWS = [
    Shape(*sizes, dtype) for sizes in ((10**6, 64, 4), (65_536, 1024, 128)) for dtype in (torch.float32, BF16)
]
WHOLE_ROWS = [Shape(1, 10**7, 10**7, dtype) for dtype in (torch.float32, BF16)]


def poisson(rows, device="cuda", mean=12.0):
    return _row_ptr(torch.poisson(torch.full((rows,), mean, device=device)))


def pareto(rows):
    """Pareto(1.1) lengths from 8 up, the longest as many as there are rows."""
    lengths = (8 * (1 - torch.rand(rows, device="cuda", dtype=torch.float64)) ** (-1 / 1.1)).clamp(max=rows)
    lengths[lengths.argmax()] = rows
    return _row_ptr(lengths)


def uniform(rows, longest=8192):
    return _row_ptr(torch.randint(1, longest + 1, (rows,), device="cuda"))


GRAPHS = {
    "4M Poisson(12) rows, k=4": (poisson, Shape(4_000_000, 64, 4, csr=True)),
    "1M Poisson(50) rows, k=10": (partial(poisson, mean=50.0), Shape(10**6, 128, 10, csr=True)),
    "32,768 rows of 1 to 8,192, k=64": (uniform, Shape(32_768, 8192, 64, csr=True)),
    "2M Pareto(1.1) rows, k=4": (pareto, Shape(2_000_000, 2_000_000, 4, csr=True)),
    "2M Pareto(1.1) rows, k=32": (pareto, Shape(2_000_000, 2_000_000, 32, csr=True)),
}
SHAPES = [*SPARSE_ATTENTION, *SMALL_K, *SHORT_ROWS, *(shape for _, shape in GRAPHS.values())]


def _row_ptr(lengths):
    return torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))


def _scores(row_ptr):
    return torch.randn(int(row_ptr[-1]), device=row_ptr.device)


def _groups(row_ptr):
    return torch.repeat_interleave(row_ptr.diff())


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
    outputs = [torch.empty_like(tensor) for tensor in expected]
    call = partial(PLAIN.call, "thread_per_row", row_ptr, scores, *outputs, len(row_ptr) - 1)
    time = harness.event_time(partial(call, 128), budget=0)
    assert all(map(torch.equal, outputs, expected))
    if time > 10_000:  # It waits for its longest row, whatever the block.
        return time
    return min(harness.gpu_time(partial(call, threads)) for threads in (64, 128, 256))


def cub_sort(row_ptr, scores, expected):
    """The sort alone, without taking each row's first k. It waits for the GPU, so it cannot be captured."""
    edges = torch.arange(len(scores), dtype=torch.int32, device="cuda")
    ordered, order = torch.empty_like(scores), torch.empty_like(edges)
    arguments = scores, ordered, edges, order, len(scores), len(row_ptr) - 1, row_ptr.int()
    workspace = torch.empty(PLAIN.call("segmented_sort", 0, 0, *arguments), dtype=torch.uint8, device="cuda")
    time = harness.event_time(partial(PLAIN.call, "segmented_sort", workspace, len(workspace), *arguments))
    filled = row_ptr.diff() > 0
    assert torch.equal(order[row_ptr[:-1][filled]].long(), expected.indices[filled, 0])
    return time


def pyg_topk(groups, scores, expected):
    call = partial(harness.need("torch_geometric.nn.pool.select.topk").topk, scores, expected.indices.shape[1], groups)
    assert torch.equal(scores[call()], expected.values[expected.valid])
    return harness.event_time(call)


def graph(make_row_ptr, shape, with_vendors=True):
    row_ptr = make_row_ptr(shape.rows)
    scores, groups = _scores(row_ptr), _groups(row_ptr)
    assert row_ptr.diff().max() <= shape.length
    call = partial(ks.segment_topk, row_ptr, scores, shape.k)
    check(best := call(), groups, scores)
    result = Result({OURS: harness.gpu_time(call)}, notes=_workspace(call, len(scores)))
    if with_vendors:
        topk_peers.add_to(result, shape, row_ptr, [scores], best.values)
    if shape.k == 4:
        result.beside("thread per row", thread_per_row, row_ptr, scores, best)
    result.beside("CUB sort", cub_sort, row_ptr, scores, best).beside("PyG", pyg_topk, groups, scores, best)
    return result.beside(LIMIT, harness.copy_time, _nbytes(row_ptr, scores, *best))


def _workspace(call, edges):
    return {"edges": edges, "workspace bytes an edge": round(harness.workspace_bytes(call) / edges, 2)}


def better_halves(rows):
    row_ptr = poisson(rows, mean=50.0)
    scores, groups, k = _scores(row_ptr), _groups(row_ptr), row_ptr.diff() // 2
    call = partial(ks.segment_topk_mask, row_ptr, scores, k)
    order = scores.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    assert torch.equal(call()[order], torch.arange(len(scores), device="cuda") < (row_ptr[:-1] + k)[groups])
    return Result({OURS: harness.gpu_time(call)}).beside(LIMIT, harness.copy_time, _nbytes(row_ptr, scores, k, call()))


def by_head(rows, heads, k):
    row_ptr = poisson(rows, mean=50.0)
    scores = torch.randn(int(row_ptr[-1]), heads, dtype=BF16, device="cuda")
    call = partial(ks.segment_topk, row_ptr, scores, k)
    best, groups = call(), _groups(row_ptr)
    for head in range(heads):
        check(ks.TopK(best.values[..., head], best.indices[..., head]), groups, scores[:, head])
    return Result({OURS: harness.gpu_time(call)}).beside(LIMIT, harness.copy_time, _nbytes(row_ptr, scores, *best))


def eager():
    row_ptr = poisson(320)
    scores = _scores(row_ptr)
    check(ks.segment_topk(row_ptr, scores, 4), _groups(row_ptr), scores)
    calls = {OURS: lambda: ks.segment_topk(row_ptr, scores, 4), LIMIT: lambda: scores + scores}
    times = {name: harness.wall_time(call, repeats=200) for name, call in calls.items()}
    return Result(times, "wall", {LIMIT: "x + x"})


def check_dense(result, scores):
    """Checks against a stable sort, a few rows at a time to spare memory."""
    rows, k = max(1, 2**26 // scores.shape[1]), result.values.shape[1]
    for part, values, indices in zip(scores.split(rows), *(array.split(rows) for array in result), strict=True):
        expected = part.sort(descending=True, stable=True)
        assert torch.equal(values, expected.values[:, :k])
        assert torch.equal(indices.long(), expected.indices[:, :k])


def _dense_inputs(shape):
    copies = harness.copies_past_l2(shape.rows * shape.length * shape.dtype.itemsize)
    return [torch.randn(shape.rows, shape.length, dtype=shape.dtype, device="cuda") for _ in range(copies)]


def dense(shape, in_order=True):
    """Indices are int32, as the vendors' are."""
    rows, length, k, _, _ = shape
    inputs = _dense_inputs(shape)
    copies = len(inputs)

    def in_turn(topk, **options):
        return harness.gpu_time([partial(topk, scores, k, **options) for scores in inputs])

    check_dense(best := ks.topk(inputs[0], k, index_dtype=torch.int32), inputs[0])
    if not in_order:
        indices, order = best.indices.sort()
        unsorted = ks.topk(inputs[0], k, sorted=False, index_dtype=torch.int32)
        assert all(map(torch.equal, unsorted, (best.values.gather(1, order), indices)))
    result = Result({OURS: in_turn(ks.topk, sorted=in_order, index_dtype=torch.int32)})
    topk_peers.add_to(result, shape, torch.arange(rows + 1, device="cuda") * length, inputs, best.values, in_order)
    result.beside("torch.topk", partial(in_turn, torch.topk, sorted=in_order))
    if k == length:
        result.beside("torch.sort", partial(in_turn, lambda scores, _: scores.sort(descending=True)))
    return result.beside(LIMIT, harness.copy_time, _nbytes(inputs[0], *best), copies)


def shuffled(edges, rows, k):
    groups, scores = torch.randint(rows, (edges,), device="cuda"), torch.randn(edges, device="cuda")
    call = partial(ks.group_topk, groups, scores, k, rows)
    check(best := call(), groups, scores)
    result = Result({OURS: harness.gpu_time(call)}, notes=_workspace(call, edges))
    result.beside("PyG", pyg_topk, groups, scores, best)
    return result.beside(LIMIT, harness.copy_time, _nbytes(groups, scores, *best))


def orders(select, verify, shape):
    """The slowest of equal, ascending and descending scores, against random ones."""
    random = torch.randn(shape, device="cuda")
    ascending = random.flatten().sort().values.view(shape)
    inputs = {"equal": torch.ones_like(random), "ascending": ascending, "descending": -ascending, "random": random}
    times = {}
    for name, scores in inputs.items():
        verify(select(scores), scores)
        times[name] = harness.gpu_time(partial(select, scores))
    usual = times.pop("random")
    return Result({OURS: max(times.values()), LIMIT: usual}, notes={name: round(t, 1) for name, t in times.items()})


def graph_orders(make_row_ptr, shape):
    row_ptr = make_row_ptr(shape.rows)
    groups = _groups(row_ptr)
    select = partial(ks.segment_topk, row_ptr, k=shape.k)
    return orders(select, lambda result, scores: check(result, groups, scores), groups.shape)


def hard_scores(shape, kind):
    """Times scores that defeat a running threshold, or rows that end early, against plain Gaussian ones."""
    usual = _dense_inputs(shape)[0]
    lengths = torch.randint(shape.k, shape.length, (shape.rows,), device="cuda") if kind == "random lengths" else None
    scores = usual.mul(2).round() if kind == "ties" else usual.sort().values if kind == "ascending" else usual
    call = partial(ks.topk, k=shape.k, index_dtype=torch.int32)
    past_end = lengths is not None and torch.arange(shape.length, device="cuda") >= lengths[:, None]
    check_dense(call(scores, lengths=lengths), scores if lengths is None else scores.masked_fill(past_end, -math.inf))
    times = {OURS: partial(call, scores, lengths=lengths), LIMIT: partial(call, usual)}
    return Result({name: harness.gpu_time(timed) for name, timed in times.items()})


def dense_orders(shape):
    return orders(partial(ks.topk, k=shape.k), check_dense, (shape.rows, shape.length))


def graph_on_cpu(rows, k):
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
    return Result({OURS: harness.wall_time(call)}, "wall").beside("pad + torch.topk", harness.wall_time, padded)


def topk_in_numpy(scores, k):
    places = scores.argpartition(-k)[-k:]
    places = places[scores[places].argsort()[::-1]]
    return scores[places], places


def row_on_cpu(length, k):
    scores = torch.randn(1, length)
    check_dense(best := ks.topk(scores, k), scores)
    row = scores[0].numpy()
    assert np.array_equal(topk_in_numpy(row, k)[0], best.values[0])
    result = Result({OURS: harness.wall_time(lambda: ks.topk(row, k))}, "wall")
    result.beside("NumPy argpartition + sort", harness.wall_time, lambda: topk_in_numpy(row, k))
    return result.beside("torch.topk", harness.wall_time, lambda: scores.topk(k))


def _title(shape):
    return f"{shape.rows:,} × {shape.length:,}{' bf16' * (shape.dtype == BF16)}, k={shape.k:,}"


def cases():
    groups = {"long rows": SPARSE_ATTENTION, "small k": SMALL_K, "short rows": SHORT_ROWS, "a whole row": WHOLE_ROWS}
    for group, shapes in groups.items():
        for shape in shapes:
            yield Case(f"topk, {group}, {_title(shape)}", partial(dense, shape))
    for shape in SPARSE_ATTENTION:
        yield Case(f"topk in any order, {_title(shape)}", partial(dense, shape, in_order=False))
    for kind in "ties", "ascending", "random lengths":
        shape = SPARSE_ATTENTION[0]
        yield Case(f"topk of {kind} (limit: Gaussian scores), {_title(shape)}", partial(hard_scores, shape, kind))
    yield from neighbours.cases(pareto)
    tiny = Shape(320, 64, 4, csr=True)
    yield Case("segment_topk, 320 Poisson(12) rows, k=4", partial(graph, poisson, tiny, with_vendors=False))
    yield Case("segment_topk, 320 Poisson(12) rows, k=4, eager", eager)
    for name, arguments in GRAPHS.items():
        yield Case(f"segment_topk, {name}", partial(graph, *arguments))
    yield Case("segment_topk_mask, half of each of 1M Poisson(50) rows", partial(better_halves, 10**6))
    yield Case("segment_topk, 8 bf16 heads, 250,000 Poisson(50) rows, k=8", partial(by_head, 250_000, 8, 8))
    yield Case("group_topk, 50M shuffled edges in 4M groups, k=4", partial(shuffled, 50_000_000, 4_000_000, 4))
    slowest = "slowest order of scores (limit: random order)"
    for name, arguments in GRAPHS.items():
        yield Case(f"{slowest}, {name}", partial(graph_orders, *arguments))
    for shape in *SMALL_K, SPARSE_ATTENTION[-1]:
        yield Case(f"{slowest}, {_title(shape)}", partial(dense_orders, shape))
    yield from harness.cpu_cases("segment_topk, 200,000 Poisson(12) rows, k=4", partial(graph_on_cpu, 200_000, 4))
    for k in 100, 100_000:
        yield from harness.cpu_cases(f"topk, one row of 3e6, k={k:,}", partial(row_on_cpu, 3_000_000, k))
