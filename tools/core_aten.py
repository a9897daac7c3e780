"""The Core ATen operators of the installed PyTorch."""

from typing import Any

import torch


def core_operators() -> list[Any]:
    """Sorted by name."""
    names = torch._C._dispatch_get_all_op_names()
    parts = [name.removeprefix("aten::").partition(".") for name in names if "aten::" in name]
    overloads = [getattr(getattr(torch.ops.aten, op), form or "default") for op, _, form in parts]
    return sorted((op for op in overloads if torch.Tag.core in op.tags), key=str)
