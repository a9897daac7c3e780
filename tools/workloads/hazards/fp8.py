"""Activations that are saved for the backward, and may be stored in FP8."""

import torch

from workloads.hazards.common import case


def _bf16(values):
    return torch.as_tensor(values).to(torch.bfloat16).requires_grad_()


@case
def fp8_scale_round_trip():
    """A scale applied when an activation is saved must be undone when it is read."""

    def fn(x, w):
        return torch.sin(x @ w)

    return fn, (_bf16(torch.randn(8, 16) / 4), _bf16(torch.randn(16, 8) / 4))


@case
def fp8_saved_scalar():
    """A saved 0-d tensor has no last axis to scale along."""

    def fn(gain, x):
        return x * gain

    return fn, (_bf16(1.5), _bf16(torch.rand(4, 8)))


@case
def fp8_tiny_divisor():
    """A saved value that the backward divides by must not be rounded to zero."""

    def fn(p):
        return torch.log(p)

    p = torch.rand(4, 8) + 0.5
    p[0, 0] = 1e-12
    return fn, (_bf16(p),)


@case
def fp8_nonfinite_in_row():
    """One infinity or NaN must not spoil the gradients of the finite values in its row."""

    def fn(x):
        return torch.sin(x)

    x = torch.rand(4, 8) / 2
    x[0, 0], x[1, 1] = float("-inf"), float("nan")
    return fn, (_bf16(x),)


@case
def fp8_saved_and_returned():
    """A tensor that is saved and also returned twice must reach the caller at full precision."""

    def fn(x, w):
        h = x @ w
        return h, h * h, h

    return fn, (_bf16(torch.randn(8, 16) / 4), _bf16(torch.randn(16, 8) / 4))


@case
def fp8_backward_compares_saved_values():
    """The backward of amax finds the winner by equality, which rounding destroys."""

    def fn(x):
        return x.amax(dim=0)

    return fn, (_bf16(torch.randn(6, 8)),)
