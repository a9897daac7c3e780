"""`graphopt explain`, and the folder that it reads."""

import json
import os
import pty
import re
import subprocess
import time

import pytest

import build_tree
from explaining import artifacts_of, contents_of, error_of, explain
from support import run_command

EXAMPLE = build_tree.REPOSITORY / "docs/examples/ranker.json"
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


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    run_command("opt", EXAMPLE, "--training", "--artifacts", folder, "--set", "dump_passes=true")
    return folder


@pytest.mark.parametrize(
    "what",
    [
        "linear_2",
        "ups.1",
        "self.ups[1]",
        "baddbmm[1]",
        "write_example.py:27",
        "./tools/write_example.py:27",
        "ups",
        "baddbmm",
        "bmm_4",
    ],
)
def test_a_layer_is_found_by_any_of_its_names(ranker, what):
    assert re.search(r"write_example.py:27 in ups\.[01]", explain(ranker, what))


@pytest.mark.parametrize(
    ("what", "complaint"),
    [
        ("lineer", "did you mean 'linear'?"),
        ("up", "'up' is no node, file:line or module path"),
        ("example.py:27", "is no node, file:line or module path"),
        ("write_example.py:99", "the lines of that file that have nodes are 26, 27, 28, 29, 30"),
    ],
)
def test_a_question_about_nothing_gets_a_hint(ranker, what, complaint):
    assert complaint in error_of("explain", ranker, what)


def test_artifacts_are_listed_and_the_same_on_every_run(ranker, tmp_path):
    run_command("opt", EXAMPLE, "--training", "--artifacts", tmp_path, "--set", "dump_passes=true")
    files = contents_of(tmp_path)
    assert files == contents_of(ranker)
    manifest = json.loads(files["manifest.json"])
    assert manifest["version"] == 1
    assert {*manifest["files"], "manifest.json"} == set(files)
    dumps = sorted(name for name in files if name.startswith("passes/"))
    assert dumps[:2] == ["passes/01_batch_dropout.txt", "passes/02_normalize.txt"]
    assert "passes/03_remove_dead_code.txt" not in dumps
    assert files[dumps[-1]] == files["inductor_post_grad_graph.txt"]


def test_the_first_of_many_merged_calls_keeps_its_whole_story(tmp_path):
    calls = " ".join(f"s{i} = torch.sin(x)" for i in range(60))
    names = ", ".join(f"s{i}" for i in range(60))
    graph = tmp_path / "graph.txt"
    graph.write_text(f"graph(x: f32[4]) {{ {calls} y = stack([{names}]) return y }}")
    run_command(
        "opt",
        graph,
        "--passes",
        "normalize,merge_common_subexpressions",
        "--artifacts",
        tmp_path / "art",
    )
    story = run_command("explain", tmp_path / "art", "s1").stdout
    assert re.search(
        r"1\. normalize.*2\. merge_common_subexpressions.*became\s+s0", story, re.DOTALL
    )


def test_an_unchanged_graph_leaves_no_file_for_a_pass(tmp_path):
    flags = ("--artifacts", tmp_path / "art", "--set", "dump_passes=true")
    run_command("opt", EXAMPLE, "-o", tmp_path / "out.json", *flags)
    (tmp_path / "art" / "notes.txt").write_text("mine")
    run_command("opt", tmp_path / "out.json", *flags)
    assert not (tmp_path / "art" / "passes").exists()
    assert (tmp_path / "art" / "notes.txt").read_text() == "mine"
    assert "needs a folder for artifacts" in error_of("opt", EXAMPLE, *flags[2:])


def test_a_folder_that_is_not_ours_is_named_and_left_alone(tmp_path):
    assert "holds no manifest.json" in error_of("explain", tmp_path, "x")
    assert "cannot read the folder" in error_of("report", tmp_path / "absent")
    (tmp_path / "manifest.json").write_text("{}")
    assert "is not graphopt's" in error_of("opt", EXAMPLE, "--artifacts", tmp_path)
    assert contents_of(tmp_path) == {"manifest.json": b"{}"}


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("manifest.json", '"version": 1', '"version": 2', "manifest.json: it has version 2"),
        (
            "provenance.json",
            '"origin": 0',
            '"origin": 99',
            "provenance.json: there is no origin 99",
        ),
        ("remarks.jsonl", "}", "", "remarks.jsonl:1: line 1, column"),
    ],
)
def test_a_damaged_folder_is_named(file, old, new, complaint, tmp_path):
    folder = artifacts_of(on_x("y = torch.exp(x)  return y"), tmp_path)
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    assert complaint in error_of("explain", folder, "y")


def test_logs_are_quiet_until_a_component_is_asked_for(monkeypatch):
    assert "[" not in run_command("opt", EXAMPLE).stderr
    monkeypatch.setenv("GRAPHOPT_LOG", "batch_linear=debug, io=INFO")
    log = run_command("opt", EXAMPLE).stderr
    assert set(re.findall(r"^\[(\w+)\]", log, re.MULTILINE)) == {"batch_linear", "io"}
    assert "write_example.py:27): batch_linear applied [siblings]" in log
    monkeypatch.setenv("GRAPHOPT_LOG", "info,io=off")
    log = run_command("opt", EXAMPLE).stderr
    assert "[pipeline] info: lower changed" in log and "[io]" not in log and "debug" not in log
    monkeypatch.setenv("GRAPHOPT_LOG", "batch_liner=debug")
    assert "GRAPHOPT_LOG: unknown component 'batch_liner'; did you mean" in error_of("opt", EXAMPLE)


def test_a_long_run_shows_progress_on_a_terminal_alone():
    terminal, its_other_end = pty.openpty()
    command = [build_tree.COMMAND, "opt", "-", "-o", os.devnull]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as piped,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=its_other_end) as shown,
    ):
        os.close(its_other_end)
        assert b" s: reading" in os.read(terminal, 100)  # Both wait for their input.
        time.sleep(0.2)
        shown.communicate(EXAMPLE.read_bytes())
        assert b"reading" not in piped.communicate(EXAMPLE.read_bytes())[1]
    rest = b""
    while b"calls: " not in rest:
        rest += os.read(terminal, 1000)
    os.close(terminal)
    assert b"\r\x1b[Kcalls: " in rest
