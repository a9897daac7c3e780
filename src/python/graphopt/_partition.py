"""Splits AOTAutograd's joint graph, without saving an input that eager PyTorch would not.

The min-cut partitioner would save an input to repeat a copy or a pointwise op from. But a caller
who knows that autograd does not need a tensor may refill it before the backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy

from graphopt._example_values import leaves
from graphopt._torch import (
    LazyGraphModule,
    functorch_config,
    get_decompositions,
    min_cut_rematerialization_partition,
)
from graphopt._types import is_dense


def partition(
    joint: GraphModule, inputs: Sequence[object] | None, **options: Any
) -> tuple[GraphModule, GraphModule]:
    placeholders = joint.graph.find_nodes(op="placeholder")
    weights = options.get("static_lifetime_input_indices") or ()
    unsaved = _storages(placeholders) - _storages([placeholders[i] for i in weights])
    calls = [node for node in joint.graph.nodes if node.op == "call_function"]
    for node in calls:
        # From here on, the partitioner's own marks look like those of the user's policy.
        if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE and "ac_graph_id" in node.meta:
            node.meta["must_save"] = True
        if is_backward(node) and not _is_view_or_size(node):
            unsaved -= _storages(node.all_input_nodes)
    for node in calls:
        if not unsaved.isdisjoint(_storages(node.all_input_nodes)) and not _is_view_or_size(node):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # A checkpoint decides.
    results: Any = joint.graph.output_node().args[0]
    is_unsafe = _may_merge(calls, results[: options["num_fwd_outputs"]])
    with functorch_config.patch({"cse": False} if is_unsafe else {}):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    # Like the forward, it then prints its Python code when that is needed, and not on each edit.
    lazy = LazyGraphModule.from_graphmodule(backward)
    lazy.meta = backward.meta
    return forward, lazy


def losses_in_parts() -> dict[Any, Any]:
    """Decompositions for the kernels that would keep a memory plan from chunking a loss."""
    names = """
        binary_cross_entropy_with_logits log_sigmoid_forward huber_loss huber_loss_backward
        mse_loss mse_loss_backward nll_loss2d_forward nll_loss2d_backward
        smooth_l1_loss smooth_l1_loss_backward xlogy
    """
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names.split()]))


def must_save_options(forward: GraphModule) -> list[tuple[str, str]]:
    """Tells the memory planner what the user's selective checkpoints must save."""
    names = [node.name for node in forward.graph.nodes if node.meta.get("must_save")]
    return [("plan_memory.must_save", ",".join(names))] if names else []


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _may_merge(calls: list[Node], results: Sequence[Any]) -> bool:
    """The partitioner keeps equal calls apart if both are returned, unless they return tuples."""
    returned = _storages([result for result in results if isinstance(result, Node)])
    targets = [
        call.target
        for call in calls
        if isinstance(call.meta.get("val"), tuple | list)
        and not _is_view_or_size(call)
        and not returned.isdisjoint(_storages([call]))
    ]
    return len(set(targets)) < len(targets)


def _storages(nodes: Sequence[Node]) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(value.untyped_storage())
        for value in leaves([node.meta.get("val") for node in nodes])
        if isinstance(value, torch.Tensor) and is_dense(value)
    }


def _is_view_or_size(node: Node) -> bool:
    return _storages([node]) <= _storages(node.all_input_nodes)
