model: {name: model, dtype: float32}
data: {path: prompts.jsonl}
reward: {function: exact}
rollout: {prompts: 5, group: 16, max_new_tokens: 1}
optim: {lr: 0.03, critic_lr: 0.03}
