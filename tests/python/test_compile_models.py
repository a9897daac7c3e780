"""Whole models under `torch.compile` behave like eager PyTorch."""

import copy
import functools

import pytest
import torch
import transformers

from compiling import ALWAYS, BACKENDS, compiled, watching
from workloads.agreement import expect_agreement, tensor_leaves
from workloads.families import FAMILIES, llama_for_fp8
from workloads.models import MODELS
from workloads.recommenders import RECOMMENDERS
from workloads.saved_activations import relative_error, training_step

STRICT = {"strict": True}
# Inductor takes up to a minute to generate code for each of the larger models.
SLOW_WITH_INDUCTOR = ["graphopt_eager", pytest.param("graphopt", marks=pytest.mark.slow)]


def losses(model, call, inputs, steps=50):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    data = torch.Generator().manual_seed(1)
    history = []
    for _ in range(steps):
        batch = [torch.randn(x.shape, generator=data) for x in inputs]
        loss = (call(*batch) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.detach())
    return torch.stack(history)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_training_has_eagers_losses(name, backend):
    model, inputs = MODELS[name]()
    twin = copy.deepcopy(model)
    with watching() as seen:
        ours = losses(twin, compiled(backend, STRICT)(twin), inputs)
    eager = losses(model, model, inputs)
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-5)
    assert eager[-5:].mean() < eager[:5].mean()
    assert [graph.stage for graph in seen] == ["pre_grad", "pair"]
    assert len(seen[0].after) < len(seen[0].before) / 2


def with_dynamic_batch(rewrite):
    def mark(function, inputs):
        for tensor in tensor_leaves(inputs):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return rewrite(function, inputs)

    return mark


@pytest.mark.parametrize("backend", SLOW_WITH_INDUCTOR)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", FAMILIES)
def test_family_agrees_with_eager(name, dynamic, backend):
    rewrite = with_dynamic_batch(compiled(backend)) if dynamic else compiled(backend)
    with watching() as seen:
        expect_agreement(FAMILIES[name], rewrite, resize=dynamic)
    assert [graph.stage for graph in seen] == ["pre_grad", "pair"]
    assert any(graph.after != graph.before for graph in seen)


@pytest.mark.parametrize("backend", SLOW_WITH_INDUCTOR)
@pytest.mark.parametrize("name", RECOMMENDERS)
def test_recommender_agrees_with_eager(name, backend):
    with watching() as seen:
        expect_agreement(RECOMMENDERS[name], compiled(backend))
    assert len(seen[0].after) < len(seen[0].before)


@pytest.mark.parametrize("backend", SLOW_WITH_INDUCTOR)
def test_saved_activations_shrink_in_fp8(backend):
    model, inputs = llama_for_fp8("sdpa")
    fp8 = STRICT | {"activation_quantization": {"size_in_mb": 0.1}}
    plain, small = (
        training_step(functools.partial(compiled(backend, o)(model), *inputs), model, inputs)
        for o in (STRICT, fp8)
    )
    assert small.saved_bytes < plain.saved_bytes / 1.5
    assert 0 < relative_error(small.gradient, plain.gradient) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_pretrained_model_generates_the_same_tokens(backend):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt")
    want = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    model.forward = compiled(backend, ALWAYS, fullgraph=False)(model.forward)
    with watching() as seen:
        got = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    assert got.tolist() == want.tolist()
    assert any(graph.after != graph.before for graph in seen)
