"""Applies the core's edits to a live FX graph: all of them, or none."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from graphopt._arguments import decode_argument, find_constant
from graphopt._example_values import example_value, picked_result
from graphopt._graph_writer import Json, device_type, tensors
from graphopt._live.description import Description
from graphopt._live.new_nodes import Decompositions, FakeValues, inherit_metadata
from graphopt._live.switches import Switches
from graphopt._live.trace_log import is_tracing
from graphopt._modes import ModeState
from graphopt._sizes import SizeBuilder
from graphopt._targets import find_target
from graphopt._torch import OpOverload, inductor_config

aten = torch.ops.aten


class Editor:
    """Staging only adds nodes that nothing reads. `commit` does the rest, and cannot fail."""

    def __init__(
        self, description: Description, optimized: Json, edits: Json, decompositions: Decompositions
    ) -> None:
        self._description = description
        self._graph = description.module.graph
        self._originals = description.originals
        self._output = self._graph.output_node()
        self._records = optimized["nodes"][:-1]
        self._kept, self._absorbed = set(edits["kept"]), set(edits["absorbed"])
        self._sources, self._successors = edits["sources"], edits["successors"]
        self._decompositions = decompositions
        self._is_tracing = is_tracing() or bool(inductor_config.trace.provenance_tracking_level)

        self.values: dict[str, Any] = dict(description.objects)  # By their names in `optimized`.
        self._order: dict[Node, None] = {}
        self._arguments: dict[Node, Any] = {}  # For kept nodes that read other values now.
        self._names: dict[Node, str] = {}  # For new nodes that take an old one's place.
        self._relaxed: list[Node] = []  # Views whose operands may now come with other strides.
        self._fakes = FakeValues(description)
        self._sizes = SizeBuilder(self._graph)
        self._switches = Switches(
            self._graph, description.initial_state, description.switches, self._order
        )

    def changes_anything(self) -> bool:
        """Folding arithmetic on sizes alone gains nothing here."""
        gone = (self._originals.get(name) for name in self._successors if name not in self._kept)
        return bool(self._sources) or any(node and tensors(example_value(node)) for node in gone)

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        try:
            with self._graph.inserting_before(self._output):
                yield
        except BaseException:
            for node in reversed(self._graph.nodes):
                if self._originals.get(node.name) is not node:
                    self._graph.erase_node(node)
            raise

    def add_input(self, name: str, like: Node, before: Node) -> None:
        """Stages the placeholder that the optimized graph has gained."""
        with self._graph.inserting_before(before):
            node = self.values[name] = self._graph.placeholder(name)
        node.target = node.name
        self._fakes.record(node, example_value(like))

    def stage(self) -> None:
        for record in self._records:
            name = record["name"]
            if name in self._description.fences:
                self._switches.advance(self._description.fences[name])
            elif name in self.values or name in self._absorbed:
                continue
            elif name in self._kept:
                self._keep(self._originals[name], record)
            elif name in self._sources:
                self._build(record)
            else:
                self._pick(record)
        self._switches.advance(self._output)
        self._switches.end_detour()

    def resolve(self, argument: Any) -> Any:
        """What stands for an argument of the original graph."""
        with self._adopting(self._output):
            return map_arg(argument, self._resolve)

    def rename(self, node: Node, name: str) -> None:
        self._names[node] = name

    def commit(self, results: Any) -> None:
        self._output.args = (results,)
        for node, (args, kwargs) in self._arguments.items():
            node.args, node.kwargs = args, kwargs
        for node in reversed(self._originals.values()):
            if node not in self._order and node is not self._output:
                self._graph.erase_node(node)
        for node in self._order:
            if node.op != "placeholder":
                self._output.prepend(node)
        for node in self._relaxed:
            node.target = aten.reshape.default
        for node, name in self._names.items():
            node.name = name
            if node.op == "placeholder":
                node.target = name
        self._description.module.recompile()

    def _keep(self, node: Node, record: Json) -> None:
        if node.op.startswith("call_"):
            if any(self._is_replaced(operand) for operand in node.all_input_nodes):
                with self._adopting(node):
                    self._arguments[node] = map_arg((node.args, node.kwargs), self._resolve)
            is_view = node.target is aten.view.default and not self._description.is_guarded
            if is_view and record["target"] == "aten.reshape.default":
                self._relaxed.append(node)
            self._switches.advance(node)
            self._switches.enter(self._description.states[node])
        elif record["op"] == "placeholder":
            self._sizes.bind(node, record["type"])
        self.values[node.name] = node
        self._order[node] = None

    def _is_replaced(self, old: Node) -> bool:
        return old not in self._order or old.name in self._successors

    def _resolve(self, old: Node) -> Any:
        if not self._is_replaced(old):
            return old
        successor = self._successor(old)
        if isinstance(successor, list):
            return old if old in self._order else tuple(self._decode(successor))
        return self._decode(successor)

    def _successor(self, old: Node) -> Any:
        if old.name in self._successors:
            return self._successors[old.name]
        pick = picked_result(old)  # The core folds these, and has no word on them.
        if pick is None or old.name in self._kept or old.name in self._sources:
            return {"node": old.name}
        return self._successor(pick[0])[pick[1]]

    def _pick(self, record: Json) -> None:
        name, (reference, index) = record["name"], record["args"]
        if reference["node"] in self._absorbed:
            return
        results, old = self._decode(reference), self._originals.get(name)
        if not isinstance(results, Node):  # It was decomposed.
            self.values[name] = results[index]
            return
        if old is not None and old.args[:1] == (results,):
            node = old
        else:
            node = self._graph.call_function(operator.getitem, (results, index))
            self._fakes.record(node, example_value(results)[index])
            self._descend(node, name, old or results)
        self.values[name] = node
        self._order[node] = None

    def _build(self, record: Json) -> None:
        name, source = record["name"], self._source_of(record)
        if record["op"] == "get_attr":
            record = _as_literal(record)
        with self._adopting(source):
            args = tuple(self._decode(record.get("args", [])))
            kwargs = {key: self._decode(value) for key, value in record.get("kwargs", {}).items()}
        target = record["target"]
        if record["op"] == "call_function":
            target = find_target(target)
        node = self._graph.create_node(record["op"], target, args, kwargs)
        if self._needs_decomposing(target):
            with self._adopting(source):
                result = self.values[name] = self._fakes.decompose(node, self._decompositions)
            self._graph.erase_node(node)
            if isinstance(result, Node) and result is next(reversed(self._order)):
                self._descend(result, name, source)
            return
        state = self._state_of(node, record, source)
        self._switches.advance(source)
        self._switches.enter(state)
        self._fakes.evaluate(node, state, record["type"])
        self._descend(node, name, source)
        self.values[name] = node
        self._order[node] = None

    def _needs_decomposing(self, target: Any) -> bool:
        """Inductor has no code for the ops that it expects to have been decomposed by now."""
        if not self._decompositions or not isinstance(target, OpOverload):
            return False
        is_composite = target._can_decompose() and target is not torch.ops.aten.reshape.default
        return is_composite or target in self._decompositions

    def _source_of(self, record: Json) -> Node:
        """The node that it replaces, or else its first source at the same line and module."""
        if record["name"] in self._originals:
            return self._originals[record["name"]]
        index_of = self._description.tables.locations.index_of
        sources = [
            self._originals[n] for n in self._sources[record["name"]] if n in self._originals
        ]
        alike = (source for source in sources if index_of(source) == record.get("location"))
        return next(alike, sources[0] if sources else self._output)

    def _state_of(self, node: Node, record: Json, source: Node) -> ModeState:
        mode = record.get("mode", {})
        home = self._description.states.get(source, self._description.initial_state)
        autocast = dict(home.autocast)
        if autocast or "autocast" in mode:
            operands = [self._description.value_of(operand) for operand in node.all_input_nodes]
            device = device_type(tensors(operands or example_value(source)))
            autocast.pop(device, None)
            if "autocast" in mode:
                autocast[device] = find_constant("dtype", mode["autocast"])
        return ModeState(mode.get("grad", True), autocast)

    def _descend(self, node: Node, name: str, source: Node) -> None:
        replaces_it = self._originals.get(name) is source
        inherit_metadata(node, source, replaces_it, self._traced_sources(name))
        if replaces_it:
            self._names[node] = name

    def _traced_sources(self, name: str) -> list[Node]:
        """PyTorch copies them at each later step, so only a trace gets all of a batch's."""
        names = self._sources.get(name, ()) if self._is_tracing else ()
        return [self._originals[each] for each in names if each in self._originals]

    def _decode(self, encoded: Any) -> Any:
        return decode_argument(encoded, self.values, self._sizes.build)

    @contextlib.contextmanager
    def _adopting(self, source: Node) -> Iterator[None]:
        """Places the nodes that the block adds, such as those that compute a size."""
        node = self._output.prev
        yield
        while (node := node.next) is not self._output:
            if example_value(node) is None:
                self._fakes.evaluate(node, ModeState())
            inherit_metadata(node, source, replaces_it=False)
            self._order[node] = None


def _as_literal(constant: Json) -> Json:
    """Tracers know what to do with `torch.tensor`, but not with a new attribute."""
    written = constant["type"]
    data = torch.tensor(constant["value"]).reshape(written["shape"]).tolist()
    kwargs = {
        "dtype": {"dtype": written["dtype"]},
        "device": {"device": written.get("device", "cpu")},
    }
    return constant | {
        "op": "call_function",
        "target": "torch.tensor",
        "args": [data],
        "kwargs": kwargs,
    }
