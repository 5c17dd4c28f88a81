"""Runs cases in worker processes, so that a peer that crashes or hangs costs nothing but its own figure."""

import collections
import importlib
import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from benchmarks import harness


@dataclass
class Options:
    jobs: int
    check_only: bool
    with_peers: bool
    patience: float
    """The seconds that a case or a peer may take."""


@dataclass
class Task:
    family: str
    name: str
    device: str
    one_thread: bool
    barred: set[str] = field(default_factory=set)


def cases_of(family: str) -> list[harness.Case]:
    """A family is a module of this package, or any module by its full name."""
    return list(importlib.import_module(family if "." in family else f"benchmarks.{family}").cases())


def run_all(tasks: list[Task], options: Options, report: Callable[[Task, dict], None]) -> None:
    """Calls `report` once for each task, with a record that holds its `times` or its `error`."""
    lock, crashes, crowded_out = threading.Lock(), collections.Counter(), collections.deque()
    tasks = sorted(tasks, key=lambda task: task.one_thread)
    # Neighbours share kernels, so each process starts on a stretch of its own, and then helps from another's far end.
    bounds = [len(tasks) * job // options.jobs for job in range(options.jobs + 1)]
    stretches = [collections.deque(tasks[bounds[job] : bounds[job + 1]]) for job in range(options.jobs)]

    def take(own: collections.deque) -> Task | None:
        with lock:
            longest = max(stretches, key=len)
            return own.popleft() if own else longest.pop() if longest else None

    def work(own: collections.deque) -> None:
        worker = _Worker(options, crashes)
        try:
            while task := take(own):
                record = worker.measure(task)
                with lock:
                    if options.jobs > 1 and own is not crowded_out and "out of memory" in str(record).lower():
                        crowded_out.append(task)
                    else:
                        report(task, record)
        finally:
            worker.stop()

    with ThreadPoolExecutor(options.jobs) as executor:
        try:
            list(executor.map(work, stretches))
        finally:  # After an interrupt, no thread takes another task.
            for stretch in stretches:
                stretch.clear()
    work(crowded_out)


class _Worker:
    """A process that starts at its first task, and again after a crash or for another number of threads."""

    def __init__(self, options: Options, crashes: collections.Counter) -> None:
        self.options, self.crashes, self.process = options, crashes, None

    def measure(self, task: Task) -> dict:
        while True:
            if not self.process or self.one_thread != task.one_thread:
                self._start(task.one_thread)
            # A peer that has ended two processes is not given a third.
            task.barred |= {name for name, count in list(self.crashes.items()) if count >= 2}
            peer, fate = None, f"hung for {self.options.patience:g} seconds"
            try:
                self.pipe.send(task)
                while self.pipe.poll(self.options.patience):
                    if isinstance(message := self.pipe.recv(), dict):
                        if not message.pop("fit"):
                            self.stop()
                        return message
                    peer = message
            except (EOFError, OSError):
                fate = "crashed"
            self.process.kill()
            self.stop()
            if not peer:
                return {"error": f"The process {fate}."}
            print(f"  {peer} {fate}; running {task.name} again without it", flush=True)
            task.barred.add(peer)
            self.crashes[peer] += 1

    def stop(self) -> None:
        if self.process:
            self.pipe.close()
            self.process.join(10)
            self.process.kill()
            self.process = None

    def _start(self, one_thread: bool) -> None:
        self.stop()
        context, self.one_thread = multiprocessing.get_context("spawn"), one_thread
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, self.options, one_thread), daemon=True)
        self.process.start()
        far_end.close()


def _serve(pipe, options: Options, one_thread: bool) -> None:
    if one_thread:
        os.environ["KEYSIFT_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    run = harness.run
    run.check_only, run.with_peers = options.check_only, options.with_peers
    run.on_peer = pipe.send
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            os._exit(0)  # The libraries take seconds to wind down.
        case = next(case for case in cases_of(task.family) if (case.name, case.device) == (task.name, task.device))
        run.barred, run.absent, run.failed = task.barred, {}, {}
        start = time.perf_counter()
        torch.manual_seed(0)
        try:
            record = vars(case.measure()) | {"absent": run.absent, "failed": run.failed}
        except harness.Absent as reason:
            record = {"skipped": str(reason)}
        except Exception:
            if run.peer:  # The peer has left the GPU unusable.
                raise
            record = {"error": traceback.format_exc()}
        if (fit := harness.gpu_works()) and torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            if free < total * 0.6:  # Other processes, JAX and cuCollections need room too.
                torch.cuda.empty_cache()
        pipe.send(record | {"seconds": round(time.perf_counter() - start, 1), "fit": fit})
