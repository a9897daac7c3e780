"""`opt --weights-out`, and `--check` on real data."""

import os
import re
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import build_tree
from generator.motifs import generate
from generator.program import ROWS
from tensor_files import Files, command, with_statistics
from workloads.models import towers

LAYERS = {
    "conv1d": lambda: (nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6), (2, 4, 7)),
    "grouped": lambda: (
        nn.Conv2d(4, 6, 3, groups=2),
        nn.BatchNorm2d(6, affine=False),
        (2, 4, 5, 5),
    ),
    "conv3d": lambda: (nn.Conv3d(2, 3, 2), nn.BatchNorm3d(3), (1, 2, 3, 3, 3)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6), (2, 4, 3, 3)),
    "linear": lambda: (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4)),
    "unbiased": lambda: (nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), (3, 4)),
}


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
@pytest.mark.parametrize("name", LAYERS)
def test_batch_norm_goes_into_its_layer(tmp_path, name, stage):
    layer, norm, shape = LAYERS[name]()
    model, x = with_statistics(nn.Sequential(layer, norm)), torch.randn(shape)
    folded = Files.of_model(tmp_path, model, (x,), stage=stage).fold("--check")
    assert folded.ops() in (["convolution"], ["addmm"])
    assert len(load_file(folded.weights)) == 2
    assert_close(folded.run()["0"], model(x))


def test_batch_norm_stays_where_it_must(tmp_path):
    layer, norm = nn.Linear(4, 4), with_statistics(nn.BatchNorm1d(4))

    def log_of(function, shape, *flags):
        folded = Files.of_model(tmp_path, function, (torch.randn(shape),)).fold(
            "--check", "--remarks", *flags
        )
        assert any("batch_norm" in op for op in folded.ops())
        return folded.log

    assert "makes its channels" in log_of(nn.Sequential(layer, norm), (2, 4, 4))
    assert "another call reads" in log_of(lambda x: norm(h := layer(x)) + h, (2, 4))
    assert "is trained" in log_of(nn.Sequential(layer, norm), (2, 4), "--training")
    assert "the batch's statistics" in log_of(nn.Sequential(layer, norm.train()), (2, 4))


@pytest.mark.parametrize("flags", [[], ["--set", "pack_weights=true"]])
def test_siblings_weights_are_stacked_once(tmp_path, flags):
    model, inputs = towers(width=4, batch=3)
    files = Files.of_model(tmp_path, model.eval(), inputs)
    folded = files.fold("--check", "--set", "profit=always", *flags)
    assert "baddbmm" in folded.ops()
    assert not {"stack", "cat"} & set(folded.ops())
    stored, original = load_file(folded.weights).values(), load_file(files.weights).values()
    assert sum(map(torch.numel, stored)) == sum(map(torch.numel, original))
    assert_close(folded.run()["0"], model(*inputs))
    again = files.fold("--set", "profit=always", *flags, name="again")
    assert again.weights.read_bytes() == folded.weights.read_bytes()


def graph_of(body):
    return f"graph(w: f32[3, 3] @parameter, x: f32[3, 3]) {{ {body} }}"


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("u = t(w)  y = mm(x, u)  return y", "mm"),
        ("o = ones([3, 3])  m = triu(o)  y = mul(x, m)  return y", "mul"),
        ("s = sum(w, [0])  u = div(w, s)  y = add(x, u)  return y", "add"),
        ("a, b = split(w, [1, 2], 1)  c = cat([b, a], 1)  y = add(x, c)  return y", "add"),
        # These stay: one is returned, tied, written, drawn, or larger than its weight.
        ("u = exp(w)  return u", "exp"),
        ("u = t(w)  h = mm(x, u)  y = mm(h, w)  return y", "permute mm mm"),
        ("u = exp(w)  v = add_(w, x)  y = mul(x, u)  return y", "exp add_ mul"),
        ("u = rand_like(w)  y = mul(x, u)  return y", "rand_like mul"),
        ("u = expand(w, [9, 3, 3])  y = mul(x, u)  return y", "expand mul"),
        (
            "u = select(w, 0, 1)  v = as_strided(u, [3], [1], 0)  y = mul(x, v)  return y",
            "select as_strided mul",
        ),
    ],
)
def test_what_is_folded(tmp_path, body, ops):
    files = Files.of_text(
        tmp_path, graph_of(body), {"w": torch.randn(3, 3)}, {"x": torch.randn(3, 3)}
    )
    folded = files.fold("--check")
    assert folded.ops() == ops.split()
    assert_close(folded.run(), files.run())


def test_training_folds_only_what_is_frozen(tmp_path):
    model = with_statistics(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    model[:2].requires_grad_(False)
    model(x := torch.randn(3, 4)).sum().backward()
    folded = Files.of_model(tmp_path, model, (x,)).fold("--training", "--check")
    assert not any("batch_norm" in op for op in folded.ops())
    assert_close(load_file(folded.weights)["2.weight"], model[2].weight)
    gradients = {f"grad.2.{name}": each.grad for name, each in model[2].named_parameters()}
    assert_close(folded.run(), {"0": model(x), **gradients})


def test_the_check_goes_by_the_real_data(tmp_path):
    files = Files.of_text(
        tmp_path,
        graph_of("y = mul(x, w)  return y"),
        {"w": torch.ones(3, 3)},
        {"x": torch.zeros(3, 3)},
    )
    other = tmp_path / "other.txt"
    other.write_text(graph_of("y = clone(x)  return y"))
    command("check", files.graph, other, status=1)
    command("check", files.graph, other, "--weights", files.weights)
    command("check", files.graph, other, "--inputs", files.inputs)


def test_the_check_sees_a_wrong_folded_weight(tmp_path):
    text = graph_of("u = t(w)  y = mm(x, u)  return y")
    files = Files.of_text(tmp_path, text, {"w": torch.randn(3, 3)}, {"x": torch.randn(3, 3)})
    folded = files.fold()
    check = ["check", files.graph, folded.graph, "--weights", files.weights, "--weights-b"]
    assert "passed" in command(*check, folded.weights)
    save_file(
        {k: v.t().contiguous() for k, v in load_file(folded.weights).items()}, tmp_path / "wrong"
    )
    assert "differ" in command(*check, tmp_path / "wrong", status=1)


def test_memory_stays_near_the_weights_size(tmp_path):
    """Even if one tensor is all of them, and is scaled and transposed."""
    text = """graph(w: f32[4096, 4096] @parameter, x: f32[1, 4096]) {
                u = mul(w, 2)  y = linear(x, u)  return y }"""
    w = torch.randn(4096, 4096)
    files = Files.of_text(tmp_path, text, {"w": w}, {"x": torch.randn(1, 4096)})
    outputs = ["-o", tmp_path / "out.json", "--weights-out", tmp_path / "out"]
    timed = ["/usr/bin/time", "--format=%M", build_tree.COMMAND, "opt", *files.flags(), *outputs]
    peak = subprocess.run(timed, check=True, capture_output=True).stderr.split()[-1]
    assert 1024 * int(peak) < 1.3 * w.nbytes
    (folded,) = load_file(tmp_path / "out").values()
    assert torch.equal(folded, 2 * w.t())


def test_generated_programs_fold_to_what_they_were(tmp_path):
    logs = []
    for seed in range(int(os.environ.get("FOLDED_PROGRAMS", "60"))):
        program = generate(seed, for_evaluator=True)
        weights, inputs = {}, {}
        for each, x in zip(program.inputs, program.make_inputs(ROWS[0]), strict=True):
            dense = x.detach().clone(memory_format=torch.contiguous_format)
            (inputs if each.role == "input" else weights)[each.name] = dense
        files = Files.of_text(tmp_path, program.to_json(), weights, inputs)
        flags = [["--until", "pre_grad"], [], ["--legalize", "core_aten"], ["--training"]][seed % 4]
        flags += ["--check", "--allow-unchecked", "--set", "profit=always", "--remarks"]
        logs.append(log := files.fold(*flags, status=None).log)
        assert re.search(
            r"check: (passed|incomplete)|error: cannot (differentiate|legalize)", log
        ), seed
    assert sum("fold_constants " in log and "check: passed" in log for log in logs) > len(logs) / 2
