version: 1
name: board
summary: an embedded GPU
base: sm_86
measured:
  call_seconds: 4.5e-6
published:
  shared_memory_bytes: 166912
assumed:
  memory_bytes_per_second: 2.0e+11
  multiplies_fp8: true
