"""The shipped example is current, and the comparison with eager can fail."""

import re

import pytest
import torch

import build_tree
import graphopt
from support import run_command
from workloads.agreement import expect_agreement
from write_example import example_programs


def test_shipped_examples_are_what_capture_writes(tmp_path):
    for name, program in example_programs().items():
        program.save(tmp_path / "fresh")
        graphopt.load(build_tree.REPOSITORY / "docs/examples" / name).save(tmp_path / "shipped")
        assert (tmp_path / "shipped").read_text() == (tmp_path / "fresh").read_text(), (
            "run tools/write_example.py"
        )


def test_quickstart_shows_the_whole_pipeline(tmp_path, monkeypatch):
    script = (build_tree.REPOSITORY / "tools" / "quickstart").read_text()
    command = script.partition("build/bin/graphopt ")[2].replace("\\\n", "")
    monkeypatch.chdir(build_tree.REPOSITORY)
    log = run_command(*command.replace("build/", f"{tmp_path}/").split()).stderr
    assert set(re.findall(r"(\w+) +[1-9]\d* applied", log)) >= {
        *("normalize", "batch_linear", "batch_dropout", "batch_detach", "differentiate"),
        *("decompose_matmul", "recompute_saved", "activation_quantization"),
    }
    assert "check: passed" in log
    assert (tmp_path / "ranker.artifacts" / "remarks.jsonl").exists()


def correct(x, w):
    return x * w, x.exp(), x.exp()


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x, w: (x * w + 0.01, x.exp(), x.exp()), "output 0: values differ"),
        (lambda x, w: (x * w, x.exp().double(), x.exp()), "output 1: is torch.float64"),
        (lambda x, w: (x * w, x.t().contiguous().t().exp(), x.exp()), "output 1: strides"),
        (lambda x, w: (x * w.detach(), x.exp(), x.exp()), "output 0: requires_grad"),
        (lambda x, w: (x * w, *[x.exp()] * 2), "aliasing differs"),
        (lambda x, w: (x.clone() * w, x.exp(), x.exp_().clone()), "input or buffer 0"),
        (lambda x, w: (x * (2 * w - w.detach()), x.exp(), x.exp()), "gradient 0"),
    ],
)
def test_comparison_with_eager_notices(wrong, complaint):
    def build():
        return correct, (torch.randn(2, 3), torch.randn(2, 3, requires_grad=True))

    with pytest.raises(AssertionError, match=complaint):
        expect_agreement(build, lambda *_: wrong)
