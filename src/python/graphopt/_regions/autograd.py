"""Runs a region as one node of autograd's graph, or as plain calls where those must be seen."""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from graphopt._regions.region import Compiled, Flags, Training
from graphopt._regions.separate_results import SharedSaves, can_share_a_node, hide_from_hooks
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
_requires_grad, _is_leaf = operator.attrgetter("requires_grad"), operator.attrgetter("is_leaf")


class RegionCall:
    """Serves operands of the given ones' types, devices and `requires_grad`, in this grad mode.

    With `parameters`, the positions of the model's own, each result may get a backward of its own.
    """

    def __init__(
        self, region: Compiled, operands: Sequence[Tensor], parameters: Sequence[int] | None
    ) -> None:
        types = set(map(type, operands))
        self.region, self.parameters = region, parameters
        self.is_traced = not types <= _PLAIN_TYPES
        # Only PyTorch's own kernels know what to do with others.
        self._is_foreign = not types <= _TRACED_TYPES or any(
            each.is_neg() or not each.is_cpu for each in operands
        )
        is_wanted = tuple(map(_requires_grad, operands)) if torch.is_grad_enabled() else ()
        self._training = region.training(is_wanted) if True in is_wanted else None

    def run(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        region, training, is_traced = self.region, self._training, self.is_traced
        if self._is_foreign or _is_transformed() or (len_torch_dispatch_stack() and not is_traced):
            return region.plain(*operands)
        if training is None:
            if is_traced:
                return list(torch.ops.graphopt.region_forward(operands, region.text, ""))
            return region.forward(operands, None)
        if self.parameters is not None and (
            is_traced or not can_share_a_node([operands[i] for i in self.parameters])
        ):
            return region.plain(*operands)

        operands = list(operands)
        for i in region.row_operands:
            if training.is_saved[i] and operands[i].ndim > 2:  # Else eager's matmul saves a copy.
                operands[i] = operands[i].contiguous()
        # For a second derivative. An edge must not keep memory, nor follow a later write.
        edges = [] if is_traced else list(compress(operands, training.is_wanted_but_unsaved))
        if not all(map(_is_leaf, edges)):
            edges = [each if each.is_leaf else _edge_of(each) for each in edges]
        shared = None if self.parameters is None else SharedSaves(training)
        results: Sequence[Tensor] = Region.apply((self, training, edges, shared), *operands)
        return shared.separate(results) if shared else results


def _edge_of(tensor: Tensor) -> Tensor:
    edge: Tensor = _Graft.apply(tensor, tensor.new_empty(()).expand_as(tensor))
    return edge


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


_State = tuple[RegionCall, Training, list[Tensor], SharedSaves | None]


class Region(torch.autograd.Function):
    """Its name is what profiles and errors show."""

    @staticmethod
    def forward(ctx: Any, state: _State, *operands: Tensor) -> Any:
        call, training, _, shared = ctx.state = state
        region = training.region
        if call.is_traced:
            flags = spell_flags(training.is_wanted)
            *results, snapshot = torch.ops.graphopt.region_forward(operands, region.text, flags)
        else:
            *results, snapshot = region.forward(operands, training)
        saved = list(compress(operands, training.is_saved))
        if shared:
            shared.keep(snapshot, saved)
        else:
            # The results are saved only so that a write to them raises, as in eager PyTorch.
            watched = list(compress(results, training.is_result_saved))
            ctx.save_for_backward(snapshot, *saved, *watched)
            ctx.watched = len(watched)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(results, map(operator.not_, training.takes_gradient)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call, training, edges, shared = ctx.state
        given = [each for each in gradients if each is not None]
        if not given:
            return (None,) * (1 + len(training.is_wanted))
        is_given = tuple(each is not None for each in gradients)
        if shared:
            snapshot, *saved = shared.take(is_given)
        else:
            snapshot, *saved = ctx.saved_tensors
            del saved[len(saved) - ctx.watched :]
        adjoint = training.adjoint(is_given)
        if shared and not all(is_given):
            left_out = [i for i in call.parameters if not adjoint.is_reached[i]]
            hide_from_hooks([ctx.next_functions[i][0] for i in left_out])
        if call.is_traced:
            texts = training.region.text, spell_flags(training.is_wanted), spell_flags(is_given)
            found = torch.ops.graphopt.region_backward(snapshot, saved, given, *texts)
        elif _is_watched() or not all(map(_is_plain, given)):
            return None, *_differentiate_plainly(training, edges, snapshot, saved, given, is_given)
        else:
            found = adjoint.allocator.real(adjoint.count_rows(given))
            adjoint.run(snapshot, saved, given, found)
        if len(found) == len(adjoint.is_reached):
            return None, *found
        remaining = iter(found)
        return None, *(next(remaining) if each else None for each in adjoint.is_reached)


def _differentiate_plainly(
    training: Training,
    edges: Sequence[Tensor],
    snapshot: Tensor,
    saved: Sequence[Tensor],
    given: Sequence[Tensor],
    is_given: Flags,
) -> list[Tensor | None]:
    copies = training.copies(snapshot, training.adjoint(is_given).count_rows(given))
    kept, unkept, is_differentiable = iter(saved), iter(edges), torch.is_grad_enabled()
    operands = []
    with torch.enable_grad():
        for i, value in enumerate(copies):
            is_wanted = training.is_wanted[i]
            source = next(kept) if training.is_saved[i] else next(unkept) if is_wanted else None
            # A node for each, since one operand may have been computed from another.
            operands.append(_Graft.apply(source, value) if is_wanted else value)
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
