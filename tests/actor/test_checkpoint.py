import pytest

from rlpack import Actor, Critic, Optimizer, Parallel
from rlpack.actor.checkpoint.loading import load
from rlpack.actor.checkpoint.saving import save
from tests import ranks
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(3))


def norms_after_checkpoint(kind, folder, axes, saved, resume):
    model = kind.from_pretrained(folder, parallel=Parallel(**axes))
    optimizer = Optimizer(model, lr=1e-3)
    loss = ref.token_loss if kind is Actor else lambda values, advantage: (values - advantage) ** 2

    def step():
        optimizer.zero_grad()
        model.backward(*BATCH, loss, {"advantage": ref.advantages(BATCH[0])})
        return optimizer.step()

    if resume:
        load(saved, model, optimizer)
    else:
        step(), step(), save(saved, model, optimizer)
    return [step() for _ in range(3)]


@pytest.mark.parametrize(
    ("kind", "family", "layouts"),
    [
        (Actor, "qwen2", [(2, dict(pp=2, vpp=2)), (2, dict(tp=2)), (1, {})]),
        (Critic, "llama", [(2, dict(tp=2)), (2, {})]),
        (Actor, "qwen3_moe", [(2, dict(ep=2)), (1, {})]),
    ],
)
def test_training_goes_on_alike_on_another_layout(folders, tmp_path, kind, family, layouts):
    folder = folders(family, tie_word_embeddings=family == "qwen2")
    straight, *resumed = (
        ranks.run(count, norms_after_checkpoint, kind, folder, axes, tmp_path, index > 0)[0]
        for index, (count, axes) in enumerate(layouts)
    )
    assert all(norms == pytest.approx(straight, rel=1e-4) for norms in resumed)
