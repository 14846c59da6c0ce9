import json

import pytest
from transformers import AutoTokenizer

from pretrain.data.tokenizer import tokenizer_files, write_files
from pretrain.evaluation.needles import TASKS, Needles, haystack_words, prompts
from pretrain.evaluation.splitter import find_splitter


@pytest.fixture(scope="module")
def haystack(shared):
    find_splitter(None, shared / "niah" / "haystack.jsonl.gz")
    return shared / "niah" / "haystack.jsonl.gz"


@pytest.fixture(scope="module")
def mistral(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    write_files(tokenizer_files(str(shared / "tokenizer" / "mistral-v1-32000.model")), folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("task", TASKS)
def test_exact_prompts_fill_their_length_and_follow_the_seed(haystack, mistral, task):
    words = haystack_words(haystack, None)
    docs, again, other = (
        prompts(task, 1024, Needles((1024,), 12, "exact", seed), words, mistral) for seed in (0, 0, 1)
    )
    assert docs == again != other
    assert all(1024 - 128 - 30 < doc["tokens"] <= 1024 - 128 for doc in docs)
    for doc in docs:
        assert doc["depth"] == pytest.approx(doc["input"].index(doc["outputs"][0]) / len(doc["input"]), abs=0.1)


def test_an_untrained_model_finds_nothing_and_short_prompts_are_reported(cli, untrained, haystack, tmp_path):
    outcome = cli(
        "niah",
        untrained,
        "--out",
        tmp_path,
        "--lengths",
        "700,900",
        "--samples",
        2,
        "--haystack",
        haystack,
        "--batch-size",
        2,
    ).ok()
    tasks = json.loads((tmp_path / "niah.json").read_text())["tasks"]
    assert [(c["score"], c["samples"], c["beyond_context"]) for cells in tasks.values() for c in cells] == [
        (0, 2, False),
        (0, 2, True),
    ] * 3
    assert tasks["niah_single_2"][1]["short"]
    assert "niah_single_2 at length 900 has prompts of only" in outcome.err
    assert "900*" in outcome.out
    assert (tmp_path / "niah.png").stat().st_size > 10_000


def test_what_cannot_be_built(cli, untrained, haystack, tmp_path):
    command = ["niah", untrained, "--out", tmp_path, "--samples", 1, "--haystack"]
    cli(*command, haystack, "--lengths", 100).refused("too short for a needle")
    (tmp_path / "short.txt").write_text("Too short.")
    cli(*command, tmp_path / "short.txt", "--lengths", 1024).refused("too few")
    cli(*command, tmp_path / "none.txt").refused("no haystack")


@pytest.mark.thorough
def test_a_trained_model_finds_the_needles(cli, haystack, hub_model, tmp_path):
    options = ["--lengths", 1024, "--samples", 2, "--haystack", haystack, "--fill", "exact", "--batch-size", 6]
    cli("niah", hub_model("HuggingFaceTB/SmolLM2-135M"), "--out", tmp_path, *options).ok()
    scores = [cells[0]["score"] for cells in json.loads((tmp_path / "niah.json").read_text())["tasks"].values()]
    assert sum(scores) / 3 > 0.8
