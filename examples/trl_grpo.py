"""TRL's GRPO trainer on rlpack's packed, prefix-shared log-probs. Usage: python trl_grpo.py [MODEL]"""

import sys
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rlpack.integrations.transformers import log_probs


class PackedGRPOTrainer(GRPOTrainer):
    """Written against TRL 1.21, for text. Each of TRL's micro-batches becomes one packed call."""

    def _get_per_token_logps_and_entropies(
        self, model, input_ids, attention_mask, logits_to_keep, batch_size=None, **kw
    ):
        if (
            kw.get("compute_aux_loss")
            or kw.get("images") is not None
            or kw.get("sampling_mask") is not None
        ):
            raise ValueError("this trainer has no router loss, images or sampling mask")
        size, parts = batch_size or len(input_ids), []
        for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True):
            response = mask.clone()
            response[:, :-logits_to_keep] = 0
            with self.accelerator.autocast():
                parts.append(log_probs(model, ids, mask, response, temperature=self.temperature))
        scores, entropy = (torch.cat(x)[:, -logits_to_keep:] for x in zip(*parts, strict=True))
        return scores, entropy, None


def brevity(completions, **_):
    return [-len(text) / 32 for text in completions]


def train(model, trainer_class=PackedGRPOTrainer, steps=2):
    prompts = [
        f"In the winter of {1900 + n}, when the old bridge over the river was closed, the people"
        for n in range(8)
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=8,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = trainer_class(model, brevity, settings, Dataset.from_dict({"prompt": prompts}))
        trainer.train()
    return trainer.state.log_history


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
