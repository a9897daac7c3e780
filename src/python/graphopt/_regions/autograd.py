"""Runs a region as one node of autograd's graph, or as plain calls where those must be seen."""

import enum
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from graphopt._regions.region import Compiled, Flags, Training
from graphopt._torch import (
    FakeTensor,
    FunctionalTensor,
    are_functorch_transforms_active,
    get_tracing_state,
    has_storage,
    len_torch_dispatch_stack,
)

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_TRACED_TYPES = _PLAIN_TYPES | {FakeTensor, FunctionalTensor}
_requires_grad = operator.attrgetter("requires_grad")


class Kind(enum.Enum):
    PLAIN = enum.auto()
    TRACED = enum.auto()
    OTHER = enum.auto()  # Only PyTorch's own kernels know what to do with them.


def kind_of(operands: Sequence[Tensor]) -> Kind:
    types = set(map(type, operands))
    if not types <= _TRACED_TYPES or any(each.is_neg() or not each.is_cpu for each in operands):
        return Kind.OTHER
    return Kind.PLAIN if types <= _PLAIN_TYPES else Kind.TRACED


def run_region(region: Compiled, operands: Sequence[Tensor], kind: Kind) -> Sequence[Tensor]:
    is_traced = kind is Kind.TRACED
    if kind is Kind.OTHER or _is_transformed() or (len_torch_dispatch_stack() and not is_traced):
        return region.plain(*operands)
    is_wanted = tuple(map(_requires_grad, operands)) if torch.is_grad_enabled() else ()
    if True not in is_wanted:
        if is_traced:
            return list(torch.ops.graphopt.region_forward(operands, region.text, ""))
        return region.forward(operands, None)

    training, operands = region.training(is_wanted), list(operands)
    for i in region.row_operands:
        if training.is_saved[i] and operands[i].ndim > 2:  # Else eager's matmul would save a copy.
            operands[i] = operands[i].contiguous()
    # For a second derivative. An edge must not keep memory, nor follow a later write.
    edges: list[Tensor | None] = [None] * len(operands)
    for i in () if is_traced else training.wanted_unsaved:
        each = operands[i]
        edges[i] = each if each.is_leaf else _Graft.apply(each, each.new_empty(()).expand_as(each))
    results: Sequence[Tensor] = Region.apply((training, edges, is_traced), *operands)
    return results


def spell_flags(flags: Flags) -> str:
    return "".join("01"[flag] for flag in flags)


def _is_transformed() -> bool:
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return has_tangents or are_functorch_transforms_active() or bool(get_tracing_state())


def _is_watched() -> bool:
    """Whether something must see each call of a backward."""
    return torch.is_grad_enabled() or _is_transformed() or len_torch_dispatch_stack() > 0


def _is_plain(gradient: Tensor) -> bool:
    """Unlike one that is sparse, batched, or only said to be negative or zero."""
    has_data = type(gradient) in _PLAIN_TYPES and has_storage(gradient)
    return has_data and not (gradient.is_neg() or gradient._is_zerotensor())


class Region(torch.autograd.Function):
    """Its name is what profiles and errors show."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Training, Any, bool], *operands: Tensor) -> Any:
        training, _, is_traced = ctx.state = state
        region = training.region
        if is_traced:
            flags = spell_flags(training.is_wanted)
            *results, snapshot = torch.ops.graphopt.region_forward(operands, region.text, flags)
        else:
            *results, snapshot = region.forward(operands, training)
        # The results are saved only so that a write to them raises, as it does in eager PyTorch.
        watched = list(compress(results, training.is_result_saved))
        ctx.save_for_backward(snapshot, *compress(operands, training.is_saved), *watched)
        ctx.watched = len(watched)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(results, map(operator.not_, training.takes_gradient)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        training, edges, is_traced = ctx.state
        given = [each for each in gradients if each is not None]
        if not given:
            return (None,) * (1 + len(edges))
        is_given = tuple(each is not None for each in gradients)
        snapshot, *saved = ctx.saved_tensors
        del saved[len(saved) - ctx.watched :]
        if is_traced:
            texts = training.region.text, spell_flags(training.is_wanted), spell_flags(is_given)
            found = torch.ops.graphopt.region_backward(snapshot, saved, given, *texts)
        elif _is_watched() or not all(map(_is_plain, given)):
            return None, *_differentiate_plainly(training, edges, snapshot, saved, given, is_given)
        else:
            found = training.backward(snapshot, saved, given, is_given)
        if len(found) == len(edges):
            return None, *found
        remaining = iter(found)
        return None, *(next(remaining) if each else None for each in training.is_reached(is_given))


def _differentiate_plainly(
    training: Training,
    edges: Sequence[Tensor | None],
    snapshot: Tensor,
    saved: Sequence[Tensor],
    given: Sequence[Tensor],
    is_given: Flags,
) -> list[Tensor | None]:
    copies = training.copies(snapshot, training.count_rows(given, is_given))
    kept, is_differentiable = iter(saved), torch.is_grad_enabled()
    operands = []
    with torch.enable_grad():
        for i, value in enumerate(copies):
            source = next(kept) if training.is_saved[i] else edges[i]
            # A node for each, since one operand may have been computed from another.
            operands.append(_Graft.apply(source, value) if training.is_wanted[i] else value)
        results = list(compress(training.region.plain(*operands), is_given))
    wanted = list(compress(operands, training.is_wanted))
    found = iter(
        torch.autograd.grad(
            results, wanted, given, create_graph=is_differentiable, allow_unused=True
        )
    )
    return [next(found) if is_wanted else None for is_wanted in training.is_wanted]


class _Graft(torch.autograd.Function):
    """Has the second tensor's values, and sends its gradient to the first."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
