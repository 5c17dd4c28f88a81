import functools
import os

import numpy as np
import pytest

from keysift.backends import numpy as on_numpy
from keysift.cuda import nvrtc
from keysift.cuda.gpu import Gpu, Kernel
from tests.backends import CupyBackend, JaxBackend, NumpyBackend, TorchBackend
from tests.device_code import kernels_in

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests compile thousands of tiny programs, each to run once.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # For `shard_map`.

SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
BACKENDS = {
    "numpy": NumpyBackend,
    "emulated": NumpyBackend,
    "torch": TorchBackend,
    "cuda": TorchBackend,
    "cupy": CupyBackend,
    "jax_cpu": JaxBackend,
    "jax_gpu": JaxBackend,
    "jax_emulated": JaxBackend,
}
FIXTURES = {
    "backend": [name for name in BACKENDS if name != "jax_emulated"],
    "torch_backend": ["torch", "cuda"],
    "jax_backend": ["jax_cpu", "jax_gpu", "jax_emulated"],
    "cupy_backend": ["cupy"],
    "gpu_backend": ["emulated", "cuda", "jax_gpu"],
}


def pytest_addoption(parser):
    parser.addoption(
        "--backends", default="numpy,torch,cuda,cupy,jax_cpu,jax_gpu", help=f"some of {','.join(BACKENDS)}"
    )
    parser.addoption("--emulate", action="store_true", help="short for --backends=emulated")
    parser.addoption("--archs", default="75,90", help=f"what to compile for without a GPU, of {list(SHARED_KB)}")
    parser.addoption("--as-arch", type=int, choices=SHARED_KB, help="treat the GPU as this older one")
    parser.addoption("--portable", action="store_const", const=75, dest="as_arch", help="short for --as-arch=75")


def pytest_configure(config):
    if arch := config.getoption("as_arch"):
        from keysift.cuda.driver import DriverGpu

        DriverGpu.acts_as = arch, SHARED_KB[arch] << 10


def pytest_generate_tests(metafunc):
    config = metafunc.config
    chosen = ["emulated"] if config.getoption("emulate") else config.getoption("backends").split(",")
    if "offline_gpu" in metafunc.fixturenames:
        metafunc.parametrize(
            "offline_gpu", [f"sm_{arch}" for arch in config.getoption("archs").split(",")], indirect=True
        )
    for fixture, names in FIXTURES.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [name for name in names if name in chosen], indirect=True)


def open_backend(request, monkeypatch):
    backend = BACKENDS[request.param](request.param)
    if backend.name == "cuda" and not backend.torch.cuda.is_available():
        pytest.skip("no GPU")
    if backend.name == "cuda":
        # JAX polls its streams from another thread, which would spoil a capture in the global mode.
        graph = functools.partial(backend.torch.cuda.graphs.graph, capture_error_mode="thread_local")
        monkeypatch.setattr(backend.torch.cuda, "graph", graph)
    if backend.library == "jax":
        if backend.on_gpu and backend.jax.default_backend() == "cpu":
            pytest.skip("no GPU")
        for setting in (backend.jax.enable_x64(True), backend.jax.default_device(backend.device)):
            setting.__enter__()
            request.addfinalizer(lambda setting=setting: setting.__exit__(None, None, None))
    if "emulated" in backend.name:
        from tests.emulator import EmulatedBackend, EmulatedGpu, emulate_under_xla

        if not hasattr(request.config, "emulated_gpu"):
            arch = request.config.getoption("as_arch") or 90
            request.config.emulated_gpu = EmulatedGpu(arch, SHARED_KB[arch] << 10)
        if backend.emulated:
            monkeypatch.setattr(on_numpy, "BACKEND", EmulatedBackend(request.config.emulated_gpu))
        else:
            emulate_under_xla(monkeypatch, request.config.emulated_gpu)
    return backend


@pytest.fixture
def backend(request, monkeypatch):
    """Each library on each device."""
    return open_backend(request, monkeypatch)


@pytest.fixture
def torch_backend(request, monkeypatch):
    return open_backend(request, monkeypatch)


@pytest.fixture
def jax_backend(request, monkeypatch):
    return open_backend(request, monkeypatch)


@pytest.fixture
def cupy_backend(request, monkeypatch):
    return open_backend(request, monkeypatch)


@pytest.fixture
def gpu_backend(request, monkeypatch):
    return open_backend(request, monkeypatch)


@pytest.fixture
def on_cpu():
    """`on_cpu(ks.f, *numpy_arrays)` runs the CPU kernels, also in a test whose NumPy arrays go to the emulator."""

    def call(function, *arguments, **keywords):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(on_numpy, "BACKEND", on_numpy.NumpyBackend())
            return function(*arguments, **keywords)

    return call


@pytest.fixture
def rng():
    return np.random.default_rng(0)


class IdleKernel(Kernel):
    def resident_blocks(self, block, shared=0, cluster=1):
        return 128


class OfflineGpu(Gpu):
    """Compiles what a planner loads, and launches nothing."""

    multiprocessors = 128
    l2_bytes = 32 << 20

    def __init__(self, arch):
        self.arch = arch
        self.max_shared = SHARED_KB[arch] << 10
        self.compiled = set()

    def load(self, path, *kernels):
        assert nvrtc.compile_kernels(path, kernels, f"sm_{self.arch}").image.startswith(b"\x7fELF")
        self.compiled.update(kernel.split("<")[0] for kernel in kernels)
        return tuple(IdleKernel() for _ in kernels)

    def assert_compiled_all(self, folder, except_for=()):
        """Every kernel of a family was compiled, other than those that this architecture does without."""
        assert kernels_in(folder) - set(except_for) <= self.compiled


@pytest.fixture
def offline_gpu(request):
    return OfflineGpu(int(request.param.removeprefix("sm_")))
