# Liu et al., 2025
name: dr_grpo
aggregation: constant
normalize_advantages: false
