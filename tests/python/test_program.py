"""`optimize`, `save` and `load`."""

import pytest
import torch

import graphopt
from graphopt._options import flatten_options
from support import calls, read_json
from workloads.models import towers


@pytest.fixture(scope="module")
def program():
    return graphopt.capture(*towers(width=4))


def saved(program, path):
    graphopt.save(program, path)
    return read_json(path)


def test_optimize_returns_a_smaller_program_and_keeps_the_original(program, tmp_path):
    before = saved(program, tmp_path / "before.json")
    optimized = graphopt.optimize(program, options={"profit": "always", "until": "pre_grad"})
    assert len(calls(saved(optimized, tmp_path / "optimized.json"))) < len(calls(before))
    assert saved(program, tmp_path / "after.json") == before
    assert all(
        a is b for a, b in zip(optimized.example_inputs, program.example_inputs, strict=True)
    )


def test_options_reach_the_core(program, tmp_path):
    def linears(options):
        optimized = graphopt.optimize(program, {"profit": "always", "until": "pre_grad", **options})
        return sum("linear" in node["target"] for node in calls(saved(optimized, tmp_path / "g")))

    assert linears({}) < linears({"batch_linear": False}) == 10


def test_option_trees_are_flattened():
    tree = {"a": {}, "b": {"size": 0.5, "on": False}, "passes": ["x", "y"]}
    assert flatten_options(tree) == [
        ("a", "true"),
        ("b.size", "0.5"),
        ("b.on", "false"),
        ("passes", "x,y"),
    ]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_liner": {}}, "batch_liner"),
        ({"activation_quantization": {"size_in_gb": 1}}, "size_in_gb"),
        ({"profit": "sometimes"}, "sometimes"),
        ({"profit": None}, "profit"),
    ],
)
def test_bad_option_raises(program, options, named):
    with pytest.raises(ValueError, match=named):
        graphopt.optimize(program, options=options)


def test_loaded_program_runs_on_the_captured_inputs(program, tmp_path):
    program.save(tmp_path / "towers.json")
    loaded = graphopt.load(str(tmp_path / "towers.json"))
    assert loaded.example_inputs == ()
    inputs = program.example_inputs
    assert torch.equal(loaded.to_fx()(*inputs)[0], program.to_fx()(*inputs)[0])


def test_bad_files_raise(tmp_path):
    with pytest.raises(ValueError, match=r"missing\.json"):
        graphopt.load(tmp_path / "missing.json")
    (tmp_path / "bad.json").write_text(
        '{"nodes": [{"name": "out", "op": "output", "args": [[{"node": "ghost"}]]}]}'
    )
    with pytest.raises(ValueError, match="ghost"):
        graphopt.load(tmp_path / "bad.json")


def test_program_prints_as_text(program):
    assert "layer_norm(" in str(program)


def test_optimize_takes_only_programs():
    with pytest.raises(TypeError, match="expected a Program, an ExportedProgram or a GraphModule"):
        graphopt.optimize(torch.nn.ReLU())


@torch.compiler.allow_in_graph
def halve(x):
    return x / 2


def test_python_function_in_the_graph_survives_optimize_but_not_a_file(tmp_path):
    x = torch.randn(3)
    program = graphopt.optimize(graphopt.capture(lambda x: halve(x), (x,)))
    assert torch.equal(program.to_fx()(x)[0], x / 2)
    program.save(tmp_path / "halve.json")
    with pytest.raises(ValueError, match=r"test_program\.halve"):
        graphopt.load(tmp_path / "halve.json").to_fx()
