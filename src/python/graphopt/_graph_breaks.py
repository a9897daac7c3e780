"""Finds out whether a graph has its training step, and so the memory budget, to itself."""

import traceback
import warnings
from pathlib import Path

import torch
from torch.fx import GraphModule

from graphopt._options import Options

_PYTORCH = Path(torch.__file__).parent


def noting_graph_breaks(options: Options, module: GraphModule) -> Options:
    """For a backend, while Dynamo is calling it."""
    reason = getattr(module, "compile_subgraph_reason", None)
    ends_in_break = bool(reason and reason.graph_break)
    if not options.has_memory_budget or not (ends_in_break or _has_uncompiled_caller()):
        return options
    if torch.is_grad_enabled() and options.settings["memory_budget"] != "min":
        warnings.warn(
            "graphopt: the step has a graph break, and no graph can tell what the others hold, so "
            "each takes its least memory, as with memory_budget='min'. Without the break a faster "
            "plan may fit; fullgraph=True shows its cause",
            stacklevel=1,
        )
    return options.as_part_of_step()


def _has_uncompiled_caller() -> bool:
    """Whether the user's code stands between `torch.compile`'s wrapper and Dynamo's compiler.

    Dynamo inlines what a function calls, so it starts on a callee only after a break.
    """
    is_users = False
    for frame, _ in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if file == _PYTORCH / "_dynamo" / "convert_frame.py":
            is_users = False  # All so far was compiling.
        elif frame.f_code.co_name == "compile_wrapper":
            return is_users
        is_users |= not file.is_relative_to(_PYTORCH)
    return False
