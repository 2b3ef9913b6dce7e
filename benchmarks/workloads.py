"""The six RL batches on which speed is reported. docs/benchmarks.md describes them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.prefix import PrefixTree

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
SHOTS = 4
TRIALS = 4
LENGTH_SIGMA = 0.6
LONGEST_OVER_MEAN = 4


class Size(NamedTuple):
    """A workload on a CPU. A budget shrinks with the lengths."""

    groups: int
    shrink: int
    budget: int


SIZES = {
    "gsm8k": Size(groups=12, shrink=1, budget=8192),
    "few-shot": Size(groups=12, shrink=1, budget=8192),
    "long-doc": Size(groups=3, shrink=32, budget=1280),
    "long-cot": Size(groups=1, shrink=4, budget=4224),
    "episodes": Size(groups=3, shrink=4, budget=4096),
    "turns": Size(groups=1, shrink=4, budget=4096),
}
NAMES = tuple(SIZES)


class Message(NamedTuple):
    ids: np.ndarray
    is_trained: bool


class Sample(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray
    group: int
    advantage: float
    """Random."""
    real_advantage: float | None
    """From the rewards in the workload's file."""


class Tensors(NamedTuple):
    """[B, S] each, padded on the right."""

    ids: torch.Tensor
    mask: torch.Tensor
    response: torch.Tensor
    advantage: torch.Tensor


@dataclass
class Workload:
    samples: list[Sample]
    """Shuffled."""

    def tensors(self, device="cpu"):
        def padded(rows):
            tensors = [torch.from_numpy(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(device)

        ids = padded(sample.ids for sample in self.samples)
        mask = padded(np.ones_like(sample.trained) for sample in self.samples)
        response = padded(sample.trained for sample in self.samples)
        advantages = torch.tensor([sample.advantage for sample in self.samples], device=device)
        return Tensors(ids, mask, response, advantages[:, None] * response)

    @property
    def lengths(self):
        return np.array([len(sample.ids) for sample in self.samples])

    def with_real_advantages(self):
        """The same samples, with the advantages from their file where there is one."""
        if self.samples[0].real_advantage is None:
            return self
        return Workload([s._replace(advantage=s.real_advantage) for s in self.samples])

    def limit(self):
        """Tokens over distinct tokens: what sharing could gain if it cost nothing."""
        ids = np.concatenate([sample.ids for sample in self.samples])
        tree = PrefixTree.of(ids, self.lengths, ALWAYS_SHARE)
        return self.lengths.sum() / (self.lengths.sum() - tree.common.sum())


def make(name, count, vocab, seed, gsm8k=None, tau_bench=None, full_length=False):
    """`count` groups. Without its file, a workload is random tokens of about its lengths."""
    rng = np.random.default_rng(seed)
    shrink = 1 if full_length else SIZES[name].shrink
    source = _Random(rng, vocab)
    shots = SHOTS if name == "few-shot" else 0
    rewards = None
    if name == "long-doc":
        groups = [source.group(24000, 4000, size=8) for _ in range(count)]
    elif name == "long-cot":
        groups = [source.group(170, 4000, size=16) for _ in range(count)]
    elif name in ("episodes", "turns") and tau_bench:
        groups, rewards = _tau_bench(tau_bench, count, rng)
    elif name in ("episodes", "turns"):
        groups = source.episodes(count)
    elif gsm8k:
        groups, rewards = _gsm8k(gsm8k, count, shots, rng)
    else:
        groups = source.gsm8k(count, shots)

    samples = []
    for group, conversations in enumerate(groups):
        for trial, conversation in enumerate(conversations):
            real = None if rewards is None else rewards[group][trial] - np.mean(rewards[group])
            messages = [Message(ids[::shrink] % vocab, trained) for ids, trained in conversation]
            advantage = float(rng.normal())
            for part in _each_turn(messages) if name == "turns" else [messages]:
                ids = np.concatenate([message.ids for message in part])
                trained = np.concatenate([np.full(len(ids), trained) for ids, trained in part])
                samples.append(Sample(ids, trained, group, advantage, real))
    return Workload([samples[i] for i in rng.permutation(len(samples))])


def _each_turn(messages):
    """For each of the assistant's turns: the history as a prompt, then that turn."""
    for place, message in enumerate(messages):
        if message.is_trained:
            yield [*(Message(earlier.ids, False) for earlier in messages[:place]), message]


class _Random:
    """Groups of conversations in random tokens, at full length."""

    def __init__(self, rng, vocab):
        self.rng = rng
        self.vocab = vocab

    def prompt(self, mean, sigma=0.0):
        length = mean * self.rng.lognormal(-(sigma**2) / 2, sigma)
        length = max(round(min(length, LONGEST_OVER_MEAN * mean)), 1)
        return Message(self.rng.integers(self.vocab, size=length), False)

    def response(self, mean):
        return self.prompt(mean, LENGTH_SIGMA)._replace(is_trained=True)

    def group(self, prompt, response, size):
        shared = self.prompt(prompt)
        return [[shared, self.response(response)] for _ in range(size)]

    def gsm8k(self, count, shots):
        head = self.prompt(24 + 190 * shots)
        questions = [self.prompt(68, sigma=0.3) for _ in range(count)]
        return [
            [[head, question, self.response(128)] for _ in range(TRIALS)] for question in questions
        ]

    def episodes(self, count):
        system = self.prompt(1400)

        def episode():
            messages = [system]
            for _ in range(self.rng.integers(6, 20)):
                messages += [self.prompt(200, LENGTH_SIGMA), self.response(90)]
            return messages

        return [[episode() for _ in range(TRIALS)] for _ in range(count)]


def _tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


def _draw(rewards, count, rng):
    """Random groups, of which the file's own share has equal rewards and so no advantage."""
    is_level = np.ptp(rewards, axis=1) == 0
    level = round(count * is_level.mean())
    kinds = [(np.flatnonzero(is_level), level), (np.flatnonzero(~is_level), count - level)]
    return np.concatenate([rng.choice(kind, size, replace=False) for kind, size in kinds])


def _gsm8k(path, count, shots, rng):
    tokenizer = _tokenizer()
    rows = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    rewards = [[float(row[solver]["is_correct"]) for solver in SOLVERS] for row in rows]
    chosen = _draw(rewards, count, rng)
    examples = []
    for shot in rng.choice(np.setdiff1d(range(len(rows)), chosen), shots, replace=False):
        row = rows[shot]
        examples.append({"role": "user", "content": row["question"]})
        examples.append({"role": "assistant", "content": row["ground_truth"]})

    groups = []
    for row in (rows[i] for i in chosen):
        chat = [*examples, {"role": "user", "content": row["question"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        prompt = Message(np.array(ids), False)
        texts = [row[solver]["solution"] + tokenizer.eos_token for solver in SOLVERS]
        responses = tokenizer(texts).input_ids
        groups.append([[prompt, Message(np.array(response), True)] for response in responses])
    return groups, [rewards[i] for i in chosen]


def _tau_bench(path, count, rng):
    tokenizer = _tokenizer()
    episodes = json.loads(Path(path).read_bytes())

    def encoded(message):
        calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or []]
        content = "".join([message["content"] or "", *calls])
        text = f"<|im_start|>{message['role']}\n{content}<|im_end|>\n"
        return Message(np.array(tokenizer(text).input_ids), message["role"] == "assistant")

    tasks = sorted({episode["task_id"] for episode in episodes})
    trials = [[episode for episode in episodes if episode["task_id"] == task] for task in tasks]
    rewards = [[trial["reward"] for trial in group] for group in trials]
    chosen = _draw(rewards, count, rng)
    groups = [[list(map(encoded, trial["traj"])) for trial in trials[i]] for i in chosen]
    return groups, [rewards[i] for i in chosen]
