"""Turns a program from `torch.export` into one of ours."""

from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from graphopt._capture import to_program
from graphopt._dynamo import Input
from graphopt._example_values import example_value
from graphopt._export import export_graph
from graphopt._modes import ModeState
from graphopt._program import Program

_ROLES = {InputKind.USER_INPUT: "input", InputKind.PARAMETER: "parameter"}


def capture_exported(exported: ExportedProgram) -> Program:
    """Its placeholders and results are the exported graph's, in the order of the signature."""
    weights: dict[Any, Any] = {**exported.constants, **exported.state_dict}
    placeholders = exported.graph.find_nodes(op="placeholder")
    inputs = [
        Input(
            weights.get(spec.target, example_value(node)),
            spec.target or node.name,
            _ROLES.get(spec.kind, "buffer"),
        )
        for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True)
    ]
    return to_program(export_graph(exported.graph_module, inputs, {}, "pre_grad", ModeState()))
