"""The loss on conversations and the likelihoods of tasks, in several layouts, against one process in float64."""

import json
import sys

import numpy as np
import pytest
import torch

from pretrain.config.schema import ValidationConfig
from pretrain.evaluation.scorers import open_scorer
from tests.support import reference
from tests.support.adamw import deviations
from tests.support.commands import Job
from tests.support.launches import CP2, FULL, NO_CLIP, SEQUENCE, TP2, Launches, expected
from tests.support.parity import assert_close
from tests.support.small import EXPERTS, NGRAMS, small_config
from tests.support.tasks import write_tasks
from tests.support.wandb_files import wandb_steps

MODEL = ["model.vocab_size=401", *EXPERTS, *NGRAMS, NO_CLIP, "optimizer.z_loss=0.01", "optimizer.lr=3e-3"]
CASES = {
    "dp2-expert": (2, ["parallel.expert=2"]),
    "tp2-sequence": (2, [TP2, SEQUENCE]),
    "cp2_dp2-full": (4, [CP2, FULL]),
    "tp2_dp2": (4, [TP2]),
}
RNG = np.random.default_rng(0)
QUESTIONS = [(RNG.integers(0, 401, length).tolist(), max(length // 3, 1)) for length in (2, 40, 3, 17, 18, 9, 5)]
# One of these is what greedy decoding gives.
QUESTIONS += [([7, 8, id_], 1) for id_ in range(401)]


@pytest.fixture(scope="module")
def blend(chats, prepared):
    return f"data.blend={json.dumps([{'path': str(chats), 'weight': 3}, {'path': str(prepared), 'weight': 1}])}"


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus, blend):
    cases = {
        name: (ranks, {"set": [*MODEL, blend, *own], "questions": QUESTIONS}) for name, (ranks, own) in CASES.items()
    }
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_the_mean_over_the_answers_of_the_whole_batch(results, corpus, blend, name):
    assert_close(deviations(results(name), expected(corpus, [*MODEL, blend])), muon=False)


@pytest.mark.parametrize("name", CASES)
def test_the_ranks_give_the_likelihoods_of_one_process(results, name):
    state, arch = results(name)["state"], small_config(*MODEL).model.architecture
    weights = {
        key.removeprefix("weights/"): value.double() for key, value in state.items() if key.startswith("weights/")
    }

    def answer_of(tokens, length):
        return reference.logits(weights, arch, torch.tensor(tokens[:-1]))[-length:].log_softmax(-1)

    wanted = [answer_of(tokens, n)[range(n), tokens[-n:]].sum().item() for tokens, n in QUESTIONS[:7]]
    last, (found, is_greedy) = answer_of(*QUESTIONS[-1])[0], zip(*results(name)["likelihoods"], strict=True)
    assert found == pytest.approx(wanted + last.tolist(), rel=1e-5)
    assert np.flatnonzero(is_greedy[7:]).tolist() == [last.argmax()]


def test_what_training_prints_during_tasks_is_shown_and_the_harness_is_quiet(prepared, tmp_path, capsys):
    def likelihoods(questions):
        print("a warning", file=sys.stderr)
        return [(-1.0, False)] * len(questions)

    settings = ValidationConfig(tasks=["piqa"], task_data=str(write_tasks(tmp_path)))
    scorer = open_scorer(settings, prepared / "tokenizer")
    capsys.readouterr()
    assert list(scorer.scores(likelihoods, 16)) == ["piqa"]
    assert capsys.readouterr() == ("", "a warning\n")


def test_a_runs_scores_are_those_of_eval(prepared, tmp_path, cli):
    data = write_tasks(tmp_path / "tasks")
    (data / "wikitext" / "test.jsonl").write_text(json.dumps({"page": " The state of the </s> union is strong . " * 9}))
    tasks = ["validation.tasks=[wikitext,lambada_openai,piqa,winogrande]", f"validation.task_data={data}"]
    job = Job(tmp_path, prepared, "model.vocab_size=401", *tasks, "validation.every_steps=1", "wandb.mode=offline")
    job.run("validation.tasks_every_steps=4", ranks=2).ok()
    assert [line["step"] for line in job.metrics() if "tasks" in line] == [4, 6]
    scores = job.metrics()[-1]["tasks"]
    cli("eval", job.path, "--out", tmp_path / "out", "--data", data, "--tasks", ",".join(scores)).ok()
    results = json.loads((tmp_path / "out" / "eval.json").read_text())["results"]
    for task, metrics in scores.items():
        assert metrics == pytest.approx({metric: results[task][f"{metric},none"] for metric in metrics}, rel=1e-4)
    assert sum(map(len, scores.values())) == 8

    logged = wandb_steps(next(job.path.glob("wandb/offline-run-*/*.wandb")))[-1]
    assert logged["tasks/lambada_openai/perplexity"] == scores["lambada_openai"]["perplexity"]
    cli("report", job.path, "--out", tmp_path / "report").ok()
    assert "piqa acc" in (tmp_path / "report" / "report.html").read_text()

    (data / "triviaqa").mkdir()
    (data / "triviaqa" / "validation.jsonl").write_text(json.dumps({"question": "Why?", "answer": {"aliases": ["a"]}}))
    for task, message in (("triviaqa", "generates text"), ("hellaswagg", "Did you mean hellaswag")):
        cli("submit", *job.arguments(f"validation.tasks={task}"), "--nodes", 1).refused(message)
