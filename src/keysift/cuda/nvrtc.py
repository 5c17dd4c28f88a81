"""CUDA C++ to machine code, through NVRTC and the disk cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keysift.core import cache
from keysift.cuda import headers

# Contraction is off so that a float expression rounds as it does on the CPU; write `fmaf` to fuse.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--generate-line-info")
_REMEDY = (
    'Install it with `pip install "cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.*"`, or for CUDA 12 with '
    '`pip install "cuda-bindings==12.*" nvidia-cuda-nvrtc-cu12`.'
)


class Binary(NamedTuple):
    image: bytes
    symbols: list[str]
    """The kernels' mangled names, in the order asked for."""


def _driver_major() -> int | None:
    """Returns the newest major version of CUDA whose code the driver runs, or `None` without a driver."""
    try:
        from cuda.bindings import driver

        status, number = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return None if status else number // 1000


def _prefer_nvrtc_12() -> None:
    """Loads NVRTC 12's wheel. cuda-bindings takes an NVRTC that is loaded already, and else the newest."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, OSError):
        for file in importlib.metadata.files("nvidia-cuda-nvrtc-cu12") or ():
            if file.name in ("libnvrtc.so.12", "nvrtc64_120_0.dll"):
                ctypes.CDLL(str(file.locate()))


@functools.cache
def _library() -> Any:
    if (supported := _driver_major()) == 12:
        _prefer_nvrtc_12()
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(f"keysift needs cuda-bindings and NVRTC to run on a GPU. {_REMEDY}") from error
    if supported and (major := nvrtc.nvrtcVersion()[1]) > supported:
        raise RuntimeError(
            f"this process has loaded NVRTC {major} ({path}), whose code a driver for CUDA {supported} cannot run. "
            f"Update the driver, or uninstall that NVRTC and use one for CUDA {supported}. {_REMEDY}"
        )
    # NVRTC opens its builtins by name, which fails in a wheel's folder unless they are loaded already.
    for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*") if path else ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(builtins))
    return nvrtc


def _call(function: str, *arguments: Any) -> Any:
    status, *values = getattr(_library(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def architectures() -> list[int]:
    return list(_call("nvrtcGetSupportedArchs"))


def compile_kernels(path: str, kernels: Sequence[str], target: str) -> Binary:
    """Compile kernels such as `"scan<f32, 4>"` to a cubin (target `sm_90`) or to PTX (`compute_75`)."""
    files = headers.sources(path)
    name = cache.digest(path, files, tuple(kernels), target, _OPTIONS, version()) + ".cuda"
    if stored := cache.read(name):
        symbols, image = stored.split(b"\n", 1)
        return Binary(image, json.loads(symbols))
    binary = _compile(path, files, kernels, target)
    cache.write(name, json.dumps(binary.symbols).encode() + b"\n" + binary.image)
    return binary


def _compile(path: str, files: dict[str, str], kernels: Sequence[str], target: str) -> Binary:
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    unit = headers.translation_unit(path).encode()
    program = _call("nvrtcCreateProgram", unit, b"keysift.cu", len(files), texts, names)

    def fetch(part: str) -> bytes:
        content = bytes(_call(f"nvrtcGet{part}Size", program))
        _call(f"nvrtcGet{part}", program, content)
        return content

    try:
        for kernel in kernels:
            _call("nvrtcAddNameExpression", program, kernel.encode())
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={target}")]
        (status,) = _library().nvrtcCompileProgram(program, len(options), options)
        if status:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC {version()} could not compile {path} for {target}:\n{log}")
        symbols = [_call("nvrtcGetLoweredName", program, kernel.encode()).decode() for kernel in kernels]
        return Binary(fetch("CUBIN" if target.startswith("sm_") else "PTX"), symbols)
    finally:
        _call("nvrtcDestroyProgram", program)
