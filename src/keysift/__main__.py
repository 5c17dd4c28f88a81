"""Print keysift's setting, and check each family of operations on each device."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import keysift
from keysift import diagnosis
from keysift.core import cache
from keysift.cpu import pool


class Device(NamedTuple):
    name: str
    make: diagnosis.Make
    on_gpu: bool = False
    integers: tuple[str, ...] = ("int32", "int64")
    half: str = "bfloat16"


def _numpy_devices() -> Iterator[Device]:
    yield Device("NumPy, CPU", np.array, half="float16")


def _torch_devices() -> Iterator[Device]:
    import torch

    def make(device: str, values: Any, dtype: str) -> Any:
        return torch.tensor(values, dtype=getattr(torch, dtype), device=device)

    yield Device("PyTorch, CPU", functools.partial(make, "cpu"))
    for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        yield Device(f"PyTorch, cuda:{i} ({torch.cuda.get_device_name(i)})", functools.partial(make, f"cuda:{i}"), True)


def _jax_devices() -> Iterator[Device]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX would take most of each GPU's memory.
    import jax

    def make(device: Any, values: Any, dtype: str) -> Any:
        return jax.device_put(np.array(values, dtype), device)

    integers = ("int32", "int64") if jax.config.jax_enable_x64 else ("int32",)
    yield Device("JAX, CPU", functools.partial(make, jax.devices("cpu")[0]), False, integers)
    for device in jax.local_devices():
        if device.platform == "gpu":
            yield Device(f"JAX, {device} ({device.device_kind})", functools.partial(make, device), True, integers)


def _cupy_devices() -> Iterator[Device]:
    import cupy

    if cupy.is_available():
        yield Device(f"CuPy, cuda:{cupy.cuda.Device().id}", cupy.array, True, half="float16")


_LIBRARIES = {"numpy": _numpy_devices, "torch": _torch_devices, "jax": _jax_devices, "cupy": _cupy_devices}


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _describe_cache() -> str:
    try:
        cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        raise RuntimeError(
            f"{cache.folder()} cannot be written ({error.strerror}), so each process compiles its kernels again. "
            "Set KEYSIFT_CACHE_DIR to a folder that can."
        ) from error
    return str(cache.folder())


def _describe_nvrtc() -> str:
    from keysift.cuda import nvrtc

    return "{}.{}".format(*nvrtc.version())


def _problem(job: Callable[[], object]) -> str | None:
    """Returns what went wrong in a job and what to do about it, if anything did."""
    try:
        job()
    except diagnosis.WrongAnswer as error:
        return f"{error}. Delete {cache.folder()} and try again; if that does not help, report this output as a bug."
    except ImportError as error:
        return f"{error}. Install it again with `pip install --force-reinstall {(error.name or '').split('.')[0]}`."
    except Exception as error:
        return str(error) if isinstance(error, RuntimeError | ValueError) else f"{type(error).__name__}: {error}"
    return None


def _show(label: str, describe: Callable[[], object]) -> bool:
    problem = _problem(lambda: print(f"{label}: {describe()}"))
    if problem:
        print(f"{label}: {problem}")
    return not problem


def _check(device: Device) -> bool:
    print(f"{device.name}:", end="", flush=True)
    problems = []
    for family, check in diagnosis.CHECKS.items():
        problems.append(_problem(functools.partial(check, device.make)))
        print(f"  {family} {'FAILED' if problems[-1] else 'ok'}", end="", flush=True)
    print(*dict.fromkeys(f"\n  {problem}" for problem in problems if problem), sep="")
    return not any(problems)


def _warm(devices: list[Device]) -> bool:
    jobs = [
        (f"{device.name}: {name}", job)
        for device in devices
        for name, job in diagnosis.warm_ups(device.make, device.integers, device.half)
    ]
    width, end = (shutil.get_terminal_size().columns - 1, "\r") if sys.stdout.isatty() else (None, "\n")
    for done, (name, job) in enumerate([*jobs, ("kernels are compiled", lambda: None)]):
        line = f"[{'#' * (20 * done // len(jobs)):<20}] {done}/{len(jobs)} {name}"
        print(line[:width].ljust(width or 0), end=end if done < len(jobs) else "\n", flush=True)
        if problem := _problem(job):
            print(f"\n{name} FAILED\n  {problem}")
            return False
    return True


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m keysift", description=__doc__)
    parser.add_argument("--warm", action="store_true", help="also compile the common kernels into the cache")
    parser.add_argument("--library", choices=_LIBRARIES, help="this one alone; default: all that are installed")
    options = parser.parse_args(arguments)

    print(f"keysift {keysift.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(map(_version, ("numpy", "numba", "torch", "jax", "cuda-bindings"))))
    if not _show("CPU threads", pool.threads):
        return 1
    # Without a cache everything works, only slowly; but there is then nothing to warm.
    sound = _show("kernel cache", _describe_cache) or not options.warm
    devices: list[Device] = []
    for library in [options.library] if options.library else filter(importlib.util.find_spec, _LIBRARIES):
        if problem := _problem(functools.partial(devices.extend, _LIBRARIES[library]())):
            print(f"{library} FAILED to start\n  {problem}")
            sound = False
    if any(device.on_gpu for device in devices):
        _show("NVRTC", _describe_nvrtc)
    elif options.library != "numpy":
        print("GPU: none in use. It takes an NVIDIA driver, and a CUDA build of PyTorch or JAX, or CuPy.")

    for device in devices:
        sound &= _check(device)
    return 0 if sound and (not options.warm or _warm(devices)) else 1


if __name__ == "__main__":
    sys.exit(main())
