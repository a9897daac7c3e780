"""One training step of bf16 models under `torch.compile`, with saved activations in FP8."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from models import median_seconds
from workloads.families import FP8_FAMILIES
from workloads.optimus import optimus_fp8_options
from workloads.saved_activations import loss_of, relative_error, training_step

_SIZE_IN_MB = 0.1


def peak_bytes(step: Callable[[], Any]) -> int:
    """The most that the step has allocated at any moment."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.profiler is not None
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def report(name: str, contenders: dict[str, dict[str, Any]], seconds: float) -> None:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, (x,) = FP8_FAMILIES[name]()
    exact = training_step(functools.partial(model, x), model, [x]).gradient
    calls = [torch.compile(model, fullgraph=True, **settings) for settings in contenders.values()]
    measured = [training_step(functools.partial(call, x), model, [x]) for call in calls]

    def step(call: Callable[..., Any]) -> Any:
        return torch.autograd.grad(loss_of(call(x)[0], x), list(model.parameters()))

    steps = [functools.partial(step, call) for call in calls]
    times = median_seconds(steps, seconds)
    for contender, result, run, time in zip(contenders, measured, steps, times, strict=True):
        print(
            f"{name:12}{contender:10}{result.saved_bytes / 1e6:9.2f}"
            f"{measured[0].saved_bytes / result.saved_bytes:7.2f}x"
            f"{relative_error(result.gradient, exact):9.4f}"
            f"{result.gradient.isnan().float().mean():6.0%}"
            f"{peak_bytes(run) / 1e6:9.2f}{time / times[0]:7.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FP8_FAMILIES, default=list(FP8_FAMILIES))
    parser.add_argument("--stock-kernels", action="store_true", help="generate no code")
    parser.add_argument("--seconds", type=float, default=4, help="time spent timing each model")
    options = parser.parse_args()
    torch.set_num_threads(1)

    fp8 = {"strict": True, "activation_quantization": {"size_in_mb": _SIZE_IN_MB}}
    contenders: dict[str, dict[str, Any]] = {
        "Inductor": {},
        "Optimus": {"options": optimus_fp8_options(_SIZE_IN_MB)},
        "graphopt": {"backend": "graphopt", "options": fp8},
    }
    if options.stock_kernels:
        contenders = {
            "aot_eager": {"backend": "aot_eager"},
            "graphopt": {"backend": "graphopt_eager", "options": fp8},
        }
    print(f"{'':22}{'saved MB':>9}{'less by':>8}{'error':>9}{'NaN':>6}{'peak MB':>9}{'time':>8}")
    for name in options.models:
        report(name, contenders, options.seconds)


if __name__ == "__main__":
    main()
