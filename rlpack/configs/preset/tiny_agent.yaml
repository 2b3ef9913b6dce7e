# @package _global_
# A built-in model that must learn to call a tool: `?` fetches a digit, which is then the answer.
model: {name: tiny_agent}
rollout:
  environment: rlpack.trainer.tiny:Lookup
  stop: ["?", "0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]  # each turn is one sign
  prompts: 32
  group: 8
  max_new_tokens: 1
  max_turns: 2
algorithm: {entropy_coef: 0.03}
optim: {lr: 1e-3, critic_lr: 1e-3, warmup_steps: 5}
trainer: {steps: 100, save_every: 100}
