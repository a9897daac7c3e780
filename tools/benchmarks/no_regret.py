"""Checks the cost model: times each model with our passes against the same backend without them."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from peers import PASSES_OFF, step_under
from timing import take_turns
from workloads import families
from workloads.idioms import IDIOMS
from workloads.models import MODELS

_ROUNDS = 31
WORKLOADS: dict[str, Callable[..., Any]] = {
    **MODELS,
    **IDIOMS,
    "bert": families.bert,
    "llama": families.llama,
    "resnet": families.resnet,
}


def speed_ups(name: str, batch: int, options: argparse.Namespace) -> list[float]:
    model, inputs = WORKLOADS[name](batch=batch)
    model.train(options.training)
    torch.compiler.reset()
    ours = {"strict": True, **dict(pair.split("=", 1) for pair in options.set)}
    contenders = [PASSES_OFF, ours, *([ours | {"profit": "always"}] * options.always)]
    steps = [step_under(options.backend, settings, model, inputs) for settings in contenders]
    with torch.set_grad_enabled(options.training):
        rounds = take_turns(steps, options.seconds, _ROUNDS)
    # Neighbours in time share the machine's load, so their ratio is steadier than either.
    return [statistics.median(each[0] / each[i] for each in rounds) for i in range(1, len(steps))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 512, 4096])
    parser.add_argument("--backend", default="graphopt_eager")
    parser.add_argument("--training", action="store_true", help="time the backward too")
    parser.add_argument("--always", action="store_true", help="also time every legal rewrite")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each figure")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print(f"{'batch':16}", *(f"{batch:>12}" for batch in options.batches))
    for name in options.models:
        print(f"{name:16}", end="")
        for batch in options.batches:
            if options.training and batch == 1 and name in ("normed_experts", "resnet"):
                print(f"{'-':>13}", end="")  # Batch norm needs two samples.
                continue
            cell = "/".join(f"{each:.2f}x" for each in speed_ups(name, batch, options))
            print(f"{cell:>13}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
