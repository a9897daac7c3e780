"""The backends of `torch.compile`, which finds them through the package's entry points."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from graphopt._allocator import return_freed_tensors
from graphopt._batch_sizes import BatchSizes
from graphopt._compat import FREEZING_DROPS_SHAPES
from graphopt._draws import Draws
from graphopt._example_values import has_backward
from graphopt._graph_breaks import checking_the_sum, log_without_breaks, noting_graph_breaks
from graphopt._live.optimizer import Optimizer
from graphopt._live.trace_log import is_tracing, log_for_tlparse
from graphopt._modes import ModeState
from graphopt._options import Options, parse_options
from graphopt._partition import losses_in_parts, partition
from graphopt._rewrite_limit import shared_budget
from graphopt._torch import CompileContext, aot_autograd, boxed_nop

_batch_sizes = BatchSizes()


def inductor_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns Inductor's options that make it run graphopt's passes.

    Pass them as `options` to `torch.compile` or `torch._inductor.compile`, or as `inductor_configs`
    to `aoti_compile_and_package`. `options` may hold Inductor's own, beside graphopt's.
    """
    from graphopt._inductor.passes import make_inductor_options

    parsed = parse_options(options, generates_code=True)
    if parsed.read_files().has_matmuls():
        warnings.warn(
            "Inductor's options cannot carry the tuning table's matmul settings; use the backend "
            "'graphopt', or export them with `graphopt tune --inductor`",
            stacklevel=2,
        )
    if parsed.has_memory_budget:  # On a hit in its cache, Inductor shows us no graph.
        return_freed_tensors()
    return make_inductor_options(parsed)


def compile_with_inductor(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Any:
    from graphopt._torch.inductor import list_mode_options

    tree = {**(list_mode_options(mode) if mode else {}), **(options or {})}
    parsed = parse_options(tree, generates_code=True, make_budget=shared_budget)
    return _under_budget(
        parsed,
        module,
        lambda each: _generate(each, module, example_inputs, name),
        generates_code=True,
    )


def _generate(
    parsed: Options, module: GraphModule, example_inputs: Sequence[Any], name: str | None
) -> Any:
    from graphopt._inductor.budget import storing_gradients
    from graphopt._inductor.passes import compile_and_log, make_inductor_options
    from graphopt._torch import inductor_config
    from graphopt._torch.inductor import compile_fx, compile_fx_inner

    if not parsed.inductor.get("cpp_wrapper", inductor_config.cpp_wrapper):  # It avoids Python.
        parsed = parsed.with_regions()
    patches = make_inductor_options(parsed)
    if FREEZING_DROPS_SHAPES and patches.get("freezing", inductor_config.freezing):
        patches["pre_grad_custom_pass"].optimize(module)
    inner: Callable[..., Any] = compile_and_log if is_tracing() else compile_fx_inner
    if parsed.has_memory_budget:
        inner = storing_gradients(inner)
    if parsed.read_files().has_matmuls():
        from graphopt._inductor.lookup_table import with_matmul_settings

        inner = with_matmul_settings(inner, parsed)
    naming: dict[str, Any] = {"compile_region_name": name} if name else {}  # Not in older releases.
    return compile_fx(module, example_inputs, inner, config_patches=patches, **naming)


def compile_eagerly(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`name` labels generated code, of which there is none."""
    if mode:
        raise ValueError(f"mode '{mode}' is Inductor's; use the backend 'graphopt' for it")
    parsed = parse_options(options, make_budget=shared_budget).with_regions()
    return _under_budget(parsed, module, lambda each: _trace(each, module, example_inputs))


def _trace(parsed: Options, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
    if parsed.read_files().has_matmuls():
        warnings.warn(
            "the tuning table's matmul settings are unused: 'graphopt_eager' generates no kernels",
            stacklevel=1,
        )
    Optimizer(parsed, "pre_grad", on_trace=log_for_tlparse).optimize(module, ModeState.ambient())
    after_autograd = Optimizer(parsed, "post_grad", on_trace=log_for_tlparse)

    def partition_and_optimize(
        joint: GraphModule, inputs: Any, **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        forward, backward = partition(joint, inputs, **kwargs)
        after_autograd.optimize_pair(forward, backward, kwargs, takes_any_size=True)
        return forward, backward

    def compile_for_inference(graph: GraphModule, inputs: Any) -> Callable[..., Any]:
        after_autograd.optimize(graph, ModeState())
        return boxed_nop(graph, inputs)

    return aot_autograd(
        fw_compiler=boxed_nop,
        inference_compiler=compile_for_inference,
        partition_fn=partition_and_optimize,
        decompositions=losses_in_parts() if parsed.has_memory_budget else {},
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def _under_budget(
    options: Options,
    module: GraphModule,
    compile_with: Callable[[Options], Any],
    *,
    generates_code: bool = False,
) -> Callable[..., Any]:
    options = noting_graph_breaks(options, module)
    with contextlib.ExitStack() as stack:
        if options.has_memory_budget and has_backward(module):
            return_freed_tensors()
            function = getattr(CompileContext.current_compile_id(), "frame_id", None)
            planning = _batch_sizes.planning(function, options, module, generates_code)
            options = stack.enter_context(planning)
        return checking_the_sum(options, compile_with(options))


def _reset() -> None:
    shared_budget.cache_clear()
    Draws.forget()
    _batch_sizes.forget()


for _backend in (compile_with_inductor, compile_eagerly):
    # `torch.compiler.reset` calls the one, and `torch.compile` the other.
    vars(_backend).update(reset=_reset, _dynamo_backend_init=log_without_breaks)
