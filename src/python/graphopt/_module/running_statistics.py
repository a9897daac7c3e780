"""Hands a batched batch norm's statistics back as eager PyTorch does: with their versions kept.

A graph for other sizes may leave the norms unbatched, and save the statistics for its backward.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

aten: Any = torch.ops.aten
_C: Any = torch._C

_NORM = aten._native_batch_norm_legit_functional.default
_PLUMBING = {operator.getitem, aten.cat.default, aten.split_with_sizes.default}


def keep_versions_of_statistics(graph: Graph) -> None:
    norms = graph.find_nodes(op="call_function", target=_NORM)
    reached = {result for norm in norms for result in norm.users if result.args[1] in (3, 4)}
    while reached:
        users = {user for node in reached for user in node.users}
        for user in users:
            if user.target is aten._foreach_copy_.default:
                user.target = _copy_unversioned
        reached = {user for user in users if user.target in _PLUMBING}


def _copy_unversioned(buffers: list[Tensor], values: list[Tensor]) -> None:
    with _C._AutoDispatchBelowADInplaceOrView():
        torch._foreach_copy_(buffers, values)
