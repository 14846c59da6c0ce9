"""A run with n-gram tables on the host, through the commands."""

import json
import re

import pytest
import torch

from pretrain.checkpoint import blocks
from pretrain.checkpoint.reader import StateReader
from pretrain.common.errors import UserError
from pretrain.config.effects import idle_keys
from pretrain.config.load import load_config
from pretrain.hf.export.writer import export
from pretrain.train.start.init_from import initial_model
from tests.support.commands import Job, fingerprint_of
from tests.support.small import NGRAMS, VARIANTS, small_config


def test_a_run_logs_its_rows_resumes_and_exports_in_any_blocks(tmp_path, prepared, monkeypatch):
    settings = [*NGRAMS, "model.vocab_size=400", "optimizer.eps=1e-15"]
    whole, resumed = (Job(tmp_path / name, prepared, *settings) for name in ("whole", "resumed"))
    assert "table weights on the host" in whole.run().ok().err
    resumed.run("train.stop_at_step=3").ok()
    resumed.run().ok()
    resumed.assert_same_as(whole)
    usage = whole.metrics()[0]["tables"]
    assert usage["attn.m_proj"]["collision_rate"] == 0 < usage["attn.m_ngrams"]["collision_rate"] < 1
    assert 53 < usage["attn.m_ngrams"]["rows_touched"] <= 106
    for block in (2**22, 100):
        monkeypatch.setattr(blocks, "BLOCK", block)
        export(str(whole.path), tmp_path / str(block), table_bits=4)
    assert fingerprint_of(tmp_path / "100") == fingerprint_of(tmp_path / str(2**22))


def test_a_stored_slice_is_read_once_however_it_is_asked_for(tmp_path, monkeypatch):
    values, reads = torch.randn(50, 3), []
    torch.distributed.checkpoint.save(
        {"weights/a": values, "weights/b": values[0]}, checkpoint_id=tmp_path, no_dist=True
    )
    reader = StateReader(tmp_path)
    fill = reader.stored.fill
    monkeypatch.setattr(reader.stored, "fill", lambda slices: (reads.extend(part.key for part in slices), fill(slices)))
    for start in range(0, 50, 7):
        assert torch.equal(reader.rows("weights/a", slice(start, start + 7)), values[start : start + 7])
        assert torch.equal(reader.whole("weights/b"), values[0])
    assert reads.count("weights/a") == 1


def test_tables_that_cannot_fit_are_refused_with_a_size_that_would(cli, tmp_path, prepared):
    settings = ["model.vocab_size=400", "model.ngram_orders=[2,3,4,5,6,7,8]", "model.num_layers=64"]
    job = Job(tmp_path, prepared, *settings, f"model.ngram_rows={2**28}")
    job.run().refused("--set model.ngram_rows=")
    assert not job.path.exists()

    def plan(*options):
        return json.loads(
            cli("plan", *job.arguments(*options), "--gpu", "cpu", "--gpus", 1, "--gpus-per-node", 1, "--json").out
        )

    rows = int(re.findall(r"model.ngram_rows=(\d+)", plan()["advice"])[0])
    assert [plan(f"model.ngram_rows={count}")["fits"] for count in (rows, rows + 1)] == [True, False]


def test_a_hundred_billion_table_parameters_fit_on_eight_nodes(cli):
    def plan(rows):
        options = ["--gpus", 64, "--set", f"model.ngram_rows={rows}", "--json"]
        return json.loads(cli("plan", "--config", "ngram_2048_20B", *options).ok().out)

    small, large = plan(1_000_000), plan(25_000_000)
    assert large["fits"] and large["parameters"]["tables"] > 1e11
    assert large["memory"]["device"] == small["memory"]["device"]
    growth = 64 * (large["memory"]["host_bytes_per_rank"] - small["memory"]["host_bytes_per_rank"])
    # A save has room for an eighth of the rows, which may change while it writes.
    assert 12 < growth / (large["parameters"]["tables"] - small["parameters"]["tables"]) / (1 + 1 / 8) < 13


@pytest.mark.parametrize(
    ("overrides", "on_host"),
    [
        ([], True),
        (["parallel.table_weights=device"], False),
        (["optimizer.eps=1e-8"], False),
        (["optimizer.eps=1e-8", "parallel.table_weights=host"], True),
    ],
)
def test_where_hashed_tables_are_kept(overrides, on_host):
    assert load_config("ngram_2048_20B", overrides).keeps_tables_on_host == on_host
    assert not load_config("ma_2048_20B").keeps_tables_on_host


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["model.ngram_rows=5"], "no effect without ngram_orders"),
        (["model.ngram_orders=[2,2]"], "each order once"),
        (["model.ngram_orders=[1]"], "greater than or equal to 2"),
        ([*NGRAMS, "model.attention=standard"], "needs attention 'memory'"),
        ([*NGRAMS, "model.ngram_layers=[0]", "model.memory_layers=[1]"], "not among memory_layers"),
        ([*NGRAMS, "model.window=2"], "window must be above 2"),
        ([*VARIANTS["engram"], "model.residual=attnres"], "only with residual 'sum'"),
        (["model.engram_layers=[0]", f"model.engram_rows={2**28}"], "4,294,967,296 rows"),
        (["model.memory_gate=key", "model.memory_target=query"], "only with memory_target 'value'"),
        (["model.attention=latent"], "set num_kv_heads to null"),
        (["model.latent_size=8"], "needs attention 'latent'"),
        (["parallel.table_weights=host", "parallel.table_update=dense"], "takes the touched update"),
        (["parallel.table_weights=host", "parallel.table_exchange=whole"], "needs parallel.table_exchange 'rows'"),
    ],
)
def test_settings_that_cannot_work_say_why(overrides, reason):
    with pytest.raises(UserError, match=reason):
        small_config(*overrides)


def test_an_export_with_nothing_to_fold_can_start_a_run_unless_it_is_quantised(exports):
    settings = [*NGRAMS, "model.vocab_size=401"]
    assert initial_model(small_config(*settings, f"train.init_from={exports(*NGRAMS)}"))
    with pytest.raises(UserError, match="quantised tables"):
        initial_model(small_config(*settings, f"train.init_from={exports(*NGRAMS, table_bits=8)}"))


@pytest.mark.parametrize("switch", ["model.engram_layers", "model.per_layer_size"])
def test_a_grid_that_turns_tables_on_may_search_their_rate(switch):
    config = small_config("model.attention=standard")
    assert "optimizer.table_lr_scale" in set(idle_keys(config)) - set(idle_keys(config, [switch]))


@pytest.mark.parametrize("preset", ["ngram_tiny", "engram_tiny", "ple_tiny", "mla_tiny"])
def test_training_against_llama_refuses_other_kinds_of_model(cli, tmp_path, preset):
    cli("bench", "train", "--lines", "ma,llama_eager", "--config", preset, "--out", tmp_path).refused("A Llama cannot")
