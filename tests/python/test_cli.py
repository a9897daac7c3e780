"""The command line as people use it: streams, files, exit statuses and messages."""

import json
import re
import subprocess

import pytest

import build_tree

EXAMPLE = build_tree.REPOSITORY / "docs/examples/towers.json"


def graphopt(*arguments, stdin=None):
    command = [build_tree.COMMAND, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


def blocks(page, language):
    text = (build_tree.REPOSITORY / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def small_graph():
    return json.loads(blocks("docs/format.md", "json")[0])


def test_results_go_to_standard_output_and_the_summary_to_standard_error():
    run = graphopt("opt", "-", "--check", stdin=json.dumps(small_graph()))
    assert run.returncode == 0
    targets = [node.get("target") for node in json.loads(run.stdout)["nodes"]]
    assert targets == [None, "aten.relu.default", None]
    assert "calls: 3 -> 1" in run.stderr
    assert "check: passed" in run.stderr


def edited(index, **fields):
    graph = small_graph()
    graph["nodes"][index].update(fields)
    return json.dumps(graph)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('{"nodes": [', [], "line 1, column 12"),
        (edited(5, args=[{"node": "q"}]), [], "node 'z': unknown name: there is no node 'q'"),
        (edited(1, args=[{"node": "z"}, 4]), [], "node 's': it is part of a cycle"),
        (edited(3, name="a"), [], "node 'a': duplicate name"),
        (edited(4, kwargs={"axis": 2}), [], "node 'y': torch.concat: axis 2 is out of range"),
        (edited(0), ["--passes", "x"], "unknown pass"),
        (edited(0), ["--until", "x"], "until"),
        (edited(1, args=[{"node": "x"}, [4, 5]]), [], "node 's': torch.split"),
        (json.dumps(small_graph() | {"version": 2}), [], "version 2"),
        (edited(0), ["--set", "batch_liner=false"], "did you mean 'batch_linear'?"),
        (edited(0), ["--set", "profit"], "KEY=VALUE"),
        (edited(0), ["--frobnicate"], "--frobnicate"),
        (edited(0), ["--stats", "/dev/null/stats.json"], "cannot write /dev/null/stats.json"),
    ],
)
def test_bad_input_exits_with_2_and_keeps_the_output(text, flags, message, tmp_path):
    (tmp_path / "in.json").write_text(text)
    (tmp_path / "out.json").write_text("precious")
    run = graphopt("opt", tmp_path / "in.json", "-o", tmp_path / "out.json", *flags)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr
    assert (tmp_path / "out.json").read_text() == "precious"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.json", "out.json"]


def test_paths_that_cannot_be_used_are_named(tmp_path):
    for path, cause in [(tmp_path / "none.json", "No such file"), (tmp_path, "Is a directory")]:
        run = graphopt("verify", path)
        assert run.returncode == 2
        assert f"cannot read {path}: {cause}" in run.stderr
    run = graphopt("opt", EXAMPLE, "-o", "/dev/full")
    assert run.returncode == 2
    assert "No space left" in run.stderr


def test_output_replaces_a_file_without_writing_into_it(tmp_path):
    graph, link, held = tmp_path / "graph.json", tmp_path / "link.json", tmp_path / "held.json"
    graph.write_text(edited(0))
    graph.chmod(0o600)
    link.symlink_to(graph)
    held.hardlink_to(graph)
    assert graphopt("opt", graph, "-o", link).returncode == 0
    assert json.loads(graph.read_text())["stage"] == "post_grad"
    assert link.is_symlink()
    assert graph.stat().st_mode & 0o777 == 0o600
    assert held.read_text() == edited(0)


def test_check_tells_equal_different_and_unchecked_apart(tmp_path):
    def check(**last_call):
        (tmp_path / "b.json").write_text(edited(5, **last_call))
        return graphopt("check", "-", tmp_path / "b.json", stdin=edited(0))

    same, different, unknown = check(), check(target="tanh"), check(target="my_relu")
    assert (same.returncode, different.returncode, unknown.returncode) == (0, 1, 1)
    assert "passed" in same.stdout
    assert "differ" in different.stdout
    assert "passed" not in unknown.stdout
    assert "warning: unchecked" in unknown.stderr


@pytest.mark.parametrize(
    "body",
    [
        "y = mylib.f(x) return y",
        "y = mylib.f(x) @pure z = relu(x) return y, z",
        "y = relu(x) return None",
    ],
)
@pytest.mark.parametrize("command", ["check", "opt", "bisect"])
def test_an_incomplete_check_fails_unless_it_is_allowed(tmp_path, command, body):
    graph, out = tmp_path / "graph.txt", tmp_path / "out.json"
    graph.write_text(f"graph(x: f32[4]) {{ {body} }}")
    rest = {"check": [graph], "opt": ["--check", "-o", out], "bisect": []}[command]
    refused = graphopt(command, graph, *rest)
    assert refused.returncode == 1
    assert "--allow-unchecked" in refused.stdout + refused.stderr
    assert not out.exists()
    allowed = graphopt(command, graph, *rest, "--allow-unchecked")
    assert allowed.returncode == 0
    assert "incomplete" in allowed.stdout + allowed.stderr


def test_allowing_the_unchecked_allows_no_difference(tmp_path):
    for op in ("sin", "cos"):
        text = f"graph(x: f32[4]) {{ y = mylib.f(x) @pure z = {op}(x) return y, z }}"
        (tmp_path / op).write_text(text)
    assert (
        graphopt("check", tmp_path / "sin", tmp_path / "cos", "--allow-unchecked").returncode == 1
    )


def test_strict_verification_finds_a_recorded_stride_that_differs():
    text = edited(5, type={"dtype": "float32", "shape": ["n", 8], "strides": [1, "n"]})
    assert graphopt("verify", "-", stdin=text).returncode == 0
    run = graphopt("verify", "--strict", "-", stdin=text)
    assert run.returncode == 1
    assert "node 'z': the file says f32[n, 8]{1, n}" in run.stdout


def test_verify_counts_what_it_infers_and_what_it_can_evaluate():
    text = """graph(x: f32[4], z: c64[4], w: f32[3, 2], i: i64[2]) {
      a = sin(x)
      b = clone(z)
      c: f32[4] = cumprod(x, 0)
      d, e, f, g = _embedding_bag(w, i, i)
      return (a, b, c, d, e)
    }"""
    assert graphopt("verify", "-", stdin=text).stdout.splitlines() == [
        "valid: 4 calls, 2 with inferred types, 1 that can be evaluated",
        "  not inferred: 1 x aten._embedding_bag.default",
        "  not inferred: 1 x aten.cumprod",
        "  cannot be evaluated: 1 x aten.clone.default",
    ]


def test_optimizing_the_output_changes_nothing():
    once = graphopt("opt", EXAMPLE).stdout
    assert graphopt("opt", "-", stdin=once).stdout == once


def test_logging_changes_no_output():
    run = graphopt("opt", EXAMPLE, "--remarks", "--print-after-each")
    assert run.stdout == graphopt("opt", EXAMPLE).stdout
    assert "# after batch\ngraphopt 1 pre_grad" in run.stderr
    assert re.search(r"models\.py:\d+\): batch_linear applied \[siblings\]: 8 calls", run.stderr)


def test_the_text_form_loses_nothing():
    text = graphopt("print", EXAMPLE).stdout
    again = graphopt("print", "--json", "-", stdin=text).stdout
    assert again == graphopt("print", "--json", EXAMPLE).stdout
