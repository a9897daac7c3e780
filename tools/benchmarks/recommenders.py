"""Counts the calls in Dynamo's graphs of torch-rechub's models, and times a training step."""

import argparse
from typing import Any

import torch
from torch.fx import GraphModule

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from calls import calls_in
from peers import PASSES_OFF, compiled, training_step
from timing import median_seconds
from workloads.recommenders import RECOMMENDERS


def count_calls(name: str, training: bool) -> tuple[int, int]:
    counts = []

    def backend(module: GraphModule, _inputs: Any) -> GraphModule:
        optimized = graphopt.optimize(module, {"strict": True})
        counts.append((len(calls_in(module)), len(calls_in(optimized))))
        return optimized

    model, inputs = RECOMMENDERS[name]()
    torch.compiler.reset()
    with torch.set_grad_enabled(training):
        torch.compile(model.train(training), backend=backend, fullgraph=True)(*inputs)
    return counts[0]


def time_steps(name: str, backend: str, budget: float) -> list[float]:
    """Of eager PyTorch, of the backend with our passes off, and with them on."""
    model, inputs = RECOMMENDERS[name]()
    settings = (None, {"backend": backend, "options": PASSES_OFF}, {"backend": backend})
    forwards = [compiled(model, each) for each in settings]
    return median_seconds([training_step(f, model, inputs, updates=True) for f in forwards], budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RECOMMENDERS, default=list(RECOMMENDERS))
    parser.add_argument("--backend", default="graphopt_eager")
    parser.add_argument("--seconds", type=float, default=2.0, help="time spent on each row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("model          training    inference  step, ms  on eager   on off")
    for name in options.models:
        counts = [count_calls(name, training) for training in (True, False)]
        eager, off, ours = time_steps(name, options.backend, options.seconds)
        calls = "".join(f"{before:6} ->{after:4}" for before, after in counts)
        print(f"{name:10}{calls}{ours * 1e3:10.2f}{eager / ours:9.2f}x{off / ours:8.2f}x")


if __name__ == "__main__":
    main()
