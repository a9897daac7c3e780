"""Finds the user's line and module behind each node, and lists each distinct one once."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in .*(?:\n {4}(.*))?', re.MULTILINE)
_OUR_FOLDER = os.path.dirname(__file__) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class LocationTable:
    def __init__(self, module_paths: Mapping[int, str]) -> None:
        self._module_paths = module_paths
        self._indices: dict[tuple[tuple[str, Any], ...], int] = {}

    def locations(self) -> list[dict[str, Any]]:
        return [dict(fields) for fields in self._indices]

    def index_of(self, node: Node) -> int | None:
        fields = _users_frame(node.meta.get("stack_trace") or "")
        if module := self._module_of(node):
            fields += (("module", module),)
        return self._indices.setdefault(fields, len(self._indices)) if fields else None

    def _module_of(self, node: Node) -> str | None:
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        for key, (path, _) in reversed(stack.items()):
            module_id = key.partition("@")[0]  # The suffix counts calls to one module.
            if not module_id.isdigit():  # Export keys its stacks by name, and has the real paths.
                return str(path)
            if not self._module_paths:  # As in `L['self'].layers.0`.
                return str(path).partition(".")[2]
            if int(module_id) in self._module_paths:
                return self._module_paths[int(module_id)]
        return None


def frames_of(node: Node) -> list[tuple[str, int]]:
    """The file and line of each call that led to the node."""
    trace = node.meta.get("stack_trace") or ""
    return [(file, int(line)) for file, line, _ in _FRAME.findall(trace)]


def users_line(node: Node) -> str:
    frame = dict(_users_frame(node.meta.get("stack_trace") or ""))
    return f"{frame.get('file', '?')}:{frame.get('line', '?')}"


@functools.lru_cache(maxsize=1024)
def _users_frame(stack_trace: str) -> tuple[tuple[str, Any], ...]:
    """The innermost frame outside PyTorch. A model such as a bare `nn.Linear` has none."""
    for file, line, code in reversed(_FRAME.findall(stack_trace)):
        if not file.startswith((_OUR_FOLDER, _TORCH_FOLDER)):
            place = (("file", file), ("line", int(line)))
            return (*place, ("code", code.strip())) if code else place
    return ()
