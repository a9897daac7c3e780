"""The link between AOTAutograd's forward and backward graphs.

The forward returns its results, then saved tensors, then saved sizes. The backward takes the
sizes, then the tensors in the same order, then tangents. Other things may stand among them, such
as effect tokens and random states, which the core sees as results and attributes.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from torch.fx.experimental.proxy_tensor import is_sym_node

from graphopt._graph_writer import Json
from graphopt._live.description import Description
from graphopt._live.editor import Editor
from graphopt._torch import TangentAOTInput


class SavedValues:
    def __init__(self, forward: Description, backward: Description, result_count: int) -> None:
        self._forward, self._backward = forward, backward
        self._outputs: list[Any] = list(_returned(forward))
        self._result_count = result_count
        self._inputs: list[Node] = backward.module.graph.find_nodes(op="placeholder")
        # The partitioner gives both ends of a saved value one name.
        names = {node.name for node in self._inputs}
        self._saved = {
            position: node.name
            for position, node in enumerate(self._outputs)
            if position >= result_count and isinstance(node, Node) and node.name in names
        }

    def describe(self) -> Json:
        """The two graphs as a training program."""
        *forward, forward_output = self._forward.nodes
        positions = [i for i in range(len(self._outputs)) if i not in self._saved]
        results = [forward_output["args"][0][i] for i in positions]
        found = self._tangents()
        tangents = [found.get(position) for position in positions]

        linked = {*self._saved.values(), *tangents}
        *backward, backward_output = [
            {"name": node["name"], "op": "get_attr", "target": node["name"], "type": node["type"]}
            if node["op"] == "placeholder" and node["name"] not in linked
            else node
            for node in self._backward.nodes
        ]
        # The format wants one gradient for each input, so any surplus shares the last place.
        count = sum(node["op"] == "placeholder" for node in forward)
        gradients = backward_output["args"][0]
        if len(gradients) > count:
            gradients = [*gradients[: count - 1], gradients[count - 1 :]]
        gradients = gradients + [None] * (count - len(gradients))
        return {
            "forward": {"nodes": [*forward, forward_output | {"args": [results]}]},
            "backward": {"nodes": [*backward, backward_output | {"args": [gradients]}]},
            "saved": [{"forward": name, "backward": name} for name in self._saved.values()],
            "tangents": tangents,
        }

    def apply(self, forward: Editor, backward: Editor, links: Sequence[Json]) -> None:
        """New saved tensors go first, since PyTorch gives the last ones a meaning of their own."""
        receivers = {link["backward"] for link in links}
        dropped = {position for position, name in self._saved.items() if name not in receivers}
        added = [link for link in links if link["backward"] not in self._backward.originals]
        with forward.staging(), backward.staging():
            forward.stage()
            kept = [i for i in range(len(self._outputs)) if i not in dropped]
            outputs = forward.resolve([self._outputs[i] for i in kept])
            ends = [
                (v, self._saved[i]) for i, v in zip(kept, outputs, strict=True) if i in self._saved
            ]
            values = [forward.values[link["forward"]] for link in added]
            outputs = [*outputs[: self._result_count], *values, *outputs[self._result_count :]]
            for link, value in zip(added, values, strict=True):
                first_tensor = next(node for node in self._inputs if not is_sym_node(node))
                backward.add_input(link["backward"], value, before=first_tensor)
                ends.append((value, link["backward"]))
            backward.stage()
            gradients = backward.resolve(_returned(self._backward))
        for value, name in ends:  # PyTorch also finds the two ends by their one name.
            if isinstance(value, Node) and value.op == "placeholder":
                backward.rename(backward.values[name], value.name)
            elif isinstance(value, Node):
                forward.rename(value, name)
                backward.rename(backward.values[name], name)
        forward.commit(tuple(outputs))
        backward.commit(gradients)

    def _tangents(self) -> dict[int, str]:
        """By the position of their results."""
        described = self._forward.module.graph.output_node().meta.get("desc", [])
        positions = {desc: i for i, desc in enumerate(described[: self._result_count])}
        return {
            positions[desc.output]: node.name
            for node in self._inputs
            if isinstance(desc := node.meta.get("desc"), TangentAOTInput)
            and desc.output in positions
        }


def _returned(description: Description) -> Any:
    return description.module.graph.output_node().args[0]
