"""`graphopt explain`, and the folder that it reads."""

import json
import os
import pty
import re
import subprocess
import time

import pytest

import build_tree
from explaining import artifacts_of, contents_of, error_of, explain
from support import run_command

EXAMPLE = build_tree.REPOSITORY / "docs/examples/ranker.json"


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    run_command("opt", EXAMPLE, "--training", "--artifacts", folder, "--set", "dump_passes=true")
    return folder


@pytest.mark.parametrize(
    "what",
    [
        "linear_2",
        "ups.1",
        "self.ups[1]",
        "baddbmm[1]",
        "write_example.py:27",
        "./tools/write_example.py:27",
        "ups",
        "up",
        "baddbmm",
        "bmm_4",
    ],
)
def test_a_layer_is_found_by_any_of_its_names(ranker, what):
    assert re.search(r"write_example.py:27 in ups\.[01]", explain(ranker, what))


@pytest.mark.parametrize(
    ("what", "complaint"),
    [
        ("lineer", "did you mean 'linear'?"),
        ("example.py:27", "is no node, file:line, module, parameter, pass or rule"),
        ("write_example.py:99", "the lines of that file that have nodes are 26, 27, 28, 29, 30"),
    ],
)
def test_a_question_about_nothing_gets_a_hint(ranker, what, complaint):
    assert complaint in error_of("explain", ranker, what)


def test_artifacts_are_listed_and_the_same_on_every_run(ranker, tmp_path):
    run_command("opt", EXAMPLE, "--training", "--artifacts", tmp_path, "--set", "dump_passes=true")
    files = contents_of(tmp_path)
    assert files == contents_of(ranker)
    manifest = json.loads(files["manifest.json"])
    assert manifest["version"] == 1
    assert {*manifest["files"], "manifest.json"} == set(files)
    dumps = sorted(name for name in files if name.startswith("passes/"))
    assert dumps[:2] == ["passes/01_batch_dropout.txt", "passes/02_normalize.txt"]
    assert "passes/03_remove_dead_code.txt" not in dumps
    assert files[dumps[-1]] == files["inductor_post_grad_graph.txt"]


def test_the_first_of_many_merged_calls_keeps_its_whole_story(tmp_path):
    calls = " ".join(f"s{i} = torch.sin(x)" for i in range(60))
    names = ", ".join(f"s{i}" for i in range(60))
    graph = tmp_path / "graph.txt"
    graph.write_text(f"graph(x: f32[4]) {{ {calls} y = stack([{names}]) return y }}")
    run_command(
        "opt",
        graph,
        "--passes",
        "normalize,merge_common_subexpressions",
        "--artifacts",
        tmp_path / "art",
    )
    story = run_command("explain", tmp_path / "art", "s1").stdout
    assert re.search(
        r"1\. normalize.*2\. merge_common_subexpressions.*became\s+s0", story, re.DOTALL
    )


def test_an_unchanged_graph_leaves_no_file_for_a_pass(tmp_path):
    flags = ("--artifacts", tmp_path / "art", "--set", "dump_passes=true")
    run_command("opt", EXAMPLE, "-o", tmp_path / "out.json", *flags)
    (tmp_path / "art" / "notes.txt").write_text("mine")
    run_command("opt", tmp_path / "out.json", *flags)
    assert not (tmp_path / "art" / "passes").exists()
    assert (tmp_path / "art" / "notes.txt").read_text() == "mine"
    assert "needs a folder for artifacts" in error_of("opt", EXAMPLE, *flags[2:])


def test_a_folder_that_is_not_ours_is_named_and_left_alone(tmp_path):
    assert "holds no manifest.json" in error_of("explain", tmp_path, "x")
    assert "cannot read the folder" in error_of("report", tmp_path / "absent")
    (tmp_path / "manifest.json").write_text("{}")
    assert "is not graphopt's" in error_of("opt", EXAMPLE, "--artifacts", tmp_path)
    assert contents_of(tmp_path) == {"manifest.json": b"{}"}


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("manifest.json", '"version": 1', '"version": 2', "manifest.json: it has version 2"),
        (
            "provenance.json",
            '"origin": 0',
            '"origin": 99',
            "provenance.json: there is no origin 99",
        ),
        ("remarks.jsonl", "}", "", "remarks.jsonl:1: line 1, column"),
    ],
)
def test_a_damaged_folder_is_named(file, old, new, complaint, tmp_path):
    folder = artifacts_of("graph(x: f32[4], u: f32[4]) { y = torch.exp(x)  return y }", tmp_path)
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    assert complaint in error_of("explain", folder, "y")


def test_logs_are_quiet_until_a_component_is_asked_for(monkeypatch):
    assert "[" not in run_command("opt", EXAMPLE).stderr
    monkeypatch.setenv("GRAPHOPT_LOG", "batch_linear=debug, io=INFO")
    log = run_command("opt", EXAMPLE).stderr
    assert set(re.findall(r"^\[(\w+)\]", log, re.MULTILINE)) == {"batch_linear", "io"}
    assert "write_example.py:27): batch_linear applied [siblings]" in log
    monkeypatch.setenv("GRAPHOPT_LOG", "info,io=off")
    log = run_command("opt", EXAMPLE).stderr
    assert "[pipeline] info: lower changed" in log and "[io]" not in log and "debug" not in log
    monkeypatch.setenv("GRAPHOPT_LOG", "batch_liner=debug")
    assert "GRAPHOPT_LOG: unknown component 'batch_liner'; did you mean" in error_of("opt", EXAMPLE)


def test_a_long_run_shows_progress_on_a_terminal_alone():
    terminal, its_other_end = pty.openpty()
    command = [build_tree.COMMAND, "opt", "-", "-o", os.devnull]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as piped,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=its_other_end) as shown,
    ):
        os.close(its_other_end)
        assert b" s: reading" in os.read(terminal, 100)  # Both wait for their input.
        time.sleep(0.2)
        shown.communicate(EXAMPLE.read_bytes())
        assert b"reading" not in piped.communicate(EXAMPLE.read_bytes())[1]
    rest = b""
    while b"calls: " not in rest:
        rest += os.read(terminal, 1000)
    os.close(terminal)
    assert b"\r\x1b[Kcalls: " in rest
