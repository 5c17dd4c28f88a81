"""Draws the tables of docs/performance.md and the README's chart from the results of the benchmarks and the sweep."""

import argparse
import collections
import re
from pathlib import Path

from benchmarks import summary
from benchmarks.results import LIMIT, OURS, hardware, peers_of, read
from benchmarks.summary import times

HERE = Path(__file__).parent
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(time):
    return "" if time is None else f"{time:,.0f}" if time >= 100 else f"{time:.1f}"


def markdown(heading, rows):
    if not (rows := list(rows)):
        return "These cases were not in the run."
    lines = [f"| {' | '.join(str(cell).replace('|', '/') for cell in row)} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def overview(results):
    """Puts wins and losses side by side, the greatest first. A job that loses in any case is among the losses."""
    jobs = sorted(summary.jobs(results), key=lambda job: job.mean)
    wins = [job for job in reversed(jobs) if min(job.ratios) >= 1]
    losses = [job for job in jobs if min(job.ratios) < 1]

    def cells(side, row):
        if row >= len(side):
            return "", ""
        job = side[row]
        return job.label, f"**{times(job.mean)}**" + f" ({job.span})" * (len(job.ratios) > 1)

    rows = [(*cells(wins, row), *cells(losses, row)) for row in range(max(len(wins), len(losses)))]
    return markdown(("faster in every case", "mean (range)", "slower in some or all", "mean (range)"), rows)


def table(cases):
    def row(case):
        ours = case["times"][OURS]
        peers = [f"{name} {number(time)} ({times(time / ours)})" for name, time in peers_of(case).items()]
        notes = [f"{name}: {value}" for name, value in case["notes"].items()]
        notes += [f"**{name} failed**" for name in case.get("failed", ())]
        clock = "CPU" if case["device"] == "cpu" else case["clock"]
        return case["name"], clock, number(ours), "; ".join(peers), number(case["times"].get(LIMIT)), "; ".join(notes)

    heading = "case", "clock", "keysift, µs", "peers, µs (their time over ours)", "limit, µs", "notes"
    return markdown(heading, map(row, cases))


def machine(results):
    def describe(run):
        devices = " and ".join(dict.fromkeys("CPU" if case["device"] == "cpu" else "GPU" for case in run["cases"]))
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items() if version)
        return f"{devices} cases: {hardware(run)}; {run['date']}. Versions: {versions}."

    return "\n\n".join(map(describe, results.get("runs", [results]))) + gaps(results)


def gaps(results):
    """Names the peers that gave no figure, since one of them might have been the fastest."""
    text = ""
    for kind, words in ("absent", "Not installed"), ("failed", "Failed"):
        if counts := collections.Counter(name for case in results["cases"] for name in case.get(kind, ())):
            listed = "; ".join(f"{name}, in {count} case{'s' * (count > 1)}" for name, count in counts.items())
            text += f"\n\n{words}, and so not counted: {listed}."
    return text


def sweep_tables(sweep):
    """Gives each family's summary, and its three worst cases."""
    families = {name: family for name, family in sweep["families"].items() if family.get("worst")}
    totals = [
        (name, f["cases"], times(f["geometric_mean"]), f"{f['losses']:.0%}", times(f["least"]), times(f["greatest"]))
        for name, f in families.items()
    ]
    worst = [
        (case["name"], times(case["ratio"]), case["peer"], f"`{case['command']}`")
        for family in families.values()
        for case in family["worst"][:3]
    ]
    failed = sum(family["failed"] for family in sweep["families"].values())
    return "\n\n".join(
        [
            f"Seed {sweep['seed']}, on the {'CPU' if sweep['device'] == 'cpu' else 'GPU'}: {hardware(sweep)}; "
            f"{sweep['date']}.{f' {failed} cases failed.' if failed else ''}",
            markdown(("family", "cases", "geometric mean", "losses", "worst", "best"), totals),
            markdown(("worst cases", "ratio", "peer", "to repeat it"), worst),
        ]
    )


def sharding_model(results):
    """One rank's measured time, plus that of its bytes over the slowest link, with no overlap."""
    rows = []
    for case in results["cases"]:
        if case["name"] == "sharded get of 1e7 distinct keys, one rank":
            for gpus, link, speed, share in (8, "NVLink", 450, 7 / 8), (64, "InfiniBand", 50, 56 / 64):
                time = case["times"][OURS] + share * case["notes"]["bytes"] / speed / 1e3
                rows.append((gpus, f"{link}, {speed}", number(time), f"{gpus * 1e7 / time / 1e3:.0f} billion"))
    return markdown(("GPUs", "slowest link, GB/s each way", "modelled µs a call", "modelled keys a second"), rows)


def page(text, results, sweeps):
    def content(name):
        if name == "sweep":
            return "\n\n".join(map(sweep_tables, sweeps))
        special = {"overview": overview, "machine": machine, "model": sharding_model}.get(name)
        return special(results) if special else table(case for case in results["cases"] if case["family"] == name)

    return TABLE.sub(lambda match: f"{match[1]}{content(match[2])}\n{match[3]}", text)


def main(arguments=None):
    from benchmarks import chart

    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE, help="the folder of results*.json and sweep*.json")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", help="the folder of performance.md")
    options = parser.parse_args(arguments)
    runs = [read(path) for path in sorted(options.results.glob("results*.json"), key=lambda path: path.stem)]
    if not runs:
        parser.error(f"there is no results.json in {options.results}")
    results = {**runs[0], "runs": runs, "cases": [case for run in runs for case in run["cases"]]}
    target = options.docs / "performance.md"
    if not (jobs := summary.jobs(results)):
        parser.error("results.json has no case with a peer")
    sweeps = [read(path) for path in sorted(options.results.glob("sweep*.json"), key=lambda path: path.stem)]
    target.write_text(page(target.read_text(encoding="utf-8"), results, sweeps), encoding="utf-8")
    chart.draw(jobs, results["gpu"], options.docs / "speed.svg")
    drawn = {job.label for job in jobs}
    if missing := [label for rows in summary.JOBS.values() for label, *_ in rows if label not in drawn]:
        print(f"No results for: {'; '.join(missing)}.")
    print(f"Drew {len(jobs)} jobs and {len(sweeps)} sweeps.{gaps(results)}")


if __name__ == "__main__":
    main()
