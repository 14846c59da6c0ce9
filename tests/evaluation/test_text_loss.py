import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import get_rolling_token_windows
from transformers import AutoTokenizer

from pretrain.evaluation.user_text import windows
from tests.support.models import load, random_export
from tests.support.texts import json_lines, paragraphs

TEXTS = [*paragraphs(3), "naïve 日本語"]


@pytest.fixture(scope="module")
def export(tmp_path_factory, prepared):
    return random_export(tmp_path_factory.mktemp("model"), prepared)[0]


def score(cli, out, *arguments):
    cli("loss", *arguments, "--out", out).ok()
    return json.loads((out / "loss.json").read_text())


@given(st.integers(1, 40), st.integers(1, 12))
def test_the_windows_are_lm_evals(length, context):
    ours = [(ids[:-1], ids[-scored:]) for ids, scored in windows(list(range(length + 1)), context)]
    assert ours == list(get_rolling_token_windows(list(range(1, length + 1)), 0, context, 1))


@pytest.mark.parametrize("name", ["export", pytest.param("openai-community/gpt2", marks=pytest.mark.thorough)])
def test_bits_per_byte_are_lm_evals(cli, tmp_path, export, hub_model, name):
    folder = export if name == "export" else hub_model(name)
    (tmp_path / "text.jsonl").write_bytes(json_lines(TEXTS))
    found = score(cli, tmp_path, folder, tmp_path / "text.jsonl", "--context", 48)
    harness = HFLM(str(folder), max_length=48, device="cpu", dtype="float32", add_bos_token=False)
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in TEXTS]
    nats, size = -sum(harness.loglikelihood_rolling(requests)), sum(len(text.encode()) for text in TEXTS)
    assert (found["documents"], found["bytes"]) == (4, size)
    assert found["bits_per_byte"] == pytest.approx(nats / size / math.log(2), rel=1e-5)
    assert found["loss"] == pytest.approx(nats / found["tokens"], rel=1e-5)


def test_sources_are_scored_apart_and_an_earlier_result_is_not_text(cli, tmp_path, export):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("one line\nanother line\na third\n")
    (tmp_path / "b.txt").write_bytes(b"\xef\xbb\xbfone line\r\n\r\nanother line")
    arguments = [export, tmp_path / "texts", tmp_path / "b.txt", "--split-text", "line", "--limit", 2]
    first = score(cli, tmp_path / "texts", *arguments)
    clean, windows_file = first["sources"].values()
    assert clean == windows_file
    assert (first["documents"], first["loss"]) == (4, pytest.approx(clean["loss"]))
    assert score(cli, tmp_path / "texts", *arguments[:-2])["documents"] == 5


@pytest.mark.parametrize(("content", "message"), [(b" \n", "has no text"), (b"caf\xe9", "not valid UTF-8")])
def test_bad_text_is_refused_before_the_model_is_looked_for(cli, tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    cli("loss", tmp_path / "no-model", tmp_path / "a.txt", "--out", tmp_path / "out").refused(message)


def test_the_loss_by_position(cli, exports, tmp_path):
    (tmp_path / "a.txt").write_text(text := "The state of the Union is strong, and the people of the Union are free.")
    cli("loss", exports(), tmp_path / "a.txt", "--out", tmp_path / "out", "--context", 32).ok()
    ids, model = torch.tensor(AutoTokenizer.from_pretrained(exports())(text).input_ids), load(exports())
    first, last = (
        torch.nn.functional.cross_entropy(model(own[None, :-1]).logits[0], own[1:], reduction="none")
        for own in (ids[:33], ids[-33:])
    )
    found = json.loads((tmp_path / "out" / "loss.json").read_text())["positions"]
    assert 34 < len(ids) < 60 and [(own["start"], own["stop"]) for own in found] == [
        (n, n + 2) for n in range(0, 32, 2)
    ]
    assert (found[0]["tokens"], found[0]["loss"]) == (2, pytest.approx(first[:2].mean().item(), rel=1e-5))
    assert (found[-1]["tokens"], found[-1]["loss"]) == (
        4,
        pytest.approx((first + last)[-2:].mean().item() / 2, rel=1e-5),
    )
