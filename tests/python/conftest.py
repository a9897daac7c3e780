import runpy
import sys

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


@pytest.fixture
def main(monkeypatch):
    """Runs `python -m graphopt`, in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["graphopt", *map(str, arguments)])
        runpy.run_module("graphopt", run_name="__main__")

    return run
