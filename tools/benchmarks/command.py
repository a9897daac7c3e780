"""Runs `graphopt opt` as a process, and measures it."""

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
        command = [str(build_tree.COMMAND), "opt", str(source), "-o", str(output), *flags]
        start = time.perf_counter()
        with subprocess.Popen([*command, "--stats", str(stats)], stderr=subprocess.PIPE) as process:
            assert process.stderr is not None
            log = process.stderr.read().decode()
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if status != 0:
            raise SystemExit(f"{' '.join(command)} failed with wait status {status}:\n{log}")
        return Run(seconds, usage.ru_maxrss * 1024, json.loads(stats.read_text()))
