"""Runs the benchmarks, prints a line per case, and writes a results file."""

import argparse
import datetime
import importlib
import importlib.metadata
import json
import platform
import re
import sys
import traceback
from pathlib import Path

import torch

import keysift
from benchmarks.harness import LIMIT, OURS, Result
from keysift.runtime import pool

FAMILIES = ("hashing", "merging", "queueing", "selection", "sampling", "overheads", "jax", "distributed")
PACKAGES = ("numpy", "numba", "torch", "jax", "pandas", "cuda-bindings", "torch-geometric", "xtructure")


def machine() -> dict[str, object]:
    installed = {package.name.lower().replace("_", "-"): package for package in importlib.metadata.distributions()}
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": model[1] if model else platform.processor(),
        "threads": pool.threads(),
        "versions": {
            "keysift": keysift.__version__,
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            **{name: installed[name].version for name in PACKAGES if name in installed},
        },
    }


def describe(result: Result) -> str:
    ours = result.times.get(OURS)
    parts = []
    for name, time in result.times.items():
        if time is None:
            parts.append(f"{name} skipped")
        elif name == OURS or not ours:
            parts.append(f"{name} {time:,.1f} µs {result.clock}")
        else:
            ratio = f"{ours / time:.2f}× it" if name == LIMIT else f"{time / ours:.2f}×"
            parts.append(f"{name} {time:,.1f} ({ratio})")
    return " | ".join([*parts, *(f"{name}: {value}" for name, value in result.notes.items())])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="family", help=f"any of {', '.join(FAMILIES)}; default: all")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="run that device's cases alone")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.json"), help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}; choose from {', '.join(FAMILIES)}")

    report = {**machine(), "unit": "microseconds", "cases": []}
    print(f"{report['gpu'] or 'No GPU: its cases are skipped'}; {report['cpu']}, {report['threads']} threads")
    devices = {options.device or "cpu", options.device or "cuda"} - (set() if report["gpu"] else {"cuda"})
    failed = 0
    for family in options.families or FAMILIES:
        for case in importlib.import_module(f"benchmarks.{family}").cases():
            if case.device not in devices or not re.search(options.only, case.name):
                continue
            torch.manual_seed(0)
            try:
                result = case.measure()
            except Exception:
                failed += 1
                print(f"{family} [{case.device}] {case.name}: FAILED\n{traceback.format_exc()}", flush=True)
                continue
            print(f"{family} [{case.device}] {case.name}: {describe(result)}", flush=True)
            times = {name: time and round(time, 2) for name, time in result.times.items()}
            report["cases"].append({"family": family, "name": case.name, "device": case.device, **vars(result)})
            report["cases"][-1]["times"] = times
            options.output.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(f"{len(report['cases'])} cases" + (f" in {options.output}" if report["cases"] else "") + f"; {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
