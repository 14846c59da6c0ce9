"""The row-wise optimizer, saving behind the steps, and merged tokens, in real runs."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from pretrain.checkpoint import store
from pretrain.config.load import load_config
from pretrain.data.similar_tokens import token_classes
from pretrain.model.spec.counts import count_parameters
from pretrain.model.token_classes import TokenClasses, spelt
from pretrain.plan.estimate import Cluster, make_plan, predict
from pretrain.plan.hardware import speeds_of
from tests.support.commands import Job
from tests.support.models import load
from tests.support.small import ENGRAM, NGRAMS

CHEAP = ["model.vocab_size=400", *NGRAMS, *ENGRAM, "model.merge_tokens=true", "optimizer.table_optimizer=rowwise"]
CHEAP += ["train.steps=12", "checkpoint.milestones=[4]", "optimizer.eps=1e-15"]
# Its first save does not begin to write until six more steps have changed the tables.
LATE_WRITER = """
import os, time
from pretrain.cli.rank import main
from pretrain.train import async_save

def late(slices, folder, group, write=async_save.write_slices):
    while open(os.environ["METRICS"]).read().count("\\n") < 10:
        time.sleep(0.01)
    write(slices, folder, group)

async_save.write_slices = late
main()
"""


@pytest.fixture(scope="module")
def cheap(tmp_path_factory, prepared):
    job = Job(tmp_path_factory.mktemp("cheap"), prepared, *CHEAP)
    (script := job.folder / "late.py").write_text(LATE_WRITER)
    with job.start_ranks(program=[script], env={"METRICS": str(job.path / "metrics.jsonl")}) as running:
        running.finish(120).ok()
    return job


def test_a_save_behind_later_steps_is_that_of_a_run_that_stopped_and_resumes_bit_for_bit(cheap, tmp_path, prepared):
    job = Job(tmp_path, prepared, *CHEAP)
    job.run("train.stop_at_step=4", ranks=2).ok()
    torch.testing.assert_close(job.state(4), cheap.state(4), rtol=0, atol=0)
    job.run("optimizer.table_optimizer=adamw", "--allow-changes").refused("holds a different run")
    job.run(ranks=2).ok()
    job.assert_same_as(cheap)


def test_it_resumes_in_another_layout_and_with_other_betas(cheap, tmp_path, prepared):
    job = Job(tmp_path, prepared, *CHEAP)
    shutil.copytree(cheap.checkpoints()[4], store.step_folder(job.path, 4))
    job.run("optimizer.table_betas=[0.99,0.9500001]", "--allow-changes").ok()
    assert [line["loss"] for line in job.metrics()] == pytest.approx(
        [line["loss"] for line in cheap.metrics()[4:]], rel=1e-5
    )


def test_an_export_merges_the_tokens_that_training_did(cheap, cli, tmp_path):
    cli("export", cheap.checkpoints()[4], "--out", tmp_path / "first").ok()
    cli("export", tmp_path / "first", "--out", tmp_path / "again").ok()
    ids = torch.tensor(
        [own["ids"] for own in json.loads(cli("batch", cheap.path, "--step", 5, "--json").out)["sequences"]]
    )
    model, wanted = load(tmp_path / "again"), pytest.approx(cheap.metrics()[4]["loss"], rel=1e-6)
    assert model(ids, labels=ids).loss.item() == wanted
    model.model.token_classes = TokenClasses()
    assert model(ids, labels=ids).loss.item() != wanted


def test_tokens_that_differ_in_case_or_accents_share_a_class(tmp_path):
    pieces = [
        "<s>",
        "<S>",
        "▁the",
        "▁The",
        "the",
        "▁thé",
        "ﬁ",
        "FI",
        "\u0301",
        "\u0300",
        "<0xC3>",
        "<0xC4>",
        "<0x41>",
        "a",
    ]
    tokenizer = Tokenizer(models.WordLevel({piece: id_ for id_, piece in enumerate(pieces)}))
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert (classes := token_classes(tmp_path)) == [0, 1, 2, 2, 4, 2, 6, 6, 8, 9, 10, 11, 12, 12]
    assert TokenClasses(spelt(classes)).of(torch.arange(-1, 16)).tolist() == [-1, *classes, 14, 15]


def test_rows_that_are_64_wide_take_under_four_and_a_half_bytes_on_disk(tmp_path, corpus):
    settings = ["model.attention=standard", "model.engram_layers=[1]", "model.engram_heads=1", "train.steps=1"]
    job = Job(tmp_path, corpus, *settings, "model.engram_rows=65536", "optimizer.table_optimizer=rowwise")
    job.run("parallel.table_update=dense").refused("'rowwise' does not work with parallel.table_update")
    job.run().ok()
    size = sum(file.stat().st_size for file in job.checkpoints()[1].iterdir())
    assert 4 < size / count_parameters(load_config(job.config).model.architecture).tables < 4.5


def test_the_preset_is_within_three_per_cent_of_standards_step():
    cluster, speeds = Cluster(32, "H800", 8, 512), speeds_of("H800", None)
    plan = make_plan(load_config("ngram_2048_20B_rowwise"), cluster, speeds)
    assert (plan["parameters"]["tables"] >= 1e10, plan["fits"]) == (True, True)
    assert (
        plan["prediction"]["seconds"] < 1.03 * predict(load_config("std_2048_20B_modern"), cluster, speeds)["seconds"]
    )
