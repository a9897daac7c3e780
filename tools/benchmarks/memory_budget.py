"""A training step's time against its real peak of memory: budgets beside PyTorch's two ways.

Each contender gets a process of its own, in which glibc returns freed tensors to the system, as it
does under a budget. `--default-malloc` leaves that to each contender.
"""

import argparse
import concurrent.futures
import contextlib
import ctypes
import io
import json
import logging
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from graphopt._allocator import return_freed_tensors
from peers import compiled
from plot import plot_time_against_peak
from workloads.pretrained import TASKS, Task

_PYTORCHS_BACKEND = {"graphopt_eager": "aot_eager", "graphopt": "inductor"}
# A softmax ignores a key's bias, so that gradient is rounding error in eager too.
_KEY_BIASES = ("key.bias", "k_proj.bias")

# By their labels, how the contenders' names start.
_LINES = {
    "graphopt's memory_budget": "budget",
    "eager": "eager",
    "torch.utils.checkpoint": "checkpoint",
    "activation_memory_budget": "activation",
}

_task: Task  # The processes inherit it.


@dataclass
class Contender:
    name: str
    settings: dict[str, Any] | None = None  # Of torch.compile.
    functorch: dict[str, Any] = field(default_factory=dict)
    checkpoints: bool = False


def resident_bytes(key: str) -> int:
    found = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def peak_and_seconds(step: Callable[[], Any]) -> tuple[float, float]:
    """The bytes beyond those that the process held before, and its one thread's time."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, start = resident_bytes("VmRSS"), time.process_time()
    step()
    return resident_bytes("VmHWM") - before, time.process_time() - start


def backward_flops(loss: torch.Tensor, contender: Contender) -> int:
    """Of matmuls and convolutions, recomputed ones included. Inductor's are not counted."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    counter = FlopCounterMode(display=False, custom_mapping=in_place)
    is_generated = (contender.settings or {}).get("backend") in ("graphopt", "inductor")
    with contextlib.nullcontext() if is_generated else counter:
        loss.backward()
    return counter.get_total_flops()


def measure(contender: Contender, steps: int, reference: Path) -> dict[str, Any]:
    """The first to run leaves its gradients as the reference."""
    torch.set_num_threads(1)  # After a fork, autograd's threads would race to make a new pool.
    if contender.checkpoints:
        _task.checkpoint_layers()
    forward, runs = compiled(_task.model, contender.settings), []
    logging.getLogger("graphopt").setLevel(logging.INFO)
    logging.getLogger("graphopt").addHandler(logging.StreamHandler(log := io.StringIO()))
    try:
        with torch._functorch.config.patch(contender.functorch):
            flops = backward_flops(forward(*_task.inputs), contender)  # This step compiles.
            for _ in range(steps):
                _task.model.zero_grad()
                runs.append(peak_and_seconds(lambda: forward(*_task.inputs).backward()))
    except Exception as error:  # Dynamo wraps it.
        if not (refusal := re.search(r"cannot be met: .*?, or [\d.]+", str(error))):
            raise
        return {"refusal": refusal[0]}
    plan = re.search(r"planned peak of the step: (.*)", log.getvalue())
    named = _task.model.named_parameters()
    gradients = [w.grad for name, w in named if not name.endswith(_KEY_BIASES)]
    if not reference.exists():
        torch.save(gradients, reference)
    pairs = list(zip(gradients, torch.load(reference, mmap=True), strict=True))
    errors, norms = torch.tensor([[(ours - exact).norm(), exact.norm()] for ours, exact in pairs]).T
    return {
        "name": contender.name,
        "plan": plan[1] if plan else "",
        "peak": max(peak for peak, _ in runs),
        "seconds": statistics.median(seconds for _, seconds in runs),
        "flops": flops,
        "error": float(errors.norm() / norms.norm()),
        "worst_error": float((errors / norms).nan_to_num(0).max()),
    }


def contenders(options: argparse.Namespace) -> list[Contender]:
    def ours(name: str, **tree: Any) -> Contender:
        return Contender(name, {"backend": options.backend, "options": tree})

    theirs = {"backend": _PYTORCHS_BACKEND[options.backend]}
    return [
        Contender("eager"),
        Contender("checkpoint", checkpoints=True),
        *(
            Contender(f"activation_memory_budget {x}", theirs, {"activation_memory_budget": x})
            for x in options.pytorch
        ),
        ours("no budget"),
        *(ours(f"budget {budget}", memory_budget=budget) for budget in options.budgets),
        *(
            ours(f"FP8 budget {budget}", memory_budget=budget, activation_quantization=True)
            for budget in options.fp8
        ),
    ]


def compare(model: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    global _task
    torch.manual_seed(0)
    _task, rows = TASKS[model](*options.batch), []
    for weight in _task.model.parameters():  # Or its file would be paged in during a step.
        weight.data = weight.data.clone()
    with tempfile.TemporaryDirectory() as folder:
        for contender in contenders(options):
            if not re.search(options.only, contender.name):
                continue
            with concurrent.futures.ProcessPoolExecutor(
                1, multiprocessing.get_context("fork")
            ) as pool:
                row = pool.submit(
                    measure, contender, options.steps, Path(folder) / "gradients"
                ).result()
            if "refusal" in row:
                print(f"{model:12}{contender.name:32}{row['refusal']}", flush=True)
                continue
            rows.append(row)
            print(
                f"{model:12}{row['name']:32}{row['peak'] / 1e6:6.0f} MB{row['seconds']:7.1f} s"
                f"{row['seconds'] / rows[0]['seconds']:6.2f}x"
                f"{row['flops'] / 1e9:6.0f} GFLOP"
                f"{row['error']:9.1e}{row['worst_error']:9.1e}  {row['plan']}",
                flush=True,
            )
    return rows


def plot(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    def points(rows: list[dict[str, Any]], start: str) -> list[tuple[float, float]]:
        chosen = (row for row in rows if row["name"].startswith(start))
        return [(row["peak"] / 1e6, row["seconds"] / rows[0]["seconds"]) for row in chosen]

    panels = {
        model: {label: found for label, start in _LINES.items() if (found := points(rows, start))}
        for model, rows in results.items()
    }
    plot_time_against_peak(panels, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--backend", default="graphopt_eager", choices=list(_PYTORCHS_BACKEND))
    parser.add_argument("--budgets", nargs="*", default=["0.9", "0.75", "0.55", "0.48", "min"])
    parser.add_argument("--fp8", nargs="*", default=["0.55"], help="budgets to meet with FP8 too")
    parser.add_argument("--pytorch", nargs="*", type=float, default=[0.5, 0.2])
    parser.add_argument("--only", default="", help="a pattern for the contenders' names")
    parser.add_argument(
        "--batch", nargs=1, type=int, default=[], help="in place of the model's own"
    )
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--default-malloc", action="store_true")
    parser.add_argument("--json", type=Path, help="where to write the figures too")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.default_malloc:
        return_freed_tensors()
    results = {model: compare(model, options) for model in options.models}
    if options.json:
        options.json.write_text(json.dumps(results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
