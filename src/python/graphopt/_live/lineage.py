"""Finds which node of the optimized pre-grad graph each post-grad node was traced from."""

import collections
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from graphopt._example_values import example_value, picked_result

aten = torch.ops.aten


class Source(NamedTuple):
    node: str  # As the core knows it.
    rule: str = "forward"


class Lineage:
    """Remembers a pre-grad graph by names alone, so it keeps none of its tensors alive."""

    def __init__(self, graph: Graph, values: Mapping[str, Any]) -> None:
        """`values` are the graph's nodes, by the names that the core knows them under."""
        self._graph_id = id(graph)
        names = self._names = {node.name: node.name for node in graph.nodes}
        names |= {v.name: name for name, v in values.items() if isinstance(v, Node)}
        self._inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self._output = graph.output_node().name
        self._picks: dict[tuple[str, Any], str] = {}
        self._concat_starts: dict[str, dict[int, int]] = {}  # From an operand's start to its place.
        self._callers: dict[int, str] = {}  # By the id of a subgraph, however deep.
        for node in graph.nodes:
            if pick := picked_result(node):
                self._picks[names[pick[0].name], pick[1]] = names[node.name]
            elif node.target in (aten.stack.default, aten.cat.default):
                self._concat_starts[names[node.name]] = _starts_of(node)
            elif node.op == "get_attr" and node.users:
                caller = names[next(iter(node.users)).name]
                self._callers |= dict.fromkeys(_subgraph_ids(node), caller)

    def traces(self, graphs: Mapping[str, Graph]) -> Iterator[tuple[str, str, str, str, int, int]]:
        """For `_core.Artifacts.add`. `graphs` is one graph, or a forward and then its backward."""
        by_name: dict[str, Source] = {}  # A saved value has one name in both graphs.
        by_step: dict[Any, Source] = {}
        for title, graph in graphs.items():
            for node in graph.nodes:
                if not _is_derivative(node) and (found := self._source_of(node)):
                    by_name[node.name] = found
                    rule = "backward" if found.rule == "forward" else found.rule
                    for step in _steps_of(node):
                        by_step.setdefault(step, Source(found.node, rule))
            for node in graph.nodes:
                source = by_name.get(node.name) or self._infer(node, title, by_name, by_step)
                if source:
                    by_name[node.name] = source
                    yield title, node.name, *source, *self._slice_of(node, source)

    def _infer(
        self, node: Node, title: str, by_name: Mapping[str, Source], by_step: Mapping[Any, Source]
    ) -> Source | None:
        if node.op == "placeholder":
            return Source(self._output, "backward") if title == "backward" else None
        if found := next(filter(None, map(by_step.get, _steps_of(node))), None):
            return found
        written = self._source_of(node)
        if written and written.rule == "inlined":
            return written
        if node.meta.get("stack_trace") and not _is_derivative(node):
            return None  # It has a line of its own to show.
        # A sum of gradients, or a helper of PyTorch's own, belongs with its operand.
        return next(filter(None, (by_name.get(each.name) for each in node.all_input_nodes)), None)

    def _source_of(self, node: Node) -> Source | None:
        if node.op == "output":
            return Source(self._output)
        if node.op == "placeholder":
            index = getattr(node.meta.get("desc"), "idx", len(self._inputs))
            return Source(self._inputs[index]) if index < len(self._inputs) else None
        # Passes since then have added sources of their own, in graphs of their own.
        sources = collections.deque(node.meta.get("from_node", ()))
        while sources:
            source = sources.popleft()
            if source.graph_id in self._callers:
                return Source(self._callers[source.graph_id], "inlined")
            if source.graph_id == self._graph_id and source.name in self._names:
                name = self._names[source.name]
                is_pick = node.target is operator.getitem
                return Source(self._picks.get((name, node.args[1]), name) if is_pick else name)
            sources += source.from_node
        return None

    def _slice_of(self, node: Node, source: Source) -> tuple[int, int]:
        """Which operand of a concat gets this gradient, and how many there are."""
        places = self._concat_starts.get(source.node, {}) if _is_derivative(node) else {}
        is_slice = node.target in (aten.select.int, aten.slice.Tensor) and len(node.args) > 2
        if is_slice and isinstance(start := node.args[2], int) and start in places:
            return places[start], len(places)
        return 0, 0


def _starts_of(concat: Node) -> dict[int, int]:
    operands: Any = concat.args[0]
    axis: Any = concat.args[1] if len(concat.args) > 1 else 0
    shapes = [getattr(example_value(operand), "shape", None) for operand in operands]
    is_cat = concat.target is aten.cat.default
    lengths = [shape[axis] if is_cat and shape and len(shape) > axis else 1 for shape in shapes]
    if not all(isinstance(length, int) for length in lengths):
        return {}
    return {start: i for i, start in enumerate(itertools.accumulate([0, *lengths[:-1]]))}


def _is_derivative(node: Node) -> bool:
    return node.op == "call_function" and node.meta.get("partitioner_tag") == "is_backward"


def _steps_of(node: Node) -> list[Any]:
    """A derivative has its call's line and number, though later calls may share the number."""
    line = node.meta.get("stack_trace")
    return [(line, node.meta.get("seq_nr", node.name)), *([line] if line else [])]


def _subgraph_ids(attribute: Node) -> list[int]:
    value = operator.attrgetter(str(attribute.target))(attribute.graph.owning_module)
    modules = value.modules() if isinstance(value, GraphModule) else ()
    return [id(module.graph) for module in modules if isinstance(module, GraphModule)]
