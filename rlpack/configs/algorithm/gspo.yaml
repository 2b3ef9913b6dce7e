# Zheng et al., 2025
name: gspo
aggregation: sequence_mean
clip: 3e-4
clip_high: 4e-4
