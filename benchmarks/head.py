"""The log-prob head's forward and backward pass, beside full logits."""

import argparse

import torch

from benchmarks import peers
from benchmarks.measure import header, peak_bytes, row, seconds
from rlpack import ChunkTable, Parallel, token_log_probs
from rlpack.actor.parallel import current_device, join
from rlpack.ops.head import Head


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--vocab", type=int, default=151936)
    parser.add_argument("--hidden", type=int, default=576)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument(
        "--chunks", type=int, nargs="*", default=[], help="also time these chunk sizes"
    )
    parser.add_argument(
        "--peer-rows", type=int, default=4096, help="full logits for this many rows at a time"
    )
    options = parser.parse_args()
    join(Parallel())
    kind = {"dtype": getattr(torch, options.dtype), "device": current_device()}
    hidden = torch.randn(options.tokens, options.hidden, **kind).requires_grad_()
    weight = torch.randn(options.vocab, options.hidden, **kind).mul_(0.05).requires_grad_()
    labels, processor = (
        torch.randint(options.vocab, (options.tokens,), device=hidden.device),
        peers.logits_processor(),
    )

    def loss(log_probs, entropy, _=None):
        return (log_probs + 0.01 * entropy).sum()

    def verl(logits, y):
        out = processor(logits[None], y[None], torch.ones_like(y[None], dtype=torch.float))
        return out["log_probs"], out["entropy"]

    def plain(logits, y):
        every = logits.log_softmax(-1)
        return every.gather(1, y[:, None])[:, 0], -(every.exp() * every).sum(-1)

    def full(function):
        for h, y in zip(
            hidden.split(options.peer_rows), labels.split(options.peer_rows), strict=True
        ):
            loss(*function((h @ weight.T).float(), y)).backward()

    def fused(chunks=None):
        Head(chunks=chunks).fused_loss(hidden, weight, labels, 1.0, loss)[0].backward()

    verl(torch.randn(4, 8, device=hidden.device), labels[:4] % 8)  # it compiles on first use
    calls = {
        "verl": lambda: full(verl),
        "log_softmax": lambda: full(plain),
        "token_log_probs": lambda: loss(*token_log_probs(hidden, weight, labels)).backward(),
        "fused loss": fused,
    } | {
        f"fused loss, chunks of {n}": lambda n=n: fused(ChunkTable([1], [n]))
        for n in options.chunks
    }
    header(
        f"{options.tokens:,} x {options.vocab:,}, {options.dtype}",
        "Time",
        "Peak, in fp32 logits tensors",
    )
    for name, call in calls.items():
        hidden.grad = weight.grad = None
        (elapsed,) = seconds(call, repeats=1)
        if name in ("verl", "log_softmax"):
            row(name, f"{elapsed:.2f} s", "")
            continue
        hidden.grad = weight.grad = None
        peak = peak_bytes(call) - 4 * weight.numel()  # the weight's gradient aside
        row(name, f"{elapsed:.2f} s", f"{peak / (4 * options.tokens * options.vocab):.3f}")


if __name__ == "__main__":
    main()
