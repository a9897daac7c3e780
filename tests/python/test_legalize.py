"""`--legalize` leaves only the ops that a host takes, and they compute what the others did."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import build_tree
import graphopt
from support import calls
from tensor_files import Files, command, outside_core_aten

CORE = {"legalize": "core_aten"}


def targets_of(program):
    document = json.loads(program._json_text)
    graphs = [document[key] for key in ("forward", "backward") if key in document] or [document]
    return {node["target"] for graph in graphs for node in calls(graph)}


def test_the_list_of_core_aten_is_pytorchs():
    source = (build_tree.REPOSITORY / "src/rewrite/op_set.cc").read_text()
    listed = re.search(r'R"\((.*?)\)"', source, re.DOTALL)[1].split()
    names = [
        name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    ]
    targets = {f"aten.{name}" + ".default" * ("." not in name): name for name in names}
    outside = outside_core_aten(targets) | {"aten._assert_scalar.default"}
    assert set(listed) == {name for target, name in targets.items() if target not in outside}


def attend(x, **settings):
    heads = x.view(1, 4, 2, 3)
    return F.scaled_dot_product_attention(
        heads, heads[:, :2].cos(), heads[:, 2:], enable_gqa=True, **settings
    )


def write_to_views(x):
    y = x * 2
    y[1:, ::2].mul_(x[0, 0])
    y[0] = 3
    return y.relu_().t()


def in_half_precision(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, x).float()


FUNCTIONS = {
    "activations": lambda x: (
        [
            f(3 * x)
            for f in (
                F.silu,
                F.mish,
                F.hardswish,
                F.hardsigmoid,
                F.gelu,
                F.elu,
                F.celu,
                F.leaky_relu,
                F.relu6,
            )
        ]
        + [
            F.softplus(x, 2, 1),
            F.gelu(x, approximate="tanh"),
            F.threshold(x, 0.5, 2),
            x.tanh(),
            x.sigmoid(),
        ]
    ),
    "arithmetic": lambda x: [
        x.addcmul(x, x.flip(0), value=2),
        x.addcdiv(x, x.exp()),
        x.lerp(x.cos(), 0.7),
        x.lerp(x.sin(), x),
        x.exp2(),
        x.sgn(),
        x.clamp_min(0),
        x.clamp_max(0),
        x.detach() // 0.3,
        (x.detach() / 0).nan_to_num(),
        x.masked_fill(x > 0, 2),
        torch.where(x > 0, 1, 0.5),
        x.log().isfinite(),
    ],
    "reductions": lambda x: [
        x.sum(),
        x.max(),
        x.min(),
        (x > 0).all(1),
        x.logsumexp(1),
        x.std(0),
        *torch.var_mean(x, 1),
        *(torch.linalg.vector_norm(x, order, 1) for order in (1, 2, 3, torch.inf)),
        x.softmax(0),
        x.log_softmax(1),
        F.cross_entropy(x, torch.arange(4)),
    ],
    "movement": lambda x: [
        torch.stack(x.unbind(1)[::-1], 1),
        x.t().reshape(-1),
        x.triu(1),
        x.tril(-1),
        x[1] * x.new_ones(6),
        x[:, 1:4] + torch.zeros_like(x)[:, :3],
        x.roll(1, 0) * torch.arange(6),
    ],
    "matmuls": lambda x: [
        x @ x[0],
        x[0] @ x[1],
        torch.baddbmm(x[0, :4], x[None], x.t()[None], beta=2, alpha=3),
    ],
    "norms": lambda x: [
        F.batch_norm(x, None, None, x[0], x[1], training=True),
        F.batch_norm(x, x[2].detach(), x[3].detach().exp(), x[0], x[1]),
        F.layer_norm(x, [6], x[0]),
        F.rms_norm(x, [6], x[0]),
        F.group_norm(x, 2, x[0]),
    ],
    "attention": lambda x: [
        attend(x, is_causal=True),
        attend(x, attn_mask=torch.arange(4).view(2, 2) > 2, scale=2),
    ],
    "numbers": lambda x: [x * x.detach().max().item()],
    "writes": lambda x: [write_to_views(x)],
    "autocast": lambda x: [in_half_precision(x)],
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_core_aten_gives_eagers_results_and_gradients(name, training):
    x = torch.randn(4, 6, requires_grad=True)
    program = graphopt.optimize(
        graphopt.capture(FUNCTIONS[name], (x,)), CORE | {"training": training}
    )
    assert not outside_core_aten(targets_of(program))
    actual, expected = program.to_fx()(x), FUNCTIONS[name](x)
    assert_close(actual, expected)
    if not training:
        assert not any(result.requires_grad for result in actual)
        return
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.requires_grad:
            tangent = torch.randn_like(theirs)
            gradients = (
                torch.autograd.grad(y, x, tangent, retain_graph=True, materialize_grads=True)
                for y in (ours, theirs)
            )
            assert_close(*gradients, rtol=2e-2 if name == "autocast" else 1e-4, atol=1e-4)


@pytest.mark.parametrize("flags", [[], ["--training"]])
def test_only_the_updates_of_buffers_stay_outside(tmp_path, flags):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout()
    )
    legal = Files.of_model(tmp_path, model, (torch.randn(2, 2, 3, 3),)).fold(
        "--legalize", "core_aten", "--check", *flags
    )
    assert outside_core_aten(legal.targets()) == {"aten.copy_.default"}
    assert "stays for the 3 inputs that the graph updates" in legal.log


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-5), (torch.float64, 1e-12)])
def test_erfc_keeps_its_tail(dtype, error):
    x = torch.tensor(
        [*(i / 7 for i in range(-30, 60)), torch.inf, -torch.inf, torch.nan], dtype=dtype
    )
    program = graphopt.optimize(graphopt.capture(lambda x: x.erfc(), (x,)), CORE)
    assert not outside_core_aten(targets_of(program))
    assert_close(program.to_fx()(x)[0], x.erfc(), rtol=error, atol=0, equal_nan=True)


def test_a_stable_sort_needs_no_stable_kernel():
    def sorts(x):
        return [*x.sort(stable=True), *x.t().isnan().sort(stable=True, dim=0, descending=True)]

    x = torch.tensor([0.0, -0.0, 1, torch.inf, torch.nan])[torch.randint(5, (3, 40))]
    program = graphopt.optimize(graphopt.capture(sorts, (x,)), CORE)
    assert not outside_core_aten(targets_of(program))

    class ReversingTies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is not torch.ops.aten.sort.default:
                return func(*args, **kwargs or {})
            x, axis, descends = (*args, *(-1, False)[len(args) - 1 :])
            values, indices = x.flip(axis).sort(stable=True, dim=axis, descending=descends)
            return values, x.shape[axis] - 1 - indices

    with ReversingTies():
        actual = program.to_fx()(x)
    assert_close(actual, sorts(x), equal_nan=True)
    assert torch.equal(actual[0].signbit(), sorts(x)[0].signbit())


def test_a_traced_interpolation_runs_and_legalizes(tmp_path):
    def resize(x):
        return F.interpolate(x, scale_factor=1.5, mode="bilinear")

    x = torch.randn(1, 2, 3, 4, requires_grad=True)
    files = Files.of_model(tmp_path, resize, (x,), training=True)
    legal = files.fold("--legalize", "core_aten", "--check")
    assert not outside_core_aten(legal.targets())
    resize(x).sum().backward()
    for each in (files, legal):
        assert_close(each.run(), {"0": resize(x), "grad.x": x.grad})


def test_sizes_may_be_symbolic():
    def function(x):
        return (
            F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(0, 1).reshape(-1, 4)
        )

    torch._dynamo.mark_dynamic(x := torch.randn(2, 3, 4), 1)
    program = graphopt.optimize(graphopt.capture(function, (x,)), CORE)
    assert not outside_core_aten(targets_of(program))
    assert_close(program.to_fx()(x := torch.randn(2, 7, 4))[0], function(x))


MLP = """graph(x: f32[3, 4], w: f32[4, 4], b: f32[4]) {
  h = linear(x, w, b)  n = layer_norm(h, [4])  g = gelu(n)  y = softmax(g, 1)  return y }"""


@pytest.mark.parametrize(
    "listed",
    [
        "linear\nlayer_norm\ngelu\nsoftmax\n",
        "\ufeffaten::linear, torch.ops.aten.layer_norm.default\r\n\r\ngelu # Both.\r\nsoftmax.int",
        '["matmul", "transpose", "add", "mul", "div", "sum", "amax", "exp", "erf", "sqrt", "full"]',
        "- core_aten\n- aten.linear\n",
    ],
)
def test_a_hosts_own_list(tmp_path, listed):
    files = Files.of_text(
        tmp_path, MLP, {}, {"x": torch.randn(3, 4), "w": torch.randn(4, 4), "b": torch.randn(4)}
    )
    (tmp_path / "ops.txt").write_bytes(listed.encode())
    legal = files.fold("--legalize", tmp_path / "ops.txt", "--check")
    assert ("linear" in legal.ops()) == ("linear" in listed)
    outside = outside_core_aten(legal.targets()) if "core" in listed else legal.targets()
    assert all(target.split(".")[1] in listed for target in outside)


def test_each_op_that_stays_is_named(tmp_path):
    (tmp_path / "ops.txt").write_text("add mylib.known")
    (tmp_path / "graph.txt").write_text(
        """graph(x: f32[2]) {
          a = silu(x) @at("m.py", 7)  b = sin(a)  c: f32[2] = mylib.other(b) @pure
          d: f32[2] = mylib.known(c) @pure  y = add(d, 1)  return y }"""
    )
    flags = ["opt", tmp_path / "graph.txt", "-o", tmp_path / "out.json", "--legalize"]
    lines = command(*flags, tmp_path / "ops.txt", status=2).splitlines()[1:]
    assert [line.split(",")[0].strip() for line in lines] == [
        "aten.silu.default",
        "aten.sin.default",
        "mylib.other",
    ]
    assert "(m.py:7): it would need" in lines[0]
    assert "core_aten, or a file" in command(*flags, "core_atne", status=2)
    (tmp_path / "ops.txt").write_text("# Nothing.")
    assert "lists no op" in command(*flags, tmp_path / "ops.txt", status=2)
    assert not (tmp_path / "out.json").exists()


def test_pytorchs_own_graphs_are_not_legalized():
    with pytest.raises(ValueError, match="is for a Program"):
        graphopt.optimize(torch.export.export(nn.SiLU(), (torch.ones(2),)), CORE | {"strict": True})
