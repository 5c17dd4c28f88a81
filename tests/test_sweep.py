"""The benchmark sweep, on a few tiny CPU cases."""

import dataclasses
import functools
import json
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.sweep import FAMILIES, measuring
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep.cases import Case, Draw
from benchmarks.sweep.tensors import plain

COMMON = {"dtype": torch.float32, "keys": torch.int64, "values": torch.int32}


class CommonDraw(Draw):
    """Keeps to dtypes whose kernels the other tests compile too."""

    def choice(self, name, options):
        return self.note(name, COMMON[name]) if name in COMMON else super().choice(name, options)


def tiny(family, index, seed=0):
    return Case(family, seed, index, "cpu", 512)


@pytest.mark.parametrize("family", FAMILIES)
def test_keysift_and_every_peer_pass_the_checks(family):
    for index in range(12):
        draw = CommonDraw(tiny(family, index))
        assert measuring.check(draw.job(), "cpu", {})["dropped"] == {}, draw.describe()


@pytest.mark.parametrize("family", ["merging", "queueing", "selection", "sampling"])
def test_a_case_is_a_function_of_the_seed(family):
    def drawn(seed):
        draw = CommonDraw(tiny(family, 3, seed))
        return [plain(each).tolist() for each in draw.job().inputs if each is not None], draw.describe()

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_wrong_output_is_caught(family):
    def spoilt(call, *inputs):
        result = call(*inputs)
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf):
                leaf.view(-1)[0] = not leaf.view(-1)[0] if leaf.dtype == torch.bool else -7
        return result

    jobs = (CommonDraw(tiny(family, index)).job() for index in range(12))
    job = next(job for job in jobs if callable(job.ours) or not job.stateful or family == "queueing")
    way = measuring.ways_of(job)["keysift"]
    job.ours = dataclasses.replace(way, call=functools.partial(spoilt, way.call))
    with pytest.raises(AssertionError, match=r"wrong|out of range|are kept"):
        measuring.check(job, "cpu", {})


def crash_or_fail(job, device, record):
    if record["index"] == 0:
        os._exit(1)
    assert record["index"] == 2, "not this one"
    return {"done": True}


def test_a_crash_or_a_failure_does_not_stop_the_run():
    cases, records = [tiny("merging", index) for index in range(3)], {}
    sweep.run(crash_or_fail, cases, records, workers=1, deadline=float("inf"), patience=300)
    crashed, failed, passed = (records[case] for case in cases)
    assert "crashed" in crashed["error"] and "not this one" in failed["error"] and passed["done"]


def test_the_printed_command_repeats_a_case(tmp_path, capsys):
    output = tmp_path / "sweep.json"
    assert sweep.main([*tiny("sampling", 4).command().split()[3:], "--output", str(output)]) == 0
    report, draw = json.loads(output.read_text(encoding="utf-8")), Draw(tiny("sampling", 4))
    draw.job()
    (case,) = report["cases"]
    assert case["name"] == draw.describe() and case["command"] in capsys.readouterr().out
    peers = [time for name, time in case["times"]["wall"].items() if name not in ("keysift", "copy")]
    assert report["families"]["sampling"]["geometric_mean"] == pytest.approx(min(peers) / case["ours"])
