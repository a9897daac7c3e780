"""`weights="packed"` moves the parameters' memory, and changes nothing else about them."""

import copy
import gc
import io
import itertools
import pickle
import sys
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import graphopt
from graphopt._module.packing import memory
from modules import (
    STOCK,
    WEIGHTS,
    Heads,
    Tasks,
    assert_close,
    assert_same_step,
    count_products,
    gradients,
    is_packed,
    optimized,
    rows,
    side_by_side,
)


def train(*models):
    x = rows()
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()


def describe(model):
    parameters = [(n, id(p), type(p), p.shape, p.stride()) for n, p in model.named_parameters()]
    return parameters, [(n, id(m), type(m)) for n, m in model.named_modules()][1:]


@WEIGHTS
def test_the_parameters_and_modules_stay_the_users_own(weights):
    before = describe(model := Heads())
    ours = graphopt.optimize_module(model, rows(), weights=weights)
    assert describe(ours) == describe(model) == before
    assert type(model) is Heads
    assert is_packed(ours) == (weights == "packed")


def test_members_may_differ_in_height():
    model = Heads()
    model.heads[0], model.heads[1] = nn.Linear(8, 1), nn.Linear(8, 7)
    ours = optimized(model, options={"profit": "always"})
    assert_same_step(ours, model, rows())
    assert "packed: 12 of 14" in ours.summary()


@pytest.mark.parametrize("assign", [False, True])
def test_checkpoints_move_both_ways(assign):
    ours, other = optimized(Heads()), Heads()
    ours.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert_same_step(ours, other, rows())
    assert is_packed(ours)
    train(ours)
    torch.save(ours.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert_same_step(ours, other, rows())


def test_a_checkpoint_holds_the_originals_bytes():
    def saved(model):
        torch.save(model.heads[1].state_dict(), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        return [bytes(value.untyped_storage()) for value in loaded.values()]

    ours = optimized(model := Heads())
    assert saved(ours) == saved(model)
    assert safetensors.torch.save(ours.state_dict()) == safetensors.torch.save(model.state_dict())


def test_safetensors_saves_and_loads_the_model(tmp_path):
    ours, other, path = optimized(Heads()), Heads(), tmp_path / "model.safetensors"
    safetensors.torch.save_model(ours, path)
    safetensors.torch.load_model(other, path)
    assert_same_step(ours, other, rows())
    safetensors.torch.save_model(other := Heads(), path)
    safetensors.torch.load_model(ours, path)
    assert_same_step(ours, other, rows())
    assert is_packed(ours)


def replace_a_head(model):
    torch.manual_seed(1)
    model.heads[2] = nn.Linear(8, 4)


def make_new_parameters(model):
    for head in model.heads:
        head.weight = nn.Parameter(head.weight.data)


def flatten(model):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())


def exchange(model):
    first, second = (head.weight for head in model.heads[:2])
    first.data, second.data = second.data, first.data


def transpose(model):
    weight = model.heads[3].weight
    weight.data = weight.data.t().contiguous().t()


# Each change, and whether the members can lie side by side again afterwards.
MOVES = {
    "double": (lambda model: model.double(), True),
    "there and back": (lambda model: model.double().float(), True),
    "new data": (lambda m: setattr(m.heads[1].weight, "data", m.heads[1].weight.data * 2), True),
    "new layer": (replace_a_head, True),
    "new parameters": (make_new_parameters, True),
    "exchange": (exchange, False),
    "other strides": (transpose, False),
    "one vector": (flatten, False),
    "shared memory": (lambda model: model.share_memory(), False),
    "one is shared": (lambda model: model.heads[3].share_memory(), False),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_member_that_moves_is_noticed(move):
    change, packs_again = MOVES[move]
    ours = optimized(model := Heads())
    assert_same_step(ours, model, rows())
    change(ours), change(model)
    for _ in range(2):
        assert_same_step(ours, model, rows(dtype=model.out.weight.dtype))
    assert is_packed(ours) or not packs_again
    assert [p.is_shared() for p in ours.parameters()] == [p.is_shared() for p in model.parameters()]


def test_the_old_memory_is_freed_when_the_model_moves():
    ours = optimized(Heads())
    optimizer = torch.optim.SGD(ours.parameters())
    ours(rows()).sum().backward()
    optimizer.step()
    block = weakref.ref(memory.block_of(ours.heads[0].weight))
    ours.double()
    assert block() is None


def test_models_that_share_some_siblings_do_not_take_turns_moving_them():
    first, second = Heads(), Heads()
    for i in range(4):
        second.heads[i] = first.heads[i]
    models = [graphopt.optimize_module(each, rows(), weights="packed") for each in (first, second)]
    before = [parameter.data_ptr() for each in models for parameter in each.parameters()]
    for ours, model in zip(models, (first, second), strict=True):
        assert_close(ours(x := rows()), model(x))
        assert [p.data_ptr() for each in models for p in each.parameters()] == before


@WEIGHTS
def test_parameters_may_be_swapped_when_a_checkpoint_loads(weights):
    ours, other = optimized(Heads(), weights=weights), Heads()
    train(ours)
    gc.collect()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ours.load_state_dict(other.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same_step(ours, other, rows())


def test_a_state_dict_follows_its_weights_into_shared_memory():
    ours = optimized(model := Heads())
    state = ours.state_dict()
    ours.share_memory()
    train(ours, model)
    gc.collect()
    assert_close(state, model.state_dict())


def own_memory(model):
    array = model.heads[1].weight.detach().numpy().copy()
    model.heads[1].weight.data = torch.from_numpy(array)
    return array


ALIASES = {
    "state_dict": lambda model: model.state_dict()["heads.1.weight"],
    "view": lambda model: model.heads[1].weight.detach()[1:],
    "differentiable view": lambda model: model.heads[1].weight[1:],
    "numpy": lambda model: model.heads[1].weight.detach().numpy(),
    "dlpack": lambda model: np.from_dlpack(model.heads[1].weight.detach()),
    "dlpack of a frozen one": lambda m: np.from_dlpack(m.requires_grad_(False).heads[1].weight),
    "numpy's memory": own_memory,
}


@pytest.mark.parametrize("alias", ALIASES)
def test_memory_that_something_else_sees_stays_where_it_is(alias):
    model, x = Heads(), rows()
    other = copy.deepcopy(model)
    aliases = [ALIASES[alias](each) for each in (model, other)]
    ours = graphopt.optimize_module(other, x, weights="packed")
    with torch.no_grad():
        for each in aliases:
            each *= 3
    assert_close(ours(x), model(x))
    assert "1 could not move, such as 'heads.1.weight'" in ours.summary()


def test_a_pending_backward_does_not_keep_weights_from_moving():
    model, x = Heads(), rows().requires_grad_()
    plain = copy.deepcopy(model)
    losses = [each(x).square().sum() for each in (model, plain)]
    assert is_packed(graphopt.optimize_module(model, x, weights="packed"))
    sum(losses).backward()
    assert_close(gradients(model), gradients(plain))


def test_nothing_moves_at_a_later_call():
    model = Heads()
    state = model.state_dict()
    ours = graphopt.optimize_module(model, rows(), weights="packed")
    before = [parameter.data_ptr() for parameter in model.parameters()]
    del state
    ours(rows(7))
    assert [parameter.data_ptr() for parameter in model.parameters()] == before
    assert is_packed(graphopt.optimize_module(ours, rows(), weights="packed"))


def test_an_interrupt_at_any_line_leaves_the_model_whole():
    model, x = Heads(3), rows()
    for line in itertools.count():
        interrupted, lines = copy.deepcopy(model), itertools.count()

        def trace(frame, event, _, lines=lines, line=line):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code is memory.move_together.__code__ else None

        sys.settrace(trace)
        try:
            with torch.enable_grad(), torch.inference_mode(False):
                memory.move_together([head.weight for head in interrupted.heads])
            break
        except KeyboardInterrupt:
            assert_close(interrupted.state_dict(), model.state_dict(), 0)
        finally:
            sys.settrace(None)
        if line % 6 == 0:
            again = graphopt.optimize_module(interrupted, x, weights="packed")
            assert_same_step(again, model, x)
            assert side_by_side(head.weight for head in again.heads)
    assert line > 12


def test_a_write_before_the_backward_raises_where_it_does_in_eager():
    for model in (plain := Heads(), optimized(plain)):
        loss = model(rows().requires_grad_()).sum()
        model.heads[2].bias.detach().add_(1)  # No backward reads it.
        loss.backward(retain_graph=True)
        model.heads[2].weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_heads_that_a_loss_may_leave_out_are_packed_for_inference_only():
    model, x = Tasks(), rows()
    with torch.no_grad():
        ours = optimized(model)
        assert count_products(ours, x) == 1
    assert side_by_side(head.weight for head in ours.heads)
    for each in (ours, model):
        each(x)["task1"].sum().backward()
    assert ours.heads[0].weight.grad is None
    assert_close(gradients(ours), gradients(model))


def test_frozen_and_trainable_weights_never_mix():
    model = Heads(8)
    model.heads[::2].requires_grad_(False)
    ours = optimized(model)
    assert all(side_by_side(head.weight for head in ours.heads[i::2]) for i in (0, 1))
    assert_same_step(ours, model, rows())


@pytest.mark.parametrize(
    "selector",
    ["heads.[01]", ["heads.0", "heads.1.*"], lambda name: name[6] in "01", "the modules"],
)
def test_exclude_and_group_by_keep_parameters_apart(selector):
    def blocks(argument):
        model = Heads()
        given = model.heads[:2] if selector == "the modules" else selector
        graphopt.optimize_module(model, rows(), weights="packed", **{argument: given})
        return [memory.block_of(head.weight) for head in model.heads]

    excluded, grouped = blocks("exclude"), blocks("group_by")
    assert excluded[:2] == [None, None]
    assert not set(grouped[:2]) & set(grouped[2:])
    assert all(len(set(each[2:])) == 1 and each[2] is not None for each in (excluded, grouped))


@WEIGHTS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_optimized_and_independent(duplicate, weights):
    model = Heads(12)
    ours = optimized(model, weights=weights, options=STOCK)
    other, plain = duplicate(ours), copy.deepcopy(model)
    train(other, plain)
    assert count_products(other, rows()) == 2
    assert is_packed(other) == (weights == "packed")
    assert_same_step(other, plain, rows())
    assert_same_step(ours, model, rows())


def test_unpack_gives_a_plain_model_with_the_trained_weights():
    ours = optimized(model := Heads())
    train(ours, model)
    plain = ours.unpack()
    assert list(map(type, plain.modules())) == list(map(type, model.modules()))
    assert_close(plain.state_dict(), model.state_dict())
    assert b"graphopt" not in pickle.dumps(plain)
    train(plain)
    assert_same_step(ours, model, rows())


def test_moving_to_a_device_and_back():
    model = Heads()
    ours = optimized(model).to("meta")
    assert ours(rows().to("meta")).is_meta
    ours.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_same_step(ours, model, rows())
    assert is_packed(ours)


def test_packs_that_inference_mode_made_can_be_trained():
    model = Heads()
    ours = copy.deepcopy(optimized(model))
    with torch.inference_mode():
        ours(rows())
    train(ours, model)
    assert_same_step(ours, model, rows())
    assert is_packed(ours)
