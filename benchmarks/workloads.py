"""The four RL batches on which speed is reported."""

import json
from dataclasses import dataclass

import numpy as np
import torch

NAMES = ("gsm8k", "few-shot", "long-doc", "long-cot")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


@dataclass
class Workload:
    samples: list
    """(prompt, response) token arrays, shuffled."""
    advantages: list

    def tensors(self, device="cpu"):
        """Right-padded input_ids, attention_mask, response_mask, and each token's advantage."""
        rows = [torch.from_numpy(np.concatenate(sample)) for sample in self.samples]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        position = torch.arange(ids.shape[1])
        mask = position < torch.tensor([len(row) for row in rows])[:, None]
        response = mask & (
            position >= torch.tensor([len(prompt) for prompt, _ in self.samples])[:, None]
        )
        return [
            x.to(device)
            for x in (ids, mask, response, torch.tensor(self.advantages)[:, None] * response)
        ]


def _real_gsm8k(path, count, shots, rng):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    with open(path, encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    rows, turns = [rows[i] for i in rng.choice(len(rows), shots + count, replace=False)], []
    for row in rows[:shots]:
        turns += [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["ground_truth"]},
        ]
    for row in rows[shots:]:
        messages = [*turns, {"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        responses = [
            tokenizer(row[solver]["solution"] + tokenizer.eos_token).input_ids for solver in SOLVERS
        ]
        yield prompt, responses, [row[solver]["is_correct"] for solver in SOLVERS]


def make(name, count, vocab, seed, gsm8k=None, full_length=False):
    """`count` groups. Without GSM8K's file, its workloads are random tokens of its lengths."""
    rng = np.random.default_rng(seed)

    def tokens(mean, sigma=0.0):
        size = min(mean * rng.lognormal(-(sigma**2) / 2, sigma), 4 * mean)
        return rng.integers(vocab, size=max(round(size), 1))

    def group(prompt, response, size, all_equal=0.0):
        rewards = np.zeros(size) if rng.random() < all_equal else np.arange(size) % 2
        return prompt, [tokens(response, 0.6) for _ in range(size)], rewards

    if name == "long-doc":
        scale = 1 if full_length else 32
        groups = [group(tokens(24000 / scale), 4000 / scale, 8) for _ in range(count)]
    elif name == "long-cot":
        scale = 1 if full_length else 4
        groups = [group(tokens(170 / scale), 4000 / scale, 16) for _ in range(count)]
    elif gsm8k:
        groups = list(_real_gsm8k(gsm8k, count, 4 * (name == "few-shot"), rng))
    else:
        head = tokens(24 + 4 * 190 * (name == "few-shot"))
        groups = [
            group(np.concatenate([head, tokens(68, 0.3)]), 128, 4, 0.45) for _ in range(count)
        ]
    flat = [
        ((np.array(prompt) % vocab, np.array(response) % vocab), float(reward - np.mean(rewards)))
        for prompt, responses, rewards in groups
        for response, reward in zip(responses, rewards, strict=True)
    ]
    return Workload(*zip(*(flat[i] for i in rng.permutation(len(flat))), strict=True))
