"""The shared memory that we expect of a matmul setting, against what Triton allocates for it."""

import json
import re
from unittest import mock

import pytest
import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from graphopt._options import parse_options

PARAMETERS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps")
TILES = [
    (128, 128, 128, 4, 8),
    (64, 32, 256, 7, 4),
    (32, 64, 64, 3, 4),
    (64, 64, 64, 3, 2),
    (128, 256, 32, 2, 8),
]
SIZE = 4096
ROW_SCALES, COLUMN_SCALES = torch.empty(SIZE, 1, device="cuda"), torch.empty(1, SIZE, device="cuda")
TMA = "triton::mm_persistent_tma"


def matrix(dtype, *batch):
    return torch.empty(*batch, SIZE, SIZE, device="cuda", dtype=dtype)


def scaled_mm(a, b):
    return torch._scaled_mm(a, b.T, ROW_SCALES, COLUMN_SCALES, out_dtype=torch.bfloat16)


FUNCTIONS = {
    "mm": torch.mm,
    "addmm": lambda a, b: torch.addmm(a[0], a, b.T),
    "bmm": torch.bmm,
    "scaled_mm": scaled_mm,
}


def roomy(gpu, entries):
    """Options under which no setting is changed."""
    target = {"base": f"sm_{gpu}", "assumed": {"shared_memory_bytes": 1 << 30}}
    return {"target": json.dumps(target), "tuning_table": json.dumps({"matmuls": entries})}


class Generated(BaseException):
    """Ends a compilation before Inductor compiles and times its choices."""


def inductors_kernels(op, dtype, entries):
    def stop(self, name, choices, *args, **kwargs):
        raise Generated([choice.bmreq for choice in choices])

    options = roomy(90, entries) | {
        "max_autotune": True,
        "max_autotune_gemm_backends": "TRITON",
        "triton.enable_persistent_tma_matmul": True,
    }
    operands = [matrix(dtype, *[2] * (op == "bmm")) for _ in range(2)]
    with (
        mock.patch.object(AlgorithmSelectorCache, "__call__", stop),
        pytest.raises(Generated) as stopped,
    ):
        torch.compile(FUNCTIONS[op], backend="graphopt", options=options)(*operands)
    return [
        getattr(PyCodeCache.load_by_key_path(r.module_cache_key, r.module_path), r.kernel_name)
        for r in stopped.value.args[0]
    ]


def allocated(kernel, entry, gpu):
    """Runs Triton as far as its allocator. The rest would take seconds for each kernel."""
    target, meta, context = GPUTarget("cuda", gpu, 32), kernel.triton_meta, ir.context()
    backend = make_backend(target)
    options = backend.parse_options({key: entry[key] for key in ("num_stages", "num_warps")})
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    functions = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, functions, backend.get_module_map(), context)
    module = backend.make_ttgir(backend.make_ttir(module, {}, options, gpu), {}, options, gpu)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_allocate_warp_groups(manager, False)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, gpu, 88)  # PTX 8.8.
    manager.run(module, "allocate")
    return module.get_int_attr("ttg.shared")


def expected(op, dtype, entry, gpu):
    files = parse_options(roomy(gpu, [entry])).read_files()
    sizes = (2 * (op == "bmm"), SIZE, SIZE, SIZE)
    _, [(report, _)] = files.fit(op, str(dtype), sizes, False, True)
    return int(re.search(r"needs ([\d,]+) bytes", report)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("op", "dtype", "template", "gpus"),
    [
        ("mm", torch.bfloat16, "triton::mm", (80, 89, 90, 100, 120)),
        ("mm", torch.float32, "triton::mm", (80, 90)),
        ("bmm", torch.float16, "triton::bmm", (90,)),
        ("scaled_mm", torch.float8_e4m3fn, "triton::mm", (89, 90, 100)),
        ("addmm", torch.bfloat16, TMA, (90, 100, 120)),
    ],
)
def test_the_estimate_is_what_triton_allocates(op, dtype, template, gpus, tf32):
    entries = [
        {"op": op, "template_id": template, **dict(zip(PARAMETERS, tile, strict=True))}
        for tile in TILES
    ]
    for entry, kernel in zip(entries, inductors_kernels(op, dtype, entries), strict=True):
        ours = {gpu: expected(op, dtype, entry, gpu) for gpu in gpus}
        assert ours == {gpu: allocated(kernel, entry, gpu) for gpu in gpus}, entry
