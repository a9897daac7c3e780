"""Keeps Inductor's fusion from undoing a memory plan."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

from graphopt._compat import SchedulerPass
from graphopt._inductor.hook import Hook
from graphopt._torch import inductor_config


def storing_gradients(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Each reader of a residual's gradient would otherwise compute it again, which
    keeps all its terms alive. In the forward the same setting would store a softmax."""

    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        settings = {"realize_reads_threshold": 2} if kwargs.get("is_backward") else {}
        with inductor_config.patch(settings):
            return inner(*args, **kwargs)

    return compile_graph


class LocalFusion(Hook, SchedulerPass):  # type: ignore[misc]
    """Fuses no loops across a library's kernel, which would undo the order of a memory plan: one
    loop for the sums of all chunks needs them all at once."""

    def __call__(self, nodes: list[Any]) -> list[Any]:
        for hook in self._previous:
            nodes = hook(nodes)
        walls = sorted(node.min_order for node in nodes if node.is_extern())
        if walls:
            scheduler = nodes[0].scheduler
            scheduler.can_fuse = functools.partial(_can_fuse_within, walls, scheduler.can_fuse)
        return nodes


def _can_fuse_within(
    walls: list[int], can_fuse: Callable[..., bool], a: Any, b: Any, *args: Any, **kwargs: Any
) -> bool:
    is_local = bisect.bisect(walls, a.min_order) == bisect.bisect(walls, b.min_order)
    return is_local and can_fuse(a, b, *args, **kwargs)
