"""Each command of docs/benchmarks.md runs to its end, with arguments added that shorten it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import build_tree
import mutants
from plugins import run
from scaling import EXTREMES, SHAPES

ROOT = build_tree.REPOSITORY
COMMANDS = re.findall(r"`(tools/[\w/]+\.py[^`]*)`", (ROOT / "docs/benchmarks.md").read_text())


def ratios(*rows):
    return [rf"^ *{row}\b.*\dx" for row in rows]


# By script: the added arguments, and what it must print: a list of patterns, or the set of
# the first words of all lines that have a ratio.
SHORT_RUNS = {
    "budget_fine_tune": ("--steps 2", [r"saved in FP8", r"each is off by 0\.\d+%"]),
    "casts": (
        "--size 64 --peer eager --seconds 0",
        {"quantize", "dequantize", "torchao,", "leanest,"},
    ),
    "checkpoint_memory": ("--batches 1 --blocks 2", {"graphopt_eager", "graphopt"}),
    "decompositions": ("--ops baddbmm --seconds 0", {"baddbmm"}),
    "embedded": ("--batch 64 --seconds 0", {"towers"}),
    "exports": ("--models critics --seconds 0", ["aot_inductor", "onnx_run", *ratios("critics")]),
    "fp8_pretrained": (
        "--models distilbert/distilgpt2 --attention sdpa --length 8",
        [r"distilgpt2 +sdpa +0\.\d+"],
    ),
    "fp8_storage": ("--models vit --stock-kernels --rounds 1", {"vit"}),
    "fp8_training": ("--steps 2 --backend graphopt_eager", {"steps"}),
    "generated": ("--count 3", ["^3 agree"]),
    "memory_budget": (
        "--models resnet50 --batch 2 --only ^eager|^budget.min",
        ratios("resnet50 +eager", "resnet50 +budget min"),
    ),
    "mutants": ("--checks move_past_write", [r"caught by seed \d+"]),
    "no_regret": ("--models twins --batches 2 --seconds 0", {"twins"}),
    "on_eager": ("--models tabm@1024 --seconds 0", {"tabm@1024"}),
    "optimizer_speed": ("--width 5 --repeats 1", {"Optimus,", "graphopt,"}),
    "planning_speed": ("--blocks 2 4", ratios(r"\d+ calls")),
    "pretrained": ("--models resnet18", [*ratios("resnet18 opt"), "export: largest error"]),
    "provenance_cost": ("--nodes 300 --repeats 1", {*SHAPES}),
    "recommenders": ("--models deep_fm --seconds 0", {"deep_fm"}),
    "region_limits": ("--models critics --seconds 0", {"critics"}),
    "regions": ("--models critics --batches 32 --seconds 0", {"critics", "mean"}),
    "report_speed": ("--nodes 30", [r"open .* panes .* click .* pictures"]),
    "rule_index": ("--nodes 300 --rules 40 --repeats 1", {*SHAPES}),
    "scaling": (
        " ".join(["--nodes 300 --repeats 1 --shapes", *SHAPES, *EXTREMES]),
        {*SHAPES, *EXTREMES},
    ),
    "small_matmuls": ("", [r"512 -> 64: [\d.]+x alone"]),
    "training_step": ("--models critics --peers eager --seconds 0", {"critics", "mean"}),
    "tuning": ("--models critics --batches 2 --budget 0 --seconds 0", {"critics"}),
}
# These download models, build graphopt again, or need a library that only x86 has.
SLOW = "budget_fine_tune fp8_pretrained memory_budget mutants pretrained small_matmuls".split()


def output_of(script, *arguments, cwd=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tools")}
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.check_output(command, text=True, cwd=cwd, env=environment)


def script_of(command):
    return Path(command.split()[0]).stem


def test_each_script_on_the_page_has_a_short_run():
    assert set(map(script_of, COMMANDS)) == set(SHORT_RUNS)


@pytest.mark.parametrize(
    "command",
    [pytest.param(it, marks=[pytest.mark.slow] * (script_of(it) in SLOW)) for it in COMMANDS],
)
def test_a_command_prints_its_figures(command, tmp_path):
    added, expected = SHORT_RUNS[script_of(command)]
    script, *arguments = f"{command} {added}".split()
    (tmp_path / "docs").mkdir()
    printed = output_of(script, *arguments, cwd=tmp_path)
    if isinstance(expected, set):
        lines = [line.split() for line in printed.splitlines()]
        assert {
            words[0] for words in lines if any(word.endswith("x") for word in words)
        } == expected
    else:
        assert not [each for each in expected if not re.search(each, printed, re.M)], printed
    assert all("<svg" in (tmp_path / each).read_text() for each in arguments if ".svg" in each)


@pytest.mark.slow
def test_the_driver_runs_the_commands_that_contain_a_word():
    printed = run(ROOT / "tools/benchmark", "planning_speed")
    assert re.findall(r"^\$ (.*)", printed, re.MULTILINE) == ["tools/benchmarks/planning_speed.py"]
    assert re.search(ratios(r"\d+ calls")[0], printed, re.MULTILINE)


def test_calibration_prints_each_figure():
    printed = output_of("tools/benchmarks/calibrate.py")
    assert len(re.findall(r", \S+ +-?\d+\.\d\d\n", printed)) == 19


def test_report_benchmark_prints_each_step():
    printed = output_of("tools/benchmarks/report_speed.py", "--nodes", "30")
    assert len(re.findall(r"open .* panes .* click .* pictures", printed)) == 3


def test_the_sources_still_have_each_check_that_the_mutants_remove():
    for file, condition in mutants.CHECKS.values():
        assert (ROOT / file).read_text().count(condition) == 1, f"{file}: {condition}"
