"""Small models for memory budgets, and PyTorch's count of what their steps allocate."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(self.dropout(F.gelu(self.up(x))))


class Language(nn.Module):
    def __init__(self, layers=3, dropout=0.0, around=lambda block, x: block(x)):
        super().__init__()
        self.table, self.around = nn.Embedding(1000, 32), around
        self.blocks = nn.ModuleList(Block(32, dropout) for _ in range(layers))
        nn.init.normal_(self.table.weight, std=0.2)

    def logits(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = self.around(block, x)
        return F.linear(x, self.table.weight)

    def forward(self, ids):
        return F.cross_entropy(
            self.logits(ids).flatten(0, 1), ids.roll(1).flatten(), ignore_index=7
        )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
            )
            for _ in range(10)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.mean((2, 3)).square().mean()


class Classifier(nn.Linear):
    def __init__(self):
        super().__init__(16, 1000)

    def forward(self, x):
        return F.cross_entropy(super().forward(x), torch.arange(x.shape[0]))


def tokens(batch=16, length=64):
    return torch.randint(1000, (batch, length))


def gradients(call, model, x):
    model.zero_grad()
    torch.manual_seed(1)
    loss = call(x)
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters())]


def peak_of(call, model, x):
    gradients(call, model, x)
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        call(x).backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def planned(model, budget, backend="graphopt_eager", dynamic=False, **options):
    torch.compiler.reset()
    options |= {"memory_budget": budget, "strict": True}
    return torch.compile(model, backend=backend, options=options, dynamic=dynamic)


def expect_like(call, reference, model, x):
    torch.testing.assert_close(
        gradients(call, model, x), gradients(reference, model, x), rtol=1e-3, atol=1e-5
    )
