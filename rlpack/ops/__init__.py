"""The kernels: log-prob head, attention over runs, FP8 linear. Needs torch only."""
