import numpy as np
import pytest

import keysift as ks
from tests.integration.calls import CONTAINERS, FUNCTIONS, Pair, assert_same_trees, batch, new_container

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="inductor"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_compile_once_for_all_sizes(torch_backend, rng, name):
    function, make = FUNCTIONS[name]
    fast = compiled(function)
    for n, stance in [(200, "default"), (777, "fail_on_recompile")]:
        inputs = [torch_backend.array(array) for array in make(rng, n)]
        with torch.compiler.set_stance(stance):
            assert_same_trees(torch_backend, fast(*inputs), function(*inputs))


@pytest.mark.parametrize("grow", [False, True])
@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_compile_once_as_they_fill(torch_backend, rng, name, grow):
    step = CONTAINERS[name][0]
    ours, twin, other = (new_container(name, torch_backend, 300, grow) for _ in range(3))
    fast = compiled(step)
    for turn, n in enumerate([50, 200, 3000, 77]):
        inputs = [torch_backend.array(array) for array in batch(rng, n)]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_trees(torch_backend, fast(ours, *inputs), step(twin, *inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        fast(other, *inputs)
    assert len(ours) == len(twin) != len(other)


def test_writes_with_unused_results_stay_in_order(torch_backend):
    m = ks.HashMap(key_dtype=torch.int64, value_dtype=torch.int64, value_shape=(), device=torch_backend.device)

    def write(keys):
        m.insert(keys, 1)
        m.clear()
        m.insert(keys[:2], 2, return_won=True)
        m.insert(keys[1:], 3, reduce="sum")

    compiled(write)(torch_backend.array([7, 8, 9]))
    assert [array.tolist() for array in m.items()] == [[7, 8, 9], [2, 5, 3]]


def test_a_changing_offset_and_lists_of_parameters(torch_backend):
    logits = torch.randn(2, 500, device=torch_backend.device)

    def draw(logits, step):
        return ks.sample_logits(logits, [0, 100], [0.9, 1.0], seed=5, offset=step)

    fast = compiled(draw, "aot_eager")
    for step in range(2, 14):
        assert torch.equal(fast(logits, step), draw(logits, step))


def test_numpy_scalars_ranges_empty_lists_and_sizes(torch_backend):
    options = {"key_dtype": torch.int64, "device": torch_backend.device, "grow": False}
    m, ix = ks.HashMap(9, value_dtype=torch.float32, **options), ks.Indexer(4, key_shape=(3,), **options)
    m.insert([1], [2.0])
    ix.insert([[0, 1, 2]])

    def call(keys, number):
        selected = ix.index_select(keys.float(), keys[None] + 1, default=number)
        return m.get(keys, number), m.get(range(2), 0), selected, ix.lookup([]), keys + m.capacity + ix.nbytes

    arguments = torch_backend.array([0, 1, 2]), np.float64(0.1)
    assert_same_trees(torch_backend, compiled(call, "aot_eager")(*arguments), call(*arguments))


def test_unseeded_draws_differ_and_follow_manual_seed(torch_backend):
    fast, probs = compiled(lambda probs: ks.sample(probs)), torch.ones(8, 1000, device=torch_backend.device)
    draws = []
    for _ in range(2):
        torch.manual_seed(3)
        draws.append([fast(probs).tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


def test_dataclass_values(torch_backend):
    q = ks.PriorityQueue(key_dtype=torch.float32, value_like=Pair(0, 0.0), device=torch_backend.device)

    def step(a):
        keys, values = ks.merge_by_key(a, Pair(a.long(), a), a + 1, Pair(a.long(), -a))
        q.push(keys, values)
        return q.pop(3).values

    result = compiled(step, "aot_eager")(torch.tensor([1.0, 3.0], device=torch_backend.device))
    assert (result.near.tolist(), result.far.tolist()) == ([1, 1, 3], [1.0, -1.0, 3.0])


def differentiable_calls(device):
    row_ptr, ix = torch.tensor([0, 2, 9], device=device), ks.Indexer(key_dtype=torch.int64, device=device)
    ix.insert([5, 6, 7])
    keys = torch.tensor([7, 1, 5, 7], device=device)

    def call(x):
        best = ks.segment_topk(row_ptr, x, 3)
        a, b = x[:4].sort().values, x[4:].sort().values
        merged = ks.merge_by_key(a, a * a, b, b.sin())
        return torch.where(best.valid, best.values, 0), *merged, ix.index_select(x, keys, default=0.0)

    return call, torch.randn(9, dtype=torch.float64, device=device, requires_grad=True)


def test_gradients_pass_gradcheck_and_compile(torch_backend):
    call, x = differentiable_calls(torch_backend.device)
    assert torch.autograd.gradcheck(call, [x], nondet_tol=1e-12, check_forward_ad=True)
    eager, fast = (torch.autograd.grad(sum((y * y).sum() for y in f(x)), x) for f in (call, compiled(call)))
    torch.testing.assert_close(fast, eager)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_inference_mode_and_autocast(torch_backend, rng, compiler):
    step, inputs = CONTAINERS["HashMap"][0], [torch_backend.array(array) for array in batch(rng, 50)]
    run, twin = compiled(step, compiler) if compiler else step, new_container("HashMap", torch_backend)
    with torch.inference_mode(), torch.autocast(torch_backend.device):
        ours = new_container("HashMap", torch_backend)
        inside = run(ours, *inputs)
    assert_same_trees(torch_backend, inside, step(twin, *inputs))
    assert_same_trees(torch_backend, run(ours, *inputs), step(twin, *inputs))


def test_a_model_with_id_lookup_compiles(torch_backend):
    model = torch.nn.Sequential(ks.nn.IdLookup(3), torch.nn.Embedding(4, 2, padding_idx=3)).to(torch_backend.device)
    fast = compiled(model, "aot_eager")
    fast(torch_backend.array([70, 10, 70, 40, 90])).sum().backward()
    assert model[1].weight.grad[:, 0].tolist() == [2, 1, 1, 0]
    assert torch.equal(fast.eval()(torch_backend.array([40, 5])), model[1].weight[[2, 3]])


def test_operators_pass_opcheck(torch_backend):
    from keysift.backends.torch import calls as torch_calls
    from keysift.backends.torch import compiling
    from keysift.core.dtypes import INT64
    from keysift.merging.ops import MergeOptions

    keys = torch_backend.array([3, 1, 2])
    call = torch_calls.pack(("merge", MergeOptions(False, INT64), (keys.sort().values, keys.sort().values), ()))
    assert set(torch.library.opcheck(torch.ops.keysift.run, call).values()) == {"SUCCESS"}
    ix = ks.Indexer(key_dtype=torch.int64, device=torch_backend.device)
    call = compiling.operator_arguments(ix, "insert", ix._insert_results(keys), (keys,), {})
    assert set(torch.library.opcheck(torch.ops.keysift.call, call).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(torch.ops.keysift.commit, (call[0], keys.cpu())).values()) == {"SUCCESS"}


def test_calls_that_cannot_be_traced_break_the_graph(torch_backend):
    def mixed(x):
        ix = ks.Indexer()
        on_host = ks.topk(np.array([1.0, 3.0]), 1).indices[0] + ks.merge([1, 3], [2]).index[1]
        return ix.insert(x) + len(ix) + len(ks.unique(x)) + int(on_host)

    assert torch.compile(mixed, backend="eager")(torch_backend.array([7, 9, 7])).tolist() == [7, 8, 7]


def test_merge_keeps_its_dtype_under_autocast(torch_backend):
    a = torch.tensor([1.0, 3.0], dtype=torch.float16, device=torch_backend.device, requires_grad=True)
    with torch.autocast(torch_backend.device, torch.bfloat16):
        assert ks.merge(a, a).keys.dtype == torch.float16
