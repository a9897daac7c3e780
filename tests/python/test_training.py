"""Forward/backward pairs."""

import pytest
import torch
from torch import nn

import graphopt
from support import exported, round_trip
from workloads.agreement import expect_agreement


def test_pair_has_the_documented_shape():
    pair = exported(
        lambda x, y: (x.exp(), y + 1), torch.randn(3, requires_grad=True), torch.randn(3),
        training=True,
    )  # fmt: skip
    assert pair["stage"] == "post_grad"
    assert len(pair["forward"]["nodes"][-1]["args"][0]) == 2
    assert [name is None for name in pair["tangents"]] == [False, True]
    assert [result is None for result in pair["backward"]["nodes"][-1]["args"][0]] == [False, True]
    linked = [link["backward"] for link in pair["saved"]] + pair["tangents"][:1]
    assert linked == [n["name"] for n in pair["backward"]["nodes"] if n["op"] == "placeholder"]


def test_batch_norm_trains_and_updates_its_statistics():
    def build():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU()), (torch.randn(5, 4),)

    expect_agreement(build, round_trip({}, training=True, dynamic=True), resize=True)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_norm_after_an_autocast_layer(norm):
    class Model(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x)

    def build():
        return Model(nn.Linear(4, 6), norm(6)), (torch.randn(5, 4),)

    expect_agreement(build, round_trip({}, training=True))


def test_sizes_computed_through_floats():
    def build():
        layers = nn.Conv2d(1, 2, 3, stride=2), nn.Upsample(scale_factor=1.5), nn.Flatten()
        return nn.Sequential(*layers), (torch.randn(2, 1, 9, 11),)

    expect_agreement(build, round_trip({}, training=True, dynamic=True), resize=True)


def overwrites_what_the_backward_reads(x, w):
    y = x.sin() * w
    x.add_(1)
    return y


def returns_the_written_input_and_a_view(x, w):
    x.view(-1).mul_(2)
    return x, x[1].unsqueeze(0), x.unbind(1)[2], x * w


def returns_several_views_of_one_result(x, w):
    y = x * w
    return y.t(), y[0], y.detach()


def leaves_a_weight_unused(x, w):
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        overwrites_what_the_backward_reads,
        returns_the_written_input_and_a_view,
        returns_several_views_of_one_result,
        leaves_a_weight_unused,
    ],
)
def test_pair_agrees_with_eager(function):
    def build():
        return function, (torch.randn(2, 3), torch.randn(2, 3, requires_grad=True))

    expect_agreement(build, round_trip({}, training=True))


def test_tangents_of_any_strides_are_accepted():
    def function(x):
        return x.sin().view(2, 3)

    x = torch.randn(6, requires_grad=True)
    (y,) = graphopt.capture(function, (x,), training=True).to_fx()(x)
    tangent = torch.randn(3, 2).t()
    torch.testing.assert_close(*(torch.autograd.grad(z, x, tangent) for z in (y, function(x))))


def test_changing_a_saved_input_before_the_backward_raises():
    x, w = torch.randn(3), torch.randn(3, requires_grad=True)
    (y,) = graphopt.capture(torch.mul, (x, w), training=True).to_fx()(x, w)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_write_that_autograd_must_see_is_refused_by_name():
    x = torch.randn(3, requires_grad=True) * 2
    with pytest.raises(ValueError, match="writes to 'hidden' under autograd"):
        graphopt.capture(lambda hidden: hidden.mul_(2).sin(), (x,), training=True)


def test_write_to_inputs_that_share_storage_is_refused():
    x = torch.randn(4)
    with pytest.raises(ValueError, match="only a pre_grad program"):
        graphopt.capture(lambda a, b: a.mul_(2) + b, (x[:3], x[1:]), training=True)
