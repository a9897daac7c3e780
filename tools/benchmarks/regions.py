"""Times `optimize_module`, with its regions, beside the fastest peer at each batch size."""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from peers import TRAINING_PEERS, compiled, training_step
from plot import plot_speed_ups
from races import Race, run, warm_up
from runtimes import INFERENCE_PEERS, eager, onnx_runtime
from workloads.models import MODELS, Workload

_ROWS_IN_SAMPLE = {"looped_heads": 16}


def build(name: str, batch: int) -> Workload:
    return MODELS[name](batch=batch // _ROWS_IN_SAMPLE.get(name, 1))


def kept(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.nn.Module:
    return graphopt.optimize_module(copy.deepcopy(model), inputs, options={"strict": True})


def packed(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.nn.Module:
    options = {"strict": True}
    return graphopt.optimize_module(copy.deepcopy(model), inputs, weights="packed", options=options)


def inference_races(name: str, batch: int) -> Iterator[Race]:
    model, inputs = build(name, batch)
    with torch.no_grad():
        ours = eager(kept(model.eval(), inputs), inputs)
        torch.testing.assert_close(ours(), model(*inputs), rtol=1e-4, atol=1e-4)
        ways = INFERENCE_PEERS | {"onnx_runtime": onnx_runtime}
        peers = {peer: prepare(model, inputs) for peer, prepare in ways.items()}
    yield Race(f"inference at {batch}", name, ours, peers)


def training_races(name: str, batch: int) -> Iterator[Race]:
    model, inputs = build(name, batch)
    peers = {
        peer: training_step(compiled(model, settings), model, inputs, updates=True)
        for peer, settings in TRAINING_PEERS.items()
    }
    for optimize in (kept, packed):
        ours = optimize(model, inputs)
        step = training_step(ours, ours, inputs, updates=True)
        yield Race(f"training at {batch}, {optimize.__name__}", name, step, peers, trains=True)


SUITES = {"inference": inference_races, "training": training_races}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 512, 4096])
    parser.add_argument("--seconds", type=float, default=2, help="time spent on each figure")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw the speed-ups in")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    results: dict[str, dict[str, float]] = {}
    for suite in options.suites:
        for batch in options.batches:
            races = (race for name in options.models for race in SUITES[suite](name, batch))
            results |= run(list(map(warm_up, races)), options.seconds)
    if options.plot:
        plot_speed_ups(
            {k: ratios for k, ratios in results.items() if "packed" not in k}, options.plot
        )


if __name__ == "__main__":
    main()
