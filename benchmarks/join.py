"""Joins the results of several invocations on one machine. Where two files hold a case, the later one counts."""

import argparse
from pathlib import Path

from benchmarks import results


def join(parts: list[dict]) -> dict:
    for key in "gpu", "cpu", "threads", "versions", "with peers":
        if differing := [part.get(key) for part in parts if part.get(key) != parts[0].get(key)]:
            raise SystemExit(f"these are not parts of one run: {key} is {parts[0].get(key)} and {differing[0]}")
    cases = {title: case for part in parts for title, case in results.by_name(part).items()}
    return {**parts[0], "cases": list(cases.values())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.join", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    results.write(options.output, join([results.read(path) for path in options.files]))
