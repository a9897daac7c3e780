"""`graphopt explain` finds layers by any part of their names, and remarks by their pass or rule."""

import json
import re

import pytest

import graphopt
from compiling import compiled
from explaining import artifacts_of, error_of, explain
from transformer import decoder

Q_PROJ = "layers.0-11.self_attn.q_proj"


@pytest.fixture(scope="module")
def art(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    graphopt.optimize(graphopt.capture(*decoder()), {"training": True, "artifacts": folder})
    return folder


@pytest.mark.parametrize(
    ("what", "matches"),
    [
        ("q_proj", f"12 modules: {Q_PROJ}"),
        ("Q_PROJ", f"12 modules: {Q_PROJ}"),
        ("attn.q", f"12 modules: {Q_PROJ}"),
        ("layers.*.self_attn.q_proj", f"12 modules: {Q_PROJ}"),
        ("layers.1*q_proj", "1 module: layers.1.self_attn.q_proj"),
        ("1.self_attn", "1 module: layers.1.self_attn"),
        ("ers_1", "1 module: layers.1"),
        ("self.layers[10].up", "1 module: layers.10.up_proj"),
        ("attn.*proj", "48 modules: layers.0-11.self_attn.{k_proj, o_proj, q_proj, v_proj}"),
        ("q_proj.weight", f"12 parameters: {Q_PROJ}.weight"),
        ("scale", "12 parameters: layers.0-11.layer_scale"),
    ],
)
def test_any_part_of_a_name_will_do(art, what, matches):
    assert explain(art, what).startswith(f"{what} matches {matches}\n")


def test_layers_that_fared_alike_share_one_answer(art):
    story = explain(art, "q_proj")
    assert story.count("in the input") == 1
    assert "and 11 more like it" in story
    assert f" in {Q_PROJ}: q = self.q_proj(x)" in story


def test_a_layer_that_fared_otherwise_stands_apart(tmp_path):
    calls = "".join(
        f'c{i} = clone(v{i}) @at("m.py", 3, module="blocks.{i}.copy")  v{i + 1} = exp(c{i}) '
        for i in range(5)
    )
    folder = artifacts_of(f"graph(v0: f32[4]) {{ {calls} return v5, c2 }}", tmp_path)
    _, removed, kept = explain(folder, "copy").split("\n\n")
    assert "in blocks.{0-1, 3-4}.copy\n" in removed and "removed by remove_no_ops" in removed
    assert "in blocks.2.copy\n" in kept and "[copy-observable]" in kept


def test_a_whole_name_wins_and_says_what_else_it_is_part_of(art):
    header, story = explain(art, "norm").split("\n\n", 1)
    assert header == "'*norm*' would also match layers.0-11.input_layernorm"
    assert "input_layernorm" not in story
    assert "13 modules" in explain(art, "*norm*")


def test_a_parameter_leads_to_the_calls_that_read_it(art):
    story = explain(art, "layers.3.layer_scale")
    assert re.match(r"in the input: mul_3 = .*layers_3_layer_scale", story)
    assert story.count("in the input") == 1


def test_dynamos_names_of_parameters_are_read_as_paths(tmp_path):
    model, inputs = decoder(depth=2)
    compiled(options={"artifacts": tmp_path})(model)(*inputs)
    assert "2 parameters: layers.0-1.self_attn.q_proj.weight" in explain(tmp_path, "q_proj.weight")
    assert "2 modules: layers.0-1.self_attn.q_proj" in explain(tmp_path, "q_proj")


@pytest.mark.parametrize(
    ("what", "hint"),
    [
        ("qproj", "did you mean 'q_proj'?"),
        ("layers.3.self_atn", "did you mean 'layers.3.self_attn'?"),
        ("layers.12.up_proj", "they have layers.0-11.up_proj"),
        ("batch_liner", "did you mean 'batch_linear'?"),
        ("pack_weights", "did not run on these graphs; it is off by default"),
        ("é[(", "'é[(' is no node, file:line, module, parameter, pass or rule of these graphs\n"),
    ],
)
def test_a_near_miss_gets_a_hint(art, what, hint):
    assert hint in error_of("explain", art, what)


def test_remarks_are_found_by_their_pass_rule_or_reason(tmp_path):
    graph = """graph(x: f32[4]) {
      a = clone(x) @at("m.py", 1)  b = exp(a)  c = clone(b) @at("m.py", 2)  return b, c }"""
    folder = artifacts_of(graph, tmp_path)
    applied = r"  applied \[no-op\] once\n    a\n      at m.py:1\n"
    declined = (
        r"  declined \[copy-observable\] once\n    the copy stays.*\n      c\n.*m.py:2\n    Write"
    )
    for what, expected in [
        ("remove_no_ops", applied + declined),
        ("no_ops", applied + declined),
        ("no-op", applied + "$"),
        ("copy-observable", declined),
    ]:
        assert re.match(rf"the pass remove_no_ops: .*\n{expected}", explain(folder, what)), what
    assert "ran, and found nothing" in explain(folder, "batch_embedding")

    remarks = [json.loads(line) for line in (folder / "remarks.jsonl").read_text().splitlines()]
    miss = next(remark for remark in remarks if not remark["applied"])
    misses = (miss | {"message": f"the rule 'gelu{i}' matched nowhere"} for i in (1, 2))
    (folder / "remarks.jsonl").write_text("\n".join(map(json.dumps, misses)))
    assert "once\n    the rule 'gelu2' matched nowhere\n      c\n" in explain(folder, "gelu2")
    assert explain(folder, "gelu").count("matched nowhere") == 2
    assert "did you mean 'gelu1'?" in error_of("explain", folder, "galu1")
