"""Lets `torch.export` and TorchScript's tracer record the optimized graph."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from graphopt._example_values import example_value, like_in_autograd
from graphopt._modes import ModeState
from graphopt._module.capture import Call, Capture, as_reason, run_eagerly, tensors_of
from graphopt._module.graph import Graph
from graphopt._options import Options
from graphopt._torch import disable_current_modes, get_tracing_state, tree_map_only


class _OtherSizesError(Exception):
    """The exporter's symbols may take values that the graph does not serve."""


def run_for_exporter(
    call: Call, options: Options, give_reason: Callable[[Module, ValueError], None]
) -> Any:
    is_script = bool(get_tracing_state())
    # Most of an exporter's modes belong to its thread.
    with disable_current_modes(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(_compile, call, options, ModeState.ambient(), is_script)
    try:
        run = attempt.result()
    except ValueError as error:
        give_reason(call["model"], error)
    else:
        with contextlib.suppress(_OtherSizesError):
            return run(**call)
    return run_eagerly(**call)


def _compile(call: Call, options: Options, state: ModeState, is_script: bool) -> Callable[..., Any]:
    # TorchScript's tracer follows sizes that are read from tensors, and may get others later.
    sizes = (size for tensor in tensors_of(call) for size in tensor.shape)
    dynamic = is_script or not all(isinstance(size, int) for size in sizes)
    with contextlib.ExitStack() as stack:
        # It also traces again under `no_grad`, and expects the same graph.
        stack.enter_context(torch.set_grad_enabled(state.grad or is_script))
        for device, dtype in state.autocast.items():
            stack.enter_context(torch.autocast(device, dtype))
        args, kwargs = tree_map_only(Tensor, _example_of, (call["args"], call["kwargs"]))
        capture = Capture(call | {"args": args, "kwargs": kwargs}, dynamic=dynamic)
        with as_reason():
            graph = Graph(capture.traced, call["model"], options, None, is_exported=True)
    shape_env = capture.traced.fake_mode.shape_env
    placeholders = capture.traced.graph_module.graph.find_nodes(op="placeholder")
    fakes = list(map(example_value, placeholders))

    def run_graph(*inputs: Any) -> Any:
        if dynamic and not is_script and not shape_env.evaluate_guards_for_args(fakes, inputs):  # type: ignore[union-attr]
            raise _OtherSizesError
        return graph(*inputs)

    return functools.partial(capture.around(run_graph), parameters=capture.tree.parameters)


def _example_of(tensor: Tensor) -> Tensor:
    """Dynamo must not meet another tracer's symbols."""
    shape, strides = (
        [size if isinstance(size, int) else size.node.hint for size in sizes]
        for sizes in (tensor.shape, tensor.stride())
    )
    fresh = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    return like_in_autograd(fresh, tensor)
