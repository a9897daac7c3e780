"""One training step of bf16 models under `torch.compile`, with saved activations in FP8."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from timing import take_turns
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


def report(name: str, contenders: dict[str, dict[str, Any]], count: int) -> None:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, (x,) = FP8_FAMILIES[name]()
    exact = training_step(functools.partial(model, x), model, [x]).gradient
    calls = [torch.compile(model, fullgraph=True, **settings) for settings in contenders.values()]
    measured = [training_step(functools.partial(call, x), model, [x]) for call in calls]

    def step(call: Callable[..., Any]) -> Any:
        return torch.autograd.grad(loss_of(call(x)[0], x), list(model.parameters()))

    steps = [functools.partial(step, call) for call in calls]
    rounds = take_turns(steps, 0, count)
    ratios = [statistics.median(times[i] / times[0] for times in rounds) for i in range(len(steps))]
    for contender, result, run, ratio in zip(contenders, measured, steps, ratios, strict=True):
        print(
            f"{name:12}{contender:24}{result.saved_bytes / 1e6:9.2f}"
            f"{measured[0].saved_bytes / result.saved_bytes:7.2f}x"
            f"{relative_error(result.gradient, exact):9.4f}"
            f"{result.gradient.isnan().float().mean():6.0%}"
            f"{peak_bytes(run) / 1e6:9.2f}{ratio:7.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FP8_FAMILIES, default=list(FP8_FAMILIES))
    parser.add_argument("--stock-kernels", action="store_true", help="generate no code")
    parser.add_argument("--variants", action="store_true", help="also try two other options")
    parser.add_argument("--rounds", type=int, default=101, help="steps timed of each contender")
    options = parser.parse_args()
    torch.set_num_threads(1)

    backend = "graphopt_eager" if options.stock_kernels else "graphopt"

    def ours(**settings: bool) -> dict[str, Any]:
        fp8 = {"size_in_mb": _SIZE_IN_MB, **settings}
        return {"backend": backend, "options": {"strict": True, "activation_quantization": fp8}}

    contenders: dict[str, dict[str, Any]] = (
        {"graphopt without FP8": {"backend": backend}}
        if options.stock_kernels
        else {"Inductor": {}, "Optimus": {"options": optimus_fp8_options(_SIZE_IN_MB)}}
    )
    contenders["graphopt"] = ours()
    if options.variants:
        contenders["  use_kernels=false"] = ours(use_kernels=False)
        contenders["  repeat_attention=true"] = ours(repeat_attention=True)
    print(f"{'':36}{'saved MB':>9}{'less by':>8}{'error':>9}{'NaN':>6}{'peak MB':>9}{'time':>8}")
    for name in options.models:
        report(name, contenders, options.rounds)


if __name__ == "__main__":
    main()
