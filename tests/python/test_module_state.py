"""`optimize_module`: packed and folded weights answer as the original ones did."""

import copy
import ctypes
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import graphopt
from modules import Heads, assert_close, assert_same_step, count_products, optimized, rows

WEIGHTS = pytest.mark.parametrize("weights", ["keep", "packed"])


def train(*models):
    x = rows()
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()


def test_the_map_gives_each_slice():
    model = Heads()
    ours = optimized(model)
    assert len(list(ours.parameters())) == 4
    slices = ours.packed_slices()
    assert list(slices) == [name for name, _ in model.heads.named_parameters("heads")]
    for name, (pack, start, stop, shape) in slices.items():
        part = ours.get_parameter(pack).flatten()[start:stop].view(shape)
        assert torch.equal(part, model.get_parameter(name))


@pytest.mark.parametrize("assign", [False, True])
def test_checkpoints_move_both_ways(assign):
    ours, other = optimized(Heads()), Heads()
    assert list(ours.state_dict()) == list(other.state_dict())
    ours.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert_same_step(ours, other, rows())
    train(ours)
    torch.save(ours.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert_same_step(ours, other, rows())


def test_safetensors_moves_both_ways(tmp_path):
    ours, other, path = optimized(Heads()), Heads(), tmp_path / "model.safetensors"
    safetensors.torch.save_file(ours.state_dict(), path)
    safetensors.torch.load_model(other, path)
    assert_same_step(ours, other, rows())
    safetensors.torch.save_model(other := Heads(), path)
    safetensors.torch.load_model(ours, path)
    assert_same_step(ours, other, rows())


def test_a_bad_checkpoint_is_reported_by_the_original_names():
    ours, state = optimized(Heads()), Heads().state_dict()
    del state["heads.1.bias"]
    assert ours.load_state_dict(state, strict=False) == (["heads.1.bias"], [])
    with pytest.raises(RuntimeError, match=r"size mismatch for heads\.2\.weight"):
        ours.load_state_dict(state | {"heads.2.weight": torch.ones(3)})
    assert count_products(ours, rows()) == 2


def test_a_state_dict_shares_the_weights():
    ours = optimized(Heads())
    ours.state_dict()["heads.3.bias"].fill_(7)
    assert ours.heads[3].bias.tolist() == [7] * 4


def test_unpack_gives_a_plain_model_with_the_trained_weights():
    model = Heads()
    ours = optimized(model)
    train(ours, model)
    plain = ours.unpack()
    assert [type(module) for module in plain.modules()] == [type(m) for m in model.modules()]
    assert_close(dict(plain.named_parameters()), dict(model.named_parameters()))
    assert b"graphopt" not in pickle.dumps(plain)
    train(plain)
    assert_same_step(ours, model, rows())


def test_other_methods_see_current_weights_and_pass_gradients():
    model, x = Heads(), rows()
    ours = optimized(model)
    train(ours, model)
    for each in (ours, model):
        each.zero_grad()
        (each.features(x).sum() + each.heads[1].weight.square().sum()).backward()
    assert_close(ours.heads[1].weight, model.heads[1].weight)
    assert_close(ours.heads[1].weight.grad, model.heads[1].weight.grad)
    assert isinstance(ours.heads[1].weight, nn.Parameter)


def test_initializers_reach_the_packs():
    def initialize(module):
        if isinstance(module, nn.Linear):
            module.reset_parameters()
            module.bias.data = torch.randn_like(module.bias)

    model = Heads()
    ours = optimized(model)
    for each in (ours, model):
        torch.manual_seed(1)
        each.apply(initialize)
    assert_same_step(ours, model, rows())


@pytest.mark.parametrize(
    "change",
    [
        lambda head: setattr(head, "weight", nn.Parameter(torch.ones(4, 8))),
        lambda head: head.weight.register_hook(print),
        lambda head: head.double(),
    ],
)
def test_what_a_slice_cannot_do_names_the_remedy(change):
    with pytest.raises(RuntimeError, match=r"'heads\.0\.weight' is packed.*exclude="):
        change(optimized(Heads()).heads[0])


def test_tied_and_remembered_parameters_stay_unpacked():
    model = Heads(8)
    model.heads[1].weight = model.heads[0].weight
    model.remembered = {"decayed": [model.heads[2].weight]}
    ours = optimized(model)
    packed = [name for name in ours.packed_slices() if name.endswith("weight")]
    assert packed == [f"heads.{i}.weight" for i in range(3, 8)]
    train(ours, model)
    assert ours.heads[1].weight is ours.heads[0].weight
    assert_close(ours.remembered, model.remembered)
    assert_same_step(ours, model, rows())


def test_frozen_and_trainable_weights_never_mix():
    model = Heads(8)
    model.heads[::2].requires_grad_(False)
    ours = optimized(model)
    for name, place in ours.packed_slices().items():
        assert (
            ours.get_parameter(place.pack).requires_grad == model.get_parameter(name).requires_grad
        )
    assert len(ours.packed_slices()) == 16
    assert_same_step(ours, model, rows())


def test_freezing_later_takes_whole_packs():
    model = Heads()
    ours = optimized(model)
    ours.heads[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"'heads\.0\.\w+' was frozen.*group_by="):
        ours(rows())
    ours.heads.requires_grad_(False), model.heads.requires_grad_(False)
    assert_same_step(ours, model, rows())


@pytest.mark.parametrize(
    "selector",
    ["heads.[01]", ["heads.0", "heads.1.*"], lambda name: name[6] in "01", "the modules"],
)
def test_exclude_and_group_by_keep_parameters_apart(selector):
    def packs(argument):
        model = Heads()
        given = model.heads[:2] if selector == "the modules" else selector
        ours = graphopt.optimize_module(model, rows(), weights="packed", **{argument: given})
        slices = ours.packed_slices()
        return [slices.get(f"heads.{i}.weight", [None])[0] for i in range(6)]

    excluded, grouped = packs("exclude"), packs("group_by")
    assert excluded[:2] == [None, None]
    assert not set(grouped[:2]) & set(grouped[2:])
    assert all(len(set(each[2:])) == 1 and each[2] for each in (excluded, grouped))


@WEIGHTS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_optimized_and_independent(duplicate, weights):
    model = Heads(12)
    ours = optimized(model, weights=weights)
    twin, plain = duplicate(ours), copy.deepcopy(model)
    train(twin, plain)
    assert count_products(twin, rows()) == 2
    assert_same_step(twin, plain, rows())
    assert_same_step(ours, model, rows())
    assert_close(twin.heads[2].weight, plain.heads[2].weight)


def test_moving_to_a_device_and_back():
    model = Heads()
    ours = optimized(model).to("meta")
    assert ours(rows().to("meta")).is_meta
    ours.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_same_step(ours, model, rows())


class Scaled(Heads):
    def forward(self, x):
        return nn.functional.linear(self.features(x), self.out.weight.softmax(-1))


def ops_of(function, x):
    function(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(x)
    return {event.name for event in profile.events()}


@WEIGHTS
def test_weight_only_arithmetic_is_done_once_when_frozen(weights):
    ours, x = optimized(Scaled(), weights=weights), rows()
    assert "aten::softmax" in ops_of(ours, x)
    with torch.no_grad():
        assert not {"aten::softmax", "aten::cat"} & ops_of(ours, x)
    assert "aten::softmax" not in ops_of(ours.requires_grad_(False), x)


@torch.no_grad()
def test_weights_are_copied_into_rows_only_while_the_copy_can_be_kept():
    model, x = Heads(), rows()
    ours = optimized(model, weights="packed")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours(x), ours.sync(), ours(x)
    assert "aten::clone" in {event.name for event in profile.events()}
    assert "aten::clone" not in ops_of(ours, x)
    state = ours.state_dict()  # Writes through it cannot be watched.
    ours.sync(), ours(x)
    assert "aten::clone" not in ops_of(ours, x)
    for each in (state, model.state_dict()):
        each["heads.0.weight"].mul_(2)
    assert_close(ours(x), model(x))


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter).cumsum(-1) - 2.5
    torch.optim.SGD(model.out.parameters(), lr=0.1, fused=True).step()


WRITES = {
    "in place": lambda model: model.out.weight.mul_(2),
    "through data": lambda model: model.heads[1].weight.data.add_(1),
    "new data": lambda model: setattr(model.out.weight, "data", model.out.weight.data * 2),
    "new parameter": lambda model: setattr(model.out, "weight", nn.Parameter(model.out.weight * 2)),
    "fused optimizer": fused_step,
    "checkpoint": lambda model: model.load_state_dict(
        {name: value * 2 for name, value in model.state_dict().items()}
    ),
}


@WEIGHTS
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_folded_weights_follow_every_write(write, weights):
    model, x = Scaled(), rows()
    ours = optimized(model, weights=weights)
    for _ in range(3):
        before = [ours(x), ours(x)][-1]
        WRITES[write](ours), WRITES[write](model)
        assert not torch.equal(model(x), before)
        assert_close(ours(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize("arrays_come_first", [True, False])
def test_a_write_through_numpy_is_followed(arrays_come_first):
    model, x = Scaled(), rows()
    weights = [model.out.weight.detach(), model.heads[0].bias.detach()]
    arrays = [weight.numpy() for weight in weights if arrays_come_first]
    ours = graphopt.optimize_module(model, x)
    ours(x)
    arrays = arrays or [weight.numpy() for weight in weights]
    ours(x)
    for array in arrays:
        array *= 3
    assert_close(ours(x), model(x))


@torch.no_grad()
def test_sync_follows_a_write_that_pytorch_cannot_see():
    model, x = Scaled(), rows()
    address = model.heads[0].bias.data_ptr()
    ours = graphopt.optimize_module(model, x)
    ours(x)
    ctypes.c_float.from_address(address).value += 3
    ours.sync()
    assert_close(ours(x), model(x))
