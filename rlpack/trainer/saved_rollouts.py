"""What the model wrote, in the run's folder: rollouts/step_N.jsonl, with a line for each sample."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpack.integrity import write_whole

if TYPE_CHECKING:
    from rlpack.trainer.collecting import Group

ROLLOUTS = "rollouts"


def saved_steps(run: Path) -> dict[int, Path]:
    """The file of each step that has one, oldest first."""
    files = (run / ROLLOUTS).glob("step_*.jsonl")
    numbered = {file.stem.removeprefix("step_"): file for file in files}
    return dict(sorted((int(step), file) for step, file in numbered.items() if step.isdigit()))


def forget_after(run: Path, done: int) -> None:
    """Delete those of the steps that are about to run again."""
    for step, file in saved_steps(run).items():
        if step > done:
            file.unlink()


def save(run: Path, step: int, groups: Sequence["Group"], most_bytes: int) -> None:
    """Write as many whole groups as fit, and delete the oldest steps to make room for them."""
    texts = []
    size = 0
    for number, group in enumerate(groups):
        text = "".join(json.dumps(record) + "\n" for record in records(number, group))
        if size + len(text) > most_bytes:
            break
        texts.append(text)
        size += len(text)
    if not texts:
        return

    for file in reversed(saved_steps(run).values()):
        size += file.stat().st_size
        if size > most_bytes:
            file.unlink()
    (run / ROLLOUTS).mkdir(exist_ok=True)
    write_whole(run / ROLLOUTS / f"step_{step}.jsonl", "".join(texts))


def records(number: int, group: "Group") -> Iterator[dict[str, Any]]:
    """One for each sample. Only an episode's last has the text."""
    for member, (chat, reward) in enumerate(zip(group.chats, group.rewards, strict=True)):
        for sample in chat.samples:
            record: dict[str, Any] = {"group": number, "episode": member, "reward": reward}
            if sample is chat.samples[-1]:
                record["rewards"] = chat.rewards
                record["truncated"] = chat.is_cut_short
                record["prompt"] = chat.example.prompt
                record["turns"] = chat.turns
            record["input_ids"] = []
            record["loss_mask"] = []
            for shown, written in sample:
                record["input_ids"] += shown.tolist() + written.tokens.tolist()
                record["loss_mask"] += [0] * len(shown) + [1] * len(written.tokens)
            yield record


def best_and_worst(all_records: Sequence[dict[str, Any]]) -> str:
    """Those two episodes as text that is safe to print."""
    episodes = [record for record in all_records if "turns" in record]
    lines = []
    for title, pick in ("Best", max), ("Worst", min):
        record = pick(episodes, key=lambda record: record["reward"])
        ending = ", cut short" if record["truncated"] else ""
        lines.append(f"{title}: reward {record['reward']:g}{ending}")
        prompt = record["prompt"]
        opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for message in opening + record["turns"]:
            text = f"{message['role']}: {message['content']}"
            lines += [f"  {_printable(line)}" for line in text.split("\n")]
    return "\n".join(lines)


def _printable(line: str) -> str:
    """A model's control characters could command a terminal, or end a page's code block."""
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in line)
