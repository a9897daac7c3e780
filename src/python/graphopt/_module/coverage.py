"""Warns when a backward gives zeros to a packed weight whose gradient would have been None."""

import collections
import functools
import operator
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from graphopt._example_values import example_value
from graphopt._graph_writer import tensors

if TYPE_CHECKING:
    from graphopt._module.packs import Layout

# Looking at the gradients costs time, and the same loss soon gives the same answer.
_LOOKS_PER_LOSS = 4


def members_reaching_outputs(graph: Graph, bits: Mapping[Node, int]) -> list[int]:
    """A set of members is an integer with one bit for each. Paths through writes are missed."""
    reached: dict[Node, int] = {}
    for node in graph.nodes:
        sets = (reached[operand] for operand in node.all_input_nodes)
        members = functools.reduce(operator.or_, sets, bits.get(node, 0))
        passes_gradient = any(tensor.requires_grad for tensor in tensors(example_value(node)))
        reached[node] = members if passes_gradient else 0
    outputs: Any = graph.output_node().args[0]
    return [reached[output] for output in outputs]


class Coverage:
    """Collects the members that a backward reaches, and looks at the others when it ends."""

    def __init__(self, layout: "Layout") -> None:
        self._layout = layout
        self._backward = -1
        self._reached = 0
        self._looks: collections.Counter[int] = collections.Counter()
        self._has_warned = False

    def watch(self, tensor: Tensor, members: int) -> None:
        if self._has_warned or tensor.grad_fn is None:
            return
        position = tensor.output_nr

        def note(gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[position] is not None:
                self._note(members)

        tensor.grad_fn.register_prehook(note)

    def _note(self, members: int) -> None:
        if self._backward != (backward := torch._C._current_graph_task_id()):
            self._backward, self._reached = backward, 0
            torch.autograd.Variable._execution_engine.queue_callback(self._look)
        self._reached |= members

    def _look(self) -> None:
        self._looks[self._reached] += 1
        if self._looks[self._reached] > _LOOKS_PER_LOSS:
            return
        for member in self._layout.members():
            gradient = member.pack.parameter.grad
            if self._reached >> member.index & 1 or gradient is None or member.cut(gradient).any():
                continue
            self._has_warned = True
            warnings.warn(
                f"this backward left out '{member.path}', which gets zeros from its pack where "
                "eager PyTorch leaves None, so weight decay and momentum will still move it; name "
                "such parameters in optimize_module's exclude=, or keep them apart with group_by=",
                stacklevel=1,
            )
            return
