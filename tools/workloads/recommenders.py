"""Ranking and multi-task models from torch-rechub, on made-up features.

Each entry of RECOMMENDERS builds (module in training mode, example_inputs).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models import multi_task, ranking

Recommender = tuple[torch.nn.Module, tuple[Any, ...]]

_TASKS = ["classification"] * 2
_MLP = {"dims": [32, 16]}


def _features(rows: int) -> tuple[list[Any], list[Any], tuple[Any, ...]]:
    """Eight tables of unequal height, four numbers, and a batch of both."""
    # The library's own embeddings start too near zero for a comparison to see them.
    sparse = [
        SparseFeature(f"id{i}", 20 + 10 * i, embed_dim=8, initializer=RandomNormal(0, 0.5))
        for i in range(8)
    ]
    dense = [DenseFeature(f"number{i}") for i in range(4)]
    batch = {feature.name: torch.randint(feature.vocab_size, (rows,)) for feature in sparse}
    batch |= {feature.name: torch.randn(rows) for feature in dense}
    return sparse, dense, (batch,)


def deep_fm(batch: int = 32) -> Recommender:
    sparse, dense, inputs = _features(batch)
    return ranking.DeepFM(sparse + dense, sparse, _MLP), inputs


def dcn_v2(batch: int = 32) -> Recommender:
    sparse, dense, inputs = _features(batch)
    return ranking.DCNv2(sparse + dense, 2, _MLP, low_rank=8), inputs


def fibinet(batch: int = 32) -> Recommender:
    sparse, _, inputs = _features(batch)
    return ranking.FiBiNet(sparse, _MLP), inputs


def multi_gate(batch: int = 32) -> Recommender:
    sparse, dense, inputs = _features(batch)
    return multi_task.MMOE(sparse + dense, _TASKS, 8, _MLP, [{"dims": [8]}] * 2), inputs


def ple(batch: int = 32) -> Recommender:
    sparse, dense, inputs = _features(batch)
    return multi_task.PLE(sparse + dense, _TASKS, 2, 2, 2, _MLP, [{"dims": [8]}] * 2), inputs


RECOMMENDERS: dict[str, Callable[..., Recommender]] = {
    build.__name__: build for build in (deep_fm, dcn_v2, fibinet, multi_gate, ple)
}
