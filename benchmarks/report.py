"""Draws the tables of docs/performance.md and the README's chart from results.json: `python -m benchmarks.report`."""

import json
import re
import statistics
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"
OURS, LIMIT = "keysift", "limit"
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# A bar is the geometric mean over the GPU cases of a family whose whole names match.
JOBS = [
    ("hash get, 1e6 to 1e8 keys", "hashing", r"get 1e\d"),
    ("hash insert, 1e6 keys", "hashing", r"insert 1e6 distinct, presized"),
    ("hash insert, 1e7 and 1e8 keys", "hashing", r"insert 1e[78] distinct, presized"),
    ("keys to ids, distinct", "hashing", r"Indexer.insert 1e\d distinct, presized"),
    ("keys to ids, Zipf", "hashing", r"Indexer.insert 1e\d Zipf, presized"),
    ("merge, keys only", "merging", r"merge 2 × 2\^\d+ float32, keys only"),
    ("merge with an index", "merging", r"merge 2 × 2\^\d+ float32, int32 index"),
    ("queue, push and pop a batch", "queueing", r"push \+ pop .*, 1e7 held"),
    ("queue, fill and drain at once", "queueing", r"push 1e7 at once.*"),
    ("top-4, short rows", "selection", r"segment_topk, 4M Poisson.*"),
    ("top-k, power-law rows", "selection", r"segment_topk, 2M Pareto.*"),
    ("top-k, dense rows", "selection", r"topk, .*"),
    ("sample, top-k and top-p", "sampling", r"shuffled probs, k=.*geometric mean"),
    ("sample, top-p alone", "sampling", r"probs, p=.*geometric mean"),
    ("sample, top-p, flat rows", "sampling", r"flat probs, p=.*"),
    ("sample, mixed k", "sampling", r"probs, mixed.*geometric mean"),
    ("sample from bf16 logits", "sampling", r"bf16 logits.*geometric mean"),
]


def peers_of(case):
    return {name: time for name, time in case["times"].items() if time and name not in (OURS, LIMIT)}


def number(time):
    return "" if time is None else f"{time:,.0f}" if time >= 100 else f"{time:.1f}"


def table(cases):
    lines = ["| case | clock | keysift, µs | peers, µs (their time over ours) | limit, µs | notes |", "|---" * 6 + "|"]
    for case in cases:
        ours = case["times"].get(OURS)
        peers = [f"{name} {number(time)} ({time / ours:.2f}×)" for name, time in peers_of(case).items()]
        notes = [f"{name}: {value}" for name, value in case["notes"].items()]
        clock = "CPU" if case["device"] == "cpu" else case["clock"]
        cells = [
            case["name"],
            clock,
            number(ours),
            "; ".join(peers),
            number(case["times"].get(LIMIT)),
            "; ".join(notes),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def machine(results):
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results['gpu']}; {results['cpu']}, {results['threads']} threads; {results['date']}. Versions: {versions}."


def sharding_model(results):
    """One rank's measured time, plus that of its bytes over the slowest link, with no overlap."""
    case = next(case for case in results["cases"] if case["name"] == "sharded get of 1e7 distinct keys, one rank")
    lines = ["| GPUs | slowest link, GB/s each way | modelled µs a call | modelled keys a second |", "|---" * 4 + "|"]
    for gpus, link, speed, share in (8, "NVLink", 450, 7 / 8), (64, "InfiniBand", 50, 56 / 64):
        time = case["times"][OURS] + share * case["notes"]["bytes"] / speed / 1e3
        lines.append(f"| {gpus} | {link}, {speed} | {number(time)} | {gpus * 1e7 / time / 1e3:.0f} billion |")
    return "\n".join(lines)


def page(text, results):
    def draw(match):
        cases = [case for case in results["cases"] if case["family"] == match[2]]
        special = {"machine": machine, "model": sharding_model}.get(match[2])
        return f"{match[1]}{special(results) if special else table(cases)}\n{match[3]}"

    return TABLE.sub(draw, text)


def bars(results):
    """Each job's label, its speed-up over the fastest peer of each case, and the peer that was fastest most often."""
    for label, family, pattern in JOBS:
        cases = [
            case
            for case in results["cases"]
            if (case["family"], case["device"]) == (family, "cuda") and re.fullmatch(pattern, case["name"])
        ]
        fastest = [(min(peers_of(c).items(), key=lambda peer: peer[1]), c["times"][OURS]) for c in cases if peers_of(c)]
        if fastest:
            speedup = statistics.geometric_mean(time / ours for (_, time), ours in fastest)
            yield label, speedup, statistics.mode(name for (name, _), _ in fastest)


def chart(results, path):
    import matplotlib.pyplot as plt

    labels, speedups, peers = zip(*bars(results), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "keysift", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 0.28 * len(labels) + 0.9), layout="constrained")
    colours = ["#2a6fb0" if speedup >= 1 else "#c8502d" for speedup in speedups]
    axes.barh(labels, [speedup - 1 for speedup in speedups], left=1, color=colours, height=0.65)
    for row, (speedup, peer) in enumerate(zip(speedups, peers, strict=True)):
        figure_text = f"{speedup:.0f}" if speedup >= 10 else f"{speedup:.2f}"
        axes.text(max(speedup, 1) * 1.06, row, f"{figure_text}×  {peer}", va="center")
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(0.5, 0.9 * min(speedups)), 6 * max(speedups)), ylim=(len(labels) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel(f"speed-up over the fastest peer, {results['gpu']} (log scale)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    measured, target = json.loads(RESULTS.read_text(encoding="utf-8")), DOCS / "performance.md"
    target.write_text(page(target.read_text(encoding="utf-8"), measured), encoding="utf-8")
    chart(measured, DOCS / "speed.svg")
