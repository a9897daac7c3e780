"""`graphopt tune`, and its settings in Inductor's own lowerings, with the GPU mocked."""

import contextlib
import json
import subprocess
import types
from unittest import mock

import pytest
import torch
from torch._inductor import choices, config
from torch._inductor.heuristics.template.triton import BaseConfigHeuristic
from torch._inductor.kernel import bmm, mm
from torch._inductor.lookup_table.choices import LookupTableChoices
from torch._inductor.select_algorithm import TritonTemplate
from torch._inductor.virtualized import V

import build_tree
import graphopt
from support import read_json, run_command

EXAMPLES = build_tree.REPOSITORY / "docs/examples/tuning"
TUNE = ["tune", EXAMPLES / "decoder.txt", "--table", EXAMPLES / "h100.yaml"]


def test_a_setting_is_kept_for_one_gpu_fitted_for_another_and_rejected_for_a_third(monkeypatch):
    hopper, gb10, ampere = (run_command(*TUNE, "--target", t) for t in ("sm_90", "sm_121", "sm_80"))
    assert "kept: it needs 172,032 bytes of shared memory, and sm_90 has 232,448" in hopper.stderr
    assert "BLOCK_K: 256, num_stages: 7" in hopper.stdout
    report = "h100.yaml:4: fitted: it needs 147,456 bytes of shared memory, and sm_121 has 101,376"
    assert report in gb10.stderr
    assert "BLOCK_K: 256, num_stages: 4" in gb10.stdout
    assert "h100.yaml:4: rejected: target sm_80 has no FP8 matmuls" in ampere.stderr
    assert "scaled_mm" not in ampere.stdout

    monkeypatch.setenv("GRAPHOPT_TUNING_CHOICES", "0")
    quiet = run_command(*TUNE, "--target", "sm_121").stderr
    assert report in quiet and "kept" not in quiet


def test_a_fitted_table_is_a_table_and_needs_no_more_fitting(tmp_path):
    once = run_command(*TUNE, "--target", "sm_121").stdout
    (tmp_path / "t.yaml").write_text(once)
    again = run_command(*TUNE[:3], tmp_path / "t.yaml", "--target", "sm_121")
    assert again.stdout == once and ": fitted: " not in again.stderr


def test_a_guessed_size_is_not_passed_off_as_the_graphs(tmp_path):
    header = "symbol n(example=48)\nsymbol d(example=8)\n"
    (tmp_path / "g.txt").write_text(header + (EXAMPLES / "heads.txt").read_text())
    run = run_command("tune", tmp_path / "g.txt", *TUNE[2:], "--target", "sm_90")
    assert "m: 48, " in run.stdout
    assert run.stderr.count("has no example") == run.stderr.count("'k' has no example") == 1


def test_the_closest_entry_wins_and_the_others_are_reported(tmp_path):
    table = """matmuls:
      - {op: addmm, BLOCK_M: 16}
      - {op: addmm, n: 512, BLOCK_M: 32}
      - {op: addmm, n: 512, k: 1, BLOCK_M: 64}"""
    run = run_command(*TUNE[:3], table, "--target", "sm_90", "--inductor", tmp_path / "l.json")
    assert [[e["BLOCK_M"] for e in each] for each in read_json(tmp_path / "l.json").values()] == [
        [32]
    ]
    unused = run.stderr.partition("not in the lookup table\n")[2].splitlines()
    assert [line.split(":")[1] for line in unused] == ["2", "4"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{op: mm, BLOK_M: 16}", ":2: BLOK_M: unknown key; did you mean 'BLOCK_M'"),
        ("{op: mm, num_stages: 0}", ":2: num_stages: expected 1 to 65536, not 0"),
        ("{op: matmul}", ":2: op: unknown op 'matmul'"),
        ("{m: 16}", ":2: the entry has no 'op'"),
        ("{op: mm, batch: 2}", ":2: only bmm has a 'batch'"),
        ("{op: mm}", "name a GPU with --target"),
    ],
)
def test_a_bad_entry_names_its_line_and_writes_nothing(entry, message, tmp_path):
    command = [build_tree.COMMAND, *TUNE[:3], f"matmuls:\n- {entry}", "-o", tmp_path / "out"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 2 and message in run.stderr
    assert not (tmp_path / "out").exists()


@contextlib.contextmanager
def pretending_a_gpu(has_tma=False):
    """Inductor offers Triton's templates, looks them up, and lists each one that it would build."""
    built = []

    def build(template, *, input_nodes, **parameters):
        built.append({"template_id": template.uid, **parameters})

    def get_table(handler):
        with mock.patch.object(torch.cuda, "is_available", lambda: True):
            return real_get_table(handler)

    def describe_config(_, num_stages, num_warps, **kwargs):  # Triton may not be installed.
        return types.SimpleNamespace(num_stages=num_stages, num_warps=num_warps, kwargs=kwargs)

    def get_heuristic(template, device, op):  # Only a GPU has one for TMA.
        return real_get_heuristic(template.removesuffix("_persistent_tma"), device, op)

    real_get_table = LookupTableChoices._get_lookup_table
    real_get_heuristic = choices.get_template_heuristic
    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (LookupTableChoices, "_get_device_key", staticmethod(lambda _: "NVIDIA H100")),
            (LookupTableChoices, "_get_lookup_table", get_table),
            (mm, "use_triton_template", lambda *_, **__: True),
            (bmm, "use_triton_template", lambda *_, **__: True),
            (mm, "use_triton_tma_template", lambda *_, **__: has_tma),
            (choices, "get_template_heuristic", get_heuristic),
            (BaseConfigHeuristic, "triton_config", describe_config),
            (TritonTemplate, "choice_or_none", build),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(
            config.patch(fx_graph_cache=False, max_autotune_gemm_backends="ATEN,TRITON")
        )
        yield built


def bf16(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


def scaled(x, w, s, t, bias=None):
    return torch._scaled_mm(x, w, s, t, bias=bias, out_dtype=torch.bfloat16)


def scaled_inputs():
    return fp8(32, 96), fp8(48, 96).T, torch.ones(32, 1), torch.ones(1, 48)


PRODUCTS = {
    "mm": (torch.mm, lambda: (bf16(40, 128), bf16(48, 128).T)),
    "addmm": (torch.addmm, lambda: (bf16(48), bf16(40, 72), bf16(72, 48))),
    "addmm of a column": (
        lambda b, x, w: torch.addmm(b, x, w, alpha=0.5, beta=2),
        lambda: (bf16(40, 1), bf16(40, 64), bf16(64, 48)),
    ),
    "bmm": (torch.bmm, lambda: (bf16(3, 40, 64), bf16(3, 64, 48))),
    "scaled_mm": (scaled, scaled_inputs),
    "scaled_mm with a bias": (scaled, lambda: (*scaled_inputs(), bf16(48))),
}
OPS = ("mm", "addmm", "bmm", "scaled_mm")


def table_of(**parameters):
    entries = [{"op": op, "BLOCK_K": k, **parameters} for op in OPS for k in (32, 64)]
    return json.dumps({"matmuls": entries})


TABLE = table_of()


def parameters_of(built, like):
    return [{name: each[name] for name in like} for each in built]


@pytest.mark.parametrize(
    ("name", "tma"), [*((name, False) for name in PRODUCTS), ("mm", True), ("addmm", True)]
)
def test_inductor_accepts_each_exported_entry_and_the_backend_installs_it(name, tma, tmp_path):
    function, inputs = PRODUCTS[name][0], PRODUCTS[name][1]()
    table = table_of(template_id="triton::mm_persistent_tma") if tma else TABLE
    graphopt.capture(function, inputs, stage="post_grad").save(tmp_path / "g.json")
    flags = ["--table", table, "--target", "sm_90", "--inductor", tmp_path / "lookup.json"]
    run_command("tune", tmp_path / "g.json", *flags)
    exported = read_json(tmp_path / "lookup.json")
    (entries,) = exported.values()
    k = inputs[1 if "addmm" in name else 0].shape[-1]
    assert [(e["BLOCK_K"], e["EVEN_K"]) for e in entries] == [(b, k % b == 0) for b in (32, 64)]

    with pretending_a_gpu(tma) as built, V.set_choices_handler(LookupTableChoices()):
        options = {"max_autotune_gemm": True, "lookup_table.table": exported}
        compile_until_chosen(function, inputs, options=options)
    assert parameters_of(built, entries[0]) == entries

    with pretending_a_gpu(tma) as built:
        options = {"max_autotune_gemm": True, "tuning_table": table, "target": "sm_90"}
        compile_until_chosen(function, inputs, backend="graphopt", options=options)
    assert parameters_of(built, entries[0]) == entries


class ChosenError(Exception):
    pass


def compile_until_chosen(function, inputs, **settings):
    """Without a GPU nothing can be timed or launched, so it stops once the choices are listed."""
    torch.compiler.reset()
    stop = mock.Mock(side_effect=ChosenError)
    with (
        mock.patch.object(mm, "autotune_select_algorithm", stop),
        mock.patch.object(bmm, "autotune_select_algorithm", stop),
        pytest.raises(Exception, match="ChosenError"),
    ):
        torch.compile(lambda *each: function(*each), **settings)(*inputs)


def test_the_backend_installs_settings_for_the_backward():
    table = "{matmuls: [{op: mm, m: 128, n: 48, k: 40, GROUP_M: 5}]}"  # The weight's gradient.
    options = {"max_autotune_gemm": True, "tuning_table": table, "target": "sm_90"}
    product = torch.compile(lambda x, w: x @ w, backend="graphopt", options=options)
    with pretending_a_gpu() as built:
        result = product(bf16(40, 128), bf16(128, 48).requires_grad_())
        built.clear()
        with (
            mock.patch.object(mm, "autotune_select_algorithm", side_effect=ChosenError),
            pytest.raises(Exception, match="ChosenError"),
        ):
            result.sum().backward()
    assert [each["GROUP_M"] for each in built] == [5]


def test_a_size_that_may_change_is_never_even(tmp_path):
    x, w = bf16(40, 128), bf16(128, 48)
    graphopt.capture(torch.mm, (x, w), dynamic=True).save(tmp_path / "g.json")
    flags = ["--table", TABLE, "--target", "sm_90", "--inductor", tmp_path / "lookup.json"]
    run_command("tune", tmp_path / "g.json", *flags)
    (entries,) = read_json(tmp_path / "lookup.json").values()
    with pretending_a_gpu() as built:
        options = {"max_autotune_gemm": True, "tuning_table": TABLE, "target": "sm_90"}
        compile_until_chosen(torch.mm, (x, w), backend="graphopt", options=options, dynamic=True)
    assert [each["EVEN_K"] for each in entries + built] == [False] * 4


def test_the_backend_says_what_it_changes_and_what_inductor_passes_over():
    table = "{matmuls: [{op: mm, BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 96, num_stages: 9}]}"
    options = {"tuning_table": table, "gpu_target": "sm_121"}
    with pretending_a_gpu(), pytest.warns(UserWarning) as heard:
        with mock.patch.object(mm, "use_triton_template", lambda *_, **__: False):
            compile_until_chosen(torch.mm, PRODUCTS["mm"][1](), backend="graphopt", options=options)
        graphopt.inductor_options(options)
    text = "\n".join(str(warning.message) for warning in heard)
    assert "BLOCK_K must be a power of two" in text and "sm_121 has 101,376" in text
    assert "needs the option max_autotune" in text
    assert "cannot carry the tuning table's matmul settings" in text


@pytest.mark.parametrize(
    ("backend", "reason"), [("graphopt", "only on a GPU"), ("graphopt_eager", "no kernels")]
)
def test_settings_that_cannot_apply_are_not_dropped_in_silence(backend, reason):
    torch.compiler.reset()
    product = torch.compile(lambda x: x @ x, backend=backend, options={"tuning_table": TABLE})
    x = torch.randn(8, 8)
    with (
        config.patch(fx_graph_cache=False),
        pytest.warns(UserWarning, match=f"matmul settings are unused.*{reason}"),
    ):
        torch.testing.assert_close(product(x), x @ x)
