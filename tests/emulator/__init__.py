"""Runs the CUDA kernels on the CPU, on NumPy arrays, so that they can be debugged without a GPU.

It needs g++ on x86-64. It finds wrong logic, missing barriers, misaligned accesses and writes just outside an
output; it cannot find faults that depend on a GPU's weaker memory order.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from keysift.backends.base import EMPTY_ADDRESS
from keysift.backends.numpy import NumpyBackend, address_of
from keysift.core import cache
from keysift.core.dtypes import UINT8
from keysift.cuda import headers
from keysift.cuda.gpu import Gpu, Kernel
from keysift.cuda.plan import Fill, Launch, Plan, evaluate

HERE = Path(__file__).parent
FLAGS = ("-shared", "-fPIC", "-O1", "-g1", "-w", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off")
KERNEL_FLAGS = ("-std=c++17", "-fno-gnu-unique", "-fsanitize=alignment,bounds", "-fno-sanitize-recover", "-latomic")
POISON, GUARD = 0xA5, 256


def build(source, included, flags, mode=ctypes.DEFAULT_MODE):
    own = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    library = cache.folder() / f"{cache.digest(source, included, own, FLAGS, flags)}.emulated.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        temporary = f"{library}.{os.getpid()}"
        with tempfile.TemporaryDirectory() as folder:
            for path, text in ((Path(folder, name), text) for name, text in included.items()):
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(text)
            command = ["g++", *FLAGS, f"-I{HERE}", f"-I{folder}", "-x", "c++", "-", *flags, "-o", temporary]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode:
            raise RuntimeError(result.stderr[:6000])
        os.replace(temporary, library)
    return ctypes.CDLL(str(library), mode)


@functools.cache
def scheduler():
    library = build((HERE / "scheduler.cpp").read_text(), {}, ("-std=c++20", "-O2"), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


class EmulatedKernel(Kernel):
    def __init__(self, gpu, name, library, index):
        self.gpu, self.name, self.library = gpu, name, library
        self.function, self.argument_bytes = library[f"kernel_{index}"], library[f"bytes_{index}"]()

    def run(self, launch, sources):
        (x, y), block, shared, cluster = launch.grid, launch.block, launch.shared, launch.cluster
        assert 0 < block <= 1024 and 0 < x < 2**31 and 0 < y < 2**16 and launch.planes < 2**16
        assert shared <= self.gpu.max_shared
        assert x % cluster == 0 and cluster <= (16 if self.gpu.arch >= 90 else 1)
        assert not launch.cooperative or x * y * launch.planes <= self.resident_blocks(block, shared, cluster)
        arguments = [evaluate(word, sources) for word in launch.arguments]
        assert all(isinstance(a, int | np.integer) and -(2**63) <= a < 2**63 for a in arguments), arguments
        words = (ctypes.c_int64 * len(arguments))(*arguments)
        for plane in range(launch.planes):
            shape = map(int, (x, y, block, cluster, launch.cooperative, plane))
            if error := scheduler().launch(self.function, self.library.anchor, words, *shape):
                raise RuntimeError(f"{self.name}: {error.decode()}")

    def resident_blocks(self, block, shared=0, cluster=1):
        return max(cluster, self.gpu.multiprocessors // cluster * cluster)


class EmulatedGpu(Gpu):
    def __init__(self, arch=90, max_shared=227 << 10, multiprocessors=4):
        self.arch, self.max_shared, self.multiprocessors = arch, max_shared, multiprocessors
        self.l2_bytes = 1 << 20
        self.load = functools.cache(self.load)

    def load(self, path, *kernels):
        scheduler()
        exports = "".join(f"EXPORT_KERNEL({index}, {kernel})\n" for index, kernel in enumerate(kernels))
        source = f'#include "cuda.h"\n{headers.translation_unit(path)}{exports}'
        library = build(source, headers.sources(path), KERNEL_FLAGS)
        return tuple(EmulatedKernel(self, name, library, index) for index, name in enumerate(kernels))


def replay(plan, *sources):
    for step in plan.steps:
        if isinstance(step, Launch):
            step.kernel.run(step, sources)
        else:
            (ctypes.memset if isinstance(step, Fill) else ctypes.memmove)(*[evaluate(word, sources) for word in step])


class EmulatedBackend(NumpyBackend):
    """New arrays are poisoned, and stand between guard bytes."""

    on_gpu = True

    def __init__(self, gpu):
        self.gpu = gpu

    def empty(self, shape, dtype):
        raw = np.full(int(np.prod(shape)) * dtype.size + 3 * GUARD, POISON, np.uint8)
        return np.ndarray(shape, self.native(dtype), raw, GUARD + -address_of(raw) % GUARD)

    def run(self, operation, inputs, options=(), scalars=()):
        hash(options)
        specs = [None if array is None else self.spec(array) for array in inputs]
        plan = Plan(self.gpu, operation, options, *specs)
        assert len(scalars) == operation.scalars
        outputs = [spec and self.empty(*spec) for spec in plan.outputs]
        workspace = self.empty((plan.workspace,), UINT8)
        arrays = [workspace, *inputs, *outputs]
        addresses = [0 if array is None else address_of(array) if array.size else EMPTY_ADDRESS for array in arrays]
        replay(plan, 0, *addresses, *scalars)
        for position, array in enumerate(arrays):
            assert guards_intact(array), f"{operation} wrote outside array {position} (0 is the workspace)"
        return outputs


def emulate_under_xla(monkeypatch, gpu):
    """Makes XLA's calls on the CPU run the CUDA plans."""
    from keysift.backends.jax import xla

    one_at_a_time = threading.Lock()  # Each host device has a thread, and the scheduler has one set of stacks.

    def run(call, frame):
        plan = Plan(gpu, call.operation, call.options, *call.inputs)
        workspace = EmulatedBackend(gpu).empty((plan.workspace,), UINT8)
        with one_at_a_time:
            replay(plan, 0, address_of(workspace), *call.addresses(frame), *call.scalars)
        assert guards_intact(workspace)

    monkeypatch.setattr(xla.Call, "run_on_cpu", run)


def guards_intact(array):
    raw = getattr(array, "base", None)
    if not isinstance(raw, np.ndarray) or raw.dtype != np.uint8 or raw.size != array.nbytes + 3 * GUARD:
        return True
    start = address_of(array) - address_of(raw)
    return (raw[:start] == POISON).all() and (raw[start + array.nbytes :] == POISON).all()
