"""The PPO and GRPO loop: Hydra configures it and Ray runs it."""
