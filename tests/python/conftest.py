import pytest
import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
