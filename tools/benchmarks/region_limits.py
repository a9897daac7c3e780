"""Measures regions against the machine: the share of a core's peak, threads, and real memory."""

import argparse
import ctypes
import functools
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from peers import Step, training_step
from regions import build, kept, packed
from timing import take_turns
from workloads.models import MODELS

_ROUNDS = 15
_SMALL_BATCH, _LARGE_BATCH = 32, 4096


def load_peak() -> Callable[[], float]:
    """A call that only multiplies and adds in registers, and returns its flops."""
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        source = Path(__file__).with_name("fma_peak.cc")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library.name], check=True)
        function = ctypes.CDLL(library.name).MultiplyAndAdd
    function.restype = ctypes.c_double
    return functools.partial(function, ctypes.c_float(0.5))


def ratio(first: Step, second: Step, seconds: float) -> float:
    return statistics.median(a / b for a, b in take_turns([first, second], seconds, _ROUNDS))


@torch.no_grad()
def share_of_peak(name: str, batch: int, peak: Callable[[], float], seconds: float) -> float:
    model, inputs = build(name, batch)
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    step = functools.partial(kept(model.eval(), inputs), *inputs)
    return float(counter.get_total_flops() / peak() * ratio(peak, step, seconds))


def gain_of_two_threads(name: str, trains: bool, seconds: float) -> float:
    model, inputs = build(name, _LARGE_BATCH)

    def step_on(threads: int) -> Step:
        torch.set_num_threads(threads)
        ours = kept(model, inputs)
        step = training_step(ours, ours, inputs, False) if trains else lambda: ours(*inputs)

        def run() -> None:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            step()

        return run

    with torch.set_grad_enabled(trains):
        gain = ratio(step_on(1), step_on(2), seconds)
    torch.set_num_threads(1)
    return gain


class _Idle(torch.autograd.Function):
    """Computes nothing, and hands each parameter the gradient that it had."""

    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor], *parameters: Any) -> torch.Tensor:
        ctx.gradients = gradients
        return torch.zeros(1)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        return None, *map(torch.Tensor.detach, ctx.gradients)


def share_of_idle_step(name: str, optimize: Callable[..., Any], seconds: float) -> float:
    """How much of a small step autograd and the optimizer would take for any forward."""
    model, inputs = build(name, _SMALL_BATCH)
    ours = optimize(model, inputs)
    step = training_step(ours, ours, inputs, updates=True)
    idle = optimize(model, inputs)
    idle(*inputs).sum().backward()
    operands = [each.grad for each in idle.parameters()], *idle.parameters()
    return ratio(training_step(_Idle.apply, idle, operands, updates=True), step, seconds)


def step_bytes(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> int:
    """What a first step adds to the process's resident memory, at its peak."""

    def read(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])

    step = training_step(model, model, inputs, updates=False)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = read("VmRSS")
    step()
    return read("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    peak = load_peak()
    print(
        "model          peak at 512, 4096   two threads: inference, training   step MB: eager, ours"
        "   idle step: kept, packed"
    )
    for name in options.models:
        model, inputs = build(name, _LARGE_BATCH)
        memory = [step_bytes(each, inputs) / 1e6 for each in (kept(model, inputs), model)][::-1]
        shares = [share_of_peak(name, batch, peak, options.seconds) for batch in (512, 4096)]
        gains = [gain_of_two_threads(name, trains, options.seconds) for trains in (False, True)]
        print(
            f"{name:14}{shares[0]:12.0%}{shares[1]:6.0%}{gains[0]:24.2f}x{gains[1]:9.2f}x", end=""
        )
        idle = [share_of_idle_step(name, each, options.seconds) for each in (kept, packed)]
        print(f"{memory[0]:17.1f}{memory[1]:6.1f}{idle[0]:18.0%}{idle[1]:8.0%}", flush=True)


if __name__ == "__main__":
    main()
