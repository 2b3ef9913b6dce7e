"""Whatever `loss_fn` computes, the caller gets its true gradient or an error."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import rlpack
from rlpack import Actor, ChunkTable, Critic, Optimizer, Parallel
from rlpack.errors import CallOrderError, InputError
from rlpack.rl.losses import PolicyLoss, token_weights
from tests import ranks
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(1))
IDS, MASK, RESPONSE = BATCH
WANTED = RESPONSE.bool()
FIELDS = {"advantage": ref.advantages(IDS), "sample": torch.arange(len(IDS))[:, None]}
CUT_UP = dict(recipe="none", max_tokens=128, head_chunks=ChunkTable([1], [16]))


def mean_of_each_sample(log_probs, entropy, advantage, sample):
    sums = torch.zeros(len(IDS)).index_add(
        0, sample, log_probs - log_probs.detach() + 0.1 * entropy
    )
    means = sums / sample.bincount(minlength=len(IDS)).clamp(min=1)
    return advantage * means[sample].exp()


TIED_LOSSES = {
    "mean of each sample": mean_of_each_sample,
    "length": lambda log_probs, entropy, advantage, sample: advantage * log_probs / len(log_probs),
    "running sum": lambda log_probs, entropy, advantage, sample: advantage * log_probs.cumsum(0),
    "whitened field": lambda log_probs, _, advantage, sample: (
        log_probs * advantage / advantage.std()
    ),
    "own tensor": lambda log_probs, *_, **__: log_probs * FIELDS["advantage"][WANTED],
}


def true_gradients(folder, loss_fn):
    model = AutoModelForCausalLM.from_pretrained(folder)
    outputs = ref.log_probs(model, *BATCH)[:, WANTED]
    fields = {name: values.expand(IDS.shape)[WANTED] for name, values in FIELDS.items()}
    loss_fn(*outputs, **fields).sum().backward()
    return ref.gradients(model)


@pytest.mark.parametrize("name", TIED_LOSSES)
def test_a_loss_that_ties_tokens_together_gets_the_gradient_of_one_call(folders, name):
    actor = Actor.from_pretrained(folders(), **CUT_UP)
    actor.backward(*BATCH, TIED_LOSSES[name], FIELDS)
    ref.assert_same_gradients(actor.gradients(), true_gradients(folders(), TIED_LOSSES[name]))


def tied_gradients(folder, parallel):
    actor = Actor.from_pretrained(folder, parallel=parallel, **CUT_UP)
    optimizer = Optimizer(actor, lr=0.0)
    actor.backward(*BATCH, mean_of_each_sample, FIELDS)
    return optimizer.gradients()


@pytest.mark.parametrize("axes", [dict(cp=2), dict(pp=2)], ids=str)
def test_so_it_does_on_several_ranks(folders, axes):
    actual = ranks.run(4, tied_gradients, folders(), Parallel(**axes))[-1]
    ref.assert_same_gradients(actual, true_gradients(folders(), mean_of_each_sample))


def test_so_does_a_critics(folders):
    def loss_fn(values, advantage, sample):
        return (values - values.mean() - advantage).square()

    whole, cut_up = (Critic.from_pretrained(folders(), **CUT_UP) for _ in range(2))
    loss_fn(whole.values(*BATCH)[WANTED], FIELDS["advantage"][WANTED], None).sum().backward()
    cut_up.backward(*BATCH, loss_fn, FIELDS)
    assert (
        ref.relative(cut_up.gradients()["score.weight"], whole.gradients()["score.weight"]) < 1e-5
    )


def test_a_tie_that_only_real_values_show_is_refused_and_never_stepped(folders):
    def loss_fn(log_probs, entropy):
        return log_probs / len(log_probs) if log_probs.min() < -4 else log_probs

    actor = Actor.from_pretrained(folders(), **CUT_UP)
    optimizer = Optimizer(actor, lr=1.0)
    with pytest.raises(InputError, match="SampleObjective"):
        actor.backward(*BATCH, loss_fn)
    assert optimizer.step() == 0
    actor.backward(*BATCH, lambda log_probs, entropy: log_probs)
    with pytest.raises(InputError):
        actor.backward(*BATCH, loss_fn)
    with pytest.raises(CallOrderError):
        optimizer.step()


def test_actor_forward_refuses_a_tie_and_names_the_form_to_use(folders):
    model = Actor.from_pretrained(folders()).model
    packed = rlpack.preprocess_thd(IDS, MASK)
    with pytest.raises(InputError, match="SampleObjective"):
        rlpack.actor_forward(model, packed, RESPONSE, loss_fn=mean_of_each_sample, fields=FIELDS)


def test_a_loss_for_each_token_takes_one_pass(folders):
    actor = Actor.from_pretrained(folders())
    passes = []
    actor.model.decoder.register_forward_hook(lambda *_: passes.append(None))
    actor.backward(*BATCH, ref.token_loss, {"advantage": FIELDS["advantage"]})
    assert len(passes) == 1


def test_what_would_get_no_gradient_or_has_the_wrong_shape_is_refused_before_the_model_runs(
    folders,
):
    actor = Actor.from_pretrained(folders())
    actor.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    learned = torch.ones((), requires_grad=True)
    for loss_fn, fields, message in [
        (lambda log_probs, entropy: log_probs.mean(), {}, "SampleObjective"),
        (lambda log_probs, entropy: learned * log_probs, {}, "tensor of its own"),
        (lambda log_probs, entropy, w: w * log_probs, {"w": learned}, r"w\.detach\(\)"),
    ]:
        with pytest.raises(InputError, match=message):
            actor.backward(*BATCH, loss_fn, fields)


def test_a_loss_that_ignores_the_model_adds_nothing(folders):
    actor = Actor.from_pretrained(folders())
    out = actor.backward(*BATCH, lambda log_probs, entropy, w: w, {"w": 2.0})
    assert out.loss == 2 * WANTED.sum()
    assert not any(gradient.any() for gradient in actor.gradients().values())


@pytest.mark.parametrize("shape", [(len(IDS), 1), (len(IDS),), ()], ids=str)
def test_a_value_for_each_sample_or_for_all_is_broadcast(folders, shape):
    actor = Actor.from_pretrained(folders())
    given = torch.rand(shape) + 0.5
    whole = given.reshape(-1, 1).expand(IDS.shape)
    short, full = (
        actor.backward(*BATCH, ref.token_loss, {"advantage": values}, temperature=values)
        for values in (given, whole)
    )
    torch.testing.assert_close(short, full)


@pytest.mark.parametrize("poison", [-torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize(
    "name", ["advantages", "old_log_probs", "reference_log_probs", "rollout_log_probs"]
)
def test_a_token_of_weight_0_counts_for_nothing(folders, name, poison):
    weighted = WANTED & (IDS % 2 == 0)
    objective = PolicyLoss(kl_coef=0.1, entropy_coef=0.1, importance_sampling=True)
    fields = dict.fromkeys(objective.fields, -4 - FIELDS["advantage"].abs())
    fields["weights"] = token_weights(weighted, "token_mean")
    results = []
    for values in fields[name], fields[name].where(weighted, poison):
        actor = Actor.from_pretrained(folders())
        out = actor.backward(*BATCH, objective, fields | {name: values})
        results.append((out.loss, actor.gradients()))
    torch.testing.assert_close(*results)


def test_a_loss_may_work_in_place_and_a_subclass_may_have_its_own_call(folders):
    class Tenfold(PolicyLoss):
        def __call__(self, log_probs, entropy, **fields):
            fields["advantages"] *= 10
            return super().__call__(log_probs.add_(1), entropy, **fields)

    gradients = []
    for objective, scale in (Tenfold(), 1), (PolicyLoss(), 10):
        actor = Actor.from_pretrained(folders())
        actor.backward(
            *BATCH, objective, {"weights": 1.0, "advantages": scale * FIELDS["advantage"]}
        )
        gradients.append(actor.gradients())
    ref.assert_same_gradients(*gradients)
