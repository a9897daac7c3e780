"""Runs `graphopt` as a process, and measures it."""

import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import build_tree


@dataclass(frozen=True)
class Run:
    seconds: float  # From the start of the process to its exit, files included.
    peak_bytes: int  # Linux starts this count at the parent's size, so it is an upper bound.
    stats: dict[str, Any]


def run_optimizer(source: Path, *flags: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        output, stats = Path(folder, "out.json"), Path(folder, "stats.json")
        seconds, peak_bytes = _measure("opt", source, "-o", output, *flags, "--stats", stats)
        return Run(seconds, peak_bytes, json.loads(stats.read_text()))


def run_report(source: Path, *flags: str) -> Run:
    """The statistics are those of the optimization that it reports on."""
    with tempfile.TemporaryDirectory() as folder:
        stats = run_optimizer(source, *flags, "--artifacts", folder).stats
        return Run(*_measure("report", folder, "-o", Path(folder, "report.html")), stats)


def _measure(*arguments: str | Path) -> tuple[float, int]:
    command = [str(word) for word in (build_tree.COMMAND, *arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        log = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status != 0:
        raise SystemExit(f"{' '.join(command)} failed with wait status {status}:\n{log}")
    return seconds, usage.ru_maxrss * 1024
