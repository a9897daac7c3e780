"""Splits, unbinds, cats and stacks, which may seem to cancel."""

import torch

from workloads.hazards.common import N, case, many


def _ramp(*shape):
    """A tensor whose elements all differ, so any misplacement shows."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape).clone()


@case
def cat_legacy_empty_promotes():
    """A 1-D empty operand is skipped for shape but still takes part in type promotion."""

    def fn(x, empty):
        return torch.cat([empty, *x.split(2, dim=-1)], dim=-1)

    return fn, (_ramp(3, 10), torch.empty(0, dtype=torch.float64))


@case
def stack_axis_keyword_negative():
    """axis=-1 on stack counts from the result's rank, and on cat from the operands' rank."""

    def fn(x, y):
        return (
            torch.stack(x.split(2, dim=-1), axis=-1) * 2,
            torch.cat(y.split(1, dim=0), axis=-1) * 2,
        )

    return fn, (_ramp(3, 10), _ramp(N, 3))


@case
def split_uneven_tail():
    """A split size that does not divide the axis leaves a shorter last piece."""

    def fn(x):
        return tuple(p * 2 for p in x.split(3, dim=1))

    return fn, (_ramp(2, 14),)


@case
def split_reordered_and_repeated():
    """Pieces that are shuffled or used twice do not add up to the split's input."""

    def fn(x):
        p = x.split([1, 2, 3, 2, 2], dim=1)
        return torch.cat([p[3], p[4], p[0], p[1], p[0]], dim=1)

    return fn, (_ramp(3, 10),)


@case
def split_cat_returns_fresh_tensor():
    """Rejoining a full split gives a new tensor, not the input."""

    def fn(x):
        return torch.cat(x.split(2, dim=1), dim=1)

    return fn, (_ramp(3, 10),)


@case
def copy_then_mutate_source():
    """A copy taken before its source changes must keep the old values."""

    def fn(saved, live):
        saved[:] = live[:]
        live.mul_(3)
        return live.sum()

    return fn, (torch.zeros(3, 4), _ramp(3, 4))


@case
def unbind_stack_then_view():
    """Restacking on another axis gives a contiguous tensor that a later view relies on."""

    def fn(x):
        return torch.stack(x.unbind(0), dim=1).view(-1) + 1

    return fn, (_ramp(N, 3, 2),)


@case
def unbind_cat_reversed():
    """Using every piece of an unbind does not mean using them in order."""

    def fn(x):
        return torch.cat(x.unbind(0)[::-1], dim=0) + 1

    return fn, (_ramp(N, 3, 2),)


@case
def unbind_stack_distant_axis():
    """Stacking pieces on the last axis must keep the order of the axes in between."""

    def fn(x):
        return torch.stack(x.unbind(0), dim=2) + 1

    return fn, (_ramp(N, 2, 3),)


@case
def split_cat_on_other_axis():
    """Splitting columns and joining rows is not the identity."""

    def fn(x):
        return torch.cat(x.split(2, dim=1), dim=0) + 1

    return fn, (_ramp(3, 10),)


@case
def split_stack_on_leading_axis():
    """Stacking row blocks on a distant axis needs a real axis move."""

    def fn(x):
        return torch.stack(x.split(2, dim=2), dim=0) + 1

    return fn, (_ramp(3, 4, 10),)


@case
def cat_with_slice_between_pieces():
    """An unrelated slice placed among split pieces must keep its position."""

    def fn(x, y):
        p = x.split(2, dim=1)
        return torch.cat([*p[:3], y[:, :1], *p[3:]], dim=1)

    return fn, (_ramp(3, 12), -1 - _ramp(3, 4))


@case
def cat_interleaves_two_splits():
    """Alternating pieces of two splits are consecutive per split but not adjacent in the cat."""

    def fn(x, y):
        pairs = zip(x.split(2, dim=1), y.split(2, dim=1), strict=True)
        return torch.cat([piece for pair in pairs for piece in pair], dim=1)

    return fn, (_ramp(3, 10), -1 - _ramp(3, 10))


@case
def split_reshape_stack():
    """A reshape of each piece cannot be replaced by one reshape of the whole input."""

    def fn(x):
        return torch.stack([p.reshape(2, 3, 2) for p in x.split(4, dim=1)], dim=2) + 1

    return fn, (_ramp(3, 20),)


@case
def nested_cat_keeps_order():
    """Inlining an inner cat must keep its position, and its value if it is also returned."""

    def fn(a, b, c, d, e):
        inner = torch.cat([b, c], dim=1)
        return torch.cat([a, inner, torch.cat([d, e], dim=-1)], dim=1), inner

    return fn, many(3, 2)


@case
def dynamic_split_cat():
    """Section sizes that depend on a symbolic length must not be frozen at the first call."""

    def fn(x):
        p = x.split([1, 1, 1, 1, x.shape[0] - 4], dim=0)
        return torch.cat(p[1:], dim=0) * 2, p[0] + 1

    return fn, (_ramp(7, 3),)
