"""Spares calls and allocations in a graph without gradients, where a small op is mostly overhead.

Both shortcuts would hinder autograd, an exporter or a code generator, so they are not passes.
"""

import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

aten: Any = torch.ops.aten

_PRODUCTS = {getattr(aten, name).default for name in "addmm baddbmm bmm linear matmul mm".split()}
_VIEWS = {aten.permute.default, aten.reshape.default, aten.select.int, aten.slice.Tensor}
_IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.masked_fill.Scalar: aten.masked_fill_.Scalar,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.relu.default: aten.relu_.default,
    aten.sigmoid.default: aten.sigmoid_.default,
    aten.tanh.default: aten.tanh_.default,
}


def take_shortcuts(graph: Graph) -> None:
    _overwrite_spent_products(graph)
    if not any(map(_may_change_a_layout, graph.nodes)):
        _merge_views_of_products(graph)


def _may_change_a_layout(node: Node) -> bool:
    """As `t_` does, or a call that nothing is known of."""
    if isinstance(node.target, OpOverload):
        return torch.Tag.inplace_view in node.target.tags or node.target.namespace != "aten"
    return node.op.startswith("call_") and node.target is not operator.getitem


def _overwrite_spent_products(graph: Graph) -> None:
    """Follows each product for as long as one user is all that can reach its memory."""
    for node in [node for node in graph.nodes if node.target in _PRODUCTS]:
        is_view = False
        while len(node.users) == 1 and (user := next(iter(node.users))).args[:1] == (node,):
            is_view |= user.target in _VIEWS
            if user.target in _IN_PLACE:
                # The caller must not get a view where eager PyTorch makes a tensor.
                may_show = is_view and any(each.target not in _PRODUCTS for each in user.users)
                if may_show or not _is_static(user) or user.meta["type"] != node.meta["type"]:
                    break
                user.target = _IN_PLACE[user.target]
            elif user.target not in _VIEWS:
                break
            node = user


def _merge_views_of_products(graph: Graph) -> None:
    # For a product and each of its views: the product, and a tensor without data in their layout.
    known: dict[Node, tuple[Node, torch.Tensor]] = {}
    for node in filter(_is_static, list(graph.nodes)):
        if node.target in _PRODUCTS:
            layout = torch.empty(node.meta["type"]["shape"], device="meta")
            if node.meta["type"].get("strides") in (None, [*layout.stride()]):
                known[node] = node, layout
        if node.target not in _VIEWS or len(node.all_input_nodes) != 1:
            continue
        if (source := node.all_input_nodes[0]) not in known:
            continue
        product, layout = known[source]
        view = node.target(layout, *node.args[1:], **node.kwargs)
        if view._base is not known[product][1]:  # A reshape that copies.
            continue
        known[node] = product, view
        if source is not product:
            node.target, node.kwargs = aten.as_strided.default, {}
            node.args = product, [*view.shape], [*view.stride()], view.storage_offset()
            if not source.users:
                graph.erase_node(source)


def _is_static(node: Node) -> bool:
    kind = node.meta.get("type")
    sizes = kind.get("shape") if isinstance(kind, dict) else None
    return sizes is not None and all(isinstance(size, int) and size > 0 for size in sizes)
