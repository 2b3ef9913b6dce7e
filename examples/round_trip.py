"""Pack a padded batch, work on the packed rows, and get the batch's shape back."""

import torch

import rlpack

input_ids = torch.tensor([[0, 0, 10, 11, 12], [20, 21, 0, 0, 0]])
attention_mask = input_ids > 0

packed = rlpack.preprocess_thd(input_ids, attention_mask, rlpack.Spec(recipe="blockwise"))
print("rows:", packed.input_ids.shape[1], "boundaries:", packed.cu_seqlens.tolist())
print("labels:", packed.labels[0, :5].tolist())
print(packed.unpack(2 * packed.input_ids))

# For your own tests: rlpack on any layout, or a packer of yours.
rlpack.assert_round_trip(
    input_ids, attention_mask, rlpack.Spec(tp=2, cp=2, sequence_parallel=True), layout="bshd"
)
rlpack.assert_round_trip(input_ids, attention_mask, round_trip=lambda x, mask: x * mask)
