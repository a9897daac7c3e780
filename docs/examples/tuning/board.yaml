version: 1
summary: an embedded GPU
base: sm_86
published:
  shared_memory_bytes: 166912
assumed:
  memory_bytes_per_second: 2.0e+11
  multiplies_fp8: false
