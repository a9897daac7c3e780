"""Times `optimize_module` against eager PyTorch, on models that were not written for it."""

import argparse
import functools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from peers import training_step
from timing import take_turns
from workloads.architectures import ARCHITECTURES
from workloads.idioms import IDIOMS
from workloads.recommenders import RECOMMENDERS

_ROUNDS = 15
Build = Callable[[], tuple[torch.nn.Module, tuple[Any, ...]]]


def tabm() -> tuple[torch.nn.Module, tuple[Any, ...]]:
    from tabm import TabM  # It is needed for nothing else.

    return TabM.make(n_num_features=24, d_out=1, d_block=64, k=16), (torch.randn(1024, 24),)


def at_batch(builds: dict[str, Any], batch: int) -> dict[str, Build]:
    return {f"{name}@{batch}": functools.partial(it, batch=batch) for name, it in builds.items()}


MODELS: dict[str, Build] = {
    **at_batch(RECOMMENDERS, 1024),
    "tabm@1024": tabm,
    **at_batch(IDIOMS, 32),
    **at_batch(IDIOMS, 2048),
    **ARCHITECTURES,
}


def speed_up(build: Build, trains: bool, seconds: float) -> float:
    model, inputs = build()
    is_dense = not any(getattr(each, "sparse", False) for each in model.modules())  # For Adam.
    with torch.set_grad_enabled(trains):
        ours = graphopt.optimize_module(model.train(trains), inputs)
        steps = [
            training_step(each, model, inputs, updates=is_dense)
            if trains
            else functools.partial(each, *inputs)
            for each in (model, ours)
        ]
        return statistics.median(a / b for a, b in take_turns(steps, seconds, _ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "graphopt changed nothing")
    print(f"{'':22}inference  training")
    for name in options.models:
        gains = (speed_up(MODELS[name], trains, options.seconds) for trains in (False, True))
        print(f"{name:22}", *(f"{gain:8.2f}x" for gain in gains), flush=True)


if __name__ == "__main__":
    main()
