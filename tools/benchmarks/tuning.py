"""Tunes each model, then times the result against rewriting everything and rewriting nothing."""

import argparse
import functools
import json
import os
import random
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from peers import PASSES_OFF, Step, step_under
from workloads.models import MODELS


def race(steps: list[Step], seconds: float, min_rounds: int) -> list[dict[int, float]]:
    """Short rounds in random order, since 5% is less than a fixed order or a drift can add."""
    rounds: list[dict[int, float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < min_rounds or time.monotonic() < deadline:
        order = random.sample(range(len(steps)), len(steps))
        rounds.append({i: min(timeit.repeat(steps[i], number=1, repeat=2)) for i in order})
    return rounds


def report(name: str, batch: int, table: Path, options: argparse.Namespace) -> None:
    model, inputs = MODELS[name](batch=batch)
    model.train(options.training)
    torch.compiler.reset()
    tune = functools.partial(
        graphopt.tune,
        model,
        inputs,
        table,
        seconds=options.budget,
        backend=options.backend,
        training=options.training,
        options={"strict": True},
    )
    log = table.with_name("log.json")
    with mock.patch.dict(
        os.environ, GRAPHOPT_TUNING_LOG=str(log), GRAPHOPT_TUNING_CHOICES=options.choices
    ):
        start = time.monotonic()
        tuned = tune()
        spent = time.monotonic() - start
        tune()
    timed, timed_again = (
        sum("seconds" in choice for choice in contest["choices"])
        for contest in json.loads(log.read_text())["contests"]
    )
    contenders: list[dict[str, Any]] = [tuned, {"profit": "always"}, PASSES_OFF]
    steps = [step_under(options.backend, settings, model, inputs) for settings in contenders]
    with torch.set_grad_enabled(options.training):
        for step in steps:
            step()
        rounds = race(steps, options.seconds, options.rounds)
    everything, nothing = (statistics.median(each[i] / each[0] for each in rounds) for i in (1, 2))
    print(
        f"{name:14}{batch:6}{spent:8.0f}{timed:6}{timed_again:6}"
        f"{everything:13.2f}x{nothing:10.2f}x{min(everything, nothing):13.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 512, 4096])
    parser.add_argument("--backend", default="graphopt_eager")
    parser.add_argument("--training", action="store_true", help="time the backward too")
    parser.add_argument("--budget", type=float, default=10, help="the tuner's seconds for each row")
    parser.add_argument("--seconds", type=float, default=3, help="time spent checking each row")
    parser.add_argument("--rounds", type=int, default=9, help="the least number for that")
    parser.add_argument("--choices", default="0", help="how many of the tuner's to show, or all")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print("The choices that a first and a second run timed, and the tuned model's speed-up.")
    print("The second should time none, and the last column should be 0.95 or more.")
    print("model          batch seconds timed again on everything on nothing on the faster")
    for name in options.models:
        for batch in options.batches:
            with tempfile.TemporaryDirectory() as folder:
                report(name, batch, Path(folder, "table.yaml"), options)


if __name__ == "__main__":
    main()
