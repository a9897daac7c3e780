"""The bytes that each CPU cast reads and writes in a second, beside a copy and compiled PyTorch."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from graphopt import _core
from graphopt._casts import kernels
from timing import median_seconds

Step = Callable[[], Any]

_CASTS: dict[str, dict[str, Any]] = {
    "MXFP8 by rows": {"format": "mxfp8_e4m3"},
    "MXFP8 by rows, swizzled": {"format": "mxfp8_e4m3", "swizzled": True},
    "MXFP8 by columns": {"format": "mxfp8_e4m3", "scaling": "column"},
    "MXFP8 by both": {"format": "mxfp8_e4m3", "scaling": "both"},
    "e4m3fn by row": {"format": "e4m3fn"},
    "e4m3fn by tensor": {"format": "e4m3fn", "scaling": "tensor"},
}
_DATA: dict[str, Callable[[int], Tensor]] = {
    "normal": lambda size: torch.randn(size, size),
    # Most blocks then hold results that are subnormal, or that round to zero.
    "heavy-tailed": lambda size: torch.randn(size, size) * torch.randn(size, size).mul(4).exp(),
}


def mxfp8_in_pytorch(x: Tensor) -> tuple[Tensor, Tensor]:
    """As cheap as it can be written: integers for the scale, and no care for infinities."""
    blocks = x.unflatten(-1, (-1, 32)).float()
    largest = blocks.abs().amax(-1, keepdim=True)
    exponents = ((largest.view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp_min(0)
    data = (blocks * (254 - exponents << 23).view(torch.float32)).to(torch.float8_e4m3fn)
    return data.flatten(-2), exponents.squeeze(-1).to(torch.uint8)


def mxfp8_in_torchao(x: Tensor) -> tuple[Tensor, Tensor]:
    scales, data = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    return data, scales


_PEERS = {"torchao": mxfp8_in_torchao, "leanest": mxfp8_in_pytorch}


def with_instruction_set(name: str, step: Step) -> Step:
    index = _core.instruction_sets().index(name)

    def run() -> None:
        kernels.instruction_set = index
        step()
        kernels.instruction_set = 0

    return run


def report_touched(x: Tensor, sets: Sequence[str], seconds: float) -> None:
    """The peer is the faster of PyTorch's copy and the C library's, in turns with each cast."""
    wide = torch.zeros_like(x)
    target, source = [tensor.view(torch.uint8).numpy() for tensor in (wide, x)]
    copies: list[Step] = [lambda: wide.copy_(x), lambda: numpy.copyto(target, source)]

    def report(name: str, way: str, step: Step, others: Sequence[Tensor]) -> None:
        times = median_seconds([*copies, *(with_instruction_set(s, step) for s in sets)], seconds)
        copy = 2 * x.nbytes / min(times[: len(copies)])
        rates = [sum(t.nbytes for t in (x, *others)) / time for time in times[len(copies) :]]
        cells = "".join(f"{rate / 1e9:8.1f}{rate / copy:6.2f}x" for rate in rates)
        print(f"{way:11}{name:25}{copy / 1e9:6.1f}{cells}", flush=True)

    print(f"{'GB/s, into touched memory':36}{'copy':>6}" + "".join(f"{s:>15}" for s in sets))
    for name, how in _CASTS.items():
        out = [t.clone() for t in graphopt.quantize(x, **how)]  # On small pages, like the copy's.
        store = functools.partial(graphopt.quantize, x, **how, out=out)
        report(name, "quantize", store, out)
        if how.get("scaling") == "tensor":  # No code is known until the whole tensor has been read.
            report("  counting both reads", "quantize", store, [x, *out])
        if len(out) == 2:
            back = {key: value for key, value in how.items() if key != "format"}
            restore = functools.partial(graphopt.dequantize, out[0], out[1], **back, out=wide)
            report(name, "dequantize", restore, out)


def report_fresh(x: Tensor, backend: str, sets: Sequence[str], seconds: float) -> None:
    ours = functools.partial(graphopt.quantize, x, "mxfp8_e4m3")
    steps = [with_instruction_set(name, ours) for name in sets]
    print(f"{'MXFP8 by rows, ms, fresh memory':36}{'peer':>6}")
    for name, function in _PEERS.items():
        peer = functools.partial(torch.compile(function, backend=backend, fullgraph=True), x)
        for got, want in zip(ours(), peer(), strict=True):
            assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))
        theirs, *times = median_seconds([peer, *steps], seconds)
        cells = "".join(f"{time * 1e3:8.1f}{theirs / time:6.1f}x" for time in times)
        print(f"{name + ', compiled':36}{theirs * 1e3:6.0f}{cells}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="of each side of the matrix")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--data", nargs="+", choices=_DATA, default=list(_DATA))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peer", default="inductor", help="the backend that compiles PyTorch's")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent timing each line")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    sets = _core.instruction_sets()[:2]
    for name in options.data:
        dtype = getattr(torch, options.dtype)
        x = (
            _DATA[name](options.size)
            .clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
            .to(dtype)
        )
        print(f"\n{name} {options.dtype}, {options.size} by {options.size}")
        report_touched(x, sets, options.seconds)
        report_fresh(x, options.peer, sets, options.seconds)


if __name__ == "__main__":
    main()
