"""The README's chart: a bar for each job's mean, and a line over the range of its cases."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.summary import Job, times


def draw(jobs: list[Job], gpu: str | None, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "keysift", "font.size": 8.5})
    figure, axes = plt.subplots(figsize=(10, 0.225 * len(jobs) + 0.8), layout="constrained")
    rows, means = range(len(jobs)), [job.mean for job in jobs]
    least, greatest = [min(job.ratios) for job in jobs], [max(job.ratios) for job in jobs]
    colours = ["#7fb0dd" if mean >= 1 else "#eb9a80" for mean in means]
    axes.barh([job.label for job in jobs], [mean - 1 for mean in means], left=1, color=colours, height=0.72)
    axes.hlines(rows, least, greatest, color="#222", linewidth=0.8)
    axes.plot([*least, *greatest], [*rows, *rows], "|", color="#222", markersize=5)
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*least, 1) / 1.3, max(*greatest, 1) * 1.3), ylim=(len(jobs) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    figure.supxlabel(
        f"Speed-up over the fastest peer, {gpu or 'no GPU'}. Bar: geometric mean. Line: worst to best case.",
        fontsize=8.5,
    )
    figures = axes.secondary_yaxis("right")
    figures.set_ticks(rows, [f"{times(job.mean)}  {job.peers}" for job in jobs])
    for part in axes, figures:
        part.spines[["top", "right", "left"]].set_visible(False)
        part.tick_params(axis="y", length=0)
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)
