"""Prints the cases in which keysift got slower between two results files, and exits with 1 if there are any."""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks import results
from benchmarks.results import OURS


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--percent", type=float, default=5, help="how much slower counts; default: %(default)s")
    options = parser.parse_args(arguments)
    files = results.read(options.old), results.read(options.new)
    if len(machines := list(dict.fromkeys(map(results.hardware, files)))) > 1:
        print(f"The machines differ: {machines[0]}, and {machines[1]}.")
    old, new = ({title: case["times"][OURS] for title, case in results.by_name(file).items()} for file in files)
    ratios = {title: new[title] / old[title] for title in old if title in new}
    if not ratios:
        sys.exit("the files have no case in common")
    slower = [title for title in ratios if ratios[title] > 1 + options.percent / 100]
    for title in sorted(slower, key=ratios.get, reverse=True):
        print(f"{ratios[title] - 1:+5.0%}  {title}: {old[title]:,.1f} → {new[title]:,.1f} µs")
    lost = [title for title in old if title not in new]
    for title in lost:
        print(f" gone  {title}")
    print(
        f"{len(slower)} of {len(ratios)} cases are more than {options.percent:g}% slower, and {len(lost)} are gone; "
        f"the new times are {statistics.geometric_mean(ratios.values()):.3f}× the old (geometric mean)"
    )
    return 1 if slower or lost else 0


if __name__ == "__main__":
    sys.exit(main())
