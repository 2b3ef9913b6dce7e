"""TRL's GRPO trainer on rlpack's packed, prefix-shared log-probs.

Usage: python trl_grpo.py [MODEL]
"""

import sys
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rlpack.errors import UnsupportedError
from rlpack.integrations.transformers import check, log_probs

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class PackedGRPOTrainer(GRPOTrainer):
    """Written against TRL 1.21, for text. Each of TRL's micro-batches becomes one packed call."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        # A refusal comes now, not after the first rollout.
        check(self.model)

    def _get_per_token_logps_and_entropies(
        self, model, input_ids, attention_mask, logits_to_keep, batch_size=None, **extras
    ):
        has_images = extras.get("images") is not None
        has_sampling_mask = extras.get("sampling_mask") is not None
        if has_images or has_sampling_mask or extras.get("compute_aux_loss"):
            raise UnsupportedError("this trainer has no router loss, images or sampling mask")

        size = batch_size or len(input_ids)
        scores = []
        entropies = []
        for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True):
            # TRL pads prompts on the left, so every completion lies in the last columns.
            response = mask.clone()
            response[:, :-logits_to_keep] = 0
            with self.accelerator.autocast():
                out = log_probs(model, ids, mask, response, temperature=self.temperature)
            scores.append(out.log_probs[:, -logits_to_keep:])
            entropies.append(out.entropy[:, -logits_to_keep:])
        return torch.cat(scores), torch.cat(entropies), None


def brevity(completions, **_):
    """A toy reward: shorter is better."""
    return [-len(text) / 32 for text in completions]


def train(model, trainer_class=PackedGRPOTrainer, steps=2):
    """Train the model of that name or folder for a few steps, and return TRL's log."""
    prompts = [
        f"In the winter of {year}, when the old bridge over the river was closed, the people"
        for year in range(1900, 1908)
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
    train(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)
