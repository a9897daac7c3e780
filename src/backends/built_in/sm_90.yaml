version: 1
name: sm_90
summary: an NVIDIA H100
measured:  # By which instructions CUDA 13.0's assembler accepts.
  multiplies_fp8: true
  multiplies_mxfp8: false
  has_tma: true
  gathers: false
  gathers_to_cluster: false
  scatters: false
  multiplies_asynchronously: true  # By the buffers that Triton 3.9 allocates.
published:
  shared_memory_bytes: 232448  # CCCL's arch_traits.h.
  # Inductor's device_info.py.
  memory_bytes_per_second: 3350e9
  flops_per_second: 989e12  # Dense bf16.
  float32_flops_per_second: 67e12
  tf32_flops_per_second: 494.5e12
assumed:
  max_warps: 32
  call_seconds: 8e-6
  view_seconds: 2.8e-6
  item_seconds: 0.25e-6
  cache_bytes: 52428800
  cache_bytes_per_second: 5500e9
  tall_rows: 10240
  narrow_columns: 31
