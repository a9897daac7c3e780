"""The benchmarks run, the shipped example is current, and the comparison with eager can fail."""

import re
import runpy
import sys

import pytest
import torch

import build_tree
import graphopt
from scaling import EXTREMES, SHAPES
from support import run_command
from workloads.agreement import expect_agreement
from write_example import example_programs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "arguments", "rows"),
    [
        ("scaling.py", "--nodes 300 --repeats 1", [*SHAPES, *EXTREMES]),
        (
            "optimizer_speed.py",
            "--width 5 --repeats 1 --backend graphopt_eager",
            ["Optimus,", "graphopt,"],
        ),
        ("provenance_cost.py", "--nodes 300 --repeats 1", ["towers", "flat", "chain"]),
        ("decompositions.py", "--ops baddbmm --seconds 0", ["baddbmm"]),
        ("fp8_storage.py", "--models vit --stock-kernels --rounds 1", ["vit"]),
        (
            "casts.py",
            "--size 64 --peer eager --seconds 0",
            ["quantize", "dequantize", "torchao,", "leanest,"],
        ),
        ("fp8_training.py", "--steps 2 --backend graphopt_eager", ["steps"]),
        ("recommenders.py", "--models deep_fm --seconds 0", ["deep_fm"]),
        ("tuning.py", "--models critics --batches 2 --budget 0 --seconds 0", ["critics"]),
        ("no_regret.py", "--models twins --batches 2 --training --seconds 0", ["twins"]),
        ("regions.py", "--models critics --batches 32 --seconds 0", ["critics", "mean"]),
        ("embedded.py", "--batch 64 --seconds 0", ["towers"]),
        ("region_limits.py", "--models critics --seconds 0", ["critics"]),
        (
            "training_step.py",
            "--models critics --peers eager --backends graphopt_eager --seconds 0",
            ["critics", "mean"],
        ),
        (
            "checkpoint_memory.py",
            "--backends graphopt_eager --batches 1 --blocks 2",
            ["graphopt_eager"],
        ),
    ],
)
def test_benchmark_prints_its_ratios(script, arguments, rows, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
    runpy.run_path(build_tree.REPOSITORY / "tools" / "benchmarks" / script, run_name="__main__")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    with_ratio = {words[0] for words in lines if any(word.endswith("x") for word in words)}
    assert with_ratio == set(rows)


@pytest.mark.slow
def test_calibration_prints_each_figure(capsys):
    runpy.run_module("calibrate", run_name="__main__")
    assert len(re.findall(r", \S+ +-?\d+\.\d\d\n", capsys.readouterr().out)) == 19


@pytest.mark.slow
def test_report_benchmark_prints_each_step(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["report_speed.py", "--nodes", "30"])
    runpy.run_module("report_speed", run_name="__main__")
    assert len(re.findall(r"open .* panes .* click .* pictures", capsys.readouterr().out)) == 3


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
