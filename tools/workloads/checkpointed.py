"""A transformer whose blocks are each recomputed in the backward, and so are siblings there."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv = nn.ModuleList(nn.Linear(dim, dim) for _ in range(3))
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.first(x)
        q, k, v = (linear(normed) for linear in self.qkv)
        x = x + (q @ k.mT / 8).softmax(-1) @ v
        return x + self.down(F.gelu(self.up(self.second(x))))


class Checkpointed(nn.Module):
    def __init__(self, blocks: int, dim: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(dim) for _ in range(blocks))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def checkpointed(batch: int = 8, blocks: int = 12) -> tuple[nn.Module, tuple[Tensor]]:
    return Checkpointed(blocks, 64), (torch.randn(batch, 64, 64),)
