"""A training step's time against its real peak of memory: budgets beside PyTorch's two ways."""

import argparse
import ctypes
import functools
import json
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from peers import compiled
from workloads.pretrained import TASKS, Task
from workloads.saved_activations import relative_error

_M_MMAP_THRESHOLD = -3
_PYTORCHS_BACKEND = {"graphopt_eager": "aot_eager_decomp_partition", "graphopt": "inductor"}
# A softmax ignores a key's bias, so that gradient is rounding error in eager too.
_KEY_BIASES = ("key.bias", "k_proj.bias")


@dataclass
class Measured:
    name: str
    peak: float  # Bytes beyond those that the process held before the step.
    seconds: float
    error: float  # Of all gradients together, against eager's.
    worst_error: float


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def peak_and_seconds(step: Callable[[], Any]) -> tuple[float, float]:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, start = resident_bytes("VmRSS"), time.process_time()
    step()
    return resident_bytes("VmHWM") - before, time.process_time() - start


class Bench:
    def __init__(self, task: Task, steps: int) -> None:
        self._task, self._steps = task, steps
        named = task.model.named_parameters()
        self._weights = [w for name, w in named if not name.endswith(_KEY_BIASES)]
        self._exact: list[torch.Tensor] = []

    def measure(self, name: str, settings: dict[str, Any] | None) -> Measured:
        torch.compiler.reset()
        forward = compiled(self._task.model, settings)
        runs = []
        for _ in range(1 + self._steps):  # The first compiles.
            self._task.model.zero_grad()
            torch.manual_seed(0)
            runs.append(peak_and_seconds(lambda: forward(*self._task.inputs).backward()))
        gradients = [w.grad for w in self._weights if w.grad is not None]
        self._exact = self._exact or gradients
        whole = [torch.stack([g.norm() for g in each]).norm() for each in (self._exact,)]
        differences = [(a - b).norm() for a, b in zip(gradients, self._exact, strict=True)]
        peaks, seconds = zip(*runs[1:], strict=True)
        return Measured(
            name,
            max(peaks),
            statistics.median(seconds),
            float(torch.stack(differences).norm() / whole[0]),
            max(map(relative_error, gradients, self._exact)),
        )


def contenders(task: Task, options: argparse.Namespace) -> Iterator[Measured]:
    measure = Bench(task, options.steps).measure

    def ours(budget: str | None, **more: Any) -> dict[str, Any]:
        return {"backend": options.backend, "options": {"memory_budget": budget or "", **more}}

    yield measure("eager", None)
    yield (unplanned := measure("no budget", ours(None)))
    for budget in options.budgets:
        yield measure(f"budget {budget}", ours(budget))
    for budget in options.fp8:
        yield measure(f"budget {budget} in FP8", ours(budget, activation_quantization=True))
    for share in options.pytorch:
        with torch._functorch.config.patch(activation_memory_budget=share):
            backend = _PYTORCHS_BACKEND[options.backend]
            yield measure(f"activation_memory_budget {share}", {"backend": backend})
    task.checkpoint_layers()
    yield measure("checkpoint", None)
    del unplanned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--backend", default="graphopt_eager", choices=list(_PYTORCHS_BACKEND))
    parser.add_argument("--budgets", nargs="*", default=["0.9", "0.75", "0.6", "0.5", "min"])
    parser.add_argument("--fp8", nargs="*", default=["0.6"], help="budgets to meet with FP8 too")
    parser.add_argument("--pytorch", nargs="*", type=float, default=[0.5, 0.2])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--json", type=Path, help="where to write the figures too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, list[dict[str, Any]]] = {}
    for model in options.models:
        rows = results[model] = []
        for row in contenders(TASKS[model](), options):
            rows.append(asdict(row))
            print(f"{model:12}{row.name:32}{row.peak / 1e6:7.0f} MB", end="")
            print(f"{row.seconds / rows[0]['seconds']:7.2f}x{row.error:9.1e}{row.worst_error:9.1e}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
