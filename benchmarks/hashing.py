"""Hash maps against cuCollections, at the best of its settings, and reductions against PyTorch.

Keys are int64 and values int32 unless a case says otherwise, and half the queries hit.
"""

import functools

import torch

import keysift as ks
from benchmarks import cuco, harness
from benchmarks.drivers import PLAIN
from benchmarks.harness import LIMIT, OURS, Case, Result
from benchmarks.keys import (
    SIZES,
    distinct_numbers,
    entries,
    first_positions,
    numbers_below,
    queries_and_answers,
    scramble,
    zipf_numbers,
)

WIDTHS = {
    "int64 → int32": (torch.int64, torch.int32),
    "int64 → int64": (torch.int64, torch.int64),
    "int32 → int32": (torch.int32, torch.int32),
    "int32 → int64": (torch.int32, torch.int64),
}


def new_map(capacity=None, key_dtype=torch.int64, value_dtype=torch.int32, **options):
    return ks.HashMap(capacity, key_dtype=key_dtype, value_dtype=value_dtype, device="cuda", **options)


def against_cuco(measure, n, dtypes, **options):
    """Gives `measure` an empty map of ours, and then one of theirs in each setting: the two have the same methods."""
    table = new_map(n, *dtypes, **options)
    result = Result({OURS: measure(table)}).beside_best(cuco.NAME, cuco.settings(measure, n, *dtypes))
    return result, table


def get_time(table, queries, answers):
    assert torch.equal(table.get(queries), answers)
    return harness.gpu_time(lambda: table.get(queries), budget=0.01)


def insert_time(table, keys, values, reduce="last"):
    """Inserts into an empty table, which is left full."""
    return harness.event_time(lambda: table.insert(keys, values, reduce=reduce), before=table.clear)


def random_reads_time(table_bytes, n):
    table, out = (torch.randint(99, (length,), dtype=torch.int32, device="cuda") for length in (table_bytes // 4, n))
    return harness.gpu_time(lambda: PLAIN.call("random_reads", table, table_bytes, out, n))


def get(n, dtypes):
    (keys, values), (queries, answers) = entries(n, "cuda", *dtypes), queries_and_answers(n, "cuda", *dtypes)

    def measure(table):
        table.insert(keys, values)
        return get_time(table, queries, answers)

    result, table = against_cuco(measure, n, dtypes)
    result.notes["bytes an entry"] = f"{table.nbytes / n:.0f}, theirs {4 * max(dtype.itemsize for dtype in dtypes)}"
    return result.beside(LIMIT, random_reads_time, table.nbytes, n)


def insert_distinct(n, dtypes, reduce="last", batches=1, grow=True):
    (keys, values), (queries, answers) = entries(n, "cuda", *dtypes), queries_and_answers(n, "cuda", *dtypes)
    parts = list(zip(keys.chunk(batches), values.chunk(batches), strict=True))

    def fill(table):
        for part in parts:
            table.insert(*part, reduce=reduce)

    def measure(table):
        time = harness.event_time(lambda: fill(table), before=table.clear, budget=0.01, head_start=1 + batches // 8)
        assert torch.equal(table.get(queries), answers)
        return time

    result, table = against_cuco(measure, n, dtypes, grow=grow)
    assert len(table) == n
    table.clear()
    result.notes["workspace bytes a key"] = round(harness.workspace_bytes(lambda: fill(table)) / (n / batches), 1)
    return result


def erase(n, held):
    keys, values = entries(held)
    numbers = torch.randperm(held, device="cuda")[:n]
    doomed, left = keys[numbers], values.index_fill(0, numbers, -1)

    def measure(table):
        def refill():
            table.clear()
            table.insert(keys, values)

        time = harness.event_time(lambda: table.erase(doomed), before=refill, budget=0.01)
        assert torch.equal(table.get(keys), left)
        return time

    result, table = against_cuco(measure, held, (keys.dtype, values.dtype))
    table.clear()
    table.insert(keys, values)
    result.notes[LIMIT] = "our get of the same keys"
    return result.beside(LIMIT, get_time, table, doomed, values[numbers])


def reduce_values(n, draw, shape, dtype, reduce):
    """PyTorch is handed the keys' dense ids, and adds up in float32, as we do."""
    numbers = draw(n)
    distinct, ids = numbers.unique(return_inverse=True)
    keys, values = scramble(numbers), torch.randint(4, (n, *shape), device="cuda").to(dtype)

    def by_ids():
        totals = torch.zeros(len(distinct), *shape, device="cuda")
        if reduce == "sum":
            return totals.index_add_(0, ids, values.float()).to(dtype)
        return totals.index_reduce_(0, ids, values, "amax")

    def our_time(values, reduce):
        table = new_map(n, value_dtype=values.dtype, value_shape=shape)
        return insert_time(table, keys, values, reduce), table.get(scramble(distinct))

    time, reduced = our_time(values, reduce)
    assert torch.equal(reduced, by_ids())
    result = Result({OURS: time}, notes={LIMIT: "our float32 sum"})
    result.beside("index_add" if reduce == "sum" else "index_reduce", harness.event_time, by_ids)
    return result.beside(LIMIT, lambda: our_time(values.float(), "sum")[0])


def insert_repeated(n, reduce, present, grow=True):
    """Zipf keys into an empty map, or distinct keys that are all present, beside distinct keys into an empty map.

    A full map that may grow first waits to learn that the keys are not new, and the GPU is then idle for a while.
    """
    (keys, values), table = entries(n), new_map(n, grow=grow)
    distinct = insert_time(table, keys, values, reduce)
    numbers = torch.randperm(n, device="cuda") if present else zipf_numbers(n)
    batch, start = scramble(numbers), values if present else torch.zeros_like(values)
    if not present:
        table.clear()
    table.insert(batch, values, reduce=reduce)
    if reduce == "sum":
        expected = start.index_add(0, numbers, values)[numbers]
    else:
        expected = values.flip(0)[first_positions(numbers.flip(0))].flip(0)
    assert torch.equal(table.get(batch), expected)
    time = harness.event_time(
        lambda: table.insert(batch, values, reduce=reduce), before=None if present else table.clear
    )
    return Result({OURS: time}, notes={"entries": len(table), "over distinct keys' time": round(time / distinct, 2)})


def regular_keys(n):
    """The slowest of keys in sequence, in strides and on a lattice, beside random ones."""
    (random, values), numbers, table = entries(n), distinct_numbers(n), new_map(n)
    lattice = numbers % 256 + (numbers // 256 % 256 << 21) + (numbers // 65536 << 42)

    def insert_and_get(keys):
        return insert_time(table, keys, values) + get_time(table, keys, values)

    times = {OURS: max(map(insert_and_get, (numbers, numbers << 10, numbers << 32, lattice)))}
    return Result({**times, LIMIT: insert_and_get(random)}, notes={LIMIT: "random keys"})


def few_distinct(n, distinct=1000):
    keys = scramble(torch.randint(distinct, (n,), device="cuda"))

    def count():
        table = new_map()
        table.insert(keys, 1, reduce="sum")
        return table

    table = count()
    assert len(table) == distinct and table.items()[1].sum() == n
    return Result({OURS: harness.wall_time(count)}, "wall", {"bytes held": table.nbytes})


def grow_from_empty(n, batches=100):
    keys, values = entries(n)

    def fill(table):
        for batch in zip(keys.chunk(batches), values.chunk(batches), strict=True):
            table.insert(*batch)
        return table

    grown = fill(new_map())
    assert len(grown) == n and torch.equal(grown.get(keys), values)
    notes = {"bytes an entry": round(grown.nbytes / n, 1)}
    del grown
    presized = new_map(n)
    time, reference = (
        harness.wall_time(lambda: fill(new_map())),
        harness.wall_time(lambda: fill(presized), before=presized.clear),
    )
    return Result({OURS: time}, "wall", {"over the presized time": round(time / reference, 2), **notes})


def get_frozen(n):
    """The map has held twice its final entries. It is compared with itself, and with a presized map that never did."""
    (keys, values), (queries, answers), table, fresh = entries(2 * n), queries_and_answers(n), new_map(), new_map(n)
    fresh.insert(keys[:n], values[:n])
    table.insert(keys, values)
    table.erase(keys[n:])
    before, presized = get_time(table, queries, answers), get_time(fresh, queries, answers)
    table.freeze()
    time = get_time(table, queries, answers)
    notes = {
        "over the time before": round(time / before, 2),
        "over a presized map's time": round(time / presized, 2),
        "bytes an entry": round(table.nbytes / n, 1),
    }
    return Result({OURS: time}, notes=notes)


def cases():
    bind, usual = functools.partial, WIDTHS["int64 → int32"]
    for size, n in SIZES.items():
        for widths, dtypes in WIDTHS.items():
            yield Case(f"get {size}, {widths}", bind(get, n, dtypes))
            for reduce in "last", "first":
                yield Case(f"insert {size} distinct, {widths}, {reduce}", bind(insert_distinct, n, dtypes, reduce))
            yield Case(f"insert {size} in 100 batches, {widths}", bind(insert_distinct, n, dtypes, batches=100))
        yield Case(f"insert {size} distinct, fixed capacity", bind(insert_distinct, n, usual, grow=False))
        yield Case(f"erase {size} of {size}", bind(erase, n, n))
        yield Case(f"get {size} after freeze", bind(get_frozen, n))
        for reduce in "last", "sum":
            present = f"insert {size} all present, {reduce}"
            yield Case(f"insert {size} Zipf, {reduce}", bind(insert_repeated, n, reduce, False))
            yield Case(present, bind(insert_repeated, n, reduce, True))
            yield Case(f"{present}, fixed capacity", bind(insert_repeated, n, reduce, True, False))
    yield Case("erase 1e4 of 1e7", bind(erase, 10**4, 10**7))
    for name, arguments in {
        "sum 1e6 × 64 bf16 values, Zipf keys": (10**6, zipf_numbers, (64,), torch.bfloat16, "sum"),
        "sum 1e7 bf16 values, 4 keys": (10**7, numbers_below(4), (), torch.bfloat16, "sum"),
        "max 1e6 × 64 float32 values, Zipf keys": (10**6, zipf_numbers, (64,), torch.float32, "max"),
    }.items():
        yield Case(name, bind(reduce_values, *arguments))
    yield Case("grow from empty to 1e8 in 100 batches", bind(grow_from_empty, 10**8))
    yield Case("count 1e8 keys, 1,000 distinct, from empty", bind(few_distinct, 10**8))
    yield Case("insert + get 1e7 regular keys", bind(regular_keys, 10**7))
