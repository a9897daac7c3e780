"""`graphopt explain` gives each reason for declining a rewrite."""

import re

import pytest

import build_tree
from explaining import artifacts_of, explain
from support import run_command

ALWAYS = "--set profit=always"
FP8 = "--passes activation_quantization --set activation_quantization.size_in_mb=0"
# `@here` marks the line that is asked about, and `@there` the line that is to blame.
PLACES = {"@here": '@at("src/model.py", 40)', "@there": '@at("src/model.py", 41)'}


def pair(backward="dx = mul(dy, h)", forward="y = sin(h)", shape="4, 256"):
    return f"""graphopt 1 post_grad
      forward(x: bf16[{shape}]) {{ h = mul(x, 3) @here  {forward}  return y }}
      backward(h: bf16[{shape}], dy: bf16[{shape}]) {{ {backward}  return dx }}
      saved h -> h  tangents(dy)"""


def of_cat(dtype, other=None):
    return f"""graph(a: {dtype}[64, 96], b: {other or dtype}[64, 32], w: {dtype}[128, 2]) {{
      x = cat([a, b], 1)  y = mm(x, w) @here  return y }}"""


def on_x(body, x="f32[4]"):
    return f"graph(x: {x}, u: {x}) {{ {body} }}"


def linear(weight="bf16[16, 32]"):
    return f"graph(x: bf16[4, 32], w: {weight}) {{ y = linear(x, w) @here  return y }}"


FP8_LINEAR = "--set fp8_linear.size_in_mb=0 --target "
KEEP_WRITES = "--set remove_writes=false"
RULES = f"--rules {build_tree.REPOSITORY}/tests/python/assorted.rules"
MISSES = {
    "fits-budget": (
        pair().replace("]) { h", "] @parameter) { h"),
        "--passes plan_memory --set memory_budget=1GB",
        "fit the budget",
    ),
    "cannot-recompute": (
        pair().replace("mul(x, 3)", "rand_like(x)"),
        "--passes plan_memory --set memory_budget=min",
        "draws random numbers",
    ),
    "near-miss": (on_x("s = tanh(x)  y = mul(x, s) @here  return y"), RULES, "has the tanh"),
    "intermediate-used": (
        on_x("s = sigmoid(x) @there  y = mul(x, s) @here  return y, s"),
        RULES,
        "the sigmoid at model.py:41 is also returned",
    ),
    "fails-here": (
        "graph(x: f32[4], u: f64[4]) { p = mul(x, u)  y = neg(p) @here  return y }",
        RULES,
        "is f64.* in the pattern, but f32.* in the replacement",
    ),
    "rules-loop": (on_x("y = maximum(x, u) @here  return y"), RULES, "'swap' keeps rewriting"),
    "results-apart": (
        on_x("a = abs(x)  w = exp(a) @there  y = sub(a, w) @here  return y"),
        RULES,
        "the exp at model.py:41 uses one result before",
    ),
    "ends-region": (
        on_x("a = exp(x)  b = mul(a, u)  y = softmax(b, 0) @here  return y", "f32[4, 3]"),
        f"{ALWAYS} --set fuse_tiles=true",
        "it mixes the rows",
    ),
    "unprofitable": (
        on_x("a = exp(x) @here  b = exp(u)  y = mul(a, b)  return y", "f32[4096, 4096]"),
        "",
        r"not batched with 1 other: it would turn 2 calls of an estimated .* us into",
    ),
    "norm-stays": (
        on_x(
            "y = batch_norm(x, None, None, None, None, True, 0.1, 0.1, False) @here  return y",
            "f32[4, 3]",
        ),
        "--set fold_batch_norm=true",
        "it normalizes by the batch's statistics",
    ),
    "no-legal-form": (
        on_x("y = sin(x) @here  z = silu(y)  return z"),
        "--legalize mul,sigmoid --set rewrite_limit=3",
        "no other way to write it",
    ),
    "tuned-off": (
        on_x("a = exp(x) @here  b = exp(u)  y = mul(a, b)  return y"),
        '--table {"otherwise":"never"}',
        "not batched with 1 other: the tuning table says never",
    ),
    "needs-memory": (
        """graphopt 1 post_grad
        graph(u: f32[512, 1], x: f32[1, 512], z: f32[1, 512]) {
          a = mul(u, x) @here  p = sum(a, [0])  b = mul(u, z)  q = sum(b, [0])
          y = sub(p, q)  return y }""",
        ALWAYS,
        "MB over its bound",
    ),
    "not-provable": (
        """graphopt 1 post_grad
        forward(x: f32[n]) { m = gt(x, 0) @here  y = neg(x)  return y }
        backward(m: bool[n], dy: f32[n]) { dx = mul(dy, m)  return dx }
        saved m -> m  tangents(dy)""",
        "--passes pack_masks",
        r"no axis of bool\[n\] is known to hold several elements",
    ),
    "unknown-arguments": (
        on_x("y = torch.add(x, x, out=u) @here  return y"),
        "",
        "no form of torch.add that we know takes these arguments",
    ),
    "type-changes": (of_cat("f32", "f16"), ALWAYS, r"the cat converts or skips f16\[64, 32\]"),
    "strides-visible": (
        on_x(
            'c = clone(x, memory_format=memory_format("contiguous_format")) @here'
            "  y = exp(c)  return y",
            "f32[2, 3]{1, 2}",
        ),
        "",
        r"the caller would see another layout: f32\[2, 3\] would become f32\[2, 3\]\{1, 2\}",
    ),
    "copy-observable": (
        on_x("c = clone(x) @here  w = add_(c, 1) @there  y = exp(c)  return y"),
        KEEP_WRITES,
        "the copy stays: it is written in place at model.py:41",
    ),
    "identity-observable": (on_x("y = alias(x) @here  return y"), "", "the caller holds it"),
    "stops-gradient": (
        on_x("a = alias(x) @no_grad @here  y = exp(a)  return y", "f32[4] grad"),
        "",
        "it runs under no_grad",
    ),
    "operand-written": (
        on_x("a = exp(x)  v = lib.step() @there  b = exp(x) @here  y = sub(a, b)  return y"),
        "",
        "an operand is perhaps changed by the unknown op lib.step at model.py:41",
    ),
    "result-written": (
        on_x("a = exp(x)  b = exp(x) @here  w = mul_(b, 2) @there  y = sub(a, b)  return y"),
        KEEP_WRITES,
        "one result is written in place at model.py:41",
    ),
    "both-returned": (
        on_x("a = exp(x) @there  b = exp(x) @here  return a, b"),
        "",
        "not merged with the equal call at model.py:41: the caller gets both",
    ),
    "not-independent": (
        "graph(x: f32[4]) {"
        + "".join(f" y{i} = tanh(x) @here  w{i} = add_(x, 1) @there " for i in range(8))
        + "y = stack([y0, y1, y2, y3, y4, y5, y6, y7])  return y }",
        ALWAYS,
        "not batched with 7 others: written in place at model.py:41",
    ),
    "writes-in-place": (
        on_x("a = relu_(x) @there  b = relu_(u) @here  y = mul(a, b)  return y"),
        ALWAYS,
        "not batched with 1 other: written in place at model.py:41",
    ),
    "alias-observable": (
        on_x("a = detach(x)  b = detach(u) @here  return a, b", "f32[4] grad"),
        ALWAYS,
        "it must share its source's storage, since it is returned",
    ),
    "gradient-paths-differ": (
        on_x("a = exp(x)  b = exp(u) @here  return a, b", "f32[4] grad"),
        ALWAYS,
        "it feeds other outputs than they do",
    ),
    "autocast": (
        "graph(a: f32[1, 4], b: f32[4, 2]) { y = mm(a, b) @autocast(bf16) @here  return y }",
        ALWAYS,
        "autocast would not cast",
    ),
    "zero-coefficient": (
        on_x("y = addmm(x, x, u, alpha=0) @here  return y", "f32[1, 1]"),
        ALWAYS,
        "multiplied by zero",
    ),
    "narrow-sums": (of_cat("bf16"), ALWAYS, "rounded to 16 bits"),
    "no-backward": (
        on_x("y = exp(x)  return y @here"),
        "--set activation_quantization=true",
        "only a training program",
    ),
    "too-small": (pair(), FP8 + "1", "it has 0.00195 MB, and size_in_mb is 1"),
    "size-undecided": (
        pair(shape="n, 256"),
        FP8 + "1 --set activation_quantization.if_undecided=decline",
        r"bf16\[n, 256\] may have less than 1 MB",
    ),
    "excluded": (
        pair(),
        FP8 + " --set activation_quantization.include=a",
        "no module that is included",
    ),
    "statistic": (pair(shape="64, 1"), FP8, "each of its numbers scales many"),
    "needs-precision": (
        pair("dx = div(dy, h) @there"),
        FP8,
        "aten.div.Tensor in the backward of model.py:41 cannot bear its rounding",
    ),
    "unknown-use": (
        pair("dx: bf16[4, 256] = lib.f(dy, h) @pure @there"),
        FP8,
        "lib.f in the backward of model.py:41 is not known to bear",
    ),
    "written": (
        pair(forward="w = relu_(h) @there  y = sin(h)"),
        FP8,
        "written in place at model.py:41",
    ),
    "frees-nothing": (pair(forward="y = alias(h)"), FP8, "keeps its storage alive"),
    "target-lacks": (linear(), FP8_LINEAR + "sm_80", "target sm_80 has no FP8 matmuls"),
    "needs-gradient": (linear("bf16[16, 32] grad"), FP8_LINEAR + "sm_90", "requires a gradient"),
    "unaligned": (linear("bf16[24, 32]"), FP8_LINEAR + "sm_90", "the size 24 .* multiple of 16"),
}


def placed(graph):
    return re.sub("|".join(PLACES), lambda mark: PLACES[mark[0]], graph)


@pytest.mark.parametrize("code", MISSES)
def test_a_miss_is_explained_with_its_reason_and_advice(code, tmp_path):
    graph, flags, reason = MISSES[code]
    story = explain(artifacts_of(placed(graph), tmp_path, *flags.split()), "model.py:40")
    assert re.search(rf"\[{code}\]: .*{reason}.*\n      [A-Z].*\.\n", story), story


def test_every_code_has_a_miss():
    listing = run_command("passes").stdout.partition("Reasons for")[2].partition("\n\n")[0]
    assert set(re.findall(r"^  ([a-z-]+) ", listing, re.MULTILINE)) == set(MISSES)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = exp(x) @here  return y", "It is the only call of exp"),
        ("y = lib.f(x) @here  return y", "graphopt does not know lib.f"),
        (
            "a = exp(x) @here  s = sum(u)  b = exp(s)  return a, b",
            "this is exp(f32[4]), and 'b' is exp(f32[])",
        ),
        (
            "a = exp(x) @there  b = exp(a) @here  return b",
            "at model.py:40 needs the result of the one at model.py:41",
        ),
        (
            "a = exp(x)  v = lib.step() @there  b = exp(u) @here  return a, b",
            "unknown op lib.step at model.py:41",
        ),
    ],
)
def test_a_line_that_was_left_alone_gets_the_reason(body, reason, tmp_path):
    assert reason in explain(artifacts_of(placed(on_x(body)), tmp_path), "model.py:40")


@pytest.mark.parametrize(
    ("call", "reason"),
    [("mul_(b, 2)", "written in place at"), ("lib.f(b)", "through the unknown op lib.f at")],
)
def test_what_hides_a_gradients_path_is_blamed(call, reason, tmp_path):
    body = f"a = exp(x)  b = exp(u) @here  w = {call} @there  y = cat([a, b])  return y"
    folder = artifacts_of(placed(on_x(body, "f32[4] grad")), tmp_path, *KEEP_WRITES.split())
    assert f"{reason} model.py:41" in explain(folder, "b")
