"""The attention kernels that only a GPU has."""

import pytest
import torch

from pretrain.model import kernels
from tests.support.gpu import NEEDS_GPU
from tests.support.models import relative_error

pytestmark = NEEDS_GPU


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize("source", ["torch", "flash-attn"])
def test_flash_attention_matches_sdpa(monkeypatch, source, documents, window):
    if source == "torch":
        monkeypatch.setattr(kernels, "flash_attn", None)
    elif kernels.flash_attn is None:
        pytest.skip("flash-attn is not installed")
    shapes = [(2, 640, 8, 64), (2, 640, 2, 64), (2, 640, 2, 64)]
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    boundaries = torch.tensor([0, 20, 640, 641, 1280], dtype=torch.int32, device="cuda") if documents else None
    found = []
    for flash in (True, False):
        mask = kernels.causal_mask(inputs[0][..., 0, 0], flash=flash, window=window, boundaries=boundaries)
        mixed = kernels.attend(*inputs, mask)
        found.append([mixed, *torch.autograd.grad(mixed.square().sum(), inputs)])
    assert all(error < 0.03 for error in map(relative_error, *found))


@pytest.mark.parametrize(("flash", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_masks_memory_is_linear_in_the_length(flash, dtype):
    def peak(tokens):
        q = torch.randn(1, tokens, 2, 64, device="cuda", dtype=dtype, requires_grad=True)
        boundaries = torch.tensor([0, 100, tokens], dtype=torch.int32, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        kernels.attend(q, q, q, kernels.causal_mask(q[..., 0, 0], flash=flash, boundaries=boundaries)).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(32_768) < 5 * peak(8192)
