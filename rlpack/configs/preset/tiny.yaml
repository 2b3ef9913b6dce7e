# @package _global_
# The built-in model and task. It applies whenever no model is named.
rollout: {prompts: 32, group: 4, max_new_tokens: 3}
optim: {lr: 1e-3, critic_lr: 1e-3, warmup_steps: 5}
trainer: {steps: 60, save_every: 100}
