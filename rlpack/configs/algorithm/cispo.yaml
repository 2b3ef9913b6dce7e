# MiniMax, 2025. A token's weight has no lower bound, and is at most 5.
name: cispo
clip: 1.0
clip_high: 4.0
