"""Shows what optimizing does to real models: their calls and their step time."""

import argparse
import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from timing import median_seconds
from workloads.agreement import tensor_leaves
from workloads.models import MODELS


def count_calls(program: graphopt.Program) -> int:
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "graph.json"))
        nodes = json.loads(path.read_text())["nodes"]
    return sum(n["op"].startswith("call_") and n["target"] != "operator.getitem" for n in nodes)


def bind(program: graphopt.Program) -> Callable[[], Any]:
    return functools.partial(program.to_fx(), *program.example_inputs)


def with_backward(forward: Callable[[], Any], model: torch.nn.Module) -> Callable[[], Any]:
    parameters = list(model.parameters())
    return lambda: torch.autograd.grad(tensor_leaves(forward())[0].sum(), parameters)


def report_step(name: str, batch: int, options: argparse.Namespace) -> None:
    model, inputs = MODELS[name](batch=batch)
    with torch.set_grad_enabled(options.training):
        program = graphopt.capture(model.train(options.training), inputs)
        optimized = graphopt.optimize(program, dict(pair.split("=", 1) for pair in options.set))
        steps: list[Callable[[], Any]] = [lambda: model(*inputs), bind(program), bind(optimized)]
        torch.testing.assert_close(steps[2]()[0], steps[0](), rtol=1e-4, atol=1e-4)
        if options.training:
            steps = [with_backward(step, model) for step in steps]
        eager, before, after = median_seconds(steps, options.seconds)
    print(
        f"{name:14}{batch:6}{count_calls(program):7} ->{count_calls(optimized):4}"
        f"{eager * 1e3:10.3f}{before * 1e3:10.3f}{after * 1e3:10.3f}"
        f"{eager / after:9.2f}x{before / after:12.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", type=int, nargs="+", default=[2, 32, 512])
    parser.add_argument("--training", action="store_true", help="time the backward too")
    parser.add_argument("--seconds", type=float, default=1.5, help="time spent on each row")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print("Milliseconds a step, and the optimized graph's speed-up")
    print("model          batch         calls     eager  captured optimized  on eager  on captured")
    for name in options.models:
        for batch in options.batches:
            report_step(name, batch, options)


if __name__ == "__main__":
    main()
