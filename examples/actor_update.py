"""One policy-gradient update on two responses. Usage: python actor_update.py [MODEL]"""

import sys

import torch
from transformers import AutoTokenizer

import rlpack

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, actor = AutoTokenizer.from_pretrained(name), rlpack.Actor.from_pretrained(name)

prompt = tokenizer("The powers of two begin 1, 2, 4, 8, 16, 32, 64, 128, 256, ").input_ids
samples = [torch.tensor(prompt + tokenizer(response).input_ids) for response in ("512", "300")]
input_ids = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-1)
attention_mask = input_ids >= 0
response_mask = attention_mask & (torch.arange(input_ids.shape[1]) >= len(prompt))
batch = input_ids, attention_mask, response_mask

optimizer = rlpack.Optimizer(actor, lr=1e-5)
advantages = torch.tensor([[1.0], [-1.0]]) * response_mask / response_mask.sum()
before = actor.backward(*batch, lambda log_probs, entropy, a: -a * log_probs, {"a": advantages})
print(
    "gradient norm:",
    optimizer.step(),
    "tokens computed:",
    actor.last_plan.stored,
    "of",
    int(attention_mask.sum()),
)
with torch.no_grad():
    print("log-probs:", before.log_probs.sum(1), "->", actor.log_probs(*batch).log_probs.sum(1))
