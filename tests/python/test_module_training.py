"""`optimize_module`: training on packs reaches the original's weights, or says what differs."""

import copy
import functools
import io
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map_only

import graphopt
from modules import Heads, Tasks, assert_close, gradients, optimized, rows
from workloads.agreement import tensor_leaves
from workloads.idioms import IDIOMS
from workloads.models import MODELS
from workloads.recommenders import RECOMMENDERS

STEPS = 100
WORKLOADS = {**MODELS, **IDIOMS, **{name: RECOMMENDERS[name] for name in ("multi_gate", "fibinet")}}


def batches(name):
    """A few full ones and a short one. Doubles keep rounding from growing into a difference."""
    if name in RECOMMENDERS:
        made = [WORKLOADS[name]()[1] for _ in range(3)]
        made.append(tree_map_only(torch.Tensor, lambda x: x[:7], made[0]))
    else:
        made = [WORKLOADS[name](batch=count)[1] for count in (8, 8, 8, 3)]
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, made)


def loss_of(result):
    return sum((tensor - 0.3).square().mean() for tensor in tensor_leaves(result))


def train(build, data):
    def start():
        model = build()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    (model, optimizer, schedule), evaluations = (parts := start()), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model(*data[step % len(data)])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            with torch.no_grad():
                evaluations.append(loss_of(model.eval()(*data[0])))
            model.train()
        if step == STEPS // 2:
            torch.save([part.state_dict() for part in parts], file := io.BytesIO())
            model, optimizer, schedule = parts = start()
            for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
                part.load_state_dict(state)
    return model.state_dict(), evaluations


@pytest.fixture
def _doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_doubles")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_whole_run_reaches_the_originals_weights(name):
    model, data = WORKLOADS[name]()[0], batches(name)
    for bag in getattr(model, "bags", ()):
        bag.sparse = False  # AdamW takes no sparse gradients.
    want = train(lambda: copy.deepcopy(model), data)
    assert_close(train(lambda: optimized(model, data[0]), data), want, 1e-7)


def steps(model, optimizer, count=3):
    for x in torch.randn(count, 5, 8, generator=torch.Generator().manual_seed(0)):

        def closure(x=x):
            optimizer.zero_grad()
            (loss := loss_of(model(x))).backward()
            return loss

        optimizer.step(closure)


ELEMENTWISE = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "fused Adam": functools.partial(torch.optim.Adam, fused=True, amsgrad=True),
    "NAdam": torch.optim.NAdam,
    "RMSprop": torch.optim.RMSprop,
    "Adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_optimizer_state_converts_both_ways(kind):
    model, make = Heads(), ELEMENTWISE[kind]
    theirs = make(model.parameters())
    steps(model, theirs)
    ours = optimized(model)
    optimizer = make(ours.parameters())
    ours.load_optimizer_state(optimizer, copy.deepcopy(theirs.state_dict()))
    steps(model, theirs), steps(ours, optimizer)

    plain = ours.unpack()
    again = make(plain.parameters())
    again.load_state_dict(ours.unpack_optimizer_state(optimizer))
    steps(model, theirs), steps(plain, again)
    assert_close(plain.state_dict(), model.state_dict())
    assert_close(again.state_dict()["state"], theirs.state_dict()["state"])


def test_parameter_groups_keep_their_settings():
    def by_name(model):
        biases = [p for name, p in model.named_parameters() if "bias" in name]
        others = [p for name, p in model.named_parameters() if "bias" not in name]
        return torch.optim.AdamW([{"params": biases, "weight_decay": 0}, {"params": others}], 0.1)

    model = Heads()
    ours = optimized(model)
    optimizers = by_name(ours), by_name(model)
    steps(ours, optimizers[0]), steps(model, optimizers[1])
    assert_close(ours.state_dict(), model.state_dict())
    unpacked, want = ours.unpack_optimizer_state(optimizers[0]), optimizers[1].state_dict()
    assert unpacked["param_groups"] == want["param_groups"]
    assert_close(unpacked["state"], want["state"])
    with pytest.raises(ValueError, match="the saved groups have"):
        ours.load_optimizer_state(torch.optim.AdamW(ours.parameters()), want)


def test_an_optimizer_built_before_packing_fails():
    model = Heads()
    optimizer = torch.optim.SGD(model.parameters())
    ours = graphopt.optimize_module(model, rows(), weights="packed")
    with pytest.raises(RuntimeError, match="build the optimizer after"):
        steps(ours, optimizer)


def test_an_optimizer_built_on_slices_fails():
    ours = optimized(Heads())
    with pytest.raises(RuntimeError, match=r"a slice of a pack.*group_by="):
        steps(ours, torch.optim.SGD(ours.heads.parameters()))


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon])
def test_an_optimizer_that_is_not_elementwise_fails(kind):
    model = Heads(bias=False)
    ours = optimized(model)
    with pytest.raises(RuntimeError, match=f"{kind.__name__} is not elementwise.*exclude="):
        steps(ours, kind([p for p in ours.parameters() if p.ndim > 1]))
    assert_close(ours.state_dict(), model.state_dict())
    steps(ours, kind([ours.out.weight]))


def test_parameters_that_reach_no_output_keep_none():
    model = Tasks()
    ours, x = optimized(model), rows()
    assert len(ours.packed_slices()) == 12
    with warnings.catch_warnings(action="error"):
        loss_of(ours(x)).backward(), loss_of(model(x)).backward()
    assert ours.out.weight.grad is None
    assert_close(gradients(ours), gradients(model))


@pytest.mark.parametrize(
    "loss", [lambda m: m(rows())["task0"].sum(), lambda m: m.heads[0](rows()).sum()]
)
def test_a_backward_that_leaves_out_a_member_warns_once(loss):
    ours = optimized(Tasks())
    with pytest.warns(UserWarning, match=r"left out 'heads\.1\.\w+'.*exclude=") as caught:
        for _ in range(3):
            loss(ours).backward()
    assert len(caught) == 1
    assert not ours.heads[1].weight.grad.any()


def test_an_excluded_output_may_be_left_out():
    ours = optimized(Tasks(), exclude="heads.5")
    with warnings.catch_warnings(action="error"):
        loss_of(list(ours(rows()).values())[:5]).backward()
    assert ours.heads[5].weight.grad is None


@pytest.mark.parametrize("weights", ["keep", "packed"])
def test_batched_norms_leave_an_earlier_calls_backward_intact(weights):
    model, inputs = IDIOMS["normed_experts"]()
    fast = optimized(model, inputs, weights=weights, options={"profit": "always"})
    for each in (model, fast):
        unbatched = each.experts[0](*inputs)
        (loss_of(unbatched) + loss_of(each(*inputs))).backward()
    assert_close(fast.state_dict(), model.state_dict())
