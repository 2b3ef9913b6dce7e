"""Pack ids, labels and one more field, then unpack two outputs, beside verl's functions."""

import torch

import rlpack
from benchmarks import peers
from benchmarks.measure import header, row, seconds

verl = peers.packer()


def ours(preprocess, ids, mask, field):
    packed = preprocess(ids, mask)
    out, _ = packed.pack(field), packed.labels
    packed.unpack(out), packed.unpack(out)


def verl_thd_jagged(ids, _, field):
    _, params, _ = verl.preprocess_thd_engine(ids, use_fp8_padding=True)
    verl.preprocess_thd_engine(ids, need_roll=True, use_fp8_padding=True)
    out = verl.preprocess_thd_engine(field, use_fp8_padding=True)[0]
    return [verl.postprocess_thd_engine(out, params, ids, len(ids)) for _ in range(2)]


def verl_bshd_jagged(ids, _, field):
    _, mask, _ = verl.preprocess_bshd_engine(ids, use_fp8_padding=True)
    verl.preprocess_bshd_engine(ids, need_roll=True, use_fp8_padding=True)
    out = verl.preprocess_bshd_engine(field, use_fp8_padding=True)[0]
    return [verl.postprocess_bshd_engine(out, mask) for _ in range(2)]


def verl_thd_mask(ids, mask, field):
    for x in ids, ids.roll(-1, 1), field:
        out, params = verl.preprocess_packed_seqs(x, mask, use_fp8_padding=True)
    return [verl.postprocess_packed_seqs(out, params, mask, *ids.shape) for _ in range(2)]


def verl_bshd_mask(ids, mask, field):
    for x in ids, ids.roll(-1, 1), field:
        out, new_mask, _ = verl.preprocess_bshd(x, mask, ids)
    return [verl.postprocess_bshd(out, new_mask, mask, ids.shape[1]) for _ in range(2)]


def compare(count, tokens):
    lengths = torch.rand(count) + 0.5
    lengths = (lengths / lengths.sum() * tokens).long()
    mask = torch.arange(lengths.max()) < lengths[:, None]
    ids, field = torch.randint(50000, mask.shape), torch.rand(mask.shape)
    offsets = torch.cat([torch.zeros(1, dtype=torch.long), lengths.cumsum(0)])
    jagged = [torch.nested.nested_tensor_from_jagged(x[mask], offsets) for x in (ids, field)]
    forms = {"jagged": (jagged[0], None, jagged[1]), "mask": (ids, mask, field)}
    for form, arguments in forms.items():
        for layout in "thd", "bshd":
            theirs, preprocess = (
                globals()[f"verl_{layout}_{form}"],
                getattr(rlpack, f"preprocess_{layout}"),
            )
            (slow,) = seconds(lambda: theirs(*arguments), repeats=7, loops=max(1, 64 // count))  # noqa: B023
            (fast,) = seconds(lambda: ours(preprocess, *arguments), repeats=7, loops=30)  # noqa: B023
            yield f"{slow / fast:.1f}x ({fast * 1e3:.2f} ms)"


if __name__ == "__main__":
    header("Sequences", "Tokens", "THD, jagged", "BSHD, jagged", "THD, mask", "BSHD, mask")
    for count, tokens in (4, 14000), (16, 14000), (64, 14000), (4, 140000), (160, 140000):
        row(count, f"{tokens:,}", *compare(count, tokens))
