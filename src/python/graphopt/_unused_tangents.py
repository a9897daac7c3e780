"""Runs a backward graph for a loss that leaves some results out.

Eager PyTorch never runs what follows from such results alone. Fed with zeros, that part would turn
a gradient of None into zeros, and an infinite derivative into NaN. So what it computes is dropped.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate, map_arg

from graphopt._modes import disable_autocast, preserve_modes

aten = torch.ops.aten

# They take no values from their first operand.
_READS_ONLY_SHAPE = {
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like, aten.sym_size),
    *(aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros),
}


def run_without(backward: GraphModule, inputs: list[Any], is_used: Sequence[bool]) -> Any:
    """The graph pops its inputs. The last of them are the tangents, with zeros for the unused."""
    pops = backward.graph.find_nodes(op="placeholder")[0].users
    is_needed = dict(zip(pops, reversed(is_used), strict=False))
    zeros = {node for node, needed in is_needed.items() if not needed}
    for node in backward.graph.nodes:
        sources = [is_needed[operand] for operand in node.all_input_nodes if operand in is_needed]
        if sources and getattr(node.target, "overloadpacket", None) not in _READS_ONLY_SHAPE:
            is_needed[node] = any(sources)
        is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
        if is_view and node.args[0] in zeros:
            zeros.add(node)
    dropped = {node for node, needed in is_needed.items() if not needed}
    with preserve_modes():
        disable_autocast()
        return _Dropping(backward, dropped, zeros).run(inputs)


class _Dropping(Interpreter):
    """The dropped nodes still run, since the others need their shapes."""

    def __init__(self, module: GraphModule, dropped: set[Node], zeros: set[Node]) -> None:
        super().__init__(module)
        self._dropped, self._zeros = dropped, zeros

    def run_node(self, n: Node) -> Any:
        if n.op == "output":
            return map_arg(n.args[0], lambda g: None if g in self._dropped else self.env[g])
        result = super().run_node(n)
        if n in self._dropped and n not in self._zeros and not self._dropped.issuperset(n.users):
            return map_aggregate(result, _cleared)
        return result


def _cleared(value: Any) -> Any:
    return torch.zeros_like(value) if isinstance(value, Tensor) else value
