"""What follows training on a GPU: resuming, and generating with tables on the host."""

import pytest
import torch

from pretrain.hf.model.recall_trial import VERDICTS
from tests.support.commands import Job
from tests.support.gpu import BF16, NEEDS_GPU
from tests.support.launches import TOUCHED
from tests.support.models import generated, load, random_export, relative_error
from tests.support.small import VARIANTS

pytestmark = NEEDS_GPU


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, corpus):
    calm, job = (Job(tmp_path / name, corpus, BF16, TOUCHED, "train.deterministic=true") for name in "ab")
    with calm.start(ranks=1) as running:
        job.run("train.stop_at_step=4").ok()
        job.run().ok()
        running.finish().ok()
    job.assert_same_as(calm)


@pytest.mark.parametrize("variant", ["ma", "gate_qk_norm_window", "every_table"])
def test_host_tables_and_recall(tmp_path, prepared, variant):
    folder, _, _ = random_export(tmp_path, prepared, "model.num_layers=6", *VARIANTS[variant])
    text, logits = generated(load(folder).cuda())
    for place in ("host", "mapped"):
        model = load(folder, tables=place, device_map="cuda")
        assert all(table.is_cpu for table in model.host_tables.tensors.values())
        # A slow layer lets the copy stream run ahead, and overwrite any rows that it wrongly takes for free.
        model.model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda._sleep(5_000_000))
        assert torch.equal(generated(model)[1], logits)
    recalled_text, recalled = generated(load(folder, recall=True).cuda())
    assert torch.equal(recalled_text, text)
    assert variant == "every_table" or (VERDICTS and all(VERDICTS.values())), "the kernel must have passed its trial"
    assert relative_error(recalled, logits) < 1e-5
    first_steps = [
        generated(load(folder, recall=recall, dtype=torch.bfloat16).cuda())[1][:2] for recall in (True, False)
    ]
    assert relative_error(*first_steps) < 0.05
