"""Finds the target for this machine's GPU."""

import json
from typing import Any

import torch

from graphopt import _core


def detect_gpu(folder: str) -> str | None:
    """The value of the option `gpu_target`: a name, or else a target in YAML."""
    if not torch.cuda.is_available():
        return None
    target = describe_gpu(torch.cuda.current_device())
    name = target["name"]
    is_known = name == target["base"] or name in _core.target_files(folder)
    return name if is_known else json.dumps(target)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def describe_gpu(device: torch.device | int) -> dict[str, Any]:
    """As a target file: its real limits, and for the rest the newest known GPU that is no newer."""
    gpu: Any = torch.cuda.get_device_properties(device)
    known = [int(name[3:]) for name in _core.built_in_targets() if name.startswith("sm_")]
    # AMD's version numbers say nothing of NVIDIA's features.
    capability = 0 if torch.version.hip else 10 * gpu.major + gpu.minor
    nearest = max((each for each in known if each <= capability), default=min(known))
    return {
        "name": f"sm_{capability}" if capability else gpu.gcnArchName.partition(":")[0],
        "summary": gpu.name,
        "base": f"sm_{nearest}",
        "measured": {
            "shared_memory_bytes": gpu.shared_memory_per_block_optin
            if capability
            else gpu.shared_memory_per_block,
            "max_warps": 1024 // gpu.warp_size,  # Every GPU's block has at most 1024 threads.
            "cache_bytes": gpu.L2_cache_size,
        },
        "assumed": {"has_fused_attention": capability >= 80},
    }
