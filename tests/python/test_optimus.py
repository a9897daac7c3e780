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


SIBLINGS = """graph(x0: f32[2, 4], x1: f32[2, 4], x2: f32[2, 4], x3: f32[2, 4], x4: f32[2, 4],
    w0: f32[4, 4], w1: f32[4, 4], w2: f32[4, 4], w3: f32[4, 4], w4: f32[4, 4]) {
  s3 = sin(x3)  s4 = sin(x4)
  y0 = linear(x0, w0)  y1 = linear(x1, w1)  y2 = linear(x2, w2)
  y3 = linear(s3, w3)  y4 = linear(s4, w4)
  c = cos(y0)
  return c, y1, y2, y3, y4
}"""


@pytest.mark.parametrize(
    ("given", "batches"),
    [
        ({}, [5]),
        ({"devices": ("cpu", "cuda")}, [5]),
        ({"devices": ("cuda",)}, []),
        ({"devices": ()}, []),
        ({"min_fuse_set_size": 5}, [5]),
        ({"min_fuse_set_size": 6}, []),
        ({"max_fuse_set_size": 3}, [2, 3]),
        ({"max_fuse_set_size": 3, "min_fuse_set_size": 3}, [3]),
        ({"fuse_nodes_with_same_parent": True}, [2, 3]),
        ({"fuse_nodes_with_same_users": True}, [4]),
    ],
)
def test_bound_on_batching_is_obeyed(given, batches, tmp_path):
    (tmp_path / "graph.txt").write_text(SIBLINGS)
    options = ALWAYS | {"pre_grad_fusion_options": {"batch_linear": given}, "artifacts": tmp_path}
    graphopt.optimize(graphopt.load(tmp_path / "graph.txt"), options)
    remarks = (tmp_path / "remarks.jsonl").read_text()
    assert sorted(map(int, re.findall(r"(\d) calls of (?:linear|mm) as", remarks))) == batches


def test_dropout_on_another_device_keeps_eagers_masks():
    def model(x):
        return sum(torch.dropout(part.sin(), 0.5, True) for part in x.unbind(1))

    options = ALWAYS | {"pre_grad_fusion_options": {"batch_dropout": {"devices": ("cuda",)}}}
    x, results = torch.randn(8, 6, 5), []
    for call in (model, compiled("graphopt_eager", options)(model)):
        torch.manual_seed(0)
        results.append(call(x))
    torch.testing.assert_close(*results)


def test_passes_that_share_ours_bind_it_together():
    found = settings(
        {
            "batch_aten_tanh": {"devices": ["cpu", "cuda"], "max_fuse_set_size": 4},
            "batch_aten_relu": {"devices": ["cuda"], "max_fuse_set_size": 8},
        }
    )
    assert (found["batch_pointwise.devices"], found["batch_pointwise.max_siblings"]) == ("cuda", 4)


@pytest.mark.parametrize(
    ("name", "given", "policy"),
    [
        ("activation_quantization_aten_pass", ["skip_dynamo_guards"], "decline"),
        (
            "activation_quantization_aten_pass",
            ["skip_dynamo_guards", "quantize_dynamic_shape"],
            "apply",
        ),
        ("decompose_mm_pass", ["skip_dynamic_shape_dim_check"], "apply"),
    ],
)
def test_policy_for_symbolic_sizes(name, given, policy):
    found = settings({name: dict.fromkeys(given, True)})
    assert found[f"{COUNTERPARTS[name]}.if_undecided"] == policy


@pytest.mark.parametrize("excludes", [False, True])
def test_exclude_primals_keeps_inputs_exact(excludes):
    storage = {"size_in_mb": 0, "allowed_dtypes": "torch.float32", "exclude_primals": excludes}
    options = ALWAYS | {"post_grad_fusion_options": {"activation_quantization_aten_pass": storage}}
    x, w = torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)
    y = compiled("graphopt_eager", options)(lambda x, w: x * w)(x, w)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], w) == excludes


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
        ({"batch_linear": {"min_fuse_set_size": "2"}}, "expected an integer"),
        ({"batch_linear": {"exclude_primals": True}}, "exclude_primals"),
        ({"batch_linear": {"max_fuse_search_depth": 1}}, "cannot obey max_fuse_search_depth=1"),
        ({"batch_linear": {"require_fbgemm": True}}, "cannot obey"),
        ({"split_cat_pass": {"devices": ["cuda"]}}, "cannot obey devices"),
        ({"split_cat_aten_pass": {"threshold_to_cat": 50}}, "cannot obey"),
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
