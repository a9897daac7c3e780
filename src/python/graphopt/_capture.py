"""Turns a model and its example inputs into a program."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from graphopt import _core
from graphopt._aot import trace_inference, trace_training
from graphopt._dynamo import Trace, trace_model
from graphopt._export import Export, export_graph, export_pair
from graphopt._inlining import inline_composites
from graphopt._input_guards import placeholders
from graphopt._inputs import positional_names
from graphopt._model_notes import note_signature, note_weights
from graphopt._modes import ModeState
from graphopt._nonstrict import trace_by_running
from graphopt._program import Program
from graphopt._signature import describe_call
from graphopt._size_guards import spell_guards
from graphopt._torch import TorchDynamoException

Stage = Literal["pre_grad", "post_grad"]
Inputs = Sequence[Any] | Mapping[str, Any] | torch.Tensor


def capture(
    model: Callable[..., Any],
    example_inputs: Inputs,
    *,
    stage: Stage = "pre_grad",
    training: bool = False,
    dynamic: bool = False,
) -> Program:
    """Traces a module or function whole, without running it.

    Args:
        example_inputs: Positional arguments, a dict of keyword arguments, or one tensor.
        stage: `pre_grad` is what the user wrote, and `post_grad` is ATen ops for inference.
        training: Capture a forward/backward pair, which is always `post_grad`.
        dynamic: Keep the inputs' sizes symbolic, except those that are 0 or 1.

    Raises:
        ValueError: The model does not trace as one graph, or the format cannot hold it.
    """
    export = export_model(
        model, example_inputs, stage=stage, training=training, dynamic=dynamic, inlines=True
    )
    return to_program(export)


def to_program(export: Export) -> Program:
    assumed = {
        "guards": spell_guards(export.shape_env) if export.shape_env else [],
        "frozen": _frozen_inputs(export),
    }
    meta = {key: value for key, value in assumed.items() if value} | export.notes
    document = export.document | ({"meta": meta} if meta else {})
    json_text = _core.canonicalize(json.dumps(document, allow_nan=False))
    return Program(json_text, export.inputs, export.supplied)


def _frozen_inputs(export: Export) -> list[str]:
    """A pair's types no longer say which inputs were taken to need no gradient."""
    nodes = zip(placeholders(export.document), export.inputs, strict=True)
    floats = {
        n["name"]: x for n, x in nodes if isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    frozen = [name for name, tensor in floats.items() if not tensor.requires_grad]
    return frozen if len(frozen) < len(floats) else []


def export_model(
    model: Callable[..., Any],
    example_inputs: Inputs,
    *,
    stage: Stage = "pre_grad",
    training: bool = False,
    dynamic: bool = False,
    inlines: bool = False,
) -> Export:
    """The graph as PyTorch recorded it, before the core has read it.

    With `inlines`, composites that the core does not know give way to the calls that they make.
    """
    if stage not in ("pre_grad", "post_grad"):
        raise ValueError(f"stage must be 'pre_grad' or 'post_grad', got {stage!r}")
    args, kwargs = as_call(example_inputs)
    grad = training or (stage == "pre_grad" and torch.is_grad_enabled())
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        trace = _trace(model, args, kwargs, dynamic=dynamic)
        export = _export_trace(trace, stage, training=training, inlines=inlines)
    named = dict(zip(positional_names(model, len(args)), args, strict=True))
    notes = note_signature(export.document, describe_call(named, kwargs, trace.returns))
    notes |= note_weights(export.document, export.inputs, model)
    return dataclasses.replace(export, notes=notes)


def _export_trace(trace: Trace, stage: Stage, *, training: bool, inlines: bool) -> Export:
    inputs, paths = trace.inputs, trace.module_paths
    if training:
        return export_pair(trace_training(trace), inputs, paths)
    if stage == "post_grad":
        # The graph spells its casts out, and has lost what autograd would need.
        return export_graph(trace_inference(trace), inputs, paths, stage, ModeState(grad=False))
    export = export_graph(trace.module, inputs, paths, stage, ModeState.ambient())
    if inlines and inline_composites(trace, export.document):
        return export_graph(trace.module, inputs, paths, stage, ModeState.ambient())
    return export


def _trace(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, dynamic: bool) -> Trace:
    try:
        return trace_model(model, args, kwargs, dynamic=dynamic)
    except ValueError as error:
        if isinstance(error.__cause__, TorchDynamoException) and (
            trace := trace_by_running(model, args, kwargs, dynamic=dynamic)
        ):
            return trace
        raise


def as_call(example_inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    match example_inputs:
        case torch.Tensor():
            return (example_inputs,), {}
        case Mapping():
            return (), dict(example_inputs)
        case tuple() | list():
            return tuple(example_inputs), {}
    raise TypeError(
        f"example_inputs must be a tuple, list, dict or tensor, got {type(example_inputs).__name__}"
    )
