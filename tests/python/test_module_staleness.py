"""Changes between two calls, and within one, that an optimized module could miss."""

import collections
import ctypes
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import graphopt
from modules import WEIGHTS, Heads, assert_close, optimized, rows

pytestmark = pytest.mark.filterwarnings("ignore:graphopt changed nothing")

SCALE = 1.0


def make_model():
    """New classes each time, since some changes are made to them."""

    class Config:
        scale = 1.0

        def get(self):
            return 1.0

    class Layer(nn.Linear):
        gain = 1.0

        def forward(self, x):
            return super().forward(x) * self.gain

    def shift(x, by=1.0, *, times=1.0):
        return x * times + by + offset

    def set_offset(value):
        nonlocal offset
        offset = value

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Layer(8, 8) for _ in range(4))
            self.tail = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
            self.config, self.shift, self.set_offset = Config(), shift, set_offset
            self.queue = collections.deque([torch.ones(8)], maxlen=4)
            self.active, self.table, self.sizes = {"a"}, {"a": 1.0}, [1.0]
            self.nested = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))
            self.zero, self.pairs = 0.0, [(1, 2.0)]
            self.gates = nn.ParameterDict({key: torch.randn(8) for key in "ab"})
            self.array, self.tensor = np.ones(8, np.float32), torch.ones(8)

        def forward(self, x):
            y = self.tail(self.shift(sum(layer(x) for layer in self.layers)))
            y = y * getattr(self, "scale", 1.0) * self.config.scale * self.config.get() * SCALE
            y = y + torch.stack(list(self.queue)).sum(0) + ("a" in self.active) + self.tensor
            y = y * self.table.get("b", 1.0) * sum(self.sizes) * self.nested.inner.scale
            y = y * self.pairs[0][1] + torch.atan2(torch.tensor(self.zero), torch.tensor(-1.0))
            y = y + sum(i * gate for i, gate in enumerate(self.gates.values()))
            return y + torch.from_numpy(self.array) + hasattr(self.config, "extra")

    offset = 0.0
    return Model()


def hook_with_keywords(model):
    def double(module, args, kwargs):
        return (args[0] * 2,), kwargs

    model.layers[1].register_forward_pre_hook(double, with_kwargs=True)


def put_in_a_hooked_layer(model):
    layer = type(model.layers[0])(8, 8)
    layer.load_state_dict(model.layers[0].state_dict())
    layer.register_forward_hook(lambda *call: call[2] * 2)
    model.layers[0] = layer


CHANGES = {
    "attribute with a default": lambda m: setattr(m, "scale", 2.0),
    "new attribute": lambda m: setattr(m.config, "extra", None),
    "nested attribute": lambda m: setattr(m.nested.inner, "scale", 2.0),
    "class attribute": lambda m: setattr(type(m.config), "scale", 2.0),
    "class attribute of a layer": lambda m: setattr(type(m.layers[0]), "gain", 2.0),
    "shadowed class attribute": lambda m: setattr(m.layers[2], "gain", 2.0),
    "method": lambda m: setattr(type(m.config), "get", lambda _: 2.0),
    "forward of the model": lambda m: setattr(type(m), "forward", lambda _, x: x * 2),
    "forward of a class": lambda m: setattr(type(m.layers[0]), "forward", lambda _, x: x * 2),
    "forward of one layer": lambda m: setattr(m.layers[0], "forward", lambda x: x * 2),
    "code": lambda m: setattr(type(m.config).get, "__code__", (lambda _: 2.0).__code__),
    "code of the model": lambda m: setattr(type(m).forward, "__code__", (lambda _, x: -x).__code__),
    "default": lambda m: setattr(m.shift, "__defaults__", (2.0,)),
    "keyword default": lambda m: m.shift.__kwdefaults__.update(times=2.0),
    "closure": lambda m: m.set_offset(3.0),
    "global": lambda m: globals().update(SCALE=SCALE + 1),
    "deque": lambda m: m.queue.append(torch.ones(8)),
    "set": lambda m: m.active.symmetric_difference_update({"a", "b"}),
    "dict": lambda m: m.table.update(b=2.0),
    "list": lambda m: m.sizes.append(1.0),
    "item of a list": lambda m: m.pairs.__setitem__(0, (1, 3.0)),
    "sign of a zero": lambda m: setattr(m, "zero", -0.0),
    "order of parameters": lambda m: m.gates.update({"a": m.gates.pop("a")}),
    "class of a layer": lambda m: setattr(m.tail[1], "__class__", nn.Tanh),
    "shape of a weight": lambda m: setattr(m.gates["b"], "data", torch.ones(1)),
    "new dict of hooks": lambda m: setattr(m.tail, "_forward_hooks", {0: lambda *call: -call[2]}),
    "array": lambda m: m.array.fill(3),
    "tensor": lambda m: setattr(m, "tensor", torch.zeros(8)),
    "more layers": lambda m: m.layers.append(nn.Linear(8, 8)),
    "order of layers": lambda m: m.tail._modules.update({"0": m.tail._modules.pop("0")}),
    "shadowed parameter": lambda m: vars(m.layers[1]).update(bias=torch.ones(8)),
    "no bias": lambda m: setattr(m.layers[1], "bias", None),
    "tied weights": lambda m: setattr(m.layers[1], "weight", m.layers[0].weight),
    "hook": lambda m: m.layers[1].register_forward_hook(lambda *call: call[2] * 2),
    "hook with keywords": hook_with_keywords,
    "hooked layer": put_in_a_hooked_layer,
}


SMOKE = {"method", "forward of a class", "code", "hook", "deque"}


@WEIGHTS
@pytest.mark.parametrize(
    "change", [pytest.param(name, marks=[pytest.mark.smoke] * (name in SMOKE)) for name in CHANGES]
)
def test_a_change_in_python_is_noticed(change, weights):
    model, x = make_model(), rows()
    ours = graphopt.optimize_module(model, x, weights=weights, options={"strict": True})
    before = ours(x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    assert_close(ours(x), model(x))


def test_a_layer_that_is_moved_to_the_end_is_noticed():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), rows()
    del model[2]  # That puts the others in an OrderedDict.
    ours = graphopt.optimize_module(model, x, options={"strict": True})
    before = ours(x)
    assert ours.summary().count("with gradients") == 1
    model._modules.move_to_end("0")
    assert not torch.allclose(model(x), before)
    assert_close(ours(x), model(x))


def test_new_parameters_and_attributes_that_are_not_read_need_no_new_trace():
    ours, x = graphopt.optimize_module(model := Heads(), rows()), rows()
    model.heads[0].note = "unread"
    model.heads[1].weight = nn.Parameter(model.heads[1].weight * 2)
    assert_close(ours(x), model(x))
    assert ours.summary().count("with gradients") == 1


def test_an_argument_that_turns_out_to_be_a_parameter_is_noticed():
    class Comparing(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if x is self.weight else 1)

    model = Comparing(8, 8)
    ours = graphopt.optimize_module(model, nn.Parameter(torch.randn(8, 8)))
    assert_close(ours(model.weight), model(model.weight))


def test_a_hook_for_all_modules_is_noticed():
    ours, x = graphopt.optimize_module(model := Heads(), rows()), rows()
    ours(x)
    with nn.modules.module.register_module_forward_hook(lambda *call: call[2] + 1):
        assert_close(ours(x), model(x))


class Applying(nn.Module):
    def forward(self, x, function):
        return function(x)


def test_a_function_argument_and_its_closure_are_noticed():
    x, mask = rows(), torch.ones(8)
    ours = graphopt.optimize_module(Applying(), (x, masked := lambda x: x * mask))
    assert_close(ours(x, masked), x)
    mask = torch.zeros(8)
    assert_close(ours(x, masked), x * 0)
    for power in range(2, 6):  # A new function may get the address of one that is gone.
        assert_close(ours(x, eval(f"lambda x: x ** {power}")), x**power)


class Scaled(Heads):
    def forward(self, x):
        return nn.functional.linear(self.features(x), self.out.weight.softmax(-1))


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter).cumsum(-1) - 2.5
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()


def through_a_pointer(model):
    ctypes.c_float.from_address(model.heads[0].bias.data_ptr()).value += 3


WRITES = {
    "in place": lambda model: model.out.weight.mul_(2),
    "through data": lambda model: model.heads[1].weight.data.add_(1),
    "through a state_dict": lambda model: model.state_dict()["heads.1.weight"].add_(1),
    "through a pointer": through_a_pointer,
    "new data": lambda model: setattr(model.heads[1].bias, "data", model.heads[1].bias * 2),
    "new parameter": lambda m: setattr(m.heads[1], "bias", nn.Parameter(m.heads[1].bias * 2)),
    "fused optimizer": fused_step,
    "checkpoint": lambda model: model.load_state_dict(
        {name: value * 2 for name, value in model.state_dict().items()}
    ),
}


@WEIGHTS
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_every_write_to_a_weight_is_followed(write, weights):
    model, x = Scaled(), rows()
    ours = optimized(model, weights=weights)
    for _ in range(2):
        before = [ours(x), ours(x)][-1]
        WRITES[write](ours), WRITES[write](model)
        assert not torch.equal(model(x), before)
        assert_close(ours(x), model(x))


class Writing(nn.Linear):
    def forward(self, x, y):
        return super().forward(x) + y.mul_(2).sum()


def test_a_repeated_call_is_told_from_every_other():
    model = Writing(8, 12)
    ours = graphopt.optimize_module(model, (rows(), rows()))
    others = [
        lambda x, y: (x, x),
        lambda x, y: (x, x[:]),
        lambda x, y: (x[:3], y),
        lambda x, y: (x, y.double()),
        lambda x, y: (x.t().contiguous().t(), y),
        lambda x, y: (x.requires_grad_(), y),
    ]
    for other in others:
        for grad in (False, True):
            x, y = rows(), rows()
            with torch.set_grad_enabled(grad):
                ours(rows(), rows())
                got, expected = (f(*other(x.clone(), y.clone())) for f in (ours, model))
            assert_close(got, expected)
            assert got.requires_grad == expected.requires_grad


@WEIGHTS
def test_a_model_that_has_run_can_be_collected_and_its_inputs_too(weights):
    model = graphopt.optimize_module(Scaled(), x := rows(), weights=weights)
    model(x).sum().backward()
    example, head, weight = map(weakref.ref, (x, model.heads[0], model.heads[0].weight))
    del x
    gc.collect()
    assert example() is None
    del model
    gc.collect()
    assert head() is None and weight() is None


def test_a_model_that_its_own_class_holds_can_be_collected():
    class Registered(Heads):
        pass

    model = Heads()
    model.out = nn.Sequential(nn.Linear(24, 8), Registered())
    Registered.owner = graphopt.optimize_module(model, rows())
    guard = weakref.ref(Registered.owner._graphopt_runner)
    del model, Registered
    torch.compiler.reset()
    gc.collect()
    assert guard() is None


def test_a_relu_under_no_grad_stops_its_products_gradient():
    class Gate(nn.Linear):
        def forward(self, x):
            product = torch.mm(x, self.weight)
            with torch.no_grad():
                gate = product.relu()
            return gate * 2

    x = torch.randn(3, 4)
    assert not graphopt.optimize_module(Gate(4, 4), (x,))(x).requires_grad
