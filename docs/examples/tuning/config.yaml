# Options for the ranking model.
target: sm_90
max_rounds: 4
max_memory_growth: 0.05
batch_dropout: false
decompose_matmul:
  min_rows: 1000
  if_undecided: decline
