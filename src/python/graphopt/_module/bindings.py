"""Calls ATen ops through their Python bindings, which take a microsecond less than `torch.ops`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graphopt._graph_writer import Json
from graphopt._regions.autograd import RegionCall
from graphopt._regions.ops import REGION
from graphopt._regions.region import compile_region
from graphopt._to_fx import build_module
from graphopt._torch import OpOverload, bindings, is_any_autocast_enabled

# Those whose bindings take the overload's own arguments.
_FUNCTIONS = {
    name: getattr(torch, name.partition(".")[0])
    for name in """
    addmm.default addcmul.default baddbmm.default batch_norm.default bmm.default cat.default
    conv1d.default conv2d.default conv3d.default convolution.default dropout.default
    embedding.default embedding_bag.default embedding_bag.padding_idx group_norm.default
    layer_norm.default matmul.default max_pool2d.default mm.default stack.default
    zeros_like.default
    """.split()
} | {
    f"{name}.default": getattr(bindings._nn, name)
    for name in "avg_pool2d gelu linear pad scaled_dot_product_attention silu".split()
}
_METHODS = frozenset(
    """
    add.Tensor add_.Tensor amax.default amin.default clone.default contiguous.default
    detach.default div.Tensor exp.default expand.default gather.default index_add.default
    index_select.default masked_fill.Scalar mean.dim mul.Tensor permute.default relu.default
    relu_.default reshape.default scatter_reduce.two select.int sigmoid.default softmax.int
    split_with_sizes.default squeeze.dim sub.Tensor sum.dim_IntList t.default tanh.default
    transpose.int unbind.int unsqueeze.default view.default
    """.split()
)
# These parse separate integers a microsecond sooner than a list.
_VARIADIC = frozenset({"expand", "permute", "reshape", "view"})


def build_function(graph: Json, supplied: dict[str, Any]) -> Callable[..., Sequence[Any]]:
    module = build_module(graph, supplied)
    _call_bindings_directly(module)
    # TorchScript traces twice and compares even the files' names, which FX numbers.
    forward = type(module).forward
    forward.__code__ = forward.__code__.replace(co_filename="<graphopt>")
    has_modes = is_any_autocast_enabled() or any(n.get("mode") for n in graph["nodes"])
    return module if has_modes else module.forward  # Keeping modes costs more than a small op.


def _call_bindings_directly(module: GraphModule) -> None:
    for node in module.graph.nodes:
        target: Any = node.target
        if target is REGION or target is REGION.overloadpacket:
            node.target, node.args = _bind_region(*node.args[1:], **node.kwargs), node.args[:1]
            node.kwargs = {}
        if not isinstance(target, OpOverload) or target.namespace != "aten":
            continue
        name = target.__name__
        if name == "sym_size.int":  # TorchScript's tracer would record the overload as a constant.
            node.op, node.target = "call_method", "size"
        elif name in _FUNCTIONS:
            node.target = _FUNCTIONS[name]
        elif name in _METHODS and _is_tensor(node.args[0]):
            node.op, node.target = "call_method", target._opname
            if node.target in _VARIADIC and isinstance(sizes := node.args[-1], list) and sizes:
                node.args = (node.args[0], *sizes)
    module.recompile()


def _bind_region(body: Any, parameters: Any = None) -> Callable[..., Sequence[torch.Tensor]]:
    call: RegionCall | None = None  # The guards hold its operands' kinds fixed.

    def region(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        nonlocal call
        call = call or RegionCall(compile_region(body), operands, parameters)
        return call.run(operands)

    return region


def _is_tensor(argument: Any) -> bool:
    """An overload also takes a number where it declares a tensor."""
    kind = argument.meta.get("type") if isinstance(argument, Node) else None
    return isinstance(kind, dict) and "shape" in kind
