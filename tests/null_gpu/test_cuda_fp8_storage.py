"""FP8 storage under Inductor. `tools/test` also runs this on an sm_80, which has no e4m3."""

import re

import pytest
import torch
import torch.nn.functional as F

from on_gpu import leaf, saved_dtypes

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
HAS_E4M3 = torch.cuda.get_device_capability() >= (8, 9)


def stored_formats(backend="graphopt", **settings):
    def mlp(x, up, down):
        return F.relu(x @ up) @ down

    options = {"activation_quantization": {"size_in_mb": 0, **settings}, "strict": True}
    fast = torch.compile(mlp, backend=backend, options=options)
    dtypes = saved_dtypes(lambda: fast(leaf(64, 32), leaf(32, 256), leaf(256, 32)))
    return {dtype for dtype in dtypes if "float8" in str(dtype)}


def test_the_default_format_is_one_that_triton_has():
    assert stored_formats() == {E4M3 if HAS_E4M3 else E5M2}


def test_stock_kernels_have_every_format():
    assert stored_formats("graphopt_eager") == {E4M3}


@pytest.mark.parametrize("name", ["e4m3fnuz"] + ["e4m3fn", "mxfp8_e4m3"] * (not HAS_E4M3))
def test_a_format_that_triton_lacks_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_ARTIFACTS", str(tmp_path))
    assert not stored_formats(format=name)
    remarks = "".join(path.read_text() for path in tmp_path.rglob("remarks.jsonl"))
    assert re.search(r"Triton has no float8_e4m3fn\w* on sm_\d+; choose e5m2", remarks)
