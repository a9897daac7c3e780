"""Idioms from real training code that stand between sibling ops and a batched form.

Each entry of IDIOMS builds (module, example_inputs). `width` is the number of siblings and
`batch` the number of rows.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, tuple[Any, ...]]


class Fields(nn.Module):
    """A dict of id columns, tables of unequal height, and every table looked up twice."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.tables = nn.ModuleDict(
            {
                f"f{i}": nn.Embedding(10 + 7 * i, dim, padding_idx=0 if i % 2 else None)
                for i in range(width)
            }
        )
        self.head = nn.Linear(width * dim, 1)

    def look_up(self, row: dict[str, Tensor]) -> Tensor:
        return torch.cat(
            [table(row[key].long()).unsqueeze(1) for key, table in self.tables.items()], dim=1
        )

    def forward(self, row: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "deep": self.head(self.look_up(row).flatten(1)),
            "pairs": self.look_up(row).sum(1).square(),
        }


class NormedExperts(nn.Module):
    """Experts that write: running statistics, a step counter and an in-place activation.

    The gate reads the same input as the experts, at another width.
    """

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(dim, 12), nn.BatchNorm1d(12), nn.ReLU(inplace=True), nn.Dropout(0.0)
            )
            for _ in range(width)
        )
        self.gate = nn.Linear(dim, width)

    def forward(self, x: Tensor) -> Tensor:
        experts = torch.stack([expert(x) for expert in self.experts], dim=2)
        return (experts * self.gate(x).softmax(-1).unsqueeze(1)).sum(2)


class Filled(nn.Module):
    """A stack spelled as writes into a zeros buffer, and a sum spelled as a chain of `+=`."""

    def __init__(self, width: int, past: int, future: int) -> None:
        super().__init__()
        self.future = future
        self.maps = nn.ModuleList(nn.Linear(past, future) for _ in range(width))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        each = x.new_zeros(x.size(0), len(self.maps), self.future)
        total = x.new_zeros(x.size(0), self.future)
        for i, linear in enumerate(self.maps):
            forecast = linear(x[:, i])
            each[:, i] = forecast
            total += forecast
        return each, total


class Bags(nn.Module):
    """Pooled lookups whose gradients are sparse and whose id lists all differ in length."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(10 + 7 * i, dim, mode="sum", sparse=True) for i in range(width)
        )

    def forward(self, ids: list[Tensor], starts: Tensor) -> Tensor:
        return torch.cat([bag(ids[i], starts[i]) for i, bag in enumerate(self.bags)], dim=1)


class Ragged(nn.Module):
    """One network per column, each of its own hidden width, with arithmetic on the raw weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_slopes = nn.ParameterList(torch.randn(1, 4 + 2 * i) for i in range(width))
        self.readouts = nn.ParameterList(torch.randn(4 + 2 * i, 1) for i in range(width))

    def forward(self, x: Tensor) -> Tensor:
        nets = enumerate(zip(self.log_slopes, self.readouts, strict=True))
        return cast(
            Tensor,
            sum((x[:, i, None] @ slope.exp()).tanh() @ readout for i, (slope, readout) in nets),
        )


class Twins(nn.Module):
    """Heads with separate outputs, whose weights are also read outside `forward`."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(dim, 3) for _ in range(width))
        self.penalized = [cast(Tensor, head.weight) for head in self.heads[1:]]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(head(x) for head in self.heads)

    def first(self, x: Tensor) -> Tensor:
        """Must see trained weights, and leave the other heads' gradients None."""
        return self.heads[0](x)

    def penalty(self) -> Tensor:
        """Reads Parameter objects remembered at construction."""
        return torch.stack([weight.square().sum() for weight in self.penalized]).sum()


def fields(width: int = 8, batch: int = 16) -> Workload:
    return Fields(width, 8), ({f"f{i}": torch.randint(10, (batch,)) for i in range(width)},)


def normed_experts(width: int = 8, batch: int = 16) -> Workload:
    return NormedExperts(width, 20), (torch.randn(batch, 20),)


def filled(width: int = 8, batch: int = 16) -> Workload:
    return Filled(width, 24, 6), (torch.randn(batch, width, 24),)


def bags(width: int = 8, batch: int = 16) -> Workload:
    lengths = torch.randint(1, 5, (width, batch))
    ids = [torch.randint(10, (count,)) for count in lengths.sum(1).tolist()]
    return Bags(width, 8), (ids, lengths.cumsum(1) - lengths)


def ragged(width: int = 8, batch: int = 16) -> Workload:
    return Ragged(width), (torch.randn(batch, width),)


def twins(width: int = 4, batch: int = 16) -> Workload:
    return Twins(width, 12), (torch.randn(batch, 12),)


IDIOMS: dict[str, Callable[..., Workload]] = {
    build.__name__: build for build in (fields, normed_experts, filled, bags, ragged, twins)
}
