"""`jax.vmap` gives the bits of a loop over the elements, in one call. `--backends=jax_emulated` runs the GPU's way."""

import numpy as np
import pytest

import keysift as ks
from keysift.core import batching as on_cpu
from keysift.core.dtypes import FLOAT32, INT32
from keysift.core.operation import Spec
from keysift.cuda import batching
from keysift.cuda.plan import Launch, Plan
from keysift.selection.ops import ROW_TOPK, Options
from tests.backends import NumpyBackend
from tests.integration.calls import CONTAINERS, FUNCTIONS, batch, floats, new_container
from tests.integration.test_jax import assert_as_numpy, functional_step, immutable, jax, jnp, stacked


def assert_as_loop(backend, function, elements, axes):
    """Maps `function` over the arguments whose axis is not `None`. For the others it takes the first element's."""
    pairs = list(zip(zip(*elements, strict=True), axes, strict=True))
    inputs = [np.asarray(arrays[0]) if axis is None else np.stack(arrays, axis) for arrays, axis in pairs]
    columns = [[arrays[0]] * len(arrays) if axis is None else arrays for arrays, axis in pairs]
    expected = stacked([function(*map(np.asarray, arrays)) for arrays in zip(*columns, strict=True)])
    assert_as_numpy(backend, jax.jit(jax.vmap(function, axes))(*inputs), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_arguments_of_a_function_may_have_the_axis(jax_backend, rng, name):
    function, make = FUNCTIONS[name]
    for n, size in [(203, 3), (30_001, 7), (999, 300)] if jax_backend.name == "jax_gpu" else [(203, 3)]:
        elements = [make(rng, n) for _ in range(size)]
        count = len(elements[0])
        mixed = {(None, *[0] * (count - 1)), (-1, *[None] * (count - 1))} - {(None,)}
        for axes in mixed if size == 3 else [(0,) * count]:  # test_jax.py maps all arguments of a small batch.
            assert_as_loop(jax_backend, function, elements, axes)


@pytest.mark.parametrize("rows", [(), (1,), (3,)])
def test_one_seed_gives_each_element_the_streams_of_its_own_rows(jax_backend, rng, rows):
    elements = [(floats(rng, *rows, 50), np.int32(seed)) for seed in range(4)]
    for axes in (0, 0), (0, None), (None, 0):
        assert_as_loop(jax_backend, lambda x, seed: ks.sample_logits(x, seed=seed, logprobs="raw"), elements, axes)
    x, keys = stacked(elements)[0], jax.random.split(jax.random.key(0), 4)
    by_loop = jax.lax.map(lambda pair: ks.sample_logits(pair[0], seed=pair[1]), (x, keys))
    assert jax.vmap(lambda x, key: ks.sample_logits(x, seed=key))(x, keys).tolist() == by_loop.tolist()


def test_batches_of_batches_and_of_nothing(jax_backend, rng):
    row_ptrs, scores = np.sort(rng.integers(0, 30, (2, 6), np.int32)), floats(rng, 3, 30)

    def best(row_ptr, scores):
        return ks.segment_topk(row_ptr, scores, 3), ks.merge(row_ptr, row_ptr[:2] + (scores[0] > 0))

    expected = stacked([stacked([best(row_ptr, row) for row in scores]) for row_ptr in row_ptrs])
    nested = jax.vmap(jax.vmap(best, (None, 0)), (0, None))
    assert_as_numpy(jax_backend, nested(row_ptrs, scores), expected)
    assert_as_numpy(jax_backend, nested(row_ptrs[:0], scores), jax.tree.map(lambda leaf: leaf[:0], expected))


@pytest.mark.parametrize("heads", [(), (2,)])
def test_joined_graphs_keep_to_their_own_scores(jax_backend, rng, monkeypatch, heads):
    """Unchecked bounds may lie outside a graph's scores, and must not reach its neighbours'."""
    monkeypatch.setattr(on_cpu, "batched", None)

    def best(row_ptr, scores):
        mask = ks.segment_topk_mask(row_ptr, scores, row_ptr[1:] % 5, check=False)
        return ks.segment_topk(row_ptr, scores, 3, check=False), mask

    larger = [] if jax_backend.name == "jax_cpu" else [(3, 1, 0), (5, 300, 20_000), (2, 3, 300_000), (200, 40, 500)]
    for size, rows, edges in (7, 12, 300), *larger:
        bounds = np.sort(rng.integers(-20, edges + 20, (size, rows + 1), np.int32))
        for axes in (0, 0), (None, 0):
            assert_as_loop(jax_backend, best, zip(bounds, floats(rng, size, edges, *heads), strict=True), axes)


def calls_in(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    assert "while" not in text
    return text.count("custom_call @keysift")


def test_independent_rows_are_folded_into_one_plain_call(jax_backend, monkeypatch):
    monkeypatch.setattr(on_cpu, "batched", None)
    m = ks.jax.HashMap(8, key_dtype="float32", value_dtype="int32")

    def calls(x, key):
        return ks.topk(x, 2), ks.merge(x, jnp.zeros(3, x.dtype)), ks.sample_logits(x, 5, seed=key), m.get(x)

    keys = jax.random.split(jax.random.key(0), (2, 6))
    assert calls_in(jax.vmap(jax.vmap(calls)), np.ones((2, 6, 9), np.float32), keys) == 4


def scan_of(name):
    return lambda container, steps: jax.lax.scan(functional_step(name), container, steps)


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_container_of_a_batch_has_its_own_history(jax_backend, rng, name):
    cases = [(3, 150, 300), (9, 5000, 9000), (150, 150, 300)] if jax_backend.name == "jax_gpu" else [(3, 150, 300)]
    for size, n, capacity in cases:
        histories, expected = [[batch(rng, n) for _ in range(4)] for _ in range(size)], []
        for steps in histories:
            twin = new_container(name, NumpyBackend("numpy"), capacity)
            expected.append(stacked([CONTAINERS[name][0](twin, *inputs) for inputs in steps]))
        run = jax.jit(jax.vmap(scan_of(name), (None, 0)))
        containers, results = run(immutable(name, capacity), stacked(map(stacked, histories)))
        assert_as_numpy(jax_backend, results, stacked(expected))
        assert len(jax.tree.map(lambda leaf: leaf[-1], containers)) == len(twin)
        cleared = jax.vmap(scan_of(name), (0, None))(
            jax.vmap(type(containers).clear)(containers), stacked(histories[0])
        )[1]
        assert_as_numpy(jax_backend, cleared, stacked(expected[:1] * size))


def many(name, capacity, size):
    return jax.vmap(lambda: immutable(name, capacity), axis_size=size)()


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_batch_of_containers_is_written_in_place(jax_backend, rng, name):
    containers, inputs = many(name, 500_000, 2), stacked([stacked([batch(rng, 50)] * 2)] * 2)
    loop = jax.jit(jax.vmap(scan_of(name)), donate_argnums=0)
    assert loop.lower(containers, inputs).compile().memory_analysis().temp_size_in_bytes < containers.nbytes / 4
    assert calls_in(jax.vmap(functional_step(name)), containers, stacked([batch(rng, 50)] * 2)) <= calls_in(
        functional_step(name), immutable(name), batch(rng, 50)
    )


def test_a_write_after_a_batch_of_reads_is_made_once(jax_backend):
    def read_then_write(ix, keys):
        return ix.lookup(keys), ix.insert([5])[0]

    ix = ks.jax.Indexer(4, key_dtype="int32").insert([7])[0]
    ids, ix = jax.jit(jax.vmap(read_then_write, (None, 0), (0, None)))(ix, np.int32([5, 7]))
    assert ids.tolist() == [-1, 0] and ix.keys().tolist() == [7, 5]


def test_a_batch_too_long_for_one_grid_goes_in_waves(jax_backend, rng, monkeypatch):
    size = 70_000 if jax_backend.name == "jax_gpu" else 5
    if size == 5:
        monkeypatch.setattr(batching, "_MAX_PLANES", 2)
    scores = floats(rng, size, 7)
    values = jax.vmap(lambda row: ks.segment_topk([0, 7], row, 3, rows=[0]).values[0])(scores)
    assert_as_numpy(jax_backend, values, -np.sort(-scores)[:, :3])


def test_pmap(jax_backend, rng):
    devices = jax.devices(jax_backend.device.platform)[:4]
    histories, expected = [[batch(rng, 150) for _ in range(2)] for _ in range(2 * len(devices))], []
    for steps in histories:
        twin = new_container("Indexer", NumpyBackend("numpy"))
        results = stacked([CONTAINERS["Indexer"][0](twin, *inputs) for inputs in steps])
        expected.append((results, ks.topk(steps[0][1], 2)))

    def search(steps):
        return scan_of("Indexer")(immutable("Indexer"), steps)[1], ks.topk(steps[1][0], 2)

    def by_device(tree):
        return jax.tree.map(lambda leaf: leaf.reshape(len(devices), 2, *leaf.shape[1:]), tree)

    inputs, mesh = stacked(map(stacked, histories)), jax.sharding.Mesh(np.array(devices), ("d",))
    result = jax.pmap(jax.vmap(search), devices=devices)(by_device(inputs))
    assert_as_numpy(jax_backend, jax.tree.map(jax_backend.array, result), by_device(stacked(expected)))
    sharded = jax.shard_map(jax.vmap(search), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)
    assert_as_numpy(jax_backend, jax.tree.map(jax_backend.array, jax.jit(sharded)(inputs)), stacked(expected))


def test_a_batch_takes_the_launches_of_one_call(offline_gpu):
    one = Spec((9,), INT32), Spec((100,), FLOAT32), None, None
    options = Options(4, True, INT32)
    batch_options = on_cpu.BatchOptions(ROW_TOPK.name, options, 1000, (False, True, False, False))
    plan = Plan(offline_gpu, on_cpu.batched(ROW_TOPK), batch_options, one[0], Spec((1000, 100), FLOAT32), None, None)
    assert len(plan.steps) == len(Plan(offline_gpu, ROW_TOPK, options, *one).steps)
    assert {step.planes for step in plan.steps if isinstance(step, Launch)} == {1000}
