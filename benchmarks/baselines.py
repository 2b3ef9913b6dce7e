"""The peers' updates, around the same Megatron model that rlpack runs."""

import contextlib
import sys
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.transformer.module import Float16Module

from benchmarks import peers
from rlpack.ops.patching import replaced


def token_loss(log_probs, entropy, advantage):
    """No entropy, as in verl's default update."""
    return -advantage * log_probs


class Verl:
    """verl's planner and packer, and either its full logits or its fused head."""

    def __init__(self, actor, batch, fused):
        self.actor = actor
        self.forward = peers.fused_forward() if fused else peers.forward()
        _, self.plan = peers.planner()
        is_half = actor.options.dtype == torch.bfloat16
        self.model = Float16Module(actor.model.config, actor.model) if is_half else actor.model
        lengths = batch.mask.sum(1).tolist()
        self.ids = batch.ids[batch.mask].split(lengths)
        # In verl's outputs, entry t is for token t + 1.
        self.advantages = batch.advantage.roll(-1, 1)[batch.mask].split(lengths)

    def update(self):
        for samples in self._micro_batches():
            log_probs = self.forward(self.model, self._jagged(samples), entropy=False)
            advantage = torch.cat([self.advantages[sample] for sample in samples])
            token_loss(log_probs.values(), None, advantage).sum().backward()

    @torch.no_grad()
    def old_log_probs(self):
        for samples in self._micro_batches():
            self.forward(self.model, self._jagged(samples), entropy=True)

    def _micro_batches(self):
        return self.plan(self._jagged(range(len(self.ids))), self.actor.packing.max_tokens)

    def _jagged(self, samples):
        rows = [self.ids[sample] for sample in samples]
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


class PrefixGrouped:
    """The `prefix-grouper` package on SDPA, with logits for trained tokens alone.

    A micro-batch is as much of one group as fits the budget, so no group pads another.
    """

    def __init__(self, actor, workload):
        sys.path.append(str(peers.FOLDER))
        from prefix_grouper import PrefixGrouper

        self.grouper = PrefixGrouper
        self.gpt = actor.model
        self.budget = actor.packing.max_tokens
        self.samples = sorted(workload.samples, key=lambda s: (s.group, s.ids.tolist()))

    def update(self):
        members = []
        for sample in self.samples:
            is_same_group = members and members[0].group == sample.group
            if members and not (is_same_group and self._rows([*members, sample]) <= self.budget):
                self._backward(members)
                members = []
            members.append(sample)
        self._backward(members)

    def _prefix(self, members):
        """Each suffix keeps the row that predicts its first trained token."""
        longest = min(int(sample.trained.argmax()) - 1 for sample in members)
        is_common = members[0].ids[:longest] == members[-1].ids[:longest]
        return int(is_common.cumprod().sum())

    def _rows(self, members):
        prefix = self._prefix(members)
        return prefix + sum(len(sample.ids) - prefix for sample in members)

    def _backward(self, members):
        weight = self.gpt.shared_embedding_or_output_weight()
        device = weight.device
        prefix = self._prefix(members)
        suffixes = [len(sample.ids) - prefix for sample in members]

        def grouped(values):
            rows = [torch.as_tensor(row, device=device) for row in values]
            return torch.cat([rows[0][:prefix], *(row[prefix:] for row in rows)])

        ids = grouped(sample.ids for sample in members)
        trained = grouped(sample.trained for sample in members)
        positions = grouped(torch.arange(len(sample.ids)) for sample in members)
        advantage = grouped(sample.advantage * sample.trained for sample in members).float()
        grouper = self.grouper([[prefix, *suffixes]], device=device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self.gpt, "post_process", False))
            for layer in self.gpt.decoder.layers:
                core = layer.self_attention.core_attention
                attend = partial(_grouped_attention, core.rope, positions, grouper)
                stack.enter_context(replaced(core, "forward", attend))
            hidden = self.gpt(ids[None], None, None)[:, 0]
        logits = F.linear(hidden[trained.roll(-1)], weight).float()
        log_probs = -F.cross_entropy(logits, ids[trained], reduction="none")
        token_loss(log_probs, None, advantage[trained]).sum().backward()


def _grouped_attention(rope, positions, grouper, query, key, value, *_, **__):
    """Megatron's [S, 1, heads, d] in, [S, 1, heads * d] out."""
    cos, sin = rope.angles(positions[:, None], query.dtype)
    heads = [rope(query, cos, sin), rope(key, cos, sin), value]
    output = grouper.forward(_sdpa, *(tensor.permute(1, 2, 0, 3) for tensor in heads))
    return output.flatten(2).transpose(0, 1)


def _sdpa(query, key, value, padding_mask):
    """Padding is on the right, where a causal mask already hides it from every real query."""
    queries = query.shape[2]
    keys = key.shape[2]
    mask = None
    if queries < keys:
        mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, enable_gqa=True
    )
    return output.transpose(1, 2)
