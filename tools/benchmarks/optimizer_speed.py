"""Times our pipeline against the pre-grad passes of Inductor's Optimus, on `towers`."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.fx_passes.pre_grad import pre_grad_passes
from torch.fx import GraphModule

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from calls import calls_in
from command import run_optimizer
from graphopt._inductor import hook, passes
from graphopt._live.optimizer import Optimizer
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
        results.append((seconds, len(calls_in(module))))
        return module

    torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return results[0]


@contextlib.contextmanager
def timing(owner: Any, name: str, seconds: list[float]) -> Iterator[None]:
    function = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def time_backend(
    model: torch.nn.Module, inputs: tuple[Any, ...], backend: str, options: dict[str, Any]
) -> float:
    """Returns all the seconds that are ours in one compilation for training."""
    seconds: list[float] = []
    torch.compiler.reset()
    with (
        config.patch(fx_graph_cache=False),
        timing(passes, "make_inductor_options", seconds),
        timing(hook, "_library_hash", seconds),
        timing(passes, "protect_returned_copies", seconds),
        timing(Optimizer, "optimize", seconds),
        timing(Optimizer, "optimize_pair", seconds),
    ):
        torch.compile(model, backend=backend, options=options, fullgraph=True)(*inputs)
    return sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="the number of towers")
    parser.add_argument("--repeats", type=int, default=9, help="runs of ours; the median counts")
    parser.add_argument("--backend", choices=["graphopt", "graphopt_eager"], default="graphopt")
    parser.add_argument("--no-regions", action="store_true", help="compile with fuse_tiles off")
    options = parser.parse_args()

    torch.set_num_threads(1)
    model, inputs = towers(width=options.width)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "towers.json")
        graphopt.capture(model, inputs).save(source)
        peer_seconds, peer_calls = time_optimus(model, inputs)
        runs = [run_optimizer(source) for _ in range(options.repeats)]
    regions = {"fuse_tiles": False} if options.no_regions else {}
    in_backend = time_backend(model, inputs, options.backend, {"strict": True, **regions})

    stats = runs[0].stats
    print(f"towers at width {options.width}: {stats['calls_before']} calls besides getitem")
    print(f"{'':24}{'seconds':>10}{'speed-up':>10}{'calls left':>12}")
    for name, seconds, calls in (
        ("Optimus, passes", [peer_seconds], peer_calls),
        ("graphopt, passes", [run.stats["pass_seconds"] for run in runs], stats["calls_after"]),
        ("graphopt, whole process", [run.seconds for run in runs], stats["calls_after"]),
        ("graphopt, torch.compile", [in_backend], ""),
    ):
        median = statistics.median(seconds)
        print(f"{name:24}{median:10.4f}{peer_seconds / median:9.0f}x{calls:12}")


if __name__ == "__main__":
    main()
