"""Settings that switch on the peer: Inductor's Optimus passes."""

_BATCH = """
    batch_linear_lhs batch_linear batch_layernorm batch_tanh batch_sigmoid batch_relu batch_detach
    batch_nan_to_num batch_clamp batch_dropout
""".split()
_SPLIT_CAT = """
    remove_split_with_size_one_pass merge_getitem_cat_pass merge_splits_pass mutate_cat_pass
    split_cat_pass unbind_stack_pass split_cat_to_slices_pass unbind_cat_to_view_pass
    split_stack_to_cats_pass unbind_stack_to_slices_pass move_reshape_out_of_split_stack_pass
""".split()


def optimus_options(depth: int = 5) -> dict[str, dict[str, dict[str, int]]]:
    """`depth` is how far back from each node the peer looks for siblings; 5 is its default."""
    passes: dict[str, dict[str, int]] = {"normalization_pass": {}}
    passes |= {name: {"max_fuse_search_depth": depth} for name in _BATCH}
    passes |= {name: {} for name in _SPLIT_CAT}
    return {"pre_grad_fusion_options": passes}


def optimus_fp8_options(size_in_mb: float) -> dict[str, dict[str, dict[str, object]]]:
    """Unless `use_scaling` is set, its forward scales and its backward does not."""
    settings = {"quant_type": "torch.float8_e4m3fn", "use_scaling": True, "size_in_mb": size_in_mb}
    return {"post_grad_fusion_options": {"activation_quantization_aten_pass": settings}}
