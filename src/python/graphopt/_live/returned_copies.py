"""Keeps Inductor from removing the copies that give a tensor storage of its own.

Batched siblings are slices of one tensor, so each that is returned or passed to a custom op is
cloned. Inductor removes any clone of an intermediate value. The results would then share that
tensor's storage, and the op would get its operand at an offset.
"""

import collections

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphopt._live.new_nodes import inherit_metadata
from graphopt._partition import is_backward
from graphopt._torch import HigherOrderOperator, OpOverload
from graphopt._torch.inductor import get_node_storage

_CLONE = torch.ops.aten.clone.default
_COPY_THAT_INDUCTOR_KEEPS = torch.ops.aten.lift_fresh_copy.default
_REINTERPRETATIONS = {
    torch.ops.aten.as_strided.default,
    torch.ops.aten.view.dtype,
    torch.ops.aten.view_as_complex.default,
}


def protect_returned_copies(graph: Graph) -> None:
    """Gives each such clone an operand of its own, so that removing it does no harm."""
    readers = [graph.output_node(), *filter(_may_see_offsets, graph.nodes)]
    seen = {get_node_storage(value) for node in readers for value in node.all_input_nodes} - {None}
    clones = graph.find_nodes(op="call_function", target=_CLONE)
    sources = {c: c.all_input_nodes[0] for c in clones if get_node_storage(c) in seen}
    copy_counts = collections.Counter(map(get_node_storage, sources.values()))
    for clone, source in sources.items():
        is_whole = statically_known_true(_storage_bytes(clone) == _storage_bytes(source))
        if not is_whole or copy_counts[get_node_storage(source)] > 1:
            _protect(clone)


def protect_saved_copies(joint: Graph) -> None:
    """The same for a clone of an input that the backward reads: the caller may refill the input."""
    inputs = set(map(get_node_storage, joint.find_nodes(op="placeholder"))) - {None}
    backward = filter(is_backward, joint.nodes)
    saved = {get_node_storage(value) for node in backward for value in node.all_input_nodes}
    for clone in joint.find_nodes(op="call_function", target=_CLONE):
        is_saved = not is_backward(clone) and get_node_storage(clone) in saved
        if is_saved and get_node_storage(clone.all_input_nodes[0]) in inputs:
            _protect(clone)


def _protect(clone: Node) -> None:
    source = clone.all_input_nodes[0]
    with clone.graph.inserting_before(clone):
        copy = clone.graph.call_function(_COPY_THAT_INDUCTOR_KEEPS, (source,))
    inherit_metadata(copy, clone, replaces_it=False)
    with clone.meta["val"].fake_mode:
        copy.meta["val"] = torch.empty_like(source.meta["val"])
    clone.replace_input_with(source, copy)


def _may_see_offsets(node: Node) -> bool:
    if isinstance(node.target, HigherOrderOperator):  # Such as a Triton kernel.
        return True
    if not isinstance(node.target, OpOverload):
        return False
    return node.target.namespace not in ("aten", "prims") or node.target in _REINTERPRETATIONS


def _storage_bytes(node: Node) -> int:
    return node.meta["val"].untyped_storage().nbytes()
