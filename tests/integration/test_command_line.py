"""`python -m keysift`"""

import sys

import pytest

import keysift as ks
from keysift import __main__ as command
from keysift import diagnosis
from tests import processes

FAMILIES = "hashing eviction records merge queue top-k neighbours sampling serving drafts"
ALL_OK = "  ".join(f"{family} ok" for family in FAMILIES.split())


def test_every_library_passes_in_a_new_process():
    lines = processes.output_of(processes.start("-m", "keysift", KEYSIFT_NUM_THREADS=3)).splitlines()
    assert lines[0].startswith(f"keysift {ks.__version__}") and "CPU threads: 3" in lines
    assert {f"{library}, CPU:  {ALL_OK}" for library in ("NumPy", "PyTorch", "JAX")} <= set(lines)


def test_the_warm_ups_run(backend):
    for _, job in diagnosis.warm_ups(backend.array, ("int32",), "float16"):
        assert job() is None


def test_warming_shows_its_progress(monkeypatch, capsys):
    done = []
    monkeypatch.setattr(diagnosis, "warm_ups", lambda *_: [(name, lambda: done.append(1)) for name in "ab"])
    assert command.main(["--warm", "--library=numpy"]) == 0 and len(done) == 2
    output = capsys.readouterr().out
    assert "[##########          ] 1/2 NumPy, CPU: b" in output and "2/2 kernels are compiled" in output


def test_a_wrong_answer_fails_with_a_remedy(monkeypatch, capsys):
    merge = ks.merge
    monkeypatch.setattr(ks, "merge", lambda a, b: merge(b, a))
    assert command.main(["--library=numpy"]) == 1
    output = capsys.readouterr().out
    assert "merge FAILED  queue ok" in output and "expected [0, 3, 1, 2, 4]" in output and "Delete" in output


def test_an_error_that_all_families_meet_is_told_once(monkeypatch, capsys):
    def make(values, dtype):
        raise RuntimeError("Install the thing.")

    monkeypatch.setitem(command._LIBRARIES, "numpy", lambda: [command.Device("broken", make)])
    assert command.main(["--library=numpy", "--warm"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED") == len(diagnosis.CHECKS) and output.count("Install the thing.") == 1


def test_a_library_that_cannot_be_imported(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jax", None)
    assert command.main(["--library=jax"]) == 1
    assert "pip install --force-reinstall jax" in capsys.readouterr().out


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--warm"], 1)])
def test_an_unwritable_cache_only_stops_warming(tmp_path, monkeypatch, capsys, arguments, status):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KEYSIFT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert command.main(["--library=numpy", *arguments]) == status
    assert "Set KEYSIFT_CACHE_DIR" in capsys.readouterr().out


def test_a_bad_thread_count_fails():
    process = processes.start("-m", "keysift", KEYSIFT_NUM_THREADS="many")
    assert "KEYSIFT_NUM_THREADS must be" in process.communicate()[0] and process.returncode == 1
