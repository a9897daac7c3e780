"""Files of every format version load. They stand for what users have stored."""

import json
import re
import shutil

import pytest

import build_tree
import graphopt
from support import read_json, run_command

RELEASED = build_tree.REPOSITORY / "tests/formats/released"
DECODER = build_tree.REPOSITORY / "docs/examples/tuning/decoder.txt"


def versions_of(*patterns):
    paths = sorted(path for pattern in patterns for path in RELEASED.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def tune(table):
    return run_command("tune", DECODER, "--target", "sm_90", "--table", table).stdout


@versions_of("every_form.*.json", "history.*.json", "training.*.json")
def test_a_graph_opens_whole_in_both_forms(path):
    text = path.with_suffix(".txt")
    assert json.loads(run_command("print", "--json", path).stdout) == read_json(path)
    assert json.loads(run_command("print", "--json", text).stdout) == read_json(path)
    assert str(graphopt.load(text)) == str(graphopt.load(path))


@versions_of("ranker.*")
def test_a_captured_model_is_still_optimized_and_checked(path):
    log = run_command("opt", path, "--training", "--check").stderr
    assert re.search(r"batch_linear +[1-9]", log)
    assert "check: passed" in log


@versions_of("configuration.*")
def test_a_configuration_keeps_its_meaning(path):
    printed = run_command("opt", "--config", path, "--print-config").stdout
    assert set(re.findall(r"^(\w.*?)  #", printed, re.MULTILINE)) >= {
        "activation_quantization: true",
        "activation_quantization.size_in_mb: 0.5",
        "batch_dropout: false",
        "decompose_matmul.min_rows: 1000",
        "passes: normalize,batch,cleanup",
        "target: sm_90",
    }


@versions_of("target.*")
def test_a_target_keeps_its_figures(path):
    printed = run_command("targets", path).stdout
    assert "measured:\n  call_seconds: 4.5e-06\n" in printed
    assert "published:\n  shared_memory_bytes: 166912\n" in printed


@versions_of("table.*")
def test_a_table_keeps_its_entries(path):
    fitted = tune(path)
    assert '"batch: 2 x linear(f32[32, 8], f32[4, 8]) in a chain of 1": always' in fitted
    assert "BLOCK_M: 64, BLOCK_N: 32, BLOCK_K: 256, num_stages: 7" in fitted


@versions_of("tuning_log.*")
def test_a_tuning_log_is_added_to(path, tmp_path, monkeypatch):
    log = shutil.copy(path, tmp_path / "log.json")
    monkeypatch.setenv("GRAPHOPT_TUNING_LOG", str(log))
    tune(RELEASED / "table.v1.yaml")
    old, new = read_json(path)["contests"], read_json(log)["contests"]
    assert new[: len(old)] == old
    assert len(new) > len(old)


@versions_of("artifacts.*")
def test_artifacts_are_still_explained(path):
    story = run_command("explain", path, "y").stdout
    assert "model.py:7" in story
    assert "removed by simplify_layout [rejoin]" in story


def test_the_versions_that_are_written_today_are_kept(tmp_path):
    graph = run_command("opt", DECODER, "--artifacts", tmp_path).stdout
    yaml = re.match(r"version: (\d+)", run_command("targets", "cpu").stdout)[1]
    assert (RELEASED / f"every_form.v{json.loads(graph)['version']}.json").exists()
    assert (RELEASED / f"artifacts.v{read_json(tmp_path / 'manifest.json')['version']}").exists()
    assert (RELEASED / f"target.v{yaml}.yaml").exists()
