"""Calls ATen ops through their Python bindings, which take a microsecond less than `torch.ops`."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

# Those whose bindings take the overload's own arguments.
_FUNCTIONS = frozenset(
    """
    addmm.default addcmul.default baddbmm.default bmm.default cat.default embedding.default
    layer_norm.default matmul.default mm.default stack.default
    """.split()
)
_METHODS = frozenset(
    """
    add.Tensor amax.default amin.default clone.default contiguous.default detach.default div.Tensor
    exp.default expand.default index_select.default masked_fill.Scalar mul.Tensor permute.default
    relu.default reshape.default select.int sigmoid.default softmax.int split_with_sizes.default
    squeeze.dim sub.Tensor sum.dim_IntList t.default tanh.default transpose.int unbind.int
    unsqueeze.default view.default
    add_.Tensor as_strided.default masked_fill_.Scalar mul_.Tensor relu_.default sigmoid_.default
    tanh_.default
    """.split()
)
# These parse separate integers a microsecond sooner than a list.
_VARIADIC = frozenset({"expand", "permute", "reshape", "view"})
# Their results are fresh, and autograd does not save them.
_PRODUCTS = (torch.addcmul, torch.addmm, torch.baddbmm, torch.bmm, torch.mm)


def call_bindings_directly(module: GraphModule) -> None:
    for node in module.graph.nodes:
        target: Any = node.target
        if not isinstance(target, OpOverload) or target.namespace != "aten":
            continue
        name = target.__name__
        if name == "sym_size.int":  # TorchScript's tracer would record the overload as a constant.
            node.op, node.target = "call_method", "size"
        elif name == "linear.default":
            node.target = torch.nn.functional.linear
        elif name == "relu.default" and _follows_spent_product(node):
            node.op, node.target = "call_method", "relu_"
        elif name in _FUNCTIONS:
            node.target = getattr(torch, target._opname)
        elif name in _METHODS and _is_tensor(node.args[0]):
            node.op, node.target = "call_method", target._opname
            if node.target in _VARIADIC and isinstance(sizes := node.args[-1], list) and sizes:
                node.args = (node.args[0], *sizes)
    module.recompile()


def _follows_spent_product(node: Node) -> bool:
    """Only neighbours are sure to share a grad mode."""
    before = node.prev
    return node.args[0] is before and before.target in _PRODUCTS and len(before.users) == 1


def _is_tensor(argument: Any) -> bool:
    """An overload also takes a number where it declares a tensor."""
    kind = argument.meta.get("type") if isinstance(argument, Node) else None
    return isinstance(kind, dict) and "shape" in kind
