import pytest
import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    yield
    if torch._dynamo.utils.counters:  # Resetting is too slow to do after thousands of other cases.
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
