"""`optimize` on exported programs and graph modules, and `python -m graphopt capture`."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

import graphopt
from calls import calls_in
from compiling import ALWAYS
from modules import Calling
from support import run_command
from workloads.agreement import expect_agreement
from workloads.families import FAMILIES
from workloads.hazards import CASES
from workloads.models import MODELS
from workloads.recommenders import RECOMMENDERS

aten = torch.ops.aten


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(4, 3) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))
        self.offset = torch.arange(12.0)  # Export lifts it as a constant.

    def joined(self, x):
        return torch.cat([head(x).tanh() for head in self.heads], dim=1)

    def forward(self, x, *, scale=2):
        self.calls += 1
        return {"y": self.joined(x) * scale + self.offset, "scale": scale, "nothing": None}


def linears(program):
    modules = program.graph_module.modules()
    return sum(calls_in(module).count(aten.linear.default) for module in modules)


def through_export(function, inputs):
    module = function if isinstance(function, torch.nn.Module) else Calling(function)
    return graphopt.optimize(export(module, inputs), ALWAYS).module()


@pytest.mark.parametrize("name", [*MODELS, *RECOMMENDERS, *FAMILIES])
def test_optimized_export_agrees_with_eager(name):
    expect_agreement((MODELS | RECOMMENDERS | FAMILIES)[name], through_export)


@pytest.mark.parametrize("name", CASES)
def test_optimized_export_of_a_hazard_agrees_with_eager(name):
    expect_agreement(CASES[name], through_export)


@pytest.mark.parametrize("functional", [False, True])
def test_result_is_a_whole_program_and_the_original_is_unchanged(functional, tmp_path):
    model, x = Heads(), torch.randn(5, 4)
    original = export(model, (x,), {"scale": 3})
    if functional:
        original = original.run_decompositions({})
    before = str(original)
    optimized = graphopt.optimize(original, ALWAYS)
    assert str(original) == before
    assert (linears(original), linears(optimized)) == (4, 1)
    assert optimized.graph_signature.input_specs == original.graph_signature.input_specs
    assert optimized.state_dict["heads.0.weight"] is original.state_dict["heads.0.weight"]

    torch.export.save(optimized, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").run_decompositions().module()
    torch.testing.assert_close(loaded(x, scale=3), model(x, scale=3))
    assert loaded.calls == model.calls == 1


@pytest.mark.parametrize("dimension", [Dim("batch"), Dim.AUTO, Dim.DYNAMIC])
def test_dynamic_batch_takes_every_size(dimension):
    model = Heads()
    original = export(model, (torch.randn(5, 4),), dynamic_shapes=({0: dimension},))
    optimized = graphopt.optimize(original, ALWAYS)
    assert linears(optimized) == 1
    assert optimized.range_constraints == original.range_constraints
    for rows in (0, 1, 2, 33):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(optimized.module()(x), model(x))


@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_region_of_another_mode_is_optimized_in_that_mode(mode):
    class Region(Heads):
        def forward(self, x):
            with mode():
                inner = self.joined(x)
            return inner, self.joined(x)

    model, x = Region(), torch.randn(5, 4)
    optimized = graphopt.optimize(export(model, (x,)), ALWAYS)
    assert linears(optimized) == 2
    for got, want in zip(optimized.module()(x), model(x), strict=True):
        torch.testing.assert_close(got, want)
        assert got.requires_grad == want.requires_grad


def test_export_under_no_grad_can_still_be_trained():
    def rewrite(function, inputs):
        with torch.no_grad():
            return through_export(function, inputs)

    expect_agreement(MODELS["mmoe"], rewrite)


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.clone(memory_format=torch.contiguous_format),
        lambda x: torch.stack(x.unbind(1), 1),
    ],
)
def test_input_may_have_other_strides_than_the_example(copy):
    def function(x):
        return copy(x).view(2, -1) * 2

    x = torch.randn(2, 3, 4, 5)
    other = x.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(through_export(function, (x,))(other), function(x))


def test_inputs_may_alias_though_the_examples_do_not():
    def function(x, state):
        old = torch.cat(x.split(1))
        state.add_(1)
        return old * 2

    both = torch.ones(2)
    assert through_export(function, (torch.ones(2), torch.ones(2)))(both, both).tolist() == [2, 2]


def test_results_with_separate_histories_can_each_have_a_backward():
    class Twice(Heads):
        def forward(self, x):
            return self.heads[0](x).relu().sum(), self.heads[0](x).relu().mean()

    model, x = Twice(), torch.ones(1, 4)
    for loss in through_export(model, (x,))(x):
        loss.backward()
    assert model.heads[0].bias.grad is not None


def test_fp8_storage_warns_that_there_is_no_backward():
    with pytest.warns(UserWarning, match="without a backward"):
        graphopt.optimize(export(Heads(), (torch.ones(1, 4),)), {"activation_quantization": {}})


def test_optimized_program_unflattens():
    model, x = Heads(), torch.randn(5, 4)
    optimized = graphopt.optimize(export(model, (x,)), ALWAYS)
    torch.testing.assert_close(torch.export.unflatten(optimized)(x), model(x))


def test_until_post_grad_lowers():
    model, x = Heads(), torch.randn(5, 4)
    lowered = graphopt.optimize(export(model, (x,)), ALWAYS | {"until": "post_grad"})
    assert calls_in(lowered.graph_module).count(aten.addmm.default) == 1
    torch.testing.assert_close(lowered.module()(x), model(x))


def from_dynamo(model, x):
    return torch._dynamo.export(model)(x).graph_module


@pytest.mark.parametrize(
    "trace",
    [lambda model, x: export(model, (x,)).module(), lambda m, x: make_fx(m)(x), from_dynamo],
    ids=["export", "make_fx", "dynamo"],
)
def test_graph_module_is_copied_and_shares_its_weights(trace):
    model, (x,) = MODELS["towers"](width=4)
    original = trace(model, x)
    before = original.code
    optimized = graphopt.optimize(original, ALWAYS)
    assert isinstance(optimized, torch.fx.GraphModule)
    assert original.code == before
    assert len(calls_in(optimized)) < len(calls_in(original))
    got, want = optimized(x), model(x)
    torch.testing.assert_close(got, want)
    weights = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights) for y in (got, want)))


def test_graph_without_shapes_is_refused():
    with pytest.raises(ValueError, match=r"symbolic_trace.*torch\.export\.export"):
        graphopt.optimize(torch.fx.symbolic_trace(lambda x: F.relu(x)))


def test_plain_module_is_refused():
    with pytest.raises(TypeError, match="got Heads"):
        graphopt.optimize(Heads())


def test_archive_feeds_the_command(main, tmp_path, capsys):
    model, (x,) = MODELS["towers"](width=4)
    archive, graph, result = (tmp_path / name for name in ("model.pt2", "graph.json", "out.json"))
    torch.export.save(export(model, (x,), dynamic_shapes=({0: Dim("batch")},)), archive)
    main("capture", archive, "-o", graph)
    run_command("opt", graph, "-o", result, "--check")
    module, x = graphopt.load(result).to_fx(), torch.cat([x, x + 1])
    assert len(calls_in(module)) < len(calls_in(graphopt.load(graph).to_fx()))
    torch.testing.assert_close(module(*model.parameters(), x), (model(x),))

    main("capture", archive)
    assert capsys.readouterr().out == graph.read_text()


@pytest.mark.parametrize("content", [None, b"", b'{"version": 1}'])
def test_bad_archive_is_named(main, tmp_path, capsys, content):
    archive = tmp_path / "model.pt2"
    if content is not None:
        archive.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        main("capture", archive, "-o", tmp_path / "graph.json")
    assert f"cannot load {archive}" in capsys.readouterr().err
    assert not (tmp_path / "graph.json").exists()
