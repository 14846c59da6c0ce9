"""What is refused before any heavy work."""

import pytest

from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.parallel.device import Device
from pretrain.train.start import preflight
from tests.support.small import small_config


def test_a_missing_compiler(job):
    job.run(ranks=2, env={"CXX": "no-such-compiler"}).refused("C++ compiler", "parallel.offload_tables=false")
    assert not job.path.exists()


def test_a_model_too_large_for_the_machine_gets_advice(job):
    job.run("model.vocab_size=4e8", "model.num_layers=500").refused("GiB of host memory")
    assert not job.path.exists()


def test_flash_attention_cannot_be_forced_on_a_cpu(job):
    job.run("train.attention_kernel=flash").refused("needs a CUDA device")


def test_gpus_that_torch_cannot_use_are_an_error(monkeypatch):
    monkeypatch.setattr(preflight, "has_gpu_driver", lambda: True)
    with pytest.raises(UserError, match="cannot use the GPUs"):
        preflight.check_machine(small_config(), layout_for(small_config(), 1), Device(0), 1)


def test_a_sequence_that_the_tensor_ranks_cannot_split(job):
    job.run("parallel.tensor=2", "parallel.sequence=true", "data.seq_len=15", ranks=2).refused("data.seq_len 15")
    assert not job.path.exists()
