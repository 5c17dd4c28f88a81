"""The peers that are C++ headers: each has a `.cu` file here, which nvcc builds into a library with a C interface.

A library's name depends on its source, its flags, the GPU's architecture and the peer's main header, but on no path,
so libraries built on one machine can be copied to the cache folder of another.
"""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import Absent

HERE = Path(__file__).parent
COMMON = """-O3 -DNDEBUG -w --expt-extended-lambda --expt-relaxed-constexpr -shared -Xcompiler=-fPIC -Xlinker=-Bsymbolic
    -Xcompiler=-fno-gnu-unique -Xlinker=-s"""


@dataclass(frozen=True)
class Driver:
    source: str
    flags: str = ""
    headers: tuple[str, str] | None = None
    """The variable that lists the peer's include folders, and a header that must be in one of them."""
    libraries: tuple[str, tuple[str, ...]] | None = None
    """The variable that lists the folders of the peer's shared libraries, and their names in loading order."""
    hopper_only: bool = False
    standard: int = 20

    def __str__(self) -> str:
        return " ".join([self.source, *(flag for flag in self.flags.split() if flag.startswith("-DKS_"))])

    def path(self, arch: int) -> Path:
        """Returns where the library for `sm_<arch>` is kept."""
        if self.hopper_only and arch != 90:
            raise Absent(f"{self.source} is tuned for Hopper GPUs only")
        files = [HERE / self.source, HERE / "topk.h", *([_find(*self.headers)] if self.headers else [])]
        digest = hashlib.sha256(repr((self._flags(arch), [file.read_bytes() for file in files])).encode())
        return cache_folder() / f"{Path(self.source).stem}-{digest.hexdigest()[:20]}.so"

    def build(self, arch: int) -> Path:
        """Builds the library unless the cache has it."""
        if (library := self.path(arch)).exists():
            return library
        if not (nvcc := shutil.which("nvcc")):
            raise Absent("nvcc is not on the PATH")
        paths = [f"-I{folder}" for folder in _folders(self.headers[0])] if self.headers else []
        for file in self._linked():
            paths += [f"-L{file.parent}", f"-l{file.stem.removeprefix('lib')}"]
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}.partial")
        command = [nvcc, *self._flags(arch), *paths, HERE / self.source, "-o", partial]
        if (built := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"nvcc failed on {self}:\n{built.stderr[:2000]}")
        partial.replace(library)
        return library

    def call(self, function: str, *arguments: torch.Tensor | int) -> int:
        """Calls a function whose last parameter is the stream. It returns an int64, which is negative on an error."""
        entry = getattr(_load(self), function)
        entry.restype = ctypes.c_int64
        words = [ctypes.c_int64(x.data_ptr() if isinstance(x, torch.Tensor) else x) for x in arguments]
        if (answer := entry(*words, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))) < 0:
            raise RuntimeError(f"{function} of {self} gave the error {-answer}")
        return answer

    def _flags(self, arch: int) -> list[str]:
        target = f"{arch}{'a' * self.hopper_only}"
        return f"-std=c++{self.standard} {COMMON} -gencode=arch=compute_{target},code=sm_{target} {self.flags}".split()

    def _linked(self) -> list[Path]:
        variable, names = self.libraries or ("", ())
        return [_find(variable, f"lib{name}.so") for name in names]


PLAIN = Driver("plain.cu", standard=17)


def cache_folder() -> Path:
    return Path(os.environ.get("KEYSIFT_CACHE_DIR") or "~/.cache/keysift").expanduser() / "benchmarks"


def gpu_arch() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def _folders(variable: str) -> list[Path]:
    return [Path(folder) for folder in os.environ.get(variable, "").split(os.pathsep) if folder]


def _find(variable: str, name: str) -> Path:
    for folder in _folders(variable):
        if (folder / name).exists():
            return folder / name
    raise Absent(f"no folder in ${variable} holds {name}")


def _load(driver: Driver) -> ctypes.CDLL:
    if isinstance(library := _load_once(driver), Exception):
        raise library.with_traceback(None)
    return library


@functools.cache
def _load_once(driver: Driver) -> ctypes.CDLL | Exception:
    """A build that failed is not tried again."""
    try:
        for file in driver._linked():
            ctypes.CDLL(str(file))
        return ctypes.CDLL(str(driver.build(gpu_arch())))
    except (Absent, RuntimeError) as error:
        return error
