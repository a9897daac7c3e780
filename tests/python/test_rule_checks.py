"""Rules are checked before they are used, and a malformed one is told where it goes wrong."""

import subprocess

import pytest

import build_tree


def text_of(head, pattern, replacement):
    return f"rule r{head} {{ return {pattern} }} -> {{ return {replacement} }}\n"


@pytest.fixture
def verify(tmp_path):
    def run(text):
        path = tmp_path / "my.rules"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        command = [build_tree.COMMAND, "verify", "--rules", path]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr

    return run


ATTENTION_HEAD = "(q: [b, m, d], k: [b, n, d], v: [b, n, d], mask: floating[m, n])"
ATTENTION_PARTS = "softmax(q @ k.mT + mask, -1) @ v"
ATTENTION = "scaled_dot_product_attention(q, k, v, mask, scale=1.0)"

# Each with what its counterexample must show.
WRONG = {
    "dropped alpha": ("(x, y, a: float)", "add(x, y, alpha=a)", "x + y", "a = "),
    "dropped constant alpha": ("(x, y)", "sub(x, y, alpha=2)", "x - y", "the result is"),
    "dropped beta": ("(b, x, w, s: float)", "addmm(b, x, w, beta=s)", "x @ w + b", "s = "),
    "wrong axis": ("(x: [m, n])", "softmax(x, 0)", "softmax(x, 1)", "the result"),
    "last axis for any": ("(x, dim)", "log(softmax(x, dim))", "log_softmax(x, -1)", "dim = 0"),
    "first axis for last": ("(x)", "cumsum(x, -1)", "cumsum(x, 0)", "the result"),
    "dropped keepdim": ("(x: [m, n])", "sum(x, 1, True)", "sum(x, 1)", "is f32[1, 1]"),
    "sum under broadcasting": ("(x, y)", "sum(x + y)", "sum(x) + sum(y)", "f32[2]"),
    "shape under broadcasting": (
        "(x, y)",
        "x * ones_like(y) + y * 0",
        "x + sum(y * 0)",
        "y: f32[1]",
    ),
    "bias that broadcasts": ("(x, w, b)", "mm(x, w) + b", "addmm(b, x, w)", "raises"),
    "halves of integers": ("(x: floating|integer)", "x / 2 * 2", "x * 1", "x: i"),
    "truncation for floor": ("(x: i64)", "x // 2", 'div(x, 2, rounding_mode="trunc")', "= -1"),
    "integers that wrap": ("(x: integer)", "x * 2 // 2", "x + 0", "x: i16[]"),
    "adding flags": ("(x: any)", "x + x", "x * 2", "x: bool[]"),
    "x over x": ("(x)", "x / x", "x * 0 + 1", "x: f32[] = 0"),
    "cancelled factor": ("(x: [n], y: [n])", "x * y / y", "x + 0 * y", "y: f32[1] = [0]"),
    "sign at zero": ("(x)", "x / abs(x)", "sign(x)", "x: f32[] = 0"),
    "x minus x": ("(x)", "x - x", "tanh(x) * 0", "is nan in the pattern"),
    "relu at infinity": ("(x)", "relu(x) * 2", "relu(x) + relu(x) + x * 0", "nan in the repl"),
    "cancelled term": ("(x: [n], y: [n])", "x + y - y", "x + tanh(y) * 0", "is nan in the pattern"),
    "strict for weak": ("(x, y)", "x >= y", "x > y", "the result is 1"),
    "nan in a comparison": ("(x, y)", "logical_not(x < y)", "x >= y", "nan"),
    "detached factor": ("(x)", "x * x", "x * detach(x)", "gradient"),
    "detached result": ("(x)", "x * 2", "detach(x + x)", "gradient"),
    "straight through": ("(x) @finite", "x + detach(round(x) - x)", "round(x)", "gradient"),
    "gradient at the kink": ("(x)", "relu(x)", "maximum(x, zeros_like(x))", "gradient"),
    "gradient at a tie": ("(x, y) @finite", "maximum(x, y)", "where(x > y, x, y)", "gradient"),
    "tanh gelu for gelu": ("(x)", "gelu(x)", 'gelu(x, approximate="tanh")', "the result"),
    "relu for relu6": ("(x)", "relu6(x)", "relu(x)", "is 6 in the pattern"),
    "far threshold": ("(x) @finite", "clamp(x, max=10000)", "x * 1", "10000"),
    "root of a square": ("(x)", "sqrt(x * x)", "x * 1", "x: f32[] = -1"),
    "negative scale": ("(x, s: float)", "relu(x * s)", "relu(x) * s", "s = "),
    "dropped eps": ("(x)", "x * rsqrt(x * x + 1e-12)", "x * rsqrt(x * x)", "x: f"),
    "unstable softmax": ("(x: [n]) @finite", "softmax(x, 0)", "exp(x) / sum(exp(x))", "nan"),
    "unstable in bf16": ("(x: bf16[n]) @finite", "softmax(x, 0)", "exp(x) / sum(exp(x))", "nan"),
    "unstable in f16": ("(x: f16[n]) @finite", "softmax(x, 0)", "exp(x) / sum(exp(x))", "nan"),
    "threshold in bf16": ("(x: bf16) @finite", "clamp(x, max=50)", "x * 1", "is 50 in the pattern"),
    "through float": ("(x: f64)", "x * 2", "(x.float() * 2).double()", "the result"),
    "integers through short": ("(x: i64)", "x + 1", "(x.short() + 1).long()", "the result"),
    "integers through int": ("(x: i64)", "x + 1", "(x.int() + 1).long()", "the result"),
    "integers through float": ("(x: i64)", "x // 3", "floor(x / 3).long()", "the result"),
    "wide integers that wrap": ("(x: i32)", "x * 2 // 2", "x + 0", "the result"),
    "halves rounded up": ("(x: f32)", "round(x)", "floor(x + 0.5)", "x: f32[] = "),
    "very long tensors": ("(x: [n])", "sum(x[:10000])", "sum(x)", "f32[10001]"),
    "a wide window": ("(x: [m, n])", "tril(x, 4096)", "x * 1", "f32[1, 4098]"),
    "masked rows": (ATTENTION_HEAD, ATTENTION_PARTS, ATTENTION, "mark it @finite"),
    "masked rows in parts": (ATTENTION_HEAD, ATTENTION, ATTENTION_PARTS, "mark it @finite"),
    "commuted matmul": ("(a: [n, n], b: [n, n])", "a @ b", "b @ a", "f32[2, 2]"),
    "biased variance": ("(x: [n])", "var(x)", "var(x, correction=0)", "the result"),
    "through half": ("(x)", "x * 2", "(x.half() * 2).to(x.dtype)", "the result"),
    "one length": ("(x: [n])", "mean(x)", "sum(x) / 4", "the result"),
    "long tensors": ("(x: [n])", "x[:100] * 2", "x * 2", "f32[101]"),
    "not bit exact": ("(x) @bit_exact", "x / 3", "x * (1 / 3)", "the result"),
    "sign of zero": ("(x) @bit_exact", "x + 0", "x * 1", "-0"),
    "too lossy": ("(x) @lossy", "gelu(x)", "tanh(x)", "the result"),
    "trusted but wrong": ("(x) @trusted", "x + x", "x * 3", "x: f32[] = 1"),
    "swapped results": ("(x)", "sin(x), cos(x)", "cos(x), sin(x)", "result 0"),
    "softmax of pieces": (
        "(*xs, dim)",
        "cat([softmax(x, dim) for x in xs], dim)",
        "softmax(cat(xs, dim), dim)",
        "xs[1]",
    ),
}

RIGHT = {
    "double": ("(x) @bit_exact", "x + x", "x * 2"),
    "two negations": ("(x: floating|integer) @bit_exact", "-(-x)", "x"),
    "two transposes": ("(x)", "t(t(x))", "x"),
    "alpha": ("(x, y, a: float)", "x + y * a", "add(x, y, alpha=a)"),
    "two scales": ("(x, a: float, b: float)", "x * a * b", "x * (a * b)"),
    "reciprocal": ("(x, s: float)", "x / s", "x * (1 / s)"),
    "common factor": ("(a, b, c)", "a * b + a * c", "a * (b + c)"),
    "distribution": ("(a, b, c)", "a * (b + c)", "a * b + a * c"),
    "association": ("(a: [m, k], b: [k, l], c: [l, n])", "a @ b @ c", "a @ (b @ c)"),
    "addcmul": ("(a, b, c)", "a + b * c", "addcmul(a, b, c)"),
    "bias": ("(x, w: [k, n], b: [n])", "mm(x, w) + b", "addmm(b, x, w)"),
    "sums of one shape": ("(x: [*s], y: [*s])", "sum(x + y)", "sum(x) + sum(y)"),
    "rsqrt": ("(x)", "1 / sqrt(x)", "rsqrt(x)"),
    "silu by exp": ("(x)", "x / (1 + exp(-x))", "silu(x)"),
    "exponentials": ("(x, y)", "exp(x) * exp(y)", "exp(x + y)"),
    "softmax": ("(x, dim)", "exp(x) / sum(exp(x), dim, True)", "softmax(x, dim)"),
    "log softmax": ("(x, dim)", "log(softmax(x, dim))", "log_softmax(x, dim)"),
    "mean": ("(x: [..., n])", "sum(x, -1) / n", "mean(x, -1)"),
    "variance": (
        "(x: [..., n]) where n > 1",
        "mean(x, -1), var(x, -1)",
        "var_mean(x, -1)[1], var_mean(x, -1)[0]",
    ),
    "layer norm": (
        "(x: [..., n], eps: float) where eps > 0",
        "(x - mean(x, -1, True)) * rsqrt(var(x, -1, correction=0, keepdim=True) + eps)",
        "layer_norm(x, [n], eps=eps)",
    ),
    "affine norm": (
        "(x, shape, w, b, eps)",
        "layer_norm(x, shape, w, b, eps) * 2",
        "layer_norm(x, shape, w * 2, b * 2, eps)",
    ),
    "scaled linear": ("(x, w, b, s: float)", "linear(x * s, w, b)", "linear(x, w * s, b)"),
    "negated convolution": ("(x, w)", "conv2d(-x, w)", "-conv2d(x, w)"),
    "mask": ("(x, mask)", "where(mask, 0, x)", "where(logical_not(mask), x, 0)"),
    "split": (
        "(x, size: int, dim)",
        "cat([relu(p) for p in split(x, size, dim)], dim)",
        "relu(x)",
    ),
    "finite difference": ("(x) @finite", "x / x", "x * 0 + 1"),
    "finite attention": (ATTENTION_HEAD + " @finite", ATTENTION_PARTS, ATTENTION),
    "integer factor": ("(a: integer, b: integer, c: integer)", "a * b + a * c", "a * (b + c)"),
    "narrow distribution": ("(a: f16, b: f16, c: f16)", "a * (b + c)", "a * b + a * c"),
    "approximation": ("(x) @lossy", "gelu(x)", "x * sigmoid(1.702 * x)"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_is_refused_with_a_counterexample(name, verify):
    *parts, shown = WRONG[name]
    status, report = verify(text_of(*parts))
    assert status == 1, report
    assert shown in report.partition("rule 'r' is wrong. A counterexample:")[2]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rule_holds(name, verify):
    status, report = verify(text_of(*RIGHT[name]))
    assert (status, "holds" in report, "unchecked" in report) == (0, True, False), report


def test_finite_is_suggested_only_where_it_would_help(verify):
    assert "@finite" in verify(text_of("(x)", "x - x", "tanh(x) * 0"))[1]
    assert "@finite" not in verify(text_of("(x)", "x + x", "x * 3"))[1]


def test_a_rule_that_cannot_be_evaluated_must_be_trusted(verify):
    status, report = verify(text_of("(x)", "x * sigmoid(x)", "torch.ops.acme.swish(x)"))
    assert (status, "cannot be checked" in report, "@trusted" in report) == (1, True, True)
    status, report = verify(text_of("(x) @trusted", "x * sigmoid(x)", "torch.ops.acme.swish(x)"))
    assert (status, "was not checked" in report) == (0, True)


def test_a_check_that_compared_nothing_has_not_passed(verify):
    status, report = verify(text_of("(x)", "sqrt(-1 - x * x)", "log(-1 - x * x)"))
    assert (status, "nothing finite" in report) == (1, True)


SILU = (
    "rule silu(x) {\n  s = sigmoid(x)\n  y = mul(x, s)\n  return y\n} -> {\n  return silu(x)\n}\n"
)


@pytest.mark.parametrize(
    ("right", "wrong", "place", "message"),
    [
        ("sigmoid", "sigmod", "line 2, column 7", "did you mean 'sigmoid'?"),
        ("sigmoid(x)", "torch.sigmod(x)", "line 2, column 7", "did you mean 'torch.sigmoid'?"),
        ("x, s)", "x, ss)", "line 3, column 14", "did you mean 's'?"),
        ("x, s)", "x, othr=s)", "line 3, column 7", "did you mean 'other'?"),
        ("x, s)", "x, s, s)", "line 3, column 7", "no form of it"),
        ("return y", "retrun y", "line 4, column 3", "did you mean 'return'?"),
        ("rule", "rul", "line 1, column 1", "did you mean 'rule'?"),
        ("(x) {", "(x) @trustd {", "line 1, column 15", "did you mean 'trusted'?"),
        ("(x) {", "(x: flaoting) {", "line 1, column 14", "did you mean 'floating'?"),
        ("(x) {", "(x) were x.ndim > 1 {", "line 1, column 14", "did you mean 'where'?"),
        ("(x) {", "(x) where x.ndim < 0 {", "line 1, column 1", "no example fits its conditions"),
        ("(x) {", "(x, z) {", "line 1, column 14", "passes 'z' to no call"),
        ("} -> {", "} {", "line 5, column 3", "expected '->'"),
        ("return silu(x)", "return x * s", "line 6, column 14", "'s' is the pattern's"),
        ("return silu(x)", "return x, x", "line 1, column 1", "returns 1 values"),
        ("y = mul", "s = mul", "line 3, column 3", "duplicate name"),
        ("sigmoid(x)", "sym_numel(x)", "line 2, column 7", "gives no tensor"),
        ("sigmoid(x)", "sigmoid_(x)", "line 2, column 7", "writes in place"),
        ("sigmoid(x)", "dropout(x, 0.5, True)", "line 2, column 7", "random numbers"),
        ("sigmoid(x)", "torch.ops.acme.gate(x)", "line 2, column 7", "load its plugin"),
        ("sigmoid(x)", '__import__("os").getpid()', "line 2, column 7", "unknown op"),
        ("rule", "graphopt rules 2\nrule", "line 2, column 1", "version 2"),
        ("sigmoid(x)", "(" * 500 + "x" + ")" * 500, "line 2", "levels deep"),
        ("sigmoid(x)", " + ".join(f"x * {i}" for i in range(200)), "line 2", "over 256"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_gets_its_place_and_cause(right, wrong, place, message, verify):
    status, report = verify(SILU.replace(right, wrong, 1))
    assert (status, f"my.rules: {place}" in report, message in report) == (2, True, True), report


def test_a_file_reads_as_it_is_saved(verify):
    expected = verify(SILU)
    assert expected[0] == 0
    for text in ("\ufeff" + SILU, SILU.replace("\n", "\r\n"), SILU.replace("  ", "\t").rstrip()):
        assert verify(text) == expected
    assert "UTF-16" in verify(SILU.encode("utf-16"))[1]
    assert "duplicate name" in verify(SILU + SILU)[1]
    assert verify("# Nothing yet.\n")[0] == 2


def test_the_released_format_still_reads(verify):
    status, report = verify(
        (build_tree.REPOSITORY / "tests/formats/released/every_form.v1.rules").read_text()
    )
    assert (status, report.count(" holds ")) == (0, 4), report
