"""Trains a model on the CPU runtime under a memory budget, beside a copy in eager PyTorch.

It imports nothing from the checkout, so that it can try an installed package.
"""

import copy
import itertools

import torch
from torch import nn

import graphopt

BUDGET = 12_000_000


class Classifier(nn.Module):
    """The towers become a region, and the budget has to chunk the logits."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(8)
        )
        self.head = nn.Linear(64, 4000)

    def forward(self, x, labels):
        features = torch.cat([tower(x) for tower in self.towers], dim=1)
        return nn.functional.cross_entropy(self.head(features), labels)


def train(model, batch):
    """Returns the losses of three steps, and the last one's peak of memory and ops."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = model(*batch)
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    return losses, peak, {event.name() for event in events}


if __name__ == "__main__":
    torch.manual_seed(0)
    model, batch = Classifier(), (torch.randn(1024, 16), torch.randint(10, (1024,)))
    expected, eager_peak, _ = train(copy.deepcopy(model), batch)
    options = {"memory_budget": BUDGET, "fuse_tiles": True, "strict": True}
    losses, peak, ops = train(
        torch.compile(model, backend="graphopt_eager", options=options), batch
    )

    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert losses[-1] < losses[0]
    assert peak <= BUDGET < eager_peak / 2, (peak, eager_peak)
    assert {"graphopt::region_forward", "graphopt::region_backward"} <= ops
    print(f"{graphopt.__file__} trains on its runtime in {peak} bytes; eager takes {eager_peak}")
