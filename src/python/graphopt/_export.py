"""Writes FX graphs as documents in the graph format."""

import collections
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from graphopt._aot import Pair
from graphopt._arguments import constant_name, encode_argument
from graphopt._dynamo import Input
from graphopt._effects import declare_effects
from graphopt._example_values import example_value, picks_a_result
from graphopt._locations import LocationTable
from graphopt._modes import ModeState, ModeTracker
from graphopt._targets import target_name
from graphopt._types import TypeWriter, is_dense

Json = dict[str, Any]

# Larger constants are weights in all but name, and become placeholders.
_MAX_INLINE_ELEMENTS = 256


@dataclass(frozen=True)
class Export:
    document: Json
    inputs: list[Tensor]  # One for each placeholder.
    supplied: dict[str, Any]  # The objects that the document names and PyTorch lacks.


class Exporter:
    """Writes one program, and holds the tables that its graphs share."""

    def __init__(self, inputs: Sequence[Input], module_paths: Mapping[int, str]) -> None:
        self._inputs = inputs
        self._supplied: dict[str, Any] = {}
        self.types = TypeWriter()
        self.locations = LocationTable(module_paths)
        self.under_autograd = True

    def export_graph(self, module: GraphModule, stage: str, state: ModeState) -> Export:
        self.under_autograd = stage == "pre_grad"
        writer = _GraphWriter(self, module, state, self._inputs)
        constants = writer.lift_large_constants()
        return self._finish(stage, writer.graph, constants)

    def export_pair(self, pair: Pair) -> Export:
        self.under_autograd = False
        forward = _GraphWriter(self, pair.forward, ModeState(), self._inputs)
        backward = _GraphWriter(self, pair.backward, ModeState())
        constants = forward.lift_large_constants()
        backward.graph["nodes"][-1]["args"][0][:0] = [None] * len(constants)
        body = {
            "forward": forward.graph,
            "backward": backward.graph,
            "saved": [
                {"forward": forward.name_of(value), "backward": backward.name_of(placeholder)}
                for value, placeholder in pair.saved
            ],
            "tangents": [node and backward.name_of(node) for node in pair.tangents],
        }
        return self._finish("post_grad", body, constants)

    def supply(self, value: Any) -> str:
        """Names an object that `to_fx` cannot look up by itself."""
        named = value if hasattr(value, "__qualname__") else type(value)
        base = name = f"{named.__module__}.{named.__qualname__}"
        count = 1
        while self._supplied.setdefault(name, value) is not value:
            count += 1
            name = f"{base}_{count}"
        return name

    def _finish(self, stage: str, body: Json, constants: list[Tensor]) -> Export:
        tables = {"symbols": self.types.symbols(), "locations": self.locations.locations()}
        document = {"version": 1, "stage": stage} | {k: v for k, v in tables.items() if v} | body
        return Export(document, constants + [i.tensor for i in self._inputs], self._supplied)


class _GraphWriter:
    """Writes one graph into `graph`. Without `inputs`, placeholders are described by FX alone."""

    def __init__(
        self,
        exporter: Exporter,
        module: GraphModule,
        state: ModeState,
        inputs: Sequence[Input] | None = None,
    ) -> None:
        self._exporter = exporter
        self._module = module
        self._modes = ModeTracker(state)
        self._taken = {node.name for node in module.graph.nodes}
        self._renamed: dict[Node, str] = {}
        self._large_constants: list[tuple[Json, Tensor]] = []
        self._nodes: list[Json] = []
        self.graph: Json = {"nodes": self._nodes}

        self._write_placeholders(module.graph.find_nodes(op="placeholder"), inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder" or self._modes.absorb(node):
                continue
            if node.target is torch._C._log_api_usage_once:  # Telemetry, which would be a barrier.
                continue
            try:
                self._nodes.append(self._write_node(node))
            except ValueError as error:
                raise ValueError(f"node '{node.name}': {error}") from error

    def name_of(self, node: Node) -> str:
        return self._renamed.get(node, node.name)

    def lift_large_constants(self) -> list[Tensor]:
        """Turns them into the first placeholders, and returns their values."""
        for position, (written, _) in enumerate(self._large_constants):
            del written["value"]
            written |= {"op": "placeholder", "role": "buffer"}
            self._nodes.remove(written)
            self._nodes.insert(position, written)
        return [tensor for _, tensor in self._large_constants]

    def _write_placeholders(self, nodes: list[Node], inputs: Sequence[Input] | None) -> None:
        values = [i.tensor for i in inputs] if inputs else [example_value(n) for n in nodes]
        groups = _alias_groups(values)
        for position, node in enumerate(nodes):
            written: Json = {"name": node.name, "op": "placeholder"}
            if inputs:
                source = inputs[position]
                written["name"] = self._renamed[node] = self._fresh_name(source.path)
                written |= {"target": source.path, "role": source.role}
            if position in groups:
                written["alias_group"] = groups[position]
            self._nodes.append(written | {"type": self._type(node)})

    def _write_node(self, node: Node) -> Json:
        written: Json = {"name": node.name, "op": node.op}
        if node.op == "output":
            (results,) = node.args
            flat = list(results) if isinstance(results, tuple | list) else results
            return written | {"args": [self._encode(flat)]}
        if node.op == "get_attr":
            return self._write_attribute(node, written)

        target, args = _fold_field_read(node)
        written["target"] = self._name_target(node.op, target)
        written["args"] = [self._encode(argument) for argument in args]
        if node.kwargs:
            written["kwargs"] = {key: self._encode(value) for key, value in node.kwargs.items()}
        # Looking at all of a split's results for each one picked would be quadratic.
        read = [node] if picks_a_result(node) else node.all_input_nodes
        operands = _tensors([example_value(operand) for operand in read])
        written["type"] = self._type(node, any(tensor.requires_grad for tensor in operands))
        if (location := self._exporter.locations.index_of(node)) is not None:
            written["location"] = location

        state = self._modes.state
        tensors = operands or _tensors(example_value(node))
        autocast = state.autocast.get(_device_type(tensors))
        mode: Json = {} if state.grad else {"grad": False}
        if autocast is not None:
            mode["autocast"] = constant_name(autocast)
        if mode:
            written["mode"] = mode
        if (effects := declare_effects(node, autocast)) is not None:
            written["effects"] = {
                key: value if isinstance(value, bool) else list(map(self.name_of, value))
                for key, value in effects.items()
            }
        return written

    def _write_attribute(self, node: Node, written: Json) -> Json:
        value = operator.attrgetter(str(node.target))(self._module)
        written["target"] = node.target
        if isinstance(value, GraphModule):
            subgraph = _GraphWriter(self._exporter, value, self._modes.state)
            self.graph.setdefault("subgraphs", {})[node.target] = subgraph.graph
            return written | {"type": "unknown"}
        if not (isinstance(value, Tensor) and is_dense(value)):
            return written | {"target": self._exporter.supply(value), "type": "unknown"}
        written["type"] = self._exporter.types.write(value, requires_grad=False)
        written["value"] = self._encode(value.reshape(-1).tolist())
        if value.numel() > _MAX_INLINE_ELEMENTS or not value.is_contiguous():
            self._large_constants.append((written, value))
        return written

    def _name_target(self, op: str, target: Any) -> str:
        if op == "call_method":
            return str(target)
        if op == "call_module":
            return self._exporter.supply(self._module.get_submodule(target))
        return target_name(target) or self._exporter.supply(target)

    def _type(self, node: Node, operand_requires_grad: bool = False) -> Any:
        if "example_value" not in node.meta and "val" not in node.meta:
            return "unknown"
        stated = (operand_requires_grad or None) if self._exporter.under_autograd else False
        return self._exporter.types.write(example_value(node), stated)

    def _encode(self, argument: Any) -> Any:
        return encode_argument(argument, self._encode_reference)

    def _encode_reference(self, value: Any) -> Json:
        if isinstance(value, Node):
            return {"node": self.name_of(value)}
        # The format has no such argument: for example, the op that a higher-order op wraps.
        target = target_name(value) or self._exporter.supply(value)
        name = self._fresh_name(target)
        self._nodes.append({"name": name, "op": "get_attr", "target": target, "type": "unknown"})
        return {"node": name}

    def _fresh_name(self, hint: str) -> str:
        words = re.findall(r"[A-Za-z0-9]+", hint)
        base = name = "_".join(words if words and words[0][0].isalpha() else ["v", *words])
        count = 0
        while name in self._taken:
            count += 1
            name = f"{base}_{count}"
        self._taken.add(name)
        return name


def _fold_field_read(node: Node) -> tuple[Any, tuple[Any, ...]]:
    """`result.values` becomes `result[0]`, the one way that the format picks a result."""
    if node.target is getattr and isinstance(source := node.args[0], Node):
        fields = getattr(example_value(source), "__match_args__", ())
        if node.args[1] in fields:
            return operator.getitem, (source, fields.index(node.args[1]))
    return node.target, node.args


def _alias_groups(values: Sequence[Any]) -> dict[int, str]:
    """Names a group for each position whose value shares storage with another's."""
    sharers = collections.defaultdict(list)
    for position, value in enumerate(values):
        if isinstance(value, Tensor) and is_dense(value):
            sharers[StorageWeakRef(value.untyped_storage())].append(position)
    groups = [positions for positions in sharers.values() if len(positions) > 1]
    return {position: f"storage{i}" for i, group in enumerate(groups) for position in group}


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _device_type(tensors: list[Tensor]) -> str:
    """A CPU scalar may take part in an op on another device."""
    return next((t.device.type for t in tensors if t.device.type != "cpu"), "cpu")
