"""Checks one case, or times it. Both run in a worker process, and return the case's record."""

import faulthandler
import functools
import traceback

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import harness
from benchmarks.harness import OURS
from benchmarks.sweep.cases import Draw, Way
from benchmarks.sweep.tensors import clone

COPIES = 4
COPY = "copy"


def attempt(step, case, record, patience):
    """Runs `check` or `measure`. A failure becomes the record's `error`, and `spoilt` asks for a new process."""
    faulthandler.dump_traceback_later(patience, exit=True)
    draw = Draw(case)
    try:
        with draw.resources:
            record = record | step(draw.job(), case.device, record)
    except Exception as error:
        record = record | {"error": _summary(error), "traceback": traceback.format_exc()}
    if case.device == "cuda":
        try:
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > (1 if step is check else 32) << 30:
                torch.cuda.empty_cache()
        except RuntimeError:
            record["spoilt"] = True
    faulthandler.cancel_dump_traceback_later()
    return record | {"operation": draw.chosen.get("operation"), "name": draw.describe()}


def check(job, device, record):
    """Checks every contestant's result, drops the peers that fail, and finds out whose calls can be captured."""
    ways, dropped, nbytes = ways_of(job), {}, 0
    for name, way in ways.items():
        try:
            way.reset()
            result = way.call(*job.inputs)
            way.check(result) if way.check else job.check(result, name == OURS)
        except Exception as error:
            if name == OURS or isinstance(error, torch.OutOfMemoryError):
                raise
            dropped[name] = _summary(error)
        if name == OURS:
            nbytes = _nbytes((job.inputs, result))
        result = None
    assert len(dropped) < len(job.peers), f"no peer did the job: {dropped}"
    found = {"bytes": nbytes, "dropped": dropped, "captured": []}
    if device == "cuda" and not ways[OURS].waits:
        names = [name for name, way in ways.items() if name not in dropped and not _waits(way, job.inputs)]
        try:
            for name in names:
                _capture(ways[name], [job.inputs])
        except Exception as error:
            # A failed capture leaves PyTorch's allocator and generator unusable. The case is timed by the wall.
            return found | {"capture_error": f"{name}: {_summary(error)}", "spoilt": True}
        found["captured"] = names if OURS in names else []
    return found


def measure(job, device, record):
    """Times each peer on the same clock as keysift: graph replays if both can be captured, and else wall time."""
    ways, times = ways_of(job), {}
    copies = 1 if job.stateful or device == "cpu" or record["bytes"] > 1 << 26 else COPIES
    inputs = [job.inputs, *([clone(each) for each in job.inputs] for _ in range(copies - 1))]
    for name in job.peers:
        if name not in record["dropped"]:
            clock = "graph" if name in record["captured"] else "wall"
            if clock not in times:
                times[clock] = {OURS: _time(clock, ways[OURS], inputs, device)}
            times[clock][name] = _time(clock, ways[name], inputs, device)
    ratio, peer, clock = min(
        (time / row[OURS], name, clock) for clock, row in times.items() for name, time in row.items() if name != OURS
    )
    # The copy shares the best clock that keysift was timed on. It is a kernel, which outruns the copy engine.
    best = "graph" if "graph" in times else "wall"
    buffers = torch.zeros(copies, 2, (record["bytes"] // 32 + 1) * 4, dtype=torch.int32, device=device)
    copy = Way(lambda source, target: torch.bitwise_not(source, out=target))
    times[best][COPY] = _time(best, copy, [tuple(pair) for pair in buffers], device)
    return {
        "ratio": ratio,
        "peer": peer,
        "clock": clock,
        "ours": times[clock][OURS],
        "theirs": times[clock][peer],
        "over_copy": times[best][OURS] / times[best][COPY],
        "times": times,
    }


def ways_of(job):
    return {name: way if isinstance(way, Way) else Way(way) for name, way in {OURS: job.ours, **job.peers}.items()}


def _summary(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _nbytes(tree):
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if torch.is_tensor(leaf))


def _waits(way, inputs):
    if way.waits:
        return True
    way.reset()
    torch.cuda.set_sync_debug_mode("error")
    try:
        way.call(*inputs)
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _capture(way, inputs, pool=None):
    way.reset()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_stream()):
        graph.capture_begin(pool=pool)
        try:
            for each in inputs:
                way.call(*each)
        finally:
            graph.capture_end()
    return graph


def _time(clock, way, inputs, device):
    def before():
        way.reset()
        if device == "cuda":
            _past_l2().max()

    if clock == "wall":
        return harness.wall_time(lambda: way.call(*inputs[0]), before=before, budget=0.003)
    way.reset()
    way.call(*inputs[0])
    graph = _capture(way, inputs, _pool_keeper().pool())
    return harness.event_time(graph.replay, before=before, budget=0.003) / len(inputs)


@functools.cache
def _stream():
    return torch.cuda.Stream()


@functools.cache
def _past_l2():
    """Returns an array whose reading pushes everything else out of L2."""
    return torch.zeros(3 * torch.cuda.get_device_properties(0).L2_cache_size // 4, dtype=torch.int32, device="cuda")


@functools.cache
def _pool_keeper():
    """Returns a graph that keeps one memory pool alive for all the others, so that few captures must allocate."""
    return _capture(Way(lambda: torch.zeros(1, device="cuda")), [()])
