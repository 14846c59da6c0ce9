"""The held-out metrics of a real run on a blend, against its export."""

import json
import math

import numpy as np
import pytest
import torch

from pretrain.common.errors import UserError
from pretrain.config.layout import Layout
from pretrain.config.load import load_config
from pretrain.data.run_data import RunData
from tests.support.commands import Job
from tests.support.models import load
from tests.support.small import small_config, write_megatron, write_random_corpus


def test_each_split_and_source_has_its_own_loss(cli, tmp_path, prepared):
    paths = [str(prepared), str(write_random_corpus(tmp_path / "random"))]
    blend = json.dumps([{"path": path, "weight": weight} for path, weight in zip(paths, (3, 1), strict=True)])
    settings = ["model.vocab_size=400", f"data.blend={blend}", "validation.test_split=true", "parallel.tensor=2"]
    job = Job(tmp_path, prepared, *settings, "optimizer.name=muon")
    job.run(ranks=4).ok()
    cli("export", job.path, "--out", tmp_path / "export").ok()
    model, run_data, found = load(tmp_path / "export"), RunData(load_config(job.config)), job.metrics()[-1]
    for split in ("val", "test"):
        batch = run_data.held_out[split].batch(0, 10, Layout(1, 1, 10, 1), 0)
        logits, targets = model(torch.from_numpy(batch.input_ids[0])).logits, torch.from_numpy(batch.targets[0])
        losses = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").detach().numpy()
        assert found[f"{split}_loss"] == pytest.approx(losses.mean(), rel=1e-5)
        sources = run_data.held_out[split].order.at(np.arange(10))[0]
        wanted = {path: losses[sources == number].mean() for number, path in enumerate(paths)}
        assert found[f"{split}_sources"] == pytest.approx(wanted, rel=1e-5)
        text_bytes = run_data.text_bytes(batch)
        assert found[f"{split}_bits_per_byte"] == pytest.approx(losses.sum() / text_bytes / math.log(2), rel=1e-5)
    assert found["val_loss"] != found["test_loss"]


def test_the_test_split_shares_no_document_with_validation(tmp_path):
    write_megatron(tmp_path / "train" / "a", [np.zeros(200, int)])
    write_megatron(tmp_path / "validation" / "a", [np.full(size, n) for n, size in enumerate([40, 30, 50, 20])])
    run_data = RunData(small_config(f"data.path={tmp_path}", "validation.test_split=true"))
    seen = [
        {
            int(token)
            for batch in run_data.held_out_batches(split, Layout(1, 1, 7, 1), 0)
            for token in batch.targets.flat
        }
        for split in ("val", "test")
    ]
    assert seen == [{0, 1, -100}, {2, 3, -100}]
    assert math.isnan(run_data.text_bytes(next(run_data.held_out_batches("val", Layout(1, 1, 7, 1), 0))))


def test_one_held_out_document_cannot_be_split(tmp_path):
    for split in ("train", "validation"):
        write_megatron(tmp_path / split / "a", [np.zeros(200, int)])
    with pytest.raises(UserError, match="too few documents to split"):
        RunData(small_config(f"data.path={tmp_path}", "validation.test_split=true"))
