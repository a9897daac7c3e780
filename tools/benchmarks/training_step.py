"""Times a training step with fused Adam, beside the peers and beside an expert's rewrite."""

import argparse
import statistics
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from peers import PASSES_OFF, TRAINING_PEERS, compiled, training_step
from timing import take_turns
from workloads.models import MODELS
from workloads.vectorized import VECTORIZED

_ROUNDS = 31


def compare(name: str, options: argparse.Namespace) -> tuple[float, float]:
    model, inputs = MODELS[name]()
    pack, run = VECTORIZED[name](model)

    def expert(*arguments: Any) -> Any:
        return run(pack(), *arguments)

    torch.compiler.reset()
    forwards = {peer: compiled(model, TRAINING_PEERS[peer]) for peer in options.peers}
    for backend in options.backends:
        forwards[backend] = compiled(model, {"backend": backend, "options": {"strict": True}})
        forwards[f"expert, {backend}"] = compiled(
            expert, {"backend": backend, "options": PASSES_OFF}
        )
    steps = [training_step(forward, model, inputs, updates=True) for forward in forwards.values()]
    rounds = [
        dict(zip(forwards, times, strict=True))
        for times in take_turns(steps, options.seconds, _ROUNDS)
    ]
    seconds = {who: statistics.median(each[who] for each in rounds) for who in forwards}
    ours = min(options.backends, key=seconds.__getitem__)

    def speed_up_on(other: str) -> float:
        # Neighbours in time share the machine's load, so their ratio is steadier than either.
        return statistics.median(each[other] / each[ours] for each in rounds)

    on_peer, on_expert = min(map(speed_up_on, options.peers)), speed_up_on(f"expert, {ours}")
    times = "; ".join(f"{who} {each * 1e3:.2f}" for who, each in seconds.items())
    print(f"{name:14}{on_peer:8.2f}x{on_expert:10.2f}x   ms: {times}", flush=True)
    return on_peer, on_expert


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="+", choices=TRAINING_PEERS, default=list(TRAINING_PEERS))
    parser.add_argument("--backends", nargs="+", default=["graphopt_eager", "graphopt"])
    parser.add_argument("--seconds", type=float, default=8.0, help="time spent on each row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print(f"{'model':14}{'on peer':>9}{'on expert':>11}")
    rows = [compare(name, options) for name in options.models]
    on_peer, on_expert = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"{'mean':14}{on_peer:8.2f}x{on_expert:10.2f}x")


if __name__ == "__main__":
    main()
