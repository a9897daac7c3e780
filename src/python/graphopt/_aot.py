"""Lowers a Dynamo trace to ATen with AOTAutograd, keeping the trace's inputs and results.

AOTAutograd's graphs rely on run-time wrappers to rebuild aliased results and to apply some writes.
A program has no wrappers, so its graphs must do that themselves.
"""

import collections
import contextlib
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.multiprocessing.reductions import StorageWeakRef

from graphopt._dynamo import Trace
from graphopt._example_values import example_value
from graphopt._partition import partition
from graphopt._torch import (
    DisableAutocast,
    OpOverload,
    PlainAOTInput,
    PlainAOTOutput,
    TangentAOTInput,
    TracingContext,
    aot_export_joint_with_descriptors,
    functorch_config,
    tracing,
)
from graphopt._types import is_dense

aten = torch.ops.aten

_NORMS = (
    aten.native_layer_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
)


@dataclass(frozen=True)
class Pair:
    forward: GraphModule
    backward: GraphModule
    saved: list[tuple[Node, Node]]  # A forward node, and the backward placeholder that it feeds.
    tangents: list[Node | None]  # For each result, the backward placeholder of its gradient.


def trace_inference(trace: Trace) -> GraphModule:
    """Grad mode must be off."""
    module, backward = _run_aot_autograd(trace)
    if backward is not None:
        raise ValueError("the model enables gradients for a result; capture it with training=True")
    return module


def trace_training(trace: Trace, decompositions: dict[Any, Any] | None = None) -> Pair:
    forward, backward = _run_aot_autograd(trace, decompositions)
    result_count = len(_results(trace.module.graph))
    if backward is None:  # No result needs a gradient.
        graph = Graph()
        graph.output([None] * len(trace.inputs))
        return Pair(forward, GraphModule({}, graph), [], [None] * result_count)

    outputs = _results(forward.graph)
    forward.graph.output_node().args = (outputs[:result_count],)
    receivers: list[Node] = []
    tangents: list[Node | None] = [None] * result_count
    for placeholder in backward.graph.find_nodes(op="placeholder"):
        if isinstance(desc := placeholder.meta.get("desc"), TangentAOTInput):
            assert isinstance(desc.output, PlainAOTOutput), "_check_signature allows no other"
            tangents[desc.output.idx] = placeholder
        else:
            receivers.append(placeholder)
    # The forward lists saved tensors before saved sizes, and the backward after them.
    values = sorted(outputs[result_count:], key=lambda node: not is_sym_node(node))
    saved = list(zip(values, receivers, strict=True))
    return Pair(forward, backward, _copy_if_overwritten(forward.graph, saved), tangents)


def _run_aot_autograd(
    trace: Trace, decompositions: dict[Any, Any] | None = None
) -> tuple[GraphModule, GraphModule | None]:
    copied = _copy_aliased_results(trace.module)
    result_count = len(_results(trace.module.graph))
    with contextlib.ExitStack() as stack:
        stack.enter_context(tracing(TracingContext(trace.fake_mode)))
        # As in eager training loops, the backward runs outside the forward's autocast region.
        stack.enter_context(functorch_config.patch(backward_pass_autocast="off"))
        joint = aot_export_joint_with_descriptors(
            stack,
            trace.module,
            tuple(trace.fake_inputs),
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        ).graph_module
        _check_signature(joint.graph, trace)
        _remove_copies(joint.graph, copied)
        _correct_statistics_dtypes(joint.graph)
        forward, backward = joint, None
        if len(_results(joint.graph)) > result_count:  # It also returns gradients.
            weights = [i for i, source in enumerate(trace.inputs) if source.role != "input"]
            with torch.no_grad(), DisableAutocast():
                forward, backward = partition(
                    joint, None, num_fwd_outputs=result_count, static_lifetime_input_indices=weights
                )
    _view_written_inputs(forward.graph, result_count)
    for write in _input_writes(forward.graph):  # They have no source line of their own.
        write.meta = write.all_input_nodes[-1].meta | write.meta
    return forward, backward


def _results(graph: Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return list(results)


def _storage(node: Node) -> Any:
    value = example_value(node)
    dense = isinstance(value, torch.Tensor) and is_dense(value)
    return StorageWeakRef(value.untyped_storage()) if dense else node


def _copy_aliased_results(module: GraphModule) -> list[int]:
    """Hides aliasing behind copies, so that every result gets its own tangent.

    Returns the positions of the copies, for `_remove_copies`.
    """
    graph = module.graph
    results = _results(graph)
    sharers = collections.Counter(map(_storage, [*graph.find_nodes(op="placeholder"), *results]))
    copied = [i for i, result in enumerate(results) if sharers[_storage(result)] > 1]
    with graph.inserting_before(graph.output_node()):
        for i in copied:
            results[i] = graph.call_function(aten.clone.default, (results[i],))
    graph.output_node().args = (tuple(results),)
    module.recompile()
    return copied


def _remove_copies(graph: Graph, copied: list[int]) -> None:
    results = _results(graph)
    copies = [results[i] for i in copied]
    for i, copy in zip(copied, copies, strict=True):
        results[i] = copy.args[0]
    graph.output_node().args = (results,)
    for copy in dict.fromkeys(copies):
        graph.erase_node(copy)


def _check_signature(graph: Graph, trace: Trace) -> None:
    """Raises if AOTAutograd left to its wrappers something that the graph cannot do."""
    inputs = [node.meta["desc"] for node in graph.find_nodes(op="placeholder")]
    outputs = [desc for desc in graph.output_node().meta["desc"] if desc and not desc.is_grad()]
    for desc in [*(desc for desc in inputs if not desc.is_tangent()), *outputs]:
        if isinstance(desc, PlainAOTInput | PlainAOTOutput):
            continue
        written = getattr(desc, "mutated_input", None)
        if isinstance(written, PlainAOTInput):
            cause = f"writes to '{trace.inputs[written.idx].path}' under autograd, or reshapes it"
        else:
            cause = f"needs a run-time wrapper ({type(desc).__name__})"
        raise ValueError(f"the model {cause}, which only a pre_grad program can hold")


def _correct_statistics_dtypes(graph: Graph) -> None:
    """With float32 parameters, CPU kernels return float32 statistics. Fake tensors don't."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) not in _NORMS:
            continue
        result, *statistics = example_value(node)
        operands = [example_value(operand) for operand in node.all_input_nodes]
        if result.is_cpu and any(getattr(t, "dtype", None) == torch.float32 for t in operands):
            node.meta["val"] = (result, *(statistic.float() for statistic in statistics))
            for getitem in node.users:
                getitem.meta["val"] = node.meta["val"][getitem.args[1]]


def _input_writes(graph: Graph) -> list[Node]:
    """AOTAutograd ends a graph by copying each written input's final value into it."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [copy for copy in copies if copy.args[0].op == "placeholder"]


def _view_written_inputs(graph: Graph, result_count: int) -> None:
    """Makes a result that views a written input's final value view the input itself."""
    written: dict[Any, Any] = {copy.args[1]: copy.args[0] for copy in _input_writes(graph)}
    results = _results(graph)
    for i, result in enumerate(results[:result_count]):
        views, base = [], result
        while base not in written and _is_view(base):
            views.append(base)
            base = base.args[0]
        if base in written:
            results[i] = written[base]
            for view in reversed(views):
                with graph.inserting_before(graph.output_node()):
                    replayed = graph.node_copy(view)
                replayed.update_arg(0, results[i])
                results[i] = replayed
    graph.output_node().args = (results,)


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def _copy_if_overwritten(graph: Graph, saved: list[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
    """The partitioner may save an input to recompute from, although the forward overwrites it."""
    writes = _input_writes(graph)
    overwritten = {_storage(copy.all_input_nodes[0]) for copy in writes}

    def protect(value: Node) -> Node:
        if _storage(value) not in overwritten:
            return value
        with graph.inserting_before(min(writes)):
            copy = graph.call_function(aten.clone.default, (value,))
        copy.meta["val"] = example_value(value).clone()
        return copy

    return [(protect(value), placeholder) for value, placeholder in saved]
