"""`optimize_module`: each kind of call gets a suitable graph, or runs eagerly and says why."""

import collections
import copy
import dataclasses
import random
import re
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import graphopt
from graphopt._module import runner
from modules import (
    STOCK,
    WEIGHTS,
    Heads,
    assert_close,
    assert_same_step,
    count_products,
    gradients,
    is_packed,
    optimized,
    rows,
)
from workloads.agreement import expect_agreement
from workloads.hazards import CASES
from workloads.idioms import IDIOMS
from workloads.models import MODELS

Pair = collections.namedtuple("Pair", "first second")


@WEIGHTS
def test_siblings_run_as_one_call(weights):
    model, x = Heads(12), rows()
    ours = optimized(model, weights=weights, options=STOCK)
    assert isinstance(ours, Heads)
    assert isinstance(ours, graphopt.OptimizedModule)
    assert (count_products(model, x), count_products(ours, x)) == (13, 2)
    assert_same_step(ours, model, x)


def test_weights_stay_where_they_are_by_default():
    model = Heads()
    before = [parameter.data_ptr() for parameter in model.parameters()]
    graphopt.optimize_module(model, rows())(rows())
    assert [parameter.data_ptr() for parameter in model.parameters()] == before


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("name", [*MODELS, *IDIOMS])
def test_workloads_agree_with_eager(name, gradients):
    def rewrite(model, inputs):
        return graphopt.optimize_module(model, inputs, options={"strict": True})

    build = (MODELS | IDIOMS)[name]
    expect_agreement(lambda: build(width=4), rewrite, gradients=gradients)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@pytest.mark.filterwarnings("ignore:graphopt")
@pytest.mark.parametrize("name", CASES)
def test_hazards_agree_with_eager(name):
    def rewrite(function, inputs):
        model = function if isinstance(function, nn.Module) else Wrapped(function)
        return graphopt.optimize_module(model, inputs, options={"profit": "always"})

    expect_agreement(CASES[name], rewrite)


@dataclasses.dataclass
class Result:
    scores: list
    label: str


class Structured(Heads):
    def forward(self, batch, extras=(), *, scale=1.0, label=None):
        y = self.features(batch["x"]) * scale + sum(extras)
        return {"pair": Pair(y, y.sum()), "result": Result([y + 1, None], label), "x": batch["x"]}


@WEIGHTS
def test_takes_and_returns_structures(weights):
    model = Structured()
    ours = optimized(model, {"batch": {"x": rows()}, "scale": 2.0}, weights=weights)
    for arguments, keywords in [
        ([], {"batch": {"x": rows()}, "scale": 2.0}),
        ([{"x": rows()}, [torch.ones(1), torch.ones(24)]], {"scale": 3.0, "label": "a"}),
    ]:
        got, want = ours(*arguments, **keywords), model(*arguments, **keywords)
        assert list(got) == list(want)
        assert type(got["pair"]) is Pair
        assert got["x"] is want["x"]
        assert got["result"].label == want["result"].label
        assert_close([got["pair"], got["result"].scores], [want["pair"], want["result"].scores])


class Modal(Heads):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.temperature = 1.0

    def forward(self, x):
        return super().forward(self.norm(x)) / self.temperature


@WEIGHTS
def test_each_mode_gets_a_graph(weights):
    model = Modal()
    ours = optimized(model, weights=weights)
    parameters = list(ours.parameters())
    for training in (True, False, True):
        ours.train(training), model.train(training)
        assert_same_step(ours, model, rows())
        assert_same_step(ours, model, rows(3))
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_close(ours(x := rows()), model(x))
                assert not ours(x).requires_grad and not model(x).requires_grad
    assert_close(ours.state_dict(), model.state_dict())
    with torch.autocast("cpu"):
        assert_close(ours(x := rows()), model(x), 2e-2)
    assert_same_step(ours.double(), model.double(), rows(dtype=torch.float64), tolerance=1e-12)
    assert count_products(ours, rows(dtype=torch.float64)) == 2
    assert list(map(id, ours.parameters())) == list(map(id, parameters))


@WEIGHTS
def test_follows_attributes_and_replaced_modules(weights):
    model = Modal()
    ours = optimized(model, weights=weights)
    ours.temperature = model.temperature = 0.5
    assert_same_step(ours, model, rows())
    model.out = nn.Linear(24, 7)
    ours.out = copy.deepcopy(model.out)
    assert_same_step(ours, model, rows())
    ours.norm.eval(), model.norm.eval()
    assert_same_step(ours, model, rows())


def test_many_batch_sizes_share_symbolic_graphs():
    model = Heads()
    ours = optimized(model)
    for count in (*range(1, 60), 0):
        assert_close(ours(x := rows(count)), model(x))
    assert count_products(ours, rows(61)) == 2


class ByItsRows(Heads):
    def forward(self, x):
        return super().forward(x), x.shape[0] * 2


def test_a_size_may_be_returned():
    model = ByItsRows()
    ours = optimized(model)
    for count in range(2, 10):
        assert_close(ours(x := rows(count)), model(x))


def test_the_cost_model_sees_the_real_batch():
    model, small = MODELS["critics"]()
    ours, (_, large) = optimized(model, small, options=STOCK), MODELS["critics"](batch=16384)
    with torch.no_grad():
        assert count_products(ours, *small) <= 3 < 10 <= count_products(ours, *large)
        assert_close(ours(*large), model(*large))


@WEIGHTS
def test_a_kind_of_call_is_traced_once(weights):
    with mock.patch.object(runner, "Capture", wraps=runner.Capture) as capture:
        ours = optimized(Heads(), weights=weights)
        for _ in range(3):
            ours(rows()).sum().backward()
    assert capture.call_count == 1


def test_a_number_that_always_changes_stops_the_tracing():
    ours, x = graphopt.optimize_module(model := Modal().eval(), rows()), rows()
    with pytest.warns(UserWarning, match="traced too often") as caught:
        for model.temperature in range(2, 30):
            assert_close([ours(x), ours(x)], [model(x)] * 2)
    assert len(caught) == 1


def test_threads_share_a_module():
    model = Heads()
    ours, results = optimized(model), {}
    inputs = [rows(2 + i % 3) for i in range(6)]

    def serve(i):
        with torch.no_grad():
            results[i] = [ours(inputs[i]) for _ in range(50)][-1]

    threads = [threading.Thread(target=serve, args=(i,)) for i in range(len(inputs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([results[i] for i in range(len(inputs))], list(map(model, inputs)))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Heads(), Heads()

    def forward(self, x):
        y = self.left(x)
        return y if y.sum() > 1e6 else y + self.right(x)


@WEIGHTS
def test_submodules_are_optimized_where_the_whole_cannot_be_captured(weights):
    model = Branching()
    with pytest.warns(UserWarning, match=r"around optimized submodules.*branching"):
        ours = graphopt.optimize_module(copy.deepcopy(model), rows(), weights=weights)
    assert "test_module_calls.py" in ours.eager_reasons()[""][0]
    assert count_products(ours, rows()) == 4
    assert is_packed(ours.left) == (weights == "packed")
    assert_same_step(ours, model, rows())
    assert list(map(type, ours.modules()))[1:] == list(map(type, model.modules()))[1:]
    assert count_products(ours.unpack(), rows()) == 14
    with pytest.warns(UserWarning, match="branching"):
        assert count_products(copy.deepcopy(ours), rows()) == 4
    assert "Branching, left eager: " in ours.summary()
    assert "right, for [5, 8], with gradients" in ours.summary()
    with pytest.raises(ValueError, match="branching"):
        optimized(model)


class Remembering(Heads):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        self.last = super().forward(x)
        self.history.append(self.last.detach())
        return self.last


@WEIGHTS
def test_side_effects_happen_with_each_call_and_not_before(weights):
    ours = optimized(Remembering(), weights=weights)
    assert not ours.history and not hasattr(ours, "last")
    results = [ours(rows()) for _ in range(3)]
    assert results[-1] is ours.last
    assert_close(ours.history, results)


def test_the_example_is_not_run():
    model, x = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), Heads()), rows()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    graphopt.optimize_module(model, x, weights="packed")
    assert_close((model.state_dict(), torch.get_rng_state()), before, 0)


@WEIGHTS
def test_a_later_hook_runs_until_it_is_removed(weights):
    ours, x = optimized(Heads(), weights=weights), rows()
    plain = ours(x)
    handle = ours.heads[0].register_forward_hook(lambda *call: call[2] * 0)
    assert not torch.allclose(ours(x), plain)
    handle.remove()
    assert count_products(ours, x) == 2
    ours.register_forward_hook(lambda *call: -call[2])
    assert_close(ours(x), -plain)
    assert count_products(ours, x) == 2


@WEIGHTS
def test_a_backward_hook_makes_the_call_eager_while_it_is_there(weights):
    ours, seen = graphopt.optimize_module(Heads(), rows(), weights=weights), []
    handle = ours.out.register_full_backward_hook(lambda *call: seen.append(call[2][0]))
    with pytest.warns(UserWarning, match="cannot capture"):
        ours(rows()).sum().backward()
    assert_close(seen, [torch.ones(5, 2)])
    handle.remove()
    assert count_products(ours, rows()) == 2


class Dropping(Heads):
    def features(self, x):
        return torch.cat([nn.functional.dropout(head(x)) for head in self.heads], dim=1)


@pytest.mark.filterwarnings("ignore:graphopt cannot capture")
def test_a_recomputation_that_would_draw_other_masks_raises():
    ours = graphopt.optimize_module(Dropping(), x := rows().requires_grad_())
    result = checkpoint(ours, x, use_reentrant=True)
    ours.out.register_full_backward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="other dropout masks"):
        result.sum().backward()


class Probed(Heads):
    """As for Grad-CAM: the caller asks for the gradients of tensors in the middle."""

    def forward(self, x):
        self.parts = [head(x).tanh() for head in self.heads]
        self.joined = torch.cat(self.parts, dim=1)
        first, second = self.joined.chunk(2, dim=1)
        return self.out(torch.cat([second * 2, first.clone()], dim=1))


@WEIGHTS
@pytest.mark.parametrize("probe", [lambda model: model.parts, lambda model: [model.joined]])
def test_a_tensor_that_is_kept_has_eagers_gradient(probe, weights):
    model, x = Probed(), rows()
    ours = optimized(model, weights=weights, options={"profit": "always"})
    assert_close(*(torch.autograd.grad(each(x).sum(), probe(each)) for each in (ours, model)))


class Tapping(Heads):
    def save(self, module, inputs, result):
        self.tapped = result

    def forward(self, x):
        return self.out(self.features(x)) + self.tapped.sum()


@pytest.mark.filterwarnings("ignore:graphopt")
@pytest.mark.parametrize("is_hooked_first", [True, False])
def test_a_bound_method_writes_what_forward_reads(is_hooked_first):
    model, x = Tapping(), rows()
    model.tapped = torch.zeros(5, 4)
    ours = model if is_hooked_first else graphopt.optimize_module(model, x)
    ours.heads[0].register_forward_hook(ours.save)
    ours = graphopt.optimize_module(model, x, options={"strict": True}) if is_hooked_first else ours
    assert_close(ours(x), model(x))


@pytest.mark.filterwarnings("ignore:graphopt")
def test_pythons_random_numbers_are_drawn_at_each_call():
    class Subset(Heads):
        def forward(self, x):
            return sum(self.heads[i](x) for i in random.sample(range(6), 2)) * random.random()

    results, model, x = [], Subset(), rows()
    for each in (graphopt.optimize_module(model, x), model):
        random.seed(0)
        results.append([each(x) for _ in range(4)])
    assert_close(*results)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_an_encoder_zeroes_its_padding_in_inference():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    inputs = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": torch.arange(6).view(2, 3) > 4}
    expected = model(**inputs)
    assert_close(graphopt.optimize_module(model, inputs)(**inputs), expected)


def test_checkpointing_recomputes_with_the_graph_that_ran():
    model = Heads()
    ours = optimized(model)
    for count in (2, 3, 4, 400, 2500, 400):
        ours(rows(count))
    inputs = [rows(count) for count in (1000, 2500)]
    for each in (ours, model):
        sum(checkpoint(each, x, use_reentrant=False).mean() for x in inputs).backward()
    assert_close(gradients(ours), gradients(model))


def test_a_second_derivative_through_an_autograd_function_raises():
    ours = optimized(Wrapped(lambda x: Squared.apply(x) + x * x), x := rows().requires_grad_())
    with pytest.raises(RuntimeError, match="would miss terms"):
        torch.autograd.grad(ours(x).sum(), x, create_graph=True)


def test_the_models_own_parameter_may_be_parametrized():
    ours, x = graphopt.optimize_module(nn.Linear(8, 2), rows()), rows()
    nn.utils.parametrizations.weight_norm(ours)
    assert_close([ours(x), copy.deepcopy(ours)(x)], [x @ ours.weight.T + ours.bias] * 2)


class Enabling(Heads):
    def forward(self, x):
        with torch.enable_grad():
            y = super().forward(x)
        return y, y * 2


@WEIGHTS
def test_gradients_may_be_enabled_inside(weights):
    model, x = Enabling(), rows()
    ours = optimized(model, weights=weights)
    for each in (ours, model):
        with torch.no_grad():
            y, doubled = each(x)
        y.sum().backward()
        assert not doubled.requires_grad
    assert_close(gradients(ours), gradients(model))


def test_a_model_may_leave_another_grad_mode_behind():
    model = Wrapped(lambda x: (torch.set_grad_enabled(False), x + 1)[1])
    with torch.enable_grad(), pytest.warns(UserWarning, match="another grad mode"):
        graphopt.optimize_module(model, rows())(rows())
        assert not torch.is_grad_enabled()


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * 3  # Not what autograd would derive.


PROGRAMS = {
    "autograd function": lambda model, x: Squared.apply(model.features(x)),
    "checkpoint": lambda model, x: checkpoint(model.features, x, use_reentrant=False),
    "cond": lambda model, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (model.features(x),)),
    "item": lambda model, x: model.features(x) * x.max().item(),
    "mask": lambda model, x: model.features(x)[x[:, 0] > 0],
    "numpy": lambda model, x: model.features(x) * torch.from_numpy(np.arange(24.0)).float(),
    "vmap": lambda model, x: torch.vmap(model.heads[0])(x) + model.heads[1](x),
}


@WEIGHTS
@pytest.mark.filterwarnings("ignore:graphopt changed nothing")
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_captures_what_dynamo_does(name, weights):
    class Model(Heads):
        forward = PROGRAMS[name]

    model = Model()
    ours = optimized(model, weights=weights)
    for _ in range(2):
        assert_same_step(ours, model, rows())


def test_the_summary_says_what_was_done():
    ours = optimized(Heads())
    assert re.search(r"calls: 14 -> \d,(.|\n)*batch_linear +1 applied", ours.summary())
    assert "packed: 12 of 14 parameters, in 2 packs" in ours.summary()


@WEIGHTS
def test_a_call_that_changes_nothing_says_so(weights):
    with pytest.warns(UserWarning, match="changed nothing in Linear"):
        ours = graphopt.optimize_module(nn.Linear(8, 2), rows(), weights=weights)
    assert "nothing changed" in ours.summary()


def test_a_slice_of_the_result_is_a_plain_module():
    ours = optimized(nn.Sequential(Heads(), nn.Tanh(), nn.Linear(2, 1)))
    assert type(ours[:2]) is nn.Sequential
    assert_close(ours[2](ours[:2](x := rows())), ours(x))


@WEIGHTS
def test_transforms_and_modes_see_the_models_own_code(weights):
    model = Heads()
    ours, x = optimized(model, weights=weights), rows()
    assert_close(torch.func.jacrev(ours)(x), torch.func.jacrev(model)(x))
    counts = []
    for each in (ours, model):
        with FlopCounterMode(display=False) as counter:
            each(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_an_error_of_the_model_is_its_own():
    ours = graphopt.optimize_module(Heads(), rows(), weights="packed")
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="multiplied"):
        ours(torch.randn(5, 9))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": "pack"}, "'keep' or 'packed'"),
        ({"exclude": "haeds"}, "'haeds' matches no parameter"),
        ({"options": {"training": True}}, "autograd does that"),
        ({"options": {"pack_weights": True}}, "weights='packed'"),
        ({"options": {"profti": "always"}}, "profit"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        graphopt.optimize_module(Heads(), rows(), **keywords)


@pytest.mark.parametrize("options", [{}, {"profit": "always"}, {"memory_budget": "min"}])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_it_follows_a_default_device(device, options):
    class Marked(Heads):
        def forward(self, x):
            return super().forward(x * torch.tensor(2.0, device="cpu")), torch.ones(3) + 1

    model, x = Marked(), rows(64)
    with torch.device(device):
        ours = optimized(model, (x,), options=options)
        y, mark = ours(x)
        y.sum().backward()
    model(x)[0].sum().backward()
    assert_close((y, gradients(ours)), (model(x)[0], gradients(model)))
    assert (mark.device.type, ours(x)[1].device.type) == (device, "cpu")
    with torch.device("meta"):
        assert ours(x)[1].is_meta
