"""Times our pipeline against the pre-grad passes of Inductor's Optimus, on `towers`."""

import argparse
import operator
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.fx_passes.pre_grad import pre_grad_passes
from torch.fx import GraphModule

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from command import run_optimizer
from workloads.models import towers
from workloads.optimus import optimus_options


def time_optimus(model: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[float, int]:
    """Returns the seconds that Optimus adds to Inductor's pre-grad stage, and the calls left."""
    results = []

    def time_stage(module: GraphModule, example_inputs: list[Any]) -> float:
        start = time.perf_counter()
        pre_grad_passes(module, example_inputs)
        return time.perf_counter() - start

    def backend(module: GraphModule, example_inputs: list[Any]) -> GraphModule:
        time_stage(module, example_inputs)  # The first call imports and registers the passes.
        without = time_stage(module, example_inputs)
        with config.patch(optimus_options()):
            seconds = time_stage(module, example_inputs) - without
        calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        results.append((seconds, sum(node.target is not operator.getitem for node in calls)))
        return module

    torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return results[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="the number of towers")
    parser.add_argument("--repeats", type=int, default=9, help="runs of ours; the median counts")
    options = parser.parse_args()

    torch.set_num_threads(1)
    model, inputs = towers(width=options.width)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "towers.json")
        graphopt.capture(model, inputs).save(source)
        peer_seconds, peer_calls = time_optimus(model, inputs)
        runs = [run_optimizer(source) for _ in range(options.repeats)]

    stats = runs[0].stats
    print(f"towers at width {options.width}: {stats['calls_before']} calls besides getitem")
    print(f"{'':24}{'seconds':>10}{'speed-up':>10}{'calls left':>12}")
    for name, seconds, calls in (
        ("Optimus, passes", [peer_seconds], peer_calls),
        ("graphopt, passes", [run.stats["pass_seconds"] for run in runs], stats["calls_after"]),
        ("graphopt, whole process", [run.seconds for run in runs], stats["calls_after"]),
    ):
        median = statistics.median(seconds)
        print(f"{name:24}{median:10.4f}{peer_seconds / median:9.0f}x{calls:12}")


if __name__ == "__main__":
    main()
