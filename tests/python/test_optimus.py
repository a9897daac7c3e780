"""The options of Inductor's Optimus passes are translated into ours."""

import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.fx_passes import group_batch_fusion, split_cat

import build_tree
import graphopt
from compiling import ALWAYS, BACKENDS, compiled, watching
from graphopt import _core
from graphopt._optimus import COUNTERPARTS, OPTIMUS_KEYS
from graphopt._options import parse_options
from workloads.agreement import expect_agreement
from workloads.models import MODELS
from workloads.optimus import optimus_options


def settings(post_grad, **ours):
    return parse_options({"post_grad_fusion_options": post_grad, **ours}).settings


@pytest.mark.parametrize("backend", BACKENDS)
def test_our_passes_run_in_place_of_theirs(backend):
    with watching() as seen:
        rewrite = compiled(backend, ALWAYS | optimus_options(depth=9))
        expect_agreement(lambda: MODELS["towers"](width=3), rewrite)
    assert len(seen[0].after) < len(seen[0].before)
    assert not any("batch_" in name for name in torch._dynamo.utils.counters["inductor"])


def test_quantization_keeps_their_defaults_and_takes_their_spellings():
    def quantization(**given):
        found = settings({"activation_quantization_aten_pass": given})
        keys = ("", ".format", ".dtypes", ".size_in_mb")
        return [found[f"activation_quantization{key}"] for key in keys]

    assert not settings({})["activation_quantization"]
    assert quantization() == [True, "float8_e5m2", "bfloat16", 100]
    assert quantization(
        quant_type="torch.float8_e4m3fn",
        allowed_dtypes="torch.bfloat16;torch.float32",
        size_in_mb=0.5,
    ) == [True, "float8_e4m3fn", "bfloat16,float32", 0.5]


def test_thresholds_of_decomposition():
    given = {"min_first_dimension_decomposition": 64, "max_other_dimension_decomposition": 9}
    found = settings({"decompose_mm_pass": given})
    assert (found["decompose_matmul.min_rows"], found["decompose_matmul.max_small_size"]) == (64, 8)


def test_our_own_option_wins():
    found = settings({"batch_linear_post_grad": {}}, batch_linear=False)
    assert not found["batch_linear"]


def test_pass_that_we_lack_warns():
    with pytest.warns(UserWarning, match="nothing like 'group_linear'"):
        settings({"group_linear": {}})


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"batch_linear": {"min_fuse_set": 2}}, "did you mean 'min_fuse_set_size'"),
        ({"batch_linear": True}, r"batch_linear': expected a dict"),
        (["batch_linear"], "expected a dict"),
    ],
)
def test_mistake_is_named(given, complaint):
    with pytest.raises(ValueError, match=complaint):
        settings(given)


def test_every_pass_of_theirs_is_known():
    theirs = {
        *group_batch_fusion.PRE_GRAD_FUSIONS,
        *group_batch_fusion.POST_GRAD_FUSIONS,
        *split_cat.pre_grad_pass_names,
        *split_cat.post_grad_pass_names,
    }
    assert theirs <= COUNTERPARTS.keys()


def test_manual_has_the_table():
    manual = (build_tree.REPOSITORY / "docs" / "optimus.md").read_text()
    table = manual[manual.index("| Optimus's pass") :].split("\n\n")[0].splitlines()[2:]
    documented = {}
    for row in table:
        theirs, ours = (re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3])
        documented |= dict.fromkeys(theirs, ours[0] if ours else None)
    assert documented == COUNTERPARTS


def test_no_option_of_ours_hides_one_of_inductors():
    theirs = {key.partition(".")[0] for key in config.get_config_copy()}
    assert theirs & {*_core.Context([]).resolve_options([], False), "artifacts", "plugins"} == set()
    assert not any(graphopt.inductor_options(optimus_options()).get(key) for key in OPTIMUS_KEYS)
