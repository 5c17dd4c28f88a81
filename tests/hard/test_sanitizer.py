"""`make test-sanitizer`"""

import os
import shutil
import subprocess
import sys

import pytest

from keysift.backends import numpy as on_numpy
from tests import processes
from tests.hard import tour


@pytest.mark.parametrize("family", tour.FAMILIES)
def test_the_tour_reaches_every_kernel(gpu_backend, monkeypatch, family):
    if not gpu_backend.emulated:
        pytest.skip("on a GPU, the tour itself checks this")
    tour.visit([family], gpu_backend, on_numpy.BACKEND.gpu, monkeypatch.setattr)


@pytest.mark.sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
@pytest.mark.parametrize("family", tour.FAMILIES)
def test_the_sanitizer_finds_nothing(family, tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH")
    # Without PyTorch's cache of memory, each array is an allocation of its own: with bounds, and uninitialised.
    paths = os.pathsep.join([str(processes.ROOT / "src"), str(processes.ROOT), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = f"--tool={tool}", "--error-exitcode=9", "--print-limit=20", "--show-backtrace=device"
    command = [sanitizer, *options, "--report-api-errors=no", sys.executable, "-m", "tests.hard.tour", family]
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device, or its sandbox")
    assert result.returncode == 0 and f"visited {family}" in result.stdout, result.stdout
