"""Times `optimize_module(weights="packed")` beside the fastest peer for each model."""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from peers import TRAINING_PEERS, Step, compiled, training_step
from plot import plot_speed_ups
from runtimes import INFERENCE_PEERS, Inputs, aot_inductor, eager, onnx_runtime
from timing import take_turns
from workloads.models import MODELS

_ROUNDS = 21
_LARGE_BATCH = 4096
_PLOTTED = {
    "training": "Training step",
    "inference": "Inference",
    "aoti": "AOTInductor on both sides",
    "onnx": "ONNX Runtime on both sides",
}


@dataclass(frozen=True)
class Race:
    kind: str
    model: str
    ours: Step
    peers: dict[str, Step]
    trains: bool = False


def packed(model: Module, inputs: Inputs) -> Module:
    options = {"strict": True}
    return graphopt.optimize_module(copy.deepcopy(model), inputs, weights="packed", options=options)


def training_races(name: str) -> Iterator[Race]:
    model, inputs = MODELS[name]()
    ours = packed(model, inputs)
    peers = {
        peer: training_step(compiled(model, settings), model, inputs, updates=True)
        for peer, settings in TRAINING_PEERS.items()
    }
    yield Race("training", name, training_step(ours, ours, inputs, updates=True), peers, True)


def inference_races(name: str) -> Iterator[Race]:
    model, inputs = MODELS[name]()
    with torch.no_grad():
        ours = packed(model.eval(), inputs)
        peers = {peer: prepare(model, inputs) for peer, prepare in INFERENCE_PEERS.items()}
        stock, onnx = eager(ours, inputs), {"onnx_runtime": onnx_runtime(model, inputs)}
        kept = graphopt.optimize_module(copy.deepcopy(model), inputs)
        races = [
            Race("inference", name, stock, peers),
            Race("inference, weights kept", name, eager(kept, inputs), peers),
            Race("aoti", name, aot_inductor(ours, inputs), {"aot_inductor": peers["aot_inductor"]}),
            Race("onnx", name, onnx_runtime(ours, inputs), onnx),
            Race("stock kernels against onnx", name, stock, onnx),
        ]
        for race in races:
            torch.testing.assert_close(_result(race.ours), model(*inputs), rtol=1e-4, atol=1e-4)
    yield from races


def _result(step: Step) -> Any:
    result = step()
    return torch.as_tensor(result[0] if isinstance(result, list) else result)


def large_batch_races(name: str) -> Iterator[Race]:
    model, inputs = MODELS[name](batch=_LARGE_BATCH)
    ours = packed(model, inputs)
    steps = [training_step(each, each, inputs, updates=True) for each in (ours, model)]
    yield Race(f"training at {_LARGE_BATCH}", name, steps[0], {"eager": steps[1]}, True)
    peers = {"eager": eager(model, inputs)}
    yield Race(f"inference at {_LARGE_BATCH}", name, eager(ours, inputs), peers)


SUITES: dict[str, Callable[[str], Iterator[Race]]] = {
    "training": training_races,
    "inference": inference_races,
    "large": large_batch_races,
}


def warm_up(race: Race) -> Race:
    with torch.set_grad_enabled(race.trains):
        for step in (race.ours, *race.peers.values()):
            step()
    return race


def speed_up(race: Race, seconds: float) -> float:
    with torch.set_grad_enabled(race.trains):
        rounds = take_turns([race.ours, *race.peers.values()], seconds, _ROUNDS)
    # Neighbours in time share the machine's load, so their ratio is steadier than either.
    ratios = {
        peer: statistics.median(times[i] / times[0] for times in rounds)
        for i, peer in enumerate(race.peers, start=1)
    }
    fastest = min(ratios, key=ratios.__getitem__)
    ours = statistics.median(times[0] for times in rounds) * 1e6
    print(f"  {race.model:14}{ours:10.0f} us{ratios[fastest]:7.2f}x on {fastest}", flush=True)
    return ratios[fastest]


def run(races: list[Race], seconds: float) -> dict[str, dict[str, float]]:
    results = {}
    for kind in dict.fromkeys(race.kind for race in races):
        print(kind)
        ratios = {race.model: speed_up(race, seconds) for race in races if race.kind == kind}
        results[kind] = ratios | {"mean": statistics.geometric_mean(ratios.values())}
        print(f"  {'mean':27}{results[kind]['mean']:7.2f}x")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=6, help="time spent on each figure")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw the speed-ups in")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    suites = [SUITES[suite](name) for suite in options.suites for name in options.models]
    results = run([warm_up(race) for suite in suites for race in suite], options.seconds)
    if options.plot:
        panels = {title: results[kind] for kind, title in _PLOTTED.items() if kind in results}
        plot_speed_ups(panels, options.plot)


if __name__ == "__main__":
    main()
