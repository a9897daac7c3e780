"""Counts the calls in Dynamo's graphs of torch-rechub's models, before and after our passes."""

import argparse
from typing import Any

import torch
from torch.fx import GraphModule

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from calls import calls_in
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RECOMMENDERS, default=list(RECOMMENDERS))
    print(f"{'model':10}{'training':>20}{'inference':>20}")
    for name in parser.parse_args().models:
        counts = (count_calls(name, training) for training in (True, False))
        print(f"{name:10}", *(f"{a:5} ->{b:4}{a / b:6.1f}x" for a, b in counts))


if __name__ == "__main__":
    main()
