"""The job that users type, cut down only in size, on the FineWeb sample."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.commands import BIN, PRETRAIN, ROOT, free_port, run

SIZES = {
    "model": {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "num_kv_heads": 4, "intermediate_size": 176},
    "data.seq_len": 128,
    "train": {"tokens": 16 * 8 * 128, "global_batch_size": 8, "micro_batch_size": 4},
    "optimizer.warmup_steps": 2,
    "validation.tokens": 1024,
    "data.validation_fraction": 0.2,
}


@pytest.mark.slow
def test_it_trains_stops_resumes_and_exports(shared, tmp_path):
    data = {
        "source": str(shared / "pretrain" / "fineweb"),
        "subset": None,
        "tokenizer": str(shared / "tokenizer" / "mistral-v1-32000.model"),
    }
    config = ["--config", ROOT / "configs" / "ma_2048_20B.json"]
    config += [f"--set={key}={json.dumps(value)}" for key, value in (SIZES | {"data": data}).items()]
    launcher = [BIN / "deepspeed", "--num_accelerators", 2, "--master_port", free_port()]
    job, folder = [*launcher, ROOT / "launch" / "pretrain.py", *config], tmp_path / "runs" / "ma_2048_20B"

    run([*PRETRAIN, "prepare", *config], cwd=tmp_path).ok()
    assert "TP2 × DP1" in run([*job, "--set=train.stop_at_step=7"], cwd=tmp_path).ok().err
    assert json.loads((folder / "status.json").read_text())["step"] == 7
    run(job, cwd=tmp_path).ok()
    run([*PRETRAIN, "export", folder, "--out", "export"], cwd=tmp_path).ok()

    used = json.loads((folder / "config.json").read_text())
    assert (used["parallel"]["offload_tables"], used["train"]["compile"], used["train"]["precision"]) == (
        True,
        True,
        "bf16",
    )
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, 17))
    assert records[0]["loss"] == pytest.approx(math.log(32_000), abs=0.05)
    assert records[-1]["val_loss"] < records[0]["loss"] - 0.05

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    token_ids = AutoTokenizer.from_pretrained(tmp_path / "export")(
        "It is one of the most of the, and the.", return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        assert model(token_ids, labels=token_ids).loss < math.log(32_000) - 0.05
