"""From a source line to the post-grad nodes and back, through the CLI and under torch.compile."""

import inspect
import json
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import graphopt
from compiling import ALWAYS, BACKENDS, compiled
from explaining import artifacts_of, contents_of, error_of, explain, mappings_in
from support import read_json, run_command
from workloads import families, models

WORKLOADS = {**models.MODELS, "llama": families.llama}
FP8 = {"activation_quantization": {"size_in_mb": 0}}


def line_of(function, code):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if code in line)


UP = f"models.py:{line_of(models.Towers.forward, 'up(')}"


def expect_whole_provenance(folder):
    provenance, mappings = read_json(folder / "provenance.json"), mappings_in(folder)
    history, locations = provenance["history"], provenance["locations"]
    lines = []  # For each entry, whether it leads back to a line of the user's.
    for entry in history:
        file = locations[entry["location"]].get("file", "") if "location" in entry else ""
        assert "/torch/" not in file
        lines.append(bool(file) or any(lines[earlier] for earlier in entry.get("from", ())))
    assert {item["graph"] for item in provenance["output"]} == {"forward", "backward"}
    for item in provenance["output"]:
        if lines[item["origin"]]:
            continue
        assert not item["kind"].endswith("call"), item  # Weights and tangents stand on no line.
        assert locations[item.get("near", item.get("location"))]["file"], item

    forwards = {(pre, post) for pre, posts in mappings["preToPost"].items() for post in posts}
    assert forwards == {(pre, post) for post, pres in mappings["postToPre"].items() for pre in pres}
    assert set(mappings["postToPre"]) == {item["node"] for item in provenance["output"]}
    living = {item["node"] for item in provenance["input"] if item["fate"] == "lives"}
    assert set(mappings["preToPost"]) == living
    for item in provenance["input"]:
        assert (item["fate"] == "removed") == ("removed_by" in item), item


@pytest.mark.parametrize("route", ["differentiate", "captured_pair", "torch_compile"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_node_reaches_a_line_and_every_input_node_has_a_fate(name, route, tmp_path):
    model, inputs = WORKLOADS[name]()
    options = ALWAYS | FP8 | {"artifacts": tmp_path}
    if route == "torch_compile":
        compiled(options=options)(model)(*inputs)
        return expect_whole_provenance(tmp_path / "rank0" / "graph_0_0")
    program = graphopt.capture(model, inputs, training=route == "captured_pair")
    graphopt.optimize(program, options | {"training": True})
    expect_whole_provenance(tmp_path)


@pytest.fixture
def towers(tmp_path):
    graphopt.capture(*models.towers(width=4)).save(tmp_path / "towers.json")
    return tmp_path / "towers.json"


def test_two_runs_compose_into_the_story_of_one(towers, tmp_path):
    run_command("opt", towers, "-o", tmp_path / "half.json", "--until", "pre_grad")
    run_command("print", tmp_path / "half.json", "-o", tmp_path / "half.txt", "--history")
    for half in ("half.json", "half.txt"):
        run_command("opt", tmp_path / half, "--training", "--artifacts", tmp_path / "art")
        for what in ("ups.2", "linear_4"):
            story = explain(tmp_path / "art", what)
            assert f"at {UP} in ups.2" in story
            assert re.search(r"batch_linear.*slice 2\n(.*\n)*.*differentiate \[backward", story)
            assert re.search(r"forward: .*baddbmm.*\n.*backward: .*bmm", story)
        assert f"linear_4\n      at {UP} in ups.2" in explain(tmp_path / "art", "baddbmm[2]")


def test_each_slice_leads_to_its_sibling_alone_after_the_unbind_is_gone(towers, tmp_path):
    run_command("opt", towers, "--artifacts", tmp_path / "art")
    assert "unbind" not in (tmp_path / "art" / "inductor_post_grad_graph.txt").read_text()
    for node, layers in (("baddbmm", "ups"), ("baddbmm_1", "downs")):
        for i in range(4):
            story = explain(tmp_path / "art", f"{node}[{i}]")
            assert re.findall(r" in (\w+\.\d)", story) == [f"{layers}.{i}"]
    assert "has the slices 0 to 3" in error_of("explain", tmp_path / "art", "baddbmm[4]")
    assert "has no slices" in error_of("explain", tmp_path / "art", "x[0]")


def test_a_removed_node_names_its_rule_even_after_another_run(tmp_path):
    graph = """graph(x: f32[4]) {
      dead = exp(x)  same = alias(x)  a, b = split(same, 2)  joined = cat([a, b])
      y = neg(joined)  return y }"""
    first = artifacts_of(graph, tmp_path, "--until", "pre_grad")
    run_command("opt", tmp_path / "out.json", "--artifacts", tmp_path / "second")
    for folder in (first, tmp_path / "second"):
        assert "removed by remove_dead_code [dead]" in explain(folder, "dead")
        assert "removed by remove_no_ops [no-op]" in explain(folder, "same")
        assert "removed by simplify_layout [rejoin]" in explain(folder, "joined")


def test_history_is_stable_and_can_be_left_out(towers, tmp_path):
    optimized = run_command("opt", towers, "--training").stdout
    (tmp_path / "out.json").write_text(optimized)
    assert run_command("print", tmp_path / "out.json", "--json").stdout == optimized
    bare = run_command("print", tmp_path / "out.json", "--json", "--no-history").stdout
    assert "history" in json.loads(optimized) and "history" not in json.loads(bare)
    assert run_command("opt", towers, "--training", "--set", "provenance=false").stdout == bare
    assert "history" not in read_json(towers)
    flags = ("--set", "provenance=false", "--artifacts", tmp_path)
    assert "need the option 'provenance'" in error_of("opt", towers, *flags)


@pytest.mark.parametrize(
    ("history", "origin", "complaint"),
    [
        ([], 0, "node 'x': its origin is 0, but the history has no such entry"),
        ([{"node": "a"}], -1, "there is no entry -1"),
        ([{"made_by": "a:b", "from": [0]}], 0, "history[0]: the entry 0 does not come before it"),
        ([{"made_by": "a:b"}], 0, "names a node, or a rule and the entries"),
        ([{"node": "a", "made_by": "b"}], 0, "expected 'pass:rule', not 'b'"),
        ([{"node": "a", "location": 3}], 0, "history[0]: there is no location 3"),
        ([{"node": "a", "slices": 1}], 0, "more slices than"),
        ({}, 0, "'history' must be a list"),
    ],
)
def test_bad_history_is_named(history, origin, complaint):
    nodes = [
        {"name": "x", "op": "placeholder", "type": "none", "origin": origin},
        {"name": "out", "op": "output", "args": [None]},
    ]
    assert complaint in error_of(
        "verify", "-", input=json.dumps({"nodes": nodes, "history": history})
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_graphs_folder_tells_one_story_through_autograd(backend, tmp_path):
    for run in ("first", "second"):
        torch.compiler.reset()
        model, inputs = models.towers(width=3)
        # The merged biases would push the products out of the story's short list.
        options = ALWAYS | {"artifacts": tmp_path / run, "merge_vectors": False}
        compiled(backend, options)(model)(*inputs)
    story = explain(tmp_path / "first", "ups.1")
    assert re.search(r"batch_linear.*slice 1\n(.*\n)*.*aot_autograd \[backward", story)
    assert re.search(r"forward: .*baddbmm.*\n.*backward: .*bmm", story)
    assert "relu" not in mappings_in(tmp_path / "first/rank0/graph_0_0")["postToPre"]["bmm"]
    assert contents_of(tmp_path / "first") == contents_of(tmp_path / "second")


def test_each_graph_and_subgraph_has_a_folder(tmp_path, monkeypatch):
    def branching(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin().clone().exp(), lambda x: x.cos(), (x,))
        torch._dynamo.graph_break()
        return y.tanh()

    monkeypatch.setenv("GRAPHOPT_ARTIFACTS", str(tmp_path))
    compiled(fullgraph=False)(branching)(torch.ones(4))
    assert sorted(path.name for path in (tmp_path / "rank0").iterdir()) == [
        "graph_0_0",
        "graph_1_0",
    ]
    assert re.search(
        r"== .*graph_0_0/subgraph1\n(.*\n)*.*removed by remove_no_ops", explain(tmp_path, "clone")
    )
    assert "graph_1_0" in explain(tmp_path, f"test_provenance.py:{line_of(branching, 'tanh')}")
    assert "holds several graphs; name one of" in error_of("report", tmp_path)


@pytest.mark.parametrize("route", ["differentiate", "torch_compile"])
def test_a_batched_weights_gradient_comes_from_its_own_layer(route, tmp_path):
    model, inputs = models.towers(width=6)
    options, folder = ALWAYS | {"artifacts": tmp_path}, tmp_path
    if route == "torch_compile":
        compiled(options=options)(model)(*inputs)
        folder = tmp_path / "rank0" / "graph_0_0"
    else:
        graphopt.optimize(graphopt.capture(model, inputs), options | {"training": True})
    output, sources = (
        read_json(folder / "provenance.json")["output"],
        mappings_in(folder)["postToPre"],
    )
    gradients = [output[index] for index in output[-1]["operands"]]
    assert len(gradients) > 36
    assert all(len(sources[gradient["node"]]) == 1 for gradient in gradients)
    up = [g["node"] for g in gradients if g["type"].startswith("f32[32, 16]")]
    assert [re.search(r"ups\.(\d)", explain(folder, name))[1] for name in up] == list("012345")


def test_each_recomputed_call_comes_from_the_one_that_it_repeats(tmp_path):
    body = "  ".join(f"v{i + 1} = sin(v{i})" for i in range(40))
    graph = f"graph(v0: f32[64] grad) {{ {body}  return v40 }}"
    folder = artifacts_of(graph, tmp_path, "--training", "--set=batch_pointwise=false")
    assert "recompute_saved [recompute]" in explain(folder, "v20")
    assert max(map(len, mappings_in(folder)["postToPre"].values())) <= 2


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].expm1().add(1)


def logarithm(x):
    return x.log1p()


def test_a_subgraphs_lines_survive_being_inlined(tmp_path):
    def nested(x):
        a, b = checkpoint(logarithm, Exp.apply(x.sin()), use_reentrant=False).split([1, 3])
        return a.sum() + b.cos()

    compiled(options=ALWAYS | {"artifacts": tmp_path})(nested)(torch.ones(4, requires_grad=True))
    for function, op in ((Exp.forward, "exp"), (Exp.backward, "expm1"), (logarithm, "log1p")):
        line = f"test_provenance.py:{line_of(function, f'.{op}(')}"
        assert re.search(rf"(forward|backward): .*{op}", explain(tmp_path, line))
        assert f"at {line}" in explain(tmp_path, op)
    assert "removed" not in explain(tmp_path, "b")


def test_a_compilation_that_restarts_has_one_folder(tmp_path):
    options = ALWAYS | {"artifacts": tmp_path}
    compiled(options=options, dynamic=True)(torch.nn.LayerNorm(8))(torch.ones(4, 8))
    assert [path.name for path in (tmp_path / "rank0").iterdir()] == ["graph_0_0"]
