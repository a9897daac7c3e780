"""`calibrate`: measures the cost model's figures, each from calls that isolate it."""

import functools
import json
import os
import platform
from typing import Any

import torch

from graphopt import _core
from graphopt._gpu import allows_tf32, describe_gpu
from graphopt._timing import median_seconds

aten = torch.ops.aten


def calibrate(
    path: str | os.PathLike[str] = "graphopt-target.yaml", *, device: torch.device | str = "cpu"
) -> dict[str, float]:
    """Measures a device, writes a file for the option `target`, and returns the measured figures.

    On a CPU it uses as many threads as PyTorch is set to.
    """
    device = torch.device(device)
    target: dict[str, Any]
    if device.type == "cuda":
        target = describe_gpu(device)
    elif device.type == "cpu":
        summary = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
        target = {"summary": summary, "base": "cpu", "measured": {}}
    else:
        raise ValueError(f"calibrate measures 'cpu' or 'cuda', not '{device}'")
    with torch.cuda.device(device if device.type == "cuda" else -1):  # The one that timing awaits.
        figures = _measure(device, target["measured"].get("cache_bytes", 2 << 20))
    target["name"] = os.path.splitext(os.path.basename(path))[0]
    target["measured"] |= {key: float(f"{figure:.3g}") for key, figure in figures.items()}
    _core.save_target(json.dumps(target), os.fspath(path))
    return target["measured"]


def _measure(device: torch.device, cache_bytes: int) -> dict[str, float]:
    is_cpu = device.type == "cpu"
    generator = torch.Generator(device)

    def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def seconds(op: Any, *args: Any) -> float:
        return median_seconds(functools.partial(op, *args))

    x = tensor(16, 8)
    call = seconds(aten.add.Tensor, x, x)

    def beyond_call(op: Any, *args: Any) -> float:
        whole = seconds(op, *args)
        return max(whole - call, whole / 10)  # Under load, a longer call may measure shorter.

    cached, large = tensor(cache_bytes // 32), tensor(4 * cache_bytes if is_cpu else cache_bytes)
    side, dtype = (512, torch.float32) if is_cpu else (4096, torch.bfloat16)
    square = tensor(side, side, dtype=dtype)
    figures = {
        "call_seconds": call,
        "view_seconds": seconds(aten.permute.default, x, [1, 0]),
        "item_seconds": beyond_call(aten.cat.default, [tensor(8)] * 64) / 63,
        "memory_bytes_per_second": 2 * large.nbytes / beyond_call(aten.relu.default, large),
        "flops_per_second": 2 * side**3 / beyond_call(aten.mm.default, square, square),
    }
    if not is_cpu:  # There the rest would be hidden behind the launch.
        wide, name = square.float(), "tf32" if allows_tf32() else "float32"
        rate = 2 * side**3 / beyond_call(aten.mm.default, wide, wide)
        return figures | {f"{name}_flops_per_second": rate}
    rows = beyond_call(aten.sum.dim_IntList, tensor(512, 16, 16), [1])
    matrices = beyond_call(aten.bmm.default, tensor(512, 1, 32), tensor(512, 32, 16))
    terms = beyond_call(aten.bmm.default, tensor(512, 1, 16), tensor(512, 16, 16))
    return figures | {
        "cache_bytes_per_second": 2 * cached.nbytes / beyond_call(aten.relu.default, cached),
        "row_seconds": rows / (512 * 16),
        "matrix_seconds": matrices / 512,
        "plain_term_seconds": terms / (512 * 16 * 16),
    }
