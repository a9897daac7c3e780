"""Programs that break naive rewrites must behave like eager PyTorch."""

import re

import pytest

from compiling import ALWAYS, BACKENDS, compiled
from support import round_trip
from workloads.agreement import expect_agreement
from workloads.hazards import CASES

INDUCTORS_OWN_FAULTS = {"cat_legacy_empty_promotes", "copy_then_mutate_source"}


@pytest.mark.parametrize("name", CASES)
def test_optimized_program_agrees_with_eager(name):
    dynamic, fp8 = name.startswith("dynamic_"), name.startswith("fp8_")
    options = {"profit": "always"}
    if fp8:
        options["activation_quantization"] = {"size_in_mb": 0}
    rewrite = round_trip(options, dynamic=dynamic, training=fp8)
    expect_agreement(CASES[name], rewrite, resize=dynamic, lossy=fp8)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("fp8_")])
def test_optimized_pair_agrees_with_eager(name):
    dynamic = name.startswith("dynamic_")
    rewrite = round_trip({"profit": "always"}, dynamic=dynamic, training=True)
    expect_agreement(CASES[name], rewrite, resize=dynamic)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_compiled_function_agrees_with_eager(name, backend):
    dynamic, fp8 = name.startswith("dynamic_"), name.startswith("fp8_")
    options = ALWAYS | ({"activation_quantization": {"size_in_mb": 0}} if fp8 else {})
    rewrite = compiled(backend, options, dynamic=dynamic)
    try:
        expect_agreement(CASES[name], rewrite, resize=dynamic, lossy=fp8)
    except AssertionError as error:
        if backend != "graphopt" or name not in INDUCTORS_OWN_FAULTS:
            raise
        with pytest.raises(AssertionError, match=re.escape(str(error))):
            expect_agreement(CASES[name], compiled("inductor", None))
        pytest.xfail("plain Inductor is wrong in the same way")
