"""Hands a batch norm's running statistics back as eager PyTorch does: with their versions kept.

Another call of that norm may have saved them for its backward, which a new version would fail.
"""

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

aten: Any = torch.ops.aten

_NORM = aten._native_batch_norm_legit_functional.default
_STATISTICS = (3, 4)  # Among its results.
_PLUMBING = {operator.getitem, aten.cat.default, aten.split_with_sizes.default}


def keep_versions_of_statistics(graph: Graph) -> None:
    norms = graph.find_nodes(op="call_function", target=_NORM)
    reached = {pick for norm in norms for pick in norm.users if pick.args[-1] in _STATISTICS}
    while reached:
        users = {user for node in reached for user in node.users}
        for user in users:
            if user.target in _UNVERSIONED:
                user.target = _UNVERSIONED[user.target]
        reached = {user for user in users if user.target in _PLUMBING}


def _unversioned() -> contextlib.AbstractContextManager[Any]:
    """A compiler that traces the copy gives every written input a new version anyway."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[attr-defined]


def _copy_one(*operands: Any) -> Tensor:
    with _unversioned():
        return aten.copy_.default(*operands)


def _copy_all(*operands: Any) -> None:
    with _unversioned():
        torch._foreach_copy_(*operands)


_UNVERSIONED = {aten.copy_.default: _copy_one, aten._foreach_copy_.default: _copy_all}
