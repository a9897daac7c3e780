"""However a loss is written, its logits need never exist whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from budgets import expect_like, peak_of, planned


def flat(z, y):
    return F.cross_entropy(z.flatten(0, 1), y.flatten())


LOSSES = {
    "gathered": lambda z, y: -z.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "capped": lambda z, y: flat(30 * torch.tanh(z / 30), y),
    "shifted": lambda z, y: flat(z[:, :-1].contiguous(), y[:, 1:]),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "padded": lambda z, y: flat(z[..., :990], y),
    "penalized": lambda z, y: flat(z, y) + z.square().mean(),
    "entropy": lambda z, y: flat(z, y) + (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z, (y[..., None] / 990).expand_as(z)),
    "squared": lambda z, y: F.mse_loss(z, (y[..., None] / 990).expand_as(z)),
}


def expect_in_chunks(loss, batch, length):
    def step(x):
        return loss(head(x), y)

    head, x = nn.Linear(8, 1000), torch.randn(batch, length, 8)
    y, logits = torch.randint(990, (batch, length)), 4 * batch * length * 1000
    call = planned(step, round(0.9 * logits))
    assert peak_of(call, head, x) < logits
    expect_like(call, step, head, x)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_runs_in_chunks(name):
    expect_in_chunks(LOSSES[name], 8, 32)


def test_two_long_sequences_are_cut_further():
    expect_in_chunks(LOSSES["capped"], 2, 128)


def test_logits_stay_whole_for_a_dropout_which_must_draw_as_eager_does():
    with pytest.raises(Exception, match="cannot be met"):
        expect_in_chunks(lambda z, y: flat(F.dropout(z), y), 8, 32)
