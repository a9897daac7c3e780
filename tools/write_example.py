"""Writes the graphs in docs/examples. The README's first command optimizes `ranker.json`."""

import json

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import build_tree
import graphopt
from graphopt._capture import export_model
from workloads.models import Workload, towers


class Ranker(nn.Module):
    """One gated tower for each feature, mixed by a softmax."""

    def __init__(self, features: int = 8, dim: int = 32) -> None:
        super().__init__()
        self.ups = nn.ModuleList(nn.Linear(dim, 2 * dim) for _ in range(features))
        self.downs = nn.ModuleList(nn.Linear(2 * dim, dim) for _ in range(features))
        self.gate, self.head = nn.Linear(features * dim, features), nn.Linear(dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        outs = []
        for part, up, down in zip(x.chunk(len(self.ups), dim=1), self.ups, self.downs, strict=True):
            hidden = F.dropout(F.gelu(up(part)), 0.1, self.training)
            outs.append(down(hidden) * torch.sigmoid(part.detach()))
        mixed = torch.einsum("bn,bnd->bd", self.gate(x).softmax(1), torch.stack(outs, dim=1))
        return self.head(mixed)


def example_programs() -> dict[str, graphopt.Program]:
    workloads: dict[str, Workload] = {
        "towers.json": towers(width=8, dropout=0.1),
        "ranker.json": (Ranker(), (torch.randn(64, 256),)),
    }
    programs = {}
    for name, (model, (x,)) in workloads.items():
        document = export_model(model, (x.requires_grad_(),)).document
        for location in document["locations"]:
            location["file"] = location["file"].removeprefix(f"{build_tree.REPOSITORY}/")
        programs[name] = graphopt.Program(json.dumps(document))
    return programs


if __name__ == "__main__":
    for name, program in example_programs().items():
        program.save(build_tree.REPOSITORY / "docs" / "examples" / name)
