"""Programs in which a type, a stride or an alias is not what it first seems."""

import pytest
import torch
import torch.nn.functional as F

from support import round_trip
from workloads.agreement import expect_agreement


def write_through_detach(x, w):
    z = x * 2
    z.detach().add_(w)
    return (z * w).sum()


def detach_before_write(x, w):
    z = x * 2
    frozen = z.detach()
    z.add_(w)
    return (frozen * w).sum()


def contiguous_after_group_norm(x, w):
    image = x.view(2, 2, 1, 4).expand(2, 2, 3, 4).permute(0, 3, 1, 2) * 2
    y = F.group_norm(image, 2).contiguous()
    y.view(2, -1)[:, :5].mul_(0)
    return y + w.sum()


def write_to_a_result_of_no_grad(x, w):
    rows = x.view(2, 2, 4)
    with torch.no_grad():
        y = F.linear(rows, w)
    y += F.linear(rows, w * 2)
    return y


def write_to_a_factor_that_eager_copied(x, w):
    h = x.view(2, 4, 2) * 2
    y = w @ h
    h += 1
    return y, h


def reinterpret_a_copy(x, w):
    return (x > 0).flatten().to(torch.uint8)[1:5].clone().view(torch.int32) + 1, w * 2


def siblings_in_the_other_half_precision(x, w):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x.half().relu() + w.detach().half().relu()


def fractions_of_an_integer_product(x, w):
    counts = (x * 5).long()
    return torch.addmm(counts[0, :1], counts, counts[:, :1], beta=0.6, alpha=2.5), w * 2


@pytest.mark.parametrize(
    "function",
    [
        write_through_detach,
        detach_before_write,
        contiguous_after_group_norm,
        write_to_a_result_of_no_grad,
        write_to_a_factor_that_eager_copied,
        reinterpret_a_copy,
        siblings_in_the_other_half_precision,
        fractions_of_an_integer_product,
    ],
)
def test_agrees_with_eager(function):
    def build():
        return function, (torch.randn(4, 4), torch.randn(4, 4, requires_grad=True))

    expect_agreement(build, round_trip({"profit": "always"}))


@pytest.mark.filterwarnings("ignore:the model stores")
def test_spectral_norm_can_run_twice_before_its_backward():
    layer, x = (
        torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(8, 8)),
        torch.ones(2, 8),
    )
    run = round_trip({})(layer, (x,))
    (run(x)[0].sum() + run(x)[0].sum()).backward()
    assert layer.parametrizations.weight.original.grad.isfinite().all()
