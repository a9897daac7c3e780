version: 1
name: sm_100
summary: an NVIDIA B200
measured:  # By which instructions CUDA 13.0's assembler accepts.
  multiplies_fp8: true
  multiplies_mxfp8: true
  has_tma: true
  gathers: true
  gathers_to_cluster: true
  scatters: true
  multiplies_asynchronously: true  # By the buffers that Triton 3.9 allocates.
published:
  shared_memory_bytes: 232448  # CCCL's arch_traits.h.
  # torchao's roofline_utils.py.
  memory_bytes_per_second: 7672e9
  flops_per_second: 2250e12  # Dense bf16.
  # Inductor's device_info.py.
  float32_flops_per_second: 75e12
  tf32_flops_per_second: 1125e12
assumed:
  max_warps: 32
  call_seconds: 8e-6
  view_seconds: 2.8e-6
  item_seconds: 0.25e-6
  cache_bytes: 132120576
  cache_bytes_per_second: 12600e9
  tall_rows: 10240
  narrow_columns: 31
