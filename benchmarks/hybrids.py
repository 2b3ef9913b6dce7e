"""Sharing on cuts of Qwen3.5 and gpt-oss, and the recurrence beside the tree-recurrence package."""

import sys
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import actor as bench
from benchmarks import peers, workloads
from benchmarks.baselines import token_loss
from benchmarks.measure import header, row, seconds
from rlpack import Spec, preprocess_thd
from rlpack.integrations.transformers import backward, check
from rlpack.ops.recurrence import Recurrence
from rlpack.packing.lineage import Lineage

# One period of each model's layers, with its own sizes of heads and its ratios between widths.
# The vocabulary keeps the head's share of the weights: that of Qwen3.5-9B, and of gpt-oss-20b's
# active ones.
CUTS = {
    "qwen3_5_text": dict(
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=768,
        num_attention_heads=1,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        vocab_size=2048,
    ),
    "gpt_oss": dict(
        num_hidden_layers=2,
        hidden_size=352,
        intermediate_size=352,
        num_attention_heads=8,
        num_key_value_heads=1,
        num_local_experts=8,
        vocab_size=2048,
    ),
}
HEADS = 4
WIDTH = 128


def update(model, batch, budget, share_prefix):
    model.zero_grad()
    fields = {"advantage": batch.advantage}
    backward(model, *batch[:3], token_loss, fields, max_tokens=budget, share_prefix=share_prefix)


def compare_updates(model_type, options):
    config = AutoConfig.for_model(model_type, **CUTS[model_type])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    check(model)
    header(model_type, "Shared", "Over unshared", "Limit", "Share of it")
    for name in options.workloads:
        made = bench.workload(name, config, options)
        budget = max(workloads.SIZES[name].budget, int(made.lengths.max()))
        call = partial(update, model, made.tensors(), budget)
        shared, unshared = seconds(
            partial(call, True), partial(call, False), repeats=options.repeats
        )
        speed_up = unshared / shared
        limit = made.limit()
        row(name, f"{shared:.2f} s", f"{speed_up:.2f}x", f"{limit:.2f}", f"{speed_up / limit:.0%}")


def peers_scan(lineage):
    """The package's CPU path, around transformers' own torch kernel, on the same stretches."""
    sys.path.append(str(peers.FOLDER))
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
    from tree_recurrence import TreePlan, tree_scan
    from tree_recurrence.components.gated_delta_rule import gated_delta_rule_scan

    bounds, parents, _ = lineage.stretches
    plan = TreePlan.from_kwargs({"tree_cu_seqlens_q": bounds, "tree_segment_parents": parents})
    scan = gated_delta_rule_scan(torch_chunk_gated_delta_rule, varlen=False)
    return lambda *operands: tree_scan(scan, [x[None] for x in operands], plan, forkable=False)[0]


def compare_scans(options):
    header("Gated delta rule", "Rows", "rlpack", "Over tree-recurrence", "Difference")
    config = AutoConfig.for_model("qwen3_5_text", **CUTS["qwen3_5_text"])
    for name in options.workloads:
        batch = bench.workload(name, config, options, groups=1).tensors()
        index = preprocess_thd(*batch[:2], Spec(recipe="none"), share_prefix=True).index
        lineage = Lineage.of(index)
        vectors = [torch.randn(index.total, HEADS, WIDTH) for _ in "qkv"]
        log_decay, beta = torch.rand(2, index.total, HEADS)
        operands = [x.requires_grad_() for x in (*vectors, -log_decay / 10, beta.clone())]
        scans = (
            partial(Recurrence(lineage, torch.device("cpu")).gated_delta, "state"),
            peers_scan(lineage),
        )

        def both_passes(scan, operands=operands):
            return torch.autograd.grad(scan(*operands), operands, operands[2])[0]

        ours, theirs = map(both_passes, scans)
        difference = (ours - theirs).norm() / theirs.norm()
        own_time, peer_time = seconds(
            *(partial(both_passes, scan) for scan in scans), repeats=options.repeats
        )
        row(
            name,
            index.total,
            f"{own_time:.2f} s",
            f"{peer_time / own_time:.1f}x",
            f"{difference:.0e}",
        )


def main():
    parser = bench.arguments(__doc__)
    parser.add_argument("--parts", nargs="+", default=[*CUTS, "scan"], choices=[*CUTS, "scan"])
    options = parser.parse_args()
    print(f"seed {options.seed}")
    for part in options.parts:
        if part == "scan":
            compare_scans(options)
        else:
            compare_updates(part, options)


if __name__ == "__main__":
    main()
