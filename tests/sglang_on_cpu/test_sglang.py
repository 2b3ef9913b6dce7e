"""`make test-sglang`: real SGLang servers, from an environment of their own, on a CPU."""

import json
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rlpack import Actor
from rlpack.rollout.engine import EngineSpec, Job, Sampling, ServerOptions
from rlpack.rollout.names import KEY_VARIABLE
from rlpack.rollout.sglang import SglangEngine
from tests.trainer.runs import Run, survivors, train

pytestmark = pytest.mark.sglang

PYTHON = Path(__file__).parents[2] / ".venv-sglang/bin/python"
WORDS = "Write the word after {}."
REWARD = "def score(prompt, response, answer): return sum(map(ord, response)) % 7"


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("stand_ins")))
        yield


@pytest.fixture
def settings(smol, tmp_path):
    rows = [{"prompt": WORDS.format(word)} for word in ("one", "Monday", "May", "alpha")]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.py").write_text(REWARD)
    return [
        f"model.name={smol}",
        f"data.path={tmp_path}/prompts.jsonl",
        f"reward.function={tmp_path}/mine.py:score",
        "algorithm=grpo",
        "optim.lr=1e-4",  # so that stale weights would show
        "rollout.engine=sglang",
        "rollout.prompts=2",
        "rollout.max_new_tokens=8",
        "rollout.temperature=0.9",
        "trainer.save_every=1",
        "trainer.max_restarts=1",
    ]


def servers(processes):
    return [process for process in processes if "sglang.launch_server" in process.cmdline()[:3]]


def test_a_run_trains_loses_its_server_and_resumes(settings, tmp_path):
    settings = [*settings, f"rollout.server_python={PYTHON}"]
    with Run(tmp_path / "run", *settings, "trainer.steps=3") as run:
        run.until(lambda: len(run.metrics) == 1)
        family = run.family()
        (server,) = servers(family)
        assert not any("key-" in argument for argument in server.cmdline())
        listening = [c for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        first = run.finish()
    assert not survivors(family)

    with Run(run.folder, *settings, "trainer.steps=6") as run:
        run.until(lambda: len(run.metrics) == 4)
        family = run.family()
        servers(family)[0].kill()
        metrics = run.finish()
    assert "restarting after step" in run.log.read_text()
    assert not survivors(family)
    assert metrics[:3] == first
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    print("mean gaps:", [line["rollout_gap"] for line in metrics])
    assert all(line["grad_norm"] > 0 and line["rollout_gap"] < 1e-4 for line in metrics)


@pytest.fixture(scope="module")
def served(smol, tmp_path_factory):
    actor = Actor.from_pretrained(smol)
    server = ServerOptions(python=str(PYTHON), run_folder=tmp_path_factory.mktemp("logs"))
    spec = EngineSpec(
        config=actor.config, dtype=torch.float32, batch_size=8, description=smol, server=server
    )
    engine = SglangEngine(spec)
    engine.load(actor.export())
    yield actor, engine
    engine._servers[0].close()


JOBS = [Job(np.array([1, 4093, 198, 2683, 314 + seed]), (seed,), seed) for seed in range(4)]


def actors_log_probs(actor, job, sample, temperature):
    ids = torch.tensor([[*job.prompt, *sample.tokens]])
    with torch.no_grad():
        return actor.log_probs(ids, temperature=temperature).log_probs[0, len(job.prompt) :].numpy()


def test_after_each_sync_every_log_prob_is_the_actors(served):
    actor, engine = served
    sampling = Sampling(max_new_tokens=8, stop=(2,), temperature=0.8)
    torch.manual_seed(0)
    for _ in range(3):
        engine.rest()
        for parameter in actor.parameters():
            parameter.data += 2e-3 * torch.randn_like(parameter)
        engine.load(actor.export())
        for job, sample in zip(JOBS, engine.generate(JOBS, sampling), strict=True):
            expected = actors_log_probs(actor, job, sample, 0.8)
            print("largest gap:", np.abs(sample.log_probs - expected).max())
            assert sample.log_probs == pytest.approx(expected, abs=1e-4)


def test_top_k_top_p_and_stop_strings(served):
    actor, engine = served
    sampling = Sampling(
        max_new_tokens=30, stop=(2,), temperature=1.0, top_k=5, top_p=0.8, stop_strings=("e",)
    )
    for job, sample in zip(JOBS, engine.generate(JOBS, sampling), strict=True):
        assert not sample.is_truncated
        kept_mass = np.exp(actors_log_probs(actor, job, sample, 1.0) - sample.log_probs)
        assert (kept_mass < 0.999).any() and (kept_mass < 1.001).all()


def test_weights_need_the_key(served, smol):
    address = served[1]._servers[0].address
    body = json.dumps({"model_path": str(smol)}).encode()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{address}/update_weights_from_disk", body)


def test_a_run_joins_a_server_for_episodes(served, settings, tmp_path, monkeypatch):
    (server,) = served[1]._servers
    monkeypatch.setenv(KEY_VARIABLE, server._headers["Authorization"].removeprefix("Bearer "))
    (tmp_path / "again.py").write_text(
        "import rlpack\n"
        "class Again(rlpack.Environment):\n"
        "    def reply(self, response): return 'And after that?'\n"
        "    def reward(self, response): return len(response) % 3\n"
    )
    episodes = [
        f"rollout.environment={tmp_path}/again.py:Again",
        "rollout.max_turns=3",
        "rollout.stop=[e,o]",
    ]
    joining = [f"rollout.servers=['{server.address}']", "parallel.dp=2", "trainer.steps=2"]
    metrics = train(tmp_path / "run", *settings, *episodes, *joining)
    assert all(line["turns"] > 2 and line["rollout_gap"] < 1e-4 for line in metrics)
