"""Translates the options of Inductor's Optimus passes into ours."""

import warnings
from collections.abc import Callable, Mapping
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

# The options of their batching passes, ours for each, and which of two values is the stricter.
_RESTRICTIONS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "devices": ("devices", lambda a, b: [each for each in a if each in b] or ["none"]),
    "min_fuse_set_size": ("min_siblings", max),
    "max_fuse_set_size": ("max_siblings", min),
    "fuse_nodes_with_same_parent": ("same_producer", max),
    "fuse_nodes_with_same_users": ("same_users", max),
}

# graphopt considers every candidate, so it meets these unless they narrow Optimus's defaults.
_MET_IF: dict[str, Callable[[Any], bool]] = {
    "max_fuse_search_depth": lambda depth: depth >= 5,
    "max_fuse_tensor_size_group_linear": lambda size: size >= 4096,
    "counter": lambda runs: runs >= 1,
    "threshold_to_cat": lambda operands: operands <= 10,
    "cpu_max_first_dimension_decomposition": lambda size: size >= 1,
    "cpu_max_other_dimension_decomposition": lambda size: size >= 2048,
    "require_fbgemm": lambda is_required: not is_required,
    "shape_broadcast_batch_linear": lambda _: True,
}

_SWITCHES = {
    "decompose_mm_pass": ("skip_dynamic_shape_dim_check", "bmm_skip_dynamic_shape_dim_check"),
    "activation_quantization_aten_pass": (
        "skip_dynamo_guards",
        "quantize_dynamic_shape",
        "exclude_primals",
    ),
}


def translate_optimus(groups: Mapping[str, Any], generates_code: bool) -> dict[str, Any]:
    """`groups` maps each of OPTIMUS_KEYS to Optimus's passes, and those to their options."""
    tree: dict[str, Any] = {}
    for group, passes in groups.items():
        for name, given in _as_mapping(group, passes).items():
            check_spelling(f"pass in '{group}':", name, COUNTERPARTS)
            if (ours := COUNTERPARTS[name]) is None:
                warnings.warn(f"graphopt has nothing like '{name}', and ignores it", stacklevel=2)
                continue
            for key, value in _as_mapping(f"{group}.{name}", given).items():
                _check_option(name, ours, key, value)
            tree.setdefault(ours, {}).update(_rename(name, given) | _translate_switches(given))
            _restrict(tree[ours], given)
    if linear := tree.get("batch_linear"):  # Once they are lowered, linears are matmuls.
        tree["batch_matmul"] = linear
    if generates_code and "decompose_matmul" in tree:
        tree["decompose_matmul"]["assume_fusion"] = True
    return tree


def _check_option(name: str, ours: str, key: str, value: Any) -> None:
    known = [*_RENAMED.get(name, ()), *_SWITCHES.get(name, ()), *_RESTRICTIONS, *_MET_IF]
    check_spelling(f"option of '{name}':", key, known)
    if key in _RENAMED.get(name, ()):
        return
    if key != "devices" and not isinstance(value, int):
        raise ValueError(f"option '{name}.{key}': expected an integer or a boolean, got {value!r}")
    is_obeyed = ours.startswith("batch_") if key in _RESTRICTIONS else True
    if not is_obeyed or (key in _MET_IF and not _MET_IF[key](value)):
        raise ValueError(
            f"graphopt cannot obey {key}={value!r} of '{name}'; "
            f"delete it, or switch our pass off with '{ours}': False"
        )


def _rename(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    renamed = _RENAMED.get(name, {}).items()
    return {ours: _convert(key, given.get(key, default)) for key, (default, ours) in renamed}


def _translate_switches(given: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if given.get("exclude_primals"):
        options["exclude_inputs"] = True
    if given.get("skip_dynamo_guards"):
        options["if_undecided"] = "apply" if given.get("quantize_dynamic_shape") else "decline"
    if skips := [given[key] for key in _SWITCHES["decompose_mm_pass"] if key in given]:
        options["if_undecided"] = "apply" if all(skips) else "decline"
    return options


def _restrict(options: dict[str, Any], given: Mapping[str, Any]) -> None:
    """Several of their passes may share one of ours, which then obeys them all."""
    for key, (ours, stricter) in _RESTRICTIONS.items():
        if given.get(key) is not None:
            value = _convert(key, given[key])
            options[ours] = stricter(options.get(ours, value), value)


def _as_mapping(path: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"option '{path}': expected a dict, got {value!r}")
    return value


def _convert(key: str, value: Any) -> Any:
    if key in ("quant_type", "allowed_dtypes"):
        return str(value).replace("torch.", "").replace(";", ",")
    if key == "max_other_dimension_decomposition" and isinstance(value, int):
        return value - 1  # Their bound is exclusive.
    if key == "max_fuse_set_size":
        return max(value, 1)  # To us, zero is no bound.
    if key == "devices":
        return [value] if isinstance(value, str) else sorted(map(str, value))
    return value
