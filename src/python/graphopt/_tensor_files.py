"""A graph's weights and inputs, to and from safetensors. The core reads, writes and checks them."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphopt import _core
from graphopt._arguments import constant_name, find_constant

Path = str | os.PathLike[str]


def save_with_tensors(
    json_text: str, path: Path, values: Mapping[str, Any], weights: Path | None, inputs: Path | None
) -> None:
    """`values` are by the names of their placeholders."""
    stored = {name: _as_bytes(name, value) for name, value in values.items()}
    _core.save_with_tensors(json_text, path, stored, weights, inputs)


def load_tensors(
    json_text: str,
    nodes: Mapping[str, Any],
    weights: Path | None,
    inputs: Path | None,
    allow_extra_weights: bool,
) -> dict[str, Any]:
    """By the names of their nodes, and as those take them. On a CPU they map the files."""
    stored = _core.load_tensors(json_text, weights, inputs, allow_extra_weights)
    return {name: _as_value(nodes[name], *parts) for name, parts in stored.items() if name in nodes}


def _as_bytes(name: str, value: Any) -> tuple[str, list[int], Tensor]:
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if (
        type(value) not in (Tensor, torch.nn.Parameter)
        or value.is_meta
        or value.layout != torch.strided
    ):
        raise ValueError(f"{name!r} has no dense data to save")
    flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # The stride of a lone element may be anything, which `view` refuses.
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    return constant_name(value.dtype), list(value.shape), data


def _as_value(node: Mapping[str, Any], name: str, shape: list[int], data: Tensor) -> Any:
    dtype, wanted = find_constant("dtype", name), node["type"]
    tensor = data.view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)
    if "shape" not in wanted:
        return tensor.item()
    tensor = tensor.to(wanted.get("device", "cpu"))
    if "strides" in wanted:
        tensor = with_recorded_strides(tensor, wanted)
    return tensor.requires_grad_(wanted.get("requires_grad", False))


def with_recorded_strides(tensor: Tensor, wanted: Mapping[str, Any]) -> Tensor:
    """A copy, laid out as the type says. Symbolic strides are taken to leave no gaps."""
    strides = wanted["strides"]
    if all(isinstance(stride, int) for stride in strides):
        once = tuple(slice(None) if stride else slice(0, 1) for stride in strides)
        copy = tensor.new_empty_strided(tensor.shape, strides)
        copy[once] = tensor[once]
        return copy
    # The more sizes a stride is the product of, the further out its axis lies.
    depths = [(0, s) if isinstance(s, int) else (1 + s.count("*"), len(s)) for s in strides]
    order = sorted(range(tensor.ndim), key=depths.__getitem__, reverse=True)
    copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)
