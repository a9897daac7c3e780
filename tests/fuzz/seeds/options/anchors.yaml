x-small: &small {size_in_mb: 1e-1}
activation_quantization:
  <<: [*small]
passes: [normalize, "batch"]
