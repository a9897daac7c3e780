"""`optimize_module`: each kind of call gets a suitable graph, or runs eagerly and says why."""

import collections
import copy
import dataclasses
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphopt
from modules import Heads, assert_close, assert_same_step, count_products, optimized, rows
from workloads.agreement import expect_agreement
from workloads.hazards import CASES
from workloads.idioms import IDIOMS
from workloads.models import MODELS

WEIGHTS = pytest.mark.parametrize("weights", ["keep", "packed"])
Pair = collections.namedtuple("Pair", "first second")


@WEIGHTS
def test_siblings_run_as_one_call(weights):
    model, x = Heads(12), rows()
    ours = optimized(model, weights=weights)
    assert isinstance(ours, Heads)
    assert isinstance(ours, graphopt.OptimizedModule)
    assert (count_products(model, x), count_products(ours, x)) == (13, 2)
    assert_same_step(ours, model, x)


def test_weights_are_kept_by_default():
    model = Heads()
    before = dict(model.named_parameters())
    after = dict(graphopt.optimize_module(model, rows()).named_parameters())
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)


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
def test_each_mode_gets_a_graph_over_one_layout(weights):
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


def test_a_size_that_cannot_be_symbolic_gets_a_static_graph():
    model = ByItsRows()
    ours = optimized(model)
    for count in range(2, 10):
        assert_close(ours(x := rows(count)), model(x))


def test_the_cost_model_sees_the_real_batch():
    model, small = MODELS["critics"]()
    ours, (_, large) = optimized(model, small), MODELS["critics"](batch=16384)
    with torch.no_grad():
        assert count_products(ours, *small) <= 3 < 10 <= count_products(ours, *large)
        assert_close(ours(*large), model(*large))


def test_a_call_enters_no_compiler(monkeypatch):
    ours, x = optimized(Heads()), rows()
    ours(x)
    monkeypatch.setattr("graphopt._module.runner.Variant.__init__", None)
    assert ours(x + 1).shape == (5, 2)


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
    with pytest.warns(UserWarning, match=r"optimized 2 of its submodules.*branching"):
        ours = graphopt.optimize_module(copy.deepcopy(model), rows(), weights=weights)
    assert "test_module_calls.py" in ours.eager_reasons()[""][0]
    assert count_products(ours, rows()) == 4
    assert_same_step(ours, model, rows())
    assert_close(ours.state_dict(), model.state_dict())
    assert type(ours.unpack().left) is Heads
    with pytest.raises(ValueError, match="branching"):
        optimized(model)


class Remembering(Heads):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def test_side_effects_keep_a_call_eager():
    with pytest.warns(UserWarning, match="cannot capture"):
        ours = graphopt.optimize_module(Remembering(), rows())
    assert ours(rows()) is ours.last


@WEIGHTS
def test_modules_with_hooks_are_left_alone(weights):
    model, seen = Branching(), []
    model.left.heads[2].register_forward_hook(lambda *call: seen.append(call[2]))
    with pytest.warns(UserWarning, match="optimized 1 of its submodules"):
        ours = graphopt.optimize_module(model, rows(), weights=weights)
    assert not seen
    ours(x := rows())
    assert_close(
        seen, [nn.functional.linear(x, ours.left.heads[2].weight, ours.left.heads[2].bias)]
    )
    assert not any(name.startswith("left") for name in ours.packed_slices())


@WEIGHTS
def test_a_later_hook_runs_until_it_is_removed(weights):
    ours, x = graphopt.optimize_module(Heads(), rows(), weights=weights), rows()
    plain = ours(x)
    handle = ours.heads[0].register_forward_hook(lambda *call: call[2] * 0)
    with pytest.warns(UserWarning, match="'heads.0' has hooks"):
        assert not torch.allclose(ours(x), plain)
    handle.remove()
    assert count_products(ours, x) == 2
    ours.register_forward_hook(lambda *call: -call[2])
    assert_close(ours(x), -plain)
    assert count_products(ours, x) == 2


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
