"""`quantize` and `dequantize`, against PyTorch's casts and torchao's MXFP8."""

import ctypes
import math
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.utils import to_blocked

import graphopt
from compiling import BACKENDS, compiled
from graphopt import _core, dequantize, quantize
from graphopt._casts import kernels

WIDE = [torch.bfloat16, torch.float16, torch.float32]
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
MX = {"mxfp8_e4m3": E4M3, "mxfp8_e5m2": E5M2}
RECIPES = [
    ("e4m3fn", {}),
    ("e5m2", {"scaling": "tensor"}),
    ("mxfp8_e4m3", {}),
    ("mxfp8_e5m2", {"floor": True, "swizzled": True}),
    ("mxfp8_e4m3", {"scaling": "column"}),
    ("mxfp8_e4m3", {"scaling": "column", "swizzled": True}),
]


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def expect_same(got, want):
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert torch.equal(bits(a), bits(b))


def inverse(how):
    return {key: value for key, value in how.items() if key != "floor"}


def every_value(dtype):
    """Every 16-bit pattern, in order and then shuffled, or as many seeded floats."""
    patterns = torch.arange(1 << 16, dtype=torch.int32)
    patterns = torch.cat([patterns, patterns[torch.randperm(1 << 16)]])
    if dtype == torch.float32:
        return (patterns << 16 | torch.randint_like(patterns, 1 << 16)).view(dtype).view(-1, 256)
    return patterns.to(torch.int16).view(dtype).view(-1, 256)


def every_finite_value(dtype):
    return every_value(dtype).nan_to_num(0, 0, 0)


@pytest.fixture
def reference(monkeypatch):
    """The C++ tests hold each instruction set to it."""
    monkeypatch.setattr(kernels, "instruction_set", len(_core.instruction_sets()))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("scaling", ["row", "tensor"])
@pytest.mark.parametrize(("format", "fp8"), [("e4m3fn", E4M3), ("e5m2", E5M2)])
def test_scaled_casts_are_pytorchs(format, fp8, scaling, dtype):
    x = every_finite_value(dtype)
    largest = x.float().abs().amax(-1, keepdim=True) if scaling == "row" else x.float().abs().max()
    scales = (largest / torch.finfo(fp8).max).clamp_min(torch.finfo(torch.float32).tiny)
    data = (x.float() / scales).to(fp8)
    expect_same(quantize(x, format, scaling=scaling), [data, scales])
    restored = (data.float() * scales).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    expect_same([dequantize(data, scales, dtype, scaling=scaling)], [restored.to(dtype)])


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(("format", "fp8"), [("e4m3fn", E4M3), ("e5m2", E5M2)])
def test_every_value_in_range_is_rounded_as_pytorch_does(format, fp8, dtype):
    x = every_finite_value(dtype).clamp(torch.finfo(fp8).min, torch.finfo(fp8).max)
    expect_same(quantize(x, format, scaling="tensor"), [x.to(fp8), torch.ones(())])


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("floor", [False, True])
@pytest.mark.parametrize("format", MX)
def test_mxfp8_is_torchaos(format, floor, dtype):
    x = every_finite_value(dtype)
    mode = ScaleCalculationMode.FLOOR if floor else ScaleCalculationMode.RCEIL
    their_scales, their_data = to_mx(x.float(), MX[format], 32, mode)
    data, scales = quantize(x, format, floor=floor)
    expect_same([scales], [their_scales])
    is_usual = scales.view(torch.uint8).repeat_interleave(32, -1) != 0  # See docs/casts.md.
    assert is_usual.float().mean() > 0.9
    assert torch.equal(data.view(torch.uint8)[is_usual], their_data.view(torch.uint8)[is_usual])
    theirs = to_dtype(data, scales, MX[format], 32, torch.float32)
    is_finite = theirs.isfinite()
    assert torch.equal(dequantize(data, scales)[is_finite], theirs[is_finite])


def test_differences_from_torchao_are_those_in_the_manual():
    def both(*values):
        x = torch.tensor([*values, *[0.0] * (32 - len(values))])[None]
        theirs = to_mx(x, E4M3, 32, ScaleCalculationMode.RCEIL)[::-1]
        return [
            dequantize(*stored)[0, : len(values)] for stored in (quantize(x, "mxfp8_e4m3"), theirs)
        ]

    for special in (math.nan, math.inf):
        ours, theirs = both(3.0, special)
        assert ours[0] == 3 and ours[1].isnan() and theirs[0] != 3
    ours, theirs = both(2.0**-125)
    assert ours == 2.0**-125 and theirs == 0
    ours, theirs = both(448 * 2.0**40 * (1 + 2**-22), 2.0**31)
    assert ours[1] == 0 and theirs[1] == 2.0**31  # Their scale is half of ours, and clips.


@pytest.mark.parametrize("shape", [(256, 256), (130, 96), (32, 160)])
def test_columns_and_swizzles_are_laid_out_as_torchaos(shape):
    x = torch.randn(shape).mul(8).exp()
    for scaling, lines in [("row", x), ("column", x.T.contiguous())]:
        data, scales = quantize(lines, "mxfp8_e4m3")
        swizzled = to_blocked(scales.view(torch.uint8)).flatten().view(E8M0)
        if scaling == "column":
            data, scales = data.T, scales.T
        expect_same(quantize(x, "mxfp8_e4m3", scaling=scaling), [data, scales])
        expect_same(quantize(x, "mxfp8_e4m3", scaling=scaling, swizzled=True), [data, swizzled])


@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", *MX])
def test_special_values_spoil_no_neighbour(format):
    x = torch.tensor([[0.0, -0.0, math.inf, -math.inf, math.nan, 7.0, -3.5], [0.0] * 7])
    want = x if "e5m2" in format else x.nan_to_num(math.nan, math.nan, math.nan)
    got = dequantize(*quantize(x, format))
    torch.testing.assert_close(got, want, equal_nan=True)
    assert got[0, :2].signbit().tolist() == [False, True]


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("keeps_infinity", [False, True])
@pytest.mark.parametrize(("format", "how"), RECIPES)
def test_formulas_for_other_devices_give_the_same_bits(format, how, keeps_infinity, dtype):
    def round_trip(x):
        extra = {"keeps_infinity": keeps_infinity}
        stored = torch.ops.graphopt.quantize(x, format, **how, **extra)
        restored = torch.ops.graphopt.dequantize(*stored, dtype, **inverse(how), **extra)
        return *stored, restored.isnan(), restored.masked_fill(restored.isnan(), 0)

    values = every_value(dtype)
    values = values.masked_fill(values.isnan(), math.nan)  # PyTorch may drop a NaN's sign.
    for x in (values, values[:130, :70].reshape(2, 65, 70), values[:0], values[:3, :0]):
        with mock.patch.object(kernels, "run", return_value=False):
            got = round_trip(x)
        expect_same(got, round_trip(x))


@pytest.mark.parametrize(("format", "how"), RECIPES)
def test_strided_and_unaligned_tensors_give_the_same_bits(format, how):
    base = torch.randn(6, 35, 70).bfloat16()
    views = [base[0].T, base[:, 1:, 3:], base[..., ::2], base.permute(2, 0, 1), base[0, 0, 1:]]
    for x in (*views, base[0, :1].expand(40, 70), base._neg_view()):
        want = quantize(x.clone(memory_format=torch.contiguous_format), format, **how)
        expect_same(quantize(x, format, **how), want)
        out = [t.new_empty(*t.shape, 2)[..., 1] for t in want]
        expect_same(quantize(x, format, **how, out=out), want)
        restored = x.new_empty(x.shape[::-1]).permute(*reversed(range(x.dim())))
        dequantize(*out, **inverse(how), out=restored)
        expect_same([restored], [dequantize(*want, x.dtype, **inverse(how))])


@pytest.mark.parametrize("swizzled", [False, True])
def test_both_directions_equal_each_alone(swizzled):
    x = torch.randn(3, 50, 96).half()
    each = [quantize(x, "mxfp8_e5m2", scaling=s, swizzled=swizzled) for s in ("row", "column")]
    expect_same(quantize(x, "mxfp8_e5m2", scaling="both", swizzled=swizzled), [*each[0], *each[1]])


def test_pytorchs_threads_give_the_same_bits(monkeypatch, request):
    def casts(x):
        stored = quantize(x, "e4m3fn", scaling="tensor")
        return *stored, dequantize(*stored, scaling="tensor"), *quantize(x, "mxfp8_e4m3")

    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2)
    parallel_for = mock.Mock(wraps=signature(kernels.parallel_for_address()))
    spy = signature(parallel_for)
    address = ctypes.cast(spy, ctypes.c_void_p).value
    monkeypatch.setattr(kernels, "parallel_for_address", lambda: address)
    x = torch.randn(700, 1024).bfloat16()
    want = casts(x)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    casts(x[:8])
    parallel_for.assert_not_called()
    expect_same(casts(x), want)
    assert [call.args[:2] for call in parallel_for.call_args_list] == [(0, 3)] * 4


def test_out_is_written_in_place_without_a_copy():
    x = torch.randn(4, 64, 128)[:, :, :96]
    want = quantize(x, "mxfp8_e4m3")
    out, restored = tuple(map(torch.empty_like, want)), torch.empty(x.shape)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert all(a is b for a, b in zip(quantize(x, "mxfp8_e4m3", out=out), out, strict=True))
        assert dequantize(*out, out=restored) is restored
    assert not any(event.cpu_memory_usage > 0 for event in profile.events())
    expect_same([*out, restored], [*want, dequantize(*want)])
    assert all(tensor._version > 0 for tensor in (*out, restored))


def test_input_is_only_read_and_takes_no_gradient():
    x = torch._lazy_clone(torch.randn(4, 64)).requires_grad_()
    stored = quantize(x[1:], "e4m3fn")
    assert torch._C._is_cow_tensor(x)
    assert not any(tensor.requires_grad for tensor in (*stored, dequantize(*stored)))


@pytest.mark.parametrize(("format", "how"), RECIPES)
def test_ops_are_registered_soundly(format, how):
    ops, x = torch.ops.graphopt, torch.randn(3, 20, 40)
    stored = quantize(x, format, **how)
    with FakeTensorMode() as mode:
        fakes = quantize(mode.from_tensor(x), format, **how)
    assert [(t.shape, t.dtype) for t in fakes] == [(t.shape, t.dtype) for t in stored]
    checks = ("test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.quantize, (x, format), how, test_utils=checks)
    torch.library.opcheck(ops.dequantize, (*stored, torch.half), inverse(how), test_utils=checks)


@pytest.mark.parametrize("backend", BACKENDS)
def test_casts_compile_into_one_graph_for_all_sizes(backend):
    def casts(x, restored):
        both = quantize(x * 2, "mxfp8_e4m3", scaling="both", swizzled=True)
        out = torch.empty_like(x, dtype=E5M2), x.new_empty(x.size(0), 1)
        dequantize(*quantize(x, "e5m2", out=out), out=restored)
        return *both, dequantize(*quantize(x, "mxfp8_e5m2")) + 1, restored

    call = compiled(backend, dynamic=True)(casts)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(40, 70), torch.randn(200, 96)):
            expect_same(call(x, torch.empty_like(x)), casts(x, torch.empty_like(x)))


@pytest.mark.parametrize(("format", "how"), RECIPES)
def test_captured_casts_have_the_cores_types(format, how, tmp_path):
    def round_trip(x):
        stored = quantize(x, format, **how)
        return *stored, dequantize(*stored, x.dtype, **inverse(how))

    x = torch.randn(3, 20, 40).bfloat16()
    graphopt.optimize(graphopt.capture(round_trip, (x,))).save(tmp_path / "casts.json")
    expect_same(graphopt.load(tmp_path / "casts.json").to_fx()(x), round_trip(x))


X = torch.ones(4, 64)
DATA, SCALES = quantize(X, "mxfp8_e4m3")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize([1.0], "e5m2"), "x must be a tensor, got list"),
        (lambda: quantize(X.to_sparse(), "e5m2"), "x must be a dense tensor"),
        (lambda: quantize(X.double(), "e5m2"), "x must be bfloat16, .* got torch.float64"),
        (lambda: quantize(X[0, 0], "e5m2"), "x must have at least one axis"),
        (lambda: quantize(X, "fp8"), "format must be one of e4m3fn, .* got 'fp8'"),
        (lambda: quantize(X, E4M3), "format must be a string"),
        (lambda: quantize(X, "e5m2", scaling="both"), "must be one of row, tensor, got 'both'"),
        (lambda: quantize(X, "e5m2", swizzled=True), "only MXFP8 scales"),
        (lambda: quantize(X, "mxfp8_e4m3", out=DATA), "out must be a tuple"),
        (lambda: quantize(X, "mxfp8_e4m3", out=[DATA]), "out must hold 2 tensors, got 1"),
        (lambda: quantize(X, "mxfp8_e4m3", out=[DATA, SCALES.T]), r"out\[1\] must be .*\[4, 2\]"),
        (lambda: quantize(X, "mxfp8_e4m3", out=[X.view(E4M3)[0].view(4, 64), SCALES]), "overlaps"),
        (lambda: dequantize(DATA, SCALES.view(torch.uint8)), "got .* and torch.uint8"),
        (lambda: dequantize(DATA, SCALES, swizzled=True), r"must have the shape \[512\]"),
        (lambda: dequantize(DATA, SCALES, scaling="both"), "one direction"),
        (lambda: dequantize(DATA, SCALES, "mxfp8_e4m3"), "dtype must be a torch.dtype"),
        (lambda: dequantize(DATA, SCALES, torch.int8), "dtype must be bfloat16"),
        (lambda: dequantize(DATA, SCALES, torch.half, out=X), "but out is torch.float32"),
        (lambda: dequantize(DATA, SCALES, out=X[:1].expand(4, 64)), "overlap"),
        (lambda: dequantize(DATA, SCALES, out=X.clone().requires_grad_()), "requires a gradient"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
