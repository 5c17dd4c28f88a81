"""Calls that promise not to wait: they can be captured, never synchronise, and follow the current stream."""

import contextlib

import pytest

import keysift as ks
from tests.integration.calls import CONTAINERS, FUNCTIONS, assert_same_trees, batch, new_container

torch = pytest.importorskip("torch")


@pytest.fixture
def cuda(torch_backend):
    if not torch_backend.on_gpu:
        pytest.skip("needs a GPU")
    return torch_backend


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_replays(cuda, captured, eager, make):
    inputs, graph = [cuda.array(array) for array in make()], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = captured(*inputs)
    for _ in range(4):
        for tensor, array in zip(inputs, make(), strict=True):
            tensor.copy_(cuda.array(array))
        graph.replay()
        with no_waiting():
            expected = eager(*inputs)
        assert_same_trees(cuda, result, expected)


@pytest.mark.parametrize("n", [100, 100_000])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_replay_on_new_data(cuda, rng, name, n):
    function, make = FUNCTIONS[name]
    check_replays(cuda, function, function, lambda: make(rng, n))


@pytest.mark.parametrize("n", [100, 100_000])
@pytest.mark.parametrize("name", CONTAINERS)
def test_fixed_containers_replay_on_new_data(cuda, rng, name, n):
    step = CONTAINERS[name][0]
    ours, twin = (new_container(name, cuda, 2 * n) for _ in range(2))
    check_replays(cuda, lambda *x: step(ours, *x), lambda *x: step(twin, *x), lambda: batch(rng, n))


@pytest.mark.parametrize("name", CONTAINERS)
def test_clear_can_be_captured(cuda, rng, name):
    step = CONTAINERS[name][0]
    ours, twin = (new_container(name, cuda) for _ in range(2))
    check_replays(
        cuda,
        lambda *x: ours.clear() or step(ours, *x),
        lambda *x: twin.clear() or step(twin, *x),
        lambda: batch(rng, 99),
    )


def test_index_select_with_a_default_replays(cuda, rng):
    ix, table = new_container("Indexer", cuda), torch.randn(300, 4, device="cuda")
    ix.insert(cuda.array(batch(rng, 100)[0]))

    def select(keys, *_):
        return ix.index_select(table, keys, default=0.0)

    check_replays(cuda, select, select, lambda: batch(rng, 100))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", CONTAINERS)
def test_capturing_a_write_to_a_growing_container_raises(cuda, rng, name):
    container, inputs = new_container(name, cuda, grow=True), [cuda.array(array) for array in batch(rng, 10)]
    with pytest.raises(RuntimeError, match="grow=False"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        CONTAINERS[name][0](container, *inputs)
    assert len(container) == 0


@pytest.mark.parametrize("name", CONTAINERS)
def test_calls_from_several_streams_keep_their_order(cuda, rng, name):
    step, streams = CONTAINERS[name][0], [torch.cuda.Stream() for _ in range(3)]
    ours, twin = (new_container(name, cuda, 5000) for _ in range(2))
    batches = [[cuda.array(array) for array in batch(rng, 1000)] for _ in range(6)]
    expected = [step(twin, *inputs) for inputs in batches]
    torch.cuda.synchronize()
    results = []
    for turn, inputs in enumerate(batches):
        with torch.cuda.stream(streams[turn % 3]):
            torch.cuda._sleep(2_000_000 * (turn % 2 == 0))
            results.append(step(ours, *inputs))
    torch.cuda.synchronize()
    assert_same_trees(cuda, results, expected)


def test_work_follows_the_current_stream(cuda):
    scores = torch.zeros(1000, device="cuda")
    ks.topk(scores, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        scores[123:124].fill_(1)
        assert ks.topk(scores, 1).indices.item() == 123


def test_id_lookup_replays_after_load_state_dict(cuda):
    lookup, other, ids = ks.nn.IdLookup(4).cuda(), ks.nn.IdLookup(4), torch.tensor([5, 6], device="cuda")
    other(torch.tensor([9, 6]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = lookup(ids)
    lookup.load_state_dict(other.state_dict())
    graph.replay()
    assert rows.tolist() == [2, 1]
