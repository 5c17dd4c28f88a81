"""A real GPU, through the CUDA driver API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from typing import Any

from keysift.cuda import nvrtc
from keysift.cuda.gpu import Gpu, Kernel, Launch, is_empty

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise RuntimeError(
        'keysift needs cuda-bindings to run on a GPU. Install it with `pip install "cuda-bindings==13.*"`, '
        'or "12.*" where PyTorch or JAX is built for CUDA 12.'
    ) from error

OLDEST_ARCH = 75
_OLDEST_DRIVER = 12040


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        kind = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"the CUDA driver reported {status.name}")
    return values[0] if values else None


class _Arguments(threading.local):
    """A kernel's packed arguments and the driver's table of pointers to them, one of each per thread."""

    def __init__(self, offsets: list[int], words: int) -> None:
        packed = (ctypes.c_int64 * words)()
        self._table = (ctypes.c_void_p * len(offsets))(*[ctypes.addressof(packed) + offset for offset in offsets])
        self.both = packed, ctypes.addressof(self._table)


def _parameters(function: Any) -> tuple[list[int], int]:
    """The byte offset of each of a kernel's parameters, and the 64-bit words that they fill."""
    offsets: list[int] = []
    end = 0
    while not (found := cu.cuFuncGetParamInfo(function, len(offsets)))[0]:
        offsets.append(found[1])
        end = found[1] + found[2]
    return offsets, end // 8


class DriverKernel(Kernel):
    def __init__(self, gpu: DriverGpu, function: Any) -> None:
        self._gpu = gpu
        self.function = function
        self.offsets, words = _parameters(function)
        self._arguments = _Arguments(self.offsets, words)
        self._pack = struct.Struct(f"{words}q").pack_into
        names = cu.CUfunction_attribute
        static = _checked(cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = gpu.max_shared - static
        _checked(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
        if gpu.arch >= 90:
            _checked(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))

    def config(
        self, grid: int | tuple[int, int], block: int, stream: int, *, shared: int = 0, cluster: int = 1,
        cooperative: bool = False, overlap: bool = False,
    ) -> Any:  # fmt: skip
        """The driver's description of a launch."""
        x, y = grid if isinstance(grid, tuple) else (grid, 1)
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = x, y, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
        config.sharedMemBytes = shared
        config.hStream = cu.CUstream(stream)
        if attributes := _attributes(cluster, cooperative, overlap and self._gpu.arch >= 90):
            config.attrs = attributes
        config.numAttrs = len(attributes)
        return config

    @staticmethod
    def words_of(config: Any) -> list[int]:
        """They point into `config`."""
        return list((ctypes.c_int64 * 7).from_address(config.getPtr()))

    def configure(self, grid: int | tuple[int, int], block: int, **options: Any) -> Launch:
        if is_empty(grid):
            return lambda stream, *arguments: None
        function, gpu, launch_kernel = self.function, self._gpu, cu.cuLaunchKernelEx
        local, pack = self._arguments, self._pack
        configs: dict[int, Any] = {}

        def launch(stream: int, *arguments: int) -> None:
            config = configs.get(stream)
            if config is None:
                config = configs[stream] = self.config(grid, block, stream, **options)
            packed, table = local.both
            pack(packed, 0, *arguments)
            result = launch_kernel(config, function, table, 0)
            if result[0]:
                gpu.retry(result, launch_kernel, config, function, table, 0)

        return launch

    @functools.cache  # noqa: B019 (kernels live as long as the process)
    def resident_blocks(self, block: int, shared: int = 0, cluster: int = 1) -> int:
        with self._gpu.current():
            if cluster > 1:
                config = self.config(cluster, block, 0, shared=shared, cluster=cluster)
                return cluster * int(_checked(cu.cuOccupancyMaxActiveClusters(self.function, config)))
            each = _checked(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function, block, shared))
            return int(each) * self._gpu.multiprocessors


@functools.cache
def _attributes(cluster: int, cooperative: bool, overlap: bool) -> list[Any]:
    attributes: list[Any] = []

    def add(name: str) -> Any:
        attributes.append(cu.CUlaunchAttribute())
        attributes[-1].id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if cluster > 1:
        size = add("CLUSTER_DIMENSION").clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if cooperative:
        add("COOPERATIVE").cooperative = 1
    if overlap:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    return attributes


class DriverGpu(Gpu):
    """One device and its primary context, which PyTorch and JAX use too."""

    portable = False
    """Behave as the oldest supported GPU, so that a newer one can test the portable paths."""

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
        self.arch = OLDEST_ARCH if self.portable else max(arch for arch in nvrtc.architectures() if arch <= actual)
        self.max_shared = 64 << 10 if self.portable else attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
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

    def retry(self, result: tuple[Any, ...], function: Any, *arguments: Any) -> None:
        """Raise a failed call's error, unless it only lacked the context, as a thread new to CUDA does."""
        if int(_checked(cu.cuCtxGetCurrent())) != self.context:
            with self.current():
                result = function(*arguments)
        _checked(result)

    @staticmethod
    @functools.cache
    def address_of(function: str) -> int:
        """Of one of the driver's C functions."""
        return int(_checked(cu.cuGetProcAddress(function.encode(), _OLDEST_DRIVER, 0)))

    def load(self, path: str, *kernels: str) -> tuple[DriverKernel, ...]:
        key = (path, *kernels)
        if key not in self._loaded:
            binary = nvrtc.compile_kernels(path, kernels, self._target)
            with self.current():
                module = _checked(cu.cuModuleLoadData(binary.image))
                functions = [_checked(cu.cuModuleGetFunction(module, symbol.encode())) for symbol in binary.symbols]
                self._loaded[key] = tuple(DriverKernel(self, function) for function in functions)
        return self._loaded[key]

    def fill(self, stream: int, address: int, byte: int, nbytes: int) -> None:
        if nbytes and (result := cu.cuMemsetD8Async(address, byte, nbytes, stream))[0]:
            self.retry(result, cu.cuMemsetD8Async, address, byte, nbytes, stream)

    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        if nbytes and (result := cu.cuMemcpyDtoDAsync(target, source, nbytes, stream))[0]:
            self.retry(result, cu.cuMemcpyDtoDAsync, target, source, nbytes, stream)


@functools.cache
def get_gpu(ordinal: int) -> DriverGpu:
    return DriverGpu(ordinal)
