# @package _global_
# The built-in model and task. It applies whenever no model is named.
rollout: {prompts: 32, group: 4, max_new_tokens: 3}
algorithm: {entropy_coef: 0.03}  # or a digit can settle on a wrong answer
optim: {lr: 1e-3, critic_lr: 1e-3, warmup_steps: 5}
trainer: {steps: 50, save_every: 100}
