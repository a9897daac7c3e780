"""A memory budget holds by the count of CUDA's allocator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16000, 256)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)
        )

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(F.linear(x, self.table.weight).flatten(0, 1), ids.flatten())


def peak_under(budget, model, ids):
    torch.compiler.reset()
    options = {"memory_budget": budget, "strict": True}
    step = torch.compile(model, backend="graphopt_eager", options=options)
    for _ in range(2):  # The first allocates the libraries' workspaces.
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(ids).backward()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_allocators_peak_is_within_the_budget(dtype):
    model = Language().to("cuda", dtype)
    ids = torch.zeros(32, 256, dtype=torch.int64, device="cuda")
    unplanned = peak_under(None, model, ids)
    for share in (0.9, 0.5, 0.2):
        assert peak_under(share, model, ids) <= 1.05 * share * unplanned
