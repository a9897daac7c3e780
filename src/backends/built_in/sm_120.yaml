version: 1
name: sm_120
summary: an NVIDIA RTX 5090
measured:  # By which instructions CUDA 13.0's assembler accepts.
  multiplies_fp8: true
  multiplies_mxfp8: true
  has_tma: true
  gathers: true
  gathers_to_cluster: false
  scatters: false
  multiplies_asynchronously: false  # By the buffers that Triton 3.9 allocates.
published:
  shared_memory_bytes: 101376  # CCCL's arch_traits.h.
  # torchao's roofline_utils.py.
  memory_bytes_per_second: 1792e9
  flops_per_second: 209.5e12  # Dense bf16.
assumed:
  float32_flops_per_second: 104.8e12
  tf32_flops_per_second: 104.8e12
  max_warps: 32
  call_seconds: 8e-6
  view_seconds: 2.8e-6
  item_seconds: 0.25e-6
  cache_bytes: 100663296
  cache_bytes_per_second: 2940e9
  tall_rows: 10240
  narrow_columns: 31
