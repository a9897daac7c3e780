"""Writes FX graphs as self-contained programs in the graph format."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphopt._aot import Pair
from graphopt._example_values import example_value
from graphopt._graph_writer import GraphWriter, Json, Tables, alias_groups
from graphopt._inputs import Input
from graphopt._modes import ModeState
from graphopt._types import is_dense

# Larger constants are weights in all but name, and become placeholders.
_MAX_INLINE_ELEMENTS = 256


@dataclass(frozen=True)
class Export:
    document: Json
    inputs: list[Any]  # One for each placeholder.
    supplied: dict[str, Any]
    shape_env: ShapeEnv | None
    notes: Json = field(default_factory=dict)  # On the model, for the document's `meta`.


def export_graph(
    module: GraphModule,
    inputs: Sequence[Input],
    module_paths: Mapping[int, str],
    stage: str,
    state: ModeState,
) -> Export:
    tables = Tables(stage, module_paths)
    writer = _ProgramWriter(tables, module, state, inputs)
    values = writer.lift_large_constants() + [source.tensor for source in inputs]
    return Export(tables.document(writer.graph), values, tables.supplied, tables.types.shape_env)


def export_pair(pair: Pair, inputs: Sequence[Input], module_paths: Mapping[int, str]) -> Export:
    tables = Tables("post_grad", module_paths)
    forward = _ProgramWriter(tables, pair.forward, ModeState(), inputs)
    backward = _ProgramWriter(tables, pair.backward, ModeState())
    constants = forward.lift_large_constants()
    backward.nodes[-1]["args"][0][:0] = [None] * len(constants)
    body = {
        "forward": forward.graph,
        "backward": backward.graph,
        "saved": [
            {"forward": forward.name_of(value), "backward": backward.name_of(placeholder)}
            for value, placeholder in pair.saved
        ],
        "tangents": [node and backward.name_of(node) for node in pair.tangents],
    }
    values = constants + [source.tensor for source in inputs]
    return Export(tables.document(body), values, tables.supplied, tables.types.shape_env)


class _ProgramWriter(GraphWriter):
    """Writes one graph into `graph`. Without `inputs`, placeholders are described by FX alone."""

    def __init__(
        self,
        tables: Tables,
        module: GraphModule,
        state: ModeState,
        inputs: Sequence[Input] | None = None,
    ) -> None:
        super().__init__(tables, module, state)
        self._large_constants: dict[str, Tensor] = {}
        self.graph: Json = {"nodes": self.nodes}
        self._write_placeholders(module.graph.find_nodes(op="placeholder"), inputs)
        self._write_body()

    def lift_large_constants(self) -> list[Tensor]:
        """Turns them into the first placeholders, and returns their values."""
        for written in self.nodes:
            if written["name"] in self._large_constants:
                del written["value"]
                written |= {"op": "placeholder", "role": "buffer"}
        self.nodes.sort(key=lambda written: written["name"] not in self._large_constants)
        return list(self._large_constants.values())

    def _write_placeholders(self, nodes: list[Node], inputs: Sequence[Input] | None) -> None:
        values = [i.tensor for i in inputs] if inputs else [example_value(n) for n in nodes]
        groups = alias_groups(values)
        for position, node in enumerate(nodes):
            written: Json = {"name": node.name, "op": "placeholder"}
            if inputs:
                source = inputs[position]
                written["name"] = self._renamed[node] = self._fresh_name(source.path)
                written |= {"target": source.path, "role": source.role}
            if position in groups:
                written["alias_group"] = groups[position]
            self.nodes.append(written | {"type": self._type(node)})

    def _write_attribute(self, node: Node) -> Json:
        value = operator.attrgetter(str(node.target))(self.module)
        if isinstance(value, GraphModule):
            state = self._modes.state_inside(next(iter(node.users), node))
            subgraph = _ProgramWriter(self.tables, value, state)
            self.graph.setdefault("subgraphs", {})[node.target] = subgraph.graph
            return {"target": node.target, "type": "unknown"}
        if not (isinstance(value, Tensor) and is_dense(value)):
            return {"target": self.tables.supply(value), "type": "unknown"}
        if value.numel() > _MAX_INLINE_ELEMENTS or not value.is_contiguous():
            self._large_constants[node.name] = value
        return {
            "target": node.target,
            "type": self.tables.types.write(value, requires_grad=False),
            "value": self._encode(value.reshape(-1).tolist()),
        }
