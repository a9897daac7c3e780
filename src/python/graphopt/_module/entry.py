"""Checks the arguments of `optimize_module`, and prepares the example's graph."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.nn import Module

from graphopt._capture import Inputs, as_call
from graphopt._logs import log
from graphopt._module.optimized_module import OptimizedModule, original_of, wrap
from graphopt._module.packing.selectors import Selectors, choose_groups
from graphopt._module.runner import part_of
from graphopt._options import parse_options
from graphopt._torch import CompiledModule

_WRAPPERS = (
    torch.nn.DataParallel,
    torch.nn.parallel.DistributedDataParallel,
    CompiledModule,
)


def optimize_module(
    model: Module,
    example_inputs: Inputs,
    *,
    weights: Literal["keep", "packed"] = "keep",
    options: Mapping[str, Any] | None = None,
    exclude: Selectors = None,
    group_by: Selectors = None,
) -> OptimizedModule:
    """Returns a module of the model's class that shares its state and runs optimized graphs.

    Args:
        example_inputs: Positional arguments, a dict of keyword arguments, or one tensor.
        weights: `packed` lays sibling parameters side by side in memory, as the same objects.
        exclude: Parameters whose memory must not move: names or patterns, parameters, modules, or
            a function of the name, or of the name and the parameter.
        group_by: Likewise. Parameters share a pack only if each of these says the same of them.
    """
    _check_model(model, weights)
    _check_options(options)
    args, kwargs = as_call(example_inputs)
    model = original_of(model)
    groups = choose_groups(model, exclude, group_by)
    for module in filter(part_of, model.modules()):  # They have an earlier call's options.
        module._compiled_call_impl = None
    optimized = wrap(model, options, groups if weights == "packed" else None)

    call = {"model": model, "forward": type(model).forward, "args": args, "kwargs": kwargs}
    entry, _ = optimized._graphopt_runner.prepare(call) or (None, None)
    if "forward" in vars(model):
        warnings.warn("graphopt changes nothing: the model has a `forward` set on it", stacklevel=2)
    elif entry and not entry.graph.is_changed:
        message = f"graphopt changed nothing in {type(model).__name__}. {entry.graph.summary}"
        warnings.warn(message, stacklevel=2)
    log.info("%s", OptimizedModule.summary(optimized))
    return optimized


def _check_model(model: Module, weights: str) -> None:
    if not isinstance(model, Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"expected a torch.nn.Module written in Python, got {type(model).__name__}")
    if isinstance(model, _WRAPPERS):
        raise TypeError(f"optimize the model first, and then wrap it in {type(model).__name__}")
    if weights not in ("keep", "packed"):
        raise ValueError(f"weights must be 'keep' or 'packed', got {weights!r}")


def _check_options(options: Mapping[str, Any] | None) -> None:
    settings = parse_options(options).settings
    if settings["pack_weights"]:
        raise ValueError("here pack_weights is spelled weights='packed', exclude= and group_by=")
    if settings["differentiate"]:
        raise ValueError("option 'training' is for captured programs; autograd does that here")
    if settings["activation_quantization"] and not settings["memory_budget"]:
        message = "activation_quantization has no effect here without a memory_budget"
        warnings.warn(message, stacklevel=3)
