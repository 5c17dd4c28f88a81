"""Draws cases at random, checks and times them, and prints each family's mean and its worst cases."""

import argparse
import collections
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from benchmarks import cuco, drivers, harness, results
from benchmarks.sweep import FAMILIES, measuring
from benchmarks.sweep.cases import Case

MAX_SIZES = {"cuda": 2**25, "cpu": 2**22}
CHECKING_SHARE = 0.6


def run(step, cases, records, workers, deadline, patience):
    """Updates the cases' records in workers, and replaces any that crashes, hangs or spoils its GPU context."""
    context, pending = multiprocessing.get_context("forkserver"), iter(cases)
    context.set_forkserver_preload(["benchmarks.sweep.measuring", "keysift"])
    threads = max(1, harness.threads() // workers)

    def serve():
        """Returns whether the worker was lost."""
        with ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,)) as worker:
            while time.monotonic() < deadline and (case := next(pending, None)):
                record = records.get(case, {"family": case.family, "index": case.index, "command": case.command()})
                try:
                    record = worker.submit(measuring.attempt, step, case, record, patience).result()
                except BrokenProcessPool:
                    record |= {"error": f"the process crashed, or took over {patience} s", "spoilt": True}
                records[case] = record
                if "error" in record:
                    print(f"FAILED {describe(record)}", flush=True)
                if record.pop("spoilt", False):
                    return True
        return False

    def lane(_):
        while serve():
            pass

    with ThreadPoolExecutor(workers) as lanes:
        list(lanes.map(lane, range(workers)))


def describe(record):
    outcome = record.get("error") or (
        "{ratio:.2f}×: {ours:,.1f} µs against {theirs:,.1f} for {peer} ({clock}); {over_copy:.1f}× a copy"
    ).format(**record)
    return f"{outcome}\n      {record.get('name', '')}\n      {record['command']}"


def summarise(records, drawn):
    timed = sorted((record for record in records if "ratio" in record), key=lambda record: record["ratio"])
    ratios, failed = [record["ratio"] for record in timed], sum("error" in record for record in records)
    summary = {"cases": len(timed), "failed": failed, "not_run": drawn - len(timed) - failed, "worst": timed[:10]}
    if ratios:
        summary |= {"geometric_mean": statistics.geometric_mean(ratios), "least": ratios[0], "greatest": ratios[-1]}
        summary["losses"] = sum(ratio < 1 for ratio in ratios) / len(ratios)
    return summary


def show(family, summary, records):
    print("\n{}: {cases} cases timed, {failed} failed, {not_run} not run".format(family, **summary))
    if summary["cases"]:
        line = "  geometric mean {geometric_mean:.2f}× ({least:.2f} to {greatest:.2f}); {losses:.0%} lose. The worst:"
        print(line.format(**summary))
    for record in summary["worst"]:
        print(f"  {describe(record)}")
    troubles = collections.defaultdict(dict)
    for record in records:
        for peer, reason in record.get("dropped", {}).items():
            troubles[f"without {peer.partition(' (')[0]}: {reason}"][record["index"]] = None
        if "capture_error" in record:
            troubles[f"no capture of {record['capture_error']}"][record["index"]] = None
    for trouble, indices in troubles.items():
        print(f"  {len(indices)} cases, from case {min(indices)}, {trouble}")


def build_cuco():
    """Builds the drivers once, before all the workers would. The cases report one that is missing."""
    with ThreadPoolExecutor() as pool:
        for driver in cuco.DRIVERS.values():
            pool.submit(driver.build, drivers.gpu_arch())


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="family", help=f"any of {', '.join(FAMILIES)}; default: all")
    add("--seed", type=int, default=0)
    add("--cases", type=int, default=200, help="for each family; default: %(default)s")
    add("--case", type=int, nargs="+", metavar="INDEX", help="run these cases alone, and print all their times")
    add("--device", choices=list(MAX_SIZES), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--max-size", type=int, help="the most elements in an input; default: 2^25 on a GPU, 2^22 on the CPU")
    add("--workers", type=int, default=min(16, os.cpu_count()), help="processes that check and compile")
    add("--seconds", type=float, default=math.inf, help="start no case after this time")
    add("--patience", type=int, default=120, help="seconds after which a case has failed; default: %(default)s")
    add("--output", type=Path, default=Path("sweep-results.json"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}; choose from {', '.join(FAMILIES)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; use --device cpu")
    if options.max_size is None:
        options.max_size = MAX_SIZES[options.device]
    if options.max_size < 256 or min(options.cases, options.workers, options.patience) < 1:
        parser.error("--max-size must be at least 256, and --cases, --workers and --patience at least 1")
    return options


def main(arguments=None) -> int:
    options, start, records = parse(arguments), time.monotonic(), {}
    families, indices = dict.fromkeys(options.families or FAMILIES), options.case or range(options.cases)
    settings = {"seed": options.seed, "device": options.device, "max_size": options.max_size}
    # The families take turns, so that a run that is cut short is still a fair sample of each.
    cases = [Case(family, index=index, **settings) for index in indices for family in families]

    def stage(step, cases, workers, share):
        run(step, cases, records, min(workers, len(cases)) or 1, start + share * options.seconds, options.patience)
        print(f"{step.__name__}: done after {time.monotonic() - start:.0f} s", flush=True)

    if options.device == "cuda" and "hashing" in families:
        build_cuco()
    stage(measuring.check, cases, options.workers, CHECKING_SHARE)
    # A case that found no room beside the other workers gets the whole card.
    if crowded := [case for case in list(records) if "OutOfMemory" in records[case].get("error", "")]:
        for case in crowded:
            del records[case]
        stage(measuring.check, crowded, 1, 1)
    stage(measuring.measure, [case for case in cases if case in records and "error" not in records[case]], 1, 1)

    ordered = {name: [records[case] for case in cases if case.family == name and case in records] for name in families}
    summaries = {family: summarise(ordered[family], len(indices)) for family in families}
    for family in families:
        show(family, summaries[family], ordered[family])
    listed = [record for family in families for record in ordered[family]]
    for record in listed if options.case else ():
        print(record.get("traceback") or json.dumps(record.get("times"), indent=1))
    report = {**results.machine(), **settings, "families": summaries, "cases": listed}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results.write(options.output, report)
    print(f"\n{len(listed)} cases in {options.output}")
    return 1 if any(summary["failed"] for summary in summaries.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
