"""Runs the benchmarks, prints a line per case, and writes a results file."""

import argparse
import collections
import re
import sys
from pathlib import Path

from benchmarks import FAMILIES, results, runner
from benchmarks.results import LIMIT, OURS, machine


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="family", help=f"any of {', '.join(FAMILIES)}; default: all")
    add("--only", default="", type=re.compile, metavar="REGEX", help="run the cases whose names match")
    add("--device", choices=("cpu", "cuda"), help="run that device's cases alone")
    add("--no-peers", action="store_true", help="time keysift alone")
    add("--check", action="store_true", help="check the outputs and fill the caches, without careful timing")
    add("--jobs", type=int, default=1, metavar="N", help="with --check, share the cases among N processes")
    add("--patience", type=float, default=120, metavar="SECONDS", help="for a case or a peer; default: %(default)s")
    add("--output", type=Path, default=Path("benchmark-results.json"), help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}; choose from {', '.join(FAMILIES)}")
    if options.jobs < 1 or (options.jobs > 1 and not options.check):
        parser.error("--jobs must be 1, or more with --check: processes that share a machine spoil each other's times")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    return options


def describe(record: dict) -> str:
    ours = record["times"][OURS]
    parts = [f"{OURS} {ours:,.1f} µs {record['clock']}"]
    for name, time in record["times"].items():
        if time and name != OURS:
            ratio = f"{ours / time:.2f}× it" if name == LIMIT else f"{time / ours:.2f}×"
            parts.append(f"{name} {time:,.1f} ({ratio})")
    return " | ".join([*parts, *(f"{name}: {value}" for name, value in record["notes"].items())])


class Log:
    """Prints each record, keeps the results file up to date, and counts what went wrong."""

    def __init__(self, heading: dict, tasks: list[runner.Task], options: argparse.Namespace) -> None:
        self.heading, self.tasks, self.options, self.cases = heading, tasks, options, {}
        self.absences, self.faults = collections.Counter(), collections.defaultdict(list)

    def add(self, task: runner.Task, record: dict) -> None:
        case = {"family": task.family, "name": task.name, "device": task.device, **record}
        title = results.title(case)
        if "error" in record:
            self.fault(title, "the case", record["error"])
        elif "skipped" in record:
            self.absences[record["skipped"]] += 1
        else:
            print(f"{title}: {'checked' if self.options.check else describe(record)} ({record['seconds']} s)")
            self.absences.update(set(record["absent"].values()))
            for peer, error in record["failed"].items():
                self.fault(title, peer, error)
            case["times"] = {name: time and round(time, 2) for name, time in record["times"].items()}
            case["absent"], case["failed"] = list(record["absent"]), list(record["failed"])
            self.cases[self.tasks.index(task)] = case
            results.write(self.options.output, {**self.heading, "cases": [self.cases[i] for i in sorted(self.cases)]})
        sys.stdout.flush()

    def fault(self, title: str, who: str, error: str) -> None:
        last_line = error.strip().splitlines()[-1][:200]
        print(f"{title}: FAILED: {who}\n{last_line if (who, last_line) in self.faults else error}")
        self.faults[who, last_line].append(title)

    def close(self) -> int:
        for reason, count in self.absences.items():
            print(f"absent from {count} cases: {reason}")
        for (who, last_line), titles in self.faults.items():
            print(f"FAILED: {who}, in {titles[0]} and {len(titles) - 1} more: {last_line}")
        where = f" in {self.options.output}" if self.cases else ""
        print(f"{len(self.cases)} cases{where}; {sum(map(len, self.faults.values()))} failures")
        return 1 if self.faults else 0


def main() -> int:
    options = parse()
    heading = {**machine(), "check only": options.check, "with peers": not options.no_peers}
    print(results.hardware(heading), flush=True)
    devices = {options.device or "cpu", options.device or "cuda"} - (set() if heading["gpu"] else {"cuda"})
    tasks = [
        runner.Task(family, case.name, case.device, case.one_thread)
        for family in dict.fromkeys(options.families or FAMILIES)
        for case in runner.cases_of(family)
        if case.device in devices and options.only.search(case.name)
    ]
    if not tasks:
        sys.exit("no case matches on this machine")
    log = Log(heading, tasks, options)
    runner.run_all(tasks, runner.Options(options.jobs, options.check, not options.no_peers, options.patience), log.add)
    return log.close()


if __name__ == "__main__":
    sys.exit(main())
