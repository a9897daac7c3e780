"""Draws the manual's figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

Point = tuple[float, float]


def plot_speed_ups(panels: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """One panel for each title. Its last bar is the mean of the others."""
    figure = Figure(figsize=(2.6 * len(panels), 2.5), layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
    for axes, (title, ratios) in zip(row, panels.items(), strict=True):
        colours = ["#8fb3d9"] * (len(ratios) - 1) + ["#1f5a99"]
        bars = axes.barh(list(ratios), list(ratios.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}", padding=2, fontsize=9)
        axes.axvline(1, color="#555555", linewidth=0.8, linestyle=":")
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].invert_yaxis()
    figure.supxlabel("Speed-up on the fastest peer for each model, on one CPU thread", fontsize=10)
    _save(figure, path)


def plot_time_against_peak(panels: Mapping[str, Mapping[str, Sequence[Point]]], path: Path) -> None:
    """One panel for each title, with a line for each way to save memory."""
    figure = Figure(figsize=(2.6 * len(panels), 3), layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        for (name, points), marker in zip(lines.items(), "osD^", strict=False):
            peaks, times = zip(*sorted(points), strict=True)
            axes.plot(peaks, times, marker=marker, markersize=4, label=name)
        axes.set(title=title, xlabel="Real peak, MB", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel("Time of a step over eager's")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "graphopt"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
