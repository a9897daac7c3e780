"""Turns a program from `torch.export` into one of ours."""

import dataclasses
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from graphopt._capture import to_program
from graphopt._example_values import example_value
from graphopt._export import export_graph
from graphopt._inputs import Input
from graphopt._model_notes import note_signature, note_tensors
from graphopt._modes import ModeState
from graphopt._program import Program
from graphopt._signature import Json, describe_call, outline_of
from graphopt._torch import tree_leaves

_ROLES = {InputKind.USER_INPUT: "input", InputKind.PARAMETER: "parameter"}


def capture_exported(exported: ExportedProgram) -> Program:
    """Its placeholders and results are the exported graph's, in the order of the signature."""
    weights: dict[Any, Any] = {**exported.constants, **exported.state_dict}
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs = exported.graph_signature.input_specs
    arguments = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
    examples = dict(zip(arguments, tree_leaves(exported.example_inputs or ()), strict=False))
    inputs = [
        Input(
            weights.get(spec.target, examples.get(spec.arg.name, example_value(node))),
            spec.target or node.name,
            _ROLES.get(spec.kind, "buffer"),
        )
        for spec, node in zip(specs, placeholders, strict=True)
    ]
    export = export_graph(exported.graph_module, inputs, {}, "pre_grad", ModeState())
    notes = note_tensors(export.document, export.inputs, weights, set(exported.state_dict))
    notes |= note_signature(export.document, _describe_call(exported))
    return to_program(dataclasses.replace(export, notes=notes))


def _describe_call(exported: ExportedProgram) -> Json:
    values = {node.name: example_value(node) for node in exported.graph.nodes}
    signature, call = exported.graph_signature, exported.call_spec

    def value_of(spec: Any) -> Any:
        return getattr(spec.arg, "value", values.get(spec.arg.name))

    args, kwargs = call.in_spec.unflatten(
        [value_of(spec) for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    )
    names = getattr(exported.module_call_graph[0].signature, "forward_arg_names", None) or []
    positional = [*names, *(f"args[{i}]" for i in range(len(names), len(args)))]
    results = [spec for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    returned = call.out_spec.unflatten([torch.empty(0) for _ in results])
    described = describe_call(
        dict(zip(positional, args, strict=False)), kwargs, outline_of(returned)
    )
    updates = [spec.target for spec in signature.output_specs if spec not in results]
    return described | ({"updates": updates} if updates else {})
