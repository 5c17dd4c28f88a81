"""Hash maps and indexers against cuCollections, PyTorch, pandas and a dict.

Keys are int64 and values 4 bytes, and half the queries hit. cuCollections gets as much table memory as keysift took,
and counts at the best of its settings. Its headers are looked for in the folder `$CUCO_INCLUDE`.
"""

import ctypes
import functools
import os

import numpy as np
import torch

import keysift as ks
from benchmarks import harness
from benchmarks.harness import LIMIT, OURS, Case, Result

SIZES = {"1e6": 10**6, "1e7": 10**7, "1e8": 10**8}
CPU_KEYS = 4_000_000


def scramble(numbers):
    """Keys that look random, and differ exactly where the numbers do."""
    for multiplier in 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D:
        numbers = numbers * multiplier
        numbers = numbers ^ ((numbers >> 32) & 0xFFFFFFFF)
    return numbers


def distinct_numbers(n, device="cuda"):
    return torch.arange(n, device=device)


def nearly_distinct_numbers(n, device="cuda"):
    """One repeat in a hundred, which already moves nearly every id away from its key's position."""
    numbers = distinct_numbers(n, device)
    return numbers - (numbers % 100 == 99).long()


def zipf_numbers(n, device="cuda", exponent=1.1):
    """`n` draws from 0 to `n - 1`, with a chance that falls as a power of the number."""
    uniform = torch.rand(n, dtype=torch.float64, device=device)
    return ((1 - uniform * (1 - n ** (1 - exponent))) ** (1 / (1 - exponent))).long().clamp(1, n) - 1


def entries(n, device="cuda"):
    return scramble(distinct_numbers(n, device)), torch.arange(n, dtype=torch.int32, device=device)


def queries_and_answers(n, device="cuda"):
    numbers = torch.randint(2 * n, (n,), device=device)
    return scramble(numbers), torch.where(numbers < n, numbers, -1).int()


def new_map(capacity=None, grow=True):
    return ks.HashMap(capacity, key_dtype=torch.int64, value_dtype=torch.int32, device="cuda", grow=grow)


def first_positions(numbers):
    """Where each number first appears. The numbers lie below their count."""
    positions = torch.arange(len(numbers), device=numbers.device)
    return torch.full_like(positions, len(numbers)).scatter_reduce(0, numbers, positions, "amin")[numbers]


def ids_by_first_appearance(numbers):
    first = first_positions(numbers)
    return ((first == torch.arange(len(numbers), device=numbers.device)).cumsum(0) - 1)[first]


@functools.cache
def cuco():
    if not (include := os.environ.get("CUCO_INCLUDE")):
        print("  skipping cuCollections: CUCO_INCLUDE does not name the folder of its headers")
        return None
    library = harness.driver("cuco_driver.cu", "--expt-extended-lambda", "--expt-relaxed-constexpr", f"-I{include}")
    if library:
        library.setting_name.restype, library.map_create.restype = ctypes.c_char_p, ctypes.c_void_p
    return library


def call_driver(function, *arguments):
    words = (ctypes.c_int64(x.data_ptr() if isinstance(x, torch.Tensor) else x) for x in arguments)
    function(*words, harness.current_stream())


def with_cuco(result, operation, table_bytes, keys, values, queries, answers):
    """Adds the time of `"assign"` or `"find"` under the best setting to a result."""
    result.times["cuCollections"] = None
    if not (library := cuco()):
        return result
    times = {}
    for setting in range(library.setting_count()):
        found, table = torch.zeros_like(answers), library.map_create(setting, ctypes.c_int64(table_bytes))
        if not table:
            raise MemoryError(f"cuCollections could not allocate {table_bytes:,} bytes")
        clear = functools.partial(call_driver, library.map_clear, table)
        assign = functools.partial(call_driver, library.map_assign, table, keys, values, len(keys))
        find = functools.partial(call_driver, library.map_find, table, queries, found, len(queries))
        try:
            assign()
            find()
            assert torch.equal(found, answers)
            times[library.setting_name(setting).decode()] = (
                harness.gpu_time(find, budget=0.01)
                if operation == "find"
                else harness.event_time(assign, before=clear, budget=0.01)
            )
        finally:
            library.map_destroy(ctypes.c_void_p(table))
    best = min(times, key=times.get)
    result.times["cuCollections"] = times[best]
    result.notes |= {"its best setting": best, "its default setting's time": round(times["default"], 1)}
    return result


def random_reads_time(table_bytes, n):
    if not (library := cuco()):
        return None
    table, out = (torch.randint(99, (length,), dtype=torch.int32, device="cuda") for length in (table_bytes // 4, n))
    return harness.gpu_time(lambda: call_driver(library.random_reads, table, table_bytes, out, n))


def get_time(table, queries, answers):
    assert torch.equal(table.get(queries), answers)
    return harness.gpu_time(lambda: table.get(queries))


def insert_time(table, keys, values, reduce="last"):
    """Into an empty table, which is left full."""
    return harness.event_time(lambda: table.insert(keys, values, reduce=reduce), before=table.clear)


def get(n):
    (keys, values), (queries, answers), table = entries(n), queries_and_answers(n), new_map(n)
    table.insert(keys, values)
    sorted_keys, order = keys.sort()
    times = {
        OURS: get_time(table, queries, answers),
        "torch.searchsorted": harness.gpu_time(lambda: torch.searchsorted(sorted_keys, queries)),
        LIMIT: random_reads_time(table.nbytes, n),
    }
    hits = answers >= 0
    assert torch.equal(values[order[torch.searchsorted(sorted_keys, queries[hits])]], answers[hits])
    result = Result(times, notes={"bytes an entry": round(table.nbytes / n, 1)})
    return with_cuco(result, "find", table.nbytes, keys, values, queries, answers)


def insert_distinct(n, grow):
    (keys, values), (queries, answers), table = entries(n), queries_and_answers(n), new_map(n, grow)
    result = Result({OURS: insert_time(table, keys, values)})
    assert len(table) == n and torch.equal(table.get(queries), answers)
    return with_cuco(result, "assign", table.nbytes, keys, values, queries, answers)


def insert_repeated(n, reduce, present, grow=True):
    """Zipf keys into an empty map, or distinct keys that are all present, beside distinct keys into an empty map.

    A full map that may grow first waits to learn that the keys are not new, and the GPU is then idle for a while.
    """
    (keys, values), table = entries(n), new_map(n, grow)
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


def number_keys(n, draw):
    numbers = draw(n)
    keys, indexer = scramble(numbers), ks.Indexer(n, key_dtype=torch.int64, device="cuda")
    assert torch.equal(indexer.insert(keys), ids_by_first_appearance(numbers))
    times = {
        OURS: harness.event_time(lambda: indexer.insert(keys), before=indexer.clear),
        "torch.unique": harness.event_time(lambda: torch.unique(keys, return_inverse=True)),
    }
    return Result(times, notes={"distinct keys": len(indexer)})


def number_voxels(n, side=200):
    numbers = torch.randint(side**3, (n,), device="cuda")
    voxels = torch.stack(torch.unravel_index(numbers, (side,) * 3), 1).int()
    indexer = ks.Indexer(n, key_dtype=torch.int32, key_shape=(3,), device="cuda")
    assert torch.equal(indexer.insert(voxels), ids_by_first_appearance(numbers))
    times = {
        OURS: harness.event_time(lambda: indexer.insert(voxels), before=indexer.clear),
        "torch.unique": harness.event_time(lambda: torch.unique(voxels, return_inverse=True, dim=0)),
    }
    return Result(times, notes={"distinct keys": len(indexer)})


def against_dict(n, operation, device):
    """The dict works on Python lists. keysift is timed with its arrays in place, and again from host to host."""
    (keys, values), (queries, _) = entries(n, "cpu"), queries_and_answers(n, "cpu")
    values = values.float()
    key_list, value_list, query_list = keys.tolist(), values.tolist(), queries.tolist()
    reference, table = dict(zip(key_list, value_list, strict=True)), ks.HashMap(device=device)
    table.insert(keys.to(device), values.to(device))
    if operation == "get after freeze":
        table.freeze()

    def insert(keys, values):
        fresh = ks.HashMap(n, device=device)
        fresh.insert(keys, values)
        return fresh

    def number_with_dict():
        ids = {}
        return [ids.setdefault(key, len(ids)) for key in query_list]

    if operation == "insert":
        ours, inputs, theirs = insert, (keys, values), lambda: dict(zip(key_list, value_list, strict=True))
        assert insert(keys, values).get(keys).tolist() == [reference[key] for key in key_list]
    elif operation == "ids":
        ours, inputs, theirs = lambda keys: ks.Indexer(n, device=device).insert(keys), (queries,), number_with_dict
    else:
        ours, inputs = lambda keys: table.get(keys, -1.0), (queries,)
        theirs = lambda: [reference.get(key, -1.0) for key in query_list]  # noqa: E731
    assert operation == "insert" or ours(*inputs).tolist() == theirs()

    def from_host_to_host():
        result = ours(*(array.to(device) for array in inputs))
        return result if operation == "insert" else result.cpu()

    in_place, timed = [array.to(device) for array in inputs], functools.partial(harness.wall_time, budget=0.03)
    notes = {"with transfers": round(timed(from_host_to_host), 1)} if device == "cuda" else {}
    return Result({OURS: timed(lambda: ours(*in_place)), "dict": timed(theirs)}, "wall", notes)


def against_factorize(draw):
    numbers, pandas = draw(CPU_KEYS, "cpu"), harness.peer("pandas")
    keys, ids = scramble(numbers).numpy(), ids_by_first_appearance(numbers).numpy()
    assert np.array_equal(ks.Indexer().insert(keys), ids)
    assert not pandas or np.array_equal(pandas.factorize(keys)[0], ids)
    times = {
        OURS: harness.wall_time(lambda: ks.Indexer().insert(keys)),
        "pandas.factorize": pandas and harness.wall_time(lambda: pandas.factorize(keys)),
    }
    return Result(times, "wall")


def against_get_indexer():
    keys = entries(CPU_KEYS, "cpu")[0].numpy()
    queries, answers = (array.numpy() for array in queries_and_answers(CPU_KEYS, "cpu"))
    indexer, pandas = ks.Indexer(), harness.peer("pandas")
    indexer.insert(keys)
    assert np.array_equal(indexer.lookup(queries), answers)
    times = {OURS: harness.wall_time(lambda: indexer.lookup(queries)), "pandas get_indexer": None}
    if pandas:
        index = pandas.Index(keys)
        assert np.array_equal(index.get_indexer(queries), answers)
        times["pandas get_indexer"] = harness.wall_time(lambda: index.get_indexer(queries))
    return Result(times, "wall")


def cases():
    bind = functools.partial
    draws = {"distinct": distinct_numbers, "Zipf": zipf_numbers}
    for size, n in SIZES.items():
        yield Case(f"get {size}", bind(get, n))
        yield Case(f"get {size} after freeze", bind(get_frozen, n))
        yield Case(f"insert {size} distinct, presized", bind(insert_distinct, n, True))
        yield Case(f"insert {size} distinct, fixed capacity", bind(insert_distinct, n, False))
        for reduce in "last", "sum":
            yield Case(f"insert {size} Zipf, {reduce}", bind(insert_repeated, n, reduce, False))
            yield Case(f"insert {size} all present, {reduce}", bind(insert_repeated, n, reduce, True))
            yield Case(
                f"insert {size} all present, {reduce}, fixed capacity", bind(insert_repeated, n, reduce, True, False)
            )
        for name, draw in {**draws, "99% distinct": nearly_distinct_numbers}.items():
            yield Case(f"Indexer.insert {size} {name}, presized", bind(number_keys, n, draw))
    yield Case("grow from empty to 1e8 in 100 batches", bind(grow_from_empty, 10**8))
    yield Case("count 1e8 keys, 1,000 distinct, from empty", bind(few_distinct, 10**8))
    yield Case("insert + get 1e7 regular keys", bind(regular_keys, 10**7))
    yield Case("Indexer.insert [1e7, 3] int32, presized", bind(number_voxels, 10**7))
    for name, draw in draws.items():
        yield Case(f"Indexer().insert 4M {name}", bind(against_factorize, draw), "cpu")
    yield Case("lookup 4M", against_get_indexer, "cpu")
    for device in "cuda", "cpu":
        for power in 4, 5, 6:
            for operation in "insert", "get", "get after freeze", "ids":
                yield Case(f"dict 1e{power}: {operation}", bind(against_dict, 10**power, operation, device), device)
