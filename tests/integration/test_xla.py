"""Replays of a plan, eager and by a made-up XLA, on a driver that only takes notes."""

import ctypes

import pytest

from keysift.backends.base import EMPTY_ADDRESS
from keysift.core.dtypes import INT32
from keysift.core.operation import Operation, Spec
from keysift.cuda.plan import Plan, float_bits

pytest.importorskip("jax")
driver = pytest.importorskip("keysift.cuda.driver")

from keysift.backends.jax import hooks, xla, xla_gpu  # noqa: E402
from keysift.cuda.recording import replayer  # noqa: E402

WORD, STREAM, CONTEXT, FUNCTION = ctypes.c_int64, 0x5700, 0xC700, 0xF00
ARRAY = Spec((4,), INT32)


def plan_probe(plan, options, state, absent, keys, out, scalar, fraction):
    (kernel,) = plan.gpu.load("any.cuh", "any")
    workspace = plan.scratch(64)
    plan.fill(workspace + 8, 255, 16)
    plan.launch(kernel, (1, 2, 3, 4, 5, 6), 0, 64)
    arguments = state + 256, (absent, keys), out, scalar, fraction.as_float()
    plan.launch(kernel, arguments, (6, 2), 64, shared=48, cluster=3, cooperative=True, pdl=True)
    plan.copy(out, workspace, 4)
    if options == "branching" and scalar == 0:
        plan.fill(out, 0, 4)


PROBE = Operation("xla_probe", lambda *_: [ARRAY], cpu="", cuda=f"{__name__}:plan_probe", scalars=2)
SCALARS = -(2**63), 0.5


def expected_notes(state, keys, out, workspace):
    arguments = [state + 256, 0, keys, out, -(2**63), float_bits(0.5)]
    return [
        ("cuMemsetD8Async", workspace + 8, 255, 16, STREAM),
        ("cuLaunchKernelEx", (6, 2, 1), (64, 1, 1), 48, STREAM, [(3, 1, 1), 1, 1], FUNCTION, arguments),
        ("cuMemcpyDtoDAsync", out, workspace, 4, STREAM),
    ]


class NotingGpu:
    arch, multiprocessors, max_shared, l2_bytes, context = 90, 1, 1, 1, CONTEXT

    def __init__(self):
        self.notes, self.status, self.functions = [], 0, {}

    def load(self, path, name):
        kernel = object.__new__(driver.DriverKernel)
        vars(kernel).update(_gpu=self, function=FUNCTION, argument_bytes=48)
        return [kernel]

    def retry(self, status, calls):
        raise RuntimeError(f"status {status} with {len(calls)} calls to go")

    def address_of(self, name):
        def note(*words):
            if name == "cuLaunchKernelEx":
                config = driver.cu.CUlaunchConfig(words[0])
                grid = config.gridDimX, config.gridDimY, config.gridDimZ
                block = config.blockDimX, config.blockDimY, config.blockDimZ
                first, size = WORD.from_address(words[0] + 40).value, 72
                given = [driver.cu.CUlaunchAttribute(first + size * i) for i in range(config.numAttrs)]
                value = {each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): each.value for each in given}
                cluster, pdl = value["CLUSTER_DIMENSION"].clusterDim, value["PROGRAMMATIC_STREAM_SERIALIZATION"]
                attributes = [(cluster.x, cluster.y, cluster.z), value["COOPERATIVE"].cooperative]
                attributes.append(pdl.programmaticStreamSerializationAllowed)
                arguments = list((WORD * 6).from_address(WORD.from_address(words[2]).value))
                words = grid, block, config.sharedMemBytes, int(config.hStream), attributes, words[1], arguments
            self.notes.append((name, *words))
            return self.status

        function = self.functions.setdefault(name, ctypes.CFUNCTYPE(ctypes.c_int, *[WORD] * 4)(note))
        return ctypes.cast(function, ctypes.c_void_p).value


@pytest.fixture
def gpu(monkeypatch):
    gpu = NotingGpu()
    monkeypatch.setattr(xla, "_get_gpu", lambda ordinal: gpu)
    monkeypatch.setattr(driver, "address_of", gpu.address_of)
    monkeypatch.setattr(driver, "c_function", driver.c_function.__wrapped__)
    return gpu


def handle(call, operands, results):
    """Returns the messages of its errors."""
    errors, kept = [], []

    def answering(value):
        return hooks.Function(lambda query: setattr(hooks.Query.from_address(query), "answer", value))

    def buffers(addresses):
        kept.append(made := [hooks.Buffer(data=address) for address in addresses])
        return hooks.Buffers(count=len(made), items=(WORD * len(made))(*map(ctypes.addressof, made)))

    complain = hooks.Function(lambda error: errors.append(hooks.NewError.from_address(error).message.decode()) or 77)
    api = hooks.Api(create_error=complain, get_stream=answering(STREAM), get_device=answering(1))
    name = ctypes.pointer(ctypes.pointer(hooks.Scalar(value=ctypes.pointer(WORD(call.name)))))
    attributes = hooks.Attributes(items=name)
    frame = hooks.Frame(
        api=ctypes.pointer(api), inputs=buffers(operands), outputs=buffers(results), attributes=attributes
    )
    assert xla_gpu.handler(xla._program_for)(ctypes.addressof(frame)) == (77 if errors else 0)
    return errors


def test_an_eager_replay_takes_each_calls_sources(gpu):
    replay = replayer(Plan(gpu, PROBE, "eager", ARRAY, None, ARRAY), gpu)
    for state, keys, out, workspace in (1 << 46, 2048, 4096, 8192), *[(512, 1 << 45, 1024, 256)] * 2:
        gpu.notes.clear()
        replay(STREAM, workspace, state, 0, keys, out, *SCALARS)
        assert gpu.notes == expected_notes(state, keys, out, workspace)
    gpu.status = 700
    with pytest.raises(RuntimeError, match="status 700 with 3 calls to go"):
        replay(STREAM, 8, 8, 0, 8, 8, *SCALARS)
    assert len(gpu.notes) == 4


def test_a_plan_cannot_depend_on_a_scalar(gpu):
    with pytest.raises(TypeError, match="cannot read one"):
        Plan(gpu, PROBE, "branching", ARRAY, None, ARRAY)


def test_a_call_is_replayed_on_each_frames_buffers(gpu):
    call = xla.Call(PROBE, "played", [ARRAY, None, ARRAY], 1, SCALARS, 1)
    for state, keys, out, workspace in (1 << 46, 2048, 4096, 8192), (512, 1 << 45, 1024, 256):
        gpu.notes.clear()
        assert not handle(call, [state, keys, 999], [state, out, workspace])
        assert gpu.notes == [("cuCtxSetCurrent", CONTEXT, 0, 0, 0), *expected_notes(state, keys, out, workspace)]
    gpu.notes.clear()
    assert not handle(call, [512, 0], [512, 1024, 256])  # XLA may give an array of no bytes no address.
    assert gpu.notes[2][-1][1:3] == [0, EMPTY_ADDRESS]
    gpu.status = 700
    assert "error 700" in handle(call, [8, 8], [8, 8, 8])[0] and len(gpu.notes) == 5


def test_a_workspace_that_is_too_small_is_refused(gpu):
    traced_for_the_cpu = xla.Call(PROBE, "refused", [ARRAY, None, ARRAY], 1, SCALARS, None)
    (message,) = handle(traced_for_the_cpu, [8, 8], [8, 8])
    assert "with 0 bytes" in message and "needs 256" in message and "default_device" in message and not gpu.notes
