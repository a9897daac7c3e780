"""PyTorch's elementwise optimizers step a pack at once, and nothing else about them changes."""

import copy
import functools
import io

import pytest
import safetensors.torch
import torch
from torch import optim

import build_tree
from modules import WEIGHTS, Heads, assert_close, is_packed, ops_of, optimized, rows

BATCHES = torch.randn(6, 5, 8, generator=torch.Generator().manual_seed(0))

ELEMENTWISE = {
    **{
        name: getattr(optim, name)
        for name in "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()
    },
    "SGD with momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "fused SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "fused Adam": functools.partial(optim.Adam, fused=True, amsgrad=True),
    "foreach AdamW": functools.partial(optim.AdamW, foreach=True, maximize=True),
}


class Normalizing(optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.norm()
        return super().step(closure)


def steps(model, optimizer, batches=BATCHES):
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def both(make):
    model = Heads()
    return [(each, make(each.parameters())) for each in (optimized(model), model)]


def assert_same_state(ours, theirs):
    assert_close(ours[0].state_dict(), theirs[0].state_dict())
    states = [optimizer.state_dict() for _, optimizer in (ours, theirs)]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    assert_close(states[0]["state"], states[1]["state"])


def tensors_updated_by(optimizer):
    """For Adam without `foreach`, which takes one square root for each."""
    return ops_of(optimizer.step)["sqrt"]


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_a_pack_is_stepped_at_once_and_its_state_stays_per_parameter(kind):
    pairs = both(ELEMENTWISE[kind])
    for model, optimizer in pairs:
        steps(model, optimizer)
    assert_same_state(*pairs)
    ours, theirs = (ops_of(optimizer.step) for _, optimizer in pairs)
    writes = [name for name in theirs if name.endswith("_") and theirs[name] >= 14]
    assert writes or "fused" in kind
    assert all(ours[name] < theirs[name] for name in writes)


@pytest.mark.parametrize("make", [optim.Adafactor, functools.partial(Normalizing, lr=0.1)])
def test_any_other_optimizer_runs_as_always(make):
    pairs = both(make)
    for model, optimizer in pairs:
        steps(model, optimizer)
    assert_same_state(*pairs)


def skip_one_step(model, optimizer):
    model.heads[2].weight.grad = None
    optimizer.step()


def reload(model, optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def offload(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].data = state["exp_avg"].data * 2


def regroup(model, optimizer):
    moved = optimizer.param_groups[0]["params"].pop(4)
    optimizer.add_param_group({"params": [moved], "lr": 0.1})


CHANGES = {
    "a member skips a step": skip_one_step,
    "a checkpoint": reload,
    "new data in the state": offload,
    "a member changes its group": regroup,
    "a counter is reset": lambda m, o: o.state[m.heads[1].bias]["step"].zero_(),
    "a moment is replaced": lambda m, o: o.state[m.heads[1].bias].update(exp_avg=torch.ones(4)),
    "a state is dropped": lambda m, o: o.state.pop(m.heads[3].weight),
    "the weights move": lambda m, o: m.double().float(),
    "the weights are shared": lambda m, o: m.share_memory(),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(change, fused):
    pairs = both(functools.partial(optim.Adam, lr=0.01, fused=fused))
    for model, optimizer in pairs:
        steps(model, optimizer, BATCHES[:5])
        CHANGES[change](model, optimizer)
        steps(model, optimizer)
    assert_same_state(*pairs)


def test_closures_hooks_and_schedules_see_the_optimizer_itself():
    pairs, seen = both(optim.Adam), []
    for model, optimizer in pairs:
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        optimizer.register_step_post_hook(
            lambda it, *_: seen.append([state["step"].item() for state in it.state.values()])
        )
        for x in BATCHES:

            def closure(model=model, optimizer=optimizer, x=x):
                optimizer.zero_grad()
                (loss := model(x).square().mean()).backward()
                return loss

            seen.append(optimizer.step(closure=closure).item())
            schedule.step()
    assert_close(seen[:12], seen[12:])
    assert_same_state(*pairs)
    assert [tensors_updated_by(optimizer) for _, optimizer in pairs] == [4, 14]


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_may_skip_a_step(fused):
    pairs = both(functools.partial(optim.Adam, fused=fused))
    for model, optimizer in pairs:
        scaler = torch.amp.GradScaler("cpu")
        for i, x in enumerate(BATCHES):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean() * (torch.inf if i == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_state(*pairs)


def test_a_step_counts_as_a_write_to_each_member():
    model, optimizer = both(optim.Adam)[0]
    steps(model, optimizer)
    loss = model.heads[1](rows().requires_grad_()).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@WEIGHTS
def test_a_state_that_the_first_release_converted_resumes(weights):
    """The file is what the changelog's step wrote there, after three steps on packs."""
    saved = safetensors.torch.load_file(
        build_tree.REPOSITORY / "tests/formats/released/unpacked_optimizer.v1.safetensors"
    )
    start, weights_then, state = (
        {key.partition("/")[2]: value for key, value in saved.items() if key.startswith(part)}
        for part in ("start/", "model/", "state/")
    )
    (model := Heads()).load_state_dict(start)
    ours = optimized(model, weights=weights)
    theirs, optimizer = optim.AdamW(model.parameters()), optim.AdamW(ours.parameters())
    steps(model, theirs, BATCHES[:3])

    checkpoint = copy.deepcopy(optimizer.state_dict())
    for key, value in state.items():
        number, name = key.split(".")
        checkpoint["state"].setdefault(int(number), {})[name] = value
    ours.load_state_dict(weights_then)
    optimizer.load_state_dict(checkpoint)
    steps(ours, optimizer, BATCHES[3:]), steps(model, theirs, BATCHES[3:])
    assert_same_state((ours, optimizer), (model, theirs))
    assert is_packed(ours) == (weights == "packed")
