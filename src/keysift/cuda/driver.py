"""A real GPU, through the CUDA driver API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keysift.cuda import nvrtc
from keysift.cuda.gpu import Gpu, Kernel

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise RuntimeError(
        'keysift needs cuda-bindings to run on a GPU. Install it with `pip install "cuda-bindings==13.*"`, '
        'or "12.*" where PyTorch or JAX is built for CUDA 12.'
    ) from error

OLDEST_ARCH = 75
_OLDEST_DRIVER = 12040

call_from_c: Callable[[Any], int] = functools.partial.__call__
"""Calls a `partial`. A `map` of this passes no bytecode, where a signal handler could run."""


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        kind = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"the CUDA driver reported {cu.CUresult(status).name}")
    return values[-1] if values else None


@functools.cache
def address_of(function: str) -> int:
    """Returns the address of one of the driver's C functions."""
    status, address, _ = cu.cuGetProcAddress(function.encode(), _OLDEST_DRIVER, 0)
    return int(_checked((status, address)))


@functools.cache
def c_function(name: str) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int)(address_of(name))


class DriverKernel(Kernel):
    def __init__(self, gpu: DriverGpu, function: Any) -> None:
        self._gpu = gpu
        self.function = function
        self.argument_bytes = _checked(cu.cuFuncGetParamInfo(function, 0))
        names = cu.CUfunction_attribute
        static = _checked(cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = gpu.max_shared - static
        _checked(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
        if gpu.arch >= 90:
            _checked(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))

    @functools.cache  # noqa: B019 (kernels live as long as the process)
    def resident_blocks(self, block: int, shared: int = 0, cluster: int = 1) -> int:
        with self._gpu.current():
            if cluster > 1:
                attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
                attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
                size = attribute.value.clusterDim
                size.x, size.y, size.z = config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
                config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
                config.sharedMemBytes, config.attrs, config.numAttrs = shared, [attribute], 1
                answer = cu.cuOccupancyMaxActiveClusters(self.function, config)
                is_too_large = answer[0] == cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE
                return 0 if is_too_large else cluster * int(_checked(answer))
            each = _checked(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function, block, shared))
            return int(each) * self._gpu.multiprocessors


class DriverGpu(Gpu):
    """One device and its primary context, which PyTorch and JAX use too."""

    acts_as: tuple[int, int] | None = None
    """An older GPU's compute capability and bytes of shared memory, so that a newer one can test its code."""

    def __init__(self, ordinal: int) -> None:
        try:
            _checked(cu.cuInit(0))
            if (version := _checked(cu.cuDriverGetVersion())) < _OLDEST_DRIVER:
                raise RuntimeError(f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}")
        except RuntimeError as error:
            raise RuntimeError(
                f"keysift could not start CUDA ({error}). Install an NVIDIA driver for CUDA 12.4 or later, "
                "and check that `nvidia-smi` lists the GPU."
            ) from error
        device = _checked(cu.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(cu.cuDeviceGetAttribute(key, device)))

        actual = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if actual < OLDEST_ARCH:
            raise RuntimeError(f"keysift needs a GPU of compute capability 7.5 or later, got {actual / 10}")
        newest = max(arch for arch in nvrtc.architectures() if arch <= actual)
        self.arch, self.max_shared = self.acts_as or (newest, attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.l2_bytes = attribute("L2_CACHE_SIZE")
        # Where NVRTC does not know this GPU, the driver finishes the PTX of an older one.
        self._target = f"sm_{self.arch}" if self.arch == actual else f"compute_{self.arch}"
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(device))
        self.context = int(self._context)
        with self.current():  # Under MPS, the driver counts only what the current context may use.
            self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self._loaded: dict[tuple[str, ...], tuple[DriverKernel, ...]] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current, and allow calls that a graph capture would otherwise refuse."""
        _checked(cu.cuCtxPushCurrent(self._context))
        mode = _checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def retry(self, status: int, calls: Sequence[Callable[[], int]]) -> None:
        """Raises the first call's error, unless it only lacked the context, as a thread new to CUDA does."""
        if int(_checked(cu.cuCtxGetCurrent())) != self.context:
            with self.current():
                status = next(filter(None, map(call_from_c, calls)), 0)
        _checked((status,))

    def load(self, path: str, *kernels: str) -> tuple[DriverKernel, ...]:
        key = (path, *kernels)
        if key not in self._loaded:
            binary = nvrtc.compile_kernels(path, kernels, self._target)
            with self.current():
                module = _checked(cu.cuModuleLoadData(binary.image))
                functions = [_checked(cu.cuModuleGetFunction(module, symbol.encode())) for symbol in binary.symbols]
                self._loaded[key] = tuple(DriverKernel(self, function) for function in functions)
        return self._loaded[key]


@functools.cache
def get_gpu(ordinal: int) -> DriverGpu:
    return DriverGpu(ordinal)
