"""Translates the options of Inductor's Optimus passes into ours."""

import warnings
from collections.abc import Mapping
from typing import Any

from graphopt._spelling import check_spelling

OPTIMUS_KEYS = ("pre_grad_fusion_options", "post_grad_fusion_options")

_BY_OUR_PASS = {
    "normalize": "normalization_pass normalization_aten_pass",
    "batch_linear": "batch_linear batch_linear_lhs batch_linear_post_grad",
    "batch_layer_norm": "batch_layernorm",
    "batch_dropout": "batch_dropout",
    "batch_detach": "batch_detach",
    "batch_pointwise": """
        batch_tanh batch_sigmoid batch_relu batch_nan_to_num batch_clamp batch_aten_tanh
        batch_aten_sigmoid batch_aten_relu batch_aten_add batch_aten_sub batch_aten_mul
        batch_aten_div merge_stack_tahn_unbind_pass""",
    "simplify_layout": """
        remove_split_with_size_one_pass merge_getitem_cat_pass merge_splits_pass mutate_cat_pass
        split_cat_pass unbind_stack_pass split_cat_to_slices_pass unbind_cat_to_view_pass
        split_stack_to_cats_pass unbind_stack_to_slices_pass move_reshape_out_of_split_stack_pass
        unbind_stack_aten_pass split_cat_aten_pass select_cat_aten_pass
        move_view_after_cat_aten_pass""",
    "decompose_matmul": "decompose_mm_pass einsum_to_pointwise_pass",
    "decompose_cat": "cat_linear",
    "activation_quantization": "activation_quantization_aten_pass",
    None: "group_linear pad_aten_mm_pass shape_padding_multiplier",
}
COUNTERPARTS = {name: ours for ours, names in _BY_OUR_PASS.items() for name in names.split()}

# Each of their options with its default, and ours that takes its value.
_RENAMED: dict[str, dict[str, tuple[Any, str]]] = {
    "decompose_mm_pass": {
        "min_first_dimension_decomposition": (10240, "min_rows"),
        "max_other_dimension_decomposition": (32, "max_small_size"),
    },
    "activation_quantization_aten_pass": {
        "quant_type": ("torch.float8_e5m2", "format"),
        "allowed_dtypes": ("torch.bfloat16", "dtypes"),
        "use_scaling": (True, "use_scaling"),
        "size_in_mb": (100, "size_in_mb"),
    },
}

# These steer a search, or a guess at profit, that we do not make.
IGNORED = """
    min_fuse_set_size max_fuse_set_size max_fuse_search_depth max_fuse_tensor_size_group_linear
    fuse_nodes_with_same_parent fuse_nodes_with_same_users shape_broadcast_batch_linear
    require_fbgemm devices counter threshold_to_cat skip_dynamic_shape_dim_check
    cpu_max_first_dimension_decomposition cpu_max_other_dimension_decomposition skip_dynamo_guards
    quantize_dynamic_shape exclude_primals
""".split()


def translate_optimus(groups: Mapping[str, Any], generates_code: bool) -> dict[str, Any]:
    """`groups` maps each of OPTIMUS_KEYS to Optimus's passes, and those to their options."""
    tree: dict[str, Any] = {}
    for group, passes in groups.items():
        for name, given in _as_mapping(group, passes).items():
            check_spelling(f"pass in '{group}':", name, COUNTERPARTS)
            if (ours := COUNTERPARTS[name]) is None:
                warnings.warn(f"graphopt has nothing like '{name}', and ignores it", stacklevel=2)
                continue
            renamed = _RENAMED.get(name, {})
            for key in _as_mapping(f"{group}.{name}", given):
                check_spelling(f"option of '{name}':", key, [*renamed, *IGNORED])
            tree[ours] = tree.get(ours, {}) | {
                our_key: _convert(key, given.get(key, default))
                for key, (default, our_key) in renamed.items()
            }
    if generates_code and "decompose_matmul" in tree:
        tree["decompose_matmul"]["assume_fusion"] = True
    return tree


def _as_mapping(path: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"option '{path}': expected a dict, got {value!r}")
    return value


def _convert(key: str, value: Any) -> Any:
    if key in ("quant_type", "allowed_dtypes"):
        return str(value).replace("torch.", "").replace(";", ",")
    if key == "max_other_dimension_decomposition" and isinstance(value, int):
        return value - 1  # Their bound is exclusive.
    return value
