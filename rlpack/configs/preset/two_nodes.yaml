# @package _global_
# Two nodes of eight Hopper GPUs: twelve train and four generate. Not yet run on a GPU.
# Add data.path, and a trainer.output_dir that both nodes can reach.
model: {name: Qwen/Qwen3-8B, fp8: blockwise, recompute: true}
rollout: {prompts: 96, group: 8, max_new_tokens: 2048, batch_size: 96, workers: 4, quantization: fp8_block}
optim: {lr: 1e-6, warmup_steps: 10}
packing: {max_tokens: 16384}
parallel: {dp: 3, tp: 4}
ray: {address: auto, gpus: true}
