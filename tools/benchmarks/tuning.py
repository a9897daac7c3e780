"""Tunes each model, then times the result against rewriting everything and rewriting nothing."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from models import take_turns
from peers import PASSES_OFF, Step, compiled, training_step
from workloads.models import MODELS


def report(name: str, batch: int, table: Path, options: argparse.Namespace) -> None:
    model, inputs = MODELS[name](batch=batch)
    model.train(options.training)
    torch.compiler.reset()
    start = time.monotonic()
    tuned = graphopt.tune(
        model,
        inputs,
        table,
        seconds=options.budget,
        backend=options.backend,
        training=options.training,
        options={"strict": True},
    )
    spent = time.monotonic() - start
    contenders: list[dict[str, Any]] = [tuned, {"profit": "always"}, PASSES_OFF]
    steps: list[Step] = []
    for settings in contenders:
        forward = compiled(model, {"backend": options.backend, "options": settings})
        training = training_step(forward, model, inputs, updates=False)
        steps.append(training if options.training else functools.partial(forward, *inputs))
    with torch.set_grad_enabled(options.training):
        rounds = take_turns(steps, options.seconds, options.rounds)
    everything, nothing = (statistics.median(each[i] / each[0] for each in rounds) for i in (1, 2))
    print(
        f"{name:14}{batch:6}{spent:8.0f}{everything:13.2f}x{nothing:10.2f}x"
        f"{min(everything, nothing):13.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 512, 4096])
    parser.add_argument("--backend", default="graphopt_eager")
    parser.add_argument("--training", action="store_true", help="time the backward too")
    parser.add_argument("--budget", type=float, default=10, help="the tuner's seconds for each row")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent checking each row")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ.setdefault("GRAPHOPT_TUNING_CHOICES", "0")

    print("The tuned model's speed-up. The last column should be 0.95 or more.")
    print("model          batch seconds on everything on nothing on the faster")
    for name in options.models:
        for batch in options.batches:
            with tempfile.TemporaryDirectory() as folder:
                report(name, batch, Path(folder, "table.yaml"), options)


if __name__ == "__main__":
    main()
