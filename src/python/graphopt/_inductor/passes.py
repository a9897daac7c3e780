"""The hooks through which Inductor runs our passes."""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from graphopt._compat import InferenceAwarePass
from graphopt._inductor.budget import LocalFusion
from graphopt._inductor.hook import Hook
from graphopt._live.optimizer import Optimizer
from graphopt._live.returned_copies import protect_returned_copies, protect_saved_copies
from graphopt._live.trace_log import is_tracing, log_for_tlparse
from graphopt._modes import ModeState
from graphopt._options import Options
from graphopt._partition import partition
from graphopt._torch import (
    CustomGraphPass,
    CustomPartitionerFn,
    TorchCompileInductorWrapper,
    inductor_config,
)
from graphopt._torch.inductor import compile_fx_inner, select_decomp_table

_OPTIMIZED = "graphopt_optimized"  # In the `meta` of a graph that was optimized as part of a pair.
_TRACE = "graphopt_trace"  # In that of a backward, under `TORCH_TRACE`: the pair's artifacts.


def make_inductor_options(options: Options) -> dict[str, Any]:
    hooks = {
        "pre_grad_custom_pass": _PreGradPass,
        "joint_custom_pre_pass": _JointPass,
        "custom_partitioner_fn": _Partitioner,
        "post_grad_custom_pre_pass": _PostGradPass,
    }
    checked = TorchCompileInductorWrapper(None, options.inductor, None).config
    if is_tracing() and not inductor_config.trace.provenance_tracking_level:  # For tlparse's view.
        checked.setdefault("trace.provenance_tracking_level", 1)
    if options.has_memory_budget:  # It would hold a dead buffer until another of that size is due.
        checked.setdefault("allow_buffer_reuse", False)
        hooks["_pre_fusion_custom_pass"] = LocalFusion
    return checked | {
        key: hook(options, options.inductor.get(key, getattr(inductor_config, key)))
        for key, hook in hooks.items()
    }


def compile_and_log(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """tlparse shows what was logged last, and Inductor logs a backward without a mapping."""
    compiled = compile_fx_inner(module, *args, **kwargs)
    if _TRACE in module.meta:
        log_for_tlparse(module.meta[_TRACE])
    return compiled


class _PreGradPass(Hook, CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for hook in self._previous:
            hook(graph)
        if not _is_in_subgraph("_recursive_pre_grad_passes"):
            self.optimize(_owner(graph))

    def optimize(self, module: GraphModule) -> None:
        Optimizer(self._options, "pre_grad").optimize(module, ModeState.ambient())


class _JointPass(Hook, CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for hook in self._previous:
            hook(graph)
        protect_returned_copies(graph)
        protect_saved_copies(graph)


class _PostGradPass(Hook, InferenceAwarePass):  # type: ignore[misc]
    def __call__(self, graph: Graph, **is_inference: bool) -> None:
        for hook in self._previous:
            hook(graph, **(is_inference if isinstance(hook, InferenceAwarePass) else {}))
        module = _owner(graph)
        if not _is_in_subgraph("_recursive_post_grad_passes") and _OPTIMIZED not in module.meta:
            _after_autograd(self._options).optimize(module, ModeState())
        protect_returned_copies(graph)


class _Partitioner(Hook, CustomPartitionerFn):
    def __call__(
        self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        (split,) = self._previous or [partition]
        forward, backward = split(gm, joint_inputs, **kwargs)
        optimizer = _after_autograd(
            self._options, functools.partial(backward.meta.__setitem__, _TRACE)
        )
        optimizer.optimize_pair(forward, backward, kwargs)
        forward.meta[_OPTIMIZED] = backward.meta[_OPTIMIZED] = True
        return forward, backward


def _after_autograd(
    options: Options, on_trace: Callable[[dict[str, str]], None] | None = None
) -> Optimizer:
    return Optimizer(options, "post_grad", decompositions=select_decomp_table(), on_trace=on_trace)


def _owner(graph: Graph) -> GraphModule:
    assert graph.owning_module is not None
    return graph.owning_module


def _is_in_subgraph(driver: str) -> bool:
    """Inductor also calls a hook on each subgraph, and only its recursion tells those apart.

    We reach them from the outer graph instead, which knows their caller and its modes.
    """
    return sum(frame.f_code.co_name == driver for frame, _ in traceback.walk_stack(None)) > 1
