version: 1
name: cpu
summary: one core of a server CPU
measured:  # Rounded from tools/benchmarks/calibrate.py.
  call_seconds: 3e-6
  view_seconds: 2.8e-6
  item_seconds: 0.25e-6
  cache_bytes_per_second: 50e9
  flops_per_second: 60e9
  row_seconds: 5e-9
  matrix_seconds: 120e-9
  plain_term_seconds: 1e-9
assumed:  # The cache's size and the rate beyond it were chosen on the benchmark models.
  cache_bytes: 2097152
  memory_bytes_per_second: 5e9
  plain_loop_terms: 400
  tall_rows: 1024
  narrow_columns: 8
