"""The idioms of real models, against eager PyTorch."""

import copy

import pytest
import torch

import graphopt
from calls import calls_in
from compiling import ALWAYS, calls_left, compiled, watching
from support import round_trip
from workloads.agreement import expect_agreement
from workloads.idioms import IDIOMS
from workloads.models import MODELS
from workloads.recommenders import RECOMMENDERS
from workloads.vectorized import VECTORIZED


def in_mode(build, training):
    def built():
        model, inputs = build()
        return model.train(training), inputs

    return built


WAYS = {
    "always": compiled(),
    "by cost": compiled(options={"strict": True}),
    "captured": round_trip(ALWAYS),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", IDIOMS)
def test_idiom_matches_eager(name, training, way):
    expect_agreement(in_mode(IDIOMS[name], training), WAYS[way], gradients=training)


@pytest.mark.parametrize("name", ["fields", "normed_experts", "filled"])
def test_idiom_matches_eager_under_inductor(name):
    expect_agreement(IDIOMS[name], compiled("graphopt"))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["fields", "normed_experts", "filled"])
def test_calls_do_not_grow_with_the_width(name, training):
    def count(width, options):
        model, inputs = IDIOMS[name](width=width)
        with torch.set_grad_enabled(training):
            return len(calls_left(model.train(training), inputs, options))

    assert count(4, ALWAYS) == count(40, ALWAYS)
    assert count(48, {}) <= count(16, {})


def test_rechubs_mmoe_has_few_calls_left():
    assert len(calls_left(*RECOMMENDERS["multi_gate"]())) <= 60


@pytest.mark.parametrize("bad", [-1, 10, 17, 2**62, -(2**63)])
def test_an_id_outside_its_own_table_still_raises(bad):
    model, (row,) = IDIOMS["fields"]()
    fast = compiled()(model)
    assert calls_left(model, (row,), ALWAYS).count("embedding") == 1
    row["f1"][0] = 16
    fast(row)
    row["f0"][3] = bad
    with pytest.raises(IndexError):
        fast(row)


def test_bad_bags_still_raise():
    model, (ids, starts) = IDIOMS["bags"]()
    with torch.no_grad():
        assert calls_left(model, (ids, starts), ALWAYS).count("embedding_bag") == 1
        fast = compiled()(model)
        for tensor, place, value in [
            (ids[0], 0, 10),
            (starts[2], 0, 1),
            (starts[2], -1, 100),
            (starts[2], 4, 100),
        ]:
            good, tensor[place] = int(tensor[place]), value
            for run in (model, fast):
                with pytest.raises((IndexError, RuntimeError)):
                    run(ids, starts)
            tensor[place] = good


def test_sparse_gradients_stay_sparse():
    model, inputs = IDIOMS["bags"]()
    compiled()(model)(*inputs).sum().backward()
    assert all(bag.weight.grad.is_sparse for bag in model.bags)


def test_an_exported_program_holds_its_new_constants():
    model, inputs = IDIOMS["fields"]()
    optimized = graphopt.optimize(torch.export.export(model, inputs), ALWAYS)
    # One for each result, since either may get a backward of its own.
    assert calls_in(optimized.graph_module).count(torch.ops.aten.embedding.default) == 2
    optimized.validate()
    torch.testing.assert_close(optimized.module()(*inputs), model(*inputs))


def test_heads_with_separate_results_are_batched_after_autograd():
    model, inputs = IDIOMS["twins"](width=8)
    with watching() as seen:
        compiled(options={**ALWAYS, "max_memory_growth": 10})(copy.deepcopy(model))(*inputs)
    before, after = seen
    assert len(before.after) == len(before.before)
    assert after.after.count(torch.ops.aten.addmm.default) == 1


@pytest.mark.parametrize("name", VECTORIZED)
def test_the_experts_rewrite_is_the_same_model(name):
    model, inputs = MODELS[name]()
    pack, run = VECTORIZED[name](model)
    torch.testing.assert_close(run(pack(), *inputs), model(*inputs), rtol=1e-4, atol=1e-4)
