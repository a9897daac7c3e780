version: 1
otherwise: never
decisions:
  "batch: 2 x linear(f32[32, 8], f32[4, 8]) in a chain of 1": always
  "decompose_matmul: bmm(f32[512, 1, 16], f32[512, 16, 16])": estimate
matmuls:
  - {op: scaled_mm, dtype: float8_e4m3fn, m: 16, n: 4096, k: 4096, BLOCK_M: 64, BLOCK_N: 32, BLOCK_K: 256, num_stages: 7, num_warps: 4}
  - {op: bmm, batch: 8, GROUP_M: 4}
  - {op: addmm, dtype: bfloat16, template_id: "triton::mm_persistent_tma", BLOCK_N: 256}
