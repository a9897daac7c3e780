"""Real models: captured, optimized by the command, run through `to_fx` and compared with eager."""

import json
from dataclasses import dataclass
from typing import Any

import pytest
import torch

import graphopt
from graphopt._capture import export_model
from support import callable_like, calls, read_json, run_command
from workloads.agreement import expect_agreement
from workloads.families import FAMILIES, llama_for_fp8
from workloads.models import MODELS, towers
from workloads.saved_activations import relative_error, training_step


@dataclass(frozen=True)
class Optimized:
    source: dict[str, Any]
    result: dict[str, Any]
    stats: dict[str, Any]
    call: Any  # Takes the model's own arguments.


def graphs_of(document):
    return [document["forward"], document["backward"]] if "forward" in document else [document]


def optimize_with_command(folder, model, inputs, *flags, **capture_options):
    """Also checks what must hold for every model: types, origins and repeatability."""
    export = export_model(model, inputs, **capture_options)
    # The core has not touched this file, so every type in it is PyTorch's.
    (folder / "recorded.json").write_text(json.dumps(export.document))
    run_command("verify", "--strict", folder / "recorded.json")

    program = graphopt.Program(json.dumps(export.document), export.inputs)
    program.save(folder / "in.json")
    for run in ("first", "second"):
        outputs = ("-o", folder / f"{run}.json", "--artifacts", folder / run)
        run_command("opt", folder / "in.json", *outputs, "--stats", folder / "stats.json", *flags)
    assert (folder / "first.json").read_bytes() == (folder / "second.json").read_bytes()
    for artifact in (folder / "first").iterdir():
        assert artifact.read_bytes() == (folder / "second" / artifact.name).read_bytes()

    source, result = read_json(folder / "in.json"), read_json(folder / "first.json")
    expect_origins(source, result, folder / "first")
    call = callable_like(program, inputs, graphopt.load(folder / "first.json").to_fx())
    return Optimized(source, result, read_json(folder / "stats.json"), call)


def expect_origins(source, result, artifacts):
    mapping = read_json(artifacts / "inductor_provenance_tracking_node_mappings.json")
    source_names = {node["name"] for graph in graphs_of(source) for node in graph["nodes"]}
    printed = (artifacts / "inductor_post_grad_graph.txt").read_text()
    made = [node["name"] for graph in graphs_of(result) for node in graph["nodes"]]
    assert made
    for name in made:
        origins = mapping["postToPre"].get(name)
        assert origins, f"{name} has no origin"
        assert source_names.issuperset(origins)
        assert all(name in mapping["preToPost"][origin] for origin in origins)
        assert name in printed


def expect_match(folder, build, *flags, **capture_options):
    runs = []

    def rewrite(model, inputs):
        runs.append(optimize_with_command(folder, model, inputs, *flags, **capture_options))
        return runs[0].call

    expect_agreement(build, rewrite, resize=capture_options.get("dynamic", False))
    return runs[0]


@pytest.mark.parametrize("name", MODELS)
def test_model_shrinks_and_matches_eager(name, tmp_path):
    optimized = expect_match(tmp_path, MODELS[name])
    assert optimized.result["stage"] == "post_grad"
    assert len(calls(optimized.result)) < len(calls(optimized.source))
    assert optimized.stats["calls_after"] == len(calls(optimized.result))
    if name == "towers":
        assert len(calls(optimized.source)) == 261
        assert len(calls(optimized.result)) <= 40


@pytest.mark.parametrize("options", [{"dynamic": True}, {"training": True}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_dynamic_graphs_and_pairs_match_eager(name, options, tmp_path):
    expect_match(tmp_path, lambda: MODELS[name](width=4), "--set", "profit=always", **options)


def test_towers_in_training_has_one_dropout_and_one_detach(tmp_path):
    model, (x,) = towers(width=32, dropout=0.25)
    x.requires_grad_()
    optimized = optimize_with_command(tmp_path, model, (x,))
    for op in ("dropout", "detach"):
        before, after = (
            sum(op in node["target"] for node in calls(graph))
            for graph in (optimized.source, optimized.result)
        )
        assert (before, after) == (32, 1)
    applied = {entry["name"] for entry in optimized.stats["passes"] if entry["applied"]}
    assert {"batch_dropout", "batch_detach"} <= applied

    # The masks differ from eager's, so compare the moments of many draws.
    with torch.no_grad():
        want = torch.stack([model(x) for _ in range(200)])
        got = torch.stack([optimized.call(x)[0] for _ in range(200)])
    standard_error = want.std(0) * (2 / 200) ** 0.5
    assert ((got.mean(0) - want.mean(0)).abs() < 5 * standard_error).all()
    assert got.std(0).mean().item() == pytest.approx(want.std(0).mean().item(), rel=0.05)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_eager(name, tmp_path):
    expect_match(tmp_path, FAMILIES[name])


@pytest.mark.parametrize("name", FAMILIES)
def test_rules_alone_give_every_type_and_stride_that_pytorch_recorded(name, tmp_path):
    document = export_model(*FAMILIES[name]()).document
    recorded = {node["name"]: node.pop("type") for node in calls(document)}
    (tmp_path / "untyped.json").write_text(json.dumps(document))
    typed = json.loads(run_command("print", "--json", tmp_path / "untyped.json").stdout)
    inferred = {node["name"]: node["type"] for node in calls(typed)}
    tensors = [name for name, kind in recorded.items() if isinstance(kind, dict | list)]
    assert len(tensors) > 20
    assert {name: inferred[name] for name in tensors} == {name: recorded[name] for name in tensors}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_llama_saves_its_activations_in_fp8(attention, tmp_path):
    model, inputs = llama_for_fp8(attention)
    flags = ("--set", "activation_quantization.size_in_mb=0.1")
    optimized = optimize_with_command(tmp_path, model, inputs, *flags, training=True)
    program = graphopt.load(tmp_path / "in.json")
    weights = dict((*model.named_parameters(), *model.named_buffers()))
    nodes = optimized.source["forward"]["nodes"]
    flat = [weights[n["target"]] for n in nodes if n.get("role") in ("parameter", "buffer")]

    eager = training_step(lambda: model(*inputs), model, inputs)
    plain = training_step(lambda: program.to_fx()(*flat, *inputs), model, inputs)
    fp8 = training_step(lambda: optimized.call(*inputs), model, inputs)
    assert plain.saved_bytes / fp8.saved_bytes >= 1.6
    assert optimized.stats["saved_bytes_before"] / optimized.stats["saved_bytes_after"] >= 1.6
    assert torch.equal(fp8.outputs[0], eager.outputs[0])
    assert relative_error(fp8.gradient, eager.gradient) <= 0.03
