import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.measure import peak_bytes
from rlpack import Actor, Critic, Optimizer, Parallel
from rlpack.actor.checkpoint.loading import load
from rlpack.actor.checkpoint.saving import save
from rlpack.errors import CheckpointError
from tests import ranks
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(3))
FORMAT_1 = Path(__file__).parents[1] / "trainer/format_1"


def value_loss(values, advantage):
    return (values - advantage) ** 2


def norms_after_checkpoint(kind, folder, options, saved, resume):
    model = kind.from_pretrained(folder, **options)
    optimizer = Optimizer(model, lr=1e-3)
    loss_fn = ref.token_loss if kind is Actor else value_loss

    def step():
        model.backward(*BATCH, loss_fn, {"advantage": ref.advantages(BATCH[0])})
        return optimizer.step()

    if resume:
        load(saved, model, optimizer)
    else:
        step()
        step()
        save(saved, model, optimizer)
    return [step() for _ in range(3)]


@pytest.mark.parametrize(
    ("kind", "family", "layouts"),
    [
        (Actor, "qwen2", [(4, dict(pp=2, vpp=2)), (2, dict(tp=2)), (1, {})]),
        (Critic, "llama", [(4, dict(tp=2)), (2, {})]),
        (Actor, "qwen3_moe", [(4, dict(ep=2, tp=2)), (1, {}), (4, dict(ep=2))]),
    ],
)
def test_training_goes_on_alike_on_another_layout(folders, tmp_path, kind, family, layouts):
    folder = folders(family, tie_word_embeddings=family == "qwen2")
    norms = []
    for count, axes in layouts:
        options = {"parallel": Parallel(**axes)}
        resume = bool(norms)
        norms += ranks.run(count, norms_after_checkpoint, kind, folder, options, tmp_path, resume)[
            :1
        ]
    assert all(resumed == pytest.approx(norms[0], rel=1e-4) for resumed in norms[1:])


def test_a_bf16_model_goes_on_exactly(folders, tmp_path):
    arguments = Actor, folders(), {"dtype": torch.bfloat16}, tmp_path
    assert norms_after_checkpoint(*arguments, False) == norms_after_checkpoint(*arguments, True)


def test_saving_copies_no_weights(folders, tmp_path):
    actor = Actor.from_pretrained(folders())
    optimizer = Optimizer(actor, lr=0.0)
    size = sum(parameter.nbytes for parameter in actor.parameters())
    assert peak_bytes(lambda: save(tmp_path, actor, optimizer)) < 0.1 * size


def zeros_inside(file):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(4096))


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def empty(file):
    file.write_bytes(b"")


@pytest.mark.parametrize("damage", [zeros_inside, truncate, empty, Path.unlink])
@pytest.mark.parametrize("name", ["rank_0.json", "rank_0_0.safetensors"])
def test_a_damaged_file_is_refused_by_name_and_nothing_is_loaded(folders, tmp_path, name, damage):
    norms_after_checkpoint(Actor, folders(), {}, tmp_path, resume=False)
    damage(tmp_path / name)
    other = Actor.from_pretrained(folders(seed=1))
    before = [parameter.clone() for parameter in other.parameters()]
    with pytest.raises(CheckpointError, match=name):
        load(tmp_path, other)
    assert all(map(torch.equal, other.parameters(), before))


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(FORMAT_1 / "run/checkpoints/step_2/actor", tmp_path / "actor")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", zeros_inside),
        ("__0_0.distcp", truncate),
        (".metadata", truncate),
        ("common.pt", empty),
    ],
)
def test_so_is_one_of_format_1(format_1, name, damage):
    damage(format_1 / name)
    with pytest.raises(CheckpointError, match=name):
        load(format_1, Actor.from_pretrained(FORMAT_1 / "model"))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "common.pt", "__0_0.distcp"])
def test_the_pickles_of_format_1_run_no_code(format_1, tmp_path, name):
    payload = MakesAFolder(tmp_path / "ran")
    if name == ".metadata":
        (format_1 / name).write_bytes(pickle.dumps(payload))
    else:
        torch.save(payload, format_1 / name)
    with pytest.raises(CheckpointError, match="unsafe"):
        load(format_1, Actor.from_pretrained(FORMAT_1 / "model"))
    assert not (tmp_path / "ran").exists()
