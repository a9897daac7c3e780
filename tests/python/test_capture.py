"""What `capture` records, and what it leaves alone."""

import inspect
import json
import logging
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from support import calls, exported, only_call, round_trip
from workloads.agreement import expect_agreement
from workloads.models import towers

KINDS = {"pre_grad": {}, "post_grad": {"stage": "post_grad"}, "pair": {"training": True}}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))

    def forward(self, x):
        return F.dropout(self.layers(x), 0.5, self.training)


def placeholders(graph):
    return [node for node in graph["nodes"] if node["op"] == "placeholder"]


def test_public_names():
    public = [name for name in vars(graphopt) if not name.startswith("_")]
    assert sorted(public) == graphopt.__all__
    assert " ".join(graphopt.__all__) == (
        "OptimizedModule Program Rule calibrate capture dequantize inductor_options load "
        "optimize optimize_module quantize rule save tune"
    )


def test_pre_grad_graph_is_what_the_user_wrote():
    model, inputs = towers(width=32)
    targets = [node["target"] for node in calls(exported(model, *inputs))]
    assert len(targets) == 261
    assert targets[:3] == [
        "torch.split",
        "torch.nn.functional.layer_norm",
        "torch.nn.functional.linear",
    ]
    assert {"operator.mul", "detach", "torch.concat"} < set(targets)


def test_weights_are_named_placeholders_and_inputs_come_last():
    model, x = Normed().eval(), torch.randn(3, 4)
    described = [(node["target"], node["role"]) for node in placeholders(exported(model, x))]
    assert described[0] == ("layers.0.weight", "parameter")
    assert ("layers.1.running_var", "buffer") in described
    assert described[-1] == ("x", "input")

    expected = {**dict(model.named_parameters()), **dict(model.named_buffers()), "x": x}
    examples = graphopt.capture(model, (x,)).example_inputs
    assert all(t is expected[path] for t, (path, _) in zip(examples, described, strict=True))


@every_kind
def test_capture_changes_no_buffer_input_or_random_state(kind):
    class Writer(Normed):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model, x = Writer(), torch.randn(3, 4)
    before = [t.clone() for t in (x, *model.buffers(), torch.get_rng_state())]
    graphopt.capture(model, (x,), **kind)
    assert all(map(torch.equal, before, (x, *model.buffers(), torch.get_rng_state())))
    assert model.training
    assert torch.is_grad_enabled()


def test_capture_keeps_the_modules_mode():
    for training in (False, True):
        graph = exported(Normed().train(training), torch.randn(3, 4))
        assert only_call(graph, "torch.nn.functional.dropout")["args"][2] is training


def test_storing_a_tensor_in_the_model_warns_and_does_not_happen():
    class Remembers(nn.Module):
        def forward(self, x):
            self.last = x.sin()
            return x.cos()

    model = Remembers()
    with pytest.warns(UserWarning, match="in a Python object") as caught:
        graphopt.capture(model, torch.randn(3))
    assert not hasattr(model, "last")
    assert __file__ in [warning.filename for warning in caught]


@every_kind
def test_results_are_the_tensor_leaves_in_order(kind):
    def function(row, unused, scale, pair):
        y = row["a"] * scale + pair[1]
        return {"y": y, "again": (y, None, 3), "input": row["b"], "view": [y[0], pair[0].t()]}

    def build():
        a, b, c, d = (torch.randn(2, 3, requires_grad=i != 1) for i in range(4))
        return function, ({"a": a, "b": b}, torch.ones(1), 2.5, [c, d])

    expect_agreement(build, round_trip(**kind), gradients="stage" not in kind)


def test_keyword_inputs():
    a, b = torch.randn(2), torch.randn(2)
    program = graphopt.capture(lambda x, y: x - y, {"y": a, "x": b})
    assert torch.equal(program.to_fx()(*program.example_inputs)[0], b - a)


def test_tensor_passed_twice_is_two_inputs_that_may_alias():
    x, y = torch.randn(3), torch.randn(3)
    graph = exported(lambda a, b, c, d: a - b, x, x, y, x[1:])
    groups = [node.get("alias_group") for node in placeholders(graph)]
    assert groups == ["storage0", "storage0", None, "storage0"]
    assert torch.equal(graphopt.capture(torch.sub, (x, x)).to_fx()(x, y)[0], x - y)


@every_kind
def test_dynamic_program_runs_at_other_sizes(kind):
    weight = nn.Parameter(torch.randn(()))

    def function(x):
        return (x * weight).sin().reshape(x.shape[0] * 2, -1)[: x.shape[1] // 2]

    program = graphopt.capture(function, (torch.randn(4, 4),), dynamic=True, **kind)
    assert len(program.example_inputs) == 2
    x = torch.randn(5, 6)
    (got,) = program.to_fx()(weight, x)
    torch.testing.assert_close(got, function(x))
    if "stage" not in kind:
        gradients = [torch.autograd.grad(y.sum(), weight) for y in (got, function(x))]
        torch.testing.assert_close(*gradients)


def test_symbolic_shape_passed_whole():
    def build():
        return lambda x: x.t().reshape(x.shape) + x.new_ones(x.shape), (torch.randn(2, 3),)

    expect_agreement(build, round_trip({}, dynamic=True), resize=True)


def test_nested_results():
    def build():
        return lambda x: torch.histogramdd(x, [2, 3]), (torch.randn(9, 2),)

    expect_agreement(build, round_trip({}))


def test_symbols_have_ranges_and_examples():
    x = torch.randn(5, 3)
    torch._dynamo.mark_dynamic(x, 0, min=3, max=64)
    graph = exported(lambda x: torch.cat([x, x]).t()[:, 1:], x)
    ((name, facts),) = graph["symbols"].items()
    assert facts == {"min": 3, "max": 64, "example": 5}
    assert calls(graph)[0]["type"]["shape"] == [f"2*{name}", 3]


def test_sizes_that_depend_on_data():
    def function(x):
        count = (x > 0).sum().item()
        return x[x > 0] * 2, x + count

    expect_agreement(lambda: (function, (torch.randn(9),)), round_trip(dynamic=True), resize=True)


def test_types_state_strides_and_requires_grad():
    graph = exported(lambda x: (x.t().exp(), x.detach()), torch.randn(2, 3, requires_grad=True))
    assert only_call(graph, "exp")["type"] == {
        "dtype": "float32",
        "shape": [3, 2],
        "strides": [1, 3],
        "requires_grad": True,
    }
    assert only_call(graph, "detach")["type"]["requires_grad"] is False
    (call,) = calls(exported(torch.exp, torch.empty(2, device="meta")))
    assert call["type"]["device"] == "meta"


def test_types_describe_values_before_later_in_place_changes():
    def function(x, weight):
        y = x.exp()
        y.t_()
        y.add_(weight)
        return y

    def build():
        return function, (torch.randn(2, 3), torch.randn(2, requires_grad=True))

    graph = exported(function, *build()[1])
    assert only_call(graph, "exp")["type"] == {
        "dtype": "float32",
        "shape": [2, 3],
        "strides": [3, 1],
    }
    assert only_call(graph, "add_")["type"]["shape"] == [3, 2]
    assert only_call(graph, "add_")["type"]["requires_grad"]
    expect_agreement(build, round_trip())


def test_vmap_beside_an_in_place_op():
    def function(x):
        return torch.vmap(lambda row: row.sin().sum())(x).add_(1)

    expect_agreement(lambda: (function, (torch.randn(3, 4, requires_grad=True),)), round_trip({}))


def test_fields_of_named_tuples_are_getitems():
    graph = exported(lambda x: x.max(0).indices, torch.randn(2, 3))
    picked = [node["args"][1] for node in graph["nodes"] if "getitem" in node.get("target", "")]
    assert 1 in picked
    assert [node["target"] for node in calls(graph)] == ["max"]


@every_kind
def test_locations_name_the_users_line_and_module(kind):
    document = exported(Normed(), torch.randn(3, 4), **kind)
    source, first_line = inspect.getsourcelines(Normed.forward)
    expected = {
        "file": __file__,
        "line": first_line + 1,
        "code": source[1].strip(),
        "module": "layers.0",
    }
    for graph in [document[side] for side in ("forward", "backward") if side in document] or [
        document
    ]:
        product = next(n for n in calls(graph) if "mm" in n["target"] or "linear" in n["target"])
        assert document["locations"][product["location"]] == expected


def test_mode_switches_become_attributes():
    def function(x):
        with torch.no_grad():
            a = x.sin()
            with torch.autocast("cpu"):
                b = x @ x
                with torch.autocast("cpu", enabled=False), torch.enable_grad():
                    c = x.cos()
        return a, b, c, x.exp()

    def build():
        return function, (torch.randn(2, 2, requires_grad=True),)

    modes = {node["target"]: node.get("mode") for node in calls(exported(function, *build()[1]))}
    assert modes == {
        "sin": {"grad": False},
        "operator.matmul": {"grad": False, "autocast": "bfloat16"},
        "cos": None,
        "exp": None,
    }
    expect_agreement(build, round_trip())


@pytest.mark.parametrize("no_grad", [torch.no_grad, torch.inference_mode])
def test_ambient_modes_are_recorded(no_grad):
    model, x = nn.Linear(2, 2), torch.randn(2, 2)
    with no_grad(), torch.autocast("cpu", torch.float16):
        (call,) = calls(exported(model, x))
    assert call["mode"] == {"grad": False, "autocast": "float16"}


@pytest.mark.parametrize("kind", [KINDS["post_grad"], KINDS["pair"]], ids=["post_grad", "pair"])
def test_small_constants_are_inline_and_large_ones_are_placeholders(kind):
    large = [float(i) for i in range(300)]

    def function(x):
        return x.sin() * torch.tensor(large), x[:2] + torch.tensor([1.0, float("-inf")])

    def build():
        return function, (torch.randn(300, requires_grad=True),)

    document = exported(function, *build()[1], **kind)
    graph = document.get("forward", document)
    assert [node["value"] for node in graph["nodes"] if "value" in node] == [
        [1.0, {"float": "-inf"}]
    ]
    assert [node["role"] for node in placeholders(graph)] == ["buffer", "input"]
    expect_agreement(build, round_trip(**kind), gradients="stage" not in kind)


def test_post_grad_graph_is_aten_and_keeps_writes():
    def build():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), (torch.randn(3, 4),)

    model, inputs = build()
    graph = exported(model, *inputs, stage="post_grad")
    assert graph["stage"] == "post_grad"
    assert all(node["target"].startswith("aten.") for node in calls(graph))
    expect_agreement(build, round_trip(stage="post_grad"), gradients=False)


@every_kind
def test_two_captures_give_the_same_bytes(kind, tmp_path):
    model, x = Normed(), torch.randn(3, 4)
    for name in ("first", "second"):
        graphopt.capture(model, (x,), dynamic=True, **kind).save(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@torch._dynamo.config.patch(recompile_limit=8)  # Libraries that other tests import may raise it.
def test_repeated_captures_leave_compiled_code_alone():
    compilations = []

    def function(x):
        return x.sin()

    def backend(module, inputs):
        compilations.append(module)
        return module

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    compiled(torch.randn(2))
    for size in range(3, 3 + torch._dynamo.config.recompile_limit + 2):
        assert placeholders(exported(function, torch.randn(size)))[0]["type"]["shape"] == [size]
    compiled(torch.randn(2))
    assert len(compilations) == 1


def test_graph_break_names_the_function_and_the_line():
    def branches(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(ValueError, match=r"(?s)capture .*branches as one graph.*if x.sum\(\) > 0"):
        graphopt.capture(branches, (torch.randn(3),))


def captured_targets(function, *inputs):
    return [
        node["target"] for node in calls(json.loads(graphopt.capture(function, inputs)._json_text))
    ]


def test_pytorch_logs_no_error(monkeypatch):
    errors = []
    monkeypatch.setattr(logging.Logger, "exception", lambda _, text: errors.append(text))
    graphopt.capture(lambda x: x.sin(), (torch.randn(3),))
    assert not errors


@every_kind
def test_messages_are_left_out(kind):
    log = logging.getLogger("model")

    def talks(x):
        log.warning("the shape is %s", x.shape)
        warnings.warn("it is deprecated", stacklevel=1)
        print("done")
        return x.sin()

    expect_agreement(lambda: (talks, (torch.randn(3),)), round_trip(**kind))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.cosine_similarity(x, y),
        lambda x, y: F.triplet_margin_loss(x, y, x.flip(0)),
        lambda x, y: torch.stack(torch.meshgrid(x[0], y[0], indexing="xy")),
        lambda x, y: torch.cdist(x, y) + torch.outer(x[:, 0], y[:, 1]),
        lambda x, y: x.take_along_dim(y.argsort(1), 1),
        lambda x, y: F.max_pool1d(x, 2, return_indices=True)[0] + F.softmin(y, 1)[:, :2],
        lambda x, y: torch.vmap(lambda a, b: a.dot(b) * a.sin(), out_dims=1)(x, y),
        lambda x, y: torch.vmap(torch.vmap(torch.mul), (0, None))(x, y[0]),
    ],
)
def test_unknown_composite_is_traced_through_and_so_can_be_trained(function):
    def build():
        return function, tuple(torch.randn(3, 4, requires_grad=True) for _ in range(2))

    expect_agreement(build, round_trip({"training": True}))


def test_composite_stays_if_its_parts_are_unknown_too_or_autocast_is_on():
    x = torch.randn(3, 3)
    assert captured_targets(lambda x: torch.linalg.inv(x), x) == ["torch.linalg.inv"]
    assert captured_targets(lambda x: torch.inner(x, x), x) != ["torch.inner"]
    with torch.autocast("cpu"):
        assert captured_targets(lambda x: torch.inner(x, x), x) == ["torch.inner"]


class Locked(nn.Module):
    """Dynamo cannot enter a lock."""

    def __init__(self, factor=lambda: 2):
        super().__init__()
        self.first, self.second, self.unused = Normed().eval(), nn.Linear(4, 6), nn.Linear(1, 1)
        self.second.weight = self.first.layers[0].weight
        self.lock, self.factor = threading.Lock(), factor

    def forward(self, x, scales):
        with self.lock:
            return {"sum": self.first(x) + self.second(x) * scales["second"] * self.factor()}


def locked():
    return Locked(), (torch.randn(3, 4), {"second": torch.randn(6), "name": "text"})


@pytest.mark.parametrize("kind", [{}, {"training": True}, {"dynamic": True}], ids=str)
def test_module_that_dynamo_cannot_read_is_traced_by_running_it(kind):
    expect_agreement(locked, round_trip(**kind))


def test_such_a_module_keeps_its_names():
    model, inputs = locked()
    graph = exported(model, *inputs)
    names = [node["target"] for node in placeholders(graph)]
    assert names[-2:] == ["x", "scales['second']"]
    assert set(names[:-2]) < set(model.state_dict())
    assert sum(name.endswith(("0.weight", "second.weight", "unused.weight")) for name in names) == 1
    assert "first.layers.1" in [location.get("module") for location in graph["locations"]]


def test_such_a_module_is_refused_if_a_draw_would_be_frozen():
    with pytest.raises(ValueError, match="cannot capture Locked"):
        graphopt.capture(Locked(random.random), locked()[1])


def test_such_a_model_is_refused_if_a_weight_would_lose_its_gradient():
    model, inputs = locked()
    with pytest.raises(ValueError, match="as one graph"):
        graphopt.capture(lambda *xs: model(*xs), inputs)
    model.gain = torch.ones(6, requires_grad=True)
    model.factor = lambda: model.gain
    with pytest.raises(ValueError, match="as one graph"):
        graphopt.capture(model, inputs)


def test_bad_arguments():
    with pytest.raises(ValueError, match="stage must be"):
        graphopt.capture(torch.sin, (torch.randn(3),), stage="joint")
    with pytest.raises(TypeError, match="example_inputs must be"):
        graphopt.capture(torch.sin, 3)
