"""Rules from Python: the manual, functions, custom ops, each way to optimize, and real models."""

import collections
import json
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import build_tree
import graphopt
from calls import calls_in
from compiling import BACKENDS, compiled, watching
from graphopt._backends import inductor_options
from support import round_trip
from workloads.agreement import expect_agreement
from workloads.architectures import ARCHITECTURES

MANUAL = (build_tree.REPOSITORY / "docs/rules.md").read_text()
FUSIONS = build_tree.REPOSITORY / "docs/examples/fusions.rules"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def swish(x):
    return torch.sigmoid(x) * x


@torch.library.custom_op("rules_test::add_norm", mutates_args=())
def add_norm(
    x: torch.Tensor, r: torch.Tensor, w: torch.Tensor, b: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    return add_then_norm(x, r, w, b, eps)


def add_then_norm(x, r, w, b, eps: float):
    total = x + r
    return total, F.layer_norm(total, w.shape, w, b, eps)


def add_norm_backward(context, d_total, d_y):
    x, r, w, b, eps = context.inputs
    _, mean, rstd = torch.native_layer_norm(x + r, w.shape, w, b, eps)
    backward = torch.ops.aten.native_layer_norm_backward
    dx, dw, db = backward(d_y, x + r, w.shape, mean, rstd, w, b, [True] * 3)
    return (dx + d_total).sum_to_size(x.shape), (dx + d_total).sum_to_size(r.shape), dw, db, None


add_norm.register_fake(add_then_norm)
add_norm.register_autograd(
    add_norm_backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs)
)


def custom_swish(name, kernel=F.silu, slope=None):
    op = torch.library.custom_op(
        f"rules_test::{name}", lambda x: kernel(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(lambda x: torch.empty_like(x))
    if slope:
        op.register_autograd(
            lambda ctx, dy: dy * slope(*ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return getattr(torch.ops.rules_test, name)


def ops_after(function, inputs, rules, backend="graphopt_eager", **settings):
    options = {"rules": rules, "strict": True, "fuse_tiles": False}
    with watching() as seen:
        expect_agreement(lambda: (function, inputs()), compiled(backend, options), **settings)
    return str(seen[0].after)


def one_tensor():
    return (torch.randn(4, 8, requires_grad=True),)


def test_the_first_rule_fires_in_three_commands(tmp_path):
    (script,) = blocks("sh")
    assert re.findall(r"^(cat|graphopt|GRAPHOPT_LOG)\b", script, re.M) == [
        "cat",
        "graphopt",
        "GRAPHOPT_LOG",
    ]
    (tmp_path / "sitecustomize.py").write_text("import build_tree")
    folders = [build_tree.COMMAND.parent, os.path.dirname(sys.executable), os.environ["PATH"]]
    environment = {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": f"{tmp_path}:{build_tree.REPOSITORY / 'tools'}",
        "CXX": "false",
    }
    printed = subprocess.check_output(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=os.environ | environment,
        stderr=subprocess.STDOUT,
        text=True,
    )
    for line in blocks("console")[0].splitlines():
        assert line.partition(", in ")[0] in printed


def test_the_manuals_snippets_run(tmp_path):
    with watching() as seen:
        exec("\n".join(blocks("python")), {})
    assert "acme.add_norm" in str(seen[0].module.graph)
    (tmp_path / "form.rules").write_text(*blocks("graphopt-rules"))
    subprocess.run([build_tree.COMMAND, "verify", "--rules", tmp_path / "form.rules"], check=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rule_fires_under_each_backend(backend):
    rule = graphopt.rule(lambda x: x * torch.sigmoid(x), lambda x: F.silu(x))
    assert "silu" in ops_after(swish, one_tensor, [rule], backend)


def test_a_rule_fires_wherever_options_go(tmp_path):
    (tmp_path / "config.yaml").write_text(f"rules: {FUSIONS}")

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return swish(super().forward(x))

    model, x = Layer(8, 8), torch.randn(4, 8)
    for options in ({"rules": FUSIONS}, {"config": tmp_path / "config.yaml"}):
        assert "silu" in str(graphopt.optimize(graphopt.capture(model, x), options))
    exported = graphopt.optimize(torch.export.export(model, (x,)), {"rules": [str(FUSIONS)]})
    assert "silu" in str(calls_in(exported.graph_module))
    fast = graphopt.optimize_module(model, (x,), options={"rules": FUSIONS, "fuse_tiles": False})
    with torch.profiler.profile() as profile:
        y = fast(x)
    assert "aten::silu" in [event.name for event in profile.events()]
    torch.testing.assert_close(y, model(x))


def test_the_cache_key_follows_a_files_contents(tmp_path):
    def key(text):
        (tmp_path / "my.rules").write_text(text)
        return inductor_options({"rules": tmp_path / "my.rules"})["pre_grad_custom_pass"].uuid()

    double = "rule r(x) { return x + x } -> { return x * 2 }"
    assert key(double) == key(double) != key(double.replace("x * 2", "x / 0.5"))


@pytest.mark.parametrize(
    ("pattern", "replacement", "keywords", "more", "op"),
    [
        (lambda x, d: x.softmax(d).log(), lambda x, d: F.log_softmax(x, d), {}, [1], "log_softmax"),
        (lambda x, s: x / s, lambda x, s: x * (1 / s), {"types": {"s": float}}, [3.0], "mul"),
        (
            lambda x: x.sum(-1) / x.shape[-1],
            lambda x: x.mean(-1),
            {"where": "x.ndim > 0"},
            [],
            "mean",
        ),
        (lambda x: x[..., 1:] ** 2, lambda x: (x * x)[..., 1:], {"finite": True}, [], "mul"),
        (
            lambda *xs: torch.cat([x.exp() for x in xs], 0),
            lambda *xs: torch.cat(xs).exp(),
            {},
            [torch.ones(1, 8)],
            "cat.*exp",
        ),
        (
            lambda x: (x * x + 1).sqrt(),
            lambda x: torch.hypot(x, torch.ones_like(x)),
            {"finite": True},
            [],
            "hypot",
        ),
    ],
)
def test_functions_become_rules(pattern, replacement, keywords, more, op):
    rule = graphopt.rule(pattern, replacement, **keywords)
    assert re.search(op, ops_after(lambda x: pattern(x, *more), one_tensor, [rule]))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (lambda x: x + x, lambda x: x * 3, r"is wrong. A counterexample:\n  x: f32\[\] = 1"),
        (lambda x: x if x.sum() > 0 else -x, lambda x: x, "control flow"),
        (lambda x: x * torch.ones(2), lambda x: x, "holds no tensor"),
        (lambda x: F.dropout(x), lambda x: x, "random numbers"),
        (lambda x: x + x, lambda x, y: x, "cannot trace"),
    ],
)
def test_a_bad_rule_raises(pattern, replacement, message):
    with pytest.raises(ValueError, match=message):
        graphopt.rule(pattern, replacement)


def test_custom_ops_are_checked_through_pytorch():
    def slope(x):
        return x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    right = graphopt.rule(swish, custom_swish("right", slope=slope))
    assert "right" in ops_after(swish, one_tensor, [right])
    with pytest.raises(ValueError, match=r"A counterexample:\n.*\n  the result"):
        graphopt.rule(swish, custom_swish("wrong", F.gelu, slope))
    with pytest.raises(ValueError, match=r"A counterexample:\n.*\n  the gradient"):
        graphopt.rule(swish, custom_swish("wrong_backward", slope=torch.sigmoid))


def test_a_kernel_that_ignores_strides_is_used_only_on_contiguous_tensors():
    def kernel(x):
        return F.silu(x.as_strided(x.shape, torch.empty(x.shape).stride()))

    rules = [graphopt.rule(swish, custom_swish("careless", kernel))]
    assert "careless" in ops_after(swish, lambda: (torch.randn(4, 8),), rules)
    for view in (torch.t, lambda x: x[:, :4]):
        assert "careless" not in ops_after(
            lambda x, f=view: swish(f(x)), lambda: (torch.randn(4, 8),), rules
        )


def test_an_op_without_a_backward_is_used_only_where_none_is_needed():
    rules = [graphopt.rule(swish, custom_swish("forward_only"))]
    assert "forward_only" not in ops_after(swish, one_tensor, rules)
    assert "forward_only" in ops_after(swish, lambda: (torch.randn(4, 8),), rules)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_custom_op_takes_symbolic_sizes(backend):
    def function(x, w):
        return add_then_norm(x, x.cos(), w, w.sin(), 1e-5)

    def inputs():
        return torch.randn(4, 8, requires_grad=True), torch.randn(8, requires_grad=True)

    rules = [graphopt.rule(add_then_norm, add_norm, name="add_norm")]
    options = {"rules": rules, "strict": True}
    with watching() as seen:
        expect_agreement(lambda: (function, inputs()), compiled(backend, options, dynamic=True))
    assert "add_norm" in str(seen[0].after)


def test_results_share_a_backward_only_if_they_feed_the_same_outputs():
    def after(function):
        inputs = [torch.randn(8, requires_grad=True) for _ in range(4)]
        program = graphopt.capture(function, inputs)
        return str(
            graphopt.optimize(
                program, {"rules": graphopt.rule(add_then_norm, add_norm, name="add_norm")}
            )
        )

    assert "rules_test" in after(lambda *xs: torch.mul(*add_then_norm(*xs, 1e-5)))
    assert "rules_test" not in after(lambda *xs: add_then_norm(*xs, 1e-5))


def test_each_fusion_takes_at_most_twelve_lines():
    rules = re.findall(r"^rule .*?^}$", FUSIONS.read_text(), re.MULTILINE | re.DOTALL)
    rules.append(str(graphopt.rule(add_then_norm, add_norm, name="add_norm")))
    assert len(rules) == 7
    assert max(len(each.splitlines()) for each in rules) <= 12


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("gpt2", {"tanh_gelu": 2, "masked_attention": 2, "add_norm": 5}),
        ("llama", {"rms_norm": 5, "masked_attention": 2}),
        ("t5", {"rms_norm": 7, "masked_attention": 2}),  # Its third has two masks.
        ("bert", {"attention": 2, "add_norm": 5}),
        ("vit", {"attention": 2, "add_norm": 5}),
        ("swin", {"masked_attention": 3, "add_norm": 3}),
    ],
)
def test_the_fusions_fire_on_the_models_that_have_them(name, wanted, tmp_path):
    def build():
        model, inputs = ARCHITECTURES[name]()
        model.net.set_attn_implementation("eager")  # Otherwise the library calls the fused op.
        if name == "gpt2":  # Or else it logs a warning, which cannot be captured.
            model.net.loss_type = "ForCausalLM"
        return model, inputs

    rules = [FUSIONS, graphopt.rule(add_then_norm, add_norm, name="add_norm")]
    expect_agreement(build, round_trip({"rules": rules, "artifacts": tmp_path}))
    remarks = map(json.loads, (tmp_path / "remarks.jsonl").read_text().splitlines())
    fired = [each["code"] for each in remarks if each["pass"] == "apply_rules" and each["applied"]]
    assert set(fired) == set(wanted)
    assert collections.Counter(fired) >= collections.Counter(wanted)


def test_silu_fires_on_a_model_once_it_is_spelled_out():
    split = graphopt.rule(lambda x: F.silu(x), swish)
    program = graphopt.capture(*ARCHITECTURES["unet"]())
    spelled_out = graphopt.optimize(program, {"rules": split})
    assert "aten.silu" not in str(spelled_out)
    assert "aten.silu" in str(graphopt.optimize(spelled_out, {"rules": FUSIONS}))


def test_a_rule_over_a_concats_pieces_fires_on_a_model(tmp_path):
    mine = graphopt.rule(
        lambda xs: torch.cos(torch.cat(xs, -1)),
        lambda xs: torch.cat([x.cos() for x in xs], -1),
        name="pieces",
    )
    options = {"rules": mine, "profit": "always", "artifacts": tmp_path}
    expect_agreement(ARCHITECTURES["llama"], round_trip(options))
    assert '"applied": true, "code": "pieces"' in (tmp_path / "remarks.jsonl").read_text()
