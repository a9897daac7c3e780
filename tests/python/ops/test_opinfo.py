"""The op table against PyTorch's own samples. OPINFO_SAMPLES sets how many each dtype gets."""

import operator
import os
import random

import pytest
import torch
import torch.nn.functional as F
from harness import (
    Case,
    describe_type,
    describe_value,
    evaluate_beside_eager,
    expect_case_derivative,
    expect_equivalent,
    inferred_types,
)
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from graphopt import _core

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", "2"))
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
SPELLINGS = {name for op in _core.op_schemas().values() for name in op["spellings"]}
SPELLINGS.remove("torch.max_pool2d_with_indices_backward")  # Its samples are the forward's.
KNOWN = [op for op in op_db if f"torch.{op.name}" in SPELLINGS]
# docs/passes.md lists the exception: ATen's hardtanh lacks the check of its Python wrapper.
# And the graph format reads 1.0 as a whole number, which linspace's steps must be.
LENIENT = {"nn.functional.hardtanh", "linspace"}
RAISING = [op for op in KNOWN if op.error_inputs_func and op.name not in LENIENT]


# OpInfo gives these their arguments in another order, or no public function.
CALLS = {
    "einsum": lambda call, tensors, equation: call(torch.einsum, equation, tensors),
    "where": lambda call, x, mask, other: call(torch.where, mask, x, other),
    "mT": lambda call, x: call(getattr, x, "mT"),
    "nn.functional.embedding": lambda call, table, ids, **k: call(F.embedding, ids, table, **k),
    "nn.functional.embedding_bag": lambda call, table, ids, **k: call(
        F.embedding_bag, ids, table, **k
    ),
}


def as_source(op, sample):
    def source(names):
        arguments = ([sample.input, *sample.args], sample.kwargs)
        args, kwargs = tree_map_only(torch.Tensor, names["given"], arguments)
        if op.name in CALLS:
            return CALLS[op.name](names["call"], *args, **kwargs)
        if hasattr(torch, op.name.partition(".")[0]):
            return names["call"](operator.attrgetter(op.name)(torch), *args, **kwargs)
        if hasattr(torch.Tensor, op.name):
            return getattr(args[0], op.name)(*args[1:], **kwargs)
        return names["call"](getattr(torch.ops.aten, op.name), *args, **kwargs)

    return source


def fits_a_graph(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    plain = (bool, int, float, str, slice, type(None), type(...))
    constants = (torch.dtype, torch.device, torch.memory_format, torch.layout)
    return all(
        x.layout == torch.strided and not x.is_complex() and x.numel() < 10_000
        if torch.is_tensor(x)
        else isinstance(x, plain + constants)
        for x in leaves
    )


def valid_cases(op):
    for dtype in filter(op.supported_dtypes("cpu").__contains__, DTYPES):
        samples = list(filter(fits_a_graph, op.sample_inputs("cpu", dtype)))
        samples += [sample.noncontiguous() for sample in samples]
        for sample in random.Random(op.full_name).sample(samples, min(SAMPLES, len(samples))):
            yield f"{dtype}: {sample.summary()}", Case(as_source(op, sample))


def expect_types_or_unknown(case):
    for written, value in zip(inferred_types(case.nodes()), case.run()[0], strict=True):
        assert written == "unknown" or describe_type(written) == describe_value(value)


def has_one_answer(op, case):
    """Whether the operands' elements alone decide PyTorch's result."""
    x = case.inputs[0] if case.inputs else None
    if op.name == "as_strided":  # It reads the gaps between them too.
        return x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes
    if op.name == "resize_":  # So does this, and what lies beyond them.
        return x.is_contiguous() and case.run()[0][0].numel() <= x.numel()
    if op.name == "grid_sampler_2d" and x.element_size() == 2:  # It rounds its coordinates.
        return False
    if op.name == "topk":  # Ties come in any order.
        return x.unique().numel() == x.numel()
    if "layer_norm" in op.name and x.numel() == 1:  # Zero, but for rounding.
        return False
    case.run()
    drawn = torch.get_rng_state()
    return torch.equal(drawn, torch.manual_seed(1).get_state())


def expect_rewritten_alike(case):
    expect_equivalent(case, requires_grad=False)


def expect_gradients_or_refusal(case):
    try:
        results, _ = case.run(requires_grad=True)
        sum(y.sum() for y in results if y.requires_grad).backward()
    except (RuntimeError, AttributeError):  # PyTorch has no gradient for it either.
        return
    try:
        expect_case_derivative(case)
    except ValueError as error:
        if "cannot differentiate" not in str(error):
            raise


def test_the_table_knows_most_of_what_models_call():
    assert len(KNOWN) > 220


@pytest.mark.parametrize("op", KNOWN, ids=lambda op: op.full_name)
def test_types_values_and_rewrites_are_pytorchs(op):
    faults = []
    for i, (description, case) in enumerate(valid_cases(op)):
        checks = [expect_types_or_unknown]
        if not op.has_nondeterministic_output:
            checks.append(expect_rewritten_alike)
            if has_one_answer(op, case):
                checks.append(evaluate_beside_eager)
                checks += [expect_gradients_or_refusal] * (
                    2 * i < SAMPLES
                )  # Half of the first dtype's.
        for check in checks:
            try:
                check(case)
            except ERRORS as error:
                faults.append(f"{description}\n    {check.__name__}: {error}")
                break
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("op", RAISING, ids=lambda op: op.full_name)
def test_a_call_that_raises_is_refused_or_still_raises(op):
    for error in op.error_inputs("cpu"):
        if not fits_a_graph(error.sample_input):
            continue
        case = Case(as_source(op, error.sample_input), is_valid=False)
        try:
            case.run()
        except ERRORS:  # One that is about shared memory does not raise on copies.
            with pytest.raises(ERRORS):
                case.run(case.optimize()[0])
