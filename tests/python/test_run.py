"""`graphopt run` gives what eager PyTorch does."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from tensor_files import Files, command
from workloads.models import MODELS


@pytest.mark.parametrize("name", ["towers", "mmoe"])
def test_a_model_with_regions_and_without(tmp_path, name):
    model, inputs = MODELS[name](width=3, batch=70)
    files, expected = Files.of_model(tmp_path, model.eval(), inputs), {"0": model(*inputs)}
    with_regions, without = files.run("--threads", 2), files.run("--set", "fuse_tiles=false")
    assert not torch.equal(with_regions["0"], without["0"])  # Only the evaluator sums in doubles.
    for results in with_regions, without, files.fold().run():
        assert_close(results, expected)


@pytest.mark.parametrize("captures_pair", [False, True])
def test_a_pair_gives_gradients_and_updates(tmp_path, captures_pair):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()), torch.randn(5, 4)
    files = Files.of_model(tmp_path, model, (x,), training=captures_pair)
    command("opt", files.graph, "-o", files.graph, "--training")
    (y := model(x)).sum().backward()
    gradients = {f"grad.{name}": weight.grad for name, weight in model.named_parameters()}
    assert_close(files.run("--written", tmp_path / "written"), {"0": y, **gradients})
    assert_close(load_file(tmp_path / "written"), dict(model.named_buffers()))


def test_a_tangent_may_be_given(tmp_path):
    text = """graphopt 1 post_grad  forward(x: f32[n]) { y = exp(x)  return y }
              backward(y: f32[n], dy: f32[n]) { dx = mul(dy, y)  return dx }
              saved y -> y  tangents(dy)"""
    x, dy = torch.randn(3), torch.randn(3)
    results = Files.of_text(tmp_path, text, {}, {"x": x, "dy": dy}).run()
    assert_close(results, {"0": x.exp(), "grad.x": dy * x.exp()})


def test_sizes_come_from_the_inputs(tmp_path):
    def function(x):
        return x.sin() if len(x) % 2 == 0 else x.cos()

    files = Files.of_model(tmp_path, function, (torch.randn(4, 3),), dynamic=True)
    save_file({"x": (x := torch.randn(8, 5))}, files.inputs)
    assert_close(files.run()["0"], x.sin())
    save_file({"x": torch.randn(7, 5)}, files.inputs)
    assert "holds only for sizes where" in command("run", *files.flags(), status=2)


def test_numbers_go_in_and_out(tmp_path):
    text = """graph(x: f32[n], k: int, s: float) {
      y = mul(x, s)  z = add(y, k)  return z, None, size(2*n) }"""
    inputs = {"x": torch.ones(2), "k": torch.tensor(3), "s": torch.tensor(0.5)}
    results = Files.of_text(tmp_path, text, {}, inputs).run()
    assert_close(results, {"0": torch.full([2], 3.5), "2": torch.tensor(4)})


def test_the_seed_decides_the_draws(tmp_path):
    files = Files.of_model(tmp_path, nn.Dropout(0.5), (torch.ones(99),))
    first, again, other = (files.run("--seed", seed)["0"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert set(first.tolist()) == {0, 2}


IDS = torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("body", "inputs", "message"),
    [
        ("y = clone(x)", {"x": IDS}, "missing input 'i'"),
        ("y = clone(x)", {"x": IDS, "i": IDS, "j": IDS}, "extra tensor 'j'"),
        ("y = clone(x)", {"x": IDS, "i": IDS[:1]}, "'x': wrong shape"),
        ("y = clone(x)", {"x": IDS.repeat(3), "i": IDS.repeat(3)}, "takes at most 4"),
        (
            "y = index_select(x, 0, i)",
            {"x": IDS, "i": IDS + 1},
            "node 'y': index 2 is out of range",
        ),
        ("y = add(x, i)", {"x": IDS, "i": IDS + 2**60}, "beyond the evaluator's range"),
        ("y: i64[n] = mylib.hash(x)", {"x": IDS, "i": IDS}, "mylib.hash is unknown"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, body, inputs, message):
    text = f"symbol n(max=4)  graph(x: i64[n], i: i64[n]) {{ {body}  return y }}"
    files = Files.of_text(tmp_path, text, {}, {k: x.clone() for k, x in inputs.items()})
    assert message in command("run", *files.flags(), "-o", tmp_path / "results", status=2)
    assert not (tmp_path / "results").exists()


def test_results_overwrite_no_other_file(tmp_path):
    files = Files.of_model(tmp_path, nn.Linear(2, 2), (torch.ones(2),))
    for path in files.graph, files.weights, files.inputs:
        assert "would overwrite" in command("run", *files.flags(), "-o", path, status=2)
    assert "--weights is not given" in command("run", files.graph, status=2)
