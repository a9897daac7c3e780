"""Steps keep to their budgets, by PyTorch's count of what it allocates, with eager's results."""

import functools
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import build_tree
import graphopt
from budgets import Classifier, Language, Residual, expect_like, gradients, peak_of, planned, tokens
from explaining import error_of, explain
from support import callable_like, run_command


@pytest.mark.parametrize(
    ("make", "x", "least"),
    [(Language, tokens, 0.25), (Residual, lambda: torch.randn(8, 16, 32, 32), 0.5)],
)
def test_each_budget_holds_and_a_lower_one_never_peaks_higher(make, x, least):
    model, x = make(), x()
    unplanned = previous = peak_of(planned(model, ""), model, x)
    for budget, share in ((0.9, 0.9), (f"{0.6 * unplanned:.0f}B", 0.6), ("min", least)):
        call = planned(model, budget)
        peak = peak_of(call, model, x)
        assert peak <= min(1.05 * share * unplanned, previous)
        expect_like(call, model, model, x)
        previous = peak


def test_it_holds_under_inductor():
    model, x = Language(layers=2), tokens()
    call = planned(model, "3MB", "graphopt")
    assert peak_of(call, model, x) <= 1.1 * 3e6 < 0.25 * peak_of(model, model, x)
    expect_like(call, model, model, x)
    assert graphopt.inductor_options({"memory_budget": "3MB"})["allow_buffer_reuse"] is False


def test_inductor_does_not_gather_the_chunks_for_the_gradient_of_a_bias():
    model, x = Classifier(), torch.randn(512, 16)
    assert peak_of(planned(model, "1.5MB", "graphopt"), model, x) <= 1.1 * 1.5e6


@pytest.mark.parametrize("is_module", [False, True])
@pytest.mark.parametrize("budget", ["1.5MB", 0.3])
def test_a_short_batch_is_taken_and_the_full_ones_still_fit(budget, is_module):
    model, x = Classifier(), torch.randn(512, 16)
    if is_module:
        call = graphopt.optimize_module(model, x, options={"memory_budget": budget})
    else:
        call = planned(model, budget, dynamic=None)
    first = peak_of(call, model, x)
    for rows in (3, 4, 5, 150):  # The last makes optimize_module's graph symbolic too.
        expect_like(call, model, model, x[:rows])
    limit = 1.1 * max(first, 1.5e6)
    assert max(peak_of(call, model, x), peak_of(call, model, x[:504])) <= limit


@pytest.mark.parametrize("backend", ["graphopt_eager", "graphopt"])
def test_a_batch_that_outgrows_its_plan_is_planned_anew(backend):
    model, x = Classifier(), torch.randn(1000, 16)
    call = planned(model, "1.5MB", backend, dynamic=True)
    expect_like(call, model, model, x[:40])
    assert peak_of(call, model, x) <= 1.1 * 1.5e6


def test_planning_anew_uses_up_none_of_dynamos_compilations():
    model, x = Classifier(), torch.randn(1000, 16)
    call = planned(model, "1.5MB", dynamic=None)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=2):
        for rows in (2, 3, 4, 6, 9, 14, 25, 40, 70, 120, 200, 300, 500, 1000):
            assert peak_of(call, model, x[:rows]) <= 1.1 * 1.5e6
    expect_like(call, model, model, x)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] < 10


@pytest.mark.parametrize("earlier", [[8], [4, 6, 8, 20, 200]])
def test_a_batch_that_outgrows_every_plan_is_refused(earlier):
    model, x = Classifier(), torch.randn(1000, 16)
    call = planned(model, "300kB", dynamic=True)
    for rows in earlier:
        assert peak_of(call, model, x[:rows]) <= 1.1 * 3e5
    with pytest.raises(Exception, match="cannot be met"):
        call(x)


def test_long_batches_and_wide_ones_need_not_fit_together():
    model = Language(layers=1)
    call = planned(model, "1.5MB", dynamic=None)
    for shape in [(16, 32), (4, 128), (128, 4), (8, 64)]:
        assert peak_of(call, model, tokens(*shape)) <= 1.1 * 1.5e6


def test_a_size_that_is_passed_as_a_number_is_planned_anew_too():
    model, pool = Classifier(), torch.randn(1000, 16)
    call = planned(lambda rows: model(pool[:rows]), "1.5MB", dynamic=None)
    for rows in (20, 30, 999):
        assert peak_of(call, model, rows) <= 1.1 * 1.5e6


@pytest.mark.parametrize(("budget", "rows"), [("1.5MB", 2), ("min", 9)])
def test_inductor_takes_a_batch_with_fewer_rows_than_chunks(budget, rows):
    model, x = Classifier(), torch.randn(1000, 16)
    call = planned(model, budget, "graphopt", dynamic=None)
    first = peak_of(call, model, x)
    expect_like(call, model, model, x[:rows].clone())
    assert peak_of(call, model, x) <= 1.1 * first


def test_a_generous_budget_is_used_by_a_growing_batch():
    model = Language(layers=1)
    call, least = (planned(model, budget, dynamic=True) for budget in ("1GB", "min"))
    for length in (20, 30, 40):
        x = tokens(length=length)
        assert peak_of(call, model, x) > 1.5 * peak_of(least, model, x)


@pytest.mark.parametrize(
    ("backend", "bounds"),
    [
        ("graphopt_eager", {}),
        ("graphopt_eager", {"min": 2, "max": 10**9}),
        ("graphopt", {"min": 2, "max": 1000}),
    ],
)
def test_a_size_that_is_marked_dynamic_fits_throughout(backend, bounds):
    model = Classifier()
    call = planned(model, "1.5MB", backend, dynamic=None)
    for x in (torch.randn(2, 16), torch.randn(1000, 16)):
        torch._dynamo.mark_dynamic(x, 0, **bounds)
        expect_like(call, model, model, x)
        assert peak_of(call, model, x) <= 1.1 * 1.5e6


def test_a_batch_that_was_refused_does_not_count_against_a_smaller_one():
    model, x = Classifier(), torch.randn(1000, 16)
    call = planned(model, "300kB", dynamic=None)
    with pytest.raises(Exception, match="cannot be met"):
        call(x)
    expect_like(call, model, model, x[:8])


def test_running_statistics_are_updated_once():
    model, twin, x = Residual(), Residual(), torch.randn(8, 16, 32, 32)
    twin.load_state_dict(model.state_dict())
    planned(model, "min")(x).backward()
    twin(x).backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_dropout_keeps_its_masks():
    model, x = Language(dropout=0.3), tokens()
    expected = gradients(planned(model, "", batch_dropout=False), model, x)
    torch.testing.assert_close(
        gradients(planned(model, "min", batch_dropout=False), model, x), expected
    )


@pytest.mark.parametrize("backend", ["graphopt_eager", "graphopt"])
def test_symbolic_sizes_stay_right_at_any_size(backend):
    model = Language(layers=1)
    call = planned(model, "min", backend, dynamic=True)
    x = tokens()
    assert peak_of(call, model, x) < 0.3 * peak_of(model, model, x)
    for size in [(5, 37), (3, 2)][: 1 if backend == "graphopt" else 2]:
        expect_like(call, model, model, tokens(*size))


def test_autocast_adds_its_chunks_up_in_float32():
    model, x = Language(layers=1), tokens()
    exact = gradients(model, model, x)

    def error_of_table(call):
        rounded = gradients(torch.autocast("cpu", torch.bfloat16)(call), model, x)
        return (rounded[1] - exact[1]).norm()

    assert error_of_table(planned(model, "min")) < 1.2 * error_of_table(model)


def test_the_users_checkpoints_are_respected():
    model = Language(6, around=lambda block, x: checkpoint(block, x, use_reentrant=False))
    x = tokens()
    unplanned = peak_of(planned(model, None), model, x)
    call = planned(model, "1GB")
    assert peak_of(call, model, x) <= unplanned
    expect_like(call, model, model, x)


@pytest.mark.parametrize("is_module", [False, True])
def test_what_a_selective_checkpoint_must_save_is_not_recomputed(is_module):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    class Selective(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(8, 8) / 3 for _ in range(8))

        def layers(self, x):
            for weight in self.weights:
                x = (x @ weight).sin()
            return x

        def forward(self, x):
            return checkpoint(self.layers, x, use_reentrant=False, context_fn=policy).mean()

    def matmul_flops(call):
        with torch.profiler.profile(with_flops=True) as profile:
            gradients(call, model, x)
        return sum(event.flops for event in profile.events() if "mm" in event.name)

    model, x = Selective(), torch.randn(512, 8)
    options = {"memory_budget": "min", "strict": True}
    call = (
        graphopt.optimize_module(model, x, options=options) if is_module else planned(model, "min")
    )
    expect_like(call, model, model, x)
    assert matmul_flops(call) == matmul_flops(lambda x: model.layers(x).mean())


def test_a_mean_loss_in_float16_does_not_overflow_in_chunks():
    def loss(x):
        return F.cross_entropy(model(x), torch.arange(len(x)) % 64)

    model, x = nn.Linear(4, 64).half(), 2000 * torch.randn(2048, 4).half()
    call = planned(loss, "min")
    assert peak_of(call, model, x) < 0.5 * peak_of(loss, model, x)
    exact = F.cross_entropy(model(x).float(), torch.arange(len(x)) % 64)
    torch.testing.assert_close(call(x).float(), exact, rtol=1e-2, atol=0)


def test_it_warns_of_what_it_cannot_count():
    def routed(x):
        return model(x[x[:, 0] > 0]).sin().sum()

    model, x = nn.Linear(8, 8), torch.randn(64, 8)
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        pytest.warns(UserWarning, match="memory_budget may be exceeded"),
    ):
        expect_like(planned(routed, "min"), routed, model, x)
    with pytest.warns(UserWarning, match="may exceed its memory_budget"):
        graphopt.optimize_module(nn.LSTM(8, 8), x, options={"memory_budget": "1kB"})


def test_logits_that_are_returned_beside_the_loss_still_gain():
    def both(ids):
        logits = model.logits(ids)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten()), logits

    def loss_of(call):
        return lambda ids: (results := call(ids))[0] + results[1][0, 0, 0]

    model, x = Language(), tokens()
    call = loss_of(planned(both, "min"))
    assert peak_of(call, model, x) < 0.55 * peak_of(loss_of(both), model, x)
    expect_like(call, loss_of(both), model, x)


@pytest.mark.parametrize(("rows", "is_apart"), [(64, True), (4, False)])
def test_a_sum_stays_apart_from_an_early_matmul_with_large_factors(rows, is_apart, tmp_path):
    (tmp_path / "pair.txt").write_text(f"""graphopt 1 post_grad
      forward(a: f32[8, {rows}], b: f32[{rows}, 8], w: f32[8, 8] @parameter) {{
        y = cumsum(w, 0)  return y }}
      backward(a: f32[8, {rows}], b: f32[{rows}, 8], dy: f32[8, 8]) {{
        early = mm(a, b)  late = cumsum(dy, 0)  dw = add(early, late)  return None, None, dw }}
      saved a -> a  saved b -> b  tangents(dy)""")
    settings = ("--set=memory_budget=1GB", "--set=assume_fusion=true", "--set=passes=plan_memory")
    run = run_command("opt", tmp_path / "pair.txt", *settings, "--check", "--remarks")
    assert ("the sum stays apart" in run.stdout + run.stderr) == is_apart


def test_a_retained_graph_and_a_refilled_input_do_no_harm():
    model, x = Residual(), torch.randn(8, 16, 32, 32)
    expected = gradients(lambda x: model(x.sin()), model, x)[1:]
    loss = planned(lambda x: model(x.sin()), "min")(x)
    x.zero_()
    for retains in (True, False):
        found = torch.autograd.grad(loss, list(model.parameters()), retain_graph=retains)
        torch.testing.assert_close(list(found), expected, rtol=1e-3, atol=1e-5)


def test_nothing_is_recomputed_from_a_teacher_that_may_change_before_the_backward():
    def loss(x):
        with torch.no_grad():
            made = teacher(x)
        return model(made).square().mean()

    teacher = nn.Linear(4, 256)
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU())
    x = torch.randn(512, 4)
    expected = gradients(loss, model, x)[1:]
    result = planned(loss, "min")(x)
    teacher.weight.data.zero_()  # As with a fused optimizer, autograd cannot tell.
    found = torch.autograd.grad(result, list(model.parameters()))
    torch.testing.assert_close(list(found), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("autocasts", [False, True])
def test_frozen_layers_that_the_backward_passes_through_are_recomputed(autocasts):
    def loss(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            return frozen(model(x)).sum()

    model, x = nn.Linear(8, 8), torch.randn(1024, 8)
    frozen = nn.Sequential(*(m for _ in range(36) for m in (nn.Linear(8, 8), nn.GELU())))
    frozen.requires_grad_(False)
    assert peak_of(planned(loss, "min"), model, x) < 0.5 * peak_of(loss, model, x)


def test_fp8_meets_a_budget_with_less_recomputation():
    model, x = Language(layers=8), tokens()
    exact, repeats = gradients(model, model, x), []
    budget = 0.22 * peak_of(model, model, x)
    for options in ({}, {"activation_quantization": {"size_in_mb": 0}}):
        call = planned(model, round(budget), **options)
        assert peak_of(call, model, x) <= 1.05 * budget
        with torch.profiler.profile(with_flops=True) as profile:
            found = gradients(call, model, x)
        repeats.append(sum(event.flops for event in profile.events() if "mm" in event.name))
    assert repeats[1] < repeats[0]
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    assert 1e-4 < max(errors) < 0.1


def test_optimize_module_keeps_to_it_and_leaves_unused_results_out():
    class Both(Language):
        def forward(self, ids):
            return super().forward(ids), self.head(self.table(ids))

    model, x = Both(), tokens()
    model.head = nn.Linear(32, 2)
    optimized = graphopt.optimize_module(model, x, options={"memory_budget": "4MB", "strict": True})
    assert peak_of(lambda x: optimized(x)[0], model, x) <= 1.05 * 4e6
    expect_like(lambda x: optimized(x)[0], lambda x: model(x)[0], model, x)
    assert model.head.weight.grad is None
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(optimized(x)[0], model.table.weight, create_graph=True)
    with torch.no_grad():
        torch.testing.assert_close(optimized(x), model(x))


@pytest.mark.parametrize("training", [True, False])
def test_a_program_keeps_to_it(training):
    model, x = Language(), tokens()
    program = graphopt.capture(model, x, training=training)
    options = {"memory_budget": "3MB", "training": not training}
    results = callable_like(graphopt.optimize(program, options), [x])

    def call(x):
        return results(x)[0]

    assert peak_of(call, model, x) <= 1.05 * 3e6
    expect_like(call, model, model, x)


def test_a_budget_that_cannot_be_met_raises_with_the_least():
    model, x = Language(layers=1), tokens()
    options = {"memory_budget": "10kB"}
    with pytest.raises(ValueError, match=r"the least that can is .*That peak comes at") as error:
        graphopt.optimize_module(model, x, options=options)
    with pytest.raises(Exception, match="memory_budget 10kB cannot be met"):
        torch.compile(model, backend="graphopt_eager", options=options)(x)
    least = re.search(r"can is (\S+),", str(error.value))[1]
    graphopt.optimize_module(model, x, options={"memory_budget": least})
    with pytest.raises(ValueError, match="expected a size such as 600MB"):
        graphopt.optimize_module(model, x, options={"memory_budget": "6 gigs"})


def test_the_command_checks_and_explains_a_plan(tmp_path):
    graphopt.capture(Language(layers=2), tokens(4, 16)).save(tmp_path / "model.json")
    command = ("opt", tmp_path / "model.json", "-o", tmp_path / "pair.json", "--training")
    files = ("--artifacts", tmp_path / "art", "--stats", tmp_path / "stats.json")
    run_command(*command, "--set=memory_budget=60%", "--check", *files)
    figures = json.loads((tmp_path / "stats.json").read_text())
    assert 0 < figures["peak_bytes_after"] <= 0.6 * figures["peak_bytes_before"]
    summary = run_command(*command, "--set=memory_budget=min", "--check", *files)
    assert re.search(r"planned peak of the step: [\d.]+[kM]B -> [\d.]+kB", summary.stderr)
    assert "the backward makes it again" in explain(tmp_path / "art", "blocks.0.up")
    remarks = map(json.loads, (tmp_path / "art/remarks.jsonl").read_text().splitlines())
    assert any("the step peaks at" in remark.get("message", "") for remark in remarks)
    assert "the least that can is" in error_of(*command, "--set=memory_budget=1kB")


def test_a_graph_without_a_backward_leaves_the_allocator_alone(monkeypatch):
    calls = []
    monkeypatch.setattr("graphopt._backends.return_freed_tensors", lambda: calls.append(1))
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    with torch.no_grad():
        planned(model, "min")(x)
    assert not calls
    planned(model, "min")(x)
    assert calls


def test_the_process_returns_what_the_plan_frees():
    script = """
import re, torch, build_tree, graphopt
from budgets import Language, tokens
resident = lambda key: int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
model, x = Language(), tokens(64, 256)
call = graphopt.optimize_module(model, x, options={"memory_budget": "60MB"})
call(x).backward()
before = resident("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
call(x).backward()
print(resident("VmHWM") - before)
"""
    paths = [build_tree.REPOSITORY / "tools", build_tree.REPOSITORY / "tests/python"]
    prefix = f"import sys; sys.path[:0] = {list(map(str, paths))}"
    run = subprocess.run(
        [sys.executable, "-c", prefix + script], capture_output=True, text=True, check=True
    )
    assert 30e6 < int(run.stdout.split()[-1]) * 1024 <= 1.05 * 60e6


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (lambda: nn.Conv2d(8, 8, 3), torch.float64),
        (lambda: nn.Conv2d(3, 3, 3), torch.float32),
        (lambda: nn.Conv2d(8, 8, 7, groups=8), torch.float32),
        (lambda: nn.ConvTranspose2d(8, 8, 2, stride=2), torch.float32),
    ],
)
def test_what_a_convolution_allocates_for_itself_counts(layer, dtype):
    def step(x):
        return model(x).sum()

    model = nn.Sequential(layer(), nn.Tanh(), layer(), nn.Tanh()).to(dtype)
    x = torch.randn(2, model[0].in_channels, 128, 128, dtype=dtype)
    with pytest.raises(Exception, match="the least that can is") as error:
        planned(step, "1kB")(x)
    least = float(str(error.value).partition("can is ")[2].partition("MB")[0]) * 1e6
    assert peak_of(planned(step, "min"), model, x) <= 1.05 * least
