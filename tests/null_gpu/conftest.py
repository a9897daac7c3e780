from unittest import mock

import pytest
import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import null_gpu  # noqa: F401  (fails unless the library is loaded)


@pytest.fixture(autouse=True, scope="session")
def _print_no_values():
    """A failure's report would otherwise loop over a count that the device never computed."""
    with mock.patch.object(torch.Tensor, "__repr__", lambda t: f"{t.dtype}{list(t.shape)}"):
        yield


@pytest.fixture(autouse=True)
def _compile_afresh():
    # A cache hit would skip the passes, and their warnings. Workers would each import PyTorch.
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield
    torch.compiler.reset()


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
