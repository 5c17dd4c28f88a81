"""The handler that XLA calls on a GPU, between a made-up XLA and a driver that only takes notes."""

import ctypes

import pytest

from keysift.arrays.place import EMPTY_ADDRESS
from keysift.core.dtypes import INT32
from keysift.core.operation import Operation, Plan, Spec

pytest.importorskip("jax")
driver = pytest.importorskip("keysift.cuda.driver")

from keysift.arrays import xla, xla_abi, xla_gpu  # noqa: E402

WORD, STREAM, CONTEXT, FUNCTION = ctypes.c_int64, 0x5700, 0xC700, 0xF00
ARRAY = Spec((4,), INT32)


def plan(gpu, options, *inputs):
    (kernel,) = gpu.load("any.cuh", "any")
    run, idle = kernel.configure(3, 64, shared=48), kernel.configure(0, 64)

    def launch(stream, workspace, state, absent, keys, out, scalar):
        gpu.fill(stream, workspace + 8, 255, 16)
        idle(stream, 1, 2, 3, 4, 5)
        run(stream, state + 256, absent, keys, out, scalar)
        gpu.copy(stream, out, workspace, 4)

    return Plan(launch, 64)


PROBE = Operation("xla_probe", lambda *_: [ARRAY], cpu="", cuda=f"{__name__}:plan")


class NotingGpu:
    arch, multiprocessors, max_shared, l2_bytes, context = 90, 1, 1, 1, CONTEXT

    def __init__(self):
        self.notes, self.status, self.functions = [], 0, {}

    def load(self, path, name):
        kernel = object.__new__(driver.DriverKernel)
        vars(kernel).update(_gpu=self, function=FUNCTION, offsets=[0, 24], _arguments=None, _pack=None)
        return [kernel]

    def address_of(self, name):
        def note(*words):
            if name == "cuLaunchKernelEx":
                config, first, second = (
                    (ctypes.c_uint32 * 10).from_address(words[0]),
                    *(WORD * 2).from_address(words[2]),
                )
                packed = [*(WORD * 3).from_address(first), *(WORD * 2).from_address(second)]
                words = config[0], config[3], config[6], config[8], words[1], packed
            self.notes.append((name, *words))
            return self.status

        function = self.functions.setdefault(name, ctypes.CFUNCTYPE(ctypes.c_int, *[WORD] * 4)(note))
        return ctypes.cast(function, ctypes.c_void_p).value


@pytest.fixture
def gpu(monkeypatch):
    gpu = NotingGpu()
    monkeypatch.setattr(xla, "_get_gpu", lambda ordinal: gpu)
    return gpu


def handle(call, operands, results):
    """Returns the messages of its errors."""
    errors, kept = [], []

    def answering(value):
        return xla_abi.Function(lambda query: setattr(xla_abi.Query.from_address(query), "answer", value))

    def buffers(addresses):
        kept.append(made := [xla_abi.Buffer(data=address) for address in addresses])
        return xla_abi.Buffers(count=len(made), items=(WORD * len(made))(*map(ctypes.addressof, made)))

    complain = xla_abi.Function(
        lambda error: errors.append(xla_abi.NewError.from_address(error).message.decode()) or 77
    )
    api = xla_abi.Api(create_error=complain, get_stream=answering(STREAM), get_device=answering(1))
    name = ctypes.pointer(ctypes.pointer(xla_abi.Scalar(value=ctypes.pointer(WORD(call.name)))))
    attributes = xla_abi.Attributes(items=name)
    frame = xla_abi.Frame(
        api=ctypes.pointer(api), inputs=buffers(operands), outputs=buffers(results), attributes=attributes
    )
    assert xla_gpu.handler(xla._tape_for)(ctypes.addressof(frame)) == (77 if errors else 0)
    return errors


def test_a_call_is_played_on_each_frames_buffers(gpu):
    call = xla.Call(PROBE, "played", [ARRAY, None, ARRAY], 1, [-(2**63)], 1)
    for state, keys, out, workspace in (1 << 46, 2048, 4096, 8192), (512, 1 << 45, 1024, 256):
        gpu.notes.clear()
        assert not handle(call, [state, keys, 999], [state, out, workspace])
        assert gpu.notes == [
            ("cuCtxSetCurrent", CONTEXT, 0, 0, 0),
            ("cuMemsetD8Async", workspace + 8, 255, 16, STREAM),
            ("cuLaunchKernelEx", 3, 64, 48, STREAM, FUNCTION, [state + 256, 0, keys, out, -(2**63)]),
            ("cuMemcpyDtoDAsync", out, workspace, 4, STREAM),
        ]
    gpu.notes.clear()
    assert not handle(call, [512, 0], [512, 1024, 256])  # XLA may give an array of no bytes no address.
    assert gpu.notes[2][-1][1:3] == [0, EMPTY_ADDRESS]
    gpu.status = 700
    assert "error 700" in handle(call, [8, 8], [8, 8, 8])[0] and len(gpu.notes) == 5


def test_a_workspace_that_is_too_small_is_refused(gpu):
    traced_for_the_cpu = xla.Call(PROBE, "refused", [ARRAY, None, ARRAY], 1, [0], None)
    (message,) = handle(traced_for_the_cpu, [8, 8], [8, 8])
    assert "with 0 bytes" in message and "needs 64" in message and "default_device" in message and not gpu.notes
