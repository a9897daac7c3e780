"""The one way in which tests and benchmarks count a graph's calls."""

import operator
from typing import Any

from torch.fx import GraphModule


def calls_in(module: GraphModule) -> list[Any]:
    """The targets of its calls, besides `getitem` with an integer, which mostly picks a result."""
    return [
        node.target
        for node in module.graph.nodes
        if node.op.startswith("call_")
        and not (node.target is operator.getitem and isinstance(node.args[1], int))
    ]
