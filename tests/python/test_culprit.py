"""`bisect`, `reduce` and `rewrite_limit` find a plugin's rule that is wrong now and then."""

import re
import sys
import warnings

import pytest
import torch

import build_tree
from compiling import BACKENDS, compiled
from plugins import build_library, run, with_rule
from support import calls, read_json

# x * s becomes x + x, which is right only where s is 2.
DOUBLES = """
  if (!c["other"].is_number()) return {};
  r.Replace(c, r.Emit("add", {c["self"], c["self"]}));
  return Applied("doubled");"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("plugin"), with_rule(DOUBLES))


def write_chain(folder, blocks, odd=None):
    """Four nodes for each block. An error in any of them reaches the result."""
    lines = ["graph(x0: f32[3, 4]) {"]
    for i in range(blocks):
        lines += [
            f"m{i} = torch.mul(x{i}, {3 if i == odd else 2})",
            f"t{i} = torch.transpose(m{i}, 0, 1)",
            f"s{i} = torch.sub(m{i}, x{i})",
            f"x{i + 1} = torch.neg(s{i})",
        ]
    path = folder / "chain.txt"
    path.write_text("\n".join([*lines, f"return x{blocks}", "}"]))
    return path


def graphopt(*arguments, **settings):
    return run(build_tree.COMMAND, *arguments, **settings)


def test_the_wrong_rewrite_among_2000_nodes_is_named_and_the_graph_reduced(plugin, tmp_path):
    given = (write_chain(tmp_path, 500, odd=317), "--plugin", plugin)
    verdict = graphopt("bisect", *given, status=1)
    assert re.search(r"mine.*m317|m317.*mine", verdict)
    limit = int(re.search(r"rewrite_limit=(\d+)", verdict)[1])
    check = ("opt", *given, "--check", "-o", tmp_path / "out.json", "--set")
    graphopt(*check, f"rewrite_limit={limit}")
    assert "m317" in graphopt(*check, f"rewrite_limit={limit + 1}", status=1)

    small = tmp_path / "small.json"
    assert "m317" in graphopt("reduce", *given, "-o", small)
    assert len(read_json(small)["nodes"]) <= 10
    assert [node["name"] for node in calls(read_json(small))] == ["m317"]
    graphopt("opt", small, "--plugin", plugin, "--check", status=1)


def test_a_graph_that_passes_has_no_culprit(plugin, tmp_path):
    given = (write_chain(tmp_path, 5), "--plugin", plugin)
    assert "passes after the last rewrite" in graphopt("bisect", *given)
    assert "nothing to reduce" in graphopt("reduce", *given, status=2)


def test_the_users_command_is_the_check(tmp_path):
    graph = write_chain(tmp_path, 5)
    has_lost_t2 = (
        "import json, sys\n"
        "names = [{n['name'] for n in json.load(open(f))['nodes']} for f in sys.argv[1:]]\n"
        "sys.exit('t2' in names[0] - names[1])"
    )
    command = ("--", sys.executable, "-S", "-c", has_lost_t2)
    assert re.search(r"t2.*\n.*exited with 1", graphopt("bisect", graph, *command, status=1))
    assert "before any rewrite" in graphopt("bisect", graph, "--", "false", status=1)
    for search in ("bisect", "reduce"):
        assert "cannot run nowhere; x" in graphopt(search, graph, "--", "nowhere; x", status=2)


def test_reduce_does_not_drift_to_another_failure(tmp_path):
    given = (write_chain(tmp_path, 5), "-o", small := tmp_path / "small.json")
    assert "graph with no calls" in graphopt("reduce", *given, "--", "false", status=2)
    assert not small.exists()
    graphopt("reduce", *given, "--", "sh", "-c", """grep -q '"name": "t2"' $1""")
    assert [node["name"] for node in calls(read_json(small))] == ["t2"]


def test_what_was_not_compared_has_not_passed(tmp_path):
    (graph := tmp_path / "graph.txt").write_text("graph(x: f32[4]) { y = mylib.f(x) return y }")
    assert "incomplete" in graphopt("bisect", graph, status=1)


def test_a_rule_that_throws_is_reduced_to_its_call(tmp_path):
    library = build_library(tmp_path, with_rule('throw std::runtime_error("oops");'))
    given = (write_chain(tmp_path, 20), "--plugin", library)
    assert "oops" in graphopt("bisect", *given, status=1)
    graphopt("reduce", *given, "-o", tmp_path / "small.json")
    assert [node["target"] for node in calls(read_json(tmp_path / "small.json"))] == ["torch.mul"]


def test_reduce_never_overwrites_its_input(plugin, tmp_path):
    graph = write_chain(tmp_path, 5, odd=2)
    before = graph.read_text()
    graphopt("reduce", graph, "--plugin", plugin, "-o", graph, status=2)
    assert graph.read_text() == before


def test_no_output_replaces_a_plugin(plugin, tmp_path):
    given = (write_chain(tmp_path, 1), "--plugin", plugin, "-o", plugin)
    assert "which is a plugin" in graphopt("print", *given, status=2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_limit_counts_over_all_graphs_of_a_compiled_model(backend, plugin):
    def model(x):
        x = (x * 2).sin()
        torch._dynamo.graph_break()
        wrong = x * 3
        return wrong * 2

    def attempt(limit):
        torch.compiler.reset()
        options = {"plugins": plugin, "rewrite_limit": limit, "strict": True}
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            result = compiled(backend, options, fullgraph=False)(model)(x)
        said = [str(w.message) for w in heard if "rewrite_limit" in str(w.message)]
        return torch.allclose(result, model(x)), said

    x = torch.randn(3)
    for limit in range(20):
        is_right, said = attempt(limit)
        assert len(said) == (limit > 0)
        if not is_right:
            break
    assert re.search(r"mine.*wrong|wrong.*mine", said[0])
