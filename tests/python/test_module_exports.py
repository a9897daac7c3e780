"""`optimize_module` under PyTorch's compiler and exporters."""

import io

import pytest
import torch

import graphopt
from modules import WEIGHTS, Heads, assert_close, assert_same_step, optimized, rows


@WEIGHTS
@pytest.mark.parametrize("backend", ["aot_eager", "graphopt_eager"])
def test_torch_compile(backend, weights):
    model = Heads()
    ours = optimized(model, weights=weights)
    ours.compile(backend=backend, fullgraph=True)
    assert_same_step(ours, model, rows())


@WEIGHTS
@pytest.mark.parametrize("dynamic", [False, True])
def test_export_records_the_optimized_graph(dynamic, weights):
    model, x = Heads(12), rows(9 if dynamic else 5)
    shapes = ({0: torch.export.Dim("rows")},) if dynamic else None
    program = torch.export.export(
        optimized(model, weights=weights), (rows(),), dynamic_shapes=shapes
    )
    assert sum("linear" in str(node.target) for node in program.graph.nodes) == 2
    torch.export.save(program, file := io.BytesIO())
    assert_close(torch.export.load(file).module()(x), model(x))


def test_strict_export():
    model, x = Heads(), rows()
    assert_close(torch.export.export(optimized(model), (x,), strict=True).module()(x), model(x))


@pytest.mark.smoke
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_tracing():
    model, x = Heads(), rows(9)
    traced = torch.jit.trace(optimized(model), (rows(),))
    assert str(traced.inlined_graph).count("aten::linear") == 2
    assert_close(traced(x), model(x))


@pytest.mark.filterwarnings("ignore")
@WEIGHTS
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, weights, tmp_path):
    import onnxruntime  # The smoke test has none.

    model, x, path = Heads(12).eval(), rows(9), tmp_path / "model.onnx"
    shapes = {"dynamic_shapes": ({0: "rows"},)} if dynamo else {"dynamic_axes": {"x": {0: "rows"}}}
    ours = optimized(model, weights=weights)
    torch.onnx.export(ours, (rows(),), path, input_names=["x"], dynamo=dynamo, **shapes)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(result), model(x))
    assert_same_step(ours, model, x)


@pytest.mark.parametrize("training", [False, True])
def test_a_captured_program_gets_packed_inputs(training):
    model, x = Heads(), rows()
    options = {"pack_weights": True, "training": training}
    program = graphopt.optimize(graphopt.capture(model, (x,)), options)
    assert len(program.example_inputs) == 5
    assert_close(program.to_fx()(*program.example_inputs), (model(x),))


def test_a_backend_cannot_pack():
    with pytest.raises(Exception, match="use optimize_module"):
        torch.compile(Heads(), backend="graphopt_eager", options={"pack_weights": True})(rows())
