"""Every layout gives the one-rank, unpacked update."""

import dataclasses

import pytest
import torch

from rlpack import Actor, Critic, Optimizer, Parallel
from rlpack.packing.cost import ALWAYS_SHARE
from tests import ranks
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(3, count=14))
LONELY = (
    torch.arange(8)[None],
    torch.ones(1, 8),
    torch.eye(8)[6:7],
)  # one rank alone has a response token
VARIANTS = [  # options, batch
    (dict(layout="thd", recipe="none", max_tokens=112), BATCH),
    (dict(layout="thd", share_prefix=False), BATCH),
    (dict(layout="bshd", max_tokens=256, recompute=True), BATCH),
    (dict(layout="thd", recompute=True), BATCH),
    (dict(layout="thd"), LONELY),
]
LAYOUTS = {
    "dp": (2, {}),
    "tp": (2, dict(tp=2, sequence_parallel=False)),
    "sp": (2, dict(tp=2)),
    "pp": (2, dict(pp=2)),
    "interleaved": (2, dict(pp=2, vpp=2)),
    "cp": (2, dict(cp=2)),
    "ep": (2, dict(ep=2)),
    "dp-sp": (4, dict(tp=2)),
    "dp-pp": (4, dict(pp=2)),
    "dp-cp": (4, dict(cp=2)),
    "sp-pp": (4, dict(tp=2, pp=2)),
    "sp-cp": (4, dict(tp=2, cp=2)),
    "pp-cp": (4, dict(pp=2, cp=2)),
    "ep-dp": (4, dict(ep=2)),
    "ep-sp": (4, dict(ep=2, tp=2)),
    "ep-pp": (4, dict(ep=2, pp=2)),
    "ep-cp": (4, dict(ep=2, cp=2)),
    "moe-sp-pp": (4, dict(tp=2, pp=2)),
}
LAYOUT_CASES = [
    pytest.param(name, marks=[pytest.mark.slow] if count > 2 else [])
    for name, (count, _) in LAYOUTS.items()
]


def trainable(kind, folder, parallel, **options):
    model = kind.from_pretrained(folder, parallel=parallel, **options)
    model.packing = dataclasses.replace(model.packing, cost=ALWAYS_SHARE)
    if kind is Critic and model.chunks[-1].post_process:
        model.chunks[-1].output_layer.weight.data.copy_(torch.linspace(-1, 1, 64))
    return model, Optimizer(model, lr=1e-3)


def critic_update(folder, parallel, layout):
    critic, optimizer = trainable(Critic, folder, parallel, layout=layout)
    out = critic.backward(
        *BATCH, lambda values, target: (values - target) ** 2, {"target": ref.advantages(BATCH[0])}
    )
    return *out, optimizer.gradients()


def updates(folder, parallel, router_loss):
    results = []
    for options, batch in VARIANTS:
        actor, optimizer = trainable(Actor, folder, parallel, **options)
        arguments = *batch, ref.token_loss, {"advantage": ref.advantages(batch[0])}
        out, gradients = actor.backward(*arguments, router_loss=router_loss), optimizer.gradients()
        with torch.no_grad():
            assert torch.allclose(actor.log_probs(*batch).log_probs, out.log_probs, atol=1e-6)
        optimizer.zero_grad()
        if parallel.pp == 1 and not router_loss:
            ref.token_loss(*actor.log_probs(*batch), **arguments[-1]).sum().backward()
        else:
            actor.backward(*arguments, router_loss=router_loss)
        results.append((out, gradients, optimizer.step()))
    return results, [critic_update(folder, parallel, layout) for layout in ("thd", "bshd")]


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_the_layout_is_invisible(folders, name):
    count, parallel = LAYOUTS[name]
    router_loss = 30.0 * ("ep" in name or "moe" in name)
    family = "qwen3_moe" if router_loss else "qwen2" if "dp" in name else "qwen3"
    folder = folders(family, tie_word_embeddings=not router_loss)
    everyone = ranks.run(count, updates, folder, Parallel(**parallel), router_loss)

    for index, (_, batch) in enumerate(VARIANTS):
        loss, expected, gradients = ref.update(folder, *batch)
        if router_loss:
            gradients = {
                k: gradients[k] + router_loss * g
                for k, g in ref.router_loss(folder, *batch[:2])[1].items()
            }
        norm = torch.cat([g.flatten() for g in gradients.values()]).double().norm()
        for out, actual, actual_norm in (results[index] for results, _ in everyone):
            assert float(out.loss) == pytest.approx(float(loss), rel=1e-5, abs=1e-6)
            assert ref.relative(torch.stack(out[1:]), expected) < 1e-5
            assert actual_norm == pytest.approx(float(norm), rel=1e-5)
            ref.assert_same_gradients(actual, gradients)

    loss, values, gradients = critic_update(folder, Parallel(), "bshd")
    for actual in everyone[-1][1]:
        assert ref.relative(actual[0], loss) < 1e-5 and ref.relative(actual[1], values) < 1e-5
        ref.assert_same_gradients(actual[2], gradients)


def pipeline_shapes(folder):
    actor, seen = Actor.from_pretrained(folder, parallel=Parallel(pp=2)), []
    actor.model.decoder.layers[0].register_forward_hook(lambda _, __, out: seen.append(len(out[0])))
    actor.log_probs(torch.ones(1, 1000, dtype=torch.long))
    return seen


def test_every_stage_expects_the_padded_length(folders):
    assert ranks.run(2, pipeline_shapes, folders()) == [[1008], [1008]]
