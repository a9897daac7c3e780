"""`python -m graphopt export` writes an archive that is called as the model was."""

import threading
import zlib

import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import graphopt
from tensor_files import Files, with_statistics
from workloads.models import towers


@pytest.fixture
def export(main):
    def run(files):
        main("export", files.graph, "--weights", files.weights, "-o", files.folder / "model.pt2")
        return torch.export.load(files.folder / "model.pt2")

    return run


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = with_statistics(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, scale, *, shift):
        self.calls += 1
        y = self.layers(batch["x"]) * scale + shift
        return {"y": y, "parts": [y.sin(), (batch["more"][0].cos(), None)]}


def nested_arguments(rows=3):
    return {"x": torch.randn(rows, 4), "more": [torch.randn(2)]}, 2, torch.randn(4)


def test_the_signature_is_the_models(tmp_path, export):
    model, (batch, scale, shift) = Nested(), nested_arguments()
    given = {"batch": batch, "scale": scale, "shift": shift}
    module = export(Files.of_model(tmp_path, model, given).fold()).module()
    assert_close(module(**given), model(**given))
    assert_close(module.calls, model.calls)


def test_constant_results_stay():
    def model(x):
        return x.sin(), 3, "a", {"constant": 0.5, "done": True}

    x = torch.randn(3)
    assert graphopt.capture(model, x).to_exported().module()(x)[1:] == model(x)[1:]


def test_a_result_that_is_lost_is_warned_of():
    program = graphopt.capture(lambda x: (x.sin(), x.size(0)), torch.randn(3), dynamic=True)
    with pytest.warns(UserWarning, match="returns None for it"):
        assert program.to_exported().module()(torch.randn(5))[1] is None


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_archive_comes_back_with_its_signature(tmp_path, main, export, is_functional):
    model, (batch, scale, shift) = Nested(), nested_arguments()
    original = torch.export.export(model, (batch, scale), {"shift": shift})
    torch.export.save(
        original.run_decompositions({}) if is_functional else original, tmp_path / "in.pt2"
    )
    files = Files(tmp_path)
    main(
        "capture",
        tmp_path / "in.pt2",
        "-o",
        files.graph,
        "--weights-out",
        files.weights,
        "--inputs-out",
        files.inputs,
    )
    exported = export(files.fold("--check"))
    assert exported.call_spec == original.call_spec
    assert exported.graph_signature.user_inputs == original.graph_signature.user_inputs
    module = exported.module()
    assert_close(module(batch, scale, shift=shift), model(batch, scale, shift=shift))
    assert_close(module.calls, model.calls)


def test_a_model_that_dynamo_cannot_read_keeps_its_signature():
    def model(x, *, y):
        with threading.Lock():
            return {"sum": x + y + zlib.crc32(b"")}

    given = {"x": torch.randn(2), "y": torch.randn(2)}
    assert_close(graphopt.capture(model, given).to_exported().module()(**given), model(**given))


def test_a_models_own_class_of_results_comes_back(tmp_path, export):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model, ids = transformers.BertModel(config).eval(), torch.randint(9, (2, 5))
    results = export(Files.of_model(tmp_path, model, {"input_ids": ids}).fold()).module()(
        input_ids=ids
    )
    assert_close(results.pooler_output, model(input_ids=ids).pooler_output)


@pytest.mark.parametrize("flags", [["--legalize", "core_aten"], ["--set", "fuse_tiles=true"]])
def test_onnx_takes_it_with_its_dynamic_sizes(tmp_path, export, flags):
    model, (x,) = towers(width=2, batch=64)
    torch._dynamo.mark_dynamic(x, 0)
    exported = export(
        Files.of_model(tmp_path, model.eval(), (x,)).fold(*flags, "--set", "profit=always")
    )
    onnx = torch.onnx.export(exported, verbose=False).model_proto.SerializeToString()
    (y,) = onnxruntime.InferenceSession(onnx).run(None, {"x": (x := torch.randn(5, 32)).numpy()})
    assert_close(torch.from_numpy(y), model(x))


@pytest.mark.slow
def test_aot_inductor_takes_it(tmp_path, export):
    model = with_statistics(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU()))
    exported = export(Files.of_model(tmp_path, model, (x := torch.randn(2, 3, 5, 5),)).fold())
    package = torch._inductor.aoti_compile_and_package(exported)
    assert_close(torch._inductor.aoti_load_package(package)(x), model(x))


def test_what_cannot_be_exported_is_refused(tmp_path, main, capsys):
    files = Files.of_model(tmp_path, nn.Linear(2, 2), (torch.ones(2),))
    pair = files.fold("--training")
    for flags, message in (
        ([files.graph, "-o", tmp_path / "model.pt2"], "no value for the weight 'weight'"),
        ([pair.graph, "--weights", pair.weights, "-o", tmp_path / "model.pt2"], "training program"),
        ([files.graph, "--weights", files.weights, "-o", files.weights], "overwrite the weights"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main("export", *flags)
        assert message in capsys.readouterr().err
    assert not (tmp_path / "model.pt2").exists()
    assert len(graphopt.load(files.graph, files.weights).example_inputs) == 2
