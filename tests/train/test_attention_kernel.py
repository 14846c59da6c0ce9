import pytest
import torch

from pretrain.model import kernels
from pretrain.parallel.device import Device
from pretrain.train.attention_kernel import kernel_that_runs, uses_flash
from tests.support.small import small_config

MASKED, WINDOW = "data.mask_documents=true", "model.window=5"


@pytest.mark.parametrize(
    ("generation", "installed", "overrides", "flash"),
    [
        (8, True, [], True),
        (8, False, [], False),
        (9, True, [], False),
        (9, True, [MASKED], True),
        (9, False, [MASKED], True),
        (9, False, [WINDOW], True),
        (9, False, ["model.window=16"], False),
        (9, False, [WINDOW, "model.head_dim=12"], False),
        (9, False, [WINDOW, "train.precision=fp32"], False),
        (7, True, [WINDOW], False),
        (9, True, ["train.attention_kernel=flash"], True),
        (8, True, [WINDOW, "train.attention_kernel=sdpa"], False),
    ],
)
def test_the_choice(monkeypatch, generation, installed, overrides, flash):
    monkeypatch.setattr(kernels, "flash_attn", object() if installed else None)
    assert uses_flash(small_config("train.precision=bf16", *overrides), generation) == flash


def test_the_name_is_that_of_the_kernel_that_sdpa_chose():
    arguments = small_config(MASKED), Device(0), torch.float32
    assert kernel_that_runs(*arguments) == "SDPA, whose kernel is the fused one for CPUs"
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert kernel_that_runs(*arguments) == "SDPA, whose kernel is the unfused one"
