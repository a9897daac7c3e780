"""Runs a forward/backward pair as one differentiable module."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return _Step.apply(self, *inputs)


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
        pairs = zip(ctx.saved_tensors, ctx.saved_scalars, strict=True)
        saved = [scalar if tensor is None else tensor for tensor, scalar in pairs]
        tangents = list(itertools.compress(gradients, ctx.module.differentiable))
        unused = [i for i, tangent in enumerate(tangents) if tangent is None]
        if not unused:
            return None, *ctx.module.backward_graph(*saved, *tangents)
        for i in unused:
            shape, dtype, device = ctx.layouts[i]
            tangents[i] = torch.zeros(shape, dtype=dtype, device=device)
        return None, *run_without(ctx.module.backward_graph, saved, tangents, unused)
