# Yu et al., 2025
name: dapo
clip_high: 0.28
resample_rounds: 4
overlong_share: 0.2
