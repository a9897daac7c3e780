"""Calls of the ops that move data, in the notation of `harness`."""
# ruff: noqa: E501

from harness import cases


def _for_each(operands, text):
    """Each line, once for each operand in place of its `$`."""
    return [line.replace("$", operand) for line in cases(text) for operand in operands]


_WRITABLE = ["f32(4, 6)", "f32(4, 6, order=(1, 0))", "f32(4, 6, order=(1, 0), gaps=True)"]
_FILLED = [*_WRITABLE, "f32(4, 6, broadcast=0)"]
_MATRICES = [*_FILLED, "f32(0, 6)"]
_IMAGE = "f32(2, 3, 4, 5, order=NHWC)"
_ALL = [*_MATRICES, "f32()", _IMAGE]

VIEWS = [
    *_for_each(
        _ALL,
        """
        $.reshape(-1)
        $.flatten()
        $.unsqueeze(-1)
        $.unsqueeze(0)
        $.squeeze()
        $.transpose(0, -1)
        $.detach()
        aten.alias.default($)
        """,
    ),
    *_for_each(
        _MATRICES,
        """
        $.view(-1, 2, 3)
        $.reshape(-1, 3, 4)
        $.unflatten(1, (-1, 2))
        $.t()
        $.T
        $.permute(-1, 0)
        $.expand(3, -1, 6)
        $.select(1, -2)
        $.narrow(-1, -4, 3)
        aten.slice.Tensor($, 1, -5, 100, 2)
        aten.slice.Tensor($, 0, 3, 1)
        """,
    ),
    *cases("""
        f32().view(1, 1)
        f32().expand(2, 3)
        f32().squeeze(0)
        f32().permute(())
        f32().t()
        f32(4, 6).view_as(f32(2, 3, 4))
        f32(4, 6, order=(1, 0)).reshape_as(f32(2, 3, 4))
        aten._unsafe_view.default(f32(4, 6), [8, 3])
        f32(2, 3, 4).permute(2, 0, 1).reshape(4, 6)
        f32(2, 3, 4).permute(2, 0, 1).view(2, 2, 1, 6)
        f32(2, 3, 4).permute(2, 0, 1).reshape(8, 3)
        f32(2, 3, 4)[:, 1:].reshape(2, 8)
        f32(1).expand(4, 6).view(3, 8)
        torch.flatten(f32(2, 3, 4, 5, order=NHWC), 2)
        torch.flatten(f32(2, 3, 4, 5, order=NHWC), start_dim=1, end_dim=2)
        f32(2, 3, 4).flatten(1, 1)
        f32(2, 3, 4).mT
        torch.swapaxes(f32(2, 3, 4), 0, 2)
        f32(2, 3, 4, 5).movedim(1, -1)
        torch.moveaxis(f32(2, 3, 4, 5), (0, 3), (2, 0))
        f32(1, 3, 1).squeeze(-1)
        f32(1, 3, 1).squeeze(1)
        f32(1, 3, 1).squeeze(2, 1, 0)
        torch.squeeze(f32(1, 3, 1), dim=(0,))
        f32(3, 1).expand(1, 2, 3, 4)
        f32(3, 1).expand(3, 0)
        f32(6).expand_as(f32(4, 6))
        torch.broadcast_to(f32(6), (2, 6))
        aten.slice.Tensor(f32(4, 6), 0, 1, 9223372036854775807)
        aten.slice.Tensor(f32(4, 6), 1, 9)
        f32(4, 6).as_strided((3, 3), (1, 2), 4)
        f32(4, 6)[1:].as_strided((2,), (5,))
    """),
]

SPLITS = [
    *_for_each(
        _MATRICES,
        """
        $.split(4, 1)
        $.split(3)
        $.split([1, 0, 5], dim=-1)
        $.chunk(4, 1)
        $.chunk(2)
        $.unbind(-1)
        $.tensor_split(4, 1)
        """,
    ),
    *cases("""
        torch.split(tensor=f32(2, 3, 4), split_size_or_sections=(1, 3), dim=2)
        torch.split(f32(2, 3, 4), split_size_or_sections=9, dim=2)
        aten.split.Tensor(f32(6), 2)
        aten.split.sizes(f32(6), [2, 4])
        aten.split_with_sizes.default(f32(6), [2, 4])
        torch.unbind(f32(6))
        torch.chunk(f32(6), 9)
        torch.tensor_split(f32(6), (1, 4, 2, 9))
    """),
]

JOINS = [
    *_for_each(
        [*_MATRICES, _IMAGE],
        """
        torch.cat([$, $], -1)
        torch.stack([$, $], 1)
        torch.stack(($, $), axis=-1)
        $.repeat(2, 1, 1, 3)
        $.roll(2, 1)
        $.roll(-7)
        """,
    ),
    *cases("""
        torch.cat([f32(4, 6), f32(0, 6), f32(4, 6, order=(1, 0))])
        torch.concat([f16(4, 6), i64(4, 6)], axis=1)
        torch.concatenate([bf16(4, 6), f16(4, 6)], axis=1)
        torch.cat([f64(0), f32(2, 3, 4)], 2)
        torch.cat([f32(0), f32(0)])
        torch.cat([f32(2, 3, 4, 5, order=NHWC), f32(2, 3, 4, 5)], 1)
        torch.cat([f32(2, 3, 4, 5, order=NHWC), f32(0)], 1)
        torch.cat([f32(2, 3, 4, 5, order=NHWC)[:, :2], f32(2, 3, 4, 5, order=NHWC)[:, 1:]], 1)
        torch.stack([f32(2, 3, 4, 5, order=NHWC), f32(2, 3, 4, 5, order=NHWC)])
        torch.stack([f32(), f64()])
        torch.hstack([f32(), f32(6)])
        torch.hstack([f32(4, 6), f32(4, 6, order=(1, 0))])
        torch.vstack([f32(6), f32(4, 6)])
        f32().repeat(3)
        f32(4, 6).repeat(0, 2)
        f32(2, 3, 4).roll((1, 5), (0, -1))
    """),
]

INDEXING = [
    *_for_each(
        _FILLED,
        """
        $[-1]
        $[:]
        $[None, 1:, ..., None, ::4]
        $[i64(3, values=[3, -4, 1])]
        $[:, i64(2, 2, values=[0, 5, 2, 2])]
        $[i64(2, 1, values=[1, 2]), i64(3, values=[0, -1, 3])]
        $[1:, [0, -1]]
        $.index_select(1, i64(3, values=[5, 0, 0]))
        $.gather(0, i64(3, 2, values=[3, 0, 1, 1, 0, 2]))
        $.scatter(1, i64(2, 2, values=[3, 0, 1, 5]), f32(2, 2))
        $.scatter(0, i64(1, 2, values=[3, 0]), 7)
        $.scatter_add(0, i64(2, 2, values=[3, 0, 3, 1]), f32(2, 2))
        $.index_put((i64(3, values=[0, 2, 0]),), f32(6), accumulate=True)
        aten.index_put.default($, [None, i64(2, values=[4, 1])], f32())
        $.slice_scatter(f32(4, 2), 1, 1, 5, 2)
        $.select_scatter(f32(6), 0, -1)
        $.triu(1)
        $.tril(-1)
        $.flip(0, -1)
        """,
    ),
    *cases("""
        f32()[...]
        f32()[None]
        f32(6)[2]
        f32(6)[()]
        f32(0, 6)[:, 1]
        f32(0, 6)[:, i64(2, values=[1, 2])]
        f32(4, 6)[i64(0, values=[])]
        f32(4, 6)[[2]]
        f32(2, 3, 4, 5)[:, i64(2, values=[0, 2]), :, i64(2, values=[1, 4])]
        f32(2, 3, 4, 5)[0, :, i64(2, values=[0, 2]), 1:]
        f32(2, 3, 4, 5)[i64(1, values=[1]), None, i64(2, values=[0, 2])]
        f32(2, 3, 4, 5)[..., i64(2, 2, values=[0, 2, 1, 3]).t(), :]
        f32(2, 3, 4, 5, order=NHWC)[:, :, i64(2, values=[0, 3]), i64(2, values=[1, 4])]
        f32(2, 3, 4, 5, order=NHWC)[i64(2, values=[1, 0])]
        f32(6)[i64(2, 3, values=[0, 2, 1, 1, 3, 5]).t()]
        aten.index.Tensor(f32(2, 3, 4), [None, i32(1, values=[2])])
        f32().index_select(0, i64(1, values=[0]))
        f32(4, 6).index_select(0, i64(values=[2]))
        f32(2, 3, 4, 5, order=NHWC).index_select(2, i64(2, values=[1, 1]))
        f32().gather(0, i64(values=[0]))
        f32(6).gather(0, i64(values=[4]))
        f32(2, 3, 4, 5, order=NHWC).triu()
        aten.slice_backward.default(f32(4, 2, order=(1, 0)), [4, 6], -1, 1, 5, 2)
        aten.select_backward.default(f16(6), [4, 6], 0, -2)
        f32().flip(0)
        f32(0, 6).flip(1)
        aten._unsafe_masked_index_put_accumulate.default(f32(4, 6), b8(3, 1, values=[True, False, True]), [i64(3, values=[1, 9, 1])], f32(3, 6))
    """),
]

WRITES = [
    *_for_each(
        _WRITABLE,
        """
        store($, at[1], f32(6))
        store($, at[1:3, ::2], 7)
        store($, at[:], f32(1, 1, 6))
        store($, at[..., 0], f32())
        store($, at[i64(2, values=[3, 0])], 2.5)
        store($, at[:, [1, 4]], f32(1, 4, 2))
        store($, at[b8(4, 6)], 0)
        store($, at[b8(4, values=[True, False, True, False]), 1:], f32(5))
        $.copy_(i64(6))
        $.fill_(3)
        $.fill_(f32())
        $.zero_()
        $.triu_()
        $.index_put_((i64(1, values=[1]), i64(1, values=[2])), f32())
        $.scatter_(0, i64(1, 2, values=[3, 0]), 7)
        $.scatter_add_(0, i64(1, 2, values=[3, 0]), f32(3, 4))
        """,
    ),
    *_for_each(
        _FILLED,
        """
        aten.copy.default($, f64(6))
        aten.fill.Scalar($, 2)
        """,
    ),
    "i64(4, 6).copy_(f32(6))",
    # A write shows whether its target is a view, and of which elements.
    *_for_each(
        _WRITABLE,
        """
        $.reshape(-1)[5:9].zero_()
        $.contiguous().zero_()
        $.float().zero_()
        $.double().zero_()
        $.split([1, 2, 3], 1)[2].zero_()
        $.unbind(0)[1].zero_()
        $[i64(1, values=[2])].zero_()
        """,
    ),
]

CONVERSIONS = [
    *_for_each(
        _ALL,
        """
        $.clone()
        $.contiguous()
        $.float()
        $.bfloat16()
        $.long()
        $.to(torch.float32, copy=True)
        $.to(memory_format=torch.contiguous_format)
        aten._to_copy.default($, dtype=torch.float16)
        """,
    ),
    *cases("""
        f32(4, 6).half()
        f32(4, 6).double()
        f32(4, 6).int()
        i64(4, 6).bool()
        f32(4, 6).type(torch.int8)
        f32(4, 6).to("cpu")
        f32(4, 6).to("cpu", torch.float16)
        f32(4, 6).to(device=torch.device("cpu"), dtype=torch.float64, non_blocking=True)
        f32(4, 6).to(dtype=torch.int16)
        f32(4, 6).to(f64(2))
        f32(4, 6).type_as(f32(4, 6))
        f32(4, 6).type_as(f16(2))
        aten.to.dtype_layout(f32(4, 6), dtype=torch.float32, layout=torch.strided)
        prims.convert_element_type.default(f32(4, 6, order=(1, 0)), torch.bfloat16)
        prims.convert_element_type.default(f32(4, 6, gaps=True), torch.float32)
        f32(2, 3, 4, 5).to(memory_format=torch.channels_last)
        f32(2, 3, 4, 5, order=NHWC).to(memory_format=torch.channels_last)
        f32(2, 3, 4, 5).half(memory_format=torch.channels_last)
        f32(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        f32(2, 3, 4, 5, order=NHWC).contiguous(memory_format=torch.channels_last)
        f32(2, 3, 4, 5, order=NHWC).clone(memory_format=torch.contiguous_format)
        f32(2, 3, 4, 5, order=NHWC)[:, 1:, ::2].clone()
        aten.lift_fresh_copy.default(f32(4, 6, order=(1, 0)))
    """),
]

CREATION = [
    *_for_each(
        _ALL,
        """
        torch.zeros_like($)
        torch.full_like($, 2.5, dtype=torch.int32)
        $.new_ones(2, 3)
        """,
    ),
    *cases("""
        call(torch.zeros, 2, 3)
        call(torch.zeros, (), dtype=torch.int8, requires_grad=False)
        call(torch.ones, [2, 0], dtype=torch.bool, device="cpu")
        torch.ones_like(f32(2, 3, 4, 5, order=NHWC), memory_format=torch.contiguous_format)
        call(torch.full, (2,), 3)
        call(torch.full, (2,), True)
        call(torch.full, (2,), -1e30)
        i64(4, 6).new_full((2,), 2.5)
        f16(4, 6).new_zeros(())
        call(torch.scalar_tensor, 3)
        call(torch.arange, 5)
        call(torch.arange, 0)
        call(torch.arange, 2, 9, 3)
        call(torch.arange, 9, 2, -3, dtype=torch.float16)
        call(torch.arange, 0.5, 3)
        call(torch.arange, 0, 1, 0.25)
        call(prims.iota.default, 4, start=3, step=-2, dtype=torch.int32, device="cpu", requires_grad=False)
        call(torch.tensor, 2.5)
        call(torch.tensor, [])
        call(torch.tensor, [True, 2])
        call(torch.tensor, [[1, 2.5], [3, 4]])
        call(torch.tensor, (1, 2), dtype=torch.bfloat16)
    """),
]

NUMBERS = cases("""
    f32(2, 3, 4).size()
    f32(2, 3, 4).size(-1)
    f32(2, 3, 4).shape
    f32(2, 3, 4).dim()
    f32(2, 3, 4).ndim
    f32(2, 3, 4).numel()
    f32(4, 6, gaps=True).stride()
    f32(4, 6, gaps=True).stride(1)
    aten.sym_size.int(f32(2, 3, 4), 1)
    aten.sym_numel.default(f32(0, 6))
    call(torch.Size, [2, 3])
    call(operator.add, 2, 3)
    call(operator.sub, 2, 0.5)
    call(operator.mul, -2, 3)
    call(operator.neg, 2)
    call(operator.truediv, 6, 3)
    call(operator.floordiv, -7, 2)
    call(operator.floordiv, 7.5, 2)
    call(operator.mod, -7, 3)
    call(operator.mod, 7.5, -2)
    call(operator.le, 2, 2)
    call(operator.gt, 2, 2.5)
    call(torch.sym_max, 2, 3)
    call(torch.sym_min, 2, 3.5)
""")

# Only their types can be compared.
ARBITRARY = cases("""
    call(torch.empty, 2, 3, dtype=torch.int8)
    call(torch.empty, (2, 3, 4, 5), memory_format=torch.channels_last)
    torch.empty_like(f32(4, 6, gaps=True))
    call(torch.empty_strided, (2, 3), (1, 4))
    f16(4, 6).new_empty(2)
    f32(4, 6).new_empty_strided((2, 3), (8, 2))
    call(torch.rand, 2, 3)
    call(torch.randn, (2, 3), dtype=torch.bfloat16)
    torch.rand_like(f32(4, 6, order=(1, 0)))
    torch.randn_like(f32(2, 3, 4, 5, order=NHWC))
""")

REFUSED = cases("""
    f32(4, 6).view(5, 5)
    f32(4, 6).view(-1, -1)
    f32(4, 6).reshape(-2, -12)
    f32(0, 6).reshape(0, -1)
    f32(4, 6, order=(1, 0)).view(-1)
    f32(4, 6)[:, :4].view(2, 8)
    f32(4, 6, broadcast=0).view(24)
    f32(2, 3, 4).flatten(2, 1)
    f32(4, 6).unflatten(1, (4, -1))
    f32(4, 6).permute(0)
    f32(4, 6).permute(1, -1)
    f32(4, 6).transpose(0, 2)
    f32(2, 3, 4).t()
    f32(6).mT
    f32(2, 3, 4).movedim((0, 1), (1, 1))
    f32(4, 6).squeeze(2)
    f32(4, 6).unsqueeze(-4)
    f32(4, 6).expand(6)
    f32(4, 6).expand(4, 12)
    f32(4, 6).expand(-1, 4, 6)
    f32(4, 6).select(0, 4)
    f32().select(0, 0)
    f32(4, 6).narrow(1, 4, 3)
    f32(4, 6).narrow(1, 2, -1)
    f32(4, 6)[::0]
    f32(4, 6)[0, 0, 0]
    f32(4, 6)[-5]
    f32(4, 6)[f32(6)]
    f32(4, 6)[i64(2, values=[0, 1]), i64(3, values=[0, 1, 2])]
    f32(4, 6).split([2, 3], 1)
    f32(4, 6).split([7, -1], 1)
    f32(4, 6).split(0)
    f32(4, 6).chunk(0)
    f32().unbind()
    torch.cat([f32(4, 6), f32(2, 3, 4)])
    torch.cat([f32(4, 6), f32(4, 5)])
    torch.cat([f32(4, 6), f32(4, 6)], 2)
    torch.cat([f32(), f32()])
    torch.stack([f32(4, 6), f32(0, 6)])
    torch.stack([f32(4, 6), f32(0)])
    f32(4, 6).repeat(2)
    f32(4, 6).roll((1, 2), 0)
    f32(4, 6).gather(0, i64(1, values=[0]))
    f32(4, 6).gather(0, i64(1, 7))
    f32(4, 6).index_select(0, i64(1, 1, values=[0]))
    f32(4, 6).scatter(0, i64(1, 2, values=[0, 1]), f32(1, 1))
    f32(4, 6).slice_scatter(f32(6), 0, 0, 1)
    f32(6).triu()
    f32(4, 6).flip(0, 0)
    f32(6).copy_(f32(4, 6))
    f32(4, 6).fill_(f32(6))
    f32(4, 6).contiguous(memory_format=torch.channels_last)
    call(torch.zeros, -1)
    call(torch.arange, 0, 5, 0)
    call(torch.arange, 5, 4, 2)
    f32().size(0)
""")
