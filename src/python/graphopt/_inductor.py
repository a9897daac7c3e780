"""The hooks through which Inductor runs our passes."""

import bisect
import functools
import hashlib
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from graphopt import _core
from graphopt._compat import InferenceAwarePass, SchedulerPass
from graphopt._graph_breaks import is_summed
from graphopt._live.optimizer import Optimizer, is_one_of_several_ranks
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
        hooks["_pre_fusion_custom_pass"] = _LocalFusion
    return checked | {
        key: hook(options, options.inductor.get(key, getattr(inductor_config, key)))
        for key, hook in hooks.items()
    }


def storing_gradients(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Under a budget. Each reader of a residual's gradient would otherwise compute it again, which
    keeps all its terms alive. In the forward the same setting would store a softmax."""

    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        settings = {"realize_reads_threshold": 2} if kwargs.get("is_backward") else {}
        with inductor_config.patch(settings):
            return inner(*args, **kwargs)

    return compile_graph


def compile_and_log(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """tlparse shows what was logged last, and Inductor logs a backward without a mapping."""
    compiled = compile_fx_inner(module, *args, **kwargs)
    if _TRACE in module.meta:
        log_for_tlparse(module.meta[_TRACE])
    return compiled


class _Hook:
    """`previous` is what held the hook before, which still runs, and runs first."""

    def __init__(self, options: Options, previous: Any) -> None:
        self._options = options
        is_list = isinstance(previous, list | tuple)
        self._previous = list(previous) if is_list else [previous] if previous else []

    def __eq__(self, other: object) -> bool:
        """Dynamo compiles again for options that are not equal."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def uuid(self) -> Any:
        """Keys Inductor's caches. None turns them off, as a hook without a key demands."""
        others = [getattr(hook, "uuid", lambda: None)() for hook in self._previous]
        # A hit would count neither its rewrites, nor its share of a step's memory.
        if None in others or self._options.budget.is_limited or is_summed(self._options):
            return None
        ours = (
            self._options.settings,
            self._options.pairs,
            self._options.artifacts,
            self._options.example_sizes,
        )
        code = (_library_hash(), *self._options.plugins.digests)
        files = self._options.read_files().contents(), *self._options.read_rules()
        return (*code, repr(ours), files, is_one_of_several_ranks(), *others)


class _PreGradPass(_Hook, CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for hook in self._previous:
            hook(graph)
        if not _is_in_subgraph("_recursive_pre_grad_passes"):
            self.optimize(_owner(graph))

    def optimize(self, module: GraphModule) -> None:
        Optimizer(self._options, "pre_grad").optimize(module, ModeState.ambient())


class _JointPass(_Hook, CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for hook in self._previous:
            hook(graph)
        protect_returned_copies(graph)
        protect_saved_copies(graph)


class _PostGradPass(_Hook, InferenceAwarePass):  # type: ignore[misc]
    def __call__(self, graph: Graph, **is_inference: bool) -> None:
        for hook in self._previous:
            hook(graph, **(is_inference if isinstance(hook, InferenceAwarePass) else {}))
        module = _owner(graph)
        if not _is_in_subgraph("_recursive_post_grad_passes") and _OPTIMIZED not in module.meta:
            _after_autograd(self._options).optimize(module, ModeState())
        protect_returned_copies(graph)


class _Partitioner(_Hook, CustomPartitionerFn):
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


class _LocalFusion(_Hook, SchedulerPass):  # type: ignore[misc]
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


@functools.cache
def _library_hash() -> str:
    digest = hashlib.sha256()
    for path in (Path(_core.__file__), *sorted(Path(__file__).parent.rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()
