"""Runs a forward/backward pair as one differentiable module."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule

from graphopt._to_fx import build_module
from graphopt._unused_tangents import run_without


class TrainingModule(torch.nn.Module):
    """Returns the forward graph's results, whose gradients the backward graph computes."""

    def __init__(self, document: Mapping[str, Any], supplied: Mapping[str, Any]) -> None:
        super().__init__()
        saved, tangents = document["saved"], document["tangents"]
        self.differentiable = [name is not None for name in tangents]

        # The forward also returns what it saves.
        *body, output = document["forward"]["nodes"]
        returned = [*output["args"][0], *({"node": link["forward"]} for link in saved)]
        nodes = [*body, {**output, "args": [returned]}]
        self.forward_graph = build_module({**document["forward"], "nodes": nodes}, supplied)

        # The backward takes the saved values in that order, and then the tangents.
        tangent_names = [name for name in tangents if name is not None]
        rest = {node["name"]: node for node in document["backward"]["nodes"]}
        inputs = [rest.pop(name) for name in [link["backward"] for link in saved] + tangent_names]
        backward = {**document["backward"], "nodes": [*inputs, *rest.values()]}
        self.backward_graph = build_module(backward, supplied, restrided=set(tangent_names))
        _take_inputs_from_list(self.backward_graph)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return _Step.apply(self, *inputs)


def _take_inputs_from_list(module: GraphModule) -> None:
    """It empties the list, so that each saved value is freed after its last use."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(iter(graph.nodes))):
        inputs = graph.placeholder("inputs")
        inputs.target = inputs.name
        for placeholder in reversed(placeholders):
            placeholder.replace_all_uses_with(graph.call_method("pop", (inputs,)))
    for placeholder in placeholders:
        graph.erase_node(placeholder)
    module.recompile()


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: TrainingModule, *inputs: Any) -> tuple[Any, ...]:
        outputs = module.forward_graph(*inputs)
        count = len(module.differentiable)
        saved = outputs[count:]
        ctx.module = module
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in saved))
        ctx.saved_scalars = [None if isinstance(value, Tensor) else value for value in saved]

        # Autograd marks tensor objects, and to the graph `y` and `y.detach()` may be one object.
        results = tuple(r.detach() if isinstance(r, Tensor) else r for r in outputs[:count])
        ctx.layouts = [
            (result.shape, result.dtype, result.device)
            for result in itertools.compress(results, module.differentiable)
        ]
        ctx.mark_non_differentiable(
            *(
                result
                for result, differentiable in zip(results, module.differentiable, strict=True)
                if isinstance(result, Tensor) and not differentiable
            )
        )
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = [
            scalar if tensor is None else tensor
            for tensor, scalar in zip(ctx.saved_tensors, ctx.saved_scalars, strict=True)
        ]
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained.
        tangents = list(itertools.compress(gradients, ctx.module.differentiable))
        is_used = [tangent is not None for tangent in tangents]
        inputs += [
            torch.zeros(shape, dtype=dtype, device=device) if tangent is None else tangent
            for tangent, (shape, dtype, device) in zip(tangents, ctx.layouts, strict=True)
        ]
        if all(is_used):
            return None, *ctx.module.backward_graph(inputs)
        return None, *run_without(ctx.module.backward_graph, inputs, is_used)
