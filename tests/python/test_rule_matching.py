"""Where rules fire and where they must not. Each run also evaluates both graphs."""

import json

import pytest

import build_tree
from graphopt import _core
from support import calls, run_command

FUSIONS = str(build_tree.REPOSITORY / "docs/examples/fusions.rules")
ADD_NORM = """rule add_norm(a: [*s, n], b: [*s, n], w: [n], eps) {
  total = a + b
  return total, layer_norm(total, [n], w, eps=eps)
} -> {
  total = sub(a, b, alpha=-1)
  return total, layer_norm(total, [n], eps=eps) * w
}
"""
GELU = """c = pow(x, 3.0)  d = mul(c, 0.044715)  e = add(x, d)  f = mul(e, 0.7978845608)
  g = tanh(f)  h = add(g, 1.0)  i = mul(x, 0.5)  y = mul(i, h)"""
RMS = """w32 = .float(x)  p = square(w32)  m = .mean(p, -1, keepdim=True)  e = add(m, 1e-6)
  r = rsqrt(e)  n = mul(w32, r)  c = type_as(n, x)  y = mul(c, w)"""


def rule(head, pattern, replacement, name="r"):
    return f"rule {name}{head} {{ return {pattern} }} -> {{ return {replacement} }}\n"


def graph(inputs, body, results="y"):
    return f"graph({inputs}) {{\n{body}\nreturn {results}\n}}"


class Trial:
    def __init__(self, text, rules=FUSIONS, passes="apply_rules", **options):
        pairs = [("rules", rules), ("passes", passes), ("verify_each", "true"), *options.items()]
        trial = _core.Context([]).try_rewrite(text, pairs)
        assert (trial.differences(), trial.flaws(), trial.compared() > 0) == ([], [], True)
        ours = [(code, applied) for name, code, applied in trial.remarks() if name == "apply_rules"]
        self.fired = [code for code, applied in ours if applied]
        self.refusals = {code for code, applied in ours if not applied} - {"near-miss"}
        self.document = json.loads(trial.graph())
        self.ops = [node["target"].split(".")[1] for node in calls(self.document)]


@pytest.mark.parametrize(
    "body",
    [
        "s = sigmoid(x)  y = mul(x, s)",
        "s = .sigmoid(x)  y = operator.mul(s, x)",
        "s = torch.sigmoid(x)  y = aten.multiply(s, x)",
        "s = sigmoid(x)  v = .view(s, 4, 8)  c = clone(v)  y = mul(x, c)",
        "f = .float(x)  s = sigmoid(f)  d = dropout(s, 0.5, False)  y = mul(x, d)",
        "v = .view(x, 32)  u = .view(v, 4, 8)  s = sigmoid(u)  y = mul(x, s)",
    ],
)
@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_one_rule_matches_every_spelling(body, dtype):
    trial = Trial(graph(f"x: {dtype}[4, 8] grad", body))
    assert trial.ops == ["silu"] or ("float" in body and dtype != "f32" and not trial.fired)


def test_a_write_that_nobody_sees_hides_nothing():
    body = "s = sigmoid(x)  y = mul_(s, x)"
    assert Trial(graph("x: f32[n, 8]", body), passes="canonicalize").ops == ["silu"]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_the_ordinary_fusions_fire(dtype):
    inputs = f"x: {dtype}[n, 5, 768] grad, w: {dtype}[768] grad"
    assert Trial(graph(inputs, GELU)).ops == ["gelu"]
    assert Trial(graph(inputs, RMS)).ops == ["rms_norm"]


@pytest.mark.parametrize(
    ("head", "pattern", "replacement", "inputs", "body"),
    [
        ("(x, w, b)", "-linear(x, w, b)", "linear(x, -w, -b)",
         "x: f32[2, n, 8], w: f32[4, 8], b: f32[4]", "h = linear(x, w, b)  y = neg(h)"),
        ("(x, w)", "linear(-x, w)", "linear(x, -w)",
         "x: f32[2, 3, 8], w: f32[4, 8]", "h = neg(x)  y = linear(h, w)"),
        ("(x, d)", "log(softmax(x, d))", "log_softmax(x, d)",
         "x: f32[n, 8]", "h = softmax(x, -1)  y = log(h)"),
        ("(x, s, w, b, e)", "-layer_norm(x, s, w, b, e)", "layer_norm(x, s, -w, -b, e)",
         "x: f32[n, 8], w: f32[8], b: f32[8]", "h = layer_norm(x, [8], w, b)  y = neg(h)"),
        ("(q, k)", "-(q @ k.transpose(-1, -2))", "-q @ k.transpose(-1, -2)",
         "q: f32[2, 3, 4, 8], k: f32[2, 3, 5, 8]",
         "u = transpose(k, 2, 3)  h = matmul(q, u)  y = neg(h)"),
    ],
)  # fmt: skip
def test_a_rule_matches_before_and_after_lowering(head, pattern, replacement, inputs, body):
    text, mine = graph(inputs, body), rule(head, pattern, replacement)
    assert Trial(text, mine).fired == ["r"]
    lowered = _core.Context([]).try_rewrite(text, [("passes", "lower")]).graph()
    assert Trial(lowered, mine).fired == ["r"]


def test_a_replacement_that_lowers_to_its_pattern_fires_once():
    trial = Trial(graph("x: f32[4, 8], w: f32[8]", RMS), passes="default")
    assert (trial.fired, trial.refusals) == (["rms_norm"], set())


@pytest.mark.parametrize("count", [1, 2, 7, 3000])
def test_a_list_has_any_length(count):
    inputs = ", ".join(f"x{i}: f32[2, {1 + i % 3}]" for i in range(count))
    body = " ".join(f"r{i} = relu(x{i})" for i in range(count))
    body += f" y = cat([{', '.join(f'r{i}' for i in range(count))}], -1)"
    assert Trial(graph(inputs, body)).ops == ["cat", "relu"]
    assert not Trial(graph(inputs, body.replace(f"relu(x{count - 1})", f"exp(x{count - 1})"))).fired


def test_a_list_may_be_a_calls_results():
    mine = rule(
        "(x, size: int, dim)", "cat([relu(p) for p in split(x, size, dim)], dim)", "relu(x)"
    )
    body = "a, b = split(x, 4, 1)  c = relu(a)  d = relu(b)  y = cat([{}], 1)"
    assert Trial(graph("x: f32[2, 8]", body.format("c, d")), mine).ops == ["relu"]
    assert not Trial(graph("x: f32[2, 8]", body.format("d, c")), mine).fired


def test_numbers_and_attributes_are_variables():
    mine = rule("(x, a: float, b: float)", "x * a * b", "x * (a * b)")
    trial = Trial(graph("x: f32[n]", "p = mul(x, 2)  q = mul(3, p)  y = mul(q, 0.5)"), mine)
    assert [node["args"][1] for node in calls(trial.document)] == [3.0]
    mine = rule("(x, a: axis, b: axis)", "x.transpose(a, b).transpose(b, a)", "x")
    body = "p = transpose(x, 0, -1)  q = permute(p, {})  y = exp(q)"
    assert Trial(graph("x: f32[2, 2, 2]", body.format([2, 1, 0])), mine).ops == ["exp"]
    assert not Trial(graph("x: f32[2, 2, 2]", body.format([1, 0, 2])), mine).fired


@pytest.mark.parametrize(
    ("head", "taken", "left"),
    [
        ("(x)", "f64[]", "i64[4]"),
        ("(x: integer)", "i32[4]", "f32[4]"),
        ("(x: bf16|f32[_, _])", "bf16[n, 4]", "bf16[4]"),
        ("(x: [..., n, n])", "f32[2, m, m]", "f32[m, k]"),
        ("(x: [..., 8])", "f32[n, 8]", "f32[8, n]"),
        ("(x) where x.ndim > 0, x.shape[-1] % 8 == 0", "f32[8 * n]", "f32[n]"),
        ("(x) where x.dtype != torch.float16", "f32[4]", "f16[4]"),
    ],
)
def test_conditions_decide(head, taken, left):
    mine = rule(head, "x + x", "x * 2")
    assert Trial(graph(f"x: {taken}", "y = add(x, x)"), mine).ops == ["mul"]
    assert Trial(graph(f"x: {left}", "y = add(x, x)"), mine).ops == ["add"]


@pytest.mark.parametrize(
    "body",
    [
        "y = add(x, x, alpha=2)",
        "y = add(x, z)",
        "u = t(x)  y = add(x, u)",
        "u = detach(x)  y = add(x, u)",
        "u = .half(x)  y = add(x, u)",
    ],
)
def test_what_only_looks_like_the_pattern_stays(body):
    inputs = "x: f32[4, 4] grad, z: f32[4, 4]"
    assert not Trial(graph(inputs, body), rule("(x)", "x + x", "x * 2")).fired


@pytest.mark.parametrize(
    ("inputs", "body", "results", "reason"),
    [
        ("x: f32[4]", "s = sigmoid(x)  y = mul(x, s)", "y, s", "intermediate-used"),
        ("x: f32[4]", "s = sigmoid(x)  v = alias(s)  y = mul(x, v)", "y, v", "intermediate-used"),
        ("x: f32[4]", "s = sigmoid(x)  u = add_(x, 1)  y = mul(x, s)", "y", "operand-written"),
        ("x: f32[4]", "s = sigmoid(x)  u = add_(s, 1)  y = mul(x, s)", "y", "result-written"),
        ("x: f32[4]", "v = alias(x)  s = sigmoid(x)  u = zero_(v)  y = mul(x, s)", "y",
         "operand-written"),
        ('x: f32[4] @alias_group("a"), z: f32[4] @alias_group("a")',
         "s = sigmoid(x)  u = zero_(z)  y = mul(x, s)", "y", "operand-written"),
        ("x: f32[4] grad", "s = sigmoid(x) @no_grad  y = mul(x, s)", "y", "not-provable"),
        ("x: f32[4] grad", "s = sigmoid(x)  y = mul(x, s)  u = add_(y, 1)", "y", "result-written"),
    ],
)  # fmt: skip
def test_a_match_is_declined_where_it_could_show(inputs, body, results, reason):
    trial = Trial(graph(inputs, body, results))
    assert (trial.fired, trial.refusals) == ([], {reason})


@pytest.mark.parametrize(
    ("pattern", "replacement", "body", "ops"),
    [
        ("t(-x)", "-t(x)", "a = neg(x)  y = t(a)", ["permute", "neg"]),
        ("t(-(-x))", "t(x)", "a = neg(x)  b = neg(a)  y = t(b)", ["permute", "clone"]),
    ],
)
def test_a_view_of_the_patterns_own_tensor_counts_as_fresh(pattern, replacement, body, ops):
    assert Trial(graph("x: f32[4, 8]", body), rule("(x)", pattern, replacement)).ops == ops


@pytest.mark.parametrize(
    ("variables", "step", "call", "op"),
    [
        ("s: sizes", "reshape(s)", "reshape({}, [32])", "reshape"),
        ("a: axis, b: axis", "transpose(a, b)", "t({})", "permute"),
        ("d: dtype", "to(d)", ".half({})", "_to_copy"),
    ],
)
def test_a_view_or_cast_with_variables_matches_the_graphs_own(variables, step, call, op):
    mine = rule(f"(x, {variables})", f"-x.{step}", f"(-x).{step}")
    inputs = "x: f32[4, 8], z: f32[4, 8]"
    body = f"a = {call.format('x')}  b = neg(a)  c = {call.format('z')}  d = neg(c)  y = mul(b, d)"
    trial = Trial(graph(inputs, body), mine)
    assert (trial.ops, trial.refusals) == (["neg", op, "neg", op, "mul"], set())
    assert not Trial(graph(inputs, "y = neg(x)"), mine).fired


def test_a_copy_that_might_have_been_a_view_stays_one():
    text = graph("x: f32[12]{2}", "c = contiguous(x)  y = mul_(c, 2)")
    assert Trial(text, rule("(x)", "contiguous(x)", "x")).refusals == {"alias-observable"}


@pytest.mark.parametrize("use", ["y = add_(v, 1)", "y = alias(v)"])
def test_a_view_that_may_be_written_does_not_become_one_of_several(use):
    text = graph("x: f32[2, 4]", "v = select(x, 0, 0) " + use)
    assert Trial(text, rule("(x)", "x[0]", "unbind(x)[0]")).refusals == {"alias-observable"}


def test_a_fresh_result_stays_apart_from_its_operand():
    trial = Trial(graph("x: f32[4]", "a = neg(x)  y = neg(a)"), rule("(x)", "-(-x)", "x"))
    assert trial.ops == ["clone"]


@pytest.mark.parametrize(
    ("mine", "inputs", "body"),
    [
        (FUSIONS, "x: bf16[4, 8], w: f32[8]", RMS),
        (rule("(x, y)", "-(x * y)", "-x * y.to(x.dtype)"),
         "x: f32[4], z: f64[4]", "p = mul(x, z)  y = neg(p)"),
        (rule("(x)", "sum(x + x)", "sum(x) * 2 * (1 + x.ndim // 6)"),
         "x: f32[1, 1, 1, 1, 2, 2]", "p = add(x, x)  y = sum(p)"),
        (rule("(x: [n])", "sum(x + x)", "mean(x) * (2 * n)"),
         "x: f32[n]", "p = add(x, x)  y = sum(p)"),
        (rule("(x, s: float)", "x * s * 2", "x * (2 * s + (s * 4 == 29))"),
         "x: f32[4]", "p = mul(x, 7.25)  y = mul(p, 2)"),
        (rule("(a: [m, 1], b: [1, n])", "a * b", "a @ b"),
         "a: f32[4, 1], b: f32[1, 4]", "y = mul(a, b) @autocast(bf16)"),
    ],
    ids=["mixed dtypes", "promotion", "rank", "empty", "attribute", "autocast"],
)  # fmt: skip
def test_a_rule_is_checked_again_where_it_matches(mine, inputs, body):
    trial = Trial(graph(inputs, body), mine)
    assert (trial.fired, trial.refusals) == ([], {"fails-here"})


@pytest.mark.parametrize(
    ("replacement", "ops"),
    [
        ("embedding(-w, indices)", ["neg", "embedding"]),
        ("(-w)[indices]", ["neg", "index", "embedding"]),  # It takes -1.
    ],
)
def test_a_bad_index_still_raises(replacement, ops):
    mine = rule("(w, indices)", "-embedding(w, indices)", replacement)
    trial = Trial(graph("w: f32[9, 4], i: i64[3]", "e = embedding(w, i)  y = neg(e)"), mine)
    assert sorted(trial.ops) == sorted(ops)


NORM_INPUTS = "a: f32[n, 8] grad, b: f32[n, 8], w: f32[8]"


@pytest.mark.parametrize("between", ["z = exp(a)", "z = exp(s)", "v = t(s)  z = exp(v)"])
def test_a_rule_has_several_results(between):
    body = f"s = add(a, b)  {between}  y = layer_norm(s, [8], w)"
    trial = Trial(graph(NORM_INPUTS, body, "y, s, z"), ADD_NORM)
    assert (trial.fired, "add" in trial.ops) == (["add_norm"], False)


def test_results_that_cannot_be_computed_together_stay():
    body = "s = add(a, b)  z = sum(s, [0])  y = layer_norm(s, [8], z)"
    assert Trial(graph(NORM_INPUTS, body), ADD_NORM).refusals == {"results-apart"}


@pytest.mark.parametrize("order", [1, -1])
def test_results_may_be_siblings(order):
    mine = rule(
        "(x: [..., n]) where n > 1",
        "var(x, -1), mean(x, -1)",
        "var_mean(x, -1)[0], var_mean(x, -1)[1]",
    )
    body = " ".join(["v = var(x, -1)  p = exp(v)", "m = mean(x, 1)  q = exp(m)"][::order])
    assert Trial(graph("x: f32[n, 8]", body, "p, q"), mine).ops == ["var_mean", "exp", "exp"]


def test_profit_is_asked_only_where_the_rule_says():
    text = graph("x: f32[64, 64]", "y = silu(x)")
    split = rule("(x) @if_profitable", "silu(x)", "x * sigmoid(x)")
    assert Trial(text, split).refusals == {"unprofitable"}
    assert Trial(text, split, profit="always").fired == ["r"]
    assert Trial(text, split.replace("@if_profitable", "")).fired == ["r"]


@pytest.mark.parametrize("numerics", ["bit_exact", "reassociating"])
def test_a_graph_takes_the_class_of_the_rules_that_fired(numerics):
    trial = Trial(graph("x: f32[4]", "y = add(x, x)"), rule(f"(x) @{numerics}", "x + x", "x * 2"))
    assert trial.document.get("numerics", "bit_exact") == numerics


@pytest.fixture
def optimize(tmp_path):
    def run(text, rules, *flags):
        (tmp_path / "in.txt").write_text(text)
        (tmp_path / "my.rules").write_text(rules)
        return run_command("opt", tmp_path / "in.txt", "--rules", tmp_path / "my.rules", *flags)

    return run


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        (rule("(x)", "x + x", "x * 2", "to") + rule("(x)", "x * 2", "x + x", "fro"),
         "'to' and the rule 'fro' undo"),
        (rule("(x, y)", "x + y", "y + x", "swap"), "'swap' keeps"),
        (rule("(x)", "relu(x)", "relu(relu(x))", "grow"), "'grow' keeps"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("provenance", ["true", "false"])
def test_rules_that_go_round_are_stopped_and_named(rules, named, provenance, optimize):
    text = graph("x: f32[4], z: f32[4]", "a = add(x, x)  b = add(a, z)  y = relu(b)")
    done = optimize(text, rules, "--check", "--set", f"provenance={provenance}")
    assert done.stderr.count(named) == 1
    assert "without settling" not in done.stderr
    assert len(calls(json.loads(done.stdout))) < 20


@pytest.mark.parametrize("name", ["to", "fro"])
def test_explain_tells_each_rule_of_its_loop(name, optimize, tmp_path):
    rules = rule("(x)", "x + x", "x * 2", "to") + rule("(x)", "x * 2", "x + x", "fro")
    optimize(graph("x: f32[4]", "y = add(x, x)"), rules, "--artifacts", tmp_path / "art")
    assert "undo each other" in run_command("explain", tmp_path / "art", name).stdout


def test_a_trusted_rule_may_call_an_unknown_op(optimize):
    mine = ADD_NORM.partition("->")[0].replace(") {", ") @trusted {")
    mine += "-> { total, y = torch.ops.acme.add_norm(a, b, w, eps=eps) return total, y }"
    done = optimize(
        graph(NORM_INPUTS, "s = add(a, b)  n = layer_norm(s, [8], w)  y = mul(n, s)"), mine
    )
    call, _ = calls(json.loads(done.stdout))
    assert (call["target"], call["kwargs"]) == ("torch.ops.acme.add_norm", {"eps": 1e-5})


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("s = tanh(x)  y = mul(x, s)", "at the step `sigmoid(x)`, the graph has the tanh"),
        ("s = sigmoid(z)  y = mul(x, s)", "`x` would be both the input 'x' and the input 'z'"),
        (
            "s = sigmoid(i)  y = mul(i, s)",
            "'x' is i64[4], which is not a dtype that the rule takes",
        ),
    ],
)
def test_explain_shows_the_nearest_miss(body, why, optimize, tmp_path):
    text = graph("x: f32[4], z: f32[4], i: i64[4]", "other = mul(x, 3) " + body, "y, other")
    optimize(
        text, rule("(x)", "x * sigmoid(x)", "silu(x)", "swish"), "--artifacts", tmp_path / "art"
    )
    for question in ("y", "swish"):
        answer = " ".join(run_command("explain", tmp_path / "art", question).stdout.split())
        assert "the rule 'swish' matched nowhere" in answer
        assert why in answer


def test_a_miss_shows_the_arguments_that_differ(optimize):
    text = graph("x: f32[8, 8], w: f32[8]", RMS.replace("-1", "0"))
    with open(FUSIONS) as file:
        log = optimize(text, file.read(), "--remarks").stderr
    assert "at the step `mean(wide ** 2, -1, keepdim=True)`" in log
    assert "has other arguments: (_, [0], True)" in log
    assert "the graph has no call like its last step, `weights @ v`" in log


def test_rules_come_from_flags_and_from_yaml(tmp_path):
    folder = tmp_path / "a, b"
    folder.mkdir()
    (folder / "one.rules").write_text(rule("(x)", "x + x", "x * 2", "one"))
    (folder / "two.rules").write_text(rule("(x)", "-(-x)", "x", "two"))
    (folder / "config.yaml").write_text("rules: [one.rules, two.rules]\n")
    (folder / "in.txt").write_text(graph("x: f32[4]", "a = neg(x)  b = neg(a)  y = add(b, b)"))
    flags = ["--rules", folder / "one.rules", "--rules", folder / "two.rules"]
    (tmp_path / "printed.yaml").write_text(run_command("opt", "--print-config", *flags).stdout)
    for given in (
        flags,
        ["--config", folder / "config.yaml"],
        ["--config", tmp_path / "printed.yaml"],
    ):
        optimized = json.loads(run_command("opt", folder / "in.txt", *given).stdout)
        assert [node["target"] for node in calls(optimized)] == ["aten.mul.Tensor"]


def test_a_wrong_rule_is_bad_input():
    with pytest.raises(ValueError, match="rule 'r' is wrong"):
        Trial(graph("x: f32[4]", "y = exp(x)"), rule("(x)", "x + x", "x * 3"))
