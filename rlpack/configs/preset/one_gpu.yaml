# @package _global_
# One 80 GB GPU. Add data.path, and algorithm=grpo to do without a critic. Not yet run on a GPU.
model: {name: Qwen/Qwen3-1.7B, recompute: true}
rollout: {prompts: 32, group: 8, max_new_tokens: 1024, batch_size: 64}
optim: {lr: 1e-6, warmup_steps: 10}
packing: {max_tokens: 16384}
ray: {gpus: true}
