import json
import shutil
from html.parser import HTMLParser

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.models import load
from tests.support.small import VARIANTS
from tests.support.texts import json_lines, paragraphs

MARKUP = 'A </p><script>alert("é")</script> &amp; 日本語 <s> 🙂\n  and {} </span> the end.'
TEXT = "The state of the Union is strong, and the people of the Union are free."


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.passage = set(), None
        self.feed(path.read_text().partition("</body>")[0])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.passage = "" if ("class", "passage") in attributes else self.passage

    def handle_data(self, text):
        self.passage = None if self.passage is None else self.passage + text


@pytest.fixture
def inspect(cli, tmp_path):
    def call(model, texts, *options):
        (tmp_path / "text.jsonl").write_bytes(json_lines(texts))
        cli("inspect", model, tmp_path / "text.jsonl", "--out", tmp_path / "out", *options).ok()
        return json.loads((tmp_path / "out" / "inspect.json").read_text())

    return call


def losses(model, ids):
    return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none").detach()


def test_the_figures_are_those_of_models_with_edited_tables(inspect, exports):
    result = inspect(exports(), [TEXT], "--context", 100, "--baseline", exports("model.attention=standard"))
    model, ids = load(exports()), torch.tensor(AutoTokenizer.from_pretrained(exports())(TEXT).input_ids)
    whole, block = losses(model, ids), model.model.layers[0]
    assert result["loss"] == pytest.approx(whole.mean().item(), rel=1e-5)

    keys = block.attn.k_proj(block.attn_norm(model.model.embeddings(ids[:-1])))
    memory, keys = (x.unflatten(-1, (2, -1)).square().sum((0, 2)) for x in (block.attn.m_proj(ids[:-1]), keys))
    assert result["layers"][0]["shares"] == pytest.approx((memory / (memory + keys)).tolist(), rel=1e-4)

    gains = losses(load(exports("model.attention=standard")), ids) - whole
    counts = (ids[1:, None] == ids[1:]).sum(1)
    rare = result["gain_by_frequency"]["predicted"][0]
    assert (rare["counts"], rare["tokens"]) == ([1, 3], (counts < 4).sum()) and rare["tokens"] < len(counts)
    assert rare["gain"] == pytest.approx(gains[counts < 4].mean().item(), abs=1e-5)
    assert result["gain_by_frequency"]["read"][0]["gain"] == pytest.approx(
        gains[1:][counts[:-1] < 4].mean().item(), abs=1e-5
    )

    model.model.layers[1].attn.m_proj.weight.data.zero_()
    assert result["layers"][1]["loss_without"] == pytest.approx(losses(model, ids).mean().item(), rel=1e-5)
    block.attn.m_proj.weight.data.zero_()
    space, first, *others = (losses(model, ids) - whole).tolist()  # the tokenizer adds a space, which has no text
    assert [piece["gain"] for piece in result["passage"]] == pytest.approx([space + first, *others], abs=1e-4)


def test_two_tokens_with_one_row_are_the_nearest(inspect, exports, tmp_path):
    folder = shutil.copytree(exports(), tmp_path / "model", ignore=shutil.ignore_patterns("provenance.json"))
    tokenizer, weights = AutoTokenizer.from_pretrained(folder), load_file(folder / "model.safetensors")
    one, other = tokenizer(TEXT).input_ids[3:5]
    weights["model.layers.1.attn.m_proj.weight"][one] = 2 * weights["model.layers.1.attn.m_proj.weight"][other]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    best = inspect(folder, [TEXT])["nearest"]["layers.1.attn.m_proj"][0]
    assert (set(best["tokens"]), best["similarity"]) == (
        set(tokenizer.convert_ids_to_tokens([one, other])),
        pytest.approx(1),
    )


def test_the_users_text_stays_text(inspect, exports, tmp_path):
    inspect(shutil.copytree(exports(), tmp_path / "<img src=x>"), [MARKUP, TEXT])
    page = Page(tmp_path / "out" / "inspect.html")
    assert page.passage == MARKUP and not {"script", "img", "s"} & page.tags


@pytest.mark.parametrize("variant", ["every_table", "engram", "memory_in_hidden", "memory_in_query", "bank_of_values"])
def test_every_kind_of_table(inspect, exports, variant):
    result = inspect(exports(*VARIANTS[variant], table_bits=8), paragraphs(5), "--tokens", 50)
    assert result["tokens"] == 50 < result["counted_tokens"]
    assert all(layer["loss_without"] != result["loss"] for layer in result["layers"])
    assert bool(result["layers"][0]["shares"]) == (variant not in ("engram", "memory_in_hidden"))


def test_one_token_is_enough(inspect, exports):
    assert inspect(exports(), ["the"])["tokens"] == 1


def test_what_cannot_be_inspected(cli, exports, tmp_path):
    (text := tmp_path / "a.txt").write_text(TEXT)
    cli("inspect", exports("model.attention=standard"), text, "--out", tmp_path / "out").refused("no tables")
    other = "tests/formats/v1/export"
    cli("inspect", exports(), text, "--out", tmp_path / "out", "--baseline", other).refused("another tokenizer")
