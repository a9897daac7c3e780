"""Programs that break naive rewrites must behave like eager PyTorch."""

import re

import pytest
import torch

import graphopt
from compiling import ALWAYS, BACKENDS, REGIONS, compiled
from modules import Calling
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


def expect_agreement_or_inductors_fault(name, way, rewrite, **keywords):
    try:
        expect_agreement(CASES[name], rewrite, **keywords)
    except AssertionError as error:
        if way != "graphopt" or name not in INDUCTORS_OWN_FAULTS:
            raise
        with pytest.raises(AssertionError, match=re.escape(str(error))):
            expect_agreement(CASES[name], compiled("inductor", None))
        pytest.xfail("plain Inductor is wrong in the same way")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_compiled_function_agrees_with_eager(name, backend):
    dynamic, fp8 = name.startswith("dynamic_"), name.startswith("fp8_")
    options = ALWAYS | ({"activation_quantization": {"size_in_mb": 0}} if fp8 else {})
    rewrite = compiled(backend, options, dynamic=dynamic)
    expect_agreement_or_inductors_fault(name, backend, rewrite, resize=dynamic, lossy=fp8)


@pytest.mark.filterwarnings("ignore:graphopt changed nothing")
@pytest.mark.parametrize("way", ["module", *BACKENDS])
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("fp8_")])
def test_regions_agree_with_eager(name, way):
    def as_module(function, inputs):
        model = function if isinstance(function, torch.nn.Module) else Calling(function)
        return graphopt.optimize_module(model, inputs, options=REGIONS)

    dynamic = name.startswith("dynamic_")
    rewrite = as_module if way == "module" else compiled(way, REGIONS, dynamic=dynamic)
    expect_agreement_or_inductors_fault(name, way, rewrite, resize=dynamic)
