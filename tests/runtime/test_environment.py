"""The kernel cache, the thread pool and imports, in fresh processes."""

import importlib.metadata
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keysift.cpu import jit, pool
from keysift.cpu.intrinsics import fetch_and_add, load_atomic
from keysift.cuda import nvrtc
from tests import processes

TOPK = "import keysift as ks; print(ks.topk([3.0, 9.0, 4.0], 2).indices.tolist())"


def test_import_loads_no_heavy_library():
    heavy = "{'torch', 'jax', 'numba', 'cuda', 'safetensors', 'joblib'}"
    code = f"import sys; before = set(sys.modules); import keysift; print({heavy} & (set(sys.modules) - before))"
    assert processes.run(code) == "set()"  # cuda-bindings 12 imports `cuda` as Python starts.


def test_eight_processes_fill_one_cache_and_damage_costs_a_recompile(tmp_path):
    started = [processes.start("-c", TOPK, KEYSIFT_CACHE_DIR=tmp_path) for _ in range(8)]
    assert {processes.output_of(process) for process in started} == {"[1, 2]"}
    entries = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert {path.suffix for path in entries} == {".cpu"}
    assert processes.run(TOPK, KEYSIFT_CACHE_DIR=tmp_path) == "[1, 2]"
    assert entries == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    for path in entries:
        path.write_bytes(path.read_bytes()[:-100])
    assert processes.run(TOPK, KEYSIFT_CACHE_DIR=tmp_path) == "[1, 2]"


def test_an_unwritable_cache_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert processes.run(TOPK, KEYSIFT_CACHE_DIR=tmp_path / "file" / "cache") == "[1, 2]"


def test_a_damaged_cubin_is_recompiled(tmp_path, monkeypatch):
    monkeypatch.setenv("KEYSIFT_CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "kernel.cuh"
    source.write_text("__global__ void touch(int* x) { *x = 1; }")
    first = nvrtc.compile_kernels(str(source), ["touch"], "sm_75")
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert nvrtc.compile_kernels(str(source), ["touch"], "sm_75").symbols == first.symbols
    source.write_text("__global__ void touch(int* x) { oops; }")
    with pytest.raises(RuntimeError, match="oops"):
        nvrtc.compile_kernels(str(source), ["touch"], "sm_75")


def test_missing_cuda_parts_say_what_to_install():
    printed = processes.run(
        """
        import sys
        sys.modules["cuda"] = None
        for code in ("import keysift.cuda.driver", "from keysift.cuda import nvrtc; nvrtc.version()"):
            try:
                exec(code)
            except RuntimeError as error:
                print(error)
        """
    )
    assert printed.count("Install it with `pip install") == 2


def test_a_missing_driver_says_what_to_install():
    code = """
        from keysift.cuda.driver import get_gpu
        try:
            get_gpu(0)
        except RuntimeError as error:
            print(error)
        """
    assert "Install an NVIDIA driver" in processes.run(code, CUDA_VISIBLE_DEVICES="")


@jit.parallel
def tally(part, parts, counts):
    counts[part] += 1
    if part == len(counts) - 1 and counts[0] < 0:
        raise MemoryError("no room")


@jit.parallel
def meet(part, parts, arrived):
    """Ends only if all parts run at once."""
    fetch_and_add(arrived, 0, 1)
    while load_atomic(arrived, 0) < parts:
        pass


def test_the_pool_has_all_its_threads_after_sleep_and_fork_and_at_exit():
    code = """
        import atexit, os, time, numpy as np
        from tests.runtime.test_environment import meet, pool
        def gather():
            pool.run(meet, 7, arrived := np.zeros(1, int))
            return arrived[0]
        print(gather(), time.sleep(0.1) or gather(), flush=True)
        if (child := os.fork()) == 0:
            os._exit(gather())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        atexit.register(lambda: print(gather()))
        """
    assert processes.run(code, KEYSIFT_NUM_THREADS=7).split() == ["7"] * 4


def test_concurrent_callers_have_each_part_run_once():
    def count(parts):
        counts = np.zeros(parts, int)
        for _ in range(2000):
            pool.run(tally, parts, counts)
        return set(counts.tolist())

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(count, [1, 2, 3, 50])) == [{2000}] * 4


def test_the_pool_passes_on_errors():
    with pytest.raises(MemoryError, match="no room"):
        pool.run(tally, 4, np.full(4, -9))
    pool.run(tally, 4, counts := np.zeros(4, int))
    assert counts.tolist() == [1] * 4


@pytest.mark.parametrize("value", ["0", "many"])
def test_a_bad_thread_count_is_named(monkeypatch, value):
    monkeypatch.setenv("KEYSIFT_NUM_THREADS", value)
    with pytest.raises(ValueError, match="KEYSIFT_NUM_THREADS"):
        pool.threads.__wrapped__()


def test_nvrtc_is_no_newer_than_the_driver():
    code = """
        from keysift.cuda import nvrtc
        nvrtc._driver_major = lambda: 12
        try:
            print(nvrtc.version()[0])
        except RuntimeError as error:
            print(error)
        """
    printed = processes.run(code)
    if any(importlib.metadata.distributions(name="nvidia-cuda-nvrtc-cu12")) or nvrtc.version()[0] == 12:
        assert printed == "12"
    else:
        assert "a driver for CUDA 12 cannot run" in printed and "nvidia-cuda-nvrtc-cu12" in printed


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_a_cpu_quota(monkeypatch, tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def redirected(function):
        def call(path, *arguments, **keywords):
            path = path.replace("/sys/fs/cgroup", str(tmp_path)) if isinstance(path, str) else path
            return function(path, *arguments, **keywords)

        return call

    monkeypatch.delenv("KEYSIFT_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os.path, "exists", redirected(os.path.exists))
    monkeypatch.setattr("builtins.open", redirected(open))
    assert pool.threads.__wrapped__() == expected
