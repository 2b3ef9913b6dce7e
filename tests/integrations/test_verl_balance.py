"""The order that verl's trainer gives a batch, through its real balancing call."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import workloads
from rlpack import Cost
from rlpack.integrations import verl as ours
from tests import ranks

pytestmark = pytest.mark.frameworks


def counted(folder, name, dp):
    from transformers import AutoConfig

    from benchmarks import verl_balance

    made = workloads.make(name, dp * verl_balance.MINI_BATCHES * 4, vocab=49152, seed=0)
    cost = Cost.from_config(AutoConfig.from_pretrained(folder))
    ours.enable()
    return verl_balance.count(made, folder, dp, workloads.SIZES[name].budget, cost)


@pytest.mark.parametrize("name", workloads.NAMES)
def test_ranks_get_whole_trees_of_equal_cost(chat_model, name):
    ((rows_over_least, slowest_over_mean),) = ranks.run(1, counted, chat_model, name, 8)
    assert rows_over_least < 1.1
    assert slowest_over_mean < 1.05


def two_steps(folder, fell_back):
    from benchmarks import verl_balance

    made = workloads.make("gsm8k", 64, vocab=128, seed=0)
    made.samples = [s._replace(advantage=float(s.group % 3 == 0)) for s in made.samples]
    driver = verl_balance.driver_for(made, folder, dp=2, mini_batches=4)
    found = SimpleNamespace(groups=np.array([s.group for s in made.samples]))

    def update(shares):
        found.updated = shares.view(2, 4, -1).numpy()
        return {"mfu": [0], "rlpack/fell_back": [fell_back]}

    ours.enable()
    found.first = driver.balance().view(2, 4, -1).numpy()
    driver.update(update)
    found.second = driver.balance().view(2, 4, -1).numpy()
    found.metrics = driver.metrics
    found.limit = made.limit()
    return found


def test_the_update_is_balanced_again_by_what_it_will_not_skip(chat_model):
    (found,) = ranks.run(1, two_steps, chat_model, 0)
    for mini_batch in range(4):
        members = found.updated[:, mini_batch]
        assert set(members.flat) == set(found.first[:, mini_batch].flat)
        assert len(set(found.groups[members].flat)) == 16
        kept = (found.groups[members] % 3 == 0).sum(1)
        assert abs(kept[0] - kept[1]) <= 6
    assert (found.second == found.first).all()
    assert found.metrics["rlpack/limit"] == pytest.approx(found.limit)


def test_workers_that_share_nothing_get_verls_own_balance(chat_model):
    (found,) = ranks.run(1, two_steps, chat_model, 1)
    assert len(set(found.groups[found.second[:, 0]].flat)) > 16
    assert found.metrics["global_seqlen/balanced_max"] < 1.01 * found.metrics["global_seqlen/mean"]
