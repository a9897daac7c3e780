"""A generated program as people would write it: a module, whose forward is Python source."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from generator.program import ROOTS, Name, Program, Statement


class _Verbatim(str):
    __repr__ = str.__str__


def _spell(statement: Statement) -> list[str]:
    def spell_leaf(leaf: Any) -> Any:
        return _Verbatim(leaf.text) if isinstance(leaf, Name) else leaf

    args, kwargs = map_aggregate((statement.args, statement.kwargs), spell_leaf)
    items = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    target = statement.target
    if target.startswith("."):
        target = items.pop(0) + target
    call = f"{statement.name} = {target}({', '.join(items)})"
    modes = ["torch.no_grad()"] * (not statement.mode.grad)
    modes += ["torch.autocast('cpu', torch.bfloat16)"] * statement.mode.autocast
    return [f"with {', '.join(modes)}:", f"    {call}"] if modes else [call]


def source_of(program: Program) -> str:
    arguments = [each.name for each in program.inputs if each.role == "input"]
    lines = [f"{each.name} = self.{each.name}" for each in program.inputs if each.role != "input"]
    lines += (line for statement in program.statements for line in _spell(statement))
    lines.append(f"return [{', '.join(program.outputs)}]")
    return "\n    ".join([f"def forward(self, {', '.join(arguments)}):", *lines])


def as_model(program: Program, rows: int) -> tuple[torch.nn.Module, tuple[Tensor, ...]]:
    """With the arguments to call it on."""
    scope: dict[str, Any] = copy.copy(ROOTS)
    exec(source_of(program), scope)
    model = type("Generated", (torch.nn.Module,), {"forward": scope["forward"]})()
    tensors: Sequence[Tensor] = program.make_inputs(rows)
    for each, tensor in zip(program.inputs, tensors, strict=True):
        if each.role == "input":
            continue
        if each.role == "buffer":
            model.register_buffer(each.name, tensor)
        elif each.same_as:
            setattr(model, each.name, getattr(model, each.same_as))
        else:
            setattr(model, each.name, torch.nn.Parameter(tensor, tensor.requires_grad))
    roles = (each.role for each in program.inputs)
    return model, tuple(x for x, role in zip(tensors, roles, strict=True) if role == "input")
