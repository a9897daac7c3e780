"""Writes the nodes of one FX graph in the graph format."""

import abc
import collections
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, dtype
from torch.fx import GraphModule, Node

from graphopt._arguments import constant_name, encode_argument
from graphopt._draws import FunctionForwards
from graphopt._effects import declare_effects
from graphopt._example_values import example_value, leaves, picked_result
from graphopt._locations import LocationTable
from graphopt._modes import ModeState, ModeTracker
from graphopt._targets import target_name
from graphopt._torch import log_api_usage_once, storage_id
from graphopt._types import TypeWriter, is_dense

Json = dict[str, Any]


class Tables:
    """What the graphs of one document share."""

    def __init__(self, stage: str, module_paths: Mapping[int, str]) -> None:
        self.stage = stage
        self.types = TypeWriter()
        self.locations = LocationTable(module_paths)
        self.supplied: dict[str, Any] = {}  # The objects that the document names and PyTorch lacks.

    def supply(self, value: Any) -> str:
        """Names an object that cannot be looked up by name."""
        named = value if hasattr(value, "__qualname__") else type(value)
        base = name = f"{named.__module__}.{named.__qualname__}"
        count = 1
        while self.supplied.setdefault(name, value) is not value:
            count += 1
            name = f"{base}_{count}"
        return name

    def document(self, body: Json) -> Json:
        tables = {"symbols": self.types.symbols(), "locations": self.locations.locations()}
        return {"version": 1, "stage": self.stage} | {k: v for k, v in tables.items() if v} | body


class GraphWriter(abc.ABC):
    """Writes the calls and the output. Subclasses say what inputs and attributes become."""

    def __init__(self, tables: Tables, module: GraphModule, state: ModeState) -> None:
        self.tables = tables
        self.module = module
        self.nodes: list[Json] = []
        self.objects: dict[str, Any] = {}  # Arguments that the format lacks, by their nodes' names.
        self._modes = ModeTracker(state)
        self._taken = {node.name for node in module.graph.nodes}
        self._renamed: dict[Node, str] = {}
        self._function_forwards = FunctionForwards()

    def name_of(self, node: Node) -> str:
        return self._renamed.get(node, node.name)

    def _write_body(self) -> None:
        for node in self.module.graph.nodes:
            try:
                self._visit(node)
            except ValueError as error:
                raise ValueError(f"node '{node.name}': {error}") from error

    def _visit(self, node: Node) -> None:
        is_telemetry = node.target is log_api_usage_once  # It would be a barrier.
        if node.op == "placeholder" or self._modes.absorb(node) or is_telemetry:
            return
        written: Json = {"name": node.name, "op": node.op}
        if node.op == "output":
            (results,) = node.args
            flat = list(results) if isinstance(results, tuple | list) else results
            written["args"] = [self._encode(flat)]
        elif node.op == "get_attr":
            written |= self._write_attribute(node)
        else:
            written = self._write_call(node)
        self.nodes.append(written)

    @abc.abstractmethod
    def _write_attribute(self, node: Node) -> Json: ...

    def _write_call(self, node: Node) -> Json:
        pick = picked_result(node)
        target, args = (operator.getitem, pick) if pick else (node.target, node.args)
        written: Json = {
            "name": node.name,
            "op": node.op,
            "target": self._name_target(node.op, target),
            "args": [self._encode(argument) for argument in args],
        }
        if node.kwargs:
            written["kwargs"] = {key: self._encode(value) for key, value in node.kwargs.items()}
        written["type"] = self._type(node)
        if (location := self.tables.locations.index_of(node)) is not None:
            written["location"] = location

        state = self._modes.state
        mode: Json = {} if state.grad else {"grad": False}
        autocast = None
        if state.autocast:
            operands = _tensor_operands(node) or tensors(example_value(node))
            autocast = state.autocast.get(device_type(operands))
        if autocast is not None:
            mode["autocast"] = constant_name(autocast)
        if mode:
            written["mode"] = mode
        self._write_effects(node, written, autocast)
        return written

    def _write_effects(self, node: Node, written: Json, autocast: dtype | None) -> None:
        if (effects := declare_effects(node, autocast, self.name_of)) is not None:
            written["effects"] = effects
            if "random" in effects and self._function_forwards.hold(node):
                written["meta"] = {"inlined_from_function": True}

    def _name_target(self, op: str, target: Any) -> str:
        if op == "call_method":
            return str(target)
        if op == "call_module":
            return self.tables.supply(self.module.get_submodule(target))
        return target_name(target) or self.tables.supply(target)

    def _type(self, node: Node) -> Any:
        if "example_value" not in node.meta and "val" not in node.meta:
            return "unknown"
        value = example_value(node)
        if not self._knows_requires_grad(node):
            return self.tables.types.write(value, requires_grad=False)
        # Where an operand requires a gradient, the core would take that of the result too.
        is_stated = (isinstance(value, Tensor) and value.requires_grad) or any(
            tensor.requires_grad for tensor in _tensor_operands(node)
        )
        return self.tables.types.write(value, is_stated or None)

    def _knows_requires_grad(self, node: Node) -> bool:
        """Export records calls without their gradients, so there the core infers the flag."""
        recorded = "example_value" in node.meta or node.op == "placeholder"
        return recorded and self.tables.stage == "pre_grad"

    def _encode(self, argument: Any) -> Any:
        return encode_argument(argument, self._encode_reference)

    def _encode_reference(self, value: Any) -> Json:
        if isinstance(value, Node):
            return {"node": self.name_of(value)}
        # The format has no such argument: for example, the op that a higher-order op wraps.
        target = target_name(value) or self.tables.supply(value)
        name = self._fresh_name(target)
        self.nodes.append({"name": name, "op": "get_attr", "target": target, "type": "unknown"})
        self.objects[name] = value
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


def alias_groups(values: Sequence[Any]) -> dict[int, str]:
    """Names a group for each position whose value shares storage with another's."""
    sharers = collections.defaultdict(list)
    for position, value in enumerate(values):
        if isinstance(value, Tensor) and is_dense(value):
            sharers[storage_id(value)].append(position)
    groups = [positions for positions in sharers.values() if len(positions) > 1]
    return {position: f"storage{i}" for i, group in enumerate(groups) for position in group}


def tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, Tensor)]


def _tensor_operands(node: Node) -> list[Tensor]:
    # Looking at all of a split's results for each one picked would be quadratic.
    return tensors([*map(example_value, [node] if picked_result(node) else node.all_input_nodes)])


def device_type(operands: list[Tensor]) -> str:
    """A CPU scalar may take part in an op on another device."""
    return next((t.device.type for t in operands if t.device.type != "cpu"), "cpu")
