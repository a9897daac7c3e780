version: 1
matmuls:
  # Tuned on an H100.
  - op: scaled_mm
    dtype: float8_e4m3fn
    m: 16
    n: 4096
    k: 4096
    BLOCK_M: 64
    BLOCK_N: 32
    BLOCK_K: 256
    num_stages: 7
    num_warps: 4
  # For every other size. What is left out is completed.
  - {op: addmm, dtype: bfloat16, BLOCK_N: 256}
  - {op: addmm, dtype: bfloat16, template_id: "triton::mm_persistent_tma"}
