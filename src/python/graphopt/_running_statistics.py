"""Hands a batch norm's running statistics back as eager PyTorch does: with their versions kept.

Another call of that norm may have saved them for its backward, which a new version would fail.
"""

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from graphopt._torch import AutoDispatchBelowADInplaceOrView, foreach_copy_

aten: Any = torch.ops.aten

_NORM = aten._native_batch_norm_legit_functional.default
_STATISTICS = (3, 4)  # Among its results.
_PLUMBING = {operator.getitem, aten.cat.default, aten.copy.default, aten.split_with_sizes.default}


def keep_versions_of_statistics(graph: Graph) -> None:
    norms = graph.find_nodes(op="call_function", target=_NORM)
    statistics = {pick for norm in norms for pick in norm.users if pick.args[-1] in _STATISTICS}
    if not statistics:
        return
    for node in list(graph.nodes):
        if statistics.isdisjoint(node.all_input_nodes):
            continue
        if node.target in _PLUMBING:
            statistics.add(node)
        elif node.target is aten.copy_.default:
            node.target = _copy_one
        elif node.target is aten._foreach_copy_.default:
            # Batching may have put other writes in the call, and those must count.
            values = node.args[1] if isinstance(node.args[1], list) else ()
            node.target = _copy_all
            node.kwargs = {"versioned": [i for i, v in enumerate(values) if v not in statistics]}


def _unversioned() -> contextlib.AbstractContextManager[Any]:
    """A compiler that traces the copy gives every written input a new version anyway."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return AutoDispatchBelowADInplaceOrView()


def _copy_one(*operands: Any) -> Tensor:
    with _unversioned():
        return aten.copy_.default(*operands)


def _copy_all(buffers: list[Tensor], *operands: Any, versioned: list[int]) -> None:
    with _unversioned():
        foreach_copy_(buffers, *operands)
    if versioned and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([buffers[i] for i in versioned])
