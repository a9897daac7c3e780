"""Runs, for the core, the ops of a rule that only PyTorch knows."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt._arguments import constant_name, decode_argument, find_constant
from graphopt._example_values import leaves
from graphopt._modes import disable_autocast, preserve_modes
from graphopt._schemas import read_schema
from graphopt._targets import find_target
from graphopt._torch import (
    FakeTensorMode,
    OpOverload,
    OpOverloadPacket,
    disable_current_modes,
    get_effect,
)

# Dtype, shape, strides, device, requires_grad, and the elements unless only types are asked for.
Operand = tuple[str, Sequence[int], Sequence[int], str, bool, list[float] | None]

_ATEN_SPELLINGS = ("aten.", "torch.", ".")


def find_schemas(target: str) -> list[str]:
    """Those of the pure ops that go by this name, as the core's table writes them."""
    if not target.startswith("torch.ops."):
        prefix = next((each for each in _ATEN_SPELLINGS if target.startswith(each)), "")
        target = "aten." + target.removeprefix(prefix)
    found = find_target(target)
    if isinstance(found, OpOverloadPacket):
        overloads = [getattr(found, name) for name in found.overloads()]
    else:
        overloads = [found] if isinstance(found, OpOverload) else []
    usable = list(filter(_is_pure, overloads))
    if overloads and not usable:
        raise ValueError(
            f"a rule cannot call {target}, which may have effects or return a view of an operand"
        )
    return [
        f"{'' if op.namespace == 'aten' else 'torch.ops.'}{op}({str(op._schema).partition('(')[2]}"
        for op in usable
    ]


def _is_pure(op: OpOverload) -> bool:
    schema = read_schema(op)
    # ATen's composites may hide a view or randomness. A library's schemas are trusted.
    is_unsure = op.namespace == "aten" and schema.is_composite
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags
    has_effects = op._schema.is_mutable or schema.is_ordered or get_effect(op) is not None
    gives_tensors = all("Tensor" in str(result.type) for result in op._schema.returns)
    is_unsafe = is_unsure or is_seeded or has_effects or schema.is_opaque or schema.aliased
    return gives_tensors and not is_unsafe


def run_op(
    target: str,
    arguments: list[Any],
    operands: list[Operand],
    autocast: str,
    tangents: list[list[float]] | None,
) -> list[Operand | None]:
    """Returns the results or, given their gradients, one for each operand.

    NotImplementedError says that PyTorch cannot tell, and any other that the call is wrong.
    """
    op = find_target(target)
    assert isinstance(op, OpOverload)
    if all(elements is None for *_, elements in operands):
        return _infer_types(op, json.dumps([arguments, operands]), autocast)
    with _as_in_eager_mode():
        try:
            return _run(op, arguments, operands, autocast, tangents)
        except NotImplementedError:
            if not torch.cuda.is_available():
                raise
            on_gpu: list[Operand] = [(*each[:3], "cuda", *each[4:]) for each in operands]
            return _run(op, arguments, on_gpu, autocast, tangents)
        except RuntimeError as error:
            if tangents is not None:
                raise NotImplementedError(str(error).partition(". ")[0]) from error
            raise


@functools.lru_cache(maxsize=1024)
def _infer_types(op: OpOverload, call: str, autocast: str) -> list[Operand | None]:
    """A check asks again at each trial, and fake tensors are slower than small real ones."""
    arguments, operands = json.loads(call)
    with _as_in_eager_mode(), _fake_mode():
        try:
            return _run(op, arguments, operands, autocast, None)
        except RuntimeError as error:
            if "no fake impl" in str(error).lower():
                raise NotImplementedError(f"{op} has no fake implementation") from error
            raise


def _run(
    op: OpOverload,
    arguments: list[Any],
    operands: list[Operand],
    autocast: str,
    tangents: list[list[float]] | None,
) -> list[Operand | None]:
    tensors = [_make_tensor(operand, tangents is not None) for operand in operands]
    values = decode_argument(arguments, {str(i): each for i, each in enumerate(tensors)}, int)
    given = list(zip(op._schema.arguments, values, strict=True))
    dtype = find_constant("dtype", autocast) if autocast else None
    with torch.autocast(tensors[0].device.type if tensors else "cpu", dtype, bool(autocast)):
        results = leaves(
            op(
                *(value for parameter, value in given if not parameter.kwarg_only),
                **{parameter.name: value for parameter, value in given if parameter.kwarg_only},
            )
        )
    if tangents is None:
        has_data = any(elements is not None for *_, elements in operands)
        return [_describe(result, has_data) for result in results]
    pairs = [(y, dy) for y, dy in zip(results, tangents, strict=True) if y.requires_grad]
    if not pairs:
        raise NotImplementedError(f"{op} has no backward")
    torch.autograd.backward(
        [y for y, _ in pairs], [y.new_tensor(dy).view(y.shape) for y, dy in pairs]
    )
    return [None if x.grad is None else _describe(x.grad, True) for x in tensors]


def _make_tensor(operand: Operand, needs_gradient: bool) -> Tensor:
    name, shape, strides, device, requires_grad, elements = operand
    dtype = find_constant("dtype", name)
    if elements is None:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    tensor = torch.tensor(elements, dtype=torch.float64, device="cpu").view(tuple(shape))
    if 0 in strides:  # No copy can be written there.
        strides = tensor.stride()
    laid_out = torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)
    return laid_out.requires_grad_(requires_grad and needs_gradient)


def _describe(tensor: Tensor, has_data: bool) -> Operand:
    elements = tensor.detach().cpu().double().flatten().tolist() if has_data else None
    shape, strides = list(map(int, tensor.shape)), list(map(int, tensor.stride()))
    return constant_name(tensor.dtype), shape, strides, str(tensor.device), False, elements


@functools.cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextlib.contextmanager
def _as_in_eager_mode() -> Iterator[None]:
    """A check may come in the middle of a compilation, under its fake tensors and tracers."""
    with disable_current_modes(), torch.inference_mode(False), preserve_modes():
        disable_autocast()
        torch.set_grad_enabled(True)
        yield
