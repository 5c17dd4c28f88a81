"""What a stream allows: how much of the GPU it may use, and which capture it is part of."""

from __future__ import annotations

import ctypes
import threading

from cuda.bindings import driver as cu

from keysift.cuda.driver import DriverGpu, DriverKernel, _checked, address_of
from keysift.cuda.gpu import Gpu, Kernel

_CAPTURING = 1


class _Arguments(threading.local):
    """Holds a stream, a word for the driver's answer, and a pointer to that."""

    def __init__(self) -> None:
        word = ctypes.c_uint64()
        self.all = ctypes.c_void_p(), word, ctypes.byref(word)


class Streams:
    """Asks the driver about one GPU's streams. The quickest way is ctypes, with arguments that need no conversion."""

    def __init__(self, gpu: DriverGpu) -> None:
        function = ctypes.PYFUNCTYPE(ctypes.c_int)
        self._get_context = function(address_of("cuStreamGetCtx"))
        self._get_capture = function(address_of("cuStreamGetCaptureInfo"))
        self._get_context.argtypes = self._get_capture.argtypes = None  # type: ignore[assignment]
        self._primary, self._arguments = gpu.context, _Arguments()

    def limit_of(self, stream: int) -> int | None:
        """Returns the multiprocessors of the stream's green context, or `None` if it may use the whole GPU.

        The answer cannot be cached: the default stream follows the current context, and handles are reused.
        """
        handle, context, pointer = self._arguments.all
        handle.value = stream
        if not self._get_context(handle, pointer) and context.value == self._primary:
            return None
        status, green = cu.cuStreamGetGreenCtx(stream)
        if status or not int(green):
            return None
        resource = _checked(cu.cuGreenCtxGetDevResource(green, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
        return int(resource.sm.smCount)

    def capture_of(self, stream: int) -> int | None:
        """Returns the id of the capture that the stream is part of, if any. The default stream is never captured."""
        state, capture = ctypes.c_int(), ctypes.c_uint64()
        answers = ctypes.byref(state), ctypes.byref(capture), None, None, None, None
        if not stream or self._get_capture(ctypes.c_void_p(stream), *answers):
            return None
        return capture.value if state.value == _CAPTURING else None


class Partition(Gpu):
    """Some of a GPU's multiprocessors, as a plan for a green context sees them."""

    def __init__(self, gpu: DriverGpu, limit: int) -> None:
        self.arch, self.max_shared, self.l2_bytes = gpu.arch, gpu.max_shared, gpu.l2_bytes
        self.multiprocessors = min(limit, gpu.multiprocessors)
        self.whole = gpu

    def load(self, path: str, *kernels: str) -> tuple[Kernel, ...]:
        return tuple(_PartitionKernel(self, kernel) for kernel in self.whole.load(path, *kernels))


class _PartitionKernel(Kernel):
    def __init__(self, partition: Partition, kernel: DriverKernel) -> None:
        self._partition, self._kernel = partition, kernel
        self.function, self.argument_bytes = kernel.function, kernel.argument_bytes

    def resident_blocks(self, block: int, shared: int = 0, cluster: int = 1) -> int:
        ours, whole = self._partition.multiprocessors, self._partition.whole.multiprocessors
        if cluster > 1 and ours < whole:  # A green context's multiprocessors may be too scattered to form a cluster.
            return 0
        return self._kernel.resident_blocks(block, shared, cluster) * ours // whole
