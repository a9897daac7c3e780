"""Each architecture gives eager's result through `graphopt run`, and legalizes to Core ATen."""

import pytest
import torch
from torch.testing import assert_close

from tensor_files import Files, outside_core_aten
from workloads.architectures import ARCHITECTURES
from workloads.other_architectures import OTHER_ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "name",
    [*ARCHITECTURES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_ARCHITECTURES)],
)
def test_it_runs_as_it_is_and_in_core_aten(tmp_path, name):
    model, inputs = (ARCHITECTURES | OTHER_ARCHITECTURES)[name]()
    files = Files.of_model(tmp_path, model, inputs)
    (expected := model(*inputs)).backward(torch.ones_like(expected))
    gradients = {f"grad.{key}": w.grad for key, w in model.named_parameters() if w.grad is not None}
    assert_close(files.run(), {"0": expected}, rtol=1e-4, atol=1e-4)
    updates = (
        {"aten.copy_.default"} if any("num_batches" in key for key in model.state_dict()) else set()
    )
    for flags, more in ([], {}), (["--training"], gradients):
        # Some others have a bias before a norm, whose gradient is nothing but rounding.
        checks = ["--check"] + ["--allow-unchecked"] * (name not in ARCHITECTURES)
        legal = files.fold("--legalize", "core_aten", *checks, *flags)
        assert outside_core_aten(legal.targets()) == updates
        assert_close(legal.run(), {"0": expected, **more}, rtol=1e-3, atol=1e-4)
