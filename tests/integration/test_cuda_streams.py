"""Forked captures, green contexts, and threads that share a generator."""

import contextlib
import ctypes
import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keysift as ks
from keysift.core.dtypes import FLOAT32, INT64
from keysift.core.operation import Spec
from keysift.cuda.gpu import Gpu, Kernel
from keysift.cuda.plan import Plan
from keysift.queueing.geometry import Form
from keysift.queueing.ops import PUSH
from keysift.sampling.ops import SAMPLE
from keysift.sampling.options import PARAMETERS, TOKENS, Options
from tests.integration.calls import CONTAINERS, FUNCTIONS, assert_same_trees, batch, floats, new_container
from tests.integration.test_cuda_graphs import cuda  # noqa: F401 (a fixture)

torch = pytest.importorskip("torch")
pytest.importorskip("cuda.bindings")

from keysift.cuda import streams  # noqa: E402

# ruff: noqa: F811


class IdleGpu(Gpu, Kernel):
    """A GPU that is its own only kernel."""

    arch, multiprocessors, max_shared, l2_bytes, function = 90, 132, 227 << 10, 50 << 20, None

    def load(self, path, name):
        return (self,)

    def resident_blocks(self, block, shared=0, cluster=1):
        return 2 * self.multiprocessors


@pytest.mark.parametrize(("limit", "blocks", "cluster"), [(132, 132, 8), (16, 16, 1)])
def test_plans_fit_their_partition(limit, blocks, cluster):
    gpu, array = streams.Partition(IdleGpu(), limit), Spec((1, 2**18), FLOAT32)
    (push,) = Plan(gpu, PUSH, Form(100, True, False, FLOAT32, ()), array, array, array, None).steps
    assert push.grid == (blocks, 1) and push.cooperative
    assert push.kernel.resident_blocks(256) == 2 * blocks
    (sample,) = Plan(gpu, SAMPLE, Options("probs", TOKENS, INT64), array, *[None] * len(PARAMETERS)).steps
    assert sample.cluster == cluster


def test_streams_are_asked_for_their_context_and_capture(monkeypatch):
    plain, green, captured, primary = 1 << 40, 2 << 40, 3 << 40, 4 << 40
    word, pointer = ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)

    @ctypes.CFUNCTYPE(ctypes.c_int, word, pointer)
    def cuStreamGetCtx(stream, context):
        context[0] = 77 if stream == green else primary
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, word, ctypes.POINTER(ctypes.c_int), pointer, *[word] * 4)
    def cuStreamGetCaptureInfo(stream, state, capture, *unwanted):
        state[0], capture[0] = stream == captured, 5
        return any(unwanted)

    functions = {"cuStreamGetCtx": cuStreamGetCtx, "cuStreamGetCaptureInfo": cuStreamGetCaptureInfo}
    gpu = types.SimpleNamespace(context=primary)
    monkeypatch.setattr(streams, "address_of", lambda name: ctypes.cast(functions[name], ctypes.c_void_p).value)
    resource = streams.cu.CUdevResource()
    resource.sm.smCount = 16
    monkeypatch.setattr(streams.cu, "cuStreamGetGreenCtx", lambda stream: (0, streams.cu.CUgreenCtx(77)))
    monkeypatch.setattr(streams.cu, "cuGreenCtxGetDevResource", lambda context, kind: (0, resource))
    asked = streams.Streams(gpu)
    assert [asked.limit_of(stream) for stream in (0, plain, green)] == [None, None, 16]
    assert [asked.capture_of(stream) for stream in (0, plain, captured)] == [None, None, 5]


@functools.cache
def green_context():
    """It lasts as long as the process, because tensors remember its streams."""
    if not torch.cuda.green_contexts.SUPPORTED:
        pytest.skip("needs green contexts")
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


@contextlib.contextmanager
def on_16_multiprocessors(way):
    green = green_context()
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if way == "stream":
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(green.Stream().cuda_stream)))
        else:
            green.set_context()
            stack.callback(green.pop_context)
        yield
        torch.cuda.current_stream().synchronize()


@pytest.mark.parametrize("way", ["stream", "current"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_work_in_a_green_context(cuda, rng, name, way):
    step = CONTAINERS[name][0]
    ours, twin = (new_container(name, cuda, 1_500_000) for _ in range(2))
    for n in 100, 100_000, 1_000_000:
        inputs = [cuda.array(array) for array in batch(rng, n)]
        expected = step(twin, *inputs)
        with on_16_multiprocessors(way):
            result = step(ours, *inputs)
        assert_same_trees(cuda, result, expected)


@pytest.mark.parametrize("way", ["stream", "current"])
def test_functions_work_in_a_green_context(cuda, rng, way):
    calls = [(function, make(rng, 100_000)) for function, make in FUNCTIONS.values()]
    calls += [(lambda x: ks.topk(x, 10), [floats(rng, 4_000_000)])]  # A cooperative grid takes this row.
    calls += [(lambda x: ks.sample_logits(x, 50, seed=1), [floats(rng, 2, 200_000)])]  # Clusters take these.
    for function, arrays in calls:
        inputs = [cuda.array(array) for array in arrays]
        expected = function(*inputs)
        with on_16_multiprocessors(way):
            result = function(*inputs)
        assert_same_trees(cuda, result, expected)


@pytest.mark.parametrize("warmed_on_the_capturing_stream", [False, True])
def test_writes_on_forked_streams_of_a_capture_keep_their_order(cuda, warmed_on_the_capturing_stream):
    m = ks.HashMap(2000, key_dtype=torch.int64, value_dtype=torch.int64, value_shape=(), device="cuda", grow=False)
    keys, graph = torch.arange(1000, device="cuda"), torch.cuda.CUDAGraph()
    main, fork = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(main if warmed_on_the_capturing_stream else None):
        m.insert(keys, 0)
        m.get(keys)
    with torch.cuda.graph(graph, stream=main):
        fork.wait_stream(main)
        torch.cuda._sleep(5_000_000)
        m.insert(keys, 1)
        with torch.cuda.stream(fork):
            torch.cuda._sleep(1_000_000)
            m.insert(keys, 2)
            torch.cuda._sleep(5_000_000)
            m.insert(keys, 3, reduce="sum")
        seen = m.get(keys)
        main.wait_stream(fork)
    for _ in range(2):
        graph.replay()
        torch.cuda.synchronize()
        assert seen.unique().tolist() == m.get(keys).unique().tolist() == [5]


def test_unseeded_draws_of_several_threads_never_repeat(cuda):
    probs = torch.ones(6, 4096, device="cuda")

    def theirs():
        return torch.randint(2**31, (6,), device="cuda")

    def draw(function):
        return torch.stack([function() for _ in range(4000)]).cpu().numpy()

    ours = functools.partial(ks.sample, probs)
    ours()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(5) as pool:
            draws = np.concatenate(list(pool.map(draw, [ours] * 4 + [theirs])))
    finally:
        sys.setswitchinterval(interval)
    assert len(np.unique(draws, axis=0)) == len(draws)
