version: 1
target: sm_90
passes: [normalize, batch, cleanup]
max_rounds: 4
max_memory_growth: 0.05
batch_dropout: false
decompose_matmul:
  min_rows: 1e3
  if_undecided: decline
activation_quantization.size_in_mb: 0.5
