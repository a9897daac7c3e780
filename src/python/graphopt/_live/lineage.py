"""Finds which node of the optimized pre-grad graph each post-grad node was traced from."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import Graph, Node

Trace = tuple[str, str, str, str]  # As `_core.Artifacts.add` takes them.


class Lineage:
    """Remembers a pre-grad graph by names alone, so it keeps none of its tensors alive."""

    def __init__(self, graph: Graph, values: Mapping[str, Any]) -> None:
        """`values` are the graph's nodes, by the names that the core knows them under."""
        self._graph_id = id(graph)
        self._names = {node.name: node.name for node in graph.nodes}
        self._names |= {v.name: name for name, v in values.items() if isinstance(v, Node)}
        self._inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self._output = graph.output_node().name

    def traces(self, graphs: Mapping[str, Graph]) -> Iterator[Trace]:
        """`graphs` is one graph, or a forward and then its backward."""
        by_name: dict[str, set[str]] = {}  # A saved value has one name in both graphs.
        by_step: dict[Any, set[str]] = {}
        for title, graph in graphs.items():
            for node in graph.nodes:
                if not _is_derivative(node) and (source := self._source_of(node)):
                    by_name[node.name] = {source}
                    by_step.setdefault(_step_of(node), {source})
            for node in graph.nodes:
                is_derivative = _is_derivative(node)
                if is_derivative:
                    by_name[node.name] = by_step.get(_step_of(node), set())
                if not by_name.get(node.name):  # PyTorch's own passes keep no record of some.
                    inherited = (by_name[operand.name] for operand in node.all_input_nodes)
                    by_name[node.name] = next(filter(None, inherited), set())
                    if title == "backward" and node.op == "placeholder":
                        by_name[node.name], is_derivative = {self._output}, True
                for source in sorted(by_name[node.name]):
                    yield title, node.name, source, "backward" if is_derivative else "forward"

    def _source_of(self, node: Node) -> str | None:
        if node.op == "output":
            return self._output
        if node.op == "placeholder":
            index = getattr(node.meta.get("desc"), "idx", len(self._inputs))
            return self._inputs[index] if index < len(self._inputs) else None
        # Passes since then have added sources of their own, in graphs of their own.
        sources = collections.deque(node.meta.get("from_node", ()))
        while sources:
            source = sources.popleft()
            if source.graph_id == self._graph_id and source.name in self._names:
                return self._names[source.name]
            sources += source.from_node
        return None


def _is_derivative(node: Node) -> bool:
    return node.op == "call_function" and node.meta.get("partitioner_tag") == "is_backward"


def _step_of(node: Node) -> Any:
    """A derivative has its call's number, and so do later calls that take no gradient."""
    return node.meta.get("seq_nr", node.name), node.meta.get("stack_trace")
