"""The smallest form of each fault that generated programs or OpInfo's samples have found."""

import json

import pytest
import torch

import graphopt
from explaining import error_of
from graphopt import _core
from support import run_command


def optimized(text, tmp_path, *flags):
    source, result = tmp_path / "graph.txt", tmp_path / "out.json"
    source.write_text(text)
    log = run_command("opt", source, "-o", result, "--check", "--set=profit=always", *flags).stderr
    return result, log


def run(text, tmp_path, *inputs):
    """For a test that judges the values itself, where the evaluator may not."""
    return graphopt.load(optimized(text, tmp_path, "--allow-unchecked")[0]).to_fx()(*inputs)


def test_batch_norms_still_take_an_empty_batch(tmp_path):
    text = """graph(x: f32[n, 2], m: f32[2], v: f32[2], p: f32[2], q: f32[2]) {
      a = torch.nn.functional.batch_norm(x, m, v, training=True)
      b = torch.nn.functional.batch_norm(x, p, q, training=True)
      return a, b
    }"""
    statistics = [torch.ones(2) for _ in range(4)]
    assert [y.shape for y in run(text, tmp_path, torch.ones(0, 2), *statistics)] == [(0, 2)] * 2
    assert torch.stack(statistics).eq(1).all()


def test_contiguous_still_shares_storage_with_one_row(tmp_path):
    text = "graph(x: f32[n, 3]) { t = .t(x)  c = .contiguous(t)  y = .add_(c, 1)  return y }"
    run(text, tmp_path, x := torch.zeros(1, 3))
    assert x.eq(1).all()


def test_an_empty_dropout_under_no_grad_still_returns_its_input(tmp_path):
    text = "graph(x: f32[n] grad) { y = dropout(x, 0.5, True) @no_grad  return y }"
    assert run(text, tmp_path, torch.zeros(0, requires_grad=True))[0].requires_grad


def test_a_mask_can_still_be_dropped_whole(tmp_path):
    text = "graph(x: bool[2]) { y = dropout(x, 1.0, True)  return y }"
    assert not run(text, tmp_path, torch.ones(2, dtype=torch.bool))[0].any()


def test_autocast_keeps_the_order_of_a_gapped_operand(tmp_path):
    text = "graph(x: f32[3, 3]{1, 6}, w: f32[1]) { y = prelu(x, w) @autocast(bf16)  return y }"
    assert "y: bf16[3, 3]{1, 3}" in run_command("print", optimized(text, tmp_path)[0]).stdout


def test_empty_vectors_are_joined_on_any_axis(tmp_path):
    text = "graph(x: f32[0], y: f32[0]) { z = torch.cat([x, y], 1)  return z }"
    assert run(text, tmp_path, torch.ones(0), torch.ones(0))[0].shape == (0,)


def test_comparisons_of_a_stale_piece_do_not_wake_autograd(tmp_path):
    text = """graph(x: f32[2, 3] grad) {
      a, b = unbind(x, 0)
      c = .fill_(a, 0.5) @no_grad
      p = gt(b, 0.1)
      q = gt(b, 0.1)
      return p, q
    }"""
    assert all(y.all() for y in run(text, tmp_path, torch.ones(2, 3, requires_grad=True)))


def test_the_check_sees_a_buffer_gain_its_gradient(tmp_path):
    text = """graph(x: f32[2] grad) {
      y = .new_zeros(x, [2, 2])
      s = operator.setitem(y, 0, x)
      return y
    }"""
    assert "check: passed" in optimized(text, tmp_path)[1]


def test_the_check_lets_narrow_tangents_add_up_before_their_cast(tmp_path):
    text = """graph(x: f32[8, 8] grad) {
      a = .to(x, torch.bfloat16)
      b = .to(x, torch.bfloat16)
      y = add(a, a)
      return y, b
    }"""
    assert "check: passed" in optimized(text, tmp_path, "--training")[1]


def test_the_check_gives_no_gradient_to_a_detached_buffer(tmp_path):
    text = (
        "graph(x: f32[3], w: f32[3] grad) { h = neg(x)  s = .add_(h, w)  y = .detach(s)  return y }"
    )
    assert "check: passed" in optimized(text, tmp_path)[1]


def test_packing_updates_the_strides_of_its_members_views(tmp_path):
    text = """graph(x: f32[4, 2], y: f32[4, 2], u: f32[1, 2]{1, 1} @parameter,
                    v: f32[1, 2]{1, 1} @parameter) {
      s = permute(u, [1, 0])
      t = permute(v, [1, 0])
      a = mm(x, s)
      b = mm(y, t)
      return a, b
    }"""
    flags = ("--set=pack_weights=true", "--set=verify_each=true")
    assert "members" in optimized(text, tmp_path, *flags)[0].read_text()


def test_a_table_in_the_former_place_is_still_renormalized(tmp_path):
    text = """graph(table: f32[1, 4], ids: i64[1, 1]) {
      before = neg(table)
      bag = torch.nn.functional.embedding_bag(table, ids, max_norm=1.0)
      after = neg(table)
      total = add(before, after)
      return total
    }"""
    with pytest.warns(UserWarning, match="order"):
        (total,) = run(text, tmp_path, torch.ones(1, 4), torch.zeros(1, 1, dtype=torch.int64))
    torch.testing.assert_close(total, torch.full((1, 4), -1.5))


@pytest.mark.parametrize("until", ["pre_grad", "post_grad"])
def test_a_second_run_finds_nothing_in_decomposed_products(until, tmp_path):
    text = """graph(x: f32[3, 4], y: f32[3, 4], u: f32[4, 1], v: f32[4, 1]) {
      a = mm(x, u)
      b = torch.matmul(y, v)
      return a, b
    }"""
    flags = ("--until", until, "--set=batch_matmul=false")
    result, log = optimized(text, tmp_path, *flags)
    first = result.read_text()
    assert "decompose_matmul" in log
    assert "without settling" not in log
    assert json.loads(optimized(first, tmp_path, *flags)[0].read_text()) == json.loads(first)


def test_a_product_with_a_column_may_still_be_written_under_autograd(tmp_path):
    text = """graph(x: f32[3, 16, 64], w: f32[3, 64, 1], p: f32[1] grad) {
      y = bmm(x, w) @no_grad
      s = sin(y)
      z = .mul_(y, p)
      return z, s
    }"""
    inputs = torch.ones(3, 16, 64), torch.ones(3, 64, 1), torch.ones(1, requires_grad=True)
    assert run(text, tmp_path, *inputs)[0].eq(64).all()


def test_an_empty_dropout_leaves_its_input_a_leaf(tmp_path):
    text = "graph(x: f32[n] grad) { y = dropout(x, 0.5, True)  return y }"
    run(text, tmp_path, x := torch.zeros(0, requires_grad=True))
    assert x.is_leaf


def test_a_unit_axis_of_one_einsum_tips_the_layout_of_the_next(tmp_path):
    text = """graph(x: f32[4, 1, 3], u: f32[3, 3], v: f32[1, 3]) {
      h = torch.einsum("...i,ij->j...", x, u)
      y = torch.einsum("...i,ij->j...", h, v)
      return y
    }"""
    x, u, v = torch.ones(4, 1, 3), torch.ones(3, 3), torch.ones(1, 3)
    expected = torch.einsum("...i,ij->j...", torch.einsum("...i,ij->j...", x, u), v)
    assert run(text, tmp_path, x, u, v)[0].stride() == expected.stride()


def test_a_unit_axis_tips_no_layout_behind_a_hidden_gradient(tmp_path):
    text = """graph(x: f32[5, 1]{6, 1}, p: f32[5, 1] grad, w: f32[1, 4] grad) {
      a = .add_(x, p)
      y = torch.einsum("...i,ij->j...", x, w)
      return y
    }"""
    assert "check: passed" in optimized(text, tmp_path)[1]


UNSETTLED = {
    "a returned product of frozen weights": (
        "graph(u: f32[1, 4] @parameter, v: f32[4, 3] @parameter) { y = mm(u, v)  return y }",
        ["--until=pre_grad", "--set=assume_folding=true", "--set=profit=estimate"],
    ),
    "a doubt that lowering ends": (
        """graph(x: f32[2, 3], p: f32[2] grad) {
          s = select(x, 1, 0)
          c = .contiguous(s)
          a = .add_(c, p)
          v = .view(x, [2, 3])
          y = exp(v)
          return a, y
        }""",
        [],
    ),
    "calls that the tape copied": (
        """symbol n(min=2, example=11)
        graph(x: f32[n, 4], k: f32[2, n], l: f32[2, n], y: f32[n], w: f32[4] grad) {
          p, q = split(x, 2, 1)
          s = permute(p, [1, 0])
          t = permute(q, [1, 0])
          a = torch.nn.functional.scaled_dot_product_attention(s, k, s)
          z = .copy_(s, y)
          b = torch.nn.functional.scaled_dot_product_attention(t, l, t)
          e = exp(w)
          return a, b, e
        }""",
        ["--training"],
    ),
    "a unit axis's stride, after a write gave a gradient": (
        """graph(x: f32[5, 3, 2] grad, p: f32[1] grad, q: f32[1] grad) {
          u, v = split(x, 1, 2)
          d = detach(u)
          t = permute(d, [2, 1, 0])
          a = .mul_(t, p)  b = .mul_(t, 0.5)  c = .mul_(t, q)
          a1 = add(a, 0)  b1 = add(b, 0)  c1 = add(c, 0)
          a2 = permute(a1, [1, 2, 0])  b2 = permute(b1, [1, 2, 0])  c2 = permute(c1, [1, 2, 0])
          s = add(a2, b2)
          y = add(s, c2)
          return y
        }""",
        ["--until=pre_grad"],
    ),
    "attention prepared for an operand that cannot be stored in FP8": (
        """graph(q: f32[3, 4, 1, 4] grad, k: f32[3, 4, 1, 4]{0, 4, 4, 1}) {
          y = scaled_dot_product_attention(q, k, k)
          return y
        }""",
        [
            "--training",
            "--set=profit=always",
            "--set=activation_quantization.size_in_mb=0",
            "--set=activation_quantization.repeat_attention=true",
        ],
    ),
}


@pytest.mark.parametrize("case", UNSETTLED)
def test_a_second_run_changes_nothing(case, tmp_path):
    text, flags = UNSETTLED[case]
    first = optimized(text, tmp_path, *flags)[0].read_text()
    assert json.loads(optimized(first, tmp_path, *flags)[0].read_text()) == json.loads(first)


def test_a_roll_keeps_its_symbolic_length_and_takes_an_empty_tensor(tmp_path):
    text = "graph(x: f32[n, 2]) { r = .roll(x, 1, 0)  y = add(r, x)  z = .roll(y, 1)  return z }"
    for x in (torch.ones(0, 2), torch.randn(3, 2)):
        torch.testing.assert_close(run(text, tmp_path, x), ((x.roll(1, 0) + x).roll(1),))


def test_a_cat_of_columns_is_still_contiguous_with_one_row(tmp_path):
    text = """graph(x: f32[n, 2, 2]) {
      s = sin(x)  a, b = unbind(s, 2)  c = cat([a, b], 0)  y = relu(c)  return y }"""
    assert run(text, tmp_path, torch.ones(1, 2, 2))[0].is_contiguous()


def test_a_batch_norm_of_a_transpose_has_the_kernels_strides_and_not_the_tracers():
    class Pair(torch.nn.ModuleList):
        def forward(self, x, y):
            return self[0](x).tanh(), self[1](y).tanh()

    model = Pair(torch.nn.BatchNorm1d(4, affine=False) for _ in range(2))
    inputs = torch.randn(4, 4).T, torch.randn(4, 4)
    fast = graphopt.optimize_module(model, inputs, options={"profit": "always"})
    assert fast(*inputs)[0].stride() == model(*inputs)[0].stride()


@pytest.mark.filterwarnings("ignore:graphopt changed nothing")
def test_a_view_under_no_grad_needs_no_memory_plan():
    model, x = torch.nn.Flatten(), torch.randn(2, 3, 4, requires_grad=True)
    with torch.no_grad():
        fast = graphopt.optimize_module(model, x, options={"memory_budget": "min"})
        assert fast(x).requires_grad == model(x).requires_grad


def test_a_write_to_one_row_of_an_expanded_input_is_not_differentiated(tmp_path):
    (tmp_path / "graph.txt").write_text("""graph(x: f32[3, 4]{0, 1}, w: f32[4] grad) {
      row = select(x, 0, 1)  z = .add_(row, 1)  y = mul(x, w)  return y }""")
    assert "a part of an expanded tensor" in error_of("opt", tmp_path / "graph.txt", "--training")


def test_a_dropout_of_nothing_is_its_input_in_a_pair_too(tmp_path):
    text = "graph(x: f32[0] grad) { y = dropout(x, 0.5, True) @no_grad  return y }"
    result, _ = optimized(text, tmp_path, "--training", "--allow-unchecked")
    assert graphopt.load(result).to_fx()(torch.ones(0, requires_grad=True))[0].requires_grad


@pytest.mark.parametrize(
    "optimize",
    [
        lambda model, x: graphopt.optimize_module(model, x, options={"memory_budget": "min"}),
        lambda model, _: torch.compile(model, backend="graphopt_eager"),
        lambda model, x: graphopt.capture(model, (x,), training=True).to_fx(),
    ],
    ids=["budget", "backend", "capture"],
)
def test_two_equal_results_stay_two_tensors(optimize):
    class Twice(torch.nn.Module):
        def forward(self, x):
            return torch.layer_norm(x, [3]), torch.layer_norm(x, [3])

    x = torch.randn(4, 3, requires_grad=True)
    a, b = optimize(Twice(), x)(x)
    assert a.data_ptr() != b.data_ptr()


def test_a_view_keeps_the_stride_of_a_last_axis_of_length_one(tmp_path):
    text = """graph(x: f32[2, 1]{1, 2}, w: f32[1, 2]) {
      y = torch.einsum("ai,ij->aj", x, w)  return y }"""
    x, w = torch.randn(1, 2).T, torch.randn(1, 2)
    assert run(text, tmp_path, x, w)[0].stride() == torch.einsum("ai,ij->aj", x, w).stride()


def test_a_batch_of_one_row_is_not_taken_for_channels_last(tmp_path):
    text = """graph(x: f32[n, 4, 1, 2]{1, n, 4*n, 4*n}) {
      a, b = split(x, 1, -1)  c = neg(a)  d = neg(b)  y = stack([d, c], 3)  return y }"""
    x = torch.empty_strided((1, 4, 1, 2), (1, 1, 4, 4)).normal_()
    expected = torch.stack([-each for each in reversed(x.split(1, -1))], 3)
    assert run(text, tmp_path, x)[0].squeeze().stride() == expected.squeeze().stride()


def test_gelus_that_share_a_gradient_do_not_broadcast_it(tmp_path):
    text = """graph(g: f32[3, 5], x: f32[3, 5], y: f32[3, 5]) {
      a = aten.gelu_backward(g, x)  b = aten.gelu_backward(g, y)  return a, b }"""
    g, *xs = torch.randn(3, 3, 5)
    expected = [torch.ops.aten.gelu_backward(g, x) for x in xs]
    torch.testing.assert_close(list(run(text, tmp_path, g, *xs)), expected)


@pytest.mark.parametrize(
    "name",
    """mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits""".split(),
)
@pytest.mark.parametrize("x_strides", [(4, 1), (1, 3), (0, 1)])
@pytest.mark.parametrize("y_strides", [(4, 1), (1, 3)])
def test_unreduced_losses_have_eagers_layout(name, x_strides, y_strides, tmp_path):
    x, y = (torch.rand(12).as_strided((3, 4), each) for each in (x_strides, y_strides))
    text = f"""graph(x: f32[3, 4]{{{x_strides[0]}, {x_strides[1]}}} grad,
                     y: f32[3, 4]{{{y_strides[0]}, {y_strides[1]}}}) {{
      z = torch.nn.functional.{name}(x, y, reduction="none")  return z }}"""
    pair = graphopt.load(optimized(text, tmp_path, "--training")[0]).to_fx()
    expected = getattr(torch.nn.functional, name)(x, y, reduction="none")
    torch.testing.assert_close(pair(x.requires_grad_(), y)[0], expected, check_stride=True)


def test_an_instance_norm_takes_an_empty_batch_in_a_pair(tmp_path):
    text = "graph(x: f32[n, 3, 5] grad) { y = torch.nn.functional.instance_norm(x)  return y }"
    pair = graphopt.load(optimized(text, tmp_path, "--training")[0]).to_fx()
    for rows in (0, 2):
        x = torch.randn(rows, 3, 5, requires_grad=True)
        torch.testing.assert_close(pair(x)[0], torch.nn.functional.instance_norm(x))


def test_an_unknown_write_gives_a_gradient_to_one_sibling_only(tmp_path):
    text = """graph(w: f32[3] grad, x: f32[3], y: f32[3]) {
      a = neg(x)  b = neg(y)  u = torch.special.i0e(w)  z = operator.iadd(a, u)
      c = tanh(a)  d = tanh(b)  return c, d }"""
    results = run(text, tmp_path, torch.ones(3, requires_grad=True), torch.ones(3), torch.ones(3))
    assert [each.requires_grad for each in results] == [True, False]


def test_contiguous_under_no_grad_returns_a_single_row_itself(tmp_path):
    text = """graph(x: f32[n, 4] grad) {
      a = select(x, 1, 0)  b = .contiguous(a) @no_grad  y = neg(b)  return y }"""
    for rows in (1, 2):
        assert run(text, tmp_path, torch.ones(rows, 4, requires_grad=True))[0].requires_grad == (
            rows == 1
        )


def test_a_legalized_graph_without_calls_passes_its_check(tmp_path):
    text = "graph(x: f32[3] grad) { y = neg(x)  return x }"
    assert (
        "check: passed" in optimized(text, tmp_path, "--legalize=core_aten", "--until=pre_grad")[1]
    )


def test_a_second_run_credits_its_own_input_for_the_first_runs_batch(tmp_path):
    layers = range(4)
    inputs = ", ".join(f"x{i}: f32[2, 3], w{i}: f32[3] grad, b{i}: f32[3] grad" for i in layers)
    calls = " ".join(f"y{i} = layer_norm(x{i}, [3], w{i}, b{i})" for i in layers)
    text = f"graph({inputs}) {{ {calls} y = stack([y0, y1, y2, y3])  return y }}"
    first = optimized(text, tmp_path, "--until=pre_grad", "--set=merge_vectors=false")[0]
    trial = _core.Context([]).try_rewrite(
        first.read_text(), [("profit", "always"), ("training", "true")]
    )
    assert trial.flaws() == []


def test_a_backward_follows_the_layout_of_a_saved_value():
    text = """graph(x: f32[4, 4, 1] grad, w: f32[1, 2, 2, 2] grad) {
      a = neg(x)  b = unsqueeze(a, 0)  c = permute(b, [0, 3, 1, 2])  d = aten.slice(c, 3, 3, 4)
      e = relu_(d)  y = torch.nn.functional.conv_transpose2d(e, w, None, 2)  return y }"""
    context = _core.Context([])
    pair = context.try_rewrite(text, [("passes", "differentiate")]).graph()
    assert context.try_rewrite(pair, []).differences() == []


def test_a_group_norm_takes_an_empty_input_of_any_dtype(tmp_path):
    text = "graph(x: bool[0, 4]) { y = torch.nn.functional.group_norm(x, 2)  return y }"
    x = torch.zeros(0, 4, dtype=torch.bool)
    torch.testing.assert_close(run(text, tmp_path, x)[0], torch.nn.functional.group_norm(x, 2))


def test_an_untyped_view_of_a_written_input_stays_one_when_legalized(tmp_path):
    text = "graph(x: f32[n, 4]) { a = .mul_(x, x)  y = aten.squeeze.dims(x, [0])  return y }"
    result, _ = optimized(text, tmp_path, "--legalize=core_aten", "--until=pre_grad")
    (y,) = graphopt.load(result).to_fx()(x := torch.full((1, 4), 3.0))
    assert (y.tolist(), y.data_ptr()) == ([9.0] * 4, x.data_ptr())
