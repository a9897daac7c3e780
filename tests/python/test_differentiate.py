"""Pairs that graphopt differentiates itself behave like eager PyTorch and its autograd."""

import json

import pytest
import torch
import torch.nn.functional as F

import graphopt
from support import read_json, round_trip, run_command
from workloads.agreement import expect_agreement
from workloads.families import FAMILIES
from workloads.hazards import CASES
from workloads.models import MODELS
from workloads.recommenders import RECOMMENDERS

TRAINING = {"training": True, "verify_each": True}
ALWAYS = TRAINING | {"profit": "always"}
WORKLOADS = MODELS | FAMILIES | RECOMMENDERS


@pytest.mark.parametrize("options", [TRAINING, ALWAYS], ids=["estimate", "always"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_model_has_pytorchs_gradients(name, options):
    expect_agreement(WORKLOADS[name], round_trip(options))


@pytest.mark.parametrize("name", [*MODELS, "llama", "bert"])
def test_model_with_a_symbolic_batch(name):
    def rewrite(function, inputs):
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        return round_trip(ALWAYS)(function, inputs)

    expect_agreement(WORKLOADS[name], rewrite, resize=True)


def with_gradients(build):
    """Each floating input gets one, through a copy that the case may write to."""

    def rebuilt():
        function, inputs = build()
        if isinstance(function, torch.nn.Module):
            return function, inputs
        leaves = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in inputs)
        return lambda *xs: function(*(x.clone() for x in xs)), leaves

    return rebuilt


def has_gradients(name):
    try:
        expect_agreement(with_gradients(CASES[name]), lambda function, _: function)
    except (RuntimeError, AssertionError):  # Autograd refuses one of its writes.
        return False
    function, inputs = with_gradients(CASES[name])()
    return any(y.requires_grad for y in torch.utils._pytree.tree_leaves(function(*inputs)))


@pytest.mark.parametrize("name", filter(has_gradients, CASES))
def test_hazard_has_pytorchs_gradients(name):
    expect_agreement(with_gradients(CASES[name]), round_trip(ALWAYS))


def fill_columns(x, w, _state):
    out = x.new_zeros(4, 3)
    for i in range(3):
        out[:, i] = (x * w[i]).sum(1)
    return out


def write_through_views(x, w, _state):
    h = x * w
    early, corner = h[1:].t(), h.view(-1)[2:9].unsqueeze(0)
    corner.mul_(3)
    h[0] += w[1]
    return early + 1, h


def write_to_indices(x, w, _state):
    h = x + w
    h[[0, 2]] = w[1].exp()
    return F.leaky_relu(h, inplace=True)


def write_that_autograd_misses(x, w, _state):
    h = x + w
    with torch.no_grad():
        h.mul_(2)
    h.detach()[0].add_(1)
    return h.sin()


def read_then_update_state(x, w, state):
    before = (x * state.clone()).sin()
    state.mul_(0.5).add_(x.detach())
    return before * w + state, state[1]


def write_to_a_piece(x, w, state):
    first, second = state.clone().chunk(2)
    second.add_(1)
    state.unbind(1)[2].zero_()
    return torch.cat([second, first]) * x * w


def mixed_modes(x, w, _state):
    with torch.autocast("cpu", torch.bfloat16):
        h = F.linear(x, w).relu()
    with torch.no_grad():
        gate = x.sigmoid()
    return h.float() * gate, gate, w.floor()


@pytest.mark.parametrize(
    "function",
    [
        fill_columns,
        write_through_views,
        write_to_indices,
        write_that_autograd_misses,
        read_then_update_state,
        write_to_a_piece,
        mixed_modes,
    ],
)
def test_program_with_writes_and_modes(function):
    def build():
        x, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
        return function, (x, w, torch.randn(4, 4))

    expect_agreement(build, round_trip(ALWAYS), autocast=function is mixed_modes)


def test_dropout_sends_gradients_through_its_own_mask():
    x = torch.ones(16, 20, requires_grad=True)
    pair = graphopt.optimize(graphopt.capture(lambda x: F.dropout(x, 0.5), (x,)), TRAINING)
    assert "u8[2, 20]" in str(pair)
    (y,) = pair.to_fx()(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert 0.3 < (y == 0).float().mean() < 0.7


def test_op_without_a_rule_is_named_with_its_line():
    x = torch.rand(3, requires_grad=True)
    with pytest.raises(ValueError, match=r"node '\w+' \(.*test_differentiate.py:\d+\).*lgamma"):
        graphopt.optimize(graphopt.capture(lambda x: torch.lgamma(x * 2), (x,)), TRAINING)
    expect_agreement(lambda: (lambda x: x * torch.lgamma(x.detach()), (x,)), round_trip(TRAINING))


def heads_on_a_trunk(x, trunk, *heads):
    """Each head has an infinite derivative where its weight is zero."""
    return [((x @ trunk) * head).abs().sqrt() for head in heads]


@pytest.mark.parametrize("captured_as_pair", [False, True])
@pytest.mark.parametrize("used", [[0], [1, 3]])
def test_results_that_the_loss_leaves_out_send_nothing_back(used, captured_as_pair):
    weights = [torch.randn(4, 4), *torch.randn(4, 4)]
    weights[3].zero_()
    inputs = torch.randn(2, 4), *(weight.clone().requires_grad_() for weight in weights)
    options = ALWAYS | {"max_memory_growth": 10}
    pair = round_trip(options, training=captured_as_pair)(heads_on_a_trunk, inputs)

    def gradients(function):
        results = function(*inputs)
        loss = sum(results[i].sum() for i in used)
        return torch.autograd.grad(loss, inputs[1:], allow_unused=True)

    torch.testing.assert_close(gradients(pair), gradients(heads_on_a_trunk))


def test_strides_are_eagers_where_the_traced_ones_differ():
    def build():
        y, v = torch.randn(2, 4, 1, 1), torch.randn(3, 1)
        return lambda y, v: y.permute(0, 2, 3, 1) * v, (y.requires_grad_(), v.requires_grad_())

    expect_agreement(build, round_trip(TRAINING))


def test_captured_pair_takes_the_option_too():
    expect_agreement(MODELS["mmoe"], round_trip(ALWAYS, training=True))


def test_backends_refuse_the_option():
    with pytest.raises(RuntimeError, match="'training' is for captured programs"):
        torch.compile(F.relu, backend="graphopt_eager", options=TRAINING)(torch.ones(1))


@pytest.mark.parametrize("name", ["towers", "llama", "resnet"])
def test_command_checks_gradients(name, tmp_path):
    source, result = tmp_path / "model.json", tmp_path / "pair.json"
    graphopt.capture(*WORKLOADS[name]()).save(source)
    log = run_command("opt", source, "-o", result, "--training", "--check").stderr
    assert "check: passed" in log

    pair = read_json(result)
    gradients = pair["backward"]["nodes"][-1]["args"][0]
    last = max(i for i, gradient in enumerate(gradients) if gradient)
    wrong = {"name": "wrong", "op": "call_method", "target": "neg", "args": [gradients[last]]}
    pair["backward"]["nodes"].insert(-1, wrong)
    gradients[last] = {"node": "wrong"}
    result.write_text(json.dumps(pair))
    with pytest.raises(AssertionError, match="the gradient of input"):
        run_command("check", source, result)
