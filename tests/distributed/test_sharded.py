"""Real processes, over gloo on loopback or NCCL. ranks.py has what they check."""

import json
import sys
import uuid

import numpy as np
import pytest

import keysift as ks
from keysift import backends
from keysift.core.dtypes import INT64, UINT8
from keysift.core.operation import Spec
from keysift.cuda.plan import Plan
from tests import processes
from tests.backends import assert_same_bits, random_values

pytest.importorskip("torch")
from keysift.distributed.ops import PARTITION
from tests.distributed import ranks

EVERYTHING = "histories", "bad_input", "cost", "training", "different_tables"


def launch(size, folder, *checks, backend="gloo", device="cpu"):
    environment = {"STORE": folder / uuid.uuid4().hex, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment |= {"NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    command = "-m", "tests.distributed.ranks", backend, device
    started = [processes.start(*command, rank, size, folder, *checks, **environment) for rank in range(size)]
    errors = [process.communicate()[1] for process in started]
    assert not any(process.returncode for process in started), "\n".join(text[-1500:] for text in errors)


def test_four_ranks_save_and_fewer_load(tmp_path):
    launch(4, tmp_path, *EVERYTHING, "save")
    launch(3, tmp_path, "load", *EVERYTHING, "death")
    launch(2, tmp_path, "load", *EVERYTHING, "eviction")
    launch(1, tmp_path, "load", "bad_input")
    ranks.assert_loaded(*(ks.load(tmp_path / name) for name in ("m", "ix", "empty")))

    path = tmp_path / "m" / "keysift.json"
    manifest = json.loads(path.read_text())
    first = manifest["pieces"][0]
    for change, message in [
        ({"version": 99}, "upgrade"),
        ({"pieces": [first, first]}, "distinct"),
        ({"pieces": [[first[0], 1]]}, "should hold 1 entries"),
        ({"pieces": [["../ix/keysift.json", 1]]}, "no piece"),
        ({"pieces": [["piece-000000000000-0-0.safetensors", 1]]}, "missing"),
        ({"container": "Indexer"}, "layout"),
    ]:
        path.write_text(json.dumps({**manifest, **change}))
        with pytest.raises(ks.FormatError, match=message):
            ks.load(path.parent)
    with pytest.raises(ks.FormatError, match="finished checkpoint"):
        ks.load(tmp_path)


@pytest.mark.parametrize(("transport", "size"), [("nccl", 1), ("gloo", 2)])
def test_ranks_on_one_gpu(torch_backend, tmp_path, transport, size):
    if not torch_backend.on_gpu:
        pytest.skip("needs a GPU")
    launch(size, tmp_path, *EVERYTHING, "eviction", "save", "load", backend=transport, device="cuda")


@pytest.mark.parametrize("size", [1, 2])
def test_ranks_agree_on_one_of_two_backends(torch_backend, tmp_path, size):
    if not torch_backend.on_gpu:
        pytest.skip("needs a GPU")
    launch(size, tmp_path, "two_backends", backend="cpu:gloo,cuda:nccl", device="cuda")


@pytest.mark.parametrize(
    ("shape", "dtype", "size"),
    [pytest.param((5000,), "i8", 3, marks=pytest.mark.smoke), ((3000, 3), "u1", 300), ((0,), "i8", 2)],
)
def test_every_device_sends_a_key_once_to_the_same_owner(gpu_backend, on_cpu, rng, shape, dtype, size):
    keys = random_values(rng, shape, dtype)[rng.integers(0, shape[0] or 1, shape[0])]
    mask = rng.random(len(keys)) < 0.9

    def owners(array, seed):
        place = backends.backend_of(array(keys), "keys")
        grouped, positions, counts = map(place.to_numpy, place.run(PARTITION, (array(keys), array(mask)), size, [seed]))
        assert set(positions[mask]) == set(range(len(np.unique(keys[mask], axis=0)))) and all(positions[~mask] == -1)
        assert_same_bits(grouped[positions[mask]], keys[mask])
        return np.repeat(np.arange(size), counts)[positions[mask]]

    assert_same_bits(owners(gpu_backend.array, 1), on_cpu(owners, np.array, -2))


def test_kernels_compile(offline_gpu):
    for keys in (Spec((9,), INT64), Spec((9, 3), UINT8)):
        Plan(offline_gpu, PARTITION, 8, keys, None)
    offline_gpu.assert_compiled_all("distributed")
