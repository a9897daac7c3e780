"""Describes a live FX graph to the core, and remembers what the description leaves out."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from graphopt._draws import forward_of_function
from graphopt._effects import declare_effects
from graphopt._example_values import example_value, picked_result
from graphopt._graph_writer import GraphWriter, Json, Tables, alias_groups, tensors
from graphopt._modes import ModeState
from graphopt._torch import (
    enter_inference_mode,
    exit_inference_mode,
    tag_activation_checkpoint,
    wrap,
    wrap_with_autocast,
    wrap_with_set_grad_enabled,
)

# These call a subgraph like a function. Others, such as flex attention, restrict its ops.
_PLAIN_CALLERS = (
    torch.ops.higher_order.cond,
    torch.ops.higher_order.while_loop,
    tag_activation_checkpoint,
    wrap,
    wrap_with_autocast,
    wrap_with_set_grad_enabled,
)

# Nodes that differ in these belong to different streams, compilers or checkpoints.
_REGION_KEYS = {"pre_grad": ("custom", "recompute", "ac_graph_id"), "post_grad": ("custom",)}


class Description(GraphWriter):
    """The document's nodes have the FX nodes' names. Subgraphs are listed, and not described.

    Effects wait for `declare`, since they take long to observe and the core knows those of its ops.
    """

    def __init__(
        self,
        tables: Tables,
        module: GraphModule,
        state: ModeState,
        may_alias: Callable[[Node], bool] = lambda _: False,
    ) -> None:
        """`may_alias` picks the inputs that may share storage, though their examples do not."""
        super().__init__(tables, module, state)
        self.initial_state = state
        self.is_guarded = is_guarded(tables.stage, module)
        self.originals: dict[str, Node] = {node.name: node for node in module.graph.nodes}
        self.states: dict[Node, ModeState] = {}  # What each node runs under.
        self.switches: list[Node] = []  # The nodes that change it, which the document lacks.
        self.fences: dict[str, Node] = {}  # Barriers of our own, each with the node after it.
        self.subgraphs: list[tuple[GraphModule, ModeState]] = []
        self._region: list[Any] | None = None
        self._calls: dict[str, tuple[Node, Json, torch.dtype | None]] = {}
        self._reshaped = _reshaped_in_place(module)
        self._write_inputs(may_alias)
        self._write_body()

    def declare(self, names: Iterable[str]) -> None:
        """Writes the effects of those of the calls that are in this graph."""
        for call in filter(None, map(self._calls.get, names)):
            super()._write_effects(*call)

    def value_of(self, node: Node) -> Any:
        """An attribute need not have a recorded value."""
        if node.op == "get_attr" and example_value(node) is None:
            return self._attribute(node)
        return example_value(node)

    def _attribute(self, node: Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)

    def _is_weight(self, node: Node) -> bool:
        """As inputs, tensor attributes can state that they share no storage."""
        is_candidate = node.op == "get_attr" and self.tables.stage == "pre_grad"
        return is_candidate and isinstance(self._attribute(node), Tensor)

    def _write_inputs(self, may_alias: Callable[[Node], bool]) -> None:
        nodes = [n for n in self.originals.values() if n.op == "placeholder" or self._is_weight(n)]
        values = [self._attribute(n) if n.op == "get_attr" else example_value(n) for n in nodes]
        groups = alias_groups(values)
        loose = [position for position, node in enumerate(nodes) if may_alias(node)]
        joined = {groups.get(position) for position in loose}
        groups = {i: "any" if group in joined else group for i, group in groups.items()}
        groups |= dict.fromkeys(loose, "any")
        for position, (node, value) in enumerate(zip(nodes, values, strict=True)):
            written = {"name": node.name, "op": "placeholder", "type": self._input_type(node)}
            if position in groups:
                written["alias_group"] = groups[position]
            if isinstance(value, torch.nn.Parameter):
                written["role"] = "parameter"
            self.nodes.append(written)

    def _input_type(self, node: Node) -> Any:
        value = self.value_of(node)
        if value is None or isinstance(value, tuple | list) or self._has_unusable_shape(value):
            return "unknown"
        if not isinstance(value, Tensor) or self.tables.stage == "post_grad":
            return self.tables.types.write(value, requires_grad=False)
        if "example_value" in node.meta:
            may_have_gained_gradient = value.requires_grad and _was_written(value)
            return "unknown" if may_have_gained_gradient else self.tables.types.write(value)
        # Only Dynamo guards `requires_grad`. Any other graph may yet be trained.
        written = self.tables.types.write(value, requires_grad=False)
        if written != "unknown" and (value.is_floating_point() or value.is_complex()):
            written["requires_grad"] = True
        return written

    def _visit(self, node: Node) -> None:
        if self._is_weight(node):
            return
        state = self.states[node] = self._modes.state
        if node.op.startswith("call_"):
            self._fence_off_region(node)
            self._fence_off_opaque_function(node)
        super()._visit(node)
        if self._modes.state is not state:
            self.switches.append(node)
        if node.target in (enter_inference_mode, exit_inference_mode):  # More than a grad mode.
            self._add_fence(node.next)

    def _fence_off_region(self, node: Node) -> None:
        region = [node.meta.get(key) or None for key in _REGION_KEYS[self.tables.stage]]
        if self._region is not None and region != self._region:
            self._add_fence(node)
        self._region = region

    def _fence_off_opaque_function(self, node: Node) -> None:
        """Dropouts are batched across an `autograd.Function`, as across its inlined forward."""
        if (forward := forward_of_function(node)) is None:
            return
        body = Description(Tables("pre_grad", {}), forward, self._modes.state)
        body.declare(body.originals)
        if any(each["op"].startswith("call_") and "effects" not in each for each in body.nodes):
            self._add_fence(node)

    def _add_fence(self, before: Node) -> None:
        name = self._fresh_name(f"before {before.name}")
        self.nodes.append({"name": name, "op": "call_module", "target": "fence", "type": "none"})
        self.fences[name] = before

    def _write_attribute(self, node: Node) -> Json:
        value = self._attribute(node)
        if isinstance(value, GraphModule):
            uses = self.module.graph.find_nodes(op="get_attr")
            calls = [call for use in uses if use.target == node.target for call in use.users]
            # Two calls could run it in different modes.
            if len(calls) == 1 and calls[0].target in _PLAIN_CALLERS:
                self.subgraphs.append((value, self._modes.state_inside(calls[0])))
        return {"target": node.target, "type": self._input_type(node)}

    def _write_call(self, node: Node) -> Json:
        written = super()._write_call(node)
        if self._has_unusable_shape(example_value(node)):
            written["type"] = "unknown"
            if not picked_result(node):
                written["op"] = "call_module"  # No rule applies to one, so no type is inferred.
        return written

    def _write_effects(self, node: Node, written: Json, autocast: torch.dtype | None) -> None:
        self._calls[node.name] = node, written, autocast
        if self._function_forwards.hold(node):  # They decide whether it is marked as such.
            self.declare([node.name])

    def _knows_requires_grad(self, node: Node) -> bool:
        """Dynamo records the live tensor, which a later write may give a gradient."""
        is_recorded = super()._knows_requires_grad(node)
        return is_recorded and not any(map(_was_written, tensors(example_value(node))))

    def _has_unusable_shape(self, value: Any) -> bool:
        """Whether a new node could not safely read it.

        Its recorded shape is that of a later moment, or depends on data, so that reshaping it would
        ask questions that PyTorch cannot answer while it compiles.
        """
        if isinstance(value, Tensor):
            is_symbolic = value._has_symbolic_sizes_strides or value.is_nested
            return id(value) in self._reshaped or (is_symbolic and has_free_unbacked_symbols(value))
        if isinstance(value, tuple | list):
            return any(map(self._has_unusable_shape, value))
        return isinstance(value, torch.SymInt) and has_free_unbacked_symbols(value)


def is_guarded(stage: str, module: GraphModule) -> bool:
    """Whether inputs are held to their examples' strides and aliasing. Export holds none."""
    return stage == "post_grad" or any("example_value" in node.meta for node in module.graph.nodes)


def _was_written(tensor: Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def _reshaped_in_place(module: GraphModule) -> set[int]:
    """The ids of the tensors that a call such as `unsqueeze_` or `requires_grad_` returns."""
    seen, reshaped = set(), set()
    for node in module.graph.nodes:
        identity = id(value := example_value(node))
        if (
            identity in seen
            and isinstance(value, Tensor)
            and identity in map(id, map(example_value, node.all_input_nodes))
            and declare_effects(node, None) is None
        ):
            reshaped.add(identity)
        seen.add(identity)
    return reshaped
