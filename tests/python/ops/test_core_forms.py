"""Each call that legalizes gives what it did, on PyTorch's own samples."""

import pytest
import torch
from test_opinfo import KNOWN, has_one_answer, valid_cases

TOLERANCES = {
    torch.bfloat16: {"rtol": 0.05, "atol": 0.1},
    torch.float32: {"rtol": 1e-3, "atol": 1e-4},
}


def is_core(op):
    packet = getattr(torch.ops.aten, op.name, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return any(torch.Tag.core in overload.tags for overload in overloads)


COMPOSITES = [op for op in KNOWN if not is_core(op) and not op.has_nondeterministic_output]


@pytest.mark.slow
@pytest.mark.parametrize("op", COMPOSITES, ids=lambda op: op.full_name)
def test_its_core_form_is_pytorchs(op):
    for description, case in valid_cases(op):
        if "empty" in op.name or not has_one_answer(op, case):
            continue
        try:
            module, _ = case.optimize(options=[("legalize", "core_aten")])
        except ValueError as error:
            assert "cannot legalize" in str(error)
            continue
        for actual, expected in zip(case.run(module)[0], case.run()[0], strict=True):
            tolerance = TOLERANCES.get(getattr(expected, "dtype", None), {})
            torch.testing.assert_close(
                actual,
                expected,
                equal_nan=True,
                msg=lambda m, d=description: f"{d}: {m}",
                **tolerance,
            )
