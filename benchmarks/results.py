"""A results file: the machine, and a list of cases, each with a time for each contestant."""

import datetime
import importlib.metadata
import json
import platform
import re
from pathlib import Path

OURS = "keysift"
LIMIT = "limit"
PACKAGES = ("numpy", "numba", "torch", "triton", "jax", "pandas", "pyarrow", "cuda-bindings", "torch-geometric")


def machine() -> dict[str, object]:
    """Returns a file's heading. The imports are late, so that reading a file needs none of them."""
    import torch

    import keysift
    from benchmarks.harness import threads

    installed = {package.name.lower().replace("_", "-"): package for package in importlib.metadata.distributions()}
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": model[1] if model else platform.processor(),
        "threads": threads(),
        "versions": {
            "keysift": keysift.__version__,
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            **{name: installed[name].version for name in PACKAGES if name in installed},
        },
        "unit": "microseconds",
    }


def read(path: Path) -> dict:
    """Returns a file's contents, or exits if it does not hold timings."""
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not isinstance(results, dict) or "cases" not in results:
        raise SystemExit(f"{path} is not a results file")
    if results.get("check only"):
        raise SystemExit(f"{path} comes from a run with --check, whose times mean nothing")
    return results


def write(path: Path, results: dict) -> None:
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def by_name(results: dict) -> dict[str, dict]:
    return {title(case): case for case in results["cases"]}


def title(case: dict) -> str:
    return f"{case['family']} [{case['device']}] {case['name']}"


def peers_of(case: dict) -> dict[str, float]:
    return {name: time for name, time in case["times"].items() if time and name not in (OURS, LIMIT)}


def hardware(results: dict) -> str:
    return f"{results['gpu'] or 'no GPU'}; {results['cpu']}, {results['threads']} threads"
