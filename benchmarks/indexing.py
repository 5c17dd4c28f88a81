"""Keys to ids: `Indexer` and `unique` against cuCollections, PyTorch, pandas, PyArrow and a dict."""

import functools

import numpy as np
import torch

import keysift as ks
from benchmarks import cuco, harness
from benchmarks.harness import OURS, Case, Result
from benchmarks.keys import (
    SIZES,
    distinct_numbers,
    entries,
    ids_by_first_appearance,
    nearly_distinct_numbers,
    numbers_below,
    queries_and_answers,
    scramble,
    zipf_numbers,
)

DRAWS = {"distinct": distinct_numbers, "Zipf": zipf_numbers}


def number_keys(n, draw):
    """Both tables are sized beforehand for `n` keys, and start empty."""
    numbers = draw(n)
    keys, indexer = scramble(numbers), ks.Indexer(n, key_dtype=torch.int64, device="cuda")
    expected = ids_by_first_appearance(numbers)
    assert torch.equal(indexer.insert(keys), expected)

    def their_time(table):
        ids = table.number(keys)
        assert ids.min() == 0 and ids.max() == len(indexer) - 1
        assert torch.equal(expected.new_empty(len(indexer)).scatter_(0, ids, expected)[ids], expected)
        return harness.event_time(lambda: table.number(keys), before=table.clear, budget=0.01)

    time = harness.event_time(lambda: indexer.insert(keys), before=indexer.clear)
    result = Result({OURS: time}, notes={"distinct keys": len(indexer)})
    return result.beside_best(cuco.NAME, cuco.settings(their_time, n, torch.int64, torch.int32))


def against_torch_unique(numbers, keys, return_inverse=True, return_counts=False):
    """Keys with a second axis are compared whole."""
    wide, ids = keys.ndim > 1, ids_by_first_appearance(numbers)
    outputs = {"return_inverse": return_inverse, "return_counts": return_counts}
    ours = functools.partial(ks.unique, keys, key_shape=tuple(keys.shape[1:]), **outputs)
    distinct, *rest = ours() if return_inverse or return_counts else [ours()]
    assert len(distinct) == ids.max() + 1 and torch.equal(distinct[ids], keys)
    assert not return_inverse or torch.equal(rest[0], ids)
    assert not return_counts or torch.equal(rest[-1], ids.bincount())
    timed = functools.partial(harness.wall_time, budget=0.03)
    result = Result({OURS: timed(ours)}, "wall", {"distinct keys": len(distinct)})
    return result.beside(
        "torch.unique", timed, functools.partial(torch.unique, keys, dim=0 if wide else None, **outputs)
    )


def unique(n, draw, **outputs):
    numbers = draw(n)
    return against_torch_unique(numbers, scramble(numbers), **outputs)


def unique_small_integers(n):
    numbers = numbers_below(10**5)(n)
    return against_torch_unique(numbers, numbers.int())


def unique_voxels(n, side=200):
    numbers = torch.randint(side**3, (n,), device="cuda")
    return against_torch_unique(numbers, torch.stack(torch.unravel_index(numbers, (side,) * 3), 1).int())


def against_factorize(n, draw, ours):
    numbers = draw(n, "cpu")
    keys, ids = scramble(numbers).numpy(), ids_by_first_appearance(numbers).numpy()

    def timed(number):
        assert np.array_equal(number(), ids)
        return harness.wall_time(number, budget=0.05)

    def in_pandas():
        pandas = harness.need("pandas")
        return timed(lambda: pandas.factorize(keys)[0])

    def in_arrow():
        column = harness.need("pyarrow").array(keys)
        return timed(lambda: column.dictionary_encode().indices)

    return Result({OURS: timed(lambda: ours(keys))}, "wall").beside("pandas", in_pandas).beside("PyArrow", in_arrow)


def against_get_indexer(n):
    keys, indexer = entries(n, "cpu")[0].numpy(), ks.Indexer()
    queries, answers = (array.numpy() for array in queries_and_answers(n, "cpu"))
    indexer.insert(keys)

    def timed(lookup):
        assert np.array_equal(lookup(queries), answers)
        return harness.wall_time(lambda: lookup(queries))

    result = Result({OURS: timed(indexer.lookup)}, "wall")
    return result.beside("pandas", lambda: timed(harness.need("pandas").Index(keys).get_indexer))


@functools.lru_cache(1)
def with_a_dict(n):
    """Returns keys, values and queries; and for each operation, how a dict does it on Python lists."""
    (keys, values), (queries, _) = entries(n, "cpu", value_dtype=torch.float32), queries_and_answers(n, "cpu")
    key_list, value_list, query_list = keys.tolist(), values.tolist(), queries.tolist()
    filled = dict(zip(key_list, value_list, strict=True))

    def number():
        ids = {}
        return [ids.setdefault(key, len(ids)) for key in query_list]

    calls = {
        "insert": lambda: dict(zip(key_list, value_list, strict=True)),
        "get": lambda: [filled.get(key, -1.0) for key in query_list],
        "ids": number,
    }
    return keys, values, queries, calls, functools.cache(lambda name: harness.wall_time(calls[name], budget=0.03))


def against_dict(n, operation, device):
    """keysift is timed with its arrays in place, and on a GPU again from host to host."""
    keys, values, queries, calls, dict_time = with_a_dict(n)
    table = ks.HashMap(device=device)
    table.insert(keys.to(device), values.to(device))

    def insert(keys, values):
        fresh = ks.HashMap(n, device=device)
        fresh.insert(keys, values)
        return fresh

    ours, inputs = {
        "insert": (insert, (keys, values)),
        "get": (lambda keys: table.get(keys, -1.0), (queries,)),
        "ids": (lambda keys: ks.Indexer(n, device=device).insert(keys), (queries,)),
    }[operation]
    if operation == "insert":
        assert torch.equal(ours(*inputs).get(keys).cpu(), values)
    else:
        assert ours(*inputs).tolist() == calls[operation]()

    def from_host_to_host():
        result = ours(*(array.to(device) for array in inputs))
        return result if operation == "insert" else result.cpu()

    in_place, timed = [array.to(device) for array in inputs], functools.partial(harness.wall_time, budget=0.03)
    notes = {"with transfers": round(timed(from_host_to_host), 1)} if device == "cuda" else {}
    return Result({OURS: timed(lambda: ours(*in_place))}, "wall", notes).beside("dict", dict_time, operation)


def cases():
    bind = functools.partial
    for size, n in SIZES.items():
        for name, draw in {**DRAWS, "99% distinct": nearly_distinct_numbers}.items():
            yield Case(f"Indexer.insert {size} {name}, presized", bind(number_keys, n, draw))
    for size, n in {"1e3": 10**3, "1e5": 10**5, **SIZES}.items():
        for name, draw in {**DRAWS, "of 100 values": numbers_below(100)}.items():
            yield Case(f"unique {size} {name}, with inverse", bind(unique, n, draw))
        yield Case(f"unique {size} small int32 values, with inverse", bind(unique_small_integers, n))
    yield Case("unique 1e7 Zipf, keys alone", bind(unique, 10**7, zipf_numbers, return_inverse=False))
    yield Case(
        "unique 1e7 Zipf, with counts", bind(unique, 10**7, zipf_numbers, return_inverse=False, return_counts=True)
    )
    yield Case("unique [1e7, 3] int32, with inverse", bind(unique_voxels, 10**7))

    for name, draw in {**DRAWS, "of 500 values": numbers_below(500)}.items():
        for power in 4, 5, 6:
            measure = bind(against_factorize, 3 * 10**power, draw, lambda keys: ks.unique(keys, return_inverse=True)[1])
            yield Case(f"unique 3e{power} {name}, with inverse, one thread", measure, "cpu", one_thread=True)
        short, long = (bind(against_factorize, n, draw, lambda x: ks.Indexer().insert(x)) for n in (30_000, 4_000_000))
        yield Case(f"Indexer().insert 3e4 {name}, one thread", short, "cpu", one_thread=True)
        yield from harness.cpu_cases(f"Indexer().insert 4M {name}", long)
    yield from harness.cpu_cases("lookup 4M", bind(against_get_indexer, 4_000_000))
    for power in 4, 5, 6:
        for operation in "insert", "get", "ids":
            for device in "cuda", "cpu":
                yield Case(f"dict 1e{power}: {operation}", bind(against_dict, 10**power, operation, device), device)
    for operation in "insert", "get", "ids":
        yield Case(f"dict 1e5: {operation}, one thread", bind(against_dict, 10**5, operation, "cpu"), "cpu", True)
