"""A program refuses the inputs that it was not made for."""

import copy
import math

import pytest
import torch

import graphopt


def scaled(x, y):
    return x.detach() * y.sum()


def halved_if_even(x):
    return x[: len(x) // 2] * 2 if len(x) % 2 == 0 else x * 3


def added_in_place(x, y):
    return x.add_(1) + y


def runner(function, inputs, tmp_path, **settings):
    program = graphopt.capture(function, inputs, **settings)
    graphopt.optimize(program, {} if settings.get("training") else {"until": "pre_grad"}).save(
        tmp_path / "graph.json"
    )
    return graphopt.load(tmp_path / "graph.json").to_fx()


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (torch.ones(3, 4).double(), "'x' must be a tensor of float32 .* not a tensor of float64"),
        (torch.ones(4), "with 2 axes on cpu, not .* with 1 axes"),
        (torch.ones(1, 4), r"shape \[3, 4\], not \[1, 4\]"),
        (torch.ones(4, 3).t(), r"strides \[4, 1\], not \[1, 3\]"),
        (2.0, "not 2.0"),
    ],
)
def test_another_type_is_refused_even_after_a_good_call(x, complaint, tmp_path):
    inputs = torch.ones(3, 4), torch.ones(2)
    run = runner(scaled, inputs, tmp_path)
    torch.testing.assert_close(run(*inputs)[0], scaled(*inputs))
    for module in (run, copy.deepcopy(run)):
        with pytest.raises(ValueError, match=complaint):
            module(x, inputs[1])


@pytest.mark.parametrize("training", [False, True])
def test_a_new_gradient_is_refused_unless_grad_mode_is_off(training, tmp_path):
    x, y = torch.ones(3, 4), torch.ones(2, requires_grad=True)
    run = runner(scaled, (x, y), tmp_path, training=training)
    wanting = x.clone().requires_grad_()
    with torch.no_grad():
        torch.testing.assert_close(run(wanting, y)[0], scaled(x, y))
    with pytest.raises(ValueError, match="'x' requires a gradient"):
        run(wanting, y)


def test_symbolic_sizes_keep_to_their_ranges_and_branches(tmp_path):
    run = runner(halved_if_even, (torch.ones(6, 3),), tmp_path, dynamic=True)
    x = torch.randn(10, 5)
    torch.testing.assert_close(run(x)[0], halved_if_even(x))
    with pytest.raises(ValueError, match=r"only for sizes where \(s\d+ % 2\) == 0"):
        run(torch.ones(7, 3))
    with pytest.raises(ValueError, match=r"only for sizes where s\d+ >= 2"):
        run(torch.ones(6, 1))


def test_only_written_inputs_must_not_overlap(tmp_path):
    buffer = torch.zeros(8)
    inputs = buffer[:4].clone(), buffer[4:].clone()
    assert runner(scaled, inputs, tmp_path)(inputs[0], inputs[0])[0].tolist() == [0] * 4
    run = runner(added_in_place, inputs, tmp_path)
    assert run(buffer[:4], buffer[4:])[0].tolist() == [1] * 4
    with pytest.raises(ValueError, match="one range of memory"):
        run(buffer[:4], buffer[3:7])
    assert buffer.tolist() == [1] * 4 + [0] * 4


@pytest.mark.parametrize("holds", [lambda n: n / 2 > 3.25, lambda n: math.sqrt(n) > 2.5])
def test_a_branch_on_real_arithmetic_is_guarded_too(holds, tmp_path):
    run = runner(
        lambda x: x * 2 if holds(len(x)) else x * 3, (torch.ones(8),), tmp_path, dynamic=True
    )
    assert run(torch.ones(8))[0].tolist() == [2] * 8
    with pytest.raises(ValueError, match="only for sizes where"):
        run(torch.ones(2))


def test_transforms_pass(tmp_path):
    run = runner(torch.square, (torch.ones(3, requires_grad=True),), tmp_path)
    x = torch.randn(3)
    torch.testing.assert_close(torch.func.grad(lambda x: run(x)[0].sum())(x), 2 * x)
